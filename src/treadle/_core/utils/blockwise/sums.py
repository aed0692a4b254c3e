"""Sums: each block totals a tile."""

from typing import Any

import treadle as wp
from treadle._core.utils.blockwise.support import ITEMS, TILE, WIDTH, across_warps, run_blocks, warp_sum
from treadle._core.utils.unchecked import unchecked

wp.set_module_options({"enable_backward": False})


@wp.kernel
def _sum_tiles(a: wp.array2d[Any], b: wp.array2d[Any], count: int, columns: int, sums: wp.array2d[Any]) -> None:
    """If `b` is empty, the elements of `a` are the terms."""
    row, slot, lane = wp.tid()
    first, column = slot // columns * TILE, slot % columns
    total = a.dtype(0)
    for item in range(ITEMS):
        # A lane beyond the end reads the last element again, so that no load waits behind a branch.
        at = (first + wp.min(item * WIDTH + lane, count - first - 1)) * columns + column
        term = unchecked(a)[row, at]
        if b.shape[0] > 0:
            term *= unchecked(b)[row, at]
        total += wp.where(item * WIDTH + lane < count - first, term, a.dtype(0))
    _, total = across_warps(warp_sum(total), lane)
    if lane == 0:
        sums[row, slot] = total


def sum_tiles(factors: list[wp.array], count: int, columns: int, sums: wp.array) -> None:
    """Each row of the arrays is a flattened table. A line of `sums` gets the products in a tile of `count` lines."""
    run_blocks(_sum_tiles, sums.shape, factors[0], factors[1] if factors[1:] else factors[0][:0], count, columns, sums)
