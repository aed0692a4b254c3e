"""Prefix sums. Each thread totals a chunk, the totals are scanned, and each thread scans its chunk.

The chunks decide how floats round. So a thread that is alone keeps to them, and finds their totals as it goes. Within
a chunk the elements are added one by one: any quicker order would lose small ones beside large ones that cancel.

On a GPU, these kernels serve only arrays with gradients. The others go to blockwise/scans.py.
"""

from typing import Any

import treadle as wp
from treadle._core.errors import ArgumentValueError
from treadle._core.frontend import ArrayTerm
from treadle._core.library.geometry.support import intrinsic_helper
from treadle._core.types import layout
from treadle._core.types.annotations import canonical_type
from treadle._core.types.predicates import type_size
from treadle._core.utils import operands
from treadle._core.utils.unchecked import unchecked

# A thread runs through its own stretch of memory, so the lanes of a vector would have to gather.
wp.set_module_options({"cpu_vectorize": False})

_CPU_CHUNK, _GPU_CHUNK = 1 << 15, 64
_LEAST_SHARED = 1 << 18
_UNROLL = 8
_MOST_COMPONENTS_AT_ONCE = 4
_SCALARS = (wp.int32, wp.int64, wp.float32, wp.float64)


@intrinsic_helper
def _is_exact(values: ArrayTerm) -> bool:
    return wp.types.type_is_int(operands.scalar_of(values.dtype))


@wp.kernel
def _chunk_totals(values: wp.array[Any], chunk: int, totals: wp.array[Any]) -> None:
    part, source = wp.tid(), unchecked(values)
    # Four sums, because each addition has to wait for the one before it.
    a, b, c, d = values.dtype(0), values.dtype(0), values.dtype(0), values.dtype(0)
    for i in range(part * chunk, (part + 1) * chunk, 4):
        a, b, c, d = a + source[i], b + source[i + 1], c + source[i + 2], d + source[i + 3]
    totals[part] = (a + b) + (c + d)


@wp.func
def _scan_range(values: wp.array[Any], begin: int, end: int, running: Any, inclusive: bool, out: wp.array[Any]) -> Any:
    """If the range is a whole chunk, gives its total, rounded as by `_chunk_totals`."""
    source, target, earlier = unchecked(values), unchecked(out), running
    a, b, c, d = values.dtype(0), values.dtype(0), values.dtype(0), values.dtype(0)
    rest = end - (end - begin) % _UNROLL
    for i in range(begin, rest, _UNROLL):
        for k in range(_UNROLL):
            value = source[i + k]
            target[i + k] = wp.where(inclusive, running + value, running)
            running, a, b, c, d = running + value, b, c, d, a + value
    for i in range(rest, end):
        value = source[i]
        target[i] = wp.where(inclusive, running + value, running)
        running += value
    return running - earlier if _is_exact(values) else (a + b) + (c + d)


@wp.func
def _scan_chunk(values: wp.array[Any], chunk: int, part: int, earlier: Any, inclusive: bool, out: wp.array[Any]) -> Any:
    begin = part * chunk
    end = begin + wp.min(chunk, values.shape[0] - begin)
    if inclusive:  # A loop for each case has nothing to choose.
        return _scan_range(values, begin, end, earlier, True, out)
    return _scan_range(values, begin, end, earlier, False, out)


@wp.kernel
def _scan_chunks(values: wp.array[Any], chunk: int, totals: wp.array[Any], inclusive: bool, out: wp.array[Any]) -> None:
    part, earlier = wp.tid(), values.dtype(0)
    if part > 0:
        earlier = totals[part - 1]
    _scan_chunk(values, chunk, part, earlier, inclusive, out)


