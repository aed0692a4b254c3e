"""Activity analysis: a value needs an adjoint if it lies between something that has a gradient and what takes one."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence

from treadle._core.ir import ACCESSES, PRIMITIVES, PTR, AccessOperands, Function, Node, Region, Value
from treadle._core.ir.blocks import pointer_root, shared_root
from treadle._core.ir.derivative import is_differentiable
from treadle._core.passes.autodiff.preparation import ADJOINT, FORWARD
from treadle._core.passes.autodiff.tiles import reached_pointers

Edges = dict[Value, list[Value]]


def may_have_gradient(access: Node) -> bool:
    """Whether an access is to floats in an array whose gradient is not known to be missing."""
    return access.attr.type.is_float and access.args[1].const is None


def _touches_memory(node: Node) -> bool:
    return node.args[0].const is None if node.op in ACCESSES else node.op in ("print", "native")


def _reach(starts: Iterable[Value], edges: Edges) -> set[Value]:
    reached = set(starts)
    pending = list(reached)
    while pending:
        fresh = set(edges.get(pending.pop(), ())) - reached
        reached |= fresh
        pending += fresh
    return reached


class Activity:
    """Takes a prepared function. A tile counts as one variable, for which the pointer to its memory stands."""

    def __init__(
        self,
        function: Function,
        inputs: Sequence[Value] = (),
        gradients: Collection[Value] = (),
        holds_others: bool = False,
    ) -> None:
        """`gradients` are the parameters that point to the gradients of arrays. With `holds_others`, all other arrays
        are held fixed, though they may have a gradient."""
        self._gradients, self.holds_others = gradients, holds_others
        self.unreversed: list[Node] = []  # snippets without an adjoint
        self._users: Edges = defaultdict(list)
        self._sources: Edges = defaultdict(list)
        self._inputs = [value for value in inputs if is_differentiable(value.type)]
        self._outputs = list(function.body.yields)
        self._constants: dict[Node, list[Value]] = {}  # tile routines, and the arguments that they give no gradient
        self._writes: list[Node] = []
        self._without_gradient: list[Node] = []
        self._parents: dict[Node, Node | None] = {}
        self._visit(function.body, None)
        varied, useful = _reach(self._inputs, self._users), _reach(self._outputs, self._sources)
        self.values = varied & useful
        # Nodes whose reversal has work to do even if none of their results has an adjoint.
        self.effectful: set[Node] = set()
        for node in self._writes:
            tiles = self._tiles(node.args)
            if not tiles or not self.values.isdisjoint(tiles):
                self._mark(node)
        given = (node for node, args in self._constants.items() if not varied.isdisjoint(args))
        self.blocked = {node for node in given if self._is_used(node, useful)}
        # Accesses that would pass a gradient on if their array had one.
        self.dead_ends = [
            node
            for node in self._without_gradient
            if not (useful.isdisjoint(node.results) and varied.isdisjoint(AccessOperands.of(node).values))
        ]

    def _is_used(self, node: Node, useful: set[Value]) -> bool:
        return not useful.isdisjoint([*node.results, *self._tiles(node.args)])

    def _gradients_among(self, values: Iterable[Value]) -> bool:
        return any(pointer_root(value) in self._gradients for value in values)

    def _mark(self, node: Node | None) -> None:
        while node is not None and node not in self.effectful:
            self.effectful.add(node)
            node = self._parents[node]

    @staticmethod
    def _tiles(values: Iterable[Value]) -> list[Value]:
        return [root.results[0] for value in values if (root := shared_root(value)) is not None]

    def _flow(self, sources: Iterable[Value], targets: Iterable[Value]) -> None:
        """Every target depends on every source. Pointers given here are tiles."""
        sources, targets = (
            [v for v in values if v.const is None and (is_differentiable(v.type) or self._is_tile(v))]
            for values in (sources, targets)
        )
        for source in sources:
            self._users[source] += targets
        for target in targets:
            self._sources[target] += sources

    @staticmethod
    def _is_tile(value: Value) -> bool:
        return value.type is PTR and value.node is not None and value.node.op == "shared"

    def _pairwise(self, sources: Sequence[Value], targets: Sequence[Value]) -> None:
        for source, target in zip(sources, targets, strict=True):
            self._flow([source], [target])

    def _visit(self, region: Region, parent: Node | None) -> None:
        for node in region.nodes:
            self._parents[node] = parent
            if node.op in ACCESSES:
                self._access(node)
            elif node.op == "scope" and (node.attr.has_adjoint or node.attr.is_opaque):
                self._declared(node)
            elif node.op == "break_if":
                assert parent is not None
                self._pairwise(node.args[1:], parent.results)
            elif node.op == "loop":
                body = node.regions[0]
                self._pairwise(node.args + body.yields, body.params * 2)
                self._visit(body, node)
            elif node.regions:
                for inner in node.regions[:1] if node.op == "scope" else node.regions:
                    self._pairwise(inner.yields, node.results)
                    self._visit(inner, node)
            elif node.op == "native":
                self._snippet(node)
            elif PRIMITIVES[node.op].effect == "pure":
                self._flow(node.args, node.results)

    def _snippet(self, node: Node) -> None:
        tiles = self._tiles(node.args)
        if self._gradients_among(node.args):
            self._inputs += [*node.results, *tiles]
        self.unreversed.append(node)
        self._flow([*node.args, *tiles], [*node.results, *tiles])
        if tiles:
            self._writes.append(node)

    def _access(self, node: Node) -> None:
        values = AccessOperands.of(node).values
        if node.attr.type.is_float and (tiles := self._tiles(node.args[:1])):
            self._flow(tiles, node.results)
            self._flow(values, tiles)
        elif may_have_gradient(node) and (not self.holds_others or self._gradients_among(node.args[1:2])):
            self._inputs += node.results
            self._outputs += values
        else:
            self._without_gradient.append(node)
            return
        if values:
            self._writes.append(node)

    def _declared(self, node: Node) -> None:
        if node.attr.is_opaque:
            self._flow(node.args, node.results)
            if self._gradients_among(node.args):
                self._inputs += [result for result in node.results if is_differentiable(result.type)]
            return
        tiles = self._tiles(node.args)
        if tiles:
            forward = [inner for inner in node.regions[FORWARD].walk() if inner.op != "load"]
            written = [pointer for inner in forward for pointer in reached_pointers(inner)]
            self._flow([*node.args, *tiles], [*node.results, *self._tiles(written)])
            self._writes.append(node)
            if any(inner.op == "native" for inner in forward):
                if any(shared_root(pointer) is None for pointer in written):  # It is given arrays too.
                    self._inputs += [*tiles, *(result for result in node.results if is_differentiable(result.type))]
                    self._outputs += [*tiles, *node.args]
                return
            parts = zip(node.args, node.regions[ADJOINT].yields, strict=False)
            self._constants[node] = [arg for arg, part in parts if part.const == 0 and arg.type is not PTR]
            return
        self._flow(node.args, node.results)
        if any(map(_touches_memory, node.regions[ADJOINT].walk())):
            self._inputs += [result for result in node.results if is_differentiable(result.type)]
            self._outputs += node.args
            self._writes.append(node)
