import math
import os
import signal
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from treadle._core.cpu.pool import Printer, abi, cores

from _core.cpu.pool.kernels import block, cells, meet, task
from processes import finish, run_python, start_python

posix_only = pytest.mark.skipif(sys.platform == "win32", reason="needs fork and POSIX signals")
linux_only = pytest.mark.skipif(sys.platform != "linux", reason="needs /proc and affinity masks")


@pytest.mark.parametrize("workers", [1, 2, 3, 17])
def test_every_thread_runs_exactly_once(workers):
    random = np.random.default_rng(workers)
    for total in [0, 1, 2, 15, 16, 17, *random.integers(100, 50_000, 12).tolist()]:
        counts = cells(total + 1)
        launch = task("count", total, workers=workers, grain=int(random.choice([1, 16, 1000])))
        for _ in range(3):
            assert launch.run(block(counts)) is None
        assert (counts[:-1] == 3).all() and counts[-1] == 0


def test_chunks_start_at_multiples_of_the_grain():
    begins = cells(100_003)
    task("note_chunk", len(begins), workers=3, grain=48).run(block(begins))
    assert len(np.unique(begins)) > 3 and (begins % 48 == 0).all()


@pytest.mark.parametrize("workers", [1, 4])
def test_more_than_2_to_the_32_threads(workers):
    total, counted = 2**33 + 5, cells(1)
    task("count_chunk", total, workers=workers, grain=16, cost=0.01).run(block(counted))
    assert counted[0] == total


def test_a_small_launch_stays_on_the_calling_thread():
    shared = cells(64)
    task("note_shared", 64, workers=2, cost=1.0).run(block(shared))
    assert not shared.any()
    task("note_shared", 64, workers=2, cost=1e6).run(block(shared))
    assert shared.all()


def test_more_workers_than_cores_all_take_part():
    workers = cores.usable_cores() + 3
    assert meet(workers) == workers


def test_scratch_is_aligned():
    addresses = cells(10_000)
    task("note_scratch", len(addresses), workers=2, scratch_bytes=1000).run(block(addresses))
    assert addresses.all() and (addresses % abi.SCRATCH_ALIGNMENT == 0).all()


def test_scratch_that_cannot_be_had_is_a_memory_error():
    with pytest.raises(MemoryError):
        task("note_scratch", 1, scratch_bytes=1 << 60).run(block(cells(1)))


def test_each_worker_can_have_its_own_arguments():
    counts = [cells(50_000) for _ in range(3)]
    task("count", 50_000, workers=3, block_stride=16).run(b"".join(map(block, counts)))
    assert (sum(counts) == 1).all()


@pytest.mark.parametrize("workers", [1, 4])
def test_the_lowest_threads_fault_is_reported(workers):
    flags = cells(200_000)
    flags[[199_999, 120_000, 49_990]] = [1, 2, 3]
    launch = task("fault_where_set", len(flags), workers=workers)
    fault = launch.run(block(flags))
    assert (fault.site, fault.thread, fault.values[0]) == (7, 49_990, 3)
    flags[:] = 0
    assert launch.run(block(flags)) is None


def test_a_loop_that_a_fault_made_endless_ends():
    assert task("fault_then_hang", 1000, workers=2).run(block(cells(1))).thread == 0


@pytest.mark.parametrize("workers", [1, 3])
def test_printing_keeps_thread_order_through_full_buffers_and_files(workers, capsys, monkeypatch):
    monkeypatch.setattr("treadle._core.cpu.pool.task._OUTPUT_BYTES", 4000)
    monkeypatch.setattr("treadle._core.cpu.pool.printing._MOST_HELD_BYTES", 100_000)
    printer = Printer(lambda thread, site, values: f"{site} {int.from_bytes(values, sys.byteorder)}\n")
    task("print", 20_000, workers=workers, on_print=printer).run(block(cells(1)))
    assert capsys.readouterr().out.splitlines() == [f"3 {thread}" for thread in range(20_000)]


@pytest.mark.parametrize("workers", [1, 3])
def test_an_exception_while_printing_ends_the_launch(workers):
    def text_of(thread, site, values):
        raise BrokenPipeError

    with pytest.raises(BrokenPipeError):
        task("print", 1 << 40, workers=workers, on_print=Printer(text_of)).run(block(cells(1)))


def test_output_is_bounded_off_the_main_thread_too():
    def text_of(thread, site, values):
        raise BrokenPipeError

    launch = task("print", 1 << 24, workers=3, on_print=Printer(text_of))
    sizes, take = [], Printer.__call__
    with pytest.MonkeyPatch.context() as patch, ThreadPoolExecutor(1) as thread, pytest.raises(BrokenPipeError):
        patch.setattr(Printer, "__call__", lambda *args: sizes.append(args[3]) or take(*args))
        thread.submit(launch.run, block(cells(1))).result()
    assert 0 < max(sizes) < 2 << 20


def test_printing_while_memory_is_traced_and_from_a_daemon_thread_at_exit():
    process = start_python("""
        import itertools, sys, threading, tracemalloc
        from _core.cpu.pool.kernels import block, cells, task
        from treadle._core.cpu.pool import Printer

        class Counting(Printer):
            def __call__(self, state, address, size, is_last):
                if next(calls) == 5:
                    has_written.set()

        calls, has_written = itertools.count(), threading.Event()
        launch = task("print", 1 << 21, workers=3, on_print=Counting(None))
        tracemalloc.start()
        launch.run(block(cells(1)))
        tracemalloc.stop()
        calls, has_written = itertools.count(), threading.Event()
        threading.Thread(target=launch.run, args=[block(cells(1))], daemon=True).start()
        has_written.wait()
        sys.exit(42)
    """)
    finish(process, status=42)


