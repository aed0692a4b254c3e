"""Meshes, BVHs and hash grids that an export builds. Their ids also serve this process's own kernels."""

import numpy as np
import pytest

import treadle as wp

from _core.aot.exporting import load, needs_cc, tvm_ffi

pytestmark = needs_cc


@wp.kernel
def measure(mesh: wp.uint64, places: wp.array[wp.vec3], distances: wp.array[float]):
    p = places[wp.tid()]
    found = wp.mesh_query_point_sign_winding_number(mesh, p, 100.0)
    distances[wp.tid()] = found.sign * wp.length(p - wp.mesh_eval_position(mesh, found.face, found.u, found.v))


@wp.kernel
def count_boxes(bvh: wp.uint64, group: int, places: wp.array[wp.vec3], counts: wp.array[int]):
    p, root = places[wp.tid()], int(-1)
    if group >= 0:
        root = wp.bvh_get_group_root(bvh, group)
    for _ in wp.bvh_query_aabb(bvh, p, p, root):
        counts[wp.tid()] += 1


@wp.kernel
def count_near(grid: wp.uint64, points: wp.array[wp.vec3], counts: wp.array[int]):
    p = points[wp.tid()]
    for other in wp.hash_grid_query(grid, p, 0.1):
        counts[wp.tid()] += int(wp.length(points[other] - p) <= 0.1)


@wp.kernel
def count_in_group(grid: wp.uint64, group: int, counts: wp.array[int]):
    for _ in wp.hash_grid_query(grid, wp.vec3(0.5), 0.6, group):
        counts[0] += 1


@pytest.fixture(scope="module")
def library(tmp_path_factory):
    folder = tmp_path_factory.mktemp("geometry")
    return load(wp.export(count_near, folder, target="cpu", geometry=["mesh", "bvh", "hash_grid"]))


def uniform(seed, count):
    return np.random.default_rng(seed).random((count, 3), np.float32)


def sphere(rings):
    """Of radius 1."""
    down, around = np.meshgrid(np.linspace(0, np.pi, rings), np.linspace(0, 2 * np.pi, rings), indexing="ij")
    points = np.stack([np.sin(down) * np.cos(around), np.sin(down) * np.sin(around), np.cos(down)], -1)
    a = np.arange(rings * rings).reshape(rings, rings)[:-1, :-1].ravel()
    faces = np.stack([a, a + rings, a + 1, a + 1, a + rings, a + rings + 1], -1)
    return points.reshape(-1, 3).astype(np.float32), faces.ravel().astype(np.int32)


def launched(kernel, dtype, count, *args, device="cpu"):
    out = wp.zeros(count, dtype=dtype, device=device)
    args = [wp.array(x, wp.vec3, device=device) if isinstance(x, np.ndarray) else x for x in args]
    wp.launch(kernel, count, [*args, out], device=device)
    return out.numpy()


def near(points):
    return (np.linalg.norm(points[:, None] - points, axis=-1) <= np.float32(0.1)).sum(1)


def test_a_mesh_is_built_refitted_and_freed(library):
    (points, faces), places = sphere(70), 3 * uniform(0, 40) - 1.5
    mesh = library["mesh_create"](points, faces, None, None, 0, True)
    for radius in (1.0, 1.3):
        distances = launched(measure, float, 40, mesh, places)
        np.testing.assert_allclose(distances, np.linalg.norm(places, axis=1) - radius, atol=3e-3)
        points *= 1.3
        library["mesh_refit"](mesh)
    library["mesh_free"](mesh)
    successor = library["mesh_create"](points, faces[:0])
    with pytest.raises(ValueError, match=r"not the id of a wp\.Mesh"):
        launched(measure, float, 40, mesh, places)
    for function, id in [("mesh_free", mesh), ("mesh_refit", 5), ("bvh_free", successor)]:
        with pytest.raises(ValueError, match="not yet freed"):
            library[function](id)
    library["mesh_free"](successor)


