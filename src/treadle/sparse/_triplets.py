"""Assembly from coordinates and values."""

from __future__ import annotations

from typing import Any

import treadle as wp
from treadle.sparse import _arrays as arrays
from treadle.sparse import _storing as storing
from treadle.sparse._counting_sort import can_sum_scalars, sum_scalars
from treadle.sparse._creation import bsr_zeros
from treadle.sparse._grouping import Grouping, group, sum_groups
from treadle.sparse._masked_assembly import assemble_masked
from treadle.sparse._matrix import BsrMatrix, from_arrays, require_matrix

_ANOTHER_PATTERN = "this map was built for another matrix, or the matrix has got another pattern since"


@wp.kernel(enable_backward=False)
def _add_checksum(offsets: wp.array[int], columns: wp.array[int], checksum: wp.array[wp.uint64]) -> None:
    row = wp.tid()
    mixed = wp.uint64(row + 1) << wp.uint64(32)
    for slot in range(offsets[row], offsets[row + 1]):
        mixed = (mixed + wp.uint64(columns[slot] + 1)) * wp.uint64(0x1E3779B97F4A7C15)
        mixed ^= mixed >> wp.uint64(29)
    checksum[0] += mixed


@wp.kernel(enable_backward=False)
def _require_same(old: wp.array[wp.uint64], new: wp.array[wp.uint64]) -> None:
    assert old[0] == new[0], "a matrix has got another pattern since its BsrTripletMap was built"


def _write_checksum(matrix: BsrMatrix, checksum: wp.array) -> None:
    checksum.zero_()
    arrays.launch_untaped(_add_checksum, matrix.nrow, [matrix.offsets, matrix.columns, checksum], matrix.device)


class BsrTripletMap:
    """Which triplets add up to each block of a matrix, so that new values need no sorting.

    `bsr_set_from_triplets(..., build_mapping=)` builds it, and `bsr_set_from_mapped_values` uses it.
    """

    def __init__(self, capacity: int = 0, device: wp.DeviceLike = None) -> None:
        self._allocate(arrays.checked_count("capacity", capacity, most=arrays.MOST_ENTRIES - 1), wp.get_device(device))
        self.triplet_count, self._revision = 0, 0
        self._checksum = wp.zeros(1, dtype=wp.uint64, device=self.device)
        self._pattern: tuple[int, int, wp.array, wp.array] | None = None

    def _allocate(self, capacity: int, device: wp.Device) -> None:
        self._starts, self._order = arrays.indices(capacity + 1, device), arrays.indices(capacity, device)

    @property
    def device(self) -> wp.Device:
        """Where its arrays lie."""
        return self._order.device

    @property
    def capacity(self) -> int:
        """For how many triplets it can be built without allocating."""
        return self._order.size

    def validate(self, dest: BsrMatrix) -> None:
        """Raise unless `dest` has the size, the arrays and the pattern that this map was built for."""
        if self._pattern is None:
            raise ValueError("this map has not been built; pass it to bsr_set_from_triplets as 'build_mapping'")
        nrow, ncol, offsets, columns = self._pattern
        is_same = dest.offsets is offsets and dest.columns is columns and dest.row_counts is None
        if not is_same or (dest.nrow, dest.ncol) != (nrow, ncol):
            raise ValueError(_ANOTHER_PATTERN)
        if storing.revision(dest) == self._revision:
            return
        # Its arrays have been written since, but perhaps with the same pattern.
        _write_checksum(dest, checksum := wp.empty_like(self._checksum))
        if dest.device.is_capturing:
            arrays.launch_untaped(_require_same, 1, [self._checksum, checksum], dest.device)
        elif checksum.list() != self._checksum.list():
            raise ValueError(_ANOTHER_PATTERN)

    def _record(self, dest: BsrMatrix, grouping: Grouping) -> None:
        self.triplet_count = count = grouping.order.size
        if self.capacity < count:
            self._allocate(count, self.device)
        if count:
            wp.copy(self._starts, grouping.starts, count=count + 1)
            wp.copy(self._order, grouping.order, count=count)
        self._pattern, self._revision = (dest.nrow, dest.ncol, dest.offsets, dest.columns), storing.revision(dest)
        _write_checksum(dest, self._checksum)


