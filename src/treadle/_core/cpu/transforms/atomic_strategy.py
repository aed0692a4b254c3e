"""Privatisation and reduction recognition: sorts atomics by who else may touch their memory, and so by their cost.

atomic_add(total, 0, x)   ->   summed in registers, and committed once
atomic_add(a, i, x)       ->   a[i] += x, since thread i owns a[i]
"""

from __future__ import annotations

import enum

from treadle._core.cpu.launch.variant import Variant
from treadle._core.ir import AccessOperands, ArrayParameter, Node
from treadle._core.passes.analysis.atomics import Atomics, ThreadAxes, address_operands
from treadle._core.passes.analysis.effects import SHARED


class Update(enum.Enum):
    ACCUMULATED = "many threads share the address and none looks at it, so they combine their values first"
    PRIVATE = "no other worker touches the address"
    CONTENDED = "other workers may touch the address"


class Updates(Atomics):
    def classify(self, variant: Variant) -> dict[Node, Update]:
        kinds = {node: Update.PRIVATE if self.origins[node] <= {SHARED} else Update.CONTENDED for node in self.atomics}
        if not kinds:
            return kinds
        thread_axes, own_nodes = ThreadAxes(self.function), set(self.function.body.walk())
        owners, writes_anywhere = self.owners({}), any(node.primitive.writes for node in self.accesses[None])
        for position, array in enumerate(self.arrays):
            atomics = [node for node in self.accesses[array] if node.op == "atomic"]
            if position in variant.aliased or not atomics:
                continue
            if owners[array].issuperset(variant.divided_axes) and not writes_anywhere:
                kinds.update(dict.fromkeys(atomics, Update.PRIVATE))
            if not owners[array].issuperset(variant.axes) and self.is_only_reduced(array):
                for node in filter(own_nodes.__contains__, atomics):
                    axes = thread_axes.of(address_operands(node))
                    if axes is not None and axes.isdisjoint(variant.inner_axes):
                        kinds[node] = Update.ACCUMULATED
        return kinds

    def sums(self, variant: Variant) -> set[Node]:
        """The additions to arrays that the launch only adds to."""
        arrays = (array for position, array in enumerate(self.arrays) if position not in variant.aliased)
        groups = (self.accesses[array] for array in arrays if self.is_only_reduced(array))
        return {node for nodes in groups if {x.attr.operation for x in nodes} == {"add"} for node in nodes}

    def summed_type(self, array: ArrayParameter) -> str | None:
        """The name of the array's scalar type, if the kernel does nothing but add to its elements."""
        nodes = self.accesses[array]
        if not self.is_only_reduced(array) or {node.attr.operation for node in nodes} != {"add"}:
            return None
        type, covered = nodes[0].attr.type, set[int]()
        for node in nodes:
            offset = AccessOperands.of(node).offset.const
            if node.attr.type is not type or offset is None:
                return None
            covered.update(range(offset, offset + node.attr.count * type.size, type.size))
        return type.name if len(covered) * type.size == array.element_size else None
