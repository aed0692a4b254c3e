"""Checks of the arguments that many tile built-ins share."""

from __future__ import annotations

import itertools
from collections.abc import Collection
from typing import Any

import numpy as np

from treadle._core.errors import WarpCodegenError, WarpCodegenTypeError, WarpCodegenValueError
from treadle._core.frontend.composites import CompositeTerm
from treadle._core.frontend.conversions import describe, known
from treadle._core.frontend.terms import ScalarTerm, Term
from treadle._core.types import scalars
from treadle._core.types.annotations import MAX_DIMENSIONS, canonical_type, is_composite_type, is_generic, type_repr
from treadle._core.types.structs import Struct


class TileTypeError(WarpCodegenTypeError, WarpCodegenError):
    """Warp raises RuntimeError for some such mistakes and TypeError for others, so this is both."""


class TileValueError(WarpCodegenValueError, WarpCodegenError):
    """Warp raises RuntimeError for some such mistakes and ValueError for others, so this is both."""


class NeedsElementError(TileTypeError):
    """A tile stands where only a single value can. If a generic function was given it, that is then mapped over it."""


def as_tuple(value: Any) -> tuple[Any, ...]:
    """A shape, an offset or some axes: a tuple, a vector, or a single one."""
    return known(tuple(value) if isinstance(value, tuple | list | CompositeTerm) else (value,))


def integer(value: Any, what: str) -> int:
    value = known(value)
    if isinstance(value, Term):
        raise TileValueError(f"{what} must be a compile-time constant")
    if type(value) is not int:
        raise TileTypeError(f"{what} must be an integer, but is {describe(value)}")
    return value


def is_index(value: Any) -> bool:
    return type(value) is int or (isinstance(value, ScalarTerm) and value.value.type.is_int)


def checked_shape(shape: Any) -> tuple[int, ...]:
    extents = tuple(integer(extent, "the shape of a tile") for extent in as_tuple(shape))
    if not 1 <= len(extents) <= MAX_DIMENSIONS:
        raise TileValueError(f"a tile has 1 to {MAX_DIMENSIONS} dimensions, got the shape {extents}")
    if min(extents) < 1:
        raise TileValueError(f"each extent of a tile must be a positive integer, got the shape {extents}")
    return extents


def checked_dtype(dtype: Any) -> Any:
    is_numpy = isinstance(dtype, type) and issubclass(dtype, np.number | np.bool_)
    t = scalars.dtype_from_numpy(dtype) if is_numpy else canonical_type(dtype)
    is_number = isinstance(t, type) and (t in scalars.SCALAR_TYPES or (is_composite_type(t) and not is_generic(t)))
    if not (is_number or isinstance(t, Struct)):
        raise TileTypeError(f"a tile holds numbers, vectors, matrices or structs, not {type_repr(t)}")
    return t


def one_of(value: Any, choices: Collection[str], what: str) -> str:
    if not isinstance(value, str) or value not in choices:
        given = repr(value) if isinstance(value, str) else describe(value)
        raise TileValueError(f"{what} must be {' or '.join(map(repr, choices))}, got {given}")
    return value


def checked_storage(storage: Any) -> str:
    return one_of(storage, ("register", "shared"), "storage")


def checked_axis(axis: Any, ndim: int) -> int:
    axis = integer(axis, "the axis")
    if not -ndim <= axis < ndim:
        raise TileValueError(f"axis {axis} is out of bounds for a tile with {ndim} dimension(s)")
    return int(axis % ndim)


def checked_axes(axis: Any, ndim: int) -> tuple[int, ...]:
    """In rising order, from one axis or a tuple of them. None stands for all."""
    axes = range(ndim) if axis is None else [checked_axis(each, ndim) for each in as_tuple(axis)]
    if not axes or len(set(axes)) < len(axes):
        raise TileValueError(f"give one or more axes, and each only once; got {as_tuple(axis)}")
    return tuple(sorted(axes))


def checked_offset(offset: Any, ndim: int) -> tuple[Any, ...]:
    """An int or an int32 for each axis."""
    offsets = (0,) * ndim if offset is None else as_tuple(offset)
    if len(offsets) != ndim:
        raise TileValueError(f"the offset needs {ndim} entries, one for each dimension, but has {len(offsets)}")
    if not all(map(is_index, offsets)):
        raise TileTypeError(f"the offset must be made of integers, but is {describe(offsets)}")
    return tuple(x if isinstance(x, int) else x.cast(scalars.int32) for x in offsets)


def broadcast_shape(operation: str, *tiles: Any) -> tuple[int, ...]:
    """By NumPy's rules: shapes are aligned at their ends, and an extent of one stretches to match the other."""
    for first, second in itertools.combinations(tiles, 2):
        if any(m != n and 1 not in (m, n) for m, n in zip(first.shape[::-1], second.shape[::-1], strict=False)):
            raise TileValueError(f"{operation} cannot broadcast the shapes {first.shape} and {second.shape} together")
    return tuple(map(max, itertools.zip_longest(*(tile.shape[::-1] for tile in tiles), fillvalue=1)))[::-1]


def require_same_shape(operation: str, *tiles: Any) -> None:
    if len({tile.shape for tile in tiles}) > 1:
        shapes = " and ".join(str(tile.shape) for tile in tiles)
        raise TileValueError(f"{operation} needs tiles of one shape, got {shapes}")


def require_same_dtype(operation: str, *operands: Any) -> None:
    if len({operand.dtype for operand in operands}) > 1:
        dtypes = " and ".join(type_repr(operand.dtype) for operand in operands)
        raise TileTypeError(f"{operation} needs elements of one type, got {dtypes}")


def require_numbers(operation: str, dtype: Any) -> None:
    if dtype not in scalars.INT_TYPES and dtype not in scalars.FLOAT_TYPES:
        raise TileTypeError(f"{operation} needs a tile of integers or floats, not of {type_repr(dtype)}")
