"""Finds which values are left as they were in the lanes that do not run, so that only the innermost branch blends.

    for j in near(i):              total = blend(mask of the inner arm, total + x, total)
        if j != i:           ->
            if is_close(j):        The outer branch and the loop take that as it is.
                total += x

`control.py` emits what this describes.
"""

from __future__ import annotations

import functools
from collections.abc import Set
from typing import NamedTuple

from treadle._core.ir import Node, Region, Value

_MOST_UNGUARDED = 12  # pure nodes in an arm that cost less to run than to skip


def is_arithmetic(node: Node) -> bool:
    return node.primitive.effect == "pure" and not node.op.startswith(("buffer", "lookup"))


def is_guarded(arm: Region) -> bool:
    """Whether it is skipped when no lane takes it."""
    return len(arm.nodes) > _MOST_UNGUARDED or not all(map(is_arithmetic, arm.nodes))


class Update(NamedTuple):
    """A result of a divergent `if` that one guarded arm changes."""

    arm: int
    old: Value  # what the other arm yields
    needs_blend: bool  # No branch or loop inside the arm has made it.


class IdleLanes:
    def __init__(self, divergent: Set[Node]) -> None:
        self._divergent = divergent
        self._nodes = functools.cache(lambda region: frozenset(region.nodes))
        self._before = functools.cache(self._find_before)

    def update(self, branch: Node, position: int) -> Update | None:
        for arm, (own, other) in enumerate((branch.regions, branch.regions[::-1])):
            new, old = own.yields[position], other.yields[position]
            if old.node not in self._nodes(other) and not (old.undefined or new.undefined) and is_guarded(own):
                return Update(arm, old, self._origin(new, self._nodes(own)) is not old)
        return None

    def is_settled(self, loop: Node, position: int) -> bool:
        """Whether the lanes that leave a divergent loop keep this result in its state."""
        return self._before(loop, position) is not None

    def _origin(self, value: Value | None, nodes: Set[Node]) -> Value | None:
        """The value from outside some nodes that this one equals in the lanes that do not run them."""
        while value is not None and (node := value.node) is not None and node in nodes:
            value = self._before(node, node.results.index(value)) if node.regions else None
        return value

    def _find_before(self, node: Node, position: int) -> Value | None:
        if node.op == "loop":
            return self._before_loop(node, position)
        if node.op != "if":
            return None
        if node in self._divergent:
            update = self.update(node, position)
            return update and update.old
        first, second = (self._origin(arm.yields[position], self._nodes(arm)) for arm in node.regions)
        return first if first is second else None

    def _before_loop(self, loop: Node, position: int) -> Value | None:
        body = loop.regions[0]
        breaks = [at for at, node in enumerate(body.nodes) if node.op == "break_if"]
        source, *others = {body.nodes[at].args[1 + position] for at in breaks} or [None]
        if others or source not in body.params:
            return None
        at = body.params.index(source)
        is_kept = self._origin(body.yields[at], frozenset(body.nodes[breaks[-1] :])) is source
        return loop.args[at] if is_kept else None
