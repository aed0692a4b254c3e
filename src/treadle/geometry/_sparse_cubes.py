"""Marching cubes on a list of cells.

Sorting the corners of all cells finds the nodes that they share. Each node has one value, so neighbours agree on the
face between them. A cut edge is known by its lower node and its axis, which gives vertices the order of the dense grid.
"""

from __future__ import annotations

import functools
import math
from typing import Any, NamedTuple

import numpy as np

import treadle as wp
from treadle.geometry._arguments import check_size, point, positive, refuse_capture, whole_number
from treadle.geometry._cube_cases import CASE_STARTS, EDGE_PLACES, EDGES, TRIANGLE_EDGES
from treadle.geometry._discrete import discrete_launcher, running_totals, sort_pairs
from treadle.geometry._iso_surface import corner_bit, crossing, oriented, placement, unit_step
from treadle.geometry._octree import MOST_LEVELS, Field, Grid, evaluate, find_leaves

_STARTS = np.array(CASE_STARTS, np.int32)
_PLACES = np.array(EDGE_PLACES, np.int32)[list(TRIANGLE_EDGES)]


class _Nodes(NamedTuple):
    of_corners: wp.array  # The node at corner `c` of cell `n` is entry `8 * n + c`.
    first_corners: wp.array  # For each node, the first such entry.


@wp.func
def _subscript(cells: wp.array[wp.vec3i], entry: int) -> wp.vec3l:
    """Of a corner. CORNERS goes around the lower face and then the upper, as a Gray code does."""
    offset = wp.vec3i((entry ^ entry >> 1) & 1, entry >> 1 & 1, entry >> 2 & 1)
    return wp.vec3l(cells[entry >> 3]) + wp.vec3l(offset)


@wp.kernel(enable_backward=False)
def _find_range(cells: wp.array[wp.vec3i], ends: wp.array[wp.vec3i]) -> None:
    wp.atomic_min(ends, 0, cells[wp.tid()])
    wp.atomic_max(ends, 1, cells[wp.tid()])


@wp.kernel(enable_backward=False)
def _corner_keys(
    cells: wp.array[wp.vec3i], low: wp.vec3l, strides: wp.vec3l, keys: wp.array[Any], entries: wp.array[int]
) -> None:
    entry = wp.tid()
    keys[entry], entries[entry] = keys.dtype(wp.dot(_subscript(cells, entry) - low, strides)), entry


@wp.kernel(enable_backward=False)
def _mark_runs(keys: wp.array[Any], is_first: wp.array[int]) -> None:
    n = wp.tid()
    is_first[n + 1] = int(n == 0 or keys[n] != keys[n - 1])


@wp.kernel(enable_backward=False)
def _number_nodes(
    entries: wp.array[int], runs: wp.array[int], of_corners: wp.array[int], first_corners: wp.array[int]
) -> None:
    n = wp.tid()
    of_corners[entries[n]] = runs[n + 1] - 1
    if runs[n + 1] != runs[n]:
        first_corners[runs[n]] = entries[n]


def _find_nodes(cells: wp.array) -> _Nodes:
    device, count = cells.device, 8 * cells.size
    check_size(2 * count, "the table of the cells' corners")
    launch, empty = discrete_launcher(device), functools.partial(wp.empty, device=device)
    ends = wp.array([[2**31 - 1] * 3, [-(2**31)] * 3], wp.vec3i, device=device)
    launch(_find_range, cells.size, [cells, ends])
    low, high = ends.numpy().tolist()
    extents = [b - a + 2 for a, b in zip(low, high, strict=True)]
    if math.prod(extents) >= 2**63:
        raise ValueError(f"the cells span {extents} nodes along the axes, which is more than 63 bits can number")
    keys = empty(2 * count, wp.int32 if math.prod(extents) < 2**31 else wp.int64)
    entries, runs = empty(2 * count, int), wp.zeros(count + 1, int, device)
    launch(_corner_keys, count, [cells, wp.vec3l(low), wp.vec3l(extents[1] * extents[2], extents[2], 1), keys, entries])
    sort_pairs(keys, entries, math.prod(extents))
    launch(_mark_runs, count, [keys, runs])
    nodes = _Nodes(empty(count, int), empty(running_totals(runs), int))
    launch(_number_nodes, count, [entries, runs, *nodes])
    return nodes


