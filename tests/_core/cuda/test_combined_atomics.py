"""Atomics that are combined in registers, warps and blocks give what NumPy does, with few global atomics."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import treadle as wp

N = 5003
X = np.random.default_rng(0).integers(-20, 200, N).astype(np.float32)


@wp.kernel
def loss(x: wp.array[float], weights: wp.array[float], total: wp.array[float]):
    d = x[wp.tid()] * weights[0] - weights[1]
    wp.atomic_add(total, 0, d * d)


@wp.kernel
def histogram(x: wp.array[float], bins: wp.array[int]):
    wp.atomic_add(bins, int(x[wp.tid()]), 1)


@wp.kernel
def extremes(x: wp.array[float], limit: float, bounds: wp.array[wp.vec2], bits: wp.array[wp.int64]):
    value = x[wp.tid()]
    if value < limit:
        wp.atomic_min(bounds, 0, wp.vec2(value, -value))
        wp.atomic_max(bounds, 1, wp.vec2(value, -value))
        for k in range(int(value)):
            wp.atomic_xor(bits, -1, wp.int64(k) << wp.int64(30))


@wp.kernel
def splat(x: wp.array[float], cells: wp.array2d[wp.vec3d]):
    value = x[wp.tid()]
    wp.atomic_max(cells[int(value) & 1], int(value) % 3, wp.vec3d(wp.float64(value), 1.0, wp.float64(-value)))


@wp.kernel
def row_sums(x: wp.array2d[float], sums: wp.array[wp.vec2]):
    row, column = wp.tid()
    if x[row, column] > 10.0:
        wp.atomic_add(sums, row, wp.vec2(x[row, column], 1.0))


@wp.kernel
def count_and_look(counter: wp.array[int], view: wp.array[int], seen: wp.array[int]):
    wp.atomic_add(counter, 0, 1)
    seen[wp.tid()] = view[0]


@wp.kernel
def block_totals(x: wp.array2d[float], totals: wp.array[float]):
    row, lane = wp.tid()
    wp.atomic_add(totals, row, x[row, lane] - wp.tile_max(wp.tile(x[row, lane]))[0])


def taped_loss(**options):
    x, weights = wp.array(X / 64, requires_grad=True), wp.array([1.5, 0.25], dtype=float, requires_grad=True)
    total = wp.ones(1, requires_grad=True)
    with wp.Tape() as tape:
        wp.launch(loss, N, [x, weights, total], **options)
    tape.backward(total)
    d = X.astype(float) / 64 * 1.5 - 0.25
    assert_allclose(total.numpy(), 1 + d @ d, rtol=1e-4)
    assert_allclose(weights.grad.numpy(), [2 * d @ X / 64, -2 * d.sum()], rtol=1e-4)
    assert_allclose(x.grad.numpy(), 3 * d, rtol=1e-5)


@pytest.mark.parametrize("options", [{}, {"max_blocks": 2}, {"block_dim": 48}], ids=str)
def test_a_loss_and_its_gradient(device, options):
    taped_loss(**options)


def test_a_loss_makes_one_atomic_for_each_block(double):
    with double.counting() as counts:
        taped_loss()
    forward, backward = (each for each in counts if each["entry"].startswith("loss"))
    assert forward["global_atomics"] == forward["blocks"] == 5
    assert backward["global_atomics"] == N + 2 * backward["blocks"]  # Each element of x has its own.


@pytest.mark.parametrize("size", [256, 200_000])
def test_a_histogram(device, size):
    bins, expected = wp.ones(size, dtype=int), np.ones(size, int)
    wp.launch(histogram, N, [wp.array(X), bins])
    np.add.at(expected, X.astype(int), 1)
    assert_array_equal(bins.numpy(), expected)


def test_a_histogram_makes_one_atomic_for_each_bin_and_block(double):
    x, bins = wp.array(np.tile(np.abs(X), 40)), wp.zeros(256, dtype=int)
    with double.counting() as counts:
        wp.launch(histogram, x.size, [x, bins])
    assert counts.blocks == 8 * wp.get_device().sm_count and counts.global_atomics <= 200 * counts.blocks
    assert counts.shared_atomics == bins.numpy().sum() == x.size


def test_an_unchecked_index_beyond_a_small_array_goes_where_it_would_have(device):
    memory = wp.zeros(1000, dtype=int)
    wp.launch(histogram, N, [wp.array(np.abs(X) * 4), memory[:256]])
    assert_array_equal(memory.numpy(), np.bincount(np.abs(X).astype(int) * 4, minlength=1000))


def test_atomics_of_several_kinds_in_branches_and_loops(device):
    bounds, bits = wp.array([[5.0, 5.0], [5.0, 50.0]], dtype=wp.vec2), wp.zeros(3, dtype=wp.int64)
    wp.launch(extremes, N, [wp.array(X), 30.0, bounds, bits])
    assert bounds.numpy().tolist() == [[-20, -29], [29, 50]]
    assert bits.list() == [0, 0, np.bitwise_xor.reduce([k << 30 for x in X[X < 30] for k in range(int(x))])]


def test_an_atomic_that_no_thread_reaches_touches_nothing(device):
    wp.launch(extremes, N, [wp.array(X), -100.0, None, None])
    wp.synchronize()


def test_vectors_in_a_small_array_through_a_view(device):
    cells, expected, x = wp.zeros((2, 4), dtype=wp.vec3d), np.zeros((2, 4, 3)), X.astype(int)
    wp.launch(splat, N, [wp.array(X), cells])
    np.maximum.at(expected, (x & 1, np.fmod(x, 3)), np.stack([X, np.ones(N), -X], 1))
    assert_array_equal(cells.numpy(), expected)


@pytest.mark.parametrize("columns", [1, 5, 32, 100])
def test_rows_that_share_warps(device, columns):
    x, sums = X[: 7 * columns].reshape(7, columns), wp.zeros(7, dtype=wp.vec2)
    wp.launch(row_sums, x.shape, [wp.array(x), sums])
    assert_array_equal(sums.numpy().T, [(x * (x > 10)).sum(1), (x > 10).sum(1)])


def test_a_row_makes_one_atomic_for_each_warp(double):
    x, sums, totals = wp.full((3, 64), 11.0), wp.zeros(3, dtype=wp.vec2), wp.zeros(3)
    with double.counting() as counts:
        wp.launch(row_sums, x.shape, [x, sums])
        wp.launch_tiled(block_totals, 3, [x, totals], block_dim=64)
    assert [each["global_atomics"] for each in counts] == [3 * 2 * 2, 3 * 2]


def test_among_threads_that_cooperate(device):
    x, totals = X[:192].reshape(3, 64), wp.zeros(3)
    wp.launch_tiled(block_totals, 3, [wp.array(x), totals], block_dim=64)
    assert_array_equal(totals.numpy(), (x - x.max(1, keepdims=True)).sum(1))


def test_a_thread_sees_its_update_through_another_argument(device):
    counter, seen = wp.zeros(1, dtype=int), wp.zeros(300, dtype=int)
    wp.launch(count_and_look, 300, [counter, counter, seen])
    assert counter.list() == [300] and seen.numpy().min() >= 1


def test_explain_says_how_each_is_done():
    assert "'total': atomics are combined in a register" in wp.explain(loss, arch=90)
    assert "'bins': if it is small, atomics go to a copy in shared memory" in wp.explain(histogram, arch=90)
    assert "'sums': neighbouring threads of a warp" in wp.explain(row_sums, arch=90)
