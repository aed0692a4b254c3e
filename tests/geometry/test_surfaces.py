import itertools
from collections import Counter

import numpy as np
import pytest
from numpy.testing import assert_allclose

import treadle as wp

Cubes, Nets = wp.geometry.IsoSurfaceMarchingCubes, wp.geometry.IsoSurfaceNets
sparse, from_cells = wp.geometry.sparse_marching_cubes, wp.geometry.sparse_marching_cubes_from_cells
both_methods = pytest.mark.parametrize("method", [Cubes, Nets], ids=["cubes", "nets"])


def mesh_of(field, *args, method=Cubes, **keywords):
    vertices, indices = method.extract(wp.array(field, dtype=float), *args, **keywords)
    return vertices.numpy(), indices.numpy().reshape(-1, 3)


def assert_closed_and_oriented(triangles):
    sides = Counter(side for a, b, c in triangles.tolist() for side in ((a, b), (b, c), (c, a)))
    assert set(sides.values()) == {1}
    assert sides.keys() == {(b, a) for a, b in sides}


def volume(vertices, triangles):
    return np.linalg.det(vertices[triangles].astype(float)).sum() / 6


@both_methods
def test_every_pair_of_neighbouring_cells_gives_a_closed_oriented_surface(method):
    signs = np.array(list(itertools.product((-1.0, 1.0), repeat=12))).reshape(-1, 3, 2, 2)
    for order in ((0, 1, 2, 3), (0, 2, 1, 3), (0, 2, 3, 1)):
        apart = np.pad(signs.transpose(order), ((0, 0), (1, 1), (1, 1), (1, 1)), constant_values=1)
        vertices, triangles = mesh_of(np.concatenate(apart), method=method)
        sides = np.stack([triangles, np.roll(triangles, 1, axis=1)], axis=-1).reshape(-1, 2).astype(np.int64)
        forwards, backwards = np.sort(sides @ [len(vertices), 1]), np.sort(sides @ [1, len(vertices)])
        assert len(forwards) and (np.diff(forwards) > 0).all() and (forwards == backwards).all()


def test_vertices_lie_on_the_cut_edges_in_the_order_of_the_grid(anywhere):
    field = np.pad(np.random.default_rng(0).normal(size=(4, 5, 19)), 1, constant_values=2).astype(np.float32)
    expected = []
    for node, step in itertools.product(np.ndindex(field.shape), np.eye(3, dtype=int)):
        if (node + step < field.shape).all():
            near, far = field[node] - 0.25, field[tuple(node + step)] - 0.25
            if (near < 0) != (far < 0):
                expected.append(node + step * near / (near - far))
    vertices, triangles = mesh_of(field, 0.25)
    assert_allclose(vertices, expected, atol=1e-5)
    assert_closed_and_oriented(triangles)
    assert set(triangles.flat) == set(range(len(vertices))) and volume(vertices, triangles) > 0


def test_a_sphere_between_bounds_faces_outwards():
    x, y, z = np.meshgrid(*(np.linspace(-1, 1, n) for n in (30, 36, 41)), indexing="ij")
    cubes = wp.MarchingCubes(2, 2, 2, domain_bounds_lower_corner=(-1, -1, -1), upper=wp.vec3(1))
    cubes.resize(*x.shape)
    cubes.surface(wp.array(np.sqrt(x * x + y * y + z * z), dtype=float), 0.8)
    vertices, triangles = cubes.verts.numpy(), cubes.indices.numpy().reshape(-1, 3)
    assert_allclose(np.linalg.norm(vertices, axis=1), 0.8, atol=2e-3)
    assert volume(vertices, triangles) == pytest.approx(4 / 3 * np.pi * 0.8**3, rel=0.01)
    assert len(vertices) - len(triangles) / 2 == 2


def test_a_surface_ends_at_the_border_and_may_be_empty():
    ramp = np.broadcast_to(np.arange(4.0), (2, 3, 4))
    vertices, triangles = mesh_of(ramp, 2.5)
    assert vertices.tolist() == [[i, j, 2.5] for i in range(2) for j in range(3)] and len(triangles) == 4
    assert [len(part) for part in mesh_of(ramp, 9)] == [0, 0]


