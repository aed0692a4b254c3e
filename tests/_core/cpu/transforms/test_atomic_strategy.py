"""Every way in which the CPU does an atomic gives what one thread after the other would."""

import sys

import numpy as np
import pytest

import treadle as wp

from generated.graphs import timings

RANDOM = np.random.default_rng(0)


@pytest.fixture(autouse=True)
def four_workers(monkeypatch):
    """So that the choices do not depend on the machine."""
    monkeypatch.setattr(wp.config, "cpu_threads", 4)
    with wp.ScopedDevice("cpu"):
        yield


@wp.kernel
def extremes(x: wp.array[float], out: wp.array[float]):
    v = x[wp.tid()]
    wp.atomic_min(out, 0, v)
    wp.atomic_max(out, 1, v)
    if v > 0.0:
        wp.atomic_add(out, 2, 1.0)


@pytest.mark.parametrize("size", [2, 17, 300_001])
def test_one_address_for_all_threads_is_reduced_in_registers(size):
    x, out = RANDOM.normal(size=size).astype(np.float32), wp.array([np.inf, -np.inf, 5.0], dtype=float)
    wp.launch(extremes, size, [x, out])
    np.testing.assert_array_equal(out.numpy(), [x.min(), x.max(), 5 + (x > 0).sum()])
    assert "in registers for each chunk" in wp.explain(extremes)


def test_an_unused_or_bad_shared_address_is_never_written():
    x, memory = -np.ones(40, np.float32), np.zeros(3, np.float32)
    wp.launch(extremes, 40, [x, memory[:2]])
    x[33] = 1.0
    with pytest.raises(IndexError, match=r"index 2 .* thread 33 "):
        wp.launch(extremes, 40, [x, memory[:2]])
    assert memory[2] == 0.0


@wp.kernel
def row_sums(x: wp.array2d[int], rows: wp.array[int], columns: wp.array[int]):
    i, j = wp.tid()
    rows[-1 - i] += x[i, j]
    columns[j] += x[i, j]


@pytest.mark.parametrize("shape", [(3, 9), (3001, 257), (5000, 3), (2, 100_000)])
def test_sums_along_both_axes(shape):
    x = RANDOM.integers(-9, 9, shape, np.int32)
    rows, columns = np.zeros(shape[0], np.int32), np.zeros(shape[1], np.int32)
    wp.launch(row_sums, shape, [x, rows, columns])
    np.testing.assert_array_equal(rows[::-1], x.sum(1))
    np.testing.assert_array_equal(columns, x.sum(0))


@wp.kernel
def bump(a: wp.array[int], b: wp.array[int]):
    i = wp.tid()
    a[i] += 1
    b[i] += 10


def test_an_element_of_ones_own_needs_no_lock_unless_arrays_overlap():
    size = 200_000
    memory = np.zeros(2 * size, np.int32)
    wp.launch(bump, size, [memory[:size], memory[size:]])
    assert "vector update, no lock" in wp.explain(bump)
    np.testing.assert_array_equal(memory, np.repeat([1, 10], size))

    memory[:] = 0
    wp.launch(bump, size, [memory[:size], memory[3 : size + 3]])
    np.testing.assert_array_equal(memory[: size + 3], [1] * 3 + [11] * (size - 3) + [10] * 3)

    memory[:] = 0
    wp.launch(bump, size, [np.lib.stride_tricks.as_strided(memory, (size,), (0,)), memory[size:]])
    assert memory[0] == size


def test_threads_that_differ_only_in_an_unused_axis_all_count():
    a, b = np.zeros(3000, np.int32), np.zeros(3000, np.int32)
    wp.launch(bump, (3000, 50), [a, b])
    np.testing.assert_array_equal([a, b], [[50] * 3000, [500] * 3000])


@wp.kernel
def histogram(keys: wp.array[int], bins: wp.array[wp.vec2i]):
    wp.atomic_add(bins, keys[wp.tid()], wp.vec2i(1, -2))


@pytest.mark.parametrize(
    ("size", "step", "strategy"), [(50, 1, "one core"), (10**6, 1, "own copy"), (10**6, 2, "core")]
)
def test_lanes_and_workers_that_collide_all_count(size, step, strategy):
    keys, bins = RANDOM.integers(0, 7, size, np.int32), wp.full(7 * step, wp.vec2i(3, 0))[::step]
    wp.launch(histogram, size, [keys, bins])
    assert strategy in wp.explain(histogram)
    np.testing.assert_array_equal(bins.numpy(), np.outer(np.bincount(keys, minlength=7), [1, -2]) + np.array([3, 0]))


@wp.kernel
def compact(x: wp.array[float], count: wp.array[int], out: wp.array[int]):
    i = wp.tid()
    v = x[i]
    for _ in range(100):
        v = wp.sqrt(v * v)
    if v > 0.5:
        out[wp.atomic_add(count, 0, 1)] = i


def test_each_lane_gets_its_own_old_value():
    x = RANDOM.choice(np.float32([0.25, 0.75]), 50_001)
    count, out = np.zeros(1, np.int32), np.zeros(len(x), np.int32)
    wp.launch(compact, len(x), [x, count, out])
    assert "with a lock" in wp.explain(compact)
    np.testing.assert_array_equal(np.sort(out[: count[0]]), np.flatnonzero(x > 0.5))


