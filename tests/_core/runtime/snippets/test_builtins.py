"""Built-ins that a snippet calls as `wp::name`."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

import treadle as wp


def octahedron():
    points = np.concatenate([np.eye(3), -np.eye(3)])
    corners = [(x, y, z) for x in (0, 3) for y in (1, 4) for z in (2, 5)]
    faces = [face if np.linalg.det(points[list(face)]) > 0 else face[::-1] for face in corners]
    return wp.Mesh(wp.array(points, wp.vec3), wp.array(np.ravel(faces), int), bvh_leaf_size=1)


def test_generic_built_ins_take_the_types_of_the_call(anywhere):
    @wp.func_native("""
        const wp::vec3 turned = wp::mul(wp::quat_to_matrix(wp::quat_inverse(wp::mul(q, q))), wp::vec3(1, 0, 0));
        wp::uint32 state = wp::rand_init(7);
        const float first = wp::randf(state), second = wp::randf(state);
        const double precise = wp::length_sq(wp::vec2d(1e-9, 1.0 / 3));
        return wp::vec4d(turned[1], precise, second - first, wp::isfinite(INFINITY) + 2 * wp::isfinite(turned));
    """)
    def native(q: wp.quat) -> wp.vec4d: ...

    @wp.kernel
    def run(q: wp.quat, out: wp.array[wp.vec4d], step: wp.array[float]):
        out[0] = native(q)
        state = wp.rand_init(7)
        first = wp.randf(state)
        step[0] = wp.randf(state) - first

    out, step = wp.zeros(1, wp.vec4d), wp.zeros(1)
    wp.launch(run, 1, [wp.quat(0, 0, np.sin(0.25), np.cos(0.25)), out, step])
    assert_allclose(out.numpy()[0], [-np.sin(1.0), 1 / 9, step.list()[0], 2], rtol=1e-6)
    assert out.numpy()[0, 1] == pytest.approx(1 / 9, rel=1e-15)


def test_a_snippet_queries_a_mesh():
    @wp.func_native("""
        const wp::mesh_query_point_t nearest = wp::mesh_query_point_no_sign(mesh, p, 10.0f);
        const float distance = wp::length(p - wp::mesh_eval_position(mesh, nearest.face, nearest.u, nearest.v));
        return distance * wp::mesh_query_inside_parity(mesh, p, wp::vec3(0.3f, 1.0f, 0.2f), 1, 0.1f);
    """)
    def signed_distance(mesh: wp.uint64, p: wp.vec3) -> float: ...

    @wp.kernel
    def run(mesh: wp.uint64, out: wp.array[float]):
        out[wp.tid()] = signed_distance(mesh, wp.vec3(0.25 * float(wp.tid())))

    with wp.ScopedDevice("cpu"):
        mesh, out = octahedron(), wp.zeros(4)
        wp.launch(run, 4, [mesh.id, out])
    assert_allclose(out.numpy(), (0.75 * np.arange(4) - 1) / np.sqrt(3), rtol=1e-5)


def test_the_nodes_that_a_snippet_walks_to_are_roots_for_queries():
    @wp.func_native("""
        const wp::Mesh mesh = wp::mesh_get(id);
        const int top = *mesh.bvh.root;
        if (mesh.num_tris != 8 || wp::bvh_load_node(mesh.bvh.node_lowers, top).x != -1.0f) return -1;
        return wp::bvh_load_node(side ? mesh.bvh.node_uppers : mesh.bvh.node_lowers, top).i;
    """)
    def child(id: wp.uint64, side: int) -> int: ...

    @wp.kernel
    def run(mesh: wp.uint64, seen: wp.array2d[int]):
        side = wp.tid()
        for face in wp.bvh_query_aabb(wp.mesh_get_bvh(mesh), wp.vec3(-2.0), wp.vec3(2.0), child(mesh, side)):
            seen[side, face] += 1

    with wp.ScopedDevice("cpu"):
        mesh, seen = octahedron(), wp.zeros((2, 8), int)
        wp.launch(run, 2, [mesh.id, seen])
    assert seen.numpy().sum(0).tolist() == [1] * 8 and seen.numpy().any(1).all()


def test_one_ray_test_gives_three_weights_and_another_sees_only_the_front():
    @wp.func_native("""
        float t, u, v, w, sign, other;
        wp::vec3 a(2, 0, 0), b(0, 2, 0), c, start(0.25f, 0.5f, z), way(0, 0, -2 * z);
        const bool is_front = wp::intersect_ray_tri_rtcd(start, way, a, b, c, t, u, v, w, other, nullptr);
        wp::intersect_ray_tri_moller(start, way, a, b, c, t, u, v, w, sign, nullptr);
        return wp::vec4(t, w, sign, float(is_front));
    """)
    def hit(z: float) -> wp.vec4: ...

    @wp.kernel
    def run(out: wp.array[wp.vec4]):
        out[wp.tid()] = hit(1.0 - 2.0 * float(wp.tid()))

    wp.launch(run, 2, [out := wp.zeros(2, wp.vec4, "cpu")], device="cpu")
    assert out.numpy().tolist() == [[0.5, 0.625, 8, 1], [0.5, 0.625, -8, 0]]


def test_a_ray_hits_a_triangle_on_its_edge_and_misses_beside_it():
    @wp.func_native("""
        float t = -1, u = -1, v = -1, sign;
        wp::vec3 normal, a(1, 0, 0), b(0, 1, 0), c;
        wp::intersect_ray_tri_woop(p, wp::vec3(0, 0, -2), a, b, c, t, u, v, sign, &normal);
        return wp::vec4(t, u, v, normal[2]);
    """)
    def hit(p: wp.vec3) -> wp.vec4: ...

    @wp.kernel
    def run(starts: wp.array[wp.vec3], out: wp.array[wp.vec4]):
        out[wp.tid()] = hit(starts[wp.tid()])

    with wp.ScopedDevice("cpu"):
        out = wp.zeros(3, wp.vec4)
        wp.launch(run, 3, [wp.array([(0.25, 0.75, 1), (0.25, 0.751, 1), (0.1, 0.1, -1)], wp.vec3), out])
    assert out.numpy().tolist() == [[0.5, 0.25, 0.75, 1], [-1, -1, -1, 0], [-1, -1, -1, 0]]
