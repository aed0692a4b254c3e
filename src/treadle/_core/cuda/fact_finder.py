"""Reads the facts of a launch from its packed arguments."""

from __future__ import annotations

import math
import struct
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from treadle._core.cuda.atomic_strategy import Reductions, last_axis
from treadle._core.cuda.facts import NO_FACTS, WIDEST, ArrayFacts, LaunchFacts
from treadle._core.cuda.privatisation import RESIDENT_WITH_COPIES
from treadle._core.ir import Function, Kernel
from treadle._core.ir.blocks import uses_blocks
from treadle._core.passes.analysis.argument_use import ArrayUse, argument_use

_HEADER = struct.Struct("=5q")  # in front of the arguments: the number of axes, and four extents
_MOST_THREADS = 2**31 - 2**12  # leaves room for a last block
_MOST_KEPT = 256

# A copy for atomics has one of few sizes, so that few variants are compiled. It has to fit beside other blocks' copies.
_SIZES_OF_COPIES, _BYTES_OF_COPIES_PER_THREAD, _MOST_BYTES_OF_COPIES = (1 << 10, 1 << 12, 1 << 14), 64, 1 << 15
# It pays if threads often meet in the array, and if clearing it is little beside what else a thread does.
_LEAST_THREADS_PER_WORD, _MOST_BYTES_PER_TURN = 16, 16


class _Layout(NamedTuple):
    """What follows from an array's shape and strides."""

    low: int  # The range of its bytes, from its address.
    high: int
    dense: bool
    alignment: int
    bins: int


