"""Checks of the arrays and numbers that geometry is made from."""

import operator
from typing import Any

import treadle as wp
from treadle._core.errors import ArgumentTypeError, ArgumentValueError
from treadle._core.runtime.devices.device import Device
from treadle._core.types.annotations import describe_value, type_repr


def checked_line(what: str, given: Any, dtype: Any, device: Device | None = None, size: int | None = None) -> wp.array:
    """The elements of an array as one dimension. `what` names the argument, as in "the points of a Mesh"."""
    if not isinstance(given, wp.array) or not (given.dtype is dtype or wp.types.types_equal(given.dtype, dtype)):
        raise ArgumentTypeError(f"{what} must be a wp.array of {type_repr(dtype)}, got {describe_value(given)}")
    if device is not None and given.device is not device:
        raise ArgumentValueError(f"{what} must be on device '{device}', but are on '{given.device}'")
    if size is not None and given.size != size:
        raise ArgumentValueError(f"{what} must have {size} elements, got {given.size}")
    if given.ndim > 1 and not given.is_contiguous:
        raise ArgumentValueError(f"{what} must have one dimension or be contiguous; .contiguous() makes such a copy")
    return given if given.ndim == 1 else given.flatten()


def checked_integer(what: str, given: Any, lowest: int) -> int:
    if not hasattr(given, "__index__"):
        raise ArgumentTypeError(f"{what} must be an integer, got {given!r}")
    if not lowest <= (number := operator.index(given)) < 2**31:
        raise ArgumentValueError(f"{what} must be from {lowest} to {2**31 - 1}, got {given}")
    return number
