"""Predication: makes all the lanes of a block take the same path through everything cooperative.

    if lane < n:        m = lane < n
        a[lane] = 1  -> if any(m):
        barrier             if m: a[lane] = 1
                            barrier

Lanes that are inactive, have returned or took another branch come along under a mask, which is an ordinary boolean.
Afterwards every lane reaches each `shared`, `barrier` and `parallel`; `converge`, `retire`, `active_lanes` and "own"
reductions are gone; and whatever a loop that is not `owned` uses is plainly the same in all lanes.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from treadle._core.ir import BOOL, I32, U8, BufferType, Function, Node, Region, Value
from treadle._core.ir.blocks import (
    DIVERGENCE_MESSAGE,
    SharedScalars,
    arms_in_order,
    block_id,
    lane_id,
    reduction_identity,
    shared_root,
)
from treadle._core.passes.blocks.layout import BlockLayout, count_active_lanes, expand_thread_indices
from treadle._core.passes.blocks.rows import LaneRow
from treadle._core.passes.blocks.variance import Variance, free_values
from treadle._core.passes.dead_code import remove_dead_code
from treadle._core.passes.rewriter import Rewriter


def lockstep(function: Function, layout: BlockLayout) -> Function:
    """Takes a kernel's function in normal form. The result has `block` and `lane` in place of `tid`."""
    function = expand_thread_indices(function, layout)
    return remove_dead_code((_SingleLane(function) if layout.width == 1 else _Lockstep(function, layout)).run())


def with_one_lane(function: Function) -> Function:
    """Like `lockstep` for a width of one, but `tid` stays."""
    return _SingleLane(function).run()


class _SingleLane(Rewriter):
    def rewrite(self, node: Node, args: list[Value]) -> Sequence[Value]:
        if node.op in ("converge", "retire") or (node.op == "barrier" and node.attr is None):
            return ()
        if node.op == "active_lanes":
            return [self.b.const(I32, 1)]
        if node.op == "lane":
            return [self.b.const(I32, 0)]
        results = super().rewrite(node, args)
        if node.op == "parallel":
            reductions = tuple("add" if kind == "own" else kind for kind in node.attr.reductions)
            self.b.region.nodes[-1].attr = node.attr._replace(reductions=reductions)
        return results


class _Lanes(NamedTuple):
    """Those that are really here. There is always at least one."""

    mask: Value
    number: Value


