"""`wp.JetSpace` and `wp.JetSpace2`."""

from __future__ import annotations

import functools
import inspect
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

from treadle._core import ir
from treadle._core.autograd.jets.algebra import Algebra, Component, scalars_in
from treadle._core.autograd.jets.lifting import JetTerm, lift
from treadle._core.errors import ArgumentTypeError, ArgumentValueError, WarpCodegenError
from treadle._core.frontend import IR_TYPES, builder, coerce, compose, method, select, zero
from treadle._core.frontend.composites import with_dtype
from treadle._core.library.define import wp
from treadle._core.types import layout, scalars
from treadle._core.types.annotations import canonical_type, is_composite_type, type_repr
from treadle._core.types.composites import matrix, quaternion, vector
from treadle._core.types.predicates import type_size

_FLOATS = (scalars.float16, scalars.float32, scalars.float64)
_SERIES_BELOW = 0.25  # of the squared angle
_SERIES_TERMS = 8


def _natives(dtype: Any, order: int) -> dict[str, Any]:
    kinds = {"scalar": dtype, "vec2": vector(2, dtype), "vec3": vector(3, dtype), "quat": quaternion(dtype)}
    shapes = ((2, 2), (3, 3), (3, 2), (2, 3)) if order == 1 else ()
    return kinds | {f"mat{rows}{columns}": matrix((rows, columns), dtype) for rows, columns in shapes}


def _exponential(v: Any) -> Any:
    """Near zero it takes series in the squared angle, since the angle itself has no derivatives there."""
    square = wp.length_sq(v)
    is_small = square < _SERIES_BELOW
    angle = wp.sqrt(select(is_small, 1.0, square))

    def series(first: int) -> Any:
        terms = [(-0.25) ** k / math.factorial(2 * k + first) for k in reversed(range(_SERIES_TERMS))]
        return functools.reduce(lambda total, term: total * square + term, terms)

    factor = select(is_small, 0.5 * series(1), wp.sin(0.5 * angle) / angle)
    return compose(quaternion(v.dtype), [*(v * factor), select(is_small, series(0), wp.cos(0.5 * angle))])


class Space:
    """The types of some jets, and the functions that make them in a kernel."""

    def __init__(self, algebra: Algebra, slots: tuple[Any, ...]) -> None:
        self._algebra, self._natives = algebra, _natives(algebra.dtype, algebra.order)
        self.width, self.dtype, self.slots = algebra.width, algebra.dtype, slots
        self.slot_components = sum(map(type_size, slots))
        members: dict[str, Any] = {}
        for name, native in self._natives.items():
            members[name] = algebra.jet_type(native)
            members[f"grad_type_{name}"], members[f"native_{name}"] = algebra.grad_type(native), native
            members["constant" if name == "scalar" else f"constant_{name}"] = self._constant(native)
            if name != "scalar":
                members[f"make_{name}"] = self._maker(name, native)
        members |= {"variable": self._variable, "exp_map": self._exp_map, "perp": self._perp, "cross2": self._cross2}
        if self.width == self.slot_components:
            members["seed"] = self._seed
        if algebra.order == 1:
            members |= {"directional": self._directional, "with_grad": self._with_grad}
            self.grad_type = lambda t: algebra.grad_type(self._native(t))
        else:
            self.hess_type_scalar = algebra.hess_type

        vars(self).update({name: _checked(name, x) if inspect.isroutine(x) else x for name, x in members.items()})

    def __getattr__(self, name: str) -> Any:
        if name == "seed":
            raise AttributeError(
                f"seed needs a direction for each of the {self.slot_components} components, and this space has the "
                f"width {self.width}; use directional"
            )
        raise AttributeError(f"a jet space has no attribute '{name}'")

    def __repr__(self) -> str:
        name = "JetSpace" if self._algebra.order == 1 else "JetSpace2"
        return f"<{name} of ({', '.join(map(type_repr, self.slots))}), width {self.width}>"

    def _native(self, t: Any) -> Any:
        return _slot_type(t, self.dtype, self._algebra.order)

    def jet_type(self, t: Any) -> Any:
        """The type of the jets of a type of values."""
        return self._algebra.jet_type(self._native(t))

    def _jet(self, native: Any, value: Any, slopes: Callable[[int], Sequence[ir.Value]] | None = None) -> Any:
        """`slopes` gives the gradient of each component."""
        nothing, order = builder().zero(IR_TYPES[self.dtype]), self._algebra.order
        hess = [nothing] * self.width**2 if order == 2 else []
        given = enumerate(scalars_in(coerce(value, native, "the value of a jet")))
        return self._algebra.packed(
            native, [Component(x, slopes(k) if slopes else [nothing] * self.width, hess) for k, x in given]
        )

    def _constant(self, native: Any) -> Callable[..., Any]:
        return lambda x: self._jet(native, x)

    def _lifted(self, value: Any, native: Any) -> Any:
        jet_type = self._algebra.jet_type(native)
        return coerce(value, jet_type, "this jet") if isinstance(value, JetTerm) else self._jet(native, value)

    def _maker(self, name: str, native: Any) -> Callable[..., Any]:
        """From the components of a vector, or from the columns of a matrix."""
        is_matrix = native._kind_ == "matrix"
        part = vector(native._shape_[0], self.dtype) if is_matrix else self.dtype

        def make(*parts: Any) -> Any:
            _require_count(f"make_{name}", parts, native._shape_[-1])
            join = (
                wp.matrix_from_cols if is_matrix else lambda *given: compose(with_dtype(native, given[0].type), given)
            )
            return lift(join, *(self._lifted(each, part) for each in parts))

        return make

    def _with_grad(self, x: Any, grad: Any) -> Any:
        slopes = scalars_in(coerce(grad, self._algebra.grad_type(self.dtype), "the gradient of a jet"))
        return self._jet(self.dtype, x, lambda _: slopes)

    def _variable(self, x: Any, direction: Any) -> Any:
        return self._with_grad(x, zero(self._algebra.grad_type(self.dtype)).with_item((direction,), 1.0))

    def _seed(self, *values: Any) -> Any:
        _require_count("seed", values, len(self.slots))
        scalar, b = IR_TYPES[self.dtype], builder()
        units = iter([[b.const(scalar, i == j) for j in range(self.width)] for i in range(self.width)])
        jets = [self._jet(slot, value, lambda _: next(units)) for slot, value in zip(self.slots, values, strict=True)]
        return tuple(jets) if jets[1:] else jets[0]

    def _directional(self, *given: Any) -> Any:
        count, jets = len(self.slots), []
        _require_count("directional", given, count * (1 + self.width))
        for position, slot in enumerate(self.slots):
            value, *directions = given[position::count]
            rows = list(zip(*(scalars_in(coerce(each, slot, "a direction")) for each in directions), strict=True))
            jets.append(self._jet(slot, value, rows.__getitem__))
        return tuple(jets) if jets[1:] else jets[0]

    def _exp_map(self, v: Any) -> Any:
        return lift(_exponential, self._lifted(v, self._natives["vec3"]))

    def _perp(self, v: Any) -> Any:
        return lift(lambda v: compose(v.type, [-v[1], v[0]]), self._lifted(v, self._natives["vec2"]))

    def _cross2(self, a: Any, b: Any) -> Any:
        return lift(lambda a, b: a[0] * b[1] - a[1] * b[0], *(self._lifted(v, self._natives["vec2"]) for v in (a, b)))


