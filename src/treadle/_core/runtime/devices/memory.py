"""Who owns the memory of an array, and the arithmetic of shapes and strides."""

import functools
import math
import operator
import weakref
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from treadle._core.errors import ArgumentTypeError, ArgumentValueError
from treadle._core.runtime.devices.device import Span
from treadle._core.types.annotations import MAX_DIMENSIONS

ALIGNMENT = 64  # A cache line, and the widest vector register.
MAX_EXTENT = 2**31 - 1  # Kernels index with int32.

Shape = tuple[int, ...]


class Region(NamedTuple):
    """Strided elements in memory that stays valid while `owner` lives."""

    ptr: int
    shape: Shape
    strides: Shape
    owner: Any
    read_only: bool = False


class Lease:
    """Owns foreign memory, and hands it to `deleter` when the last view of it has gone."""

    def __init__(self, ptr: int, capacity: int, deleter: Callable[[int, int], None]) -> None:
        self._release = lambda: deleter(ptr, capacity)

    def __del__(self) -> None:
        self._release()


class _Loan:
    """Lives while NumPy or another library may write the memory of `owner`."""

    def __init__(self, owner: Any) -> None:
        self.owner = owner


# By the id of an owner: its loan, or the owner itself if that is lent for as long as it lives.
loans: dict[int, weakref.ref[Any]] = {}


def _note_loan(key: int, loan: Any) -> Any:
    def end(reference: weakref.ref[Any], loans: dict[int, Any] = loans) -> None:
        if loans.get(key) is reference:
            del loans[key]

    loans[key] = weakref.ref(loan, end)
    return loan


def lend(owner: Any) -> object:
    """Its memory counts as lent while the result lives."""
    reference = loans.get(id(owner))
    loan = reference and reference()
    return _note_loan(id(owner), _Loan(owner)) if loan is None else loan


def lend_for_good(owner: Any) -> None:
    _note_loan(id(owner), owner)


class Exported:
    """Shows memory to NumPy, whose array then keeps the owner alive."""

    def __init__(self, interface: dict[str, Any], owner: Any) -> None:
        self.__array_interface__ = interface
        self.owner = owner


def address_of(data: np.ndarray) -> int:
    return data.__array_interface__["data"][0]


def as_integers(value: Any, what: str) -> Shape:
    """One integer or a sequence of them, as a tuple of Python ints."""
    try:
        is_sequence = type(value) is not int and np.iterable(value)
        return tuple(map(operator.index, value)) if is_sequence else (operator.index(value),)
    except TypeError:
        raise ArgumentTypeError(f"{what} must be an integer or a sequence of integers, got {value!r}") from None


def check_shape(value: Any, what: str = "the shape of an array") -> Shape:
    if type(value) is int and 0 <= value <= MAX_EXTENT:
        return (value,)
    shape = as_integers(value, what)
    if not 1 <= len(shape) <= MAX_DIMENSIONS:
        raise ArgumentValueError(f"{what} has 1 to {MAX_DIMENSIONS} dimensions, got {shape}")
    if min(shape) < 0 or max(shape) > MAX_EXTENT:
        raise ArgumentValueError(f"{what} must be from 0 to {MAX_EXTENT} in each dimension, got {shape}")
    return shape


def check_strides(strides: Any, shape: Shape, element_size: int) -> Shape:
    """The given strides, or without any, those of a contiguous array."""
    if strides is None:
        return contiguous_strides(shape, element_size)
    checked = as_integers(strides, "strides")
    if len(checked) != len(shape):
        raise ArgumentValueError(f"the shape {shape} needs {len(shape)} strides, got {checked}")
    return checked


@functools.lru_cache(1024)
def contiguous_strides(shape: Shape, element_size: int) -> Shape:
    strides = [element_size] if shape else []
    for extent in shape[:0:-1]:
        strides.append(strides[-1] * extent)
    return tuple(reversed(strides))


