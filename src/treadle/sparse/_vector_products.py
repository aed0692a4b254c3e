"""Products of a sparse matrix with dense vectors."""

from __future__ import annotations

import functools
from typing import Any

import treadle as wp
from treadle.sparse import _arrays as arrays
from treadle.sparse._matrix import BsrMatrix, pattern_of, split_scale
from treadle.sparse._rows import row_end

ALGORITHMS = ("auto", "loop", "rows", "columns")


def summed_in(scalar: Any) -> Any:
    """The type in which products of these are added up."""
    return wp.float32 if scalar in (wp.float16, wp.bfloat16) else scalar


@wp.func
def _add_terms(
    total: Any, values: wp.array[Any], columns: wp.array[int], x: wp.array[Any], slot: Any, count: int
) -> Any:
    """Unsigned indices cannot count from the end, which saves a test."""
    for k in range(4):
        if k < count:
            total += type(total)(values[slot + wp.uint64(k)]) * type(total)(x[wp.uint32(columns[slot + wp.uint64(k)])])
    return total


@functools.cache
def _by_blocks(height: int, width: int, scalar: Any, is_padded: bool, reads_y: bool, is_trusted: bool) -> Any:
    """A kernel with a thread for each row of blocks, which sums in `scalar`. Rows are short, so each test counts."""
    block: Any = scalar
    wide: Any = scalar
    tall: Any = scalar
    if (height, width) != (1, 1):
        block = wp.types.matrix((height, width), scalar)
        wide, tall = wp.types.vector(width, scalar), wp.types.vector(height, scalar)

    @wp.kernel(module="unique", module_options={"check_bounds": False} if is_trusted else None)
    def multiply(
        offsets: wp.array[int],
        row_counts: wp.array[int],
        columns: wp.array[int],
        values: wp.array[Any],
        alpha: Any,
        x: wp.array2d[Any],
        beta: Any,
        y: wp.array2d[Any],
        z: wp.array2d[Any],
    ) -> None:
        vector, row = wp.tid()
        total, factors, begin = tall(0), x[vector], offsets[row]
        end = begin + row_counts[row] if wp.static(is_padded) else offsets[row + 1]
        if wp.static(is_trusted and height * width == 1):  # The loop's own work would be half of all.
            slot, stop = wp.uint64(wp.uint32(begin)), wp.uint64(wp.uint32(end))
            while slot + 4 <= stop:
                total, slot = _add_terms(total, values, columns, factors, slot, 4), slot + 4
            if slot + 2 <= stop:
                total, slot = _add_terms(total, values, columns, factors, slot, 2), slot + 2
            if slot < stop:
                total = _add_terms(total, values, columns, factors, slot, 1)
        else:
            for k in range(begin, end):
                total += block(values[k]) * wide(factors[columns[k]])
        total *= alpha
        if wp.static(reads_y):
            total += beta * tall(y[vector, row])
        z[vector, row] = z.dtype(total)

    return multiply


@wp.kernel
def _by_entries(
    offsets: wp.array[int],
    row_counts: wp.array[int],
    columns: wp.array[int],
    values: wp.array3d[Any],
    alpha: Any,
    x: wp.array3d[Any],
    beta: Any,
    y: wp.array3d[Any],
    z: wp.array3d[Any],
) -> None:
    """Has a thread for each row of scalars."""
    vector, row, i = wp.tid()
    total = type(alpha)(0)
    for slot in range(offsets[row], row_end(offsets, row_counts, row)):
        column = columns[slot]
        for j in range(values.shape[2]):
            total += type(alpha)(values[slot, i, j]) * type(alpha)(x[vector, column, j])
    total *= alpha
    if beta != type(beta)(0):
        total += beta * type(alpha)(y[vector, row, i])
    z[vector, row, i] = z.dtype(total)


@wp.kernel
def _scale(factor: Any, y: wp.array[Any], z: wp.array[Any]) -> None:
    z[wp.tid()] = z.dtype(factor * type(factor)(y[wp.tid()]))


def _set_scaled(beta: float, y: wp.array, z: wp.array) -> None:
    if beta == 0:
        z.zero_()
    elif beta != 1 or y is not z:
        wp.launch(_scale, z.size, [arrays.coefficient(beta, summed_in(z.dtype)), y], [z], device=z.device)


@wp.kernel
def _add_transposed(
    offsets: wp.array[int],
    row_counts: wp.array[int],
    columns: wp.array[int],
    values: wp.array3d[Any],
    alpha: Any,
    x: wp.array3d[Any],
    y: wp.array3d[Any],
) -> None:
    vector, row, j = wp.tid()
    for slot in range(offsets[row], row_end(offsets, row_counts, row)):
        total = type(alpha)(0)
        for i in range(values.shape[1]):
            total += type(alpha)(values[slot, i, j]) * type(alpha)(x[vector, row, i])
        y[vector, columns[slot], j] += y.dtype(alpha * total)


