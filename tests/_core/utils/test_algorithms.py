"""`wp.utils`, against NumPy. The larger sizes span several chunks."""

import numpy as np
import pytest

import treadle as wp
from treadle import utils

SIZES = [0, 1, 37, 70_001, 300_007]


@pytest.fixture(params=[1, 3], ids=["alone", "shared"])
def threads(request, monkeypatch):
    """A thread that is alone takes other paths than those that share the work."""
    monkeypatch.setattr(wp.config, "cpu_threads", request.param)


def numbers(shape, dtype, low=-50, high=50):
    """Small whole numbers, whose sums are exact in any order."""
    return np.random.default_rng(0).integers(low, high, shape).astype(dtype)


@pytest.mark.parametrize("size", SIZES)
@pytest.mark.parametrize("dtype", [np.int32, np.float64])
@pytest.mark.parametrize("inclusive", [True, False])
def test_scan(size, dtype, inclusive, threads):
    data = numbers(size, dtype)
    values = wp.array(data)
    utils.array_scan(values, values, inclusive)
    np.testing.assert_array_equal(values.numpy(), np.cumsum(data) - (0 if inclusive else data))


def test_a_scan_within_one_chunk_rounds_as_numpy_does():
    data = np.random.default_rng(0).normal(size=32_768).astype(np.float32)
    data[7:9] = 1e8, -1e8  # What follows them must not be lost.
    values = wp.array(data)
    utils.array_scan(values, values)
    np.testing.assert_array_equal(values.numpy(), np.cumsum(data))


@pytest.mark.parametrize("dtype", [np.int64, np.float32])
def test_a_scan_has_the_same_bits_on_any_number_of_cores(dtype, monkeypatch):
    values, results = wp.array((numbers(700_001, float) * 1.37).astype(dtype)), []
    for threads in (1, 3):
        monkeypatch.setattr(wp.config, "cpu_threads", threads)
        results.append(wp.empty_like(values))
        utils.array_scan(values, results[-1])
    np.testing.assert_array_equal(*results)


@pytest.mark.parametrize("dtype", [wp.vec2i, wp.vec3, wp.mat33])
def test_a_long_scan_of_vectors(dtype, threads):
    values = wp.array(numbers((270_001, *dtype._shape_), np.int32), dtype=dtype)
    expected = np.cumsum(values.numpy(), axis=0)
    utils.array_scan(values, values)
    np.testing.assert_array_equal(values.numpy(), expected)


@pytest.mark.parametrize("inclusive", [True, False])
def test_the_gradient_of_a_scan_of_several_chunks(inclusive):
    seed = numbers(70_001, np.float32)
    values, sums = (wp.zeros(len(seed), dtype=float, requires_grad=True) for _ in range(2))
    with wp.Tape() as tape:
        utils.array_scan(values, sums, inclusive)
    tape.backward(grads={sums: wp.array(seed)})
    np.testing.assert_array_equal(values.grad.numpy(), np.cumsum(seed[::-1])[::-1] - (0 if inclusive else seed))


def test_scan_of_strided_vectors():
    data = numbers((40, 3), np.float32)
    out = wp.zeros(20, dtype=wp.vec3)
    utils.array_scan(wp.array(data, dtype=wp.vec3)[::2], out)
    np.testing.assert_array_equal(out.numpy(), np.cumsum(data[::2], axis=0))


