"""Passes over kernels whose threads cooperate in blocks. `ir/blocks.py` has the rules that they keep."""

from treadle._core.passes.blocks.coalescing import coalesce_tiles
from treadle._core.passes.blocks.forwarding import forward_tiles
from treadle._core.passes.blocks.fusion import fuse_parallel_loops
from treadle._core.passes.blocks.layout import BlockLayout, block_layout
from treadle._core.passes.blocks.lockstep import lockstep, with_one_lane
from treadle._core.passes.blocks.shared_memory import reuse_shared_memory

__all__ = [
    "BlockLayout",
    "block_layout",
    "coalesce_tiles",
    "forward_tiles",
    "fuse_parallel_loops",
    "lockstep",
    "reuse_shared_memory",
    "with_one_lane",
]
