"""Vectors, matrices, quaternions and transforms: a scalar for each component, or one buffer if there are many."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any

from treadle._core import ir
from treadle._core.errors import (
    WarpCodegenAttributeError,
    WarpCodegenError,
    WarpCodegenIndexError,
    WarpCodegenTypeError,
    WarpCodegenValueError,
)
from treadle._core.frontend import conversions, registry
from treadle._core.frontend.context import builder
from treadle._core.frontend.conversions import (
    coerce,
    constant_of,
    describe,
    index_value,
    parts_of,
    rebuilt,
    settled,
    try_coerce,
)
from treadle._core.frontend.terms import IR_TYPES, ScalarTerm, Term
from treadle._core.types.annotations import canonical_type, type_repr
from treadle._core.types.composites import Composite, composite_type, quaternion, vector
from treadle._core.types.scalars import bfloat16, float16, float32

MOST_VECTOR_SCALARS = 16
MOST_MATRIX_SCALARS = 36
_MOST_UNROLLED = 16


def is_buffered(t: Any) -> bool:
    return bool(t._length_ > (MOST_MATRIX_SCALARS if t._kind_ == "matrix" else MOST_VECTOR_SCALARS))


def _part_types(t: Any) -> list[Any]:
    scalar = IR_TYPES[t._wp_scalar_type_]
    return [ir.BufferType(scalar, t._length_)] if is_buffered(t) else [scalar] * t._length_


def member_of(t: Any, name: str) -> tuple[int, Any] | None:
    """The position and type of a named part, such as `x` or `q`."""
    dtype = t._wp_scalar_type_
    if t._kind_ == "transformation":
        return {"p": (0, vector(3, dtype)), "q": (3, quaternion(dtype))}.get(name)
    if t._kind_ != "matrix" and name in ("x", "y", "z", "w")[: t._length_]:
        return "xyzw".index(name), dtype
    return None


def checked_position(t: Any, index: Any, extent: int) -> tuple[ir.Value, ir.Value]:
    """An index into one axis of a composite as an int32 in range, and whether it was."""
    b = builder()
    if type(index) is int and not -extent <= index < extent:
        raise WarpCodegenIndexError(f"index {index} is out of bounds for {type_repr(t)}")
    value = index_value(index)
    if value.const is not None and -extent <= value.const < extent:
        return b.const(ir.I32, value.const % extent), b.const(ir.BOOL, True)
    return b.checked_index(value, b.const(ir.I32, extent), f"a {type_repr(t)}")


class _Selection:
    """The components that indices pick: `shape` of them, at `position(i, j)` in the flat order."""

    def __init__(self, t: Any, indices: tuple[Any, ...]) -> None:
        shape, b = t._shape_, builder()
        if not 1 <= len(indices) <= len(shape):
            counts = "one index" if len(shape) == 1 else "one or two indices"
            raise WarpCodegenError(f"a {type_repr(t)} takes {counts}, got {len(indices)}")
        self.start, self.valid = b.const(ir.I32, 0), b.const(ir.BOOL, True)
        self.shape: list[int] = []
        self.steps: list[int] = []
        for index, extent, stride in zip((*indices, slice(None)), shape, (*shape[1:], 1), strict=False):
            if isinstance(index, slice):
                picked = _slice_range(index, extent)
                first = b.const(ir.I32, picked.start)
                self.shape.append(len(picked))
                self.steps.append(picked.step * stride)
            else:
                first, valid = checked_position(t, index, extent)
                self.valid = b.op("and", self.valid, valid)
            self.start = b.op("add", self.start, b.op("mul", first, stride))
        if 0 in self.shape:  # As in Warp, all empty matrices are one type.
            self.shape = [0] * len(self.shape)
        dtype = t._wp_scalar_type_
        self.type = (
            composite_type("matrix" if self.shape[1:] else "vector", (*self.shape,), dtype) if self.shape else dtype
        )

    def position(self, *indices: Any) -> ir.Value:
        b, position = builder(), self.start
        for index, step in zip(indices, self.steps, strict=True):
            position = b.op("add", position, b.op("mul", index_value(index), step))
        return position


def _slice_range(index: slice, extent: int) -> range:
    index = constant_of(index, "a slice of a vector or matrix")
    if any(type(bound) not in (int, type(None)) for bound in (index.start, index.stop, index.step)):
        raise WarpCodegenTypeError("the bounds of a slice must be integers")
    if index.step == 0:
        raise WarpCodegenValueError("the step of a slice cannot be zero")
    return range(*index.indices(extent))


class CompositeTerm(Term):
    __slots__ = ()
    kind_name = "a vector or matrix"

    @property
    def dtype(self) -> Any:
        return self.type._wp_scalar_type_

    @property
    def shape(self) -> tuple[int, ...]:
        return self.type._shape_

    def with_parts(self, parts: Sequence[ir.Value]) -> Any:
        return CompositeTerm(self.type, parts)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return self.attribute(name)

    def components(self) -> list[ScalarTerm]:
        """All of them, row by row."""
        if is_buffered(self.type):
            return [self.at(builder().const(ir.I32, k)) for k in range(self.type._length_)]
        return [ScalarTerm(part) for part in self.parts]

    def at(self, position: ir.Value) -> ScalarTerm:
        """The component at an int32 position in the flat order, which must be in range."""
        b = builder()
        if not self.parts:  # No index is in range, which is an error only if the code is reached.
            return ScalarTerm(b.const(IR_TYPES[self.dtype], 0))
        if is_buffered(self.type):
            return ScalarTerm(b.buffer_extract(self.parts[0], position))
        if position.const is not None:
            return ScalarTerm(self.parts[position.const])
        if all(part.const is not None for part in self.parts):
            return ScalarTerm(b.lookup(self.parts[0].type, tuple(part.const for part in self.parts), position))
        return ScalarTerm(_pick(self.parts, position))

    def replaced(self, position: ir.Value, component: ScalarTerm) -> CompositeTerm:
        b, new, parts = builder(), component.value, list(self.parts)
        if is_buffered(self.type):
            parts = [b.buffer_insert(parts[0], position, new)]
        elif position.const is not None and parts:
            parts[position.const] = new
        else:
            parts = [b.select(b.op("eq", position, k), new, old) for k, old in enumerate(parts)]
        return CompositeTerm(self.type, parts)

    def attribute(self, name: str) -> Any:
        member = member_of(self.type, name)
        if member is not None:
            start, t = member
            return conversions.assemble(t, [c.value for c in self.components()[start : start + t._length_]])
        if name == "length":
            return self.type._length_
        if name in ("dtype", "shape"):
            return getattr(self, name)
        hint = f"; use the function wp.{name}(...)" if registry.find(name) else ""
        raise WarpCodegenAttributeError(f"a {type_repr(self.type)} has no component '{name}'{hint}")

    def with_attribute(self, name: str, value: Any) -> Term:
        member = member_of(self.type, name)
        if member is None:
            raise WarpCodegenAttributeError(f"a {type_repr(self.type)} has no component '{name}'")
        changed = self
        for position, part in enumerate(coerce(value, member[1], f"'{name}'").parts, member[0]):
            changed = changed.replaced(builder().const(ir.I32, position), ScalarTerm(part))
        return changed

    def item(self, indices: tuple[Any, ...]) -> Any:
        shape = self.type._shape_
        if len(indices) == len(shape) and not is_buffered(self.type):
            position = 0
            for index, extent in zip(indices, shape, strict=True):
                if type(index) is not int or not -extent <= index < extent:
                    break
                position = position * extent + index % extent
            else:
                return ScalarTerm(self.parts[position])
        picked = _Selection(self.type, indices)
        if not picked.shape:
            return self.at(picked.start)
        if picked.start.const is None and len(indices) == 1 and self.parts and not is_buffered(self.type):
            row, width = builder().op("div", picked.start, shape[1]), shape[1]
            return compose(picked.type, [ScalarTerm(_pick(self.parts[j::width], row)) for j in range(width)])
        return tabulate(picked.type, lambda *index: self.at(picked.position(*index)))

    def with_item(self, indices: tuple[Any, ...], value: Any) -> Term:
        picked = _Selection(self.type, indices)
        fills = not isinstance(value, CompositeTerm | tuple)
        if isinstance(value, tuple) and picked.shape:
            value = compose(picked.type, value)
        wanted = self.dtype if fills else picked.type
        if any(isinstance(index, slice) for index in indices) and try_coerce(value, wanted) is None:
            raise WarpCodegenValueError(f"this slice takes a {type_repr(picked.type)}, but got {describe(value)}")
        value = coerce(value, wanted, f"a value assigned into a {type_repr(self.type)}")

        def assign(changed: CompositeTerm, *index: Any) -> CompositeTerm:
            position, new = picked.position(*index), value if fills else value[index]
            if not picked.valid.const:
                new = conversions.select(ScalarTerm(picked.valid), new, changed.at(position))
            return changed.replaced(position, new)

        return _fold_shape(picked.shape, self, assign, unrolled=not is_buffered(self.type))

    def length(self) -> int:
        return self.type._shape_[0]

    def unpack(self) -> Sequence[Any]:
        return [self.item((i,)) for i in range(self.length())]

    def printed(self) -> tuple[str, Sequence[ir.Value]]:
        components = self.components()
        code = "%g" if IR_TYPES[self.dtype].is_float else "%d"
        if self.type._kind_ == "matrix":
            text = "\n".join([f"{code} " * self.shape[1]] * self.shape[0])
        else:
            text = " ".join([code] * len(components)) + " " * (self.type._kind_ == "vector")
            if self.type._kind_ == "transformation":
                text = "({} {} {}) ({} {} {} {})".format(*[code] * 7)
        return text, [component.value for component in components]


def _pick(choices: Sequence[ir.Value], index: ir.Value) -> ir.Value:
    b, chosen = builder(), choices[0]
    for k, choice in enumerate(choices[1:], 1):
        chosen = b.select(b.op("eq", index, k), choice, chosen)
    return chosen


def compose(t: Any, components: Sequence[Any]) -> CompositeTerm:
    """A composite from all of its components, row by row."""
    t = canonical_type(t)
    if len(components) != t._length_:
        raise WarpCodegenError(f"a {type_repr(t)} has {t._length_} components, got {len(components)}")
    dtype = t._wp_scalar_type_
    parts = [
        (c if type(c) is ScalarTerm and c.type is dtype else coerce(c, dtype, f"a component of a {type_repr(t)}")).value
        for c in components
    ]
    if not is_buffered(t):
        return CompositeTerm(t, parts)
    b = builder()
    if all(part.const is not None for part in parts) and len(set(parts)) > 1:
        table = tuple(part.const for part in parts)
        return tabulate_flat(t, lambda position: ScalarTerm(b.lookup(parts[0].type, table, position)))
    buffer = b.buffer_new(parts[0], len(parts))
    for position, part in enumerate(parts):
        if part is not parts[0]:
            buffer = b.buffer_insert(buffer, b.const(ir.I32, position), part)
    return CompositeTerm(t, [buffer])


def repeat(count: Any, initial: Any, step: Callable[[Any, Any], Any]) -> Any:
    """`state = step(state, i)` for i in range(count), as a loop in the kernel."""
    initial = settled(initial)

    def advance(index: ir.Value, state: list[ir.Value]) -> list[ir.Value]:
        following = step(rebuilt(initial, iter(state)), ScalarTerm(index))
        return parts_of(coerce(following, conversions.type_of_value(initial), "the state of a loop"))

    return rebuilt(initial, iter(builder().repeat(index_value(count), parts_of(initial), advance)))


def fold(count: Any, initial: Any, step: Callable[[Any, Any], Any]) -> Any:
    """`state = step(state, i)` for i in range(count): unrolled if that is a small number, and otherwise a loop."""
    if type(count) is int and count <= _MOST_UNROLLED:
        return functools.reduce(step, range(count), initial)
    return repeat(count, initial, step)


def _fold_shape(shape: Sequence[int], state: Any, step: Callable[..., Any], unrolled: bool, *index: Any) -> Any:
    if not shape:
        return step(state, *index)

    def inner(state: Any, i: Any) -> Any:
        return _fold_shape(shape[1:], state, step, unrolled, *index, i)

    return functools.reduce(inner, range(shape[0]), state) if unrolled else repeat(shape[0], state, inner)


def sum_over(count: int, term: Callable[[Any], Any]) -> Any:
    """`term(0) + term(1) + ...`, from the left. There is at least one. 16-bit floats are added in float32."""
    first = term(0)
    if first.type in (float16, bfloat16):
        return fold(count - 1, first.cast(float32), lambda total, i: total + term(i + 1).cast(float32)).cast(first.type)
    return fold(count - 1, first, lambda total, i: total + term(i + 1))


def tabulate(t: Any, component: Callable[..., Any]) -> CompositeTerm:
    """The composite whose components are `component(i)`, or for a matrix `component(i, j)`."""
    t = canonical_type(t)
    if not is_buffered(t):
        return compose(t, [component(*index) for index in itertools.product(*map(range, t._shape_))])

    def assign(result: CompositeTerm, *index: ScalarTerm) -> CompositeTerm:
        position = index[0] if len(index) == 1 else index[0] * t._shape_[1] + index[1]
        return result.replaced(position.value, coerce(component(*index), t._wp_scalar_type_))

    return _fold_shape(t._shape_, conversions.zero(t), assign, unrolled=False)


def tabulate_flat(t: Any, component: Callable[[ir.Value], Any]) -> CompositeTerm:
    """The composite whose components are `component(position)`, for positions as `CompositeTerm.at` takes them."""
    if not is_buffered(t):
        return compose(t, [component(builder().const(ir.I32, k)) for k in range(t._length_)])
    dtype = t._wp_scalar_type_
    return repeat(t._length_, conversions.zero(t), lambda v, k: v.replaced(k.value, coerce(component(k.value), dtype)))


def map_components(function: Callable[..., Any], *operands: Any, dtype: Any = None) -> CompositeTerm:
    """`function` of matching components. Scalars go with every component. `dtype` is the result's, if it differs."""
    composites = [operand for operand in operands if isinstance(operand, CompositeTerm)]
    t = composites[0].type
    for other in composites[1:]:
        if other.type._shape_ != t._shape_ or other.type._kind_ != t._kind_:
            raise WarpCodegenError(f"cannot combine {describe(composites[0])} with {describe(other)}")
    return tabulate_flat(
        t if dtype is None else with_dtype(t, dtype),
        lambda position: function(*(x.at(position) if isinstance(x, CompositeTerm) else x for x in operands)),
    )


def with_dtype(t: Any, dtype: Any) -> Any:
    return composite_type(t._kind_, t._shape_, dtype)


def _constant(value: Composite) -> CompositeTerm:
    t = value._canonical_
    scalar = IR_TYPES[t._wp_scalar_type_]
    return compose(t, [ScalarTerm(builder().const(scalar, number)) for number in value._numbers()])


conversions.register_kind(Composite, _part_types, CompositeTerm)
conversions.constant_makers[Composite] = _constant
