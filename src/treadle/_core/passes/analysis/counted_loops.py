"""Recognises loops that count."""

from collections.abc import Sequence
from typing import NamedTuple

from treadle._core.ir import Node, Value
from treadle._core.ir.folding import made_by


class Counter(NamedTuple):
    """A loop parameter that moves by a constant `step` from `start`, and ends the loop on reaching `stop`."""

    param: Value
    start: Value
    stop: Value
    step: int

    @property
    def trips(self) -> int | None:
        """The most iterations there can be, if that is known at compile time and the counter does not wrap."""
        if self.start.const is None or self.stop.const is None:
            return None
        trips = max(-((self.start.const - self.stop.const) // self.step), 0)
        end = self.start.const + trips * self.step
        return trips if self.param.type.convert(end) == end else None


def find_counter(loop: Node) -> Counter | None:
    body = loop.regions[0]
    first = next((node for node in body.nodes if node.op == "break_if"), None)
    if first is None:
        return None
    negated = made_by(first.args[0], "not")
    below = made_by(negated[0], "lt") if negated else (made_by(first.args[0], "le") or [])[::-1]
    return _counter_tested_by(loop, below)


def find_guarding_counter(loop: Node, branch: Node) -> Counter | None:
    """The counter of `while i < n and ...` or `while i >= 0 and ...`, where `branch` works out the rest."""
    nodes, otherwise = loop.regions[0].nodes, branch.regions[1]
    following = nodes[nodes.index(branch) + 1 :][:2]
    if [node.op for node in following] != ["not", "break_if"] or following[1].args[0].node is not following[0]:
        return None
    skipped = dict(zip(branch.results, otherwise.yields, strict=True)).get(following[0].args[0])
    if otherwise.nodes or skipped is None or skipped.undefined or skipped.const is not False:
        return None
    at_least = made_by(branch.args[0], "le")
    if at_least and at_least[0].type.signed and at_least[0].type.is_int and at_least[0].const == 0:
        return _counter_tested_by(loop, [Value(at_least[0].type, const=-1), at_least[1]])
    return _counter_tested_by(loop, made_by(branch.args[0], "lt"))


def _counter_tested_by(loop: Node, below: Sequence[Value] | None) -> Counter | None:
    """The loop goes on only while the first of `below` is less than the second."""
    if not below:
        return None
    body = loop.regions[0]
    inner = {*body.params, *(result for node in body.nodes for result in node.results)}
    for param, start, following in zip(body.params, loop.args, body.yields, strict=True):
        added = made_by(following, "add")
        if not added or added[0] is not param or not param.type.is_int:
            continue
        step = added[1].const
        moving, stop = below if step and step > 0 else below[::-1]
        if step and moving is param and stop not in inner:
            return Counter(param, start, stop, step)
    return None
