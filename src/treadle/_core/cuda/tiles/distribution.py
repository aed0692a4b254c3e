"""Work distribution: a loop that has a layout becomes the work of one lane, and its neighbouring accesses wide ones.

    parallel k in layout:          parallel lane: for slot in steps of 4, unrolled:
        t[k] = 2 * a[k]      ->        k = layout(lane, slot)
                                       x0, x1, x2, x3 = a[k : k + 4]
                                       t[slot] = 2 * x0; t[slot + 1] = 2 * x1; ...

The runs of neighbouring slots are interleaved node by node (unroll and jam), which their independence allows.
"""

from __future__ import annotations

import functools
import math
from collections import ChainMap
from collections.abc import Mapping, Sequence
from typing import Any

from treadle._core.cuda.tiles.addresses import alignment, offset_in_tile
from treadle._core.cuda.tiles.copies import Box, Copies, element_bytes, piece_bytes
from treadle._core.cuda.tiles.nodes import BlockTarget, Trips, access_at, in_registers, placed, repeat
from treadle._core.cuda.wide import Wide
from treadle._core.ir import ACCESSES, BOOL, I32, Access, AccessOperands, Function, Node, Region, Value
from treadle._core.ir.blocks import reduction_identity, shared_root
from treadle._core.passes.rewriter import Rewriter

_MOST_UNROLLED_SLOTS = 128  # A tile with more is in local memory anyway.


def distribute_runs(function: Function, target: BlockTarget) -> Function:
    has_layouts = any(node.op == "parallel" and placed(node).layout for node in function.body.walk())
    return _Distributor(function, target).run() if has_layouts else function


def vector_of(loop: Node) -> int:
    """How many runs of a loop with a layout are made together."""
    return math.gcd(loop.attr.layout.vector, loop.args[-1].const)


def has_wide_copies(loop: Node, copies: Copies, target: BlockTarget) -> bool:
    """Where runs use their lanes' own values, the arrays and offsets may be among those."""
    return target.widens and not loop.attr.owned and copies.gain_from(vector_of(loop))


class _Distributor(Rewriter):
    def __init__(self, function: Function, target: BlockTarget) -> None:
        super().__init__(function)
        self.target = target
        self.slot: Value | None = None  # of the run that is being copied

    def rewrite(self, node: Node, args: list[Value]) -> Sequence[Value]:
        if node.op == "parallel" and placed(node).layout:
            return self.distribute(node)
        if self.slot is not None and node.op in ACCESSES and in_registers(node.args[0]):
            values = args[3 + 3 * node.attr.ndim :]
            results = access_at(self.b, node.op, node.attr, args[0], [(self.slot, 0)], args[2].const, values)
            return results[: len(node.results)]
        return super().rewrite(node, args)

    def distribute(self, loop: Node) -> Sequence[Value]:
        b, copies = self.b, Copies(loop)

        def run(lane: Value) -> list[Value]:
            narrow = _Share(self, loop, copies, lane, {})
            if not has_wide_copies(loop, copies, self.target):
                return narrow.build()
            is_wide, boxes = copies.test(self, vector_of(loop))
            for access in boxes if is_wide.const is not False else ():
                size, kind = piece_bytes(access, vector_of(loop)), "asynchronous load" * loop.attr.is_ahead or access.op
                note = f"{size}-byte {kind}s of '{access.attr.name}', where the tile is inside it and its rows aligned"
                self.target.notes.append((access.location, note))
            return b.branch(is_wide, _Share(self, loop, copies, lane, boxes).build, narrow.build)

        results = b.parallel([b.const(I32, loop.attr.layout.lane_count)], run)
        b.region.nodes[-1].attr = loop.attr._replace(layout=None, owned=True)
        return results


