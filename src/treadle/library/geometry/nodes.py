"""The layout of a bounding volume hierarchy, and tests against its boxes.

`items` has a `Node` for each box that the user gave, with the user's index as its `link`. Every node of the tree covers
a run of them. `nodes` is in depth-first order, and a node over n items owns 2n - 1 places, whether or not its leaves
use them all. So the left child comes next, and a walk skips a subtree by addition and needs no stack.
"""

import math

from treadle.library.define import wp
from treadle.library.geometry.records import TreeRecord
from treadle.library.geometry.support import Fields, helper, larger, peek, require, smaller
from treadle.types.structs import Struct

MAX_DEPTH = 64
# Rounding must not let a ray slip past the box of a triangle that it touches.
_SLACK = 1.0 + 2.0**-21


@Struct
class Node(Fields):
    lower: wp.vec3
    upper: wp.vec3
    count: int  # Of items; zero in a place that is not used.
    link: int  # The right child, or in a leaf, the complement of the first item's position.


@Struct
class Ray(Fields):
    """Prepared for tests against boxes. Along each axis it meets a box's near side first."""

    near_origin: wp.vec3
    far_origin: wp.vec3
    inverse: wp.vec3
    near_offsets: wp.vec3i  # In bytes, of the sides within a `Node`.
    far_offsets: wp.vec3i


@helper
def prepare_ray(start: wp.vec3, direction: wp.vec3) -> Ray:
    inverse, flips = wp.cw_div(wp.vec3(1.0), direction), wp.vec3i()
    for axis in range(3):
        flips[axis] = wp.where(inverse[axis] < 0.0, 12, 0)
    return Ray(start, start, inverse, wp.vec3i(0, 4, 8) + flips, wp.vec3i(12, 16, 20) - flips)


@helper
def thickened(ray: Ray, radius: float) -> Ray:
    """For this ray, every box counts as larger by `radius` on all sides."""
    ray.near_origin += wp.sign(ray.inverse) * radius
    ray.far_origin -= wp.sign(ray.inverse) * radius
    return ray


@helper
def ray_entry(table: wp.uint64, index: int, ray: Ray) -> float:
    """How far along the ray a node's box begins: zero if the ray starts inside, and infinity if it misses."""
    entry, leave = float(0.0), float(math.inf)
    for axis in range(3):
        # A ray that runs within a side gives NaN here, which leaves the interval as it is.
        near = peek(table, Node, index, ray.near_offsets[axis], float)
        far = peek(table, Node, index, ray.far_offsets[axis], float)
        entry = larger((near - ray.near_origin[axis]) * ray.inverse[axis], entry)
        leave = smaller((far - ray.far_origin[axis]) * ray.inverse[axis], leave)
    return wp.where(entry <= leave * _SLACK, entry, math.inf)


@helper
def squared_gap(table: wp.uint64, index: int, point: wp.vec3) -> float:
    """The square of the distance from a point to a node's box."""
    node, gap = peek(table, Node, index), wp.vec3()
    for axis in range(3):
        gap[axis] = smaller(node.upper[axis], larger(node.lower[axis], point[axis])) - point[axis]
    return wp.length_sq(gap)


@helper
def subtree(tree: TreeRecord, root: int) -> tuple[int, int]:
    """The first place of the subtree at `root`, and the one after its last. -1 stands for the whole tree."""
    first, count = wp.max(root, 0), int(0)
    if first < 2 * tree.count - 1:
        count = peek(tree.nodes, Node, first).count
    require(root < 0 or count > 0, "{0} is not a node of this tree; a root is -1, or the root of a group", root)
    return first, first + wp.max(2 * count - 1, 0)


@helper
def group_root(tree: TreeRecord, group: int) -> int:
    if tree.groups == 0:
        return wp.where(group == 0 and tree.count > 0, 0, -1)
    index, first, count = int(0), int(0), tree.count
    while peek(tree.groups, int, first) != peek(tree.groups, int, first + count - 1):
        left = peek(tree.nodes, Node, index + 1).count
        if group < peek(tree.groups, int, first + left):
            index, count = index + 1, left
        else:
            index, first, count = index + 2 * left, first + left, count - left
    return wp.where(peek(tree.groups, int, first) == group, index, -1)
