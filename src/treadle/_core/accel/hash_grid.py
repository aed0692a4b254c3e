"""`wp.HashGrid`, and the kernels that sort points into its cells."""

import math
from typing import Any

import treadle as wp
from treadle._core.accel.arguments import checked_integer, checked_line
from treadle._core.accel.identity import Identified, address, pack_record
from treadle._core.accel.searching import first_at_least
from treadle._core.errors import ArgumentTypeError, ArgumentValueError
from treadle._core.library.geometry.hash_grid import cell_of, wrapped
from treadle._core.library.geometry.records import GridRecord
from treadle._core.runtime.devices.lookup import DeviceLike
from treadle._core.types import layout
from treadle._core.types.annotations import canonical_type, type_repr
from treadle._core.types.composites import vector
from treadle._core.utils import operands, radix
from treadle._core.utils.unchecked import unchecked

wp.set_module_options({"enable_backward": False})

_MOST_CELLS = 2**31 - 1
CPU_CHUNK, GPU_CHUNK = 4096, 1  # of `index_rows`, which on a GPU only exported code runs
_FILLED_AT_ONCE = 8


@wp.func
def _cell_number(point: Any, dims: wp.vec3i, inverse_width: wp.float64) -> int:
    x, y, z = wrapped(cell_of(point, point.dtype(0.0), inverse_width), dims)
    return (z * dims[1] + y) * dims[0] + x


@wp.kernel
def order_by_group(groups: wp.array[int], keys: wp.array[int], order: wp.array[int]) -> None:
    i = wp.tid()
    keys[i], order[i] = groups[i], i


@wp.kernel
def find_cells(
    points: wp.array[Any],
    dims: wp.vec3i,
    inverse_width: wp.float64,
    has_order: bool,
    keys: wp.array[int],
    order: wp.array[int],
) -> None:
    i = wp.tid()
    if has_order:
        keys[i] = _cell_number(points[order[i]], dims, inverse_width)
    else:
        keys[i], order[i] = _cell_number(points[i], dims, inverse_width), i


@wp.kernel
def gather_groups(groups: wp.array[int], order: wp.array[int], sorted_groups: wp.array[int]) -> None:
    i = wp.tid()
    sorted_groups[i] = groups[order[i]]


@wp.func
def _fill(line: wp.array[int], first: int, last: int, value: int) -> None:
    """It overshoots where the line has room, so that most stretches take one trip whatever their length."""
    while first <= line.shape[0] - _FILLED_AT_ONCE:
        for k in range(_FILLED_AT_ONCE):
            unchecked(line)[first + k] = value
        first += _FILLED_AT_ONCE
        if first > last:
            return
    for k in range(_FILLED_AT_ONCE - 1):
        unchecked(line)[first + wp.min(k, line.shape[0] - 1 - first)] = value


@wp.kernel(module="unique", module_options={"cpu_vectorize": False, "enable_backward": False})
def index_rows(cells: wp.array[int], count: int, chunk: int, lines: wp.array[int], starts: wp.array2d[int]) -> None:
    """A thread fills in the rows whose first points are in its chunk, so the empty part of a grid costs nothing."""
    position, keys, width = wp.tid() * chunk, unchecked(cells), starts.shape[1] - 1
    end = position + wp.min(chunk, count - position)
    if position > 0:
        next_row = (keys[position - 1] / width + 1) * width
        while position < end and keys[position] < next_row:
            position += 1
    while position < end:
        row, x = keys[position] / width, int(0)
        # There is a line for every row or for every point, whichever are fewer.
        line = 1 + (row if starts.shape[0] > lines.shape[0] else position)
        lines[row], own = line, starts[line]
        while position < count:
            cell = keys[position] - row * width
            if wp.uint32(cell) >= wp.uint32(width):
                break
            _fill(own, x, cell, position)
            x, position = cell + 1, position + 1
        _fill(own, x, width, position)


@wp.kernel
def _index_points(cells: wp.array[int], count: int, lines: wp.array[int], starts: wp.array2d[int]) -> None:
    """As `index_rows`, for a GPU. The thread of a point fills in the cells between the point before and its own."""
    position, width = wp.tid(), starts.shape[1] - 1
    row = cells[position] / width
    x, before = cells[position] - row * width, wp.max(cells[position - 1] - row * width, -1) if position > 0 else -1
    line = 1 + (row if starts.shape[0] > lines.shape[0] else first_at_least(cells, 0, position, row * width))
    if before < 0:
        lines[row] = line
    for cell in range(before + 1, x + 1):
        starts[line, cell] = position
    if position == count - 1 or cells[position + 1] - row * width >= width:
        for cell in range(x + 1, width + 1):
            starts[line, cell] = position + 1


