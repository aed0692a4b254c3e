"""Steps that only count and connect. They have no gradient, so a tape neither records them nor keeps their arrays."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import treadle as wp
from treadle.sparse._arrays import off_tape


def discrete_launcher(device: wp.Device) -> Callable[..., Any]:
    return functools.partial(wp.launch, device=device, record_tape=False)


def unrecorded(function: Callable[..., Any], *args: Any, **keywords: Any) -> Any:
    with off_tape():
        return function(*args, **keywords)


def running_totals(counts: wp.array) -> Any:
    """Sums `counts` in place, and reads the total. With a zero in front, that leaves where each output begins."""
    unrecorded(wp.utils.array_scan, counts, counts)
    return counts[-1:].numpy()[0].tolist()


def sort_pairs(keys: wp.array, values: wp.array, key_limit: int) -> None:
    """The first halves of the arrays, whose keys are below `key_limit`."""
    unrecorded(wp.utils.radix_sort_pairs, keys, values, keys.size // 2, end_bit=max(key_limit.bit_length(), 1))
