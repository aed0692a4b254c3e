"""The race detector: runs the threads of a launch one by one, and reports accesses that a GPU would not order."""

from __future__ import annotations

import functools
import math
import struct
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from treadle._core.cpu.checking import shadow
from treadle._core.cpu.checking.finite import CheckedProgram
from treadle._core.cpu.checking.instrumentation import Accesses, Instrumented, Site
from treadle._core.cpu.launch.layouts import BlockReader, Layout, launch_extents, overlapping_pairs, thread_index
from treadle._core.cpu.launch.subject import Subject
from treadle._core.cpu.launch.variant import HEADER_BYTES
from treadle._core.cpu.shared_code import Cache
from treadle._core.ir import Kernel
from treadle._core.ir.building import build_lock
from treadle._core.ir.faults import describe_index, describe_location
from treadle._core.passes.analysis.effects import SHARED, Origin
from treadle._core.settings import findings

_ONE_BY_ONE = {"cpu_threads": 1, "cpu_vectorize": False, "check_races": False}
_ADDRESS = struct.Struct("Q")
_VERBS = {"load": "reads", "store": "writes", "atomic": "atomically updates"}
_MOST_REMEMBERED = 4096


class _ShadowedSubject(Subject):
    def link(self, snippets: Sequence[Any]) -> Mapping[str, int]:
        routines = {name: shadow.library(self.cache).address(name) for name in shadow.ROUTINES}
        return {**routines, **super().link([each for each in snippets if each.name not in routines])}


class _SerialProgram(CheckedProgram):
    is_phased = True  # Its threads are in order anyway.


class _Setup(NamedTuple):
    """For the launches whose arrays lie in the same places."""

    instrumented: Instrumented
    program: CheckedProgram
    written: list[range]


class RaceProgram(CheckedProgram):
    """It describes the kernel as it is, and launches instrumented copies: one for each set of arrays that may race."""

    def __init__(self, kernel: Kernel, options: Mapping[str, Any], cache: Cache) -> None:
        super().__init__(kernel, options, cache)
        self._accesses = Accesses(kernel)
        self._private = functools.cache(self._accesses.private)
        self._reader = BlockReader(kernel.offsets, kernel.arrays, with_addresses=True)
        self._copies: dict[tuple[frozenset[Origin], ...], tuple[Instrumented, CheckedProgram]] = {}
        self._setups: dict[tuple[bytes, ...], _Setup] = {}

    def start(self, block: bytes | None = None) -> None:
        """The code of the kernel as it is never runs."""

    def prepare(self) -> None:
        """Only a launch tells which copy it needs."""

    def launch(self, block: bytes) -> None:
        instrumented, program, written = self._setups.get(self._reader.facts(block)) or self._set_up(block)
        memory, end = shadow.of_this_thread(self._cache), HEADER_BYTES + instrumented.kernel.offsets[-1]
        blocks = -(-math.prod(launch_extents(block)) // self._options["block_dim"]) if instrumented.cooperates else 0
        program.ordinal = self.ordinal
        run = functools.partial(program.launch, block[:end].ljust(end, b"\0") + _ADDRESS.pack(memory.address))
        for race in memory.watch(run, written, blocks):
            sites = instrumented.sites[race.earlier.site], instrumented.sites[race.later.site]
            error = RuntimeError(self._describe(race, sites, block))
            if self._options["check_races"] != "print":
                raise error
            findings.show_once(error, (self._traits.name, frozenset(site.location for site in sites)))

    def _set_up(self, block: bytes) -> _Setup:
        traits, layouts, addresses = self._traits, self._reader.layouts(block), self._reader.addresses(block)
        accessed, written = (
            [at for at in each if addresses[at] and 0 not in layouts[at].shape]
            for each in (traits.accessed, traits.written)
        )
        pairs = overlapping_pairs(layouts, addresses, written, accessed)
        overlapping = frozenset(traits.arrays[at] for pair in pairs for at in pair)
        private = self._private(frozenset(axis for axis, extent in enumerate(launch_extents(block)) if extent > 1))
        ranges = [range(*(addresses[at] + end for end in layouts[at].reach)) for at in written]
        if len(self._setups) > _MOST_REMEMBERED:
            self._setups.clear()
        return self._setups.setdefault(self._reader.facts(block), _Setup(*self._copy(overlapping, private), ranges))

    def _copy(self, *key: frozenset[Origin]) -> tuple[Instrumented, CheckedProgram]:
        with build_lock:
            if key not in self._copies:
                made = self._accesses.instrumented(*key)
                options = {**self._options, **_ONE_BY_ONE}
                subject = _ShadowedSubject(lambda: made.kernel, options, self._cache)
                self._copies[key] = made, _SerialProgram(subject, options, self._cache)
            return self._copies[key]

    # The report

    def _describe(self, race: shadow.Race, sites: tuple[Site, Site], block: bytes) -> str:
        lines = [f"data race on {self._element(race, sites[1], block)} in kernel '{self._traits.name}'"]
        for party, site in zip((race.earlier, race.later), sites, strict=True):
            lines.append(f"{self._who(party, site, block)} {_VERBS[site.op]} it{describe_location(site.location)}")
        return "\n".join([*lines, self.describe_launch(block)])

    def _who(self, party: shadow.Party, site: Site, block: bytes) -> str:
        width = self._options["block_dim"]
        number = party.position if party.block is None else party.block * width + party.position % width
        dim = launch_extents(block)
        thread = f"Thread {describe_index(thread_index(min(number, math.prod(dim) - 1), dim))}"
        if party.block is None or (width == 1 and not site.is_in_loop):
            return thread
        place = f"block {party.block}, " + ("in a tile operation" if site.is_in_loop else f"lane {party.position}")
        return f"{thread} ({place})"

    def _element(self, race: shadow.Race, site: Site, block: bytes) -> str:
        """In an argument if it lies in one, since the access may go through a view."""
        arrays = zip(self._traits.arrays, self._reader.addresses(block), self._reader.layouts(block), strict=True)
        for array, address, layout in sorted(arrays, key=lambda each: each[0] not in site.origins):
            if address and (index := _index_at(race.address - address, layout)) is not None:
                return f"{array.name}{index}"
        element = f"{site.name}{race.indices[: site.ndim]}" if {None, SHARED} & site.origins else f"'{site.name}'"
        return f"the tile element {element}" if site.origins == {SHARED} else element


def _index_at(offset: int, layout: Layout) -> list[int] | None:
    """Of the element that has the byte so far from the first one."""
    index, rest = [0] * len(layout.shape), offset - layout.reach[0]
    if rest < 0 or 0 in layout.shape:
        return None
    for axis in sorted(range(len(index)), key=lambda axis: -abs(layout.strides[axis])):
        stride, last = layout.strides[axis], layout.shape[axis] - 1
        steps = min(rest // abs(stride), last) if stride else 0
        index[axis], rest = last - steps if stride < 0 else steps, rest - steps * abs(stride)
    return index if rest < layout.element_size else None
