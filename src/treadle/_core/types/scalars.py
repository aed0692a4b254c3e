"""Scalar types, and the conversions between Python numbers and their stored form."""

from __future__ import annotations

import builtins
import ctypes
import functools
import importlib
import math
import operator
import struct
from collections.abc import Callable
from typing import Any, ClassVar, TypeVar

import numpy as np

from treadle._core.errors import ArgumentTypeError
from treadle._core.settings.scopes import global_values


class ScalarValue:
    """Base of the scalar types. An instance is a Python number, `value`, tagged with a type."""

    _type_: ClassVar[Any]  # The ctypes type that stores it.
    _storage_: ClassVar[np.dtype]  # The NumPy type that stores it.
    _format_: ClassVar[str]  # The `struct` code that stores it.
    _canonical_: ClassVar[type[ScalarValue]]  # Itself, or for a subclass the built-in type that it derives from.
    _length_ = 1
    value: Any

    def __init__(self, x: Any = False) -> None:
        self.value = x

    def __bool__(self) -> builtins.bool:
        return builtins.bool(self.value)

    def __int__(self) -> int:
        return int(self.value)

    def __float__(self) -> float:
        return float(self.value)

    def __tvm_ffi_value__(self) -> Any:
        """What tvm-ffi hands to an exported kernel in its place."""
        return self.value

    def __hash__(self) -> int:
        return hash(self.value)

    def __str__(self) -> str:
        return str(self.value)

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.value})"

    def __format__(self, spec: str) -> str:
        return format(self.value, spec)

    def __abs__(self) -> Any:
        return type(self)(abs(self.value))

    def __round__(self, digits: int | None = None) -> Any:
        return round(self.value, digits)

    def __pos__(self) -> Any:
        return to_host(self._canonical_, self.value)

    def __neg__(self) -> Any:
        return to_host(self._canonical_, rounded(self._canonical_, -self.value))


class IntValue(ScalarValue):
    """Base of the integer types. Values wrap into the type's range, as in a kernel."""

    _lowest_: ClassVar[int]
    _mask_: ClassVar[int]

    def __init__(self, x: Any = 0, *more: Any) -> None:
        if more:
            raise TypeError(f"{type(self).__name__}() takes one number")
        self.value = ((int(x) - self._lowest_) & self._mask_) + self._lowest_

    def __index__(self) -> int:
        return self.value

    def __invert__(self) -> Any:
        return to_host(self._canonical_, type(self)(~self.value).value)


class FloatValue(ScalarValue):
    """Base of the float types. As in Warp, `value` keeps full precision until it is stored or computed with."""

    def __init__(self, x: Any = 0.0, *more: Any) -> None:
        if more:
            raise TypeError(f"{type(self).__name__}() takes one number")
        self.value = x if type(x) is int else float(x)


class bool(ScalarValue):
    """A truth value, stored in one byte."""

    def __init__(self, x: Any = False) -> None:
        self.value = builtins.bool(x)


class int8(IntValue):
    """A signed integer of 8 bits."""


class uint8(IntValue):
    """An unsigned integer of 8 bits."""


class int16(IntValue):
    """A signed integer of 16 bits."""


class uint16(IntValue):
    """An unsigned integer of 16 bits."""


class int32(IntValue):
    """A signed integer of 32 bits. In a kernel, `int` means this."""


class uint32(IntValue):
    """An unsigned integer of 32 bits."""


class int64(IntValue):
    """A signed integer of 64 bits."""


class uint64(IntValue):
    """An unsigned integer of 64 bits."""


class handle(uint64):
    """The identifier of an object such as a mesh."""


class float16(FloatValue):
    """An IEEE float of 16 bits, with about 3 digits."""


class bfloat16(FloatValue):
    """The upper half of a float32. Without the package `ml_dtypes`, NumPy sees the bits as uint16."""


class float32(FloatValue):
    """An IEEE float of 32 bits, with about 7 digits. In a kernel, `float` means this."""


class float64(FloatValue):
    """An IEEE float of 64 bits, with about 16 digits."""


INT_TYPES: tuple[type[ScalarValue], ...] = (int8, uint8, int16, uint16, int32, uint32, int64, uint64)
FLOAT_TYPES: tuple[type[ScalarValue], ...] = (float16, bfloat16, float32, float64)
SCALAR_TYPES: tuple[type[ScalarValue], ...] = (bool, *INT_TYPES, *FLOAT_TYPES)
PYTHON_SCALARS: dict[Any, type[ScalarValue]] = {float: float32, int: int32, builtins.bool: bool}

