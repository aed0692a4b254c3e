"""Stable sorts of keys with their values."""

from collections.abc import Callable
from typing import Any

import numpy as np

import treadle as wp
from treadle._core.errors import ArgumentTypeError, ArgumentValueError
from treadle._core.runtime import observers
from treadle._core.runtime.arrays import copying
from treadle._core.runtime.arrays.creation import working_copy
from treadle._core.types.annotations import type_repr
from treadle._core.types.predicates import type_size_in_bytes
from treadle._core.utils import operands, radix
from treadle._core.utils.unchecked import unchecked_bits

wp.set_module_options({"cpu_vectorize": False, "enable_backward": False})

_COST_OF_WIDE_KEYS = 3  # as a multiple of the time that each segment takes by itself
_PARTS_PER_WORKER = 16


def radix_sort_pairs(
    keys: wp.array, values: wp.array, count: int, begin_bit: int = 0, end_bit: int | None = None
) -> None:
    """Sort the first `count` keys in place, taking their values along. Equal keys keep their order.

    Both arrays need room for `2 * count` elements, and the second half is overwritten. Keys and values have 32 or 64
    bits. Only the keys' bits from `begin_bit` up to `end_bit` are compared; fewer bits sort faster.
    """
    caller = "radix_sort_pairs"
    operands.common_device(caller, keys=keys, values=values)
    count = _check_pairs(caller, keys, values, count)
    if count == 0:
        return
    operands.require_type(
        caller, "keys", keys.dtype, [wp.int32, wp.uint32, wp.float32, wp.int64, wp.uint64, wp.float64]
    )
    if type_size_in_bytes(values.dtype) not in (4, 8):
        raise ArgumentTypeError(f"{caller}(): each of 'values' must have 4 or 8 bytes, got {type_repr(values.dtype)}")
    end_bit = operands.checked_count(caller, "end_bit", end_bit, 8 * type_size_in_bytes(keys.dtype))
    begin_bit = operands.checked_count(caller, "begin_bit", begin_bit, end_bit)
    _sort_pairs(keys, values, count, lambda keys, values: radix.sort_bits(keys, values, count, begin_bit, end_bit))


@wp.kernel
def _number(order: wp.array[int]) -> None:
    order[wp.tid()] = wp.tid()


@wp.kernel(enable_backward=True)
def _gather(source: wp.array[Any], order: wp.array[int], target: wp.array[Any]) -> None:
    target[wp.tid()] = source[order[wp.tid()]]


def _sort_pairs(keys: wp.array, values: wp.array, count: int, sort: Callable[[wp.array, wp.array], None]) -> None:
    """For a tape, it finds the order apart and then moves the elements, which takes their gradients along.

    A graph may be launched on one later.
    """
    keys, values, device = operands.as_line(keys), operands.as_line(values), keys.device
    if not ((keys.requires_grad or values.requires_grad) and (observers.recording_tape() or device.is_capturing)):
        sort(keys, values)
        return
    spare, order = (wp.empty(2 * count, dtype=dtype, device=device) for dtype in (keys.dtype, int))
    copying.transfer(spare[:count], keys[:count])
    wp.launch(_number, count, [order], device=device, record_tape=False)
    sort(spare, order)
    for target in (keys[:count], values[:count]):
        wp.launch(_gather, count, [working_copy(target), order], [target], device=device)


@wp.func
def _is_segment(start: int, end: int, count: int) -> bool:
    is_valid = start >= 0 and start <= end and end <= count
    assert is_valid, "segmented_sort_pairs() needs 0 <= start <= end <= count for every segment"
    return is_valid


@wp.kernel
def _sort_segments(
    keys: wp.array[Any],
    values: wp.array[int],
    count: int,
    starts: wp.array[int],
    ends: wp.array[int],
    share: int,
    counts: wp.array2d[int],
) -> None:
    part = wp.tid()
    first = part * share
    for segment in range(first, first + wp.min(share, ends.shape[0] - first)):
        start, end = starts[segment], ends[segment]
        if _is_segment(start, end, count):
            radix.sort_range(keys, values, start, end, count, 0, 32, counts[part])


# Where the threads far outnumber the segments, a segmented sort is one sort of 64-bit keys. The upper half of each is
# where its segment starts, or for an element in no segment its own index, which keeps it in place.


@wp.kernel
def _widen_keys(keys: wp.array[Any], wide: wp.array[wp.uint64]) -> None:
    i = wp.tid()
    wide[i] = (wp.uint64(i) << wp.uint64(32)) | wp.uint64(radix.in_order(unchecked_bits(keys)[i], keys.dtype))


@wp.kernel
def _label_segments(starts: wp.array[int], ends: wp.array[int], wide: wp.array[wp.uint64]) -> None:
    segment = wp.tid()
    start, end = starts[segment], ends[segment]
    if _is_segment(start, end, wide.shape[0]):
        for i in range(start, end):
            wide[i] = (wp.uint64(start) << wp.uint64(32)) | wp.uint64(wp.uint32(wide[i]))


