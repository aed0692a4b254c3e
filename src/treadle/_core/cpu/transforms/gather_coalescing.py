"""Gather coalescing: gathers of neighbouring scalars become one, in which each lane loads them all at once.

    a = faces[f, 0]         ok = faces[f, 0] and faces[f, 2] are valid in all lanes
    ...                ->   x, y, z = faces[f, 0:3] if ok
    c = faces[f, 2]         a = x if ok else faces[f, 0]; ...; c = z if ok else faces[f, 2]

So do `indices[3 * f + k]`, and `offsets[v]` with `offsets[v + 1]`. The loads have no write between them, and the first
runs whenever another does. Negative and bad indices are left to the originals, so faults stay where they were.
"""

from __future__ import annotations

import functools
from collections.abc import Hashable, Sequence

from treadle._core.cpu import cost
from treadle._core.cpu.nodes import Tested, early_or
from treadle._core.cpu.target import Target
from treadle._core.ir import BOOL, I32, U32, AccessOperands, Function, Node, Region, Value
from treadle._core.passes.analysis.affine import along
from treadle._core.passes.analysis.uniformity import Uniformity
from treadle._core.passes.rewriter import Rewriter

_LONGEST = 4  # scalars, which one lane moves with one instruction

_Group = dict[Node, int]
"""Loads in the program's order, each with the constant in its last index."""


def coalesce_gathers(function: Function, target: Target) -> Function:
    """Takes a scheduled function."""
    bodies = [node.regions[0] for node in function.body.walk() if node.op == "lanes" and node.attr.width > 1]
    groups = [group for body in bodies for group in _Finder(body, target).groups if len(set(group.values())) > 1]
    return _Coalescer(function, groups).run() if groups else function


def _is_candidate(node: Node) -> bool:
    if node.op != "load" or not (node.attr.count == 1 and node.attr.checked and node.attr.ndim and node.results):
        return False
    array, offset, indices, _ = AccessOperands.of(node)
    is_dense = array.strides[-1].const == node.attr.type.size == 4 and offset.const == 0
    return is_dense and all(index.type is I32 for index in indices)


class _Finder:
    def __init__(self, body: Region, target: Target) -> None:
        self.groups: list[_Group] = []
        self._target = target
        if sum(map(_is_candidate, body.walk())) > 1:
            self._uniformity = Uniformity(body, {body.params[0]: 1})
            self._visit(body, {})

    def _visit(self, region: Region, outer: dict[Hashable, list[_Group]]) -> bool:
        """`outer` has the groups that are still open. Tells whether the region may write."""
        open_groups, has_written = {key: groups[:] for key, groups in outer.items()}, False
        for node in region.nodes:
            if node.regions:  # A loop's later trips come after its writes, and it may be waiting for another thread's.
                writes = sum(self._visit(inner, open_groups if node.op == "if" else {}) for inner in node.regions) > 0
            else:
                writes = node.primitive.writes or node.op == "call"
            if writes:
                open_groups, has_written = {}, True
            elif _is_candidate(node) and self._gathers(node):
                self._add(node, open_groups)
        return has_written

    def _gathers(self, load: Node) -> bool:
        # With AVX2 a row takes several permutations, and one gather of neighbours beats those of each.
        tests = (cost.window_registers, *[cost.is_permuted] * self._target.has_mask_registers)
        is_picked = any(test(load, self._uniformity, self._target) for test in tests)
        return cost.is_lane_by_lane(load, self._uniformity) and not is_picked

    def _add(self, load: Node, open_groups: dict[Hashable, list[_Group]]) -> None:
        array, _, (*rows, index), _ = AccessOperands.of(load)
        base, _, shift = along(index, None)
        groups = open_groups.setdefault((array, load.attr.type, *rows, base), [])
        for group in groups:
            if all(abs(shift - other) < _LONGEST for other in group.values()):
                group[load] = shift
                return
        groups.append({load: shift})
        self.groups.append(groups[-1])


class _Coalescer(Rewriter):
    def __init__(self, function: Function, groups: Sequence[_Group]) -> None:
        super().__init__(function)
        self.led_by = {next(iter(group)): group for group in groups}
        self.early: dict[Node, tuple[Value, Value]] = {}  # whether it was made, and its result

    def rewrite(self, node: Node, args: list[Value]) -> Sequence[Value]:
        if node in self.led_by:
            self.load_all(node, args)
        if node not in self.early:
            return super().rewrite(node, args)
        was_made, result = self.early[node]
        return early_or(self.b, was_made, [result], lambda: self.b.rebuild(node, args))

    def load_all(self, first: Node, args: list[Value]) -> None:
        b, group, operands = self.b, self.led_by[first], AccessOperands.of(Node("load", args, (), first.attr))
        low = min(group.values())
        count = max(group.values()) - low + 1
        (*rows, index), (*heights, length) = operands.indices, operands.array.shape
        indices = *rows, b.op("add", index, low - group[first])
        limits = *heights, b.op("max", b.op("sub", length, count - 1), 0)
        tests = [b.op("lt", b.cast(x, U32), b.cast(limit, U32)) for x, limit in zip(indices, limits, strict=True)]
        (is_safe,) = b.append("lowest_lane", (functools.reduce(functools.partial(b.op, "and"), tests),), (BOOL,))
        access, whole = Tested(*first.attr)._replace(count=count, checked=False), operands._replace(indices=indices)
        results = b.branch(is_safe, lambda: b.access("load", access, whole), lambda: [b.zero(access.type)] * count)
        self.early.update({load: (is_safe, results[shift - low]) for load, shift in group.items()})
