"""How types, constants and operations are written in CUDA C++. The helpers that they name are in prelude/."""

from __future__ import annotations

import math
import re
from collections.abc import Sequence
from typing import Any

import numpy as np

from treadle._core.ir import BF16, BOOL, F16, F32, F64, I32, I64, PRIMITIVES, PTR, U32, U64, BufferType, ScalarType
from treadle._core.ir.scalars import Number

HALVES = (F16, BF16)
_TYPE_NAMES = {F32: "float", F64: "double", PTR: "char*"}
_INTEGER_SUFFIXES = {I32: "", I64: "ll", U32: "u", U64: "ull"}

_MATH = "sqrt floor ceil trunc rint round exp log log2 log10 cbrt sin cos tan asin acos atan sinh cosh tanh erf erfc"

# For each elementwise primitive, a template for each class of operand: b(ool), i(nt), f(loat), p(ointer).
# {f} is the suffix of the float functions.
ELEMENTWISE: dict[str, dict[str, str]] = {
    "add": {"f": "{0} + {1}", "i": "add({0}, {1})"},
    "sub": {"f": "{0} - {1}", "i": "sub({0}, {1})"},
    "mul": {"f": "{0} * {1}", "i": "mul({0}, {1})"},
    "div": {"f": "{0} / {1}", "i": "quotient({0}, {1})"},
    "rem": {"f": "fmod{f}({0}, {1})", "i": "rem({0}, {1})"},
    "floordiv": {"i": "floordiv({0}, {1})"},
    "neg": {"f": "-{0}", "i": "neg({0})"},
    "abs": {"f": "fabs{f}({0})", "i": "magnitude({0})"},
    "min": {"f": "fmin{f}({0}, {1})", "i": "{0} < {1} ? {0} : {1}"},
    "max": {"f": "fmax{f}({0}, {1})", "i": "{0} > {1} ? {0} : {1}"},
    "fma": {"f": "fma{f}({0}, {1}, {2})"},
    "and": {"b": "{0} && {1}", "i": "{0} & {1}"},
    "or": {"b": "{0} || {1}", "i": "{0} | {1}"},
    "xor": {"b": "{0} != {1}", "i": "{0} ^ {1}"},
    "not": {"b": "!{0}", "i": "~{0}"},
    "shl": {"i": "shl({0}, {1})"},
    "shr": {"i": "shr({0}, {1})"},
    "popcount": {"i": "popcount({0})"},
    "clz": {"i": "clz({0})"},
    "eq": {"bifp": "{0} == {1}"},
    "ne": {"bifp": "{0} != {1}"},
    "lt": {"bif": "{0} < {1}"},
    "le": {"bif": "{0} <= {1}"},
    **{name: {"f": name + "{f}({0}, {1})"} for name in ("copysign", "pow", "atan2")},
    **{name: {"f": name + "{f}({0})"} for name in _MATH.split()},
}

# The other primitives that are one expression. {type} is the result's type.
EXPRESSIONS = {
    "select": "{0} ? {1} : {2}",
    "bitcast": "bitcast<{type}>({0})",
    "ptr_add": "{0} + {1}",
    "guard": "{0} ? {1} : 0",
    "extent": "{0}",
    "lowest_lane": "{0}",
    "buffer_extract": "{0}.at[{1}]",
    "tid": "thread.tid[{attr}]",
    "launch_dim": "int32(thread.launch.dim[{attr}])",
    "lane": "hardware_lane()",
    "block": "block",
    "shuffle": "shuffle({0}, {1})",
    "from_run": "shuffle({0}, {1})",
    "ballot": "__ballot_sync(WHOLE_WARP, {0})",
}
OF_THE_THREAD = frozenset(("tid", "launch_dim"))  # They need the variable `thread`.

# By the attribute of `place`, and of `barrier`.
PLACES = {
    **{f"block_{axis}": f"blockIdx.{axis}" for axis in "xyz"},
    **{f"grid_{axis}": f"gridDim.{axis}" for axis in "xyz"},
    "cluster_rank": "ptx::cluster_rank()",
}
BEYOND_THE_BLOCK = {
    "grid_sync": "grid_barrier(barrier, WAITING);",
    **{name: f"ptx::{name}();" for name in ("cluster_sync", "launch_dependents", "wait_for_dependencies")},
}

# The atomic instructions: their function, and the types that it takes as they are or as unsigned bits.
_ATOMICS = {
    "add": ("atomicAdd", (I32, U32, U64, F32, F64), (I64,)),
    "min": ("atomicMin", (I32, U32, I64, U64), ()),
    "max": ("atomicMax", (I32, U32, I64, U64), ()),
    "and": ("atomicAnd", (I32, U32, U64), (I64,)),
    "or": ("atomicOr", (I32, U32, U64), (I64,)),
    "xor": ("atomicXor", (I32, U32, U64), (I64,)),
    "exch": ("atomicExch", (I32, U32, U64), (I64, F32, F64, PTR)),
    "cas": ("atomicCAS", (I32, U32, U64), (I64, F32, F64, PTR)),
}

_CONVERSION = re.compile(r"%([-+ #0]*\d*(?:\.\d*)?)[hlL]?([a-zA-Z%])")
_MOST_PRINTF_ARGUMENTS = 32


def type_name(type: Any) -> str:
    if isinstance(type, BufferType):
        return f"Buffer<{type_name(type.element)}, {type.length}>"
    return _TYPE_NAMES.get(type, type.name)


