"""Products of two sparse matrices."""

from __future__ import annotations

from typing import Any

import treadle as wp
from treadle.sparse import _arrays as arrays
from treadle.sparse import _storing as storing
from treadle.sparse._matrix import (
    BsrMatrix,
    from_arrays,
    pattern_of,
    require_matrix,
    require_same,
    split_scale,
    with_values,
)
from treadle.sparse._product_patterns import ProductPattern
from treadle.sparse._rows import find_column, offsets_of, row_end
from treadle.sparse._sums import added
from treadle.sparse._vector_products import check_tile_size

_MOST_UNROLLED_TERMS = 216  # in a product of two blocks


class bsr_mm_work_arrays:
    """Keeps the pattern of a product, for a later `bsr_mm` with `reuse_topology=True`."""

    def __init__(self) -> None:
        self._pattern: tuple[int, int, wp.array, wp.array] | None = None


@wp.kernel
def _multiply_blocks(
    x_offsets: wp.array[int],
    x_counts: wp.array[int],
    x_columns: wp.array[int],
    y_offsets: wp.array[int],
    y_counts: wp.array[int],
    y_columns: wp.array[int],
    offsets: wp.array[int],
    row_counts: wp.array[int],
    columns: wp.array[int],
    x: wp.array[Any],
    y: wp.array[Any],
    alpha: Any,
    sums: wp.array[Any],
) -> None:
    row = wp.tid()
    begin, end = offsets[row], row_end(offsets, row_counts, row)
    for a in range(x_offsets[row], row_end(x_offsets, x_counts, row)):
        inner, factor = x_columns[a], alpha * x[a]
        for b in range(y_offsets[inner], row_end(y_offsets, y_counts, inner)):
            slot = find_column(columns, begin, end, y_columns[b])
            if slot >= 0:
                sums[slot] = sums[slot] + factor * y[b]  # The row is this thread's own, so `+=` would be a waste.


@wp.kernel
def _multiply_entries(
    x_offsets: wp.array[int],
    x_counts: wp.array[int],
    x_columns: wp.array[int],
    y_offsets: wp.array[int],
    y_counts: wp.array[int],
    y_columns: wp.array[int],
    offsets: wp.array[int],
    row_counts: wp.array[int],
    columns: wp.array[int],
    x: wp.array3d[Any],
    y: wp.array3d[Any],
    alpha: Any,
    sums: wp.array3d[Any],
) -> None:
    """As `_multiply_blocks`, with a thread for each entry of a block."""
    row, i, j = wp.tid()
    begin, end = offsets[row], row_end(offsets, row_counts, row)
    for a in range(x_offsets[row], row_end(x_offsets, x_counts, row)):
        inner = x_columns[a]
        for b in range(y_offsets[inner], row_end(y_offsets, y_counts, inner)):
            slot = find_column(columns, begin, end, y_columns[b])
            if slot >= 0:
                total = sums.dtype(0)
                for k in range(x.shape[2]):
                    total += alpha * x[a, i, k] * y[b, k, j]
                sums[slot, i, j] = sums[slot, i, j] + total


@wp.kernel(enable_backward=False)
def _drop_if_too_many(total: wp.array[wp.int64], most: int, lengths: wp.array[int], veto: wp.array[int]) -> None:
    if total[0] > wp.int64(most):
        lengths[wp.tid()], veto[0] = 0, 1
        assert wp.tid() > 0, "a product has more blocks than its max_new_nnz"


def _multiply_into(product: BsrMatrix, x: BsrMatrix, y: BsrMatrix, alpha: Any) -> None:
    """Adds `alpha * x @ y`, within the pattern of `product`."""
    matrices, device = (x, y, product), product.device
    patterns = [array for matrix in matrices for array in pattern_of(matrix)]
    dim: tuple[int, ...]
    if x.block_size == y.block_size == 1:
        kernel, dim, views = _multiply_blocks, (x.nrow,), [arrays.as_scalars(each.values) for each in matrices]
    elif device.is_cpu and x.block_size * y.block_shape[1] <= _MOST_UNROLLED_TERMS:
        views = [each.values.view(wp.types.matrix(each.block_shape, each.scalar_type)) for each in matrices]
        kernel, dim = _multiply_blocks, (x.nrow,)
    else:
        kernel, dim, views = (
            _multiply_entries,
            (x.nrow, *product.block_shape),
            [each.scalar_values for each in matrices],
        )
    wp.launch(kernel, dim, [*patterns, *views[:2], alpha], views[2:], device=device)


def _product(x: BsrMatrix, y: BsrMatrix, alpha: Any, dtype: Any, most: int | None, veto: wp.array) -> BsrMatrix:
    device, pattern = x.device, ProductPattern(x, y, veto)
    lengths = pattern.count()
    total = storing.total_of(lengths)
    if device.is_capturing:
        assert most is not None
        count = most
        arrays.launch_untaped(_drop_if_too_many, x.nrow, [total, most, lengths, veto], device)
    else:
        arrays.require_indexable(count := int(total.numpy()[0]), "the product")
        if most is not None and count > most:
            raise ValueError(f"the product has {count} blocks, which exceeds max_new_nnz={most}")
    values = storing.new_values(count, dtype, device, x, y, clear=not pattern.multiplies)
    product = from_arrays(x.nrow, y.ncol, offsets_of(lengths), arrays.indices(count, device), values)
    pattern.fill(product, alpha)
    if not pattern.multiplies:
        _multiply_into(product, x, y, alpha)
    return product


