"""The search for the one triangle of a mesh that is best by some measure."""

import math
from typing import Any

from treadle.library.define import wp
from treadle.library.geometry.nodes import MAX_DEPTH, Node, subtree
from treadle.library.geometry.records import MeshRecord
from treadle.library.geometry.support import helper, larger, peek, slots, smaller


@helper
def lowest(
    mesh: MeshRecord, root: int, limit: float, bound: Any, outline: Any, measure: Any, probe: Any, any_will_do: bool
) -> int:
    """The item with the lowest `measure(triangles, item, probe)` under `limit`, or -1.

    `bound(nodes, node, outline)` is no higher than the measure of anything in that node.
    """
    nodes, best, found = mesh.tree.nodes, limit, int(-1)
    first, end = subtree(mesh.tree, root)
    # The subtrees that are yet to be searched, with their bounds.
    waiting, floors, depth = slots(MAX_DEPTH, int), slots(MAX_DEPTH, float), int(first < end)
    waiting[0], floors[0] = first, -math.inf
    if first < end:
        floors[0] = bound(nodes, first, outline)
    while depth > 0:
        depth -= 1
        index, floor = waiting[depth], floors[depth]
        if floor < best:
            link = peek(nodes, Node, index).link
            while link >= 0 and floor < best:
                left, right = bound(nodes, index + 1, outline), bound(nodes, link, outline)
                left_link, right_link = peek(nodes, Node, index + 1).link, peek(nodes, Node, link).link
                is_left_first = left < right
                waiting[depth], floors[depth] = wp.where(is_left_first, link, index + 1), larger(left, right)
                depth += int(larger(left, right) < best)
                index, floor = wp.where(is_left_first, index + 1, link), smaller(left, right)
                link = wp.where(is_left_first, left_link, right_link)
            if floor < best:
                for item in range(~link, ~link + peek(nodes, Node, index).count):
                    value = measure(mesh.triangles, item, probe)
                    found, best = wp.where(value < best, item, found), smaller(value, best)
                depth = wp.where(any_will_do and found >= 0, 0, depth)
    return found


@helper
def face_of(mesh: MeshRecord, item: int) -> int:
    return peek(mesh.tree.items, Node, item).link
