"""Against linear programming: convex shapes meet if some mean of one's corners is a mean of the other's."""

import itertools

import numpy as np
import pytest
from scipy.optimize import nnls

import treadle as wp
from treadle import geometry


def hulls_meet(first, second):
    matrix = np.block(
        [
            [first.T, -second.T],
            [np.ones(len(first)), np.zeros(len(second))],
            [np.zeros(len(first)), np.ones(len(second))],
        ]
    )
    return nnls(matrix, np.array([0.0, 0, 0, 1, 1]), maxiter=200)[1] < 1e-9


def meet_beyond_shared(a, b, shared):
    """Near the shared corners, on a lattice this coarse, a thousandth of the way out is as good as any distance."""
    if shared in (0, 3):
        return hulls_meet(a, b)
    rest = a[shared:]
    return hulls_meet(np.concatenate([rest, *(corner + (rest - corner) / 1024 for corner in a[:shared])]), b)


def has_area(triangles):
    return np.cross(triangles[:, 1] - triangles[:, 0], triangles[:, 2] - triangles[:, 0]).any(axis=1)


def lattice_points(seed, count):
    """So few places that shapes often touch, or lie in one plane or line."""
    points = np.random.default_rng(seed).integers(0, 4, (count, 6, 3)).astype(float)
    points[::3, :, 2] = points[::3, :, 0]
    return points


def test_boxes_against_shapes_that_may_be_flat(anywhere):
    @wp.kernel(enable_backward=False)
    def run(p: wp.array2d[wp.vec3], hits: wp.array2d[bool]):
        i = wp.tid()
        hits[i, 0] = geometry.intersect_aabb_aabb(wp.min(p[i, 0], p[i, 1]), wp.max(p[i, 0], p[i, 1]), p[i, 4], p[i, 5])
        hits[i, 1] = geometry.intersect_seg_aabb(p[i, 0], p[i, 1], p[i, 4], p[i, 5])
        hits[i, 2] = geometry.intersect_tri_aabb(p[i, 0], p[i, 1], p[i, 2], p[i, 4], p[i, 5])

    def corners(ends):
        return np.array(list(itertools.product(*ends.T)))

    points, hits = lattice_points(0, 900), wp.zeros((900, 3), bool)
    points[:, 4:].sort(axis=1)
    wp.launch(run, len(points), [wp.array(points, dtype=wp.vec3), hits])
    expected = [[hulls_meet(shape, corners(p[4:])) for shape in (corners(p[:2]), p[:2], p[:3])] for p in points]
    assert hits.numpy().tolist() == expected


def test_triangles_against_segments_and_their_neighbours(anywhere):
    @wp.kernel(enable_backward=False)
    def run(p: wp.array2d[wp.vec3], ids: wp.array2d[wp.vec3i], hits: wp.array2d[bool]):
        i = wp.tid()
        row = p[i]
        hits[i, 0] = geometry.intersect_seg_tri(*row[1:6])
        hits[i, 1] = geometry.intersect_tri_tri_self(*row[0:6], ids[i, 0], ids[i, 1])

    points, rng = lattice_points(1, 2000), np.random.default_rng(2)
    shared = rng.choice([0, 0, 1, 1, 2, 3], len(points))
    ids = np.tile(np.arange(6), (len(points), 1))
    for count, row in zip(shared, ids, strict=True):
        row[3 : 3 + count] = row[:count]
    points = np.take_along_axis(points, ids[:, :, None], axis=1)
    kept = has_area(points[:, :3]) & has_area(points[:, 3:])
    points, ids, shared = points[kept], ids[kept], shared[kept]
    neighbours = [meet_beyond_shared(p[:3], p[3:], count) for p, count in zip(points, shared, strict=True)]
    order = np.array([[*rng.permutation(3), *(3 + rng.permutation(3))] for _ in points])
    points, ids = np.take_along_axis(points, order[:, :, None], axis=1), np.take_along_axis(ids, order, axis=1)
    hits = wp.zeros((len(points), 2), bool)
    wp.launch(
        run, len(points), [wp.array(points, dtype=wp.vec3), wp.array(ids.reshape(-1, 2, 3), dtype=wp.vec3i), hits]
    )
    assert hits.numpy()[:, 0].tolist() == [hulls_meet(p[1:3], p[3:]) for p in points]
    assert hits.numpy()[:, 1].tolist() == neighbours


@pytest.mark.parametrize("vector", [wp.vec3, wp.vec3d])
def test_the_tolerance_is_a_height_times_twice_the_area(vector):
    floor = vector(0, 0, 0), vector(2, 0, 0), vector(0, 2, 0)
    above = [corner + vector(0, 0, 0.125) for corner in floor]
    assert [geometry.intersect_tri_tri(*floor, *above, tol=tol) for tol in (0.5, 0.501)] == [False, True]
    assert [geometry.intersect_seg_tri(*above[:2], *floor, tol) for tol in (0.5, 0.501)] == [False, True]
    assert geometry.intersect_seg_tri(vector(1, 0.5, 2e-7), vector(1, 0.5, 1), *floor)
    assert not geometry.intersect_seg_tri(vector(1, 0, -1), vector(1, 0, 1), floor[0], floor[1], floor[1])
