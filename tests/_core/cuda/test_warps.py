"""Shuffles and ballots, in the interpreter and on CUDA, against NumPy."""

import struct

import numpy as np
import pytest

from treadle._core.ir import F64, I32, PTR, Builder, Kernel
from treadle._core.ir.blocks import SharedScalars, lane_id
from treadle._core.ir.interpreter import run_kernel
from treadle._core.ir.warps import ballot, shuffle, warp_reduce, warp_scan

from _core.cuda.test_generated_code import run_on

WIDTH, THREADS, COLUMNS = 64, 128, 5


def exchanges():
    b = Builder([PTR, PTR])
    source, target = (SharedScalars(pointer, F64, THREADS * COLUMNS) for pointer in b.body.params)
    i, lane = b.tid(0), lane_id(b)
    x = source.read(b, i)
    is_large = b.op("gt", x, 50.0)
    is_odd = b.op("eq", b.op("and", b.cast(x, I32), 1), 1)
    (among_large,) = b.branch(is_large, lambda: [b.cast(ballot(b, is_odd), F64)], lambda: [b.const(F64, -1)])
    columns = [shuffle(b, x, b.op("mul", lane, -3)), b.cast(ballot(b, is_large), F64), among_large]
    for column, value in enumerate([*columns, warp_reduce(b, "max", x, lane), warp_scan(b, "add", x, lane)]):
        target.write(b, b.op("add", i, column * THREADS), value)
    return Kernel(b.finish("exchanges"), (0, 8), ())


def check(run):
    x, found = np.random.default_rng(0).integers(0, 100, (THREADS // 32, 32)).astype(float), np.zeros(THREADS * COLUMNS)
    run(exchanges(), [x, found])
    votes, odd_votes = ((each << np.arange(32)).sum(1, keepdims=True) for each in (x > 50, (x > 50) & (x % 2 == 1)))
    expected = [x[:, np.arange(32) * -3 % 32], votes, np.where(x > 50, odd_votes, -1), x.max(1)[:, None], x.cumsum(1)]
    np.testing.assert_array_equal(found.reshape(COLUMNS, -1, 32), np.broadcast_arrays(*expected))


def test_in_the_interpreter():
    check(lambda k, arrays: run_kernel(k, (THREADS,), struct.pack("2Q", *(x.ctypes.data for x in arrays)), WIDTH))


@pytest.mark.parametrize("width", [32, WIDTH])
def test_on_cuda(device, width):
    check(lambda kernel, arrays: run_on(device, kernel, (THREADS,), arrays, block_dim=width))