def _checked(name: str, function: Callable[..., Any]) -> method:
    def call(*args: Any, **keywords: Any) -> Any:
        try:
            inspect.signature(function).bind(*args, **keywords)
        except TypeError as error:
            raise WarpCodegenError(f"cannot call {name}() of a jet space: {error}") from None
        return function(*args, **keywords)

    return method(call)


def _require_count(name: str, given: Sequence[Any], count: int) -> None:
    if len(given) != count:
        raise WarpCodegenError(f"{name}() of this jet space takes {count} argument(s), but got {len(given)}")


def _slot_type(t: Any, dtype: Any, order: int) -> Any:
    natives = _natives(dtype, order)
    native = dtype if t is float else canonical_type(t)
    if not any(native is each for each in natives.values()):
        shown = type_repr(t) if isinstance(t, type) else repr(t)
        raise ArgumentTypeError(
            f"there is no jet of {shown} here; there are those of {', '.join(natives)} in {type_repr(dtype)}"
            + ", and none of a matrix" * (order == 2)
        )
    return native


_space = functools.cache(Space)


def _space_of(order: int, slots: Any, dtype: Any, width: Any) -> Space:
    if hasattr(type(slots), "__index__"):
        slots = (float,) * operator.index(slots)
    slots = tuple(slots) if isinstance(slots, list | tuple) else (slots,)
    if not slots:
        raise ArgumentValueError("a jet space needs at least one slot")
    typed = [t for t in slots if t is not float and (t in _FLOATS or is_composite_type(t))]
    dtype = canonical_type(dtype or (layout.scalar_type_of(canonical_type(typed[0])) if typed else float))
    if dtype not in _FLOATS:
        raise ArgumentTypeError(f"jets are made of float16, float32 or float64, not of {type_repr(dtype)}")
    slots = tuple(_slot_type(t, dtype, order) for t in slots)
    width = sum(map(type_size, slots)) if width is None else operator.index(width)
    if width < 1:
        raise ArgumentValueError(f"the width of a jet space must be positive, got {width}")
    return _space(Algebra(order, width, dtype), slots)


def JetSpace(slots: Any, dtype: Any = None, *, width: int | None = None) -> Any:
    """The types and helpers of jets that carry `width` first derivatives. `wp.jvp` and `wp.jacobian` need none.

    `slots` are the types of the inputs, or a number of scalars. By default there is a direction for each component.
    """
    return _space_of(1, slots, dtype, width)


def JetSpace2(slots: Any, dtype: Any = None) -> Any:
    """The types and helpers of jets that carry a gradient and a Hessian. `wp.hessian` needs none, and is faster."""
    return _space_of(2, slots, dtype, None)
