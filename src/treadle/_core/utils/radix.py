"""The core of the sorts: a stable radix sort, one digit at a time from the lowest.

Each thread counts the digits of its chunk, learns from everyone's counts where its elements go, and moves them.
A thread that has a range to itself also chooses its digits, from the bits in which the keys differ.
"""

from typing import Any

import treadle as wp
from treadle._core.frontend import ScalarTerm, primitive
from treadle._core.library.define import Constant
from treadle._core.library.geometry.support import intrinsic_helper
from treadle._core.types import layout
from treadle._core.utils import operands
from treadle._core.utils.unchecked import unchecked, unchecked_bits, unsigned_like

# A thread runs through its own stretch of memory, so the lanes of a vector would have to gather.
wp.set_module_options({"cpu_vectorize": False, "enable_backward": False})

# Each value of a digit is a stream of writes. There can be more of them while the pairs fit in the cache.
DIGIT_BITS, _CACHED_DIGIT_BITS, _MOST_CACHED = 8, 11, 1 << 17
_DIGITS, MOST_DIGITS = 1 << DIGIT_BITS, 1 << _CACHED_DIGIT_BITS
_MOST_INSERTED = 24
_LEAST_SHARED = 1 << 16
_BATCH = 4

# The shortest chunk and the most chunks. On a GPU only exported code runs these kernels; see blockwise/radix.py.
CPU_CHUNKS, GPU_CHUNKS = (1 << 14, 128), (256, 4096)


def _flips(sign_source: Any, dtype: Any) -> Any:
    """The sign bit of a signed type. For a float, all bits if `sign_source` has that one."""
    top = 8 * layout.size_of(dtype) - 1
    if wp.types.type_is_float(dtype):
        return -(sign_source >> top) | 1 << top
    return 0 if dtype is unsigned_like(dtype) else 1 << top


@intrinsic_helper
def in_order(bits: ScalarTerm, dtype: Constant) -> Any:
    """Flips bits of a number of this type so that they compare as an unsigned integer."""
    return bits ^ _flips(bits, dtype)


@intrinsic_helper
def out_of_order(bits: ScalarTerm, dtype: Constant) -> Any:
    """Undoes `in_order`."""
    return bits ^ _flips(~bits, dtype)


@intrinsic_helper
def _bit_length(bits: ScalarTerm) -> Any:
    return 8 * layout.size_of(bits.type) - primitive("clz", bits).cast(wp.int32)


@intrinsic_helper
def digit_of(bits: ScalarTerm, dtype: Constant, shift: ScalarTerm, mask: ScalarTerm) -> Any:
    return (in_order(bits, dtype) >> shift.cast(bits.type)).cast(wp.uint32) & mask.cast(wp.uint32)


@wp.func
def _count_digits(keys: wp.array[Any], begin: int, end: int, shift: int, mask: int, counts: wp.array[int]) -> None:
    bits, tally = unchecked_bits(keys), unchecked(counts)
    for digit in range(mask + 1):
        tally[digit] = 0
    rest = end - (end - begin) % _BATCH
    for i in range(begin, rest, _BATCH):
        for k in range(_BATCH):
            found = digit_of(bits[i + k], keys.dtype, shift, mask)
            tally[found] = tally[found] + 1
    for i in range(rest, end):
        found = digit_of(bits[i], keys.dtype, shift, mask)
        tally[found] = tally[found] + 1


@wp.func
def _take_place(places: wp.array[int], digit: wp.uint32, last: int) -> wp.uint32:
    place = wp.uint32(unchecked(places)[digit])
    unchecked(places)[digit] = int(place) + 1
    return wp.min(place, wp.uint32(last))  # in case another writer changed the keys since they were counted


@wp.func
def _move_pairs(
    keys: wp.array[Any], values: wp.array[Any], begin: int, end: int, shift: int, mask: int, places: wp.array[int]
) -> None:
    bits, payload, last = unchecked_bits(keys), unchecked_bits(values), wp.min(keys.shape[0], values.shape[0]) - 1
    rest = end - (end - begin) % _BATCH
    for i in range(begin, rest, _BATCH):
        # Loads come before stores, so that the processor need not guess whether they meet.
        batch, targets = wp.vector(length=_BATCH, dtype=bits.dtype), wp.vector(length=_BATCH, dtype=wp.uint32)
        for k in range(_BATCH):
            batch[k] = bits[i + k]
        for k in range(_BATCH):
            targets[k] = _take_place(places, digit_of(batch[k], keys.dtype, shift, mask), last)
        for k in range(_BATCH):
            bits[targets[k]], payload[targets[k]] = batch[k], payload[i + k]
    for i in range(rest, end):
        target = _take_place(places, digit_of(bits[i], keys.dtype, shift, mask), last)
        bits[target], payload[target] = bits[i], payload[i]


@wp.func
def _insert_pairs(keys: wp.array[Any], values: wp.array[Any], begin: int, end: int, compared: Any) -> None:
    bits, payload = unchecked_bits(keys), unchecked_bits(values)
    for i in range(begin + 1, end):
        key, value, place = bits[i], payload[i], i
        while place > begin and in_order(bits[place - 1], keys.dtype) & compared > in_order(key, keys.dtype) & compared:
            bits[place], payload[place] = bits[place - 1], payload[place - 1]
            place -= 1
        bits[place], payload[place] = key, value


@wp.func
def _unsorted_bits(keys: wp.array[Any], begin: int, end: int, compared: Any) -> Any:
    """Those of the compared bits in which some keys differ, or none if the keys are in order."""
    bits, none = unchecked_bits(keys), type(compared)(0)
    first = in_order(bits[begin], keys.dtype) & compared
    differing, before, descents = none, first, int(0)
    for i in range(begin, end):
        key = in_order(bits[i], keys.dtype) & compared
        differing, before, descents = differing | (key ^ first), key, descents + int(key < before)
        if differing == compared and descents > 0:
            break
    return wp.where(descents > 0, differing, none)


