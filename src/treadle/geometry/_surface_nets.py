"""Surface nets, as the manifold dual of marching cubes: a vertex for each loop of a cell, a quad for each cut edge.

A loop that crosses an ambiguous face twice would, with such a loop on the other side, put two edges of the mesh
between one pair of vertices. Those two cells take their complementary cases, which part the loops at that face.

As in marching cubes, rows of cells count and then list their outputs, and the costly work has a thread for each output.
"""

from __future__ import annotations

import functools
import itertools
from typing import Any, Literal

import numpy as np

import treadle as wp
from treadle.geometry._arguments import check_size, refuse_capture
from treadle.geometry._cube_cases import CORNERS, EDGE_PLACES, EDGES, loops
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

_Topology = Literal["triangle", "quad"]
_QUAD_CORNERS = {"triangle": (0, 1, 2, 0, 2, 3), "quad": (0, 1, 2, 3)}

# A set of edges is a mask of 12 bits. Face `2 * axis + side` has these.
_FACE_EDGES = tuple(
    sum(1 << edge for edge, ends in enumerate(EDGES) if all(CORNERS[end][axis] == side for end in ends))
    for axis, side in itertools.product(range(3), range(2))
)


@functools.cache
def _case_tables() -> tuple[np.ndarray, np.ndarray]:
    """For each case, the edges of up to four loops, and the face that one of them crosses twice, or -1."""
    masks, pinches = np.zeros((256, 4), np.int32), np.full(256, -1, np.int32)
    for case in range(256):
        for n, loop in enumerate(loops(case)):
            masks[case, n] = mask = sum(1 << edge for edge in loop)
            for face, edges in enumerate(_FACE_EDGES):
                if mask & edges == edges:
                    pinches[case] = face
    return masks, pinches


@functools.cache
def _rings(topology: _Topology) -> np.ndarray:
    """For a rising and a falling edge along each axis: the cells of its quad, and the edge's bit in each."""
    rings = []
    for axis in range(3):
        u, v = np.eye(3, dtype=int)[[(axis + 1) % 3, (axis + 2) % 3]]
        backs = np.roll([0 * u, u, u + v, v], -(axis == 2), axis=0)  # The roll picks Warp's diagonal.
        ring = np.array([(*back, EDGE_PLACES.index((CORNERS.index(tuple(back)), axis))) for back in backs], np.int32)
        rings += [each[list(_QUAD_CORNERS[topology])] for each in (ring, ring[::-1])]
    return np.array(rings)


@wp.func
def _patches(
    cases: wp.array3d[wp.uint8], masks: wp.array[wp.vec4i], pinches: wp.array[int], cell: wp.vec3i
) -> wp.vec4i:
    """The edges of each loop of a cell. A loop on the border alone has no quad, and gives zero."""
    case, last = int(cases[cell[0], cell[1], cell[2]]), wp.vec3i(cases.shape[0], cases.shape[1], cases.shape[2])
    last -= wp.vec3i(2)
    face = pinches[case]
    if face >= 0:
        beyond = wp.max(wp.min(cell + unit_step(face >> 1) * (2 * (face & 1) - 1), last), wp.vec3i())
        if pinches[int(cases[beyond[0], beyond[1], beyond[2]])] == face ^ 1:
            case ^= 255
    border = 0
    for axis in range(3):
        border |= wp.where(cell[axis] == 0, wp.static(_FACE_EDGES[2 * axis]), 0)
        border |= wp.where(cell[axis] == last[axis], wp.static(_FACE_EDGES[2 * axis + 1]), 0)
    patches = masks[case]
    for n in range(4):
        patches[n] = wp.where(patches[n] & ~border == 0, 0, patches[n])
    return patches


@wp.func
def _quad_axes(case: int, i: int, j: int, k: int) -> wp.vec3i:
    """1 for each axis whose edge from corner 0 is cut, and has four cells around it."""
    return wp.cw_mul(cut_axes(case), wp.vec3i(int(j > 0 and k > 0), int(i > 0 and k > 0), int(i > 0 and j > 0)))


@wp.kernel(enable_backward=False)
def _count(
    cases: wp.array3d[wp.uint8], masks: wp.array[wp.vec4i], pinches: wp.array[int], counts: wp.array[wp.vec2l]
) -> None:
    i, j = wp.tid()
    total = wp.vec2l()
    for k in range(cases.shape[2] - 1):
        case = int(cases[i, j, k])
        if case != 0 and case != 255:
            for patch in _patches(cases, masks, pinches, wp.vec3i(i, j, k)):
                total[0] += wp.int64(patch != 0)
            axes = _quad_axes(case, i, j, k)
            total[1] += wp.int64(axes[0] + axes[1] + axes[2])
    counts[i * (cases.shape[1] - 1) + j + 1] = total


