"""Watches a run of a checkpoint's function: the arrays that it makes, the others that it uses, and its work."""

from __future__ import annotations

import ctypes
import functools
import weakref
import zlib
from collections.abc import Callable, Iterable, Sequence
from typing import Any, Self

from treadle._core.ir import format_function
from treadle._core.passes.autodiff import INDIRECT
from treadle._core.runtime import observers
from treadle._core.runtime.arrays.dense import array
from treadle._core.runtime.devices import tracking
from treadle._core.runtime.devices.device import HEADER
from treadle._core.runtime.launch.adjoint.areas import Area
from treadle._core.runtime.launch.adjoint.derivatives import Derivatives
from treadle._core.runtime.launch.adjoint.reachable import allocation, named_arrays, plain
from treadle._core.runtime.launch.adjoint.traffic import Traffic, traffic_of
from treadle._core.runtime.launch.launches import Launch
from treadle._core.runtime.tape.checkpoints.host_writes import HostWrites
from treadle._core.runtime.tape.copies import window
from treadle._core.types.layout import POINTERS

_SMALL = 1 << 12  # bytes of an array that counts as used whole, whatever part a launch needs


class Made:
    """An array that the run has made. It keeps none of it alive."""

    gradient: weakref.ref[array] | None = None
    number = 0  # By this, two runs agree on it. It counts from 1, in the order of first use.
    contents = 0  # a checksum of where those came from, if that is work which does not count itself

    def __init__(self, made: array) -> None:
        self.owner, self.array, self.ptr = weakref.ref(made._owner), weakref.ref(made), made._ptr or 0
        self.layout = made.shape, made.strides, made._element_size


class _Code:
    """Of one build of a kernel."""

    def __init__(self, launch: Launch) -> None:
        kernel, footprints = launch.compiled.ir, Derivatives.of(launch.compiled).footprints
        self.checksum = zlib.crc32(format_function(kernel.function).encode())
        starts = (kernel.offsets[each.data] for each in kernel.arrays)
        self.all_but_pointers = ~sum((1 << 8 * POINTERS.size) - 1 << 8 * start for start in starts)
        self.reads, self.writes = set(footprints.reads), set(footprints.writes)
        self.uses = self.reads | self.writes
        self.is_indirect = INDIRECT in self.uses or footprints.has_snippets
        self.is_users = not launch.kernel.__module__.startswith("treadle.")


def _areas_read(launch: Launch, name: str) -> Iterable[Area]:
    return traffic_of(launch).reads.get(name, ())


