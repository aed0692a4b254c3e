"""Zero and diagonal matrices."""

from __future__ import annotations

from typing import Any

import numpy as np

import treadle as wp
from treadle.sparse import _arrays as arrays
from treadle.sparse import _storing as storing
from treadle.sparse._matrix import (
    BsrMatrix,
    bsr_matrix_t,
    from_arrays,
    pattern_of,
    require_matrix,
    reserve,
    split_scale,
)
from treadle.sparse._rows import bsr_block_index, offsets_of


@wp.kernel(enable_backward=False)
def _ramp(step: int, last: int, out: wp.array[int]) -> None:
    out[wp.tid()] = wp.min(wp.tid(), last) * step


@wp.kernel(enable_backward=False)
def _extend(offsets: wp.array[int], nrow: int, out: wp.array[int]) -> None:
    out[wp.tid()] = offsets[wp.min(wp.tid(), nrow)]


@wp.kernel
def _diagonal(
    offsets: wp.array[int],
    row_counts: wp.array[int],
    columns: wp.array[int],
    values: wp.array3d[Any],
    scale: Any,
    out: wp.array3d[Any],
) -> None:
    row, i, j = wp.tid()
    slot = bsr_block_index(row, row, offsets, columns, row_counts)
    out[row, i, j] = scale * values[slot, i, j] if slot >= 0 else values.dtype(0)


def ramp(count: int, step: int, last: int, device: wp.Device) -> wp.array:
    """0, `step`, `2 * step` and so on, which stay at `last * step`."""
    out = arrays.indices(count, device)
    arrays.launch_untaped(_ramp, count, [step, last, out], device)
    return out


def _checked_size(nrow: Any, ncol: Any) -> tuple[int, int]:
    nrow = arrays.checked_count("rows_of_blocks", nrow, most=arrays.MOST_ENTRIES - 1)
    return nrow, arrays.checked_count("cols_of_blocks", ncol)


def bsr_zeros(
    rows_of_blocks: int,
    cols_of_blocks: int,
    block_type: Any,
    device: wp.DeviceLike = None,
    *,
    topology: str | None = None,
    row_capacity: int | wp.array | None = None,
    nnz_capacity: int | None = None,
) -> BsrMatrix:
    """A matrix without blocks. `block_type` is a scalar or matrix type. The other options are as for `bsr_set_zero`."""
    matrix, device = bsr_matrix_t(block_type)(), wp.get_device(device)
    if topology is None and row_capacity is not None:
        topology = "padded"
    topology = storing.checked_topology(topology, ("compact", "padded"))
    matrix.offsets, matrix.columns = wp.zeros(1, dtype=int, device=device), arrays.indices(0, device)
    matrix.values = wp.empty(0, dtype=block_type, device=device)
    options = {"topology": topology, "row_capacity": row_capacity, "nnz_capacity": nnz_capacity}
    bsr_set_zero(matrix, *_checked_size(rows_of_blocks, cols_of_blocks), **options)  # type: ignore[arg-type]
    return matrix


bsr_zeros.__module__ = "treadle.sparse"  # Pickles of matrices name it.


def _padded_offsets(bsr: BsrMatrix, nrow: int, row_capacity: Any, nnz_capacity: int | None) -> tuple[wp.array, int]:
    """The offsets, and a bound on the last one."""
    device = bsr.device
    if row_capacity is None:
        offsets = arrays.indices(nrow + 1, device)
        arrays.launch_untaped(_extend, nrow + 1, [bsr.offsets, bsr.nrow, offsets], device)
        return offsets, bsr.nnz
    if not isinstance(row_capacity, wp.array):
        each = arrays.checked_count("row_capacity", row_capacity)
        arrays.require_indexable(each * nrow, "the matrix")
        return ramp(nrow + 1, each, nrow, device), each * nrow
    arrays.require_indices("row_capacity", row_capacity, device)
    if row_capacity.size != nrow:
        raise ValueError(f"'row_capacity' must have {nrow} elements, one for each row, got {row_capacity.size}")
    if device.is_capturing:
        if nnz_capacity is None:
            raise RuntimeError("while a graph is captured, an array as 'row_capacity' needs 'nnz_capacity' too")
        return offsets_of(row_capacity), nnz_capacity
    capacities = row_capacity.numpy()
    if nrow and capacities.min() < 0:
        raise ValueError(f"'row_capacity' must not be negative, got {capacities.min()}")
    arrays.require_indexable(total := int(capacities.sum(dtype=np.int64)), "the matrix")
    return offsets_of(row_capacity), max(total, nnz_capacity or 0)


