"""Arithmetic on vectors that hold a batch of systems, with all coefficients on the device.

Each system is cut into chunks, and a chunk has a row of threads that stride along it. So neighbouring threads touch
neighbouring scalars, and an update can sum its own norm. Sums are in float64, in an order that the number of cores does
not change. A system that has ended is skipped.
"""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np

import treadle as wp
from treadle import float64 as f64
from treadle.sparse import _arrays as arrays
from treadle.sparse._creation import ramp
from treadle.sparse._rows import first_not_below, offsets_of

wp.set_module_options({"enable_backward": False, "check_bounds": False})  # `_list_chunks` keeps spans in the vectors.

RUNNING, CONVERGED, BROKE_DOWN, NOT_FINITE = range(4)
EPSILONS = {wp.float64: 2.0**-52, wp.float32: 2.0**-23, wp.float16: 2.0**-10, wp.bfloat16: 2.0**-7}
_CPU_LANES, _CPU_TRIPS = 16, 64
_GPU_LANES, _GPU_TRIPS, _GPU_BLOCK = 32, 16, 256


class Vector(NamedTuple):
    array: wp.array  # as operators take it
    scalars: wp.array

    @staticmethod
    def of(array: wp.array) -> Vector:
        return Vector(array, arrays.as_scalars(array))


@wp.struct
class Chunks:
    spans: wp.array[wp.vec3i]  # system, beginning and end
    status: wp.array[int]
    lanes: int  # a power of two


