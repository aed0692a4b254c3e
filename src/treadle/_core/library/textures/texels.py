"""The record of a texture, and the two ways to its texels: memory on the CPU, and texture objects on CUDA."""

from typing import Any

from treadle._core import ir
from treadle._core.frontend import Memory, ScalarTerm, assemble, builder, index_value, truth
from treadle._core.frontend.context import machine
from treadle._core.library.define import Constant, wp
from treadle._core.library.geometry.support import Fields, helper, intrinsic_helper, peek, table_view
from treadle._core.types.composites import vector
from treadle._core.types.structs import Struct

VERSION = 1
WRAP, CLAMP, MIRROR, BORDER = range(4)
UNSIGNED, SIGNED, FLOATING = range(3)


@Struct
class TextureRecord(Fields):
    """Stored IR reads it, so fields are only ever added, at the end, and `version` then rises."""

    _owner_, _number_ = "Texture", 3

    id: wp.uint64
    version: int
    size: wp.vec3i  # Of the first level. Each later one has half of the one before, rounded down, and at least 1.
    span: wp.vec3i  # The coordinate of the far edge: 1, or `size`.
    address_modes: wp.vec3i
    channels: int
    bits: int  # Of one channel.
    encoding: int
    level_count: int
    blends_texels: bool
    blends_levels: bool

    # On the CPU: the uint64 address of each level. A level has x fastest, and is padded to whole words of 8 bytes.
    levels: wp.uint64

    # On CUDA.
    sampler: wp.uint64  # The texture object with the user's filters.
    sampler_scale: wp.vec3  # From the user's coordinates to that object's.
    fetcher: wp.uint64  # One with normalised coordinates and no filters.
    # A tape can put a record back as it was, but not a CUDA array. So these two differ if the texels have changed.
    revision: int
    latest_revision: wp.uint64  # The address of an int32.


@intrinsic_helper
def has_texture_units() -> Any:
    return machine().texture_units


@intrinsic_helper
def _fetch(texture_object: wp.uint64, at: Any, lod: float, dtype: Constant) -> Any:
    operands = [texture_object.value, *at.parts, lod.value]  # type: ignore[attr-defined]
    return assemble(vector(4, dtype), builder().append("texture", operands, [ir.scalar_type(dtype.__name__)] * 4))


@helper
def fetch(record: TextureRecord, texture_object: wp.uint64, at: Any, lod: float, texel: Any) -> Any:
    """What the hardware gives, as a vector like `texel`."""
    if record.bits < 32 or record.encoding == FLOATING:
        found = _fetch(texture_object, at, lod, wp.float32)
    elif record.encoding == SIGNED:
        found = wp.vec4(_fetch(texture_object, at, lod, wp.int32))
    else:
        found = wp.vec4(_fetch(texture_object, at, lod, wp.uint32))
    for channel in range(len(texel)):
        texel[channel] = wp.where(channel < record.channels, found[channel], 0.0)
    return texel


@helper
def _decode_word(record: TextureRecord, word: wp.uint32) -> float:
    whole = wp.where(record.encoding == SIGNED, float(wp.cast(word, wp.int32)), float(word))
    return wp.where(record.encoding == FLOATING, wp.cast(word, wp.float32), whole)


@helper
def _decode_narrow(record: TextureRecord, low_bits: int) -> float:
    """Integers are scaled to [0, 1] or [-1, 1]."""
    if record.encoding == FLOATING:
        return float(wp.cast(wp.uint16(low_bits), wp.float16))
    sign = wp.where(record.encoding == SIGNED, 1 << (record.bits - 1), 0)
    mask = (1 << record.bits) - 1
    return wp.max(float(((low_bits & mask) ^ sign) - sign) / float(mask - sign), -1.0)


@helper
def level_start(record: TextureRecord, level: int) -> wp.uint64:
    return peek(record.levels, wp.uint64, level)


@helper
def load(record: TextureRecord, start: wp.uint64, number: Any, texel: Any) -> Any:
    """As `read_texel`, by the texel's number in a level in memory. That is an int64, or an int32 in a small level."""
    first = number * type(number)(record.channels)
    if record.bits == 32:
        for channel in range(len(texel)):
            if channel < record.channels:
                texel[channel] = _decode_word(record, peek(start, wp.uint32, first + channel))
    else:  # One word holds all channels, or two words hold four of 16 bits.
        position = first >> wp.where(record.bits == 8, type(number)(2), type(number)(1))
        word = peek(start, int, position) >> (int(first) * record.bits & 31)
        for channel in range(len(texel)):
            if channel == 2 and record.channels * record.bits > 32:
                word = peek(start, int, position + 1)
            value = _decode_narrow(record, word >> (channel * record.bits & 31))
            texel[channel] = wp.where(channel < record.channels, value, 0.0)
    return texel


@intrinsic_helper
def load_float_pair(start: wp.uint64, number: int, like: Any) -> Any:
    """A texel and the next, in a level that holds vectors `like` this one. Each lane fetches both at once."""
    pair = vector(2 * len(like.parts), wp.float32)
    parts = Memory(table_view(start, like.type), [index_value(number)], pair, "geometry", checked=False).read().parts
    return assemble(like.type, parts[: len(like.parts)]), assemble(like.type, parts[len(like.parts) :])


@helper
def level_size(record: TextureRecord, level: int) -> wp.vec3i:
    size = record.size
    return wp.max(wp.vec3i(size[0] >> level, size[1] >> level, size[2] >> level), wp.vec3i(1))


@helper
def read_texel(record: TextureRecord, level: int, index: wp.vec3i, like_coordinates: Any, texel: Any) -> Any:
    """The channels of one texel, in place of the zeros of `texel`. Those that the texture lacks stay zero."""
    size = level_size(record, level)
    if has_texture_units():
        centre = type(like_coordinates)()
        for axis in range(len(centre)):
            centre[axis] = (float(index[axis]) + 0.5) / float(size[axis])
        return fetch(record, record.fetcher, centre, float(level), texel)
    row = wp.int64(index[2]) * wp.int64(size[1]) + wp.int64(index[1])
    return load(record, level_start(record, level), row * wp.int64(size[0]) + wp.int64(index[0]), texel)


@intrinsic_helper
def require_unchanged(record: TextureRecord) -> None:
    """For a gradient."""
    if has_texture_units():
        latest: ScalarTerm = peek(record.attribute("latest_revision"), wp.int32, 0)
        message = "a texture on a GPU was overwritten after this launch sampled it, so its gradient is lost"
        builder().check(truth(latest == record.attribute("revision")), "gradient", message)
