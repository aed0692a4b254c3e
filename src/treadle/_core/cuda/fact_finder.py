"""Reads the facts of a launch from its packed arguments."""

from __future__ import annotations

import math
import struct
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from treadle._core.cuda.atomic_strategy import Reductions, last_axis
from treadle._core.cuda.facts import NO_FACTS, WIDEST, ArrayFacts, LaunchFacts
from treadle._core.cuda.privatisation import RESIDENT_WITH_COPIES
from treadle._core.ir import ArrayParameter, Function, Kernel
from treadle._core.ir.blocks import uses_blocks
from treadle._core.passes.analysis.argument_use import ArrayUse, argument_use
from treadle._core.types.layout import picker

_HEADER = struct.Struct("=5q")  # in front of the arguments: the number of axes, and four extents
MOST_THREADS = 2**31 - 2**12  # leaves room for a last block
_MOST_KEPT = 256
_Range = tuple[int, int, int]  # of an array's bytes, and its position

# A copy for atomics has one of few sizes, so that few variants are compiled. It has to fit beside other blocks' copies.
_SIZES_OF_COPIES, _BYTES_OF_COPIES_PER_THREAD, _MOST_BYTES_OF_COPIES = (1 << 10, 1 << 12, 1 << 14), 64, 1 << 15
# It pays if threads often meet in the array, and if clearing it is little beside what else a thread does.
_LEAST_THREADS_PER_WORD, _MOST_BYTES_PER_TURN = 16, 16


class _Launch(NamedTuple):
    """All that the facts depend on. Arrays are given by their positions in `ArgumentUse.arrays`."""

    own_grid: bool
    ndim: int
    small: bool
    layouts: tuple[tuple[bool, int], ...]  # of each: whether it is dense, and its alignment
    overlapping: frozenset[int]
    bins: tuple[tuple[int, int], ...]


