"""Sums and inner products, as trees of partial sums: accurate, and the same on any number of cores."""

import functools
import math
import operator
from collections.abc import Sequence
from typing import Any

import treadle as wp
from treadle._core.errors import ArgumentValueError
from treadle._core.frontend import ScalarTerm, builder
from treadle._core.library.geometry.support import intrinsic_helper
from treadle._core.types.predicates import type_size
from treadle._core.utils import operands
from treadle._core.utils.unchecked import unchecked

_TERMS_PER_THREAD = 64
# Neighbouring threads read this many neighbouring numbers, which fills a SIMD register or a GPU's memory transaction.
_LANES = 32
_PART = _LANES * _TERMS_PER_THREAD
# On the CPU, one thread sums this many scalars in less time than several launches take.
_MOST_FOR_ONE_THREAD = 1 << 16
_MOST_COMPONENTS_AT_ONCE = 4


@wp.kernel
def _partial_sums(a: wp.array2d[Any], length: int, width: int, terms: int, sums: wp.array2d[Any]) -> None:
    row, part, lane = wp.tid()
    first = part * terms * width + lane
    total = a.dtype(0)
    for term in range(terms):
        if term * width < length - first:
            total += a[row, first + term * width]
    sums[row, part * width + lane] = total


@wp.kernel
def _partial_dots(
    a: wp.array2d[Any], b: wp.array2d[Any], length: int, width: int, terms: int, sums: wp.array2d[Any]
) -> None:
    row, part, lane = wp.tid()
    first = part * terms * width + lane
    total = a.dtype(0)
    for term in range(terms):
        if term * width < length - first:
            total += a[row, first + term * width] * b[row, first + term * width]
    sums[row, part * width + lane] = total


@wp.func
def _element(a: wp.array[Any], b: wp.array[Any], i: int) -> Any:
    return unchecked(a)[i]


@intrinsic_helper
def _by_component(x: Any, y: Any) -> Any:
    return x.with_parts([builder().op("mul", *pair) for pair in zip(x.parts, y.parts, strict=True)])


@wp.func
def _product(a: wp.array[Any], b: wp.array[Any], i: int) -> Any:
    return _by_component(unchecked(a)[i], unchecked(b)[i])


@wp.func
def _four_lanes(term: Any, a: wp.array[Any], b: wp.array[Any], first: int, end: int) -> Any:
    """Four at once, because each addition to a sum has to wait for the one before it."""
    w, x, y, z = a.dtype(0), a.dtype(0), a.dtype(0), a.dtype(0)
    rest = first + wp.max(end - first + _LANES - 4, 0) // _LANES * _LANES
    for i in range(first, rest, _LANES):
        w, x, y, z = w + term(a, b, i), x + term(a, b, i + 1), y + term(a, b, i + 2), z + term(a, b, i + 3)
    if rest < end:
        w += term(a, b, rest)
    if rest + 1 < end:
        x += term(a, b, rest + 1)
    if rest + 2 < end:
        y += term(a, b, rest + 2)
    return w, x, y, z


