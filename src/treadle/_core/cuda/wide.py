"""Wide accesses: neighbouring scalars of an element move in one instruction, where their address is aligned for it.

load 6 floats at a multiple of 16   ->   load 16 bytes; load 8 bytes
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from typing import Any

from treadle._core.cuda.alignment import Alignment
from treadle._core.cuda.facts import LaunchFacts
from treadle._core.ir import I32, Access, AccessOperands, Function, Location, Node, Value
from treadle._core.ir.blocks import shared_root
from treadle._core.passes.rewriter import Rewriter


class Wide(Access):
    """Of a load or store of 2, 4, 8 or 16 bytes, in any memory, whose address is a multiple of that size."""

    __slots__ = ()

    def _replace(self, **changes: Any) -> Any:
        """A part of one, as dead code elimination leaves, may lie anywhere."""
        changed = Access(*self)._replace(**changes)
        return Wide(*changed) if (changed.type, changed.count) == (self.type, self.count) else changed


def widen_accesses(function: Function, facts: LaunchFacts, notes: list[tuple[Location | None, str]]) -> Function:
    alignment = Alignment(function, facts)
    accesses = (node for node in function.body.walk() if node.op in ("load", "store") and node.attr.count > 1)
    pieces = {node: list(_pieces(node, alignment)) for node in accesses if shared_root(node.args[0]) is None}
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
