"""Gathers that are merged, or picked from a window, read what they would have read and fault where they would have."""

import numpy as np
import pytest

import treadle as wp
from treadle._core.cpu.target import host_target

N = 100
RNG = np.random.default_rng(0)
ORDER = RNG.permutation(N).astype("i")
TABLE = RNG.integers(0, 1000, (N, 3), dtype="i")


@wp.kernel
def corners(order: wp.array[int], table: wp.array2d[int], flat: wp.array[int], out: wp.array[int]):
    i = wp.tid()
    face = order[i]
    total = table[face, 1] + 3 * flat[3 * face + 2]
    if face % 2 == 0:
        total += 5 * table[face, 0] + 7 * table[face, 2] + 11 * flat[3 * face]
    out[i] = total


@wp.kernel
def lengths(order: wp.array[int], offsets: wp.array[int], last: int, out: wp.array[int]):
    i = wp.tid()
    at = order[i]
    length = -offsets[at]
    if at != last:
        length += offsets[at + 1]
    out[i] = length


@wp.kernel
def write_between(order: wp.array[int], table: wp.array2d[int], same: wp.array2d[int], out: wp.array[int]):
    i = wp.tid()
    face = order[i]
    first = table[face, 0]
    if i >= 0:
        same[face, 1] = first + 1
    out[i] = table[face, 1]


@wp.kernel
def by_quotient(counts: wp.array[int], points: wp.array[wp.vec3], divisor: int, shift: int, out: wp.array[wp.vec3]):
    i = wp.tid()
    if i % 5 != 0:
        out[i] = points[i // 4 + shift] * float(counts[i // divisor])


@pytest.mark.usefixtures("each_width")
@pytest.mark.parametrize("negative", [False, True])
def test_rows_and_runs_of_a_table(negative):
    order, out = ORDER.copy(), np.zeros(N, "i")
    order[[3, 40]] -= N * negative
    wp.launch(corners, N, [order, TABLE, TABLE.ravel(), out], device="cpu")
    rows = TABLE[order]
    np.testing.assert_array_equal(out, rows @ [0, 1, 3] + (order % 2 == 0) * (rows @ [16, 0, 7]))


@pytest.mark.usefixtures("each_width")
def test_a_neighbour_past_the_end_faults_only_if_it_is_read():
    offsets, out = TABLE[:, 0].copy(), np.zeros(N, "i")
    wp.launch(lengths, N, [ORDER, offsets, N - 1, out], device="cpu")
    np.testing.assert_array_equal(out, np.diff(offsets, append=0)[ORDER])
    with pytest.raises(IndexError, match=f"thread {ORDER.argmax()}"):
        wp.launch(lengths, N, [ORDER, offsets, -1, out], device="cpu")


@pytest.mark.usefixtures("each_width")
def test_a_write_between_them_is_seen():
    table, out = TABLE.copy(), np.zeros(N, "i")
    wp.launch(write_between, N, [ORDER, table, table, out], device="cpu")
    np.testing.assert_array_equal(out, TABLE[ORDER, 0] + 1)


def test_they_are_merged():
    before, _, after = wp.inspect(lengths, "passes").partition("=== coalesce_gathers")
    assert "lowest_lane" not in before and "lowest_lane" in after


@pytest.mark.usefixtures("each_width")
@pytest.mark.parametrize("divisor, shift", [(1, 0), (3, 0), (7, -2), (50, -25)])
def test_indices_that_are_quotients(divisor, shift):
    threads, out = np.arange(N), np.zeros((N, 3), "f")
    counts, points = ORDER[: -(-N // divisor)].copy(), TABLE[: N // 4].astype("f")
    wp.launch(by_quotient, N, [counts, points, divisor, shift, out], device="cpu")
    expected = points[threads // 4 + shift] * (counts[threads // divisor] * (threads % 5 != 0))[:, None]
    np.testing.assert_array_equal(out, expected)
    with pytest.raises(IndexError, match="thread 96"):
        wp.launch(by_quotient, N, [counts, points, divisor, 1, out], device="cpu")


def test_quotients_are_picked_where_the_processor_can():
    assert ("read points: a permutation" in wp.explain(by_quotient)) == (host_target().vector_bits >= 256)
