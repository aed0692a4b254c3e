"""Activity analysis: a value needs a tangent in the directions in which it varies, if anything uses that.

    s = a * 2; t = b * b; return s + c   ->   along a and b: s needs a tangent along a, and t needs none

A set of directions is a mask of bits. A pointer varies if there is memory for the tangents of what it points to. The
pointer to a tile stands for all of the tile.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Mapping
from typing import Any

from treadle._core.ir import ACCESSES, PTR, AccessOperands, Function, Node, Region, Value
from treadle._core.ir.derivative import is_differentiable
from treadle._core.ir.primitives import WRITING_ACCESSES
from treadle._core.passes.autodiff.factorisations import flows
from treadle._core.passes.autodiff.preparation import FORWARD
from treadle._core.passes.autodiff.tiles import private_memory


def has_tangent(type: Any) -> bool:
    return type is PTR or is_differentiable(type)


def can_vary(value: Value) -> bool:
    return value.const is None and has_tangent(value.type)


def has_rule(scope: Node) -> bool:
    """Whether its derivative comes from its declaration, and not from its code."""
    return bool(scope.attr.has_adjoint or scope.attr.is_opaque)


class Variation:
    def __init__(self, function: Function, seeds: Mapping[Value, int], loaded_pointers: int = 0) -> None:
        """`function` is prepared. `loaded_pointers` are the directions of the pointers that it reads from memory."""
        self.varied: dict[Value, int] = defaultdict(int, seeds)
        self.writes: list[Node] = []  # of floats, to arrays
        self._writers: list[Node] = []  # calls that write to memory
        self._loaded_pointers = loaded_pointers
        self._users: dict[Value, list[Value]] = defaultdict(list)
        self._sources: dict[Value, list[Value]] = defaultdict(list)
        self._visit(function.body)
        pending = list(self.varied)
        while pending:
            source = pending.pop()
            for target in self._users[source]:
                if new := self.varied[source] & ~self.varied[target]:
                    self.varied[target] |= new
                    pending.append(target)
        self.useful = set(function.body.yields)
        for node in self.writes:
            self.useful.update(AccessOperands.of(node).values if self.varied[node.args[0]] else ())
        for node in self._writers:
            self.useful.update(node.args if any(arg.type is PTR and self.varied[arg] for arg in node.args) else ())
        pending = list(self.useful)
        while pending:
            fresh = [source for source in self._sources[pending.pop()] if source not in self.useful]
            self.useful.update(fresh)
            pending += fresh

    def of(self, value: Value) -> int:
        """The directions in which it needs a tangent."""
        user = private_memory(value) if value.type is PTR else value
        return self.varied.get(value, 0) if user is None or user in self.useful else 0

    def _flow(self, sources: Iterable[Value], targets: Iterable[Value]) -> None:
        targets = list(targets)
        for source in sources:
            self._users[source] += targets
            for target in targets:
                self._sources[target].append(source)

    def _visit(self, region: Region) -> None:
        for node in region.nodes:
            if node.op in ACCESSES:
                self._access(node)
            elif node.op == "scope" and not has_rule(node):
                for source, target in zip(node.regions[FORWARD].yields, node.results, strict=True):
                    self._flow(filter(can_vary, [source]), [target])
                self._visit(node.regions[FORWARD])
            elif node.op in ("scope", "native"):
                self._declared(node)
            elif node.op == "call":  # of a function of values
                floats = (
                    [x for x in values if can_vary(x) and x.type is not PTR] for values in (node.args, node.results)
                )
                self._flow(*floats)
            elif node.op != "bitcast" and not (node.op == "cast" and PTR in (node.args[0].type, node.results[0].type)):
                for target, sources in flows(node):
                    self._flow(filter(can_vary, sources), filter(can_vary, [target]))
                for inner in node.regions:
                    self._visit(inner)

    def _declared(self, node: Node) -> None:
        """It may write to the tiles and arrays that it is given."""
        tiles = [tile for arg in node.args if arg.type is PTR and (tile := private_memory(arg))]
        floats = [result for result in node.results if is_differentiable(result.type)]
        self._flow(filter(can_vary, node.args), [*floats, *tiles])
        if any(inner.op in WRITING_ACCESSES for region in node.regions[:1] for inner in region.walk()):
            self._writers.append(node)

    def _access(self, node: Node) -> None:
        pointer, tile, values = node.args[0], private_memory(node.args[0]), AccessOperands.of(node).values
        if node.attr.type is PTR:
            self.varied.update(dict.fromkeys(node.results, self._loaded_pointers))
        elif node.attr.type.is_float:
            self._flow([pointer], node.results)
            self._flow(filter(can_vary, values), [tile] if tile else [])
            self.writes += [node] * bool(values and not tile)
        elif tile and node.op == "store":
            for value in filter(_is_copied_from_tile, values):
                self._flow(value.node.args[:1], [value])  # type: ignore[union-attr]
                self._flow([value], [tile])


def _is_copied_from_tile(value: Value) -> bool:
    """Reverse mode copies some tiles word by word, whatever they hold."""
    return value.node is not None and value.node.op == "load" and private_memory(value.node.args[0]) is not None
