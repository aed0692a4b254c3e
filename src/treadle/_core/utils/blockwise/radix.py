"""A stable radix sort, eight bits at a time from the lowest.

For each digit, blocks count the values in their tiles, and a block for each value scans those counts. Then blocks rank
their keys, put them in order in shared memory, and write them out in runs.
"""

from typing import Any

import treadle as wp
from treadle._core.ir.warps import WARP
from treadle._core.utils import operands
from treadle._core.utils.blockwise.scans import scan_tile
from treadle._core.utils.blockwise.support import (
    ITEMS,
    TILE,
    WARPS,
    WIDTH,
    across_warps,
    ballot,
    barrier,
    count_bits,
    in_warp_order,
    run_blocks,
    shared,
    shuffle,
    warp_scan,
)
from treadle._core.utils.radix import digit_of
from treadle._core.utils.unchecked import unchecked, unchecked_bits

wp.set_module_options({"enable_backward": False})

_DIGITS = WIDTH  # A lane looks after each.
_DIGIT_BITS = _DIGITS.bit_length() - 1
_FEW_TILES = 16  # Each block adds up so few counts itself, which saves a launch.


@wp.kernel
def _count_tiles(keys: wp.array[Any], count: int, shift: int, mask: int, counts: wp.array2d[int]) -> None:
    tile, lane = wp.tid()
    tally, digits, left = shared(_DIGITS, int), wp.vector(length=ITEMS, dtype=int), count - tile * TILE
    tally[lane] = 0
    for item in range(ITEMS):
        bits = unchecked_bits(keys)[tile * TILE + wp.min(item * WIDTH + lane, left - 1)]
        digits[item] = int(digit_of(bits, keys.dtype, shift, mask))
    barrier()
    for item in range(ITEMS):
        if item * WIDTH + lane < left:
            wp.atomic_add(tally, digits[item], 1)
    barrier()
    unchecked(counts)[lane, tile] = tally[lane]


@wp.kernel
def _scan_counts(counts: wp.array2d[int], totals: wp.array[int]) -> None:
    digit, lane = wp.tid()
    row, earlier = counts[digit], int(0)
    for first in range(0, counts.shape[1], TILE):
        earlier += scan_tile(row, first, earlier, False, row, lane)
    if lane == 0:
        totals[digit] = earlier


@wp.func
def _sum_before(value: int, lane: int) -> int:
    """Over the lanes of the block."""
    with_own = warp_scan(value)
    before, _ = across_warps(with_own, lane)
    return before + with_own - value


@wp.func
def _counts_of_digit(counts: wp.array2d[int], totals: wp.array[int], digit: int, tile: int) -> tuple[int, int]:
    """In the tiles before this one, and in all."""
    if counts.shape[1] > _FEW_TILES:
        return unchecked(counts)[digit, tile], totals[digit]
    earlier, total = int(0), int(0)
    for other in range(counts.shape[1]):
        earlier = wp.where(other == tile, total, earlier)
        total += unchecked(counts)[digit, other]
    return earlier, total


