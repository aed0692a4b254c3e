"""Keeps declared derivatives in the code of a first derivative, for the second one to find.

    y = f(x); z = y * y   ->   y = repeated f(x); adjoint of y = 2 * y * adjoint of z

A function of values alone stays a call. Any other is inlined, since the analyses have to see its accesses, and its
results then pass through an identity that has its derivative.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

from treadle._core.ir import U16, U32, U64, BufferType, Builder, Function, Region, Value
from treadle._core.ir.blocks import Routine, reachable_nodes, shared_root, uses_blocks
from treadle._core.ir.derivative import Opaque, Repeated, is_differentiable, original_of
from treadle._core.passes.exits import has_exits
from treadle._core.passes.simplify import simplify

_BITS = {16: U16, 32: U32, 64: U64}


def is_pure(function: Function) -> bool:
    """Whether it works on values alone, checks aside."""
    nodes = reachable_nodes(function)
    return all(n.primitive.effect in ("pure", "control") or n.op == "check" for n in nodes) and not uses_blocks(
        function
    )


def call_again(
    b: Builder,
    callee: Function | None,
    stand_in: Function | None,
    args: Sequence[Value],
    inline: Callable[[], list[Value]],
) -> list[Value]:
    """The results of `callee`, from `stand_in`, which is itself or its replay. `inline` builds that in place.

    There is no `callee` if no second derivative will be taken.
    """
    if callee is None or stand_in is None or isinstance(callee, Routine):
        return inline()
    has_rule = callee.adjoint is not None or isinstance(original_of(callee), Opaque)
    if is_pure(stand_in):
        return b.call(Repeated(callee, _without_exits(stand_in.body)), args) if has_rule else inline()
    results = inline()
    if not any(is_differentiable(result.type) for result in results) or (stand_in is callee and not has_rule):
        return results
    bits = [b.bitcast(result, _as_bits(result.type)) for result in results]  # No derivative passes through integers.
    return b.call(_identity(callee, has_rule and not any(map(shared_root, args)), has_rule), [*args, *bits])


@functools.lru_cache(maxsize=64)  # Calls are merged only if they have the same body.
def _without_exits(body: Region) -> Region:
    """The analyses follow calls, and need normal form there too. The rule stands for any that the body holds."""
    function = Function("repeated", body)
    return simplify(function).body if has_exits(reachable_nodes(function)) else body


def _as_bits(type: Any) -> Any:
    return _BITS[type.bits] if not isinstance(type, BufferType) and type.is_float else type


def _identity(callee: Function, keeps_rule: bool, has_rule: bool) -> Repeated:
    """From the arguments of `callee` and the bits of its results to those results."""
    given, results = ([value.type for value in values] for values in (callee.body.params, callee.body.yields))
    types = [*given, *map(_as_bits, results)]
    b = Builder(types)
    body = b.finish(callee.name, list(map(b.bitcast, b.body.params[len(given) :], results))).body
    if not keeps_rule:
        cause = "it takes a tile" if has_rule else "its replay reads memory and it has no @wp.func_grad"
        refusal = (
            f"'{callee.name}', which has no second derivative because {cause}. Let it take and return plain values"
        )
        return Repeated(Opaque(callee.name, body, refusal), body)

    @functools.cache
    def adjoint() -> Function:
        assert callee.adjoint is not None
        b = Builder([*types, *results])
        params = b.body.params
        parts = b.call(callee.adjoint(), [*params[: len(given)], *params[len(types) :]])
        return b.finish(callee.name, [*parts, *map(b.zero, types[len(given) :])])

    identity = Repeated(callee, body)
    identity.adjoint, identity.replay, identity.inline = callee.adjoint and adjoint, None, None
    return identity
