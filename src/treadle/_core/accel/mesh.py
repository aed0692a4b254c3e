"""`wp.Mesh`."""

import functools
from typing import Any

import treadle as wp
from treadle._core.accel import fitting, small_trees
from treadle._core.accel.arguments import checked_integer, checked_line
from treadle._core.accel.identity import Identified, record_packer
from treadle._core.accel.tasks import Task, Visit
from treadle._core.accel.tree import BvhConstructor, Tree, checked_constructor
from treadle._core.errors import ArgumentValueError
from treadle._core.library.geometry.nodes import Node, box_around, enclose_triangle
from treadle._core.library.geometry.records import MeshRecord
from treadle._core.library.geometry.support import require
from treadle._core.library.geometry.triangles import Triangle
from treadle._core.runtime.devices.cpu_device import CPU
from treadle._core.utils.unchecked import unchecked

wp.set_module_options({"cpu_vectorize": False, "enable_backward": False})

LEAF_SIZE = 8
_pack = record_packer(MeshRecord, "id", "points", "velocities", "indices", "tree")


@wp.func
def _triangle(points: wp.array[wp.vec3], indices: wp.array[int], face: int) -> Triangle:
    corners, first = unchecked(indices), 3 * face
    return Triangle(points[corners[first]], points[corners[first + 1]], points[corners[first + 2]])


@wp.kernel
def gather_boxes(points: wp.array[wp.vec3], indices: wp.array[int], renumber: bool, items: wp.array[Node]) -> None:
    i = wp.tid()
    face = i if renumber else items[i].link
    items[i] = box_around(_triangle(points, indices, face), face)


@wp.func
def _take_up_face(source: Any, item: int, face: int, lower: wp.vec3, upper: wp.vec3) -> tuple[wp.vec3, wp.vec3]:
    points, indices, triangles = source
    triangle = _triangle(points, indices, face)
    unchecked(triangles)[item] = triangle
    return enclose_triangle(lower, upper, triangle)


@wp.kernel
def fit_level(
    nodes: wp.array[Node],
    visits: wp.array[Visit],
    tasks: wp.array[Task],
    level: int,
    links: wp.array[int],
    id: wp.uint64,
    indices: wp.array[int],
    triangles: wp.array[Triangle],
) -> None:
    """It finds the points through the id, so that a graph uses those that the mesh has when it is replayed."""
    source = (wp.mesh_get(id).points, indices, triangles)
    fitting.fit_boxes(nodes, visits, tasks[(1 << level) + wp.tid()], links, _take_up_face, source)


@wp.kernel
def _fit_leaves(
    nodes: wp.array[Node], links: wp.array[int], id: wp.uint64, indices: wp.array[int], triangles: wp.array[Triangle]
) -> None:
    fitting.fit_leaf(nodes, wp.tid(), links, _take_up_face, (wp.mesh_get(id).points, indices, triangles))


@wp.func
def _box_of(source: Any, face: int) -> Node:
    points, indices, _triangles = source
    return box_around(_triangle(points, indices, face), face)


@wp.kernel
def _build_small(workspace: small_trees.Workspace, id: wp.uint64) -> None:
    mesh, highest = wp.mesh_get(id), wp.uint32(0)
    for corner in range(mesh.indices.shape[0]):
        highest = wp.max(highest, wp.uint32(mesh.indices[corner]))
    is_valid = highest < wp.uint32(mesh.points.shape[0])
    require(is_valid, "an index of a Mesh is out of range")
    if is_valid:
        source = (mesh.points, mesh.indices, small_trees.array_at(mesh.tree.triangles, Triangle, mesh.tree.count))
        small_trees.build(mesh.tree, workspace, _box_of, _take_up_face, source)


def _check_indices(indices: wp.array, point_count: int) -> None:
    if indices.size and indices.device.is_cpu and not indices.device.is_capturing:
        numbers = indices._stored()
        for extreme in (numbers.argmin(), numbers.argmax()):
            if not 0 <= numbers[extreme] < point_count:
                raise ArgumentValueError(
                    f"face {extreme // 3} of a Mesh has the index {numbers[extreme]}, with only {point_count} points"
                ) from None


class _AlsoInKernels(type):
    """Lets `wp.Mesh` be the annotation of a function's parameter that takes what `wp.mesh_get` gives."""

    def accepts(cls, term: Any) -> bool:
        return bool(term.type == MeshRecord)


