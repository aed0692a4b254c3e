"""Which triangles share an edge. Half-edge `3 * t + j` is the edge of triangle `t` that is opposite its corner `j`.

Half-edges are the triplets of a sparse matrix, with their lower end as the row and the higher as the column. Twins are
the only two in their place. The CPU finds them by marking the columns of each row, and a GPU by sorting.
"""

from __future__ import annotations

from typing import Any

import numpy as np

import treadle as wp
from treadle.geometry._arguments import MOST_ELEMENTS, check_array, check_size, whole_number
from treadle.geometry._discrete import discrete_launcher, unrecorded
from treadle.sparse._counting_sort import sort_by_row
from treadle.sparse._grouping import group
from treadle.sparse._rows import marking_stretches, stretch

_ALONE, _CROWDED = -1, -2
_MOST_NUMBERS_PER_CORNER = 4  # Grouping takes memory for each vertex, so a sparser numbering is closed up first.


@wp.kernel(enable_backward=False)
def _find_range(indices: wp.array2d[int], ends: wp.array[int]) -> None:
    corners = wp.vec3i(indices[wp.tid(), 0], indices[wp.tid(), 1], indices[wp.tid(), 2])
    wp.atomic_min(ends, 0, wp.min(corners))
    wp.atomic_max(ends, 1, wp.max(corners))


@wp.kernel(enable_backward=False)
def _list_ends(
    indices: wp.array2d[int], ends: wp.array[int], limit: int, lows: wp.array2d[int], highs: wp.array2d[int]
) -> None:
    """All edges of a mesh with a bad index are left out, so that the rest of a graph leaves it alone."""
    triangle, is_good = wp.tid(), ends[0] >= 0 and ends[1] < limit
    for corner in range(3):
        a, b = indices[triangle, (corner + 1) % 3], indices[triangle, (corner + 2) % 3]
        lows[triangle, corner], highs[triangle, corner] = wp.where(is_good, wp.min(a, b), -1), wp.max(a, b)
    assert is_good or triangle > 0, "a triangle has a vertex index that is out of range"


@wp.kernel(module="unique", module_options={"cpu_vectorize": False}, enable_backward=False)
def _pair_by_marking(
    bounds: wp.array[int], half_edges: wp.array[int], highs: wp.array[int], marks: wp.array2d[int], twins: wp.array[int]
) -> None:
    """A vertex's mark is the place of the first half-edge that led to it from the latest row."""
    places = marks[wp.tid()]
    first_row, stop = stretch(bounds.shape[0] - 1, marks.shape[0], wp.tid())
    for row in range(first_row, stop):
        begin = bounds[row]
        for place in range(begin, bounds[row + 1]):
            own = half_edges[place]
            high, twins[own] = highs[own], _ALONE
            if places[high] < begin:
                places[high] = place
                continue
            first = half_edges[places[high]]
            second, twins[first] = twins[first], _CROWDED
            if second == _ALONE and first // 3 != own // 3:
                twins[first], twins[own] = own, first
            elif second >= 0:
                twins[second] = _ALONE


@wp.kernel(enable_backward=False)
def _pair_groups(
    offsets: wp.array[int], starts: wp.array[int], half_edges: wp.array[int], twins: wp.array[int]
) -> None:
    edge = wp.tid()
    if edge < offsets[offsets.shape[0] - 1] and starts[edge + 1] - starts[edge] == 2:
        one, other = half_edges[starts[edge]], half_edges[starts[edge] + 1]
        if one // 3 != other // 3:
            twins[one], twins[other] = other, one


@wp.kernel(enable_backward=False)
def _split(twins: wp.array[int], neighbours: wp.array[int], edges: wp.array[int]) -> None:
    twin = twins[wp.tid()]
    neighbours[wp.tid()] = wp.where(twin < 0, -1, twin // 3)
    if edges:
        edges[wp.tid()] = wp.where(twin < 0, -1, twin % 3)


def check_triangles(indices: Any) -> None:
    check_array("indices", indices, wp.int32, 2)
    if indices.shape[1] != 3:
        raise ValueError(f"indices must have the shape (triangles, 3), got {indices.shape}")
    check_size(2 * indices.size, "the table of the triangles' edges")


def find_twins(indices: wp.array, vertex_count: int | None) -> wp.array:
    """For each half-edge, that of the one other triangle on its edge, or a negative number."""
    device, count = indices.device, indices.size
    if device.is_capturing and vertex_count is None:
        raise RuntimeError("in a graph, tri_tri_adjacency needs vertex_count")
    launch, twins = discrete_launcher(device), wp.full(count, _ALONE, int, device)
    if not count:
        return twins
    ends = wp.zeros(2, int, device)
    launch(_find_range, indices.shape[0], [indices, ends])
    if not device.is_capturing:
        low, high = ends.numpy().tolist()
        vertex_count = min(high + 1, MOST_ELEMENTS) if vertex_count is None else vertex_count
        if low < 0 or high >= vertex_count:
            raise IndexError(f"a triangle has the vertex {low if low < 0 else high}, but there are {vertex_count}")
        if high > _MOST_NUMBERS_PER_CORNER * count:
            ranks = np.unique(indices.numpy(), return_inverse=True)[1]
            return find_twins(wp.array(ranks.reshape(indices.shape), dtype=int, device=device), None)
        vertex_count = high + 1
    assert vertex_count is not None
    lows, highs = wp.empty(indices.shape, int, device), wp.empty(indices.shape, int, device)
    launch(_list_ends, indices.shape[0], [indices, ends, vertex_count, lows, highs])
    lows, highs = lows.flatten(), highs.flatten()
    if device.is_cpu and (parts := marking_stretches(count, vertex_count)):
        rows = unrecorded(sort_by_row, vertex_count, lows, lows, twins)
        launch(_pair_by_marking, parts, [*rows, highs, wp.full((parts, vertex_count), -1, int, device), twins])
    else:
        edges = unrecorded(group, vertex_count, vertex_count, lows, highs)
        launch(_pair_groups, count, [edges.offsets, edges.starts, edges.order, twins])
    return twins


def tri_tri_adjacency(
    indices: wp.array, vertex_count: int | None = None, return_neighbor_edge_indices: bool = True
) -> Any:
    """For each corner of each triangle, the triangle across the opposite edge, and that edge's number there.

    Both are -1 unless exactly two triangles share the edge. They need not face the same way.
    """
    check_triangles(indices)
    twins = find_twins(indices, None if vertex_count is None else whole_number("vertex_count", vertex_count, 0))
    neighbours = wp.empty(indices.shape, int, indices.device)
    edges = wp.empty_like(neighbours) if return_neighbor_edge_indices else None
    outputs = [neighbours.flatten(), None if edges is None else edges.flatten()]
    discrete_launcher(indices.device)(_split, twins.size, [twins, *outputs])
    return neighbours if edges is None else (neighbours, edges)


@wp.func
def find_triangle_neighbor_edge_index(triangle_neighbors: wp.array2d[int], triangle: int, neighbor: int) -> int:
    """The edge of `triangle` that has `neighbor` across it, or -1."""
    found = -1
    for edge in range(2, -1, -1):
        found = wp.where(triangle_neighbors[triangle, edge] == neighbor, edge, found)
    return found
