"""Between Python values, terms and flat lists of IR values."""

from __future__ import annotations

import enum
import functools
import operator
import typing
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any

import numpy as np

from treadle._core import ir
from treadle._core.errors import WarpCodegenError, WarpCodegenTypeError
from treadle._core.frontend.context import Retype, builder, current
from treadle._core.frontend.literals import require_held
from treadle._core.frontend.reads import read
from treadle._core.frontend.terms import IR_TYPES, ScalarTerm, Term
from treadle._core.frontend.varying import Varying, VaryingFloat, VaryingInt, decided
from treadle._core.types import scalars
from treadle._core.types.annotations import (
    AnnotationType,
    ArrayBase,
    ArrayLikeType,
    StructValue,
    canonical_type,
    is_composite_type,
    matches,
    type_repr,
)
from treadle._core.types.composites import Composite
from treadle._core.types.missing import Missing
from treadle._core.types.structs import Struct


class Folded(float):
    """The result of arithmetic on float literals. `single` is the result in float32 arithmetic.

    It is itself as a float64 and `single` as anything else, so `int(0.3 / 0.1)` is 3, as in Warp.
    """

    single: float


_USUAL_TYPES: dict[type, Any] = scalars.PYTHON_SCALARS | {Folded: scalars.float32}
_USUAL_TYPES |= {VaryingInt: scalars.int32, VaryingFloat: scalars.float32}
LITERALS = tuple(_USUAL_TYPES)
INTEGER_LITERALS = (int, VaryingInt)
_OPEN_LITERALS = (float, Folded, VaryingFloat, *INTEGER_LITERALS)

_PartTypes = Callable[[Any], Sequence[Any]]
_Assemble = Callable[[Any, Sequence[ir.Value]], Term]
_kinds: dict[Any, tuple[_PartTypes, _Assemble]] = {}
# For the classes of Python values that can be constants in a kernel: how one becomes a term.
constant_makers: dict[type, Callable[[Any], Term]] = {}


def register_kind(type_class: type, part_types: _PartTypes, assemble: _Assemble) -> None:
    """Say how terms are made for the types that are instances or subclasses of `type_class`."""
    _kinds[type_class] = part_types, assemble


register_kind(scalars.ScalarValue, lambda t: [IR_TYPES[t]], lambda _, parts: ScalarTerm(parts[0]))


def _kind(t: Any) -> tuple[_PartTypes, _Assemble]:
    for base in (t if isinstance(t, type) else type(t)).__mro__:
        if base in _kinds:
            return _kinds[base]
    if isinstance(t, Missing):
        raise t.error()
    raise WarpCodegenTypeError(f"a kernel has no values of type {type_repr(t)}")


def part_types(t: Any) -> Sequence[Any]:
    """The IR types of the parts of a value of a concrete type."""
    return _kind(t)[0](t)


def assemble(t: Any, parts: Sequence[ir.Value]) -> Any:
    """The term of a concrete type that has these parts."""
    return _kind(t)[1](t, parts)


def zero(t: Any) -> Any:
    t = canonical_type(t)
    return assemble(t, [builder().zero(part) for part in part_types(t)])


def from_python(value: Any) -> Any:
    """A global or a default value as kernel code sees it: a literal, a constant term, or a compile-time object."""
    kind = type(value)
    if kind in LITERALS or isinstance(value, Term):
        return value
    if isinstance(value, scalars.ScalarValue):
        return ScalarTerm(builder().const(IR_TYPES[value._canonical_], value.value))
    if isinstance(value, np.number | np.bool_):
        # np.float64 is a Python float, as NumPy's functions give for Python floats.
        return float(value) if kind is np.float64 else from_python(scalars.dtype_from_numpy(value.dtype)(value))
    if isinstance(value, enum.Enum):
        return from_python(value.value) if isinstance(value, int | float) else value
    if isinstance(value, Composite | StructValue):
        return constant_makers[Composite if isinstance(value, Composite) else StructValue](value)
    if kind is tuple:
        return tuple(map(from_python, value))
    if isinstance(value, int | float):
        return int(value) if isinstance(value, int) else float(value)
    return value


def describe(value: Any) -> str:
    """What a value is, for a message."""
    if isinstance(value, Term) or type(value) in LITERALS:
        return type_repr(type_of_value(value))
    if isinstance(value, tuple):
        return f"({', '.join(map(describe, value))})"
    if isinstance(value, Struct):
        return f"the struct {value.__name__}"
    if isinstance(value, type | AnnotationType) and not isinstance(value, ArrayBase):
        return f"the type {type_repr(value)}"
    if isinstance(value, np.ndarray) and (context := current(None)) and context.is_called_from_python:
        return "a NumPy array (make a value of it, as with wp.vec3(...))"
    if isinstance(value, ArrayBase | np.ndarray):
        return "an array from outside the kernel (pass it as an argument)"
    if type(value).__name__ == "Function":
        return f"the function {value.__name__}"
    return "None" if value is None else getattr(type(value), "_described_", f"a Python {type(value).__name__}")


