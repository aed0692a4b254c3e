"""Copies of a matrix: converted, with other blocks, transposed or compressed."""

from __future__ import annotations

from typing import Any

import treadle as wp
from treadle.sparse import _arrays as arrays
from treadle.sparse import _storing as storing
from treadle.sparse._creation import bsr_zeros
from treadle.sparse._grouping import group
from treadle.sparse._matrix import BsrMatrix, from_arrays, require_matrix, require_same, split_scale
from treadle.sparse._rows import offsets_of
from treadle.sparse._triplets import assemble, select


@wp.func
def _covering(index: int, part: int, size: int, new_size: int) -> int:
    """Along one axis, the new block that holds this part of an old one."""
    return index * (size // new_size) + part if size >= new_size else index // (new_size // size)


@wp.kernel(enable_backward=False)
def _covering_blocks(
    rows: wp.array[int],
    columns: wp.array[int],
    shape: wp.vec2i,
    new_shape: wp.vec2i,
    new_rows: wp.array3d[int],
    new_columns: wp.array3d[int],
) -> None:
    slot, i, j = wp.tid()
    new_rows[slot, i, j] = wp.where(rows[slot] >= 0, _covering(rows[slot], i, shape[0], new_shape[0]), -1)
    new_columns[slot, i, j] = _covering(columns[slot], j, shape[1], new_shape[1])


@wp.kernel(enable_backward=False)
def _covering_room(offsets: wp.array[int], height: int, new_height: int, across: int, room: wp.array[int]) -> None:
    row = wp.tid()
    first = _covering(row, 0, new_height, height)
    room[row] = (offsets[first + wp.max(new_height // height, 1)] - offsets[first]) * across


def _size_in_blocks(matrix: BsrMatrix, block_shape: tuple[int, int]) -> tuple[int, int]:
    for size, old, new in zip(matrix.shape, matrix.block_shape, block_shape, strict=True):
        if old % new and new % old:
            raise ValueError(f"blocks of shape {matrix.block_shape} cannot be split or joined into {block_shape}")
        if size % new:
            raise ValueError(f"blocks of shape {block_shape} do not tile a matrix of shape {matrix.shape}")
        arrays.require_indexable(size // new + 1, "a side of the matrix")
    return matrix.shape[0] // block_shape[0], matrix.shape[1] // block_shape[1]


def _parts(matrix: BsrMatrix, block_shape: tuple[int, int]) -> tuple[int, int]:
    """Into how many new blocks an old one is split, down and across."""
    down, across = (max(old // new, 1) for old, new in zip(matrix.block_shape, block_shape, strict=True))
    arrays.require_indexable(matrix.nnz * down * across, "the matrix")
    return down, across


def _reblocked(source: BsrMatrix, scale: float, dtype: Any, with_values: bool) -> BsrMatrix:
    device, block_shape = source.device, arrays.block_shape_of(dtype)
    nrow, ncol = _size_in_blocks(source, block_shape)
    dim = source.nnz, *_parts(source, block_shape)
    rows, columns = (wp.empty(dim, dtype=int, device=device) for _ in range(2))
    arguments = [source.uncompress_rows(), source.columns, source.block_shape, block_shape, rows, columns]
    arrays.launch_untaped(_covering_blocks, dim, arguments, device)
    grouping = group(nrow, ncol, rows.flatten(), columns.flatten())
    # Joined blocks are large, so room for one for each old block would be a waste.
    count = rows.size if device.is_capturing else int(grouping.offsets[nrow:].numpy()[0])
    values = storing.new_values(count, dtype, device, source, clear=not with_values)
    result = from_arrays(nrow, ncol, grouping.offsets, grouping.columns[:count], values)
    if with_values:
        storing.look_up(result, source, scale)
    return result


def converted(source: BsrMatrix, scale: float, dtype: Any, with_values: bool = True) -> BsrMatrix:
    """A compact copy with blocks of this type."""
    if arrays.block_shape_of(dtype) != source.block_shape:
        return _reblocked(source, scale, dtype, with_values)
    device, count = source.device, min(source.nnz, source.columns.size)
    values = storing.new_values(count, dtype, device, source, clear=not with_values)
    if source.row_counts is None:
        offsets, columns = wp.clone(source.offsets[: source.nrow + 1]), wp.clone(source.columns[:count])
        result = from_arrays(source.nrow, source.ncol, offsets, columns, values)
        if with_values:
            storing.copy_values(result, source, scale)
    else:
        offsets = offsets_of(source.row_counts[: source.nrow])
        result = from_arrays(source.nrow, source.ncol, offsets, arrays.indices(count, device), values)
        storing.move_rows(result, source, scale, with_values=with_values)
    return result


def bsr_assign(dest: BsrMatrix, src: Any, structure_only: bool = False, topology: str | None = None) -> None:
    """Copy `src` into `dest`, which keeps the type and shape of its blocks. `structure_only` copies no values."""
    require_matrix("dest", dest)
    (src, scale), topology = split_scale("src", src), storing.checked_topology(topology)
    require_same("device", dest=dest, src=src)
    if topology != "masked":
        result = converted(src, scale, dest.dtype, not structure_only)
        storing.store(dest, result, topology, with_values=not structure_only)
        return
    require_same("shape", dest=dest, src=src)
    if not structure_only:
        storing.look_up(dest, src, scale)


def bsr_copy(
    A: Any,
    scalar_type: Any = None,
    block_shape: tuple[int, int] | None = None,
    structure_only: bool = False,
    topology: str = "compact",
) -> BsrMatrix:
    """A copy, perhaps with other scalars, or with blocks that are split or joined. "padded" keeps the room in rows."""
    (A, scale), topology = split_scale("A", A), storing.checked_topology(topology, ("compact", "padded"))
    dtype, device = A.dtype, A.device
    if block_shape is not None and len(block_shape) != 2:
        raise ValueError(f"'block_shape' must have two extents, got {block_shape}")
    height, width = (arrays.checked_count("block_shape", extent, least=1) for extent in block_shape or A.block_shape)
    if scalar_type is not None or block_shape is not None:
        dtype = arrays.block_type_of((height, width), arrays.as_dtype(scalar_type or A.scalar_type))
    result = converted(A, scale, dtype, not structure_only)
    if topology == "compact":
        storing.note_replaced(result)
        return result
    (down, across), room = _parts(A, (height, width)), arrays.indices(result.nrow, device)
    arrays.launch_untaped(_covering_room, result.nrow, [A.offsets, A.block_shape[0], height, across, room], device)
    padded = bsr_zeros(result.nrow, result.ncol, dtype, device, row_capacity=room, nnz_capacity=A.nnz * down * across)
    padded.values.requires_grad = result.requires_grad
    storing.move_rows(padded, result, with_values=not structure_only)
    return padded


def _coordinates(matrix: BsrMatrix) -> tuple[wp.array, wp.array]:
    """For each place, its row or -1, and its column."""
    count = min(matrix.nnz, matrix.columns.size, matrix.values.size)
    return matrix.uncompress_rows()[:count], matrix.columns[:count]


def _transposed(source: BsrMatrix, scale: float, dtype: Any) -> BsrMatrix:
    rows, columns = _coordinates(source)
    new_rows = arrays.indices(rows.size, source.device)
    arrays.launch_untaped(_columns_in_use, rows.size, [rows, columns, source.ncol, new_rows], source.device)
    grouping = group(source.ncol, source.nrow, new_rows, rows)
    return assemble(source.ncol, source.nrow, dtype, grouping, source.scalar_values.transpose((0, 2, 1)), scale)


@wp.kernel(enable_backward=False)
def _columns_in_use(rows: wp.array[int], columns: wp.array[int], ncol: int, out: wp.array[int]) -> None:
    slot = wp.tid()
    is_inside = 0 <= columns[slot] < ncol
    assert rows[slot] < 0 or is_inside, "a block lies outside the matrix"
    out[slot] = wp.where(rows[slot] >= 0 and is_inside, columns[slot], -1)


def bsr_set_transpose(dest: BsrMatrix, src: Any, topology: str | None = None) -> None:
    """Make `dest` the transpose of `src`, which may be the same matrix."""
    require_matrix("dest", dest)
    (src, scale), topology = split_scale("src", src), storing.checked_topology(topology)
    for attribute in ("device", "scalar_type"):
        require_same(attribute, dest=dest, src=src)
    if dest.block_shape != src.block_shape[::-1]:
        raise ValueError(f"'dest' must have blocks of shape {src.block_shape[::-1]}, got {dest.block_shape}")
    arrays.require_indexable(src.ncol + 1, "the offsets of the transpose")
    storing.store(dest, _transposed(src, scale, dest.dtype), topology)


def bsr_transposed(A: Any) -> BsrMatrix:
    """A transposed copy."""
    matrix, _ = split_scale("A", A)
    is_square = matrix.block_shape[0] == matrix.block_shape[1]
    dtype = matrix.dtype if is_square else arrays.block_type_of(matrix.block_shape[::-1], matrix.scalar_type)
    result = bsr_zeros(0, 0, dtype, matrix.device)
    bsr_set_transpose(result, A)
    return result


def bsr_compress(
    src: BsrMatrix,
    prune_numerical_zeros: bool = True,
    inplace: bool = False,
    topology: str | None = None,
    structure_only: bool = False,
) -> BsrMatrix:
    """Tidy a matrix whose arrays were filled directly, and return it.

    It sorts each row, adds up the blocks of one column, and drops those outside the matrix. "padded" keeps the room in
    each row. `structure_only` leaves `values` alone. The matrix keeps its arrays whatever `inplace` says.
    """
    require_matrix("src", src)
    topology = storing.checked_topology(topology, ("compact", "padded"))
    (rows, columns), blocks = _coordinates(src), None if structure_only else src.scalar_values
    rows, _ = select(src, rows, columns, blocks if prune_numerical_zeros else None)
    result = assemble(src.nrow, src.ncol, src.dtype, group(src.nrow, src.ncol, rows, columns), blocks)
    storing.store(src, result, topology, with_values=not structure_only, is_update=True)
    return src
