"""The invariants of random loops, against the values that the interpreter sees in each trip."""

import random

import pytest

from treadle._core.ir import I32, Builder
from treadle._core.ir.interpreter import run_function
from treadle._core.ir.verifier import verify
from treadle._core.passes.analysis.invariance import Invariance, defined_in, follows_from, take_invariants

TRIPS, VALUES = 5, 12


def random_loop(seed):
    """A function whose loop records the values that it computes, trip by trip; the loop; and those values."""
    r, b, recorded = random.Random(seed), Builder([I32, I32]), []

    def step(trip, state):
        values, record = [*b.body.params, *b.body.params, trip, state[0]], state[1]

        def compute():
            return [b.op(r.choice(["add", "mul", "xor"]), r.choice(values), b.op("add", r.choice(values), 12345))]

        for position in range(VALUES):
            values += b.branch(b.op("lt", trip, 2), compute, compute) if r.random() < 0.2 else compute()
            record = b.buffer_insert(record, b.op("add", b.op("mul", trip, VALUES), position), values[-1])
        recorded.extend(values[-VALUES:])
        return [b.op("add", state[0], b.op("or", values[-1], 1)), record]

    results = b.repeat(b.const(I32, TRIPS), [b.const(I32, 1), b.buffer_new(b.const(I32, 0), TRIPS * VALUES)], step)
    return b.finish("loop", results), b.body.nodes[-1], recorded


@pytest.mark.parametrize("seed", range(20))
def test_a_value_is_invariant_if_every_trip_sees_the_same(seed):
    function, loop, values = random_loop(seed)
    record, body = run_function(function, [7919, -104729])[1], loop.regions[0]
    invariance = Invariance(body.nodes, body.params)
    for position, value in enumerate(values):
        is_same = len(set(record[position::VALUES])) == 1
        if invariance.holds_for(value):
            assert is_same
        elif value.node.op != "if":  # Only what depends on something that changes is given up.
            assert not invariance.holds_for(*value.node.args)


def test_a_value_follows_from_nothing_only_if_it_is_invariant():
    moving = 0
    for seed in range(20):
        function, loop, values = random_loop(seed)
        record, body = run_function(function, [7919, -104729])[1], loop.regions[0]
        inner, invariance = defined_in(body), Invariance(body.nodes, body.params)
        for position, value in enumerate(values):
            assert follows_from(value, (), inner) == invariance.holds_for(value)
            moving += follows_from(value, body.params, inner) and len(set(record[position::VALUES])) > 1
            assert not (value.node.op == "if" and follows_from(value, body.params, inner))
    assert moving > 20


def test_hoisting_them_changes_no_result():
    taken = 0
    for seed in range(20):
        function, loop, _ = random_loop(seed)
        expected, invariants = run_function(function, [3, 11]), take_invariants(loop.regions[0])
        function.body.nodes[-1:-1] = invariants
        taken += len(invariants)
        verify(function)
        assert run_function(function, [3, 11]) == expected and not take_invariants(loop.regions[0])
    assert taken > 100