@wp.func
def _total(term: Any, a: wp.array[Any], b: wp.array[Any], count: int) -> Any:
    """Of `term(a, b, i)`, added in the same order as by `_sum_columns`."""
    total = a.dtype(0)
    if count <= _TERMS_PER_THREAD:
        for i in range(count):
            total += term(a, b, i)
        return total
    # So few partial sums are added one by one. More are added lane by lane first.
    span = wp.where(count <= _PART * _TERMS_PER_THREAD // _LANES, _PART, count)
    for begin in range(0, count, span):
        lane = int(0)
        while lane < _LANES:
            w, x, y, z = a.dtype(0), a.dtype(0), a.dtype(0), a.dtype(0)
            for start in range(begin, wp.min(begin + span, count), _PART):
                p, q, r, s = _four_lanes(term, a, b, start + lane, wp.min(start + _PART, count))
                w, x, y, z = w + p, x + q, y + r, z + s
            total, lane = total + w + x + y + z, lane + 4
    return total


@intrinsic_helper
def _sum_of_components(x: Any) -> Any:
    return functools.reduce(operator.add, map(ScalarTerm, x.parts))


@wp.kernel
def _sum_alone(a: wp.array[Any], b: wp.array[Any], count: int, out: wp.array[Any]) -> None:
    out[0] = _total(_element, a, b, count)


@wp.kernel
def _inner_alone(a: wp.array[Any], b: wp.array[Any], count: int, out: wp.array[Any]) -> None:
    out[0] = _sum_of_components(_total(_product, a, b, count))


def array_sum(
    values: wp.array, out: wp.array | None = None, value_count: int | None = None, axis: int | None = None
) -> Any:
    """Add up float32 or float64 scalars, vectors or matrices.

    Sums the first `value_count` elements along `axis`, or in row-major order if there is no axis. Returns `out`, whose
    shape is (1,) or else that of `values` with 1 for the axis. Given neither `out` nor `axis`, returns the sum itself.
    """
    operands.common_device("array_sum", values=values, out=out)
    return _reduce("array_sum", [values], values.dtype, out, value_count, axis)


def array_inner(
    a: wp.array, b: wp.array, out: wp.array | None = None, count: int | None = None, axis: int | None = None
) -> Any:
    """Add up the products of the components of `a` and `b`. The results are scalars; the rest is as in `array_sum`."""
    operands.common_device("array_inner", a=a, b=b, out=out)
    if a.shape != b.shape:
        raise ArgumentValueError(f"array_inner() needs arrays of one shape, got {a.shape} and {b.shape}")
    operands.require_type("array_inner", "b", b.dtype, [a.dtype])
    return _reduce("array_inner", [a, b], operands.scalar_of(a.dtype), out, count, axis)


def _reduce(
    caller: str, factors: list[wp.array], dtype: Any, out: wp.array | None, count: int | None, axis: int | None
) -> Any:
    first = factors[0]
    operands.require_type(caller, "the input", operands.scalar_of(first.dtype), [wp.float32, wp.float64])
    before, length, after = _split_shape(caller, first, axis)
    count = operands.checked_count(caller, "count", count, length)
    shape = (*before, 1, *after)
    returns_value = out is None and axis is None
    if returns_value:
        operands.refuse_during_capture(caller, "out", first.device)
    if out is None:
        out = _temporary(shape, dtype, factors)
    operands.require_type(caller, "out", out.dtype, [dtype])
    if out.shape != shape:
        raise ArgumentValueError(f"{caller}(): 'out' must have the shape {shape}, got {out.shape}")

    components = type_size(first.dtype)
    is_small = components <= _MOST_COMPONENTS_AT_ONCE and count * components <= _MOST_FOR_ONE_THREAD
    if count == 0 or out.size == 0:
        out.zero_()
    elif axis is None and first.device.is_cpu and is_small:
        _reduce_alone(factors, count, out)
    else:
        rows, columns = math.prod(before), math.prod(after) * components
        tables = [operands.as_scalars(factor.contiguous(), (rows, length * columns)) for factor in factors]
        sums = _sum_columns(tables, count, columns)
        if components > type_size(dtype):
            sums = _sum_columns([sums.reshape((out.size, components))], components, 1)
        dense = out if out.is_contiguous else _temporary(shape, dtype, factors)
        wp.copy(operands.as_scalars(dense), sums.flatten())
        if dense is not out:
            wp.copy(out, dense)
    return out.numpy()[0] if returns_value else out


def _reduce_alone(factors: list[wp.array], count: int, out: wp.array) -> None:
    a, b = factors[0], factors[-1]
    if a.ndim > 1:
        a, b = a.contiguous().flatten(), b.contiguous().flatten()
    wp.launch(_sum_alone if len(factors) == 1 else _inner_alone, 1, [a, b, count], [out], device=out.device)


def _split_shape(caller: str, values: wp.array, axis: int | None) -> tuple[Sequence[int], int, Sequence[int]]:
    """The extents before the axis, of the axis, and after it."""
    if axis is None:
        return (), values.size, ()
    if not -values.ndim <= operator.index(axis) < values.ndim:
        raise IndexError(f"{caller}(): an array of shape {values.shape} has no axis {axis}")
    axis = operator.index(axis) % values.ndim
    return values.shape[:axis], values.shape[axis], values.shape[axis + 1 :]


def _sum_columns(factors: list[wp.array], count: int, columns: int) -> wp.array:
    """Each row of the factors is a flattened table. Sums the products down the first `count` lines of each column."""
    rows = factors[0].shape[0]
    if not (factors[0].device.is_cpu or any(factor.requires_grad for factor in factors)):
        from treadle._core.utils.blockwise.sums import TILE, sum_tiles

        # Wide tables, and many short ones, have work enough for a thread to take a column.
        while columns <= _MOST_COMPONENTS_AT_ONCE and count > _TERMS_PER_THREAD * (1 if rows == 1 else 4):
            parts = operands.divide_up(count, TILE)
            sum_tiles(factors, count, columns, sums := _temporary((rows, parts * columns), factors[0].dtype, factors))
            factors, count = [sums], parts
            if count == 1:
                return sums
    while True:
        lines_at_once = _LANES if columns < _LANES and count > _TERMS_PER_THREAD else 1
        terms = min(_TERMS_PER_THREAD, operands.divide_up(count, lines_at_once))
        parts = operands.divide_up(count, lines_at_once * terms)
        width = lines_at_once * columns
        sums = _temporary((rows, parts * width), factors[0].dtype, factors)
        kernel = _partial_sums if len(factors) == 1 else _partial_dots
        wp.launch(kernel, (rows, parts, width), [*factors, count * columns, width, terms], [sums], device=sums.device)
        factors, count = [sums], parts * lines_at_once
        if count == 1:
            return sums


def _temporary(shape: Sequence[int], dtype: Any, sources: list[wp.array]) -> wp.array:
    """Has a gradient if a source does, so that a tape can follow the whole reduction."""
    requires_grad = any(source.requires_grad for source in sources)
    return wp.empty(shape, dtype=dtype, device=sources[0].device, requires_grad=requires_grad)
