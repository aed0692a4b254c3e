"""Finds the cells that a level of a Lipschitz function may pass through, by halving cells from the root down.

A cell is dropped when the value at its centre is too far from the level to reach it within the cell.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import treadle as wp
from treadle.geometry._arguments import (
    check_array,
    check_size,
    finite,
    point,
    positive,
    refuse_capture,
    whole_number,
)
from treadle.geometry._discrete import discrete_launcher, running_totals, unrecorded

Field = Callable[[wp.array], wp.array]
MOST_LEVELS = 30
_ROUNDING = 2.0**-22  # Of positions and values, so that it cannot cost a cell that the level just touches.


class Grid(NamedTuple):
    origin: wp.vec3
    spacing: wp.vec3
    cells: wp.vec3i

    @property
    def depth(self) -> int:
        return (max(self.cells) - 1).bit_length()


class Leaves(NamedTuple):
    cells: wp.array
    evaluations: int
    culled: int  # Children that lay beyond the grid.


@wp.func
def _box(cell: wp.vec3i, width: int, origin: wp.vec3, spacing: wp.vec3, counts: wp.vec3i) -> tuple[wp.vec3, float]:
    """The centre and the radius of the part of a cell that is in the grid."""
    low = cell * width
    half = 0.5 * wp.vec3(wp.min(counts - low, wp.vec3i(width)))
    return origin + wp.cw_mul(wp.vec3(low) + half, spacing), wp.length(wp.cw_mul(half, spacing))


@wp.func
def _halves(cell: wp.vec3i, width: int, counts: wp.vec3i) -> wp.vec3i:
    """Along each axis, how many of a cell's halves begin in the grid."""
    halves = wp.vec3i(1)
    for axis in range(3):
        halves[axis] += int(width > 1 and cell[axis] * width + width // 2 < counts[axis])
    return halves


@wp.kernel(enable_backward=False)
def _centres(
    cells: wp.array[wp.vec3i], width: int, origin: wp.vec3, spacing: wp.vec3, counts: wp.vec3i, out: wp.array[wp.vec3]
) -> None:
    out[wp.tid()] = _box(cells[wp.tid()], width, origin, spacing, counts)[0]


@wp.kernel(enable_backward=False)
def _count_children(
    cells: wp.array[wp.vec3i],
    width: int,
    origin: wp.vec3,
    spacing: wp.vec3,
    counts: wp.vec3i,
    values: wp.array[float],
    threshold: float,
    slope: float,
    totals: wp.array[wp.vec2l],
) -> None:
    """Each cell's children, and 1 if it has any. A NaN says nothing, so its cell stays."""
    n = wp.tid()
    centre, radius = _box(cells[n], width, origin, spacing, counts)
    reach = slope * (radius + _ROUNDING * (radius + wp.length(centre))) + _ROUNDING * wp.abs(threshold)
    halves = _halves(cells[n], width, counts)
    children = wp.vec2l(wp.vec2i(halves[0] * halves[1] * halves[2], 1))
    totals[n + 1] = wp.where(wp.abs(values[n] - threshold) > reach, wp.vec2l(), children)


@wp.kernel(enable_backward=False)
def _list_children(
    cells: wp.array[wp.vec3i], width: int, counts: wp.vec3i, offsets: wp.array[wp.vec2l], children: wp.array[wp.vec3i]
) -> None:
    """A leaf is its own child."""
    n = wp.tid()
    halves, first = _halves(cells[n], width, counts), int(offsets[n][0])
    y, z = halves[1] - 1, halves[2] - 1  # Each is the number of bits that its axis takes in `child`, and their mask.
    for child in range(int(offsets[n + 1][0]) - first):
        children[first + child] = cells[n] * wp.min(width, 2) + wp.vec3i(child >> (y + z), child >> z & y, child & z)


def check_function(field: Any) -> None:
    if isinstance(field, wp.Function | wp.Kernel) or not callable(field):
        raise TypeError(
            "field must be a Python function from an array of points to an array of their values, such as one that "
            f"launches a kernel; got {type(field).__name__}"
        )


def evaluate(field: Field, points: wp.array) -> wp.array:
    values = field(points)
    check_array("the result of field", values, wp.float32, device=points.device)
    if values.size != points.size:
        raise ValueError(f"field gave {values.size} values for {points.size} points")
    return values


def find_leaves(field: Field, grid: Grid, threshold: float, lipschitz_bound: float, device: wp.Device) -> Leaves:
    check_function(field)
    limits = [finite("threshold", threshold), finite("lipschitz_bound", lipschitz_bound, 0)]
    refuse_capture(device, "an octree")
    launch, cells, evaluations, culled = discrete_launcher(device), wp.zeros(1, wp.vec3i, device), 0, 0
    for width in (1 << level for level in range(grid.depth, -1, -1)):
        centres, offsets = wp.empty(cells.size, wp.vec3, device), wp.zeros(cells.size + 1, wp.vec2l, device)
        launch(_centres, cells.size, [cells, width, *grid, centres])
        values = unrecorded(evaluate, field, centres)
        launch(_count_children, cells.size, [cells, width, *grid, values, *limits, offsets])
        count, parents = running_totals(offsets)
        check_size(count + 1, "a level of the octree")
        children = wp.empty(count, wp.vec3i, device)
        launch(_list_children, cells.size, [cells, width, grid.cells, offsets, children])
        evaluations += cells.size
        culled += (8 * parents - count) * (width > 1)
        cells = children
        if not count:
            break
    return Leaves(cells, evaluations, culled)


def lipschitz_octree(
    field: Field,
    origin: Any,
    root_width: float,
    max_depth: int,
    threshold: float = 0.0,
    lipschitz_bound: float = 1.0,
    device: Any = None,
) -> tuple[wp.array, float]:
    """The `vec3i` cells that the level `threshold` may touch, and their width, which is `root_width / 2**max_depth`.

    `field` maps an array of points to an array of their values, and its slope is at most `lipschitz_bound`. Cell
    `(0, 0, 0)` has its lowest corner at `origin`. A tape records nothing of the search.
    """
    depth = whole_number("max_depth", max_depth, 0, MOST_LEVELS)
    width = math.ldexp(positive("root_width", root_width), -depth)
    grid = Grid(wp.vec3(point("origin", origin)), wp.vec3(width), wp.vec3i(1 << depth))
    return find_leaves(field, grid, threshold, lipschitz_bound, wp.get_device(device)).cells, width
