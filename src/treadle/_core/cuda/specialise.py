"""Partial evaluation on the facts of a launch.

a[tid(0) * stride + tid(1)]   ->   a[tid(0) * 4], for a dense array and a launch with one axis
"""

from __future__ import annotations

from collections.abc import Sequence

from treadle._core.cuda.facts import LaunchFacts
from treadle._core.ir import I32, I64, AccessOperands, Builder, Function, Node, Value
from treadle._core.passes.rewriter import Rewriter


def specialise(function: Function, facts: LaunchFacts) -> Function:
    specialiser = _Specialiser(function, facts.ndim)
    for array, known in facts.arrays:
        if known.dense:
            specialiser.copies[function.body.params[array.strides[-1]]] = specialiser.b.const(I64, array.element_size)
    return specialiser.run()


def is_never_negative(index: Value) -> bool:
    return index.const >= 0 if index.const is not None else index.node is not None and index.node.op in ("tid", "lane")


def positions(b: Builder, node: Node, operands: AccessOperands) -> tuple[Value, ...]:
    """The indices of a copy of an access, all counted from the start."""

    def wrapped(index: Value, extent: Value) -> Value:
        if not node.attr.checked or is_never_negative(index):
            return index
        return b.select(b.op("lt", index, 0), b.op("add", index, b.cast(extent, index.type)), index)

    return tuple(map(wrapped, operands.indices, operands.array.shape))


class _Specialiser(Rewriter):
    def __init__(self, function: Function, ndim: int) -> None:
        super().__init__(function)
        self.ndim = ndim

    def rewrite(self, node: Node, args: list[Value]) -> Sequence[Value]:
        if node.op in ("tid", "launch_dim") and 0 < self.ndim <= node.attr:
            return [self.b.const(I32, node.op == "launch_dim")]
        return super().rewrite(node, args)
