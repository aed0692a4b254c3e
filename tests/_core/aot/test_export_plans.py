"""An export plans its launches on the CPU as `wp.launch` does, and keeps a pool of workers."""

import ctypes
import shutil
import subprocess
import sys
import threading

import numpy as np
import pytest

import treadle as wp
from treadle._core.aot import c_witnesses
from treadle._core.passes.analysis.dependences import witnesses

from _core.aot.exporting import build, load, needs_cc, rewrite, tvm_ffi

pytestmark = needs_cc


@wp.kernel
def scale(x: wp.array[float], y: wp.array[float], factor: float = 2.0):
    y[wp.tid()] = factor * x[wp.tid()]


@wp.kernel
def pull(ends: wp.array2d[int], force: wp.array[wp.vec3], counts: wp.array[wp.int64]):
    i = wp.tid()
    wp.atomic_add(force, ends[i, 0], wp.vec3(1.0, 2.0, 3.0))
    wp.atomic_add(counts, ends[i, 1], wp.int64(1))


@wp.kernel
def shift(x: wp.array[int], n: int):
    i = wp.tid()
    if i >= n:
        x[i] = x[i - n] + 1


@wp.kernel
def paint(out: wp.array[int], width: int):
    i, j = wp.tid()
    out[i * width + j] = out[i * width + j] * 3 + i


@wp.kernel
def tally(bins: wp.array[int], counts: wp.array[int]):
    counts[bins[wp.tid()]] = counts[bins[wp.tid()]] + 1


@wp.kernel
def enlist(keep: wp.array[int], count: wp.array[int], out: wp.array[int]):
    i = wp.tid()
    for k in range(keep[i]):
        out[wp.atomic_add(count, 0, 1)] = i


@wp.kernel
def complain(x: wp.array[float]):
    i = wp.tid()
    if x[i] < 0.0:
        wp.printf("%d\n", i)
    x[i] = wp.sin(x[i])


@wp.kernel
def pick(chosen: wp.indexedarray2d[float], out: wp.indexedarray[float]):
    i = wp.tid()
    out[i] = chosen[i, 0] + 10.0 * chosen[i, -1]


@wp.kernel
def halve(x: wp.array[float], n: int):
    i = wp.tid()
    if i < n:
        x[(7 * i) % n] *= 0.5


class Choice(ctypes.Structure):
    _fields_ = tuple((name, ctypes.c_int) for name in ("order", "strides", "streams", "copies", "workers", "width"))


NOTE_THE_CHOICE = """
    extern int choice[6];
    choice[0] = plan->order, choice[2] = plan->least_threads > 0, choice[3] = way->copied != NULL;
    for (choice[1] = 0; plan->strides[choice[1]].offset;) ++choice[1];
    choice[4] = range.workers, choice[5] = variant->width;
"""


@pytest.fixture(scope="module")
def watched(tmp_path_factory):
    """A library that has four cores, takes every launch to be long, and shows what it chose for the latest."""
    kernels = [scale, pull, shift, paint, tally, enlist, complain, pick, halve]
    exported = wp.export(kernels, tmp_path_factory.mktemp("plans"), target="cpu")
    rewrite(exported, "count_cores(MOST_WORKERS)", "(count_cores(1), 4)")
    rewrite(exported, "range.time / TREADLE_WORK_PER_WORKER", "99")
    rewrite(exported, "    range.grain = way->by_rows", NOTE_THE_CHOICE + "    range.grain = way->by_rows")
    rewrite(exported, "threads >= plan->least_threads", "threads >= least(plan->least_threads, 5000)")
    rewrite(exported, "static Claim* latest_claim;", "static Claim* latest_claim; int choice[6];")
    library = load(exported)
    return library, Choice.in_dll(ctypes.CDLL(str(exported.library)), "choice")


def assert_as_launched(library, kernel, dim, *args):
    launched = [arg.copy() if isinstance(arg, np.ndarray) else arg for arg in args]
    wp.launch(kernel, dim, launched, device="cpu")
    library[kernel.key](*args, dim)
    for actual, expected in zip(args, launched, strict=True):
        np.testing.assert_array_equal(actual, expected)


