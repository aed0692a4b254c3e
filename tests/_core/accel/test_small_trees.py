"""Trees that are built in one launch, and the one allocation of any tree."""

import gc

import numpy as np
import pytest

import treadle as wp
from treadle._core.accel.tree import Tree


def triangles(count):
    rng = np.random.default_rng(count)
    return (rng.random((count, 1, 3)) + 0.1 * rng.random((count, 3, 3))).astype(np.float32)


def vectors(values):
    return wp.array(values.reshape(-1, 3), dtype=wp.vec3, device="cpu")


def mesh_of(count, **options):
    indices = wp.array(np.arange(3 * count).repeat(2), dtype=int, device="cpu")[::2]
    return wp.Mesh(vectors(triangles(count)), indices, **options)


def bvh_of(count, **options):
    return wp.Bvh(vectors(triangles(count).min(1)), vectors(triangles(count).max(1)), **options)


def contents(made):
    """Of the tables that queries read, without the room for more nodes."""
    tables = getattr(made, "_tree", made).tables
    used = tables.tasks.list()[1].size
    by_node = [tables.nodes, tables.first_items, tables.dipoles]
    by_item = [tables.links, tables.boxes, tables.triangles]
    return [table.numpy()[:used].tobytes() for table in by_node] + [table.numpy().tobytes() for table in by_item]


@pytest.mark.parametrize("count", [1, 2, 9, 100, 2047])
@pytest.mark.parametrize(
    ("make", "options"),
    [(mesh_of, {}), (mesh_of, {"support_winding_number": True}), (bvh_of, {}), (bvh_of, {"leaf_size": 4})],
)
def test_one_launch_builds_the_same_tree_as_several(make, options, count, monkeypatch):
    at_once = make(count, **options)
    monkeypatch.setattr(Tree, "is_built_at_once", lambda *_: False)
    assert contents(at_once) == contents(make(count, **options))


@pytest.mark.parametrize("make", [mesh_of, bvh_of])
def test_a_small_tree_takes_one_launch_which_is_set_up_once(make, monkeypatch):
    monkeypatch.setattr("treadle._core.accel.tree._builders", {})
    kernels, launch = [], wp.launch
    monkeypatch.setattr(wp, "launch", lambda *args, **options: (kernels.append(args[0]), launch(*args, **options)))
    make(100)
    assert len(kernels) == 1
    make(90)
    assert len(kernels) == 1


@pytest.mark.parametrize("index", [-1, -(2**31), 3, 2**31 - 1])
@pytest.mark.parametrize("constructor", ["sah", "lbvh"])
def test_either_builder_names_the_face_with_a_bad_index(index, constructor):
    indices = wp.array([0, 1, 2, 0, index, 1], dtype=int, device="cpu")
    with pytest.raises(ValueError, match=f"face 1 of a Mesh has the index {index}, with only 3 points"):
        wp.Mesh(vectors(triangles(1)), indices, bvh_constructor=constructor)


def test_a_tape_sees_a_small_tree_rebuilt():
    @wp.kernel
    def add_found(tree: wp.uint64, weights: wp.array[float], total: wp.array[float]):
        for box in wp.bvh_query_aabb(tree, wp.vec3(-0.5), wp.vec3(0.5)):
            total[0] += weights[box]

    corners = vectors(np.array([[0.0] * 3, [5.0] * 3]))
    tree, weights, total = wp.Bvh(corners, corners), *(wp.ones(n, device="cpu", requires_grad=True) for n in (2, 1))
    with wp.Tape() as tape:
        wp.launch(add_found, 1, [tree.id, weights, total], device="cpu")
    corners.assign(corners.numpy()[::-1].copy())
    tree.rebuild()
    tape.backward(total)
    assert weights.grad.list() == [1.0, 0.0]


def test_the_tracker_sees_a_tree_come_and_go():
    reports, corners = [], vectors(triangles(100)[:, 0])
    with wp.ScopedMemoryTracker(report_func=reports.append) as tracker:
        tree = wp.Bvh(corners, corners)
        tracker.report()
        del tree
        gc.collect()
    assert ["tree[100]" in report for report in reports] == [True, False]
