"""Dead code elimination: removes nodes, results and loop-carried values that nothing observable depends on.

    x = a * b; y = a + b; out[i] = y   ->   y = a + b; out[i] = y

It edits in place, so it is no pass of its own: passes call it on what they have just built.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from itertools import chain, compress

from treadle._core.ir import ACCESSES, I32, PTR, AccessOperands, Function, Node, Region, Value
from treadle._core.ir.blocks import reachable_nodes
from treadle._core.ir.derivative import Repeated, declares_derivative
from treadle._core.ir.primitives import WRITING_ACCESSES

Scratch = Callable[[Value], Hashable | None]

_CALLS = ("call", "native")


def remove_dead_code(function: Function, scratch: Scratch = lambda pointer: None) -> Function:
    """Works in place, on a function without exits.

    `scratch(pointer)` names the memory behind a pointer if only this function's own accesses see it. Writes to such
    memory stay only if something that stays reads it. A call or a snippet may read and write what it is given.
    """
    _Liveness(function.body, scratch).sweep(function.body)
    return function


def _is_observable(node: Node) -> bool:
    if node.op == "load":
        return node.attr.checked  # its value may be unused, but a bad index still has to be reported
    if node.op == "call" and not isinstance(node.attr, Repeated):
        nodes = chain([node], reachable_nodes(node.attr))
        return any(_has_declaration(inner.attr) if inner.op == "call" else _is_observable(inner) for inner in nodes)
    return node.primitive.effect in ("write", "report")


def _has_declaration(callee: Function) -> bool:
    """Its adjoint may have effects, even if it has none itself."""
    return declares_derivative(callee) and not isinstance(callee, Repeated)


def _kept(values: Sequence[Value], keep: Sequence[bool]) -> list[Value]:
    return [value for value, live in zip(values, keep, strict=True) if live]


class _Liveness:
    def __init__(self, body: Region, scratch: Scratch) -> None:
        self.parents: dict[Node, Node] = {}
        self.sources: dict[Value, list[Value]] = {}  # what flows into a control node's result or parameter
        self.conditions: dict[Node, list[Value]] = {}
        self.nodes: set[Node] = set()
        self.values: set[Value] = set()
        self.pending = list(body.yields)
        self.given: list[Hashable] = []  # scratch memory that live calls and snippets may read
        writers: dict[Hashable, list[Node]] = {}
        self.scratch, self.writers = scratch, writers
        nodes = list(body.walk())
        for node in nodes:
            if node.regions:
                self.connect(node)
            elif node.op in _CALLS:
                for memory in self.given_to(node):
                    writers.setdefault(memory, []).append(node)
        for node in filter(_is_observable, nodes):
            if node.op in WRITING_ACCESSES and (memory := scratch(node.args[0])) is not None:
                writers.setdefault(memory, []).append(node)
            else:
                self.mark(node)
        while self.pending or self.given:
            if self.given:
                self.mark_writers(self.given.pop())
                continue
            value = self.pending.pop()
            if value not in self.values:
                self.values.add(value)
                self.pending += self.sources.get(value, ())
                self.mark(value.node)
                if writers and value.node is not None and value.node.op in ACCESSES:
                    self.mark_writers(scratch(value.node.args[0]))

    def given_to(self, node: Node) -> list[Hashable]:
        return [memory for arg in node.args if arg.type is PTR and (memory := self.scratch(arg)) is not None]

    def mark_writers(self, memory: Hashable) -> None:
        for writer in self.writers.pop(memory, ()):
            self.mark(writer)

    def connect(self, node: Node) -> None:
        for region in node.regions:
            self.parents.update(dict.fromkeys(region.nodes, node))
        if node.op != "loop":
            self.conditions[node] = node.args
            incoming = [arm.yields for arm in node.regions]
        else:
            body = node.regions[0]
            breaks = [inner.args for inner in body.nodes if inner.op == "break_if"]
            self.conditions[node] = [args[0] for args in breaks]
            incoming = [args[1:] for args in breaks]
            for param, initial, following in zip(body.params, node.args, body.yields, strict=True):
                self.sources[param] = [initial, following]
        for position, result in enumerate(node.results):
            self.sources[result] = [values[position] for values in incoming]

    def mark(self, node: Node | None) -> None:
        while node is not None and node not in self.nodes:
            self.nodes.add(node)
            self.pending += self.conditions.get(node, node.args)
            if node.op in _CALLS:
                self.given += self.given_to(node)
            node = self.parents.get(node)

    def sweep(self, region: Region) -> None:
        region.nodes = [node for node in region.nodes if node in self.nodes or node.op == "break_if"]
        only_checks = False
        for node in region.nodes:
            if node.op == "load":
                self.narrow(node)
                only_checks |= not node.results
            elif node.regions:
                self.prune(node)
                for inner in node.regions:
                    self.sweep(inner)
        if only_checks:
            _drop_repeated_checks(region)

    def prune(self, node: Node) -> None:
        keep = [result in self.values for result in node.results]
        node.results = _kept(node.results, keep)
        if node.op == "parallel":
            node.attr = node.attr._replace(reductions=tuple(compress(node.attr.reductions, keep)))
        if node.op != "loop":
            for arm in node.regions:
                arm.yields = _kept(arm.yields, keep)
            return
        body = node.regions[0]
        for inner in body.nodes:
            if inner.op == "break_if":
                inner.args = _kept(inner.args, [True, *keep])
        keep = [param in self.values for param in body.params]
        node.args, body.params, body.yields = _kept(node.args, keep), _kept(body.params, keep), _kept(body.yields, keep)

    def narrow(self, load: Node) -> None:
        """Read only the span of the element that is used."""
        used = [position for position, result in enumerate(load.results) if result in self.values]
        offset = load.args[2].const
        first = used[0] if used and offset is not None else 0
        if first:
            load.args[2] = Value(I32, const=offset + first * load.attr.type.size)
        load.results = load.results[first : used[-1] + 1] if used else []
        if len(load.results) != load.attr.count:
            load.attr = load.attr._replace(count=len(load.results))


def _drop_repeated_checks(region: Region) -> None:
    """A load of nothing adds no check where a neighbour uses the same indices: the unused fields of a struct."""
    witnesses: dict[tuple[object, ...], Node] = {}
    redundant, stretch = set(), 0
    for node in region.nodes:
        stretch += node.op == "break_if"
        if node.op in ACCESSES and node.attr.checked:
            operands = AccessOperands.of(node)
            witness = witnesses.setdefault(key := (stretch, operands.indices, operands.array.shape), node)
            if witness is not node and node.attr.count == 0:
                redundant.add(node)
            elif witness is not node and witness.attr.count == 0 and witness.location == node.location:
                redundant.add(witness)
                witnesses[key] = node
    region.nodes = [node for node in region.nodes if node not in redundant]