@pytest.mark.parametrize(("count", "leaf_size", "group"), [(1, 0, -1), (5000, 0, -1), (5000, 4, 2), (0, 1, -1)])
def test_a_bvh(library, count, leaf_size, group):
    lowers, places, groups = uniform(0, count), uniform(1, 30), np.arange(count, dtype=np.int32) % 3
    uppers = lowers + np.float32(0.3)
    bvh = library["bvh_create"](lowers, uppers, groups if group >= 0 else None, leaf_size)
    for update in ("bvh_refit", "bvh_rebuild", "bvh_free"):
        inside = ((lowers <= places[:, None]) & (places[:, None] <= uppers)).all(-1) & ((groups == group) | (group < 0))
        assert np.array_equal(launched(count_boxes, int, 30, bvh, group, places), inside.sum(1))
        lowers[:], uppers[:] = lowers[::-1] - 0.1, uppers[::-1] - 0.1
        library[update](bvh)


def test_a_hash_grid(library):
    grid = library["hash_grid_create"]((16, 20, 12), uniform(0, 0), 0.1)
    for count in (10, 900, 300):
        points, counts = uniform(count, count), np.zeros(count, np.int32)
        library["hash_grid_rebuild"](grid, points, 0.1)
        library["count_near"](grid, points, counts)
        assert np.array_equal(counts, near(points))
    library["hash_grid_rebuild"](grid, uniform(0, 40_000), 0.2, np.arange(40_000, dtype=np.int32) % 4 - 2)
    assert launched(count_in_group, int, 1, grid, -1)[0] == 10_000
    library["hash_grid_free"](grid)


POINTS, CORNERS = uniform(0, 4), np.array([0, 1, 2, 1, 2, 4], np.int32)


@pytest.mark.parametrize(
    ("function", "args", "message"),
    [
        ("mesh_create", (POINTS, CORNERS), "face 1 of a mesh has the index 4, with only 4 points"),
        ("mesh_create", (POINTS, CORNERS[:4]), "come in threes"),
        ("mesh_create", (POINTS[::-1], CORNERS[:3]), "'points'.*not contiguous"),
        ("mesh_create", (POINTS, CORNERS[:3], POINTS[:2]), "'velocities'.*2 elements instead of 4"),
        ("mesh_create", (POINTS, CORNERS[:3], None, CORNERS), "'groups'.*6 elements instead of 1"),
        ("bvh_create", (POINTS, POINTS, None, -1), "leaf_size must be positive"),
        ("hash_grid_create", ((4, 0, 4), POINTS, 1.0), "4 x 0 x 4"),
        ("hash_grid_create", ((4, 4, 4), POINTS, np.nan), "positive and finite"),
    ],
)
def test_bad_input(library, function, args, message):
    with pytest.raises(ValueError, match=message):
        library[function](*args)


def test_on_cuda(device, tmp_path):
    library = load(wp.export([], tmp_path, arch=device.arch, geometry=["mesh", "bvh", "hash_grid"]))
    lowers, places = uniform(0, 90), uniform(1, 8)
    uppers = lowers + np.float32(0.5)
    tensors = [tvm_ffi.from_dlpack(wp.array(each)) for each in (lowers, uppers, *sphere(12))]
    bvh, mesh = library["bvh_create"](*tensors[:2]), library["mesh_create"](*tensors[2:], None, None, 0, True)
    grid = library["hash_grid_create"]((8, 8, 8), tensors[0], 0.1)
    inside = ((lowers <= places[:, None]) & (places[:, None] <= uppers)).all(-1)
    assert np.array_equal(launched(count_boxes, int, 8, bvh, -1, places, device=device), inside.sum(1))
    assert np.array_equal(launched(count_near, int, 90, grid, lowers, device=device), near(lowers))
    wp.from_dlpack(tensors[2]).assign(2 * sphere(12)[0])
    library["mesh_refit"](mesh)
    distances = launched(measure, float, 8, mesh, 3 * places, device=device)
    np.testing.assert_allclose(distances, 3 * np.linalg.norm(places, axis=1) - 2, atol=0.14)
    for kind, id in {"bvh": bvh, "mesh": mesh, "hash_grid": grid}.items():
        library[f"{kind}_free"](id)
