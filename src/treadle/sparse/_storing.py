"""Puts a finished result into the caller's matrix.

Operations compute a compact matrix of their own first. So an operand may also be the destination, and an error leaves
that as it was. In a graph, where the host cannot look, a check sets a *veto* on the device, which these kernels obey.
"""

from __future__ import annotations

from typing import Any

import treadle as wp
from treadle.sparse import _arrays as arrays
from treadle.sparse._matrix import BSR_STATUS_ROW_CAPACITY_EXCEEDED, BsrMatrix, pattern_of, reserve
from treadle.sparse._rows import find_column, row_end, row_lengths

TOPOLOGIES = ("compact", "masked", "padded")


def checked_topology(topology: str | None, allowed: tuple[str, ...] = TOPOLOGIES) -> str:
    topology = "compact" if topology is None else topology
    arrays.require_choice("topology", topology, allowed)
    return topology


def new_veto(device: wp.Device) -> wp.array:
    return wp.zeros(1, dtype=int, device=device)


@wp.func
def is_vetoed(veto: wp.array[int]) -> bool:
    return veto.shape[0] > 0 and veto[0] != 0


@wp.kernel(enable_backward=False)
def _copy_indices(source: wp.array[int], veto: wp.array[int], dest: wp.array[int]) -> None:
    if not is_vetoed(veto):
        dest[wp.tid()] = source[wp.tid()]


@wp.kernel
def _copy_blocks(
    offsets: wp.array[int], nrow: int, source: wp.array3d[Any], scale: Any, veto: wp.array[int], dest: wp.array3d[Any]
) -> None:
    slot, i, j = wp.tid()
    if slot < offsets[nrow] and not is_vetoed(veto):
        dest[slot, i, j] = dest.dtype(scale * type(scale)(source[slot, i, j]))


@wp.kernel(enable_backward=False)
def _check_total(offsets: wp.array[int], nrow: int, capacity: int, veto: wp.array[int]) -> None:
    if offsets[nrow] > capacity:
        veto[0] = 1
    assert offsets[nrow] <= capacity, "a captured update outgrew its matrix; make room first with notify_nnz_changed"


@wp.kernel(enable_backward=False)
def _check_rows(
    offsets: wp.array[int], row_counts: wp.array[int], room: wp.array[int], veto: wp.array[int], status: wp.array[int]
) -> None:
    row = wp.tid()
    if row_end(offsets, row_counts, row) - offsets[row] > room[row + 1] - room[row]:
        veto[0], status[0] = 1, BSR_STATUS_ROW_CAPACITY_EXCEEDED


@wp.kernel(enable_backward=False)
def _move_columns(
    offsets: wp.array[int],
    row_counts: wp.array[int],
    columns: wp.array[int],
    veto: wp.array[int],
    dest_offsets: wp.array[int],
    dest_counts: wp.array[int],
    dest_columns: wp.array[int],
) -> None:
    row = wp.tid()
    if not is_vetoed(veto):
        begin, dest_begin = offsets[row], dest_offsets[row]
        length = row_end(offsets, row_counts, row) - begin
        for k in range(length):
            dest_columns[dest_begin + k] = columns[begin + k]
        if dest_counts.shape[0] > 0:
            dest_counts[row] = length


@wp.kernel
def _move_blocks(
    offsets: wp.array[int],
    row_counts: wp.array[int],
    values: wp.array3d[Any],
    scale: Any,
    veto: wp.array[int],
    dest_offsets: wp.array[int],
    dest: wp.array3d[Any],
) -> None:
    row, i, j = wp.tid()
    if not is_vetoed(veto):
        begin, dest_begin = offsets[row], dest_offsets[row]
        for k in range(row_end(offsets, row_counts, row) - begin):
            dest[dest_begin + k, i, j] = dest.dtype(scale * type(scale)(values[begin + k, i, j]))