class Run(observers.Observer):
    """Two runs did the same if their `checksum` is equal.

    The user's launches count for it, and other work that writes arrays with a gradient. The rest may differ, as when a
    hash grid first makes room, and matters only once work that counts uses what it wrote.
    """

    def __init__(self, first: Run | None = None) -> None:
        self.checksum = 0
        self._steps = 0  # that count
        self._host: HostWrites = HostWrites(None if first is None else first._host)
        self._scope = observers.thread.scope
        self._count = 0
        self._filled: array | None = None
        # By allocation.
        self._made: dict[int, Made] = {}
        self._contents: dict[int, int] = {}  # as `Made.contents`, for arrays from outside
        self._borrowed: dict[int, array] = {}  # the host's memory, which is known by its contents and not its address
        # A launch tells nothing new if it is of a known kind, and all of each array from outside has been used so.
        self._kinds: set[tuple[_Code, int]] = set()
        self.covered: set[tuple[array, bool]] = set()  # each with whether it was written

    def __enter__(self) -> Self:
        observers.active.append(self)
        tracking.listeners.append(self)
        return self

    def __exit__(self, *exception: object) -> None:
        observers.active.remove(self)
        tracking.listeners.remove(self)
        self._host.finish()
        self._made, self._contents, self._borrowed, self._kinds, self.covered = {}, {}, {}, set(), set()

    # For subclasses

    def use(self, held: array, name: str, areas: Sequence[Area], is_written: bool, is_replaced: bool) -> None:
        """Work is about to use an array that the run has not made. With `is_replaced`, its old values do not matter."""

    def meet(self, made: Made, held: array) -> None:
        """An array that the run has made has got its number. `held` is that or a view of it."""

    def note_launch(self, launch: Launch, traffic: Traffic, arrays: dict[str, Any]) -> None:
        """Follows the `use` of its arrays."""

    def note_write(self, dest: array, src: array | None) -> None:
        """As `note_launch`, for a copy or a fill."""

    def may_skip(self) -> bool:
        """Whether it need not be told of work that tells nothing new."""
        return True

    # Arrays

    def after_allocation(self, made: array) -> None:
        if made.size:
            self._made[id(made._owner)] = Made(made)
            self._host.note_allocation(made)

    def after_data(self, given: array) -> None:
        if given.size and given.device.is_cpu and (given._is_foreign or self.made(given)):
            self._set_contents(given, zlib.crc32(given._stored().tobytes()))
            if given._is_foreign and not given.requires_grad:
                self._borrowed[allocation(given)] = given

    def made(self, held: array) -> Made | None:
        made = self._made.get(id(held._owner))
        return made if made is not None and made.owner() is held._owner else None

    def _set_contents(self, held: array, checksum: int) -> None:
        if made := self.made(held):
            made.contents = checksum
        else:
            self._contents[allocation(held)] = checksum

    def _name(self, held: array, made: Made | None, counts: bool) -> tuple[int, ...]:
        """What stands for an array in the checksum. `counts` says that the work does."""
        if made is None:
            key = allocation(held)
            return (key not in self._borrowed and held._ptr) or 0, self._contents.get(key, 0)
        if not made.number and (counts or held._grad is not None):
            made.number = self._count = self._count + 1
            self.meet(made, held)
        return made.number, (held._ptr or 0) - made.ptr, made.contents

    def _from_host(self, held: array, name: tuple[int, ...], areas: Callable[[], Iterable[Area]]) -> int:
        """Borrowed memory is in the checksum already."""
        return 0 if allocation(held) in self._borrowed else self._host.contents(held, name[:-1], self._steps, areas)

    def _note_host_changes(self) -> None:
        for contents in self._host.changes():
            self.checksum = hash((self.checksum, contents))

    def _add(self, checksum: int, written: Sequence[array], counts: bool) -> None:
        if counts:
            self._steps += 1
            self.checksum = hash((self.checksum, checksum))
        for held in () if counts else written:
            self._set_contents(held, checksum)

    def _use(self, held: array, name: str, areas: Sequence[Area], is_written: bool, is_replaced: bool = False) -> None:
        if self.made(held) is None and (is_written or allocation(held) not in self._borrowed):
            whole = Area.of_array(held)
            if whole.size <= _SMALL and not is_replaced:
                areas = (whole,)
            self.use(held, name, areas, is_written, is_replaced)
            if whole in areas:
                self.covered |= {(held, False), (held, is_written)}

    def use_whole(self, held: array, is_written: bool, is_replaced: bool = False) -> None:
        if held.size:
            self._use(held, "", [Area.of_array(held)], is_written, is_replaced)

    # Work

    def before_launch(self, launch: Launch) -> None:
        if observers.thread.scope is not self._scope:
            return
        if launch.adjoint:
            raise RuntimeError("a function that wp.checkpoint runs cannot launch a backward pass")
        build, arrays = launch.compiled, named_arrays(launch, launch.args)
        code = build.derived.get(_Code) or build.derived.setdefault(_Code, _Code(launch))
        packed = launch.packed or build.pack(launch.dim, launch.args)[HEADER.size :]
        facts: list[Any] = [code.checksum, launch.dim, int.from_bytes(packed, "little") & code.all_but_pointers]
        written = () if code.is_users else [plain(held) for name, held in arrays.items() if name in code.writes]
        counts = code.is_users or any(held.requires_grad for held in written)
        is_new, graded = code.is_indirect, int(launch.record_tape)
        contents = 0
        if is_host_active := self._host.is_active:
            self._note_host_changes()
        for name, held in arrays.items():
            made = self.made(held := plain(held))
            facts.append(self._name(held, made, counts))
            if (is_host_active or held._is_lent) and name in code.reads:
                contents += self._from_host(held, facts[-1], functools.partial(_areas_read, launch, name))
            if name in code.writes:
                self._host.note_computing(held)
            is_new = is_new or (made is None and name in code.uses and (held, name in code.writes) not in self.covered)
            graded += graded + (held._grad is not None)
        if is_new or (code, graded) not in self._kinds or not self.may_skip():
            self._kinds.add((code, graded))
            facts += self._look_closely(launch, arrays, counts)
        self._add(hash((contents, *facts)), written, counts)

    def _look_closely(self, launch: Launch, arrays: dict[str, Any], counts: bool) -> list[tuple[int, ...]]:
        """Gives the names of the arrays that it reaches indirectly and that need a number."""
        traffic = traffic_of(launch)
        for table in (traffic.reads, traffic.writes):
            for name, areas in table.items():
                for held in traffic.held if name == INDIRECT else ():
                    self.use_whole(held, table is traffic.writes)
                    if table is traffic.writes:
                        self._host.note_computing(held)
                if name != INDIRECT:
                    self._use(plain(arrays[name]), name, areas, table is traffic.writes)
        self.note_launch(launch, traffic, arrays)
        return [self._name(x, made, counts) for x in traffic.held if x.requires_grad and (made := self.made(x))]

    def before_copy(self, dest: array, src: array, dest_offset: int, src_offset: int, count: int) -> None:
        if observers.thread.scope is self._scope:
            target, source = window(dest, dest_offset, count), window(src, src_offset, count)
            self.use_whole(source, is_written=False)
            self.use_whole(target, is_written=True, is_replaced=True)
            self.note_write(target, source)
            names = [self._name(held, self.made(held), dest.requires_grad) for held in (target, source)]
            self._note_host_changes()
            contents = self._from_host(source, names[1], lambda: [Area.of_array(source)])
            self._host.note_computing(target)
            self._add(hash((count, contents, *names)), [dest], dest.requires_grad)

    def before_write(self, dest: array) -> None:
        if observers.thread.scope is self._scope:
            self._filled = dest
            self._note_host_changes()
            if not (self.may_skip() and (self.made(dest) or (dest, True) in self.covered)):
                self.use_whole(dest, is_written=True, is_replaced=True)
                self.note_write(dest, None)

    def after_write(self, dest: array) -> None:
        """Only now can it be seen what a fill has written."""
        if self._filled is dest:
            self._filled, counts = None, dest._grad is not None
            element = ctypes.string_at(dest._ptr or 0, dest._element_size) if dest.device.is_cpu else b""
            self._add(hash((dest.size, element, self._name(dest, self.made(dest), counts))), (dest,), counts)

    def before_lending(self, lent: array) -> None:
        if observers.thread.scope is self._scope and not lent._is_foreign:
            self.use_whole(lent, is_written=True)
            self.note_write(lent, None)
            self._host.note_lending(lent)

    def before_graph(self, graph: Any, stream: Any) -> bool:
        return observers.thread.scope is self._scope
