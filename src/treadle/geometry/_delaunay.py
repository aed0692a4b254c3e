"""Lawson's flips, in parallel passes.

Each triangle picks the one of its illegal edges that has the highest hash, and an edge flips if both its triangles pick
it. So there are no locks, and the result is the same on every device. After the first pass, only the triangles that
flipped and their neighbours have any work.

      a               a
    /   \\           / | \\        The triangle (a, b, c) that picks the edge opposite `a` becomes (a, b, d). Its edge
   b --- c    ->   b  |  c       from `c` to `a` passes to the other triangle, in place of the edge that flipped.
    \\   /           \\ | /
      d               d
"""

from __future__ import annotations

import treadle as wp
from treadle.geometry._adjacency import check_triangles, find_twins
from treadle.geometry._arguments import check_array, finite, whole_number
from treadle.geometry._discrete import discrete_launcher

# Bounds the rounding of the determinant, so each flip is a true improvement, and points on a circle cannot cycle.
_ROUNDING = 2.0**-49
_NO_EDGE, _STALE = -1, -2


@wp.func
def _next(half_edge: int) -> int:
    return half_edge + wp.where(half_edge % 3 == 2, -2, 1)


@wp.func
def _cross(p: wp.vec2d, q: wp.vec2d) -> wp.float64:
    return p[0] * q[1] - p[1] * q[0]


@wp.func
def _is_in_circle(a: wp.vec2d, b: wp.vec2d, c: wp.vec2d) -> bool:
    """Whether the origin is, beyond doubt."""
    determinant, size = wp.float64(0.0), wp.float64(0.0)
    for p, q, r in ((a, b, c), (b, c, a), (c, a, b)):
        determinant += wp.length_sq(p) * _cross(q, r)
        size += wp.length_sq(p) * (wp.abs(q[0] * r[1]) + wp.abs(q[1] * r[0]))
    return determinant > _ROUNDING * size


@wp.func
def _is_illegal(a: wp.vec2, b: wp.vec2, c: wp.vec2, d: wp.vec2, least_area: wp.float64) -> bool:
    """Whether the edge from `b` to `c` is, and its flip leaves enough area."""
    p, q, r = wp.vec2d(a) - wp.vec2d(d), wp.vec2d(b) - wp.vec2d(d), wp.vec2d(c) - wp.vec2d(d)
    return _is_in_circle(p, q, r) and 0.5 * wp.min(_cross(p, q), _cross(r, p)) > least_area


@wp.func
def _keeps_area(rest: wp.array[wp.vec2], quad: wp.vec4i, least_area: wp.float64) -> bool:
    d = wp.vec2d(rest[quad[3]])
    p, q, r = wp.vec2d(rest[quad[0]]) - d, wp.vec2d(rest[quad[1]]) - d, wp.vec2d(rest[quad[2]]) - d
    return 0.5 * wp.min(wp.abs(_cross(p, q)), wp.abs(_cross(r, p))) > least_area


@wp.func
def _priority(half_edge: int) -> wp.uint32:
    """One to one, so there are no ties. In the order of the indices, a regular grid would flip a row at a time."""
    mixed = wp.uint32(half_edge + 1) * wp.uint32(0x9E3779B1)
    return (mixed ^ mixed >> wp.uint32(15)) * wp.uint32(0x85EBCA6B)


