"""A warm start lowers nothing, and cannot go stale."""

import importlib
import itertools
import linecache
import os
import sys

import numpy as np
import pytest

import treadle as wp
from treadle._core import frontend
from treadle._core.cpu import jit
from treadle._core.cpu.launch import program, tuning

HELPERS = """
import enum, types
import treadle as wp

class Mode(enum.IntEnum):
    LOW = 1
    HIGH = 2

SCALE = 2.0
TABLE = [10.0, 20.0]
AXIS = wp.vec2(1.0, 5.0)
settings = types.SimpleNamespace(mode=Mode.LOW)

def lookup(i):
    return 100.0 * i

@wp.struct
class Body:
    first: float
    mass: float

@wp.func
def inner(x: float, by: float = 1.0):
    return x * SCALE + by

@wp.func
def outer(x: float):
    return inner(x)
"""

MAIN = """
import treadle as wp
import warm_helpers as helpers

CHOSEN = 1

@wp.kernel
def k(x: wp.array[float], bodies: wp.array[helpers.Body]):
    y = helpers.outer(3.0) + helpers.AXIS[1] + float(helpers.settings.mode) + bodies[0].mass
    for i in range(2):
        y += wp.static(helpers.TABLE[i]) + wp.static(helpers.lookup(i))
    if wp.static(CHOSEN == 1):
        y += 1000.0
    x[wp.tid()] = y
"""
FIRST_RESULT = 7 + 5 + 1 + 4 + 30 + 100 + 1000


class Project:
    """Two files, which each run imports anew, as a new process would."""

    def __init__(self, folder):
        self.folder, self.lowered, self.compiled = folder, 0, 0
        self.sources = {"warm_helpers": HELPERS, "warm_main": MAIN}

    def edit(self, old, new):
        (name,) = (name for name, text in self.sources.items() if old in text)
        self.sources[name] = self.sources[name].replace(old, new)

    def load(self):
        for name, text in self.sources.items():
            path = self.folder / f"{name}.py"
            path.write_text(text)
            os.utime(path, (1e9, 1e9))  # Every edit falls within the same second.
            sys.modules.pop(name, None)
            linecache.cache.pop(str(path), None)
        importlib.invalidate_caches()
        self.lowered = self.compiled = 0
        return importlib.import_module("warm_main")

    def launch(self, main, size=1, threads=None):
        x, bodies = wp.zeros(size), wp.zeros(1, main.helpers.Body)
        bodies.numpy().view(np.float32)[:] = 3, 4
        wp.launch(main.k, threads or size, [x, bodies])
        return x

    def run(self, size=1, threads=None):
        return self.launch(self.load(), size, threads).list()[-1]


@pytest.fixture
def project(tmp_path, monkeypatch):
    project, lower, compile_object = Project(tmp_path), frontend.lower_kernel, jit.compile_object

    def count_lowering(*args):
        project.lowered += 1
        return lower(*args)

    def count_compiling(text, *args, **keywords):
        project.compiled += "treadle_entry" in text
        return compile_object(text, *args, **keywords)

    monkeypatch.setattr(frontend, "lower_kernel", count_lowering)
    monkeypatch.setattr(jit, "compile_object", count_compiling)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    monkeypatch.syspath_prepend(tmp_path)
    wp.config.kernel_cache_dir = str(tmp_path / "cache")
    with wp.ScopedDevice("cpu"):
        yield project
    for name in project.sources:
        sys.modules.pop(name, None)
    wp.get_module("warm_main").options.overrides.clear()