@both_methods
def test_samples_that_are_on_the_level_or_not_finite_leave_no_hole(method):
    values = np.random.default_rng(1).choice([-1, 0, 1, np.nan, np.inf, -np.inf], (6, 6, 6))
    vertices, triangles = mesh_of(np.pad(values, 1), method=method)
    assert np.isfinite(vertices).all()
    assert_closed_and_oriented(triangles)


@both_methods
def test_the_gradient_of_the_vertices_reaches_the_field(method):
    rng = np.random.default_rng(2)
    values = rng.choice([-1, 1], (3, 4, 5)) * rng.uniform(0.5, 1, (3, 4, 5))
    field, direction = wp.array(values, dtype=float, requires_grad=True), rng.normal(size=values.shape)
    with wp.Tape() as tape:
        vertices, _ = method.extract(field)
    weights = rng.normal(size=(len(vertices), 3))
    tape.backward(grads={vertices: wp.array(weights, dtype=wp.vec3)})
    ahead, behind = (mesh_of(values + step * direction, method=method)[0] for step in (0.01, -0.01))
    change = (ahead - behind) / 0.02
    assert (field.grad.numpy() * direction).sum() == pytest.approx((weights * change).sum(), rel=0.01)


def test_the_tables_face_the_marked_corners_with_five_triangles_at_most():
    corners = np.array(Cubes.CUBE_CORNER_OFFSETS)
    middles = corners[np.array(Cubes.EDGE_TO_CORNERS)].mean(axis=1)
    for corner, position in enumerate(corners):
        a, b, c = middles[list(Cubes.TRI_LOCAL_INDICES[slice(*Cubes.CASE_TO_TRI_RANGE[1 << corner :][:2])])]
        assert np.cross(b - a, c - a) @ (position - a) > 0
    assert np.diff(Cubes.CASE_TO_TRI_RANGE).max() == 15


def test_nets_put_a_vertex_at_the_mean_of_each_sheet_of_marching_cubes(anywhere):
    field = np.pad(np.random.default_rng(3).normal(size=(4, 5, 11)), 1, constant_values=2)
    vertices, triangles = mesh_of(field, method=Nets)
    assert_closed_and_oriented(triangles)
    assert volume(vertices, triangles) > 0 and set(triangles.flat) == set(range(len(vertices)))
    with wp.ScopedDevice("cpu"):
        crossings = mesh_of(field)[0]
    assert len(triangles) == 2 * len(crossings)
    # Each quad surrounds one crossing, and each vertex is the mean of the crossings of its quads.
    quads = triangles.reshape(-1, 6)[:, [0, 1, 2, 5]]
    sums, counts = np.zeros_like(vertices), np.bincount(quads.ravel())
    np.add.at(sums, quads, crossings[:, None])
    assert_allclose(vertices, sums / counts[:, None], atol=1e-5)


def test_nets_give_quads_and_drop_sheets_that_only_touch_the_border():
    field = np.random.default_rng(4).normal(size=(5, 4, 6))
    nets = Nets(*field.shape, lower=(1, 2, 3), upper=(9, 5, 8), topology="quad")
    nets.surface(wp.array(field, dtype=float), 0.0)
    quads, (vertices, triangles) = nets.indices.numpy().reshape(-1, 4), mesh_of(field, method=Nets)
    assert (quads[:, [0, 1, 2, 0, 2, 3]].ravel() == triangles.ravel()).all()
    assert_allclose(nets.verts.numpy(), vertices * (2, 1, 1) + (1, 2, 3), atol=1e-5)
    assert set(quads.flat) == set(range(len(vertices)))
    assert [len(part) for part in mesh_of(np.arange(8).reshape(2, 2, 2), 0.5, method=Nets)] == [0, 0]


def ball(points):
    return wp.array(np.linalg.norm(points.numpy() - 0.1, axis=1) - 0.7, dtype=float)


