"""Sorts triplets by row and column, and groups those of one block.

A GPU radix-sorts them, and the CPU uses `_counting_sort.py`. Both keep the triplets of a block in their order, so sums
round alike on any device and any number of cores.
"""

from __future__ import annotations

from typing import Any, NamedTuple

import treadle as wp
from treadle.sparse import _arrays as arrays
from treadle.sparse._counting_sort import sort_by_counting
from treadle.sparse._rows import first_not_below, offsets_of


class Grouping(NamedTuple):
    """Block `k` is the sum of the triplets `order[starts[k]:starts[k + 1]]`."""

    offsets: wp.array
    columns: wp.array
    starts: wp.array
    order: wp.array


def group(nrow: int, ncol: int, rows: wp.array, columns: wp.array) -> Grouping:
    """Leaves out the triplets whose row is negative. The others must lie in the matrix."""
    device, count = rows.device, rows.size
    starts, sorted_columns = arrays.indices(min(count + 1, arrays.MOST_ENTRIES), device), arrays.indices(count, device)
    if not (count and nrow):
        return Grouping(wp.zeros(nrow + 1, dtype=int, device=device), sorted_columns, starts, sorted_columns)
    if device.is_cpu:
        offsets, order = sort_by_counting(nrow, rows, columns, sorted_columns, starts)
    else:
        offsets, order = _sort_by_radix(nrow, ncol, rows, columns, sorted_columns, starts)
    return Grouping(offsets, sorted_columns, starts, order)


@wp.kernel(enable_backward=False)
def _make_keys(
    rows: wp.array[int], columns: wp.array[int], nrow: int, shift: int, keys: wp.array[wp.int64], order: wp.array[int]
) -> None:
    """Those that are left out come last, as one more row."""
    i = wp.tid()
    key = wp.int64(nrow) << wp.int64(shift)
    if rows[i] >= 0:
        key = wp.int64(rows[i]) << wp.int64(shift) | wp.int64(columns[i])
    keys[i], order[i] = key, i


@wp.kernel(enable_backward=False)
def _mark_ends(keys: wp.array[wp.int64], is_last: wp.array[int]) -> None:
    k = wp.tid()
    is_last[k] = int(k + 1 == is_last.shape[0] or keys[k] != keys[k + 1])


@wp.kernel(enable_backward=False)
def _list_runs(
    keys: wp.array[wp.int64], slots: wp.array[int], shift: int, columns: wp.array[int], starts: wp.array[int]
) -> None:
    k = wp.tid()
    if k == 0:
        starts[0] = 0
    if slots[k + 1] > slots[k]:
        columns[slots[k]] = int(keys[k] & ((wp.int64(1) << wp.int64(shift)) - wp.int64(1)))
        starts[slots[k + 1]] = k + 1


@wp.kernel(enable_backward=False)
def _find_rows(keys: wp.array[wp.int64], slots: wp.array[int], shift: int, offsets: wp.array[int]) -> None:
    row = wp.tid()
    offsets[row] = slots[first_not_below(keys, 0, slots.shape[0] - 1, wp.int64(row) << wp.int64(shift))]


def _sort_by_radix(
    nrow: int, ncol: int, rows: wp.array, columns: wp.array, sorted_columns: wp.array, starts: wp.array
) -> tuple[wp.array, wp.array]:
    device, count, shift = rows.device, rows.size, max(ncol - 1, 0).bit_length()
    arrays.require_indexable(2 * count, "the arrays in which a GPU sorts these triplets")
    keys, order = wp.empty(2 * count, dtype=wp.int64, device=device), arrays.indices(2 * count, device)
    arrays.launch_untaped(_make_keys, count, [rows, columns, nrow, shift, keys, order], device)
    wp.utils.radix_sort_pairs(keys, order, count, end_bit=shift + nrow.bit_length())
    is_last, offsets = arrays.indices(count, device), arrays.indices(nrow + 1, device)
    arrays.launch_untaped(_mark_ends, count, [keys, is_last], device)
    slots = offsets_of(is_last)
    arrays.launch_untaped(_list_runs, count, [keys, slots, shift, sorted_columns, starts], device)
    arrays.launch_untaped(_find_rows, nrow + 1, [keys, slots, shift, offsets], device)
    return offsets, order[:count]


@wp.kernel
def _sum_groups(
    offsets: wp.array[int],
    nrow: int,
    starts: wp.array[int],
    order: wp.array[int],
    values: wp.array3d[Any],
    scale: Any,
    sums: wp.array3d[Any],
) -> None:
    slot, i, j = wp.tid()
    if slot < offsets[nrow]:
        begin = starts[slot]
        total = values[order[begin], i, j]  # Starting from zero would lose the sign of -0.0.
        for k in range(begin + 1, starts[slot + 1]):
            total += values[order[k], i, j]
        sums[slot, i, j] = scale * total


def sum_groups(grouping: Grouping, nrow: int, count: int, values: wp.array, sums: wp.array, scale: float = 1) -> None:
    """Both arrays have three dimensions. There are at most `count` blocks."""
    inputs = [grouping.offsets, nrow, grouping.starts, grouping.order, values, arrays.coefficient(scale, sums.dtype)]
    wp.launch(_sum_groups, (count, *sums.shape[1:]), inputs, [sums], device=sums.device)
