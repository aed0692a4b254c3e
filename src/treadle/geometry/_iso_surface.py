"""What all ways of turning a grid of samples into a mesh have in common."""

from __future__ import annotations

import abc
from typing import Any

import treadle as wp
from treadle.geometry._arguments import check_array, point
from treadle.geometry._cube_cases import CORNERS
from treadle.geometry._discrete import discrete_launcher, unrecorded


class IsoSurfaceBase(abc.ABC):
    """Meshes fields of `nx` by `ny` by `nz` nodes, whose first node lies at `lower` and whose last at `upper`."""

    __module__ = "treadle.geometry"

    def __init__(self, nx: int, ny: int, nz: int, *, lower: Any = None, upper: Any = None) -> None:
        self.nx, self.ny, self.nz = nx, ny, nz
        self.lower, self.upper = lower, upper
        self.verts: wp.array | None = None
        self.indices: wp.array | None = None

    def resize(self, nx: int, ny: int, nz: int) -> None:
        """Take fields of another shape from now on."""
        self.nx, self.ny, self.nz = nx, ny, nz

    @abc.abstractmethod
    def surface(self, field: wp.array, threshold: float) -> None:
        """Put the mesh of the level `threshold` in `verts` and `indices`, which are new arrays each time."""

    @classmethod
    @abc.abstractmethod
    def extract(
        cls, field: wp.array, threshold: float = 0.0, *, lower: Any = None, upper: Any = None
    ) -> tuple[wp.array, wp.array]:
        """The vertices and the flat indices of the level `threshold`. Faces look towards higher values."""


def check_field(field: Any, owner: IsoSurfaceBase | None = None) -> None:
    check_array("the field", field, wp.float32, 3)
    if min(field.shape) < 2:
        raise ValueError(f"a field has at least 2 nodes on each axis, got the shape {field.shape}")
    if owner is not None and field.shape != (shape := (owner.nx, owner.ny, owner.nz)):
        raise ValueError(f"expected a field of shape {shape}, got {field.shape}; resize() changes that")


def placement(shape: tuple[int, ...], lower: Any, upper: Any) -> tuple[wp.vec3, wp.vec3]:
    """The position of the first node, and the size of a cell. A missing bound is that node's index."""
    cells = wp.vec3([n - 1 for n in shape])
    origin = wp.vec3() if lower is None else wp.vec3(point("lower", wp.vec3(lower)))
    extent = (cells if upper is None else wp.vec3(point("upper", wp.vec3(upper)))) - origin
    return origin, wp.vec3([extent[axis] / cells[axis] for axis in range(3)])


def oriented(indices: wp.array, spacing: Any) -> wp.array:
    """Bounds that mirror the grid would turn its faces inside out."""
    is_mirrored = sum(step < 0 for step in spacing) % 2
    return unrecorded(indices[::-1].contiguous) if is_mirrored and indices.size else indices


@wp.func
def corner_bit(value: float, threshold: float, corner: int) -> int:
    """A corner's share of its cell's case. A NaN counts as high."""
    return wp.where(value < threshold, 0, 1 << corner)


@wp.func
def crossing(near: float, far: float, threshold: float) -> float:
    """How far along a cut edge the level lies. Next to a sample that is not finite, it is on the other node."""
    fraction = wp.where(wp.isfinite(near), 0.0, 1.0)
    if wp.isfinite(near) and wp.isfinite(far):
        fraction = (threshold - near) / (far - near)
    return fraction


@wp.func
def unit_step(axis: int) -> wp.vec3i:
    return wp.vec3i(int(axis == 0), int(axis == 1), int(axis == 2))


@wp.func
def cut_axes(case: int) -> wp.vec3i:
    """1 for each axis along which the edge from corner 0 is cut."""
    return wp.vec3i((case ^ case >> 1) & 1, (case ^ case >> 3) & 1, (case ^ case >> 4) & 1)


@wp.kernel(enable_backward=False)
def _classify(field: wp.array3d[float], threshold: float, cases: wp.array3d[wp.uint8]) -> None:
    i, j, k = wp.tid()
    case = 0
    for corner in range(8):
        x = wp.min(i + wp.static(CORNERS[corner][0]), field.shape[0] - 1)
        y = wp.min(j + wp.static(CORNERS[corner][1]), field.shape[1] - 1)
        z = wp.min(k + wp.static(CORNERS[corner][2]), field.shape[2] - 1)
        case |= corner_bit(field[x, y, z], threshold, corner)
    cases[i, j, k] = wp.uint8(case)


def classify(field: wp.array, threshold: float) -> wp.array:
    """The case of the cell that begins at each node. The last nodes stand in for those beyond the grid."""
    cases = wp.empty(field.shape, wp.uint8, field.device)
    discrete_launcher(field.device)(_classify, field.shape, [field, threshold, cases])
    return cases