def test_sparse_cubes_give_the_dense_mesh_from_few_samples_inside_the_grid(anywhere):
    shape, lower, upper, seen = (37, 22, 50), (-1, -1, -1), (1, 0.5, 1), []
    nodes = np.stack(np.meshgrid(*map(np.linspace, lower, upper, shape), indexing="ij"), axis=-1)
    with wp.ScopedDevice("cpu"):
        dense = mesh_of(np.linalg.norm(nodes - 0.1, axis=-1) - 0.7, 0.05, lower=lower, upper=upper)
    vertices, indices, stats = sparse(
        lambda at: seen.append(at.numpy()) or ball(at),
        *shape,
        lower=lower,
        upper=upper,
        threshold=0.05,
        return_stats=True,
    )
    assert_allclose(vertices.numpy(), dense[0], atol=1e-4)
    assert sorted(indices.numpy().reshape(-1, 3).tolist()) == sorted(dense[1].tolist())
    seen = np.concatenate(seen)
    assert len(seen) == stats["field_evaluations"] < nodes.size / 3 / 2
    assert (seen >= lower).all() and (seen <= np.add(upper, 1e-6)).all()


def test_an_octree_keeps_cells_that_the_level_only_touches_and_those_without_a_value():
    def slope(points):
        return wp.array(points.numpy().sum(axis=1) / np.sqrt(3), dtype=float)

    cells, width = wp.geometry.lipschitz_octree(slope, (-0.9, -0.9, -0.9), 1.8, 3)
    assert width == 1.8 / 8
    assert {*map(tuple, cells.numpy())} == {cell for cell in np.ndindex(8, 8, 8) if 9 <= sum(cell) <= 12}
    assert len(wp.geometry.lipschitz_octree(lambda at: wp.full(len(at), np.nan), (0, 0, 0), 1, 2)[0]) == 64
    assert [len(part) for part in sparse(ball, 9, 9, 9, threshold=-5)] == [0, 0]


def test_listed_cells_share_their_nodes_even_far_away_and_where_values_disagree():
    rng = np.random.default_rng(5)
    field = np.pad(rng.normal(size=(4, 4, 4)), 1, constant_values=9)
    cells = rng.permutation(list(np.ndindex(5, 5, 5)))
    values = field[tuple(np.moveaxis(cells[:, None] + Cubes.CUBE_CORNER_OFFSETS, -1, 0))]
    vertices, _ = from_cells(cells - 2**30, values, origin=[2**29] * 3, cell_width=0.5)
    assert_allclose(vertices.numpy(), mesh_of(field)[0] / 2, atol=1e-5)
    cells, values = (
        np.concatenate([cells, cells + 2**12]),
        np.concatenate([values, values + rng.normal(size=values.shape)]),
    )
    _, indices = from_cells(wp.array(cells, dtype=int), values)
    assert_closed_and_oriented(indices.numpy().reshape(-1, 3))
    assert [len(part) for part in from_cells([], [])] == [0, 0]


def test_a_tape_sees_only_the_samples_that_place_the_vertices():
    @wp.kernel
    def distances(points: wp.array[wp.vec3], radius: wp.array[float], out: wp.array[float]):
        out[wp.tid()] = wp.length(points[wp.tid()]) - radius[0]

    def field(points):
        wp.launch(distances, len(points), [points, radius, out := wp.empty(len(points), requires_grad=True)])
        return out

    def vertices_now():
        return sparse(field, 17, 17, 17, lower=(-1, -1, -1), upper=(1, 1, 1))[0]

    radius = wp.full(1, 0.7, requires_grad=True)
    with wp.Tape() as tape:
        vertices = vertices_now()
    assert len(tape.launches) == 2
    tape.backward(grads={vertices: wp.clone(vertices, requires_grad=False)})
    slope, ends = radius.grad.numpy()[0], []
    for value in (0.699, 0.701):
        radius.fill_(value)
        ends.append((vertices_now().numpy().astype(float) ** 2).sum() / 2)
    assert slope == pytest.approx((ends[1] - ends[0]) / 0.002, rel=1e-3)


def test_the_gradient_of_listed_cells_reaches_a_view_of_their_values():
    values = wp.array([[[-1, 0]] + [[3, 0]] * 7], dtype=float, requires_grad=True)
    with wp.Tape() as tape:
        vertices, _ = from_cells([[0, 0, 0]], values[:, :, 0])
    tape.backward(grads={vertices: wp.ones(3, wp.vec3)})
    # Each vertex lies at a / (a - b) along its edge.
    assert_allclose(values.grad.numpy()[0, :, 0], np.array([-9, -1, 0, -1, -1, 0, 0, 0]) / 16, atol=1e-6)


