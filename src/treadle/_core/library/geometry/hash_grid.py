"""Neighbour queries on a hash grid, whose cells repeat in every direction."""

from typing import Any

from treadle._core import ir
from treadle._core.errors import ArgumentTypeError
from treadle._core.frontend import ScalarTerm, builder, compose
from treadle._core.frontend.terms import Runs
from treadle._core.ir.runs import SharedRun
from treadle._core.library.define import Float, builtin, intrinsic, ref, wp
from treadle._core.library.geometry.records import GridRecord, record_of
from treadle._core.library.geometry.support import (
    Fields,
    helper,
    intrinsic_helper,
    peek,
    require,
    step_query,
    table_view,
)
from treadle._core.library.precision import widened
from treadle._core.types import layout
from treadle._core.types.annotations import type_repr
from treadle._core.types.composites import vector
from treadle._core.types.structs import Struct

Point: Any = vector(3, Float)


@intrinsic_helper
def cell_of(point: Point, margin: Float, inverse_width: wp.float64) -> wp.vec3i:
    """The cell of `point + margin`. The outermost cells that an int32 can name take all that lies beyond them."""
    reach = widened(margin)
    highest = 2.0**31 - (1 if reach.type is wp.float64 else 128)
    scaled = (wp.floor((x + reach) * inverse_width.cast(reach.type)) for x in widened(point))
    return compose(wp.vec3i, [wp.clamp(x, -(2.0**31), highest).cast(wp.int32) for x in scaled])


@helper
def wrapped(cell: wp.vec3i, dims: wp.vec3i) -> wp.vec3i:
    """Vectors cannot divide integers. The middle of a cell is far enough from any multiple that float64 is exact."""
    rest = wp.vec3i()
    for axis in range(3):
        inverse = wp.float64(1.0) / wp.float64(wp.max(dims[axis], 1))
        rest[axis] = cell[axis] - dims[axis] * int(wp.floor((wp.float64(cell[axis]) + wp.float64(0.5)) * inverse))
    return rest


@Struct
class _Block(Fields):
    """The cells that a query covers."""

    grid: GridRecord
    corner: wp.vec3i
    spans: wp.vec3i
    by_group: bool
    group: int


@Struct
class _Cursor(Fields):
    step: wp.vec3i  # The next cell, counted from the corner.
    position: int
    end: int


@helper
def _group_boundary(groups: wp.uint64, start: int, end: int, group: int, is_after: bool) -> int:
    while start < end:
        middle = start + ((end - start) >> 1)
        found = peek(groups, int, middle)
        if found < group or (is_after and found == group):
            start = middle + 1
        else:
            end = middle
    return start


@helper
def _run_of(grid: GridRecord, cell: wp.vec3i, length: int) -> tuple[int, int]:
    """The positions of the points in `length` cells along x. Rows without points share line 0."""
    line, width = peek(grid.lines, int, cell[2] * grid.dims[1] + cell[1]), wp.int64(grid.dims[0]) + 1
    if line == 0:
        return 0, 0
    if (wp.int64(grid.dims[1] * grid.dims[2]) + 1) * width < 2**31:  # Gathers by 32-bit indices are the quickest.
        first = line * int(width) + cell[0]
        return peek(grid.starts, int, first), peek(grid.starts, int, first + length)
    starts = grid.starts + wp.uint64(4 * wp.int64(line) * width)
    return peek(starts, int, cell[0]), peek(starts, int, cell[0] + length)


@helper
def _following_run(block: _Block, step: wp.vec3i) -> _Cursor:
    """The run that begins with this cell, which may be empty."""
    grid, cell = block.grid, block.corner + step
    for axis in range(3):
        cell[axis] = wp.where(cell[axis] >= grid.dims[axis], cell[axis] - grid.dims[axis], cell[axis])
    # The points of cells that follow each other along x are one run, unless other groups lie between them.
    run = wp.where(block.by_group, 1, wp.min(block.spans[0] - step[0], grid.dims[0] - cell[0]))
    position, end = _run_of(grid, cell, run)
    if block.by_group:
        position = _group_boundary(grid.groups, position, end, block.group, False)
        end = _group_boundary(grid.groups, position, end, block.group, True)
    step[0] += run
    for axis in range(2):
        is_full = step[axis] == block.spans[axis]
        step[axis] = wp.where(is_full, 0, step[axis])
        step[axis + 1] += int(is_full)
    return _Cursor(step, position, end)


