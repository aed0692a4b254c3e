"""Loop-invariant code motion for costly loads: gathers and whole vectors, such as `points[i]` among neighbours.

    for j in near(i):          ok = i is valid and points is apart from what the loop writes
        use(points[i])   ->    p = points[i] if ok
                               for j in near(i): use(p if ok else points[i])

The loop may never reach the load, so the early one is made only if its indices are valid and nothing that the loop
writes overlaps its array. Otherwise the original runs in its place. Nor is it made if no lane enters a counted loop, as
with lists of contacts that are mostly empty.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import NamedTuple

from treadle._core.cpu.cost import is_lane_by_lane
from treadle._core.cpu.nodes import Tested, early_or, vector_bodies_with_loops
from treadle._core.cpu.transforms.overlap import are_apart, has_fixed_array
from treadle._core.ir import BOOL, I32, U32, U64, AccessOperands, Function, Node, Region, Value
from treadle._core.ir.primitives import WRITING_ACCESSES
from treadle._core.passes.analysis.counted_loops import find_counter
from treadle._core.passes.analysis.invariance import Invariance, take_invariants
from treadle._core.passes.analysis.uniformity import Uniformity
from treadle._core.passes.rewriter import Rewriter, clone

_MOST_SCALARS = 24  # for one loop, since they all stay alive through it
_MOST_WRITTEN_ARRAYS = 6


class _Hoist(NamedTuple):
    loads: list[Node]
    writes: list[Node]  # one for each array


def hoist_loads(function: Function) -> Function:
    """Takes a scheduled function."""
    if not vector_bodies_with_loops(function):
        return function
    function = clone(function)
    hoists = {
        loop: hoist for body in vector_bodies_with_loops(function) for loop, hoist in _Finder(body).hoists.items()
    }
    return _Hoister(function, hoists).run() if hoists else function


class _Finder:
    def __init__(self, body: Region) -> None:
        uniformity = Uniformity(body, {body.params[0]: 1})
        self.hoists: dict[Node, _Hoist] = {}
        self._written = {node.args[0] for node in body.walk() if node.op in WRITING_ACCESSES}
        self._costly = {
            node
            for node in body.walk()
            if node.op == "load" and node.attr.checked and node.results and not uniformity.uniform(*node.args)
            if node.attr.count > 1 or is_lane_by_lane(node, uniformity)
        }
        self._visit(body)

    def _visit(self, region: Region) -> None:
        for node in list(region.nodes):
            if node.op == "loop" and (hoist := self._plan(node)):
                position = region.nodes.index(node)
                region.nodes[position:position] = take_invariants(node.regions[0])
                self.hoists[node] = hoist
                self._costly.difference_update(hoist.loads)
            for inner in node.regions:
                self._visit(inner)

    def _plan(self, loop: Node) -> _Hoist | None:
        body, nodes = loop.regions[0], list(loop.regions[0].walk())
        opaque = (node for node in nodes if node.primitive.opaque and not (node.op == "call" and node.attr.rare))
        if self._costly.isdisjoint(nodes) or any(opaque):
            return None
        changing = Invariance(body.nodes, body.params).changing
        writes = [node for node in nodes if node.op in WRITING_ACCESSES]
        arrays = {(*AccessOperands.of(node)[:2], node.attr.count, node.attr.type): node for node in writes}
        if len(arrays) > _MOST_WRITTEN_ARRAYS or not all(has_fixed_array(node, changing) for node in writes):
            return None
        # A loop that does not count may be waiting for another thread to write.
        unsettled = self._written if find_counter(loop) is None else {node.args[0] for node in writes}
        loads, scalars = list[Node](), 0
        for node in nodes:
            is_invariant = node in self._costly and changing.isdisjoint(node.args) and node.args[0] not in unsettled
            if is_invariant and (scalars := scalars + node.attr.count) <= _MOST_SCALARS:
                loads.append(node)
        return _Hoist(loads, list(arrays.values())) if loads else None


def _first_test(body: Region) -> Node | None:
    """Of a counted loop, if a loop that it ends at once has done nothing."""
    test = next(node for node in body.nodes if node.primitive.effect != "pure")
    return test if test.op == "break_if" and not any(x.node in body.nodes for x in test.args[1:]) else None


class _Hoister(Rewriter):
    def __init__(self, function: Function, hoists: dict[Node, _Hoist]) -> None:
        super().__init__(function)
        self.hoists = hoists
        self.early: dict[Node, tuple[Value, list[Value]]] = {}  # whether it was made, and its results

    def rewrite(self, node: Node, args: list[Value]) -> Sequence[Value]:
        if node in self.early:
            was_made, results = self.early[node]
            return early_or(self.b, was_made, results, lambda: self.b.rebuild(node, args))
        if node not in self.hoists:
            return super().rewrite(node, args)

        def enter() -> Sequence[Value]:
            made: dict[tuple[object, ...], tuple[Value, list[Value]]] = {}
            for load in self.hoists[node].loads:
                key = (load.attr, *load.args)
                self.early[load] = made[key] = made.get(key) or self.load_early(load, self.hoists[node].writes)
            return Rewriter.rewrite(self, node, args)

        b, body, counter = self.b, node.regions[0], find_counter(node)
        if counter is None or counter.trips or (test := _first_test(body)) is None:
            return enter()
        start, stop = self.get([counter.start, counter.stop])
        is_empty = b.op("le", stop, start) if counter.step > 0 else b.op("le", start, stop)
        unchanged = [args[body.params.index(x)] if x in body.params else self.get([x])[0] for x in test.args[1:]]
        return b.branch(b.append("lowest_lane", (is_empty,), (BOOL,))[0], lambda: unchanged, enter)

    def load_early(self, load: Node, writes: Sequence[Node]) -> tuple[Value, list[Value]]:
        b, args, types = self.b, self.get(load.args), [result.type for result in load.results]
        operands = AccessOperands.of(load)
        tests = [are_apart(b, self.get, load, write) for write in writes]
        for index, extent in zip(self.get(operands.indices), self.get(operands.array.shape), strict=True):
            unsigned = U32 if index.type is I32 else U64
            tests.append(b.op("lt", b.cast(index, unsigned), b.cast(extent, unsigned)))
        holds = functools.reduce(functools.partial(b.op, "and"), tests, b.const(BOOL, True))
        (is_safe,) = b.append("lowest_lane", (holds,), (BOOL,))
        attr = Tested(*load.attr)._replace(checked=False)
        return is_safe, b.branch(is_safe, lambda: b.append("load", args, types, attr), lambda: list(map(b.zero, types)))