def literal(type: ScalarType, number: Number) -> str:
    if type is BOOL:
        return "true" if number else "false"
    if type is PTR:
        return f"(char*){number:#x}ull"
    if type in HALVES:
        return f"{type.name}({literal(F32, number)})"
    if type.is_float and not math.isfinite(number):
        bits = int.from_bytes(type.encode(number), "little")
        return f"bitcast<{type_name(type)}>({bits:#x}{'u' if type is F32 else 'ull'})"
    if type.is_float:
        return f"{np.float32(number)!s}f" if type is F32 else repr(float(number))
    if type not in _INTEGER_SUFFIXES:
        return f"{type.name}({number})"
    suffix = _INTEGER_SUFFIXES[type]
    return f"({number + 1}{suffix} - 1)" if number == -(1 << (type.bits - 1)) else f"{number}{suffix}"


def string_literal(text: str) -> str:
    escapes = {"\n": "\\n", '"': '\\"', "\\": "\\\\", "?": "\\?"}
    spelt = (escapes.get(chr(byte), chr(byte) if 32 <= byte < 127 else f"\\{byte:03o}") for byte in text.encode())
    return '"' + "".join(spelt) + '"'


def identifier(name: str) -> str:
    """The nearest C name."""
    plain = re.sub(r"[^A-Za-z0-9_]", lambda match: "_" if match[0].isascii() else f"u{ord(match[0]):x}", name)
    return plain if plain[:1].isalpha() or plain[:1] == "_" else "_" + plain


def elementwise(op: str, type: ScalarType, operands: Sequence[str]) -> str:
    if type in HALVES:
        wide = elementwise(op, F32, [f"float({operand})" for operand in operands])
        return wide if PRIMITIVES[op].result else f"{type.name}({wide})"
    kind = "f" if type.is_float else "i" if type.is_int else "p" if type is PTR else "b"
    template = next(template for kinds, template in ELEMENTWISE[op].items() if kind in kinds)
    return template.format(*operands, f="f" if type is F32 else "")


def cast(source: ScalarType, target: ScalarType, operand: str) -> str:
    if source is target:
        return operand
    if PTR in (source, target):
        return f"({type_name(target)})uint64({operand})"
    if (source in HALVES or target in HALVES) and F32 not in (source, target):
        operand = f"float({operand})"
    return f"{type_name(target)}({operand})"


def updated(operation: str, type: ScalarType, old: str, operands: Sequence[str]) -> str:
    """What an atomic leaves in place of `old`."""
    if operation == "exch":
        return operands[0]
    if operation == "cas":
        bits = f"bitcast<uint{8 * type.size}>"
        return f"{bits}({old}) == {bits}({operands[0]}) ? {operands[1]} : {old}"
    return elementwise(operation, type, [old, operands[0]])


def has_atomic_instruction(operation: str, type: ScalarType) -> bool:
    return (operation, type) == ("add", F16) or any(type in types for types in _ATOMICS[operation][1:])


def atomic(operation: str, type: ScalarType, address: str, operands: Sequence[str]) -> str:
    function, as_they_are, as_bits = _ATOMICS[operation]
    name, word = type_name(type), f"uint{type.bits}"
    if (operation, type) == ("add", F16):
        return f"atomic_add({address}, {operands[0]})"
    if type in as_they_are:
        return f"{function}({address}, {', '.join(operands)})"
    if type in as_bits:
        words = ", ".join(f"bitcast<{word}>({operand})" for operand in operands)
        return f"bitcast<{name}>({function}(({word}*)({address}), {words}))"
    change = updated(operation, type, "old", operands)
    return f"atomic_update({address}, [=]({name} old) -> {name} {{ return {change}; }})"


def printf_calls(format: str, types: Sequence[ScalarType], operands: Sequence[str]) -> list[str]:
    """The statements that print what Python's `format % operands` gives."""
    calls: list[tuple[list[str], list[str]]] = [([], [])]
    pending, position = list(zip(types, operands, strict=True))[::-1], 0
    for match in _CONVERSION.finditer(format):
        if match[2] == "%":
            continue
        if len(calls[-1][1]) == _MOST_PRINTF_ARGUMENTS:
            calls.append(([], []))
        conversion, argument = _conversion(match[2], *pending.pop())
        calls[-1][0].append(f"{format[position : match.start()]}%{match[1]}{conversion}")
        calls[-1][1].append(argument)
        position = match.end()
    calls[-1][0].append(format[position:])
    return [f"printf({', '.join([string_literal(''.join(text)), *arguments])});" for text, arguments in calls]


def _conversion(letter: str, type: ScalarType, operand: str) -> tuple[str, str]:
    """Except for the 16-bit floats, the argument is also valid in C."""
    operand = cast(type, F32, operand) if type in HALVES else operand
    if letter in "sr":
        if type is BOOL:
            return "s", f'{operand} ? "True" : "False"'
        letter = "g" if type.is_float else "d"
    if letter in "eEfFgG":
        return letter.replace("F", "f"), f"(double){operand}"  # The device's printf has no %F.
    if letter == "c":
        return letter, f"(int){operand}"
    if letter in "diu" and type not in (U64, PTR):
        return "lld", f"(long long){operand}"
    return "ll" + ("u" if letter in "diu" else letter), f"(unsigned long long){operand}"
