"""Atomic aggregation: sorts the atomics that nobody waits for by where `privatisation.py` can combine them first.

    atomic_add(total, 0, x)        ->   in a register, then in the warp and the block: one atomic for each block
    atomic_add(rows, i, x[i, j])   ->   among the neighbours in a warp that have the same address
    atomic_add(bins, f(x), 1)      ->   in a copy in shared memory, if the array is small

Only arrays that the kernel does nothing else with, and that overlap no other, are treated so. Each update that
reaches such an array is still atomic, so other launches may run beside this one.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from treadle._core.cuda.facts import LaunchFacts
from treadle._core.ir import Access, ArrayParameter, Function, Location, Node, Value
from treadle._core.passes.analysis.atomics import Atomics, ThreadAxes, address_operands
from treadle._core.passes.analysis.uniformity import Uniformity
from treadle._core.passes.rewriter import Rewriter

_MOST_ACCUMULATORS = 32  # scalars, each of which takes a register for the whole kernel


class Accumulated(Access):
    how = "atomics are combined in a register, then the warp and the block, which makes one"


class Aggregated(Access):
    how = "neighbouring threads of a warp that have the same address make one atomic"


class Privatised(Access):
    how = "atomics go to a copy in shared memory, and each block makes one for each element that it has changed"


def last_axis(function: Function) -> int:
    """Of those that the kernel asks for."""
    return max((node.attr for node in function.body.walk() if node.op == "tid"), default=0)


def across_warp(function: Function, axis: int) -> Uniformity:
    """How values differ between neighbours along an axis."""
    tids = (node for node in function.body.walk() if node.op == "tid" and node.attr == axis)
    return Uniformity(function.body, {node.results[0]: 1 for node in tids})


class Reductions:
    """The atomics of each thread's own code, by array, where the kernel cannot tell when they are made."""

    def __init__(self, function: Function, arrays: Sequence[ArrayParameter], axis: int) -> None:
        self.atomics, self.axis = Atomics(function, arrays), axis
        nodes = list(function.body.walk())
        own = set(nodes).difference(*(node.regions[0].walk() for node in nodes if node.op == "parallel"))
        reduced = (array for array in arrays if self.atomics.accesses[array] and self.atomics.is_only_reduced(array))
        self.of = {array: [node for node in self.atomics.accesses[array] if node in own] for array in reduced}
        self.uniformity = across_warp(function, axis) if self.of else None

    def is_shared_by_warp(self, node: Node) -> bool:
        return self.uniformity is not None and self.uniformity.uniform(*address_operands(node))

    def scattered(self) -> list[ArrayParameter]:
        """The arrays that a copy in shared memory may help: any threads may meet in them, with one kind of update."""
        owners = self.atomics.owners({}) if self.of else {}
        return [
            array
            for array, nodes in self.of.items()
            if self.axis not in owners[array]
            and not all(map(self.is_shared_by_warp, nodes))
            and len({(node.attr.operation, node.attr.type) for node in nodes}) == 1
        ]


def mark_atomics(
    function: Function, facts: LaunchFacts, axis: int, owns_block: bool, notes: list[tuple[Location | None, str]]
) -> Function:
    """Neighbours in a warp differ along `axis`. With `owns_block`, a block may do its own work around its threads."""
    if not any(node.op == "atomic" for node in function.body.walk()):
        return function
    reductions, thread_axes = Reductions(function, [array for array, _ in facts.arrays], axis), ThreadAxes(function)
    kinds, totals, scattered = dict[Node, Any](), dict[object, int](), reductions.scattered()
    for array, nodes in reductions.of.items():
        for node in nodes if facts.of(array).apart else ():
            address = tuple(address_operands(node))
            with_it = totals | {(node.attr, address): node.attr.count}
            if owns_block and thread_axes.of(address) == frozenset() and sum(with_it.values()) <= _MOST_ACCUMULATORS:
                kinds[node], totals = Accumulated, with_it
            elif reductions.is_shared_by_warp(node):
                kinds[node] = Aggregated
            elif owns_block and facts.of(array).bins:
                kinds[node] = Privatised
            elif owns_block and array in scattered:
                notes.append((node.location, f"'{node.attr.name}': if it is small, {Privatised.how}"))
    notes += [(node.location, f"'{node.attr.name}': {kind.how}") for node, kind in kinds.items()]
    return _Marker(function, kinds).run() if kinds else function


class _Marker(Rewriter):
    def __init__(self, function: Function, kinds: dict[Node, type[Access]]) -> None:
        super().__init__(function)
        self.kinds = kinds

    def rewrite(self, node: Node, args: list[Value]) -> Sequence[Value]:
        if node not in self.kinds:
            return super().rewrite(node, args)
        self.b.append("atomic", args, (), self.kinds[node](*node.attr))
        return [self.b.undefined(result.type) for result in node.results]
