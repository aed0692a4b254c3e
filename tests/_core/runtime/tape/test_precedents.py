"""What a launch touches is taken from an earlier launch on other arrays, and is what a new analysis would find."""

import random

import pytest

import treadle as wp
from treadle._core.runtime.launch.adjoint import traffic
from treadle._core.runtime.launch.adjoint.traffic import Traffic, traffic_of


@wp.kernel
def plain(x: wp.array[float], y: wp.array[float], n: int):
    y[wp.tid()] = wp.sin(x[wp.tid()]) * float(n)


@wp.kernel
def in_place(x: wp.array[float], y: wp.array[float], n: int):
    if n != 0:
        y[wp.tid()] = y[wp.tid()] * x[wp.tid()]


@wp.kernel
def shifted(x: wp.array[float], y: wp.array[float], n: int):
    y[wp.tid() + n + 1] = x[wp.tid()] * x[7] + y[wp.tid()]


@wp.kernel
def sometimes_ordered(x: wp.array[float], y: wp.array[float], n: int):
    if n > 0:
        y[wp.tid() // 2] = y[wp.tid() // 2] * x[wp.tid()]


@wp.kernel
def by_address(x: wp.array[float], y: wp.array[float], n: int):
    y[wp.tid()] = x[int((x.ptr >> wp.uint64(2)) & wp.uint64(3)) + n + 1]


def facts(found):
    areas = found.reads, found.writes, found.written, found.overlaps
    return *areas, found.packed, found.request(found.gradients), found.is_gap, found.totals, found.forecast


@pytest.mark.parametrize("kernel", [plain, in_place, shifted, sometimes_ordered, by_address], ids=lambda k: k.key)
def test_a_precedent_gives_what_a_new_analysis_does(kernel):
    choose = random.Random(1).choice
    pools = [wp.zeros(48, device="cpu", requires_grad=wanted) for wanted in (True, True, False)]

    def view():
        start, step = choose(range(24)), choose([1, 1, 1, 2])
        return choose(pools)[start : start + 8 * step : step]

    for _ in range(300):
        command = wp.launch(kernel, 4, [view(), view(), choose([-1, 0, 0, 0, 2])], device="cpu", record_cmd=True)
        found = traffic_of(command)
        assert facts(found) == facts(Traffic(found.derivatives, found.dim, found.packed, may_peek=True))


@pytest.mark.parametrize("kernel, numbers", [(plain, range(10)), (shifted, [3] * 10)], ids=["plain", "shifted"])
def test_steps_on_new_arrays_are_analysed_once(kernel, numbers, monkeypatch):
    finders, finder = [], traffic._Finder
    monkeypatch.setattr(traffic, "_Finder", lambda *args: finders.append(args) or finder(*args))
    states = [wp.ones(9, device="cpu", requires_grad=True) for _ in range(11)]
    kernel.unload()
    with wp.Tape():
        for before, after, n in zip(states, states[1:], numbers, strict=False):
            wp.launch(kernel, 4, [before, after, n], device="cpu")
    assert len(finders) == 1
