"""`wp.Volume`."""

from __future__ import annotations

import ctypes
import math
import operator
import struct
from collections.abc import Iterable
from typing import Any, NamedTuple, Self

import numpy as np

import treadle as wp
from treadle._core.accel.identity import Identified, address, pack_record
from treadle._core.errors import ArgumentTypeError, ArgumentValueError
from treadle._core.fields import grid_checks, nanovdb_files, volume_arguments, volume_building, volume_kernels
from treadle._core.fields.buffers import zeroed_words
from treadle._core.fields.grid_checks import Grid
from treadle._core.fields.volume_building import VOXEL, SortedPoints
from treadle._core.library.volumes import nanovdb, sampling, tree
from treadle._core.library.volumes.nanovdb import ENTRIES, HEADER, LEAF, LOWER, UPPER
from treadle._core.runtime.devices.device import Device
from treadle._core.runtime.devices.lookup import DeviceLike
from treadle._core.types import layout
from treadle._core.types.annotations import canonical_type, describe_value, type_repr


def _bytes_at(words: wp.array, start: int, size: int) -> wp.array:
    return words._view(start, (size,), (1,), wp.uint8)


def _on_host(words: wp.array) -> np.ndarray:
    return words.numpy().view(np.uint8)


def _numbering(kind: nanovdb.GridType) -> int:
    if kind.is_index:
        return tree.BY_ACTIVE_BIT if kind.indexes_only_active else tree.BY_LEAF_OFFSET
    return tree.NOT_NUMBERED if kind.code == nanovdb.FLOAT_N else tree.BY_POSITION


