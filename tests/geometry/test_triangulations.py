import numpy as np
import pytest
from scipy.spatial import Delaunay

import treadle as wp
from treadle.geometry import delaunay_edge_flip, find_triangle_neighbor_edge_index, tri_tri_adjacency


def areas(points, triangles):
    return np.linalg.det(points[triangles[:, 1:]] - points[triangles[:, :1]]) / 2


def stretched_mesh(count=300):
    """Points, and triangles that would be Delaunay if the points were squeezed."""
    points = np.random.default_rng(0).random((count, 2)).astype(np.float32)
    return points, Delaunay(points * [1, 30]).simplices


def as_set(triangles):
    return {frozenset(each) for each in triangles.tolist()}


def test_neighbours_are_those_of_qhull_whichever_way_triangles_face(anywhere):
    mesh = Delaunay(np.random.default_rng(1).random((100, 2)))
    triangles, expected = mesh.simplices.copy(), mesh.neighbors.copy()
    triangles[::3], expected[::3] = triangles[::3, ::-1], expected[::3, ::-1]
    neighbours, edges = (each.numpy() for each in tri_tri_adjacency(wp.array(triangles, dtype=int)))
    assert (neighbours == expected).all() and ((edges < 0) == (expected < 0)).all()
    assert (neighbours[neighbours, edges] == np.arange(len(triangles))[:, None])[expected >= 0].all()


def test_an_edge_of_three_triangles_has_no_neighbours_and_no_triangles_are_fine():
    @wp.kernel
    def look_up(neighbours: wp.array2d[int], out: wp.array[int]):
        out[wp.tid()] = find_triangle_neighbor_edge_index(neighbours, 0, wp.tid())

    triangles = wp.array([[0, 1, 2], [1, 0, 3], [0, 1, 4], [5, 2, 1], [6, 6, 7]], dtype=int)
    neighbours, found = tri_tri_adjacency(triangles, 8, return_neighbor_edge_indices=False), wp.zeros(4, int)
    assert neighbours.numpy().tolist() == [[3, -1, -1], [-1] * 3, [-1] * 3, [0, -1, -1], [-1] * 3]
    wp.launch(look_up, 4, [neighbours, found])
    assert found.list() == [-1, -1, -1, 0]
    nothing = wp.zeros((0, 3), int)
    assert tri_tri_adjacency(nothing)[1].shape == (0, 3) and delaunay_edge_flip(
        wp.zeros(0, wp.vec2), nothing
    ).list() == [0]


def test_flips_in_a_graph_reach_the_triangulation_of_qhull(anywhere):
    points, triangles = stretched_mesh()
    positions, indices = wp.array(points, dtype=wp.vec2), wp.array(triangles, dtype=int)
    with wp.ScopedCapture() as capture:
        flips = delaunay_edge_flip(positions, indices)
    assert (indices.numpy() == triangles).all()
    wp.capture_launch(capture.graph)
    assert as_set(indices.numpy()) == as_set(Delaunay(points).simplices) and flips.list()[0] > 300
    assert areas(points, indices.numpy()).min() > 0
    wp.capture_launch(capture.graph)
    assert flips.list() == [0]


def test_points_on_one_circle_stay_and_a_regular_grid_needs_one_pass():
    nodes = np.arange(400).reshape(20, 20)
    a, b, c, d = (each.ravel() for each in (nodes[:-1, :-1], nodes[1:, :-1], nodes[1:, 1:], nodes[:-1, 1:]))
    indices = wp.array(np.concatenate([np.stack([a, b, c], 1), np.stack([a, c, d], 1)]), dtype=int)
    points = np.stack(np.divmod(nodes.ravel(), 20), axis=1)
    assert delaunay_edge_flip(wp.array(points * 0.1 + 7, dtype=wp.vec2), indices).list() == [0]
    assert delaunay_edge_flip(wp.array(points @ [[1, 0.1], [0, 1]], dtype=wp.vec2), indices, max_passes=1).list() == [
        361
    ]


@pytest.mark.parametrize(
    ("keywords", "flips"),
    [({}, 1), ({"area_epsilon": 2.9}, 1), ({"area_epsilon": 3.0}, 0), ({"ref_positions": [0, 1, 1, 1, 0, 0, 0, 2]}, 0)],
)
def test_a_flip_must_leave_enough_area(keywords, flips):
    positions, indices = wp.array([[-3, 0], [3, 0], [0, 1], [0, -1]], wp.vec2), wp.array([[0, 1, 2], [1, 0, 3]], int)
    keywords = {k: wp.array(np.reshape(v, (4, 2)), wp.vec2) if isinstance(v, list) else v for k, v in keywords.items()}
    assert delaunay_edge_flip(positions, indices, **keywords).list() == [flips]


@pytest.mark.parametrize("index", [-1, 30])
def test_a_bad_index_changes_nothing_even_in_a_graph(index):
    points, triangles = stretched_mesh(30)
    triangles[-1, 1] = index
    positions, indices = wp.array(points, dtype=wp.vec2), wp.array(triangles, dtype=int)
    with pytest.raises(IndexError, match=f"vertex {index}, but there are 30"):
        delaunay_edge_flip(positions, indices)
    with wp.ScopedCapture() as capture:
        delaunay_edge_flip(positions, indices)
    with pytest.raises(AssertionError, match="out of range"):
        wp.capture_launch(capture.graph)
    assert (indices.numpy() == triangles).all()


@pytest.mark.parametrize(
    ("keywords", "error", "message"),
    [
        (lambda: {"max_passes": 0}, ValueError, "max_passes"),
        (lambda: {"area_epsilon": np.nan}, ValueError, "area_epsilon"),
        (lambda: {"indices": wp.zeros((1, 4), int)}, ValueError, "triangles, 3"),
        (lambda: {"positions": wp.zeros(3, wp.vec3)}, TypeError, "vec2"),
        (lambda: {"ref_positions": wp.zeros(2, wp.vec2)}, ValueError, "3 positions, but 2"),
    ],
)
def test_misuse_is_named(keywords, error, message):
    with pytest.raises(error, match=message):
        delaunay_edge_flip(**{"positions": wp.zeros(3, wp.vec2), "indices": wp.zeros((1, 3), int)} | keywords())


def test_the_numbers_of_vertices_may_lie_far_apart():
    mesh = Delaunay(np.random.default_rng(2).random((20, 2)))
    neighbours, _ = tri_tri_adjacency(wp.array(mesh.simplices * 10**8, dtype=int))
    assert (neighbours.numpy() == mesh.neighbors).all()


def test_neighbours_in_a_soup_of_triangles(anywhere):
    triangles, edges = np.random.default_rng(3).integers(0, 12, (60, 3)), {}
    for (triangle, corner), _ in np.ndenumerate(triangles):
        edges.setdefault(frozenset(np.delete(triangles[triangle], corner)), []).append((triangle, corner))
    expected = np.full((60, 3), -1)
    for one, other in (pair for pair in edges.values() if len(pair) == 2 and pair[0][0] != pair[1][0]):
        expected[one], expected[other] = other[0], one[0]
    assert (tri_tri_adjacency(wp.array(triangles, dtype=int))[0].numpy() == expected).all()
