"""The CPU's way through triplets: one counting sort by row, and then each row on its own, while it is in the cache.

The callers have checked the triplets, so every index here is valid. An unsigned one is not tested for a sign.
"""

from __future__ import annotations

from typing import Any

import treadle as wp
from treadle import uint32 as u32
from treadle.sparse import _arrays as arrays
from treadle.sparse._rows import marking_stretches, offsets_of, sort_range, stretch

wp.set_module_options({"cpu_vectorize": False, "enable_backward": False, "check_bounds": False})

_LEAST_PER_WORKER = 1 << 15


@wp.kernel
def _count_rows(rows: wp.array[int], counts: wp.array2d[int], ranks: wp.array[int]) -> None:
    """A triplet's rank is how many of its row come before it in its stretch, or -1 if it is left out."""
    own = counts[wp.tid()]
    begin, end = stretch(rows.shape[0], counts.shape[0], wp.tid())
    for i in range(begin, end):
        row, rank = rows[u32(i)], int(-1)
        if row >= 0:
            rank = own[u32(row)]
            own[u32(row)] = rank + 1
        ranks[u32(i)] = rank


@wp.kernel
def _add_counts(counts: wp.array2d[int], lengths: wp.array[int]) -> None:
    row, total = wp.tid(), int(0)
    for part in range(counts.shape[0]):
        total += counts[part, row]
    lengths[row] = total


@wp.kernel
def _counts_to_places(bounds: wp.array[int], counts: wp.array2d[int]) -> None:
    row = wp.tid()
    place = bounds[row]
    for part in range(counts.shape[0]):
        counts[part, row], place = place, place + counts[part, row]


@wp.kernel
def _scatter(rows: wp.array[int], ranks: wp.array[int], places: wp.array2d[int], order: wp.array[int]) -> None:
    own = places[wp.tid()]
    begin, end = stretch(rows.shape[0], places.shape[0], wp.tid())
    for i in range(begin, end):
        rank = ranks[u32(i)]
        if rank >= 0:
            order[u32(own[u32(rows[u32(i)])] + rank)] = i


