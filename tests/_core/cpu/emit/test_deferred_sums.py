"""Sums that the steady state puts off, copies that workers add to, and indices that count from the end."""

import numpy as np
import pytest

import treadle as wp

from generated.comparison import check_accesses, every_width, planned

pytestmark = pytest.mark.usefixtures("on_the_cpu")


@wp.kernel
def spread(x: wp.array2d[wp.vec3], out: wp.array2d[wp.vec3]):
    i, j = wp.tid()
    if x[i, j][0] > 1.0:
        out[i + 1, j] += x[i, j]
        out[i + 1, j + 1] -= 2.0 * x[i, j]
        out[i + 1, j + 3] += 4.0 * x[i, j]
        out[i, j] += x[i, j]


@pytest.mark.parametrize("width", every_width()[1:])
def test_neighbouring_sums_are_one_update(width):
    x = np.random.default_rng(0).integers(0, 9, (3, 203, 3)).astype(np.float32)
    out, expected, added = wp.zeros((4, 206), dtype=wp.vec3), np.zeros((4, 206, 3)), x * (x[..., :1] > 1)
    with planned(width):
        wp.launch(spread, (3, 203), [wp.array(x, dtype=wp.vec3), out])
        assert "one vector update with its neighbours" in wp.explain(spread)
    spread.unload()
    for row, column, factor in [(1, 0, 1), (1, 1, -2), (1, 3, 4), (0, 0, 1)]:
        expected[row : row + 3, column : column + 203] += factor * added
    np.testing.assert_array_equal(out.numpy(), expected)


@wp.kernel(module="unique", module_options={"cpu_threads": 3})
def tally(places: wp.array[int], counts: wp.array[int], sums: wp.array[wp.vec3]):
    i = wp.tid()
    counts[places[i]] += 1
    sums[places[i]] += wp.vec3(1.0, float(i & 3), -2.0)


def test_scattered_sums_go_through_a_queue_and_copies_that_are_used_again():
    for bins in (37, 37, 500, 37):
        places = np.random.default_rng(bins).integers(-bins, bins, 200_003)
        counts, sums = wp.zeros(bins, dtype=int), wp.zeros(bins, dtype=wp.vec3)
        wp.launch(tally, len(places), [wp.array(places, dtype=int), counts, sums])
        expected = np.bincount(places % bins)
        np.testing.assert_array_equal(counts.numpy(), expected)
        by_thread = np.bincount(places % bins, np.arange(len(places)) & 3)
        np.testing.assert_array_equal(sums.numpy(), np.stack([expected, by_thread, -2 * expected], 1))
    with planned(every_width()[1]):
        tally.unload()
        wp.launch(tally, len(places), [wp.array(places, dtype=int), counts, sums])
        assert "from a queue" in wp.explain(tally) and "its own copy" in wp.explain(tally)
    tally.unload()


def test_the_steady_state_takes_negative_indices_and_leaves_bad_ones_to_be_reported():
    @wp.kernel
    def pick(x: wp.array[float], places: wp.array[int], out: wp.array[float]):
        out[wp.tid()] = x[places[wp.tid()]]

    x, places, out = np.arange(50, dtype="f"), np.arange(300, dtype="i") % 100 - 50, np.zeros(300, "f")
    with planned(every_width()[1]):
        wp.launch(pick, 300, [x, places, out])
        np.testing.assert_array_equal(out, x[places])
        assert (
            wp.inspect(pick, "passes").partition("=== partition_loops")[2].count("uint32 = min") == 2
        )  # one in each body
        for bad in (-51, 50, -(2**31), 2**31 - 1):
            places[170] = bad
            with pytest.raises(IndexError, match=f"index {bad} is out"):
                wp.launch(pick, 300, [x, places, out])


def test_the_contiguous_axis_of_a_transposed_view_gets_vector_loads():
    @wp.kernel
    def row_sums(a: wp.array2d[float], out: wp.array[float]):
        i, total = wp.tid(), float(0.0)
        for j in range(a.shape[1]):
            total += a[i, j]
        out[i] = total

    data, out = np.arange(30 * 100, dtype="f").reshape(30, 100), wp.zeros(100)
    wp.launch(row_sums, 100, [wp.array(data).transpose(), out])
    np.testing.assert_array_equal(out.numpy(), data.sum(0))
    assert "read a: vector load" in wp.explain(row_sums)


@pytest.mark.parametrize("seed", range(8))
def test_generated_sums_agree_with_the_interpreter(seed):
    check_accesses(seed, widths=(every_width()[1 + seed % 2],), sums=True)


@pytest.mark.parametrize("width", every_width()[1:])
def test_sums_in_a_branch_join_the_queue_and_keep_their_order(width):
    @wp.kernel(module="unique", module_options={"cpu_threads": 1})
    def add_some(places: wp.array[int], x: wp.array[float], seen: wp.array[int], sums: wp.array[float]):
        i = wp.tid()
        seen[i] = 1
        if x[i] != 0.0:
            wp.atomic_add(sums, places[i], x[i])

    random, sums, expected = np.random.default_rng(0), np.zeros(7, "f"), np.zeros(7, "f")
    places, x = random.integers(-7, 7, 5003).astype("i"), random.standard_normal(5003).astype("f")
    x[::41] = 0
    np.add.at(expected, places, x)
    with planned(width):
        wp.launch(add_some, len(x), [places, x, np.zeros(5003, "i"), sums])
        assert "from a queue" in wp.explain(add_some)
        np.testing.assert_array_equal(sums, expected)
        places[4000] = 7
        with pytest.raises(IndexError, match="thread 4000"):
            wp.launch(add_some, len(x), [places, x, np.zeros(5003, "i"), sums])
    add_some.unload()


@pytest.mark.parametrize(
    "index, wraps", [("i - shift", 1), ("(i - shift) % 50", 1), ("i * i % 90 - 45", 2), ("places[i] - 1", 2)]
)
def test_indices_that_many_threads_make_negative_are_wrapped_in_line(index, wraps):
    header = "def pick(x: wp.array[float], places: wp.array[int], shift: int, out: wp.array[float]):"
    source = f"import treadle as wp\n@wp.kernel\n{header}\n    i = wp.tid()\n    out[i] = x[{index}]\n"
    pick, x, out = wp.exec_source(source)["pick"], np.arange(200, dtype="f"), np.zeros(300, "f")
    i, shift = np.arange(300), 150
    places = (i * 7 % 300 - 150).astype("i")
    expected = np.fmod(i - shift, 50) if "% 50" in index else eval(index, {"i": i, "shift": shift, "places": places})
    with planned(every_width()[1]):
        wp.launch(pick, 300, [x, places, shift, out])
        np.testing.assert_array_equal(out, x[expected])
        assert wp.inspect(pick, "passes").partition("=== partition_loops")[2].count("uint32 = min") >= wraps
        with pytest.raises(IndexError, match=f"index {expected[0]} is out"):
            wp.launch(pick, 300, [x[:0] if expected[0] == 0 else x[:10], places, shift, out])
