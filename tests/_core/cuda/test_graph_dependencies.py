"""A graph's nodes follow only those that they need. The driver double runs the latest node that it can first."""

import ctypes
import random

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import treadle as wp
from treadle._core.runtime.cuda import dependencies


@wp.kernel
def mix(source: wp.array[int], target: wp.array[int]):
    i = wp.tid()
    target[i] = 3 * target[i] + source[i] + 1


@wp.struct
class Holder:
    values: wp.array[int]


@wp.kernel
def read_through(holders: wp.array[Holder], target: wp.array[int]):
    target[wp.tid()] = holders[0].values[wp.tid()]


@wp.kernel
def write_through(holders: wp.array[Holder]):
    holders[0].values[wp.tid()] = 7


def depth(double, work):
    with wp.ScopedCapture() as capture:
        work()
    return double.library.double_depth(ctypes.c_void_p(int(capture.graph.recorded.handle)))


def test_independent_work_is_side_by_side(double):
    source, memory = wp.ones(4, dtype=int), wp.zeros(16, dtype=int)
    parts = [memory[k : k + 4] for k in range(0, 16, 4)]

    def chains():
        for part in parts:
            part.zero_()
            wp.launch(mix, 4, [source, part])

    assert depth(double, chains) == 2
    assert depth(double, lambda: (chains(), wp.copy(source, memory[2:6]), chains())) == 5


@pytest.mark.parametrize("seed", range(6))
def test_random_graphs_give_what_their_calls_do(device, seed, monkeypatch):
    monkeypatch.setattr(dependencies, "_MOST_NODES", 512 if seed % 2 else 7)
    memory, flag, side = wp.array(np.arange(40, dtype=np.int32)), wp.ones(1, dtype=int), wp.Stream()
    (holder := Holder()).values = memory[8:12]
    holders = wp.array([holder], dtype=Holder)

    def work(choose, steps):
        for _ in range(steps):
            one, other = (
                memory[4 * k + shift :][:4] for k, shift in zip(choose.sample(range(0, 9, 2), 2), (0, 3), strict=True)
            )
            match choose.randrange(12):
                case 0:
                    one.fill_(choose.randrange(9))
                case 1:
                    wp.copy(other, one)
                case 2 if one.ptr != holder.values.ptr:
                    wp.launch(read_through, 4, [holders, one])
                case 3:
                    wp.launch(write_through, 4, [holders])
                case 4 if steps > 4:
                    wp.capture_if(flag, lambda: work(choose, 4))
                case 5 if steps > 4:
                    with wp.ScopedStream(side, sync_exit=True):
                        work(choose, 4)
                case 6:
                    with pytest.raises(ValueError, match="grid_stride"):
                        wp.launch(narrow, 512, [one], max_blocks=1)
                case _:
                    wp.launch(mix, 4, [one, other])

    work(random.Random(seed), 40)
    expected = memory.numpy()
    memory.assign(np.arange(40, dtype=np.int32))
    with wp.ScopedCapture() as capture:
        work(random.Random(seed), 40)
    wp.capture_launch(capture.graph)
    assert_array_equal(memory.numpy(), expected)


@wp.kernel(grid_stride=False)
def narrow(values: wp.array[int]):
    values[0] = 1


def test_output_keeps_its_order(device, capfd):
    @wp.kernel
    def say(number: int):
        wp.printf("%d;", number)

    with wp.ScopedCapture() as capture:
        for number in range(3):
            wp.launch(say, 1, [number])
    wp.capture_launch(capture.graph)
    wp.synchronize()
    assert "0;1;2;" in capfd.readouterr().out
