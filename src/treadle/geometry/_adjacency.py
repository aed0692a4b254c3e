"""Which triangles share an edge. Half-edge `3 * t + j` is the edge of triangle `t` that is opposite its corner `j`.

Sorting the half-edges by their ends puts twins side by side, in a time that does not depend on the vertices' degrees.
"""

from __future__ import annotations

from typing import Any

import treadle as wp
from treadle.geometry._arguments import check_array, check_size, whole_number
from treadle.geometry._discrete import discrete_launcher, sort_pairs


@wp.kernel(enable_backward=False)
def _find_range(indices: wp.array2d[int], ends: wp.array[int]) -> None:
    corners = wp.vec3i(indices[wp.tid(), 0], indices[wp.tid(), 1], indices[wp.tid(), 2])
    wp.atomic_min(ends, 0, wp.min(corners))
    wp.atomic_max(ends, 1, wp.max(corners))


@wp.kernel(enable_backward=False)
def _edge_keys(
    indices: wp.array2d[int], vertex_count: int, keys: wp.array[wp.int64], half_edges: wp.array[int]
) -> None:
    half_edge = wp.tid()
    a, b = indices[half_edge // 3, (half_edge + 1) % 3], indices[half_edge // 3, (half_edge + 2) % 3]
    assert a >= 0 and a < vertex_count, "a triangle has a vertex index that is out of range"
    keys[half_edge] = wp.int64(wp.min(a, b)) * wp.int64(vertex_count) + wp.int64(wp.max(a, b))
    half_edges[half_edge] = half_edge


@wp.func
def _is_pair(keys: wp.array[wp.int64], count: int, first: int) -> bool:
    """Whether a run of exactly two keys begins here."""
    if first < 0 or first + 1 >= count or keys[first] != keys[first + 1]:
        return False
    return (first == 0 or keys[first - 1] != keys[first]) and (first + 2 == count or keys[first + 2] != keys[first])


@wp.kernel(enable_backward=False)
def _pair_up(
    keys: wp.array[wp.int64], half_edges: wp.array[int], ends: wp.array[int], limit: int, twins: wp.array[int]
) -> None:
    """A mesh with a bad index gets no twins, so that the rest of a graph leaves it alone."""
    n = wp.tid()
    step = int(_is_pair(keys, twins.shape[0], n)) - int(_is_pair(keys, twins.shape[0], n - 1))
    own, other = half_edges[n], half_edges[n + step]
    twins[own] = wp.where(own // 3 == other // 3 or ends[0] < 0 or ends[1] >= limit, -1, other)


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
    """For each half-edge, that of the one other triangle on its edge, or -1."""
    device, count = indices.device, indices.size
    if device.is_capturing and vertex_count is None:
        raise RuntimeError("in a graph, tri_tri_adjacency needs vertex_count")
    launch, twins = discrete_launcher(device), wp.empty(count, int, device)
    if not count:
        return twins
    ends = wp.zeros(2, int, device)
    launch(_find_range, indices.shape[0], [indices, ends])
    if not device.is_capturing:
        low, high = ends.numpy().tolist()
        vertex_count = min(high + 1, 2**31 - 1) if vertex_count is None else vertex_count
        if low < 0 or high >= vertex_count:
            raise IndexError(f"a triangle has the vertex {low if low < 0 else high}, but there are {vertex_count}")
    assert vertex_count is not None
    keys, half_edges = wp.empty(2 * count, wp.int64, device), wp.empty(2 * count, int, device)
    launch(_edge_keys, count, [indices, vertex_count, keys, half_edges])
    sort_pairs(keys, half_edges, vertex_count**2)
    launch(_pair_up, count, [keys, half_edges, ends, vertex_count, twins])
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
