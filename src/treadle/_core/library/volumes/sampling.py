"""Sampling volumes between their voxels. The derivatives are the automatic ones of the interpolation."""

from typing import Any

from treadle._core.errors import WarpCodegenError
from treadle._core.frontend import ArrayTerm, compose, describe, zero
from treadle._core.frontend.context import machine
from treadle._core.frontend.conversions import try_coerce
from treadle._core.library.define import Constant, builtin, intrinsic, ref, wp
from treadle._core.library.geometry.support import helper, intrinsic_helper, lowest_lane, require
from treadle._core.library.precision import scalar_type
from treadle._core.library.volumes.nanovdb import AXIS_BITS, LEAF, LOWER
from treadle._core.library.volumes.tree import (
    VolumeRecord,
    entry_in,
    grid_type_for,
    holder_below,
    holder_of,
    index_at,
    lower_node_of,
    numbered_volume,
    read_word,
    value_word,
    volume_holding,
)
from treadle._core.types.annotations import is_composite_type, type_repr
from treadle._core.types.composites import matrix, vector
from treadle._core.types.scalars import FLOAT_TYPES

CLOSEST, LINEAR = 0, 1

_Holders: Any = vector(8, wp.int32)
_MOST_SHARED_LEAVES = 8  # Beyond this, it is quicker for each lane to search for its own.


@helper
def _stored_value(volume: VolumeRecord, holder: int, entry: int, like: Any) -> Any:
    return read_word(volume, value_word(holder, entry, like), type(like))


@helper
def _indexed_value(volume: VolumeRecord, holder: int, entry: int, source: Any) -> Any:
    voxel_data, value = source
    index = index_at(volume, holder, entry)
    if index >= 0:
        value = voxel_data[index]
    return value


@helper
def _corner(low: wp.vec3i, corner: int) -> wp.vec3i:
    return low + wp.vec3i(corner >> 2, corner >> 1 & 1, corner & 1)


@helper
def _leaf_of(voxel: wp.vec3i) -> wp.vec3i:
    return wp.vec3i(voxel[0] >> 3, voxel[1] >> 3, voxel[2] >> 3)


@helper
def _holders_in_box(volume: VolumeRecord, low: wp.vec3i, first: wp.vec3i, last: wp.vec3i) -> _Holders:
    """Goes through a box of leaves that all lanes share, so each search is scalar code."""
    holders, leaf = _Holders(), first
    lows, highs = _leaf_of(low), _leaf_of(low + wp.vec3i(1))
    spans_nodes = ((first[0] ^ last[0]) | (first[1] ^ last[1]) | (first[2] ^ last[2])) >> AXIS_BITS[LOWER] != 0
    is_node, node, must_search = bool(False), int(0), bool(True)
    while leaf[0] <= last[0]:
        if must_search:
            is_node, node = lower_node_of(volume, leaf * 8)
        holder, must_search = holder_below(volume, is_node, node, leaf * 8), spans_nodes
        for n in range(8):
            is_there = True
            for axis in range(3):
                is_there &= wp.where(n >> 2 - axis & 1 != 0, highs[axis], lows[axis]) == leaf[axis]
            holders[n] = wp.where(is_there, holder, holders[n])
        leaf[2] += 1
        for axis in range(2, 0, -1):
            is_past = leaf[axis] > last[axis]
            leaf[axis], leaf[axis - 1] = wp.where(is_past, first[axis], leaf[axis]), leaf[axis - 1] + int(is_past)
    return holders


@helper
def _own_holders(volume: VolumeRecord, low: wp.vec3i) -> _Holders:
    """Each subset of the axes along which the cell leaves its first leaf leads to one leaf."""
    crossing = int(low[0] & 7 == 7) << 2 | int(low[1] & 7 == 7) << 1 | int(low[2] & 7 == 7)
    holders, step = _Holders(), crossing
    while step >= 0:
        holder = holder_of(volume, _corner(low, step))
        for n in range(8):
            holders[n] = wp.where(n & crossing == step, holder, holders[n])
        step = wp.where(step == 0, -1, (step - 1) & crossing)
    return holders


@intrinsic_helper
def _has_lanes() -> Any:
    return machine().vector_lanes


@helper
def _cell_holders(volume: VolumeRecord, low: wp.vec3i) -> _Holders:
    """Of the eight voxels from `low` up, z fastest."""
    if _has_lanes():
        first, last, count = wp.vec3i(), wp.vec3i(), 1
        for axis in range(3):
            first[axis], last[axis] = lowest_lane(low[axis]) >> 3, (~lowest_lane(~low[axis]) + 1) >> 3
            is_usual = last[axis] > -(2**28)  # Otherwise the last voxel may have wrapped around.
            count *= wp.min(wp.where(is_usual, last[axis] - first[axis], 2**28), _MOST_SHARED_LEAVES) + 1
        if count <= _MOST_SHARED_LEAVES:
            return _holders_in_box(volume, low, first, last)
    return _own_holders(volume, low)


def _blend(values: list[Any], fractions: list[Any], along: int | None = None) -> Any:
    """The trilinear blend of eight values, or its derivative along an axis."""
    for axis in (2, 1, 0):
        pairs, t = zip(values[::2], values[1::2], strict=True), fractions[axis]
        values = [b - a if axis == along else a * (1.0 - t) + b * t for a, b in pairs]
    return values[0]