Int = TypeVar("Int", bound=IntValue)
"""In an annotation, any integer type. It makes a kernel or function generic."""
Float = TypeVar("Float", bound=FloatValue)
"""In an annotation, any float type. It makes a kernel or function generic."""
Scalar = TypeVar("Scalar", bound=ScalarValue)
"""In an annotation, any scalar type. It makes a kernel or function generic."""

_FROM_NUMPY: dict[np.dtype, type[ScalarValue]] = {}


for _public in (*SCALAR_TYPES, handle, Int, Float, Scalar):
    _public.__module__ = "treadle"


def _describe_storage() -> None:
    for scalar, code in zip(SCALAR_TYPES, "?bBhHiIqQeHfd", strict=True):
        name = "uint16" if scalar is bfloat16 else scalar.__name__
        scalar._canonical_ = scalar
        scalar._format_ = code
        scalar._storage_ = np.dtype(name)
        scalar._type_ = getattr(ctypes, "c_" + {"e": "uint16", "f": "float", "d": "double"}.get(code, name))
        if issubclass(scalar, IntValue):
            bits = 8 * scalar._storage_.itemsize
            scalar._mask_ = (1 << bits) - 1
            scalar._lowest_ = 0 if name.startswith("u") else -(1 << (bits - 1))
        if scalar is not bfloat16:
            scalar.__numpy_dtype__ = scalar._storage_  # type: ignore[attr-defined]
            _FROM_NUMPY[scalar._storage_] = scalar


_describe_storage()


def dtype_from_numpy(numpy_dtype: Any) -> Any:
    """Return the scalar type that matches a NumPy type."""
    found = bfloat16 if np.dtype(numpy_dtype).type.__name__ == "bfloat16" else _FROM_NUMPY.get(np.dtype(numpy_dtype))
    if found is None:
        raise ArgumentTypeError(f"NumPy's {np.dtype(numpy_dtype)} has no matching scalar type")
    return found


def dtype_to_numpy(warp_dtype: Any) -> Any:
    """Return the NumPy type that stores a scalar type."""
    scalar = PYTHON_SCALARS.get(warp_dtype, warp_dtype)
    if not (isinstance(scalar, type) and issubclass(scalar, ScalarValue)):
        raise ArgumentTypeError(f"{warp_dtype!r} is not a scalar type, so it has no matching NumPy type")
    return scalar._storage_.type


@functools.cache
def numpy_bfloat16() -> np.dtype:
    """The type in which NumPy shows bfloat16."""
    try:
        return np.dtype(importlib.import_module("ml_dtypes").bfloat16)
    except ImportError:
        return bfloat16._storage_


def as_bits(data: np.ndarray) -> np.ndarray:
    """An array of `ml_dtypes.bfloat16` as uint16; any other as it is."""
    return data.view(np.uint16) if data.dtype.type.__name__ == "bfloat16" else data


def bfloat16_bits(values: Any) -> np.ndarray:
    """Round numbers to bfloat16, ties to even, and return the bits."""
    with np.errstate(over="ignore"):
        single = np.asarray(values, np.float32)
        bits = single.view(np.uint32)
        nearest = (bits + np.uint32(0x7FFF) + ((bits >> 16) & 1)) >> 16
    return np.where(np.isnan(single), (bits >> 16) | 0x40, nearest).astype(np.uint16)


def bfloat16_values(bits: Any) -> np.ndarray:
    """Widen bfloat16 bits to float32."""
    return np.asarray(np.asarray(bits, np.uint32) << np.uint32(16)).view(np.float32)


def to_stored(scalar: type[ScalarValue], value: Any) -> Any:
    """Convert a number to the Python number that `scalar._storage_` holds exactly. A float is not taken for an int."""
    try:
        if issubclass(scalar, IntValue):
            return scalar(value if isinstance(value, bool | np.bool_) else operator.index(value)).value
        if not (hasattr(value, "__float__") or hasattr(value, "__index__")):
            raise TypeError
        number = float(value)
    except TypeError:
        raise ArgumentTypeError(f"expected {scalar.__name__}, got {type(value).__name__}") from None
    if scalar is float64:
        return number
    if scalar is bool:
        return number != 0
    if scalar is bfloat16:
        return int(bfloat16_bits(number))
    code = "<" + scalar._format_
    try:
        return struct.unpack(code, struct.pack(code, number))[0]
    except OverflowError:
        return math.copysign(math.inf, number)


