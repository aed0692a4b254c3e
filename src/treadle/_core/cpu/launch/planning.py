"""Looks at a launch's extents and arrays, and chooses the variant and the number of workers."""

from __future__ import annotations

import contextlib
import functools
import math
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from treadle._core.cpu import cost, pipeline
from treadle._core.cpu.launch import privatisation
from treadle._core.cpu.launch.axis_order import AxisOrder
from treadle._core.cpu.launch.counters import Counters, elected_shares, shared_by_lanes
from treadle._core.cpu.launch.layouts import Layout
from treadle._core.cpu.launch.plan import Plan, Traits
from treadle._core.cpu.launch.variant import FEW_THREADS, HEADER_BYTES, Variant
from treadle._core.cpu.pool import usable_cores
from treadle._core.cpu.target import host_target
from treadle._core.cpu.transforms.atomic_strategy import Update, Updates
from treadle._core.cpu.transforms.indices import remainders_by_extents
from treadle._core.cpu.transforms.loop_nest import SHORTEST_ROW, lane_axis
from treadle._core.ir import AccessOperands, ArrayParameter, Kernel, Node, Region
from treadle._core.ir.blocks import reachable_nodes, shared_root, uses_blocks
from treadle._core.ir.building import build_lock
from treadle._core.ir.primitives import WRITING_ACCESSES
from treadle._core.passes.analysis.dependences.slices import suspects
from treadle._core.passes.analysis.dependences.witnesses import Dependence, Search, Sharing, Suspects, thread_axes
from treadle._core.passes.analysis.effects import Origin
from treadle._core.passes.analysis.uniformity import Uniformity
from treadle._core.passes.pipeline import check_skipped, run_passes

if TYPE_CHECKING:
    from treadle._core.cpu.blocks.choice import SingleLaneBlocks
    from treadle._core.passes.blocks import BlockLayout

# Short rows make wide loads and shuffles possible, but a variant for each length pays only in a large launch.
_MOST_FIXED_ROW_BYTES = 64
_LEAST_THREADS_FOR_FIXED_ROWS = 4096

LEAST_STREAMED_BYTES = 48 << 20  # more than most last-level caches keep for the next kernel

# In nanoseconds.
_LOCKED_UPDATE = 8.0  # for each scalar
_CLAIM = 3.0  # times that, for a vector's one addition to a counter, with its prefix sum
COPIED_BYTE = 0.12  # to clear it and to add it
_COPY_OVERHEAD = 15_000
_SHARING_OVERHEAD = 10_000
_VECTOR_GAIN = 3.0  # what vectors usually make of a kernel that scatters

_TYPICAL_EXTENT = 1024


class _Contention(NamedTuple):
    """For one thread."""

    time: float  # without locks
    locked: dict[frozenset[Origin], float]  # how many scalars of each array it has to lock
    has_counters: bool  # It uses the result of a locked atomic.


class Way(NamedTuple):
    """To do the atomics of a launch. Times are in nanoseconds."""

    variant: Variant
    time: float  # of a thread or a block, with its locks
    overhead: float  # of having several workers


