"""`wp.texture_sample`, and its derivative by the coordinates and the level of detail.

A sample is a weighted sum over the corners of a cell, in one or two levels. Both are loops at run time, since kernels
often hold dozens of samples, and corners of weight zero are not read. A cell that lies inside its level needs no
address mode, and has a quicker way in 32 bits.
"""

from typing import Any

from treadle._core.errors import WarpCodegenError
from treadle._core.frontend import compose, zero
from treadle._core.library.define import Constant, intrinsic, wp
from treadle._core.library.geometry.records import record_of
from treadle._core.library.geometry.support import Fields, helper
from treadle._core.library.textures.texels import (
    BORDER,
    FLOATING,
    MIRROR,
    WRAP,
    TextureRecord,
    fetch,
    has_texture_units,
    level_size,
    level_start,
    load,
    load_float_pair,
    read_texel,
    require_unchanged,
)
from treadle._core.types.annotations import canonical_type, type_repr
from treadle._core.types.composites import vector
from treadle._core.types.structs import Struct
from treadle._core.types.textures import Texture1D, Texture2D, Texture3D


@Struct
class _Cell(Fields):
    """The texels around a point. An index of -1 is in the border."""

    low: wp.vec3i
    high: wp.vec3i
    fraction: wp.vec3  # The weight of `high`.


@helper
def _addressed(index: int, size: int, mode: int) -> int:
    if mode == MIRROR:
        index = wp.min(index, 2 * size - 1 - index)
    inside = wp.clamp(index, 0, size - 1)
    return wp.where(mode == BORDER and inside != index, -1, inside)


@helper
def _along_axis(coordinate: float, size: int, span: int, mode: int, blends: bool) -> tuple[int, int, float]:
    """float64 keeps a far or tiny coordinate on the right side of a texel's edge."""
    repeats = wp.where(mode == WRAP, 1, wp.where(mode == MIRROR, 2, 0))
    u, period = wp.float64(coordinate), repeats * size
    if repeats > 0 and wp.abs(u) >= wp.float64(repeats * span):
        u = u % wp.float64(repeats * span)
    x = u * wp.float64(size) / wp.float64(span)
    x = wp.clamp(x, wp.float64(-period - 1), wp.float64(period + size + 1))
    if blends:  # The rounding lets the float32 nearest to a texel's centre give that texel alone.
        x = wp.float64(float(x)) - wp.float64(0.5)
    low = int(wp.floor(x))
    fraction = wp.where(blends, float(x - wp.floor(x)), 0.0)
    low += wp.where(low < -period, 2 * period, wp.where(low < 0, period, 0))
    high = wp.where(low + 1 == period, 0, low + 1)
    low, high = _addressed(low, size, mode), _addressed(high, size, mode)
    return low, high, wp.where(low == high, 0.0, fraction)


@helper
def _cell_at(record: TextureRecord, level: int, at: Any) -> _Cell:
    cell, size = _Cell(), level_size(record, level)
    for axis in range(len(at)):
        mode = record.address_modes[axis]
        low, high, fraction = _along_axis(at[axis], size[axis], record.span[axis], mode, record.blends_texels)
        cell.low[axis], cell.high[axis], cell.fraction[axis] = low, high, fraction
    return cell


@helper
def _corner_count(record: TextureRecord, at: Any) -> int:
    return wp.where(record.blends_texels, 1 << len(at), 1)


@helper
def _corner(cell: _Cell, corner: int, at: Any) -> tuple[wp.vec3i, wp.vec3]:
    """Its index, and its weight along each axis."""
    index, weights = wp.vec3i(), wp.vec3(1.0)
    for axis in range(len(at)):
        is_high = (corner & (1 << axis)) != 0
        index[axis] = wp.where(is_high, cell.high[axis], cell.low[axis])
        weights[axis] = wp.where(is_high, cell.fraction[axis], 1.0 - cell.fraction[axis])
    return index, weights


@helper
def _levels_at(record: TextureRecord, lod: float) -> tuple[int, float]:
    """A level, and the weight of the next."""
    if not lod > 0.0:
        return 0, 0.0
    lod = wp.min(lod, float(record.level_count - 1))
    level = wp.floor(wp.where(record.blends_levels, lod, lod + 0.5))
    return int(level), wp.where(record.blends_levels, lod - level, 0.0)


