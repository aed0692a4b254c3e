"""The core of the sorts: a stable radix sort of unsigned integers, one digit at a time from the lowest.

Each thread counts the digits of its chunk, learns from everyone's counts where its elements go, and moves them.
"""

from typing import Any

import treadle as wp
from treadle.utils import operands

# A thread runs through its own stretch of memory, so the lanes of a vector would have to gather.
# Every index is in range by construction, and checks would double the time.
# Indices are unsigned in the inner loops, since signed ones must be tested for counting from the end.
wp.set_module_options({"cpu_vectorize": False, "check_bounds": False, "enable_backward": False})

DIGIT_BITS = 8
DIGITS = 1 << DIGIT_BITS

# The shortest chunk and the most chunks.
_CPU_CHUNKS, _GPU_CHUNKS = (1 << 14, 128), (256, 4096)


@wp.func
def in_order(key: Any, flip_always: Any, flip_if_negative: Any) -> Any:
    """Flips bits of a signed or floating-point number so that they compare as an unsigned integer."""
    return key ^ flip_always ^ wp.where((key & flip_always) != type(key)(0), flip_if_negative, type(key)(0))


@wp.func
def _digit(key: Any, flip_always: Any, flip_if_negative: Any, shift: int, mask: int) -> wp.uint32:
    return wp.uint32(in_order(key, flip_always, flip_if_negative) >> type(key)(shift)) & wp.uint32(mask)


@wp.kernel
def _count_digits(
    keys: wp.array[Any],
    flip_always: Any,
    flip_if_negative: Any,
    shift: int,
    mask: int,
    chunk: int,
    counts: wp.array2d[int],
) -> None:
    part = wp.tid()
    own = counts[part]
    for digit in range(DIGITS):
        own[digit] = 0
    begin = part * chunk
    for i in range(begin, begin + wp.min(chunk, keys.shape[0] - begin)):
        found = _digit(keys[wp.uint32(i)], flip_always, flip_if_negative, shift, mask)
        own[found] = own[found] + 1


@wp.kernel
def _accumulate_counts(counts: wp.array2d[int], totals: wp.array[int]) -> None:
    digit = wp.tid()
    earlier = int(0)
    for part in range(counts.shape[0]):
        own = counts[part, digit]
        counts[part, digit] = earlier
        earlier += own
    totals[digit] = earlier


@wp.kernel
def _move_pairs(
    keys: wp.array[Any],
    flip_always: Any,
    flip_if_negative: Any,
    shift: int,
    mask: int,
    chunk: int,
    places: wp.array2d[int],
    totals: wp.array[int],
    values: wp.array[Any],
    moved_keys: wp.array[Any],
    moved_values: wp.array[Any],
) -> None:
    part = wp.tid()
    own = places[part]
    lower = int(0)
    for digit in range(DIGITS):
        own[digit] = own[digit] + lower
        lower += totals[digit]
    begin = part * chunk
    for i in range(begin, begin + wp.min(chunk, keys.shape[0] - begin)):
        key = keys[wp.uint32(i)]
        found = _digit(key, flip_always, flip_if_negative, shift, mask)
        place = wp.min(own[found], keys.shape[0] - 1)  # in case another writer changed the keys meanwhile
        own[found] = place + 1
        moved_keys[wp.uint32(place)] = key
        moved_values[wp.uint32(place)] = values[wp.uint32(i)]


def as_unsigned(values: wp.array) -> wp.array:
    """The bits of a contiguous array whose elements have 4 or 8 bytes."""
    return values.flatten().view(wp.uint32 if wp.types.type_size_in_bytes(values.dtype) == 4 else wp.uint64)


def flips(dtype: Any) -> tuple[Any, Any]:
    """The arguments of `in_order` for keys of this type."""
    size = wp.types.type_size_in_bytes(dtype)
    unsigned, sign = wp.uint32 if size == 4 else wp.uint64, 1 << (8 * size - 1)
    return unsigned(0 if dtype is unsigned else sign), unsigned(sign - 1 if wp.types.type_is_float(dtype) else 0)


def sort_bits(keys: wp.array, values: wp.array, count: int, begin_bit: int, end_bit: int) -> None:
    """Sort the first `count` > 0 pairs, using the next `count` as room to work."""
    device = keys.device
    shortest, most = _CPU_CHUNKS if device.is_cpu else _GPU_CHUNKS
    chunk = max(shortest, operands.divide_up(count, most))
    parts = operands.divide_up(count, chunk)
    counts = wp.empty((parts, DIGITS), dtype=int, device=device)
    totals = wp.empty(DIGITS, dtype=int, device=device)
    order = flips(keys.dtype)
    keys, values = as_unsigned(keys), as_unsigned(values)
    home = source = (keys[:count], values[:count])
    target = (keys[count : 2 * count], values[count : 2 * count])
    for shift in range(begin_bit, end_bit, DIGIT_BITS):
        mask = (1 << min(DIGIT_BITS, end_bit - shift)) - 1
        common = [source[0], *order, shift, mask, chunk, counts]
        wp.launch(_count_digits, parts, common, device=device, record_tape=False)
        wp.launch(_accumulate_counts, DIGITS, [counts, totals], device=device, record_tape=False)
        wp.launch(_move_pairs, parts, [*common, totals, source[1], *target], device=device, record_tape=False)
        source, target = target, source
    if source is not home:
        for sorted_half, first_half in zip(source, home, strict=True):
            wp.copy(first_half, sorted_half)