def test_strides_and_sizes_choose_the_variant(watched):
    library, choice = watched
    x, y = np.arange(9000, dtype=np.float32), np.zeros(9000, np.float32)
    for part, strides, streams in [(slice(999), 2, 0), (slice(0, 999, 3), 0, 0), (slice(1, None), 2, 1)]:
        library["scale"](x[part], y[part])
        assert (choice.strides, choice.streams, choice.workers) == (strides, streams, 4)
        assert np.array_equal(y[part], 2 * x[part])
        y[:999] = 0


def test_arrays_that_overlap_get_the_order_of_threads_only_if_that_matters(watched):
    library, choice = watched
    x = np.ones(100, np.float32)
    library["scale"](x, x, 3.0)
    assert (x == 3).all() and choice.workers == 4
    library["scale"](x[:-1], x[1:], -1.0)
    assert x.tolist() == [3, -3] * 50 and choice.workers == 1


def test_workers_add_to_copies_or_take_locks(watched):
    library, choice = watched
    ends = np.random.default_rng(0).integers(0, 50, (200_000, 3), dtype=np.int32)
    pairs, force, counts = ends[:, :2].copy(), np.zeros((100, 3), np.float32), np.zeros(50, np.int64)
    cases = [(pairs, force[:50], 4, 1), (pairs, force[:50], 4, 1), (ends, force[:51], 3, 1), (ends, force[::2], 0, 0)]
    for table, target, strides, copies in cases:
        force[:], counts[:] = 0, 0
        library["pull"](table, target, counts)
        assert (choice.strides, choice.copies) == (strides, copies)
        assert np.array_equal(target[:50], np.outer(np.bincount(ends[:, 0]), [1, 2, 3]))
        assert np.array_equal(counts, np.bincount(ends[:, 1]))


