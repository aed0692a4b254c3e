"""Operators on literals and scalars. Those on anything else are the built-ins of the same name."""

from __future__ import annotations

import math
import operator
from collections.abc import Iterable
from typing import Any

from treadle._core import ir
from treadle._core.errors import WarpCodegenError, WarpCodegenTypeError
from treadle._core.frontend import registry
from treadle._core.frontend.calls import call_overload
from treadle._core.frontend.composites import CompositeTerm, fold
from treadle._core.frontend.context import builder
from treadle._core.frontend.conversions import (
    LITERALS,
    Folded,
    adapts,
    as_term,
    describe,
    holds_exactly,
    literal_as,
    type_of_value,
    unified,
)
from treadle._core.frontend.literals import float_fate, require_held
from treadle._core.frontend.overloads import Choice, find_overload
from treadle._core.frontend.reads import Comparison, is_namespace, note_unlisted, read
from treadle._core.frontend.terms import IR_TYPES, ScalarTerm, Term
from treadle._core.frontend.varying import decided, derived
from treadle._core.types import scalars
from treadle._core.types.annotations import ArrayLikeType

# For each operator: how it is written, and the primitive that does it on scalars.
_OPERATORS = {
    "add": ("+", "add"),
    "sub": ("-", "sub"),
    "mul": ("*", "mul"),
    "div": ("/", "div"),
    "floordiv": ("//", "floordiv"),
    "mod": ("%", "rem"),
    "pow": ("**", "pow"),
    "matmul": ("@", ""),
    "bit_and": ("&", "and"),
    "bit_or": ("|", "or"),
    "bit_xor": ("^", "xor"),
    "lshift": ("<<", "shl"),
    "rshift": (">>", "shr"),
    "neg": ("-", "neg"),
    "pos": ("+", ""),
    "invert": ("~", "not"),
}
_COMPARISONS = {"eq": "==", "ne": "!=", "lt": "<", "le": "<=", "gt": ">", "ge": ">="}
_MODULAR = frozenset(("add", "sub", "mul", "and", "or", "xor"))  # They do the same to signed and unsigned bits.
_MOST_LITERAL_BITS = 1023


def operate(name: str, *operands: Any) -> Any:
    """Apply an operator, which is named as its built-in is."""
    if name == "matmul" and all(map(_is_numeric, operands)):
        name = "mul"
    if all(type(x) is ScalarTerm or type(x) in LITERALS for x in operands):
        return _compare(name, *operands) if name in _COMPARISONS else _on_scalars(name, operands)
    for operand in operands:
        if isinstance(operand, Term) and (result := operand.operate(name, operands)) is not NotImplemented:
            return result
    if name in _COMPARISONS:
        return _compare_others(name, *operands)
    if name in ("add", "mul") and not any(isinstance(x, Term) for x in operands) and type(operands[0]) in (str, tuple):
        try:
            return getattr(operator, name)(*operands)
        except TypeError:
            raise _undefined(name, operands) from None
    function = registry.find(name)
    choice = function and find_overload(function, operands, {})
    if not isinstance(choice, Choice):
        raise _undefined(name, operands)
    return call_overload(choice)


def _undefined(name: str, operands: tuple[Any, ...]) -> Exception:
    symbol, hint = _COMPARISONS.get(name) or _OPERATORS[name][0], ""
    composites = [x for x in operands if isinstance(x, CompositeTerm)]
    dtypes = {x.dtype if isinstance(x, CompositeTerm) else as_term(x).type for x in operands if _is_numeric(x)}
    if name == "bit_xor" and any(IR_TYPES[t].is_float for t in dtypes):
        hint = "; a power is written with **"
    elif any(isinstance(type_of_value(x), ArrayLikeType) for x in operands):
        hint = "; a kernel computes on elements, so index the array, as in x[wp.tid()]"
    elif name in ("add", "sub") and len(composites) == 1 and all(map(_is_numeric, operands)):
        hint = f"; build a {describe(composites[0])} from the number"
    elif len(dtypes) > 1 and not (name == "pow" and isinstance(operands[0], CompositeTerm)):
        wider = max(dtypes, key=lambda t: (IR_TYPES[t].is_float, IR_TYPES[t].bits, t.__name__))
        hint = f"; convert one side, as with wp.{wider.__name__}(...)"
    elif name in ("mul", "div") and all(isinstance(x, CompositeTerm) for x in operands):
        hint = f"; wp.cw_{name} works component by component"
    return WarpCodegenError(f"'{symbol}' is not defined for {' and '.join(map(describe, operands))}{hint}")