@wp.kernel
def _mark_segments(starts: wp.array[int], ends: wp.array[int], steps: wp.array[int]) -> None:
    """The running sums of `steps` are then one more than the start of each element's segment, or zero."""
    segment = wp.tid()
    start, end = starts[segment], ends[segment]
    if _is_segment(start, end, steps.shape[0] - 1):
        wp.atomic_add(steps, start, start + 1)
        wp.atomic_sub(steps, end, start + 1)


@wp.kernel
def _label_elements(labels: wp.array[int], wide: wp.array[wp.uint64]) -> None:
    i = wp.tid()
    if labels[i] > 0:
        wide[i] = (wp.uint64(labels[i] - 1) << wp.uint64(32)) | wp.uint64(wp.uint32(wide[i]))


@wp.kernel
def _narrow_keys(wide: wp.array[wp.uint64], keys: wp.array[Any]) -> None:
    i = wp.tid()
    unchecked_bits(keys)[i] = radix.out_of_order(wp.uint32(wide[i]), keys.dtype)


def segmented_sort_pairs(
    keys: wp.array,
    values: wp.array,
    count: int,
    segment_start_indices: wp.array,
    segment_end_indices: wp.array | None = None,
) -> None:
    """Sort each range [start, end) of the first `count` keys by itself, as `radix_sort_pairs` would.

    Keys are int32 or float32, and values int32. Segments must not overlap; elements in none stay where they are.
    Without `segment_end_indices`, each segment ends where the next starts, and the last start is only an end.
    """
    caller = "segmented_sort_pairs"
    starts, ends = segment_start_indices, segment_end_indices
    bounds = {"segment_start_indices": starts} | ({} if ends is None else {"segment_end_indices": ends})
    device = operands.common_device(caller, keys=keys, values=values, **bounds)
    count = _check_pairs(caller, keys, values, count)
    operands.require_contiguous(caller, **bounds)
    for name, indices in bounds.items():
        operands.require_type(caller, name, indices.dtype, [wp.int32])
        if indices.shape != (starts.size,):
            raise ArgumentValueError(f"{caller}(): '{name}' must have the shape ({starts.size},), got {indices.shape}")
    if ends is None:
        starts, ends = starts[:-1], starts[1:]
    if device.is_cpu and not device.is_capturing:
        _check_segments(starts.numpy(), ends.numpy(), count)
    if count == 0:
        return
    operands.require_type(caller, "keys", keys.dtype, [wp.int32, wp.float32])
    operands.require_type(caller, "values", values.dtype, [wp.int32])
    if starts.size == 0:
        return
    _sort_pairs(keys, values, count, lambda keys, values: _sort_each_segment(keys, values, count, starts, ends))


def _sort_each_segment(keys: wp.array, values: wp.array, count: int, starts: wp.array, ends: wp.array) -> None:
    device = keys.device
    if device.is_cpu and operands.workers() <= _COST_OF_WIDE_KEYS * starts.size:
        share = operands.divide_up(starts.size, _PARTS_PER_WORKER * operands.workers())
        parts = operands.divide_up(starts.size, share)
        counts = wp.empty((parts, radix.MOST_DIGITS), dtype=int, device=device)
        args = [keys, values, count, starts, ends, share, counts]
        wp.launch(_sort_segments, parts, args, device=device, record_tape=False)
        return
    wide = wp.empty(2 * count, dtype=wp.uint64, device=device)
    wp.launch(_widen_keys, count, [keys, wide], device=device, record_tape=False)
    if device.is_cpu:
        wp.launch(_label_segments, starts.size, [starts, ends, wide[:count]], device=device, record_tape=False)
    else:  # No thread of a GPU should walk a whole segment.
        from treadle._core.utils.blockwise.scans import scan

        labels = wp.zeros(count + 1, dtype=int, device=device)
        wp.launch(_mark_segments, starts.size, [starts, ends, labels], device=device, record_tape=False)
        scan(labels, labels, True, None)
        wp.launch(_label_elements, count, [labels, wide], device=device, record_tape=False)
    radix.sort_bits(wide, values, count, 0, 32 + (count - 1).bit_length())
    wp.launch(_narrow_keys, count, [wide, keys], device=device, record_tape=False)


def _check_pairs(caller: str, keys: wp.array, values: wp.array, count: Any) -> int:
    if count is None:
        raise ArgumentTypeError(f"{caller}(): 'count' must be an integer, got None")
    count = operands.checked_count(caller, "count", count, operands.MAX_COUNT)
    if min(keys.size, values.size) < 2 * count:
        raise ArgumentValueError(
            f"{caller}() needs room for 2 * count = {2 * count} elements, but 'keys' has {keys.size} "
            f"and 'values' has {values.size}"
        )
    operands.require_contiguous(caller, keys=keys, values=values)
    return count


def _check_segments(starts: np.ndarray, ends: np.ndarray, count: int) -> None:
    for bad in np.flatnonzero((starts < 0) | (ends < starts) | (ends > count))[:1]:
        raise ArgumentValueError(
            f"segmented_sort_pairs(): segment {bad} runs from {starts[bad]} to {ends[bad]}, "
            f"but needs 0 <= start <= end <= {count}"
        )