def test_calls_from_several_threads_lose_no_update(watched):
    ends, force, counts = np.zeros((3000, 2), np.int32), np.zeros((1, 3), np.float32), np.zeros(1, np.int64)
    pulling = watched[0]["pull"]
    threads = [threading.Thread(target=lambda: [pulling(ends, force, counts) for _ in range(200)]) for _ in range(3)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert counts[0] == force[0, 0] == 1_800_000


@pytest.mark.parametrize(("n", "workers"), [(0, 4), (1, 1), (3001, 1), (30_000, 4), (50_000, 4)])
def test_an_argument_decides_whether_threads_depend_on_each_other(watched, n, workers):
    assert_as_launched(watched[0], shift, (50_000,), np.arange(50_000, dtype=np.int32), n)
    assert watched[1].workers == workers


@pytest.mark.parametrize(("width", "workers"), [(300, 4), (299, 1), (0, 1)])
def test_rows_that_run_into_each_other_are_taken_in_order(watched, width, workers):
    assert_as_launched(watched[0], paint, (200, 300), np.ones(60_000, np.int32), width)
    assert watched[1].workers == workers


def test_more_threads_than_elements_are_taken_in_order(watched):
    assert_as_launched(watched[0], tally, (9000,), np.arange(9000, dtype=np.int32) // 1000, np.zeros(9, np.int32))


def test_a_small_launch_takes_slots_in_order(watched):
    keep, count, out = np.full(100, 2, np.int32), np.zeros(1, np.int32), np.zeros(200, np.int32)
    watched[0]["enlist"](keep, count, out)
    assert np.array_equal(out, np.arange(200) // 2)


def test_each_operation_of_a_search_has_a_form_in_c():
    assert c_witnesses.OPERATIONS.keys() == witnesses.OPERATIONS.keys()


def test_workers_print_in_the_order_of_threads(watched, capfd):
    x = np.ones(90_000, np.float32)
    x[::1001] = -1
    watched[0]["complain"](x)
    ctypes.CDLL(None).fflush(None)
    assert capfd.readouterr().out.split() == [str(i) for i in range(0, 90_000, 1001)] and watched[1].workers == 4


def test_the_lowest_fault_is_reported_and_the_rest_is_done(watched):
    bins, counts = np.arange(90_000, dtype=np.int32), np.zeros(90_000, np.int32)
    bins[[20_000, 70_000]] = 10**6
    with pytest.raises(IndexError, match="in thread 20000 "):
        watched[0]["tally"](bins, counts)
    assert counts.sum() == 89_998


def test_indexed_arrays(watched):
    table, out = np.arange(12, dtype=np.float32).reshape(4, 3), np.zeros(5, np.float32)
    rows, columns, places = (np.array(each, np.int32) for each in ([3, 1], [2, 0], [4, 0]))
    watched[0]["pick"](table, rows, columns, out, places)
    assert out.tolist() == [35, 0, 0, 0, 101]
    watched[0]["pick"](table, None, None, out[:4], None)
    assert out.tolist() == [20, 53, 86, 119, 101]
    with pytest.raises(ValueError, match="'out' calls for 5 threads"):
        watched[0]["pick"](table, rows, None, out, None)
    with pytest.raises(ValueError, match=r"'chosen\.indices0'.*not contiguous"):
        watched[0]["pick"](table, rows[::-1], None, out, places)


def test_a_number_can_count_the_threads_and_be_a_tensor(watched):
    x = np.ones(12, np.float32)
    watched[0]["halve"](x, 10)
    watched[0]["halve"](x, tvm_ffi.from_dlpack(np.array(5, np.int32)))
    assert x.tolist() == [0.25] * 5 + [0.5] * 5 + [1] * 2


LIFE_OF_THE_POOL = r"""
#include <dirent.h>
#include <dlfcn.h>
#include <fenv.h>
#include <stdio.h>
#include <sys/wait.h>
#include <unistd.h>
#include "kernels.h"

static int threads(void) {
    int count = -2;
    DIR* tasks = opendir("/proc/self/task");
    while (readdir(tasks)) ++count;
    return closedir(tasks), count;
}

/* How many results are not those of the caller's rounding. */
static int launch(void* library) {
    static float x[1 << 20], y[1 << 20];
    int64_t length = 1 << 20, wrong = 0;
    DLTensor in = {x, {kDLCPU, 0}, 1, {kDLFloat, 32, 1}, &length, NULL, 0}, out = in;
    out.data = y;
    for (int k = 0; k < length; ++k) x[k] = (float)k;
    if (((__typeof__(&kernels_scale))dlsym(library, "kernels_scale"))(&in, &out, 0.1f, NULL, NULL)) return -1;
    for (int k = 0; k < length; ++k) wrong += y[k] != x[k] * 0.1f;
    return (int)wrong;
}

int main(int count, char** words) {
    for (int round = 0; round < 2; ++round) {
        void* library = dlopen(words[count - 1], RTLD_NOW);
        int status, wrong = launch(library);
        fesetround(round ? FE_TONEAREST : FE_UPWARD);
        wrong += launch(library);
        if (!fork()) _exit(launch(library) ? 0 : threads());
        wait(&status);
        printf("%d %d %d ", wrong, threads(), WEXITSTATUS(status));
        dlclose(library);
        for (int k = 0; k < 60000 && threads() > 1; ++k) usleep(1000); /* Linux lists joined threads briefly. */
        printf("%d\n", threads());
    }
}
"""


@pytest.mark.skipif(sys.platform != "linux", reason="counts threads in /proc")
def test_workers_last_between_calls_and_survive_fork_and_dlclose(tmp_path):
    exported = wp.export(scale, tmp_path, target="cpu")
    rewrite(exported, "count_cores(MOST_WORKERS)", "(count_cores(1), 3)")
    rewrite(exported, "range.time / TREADLE_WORK_PER_WORKER", "99")
    (tmp_path / "main.c").write_text(LIFE_OF_THE_POOL)
    subprocess.run(["cc", "main.c", "-o", "main", "-ldl", "-lm"], cwd=tmp_path, check=True)
    assert subprocess.check_output([tmp_path / "main", build(exported)], text=True) == "0 3 3 1\n" * 2


@pytest.mark.skipif(not shutil.which("c++"), reason="needs a C++ compiler")
def test_the_search_is_also_cpp(tmp_path):
    source = wp.export(shift, tmp_path, target="cpu").sources[0]
    subprocess.run(["c++", "-fsyntax-only", "-Wall", "-Wextra", "-Werror", "-xc++", source], check=True)