def from_stored(scalar: type[ScalarValue], stored: Any) -> Any:
    """The Python number that a stored one stands for."""
    return float(bfloat16_values(stored)) if scalar is bfloat16 else stored


def rounded(scalar: type[ScalarValue], value: Any) -> Any:
    """The Python number that `value` becomes in this type."""
    return from_stored(scalar, to_stored(scalar, value))


def to_host(scalar: type[ScalarValue], number: Any) -> Any:
    """Present a result to Python: plain where a plain number means this type, otherwise tagged."""
    if scalar is float32 or scalar is int32 or scalar is bool or global_values["legacy_scalar_return_types"]:
        return number
    return scalar(number)


_NUMBERS = (float, int, ScalarValue, np.number, np.bool_)


def is_number(value: Any) -> builtins.bool:
    """Whether this is one Python, NumPy or Treadle number or truth value."""
    return isinstance(value, _NUMBERS)


def _as_ieee(operation: Callable[[Any, Any], Any], a: float, b: float) -> float:
    """Gives infinity or NaN where Python would raise."""
    with np.errstate(all="ignore"):
        return float(operation(a, b))


def _divide(a: Any, b: Any) -> Any:
    if isinstance(a, float):
        return a / b if b else _as_ieee(np.divide, a, b)
    return abs(a) // abs(b) * (1 if (a < 0) == (b < 0) else -1)


def _floor_divide(a: Any, b: Any) -> Any:
    return float(np.floor(_divide(a, b))) if isinstance(a, float) else a // b


def _remainder(a: Any, b: Any) -> Any:
    return _as_ieee(np.fmod, a, b) if isinstance(a, float) else a - b * _divide(a, b)


def _power(a: Any, b: Any) -> Any:
    if not isinstance(a, float):
        raise ArgumentTypeError("** is defined for float types; for integers, use Python's own: int(a) ** int(b)")
    return _as_ieee(np.power, a, b)


# Python's special method names, and what each does to two numbers of one type in a kernel.
OPERATIONS: dict[str, Callable[[Any, Any], Any]] = {
    "add": operator.add,
    "sub": operator.sub,
    "mul": operator.mul,
    "truediv": _divide,
    "floordiv": _floor_divide,
    "mod": _remainder,
    "pow": _power,
    "and": operator.and_,
    "or": operator.or_,
    "xor": operator.xor,
    "lshift": operator.lshift,
    "rshift": operator.rshift,
}


def operand(scalar: type[ScalarValue], value: Any) -> Any:
    """The number that `value` is beside a value of this type. Plain numbers adapt; tagged ones must match."""
    if isinstance(value, ScalarValue) and value._canonical_ is not scalar:
        raise ArgumentTypeError(f"cannot combine {scalar.__name__} with {type(value).__name__}; convert one of them")
    return rounded(scalar, value)


def _arithmetic_method(name: str, reflected: builtins.bool) -> Callable[[ScalarValue, Any], Any]:
    def method(self: ScalarValue, other: Any) -> Any:
        if not is_number(other):
            return NotImplemented
        scalar = self._canonical_
        a, b = rounded(scalar, self.value), operand(scalar, other)
        return to_host(scalar, rounded(scalar, OPERATIONS[name](b, a) if reflected else OPERATIONS[name](a, b)))

    return method


def _comparison_method(compare: Callable[[Any, Any], Any]) -> Callable[[ScalarValue, Any], Any]:
    def method(self: ScalarValue, other: Any) -> Any:
        if not is_number(other):
            return NotImplemented
        return builtins.bool(compare(self.value, other.value if isinstance(other, ScalarValue) else other))

    return method


for _name in OPERATIONS:
    setattr(ScalarValue, f"__{_name}__", _arithmetic_method(_name, reflected=False))
    setattr(ScalarValue, f"__r{_name}__", _arithmetic_method(_name, reflected=True))
for _name in ("eq", "ne", "lt", "le", "gt", "ge"):
    setattr(ScalarValue, f"__{_name}__", _comparison_method(getattr(operator, _name)))
