"""Operations on jets: the operation on their values, differentiated in forward mode once for each order."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from treadle._core import ir
from treadle._core.autograd.jets.algebra import Algebra, Component, JetStruct
from treadle._core.errors import WarpCodegenError, WarpCodegenTypeError
from treadle._core.frontend import (
    IR_TYPES,
    CompositeTerm,
    Function,
    ScalarTerm,
    StructTerm,
    Term,
    build,
    builder,
    compose,
    current,
    describe,
    operate,
    part_types,
    parts_of,
    rebuilt,
    register_kind,
)
from treadle._core.frontend.calls import call_overload
from treadle._core.frontend.composites import is_buffered, with_dtype
from treadle._core.frontend.conversions import settled, terms_in
from treadle._core.frontend.overloads import choose, value_of
from treadle._core.ir.derivative import is_differentiable
from treadle._core.library import precision
from treadle._core.passes.autodiff.forward.tangents import Setting, Tangent, push_forward
from treadle._core.passes.autodiff.preparation import Purpose, prepare
from treadle._core.passes.dead_code import remove_dead_code
from treadle._core.types.annotations import RefType, is_composite_type


class JetTerm(StructTerm):
    __slots__ = ()
    intercepts_calls = True

    def with_parts(self, parts: Sequence[ir.Value]) -> Any:
        return JetTerm(self.type, parts, self.name)

    def named(self, name: str) -> Any:
        return JetTerm(self.type, self.parts, name)

    @property
    def native(self) -> Any:
        """Its value alone."""
        scalars, t = [ScalarTerm(each.value) for each in self.type.algebra.unpacked(self)], self.type.native
        return compose(t, scalars) if is_composite_type(t) else scalars[0]

    def attribute(self, name: str) -> Any:
        if name in self.type.fields:
            return super().attribute(name)
        return self.native if name == "value" else lift(lambda x: x.attribute(name), self)

    def item(self, indices: tuple[Any, ...]) -> Any:
        return lift(lambda x, at: x.item(at), self, indices)

    def with_item(self, indices: tuple[Any, ...], value: Any) -> Term:
        return lift(lambda x, at, new: x.with_item(at, new), self, indices, value)

    def length(self) -> Any:
        return self.native.length()

    def unpack(self) -> Sequence[Any]:
        return lift(lambda x: tuple(x.unpack()), self)

    def operate(self, name: str, operands: tuple[Any, ...]) -> Any:
        return lift(functools.partial(operate, name), *operands)

    def intercept_call(self, callee: Any, args: Sequence[Any], keywords: dict[str, Any]) -> Any:
        if not (isinstance(callee, Function) and callee.is_builtin()):
            return NotImplemented
        given = tuple(map(value_of, (*args, *keywords.values())))
        if callee.key in ("value", "len") and len(given) == 1:
            return self.native if callee.key == "value" else self.length()
        takes_struct = callee.key == "print" or callee.key.startswith("tile")
        if takes_struct or any(term.is_reference or term.stays_in_place for term in terms_in(given)):
            return NotImplemented

        def operation(*values: Any) -> Any:
            choice = choose(callee, values[: len(args)], dict(zip(keywords, values[len(args) :], strict=True)))
            if any(isinstance(pattern, RefType) for _, pattern, _ in choice.bound):
                raise WarpCodegenError(f"{callee.key}() cannot assign to jets; use the form that returns its results")
            return call_overload(choice)

        return lift(operation, *given)


register_kind(JetStruct, lambda t: [part for field in t.fields.values() for part in part_types(field)], JetTerm)


def lift(operation: Callable[..., Any], *args: Any) -> Any:
    """`operation` takes plain values. Where `args` has jets, the floats in its result are jets too."""
    jets = [term for term in terms_in(args) if isinstance(term, JetTerm)]
    if not jets:
        return operation(*args)
    algebra: Algebra = jets[0].type.algebra
    for other in (jet for jet in jets if jet.type.algebra != algebra):
        raise WarpCodegenTypeError(f"{describe(jets[0])} and {describe(other)} are jets of different spaces")
    rows: list[Component | None] = []
    values = _plain(args, algebra, rows)
    instance = build(current().session, "jet", values, lambda *given: (settled(operation(*given)), ()))
    function = prepare(instance.function, unread=None, purpose=Purpose.TANGENT)
    carry = _first_order if algebra.order == 1 else _second_order
    return _with_jets(instance.result, algebra, iter(carry(function, parts_of(values), rows, algebra.width)))


def _plain(value: Any, algebra: Algebra, rows: list[Component | None]) -> Any:
    """Without its derivatives, which go to `rows` part by part. Half precision is widened, and so rounds only once."""
    if isinstance(value, tuple):
        return tuple(_plain(member, algebra, rows) for member in value)
    if isinstance(value, JetTerm):
        b, native = builder(), precision.widened(value.native)
        wide = functools.partial(b.cast, type=native.parts[0].type)
        rows += [Component(x, [*map(wide, grad)], [*map(wide, hess)]) for x, grad, hess in algebra.unpacked(value)]
        return native
    if isinstance(value, ScalarTerm | CompositeTerm):
        value = precision.widened(value)
    rows += [None] * len(parts_of(value))
    return value


def _nonzero(derivatives: Sequence[ir.Value], first: int = 0) -> Tangent:
    return {direction: each for direction, each in enumerate(derivatives) if direction >= first and each.const != 0}


Derivatives = tuple[ir.Value, Tangent, Mapping[int, Tangent]]
"""A result, its gradient, and for each direction the rest of that row of its Hessian."""


def _first_order(
    function: ir.Function, args: list[ir.Value], rows: Sequence[Component | None], width: int
) -> list[Derivatives]:
    tangents = [_nonzero(row.grad) if row else {} for row in rows]
    return [(*pair, {}) for pair in zip(*push_forward(builder(), function, args, tangents, Setting()), strict=True)]


def _second_order(
    function: ir.Function, args: list[ir.Value], rows: Sequence[Component | None], width: int
) -> list[Derivatives]:
    """The gradients are the arguments of another function, in which the rows of the Hessians are their tangents."""
    moves = [
        (position, i, row.grad[i], curvature)
        for position, row in enumerate(rows)
        if row
        for i in range(width)
        if (curvature := _nonzero(row.hess[i * width : (i + 1) * width], i)) or row.grad[i].const != 0
    ]
    inner = ir.Builder([*(arg.type for arg in args), *(slope.type for _, _, slope, _ in moves)])
    seeds: list[dict[int, ir.Value]] = [{} for _ in args]
    for (position, i, _, _), param in zip(moves, inner.body.params[len(args) :], strict=True):
        seeds[position][i] = param
    results, slopes = push_forward(inner, function, inner.body.params[: len(args)], seeds, Setting())
    dual = remove_dead_code(inner.finish("jet", [*results, *(each for slope in slopes for each in slope.values())]))
    tangents = [*(_nonzero(row.grad) if row else {} for row in rows), *(curvature for *_, curvature in moves)]
    given = [*args, *(slope for _, _, slope, _ in moves)]
    values, found = push_forward(builder(), prepare(dual, purpose=Purpose.TANGENT), given, tangents, Setting())
    curvatures = iter(found[len(results) :])
    return [(values[k], found[k], {i: next(curvatures) for i in slope}) for k, slope in enumerate(slopes)]


def _with_jets(like: Any, algebra: Algebra, results: Iterator[Derivatives]) -> Any:
    if isinstance(like, tuple):
        return tuple(_with_jets(member, algebra, results) for member in like)
    own = [next(results) for _ in parts_of(like)]
    if not any(is_differentiable(value.type) for value, _, _ in own):
        return rebuilt(like, (value for value, _, _ in own))
    if not isinstance(like, ScalarTerm | CompositeTerm) or (isinstance(like, CompositeTerm) and is_buffered(like.type)):
        raise WarpCodegenTypeError(f"there is no jet of {describe(like)}; use wp.jvp or wp.jacobian on plain values")
    b, scalar, axes = builder(), IR_TYPES[algebra.dtype], range(algebra.width)

    def entry(tangent: Tangent, direction: int) -> ir.Value:
        return b.cast(tangent[direction], scalar) if direction in tangent else b.zero(scalar)

    pairs = [sorted((i, j)) for i in axes for j in axes] if algebra.order == 2 else []
    components = [
        Component(b.cast(value, scalar), [entry(grad, i) for i in axes], [entry(hess.get(i, {}), j) for i, j in pairs])
        for value, grad, hess in own
    ]
    return algebra.packed(
        with_dtype(like.type, algebra.dtype) if is_composite_type(like.type) else algebra.dtype, components
    )
