"""Adds up triplets within a pattern that stays: each finds its block by bisection, and is then added to it.

On the CPU a matrix keeps the places that were found, as guesses for the next time. A test is cheaper than a search.
"""

from __future__ import annotations

from typing import Any

import treadle as wp
from treadle import uint32 as u32
from treadle.sparse import _arrays as arrays
from treadle.sparse import _storing as storing
from treadle.sparse._matrix import BsrMatrix, pattern_of, with_values
from treadle.sparse._rows import find_column, row_end, stretch

_UNCHECKED = {"cpu_vectorize": False, "check_bounds": False}
_LEAST_PER_WORKER = 1 << 15
_MOST_WORKERS = 8  # Each reads the places of all triplets.


@wp.kernel(enable_backward=False)
def _find_slots(
    offsets: wp.array[int],
    row_counts: wp.array[int],
    pattern: wp.array[int],
    guesses: wp.array[int],
    columns: wp.array[int],
    rows: wp.array[int],
) -> None:
    """Replaces each row by the block's place, or by -1."""
    k = wp.tid()
    row, column, slot = rows[k], columns[k], guesses[k]
    if row >= 0:
        begin, end = offsets[row], row_end(offsets, row_counts, row)
        if not (begin <= slot < end and pattern[slot] == column):
            slot = find_column(pattern, begin, end, column)
        rows[k] = slot


@wp.kernel(module="unique", module_options=_UNCHECKED, enable_backward=False)
def _add_own_blocks(
    parts: int, offsets: wp.array[int], nrow: int, slots: wp.array[int], values: wp.array[Any], sums: wp.array[Any]
) -> None:
    """A worker has a stretch of the blocks to itself, so it needs no atomics, and adds in the triplets' order."""
    first, stop = stretch(wp.clamp(offsets[nrow], 0, sums.shape[0]), parts, wp.tid())
    for k in range(slots.shape[0]):
        slot = slots[k]
        if u32(slot - first) < u32(stop - first):
            sums[u32(slot)] = sums[u32(slot)] + values[k]


@wp.kernel
def _add_entries(slots: wp.array[int], values: wp.array3d[Any], sums: wp.array3d[Any]) -> None:
    k, i, j = wp.tid()
    if slots[k] >= 0:
        sums[slots[k], i, j] += values[k, i, j]


def assemble_masked(dest: BsrMatrix, rows: wp.array, columns: wp.array, blocks: wp.array, veto: Any) -> None:
    """Leaves out the triplets whose row is negative. The others must lie in the matrix. Uses up `rows`."""
    device, guesses = dest.device, vars(dest).get("_last_slots")
    guesses = rows if guesses is None or (guesses.size, guesses.device) != (rows.size, device) else guesses
    arrays.launch_untaped(_find_slots, rows.size, [*pattern_of(dest), guesses, columns, rows], device)
    if device.is_cpu and not device.is_capturing:
        vars(dest)["_last_slots"] = rows
    sums = storing.new_values(min(dest.nnz, dest.values.size), dest.dtype, device, blocks, clear=True)
    if device.is_cpu and not blocks.requires_grad and dest.block_size <= arrays.MOST_UNROLLED_ENTRIES:
        parts = max(1, min(arrays.cpu_workers(), blocks.size // _LEAST_PER_WORKER, _MOST_WORKERS))
        if dest.block_size == 1:
            views = [blocks.flatten(), arrays.as_scalars(sums)]
        else:
            views = [blocks.view(dest.dtype), sums]
        arrays.launch_untaped(_add_own_blocks, parts, [parts, dest.offsets, dest.nrow, rows, *views], device)
    else:
        wp.launch(_add_entries, blocks.shape, [rows, blocks], [arrays.as_blocks(sums)], device=device)
    storing.copy_values(dest, with_values(dest, sums), veto=veto)