@helper
def _inner_cell(record: TextureRecord, level: int, at: Any) -> tuple[bool, int, wp.vec3i, wp.vec3]:
    """Whether a point blends texels of the level alone; then its first texel, the steps to the others, and weights."""
    size, first, fraction = level_size(record, level), 0, wp.vec3()
    steps = wp.vec3i(1, size[0], size[0] * size[1])
    # Its channels can be counted in an int32, and its coordinates have halves in a float32.
    is_small = float(size[0]) * float(size[1]) * float(size[2]) * float(record.channels) < 2e9 and wp.max(size) < 2**23
    is_inner = record.blends_texels and is_small
    for axis in range(len(at)):
        is_normalised = record.span[axis] == 1
        x = at[axis] * float(wp.where(is_normalised, size[axis], 1)) - 0.5
        is_inner = is_inner & (is_normalised or level == 0) & (x >= 0.0) & (x < float(size[axis] - 1))
        first += int(x) * steps[axis]
        fraction[axis] = x - wp.floor(x)
    return is_inner, first, steps, fraction


@helper
def _inner_corner(corner: int, steps: wp.vec3i, fraction: wp.vec3, at: Any, first_axis: int) -> tuple[int, float]:
    """How many texels it lies from the first, and its weight along the axes from `first_axis` on."""
    offset, weight = 0, 1.0
    for axis in range(len(at)):
        is_high = (corner & (1 << axis)) != 0
        offset += wp.where(is_high, steps[axis], 0)
        if axis >= first_axis:
            weight *= wp.where(is_high, fraction[axis], 1.0 - fraction[axis])
    return offset, weight


@helper
def _blend_inner(
    record: TextureRecord, level: int, first: int, steps: wp.vec3i, fraction: wp.vec3, at: Any, nothing: Any
) -> Any:
    start, total = level_start(record, level), nothing
    if record.encoding == FLOATING and record.bits == 32 and record.channels == len(nothing):
        for row in range(1 << len(at) - 1):
            offset, weight = _inner_corner(2 * row, steps, fraction, at, 1)
            low, high = load_float_pair(start, first + offset, nothing)
            total += weight * (low + fraction[0] * (high - low))
    else:
        for corner in range(_corner_count(record, at)):
            offset, weight = _inner_corner(corner, steps, fraction, at, 0)
            total += weight * load(record, start, first + offset, nothing)
    return total


@helper
def _blend_level(record: TextureRecord, level: int, at: Any, nothing: Any) -> Any:
    is_done, first, steps, fraction = _inner_cell(record, level, at)
    total = nothing
    if is_done:
        total = _blend_inner(record, level, first, steps, fraction, at, nothing)
    if not (is_done and wp.isfinite(total)):  # An infinite texel may have had the weight zero.
        cell, total = _cell_at(record, level, at), nothing
        for corner in range(_corner_count(record, at)):
            index, weights = _corner(cell, corner, at)
            weight = weights[0] * weights[1] * weights[2]
            if weight != 0.0 and wp.min(index) >= 0:
                total += weight * read_texel(record, level, index, at, nothing)
    return total


def _sample_value(handle: wp.uint64, at: Any, lod: float, nothing: Any) -> Any:
    """`nothing` is the zero of the result's type."""
    total = nothing
    if handle != wp.uint64(0):
        record = record_of(handle, TextureRecord)
        if record.id == handle:
            if has_texture_units():
                for axis in range(len(at)):
                    at[axis] *= record.sampler_scale[axis]
                total = fetch(record, record.sampler, at, wp.max(lod, 0.0), nothing)
            else:
                level, share = _levels_at(record, lod)
                for step in range(wp.where(share > 0.0, 2, 1)):
                    total += wp.where(step == 0, 1.0 - share, share) * _blend_level(record, level + step, at, nothing)
    return total


