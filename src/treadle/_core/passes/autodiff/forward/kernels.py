"""Tangent-linear and second-order adjoint kernels, for a launch that a tape has recorded.

    y[i] = sin(x[i])   ->   dy[i] = dx[i] * cos(x[i])

The second order is forward mode over that, or over the backward pass.

All are kernels like a backward one, which take each value from where the tape has kept it. They have another array
for each that has a tangent, named with `TANGENT_SUFFIX`. Memory that no argument names finds its tangents in `TABLE`.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Collection, Sequence

from treadle._core.ir import (
    ACCESSES,
    I32,
    I64,
    PTR,
    Access,
    AccessOperands,
    ArrayView,
    Builder,
    Function,
    Kernel,
    Node,
    Value,
)
from treadle._core.ir.blocks import pointer_root
from treadle._core.ir.expression import Expr, loop_while, select, wrap
from treadle._core.passes.autodiff import memory
from treadle._core.passes.autodiff.analysis import INDIRECT, Analysis
from treadle._core.passes.autodiff.backward import (
    SAVED_SUFFIX,
    Backward,
    Request,
    differentiate,
    finished,
    from_saved_values,
    prepare_kernel,
    with_function,
)
from treadle._core.passes.autodiff.forward.accesses import TANGENT_SUFFIX, Outcome, TangentAccess
from treadle._core.passes.autodiff.forward.functions import for_tangents
from treadle._core.passes.autodiff.forward.tangents import Setting, Tangent, push_forward
from treadle._core.passes.autodiff.journal import JOURNAL
from treadle._core.passes.autodiff.parameters import view_of, with_array, with_twins
from treadle._core.passes.autodiff.preparation import Purpose
from treadle._core.passes.autodiff.sweep import Sweep
from treadle._core.passes.autodiff.tiles import private_memory
from treadle._core.passes.dead_code import remove_dead_code

TABLE = "table of tangents"
"""Rows of three int64, in rising order: the ends of a range of addresses, and how far from there its tangents lie."""

FIRST_SUFFIX = " (first)"


def tangent_pass(
    kernel: Kernel, request: Request, block_dim: int, target: str, purpose: Purpose = Purpose.GRADIENT
) -> Backward:
    """It writes nothing but tangents. Here the `gradients` of the request name the arrays that have one."""
    prepared, has_raw_arrays = prepare_kernel(kernel, request, target, Purpose.TANGENT)
    dual = _dual(prepared, request.gradients, is_replayed=True)
    made = from_saved_values(dual, _replay, request, block_dim, target, has_raw_arrays, purpose)
    function = finished(made.kernel.function, purpose)
    function.name += "_tangent"
    return with_function(made, function)


def second_order_pass(
    kernel: Kernel, request: Request, block_dim: int, target: str, tangents: frozenset[str], inputs: frozenset[str]
) -> Backward:
    """The backward pass, with a tangent for each gradient, and for the journal and the arrays named in `tangents`.

    Of the gradients of `inputs`, only the tangents are wanted.
    """
    made = differentiate(kernel, request, block_dim, target, Purpose.COMPOSITION)
    gradients = {name + memory.GRADIENT_SUFFIX for name in request.gradients}
    unwanted = [array.grad for array in kernel.arrays if array.name in inputs]
    return _each_kernel(made, lambda first: _with_tangents(first, tangents, gradients, unwanted))


def second_tangent_pass(
    kernel: Kernel, request: Request, block_dim: int, target: str, tangents: frozenset[str]
) -> Backward:
    """The tangent pass, with tangents along another direction for its own, the journal and the arrays in `tangents`.

    Its own are told apart by `FIRST_SUFFIX`, in front of the usual one.
    """
    made = tangent_pass(kernel, request, block_dim, target, Purpose.COMPOSITION)
    names = {name + TANGENT_SUFFIX: name + FIRST_SUFFIX + TANGENT_SUFFIX for name in request.gradients}

    def with_tangents(first: Kernel) -> Kernel:
        arrays = tuple(array._replace(name=names.get(array.name, array.name)) for array in first.arrays)
        return _with_tangents(first._replace(arrays=arrays), tangents, names.values())

    return _each_kernel(made, with_tangents)


def _each_kernel(made: Backward, change: Callable[[Kernel], Kernel]) -> Backward:
    recorder = made.recorder and made.recorder._replace(kernel=change(made.recorder.kernel))
    return made._replace(kernel=change(made.kernel), recorder=recorder)


def _with_tangents(
    first: Kernel, values: Collection[str], derivatives: Collection[str], unwanted: Sequence[int] = ()
) -> Kernel:
    """Of a pass that reads `values` and writes `derivatives`. Writes through the `unwanted` parameters go."""
    names = {JOURNAL, *values, *(name + SAVED_SUFFIX for name in values), *derivatives}
    dual = _dual(first._replace(function=for_tangents(first.function)), names, is_replayed=False)
    roots = {dual.function.body.params[position] for position in unwanted}

    def scratch(pointer: Value) -> Value | None:
        return root if (root := pointer_root(pointer)) in roots else private_memory(pointer)

    function = finished(remove_dead_code(dual.function, scratch))
    function.name += "_tangent"
    return dual._replace(function=function)


def _dual(kernel: Kernel, names: Collection[str], is_replayed: bool) -> Kernel:
    """Of a prepared kernel: one that also keeps the tangents of the named arrays."""
    function, chosen = kernel.function, [array for array in kernel.arrays if array.name in names]
    b = Builder([param.type for param in function.body.params])
    args, look_up = b.body.params[:], None
    dual = with_twins(kernel._replace(function=Function(function.name, b.body)), chosen, TANGENT_SUFFIX)
    tangents: list[Tangent] = [{} for _ in args]
    for array, pointer in zip(chosen, b.body.params[len(args) :], strict=True):
        tangents[array.data] = {0: pointer}
    if INDIRECT in names:
        dual = with_array(dual, TABLE, 2, I64.size)
        look_up = functools.partial(_look_up, b, view_of(b, dual.arrays[-1]))
    push_forward(b, function, args, tangents, Setting(True, is_replayed, look_up))
    return dual


def _look_up(b: Builder, table: ArrayView, pointer: Value) -> Value:
    """By bisection. The first row is empty, and starts at zero."""
    kind = TangentAccess(TABLE, 2, I64, 1, checked=False)

    def cell(row: Expr, column: int) -> Expr:
        operands = AccessOperands(table, b.const(I32, 0), (row.value, b.const(I32, column)), ())
        return Expr(b, b.access("load", kind, operands)[0])

    def halve(low: Expr, high: Expr) -> list[Expr]:
        middle = (low + high) >> 1
        is_above = cell(middle, 0) <= address
        return [select(is_above, middle, low), select(is_above, high, middle)]

    address = Expr(b, b.cast(pointer, I64))
    row, _ = loop_while(lambda low, high: high - low > 1, halve, *wrap(b, [b.const(I32, 0), table.shape[0]]))
    return b.select((address < cell(row, 1)).value, b.ptr_add(pointer, cell(row, 2).value), b.const(PTR, 0))


def _replay(analysis: Analysis) -> Function:
    function, writes = analysis.function, analysis.ordering.writes
    writes[:] = [write for write in writes if not isinstance(write.attr, TangentAccess)]
    replay = _Replay(analysis, function.body.params)
    replay.splice(function.body)
    return replay.b.finish(function.name)


class _Replay(Sweep):
    """Runs the launch again as a backward pass would, without its effects, but with those on the tangents."""

    def rewrite(self, node: Node, args: list[Value]) -> Sequence[Value]:
        if node.op in ACCESSES and isinstance(node.attr, TangentAccess):
            return self.b.append(node.op, args, [result.type for result in node.results], Access(*node.attr))
        if node.op in ACCESSES and isinstance(node.attr, Outcome):
            plain = Node(node.op, args, (), Access(*node.attr))
            return memory.read_again(self, plain, AccessOperands.of(plain), self.analysis.outcome_of(node))
        return super().rewrite(node, args)
