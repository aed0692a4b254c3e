"""Wide accesses: neighbouring scalars of an element move in one instruction, where their address is aligned for it.

load 6 floats at a multiple of 16     ->   load 16 bytes; load 8 bytes
load a struct's 3 floats; its int     ->   load 16 bytes
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any

from treadle._core.cuda.alignment import Alignment
from treadle._core.cuda.facts import WIDEST, LaunchFacts
from treadle._core.ir import I32, U32, Access, AccessOperands, Function, Location, Node, Region, Value
from treadle._core.ir.blocks import shared_root
from treadle._core.ir.nodes import nodes_within
from treadle._core.passes.rewriter import Rewriter


class Wide(Access):
    """Of a load or store of 2, 4, 8 or 16 bytes, in any memory, whose address is a multiple of that size."""

    __slots__ = ()

    def _replace(self, **changes: Any) -> Any:
        """A part of one, as dead code elimination leaves, may lie anywhere."""
        changed = Access(*self)._replace(**changes)
        return Wide(*changed) if (changed.type, changed.count) == (self.type, self.count) else changed


def widen_accesses(function: Function, facts: LaunchFacts, notes: list[tuple[Location | None, str]]) -> Function:
    """Those to arrays."""
    accesses = (node for node in function.body.walk() if node.op in ("load", "store"))
    function = _widen(function, facts, [node for node in accesses if shared_root(node.args[0]) is None], notes)
    alignment, regions = Alignment(function, facts), (x for node in function.body.walk() for x in node.regions)
    groups = [loads for region in (function.body, *regions) for loads in _loads_to_join(region, alignment)]
    notes += [(loads[0].location, f"'{loads[0].attr.name}': {WIDEST}-byte loads") for loads in groups]
    return _Joiner(function, groups).run() if groups else function


def widen_tile_accesses(function: Function, facts: LaunchFacts) -> Function:
    """Those to shared memory that are still plain. Loads that run ahead are left as their pipeline has planned them."""
    ahead = set(nodes_within(node for node in function.body.walk() if getattr(node.attr, "is_ahead", False)))
    accesses = (node for node in function.body.walk() if node.op in ("load", "store") and node not in ahead)
    plain = (node for node in accesses if type(node.attr) is Access and not node.attr.checked)
    return _widen(function, facts, [node for node in plain if shared_root(node.args[0])], [])


def _widen(
    function: Function, facts: LaunchFacts, accesses: Sequence[Node], notes: list[tuple[Location | None, str]]
) -> Function:
    alignment = Alignment(function, facts)
    pieces = {node: list(_pieces(node, alignment)) for node in accesses if node.attr.count > 1}
    pieces = {node: counts for node, counts in pieces.items() if max(counts) > 1}
    for node, counts in pieces.items():
        notes.append((node.location, f"'{node.attr.name}': {max(counts) * node.attr.type.size}-byte {node.op}s"))
    return _Widener(function, pieces).run() if pieces else function


def _pieces(access: Node, alignment: Alignment) -> Iterator[int]:
    """The number of scalars in each instruction."""
    size, left, offset = access.attr.type.size, access.attr.count, access.args[2]
    aligned, at = alignment.of_element(access), offset.const or 0
    if offset.const is None:
        aligned = min(aligned, alignment.of(offset))
    while left:
        count = min(max(math.gcd(aligned, at) // size, 1), 1 << (left.bit_length() - 1))
        yield count
        left, at = left - count, at + count * size


class _Widener(Rewriter):
    def __init__(self, function: Function, pieces: dict[Node, list[int]]) -> None:
        super().__init__(function)
        self.pieces = pieces

    def rewrite(self, node: Node, args: list[Value]) -> Sequence[Value]:
        if node not in self.pieces:
            return super().rewrite(node, args)
        b, whole, results, first = self.b, AccessOperands.of(Node(node.op, args, (), node.attr)), list[Value](), 0
        for count in self.pieces[node]:
            access = node.attr._replace(count=count)
            offset = b.op("add", whole.offset, b.const(I32, first * access.type.size))
            operands = whole._replace(offset=offset, values=whole.values[first : first + count])
            results += b.access(node.op, Wide(*access) if count > 1 else access, operands)
            first += count
        return results


def _loads_to_join(region: Region, alignment: Alignment) -> Iterator[list[Node]]:
    """Loads within 16 aligned bytes of one element, which reach both their ends, with no write between them."""
    groups: dict[tuple[Any, ...], list[Node]] = defaultdict(list)
    stretch = 0
    for node in region.nodes:
        if node.op != "load":
            stretch += not (node.primitive.effect == "pure" or node.op == "check")
        elif node.attr.type.size == U32.size and node.args[2].const is not None and shared_root(node.args[0]) is None:
            first, end = _bytes_of(node)
            if first % U32.size == 0 and first // WIDEST == (end - 1) // WIDEST:
                groups[stretch, first // WIDEST, node.attr.checked, node.args[0], *node.args[3:]].append(node)
    for loads in groups.values():
        firsts, ends = zip(*map(_bytes_of, loads), strict=True)
        if len(loads) > 1 and max(ends) - min(firsts) == alignment.of_element(loads[0]) == WIDEST:
            yield loads


def _bytes_of(load: Node) -> tuple[int, int]:
    return load.args[2].const, load.args[2].const + load.attr.count * load.attr.type.size


class _Joiner(Rewriter):
    def __init__(self, function: Function, groups: Sequence[Sequence[Node]]) -> None:
        super().__init__(function)
        self.leaders = {load: loads[0] for loads in groups for load in loads}
        self.words: dict[Node, list[Value]] = {}

    def rewrite(self, node: Node, args: list[Value]) -> Sequence[Value]:
        if node not in self.leaders:
            return super().rewrite(node, args)
        b, (chunk, within) = self.b, divmod(node.args[2].const, WIDEST)
        if self.leaders[node] is node:
            operands = AccessOperands.of(Node("load", args, (), node.attr))._replace(
                offset=b.const(I32, chunk * WIDEST)
            )
            self.words[node] = b.access("load", Wide(*node.attr._replace(type=U32, count=4)), operands)
        words = self.words[self.leaders[node]][within // U32.size :]
        return [b.bitcast(word, node.attr.type) for word in words[: node.attr.count]]
