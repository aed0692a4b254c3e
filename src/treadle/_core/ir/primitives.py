"""One record per primitive operation: its type rule, its effect, its reference evaluation and its derivative."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from treadle._core.ir.scalars import BOOL, F64, PTR, Number, ScalarType


class Primitive(NamedTuple):
    name: str
    arity: int | None = None
    accepts: str = ""  # elementwise operations take one type of these classes: b(ool), i(nt), f(loat), p(ointer)
    result: ScalarType | None = None  # of an elementwise operation, when it is not the operands' type
    evaluate: Callable[..., Number] | None = None  # (operand type, *operands); the caller rounds or wraps the result
    effect: str = "pure"  # or "read", "write", "report" (faults and printing), "control"
    commutative: bool = False
    # Of an elementwise operation on floats: (apply, the result's adjoint, the result, *operands) on `expression.Expr`s.
    # Gives for each operand its adjoint, None for zero, or a condition under which it gets the result's adjoint.
    derivative: Callable[..., tuple[Any, ...]] | None = None
    # Forward mode uses that rule too. This one takes over where both operands have a tangent, and the two terms could
    # overflow though their sum does not: (apply, the result, *operands, *tangents) gives the result's tangent.
    tangent: Callable[..., Any] | None = None
    waits: bool = False  # for the other lanes of the block, and then sees what they wrote
    opaque: bool = False  # may read and write memory, or output, that no `Access` of its own describes
    # Of a back end's own operation, for the verifier: whether (argument types, result types, attribute) fit, and the
    # operation that must enclose it.
    rule: Callable[[list[Any], list[Any], Any], bool] | None = None
    within: str | None = None

    @property
    def writes(self) -> bool:
        """Whether it may change memory or output, apart from what its regions do."""
        return self.effect == "write" or self.opaque

    def takes(self, scalar: ScalarType) -> bool:
        return ("f" if scalar.is_float else "i" if scalar.is_int else "p" if scalar is PTR else "b") in self.accepts


PRIMITIVES: dict[str, Primitive] = {}  # What a front end may make, every back end takes, and files may hold.
OPERATIONS: dict[str, Primitive] = {}  # Those, and what back ends add on the way to their emitters.


def _define(name: str, *fields: Any, **more: Any) -> None:
    PRIMITIVES[name] = OPERATIONS[name] = Primitive(name, *fields, **more)


def define_lowered(name: str, *fields: Any, **more: Any) -> None:
    """Declare an operation that only one back end's passes make."""
    OPERATIONS[name] = Primitive(name, *fields, **more)


def _plain(function: Callable[..., Number]) -> Callable[..., Number]:
    return lambda _, *operands: function(*operands)


def _ieee(function: Callable[..., Any]) -> Callable[..., Number]:
    """NumPy gives infinities and NaNs where `math` raises."""

    def evaluate(_: ScalarType, *operands: float) -> float:
        with np.errstate(all="ignore"):
            return float(function(*operands))

    return evaluate


def _divide(scalar: ScalarType, a: Number, b: Number) -> Number:
    if scalar.is_float:
        return a / b if b else _ieee(np.divide)(scalar, a, b)
    return 0 if b == 0 else abs(a) // abs(b) * (1 if (a < 0) == (b < 0) else -1)


def _remainder(scalar: ScalarType, a: Number, b: Number) -> Number:
    if scalar.is_float:
        return _ieee(np.fmod)(scalar, a, b)
    return a - b * _divide(scalar, a, b) if b else 0


def _fused_multiply_add(scalar: ScalarType, a: float, b: float, c: float) -> float:
    rough = a * b + c
    if scalar is not F64 or not math.isfinite(rough):
        return rough
    (an, ad), (bn, bd), (cn, cd) = a.as_integer_ratio(), b.as_integer_ratio(), c.as_integer_ratio()
    numerator = an * bn * cd + cn * ad * bd
    return numerator / (ad * bd * cd) if numerator else rough


def _round_half_away(x: float) -> float:
    whole = np.trunc(x)
    return whole + math.copysign(1.0, x) if abs(x - whole) >= 0.5 else whole


def _shift_count(scalar: ScalarType, count: int) -> int:
    return count & (max(scalar.bits, 32) - 1)


def _unsigned(scalar: ScalarType, a: int) -> int:
    return a & ((1 << scalar.bits) - 1)


def _steps(f: Any, g: Any, y: Any, x: Any) -> tuple[Any, ...]:
    return (None,)


def _either(first: Any) -> tuple[Any, ...]:
    return first, ~first


def _unless(f: Any, singular: Any, adjoint: Any) -> Any:
    return f("select", singular, 0.0, adjoint)


def _power_adjoints(f: Any, g: Any, y: Any, a: Any, b: Any) -> tuple[Any, ...]:
    return _unless(f, b == 0.0, g * b * f("pow", a, b - 1.0)), _unless(f, a == 0.0, g * y * f("log", a))


def _arcsine_adjoint(f: Any, g: Any, x: Any) -> Any:
    return _unless(f, ~(abs(x) < 1.0), g / f("sqrt", (1.0 - x) * (1.0 + x)))  # as in Warp, which clamps the operand


