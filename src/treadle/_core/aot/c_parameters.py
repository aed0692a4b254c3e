"""A kernel's parameters as an exported function takes them. A struct is passed field by field."""

from __future__ import annotations

import enum
from collections.abc import Iterator, Mapping, Sequence
from types import MappingProxyType
from typing import Any, NamedTuple

from treadle._core.cuda.spellings import identifier, string_literal
from treadle._core.errors import ArgumentTypeError
from treadle._core.passes.analysis.thread_range import Bound
from treadle._core.runtime.arrays.dlpack import type_code
from treadle._core.types import layout, scalars
from treadle._core.types.annotations import ArrayLikeType, ArrayType, IndexedArrayType, is_composite_type, type_repr
from treadle._core.types.structs import Struct

_C_TYPES = {"bool": "bool", "float32": "float", "float64": "double"}
_FRACTION_BITS = {scalars.float16: 10, scalars.bfloat16: 7}
# Where the extents are in the descriptors of an array and of an indexed array.
_SHAPE_OFFSET, _INDEXED_SHAPE_OFFSET = layout.POINTERS.size, layout.INDEXED_DESCRIPTOR.size - 16


class Role(enum.Enum):
    """As in c/records.c."""

    VALUE = enum.auto()
    ARRAY = enum.auto()
    INDEXED = enum.auto()
    INDICES = enum.auto()


def c_type(scalar: Any) -> str:
    return _C_TYPES.get(scalar.__name__, f"{scalar.__name__}_t")


class Parameter(NamedTuple):
    name: str
    type: Any
    role: Role
    scalar: Any
    ndim: int  # 0 unless it is an array
    inner_shape: tuple[int, ...]  # of its elements, or of the value
    offset: int
    is_written: bool = False
    axis: int = 0  # of `INDICES`
    default: bytes | None = None  # That of an array is always no array.
    note: str = ""  # for the header

    @property
    def c_name(self) -> str:
        """The prefix keeps it from being a keyword or a macro, whatever the user's program includes."""
        return identifier(f"arg_{self.name}")

    @property
    def is_number(self) -> bool:
        return not (self.ndim or self.inner_shape)

    def declaration(self) -> str:
        type = "DLTensor" if self.ndim else c_type(self.scalar)
        if self.scalar in _FRACTION_BITS and not self.ndim:
            type = "double" if self.is_number else "uint16_t"
        return f"{type} {self.c_name}" if self.is_number else f"const {type}* {self.c_name}"

    def conversion(self) -> str | None:
        """C has no 16-bit floats, so such a number is rounded first."""
        if not self.is_number or self.scalar not in _FRACTION_BITS:
            return None
        return f"const uint16_t half_{self.c_name} = to_half({self.c_name}, {_FRACTION_BITS[self.scalar]});"

    def address(self) -> str:
        return "&" * self.is_number + "half_" * bool(self.conversion()) + self.c_name

    def description(self, device: str) -> str:
        if self.is_number:
            return f"a number of type {self.scalar.__name__}"
        shape = ", ".join(["n"] * self.ndim + [str(extent) for extent in self.inner_shape])
        if not self.ndim:
            return f"{self.scalar.__name__} components of shape ({shape}) on the CPU"
        return f"a {self.scalar.__name__} tensor of shape ({shape}) on {device}"

    @property
    def end(self) -> int:
        return self.offset + layout.size_of(self.type)

    def bounds(self) -> Iterator[tuple[int, Bound]]:
        """What it has that may count threads, by offset."""
        if self.type is scalars.int32:
            yield self.offset, Bound(self.name)
        elif self.role is not Role.INDICES:
            start = self.offset + (_INDEXED_SHAPE_OFFSET if self.role is Role.INDEXED else _SHAPE_OFFSET)
            yield from ((start + 4 * axis, Bound(self.name, axis)) for axis in range(self.ndim))

    def record(self, device: str) -> tuple[Any, ...]:
        """A `Parameter` of c/records.c."""
        texts = (string_literal(self.name), string_literal(self.description(device)))
        shape = (self.ndim, len(self.inner_shape), self.inner_shape)
        default = None if self.default is None else '"' + "".join(f"\\{byte:o}" for byte in self.default) + '"'
        return (
            *texts,
            self.role.name,
            self.is_written,
            (*type_code(self.scalar), 1),
            *shape,
            self.offset,
            self.axis,
            default,
        )


def flatten(
    kernel: str, types: Mapping[str, Any], defaults: Mapping[str, Any] = MappingProxyType({})
) -> list[Parameter]:
    flat = []
    for (name, t), start in zip(types.items(), layout.lay_out(types.values())[0], strict=True):
        parts = list(_flatten(kernel, name, t, start))
        if name in defaults and (defaults[name] is None or not layout.holds_arrays(t)):
            packed = layout.pack(t, defaults[name])
            parts = [x._replace(default=b"" if x.ndim else packed[x.offset - start : x.end - start]) for x in parts]
        flat += parts
    return flat


def require_distinct(kernel: str, parameters: Sequence[Parameter]) -> None:
    names = [parameter.c_name for parameter in parameters]
    if clash := next((name for name in names if names.count(name) > 1), None):
        raise ArgumentTypeError(f"cannot export kernel '{kernel}': two of its parameters would be named {clash} in C")


def _flatten(kernel: str, name: str, t: Any, offset: int) -> Iterator[Parameter]:
    element, ndim = (t.dtype, t.ndim) if isinstance(t, ArrayLikeType) else (t, 0)
    role = Role.INDEXED if isinstance(t, IndexedArrayType) else Role.ARRAY if isinstance(t, ArrayType) else Role.VALUE
    scalar = layout.scalar_type_of(element)
    if isinstance(t, Struct):
        for field, at in layout.field_offsets(t).items():
            yield from _flatten(kernel, f"{name}.{field}", t.fields[field], offset + at)
    elif isinstance(element, Struct):
        yield Parameter(name, t, role, scalars.uint8, ndim, (layout.size_of(element),), offset)
    elif scalar in scalars.SCALAR_TYPES:
        yield Parameter(
            name, t, role, scalar, ndim, tuple(element._shape_) if is_composite_type(element) else (), offset
        )
    else:
        raise ArgumentTypeError(f"cannot export kernel '{kernel}': C has no form of '{name}', a {type_repr(t)}")
    for axis in range(ndim * (role is Role.INDEXED)):
        note = f"the indices of its axis {axis}, or NULL for all"
        yield Parameter(f"{name}.indices{axis}", t, Role.INDICES, scalars.int32, 1, (), offset, axis=axis, note=note)