@wp.kernel
def _count_chunks(offsets: wp.array[int], total: int, size: int, counts: wp.array[int]) -> None:
    begin, end = offsets[wp.tid()], offsets[wp.tid() + 1]
    counts[wp.tid()] = wp.where(0 <= begin < end <= total, (end - begin - 1) // size + 1, 0)
    assert 0 <= begin <= end <= total, "batch_offsets must rise, and lie within the vectors"


@wp.kernel
def _list_chunks(offsets: wp.array[int], firsts: wp.array[int], size: int, spans: wp.array[wp.vec3i]) -> None:
    chunk, span = wp.tid(), wp.vec3i(0)
    system = first_not_below(firsts, 0, firsts.shape[0], chunk + 1) - 1
    if system + 1 < firsts.shape[0]:
        begin = offsets[system] + (chunk - firsts[system]) * size
        span = wp.vec3i(system, begin, begin + wp.min(size, offsets[system + 1] - begin))
    spans[chunk] = span


@wp.kernel
def _add_partials(firsts: wp.array[int], partials: wp.array3d[f64], totals: wp.array2d[f64]) -> None:
    k, system = wp.tid()
    a, b = f64(0), f64(0)
    for chunk in range(firsts[system], wp.min(firsts[system + 1], partials.shape[1])):
        for lane in range(0, _CPU_LANES, 2):
            a, b = a + partials[k, chunk, lane], b + partials[k, chunk, lane + 1]
    totals[k, system] = a + b


@wp.kernel
def _add_partials_in_blocks(firsts: wp.array[int], partials: wp.array3d[f64], totals: wp.array2d[f64]) -> None:
    k, system, thread = wp.tid()
    own, end = f64(0), wp.min(firsts[system + 1], partials.shape[1])
    for chunk in range(firsts[system] + thread // _GPU_LANES, end, _GPU_BLOCK // _GPU_LANES):
        own += partials[k, chunk, thread % _GPU_LANES]
    total = wp.tile_sum(wp.tile(own))[0]
    if thread == 0:
        totals[k, system] = total


@wp.func
def sum_along(chunks: Chunks, chunk: int, lane: int, visit: Any, operands: Any) -> f64:
    """Of `visit(i, operands)` over a thread's share of a chunk. Whole rows of lanes need no mask."""
    span, total = chunks.spans[chunk], f64(0)
    if chunks.status[span[0]] == RUNNING:
        rest = span[2] - ((span[2] - span[1]) & (chunks.lanes - 1))
        for base in range(span[1], rest, chunks.lanes):
            total += visit(base + lane, operands)
        if lane < span[2] - rest:
            total += visit(rest + lane, operands)
    return total


@wp.func
def product_at(i: int, operands: Any) -> f64:
    a, b = operands
    return f64(a[i]) * f64(b[i])


@wp.kernel
def _dot(chunks: Chunks, a: wp.array[Any], b: wp.array[Any], partials: wp.array3d[f64]) -> None:
    chunk, lane = wp.tid()
    partials[0, chunk, lane] = sum_along(chunks, chunk, lane, product_at, (a, b))


@wp.func
def combine_at(i: int, operands: Any) -> f64:
    a, x, b, y = operands
    y[i] = y.dtype(a * type(a)(x[i]) + wp.where(b == type(b)(0), b, b * type(b)(y[i])))
    return f64(0)


@wp.kernel
def _combine(chunks: Chunks, zero: Any, a: wp.array[f64], x: wp.array[Any], b: wp.array[f64], y: wp.array[Any]) -> None:
    chunk, lane = wp.tid()
    system = chunks.spans[chunk][0]
    if a[system] != f64(0) or b[system] != f64(1):
        sum_along(chunks, chunk, lane, combine_at, (type(zero)(a[system]), x, type(zero)(b[system]), y))


@wp.func
def advance_at(i: int, operands: Any) -> f64:
    step, p, q, x, r = operands
    moved = x.dtype(type(step)(x[i]) + step * type(step)(p[i]))
    left = r.dtype(type(step)(r[i]) - step * type(step)(q[i]))
    x[i], r[i] = moved, left
    return f64(left) * f64(left)


@wp.kernel
def _advance(
    chunks: Chunks,
    zero: Any,
    steps: wp.array[f64],
    p: wp.array[Any],
    q: wp.array[Any],
    x: wp.array[Any],
    r: wp.array[Any],
    partials: wp.array3d[f64],
) -> None:
    chunk, lane = wp.tid()
    step = type(zero)(steps[chunks.spans[chunk][0]])
    partials[0, chunk, lane] = sum_along(chunks, chunk, lane, advance_at, (step, p, q, x, r))


@wp.func
def _subtract_at(i: int, operands: Any) -> f64:
    a, b, r = operands
    left = a[i] - b[i]
    r[i] = left
    return f64(left) * f64(left)


@wp.kernel
def _subtract(chunks: Chunks, a: wp.array[Any], b: wp.array[Any], r: wp.array[Any], partials: wp.array3d[f64]) -> None:
    chunk, lane = wp.tid()
    partials[0, chunk, lane] = sum_along(chunks, chunk, lane, _subtract_at, (a, b, r))


def _check_offsets(offsets: wp.array, size: int, longest: int | None) -> None:
    bounds = offsets.numpy().astype(np.int64)
    lengths = np.diff(bounds)
    if bounds[0] < 0 or bounds[-1] > size or (lengths < 0).any():
        raise ValueError(f"'batch_offsets' must rise, and lie between 0 and the {size} scalars of a vector")
    if longest is not None and lengths.max(initial=0) > longest:
        raise ValueError(f"'max_batch_length' is {longest}, but a system has {lengths.max()} scalars")


class Batch:
    """The systems of vectors like `example`. A *number* is an array with a float64 for each system."""

    def __init__(self, example: wp.array, offsets: wp.array | None, longest: int | None, most_sums: int = 1) -> None:
        self.device, self.size = example.device, arrays.scalar_count(example)
        self._shape, self._dtype, self.scalar = example.shape, example.dtype, arrays.scalar_of(example.dtype)
        self.zero = f64(0) if self.scalar is f64 else wp.float32(0)  # gives kernels the type that they compute in
        if offsets is not None and not self.device.is_capturing:
            _check_offsets(offsets, self.size, longest)
        self._offsets = ramp(2, self.size, 1, self.device) if offsets is None else offsets
        self.count = self._offsets.size - 1
        lanes, trips = (_CPU_LANES, _CPU_TRIPS) if self.device.is_cpu else (_GPU_LANES, _GPU_TRIPS)
        self._chunk_size = lanes * trips
        self.dim = (self.size // self._chunk_size + self.count) * (self.count > 0), lanes
        self.status = wp.zeros(self.count, dtype=int, device=self.device)
        spans = wp.empty(self.dim[0], dtype=wp.vec3i, device=self.device)
        self.chunks = Chunks(spans, self.status, lanes)  # type: ignore[call-arg]
        self.partials = wp.empty((most_sums, *self.dim), dtype=f64, device=self.device)
        self.ones, self.zeros = wp.ones(self.count, dtype=f64, device=self.device), self.number()
        self._rows: dict[int, tuple[wp.array, wp.array]] = {}

    def number(self) -> wp.array:
        return wp.zeros(self.count, dtype=f64, device=self.device)

    def vector(self) -> Vector:
        return Vector.of(wp.zeros(self._shape, dtype=self._dtype, device=self.device))

    def launch(self, kernel: Any, dim: Any, *arguments: Any) -> None:
        wp.launch(kernel, dim, arguments, device=self.device)

    def each_system(self, kernel: Any, *arguments: Any) -> None:
        wp.launch(kernel, self.count, (self.status, *arguments), device=self.device)

    def begin(self) -> None:
        """Sets all systems running. The offsets are read anew, since a graph may find others in each replay."""
        counts = arrays.indices(self.count, self.device)
        self.launch(_count_chunks, self.count, self._offsets, self.size, self._chunk_size, counts)
        self._firsts = offsets_of(counts)
        self.launch(_list_chunks, self.dim[0], self._offsets, self._firsts, self._chunk_size, self.chunks.spans)
        self.status.zero_()

    def add_partials(self, totals: wp.array, count: int = 1) -> None:
        """Into a number, or the first `count` rows of several."""
        if totals.ndim == 1:
            if id(totals) not in self._rows:  # A view takes longer to make than a launch.
                self._rows[id(totals)] = totals, totals.reshape((1, self.count))
            totals = self._rows[id(totals)][1]
        arguments, dim = [self._firsts, self.partials, totals], (count, self.count)
        if self.device.is_cpu:
            wp.launch(_add_partials, dim, arguments, device=self.device)
        else:
            wp.launch_tiled(_add_partials_in_blocks, dim, arguments, block_dim=_GPU_BLOCK, device=self.device)

    def dot(self, a: Vector, b: Vector, result: wp.array) -> None:
        self.launch(_dot, self.dim, self.chunks, a.scalars, b.scalars, self.partials)
        self.add_partials(result)

    def combine(self, a: wp.array, x: Vector, b: wp.array, y: Vector) -> None:
        """`y = a * x + b * y`."""
        self.launch(_combine, self.dim, self.chunks, self.zero, a, x.scalars, b, y.scalars)

    def copy(self, x: Vector, y: Vector) -> None:
        self.combine(self.ones, x, self.zeros, y)

    def advance(self, step: wp.array, p: Vector, q: Vector, x: Vector, r: Vector, norm_sq: wp.array) -> None:
        """`x += step * p` and `r -= step * q`, with the new norm of `r`."""
        vectors = (each.scalars for each in (p, q, x, r))
        self.launch(_advance, self.dim, self.chunks, self.zero, step, *vectors, self.partials)
        self.add_partials(norm_sq)

    def subtract(self, a: Vector, b: Vector, r: Vector, norm_sq: wp.array) -> None:
        """`r = a - b`, with its norm."""
        self.launch(_subtract, self.dim, self.chunks, a.scalars, b.scalars, r.scalars, self.partials)
        self.add_partials(norm_sq)

    def divide(self, dividend: wp.array, divisor: wp.array, quotient: wp.array) -> None:
        """A system for which that is impossible has broken down."""
        self.each_system(_divide, dividend, divisor, quotient)


@wp.func
def quotient_or_failure(status: wp.array[int], system: int, dividend: f64, divisor: f64) -> f64:
    quotient = dividend / divisor
    if not (wp.isfinite(dividend) and wp.isfinite(divisor)):
        status[system] = NOT_FINITE
    elif not wp.isfinite(quotient):
        status[system] = BROKE_DOWN
    return quotient


@wp.kernel
def _divide(status: wp.array[int], dividend: wp.array[f64], divisor: wp.array[f64], quotient: wp.array[f64]) -> None:
    system = wp.tid()
    if status[system] == RUNNING:
        quotient[system] = quotient_or_failure(status, system, dividend[system], divisor[system])
