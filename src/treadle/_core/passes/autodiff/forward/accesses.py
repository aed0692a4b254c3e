"""Shadow memory: the tangent of a load, store or atomic is the same access, through the tangent of the pointer.

v = x[i]; y[j] += v   ->   v = x[i]; dv = dx[i]; y[j] += v; dy[j] += dv
"""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import TYPE_CHECKING

from treadle._core.ir import PTR, Access, AccessOperands, ArrayView, Node, Value
from treadle._core.ir.blocks import shared_root
from treadle._core.ir.folding import made_by
from treadle._core.passes.autodiff.adjoints import Adjoint
from treadle._core.passes.autodiff.memory import GRADIENT_SUFFIX, require_zero

if TYPE_CHECKING:
    from treadle._core.passes.autodiff.forward.tangents import Tangents

TANGENT_SUFFIX = " (tangent)"


class TangentAccess(Access):
    """To the tangent of an array, in code whose other accesses to arrays are still to be replayed."""


class Outcome(Access):
    """Of an atomic in such code, whose results stand for what the launch has left in the element."""


def push_forward(forward: Tangents, node: Node, args: list[Value]) -> Sequence[Value]:
    b, look_up = forward.b, forward.setting.look_up
    results = b.rebuild(node, args)
    if node.attr.type is PTR and look_up is not None:
        forward.tangents.update({old: {0: look_up(new)} for old, new in zip(node.results, results, strict=True)})
    pointers = forward.of(node.args[0])
    is_copy = shared_root(node.args[0]) is not None and node.op != "atomic" and node.attr.type is not PTR
    if pointers and (node.attr.type.is_float or is_copy):
        found = {at: _Access(forward, node, args, pointer, at).build() for at, pointer in pointers.items()}
        for k, old in enumerate(node.results):
            forward.tangents[old] = {
                at: parts[k] for at, parts in found.items() if parts and forward.needs(old) >> at & 1
            }
    return results


def settle_extremum(forward: Tangents, node: Node) -> None:
    """For an `atomic_min` or `atomic_max` on a tile, once all the runs of its loop have made theirs."""
    for at, pointer in forward.of(node.args[0]).items():
        tangents = [forward.dense(old, at) for old in AccessOperands.of(node).values]
        _Access(forward, node, forward.get(node.args), pointer, at).extremum(tangents)


class _Access:
    def __init__(self, forward: Tangents, node: Node, args: list[Value], pointer: Value, direction: int) -> None:
        self.forward, self.b, self.node, self.direction = forward, forward.b, node, direction
        self.primal = AccessOperands.of(Node(node.op, args, (), node.attr))
        self.array = self.primal.array._replace(data=pointer, grad=self.b.const(PTR, 0))
        self.is_tile = shared_root(pointer) is not None
        if forward.setting.gradients and not self.is_tile:
            self.array = self._with_gradient(pointer)

    def _with_gradient(self, pointer: Value) -> ArrayView:
        if gradient := self.forward.setting.gradients.get(pointer):
            return self.array._replace(data=pointer, grad=gradient)
        if moved := made_by(pointer, "ptr_add"):
            return self.b.shifted(self._with_gradient(moved[0]), moved[1])
        if (chosen := made_by(pointer, "select")) and chosen[1] in (made_by(chosen[2], "ptr_add") or ()):
            return self._with_gradient(chosen[2])._replace(data=pointer)  # It only keeps a null pointer null.
        raise self.forward.refuse("it chooses at run time an array that has a tangent. Choose it before the call")

    def build(self) -> list[Value]:
        """The tangents of the results, if any is needed."""
        b, forward, node = self.b, self.forward, self.node
        olds = AccessOperands.of(node).values
        is_read = any(forward.needs(result) >> self.direction & 1 for result in node.results)
        is_zero = not any(self.direction in forward.of(old) for old in olds)
        if not is_read and (node.op == "load" or (node.attr.operation == "add" and is_zero)):
            return []
        values = [forward.dense(old, self.direction) for old in olds]
        build = functools.partial(self._update if node.op == "atomic" else self._access, values)
        if not forward.may_be_null(self.array.data):
            return build()
        exists, gradient = b.op("ne", self.array.data, 0), self.primal.array.grad
        if forward.setting.is_launch and gradient.const is None:  # Another array may have the same elements.
            exists = b.op("and", exists, b.op("ne", gradient, 0))
        return b.branch(exists, build, lambda: [b.zero(result.type) for result in node.results])

    def _access(self, values: Sequence[Value], op: str = "", first: int = 0) -> list[Value]:
        b, attr = self.b, self.node.attr
        kind = TangentAccess if self.forward.setting.is_replayed and not self.is_tile else Access
        access = kind(*attr)._replace(name=attr.name + TANGENT_SUFFIX, count=len(values) or attr.count)
        offset = b.op("add", self.primal.offset, first * attr.type.size)
        operands = self.primal._replace(array=self.array, offset=offset, values=tuple(values))
        return b.access(op or self.node.op, access._replace(operation="") if op else access, operands)

    def _update(self, values: Sequence[Value]) -> list[Value]:
        forward, node, operation = self.forward, self.node, self.node.attr.operation
        problem = (
            f"the tangent would pass through atomic_{operation} on '{node.attr.name}' in a way that depends on the "
            "order of the threads. Move it into a @wp.func, and give that a @wp.func_grad"
        )
        used = [k for k, result in enumerate(node.results) if forward.needs(result) >> self.direction & 1]
        if operation in ("add", "exch"):
            old = self._access(values)
            # A backward pass gives a gradient to whichever thread takes it first, and the same goes for its tangent.
            for k in () if node.attr.name.endswith(GRADIENT_SUFFIX) else used:
                require_zero(self.b, Adjoint(old[k]), problem, "gradient")
            return old
        if operation == "cas" or used or not (self.is_tile or forward.setting.is_replayed):
            raise forward.refuse(problem)
        if self.is_tile and forward.unsettled is not None:
            forward.unsettled[node] = None
            return [self.b.zero(result.type) for result in node.results]
        if self.is_tile:
            self.b.append("barrier", (), ())
        return self.extremum(values)

    def extremum(self, tangents: Sequence[Value]) -> list[Value]:
        """The element takes the tangent of one of the threads whose value it was left with."""
        b = self.b
        if self.is_tile:
            final = b.access("load", self.node.attr._replace(operation=""), self.primal._replace(values=()))
        else:
            final = b.access("atomic", Outcome(*self.node.attr), self.primal)
        for k, (value, winner, tangent) in enumerate(zip(self.primal.values, final, tangents, strict=True)):
            b.branch(b.op("eq", value, winner), functools.partial(self._access, [tangent], "store", k))
        return [b.zero(value.type) for value in final]
