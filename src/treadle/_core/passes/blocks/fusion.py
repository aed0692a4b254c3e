"""Loop fusion and scalar replacement: merges chains of elementwise `parallel` loops, and drops the tiles between them.

parallel i: t[i] = a[i] + 1   ->   parallel i: b[i] = 2 * (a[i] + 1)
parallel i: b[i] = 2 * t[i]
"""

from __future__ import annotations

from collections.abc import Hashable, Sequence

from treadle._core.ir import ACCESSES, I32, AccessOperands, Function, Node, Parallel, Region, Value
from treadle._core.ir.blocks import shared_root, tile_of
from treadle._core.ir.inlined_calls import required_calls
from treadle._core.passes.analysis.effects import count_uses
from treadle._core.passes.analysis.races import Runs
from treadle._core.passes.blocks.footprint import Footprint, escaped_roots, is_plain_sum, same_values
from treadle._core.passes.blocks.variance import free_values
from treadle._core.passes.dead_code import remove_dead_code
from treadle._core.passes.rewriter import Rewriter, clone

_LARGEST_BODY = 600  # nodes; beyond this, a loop gains little and runs out of registers
_PASSING = ("shared", "check", "converge")


def fuse_parallel_loops(function: Function, is_early: bool = False) -> Function:
    """Takes what `lockstep` gives, or with `is_early`, what it takes."""
    function = clone(function)
    escaped = escaped_roots(function)
    _drop_unread_stores(function)
    uses = count_uses(function)
    sums = {node for node in function.body.walk() if is_plain_sum(node, uses)}
    _fuse_in(function.body, escaped, sums, is_early)
    function = remove_dead_code(_Forwarder(function).run())
    _drop_unread_stores(function)
    return function


class _Chain:
    """A loop that takes in those after it. What lies between them moves in front of it."""

    def __init__(self, loop: Node, escaped: set[Node | None], sums: set[Node]) -> None:
        self.loop = loop
        self.escaped, self.sums = escaped, sums
        self.footprint = self.footprint_of(loop)
        self.size = sum(1 for _ in loop.regions[0].walk())

    def footprint_of(self, loop: Node) -> Footprint:
        return Footprint([loop], self.escaped, Runs(loop), self.sums)

    def feeds(self, node: Node) -> bool:
        return any(value.node is self.loop for value in free_values([node]))

    def lets_pass(self, node: Node) -> bool:
        if node.op == "load":
            return not self.feeds(node) and not self.footprint.conflicts(Footprint([node], self.escaped))
        return (node.primitive.effect == "pure" or node.op in _PASSING) and not self.feeds(node)

    def may_take_early(self, other: Node) -> bool:
        """Until `lockstep`, `owned` tells whether a loop leaves out lanes that are not running.

        A load of an array stays alone, as it would keep the chain from taking the store at its end.
        """
        return self.loop.attr.owned == other.attr.owned and None not in self.footprint.elements

    def absorb(self, other: Node) -> bool:
        loop, body, more = self.loop, self.loop.regions[0], other.regions[0]
        if not same_values(loop.args, other.args) or self.size > _LARGEST_BODY or self.feeds(other):
            return False
        if loop.attr.product or other.attr.product:  # The back end wants those whole.
            return False
        if required_calls(loop.location) != required_calls(other.location):  # They will be in different functions.
            return False
        footprint = self.footprint_of(other)
        if self.footprint.conflicts(footprint):
            return False
        self.footprint.include(footprint)
        renamed = dict(zip(more.params, body.params, strict=True))
        for node in (other, *more.walk()):
            self.size += 1
            node.args = [renamed.get(arg, arg) for arg in node.args]
            for region in node.regions:
                region.yields = [renamed.get(value, value) for value in region.yields]
        body.nodes += more.nodes
        body.yields += more.yields
        for result in other.results:
            result.node = loop
        loop.results += other.results
        loop.attr = Parallel(loop.attr.reductions + other.attr.reductions, loop.attr.owned or other.attr.owned)
        return True


