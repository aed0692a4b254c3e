"""What the passes and back ends share about blocks of cooperating threads.

The lanes of a block run in lockstep as far as `barrier` and `parallel` can tell: those that take a branch, or go round
a loop again, meet at such a node without the others, who wait where the paths join. Only `converge` insists that every
lane which has not retired is there.

A pointer into shared memory never passes through an `if` or a `loop`, so once calls are inlined `shared_root` finds its
`shared` node. The memory starts out undefined if all lanes reach that node, and as zeros otherwise.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import NamedTuple

from treadle._core.ir.builder import Builder
from treadle._core.ir.nodes import Access, AccessOperands, ArrayView, Function, Node, Region, Value
from treadle._core.ir.primitives import ACCESSES
from treadle._core.ir.scalars import I32, I64, PTR, Number, ScalarType

IN_WARPS = frozenset(("shuffle", "ballot"))
COOPERATIVE = IN_WARPS | {"shared", "barrier", "parallel", "converge", "active_lanes"}
BLOCK_PRIMITIVES = COOPERATIVE | {"lane", "block", "retire", "place"}

DIVERGENCE_MESSAGE = "only {{0}} of the {{1}} running lanes of block {{2}} reached {operation}, which needs all of them"


class TileLayout(NamedTuple):
    dtype: str
    shape: tuple[int, ...]
    strides: tuple[int, ...]  # in elements


class Routine(Function):
    """A whole tile operation, such as a product or a factorisation. It has no results, and a pointer for each tile."""

    __slots__ = ("tiles",)

    def __init__(self, name: str, body: Region, tiles: tuple[TileLayout, ...] = ()) -> None:
        super().__init__(name, body, inline=True)
        self.tiles = tiles  # for a back end that calls a library instead


def reachable_nodes(function: Function) -> Iterator[Node]:
    """Every node of a function and, once each, of all that it calls."""
    functions, seen = [function], {function}
    for current in functions:
        for node in current.body.walk():
            yield node
            if node.op == "call" and node.attr not in seen:
                seen.add(node.attr)
                functions.append(node.attr)


def uses_blocks(function: Function) -> bool:
    return any(node.op in BLOCK_PRIMITIVES for node in reachable_nodes(function))


def cooperates(function: Function) -> bool:
    """Whether the passes over blocks have to see inside it."""
    return any(x.op in BLOCK_PRIMITIVES or (x.op == "native" and x.attr.cooperates) for x in reachable_nodes(function))


def cooperating_snippets(function: Function) -> set[Node]:
    """The `native` nodes in which lanes may wait for each other. Inside a `parallel` there are no lanes."""
    natives = {node for node in function.body.walk() if node.op == "native" and node.attr.cooperates}
    loops = (node for node in function.body.walk() if node.op == "parallel")
    return natives and natives.difference(*(loop.regions[0].walk() for loop in loops))


def pointer_root(pointer: Value) -> Value:
    """The pointer from which this one is an offset."""
    while pointer.node is not None and pointer.node.op == "ptr_add":
        pointer = pointer.node.args[0]
    return pointer


def shared_root(pointer: Value) -> Node | None:
    """The `shared` node whose memory a pointer leads into, if any."""
    node = pointer_root(pointer).node
    return node if node is not None and node.op == "shared" else None


def tile_of(node: Node) -> Node | None:
    """The `shared` node, if this is an access to its memory."""
    return shared_root(node.args[0]) if node.op in ACCESSES else None


def arms_in_order(branch: Node) -> tuple[int, int]:
    """The order in which a block takes the arms of an `if`: lanes that retire do so before the others are counted."""
    retires = any(node.op == "retire" for node in branch.regions[1].walk())
    return (1, 0) if retires and any(node.op in ("converge", "call") for node in branch.regions[0].walk()) else (0, 1)


def reduction_identity(reduction: str, type: ScalarType) -> Number:
    """The result of a reduction over no runs."""
    if reduction in ("min", "max") and type.is_float:
        return math.nan  # It loses to every number, and a reduction of nothing but NaNs keeps it.
    if reduction in ("min", "max"):
        largest = (1 << (type.bits - type.signed)) - 1
        return type.convert(largest if reduction == "min" else ~largest)
    return type.convert({"mul": 1, "and": -1}.get(reduction, 0))


class SharedScalars:
    """A row of scalars in shared memory, reached without index checks."""

    def __init__(self, data: Value, type: ScalarType, length: int) -> None:
        self.type = type
        self.view = ArrayView(data, Value(PTR, const=0), (Value(I32, const=length),), (Value(I64, const=type.size),))

    @classmethod
    def allocate(cls, b: Builder, type: ScalarType, length: int) -> SharedScalars:
        return cls(b.append("shared", (), (PTR,), type.size * length)[0], type, length)

    def _access(self, b: Builder, op: str, index: Value | int, *values: Value) -> list[Value]:
        position = index if isinstance(index, Value) else b.const(I32, index)
        access = Access("shared", 1, self.type, 1, "add" if op == "atomic" else "", checked=False)
        return b.access(op, access, AccessOperands(self.view, b.const(I32, 0), (position,), values))

    def read(self, b: Builder, index: Value | int) -> Value:
        return self._access(b, "load", index)[0]

    def write(self, b: Builder, index: Value | int, value: Value) -> list[Value]:
        return self._access(b, "store", index, value)

    def add(self, b: Builder, index: Value | int, value: Value) -> Value:
        """Atomically; gives the old value."""
        return self._access(b, "atomic", index, value)[0]


def lane_id(b: Builder) -> Value:
    return b.append("lane", (), (I32,))[0]


def block_id(b: Builder) -> Value:
    return b.append("block", (), (I64,))[0]


def launch_extent(b: Builder, axis: int) -> Value:
    return b.append("launch_dim", (), (I32,), axis)[0]


def mark_returns(body: Region, target: Region) -> None:
    """Put a `retire` before each exit to `target`, which ends the kernel, if `body` counts running lanes."""
    if any(node.op == "converge" for node in reachable_nodes(Function("kernel", body))):
        for node in body.walk():
            for region in node.regions:
                if region.target is target and region is not target:
                    region.nodes.append(Node("retire", (), (), location=node.location))
