"""Printing, snippets and counters do not keep a kernel from vectors or from other cores, and keep their order."""

import contextlib
import io
import signal
import sys
import threading

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import treadle as wp
from treadle._core.cpu.launch import planning

from processes import finish, start_python


@pytest.fixture(autouse=True)
def three_cores(monkeypatch):
    monkeypatch.setattr(planning, "usable_cores", lambda: 3)
    wp.config.cache_kernels = False  # Plans are cached by the real number of cores.
    with wp.ScopedDevice("cpu"):
        yield


def runs_at_full_speed(kernel):
    text = wp.explain(kernel)
    return "vectorised along" in text and "runs on all cores" in text


@wp.func
def busy(x: float):
    for _ in range(40):
        x = wp.sin(x) + 1.0
    return x


# Printing


@wp.func(inline=False)
def announce(i: int, j: int):
    wp.printf("%d %d again\n", i, j)


@wp.kernel
def chatter(a: wp.array2d[int], out: wp.array2d[int]):
    i, j = wp.tid()
    for k in range(a[j, i]):
        wp.printf("%d %d: %d\n", i, j, k)
    if a[j, i] == 2:
        announce(i, j)
    out[j, i] = a[a[j, i], i]


def chatter_of(counts):
    lines = []
    for (i, j), count in np.ndenumerate(counts.T):
        lines += [f"{i} {j}: {k}" for k in range(count)] + [f"{i} {j} again"] * int(count == 2)
    return lines


def some_counts(rows, columns):
    return np.random.default_rng(0).choice(4, (rows, columns), p=[0.94, 0.02, 0.02, 0.02]).astype(np.int32)


def test_lines_come_in_thread_order_whatever_the_width_and_the_order_of_the_axes(each_width, capsys):
    counts = some_counts(70, 90)
    wp.launch(chatter, (90, 70), [wp.array(counts), wp.zeros((70, 90), int)])
    assert capsys.readouterr().out.splitlines() == chatter_of(counts)


def test_a_kernel_that_may_print_runs_at_full_speed(capsys):
    @wp.kernel
    def warn(x: wp.array[float]):
        i = wp.tid()
        if x[i] < 0.0:
            print("negative")
        x[i] = busy(x[i])

    x = np.ones(20_000, np.float32)
    x[[5, 6, 19_999]] = -1
    wp.launch(warn, len(x), [wp.array(x)])
    assert capsys.readouterr().out == "negative\n" * 3 and runs_at_full_speed(warn)


def test_a_graph_prints_launch_by_launch_and_before_an_error(capsys):
    good, bad = some_counts(70, 90), some_counts(2, 90)
    arguments = [[wp.array(counts), wp.zeros(counts.shape, int)] for counts in (good, bad)]
    with wp.ScopedCapture() as capture:
        for given in arguments:
            wp.launch(chatter, given[0].shape[::-1], given)
    with pytest.raises(IndexError):
        wp.capture_launch(capture.graph)
    assert capsys.readouterr().out.splitlines() == chatter_of(good) + chatter_of(bad)


def test_another_python_thread_prints_in_order_too():
    counts, output = some_counts(70, 90), io.StringIO()
    arguments = (chatter, (90, 70), [wp.array(counts), wp.zeros((70, 90), int)])
    with contextlib.redirect_stdout(output):
        thread = threading.Thread(target=wp.launch, args=arguments, kwargs={"device": "cpu"})
        thread.start()
        thread.join()
    assert output.getvalue().splitlines() == chatter_of(counts)


@pytest.mark.skipif(sys.platform == "win32", reason="needs POSIX signals")
def test_the_first_thread_is_heard_during_a_launch_and_the_others_at_an_interrupt(tmp_path):
    (tmp_path / "endless.py").write_text(
        "import treadle as wp\n"
        "@wp.kernel\n"
        "def endless(a: wp.array[float]):\n"
        "    i = wp.tid()\n"
        "    print(i)\n"
        "    x = a[i]\n"
        "    while x >= 0.0:\n"
        "        x = wp.cos(x)\n"
        "    a[i] = x\n"
    )
    process = start_python(
        """
        import signal, sys
        sys.path.insert(0, sys.argv[1])
        from endless import endless, wp

        signal.signal(signal.SIGINT, signal.default_int_handler)
        wp.config.cpu_threads = 1
        try:
            wp.launch(endless, 32, [wp.zeros(32, device="cpu")], device="cpu")
        except KeyboardInterrupt:
            print("interrupted")
        """,
        tmp_path,
    )
    assert process.stdout.readline() == "0\n"
    process.send_signal(signal.SIGINT)
    *threads, last = finish(process).split()
    assert last == "interrupted" and threads and threads == [str(k + 1) for k in range(len(threads))]