class _Share:
    """The runs of one lane. With `boxes`, for the case that `Copies.test` holds."""

    def __init__(self, owner: _Distributor, loop: Node, copies: Copies, lane: Value, boxes: Mapping[Node, Box]) -> None:
        self.owner, self.b, self.loop, self.copies, self.lane, self.boxes = owner, owner.b, loop, copies, lane, boxes
        self.layout, self.body, self.vector = loop.attr.layout, loop.regions[0], vector_of(loop)
        self.shape = [count.const for count in loop.args]
        self.runs: list[tuple[Any, Value]] = []  # that are made together: the copies of each one's values, and its slot

    def build(self) -> list[Value]:
        b, trips, kinds = self.b, self.layout.slot_count // self.vector, self.loop.attr.reductions
        totals = [b.const(y.type, reduction_identity(k, y.type)) for y, k in zip(self.body.yields, kinds, strict=True)]
        has_registers = any(node.op in ACCESSES and in_registers(node.args[0]) for node in self.body.walk())
        is_unrolled = bool(has_registers or self.boxes) and self.layout.slot_count <= _MOST_UNROLLED_SLOTS
        return repeat(b, Trips(trips, is_unrolled), totals, self.step)

    def step(self, trip: Value, totals: list[Value]) -> list[Value]:
        b, slot = self.b, self.b.op("mul", trip, self.vector)
        index = self.layout.element(b, self.shape, self.lane, slot)
        overhangs = self.layout.size > math.prod(self.shape)
        exists = b.op("lt", index[0], self.shape[0]) if overhangs else b.const(BOOL, True)
        return b.branch(exists, functools.partial(self.together, index, slot, totals), lambda: totals)

    def together(self, index: list[Value], slot: Value, totals: list[Value]) -> list[Value]:
        b, owner = self.b, self.owner
        outer, location = owner.copies, b.location
        self.runs = []
        for n in range(self.vector):
            own = dict(zip(self.body.params, [*index[:-1], b.op("add", index[-1], n)], strict=True))
            self.runs.append((ChainMap(own, outer), b.op("add", slot, n)))
        self.jam(self.body)
        for owner.copies, _ in self.runs:
            parts = zip(self.loop.attr.reductions, totals, owner.get(self.body.yields), strict=True)
            totals = [b.op(kind, total, value) for kind, total, value in parts]
        owner.copies, owner.slot, b.location = outer, None, location
        return totals

    def jam(self, region: Region) -> None:
        owner = self.owner
        for node in region.nodes:
            self.b.location = node.location or self.loop.location
            if self.boxes and node in self.copies.guards:
                self.jam(node.regions[0])
                for owner.copies, _ in self.runs:
                    owner.bind(node.results, owner.get(node.regions[0].yields))
            elif node in self.boxes or self.is_wide_in_tile(node):
                self.merge(node)
            else:
                for owner.copies, owner.slot in self.runs:
                    owner.bind(node.results, owner.rewrite(node, owner.get(node.args)))

    def is_wide_in_tile(self, node: Node) -> bool:
        if node.op not in ("load", "store") or shared_root(node.args[0]) is None or node.attr.checked:
            return False
        offset, piece = offset_in_tile(AccessOperands.of(node)), piece_bytes(node, self.vector)
        if (
            offset is None
            or node.args[2].const is None
            or offset.terms.pop(self.body.params[-1], 0) != element_bytes(node)
        ):
            return False
        is_shared_by_runs = all(term in self.body.params or term not in self.copies.inner for term in offset.terms)
        return is_shared_by_runs and node.attr.count > 0 and node.attr.type.size < piece <= alignment(offset)

    def merge(self, node: Node) -> None:
        b, owner, operands, type = self.b, self.owner, AccessOperands.of(node), node.attr.type
        stored = []
        for owner.copies, _ in self.runs:
            stored += owner.get(operands.values)
        owner.copies = self.runs[0][0]
        if box := self.boxes.get(node):
            pointer, indices, strides = box.corner, owner.get(self.body.params), box.strides
        else:
            pointer, indices, strides = (
                owner.get(node.args)[0],
                owner.get(operands.indices),
                owner.get(operands.array.strides),
            )
        count, terms, loaded = piece_bytes(node, self.vector) // type.size, list(zip(indices, strides, strict=True)), []
        access = (Wide if count > 1 else Access)(node.attr.name, 0, type, count)
        for n in range(0, self.vector * node.attr.count, count):
            offset = operands.offset.const + n * type.size
            loaded += access_at(b, node.op, access, pointer, terms, offset, stored[n : n + count])
        for n, (owner.copies, _) in enumerate(self.runs):
            owner.bind(node.results, loaded[n * node.attr.count : (n + 1) * node.attr.count])