class Mesh(Identified, metaclass=_AlsoInKernels):
    """Triangles for `wp.mesh_query_point`, `wp.mesh_query_ray` and their kin. Each three `indices` make a face.

    The arrays are shared, not copied. `groups` has an int32 for each face, and a ray can be confined to one group.
    `support_winding_number` prepares for `wp.mesh_query_point_sign_winding_number`.
    """

    def __init__(
        self,
        points: wp.array,
        indices: wp.array,
        velocities: wp.array | None = None,
        support_winding_number: bool = False,
        bvh_constructor: BvhConstructor | str | None = None,
        bvh_leaf_size: int | None = None,
        groups: wp.array | None = None,
    ) -> None:
        lines = {"points": checked_line("the points of a Mesh", points, wp.vec3)}
        lines["indices"] = checked_line("the indices of a Mesh", indices, wp.int32, points.device)
        if velocities is not None:
            lines["velocities"] = checked_line(
                "the velocities of a Mesh", velocities, wp.vec3, points.device, points.size
            )
        if indices.size % 3:
            raise ArgumentValueError(f"the indices of a Mesh come in threes, one for each corner; got {indices.size}")
        device, count = points.device, indices.size // 3
        if groups is not None:
            groups = checked_line("the groups of a Mesh", groups, wp.int32, device, count)
        constructor = checked_constructor(bvh_constructor, groups is not None)
        leaf_size = 0
        if bvh_leaf_size is not None:  # With "cubql", zero asks for the default.
            leaf_size = checked_integer("bvh_leaf_size", bvh_leaf_size, int(constructor is not BvhConstructor.CUBQL))

        self._take_id(device, MeshRecord)
        self._points, self._velocities, self.indices, self.groups = points, velocities, indices, groups
        self._corners = lines["indices"]
        self.support_winding_number = bool(support_winding_number)
        leaf_size, has_dipoles = leaf_size or LEAF_SIZE, self.support_winding_number
        self._tree = Tree(count, groups is not None, leaf_size, device, is_mesh=True, has_dipoles=has_dipoles)
        self._in_use = lines
        self._named_in_graphs: list[object] = []
        self._publish_arrays()
        self._build_tree(constructor)

    def _build_tree(self, constructor: BvhConstructor) -> None:
        tree, points = self._tree, self._in_use["points"]
        if not tree.is_built_at_once(constructor):
            _check_indices(self._corners, points.size)
            tree.build(constructor, self.groups, gather_boxes, points, self._corners)
            Mesh.refit(self)
            return
        try:
            tree.build_at_once(_build_small, self.id)
        except ValueError:
            _check_indices(self._corners, points.size)  # It names the face.
            raise
        if self.support_winding_number:
            Mesh.refit(self)

    def _tables(self) -> list[wp.array | None]:
        return [*self._in_use.values(), *self._tree.reachable_arrays()]

    def refit(self) -> None:
        """Take up changes to the contents of `points`. Until then, queries are slower or see the mesh as it was."""
        if not self._tree.fit_again():
            self._tree.fit(fit_level, _fit_leaves, self.id, self._corners, self._tree.tables.triangles)

    @property
    def points(self) -> wp.array:
        """The corners' positions. Assigning another array of the same size also refits the mesh."""
        return self._points

    @points.setter
    def points(self, points: wp.array) -> None:
        self._assign("points", points)
        self._points = points
        self.refit()

    @property
    def velocities(self) -> wp.array | None:
        """A velocity for each point, or None."""
        return self._velocities

    @velocities.setter
    def velocities(self, velocities: wp.array) -> None:
        self._assign("velocities", velocities)
        self._velocities = velocities

    def _assign(self, name: str, values: wp.array) -> None:
        line = checked_line(f"the {name} of this Mesh", values, wp.vec3, self.device, self._points.size)
        if self.device.is_cpu:
            # A graph does this when it is replayed. So the graph keeps the array until then, and the mesh afterwards.
            CPU.call(functools.partial(self._publish_arrays, **{name: line}))
        else:
            self._publish_arrays(**{name: line})

    def _publish_arrays(self, **replaced: wp.array) -> None:
        before = self._tables() if self.device.is_capturing else None
        in_use = self._in_use
        in_use.update(replaced)
        self._refer_to({line.descriptor: (line, line._grad) for line in in_use.values()})
        if before is not None:
            self._named_in_graphs += [*before, *self._tables(), self._referenced]
        velocities = in_use["velocities"].descriptor if "velocities" in in_use else b""
        self._publish(
            _pack(self.id, in_use["points"].descriptor, velocities, self._corners.descriptor, self._tree.record)
        )
