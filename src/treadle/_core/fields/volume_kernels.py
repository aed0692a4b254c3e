"""The kernels that list the voxels of a volume, and fill them from an array."""

from typing import Any

import treadle as wp
from treadle._core.library.volumes.tree import index_at, leaf_count, numbered_volume, read_at, voxel_count, words

wp.set_module_options({"enable_backward": False})


@wp.kernel
def list_voxels(id: wp.uint64, only_origins: bool, out: wp.array[wp.vec3i]) -> None:
    position, n = wp.tid()
    volume, is_usable = numbered_volume(id)
    if is_usable and position < leaf_count(volume):
        leaf = volume.first_leaf + wp.int64(position) * volume.leaf_size
        corner = read_at(volume, leaf, wp.vec3i)
        voxel = wp.vec3i(corner[0] & -8 | n >> 6, corner[1] & -8 | n >> 3 & 7, corner[2] & -8 | n & 7)
        if only_origins:
            out[position] = voxel
        else:
            index = index_at(volume, words(leaf), n)
            if 0 <= index < voxel_count(volume):
                out[index] = voxel


@wp.kernel
def store_dense(id: wp.uint64, values: wp.array3d[Any]) -> None:
    i, j, k = wp.tid()
    wp.volume_store(id, i, j, k, values[i, j, k])