@wp.kernel(enable_backward=False)
def _classify(
    of_corners: wp.array[int],
    values: wp.array[float],
    threshold: float,
    starts: wp.array[int],
    cases: wp.array[int],
    index_counts: wp.array[wp.int64],
    far_nodes: wp.array[wp.vec3i],
) -> None:
    """Each cell around a cut edge writes the same far node for it."""
    n = wp.tid()
    case = 0
    for corner in range(8):
        case |= corner_bit(values[of_corners[8 * n + corner]], threshold, corner)
    cases[n], index_counts[n + 1] = case, wp.int64(starts[case + 1] - starts[case])
    for edge in range(12):
        near, far = wp.static(EDGES[edge][0]), wp.static(EDGES[edge][1])
        if (case >> near ^ case >> far) & 1 != 0:
            far_nodes[of_corners[8 * n + near]][wp.static(EDGE_PLACES[edge][1])] = of_corners[8 * n + far]


@wp.func
def _cuts_before(far_nodes: wp.vec3i, axis: int) -> int:
    count = 0
    for earlier in range(3):
        count += int(earlier < axis and far_nodes[earlier] >= 0)
    return count


@wp.kernel(enable_backward=False)
def _count_vertices(far_nodes: wp.array[wp.vec3i], counts: wp.array[int]) -> None:
    counts[wp.tid() + 1] = _cuts_before(far_nodes[wp.tid()], 3)


@wp.kernel(enable_backward=False)
def _connect(
    of_corners: wp.array[int],
    cases: wp.array[int],
    starts: wp.array[int],
    places: wp.array[wp.vec2i],
    first_indices: wp.array[wp.int64],
    far_nodes: wp.array[wp.vec3i],
    first_vertices: wp.array[int],
    indices: wp.array[int],
) -> None:
    n = wp.tid()
    start, first = starts[cases[n]], int(first_indices[n])
    for step in range(starts[cases[n] + 1] - start):
        place = places[start + step]
        node = of_corners[8 * n + place[0]]
        indices[first + step] = first_vertices[node] + _cuts_before(far_nodes[node], place[1])


@wp.kernel
def _interpolate(
    values: wp.array[float],
    threshold: float,
    origin: wp.vec3d,
    spacing: wp.vec3d,
    cells: wp.array[wp.vec3i],
    first_corners: wp.array[int],
    far_nodes: wp.array[wp.vec3i],
    first_vertices: wp.array[int],
    vertices: wp.array[wp.vec3],
) -> None:
    """In float64, a far origin cancels large subscripts exactly."""
    node = wp.tid()
    subscript, ends = wp.vec3d(_subscript(cells, first_corners[node])), far_nodes[node]
    for axis in range(3):
        if ends[axis] >= 0:
            step = wp.vec3(unit_step(axis)) * crossing(values[node], values[ends[axis]], threshold)
            position = origin + wp.cw_mul(subscript + wp.vec3d(step), spacing)
            vertices[first_vertices[node] + _cuts_before(ends, axis)] = wp.vec3(position)


def _mesh(
    cells: wp.array, nodes: _Nodes, values: wp.array, threshold: float, origin: Any, spacing: Any
) -> tuple[wp.array, wp.array]:
    """`values` has one for each node."""
    device = cells.device
    launch, starts, cases = (
        discrete_launcher(device),
        wp.array(_STARTS, device=device),
        wp.empty(cells.size, int, device),
    )
    first_indices, first_vertices = wp.zeros(cells.size + 1, wp.int64, device), wp.zeros(values.size + 1, int, device)
    far_nodes = wp.full(values.size, -1, wp.vec3i, device)
    launch(_classify, cells.size, [nodes.of_corners, values, threshold, starts, cases, first_indices, far_nodes])
    check_size(index_count := running_totals(first_indices), "the surface's indices")
    launch(_count_vertices, values.size, [far_nodes, first_vertices])
    vertices = wp.empty(running_totals(first_vertices), wp.vec3, device, requires_grad=values.requires_grad)
    indices, places = wp.empty(index_count, int, device), wp.array(_PLACES, wp.vec2i, device=device)
    edges = [far_nodes, first_vertices]
    launch(_connect, cells.size, [nodes.of_corners, cases, starts, places, first_indices, *edges, indices])
    inputs = [values, threshold, wp.vec3d(*origin), wp.vec3d(*spacing), cells, nodes.first_corners, *edges]
    wp.launch(_interpolate, values.size, inputs, [vertices], device=device)
    return vertices, oriented(indices, spacing)


def _no_mesh(device: wp.Device, requires_grad: bool = False) -> tuple[wp.array, wp.array]:
    return wp.empty(0, wp.vec3, device, requires_grad=requires_grad), wp.empty(0, int, device)


@wp.kernel(enable_backward=False)
def _node_positions(
    cells: wp.array[wp.vec3i], first_corners: wp.array[int], origin: wp.vec3, spacing: wp.vec3, out: wp.array[wp.vec3]
) -> None:
    out[wp.tid()] = origin + wp.cw_mul(wp.vec3(wp.vec3i(_subscript(cells, first_corners[wp.tid()]))), spacing)


