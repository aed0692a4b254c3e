"""Between arrays and tiles."""

import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any

from treadle._core.frontend.arrays import ArrayTerm, IndexedArrayTerm
from treadle._core.frontend.conversions import as_term, describe, type_of_value, zero
from treadle._core.frontend.terms import ScalarTerm
from treadle._core.library.define import Constant, intrinsic
from treadle._core.library.tiles import loops
from treadle._core.library.tiles.arguments import (
    TileTypeError,
    TileValueError,
    checked_axis,
    checked_offset,
    checked_shape,
    checked_storage,
    require_same_dtype,
)
from treadle._core.library.tiles.elements import accumulate, adds_atomically, as_element
from treadle._core.library.tiles.term import TileTerm, tabulate
from treadle._core.types import scalars
from treadle._core.types.annotations import type_repr


class _Box:
    """The elements of an array that those of a tile stand for.

    Those where `mask` is false are left out, and with `cut`, any beyond its edges.
    """

    def __init__(
        self, operation: str, array: Any, shape: tuple[int, ...], offset: Any, mask: Any, cut: bool = True
    ) -> None:
        if not isinstance(array, ArrayTerm | IndexedArrayTerm):
            raise TileTypeError(f"{operation}() needs an array, got {describe(array)}")
        if array.ndim != len(shape):
            raise TileValueError(f"'{array.name}' has {array.ndim} dimension(s), but the tile has the shape {shape}")
        self.operation, self.array, self.shape, self.cut = operation, array, shape, cut
        self.offset = checked_offset(offset, array.ndim)
        self.listed: dict[int, TileTerm] = {}
        if mask is not None and (mask.dtype if isinstance(mask, TileTerm) else type_of_value(mask)) is not scalars.bool:
            raise TileTypeError(f"the mask must hold truth values, as from a comparison, but is {describe(mask)}")
        self.mask = None if mask is None else self._by_index(mask, "a mask")
        loops.converge(operation)

    def _by_index(self, value: Any, what: str) -> Callable[..., Any]:
        """For a tile, or one value for all elements."""
        return value.broadcast_to(self.shape, what).get if isinstance(value, TileTerm) else lambda *_: value

    def indexed(self, indices: TileTerm, axis: Any) -> "_Box":
        axis = checked_axis(axis, len(self.shape))
        if indices.dtype not in scalars.INT_TYPES:
            raise TileTypeError(f"the indices must be integers, but are a {describe(indices)}")
        if indices.shape != (self.shape[axis],):
            raise TileValueError(f"axis {axis} needs {self.shape[axis]} indices, got a tile of shape {indices.shape}")
        self.listed[axis] = indices
        return self

    def reach(self, index: Sequence[Any], use: Callable[[Any], Any], outside: Callable[[], Any]) -> Any:
        """`use(element)` for the element at a tile's index, unless it is left out."""
        if self.mask is None:
            return self._reach_in_array(index, use, outside)
        return loops.either(self.mask(*index), lambda: self._reach_in_array(index, use, outside), outside)

    def _reach_in_array(self, index: Sequence[Any], use: Callable[[Any], Any], outside: Callable[[], Any]) -> Any:
        position = [
            as_term((self.listed[axis].get(i).cast(scalars.int32) if axis in self.listed else i) + start)
            for axis, (i, start) in enumerate(zip(index, self.offset, strict=True))
        ]
        if not self.cut:
            return use(self.array.item(tuple(position)))

        def inside() -> Any:
            element = self.array.item(tuple(position))
            element.checked = isinstance(self.array, IndexedArrayTerm)
            return use(element)

        tests = [
            i.cast(scalars.uint32) < ScalarTerm(extent).cast(scalars.uint32)
            for i, extent in zip(position, self.array.extents, strict=True)
        ]
        return loops.either(functools.reduce(operator.and_, tests), inside, outside)

    def _tile_of(self, use: Callable[[Any, Any], Any], storage: str, fill: Any = None) -> TileTerm:
        dtype = self.array.dtype
        if isinstance(fill, TileTerm):
            require_same_dtype(f"{self.operation}()", self.array, fill)
        else:
            fill = zero(dtype) if fill is None else as_element(fill, dtype)
        filling = self._by_index(fill, "a fill")

        def element(*index: Any) -> Any:
            return self.reach(index, lambda element: use(element, index), lambda: filling(*index))

        return tabulate(self.shape, element, storage)

    def load(self, storage: Any, fill: Any) -> TileTerm:
        return self._tile_of(lambda element, _: element.read(), checked_storage(storage), fill)

    def store(self, tile: TileTerm) -> None:
        require_same_dtype(f"{self.operation}()", self.array, tile)

        def step(*index: Any) -> None:
            value = tile.get(*index)
            self.reach(index, lambda element: element.write(value), lambda: None)

        loops.each_owned(self.shape, step)

    def add(self, tile: TileTerm) -> TileTerm:
        require_same_dtype(f"{self.operation}()", self.array, tile)
        if not adds_atomically(tile.dtype):
            raise TileTypeError(f"{self.operation}() cannot add elements of type {type_repr(tile.dtype)}")
        return self._tile_of(lambda element, index: accumulate(element, tile.get(*index)), tile.type.storage)


