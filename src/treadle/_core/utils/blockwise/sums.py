"""Sums, and prefix sums by reduce-then-scan: blocks total their tiles, those are scanned, and blocks scan the tiles."""

from typing import Any

import treadle as wp
from treadle._core.ir.warps import WARP
from treadle._core.utils import operands
from treadle._core.utils.blockwise.support import (
    ITEMS,
    TILE,
    WIDTH,
    across_warps,
    in_warp_order,
    run_blocks,
    shuffle,
    warp_scan,
    warp_sum,
)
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


@wp.func
def scan_tile(values: wp.array[Any], first: int, earlier: Any, inclusive: bool, out: wp.array[Any], lane: int) -> Any:
    """Gives the tile's total. `out` may be `values`."""
    left, zero = values.shape[0] - first, values.dtype(0)
    own, running = wp.vector(length=ITEMS, dtype=values.dtype), zero
    for item in range(ITEMS):
        at = in_warp_order(lane, item)
        own[item] = wp.where(at < left, unchecked(values)[first + wp.min(at, left - 1)], zero)
    for item in range(ITEMS):
        with_own = warp_scan(own[item])
        without = wp.where(lane % WARP > 0, shuffle(with_own, lane - 1), zero)
        own[item] = running + wp.where(inclusive, with_own, without)
        running += shuffle(with_own, WARP - 1)
    before, total = across_warps(running, lane)
    for item in range(ITEMS):
        if in_warp_order(lane, item) < left:
            unchecked(out)[first + in_warp_order(lane, item)] = earlier + (before + own[item])
    return total


@wp.kernel
def _scan_tiles(values: wp.array[Any], totals: wp.array[Any], inclusive: bool, out: wp.array[Any]) -> None:
    tile, lane = wp.tid()
    earlier = values.dtype(0)
    if tile > 0:
        earlier = totals[tile - 1]
    scan_tile(values, tile * TILE, earlier, inclusive, out, lane)


def scan(values: wp.array, out: wp.array, inclusive: bool, storage: wp.array | None) -> None:
    """Of scalars. `storage`, if given, has room for the totals of every level."""
    tiles, totals = operands.divide_up(values.size, TILE), values[:0]
    if tiles > 1:  # Nobody needs the total of the last one.
        if storage is None:
            totals = wp.empty(tiles - 1, dtype=values.dtype, device=values.device)
        else:
            totals, storage = storage[: tiles - 1], storage[tiles - 1 :]
        sum_tiles([_as_row(values)], values.size, 1, _as_row(totals))
        scan(totals, totals, True, storage)
    run_blocks(_scan_tiles, (tiles,), values, totals, inclusive, out)


def _as_row(line: wp.array) -> wp.array:
    return line._view(0, (1, line.size), (0, *line.strides), line.dtype)
