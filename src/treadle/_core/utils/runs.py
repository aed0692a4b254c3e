"""Run-length encoding. Each thread counts the runs that start in its chunk, and after a scan, writes them."""

import treadle as wp
from treadle._core.errors import ArgumentValueError
from treadle._core.utils import operands
from treadle._core.utils.scan import array_scan
from treadle._core.utils.unchecked import unchecked

# A thread runs through its own stretch of memory, so the lanes of a vector would have to gather.
wp.set_module_options({"cpu_vectorize": False, "enable_backward": False})

_CHUNK = 1 << 14
_LEAST_SHARED = 1 << 17
_GROUP = 16


@wp.func
def _is_level(values: wp.array[int], first: int, value: int) -> bool:
    """Whether a group holds only this value. Its last element usually settles that."""
    source = unchecked(values)
    if source[first + _GROUP - 1] != value:
        return False
    differences = int(0)
    for k in range(_GROUP - 1):
        differences |= source[first + k] ^ value
    return differences == 0


@wp.kernel
def _count_starts(values: wp.array[int], count: int, chunk: int, starts: wp.array[int]) -> None:
    part, source = wp.tid(), unchecked(values)
    begin, end = wp.max(part * chunk, 1), part * chunk + wp.min(chunk, count - part * chunk)
    found, rest = int(part == 0), end - (end - begin) % _GROUP
    for i in range(begin - 1, rest - 1, _GROUP):
        if not _is_level(values, i + 1, source[i]):
            for k in range(_GROUP):
                found += int(source[i + k] != source[i + k + 1])
    for i in range(rest, end):
        found += int(source[i - 1] != source[i])
    starts[part] = found


@wp.func
def _end_of_run(values: wp.array[int], start: int, end: int, value: int) -> int:
    while end - start >= _GROUP and _is_level(values, start, value):
        start += _GROUP
    while start < end and values[start] == value:
        start += 1
    return start


@wp.func
def _next_chunk_with_a_start(ordinals: wp.array[int], part: int) -> int:
    """Or the last chunk."""
    low, high = part + 1, ordinals.shape[0] - 1
    while low < high:
        middle = (low + high) >> 1
        if ordinals[middle] > ordinals[part]:
            high = middle
        else:
            low = middle + 1
    return high


@wp.func
def _extend(
    value: int, run: int, last: int, length: int, runs: wp.array[int], lengths: wp.array[int]
) -> tuple[int, int]:
    """Add a value to the run that ends with `last`, or start the next one. It has no branch to mispredict."""
    is_new = int(value != last)
    run, length = run + is_new, (length & (is_new - 1)) + 1
    unchecked(runs)[run], unchecked(lengths)[run] = value, length
    return run, length


@wp.kernel
def _write_runs(
    values: wp.array[int],
    count: int,
    chunk: int,
    ordinals: wp.array[int],
    runs: wp.array[int],
    lengths: wp.array[int],
    run_count: wp.array[int],
) -> None:
    """`ordinals` has the number of runs that start up to the end of each chunk. A single chunk needs none."""
    part, source = wp.tid(), unchecked(values)
    begin, run = part * chunk, int(-1)
    end = begin + wp.min(chunk, count - begin)
    if part > 0:
        begin, run = _end_of_run(values, begin, end, values[begin - 1]), ordinals[part - 1] - 1
    if begin < end:
        run, last, length, rest = run + 1, source[begin], int(0), end - (end - begin) % _GROUP
        runs[run] = last
        for i in range(begin, rest, _GROUP):
            if _is_level(values, i, last):
                length += _GROUP
                unchecked(lengths)[run] = length
            else:
                for k in range(_GROUP):
                    value = source[i + k]
                    run, length = _extend(value, run, last, length, runs, lengths)
                    last = value
        for i in range(rest, end):
            value = source[i]
            run, length = _extend(value, run, last, length, runs, lengths)
            last = value
        if end < count:
            onward = _next_chunk_with_a_start(ordinals, part) * chunk
            lengths[run] = length + _end_of_run(values, onward, count, last) - end
    if end == count:
        run_count[0] = run + 1


def runlength_encode(
    values: wp.array,
    run_values: wp.array,
    run_lengths: wp.array,
    run_count: wp.array | None = None,
    value_count: int | None = None,
) -> int | wp.array:
    """Write the value and length of each run of equal elements among the first `value_count`. All arrays are int32.

    Returns the number of runs: in `run_count` if that is given, and otherwise as an integer.
    """
    caller = "runlength_encode"
    arrays = {"values": values, "run_values": run_values, "run_lengths": run_lengths}
    device = operands.common_device(caller, **arrays, run_count=run_count)
    count = operands.checked_count(caller, "value_count", value_count, values.size)
    counted = wp.empty(1, dtype=int, device=device) if run_count is None else run_count
    for name, array in (arrays | {"run_count": counted}).items():
        operands.require_type(caller, name, array.dtype, [wp.int32])
        needed = 1 if array is counted else count
        if array.size < needed:
            raise ArgumentValueError(f"{caller}(): '{name}' needs room for {needed} elements, but has {array.size}")
    if run_count is None:
        operands.refuse_during_capture(caller, "run_count", device)

    values, runs, lengths, total = map(operands.as_line, (values, run_values, run_lengths, counted))
    if count == 0:
        total[:1].zero_()
    elif not device.is_cpu:
        from treadle._core.utils.blockwise.runs import encode_runs

        encode_runs(values, count, runs, lengths, total)
    else:
        chunk, ordinals = count, None
        if not operands.is_for_one_thread(device, count, _LEAST_SHARED):
            chunk = _CHUNK
            ordinals = wp.empty(operands.divide_up(count, chunk), dtype=int, device=device)
            wp.launch(_count_starts, ordinals.size, [values, count, chunk, ordinals], device=device, record_tape=False)
            array_scan(ordinals, ordinals)
        args = [values, count, chunk, ordinals, runs, lengths, total]
        wp.launch(_write_runs, operands.divide_up(count, chunk), args, device=device, record_tape=False)
    return int(counted.numpy()[0]) if run_count is None else run_count
