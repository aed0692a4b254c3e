"""`wp.jvp`, `wp.jacobian` and `wp.hessian`. `passes/autodiff/forward/` does the work."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from treadle._core import ir
from treadle._core.errors import ArgumentTypeError, WarpCodegenError, WarpCodegenTypeError
from treadle._core.frontend.arrays import ArrayLikeTerm, ArrayTerm
from treadle._core.frontend.calls import Instance, build
from treadle._core.frontend.composites import CompositeTerm, compose, repeat
from treadle._core.frontend.context import builder, current
from treadle._core.frontend.conversions import coerce, describe, known, parts_of, rebuilt, settled, terms_in, zero
from treadle._core.frontend.custom_gradients import Derivative, ones
from treadle._core.frontend.functions import Function
from treadle._core.frontend.structs import StructTerm
from treadle._core.frontend.terms import USER_TYPES, ScalarTerm, Term
from treadle._core.ir.blocks import uses_blocks
from treadle._core.ir.derivative import is_differentiable
from treadle._core.passes.autodiff.adjoints import scalars_of
from treadle._core.passes.autodiff.backward import finished
from treadle._core.passes.autodiff.checkpoints import scalar_count
from treadle._core.passes.autodiff.forward import functions
from treadle._core.passes.autodiff.forward.tangents import Tangent
from treadle._core.passes.autodiff.preparation import Purpose
from treadle._core.types import layout
from treadle._core.types.composites import matrix
from treadle._core.types.scalars import float32, float64


def _built(name: str, values: tuple[Any, ...], body: Callable[..., Any]) -> Instance:
    """A function of parameters like `values`, in which declared derivatives are still to be seen."""
    instance = build(current().session, name, values, lambda *given: (body(*given), ()))
    return instance._replace(function=finished(instance.function, Purpose.COMPOSITION))


def _called(instance: Instance, values: tuple[Any, ...]) -> Any:
    return rebuilt(instance.result, iter(builder().call(instance.function, parts_of(values))))


def _leaves(value: Any) -> list[Term]:
    """Its terms, with each struct taken apart."""
    groups = (
        _leaves(tuple(term.fields.values())) if isinstance(term, StructTerm) else [term] for term in terms_in(value)
    )
    return [leaf for group in groups for leaf in group]


class jvp(Derivative):
    """`wp.jvp(f)((a, b), (da, db))` gives `f(a, b)` and its derivative along `(da, db)`, in a kernel.

    A tangent has the type of its argument. None holds the argument fixed.
    """

    def arguments(self, args: Sequence[Any], keywords: Mapping[str, Any]) -> dict[Any, Any]:
        if len(args) != 2 or keywords or not all(isinstance(each, tuple) for each in args):
            raise WarpCodegenError(f"{self.__name__} takes a tuple of arguments and a tuple of their tangents")
        primals, tangents = args
        if len(primals) != len(tangents):
            raise WarpCodegenError(f"{self.__name__} got {len(primals)} argument(s), but {len(tangents)} tangent(s)")
        values = tuple(super().arguments(primals, {}).values())
        pairs = enumerate(zip(values, tangents, strict=False))
        return {0: values[: len(primals)], 1: tuple(self._tangent_like(*pair, at) for at, pair in pairs)}

    def _tangent_like(self, value: Any, tangent: Any, position: int) -> Any:
        what = f"the tangent of argument {position} of {self.__name__}"
        if tangent is None:
            return None
        if not any(part.type is ir.PTR or is_differentiable(part.type) for part in parts_of(value)):
            if any(is_differentiable(part.type) and part.const != 0 for part in parts_of(settled(tangent))):
                raise WarpCodegenTypeError(f"{what} cannot move {describe(value)}. Make that a float, or pass None")
            return None
        if not isinstance(value, tuple):
            return coerce(tangent, value.type, what)
        if not isinstance(tangent, tuple) or len(tangent) != len(value):
            raise WarpCodegenTypeError(f"{what} must be {describe(value)}, but is {describe(tangent)}")
        return tuple(self._tangent_like(*pair, position) for pair in zip(value, tangent, strict=True))

    def _lower(self, *args: Any, **keywords: Any) -> Any:
        primals, tangents = self.arguments(args, keywords).values()
        subject = self.subject(primals)
        if any(isinstance(leaf, ArrayLikeTerm) for leaf in _leaves(subject.result)):
            self.refuse_result(subject.result)
        gradients: dict[ir.Value, ir.Value] = {}
        given = self._by_part(primals, tangents, gradients)
        prepared = functions.for_tangents(subject.function)
        b, parts = builder(), parts_of(primals)
        # Tangents are taken at a regular point near a degenerate one, so the values there are not the function's own.
        is_moved = functions.has_factorisation(subject.function)
        if is_moved and functions.has_effects(prepared):
            raise WarpCodegenError(
                f"{self.__name__} cannot take a function that both factorises and writes or prints; do that outside it"
            )
        results, found = functions.along(b, prepared, parts, given, gradients)
        result = rebuilt(subject.result, iter(b.call(subject.function, parts) if is_moved else results))
        moved = iter([each.get(0) for each in found])
        return result, _tangent_of(result, moved)

    def _by_part(self, value: Any, tangent: Any, gradients: dict[ir.Value, ir.Value]) -> list[Tangent]:
        """Also notes the gradient of each array that is a tangent."""
        if tangent is None:
            return [{} for _ in parts_of(value)]
        if isinstance(value, StructTerm):
            value, tangent = tuple(value.fields.values()), tuple(tangent.fields.values())
        if isinstance(value, tuple):
            return [each for pair in zip(value, tangent, strict=True) for each in self._by_part(*pair, gradients)]
        if isinstance(value, ArrayLikeTerm):
            return self._of_array(value, tangent, gradients)
        if value.signature != tangent.signature:
            raise WarpCodegenTypeError(f"{self.__name__} needs a tangent with the layout of its {describe(value)}")
        moves = [part.type is ir.PTR or (is_differentiable(part.type) and part.const != 0) for part in tangent.parts]
        return [{0: part} if does else {} for part, does in zip(tangent.parts, moves, strict=True)]

    def _of_array(self, value: Any, tangent: Any, gradients: dict[ir.Value, ir.Value]) -> list[Tangent]:
        b, fixed = builder(), list[Tangent]({} for _ in value.parts)
        if not any(is_differentiable(part.type) or part.type is ir.PTR for part in zero(value.dtype).parts):
            return fixed
        if not (type(value) is type(tangent) is ArrayTerm) or layout.holds_arrays(value.dtype):
            raise WarpCodegenTypeError(f"{self.__name__} cannot take a tangent for {describe(value)}; pass None")
        same = functools.partial(b.op, "eq")
        fits = functools.reduce(functools.partial(b.op, "and"), map(same, value.parts[2:], tangent.parts[2:]))
        b.check(fits, "value", f"the tangent of '{value.name}' must have its shape and strides")
        start = b.select(fits, tangent.view.data, b.zero(ir.PTR))
        gradients[start] = tangent.view.grad
        return [{0: start}, *fixed[1:]]


def _tangent_of(value: Any, parts: Any) -> Any:
    """Like `value`, from the next parts, among which None is zero."""
    if isinstance(value, tuple):
        return tuple(_tangent_of(member, parts) for member in value)
    if not isinstance(value, Term):
        return value
    own = [next(parts) for _ in value.parts]
    if value.stays_in_place and own[0] is None:
        (blank := value.allocate()).copy_from(None)
        return blank
    return value.with_parts([new or builder().zero(old.type) for new, old in zip(own, value.parts, strict=True)])


class _OverAxes(Derivative):
    """A matrix with a column for each float among the arguments."""

    def __init__(self, func: Function | Derivative, argnums: int | Sequence[int] | None = None) -> None:
        super().__init__(func)
        chosen = known(tuple(argnums) if isinstance(argnums, list | tuple | range) else (argnums,))
        if argnums is not None and any(type(position) is not int for position in chosen):
            raise ArgumentTypeError(f"argnums of {self.label} must be a constant integer, or a tuple of them")
        self.argnums = None if argnums is None else chosen

    def _axes(self, args: Sequence[Any], keywords: Mapping[str, Any]) -> tuple[tuple[Any, ...], list[int]]:
        """The arguments, and among their parts the positions of those that vary. Defaults stay fixed."""
        named = self.arguments(args, keywords)
        values, keys = tuple(named.values()), list(named)
        chosen = self.argnums or [at for at, key in enumerate(keys) if type(key) is int or key in keywords]
        if not all(0 <= at < len(values) for at in chosen) or len(set(chosen)) < len(chosen) or self.argnums == ():
            raise WarpCodegenError(f"argnums of {self.__name__} must be distinct positions below {len(values)}")
        parts, varied = parts_of(values), []
        for at in chosen:
            start = len(parts_of(values[:at]))
            varied += [k for k in range(start, start + len(parts_of(values[at]))) if is_differentiable(parts[k].type)]
        if not varied:
            raise WarpCodegenError(f"{self.__name__} needs floats to vary, but got {describe(values)}")
        return values, varied

    def _matrix(
        self, function: ir.Function, values: tuple[Any, ...], varied: Sequence[int], is_symmetric: bool
    ) -> Instance:
        """The derivatives of the floats that `function` gives."""
        prepared = functions.for_tangents(function)
        params, yields = prepared.body.params, prepared.body.yields
        outputs = [k for k, result in enumerate(yields) if is_differentiable(result.type)]
        ends = [*(params[k] for k in varied), *(yields[k] for k in outputs)]
        kinds = {USER_TYPES[getattr(value.type, "element", value.type)] for value in ends}
        dtype = kinds.pop() if len(kinds) == 1 else float64 if float64 in kinds else float32
        rows, columns = sum(scalar_count(yields[k]) for k in outputs), sum(scalar_count(params[k]) for k in varied)
        t = matrix((rows, columns), dtype)

        def columns_along(args: list[ir.Value], axis: ir.Value | None) -> list[list[ScalarTerm]]:
            b = builder()
            _, found = functions.along(b, prepared, args, functions.axis_tangents(b, args, varied, axis))
            parts = (
                [found[k].get(at) or b.zero(yields[k].type) for k in outputs] for at in range(1 if axis else columns)
            )
            return [[ScalarTerm(x).cast(dtype) for part in column for x in scalars_of(b, part)] for column in parts]

        def unrolled(*given: Any) -> CompositeTerm:
            found = columns_along(parts_of(given), None)
            pairs = ((i, j) for i in range(rows) for j in range(columns))
            return compose(t, [found[min(i, j)][max(i, j)] if is_symmetric else found[j][i] for i, j in pairs])

        def in_turn(*given: Any) -> CompositeTerm:
            def step(result: CompositeTerm, j: ScalarTerm) -> CompositeTerm:
                for i, entry in enumerate(columns_along(parts_of(given), j.value)[0]):
                    result = result.replaced((j + i * columns).value, entry)
                    if is_symmetric:
                        result = result.replaced((j * columns + i).value, entry)
                return result

            return repeat(columns, zero(t), step)

        name = f"{self.func.__name__}_{type(self).__name__}"
        return _built(name, values, unrolled if functions.can_unroll(prepared, columns) else in_turn)


class jacobian(_OverAxes):
    """`wp.jacobian(f)(a, b)` gives, in a kernel, a matrix with a row for each float in the result of `f`, and a column
    for each float in `a` and then `b`. `argnums` chooses some of the arguments by their positions."""

    def _lower(self, *args: Any, **keywords: Any) -> Any:
        values, varied = self._axes(args, keywords)
        subject = self.subject(values)
        if any(part.type is ir.PTR for part in parts_of(subject.result)):
            self.refuse_result(subject.result)
        return _called(self._matrix(subject.function, values, varied, is_symmetric=False), values)


class hessian(_OverAxes):
    """`wp.hessian(f)(a, b)` gives, in a kernel, the symmetric matrix of the second derivatives of the number `f(a, b)`
    by the floats in `a` and then `b`. `argnums` chooses some of the arguments by their positions."""

    def _lower(self, *args: Any, **keywords: Any) -> Any:
        values, varied = self._axes(args, keywords)
        subject = self.subject(values)
        if not isinstance(subject.result, ScalarTerm):
            raise WarpCodegenError(
                f"wp.hessian needs a function that gives one float, but '{self.func.__name__}' gives "
                f"{describe(subject.result)}"
            )
        if uses_blocks(subject.function) and current().options.get("block_dim", 1) > 1:
            # An adjoint would give each lane only its own share of the gradient of a tile.
            row = self._matrix(subject.function, values, varied, is_symmetric=False).function
            return _called(self._matrix(row, values, varied, is_symmetric=True), values)
        if functions.has_effects(subject.function):
            moves = [{0: part} if at in varied else {} for at, part in enumerate(parts_of(values))]
            functions.require_no_round_trip(functions.for_tangents(subject.function), moves)
        adjoint = self.reversed(subject.function, holds_arrays=True)

        def gradient(*given: Any) -> tuple[None, tuple[Term, ...]]:
            parts = builder().call(adjoint, [*parts_of(given), ones(subject.result.value.type)])
            return None, (Term(None, [parts[k] for k in varied]),)

        slopes = build(current().session, self.func.__name__, values, gradient).function
        instance = self._matrix(slopes, values, varied, is_symmetric=True)
        return _called(instance._replace(function=self.sealed(instance.function)), values)