def same_layout(shape: Shape, strides: Shape, other_strides: Shape) -> bool:
    """Whether two sets of strides put every element in the same place."""
    return (
        strides == other_strides
        or 0 in shape
        or all(extent == 1 or a == b for extent, a, b in zip(shape, strides, other_strides, strict=True))
    )


@functools.lru_cache(1024)
def byte_range(shape: Shape, strides: Shape, element_size: int) -> tuple[int, int]:
    """The offsets, from the first element, of the lowest byte and of the one after the highest."""
    if 0 in shape:
        return 0, 0
    reaches = [(extent - 1) * stride for extent, stride in zip(shape, strides, strict=True)]
    return sum(r for r in reaches if r < 0), sum(r for r in reaches if r > 0) + element_size


def allocate(shape: Shape, strides: Shape, element_size: int, allocator: Callable[[int], tuple[int, Any]]) -> Region:
    low, high = byte_range(shape, strides, element_size)
    if high == low:
        return Region(0, shape, strides, None)
    try:
        ptr, owner = allocator(high - low)
    except MemoryError:
        raise MemoryError(f"cannot allocate {high - low:,} bytes for an array of shape {shape}") from None
    return Region(ptr - low, shape, strides, owner)


def host_view(span: Span) -> np.ndarray:
    """A NumPy view of host memory whose items are whole elements, as uninterpreted bits."""
    size = span.element_size
    typestr = f"=u{size}" if size in (1, 2, 4, 8) else f"|V{size}"
    interface = {"data": (span.ptr, False), "shape": span.shape, "strides": span.strides, "typestr": typestr}
    return np.asarray(Exported(interface | {"version": 3}, span.owner))


def reshaped(shape: Shape, wanted: Any) -> Shape:
    """Check a new shape for the same elements, and work out its -1, if it has one."""
    size, new = math.prod(shape), as_integers(wanted, "the shape of an array")
    if new.count(-1) == 1 and 0 not in new:
        new = tuple(size // -math.prod(new) if extent == -1 else extent for extent in new)
    if math.prod(check_shape(new)) != size:
        raise ArgumentValueError(f"{size} elements of shape {shape} do not fit the shape {wanted}")
    return new


def without_ellipsis(keys: tuple[Any, ...], ndim: int) -> tuple[Any, ...]:
    for at, key in enumerate(keys):
        if key is ...:
            return (*keys[:at], *[slice(None)] * (ndim - len(keys) + 1), *keys[at + 1 :])
    return keys


def select(shape: Shape, strides: Shape, key: Any) -> tuple[int, Shape, Shape]:
    """Apply an index of integers and slices: the byte offset, shape and strides of the view."""
    keys = without_ellipsis(key if isinstance(key, tuple) else (key,), len(shape))
    if len(keys) > len(shape):
        raise IndexError(f"{len(keys)} indices are too many for an array of shape {shape}")
    offset, new_shape, new_strides = 0, [], []
    for axis, (k, extent, stride) in enumerate(zip(keys, shape, strides, strict=False)):
        if isinstance(k, slice):
            chosen = range(extent)[k]
            offset += chosen.start * stride
            new_shape.append(len(chosen))
            new_strides.append(chosen.step * stride)
        elif not hasattr(k, "__index__") or getattr(k, "ndim", 0) > 0:
            raise ArgumentTypeError(f"an array is indexed by integers, slices and wp.arrays, got {type(k).__name__}")
        elif -extent <= operator.index(k) < extent:
            offset += operator.index(k) % extent * stride
        else:
            raise ViewIndexError(f"index {k} is out of range for axis {axis} of an array of shape {shape}")
    return offset, (*new_shape, *shape[len(keys) :]), (*new_strides, *strides[len(keys) :])


class ViewIndexError(IndexError, RuntimeError):
    """An index is out of range. Warp programs expect RuntimeError for this, other programs IndexError."""