def multiply(
    A: BsrMatrix, x: wp.array, y: wp.array, z: wp.array, alpha: float, beta: float, count: int, is_trusted: bool = False
) -> None:
    """`z = alpha * A @ x + beta * y` for `count` vectors, each in a flat array of scalars. `x` must not overlap `z`.

    A trusted matrix has passed `checked_pattern`.
    """
    if alpha == 0:
        _set_scaled(beta, y, z)
        return
    (height, width), scalar, device = A.block_shape, summed_in(z.dtype), A.device
    form = height, width, scalar, A.row_counts is not None, beta != 0, is_trusted
    lengths = (A.ncol, width), (A.nrow, height), (A.nrow, height)
    dim: tuple[int, ...] = count, A.nrow
    if height == width == 1:
        kernel, values = _by_blocks(*form), arrays.as_scalars(A.values)
        x, y, z = x.reshape((count, A.ncol)), y.reshape(dim), z.reshape(dim)
    else:
        x, y, z = (each.reshape((count, *length)) for each, length in zip((x, y, z), lengths, strict=True))
        if device.is_cpu and height * width <= arrays.MOST_UNROLLED_ENTRIES:
            kernel, values = _by_blocks(*form), A.values
            x, y, z = (arrays.as_elements(v, wp.types.vector(v.shape[2], v.dtype), v.shape[:2]) for v in (x, y, z))
        else:
            kernel, values, dim = _by_entries, A.scalar_values, (*dim, height)
    alpha, beta = arrays.coefficient(alpha, scalar), arrays.coefficient(beta, scalar)
    wp.launch(kernel, dim, [*pattern_of(A), values, alpha, x, beta, y], [z], device=device)


def _multiply_transposed(A: BsrMatrix, x: wp.array, y: wp.array, alpha: float, beta: float, count: int) -> None:
    (height, width), scalar = A.block_shape, summed_in(y.dtype)
    factor = arrays.coefficient(alpha, scalar)
    _set_scaled(beta, y, y)
    if alpha != 0:
        inputs = [*pattern_of(A), A.scalar_values, factor, x.reshape((count, A.nrow, height))]
        wp.launch(_add_transposed, (count, A.nrow, width), inputs, [y.reshape((count, A.ncol, width))], device=A.device)


def check_tile_size(tile_size: int, device: wp.Device) -> None:
    if tile_size > 1 and device.is_cpu and not wp.config.enable_cpu_blocks:
        raise ValueError(f"tile_size={tile_size} asks for blocks of threads, which the CPU has with enable_cpu_blocks")


def check_vectors(name: str, vectors: Any, scalar: Any, device: wp.Device, length: int) -> None:
    arrays.require_array(name, vectors, device)
    if arrays.scalar_of(vectors.dtype) is not scalar:
        raise ValueError(f"'{name}' must hold {arrays.type_name(scalar)}, got {arrays.type_name(vectors.dtype)}")
    if arrays.scalar_count(vectors) != length:
        raise ValueError(f"'{name}' must have {length} scalars to fit the matrix, got {arrays.scalar_count(vectors)}")


def bsr_mv(
    A: Any,
    x: wp.array,
    y: wp.array | None = None,
    alpha: Any = 1.0,
    beta: Any = 0.0,
    transpose: bool = False,
    work_buffer: wp.array | None = None,
    tile_size: int = 0,
    algorithm: str = "auto",
) -> wp.array:
    """`y = alpha * A @ x + beta * y`. Returns `y`, which is new if none is given, and may be `x`.

    The vectors hold scalars or small vectors. An `x` of two dimensions may have a whole vector in each row, and then so
    has `y`. A term whose factor is zero is not read.
    """
    A, scale = split_scale("A", A)
    alpha, beta = scale * arrays.as_number("alpha", alpha), arrays.as_number("beta", beta)
    arrays.require_choice("algorithm", algorithm, ALGORITHMS)
    arrays.require_array("x", x)
    check_tile_size(0 if transpose else tile_size, A.device)
    (height, width), block_height = (A.shape[::-1], A.block_shape[1]) if transpose else (A.shape, A.block_shape[0])
    is_batch = x.ndim == 2 and x.shape[1] * wp.types.type_size(x.dtype) == width
    is_batch = is_batch and (x.shape[0] != 1 or algorithm != "auto")
    count = x.shape[0] if is_batch else 1
    check_vectors("x", x, A.scalar_type, A.device, count * width)
    if y is None:
        dtype = arrays.vector_type_of(1 if is_batch else block_height, A.scalar_type)
        shape, beta = (count, height) if is_batch else (height // block_height,), 0
        y = wp.empty(shape, dtype=dtype, device=A.device, requires_grad=A.requires_grad or x.requires_grad)
    check_vectors("y", y, A.scalar_type, A.device, count * height)

    source, target = arrays.as_scalars(wp.clone(x) if arrays.may_overlap(x, y) else x.contiguous()), y.contiguous()
    result = arrays.as_scalars(target)
    if transpose:
        _multiply_transposed(A, source, result, alpha, beta, count)
    else:
        multiply(A, source, result, result, alpha, beta, count)
    if target is not y:
        wp.copy(y, target)
    return y
