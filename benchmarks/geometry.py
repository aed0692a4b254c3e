"""Hash grids and meshes."""

import numpy as np
from harness import compare, require_kernels, uniform, workload, wp


@wp.kernel
def neighbours_kernel(grid: wp.uint64, points: wp.array[wp.vec3], radius: float, counts: wp.array[int]):
    i = wp.hash_grid_point_id(grid, wp.tid())
    count = int(0)
    for other in wp.hash_grid_query(grid, points[i], radius):
        if wp.length_sq(points[other] - points[i]) < radius * radius:
            count += 1
    counts[i] = count


@workload
def neighbours():
    """Builds a hash grid, and counts the points near each one."""
    require_kernels()
    data, radius = uniform(60, (50_000, 3)), 0.04
    grid, points, counts = wp.HashGrid(32, 32, 32), wp.array(data, dtype=wp.vec3), wp.zeros(len(data), dtype=int)

    def run():
        grid.build(points, radius)
        wp.launch(neighbours_kernel, len(data), [grid.id, points, radius, counts])

    def expected():
        return [(((data - point) ** 2).sum(1) < radius**2).sum() for point in data[::100]]

    return compare(run, lambda: counts.numpy()[::100], expected, 1e-2)


@wp.kernel
def order_kernel(grid: wp.uint64, order: wp.array[int]):
    order[wp.tid()] = wp.hash_grid_point_id(grid, wp.tid())


@workload
def grid_build():
    """Sorts 100,000 points into two million cells. Their layers check the order."""
    require_kernels()
    data, width = uniform(63, (100_000, 3)), 1 / 128
    grid, points, order = wp.HashGrid(128, 128, 128), wp.array(data, dtype=wp.vec3), wp.zeros(len(data), dtype=int)
    layers = np.floor(data[:, 2] / width)

    def ordered_layers():
        wp.launch(order_kernel, len(data), [grid.id, order])
        return layers[order.numpy()]

    return compare(lambda: grid.build(points, width), ordered_layers, lambda: np.sort(layers), 0)


@wp.kernel
def overlaps_kernel(tree: wp.uint64, lowers: wp.array[wp.vec3], uppers: wp.array[wp.vec3], counts: wp.array[int]):
    i = wp.tid()
    query, other, count = wp.bvh_query_aabb(tree, lowers[i], uppers[i]), int(0), int(0)
    while wp.bvh_query_next(query, other):
        count += wp.where(other != i, 1, 0)
    counts[i] = count


@workload
def overlaps():
    """The broad phase of a crumpled sheet: for each of its boxes, the others that it touches."""
    require_kernels()
    sheet = np.stack(np.meshgrid(np.arange(160), np.arange(160), [0]), -1).reshape(-1, 3)
    low = (sheet + uniform(64, sheet.shape)).astype(np.float32)
    lowers, uppers, counts = wp.array(low, dtype=wp.vec3), wp.array(low + 2, dtype=wp.vec3), wp.zeros(len(low), int)
    tree = wp.Bvh(lowers, uppers)

    def expected():
        return [((low <= corner + 2) & (low + 2 >= corner)).all(1).sum() - 1 for corner in low[::100]]

    return compare(
        lambda: wp.launch(overlaps_kernel, len(low), [tree.id, lowers, uppers, counts]),
        lambda: counts.numpy()[::100],
        expected,
        0,
    )


def sphere(rings=128):
    """A unit sphere's vertices and indices."""
    down, around = np.meshgrid(np.linspace(1e-3, np.pi - 1e-3, rings), np.linspace(0, 2 * np.pi, 2 * rings))
    points = np.stack([np.sin(down) * np.cos(around), np.sin(down) * np.sin(around), np.cos(down)], -1)
    at = np.arange(down.size, dtype=np.int32).reshape(down.shape)
    corners = [at[:-1, :-1], at[:-1, 1:], at[1:, 1:], at[:-1, :-1], at[1:, 1:], at[1:, :-1]]
    return wp.array(points.reshape(-1, 3), dtype=wp.vec3), wp.array(np.stack(corners, -1).ravel())


