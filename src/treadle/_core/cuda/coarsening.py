"""Thread coarsening: in a light kernel that streams through dense arrays, one thread does the work of its neighbours.

    out[i] = a * x[i]   ->   if 4 * i + 4 <= n: out[4 * i : 4 * i + 4] = a * x[4 * i : 4 * i + 4]
                             else: for k in range(4 * i, n): out[k] = a * x[k]

The neighbours take each step together, as the lanes of a warp may. So it does not matter which arrays overlap.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

from treadle._core.cuda.alignment import Alignment
from treadle._core.cuda.atomic_strategy import Accumulated, Privatised, across_warp
from treadle._core.cuda.facts import WIDEST, LaunchFacts
from treadle._core.cuda.specialise import positions
from treadle._core.ir import AccessOperands, Function, Node, Value
from treadle._core.ir.blocks import launch_extent
from treadle._core.passes.analysis.invariance import is_movable
from treadle._core.passes.rewriter import Rewriter

ROLLED = "rolled"  # the attribute of a loop that is too rare to unroll

_LARGEST_GROUP = 8
_MOST_BYTES = 48  # of one array in a group. With more, the lanes of a warp would be too far apart.
# Memory no longer sets the pace of a heavier body, and a small launch of one needs all its threads.
_MOST_WORK, _WORK_OF_A_ROUTINE = 48, 12
_ROUTINES = frozenset(
    "div rem floordiv sqrt exp log log2 log10 pow cbrt sin cos tan asin acos atan atan2 sinh cosh tanh erf erfc".split()
)


def coarsen_threads(function: Function, facts: LaunchFacts) -> tuple[Function, int]:
    """Takes a function without index checks. Also gives the size of a group, which `tid` then counts."""
    streams = _find_streams(function, facts)
    sizes = [node.attr.count * node.attr.type.size for node in streams]
    group = min(max((WIDEST // math.gcd(WIDEST, size) for size in sizes), default=1), _LARGEST_GROUP)
    while group > 1 and group * max(sizes) > _MOST_BYTES:
        group //= 2
    return (_Coarsener(function, facts.ndim - 1, group, streams).run() if group > 1 else function), group


def _find_streams(function: Function, facts: LaunchFacts) -> set[Node]:
    """The accesses by which all neighbours reach whole neighbouring elements. None, if the rest would suffer."""
    nodes, axis = list(function.body.walk()), facts.ndim - 1
    if sum(_WORK_OF_A_ROUTINE if node.op in _ROUTINES else 1 for node in nodes) > _MOST_WORK:
        return set()
    uniform, alignment = across_warp(function, axis).uniform, Alignment(function, facts)

    def is_stream(node: Node) -> bool:
        if node.op not in ("load", "store") or not node.attr.ndim:
            return False
        array, offset, (*outer, index), _ = AccessOperands.of(node)
        return (
            index.node is not None
            and (index.node.op, index.node.attr) == ("tid", axis)
            and (offset.const, array.strides[-1].const) == (0, node.attr.count * node.attr.type.size)
            and uniform(array.data, *outer, *array.shape, *array.strides)
            and all(alignment.of(value) == WIDEST for value in (array.data, *array.strides[:-1]))
        )

    def is_harmless(node: Node) -> bool:
        if node.op == "load":
            return not node.results or uniform(*node.args)
        if node.op == "check":
            return bool(node.attr.kind == "index")
        return is_movable(node) or node.op == "if" or isinstance(node.attr, Accumulated | Privatised)

    streams = {node for node in function.body.nodes if is_stream(node) and node.attr.count}
    return streams if all(node in streams or is_harmless(node) for node in nodes) else set()


class _Coarsener(Rewriter):
    def __init__(self, function: Function, axis: int, group: int, streams: set[Node]) -> None:
        super().__init__(function)
        self.axis, self.group, self.streams = axis, group, streams
        self.index = self.first = self.b.op("mul", self.b.tid(axis), group)

    def run(self) -> Function:
        b = self.b
        left = b.op("sub", launch_extent(b, self.axis), self.first)
        b.branch(b.op("ge", left, self.group), self.together, lambda: self.one_by_one(left))
        return b.finish(self.function.name)

    def rewrite(self, node: Node, args: list[Value]) -> Sequence[Value]:
        return [self.index] if (node.op, node.attr) == ("tid", self.axis) else super().rewrite(node, args)

    def one_by_one(self, count: Value) -> Sequence[Value]:
        def step(k: Value, _: object) -> Sequence[Value]:
            self.index = self.b.op("add", self.first, k)
            return self.splice(self.function.body)

        self.b.repeat(count, (), step)
        self.b.region.nodes[-1].attr = ROLLED
        return ()

    def together(self) -> Sequence[Value]:
        b, members = self.b, [dict(self.copies) for _ in range(self.group)]
        for node in self.function.body.nodes:
            b.location, copies = node.location, list[Node]()
            for k, self.copies in enumerate(members):
                self.index = b.op("add", self.first, k)
                if node in self.streams:
                    copies.append(Node(node.op, self.get(node.args), (), node.attr))
                else:
                    self.bind(node.results, self.rewrite(node, self.get(node.args)))
            if copies:
                results = iter(self.stream(copies))
                for member in members:
                    member.update(zip(node.results, results, strict=False))
        b.location = None
        return ()

    def stream(self, copies: Sequence[Node]) -> list[Value]:
        node, operands = copies[0], AccessOperands.of(copies[0])
        values = tuple(value for each in copies for value in AccessOperands.of(each).values)
        indices = (*positions(self.b, node, operands._replace(indices=operands.indices[:-1])), self.first)
        access = node.attr._replace(count=node.attr.count * self.group, checked=False)
        return self.b.access(node.op, access, operands._replace(indices=indices, values=values))