@wp.kernel
def read_back(total: wp.array[int], seen: wp.array[int]):
    wp.atomic_add(total, 0, 1)
    seen[wp.tid()] = total[0]


def test_a_thread_sees_its_own_update_and_the_sequential_settings_give_each_its_turn(monkeypatch):
    seen = np.zeros(100, np.int32)
    wp.launch(read_back, 100, [wp.zeros(1, dtype=int), seen])
    assert seen.min() >= 1
    monkeypatch.setattr(wp.config, "cpu_threads", 1)
    monkeypatch.setattr(wp.config, "cpu_vectorize", False)
    wp.launch(read_back, 100, [wp.zeros(1, dtype=int), seen])
    np.testing.assert_array_equal(seen, np.arange(1, 101))


@wp.kernel
def locked_increment(lock: wp.array[int], value: wp.array[int]):
    while wp.atomic_cas(lock, 0, 0, 1) == 1:
        pass
    value[0] = value[0] + 1
    wp.atomic_exch(lock, 0, 0)


def test_a_spin_lock_does_not_deadlock():
    value = wp.zeros(1, dtype=int)
    wp.launch(locked_increment, 5000, [wp.zeros(1, dtype=int), value])
    assert value.numpy()[0] == 5000
    assert "may wait for another thread" in wp.explain(locked_increment)


def test_a_spin_lock_holds_between_workers():
    @wp.kernel
    def increment_at(lock: wp.array[int], places: wp.array[int], value: wp.array[int]):
        while wp.atomic_cas(lock, 0, 0, 1) == 1:
            pass
        at = places[wp.tid()]
        value[at] = value[at] + 1
        wp.atomic_exch(lock, 0, 0)

    value = wp.zeros(5000, dtype=int)
    wp.launch(increment_at, 5000, [wp.zeros(1, dtype=int), wp.zeros(5000, dtype=int), value])
    assert value.numpy()[0] == 5000 and "in order" not in wp.explain(increment_at)


def test_deterministic_sums_have_the_same_bits_on_any_number_of_cores(monkeypatch):
    @wp.kernel(module="unique", module_options={"deterministic": wp.DeterministicMode.RUN_TO_RUN})
    def sums(x: wp.array[float], total: wp.array[float], bins: wp.array[float]):
        i = wp.tid()
        total[0] += x[i]
        bins[i % 3] += x[i]

    x, results = RANDOM.normal(size=1_000_003).astype(np.float32), set()
    for threads in (1, 2, 5, 5):
        monkeypatch.setattr(wp.config, "cpu_threads", threads)
        total, bins = np.zeros(1, np.float32), np.zeros(3, np.float32)
        wp.launch(sums, len(x), [x, total, bins])
        results.add(total.tobytes() + bins.tobytes())
    assert len(results) == 1
    np.testing.assert_allclose([total[0], bins.sum()], x.sum(dtype=float), atol=0.5)


def test_a_graph_sums_the_workers_copies_without_python():
    keys, bins = wp.array(RANDOM.integers(0, 7, 10**6, np.int32)), wp.zeros(7, dtype=wp.vec2i)
    with wp.ScopedCapture() as capture:
        for _ in range(10):
            wp.launch(histogram, len(keys), [keys, bins])
    calls = []
    with timings(lambda: 10**6):
        for _ in range(3):
            wp.capture_launch(capture.graph)
        assert "own copy" in wp.explain(histogram)
        sys.setprofile(lambda frame, event, _: event == "call" and calls.append(frame.f_code.co_filename))
        try:
            wp.capture_launch(capture.graph)
        finally:
            sys.setprofile(None)
    assert not any("privatisation" in name for name in calls)
    np.testing.assert_array_equal(bins.numpy(), np.outer(np.bincount(keys.numpy()), [40, -80]))


def test_atomics_on_a_misaligned_array_lose_nothing():
    @wp.kernel
    def take_tickets(counters: wp.array[int], tickets: wp.array[int]):
        tickets[wp.tid()] = wp.atomic_add(counters, wp.tid() % 3, 1)

    memory, tickets = np.zeros(128, np.uint8), np.zeros(30_000, np.int32)
    start = -memory.ctypes.data % 64 + 1  # within one cache line, since some systems trap a lock across two
    counters = memory[start : start + 12].view(np.int32)
    wp.launch(take_tickets, len(tickets), [counters, tickets], device="cpu")
    np.testing.assert_array_equal(counters, 10_000)
    np.testing.assert_array_equal(np.sort(tickets), np.arange(30_000) // 3)


@wp.kernel
def add_through_a_row(table: wp.array2d[int]):
    i = wp.tid()
    row = table[i]
    for k in range(table.shape[1]):
        wp.atomic_add(row, k, k)


def test_a_thread_owns_the_row_that_it_takes():
    assert "atomic exclusive add" in wp.inspect(add_through_a_row, "passes")
    wp.launch(add_through_a_row, 5000, [table := wp.ones((5000, 3), dtype=int)])
    np.testing.assert_array_equal(table.numpy(), np.tile([1, 2, 3], (5000, 1)))
