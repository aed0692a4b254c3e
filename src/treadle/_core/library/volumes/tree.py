"""The record of a volume, and the way from a voxel's coordinates to its value or index.

A grid has at most 8 GiB, so an int32 counts its *words* of four bytes, which suits vectors better than an int64. The
*holder* of a voxel is the first word of its leaf, or outside all leaves, the complement of the word where the value
that stands for it begins. Its *entry* is its position in a leaf.

A grid is checked when it is loaded, but its bytes stay open to the user. So offsets are also kept within it here.
"""

from typing import Any

from treadle._core import ir
from treadle._core.errors import WarpCodegenError
from treadle._core.frontend import Memory, builder, type_of_value
from treadle._core.ir.derivative import VOXELS
from treadle._core.library.define import Constant, wp
from treadle._core.library.geometry.records import record_of
from treadle._core.library.geometry.support import Fields, helper, intrinsic_helper, require, table_view
from treadle._core.library.volumes import nanovdb
from treadle._core.library.volumes.nanovdb import AXIS_BITS, CHILD_MASK, LEAF, LOWER, UPPER
from treadle._core.types.annotations import canonical_type, type_repr
from treadle._core.types.structs import Struct

VERSION = 1
# How a grid numbers its voxels.
BY_POSITION, BY_LEAF_OFFSET, BY_ACTIVE_BIT, NOT_NUMBERED = range(4)

_NODE_COUNTS, _VOXEL_COUNT = nanovdb.offset_of("node_counts"), nanovdb.offset_of("voxel_count")


@Struct
class Map(Fields):
    """From index space to world space. The fields are those of the grid's header."""

    matrix: wp.mat33
    inverse: wp.mat33
    translation: wp.vec3
    taper: float
    matrix_64: wp.mat33d
    inverse_64: wp.mat33d
    translation_64: wp.vec3d
    taper_64: wp.float64


@Struct
class VolumeRecord(Fields):
    """Stored IR reads it, so fields are only ever added, at the end, and `version` then rises.

    Offsets are bytes from the start of the grid. Vectors have a component for each level, from the leaves up.
    """

    _owner_, _number_ = "Volume", 4

    id: wp.uint64
    version: int
    grid_type: int
    numbering: int
    tile_capacity: int  # Of the root.
    leaf_capacity: int
    grid: wp.uint64
    root: wp.int64
    background: wp.int64
    tiles: wp.int64
    tile_size: wp.int64
    tile_value: wp.int64  # Within a tile.
    entry_size: wp.int64
    tables: wp.vec3l  # Within a node.
    last_nodes: wp.vec3l  # The greatest offset at which a node would fit.
    first_leaf: wp.int64
    leaf_size: wp.int64
    map: Map


@intrinsic_helper
def read_at(volume: VolumeRecord, offset: Any, t: Constant) -> Any:
    position = offset.cast(wp.int64).value if hasattr(offset, "cast") else builder().const(ir.I64, offset)
    grid = table_view(volume.attribute("grid"), wp.uint8)
    return Memory(grid, [position], canonical_type(t), VOXELS, checked=False).read()


def _word_place(volume: Any, word: Any, t: Any) -> Memory:
    return Memory(
        table_view(volume.attribute("grid"), wp.int32), [word.value], canonical_type(t), VOXELS, checked=False
    )


@intrinsic_helper
def read_word(volume: VolumeRecord, word: int, t: Constant) -> Any:
    return _word_place(volume, word, t).read()


@intrinsic_helper
def write_word(volume: VolumeRecord, word: int, value: Any) -> None:
    _word_place(volume, word, value.type).write(value)


@helper
def words(offset: wp.int64) -> int:
    return int(wp.uint64(offset) >> wp.uint64(2))


def grid_type_for(dtype: Any) -> nanovdb.GridType:
    if (found := nanovdb.VALUE_TYPES.get(canonical_type(dtype))) is None:
        names = ", ".join(map(type_repr, nanovdb.VALUE_TYPES))
        raise WarpCodegenError(f"the values of a volume are one of {names}; got {type_repr(dtype)}")
    return found


@intrinsic_helper
def volume_holding(id: wp.uint64, like: Any) -> Any:
    """The record behind an id, and whether to use it. A dead id or another type of values is reported."""
    wanted, volume = grid_type_for(type_of_value(like)), record_of(id, VolumeRecord)
    found = volume.attribute("grid_type")
    message = f"this volume does not hold {type_repr(wanted.dtype)}, but NanoVDB's grid type {{0}}; see its .dtype"
    require((found == wanted.code) | (found == 0), message, found)
    return volume, found == wanted.code


@helper
def numbered_volume(id: wp.uint64) -> tuple[VolumeRecord, bool]:
    """As `volume_holding`, for any volume whose voxels have indices."""
    volume = record_of(id, VolumeRecord)
    require(volume.numbering != NOT_NUMBERED, "the voxels of a volume of the type FloatN have no indices")
    return volume, volume.grid_type != 0 and volume.numbering != NOT_NUMBERED


