"""Asks the CPU's planner about the kinds of launch that an exported kernel may get. c/plans.c chooses among them."""

from __future__ import annotations

import bisect
import enum
import itertools
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from treadle._core.aot.embedding import Launches
from treadle._core.cpu import cost
from treadle._core.cpu.launch.counters import MOST_THREADS_IN_ORDER, Counters
from treadle._core.cpu.launch.layouts import Layout
from treadle._core.cpu.launch.planning import LEAST_STREAMED_BYTES, Planner, Way
from treadle._core.cpu.launch.variant import Variant
from treadle._core.cpu.transforms.loop_nest import SHORTEST_ROW
from treadle._core.cpu.transforms.specialise import is_sequential
from treadle._core.ir import AccessOperands
from treadle._core.passes.analysis.dependences.witnesses import Dependence, Sharing, Suspects, thread_axes
from treadle._core.passes.blocks import BlockLayout

_LONG = 1024  # an extent
_MANY_THREADS = 1 << 20
_MOST_AXES = 4
_MOST_TWINS = 32
_SLOWEST_STREAMED = 16.0  # nanoseconds of scalar code for a thread; beyond that, memory is not what it waits for


class Order(enum.Enum):
    """Whether a plan serves threads that depend on each other."""

    UNORDERED = enum.auto()
    ORDERED_IF_APART = enum.auto()  # It is only for such threads, on arrays that do not overlap.
    ORDERED_IF_ALONE = enum.auto()  # It does with one worker.


class Hazards(NamedTuple):
    suspects: Suspects
    twins: tuple[tuple[int, int], ...]  # pairs of arrays that add no suspects by being one and the same


class ExportedPlan(NamedTuple):
    variant: Variant
    ways: list[Way]
    order: Order
    hazards: Hazards | None
    has_trials: bool = False
    least_threads: int = 0
    longest_row: int | None = None


def may_meet(suspects: Suspects) -> bool:
    return bool(suspects.certain or suspects.crowded or suspects.pairs)