def sparse_marching_cubes(
    field: Field,
    nx: int,
    ny: int,
    nz: int,
    *,
    lower: Any = None,
    upper: Any = None,
    threshold: float = 0.0,
    lipschitz_bound: float = 1.0,
    device: Any = None,
    return_stats: bool = False,
) -> Any:
    """The mesh that `IsoSurfaceMarchingCubes` would give on this grid, from samples near the surface alone.

    `field` maps an array of points to an array of their values, and its slope is at most `lipschitz_bound`. If those
    values have `requires_grad`, gradients reach them. `return_stats` adds a dictionary that counts the work.
    """
    shape = [whole_number(name, n, 2, 2**MOST_LEVELS + 1) for name, n in (("nx", nx), ("ny", ny), ("nz", nz))]
    counts, device = tuple(n - 1 for n in shape), wp.get_device(device)
    grid = Grid(*placement(tuple(shape), lower, upper), wp.vec3i(counts))
    cells, evaluations, culled = find_leaves(field, grid, threshold, lipschitz_bound, device)
    mesh, node_count = _no_mesh(device), 0
    if cells.size:
        nodes = _find_nodes(cells)
        points = wp.empty(node_count := nodes.first_corners.size, wp.vec3, device)
        placed = [grid.origin, grid.spacing]
        discrete_launcher(device)(_node_positions, node_count, [cells, nodes.first_corners, *placed, points])
        mesh = _mesh(cells, nodes, evaluate(field, points), threshold, *placed)
    stats = {
        "leaf_cells": cells.size,
        "unique_corners": node_count,
        "field_evaluations": evaluations + node_count,
        "resolution": 1 << grid.depth,
        "requested_ncells": counts,
        "culled_cells": culled,
    }
    return (*mesh, stats) if return_stats else mesh


def _as_cells(cells: Any, device: wp.Device) -> wp.array:
    if isinstance(cells, wp.array) and cells.device == device:
        if cells.ndim == 1 and wp.types.types_equal(cells.dtype, wp.vec3i):
            return cells
        if cells.shape[1:] == (3,) and cells.dtype is wp.int32:
            return cells.contiguous().view(wp.vec3i)
    given = cells.numpy() if isinstance(cells, wp.array) else np.asarray(cells)
    if given.size and given.shape[1:] != (3,):
        raise ValueError(f"cells must have the shape (N, 3), got {given.shape}")
    if not ((given >= -(2**31)) & (given < 2**31) & (given == np.round(given))).all():
        raise ValueError("the subscripts of cells must be whole numbers that fit int32")
    return wp.array(given.astype(np.int32).reshape(-1, 3), wp.vec3i, device=device)


def _as_corner_values(values: Any, cell_count: int, device: wp.Device) -> wp.array:
    if not isinstance(values, wp.array):
        values = wp.array(np.asarray(values, np.float32), device=device)
    if values.dtype is not wp.float32:
        raise TypeError(f"corner_values must hold float32, got {wp.types.type_repr(values.dtype)}")
    if values.shape not in ((cell_count, 8), (8 * cell_count,)):
        raise ValueError(
            f"for {cell_count} cells, corner_values must have the shape ({cell_count}, 8), got {values.shape}"
        )
    return values.to(device).contiguous().flatten()


@wp.kernel
def _gather(corner_values: wp.array[float], first_corners: wp.array[int], values: wp.array[float]) -> None:
    values[wp.tid()] = corner_values[first_corners[wp.tid()]]


def sparse_marching_cubes_from_cells(
    cells: Any,
    corner_values: Any,
    origin: Any = (0.0, 0.0, 0.0),
    cell_width: float = 1.0,
    threshold: float = 0.0,
    device: Any = None,
) -> tuple[wp.array, wp.array]:
    """The vertices and flat indices of marching cubes on distinct cells, each with its lowest corner's subscripts.

    `corner_values` has eight for each cell, in the order of `IsoSurfaceMarchingCubes.CUBE_CORNER_OFFSETS`. The first
    cell that has a corner gives its value, and gets its gradient.
    """
    device, placed = wp.get_device(device), (point("origin", origin), [positive("cell_width", cell_width)] * 3)
    refuse_capture(device, "marching cubes")
    cells = _as_cells(cells, device)
    corner_values = _as_corner_values(corner_values, cells.size, device)
    if not cells.size:
        return _no_mesh(device, corner_values.requires_grad)
    nodes = _find_nodes(cells)
    values = wp.empty(nodes.first_corners.size, float, device, requires_grad=corner_values.requires_grad)
    wp.launch(_gather, values.size, [corner_values, nodes.first_corners], [values], device=device)
    return _mesh(cells, nodes, values, threshold, *placed)