def _is_numeric(value: Any) -> bool:
    return isinstance(value, ScalarTerm | CompositeTerm) or type(value) in LITERALS


def _fold(name: str, *operands: Any) -> Any:
    """An operator on literals alone gives a literal, whose type is still open."""
    kinds, op = set(map(type, operands)), _OPERATORS[name][1]
    if bool in kinds or not op:
        return None
    if kinds != {int} or (name == "pow" and operands[1] < 0):
        if name != "floordiv" and not ir.PRIMITIVES[op].takes(ir.F64):
            return None
        folded = Folded(_on_floats(op, ir.F64, map(float, operands)))
        single = _on_floats(op, ir.F64, singles := list(map(_single, operands)))
        is_in_range = not any(float_fate(ir.F32, number) for number in (single, *singles))
        folded.single = _on_floats(op, ir.F32, singles) if is_in_range else _single(single)
        return folded
    if name in ("lshift", "rshift", "pow"):
        return _grown(name, *operands)
    return None if op in ("div", "floordiv", "rem") and operands[1] == 0 else _evaluate(op, ir.I64, *operands)


def _grown(name: str, base: int, count: int) -> int:
    written = f"{base} {_OPERATORS[name][0]} {count}"
    if count < 0:
        raise WarpCodegenError(f"the count of the shift {written} cannot be negative")
    if base and name != "rshift":
        bits = math.log2(abs(base)) * count if name == "pow" else math.log2(abs(base)) + count
        if bits > _MOST_LITERAL_BITS:
            raise WarpCodegenError(f"{written} is too large for any type")
    return int(getattr(operator, name)(base, count))


def _single(literal: Any) -> float:
    """Rounded to float32, unless it is out of that range: `1e-30 * 1e-30 * 1e50` comes back into it."""
    number = getattr(literal, "single", literal)
    return float(number) if float_fate(ir.F32, number) else ir.F32.convert(float(number))


def _on_floats(op: str, t: ir.ScalarType, numbers: Iterable[float]) -> float:
    if op == "floordiv":
        return _evaluate("floor", t, _on_floats("div", t, numbers))
    return t.convert(_evaluate(op, t, *numbers))


def _evaluate(op: str, t: ir.ScalarType, *numbers: Any) -> Any:
    evaluate: Any = ir.PRIMITIVES[op].evaluate
    return evaluate(t, *numbers)


def _on_scalars(name: str, operands: tuple[Any, ...]) -> Any:
    if name == "pos":
        return operands[0]
    if ScalarTerm not in map(type, operands) and (folded := derived(_fold, name, *operands)) is not None:
        return folded
    b, op = builder(), _OPERATORS[name][1]
    if op in ("shl", "shr") and all(type(x) is ScalarTerm and x.value.type.is_int for x in operands):
        operands = (operands[0], operands[1].cast(operands[0].type))
    terms = operands if _are_alike(operands) else unified(_with_typed_literal(op, operands))
    if terms is None or not op:
        raise _undefined(name, operands)
    values = [term.value for term in terms]
    t = values[0].type
    if name == "pow" and not t.is_float:
        if t is ir.BOOL:
            raise _undefined(name, operands)
        return ScalarTerm(_integer_power(*values))
    if name == "floordiv" and t.is_float:
        result = b.op("floor", b.op("div", *values))
    elif not ir.PRIMITIVES[op].takes(t):
        raise _undefined(name, operands)
    else:
        if t.is_int and op in ("div", "floordiv", "rem"):
            b.check(b.op("ne", values[1], 0), "zero_division", "integer division by zero")
        result = b.op(op, *values)
    origins = [x.origin for x in operands if type(x) is ScalarTerm]
    return ScalarTerm(result, origins[0] if origins and None not in origins else None)


def _with_typed_literal(op: str, operands: tuple[Any, ...]) -> tuple[Any, ...]:
    """A literal beside a number whose type is settled, as a constant of that type."""
    term, literal = sorted(operands, key=lambda x: type(x) is not ScalarTerm) if operands[1:] else (None, None)
    if type(term) is not ScalarTerm or term.origin is not None or type(literal) not in LITERALS:
        return operands
    if not adapts(literal, term.type):
        return operands
    require_held(term.value.type, literal, as_bits=op in _MODULAR)
    return tuple(x if x is term else literal_as(term.value.type, x) for x in operands)


