"""Counters: atomics whose results are used, as when threads take slots in a list.

Any order of the threads is right, but programs that grew up on Warp's serial CPU count on its order in small launches,
and on getting the same slots in every run. Both are kept wherever they cost little.
"""

from __future__ import annotations

from treadle._core.cpu import cost
from treadle._core.cpu.transforms.atomic_strategy import Updates
from treadle._core.ir import Node, Region
from treadle._core.ir.nodes import nodes_within
from treadle._core.passes.analysis.atomics import ThreadAxes, address_operands
from treadle._core.passes.analysis.effects import SHARED
from treadle._core.passes.analysis.invariance import defined_in

MOST_THREADS_IN_ORDER = 1024
_MOST_WITH_UNKNOWN_LOOPS = 128  # More may well be a fixed crew that loops over a long list.
_LONGEST_IN_ORDER = 50_000  # nanoseconds of scalar code, by the model


class Counters:
    def __init__(self, updates: Updates, axes: frozenset[int]) -> None:
        """Those that threads share, in a launch that has several threads along `axes`."""
        self._body = updates.function.body
        own = {array for array, owning in updates.owners({}).items() if owning >= axes} | {SHARED}
        self.nodes = [node for node in updates.atomics if node not in updates.unused and updates.origins[node] - own]
        self._origins = [updates.origins[node] for node in self.nodes]

    def keep_order(self, threads: int) -> bool:
        """Whether a launch is small enough to take its slots in the order of the threads."""
        if not self.nodes or threads > MOST_THREADS_IN_ORDER:
            return False
        is_known = threads <= _MOST_WITH_UNKNOWN_LOOPS or cost.is_predictable(self._body)
        return is_known and threads * cost.scalar_time(self._body) <= _LONGEST_IN_ORDER

    @property
    def depend_on_width(self) -> bool:
        """Whether a thread may come to a counter twice. In a vector, its neighbours then take slots in between."""
        in_loops = set(nodes_within(node for node in self._body.walk() if node.op == "loop"))
        once = set(self._body.walk()) - in_loops
        return not once.issuperset(self.nodes) or len(set(self._origins)) < len(self._origins)


def shared_by_lanes(updates: Updates, axis: int) -> set[Node]:
    """The counters that all lanes along an axis have in common, so that one locked addition serves a vector."""
    thread_axes, found = ThreadAxes(updates.function), set()
    for node in set(updates.atomics) - updates.unused:
        axes = thread_axes.of(address_operands(node))
        if axes is not None and axis not in axes and node.attr.operation == "add" and node.attr.type.is_int:
            found.add(node)
    return found


def elected_shares(body: Region) -> dict[Node, float]:
    """For the nodes under a test such as `if lane == 0`, the share of their weight in the cost model that is real."""
    shares: dict[Node, float] = {}
    for loop in (node for node in body.walk() if node.op == "parallel" and len(node.args) == 1):
        (lanes,) = loop.regions
        varying = defined_in(lanes)
        for branch in (node for node in lanes.walk() if node.op == "if"):
            test = branch.args[0].node
            compared = [x for x in test.args if x in varying and x.const is None] if test and test.op == "eq" else []
            if compared == [lanes.params[0]]:
                share = min(1 / (cost.trips(loop) * cost.trips(branch)), 1)
                shares.update(dict.fromkeys(branch.regions[0].walk(), share))
    return shares