@wp.kernel(enable_backward=False)
def _select(
    rows: wp.array[int],
    columns: wp.array[int],
    values: wp.array2d[Any],
    count: wp.array[int],
    nrow: int,
    ncol: int,
    selected: wp.array[int],
    beyond: wp.array[int],
) -> None:
    """Gives the row -1 to those that are left out. Zeros are, unless `values` is empty."""
    k = wp.tid()
    row, column = rows[k], columns[k]
    is_used = (row | column) >= 0
    if count.shape[0] > 0:
        is_used &= k < count[0]
    is_inside, is_wanted = (row < nrow) & (column < ncol), bool(True)
    if values.shape[0] > 0:
        is_wanted = values[k, 0] != values.dtype(0)
        for component in range(1, values.shape[1]):
            is_wanted |= values[k, component] != values.dtype(0)
    selected[k] = wp.where(is_used & is_inside & is_wanted, row, -1)
    if is_used & (not is_inside):
        wp.atomic_max(beyond, 0, k + 1)


@wp.kernel(enable_backward=False)
def _require_inside(beyond: wp.array[int]) -> None:
    assert beyond[0] == 0, "a triplet lies outside the matrix"


def select(
    matrix: BsrMatrix, rows: wp.array, columns: wp.array, pruned: wp.array | None, count: wp.array | None = None
) -> tuple[wp.array, wp.array]:
    """The rows for `group`, and an array that holds 0, or one more than the index of a triplet beyond the matrix."""
    device = matrix.device
    selected, beyond = arrays.indices(rows.size, device), storing.new_veto(device)
    pruned = wp.empty(0, dtype=matrix.scalar_type, device=device) if pruned is None else pruned.contiguous()
    pruned = pruned.reshape((pruned.shape[0], matrix.block_size))
    arguments = [rows, columns, pruned, count, matrix.nrow, matrix.ncol, selected, beyond]
    arrays.launch_untaped(_select, rows.size, arguments, device)
    return selected, beyond


def assemble(
    nrow: int, ncol: int, dtype: Any, grouping: Grouping, values: wp.array | None, scale: float = 1
) -> BsrMatrix:
    """A new matrix from grouped triplets, whose `values` have three dimensions. Without them it holds zeros."""
    count, device = grouping.columns.size, grouping.offsets.device
    if values is None:
        sums = wp.zeros(count, dtype=dtype, device=device)
    else:
        sums = storing.new_values(count, dtype, device, values)
        sum_groups(grouping, nrow, count, values, arrays.as_blocks(sums), scale)
    return from_arrays(nrow, ncol, grouping.offsets, grouping.columns, sums)


def _assemble_scalars(
    dest: BsrMatrix, rows: wp.array, selected: wp.array, columns: wp.array, blocks: wp.array, topology: str
) -> BsrMatrix:
    count, device = rows.size, dest.device
    has_room = min(dest.columns.size, dest.values.size) >= count and dest.offsets.size > dest.nrow
    if has_room and topology == "compact" and not (device.is_capturing or dest.requires_grad):
        new_columns, sums = dest.columns, dest.values  # Nothing can go wrong any more, so this saves a copy.
    else:
        new_columns, sums = arrays.indices(count, device), wp.empty(count, dtype=dest.dtype, device=device)
    triplets = rows, selected, columns, blocks.flatten()
    offsets = sum_scalars(dest.nrow, dest.ncol, *triplets, new_columns, arrays.as_scalars(sums))
    result = from_arrays(dest.nrow, dest.ncol, offsets, new_columns, sums)
    result.nnz = count
    return result


def _checked_blocks(dest: BsrMatrix, values: wp.array, count: int) -> wp.array:
    arrays.require_array("values", values, dest.device)
    is_of_scalars = values.ndim == 3 and values.dtype is dest.scalar_type and values.shape[1:] == dest.block_shape
    is_alike = arrays.scalar_of(values.dtype) is dest.scalar_type
    if not (
        is_of_scalars or (values.ndim == 1 and is_alike and arrays.block_shape_of(values.dtype) == dest.block_shape)
    ):
        raise ValueError(
            f"'values' must hold blocks of {arrays.type_name(dest.dtype)}, or their scalars in three dimensions, "
            f"got {arrays.type_name(values.dtype)} in the shape {values.shape}"
        )
    if values.shape[0] != count:
        raise ValueError(f"there are {count} triplets, but {values.shape[0]} values")
    if not values.is_contiguous:
        raise ValueError("'values' must be contiguous; .contiguous() makes a copy that is")
    return arrays.as_blocks(values)


def _checked_mapping(request: Any, dest: BsrMatrix, topology: str, prunes: bool) -> BsrTripletMap | None:
    if request is None or request is False:
        return None
    if request is not True and not isinstance(request, BsrTripletMap):
        raise TypeError(f"'build_mapping' must be a bool or a BsrTripletMap, got {type(request).__name__}")
    if topology != "compact" or prunes:
        raise ValueError("'build_mapping' needs topology='compact' and prune_numerical_zeros=False")
    if request is not True and request.device != dest.device:
        raise ValueError(f"the map is on '{request.device}', but the matrix is on '{dest.device}'")
    return BsrTripletMap(device=dest.device) if request is True else request


