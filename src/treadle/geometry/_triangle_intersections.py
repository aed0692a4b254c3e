"""Whether a segment or a triangle touches a triangle. Points are `vec3` or `vec3d`, and the work is in float64.

A point's *height* over a triangle is its distance from the plane, times twice the area. One below `tol` counts as zero.
Two triangles are tested as in Möller, "A fast triangle-triangle intersection test" (1997).
"""

from typing import Any

import treadle as wp

_TOLERANCE = wp.float64(1e-6)


@wp.func
def _rows(a: Any, b: Any, c: Any) -> wp.mat33d:
    return wp.matrix_from_rows(wp.vec3d(a), wp.vec3d(b), wp.vec3d(c))


@wp.func
def _normal(triangle: wp.mat33d) -> wp.vec3d:
    return wp.cross(triangle[1] - triangle[0], triangle[2] - triangle[0])


@wp.func
def _heights(points: wp.mat33d, triangle: wp.mat33d, tol: wp.float64) -> wp.vec3d:
    normal, heights = _normal(triangle), wp.vec3d()
    for n in range(3):
        height = wp.dot(normal, points[n] - triangle[0])
        if not wp.abs(height) < tol:
            heights[n] = height
    return heights


@wp.func
def _on_one_side(values: wp.vec3d) -> bool:
    return wp.min(values) > 0.0 or wp.max(values) < 0.0


@wp.func
def _is_zero(values: wp.vec3d) -> bool:
    return values[0] == 0.0 and values[1] == 0.0 and values[2] == 0.0


@wp.func
def _dominant_axis(direction: wp.vec3d) -> wp.vec3d:
    """A unit vector, since a product with it is quicker than an index that differs between lanes."""
    x, y, z = wp.abs(direction)
    is_x, is_y = x >= y and x >= z, y > x and y >= z
    return wp.vec3d(wp.vec3i(int(is_x), int(is_y), int(not (is_x or is_y))))


@wp.func
def _shadow(points: wp.mat33d, axis: wp.vec3d) -> wp.mat33d:
    """The points as seen along an axis, in the first two columns."""
    u, v = wp.vec3d(axis[2], axis[0], axis[1]), wp.vec3d(axis[1], axis[2], axis[0])
    return wp.matrix_from_cols(points * u, points * v, wp.vec3d())


@wp.func
def _has_separating_edge(own: wp.mat33d, other: wp.mat33d) -> bool:
    found = False
    for n in range(3):
        edge = own[(n + 1) % 3] - own[n]
        apex, sides = wp.cross(edge, own[(n + 2) % 3] - own[n])[2], wp.vec3d()
        for corner in range(3):
            sides[corner] = wp.cross(edge, other[corner] - own[n])[2]
        found = found or (apex >= 0.0 and wp.max(sides) < 0.0) or (apex <= 0.0 and wp.min(sides) > 0.0)
    return found


@wp.func
def _overlap_in_plane(triangle: wp.mat33d, other: wp.mat33d) -> bool:
    """`other` may be a segment or a point."""
    axis = _dominant_axis(_normal(triangle))
    first, second = _shadow(triangle, axis), _shadow(other, axis)
    return not (_has_separating_edge(first, second) or _has_separating_edge(second, first))


@wp.func
def _section(along: wp.vec3d, heights: wp.vec3d) -> wp.vec2d:
    """The range of a coordinate over the part of a triangle that has height zero."""
    span = wp.vec2d(wp.inf, -wp.inf)
    for n in range(3):
        m = (n + 1) % 3
        at, is_met = along[n], heights[n] == 0.0
        if (heights[n] < 0.0 and heights[m] > 0.0) or (heights[n] > 0.0 and heights[m] < 0.0):
            # With one rounding at the end, edges that cross at one point agree on it.
            at, is_met = (along[m] * heights[n] - along[n] * heights[m]) / (heights[n] - heights[m]), True
        if is_met:
            span = wp.vec2d(wp.min(span[0], at), wp.max(span[1], at))
    return span


@wp.func
def _triangles_meet(first: wp.mat33d, second: wp.mat33d, tol: wp.float64) -> bool:
    first_heights, second_heights = _heights(first, second, tol), _heights(second, first, tol)
    if _on_one_side(first_heights) or _on_one_side(second_heights):
        return False
    if _is_zero(first_heights) or _is_zero(second_heights):
        return _overlap_in_plane(first, second)
    axis = _dominant_axis(wp.cross(_normal(first), _normal(second)))
    one, other = _section(first * axis, first_heights), _section(second * axis, second_heights)
    return one[0] <= other[1] and other[0] <= one[1]


