"""Who else touches the address of an atomic, and can the kernel tell when the update is made?

atomic_add(total, 0, x)              the address follows from the arguments, and `total` is only reduced
k = atomic_add(count, 0, 1)          its result is used, so it has to be made now
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping, Sequence

from treadle._core.ir import AccessOperands, ArrayParameter, Function, Node, Value
from treadle._core.passes.analysis.effects import Origin, access_origins, count_uses
from treadle._core.passes.analysis.invariance import is_movable
from treadle._core.passes.analysis.races import lane_counts, owning_axes

REDUCTIONS = frozenset(("add", "min", "max", "and", "or", "xor"))


class ThreadAxes:
    """Finds the values that follow from the arguments and the thread's index alone."""

    def __init__(self, function: Function) -> None:
        self.axes: dict[Value, frozenset[int]] = dict.fromkeys(function.body.params, frozenset())
        for node in function.body.walk():
            if node.op == "tid":
                self.axes[node.results[0]] = frozenset([node.attr])
            elif is_movable(node) and (axes := self.of(node.args)) is not None:
                self.axes[node.results[0]] = axes

    def of(self, values: Sequence[Value]) -> frozenset[int] | None:
        """The axes of the index that these values depend on, or None if they depend on more than that."""
        axes: frozenset[int] = frozenset()
        for value in values:
            if value.const is None:
                if value not in self.axes:
                    return None
                axes |= self.axes[value]
        return axes


def address_operands(node: Node) -> list[Value]:
    return AccessOperands.of(node)._replace(values=()).flatten()


class Atomics:
    def __init__(
        self,
        function: Function,
        arrays: Sequence[ArrayParameter],
        known_owners: Mapping[ArrayParameter, frozenset[int]] | None = None,
    ) -> None:
        """`known_owners` has what `owners` gave before blocks were rewritten, which hides it."""
        self.function = function
        self.arrays = arrays
        self._known_owners = known_owners or {}
        self.origins = access_origins(function, arrays)
        self.atomics = [node for node in self.origins if node.op == "atomic"]
        self.accesses: dict[Origin, list[Node]] = defaultdict(list)
        for node, origins in self.origins.items():
            for origin in origins:
                self.accesses[origin].append(node)
        uses = count_uses(function) if self.atomics else {}
        self.unused = {node for node in self.atomics if not any(result in uses for result in node.results)}

    def owners(self, lane_axes: Mapping[int, int]) -> dict[ArrayParameter, frozenset[int]]:
        """For each array with atomics, the axes along which threads never meet in them. See `lane_counts`."""
        counts = lane_counts(self.function, lane_axes)
        atomics = {array: [node for node in self.accesses[array] if node.op == "atomic"] for array in self.arrays}
        return {
            array: owning_axes(self.function, array, nodes, counts) | self._known_owners.get(array, frozenset())
            for array, nodes in atomics.items()
            if nodes
        }

    def is_only_reduced(self, array: ArrayParameter) -> bool:
        """Whether nothing in the kernel can tell in which order, or how late, the array is updated."""
        nodes = self.accesses[array]
        if self.accesses[None] or not all(node in self.unused and len(self.origins[node]) == 1 for node in nodes):
            return False
        if not all(node.attr.operation in REDUCTIONS and node.attr.type.size >= 4 for node in nodes):
            return False
        if len({node.attr.operation for node in nodes}) == 1:
            return True
        operations: dict[tuple[int, ...], str] = {}  # such as a minimum in [0] and a maximum in [1]
        for node in nodes:
            indices = tuple(index.const for index in AccessOperands.of(node).indices)
            fixed = node.args[0].node is None and all(index is not None and index >= 0 for index in indices)
            if not fixed or operations.setdefault(indices, node.attr.operation) != node.attr.operation:
                return False
        return True
