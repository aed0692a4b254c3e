"""Checks a whole pattern at once, for kernels that then use its indices many times without a check."""

from __future__ import annotations

import treadle as wp
from treadle import uint32 as u32
from treadle.sparse import _arrays as arrays
from treadle.sparse._matrix import BsrMatrix
from treadle.sparse._rows import row_end

wp.set_module_options({"enable_backward": False, "check_bounds": False})


@wp.kernel
def _check_rows(
    offsets: wp.array[int],
    row_counts: wp.array[int],
    columns: wp.array[int],
    capacity: int,
    ncol: int,
    must_rise: bool,
    ends: wp.array[int],
    veto: wp.array[int],
) -> None:
    """A bad row comes out empty, and sets the veto to one more than its number."""
    row = wp.tid()
    begin, end, least = offsets[row], row_end(offsets, row_counts, row), int(0)
    lowest, highest = int(0), u32(0)
    is_good = 0 <= begin <= end <= wp.min(capacity, offsets[row + 1])
    for slot in range(begin, wp.where(is_good, end, begin)):
        column = columns[u32(slot)]
        lowest, highest = wp.min(lowest, column - least), wp.max(highest, u32(column))
        least = wp.where(must_rise, column + 1, 0)
    is_good = is_good and lowest >= 0 and (begin == end or highest < u32(ncol))
    ends[row] = wp.where(is_good, end, begin)
    if not is_good:
        wp.atomic_max(veto, 0, row + 1)


@wp.kernel
def _require_good_rows(veto: wp.array[int]) -> None:
    assert veto[0] == 0, "a matrix has a row with bad offsets or columns"


def checked_pattern(name: str, matrix: BsrMatrix, must_rise: bool, veto: wp.array) -> list[wp.array]:
    """The beginnings and ends of its rows, and its columns."""
    device, capacity = matrix.device, min(matrix.nnz, matrix.columns.size, matrix.values.size)
    ends = arrays.indices(matrix.nrow, device)
    arguments = [matrix.offsets, matrix.row_counts, matrix.columns, capacity, matrix.ncol, must_rise, ends, veto]
    arrays.launch_untaped(_check_rows, matrix.nrow, arguments, device)
    if device.is_capturing:
        arrays.launch_untaped(_require_good_rows, 1, [veto], device)
    elif (row := int(veto.numpy()[0]) - 1) >= 0:
        raise IndexError(
            f"row {row} of '{name}' lies beyond its nnz, or has columns that are out of range or out of order; "
            "see notify_nnz_changed and bsr_compress"
        )
    return [matrix.offsets, ends, matrix.columns]