# Snippets


@wp.func_native("calls[i] += 1; return wp::vec2(x * scale, flag);")
def scaled(calls: wp.array[int], i: int, x: float, scale: float, flag: bool) -> wp.vec2: ...


@wp.kernel
def scale_some(calls: wp.array[int], scale: float, out: wp.array[wp.vec2]):
    i = wp.tid()
    for _ in range(i % 3):
        out[i] = scaled(calls, i, float(i), scale, i % 2 == 0) + wp.vec2(0.0, float(calls[i]))


def test_each_running_lane_calls_a_snippet_once(each_width):
    n, calls, out = np.arange(101), wp.zeros(101, int), wp.zeros(101, wp.vec2)
    wp.launch(scale_some, 101, [calls, 2.0, out])
    assert_array_equal(calls.numpy(), n % 3)
    assert_array_equal(out.numpy(), np.stack([2 * n, (n % 2 == 0) + n % 3], axis=1) * (n % 3 > 0)[:, None])


def kernel_that_calls(snippet):
    @wp.func_native(snippet)
    def native(count: wp.array[int], i: int) -> int: ...

    @wp.kernel(module="unique")
    def run(count: wp.array[int], out: wp.array2d[int], x: wp.array[float]):
        i = wp.tid()
        out[i, 0] = native(count, i)
        out[i, 1] = native(count, i)
        x[i] = busy(x[i])

    out = wp.zeros((20_000, 2), int)
    wp.launch(run, 20_000, [wp.zeros(1, int), out, wp.zeros(20_000)])
    return run, out.numpy().ravel()


