"""Turns the renderer's arguments into checked NumPy data. A call does all of this before it touches the stage."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np

import treadle as wp


class Pose(NamedTuple):
    position: list[float]
    rotation: list[float]  # x, y, z, w
    scale: list[float]


def numbers(name: str, value: Any, dtype: Any = np.float32) -> np.ndarray:
    try:
        return np.asarray(value.numpy() if isinstance(value, wp.array) else value, dtype)
    except (TypeError, ValueError) as error:
        raise TypeError(f"{name} must be numbers: {error}") from None


def vector(name: str, value: Any, length: int = 3) -> list[float]:
    given = numbers(name, value, np.float64)
    if given.size != length or value is None:
        raise ValueError(f"{name} must be {length} number{'s' * (length > 1)}, got {value!r}")
    return given.ravel().tolist()


def length(name: str, value: Any) -> float:
    (found,) = vector(name, value, 1)
    if not 0 <= found < np.inf:
        raise ValueError(f"{name} must be finite and not negative, got {found}")
    return found


def pose(pos: Any, rot: Any, scale: Any = (1.0, 1.0, 1.0)) -> Pose:
    return Pose(vector("pos", pos), vector("rot", rot, 4), vector("scale", scale))


def axis_name(up_axis: Any) -> str:
    if up_axis not in (0, 1, 2):
        raise ValueError(f"the up_axis of a shape is 0, 1 or 2, got {up_axis!r}")
    return "XYZ"[int(up_axis)]


def triples(name: str, value: Any) -> np.ndarray:
    given = numbers(name, value)
    if given.size % 3 or (given.size and given.ndim > 1 and given.shape[-1] != 3):
        raise ValueError(f"{name} must have three components each, got the shape {given.shape}")
    return np.ascontiguousarray(given.reshape(-1, 3))


def index_groups(value: Any, size: int, point_count: int) -> np.ndarray:
    given = numbers("indices", value, None)
    if given.size and (given.dtype.kind not in "iuf" or (given.dtype.kind == "f" and (given % 1 != 0).any())):
        raise TypeError(f"indices must be whole numbers, got {given.dtype}")
    if given.size % size or (given.size and given.ndim > 1 and given.shape[-1] != size):
        raise ValueError(f"indices must come in groups of {size}, got the shape {given.shape}")
    if given.size and not 0 <= given.min() <= given.max() < point_count:
        raise IndexError(f"indices go from {given.min()} to {given.max()}, but there are {point_count} points")
    return given.astype(np.int32).reshape(-1, size)


def colours(value: Any, count: int = 1) -> np.ndarray | None:
    """One for everything, or `count`."""
    if value is None:
        return None
    given = triples("colors", value)
    if len(given) not in (1, count):
        raise ValueError(f"expected one colour{f' or {count}' * (count != 1)}, got {len(given)}")
    return given


def radii(value: Any, count: int) -> np.ndarray:
    given = numbers("radius", value).ravel()
    if len(given) not in (1, count) or value is None or (given < 0).any():
        raise ValueError(f"radius must be one length or {count}, and not negative; got {value!r}")
    return np.broadcast_to(given, count)
