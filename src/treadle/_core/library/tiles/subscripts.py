"""What `t[...]` means: an element, a view, or a gathered copy."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from treadle._core import ir
from treadle._core.frontend import registry
from treadle._core.frontend.constructors import convert
from treadle._core.frontend.context import builder
from treadle._core.frontend.conversions import describe, index_value, try_coerce
from treadle._core.frontend.terms import Place, ScalarTerm
from treadle._core.library.tiles import loops
from treadle._core.library.tiles.arguments import TileTypeError, TileValueError, checked_shape, integer, is_index
from treadle._core.library.tiles.elements import accumulate, combine
from treadle._core.library.tiles.term import TileTerm, tabulate
from treadle._core.types import scalars
from treadle._core.types.annotations import type_repr
from treadle._core.types.structs import Struct


class Element(Place):
    """One lane's access to an element, or to a member of one. All lanes read before any of them writes."""

    def __init__(self, memory: Any) -> None:
        self.memory = memory

    def read(self) -> Any:
        return self.memory.read()

    def write(self, value: Any) -> None:
        loops.barrier()
        self.memory.write(value)
        loops.barrier()

    def update(self, operator: str, value: Any) -> bool:
        loops.barrier()
        t = self.memory.type
        if operator in ("add", "sub") and (amount := try_coerce(value, t)) is not None:
            accumulate(self.memory, amount, operator)
        elif isinstance(t, Struct):
            self.memory.write(combine(operator, self.read(), value))
        elif not self.memory.update(operator, value):
            self.memory.write(registry.operate(operator, self.read(), value))
        loops.barrier()
        return True

    def recipe(self) -> tuple[Any, ...]:
        return Element, self.memory

    def attribute(self, name: str) -> Place | None:
        member = self.memory.attribute(name)
        return member and Element(member)

    def item(self, indices: tuple[Any, ...]) -> Place | None:
        member = self.memory.item(indices)
        return member and Element(member)


class Part(Place):
    """Several elements of a tile."""

    def __init__(self, tile: TileTerm, is_view: bool) -> None:
        self.tile = tile
        self.is_assignable = is_view

    def read(self) -> Any:
        return self.tile

    def write(self, value: Any) -> None:
        if not self.is_assignable:
            raise TileValueError("indexing with a tile makes a copy, which cannot be assigned to")
        if not isinstance(value, TileTerm):
            raise TileValueError(f"this part of a tile takes a tile of shape {self.tile.shape}, not {describe(value)}")
        loops.converge("an assignment to part of a tile")
        assign(self.tile, value.broadcast_to(self.tile.shape))

    def update(self, operator: str, value: Any) -> bool:
        raise TileValueError("part of a tile cannot be updated with an operator; write `t[...] = t[...] + u`")

    def item(self, indices: tuple[Any, ...]) -> Place | None:
        return self.tile.item(indices)


def assign(target: TileTerm, source: TileTerm) -> None:
    """Copy between tiles of one shape, which may overlap."""
    if target.dtype != source.dtype and not {target.dtype, source.dtype} <= set(scalars.SCALAR_TYPES):
        raise TileTypeError(f"a tile of {type_repr(source.dtype)} cannot go into one of {type_repr(target.dtype)}")
    if target.dtype != source.dtype:
        source = tabulate(source.shape, lambda *index: convert(source.get(*index), target.dtype))
    elif target.shares_memory_with(source) is not False:
        source = tabulate(source.shape, source.get)
    target.fill(source.get, owned=True)


def _without_ellipsis(tile: TileTerm, indices: tuple[Any, ...]) -> tuple[Any, ...]:
    places = [place for place, index in enumerate(indices) if index is ...]
    if len(places) > 1:
        raise TileValueError("the indices of a tile can hold only one '...'")
    count = tile.ndim - sum(index is not None and index is not ... for index in indices)
    return (*indices[: places[0]], *[slice(None)] * count, *indices[places[0] + 1 :]) if places else indices


def subscript(tile: TileTerm, indices: tuple[Any, ...]) -> Place:
    indices = _without_ellipsis(tile, indices)
    if any(isinstance(index, TileTerm) for index in indices):
        return Part(gather(tile, indices), is_view=False)
    has_new_axis = any(index is None for index in indices)
    if len(indices) < tile.ndim or has_new_axis or any(isinstance(index, slice) for index in indices[: tile.ndim]):
        return Part(sliced(tile, indices), is_view=True)
    own, rest = indices[: tile.ndim], indices[tile.ndim :]
    if not all(map(is_index, own)):
        raise TileTypeError(f"the indices of a tile must be integers or slices, but are {describe(own)}")
    is_safe = all(type(i) is int and 0 <= i < extent for i, extent in zip(own, tile.shape, strict=True))
    element = Element(tile.at(*own, checked=not is_safe))
    member = element.item(rest) if rest else element
    if member is None:
        raise TileValueError(f"a {type_repr(tile.type)} cannot take {len(indices)} indices")
    return member


