"""Bufferisation by coalescing: buffers are immutable values, and share storage wherever an update can happen in place.

b = buffer_insert a, i, x     # `a` is dead     ->   storage[i] = x
c = buffer_insert b, j, y     # `b` is read later    other = copy of storage; other[j] = y
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Sequence

from treadle._core.ir import BufferType, Function, Region, Value
from treadle._core.passes.analysis.invariance import defined_in


def assign_storage(function: Function) -> dict[Value, Value]:
    """Maps each buffer value to the one that stands for its storage. Values that are needed at once never share."""
    analysis = _Interference()
    body = function.body
    if not _buffers(defined_in(body)):
        return {}
    analysis.define(body.params, analysis.region(body, set()))
    groups = {value: {value} for value in analysis.defined}
    for first, second in analysis.updates + analysis.moves:
        one, other = sorted((groups[first], groups[second]), key=len)
        if one is not other and all(analysis.conflicts[value].isdisjoint(other) for value in one):
            other |= one
            groups.update(dict.fromkeys(one, other))
    leaders: dict[int, Value] = {}
    return {value: leaders.setdefault(id(group), value) for value, group in groups.items()}


def _buffers(values: Iterable[Value]) -> list[Value]:
    return [value for value in values if isinstance(value.type, BufferType) and not value.undefined]


class _Interference:
    def __init__(self) -> None:
        self.defined: list[Value] = []  # in an order that is the same in every process, as that of a set is not
        self.conflicts: dict[Value, set[Value]] = defaultdict(set)
        self.updates: list[tuple[Value, Value]] = []  # pairs that had better share, the more urgent kind first
        self.moves: list[tuple[Value, Value]] = []

    def define(self, values: Sequence[Value], live: set[Value]) -> None:
        defined = _buffers(values)
        self.defined += defined
        for value in defined:
            self.conflicts[value] |= (live | set(defined)) - {value}
            for other in live - {value}:
                self.conflicts[other].add(value)
        live.difference_update(defined)

    def move(self, targets: Sequence[Value], sources: Sequence[Value]) -> None:
        self.moves += [pair for pair in zip(targets, sources, strict=True) if len(_buffers(pair)) == 2]

    def region(self, region: Region, live_after: set[Value]) -> set[Value]:
        """The buffers that are needed on entering `region`."""
        live = live_after | set(_buffers(region.yields))
        for node in reversed(region.nodes):
            self.define(node.results, live)
            if node.op == "if":
                live = self.region(node.regions[0], live) | self.region(node.regions[1], live)
                for arm in node.regions:
                    self.move(node.results, arm.yields)
            elif node.op == "loop":
                body = node.regions[0]
                live = self.region(body, live | _outside_uses(body))
                self.define(body.params, live)
                self.move(body.params, body.yields)
                for inner in body.nodes:
                    if inner.op == "break_if":
                        self.move(node.results, inner.args[1:])
                self.move(body.params, node.args)
            elif node.regions:  # runs its body many times, and hands on no buffer
                live = self.region(node.regions[0], live | _outside_uses(node.regions[0]))
            elif node.op == "buffer_insert" and not node.args[0].undefined:
                self.updates.append((node.results[0], node.args[0]))
            live.update(_buffers(node.args))
        return live


def _outside_uses(body: Region) -> set[Value]:
    used = set(body.yields)
    for node in body.walk():
        used.update(node.args)
        for region in node.regions:
            used.update(region.yields)
    return set(_buffers(used - defined_in(body)))