@wp.kernel(enable_backward=False)
def _list(
    cases: wp.array3d[wp.uint8],
    masks: wp.array[wp.vec4i],
    pinches: wp.array[int],
    offsets: wp.array[wp.vec2l],
    first_vertices: wp.array3d[int],
    patches: wp.array[wp.vec4i],
    quads: wp.array[wp.vec4i],
) -> None:
    """A patch is a cell and a set of edges; a quad is a node and a row of `_rings`."""
    i, j = wp.tid()
    offset = offsets[i * (cases.shape[1] - 1) + j]
    vertex, quad = int(offset[0]), int(offset[1])
    for k in range(cases.shape[2] - 1):
        case = int(cases[i, j, k])
        if case != 0 and case != 255:
            first_vertices[i, j, k] = vertex
            for patch in _patches(cases, masks, pinches, wp.vec3i(i, j, k)):
                if patch != 0:
                    patches[vertex] = wp.vec4i(i, j, k, patch)
                    vertex += 1
            axes = _quad_axes(case, i, j, k)
            for axis in range(3):
                if axes[axis] != 0:
                    quads[quad] = wp.vec4i(i, j, k, 2 * axis + (case & 1))
                    quad += 1


@wp.kernel(enable_backward=False)
def _connect(
    rings: wp.array2d[wp.vec4i],
    first_vertices: wp.array3d[int],
    patches: wp.array[wp.vec4i],
    quads: wp.array[wp.vec4i],
    indices: wp.array[int],
) -> None:
    quad = quads[wp.tid()]
    for corner in range(rings.shape[1]):
        back = rings[quad[3], corner]
        vertex = first_vertices[quad[0] - back[0], quad[1] - back[1], quad[2] - back[2]]
        while patches[vertex][3] >> back[3] & 1 == 0:
            vertex += 1
        indices[wp.tid() * rings.shape[1] + corner] = vertex


@wp.kernel
def _average(
    field: wp.array3d[float],
    threshold: float,
    origin: wp.vec3,
    spacing: wp.vec3,
    patches: wp.array[wp.vec4i],
    vertices: wp.array[wp.vec3],
) -> None:
    patch = patches[wp.tid()]
    i, j, k = patch[0], patch[1], patch[2]
    values = wp.types.vector(length=8, dtype=float)
    for corner in range(8):
        offset = wp.static(wp.vec3i(CORNERS[corner]))
        values[corner] = field[i + offset[0], j + offset[1], k + offset[2]]
    total = wp.vec3()
    for edge in range(12):
        if patch[3] >> edge & 1 != 0:
            fraction = crossing(values[wp.static(EDGES[edge][0])], values[wp.static(EDGES[edge][1])], threshold)
            total += wp.static(wp.vec3(CORNERS[EDGES[edge][0]]))
            total[wp.static(EDGE_PLACES[edge][1])] += fraction
    inside = total / float(wp.bit_count(patch[3]))
    vertices[wp.tid()] = origin + wp.cw_mul(wp.vec3(wp.vec3i(i, j, k)) + inside, spacing)


def _topology(field: wp.array, threshold: float, topology: _Topology) -> tuple[wp.array, wp.array]:
    """The patches, and the indices of the faces between them."""
    device, rows = field.device, (field.shape[0] - 1, field.shape[1] - 1)
    launch, empty = discrete_launcher(device), functools.partial(wp.empty, device=device)
    masks, pinches = _case_tables()
    cells = [classify(field, threshold), wp.array(masks, wp.vec4i, device=device), wp.array(pinches, device=device)]
    offsets, rings = (
        wp.zeros(rows[0] * rows[1] + 1, wp.vec2l, device),
        wp.array(_rings(topology), wp.vec4i, device=device),
    )
    launch(_count, rows, [*cells, offsets])
    vertex_count, quad_count = running_totals(offsets)
    check_size(rings.shape[1] * quad_count, "the surface's indices")
    patches, quads = empty(vertex_count, wp.vec4i), empty(quad_count, wp.vec4i)
    first_vertices, indices = empty(field.shape, int), empty(rings.shape[1] * quad_count, int)
    launch(_list, rows, [*cells, offsets, first_vertices, patches, quads])
    launch(_connect, quad_count, [rings, first_vertices, patches, quads, indices])
    return patches, indices


def _check_topology(topology: Any) -> None:
    if topology not in tuple(_QUAD_CORNERS):
        raise ValueError(f"topology must be 'triangle' or 'quad', got {topology!r}")


class IsoSurfaceNets(IsoSurfaceBase):
    """Meshes of the levels of a field, with a vertex for each sheet that passes through a cell.

    `topology` is "triangle" or "quad". Gradients pass from the vertices to the field.
    """

    __module__ = "treadle.geometry"

    def __init__(
        self, nx: int, ny: int, nz: int, *, lower: Any = None, upper: Any = None, topology: _Topology = "triangle"
    ) -> None:
        _check_topology(topology)
        super().__init__(nx, ny, nz, lower=lower, upper=upper)
        self.topology = topology

    def surface(self, field: wp.array, threshold: float) -> None:
        check_field(field, self)
        self.verts, self.indices = self.extract(
            field, threshold, lower=self.lower, upper=self.upper, topology=self.topology
        )

    @classmethod
    def extract(
        cls,
        field: wp.array,
        threshold: float = 0.0,
        *,
        lower: Any = None,
        upper: Any = None,
        topology: _Topology = "triangle",
    ) -> tuple[wp.array, wp.array]:
        check_field(field)
        _check_topology(topology)
        refuse_capture(field.device, "surface nets")
        origin, spacing = placement(field.shape, lower, upper)
        patches, indices = _topology(field, threshold, topology)
        vertices = wp.empty(patches.size, wp.vec3, field.device, requires_grad=field.requires_grad)
        wp.launch(_average, patches.size, [field, threshold, origin, spacing, patches], [vertices], device=field.device)
        return vertices, oriented(indices, spacing)
