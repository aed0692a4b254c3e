"""Store-to-load forwarding for whole tiles: propagation, dead store elimination and fusion in turn.

    parallel k: u[k] = t[k]
    parallel k: out[k] = 2 * u[k]   ->   parallel k: out[k] = 2 * t[k]

Without its fills and copies, more of a kernel's loops are neighbours, and fusing those shows more copies.
"""

from __future__ import annotations

from treadle._core.ir import Function
from treadle._core.passes.blocks.dead_stores import remove_dead_stores
from treadle._core.passes.blocks.fusion import fuse_parallel_loops
from treadle._core.passes.blocks.propagation import propagate_tiles


def forward_tiles(function: Function, width: int = 1) -> Function:
    """It takes a block that is one sequence, or `width` lanes in lockstep."""
    for _ in range(2):
        if (propagated := propagate_tiles(function, width)) is function:
            break
        function = fuse_parallel_loops(remove_dead_stores(propagated))
    return remove_dead_stores(function)
