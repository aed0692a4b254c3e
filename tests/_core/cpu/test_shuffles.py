"""Accesses that move scalars between lanes: long elements of odd length, and stores to consecutive slots."""

import numpy as np
import pytest

import treadle as wp
from treadle._core.cpu.target import host_target

from generated.comparison import planned, shaped_for

needs_avx512 = pytest.mark.skipif(host_target().vector_bits < 512, reason="needs AVX-512")


@pytest.fixture(autouse=True)
def on_the_cpu():
    with wp.ScopedDevice("cpu"):
        yield


def reversing(length, scalar):
    vector = wp.types.vector(length, scalar)

    @wp.kernel(module="unique")
    def reverse(x: wp.array[vector], out: wp.array[vector]):
        i = wp.tid()
        v, w = x[i], vector()
        for k in range(length):
            w[k] = v[length - 1 - k] + scalar(k)
        out[i] = w

    return reverse, vector


@pytest.mark.parametrize(
    "length, scalar, width", [(5, wp.int32, 32), (7, wp.float32, 16), (9, wp.float32, 16), (7, wp.float64, 16)]
)
def test_long_odd_elements_reach_their_lanes(length, scalar, width):
    kernel, vector = reversing(length, scalar)
    x = np.arange(75 * length).reshape(75, length)
    out = wp.zeros(75, dtype=vector)
    with shaped_for(512), planned(width):
        wp.launch(kernel, 71, [wp.array(x, dtype=vector), out])
    kernel.unload()
    np.testing.assert_array_equal(out.numpy()[:71], x[:71, ::-1] + np.arange(length))
    assert not out.numpy()[71:].any()


@needs_avx512
def test_a_matrix_takes_about_one_permutation_for_each_scalar():
    kernel, _ = reversing(9, wp.float32)
    assert wp.inspect(kernel, "asm").count("vperm") < 100  # for a load and a store, in two copies of the body


@wp.kernel(module="unique", module_options={"cpu_threads": 1})
def compact(x: wp.array[float], which: wp.array[int], counts: wp.array[int], out: wp.array[float]):
    i = wp.tid()
    if x[i] > 0.0:
        out[wp.atomic_add(counts, which[i], 1) + 2] = x[i]


def compacted(x, which, starts, length):
    out = wp.zeros(length)
    with planned(host_target().lanes):
        wp.launch(compact, len(x), [wp.array(x, float), wp.array(which, int), wp.array(starts, int), out])
    return out.numpy()


@pytest.mark.parametrize("starts", [[0], [-40], [0, 300]], ids=["one counter", "from the end", "two counters"])
def test_slots_from_a_counter_get_their_values(starts):
    random = np.random.default_rng(0)
    x = random.integers(-9, 9, 203).astype(np.float32)
    x[32:48], x[64:80] = 1, -1
    which = random.integers(0, len(starts), 203)
    expected = np.zeros(600)
    for counter, start in enumerate(starts):
        kept = x[(x > 0) & (which == counter)]
        expected[np.arange(len(kept)) + start + 2] = kept
    np.testing.assert_array_equal(compacted(x, which, starts, 600), expected)


def test_a_slot_beyond_the_array_is_an_error():
    with pytest.raises(IndexError, match="index 40"):
        compacted(np.ones(64), np.zeros(64), [0], 40)


@needs_avx512
def test_consecutive_slots_take_one_store():
    compacted(np.ones(64), np.zeros(64), [0], 80)
    assert "compress" in wp.inspect(compact, "asm")