def _fuse_in(region: Region, escaped: set[Node | None], sums: set[Node], is_early: bool) -> None:
    nodes: list[Node] = []
    chain: _Chain | None = None  # when there is one, its loop is the last of `nodes`
    for node in region.nodes:
        if node.op == "parallel":
            if chain is None or (is_early and not chain.may_take_early(node)) or not chain.absorb(node):
                chain = _Chain(node, escaped, sums)
                nodes.append(node)
        elif chain is not None and chain.lets_pass(node):
            nodes.insert(-1, node)
        else:
            chain = None
            nodes.append(node)
            for inner in node.regions:
                _fuse_in(inner, escaped, sums, is_early)
    region.nodes = nodes


class _Forwarder(Rewriter):
    """Within a run, reads of its own elements get the values that it stored, and atomics on them are plain updates."""

    def __init__(self, function: Function) -> None:
        super().__init__(function)
        self.runs: Runs | None = None
        self.private: set[Node | None] = set()  # the memory that each run of this loop has to itself
        self.known: dict[tuple[Hashable, int], tuple[Value, Region]] = {}  # by element and byte offset
        self.escaped = escaped_roots(function)

    def rewrite(self, node: Node, args: list[Value]) -> Sequence[Value]:
        if node.op == "parallel":
            self.runs = Runs(node)
            elements = Footprint([node], self.escaped, self.runs).elements
            self.private = {root for root, keys in elements.items() if len(keys) == 1 and None not in keys}
            results = super().rewrite(node, args)
            self.private, self.known = set(), {}
            return results
        if node.op == "loop":
            self.known = {}
        if tile_of(node) is None:
            return super().rewrite(node, args)
        if not node.attr.checked:
            self.pin_broadcast_axes(node.attr.ndim, args)
        if shared_root(node.args[0]) not in self.private or node.attr.checked:
            if node.op != "load":
                self.known = {}
            return super().rewrite(node, args)
        return self.private_access(node, args)

    def pin_broadcast_axes(self, ndim: int, args: list[Value]) -> None:
        """An index along an axis of stride zero would only make the access look as if it differed between runs."""
        for axis in range(ndim):
            if args[3 + 2 * ndim + axis].const == 0:
                args[3 + axis] = self.b.const(I32, 0)

    def private_access(self, node: Node, args: list[Value]) -> Sequence[Value]:
        assert self.runs is not None
        b, access, start = self.b, node.attr, args[2].const
        if start is None or access.operation not in ("", "add", "exch"):
            self.known = {}
            return super().rewrite(node, args)
        element = self.runs.own_element(node)
        keys = [(element, start + position * access.type.size) for position in range(access.count)]
        address, values = args[: 3 + 3 * access.ndim], args[3 + 3 * access.ndim :]
        plain = access._replace(operation="")
        old: list[Value] = []
        if node.op != "store":
            found = [self.known.get(key) for key in keys]
            old = [entry[0] for entry in found if entry and entry[1].open and entry[0].type is access.type]
            if len(old) < access.count:
                old = b.append("load", address, [access.type] * access.count, plain)
        if access.operation == "add":
            values = [b.op("add", x, y) for x, y in zip(old, values, strict=True)]
        if node.op != "load":
            b.append("store", address + values, (), plain)
        self.known.update((key, (value, b.region)) for key, value in zip(keys, values or old, strict=True))
        return old


def _drop_unread_stores(function: Function) -> None:
    """Works in place. Each round may leave more memory unread."""
    while True:
        needed: set[Node | None] = {None, *escaped_roots(function)}
        stored: set[Node | None] = set()
        for node in function.body.walk():
            if node.op in ACCESSES:
                is_plain_store = node.op == "store" and not node.attr.checked
                (stored if is_plain_store else needed).add(shared_root(AccessOperands.of(node).array.data))
        if stored <= needed:
            return
        for region in (function.body, *(region for node in function.body.walk() for region in node.regions)):
            region.nodes = [n for n in region.nodes if n.op != "store" or shared_root(n.args[0]) in needed]
        remove_dead_code(function)
