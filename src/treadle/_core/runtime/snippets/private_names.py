"""Functions and types that Warp has only in C++, where snippets use them. They are adapters over the library."""

from typing import Any

from treadle._core.frontend import Function
from treadle._core.library.define import ref, wp
from treadle._core.library.geometry.drift import first_slack
from treadle._core.library.geometry.nodes import Node, left_count, locate
from treadle._core.library.geometry.records import TreeRecord, record_of
from treadle._core.library.geometry.sides import inside_by_parity
from treadle._core.library.geometry.support import Fields, helper, peek
from treadle._core.library.geometry.triangles import crossing, shear_along, sheared
from treadle._core.types.structs import Struct

Number: Any = ref[float]


@Struct
class BvhRoot(Fields):
    """Stands for a pointer to the number of the root, which is -1 in an empty tree."""

    slot: int


@Struct
class BvhCorners(Fields):
    """Stands for an array of the nodes' lower or upper corners."""

    tree: wp.uint64
    are_upper: bool


@Struct
class BVH(Fields):
    node_lowers: BvhCorners
    node_uppers: BvhCorners
    root: BvhRoot


@Struct
class BVHPackedNodeHalf(Fields):
    """`i` is the left child in the lower half, and the right in the upper. In a leaf, `b`, it bounds the items."""

    x: float
    y: float
    z: float
    i: int
    b: bool


@Struct
class Mesh(Fields):
    points: wp.array[wp.vec3]
    velocities: wp.array[wp.vec3]
    indices: wp.array[int]
    num_points: int
    num_tris: int
    bvh: BVH


@helper
def mesh_get(id: wp.uint64) -> Mesh:
    mesh = wp.mesh_get(id)
    tree = mesh.tree
    bvh = BVH(BvhCorners(tree.id, False), BvhCorners(tree.id, True), BvhRoot(wp.where(tree.count > 0, 0, -1)))
    return Mesh(mesh.points, mesh.velocities, mesh.indices, mesh.points.shape[0], tree.count, bvh)


@helper
def bvh_load_node(corners: BvhCorners, slot: int) -> BVHPackedNodeHalf:
    """Nodes go by their slots, so a query takes any of them as its `root`."""
    tree = record_of(corners.tree, TreeRecord)
    place, _count = locate(tree, slot)
    node = peek(tree.nodes, Node, place)
    x, y, z = wp.where(corners.are_upper, node.upper, node.lower)
    if node.link < 0:
        return BVHPackedNodeHalf(x, y, z, wp.where(corners.are_upper, node.end, ~node.link), True)
    return BVHPackedNodeHalf(x, y, z, slot + wp.where(corners.are_upper, 2 * left_count(tree, place), 1), False)


@helper
def mesh_query_inside_parity(id: wp.uint64, point: wp.vec3, way: wp.vec3, samples: int, spread: float) -> float:
    """-1 inside and 1 outside."""
    mesh = wp.mesh_get(id)
    return wp.where(inside_by_parity(mesh, first_slack(mesh), point, way, samples, spread), -1.0, 1.0)


@helper
def intersect_ray_tri_woop(
    start: wp.vec3, way: wp.vec3, a: wp.vec3, b: wp.vec3, c: wp.vec3, t: Number, u: Number, v: Number, sign: Number
) -> bool:
    """Edges count as part of the triangle. Each weight has its exact sign, so one that is zero means an edge."""
    shear = shear_along(start, way)
    a, b, c = sheared(a, shear), sheared(b, shear), sheared(c, shear)
    distance, of_a, of_b, area = crossing(a, b, c)
    _distance, of_c, _of_a, _area = crossing(c, a, b)
    is_hit = distance >= 0.0 and of_a >= 0.0 and of_b >= 0.0 and of_c >= 0.0
    if is_hit:
        t, u, v, sign = distance, of_a, of_b, area  # noqa: F841
    return is_hit


@helper
def intersect_ray_tri_moller(
    start: wp.vec3,
    way: wp.vec3,
    a: wp.vec3,
    b: wp.vec3,
    c: wp.vec3,
    t: Number,
    u: Number,
    v: Number,
    w: Number,
    sign: Number,
) -> bool:
    """The same test, with all three weights."""
    is_hit = intersect_ray_tri_woop(start, way, a, b, c, t, u, v, sign)
    if is_hit:
        w, sign = 1.0 - u - v, -wp.dot(way, wp.cross(b - a, c - a))  # noqa: F841
    return is_hit


@helper
def intersect_ray_tri_rtcd(
    start: wp.vec3,
    way: wp.vec3,
    a: wp.vec3,
    b: wp.vec3,
    c: wp.vec3,
    t: Number,
    u: Number,
    v: Number,
    w: Number,
    sign: Number,
) -> bool:
    """Only from the front. It leaves `sign` alone."""
    side = -wp.dot(way, wp.cross(b - a, c - a))
    return side > 0.0 and intersect_ray_tri_moller(start, way, a, b, c, t, u, v, w, side)


def _with_normal(name: str, *results: str) -> str:
    """The overload of a ray test that also gives the triangle's normal."""
    return f"""TREADLE_FUNCTION bool {name}(
    vec3 start, vec3 way, vec3 a, vec3 b, vec3 c, {", ".join(f"float& {each}" for each in results)}, vec3* normal) {{
    const bool is_hit = {name}(start, way, a, b, c, {", ".join(results)});
    if (is_hit && normal) *normal = cross(b - a, c - a);
    return is_hit;
}}"""


# Each with the C++ that goes after it.
PRIVATE: dict[str, tuple[Function, str]] = {
    "mesh_get": (mesh_get, "TREADLE_FUNCTION int operator*(BvhRoot root) { return root.slot; }"),
    "bvh_load_node": (bvh_load_node, ""),
    "mesh_query_inside_parity": (mesh_query_inside_parity, ""),
    "intersect_ray_tri_woop": (intersect_ray_tri_woop, _with_normal("intersect_ray_tri_woop", *"tuv", "sign")),
    "intersect_ray_tri_moller": (intersect_ray_tri_moller, _with_normal("intersect_ray_tri_moller", *"tuvw", "sign")),
    "intersect_ray_tri_rtcd": (intersect_ray_tri_rtcd, _with_normal("intersect_ray_tri_rtcd", *"tuvw", "sign")),
}
