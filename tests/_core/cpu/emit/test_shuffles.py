"""Accesses that move scalars between lanes: long elements of odd length, short rows, and consecutive slots."""

import numpy as np
import pytest

import treadle as wp
from treadle._core.cpu.target import host_target

from generated.comparison import planned, shaped_for

pytestmark = pytest.mark.usefixtures("on_the_cpu")

needs_avx512 = pytest.mark.skipif(host_target().vector_bits < 512, reason="needs AVX-512")
needs_avx2 = pytest.mark.skipif(host_target().vector_bits < 256, reason="needs AVX2")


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


@needs_avx2
@pytest.mark.parametrize("length", [5, 12, 21, 32])
def test_lanes_pick_from_a_short_row_in_registers(length):
    @wp.kernel(module="unique")
    def pick(table: wp.array2d[float], places: wp.array[int], out: wp.array[float]):
        rows = wp.tile_load(table, shape=(2, length), storage="shared")
        for i in range(0, places.shape[0], wp.block_dim()):
            out[i] = rows[1, places[i]] - rows[0, length - 1 - wp.max(places[i], 0)]

    random = np.random.default_rng(length)
    table, places = random.normal(size=(2, length)).astype(np.float32), random.integers(0, length, 203)
    places[77] = -2
    out = wp.zeros(203)
    wp.launch_tiled(pick, 1, [wp.array(table), wp.array(places, int), out], block_dim=1)
    np.testing.assert_array_equal(out, table[1, places] - table[0, length - 1 - np.maximum(places, 0)])
    assert "vperm" in wp.inspect(pick, "llvm") or "permd" in wp.inspect(pick, "llvm")


@wp.kernel(module="unique")
def along_rows(x: wp.array2d[wp.vec2], column: int, out: wp.array2d[wp.vec2]):
    i = wp.tid()
    out[i, column] = x[2 * i + 1, column] + x[40 - i, 0]


def test_lanes_with_a_row_each_step_from_address_to_address():
    x, out = np.random.default_rng(0).normal(size=(90, 13, 2)).astype(np.float32), wp.zeros((41, 11), wp.vec2)
    with planned(host_target().lanes):
        wp.launch(along_rows, 41, [wp.array(x, wp.vec2), 3, out])
        staged = wp.inspect(along_rows, "llvm").count("load volatile")
    np.testing.assert_array_equal(out.numpy()[:, 3], x[1:83:2, 3] + x[40::-1, 0])
    assert not np.delete(out.numpy(), 3, axis=1).any()
    assert staged <= 2 * host_target().lanes + 1  # Only the general body has addresses on the stack.


@needs_avx2
def test_a_gather_of_three_scalars_is_one_load_for_each_lane_with_no_trip_through_the_stack():
    @wp.kernel(module="unique")
    def pick(x: wp.array[wp.vec3], pairs: wp.array[wp.vec2], places: wp.array[int], out: wp.array[wp.vec3]):
        i = wp.tid()
        if places[i] != 3:
            out[i] = x[places[i]] * pairs[places[i]][0] + wp.vec3(pairs[places[i]][1])

    x, pairs = np.arange(60, dtype="f").reshape(20, 3), np.arange(80, dtype="f").reshape(20, 4)[::-1, :2]
    places, out = np.arange(75, dtype="i") * 7 % 20, np.zeros((75, 3), "f")
    with shaped_for(256), planned(8):
        wp.launch(pick, 75, [x, pairs, places, out])
        text = wp.inspect(pick, "llvm")
    np.testing.assert_array_equal(out, (x * pairs[:, :1] + pairs[:, 1:])[places] * (places != 3)[:, None])
    assert "load <3 x float>" not in text and "load volatile" not in text
