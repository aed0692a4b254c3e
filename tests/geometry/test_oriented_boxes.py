import itertools

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.spatial.transform import Rotation

import treadle as wp
from treadle.geometry import OBBMeasureType, _oriented_boxes, oriented_bounding_box, oriented_bounding_boxes

QUICK = {"num_samples": 64, "num_refine_samples": 16, "num_spin_samples": 8}


def brick(seed, sides, count=40):
    """Its corners, and points inside that mislead the principal axes."""
    rng = np.random.default_rng(seed)
    points = np.concatenate([list(itertools.product((0, 1), repeat=3)), rng.random((count, 1)).repeat(3, axis=1)])
    return (Rotation.from_quat(rng.normal(size=4)).apply(points * sides) + rng.normal(size=3)).astype(np.float32)


def fit(points, *args, **keywords):
    return [each.numpy()[0] for each in oriented_bounding_box(wp.array(points, dtype=wp.vec3), *args, **keywords)]


def assert_tight(points, transform, sides):
    local = Rotation.from_quat(transform[3:]).inv().apply(points - transform[:3])
    assert_allclose([-local.min(axis=0), local.max(axis=0)], [sides / 2] * 2, atol=1e-5)


def test_a_graph_recovers_a_brick(anywhere):
    points = wp.zeros(48, wp.vec3)
    with wp.ScopedCapture() as capture:
        results = oriented_bounding_box(points, **QUICK | {"num_refine_samples": 48})
    points.assign(cloud := brick(0, (3, 2, 1)))
    wp.capture_launch(capture.graph)
    transform, sides, volume = (each.numpy()[0] for each in results)
    assert_tight(cloud, transform, sides)
    assert_allclose([*sorted(sides), volume], [1, 2, 3, 6], rtol=0.02)


@pytest.mark.parametrize("measure", OBBMeasureType)
def test_no_random_orientation_does_better(measure):
    def measures(sides):
        return [sides.prod(-1), 2 * (sides * np.roll(sides, 1, -1)).sum(-1), sides.sum(-1) / 2][measure]

    rng = np.random.default_rng(1)
    points = rng.normal(size=(9, 3)) * (3, 1, 0.5)
    transform, sides, size = fit(points, measure)
    assert_tight(points, transform, sides)
    assert size == pytest.approx(measures(sides), rel=1e-6)
    assert size <= measures(np.ptp(points @ Rotation.from_quat(rng.normal(size=(20000, 4))).as_matrix(), axis=1)).min()


def test_flat_sets_get_a_tight_outline_and_one_point_its_place():
    assert_allclose(sorted(fit(brick(2, (3, 2, 0)))[1]), [0, 2, 3], atol=0.01)
    assert [each.tolist() for each in fit([[1, 2, 3]], **QUICK)] == [[1, 2, 3, 0, 0, 0, 1], [0, 0, 0], 0]


def test_a_box_holds_the_points_that_the_search_skips():
    points = np.random.default_rng(3).normal(size=(5001, 3))
    assert_tight(points, *fit(points, max_search_points=7, **QUICK)[:2])


def test_a_batch_in_groups_gives_each_set_its_own_box(monkeypatch):
    monkeypatch.setattr(_oriented_boxes, "_ORIENTATIONS_AT_ONCE", 256)
    sets = [brick(n, (1, 2, n + 1), count) for n, count in enumerate((0, 3000, 5, 70, 1))]
    offsets = wp.array(np.cumsum([0, *map(len, sets)]), dtype=int)
    found = oriented_bounding_boxes(wp.array(np.concatenate(sets), dtype=wp.vec3), offsets, **QUICK)
    for n, points in enumerate(sets):
        assert [each.numpy()[n].tolist() for each in found] == [each.tolist() for each in fit(points, **QUICK)]


def test_sets_that_are_empty_out_of_range_or_not_finite_get_no_box():
    points = wp.array([[0, 0, 0], [1, 1, 1], [0, np.nan, 0], [2, 2, 2]], dtype=wp.vec3)
    _, sides, sizes = oriented_bounding_boxes(points, wp.array([0, 2, 2, 4, 9], dtype=int), validate=False, **QUICK)
    assert np.isfinite(sizes.numpy()).tolist() == [True, False, False, False] and np.isnan(sides.numpy()[1:]).all()


def test_the_spiral_leaves_no_large_gap():
    spiral = np.array([wp.geometry.super_fibonacci(i, 300) for i in range(300)])
    assert_allclose(np.linalg.norm(spiral, axis=1), 1, atol=1e-6)
    others = Rotation.from_quat(np.random.default_rng(4).normal(size=(3000, 4))).as_quat()
    assert np.degrees(2 * np.arccos(abs(others @ spiral.T).max(axis=1).min())) < 36  # 300 random ones leave about 45.


@pytest.mark.parametrize(
    ("offsets", "keywords", "message"),
    [
        ([0], {}, "at least 2"),
        ([0, 2, 2, 4], {}, "set 1 goes from 2 to 2"),
        ([0, 5], {}, "within the 4 points"),
        ([0, 4], {"num_samples": 8.0}, "num_samples must be an integer"),
        ([0, 4], {"num_samples": 2**30}, "the limit is"),
        ([0, 4], {"measure_type": 3}, "OBBMeasureType"),
    ],
)
def test_misuse_is_named(offsets, keywords, message):
    with pytest.raises(ValueError, match=message):
        oriented_bounding_boxes(wp.zeros(4, wp.vec3), wp.array(offsets, dtype=int), **keywords)
