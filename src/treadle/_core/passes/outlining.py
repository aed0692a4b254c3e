"""Function outlining: each stretch of nodes that came from one call becomes a function, and equal ones share it.

y = sin(x)  # from f   ->   y = call f(x)
z = sin(y)  # from f        z = call f(y)

`ir/inlined_calls.py` says why they were inlined. `Marker` puts the marks on, and `Outliner` acts on them.
"""

from __future__ import annotations

import copy
import itertools
from collections import Counter
from collections.abc import Hashable, Iterable, Sequence
from typing import NamedTuple

from treadle._core.ir import BufferType, Function, Node, Region, Value
from treadle._core.ir.blocks import cooperates, shared_root
from treadle._core.ir.inlined_calls import Calls, InlinedCall, calls_of, marked
from treadle._core.ir.nodes import nodes_within
from treadle._core.passes.rewriter import Rewriter, clone


class Marks(NamedTuple):
    """Which inlined calls are marked, besides those of functions with `inline=False`."""

    undecided: bool = False  # those of the user's functions with `inline=None`
    suffix: str = ""  # of their names


REQUIRED_MARKS = Marks()


class Marker(Rewriter):
    """The base of passes that inline. Their `rewrite` starts with `mark` wherever `calls` is not empty."""

    marks: Marks
    calls: Calls = ()  # the marks of the calls that are being inlined

    def mark(self, node: Node) -> None:
        self.b.location = marked(self.b.location, self.calls + calls_of(node.location))

    def calls_within(self, node: Node, args: Sequence[Value]) -> Calls:
        """What `calls` is while this call is inlined."""
        callee, calls = node.attr, self.calls + calls_of(node.location)
        is_undecided = self.marks.undecided and callee.inline is None and any(x.location for x in callee.body.nodes)
        if callee.inline is not False and not is_undecided:
            return calls
        has_tiles = callee.inline is False and (any(map(shared_root, args)) or cooperates(callee))
        return (*calls, InlinedCall(callee.name + self.marks.suffix, callee.inline, has_tiles, self.b.location))


def _is_index_arithmetic(node: Node) -> bool:
    types = [value.type for value in (*node.args, *node.results)]
    return node.primitive.effect == "pure" and not any(isinstance(t, BufferType) or t.is_float for t in types)


def leading_arithmetic(nodes: Sequence[Node]) -> set[Node]:
    """The indices, pointers and conditions of a stretch that can be worked out in front of it.

    Value numbering has left some of them to only the first of several calls. Without them, those calls are alike.
    """
    leading, later = set[Node](), set[Value]()
    for node in nodes:
        if _is_index_arithmetic(node) and later.isdisjoint(node.args):
            leading.add(node)
        else:
            later.update(node.results)
    return leading


def uses_in(nodes: Sequence[Node]) -> Counter[Value]:
    used: Counter[Value] = Counter()
    for node in nodes_within(nodes):
        used.update(itertools.chain(node.args, *(region.yields for region in node.regions)))
    return used


def _region(nodes: Sequence[Node], params: Iterable[Value], yields: Iterable[Value]) -> Region:
    region = Region()
    region.nodes, region.params, region.yields = list(nodes), list(params), list(yields)
    return region


def _defined(nodes: Sequence[Node]) -> set[Value]:
    groups = ((node.results, *(region.params for region in node.regions)) for node in nodes_within(nodes))
    return {value for group in groups for values in group for value in values}


def _structure(region: Region, numbers: dict[Value, int]) -> Hashable:
    """Equal for regions that do the same."""

    def spell(values: Sequence[Value]) -> Hashable:
        return tuple(
            (v.type, numbers.setdefault(v, len(numbers)) if v.const is None else (repr(v.const), v.undefined))
            for v in values
        )

    def describe(node: Node) -> Hashable:
        regions = tuple(_structure(inner, numbers) for inner in node.regions)
        attr = node.attr if node.op == "call" else repr(node.attr)
        return node.op, attr, node.location, spell(node.args), spell(node.results), regions

    declared = tuple(param.node and repr(param.node.attr) for param in region.params)
    return declared, spell(region.params), tuple(map(describe, region.nodes)), spell(region.yields)


class Outliner:
    """Works in place, on a function in normal form. A subclass says what to outline, and what has to stay."""

    def __init__(self) -> None:
        self.depth = 0  # of the wanted calls that led to the function
        self.known: dict[Hashable, Function] = {}

    def wants(self, call: InlinedCall) -> bool:
        raise NotImplementedError

    def can_move(self, node: Node) -> bool:
        return node.op != "break_if"

    def staying(self, call: InlinedCall, nodes: Sequence[Node]) -> set[Node]:
        """Those of a stretch that go in front of the call."""
        raise NotImplementedError

    def declaration(self, arg: Value) -> Node | None:
        """The `node` of the parameter for an argument that is more than a value."""
        return None

    def keeps(self, call: InlinedCall) -> bool:
        """Whether the mark stays for a later pass."""
        return False

    def run(self, function: Function) -> Function:
        body = function.body
        if any(calls_of(node.location) for node in body.walk()):
            self.uses = uses_in(body.nodes) + Counter(body.yields)
            self.visit(body)
            for node in body.walk():
                kept = () if self.depth else tuple(filter(self.keeps, calls_of(node.location)))
                node.location = marked(node.location, kept)
        return function

    def call_of(self, node: Node) -> InlinedCall | None:
        calls = list(filter(self.wants, calls_of(node.location)))
        return calls[self.depth] if len(calls) > self.depth and self.can_move(node) else None

    def visit(self, region: Region) -> None:
        stretches = [(call, list(nodes)) for call, nodes in itertools.groupby(region.nodes, self.call_of)]
        region.nodes = []
        for call, nodes in stretches:
            if call is None:
                region.nodes += nodes
                for inner in (inner for node in nodes for inner in node.regions):
                    self.visit(inner)
            else:
                staying = self.staying(call, nodes)
                moved = [node for node in nodes if node not in staying]
                region.nodes += [node for node in nodes if node in staying]
                region.nodes += [self.outline(call, moved)] if moved else []

    def outline(self, original: InlinedCall, nodes: Sequence[Node]) -> Node:
        inside, defined = uses_in(nodes), _defined(nodes)
        args = [value for value in inside if value.const is None and value not in defined]
        results = [value for node in nodes for value in node.results if self.uses[value] > inside[value]]
        callee = clone(Function(original.name, _region(nodes, args, results), original.inline))
        for param, arg in zip(callee.body.params, args, strict=True):
            param.node = self.declaration(arg)
        inner = copy.copy(self)
        inner.depth += 1
        callee = self.known.setdefault(_structure(inner.run(callee).body, {}), callee)
        calls = calls_of(nodes[0].location)
        call = Node("call", args, (), callee, location=marked(original.location, calls[: calls.index(original)]))
        call.results = results
        for value in results:
            value.node = call
        return call