class HashGrid(Identified):
    """Sorts points into cubic cells, so that `wp.hash_grid_query(grid.id, ...)` finds neighbours quickly.

    Space has no bounds: the `dim_x * dim_y * dim_z` cells repeat. `dtype` is float16, float32 (the default) or float64.
    """

    def __init__(self, dim_x: int, dim_y: int, dim_z: int, device: DeviceLike = None, dtype: Any = None) -> None:
        self.dtype = wp.float32 if dtype is None else canonical_type(dtype)
        if self.dtype not in (wp.float16, wp.float32, wp.float64):
            raise ArgumentTypeError(f"the dtype of a HashGrid is float16, float32 or float64, got {type_repr(dtype)}")
        dims = [checked_integer("each dimension of a HashGrid", dim, 1) for dim in (dim_x, dim_y, dim_z)]
        if math.prod(dims) > _MOST_CELLS:
            raise ArgumentValueError(f"a HashGrid has at most {_MOST_CELLS} cells, got {' x '.join(map(str, dims))}")
        device = wp.get_device(device)
        self._dims, self._cell_bits = wp.vec3i(*dims), (math.prod(dims) - 1).bit_length()
        self._packed_dims = layout.pack(wp.vec3i, self._dims)
        self._lines = wp.empty(dims[1] * dims[2], dtype=int, device=device)
        self._starts = wp.empty((0, dims[0] + 1), dtype=int, device=device)
        self._keys, self._order, self._groups = (wp.empty(0, dtype=int, device=device) for _ in range(3))
        # A graph may bring back a record at any time, so what one has named is kept for good.
        self._named_in_graphs: dict[int, wp.array] = {}
        self._replaced: list[wp.array] = []
        self.groups: wp.array | None = None
        self.reserved = False
        self._take_id(device, GridRecord)
        self._publish(pack_record(GridRecord, id=self.id))

    def _tables(self) -> list[wp.array]:
        return [self._lines, self._starts, self._order, self._groups]

    def reserve(self, num_points: int, with_groups: bool = False) -> None:
        """Allocate now what builds of up to this many points need."""
        if self.device.is_capturing and self.device.is_cpu:
            raise NotImplementedError("HashGrid.reserve() cannot be part of a graph; call it before the capture")
        # Until the next build, the record goes on naming the present tables.
        self._replaced = self._replaced or self._tables()
        self._make_room(checked_integer("num_points", num_points, 0), with_groups)

    def _make_room(self, count: int, with_groups: bool) -> None:
        if self._keys.size < 2 * count:  # The sort works in the second half.
            room = max(2 * count, min(self._keys.size * 3 // 2, _MOST_CELLS))
            self._keys, self._order = (wp.empty(room, dtype=int, device=self.device) for _ in range(2))
        if self._starts.shape[0] <= min(count, self._lines.size):
            lines = 1 + min(self._keys.size // 2, self._lines.size)
            self._starts = wp.empty((lines, self._starts.shape[1]), dtype=int, device=self.device)
            self._empty_line = self._starts[0]
        if with_groups and self._groups.size < count:
            self._groups = wp.empty(self._keys.size // 2, dtype=int, device=self.device)
        self.reserved = True

    def build(self, points: wp.array, radius: float, groups: wp.array | None = None) -> None:
        """Sort these points into cells of width `radius`, which is best close to that of the queries.

        `groups` has any int32 for each point, to which a query can be confined.
        """
        if isinstance(points, wp.indexedarray) or (isinstance(points, wp.array) and not points.is_contiguous):
            points = points.contiguous()
        points = checked_line("the points of this HashGrid", points, vector(3, self.dtype), self.device)
        if groups is not None:
            groups = checked_line("the groups of a HashGrid", groups, wp.int32, self.device, points.size)
        if not hasattr(radius, "__float__"):
            raise ArgumentTypeError(f"the cell width of a HashGrid must be a number, got {radius!r}")
        if not 0.0 < float(radius) < math.inf:
            raise ArgumentValueError(f"the cell width of a HashGrid must be positive and finite, got {radius}")
        count, inverse_width = points.size, 1.0 / float(radius)
        self._make_room(count, groups is not None)
        self._lines.zero_()
        self._empty_line.zero_()
        if count:
            self._sort(points, inverse_width, groups)
        self.groups, self._replaced = groups, []
        self._update_record(count, inverse_width, address(None if groups is None else self._groups))

    def _sort(self, points: wp.array, inverse_width: float, groups: wp.array | None) -> None:
        count, keys, order = points.size, self._keys, self._order

        def run(kernel: Any, *args: Any, dim: int = count) -> None:
            wp.launch(kernel, dim, args, device=self.device, record_tape=False)

        if groups is not None:  # The second sort keeps this order within each cell.
            run(order_by_group, groups, keys, order)
            radix.sort_bits(keys, order, count, 0, 32)
        run(find_cells, points, self._dims, inverse_width, groups is not None, keys, order)
        radix.sort_bits(keys, order, count, 0, self._cell_bits)
        if self.device.is_cpu:
            run(index_rows, keys, count, CPU_CHUNK, self._lines, self._starts, dim=operands.divide_up(count, CPU_CHUNK))
        else:
            run(_index_points, keys, count, self._lines, self._starts)
        if groups is not None:
            run(gather_groups, groups, order, self._groups)

    def _update_record(self, count: int, inverse_width: float, groups: int) -> None:
        if self.device.is_capturing:
            self._named_in_graphs.update((address(table), table) for table in self._tables())
        record = pack_record(
            GridRecord,
            id=self.id,
            dims=self._packed_dims,
            count=count,
            inverse_width=inverse_width,
            coordinate_bits=8 * layout.size_of(self.dtype),
            lines=address(self._lines),
            starts=address(self._starts),
            points=address(self._order),
            groups=groups,
        )
        self._publish(record)