def _angle_adjoints(f: Any, g: Any, _: Any, y: Any, x: Any) -> tuple[Any, ...]:
    square = x * x + y * y
    is_singular, scaled = ~(square > 0.0), g / square  # As in Warp, a NaN counts as the origin.
    return _unless(f, is_singular, scaled * x), _unless(f, is_singular, -scaled * y)


def _angle_tangent(f: Any, _: Any, y: Any, x: Any, dy: Any, dx: Any) -> Any:
    square = x * x + y * y
    return _unless(f, ~(square > 0.0), (x * dy - y * dx) / square)


def _bell(f: Any, x: Any) -> Any:
    return f("exp", -x * x) * (2.0 / math.sqrt(math.pi))


# Integers wrap. Division is total, with x / 0 == x % 0 == 0: the error comes from a `check` in front of it.
_define("add", 2, "if", None, _plain(operator.add), commutative=True, derivative=lambda f, g, y, a, b: (g, g))
_define("sub", 2, "if", None, _plain(operator.sub), derivative=lambda f, g, y, a, b: (g, -g))
_define("mul", 2, "if", None, _plain(operator.mul), commutative=True, derivative=lambda f, g, y, a, b: (g * b, g * a))
_define(
    "div",
    2,
    "if",
    None,
    _divide,
    derivative=lambda f, g, y, a, b: (g / b, -(g / b) * y),
    tangent=lambda f, y, a, b, da, db: (da - y * db) / b,
)  # integers truncate
_define(
    "rem", 2, "if", None, _remainder, derivative=lambda f, g, y, a, b: (g, g * f("rint", (y - a) / b))
)  # has the sign of the dividend
_define("floordiv", 2, "i", None, lambda _, a, b: a // b if b else 0)
_define("neg", 1, "if", None, _plain(operator.neg), derivative=lambda f, g, y, x: (-g,))
_define("abs", 1, "if", None, _plain(abs), derivative=lambda f, g, y, x: (f("select", x < 0.0, -g, g),))
_define(
    "min",
    2,
    "if",
    None,
    lambda _, a, b: a if a < b or b != b else b,
    derivative=lambda f, g, y, a, b: _either((a < b) | (b != b)),
)  # a NaN loses to a number
_define(
    "max",
    2,
    "if",
    None,
    lambda _, a, b: a if a > b or b != b else b,
    derivative=lambda f, g, y, a, b: _either((a > b) | (b != b)),
)
_define(
    "fma", 3, "f", None, _fused_multiply_add, derivative=lambda f, g, y, a, b, c: (g * b, g * a, g)
)  # rounds twice on processors without the instruction
_define(
    "copysign",
    2,
    "f",
    None,
    _plain(math.copysign),
    derivative=lambda f, g, y, a, b: (g * f("copysign", 1.0, a) * f("copysign", 1.0, b), None),
)

_define("and", 2, "bi", None, _plain(operator.and_), commutative=True)
_define("or", 2, "bi", None, _plain(operator.or_), commutative=True)
_define("xor", 2, "bi", None, _plain(operator.xor), commutative=True)
_define("not", 1, "bi", None, lambda scalar, a: not a if scalar is BOOL else ~a)
_define("shl", 2, "i", None, lambda scalar, a, b: a << _shift_count(scalar, b))
_define("shr", 2, "i", None, lambda scalar, a, b: a >> _shift_count(scalar, b))  # keeps the sign of signed types
_define("popcount", 1, "i", None, lambda scalar, a: _unsigned(scalar, a).bit_count())
_define("clz", 1, "i", None, lambda scalar, a: scalar.bits - _unsigned(scalar, a).bit_length())

_define("eq", 2, "bifp", BOOL, _plain(operator.eq), commutative=True)
_define("ne", 2, "bifp", BOOL, _plain(operator.ne), commutative=True)
_define("lt", 2, "bif", BOOL, _plain(operator.lt))
_define("le", 2, "bif", BOOL, _plain(operator.le))

_define("sqrt", 1, "f", None, _ieee(np.sqrt), derivative=lambda f, g, y, x: (0.5 * g / y,))
_define("floor", 1, "f", None, _ieee(np.floor), derivative=_steps)
_define("ceil", 1, "f", None, _ieee(np.ceil), derivative=_steps)
_define("trunc", 1, "f", None, _ieee(np.trunc), derivative=_steps)
_define("rint", 1, "f", None, _ieee(np.rint), derivative=_steps)
_define("round", 1, "f", None, _ieee(_round_half_away), derivative=_steps)
_define("exp", 1, "f", None, _ieee(np.exp), derivative=lambda f, g, y, x: (g * y,))
_define("log", 1, "f", None, _ieee(np.log), derivative=lambda f, g, y, x: (g / x,))
_define("log2", 1, "f", None, _ieee(np.log2), derivative=lambda f, g, y, x: (g / (x * math.log(2)),))
_define("log10", 1, "f", None, _ieee(np.log10), derivative=lambda f, g, y, x: (g / (x * math.log(10)),))
_define("pow", 2, "f", None, _ieee(np.power), derivative=_power_adjoints)
_define("cbrt", 1, "f", None, _ieee(np.cbrt), derivative=lambda f, g, y, x: (g / (3.0 * y * y),))
_define("sin", 1, "f", None, _ieee(np.sin), derivative=lambda f, g, y, x: (g * f("cos", x),))
_define("cos", 1, "f", None, _ieee(np.cos), derivative=lambda f, g, y, x: (-g * f("sin", x),))
_define("tan", 1, "f", None, _ieee(np.tan), derivative=lambda f, g, y, x: (g * (1.0 + y * y),))
_define("asin", 1, "f", None, _ieee(np.arcsin), derivative=lambda f, g, y, x: (_arcsine_adjoint(f, g, x),))
_define("acos", 1, "f", None, _ieee(np.arccos), derivative=lambda f, g, y, x: (_arcsine_adjoint(f, -g, x),))
_define("atan", 1, "f", None, _ieee(np.arctan), derivative=lambda f, g, y, x: (g / (1.0 + x * x),))
_define("atan2", 2, "f", None, _ieee(np.arctan2), derivative=_angle_adjoints, tangent=_angle_tangent)
_define("sinh", 1, "f", None, _ieee(np.sinh), derivative=lambda f, g, y, x: (g * f("cosh", x),))
_define("cosh", 1, "f", None, _ieee(np.cosh), derivative=lambda f, g, y, x: (g * f("sinh", x),))
_define("tanh", 1, "f", None, _ieee(np.tanh), derivative=lambda f, g, y, x: (g * (1.0 - y * y),))
_define("erf", 1, "f", None, _plain(math.erf), derivative=lambda f, g, y, x: (g * _bell(f, x),))
_define("erfc", 1, "f", None, _plain(math.erfc), derivative=lambda f, g, y, x: (-g * _bell(f, x),))

# The rest have their own type rules, in the `Builder` method of the same name.
_define("select", 3)  # (condition, if true, if false), scalars only
_define("cast", 1)  # by value; a float outside an integer type's range gives an unspecified integer
_define("bitcast", 1)
_define("lookup", 1)  # attr: a tuple of constants; the index is clamped to it
_define("ptr_add", 2)  # (pointer, int64 bytes)
_define("guard", 2)  # (valid, extent): the extent, or zero in a view that was taken with a bad index
_define("extent", 1)  # an extent as the user reads it; looks through `guard`, which would make it differ between lanes
_define("tid", 0)  # attr: the axis
_define("buffer_new", 1)  # (fill)
_define("buffer_extract", 2)  # (buffer, int32 index), which must be in range
_define("buffer_insert", 3)  # (buffer, int32 index, scalar) gives the changed buffer

# attr: an `Access`. One with a bad index is skipped, gives zeros and faults. An atomic gives the old values.
_define("load", effect="read")
_define("store", effect="write")
_define("atomic", effect="write")
_define("native", effect="write", opaque=True)  # attr: a C++ snippet; it may touch all that its pointers lead to
# (uint64 texture object, 1 to 3 float32 coordinates, float32 level) gives four 32-bit channels. Only CUDA has it.
_define("texture", effect="read")
_define("check", effect="report")  # attr: a `Check`; faults, and carries on, unless its first argument is true
_define("print", effect="report", opaque=True)  # attr: a Python %-format for the arguments

# Threads form blocks, in row-major order of the launch. The last block may have inactive lanes, which run nothing.
_define("launch_dim", 0)  # attr: the axis; gives int32, and 1 beyond the launch's axes
_define("lane", 0)  # int32 position of the thread in its block
_define("block", 0)  # int64 position of the block in the launch
_define("place", 0)  # attr: what to tell of the hardware's grid, as int32; see grid.py, also for `barrier`'s attr
_define("active_lanes", 0, effect="read")  # int32 count of the lanes that reach this node together
_define("shared", 0, effect="read")  # attr: bytes; fresh memory of the block, until the end of this node's region
_define("barrier", 0, effect="write", waits=True)  # among the lanes that reach it
_define("parallel", effect="control", waits=True)  # attr: a `Parallel`; see nodes.py and blocks.py
_define("converge", 0, effect="report")  # attr: an operation's name; faults unless every running lane is here
_define("retire", 0, effect="report")  # this lane is about to return, and no longer counts as running
_define("shuffle", 2, effect="read")  # (scalar, int32 lane); see warps.py
_define("ballot", 1, effect="read")

# The lowest bool or integer among some threads that are here together, this one included. A back end that runs threads
# as the lanes of a vector takes those lanes, and may then treat the result as one value. Any other takes this thread.
_define("lowest_lane", 1, effect="read")

_define("call", effect="control", opaque=True)  # attr: the `Function`
_define("if", 1, effect="control")
_define("loop", effect="control")
_define("scope", 0, effect="control")
_define("break_if", effect="control")

ACCESSES = frozenset(("load", "store", "atomic"))
WRITING_ACCESSES = frozenset(name for name in ACCESSES if PRIMITIVES[name].writes)
ROUNDINGS = frozenset(name for name, primitive in PRIMITIVES.items() if primitive.derivative is _steps)
