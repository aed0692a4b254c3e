"""The pattern of a product of matrices, row by row (Gustavson's algorithm): once to count, and once to list.

On the CPU each worker marks the columns that a row reaches in an array as wide as the matrix. A GPU has too many
threads for that, and some matrices are too wide. There a thread merges the rows of `y` through a heap, which needs no
more memory than `x` has blocks.

Both patterns are checked first, because checking each index as it is used would double the time.
"""

from __future__ import annotations

import functools
from typing import Any

import treadle as wp
from treadle import uint32 as u32
from treadle.sparse import _arrays as arrays
from treadle.sparse._matrix import BsrMatrix
from treadle.sparse._rows import marking_stretches, sort_range, stretch
from treadle.sparse._validation import checked_pattern

_OPTIONS = {"cpu_vectorize": False, "enable_backward": False, "check_bounds": False}
wp.set_module_options(_OPTIONS)


@wp.kernel
def _count_by_marking(
    x_offsets: wp.array[int],
    x_ends: wp.array[int],
    x_columns: wp.array[int],
    y_offsets: wp.array[int],
    y_ends: wp.array[int],
    y_columns: wp.array[int],
    marks: wp.array2d[int],
    lengths: wp.array[int],
) -> None:
    last_row = marks[wp.tid()]
    first, stop = stretch(lengths.shape[0], marks.shape[0], wp.tid())
    for row in range(first, stop):
        begin, end, length = x_offsets[row], x_ends[row], int(0)
        if end - begin == 1:  # So an outer product that is too large is refused at once.
            length, end = y_ends[x_columns[begin]] - y_offsets[x_columns[begin]], begin
        for a in range(begin, end):
            inner = u32(x_columns[u32(a)])
            for b in range(y_offsets[inner], y_ends[inner]):
                column = u32(y_columns[u32(b)])
                length += int(last_row[column] != row)
                last_row[column] = row
        lengths[row] = length


@functools.cache
def _list_by_marking(multiplies: bool) -> Any:
    """A kernel that lists the columns, and with the same walk may sum a product of scalars."""

    @wp.kernel(module="unique", module_options=_OPTIONS)
    def list_by_marking(
        x_offsets: wp.array[int],
        x_ends: wp.array[int],
        x_columns: wp.array[int],
        y_offsets: wp.array[int],
        y_ends: wp.array[int],
        y_columns: wp.array[int],
        marks: wp.array2d[int],
        offsets: wp.array[int],
        columns: wp.array[int],
        x: wp.array[Any],
        y: wp.array[Any],
        alpha: Any,
        dense_rows: wp.array2d[Any],
        values: wp.array[Any],
    ) -> None:
        last_row, sums = marks[wp.tid()], dense_rows[wp.tid()]
        first, stop = stretch(offsets.shape[0] - 1, marks.shape[0], wp.tid())
        for row in range(first, stop):
            slot = offsets[row]
            if slot < offsets[row + 1]:
                for a in range(x_offsets[row], x_ends[row]):
                    inner, factor = u32(x_columns[u32(a)]), alpha
                    if wp.static(multiplies):
                        factor *= x[u32(a)]
                    for b in range(y_offsets[inner], y_ends[inner]):
                        column = u32(y_columns[u32(b)])
                        if wp.static(multiplies):
                            sums[column] = sums[column] + factor * y[u32(b)]
                        if last_row[column] != row:
                            last_row[column], columns[u32(slot)] = row, int(column)
                            slot += 1
                sort_range(columns, offsets[row], slot)
                if wp.static(multiplies):
                    for k in range(offsets[row], slot):
                        column = u32(columns[u32(k)])
                        values[u32(k)], sums[column] = sums[column], sums.dtype(0)

    return list_by_marking


@wp.func
def _sift_down(heap: wp.array[wp.vec3i], base: int, size: int, place: int, cursor: wp.vec3i) -> None:
    while place < size // 2:
        child = 2 * place + 1
        if child + 1 < size and heap[base + child + 1][0] < heap[base + child][0]:
            child += 1
        if heap[base + child][0] >= cursor[0]:
            break
        heap[base + place] = heap[base + child]
        place = child
    heap[base + place] = cursor


