"""Speculation with bailouts, and range check elimination, in the steady state of a partitioned loop.

    j = index[i]                      j = index[i]
    b[i] = checked a[j]          ->   bail_unless(0 <= j and j + 1 < len(a))
           + checked a[j + 1]         b[i] = a[j] + a[j + 1]

Until a vector has changed anything, it can be dropped and run again in the general body. So a check up to that point
only has to bail out when it fails, and what follows may count on it. Later checks move up to that point if their
indices can be worked out by then, and a check of a loop's counter is made once, for its two ends.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from typing import NamedTuple

from treadle._core.cpu.transforms.indices import comes_from_memory
from treadle._core.ir import ACCESSES, I32, AccessOperands, Node, Region, Value
from treadle._core.ir.blocks import reachable_nodes
from treadle._core.ir.nodes import nodes_within
from treadle._core.passes.analysis.affine import along
from treadle._core.passes.analysis.counted_loops import Counter, find_counter
from treadle._core.passes.analysis.invariance import Invariance

Axis = tuple[Value, Value]
"""An index and its extent."""

_LARGEST_SHIFT = 1 << 16


class Bound(NamedTuple):
    """`base + counter + shift` is in [0, extent) for shifts from `least` to `most`, or one of `loops` is empty."""

    base: Value | None
    counter: Counter | None
    extent: Value
    loops: tuple[Counter, ...]
    least: int = 0
    most: int = 0

    @property
    def listed_range(self) -> Counter | None:
        """The counter of `for k in range(offsets[i], offsets[i + 1]): a[k]`. Even an empty range lies in `a`."""
        counter = self.counter
        if counter is None or self.loops != (counter,) or self.base is not None or self.least or self.most:
            return None
        return counter if counter.step == 1 and all(map(comes_from_memory, (counter.start, counter.stop))) else None


class Speculation:
    def __init__(self, body: Region, width: int, settled: Collection[tuple[Node, int]]) -> None:
        """`settled` has the accesses and axes that need no check anyway."""
        self._width = width
        self.proven = set(settled)
        self.early: dict[Node, list[Node]] = defaultdict(list)  # pure nodes to run ahead of a node, for its bounds
        self.bounds: dict[Node, list[Bound]] = defaultdict(list)  # to test ahead of a node
        self.checks: set[Node] = set()
        self._visit(body, set())

    def _unproven(self, node: Node) -> Iterator[tuple[int, Axis]]:
        if node.op in ACCESSES and node.attr.checked:
            operands = AccessOperands.of(node)
            axes = enumerate(zip(operands.indices, operands.array.shape, strict=True))
            yield from ((position, axis) for position, axis in axes if (node, position) not in self.proven)

    def _visit(self, region: Region, valid: set[Axis]) -> None:
        """`valid` has the axes that have been tested on the way here."""
        for position, node in enumerate(region.nodes):
            is_last = _changes_something([node])
            if is_last:
                self._test_ahead(node, region.nodes[position:], valid)
            elif node.op in ACCESSES or node.op == "loop":
                self._test_ahead(node, [node], valid)
            elif node.op == "check":
                self.checks.add(node)
            for inner in node.regions if node.op == "if" or not is_last else ():
                self._visit(inner, set(valid))
                if self._width > 1 and is_last and _changes_something(inner.nodes):
                    break  # other lanes of the vector may come to the second arm afterwards
            if is_last:
                for later in nodes_within(region.nodes[position:]):
                    self.proven.update([(later, k) for k, axis in self._unproven(later) if axis in valid])
                return

    def _test_ahead(self, first: Node, nodes: Sequence[Node], valid: set[Axis]) -> None:
        """In front of `first`, test whatever can be known there about the accesses that `nodes` are sure to make."""
        ahead = Invariance(nodes)
        shifts: dict[Bound, list[int]] = defaultdict(list)
        for access, loops in _sure_accesses(nodes, ahead, ()):
            for position, (index, extent) in self._unproven(access):
                if (index, extent) not in valid:
                    base, counter, shift = _terms(index, loops)
                    if not ahead.holds_for(extent) or (base is not None and not ahead.holds_for(base)):
                        continue
                    shifts[Bound(base, counter, extent, loops)].append(shift)
                    valid.update([] if loops else [(index, extent)])
                self.proven.add((access, position))
        for bound, each in shifts.items():
            ends = (end for loop in bound.loops for end in (loop.start, loop.stop))
            for value in filter(None, (bound.base, bound.extent, *ends)):
                self.early[first] += ahead.take_nodes_for(value)
            self.bounds[first].append(bound._replace(least=min(each), most=max(each)))


def _changes_something(nodes: Sequence[Node]) -> bool:
    reached = (reachable_nodes(node.attr) if node.op == "call" else (node,) for node in nodes_within(nodes))
    return any(node.primitive.writes and node.op != "call" for each in reached for node in each)


def _sure_accesses(
    nodes: Sequence[Node], ahead: Invariance, loops: tuple[Counter, ...]
) -> Iterator[tuple[Node, tuple[Counter, ...]]]:
    """Those outside branches, each with the counted loops around it."""
    for node in nodes:
        if node.op in ACCESSES:
            yield node, loops
        elif node.op == "loop" and (counter := find_counter(node)) is not None:
            body = node.regions[0].nodes
            breaks = [position for position, inner in enumerate(body) if inner.op == "break_if"]
            is_plain = len(breaks) == 1 and abs(counter.step) == 1 and counter.param.type is I32
            if is_plain and ahead.holds_for(counter.start, counter.stop):
                yield from _sure_accesses(body[breaks[0] :], ahead, (*loops, counter))


def _terms(index: Value, loops: Sequence[Counter]) -> tuple[Value | None, Counter | None, int]:
    """An index as `base + counter + shift`."""
    for counter in (*loops, None) if index.type is I32 else ():
        base, step, shift = along(index, counter and counter.param)
        if step == (counter is not None) and abs(shift) <= _LARGEST_SHIFT:
            return base, counter, shift
    return index, None, 0
