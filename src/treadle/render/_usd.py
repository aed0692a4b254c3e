"""`UsdRenderer`. Each method checks its arguments, and then writes through a `Scene`."""

from __future__ import annotations

import math
import warnings
from typing import Any

import numpy as np

from treadle.render import _arguments as checked
from treadle.render._arguments import Pose

_ORIGIN = Pose([0, 0, 0], [0, 0, 0, 1], [1, 1, 1])


def _turns_from_z(directions: np.ndarray) -> np.ndarray:
    """The least rotations that take the Z axis to each direction, as (x, y, z, w)."""
    x, y, z = directions.T
    turns = np.stack([-y, x, np.zeros_like(x), np.linalg.norm(directions, axis=1) + z], axis=1)
    turns[~turns.any(axis=1), 0] = 1  # Straight back.
    return turns / np.linalg.norm(turns, axis=1, keepdims=True)


class UsdRenderer:
    """Records an animation on a USD stage, which is a path or a `Usd.Stage`. A file is written only by `save`.

    Everything lies under `/root`, scaled by `scaling`. A name stands for one object, and drawing it again in another
    frame animates it. Rotations are quaternions `(x, y, z, w)`. Arrays may be lists, or NumPy's or Treadle's.
    """

    __module__ = "treadle.render"

    def __init__(self, stage: Any, up_axis: str = "Y", fps: float = 60, scaling: float = 1.0) -> None:
        from treadle.render._stage import Scene

        if str(up_axis).upper() not in ("X", "Y", "Z"):
            raise ValueError(f"the up_axis of a stage is 'X', 'Y' or 'Z', got {up_axis!r}")
        if not 0 < fps < math.inf:
            raise ValueError(f"fps must be positive, got {fps}")
        self.up_axis, self.fps = up_axis.upper(), float(fps)
        self._scene = Scene(stage, self.up_axis, self.fps, *checked.vector("scaling", scaling, 1))
        self.stage, self.root = self._scene.stage, self._scene.root

    @property
    def time(self) -> float:
        """The number of the frame that is being drawn."""
        return self._scene.time

    @time.setter
    def time(self, frame: float) -> None:
        self._scene.go_to(frame)

    def begin_frame(self, time: float) -> None:
        """Draw at the frame that is nearest to `time`, in seconds."""
        if not math.isfinite(time):
            raise ValueError(f"the time of a frame must be finite, got {time}")
        self.time = round(float(time) * self.fps)

    def end_frame(self) -> None:
        """Calls have written to the stage already, so there is nothing left to do."""

    def save(self) -> bool:
        """Write the file, and say whether that worked. If not, a warning says why, and the stage is kept."""
        if problem := self._scene.save():
            warnings.warn(f"the stage {self.stage.GetRootLayer().identifier} was not saved: {problem}", stacklevel=2)
        return not problem

    def register_body(self, body_name: str) -> None:
        """Make the transform `/root/<body_name>`, for shapes with that `parent_body`."""
        self._scene.define(self._scene.path_of(body_name), "Xform")

    def add_shape_instance(
        self,
        name: str,
        shape: Any,
        body: str | None,
        pos: Any,
        rot: Any,
        scale: Any = (1.0, 1.0, 1.0),
        color1: Any = None,
        color2: Any = None,
        custom_index: int = -1,
        visible: bool = True,
    ) -> Any:
        """Draw a copy of the shape whose path a call with `is_template=True` returned. It has that shape's colour."""
        path, pose = self._scene.path_of(name, body), checked.pose(pos, rot, scale)
        prim = self._scene.instance(path, shape)
        self._scene.place(prim, pose)
        self._scene.show(prim, visible)
        return path

    def _solid(self, path: Any, kind: str, pose: Pose, color: Any, visible: bool, **sizes: Any) -> Any:
        colour = checked.colours(color)
        prim = self._scene.shape(path, kind, pose, visible)
        self._scene.sample(prim, **sizes)
        self._scene.bound(prim)
        self._scene.paint(prim, colour)
        return path

    def _rectangle(self, path: Any, pose: Pose, u: np.ndarray, v: np.ndarray, color: Any, visible: bool) -> Any:
        """Its half sides are `u` and `v`, and it faces along their cross product."""
        points = np.array([-u - v, u - v, u + v, v - u], np.float32)
        faces = {"faceVertexCounts": [4], "faceVertexIndices": [0, 1, 2, 3]}
        return self._solid(
            path, "Mesh", pose, color, visible, points=points, doubleSided=True, subdivisionScheme="none", **faces
        )

    def render_plane(
        self,
        name: str,
        pos: Any,
        rot: Any,
        width: float,
        length: float,
        color: Any = (1.0, 1.0, 1.0),
        color2: Any = None,
        parent_body: str | None = None,
        is_template: bool = False,
        u_scaling: float = 1.0,
        v_scaling: float = 1.0,
        visible: bool = True,
    ) -> Any:
        """A rectangle that faces +Y, and reaches `width` along X and `length` along Z to each side. Zero means 100."""
        x, z = (checked.length(*side) or 100.0 for side in (("width", width), ("length", length)))
        path, pose = self._scene.path_of(name, parent_body, is_template), checked.pose(pos, rot)
        return self._rectangle(path, pose, np.array([0, 0, z]), np.array([x, 0, 0]), color, visible)

    def render_ground(self, size: float = 100.0, plane: Any = None) -> None:
        """A square that reaches `size` to each side. `plane` is its normal, and its height along that."""
        equation = (
            np.eye(4)["XYZ".index(self.up_axis)] if plane is None else np.array(checked.vector("plane", plane, 4))
        )
        if not (np.isfinite(equation).all() and equation[:3].any()):
            raise ValueError(f"a plane is a normal that is not zero, and a height; got {plane!r}")
        normal, size = equation[:3] / np.linalg.norm(equation[:3]), checked.length("size", size)
        u = np.cross(normal, np.eye(3)[np.argmin(abs(normal))])
        u *= size / np.linalg.norm(u)
        pose = _ORIGIN._replace(position=(normal * equation[3]).tolist())
        self._rectangle(self._scene.path_of("ground"), pose, u, np.cross(normal, u), None, True)

    def render_sphere(
        self,
        name: str,
        pos: Any,
        rot: Any,
        radius: float,
        parent_body: str | None = None,
        is_template: bool = False,
        color: Any = None,
        visible: bool = True,
    ) -> Any:
        """A sphere. Like the other shapes, it returns its path."""
        path, radius = self._scene.path_of(name, parent_body, is_template), checked.length("radius", radius)
        return self._solid(path, "Sphere", checked.pose(pos, rot), color, visible, radius=radius)

    @staticmethod
    def _round_sizes(radius: float, half_height: float, up_axis: int) -> dict[str, Any]:
        radius, height = checked.length("radius", radius), 2 * checked.length("half_height", half_height)
        return {"radius": radius, "height": height, "axis": checked.axis_name(up_axis)}

    def render_capsule(
        self,
        name: str,
        pos: Any,
        rot: Any,
        radius: float,
        half_height: float,
        parent_body: str | None = None,
        is_template: bool = False,
        up_axis: int = 1,
        color: Any = None,
        visible: bool = True,
    ) -> Any:
        """A capsule along the axis `up_axis`. `half_height` leaves out the caps."""
        path, sizes = (
            self._scene.path_of(name, parent_body, is_template),
            self._round_sizes(radius, half_height, up_axis),
        )
        return self._solid(path, "Capsule", checked.pose(pos, rot), color, visible, **sizes)

    def render_cylinder(
        self,
        name: str,
        pos: Any,
        rot: Any,
        radius: float,
        half_height: float,
        parent_body: str | None = None,
        is_template: bool = False,
        up_axis: int = 1,
        color: Any = None,
        visible: bool = True,
    ) -> Any:
        """A cylinder along the axis `up_axis`."""
        path, sizes = (
            self._scene.path_of(name, parent_body, is_template),
            self._round_sizes(radius, half_height, up_axis),
        )
        return self._solid(path, "Cylinder", checked.pose(pos, rot), color, visible, **sizes)

    def render_cone(
        self,
        name: str,
        pos: Any,
        rot: Any,
        radius: float,
        half_height: float,
        parent_body: str | None = None,
        is_template: bool = False,
        up_axis: int = 1,
        color: Any = None,
        visible: bool = True,
    ) -> Any:
        """A cone that points along the axis `up_axis`, with `pos` half way up."""
        path, sizes = (
            self._scene.path_of(name, parent_body, is_template),
            self._round_sizes(radius, half_height, up_axis),
        )
        return self._solid(path, "Cone", checked.pose(pos, rot), color, visible, **sizes)

    def render_box(
        self,
        name: str,
        pos: Any,
        rot: Any,
        extents: Any,
        parent_body: str | None = None,
        is_template: bool = False,
        color: Any = None,
        visible: bool = True,
    ) -> Any:
        """A box whose half sides are `extents`."""
        path, pose = (
            self._scene.path_of(name, parent_body, is_template),
            checked.pose(pos, rot, checked.vector("extents", extents)),
        )
        return self._solid(path, "Cube", pose, color, visible)

    def render_arrow(
        self,
        name: str,
        pos: Any,
        rot: Any,
        base_radius: float,
        base_height: float,
        cap_radius: float | None = None,
        cap_height: float | None = None,
        parent_body: str | None = None,
        is_template: bool = False,
        up_axis: int = 1,
        color: Any = None,
        visible: bool = True,
    ) -> Any:
        """A cylinder from `pos` along the axis `up_axis`, and a cone on top. By default that is twice as wide."""
        radius, height = checked.length("base_radius", base_radius), checked.length("base_height", base_height)
        cap_radius = 2 * radius if cap_radius is None else checked.length("cap_radius", cap_radius)
        cap_height = 2 * cap_radius if cap_height is None else checked.length("cap_height", cap_height)
        axis, colour = checked.axis_name(up_axis), checked.colours(color)
        path = self._scene.path_of(name, parent_body, is_template)
        arrow = self._scene.shape(path, "Xform", checked.pose(pos, rot), visible).GetPath()
        parts = ("base", "Cylinder", radius, height, 0.0), ("cap", "Cone", cap_radius, cap_height, height)
        for part, kind, part_radius, part_height, foot in parts:
            pose = _ORIGIN._replace(position=[(foot + part_height / 2) * (each == axis) for each in "XYZ"])
            self._solid(
                arrow.AppendChild(part), kind, pose, colour, True, radius=part_radius, height=part_height, axis=axis
            )
        return path

    def render_ref(self, name: str, path: Any, pos: Any, rot: Any, scale: Any, color: Any = None) -> None:
        """Refer to the USD file at `path`. `color` replaces the colours of all its shapes."""
        pose, colour = checked.pose(pos, rot, scale), checked.colours(color)
        prim = self._scene.reference(self._scene.path_of(name), str(path))
        self._scene.place(prim, pose)
        self._scene.paint_all(prim, colour)

    def render_mesh(
        self,
        name: str,
        points: Any,
        indices: Any,
        colors: Any = None,
        pos: Any = (0.0, 0.0, 0.0),
        rot: Any = (0.0, 0.0, 0.0, 1.0),
        scale: Any = (1.0, 1.0, 1.0),
        update_topology: bool = False,
        parent_body: str | None = None,
        is_template: bool = False,
        smooth_shading: bool = True,
        visible: bool = True,
    ) -> Any:
        """Triangles, with one colour or one for each point.

        Indices are recorded whenever they change, whatever `update_topology` says. `None` keeps those that it has.
        """
        scene, points, pose = self._scene, checked.triples("points", points), checked.pose(pos, rot, scale)
        path, colours = scene.path_of(name, parent_body, is_template), checked.colours(colors, len(points))
        if indices is None and (indices := scene.value(scene.find(path), "faceVertexIndices")) is None:
            raise ValueError(f"the mesh {name} is new, so it needs indices")
        triangles = checked.index_groups(indices, 3, len(points))
        prim = scene.shape(path, "Mesh", pose, visible)
        scene.sample(prim, points=points, subdivisionScheme="catmullClark" if smooth_shading else "none")
        scene.sample_changes(
            prim, faceVertexIndices=triangles.ravel(), faceVertexCounts=np.full(len(triangles), 3, np.int32)
        )
        scene.bound(prim)
        scene.paint(prim, colours, len(points))
        return path

    def _copies(self, name: str, kind: str, colours: np.ndarray | None, visible: bool, **arrays: np.ndarray) -> Any:
        """Of one shape, whose prim is the result."""
        scene, count = self._scene, len(arrays["positions"])
        prim = scene.define(scene.path_of(name), "PointInstancer")
        if any(path.name != kind.lower() for path in prim.GetRelationship("prototypes").GetTargets()):
            raise ValueError(f"{prim.GetPath()} is made of other shapes, so these need another name")
        prototype = scene.define(prim.GetPath().AppendChild(kind.lower()), kind)
        prim.GetRelationship("prototypes").SetTargets([prototype.GetPath()])
        scene.sample(prim, **arrays)
        scene.sample_changes(prim, protoIndices=np.zeros(count, np.int32))
        scene.paint(prim, colours, count)
        scene.show(prim, visible)
        return prototype

    def render_line_list(
        self, name: str, vertices: Any, indices: Any, color: Any = None, radius: float = 0.01, visible: bool = True
    ) -> None:
        """A capsule between each pair of indices, with one colour or one for each line."""
        vertices, radius = checked.triples("vertices", vertices), checked.length("radius", radius)
        starts, ends = vertices[checked.index_groups(indices, 2, len(vertices)).T]
        colours, scales = checked.colours(color, len(starts)), np.ones_like(starts)
        scales[:, 2] = np.linalg.norm(ends - starts, axis=1)  # The capsule lies along Z, and its height is 1.
        turns = _turns_from_z((ends - starts).astype(np.float64)).astype(np.float16)
        capsule = self._copies(
            name, "Capsule", colours, visible, positions=(starts + ends) / 2, orientations=turns, scales=scales
        )
        self._scene.sample(capsule, radius=radius, height=1.0)
        self._scene.bound(capsule)

    def render_line_strip(
        self, name: str, vertices: Any, color: Any = None, radius: float = 0.01, visible: bool = True
    ) -> None:
        """A capsule from each vertex to the next."""
        vertices = checked.triples("vertices", vertices)
        self.render_line_list(name, vertices, np.arange(len(vertices)).repeat(2)[1:-1], color, radius, visible)

    def render_points(
        self, name: str, points: Any, radius: Any, colors: Any = None, as_spheres: bool = True, visible: bool = True
    ) -> Any:
        """Spheres, or else USD's lighter `Points`. There is one radius or one for each, and likewise for colours."""
        scene, points = self._scene, checked.triples("points", points)
        path, radii, colours = (
            scene.path_of(name),
            checked.radii(radius, len(points)),
            checked.colours(colors, len(points)),
        )
        if as_spheres:
            self._copies(name, "Sphere", colours, visible, positions=points, scales=radii[:, None].repeat(3, axis=1))
        else:
            prim = scene.define(path, "Points")
            scene.sample(prim, points=points, widths=2 * radii)
            scene.bound(prim)
            scene.paint(prim, colours, len(points))
            scene.show(prim, visible)
        return path
