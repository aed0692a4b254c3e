"""Launches a kernel whose atomics are deterministic. See cuda/ordering.py.

The host never reads a count, so the same launches serve in a graph. Both modes add in an order that only the
threads' indices decide.
"""

from __future__ import annotations

import struct
from collections.abc import Callable
from typing import Any

from treadle._core.cuda.ordering import RecordDemand
from treadle._core.errors import WarpDeterminismError
from treadle._core.runtime.cuda.helpers import run_helper
from treadle._core.runtime.cuda.streams import Stream

# As in cuda/prelude/records.cuh and ordered_sums.cu.
RECORD_BYTES = 40
_LIST, _STEP = struct.Struct("QQq"), struct.Struct("Qqq")
_MERGE, _SUM_CHUNKS, _APPLY = range(3)

FEWEST_RECORDS, _MOST_RECORDS = 1024, 2**31 - 1
CHUNK = 256


class _RecordList:
    def __init__(self, stream: Stream, capacity: int) -> None:
        self.stream, self.capacity, size = stream, capacity, capacity * RECORD_BYTES
        self.count, self._owner = stream.device.allocate(8 + 2 * size)
        self.at, self.spare = self.count + 8, self.count + 8 + size
        stream.device.cu.cuMemsetD32Async(self.count, 0, 2, stream.cuda_stream)

    def packed(self) -> bytes:
        return _LIST.pack(self.at, self.count, self.capacity)

    def step(self, action: int, length: int) -> None:
        run_helper("ordered_sums", self.stream, self.capacity, self.packed() + _STEP.pack(self.spare, action, length))

    def sort(self) -> None:
        for level in range((self.capacity - 1).bit_length()):
            self.step(_MERGE, 1 << level)
            self.at, self.spare = self.spare, self.at


def launch_in_order(
    name: str, demand: RecordDemand, threads: int, max_records: int, stream: Stream, start: Callable[[bytes], Any]
) -> None:
    """`start` launches the kernel with its `Records`."""
    capacity = max(threads * (demand.once + demand.in_loops * max(max_records, 1)), FEWEST_RECORDS)
    if capacity > _MOST_RECORDS:
        raise WarpDeterminismError(f"kernel '{name}' needs {capacity} records for its atomics; the limit is 2**31 - 1")
    with stream.device.using(stream):
        sums = slots = _RecordList(stream, capacity)
        turns = 0
        if demand.takes_slots:
            slots, (turns, _owner) = _RecordList(stream, capacity), stream.device.allocate(4 * threads)
            start(sums.packed() + slots.packed() + struct.pack("Qq", turns, True))
            slots.sort()
        start(sums.packed() + slots.packed() + struct.pack("Qq", turns, False))
        if demand.adds_floats:
            sums.sort()
            sums.step(_SUM_CHUNKS, CHUNK)
            sums.step(_APPLY, CHUNK)
    if (demand.in_loops or demand.takes_slots) and not stream.is_capturing:
        stream.synchronize()  # Such a launch can fail, and then it is the one to raise.
