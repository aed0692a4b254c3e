"""The atomics of `library/atomics.py`, on an element of a tile. Each lane gives its own indices and values."""

# ruff: noqa: E741 (the fourth index is called `l` in Warp)

from typing import Any

from treadle._core.frontend.conversions import describe
from treadle._core.library.atomics import split_operands, update_element
from treadle._core.library.define import intrinsic
from treadle._core.library.tiles import loops
from treadle._core.library.tiles.arguments import TileTypeError, is_index
from treadle._core.library.tiles.elementwise import map_elements
from treadle._core.library.tiles.term import TileTerm


def _update(name: str, tile: TileTerm, *args: Any) -> Any:
    """With tiles among the arguments there is one update for each of their elements, not for each lane."""

    def update(*operands: Any) -> Any:
        indices, values = split_operands(name, operands)
        if len(indices) != tile.ndim or not all(map(is_index, indices)):
            raise TileTypeError(f"atomic_{name}() needs an integer for each axis of {describe(tile)}, and then a value")
        return update_element(name, tile.at(*indices, checked=True), tile.dtype, values)

    if any(isinstance(arg, TileTerm) for arg in args):
        overlapping = [isinstance(arg, TileTerm) and arg.shares_memory_with(tile) is not False for arg in args]
        operands = [arg.duplicate() if overlaps else arg for arg, overlaps in zip(args, overlapping, strict=True)]
        return map_elements(f"atomic_{name}()", update, operands)
    loops.barrier()
    old = update(*args)
    loops.barrier()
    return old


@intrinsic(python=False)
def atomic_add__tile(arr: TileTerm, i: Any, j: Any = None, k: Any = None, l: Any = None, value: Any = None) -> Any:
    return _update("add", arr, i, j, k, l, value)


@intrinsic(python=False)
def atomic_sub__tile(arr: TileTerm, i: Any, j: Any = None, k: Any = None, l: Any = None, value: Any = None) -> Any:
    return _update("sub", arr, i, j, k, l, value)


@intrinsic(python=False)
def atomic_min__tile(arr: TileTerm, i: Any, j: Any = None, k: Any = None, l: Any = None, value: Any = None) -> Any:
    return _update("min", arr, i, j, k, l, value)


@intrinsic(python=False)
def atomic_max__tile(arr: TileTerm, i: Any, j: Any = None, k: Any = None, l: Any = None, value: Any = None) -> Any:
    return _update("max", arr, i, j, k, l, value)


@intrinsic(python=False)
def atomic_exch__tile(arr: TileTerm, i: Any, j: Any = None, k: Any = None, l: Any = None, value: Any = None) -> Any:
    return _update("exch", arr, i, j, k, l, value)


@intrinsic(python=False)
def atomic_and__tile(arr: TileTerm, i: Any, j: Any = None, k: Any = None, l: Any = None, value: Any = None) -> Any:
    return _update("and", arr, i, j, k, l, value)


@intrinsic(python=False)
def atomic_or__tile(arr: TileTerm, i: Any, j: Any = None, k: Any = None, l: Any = None, value: Any = None) -> Any:
    return _update("or", arr, i, j, k, l, value)


@intrinsic(python=False)
def atomic_xor__tile(arr: TileTerm, i: Any, j: Any = None, k: Any = None, l: Any = None, value: Any = None) -> Any:
    return _update("xor", arr, i, j, k, l, value)


@intrinsic(python=False)
def atomic_cas__tile(
    arr: TileTerm, i: Any, j: Any = None, k: Any = None, l: Any = None, compare: Any = None, value: Any = None
) -> Any:
    return _update("cas", arr, i, j, k, l, compare, value)