def test_a_kernel_with_a_snippet_runs_at_full_speed():
    kernel, out = kernel_that_calls("""
        #if defined(__CUDA_ARCH__) && __CUDA_ARCH__ >= 700
            #if 1
            #else
            #endif
            __shared__ volatile int cell;
        #endif
        return i;  // Nothing here is static.
    """)
    assert runs_at_full_speed(kernel)
    assert_array_equal(out, np.arange(40_000) // 2)


@pytest.mark.parametrize(
    "snippet",
    [
        "#ifdef __CUDA_ARCH__\nreturn atomicAdd(count.data, 1);\n#else\nreturn (*count.data)++;\n#endif",
        "count[0] = count[0] + 1; return count[0] - 1;",
    ],
    ids=["atomics for CUDA alone", "a fixed element"],
)
def test_a_snippet_that_counts_on_a_serial_cpu_gets_one(snippet):
    kernel, out = kernel_that_calls(snippet)
    assert "one core, because a C++ snippet" in wp.explain(kernel)
    assert_array_equal(out, np.arange(40_000))


def test_a_lock_that_one_snippet_takes_and_another_frees_is_not_wanted_by_two_lanes():
    @wp.func_native("while (__sync_lock_test_and_set(flag.data, 1));")
    def take(flag: wp.array[int]): ...

    @wp.func_native("__sync_lock_release(flag.data);")
    def free(flag: wp.array[int]): ...

    @wp.kernel
    def run(flag: wp.array[int], x: wp.array[float]):
        x[wp.tid()] = busy(x[wp.tid()])
        take(flag)
        free(flag)

    assert "not vectorised: it calls a C++ snippet that may" in wp.explain(run)


def test_a_snippet_of_numbers_leaves_sums_in_registers():
    @wp.func_native("return x + 1;")
    def following(x: int) -> int: ...

    @wp.kernel
    def run(total: wp.array[int]):
        wp.atomic_add(total, 0, following(wp.tid()))

    total = wp.zeros(1, int)
    wp.launch(run, 5000, [total])
    assert total.list() == [5000 * 5001 // 2] and "in registers" in wp.explain(run)


# Counters


@wp.kernel
def collect(x: wp.array[float], count: wp.array[int], found: wp.array[int]):
    i = wp.tid()
    rest = i % 3
    x[i] = busy(x[i])
    while rest > 0:
        found[wp.atomic_add(count, 0, 1)] = i
        rest = rest >> 1


def collected(threads):
    count, found, n = wp.zeros(1, int), wp.zeros(2 * threads, int), np.arange(threads)
    wp.launch(collect, threads, [wp.zeros(threads), count, found])
    return found.numpy()[: count.list()[0]], np.repeat(n, n % 3)


def test_a_large_launch_takes_slots_with_one_addition_for_each_vector():
    found, expected = collected(30_000)
    assert_array_equal(np.sort(found), expected)
    assert runs_at_full_speed(collect) and "one update and a prefix sum, with a lock" in wp.explain(collect)


def test_only_a_loop_whose_end_depends_on_an_atomic_is_taken_to_wait():
    @wp.kernel
    def claim_ranges(x: wp.array[float], count: wp.array[int], step: int):
        for k in range(wp.tid(), x.shape[0], step):
            x[k] = busy(float(wp.atomic_add(count, 0, k % 3)))

    @wp.kernel
    def wait_a_turn_late(x: wp.array[float], count: wp.array[int], amount: int):
        seen, earlier = int(0), int(0)
        while earlier < wp.tid():
            earlier, seen = seen, wp.atomic_add(count, 0, amount)
        x[wp.tid()] = busy(float(wp.atomic_add(count, 0, 1)))

    assert "vectorised along" in wp.explain(claim_ranges)
    assert "a loop may wait for another thread" in wp.explain(wait_a_turn_late)


def test_a_small_launch_takes_slots_in_thread_order():
    wp.config.cpu_threads = 1  # Otherwise a launch that a busy machine has held up might be given helpers.
    assert_array_equal(*collected(40))


def test_a_small_launch_with_a_short_last_axis_does_too():
    @wp.kernel
    def number(count: wp.array[int], out: wp.array2d[int]):
        i, j = wp.tid()
        out[i, j] = wp.atomic_add(count, 0, 1)

    out = wp.zeros((40, 3), int)
    wp.launch(number, (40, 3), [wp.zeros(1, int), out])
    assert_array_equal(out.numpy().ravel(), np.arange(120))


@pytest.mark.parametrize("shape", [(301, 37), (3001, 3)])
def test_a_counter_for_each_row_needs_no_lock_and_gives_the_same_slots_on_all_cores(shape):
    @wp.kernel
    def number(x: wp.array2d[float], counts: wp.array[int], out: wp.array2d[int]):
        row, item = wp.tid()
        x[row, item] = busy(x[row, item])
        out[row, item] = wp.atomic_add(counts, row, 1)

    counts, out = wp.zeros(shape[0], int), wp.zeros(shape, int)
    for _ in range(3):
        wp.launch(number, shape, [wp.zeros(shape), counts, out])
    assert_array_equal(out.numpy(), np.broadcast_to(2 * shape[1] + np.arange(shape[1]), shape))
    assert runs_at_full_speed(number) and "no lock" in wp.explain(number)


def test_blocks_whose_first_lane_takes_their_slots_run_on_all_cores():
    @wp.kernel
    def reserve(sizes: wp.array2d[int], count: wp.array[int], starts: wp.array[int]):
        block, lane = wp.tid()
        total = wp.tile_sum(wp.tile(sizes[block, lane]))[0]
        if lane == 0:
            starts[block] = wp.atomic_add(count, 0, total)

    wp.config.enable_cpu_blocks = True
    count, starts = wp.zeros(1, int), wp.zeros(4000, int)
    wp.launch_tiled(reserve, [4000], [wp.ones((4000, 256), int), count, starts], block_dim=256)
    assert_array_equal(np.sort(starts.numpy()), 256 * np.arange(4000))
    assert "runs on all cores" in wp.explain(reserve)
