"""Array privatisation: each worker adds to its own copy of an array, and the copies are summed afterwards."""

import struct
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from treadle._core.cpu.pool import Fault, Task, native, transfers

MOST_BYTES = 64 << 20  # of all copies together
ALIGNMENT = 128  # so that two workers never share a cache line
NOTHING = -0.0  # adding it leaves even a negative zero as it is
MERGED_BYTE = 0.12  # nanoseconds; it comes from another core's cache
_POINTER = struct.Struct("Q")

# Fresh pages cost more than all the rest, so the memory is kept. Each launch in progress holds one.
_idle_arenas: list[tuple[Sequence[tuple[int, str]], np.ndarray]] = []


class Copied(NamedTuple):
    """A contiguous array."""

    pointer_offset: int  # in the argument block
    size: int  # in bytes
    scalar: str


def padded(size: int) -> int:
    return size + -size % ALIGNMENT


def _take_arena(arrays: Sequence[tuple[int, str]]) -> np.ndarray:
    """With neutral stretches of these sizes and scalar types, from its first byte on."""
    try:
        known, arena = _idle_arenas.pop()
    except IndexError:
        known, arena = (), np.empty(0, np.uint8)
    if known == arrays:
        return arena
    if len(arena) < (size := sum(size for size, _ in arrays)):
        arena = np.empty(size + ALIGNMENT, np.uint8)
        arena = arena[-arena.ctypes.data % ALIGNMENT :]
    start = 0
    for size, scalar in arrays:
        arena[start : start + size].view(scalar).fill(NOTHING)
        start += size
    return arena


class PrivateCopies:
    """`run` takes an argument block for each worker. The first worker updates the arrays themselves."""

    def __init__(
        self, cache: native.Cache, run: Callable[[bytes], Fault | None], arrays: Sequence[Copied], workers: int
    ) -> None:
        self._run, self._arrays, self._workers = run, arrays, workers
        self._stretches = tuple(((workers - 1) * padded(array.size), array.scalar) for array in arrays)
        entry, cost = transfers.entry(cache, "merge"), MERGED_BYTE * (workers - 1)
        self._merges = [
            Task(cache, entry, total=array.size, grain=ALIGNMENT, cost=cost, max_workers=workers) for array in arrays
        ]

    def run(self, block: bytes) -> Fault | None:
        arena, copies = _take_arena(self._stretches), self._workers - 1
        blocks, merges, first = bytearray(block * self._workers), [], arena.ctypes.data
        for pointer_offset, size, scalar in self._arrays:
            (address,), stride = _POINTER.unpack_from(block, pointer_offset), padded(size)
            for copy in range(copies):
                _POINTER.pack_into(blocks, (copy + 1) * len(block) + pointer_offset, first + copy * stride)
            merges.append(transfers.pack_merge(address, first, 1, copies, stride, scalar))
            first += copies * stride
        try:
            return self._run(bytes(blocks))
        finally:
            for task, merge in zip(self._merges, merges, strict=True):
                task.run(merge)  # It leaves the copies neutral.
            _idle_arenas.append((self._stretches, arena))
