"""Reading a mesh, and listing its faces near a box or a sphere."""

from typing import Any

from treadle._core.library.define import builtin, intrinsic, ref, wp
from treadle._core.library.geometry.bvh import SPHERE, Cursor, Shape, box, next_item, sphere, start_at, touches
from treadle._core.library.geometry.drift import face_of
from treadle._core.library.geometry.nodes import group_root
from treadle._core.library.geometry.packets import in_batches, next_batch
from treadle._core.library.geometry.records import MeshRecord, TreeRecord, record_of
from treadle._core.library.geometry.support import Fields, helper, peek, step_query
from treadle._core.library.geometry.triangles import Triangle, nearest_on_triangle, unit_normal
from treadle._core.types.structs import Struct


@intrinsic(python=False)
def mesh_get(id: wp.uint64) -> MeshRecord:
    """The mesh with this id. It has the arrays `points`, `velocities` and `indices`."""
    return record_of(id, MeshRecord).named("mesh")


@builtin(python=False)
def mesh_get_bvh(id: wp.uint64) -> wp.uint64:
    """The id of the mesh's tree, for the `bvh_query_...` functions. Its boxes are those of the faces."""
    return wp.mesh_get(id).tree.id


@builtin(python=False)
def mesh_get_group_root(id: wp.uint64, group: int) -> int:
    """The `root` that confines a query to a group. It is -1, which means the whole mesh, if there is no such group."""
    return group_root(wp.mesh_get(id).tree, group)


@builtin(python=False)
def mesh_get_index(id: wp.uint64, index: int) -> int:
    """`indices[index]`."""
    return wp.mesh_get(id).indices[index]


@builtin(python=False)
def mesh_get_point(id: wp.uint64, index: int) -> wp.vec3:
    """`points[indices[index]]`."""
    mesh = wp.mesh_get(id)
    return mesh.points[mesh.indices[index]]


@builtin(python=False)
def mesh_get_velocity(id: wp.uint64, index: int) -> wp.vec3:
    """`velocities[indices[index]]`; zero if the mesh has no velocities."""
    mesh = wp.mesh_get(id)
    if mesh.velocities.shape[0] == 0:
        return wp.vec3()
    return mesh.velocities[mesh.indices[index]]


@helper
def at_corners(mesh: MeshRecord, values: Any, face: int) -> tuple[wp.vec3, wp.vec3, wp.vec3]:
    first = 3 * face
    return values[mesh.indices[first]], values[mesh.indices[first + 1]], values[mesh.indices[first + 2]]


@helper
def _blend(mesh: MeshRecord, values: Any, face: int, u: float, v: float) -> wp.vec3:
    a, b, c = at_corners(mesh, values, face)
    return a * u + b * v + c * (1.0 - u - v)


@builtin(python=False)
def mesh_eval_position(id: wp.uint64, face: int, bary_u: float, bary_v: float) -> wp.vec3:
    """The point of a face at which its first corner has the weight `bary_u`, and its second `bary_v`."""
    mesh = wp.mesh_get(id)
    return _blend(mesh, mesh.points, face, bary_u, bary_v)


@builtin(python=False)
def mesh_eval_velocity(id: wp.uint64, face: int, bary_u: float, bary_v: float) -> wp.vec3:
    """The velocity at the point that `mesh_eval_position` gives; zero if the mesh has no velocities."""
    mesh = wp.mesh_get(id)
    if mesh.velocities.shape[0] == 0:
        return wp.vec3()
    return _blend(mesh, mesh.velocities, face, bary_u, bary_v)


@builtin(python=False)
def mesh_eval_face_normal(id: wp.uint64, face: int) -> wp.vec3:
    """The unit normal on the side from which the face's corners run anticlockwise; zero if it has no area."""
    mesh = wp.mesh_get(id)
    a, b, c = at_corners(mesh, mesh.points, face)
    return unit_normal(a, b, c)


@helper
def _reaches_face(tree: TreeRecord, shape: Shape, item: int) -> bool:
    """For a face whose box it touches."""
    if shape.kind != SPHERE:
        return True
    triangle = peek(tree.triangles, Triangle, item)
    _u, _v, square = nearest_on_triangle(triangle.a, triangle.b, triangle.c, shape.low)
    return square <= shape.squared_radius


@helper
def _next_face(mesh: MeshRecord, shape: Shape, cursor: Cursor) -> tuple[bool, int, Cursor]:
    while True:
        item, cursor = next_item(mesh.tree, shape, cursor)
        if item < 0:
            return False, 0, cursor
        if _reaches_face(mesh.tree, shape, item):
            break
    return True, face_of(mesh, item), cursor


@helper
def _next_faces(query: Any) -> Any:
    query.cursor, batch, count = next_batch(query.mesh.tree, query.cursor, touches, _reaches_face, query.shape)
    return batch, 0, count, query


@Struct
class MeshQuery(Fields):
    """What `mesh_query_aabb` and `mesh_query_sphere` give. Loop over it with `for`, or pass it to `mesh_query_next`."""

    mesh: MeshRecord
    shape: Shape
    cursor: Cursor

    @staticmethod
    def _runs_() -> Any:
        return in_batches(_next_faces, "mesh_query_next", "mesh_query_aabb_next")

    @staticmethod
    def _advance_(query: Any) -> Any:
        found, face, cursor = _next_face(*query.fields.values())
        return found, face, query.with_attribute("cursor", cursor)


@helper
def _begin(id: wp.uint64, shape: Shape) -> MeshQuery:
    mesh = record_of(id, MeshRecord)
    return MeshQuery(mesh, shape, start_at(mesh.tree, -1))


@intrinsic(python=False)
def mesh_query_aabb(id: wp.uint64, low: wp.vec3, high: wp.vec3) -> MeshQuery:
    """The faces whose bounding boxes touch this box."""
    return _begin(id, box(low, high))


@intrinsic(python=False)
def mesh_query_sphere(id: wp.uint64, center: wp.vec3, radius: float) -> MeshQuery:
    """The faces that touch a ball. A negative radius counts as zero."""
    return _begin(id, sphere(center, radius))


@intrinsic(python=False)
def mesh_query_next(query: ref[MeshQuery], index: ref[int]) -> bool:
    """Whether the query has another face. If so, `index` becomes that face."""
    return step_query(query, index, query.read().advance())


@intrinsic(python=False)
def mesh_query_aabb_next(query: ref[MeshQuery], index: ref[int]) -> bool:
    """An older name of `mesh_query_next`."""
    return wp.mesh_query_next(query, index)
