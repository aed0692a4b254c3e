"""Marching cubes, with one vertex for each cut edge of the grid.

Each node gets the case of the cell that begins there. Rows of nodes count their vertices and triangles, and after a
scan they list them. So the order is the same on every device, and the costly work has one thread for each output.
"""

from __future__ import annotations

import functools
from typing import Any

import numpy as np

import treadle as wp
from treadle.geometry._arguments import check_size, refuse_capture
from treadle.geometry._cube_cases import CASE_STARTS, CORNERS, EDGE_PLACES, EDGES, TRIANGLE_EDGES
from treadle.geometry._discrete import discrete_launcher, running_totals
from treadle.geometry._iso_surface import (
    IsoSurfaceBase,
    check_field,
    classify,
    crossing,
    cut_axes,
    oriented,
    placement,
    unit_step,
)

_STARTS = np.array(CASE_STARTS, np.int32)
# For each entry of TRIANGLE_EDGES, the offset of the node where that edge begins, and its axis.
_EDGE_PLACES = np.array([(*CORNERS[corner], axis) for corner, axis in EDGE_PLACES], np.int32)[list(TRIANGLE_EDGES)]


@wp.func
def _begins_cell(cases: wp.array3d[wp.uint8], i: int, j: int, k: int) -> bool:
    return i < cases.shape[0] - 1 and j < cases.shape[1] - 1 and k < cases.shape[2] - 1


