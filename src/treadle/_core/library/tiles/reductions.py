"""Sums, extremes and other reductions, of a whole tile or along some axes."""

import math
from collections.abc import Callable, Sequence
from typing import Any

from treadle._core import ir
from treadle._core.frontend.composites import CompositeTerm, repeat, sum_over
from treadle._core.frontend.context import builder, machine
from treadle._core.frontend.conversions import describe, index_value, part_types, primitive, select, truth, zero
from treadle._core.frontend.terms import ScalarTerm
from treadle._core.ir.blocks import block_id, reduction_identity
from treadle._core.library import precision
from treadle._core.library.define import Constant, intrinsic, wp
from treadle._core.library.tiles import loops
from treadle._core.library.tiles.arguments import (
    TileTypeError,
    broadcast_shape,
    checked_axes,
    require_numbers,
    require_same_dtype,
)
from treadle._core.library.tiles.elements import combine
from treadle._core.library.tiles.elementwise import apply, map_elements
from treadle._core.library.tiles.term import TileTerm, new_tile, tabulate
from treadle._core.types.annotations import is_composite_type, type_repr
from treadle._core.types.layout import scalar_type_of

_MOST_CHUNKS = 32
_SHORTEST_VECTOR_ROW = 16


def widened(value: ir.Value) -> ir.Value:
    """Small types are combined in 32 bits, which loses less of a float and nothing of an integer."""
    t = value.type
    return value if t.size >= 4 else builder().cast(value, ir.F32 if t.is_float else ir.I32)


class _Componentwise:
    """Addition, multiplication, minimum or maximum of each scalar on its own, which the IR can do in any order."""

    def __init__(self, kind: str, dtype: Any) -> None:
        self.kind, self.template = kind, zero(dtype)

    def parts(self, value: Any) -> tuple[ScalarTerm, ...]:
        return tuple(ScalarTerm(widened(part)) for part in value.parts)

    def identity(self) -> Any:
        b = builder()
        return self.template.with_parts(
            [b.const(p.type, reduction_identity(self.kind, p.type)) for p in self.template.parts]
        )

    def value(self, totals: Sequence[ScalarTerm]) -> Any:
        pairs = zip(totals, self.template.parts, strict=True)
        return self.template.with_parts([builder().cast(total.value, part.type) for total, part in pairs])

    def together(self, shape: Sequence[int], element: Callable[..., Any], owned: bool = True) -> Any:
        kinds = [self.kind] * len(self.template.parts)
        return self.value(loops.reduce(shape, lambda *index: self.parts(element(*index)), kinds, owned))

    def alone(self, count: int, element: Callable[[Any], Any], is_there: Callable[[Any], Any]) -> Any:
        def step(totals: Any, i: Any) -> Any:
            terms = self.parts(select(is_there(i), element(i), self.identity()))
            return tuple(
                ScalarTerm(builder().op(self.kind, x.value, y.value)) for x, y in zip(totals, terms, strict=True)
            )

        return self.value(repeat(count, self.parts(self.identity()), step))


def _componentwise(op: Any, dtype: Any) -> _Componentwise | None:
    kind = op if isinstance(op, str) else op.key if getattr(op, "is_builtin", bool)() else None
    is_composite = is_composite_type(dtype)
    is_numeric = all(isinstance(t, ir.ScalarType) and t is not ir.BOOL for t in part_types(dtype))
    if not is_numeric or not (is_composite or isinstance(zero(dtype), ScalarTerm)):
        return None
    return (
        _Componentwise(kind, dtype) if kind in ("add", "min", "max") or (kind == "mul" and not is_composite) else None
    )


def _fold(op: Any, dtype: Any, count: Any, element: Callable[[Any], Any], is_there: Callable[[Any], Any]) -> Any:
    """From the left, in one thread. Gives whether there was any element, and the result."""

    def joined(total: Any, value: Any) -> Any:
        result = combine(op, total, value) if isinstance(op, str) else apply(op, total, value)
        if result.type != dtype:
            raise TileTypeError(f"a reduction must give {type_repr(dtype)} like the elements, not {describe(result)}")
        return result

    def step(state: Any, i: Any) -> Any:
        started, total = state

        def including() -> Any:
            value = element(i)
            return True, loops.either(started, lambda: joined(total, value), lambda: value)

        return loops.either(is_there(i), including, lambda: state)

    return repeat(count, (False, zero(dtype)), step)


def single(value: Any, ndim: int = 1) -> TileTerm:
    return new_tile(value.type, (1,) * ndim).fill(lambda *_: value)


