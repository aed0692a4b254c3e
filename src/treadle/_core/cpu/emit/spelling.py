"""How LLVM spells types and constants."""

from __future__ import annotations

import functools
import struct
from collections.abc import Iterable

from treadle._core.ir import BOOL, F32, F64, ScalarType
from treadle._core.ir.scalars import Number

ZERO = "zeroinitializer"  # of any type. It also stands for undefined values, since poison would spread to the masks.
LIKELY = "!0"
NONTEMPORAL = "!1"
INVARIANT = "!invariant.load !{}"
METADATA = '!0 = !{!"branch_weights", i32 1000000, i32 1}\n!1 = !{i32 1}'

Typed = tuple[str, str]
"""An LLVM type and a value of it."""


def shaped(element: str, width: int) -> str:
    return element if width == 1 else f"<{width} x {element}>"


@functools.cache
def llvm_type(type: ScalarType, width: int = 1) -> str:
    """Pointers are integers, and 16-bit floats are their bits."""
    return shaped("float" if type is F32 else "double" if type is F64 else f"i{type.bits}", width)


def memory_element(type: ScalarType) -> str:
    return "i8" if type is BOOL else llvm_type(type)


def literal(type: ScalarType, number: Number, width: int = 1) -> str:
    if type is BOOL:
        text = "true" if number else "false"
    elif type in (F32, F64):
        text = "0x" + struct.pack(">d", number).hex().upper()
    else:
        text = _integer(type, number) if type.is_int else _bits(type, number)
    return text if width == 1 else f"splat ({llvm_type(type)} {text})"


def _bits(type: ScalarType, number: Number) -> str:
    return str(int.from_bytes(type.encode(type.convert(number)), "little", signed=True))


_integer = functools.lru_cache(4096)(_bits)  # Not for floats, whose two zeros are equal.


def vector_literal(element: str, items: Iterable[object]) -> str:
    return "<" + ", ".join(f"{element} {item}" for item in items) + ">"


@functools.cache
def overload_suffix(type: str) -> str:
    """How the name of an intrinsic spells a type."""
    length, _, element = type.strip("<>").rpartition(" x ")
    return ("v" + length if length else "") + {"float": "f32", "double": "f64", "ptr": "p0"}.get(element, element)
