"""Pointer provenance: an array that a kernel makes from an address has its gradient at the same offset.

view = array(ptr=x.ptr + 16)   ->   view = array(ptr=x.ptr + 16, grad=x.grad.ptr + 16)
"""

from __future__ import annotations

from collections.abc import Sequence

from treadle._core.ir import I64, PTR, U64, Function, Kernel, Node, Value
from treadle._core.ir.blocks import reachable_nodes
from treadle._core.ir.derivative import AtAddress, declares_derivative
from treadle._core.passes.outlining import REQUIRED_MARKS, Marks
from treadle._core.passes.rewriter import Rewriter
from treadle._core.passes.simplify import simplify

Pointers = list[Value] | None
"""To the data and to the gradient, then the int64 ends of the argument's memory. None for a plain number, and empty for
a mixture of addresses."""

_KEEP_ADDRESS = frozenset(("ptr_add", "add", "sub", "cast", "bitcast", "select"))
_OUTSIDE = "this array reaches outside the argument whose address it has, so its gradient has nowhere to go"


def takes_addresses(function: Function) -> bool:
    return any(isinstance(node.attr, AtAddress) for node in reachable_nodes(function))


def given_pointers(node: Node) -> set[Value]:
    """The pointers from which the arguments of a snippet or a call are offsets, also as numbers such as `x.ptr`."""
    found, pending = set(), [arg for arg in node.args if arg.type in (PTR, I64, U64)]
    while pending:
        value = pending.pop()
        if value not in found and value.node is not None and value.node.op in _KEEP_ADDRESS:
            pending += value.node.args
        found.add(value)
    return found


def trace_addresses(kernel: Kernel, marks: Marks = REQUIRED_MARKS) -> Function:
    """Simplified but for declared derivatives. An `AtAddress` that is left leads to no argument."""
    function = simplify(kernel.function, keep=declares_derivative, marks=marks)
    return _Tracer(function, kernel).run() if takes_addresses(function) else function


class _Tracer(Rewriter):
    def __init__(self, function: Function, kernel: Kernel) -> None:
        super().__init__(function)
        self.arrays = {self.b.body.params[array.data]: array for array in kernel.arrays}

    def rewrite(self, node: Node, args: list[Value]) -> Sequence[Value]:
        traced = self.trace(args[0], {}) if isinstance(node.attr, AtAddress) else None
        if not traced:
            return super().rewrite(node, args)
        b, (data, grad, start, end) = self.b, traced
        first = b.cast(data, I64)
        is_inside = b.op("and", b.op("le", start, first), b.op("le", b.op("add", first, args[1]), end))
        is_usable = b.op("or", is_inside, b.op("eq", args[1], 0))
        b.check(is_usable, "gradient", _OUTSIDE)
        return [data, grad, is_usable]

    def _of_argument(self, data: Value) -> Pointers:
        """Without a gradient, a view may reach as far as it likes."""
        b, params, array = self.b, self.b.body.params, self.arrays[data]
        shape, strides = ([params[at] for at in positions] for positions in (array.shape, array.strides))
        start, end = b.reach(b.cast(data, I64), array.element_size, shape, strides)
        is_free = b.op("eq", params[array.grad], 0)
        limits = b.select(is_free, b.const(I64, 0), start), b.select(is_free, b.const(I64, (1 << 63) - 1), end)
        return [data, params[array.grad], *limits]

    def trace(self, address: Value, known: dict[Value, Pointers]) -> Pointers:
        if address not in known:
            known[address] = self._follow(address, known)
        return known[address]

    def _follow(self, address: Value, known: dict[Value, Pointers]) -> Pointers:
        b, node = self.b, address.node
        if address in self.arrays:
            return self._of_argument(address)
        if node is None or address.type.size != PTR.size or address.type.is_float:
            return None
        if node.op in ("bitcast", "cast"):
            return self.trace(node.args[0], known)
        if node.op == "select":
            yes, no = (self.trace(choice, known) for choice in node.args[1:])
            if yes and no:
                return [b.select(node.args[0], *pair) for pair in zip(yes, no, strict=True)]
            return None if yes is None is no else []
        if node.op not in ("add", "sub", "ptr_add"):
            return None
        (left, right), offset = (self.trace(arg, known) for arg in node.args), node.args[1]
        if left is None and node.op == "add":
            left, right, offset = right, None, node.args[0]
        if right is not None or left is None:
            return None if right is None else []
        offset = b.cast(offset, I64)
        offset = b.op("neg", offset) if node.op == "sub" else offset
        return [*(b.ptr_add(pointer, offset) for pointer in left[:2]), *left[2:]]
