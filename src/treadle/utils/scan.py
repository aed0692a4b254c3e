"""Prefix sums. Each thread totals a chunk, the totals are scanned in the same way, and each thread scans its chunk."""

from typing import Any

import treadle as wp
from treadle.cpu.pool import usable_cores
from treadle.errors import ArgumentValueError
from treadle.types import layout, type_size
from treadle.types.annotations import canonical_type
from treadle.utils import operands

# A thread runs through its own stretch of memory, so the lanes of a vector would have to gather.
# No index depends on the data, and checks would double the time.
wp.set_module_options({"cpu_vectorize": False, "check_bounds": False})

_CPU_CHUNK, _GPU_CHUNK = 1 << 15, 64
_UNROLL = 8


@wp.kernel
def _chunk_totals(values: wp.array[Any], chunk: int, totals: wp.array[Any]) -> None:
    part = wp.tid()
    # Four sums, because each addition has to wait for the one before it.
    a, b, c, d = values.dtype(0), values.dtype(0), values.dtype(0), values.dtype(0)
    for i in range(part * chunk, (part + 1) * chunk, 4):
        a += values[wp.uint32(i)]
        b += values[wp.uint32(i + 1)]
        c += values[wp.uint32(i + 2)]
        d += values[wp.uint32(i + 3)]
    totals[part] = (a + b) + (c + d)


@wp.func
def _scan_one(values: wp.array[Any], i: wp.uint32, before: Any, inclusive: bool, out: wp.array[Any]) -> Any:
    """The index is unsigned, since a signed one must be tested for counting from the end."""
    after = before + values[i]
    out[i] = wp.where(inclusive, after, before)
    return after


@wp.kernel
def _scan_chunks(values: wp.array[Any], chunk: int, totals: wp.array[Any], inclusive: bool, out: wp.array[Any]) -> None:
    part = wp.tid()
    begin = part * chunk
    running = values.dtype(0)
    if part > 0:
        running = totals[part - 1]
    end = begin + wp.min(chunk, values.shape[0] - begin)
    rest = end - (end - begin) % _UNROLL
    for i in range(begin, rest, _UNROLL):
        for offset in range(_UNROLL):
            running = _scan_one(values, wp.uint32(i + offset), running, inclusive, out)
    for i in range(rest, end):
        running = _scan_one(values, wp.uint32(i), running, inclusive, out)


def array_scan(
    in_array: wp.array, out_array: wp.array, inclusive: bool = True, temp_storage: wp.array | None = None
) -> None:
    """Write the running sums of `in_array`, component by component, to `out_array`, which may be the same array.

    An exclusive scan starts at zero and leaves out each element's own value. On a GPU, `temp_storage` of at least
    `array_scan_temp_storage_size` bytes saves the scan from allocating.
    """
    device = operands.common_device("array_scan", in_array=in_array, out_array=out_array, temp_storage=temp_storage)
    if in_array.size != out_array.size:
        raise ArgumentValueError(f"array_scan() needs arrays of one size, got {in_array.size} and {out_array.size}")
    operands.require_type("array_scan", "out_array", out_array.dtype, [in_array.dtype])
    needed = array_scan_temp_storage_size(in_array.size, in_array.dtype, device)
    for name, values in (("in_array", in_array), ("out_array", out_array)):
        if values.ndim > 1:
            operands.require_contiguous("array_scan", **{name: values})
    if temp_storage is not None:
        operands.require_contiguous("array_scan", temp_storage=temp_storage)
        if temp_storage.capacity < needed:
            raise ArgumentValueError(f"array_scan(): 'temp_storage' needs {needed} bytes, got {temp_storage.capacity}")
    if in_array.size == 0:
        return

    scalar = operands.scalar_of(in_array.dtype)
    storage = None
    # A tape needs the totals of every component kept, and a gradient for them.
    if temp_storage is not None and needed and not in_array.requires_grad:
        storage = temp_storage._view(0, (needed // layout.size_of(scalar),), (layout.size_of(scalar),), scalar)
    for source, target in zip(_components(in_array), _components(out_array), strict=True):
        _scan(source, target, bool(inclusive), storage)


def array_scan_temp_storage_size(count: int, dtype: Any, device: Any = None) -> int:
    """How many bytes of `temp_storage` serve any scan of up to `count` elements of this scalar type. 0 on the CPU."""
    count = operands.checked_count("array_scan", "count", count, operands.MAX_COUNT)
    scalar = operands.scalar_of(canonical_type(dtype))
    operands.require_type("array_scan", "the input", scalar, [wp.int32, wp.int64, wp.float32, wp.float64])
    if wp.get_device(device).is_cpu:
        return 0
    # Each level has at most 1/chunk of the elements of the one before.
    return operands.divide_up(count, _GPU_CHUNK - 1) * layout.size_of(scalar)


def _components(values: wp.array) -> list[wp.array]:
    line, scalar = operands.as_line(values), operands.scalar_of(values.dtype)
    size = layout.size_of(scalar)
    return [line._view(index * size, line.shape, line.strides, scalar) for index in range(type_size(values.dtype))]


def _chunk_length(values: wp.array) -> int:
    if not values.device.is_cpu:
        return _GPU_CHUNK
    # One worker needs no totals, but they decide how floats round, which must not depend on the number of cores.
    is_alone = (wp.config.cpu_threads or usable_cores()) == 1
    return values.size if is_alone and wp.types.type_is_int(values.dtype) else _CPU_CHUNK


def _scan(values: wp.array, out: wp.array, inclusive: bool, storage: wp.array | None) -> None:
    device, chunk = values.device, _chunk_length(values)
    whole = (values.size - 1) // chunk  # every chunk but the last, whose total nobody needs
    if storage is None:
        totals = wp.empty(whole, dtype=values.dtype, device=device, requires_grad=values.requires_grad)
    else:
        totals, storage = storage[:whole], storage[whole:]
    if whole:
        wp.launch(_chunk_totals, whole, [values, chunk], [totals], device=device)
        unscanned, totals = totals, wp.empty_like(totals) if totals.requires_grad else totals
        _scan(unscanned, totals, True, storage)
    wp.launch(_scan_chunks, whole + 1, [values, chunk, totals, inclusive], [out], device=device)
