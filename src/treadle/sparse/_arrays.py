"""Types, views and checks of the arrays that matrices are made of and applied to."""

from __future__ import annotations

import contextlib
import numbers
import operator
import os
from collections.abc import Iterator, Sequence
from typing import Any

import treadle as wp

MOST_ENTRIES = 2**31 - 1
MOST_UNROLLED_ENTRIES = 64  # of a block that a CPU kernel takes as one value
_PYTHON_TYPES = {float: wp.float32, int: wp.int32}


def as_dtype(dtype: Any) -> Any:
    return _PYTHON_TYPES.get(dtype, dtype)


def scalar_of(dtype: Any) -> Any:
    return getattr(dtype, "_wp_scalar_type_", dtype)


def block_shape_of(dtype: Any) -> tuple[int, int]:
    return getattr(dtype, "_shape_", (1, 1))


def block_type_of(shape: Sequence[int], scalar: Any) -> Any:
    return scalar if tuple(shape) == (1, 1) else wp.types.matrix(tuple(shape), scalar)


def vector_type_of(length: int, scalar: Any) -> Any:
    return scalar if length == 1 else wp.types.vector(length, scalar)


def type_name(dtype: Any) -> str:
    return wp.types.type_repr(dtype)


def as_blocks(values: wp.array) -> wp.array:
    """A view that is indexed by block, row and column."""
    if values.ndim == 3:
        return values
    scalar = scalar_of(values.dtype)
    if wp.types.type_size(values.dtype) > 1:
        return values.view(scalar)
    return (values if values.dtype is scalar else values.view(scalar)).contiguous().reshape((values.size, 1, 1))


def as_elements(scalars: wp.array, dtype: Any, shape: tuple[int, ...]) -> wp.array:
    """A view of contiguous scalars as vectors or matrices, even of one component."""
    return scalars.reshape((*shape, *dtype._shape_) if wp.types.type_size(dtype) > 1 else shape).view(dtype)


def as_scalars(values: wp.array) -> wp.array:
    """A one-dimensional view of the components of a contiguous array."""
    scalar = scalar_of(values.dtype)
    if values.dtype is scalar:
        return values if values.ndim == 1 else values.flatten()
    return values.flatten().view(scalar).flatten()


def scalar_count(values: wp.array) -> int:
    return values.size * wp.types.type_size(values.dtype)


def _byte_range(values: wp.array) -> tuple[int, int]:
    span = values.span()  # Reading `.ptr` would make tapes copy the array at each launch.
    reaches = [(extent - 1) * stride for extent, stride in zip(span.shape, span.strides, strict=True)]
    low, high = sum(min(reach, 0) for reach in reaches), sum(max(reach, 0) for reach in reaches)
    return span.ptr + low, span.ptr + high + span.element_size


def may_overlap(a: wp.array, b: wp.array) -> bool:
    if not (a.size and b.size):
        return False
    (a_low, a_high), (b_low, b_high) = _byte_range(a), _byte_range(b)
    return a_low < b_high and b_low < a_high


def is_shifted(a: wp.array, b: wp.array) -> bool:
    """Whether they share some of their memory, but not all."""
    return may_overlap(a, b) and _byte_range(a) != _byte_range(b)


def require_array(name: str, value: Any, device: wp.Device | None = None) -> None:
    if not isinstance(value, wp.array):
        raise TypeError(f"'{name}' must be a wp.array, got {type(value).__name__}")
    if device is not None and value.device != device:
        raise ValueError(f"'{name}' is on '{value.device}', but the matrix is on '{device}'")


def require_indices(name: str, value: Any, device: wp.Device) -> None:
    require_array(name, value, device)
    if value.dtype is not wp.int32:
        raise TypeError(f"'{name}' must hold int32, got {type_name(value.dtype)}")
    if value.ndim != 1:
        raise ValueError(f"'{name}' must have one dimension, got the shape {value.shape}")


def require_choice(name: str, value: Any, choices: Sequence[str]) -> None:
    if not isinstance(value, str) or value not in choices:
        raise ValueError(f"'{name}' must be one of {', '.join(map(repr, choices))}, got {value!r}")


def checked_count(name: str, value: Any, least: int = 0, most: int = MOST_ENTRIES) -> int:
    if isinstance(value, bool) or not hasattr(value, "__index__"):
        raise TypeError(f"'{name}' must be an integer, got {value!r}")
    if not least <= (count := operator.index(value)) <= most:
        raise ValueError(f"'{name}' must be from {least} to {most}, got {value}")
    return count


def require_indexable(count: int, what: str) -> None:
    if count > MOST_ENTRIES:
        raise ValueError(f"{what} would have {count} entries, but int32 indices can address only {MOST_ENTRIES}")


def is_number(value: Any) -> bool:
    return isinstance(value, numbers.Real) or wp.types.type_is_scalar(type(value))


def as_number(name: str, value: Any) -> float:
    if not is_number(value):
        raise TypeError(f"'{name}' must be a number, got {type(value).__name__}")
    return int(value) if isinstance(value, numbers.Integral) else float(value)


def coefficient(value: float, scalar: Any) -> Any:
    """A factor in the type of what it scales."""
    if wp.types.type_is_int(scalar):
        if value != int(value):
            raise ValueError(f"entries of {type_name(scalar)} cannot be scaled by {value}; convert them with bsr_copy")
        return scalar(int(value))
    return scalar(value)


def cpu_workers() -> int:
    return wp.config.cpu_threads or os.cpu_count() or 1


def indices(count: int, device: wp.Device) -> wp.array:
    return wp.empty(count, dtype=int, device=device)


def launch_untaped(kernel: Any, dim: int | tuple[int, ...], arguments: Sequence[Any], device: wp.Device) -> None:
    """For work on patterns, which have no gradient."""
    wp.launch(kernel, dim, arguments, device=device, record_tape=False)


@contextlib.contextmanager
def off_tape() -> Iterator[wp.Tape | None]:
    """Pauses the tape that is recording, and gives it."""
    if (tape := wp.Tape.current()) is None:
        yield None
        return
    tape.is_recording = False
    try:
        yield tape
    finally:
        tape.is_recording = True
