"""Looks at a launch's extents and arrays, and chooses the variant and the number of workers."""

from __future__ import annotations

import functools
import math
import struct
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from treadle.cpu import copies, cost
from treadle.cpu.pool import usable_cores
from treadle.cpu.schedule import lane_axis
from treadle.cpu.updates import Update, Updates
from treadle.cpu.variant import FEW_THREADS, HEADER_BYTES, Variant
from treadle.ir import ArrayParameter, Kernel
from treadle.ir.blocks import reachable_nodes, uses_blocks
from treadle.passes import simplify
from treadle.passes.effects import Origin

if TYPE_CHECKING:
    from treadle.cpu.blocks import BlockLayout, SingleLaneBlocks

_HEADER = struct.Struct("5q")

# Short rows make wide loads and shuffles possible, but a variant for each length pays only in a large launch.
_MOST_FIXED_ROW_BYTES = 64
_LEAST_THREADS_FOR_FIXED_ROWS = 4096

# In nanoseconds.
_LOCKED_UPDATE = 8.0  # for each scalar
_COPIED_BYTE = 0.12  # to clear it and to add it
_COPY_OVERHEAD = 15_000
_SHARING_OVERHEAD = 10_000
_VECTOR_GAIN = 3.0  # what vectors usually make of a kernel that scatters

_TYPICAL_EXTENT = 1024


class Layout(NamedTuple):
    """Where an array is."""

    address: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    element_size: int

    @property
    def bounds(self) -> tuple[int, int]:
        reaches = [(extent - 1) * stride for extent, stride in zip(self.shape, self.strides, strict=True)]
        below, above = sum(min(x, 0) for x in reaches), sum(max(x, 0) for x in reaches)
        return (0, 0) if 0 in self.shape else (self.address + below, self.address + above + self.element_size)

    @property
    def overlaps_itself(self) -> bool:
        covered = self.element_size
        for stride, extent in sorted(zip(map(abs, self.strides), self.shape, strict=True)):
            if extent > 1 and stride < covered:
                return True
            covered += stride * (extent - 1)
        return False

    @property
    def dense_bytes(self) -> int | None:
        size = math.prod(self.shape) * self.element_size
        return size if self.address and self.bounds == (self.address, self.address + size) else None


class Plan(NamedTuple):
    variant: Variant
    total: int  # of what the pool counts: blocks, or the threads of the axes up to the lane axis
    inner_threads: int  # in each of those
    workers: int | None  # None for as many as there are cores
    copied: tuple[copies.Copied, ...] = ()


