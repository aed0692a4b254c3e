"""The types of IR values, and the Python numbers that stand for them."""

import math
import struct
from typing import Any, NamedTuple

Number = Any
"""A Python bool, int or float that is exactly representable in some scalar type."""


class ScalarType:
    """One of the singletons below; compare with `is`."""

    __slots__ = ("bits", "code", "is_float", "is_int", "name", "signed", "size")

    def __init__(self, name: str, code: str, bits: int) -> None:
        self.name = name
        self.code = code  # the `struct` module's
        self.bits = bits
        self.size = max(bits // 8, 1)
        self.is_float = "float" in name
        self.is_int = "int" in name and name != "pointer"
        self.signed = name.startswith("int")

    def __repr__(self) -> str:
        return self.name

    def __reduce__(self) -> tuple[Any, ...]:
        return scalar_type, (self.name,)

    def convert(self, number: Number) -> Number:
        """The nearest value of this type: floats round, integers wrap."""
        if self is BOOL:
            return bool(number)
        if self.is_float:
            return float(number) if self is F64 else self.decode(self.encode(number))
        if isinstance(number, float) and not math.isfinite(number):
            number = 1 << (self.bits - 1)
        number = int(number) & ((1 << self.bits) - 1)
        return number - (1 << self.bits) if self.signed and number >> (self.bits - 1) else number

    def encode(self, number: Number) -> bytes:
        """The bytes that hold `number` in memory. The 16-bit floats round through float32."""
        if self is BF16:
            bits = 0x7FC00000 if math.isnan(number) else int.from_bytes(F32.encode(number), "little")
            return ((bits + 0x7FFF + (bits >> 16 & 1)) >> 16).to_bytes(2, "little")
        try:
            return struct.pack(self.code, F32.convert(number) if self is F16 else number)
        except OverflowError:
            return struct.pack(self.code, math.inf if number > 0 else -math.inf)

    def decode(self, data: bytes) -> Number:
        return F32.decode(b"\0\0" + data) if self is BF16 else struct.unpack(self.code, data)[0]


class BufferType(NamedTuple):
    """A thread's own run of scalars. Like every value it is immutable; back ends update it in place when they can."""

    element: ScalarType
    length: int

    def __repr__(self) -> str:
        return f"{self.element}[{self.length}]"


BOOL = ScalarType("bool", "?", 1)
I8 = ScalarType("int8", "<b", 8)
I16 = ScalarType("int16", "<h", 16)
I32 = ScalarType("int32", "<i", 32)
I64 = ScalarType("int64", "<q", 64)
U8 = ScalarType("uint8", "<B", 8)
U16 = ScalarType("uint16", "<H", 16)
U32 = ScalarType("uint32", "<I", 32)
U64 = ScalarType("uint64", "<Q", 64)
F16 = ScalarType("float16", "<e", 16)
BF16 = ScalarType("bfloat16", "<H", 16)
F32 = ScalarType("float32", "<f", 32)
F64 = ScalarType("float64", "<d", 64)
PTR = ScalarType("pointer", "<Q", 64)

SCALAR_TYPES = (BOOL, I8, I16, I32, I64, U8, U16, U32, U64, F16, BF16, F32, F64, PTR)
_BY_NAME = {scalar.name: scalar for scalar in SCALAR_TYPES}


def scalar_type(name: str) -> ScalarType:
    """The IR type for a name such as "float32", which is also the name of the user's type."""
    return _BY_NAME[name]
