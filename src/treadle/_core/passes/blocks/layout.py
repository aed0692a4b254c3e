"""Lowering of `tid` to block and lane, for the way in which a launch divides into blocks.

i = tid()   ->   i = block * block_dim + lane
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

from treadle._core.ir import I32, I64, Builder, Function, Node, Value
from treadle._core.ir.blocks import block_id, lane_id, launch_extent
from treadle._core.passes.rewriter import Rewriter

_MOST_AXES = 4


class BlockLayout(NamedTuple):
    """What a block kernel is specialised on. The defaults fit any launch."""

    width: int
    ndim: int = _MOST_AXES
    whole: bool = False  # no block is partial
    within_rows: bool = False  # the last axis is a multiple of the width, so the other indices belong to the block
    tiled: bool = False  # the last axis is the lane


def block_layout(dim: Sequence[int], width: int) -> BlockLayout:
    return BlockLayout(width, len(dim), math.prod(dim) % width == 0, dim[-1] % width == 0, dim[-1] == width)


def count_active_lanes(b: Builder, layout: BlockLayout) -> Value:
    if layout.whole:
        return b.const(I32, layout.width)
    threads = b.const(I64, 1)
    for axis in range(layout.ndim):
        threads = b.op("mul", threads, b.cast(launch_extent(b, axis), I64))
    return b.cast(b.op("min", b.op("sub", threads, b.op("mul", block_id(b), layout.width)), layout.width), I32)


def expand_thread_indices(function: Function, layout: BlockLayout) -> Function:
    """Replace `tid` by arithmetic on `block` and `lane`, which shows what is the same throughout a block."""
    return _Expander(function, layout).run()


class _Expander(Rewriter):
    def __init__(self, function: Function, layout: BlockLayout) -> None:
        super().__init__(function)
        b, width = self.b, layout.width
        self.layout = layout
        self.lane = lane_id(b) if width > 1 else b.const(I32, 0)
        self.row_start: Value | None = None  # the last index of lane 0, where a block stays within a row
        block, extents = block_id(b), [launch_extent(b, axis) for axis in range(layout.ndim)]
        if layout.within_rows:
            extents[-1] = b.const(I32, 1) if layout.tiled else b.op("div", extents[-1], width)
            self.indices = self.unravel(block, extents)
            self.row_start = b.const(I32, 0) if layout.tiled else b.op("mul", self.indices[-1], width)
            self.indices[-1] = b.op("add", self.row_start, self.lane)
        elif layout.ndim == 1:
            self.row_start = b.op("mul", b.cast(block, I32), width)
            self.indices = [b.op("add", self.row_start, self.lane)]
        else:
            self.indices = self.unravel(b.op("add", b.op("mul", block, width), b.cast(self.lane, I64)), extents)

    def unravel(self, position: Value, extents: Sequence[Value]) -> list[Value]:
        b, indices = self.b, []
        for extent in reversed(extents[1:]):
            size = b.cast(extent, I64)
            rest = b.op("div", position, size)
            indices.append(b.cast(b.op("sub", position, b.op("mul", rest, size)), I32))
            position = rest
        return [b.cast(position, I32), *reversed(indices)]

    def rewrite(self, node: Node, args: list[Value]) -> Sequence[Value]:
        b = self.b
        if node.op == "tid":
            return [self.indices[node.attr] if node.attr < len(self.indices) else b.const(I32, 0)]
        if node.op == "lane":
            return [self.lane]
        if node.op in ("div", "floordiv", "rem") and args[0] is self.indices[-1] and self.row_start is not None:
            divisor = args[1].const
            if divisor is not None and divisor > 0 and divisor % self.layout.width == 0:  # as in `tid // block_dim`
                of_block = b.op(node.op, self.row_start, divisor)
                return [b.op("add", of_block, self.lane) if node.op == "rem" else of_block]
        return super().rewrite(node, args)
