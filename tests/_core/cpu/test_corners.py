"""Unusual kernels in which an assumption of the back end is only just true, or only just false."""

import signal

import numpy as np
import pytest

import treadle as wp

from _core.frontend.support import declare

pytestmark = pytest.mark.usefixtures("on_the_cpu")


def test_views_that_differ_only_in_their_length():
    @wp.kernel
    def first_of_prefix(a: wp.array[float], out: wp.array[float]):
        i = wp.tid()
        prefix = a[0 : i + 1]
        out[i] = wp.sin(prefix[0] * float(i))

    out = wp.zeros(100)
    wp.launch(first_of_prefix, 100, [wp.full(100, 0.5), out])
    np.testing.assert_allclose(out.numpy(), np.sin(0.5 * np.arange(100)), atol=1e-6)


@pytest.mark.parametrize("size", [65, 66, 67, 130])
def test_a_clamp_that_comes_before_the_test_of_its_loop(size):
    @wp.kernel
    def walk(a: wp.array[int], out: wp.array[wp.vec2i]):
        i, step, total, place = wp.tid(), 0, 0, 0
        while True:
            place = wp.min(i + step, a.shape[0] - 1)
            if step >= 3:
                break
            total += a[place]
            step += 1
        out[i] = wp.vec2i(place, total)

    out = wp.zeros(size, dtype=wp.vec2i)
    wp.launch(walk, size, [wp.ones(size, dtype=int), out])
    np.testing.assert_array_equal(out.numpy(), [(min(i + 3, size - 1), 3) for i in range(size)])


def test_a_loop_whose_limit_is_the_largest_integer():
    @wp.kernel
    def root(out: wp.array[wp.uint64]):
        i, k = wp.tid(), wp.uint64(0)
        while k < wp.uint64(0xFFFFFFFFFFFFFFFF):
            if k * k > wp.uint64(i):
                break
            k += wp.uint64(1)
        out[i] = k

    out = wp.zeros(100, dtype=wp.uint64)
    wp.launch(root, 100, [out])
    np.testing.assert_array_equal(out.numpy(), np.floor(np.sqrt(np.arange(100))) + 1)


@pytest.mark.parametrize("values", [1.0, np.nan])
def test_a_minimum_that_no_number_reaches_keeps_its_nan(values):
    @wp.kernel
    def least(x: wp.array[float], out: wp.array[float]):
        value = x[wp.tid()]
        if value != 1.0:
            wp.atomic_min(out, 0, value)

    out = wp.full(1, np.nan)
    wp.launch(least, 100, [wp.full(100, values), out])
    assert np.isnan(out.numpy()[0])


def _is_safe_from_races(kernel):
    explanation = wp.explain(kernel)
    return "runs on one core" in explanation or "no lock" not in explanation


def test_atomics_through_a_constant_address_do_not_race(monkeypatch):
    monkeypatch.setattr(wp.config, "cpu_threads", 4)
    counts = wp.zeros(4, dtype=int)
    address = wp.uint64(counts.ptr)

    @wp.kernel
    def count():
        wp.atomic_add(wp.array(ptr=address, shape=(4,), dtype=int), wp.tid() % 4, 1)

    wp.launch(count, 400_000)
    np.testing.assert_array_equal(counts.numpy(), 100_000)
    assert _is_safe_from_races(count)


def test_a_row_and_a_column_that_cross_do_not_race(monkeypatch):
    monkeypatch.setattr(wp.config, "cpu_threads", 4)

    @wp.kernel
    def cross(a: wp.array2d[int]):
        i = wp.tid()
        wp.atomic_add(a[0], i, 1)
        wp.atomic_add(a, i, 500, 1)

    assert _is_safe_from_races(cross)


ENDLESS = {
    "clears a large array": "for k in range(2**31 - 1):\n t = wp.zeros(200_000, float)\n t[k % 7] = x\n x += t[k % 5]",
    "steps over its limit": "k = wp.int8(0)\nwhile k < wp.int8(127):\n k += wp.int8(2)\n x += 1.0",
    "has a short loop inside": "for k in range(2**31 - 1):\n for j in range(1000):\n  x = wp.exp(-x)",
}


@pytest.mark.skipif(not hasattr(signal, "setitimer"), reason="needs POSIX signals")
@pytest.mark.parametrize("loop", ENDLESS)
def test_a_signal_ends_a_loop_that(loop):
    kernel = declare(f"x = a[wp.tid()]\n{ENDLESS[loop]}\na[wp.tid()] = x", "a: wp.array[float]")
    previous = signal.signal(signal.SIGVTALRM, signal.default_int_handler)
    kernel.compiled(wp.get_device("cpu")).program.prepare()
    try:
        signal.setitimer(signal.ITIMER_VIRTUAL, 0.3)
        with pytest.raises(KeyboardInterrupt):
            wp.launch(kernel, 64, [wp.zeros(64)])
    finally:
        signal.setitimer(signal.ITIMER_VIRTUAL, 0)
        signal.signal(signal.SIGVTALRM, previous)


@pytest.mark.parametrize("dtype", [wp.uint8, wp.int16])
@pytest.mark.parametrize("bins", [1, 7])
def test_a_histogram_of_small_integers_loses_no_count(dtype, bins):
    kernel = declare("counts[wp.tid() % bins] += dtype(1)", "counts: wp.array[dtype]", dtype=dtype, bins=bins)
    counts = wp.zeros(bins, dtype=dtype)
    wp.launch(kernel, 30_001, [counts])
    np.testing.assert_array_equal(counts.numpy(), np.bincount(np.arange(30_001) % bins).astype(counts.numpy().dtype))


def test_a_counter_that_ends_far_past_a_limit_that_moves_with_the_thread():
    @wp.kernel
    def count_steps(radius: int, out: wp.array[int]):
        i = wp.tid()
        k, stop, steps = i - radius, i + radius, int(0)
        while k < stop:
            steps += 1
            k += 1_000_000_000
        out[i] = steps

    out = wp.zeros(100, dtype=int)
    wp.launch(count_steps, 100, [2**30 - 1000, out])
    assert out.list() == [3] * 100


@pytest.mark.parametrize("index", ["i", "wp.clamp(i + 1, 0, 4098)"])
def test_vectors_that_overlap_are_read_whole_where_some_lanes_are_off(index):
    body = f"i = wp.tid()\nif i % 5 != 0:\n    out[i] = windows[{index}]"
    kernel = declare(body, "windows: wp.array[wp.vec3], out: wp.array[wp.vec3]")
    windows = np.lib.stride_tricks.sliding_window_view(np.arange(4101, dtype="f"), 3, writeable=True)
    i, out = np.arange(4099), np.zeros((4099, 3), "f")
    wp.launch(kernel, 4099, [windows, out])
    np.testing.assert_array_equal(out, windows[np.minimum(i + (index != "i"), 4098)] * (i % 5 > 0)[:, None])
