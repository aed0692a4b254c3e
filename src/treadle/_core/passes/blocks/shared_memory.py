"""Storage allocation by live ranges: tiles that are never needed at the same time use the same shared memory.

t = shared(64); use(t)   ->   t = shared(64)
u = shared(32); use(u)        use(t); use(t)
"""

from __future__ import annotations

from dataclasses import dataclass

from treadle._core.ir import Function, Node, Region
from treadle._core.ir.blocks import tile_of
from treadle._core.passes.blocks.footprint import escaped_roots
from treadle._core.passes.rewriter import clone


@dataclass
class Span:
    """Positions in program order."""

    start: int
    end: int = 0


def reuse_shared_memory(function: Function) -> Function:
    """The `shared` nodes that remain are the first of the function."""
    function = clone(function)
    busy_until: dict[Node, int] = {}
    replacements = {}
    for node, span in sorted(live_ranges(function).items(), key=lambda item: item[1].start):
        free = [other for other, end in busy_until.items() if end < span.start]
        host = min(free, key=lambda other: (other.attr < node.attr, abs(other.attr - node.attr)), default=node)
        host.attr = max(host.attr, node.attr)
        busy_until[host] = span.end
        replacements[node.results[0]] = host.results[0]
    for region in (function.body, *(region for node in function.body.walk() for region in node.regions)):
        region.nodes = [node for node in region.nodes if node.op != "shared"]
        region.yields = [replacements.get(value, value) for value in region.yields]
        for node in region.nodes:
            node.args = [replacements.get(arg, arg) for arg in node.args]
    function.body.nodes[:0] = busy_until
    return function


def live_ranges(function: Function) -> dict[Node, Span]:
    """Of each `shared` node."""
    return _Lifetimes(function).spans()


class _Lifetimes:
    def __init__(self, function: Function) -> None:
        self.clock = 0
        self.repeating: list[Span] = []  # the loops of either kind around the current node
        self.depths: dict[Node, int] = {}
        self.uses: dict[Node, list[Span]] = {}
        self.visit(function.body)
        for node in escaped_roots(function):
            assert node is not None
            self.uses[node].append(Span(0, self.clock))

    def visit(self, region: Region) -> None:
        for node in region.nodes:
            self.clock += 1
            span = Span(self.clock, self.clock)
            if node.op == "shared":
                self.depths[node], self.uses[node] = len(self.repeating), []
            elif root := tile_of(node):
                # A use in a loop that the memory outlives keeps it for the whole of that loop.
                self.uses[root].append((*self.repeating, span)[self.depths[root]])
            repeats = node.op in ("loop", "parallel")
            self.repeating += [span] * repeats
            for inner in node.regions:
                self.visit(inner)
            if repeats:
                self.repeating.pop().end = self.clock

    def spans(self) -> dict[Node, Span]:
        return {
            node: Span(min((use.start for use in uses), default=0), max((use.end for use in uses), default=0))
            for node, uses in self.uses.items()
        }
