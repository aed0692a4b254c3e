"""The layout of a bounding volume hierarchy, and tests against its boxes.

`items` has a `Node` for each box that the user gave, with the user's index as its `link`. Every node of the tree covers
a run of them. `nodes` is in depth-first order, and a node over n items owns 2n - 1 places, whether or not its leaves
use them all. So the left child comes next, and a walk skips a subtree by addition and needs no stack.
"""

import math

from treadle.library.define import wp
from treadle.library.geometry.records import TreeRecord
from treadle.library.geometry.support import Fields, helper, larger, lowest_lane, peek, require, smaller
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
    """Prepared for tests against boxes. The origins differ if boxes are to count as larger than they are."""

    lower_origin: wp.vec3
    upper_origin: wp.vec3
    inverse: wp.vec3


@helper
def prepare_ray(start: wp.vec3, direction: wp.vec3) -> Ray:
    inverse = wp.vec3()
    for axis in range(3):
        is_level = wp.abs(direction[axis]) < 1e-38
        inverse[axis] = wp.where(is_level, math.inf, 1.0 / wp.where(is_level, 1.0, direction[axis]))
    return Ray(start, start, inverse)


@helper
def thickened(ray: Ray, radius: float) -> Ray:
    return Ray(ray.lower_origin + wp.vec3(radius), ray.upper_origin - wp.vec3(radius), ray.inverse)


@helper
def ray_entry(table: wp.uint64, index: int, ray: Ray) -> float:
    """How far along the ray a node's box begins: zero if the ray starts inside, and infinity if it misses."""
    node, entry, leave = peek(table, Node, index), float(0.0), float(math.inf)
    for axis in range(3):
        low = (node.lower[axis] - ray.lower_origin[axis]) * ray.inverse[axis]
        high = (node.upper[axis] - ray.upper_origin[axis]) * ray.inverse[axis]
        # A ray that runs within a side has NaN for it. It stays in its place, and leaves the interval as it is.
        entry, leave = larger(smaller(high, low), entry), smaller(larger(low, high), leave)
    return wp.where(entry <= leave * _SLACK, entry, math.inf)


@helper
def squared_gap(table: wp.uint64, index: int, point: wp.vec3) -> float:
    """The square of the distance from a point to a node's box."""
    node, gap = peek(table, Node, index), wp.vec3()
    for axis in range(3):
        gap[axis] = smaller(node.upper[axis], larger(node.lower[axis], point[axis])) - point[axis]
    return wp.length_sq(gap)


@helper
def next_in_line(table: wp.uint64, index: int) -> tuple[bool, wp.uint64, int]:
    """Of lanes that walk forward through tables: whether this one is furthest behind, and where that is.

    If only those go on, they read one element between them, and the lanes need no gathers.
    """
    first_table = lowest_lane(table)
    first_index = lowest_lane(wp.where(table == first_table, index, 2**31 - 1))
    return (table == first_table) & (index == first_index), first_table, first_index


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