@wp.kernel(enable_backward=False)
def _count(cases: wp.array3d[wp.uint8], starts: wp.array[int], counts: wp.array[wp.vec2l]) -> None:
    i, j = wp.tid()
    total = wp.vec2l()
    for k in range(cases.shape[2]):
        case = int(cases[i, j, k])
        if case != 0 and case != 255:
            cuts = cut_axes(case)
            total[0] += wp.int64(cuts[0] + cuts[1] + cuts[2])
            if _begins_cell(cases, i, j, k):
                total[1] += wp.int64((starts[case + 1] - starts[case]) // 3)
    counts[i * cases.shape[1] + j + 1] = total


@wp.kernel(enable_backward=False)
def _list(
    cases: wp.array3d[wp.uint8],
    starts: wp.array[int],
    offsets: wp.array[wp.vec2l],
    first_vertices: wp.array3d[int],
    edges: wp.array[wp.vec4i],
    triangles: wp.array[wp.vec4i],
) -> None:
    """An edge is a node and an axis; a triangle is a node and a position in the table."""
    i, j = wp.tid()
    offset = offsets[i * cases.shape[1] + j]
    vertex, triangle = int(offset[0]), int(offset[1])
    for k in range(cases.shape[2]):
        case = int(cases[i, j, k])
        if case != 0 and case != 255:
            first_vertices[i, j, k] = vertex
            cuts = cut_axes(case)
            for axis in range(3):
                if cuts[axis] != 0:
                    edges[vertex] = wp.vec4i(i, j, k, axis)
                    vertex += 1
            if _begins_cell(cases, i, j, k):
                for position in range(starts[case], starts[case + 1], 3):
                    triangles[triangle] = wp.vec4i(i, j, k, position)
                    triangle += 1


@wp.kernel(enable_backward=False)
def _connect(
    cases: wp.array3d[wp.uint8],
    places: wp.array[wp.vec4i],
    first_vertices: wp.array3d[int],
    triangles: wp.array[wp.vec4i],
    indices: wp.array[int],
) -> None:
    index = wp.tid()
    triangle = triangles[index // 3]
    place = places[triangle[3] + index % 3]
    i, j, k = triangle[0] + place[0], triangle[1] + place[1], triangle[2] + place[2]
    cuts = cut_axes(int(cases[i, j, k]))
    indices[index] = first_vertices[i, j, k] + wp.where(place[3] > 0, cuts[0], 0) + wp.where(place[3] > 1, cuts[1], 0)


@wp.kernel
def _interpolate(
    field: wp.array3d[float],
    threshold: float,
    origin: wp.vec3,
    spacing: wp.vec3,
    edges: wp.array[wp.vec4i],
    vertices: wp.array[wp.vec3],
) -> None:
    edge = edges[wp.tid()]
    i, j, k = edge[0], edge[1], edge[2]
    step = unit_step(edge[3])
    fraction = crossing(field[i, j, k], field[i + step[0], j + step[1], k + step[2]], threshold)
    vertices[wp.tid()] = origin + wp.cw_mul(wp.vec3(wp.vec3i(i, j, k)) + fraction * wp.vec3(step), spacing)


def _topology(field: wp.array, threshold: float) -> tuple[wp.array, wp.array]:
    """The cut edges, and the indices of the triangles between them."""
    device, rows = field.device, field.shape[:2]
    launch, empty = discrete_launcher(device), functools.partial(wp.empty, device=device)
    cases, starts = classify(field, threshold), wp.array(_STARTS, device=device)
    offsets = wp.zeros(rows[0] * rows[1] + 1, wp.vec2l, device)
    launch(_count, rows, [cases, starts, offsets])
    vertex_count, triangle_count = running_totals(offsets)
    check_size(3 * triangle_count, "the surface's indices")
    edges, triangles = empty(vertex_count, wp.vec4i), empty(triangle_count, wp.vec4i)
    first_vertices, indices = empty(field.shape, int), empty(3 * triangle_count, int)
    launch(_list, rows, [cases, starts, offsets, first_vertices, edges, triangles])
    places = wp.array(_EDGE_PLACES, wp.vec4i, device=device)
    launch(_connect, indices.size, [cases, places, first_vertices, triangles, indices])
    return edges, indices


def _bound(name: str, value: Any, by_long_name: Any) -> Any:
    if value is not None and by_long_name is not None:
        raise TypeError(f"{name} and domain_bounds_{name}_corner are the same bound; give only one")
    return by_long_name if value is None else value


def _alias(name: str) -> property:
    return property(lambda self: getattr(self, name), lambda self, value: setattr(self, name, value))


class IsoSurfaceMarchingCubes(IsoSurfaceBase):
    """Triangle meshes of the levels of a field, by marching cubes. Gradients pass from the vertices to the field.

    In the tables, bit `c` of a case marks corner `c`. Its triangles face the marked corners, and are the edges
    `TRI_LOCAL_INDICES[CASE_TO_TRI_RANGE[case] : CASE_TO_TRI_RANGE[case + 1]]`, in threes.
    """

    __module__ = "treadle.geometry"

    CUBE_CORNER_OFFSETS = CORNERS
    EDGE_TO_CORNERS = EDGES
    CASE_TO_TRI_RANGE = CASE_STARTS
    TRI_LOCAL_INDICES = TRIANGLE_EDGES

    domain_bounds_lower_corner = _alias("lower")
    domain_bounds_upper_corner = _alias("upper")

    def __init__(
        self,
        nx: int,
        ny: int,
        nz: int,
        lower: Any = None,
        upper: Any = None,
        *,
        domain_bounds_lower_corner: Any = None,
        domain_bounds_upper_corner: Any = None,
    ) -> None:
        lower = _bound("lower", lower, domain_bounds_lower_corner)
        upper = _bound("upper", upper, domain_bounds_upper_corner)
        super().__init__(nx, ny, nz, lower=lower, upper=upper)

    def surface(self, field: wp.array, threshold: float) -> None:
        check_field(field, self)
        self.verts, self.indices = self.extract(field, threshold, lower=self.lower, upper=self.upper)

    @classmethod
    def extract(
        cls, field: wp.array, threshold: float = 0.0, *, lower: Any = None, upper: Any = None
    ) -> tuple[wp.array, wp.array]:
        check_field(field)
        refuse_capture(field.device, "marching cubes")
        origin, spacing = placement(field.shape, lower, upper)
        edges, indices = _topology(field, threshold)
        vertices = wp.empty(edges.size, wp.vec3, field.device, requires_grad=field.requires_grad)
        wp.launch(_interpolate, edges.size, [field, threshold, origin, spacing, edges], [vertices], device=field.device)
        return vertices, oriented(indices, spacing)

    @staticmethod
    def extract_surface_marching_cubes(
        field: wp.array,
        threshold: float = 0.0,
        domain_bounds_lower_corner: Any = None,
        domain_bounds_upper_corner: Any = None,
    ) -> tuple[wp.array, wp.array]:
        """Warp's other name for `extract`."""
        return IsoSurfaceMarchingCubes.extract(
            field, threshold, lower=domain_bounds_lower_corner, upper=domain_bounds_upper_corner
        )
