import gc
import itertools
from typing import Any

import numpy as np
import pytest

import treadle as wp

pytestmark = pytest.mark.usefixtures("on_the_cpu")


@wp.kernel
def sample(id: wp.uint64, mode: int, at: wp.array[wp.vec3], values: wp.array[float], slopes: wp.array[wp.vec3]):
    i, slope = wp.tid(), wp.vec3()
    values[i] = wp.volume_sample_grad_f(id, at[i], mode, slope)
    slopes[i] = slope


@wp.kernel
def sample_indexed(id: wp.uint64, at: wp.array[wp.vec3], data: wp.array[float], out: wp.array[float]):
    out[wp.tid()] = wp.volume_sample_index(id, at[wp.tid()], wp.Volume.LINEAR, data, data[0])


@wp.kernel
def indices_of(id: wp.uint64, voxels: wp.array[wp.vec3i], out: wp.array[int]):
    v = voxels[wp.tid()]
    out[wp.tid()] = wp.volume_lookup_index(id, v[0], v[1], v[2])


@wp.kernel
def store_and_look(id: wp.uint64, values: wp.array[Any]):
    wp.volume_store(id, -3, 2, 1, values[0])
    wp.volume_store(id, 100, 0, 0, values[0])
    for k in range(3):
        values[k] = wp.volume_lookup(id, wp.vec3i(-3, -4, 100)[k], 2, 1, dtype=values.dtype)


def sampled(volume, points, mode=wp.Volume.LINEAR):
    values, slopes = wp.zeros(len(points)), wp.zeros(len(points), dtype=wp.vec3)
    wp.launch(sample, len(points), [volume.id, mode, wp.array(points, dtype=wp.vec3), values, slopes])
    return values.numpy(), slopes.numpy()


def looked_up(volume, voxels):
    out = wp.zeros(len(voxels), dtype=int, device=volume.device)
    wp.launch(
        indices_of,
        len(voxels),
        [volume.id, wp.array(voxels, dtype=wp.vec3i, device=out.device), out],
        device=out.device,
    )
    return out.numpy()


def trilinear(dense, points, background):
    padded, low = np.pad(dense.astype(np.float64), 20, constant_values=background), np.floor(points).astype(int)
    corners = itertools.product((0, 1), repeat=3)
    return sum(
        np.where(c, points - low, 1 - (points - low)).prod(axis=1) * padded[tuple((low + c + 20).T)] for c in corners
    )


def differences(function, points):
    return np.column_stack([(function(points + step) - function(points - step)) / 2e-3 for step in 1e-3 * np.eye(3)])


def field_and_points(seed=0):
    rng = np.random.default_rng(seed)
    return rng.normal(size=(17, 9, 20)).astype(np.float32), (2 * rng.integers(-40, 200, (600, 3)) + 1) / 16


def scattered_voxels(seed, count=300):
    """Clusters on both sides of the edges of leaves, of lower and upper nodes, and of int32."""
    rng = np.random.default_rng(seed)
    centres = np.array([[0, 0, 0], [128, -128, 4096], [2**31 - 10, 5, -(2**31) + 10]])
    return (centres[rng.integers(3, size=count)] + rng.integers(-9, 9, (count, 3))).astype(np.int32)


def rows(voxels):
    return sorted(set(map(tuple, np.asarray(voxels).tolist())))


def test_sampling_and_its_slopes(anywhere):
    dense, points = field_and_points()
    volume = wp.Volume(wp.Volume.load_from_numpy(dense, bg_value=2.0, device="cpu").array().to(anywhere))
    with wp.ScopedDevice(anywhere):
        values, slopes = sampled(volume, points)
        closest, no_slopes = sampled(volume, points, wp.Volume.CLOSEST)
    np.testing.assert_allclose(values, trilinear(dense, points, 2.0), atol=1e-5)
    np.testing.assert_allclose(slopes, differences(lambda p: trilinear(dense, p, 2.0), points), atol=1e-5)
    np.testing.assert_array_equal(closest, trilinear(dense, np.rint(points), 2.0))
    assert not no_slopes.any()