def _refilled(old: wp.array | None, new: wp.array) -> wp.array:
    """`old` with the contents of `new` if it has room, since graphs and views may hold it."""
    if old is None or old.size < new.size:
        return new
    if new.size:
        wp.copy(old, new, count=new.size)
    return old


def bsr_set_zero(
    bsr: BsrMatrix,
    rows_of_blocks: int | None = None,
    cols_of_blocks: int | None = None,
    *,
    topology: str = "compact",
    row_capacity: int | wp.array | None = None,
    nnz_capacity: int | None = None,
) -> None:
    """Clear a matrix, and perhaps resize it.

    "masked" keeps its blocks, as zeros. "padded" keeps the room in each row, or gives it room for `row_capacity`
    blocks, which is a number or an array. `nnz_capacity` makes room for that many in all.
    """
    require_matrix("bsr", bsr)
    topology, device = storing.checked_topology(topology), bsr.device
    nrow, ncol = _checked_size(
        bsr.nrow if rows_of_blocks is None else rows_of_blocks, bsr.ncol if cols_of_blocks is None else cols_of_blocks
    )
    if row_capacity is not None and topology != "padded":
        raise ValueError(f"'row_capacity' needs topology='padded', got '{topology}'")
    if topology == "masked":
        if (nrow, ncol) != (bsr.nrow, bsr.ncol):
            raise ValueError("topology='masked' keeps the pattern, so it cannot resize the matrix")
        bsr.values.zero_()
        return
    nnz_capacity = None if nnz_capacity is None else arrays.checked_count("nnz_capacity", nnz_capacity)
    if topology == "compact":
        offsets, nnz, counts = wp.zeros(nrow + 1, dtype=int, device=device), 0, None
    else:
        offsets, nnz = _padded_offsets(bsr, nrow, row_capacity, nnz_capacity)
        counts = _refilled(bsr.row_counts, wp.zeros(nrow, dtype=int, device=device))
        bsr._status  # noqa: B018  If a capture allocated it, each replay would clear it.
    reserve(bsr, max(nnz, nnz_capacity or 0))
    bsr.offsets, bsr.row_counts = _refilled(bsr.offsets, offsets), counts
    bsr.nrow, bsr.ncol, bsr.nnz = nrow, ncol, nnz
    storing.note_replaced(bsr)


def _diagonal_size(nrow: int | None, ncol: int | None, diag: Any, otherwise: tuple[int, int] | None) -> tuple[int, int]:
    if nrow is not None or ncol is not None:
        return _checked_size(ncol if nrow is None else nrow, nrow if ncol is None else ncol)
    if isinstance(diag, wp.array):
        return diag.shape[0], diag.shape[0]
    if otherwise is None:
        raise ValueError("unless 'diag' is an array, the size must be given as 'rows_of_blocks' or 'cols_of_blocks'")
    return otherwise


