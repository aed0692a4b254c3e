"""Known low bits: the largest power of two, up to 16, that is sure to divide an integer or an address.

a.data + (4 * i) * 4     16, if the launch's facts say that of a.data
"""

from __future__ import annotations

import math

from treadle._core.cuda.facts import WIDEST, LaunchFacts
from treadle._core.ir import BOOL, AccessOperands, Function, Node, Value
from treadle._core.passes.analysis.counted_loops import find_counter

_OF_THE_LEAST = frozenset(("add", "sub", "neg", "ptr_add", "or", "xor", "min", "max", "lowest_lane", "cast", "bitcast"))


class Alignment:
    """Of the values of a kernel's own function, at any stage."""

    def __init__(self, function: Function, facts: LaunchFacts) -> None:
        params, self._known = function.body.params, dict[Value, int]()
        for array, known in facts.arrays:
            for position in (array.data, *array.strides[: len(array.strides) - known.dense]):
                self._known[params[position]] = max(known.alignment, self.of(params[position]))
        for node in function.body.walk():
            if node.op == "loop" and (counter := find_counter(node)):
                self._known[counter.param] = math.gcd(self.of(counter.start), counter.step)
            elif len(node.results) == 1 and _has_bits(node.results[0]):
                self._known[node.results[0]] = self._derive(node)

    def of(self, value: Value) -> int:
        if value.const is not None and _has_bits(value):
            return math.gcd(WIDEST, value.const)
        return self._known.get(value, 1)

    def of_element(self, access: Node) -> int:
        """Of the element that an access reaches, without its offset into that."""
        array, _, indices, _ = AccessOperands.of(access)
        found = self.of(array.data)
        for index, extent, stride in zip(indices, array.shape, array.strides, strict=True):
            may_wrap = access.attr.checked and (index.const is None or index.const < 0)
            found = min(found, min(self.of(index), self.of(extent) if may_wrap else WIDEST) * self.of(stride))
        return found

    def _derive(self, node: Node) -> int:
        op, args = node.op, [self.of(arg) for arg in node.args]
        if op in _OF_THE_LEAST or op == "select":
            return min(args[op == "select" :])
        if op == "mul":
            return min(args[0] * args[1], WIDEST)
        if op == "shl" and node.args[1].const is not None:
            return min(args[0] << (node.args[1].const & 31), WIDEST)
        return max(args) if op == "and" else WIDEST if op == "shared" else 1


def _has_bits(value: Value) -> bool:
    return value.type is not BOOL and getattr(value.type, "is_float", True) is False
