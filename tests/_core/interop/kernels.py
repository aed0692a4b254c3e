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


@wp.kernel
def shift(x: wp.array[float], bias: wp.array[float], out: wp.array[float]):
    i = wp.tid()
    out[i] = x[i] * x[i]
    if bias:
        out[i] += bias[i] * x[i]


@wp.kernel
def tile_energies(table: wp.array2d[float], scale: float, out: wp.array[float]):
    row = wp.tid()
    values = wp.tile_load(table[row], 8)
    wp.tile_store(out, wp.tile_sum(wp.tile_map(wp.mul, values, values)) * scale, offset=row)


@wp.kernel
def exponentials(x: wp.array[float], first: wp.array[float], second: wp.array[float]):
    """Its gradient reads `first`."""
    i = wp.tid()
    for k in range(x.shape[0]):
        first[i] += wp.exp(x[k] * x[i])
    second[i] = first[i] * first[i]


@wp.struct
class Spring:
    stiffness: float
    rest: wp.vec2


@wp.struct
class Bodies:
    positions: wp.array[wp.vec2]
    masses: wp.array[float]
    spring: Spring


@wp.func
def pull(bodies: Bodies, i: int):
    return bodies.spring.stiffness * (bodies.spring.rest - bodies.positions[i]) / bodies.masses[i]


@wp.kernel
def accelerate(bodies: Bodies, out: wp.array[wp.vec2]):
    out[wp.tid()] = pull(bodies, wp.tid())


def iterate(x: wp.array[float], y: wp.array[float], steps: int, out: wp.array[float]):
    """Its temporaries have no gradients of their own, and it overwrites them."""
    rows = wp.zeros((2, len(x)), dtype=float)
    wp.copy(rows[0], x)
    for step in range(steps):
        wp.launch(wave, len(x), [rows[step % 2], y, 1.5, rows[1 - step % 2]])
    wp.launch(double, len(x), [rows[steps % 2], out])


def interleave(x: wp.array[float], out: wp.array[float]):
    rows = wp.empty((2, len(x)))
    wp.launch(double, len(x), [x, rows[0]])
    wp.launch(wave, len(x), [x, x, 1.0, rows[1]])
    wp.launch(wave, len(x), [rows.flatten()[::2], rows.flatten()[1::2], 1.0, out])
