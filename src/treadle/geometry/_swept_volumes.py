"""The space that rigid meshes pass through, as the least signed distance to any of them in any of their poses.

A mesh is no nearer than its bounding box. So a node of the grid starts with the pose whose box is nearest, skips those
whose box is further than the best so far, and outside a box asks only for a distance below that, with no sign.
"""

from __future__ import annotations

import enum
import functools
import itertools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

import treadle as wp
from treadle.geometry._arguments import (
    check_array,
    check_size,
    finite,
    point,
    positive,
    refuse_capture,
    whole_number,
)
from treadle.geometry._discrete import discrete_launcher
from treadle.geometry._iso_surface import placement
from treadle.geometry._marching_cubes import IsoSurfaceMarchingCubes

_FAR = 1e18  # Its square is finite.
_MARGIN = 2  # Cells between the meshes and the border of a grid that is sized for them.


class SweptVolumeSignMode(enum.IntEnum):
    """Which `wp.mesh_query_point_...` tells the inside of a mesh."""

    __module__ = "treadle.geometry"

    NORMAL = 0
    WINDING_NUMBER = 1
    PARITY = 2
    NO_SIGN = 3


_NORMAL, _WINDING_NUMBER, _PARITY, _NO_SIGN = map(int, SweptVolumeSignMode)


@wp.func
def _distance(mesh: wp.uint64, at: wp.vec3, max_dist: float, sign_mode: int) -> float:
    if sign_mode == _NORMAL:
        found = wp.mesh_query_point_sign_normal(mesh, at, max_dist)
    elif sign_mode == _WINDING_NUMBER:
        found = wp.mesh_query_point_sign_winding_number(mesh, at, max_dist)
    elif sign_mode == _PARITY:
        found = wp.mesh_query_point_sign_parity(mesh, at, max_dist)
    else:
        found = wp.mesh_query_point_no_sign(mesh, at, max_dist)
    if not found.result:
        return max_dist
    distance = wp.length(at - wp.mesh_eval_position(mesh, found.face, found.u, found.v))
    return wp.where(sign_mode != _NO_SIGN and found.sign < 0.0, -distance, distance)


@wp.func
def _at_rest(pose: wp.transform, at: wp.vec3) -> wp.vec3:
    return wp.quat_rotate_inv(wp.transform_get_rotation(pose), at - wp.transform_get_translation(pose))


@wp.func
def swept_volume_sdf(
    point: wp.vec3, mesh_ids: wp.array[wp.uint64], transforms: wp.array2d[wp.transform], max_dist: float, sign_mode: int
) -> float:
    """The least signed distance to mesh `m` in the pose `transforms[m, s]`, over all `m` and `s`.

    A mesh with no face within `max_dist` counts as that far, even from inside. `sign_mode` is a `SweptVolumeSignMode`.
    """
    least = max_dist
    for m in range(mesh_ids.shape[0]):
        for s in range(transforms.shape[1]):
            least = wp.min(least, _distance(mesh_ids[m], _at_rest(transforms[m, s], point), max_dist, sign_mode))
    return least


@wp.kernel(enable_backward=False)
def _find_box(
    points: wp.array[wp.vec3], indices: wp.array[int], m: int, lows: wp.array[wp.vec3], highs: wp.array[wp.vec3]
) -> None:
    wp.atomic_min(lows, m, points[indices[wp.tid()]])
    wp.atomic_max(highs, m, points[indices[wp.tid()]])


@wp.func
def _box_distance(at: wp.vec3, low: wp.vec3, high: wp.vec3) -> float:
    beyond = wp.max(low - at, at - high)
    return wp.length(wp.max(beyond, wp.vec3())) + wp.min(wp.max(beyond), 0.0)