def type_of_value(value: Any) -> Any:
    """The type of a term, a literal or a tuple; the Python class of anything else."""
    if isinstance(value, Term):
        return value.type
    if isinstance(value, tuple):
        return tuple[*map(type_of_value, value)]  # type: ignore[misc]
    return _USUAL_TYPES.get(type(value), type(value))


def literal_as(t: ir.ScalarType, literal: Any) -> ScalarTerm:
    if isinstance(literal, Varying):
        return ScalarTerm(literal.parameters.scalar(t, _number_for, literal))
    return ScalarTerm(builder().const(t, _number_for(t, literal)))


def _number_for(t: ir.ScalarType, literal: Any) -> Any:
    return literal if t is ir.F64 else getattr(literal, "single", literal)


def holds_exactly(t: ir.ScalarType, literal: Any) -> bool:
    return bool(t.convert(literal) == literal)


def as_term(value: Any) -> Any:
    """A term as it is, and a literal as a constant of its usual type."""
    if isinstance(value, Term):
        return value
    if type(value) in LITERALS:
        return literal_as(IR_TYPES[_USUAL_TYPES[type(value)]], value)
    converted = from_python(value)
    if isinstance(converted, Term) or type(converted) in LITERALS:
        return as_term(converted)
    raise WarpCodegenTypeError(f"expected a value, got {describe(value)}")


def settled(value: Any) -> Any:
    """`value` with each literal in it given its usual type."""
    if isinstance(value, tuple):
        return tuple(map(settled, value))
    return as_term(value) if type(value) in LITERALS else value


def is_open(value: Any) -> bool:
    """Whether this is a number whose type may yet follow its context."""
    return type(value) in _OPEN_LITERALS or (type(value) is ScalarTerm and value.origin is not None)


def adapts(value: Any, t: Any) -> bool:
    """Whether `value` is an open number that can become a `t`."""
    if not is_open(value):
        return False
    if type(value) is ScalarTerm and value.type is scalars.int32:
        # A counter may already have been divided, or may outgrow a small type.
        return t in scalars.INT_TYPES and IR_TYPES[t].bits >= 32
    return t in scalars.FLOAT_TYPES or (t in scalars.INT_TYPES and type(value) in INTEGER_LITERALS)


def try_coerce(value: Any, t: Any) -> Any:
    """`value` as a value of the type or pattern `t`, or None. Only literals change their type."""
    if isinstance(value, Term):
        if value.type == t or (t.accepts(value) if hasattr(type(t), "accepts") else matches(t, value.type)):
            return value
        if isinstance(value, ScalarTerm) and adapts(value, t):
            raise Retype(value.origin, t)
        return value.converted(t)
    if type(value) in LITERALS:
        if adapts(value, t):
            if t not in (scalars.int32, scalars.float32):  # Those two may be provisional: see `Retype`.
                require_held(IR_TYPES[t], value)
            return literal_as(IR_TYPES[t], value)
        if t is scalars.Float and type(value) in INTEGER_LITERALS:
            return literal_as(ir.F32, value)
        return as_term(value) if matches(t, type_of_value(value)) else None
    if isinstance(value, tuple):
        wanted = member_patterns(t, len(value))
        members = [] if wanted is None else list(map(try_coerce, value, wanted))
        return None if wanted is None or any(member is None for member in members) else tuple(members)
    return value if t is Any else None


def member_patterns(t: Any, count: int) -> Sequence[Any] | None:
    """What each member must be if a tuple of `count` is to fit `t`."""
    if t is Any or t is tuple:
        return [Any] * count
    wanted = typing.get_args(t) if typing.get_origin(t) is tuple else None
    if wanted and wanted[-1] is ...:
        return wanted[:1] * count
    return wanted if wanted is not None and len(wanted) == count else None


def coerce(value: Any, t: Any, what: str = "this value") -> Any:
    t = canonical_type(t)
    if t is scalars.int32 and type(value) in INTEGER_LITERALS:
        require_held(ir.I32, value, as_bits=True)
    result = try_coerce(value, t)
    if result is None:
        given, hint = type_of_value(value), ""
        if t in IR_TYPES and given in IR_TYPES:
            hint = f"; convert it with wp.{type_repr(t)}(...)"
        elif isinstance(given, ArrayLikeType) and given.dtype == t:
            hint = "; an element takes an index for each axis"
        elif is_composite_type(t) and (isinstance(value, tuple) or given in IR_TYPES):
            hint = f"; build a {type_repr(t)} from it"
        raise WarpCodegenTypeError(f"{what} must be {type_repr(t)}, but is {describe(value)}{hint}")
    return result


def known(value: Any) -> Any:
    """`value` with each constant scalar in it as a Python number."""
    if isinstance(value, ScalarTerm) and value.value.const is not None:
        return value.value.const
    if isinstance(value, Varying):
        return decided(operator.pos, value)
    if isinstance(value, tuple):
        return tuple(map(known, value))
    if isinstance(value, slice):
        return slice(known(value.start), known(value.stop), known(value.step))
    return value