def _reduce_all(op: Any, dtype: Any, shape: Sequence[int], element: Callable[..., Any], keepdims: bool) -> TileTerm:
    ndim = len(shape) if keepdims else 1
    if reduction := _componentwise(op, dtype):
        return single(reduction.together(shape, element), ndim)
    size, lanes = math.prod(shape), loops.RunningLanes()
    length = size if machine().serial_blocks else -(-size // min(_MOST_CHUNKS, loops.block_width()))
    chunks = -(-size // length)
    totals, found = new_tile(dtype, (chunks,)), new_tile(wp.bool, (chunks,))

    def fold_chunk(chunk: Any) -> None:
        start = chunk * length
        count = length if size % length == 0 else primitive("min", length, size - start)
        is_found, total = _fold(
            op, dtype, count, lambda i: element(*loops.unravel(start + i, shape)), lambda i: lanes.own(start + i)
        )
        found.at(chunk).write(is_found)
        totals.at(chunk).write(total)

    loops.each([chunks], fold_chunk)
    if chunks == 1 and ndim == 1:
        return totals
    return tabulate((1,) * ndim, lambda *_: _fold(op, dtype, chunks, totals.get, found.get)[1], owned=False)


def _reduced_shape(shape: Sequence[int], axes: Sequence[int], keepdims: bool) -> tuple[int, ...]:
    return tuple(1 if axis in axes else n for axis, n in enumerate(shape) if keepdims or axis not in axes) or (1,)


def _reduce_axes(op: Any, a: TileTerm, axes: Sequence[int], keepdims: bool) -> TileTerm:
    extents, shape = [a.shape[axis] for axis in axes], _reduced_shape(a.shape, axes, keepdims)
    length, result_axes = math.prod(extents), [axis for axis in range(a.ndim) if keepdims or axis not in axes]
    reduction, lanes, result = _componentwise(op, a.dtype), loops.RunningLanes(), new_tile(a.dtype, shape)

    def line(index: Sequence[Any]) -> tuple[Callable[[Any], Any], Callable[[Any], Any]]:
        """For one result: its i-th element, and whether that one's lane is running."""

        def place(i: Any) -> list[Any]:
            by_axis = dict(zip((*result_axes, *axes), (*index, *loops.unravel(i, extents)), strict=True))
            return [by_axis[axis] for axis in range(a.ndim)]

        return lambda i: a.get(*place(i)), lambda i: lanes.own(loops.linear_index(place(i), a.shape))

    def unless_empty(total: Any, index: Sequence[Any]) -> Any:
        """The extreme of no elements is an infinity, where that of nothing but NaNs is a NaN."""
        if not reduction or reduction.kind not in ("min", "max") or not total.parts[0].type.is_float:
            return total
        is_there, end = line(index)[1], math.inf if reduction.kind == "min" else -math.inf
        has_any = loops.either(
            lanes.are_all, lambda: True, lambda: repeat(length, False, lambda found, i: found | is_there(i))
        )
        return select(has_any, total, total.with_parts([builder().const(part.type, end) for part in total.parts]))

    def folded(*index: Any) -> Any:
        if reduction:
            return unless_empty(reduction.alone(length, *line(index)), index)
        is_found, total = _fold(op, a.dtype, length, *line(index))
        if op != "add":
            problem = "no lane of block {0} that is running has an element for one of this reduction's results"
            builder().check(is_found.value, "runtime", problem, block_id(builder()))
        return total

    is_row = len(axes) == 1 and a.strides[axes[0]] == 1 and length >= _SHORTEST_VECTOR_ROW
    if not (reduction and machine().serial_blocks and is_row):
        return result.fill(folded)

    def along_row(position: Any) -> None:
        index = loops.unravel(position, shape)
        element, is_there = line(index)
        total = reduction.together([length], lambda i: select(is_there(i), element(i), reduction.identity()), False)
        loops.once(lambda: result.at(*index).write(unless_empty(total, index)))

    loops.in_turn(result.size, along_row)
    return result


def _reduce(operation: str, op: Any, a: TileTerm, axis: Any, keepdims: Any) -> TileTerm:
    axes = checked_axes(axis, a.ndim)
    loops.converge(operation)
    if len(axes) == a.ndim:
        return _reduce_all(op, a.dtype, a.shape, a.get, keepdims)
    return _reduce_axes(op, a, axes, keepdims)


def _map_all(function: Callable[[Any], Any], results: TileTerm) -> TileTerm:
    """The results of a reduction are whole, whichever lanes are running."""
    return tabulate(results.shape, lambda *index: function(results.get(*index)), owned=False)


def _as_counts(operation: str, a: TileTerm) -> TileTerm:
    """1 for each element that is true, and 0 for the others."""
    return map_elements(operation, lambda x: ScalarTerm(truth(x)).cast(wp.int32), (a,))


@intrinsic(python=False)
def tile_sum(a: TileTerm, axis: Any = None, keepdims: Constant = False) -> TileTerm:
    """The sum of all elements as a tile of one element, or the sums along `axis`, which may be a tuple of axes.

    With `keepdims` those axes stay, with length one. Truth values are counted, as int32.
    """
    return _reduce("tile_sum", "add", _as_counts("tile_sum", a) if a.dtype is wp.bool else a, axis, keepdims)


@intrinsic(python=False)
def tile_min(a: TileTerm, axis: Any = None, keepdims: Constant = False) -> TileTerm:
    """The smallest element as a tile of one element, or the smallest along `axis`. A NaN loses to a number."""
    require_numbers("tile_min()", a.dtype)
    return _reduce("tile_min", "min", a, axis, keepdims)


@intrinsic(python=False)
def tile_max(a: TileTerm, axis: Any = None, keepdims: Constant = False) -> TileTerm:
    """The largest element as a tile of one element, or the largest along `axis`. A NaN loses to a number."""
    require_numbers("tile_max()", a.dtype)
    return _reduce("tile_max", "max", a, axis, keepdims)


@intrinsic(python=False)
def tile_any(a: TileTerm, axis: Any = None, keepdims: Constant = False) -> TileTerm:
    """Whether any element, or any along `axis`, is true."""
    return _map_all(lambda most: most > 0, _reduce("tile_any", "max", _as_counts("tile_any", a), axis, keepdims))


@intrinsic(python=False)
def tile_all(a: TileTerm, axis: Any = None, keepdims: Constant = False) -> TileTerm:
    """Whether every element, or every one along `axis`, is true."""
    return _map_all(lambda least: least > 0, _reduce("tile_all", "min", _as_counts("tile_all", a), axis, keepdims))


@intrinsic(python=False)
def tile_reduce(op: Constant, a: TileTerm, axis: Any = None, keepdims: Constant = False) -> TileTerm:
    """All elements, or those along `axis`, combined by `op`, which must be associative and commutative."""
    return _reduce("tile_reduce", op, a, axis, keepdims)


@intrinsic(python=False)
def tile_dot(a: TileTerm, b: TileTerm, axis: Any = None, keepdims: Constant = False) -> TileTerm:
    """The sum of the products of all matching scalars, as a tile of one element, or those sums along `axis`."""
    shape, dtype = broadcast_shape("tile_dot()", a, b), scalar_type_of(a.dtype)
    require_same_dtype("tile_dot()", a, b)
    require_numbers("tile_dot()", dtype)
    a, b, axes = a.broadcast_to(shape), b.broadcast_to(shape), checked_axes(axis, len(shape))
    loops.converge("tile_dot")

    def product(*index: Any) -> Any:
        x, y = precision.widened(a.get(*index)), precision.widened(b.get(*index))
        if not isinstance(x, CompositeTerm):
            return x * y
        return sum_over(x.type._length_, lambda k: x.at(index_value(k)) * y.at(index_value(k)))

    if len(axes) == len(shape):
        return _reduce_all("add", dtype, shape, product, keepdims)
    sums = _reduce_axes("add", tabulate(shape, product), axes, keepdims)
    return sums if sums.dtype is dtype else _map_all(lambda total: total.cast(dtype), sums)


def _position_of_extreme(kind: str, a: TileTerm, axis: Any, keepdims: bool) -> TileTerm:
    require_numbers(f"tile_arg{kind}()", a.dtype)
    axes = checked_axes(axis, a.ndim)
    extents = [a.shape[axis] for axis in axes]
    count = math.prod(extents)
    loops.converge(f"tile_arg{kind}")

    def position(extreme: Any, index: Sequence[Any]) -> Any:
        return select(a.get(*index) == extreme, loops.linear_index([index[axis] for axis in axes], extents), count)

    def or_zero(first: Any) -> Any:
        """There is none among nothing but NaNs."""
        return select(first < count, first, 0)

    if len(axes) == a.ndim:
        extreme = _Componentwise(kind, a.dtype).together(a.shape, a.get)
        (first,) = loops.reduce(a.shape, lambda *index: [position(extreme, index)], ["min"], owned=True)
        return single(or_zero(first), a.ndim if keepdims else 1)
    extremes = _reduce_axes(kind, a, axes, keepdims=True).broadcast_to(a.shape)
    positions = tabulate(a.shape, lambda *index: position(extremes.get(*index), index))
    return _map_all(or_zero, _reduce_axes("min", positions, axes, keepdims))


@intrinsic(python=False)
def tile_argmin(a: TileTerm, axis: Any = None, keepdims: Constant = False) -> TileTerm:
    """The row-major position of the first smallest element, as a tile of one int32, or the positions along `axis`."""
    return _position_of_extreme("min", a, axis, keepdims)


@intrinsic(python=False)
def tile_argmax(a: TileTerm, axis: Any = None, keepdims: Constant = False) -> TileTerm:
    """The row-major position of the first largest element, as a tile of one int32, or the positions along `axis`."""
    return _position_of_extreme("max", a, axis, keepdims)
