"""Loop reconvergence: lanes whose loops cover the same indices go through them together, with a uniform counter.

    for k in range(start, stop):   ->   while start < stop:
        use(table[k])                       k = lowest_lane(start)
                                            while any lane has start <= k < stop:
                                                if this one has: use(table[k])
                                                k += 1
                                            if start < k: start = stop

In a loop over a run of a hash grid each lane has its own start, so every load by the counter is a gather. But threads
that are close in space have runs that overlap. So one counter goes through each *stretch* of overlapping runs, and its
loads are the same for all lanes. It depends on no vector, so the processor can work on several trips at once. Each lane
still sees its own indices in their own order.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from treadle._core.ir import I32, U32, AccessOperands, Function, Node, Region, Value
from treadle._core.ir.runs import SharedRun
from treadle._core.passes.analysis.counted_loops import Counter, find_counter
from treadle._core.passes.rewriter import Rewriter


class Reconverged(NamedTuple):
    """The attribute of the loop over the stretches of a run. They are few."""


def reconverge_loops(function: Function) -> Function:
    if any(isinstance(node.attr, SharedRun) for node in function.body.walk()):
        return _Reconverger(function).run()
    return function


def _shared_counter(loop: Node) -> Counter | None:
    """Of a loop over a shared run that ends only by its count, and does nothing before it tests that."""
    body, counter = loop.regions[0], find_counter(loop)
    tests = [node for node in body.nodes if node.op == "break_if"]
    if counter is None or counter.step != 1 or counter.param.type is not I32 or len(tests) != 1:
        return None
    if any(node.op not in ("lt", "le", "not") for node in body.nodes[: body.nodes.index(tests[0])]):
        return None
    if any(value.node in body.nodes for value in tests[0].args[1:]):
        return None
    loads = (node for node in body.nodes if isinstance(node.attr, SharedRun))
    return counter if any(AccessOperands.of(load).indices[0] is counter.param for load in loads) else None


class _Reconverger(Rewriter):
    def rewrite(self, node: Node, args: list[Value]) -> Sequence[Value]:
        counter = _shared_counter(node) if node.op == "loop" else None
        if counter is None:
            return super().rewrite(node, args)
        b, old = self.b, node.regions[0]
        at, types, (stop,) = old.params.index(counter.param), [arg.type for arg in args], self.get([counter.stop])
        test = next(inner for inner in old.nodes if inner.op == "break_if")

        def lowest(value: Value) -> Value:
            return b.append("lowest_lane", (value,), (value.type,))[0]

        def trip(state: list[Value]) -> list[Value]:
            self.bind(old.params, state)
            rest = Region()
            rest.nodes, rest.yields = [inner for inner in old.nodes if inner is not test], old.yields
            return self.splice(rest)

        def with_position(state: Sequence[Value], position: Value) -> list[Value]:
            return [*state[:at], position, *state[at + 1 :]]

        with b.inside(Region(types)) as stretches:
            start = stretches.params[at]
            b.break_if(b.op("le", stop, start), stretches.params)
            first, length = lowest(start), b.cast(b.op("sub", stop, start), U32)
            with b.inside(Region(types)) as body:
                state, position = body.params, body.params[at]
                goes = b.op("lt", b.cast(b.op("sub", position, start), U32), length)
                b.break_if(lowest(b.op("not", goes)), state)
                following = b.branch(goes, lambda: trip(state), lambda: state)
                body.yields = with_position(following, b.op("add", position, 1))
            after = b.loop(with_position(stretches.params, first), body, types)
            stretches.yields = with_position(after, b.select(b.op("lt", start, after[at]), stop, start))
        self.bind(old.params, b.append("loop", args, types, Reconverged(), (stretches,)))
        return self.get(test.args[1:])
