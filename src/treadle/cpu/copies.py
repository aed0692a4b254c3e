"""Gives each worker its own copy of the arrays that a kernel only adds to, and sums the copies afterwards."""

from __future__ import annotations

import ctypes
import struct
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from treadle.cpu.pool import Fault

MOST_BYTES = 64 << 20  # of all copies together
_ALIGNMENT = 128  # so that two workers never share a cache line
_POINTER = struct.Struct("Q")

# Fresh pages cost more than all the rest, so the memory is kept. Each launch in progress holds one.
_idle_arenas: list[np.ndarray] = []


class Copied(NamedTuple):
    """A contiguous array."""

    pointer_offset: int  # in the argument block
    size: int  # in bytes
    scalar: str


def _padded(size: int) -> int:
    return size + -size % _ALIGNMENT


def _take_arena(size: int) -> np.ndarray:
    try:
        arena = _idle_arenas.pop()
    except IndexError:
        return np.empty(size, np.uint8)
    return arena if len(arena) >= size else np.empty(size, np.uint8)


def with_copies(
    run: Callable[[bytes], Fault | None], arrays: Sequence[Copied], workers: int
) -> Callable[[bytes], Fault | None]:
    """`run` takes an argument block for each worker. The first worker updates the arrays themselves."""
    arena_size = _ALIGNMENT + (workers - 1) * sum(_padded(array.size) for array in arrays)

    def launch(block: bytes) -> Fault | None:
        arena, blocks, sums = _take_arena(arena_size), bytearray(block * workers), []
        base = arena.ctypes.data
        at = -base % _ALIGNMENT
        for pointer_offset, size, scalar in arrays:
            memory = (ctypes.c_uint8 * size).from_address(_POINTER.unpack_from(block, pointer_offset)[0])
            original = np.ctypeslib.as_array(memory).view(scalar)
            for worker in range(1, workers):
                copy = arena[at : at + size].view(scalar)
                copy.fill(-0.0)  # leaves even a negative zero as it is
                _POINTER.pack_into(blocks, worker * len(block) + pointer_offset, base + at)
                sums.append((original, copy))
                at += _padded(size)
        try:
            return run(bytes(blocks))
        finally:
            with np.errstate(all="ignore"):
                for original, copy in sums:
                    original += copy
            _idle_arenas.append(arena)

    return launch