@wp.func
def _segment_meets(start: wp.vec3d, end: wp.vec3d, triangle: wp.mat33d, tol: wp.float64) -> bool:
    heights = _heights(_rows(start, end, end), triangle, tol)
    if _on_one_side(heights) or _is_zero(_normal(triangle)):
        return False
    if heights[0] == 0.0 or heights[1] == 0.0:
        first, last = start if heights[0] == 0.0 else end, end if heights[1] == 0.0 else start
        return _overlap_in_plane(triangle, _rows(first, last, last))
    turns = wp.vec3d()  # The face across an edge gets the opposite number, so no segment slips between two.
    for n in range(3):
        turns[n] = wp.dot(end - start, wp.cross(triangle[n] - start, triangle[(n + 1) % 3] - start))
    return (turns[0] >= 0.0 and turns[1] >= 0.0 and turns[2] >= 0.0) or wp.max(turns) <= 0.0


@wp.func
def intersect_tri_tri(v0: Any, v1: Any, v2: Any, u0: Any, u1: Any, u2: Any, tol: Any = _TOLERANCE) -> bool:
    """Whether two triangles, each with an area, have a point in common.

    A corner lies in the other's plane if its distance from it, times twice that triangle's area, is below `tol`.
    """
    return _triangles_meet(_rows(v0, v1, v2), _rows(u0, u1, u2), wp.float64(tol))


@wp.func
def intersect_seg_tri(p0: Any, p1: Any, v0: Any, v1: Any, v2: Any, tol: Any = _TOLERANCE) -> bool:
    """Whether a segment or a point touches a triangle that has an area. `tol` is that of `intersect_tri_tri`."""
    return _segment_meets(wp.vec3d(p0), wp.vec3d(p1), _rows(v0, v1, v2), wp.float64(tol))


@wp.func
def _shared(ids: wp.vec3i, others: wp.vec3i) -> wp.vec3i:
    found = wp.vec3i()
    for n in range(3):
        found[n] = int(ids[n] == others[0] or ids[n] == others[1] or ids[n] == others[2])
    return found


@wp.func
def _odd_corner_first(triangle: wp.mat33d, shared: wp.vec3i) -> wp.mat33d:
    if shared[0] == shared[1]:
        return _rows(triangle[2], triangle[0], triangle[1])
    if shared[0] == shared[2]:
        return _rows(triangle[1], triangle[2], triangle[0])
    return triangle


@wp.func
def intersect_tri_tri_self(
    a0: Any,
    a1: Any,
    a2: Any,
    b0: Any,
    b1: Any,
    b2: Any,
    vertex_ids_a: wp.vec3i,
    vertex_ids_b: wp.vec3i,
    tol: Any = _TOLERANCE,
) -> bool:
    """Whether two faces of a mesh touch anywhere but at the vertex or the edge that their indices share.

    Two faces with the same three vertices do. `tol` is that of `intersect_tri_tri`.
    """
    a, b, limit = _rows(a0, a1, a2), _rows(b0, b1, b2), wp.float64(tol)
    shared = _shared(vertex_ids_a, vertex_ids_b)
    count = shared[0] + shared[1] + shared[2]
    if count == 0:
        return _triangles_meet(a, b, limit)
    a, b = _odd_corner_first(a, shared), _odd_corner_first(b, _shared(vertex_ids_b, vertex_ids_a))
    if count == 1:  # A common ray from the shared vertex leaves one of them through its far edge.
        return _segment_meets(a[1], a[2], b, limit) or _segment_meets(b[1], b[2], a, limit)
    if count == 2:  # They overlap only if they are folded flat onto each other.
        a, b = _rows(a[1], a[2], a[0]), _rows(a[1], a[2], b[0])
        axis = _dominant_axis(_normal(a))
        is_flat = _heights(a, b, limit)[2] == 0.0 or _heights(b, a, limit)[2] == 0.0
        return is_flat and wp.dot(_normal(b), axis) * wp.sign(wp.dot(_normal(a), axis)) > 0.0
    return True
