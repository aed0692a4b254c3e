"""Reads lists, NumPy arrays and other Python data as the elements of an array."""

from __future__ import annotations

import math
import struct
from typing import Any

import numpy as np

from treadle._core.errors import ArgumentTypeError, ArgumentValueError
from treadle._core.runtime.devices import memory
from treadle._core.runtime.devices.memory import Region, Shape
from treadle._core.types import layout, scalars
from treadle._core.types.annotations import (
    ArrayBase,
    ArrayType,
    describe_value,
    is_composite_type,
    type_of,
    type_repr,
)
from treadle._core.types.composites import matrix, vector
from treadle._core.types.structs import Struct


def size_of_element(dtype: Any) -> int:
    if dtype is Any:
        raise ArgumentTypeError("an array without data needs a dtype")
    if isinstance(dtype, ArrayType | ArrayBase):
        raise ArgumentTypeError("the elements of an array cannot be arrays; put the inner array in a struct")
    return layout.size_of(dtype)


def as_numpy(data: Any, dtype: Any = None) -> np.ndarray:
    try:
        return np.asarray(data, dtype)
    except (TypeError, ValueError, OverflowError) as error:
        raise ArgumentValueError(f"cannot read {describe_value(data)} as the elements of an array: {error}") from None


def infer_dtype(data: np.ndarray) -> Any:
    """The element type of data that came without one."""
    if data.dtype == object and data.size:
        return type_of(data.flat[0])
    if data.dtype.names:
        raise ArgumentTypeError("an array made from a structured NumPy array needs its struct as dtype")
    return scalars.dtype_from_numpy(data.dtype if data.dtype.isnative else data.dtype.newbyteorder("="))


def composite_of(scalar: Any, shape: Shape) -> Any:
    """The scalar, vector or matrix type whose values have this shape."""
    if len(shape) > 2:
        raise ArgumentValueError(f"an element is a number, a vector or a matrix, got a value of shape {shape}")
    return scalar if not shape else vector(shape[0], scalar) if len(shape) == 1 else matrix(shape, scalar)


def stored_form(data: Any, dtype: Any) -> np.ndarray:
    """`data` as NumPy scalars (or records) of the kind that stores `dtype`; not a copy if it is that already."""
    if isinstance(dtype, Struct):
        return _records(as_numpy(data), dtype)
    scalar = layout.scalar_type_of(dtype)
    if scalar is not dtype and type(data) is list and set(map(type, data)) == {dtype}:
        # NumPy would ask each value for an array of its own.
        return np.frombuffer(bytearray().join([value._data for value in data]), layout.numpy_dtype(dtype))
    if scalar is not scalars.bfloat16:
        return as_numpy(data, scalar._storage_)
    if isinstance(data, np.ndarray) and scalars.as_bits(data).dtype == np.uint16:
        return scalars.as_bits(data)  # In either form that `array.numpy()` gives.
    return scalars.bfloat16_bits(as_numpy(data, np.float32))


def _records(data: np.ndarray, t: Struct) -> np.ndarray:
    record = layout.numpy_dtype(t)
    if data.dtype == object or not data.size:
        packed = bytearray().join(layout.pack(t, instance) for instance in data.flat)
        return np.frombuffer(packed, record).reshape(data.shape)
    if data.dtype.names == record.names:
        return data.astype(record, copy=False)
    if data.dtype.kind == "V" and data.dtype.itemsize == record.itemsize:
        return data.view(record)
    raise ArgumentTypeError(f"expected instances of {type_repr(t)} or its numpy_dtype(), got {data.dtype}")


def element_shape(dtype: Any) -> Shape:
    return dtype._shape_ if is_composite_type(dtype) else ()