@helper
def _next_point(block: _Block, cursor: _Cursor) -> tuple[bool, int, _Cursor]:
    while cursor.position == cursor.end and cursor.step[2] < block.spans[2]:
        cursor = _following_run(block, cursor.step)
    if cursor.position == cursor.end:
        return False, 0, cursor
    return True, peek(block.grid.points, int, cursor.position), _Cursor(cursor.step, cursor.position + 1, cursor.end)


@helper
def _is_open(query: Any) -> bool:
    return (query.cursor.position < query.cursor.end) | (query.cursor.step[2] < query.block.spans[2])


@helper
def _next_run(query: Any) -> Any:
    """Empty runs count, so the way to the next cell never waits for what a table says."""
    run = query.cursor
    if run.position == run.end:  # Otherwise `hash_grid_query_next` has begun it.
        run = _following_run(query.block, run.step)
    query.cursor = _Cursor(run.step, 0, 0)
    return query.block.grid.points, run.position, run.end, query


def _point_at(table: Any, position: Any) -> ScalarTerm:
    b, access, points = builder(), SharedRun("geometry", 1, ir.I32, 1, checked=False), table_view(table, wp.int32)
    return ScalarTerm(*b.access("load", access, ir.AccessOperands(points, b.const(ir.I32, 0), position.parts, ())))


class _OfAnyPrecision(Struct):
    def __getitem__(self, dtype: Any) -> Struct:
        if dtype not in (wp.float16, wp.float32, wp.float64, float):
            raise ArgumentTypeError(f"a hash grid has float16, float32 or float64 coordinates, got {type_repr(dtype)}")
        return self


@_OfAnyPrecision
class HashGridQuery(Fields):
    """What `hash_grid_query` gives. Loop over it with `for`, or pass it to `hash_grid_query_next`."""

    block: _Block
    cursor: _Cursor

    @staticmethod
    def _runs_() -> Runs:
        return Runs(("hash_grid_query_next",), _is_open, _next_run, _point_at)

    @staticmethod
    def _advance_(query: Any) -> Any:
        found, index, cursor = _next_point(query.attribute("block"), query.attribute("cursor"))
        return found, index, query.with_attribute("cursor", cursor)


@intrinsic_helper
def _bits(x: Float) -> int:
    return 8 * layout.size_of(x.type)


@helper
def _begin(id: wp.uint64, point: Point, max_dist: Float, by_group: bool, group: int) -> HashGridQuery:
    grid = record_of(id, GridRecord)
    fits = grid.count == 0 or grid.coordinate_bits == _bits(max_dist)
    require(fits, "this hash grid has float{0} points, but the query has a different type", grid.coordinate_bits)
    low, high = cell_of(point, -max_dist, grid.inverse_width), cell_of(point, max_dist, grid.inverse_width)
    spans = wp.vec3i()
    for axis in range(3):  # Each cell is visited once, however often the query wraps around.
        spans[axis] = int(wp.min(wp.int64(high[axis]) - wp.int64(low[axis]) + 1, wp.int64(grid.dims[axis])))
    spans[2] = wp.where(wp.min(spans) > 0, spans[2], 0)
    query = HashGridQuery()
    query.block = _Block(grid, wrapped(low, grid.dims), spans, by_group and grid.groups != 0, group)
    return query


@intrinsic(python=False)
def hash_grid_query(id: wp.uint64, point: Point, max_dist: Float) -> HashGridQuery:
    """The points in the cells that come within `max_dist` of `point` along every axis. Some may be further away."""
    return _begin(id, point, max_dist, False, 0)


@intrinsic(python=False)
def hash_grid_query__group(id: wp.uint64, point: Point, max_dist: Float, group: int) -> HashGridQuery:
    """The same for one group's points. A grid that was built without groups gives all points."""
    return _begin(id, point, max_dist, True, group)


@intrinsic(python=False)
def hash_grid_query_next(query: ref[HashGridQuery], index: ref[int]) -> bool:
    """Whether the query has another point. If so, `index` becomes its index."""
    return step_query(query, index, query.read().advance())


@builtin(python=False)
def hash_grid_point_id(id: wp.uint64, index: int) -> int:
    """The point at this place when they are sorted by cell; -1 before the first build. Neighbours come together."""
    grid = record_of(id, GridRecord)
    is_inside = index >= 0 and index < grid.count
    require(is_inside or grid.dims[0] == 0, "there is no place {0} in a hash grid of {1} points", index, grid.count)
    if is_inside:
        return peek(grid.points, int, index)
    return -1