@wp.kernel
def _scan_alone(values: wp.array[Any], chunk: int, inclusive: bool, out: wp.array[Any]) -> None:
    earlier = values.dtype(0)
    for part in range((values.shape[0] - 1) // chunk + 1):
        earlier += _scan_chunk(values, chunk, part, earlier, inclusive, out)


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
    scalar = operands.scalar_of(in_array.dtype)
    operands.require_type("array_scan", "the input", scalar, _SCALARS)
    if in_array.ndim > 1 or out_array.ndim > 1:
        operands.checked_count("array_scan", "count", in_array.size, operands.MAX_COUNT)
        arrays = {"in_array": in_array, "out_array": out_array}
        operands.require_contiguous("array_scan", **{name: one for name, one in arrays.items() if one.ndim > 1})
        in_array, out_array = map(operands.as_line, arrays.values())
    storage = None
    if temp_storage is not None:
        operands.require_contiguous("array_scan", temp_storage=temp_storage)
        needed, size = array_scan_temp_storage_size(in_array.size, scalar, device), layout.size_of(scalar)
        if temp_storage.capacity < needed:
            raise ArgumentValueError(f"array_scan(): 'temp_storage' needs {needed} bytes, got {temp_storage.capacity}")
        # A tape needs the totals of every component kept, and a gradient for them.
        if needed and not in_array.requires_grad:
            storage = temp_storage._view(0, (needed // size,), (size,), scalar)
    if in_array.size == 0:
        return

    if in_array.dtype is scalar or (device.is_cpu and type_size(in_array.dtype) <= _MOST_COMPONENTS_AT_ONCE):
        _scan(in_array, out_array, bool(inclusive), storage)
    else:
        for source, target in zip(_components(in_array), _components(out_array), strict=True):
            _scan(source, target, bool(inclusive), storage)


def array_scan_temp_storage_size(count: int, dtype: Any, device: Any = None) -> int:
    """How many bytes of `temp_storage` serve any scan of up to `count` elements of this scalar type. 0 on the CPU."""
    count = operands.checked_count("array_scan", "count", count, operands.MAX_COUNT)
    scalar = operands.scalar_of(canonical_type(dtype))
    operands.require_type("array_scan", "the input", scalar, _SCALARS)
    if wp.get_device(device).is_cpu:
        return 0
    # Each level has at most 1/chunk of the elements of the one before.
    return operands.divide_up(count, _GPU_CHUNK - 1) * layout.size_of(scalar)


def _components(line: wp.array) -> list[wp.array]:
    scalar = operands.scalar_of(line.dtype)
    size = layout.size_of(scalar)
    return [line._view(index * size, line.shape, line.strides, scalar) for index in range(type_size(line.dtype))]


def _scan(values: wp.array, out: wp.array, inclusive: bool, storage: wp.array | None) -> None:
    device = values.device
    if not (device.is_cpu or values.requires_grad or out.requires_grad):
        from treadle._core.utils.blockwise.scans import scan

        scan(values, out, inclusive, storage)
        return
    chunk = _CPU_CHUNK if device.is_cpu else _GPU_CHUNK
    whole = (values.size - 1) // chunk  # every chunk but the last, whose total nobody needs
    # The gradient adds up in the order of the launches, which therefore must not depend on the number of cores.
    if not whole or (operands.is_for_one_thread(device, values.size, _LEAST_SHARED) and not values.requires_grad):
        wp.launch(_scan_alone, 1, [values, chunk, inclusive], [out], device=device)
        return
    if storage is None:
        totals = wp.empty(whole, dtype=values.dtype, device=device, requires_grad=values.requires_grad)
    else:
        totals, storage = storage[:whole], storage[whole:]
    wp.launch(_chunk_totals, whole, [values, chunk], [totals], device=device)
    scanned = wp.empty_like(totals) if totals.requires_grad else totals
    if device.is_cpu:  # As one chunk, since a thread that is alone adds them one by one.
        wp.launch(_scan_alone, 1, [totals, whole, True], [scanned], device=device)
    else:
        _scan(totals, scanned, True, storage)
    wp.launch(_scan_chunks, whole + 1, [values, chunk, scanned, inclusive], [out], device=device)