@helper
def _level_slopes(record: TextureRecord, level: int, at: Any, seed: Any) -> tuple[wp.float64, wp.vec3d]:
    """`dot(seed, sample)` in one level, and its gradient. In float32, a large common offset would swamp the slopes."""
    cell, value, slopes = _cell_at(record, level, at), wp.float64(0.0), wp.vec3d()
    for corner in range(_corner_count(record, at)):
        index, narrow_weights = _corner(cell, corner, at)
        if wp.min(index) >= 0:
            texel, weights = read_texel(record, level, index, at, type(seed)()), wp.vec3d(narrow_weights)
            seeded = wp.float64(0.0)
            for channel in range(len(seed)):
                if seed[channel] != 0.0:
                    seeded += wp.float64(seed[channel]) * wp.float64(texel[channel])
            value += seeded * weights[0] * weights[1] * weights[2]
            for axis in range(len(at)):
                across = seeded * weights[(axis + 1) % 3] * weights[(axis + 2) % 3]
                slopes[axis] += wp.where((corner & (1 << axis)) != 0, across, -across)
    size = level_size(record, level)
    for axis in range(len(at)):
        is_flat = not record.blends_texels or cell.low[axis] == cell.high[axis]
        scale = wp.float64(size[axis]) / wp.float64(record.span[axis])
        slopes[axis] = wp.where(is_flat, wp.float64(0.0), slopes[axis] * scale)
    return value, slopes


def _sample_adjoint(handle: wp.uint64, at: Any, lod: float, nothing: Any, seed: Any) -> Any:
    """At a whole `lod` it is the derivative towards the coarser level."""
    slopes, lod_slope, at_adjoint = wp.vec3d(), wp.float64(0.0), type(at)()
    if handle != wp.uint64(0):
        record = record_of(handle, TextureRecord)
        if record.id == handle:
            require_unchanged(record)
            level, share = _levels_at(record, lod)
            is_between = record.blends_levels and lod >= 0.0 and level + 1 < record.level_count
            for step in range(wp.where(is_between, 2, 1)):
                value, level_slopes = _level_slopes(record, level + step, at, seed)
                weight = wp.where(step == 0, wp.float64(1.0) - wp.float64(share), wp.float64(share))
                if weight != wp.float64(0.0):
                    slopes += weight * level_slopes
                if is_between:
                    lod_slope += wp.where(step == 0, -value, value)
    for axis in range(len(at)):
        at_adjoint[axis] = float(slopes[axis])
    return 0, at_adjoint, float(lod_slope), 0


_sample = helper(_sample_value, derivative=_sample_adjoint)


def _sample_as(dtype: Any, texture: Any, coordinates: Any, lod: Any) -> Any:
    t = canonical_type(dtype)
    if t not in (wp.float32, wp.vec2, wp.vec4):
        raise WarpCodegenError(f"the dtype of a texture sample is float, wp.vec2 or wp.vec4, got {type_repr(dtype)}")
    at = compose(vector(len(coordinates), wp.float32), coordinates)
    found = _sample(texture.attribute("_handle"), at, lod, zero(vector(t._length_, wp.float32)))
    return found[0] if t is wp.float32 else found


@intrinsic(python=False)
def texture_sample(tex: Texture1D, u: float, dtype: Constant, lod: float = -1.0) -> Any:
    """The texture at a point, through its own filters and address modes, as a `float`, `wp.vec2` or `wp.vec4`.

    `lod` chooses among the mip levels; a negative one means the first.
    """
    return _sample_as(dtype, tex, [u], lod)


@intrinsic(python=False)
def texture_sample__2d(tex: Texture2D, uv: wp.vec2, dtype: Constant, lod: float = -1.0) -> Any:
    return _sample_as(dtype, tex, list(uv), lod)


@intrinsic(python=False)
def texture_sample__2d_scalars(tex: Texture2D, u: float, v: float, dtype: Constant, lod: float = -1.0) -> Any:
    return _sample_as(dtype, tex, [u, v], lod)


@intrinsic(python=False)
def texture_sample__3d(tex: Texture3D, uvw: wp.vec3, dtype: Constant, lod: float = -1.0) -> Any:
    return _sample_as(dtype, tex, list(uvw), lod)


@intrinsic(python=False)
def texture_sample__3d_scalars(tex: Texture3D, u: float, v: float, w: float, dtype: Constant, lod: float = -1.0) -> Any:
    return _sample_as(dtype, tex, [u, v, w], lod)