@intrinsic_helper
def _interpolated(volume: VolumeRecord, low: wp.vec3i, fraction: wp.vec3, read: Any, source: Any, slopes: Any) -> Any:
    holders = _cell_holders(volume, low)
    values = [read(volume, holder, entry_in(_corner(low, n), LEAF), source) for n, holder in enumerate(holders)]
    fractions = [t.cast(slopes.dtype) for t in fraction]
    columns = [_blend(values, fractions, axis) for axis in range(3)]
    rows = zip(*columns, strict=True) if is_composite_type(values[0].type) else [columns]
    return _blend(values, fractions), compose(slopes.type, [slope for row in rows for slope in row])


@intrinsic_helper
def _can_blend(value: Any) -> bool:
    return scalar_type(value) in FLOAT_TYPES


@helper
def _sample(found: Any, uvw: wp.vec3, mode: int, read: Any, source: Any, value: Any, slopes: Any) -> tuple[Any, Any]:
    """`value` and `slopes` are zeros of the results' types."""
    volume, is_usable = found
    is_known = mode == CLOSEST or (mode == LINEAR and _can_blend(value))
    require(is_known, "the sampling mode must be wp.Volume.CLOSEST, or for floats wp.Volume.LINEAR; got {0}", mode)
    if is_usable and mode == CLOSEST:
        nearest = wp.vec3i(int(wp.round(uvw[0])), int(wp.round(uvw[1])), int(wp.round(uvw[2])))
        value = read(volume, holder_of(volume, nearest), entry_in(nearest, LEAF), source)
    elif is_usable and _can_blend(value):
        low = wp.vec3(wp.floor(uvw[0]), wp.floor(uvw[1]), wp.floor(uvw[2]))
        value, slopes = _interpolated(volume, wp.vec3i(low), uvw - low, read, source, slopes)
    return value, slopes


def _zeros(dtype: Any) -> tuple[Any, Any]:
    """Of a value, and of its derivatives along the three axes."""
    t = grid_type_for(dtype).dtype
    return zero(t), zero(matrix((t._length_, 3), t._wp_scalar_type_) if is_composite_type(t) else vector(3, t))


def _sample_stored(id: Any, uvw: Any, mode: Any, dtype: Any) -> Any:
    value, slopes = _zeros(dtype)
    return _sample(volume_holding(id, value), uvw, mode, _stored_value, value, value, slopes)


def _sample_indexed(id: Any, uvw: Any, mode: Any, voxel_data: Any, background: Any) -> Any:
    value, slopes = _zeros(voxel_data.dtype)
    if voxel_data.ndim != 1 or (typed := try_coerce(background, value.type)) is None:
        raise WarpCodegenError(
            f"voxel_data must have one dimension, and the type of the background; got {describe(voxel_data)} and "
            f"{describe(background)}"
        )
    return _sample(numbered_volume(id), uvw, mode, _indexed_value, (voxel_data, typed), value, slopes)


def _with_slopes(grad: Any, value: Any, slopes: Any) -> Any:
    if try_coerce(grad.read(), slopes.type) is None:
        raise WarpCodegenError(f"'grad' must be a {type_repr(slopes.type)} here, but is {describe(grad.read())}")
    grad.write(slopes)
    return value


@intrinsic(python=False)
def volume_sample(id: wp.uint64, uvw: wp.vec3, sampling_mode: int, dtype: Constant) -> Any:
    """A volume of `dtype` at a point of index space, with the mode `wp.Volume.CLOSEST` or `wp.Volume.LINEAR`."""
    return _sample_stored(id, uvw, sampling_mode, dtype)[0]


@intrinsic(python=False)
def volume_sample_grad(id: wp.uint64, uvw: wp.vec3, sampling_mode: int, grad: ref[Any], dtype: Constant) -> Any:
    """As `volume_sample`. `grad` becomes the derivative by `uvw`: a vector, or for vectors a matrix of 3 columns."""
    return _with_slopes(grad, *_sample_stored(id, uvw, sampling_mode, dtype))


@intrinsic(python=False)
def volume_sample_index(id: wp.uint64, uvw: wp.vec3, sampling_mode: int, voxel_data: ArrayTerm, background: Any) -> Any:
    """As `volume_sample`, with each voxel's value at its index in `voxel_data`, or `background` if it has no index."""
    return _sample_indexed(id, uvw, sampling_mode, voxel_data, background)[0]


@intrinsic(python=False)
def volume_sample_grad_index(
    id: wp.uint64, uvw: wp.vec3, sampling_mode: int, voxel_data: ArrayTerm, background: Any, grad: ref[Any]
) -> Any:
    """As `volume_sample_index`, with the `grad` of `volume_sample_grad`."""
    return _with_slopes(grad, *_sample_indexed(id, uvw, sampling_mode, voxel_data, background))


@builtin(python=False)
def volume_sample_f(id: wp.uint64, uvw: wp.vec3, sampling_mode: int) -> float:
    """`volume_sample` in a volume of floats."""
    return wp.volume_sample(id, uvw, sampling_mode, float)


@builtin(python=False)
def volume_sample_v(id: wp.uint64, uvw: wp.vec3, sampling_mode: int) -> wp.vec3:
    """`volume_sample` in a volume of vec3."""
    return wp.volume_sample(id, uvw, sampling_mode, wp.vec3)


@builtin(python=False)
def volume_sample_i(id: wp.uint64, uvw: wp.vec3) -> int:
    """The closest voxel in a volume of int32."""
    return wp.volume_sample(id, uvw, CLOSEST, int)


@intrinsic(python=False)
def volume_sample_grad_f(id: wp.uint64, uvw: wp.vec3, sampling_mode: int, grad: ref[wp.vec3]) -> float:
    """`volume_sample_grad` in a volume of floats."""
    return _with_slopes(grad, *_sample_stored(id, uvw, sampling_mode, float))
