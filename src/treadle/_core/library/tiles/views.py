"""Other forms of the same memory, and copies into and out of parts of a tile."""

import math
from typing import Any

from treadle._core.frontend.conversions import describe
from treadle._core.library.define import intrinsic
from treadle._core.library.tiles import loops, subscripts
from treadle._core.library.tiles.arguments import (
    TileTypeError,
    TileValueError,
    as_tuple,
    checked_axis,
    checked_offset,
    checked_shape,
    integer,
    is_index,
)
from treadle._core.library.tiles.term import TileTerm


@intrinsic(python=False)
def tile_view(t: TileTerm, offset: Any, shape: Any = None) -> TileTerm:
    """A view of `t`: with a `shape`, the box that starts at `offset`; without one, `t[offset]`."""
    indices = as_tuple(offset)
    if shape is not None:
        if any(isinstance(index, slice) for index in indices):
            raise TileValueError("tile_view() takes either a shape or slices, not both")
        padded = indices + (0,) * (t.ndim - len(indices))
        return subscripts.window(t, checked_offset(padded, t.ndim), checked_shape(shape))
    if any(type(index) is int and index < 0 for index in indices):
        raise TileValueError("a negative offset is out of bounds in tile_view(); t[-1] counts from the end")
    return subscripts.sliced(t, indices)


@intrinsic(python=False)
def tile_slice_indexed(t: TileTerm, indices: Any) -> TileTerm:
    """`t[indices]`, where one index is a tile of integers and the others are `:`. It gives a copy."""
    return subscripts.gather(t, as_tuple(indices))


@intrinsic(python=False)
def tile_extract(a: TileTerm, i: Any, j: Any = None, k: Any = None, l: Any = None, m: Any = None, n: Any = None) -> Any:  # noqa: E741
    """`a[i, ...]` for one element, or for a row or component of one. Each thread may ask for its own."""
    indices = tuple(index for index in (i, j, k, l, m, n) if index is not None)
    if len(indices) < a.ndim or not all(map(is_index, indices)):
        raise TileTypeError(f"tile_extract() needs an integer for each of {a.ndim} axes, got {describe(indices)}")
    return a[indices]


@intrinsic(python=False)
def tile_assign(dst: TileTerm, src: TileTerm, offset: Any = None) -> None:
    """Copy `src` into `dst`, starting at `offset`. The two may overlap."""
    part = subscripts.window(dst, checked_offset(offset, dst.ndim), src.shape)
    loops.converge("tile_assign")
    subscripts.assign(part, src)


@intrinsic(python=False)
def tile_transpose(a: TileTerm, axes: Any = None) -> TileTerm:
    """A view of a 2D tile with its axes exchanged, or of any tile with its axes in the order `axes`."""
    if axes is not None:
        order = [checked_axis(axis, a.ndim) for axis in as_tuple(axes)]
        if sorted(order) != list(range(a.ndim)):
            raise TileValueError(f"tile_transpose() needs each axis of the shape {a.shape} once, got {tuple(order)}")
        return a.view([a.shape[axis] for axis in order], [a.strides[axis] for axis in order])
    if a.ndim != 2:
        raise TileValueError(f"tile_transpose() needs a 2D tile, got the shape {a.shape}; give `axes` for others")
    return a.transposed()


@intrinsic(python=False)
def tile_reshape(t: TileTerm, shape: Any) -> TileTerm:
    """A view of a contiguous tile with another shape, in which one extent may be -1."""
    extents = [integer(extent, "the shape of a tile") for extent in as_tuple(shape)]
    given = tuple(extents)
    if extents.count(-1) == 1 and 0 not in extents:
        extents[extents.index(-1)] = max(t.size // abs(math.prod(extents)), 1)
    if math.prod(checked_shape(extents)) != t.size:
        raise TileValueError(f"a tile of shape {t.shape} cannot take the shape {given}")
    if not t.is_dense:
        raise TileValueError("tile_reshape() needs a contiguous tile; copy this view into one with wp.tile_assign")
    return t.reshaped(*extents)


@intrinsic(python=False)
def tile_squeeze(t: TileTerm, axis: Any = None) -> TileTerm:
    """A view without the given axes, or without all axes, of length one."""
    ones = {position for position, extent in enumerate(t.shape) if extent == 1}
    dropped = ones if axis is None else {checked_axis(each, t.ndim) for each in as_tuple(axis)}
    if not dropped <= ones:
        raise TileValueError(f"axis {min(dropped - ones)} of a tile with shape {t.shape} is longer than one")
    kept = [position for position in range(t.ndim) if position not in dropped] or [0]
    return t.view([t.shape[position] for position in kept], [t.strides[position] for position in kept])


@intrinsic(python=False)
def tile_broadcast(a: TileTerm, shape: Any) -> TileTerm:
    """A view that repeats the elements to fill `shape`, as `numpy.broadcast_to` does."""
    return a.broadcast_to(checked_shape(shape))