def test_bad_tasks_are_refused():
    for arguments in [{"total": -1}, {"total": 2**63}, {"total": 1, "grain": 0}, {"total": 1, "workers": 0}]:
        with pytest.raises(ValueError):
            task("count", **arguments)
    with pytest.raises(TypeError):
        task("count", 1).run("not bytes")


def test_several_python_threads_share_one_task():
    launch = task("count", 20_000, workers=3)

    def work(_):
        counts = cells(20_000)
        for _ in range(100):
            launch.run(block(counts))
        return (counts == 100).all()

    with ThreadPoolExecutor(4) as threads:
        assert all(threads.map(work, range(4)))


def test_python_threads_run_during_a_launch():
    arrived = cells(1)

    def join_in():
        while arrived[0] == 0:
            time.sleep(0.001)
        arrived[0] = 2

    threading.Thread(target=join_in).start()
    task("meet", 1, workers=1, cost=1.0).run(block(arrived, 2))
    assert arrived[0] == 2


def test_launches_leak_no_objects():
    flags = cells(8) + 1
    arguments = block(flags)
    launches = [task("count", 8, cost=1.0), task("fault_where_set", 8, cost=1.0)]
    before = sys.getallocatedblocks(), sys.getrefcount(arguments)
    for _ in range(20_000):
        for launch in launches:
            launch.run(arguments)
    assert sys.getallocatedblocks() - before[0] < 1000
    assert sys.getrefcount(arguments) == before[1]


@posix_only
def test_fork_after_the_pool_has_started():
    run_python("""
        import os, threading
        from _core.cpu.pool.kernels import block, cells, meet, task

        def keep_launching(counts=cells(100_000)):
            while True:
                task("count", len(counts), workers=2).run(block(counts))

        def fork():
            child = os.fork()
            if child == 0:
                os._exit(0 if meet(3) == 3 else 1)
            statuses.append(os.waitpid(child, 0)[1])

        statuses = []
        assert meet(2) == 2
        threading.Thread(target=keep_launching, daemon=True).start()
        fork()
        other = threading.Thread(target=fork)
        other.start()
        other.join()
        assert statuses == [0, 0]
    """)


@posix_only
@pytest.mark.parametrize("workers", [1, 3])
def test_ctrl_c_ends_a_launch_and_the_next_one_works(workers):
    process = start_python(f"""
        import signal, threading, time
        from _core.cpu.pool.kernels import block, cells, meet, task

        def announce():
            while arrived[0] < {workers}:
                time.sleep(0.001)
            print("running", flush=True)

        signal.signal(signal.SIGINT, signal.default_int_handler)
        arrived = cells(1)
        threading.Thread(target=announce).start()
        try:
            task("meet", {workers}, workers={workers}).run(block(arrived, 99))
        except KeyboardInterrupt:
            print("interrupted", meet(3))
    """)
    assert process.stdout.readline() == "running\n"
    process.send_signal(signal.SIGINT)
    assert finish(process) == "interrupted 3\n"


def test_exit_is_clean_even_in_the_middle_of_a_launch():
    process = start_python("""
        import sys, threading, time
        from _core.cpu.pool.kernels import block, cells, task

        arrived = cells(1)
        threading.Thread(target=task("meet", 2, workers=2).run, args=[block(arrived, 99)], daemon=True).start()
        while arrived[0] < 2:
            time.sleep(0.001)
        sys.exit(42)
    """)
    finish(process, status=42)


@linux_only
def test_helpers_start_only_when_needed_and_sleep_when_idle():
    run_python("""
        import os, time
        from _core.cpu.pool.kernels import block, cells, meet, task
        from treadle._core.cpu.pool import native

        def state(thread):
            with open(f"/proc/self/task/{thread}/stat") as file:
                return file.read().rpartition(")")[2].split()[0]

        others = set(os.listdir("/proc/self/task"))
        counts = cells(8)
        task("count", 8, cost=1.0).run(block(counts))
        assert set(os.listdir("/proc/self/task")) == others and list(native._libraries) == ["launch"]

        meet(3)
        helpers = set(os.listdir("/proc/self/task")) - others
        assert len(helpers) == 2
        while any(state(helper) != "S" for helper in helpers):
            time.sleep(0.01)
        for _ in range(20):
            time.sleep(0.005)
            assert all(state(helper) == "S" for helper in helpers)
        assert meet(3) == 3
    """)


@linux_only
def test_the_affinity_mask_limits_the_workers():
    allowed = os.sched_getaffinity(0)
    shared = cells(100_000)
    os.sched_setaffinity(0, {min(allowed)})
    try:
        task("note_shared", len(shared)).run(block(shared))
    finally:
        os.sched_setaffinity(0, allowed)
    assert not shared.any()


@pytest.mark.parametrize(
    ("membership", "files", "expected"),
    [
        ("0::/", {"cpu.max": "max 100000"}, math.inf),
        ("0::/a/b", {"a/cpu.max": "150000 100000", "a/b/cpu.max": "400000 100000"}, 1.5),
        ("0::/seen/from/the/host", {"cpu.max": "200000 100000"}, 2),
        ("2:cpu,cpuacct:/", {"cpu,cpuacct/cpu.cfs_quota_us": "300", "cpu,cpuacct/cpu.cfs_period_us": "100"}, 3),
        ("2:cpu:/", {"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100000"}, math.inf),
        ("", {}, math.inf),
    ],
)
def test_control_group_quotas(tmp_path, membership, files, expected):
    for name, text in (files | {"membership": membership}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert cores.cgroup_quota(str(tmp_path / "membership"), str(tmp_path)) == expected


def test_a_quota_limits_the_workers(monkeypatch):
    monkeypatch.setattr(cores, "cgroup_quota", lambda: 0.5)
    assert cores.usable_cores() == 1