@wp.kernel
def rays_kernel(mesh: wp.uint64, depth: wp.array2d[float]):
    row, col = wp.tid()
    scale = 2.4 / float(depth.shape[0])
    origin = wp.vec3(-2.0, float(row) * scale - 1.2, float(col) * scale - 1.2)
    hit = wp.mesh_query_ray(mesh, origin, wp.vec3(1.0, 0.0, 0.0), 10.0)
    depth[row, col] = wp.where(hit.result, 2.0 - hit.t, 0.0)


@workload
def rays():
    """A depth image of a mesh."""
    require_kernels()
    mesh, depth = wp.Mesh(*sphere()), wp.zeros((384, 384), dtype=float)
    squares = (np.arange(384) * 2.4 / 384 - 1.2) ** 2
    expected = np.sqrt(np.maximum(1 - squares - squares[:, None], 0))
    return compare(lambda: wp.launch(rays_kernel, depth.shape, [mesh.id, depth]), depth.numpy, lambda: expected, 2e-2)


@wp.kernel
def closest_kernel(mesh: wp.uint64, points: wp.array[wp.vec3], out: wp.array[wp.vec3]):
    i = wp.tid()
    hit = wp.mesh_query_point_no_sign(mesh, points[i], 1.0)
    out[i] = wp.mesh_eval_position(mesh, hit.face, hit.u, hit.v)


@workload
def closest():
    """The nearest place on a mesh to points around it, in random order."""
    require_kernels()
    directions = uniform(61, (20_000, 3), -1.0, 1.0)
    directions /= np.linalg.norm(directions, axis=1, keepdims=True)
    mesh, out = wp.Mesh(*sphere()), wp.zeros(len(directions), dtype=wp.vec3)
    points = wp.array(directions * uniform(62, (len(directions), 1), 0.95, 1.1), dtype=wp.vec3)
    return compare(
        lambda: wp.launch(closest_kernel, len(out), [mesh.id, points, out]), out.numpy, lambda: directions, 1e-2
    )


@wp.kernel
def probe_kernel(mesh: wp.uint64, out: wp.array[float]):
    out[0] = wp.mesh_query_ray(mesh, wp.vec3(), wp.normalize(wp.vec3(1.0, 2.0, 3.0)), 10.0).t


@workload
def mesh_build():
    """Builds the tree of 65,000 triangles. One ray checks it."""
    require_kernels()
    shape, out = sphere(), wp.zeros(1, dtype=float)

    def run():
        mesh = wp.Mesh(*shape)
        wp.launch(probe_kernel, 1, [mesh.id, out])

    return compare(run, out.numpy, lambda: 1.0, 1e-3)


@workload
def mesh_refit():
    """Fits the tree of 65,000 triangles to a sphere that has doubled in size. One ray checks it."""
    require_kernels()
    mesh, out = wp.Mesh(*sphere()), wp.zeros(1, dtype=float)
    mesh.points.assign(2 * mesh.points.numpy())

    def radius():
        wp.launch(probe_kernel, 1, [mesh.id, out])
        return out.numpy()

    return compare(mesh.refit, radius, lambda: 2.0, 1e-3)


def small_mesh():
    """The arrays of 100 triangles that lie across the probe's ray, the nearest at a distance of 1."""
    ray = np.array([1.0, 2.0, 3.0]) / 14**0.5
    across = np.array([[2.0, -1.0, 0.0], [0.0, 3.0, -2.0], [-2.0, -2.0, 2.0]])
    points = (1.0 + 0.05 * np.arange(100))[:, None, None] * ray + 0.01 * across
    return wp.array(points.reshape(-1, 3), dtype=wp.vec3), wp.array(np.arange(300), dtype=int)


def distance_to(mesh):
    out = wp.zeros(1, dtype=float)
    wp.launch(probe_kernel, 1, [mesh.id, out])
    return out.numpy()


@workload
def tiny_build():
    """Builds the tree of 100 triangles 100 times, which is mostly Python's time."""
    require_kernels()
    shape, latest = small_mesh(), []

    def run():
        for _ in range(100):
            latest[:] = [wp.Mesh(*shape)]

    return compare(run, lambda: distance_to(latest[0]), lambda: 1.0, 1e-3)


@workload
def tiny_refit():
    """Fits that tree 1,000 times."""
    require_kernels()
    mesh = wp.Mesh(*small_mesh())
    mesh.points.assign(2 * mesh.points.numpy())

    def run():
        for _ in range(1000):
            mesh.refit()

    return compare(run, lambda: distance_to(mesh), lambda: 2.0, 1e-3)
