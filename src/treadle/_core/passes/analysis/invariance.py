"""What does this loop leave unchanged? Pure operations on values from outside it, and nothing else.

for k in range(n):
    row = i * width       invariant
    x = a[row + k]        changes, as does all that depends on it
"""

from __future__ import annotations

from collections.abc import Container, Iterable

from treadle._core.ir import BufferType, Node, Region, Value
from treadle._core.ir.nodes import nodes_within


def is_movable(node: Node) -> bool:
    """Whether a node may run anywhere that its arguments are known. Pure primitives cannot trap."""
    return node.primitive.effect == "pure" and BufferType not in [type(x.type) for x in node.args + node.results]


def defined_in(region: Region) -> set[Value]:
    """At any depth, its own parameters included."""
    defined = set(region.params)
    for node in region.walk():
        defined.update(node.results)
        for inner in node.regions:
            defined.update(inner.params)
    return defined


def follows_from(value: Value, known: Container[Value], inner: Container[Value]) -> bool:
    """Whether pure operations give it from the `known` values and those that are not `inner`."""
    pending, seen = [value], {value}
    while pending:
        value = pending.pop()
        if value in inner and value not in known:
            if value.node is None or not is_movable(value.node):
                return False
            pending += set(value.node.args) - seen
            seen.update(value.node.args)
    return True


class Invariance:
    """Of a loop's body with its `params`, or of any nodes, whose invariants can be worked out in front of them."""

    def __init__(self, nodes: Iterable[Node], params: Iterable[Value] = ()) -> None:
        self.changing = set(params)
        self.invariants: dict[Node, int] = {}  # with their positions in program order
        for node in nodes_within(nodes):
            if self.changing.isdisjoint(node.args) and is_movable(node):
                self.invariants[node] = len(self.invariants)
            else:
                self.changing.update(node.results)
                for region in node.regions:
                    self.changing.update(region.params)

    def holds_for(self, *values: Value) -> bool:
        return self.changing.isdisjoint(values)

    def take_nodes_for(self, value: Value) -> list[Node]:
        """The invariant nodes that a value needs, in program order. Each is in only one answer."""
        found, pending = {}, [value]
        while pending:
            node = pending.pop().node
            if node is not None and node in self.invariants:
                found[self.invariants.pop(node)] = node
                pending += node.args
        return [found[position] for position in sorted(found)]


def take_invariants(body: Region) -> list[Node]:
    """Remove the invariant nodes from a loop's body, and give them in program order."""
    invariants = Invariance(body.nodes, body.params).invariants
    for region in [body, *(region for node in body.walk() for region in node.regions)] if invariants else ():
        region.nodes = [node for node in region.nodes if node not in invariants]
    return list(invariants)
