"""Finds what may differ between the lanes of a block."""

from __future__ import annotations

from collections.abc import Iterable

from treadle._core.ir import BufferType, Function, Node, Region, Value
from treadle._core.ir.blocks import COOPERATIVE, IN_WARPS
from treadle._core.ir.nodes import nodes_within

_PER_LANE = frozenset(("lane", "tid", "atomic", "print", "call", "native", "buffer_new"))


def free_values(nodes: Iterable[Node]) -> list[Value]:
    """What the nodes use but do not define, constants aside, in order of use."""
    used: list[Value] = []
    defined: set[Value] = set()
    for node in nodes_within(nodes):
        used += node.args
        defined.update(node.results)
        for region in node.regions:
            used += region.yields
            defined.update(region.params)
    return [value for value in dict.fromkeys(used) if value.const is None and value not in defined]


class Variance:
    """A branch or loop with nothing cooperative inside counts as one node: all of it runs once, or once per lane."""

    def __init__(self, function: Function, width: int) -> None:
        self.cooperative: set[Node] = set()  # includes the branches and loops around such nodes
        self.per_lane: set[Node] = set()
        self.varying: set[Value] = set()
        self._find_cooperative(function.body)
        known = -1
        while width > 1 and known != len(self.varying):
            known = len(self.varying)
            self._region(function.body)

    def varies(self, *values: Value) -> bool:
        return any(value in self.varying or isinstance(value.type, BufferType) for value in values)

    def _find_cooperative(self, region: Region) -> bool:
        found = [
            node
            for node in region.nodes
            if sum(map(self._find_cooperative, node.regions)) or node.op in COOPERATIVE or node.op == "retire"
        ]
        self.cooperative.update(found)
        return bool(found)

    def _merge(self, result: Value, *sources: Value) -> None:
        if self.varies(*sources):
            self.varying.add(result)

    def _region(self, region: Region) -> None:
        for node in region.nodes:
            if node.op == "break_if" or node in self.per_lane:
                continue
            if node not in self.cooperative:
                self._plain(node)
            elif node.op in IN_WARPS:
                self.varying.update(node.results)
            elif node.op == "parallel":
                self.varying.update(
                    r for r, kind in zip(node.results, node.attr.reductions, strict=True) if kind == "own"
                )
            elif node.op == "if":
                for arm in node.regions:
                    self._region(arm)
                for result, *yields in zip(node.results, *(arm.yields for arm in node.regions), strict=True):
                    self._merge(result, node.args[0], *yields)
            elif node.op == "loop":
                self._loop(node)

    def _plain(self, node: Node) -> None:
        inputs = free_values([node]) if node.regions else node.args
        if self.varies(*inputs, *node.results) or any(inner.op in _PER_LANE for inner in nodes_within([node])):
            self.per_lane.add(node)
            self.varying.update(node.results)

    def _loop(self, node: Node) -> None:
        body = node.regions[0]
        for param, initial in zip(body.params, node.args, strict=True):
            self._merge(param, initial)
        self._region(body)
        for param, following in zip(body.params, body.yields, strict=True):
            self._merge(param, following)
        breaks = [inner.args for inner in body.nodes if inner.op == "break_if"]
        for position, result in enumerate(node.results, 1):
            self._merge(result, *(value for args in breaks for value in (args[0], args[position])))