def outer_shape(data_shape: Shape, dtype: Any) -> Shape:
    """The shape of the array that holds scalars of this shape, grouped into elements of `dtype`."""
    inner = element_shape(dtype)
    if not data_shape:
        raise ArgumentValueError("the data of an array is a sequence, got a single value; wp.full repeats a value")
    if not inner or data_shape == (0,):
        return data_shape
    if data_shape[-len(inner) :] == inner:
        return data_shape[: -len(inner)] or (1,)
    for axis in reversed(range(len(data_shape))):
        if math.prod(data_shape[axis:]) == dtype._length_:
            return data_shape[:axis] or (1,)
    if data_shape[-1] % dtype._length_ == 0:
        return (*data_shape[:-1], data_shape[-1] // dtype._length_)
    if data_shape[-1] == 1 and len(data_shape) > 1:  # A column.
        return outer_shape(data_shape[:-1], dtype)
    raise ArgumentValueError(f"data of shape {data_shape} does not divide into elements of type {type_repr(dtype)}")


def group_elements(stored: np.ndarray, dtype: Any, shape: Any = None) -> np.ndarray:
    """Reshape scalars to the array's shape followed by the element's."""
    inner = element_shape(dtype)
    if shape is None:
        outer = memory.check_shape(outer_shape(stored.shape, dtype))
    elif stored.size % math.prod(inner):
        raise ArgumentValueError(f"{stored.size} numbers do not divide into elements of type {type_repr(dtype)}")
    else:
        outer = memory.reshaped((stored.size // math.prod(inner),), shape)
    return stored.reshape(outer + inner)


def restrided(stored: np.ndarray, dtype: Any, shape: Any, strides: Any) -> np.ndarray:
    """Read the memory of `stored` with strides that the caller chose."""
    shape = memory.check_shape(outer_shape(stored.shape, dtype) if shape is None else shape)
    strides = memory.check_strides(strides, shape, layout.size_of(dtype))
    if strides == stored.strides[: len(shape)] and stored.shape == shape + element_shape(dtype):
        return stored
    try:
        return np.ndarray(shape, layout.numpy_dtype(dtype), np.ascontiguousarray(stored), 0, strides)
    except (TypeError, ValueError):
        raise ArgumentValueError(f"the shape {shape} with strides {strides} reaches outside the data") from None


def regrouped(shape: Shape, strides: Shape, old: Any, new: Any) -> tuple[Shape, Shape]:
    """The shape and strides with which elements of type `old` are seen as elements of type `new`."""
    if layout.size_of(new) == layout.size_of(old):
        return shape, strides
    size, inner = layout.size_of(layout.scalar_type_of(old)), element_shape(new)
    axes, steps = shape + element_shape(old), strides + memory.contiguous_strides(element_shape(old), size)
    ndim = len(axes) - len(inner)
    if size != layout.size_of(layout.scalar_type_of(new)) or ndim < 0 or axes[ndim:] != inner:
        raise ArgumentTypeError(
            f"elements of {type_repr(old)} in the shape {shape} cannot be viewed as {type_repr(new)}"
        )
    if not memory.same_layout(inner, steps[ndim:], memory.contiguous_strides(inner, size)):
        raise ArgumentValueError(f"the components of each {type_repr(new)} must be adjacent in memory")
    return axes[:ndim] or (1,), steps[:ndim] or (layout.size_of(new),)


def region_of(grouped: np.ndarray, dtype: Any) -> Region | None:
    """The memory of the result of `group_elements`; None if the scalars of an element are not adjacent."""
    inner = element_shape(dtype)
    ndim = grouped.ndim - len(inner)
    dense = memory.contiguous_strides(inner, grouped.itemsize)
    if grouped.size and not memory.same_layout(inner, grouped.strides[ndim:], dense):
        return None
    pointer = memory.address_of(grouped)
    return Region(pointer, grouped.shape[:ndim], grouped.strides[:ndim], grouped, not grouped.flags.writeable)


def share(data: np.ndarray, dtype: Any, ndim: int) -> Region | None:
    """The memory of a NumPy array as elements of `dtype`; None if that would take a copy."""
    grouped = data.reshape(data.shape[:ndim] + element_shape(dtype))
    return region_of(grouped, dtype) if memory.address_of(grouped) == memory.address_of(data) or not data.size else None


def element_bytes(dtype: Any, value: Any) -> bytes:
    """One element to fill an array with. A number goes into every component."""
    scalar = layout.scalar_type_of(dtype)
    if isinstance(dtype, Struct) or not scalars.is_number(value):
        return layout.pack(dtype, value)
    if scalar in scalars.INT_TYPES and not hasattr(value, "__index__") and float(value).is_integer():
        value = int(value)
    return struct.pack(scalar._format_, scalars.to_stored(scalar, value)) * dtype._length_


def shares_memory(given: Any, grouped: np.ndarray, dtype: Any) -> bool:
    """Whether `grouped`, which is what has become of the data that was `given`, is still that memory."""
    if isinstance(given, list | tuple | range):
        return False
    is_dense = not isinstance(given, ArrayBase) or hasattr(given, "__array_interface__")
    return bool(is_dense and region_of(grouped, dtype) and np.may_share_memory(grouped, np.asarray(given)))