@wp.func
def sort_range(
    keys: wp.array[Any],
    values: wp.array[Any],
    begin: int,
    end: int,
    room: int,
    begin_bit: int,
    end_bit: int,
    counts: wp.array[int],
) -> None:
    """Works in the range that lies `room` further on. It needs `MOST_DIGITS` counts, and `begin_bit < end_bit`."""
    bits, payload, places, count = unchecked_bits(keys), unchecked_bits(values), unchecked(counts), end - begin
    one = bits.dtype(1)
    compared = (bits.dtype(2) << bits.dtype(end_bit - 1)) - (one << bits.dtype(begin_bit))
    if count <= _MOST_INSERTED:
        _insert_pairs(keys, values, begin, end, compared)
        return
    left, source, target = _unsorted_bits(keys, begin, end, compared), begin, begin + room
    widest = wp.min(_bit_length(wp.uint32(count)), wp.where(count > _MOST_CACHED, DIGIT_BITS, _CACHED_DIGIT_BITS))
    while left != bits.dtype(0):
        shift = _bit_length(left ^ (left - one)) - 1
        span = _bit_length(left) - shift
        passes = (span + widest - 1) // widest
        mask = (1 << ((span + passes - 1) // passes)) - 1
        _count_digits(keys, source, source + count, shift, mask, counts)
        place = target
        for digit in range(mask + 1):
            places[digit], place = place, place + places[digit]
        _move_pairs(keys, values, source, source + count, shift, mask, counts)
        left &= ~(bits.dtype(mask) << bits.dtype(shift))
        source, target = target, source
    if source != begin:
        for i in range(count):
            bits[begin + i], payload[begin + i] = bits[source + i], payload[source + i]


@wp.kernel
def _sort_alone(
    keys: wp.array[Any], values: wp.array[Any], count: int, begin_bit: int, end_bit: int, counts: wp.array[int]
) -> None:
    sort_range(keys, values, 0, count, count, begin_bit, end_bit, counts)


@wp.func
def _chunk_range(source: int, count: int, chunk: int, part: int) -> tuple[int, int]:
    begin = source + part * chunk
    return begin, begin + wp.min(chunk, count - part * chunk)


@wp.kernel
def count_chunks(
    keys: wp.array[Any], source: int, count: int, chunk: int, shift: int, mask: int, counts: wp.array2d[int]
) -> None:
    part = wp.tid()
    begin, end = _chunk_range(source, count, chunk, part)
    _count_digits(keys, begin, end, shift, mask, counts[part])


@wp.kernel
def accumulate_counts(counts: wp.array2d[int], totals: wp.array[int]) -> None:
    digit = wp.tid()
    earlier = int(0)
    for part in range(counts.shape[0]):
        own = counts[part, digit]
        counts[part, digit] = earlier
        earlier += own
    totals[digit] = earlier


@wp.kernel
def move_chunks(
    keys: wp.array[Any],
    source: int,
    count: int,
    chunk: int,
    shift: int,
    mask: int,
    places: wp.array2d[int],
    totals: wp.array[int],
    values: wp.array[Any],
) -> None:
    part = wp.tid()
    own, lower = places[part], count - source
    for digit in range(mask + 1):
        own[digit] = own[digit] + lower
        lower += totals[digit]
    begin, end = _chunk_range(source, count, chunk, part)
    _move_pairs(keys, values, begin, end, shift, mask, own)


def sort_bits(keys: wp.array, values: wp.array, count: int, begin_bit: int, end_bit: int) -> None:
    """Sort the first `count` > 0 pairs of contiguous arrays, using the next `count` as room to work."""
    if begin_bit == end_bit:
        return
    device, keys, values = keys.device, operands.as_line(keys), operands.as_line(values)
    values = values._view(0, values.shape, values.strides, unsigned_like(values.dtype))  # so that few kernels serve
    if operands.is_for_one_thread(device, count, _LEAST_SHARED):
        args = [keys, values, count, begin_bit, end_bit, wp.empty(MOST_DIGITS, dtype=int, device=device)]
        wp.launch(_sort_alone, 1, args, device=device, record_tape=False)
        return
    if device.is_cpu:
        is_in_room = _sort_chunks(keys, values, count, begin_bit, end_bit)
    else:
        from treadle._core.utils.blockwise import radix

        is_in_room = radix.sort_bits(keys, values, count, begin_bit, end_bit)
    for halves in (keys, values) if is_in_room else ():
        wp.copy(halves, halves, 0, count, count)


def _sort_chunks(keys: wp.array, values: wp.array, count: int, begin_bit: int, end_bit: int) -> bool:
    """True if the result is in the second `count` pairs."""
    device, (shortest, most) = keys.device, CPU_CHUNKS
    chunk = max(shortest, operands.divide_up(count, most))
    parts = operands.divide_up(count, chunk)
    counts = wp.empty((parts, _DIGITS), dtype=int, device=device)
    totals = wp.empty(_DIGITS, dtype=int, device=device)
    source = 0
    for shift in range(begin_bit, end_bit, DIGIT_BITS):
        mask = (1 << min(DIGIT_BITS, end_bit - shift)) - 1
        common = [keys, source, count, chunk, shift, mask, counts]
        wp.launch(count_chunks, parts, common, device=device, record_tape=False)
        wp.launch(accumulate_counts, mask + 1, [counts, totals], device=device, record_tape=False)
        wp.launch(move_chunks, parts, [*common, totals, values], device=device, record_tape=False)
        source = count - source
    return source > 0
