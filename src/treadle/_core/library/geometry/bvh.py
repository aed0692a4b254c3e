"""Queries that list the boxes of a bounding volume hierarchy which touch a shape."""

import math
from typing import Any

from treadle._core.library.define import builtin, intrinsic, ref, wp
from treadle._core.library.geometry.nodes import (
    Node,
    Ray,
    box_of_item,
    group_root,
    place_after,
    prepare_ray,
    ray_entry,
    squared_gap,
    subtree,
    thickened,
)
from treadle._core.library.geometry.packets import in_batches, next_batch
from treadle._core.library.geometry.records import TreeRecord, record_of
from treadle._core.library.geometry.support import Fields, helper, peek, step_query
from treadle._core.types.structs import Struct

BOX, SPHERE, RAY, CAPSULE = range(4)


@Struct
class Shape(Fields):
    """`kind` is nearly always a constant, and then only its own test is compiled."""

    kind: int
    low: wp.vec3  # Or the centre.
    high: wp.vec3
    squared_radius: float
    ray: Ray


@Struct
class Cursor(Fields):
    node: int
    node_end: int
    item: int
    item_end: int


@helper
def box(low: wp.vec3, high: wp.vec3) -> Shape:
    shape = Shape()
    shape.kind, shape.low, shape.high = BOX, low, high
    return shape


@helper
def sphere(center: wp.vec3, radius: float) -> Shape:
    shape, reach = Shape(), wp.max(radius, 0.0)
    shape.kind, shape.low, shape.squared_radius = SPHERE, center, reach * reach
    return shape


@helper
def along(ray: Ray, kind: int = RAY) -> Shape:
    shape = Shape()
    shape.kind, shape.ray = kind, ray
    return shape


@helper
def touches(node: Node, shape: Shape, max_dist: float = math.inf) -> bool:
    if shape.kind == BOX:
        overlaps = bool(True)
        for axis in range(3):  # `&` has no branch to mispredict
            overlaps = overlaps & (node.lower[axis] <= shape.high[axis]) & (node.upper[axis] >= shape.low[axis])
        return overlaps
    if shape.kind == SPHERE:
        return squared_gap(node, shape.low) <= shape.squared_radius
    entry = wp.where(node.lower[0] <= node.upper[0], ray_entry(node, shape.ray), math.inf)
    return entry < max_dist or (shape.kind == CAPSULE and entry == max_dist and entry < math.inf)


@helper
def start_at(tree: TreeRecord, root: int) -> Cursor:
    first, end = subtree(tree, root)
    return Cursor(first, end, 0, 0)


@helper
def next_item(tree: TreeRecord, shape: Shape, cursor: Cursor, max_dist: float = math.inf) -> tuple[int, Cursor]:
    """The position of the next item that touches the shape, or -1."""
    index, item, item_end, found = cursor.node, cursor.item, cursor.item_end, int(-1)
    while True:
        while item < item_end:
            item += 1
            if touches(box_of_item(tree, item - 1), shape, max_dist):
                found = item - 1
                break
        if found >= 0:
            break
        while index < cursor.node_end:
            node = peek(tree.nodes, Node, index)
            if touches(node, shape, max_dist):
                index += 1
                if node.link < 0:
                    item, item_end = ~node.link, node.end
                    break
            else:
                index = place_after(node, index)
        if item_end - item <= 1:  # The leaf's box is that of its only item, or there is no leaf.
            found, item = wp.where(item < item_end, item, -1), item_end
            break
    return found, Cursor(index, cursor.node_end, item, item_end)


@helper
def _next_index(tree: TreeRecord, shape: Shape, cursor: Cursor, max_dist: float) -> tuple[bool, int, Cursor]:
    item, cursor = next_item(tree, shape, cursor, max_dist)
    if item < 0:
        return False, 0, cursor
    return True, peek(tree.links, int, item), cursor


@helper
def _any_will_do(tree: TreeRecord, shape: Shape, item: int) -> bool:
    return True


@helper
def _next_boxes(query: Any) -> Any:
    query.cursor, batch, count = next_batch(query.tree, query.cursor, touches, _any_will_do, query.shape)
    return batch, 0, count, query


@Struct
class BvhQuery(Fields):
    """What the `bvh_query_...` functions give. Loop over it with `for`, or pass it to `bvh_query_next`."""

    tree: TreeRecord
    shape: Shape
    cursor: Cursor

    @staticmethod
    def _runs_() -> Any:
        return in_batches(_next_boxes, "bvh_query_next")

    @staticmethod
    def _advance_(query: Any, max_dist: Any = math.inf) -> Any:
        found, index, cursor = _next_index(*query.fields.values(), max_dist)
        return found, index, query.with_attribute("cursor", cursor)


@helper
def _begin(id: wp.uint64, shape: Shape, root: int) -> BvhQuery:
    tree = record_of(id, TreeRecord)
    return BvhQuery(tree, shape, start_at(tree, root))


@intrinsic(python=False)
def bvh_query_aabb(id: wp.uint64, low: wp.vec3, high: wp.vec3, root: int = -1) -> BvhQuery:
    """The boxes that touch this one. `root` confines the query to a group: see `bvh_get_group_root`."""
    return _begin(id, box(low, high), root)


@intrinsic(python=False)
def bvh_query_sphere(id: wp.uint64, center: wp.vec3, radius: float, root: int = -1) -> BvhQuery:
    """The boxes that touch a sphere. A negative radius counts as zero."""
    return _begin(id, sphere(center, radius), root)


@intrinsic(python=False)
def bvh_query_ray(id: wp.uint64, start: wp.vec3, dir: wp.vec3, root: int = -1) -> BvhQuery:
    """The boxes that a ray touches, in no set order."""
    return _begin(id, along(prepare_ray(start, dir)), root)


@intrinsic(python=False)
def bvh_query_capsule(id: wp.uint64, start: wp.vec3, dir: wp.vec3, radius: float, root: int = -1) -> BvhQuery:
    """The boxes that a ray touches once they have grown by `radius` on all sides."""
    return _begin(id, along(thickened(prepare_ray(start, dir), wp.max(radius, 0.0)), CAPSULE), root)


@intrinsic(python=False)
def bvh_query_next(query: ref[BvhQuery], index: ref[int], max_dist: float = math.inf) -> bool:
    """Whether the query has another box. If so, `index` becomes its index.

    A ray ends just before `start + max_dist * dir`, and a capsule ends there. Later calls may shorten it.
    """
    return step_query(query, index, BvhQuery.cls._advance_(query.read(), max_dist))


@builtin(python=False)
def bvh_get_group_root(id: wp.uint64, group: int) -> int:
    """The `root` that confines a query to a group. It is -1, which means the whole tree, if there is no such group."""
    return group_root(record_of(id, TreeRecord), group)