class Planner:
    def __init__(self, kernel: Kernel, options: Mapping[str, Any]) -> None:
        function = simplify(kernel.function)
        if options["verify_fp"]:
            from treadle.passes.finite import report_non_finite

            function = report_non_finite(function)
        self.kernel = kernel._replace(function=function)
        self.options = options
        self.cooperates = uses_blocks(function)
        self.prints = any(node.op == "print" for node in reachable_nodes(function))
        self.updates = Updates(function, kernel.arrays)
        self.is_reproducible = options["deterministic"].name != "NOT_GUARANTEED" and bool(self.updates.atomics)
        self.updates_for = functools.cache(self._updates_for)
        self._contention = functools.cache(self._measure_contention)
        self.facts = self._fact_reader()

    def _updates_for(self, layout: BlockLayout | None) -> Updates:
        if not self.cooperates:
            return self.updates
        from treadle.cpu.blocks import dissolved_updates, split_updates

        if layout is None:
            return dissolved_updates(self.updates, self._single_lanes)
        return split_updates(self.updates, self.kernel, layout)

    @functools.cached_property
    def _single_lanes(self) -> SingleLaneBlocks:
        from treadle.cpu.blocks import SingleLaneBlocks

        return SingleLaneBlocks(self.kernel.function)

    def _needs_blocks(self, dim: Sequence[int]) -> bool:
        may_dissolve = self.options["block_dim"] == 1 and self.options["cpu_vectorize"]
        return self.cooperates and not (may_dissolve and self._single_lanes.should_dissolve(dim))

    def _fact_reader(self) -> struct.Struct:
        """Picks from an argument block all that `plan` looks at. Addresses matter only to atomics."""
        offsets, fields = self.kernel.offsets, {}
        for array in self.kernel.arrays:
            fields.update({offsets[position]: 8 for position in array.strides})
            if self.updates.atomics:
                fields.update({offsets[array.data]: 8, **{offsets[position]: 4 for position in array.shape}})
        stretches = [[-HEADER_BYTES, 0]]
        for offset, size in sorted(fields.items()):
            if offset > stretches[-1][1]:
                stretches.append([offset, offset])
            stretches[-1][1] = offset + size
        ends = [-HEADER_BYTES, *(end for _, end in stretches)]
        return struct.Struct("".join(f"{a - end}x{b - a}s" for end, (a, b) in zip(ends, stretches, strict=False)))

    def _read_layout(self, block: bytes, array: ArrayParameter) -> Layout:
        def read(code: str, position: int) -> int:
            return struct.unpack_from(code, block, HEADER_BYTES + self.kernel.offsets[position])[0]

        shape, strides = tuple(read("i", x) for x in array.shape), tuple(read("q", x) for x in array.strides)
        return Layout(read("Q", array.data), shape, strides, array.element_size)

    def plan(self, block: bytes) -> Plan:
        return self._plan(launch_extents(block), [self._read_layout(block, array) for array in self.kernel.arrays])

    def typical_plan(self) -> Plan:
        """For a large launch on contiguous arrays that do not overlap."""
        axes = [node.attr for node in self.kernel.function.body.walk() if node.op == "tid"]
        dim, layouts = [_TYPICAL_EXTENT] * (max(axes, default=0) + 1), []
        if self.cooperates:
            dim = [*dim[:3], self.options["block_dim"]]
        for position, array in enumerate(self.kernel.arrays, 1):
            ndim, size = len(array.shape), array.element_size
            strides = tuple(size * _TYPICAL_EXTENT**k for k in reversed(range(ndim)))
            layouts.append(Layout(position << 56, (_TYPICAL_EXTENT,) * ndim, strides, size))
        return self._plan(dim, layouts)

    def _plan(self, dim: Sequence[int], layouts: Sequence[Layout]) -> Plan:
        threads, blocks, extents = math.prod(dim), None, list(dim)
        if self._needs_blocks(dim):
            from treadle.cpu.blocks import block_layout  # most kernels need none of the block passes

            blocks = block_layout(dim, self.options["block_dim"])
            extents = [-(-threads // blocks.width)]
            if extents[0] >> 31:
                raise ValueError(f"a launch on the CPU has fewer than 2^31 blocks, but this one has {extents[0]}")
        while len(extents) > 1 and extents[-1] == 1:
            extents.pop()
        axis = len(extents) - 1 if self.prints or not self.options["cpu_vectorize"] else lane_axis(extents)
        strides = tuple(_fixed_strides(layout, threads) for layout in layouts)
        most_threads = None if blocks or threads > FEW_THREADS else 1 if threads == 1 else FEW_THREADS
        variant = Variant(len(extents), axis, blocks, most_threads, strides)
        workers = 1 if self.prints or self.is_reproducible else self.options["cpu_threads"]
        plan = Plan(variant, math.prod(extents[: axis + 1]), math.prod(extents[axis + 1 :]), workers)
        return self._plan_atomics(plan, layouts) if self.updates.atomics else plan

    def _aliased(self, layouts: Sequence[Layout]) -> tuple[int, ...]:
        """Of the arrays that have atomics."""
        accesses, aliased = [self.updates.accesses[array] for array in self.kernel.arrays], []
        bounds = {position: layout.bounds for position, layout in enumerate(layouts) if accesses[position]}
        for position, (start, end) in bounds.items():
            if any(node.op == "atomic" for node in accesses[position]):
                others = (x for other, x in bounds.items() if other != position)
                if layouts[position].overlaps_itself or any(a < end and start < b for a, b in others):
                    aliased.append(position)
        return tuple(aliased)

    def _measure_contention(self, variant: Variant) -> tuple[float, dict[frozenset[Origin], float]]:
        """For one thread: its time without locks, and how many scalars of each array it has to lock."""
        updates, locked = self.updates_for(variant.layout), defaultdict[frozenset[Origin], float](float)
        kinds = updates.classify(variant.ndim, variant.axis, variant.aliased)
        for node, weight in cost.weighted_nodes(updates.function.body):
            if kinds.get(node) is Update.CONTENDED:
                locked[updates.origins[node]] += weight * node.attr.count
        if variant.layout is not None:
            from treadle.cpu.blocks import time_within

            return time_within(updates.function.body), locked
        return cost.scalar_time(updates.function.body) / _VECTOR_GAIN, locked

    def _plan_atomics(self, plan: Plan, layouts: Sequence[Layout]) -> Plan:
        """One worker without locks, all workers with locks, or several with their own copies: whichever is fastest."""
        variant = plan.variant._replace(aliased=self._aliased(layouts))
        each, locked = self._contention(variant._replace(strides=()))
        if not locked:
            return plan._replace(variant=variant)
        cores, threads = min(plan.workers or usable_cores(), plan.total), plan.total * plan.inner_threads
        alone = plan._replace(variant=variant._replace(serial=True), workers=1)
        if cores == 1:
            return alone
        # Loops of unknown length may hide a lot of work, and the pool finds out if they do not.
        overhead = _SHARING_OVERHEAD if cost.is_predictable(self.kernel.function.body) else 0
        with_locks = threads * (each + _LOCKED_UPDATE * sum(locked.values())) / cores + overhead
        choices = [(threads * each, alone), (with_locks, plan._replace(variant=variant))]
        copied = self._copyable(variant, layouts, locked)
        for _, array in copied:
            locked = {origins: count for origins, count in locked.items() if origins != {array}}
        size = sum(layouts[position].dense_bytes or 0 for position, _ in copied)
        if size:
            work = threads * (each + _LOCKED_UPDATE * sum(locked.values()))
            workers = min(cores, 1 + copies.MOST_BYTES // size, round(math.sqrt(work / (size * _COPIED_BYTE))))
            if workers > 1:
                time = work / workers + (workers - 1) * size * _COPIED_BYTE + _COPY_OVERHEAD + overhead
                choices.append((time, self._with_copies(plan._replace(variant=variant), workers, copied, layouts)))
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
            copies.Copied(
                HEADER_BYTES + self.kernel.offsets[array.data],
                layouts[position].dense_bytes or 0,
                self.updates.summed_type(array) or "",
            )
            for position, array in arrays
        )
        variant = plan.variant._replace(copied=tuple(position for position, _ in arrays))
        return plan._replace(variant=variant, workers=workers, copied=copied)


def launch_extents(block: bytes) -> list[int]:
    ndim, *extents = _HEADER.unpack_from(block)
    return extents[:ndim]


def _fixed_strides(layout: Layout, threads: int) -> tuple[int | None, ...]:
    fixed: list[int | None] = [None] * len(layout.strides)
    if layout.strides and layout.strides[-1] == layout.element_size:
        fixed[-1] = layout.element_size
    if threads >= _LEAST_THREADS_FOR_FIXED_ROWS:
        fixed = [x if abs(x) <= _MOST_FIXED_ROW_BYTES else y for x, y in zip(layout.strides, fixed, strict=True)]
    return tuple(fixed)
