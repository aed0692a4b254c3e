"""LLVM on other threads: drafts, captures, and processes that exit or fork meanwhile."""

import io
import os
import sys
import threading

import numpy as np
import pytest

import treadle as wp
from treadle._core.cpu import compile_queue, jit
from treadle._core.cpu.launch import machine_code
from treadle._core.cpu.target import host_target
from treadle._core.settings import progress

from processes import finish, start_python

needs_drafts = pytest.mark.skipif(host_target().architecture != "x86_64", reason="drafts are for x86-64")


def adding(amount):
    @wp.kernel
    def add(x: wp.array[float]):
        x[wp.tid()] += amount

    return add


@pytest.fixture
def compiled(monkeypatch):
    """The level and the thread of each kernel's compilation, on what counts as four cores."""
    calls, compile_object = [], jit.compile_object

    def noting(text, target, level=2):
        if "treadle_entry" in text:
            calls.append((level, threading.current_thread()))
        return compile_object(text, target, level)

    monkeypatch.setattr(jit, "compile_object", noting)
    monkeypatch.setattr(machine_code, "usable_cores", lambda: 4)
    wp.config.cache_kernels = False
    with wp.ScopedDevice("cpu"):
        yield calls
    compile_queue.finish_all()


def join_workers():
    for thread in threading.enumerate():
        if thread.name == "treadle-compiler":
            thread.join()


def test_a_capture_compiles_on_other_threads(compiled):
    x = wp.zeros(40)
    with wp.ScopedCapture() as capture:
        for amount in (1.0, 2.0, 4.0):
            wp.launch(adding(amount), 40, [x])
            join_workers()
    wp.capture_launch(capture.graph)
    assert x.list() == [7.0] * 40
    assert [thread.name for _, thread in compiled] == ["treadle-compiler"] * 3


def test_one_thread_means_no_workers(compiled):
    wp.config.cpu_threads = 1
    with wp.ScopedCapture():
        wp.launch(adding(1.0), 40, [wp.zeros(40)])
        join_workers()
    assert compiled == [(2, threading.current_thread())]


@needs_drafts
def test_only_a_first_launch_in_a_busy_start_runs_a_draft(compiled, monkeypatch):
    monkeypatch.setattr(machine_code, "LEAST_KERNELS_FOR_DRAFTS", 8)
    monkeypatch.setattr(machine_code, "_LEAST_DRAFTED_TEXT", 0)
    for work, levels in (((3, 2.0), [2]), ((9, 0.1), [2]), ((9, 2.0), [0, 2])):
        monkeypatch.setattr(progress, "recent_work", lambda work=work: work)
        compiled.clear()
        kernel, x = adding(1.0), wp.zeros(40)
        for _ in range(3):
            wp.launch(kernel, 40, [x])
        assert x.list() == [3.0] * 40
        assert sorted(level for level, _ in compiled) == levels


@needs_drafts
def test_a_draft_is_scalar_unless_that_would_change_a_sum(compiled, monkeypatch):
    @wp.kernel
    def waves(x: wp.array2d[wp.vec3], y: wp.array2d[float]):
        i, j = wp.tid()
        y[i, j] = wp.sin(wp.length(x[i, j - 1])) * 3.0 + x[i, j][1]

    @wp.kernel
    def total(x: wp.array2d[wp.vec3], y: wp.array2d[float]):
        i, j = wp.tid()
        wp.atomic_add(y, 0, 0, wp.sin(x[i, j][0]))

    drafts, compile_object = [], jit.compile_object

    def noting(text, target, level=2):
        drafts.extend([text] * (level == 0 and "treadle_entry" in text))
        return compile_object(text, target, level)

    monkeypatch.setattr(jit, "compile_object", noting)
    monkeypatch.setattr(machine_code, "LEAST_KERNELS_FOR_DRAFTS", 0)
    monkeypatch.setattr(machine_code, "_LEAST_DRAFTED_TEXT", 0)
    monkeypatch.setattr(progress, "recent_work", lambda: (9, 2.0))
    x = wp.array(np.random.default_rng(0).normal(size=(3, 45, 3)), dtype=wp.vec3)
    for kernel, has_vectors in ((waves, False), (total, True)):
        first, second = wp.zeros(x.shape), wp.zeros(x.shape)
        for y in (first, second):
            wp.launch(kernel, x.shape, [x, y])
        assert first.numpy().any() and first.numpy().tobytes() == second.numpy().tobytes()
        assert ("fmul <" in drafts.pop()) == has_vectors
        assert not drafts