@pytest.mark.parametrize("size", SIZES)
def test_sum_and_inner(size):
    data = numbers((size, 3), np.float64)
    values = wp.array(data, dtype=wp.vec3d)
    np.testing.assert_array_equal(utils.array_sum(values), data.sum(0))
    assert utils.array_inner(values, values) == (data * data).sum()
    np.testing.assert_array_equal(utils.array_sum(values, value_count=size // 2), data[: size // 2].sum(0))


@pytest.mark.parametrize("axis", [0, 1, -1])
def test_sum_and_inner_along_an_axis(axis):
    data = numbers((5, 300, 7), np.float32)
    values = wp.array(data)
    np.testing.assert_array_equal(utils.array_sum(values, axis=axis).numpy(), data.sum(axis, keepdims=True))
    products = utils.array_inner(values, values, axis=axis)
    np.testing.assert_array_equal(products.numpy(), (data * data).sum(axis, keepdims=True))


def test_short_sums_of_strided_tables():
    data = numbers((30, 70, 2), np.float32)
    values = wp.array(data, dtype=wp.vec2)[:, ::2]
    np.testing.assert_array_equal(utils.array_sum(values), data[:, ::2].sum((0, 1)))
    assert utils.array_inner(values, values, count=1001) == (data[:, ::2].reshape(-1, 2)[:1001] ** 2).sum()


@pytest.mark.parametrize("dtype", [float, wp.vec3])
def test_a_short_sum_has_the_same_bits_with_and_without_an_axis(dtype):
    """Only the one without takes the path for one thread."""
    rng = np.random.default_rng(0)
    for size in (9, 64, 65, 66, 67, 2047, 2049, 4096, 4097, 21_000):
        a, b = (wp.array(rng.normal(size=(size, 3)[: 1 if dtype is float else 2]), dtype=dtype) for _ in range(2))
        np.testing.assert_array_equal(utils.array_sum(a), utils.array_sum(a, axis=0).numpy()[0])
        assert utils.array_inner(a, b) == utils.array_inner(a, b, axis=0).numpy()[0]


@pytest.mark.parametrize("size", [67, 2050, 4099])
def test_the_gradient_of_an_inner_product_of_vectors(size):
    data = numbers((2, size, 3), np.float32)
    a, b = (wp.array(half, dtype=wp.vec3, requires_grad=True) for half in data)
    loss = wp.zeros(1, dtype=float, requires_grad=True)
    with wp.Tape() as tape:
        utils.array_inner(a, b, out=loss)
    tape.backward(loss)
    np.testing.assert_array_equal([b.grad.numpy(), a.grad.numpy()], data)


def test_a_long_sum_stays_accurate():
    assert utils.array_sum(wp.full(4_000_000, 0.1, dtype=float)) == pytest.approx(400_000, rel=2e-6)
    assert utils.array_sum(wp.full(65_000, 0.1, dtype=float)) == pytest.approx(6500, rel=2e-6)


def test_gradients_of_inner_products_and_scans():
    data = numbers(200, np.float32)
    a, sums = wp.array(data, requires_grad=True), wp.zeros(200, dtype=float, requires_grad=True)
    loss = wp.zeros(1, dtype=float, requires_grad=True)
    with wp.Tape() as tape:
        utils.array_scan(a, sums)
        utils.array_inner(sums, wp.array(data), out=loss)
    tape.backward(loss)
    np.testing.assert_array_equal(a.grad.numpy(), np.cumsum(data[::-1])[::-1])


def test_cast():
    out = wp.zeros(2, dtype=wp.vec2i)
    utils.array_cast(wp.array([1.9, -2.9, 3.0, 4.0], dtype=float), out)
    assert out.numpy().tolist() == [[1, -2], [3, 4]]


@pytest.mark.parametrize("size", SIZES)
@pytest.mark.parametrize("dtype", [np.int32, np.uint32, np.float32, np.int64, np.float64])
def test_radix_sort_is_stable(size, dtype, threads):
    data = (numbers(2 * size, np.int64, -9000, 9000) * 100_003).astype(dtype)
    keys, values = wp.array(data), wp.array(np.arange(2 * size, dtype=np.int32))
    utils.radix_sort_pairs(keys, values, size)
    order = np.argsort(data[:size], kind="stable")
    np.testing.assert_array_equal(values.numpy()[:size], order)
    np.testing.assert_array_equal(keys.numpy()[:size], data[order])


def test_radix_sort_of_some_bits():
    data = numbers(200, np.int32, 0, 1 << 20)
    values = wp.array(np.arange(200, dtype=np.int32))
    utils.radix_sort_pairs(wp.array(data), values, 100, begin_bit=4, end_bit=9)
    np.testing.assert_array_equal(values.numpy()[:100], np.argsort(data[:100] >> 4 & 31, kind="stable"))


@pytest.mark.parametrize("size", [20, 999, 140_001])
@pytest.mark.parametrize("bits", [(0, 64), (0, 0), (63, 64), (5, 50)])
@pytest.mark.parametrize("pattern", ["random", "rising", "falling", "equal", "far bits", "last differs"])
def test_radix_sort_whichever_bits_differ(size, bits, pattern, threads):
    random, counting = np.random.default_rng(1).integers(0, 2**64, size, np.uint64), np.arange(size, dtype=np.uint64)
    data = {
        "random": random,
        "rising": counting * 999,
        "falling": counting[::-1] * 999,
        "equal": np.full(size, random[0]),
        "far bits": random & np.uint64(1 << 63 | 1 << 40 | 7 << 4),
        "last differs": np.where(counting == size - 1, np.uint64(0), random[0]),
    }[pattern]
    keys, values = wp.array(np.tile(data, 2)), wp.array(np.arange(4 * size).reshape(-1, 2), dtype=wp.vec2i)
    utils.radix_sort_pairs(keys, values, size, *bits)
    order = np.argsort(data & np.uint64(2 ** bits[1] - 2 ** bits[0]), kind="stable")
    np.testing.assert_array_equal(values.numpy()[:size], 2 * order[:, None] + [0, 1])
    np.testing.assert_array_equal(keys.numpy()[:size], data[order])


@pytest.mark.parametrize("lengths", [np.arange(150), [900]], ids=["many", "one"])
def test_segments_of_any_length(lengths, monkeypatch):
    monkeypatch.setattr(wp.config, "cpu_threads", 4)
    count, bounds = sum(lengths), np.cumsum([0, *lengths])
    data = numbers(2 * count, np.float32) / 8
    keys, values = wp.array(data), wp.array(np.arange(2 * count, dtype=np.int32))
    utils.segmented_sort_pairs(keys, values, count, wp.array(bounds, dtype=int))
    order = np.lexsort([data[:count], np.repeat(np.arange(len(lengths)), lengths)])
    np.testing.assert_array_equal(values.numpy()[:count], order)
    np.testing.assert_array_equal(keys.numpy()[:count], data[order])


@pytest.mark.parametrize("dtype", [np.int32, np.float32])
def test_segmented_sort_leaves_the_gaps_alone(dtype, threads):
    data, starts, ends = numbers(2000, dtype), [600, 3, 500], [990, 410, 500]
    keys, values = wp.array(data), wp.array(np.arange(2000, dtype=np.int32))
    utils.segmented_sort_pairs(keys, values, 1000, wp.array(starts, dtype=int), wp.array(ends, dtype=int))
    order = np.arange(1000)
    for start, end in zip(starts, ends, strict=True):
        order[start:end] = start + np.argsort(data[start:end], kind="stable")
    np.testing.assert_array_equal(values.numpy()[:1000], order)
    np.testing.assert_array_equal(keys.numpy()[:1000], data[order])


@pytest.mark.parametrize("size", SIZES)
def test_runlength_encode(size, threads):
    data = numbers(size, np.int32, 0, 2)
    runs, lengths = wp.zeros(size, dtype=int), wp.zeros(size, dtype=int)
    count = utils.runlength_encode(wp.array(data), runs, lengths)
    assert count == np.count_nonzero(np.diff(data, prepend=-1))
    np.testing.assert_array_equal(np.repeat(runs.numpy()[:count], lengths.numpy()[:count]), data)


@pytest.mark.parametrize("last", [1, 40_000])
def test_runs_that_cross_and_fill_chunks(last, threads):
    expected = [3, 2**14 - 3, 2**14, 1, 70_000, 15, 16, 17, 1, 1, 14, 2**15, last]
    data = np.repeat(np.arange(len(expected), dtype=np.int32) % 2, expected)
    runs, lengths = wp.full(len(data), -1, dtype=int), wp.full(len(data), -1, dtype=int)
    assert utils.runlength_encode(wp.array(data), runs, lengths) == len(expected)
    assert lengths.numpy()[:14].tolist() == [*expected, -1]
    assert runs.numpy()[:14].tolist() == [0, 1] * 6 + [0, -1]


@pytest.mark.parametrize("algorithm", utils.GraphColoringAlgorithm)
def test_graph_colouring(algorithm):
    pairs = numbers((600, 2), np.int32, 0, 200)
    pairs = pairs[pairs[:, 0] != pairs[:, 1]]
    edges, colors = wp.array(pairs), wp.zeros(200, dtype=int)
    count = utils.graph_coloring_assign(edges, colors, algorithm)
    assert count <= np.bincount(pairs.ravel()).max() + 1
    assert utils.graph_coloring_balance(edges, colors, count, 1.2) <= 1.2
    assert (colors.numpy()[pairs[:, 0]] != colors.numpy()[pairs[:, 1]]).all()
    for color, group in enumerate(utils.graph_coloring_get_groups(colors, count)):
        np.testing.assert_array_equal(group.numpy(), np.flatnonzero(colors.numpy() == color))


@pytest.mark.parametrize("workers", [1, 8])
def test_infinite_keys_are_no_fault_of_a_segmented_sort(workers, monkeypatch, capfd):
    monkeypatch.setattr(wp.config, "cpu_threads", workers)
    monkeypatch.setattr(wp.config, "verify_fp", True)
    keys = wp.array([np.inf, 1.0, -np.inf, 0, 0, 0], dtype=float)
    utils.segmented_sort_pairs(keys, wp.zeros(6, dtype=int), 3, wp.array([0, 3], dtype=int))
    assert keys[:3].list() == [-np.inf, 1.0, np.inf]
    assert capfd.readouterr() == ("", "")


def test_a_graph_replays_a_sort_and_a_scan():
    keys, values = wp.zeros(8, dtype=int), wp.zeros(8, dtype=int)
    with wp.ScopedCapture() as capture:
        utils.radix_sort_pairs(keys, values, 4)
        utils.array_scan(keys[:4], keys[:4])
    keys[:4].assign([5, 1, 3, 2])
    wp.capture_launch(capture.graph)
    assert keys.numpy()[:4].tolist() == [1, 3, 6, 11]


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda a: utils.array_scan(a, a[1:]), "one size"),
        (lambda a: utils.array_scan(a.numpy(), a), "must be a wp.array"),
        (lambda a: utils.array_sum(a), "float32 or float64"),
        (lambda a: utils.radix_sort_pairs(a, a, 5), r"2 \* count"),
        (lambda a: utils.radix_sort_pairs(a, a, -1), "'count' must be from 0"),
        (lambda a: utils.segmented_sort_pairs(a, a, 4, wp.array([0, 5], dtype=int)), "segment 0 runs from 0 to 5"),
        (lambda a: utils.runlength_encode(a, a[1:], a), "'run_values' needs room"),
    ],
)
def test_mistakes(call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call(wp.zeros(8, dtype=int))
