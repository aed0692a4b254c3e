"""Kernels for the tests of both PyTorch's and JAX's operators."""

from typing import Any

import treadle as wp


@wp.kernel
def wave(x: wp.array[Any], y: wp.array[Any], scale: Any, out: wp.array[Any]):
    i = wp.tid()
    out[i] = scale * wp.sin(x[i]) * y[i]


@wp.kernel
def row_products(table: wp.array2d[Any], out: wp.array[Any]):
    row = wp.tid()
    product = table.dtype(1)
    for column in range(table.shape[1]):
        product *= table[row, column]
    out[row] = product


@wp.kernel
def energy(points: wp.array[wp.vec3], chosen: wp.array[int], centre: wp.vec3, total: wp.array[float]):
    wp.atomic_add(total, 0, wp.length_sq(points[chosen[wp.tid()]] - centre))


@wp.kernel
def polar(points: wp.array[wp.vec2], radii: wp.array[float], units: wp.array[wp.vec2], is_up: wp.array[int]):
    i = wp.tid()
    radii[i] = wp.length(points[i])
    units[i] = points[i] / wp.length(points[i])
    is_up[i] = wp.where(points[i][1] > 0.0, 1, 0)


@wp.kernel
def multiply_in_place(factors: wp.array[float], values: wp.array[float]):
    i = wp.tid()
    values[i] = values[i] * values[i] * factors[i]


@wp.kernel
def spoil_input(x: wp.array[float], out: wp.array[float]):
    i = wp.tid()
    out[i] = x[i]
    x[i] = 0.0


@wp.kernel
def double(x: wp.array[Any], out: wp.array[Any]):
    i = wp.tid()
    out[i] = x[i] + x[i]
