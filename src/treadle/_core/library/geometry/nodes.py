"""The layout of a bounding volume hierarchy, and tests against its boxes.

The items are the user's boxes or faces, in such an order that every node of the tree covers a run of them. `nodes` is
in depth-first order. So the left child comes next, and a walk that skips subtrees needs no stack.

A root, as users pass it, is a slot: the place that the node would have if each node over n items took up 2n - 1.
"""

import math

from treadle._core.library.define import wp
from treadle._core.library.geometry.records import TreeRecord
from treadle._core.library.geometry.support import (
    ALIGNED_TABLES,
    Fields,
    helper,
    larger,
    lowest_lane,
    peek,
    require,
    smaller,
)
from treadle._core.library.geometry.triangles import Triangle
from treadle._core.types.structs import Struct

MAX_DEPTH = 64
# Rounding must not let a ray slip past the box of a triangle that it touches.
_SLACK = 1.0 + 2.0**-21


@Struct
class Node(Fields):
    lower: wp.vec3
    upper: wp.vec3
    end: int  # The place after its subtree, or in a leaf, the position after its items.
    link: int  # The right child, or in a leaf, the complement of the first item's position.


ALIGNED_TABLES.append(Node)


@Struct
class Ray(Fields):
    """Prepared for tests against boxes. The origins differ if boxes are to count as larger than they are."""

    lower_origin: wp.vec3
    upper_origin: wp.vec3
    inverse: wp.vec3


@helper
def enclose(lower: wp.vec3, upper: wp.vec3, part_lower: wp.vec3, part_upper: wp.vec3) -> tuple[wp.vec3, wp.vec3]:
    """The box around both. NaNs in the part are left out."""
    for k in range(3):
        lower[k], upper[k] = smaller(part_lower[k], lower[k]), larger(part_upper[k], upper[k])
    return lower, upper


@helper
def enclose_triangle(lower: wp.vec3, upper: wp.vec3, triangle: Triangle) -> tuple[wp.vec3, wp.vec3]:
    for corner in (triangle.a, triangle.b, triangle.c):
        lower, upper = enclose(lower, upper, corner, corner)
    return lower, upper


@helper
def box_around(triangle: Triangle, link: int) -> Node:
    lower, upper = enclose_triangle(wp.vec3(math.inf), wp.vec3(-math.inf), triangle)
    return Node(lower, upper, 0, link)


@helper
def box_of_item(tree: TreeRecord, item: int) -> Node:
    """A mesh keeps no boxes for its faces, since writing them would take much of a refit's time."""
    if tree.triangles == 0:
        return peek(tree.boxes, Node, item)
    return box_around(peek(tree.triangles, Triangle, item), 0)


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
def ray_entry(node: Node, ray: Ray) -> float:
    """How far along the ray a node's box begins: zero if the ray starts inside, and infinity if it misses."""
    entry, leave = float(0.0), float(math.inf)
    for axis in range(3):
        low = (node.lower[axis] - ray.lower_origin[axis]) * ray.inverse[axis]
        high = (node.upper[axis] - ray.upper_origin[axis]) * ray.inverse[axis]
        # A ray that runs within a side has NaN for it. It stays in its place, and leaves the interval as it is.
        entry, leave = larger(smaller(high, low), entry), smaller(larger(low, high), leave)
    return wp.where(entry <= leave * _SLACK, entry, math.inf)


@helper
def squared_gap(node: Node, point: wp.vec3) -> float:
    """The square of the distance from a point to a node's box."""
    gap = wp.vec3()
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
def place_after(node: Node, place: int) -> int:
    """Where a walk goes on that skips the node's subtree."""
    return wp.where(node.link >= 0, node.end, place + 1)


@helper
def node_count(tree: TreeRecord) -> int:
    return place_after(peek(tree.nodes, Node, 0), 0) if tree.count > 0 else 0


@helper
def left_count(tree: TreeRecord, parent: int) -> int:
    """The number of items under the left child."""
    return peek(tree.first_items, int, peek(tree.nodes, Node, parent).link) - peek(tree.first_items, int, parent)


@helper
def locate(tree: TreeRecord, slot: int) -> tuple[int, int]:
    """The place of the node in a slot, and its number of items, which is zero if there is no such node."""
    place, count = int(0), tree.count
    while slot > 0 and count > 0 and peek(tree.nodes, Node, place).link >= 0:
        left = left_count(tree, place)
        if slot < 2 * left:
            place, slot, count = place + 1, slot - 1, left
        else:
            place, slot, count = peek(tree.nodes, Node, place).link, slot - 2 * left, count - left
    return place, wp.where(slot == 0, count, 0)


@helper
def subtree(tree: TreeRecord, root: int) -> tuple[int, int]:
    """The first place of the subtree at `root`, and the one after its last. -1 stands for the whole tree."""
    if root < 0:
        return 0, node_count(tree)
    place, count = locate(tree, root)
    require(count > 0, "{0} is not a node of this tree; a root is -1, or the root of a group", root)
    return place, place_after(peek(tree.nodes, Node, place), place) if count > 0 else place


@helper
def group_root(tree: TreeRecord, group: int) -> int:
    if tree.groups == 0:
        return wp.where(group == 0 and tree.count > 0, 0, -1)
    place, slot, first, count = int(0), int(0), int(0), tree.count
    while peek(tree.groups, int, first) != peek(tree.groups, int, first + count - 1):
        left = left_count(tree, place)
        if group < peek(tree.groups, int, first + left):
            place, slot, count = place + 1, slot + 1, left
        else:
            place, slot, first, count = peek(tree.nodes, Node, place).link, slot + 2 * left, first + left, count - left
    return wp.where(peek(tree.groups, int, first) == group, slot, -1)
