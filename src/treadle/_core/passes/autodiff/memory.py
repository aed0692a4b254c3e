"""Reverse mode for memory: replays and reverses loads, stores and atomics.

v = x[i]              ->   x.grad[i] += dv
x[i] = v              ->   dv = x.grad[i]; x.grad[i] = 0
atomic_add(x, i, v)   ->   dv = x.grad[i]
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING

from treadle._core.ir import PTR, Access, AccessOperands, Builder, Node, Value
from treadle._core.ir.blocks import pointer_root, shared_root
from treadle._core.passes.autodiff.activity import may_have_gradient
from treadle._core.passes.autodiff.adjoints import Adjoint, dense_or_zero, scalars_of
from treadle._core.passes.autodiff.tiles import NOTHING

if TYPE_CHECKING:
    from treadle._core.passes.autodiff.sweep import Seeds, Sweep

GRADIENT_SUFFIX = ".grad"


def _operands(node: Node, args: Sequence[Value]) -> AccessOperands:
    return AccessOperands.of(Node(node.op, args, (), node.attr))


def _unless_null(
    sweep: Sweep, old_pointer: Value, access: Access, count: int, build: Callable[[], Sequence[Value]]
) -> list[Value]:
    """Build accesses that give `count` values, to be skipped if the pointer turns out to be null."""
    b, root = sweep.b, pointer_root(old_pointer)
    if root in sweep.analysis.never_null or shared_root(root) is not None:
        return list(build())
    pointer = pointer_root(sweep.get([old_pointer])[0])
    if pointer in sweep.tiles.gradients.values():
        return list(build())
    return b.branch(b.op("ne", pointer, 0), build, lambda: [b.zero(access.type)] * count)


def read_again(sweep: Sweep, node: Node, operands: AccessOperands, site: Node, refusal: str = "") -> list[Value]:
    """It is unchecked for now, so that it goes if its values are not needed."""
    access = node.attr._replace(name=sweep.analysis.site_name(site, refusal), operation="", checked=False)
    return sweep.b.access("load", access, operands._replace(values=()))


def replay(sweep: Sweep, node: Node, args: list[Value]) -> Sequence[Value]:
    b, operands = sweep.b, _operands(node, args)
    if sweep.has_effects:
        if node.op != "load" and sweep.analysis.activity.holds_others and shared_root(node.args[0]) is None:
            return [b.zero(result.type) for result in node.results]

        def run() -> list[Value]:
            is_array_load = node.op == "load" and shared_root(node.args[0]) is None
            return read_again(sweep, node, operands, node) if is_array_load else b.rebuild(node, args)

        return _unless_null(sweep, node.args[0], node.attr, len(node.results), run)
    if shared_root(node.args[0]) is not None:
        if sweep.tiles.parallel is None:
            return b.rebuild(node, args)
        return () if node.op == "store" else read_again(sweep, node, operands, node, sweep.tiles.refusal(node))
    if node.op == "store":  # A declared replay may write what the rest of the kernel is to read.
        return b.rebuild(node, args) if node in sweep.analysis.ordering.backward_only else ()
    return read_again(sweep, node, operands, node)


class _Gradient:
    """The elements of the gradient that belong to an access."""

    def __init__(self, b: Builder, node: Node, operands: AccessOperands, pointer: Value) -> None:
        self.b = b
        self.access = node.attr._replace(name=node.attr.name + GRADIENT_SUFFIX, operation="")
        self.operands = operands._replace(array=operands.array._replace(data=pointer, grad=b.const(PTR, 0)), values=())

    def read(self) -> list[Value]:
        return self.b.access("load", self.access, self.operands)

    def update(self, operation: str, values: Sequence[Value], first: int = 0) -> list[Value]:
        """An atomic, or with no operation a store, on the components from `first` on."""
        b, access = self.b, self.access._replace(operation=operation, count=len(values))
        offset = b.op("add", self.operands.offset, first * access.type.size)
        operands = self.operands._replace(offset=offset, values=tuple(values))
        return b.access("atomic" if operation else "store", access, operands)

    def zeros(self) -> list[Value]:
        return [self.b.zero(self.access.type)] * self.access.count

    def cleared(self, is_tile: bool) -> list[Value]:
        return [self.b.const(self.access.type, NOTHING)] * self.access.count if is_tile else self.zeros()


def reverse(sweep: Sweep, node: Node, seeds: Seeds) -> None:
    b, operands = sweep.b, _operands(node, sweep.get(node.args))
    is_tile = shared_root(node.args[0]) is not None
    if not (is_tile or may_have_gradient(node)):
        return
    if node.op == "atomic":
        _check_order_is_irrelevant(sweep, node, seeds)
    pointer = sweep.tiles.gradient_pointer(node.args[0]) if is_tile else operands.array.grad
    gradient, values = _Gradient(b, node, operands, pointer), AccessOperands.of(node).values
    is_wanted = not sweep.active.isdisjoint(values)

    def build() -> list[Value]:
        if node.op == "load":
            used = [position for position, seed in enumerate(seeds) if seed is not None]
            span = range(used[0], used[-1] + 1)
            amounts = [sweep.tiles.cleaned(dense_or_zero(b, seeds[k], node.results[k])) for k in span]
            gradient.update("add", amounts, span.start)
            return []
        if node.attr.operation in ("min", "max"):
            return _reverse_extremum(sweep, node, operands, gradient)
        if node.attr.operation == "add" or sweep.analysis.retains(node):
            return gradient.read() if is_wanted else gradient.zeros()
        if is_wanted:
            return gradient.update("exch", gradient.cleared(is_tile))
        gradient.update("", gradient.cleared(is_tile))
        return gradient.zeros()

    taken = _unless_null(sweep, node.args[0 if is_tile else 1], node.attr, len(values), build)
    sweep.tiles.note_seeds([adjoint for adjoint in taken if adjoint.type.is_float])
    for value, adjoint in zip(values, taken, strict=True):
        sweep.add(value, Adjoint(adjoint))


def _check_order_is_irrelevant(sweep: Sweep, atomic: Node, seeds: Seeds) -> None:
    b, problem = (
        sweep.b,
        f"the gradient would pass through atomic_{atomic.attr.operation} on '{atomic.attr.name}' in a way that depends "
        "on the order of the threads. Move it into a @wp.func, and give that a @wp.func_grad",
    )
    if atomic.attr.operation == "cas":
        raise sweep.analysis.refuse(atomic, problem)
    for seed in filter(None, seeds):
        require_zero(b, seed, problem)


def require_zero(b: Builder, seed: Adjoint, problem: str, kind: str = "runtime") -> None:
    """A value may well be stored without a gradient ever reaching it, so that is found out at run time."""
    adjoint, message = seed.dense(b), problem.replace("{", "{{").replace("}", "}}")
    for scalar in scalars_of(b, adjoint):
        b.check(b.op("eq", scalar, 0.0), kind, message)


def _reverse_extremum(sweep: Sweep, node: Node, operands: AccessOperands, gradient: _Gradient) -> list[Value]:
    """The gradient goes to one of the threads whose value is the one that the element was left with."""
    b, analysis = sweep.b, sweep.analysis
    if shared_root(node.args[0]) is not None:  # It is as the atomic, or the loop around that, has left it.
        final = b.access("load", node.attr._replace(operation=""), operands._replace(values=()))
    else:
        final = read_again(sweep, node, operands, analysis.outcome_of(node))
    taken = []
    for k, (value, winner) in enumerate(zip(operands.values, final, strict=True)):
        zero = [b.zero(value.type)]

        def take(k: int = k, zero: list[Value] = zero) -> list[Value]:
            return gradient.read()[k : k + 1] if analysis.retains(node) else gradient.update("exch", zero, k)

        are_nan = b.op("and", b.op("ne", value, value), b.op("ne", winner, winner))
        taken += b.branch(b.op("or", b.op("eq", value, winner), are_nan), take, zero.copy)
    return taken