def _refuse_beyond(dest: BsrMatrix, rows: wp.array, columns: wp.array, beyond: wp.array) -> None:
    if dest.device.is_capturing:
        arrays.launch_untaped(_require_inside, 1, [beyond], dest.device)
    elif (k := int(beyond.numpy()[0]) - 1) >= 0:
        row, column = (int(indices[k : k + 1].numpy()[0]) for indices in (rows, columns))
        raise IndexError(f"triplet {k} is at ({row}, {column}), outside a matrix of {dest.nrow} by {dest.ncol} blocks")


def bsr_set_from_triplets(
    dest: BsrMatrix,
    rows: wp.array,
    columns: wp.array,
    values: wp.array | None = None,
    count: wp.array | None = None,
    prune_numerical_zeros: bool = True,
    topology: str | None = None,
    build_mapping: BsrTripletMap | bool | None = None,
) -> BsrTripletMap | None:
    """Make `dest` the sum of the blocks `values[k]` at `(rows[k], columns[k])`. Without values, set only its pattern.

    A negative index marks a triplet as unused, and one beyond the matrix raises IndexError. `count` is an array that
    holds how many triplets to read; with it, all those outside the matrix are unused. Returns the map, if one is built.
    """
    require_matrix("dest", dest)
    topology, device = storing.checked_topology(topology), dest.device
    arrays.require_indices("rows", rows, device)
    arrays.require_indices("columns", columns, device)
    if rows.size != columns.size:
        raise ValueError(f"there are {rows.size} rows, but {columns.size} columns")
    if count is not None:
        arrays.require_indices("count", count, device)
        if count.size != 1:
            raise ValueError(f"'count' must have one element, got {count.size}")
    blocks = None if values is None else _checked_blocks(dest, values, rows.size)
    mapping = _checked_mapping(build_mapping, dest, topology, prune_numerical_zeros)

    selected, beyond = select(dest, rows, columns, blocks if prune_numerical_zeros else None, count)
    veto = beyond if count is None and dest.nrow and dest.ncol else None
    if veto is not None:
        _refuse_beyond(dest, rows, columns, veto)
    if topology != "masked" and mapping is None and blocks is not None and can_sum_scalars(dest.ncol, blocks):
        storing.store(dest, _assemble_scalars(dest, rows, selected, columns, blocks, topology), topology, veto)
    elif topology != "masked":
        grouping = group(dest.nrow, dest.ncol, selected, columns)
        result = assemble(dest.nrow, dest.ncol, dest.dtype, grouping, blocks)
        storing.store(dest, result, topology, veto, with_values=blocks is not None)
        if mapping is not None:
            mapping._record(dest, grouping)
    elif blocks is not None:
        assemble_masked(dest, selected, columns, blocks, veto)
    return mapping


def bsr_from_triplets(
    rows_of_blocks: int,
    cols_of_blocks: int,
    rows: wp.array,
    columns: wp.array,
    values: wp.array,
    prune_numerical_zeros: bool = True,
) -> BsrMatrix:
    """A new matrix, as `bsr_set_from_triplets` fills it. `values` gives the type of its blocks, and its device."""
    arrays.require_array("values", values)
    is_of_scalars = values.ndim == 3 and wp.types.type_is_scalar(values.dtype)
    dtype = wp.types.matrix(values.shape[1:], values.dtype) if is_of_scalars else values.dtype
    matrix = bsr_zeros(rows_of_blocks, cols_of_blocks, dtype, values.device)
    bsr_set_from_triplets(matrix, rows, columns, values, prune_numerical_zeros=prune_numerical_zeros)
    return matrix


def bsr_set_from_mapped_values(
    dest: BsrMatrix, mapping: BsrTripletMap, values: wp.array, reduction: str = "gather"
) -> None:
    """Assemble new values for the triplets that `mapping` was built from. Either reduction sums them in their order."""
    require_matrix("dest", dest)
    if not isinstance(mapping, BsrTripletMap):
        raise TypeError(f"'mapping' must be a BsrTripletMap, got {type(mapping).__name__}")
    arrays.require_choice("reduction", reduction, ("gather", "atomic"))
    mapping.validate(dest)
    blocks = _checked_blocks(dest, values, mapping.triplet_count)
    blocks = wp.clone(blocks) if arrays.may_overlap(blocks, dest.values) else blocks
    grouping = Grouping(dest.offsets, dest.columns, mapping._starts, mapping._order)
    sum_groups(grouping, dest.nrow, min(dest.nnz, mapping.triplet_count), blocks, storing.writable_blocks(dest, blocks))
