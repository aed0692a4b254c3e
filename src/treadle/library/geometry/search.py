"""The search for the one triangle of a mesh that is best by some measure."""

import math
from typing import Any

from treadle.library.define import wp
from treadle.library.geometry.nodes import MAX_DEPTH, Node, subtree
from treadle.library.geometry.records import MeshRecord
from treadle.library.geometry.support import helper, peek, slots


@helper
def lowest(
    mesh: MeshRecord, root: int, limit: float, bound: Any, outline: Any, measure: Any, probe: Any, any_will_do: bool
) -> int:
    """The item with the lowest `measure(triangles, item, probe)` under `limit`, or -1.

    `bound(nodes, node, outline)` is no higher than the measure of anything in that node.
    """
    nodes, best, found = mesh.tree.nodes, limit, int(-1)
    index, end = subtree(mesh.tree, root)
    if index == end:
        return -1
    waiting, bounds, depth = slots(MAX_DEPTH, int), slots(MAX_DEPTH, float), int(0)
    floor = bound(nodes, index, outline)
    while True:
        if floor < best:
            node = peek(nodes, Node, index)
            if node.link >= 0:
                left, right = bound(nodes, index + 1, outline), bound(nodes, node.link, outline)
                is_left_first = left <= right
                later = wp.where(is_left_first, right, left)
                waiting[depth], bounds[depth] = wp.where(is_left_first, node.link, index + 1), later
                depth += int(later < best)
                index, floor = wp.where(is_left_first, index + 1, node.link), wp.where(is_left_first, left, right)
                continue
            for item in range(~node.link, ~node.link + node.count):
                value = measure(mesh.triangles, item, probe)
                found, best = wp.where(value < best, item, found), wp.where(value < best, value, best)
            if any_will_do and found >= 0:
                best = -math.inf
        if depth == 0:
            break
        depth -= 1
        index, floor = waiting[depth], bounds[depth]
    return found


@helper
def face_of(mesh: MeshRecord, item: int) -> int:
    return peek(mesh.tree.items, Node, item).link
