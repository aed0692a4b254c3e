"""Sums and inner products, as trees of partial sums: accurate, and the same on any number of cores."""

import math
import operator
from collections.abc import Sequence
from typing import Any

import treadle as wp
from treadle.errors import ArgumentValueError
from treadle.types import type_size
from treadle.utils import operands
from treadle.utils.unchecked import unchecked

_TERMS_PER_THREAD = 64
# Neighbouring threads read this many neighbouring numbers, which fills a SIMD register or a GPU's memory transaction.
_LANES = 32
# On the CPU, one thread sums this many scalars in less time than several launches take.
_MOST_FOR_ONE_THREAD = 1 << 16
_MOST_COMPONENTS_AT_ONCE = 4
_GROUP = 8
_BLOCK = _GROUP * _TERMS_PER_THREAD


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


def _one_thread_kernel(term: Any) -> wp.Kernel:
    """Sums `term(a, b, i)` in groups, the groups in blocks, and then the blocks."""

    @wp.kernel
    def sum_alone(a: wp.array[Any], b: wp.array[Any], count: int, out: wp.array[Any]) -> None:
        total, rest = out.dtype(0), count - count % _GROUP
        for i in range(rest, count):
            total += term(a, b, i)
        for begin in range(0, rest, _BLOCK):
            block = out.dtype(0)
            for i in range(begin, wp.min(begin + _BLOCK, rest), _GROUP):
                group = term(a, b, i)
                for k in range(1, _GROUP):
                    group += term(a, b, i + k)
                block += group
            total += block
        out[0] = total

    return sum_alone


@wp.func
def _element(a: wp.array[Any], b: wp.array[Any], i: int) -> Any:
    return unchecked(a)[i]


@wp.func
def _product(a: wp.array[Any], b: wp.array[Any], i: int) -> Any:
    return unchecked(a)[i] * unchecked(b)[i]


_sum_alone, _inner_alone = _one_thread_kernel(_element), _one_thread_kernel(_product)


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
    if a.dtype is not out.dtype and len(factors) == 2:
        a, b, count = *(operands.as_scalars(factor.contiguous()) for factor in factors), count * type_size(a.dtype)
    elif a.ndim > 1:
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
