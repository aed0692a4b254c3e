"""New tiles: constant, counting and random."""

import math
from fractions import Fraction
from typing import Any

import numpy as np

from treadle._core.frontend.composites import repeat
from treadle._core.frontend.constructors import construct, convert
from treadle._core.frontend.conversions import as_term, coerce, known, zero
from treadle._core.frontend.overloads import Temporary
from treadle._core.frontend.terms import IR_TYPES, Term
from treadle._core.library.define import Constant, intrinsic, wp
from treadle._core.library.random import scramble
from treadle._core.library.tiles import loops
from treadle._core.library.tiles.arguments import (
    TileTypeError,
    TileValueError,
    checked_dtype,
    checked_shape,
    checked_storage,
    require_numbers,
)
from treadle._core.library.tiles.elements import as_element
from treadle._core.library.tiles.term import TileTerm, new_tile
from treadle._core.types import scalars
from treadle._core.types.annotations import type_repr
from treadle._core.types.structs import Struct


def start_tile(operation: str, shape: Any, dtype: Any, storage: Any) -> TileTerm:
    """Check the usual arguments, and make room."""
    arguments = checked_dtype(dtype), checked_shape(shape), checked_storage(storage)
    loops.converge(operation)
    return new_tile(*arguments)


def _zeros(operation: str, shape: Any, dtype: Any, storage: Any) -> TileTerm:
    tile = start_tile(operation, shape, dtype, storage)
    return tile.fill(lambda *_: zero(tile.dtype))


@intrinsic(python=False)
def tile_zeros(shape: Any, dtype: Constant = float, storage: Any = "register") -> TileTerm:
    """A tile of zeros."""
    return _zeros("tile_zeros", shape, dtype, storage)


@intrinsic(python=False)
def tile_empty(shape: Any, dtype: Constant = float, storage: Any = "register") -> TileTerm:
    """A tile whose elements have no particular values until they are assigned."""
    if isinstance(checked_dtype(dtype), Struct):  # stray bytes in an array descriptor would defeat the index checks
        return _zeros("tile_empty", shape, dtype, storage)
    return start_tile("tile_empty", shape, dtype, storage)


@intrinsic(python=False)
def tile_ones(shape: Any, dtype: Constant = float, storage: Any = "register") -> TileTerm:
    """A tile in which each element is `dtype(1)`."""
    tile = start_tile("tile_ones", shape, dtype, storage)
    if isinstance(tile.dtype, Struct):
        raise TileTypeError(f"struct {type_repr(tile.dtype)} has no 'one'; give wp.tile_full a value of it")
    is_quaternion = getattr(tile.dtype, "_kind_", None) == "quaternion"
    return tile.fill(lambda *_: construct(tile.dtype, (1, 0, 0, 0) if is_quaternion else (1,), {}))


@intrinsic(python=False)
def tile_full(shape: Any, value: Any, dtype: Constant = None, storage: Any = "register") -> TileTerm:
    """A tile in which each element is `value`. A scalar is converted to `dtype`, if that is given."""
    tile = start_tile("tile_full", shape, as_term(value).type if dtype is None else dtype, storage)
    value = as_element(value, tile.dtype)
    return tile.fill(lambda *_: value, owned=any(part.const is None for part in value.parts))


def _range_bound(name: str, given: Any, dtype: Any) -> Any:
    """The argument as `dtype` holds it."""
    number, scalar = known(given), IR_TYPES[dtype]
    if not isinstance(number, int | float) or isinstance(number, bool):
        raise TileTypeError(f"the {name} of tile_arange() must be a number that is a compile-time constant")
    if type(number) is int and not -(2**63) <= number < 2**64:
        raise TileValueError(f"the {name} {number} is beyond 64-bit integers; write it as a float")
    if type(number) is int and scalar.is_float and scalar.bits < 64:
        number = float(np.array(number).astype(np.float32))  # by way of a double it would be rounded twice
    held = scalar.convert(number) if math.isfinite(number) else number
    if not math.isfinite(held) or (scalar.is_int and held != number):
        raise TileValueError(f"{type_repr(dtype)} cannot hold the {name} {number}")
    return held


@intrinsic(python=False)
def tile_arange(*args: Any, dtype: Constant = float, storage: Any = "register") -> TileTerm:
    """The tile of `range(stop)`, `range(start, stop)` or `range(start, stop, step)`, for constant numbers."""
    if not 1 <= len(args) <= 3:
        raise TileTypeError(f"tile_arange() takes one to three numbers, got {len(args)}")
    dtype = checked_dtype(dtype)
    require_numbers("tile_arange()", dtype)
    given = (0, args[0], 1) if len(args) == 1 else (*args, 1)[:3]
    start, stop, step = (_range_bound(name, x, dtype) for name, x in zip(("start", "stop", "step"), given, strict=True))
    if step == 0:
        raise TileValueError(f"the step of tile_arange() cannot be zero as a {type_repr(dtype)}")
    working = scalars.float32 if dtype in (scalars.float16, scalars.bfloat16) else dtype
    scalar = IR_TYPES[working]
    count = Fraction(stop - start, step) if scalar.is_int else scalar.convert((stop - start) / step)
    if stop == start or (stop > start) != (step > 0):
        raise TileValueError(f"the range from {start} to {stop} by {step} has no elements")
    if count >= 2**31:
        raise TileValueError(f"the range from {start} to {stop} by {step} has too many elements")
    tile = start_tile("tile_arange", max(math.ceil(count), 1), dtype, storage)
    return tile.fill(lambda i: (i.cast(working) * convert(step, working) + convert(start, working)).cast(dtype))


def _random(draw: Any, dtype: Any, shape: Any, rng: Any, bounds: tuple[Any, ...], storage: Any) -> TileTerm:
    """Each lane draws its own elements from a stream of its own."""
    tile, width = start_tile(f"tile_{draw.__name__}", shape, dtype, storage), loops.block_width()
    if (bounds[0] is None) != (bounds[1] is None):
        raise TileTypeError(f"tile_{draw.__name__}() takes both of min and max, or neither")
    limits = [coerce(bound, dtype, "a limit of the range") for bound in bounds if bound is not None]
    low, high = known(tuple(limits)) or (0, 1)
    if not isinstance(low, Term) and not isinstance(high, Term) and not low < high:
        raise TileValueError(f"the range of random numbers from {low} to {high} is empty")
    loops.note_dependence_on_width(f"tile_{draw.__name__}")
    flat = tile.reshaped(tile.size)

    def stream(lane: Any) -> None:
        def step(state: Any, turn: Any) -> Any:
            place = Temporary(state)
            flat.at(turn * width + lane).write(draw(place, *limits))
            return place.read()

        repeat((tile.size + width - 1 - lane) / width, scramble(lane.cast(scalars.uint32) + rng), step)

    loops.each_owned([min(width, tile.size)], stream)
    return tile


@intrinsic(python=False)
def tile_randi(shape: Any, rng: wp.uint32, min: Any = None, max: Any = None, storage: Any = "register") -> TileTerm:
    """A tile of random int32, in [min, max) if those are given. `rng` is left as it is."""
    if isinstance(min, str):
        min, storage = None, min
    return _random(wp.randi, scalars.int32, shape, rng, (min, max), storage)


@intrinsic(python=False)
def tile_randf(shape: Any, rng: wp.uint32, min: Any = None, max: Any = None, storage: Any = "register") -> TileTerm:
    """A tile of random floats in [0, 1), or in [min, max). `rng` is left as it is."""
    if isinstance(min, str):
        min, storage = None, min
    return _random(wp.randf, scalars.float32, shape, rng, (min, max), storage)