class _Lockstep(Rewriter):
    def __init__(self, function: Function, layout: BlockLayout) -> None:
        super().__init__(function)
        b = self.b
        self.variance = Variance(function, layout.width)
        self.width = layout.width
        self.lane = lane_id(b)
        active = count_active_lanes(b, layout)
        self.launched = self.here = _Lanes(
            b.const(BOOL, True) if layout.whole else b.op("lt", self.lane, active), active
        )
        self.running: SharedScalars | None = None
        if any(node.op == "retire" for node in function.body.walk()):
            running = self.running = SharedScalars.allocate(b, I32, 1)
            b.parallel([b.const(I32, 1)], lambda _: running.write(b, 0, active))

    def run(self) -> Function:
        self.nodes(self.function.body.nodes)
        return self.b.finish(self.function.name)

    def nodes(self, nodes: Sequence[Node]) -> None:
        """Copy nodes, with each stretch of what masked lanes must not do under one `if`."""
        masked: list[Node] = []
        held_back: set[Value] = set()
        for node in nodes:
            if node.primitive.effect == "pure" and held_back.isdisjoint(node.args):
                self.copy(node)
            elif node in self.variance.per_lane:
                masked.append(node)
                held_back.update(node.results)
            else:
                self.under_mask(masked)
                masked, held_back = [], set()
                if node in self.variance.cooperative:
                    self.b.location = node.location
                    self.bind(node.results, getattr(self, "on_" + node.op)(node))
                else:
                    self.copy(node)
        self.under_mask(masked)

    def under_mask(self, nodes: Sequence[Node]) -> None:
        results = [result for node in nodes for result in node.results]

        def build() -> list[Value]:
            for node in nodes:
                self.copy(node)
            return self.get(results)

        if nodes:
            self.bind(results, self.b.branch(self.here.mask, build, lambda: self.blanks(results)))

    def blanks(self, values: Sequence[Value]) -> list[Value]:
        """Zeros for masked lanes, whose conditions must still have a definite value."""
        b = self.b
        return [
            b.undefined(value.type) if isinstance(value.type, BufferType) else b.zero(value.type) for value in values
        ]

    def across_lanes(self, reduction: str, value: Value) -> Value:
        return self.b.parallel([self.b.const(I32, self.width)], lambda _: [value], [reduction], owned=True)[0]

    def among(self, condition: Value) -> _Lanes:
        mask = self.b.op("and", self.here.mask, condition)
        return _Lanes(mask, self.across_lanes("add", self.b.cast(mask, I32)))

    def first_lane(self) -> Value:
        b = self.b
        if self.here is self.launched:
            return b.const(I32, 0)
        return self.across_lanes("min", b.select(self.here.mask, self.lane, b.const(I32, self.width)))

    # Cooperative nodes

    def on_barrier(self, node: Node) -> Sequence[Value]:
        return self.rewrite(node, [])

    def on_shuffle(self, node: Node) -> Sequence[Value]:
        return self.rewrite(node, self.get(node.args))

    def on_ballot(self, node: Node) -> Sequence[Value]:
        return self.rewrite(node, [self.b.op("and", self.here.mask, *self.get(node.args))])

    def on_active_lanes(self, node: Node) -> Sequence[Value]:
        return [self.here.number]

    def on_shared(self, node: Node) -> Sequence[Value]:
        b, pointer = self.b, self.rewrite(node, [])[0]
        unit = U8 if node.attr % I32.size else I32
        length = node.attr // unit.size
        memory = SharedScalars(pointer, unit, length)
        b.branch(
            b.op("lt", self.here.number, self.width),
            lambda: b.parallel([b.const(I32, length)], lambda i: memory.write(b, i, b.zero(unit))),
        )
        return [pointer]

    def on_retire(self, node: Node) -> Sequence[Value]:
        b, running, leaving = self.b, self.running, self.here.number
        assert running is not None
        return b.parallel([b.const(I32, 1)], lambda _: running.write(b, 0, b.op("sub", running.read(b, 0), leaving)))

    def on_converge(self, node: Node) -> Sequence[Value]:
        b, here = self.b, self.here.number
        if self.here is not self.launched:
            running = self.launched.number if self.running is None else self.running.read(b, 0)
            message = DIVERGENCE_MESSAGE.format(operation=node.attr)
            b.check(b.op("eq", here, running), "runtime", message, here, running, block_id(b))
        return ()

    def on_parallel(self, node: Node) -> Sequence[Value]:
        b, body, (reductions, owned, product) = self.b, node.regions[0], node.attr
        agreed = [v for v in (node.args if owned else free_values([node])) if self.variance.varies(v)]
        first = self.first_lane() if agreed or (not owned and "own" in reductions) else self.lane
        per_lane = self.get(agreed)
        self.bind(agreed, [self.broadcast(value, first) for value in agreed])
        sums = {
            position: self.lane_sum(result)
            for position, result in enumerate(node.results)
            if owned and reductions[position] == "own"
        }

        def identities() -> list[Value]:
            return [
                b.const(r.type, reduction_identity(k, r.type)) for r, k in zip(node.results, reductions, strict=True)
            ]

        def step(*index: Value) -> list[Value]:
            self.bind(body.params, index)
            yields = b.branch(self.here.mask, lambda: self.splice(body), identities) if owned else self.splice(body)
            for position, memory in sums.items():
                memory.add(b, self.lane, yields[position])
            return yields

        results = b.parallel(self.get(node.args), step, ["add" if k == "own" else k for k in reductions], owned)[:]
        b.region.nodes[-1].attr = b.region.nodes[-1].attr._replace(product=product)
        self.bind(agreed, per_lane)
        for position, total in enumerate(results):
            if position in sums:
                results[position] = sums[position].read(b, self.lane)
            elif reductions[position] == "own":
                results[position] = b.select(b.op("eq", self.lane, first), total, b.zero(total.type))
        return results

    def lane_sum(self, result: Value) -> SharedScalars:
        b = self.b
        memory = SharedScalars.allocate(b, result.type, self.width)
        b.parallel([b.const(I32, self.width)], lambda lane: memory.write(b, lane, b.zero(result.type)))
        return memory

    def broadcast(self, old: Value, source: Value) -> Value:
        """One lane's copy of a value that is the same in all real lanes, although that could not be shown."""
        b, value = self.b, self.get([old])[0]
        if not self.variance.varies(old):
            return value
        if old.node is not None and shared_root(old) is not None:
            return b.ptr_add(*(self.broadcast(arg, source) for arg in old.node.args))
        cell, first = LaneRow(value.type, 1), b.const(I32, 0)
        b.region.nodes.append(cell.node)
        b.parallel(
            [b.const(I32, self.width)],
            lambda lane: b.branch(b.op("eq", lane, source), lambda: cell.write(b, first, value)),
            owned=True,
        )
        return cell.read(b, first)

    # Control flow around cooperative nodes

    def arm(self, region: Region, lanes: _Lanes) -> list[Value]:
        outer, location, self.here = self.here, self.b.location, lanes
        self.nodes(region.nodes)
        self.here, self.b.location = outer, location
        return self.get(region.yields)

    def on_if(self, node: Node) -> Sequence[Value]:
        b, condition, (then, otherwise) = self.b, self.get(node.args)[0], node.regions
        if not self.variance.varies(node.args[0]):
            return b.branch(condition, lambda: self.arm(then, self.here), lambda: self.arm(otherwise, self.here))
        taken = self.among(condition)
        others = _Lanes(
            b.op("and", self.here.mask, b.op("not", condition)), b.op("sub", self.here.number, taken.number)
        )
        yields = {arm: self.arm_if_any(node.regions[arm], (taken, others)[arm]) for arm in arms_in_order(node)}
        return [b.select(condition, yes, no) for yes, no in zip(yields[0], yields[1], strict=True)]

    def arm_if_any(self, region: Region, lanes: _Lanes) -> list[Value]:
        if not region.nodes:
            return self.get(region.yields)
        anyone = self.b.op("gt", lanes.number, 0)
        return self.b.branch(anyone, lambda: self.arm(region, lanes), lambda: self.blanks(region.yields))

    def on_loop(self, node: Node) -> Sequence[Value]:
        """Where lanes leave at different times, the loop also carries the mask and what has left with them."""
        b, old, outer, location = self.b, node.regions[0], self.here, self.b.location
        breaks = [position for position, inner in enumerate(old.nodes) if inner.op == "break_if"]
        divergent = self.variance.varies(*(old.nodes[position].args[0] for position in breaks))
        initial = self.get(node.args) + ([*outer, *self.blanks(node.results)] if divergent else [])
        with b.inside(Region([value.type for value in initial])) as body:
            own, extra = body.params[: len(old.params)], body.params[len(old.params) :]
            self.bind(old.params, own)
            self.here, kept = _Lanes(*extra[:2]) if divergent else outer, extra[2:]
            start = 0
            for position in breaks:
                self.nodes(old.nodes[start:position])
                start = position + 1
                if divergent:
                    kept = self.leave(old.nodes[position], kept)
                else:
                    self.copy(old.nodes[position])
            self.nodes(old.nodes[start:])
            body.yields = self.get(old.yields) + ([*self.here, *kept] if divergent else [])
        self.here, b.location = outer, location
        return b.loop(initial, body, [result.type for result in node.results])

    def leave(self, node: Node, kept: Sequence[Value]) -> list[Value]:
        b, (condition, *results) = self.b, self.get(node.args)
        leaving = b.op("and", self.here.mask, condition)
        kept = [b.select(leaving, new, old) for new, old in zip(results, kept, strict=True)]
        if self.variance.varies(node.args[0]):
            self.here = self.among(b.op("not", condition))
            condition = b.op("eq", self.here.number, 0)
        b.break_if(condition, kept)
        return kept