class Planner:
    def __init__(self, kernel: Kernel, options: Mapping[str, Any]) -> None:
        check_skipped(options, pipeline.every_pass, "on the CPU")
        function = run_passes(pipeline.KERNEL_PASSES, kernel.function, pipeline.Job(options))
        self.kernel = kernel._replace(function=function)
        self.options = options
        self.cooperates = uses_blocks(function)
        self.prints = any(node.op == "print" for node in reachable_nodes(function))
        self.has_serial_snippet = any(x.op == "native" and x.attr.is_serial for x in reachable_nodes(function))
        self.is_predictable = cost.is_predictable(function.body)
        self.updates = Updates(function, kernel.arrays)
        self.is_reproducible = options["deterministic"].name != "NOT_GUARANTEED" and bool(self.updates.atomics)
        self.updates_for = functools.cache(self._updates_for)
        self._contention = functools.cache(self._measure_contention)
        self._counters = functools.cache(functools.partial(Counters, self.updates))
        self._divisors = tuple(sorted(set(remainders_by_extents(self.kernel).values())))
        self._axis_order = AxisOrder(self.kernel, self.updates, options)

    def traits(self) -> Traits:
        kernel = self.kernel
        operations = [{node.op for node in self.updates.accesses[array]} for array in kernel.arrays]
        return Traits(
            kernel.function.name,
            kernel.offsets,
            kernel.arrays,
            accessed=tuple(at for at, ops in enumerate(operations) if ops),
            written=tuple(at for at, ops in enumerate(operations) if ops - {"load"}),
            updated=tuple(at for at, ops in enumerate(operations) if "atomic" in ops),
            block_width=self.options["block_dim"] if self.cooperates else 1,
            divisors=self._divisors,
            has_atomics=bool(self.updates.atomics),
            has_serial_loops=self._has_serial_loops,
            prints=self.prints,
            is_predictable=self.is_predictable,
            is_reproducible=self.is_reproducible,
            snippets=tuple({node.attr: None for node in reachable_nodes(kernel.function) if node.op == "native"}),
        )

    @functools.cached_property
    def _has_serial_loops(self) -> bool:
        if not self.cooperates or self.options["block_dim"] > 1:
            return False
        loops = (node.regions[0] for node in self.kernel.function.body.walk() if node.op == "loop")
        plain = (body for body in loops if not any(node.op == "parallel" for node in body.walk()))
        writes = (node for body in plain for node in body.walk() if node.op in WRITING_ACCESSES)
        return any(shared_root(node.args[0]) is None for node in writes)

    def _updates_for(self, layout: BlockLayout | None) -> Updates:
        if not self.cooperates:
            return self.updates
        if layout is None:
            assert self._single_lanes.dissolved is not None
            return Updates(self._single_lanes.dissolved, self.kernel.arrays, self.updates.owners({}))
        function = run_passes(pipeline.block_passes(layout), self.kernel.function, pipeline.Job(self.options))
        lane_axes = {layout.ndim - 1: layout.width} if layout.tiled else {}
        needed = set(range(layout.ndim)) - set(lane_axes)
        owned = [array for array, axes in self.updates.owners(lane_axes).items() if axes >= needed]
        return Updates(function, self.kernel.arrays, dict.fromkeys(owned, frozenset([0])))  # Axis 0 is now the block.

    @functools.cached_property
    def _single_lanes(self) -> SingleLaneBlocks:
        from treadle._core.cpu.blocks.choice import SingleLaneBlocks

        return SingleLaneBlocks(self.kernel.function, self.options)

    def _needs_blocks(self, dim: Sequence[int]) -> bool:
        may_dissolve = self.options["block_dim"] == 1 and self.options["cpu_vectorize"]
        return self.cooperates and not (may_dissolve and self._single_lanes.should_dissolve(dim))

    def suspects(self, axes: frozenset[int], lane_axis: int | None, sharing: Sequence[Sharing]) -> Suspects:
        lanes = {} if lane_axis is None else {lane_axis: self.options["block_dim"]}
        return suspects(self.kernel, axes, lanes, sharing)

    def plan(
        self, dim: Sequence[int], layouts: Sequence[Layout], aliased: tuple[int, ...], dependence: Dependence | None
    ) -> Plan:
        is_quick = not (self.cooperates or self.updates.atomics)  # so it need not wait for another thread's build
        with contextlib.nullcontext() if is_quick else build_lock:
            return self._plan(dim, layouts, aliased, dependence)

    def typical_plan(self, is_phased: bool) -> Plan:
        """For a large launch on contiguous arrays that do not overlap. See `Program.is_phased`."""
        axes = [node.attr for node in self.kernel.function.body.walk() if node.op == "tid"]
        dim, layouts = [_TYPICAL_EXTENT] * (max(axes, default=0) + 1), []
        if self.cooperates:
            dim = [*dim[:3], self.options["block_dim"]]
        for array in self.kernel.arrays:
            ndim, size = len(array.shape), array.element_size
            strides = tuple(size * _TYPICAL_EXTENT**k for k in reversed(range(ndim)))
            layouts.append(Layout((_TYPICAL_EXTENT,) * ndim, strides, size))
        with build_lock:
            plan = self._plan(dim, layouts, (), None if is_phased else self._typical_dependence(dim, layouts))
        overlaps = () if self._has_serial_loops and plan.variant.layout else None
        return plan._replace(variant=plan.variant._replace(streamed=(), overlaps=overlaps))

    def _typical_dependence(self, dim: Sequence[int], layouts: Sequence[Layout]) -> Dependence | None:
        """If it has one even in the smallest launches, and whatever its scalar arguments are."""
        kernel, width = self.kernel, self.traits().block_width
        dim = [3] * (len(dim) - self.cooperates) + [width] * self.cooperates
        block = bytearray(kernel.argument_bytes)
        for array, layout in zip(kernel.arrays, layouts, strict=True):
            for at, number in zip((*array.shape, *array.strides), (*layout.shape, *layout.strides), strict=True):
                data = kernel.function.body.params[at].type.encode(number)
                block[kernel.offsets[at] : kernel.offsets[at] + len(data)] = data
        suspected = self.suspects(*thread_axes(dim, width), ())
        search = Search(suspected, dim, width, [math.prod(layout.shape) for layout in layouts], {}, bytes(block))
        return None if search.scalars else search.dependence(bytes(block))

    def _plan(
        self, dim: Sequence[int], layouts: Sequence[Layout], aliased: tuple[int, ...], dependence: Dependence | None
    ) -> Plan:
        threads, blocks, extents = math.prod(dim), None, list(dim)
        if self._needs_blocks(dim) or (self.cooperates and dependence and not dependence.free_axes):
            from treadle._core.passes.blocks import block_layout  # most kernels need none of the block passes

            blocks = block_layout(dim, self.options["block_dim"])
            extents = [-(-threads // blocks.width)]
            if extents[0] >> 31:
                raise ValueError(f"a launch on the CPU has fewer than 2^31 blocks, but this one has {extents[0]}")
        while len(extents) > 1 and extents[-1] == 1:
            extents.pop()
        long_axes = frozenset(axis for axis, extent in enumerate(dim) if extent > 1)
        counters = self._counters(long_axes) if self.updates.atomics else None
        keeps_order = counters is not None and counters.keep_order(threads)
        is_in_order = keeps_order or self.has_serial_snippet or not self.options["cpu_vectorize"]
        may_reorder = not (is_in_order or self.cooperates or self.is_reproducible or dependence)
        axis = len(extents) - 1 if is_in_order else lane_axis(extents)
        strides = tuple(_fixed_strides(layout, threads) for layout in layouts)
        most_threads = None if blocks or threads > FEW_THREADS else 1 if threads == 1 else FEW_THREADS
        variant = Variant(len(extents), axis, blocks, most_threads, strides, aliased, streamed=self._streamed(dim))
        variant = variant._replace(units=self._units(layouts))
        if may_reorder:
            variant = self._axis_order.arranged(variant, extents, layouts)
        extents, axis = [extents[each] for each in variant.axes], variant.axis
        workers = 1 if self.has_serial_snippet or self.is_reproducible else self.options["cpu_threads"]
        plan = Plan(variant, math.prod(extents[: axis + 1]), math.prod(extents[axis + 1 :]), workers, (), workers)
        if dependence is not None:
            plan = _in_order(plan, extents, dependence, may_divide=not (is_in_order or blocks or self.is_reproducible))
            if cost.waits_for_threads(self.kernel.function.body):  # It is scalar anyway, for a more telling reason.
                plan = plan._replace(variant=plan.variant._replace(one_by_one=""))
            variant = plan.variant
        if counters is None:
            return plan
        if keeps_order and counters.depend_on_width:
            plan = plan._replace(variant=variant._replace(one_by_one="a small launch takes slots in thread order"))
        plan = self._plan_atomics(plan, extents[0] if blocks else dim[variant.axes[0]], layouts)
        keeps_width = counters.depend_on_width and not (plan.workers != 1 and self._races_for_slots(plan.variant))
        return plan._replace(keeps_order=keeps_order, keeps_width=keeps_width)

    def _units(self, layouts: Sequence[Layout]) -> tuple[int, ...]:
        pairs = zip(self.kernel.arrays, layouts, strict=True)
        extents = {at: n for array, layout in pairs for at, n in zip(array.shape, layout.shape, strict=True)}
        return tuple(position for position in self._divisors if extents[position] == 1)

    def ways(self, variant: Variant, layouts: Sequence[Layout]) -> list[Way]:
        """What `_plan_atomics` chooses from. An export has them all, and weighs them as it launches."""
        each, locked, _ = self._contention(variant._replace(strides=())) if self.updates.atomics else (1.0, {}, False)
        if not locked:
            return [Way(variant, each, 0)]
        overhead, locks = _SHARING_OVERHEAD * self.is_predictable, sum(locked.values())
        ways = [Way(variant._replace(serial=True), each, 0), Way(variant, each + _LOCKED_UPDATE * locks, overhead)]
        if variant.ndim > 1:
            left = sum(self._contention(variant._replace(strides=(), by_rows=True)).locked.values())
            by_rows = Way(variant._replace(by_rows=True), each + _LOCKED_UPDATE * left, overhead * bool(left))
            ways += [by_rows] * (left < locks)
        if copied := dict(self._copyable(variant, layouts, locked)):
            left = locks - sum(locked[frozenset([array])] for array in copied.values())
            with_copies = variant._replace(copied=tuple(copied))
            ways.append(Way(with_copies, each + _LOCKED_UPDATE * left, overhead + _COPY_OVERHEAD))
        return ways

    def _races_for_slots(self, variant: Variant) -> bool:
        return self._contention(variant._replace(strides=())).has_counters

    def _streamed(self, dim: Sequence[int]) -> tuple[int, ...]:
        return tuple(
            position
            for position, array in enumerate(self.kernel.arrays)
            if math.prod(dim) * array.element_size >= LEAST_STREAMED_BYTES
            and [node.op for node in self.updates.accesses[array]] == ["store"]
            and not self.cooperates
        )

    def _measure_contention(self, variant: Variant) -> _Contention:
        updates, locked = self.updates_for(variant.layout), defaultdict[frozenset[Origin], float](float)
        body, contended = updates.function.body, set[Node]()
        contended.update(node for node, kind in updates.classify(variant).items() if kind is Update.CONTENDED)
        has_counters, shares = bool(contended - updates.unused), dict[Node, float]()
        if variant.layout is not None:
            from treadle._core.cpu.blocks.choice import time_within

            each, shares = time_within(body), elected_shares(body)
        elif has_counters:
            axis = variant.inner_axes[0]
            tids = [node.results[0] for node in body.walk() if node.op == "tid" and node.attr == axis]
            (lanes, _, _), each = cost.choose_width(body, tids, host_target())
            shares = dict.fromkeys(shared_by_lanes(updates, axis), min(_CLAIM / lanes, 1))
        else:
            is_regular = _are_evenly_spaced(body, contended, variant.inner_axes[0])
            each = cost.scalar_time(body) / (max(host_target().lanes, _VECTOR_GAIN) if is_regular else _VECTOR_GAIN)
        for node, weight in cost.weighted_nodes(body):
            if node in contended:
                locked[updates.origins[node]] += weight * node.attr.count * shares.get(node, 1)
        return _Contention(each, locked, has_counters)

    def _plan_atomics(self, plan: Plan, rows: int, layouts: Sequence[Layout]) -> Plan:
        """One worker without locks, or several: with rows of their own, with locks or with copies. The fastest wins."""
        variant = plan.variant
        each, locked, _ = self._contention(variant._replace(strides=()))
        if not locked:
            return plan
        cores, threads = min(plan.workers or usable_cores(), plan.total), plan.total * plan.inner_threads
        alone = plan._replace(variant=variant._replace(serial=True), workers=1)
        if cores == 1:
            return alone
        # Loops of unknown length may hide a lot of work, and the pool finds out if they do not.
        overhead = _SHARING_OVERHEAD if self.is_predictable else 0
        with_locks = threads * (each + _LOCKED_UPDATE * sum(locked.values())) / cores + overhead
        choices = [(threads * each, alone), (with_locks, plan)]
        if variant.ndim > 1 and rows > 1:
            row = plan.total // rows if variant.axis else 0
            by_rows = plan._replace(variant=variant._replace(by_rows=True), row=row)
            left = sum(self._contention(by_rows.variant._replace(strides=())).locked.values())
            if left < sum(locked.values()):
                share = math.ceil(rows / cores) / rows
                choices.append((share * threads * (each + _LOCKED_UPDATE * left) + overhead * bool(left), by_rows))
        copied = self._copyable(variant, layouts, locked)
        for _, array in copied:
            locked = {origins: count for origins, count in locked.items() if origins != {array}}
        size = sum(layouts[position].dense_bytes or 0 for position, _ in copied)
        if size:
            work = threads * (each + _LOCKED_UPDATE * sum(locked.values()))
            workers = min(cores, 1 + privatisation.MOST_BYTES // size, round(math.sqrt(work / (size * COPIED_BYTE))))
            if workers > 1:
                time = work / workers + (workers - 1) * size * COPIED_BYTE + _COPY_OVERHEAD + overhead
                choices.append((time, self._with_copies(plan, workers, copied, layouts)))
        return min(choices, key=lambda choice: choice[0])[1]

    def _copyable(
        self, variant: Variant, layouts: Sequence[Layout], locked: Mapping[frozenset[Origin], float]
    ) -> list[tuple[int, ArrayParameter]]:
        return [
            (position, array)
            for position, array in enumerate(self.kernel.arrays)
            if frozenset([array]) in locked
            and position not in variant.aliased
            and layouts[position].dense_bytes
            and self.updates.summed_type(array)
        ]

    def _with_copies(
        self, plan: Plan, workers: int, arrays: Sequence[tuple[int, ArrayParameter]], layouts: Sequence[Layout]
    ) -> Plan:
        copied = tuple(
            privatisation.Copied(
                HEADER_BYTES + self.kernel.offsets[array.data],
                layouts[position].dense_bytes or 0,
                self.updates.summed_type(array) or "",
            )
            for position, array in arrays
        )
        variant = plan.variant._replace(copied=tuple(position for position, _ in arrays))
        return plan._replace(variant=variant, workers=workers, copied=copied)


def _in_order(plan: Plan, extents: Sequence[int], dependence: Dependence, may_divide: bool) -> Plan:
    """Threads that may depend on each other get one lane of one worker. The free axes give the lanes and the shares."""
    free = list(dependence.free_axes) if may_divide else []
    if free:
        free.append(free.pop(lane_axis([extents[axis] for axis in free])))
        order = (*free, *(axis for axis in range(len(extents)) if axis not in free))
        variant = plan.variant._replace(axis=len(free) - 1, order=order * (list(order) != sorted(order)))
        total, reason = math.prod(extents[axis] for axis in free), "too few of its threads are independent"
        has_lanes = extents[free[-1]] >= SHORTEST_ROW
    else:
        plan, variant = plan._replace(workers=1, allowed_workers=1), plan.variant._replace(axis=len(extents) - 1)
        total, reason = math.prod(extents), "each thread has to finish before the next begins"
        has_lanes = dependence.only_overwrites  # The lanes of a vector store in their order.
    variant = variant if has_lanes else variant._replace(one_by_one=reason)
    return plan._replace(variant=variant, total=total, inner_threads=math.prod(extents) // total, dependence=dependence)


def _are_evenly_spaced(body: Region, accesses: Iterable[Node], axis: int) -> bool:
    """Whether they are likely to be vector updates, in lanes along this axis."""
    tids = [node.results[0] for node in body.walk() if node.op == "tid" and node.attr == axis]
    uniformity = Uniformity(body, dict.fromkeys(tids, 1))
    return all(uniformity.likely(index) is not None for x in accesses for index in AccessOperands.of(x).indices)


def _fixed_strides(layout: Layout, threads: int) -> tuple[int | None, ...]:
    """The contiguous axis, which in a transposed view is not the last."""
    fixed: list[int | None] = [None] * len(layout.strides)
    if contiguous := [axis for axis, stride in enumerate(layout.strides) if stride == layout.element_size]:
        fixed[contiguous[-1]] = layout.element_size
    if threads >= _LEAST_THREADS_FOR_FIXED_ROWS:
        fixed = [x if abs(x) <= _MOST_FIXED_ROW_BYTES else y for x, y in zip(layout.strides, fixed, strict=True)]
    return tuple(fixed)