@intrinsic_helper
def entry_in(voxel: wp.vec3i, level: Constant) -> Any:
    """The position, in a node of this level, of the entry that covers a voxel."""
    bits = AXIS_BITS[level]
    x, y, z = (coordinate >> sum(AXIS_BITS[:level]) & (1 << bits) - 1 for coordinate in voxel)
    return x << 2 * bits | y << bits | z


@intrinsic_helper
def root_key(voxel: wp.vec3i) -> Any:
    x, y, z = ((coordinate >> sum(AXIS_BITS) & 0xFFFFF).cast(wp.int64) for coordinate in voxel)
    return x << 42 | y << 21 | z


@helper
def _within(volume: VolumeRecord, node: int, level: int) -> int:
    return wp.clamp(node, 0, words(volume.last_nodes[level])) & -2


@helper
def _descend(volume: VolumeRecord, node: int, mask: int, table: wp.int64, n: int) -> tuple[bool, int]:
    """Whether an entry has a child; and the first word of that, or else of the entry."""
    entry = node + words(table) + n * words(volume.entry_size)
    has_child = read_word(volume, node + mask // 4 + (n >> 5), int) >> (n & 31) & 1 != 0
    return has_child, wp.where(has_child, node + words(read_word(volume, entry, wp.int64)), entry)


@helper
def lower_node_of(volume: VolumeRecord, voxel: wp.vec3i) -> tuple[bool, int]:
    """As `_descend`, from the root to the last level above the leaves."""
    key, found, is_node = root_key(voxel), words(volume.background), bool(False)
    for position in range(wp.min(read_at(volume, volume.root + nanovdb.ROOT_TILE_COUNT, int), volume.tile_capacity)):
        tile = volume.tiles + wp.int64(position) * volume.tile_size
        child = read_at(volume, tile + nanovdb.TILE_CHILD, wp.int64)
        has_child = child != wp.int64(0) and volume.last_nodes[UPPER] > wp.int64(0)
        is_match = read_at(volume, tile, wp.int64) == key
        found = wp.where(is_match, words(wp.where(has_child, volume.root + child, tile + volume.tile_value)), found)
        is_node = wp.where(is_match, has_child, is_node)
    if is_node:
        upper = _within(volume, found, UPPER)
        is_node, found = _descend(volume, upper, CHILD_MASK[UPPER], volume.tables[UPPER], entry_in(voxel, UPPER))
    return is_node, found


@helper
def holder_below(volume: VolumeRecord, is_node: bool, found: int, voxel: wp.vec3i) -> int:
    """From what `lower_node_of` gave."""
    if is_node:
        lower = _within(volume, found, LOWER)
        is_node, found = _descend(volume, lower, CHILD_MASK[LOWER], volume.tables[LOWER], entry_in(voxel, LOWER))
    return wp.where(is_node, _within(volume, found, LEAF), ~found)


@helper
def holder_of(volume: VolumeRecord, voxel: wp.vec3i) -> int:
    is_node, found = lower_node_of(volume, voxel)
    return holder_below(volume, is_node, found, voxel)


@intrinsic_helper
def value_word(holder: int, entry: int, like: Any) -> Any:
    kind = grid_type_for(like.type)
    return wp.where(holder < 0, ~holder, holder + kind.tables[LEAF] // 4 + entry * (kind.value_size // 4))


@helper
def index_at(volume: VolumeRecord, holder: int, n: int) -> int:
    """The index of the voxel at the entry `n`, or -1 if it has none."""
    if holder < 0:
        return -1
    leaf = wp.int64(holder) << wp.int64(2)
    if volume.numbering == BY_POSITION:  # Leaves are multiples of 32 bytes, which keeps the division in int32.
        return int((leaf - volume.first_leaf) >> wp.int64(5)) // wp.max(int(volume.leaf_size) >> 5, 1) * 512 + n
    table = leaf + volume.tables[LEAF]
    first = read_at(volume, table, int) - 1  # The grid keeps index 0 for the background.
    if volume.numbering == BY_LEAF_OFFSET:
        return first + n
    word, bit = n >> 6, wp.int64(1) << wp.int64(n & 63)
    active = read_at(volume, leaf + wp.int64(nanovdb.ACTIVE_MASK[LEAF] + 8 * word), wp.int64)
    # Nine bits for each word of the mask but the first: how many voxels are active before it.
    earlier = int(read_at(volume, table + wp.int64(8), wp.int64) >> wp.int64(9 * wp.max(word - 1, 0))) & 511
    index = first + wp.where(word > 0, earlier, 0) + wp.bit_count(active & (bit - wp.int64(1)))
    return wp.where((active & bit) != wp.int64(0), index, -1)


@helper
def leaf_count(volume: VolumeRecord) -> int:
    return wp.clamp(read_at(volume, _NODE_COUNTS, int), 0, volume.leaf_capacity)


@helper
def voxel_count(volume: VolumeRecord) -> int:
    count = wp.uint64(leaf_count(volume)) * wp.uint64(512)
    if volume.numbering == BY_ACTIVE_BIT:
        count = read_at(volume, _VOXEL_COUNT, wp.uint64)
    return int(wp.min(count, wp.uint64(2**31 - 1)))