def constant_of(value: Any, what: str = "this value") -> Any:
    """The Python value of something that must be known at compile time."""
    value = known(value)
    if next(terms_in(value), None) is not None:
        raise WarpCodegenError(f"{what} must be known at compile time")
    return value


def terms_in(value: Any) -> Iterator[Term]:
    if isinstance(value, Term):
        yield value
    elif isinstance(value, tuple):
        for member in value:
            yield from terms_in(member)
    elif isinstance(value, slice):
        yield from terms_in((value.start, value.stop, value.step))


def parts_of(value: Any) -> list[ir.Value]:
    return list(value.parts) if isinstance(value, Term) else [part for term in terms_in(value) for part in term.parts]


def rebuilt(template: Any, parts: Iterator[ir.Value]) -> Any:
    """A value like `template`, of the next parts."""
    if isinstance(template, Term):
        return template.with_parts([next(parts) for _ in template.parts])
    if isinstance(template, tuple):
        return tuple(rebuilt(member, parts) for member in template)
    if isinstance(template, slice):
        return slice(*rebuilt((template.start, template.stop, template.step), parts))
    return template


def signature_of(value: Any) -> Any:
    """Everything about a value but its parts."""
    if isinstance(value, Term):
        return Term, value.signature
    if isinstance(value, tuple):
        return tuple(map(signature_of, value))
    if isinstance(value, slice):
        return slice, signature_of((value.start, value.stop, value.step))
    return type(value), value if isinstance(value, Hashable) else id(value)


def unified(values: Sequence[Any]) -> list[Any] | None:
    """The values as values of one signature, with literals converted; None if there is no such signature."""
    if all(isinstance(value, tuple) and len(value) == len(values[0]) for value in values):
        columns = [unified(column) for column in zip(*values, strict=True)]
        if any(column is None for column in columns):
            return None
        return [tuple(column[row] for column in columns if column) for row in range(len(values))]
    if any(map(is_open, values)):
        typed = [value.type for value in values if isinstance(value, Term) and not is_open(value)]
        has_float = any(type_of_value(value) is scalars.float32 for value in values)
        t = typed[0] if typed else scalars.float32 if has_float else scalars.int32
        converted = [try_coerce(value, t) for value in values]
        return None if any(value is None for value in converted) else converted
    converted = [settled(value) for value in values]
    signature = signature_of(converted[0])
    if all(signature_of(value) == signature for value in converted[1:]):
        return converted
    return next(filter(None, (term.in_common(converted) for term in converted if isinstance(term, Term))), None)


def require_same_type(function: str, first: Any, *others: Any) -> None:
    for other in others:
        if type_of_value(other) != type_of_value(first):
            raise WarpCodegenError(
                f"{function}() needs arguments of one type, got {describe(first)} and {describe(other)}"
            )


def truth(value: Any) -> ir.Value:
    """Whether a value counts as true in a condition."""
    if isinstance(value, Term):
        return value.truth()
    if isinstance(value, ArrayBase | np.ndarray):
        raise WarpCodegenTypeError(f"a condition cannot be {describe(value)}")
    return builder().const(ir.BOOL, decided(bool, value) if isinstance(value, Varying) else read("truth", value))


def select(condition: Any, yes: Any, no: Any) -> Any:
    """`yes` where the condition holds and otherwise `no`, for values of any one type. Both are computed."""
    if isinstance(yes, Term) and yes.stays_in_place and isinstance(no, Term) and no.type == yes.type:
        chosen = yes.allocate()
        builder().branch(truth(condition), *(functools.partial(_copy, chosen, source) for source in (yes, no)))
        return chosen
    pair = unified((yes, no))
    if pair is None:
        raise WarpCodegenError(f"cannot choose between {describe(yes)} and {describe(no)}: they must have one type")
    b, flag = builder(), truth(condition)
    return rebuilt(pair[0], (b.select(flag, x, y) for x, y in zip(parts_of(pair[0]), parts_of(pair[1]), strict=True)))


def _copy(target: Term, source: Term) -> tuple[()]:
    target.copy_from(source)
    return ()


def primitive(name: str, *operands: Any) -> ScalarTerm:
    """An elementwise IR operation on scalars of one type. Literals take that type."""
    scalars_ = unified(operands)
    if scalars_ is None or not isinstance(scalars_[0], ScalarTerm):
        raise WarpCodegenError(f"{name}() needs numbers of one type, got {', '.join(map(describe, operands))}")
    return ScalarTerm(builder().op(name, *(operand.value for operand in scalars_)))


def index_value(index: Any) -> ir.Value:
    """An integer of any type, as the IR value to index with."""
    if type(index) is bool or type(index) in INTEGER_LITERALS:
        return literal_as(ir.I32 if decided(holds_exactly, ir.I32, index) else ir.I64, index).value
    if isinstance(index, ScalarTerm) and index.value.type.is_int:
        return index.value
    if isinstance(index, ScalarTerm) and index.value.type is ir.BOOL:
        return builder().cast(index.value, ir.I32)
    raise WarpCodegenTypeError(f"an index must be an integer, but this is {describe(index)}")
