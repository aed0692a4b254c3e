"""Threads, long runs, and arrays of awkward sizes and layouts, on the CPU."""

import gc
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from numpy.lib.stride_tricks import as_strided
from numpy.testing import assert_array_equal

import treadle as wp

from processes import run_python

pytestmark = pytest.mark.usefixtures("on_the_cpu")


@pytest.fixture
def eager_thread_switches():
    before = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    yield
    sys.setswitchinterval(before)


@wp.kernel
def affine(x: wp.array[float], y: wp.array[float]):
    i = wp.tid()
    y[i] = 2.0 * x[i] + 1.0


@wp.kernel
def affine2d(x: wp.array2d[wp.vec3], y: wp.array2d[wp.vec3]):
    i, j = wp.tid()
    y[i, j] = 2.0 * x[i, j] + wp.vec3(1.0)


@wp.kernel
def tally(x: wp.array[int], total: wp.array[int]):
    wp.atomic_add(total, 0, x[wp.tid()])


@pytest.mark.usefixtures("eager_thread_switches")
def test_threads_declare_compile_and_launch_at_once():
    threads = 6
    start, total = threading.Barrier(threads), wp.zeros(1, dtype=int)

    def work(n):
        start.wait()

        @wp.kernel
        def own(x: wp.array[int]):
            x[wp.tid()] += n

        x = wp.zeros(20_000 + n, dtype=int)
        for _ in range(20):
            wp.launch(own, x.size, [x])
            wp.config.verify_cuda = False  # Any change of a setting makes the other threads check their builds.
        wp.launch(tally, x.size, [x, total])
        return set((x + x).list())

    with ThreadPoolExecutor(threads) as pool:
        assert list(pool.map(work, range(threads))) == [{40 * n} for n in range(threads)]
    assert total.list() == [sum(20 * n * (20_000 + n) for n in range(threads))]


def test_threads_may_be_the_first_to_use_each_name():
    code = """
        import sys, threading
        from concurrent.futures import ThreadPoolExecutor
        import treadle as wp

        sys.setswitchinterval(1e-5)
        names = ["launch", "sin", "kernel", "zeros", "Function", "cross", "map", "indexedarray"]
        start = threading.Barrier(len(names))

        def work(name):
            start.wait()
            getattr(wp, name)
            return wp.map(wp.length, wp.full(1, wp.vec2(3.0, 4.0), device="cpu")).list()[0]

        with ThreadPoolExecutor(len(names)) as pool:
            print(*set(pool.map(work, names)))
    """
    assert run_python(code) == "5.0\n"


def test_a_fault_reaches_only_the_thread_that_caused_it():
    def work(size):
        x, faults = wp.ones(1000), 0
        for _ in range(200):
            try:
                wp.launch(affine, size, [x, x])
            except IndexError:
                faults += 1
        return faults

    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(work, [1000, 1001] * 2)) == [0, 200] * 2


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_a_million_launches_leak_nothing():
    code = """
        import gc, sys
        import treadle as wp

        @wp.kernel
        def count(step: int, x: wp.array[int]):
            x[wp.tid()] += step

        def run(launches):
            for n in range(launches):
                wp.launch(count, 1, [1, x], device="cpu")
                if n % 200 == 0:
                    wp.launch(count, 1 + n % 3, [1, wp.zeros(3, dtype=int, device="cpu").numpy()], device="cpu")
            gc.collect()
            with open("/proc/self/statm") as status:
                return sys.getallocatedblocks(), int(status.read().split()[1])

        x = wp.zeros(1, dtype=int, device="cpu")
        before, after = run(10_000), run(1_000_000)
        print(x.list()[0], after[0] - before[0], after[1] - before[1])
    """
    launches, blocks, pages = map(int, run_python(code).split())
    assert launches == 1_010_000
    assert blocks < 500 and pages < 100


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_a_launch_allocates_nothing_that_grows_with_its_size():
    code = """
        import treadle as wp

        @wp.kernel
        def count(bins: wp.array[int]):
            i, j = wp.tid()
            local = wp.zeros(shape=8, dtype=int)
            local[j & 7] = 1
            if local[0] == 1:
                wp.atomic_add(bins, i & 3, 1)

        def peak_after(rows):
            wp.launch(count, (rows, 4096), [bins], device="cpu")
            with open("/proc/self/status") as status:
                return next(int(line.split()[1]) for line in status if line.startswith("VmHWM"))

        wp.config.cpu_threads = 2
        bins = wp.zeros(4, dtype=int, device="cpu")
        peak_after(1 << 8)
        with open("/proc/self/clear_refs", "w") as peak:
            peak.write("5")  # Forgets what compiling took.
        before, after = peak_after(1 << 8), peak_after(1 << 14)
        print(sum(bins.list()), after - before)
    """
    counted, kilobytes = map(int, run_python(code).split())
    assert counted == (2 * 2**8 + 2**14) * 512
    assert kilobytes < 2048  # a bit for each thread would be 8192