class Plans:
    """`is_phased` is as for a `Program`."""

    def __init__(self, planner: Planner, launches: Launches, is_phased: bool) -> None:
        self._planner, self._launches, self._is_phased = planner, launches, is_phased
        self._arrays, self._width = planner.kernel.arrays, planner.traits().block_width
        self._dense = [_dense([_LONG] * len(array.shape), array.element_size) for array in self._arrays]
        self._free = tuple((None,) * len(array.strides) for array in self._arrays)
        self._everything = tuple(range(len(self._arrays)))
        self.workers = 1 if planner.has_serial_snippet or planner.is_reproducible else planner.options["cpu_threads"]

    @property
    def most_in_order(self) -> int:
        """The threads of the largest launch that takes slots from a counter in their order."""
        if self._launches.are_plain or not self._planner.updates.atomics:
            return 0
        counters = Counters(self._planner.updates, frozenset(range(self._launches.axes)))
        return bisect.bisect(range(1, MOST_THREADS_IN_ORDER + 1), False, key=lambda n: not counters.keep_order(n))

    def listed(self) -> list[ExportedPlan]:
        """The best first. The last serves every launch."""
        if self._launches.are_plain:
            return [self._planned([_MANY_THREADS], self._dense, None)._replace(has_trials=False)]
        return list(self._of_blocks() if self._planner.cooperates else self._of_threads())

    def _of_threads(self) -> Iterator[ExportedPlan]:
        axes = self._launches.axes
        dim = [_LONG] * axes if axes > 1 else [_MANY_THREADS]
        ndim = _MOST_AXES if self._launches.cooperates else axes  # The passes may have left no use of its blocks.
        hazards = self._hazards([_LONG] * ndim)
        general = Variant(ndim, axes - 1, None, None, self._free, self._everything)
        if not is_sequential(self._planner.options):
            if self._is_phased or self._planner.typical_plan(False).dependence is None:
                yield from self._unordered(dim, hazards)
                yield self._with_ways(general, self._dense, Order.UNORDERED, hazards)
            suspects = hazards.suspects if hazards else None
            if suspects and may_meet(suspects) and (suspects.free_axes or suspects.only_overwrites):
                dependence = Dependence(None, "", suspects.free_axes, suspects.only_overwrites)
                yield self._planned(dim, self._dense, hazards, dependence)
        last = general._replace(
            axis=ndim - 1, serial=True, one_by_one="each thread has to finish before the next begins"
        )
        yield ExportedPlan(last, [Way(last, 1.0, 0)], Order.ORDERED_IF_ALONE, hazards)

    def _unordered(self, dim: list[int], hazards: Hazards | None) -> Iterator[ExportedPlan]:
        narrow = self._narrow_layouts()
        plans = [self._planned(dim, layouts, hazards) for layouts in [narrow] * (narrow != self._dense) + [self._dense]]
        if len(dim) > 1:
            short = self._planned([*dim[:-1], SHORTEST_ROW // 2], self._dense, hazards)
            yield short._replace(longest_row=SHORTEST_ROW - 1, has_trials=False)
        huge = [LEAST_STREAMED_BYTES, *dim[1:]]
        streamed = self._planner.plan(huge, narrow, (), None).variant.streamed
        if (
            streamed
            and self._planner.is_predictable
            and cost.scalar_time(self._planner.kernel.function.body) < _SLOWEST_STREAMED
        ):
            plan = self._with_ways(plans[0].variant._replace(streamed=streamed), narrow, Order.UNORDERED, hazards)
            yield plan._replace(
                least_threads=LEAST_STREAMED_BYTES // min(self._arrays[k].element_size for k in streamed)
            )
        yield from plans

    def _of_blocks(self) -> Iterator[ExportedPlan]:
        axes, width = self._launches.axes, self._width
        outer = [_LONG if axes < 3 else _LONG // 16] * axes
        dims = [[*outer, width]] if self._launches.ends_in_block_axis else [[*outer[1:], width]] * (axes > 1)
        dims += [[*outer[1:], _LONG * width]] * (not self._launches.ends_in_block_axis)
        for dim in dims:
            if len(dim) <= _MOST_AXES:
                yield self._planned(dim, self._dense, self._hazards(dim))
        general = Variant(1, 0, BlockLayout(width), None, self._free, self._everything)
        hazards = self._hazards([width + 1] * _MOST_AXES, with_twins=False)
        yield self._with_ways(general, self._dense, Order.ORDERED_IF_ALONE, hazards)

    def _planned(
        self,
        dim: Sequence[int],
        layouts: Sequence[Layout],
        hazards: Hazards | None,
        dependence: Dependence | None = None,
    ) -> ExportedPlan:
        """What depends on sizes and on the machine is left to the ways."""
        plan = self._planner.plan(dim, layouts, (), dependence)
        variant = plan.variant._replace(serial=False, by_rows=False, copied=(), streamed=(), units=())
        if dependence is not None:
            exported = self._with_ways(variant, layouts, Order.ORDERED_IF_APART, hazards)
            alone = exported.ways[0]._replace(variant=variant._replace(serial=True))
            return exported._replace(ways=[alone]) if plan.allowed_workers == 1 else exported
        exported = self._with_ways(
            variant, layouts, Order.ORDERED_IF_ALONE if variant.layout else Order.UNORDERED, hazards
        )
        return exported._replace(has_trials=not (plan.keeps_width or self._planner.is_reproducible))

    def _with_ways(
        self, variant: Variant, layouts: Sequence[Layout], order: Order, hazards: Hazards | None
    ) -> ExportedPlan:
        ways = self._planner.ways(variant, layouts)
        return ExportedPlan(variant, ways[:1] if self.workers == 1 else ways, order, hazards)

    def _narrow_layouts(self) -> list[Layout]:
        """A guess that `ends[i, 0]` and `ends[i, 1]` are all of a row. A launch with such rows gets wide loads."""
        columns = defaultdict(set)  # by the parameter of the last extent, which a gradient shares
        for array in self._arrays:
            for node in self._planner.updates.accesses[array]:
                columns[array.shape[-1]].add(None if node.op == "native" else AccessOperands.of(node).indices[-1].const)
        layouts = []
        for array, layout in zip(self._arrays, self._dense, strict=True):
            used = columns[array.shape[-1]]
            is_narrow = len(array.shape) > 1 and len(used) > 1 and used == set(range(len(used)))
            layouts.append(_dense([*layout.shape[:-1], len(used)], array.element_size) if is_narrow else layout)
        return layouts

    def _hazards(self, dim: Sequence[int], with_twins: bool = True) -> Hazards | None:
        if self._is_phased:
            return None
        planner, traits, axes = self._planner, self._planner.traits(), thread_axes(dim, self._width)
        kinds = [(len(array.shape), array.element_size) for array in self._arrays]
        pairs = (pair for pair in itertools.combinations(traits.accessed, 2) if kinds[pair[0]] == kinds[pair[1]])
        written = [pair for pair in pairs if not set(pair).isdisjoint(traits.written)][: _MOST_TWINS * with_twins]
        twins = (
            pair
            for pair in written
            if not may_meet(planner.suspects(*axes, [Sharing(k, pair[0], pair[0]) for k in pair]))
        )
        return Hazards(planner.suspects(*axes, ()), tuple(twins))


def _dense(shape: Sequence[int], element_size: int) -> Layout:
    strides = itertools.accumulate(reversed(shape[1:]), lambda size, extent: size * extent, initial=element_size)
    return Layout(tuple(shape), tuple(strides)[::-1], element_size)
