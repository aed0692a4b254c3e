"""The checks of arguments that the package shares. They all come before anything is written."""

from __future__ import annotations

import math
import numbers
from typing import Any

import numpy as np

import treadle as wp

MOST_ELEMENTS = 2**31 - 1


def check_array(name: str, value: Any, dtype: Any, ndim: int = 1, device: wp.Device | None = None) -> None:
    if not isinstance(value, wp.array):
        raise TypeError(f"{name} must be a wp.array, got {type(value).__name__}")
    if value.ndim != ndim:
        raise ValueError(f"{name} must be a {ndim}D array, got the shape {value.shape}")
    if not wp.types.types_equal(value.dtype, dtype):
        raise TypeError(f"{name} must hold {wp.types.type_repr(dtype)}, got {wp.types.type_repr(value.dtype)}")
    if device is not None and value.device != device:
        raise ValueError(f"{name} must be on the device {device}, but is on {value.device}")


def whole_number(name: str, value: Any, least: int, most: int = MOST_ELEMENTS) -> int:
    if not isinstance(value, numbers.Integral) or not least <= int(value) <= most:
        raise ValueError(f"{name} must be an integer from {least} to {most:,}, got {value!r}")
    return int(value)


def finite(name: str, value: Any, least: float = -math.inf) -> float:
    if not (math.isfinite(value) and value >= least):
        raise ValueError(f"{name} must be finite{f' and at least {least:g}' * (least > -math.inf)}, got {value!r}")
    return float(value)


def positive(name: str, value: Any) -> float:
    if not 0 < value < math.inf:
        raise ValueError(f"{name} must be positive and finite, got {value!r}")
    return float(value)


def point(name: str, value: Any) -> np.ndarray:
    coordinates = np.array(value, np.float64)
    if coordinates.shape != (3,) or not np.isfinite(coordinates).all():
        raise ValueError(f"{name} must be three finite coordinates, got {value!r}")
    return coordinates


def check_size(count: int, what: str) -> None:
    if count > MOST_ELEMENTS:
        raise ValueError(f"{what} would have {count:,} entries, more than an array can index")


def refuse_capture(device: wp.Device, what: str) -> None:
    if device.is_capturing:
        raise RuntimeError(f"{what} cannot be captured in a graph, since the data decide the size of the result")
