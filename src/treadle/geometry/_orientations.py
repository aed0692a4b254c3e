"""Evenly spread rotations: over all of them, near one, and about the axes of one."""

import math

import treadle as wp

# Turns for each step of Alexa's spiral ("Super-Fibonacci spirals", 2022): 1 / sqrt(2), and 1 / x for x^4 = x + 4.
_SPIRAL_STEPS = wp.vec2d(math.sqrt(0.5), 1 / 1.533751168755204288118041)
# The additive recurrence that fills a cube evenly has the steps 1 / x^n for x^4 = x + 1.
_CUBE_STEPS = wp.vec3d([1.2207440846057594**-n for n in (1, 2, 3)])


@wp.func
def super_fibonacci(i: int, n: int) -> wp.quat:
    """Number `i` of `n` unit quaternions that cover the rotations evenly."""
    step = wp.float64(i) + 0.5
    share, turns = step / wp.float64(n), _SPIRAL_STEPS * step
    inner, outer = wp.sqrt(float(share)), wp.sqrt(float(1.0 - share))
    alpha, beta = wp.tau * float(wp.frac(turns[0])), wp.tau * float(wp.frac(turns[1]))
    return wp.quat(inner * wp.sin(alpha), inner * wp.cos(alpha), outer * wp.sin(beta), outer * wp.cos(beta))


@wp.func
def small_rotation(i: int, radius: float) -> wp.quat:
    """Number `i` of an endless sequence that covers the rotations by less than `radius` evenly."""
    spot = _CUBE_STEPS * (wp.float64(i) + 0.5)
    height, turn = 2.0 * float(wp.frac(spot[0])) - 1.0, wp.tau * float(wp.frac(spot[1]))
    ring = wp.sqrt(1.0 - height * height)
    axis = wp.vec3(ring * wp.cos(turn), ring * wp.sin(turn), height)
    return wp.quat_from_axis_angle(axis, radius * wp.cbrt(float(wp.frac(spot[2]))))


@wp.func
def box_likeness(a: wp.quat, b: wp.quat) -> float:
    """The cosine of half the least angle between two orientations, if the 24 that map a cube to itself count as one."""
    between = wp.quat_inverse(a) * b
    x, y, z, w = wp.abs(wp.vec4(between[0], between[1], between[2], between[3]))
    largest_pair = wp.max(wp.max(x + y, z + w), wp.max(x, y) + wp.max(z, w))
    largest = wp.max(wp.max(x, y), wp.max(z, w))
    return wp.max(wp.max(largest, largest_pair * wp.static(math.sqrt(0.5))), 0.5 * (x + y + z + w))