def test_launches_keep_no_argument_alive():
    x = wp.ones(4)
    before = sys.getrefcount(x)
    for size in (4, 4, 5):
        try:
            wp.launch(affine, size, [x, x])
        except IndexError:
            gc.collect()
    assert sys.getrefcount(x) == before


def test_an_array_of_more_than_two_gigabytes():
    """Only the pages that are touched take memory."""

    @wp.kernel
    def write_ends(flat: wp.array[float], rows: wp.array2d[float]):
        i = wp.tid()
        flat[flat.shape[0] - 40 + i] = float(i)
        rows[rows.shape[0] - 1, i] = flat[-40 + i] + 1.0

    flat = wp.empty(2**30 + 2**20)
    rows = flat.reshape((-1, 2**20))
    wp.launch(write_ends, 40, [flat, rows])
    assert flat.capacity > 2**32
    assert flat[-40:].list() == list(range(40)) and rows[-1, :40].list() == list(range(1, 41))
    far_apart = rows[::512, 100]
    far_apart.fill_(3.0)
    wp.launch(affine, 3, [far_apart, far_apart])
    assert far_apart.strides == (2**31,) and wp.clone(far_apart[::-1]).list() == [7] * 3


@pytest.mark.parametrize("size", [1, 7, 67])
def test_strides_of_any_sign_and_size(size):
    random = np.random.default_rng(size)
    for _ in range(12):
        source, target = (random.normal(size=(9, 3 * size, 3)).astype(np.float32) for _ in range(2))
        keys = [(slice(None, None, random.choice([3, -3])), slice(*ends)) for ends in random_runs(random, size)]
        expected = target.copy()
        expected[keys[1]] = 2 * source[keys[0]] + 1
        wp.launch(affine2d, (3, size), [source[keys[0]], target[keys[1]]])
        assert_array_equal(target, expected)


def random_runs(random, size):
    runs = [(0, size, 1), (1, None, 3), (None, None, -3), (size, 0, -1)]
    return [runs[k] for k in random.integers(len(runs), size=2)]


def test_overlapping_arguments():
    data = np.arange(100, dtype=np.float32)
    expected = data.copy()
    expected[1::2] = 2 * expected[::2] + 1
    wp.launch(affine, 50, [data[::2], data[1::2]])
    wp.launch(affine, 100, [data, data])
    assert_array_equal(data, 2 * expected + 1)
    out = wp.zeros(70)
    wp.launch(affine, 70, [as_strided(data[5:], (70,), (0,)), out])
    assert out.list() == [2 * data[5] + 1] * 70


@pytest.mark.parametrize("offset", [4, 12, 36])
def test_arrays_that_start_anywhere_in_a_cache_line(offset):
    whole = wp.zeros(200)
    view = whole[offset // 4 :][:101]
    wp.launch(affine, 101, [view, view])
    assert view.ptr % 64 == offset and view.list() == [1] * 101 and sum(whole.list()) == 101


def test_elements_that_are_not_aligned_to_their_size():
    records = np.zeros(37, [("tag", "u1"), ("value", "f4")])
    records["value"] = np.arange(37)
    wp.launch(affine, 37, [records["value"], records["value"]])
    assert_array_equal(records["value"], 2 * np.arange(37) + 1)
    assert not records["tag"].any()


def test_empty_arrays_have_no_elements_to_touch():
    @wp.kernel
    def sizes(a: wp.array2d[float], b: wp.array[float], out: wp.array[int]):
        out[0] = 100 * a.shape[0] + 10 * a.shape[1] + b.shape[0]

    out = wp.zeros(1, dtype=int)
    wp.launch(sizes, 1, [wp.zeros((3, 0)), np.zeros(0, np.float32), out])
    assert out.list() == [300]
    with pytest.raises(IndexError, match=r"shape \(0,\)"):
        wp.launch(affine, 1, [wp.zeros(0), wp.zeros(1)])