def _integer_power(base: ir.Value, exponent: ir.Value) -> ir.Value:
    """By repeated squaring."""
    b, t = builder(), base.type
    b.check(b.op("ge", exponent, 0), "value", "an integer cannot be raised to a negative power")

    def step(bit: ir.Value, state: list[ir.Value]) -> list[ir.Value]:
        power, square = state
        is_set = b.cast(b.op("and", b.op("shr", exponent, bit), 1), ir.BOOL)
        return [b.select(is_set, b.op("mul", power, square), power), b.op("mul", square, square)]

    state, bits = [b.const(t, 1), base], b.op("sub", t.bits, b.op("clz", exponent))
    if bits.const is None:
        return b.repeat(bits, state, step)[0]
    for bit in range(bits.const):
        state = step(b.const(t, bit), state)
    return state[0]


def _are_alike(operands: tuple[Any, ...]) -> bool:
    first, last = operands[0], operands[-1]
    return type(first) is ScalarTerm and type(last) is ScalarTerm and first.type is last.type


def _compare(name: str, left: Any, right: Any) -> Any:
    """Numbers of different types are compared as in C."""
    if type(left) in LITERALS and type(right) in LITERALS:
        return decided(_compare_literals, name, left, right)
    if not _are_alike((left, right)):
        t = _common_type(left, right)
        b = builder()
        left, right = (
            ScalarTerm(b.cast(x.value, t)) if type(x) is ScalarTerm else literal_as(t, x) for x in (left, right)
        )
    return ScalarTerm(builder().op(name, left.value, right.value))


def _compare_literals(name: str, left: Any, right: Any) -> Any:
    has_float = isinstance(left, float) or isinstance(right, float)
    return getattr(operator, name)(*(map(_single, (left, right)) if has_float else (left, right)))


def _common_type(left: Any, right: Any) -> ir.ScalarType:
    for literal, term in ((left, right), (right, left)):
        if type(literal) in LITERALS and adapts(literal, term.type):
            t = term.value.type
            if t.is_float:
                return ir.F64 if decided(float_fate, t, literal) else t
            if decided(holds_exactly, t, literal):
                return t
            if not decided(holds_exactly, ir.I32, literal):
                return ir.I64 if t is not ir.U64 and decided(operator.lt, literal, 2**63) else ir.U64
    types = [as_term(x).value.type for x in (left, right)]
    if not any(t.is_float for t in types):
        types.append(ir.I32)
    elif {ir.F16, ir.BF16} == set(types):
        return ir.F32
    return max(types, key=lambda t: (t.is_float, t.bits, not t.signed))


def _compare_others(name: str, left: Any, right: Any) -> Any:
    if not isinstance(left, Term | tuple) and not isinstance(right, Term | tuple):
        try:
            if is_namespace(left) or is_namespace(right):
                note_unlisted()
                return read("comparison", Comparison(left, right), name)
            return bool(getattr(operator, name)(*(_python_type(x) for x in (left, right))))
        except TypeError:
            raise _undefined(name, (left, right)) from None
    if name == "ne":
        equal = _compare_others("eq", left, right)
        return operate("invert", equal) if isinstance(equal, Term) else not equal
    if name == "eq" and isinstance(left, tuple) and isinstance(right, tuple):
        pairs = (operate("eq", x, y) for x, y in zip(left, right, strict=False))
        equal = as_term(len(left) == len(right))
        for same in pairs:
            equal = equal & same
        return equal
    if name == "eq" and isinstance(left, CompositeTerm) and isinstance(right, CompositeTerm):
        if left.type is not right.type:
            raise WarpCodegenTypeError(f"cannot compare {describe(left)} with {describe(right)}")
        return fold(left.type._length_, True, lambda same, k: same & (_flat(left, k) == _flat(right, k)))
    raise _undefined(name, (left, right))


def _flat(composite: CompositeTerm, position: Any) -> ScalarTerm:
    return composite.at(as_term(position).value)


def _python_type(value: Any) -> Any:
    """`x.dtype == float` holds for float32."""
    return scalars.PYTHON_SCALARS.get(value, value) if isinstance(value, type) else value


registry.operate = operate
