"""Reduction recognition in a block's loops: what all of a row adds to one element of a tile is summed in registers.

    parallel i, j: atomic_add(t[i], x)   ->   for i: atomic_add(t[i], sum(parallel j: x))

That is the gradient of a broadcast. As an atomic, it would be summed across the lanes of every vector.
"""

from __future__ import annotations

from collections.abc import Sequence

from treadle._core.cpu.transforms.loop_nest import parallel_axis
from treadle._core.ir import Function, Node, Value
from treadle._core.passes.analysis.atomics import address_operands
from treadle._core.passes.analysis.effects import count_uses
from treadle._core.passes.analysis.invariance import defined_in
from treadle._core.passes.blocks.contents import TileAccesses
from treadle._core.passes.blocks.footprint import escaped_roots, is_plain_sum
from treadle._core.passes.rewriter import Rewriter


def sum_rows_in_registers(function: Function) -> Function:
    """Takes what `fuse_parallel_loops` gives."""
    uses, escaped, sums = count_uses(function), escaped_roots(function), dict[Node, list[Node]]()
    for loop in function.body.walk():
        if loop.op != "parallel" or parallel_axis(loop.args) != len(loop.args) - 1:
            continue
        if loop.results and len(loop.args) > 1:
            continue  # Its own sums would come out in another order.
        body = loop.regions[0]
        moving = defined_in(body).difference(body.params[:-1])
        for tile, accesses in TileAccesses(loop).by_tile.items():
            if tile not in escaped and all(is_plain_sum(node, uses) and node.attr.type.size >= 4 for node in accesses):
                for node in accesses:
                    if node in body.nodes and not node.attr.checked and moving.isdisjoint(address_operands(node)):
                        sums.setdefault(loop, []).append(node)
    return _Summer(function, sums).run() if sums else function


class _Summer(Rewriter):
    def __init__(self, function: Function, sums: dict[Node, list[Node]]) -> None:
        super().__init__(function)
        self.sums = sums
        self.atomics = {atomic for atomics in sums.values() for atomic in atomics}

    def rewrite(self, node: Node, args: list[Value]) -> Sequence[Value]:
        if node in self.atomics:
            return [self.b.undefined(result.type) for result in node.results]
        return self.rows(node, args, []) if node in self.sums else super().rewrite(node, args)

    def rows(self, loop: Node, counts: list[Value], index: list[Value]) -> list[Value]:
        b, body = self.b, loop.regions[0]
        if len(index) < len(counts) - 1:
            return b.repeat(counts[len(index)], (), lambda i, _: self.rows(loop, counts, [*index, i]))
        terms = [term for atomic in self.sums[loop] for term in atomic.args[-atomic.attr.count :]]

        def run(last: Value) -> list[Value]:
            self.bind(body.params, [*index, last])
            return self.splice(body) + self.get(terms)

        results = b.parallel(counts[-1:], run, (*loop.attr.reductions, *["add"] * len(terms)))
        totals = iter(results[len(loop.results) :])
        for atomic in self.sums[loop]:
            b.rebuild(atomic, [*self.get(address_operands(atomic)), *(next(totals) for _ in range(atomic.attr.count))])
        return results[: len(loop.results)]
