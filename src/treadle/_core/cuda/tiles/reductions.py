"""Hierarchical reduction for `parallel` loops: in each lane, by shuffles in each warp, then through shared memory.

    s = parallel add k: t[k]   ->   own = parallel add k: t[k]
                                    if first in its warp: totals[warp] = warp_reduce(own)
                                    barrier; s = totals[0] + totals[1] + ...

The order is fixed. A loop's reductions share one barrier, and two buffers take turns, which saves a second one.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence

from treadle._core.cuda.tiles.layouts import Digit, digits_of
from treadle._core.cuda.tiles.nodes import access_at
from treadle._core.ir import I32, I64, PTR, Access, Function, Node, Region, Value
from treadle._core.ir.warps import WARP
from treadle._core.passes.rewriter import Rewriter


def lower_reductions(function: Function, width: int) -> Function:
    """Afterwards a `parallel` loop gives each lane only the total of its own runs."""
    loops = [node for node in function.body.walk() if node.op == "parallel" and node.results]
    return _Lowering(function, loops, width).run() if loops and width > 1 else function


class _Lowering(Rewriter):
    def __init__(self, function: Function, loops: list[Node], width: int) -> None:
        super().__init__(function)
        self.width, self.warps, self.buffers = width, -(-width // WARP), dict[Node, Value]()
        for turn in (loops[::2], loops[1::2]) if self.warps > 1 else ():
            size = max((len(loop.results) for loop in turn), default=0) * self.warps * I64.size
            self.buffers |= dict.fromkeys(turn, self.b.append("shared", (), (PTR,), size)[0]) if turn else {}

    def rewrite(self, node: Node, args: list[Value]) -> Sequence[Value]:
        b, results = self.b, super().rewrite(node, args)
        if node.op != "parallel" or not results:
            return results
        kinds = node.attr.reductions
        totals = [b.append("warp_reduce", [x], [x.type], kind)[0] for x, kind in zip(results, kinds, strict=True)]
        if self.warps == 1:
            b.append("barrier", (), ())  # Programs count on a reduction to order their lanes' accesses to arrays.
            return totals

        def reach(op: str, n: int, index: Value, *values: Value) -> list[Value]:
            access = Access("totals", 1, totals[n].type, 1)
            terms, offset = [(index, access.type.size)], n * self.warps * I64.size
            return access_at(b, op, access, self.buffers[node], terms, offset, values)

        def publish(lane: Value) -> list[Value]:
            place, warp = digits_of(b, lane, [Digit(WARP, 0), Digit(self.warps, 0)])
            with b.inside(Region()) as first:
                for n, total in enumerate(totals):
                    reach("store", n, warp, total)
            return b.if_(b.op("eq", place, 0), first, Region())

        b.parallel([b.const(I32, self.width)], publish, owned=True)
        b.append("barrier", (), ())
        warps = [b.const(I32, w) for w in range(self.warps)]
        return [
            functools.reduce(functools.partial(b.op, kind), [reach("load", n, w)[0] for w in warps])
            for n, kind in enumerate(kinds)
        ]
