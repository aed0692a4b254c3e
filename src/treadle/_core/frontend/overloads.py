"""Chooses the overload for a call, and converts the arguments for it."""

import collections.abc
import enum
import functools
import types
import typing
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, TypeVar

from treadle._core.errors import WarpCodegenError
from treadle._core.frontend import registry
from treadle._core.frontend.conversions import (
    INTEGER_LITERALS,
    LITERALS,
    adapts,
    as_term,
    describe,
    from_python,
    is_open,
    known,
    member_patterns,
    settled,
    terms_in,
    try_coerce,
    type_of_value,
)
from treadle._core.frontend.definition import Definition
from treadle._core.frontend.functions import Constant, Function, Overload, describe_pattern
from treadle._core.frontend.literals import require_held
from treadle._core.frontend.reads import read
from treadle._core.frontend.terms import IR_TYPES, Place, Term
from treadle._core.types import scalars
from treadle._core.types.annotations import (
    ArrayLikeType,
    RefType,
    canonical_type,
    is_composite_type,
    matches,
)
from treadle._core.types.missing import Missing

# What an argument costs; the cheapest overload wins. A literal changes its type only if nothing takes it as it is.
_EXACT, _GENERIC, _ANYTHING, _ADAPTED, _INT_AS_FLOAT = 0, 1, 2, 100, 200
_MOST_LISTED = 8


class AnyComposite:
    """The pattern for any vector, matrix, quaternion or transform of a built-in's `Scalar`."""

    def accepts(self, value: Term) -> bool:
        return is_composite_type(value.type) and value.type._wp_scalar_type_ is not scalars.bool

    def __repr__(self) -> str:
        return "a vector, matrix, quaternion or transform"


class Argument(Place):
    """A place that is passed to a function, with the value that it had then."""

    def __init__(self, place: Place) -> None:
        self.place = place
        self.value = place.read()
        self.is_assignable = place.is_assignable

    def read(self) -> Any:
        return self.value

    def write(self, value: Any) -> None:
        self.place.write_changes(self.value, value)
        self.value = value


def value_of(argument: Any) -> Any:
    return argument.read() if isinstance(argument, Place) else argument


class Mismatch(Exception):
    """Why an overload does not fit: a format, and values that are described only if the message is needed."""

    def __str__(self) -> str:
        text, *values = self.args
        return text.format(describe_pattern(values[0]), describe(values[1])) if values else text


class Choice(NamedTuple):
    cost: int
    overload: Overload
    bound: list[tuple[str, Any, Any]]  # the name, the pattern and the argument
    scalar_types: dict[Any, Any]

    def arguments(self) -> list[tuple[str, Any, Any]]:
        """The name, the converted value and, for a reference, the place of each argument."""
        converted = []
        for name, pattern, argument in self.bound:
            is_ref = isinstance(pattern, RefType)
            wanted = pattern.target if is_ref else pattern
            t, value = self.scalar_types.get(wanted, wanted), value_of(argument)
            if type(value) in LITERALS and t in (scalars.int32, scalars.float32) and adapts(value, t):
                self._require_held(value, t, is_declared=t is wanted)
            value = _convert(t, value)
            if not self.overload.is_intrinsic and pattern is not Constant:
                value = settled(value)
            place = (argument if isinstance(argument, Place) else Temporary(value)) if is_ref else None
            converted.append((name, value, place))
        return converted

    def _require_held(self, literal: Any, t: Any, is_declared: bool) -> None:
        """Among literals alone the type is provisional. A seed may use the sign bit, and a bound may be infinite."""
        given = (value_of(argument) for _, _, argument in self.bound)
        if is_declared or any(isinstance(value, Term) and not is_open(value) for value in given):
            is_factor = self.overload.definition.name.startswith(("mul__", "div__"))
            require_held(IR_TYPES[t], literal, as_bits=is_declared or is_factor, may_overflow=not is_factor)


class Temporary(Place):
    """A value that has no name. Nothing sees what is written to it."""

    is_assignable = False

    def __init__(self, value: Any) -> None:
        self.value = value

    def read(self) -> Any:
        return self.value

    def write(self, value: Any) -> None:
        self.value = value