@wp.func
def _rank_in_warp(tally: wp.array[int], digit: int, lane: int) -> int:
    """How many keys with this digit the warp has had before. Of the lanes that have one now, the first counts all."""
    peers, one = ~wp.uint32(0), wp.uint32(1)
    for bit in range(_DIGIT_BITS):
        is_set = (digit & (1 << bit)) != 0
        votes = ballot(is_set)
        peers &= wp.where(is_set, votes, ~votes)
    before, earlier = count_bits(peers & ((one << wp.uint32(lane % WARP)) - one)), int(0)
    if before == 0:
        earlier = wp.atomic_add(unchecked(tally), lane // WARP * _DIGITS + digit, count_bits(peers))
    return shuffle(earlier, count_bits(~peers & (peers - one))) + before


@wp.kernel
def _move_tiles(
    keys: wp.array[Any],
    values: wp.array[Any],
    shift: int,
    mask: int,
    counts: wp.array2d[int],
    totals: wp.array[int],
    sorted_keys: wp.array[Any],
    sorted_values: wp.array[Any],
) -> None:
    """A single tile needs no counts."""
    tile, lane = wp.tid()
    bits, payload, left = unchecked_bits(keys), unchecked(values), keys.shape[0] - tile * TILE
    own_bits, own_values = wp.vector(length=ITEMS, dtype=bits.dtype), wp.vector(length=ITEMS, dtype=values.dtype)
    digits, places = wp.vector(length=ITEMS, dtype=int), wp.vector(length=ITEMS, dtype=int)
    for item in range(ITEMS):
        at = in_warp_order(lane, item)
        source = tile * TILE + wp.min(at, left - 1)
        own_bits[item], own_values[item] = bits[source], payload[source]
        # What lies beyond the end stays last.
        digits[item] = wp.where(at < left, int(digit_of(own_bits[item], keys.dtype, shift, mask)), _DIGITS - 1)

    tally = shared(WARPS * _DIGITS, int)
    for warp in range(WARPS):
        tally[warp * _DIGITS + lane] = 0
    barrier()
    for item in range(ITEMS):
        places[item] = _rank_in_warp(tally, digits[item], lane)
    barrier()

    # This lane's digit: where each warp's keys start in the tile, and how much further on they go in the result.
    of_warps, moves = wp.vector(length=WARPS, dtype=int), shared(_DIGITS, int)
    for warp in range(WARPS):
        of_warps[warp] = tally[warp * _DIGITS + lane]
    start, move = _sum_before(wp.dot(of_warps, type(of_warps)(1)), lane), int(0)
    if keys.shape[0] > TILE:
        earlier, total = _counts_of_digit(counts, totals, lane, tile)
        move = _sum_before(total, lane) + earlier - start
    moves[lane] = move
    for warp in range(WARPS):
        tally[warp * _DIGITS + lane], start = start, start + of_warps[warp]
    barrier()

    staged_bits, staged_values = shared(TILE, bits.dtype), shared(TILE, values.dtype)
    for item in range(ITEMS):
        places[item] += tally[lane // WARP * _DIGITS + digits[item]]
    for item in range(ITEMS):
        staged_bits[places[item]], staged_values[places[item]] = own_bits[item], own_values[item]
    barrier()
    for item in range(ITEMS):
        at = item * WIDTH + lane
        if at < left:
            target = wp.uint32(at + moves[digit_of(staged_bits[at], keys.dtype, shift, mask)])
            target = wp.min(target, wp.uint32(keys.shape[0] - 1))  # in case another writer has changed the keys
            unchecked_bits(sorted_keys)[target], unchecked(sorted_values)[target] = staged_bits[at], staged_values[at]


def sort_bits(keys: wp.array, values: wp.array, count: int, begin_bit: int, end_bit: int) -> bool:
    """As `radix.sort_bits`, for lines and unsigned values. True if the result is in the second `count` pairs."""
    tiles, shifts = operands.divide_up(count, TILE), range(begin_bit, end_bit, _DIGIT_BITS)
    halves = [(keys[start : start + count], values[start : start + count]) for start in (0, count)]
    counts = wp.empty((_DIGITS, tiles), dtype=int, device=keys.device)
    totals = wp.empty(_DIGITS, dtype=int, device=keys.device)
    for shift in shifts:
        (source, target), mask = halves, (1 << min(_DIGIT_BITS, end_bit - shift)) - 1
        if tiles > 1:
            run_blocks(_count_tiles, (tiles,), source[0], count, shift, mask, counts)
        if tiles > _FEW_TILES:
            run_blocks(_scan_counts, (_DIGITS,), counts, totals)
        run_blocks(_move_tiles, (tiles,), *source, shift, mask, counts, totals, *target)
        halves.reverse()
    return len(shifts) % 2 == 1