@wp.kernel
def _look_up(
    offsets: wp.array[int],
    row_counts: wp.array[int],
    columns: wp.array[int],
    values: wp.array3d[Any],
    alpha: Any,
    beta: Any,
    veto: wp.array[int],
    dest_offsets: wp.array[int],
    dest_counts: wp.array[int],
    dest_columns: wp.array[int],
    dest: wp.array3d[Any],
) -> None:
    dest_row, i, j = wp.tid()
    if is_vetoed(veto):
        return
    y = wp.int64(dest_row) * wp.int64(dest.shape[1]) + wp.int64(i)
    height, width = wp.int64(values.shape[1]), wp.int64(values.shape[2])
    begin, end = offsets[int(y / height)], row_end(offsets, row_counts, int(y / height))
    for slot in range(dest_offsets[dest_row], row_end(dest_offsets, dest_counts, dest_row)):
        x = wp.int64(dest_columns[slot]) * wp.int64(dest.shape[2]) + wp.int64(j)
        found, total = find_column(columns, begin, end, int(x / width)), type(alpha)(0)
        if found >= 0:
            total = alpha * type(alpha)(values[found, int(y % height), int(x % width)])
        if beta != type(beta)(0):
            total += beta * type(beta)(dest[slot, i, j])
        dest[slot, i, j] = dest.dtype(total)


def _factor(value: float, dest: BsrMatrix, source: BsrMatrix) -> Any:
    """In a type that holds the entries of both, so that they are scaled before they are rounded."""
    kinds = dest.scalar_type, source.scalar_type
    if not any(map(wp.types.type_is_float, kinds)):
        return arrays.coefficient(value, dest.scalar_type)
    return wp.float32(value) if {*kinds} <= {wp.float16, wp.bfloat16, wp.float32} else wp.float64(value)


def writable_blocks(dest: BsrMatrix, *sources: wp.array) -> wp.array:
    """`scalar_values`, with a gradient if a tape has one to pass on to the sources."""
    is_taped = wp.Tape.current() is not None and any(source.requires_grad for source in sources)
    if is_taped and wp.types.type_is_float(dest.scalar_type):
        dest.values.requires_grad = True
    return dest.scalar_values


def copy_values(dest: BsrMatrix, source: BsrMatrix, scale: float = 1, veto: wp.array | None = None) -> None:
    """Place by place, with the padding."""
    factor, count = _factor(scale, dest, source), min(source.nnz, source.values.size, dest.values.size)
    inputs = [source.offsets, source.nrow, source.scalar_values, factor, veto]
    outputs = [writable_blocks(dest, source.values)]
    wp.launch(_copy_blocks, (count, *source.block_shape), inputs, outputs, device=dest.device)


def move_rows(
    dest: BsrMatrix, source: BsrMatrix, scale: float = 1, veto: wp.array | None = None, with_values: bool = True
) -> None:
    """Each row of `source` goes to where the offsets of `dest` say."""
    factor = _factor(scale, dest, source)
    arrays.launch_untaped(_move_columns, dest.nrow, [*pattern_of(source), veto, *pattern_of(dest)], dest.device)
    if with_values:
        inputs = [source.offsets, source.row_counts, source.scalar_values, factor, veto, dest.offsets]
        outputs = [writable_blocks(dest, source.values)]
        wp.launch(_move_blocks, (dest.nrow, *dest.block_shape), inputs, outputs, device=dest.device)


def look_up(
    dest: BsrMatrix, source: BsrMatrix, alpha: float = 1, beta: float = 0, veto: wp.array | None = None
) -> None:
    """`dest = alpha * source + beta * dest`, within the pattern of `dest`. Their blocks may differ in shape."""
    factors = [_factor(factor, dest, source) for factor in (alpha, beta)]
    inputs = [*pattern_of(source), source.scalar_values, *factors, veto, *pattern_of(dest)]
    outputs = [writable_blocks(dest, source.values)]
    wp.launch(_look_up, (dest.nrow, *dest.block_shape), inputs, outputs, device=dest.device)


def lengths_of(matrix: BsrMatrix) -> wp.array:
    lengths = arrays.indices(matrix.nrow, matrix.device)
    arrays.launch_untaped(row_lengths, matrix.nrow, [matrix.offsets, matrix.row_counts, lengths], matrix.device)
    return lengths


