"""Whether a shape touches an axis-aligned box, by separating axes. Points are all `vec3` or all `vec3d`.

Nothing divides, and boxes are used by their corners, so coordinates with few bits give exact answers.
"""

from typing import Any

import treadle as wp


@wp.func
def intersect_aabb_aabb(a_lower: Any, a_upper: Any, b_lower: Any, b_upper: Any) -> bool:
    """Whether two boxes have a point in common. They may be flat."""
    overlaps = True
    for axis in range(3):
        overlaps = overlaps and a_lower[axis] <= b_upper[axis] and b_lower[axis] <= a_upper[axis]
    return overlaps


@wp.func
def _edge_separates(start: Any, end: Any, apex: Any, lower: Any, upper: Any) -> bool:
    """Whether, seen along some axis, the box lies outside the strip from an edge's line to the apex."""
    edge, top, low, high = end - start, apex - start, lower - start, upper - start
    separates = False
    for axis in range(3):
        u, v = (axis + 1) % 3, (axis + 2) % 3
        rise = edge[u] * top[v] - edge[v] * top[u]
        least = wp.min(edge[u] * low[v], edge[u] * high[v]) - wp.max(edge[v] * low[u], edge[v] * high[u])
        most = wp.max(edge[u] * low[v], edge[u] * high[v]) - wp.min(edge[v] * low[u], edge[v] * high[u])
        separates = separates or (least > 0.0 and least > rise) or (most < 0.0 and most < rise)
    return separates


@wp.func
def intersect_seg_aabb(p0: Any, p1: Any, lower: Any, upper: Any) -> bool:
    """Whether a segment and a box have a point in common. Either may be a point."""
    is_near = intersect_aabb_aabb(wp.min(p0, p1), wp.max(p0, p1), lower, upper)
    return is_near and not _edge_separates(p0, p1, p0, lower, upper)


@wp.func
def intersect_tri_aabb(v0: Any, v1: Any, v2: Any, lower: Any, upper: Any) -> bool:
    """Whether a triangle and a box have a point in common. The triangle may be a segment or a point."""
    if not intersect_aabb_aabb(wp.min(v0, wp.min(v1, v2)), wp.max(v0, wp.max(v1, v2)), lower, upper):
        return False
    normal = wp.cross(v1 - v0, v2 - v0)
    low, high = wp.cw_mul(normal, lower - v0), wp.cw_mul(normal, upper - v0)
    least, most = wp.min(low, high), wp.max(low, high)
    return not (
        least[0] + least[1] + least[2] > 0.0
        or most[0] + most[1] + most[2] < 0.0
        or _edge_separates(v0, v1, v2, lower, upper)
        or _edge_separates(v1, v2, v0, lower, upper)
        or _edge_separates(v2, v0, v1, lower, upper)
    )
