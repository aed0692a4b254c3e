"""Loop fission at barriers, as in MCUDA: each stretch of per-lane code becomes a `parallel` loop over the lanes.

    t[lane] = x                parallel lane: t[lane] = x
    barrier              ->    parallel lane: b[lane] = t[lane + 1]
    b[lane] = t[lane + 1]

What is the same in all lanes runs once. A per-lane value that crosses a cut is computed again if that is cheap, and
otherwise goes through a row of shared memory, which is only made when a later stretch asks for the value.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

from treadle._core.ir import I32, I64, Builder, Function, Node, Region, Value
from treadle._core.ir.blocks import reduction_identity, shared_root
from treadle._core.ir.nodes import nodes_within
from treadle._core.passes.blocks.rows import LaneRow
from treadle._core.passes.blocks.variance import Variance, free_values
from treadle._core.passes.rewriter import Rewriter

_MOST_RECOMPUTED = 24  # operations behind one value


def split_lanes(function: Function, width: int) -> Function:
    """Takes what `lockstep` gives."""
    return _Splitter(function, width).run()


class _Stretch(NamedTuple):
    """Where a per-lane value was computed."""

    parent: Region
    loop: Node
    value: Value


class _Splitter(Rewriter):
    def __init__(self, function: Function, width: int) -> None:
        super().__init__(function)
        self.width = width
        self.variance = Variance(function, width)
        self.pending: list[Node] = []
        self.pending_writes = False
        self.costs: dict[Value, int] = {}  # of the values that are computed wherever they are needed
        self.homes: dict[Value, _Stretch | LaneRow] = {}
        self.block = self.b.cast(self.b.tid(0), I64)

    def run(self) -> Function:
        self.region(self.function.body, (), ())
        return self.b.finish(self.function.name)

    def varies(self, value: Value) -> bool:
        return self.width > 1 and self.variance.varies(value)

    def rewrite(self, node: Node, args: list[Value]) -> Sequence[Value]:
        return [self.block] if node.op == "block" else super().rewrite(node, args)

    def region(self, region: Region, targets: Sequence[Value], results: Sequence[Value]) -> list[Value]:
        """The yields go to `targets`; gives those that are the same in all lanes. `results` are those of a loop."""
        for node in region.nodes:
            if node in self.variance.per_lane:
                self.defer(node)
            elif node.op == "break_if":
                self.flush()
                self.break_if(node, results)
            elif node in self.variance.cooperative and node.op != "shared":
                self.flush()
                self.b.location = node.location
                getattr(self, "on_" + node.op)(node)
            else:
                effect = "pure" if node.op == "shared" else node.primitive.effect
                if effect in ("write", "control") or (effect == "read" and self.pending_writes):
                    self.flush()
                self.copy(node)
        return self.hand_over(targets, region.yields)

    # Per-lane code

    def defer(self, node: Node) -> None:
        cost = 1 + sum(self.costs.get(arg, _MOST_RECOMPUTED) for arg in node.args if self.varies(arg))
        if node.op == "ptr_add" and shared_root(node.args[0]) is not None:
            self.costs[node.results[0]] = cost  # never stored, so that later passes see where it leads
        elif node.primitive.effect == "pure" and cost <= _MOST_RECOMPUTED and not node.op.startswith("buffer"):
            self.costs[node.results[0]] = cost
        else:
            self.pending.append(node)
            self.pending_writes |= any(
                inner.primitive.effect == "write" or inner.op == "call" for inner in nodes_within([node])
            )

    def flush(self, assignments: Sequence[tuple[Value, Value]] = ()) -> None:
        """Emit the pending nodes as one loop. At its end, each (target, source) puts a value in the target's row."""
        b, nodes, self.pending, self.pending_writes = self.b, self.pending, [], False
        if not nodes and not assignments:
            return

        def stretch(lane: Value) -> list[Value]:
            fetch = self.fetcher(lambda: lane, {result for node in nodes for result in node.results})
            for node in nodes:
                fetch(free_values([node]))
                self.copy(node)
            fetch([source for _, source in assignments])
            for target, source in assignments:
                self.row_of(target).write(b, lane, self.get([source])[0])
            return []

        b.parallel([b.const(I32, self.width)], stretch)
        for result in (result for node in nodes for result in node.results):
            self.homes[result] = _Stretch(b.region, b.region.nodes[-1], self.copies[result])

    def fetcher(self, lane: Callable[[], Value], present: set[Value]) -> Callable[[Sequence[Value]], None]:
        """A function that binds per-lane values in the loop body that is being built."""

        def fetch(values: Sequence[Value]) -> None:
            for value in values:
                if value in present or value.const is not None or not self.varies(value):
                    continue
                present.add(value)
                if value not in self.costs or value.node is None:
                    self.copies[value] = self.row_of(value).read(self.b, lane())
                elif value.node.op == "lane":
                    self.copies[value] = lane()
                else:
                    fetch(value.node.args)
                    self.copy(value.node)

        return fetch

    def row_of(self, value: Value) -> LaneRow:
        home = self.homes[value]
        if isinstance(home, LaneRow):
            return home
        row = self.homes[value] = LaneRow(value.type, self.width)
        home.parent.nodes.insert(home.parent.nodes.index(home.loop), row.node)
        b = Builder()
        b.region = home.loop.regions[0]
        row.write(b, b.region.params[0], home.value)
        return row

    def give_rows(self, values: Sequence[Value]) -> list[Value]:
        """Make room for those of a control node's values that differ between lanes, and give the others."""
        for value in filter(self.varies, values):
            row = self.homes[value] = LaneRow(value.type, self.width)
            self.b.region.nodes.append(row.node)
        return [value for value in values if not self.varies(value)]

    def hand_over(self, targets: Sequence[Value], sources: Sequence[Value]) -> list[Value]:
        pairs = list(zip(targets, sources, strict=True))
        self.flush([(target, source) for target, source in pairs if self.varies(target) and not source.undefined])
        return self.get([source for target, source in pairs if not self.varies(target)])

    # Cooperative nodes

    def agreed(self, values: Sequence[Value]) -> list[Value]:
        """Counts and conditions are the same in all lanes by now, but may have come out of per-lane code."""
        self.fetcher(lambda: self.b.const(I32, 0), set())(values)
        return self.get(values)

    def on_barrier(self, node: Node) -> None:
        """The cut in front of it is all that it needs."""

    def on_parallel(self, node: Node) -> None:
        b, body, counts = self.b, node.regions[0], self.agreed(node.args)

        def step(*index: Value) -> list[Value]:
            self.fetcher(lambda: self.owner(index, counts), set())(free_values([node]))
            self.bind(body.params, index)
            b.location = node.location
            return self.splice(body)

        if any(count.const != 1 for count in counts):
            self.bind(node.results, b.parallel(counts, step, node.attr.reductions))
            return
        yields = step(*(b.const(I32, 0) for _ in counts))
        for result, kind, value in zip(node.results, node.attr.reductions, yields, strict=True):
            self.copies[result] = b.op(kind, value, reduction_identity(kind, value.type))

    def owner(self, index: Sequence[Value], counts: Sequence[Value]) -> Value:
        """The lane that a run belongs to, in a form that shows when neighbouring runs have neighbouring lanes."""
        b, row = self.b, self.b.const(I32, 0)
        for position, count in zip(index[:-1], counts[1:], strict=True):
            row = b.op("mul", b.op("add", row, position), count)
        if all(count.const is not None for count in counts) and math.prod(c.const for c in counts) <= self.width:
            return b.op("add", row, index[-1])
        if counts[-1].const and self.width % counts[-1].const == 0:
            return b.op("add", b.op("rem", row, self.width), index[-1])
        return b.op("rem", b.op("add", row, index[-1]), self.width)

    def on_if(self, node: Node) -> None:
        then, otherwise = node.regions
        self.bind(
            self.give_rows(node.results),
            self.b.branch(
                self.agreed(node.args)[0],
                lambda: self.region(then, node.results, ()),
                lambda: self.region(otherwise, node.results, ()),
            ),
        )

    def on_loop(self, node: Node) -> None:
        b, old = self.b, node.regions[0]
        params, results = self.give_rows(old.params), self.give_rows(node.results)
        initial = self.hand_over(old.params, node.args)
        with b.inside(Region([param.type for param in params])) as body:
            self.bind(params, body.params)
            body.yields = self.region(old, old.params, node.results)
        b.location = node.location
        self.bind(results, b.loop(initial, body, [result.type for result in results]))

    def break_if(self, node: Node, results: Sequence[Value]) -> None:
        condition, sources = self.agreed(node.args[:1])[0], node.args[1:]
        if any(map(self.varies, results)):
            self.b.branch(condition, lambda: self.hand_over(results, sources)[:0])
        uniform = [source for result, source in zip(results, sources, strict=True) if not self.varies(result)]
        self.b.break_if(condition, self.get(uniform))