@wp.kernel(enable_backward=False)
def _pick(
    positions: wp.array[wp.vec2],
    rest: wp.array[wp.vec2],
    indices: wp.array2d[int],
    least_areas: wp.vec2d,
    twins: wp.array[int],
    picks: wp.array[int],
    apexes: wp.array[int],
) -> None:
    triangle = wp.tid()
    if picks[triangle] == _STALE:
        pick, best = _NO_EDGE, wp.uint32(0)
        for corner in range(3):
            half_edge, twin = 3 * triangle + corner, twins[3 * triangle + corner]
            if twin >= 0:
                apex, beside = indices[twin // 3, twin % 3], indices[twin // 3, (twin + 1) % 3]
                quad = wp.vec4i(
                    indices[triangle, corner],
                    indices[triangle, (corner + 1) % 3],
                    indices[triangle, (corner + 2) % 3],
                    apex,
                )
                faces_alike, priority = beside == quad[2], _priority(wp.min(half_edge, twin))
                # Both triangles make the very same test, so rounding cannot make them disagree.
                quad = wp.where(twin < half_edge, wp.vec4i(quad[3], quad[2], quad[1], quad[0]), quad)
                a, b, c, d = positions[quad[0]], positions[quad[1]], positions[quad[2]], positions[quad[3]]
                is_wanted = faces_alike and priority > best and _is_illegal(a, b, c, d, least_areas[0])
                if is_wanted and (rest.shape[0] == 0 or _keeps_area(rest, quad, least_areas[1])):
                    pick, best, apexes[triangle] = half_edge, priority, apex
        picks[triangle] = pick


@wp.kernel(enable_backward=False)
def _flip(
    twins: wp.array[int],
    picks: wp.array[int],
    apexes: wp.array[int],
    indices: wp.array2d[int],
    flipped: wp.array[int],
    old_twins: wp.array[wp.vec2i],
    count: wp.array[int],
) -> None:
    """`old_twins` keeps those of the edge that flips, and of the edge that takes its place."""
    triangle = wp.tid()
    pick = picks[triangle]
    flips = pick >= 0 and picks[twins[pick] // 3] == twins[pick]
    flipped[triangle] = wp.where(flips, pick, _NO_EDGE)
    if flips:
        twin = twins[pick]
        indices[triangle, (pick + 2) % 3], old_twins[triangle] = apexes[triangle], wp.vec2i(twin, twins[_next(twin)])
        wp.atomic_add(count, 0, int(pick < twin))


@wp.kernel(enable_backward=False)
def _relink(flipped: wp.array[int], old_twins: wp.array[wp.vec2i], twins: wp.array[int], picks: wp.array[int]) -> None:
    """A triangle that flipped links itself, and those of its neighbours that did not."""
    triangle = wp.tid()
    own = flipped[triangle]
    if own >= 0:
        last = _next(_next(own))
        twins[_next(own)], picks[triangle] = _next(old_twins[triangle][0]), _STALE
        for half_edge, twin in ((own, old_twins[triangle][1]), (last, twins[last])):
            theirs = flipped[twin // 3] if twin >= 0 else _NO_EDGE
            twins[half_edge] = old_twins[twin // 3][0] if theirs >= 0 and twin == _next(theirs) else twin
            if twin >= 0 and theirs < 0:
                twins[twin] = half_edge
                wp.atomic_min(picks, twin // 3, _STALE)


@wp.kernel(enable_backward=False)
def _end_pass(count: wp.array[int], total: wp.array[int], passes_left: wp.array[int]) -> None:
    passes_left[0] = wp.where(count[0] > 0, passes_left[0] - 1, 0)
    total[0] += count[0]
    count[0] = 0


def delaunay_edge_flip(
    positions: wp.array,
    indices: wp.array,
    ref_positions: wp.array | None = None,
    max_passes: int = 1000,
    area_epsilon: float = 0.0,
    ref_area_epsilon: float = 1e-10,
) -> wp.array:
    """Flip the inner edges of anticlockwise triangles in the plane, in `indices`, until all are Delaunay.

    A flip must leave both triangles with more area than `area_epsilon`, and at `ref_positions` with more than
    `ref_area_epsilon`. The result is an array that holds the number of flips. A graph can capture the call.
    """
    check_triangles(indices)
    device, triangles = indices.device, indices.shape[0]
    check_array("positions", positions, wp.vec2, device=device)
    if ref_positions is not None:
        check_array("ref_positions", ref_positions, wp.vec2, device=device)
        if ref_positions.size != positions.size:
            raise ValueError(f"there are {positions.size} positions, but {ref_positions.size} ref_positions")
    least_areas = wp.vec2d(finite("area_epsilon", area_epsilon, 0), finite("ref_area_epsilon", ref_area_epsilon, 0))
    passes_left = wp.full(1, whole_number("max_passes", max_passes, 1), int, device)
    total, count = wp.zeros(1, int, device), wp.zeros(1, int, device)
    if not triangles:
        return total
    twins, launch = find_twins(indices, positions.size), discrete_launcher(device)
    old_twins, picks = wp.empty(triangles, wp.vec2i, device), wp.full(triangles, _STALE, int, device)
    apexes, flipped = wp.empty_like(picks), wp.empty_like(picks)

    def run_pass() -> None:
        launch(_pick, triangles, [positions, ref_positions, indices, least_areas, twins, picks, apexes])
        launch(_flip, triangles, [twins, picks, apexes, indices, flipped, old_twins, count])
        launch(_relink, triangles, [flipped, old_twins, twins, picks])
        launch(_end_pass, 1, [count, total, passes_left])

    with wp.ScopedDevice(device):
        wp.capture_while(passes_left, run_pass)
    return total