def bsr_set_diag(A: BsrMatrix, diag: Any, rows_of_blocks: int | None = None, cols_of_blocks: int | None = None) -> None:
    """Make `A` block diagonal. `diag` is an array of blocks, one block for all, or None for zeros.

    Its size is the given one, or else that of the array, or else stays.
    """
    require_matrix("A", A)
    nrow, ncol = _diagonal_size(rows_of_blocks, cols_of_blocks, diag, (A.nrow, A.ncol))
    count, device = min(nrow, ncol), A.device
    if isinstance(diag, wp.array):
        arrays.require_array("diag", diag, device)
        if diag.ndim != 1 or diag.size < count or not wp.types.types_equal(diag.dtype, A.dtype):
            raise ValueError(
                f"'diag' must have {count} blocks of {arrays.type_name(A.dtype)}, "
                f"got {arrays.type_name(diag.dtype)} in the shape {diag.shape}"
            )
        values = storing.new_values(count, A.dtype, device, diag)
        if count:
            wp.copy(values, diag[:count])
    else:
        values = wp.full(count, 0 if diag is None else diag, dtype=A.dtype, device=device)
    result = from_arrays(nrow, ncol, ramp(nrow + 1, 1, count, device), ramp(count, 1, count, device), values)
    storing.store(A, result, "compact")


def bsr_diag(
    diag: Any = None,
    rows_of_blocks: int | None = None,
    cols_of_blocks: int | None = None,
    block_type: Any = None,
    device: wp.DeviceLike = None,
) -> BsrMatrix:
    """A new matrix, as `bsr_set_diag` fills it. `block_type` is needed only without `diag`."""
    size = _diagonal_size(rows_of_blocks, cols_of_blocks, diag, None)
    if isinstance(diag, wp.array):
        block_type, device = diag.dtype, diag.device
    elif isinstance(diag, np.ndarray | np.generic):
        scalar = wp.dtype_from_numpy(diag.dtype)
        block_type = block_type or (wp.types.matrix(diag.shape, scalar) if diag.ndim == 2 else scalar)
    elif diag is not None:
        block_type = (block_type or type(diag)) if type(diag) in (int, float) else type(diag)
    elif block_type is None:
        raise ValueError("without 'diag', 'block_type' must be given")
    matrix = bsr_zeros(*size, block_type, device)
    bsr_set_diag(matrix, diag, *size)
    return matrix


def bsr_set_identity(A: BsrMatrix, rows_of_blocks: int | None = None) -> None:
    """Put ones on the diagonal and nothing elsewhere. `rows_of_blocks` makes it square, of that size."""
    require_matrix("A", A)
    height, width = A.block_shape
    if height != width:
        raise ValueError(f"an identity needs square blocks, got the shape {A.block_shape}")
    bsr_set_diag(A, 1 if height == 1 else A.dtype(np.eye(height, dtype=int).tolist()), rows_of_blocks, rows_of_blocks)


def bsr_identity(rows_of_blocks: int, block_type: Any, device: wp.DeviceLike = None) -> BsrMatrix:
    """A new identity matrix."""
    matrix = bsr_zeros(rows_of_blocks, rows_of_blocks, block_type, device)
    bsr_set_identity(matrix)
    return matrix


def bsr_get_diag(A: Any, out: wp.array | None = None) -> wp.array:
    """The blocks on the diagonal, with zeros for those that are not stored."""
    A, scale = split_scale("A", A)
    count = min(A.nrow, A.ncol)
    if out is None:
        out = storing.new_values(count, A.dtype, A.device, A)
    arrays.require_array("out", out, A.device)
    if out.ndim != 1 or out.size < count or not (out.is_contiguous and wp.types.types_equal(out.dtype, A.dtype)):
        raise ValueError(f"'out' must be contiguous, with room for {count} blocks of {arrays.type_name(A.dtype)}")
    values = wp.clone(A.values) if arrays.may_overlap(out, A.values) else A.values
    inputs = [*pattern_of(A), arrays.as_blocks(values), arrays.coefficient(scale, A.scalar_type)]
    wp.launch(_diagonal, (count, *A.block_shape), inputs, [arrays.as_blocks(out)], device=A.device)
    return out
