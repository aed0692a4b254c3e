"""A tape's work and memory grow with its steps. They are counted, not timed."""

import gc
import itertools
import random
import sys
import types

import numpy as np
import pytest

import treadle as wp
from treadle._core.runtime.launch.adjoint.areas import Area
from treadle._core.runtime.launch.adjoint.derivatives import Derivatives
from treadle._core.runtime.launch.compiled import Compiled
from treadle._core.runtime.tape.index import AreaIndex

from _core.passes.autodiff.differences import assert_matches_differences, differentiable
from _core.runtime.tape.steps import X, assert_gradient, captured, real, recorded, sine

N = 8
# The shape for so many rows, and the element in row `{t}` and column `{i}`.
LAYOUTS = {
    "time first": (lambda rows: (rows, N), "x[{t}, {i}]"),
    "time last": (lambda rows: (N, rows), "x[{i}, {t}]"),
    "time between": (lambda rows: (2, rows, N // 2), "x[{i} % 2, {t}, {i} // 2]"),
    "rows": (lambda rows: (rows, N), "x[{t}][{i}]"),
    "columns": (lambda rows: (N, rows), "x[{i}][{t}]"),
    "slices": (lambda rows: (N, rows), "x[:, {t}][{i}]"),
    "from the end": (lambda rows: (rows, N), "x[-1 - ({t}), {i}]"),
    "flat": (lambda rows: (rows * N,), "x[({t}) * 8 + {i}]"),
    "flat, time last": (lambda rows: (rows * N,), "x[{i} * rows + {t}]"),
    "gathered": (lambda rows: (rows * N,), "x[order[{i}] * rows + {t}]"),
    "gathered, time first": (lambda rows: (rows * N,), "x[({t}) * 8 + order[{i}]]"),
    "time in an array": (lambda rows: (rows, N), "x[clock[0] - t + {t}, {i}]"),
}
SOURCE = """
@wp.kernel
def step(x: wp.array[real, {ndim}], rows: int, t: int, order: wp.array[int], clock: wp.array[int]):
    i = wp.tid()
    {body}
"""


def stepper(layout, is_in_place):
    shape, element = LAYOUTS[layout]
    first, old, new = (element.format(t=t, i="i") for t in ("0", "t", "t + 1"))
    body = f"{new} = wp.sin({old}) * {first}" + f"; {new} = wp.sin({new})" * is_in_place
    kernel = wp.exec_source(SOURCE.format(ndim=len(shape(1)), body=body), {"wp": wp, "real": real})["step"]

    def work(x):
        rows, order, clock = x.size // N, wp.array(np.arange(N)[::-1], dtype=int), wp.zeros(1, dtype=int)
        for t in range(rows - 1):
            clock.fill_(t)
            wp.launch(kernel, N, [x, rows, t, order, clock])
        return [x]

    return shape, work


def calls_during(action):
    count = 0

    def note(frame, event, argument):
        nonlocal count
        count += 1

    previous = sys.getprofile()
    sys.setprofile(note)
    try:
        action()
    finally:
        sys.setprofile(previous)
    return count


def assert_linear(run, snapshots):
    run(2)
    costs = []
    for steps in (40, 200):
        snapshots.clear()
        costs.append((calls_during(lambda steps=steps: run(steps)), sum(snapshots)))
    assert costs[1][0] < 6.5 * costs[0][0]
    assert costs[1][1] <= 6.5 * costs[0][1]


@pytest.mark.parametrize(
    ("layout", "is_in_place"), [*((name, False) for name in LAYOUTS), ("time last", True), ("rows", True)]
)
def test_a_history_costs_the_same_for_each_step(layout, is_in_place, snapshots):
    shape, work = stepper(layout, is_in_place)

    def run(steps):
        x = differentiable(np.ones(shape(steps + 1)))
        with wp.Tape() as tape:
            work(x)
        x.zero_()
        tape.backward()

    assert_linear(run, snapshots)
    values = np.random.default_rng(0).uniform(0.5, 1, shape(12))
    assert_matches_differences(work, [values], directions=1)


def test_so_does_one_that_numpy_owns(snapshots):
    shape, work = stepper("time last", False)

    def gradient(steps, is_shared=True):
        x = wp.array(data := np.ones(shape(steps + 1)), copy=not is_shared, requires_grad=True)
        with wp.Tape() as tape:
            work(x)
        data[...] = 0
        tape.backward(grads={x: wp.ones_like(x)})
        return x.grad.numpy()

    assert_linear(gradient, snapshots)
    np.testing.assert_array_equal(gradient(20), gradient(20, is_shared=False))


def test_so_does_one_that_is_written_in_tiles(snapshots):
    @wp.kernel
    def step(x: wp.array2d[real], t: int):
        column = wp.tile_load(x, shape=(N, 1), offset=(0, t))
        wp.tile_store(x, wp.tile_map(wp.sin, column), offset=(0, t + 1))

    def work(x):
        for t in range(x.shape[1] - 1):
            wp.launch_tiled(step, 1, [x, t], block_dim=4)
        return [x]

    with wp.Tape():
        work(differentiable(np.ones((N, 50))))
    assert not snapshots
    assert_matches_differences(work, [np.outer(X, X)], directions=1)


@wp.struct
class State:
    x: wp.array[real]


@wp.kernel
def next_state(states: wp.array[State], t: int):
    states[t + 1].x[wp.tid()] = wp.sin(states[t].x[wp.tid()])


def test_so_does_an_array_of_states(snapshots):
    def run(steps):
        states = wp.array([State(differentiable(X)) for _ in range(steps + 1)], dtype=State)
        with wp.Tape() as tape:
            for t in range(steps):
                wp.launch(next_state, N, [states, t])
        tape.backward()

    assert_linear(run, snapshots)
    assert not snapshots


def test_so_does_a_tape_for_each_step(snapshots):
    def run(steps):
        states, tapes = [differentiable(X) for _ in range(steps + 1)], []
        for old, new in itertools.pairwise(states):
            with wp.Tape() as tape:
                wp.launch(sine, N, [old, new])
            tapes.append(tape)
        for tape, state in zip(tapes[::-1], states[::-1], strict=False):
            tape.backward()
            state.zero_()

    assert_linear(run, snapshots)


def test_a_step_leaves_the_garbage_collector_few_objects_to_visit():
    def reachable(tape):
        gc.collect()  # A tuple of plain values is tracked only until its first collection.
        found, pending = {}, [tape]
        while pending:
            if gc.is_tracked(each := pending.pop()) and id(each) not in found and not isinstance(each, shared):
                found[id(each)] = each
                pending += gc.get_referents(each)
        return len(found)

    shared = type, types.FunctionType, types.ModuleType, wp.Kernel, wp.Device, wp.array, Compiled, Derivatives
    tape, x, y = recorded()
    before = reachable(tape)
    with tape:
        for _ in range(100):
            wp.launch(sine, N, [x], [y])
    plain_dictionaries = 100 * (sys.version_info >= (3, 14))  # It tracks even those that hold no container.
    assert 100 < reachable(tape) - before - plain_dictionaries < 900


def test_the_index_finds_exactly_the_areas_that_share_a_byte():
    choose, index, held = random.Random(0), AreaIndex(), {}
    for _ in range(400):
        shape = tuple(choose.randint(1, 5) for _ in range(choose.randint(1, 3)))
        strides = tuple(choose.choice([4, 8, -12, 64, 64, 200, -640]) for _ in shape)
        start = 4096 + 4 * choose.randrange(600)
        area, words = Area.of(start, shape, strides, 4), {start + np.dot(at, strides) for at in np.ndindex(shape)}
        assert set(index.find(area)) == {other for other, theirs in held.items() if words & theirs}
        if area not in held:
            index.add(area)
            held[area] = words
        if len(held) > 40:
            index.remove(gone := choose.choice(list(held)))
            del held[gone]


def test_a_waiting_tape_does_not_analyse_kernels_that_write_nothing_of_its_own():
    tape, x, y = recorded()
    other, apart = wp.Kernel(sine.func, "other"), wp.array(X)
    wp.launch(other, N, [x, apart])
    wp.capture_launch(captured(lambda: wp.launch(other, N, [x, apart])))
    assert not wp.launch(other, N, [x, apart], record_cmd=True).compiled.derived
    wp.launch(other, N, [apart, x])
    assert_gradient(tape, x, y, np.cos(X))