def test_neighbouring_points_share_their_searches_and_get_the_same_values():
    dense, rng = field_and_points()[0], np.random.default_rng(1)
    starts, ways = rng.uniform(-2, 18, (60, 1, 3)), rng.uniform(-0.4, 0.4, (60, 1, 3))
    points = (starts + ways * np.arange(32)[:, None]).reshape(-1, 3).astype(np.float32)
    points[[5, 100, 300]] = [[np.nan, 0, 0], [1, 3e9, 1], [1, 1, -3e9]]  # They must not mislead their neighbours.
    volume, order, is_usual = (
        wp.Volume.load_from_numpy(dense, bg_value=2.0),
        rng.permutation(len(points)),
        abs(points).max(1) < 99,
    )
    values = sampled(volume, points)[0]
    np.testing.assert_allclose(values[is_usual], trilinear(dense, points[is_usual], 2.0), atol=1e-5)
    np.testing.assert_array_equal(values[order], sampled(volume, points[order])[0])
    assert "lowest_lane" in wp.inspect(sample, "ir")


def test_gradients_of_values_and_of_slopes():
    dense, points = field_and_points(1)
    volume, at = wp.Volume.load_from_numpy(dense), wp.array(points, dtype=wp.vec3, requires_grad=True)
    values, slopes = wp.zeros(600, requires_grad=True), wp.zeros(600, dtype=wp.vec3, requires_grad=True)
    with wp.Tape() as tape:
        wp.launch(sample, 600, [volume.id, wp.Volume.LINEAR, at, values, slopes])
    tape.backward(grads={values: wp.ones(600), slopes: wp.full(600, wp.vec3(1.0, 2.0, 3.0))})

    def loss(p):
        return trilinear(dense, p, 0.0) + differences(lambda q: trilinear(dense, q, 0.0), p) @ [1.0, 2.0, 3.0]

    np.testing.assert_allclose(at.grad.numpy(), differences(loss, points), atol=1e-4)


def test_an_index_grid_passes_gradients_to_its_array():
    rng = np.random.default_rng(2)
    volume = wp.Volume.allocate_by_voxels(wp.array(rng.integers(0, 12, (900, 3)), dtype=wp.vec3i), 1.0)
    voxels, points = volume.get_voxels().numpy(), rng.uniform(-1, 13, (200, 3)).astype(np.float32)

    def expected(data):
        dense = np.full((12, 12, 12), data[0])
        dense[tuple(voxels.T)] = data
        return trilinear(dense, points, data[0])

    numbers, direction = rng.normal(size=(2, len(voxels)))
    data, out = wp.array(numbers, dtype=float, requires_grad=True), wp.zeros(200, requires_grad=True)
    with wp.Tape() as tape:
        wp.launch(sample_indexed, 200, [volume.id, wp.array(points, dtype=wp.vec3), data, out])
    tape.backward(grads={out: wp.ones(200)})
    np.testing.assert_allclose(out.numpy(), expected(numbers), atol=1e-5)
    assert data.grad.numpy() @ direction == pytest.approx(expected(direction).sum(), abs=1e-3)


def test_a_stored_value_does_not_lose_its_gradient_in_silence():
    @wp.kernel
    def store(id: wp.uint64, values: wp.array[float]):
        wp.volume_store_f(id, 0, 0, 0, values[0])

    volume = wp.Volume.allocate((0, 0, 0), (1, 1, 1), 1.0)
    with wp.Tape() as plain:
        wp.launch(store, 1, [volume.id, wp.ones(1)])
    plain.backward()
    with wp.Tape() as tape:
        wp.launch(store, 1, [volume.id, wp.ones(1, requires_grad=True)])
    with pytest.raises(RuntimeError, match="gradient in a volume"):
        tape.backward()


def test_a_gradient_uses_the_voxels_that_were_sampled():
    volume, at = wp.Volume.allocate((-8, 0, 0), (-1, 7, 7), 1.0), wp.array([(-3.5, 2, 1)], dtype=wp.vec3)
    at.requires_grad, values = True, wp.zeros(1, requires_grad=True)
    with wp.Tape() as tape:
        wp.launch(store_and_look, 1, [volume.id, wp.full(3, 4.0)])
        wp.launch(sample, 1, [volume.id, wp.Volume.LINEAR, at, values, wp.zeros(1, dtype=wp.vec3)])
        wp.launch(store_and_look, 1, [volume.id, wp.full(3, 9.0)])
    tape.backward(values)
    assert at.grad.numpy()[0, 0] == 4.0


