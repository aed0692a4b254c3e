"""Multiversioning: code that must fit any launch gets a second version, for the launch that `launch_tiled` makes.

    body   ->   if the last axis of the launch is the lane: body for that layout
                else: body for any

In any other launch a block may be partial, and the indices differ between its lanes, so every element has to stay in
the lane that owns it. That rules out accumulators in registers and wide copies.
"""

from __future__ import annotations

import functools

from treadle._core.cuda.tiles.copies import is_in_array
from treadle._core.ir import Function, Value
from treadle._core.ir.blocks import launch_extent
from treadle._core.passes.blocks import BlockLayout, lockstep
from treadle._core.passes.blocks.variance import free_values
from treadle._core.passes.rewriter import Rewriter

_MOST_NODES = 1000  # of a kernel without products that is worth compiling twice


def lockstep_with_tiled_version(function: Function, layout: BlockLayout) -> Function:
    """As `lockstep`."""
    general, width, nodes = lockstep(function, layout), layout.width, list(function.body.walk())
    gains = len(nodes) <= _MOST_NODES or any(node.op == "parallel" and node.attr.product for node in nodes)
    likely = tiled_layout(function, width) if layout == BlockLayout(width) and width > 1 and gains else None
    if likely is None:
        return general
    tiled, both = lockstep(function, likely), Rewriter(general)
    b, axes = both.b, range(likely.ndim - 1, layout.ndim)
    both.bind(tiled.body.params, b.body.params)
    tests = [b.op("eq", launch_extent(b, axis), width if axis < likely.ndim else 1) for axis in axes]
    is_tiled = functools.reduce(functools.partial(b.op, "and"), tests)
    b.branch(is_tiled, lambda: both.splice(tiled.body), lambda: both.splice(general.body))
    return b.finish(function.name)


def tiled_layout(function: Function, width: int) -> BlockLayout | None:
    """A guess for a kernel that loads tiles: the lane comes after the last axis that helps to find one in an array."""
    loops = [node for node in function.body.walk() if node.op == "parallel"]
    accesses = {loop: [node.op for node in loop.regions[0].walk() if is_in_array(node)] for loop in loops}
    if not any("load" in operations for operations in accesses.values()):
        return None
    pending, seen = free_values(loop for loop in loops if accesses[loop]), set[Value]()
    while pending:
        value = pending.pop()
        if value.node is not None and value not in seen:
            seen.add(value)
            pending += free_values([value.node])
    last = max((value.node.attr for value in seen if value.node and value.node.op == "tid"), default=0)
    return BlockLayout(width, min(last + 2, BlockLayout(width).ndim), whole=True, within_rows=True, tiled=True)
