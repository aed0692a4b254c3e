"""How values lie in memory (as in C), and the conversions between Python values and bytes."""

from __future__ import annotations

import functools
import struct
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from treadle._core.errors import ArgumentTypeError, ArgumentValueError
from treadle._core.settings import log
from treadle._core.types import scalars
from treadle._core.types.annotations import (
    MAX_DIMENSIONS,
    ArrayBase,
    ArrayLikeType,
    ArrayType,
    IndexedArrayType,
    StructValue,
    canonical_type,
    describe_value,
    is_composite_type,
    is_generic,
    matches,
    type_repr,
)
from treadle._core.types.composites import Composite
from treadle._core.types.missing import Missing
from treadle._core.types.scalars import ScalarValue

# An array descriptor: data pointer, gradient pointer (0 if none; the gradient has the data's strides),
# four extents, four strides in bytes. Unused axes are zero.
DESCRIPTOR = struct.Struct("=2Q4i4q")
POINTERS = struct.Struct("=2Q")  # Its start.
# An indexed array: the descriptor of its data, then for each axis a pointer to contiguous int32 indices (0 if that
# axis has none), then its own four extents.
INDEXED_DESCRIPTOR = struct.Struct(f"={DESCRIPTOR.size}s4Q4i")


class Record:
    """What this module knows about a struct type."""

    fields: dict[str, Any]
    instance_type: Any
    is_opaque = False  # Its values are `OpaqueValue`s, or None.


def pack_extents(shape: Sequence[int], strides: Sequence[int]) -> bytes:
    """What follows the pointers in an array descriptor."""
    padding = (0,) * (MAX_DIMENSIONS - len(shape))
    return DESCRIPTOR.pack(0, 0, *shape, *padding, *strides, *padding)[POINTERS.size :]


def lay_out(types: Iterable[Any]) -> tuple[list[int], int]:
    """The offsets and the total size of a C struct with members of these types."""
    offsets, end, alignment = [], 0, 1
    for t in types:
        needed = alignment_of(t)
        offsets.append(end + -end % needed)
        end = offsets[-1] + size_of(t)
        alignment = max(alignment, needed)
    return offsets, end + -end % alignment


@functools.cache
def _measure(t: Any) -> tuple[int, int]:
    """Size and alignment."""
    t = canonical_type(t)
    if isinstance(t, Missing):
        raise t.error()
    if isinstance(t, ArrayLikeType):
        return (INDEXED_DESCRIPTOR if isinstance(t, IndexedArrayType) else DESCRIPTOR).size, 8
    if isinstance(t, Record):
        # An empty struct takes one byte, as in C++.
        return lay_out(t.fields.values())[1] or 1, max(map(alignment_of, t.fields.values()), default=1)
    if t in scalars.SCALAR_TYPES or (is_composite_type(t) and not is_generic(t)):
        size = scalar_type_of(t)._storage_.itemsize
        return size * t._length_, size
    raise ArgumentTypeError(f"expected a scalar, vector, matrix or struct type, such as wp.float32; got {t!r}")


def scalar_type_of(t: Any) -> Any:
    """The type of a composite's components; any other type itself."""
    return t._wp_scalar_type_ if is_composite_type(t) else t


def size_of(t: Any) -> int:
    return _measure(t)[0]


def alignment_of(t: Any) -> int:
    return _measure(t)[1]


@functools.cache
def holds_arrays(t: Any) -> bool:
    """Whether values of this type contain array descriptors."""
    return isinstance(t, ArrayLikeType) or (isinstance(t, Record) and any(map(holds_arrays, t.fields.values())))


@functools.cache
def field_offsets(record: Any) -> dict[str, int]:
    """The byte offset of each field of a struct, by name."""
    return dict(zip(record.fields, lay_out(record.fields.values())[0], strict=True))


@functools.cache
def numpy_dtype(t: Any) -> np.dtype:
    """The NumPy type with the layout of a canonical type. For a composite it is a subarray type."""
    if isinstance(t, IndexedArrayType):
        return np.dtype([("data", numpy_dtype(ArrayType(t.dtype))), ("indices", "u8", 4), ("shape", "i4", 4)])
    if isinstance(t, ArrayType):
        return np.dtype([("data", "u8"), ("grad", "u8"), ("shape", "i4", 4), ("strides", "i8", 4)])
    if isinstance(t, Record):
        return np.dtype(numpy_fields(t))
    size_of(t)  # Raises for what cannot be stored.
    return np.dtype((t._wp_scalar_type_._storage_, t._shape_)) if is_composite_type(t) else t._storage_


def numpy_fields(record: Record) -> Any:
    formats, offsets = list(map(numpy_dtype, record.fields.values())), list(field_offsets(record).values())
    return {"names": list(record.fields), "formats": formats, "offsets": offsets, "itemsize": size_of(record)}


