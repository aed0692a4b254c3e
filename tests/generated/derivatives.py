"""Checks forward mode and second derivatives on generated programs, against reverse mode and finite differences.

Functions run in the interpreter, which takes milliseconds. Kernels are compiled, and go through a tape.
"""

import random

import numpy as np

import treadle as wp
from treadle._core import frontend, ir
from treadle._core.frontend.context import Session
from treadle._core.ir.building import build_lock
from treadle._core.ir.interpreter import run_function
from treadle._core.passes.autodiff.backward import adjoint_of
from treadle._core.passes.autodiff.forward import functions
from treadle._core.passes.autodiff.preparation import Purpose
from treadle._core.settings.scopes import global_values

from _core.passes.autodiff.differences import assert_forward_mode_holds
from _core.passes.autodiff.programs import WIDTH, BriefProgram, Program
from generated.shrinking import removable, replaceable

real = wp.float64
INPUTS = 3


@wp.func
def softened(x: real):
    """Its code has no slope, so only its declaration gives the derivatives."""
    return wp.round(wp.exp(0.3 * x) * 1e15) * 1e-15


@wp.func_grad(softened)
def softened_gradient(x: real, adjoint: real):
    wp.adjoint[x] += 0.3 * softened(x) * adjoint


class Function(Program):
    """`source` defines `f(a, b, c, n)`: a short branch or loop, on scalars and perhaps a local array."""

    def __init__(self, seed):
        self.random = random.Random(seed)
        self.lines, self.serial, self.counters = ["@wp.func\ndef f(a: real, b: real, c: real, n: int):"], 0, []
        self.has_array = self.random.random() < 0.15
        self.emit(1, *["v = wp.zeros(2, dtype=real)", "v[0] = c"] * self.has_array)
        kinds = [self.branch] * 4 + [self.assignment] * 3 + [self.counted_loop, self.while_loop]
        self.random.choice(kinds)(1)
        self.leave(1)
        self.source = "\n".join(self.lines) + "\n"

    def leave(self, depth):
        self.emit(depth, "return a * b + c" + " * v[0]" * self.has_array)

    def place(self):
        return self.random.choice(
            ["a", "b", "c", *[f"v[{self.random.choice([*self.counters, 'n'])} & 1]"] * self.has_array]
        )

    def condition(self):
        threshold = round(self.random.uniform(-0.5, 0.5), 4)
        return self.random.choice([f"{self.place()} > {threshold}", f"{self.random.choice([*self.counters, 'n'])} > 1"])

    @replaceable(lambda depth: "a")
    def value(self, depth):
        p, q = self.place(), self.place()
        unary = self.random.choice("sin cos tanh atan erf".split())
        forms = [
            f"wp.{unary}({p} * {q})",
            f"{p} / (1.5 + {q} * {q})",
            f"wp.max({p}, 0.7 * {q} + 0.01)",
            f"wp.where({self.condition()}, {p}, {q} * 0.9)",
            f"wp.{self.random.choice(['sqrt', 'log', 'cbrt'])}(1.1 + wp.abs({p}))",
            f"wp.atan2({p}, 1.2 + {q} * {q})",
            f"wp.pow(1.1 + {p} * {p}, 0.2 * wp.sin({q}))",
            f"softened(wp.sin({p}))",
            f"wp.length(wp.vec2d({p}, 0.5))",
        ]
        return self.random.choice(forms)

    def block(self, depth, length):
        for _ in range(min(length, 2 if depth == 2 else 1)):
            nested = [self.exit, self.branch] * (depth == 2) + [self.counted_loop] * (
                depth == 2 and self.random.random() < 0.1
            )
            self.random.choice([self.assignment] * 8 + nested)(depth)

    @removable
    def assignment(self, depth):
        place, value = self.place(), self.value(1)
        self.emit(depth, self.random.choice([f"{place} = {value}", f"{place} += 0.2 * {value}", f"a, b = b, {value}"]))

    @removable
    def counted_loop(self, depth):
        self.serial += 1
        self.emit(depth, f"for k{self.serial} in range({self.random.choice(['n', 'n, 0, -2', *self.counters])}):")
        self.loop_body(depth, f"k{self.serial}")


def _lowered(source):
    f = wp.exec_source(source, {"wp": wp, "real": real, "softened": softened})["f"]
    values = tuple(frontend.ScalarTerm(ir.Value(t)) for t in (*[ir.F64] * INPUTS, ir.I32))
    return frontend.instantiate(Session(dict(global_values)), f.overloads[0], values).function


def _with_tangents(function, count):
    """It takes `count` tangents of the inputs last, and gives the results and then their tangents along each."""
    types = [param.type for param in function.body.params]
    b = ir.Builder([*types, *[ir.F64] * INPUTS * count])
    args, given = b.body.params[: len(types)], b.body.params[len(types) :]
    tangents = [dict(enumerate(given[k::INPUTS])) if k < INPUTS else {} for k in range(len(types))]
    results, found = functions.along(b, functions.for_tangents(function), args, tangents)
    moved = [each.get(at) or b.zero(ir.F64) for at in range(count) for each in found[:INPUTS]]
    return b.finish(function.name, [*results[:INPUTS], *moved])


def _agree(found, expected, tolerance):
    return np.all(np.abs(found - expected) <= tolerance * (1 + np.abs(expected)))


def check_derivatives(seed):
    """Gives a first and a second directional derivative."""
    source, numbers = Function(seed).source, random.Random(f"numbers {seed}")
    print(source)
    with build_lock:
        function = _lowered(source)
        gradient = adjoint_of(function, purpose=Purpose.COMPOSITION)
        forward, second = _with_tangents(function, 1), _with_tangents(gradient, 2)
    x, u, v = (np.array([numbers.uniform(-1, 1) for _ in range(INPUTS)]) for _ in range(3))
    n = numbers.choice([0, 1, 2, 2, 3, 3, 4]) if seed % 50 else 18  # Beyond 16, checkpoints have two digits.

    def run(code, point, *more):
        return np.array(run_function(code, [*point.tolist(), n, *map(float, more)])[: 3 * INPUTS])

    _, slope = run(forward, x, *u)
    slopes, along_u, along_v = run(second, x, 1.0, *u, *v).reshape(3, INPUTS)
    assert _agree(slope, slopes @ u, 1e-11), f"the dot products are {slope} and {slopes @ u}"
    assert _agree(along_u @ v, along_v @ u, 1e-10), f"the Hessian is not symmetric: {along_u @ v}, {along_v @ u}"
    for what, found, code, more in (("tangent", slope, function, ()), ("Hessian", along_u, gradient, (1.0,))):
        quotients = (
            (run(code, x + step * u, *more) - run(code, x - step * u, *more))[:INPUTS] / (2 * step)
            for step in (1e-6, 1e-8)  # The first may cross a branch.
        )
        assert any(_agree(found, quotient, 1e-5) for quotient in quotients), f"the {what} differs from differences"
    return slope, along_u @ v


def check_tape_derivatives(seed, kind=BriefProgram, threads=11):
    source, numbers = kind(seed).source, np.random.default_rng(seed)
    print(source)
    kernel, counts = wp.exec_source(source)["kernel"], wp.array(numbers.choice([0, 1, 2, 3, 5, 18], threads), dtype=int)

    def work(x, scratch):
        out = wp.zeros((threads, 2), dtype=real, requires_grad=True)
        wp.launch(kernel, threads, [x, counts, scratch, out])
        return [out, scratch]

    return assert_forward_mode_holds(work, list(numbers.uniform(-1, 1, (2, threads, WIDTH))), 1e-7, 1e-4, twice=True)
