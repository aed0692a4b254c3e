"""Indices as sums of multiples of values."""

from __future__ import annotations

import itertools
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from treadle.ir import ACCESSES, Builder, Function, Value
from treadle.passes.loops import Counter, find_counter


class Linear(NamedTuple):
    terms: dict[Value, int]
    constant: int

    def plus(self, factor: int, other: Linear) -> Linear:
        terms = {term: self.terms.get(term, 0) + factor * other.terms.get(term, 0) for term in self.terms | other.terms}
        return Linear({term: n for term, n in terms.items() if n}, self.constant + factor * other.constant)


def linear(value: Value, depth: int = 8) -> Linear:
    if value.const is not None:
        return Linear({}, value.const)
    node = value.node
    if node is None or depth == 0 or node.op not in ("add", "sub", "mul", "neg"):
        return Linear({value: 1}, 0)
    if node.op == "neg":
        return Linear({}, 0).plus(-1, linear(node.args[0], depth - 1))
    left, right = (linear(arg, depth - 1) for arg in node.args)
    if node.op == "mul":
        return Linear({value: 1}, 0) if right.terms else Linear({}, 0).plus(right.constant, left)
    return left.plus(1 if node.op == "add" else -1, right)


def row_major(b: Builder, index: Sequence[Value], extents: Sequence[Value]) -> Value:
    number = index[0]
    for position, extent in zip(index[1:], extents[1:], strict=True):
        number = b.op("add", b.op("mul", number, extent), position)
    return number


def counters_of(function: Function) -> dict[Value, Counter]:
    """The loop counters that are short of their `stop` wherever memory is accessed."""
    counters = {}
    for loop in (node for node in function.body.walk() if node.op == "loop"):
        counter = find_counter(loop)
        header = itertools.takewhile(lambda node: node.op != "break_if", loop.regions[0].nodes)
        if counter is not None and not any(node.op in ACCESSES or node.regions for node in header):
            counters[counter.param] = counter
    return counters


def may_be_negative(index: Linear, counters: Mapping[Value, Counter]) -> bool:
    """Values about which nothing is known, such as arguments, are taken to be at least zero."""
    while moving := [term for term in index.terms if term in counters]:
        counter, factor = counters[moving[-1]], index.terms[moving[-1]]
        is_least_at_start = (factor > 0) == (counter.step > 0)
        last = linear(counter.stop).plus(-1 if counter.step > 0 else 1, Linear({}, 1))
        index = index.plus(-factor, linear(counter.param)).plus(
            factor, linear(counter.start) if is_least_at_start else last
        )
    return index.constant < 0 or any(factor < 0 for factor in index.terms.values())