@pytest.mark.parametrize("extract", [Cubes.extract, Nets.extract, lambda _: sparse(ball, 2, 2, 2)])
def test_a_mesh_of_unknown_size_is_refused_in_a_graph(extract):
    field = wp.zeros((2, 2, 2))
    with pytest.raises(RuntimeError, match="cannot be captured"), wp.ScopedCapture():
        extract(field)


@pytest.mark.parametrize(
    ("use", "error", "message"),
    [
        (lambda: Cubes.extract(np.zeros((2, 2, 2))), TypeError, "wp.array"),
        (lambda: Cubes.extract(wp.zeros((2, 2))), ValueError, "3D"),
        (lambda: Cubes.extract(wp.zeros((2, 1, 2))), ValueError, "at least 2 nodes"),
        (lambda: Cubes.extract(wp.zeros((2, 2, 2), wp.float64)), TypeError, "float32"),
        (lambda: Cubes(3, 2, 2).surface(wp.zeros((2, 2, 2)), 0), ValueError, r"shape \(3, 2, 2\)"),
        (lambda: Cubes(2, 2, 2, (0, 0, 0), domain_bounds_lower_corner=(1, 1, 1)), TypeError, "only one"),
        (lambda: Cubes.extract(wp.zeros((2, 2, 2)), lower=(0, np.nan, 0)), ValueError, "finite"),
        (lambda: Nets(2, 2, 2, topology="quads"), ValueError, "'triangle' or 'quad'"),
        (lambda: Nets(3, 2, 2).surface(wp.zeros((2, 2, 2)), 0), ValueError, r"shape \(3, 2, 2\)"),
        (lambda: sparse(ball, 1, 9, 9), ValueError, "nx"),
        (lambda: sparse(ball, 9, 9, 9, lipschitz_bound=-1), ValueError, "lipschitz_bound"),
        (lambda: sparse(wp.length, 9, 9, 9), TypeError, "Python function"),
        (lambda: sparse(lambda points: points.numpy()[:, 0], 9, 9, 9), TypeError, "wp.array"),
        (lambda: sparse(lambda points: wp.zeros(3), 9, 9, 9), ValueError, "3 values for 1 points"),
        (lambda: wp.geometry.lipschitz_octree(ball, (0, 0, 0), 1, 31), ValueError, "max_depth"),
        (lambda: from_cells([[0, 0, 0]], np.zeros(7)), ValueError, r"\(1, 8\)"),
        (lambda: from_cells([[0, 0.5, 0]], np.zeros(8)), ValueError, "whole numbers"),
        (lambda: from_cells([[0, 0, 0]], np.zeros(8), cell_width=0), ValueError, "cell_width"),
        (lambda: from_cells([[-(2**31)] * 3, [2**31 - 1] * 3], np.zeros(16)), ValueError, "63 bits"),
    ],
)
def test_misuse_is_named(use, error, message):
    with pytest.raises(error, match=message):
        use()


@pytest.mark.parametrize("signs", [(-1, 1, 1), (-1, -1, 1), (-1, -1, -1)])
def test_faces_look_outwards_between_mirrored_bounds(signs):
    def ball(points):
        return wp.array(np.linalg.norm(points.numpy(), axis=1) - 0.7, dtype=float)

    field = ball(wp.array(np.indices((9, 9, 9)).reshape(3, -1).T / 4 - 1)).reshape((9, 9, 9))
    bounds = {"lower": [-sign for sign in signs], "upper": signs}
    kinds = wp.geometry.IsoSurfaceMarchingCubes, wp.geometry.IsoSurfaceNets
    meshes = [kind.extract(field, **bounds) for kind in kinds]
    for vertices, indices in (*meshes, wp.geometry.sparse_marching_cubes(ball, 9, 9, 9, **bounds)):
        assert (np.linalg.det(vertices.numpy()[indices.numpy().reshape(-1, 3)]) > 0).all()
