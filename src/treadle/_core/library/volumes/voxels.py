"""Reading and writing single voxels, and moving between index space and world space."""

from typing import Any

from treadle._core.frontend import as_term, compose, zero
from treadle._core.library.define import Constant, builtin, intrinsic, wp
from treadle._core.library.geometry.records import record_of
from treadle._core.library.geometry.support import helper
from treadle._core.library.volumes.nanovdb import LEAF
from treadle._core.library.volumes.tree import (
    VolumeRecord,
    entry_in,
    grid_type_for,
    holder_of,
    index_at,
    numbered_volume,
    read_word,
    value_word,
    volume_holding,
    voxel_count,
    write_word,
)


@helper
def _lookup(id: wp.uint64, voxel: wp.vec3i, value: Any) -> Any:
    volume, is_usable = volume_holding(id, value)
    if is_usable:
        value = read_word(volume, value_word(holder_of(volume, voxel), entry_in(voxel, LEAF), value), type(value))
    return value


@helper
def _store(id: wp.uint64, voxel: wp.vec3i, value: Any) -> None:
    volume, is_usable = volume_holding(id, value)
    if is_usable:
        holder = holder_of(volume, voxel)
        if holder >= 0:
            write_word(volume, value_word(holder, entry_in(voxel, LEAF), value), value)


@intrinsic(python=False)
def volume_lookup(id: wp.uint64, i: int, j: int, k: int, dtype: Constant) -> Any:
    """The value of a voxel in a volume of `dtype`; the background where the volume has none."""
    return _lookup(id, compose(wp.vec3i, (i, j, k)), zero(grid_type_for(dtype).dtype))


@builtin(python=False)
def volume_lookup_f(id: wp.uint64, i: int, j: int, k: int) -> float:
    """`volume_lookup` in a volume of floats."""
    return wp.volume_lookup(id, i, j, k, float)


@builtin(python=False)
def volume_lookup_i(id: wp.uint64, i: int, j: int, k: int) -> int:
    """`volume_lookup` in a volume of int32."""
    return wp.volume_lookup(id, i, j, k, int)


@builtin(python=False)
def volume_lookup_v(id: wp.uint64, i: int, j: int, k: int) -> wp.vec3:
    """`volume_lookup` in a volume of vec3."""
    return wp.volume_lookup(id, i, j, k, wp.vec3)


@intrinsic(python=False)
def volume_store(id: wp.uint64, i: int, j: int, k: int, value: Any) -> None:
    """Set a voxel. Nothing happens outside the tiles that the volume has allocated."""
    _store(id, compose(wp.vec3i, (i, j, k)), as_term(value))


@builtin(python=False)
def volume_store_f(id: wp.uint64, i: int, j: int, k: int, value: float) -> None:
    """`volume_store` in a volume of floats."""
    wp.volume_store(id, i, j, k, value)


@builtin(python=False)
def volume_store_i(id: wp.uint64, i: int, j: int, k: int, value: int) -> None:
    """`volume_store` in a volume of int32."""
    wp.volume_store(id, i, j, k, value)


@builtin(python=False)
def volume_store_v(id: wp.uint64, i: int, j: int, k: int, value: wp.vec3) -> None:
    """`volume_store` in a volume of vec3."""
    wp.volume_store(id, i, j, k, value)


@builtin(python=False)
def volume_lookup_index(id: wp.uint64, i: int, j: int, k: int) -> int:
    """The row of a voxel in `Volume.get_voxels()`, or -1 if it has none."""
    volume, is_usable = numbered_volume(id)
    if is_usable:
        voxel = wp.vec3i(i, j, k)
        return index_at(volume, holder_of(volume, voxel), entry_in(voxel, LEAF))
    return -1


@builtin(python=False)
def volume_voxel_count(id: wp.uint64) -> int:
    """How many voxels have an index now. After a rebuild it may be less than `Volume.get_voxel_count()`."""
    volume = record_of(id, VolumeRecord)
    if volume.grid_type != 0:
        return voxel_count(volume)
    return 0


def _map(id: Any, like: Any, *names: str) -> list[Any]:
    """Parts of a volume's map, in the precision of a vector."""
    found = record_of(id, VolumeRecord).attribute("map")
    return [found.attribute(name + "_64" * (like.dtype is wp.float64)) for name in names]


@intrinsic(python=False)
def volume_index_to_world(id: wp.uint64, uvw: wp.vec3 | wp.vec3d) -> Any:
    """A point of index space, in which voxels lie at whole numbers, in world space."""
    matrix, translation = _map(id, uvw, "matrix", "translation")
    return matrix @ uvw + translation


@intrinsic(python=False)
def volume_world_to_index(id: wp.uint64, xyz: wp.vec3 | wp.vec3d) -> Any:
    """A point of world space in index space."""
    inverse, translation = _map(id, xyz, "inverse", "translation")
    return inverse @ (xyz - translation)


@intrinsic(python=False)
def volume_index_to_world_dir(id: wp.uint64, uvw: wp.vec3 | wp.vec3d) -> Any:
    """A direction of index space in world space. It is not normalised."""
    return _map(id, uvw, "matrix")[0] @ uvw


@intrinsic(python=False)
def volume_world_to_index_dir(id: wp.uint64, xyz: wp.vec3 | wp.vec3d) -> Any:
    """A direction of world space in index space. It is not normalised."""
    return _map(id, xyz, "inverse")[0] @ xyz