@intrinsic(python=False)
def tile_load(
    a: Any,
    shape: Any,
    offset: Any = None,
    storage: Any = "register",
    bounds_check: Constant = True,
    aligned: Constant = False,
    *,
    mask: Any = None,
    fill: Any = None,
) -> TileTerm:
    """The tile of the elements of `a` from `offset` on. Those beyond its edges, or where `mask` is false, are `fill`.

    That is zero by default. Both may be single values or tiles, which are broadcast. With `bounds_check=False` an
    element beyond the edges is an error, as for `a[i]`, unless it is masked. `aligned` is accepted, and never needed.
    """
    return _Box("tile_load", a, checked_shape(shape), offset, mask, bounds_check).load(storage, fill)


@intrinsic(python=False)
def tile_load_indexed(
    a: Any,
    indices: TileTerm,
    shape: Any,
    offset: Any = None,
    axis: Any = 0,
    storage: Any = "register",
    *,
    mask: Any = None,
    fill: Any = None,
) -> TileTerm:
    """Like `tile_load`, but the positions along `axis` are `offset[axis] + indices`. Those out of range give `fill`."""
    return _Box("tile_load_indexed", a, checked_shape(shape), offset, mask).indexed(indices, axis).load(storage, fill)


@intrinsic(python=False)
def tile_store(
    a: Any,
    t: TileTerm,
    offset: Any = None,
    bounds_check: Constant = True,
    aligned: Constant = False,
    *,
    mask: Any = None,
) -> None:
    """Copy a tile into `a`, from `offset` on. Elements beyond its edges, or where `mask` is false, are left out."""
    _Box("tile_store", a, t.shape, offset, mask, bounds_check).store(t)


@intrinsic(python=False)
def tile_store_indexed(
    a: Any, indices: TileTerm, t: TileTerm, offset: Any = None, axis: Any = 0, *, mask: Any = None
) -> None:
    """Like `tile_store`, but along `axis` it writes at `offset[axis] + indices`, where that is in range."""
    _Box("tile_store_indexed", a, t.shape, offset, mask).indexed(indices, axis).store(t)


@intrinsic(python=False)
def tile_atomic_add(
    a: Any, t: TileTerm, offset: Any = None, bounds_check: Constant = True, *, mask: Any = None
) -> TileTerm:
    """Like `tile_store`, but it adds each element atomically. Gives the old values, and zeros for those left out."""
    return _Box("tile_atomic_add", a, t.shape, offset, mask, bounds_check).add(t)


@intrinsic(python=False)
def tile_atomic_add_indexed(
    a: Any, indices: TileTerm, t: TileTerm, offset: Any = None, axis: Any = 0, *, mask: Any = None
) -> TileTerm:
    """Like `tile_atomic_add`, but the positions along `axis` are `offset[axis] + indices`, which may repeat."""
    return _Box("tile_atomic_add_indexed", a, t.shape, offset, mask).indexed(indices, axis).add(t)
