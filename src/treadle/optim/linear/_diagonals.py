"""Storage by diagonals (DIA), which a solver on the CPU uses for a matrix whose entries fill a few of them.

Neighbouring rows then read neighbouring entries and unknowns, so a product is vector code and needs no indices.
"""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np

import treadle as wp
from treadle import uint32 as u32
from treadle.sparse import BsrMatrix
from treadle.sparse import _arrays as arrays

wp.set_module_options({"enable_backward": False, "check_bounds": False})  # The caller has checked the pattern.

_LEAST_ROWS = 2048
_MOST_PLACES_PER_ENTRY = 2  # so the copy takes no more memory than the matrix
_SAMPLED_ROWS, _GOLDEN_RATIO = 64, (5**0.5 - 1) / 2  # Even steps might all fall on the border of a grid.
_SCALAR: dict[str, Any] = {"cpu_vectorize": False, "check_bounds": False}


@wp.kernel(module="unique", module_options=_SCALAR, enable_backward=False)
def _spread(
    offsets: wp.array[int],
    ends: wp.array[int],
    columns: wp.array[int],
    values: wp.array[Any],
    numbers: wp.array[int],
    diagonals: wp.array2d[Any],
    strays: wp.array[int],
) -> None:
    """`numbers` has the row of `diagonals` for each shift from `1 - size` up, or -1."""
    row, last = wp.tid(), diagonals.shape[1] - 1
    for slot in range(offsets[row], ends[row]):
        number = numbers[u32(columns[u32(slot)] - row + last)]
        if number >= 0:
            diagonals[u32(number), row] = diagonals[u32(number), row] + values[u32(slot)]
        else:
            wp.atomic_max(strays, 0, 1)


@wp.kernel
def _multiply(
    shifts: wp.array[int], diagonals: wp.array2d[Any], alpha: Any, x: wp.array2d[Any], z: wp.array2d[Any]
) -> None:
    vector, row = wp.tid()
    total = type(alpha)(0)
    for number in range(shifts.shape[0]):
        column = row + shifts[number]
        if 0 <= column < x.shape[1]:
            total += diagonals[number, row] * x[vector, column]
    z[vector, row] = alpha * total


class Diagonals(NamedTuple):
    """`values[d, row]` is the entry in the column `row + shifts[d]`. Shifts rise, so sums round as they do by rows."""

    shifts: wp.array
    values: wp.array

    def multiply(self, alpha: float, x: wp.array, z: wp.array, count: int) -> None:
        dim = count, self.values.shape[1]
        arguments = [*self, self.values.dtype(alpha), x.reshape(dim), z.reshape(dim)]
        wp.launch(_multiply, dim, arguments, device=z.device)


def by_diagonals(A: BsrMatrix, pattern: list[wp.array]) -> Diagonals | None:
    """A copy of a square matrix, if that would be quicker. `pattern` is from `checked_pattern`."""
    size, device = A.nrow, A.device
    if A.dtype not in (wp.float32, wp.float64) or not _LEAST_ROWS <= size <= arrays.MOST_ENTRIES // 2:
        return None
    # A sample of the rows names the diagonals, so other matrices are turned away at little cost.
    begins, ends, columns = (each.numpy() for each in pattern)
    rows = (np.arange(_SAMPLED_ROWS) * _GOLDEN_RATIO % 1 * size).astype(int)
    found = np.concatenate([columns[begins[row] : ends[row]] - row for row in rows])
    shifts = np.unique(found).astype(np.int32)
    if not 0 < shifts.size * size <= _MOST_PLACES_PER_ENTRY * int((ends - begins[:size]).sum()):
        return None
    numbers = np.full(2 * size - 1, -1, np.int32)
    numbers[shifts + (size - 1)] = np.arange(shifts.size)
    values, strays = wp.zeros((shifts.size, size), dtype=A.dtype, device=device), wp.zeros(1, dtype=int, device=device)
    arguments = [*pattern, A.values, wp.array(numbers, device=device, copy=False), values, strays]
    wp.launch(_spread, size, arguments, device=device)
    return None if strays.numpy()[0] else Diagonals(wp.array(shifts, device=device), values)