@functools.cache
def _field_kernel(sign_mode: int) -> wp.Kernel:
    """One for each mode, so that only its queries are compiled."""

    @wp.kernel(enable_backward=False, module="unique")
    def sample(
        ids: wp.array[wp.uint64],
        poses: wp.array2d[wp.transform],
        lows: wp.array[wp.vec3],
        highs: wp.array[wp.vec3],
        origin: wp.vec3,
        spacing: wp.vec3,
        field: wp.array3d[float],
    ) -> None:
        i, j, k = wp.tid()
        node, least = origin + wp.cw_mul(wp.vec3(wp.vec3i(i, j, k)), spacing), float(_FAR)
        for m in range(ids.shape[0]):
            nearest, nearest_gap = int(0), float(_FAR)
            for s in range(poses.shape[1]):
                gap = _box_distance(_at_rest(poses[m, s], node), lows[m], highs[m])
                nearest, nearest_gap = wp.where(gap < nearest_gap, s, nearest), wp.min(gap, nearest_gap)
            for s in range(-1, poses.shape[1]):
                at = _at_rest(poses[m, wp.where(s < 0, nearest, s)], node)
                gap = _box_distance(at, lows[m], highs[m])
                if s != nearest and gap < least:
                    if gap > 0.0 or wp.static(sign_mode == _NO_SIGN):
                        least = wp.min(least, _distance(ids[m], at, least, _NO_SIGN))
                    else:
                        least = wp.min(least, _distance(ids[m], at, _FAR, wp.static(sign_mode)))
        field[i, j, k] = least

    return sample


class _Motion:
    """Checked meshes and poses, and the box of each mesh at rest."""

    def __init__(self, meshes: Sequence[wp.Mesh], transforms: Any, device: Any) -> None:
        self.meshes = list(meshes)
        if not self.meshes:
            raise ValueError("a swept volume needs at least one mesh")
        if not all(isinstance(mesh, wp.Mesh) for mesh in self.meshes):
            raise TypeError("meshes must be a sequence of wp.Mesh")
        self.device = self.meshes[0].device if device is None else wp.get_device(device)
        for mesh in self.meshes:
            if mesh.device != self.device:
                raise ValueError(f"the meshes must be on the device {self.device}, but one is on {mesh.device}")
        self.poses = self._as_poses(transforms)
        self.boxes = [wp.full(len(self.meshes), end, wp.vec3, self.device) for end in (math.inf, -math.inf)]
        for m, mesh in enumerate(self.meshes):
            discrete_launcher(self.device)(_find_box, mesh.indices.size, [mesh.points, mesh.indices, m, *self.boxes])

    def _as_poses(self, transforms: Any) -> wp.array:
        if isinstance(transforms, wp.array) and self.device.is_capturing:
            check_array("transforms", transforms, wp.transform, 2, self.device)
            shape = (*transforms.shape, 7)
        else:
            transforms = np.asarray(transforms.numpy() if isinstance(transforms, wp.array) else transforms, np.float32)
            shape = transforms.shape
        if len(shape) != 3 or shape[::2] != (len(self.meshes), 7) or not shape[1]:
            raise ValueError(f"transforms must have the shape ({len(self.meshes)}, poses, 7) and a pose, got {shape}")
        if isinstance(transforms, wp.array):
            return transforms
        if not np.isfinite(transforms).all() or (abs(np.linalg.norm(transforms[..., 3:], axis=-1) - 1) > 0.01).any():
            raise ValueError("each transform must be a finite translation and then a unit quaternion (x, y, z, w)")
        return wp.array(transforms, wp.transform, device=self.device)

    def bounds(self) -> tuple[np.ndarray, np.ndarray]:
        refuse_capture(self.device, "a swept volume without lower and upper")
        ends, poses = np.stack([box.numpy() for box in self.boxes], 1), self.poses.numpy().astype(np.float64)
        has_faces = np.array([mesh.indices.size > 0 for mesh in self.meshes])
        if not has_faces.any() or not np.isfinite(ends[has_faces]).all():
            raise ValueError("the meshes have no bounds: they have no faces, or points that are not finite")
        ends, poses = ends[has_faces], poses[has_faces, :, None]
        corners = ends[:, list(itertools.product((0, 1), repeat=3)), [0, 1, 2]][:, None]
        twist = 2 * np.cross(poses[..., 3:6], corners)
        moved = poses[..., :3] + corners + poses[..., 6:] * twist + np.cross(poses[..., 3:6], twist)
        return moved.min((0, 1, 2)), moved.max((0, 1, 2))

    def grid(self, voxel_size: Any, resolution: Any, lower: Any, upper: Any, padding: float) -> tuple[Any, Any, Any]:
        """Its shape, and where its first and last nodes lie."""
        if (voxel_size is None) == (resolution is None):
            raise ValueError("give either voxel_size or resolution")
        if (lower is None) != (upper is None) or (lower is not None and voxel_size is not None):
            raise ValueError("lower and upper go together, and with resolution rather than voxel_size")
        if voxel_size is not None:
            step, (low, high) = positive("voxel_size", voxel_size), self.bounds()
            cells = np.ceil((high - low + 2 * padding) / step - 1e-4) + 2 * _MARGIN  # Rounding adds no cell.
            return tuple(int(n) + 1 for n in cells), (low + high - cells * step) / 2, (low + high + cells * step) / 2
        if np.shape(resolution) != (3,):
            raise ValueError(f"resolution must be three numbers of nodes, got {resolution!r}")
        shape = tuple(whole_number("each number in resolution", n, 2) for n in resolution)
        if lower is None:
            low, high = self.bounds()
            extent = np.where(high > low, high - low, (high - low).max() or 1.0)
            margin = _MARGIN * extent / np.subtract(shape, 1) + padding
            return shape, low - margin, high + margin
        if not (point("lower", lower) < point("upper", upper)).all():
            raise ValueError(f"lower must be below upper on each axis, got {lower} and {upper}")
        return shape, lower, upper

    def field(self, sign_mode: Any, shape: Any, lower: Any, upper: Any) -> tuple[wp.array, wp.vec3, wp.vec3]:
        mode = int(SweptVolumeSignMode(sign_mode))
        if mode == _WINDING_NUMBER and not all(mesh.support_winding_number for mesh in self.meshes):
            raise ValueError("make each mesh with support_winding_number=True, or choose another sign_mode")
        check_size(math.prod(shape), "the field")
        ids = wp.array([mesh.id for mesh in self.meshes], wp.uint64, device=self.device)
        field, lower, upper = wp.empty(shape, float, self.device), wp.vec3(lower), wp.vec3(upper)
        inputs = [ids, self.poses, *self.boxes, *placement(shape, lower, upper)]
        discrete_launcher(self.device)(_field_kernel(mode), shape, [*inputs, field])
        return field, lower, upper


