"""`wp.Mesh`."""

import functools
from typing import Any

import treadle as wp
from treadle.accel import fitting
from treadle.accel.arguments import checked_integer, checked_line
from treadle.accel.identity import Identified, address, packed
from treadle.accel.tree import BvhConstructor, Tree, checked_constructor
from treadle.errors import ArgumentValueError
from treadle.library.geometry.mesh import at_corners
from treadle.library.geometry.nodes import Node
from treadle.library.geometry.records import MeshRecord
from treadle.library.geometry.sides import Dipole
from treadle.library.geometry.triangles import Triangle, make_triangle
from treadle.runtime.cpu_device import CPU

wp.set_module_options({"cpu_vectorize": False, "enable_backward": False})

_LEAF_SIZE = 4


@wp.kernel
def _gather_triangles(id: wp.uint64, renumber: bool, items: wp.array[Node], triangles: wp.array[Triangle]) -> None:
    """It finds the points through the id, so that a graph uses those that the mesh has when it is replayed."""
    i, mesh = wp.tid(), wp.mesh_get(id)
    face = i if renumber else items[i].link
    a, b, c = at_corners(mesh, mesh.points, face)
    triangles[i] = make_triangle(a, b, c)
    items[i] = Node(wp.min(a, wp.min(b, c)), wp.max(a, wp.max(b, c)), 1, face)


def _check_indices(indices: wp.array, point_count: int) -> None:
    if indices.size % 3:
        raise ArgumentValueError(f"the indices of a Mesh come in threes, one for each corner; got {indices.size}")
    if indices.size and indices.device.is_cpu and not indices.device.is_capturing:
        numbers = indices.numpy()
        for extreme in (numbers.argmin(), numbers.argmax()):
            if not 0 <= numbers[extreme] < point_count:
                raise ArgumentValueError(
                    f"face {extreme // 3} of a Mesh has the index {numbers[extreme]}, with only {point_count} points"
                )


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
        _check_indices(lines["indices"], points.size)
        device, count = points.device, indices.size // 3
        if groups is not None:
            groups = checked_line("the groups of a Mesh", groups, wp.int32, device, count)
        constructor = checked_constructor(bvh_constructor, groups is not None)
        least = 0 if constructor is BvhConstructor.CUBQL else 1  # There, zero asks for the default.
        leaf_size = 0 if bvh_leaf_size is None else checked_integer("bvh_leaf_size", bvh_leaf_size, least)

        self._take_id(device, MeshRecord)
        self._points, self._velocities, self.indices, self.groups = points, velocities, indices, groups
        self.support_winding_number = bool(support_winding_number)
        self._tree = tree = Tree(count, groups is not None, leaf_size or _LEAF_SIZE, device)
        self._triangles = wp.empty(count, dtype=Triangle, device=device)
        self._dipoles = wp.empty(tree.nodes.size if support_winding_number else 0, dtype=Dipole, device=device)
        tables = {"triangles": address(self._triangles), "dipoles": address(self._dipoles)}
        self._in_use = MeshRecord(id=self.id, tree=tree.record, **tables, **lines)
        self._named_in_graphs: list[object] = []
        self._publish_arrays()
        tree.build(constructor, groups, self._gather)
        self.refit()

    def _tables(self) -> list[wp.array | None]:
        record = self._in_use
        return [record.points, record.velocities, record.indices, self._triangles, self._dipoles]

    def _gather(self, renumber: bool) -> None:
        args = [self.id, renumber, self._tree.items, self._triangles]
        wp.launch(_gather_triangles, self._triangles.size, args, device=self.device, record_tape=False)

    def refit(self) -> None:
        """Take up changes to the contents of `points`. Until then, queries search the mesh as it was."""
        self._gather(False)
        self._tree.fit()
        if self.support_winding_number:
            self._tree.sweep_upward(fitting.fit_dipoles, self._triangles, self._dipoles)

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
        before = self._tables()
        for name, line in replaced.items():
            setattr(self._in_use, name, line)
        self._gradients = [table.grad for table in self._tables() if table is not None]  # The record points to them.
        if self.device.is_capturing:
            self._named_in_graphs += [*before, *self._tables(), *self._gradients]
        self._publish(packed(self._in_use))
