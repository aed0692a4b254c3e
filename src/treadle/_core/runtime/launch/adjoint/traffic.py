"""The memory that one launch reads and writes."""

from __future__ import annotations

import copy
import ctypes
import functools
import struct
from collections.abc import Collection, Iterable, Mapping, Sequence
from types import MappingProxyType
from typing import TYPE_CHECKING, Any, NamedTuple

from treadle._core.ir.blocks import pointer_root
from treadle._core.passes.autodiff import INDIRECT, Request
from treadle._core.passes.autodiff.footprints import Reach
from treadle._core.passes.autodiff.lattices import Evaluation
from treadle._core.runtime.arrays.dense import array
from treadle._core.runtime.devices import recordings
from treadle._core.runtime.launch import arguments
from treadle._core.runtime.launch.adjoint.areas import EVERYWHERE, Area, merged
from treadle._core.runtime.launch.adjoint.derivatives import Derivatives, Forecast
from treadle._core.runtime.launch.adjoint.precedents import Precedents
from treadle._core.runtime.launch.adjoint.reachable import held_arrays, indirect_arrays, named_arrays
from treadle._core.types import layout

if TYPE_CHECKING:
    from treadle._core.runtime.launch.launches import Launch

POINTER = struct.Struct("=Q")
NULL = POINTER.pack(0)
_NONE: frozenset[Any] = frozenset()
_MOST_REMEMBERED = 4096
_HISTORY = 16  # times the bytes of a table of indices: from there on, searching the table beats saving the array

Areas = dict[str, tuple[Area, ...]]


def traffic_of(launch: Launch, may_peek: bool = True) -> Traffic:
    """With the gradients that the arrays have now. A training loop repeats its launches, so the results are kept.

    `may_peek` says that the launch is about to run, so that a step number or an array can be read from an argument.
    """
    compiled = launch.compiled
    packed = launch.packed or compiled.pack_quickly(launch.args)
    if packed is None:
        packed = compiled.pack(launch.dim, launch.args)[len(arguments.pack_dim(*launch.dim)) :]
    derivatives = compiled.derived.get(Derivatives) or Derivatives.of(compiled)
    key = launch.dim, packed, may_peek and not recordings.active and launch.device.is_cpu
    traffic = derivatives.traffic.get(key)
    if traffic is None or (traffic.peeked and not traffic.is_current):
        if len(derivatives.traffic) >= _MOST_REMEMBERED:
            derivatives.traffic.clear()
        derived = compiled.derived
        precedents = derived.get(Precedents) or derived.setdefault(Precedents, Precedents(derivatives, Traffic))
        traffic = derivatives.traffic[key] = precedents.traffic(*key)
    return traffic.with_indirect(launch) if traffic.is_indirect else traffic


class _Nature(NamedTuple):
    """All that does not depend on addresses. A tape may hold many launches, and these share it."""

    gradients: frozenset[str]
    overlaps: frozenset[tuple[str, str]]
    is_gap: bool  # Whether it may take floats from an array that has a gradient to one that has none.
    totals: frozenset[str]  # the arrays with a gradient that it only adds to
    forecast: Forecast | None  # If the arrays keep their gradients. Outputs often get theirs later.


