"""Runs and segments with a thread for each element: mark where they start, and scan the marks."""

import treadle as wp
from treadle._core.utils.blockwise.scans import scan

wp.set_module_options({"enable_backward": False})


@wp.kernel
def _mark_starts(values: wp.array[int], marks: wp.array[int]) -> None:
    i = wp.tid()
    marks[i] = int(i == 0 or values[i] != values[i - 1])


@wp.kernel
def _start_runs(values: wp.array[int], ordinals: wp.array[int], runs: wp.array[int], starts: wp.array[int]) -> None:
    i = wp.tid()
    if i == 0 or ordinals[i] != ordinals[i - 1]:
        runs[ordinals[i] - 1], starts[ordinals[i] - 1] = values[i], i


@wp.kernel
def _end_runs(ordinals: wp.array[int], lengths: wp.array[int], run_count: wp.array[int]) -> None:
    """`lengths` has the starts until then."""
    i = wp.tid()
    is_last = i == ordinals.shape[0] - 1
    if is_last or ordinals[i] != ordinals[i + 1]:
        lengths[ordinals[i] - 1] = i + 1 - lengths[ordinals[i] - 1]
    if is_last:
        run_count[0] = ordinals[i]


def encode_runs(values: wp.array, count: int, runs: wp.array, lengths: wp.array, run_count: wp.array) -> None:
    device = values.device
    ordinals = wp.empty(count, dtype=int, device=device)
    wp.launch(_mark_starts, count, [values, ordinals], device=device, record_tape=False)
    scan(ordinals, ordinals, True, None)
    wp.launch(_start_runs, count, [values, ordinals, runs, lengths], device=device, record_tape=False)
    wp.launch(_end_runs, count, [ordinals, lengths, run_count], device=device, record_tape=False)