class _Shapes(NamedTuple):
    layouts: list[_Layout]
    own_grid: bool
    ndim: int
    small: bool
    facts: dict[tuple[Any, ...], LaunchFacts]  # by what matters of the addresses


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
        shapes = {at: 4 for each in uses for at in each.shape} | {at: 8 for each in uses for at in each.strides}
        pointers = sorted({each.pointer for each in uses})
        self.key, self._shapes_key = _picker(shapes | dict.fromkeys(pointers, 8)), _picker(shapes)
        gaps = (f"{at - before - 8}xQ" for before, at in zip([-_HEADER.size - 8, *pointers], pointers, strict=False))
        self._addresses = struct.Struct("=" + "".join(gaps)).unpack_from
        self._order = [pointers.index(each.pointer) for each in uses]
        self._shapes: dict[Any, _Shapes] = {}

    @property
    def typical(self) -> LaunchFacts:
        """Of a launch with as many axes as the kernel asks for, on whole arrays that are all different."""
        if self._options["entry_point_abi"] != "warp":
            return NO_FACTS
        layouts = [_Layout(0, 0, bool(each.strides), WIDEST, 0) for each in self.use.arrays]
        shapes = _Shapes(layouts, self._has_grid, self._axis + 1, True, {})
        return self._assemble(shapes, [0] * len(layouts), (), self._has_grid)

    def find(self, block: bytes, multiprocessors: int, chooses_grid: bool) -> LaunchFacts:
        """`block` has the header and the arguments. `chooses_grid`: the launch leaves that to Treadle."""
        shapes = self._shapes.get(shapes_key := self._shapes_key(block))
        if shapes is None:
            if len(self._shapes) >= _MOST_KEPT:
                self._shapes.clear()
            shapes = self._shapes[shapes_key] = self._read_shapes(block, multiprocessors)
        distinct = self._addresses(block)
        addresses = [distinct[k] for k in self._order]
        key = tuple([address % WIDEST for address in addresses]), self._overlapping(shapes, addresses), chooses_grid
        if (facts := shapes.facts.get(key)) is None:
            facts = shapes.facts[key] = self._assemble(shapes, key[0], key[1], chooses_grid and shapes.own_grid)
        return facts

    def _read_shapes(self, block: bytes, multiprocessors: int) -> _Shapes:
        ndim, *dim = _HEADER.unpack_from(block)
        threads, width, layouts, small = math.prod(dim), self._options["block_dim"], [], True
        turns = max(threads // (multiprocessors * RESIDENT_WITH_COPIES) if self._options["grid_stride"] else 0, 1)
        room = min(min(_MOST_BYTES_PER_TURN * turns, _BYTES_OF_COPIES_PER_THREAD) * width, _MOST_BYTES_OF_COPIES)
        for position, each in enumerate(self.use.arrays):
            _, shape, strides = each.locate(block, _HEADER.size)
            reaches = [(extent - 1) * stride for extent, stride in zip(shape, strides, strict=True)]
            low, high = sum(min(x, 0) for x in reaches), sum(max(x, 0) for x in reaches) + each.element_size
            low, high = (0, 0) if 0 in shape else (low, high)
            small &= all(abs(size) < 2**31 for size in (high - low, *strides))
            dense, bins = strides[-1:] == (each.element_size,), 0
            if position in self._scattered and low == 0 < high <= 4 * threads // _LEAST_THREADS_PER_WORD:
                bins = next((size for size in _SIZES_OF_COPIES if high <= size <= room), 0)
                room -= bins
            layouts.append(_Layout(low, high, dense, math.gcd(WIDEST, *strides[: len(strides) - dense]), bins))
        return _Shapes(layouts, self._has_grid and threads <= _MOST_THREADS, ndim, small, {})

    def _overlapping(self, shapes: _Shapes, addresses: Sequence[int]) -> frozenset[int]:
        """The positions of the arrays whose ranges of bytes meet, where at least one of the two is written."""
        placed = enumerate(zip(addresses, shapes.layouts, strict=True))
        found, furthest, uses = set[int](), 0, self.use.arrays
        ranges = sorted([(at + layout.low, at + layout.high, k) for k, (at, layout) in placed if at and layout.high])
        for number, (start, end, k) in enumerate(ranges):
            for _, earlier_end, j in ranges[:number] if start < furthest else ():
                if start < earlier_end and (uses[j].writes or uses[k].writes):
                    found.update((j, k))
            furthest = max(furthest, end)
        return frozenset(found)

    def _assemble(
        self, shapes: _Shapes, remainders: Sequence[int], overlapping: Iterable[int], own_grid: bool
    ) -> LaunchFacts:
        use, arrays = self.use, []
        for array, position in self._arrays:
            layout, is_written = shapes.layouts[position], use.arrays[position].writes
            apart = not (position in overlapping or use.writes_indirectly or (is_written and use.reads_indirectly))
            aligned, of_element = math.gcd(layout.alignment, remainders[position]), math.gcd(WIDEST, array.element_size)
            alignment = WIDEST if aligned == WIDEST else of_element if aligned >= of_element else 1
            # With a `LaunchConfig`, the launch before this one may still be writing.
            constant, bins = apart and own_grid and not is_written, layout.bins * (apart and own_grid)
            arrays.append((array, ArrayFacts(layout.dense, alignment, apart, constant, bins)))
        return LaunchFacts(own_grid, shapes.ndim * (own_grid and not self._cooperates), shapes.small, tuple(arrays))


def _place(use: ArrayUse) -> tuple[Any, ...]:
    return use.pointer, use.shape, use.strides, use.element_size


def _place_of(kernel: Kernel, array: Any) -> tuple[Any, ...]:
    shape, strides = (tuple(kernel.offsets[at] for at in each) for each in (array.shape, array.strides))
    return kernel.offsets[array.data], shape, strides, array.element_size


def _picker(sizes: Mapping[int, int]) -> Callable[[bytes], tuple[bytes, ...]]:
    """Takes the header from a block, and the arguments with these offsets and sizes, in as few pieces as can be."""
    form, end, length = "=", 0, _HEADER.size
    for offset, size in sorted(sizes.items()):
        if offset > end:
            form, length, end = f"{form}{length}s{offset - end}x", 0, offset
        length, end = length + max(offset + size - end, 0), max(offset + size, end)
    return struct.Struct(f"{form}{length}s").unpack_from
