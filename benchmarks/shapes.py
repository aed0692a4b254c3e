"""The package `geometry`, volumes and textures."""

import importlib
import itertools

import numpy as np
from harness import compare, require_kernels, uniform, workload, wp

geometry = importlib.import_module(f"{wp.__name__}.geometry")


def gyroid(n):
    i, j, k = np.indices((n, n, n)) * (12.0 / n)
    return (np.sin(i) * np.cos(j) + np.sin(j) * np.cos(k) + np.sin(k) * np.cos(i) + 0.1).astype(np.float32)


def trilinear(values, points):
    low = np.floor(points).astype(int)
    corners = itertools.product((0, 1), repeat=3)
    return sum(np.where(c, points - low, 1 - points + low).prod(1) * values[tuple((low + c).T)] for c in corners)


def ray_points(count):
    """128 along each ray of a small image, inside the unit cube."""
    ray, step = np.divmod(np.arange(count), 128)
    return (0.05 + 0.9 * np.stack([ray % 64 / 64, ray // 64 % 64 / 64, step / 128], 1)).astype(np.float32)


@wp.kernel(enable_backward=False)
def volume_kernel(volume: wp.uint64, points: wp.array[wp.vec3], out: wp.array[float]):
    out[wp.tid()] = wp.volume_sample_f(volume, points[wp.tid()] * 95.0, wp.Volume.LINEAR)


@workload
def volume_samples():
    require_kernels()
    values, points = gyroid(96), ray_points(1 << 19)
    volume, at, out = wp.Volume.load_from_numpy(values), wp.array(points, dtype=wp.vec3), wp.zeros(len(points))
    return compare(
        lambda: wp.launch(volume_kernel, len(points), [volume.id, at, out]),
        out.numpy,
        lambda: trilinear(values, points * 95),
    )


@wp.kernel(enable_backward=False)
def texture_kernel(texture: wp.Texture3D, points: wp.array[wp.vec3], out: wp.array[float]):
    out[wp.tid()] = wp.texture_sample(texture, points[wp.tid()], dtype=float)


@workload
def texture_samples():
    require_kernels()
    values, points = gyroid(96), ray_points(1 << 19)
    texture, out = wp.Texture3D(values, filter_mode=wp.TextureFilterMode.LINEAR), wp.zeros(len(points))
    args = [texture, wp.array(points, dtype=wp.vec3), out]
    return compare(
        lambda: wp.launch(texture_kernel, len(points), args), out.numpy, lambda: trilinear(values.T, points * 96 - 0.5)
    )


def surface_case(method, tolerance):
    """The vertices must lie on the level."""
    require_kernels()
    values, mesher = gyroid(128), method(128, 128, 128)
    field = wp.array(values)

    def raised_levels():
        return [1 + abs(trilinear(values, mesher.verts.numpy()[::50].clip(0, 126.999))).max()]

    return compare(lambda: mesher.surface(field, 0.0), raised_levels, lambda: [1], tolerance)


@workload
def marching_cubes():
    return surface_case(geometry.IsoSurfaceMarchingCubes, 1e-3)


@workload
def surface_nets():
    return surface_case(geometry.IsoSurfaceNets, 1e-2)


@wp.kernel(enable_backward=False)
def ball_kernel(points: wp.array[wp.vec3], out: wp.array[float]):
    out[wp.tid()] = wp.length(points[wp.tid()]) - 0.8


@workload
def sparse_cubes():
    """A sphere in a grid of 257 nodes along each axis."""
    require_kernels()
    mesh = []

    def ball(points):
        wp.launch(ball_kernel, len(points), [points, out := wp.empty(len(points))])
        return out

    def run():
        mesh[:] = geometry.sparse_marching_cubes(ball, 257, 257, 257, lower=(-1, -1, -1), upper=(1, 1, 1))

    def volume():
        return np.linalg.det(mesh[0].numpy()[mesh[1].numpy().reshape(-1, 3)]).sum(dtype=float) / 6

    return compare(run, volume, lambda: 4 / 3 * np.pi * 0.8**3, 1e-3)


@workload
def delaunay_flips():
    """A jittered grid of 180,000 triangles. A diagonal flips if the angles across from it add up to more than pi."""
    require_kernels()
    nodes = np.arange(301**2).reshape(301, 301)
    a, b, c, d = (each.ravel() for each in (nodes[:-1, :-1], nodes[1:, :-1], nodes[1:, 1:], nodes[:-1, 1:]))
    points = np.stack(np.divmod(nodes.ravel(), 301), 1) + uniform(70, (nodes.size, 2), -0.1, 0.1)
    start = wp.array(np.stack([a, b, c, a, c, d], 1).reshape(-1, 3), dtype=int)
    positions, indices, flips = wp.array(points, dtype=wp.vec2), wp.empty_like(start), []

    def run():
        wp.copy(indices, start)
        flips[:] = geometry.delaunay_edge_flip(positions, indices).numpy()

    def expected():
        z = points @ [1, 1j]
        return [(np.angle((z[a] - z[b]) / (z[c] - z[b])) + np.angle((z[c] - z[d]) / (z[a] - z[d])) > np.pi).sum()]

    return compare(run, lambda: flips, expected, 1e-3)


@workload
def oriented_box():
    """5,000 points in a tilted brick."""
    require_kernels()
    inside = np.concatenate([list(itertools.product((0, 1), repeat=3)), uniform(71, (4992, 3))])
    points, volume = wp.array(inside * (3, 2, 1) @ np.linalg.qr(uniform(72, (3, 3)))[0], dtype=wp.vec3), []

    def run():
        volume[:] = geometry.oriented_bounding_box(points)[2].numpy()

    return compare(run, lambda: volume, lambda: [6], 1e-2)


@workload
def swept_volume():
    """A ball of about 1,500 faces in 16 poses along a line."""
    require_kernels()
    ball = wp.array(np.linalg.norm(np.mgrid[-1:1:16j, -1:1:16j, -1:1:16j], axis=0), dtype=float)
    surface = geometry.IsoSurfaceMarchingCubes.extract(ball, 0.85, lower=(-1, -1, -1), upper=(1, 1, 1))
    mesh, poses, found = wp.Mesh(*surface, support_winding_number=True), np.zeros((1, 16, 7), np.float32), []
    poses[0, :, 0], poses[0, :, 6] = np.linspace(-2, 2, 16), 1

    def run():
        found[:] = geometry.swept_volume_field(
            [mesh], poses, resolution=(32, 16, 16), lower=(-3, -1, -1), upper=(3, 1, 1)
        )

    def expected():
        nodes = np.mgrid[-3:3:32j, -1:1:16j, -1:1:16j].transpose(1, 2, 3, 0)
        return np.linalg.norm(nodes[..., None, :] - poses[0, :, :3], axis=-1).min(-1) - 0.85

    return compare(run, lambda: found[0].numpy(), expected, 5e-2)