@pytest.mark.parametrize("dtype", [wp.uint32, wp.int64, wp.vec3, wp.vec3d, wp.vec4])
def test_stores_reach_only_allocated_tiles(dtype):
    background = dtype(*range(1, dtype._length_ + 1))
    volume = wp.Volume.allocate((-8, 0, 0), (-1, 7, 7), 1.0, bg_value=background)
    values = wp.full(3, dtype(7), dtype=dtype)
    wp.launch(store_and_look, 1, [volume.id, values])
    assert volume.dtype is dtype and values.list() == [dtype(7), background, background]


def test_transforms_and_their_gradients():
    @wp.kernel
    def convert(id: wp.uint64, points: wp.array[wp.vec3], out: wp.array[wp.vec3]):
        p = points[0]
        out[0], out[1] = wp.volume_index_to_world(id, p), wp.volume_index_to_world_dir(id, p)
        out[2], out[3] = wp.vec3(wp.volume_world_to_index(id, wp.vec3d(p))), wp.volume_world_to_index_dir(id, p)

    matrix, shift, p = np.array([[1.0, 2, 0], [0, 0.5, 0], [1, 0, 4]]), np.array([1.0, -2, 3]), np.array([3.0, 1, -2])
    world = wp.array([matrix @ [9.4, -0.6, 3] + shift], dtype=wp.vec3)
    volume = wp.Volume.allocate_by_voxels(world, transform=matrix, translation=shift)
    assert volume.get_voxels().list() == [9, -1, 3]
    points, out = wp.array([p], dtype=wp.vec3, requires_grad=True), wp.zeros(4, dtype=wp.vec3, requires_grad=True)
    with wp.Tape() as tape:
        wp.launch(convert, 1, [volume.id, points, out])
    tape.backward(grads={out: wp.ones(4, dtype=wp.vec3)})
    inverse = np.linalg.inv(matrix)
    np.testing.assert_allclose(
        out.numpy(), [matrix @ p + shift, matrix @ p, inverse @ (p - shift), inverse @ p], atol=1e-5
    )
    np.testing.assert_allclose(points.grad.numpy()[0], 2 * (matrix + inverse).sum(axis=0), atol=1e-5)


def test_voxels_and_tiles_are_those_of_the_points():
    voxels, others = scattered_voxels(0), scattered_voxels(1)
    mask = wp.array(np.arange(300) % 3, dtype=int)
    kept, points = voxels[np.arange(300) % 3 != 0], wp.array(voxels, dtype=wp.vec3i)
    by_voxels = wp.Volume.allocate_by_voxels(points, 1.0, point_mask=mask)
    assert rows(by_voxels.get_voxels().numpy()) == rows(kept)
    assert by_voxels.get_active_stats() == tuple(len(rows(kept >> bits)) for bits in (0, 3, 7, 12))
    for volume, bits in [
        (by_voxels, 0),
        *((wp.Volume.allocate_by_tiles(points, 1.0, bg, point_mask=mask), 3) for bg in (None, 0.0)),
    ]:
        assert rows(volume.get_tiles().numpy()) == rows(kept & ~7)
        listed = volume.get_voxels().numpy()
        np.testing.assert_array_equal(looked_up(volume, listed), np.arange(volume.get_voxel_count()))
        present = set(rows(kept >> bits))
        assert (looked_up(volume, others) >= 0).tolist() == [tuple(row) in present for row in (others >> bits).tolist()]
        wp.Volume(volume.array())  # The checks of a foreign grid pass.


def test_boxes_are_tight():
    voxels = scattered_voxels(3) // 2
    volume = wp.Volume.allocate_by_voxels(wp.array(voxels, dtype=wp.vec3i), 0.5, (1.0, 2.0, 3.0))
    data, box = volume.array().numpy(), np.array([voxels.min(axis=0), voxels.max(axis=0)])
    np.testing.assert_array_equal(data[736:760].view(np.int32), box.ravel())
    np.testing.assert_array_equal(data[560:608].view(np.float64), ((np.add(box, [[0], [1]])) * 0.5 + [1, 2, 3]).ravel())