def swept_volume_bounds(
    meshes: Sequence[wp.Mesh], transforms: Any, padding: float = 0.0, device: Any = None
) -> tuple[wp.vec3, wp.vec3]:
    """The corners of a box around the bounding box of each mesh in each pose, with `padding` on every side."""
    padding, (low, high) = finite("padding", padding), _Motion(meshes, transforms, device).bounds()
    return wp.vec3(low - padding), wp.vec3(high + padding)


def swept_volume_field(
    meshes: Sequence[wp.Mesh],
    transforms: Any,
    voxel_size: float | None = None,
    *,
    resolution: tuple[int, int, int] | None = None,
    lower: Any = None,
    upper: Any = None,
    sign_mode: SweptVolumeSignMode = SweptVolumeSignMode.WINDING_NUMBER,
    device: Any = None,
) -> tuple[wp.array, wp.vec3, wp.vec3]:
    """`swept_volume_sdf` on a grid, and where its first and last nodes lie.

    `transforms[m, s]` is pose `s` of mesh `m`. The grid has cubes of `voxel_size`, or `resolution` nodes. It surrounds
    the motion unless `lower` and `upper` place it, and then a graph can capture the call.
    """
    motion = _Motion(meshes, transforms, device)
    return motion.field(sign_mode, *motion.grid(voxel_size, resolution, lower, upper, 0.0))


def swept_volume_mesh(
    meshes: Sequence[wp.Mesh],
    transforms: Any,
    voxel_size: float | None = None,
    *,
    resolution: tuple[int, int, int] | None = None,
    lower: Any = None,
    upper: Any = None,
    threshold: float = 0.0,
    sign_mode: SweptVolumeSignMode = SweptVolumeSignMode.WINDING_NUMBER,
    device: Any = None,
) -> tuple[wp.array, wp.array]:
    """The vertices and flat indices of the level `threshold` of `swept_volume_field`.

    With a `threshold` above half a cell's diagonal, the surface is sure to enclose every pose.
    """
    if finite("threshold", threshold) <= 0 and sign_mode == _NO_SIGN:
        raise ValueError(f"distances without a sign are never negative, so threshold must be positive; got {threshold}")
    motion = _Motion(meshes, transforms, device)
    refuse_capture(motion.device, "the mesh of a swept volume")
    field, lower, upper = motion.field(sign_mode, *motion.grid(voxel_size, resolution, lower, upper, max(threshold, 0)))
    return IsoSurfaceMarchingCubes.extract(field, threshold, lower=lower, upper=upper)
