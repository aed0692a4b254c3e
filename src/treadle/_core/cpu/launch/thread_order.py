"""Tells whether the threads of a launch depend on each other's order. See `passes/analysis/dependences/`."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

from treadle._core.cpu.launch.layouts import Arrangements, BlockReader, Layout, launch_extents
from treadle._core.cpu.launch.notes import Notes
from treadle._core.cpu.launch.plan import Traits
from treadle._core.cpu.launch.variant import HEADER_BYTES
from treadle._core.passes.analysis.dependences.witnesses import Dependence, Search, Sharing, Suspects, thread_axes

_MOST_REMEMBERED = 256

Shifts = tuple[tuple[int, tuple[int, int]], ...]  # as `Search` takes them


class ThreadOrder:
    """`suspects` is the planner's. `facts(block)` gives, as a key, all that any answer so far has depended on."""

    def __init__(
        self,
        traits: Traits,
        notes: Notes,
        suspects: Callable[[frozenset[int], int | None, tuple[Sharing, ...]], Suspects],
    ) -> None:
        self._traits, self._notes, self._suspects = traits, notes, suspects
        self._reader = BlockReader(traits.offsets, traits.arrays, with_addresses=True)
        self.facts, self.shapes = self._reader.facts, self._reader.shapes
        self._scalars: dict[int, int] = {}
        self._arrangements = Arrangements(self._reader, traits.written, traits.accessed)
        self._last: tuple[bytes, Dependence | None] = b"", None

    def dependence(self, block: bytes) -> Dependence | None:
        """A tape asks about a launch just before its plan is made, so the last answer is kept."""
        asked, answer = self._last
        if asked != block:
            answer = self._dependence(block)
            self._last = block, answer
        return answer

    def _dependence(self, block: bytes) -> Dependence | None:
        _, layouts, overlaps, searches = self._arrangements.of(block)
        shifts = overlaps.groups(self._reader.addresses(block))
        search = searches.get(shifts)
        if search is None:
            if len(searches) > _MOST_REMEMBERED:
                searches.clear()
            search = searches[shifts] = self._search(block, layouts, shifts)
        return search.dependence(block[HEADER_BYTES:])

    def likeness(self, block: bytes) -> Callable[[bytes], bool] | None:
        """If its arrays are apart: a quick test that another launch with its `shapes` has the same plan."""
        test = None if self._scalars else self._reader.apartness(block, self._traits.written, self._traits.accessed)
        return test if test and test(block) else None

    def _search(self, block: bytes, layouts: Sequence[Layout], shifts: Shifts) -> Search:
        dim, width = launch_extents(block), self._traits.block_width
        axes, lane_axis = thread_axes(dim, width)
        twins: dict[tuple[tuple[int, int], Layout], int] = {}
        sharing = tuple(
            Sharing(at, shift[0], None if layouts[at].overlaps_itself else twins.setdefault((shift, layouts[at]), at))
            for at, shift in shifts
        )
        suspects = Suspects((), False, None, ())
        if axes:
            key = axes, lane_axis, sharing
            suspects = self._notes.recall(("suspects", *key), lambda: self._suspects(*key))
        sizes = [math.prod(layout.shape) for layout in layouts]
        search = Search(suspects, dim, width, sizes, dict(shifts), block[HEADER_BYTES:])
        if not self._scalars.keys() >= search.scalars.keys():
            self._scalars |= search.scalars
            self.facts = self._reader.facts_with(self._scalars)
        return search
