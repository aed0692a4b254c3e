"""Replaces the maths primitives that processors lack by the routines of `cpu.math`."""

from __future__ import annotations

from collections.abc import Sequence

from treadle.cpu.emit.arithmetic import FLOAT_OPERATIONS
from treadle.cpu.nodes import ScheduleRewriter
from treadle.ir import F32, F64, PRIMITIVES, Function, Node, Value
from treadle.ir.blocks import reachable_nodes


def needs_expansion(node: Node) -> bool:
    """Whether it is elementwise on floats, and the emitter has no instruction for it."""
    primitive = PRIMITIVES.get(node.op)
    return bool(primitive and primitive.accepts and node.args[0].type.is_float and node.op not in FLOAT_OPERATIONS)


def expand_maths(function: Function) -> Function:
    return _Expander(function, {}).run() if any(map(needs_expansion, reachable_nodes(function))) else function


class _Expander(ScheduleRewriter):
    def __init__(self, function: Function, callees: dict[Function, Function]) -> None:
        super().__init__(function)
        self.callees = callees

    def rewrite(self, node: Node, args: list[Value]) -> Sequence[Value]:
        from treadle.cpu.math import ROUTINES  # many kernels need none of it

        b = self.b
        if node.op == "call":
            if node.attr not in self.callees:
                self.callees[node.attr] = _Expander(node.attr, self.callees).run()
            return b.call(self.callees[node.attr], args)
        if not needs_expansion(node):
            return super().rewrite(node, args)
        type = args[0].type
        return [b.cast(ROUTINES[node.op](b, *(b.cast(arg, F64 if type is F64 else F32) for arg in args)), type)]