def _require_count(tile: TileTerm, indices: Sequence[Any]) -> None:
    if len(indices) > tile.ndim:
        raise TileValueError(f"a tile with {tile.ndim} dimension(s) cannot take {len(indices)} indices")


def _position(tile: TileTerm, axis: int, index: Any) -> Any:
    """An index in [0, extent). A bad one is reported, and gives zero."""
    b, extent = builder(), tile.shape[axis]
    if type(index) is not int:
        return ScalarTerm(
            b.checked_index(index_value(index), b.const(ir.I32, extent), f"axis {axis} of '{tile.name}'")[0]
        )
    if not -extent <= index < extent:
        raise TileValueError(f"index {index} is out of bounds for axis {axis} of a tile with shape {tile.shape}")
    return index % extent


def sliced(tile: TileTerm, indices: Sequence[Any]) -> TileTerm:
    """The view for integers, slices, and None for a new axis."""
    _require_count(tile, own := [index for index in indices if index is not None])
    shape, strides, start = [], [], list[Any]()
    for index in (*indices, *[slice(None)] * (tile.ndim - len(own))):
        axis = len(start)
        if index is None:
            shape.append(1)
            strides.append(0)
        elif is_index(index):
            start.append(_position(tile, axis, index))
        elif isinstance(index, slice):
            picked = _picked(index, tile.shape[axis])
            start.append(picked.start)
            shape.append(len(picked))
            strides.append(tile.strides[axis] * (picked.step if len(picked) > 1 else 1))
        else:
            raise TileTypeError(f"the indices of a tile must be integers or slices, but one is {describe(index)}")
    return tile.view(checked_shape(tuple(shape or [1])), strides or [1], start)


def _picked(index: slice, extent: int) -> range:
    bounds = [x if x is None else integer(x, "a slice of a tile") for x in (index.start, index.stop, index.step)]
    if bounds[2] == 0:
        raise TileValueError("the step of a slice cannot be zero")
    picked = range(*slice(*bounds).indices(extent))
    if not picked:
        raise TileValueError(f"this slice of an axis with {extent} elements would give an empty tile")
    return picked


def window(tile: TileTerm, offset: Sequence[Any], shape: Sequence[int]) -> TileTerm:
    """The view of `shape` elements from `offset` on."""
    if len(shape) != tile.ndim:
        raise TileValueError(f"a tile of shape {tile.shape} has no part of shape {tuple(shape)}")
    start = []
    for axis, (first, size, extent) in enumerate(zip(offset, shape, tile.shape, strict=True)):
        problem = f"{size} element(s) from {{0}} on are out of bounds for axis {axis} of a tile with shape {tile.shape}"
        if size > extent or (type(first) is int and not 0 <= first <= extent - size):
            raise TileValueError(problem.format(first if type(first) is int else 0))
        if type(first) is not int:
            fits = first.cast(scalars.uint32) <= extent - size
            builder().check(fits.value, "index", problem, first.value)
            first = first * fits.cast(scalars.int32)
        start.append(first)
    return tile.view(shape, tile.strides, start)


def gather(tile: TileTerm, indices: Sequence[Any]) -> TileTerm:
    """The copy for one tile of indices among full slices."""
    _require_count(tile, indices)
    axes = [axis for axis, index in enumerate(indices) if not isinstance(index, slice) or index != slice(None)]
    if len(axes) != 1 or not isinstance(indices[axes[0]], TileTerm):
        raise TileValueError("a tile can be indexed by one tile, with ':' for each other axis")
    axis, chosen = axes[0], indices[axes[0]]
    if chosen.ndim != 1 or chosen.dtype not in scalars.INT_TYPES:
        raise TileValueError(f"a tile of indices has one dimension and holds integers, unlike a {describe(chosen)}")
    loops.converge("indexing with a tile")
    return tabulate(
        (*tile.shape[:axis], chosen.size, *tile.shape[axis + 1 :]),
        lambda *index: tile.at(*index[:axis], chosen.get(index[axis]), *index[axis + 1 :], checked=True).read(),
    )
