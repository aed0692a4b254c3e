"""Gives each `lanes` loop a plain copy of its body, with no mask and no index checks, for the whole vectors in the
range that `spans.py` finds. The original runs at the edges."""

from __future__ import annotations

from collections.abc import Sequence

from treadle.cpu.nodes import Lanes, ScheduleRewriter
from treadle.cpu.schedule import take_invariants
from treadle.cpu.spans import SimpleRange
from treadle.ir import I32, I64, Function, Node, Region, Value

_MOST_COPIED_NODES = 500  # in a larger body the checks are a small part, and a second copy is slow to compile
_VECTORS_BETWEEN_PROBES = 32


def split_interiors(function: Function) -> Function:
    return _Splitter(function).run()


class _Splitter(ScheduleRewriter):
    def __init__(self, function: Function) -> None:
        super().__init__(function)
        self.simple: SimpleRange | None = None  # while the plain copy is made

    def rewrite(self, node: Node, args: list[Value]) -> Sequence[Value]:
        if node.op == "lanes":
            nodes = list(node.regions[0].walk())
            if len(nodes) <= _MOST_COPIED_NODES and not any(inner.op in ("lanes", "shared") for inner in nodes):
                (self.choose if node.attr.full else self.cut)(node, *args)
                return ()
        elif self.simple is not None:
            if node in self.simple.unchecked:
                return self.b.append(node.op, args, [x.type for x in node.results], node.attr._replace(checked=False))
            if node.results and node.results[0] in self.simple.simpler:
                return [self.simple.simpler[node.results[0]]()]
        return super().rewrite(node, args)

    def lanes(self, node: Node, start: Value, stop: Value, simple: SimpleRange | None = None) -> list[Value]:
        self.simple = simple
        body = self.copy_region(node.regions[0])
        self.simple = None
        self.b.region.nodes += take_invariants(body)
        attr = node.attr if simple is None else Lanes(node.attr.width, full=True)
        return self.b.append("lanes", (start, stop), (), attr, (body,))

    def choose(self, node: Node, start: Value, stop: Value) -> None:
        """A short loop of a block is not worth cutting: it is plain throughout, or not at all."""
        b, simple = self.b, SimpleRange(self.b, self.get, node, start)
        covered = (b.op("eq", x, b.cast(y, I64)) for x, y in ((simple.first, start), (simple.end, stop)))
        if simple.unchecked or simple.simpler:
            is_plain = b.op("and", simple.possible, b.op("and", *covered))
            b.branch(is_plain, lambda: self.lanes(node, start, stop, simple), lambda: self.lanes(node, start, stop))
        else:
            self.lanes(node, start, stop)

    def cut(self, node: Node, start: Value, stop: Value) -> None:
        """Each round runs an edge and then the plain stretch after it, so that all edges share their code."""
        b, width = self.b, node.attr.width
        with b.inside(Region([I64])) as body:
            position, limit = body.params[0], b.cast(stop, I64)
            simple = SimpleRange(b, self.get, node, b.op("add", position, width))
            edge = b.op("max", b.op("sub", simple.first, position), 0)
            first = b.op("add", position, b.op("and", b.op("add", edge, width - 1), -width))
            length = b.op("and", b.op("sub", simple.end, first), -width)
            worth_a_copy = width > 1 or bool(simple.unchecked or simple.simpler)
            exists = b.op("and", b.op("and", simple.possible, b.op("lt", 0, length)), worth_a_copy)
            retry = b.op("min", b.op("add", position, width * _VECTORS_BETWEEN_PROBES), limit)
            first = b.select(exists, first, retry if simple.is_periodic else limit)
            end = b.select(exists, b.op("add", first, length), first)
            self.lanes(node, b.cast(position, I32), b.cast(first, I32))
            if worth_a_copy:
                self.lanes(node, b.cast(first, I32), b.cast(end, I32), simple)
            b.break_if(b.op("le", limit, end), ())
            body.yields = [end]
        b.region.nodes += take_invariants(body)
        b.loop([b.cast(start, I64)], body, ())
