"""The rows of an adaptive FSAI factor (Janna and Ferronato, 2011), each by one thread, in float64.

Row `i` has a *support* of columns, the first of which is `i`. With the matrix scaled to a unit diagonal, and cut down
to the support, the row solves `A z = e0`. The support grows by the lower columns in which `A z` is largest, and so does
a Cholesky factor. Keeping that order makes a refit meet the same pivots as the search did.
"""

from __future__ import annotations

import functools
from typing import Any

import treadle as wp
from treadle import float64 as f64
from treadle.sparse._rows import bsr_block_index, row_end

wp.set_module_options({"enable_backward": False})

# Places in the arrays of counts.
MISMATCHED, BAD_DIAGONALS, FAILED, REGULARISED = range(4)
TRUNCATED, LOST = 1, 2

_NO_COLUMN = 2**31 - 1
_OPTIONS: dict[str, Any] = {"module": "unique", "module_options": {"cpu_vectorize": False}, "enable_backward": False}


@wp.struct
class Pattern:
    offsets: wp.array[int]
    row_counts: wp.array[int]
    columns: wp.array[int]
    scales: wp.array[f64]  # to a unit diagonal; zero where that is not positive


@wp.func
def _entry(A: Pattern, values: wp.array3d[Any], row: int, column: int) -> f64:
    size = values.shape[1]
    slot = bsr_block_index(row // size, column // size, A.offsets, A.columns, A.row_counts)
    return f64(values[slot, row % size, column % size]) if slot >= 0 else f64(0)


@wp.kernel
def find_scales(A: Pattern, values: wp.array3d[Any], counts: wp.array[int]) -> None:
    diagonal = _entry(A, values, wp.tid(), wp.tid())
    is_good = diagonal > f64(0) and wp.isfinite(diagonal)
    A.scales[wp.tid()] = wp.where(is_good, f64(1) / wp.sqrt(diagonal), f64(0))
    if not is_good:
        counts[BAD_DIAGONALS] += 1


@wp.func
def _extend_factor(
    A: Pattern, values: wp.array3d[Any], support: wp.array[int], k: int, column: int, factor: wp.array[f64]
) -> f64:
    """Fills in row `k` of the packed triangle, but for its diagonal, and gives the pivot."""
    row, pivot = k * (k + 1) // 2, f64(1)
    for j in range(k):
        other = j * (j + 1) // 2
        total = _entry(A, values, column, support[j]) * A.scales[column] * A.scales[support[j]]
        for m in range(j):
            total -= factor[row + m] * factor[other + m]
        total /= factor[other + j]
        factor[row + j], pivot = total, pivot - total * total
    return pivot


@wp.func
def _solve(factor: wp.array[f64], size: int, z: wp.array[f64]) -> None:
    for k in range(size):
        row, total = k * (k + 1) // 2, f64(k == 0)
        for j in range(k):
            total -= factor[row + j] * z[j]
        z[k] = total / factor[row + k]
    for k in range(size - 1, -1, -1):
        row = k * (k + 1) // 2
        known = z[k] / factor[row + k]
        z[k] = known
        for j in range(k):
            z[j] = z[j] - factor[row + j] * known


@wp.func
def _column_at(A: Pattern, size: int, cursor: wp.vec3i) -> int:
    """A cursor along a row of scalars has a block's place, a column within it, and the end of the row."""
    return A.columns[cursor[0]] * size + cursor[1] if cursor[0] < cursor[2] else _NO_COLUMN


@wp.func
def _best_columns(
    A: Pattern,
    values: wp.array3d[Any],
    support: wp.array[int],
    size: int,
    z: wp.array[f64],
    cursors: wp.array[wp.vec3i],
    wanted: int,
    scores: wp.array[f64],
) -> int:
    """Merges the rows of the support, and appends the best columns to it, best first. Gives their number."""
    width, column, found = values.shape[1], int(_NO_COLUMN), int(0)
    for k in range(size):
        row = support[k] // width
        cursors[k] = wp.vec3i(A.offsets[row], 0, row_end(A.offsets, A.row_counts, row))
        column = wp.min(column, _column_at(A, width, cursors[k]))
    while column < support[0]:
        total, is_new, following = f64(0), bool(True), int(_NO_COLUMN)
        for k in range(size):
            cursor, row = cursors[k], support[k]
            if _column_at(A, width, cursor) == column:
                total += f64(values[cursor[0], row % width, cursor[1]]) * A.scales[row] * z[k]
                is_last = cursor[1] + 1 == width
                cursor = wp.vec3i(cursor[0] + int(is_last), wp.where(is_last, 0, cursor[1] + 1), cursor[2])
                cursors[k] = cursor
            is_new, following = is_new and row != column, wp.min(following, _column_at(A, width, cursor))
        score = wp.abs(total) * A.scales[column]
        if is_new and score > f64(0) and (found < wanted or score > scores[wanted - 1]):
            found = wp.min(found + 1, wanted)
            place = found - 1
            while place > 0 and scores[place - 1] < score:
                scores[place], support[size + place] = scores[place - 1], support[size + place - 1]
                place -= 1
            scores[place], support[size + place] = score, column
        column = following
    return found


@functools.cache
def kernels_for(room: int) -> tuple[Any, Any]:
    """For supports of up to `room` columns: the kernels that choose them, and that compute their values."""
    triangle = room * (room + 1) // 2

    @wp.kernel(**_OPTIONS)
    def choose(
        A: Pattern,
        values: wp.array3d[Any],
        is_ready: wp.array[int],
        step: int,
        tolerance: f64,
        floor: f64,
        supports: wp.array2d[int],
        sizes: wp.array[int],
        counts: wp.array[int],
    ) -> None:
        if is_ready[0] != 0:
            return
        support, size, is_growing = supports[wp.tid()], int(1), A.scales[wp.tid()] > f64(0)
        factor, z, scores = wp.zeros(triangle, f64), wp.zeros(room, f64), wp.zeros(room, f64)
        cursors = wp.zeros(room, wp.vec3i)
        support[0], factor[0], z[0] = wp.tid(), f64(1), f64(1)
        while is_growing and size < supports.shape[1]:
            found = _best_columns(A, values, support, size, z, cursors, wp.min(step, supports.shape[1] - size), scores)
            is_growing, before = found > 0, z[0]
            for _ in range(found):
                pivot = _extend_factor(A, values, support, size, support[size], factor)
                if not pivot > floor:
                    counts[TRUNCATED] += 1
                    is_growing = False
                    break
                factor[size * (size + 3) // 2] = wp.sqrt(pivot)
                size += 1
            _solve(factor, size, z)
            is_growing = is_growing and (tolerance == f64(0) or f64(1) - before / z[0] > tolerance)
        sizes[wp.tid()] = size

    @wp.kernel(**_OPTIONS)
    def fit(
        A: Pattern,
        values: wp.array3d[Any],
        floor: f64,
        regularises: bool,
        supports: wp.array2d[int],
        sizes: wp.array[int],
        rows: wp.array2d[Any],
        counts: wp.array[int],
    ) -> None:
        """A row that fails is left with its diagonal."""
        support, size, row = supports[wp.tid()], sizes[wp.tid()], rows[wp.tid()]
        factor, z = wp.zeros(triangle, f64), wp.zeros(room, f64)
        is_good, is_raised = bool(True), bool(False)
        for k in range(size):
            pivot = _extend_factor(A, values, support, k, support[k], factor)
            is_good = is_good and A.scales[support[k]] > f64(0) and wp.isfinite(pivot)
            is_raised = is_raised or pivot <= floor
            factor[k * (k + 3) // 2] = wp.sqrt(wp.max(pivot, floor))
        _solve(factor, size, z)
        for k in range(size):
            row[k] = rows.dtype(z[k] / wp.sqrt(z[0]) * A.scales[support[k]])
            is_good = is_good and wp.isfinite(row[k])
        if not (is_good and row[0] > rows.dtype(0)) or (is_raised and not regularises):
            counts[FAILED] += 1
            for k in range(size):
                row[k] = rows.dtype(0)
            diagonal = rows.dtype(A.scales[wp.tid()])
            row[0] = wp.where(diagonal > rows.dtype(0) and wp.isfinite(diagonal), diagonal, rows.dtype(1))
        elif is_raised:
            counts[REGULARISED] += 1

    return choose, fit
