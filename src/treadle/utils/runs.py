"""Run-length encoding."""

import treadle as wp
from treadle.errors import ArgumentValueError
from treadle.utils import operands
from treadle.utils.scan import array_scan

wp.set_module_options({"enable_backward": False})


@wp.func
def _starts_run(values: wp.array[int], i: int) -> bool:
    return i == 0 or values[i] != values[i - 1]


@wp.kernel
def _mark_starts(values: wp.array[int], marks: wp.array[int]) -> None:
    i = wp.tid()
    marks[i] = wp.where(_starts_run(values, i), 1, 0)


@wp.kernel
def _open_runs(values: wp.array[int], ordinals: wp.array[int], runs: wp.array[int], lengths: wp.array[int]) -> None:
    i = wp.tid()
    if _starts_run(values, i):
        runs[ordinals[i] - 1] = values[i]
        lengths[ordinals[i] - 1] = i


@wp.kernel
def _close_runs(ordinals: wp.array[int], lengths: wp.array[int], run_count: wp.array[int]) -> None:
    i = wp.tid()
    is_last = i == ordinals.shape[0] - 1
    if is_last or ordinals[i] != ordinals[i + 1]:
        lengths[ordinals[i] - 1] = i + 1 - lengths[ordinals[i] - 1]
    if is_last:
        run_count[0] = ordinals[i]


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
    else:
        ordinals = wp.empty(count, dtype=int, device=device)
        wp.launch(_mark_starts, count, [values, ordinals], device=device, record_tape=False)
        array_scan(ordinals, ordinals)
        wp.launch(_open_runs, count, [values, ordinals, runs, lengths], device=device, record_tape=False)
        wp.launch(_close_runs, count, [ordinals, lengths, total], device=device, record_tape=False)
    return int(counted.numpy()[0]) if run_count is None else run_count