def _bind(overload: Overload, args: Sequence[Any], keywords: Mapping[str, Any]) -> list[tuple[str, Any, Any]]:
    definition = overload.definition
    positional, parameters = definition.positional, definition.parameters
    if len(args) > len(positional) and not definition.variadic:
        raise Mismatch(f"it takes {len(positional)} argument(s), but got {len(args)}")
    given = dict(zip(positional, args, strict=False))
    for name, value in keywords.items():
        if name not in parameters or name in given:
            raise Mismatch(f"'{name}' is given twice" if name in given else f"it has no parameter '{name}'")
        given[name] = value
    bound = []
    for name, pattern in parameters.items():
        if name not in given and name not in definition.defaults:
            raise Mismatch(f"the argument '{name}' is missing")
        value = given[name] if name in given else from_python(_default(definition, name))
        is_absent = value is None and definition.defaults.get(name, 0) is None
        bound.append((name, Any if is_absent else pattern, value))
    if definition.variadic:
        pattern = definition.annotations.get(definition.variadic, Any)
        bound[len(positional) : len(positional)] = [(definition.variadic, pattern, x) for x in args[len(positional) :]]
    return bound


def _default(definition: Definition, name: str) -> Any:
    return definition.defaults[name] if definition.in_library else read("default", definition, name)


def _scalar_in(t: Any) -> Any:
    """The scalar type, or the variable for one, at the bottom of a type or pattern."""
    if isinstance(t, RefType):
        return _scalar_in(t.target)
    if isinstance(t, ArrayLikeType):
        return _scalar_in(t.dtype)
    if isinstance(t, AnyComposite):
        return scalars.Scalar
    return t._wp_scalar_type_ if is_composite_type(t) else t


def _takes(pattern: Any, value: Term) -> bool:
    return pattern.accepts(value) if isinstance(pattern, AnyComposite) else matches(pattern, value.type)


def _shared_scalar_types(bound: Sequence[tuple[str, Any, Any]]) -> dict[Any, Any]:
    """What `Scalar`, `Float` and `Int` stand for in this call of a built-in."""
    fixed: dict[Any, Any] = {}
    usual: dict[Any, Any] = {}
    for name, pattern, argument in bound:
        variable, value = _scalar_in(pattern), value_of(argument)
        if not isinstance(variable, TypeVar):
            continue
        if is_open(value):
            if usual.get(variable) is not scalars.float32:
                usual[variable] = scalars.float32 if variable is scalars.Float else type_of_value(value)
        elif isinstance(value, Term) and _takes(pattern.target if isinstance(pattern, RefType) else pattern, value):
            scalar = _scalar_in(value.type)
            if fixed.setdefault(variable, scalar) is not scalar:
                raise Mismatch(f"'{name}' must be made of {{}} like the arguments before it, but is {{}}",
                               fixed[variable], value)  # fmt: skip
    return {variable: t for variable, t in (usual | fixed).items() if matches(variable, t)}


@functools.cache
def _alternatives(pattern: Any) -> tuple[Any, ...]:
    is_union = typing.get_origin(pattern) in (typing.Union, types.UnionType)
    return tuple(map(canonical_type, typing.get_args(pattern))) if is_union else ()


def takes_function(pattern: Any) -> bool:
    return pattern is Function or (typing.get_origin(pattern) or pattern) is collections.abc.Callable


def _is_enumeration(pattern: Any) -> bool:
    return isinstance(pattern, enum.EnumMeta) and issubclass(pattern, int)