class Traffic:
    """By the names of the kernel's arrays, among which `INDIRECT` stands for all that no argument names."""

    held: Sequence[array] = ()  # the arrays behind `INDIRECT`
    peeked: Mapping[Area, bytes] = MappingProxyType({})  # the contents on which its areas depend
    clear_at = -1  # for a watch, to note when it last found nothing of its own among `written`

    def __init__(self, derivatives: Derivatives, dim: tuple[int, ...], packed: bytes, may_peek: bool) -> None:
        footprints = derivatives.footprints
        self.derivatives, self.dim = derivatives, dim
        self.is_indirect = INDIRECT in footprints.reads or INDIRECT in footprints.writes or footprints.has_snippets
        self._ordered = derivatives.ordered(dim, packed)
        self._set_arguments(packed)
        self._find_areas(may_peek)
        if self.peeked and _meet(list(self.peeked), self.written):
            self._find_areas(may_peek=False)

    def _set_arguments(self, packed: bytes) -> None:
        offsets = self.derivatives.gradient_offsets
        self.packed = packed
        self.gradients: frozenset[str] = frozenset(
            [name for name, at in offsets.items() if packed[at : at + 8] != NULL]
        )

    @property
    def identity(self) -> Any:
        return self.derivatives, self.dim, self.packed

    @property
    def graded(self) -> frozenset[str]:
        """`gradients`, with `INDIRECT` if an array behind that has one."""
        return self.gradients | {INDIRECT} if any(held.requires_grad for held in self.held) else self.gradients

    @property
    def used(self) -> list[Area]:
        return self.touched(self.reads.keys() | self.writes.keys())

    def _find_areas(self, may_peek: bool) -> None:
        finder = _Finder(self.derivatives, self.dim, self.packed, may_peek)
        footprints = self.derivatives.footprints
        self._set_areas(finder.areas(footprints.reads), finder.areas(footprints.writes))
        self.peeked = finder.peeked or Traffic.peeked
        self._descriptors = finder.descriptors if self.is_indirect else None

    def _set_areas(self, reads: Areas, writes: Areas) -> None:
        footprints = self.derivatives.footprints
        self.reads, self.writes = reads, writes
        self.written = sum(writes.values(), (EVERYWHERE,) if footprints.writes_anywhere else ())
        self.overlaps: frozenset[tuple[str, str]] = frozenset(
            [(read, written) for read in reads for written in writes if _meet(reads[read], writes[written])]
        )
        self._note_signs()
        self._assess()

    def _note_signs(self) -> None:
        footprints = self.derivatives.footprints
        is_in_place = self.overlaps or footprints.writes_anywhere
        self._negative = (is_in_place and footprints.negative_arguments(self.packed)) or _NONE

    def moved(self, packed: bytes, shifts: Mapping[str, int], has_new_scalars: bool) -> Traffic:
        """For a launch that touches the same parts of arrays so many bytes away. In both, the arrays are apart."""
        twin = object.__new__(Traffic)
        twin.__dict__ = self.__dict__.copy()
        twin.packed, twin.clear_at = packed, -1
        twin.reads, twin.writes = _moved(self.reads, shifts), _moved(self.writes, shifts)
        twin.written = sum(twin.writes.values(), ())
        if has_new_scalars:
            twin._ordered = self.derivatives.ordered(self.dim, packed)
            twin._note_signs()
            if (twin._ordered, twin._negative) != (self._ordered, self._negative):
                twin._assess()
        return twin

    @property
    def is_current(self) -> bool:
        return all(ctypes.string_at(area.low, area.run) == data for area, data in self.peeked.items())

    def with_indirect(self, launch: Launch) -> Traffic:
        """That part depends on more than the bytes of the arguments."""
        twin, footprints = copy.copy(self), self.derivatives.footprints
        twin.clear_at, given = -1, named_arrays(launch, launch.args).values()
        tables = [holder._referenced for holder in given if holder._referenced]
        found = [held for key in self._descriptors or () for held in [t[key][0] for t in tables if key in t][:1]]
        if self._descriptors is not None and len(found) == len(self._descriptors) and not footprints.has_snippets:
            twin.held = found
            twin._assess()
            return twin
        uses = [INDIRECT in table for table in (footprints.reads, footprints.writes)]
        twin.held = indirect_arrays(launch) if any(uses) else held_arrays(given)
        everything = {INDIRECT: tuple(dict.fromkeys(map(Area.of_array, twin.held)))} if twin.held else {}
        is_hidden = footprints.has_snippets and bool(tables)
        pairs = zip((self.reads, self.writes), uses, strict=True)
        twin._set_areas(*(areas | everything if is_used or is_hidden else areas for areas, is_used in pairs))
        return twin

    def with_gradients(self, pointers: Iterable[tuple[str, bytes]]) -> Traffic:
        """If the arrays with these names had the gradients at these addresses."""
        packed, offsets = self.packed, self.derivatives.gradient_offsets
        for name, pointer in pointers:
            if packed[(at := offsets[name]) : at + 8] != pointer:
                packed = packed[:at] + pointer + packed[at + 8 :]
        if packed is self.packed:
            return self
        twin = copy.copy(self)
        twin._set_arguments(packed)
        twin._assess()
        return twin

    def gradient_areas(self, name: str) -> list[Area]:
        """Of the gradient of an array, where the launch writes the array."""
        if name == INDIRECT:
            return [Area.of_array(held.grad) for held in self.held if held.grad is not None]
        start = self.derivatives.gradient_offsets[name] - POINTER.size
        data, gradient = layout.POINTERS.unpack_from(self.packed, start)
        return [area.moved(gradient - data) for area in self.writes.get(name, ())] if gradient else []

    def request(self, gradients: frozenset[str], retained: frozenset[str] = _NONE) -> Request:
        return Request(gradients, self.overlaps, retained, self._negative, ordered=self._ordered)

    def _assess(self) -> None:
        """What follows from its areas and its gradients."""
        natures = self.derivatives.natures
        key = self.request(self.gradients), tuple(self.reads), tuple(self.writes), bool(self.held)
        nature = natures.get(key) or natures.setdefault(key, self._nature())
        self.gradients, self.overlaps, self.is_gap, self.totals, self.forecast = nature

    def _nature(self) -> _Nature:
        derivatives, gradients, written = self.derivatives, self.gradients, self.writes.keys()
        footprints, outputs, forecast = derivatives.footprints, written - self.reads.keys(), None
        if derivatives.options["enable_backward"] and (gradients or self.held):
            later = (outputs & footprints.floats) - gradients - {INDIRECT}
            now = self.request(gradients)
            forecast = derivatives.forecast(self.request(gradients | later) if later else now, now)
        is_gap = not (footprints.floats & written <= gradients or gradients.isdisjoint(self.reads))
        return _Nature(gradients, self.overlaps, is_gap, (gradients & outputs) - footprints.stored, forecast)

    def touched(self, names: Collection[str]) -> list[Area]:
        return [area for name in names for table in (self.reads, self.writes) for area in table.get(name, ())]