def test_a_volume_without_points_is_empty():
    volume = wp.Volume.allocate_by_tiles(wp.zeros(0, dtype=wp.vec3i), 1.0, 5.0)
    assert volume.get_tiles().shape == (0, 3) and sampled(volume, [[0.5, 0.5, 0.5]])[0].tolist() == [5.0]


def test_a_graph_rebuilds_within_the_capacity(anywhere):
    points, status = wp.zeros(300, dtype=wp.vec3i, device=anywhere), wp.zeros(1, dtype=wp.uint32, device=anywhere)
    volume = wp.Volume.allocate_by_voxels(
        points, 1.0, device=anywhere, max_active_voxels=200, max_lower_nodes=24, max_upper_nodes=16
    )
    with wp.ScopedCapture(anywhere) as capture:
        volume.rebuild(points, status)
    few = np.tile(scattered_voxels(4, 100), (3, 1))
    for voxels, expected_status in ((few, 0), (scattered_voxels(5), wp.Volume.REBUILD_VOXEL_CAPACITY_EXCEEDED)):
        points.assign(voxels)
        wp.capture_launch(capture.graph)
        assert status.list() == [expected_status]
        assert sorted(set(looked_up(volume, few))) == [*range(len(rows(few)))]
        assert volume.get_active_stats().voxel_count == len(rows(few)) and volume.get_voxel_count() == 200
    with pytest.raises(ValueError, match="too small"):
        volume.rebuild(points)
        anywhere.synchronize()


def test_bad_ids_and_types_are_exceptions(anywhere):
    def moved(background):
        return wp.Volume(wp.Volume.allocate((0, 0, 0), (1, 1, 1), 1.0, background, device="cpu").array().to(anywhere))

    dead, grid, integers, floats = moved(0.0).id, wp.HashGrid(2, 2, 2, anywhere), moved(0), moved(0.0)
    gc.collect()
    cases = [(id, 0, r"not the id of a wp\.Volume") for id in (0, 12345, 2**64 - 1, dead, grid.id)]
    for id, mode, text in [*cases, (integers.id, 0, "does not hold float32"), (floats.id, 2, "sampling mode")]:
        with pytest.raises(ValueError, match=text), wp.ScopedDevice(anywhere):
            wp.launch(sample, 1, [id, mode, wp.zeros(1, dtype=wp.vec3), wp.zeros(1), wp.zeros(1, dtype=wp.vec3)])
            wp.synchronize()


@pytest.mark.parametrize(
    ("make", "error", "text"),
    [
        (lambda p: wp.Volume.allocate_by_tiles(p, 0.0), ValueError, "positive"),
        (lambda p: wp.Volume.allocate_by_tiles(p), ValueError, "either voxel_size or transform"),
        (lambda p: wp.Volume.allocate_by_tiles(p, transform=np.ones((3, 3))), ValueError, "inverse"),
        (lambda p: wp.Volume.allocate_by_tiles(p, 1.0, wp.vec2()), TypeError, "bg_value"),
        (lambda p: wp.Volume.allocate_by_tiles(p, 1.0, max_tiles=10**8), ValueError, "at most"),
        (lambda p: wp.Volume.allocate_by_tiles(wp.zeros(3), 1.0), TypeError, "3-vectors"),
        (lambda p: wp.Volume.allocate_by_tiles(p, 1.0).rebuild(p), RuntimeError, "rebuildable=True"),
        (lambda p: wp.Volume.allocate_by_voxels(wp.full(1, wp.vec3(np.nan)), 1.0), ValueError, "not finite"),
        (lambda p: wp.Volume.allocate((0, 0, 0), (10**6,) * 3, 1.0), ValueError, "at most"),
        (lambda p: wp.Volume.allocate((9, 0, 0), (0, 0, 0), 1.0), ValueError, "cannot reach"),
        (lambda p: wp.Volume.load_from_numpy(np.zeros((2, 2, 2, 3))), ValueError, "three axes"),
    ],
)
def test_bad_arguments(make, error, text):
    with pytest.raises(error, match=text):
        make(wp.zeros(1, dtype=wp.vec3i))