def note_replaced(matrix: BsrMatrix, is_carried: bool = False) -> None:
    """It has a new pattern. In a capture, each replay starts from that, unless it is carried from one to the next."""
    vars(matrix).update(_is_made_by_graph=matrix.device.is_capturing and not is_carried, _revision=revision(matrix) + 1)


def revision(matrix: BsrMatrix) -> int:
    """How often an operation has given it a pattern."""
    return vars(matrix).get("_revision", 0)


def store(
    dest: BsrMatrix,
    result: BsrMatrix,
    topology: str,
    veto: wp.array | None = None,
    with_values: bool = True,
    is_update: bool = False,
) -> None:
    """`result` has the block type of `dest`, which may take over its arrays. An update was computed from `dest`."""
    if topology == "compact":
        _store_compact(dest, result, veto, with_values, is_update)
        return
    if (dest.nrow, dest.ncol) != (result.nrow, result.ncol):
        raise ValueError(f"topology='{topology}' needs a destination of shape {result.shape}, got {dest.shape}")
    if topology == "padded":
        _store_padded(dest, result, new_veto(dest.device) if veto is None else veto, with_values)
    elif with_values:
        look_up(dest, result, veto=veto)


def _store_padded(dest: BsrMatrix, result: BsrMatrix, veto: wp.array, with_values: bool) -> None:
    reserve(dest, dest.nnz)
    if dest.row_counts is None:
        dest.row_counts = lengths_of(dest)
    arguments = [result.offsets, result.row_counts, dest.offsets, veto, dest._status]
    arrays.launch_untaped(_check_rows, dest.nrow, arguments, dest.device)
    move_rows(dest, result, veto=veto, with_values=with_values)


def _store_compact(
    dest: BsrMatrix, result: BsrMatrix, veto: wp.array | None, with_values: bool, is_update: bool
) -> None:
    """Keeps the arrays of `dest` if they are large enough, since graphs and views may hold them."""
    device, count = dest.device, result.nnz
    capacity = min(dest.columns.size, dest.values.size)
    # The next replay must read what this one writes, so the arrays cannot be exchanged.
    is_carried = is_update and device.is_capturing and not vars(dest).get("_is_made_by_graph")
    if is_carried and capacity < count:
        veto, count = new_veto(device) if veto is None else veto, capacity
        arrays.launch_untaped(_check_total, 1, [result.offsets, result.nrow, capacity, veto], device)
    if capacity < count or dest.offsets.size <= result.nrow:
        if dest.requires_grad:
            result.values.requires_grad = True
        dest.offsets, dest.columns, dest.values = result.offsets, result.columns, result.values
    else:
        arrays.launch_untaped(_copy_indices, result.nrow + 1, [result.offsets, veto, dest.offsets], device)
        if result.columns is not dest.columns:
            arrays.launch_untaped(_copy_indices, count, [result.columns, veto, dest.columns], device)
        if with_values and result.values is not dest.values:
            copy_values(dest, result, veto=veto)
        if veto is not None and device.is_capturing:  # The old blocks may stay.
            count = max(count, min(dest.nnz, capacity))
    dest.nrow, dest.ncol, dest.nnz, dest.row_counts = result.nrow, result.ncol, count, None
    note_replaced(dest, is_carried)


@wp.kernel(enable_backward=False)
def _add_up(lengths: wp.array[int], total: wp.array[wp.int64]) -> None:
    total[0] += wp.int64(lengths[wp.tid()])


def total_of(lengths: wp.array) -> wp.array:
    """Their sum, which may be more than an int32 holds."""
    total = wp.zeros(1, dtype=wp.int64, device=lengths.device)
    arrays.launch_untaped(_add_up, lengths.size, [lengths, total], lengths.device)
    return total


def new_values(count: int, dtype: Any, device: wp.Device, *sources: Any, clear: bool = False) -> wp.array:
    """Room for blocks, with a gradient if one of the arrays or matrices that they come from has one."""
    is_float = wp.types.type_is_float(arrays.scalar_of(dtype))
    requires_grad = is_float and any(source.requires_grad for source in sources)
    return (wp.zeros if clear else wp.empty)(count, dtype=dtype, device=device, requires_grad=requires_grad)
