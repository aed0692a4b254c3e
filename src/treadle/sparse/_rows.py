"""Finding, listing and sorting the blocks of rows. An empty `row_counts` stands for None: the rows are full."""

from __future__ import annotations

from typing import Any

import treadle as wp
from treadle.sparse._arrays import cpu_workers

_LONGEST_FOR_INSERTION = 32
_STRETCHES_PER_WORKER = 2  # since rows differ in cost
_LEAST_WORK_PER_STRETCH = 1 << 13
_MARKS_PER_ENTRY = 4


@wp.func
def row_end(offsets: wp.array[int], row_counts: wp.array[int], row: int) -> int:
    if row_counts.shape[0] > 0:
        return offsets[row] + row_counts[row]
    return offsets[row + 1]


@wp.func
def first_not_below(values: wp.array[Any], begin: int, end: int, value: Any) -> int:
    """Bisection. Unlike `wp.lower_bound`, it gives `end` if all are below."""
    while begin < end:
        middle = begin + ((end - begin) >> 1)
        is_below = values[middle] < value
        begin, end = wp.where(is_below, middle + 1, begin), wp.where(is_below, end, middle)
    return begin


@wp.func
def find_column(columns: wp.array[int], begin: int, end: int, column: int) -> int:
    slot = first_not_below(columns, begin, end, column)
    return slot if slot < end and columns[slot] == column else -1


@wp.func
def bsr_block_index(row: int, col: int, bsr_offsets: wp.array[int], bsr_columns: wp.array[int]) -> int:
    """Where `values` has this block, or -1 if it is not stored."""
    if row < 0:
        return -1
    return find_column(bsr_columns, bsr_offsets[row], bsr_offsets[row + 1], col)


@wp.func  # type: ignore[no-redef]
def bsr_block_index(  # noqa: F811
    row: int, col: int, bsr_offsets: wp.array[int], bsr_columns: wp.array[int], bsr_row_counts: wp.array[int]
) -> int:
    """The same for a matrix that may be padded."""
    if row < 0:
        return -1
    return find_column(bsr_columns, bsr_offsets[row], row_end(bsr_offsets, bsr_row_counts, row), col)


@wp.func
def bsr_row_index(offsets: wp.array[int], row_count: int, block_index: int) -> int:
    """The row that has this place in `values`, or -1 if none does."""
    row = first_not_below(offsets, 0, row_count + 1, block_index + 1) - 1
    return wp.where(row < row_count, row, -1)


@wp.func  # type: ignore[no-redef]
def bsr_row_index(offsets: wp.array[int], row_count: int, block_index: int, row_counts: wp.array[int]) -> int:  # noqa: F811
    """The same for a matrix that may be padded."""
    row = bsr_row_index(offsets, row_count, block_index)
    return row if row >= 0 and block_index < row_end(offsets, row_counts, row) else -1


@wp.func
def _insertion_sort(keys: wp.array[Any], begin: int, end: int, gap: int) -> None:
    for i in range(begin + gap, end):
        key, place = keys[wp.uint32(i)], i
        if keys[wp.uint32(i - gap)] > key:
            for before in range(i - gap, begin - 1, -gap):
                earlier = keys[wp.uint32(before)]
                if earlier <= key:
                    break
                keys[wp.uint32(before + gap)], place = earlier, before
            keys[wp.uint32(place)] = key


@wp.func
def sort_range(keys: wp.array[Any], begin: int, end: int) -> None:
    """Shell sort, which for a short range is insertion sort."""
    gap = wp.where(end - begin > _LONGEST_FOR_INSERTION, (end - begin) // 3, 1)
    while gap > 1:
        _insertion_sort(keys, begin, end, gap | 1)
        gap = gap // 9 * 4 + gap % 9 * 4 // 9
    _insertion_sort(keys, begin, end, 1)


@wp.func
def stretch(count: int, parts: int, part: int) -> Any:
    """The bounds of one of `parts` equal stretches of `range(count)`."""
    share, rest = count // parts, count % parts
    return part * share + wp.min(part, rest), (part + 1) * share + wp.min(part + 1, rest)


def marking_stretches(work: int, ncol: int) -> int:
    """Into how many stretches the CPU divides rows, if each marks columns in an array of its own. 0: it is too wide."""
    useful = min(_STRETCHES_PER_WORKER * cpu_workers(), 1 + work // _LEAST_WORK_PER_STRETCH)
    return min(useful, _MARKS_PER_ENTRY * work // max(ncol, 1))


@wp.kernel(enable_backward=False)
def row_lengths(offsets: wp.array[int], row_counts: wp.array[int], lengths: wp.array[int]) -> None:
    row = wp.tid()
    lengths[row] = row_end(offsets, row_counts, row) - offsets[row]


@wp.kernel(enable_backward=False)
def list_rows(offsets: wp.array[int], row_counts: wp.array[int], rows: wp.array[int]) -> None:
    row = wp.tid()
    for slot in range(offsets[row], row_end(offsets, row_counts, row)):
        rows[slot] = row


def offsets_of(lengths: wp.array) -> wp.array:
    """Zero, and then the running sums."""
    offsets = wp.zeros(lengths.size + 1, dtype=int, device=lengths.device)
    if lengths.size:
        wp.utils.array_scan(lengths, offsets[1:])
    return offsets