def _cost(pattern: Any, value: Any) -> int | None:
    if pattern is Any:
        return _ANYTHING
    if isinstance(value, Term) and value.type == pattern:
        return _EXACT
    if pattern is Constant:
        return _GENERIC if next(terms_in(known(value)), None) is None else None
    if isinstance(pattern, Missing):
        raise pattern.error()
    if _is_enumeration(pattern):
        return _cost(scalars.int32, value)
    if alternatives := _alternatives(pattern):
        return min((cost for each in alternatives if (cost := _cost(each, value)) is not None), default=None)
    if isinstance(value, Term) or type(value) in LITERALS:
        t = type_of_value(value)
        if hasattr(type(pattern), "accepts"):
            return _GENERIC if isinstance(value, Term) and pattern.accepts(value) else None
        if matches(pattern, t):
            return _EXACT if pattern is t else _GENERIC
        if isinstance(pattern, type) and issubclass(pattern, Term):
            return _GENERIC if isinstance(as_term(value), pattern) else None
        if adapts(value, pattern) or (pattern is scalars.Float and type(value) in INTEGER_LITERALS):
            changes_kind = t is scalars.int32 and pattern not in scalars.INT_TYPES
            return _INT_AS_FLOAT + (pattern is not scalars.float32) if changes_kind else _ADAPTED
        return _ADAPTED if isinstance(value, Term) and value.converted(pattern) is not None else None
    if isinstance(value, tuple):
        wanted = member_patterns(pattern, len(value))
        costs = [None] if wanted is None else list(map(_cost, wanted, value))
        return None if None in costs else sum(cost or 0 for cost in costs)
    if takes_function(pattern):
        return _EXACT if isinstance(value, Function) else None
    return _EXACT if isinstance(pattern, type) and isinstance(value, pattern) else None


def _convert(pattern: Any, value: Any) -> Any:
    if pattern is Any or (isinstance(value, Term) and value.type == pattern):
        return value
    if pattern is Constant:
        return known(value)
    if _is_enumeration(pattern):
        return as_term(value)
    if alternatives := _alternatives(pattern):
        costs = {each: cost for each in alternatives if (cost := _cost(each, value)) is not None}
        return _convert(min(costs, key=costs.__getitem__), value)
    if isinstance(pattern, type) and issubclass(pattern, Term):
        return as_term(value)
    if isinstance(value, tuple):
        return tuple(map(_convert, member_patterns(pattern, len(value)) or (), value))
    return try_coerce(value, pattern) if isinstance(value, Term) or type(value) in LITERALS else value


def _fit(overload: Overload, args: Sequence[Any], keywords: Mapping[str, Any]) -> Choice:
    bound, total = _bind(overload, args, keywords), 0
    in_library = overload.definition.in_library
    scalar_types = _shared_scalar_types(bound) if in_library else {}
    for name, pattern, argument in bound:
        if isinstance(pattern, RefType):
            if not in_library and not (isinstance(argument, Place) and argument.is_assignable):
                raise Mismatch(f"'{name}' is a reference, so it needs a variable, a field or an array element")
            pattern = pattern.target
        wanted, value = scalar_types.get(pattern, pattern), value_of(argument)
        cost = _cost(wanted, value)
        if cost is None:
            if pattern is Constant:
                raise Mismatch(f"'{name}' must be known at compile time")
            raise Mismatch(f"'{name}' must be {{}}, but is {{}}", wanted, value)
        total += cost + (wanted is not pattern)
    return Choice(total, overload, bound, scalar_types)


def find_overload(function: Function, args: Sequence[Any], keywords: Mapping[str, Any]) -> Choice | list[Mismatch]:
    """The best fit, or why each overload does not fit."""
    reasons: list[Mismatch] = []
    while True:
        best = None
        for overload in function.overloads[len(reasons) :]:
            try:
                choice = _fit(overload, args, keywords)
            except Mismatch as reason:
                reasons.append(reason)
            else:
                best = choice if best is None or choice.cost < best.cost else best
        if best is not None:
            return best
        if not (function.is_builtin() and registry.load_more(function.key)) and len(reasons) == len(function.overloads):
            return reasons


def choose(function: Function, args: Sequence[Any], keywords: Mapping[str, Any]) -> Choice:
    found = find_overload(function, args, keywords)
    if isinstance(found, Choice):
        return found
    name = function.__name__
    given = [describe(value_of(x)) for x in args] + [f"{key}={describe(value_of(x))}" for key, x in keywords.items()]
    message = f"cannot call {name}({', '.join(given)})"
    if len(found) == 1:
        raise WarpCodegenError(f"{message}: {found[0]}")
    forms = [f"\n    {overload.describe(name)}: {why}" for overload, why in zip(function.overloads, found, strict=True)]
    more = [f"\n    and {len(forms) - _MOST_LISTED} more"] * (len(forms) > _MOST_LISTED)
    raise WarpCodegenError(f"{message}: none of its forms fits" + "".join(forms[:_MOST_LISTED] + more))