def test_a_job_s_error_reaches_whoever_needs_it():
    delivered = []
    job = compile_queue.Job(lambda: jit.compile_object("nonsense", host_target()), delivered.append)
    interval = sys.getswitchinterval()
    compile_queue.submit(job, 2, is_urgent=True)
    join_workers()
    with pytest.raises(RuntimeError, match="parsing"):
        job.result()
    assert not delivered and sys.getswitchinterval() == interval


def test_synchronize_waits_only_for_what_replaces_a_draft():
    may_end = threading.Event()
    rival = compile_queue.Job(lambda: bytes(may_end.wait(60)), len)
    real_code = compile_queue.Job(lambda: b"", len)
    try:
        compile_queue.submit(rival, 2, is_urgent=True)
        compile_queue.submit(real_code, 2, is_urgent=False)
        wp.synchronize_device("cpu")
        assert real_code.is_done and not rival.is_done
    finally:
        may_end.set()
        compile_queue.finish_all()


BUSY = """
import atexit, contextlib, faulthandler, os, signal, sys, threading
faulthandler.enable()
for bits in (17, 16, 15):  # too little for LLVM, and as little as the system allows
    with contextlib.suppress(ValueError):
        threading.stack_size(1 << bits)
atexit.register(lambda: print("workers", threading.active_count() - 1, flush=True))
import treadle as wp
from treadle._core.cpu import jit
from treadle._core.cpu.launch import machine_code

ending, wp.config.kernel_cache_dir = sys.argv[1:]
machine_code.usable_cores = lambda: 3

def adding(amount):
    @wp.kernel
    def add(x: wp.array[float]):
        x[wp.tid()] += amount
    return add

def check(kernel, expected):
    wp.launch(kernel, 40, [x := wp.zeros(40, device="cpu")], device="cpu")
    assert x.list() == [expected] * 40

kernels = [adding(float(k)) for k in range(4)]
if ending == "warm":
    check(adding(0.0), 0.0)
    jit.compile_object = None
for kernel in kernels:
    kernel.compiled(wp.get_device("cpu")).program.start()
if ending == "raise":
    raise ValueError
if ending == "late":
    atexit.register(lambda: (wp.get_module("__main__").load("cpu"), check(adding(9.0), 9.0), print("late")))
if ending == "fork":
    child = os.fork()
    check(kernels[1], 1.0)
    check(adding(5.0), 5.0)
    if child == 0:
        sys.exit()
    assert os.waitpid(child, 0)[1] == 0
if ending == "warm":
    wp.get_module("__main__").load("cpu")
"""


@pytest.mark.parametrize("ending", ["raise", "late", "fork"])
def test_no_worker_outlives_the_program(ending, tmp_path):
    if ending == "fork" and not hasattr(os, "fork"):
        pytest.skip("needs fork")
    output = finish(start_python(BUSY, ending, tmp_path), status=int(ending == "raise"))
    assert output.splitlines() == [*{"late": ["late"], "fork": ["workers 0"]}.get(ending, []), "workers 0"]


def test_what_is_unfinished_at_the_exit_reaches_the_cache(tmp_path):
    for ending in ("exit", "warm"):
        assert finish(start_python(BUSY, ending, tmp_path)) == "workers 0\n"


class Terminal(io.StringIO):
    def __init__(self):
        super().__init__()
        self.has_line = threading.Event()

    def isatty(self):
        return True

    def flush(self):
        self.has_line.set()


def test_a_long_compilation_shows_on_a_terminal_and_leaves_nothing(monkeypatch):
    monkeypatch.setattr(sys, "stderr", terminal := Terminal())
    monkeypatch.setattr(progress, "SHOWN_AFTER", 1e6)
    with progress.compiling("quick"):
        pass
    assert terminal.getvalue() == ""
    monkeypatch.setattr(progress, "SHOWN_AFTER", 0.0)
    with progress.compiling("slow"):
        assert terminal.has_line.wait(60)
    *shown, blank = filter(None, terminal.getvalue().split("\r"))
    assert shown[-1].startswith("Compiling") and shown[-1].endswith("slow") and blank == " " * len(shown[-1])
    for stream, level in ((io.StringIO(), wp.LOG_INFO), (Terminal(), wp.LOG_WARNING)):
        monkeypatch.setattr(sys, "stderr", stream)
        wp.config.log_level = level
        with progress.compiling("slow"):
            assert "treadle-progress" not in [thread.name for thread in threading.enumerate()]