def sort_by_row(nrow: int, rows: wp.array, selected: wp.array, ranks: wp.array) -> tuple[wp.array, wp.array]:
    """Row `r` has the triplets `order[bounds[r]:bounds[r + 1]]`. Each worker moves a stretch.

    `selected` is `rows`, with -1 for those to leave out. `ranks` is scratch memory, and may be `selected`.
    """
    device = rows.device
    parts = max(1, min(arrays.cpu_workers(), rows.size // max(nrow, _LEAST_PER_WORKER)))
    counts, lengths = wp.zeros((parts, nrow), dtype=int, device=device), arrays.indices(nrow, device)
    arrays.launch_untaped(_count_rows, parts, [selected, counts, ranks], device)
    arrays.launch_untaped(_add_counts, nrow, [counts, lengths], device)
    bounds, order = offsets_of(lengths), arrays.indices(rows.size, device)
    arrays.launch_untaped(_counts_to_places, nrow, [bounds, counts], device)
    arrays.launch_untaped(_scatter, parts, [rows, ranks, counts, order], device)
    return bounds, order


@wp.kernel
def _sort_rows(
    bounds: wp.array[int],
    order: wp.array[int],
    columns: wp.array[int],
    keys: wp.array[wp.int64],
    lengths: wp.array[int],
) -> None:
    begin, end = bounds[wp.tid()], bounds[wp.tid() + 1]
    for k in range(begin, end):
        keys[u32(k)] = wp.int64(columns[u32(order[u32(k)])]) << 32 | wp.int64(order[u32(k)])
    sort_range(keys, begin, end)
    length, last = int(0), int(-1)
    for k in range(begin, end):
        column = int(keys[u32(k)] >> 32)
        length, last = length + int(column != last), column
    lengths[wp.tid()] = length


@wp.kernel
def _list_blocks(
    bounds: wp.array[int],
    keys: wp.array[wp.int64],
    offsets: wp.array[int],
    columns: wp.array[int],
    starts: wp.array[int],
    order: wp.array[int],
) -> None:
    row = wp.tid()
    slot, last = offsets[row] - 1, int(-1)
    for k in range(bounds[row], bounds[row + 1]):
        key = keys[u32(k)]
        column = int(key >> 32)
        slot, last = slot + int(column != last), column
        columns[u32(slot)], starts[u32(slot + 1)], order[u32(k)] = column, k + 1, int(key)


def sort_by_counting(
    nrow: int, rows: wp.array, columns: wp.array, sorted_columns: wp.array, starts: wp.array
) -> tuple[wp.array, wp.array]:
    """The offsets and the order of a `Grouping`, whose other arrays it fills in."""
    device, (bounds, order) = rows.device, sort_by_row(nrow, rows, rows, sorted_columns)
    keys, lengths = wp.empty(rows.size, dtype=wp.int64, device=device), arrays.indices(nrow, device)
    arrays.launch_untaped(_sort_rows, nrow, [bounds, order, columns, keys, lengths], device)
    offsets = offsets_of(lengths)
    starts[:1].zero_()
    arrays.launch_untaped(_list_blocks, nrow, [bounds, keys, offsets, sorted_columns, starts, order], device)
    return offsets, order


@wp.kernel
def _sum_rows(
    bounds: wp.array[int],
    columns: wp.array[int],
    values: wp.array[Any],
    marks: wp.array2d[int],
    dense_rows: wp.array2d[Any],
    order: wp.array[int],
    sums: wp.array[Any],
    lengths: wp.array[int],
) -> None:
    """The results of a stretch follow each other from its first bound. Their columns replace `order`."""
    last_row, dense = marks[wp.tid()], dense_rows[wp.tid()]
    first, stop = stretch(lengths.shape[0], marks.shape[0], wp.tid())
    slot = bounds[first]
    for row in range(first, stop):
        begin = slot
        for k in range(bounds[u32(row)], bounds[u32(row + 1)]):
            triplet = u32(order[u32(k)])
            column, value = u32(columns[triplet]), values[triplet]
            if last_row[column] != row:
                last_row[column], order[u32(slot)], dense[column] = row, int(column), value
                slot += 1
            else:
                dense[column] = dense[column] + value
        sort_range(order, begin, slot)
        for k in range(begin, slot):
            sums[u32(k)] = dense[u32(order[u32(k)])]
        lengths[u32(row)] = slot - begin


@wp.kernel
def _close_gaps(
    parts: int,
    bounds: wp.array[int],
    offsets: wp.array[int],
    columns: wp.array[int],
    values: wp.array[Any],
    new_columns: wp.array[int],
    new_values: wp.array[Any],
) -> None:
    first, stop = stretch(offsets.shape[0] - 1, parts, wp.tid())
    gap = bounds[first] - offsets[first]
    for k in range(offsets[first], offsets[stop]):
        new_columns[u32(k)], new_values[u32(k)] = columns[u32(k + gap)], values[u32(k + gap)]


def can_sum_scalars(ncol: int, blocks: wp.array) -> bool:
    is_plain = blocks.device.is_cpu and blocks.shape[1:] == (1, 1) and not blocks.requires_grad
    return is_plain and marking_stretches(blocks.size, ncol) > 0


def sum_scalars(
    nrow: int,
    ncol: int,
    rows: wp.array,
    selected: wp.array,
    columns: wp.array,
    values: wp.array,
    new_columns: wp.array,
    sums: wp.array,
) -> wp.array:
    """Assembles without a `Grouping`, adding duplicates before a row is sorted. Uses up `selected`; gives offsets."""
    device, parts = rows.device, marking_stretches(rows.size, ncol)
    (bounds, order), lengths = sort_by_row(nrow, rows, selected, selected), arrays.indices(nrow, device)
    marks = wp.full((parts, ncol), -1, dtype=int, device=device)
    dense_rows = wp.empty((parts, ncol), dtype=values.dtype, device=device)
    # Fresh pages would cost more than a pass over the triplets.
    spaced = selected.view(values.dtype) if wp.types.type_size_in_bytes(values.dtype) == 4 else wp.empty_like(values)
    arrays.launch_untaped(
        _sum_rows, parts, [bounds, columns, values, marks, dense_rows, order, spaced, lengths], device
    )
    offsets = offsets_of(lengths)
    arrays.launch_untaped(_close_gaps, parts, [parts, bounds, offsets, order, spaced, new_columns, sums], device)
    return offsets
