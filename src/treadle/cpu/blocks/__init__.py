"""Runs blocks without fibers: one CPU thread is a whole block, and its lanes are the runs of `parallel` loops."""

from __future__ import annotations

from treadle.cpu.blocks.choice import SingleLaneBlocks
from treadle.cpu.blocks.splitting import split_lanes
from treadle.ir import Kernel
from treadle.ir.blocks import uses_blocks
from treadle.passes import simplify
from treadle.passes.blocks import BlockLayout, block_layout, fuse_parallel_loops, lockstep, reuse_shared_memory

__all__ = ["BlockLayout", "SingleLaneBlocks", "block_layout", "split_blocks", "uses_blocks"]


def split_blocks(kernel: Kernel, layout: BlockLayout) -> Kernel:
    """An equivalent kernel in normal form whose `tid(0)` is the block. It has `shared`, `parallel` and `launch_dim`."""
    function = split_lanes(lockstep(simplify(kernel.function), layout), layout.width)
    return kernel._replace(function=reuse_shared_memory(fuse_parallel_loops(simplify(function))))