class FactFinder:
    """`function` is the kernel's, in normal form. Launches with the same `key(block)` have the same facts."""

    def __init__(self, kernel: Kernel, function: Function, options: Mapping[str, Any]) -> None:
        self.use = argument_use(kernel, function)
        self._options, self._cooperates, self._axis = options, uses_blocks(function), last_axis(function)
        attributes, uses = options["attributes"], self.use.arrays
        self._has_grid = options["cluster_dim"] <= 1 and not (attributes and attributes.required_block_size)
        places = {_place(each): position for position, each in enumerate(uses)}
        found = ((x, places.get(_place_of(kernel, x))) for x in kernel.arrays)
        self._arrays = [(array, position) for array, position in found if position is not None]
        has_copies = not (self._cooperates or options["deterministic"]) and any(each.is_atomic for each in uses)
        scattered = Reductions(function, kernel.arrays, self._axis).scattered() if has_copies else []
        self._scattered = {position for array, position in self._arrays if array in scattered}
        codes = {at: "i" for each in uses for at in each.shape} | {at: "q" for each in uses for at in each.strides}
        codes = dict(sorted((codes | {each.pointer: "q" for each in uses}).items()))
        self.key = picker(_HEADER.size, {at: struct.calcsize(code) for at, code in codes.items()})
        ends = [0, *(at + struct.calcsize(code) for at, code in codes.items())]
        fields = (f"{at - end}x{code}" for (at, code), end in zip(codes.items(), ends, strict=False))
        self._unpack = struct.Struct(_HEADER.format + "".join(fields)).unpack_from
        find = {at: position for position, at in enumerate(codes, 5)}.__getitem__
        self._fields = [
            (find(x.pointer), [*zip(map(find, x.shape), map(find, x.strides), strict=True)], x.element_size)
            for x in uses
        ]
        self._facts: dict[tuple[Any, ...], LaunchFacts] = {}

    @property
    def typical(self) -> LaunchFacts:
        """Of a launch with as many axes as the kernel asks for, on whole arrays that are all different."""
        return self.typical_on(chooses_grid=True)

    def typical_on(self, chooses_grid: bool) -> LaunchFacts:
        """The same, for a launch that may have a grid of the caller's."""
        if self._options["entry_point_abi"] != "warp":
            return NO_FACTS
        layouts = tuple((bool(each.strides), WIDEST) for each in self.use.arrays)
        return self._assemble(_Launch(chooses_grid and self._has_grid, self._axis + 1, True, layouts, frozenset(), ()))

    def find(self, block: bytes, multiprocessors: int, chooses_grid: bool) -> LaunchFacts:
        """`block` has the header and the arguments. `chooses_grid`: the launch leaves that to Treadle.

        Every launch with a new array comes here, so it does little but one pass over their numbers.
        """
        numbers, layouts, ranges, small = self._unpack(block), list[tuple[bool, int]](), [], True
        for pointer, axes, size in self._fields:
            low = high = bits = numbers[pointer]
            stride, is_there = 0, low != 0
            for extent_at, stride_at in axes:
                bits, extent, stride = bits | stride, numbers[extent_at], numbers[stride_at]
                if stride < 0:
                    low += (extent - 1) * stride
                else:
                    high += (extent - 1) * stride
                is_there, small = is_there and extent > 0, small and -(2**31) < stride < 2**31
            if is_there:
                ranges.append((low, high + size, len(layouts)))
                small = small and high + size - low < 2**31
            bits |= WIDEST if stride == size else WIDEST | stride
            layouts.append((stride == size, bits & -bits))
        threads = numbers[1] * numbers[2] * numbers[3] * numbers[4]
        own_grid = chooses_grid and self._has_grid and threads <= MOST_THREADS
        bins = self._bins(ranges, numbers, threads, multiprocessors) if self._scattered else ()
        launch = own_grid, numbers[0], small, tuple(layouts), self._overlapping(ranges), bins
        if (facts := self._facts.get(launch)) is None:
            if len(self._facts) >= _MOST_KEPT:
                self._facts.clear()
            facts = self._facts[launch] = self._assemble(_Launch(*launch))
        return facts

    def _bins(
        self, ranges: Sequence[_Range], numbers: Sequence[int], threads: int, multiprocessors: int
    ) -> tuple[tuple[int, int], ...]:
        turns = max(threads // (multiprocessors * RESIDENT_WITH_COPIES) if self._options["grid_stride"] else 0, 1)
        room = min(_MOST_BYTES_PER_TURN * turns, _BYTES_OF_COPIES_PER_THREAD) * self._options["block_dim"]
        room, chosen = min(room, _MOST_BYTES_OF_COPIES), []
        for low, high, k in ranges:
            is_contended = (high - low) // 4 * _LEAST_THREADS_PER_WORD <= threads
            if k in self._scattered and is_contended and low == numbers[self._fields[k][0]]:
                chosen.append((k, next((size for size in _SIZES_OF_COPIES if high - low <= size <= room), 0)))
                room -= chosen[-1][1]
        return tuple(chosen)

    def _overlapping(self, ranges: list[_Range]) -> frozenset[int]:
        """The arrays whose ranges of bytes meet, where at least one of the two is written."""
        ranges.sort()
        found, furthest, uses = list[int](), 0, self.use.arrays
        for number, (start, end, k) in enumerate(ranges):
            if start < furthest:
                met = (j for _, earlier_end, j in ranges[:number] if start < earlier_end)
                found += [each for j in met if uses[j].writes or uses[k].writes for each in (j, k)]
            if end > furthest:
                furthest = end
        return frozenset(found)

    def _assemble(self, launch: _Launch) -> LaunchFacts:
        use, own_grid, arrays = self.use, launch.own_grid, []
        for array, position in self._arrays:
            (dense, aligned), is_written = launch.layouts[position], use.arrays[position].writes
            is_reached = use.writes_indirectly or (is_written and use.reads_indirectly)
            apart = position not in launch.overlapping and not is_reached
            of_element = math.gcd(WIDEST, array.element_size)
            alignment = WIDEST if aligned == WIDEST else of_element if aligned >= of_element else 1
            # With a `LaunchConfig`, the launch before this one may still be writing.
            constant, bins = apart and own_grid and not is_written, dict(launch.bins).get(position, 0)
            arrays.append((array, ArrayFacts(dense, alignment, apart, constant, bins * (apart and own_grid))))
        return LaunchFacts(own_grid, launch.ndim * (own_grid and not self._cooperates), launch.small, tuple(arrays))


def _place(use: ArrayUse) -> tuple[Any, ...]:
    return use.pointer, use.shape, use.strides, use.element_size


def _place_of(kernel: Kernel, array: ArrayParameter) -> tuple[Any, ...]:
    shape, strides = (tuple(kernel.offsets[at] for at in each) for each in (array.shape, array.strides))
    return kernel.offsets[array.data], shape, strides, array.element_size
