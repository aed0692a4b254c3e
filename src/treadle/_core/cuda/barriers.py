"""Barrier insertion. A `parallel` loop means a barrier on each side; only those between conflicting accesses are made.

parallel k: t[k] = a[k]           parallel k: t[k] = a[k]
parallel k: u[k] = b[k]      ->   parallel k: u[k] = b[k]
parallel k: c[k] = t[k + 1]       barrier; parallel k: c[k] = t[k + 1]
"""

from __future__ import annotations

from typing import NamedTuple

from treadle._core.cuda.facts import ArrayFacts
from treadle._core.cuda.tiles.allocation import Allotment
from treadle._core.cuda.tiles.nodes import BlockTarget, in_registers, placed
from treadle._core.ir import ACCESSES, Function, Node, Region, Value
from treadle._core.ir.blocks import pointer_root, shared_root
from treadle._core.ir.nodes import nodes_within
from treadle._core.passes.blocks.footprint import escaped_roots
from treadle._core.passes.rewriter import clone


class _Use(NamedTuple):
    # A tile that no unknown pointer reaches, the pointer of an array that overlaps no other, or None for any array.
    memory: Allotment | Value | None
    writes: bool
    in_parallel: bool
    raw: Node | None = None  # the tile, if a lane reaches it in the library's code, which has its own barriers


_Uses = frozenset[_Use]
_NOTHING: _Uses = frozenset()


def insert_barriers(function: Function, target: BlockTarget, repeats: bool, lends_memory: bool) -> Function:
    """The function's lanes are in lockstep, and its tiles have their places. Afterwards, `parallel` does not wait.

    If it `repeats`, the same threads go on to another block, in the same shared memory.
    """
    function = clone(function)
    planner = _Planner(escaped_roots(function), target.arrays_of(function))
    pending = planner.region(function.body, _NOTHING, [])
    if repeats and (planner.escaped or lends_memory or planner.would_change(function.body, pending)):
        function.body.nodes.append(Node("barrier", (), ()))
    for node, region in planner.fenced.items():
        region.nodes.insert(region.nodes.index(node), Node("barrier", (), (), location=node.location))
    for node, region in planner.barriers.items():
        if node not in planner.needed and node.attr is None:
            region.nodes.remove(node)
    return function


def _is_cooperative(node: Node) -> bool:
    return any(inner.primitive.waits for inner in nodes_within([node]))


def _conflict(earlier: _Use, later: _Use) -> bool:
    if not (earlier.writes or later.writes):
        return False
    if isinstance(earlier.memory, Allotment) or isinstance(later.memory, Allotment):
        if not (isinstance(earlier.memory, Allotment) and isinstance(later.memory, Allotment)):
            return False
        return earlier.memory.overlaps(later.memory) and (later.raw is None or later.raw is not earlier.raw)
    # Races among the lanes' own accesses to arrays are the program's.
    may_meet = earlier.memory is later.memory or None in (earlier.memory, later.memory)
    return may_meet and (earlier.in_parallel or later.in_parallel)


class _Planner:
    """Walks only regions that the whole block runs, carrying the uses of memory since the last barrier."""

    def __init__(self, escaped: set[Node | None], arrays: dict[Value, ArrayFacts]) -> None:
        self.escaped, self.arrays = escaped, arrays
        self.fenced: dict[Node, Region] = {}  # the nodes that need a barrier in front, and where they are
        self.barriers: dict[Node, Region] = {}  # that the function has already
        self.needed: set[Node] = set()  # those of them that may follow a use of memory

    def would_change(self, body: Region, pending: _Uses) -> bool:
        """Whether the barriers would not do if the body started with these uses of shared memory."""
        again = _Planner(self.escaped, self.arrays)
        again.fenced = dict(self.fenced)
        again.region(body, frozenset(use for use in pending if isinstance(use.memory, Allotment)), [])
        return len(again.fenced) > len(self.fenced) or not again.needed <= self.needed

    def region(self, region: Region, pending: _Uses, at_breaks: list[_Uses]) -> _Uses:
        for node in region.nodes:
            if node.op == "barrier":
                self.barriers[node] = region
                self.needed.update([node] if pending else ())
                pending = _NOTHING
            elif node.op == "wait_for_copies":  # A barrier comes next.
                pending |= {_Use(None, True, False)}
            elif node.op == "shared":  # In a loop, it is a new tile in the old one's place.
                pending = frozenset(use._replace(raw=None) if use.raw is node else use for use in pending)
            elif node.op == "break_if":
                at_breaks.append(pending)
            elif node.op == "if" and _is_cooperative(node):
                pending = self.region(node.regions[0], pending, []) | self.region(node.regions[1], pending, [])
            elif node.op == "loop" and _is_cooperative(node):
                pending = self.loop(node.regions[0], pending)
            else:
                pending = self.step(node, region, pending)
        return pending

    def loop(self, body: Region, entering: _Uses) -> _Uses:
        while True:
            at_breaks: list[_Uses] = []
            again = self.region(body, entering, at_breaks)
            if again <= entering:
                return _NOTHING.union(*at_breaks)
            entering |= again

    def step(self, node: Node, region: Region, pending: _Uses) -> _Uses:
        uses, is_parallel = set(), node.op == "parallel"
        for inner in nodes_within([node]):
            if inner.primitive.opaque:
                uses.add(_Use(None, True, is_parallel))
            elif inner.op in ACCESSES and not in_registers(inner.args[0]):
                root, pointer, writes = shared_root(inner.args[0]), pointer_root(inner.args[0]), inner.primitive.writes
                known = self.arrays.get(pointer, ArrayFacts())
                if root is not None and root not in self.escaped:
                    uses.add(_Use(root.attr, writes, is_parallel, None if is_parallel or inner.attr.checked else root))
                elif not known.constant:
                    uses.add(_Use(pointer if known.apart else None, writes, is_parallel))
        if node in self.fenced or any(_conflict(earlier, later) for earlier in pending for later in uses):
            self.fenced[node] = region
            pending = _NOTHING
        if is_parallel and placed(node).is_ahead:  # Its pipeline keeps the other lanes off the buffer that it fills.
            uses = {use for use in uses if not use.writes}
        return pending | uses
