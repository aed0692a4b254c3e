import itertools

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.spatial import ConvexHull
from scipy.spatial.transform import Rotation

import treadle as wp
from treadle.geometry import SweptVolumeSignMode as Mode
from treadle.geometry import swept_volume_bounds, swept_volume_field, swept_volume_mesh, swept_volume_sdf

HALF_SIDES = np.array([[0.9, 0.5, 0.3], [0.2, 0.3, 0.4]])
TILT = Rotation.from_rotvec([0.3, 0.5, 0.4])  # So that a mesh is not its own bounding box.
RNG = np.random.default_rng(0)
POSES = np.concatenate(
    [RNG.normal(size=(2, 5, 3)) / 2, Rotation.from_quat(RNG.normal(size=(10, 4))).as_quat().reshape(2, 5, 4)], -1
)
CORNERS = [TILT.apply(list(itertools.product(*zip(-half, half, strict=True)))) for half in HALF_SIDES]


def bricks(**keywords):
    meshes = []
    for corners in CORNERS:
        faces = [face if np.linalg.det(corners[face]) > 0 else face[::-1] for face in ConvexHull(corners).simplices]
        meshes.append(wp.Mesh(wp.array(corners, dtype=wp.vec3), wp.array(np.ravel(faces), dtype=int), **keywords))
    return meshes


def distances(points, is_signed=True):
    found = []
    for half, poses in zip(HALF_SIDES, POSES, strict=True):
        for pose in poses:
            beyond = abs((Rotation.from_quat(pose[3:]) * TILT).inv().apply(points - pose[:3])) - half
            found.append(np.linalg.norm(np.maximum(beyond, 0), axis=1) + np.minimum(beyond.max(axis=1), 0))
    return np.min(found if is_signed else np.abs(found), axis=0)


def nodes(field, lower, upper):
    return np.stack(np.meshgrid(*map(np.linspace, lower, upper, field.shape), indexing="ij"), axis=-1).reshape(-1, 3)


def test_the_field_is_the_least_distance_over_all_poses():
    field, lower, upper = swept_volume_field(bricks(support_winding_number=True), POSES, 0.2)
    assert_allclose(np.subtract(upper, lower) / np.subtract(field.shape, 1), 0.2, rtol=1e-5)
    assert_allclose(field.numpy().ravel(), distances(nodes(field, lower, upper)), atol=1e-5)


def test_a_graph_samples_the_poses_of_each_replay(anywhere):
    meshes, poses = bricks(), wp.array(POSES[:, [0] * 5], dtype=wp.transform)
    with wp.ScopedCapture() as capture:
        found = swept_volume_field(
            meshes, poses, resolution=(5, 6, 7), lower=[-0.4] * 3, upper=[0.5] * 3, sign_mode=Mode.NO_SIGN
        )
    poses.assign(POSES.astype(np.float32))
    wp.capture_launch(capture.graph)
    assert_allclose(found[0].numpy().ravel(), distances(nodes(*found), False), atol=1e-5)


def test_a_kernel_asks_for_single_points():
    @wp.kernel
    def sample(ids: wp.array[wp.uint64], poses: wp.array2d[wp.transform], at: wp.array[wp.vec3], out: wp.array[float]):
        out[wp.tid()] = swept_volume_sdf(at[wp.tid()], ids, poses, 0.5, Mode.PARITY)

    meshes, points, out = bricks(), np.random.default_rng(1).normal(size=(99, 3)), wp.zeros(99)
    ids = wp.array([mesh.id for mesh in meshes], dtype=wp.uint64)
    wp.launch(sample, 99, [ids, wp.array(POSES, dtype=wp.transform), wp.array(points, dtype=wp.vec3), out])
    assert_allclose(out.numpy(), np.minimum(distances(points), 0.5), atol=1e-5)


def test_the_mesh_of_a_raised_level_is_closed_and_the_bounds_hold_every_pose():
    meshes = bricks()
    mesh = swept_volume_mesh(meshes, POSES, resolution=(30, 31, 32), threshold=1, sign_mode=Mode.NORMAL)
    vertices, indices = (each.numpy() for each in mesh)
    assert_allclose(distances(vertices), 1, atol=0.06)
    assert len(vertices) - len(indices) / 6 == 2
    boxes = [list(itertools.product(*zip(each.min(0), each.max(0), strict=True))) for each in CORNERS]
    moved = [Rotation.from_quat(pose[3:]).apply(boxes[m]) + pose[:3] for m in range(2) for pose in POSES[m]]
    assert_allclose(
        swept_volume_bounds(meshes, POSES, 0.5), [np.min(moved, (0, 1)) - 0.5, np.max(moved, (0, 1)) + 0.5], atol=1e-5
    )


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"meshes": []}, "at least one mesh"),
        ({"transforms": POSES[:1]}, r"\(2, poses, 7\)"),
        ({"transforms": POSES * 2}, "unit quaternion"),
        ({"voxel_size": None}, "either voxel_size or resolution"),
        ({"voxel_size": 1e-4}, "more than an array can index"),
        ({"lower": (0, 0, 0), "upper": (1, 1, 1)}, "with resolution"),
        ({"sign_mode": Mode.WINDING_NUMBER}, "support_winding_number=True"),
        ({"sign_mode": Mode.NO_SIGN}, "threshold must be positive"),
    ],
)
def test_misuse_is_named(keywords, message):
    with pytest.raises(ValueError, match=message):
        swept_volume_mesh(
            **{"meshes": bricks(), "transforms": POSES, "voxel_size": 1, "sign_mode": Mode.NORMAL} | keywords
        )