def _moved(table: Areas, shifts: Mapping[str, int]) -> Areas:
    moved = {}
    for name, areas in table.items():
        shift = shifts[name]
        moved[name] = tuple([area.moved(shift) for area in areas]) if areas[1:] else (areas[0].moved(shift),)
    return moved


def _meet(first: Sequence[Area], second: Sequence[Area]) -> bool:
    for area in first:
        for other in second:
            if area.low < other.high and other.low < area.high and area.overlaps(other):
                return True
    return False


def _part(evaluation: Evaluation, reach: Reach, whole: Area, element_size: int) -> Area:
    address = evaluation.element(reach.operands) if whole.size > reach.size else None
    offset, size = reach.operands.offset, element_size
    if address is None:
        return whole
    if offset.const is None or offset.const + reach.size > element_size:
        address, size = address.plus(1, evaluation.bounded(offset)), reach.size
    if address.low < whole.low or address.high + size > whole.high:
        return whole
    strides, shape = zip(*address.steps.values(), strict=True) if address.steps else ((), ())
    return Area.of(address.first, shape, strides, size)


class _Finder:
    """Turns the accesses of a kernel into the areas of one launch."""

    def __init__(self, derivatives: Derivatives, dim: tuple[int, ...], packed: bytes, may_peek: bool) -> None:
        self.derivatives, self.packed = derivatives, packed
        self._dim, self._may_peek = dim, may_peek
        self.peeked: dict[Area, bytes] = {}
        self.descriptors: set[bytes] | None = set()  # of the arrays that it takes from structs; None if not all known

    @functools.cached_property
    def evaluation(self) -> Evaluation:
        return self._evaluation(most=0)

    def _evaluation(self, most: int) -> Evaluation:
        peek = self._peek if self._may_peek else None
        return Evaluation(self.derivatives.footprints.variables, self._dim, self.packed, peek, most)

    def areas(self, accesses: Mapping[str, Collection[Reach | None]]) -> Areas:
        found = {}
        for name, reaches in accesses.items():
            if name == INDIRECT:
                parts = [part for reach in reaches if reach and (part := self._held_part(reach))]
            elif (whole := self._whole(name)) is None:
                continue
            elif None in reaches or name not in self.derivatives.footprints.selective:
                parts = [whole]
            else:
                size = self.derivatives.arrays[name].element_size
                parts = [_part(self.evaluation, reach, whole, size) for reach in reaches if reach]
                if self.evaluation.has_tables and whole in parts:  # As in `x[t * n + neighbours[i]]`.
                    closer = self._evaluation(most=whole.size // _HISTORY)
                    parts = [_part(closer, reach, whole, size) for reach in reaches if reach]
            if parts:
                found[name] = merged(parts) if parts[1:] else (parts[0],)
        return found

    def _whole(self, name: str) -> Area | None:
        parameter = self.derivatives.arrays[name]
        fields = layout.DESCRIPTOR.unpack_from(self.packed, self.derivatives.kernel.offsets[parameter.data])
        ndim = len(parameter.shape)
        ptr, shape, strides = fields[0], fields[2 : 2 + ndim], fields[6 : 6 + ndim]
        return Area.of(ptr, shape, strides, parameter.element_size) if ptr and 0 not in shape else None

    def _held_part(self, reach: Reach) -> Area | None:
        """If its array is that of a struct, which all threads take from the same element of an argument."""
        root, offset = pointer_root(reach.operands.array.data), reach.operands.offset.const
        is_loaded = self.descriptors is not None and self.evaluation.peek and root.node and root.node.op == "load"
        address = self.evaluation.field(root) if is_loaded and offset is not None else None
        descriptor = self._peek(address.first, layout.DESCRIPTOR.size) if address and not address.steps else None
        if descriptor is None or self.descriptors is None:
            self.descriptors = None
            return None
        ptr, _, *fields = layout.DESCRIPTOR.unpack(descriptor)
        if not ptr:
            return None
        self.descriptors.add(descriptor)
        shape, size = tuple(max(extent, 1) for extent in fields[:4]), offset + reach.size
        return _part(self.evaluation, reach, Area.of(ptr, shape, tuple(fields[4:]), size), size)

    def _peek(self, address: int, size: int) -> bytes | None:
        """Only inside an argument is it sure that there is memory."""
        wholes = filter(None, map(self._whole, self.derivatives.footprints.reads.keys() - {INDIRECT}))
        if not any(whole.low <= address <= whole.high - size for whole in wholes):
            return None
        data = self.peeked[Area(address, address + size, size)] = ctypes.string_at(address, size)
        return data
