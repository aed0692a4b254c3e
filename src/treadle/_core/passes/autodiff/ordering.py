"""Decides whether one access of a thread can touch the same memory as an earlier one."""

from __future__ import annotations

import bisect
from collections.abc import Collection

from treadle._core.ir import ACCESSES, PRIMITIVES, AccessOperands, Function, Node, Region, Value
from treadle._core.ir.blocks import shared_root
from treadle._core.ir.folding import made_by
from treadle._core.ir.primitives import WRITING_ACCESSES
from treadle._core.passes.analysis.affine import affine
from treadle._core.passes.autodiff.indices import Signs
from treadle._core.passes.autodiff.preparation import FORWARD


class Ordering:
    """Takes a prepared function, and the positions of its integer parameters that may be negative."""

    def __init__(self, function: Function, negative: Collection[int] = ()) -> None:
        self.paths: dict[Node, tuple[tuple[Node, Region], ...]] = {}  # the regions around a node, outermost first
        self.writes: list[Node] = []  # of the forward pass
        self.backward_only: set[Node] = set()  # in a declared replay or adjoint
        self._signs = Signs(function, negative)
        self._positions: dict[Node, int] = {}
        self._barriers: list[int] = []  # their positions
        self._synchronised: set[Node] = set()  # the nodes around them
        self._loops: dict[Value, frozenset[Node]] = {}  # those that may change each value
        self._visit(function.body, (), frozenset(), forward=True)

    def _visit(
        self, region: Region, path: tuple[tuple[Node, Region], ...], loops: frozenset[Node], forward: bool
    ) -> None:
        self._loops.update(dict.fromkeys(region.params, loops))
        for node in region.nodes:
            self.paths[node], self._positions[node] = path, len(self._positions)
            changing = loops
            if PRIMITIVES[node.op].effect == "pure":
                changing = frozenset().union(*(self._loops.get(arg, ()) for arg in node.args))
            self._loops.update(dict.fromkeys(node.results, changing))
            if node.primitive.waits:
                self._barriers.append(self._positions[node])
                self._synchronised.update(outer for outer, _ in path)
            if not forward:
                self.backward_only.add(node)
            elif node.op in WRITING_ACCESSES:
                self.writes.append(node)
            for number, inner in enumerate(node.regions):
                runs_forward = forward and (node.op != "scope" or number == FORWARD)
                self._visit(inner, (*path, (node, inner)), loops | {node} if node.op == "loop" else loops, runs_forward)

    def may_follow(self, first: Node, second: Node, within: Node | None = None) -> bool:
        """Whether `second` may reach bytes that `first` reached earlier, in the same run of `within` if that is given.

        Both are taken to be in the same memory. Across a barrier, the earlier access may be another thread's.
        """
        if _separate_components(first, second):
            return False
        looking = within is None
        for (outer, region), (other, other_region) in zip(self.paths[first], self.paths[second], strict=False):
            if outer is not other:
                break
            if outer.op == "if" and region is not other_region and outer not in self._synchronised:
                return False
            if (
                looking
                and outer.op == "loop"
                and (outer in self._synchronised or self._meet_later(first, second, outer))
            ):
                return True
            looking |= outer is within
        start, end = self._positions[first], self._positions[second]
        if end <= start:
            return False
        is_across_barrier = bisect.bisect(self._barriers, start) != bisect.bisect(self._barriers, end)
        return is_across_barrier or all(gap == 0 for _, gap in self._comparable_axes(first, second))

    def may_precede(self, first: Node, second: Node) -> bool:
        """Whether a thread may run `first` and later `second`, whatever they reach."""
        loops = {outer for outer, _ in self.paths[first] if outer.op in ("loop", "parallel")}
        shares_loop = any(outer in loops for outer, _ in self.paths[second])
        return shares_loop or self._positions[first] < self._positions[second]

    def _meet_later(self, first: Node, second: Node, loop: Node) -> bool:
        """Whether `second` may reach what `first` did in an earlier iteration."""
        array = AccessOperands.of(first).array
        if any(loop in self._loops.get(value, ()) for value in (array.data, *array.strides)):
            return True
        steps = {}
        for param, following in zip(loop.regions[0].params, loop.regions[0].yields, strict=True):
            if (added := made_by(following, "add")) and added[0] is param and added[1].const is not None:
                steps[param] = added[1].const
        for terms, gap in self._comparable_axes(first, second):
            if all(term in steps or loop not in self._loops[term] for term in terms):
                step = sum(n * steps.get(term, 0) for term, n in terms.items())
                if (gap % step != 0 or -gap // step < 1) if step else gap != 0:
                    return False
        return True

    def _comparable_axes(self, first: Node, second: Node) -> list[tuple[dict[Value, int], int]]:
        """For each axis on which the two indices differ by a constant: their common terms, and that constant."""
        one, other = AccessOperands.of(first), AccessOperands.of(second)
        if one.array.data is not other.array.data or one.array.strides != other.array.strides:
            return []
        axes, is_tile = [], shared_root(one.array.data) is not None
        for x, y, stride in zip(map(affine, one.indices), map(affine, other.indices), one.array.strides, strict=True):
            if x.terms == y.terms and stride.const != 0:
                signs = {self._signs.of_index(index, is_tile) for index in (x, y)}
                if signs == {False} or (signs == {True} and not x.terms):  # Negative ones count from the end.
                    axes.append((x.terms, y.constant - x.constant))
        return axes


def _separate_components(first: Node, second: Node) -> bool:
    assert first.op in ACCESSES and second.op in ACCESSES
    one, other = first.args[2].const, second.args[2].const
    if first.args[0] is not second.args[0] or one is None or other is None:
        return False
    strides = [AccessOperands.of(node).array.strides[-1:] for node in (first, second)]
    is_fixed = any(stride.const is not None for last in strides for stride in last)
    if is_fixed and strides[0] != strides[1] and shared_root(first.args[0]) is None:
        return False  # An array that is made from an address may have elements of another size.
    return bool(
        one + first.attr.count * first.attr.type.size <= other
        or other + second.attr.count * second.attr.type.size <= one
    )
