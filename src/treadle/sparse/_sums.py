"""Scaling and adding matrices."""

from __future__ import annotations

from typing import Any

import treadle as wp
from treadle.sparse import _arrays as arrays
from treadle.sparse import _storing as storing
from treadle.sparse._copies import bsr_copy
from treadle.sparse._matrix import BsrMatrix, from_arrays, pattern_of, require_matrix, require_same, split_scale
from treadle.sparse._rows import offsets_of, row_end


class bsr_axpy_work_arrays:
    """Accepted by `bsr_axpy`, which keeps nothing between calls."""


@wp.kernel(enable_backward=False)
def _merge_rows(
    x_offsets: wp.array[int],
    x_counts: wp.array[int],
    x_columns: wp.array[int],
    y_offsets: wp.array[int],
    y_counts: wp.array[int],
    y_columns: wp.array[int],
    lengths: wp.array[int],
    offsets: wp.array[int],
    columns: wp.array[int],
    terms: wp.array[wp.vec2i],
) -> None:
    """Without `offsets` it only counts. `terms` gets each block's places in `x` and `y`, or -1."""
    row, length = wp.tid(), int(0)
    a, a_end = x_offsets[row], row_end(x_offsets, x_counts, row)
    b, b_end = y_offsets[row], row_end(y_offsets, y_counts, row)
    while a < a_end or b < b_end:
        in_x = x_columns[a] if a < a_end else arrays.MOST_ENTRIES
        in_y = y_columns[b] if b < b_end else arrays.MOST_ENTRIES
        takes_x, takes_y = a < a_end and in_x <= in_y, b < b_end and in_y <= in_x
        if offsets.shape[0] > 0:
            columns[offsets[row] + length] = wp.min(in_x, in_y)
            terms[offsets[row] + length] = wp.vec2i(wp.where(takes_x, a, -1), wp.where(takes_y, b, -1))
        a, b, length = a + int(takes_x), b + int(takes_y), length + 1
    lengths[row] = length


@wp.kernel
def _add_terms(
    offsets: wp.array[int],
    terms: wp.array[wp.vec2i],
    x: wp.array3d[Any],
    alpha: Any,
    y: wp.array3d[Any],
    beta: Any,
    sums: wp.array3d[Any],
) -> None:
    slot, i, j = wp.tid()
    if slot < offsets[offsets.shape[0] - 1]:
        term, zero = terms[slot], sums.dtype(0)
        from_x = alpha * x[term[0], i, j] if term[0] >= 0 and alpha != zero else zero
        from_y = beta * y[term[1], i, j] if term[1] >= 0 and beta != zero else zero
        sums[slot, i, j] = from_x + from_y


def added(x: BsrMatrix, alpha: float, y: BsrMatrix, beta: float) -> BsrMatrix:
    """`alpha * x + beta * y` as a new matrix, with the blocks of `y`'s type."""
    device, nrow = y.device, y.nrow
    alpha, beta = (arrays.coefficient(factor, y.scalar_type) for factor in (alpha, beta))
    patterns, lengths = [*pattern_of(x), *pattern_of(y)], arrays.indices(nrow, device)
    arrays.launch_untaped(_merge_rows, nrow, [*patterns, lengths, None, None, None], device)
    count = min(x.nnz + y.nnz, nrow * y.ncol) if device.is_capturing else int(storing.total_of(lengths).numpy()[0])
    arrays.require_indexable(count, "the sum")
    offsets, columns = offsets_of(lengths), arrays.indices(count, device)
    terms, values = wp.empty(count, dtype=wp.vec2i, device=device), storing.new_values(count, y.dtype, device, x, y)
    arrays.launch_untaped(_merge_rows, nrow, [*patterns, lengths, offsets, columns, terms], device)
    inputs = [offsets, terms, x.scalar_values, alpha, y.scalar_values, beta]
    wp.launch(_add_terms, (count, *y.block_shape), inputs, [arrays.as_blocks(values)], device=device)
    return from_arrays(nrow, y.ncol, offsets, columns, values)


def bsr_scale(x: Any, alpha: Any) -> BsrMatrix:
    """Multiply a matrix in place, and return it."""
    x, scale = split_scale("x", x)
    scale *= arrays.as_number("alpha", alpha)
    if scale == 0:
        x.values.zero_()
    elif scale != 1:
        storing.copy_values(x, x, scale)
    return x


def bsr_axpy(
    x: Any,
    y: BsrMatrix | None = None,
    alpha: Any = 1.0,
    beta: Any = 1.0,
    work_arrays: bsr_axpy_work_arrays | None = None,
    topology: str | None = None,
) -> BsrMatrix:
    """`y = alpha * x + beta * y`. Returns `y`, which is new if none is given, and may be `x`."""
    (x, scale), topology = split_scale("x", x), storing.checked_topology(topology)
    alpha, beta = scale * arrays.as_number("alpha", alpha), arrays.as_number("beta", beta)
    if y is None:
        if topology != "compact":
            raise ValueError(f"topology='{topology}' needs a matrix 'y'")
        return bsr_copy(x * alpha)
    require_matrix("y", y)
    for attribute in ("device", "scalar_type", "block_shape", "shape"):
        require_same(attribute, x=x, y=y)
    if topology == "masked":
        storing.look_up(y, x, alpha, beta)
    elif beta == 0:
        wp.sparse.bsr_assign(y, x * alpha, topology=topology)
    else:
        storing.store(y, added(x, alpha, y, beta), topology, is_update=True)
    return y