def _product_again(x: BsrMatrix, y: BsrMatrix, alpha: Any, dtype: Any, work: bsr_mm_work_arrays | None) -> BsrMatrix:
    if work is None or work._pattern is None:
        raise ValueError("reuse_topology=True needs the 'work_arrays' of an earlier product")
    nrow, ncol, offsets, columns = work._pattern
    if (nrow, ncol, offsets.device) != (x.nrow, y.ncol, x.device):
        raise ValueError(f"'work_arrays' is from a product of {nrow} by {ncol} blocks on '{offsets.device}'")
    values = storing.new_values(columns.size, dtype, x.device, x, y, clear=True)
    product = from_arrays(nrow, ncol, wp.clone(offsets), wp.clone(columns), values)
    _multiply_into(product, x, y, alpha)
    return product


def _check_operands(x: BsrMatrix, y: BsrMatrix, z: BsrMatrix | None, beta: float, topology: str) -> None:
    for attribute in ("device", "scalar_type"):
        require_same(attribute, x=x, y=y, **({} if z is None else {"z": z}))
    if x.block_shape[1] != y.block_shape[0]:
        raise ValueError(f"blocks of shape {x.block_shape} cannot multiply blocks of shape {y.block_shape}")
    if x.ncol != y.nrow:
        raise ValueError(f"a matrix of shape {x.shape} cannot multiply one of shape {y.shape}")
    if z is None:
        if topology != "compact":
            raise ValueError(f"topology='{topology}' needs a matrix 'z'")
        return
    shape, block_shape = (x.shape[0], y.shape[1]), (x.block_shape[0], y.block_shape[1])
    if (z.shape, z.block_shape) != (shape, block_shape):
        raise ValueError(
            f"'z' must have the shape {shape} in blocks of {block_shape}, got {z.shape} in {z.block_shape}"
        )
    if z.requires_grad and wp.Tape.current() is not None:
        # The gradients of two matrices with different patterns would lie in one array.
        if z is x or z is y:
            raise NotImplementedError("on a tape, 'z' cannot be a factor of the product; use a new matrix")
        if z.values.retain_grad and beta != 0 and topology != "masked":
            raise NotImplementedError("on a tape, adding a product to values with retain_grad needs topology='masked'")


def bsr_mm(
    x: Any,
    y: Any,
    z: BsrMatrix | None = None,
    alpha: Any = 1.0,
    beta: Any = 0.0,
    work_arrays: bsr_mm_work_arrays | None = None,
    reuse_topology: bool = False,
    tile_size: int = 0,
    max_new_nnz: int | None = None,
    topology: str | None = None,
) -> BsrMatrix:
    """`z = alpha * x @ y + beta * z`. Returns `z`, which is new if none is given, and may be `x` or `y`.

    `reuse_topology` takes the pattern from the last product with these `work_arrays`. A capture must know the size of
    the result: from that, from `max_new_nnz`, which bounds the blocks of `x @ y`, or from a masked or padded `z`.
    """
    (x, x_scale), (y, y_scale) = split_scale("x", x), split_scale("y", y)
    topology, device = storing.checked_topology(topology), x.device
    if z is not None:
        require_matrix("z", z)
    beta = 0 if z is None else arrays.as_number("beta", beta)
    _check_operands(x, y, z, beta, topology)
    check_tile_size(tile_size, device)
    alpha = arrays.coefficient(x_scale * y_scale * arrays.as_number("alpha", alpha), x.scalar_type)
    most = None if max_new_nnz is None else arrays.checked_count("max_new_nnz", max_new_nnz)
    if reuse_topology and topology != "compact":
        raise ValueError(f"reuse_topology=True needs topology='compact', got '{topology}'")
    dtype = arrays.block_type_of((x.block_shape[0], y.block_shape[1]), x.scalar_type) if z is None else z.dtype

    if z is not None and topology == "masked":
        product = with_values(z, storing.new_values(z.nnz, dtype, device, x, y, clear=True))
        _multiply_into(product, x, y, alpha)
        storing.look_up(z, product, 1, beta)
        return z
    veto = storing.new_veto(device)
    if reuse_topology:
        product = _product_again(x, y, alpha, dtype, work_arrays)
    else:
        if device.is_capturing and most is None:
            if z is None or topology != "padded":
                raise RuntimeError("a captured product needs max_new_nnz, reuse_topology, or a masked or padded 'z'")
            most = z.nnz
        product = _product(x, y, alpha, dtype, most, veto)
        if work_arrays is not None:
            work_arrays._pattern = product.nrow, product.ncol, wp.clone(product.offsets), wp.clone(product.columns)
    if z is None:
        storing.note_replaced(product)
        return product
    result = added(product, 1, z, beta) if beta != 0 else product
    storing.store(z, result, topology, veto, is_update=beta != 0 or z is x or z is y)
    return z
