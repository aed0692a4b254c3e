"""Vector forward mode, for a function that a kernel calls: tangents along given directions, or along every axis.

y = a * b   ->   y = a * b; dy = (b, a)  # from da = (1, 0) and db = (0, 1)
"""

from __future__ import annotations

import itertools
from collections.abc import Mapping, Sequence

from treadle._core.errors import WarpCodegenError
from treadle._core.ir import ACCESSES, I32, BufferType, Builder, Function, Value
from treadle._core.ir.blocks import reachable_nodes, shared_root
from treadle._core.ir.derivative import Factorisation, original_of
from treadle._core.passes.autodiff.adjoints import assembled, scalars_of
from treadle._core.passes.autodiff.analysis import located
from treadle._core.passes.autodiff.checkpoints import scalar_count
from treadle._core.passes.autodiff.forward.tangents import Setting, Tangent, push_forward, seeds_of
from treadle._core.passes.autodiff.forward.variation import Variation
from treadle._core.passes.autodiff.ordering import Ordering
from treadle._core.passes.autodiff.preparation import Purpose, prepare

# Beyond these, the axes take turns in a loop, which repeats the function's own work but keeps the code small.
_MOST_UNROLLED_AXES = 24
_MOST_UNROLLED_NODES = 60_000  # of the function, times the axes


def for_tangents(function: Function) -> Function:
    return prepare(function, purpose=Purpose.TANGENT)


def has_effects(function: Function) -> bool:
    """Whether running it twice would show."""
    writes = (
        node for node in reachable_nodes(function) if node.primitive.writes and node.op not in ("call", "barrier")
    )
    return any(node.op not in ACCESSES or shared_root(node.args[0]) is None for node in writes)


def has_factorisation(function: Function) -> bool:
    calls = (node for node in reachable_nodes(function) if node.op == "call")
    return any(isinstance(original_of(node.attr), Factorisation) for node in calls)


def require_no_round_trip(prepared: Function, tangents: Sequence[Tangent]) -> None:
    """A value that goes through an array without a tangent would lose its own."""
    variation = Variation(prepared, seeds_of(prepared, tangents))
    lost = [
        write
        for write in variation.writes
        if not variation.varied[write.args[0]] and any(variation.varied[value] for value in write.args[2:])
    ]
    ordering = Ordering(prepared) if lost else None
    for read in ordering.paths if ordering else ():
        is_read = read.op in ACCESSES and read.attr.type.is_float and shared_root(read.args[0]) is None
        is_used = is_read and not variation.useful.isdisjoint(read.results)
        for write in (write for write in lost if is_used and ordering and ordering.may_precede(write, read)):
            problem = (
                f"cannot differentiate '{prepared.name}' in forward mode: it writes to '{write.attr.name}', which has "
                f"no tangent, and may read that from '{read.attr.name}'. Keep it in a variable or in wp.zeros(...)"
            )
            raise WarpCodegenError(located(problem, read.location))


def along(
    b: Builder,
    prepared: Function,
    args: Sequence[Value],
    tangents: Sequence[Tangent],
    gradients: Mapping[Value, Value] | None = None,
) -> tuple[list[Value], list[Tangent]]:
    """Builds the function and the tangents of its results. `gradients` are as in `Setting`."""
    require_no_round_trip(prepared, tangents)
    return push_forward(b, prepared, args, tangents, Setting(gradients=gradients or {}))


def can_unroll(prepared: Function, axes: int) -> bool:
    """A buffer in a loop, such as the checkpoints of an adjoint, would take room for each axis."""
    nodes = list(prepared.body.walk())
    is_large = any(node.op == "shared" or (node.op == "loop" and _has_buffer(node.args)) for node in nodes)
    is_small = axes <= _MOST_UNROLLED_AXES and axes * len(nodes) <= _MOST_UNROLLED_NODES and not is_large
    return is_small or has_effects(prepared)


def _has_buffer(values: Sequence[Value]) -> bool:
    return any(isinstance(value.type, BufferType) for value in values)


def axis_tangents(b: Builder, args: Sequence[Value], varied: Sequence[int], axis: Value | None) -> list[Tangent]:
    """The scalars of the arguments at the positions `varied` are the axes. Gives one direction along `axis`, or
    without that, a direction along each."""
    tangents: list[Tangent] = [{} for _ in args]
    starts = itertools.accumulate((scalar_count(args[position]) for position in varied), initial=0)
    for position, start in zip(varied, starts, strict=False):
        arg = args[position]
        zeros = scalars_of(b, b.zero(arg.type))
        if axis is not None:
            units = [b.cast(b.op("eq", axis, start + k), zero.type) for k, zero in enumerate(zeros)]
            tangents[position] = {0: assembled(b, arg, units)}
        elif isinstance(arg.type, BufferType):
            one = b.const(arg.type.element, 1.0)
            tangents[position] = {
                start + k: b.buffer_insert(b.zero(arg.type), b.const(I32, k), one) for k in range(len(zeros))
            }
        else:
            tangents[position] = {start: b.const(arg.type, 1.0)}
    return tangents