@wp.kernel
def _merge_by_heap(
    x_offsets: wp.array[int],
    x_ends: wp.array[int],
    x_columns: wp.array[int],
    y_offsets: wp.array[int],
    y_ends: wp.array[int],
    y_columns: wp.array[int],
    heap: wp.array[wp.vec3i],
    lengths: wp.array[int],
    offsets: wp.array[int],
    columns: wp.array[int],
) -> None:
    """Without `offsets` it only counts. A cursor into a row of `y` has its next column, its place and its end."""
    row, is_listing = wp.tid(), offsets.shape[0] > 0
    if is_listing and offsets[row] == offsets[row + 1]:
        return
    base, size = x_offsets[row], int(0)
    for a in range(base, x_ends[row]):
        begin, end = y_offsets[x_columns[a]], y_ends[x_columns[a]]
        if begin < end:
            heap[base + size] = wp.vec3i(y_columns[begin], begin, end)
            size += 1
    for place in range(size // 2 - 1, -1, -1):
        _sift_down(heap, base, size, place, heap[base + place])
    length, last = int(0), int(-1)
    while size > 0:
        cursor = heap[base]
        if cursor[0] != last:
            if is_listing:
                columns[offsets[row] + length] = cursor[0]
            length, last = length + 1, cursor[0]
        if cursor[1] + 1 < cursor[2]:
            cursor = wp.vec3i(y_columns[cursor[1] + 1], cursor[1] + 1, cursor[2])
        else:
            size -= 1
            cursor = heap[base + size]
        _sift_down(heap, base, size, 0, cursor)
    if not is_listing:
        lengths[row] = length


class ProductPattern:
    """Finds the blocks of `x @ y`. Listing skips a row whose offsets leave it no room."""

    def __init__(self, x: BsrMatrix, y: BsrMatrix, veto: wp.array) -> None:
        self._x, self._y, self._device = x, y, x.device
        right = checked_pattern("y", y, True, veto)
        self._patterns = [*(right if x is y else checked_pattern("x", x, False, veto)), *right]
        self._stretches = marking_stretches(x.nnz + y.nnz, y.ncol) if x.device.is_cpu else 0
        is_plain = x.block_size == y.block_size == 1 and not (x.requires_grad or y.requires_grad)
        self.multiplies = is_plain and self._stretches > 0  # whether `fill` gives the values too

    def _marks(self) -> wp.array:
        return wp.full((self._stretches, self._y.ncol), -1, dtype=int, device=self._device)

    def _merge(self, lengths: wp.array | None, offsets: wp.array | None, columns: wp.array | None) -> None:
        heap = wp.empty(self._x.nnz, dtype=wp.vec3i, device=self._device)
        arguments = [*self._patterns, heap, lengths, offsets, columns]
        arrays.launch_untaped(_merge_by_heap, self._x.nrow, arguments, self._device)

    def count(self) -> wp.array:
        """The number of blocks in each row."""
        lengths = arrays.indices(self._x.nrow, self._device)
        if self._stretches:
            arguments = [*self._patterns, self._marks(), lengths]
            arrays.launch_untaped(_count_by_marking, self._stretches, arguments, self._device)
        else:
            self._merge(lengths, None, None)
        return lengths

    def fill(self, product: BsrMatrix, alpha: Any) -> None:
        if not self._stretches:
            self._merge(None, product.offsets, product.columns)
            return
        if self.multiplies:
            x, y, values = (arrays.as_scalars(matrix.values) for matrix in (self._x, self._y, product))
        else:
            x = y = values = arrays.indices(0, self._device)
        shape = self._stretches, self._y.ncol * self.multiplies
        sums = [x, y, alpha if self.multiplies else 0, wp.zeros(shape, dtype=x.dtype, device=self._device), values]
        arguments = [*self._patterns, self._marks(), product.offsets, product.columns, *sums]
        arrays.launch_untaped(_list_by_marking(self.multiplies), self._stretches, arguments, self._device)
