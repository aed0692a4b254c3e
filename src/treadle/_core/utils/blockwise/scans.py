"""Prefix sums. Those of 32-bit scalars take one pass, in which each block looks back at the totals of earlier tiles.

A total and its flag share a word, so no fence is needed. Tiles are handed out by a counter, so a block only waits for
blocks that have started. Unlike in Merrill and Garland's scan, what it adds up does not depend on timing: the tiles
form groups, and it takes the earlier totals of its own group, and the sum up to the end of the group before.

Wider scalars leave no room for a flag. They reduce, then scan: tiles are totalled, and scanned after their totals.
"""

from typing import Any

import treadle as wp
from treadle._core.ir.warps import WARP
from treadle._core.utils import operands
from treadle._core.utils.blockwise.sums import sum_tiles
from treadle._core.utils.blockwise.support import (
    ITEMS,
    TILE,
    WIDTH,
    across_warps,
    barrier,
    in_warp_order,
    run_blocks,
    shared,
    shuffle,
    warp_scan,
    warp_sum,
)
from treadle._core.utils.unchecked import unchecked

# No result depends on the order of these atomics.
wp.set_module_options({"enable_backward": False, "deterministic": wp.DeterministicMode.NOT_GUARANTEED})

_CHAINED_ITEMS = 2 * ITEMS  # A block loads nothing while it waits, so it takes more at once.
CHAINED_TILE = WIDTH * _CHAINED_ITEMS
_GROUP = WIDTH  # tiles: a lane looks back at each
_IS_READY = wp.uint64(1 << 32)


@wp.func
def _scan_in_warps(values: wp.array[Any], first: int, inclusive: bool, own: Any, lane: int) -> Any:
    """Gives a vector like `own` with the lane's items, and the total of its warp."""
    left, zero, running = values.shape[0] - first, values.dtype(0), values.dtype(0)
    for item in range(len(own)):
        at = in_warp_order(lane, item, len(own))
        own[item] = wp.where(at < left, unchecked(values)[first + wp.min(at, left - 1)], zero)
    for item in range(len(own)):
        with_own = warp_scan(own[item])
        without = wp.where(lane % WARP > 0, shuffle(with_own, lane - 1), zero)
        own[item] = running + wp.where(inclusive, with_own, without)
        running += shuffle(with_own, WARP - 1)
    return own, running


@wp.func
def _store_items(out: wp.array[Any], first: int, earlier: Any, before: Any, own: Any, lane: int) -> None:
    """`earlier` is the sum in front of the tile, and `before` that of its earlier warps."""
    for item in range(len(own)):
        at = in_warp_order(lane, item, len(own))
        if at < out.shape[0] - first:
            unchecked(out)[first + at] = earlier + (before + own[item])


@wp.func
def scan_tile(values: wp.array[Any], first: int, earlier: Any, inclusive: bool, out: wp.array[Any], lane: int) -> Any:
    """Gives the tile's total. `out` may be `values`."""
    own, of_warp = _scan_in_warps(values, first, inclusive, wp.vector(length=ITEMS, dtype=values.dtype), lane)
    before, total = across_warps(of_warp, lane)
    _store_items(out, first, earlier, before, own, lane)
    return total


@wp.kernel
def _scan_tiles(values: wp.array[Any], totals: wp.array[Any], inclusive: bool, out: wp.array[Any]) -> None:
    tile, lane = wp.tid()
    earlier = values.dtype(0)
    if tile > 0:
        earlier = totals[tile - 1]
    scan_tile(values, tile * TILE, earlier, inclusive, out, lane)


@wp.func
def _publish(states: wp.array[wp.uint64], tile: int, total: Any) -> None:
    wp.atomic_exch(unchecked(states), tile, _IS_READY | wp.uint64(wp.cast(total, wp.uint32)))


@wp.func
def _look_back(states: wp.array[wp.uint64], tile: int, total: Any, lane: int) -> Any:
    """The sum of the tiles before this one. The last of a group publishes that with its own, and the rest their own."""
    ends_group = tile % _GROUP == _GROUP - 1
    if lane == 0 and not ends_group:
        _publish(states, tile, total)
    other, state = tile - tile % _GROUP - 1 + lane, wp.uint64(0)
    if 0 <= other < tile:
        while state < _IS_READY:  # A plain load could be answered from a cache for ever.
            state = wp.atomic_or(unchecked(states), other, wp.uint64(0))
    _, earlier = across_warps(warp_sum(wp.cast(wp.uint32(state), type(total))), lane)
    if lane == 0 and ends_group:
        _publish(states, tile, earlier + total)
    return earlier


@wp.kernel
def _scan_chained(values: wp.array[Any], states: wp.array[wp.uint64], inclusive: bool, out: wp.array[Any]) -> None:
    """`states` start as zeros. There is one for each tile, and then the counter."""
    _, lane = wp.tid()
    ticket = shared(1, int)
    if lane == 0:
        ticket[0] = int(wp.atomic_add(states, -1, wp.uint64(1)))
    barrier()
    tile, items = ticket[0], wp.vector(length=_CHAINED_ITEMS, dtype=values.dtype)
    own, of_warp = _scan_in_warps(values, tile * CHAINED_TILE, inclusive, items, lane)
    before, total = across_warps(of_warp, lane)
    _store_items(out, tile * CHAINED_TILE, _look_back(states, tile, total, lane), before, own, lane)


def scan(values: wp.array, out: wp.array, inclusive: bool, storage: wp.array | None) -> None:
    """Of scalars. `storage`, if given, has one of them for every 64."""
    if values.size > TILE and values._element_size == 4:
        _scan_in_one_pass(values, out, inclusive, storage)
        return
    tiles, totals = operands.divide_up(values.size, TILE), values[:0]
    if tiles > 1:  # Nobody needs the total of the last one.
        if storage is None:
            totals = wp.empty(tiles - 1, dtype=values.dtype, device=values.device)
        else:
            totals, storage = storage[: tiles - 1], storage[tiles - 1 :]
        sum_tiles([_as_row(values)], values.size, 1, _as_row(totals))
        scan(totals, totals, True, storage)
    run_blocks(_scan_tiles, (tiles,), values, totals, inclusive, out)


def _scan_in_one_pass(values: wp.array, out: wp.array, inclusive: bool, storage: wp.array | None) -> None:
    tiles = operands.divide_up(values.size, CHAINED_TILE)
    if storage is None:
        states = wp.empty(tiles + 1, dtype=wp.uint64, device=values.device)
    else:
        states = storage._view(-(storage._ptr or 0) % 8, (tiles + 1,), (8,), wp.uint64)
    states.zero_()
    run_blocks(_scan_chained, (tiles,), values, states, inclusive, out)


def _as_row(line: wp.array) -> wp.array:
    return line._view(0, (1, line.size), (0, *line.strides), line.dtype)
