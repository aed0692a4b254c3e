"""The kernels of `transfers.ll`, and their blocks."""

import struct
from collections.abc import Sequence

import numpy as np

from treadle._core.cpu.pool import native
from treadle._core.cpu.pool.source import RECORDS, SUMMED

_TRANSFER = struct.Struct(f"{len(RECORDS['transfer'])}q")


def entry(cache: native.Cache, name: str) -> int:
    return native.library(cache, "transfers").address(name)


def pack(
    dest: int, source: int, size: int, shape: Sequence[int], dest_strides: Sequence[int], source_strides: Sequence[int]
) -> bytes:
    ones = (1,) * (4 - len(shape))
    return _TRANSFER.pack(dest, source, size, *ones, *shape, *ones, *dest_strides, *ones, *source_strides, 0, 0, 0, 0)


def pack_merge(dest: int, source: int, size: int, copies: int, copy_stride: int, scalar: str) -> bytes:
    return _TRANSFER.pack(dest, source, size, *[0] * 12, copies, copy_stride, *summing(scalar))


def summing(scalar: str) -> tuple[int, int]:
    """For `merge`: the number of a scalar type, and eight bytes of the value whose addition changes nothing."""
    return SUMMED.index(scalar.removeprefix("u").upper()), int(np.full(2, -0.0, scalar).view(np.int64)[0])