@pytest.mark.parametrize(
    ("old", "new", "difference"),
    [
        ("x * SCALE + by", "x * SCALE - by", -2),
        ("return inner(x)", "return inner(-x)", -12),
        ("SCALE = 2.0", "SCALE = 3.0", 3),
        ("by: float = 1.0", "by: float = 2.0", 1),
        ("first: float\n    mass: float", "mass: float\n    first: float", -1),
        ("(1.0, 5.0)", "(1.0, 6.0)", 1),
        ("mode=Mode.LOW", "mode=Mode.HIGH", 1),
        ("LOW = 1", "LOW = 7", 6),
        ("20.0]", "21.0]", 1),
        ("100.0 * i", "200.0 * i", 100),
        ("CHOSEN = 1", "CHOSEN = 2", -1000),
        ("y += 1000.0", "y += 2000.0", 1000),
        ("    return inner(x)", "    return inner(x)\n@wp.func\ndef mul(a: float, b: float):\n    return a", -3),
    ],
)
def test_an_edit_is_seen_and_then_nothing_is_lowered_again(project, old, new, difference):
    assert (project.run(), project.lowered) == (FIRST_RESULT, 1)
    assert (project.run(), project.lowered, project.compiled) == (FIRST_RESULT, 0, 0)
    project.edit(old, new)
    assert (project.run(), project.lowered) == (FIRST_RESULT + difference, 1)
    assert (project.run(), project.lowered) == (FIRST_RESULT + difference, 0)
    project.edit(new, old)
    assert (project.run(), project.lowered) == (FIRST_RESULT, 0)


def test_an_option_is_seen_and_an_error_has_its_line(project):
    for lowered in (1, 0):
        with pytest.raises(IndexError, match=r"warm_main.py\", line 14"):
            project.run(threads=2)
        assert project.lowered == lowered
    project.edit("CHOSEN = 1", "\nCHOSEN = 1")
    with pytest.raises(IndexError, match="line 15"):
        project.run(threads=2)
    project.run()
    wp.config.max_unroll = 0
    assert (project.run(), project.lowered) == (FIRST_RESULT, 1)


def test_another_module_that_was_compiled_ahead_of_time_costs_no_lowering(project, monkeypatch):
    monkeypatch.setattr(wp.get_device("cpu"), "prebuilt", {("another", "kernel"): None})
    assert [(project.run(), project.lowered) for _ in range(2)] == [(FIRST_RESULT, 1), (FIRST_RESULT, 0)]


def test_a_capture_and_loading_a_module_lower_nothing(project):
    for lowered in (1, 0):
        main = project.load()
        main.k.module.load()
        x, bodies = wp.zeros(40), wp.zeros(1, main.helpers.Body)
        with wp.ScopedCapture() as capture:
            wp.launch(main.k, 40, [x, bodies])
        wp.capture_launch(capture.graph)
        assert x.list() == [FIRST_RESULT - 4] * 40
        assert project.lowered >= 1 if lowered else project.lowered == 0


def test_a_new_size_lowers_late_and_compiles_nothing(project):
    project.run(100)
    main = project.load()
    project.launch(main, 100)
    assert project.launch(main, 200).list() == [FIRST_RESULT] * 200
    assert (project.lowered, project.compiled) == (1, 0)


def test_late_lowering_takes_the_values_of_its_build(project):
    project.run()
    main = project.load()
    build = main.k.compiled(wp.get_device())
    main.helpers.SCALE, main.helpers.AXIS[1] = 1234.0, 4321.0
    text = build.program.inspect("ir")
    assert project.lowered == 1 and "float32(13.0)" in text


def test_small_launches_take_any_code_that_fits(project):
    main = project.load()
    assert [project.launch(main, size).list()[-1] for size in (8, 1, 3)] == [FIRST_RESULT] * 3
    assert project.compiled == 1


def test_the_winner_of_a_trial_starts_the_next_run(project, monkeypatch):
    def declare():
        @wp.kernel
        def chase(links: wp.array[int], out: wp.array[int]):
            at = wp.tid()
            while links[at] >= 0:
                at = links[at]
            out[wp.tid()] = at

        return chase

    args, first = [np.full(100, -1, np.int32), np.zeros(100, np.int32)], declare()
    with monkeypatch.context() as patch:
        clock = itertools.count()
        patch.setattr(program.time, "perf_counter", lambda: float(next(clock)))
        patch.setattr(tuning, "_CLEARLY_BETTER", 10.0)
        for _ in range(40):
            wp.launch(first, 100, args)
    project.lowered = project.compiled = 0
    wp.launch(second := declare(), 100, args)
    assert (project.lowered, project.compiled) == (0, 0)
    assert "in a trial" in wp.explain(second) and wp.explain(second) == wp.explain(first)