class Volume(Identified):
    """A sparse grid of voxels in NanoVDB's format, which kernels reach through `id` and the `wp.volume_...` functions.

    `data` holds the bytes of a grid, perhaps followed by others. With `copy=False` the volume uses them in place.
    Most programs use `load_from_nvdb`, `load_from_numpy` or one of the `allocate` methods instead.
    """

    CLOSEST, LINEAR = sampling.CLOSEST, sampling.LINEAR

    # The bits of the `status` of a rebuild.
    REBUILD_SUCCESS = 0
    REBUILD_LEAF_CAPACITY_EXCEEDED = 1 << LEAF
    REBUILD_LOWER_CAPACITY_EXCEEDED = 1 << LOWER
    REBUILD_UPPER_CAPACITY_EXCEEDED = 1 << UPPER
    REBUILD_VOXEL_CAPACITY_EXCEEDED = 1 << VOXEL
    REBUILD_INVALID_INPUT = volume_building.INVALID_INPUT

    class GridInfo(NamedTuple):
        name: str
        size_in_bytes: int
        grid_index: int
        grid_count: int
        type_str: str
        translation: Any
        transform_matrix: Any

    class FeatureArrayInfo(NamedTuple):
        name: str
        ptr: int
        value_size: int
        value_count: int
        type_str: str

    class RebuildInfo(NamedTuple):
        kind: str | None  # "tiles" or "voxels"
        max_voxel_count: int
        max_leaf_node_count: int
        max_lower_node_count: int
        max_upper_node_count: int

    class ActiveStats(NamedTuple):
        voxel_count: int
        leaf_node_count: int
        lower_node_count: int
        upper_node_count: int

    is_rebuildable = False

    def __init__(self, data: wp.array, copy: bool = True) -> None:
        if not isinstance(data, wp.array) or not data.is_contiguous:
            raise ArgumentTypeError(f"a volume is made from a contiguous wp.array of bytes, got {describe_value(data)}")
        size = data.size * layout.size_of(data.dtype) if data.size else 0
        grid_checks.require_size(size)
        words = data._view(0, (size // 4,), (4,), wp.int32)
        held = _on_host(words)
        if size % 4:
            held = np.concatenate([held, _bytes_at(data, len(held), size % 4).numpy()])
        grid = grid_checks.check_grid(held)
        if copy:
            words = zeroed_words(size, data.device, held)
        elif address(data) % 8 or data.read_only:
            raise ArgumentValueError("a volume can use memory in place only if it is writable and aligned to 8 bytes")
        self._adopt(grid, words, size)

    def _adopt(self, grid: Grid, words: wp.array, size: int, capacities: tuple[int, ...] | None = None) -> None:
        """`words` are `size` bytes that start with the grid. `capacities` are of its levels, and then of voxels."""
        kind, counts = grid.kind, [grid.node_count(level) for level in (LEAF, LOWER, UPPER)]
        self._grid, self._words, self._size = grid, words, size
        self._capacities = capacities or (*counts, self._indexed_voxels(grid.header))
        self._take_id(words.device, tree.VolumeRecord, during_capture=True)
        record = pack_record(
            tree.VolumeRecord,
            id=self.id,
            version=tree.VERSION,
            grid_type=kind.code,
            numbering=_numbering(kind),
            tile_capacity=grid.tile_capacity,
            leaf_capacity=self._capacities[LEAF],
            grid=address(words),
            root=grid.root,
            background=grid.root + kind.background,
            tiles=grid.root + kind.root_size,
            tile_size=kind.tile_size,
            tile_value=kind.tile_value,
            entry_size=kind.entry_size,
            tables=struct.pack("=3q", *kind.tables),
            last_nodes=struct.pack("=3q", *(grid.size - node_size for node_size in kind.node_sizes)),
            first_leaf=grid.first_node(LEAF) if self._capacities[LEAF] else 0,
            leaf_size=kind.node_sizes[LEAF],
            map=grid.header["map"].tobytes(),
        )
        if self.device.is_cpu:  # At once, even during a capture.
            ctypes.memmove(address(self._record), record, len(record))
        else:
            self._publish(record)

    def _indexed_voxels(self, header: Any) -> int:
        only_active = self._grid.kind.indexes_only_active
        return int(header["voxel_count"]) if only_active else int(header["node_counts"][LEAF]) * ENTRIES[LEAF]

    def _tables(self) -> Iterable[wp.array]:
        return [self._words]

    # Loading and saving

    @classmethod
    def load_from_nvdb(cls, file_or_buffer: Any, device: DeviceLike = None) -> Self:
        """The first grid of a NanoVDB file, from its path, its bytes or a binary stream. See `load_next_grid`."""
        device, grids = wp.get_device(device), nanovdb_files.read_grids(file_or_buffer)
        size = sum(len(data) for data, _ in grids)
        grid_checks.require_size(size)
        words = zeroed_words(size, wp.get_device("cpu"))
        nanovdb_files.join_grids([data for data, _ in grids], _on_host(words))
        volume = cls.__new__(cls)
        volume._adopt(grids[0][1]._replace(header=grid_checks.read_header(_on_host(words))), words.to(device), size)
        return volume

    @classmethod
    def load_from_address(cls, grid_ptr: int, buffer_size: int = 0, device: DeviceLike = None) -> Self:
        """Use a grid in place. The memory must outlive the volume. Without `buffer_size`, only one grid is taken."""
        device, start, size = wp.get_device(device), operator.index(grid_ptr or 0), operator.index(buffer_size)
        if start <= 0 or size < 0:
            raise ArgumentValueError(f"there is no grid of {size} bytes at the address {start}")

        def view(offset: int, length: int, dtype: Any = wp.uint8) -> wp.array:
            return wp.array(ptr=start + offset, shape=length // layout.size_of(dtype), dtype=dtype, device=device)

        size = size or grid_checks.confirmed_size(lambda offset, length: view(offset, length).numpy())
        grid_checks.require_size(size)
        return cls(view(0, size, wp.uint8 if size % 4 else wp.int32), copy=False)

    def load_next_grid(self) -> Volume | None:
        """The grid that follows this one in its file or buffer, or None. It shares that memory and keeps it alive."""
        header, start = self._grid.header, self._grid.size
        if header["index"] + 1 >= header["count"] or self._size <= start:
            return None
        return Volume(self._words._view(start, ((self._size - start) // 4,), (4,)), copy=False)

    def save_to_nvdb(self, path: Any, codec: str = "none") -> Any:
        """Write this grid and those that follow it. `codec` is "none", "zip" or "blosc". Gives `path`."""
        if self._grid.header["index"]:
            raise RuntimeError("only the first volume of a file can be saved; it takes the later grids along")
        nanovdb_files.write_grids(path, _on_host(self._words)[: self._size], codec)
        return path

    @classmethod
    def load_from_numpy(
        cls,
        ndarray: np.ndarray,
        min_world: Any = (0.0, 0.0, 0.0),
        voxel_size: Any = 1.0,
        bg_value: Any = 0.0,
        device: DeviceLike = None,
    ) -> Self:
        """A volume with `ndarray[i, j, k]` in each voxel, and voxel 0 at `min_world`. It has the type of `bg_value`."""
        kind, _ = volume_arguments.background_of(0.0 if bg_value is None else bg_value)
        values, inner = np.asarray(ndarray), layout.numpy_dtype(kind.dtype).shape
        if values.ndim < 3 or values.shape[3:] != inner or not values.size or bg_value is None:
            raise ArgumentValueError(
                f"a bg_value of {describe_value(bg_value)} needs an array of three axes that are not empty, and then "
                f"one for the components of a vector; got {describe_value(values)}"
            )
        last = [extent - 1 for extent in values.shape[:3]]
        volume = cls.allocate((0, 0, 0), last, voxel_size, bg_value, min_world, device=device)
        dense = wp.array(values, dtype=kind.dtype, device=volume.device, copy=None)
        wp.launch(volume_kernels.store_dense, dense.shape, [volume.id, dense], device=volume.device, record_tape=False)
        return volume

    # Allocating

    @classmethod
    def allocate(
        cls,
        min: Any,
        max: Any,
        voxel_size: Any,
        bg_value: Any = 0.0,
        translation: Any = (0.0, 0.0, 0.0),
        points_in_world_space: bool = False,
        device: DeviceLike = None,
    ) -> Self:
        """A volume with the tiles that cover a box, both corners included."""
        sizes, kind = volume_arguments.voxel_sizes(voxel_size), volume_arguments.background_of(bg_value)[0]
        corners = volume_arguments.finite_numbers("min and max", [min, max], (2, 3))
        if points_in_world_space:
            corners = np.rint((corners - volume_arguments.finite_numbers("translation", translation, (3,))) / sizes)
        else:
            corners = np.trunc(np.array([min, max], np.float64).reshape(2, 3))
        low, high = corners // 8
        if (high < low).any() or corners.min() < -(2**31) or corners.max() >= 2**31:
            raise ArgumentValueError(f"a volume cannot reach from voxel {corners[0]} to voxel {corners[1]}")
        shape = [int(extent) for extent in high - low + 1]
        grid_checks.require_size(math.prod(shape) * kind.node_sizes[LEAF])
        origins = (np.indices(shape, np.int32).reshape(3, -1).T + low.astype(np.int32)) * 8
        return cls.allocate_by_tiles(
            wp.array(origins, dtype=wp.vec3i, device=device), sizes, bg_value, translation, device
        )

    @classmethod
    def allocate_by_tiles(
        cls,
        tile_points: wp.array,
        voxel_size: Any = None,
        bg_value: Any = 0.0,
        translation: Any = (0.0, 0.0, 0.0),
        device: DeviceLike = None,
        transform: Any = None,
        rebuildable: bool = False,
        max_tiles: int | None = None,
        max_lower_nodes: int | None = None,
        max_upper_nodes: int | None = None,
        status: wp.array | None = None,
        point_mask: wp.array | None = None,
    ) -> Self:
        """A volume with each tile of 8³ voxels that holds a point. With `bg_value=None` it is an index grid.

        Integer points are in index space, and float ones in world space. Those with a zero in `point_mask` are left
        out. `rebuildable` or any `max_...` keeps room for `rebuild`, whose `status` this then takes too.
        """
        points, mask = volume_arguments.points_on(wp.get_device(device), tile_points, point_mask)
        limits = {"max_tiles": max_tiles, "max_lower_nodes": max_lower_nodes, "max_upper_nodes": max_upper_nodes}
        capacities = None
        if rebuildable or any(limit is not None for limit in limits.values()):
            nodes = volume_arguments.capacities(points.size, **limits)
            capacities = (*nodes, nodes[LEAF] * ENTRIES[LEAF])
        kind, background = volume_arguments.background_of(bg_value)
        header = cls._new_header(kind, voxel_size, transform, translation)
        return cls._from_points(header, background, points, mask, capacities, status)

    @classmethod
    def allocate_by_voxels(
        cls,
        voxel_points: wp.array,
        voxel_size: Any = None,
        translation: Any = (0.0, 0.0, 0.0),
        device: DeviceLike = None,
        transform: Any = None,
        rebuildable: bool = False,
        max_active_voxels: int | None = None,
        max_leaf_nodes: int | None = None,
        max_lower_nodes: int | None = None,
        max_upper_nodes: int | None = None,
        status: wp.array | None = None,
        point_mask: wp.array | None = None,
    ) -> Self:
        """An index grid in which only the voxels that hold a point have an index. See `allocate_by_tiles`."""
        points, mask = volume_arguments.points_on(wp.get_device(device), voxel_points, point_mask)
        limits = {"max_active_voxels": max_active_voxels, "max_leaf_nodes": max_leaf_nodes}
        limits |= {"max_lower_nodes": max_lower_nodes, "max_upper_nodes": max_upper_nodes}
        capacities = None
        if rebuildable or any(limit is not None for limit in limits.values()):
            voxels, *nodes = volume_arguments.capacities(points.size, **limits)
            capacities = (*nodes, voxels)
        header = cls._new_header(nanovdb.GRID_TYPES[nanovdb.ON_INDEX], voxel_size, transform, translation)
        return cls._from_points(header, b"", points, mask, capacities, status)

    @staticmethod
    def _new_header(kind: nanovdb.GridType, voxel_size: Any, transform: Any, translation: Any) -> Any:
        matrix = volume_arguments.index_to_world(voxel_size, transform)
        return volume_building.new_header(
            kind, matrix, volume_arguments.finite_numbers("translation", translation, (3,))
        )

    @classmethod
    def _from_points(
        cls, header: Any, background: bytes, points: wp.array, mask: Any, capacities: Any, status: Any
    ) -> Self:
        device: Device = points.device
        volume = cls.__new__(cls)
        volume.is_rebuildable = capacities is not None
        status = volume_arguments.status_on(device, status) if volume.is_rebuildable else None
        if device.is_capturing and not volume.is_rebuildable:
            raise NotImplementedError("during a capture a volume cannot count its nodes; make it with rebuildable=True")
        ordered = SortedPoints(points, mask, header) if points.size else None
        if capacities is None:
            *nodes, voxels = ordered.counts() if ordered else (0, 0, 0, 0)
            capacities = (*nodes, voxels if header["grid_type"] == nanovdb.ON_INDEX else nodes[LEAF] * ENTRIES[LEAF])
        grid, start = volume_building.empty_grid(header, capacities, background)
        volume._adopt(grid, zeroed_words(grid.size, device, np.frombuffer(start, np.uint8)), grid.size, capacities)
        if ordered:
            ordered.fill(grid, capacities, volume._words, status)
        elif status is not None:
            status.zero_()
        return volume

    def rebuild(
        self, points: wp.array, status: wp.array | None = None, point_mask: wp.array | None = None
    ) -> wp.array | None:
        """Give a rebuildable volume the tiles or voxels of other points. All values become the background.

        If they do not fit, the volume stays as it was, and `status[0]` gets the `REBUILD_...` bits that say why.
        Without `status` that is an exception. A graph can hold a rebuild. Gives `status`.
        """
        if not self.is_rebuildable:
            raise RuntimeError("only a volume that was allocated with rebuildable=True can be rebuilt")
        points, mask = volume_arguments.points_on(self.device, points, point_mask)
        outcome = volume_arguments.status_on(self.device, status)
        if points.size:
            SortedPoints(points, mask, self._grid.header).fill(self._grid, self._capacities, self._words, outcome)
        elif outcome is None:
            raise ArgumentValueError("a rebuild needs at least one point; to empty a volume, mask them all out")
        else:
            outcome.fill_(self.REBUILD_INVALID_INPUT)
        return status

    # Questions

    @property
    def dtype(self) -> Any:
        """The type of the values; None for an index grid, and for others whose values have no such type."""
        return self._grid.kind.dtype

    @property
    def is_index(self) -> bool:
        """Whether this is an index grid, which numbers its voxels and holds no values."""
        return self._grid.kind.is_index

    def array(self) -> wp.array:
        """The bytes of this grid and of those that follow it, in place."""
        return _bytes_at(self._words, 0, self._size)

    def get_grid_info(self) -> GridInfo:
        """The grid's name, size, place in its buffer, type and transform."""
        header, name = self._grid.header, grid_checks.text_of(self._grid.header["name"], "the grid")
        position = int(header["index"]), int(header["count"])
        affine = wp.vec3(header["map"]["translation"]), wp.mat33(header["map"]["matrix"])
        return self.GridInfo(name, self._grid.size, *position, self._grid.kind.name, *affine)

    def get_voxel_size(self) -> tuple[float, float, float]:
        """The sides of a voxel, in world space."""
        return tuple(self._grid.header["voxel_size"].astype(np.float32).tolist())

    def get_tile_count(self) -> int:
        """The number of leaves; for a rebuildable volume, its capacity."""
        return self._capacities[LEAF]

    def get_voxel_count(self) -> int:
        """The number of voxels that have an index; for a rebuildable volume, its capacity."""
        return self._capacities[VOXEL]

    def get_rebuild_info(self) -> RebuildInfo:
        """What `rebuild` makes, and the capacities. For a volume that cannot be rebuilt, None and zeros."""
        if not self.is_rebuildable:
            return self.RebuildInfo(None, 0, 0, 0, 0)
        kind = "voxels" if self._grid.kind.indexes_only_active else "tiles"
        return self.RebuildInfo(kind, self._capacities[VOXEL], *self._capacities[:VOXEL])

    def get_active_stats(self) -> ActiveStats:
        """The counts as they are now. For a rebuildable volume it waits for the device."""
        if not self.is_rebuildable:
            return self.ActiveStats(self._capacities[VOXEL], *self._capacities[:VOXEL])
        header = _bytes_at(self._words, 0, HEADER.itemsize).numpy().view(HEADER)[0]
        return self.ActiveStats(self._indexed_voxels(header), *header["node_counts"].tolist())

    def get_tiles(self, out: wp.array | None = None) -> wp.array:
        """The lowest voxel of each leaf, as rows of three int32. Rows of `out` beyond the last are left alone."""
        return self._list(self.get_tile_count(), 1, out)

    def get_voxels(self, out: wp.array | None = None) -> wp.array:
        """Each voxel that has an index, in the row of that index. See `get_tiles`."""
        return self._list(self.get_voxel_count(), ENTRIES[LEAF], out)

    def _list(self, count: int, per_leaf: int, out: wp.array | None) -> wp.array:
        out = wp.zeros((count, 3), dtype=wp.int32, device=self.device) if out is None else out
        rows = volume_arguments.as_triples("out", out, (wp.int32,))
        if rows.size < count or rows.device is not self.device:
            raise ArgumentValueError(
                f"out needs {count} rows on '{self.device}', but has {rows.size} on '{rows.device}'"
            )
        dim, args = (self.get_tile_count(), per_leaf), [self.id, per_leaf == 1, rows]
        wp.launch(volume_kernels.list_voxels, dim, args, device=self.device, record_tape=False)
        return out

    def get_feature_array_count(self) -> int:
        """How many further arrays ("blind data") are stored with the grid."""
        return len(self._grid.features)

    def _feature(self, index: int) -> grid_checks.Feature:
        if not 0 <= index < self.get_feature_array_count():
            raise ArgumentValueError(
                f"the volume has {self.get_feature_array_count()} feature arrays, so none is {index}"
            )
        return self._grid.features[index]

    def get_feature_array_info(self, feature_index: int) -> FeatureArrayInfo:
        """The name, address, size and type of an array that is stored with the grid."""
        name, offset, value_size, count, kind = self._feature(feature_index)
        return self.FeatureArrayInfo(name, address(self._words) + offset, value_size, count, kind.name if kind else "?")

    def feature_array(self, feature_index: int, dtype: Any = None) -> wp.array:
        """A feature array, in place. By default it has its stored type, or if kernels have no such type, bytes."""
        _, offset, value_size, count, kind = self._feature(feature_index)
        dtype = dtype or (kind and kind.dtype) or wp.uint8
        size = layout.size_of(dtype)
        if (size != value_size and 1 not in (size, value_size)) or value_size * count % size:
            raise ArgumentTypeError(f"{count} values of {value_size} bytes cannot be seen as {type_repr(dtype)}")
        return self._words._view(offset, (value_size * count // size,), (size,), canonical_type(dtype))