def convert(t: Any, value: Any) -> Any:
    """Check a Python value against a canonical type and return it as a value of that type."""
    if isinstance(t, Missing):
        raise t.error()
    if isinstance(t, ArrayLikeType):
        if value is None or (isinstance(value, ArrayBase) and matches(t, value.array_type)):
            return value
        if isinstance(value, ArrayBase) and value.array_type.dtype is Any:  # `wp.array()` stands for no array.
            return None
    elif isinstance(t, Record):
        if (isinstance(value, StructValue) and value._struct_ == t) or (value is None and t.is_opaque):
            return value
    elif is_composite_type(t):
        if isinstance(value, Composite) and value._canonical_ is t:
            return value
        if isinstance(value, bool | scalars.bool | np.bool_ | np.number):  # Warp takes these, and no other numbers.
            log.warn(
                f"one {describe_value(value)} for a {type_repr(t)} is deprecated; build it first", DeprecationWarning
            )
            return t(value)
        if hasattr(value, "__len__") and not isinstance(value, str | dict | set | ArrayBase):
            try:
                converted = t(value)
                if t._kind_ != "transformation" or len(value) != 3:
                    return converted
            except ArgumentValueError:
                pass
            raise ArgumentValueError(f"expected {type_repr(t)}, got {describe_value(value)} of length {len(value)}")
    elif t not in scalars.SCALAR_TYPES:
        raise ArgumentTypeError(
            f"it is annotated as {t!r}, but must be a scalar, vector, matrix, struct or wp.array[...]"
        )
    elif scalars.is_number(value) or _acts_as_number(value):
        return t(scalars.rounded(t, value))
    raise ArgumentTypeError(f"expected {type_repr(t)}, got {describe_value(value)}{_way_out(t, value)}")


def _way_out(t: Any, value: Any) -> str:
    """The end of the message about a value that is not a `t`, for the commonest slips."""
    if isinstance(t, Record) and value is t:
        return f"; pass an instance, as {type_repr(t)}() makes"
    if t is scalars.uint64 and hasattr(value, "id"):
        return "; pass its .id"
    if (
        isinstance(t, ArrayLikeType)
        and isinstance(value, ArrayBase)
        and not is_generic(t.dtype)
        and t.dtype != value.dtype
    ):
        return f"; make it with dtype={type_repr(t.dtype)}"
    return ""


def _acts_as_number(value: Any) -> bool:
    """A member of a C++ enumeration, say, or an array with no axes."""
    return (hasattr(value, "__index__") or hasattr(value, "__float__")) and getattr(value, "ndim", 0) == 0


def pack(t: Any, value: Any) -> bytes:
    """The bytes of a Python value as the canonical type `t`. Lists become vectors, and None an empty array."""
    return _pack_checked(t, convert(t, value))


def pack_members(types: Sequence[Any], values: Sequence[Any]) -> bytes:
    """The bytes of a C struct of values that `convert` has passed."""
    offsets, size = lay_out(types)
    data = bytearray(size)
    for t, value, offset in zip(types, values, offsets, strict=True):
        member = _pack_checked(t, value)
        data[offset : offset + len(member)] = member
    return bytes(data)


def _pack_checked(t: Any, value: Any) -> bytes:
    if value is None:
        return bytes(size_of(t))
    if isinstance(t, ArrayLikeType):
        return value.descriptor
    if isinstance(value, Composite):
        return value._data.tobytes()
    if isinstance(t, Record):
        return pack_members(list(t.fields.values()), [getattr(value, name) for name in t.fields]) or bytes(1)
    return struct.pack(t._format_, scalars.to_stored(t, value))


def unpack(t: Any, data: bytes, find_array: Callable[[Any, bytes], Any] | None = None) -> Any:
    """The Python value of the canonical type `t` at the start of `data`.

    A descriptor does not say who keeps its memory alive, so an array or a texture is what `find_array` makes of it, or
    None.
    """
    if isinstance(t, ArrayLikeType) or (isinstance(t, Record) and t.is_opaque):
        return find_array and find_array(t, data[: size_of(t)])
    if isinstance(t, Record):
        instance = t.instance_type()
        for name, offset in field_offsets(t).items():
            setattr(instance, name, unpack(t.fields[name], data[offset:], find_array))
        return instance
    if issubclass(t, ScalarValue):
        return scalars.to_host(t, scalars.from_stored(t, struct.unpack_from(t._format_, data)[0]))
    return t._wrap(np.frombuffer(data, t._wp_scalar_type_._storage_, t._length_).copy())


def picker(header_bytes: int, sizes: Mapping[int, int]) -> Callable[[bytes], tuple[bytes, ...]]:
    """Takes from packed arguments their header, and those with these offsets and sizes, in as few pieces as can be."""
    stretches = [[-header_bytes, 0]]
    for offset, size in sorted(sizes.items()):
        if offset > stretches[-1][1]:
            stretches.append([offset, offset])
        stretches[-1][1] = max(stretches[-1][1], offset + size)
    ends = [-header_bytes, *(end for _, end in stretches)]
    pieces = (f"{start - before}x{end - start}s" for before, (start, end) in zip(ends, stretches, strict=False))
    return struct.Struct("".join(pieces)).unpack_from
