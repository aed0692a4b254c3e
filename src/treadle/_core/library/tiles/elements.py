"""Arithmetic on the elements of tiles. Unlike other structs, those in a tile add and subtract field by field."""

from __future__ import annotations

from typing import Any

from treadle._core.frontend import registry
from treadle._core.frontend.constructors import construct, convert
from treadle._core.frontend.conversions import LITERALS, describe, type_of_value
from treadle._core.frontend.structs import StructTerm
from treadle._core.frontend.terms import IR_TYPES, ScalarTerm, Term
from treadle._core.library.tiles.arguments import TileTypeError
from treadle._core.types.annotations import type_repr
from treadle._core.types.layout import scalar_type_of
from treadle._core.types.structs import Struct


def adds_atomically(t: Any) -> bool:
    """As in Warp: not truth values, small integers or arrays. Such fields of a struct are left out of its sums."""
    scalar = IR_TYPES.get(scalar_type_of(t))
    return isinstance(t, Struct) or (scalar is not None and (scalar.is_float or (scalar.is_int and scalar.bits >= 32)))


def as_element(value: Any, dtype: Any) -> Any:
    """What a tile is filled with. A number is converted, and goes to each component."""
    if (type(value) in LITERALS or isinstance(value, ScalarTerm)) and not isinstance(dtype, Struct):
        return construct(dtype, (convert(value, scalar_type_of(dtype)),), {})
    if not isinstance(value, Term) or value.type != dtype:
        raise TileTypeError(f"a tile of {type_repr(dtype)} cannot be filled with {describe(value)}")
    return value


def combine(operator: str, *operands: Any) -> Any:
    """An operator, named as its built-in is."""
    first = operands[0]
    if not any(isinstance(operand, StructTerm) for operand in operands):
        return registry.operate(operator, *operands)
    if operator not in ("add", "sub", "neg") or any(type_of_value(x) != type_of_value(first) for x in operands):
        raise TileTypeError(f"'{operator}' is not defined for {' and '.join(map(describe, operands))}")
    for name, t in first.type.fields.items():
        if adds_atomically(t):
            first = first.with_attribute(name, combine(operator, *(operand.attribute(name) for operand in operands)))
    return first


def accumulate(memory: Any, amount: Any, operator: str = "add") -> Any:
    """Atomically add to or subtract from an element, and give its old value."""
    if not isinstance(memory.type, Struct):
        return memory.atomic(operator, amount)
    old = amount
    for name, t in memory.type.fields.items():
        field = memory.attribute(name)
        was = accumulate(field, amount.attribute(name), operator) if adds_atomically(t) else field.read()
        old = old.with_attribute(name, was)
    return old
