"""The search for the one triangle of a mesh that is best by some measure.

The lanes of a vector search as a packet: they visit a node together if any of them needs it, so that nothing has to be
gathered. The order of the visits then depends on a thread's neighbours, but its result does not: no measure counts as
lower than the bound of its leaf, and of equal ones the first item wins.
"""

import math
from typing import Any

from treadle._core.frontend.context import machine
from treadle._core.library.define import wp
from treadle._core.library.geometry.drift import face_of, shift_of, slack_beside, triangle_now
from treadle._core.library.geometry.nodes import MAX_DEPTH, Node, subtree
from treadle._core.library.geometry.records import MeshRecord
from treadle._core.library.geometry.support import (
    any_lane,
    helper,
    intrinsic_helper,
    larger,
    lowest_lane,
    peek,
    rare_helper,
    slots,
    smaller,
)
from treadle._core.library.geometry.triangles import Triangle

_LARGEST_FLOAT = 3.4028234663852886e38


@intrinsic_helper
def _has_packets() -> bool:
    return machine().vector_lanes


@helper
def _search(
    nodes: wp.uint64,
    fetch: Any,
    source: Any,
    root: int,
    limit: float,
    bound: Any,
    outline: Any,
    measure: Any,
    probe: Any,
    any_will_do: bool,
) -> int:
    best, found = smaller(_LARGEST_FLOAT, limit), int(-1)
    # The subtrees that are yet to be searched, with their bounds.
    waiting, floors, depth = slots(MAX_DEPTH, int), slots(MAX_DEPTH + 1, float), int(1)
    waiting[0], floors[0] = root, bound(peek(nodes, Node, root), outline)
    while depth > 0:
        depth -= 1
        floor = floors[depth]
        if any_lane(floor <= best):
            index = lowest_lane(waiting[depth])
            link, end = peek(nodes, Node, index).link, peek(nodes, Node, index).end
            while (link >= 0) & any_lane(floor <= best):
                left_node, right_node = peek(nodes, Node, index + 1), peek(nodes, Node, link)
                left, right = bound(left_node, outline), bound(right_node, outline)
                left_link, right_link = left_node.link, right_node.link
                is_left_first = any_lane((left < right) & (left <= best))
                if _has_packets():  # Memory puts them in order: a choice between scalar floats would be a branch.
                    floors[depth + int(is_left_first)], floors[depth + 1 - int(is_left_first)] = left, right
                    floor, later = floors[depth + 1], floors[depth]
                else:
                    floor, later = wp.where(is_left_first, left, right), wp.where(is_left_first, right, left)
                    floors[depth] = later
                waiting[depth] = wp.where(is_left_first, link, index + 1)
                depth += int(any_lane(later <= best))
                index, link = wp.where(is_left_first, index + 1, link), wp.where(is_left_first, left_link, right_link)
                end = wp.where(is_left_first, left_node.end, right_node.end)  # It comes with a GPU's wide loads.
            if floor <= best:
                for item in range(~link, peek(nodes, Node, index).end if _has_packets() else end):
                    value = larger(floor, measure(fetch(source, item), probe, best))
                    is_better = (value < best) | ((value == best) & (item < found))
                    found, best = wp.where(is_better, item, found), smaller(value, best)
                best = wp.where(any_will_do and found >= 0, -math.inf, best)
    return found


@helper
def _copy_of(triangles: wp.uint64, item: int) -> Triangle:
    return peek(triangles, Triangle, item)


@helper
def _in_packets(
    mesh: MeshRecord,
    root: int,
    party: int,
    limit: float,
    bound: Any,
    outline: Any,
    measure: Any,
    probe: Any,
    any_will_do: bool,
) -> int:
    first, end = subtree(mesh.tree, root)
    found, is_waiting = int(-1), first < end
    while is_waiting:  # Lanes with different meshes, roots or parties take turns.
        nodes = lowest_lane(mesh.tree.nodes)
        if nodes == mesh.tree.nodes:
            top = lowest_lane(first)
            if top == first and party == lowest_lane(party):
                triangles = lowest_lane(mesh.tree.triangles)
                found = _search(nodes, _copy_of, triangles, top, limit, bound, outline, measure, probe, any_will_do)
                is_waiting = False
    return found


@helper
def _bound_with_slack(node: Node, given: Any) -> float:
    bound, outline, slack = given
    return bound(Node(node.lower - wp.vec3(slack), node.upper + wp.vec3(slack), node.end, node.link), outline)


@rare_helper
def lowest_now(
    id: wp.uint64, slack: float, root: int, limit: float, bound: Any, outline: Any, measure: Any, probe: Any
) -> int:
    """The item that `lowest` describes, from the mesh's own points, or -1."""
    mesh, found = wp.mesh_get(id), int(-1)
    first, end = subtree(mesh.tree, root)
    if first < end:
        grown = (bound, outline, slack)
        found = _search(
            mesh.tree.nodes, triangle_now, mesh, first, limit, _bound_with_slack, grown, measure, probe, False
        )
    return found


@helper
def lowest(
    mesh: MeshRecord,
    slack: float,
    root: int,
    party: int,
    limit: float,
    bound: Any,
    outline: Any,
    measure: Any,
    probe: Any,
    any_will_do: bool = False,
    confirms: bool = True,
) -> tuple[int, Triangle, float]:
    """The face with the lowest `measure(triangle, probe, best)` under `limit`, or -1; its triangle; and the slack.

    A measure that is higher than `best`, the lowest so far, may be given as infinity.
    `bound(node, outline)` is no higher than the measure of anything in that node, nor than a child's bound.
    Only lanes of one `party` form a packet. It should tell apart those that would visit nodes in different orders.
    With `confirms`, the triangle is from the mesh's points, which may have a gradient or have moved (`drift.py`).
    """
    item = _in_packets(mesh, root, party, limit, bound, outline, measure, probe, any_will_do)
    face, triangle, shift = int(-1), Triangle(), float(0.0)
    if item >= 0:
        face = face_of(mesh, item)
        triangle = triangle_now(mesh, item) if confirms else _copy_of(mesh.tree.triangles, item)
        shift = shift_of(mesh, item, triangle) if confirms else 0.0
    if shift + slack > 0.0:
        if confirms and shift > slack:
            slack = slack_beside(mesh.id, item)
        item, face = lowest_now(mesh.id, slack, root, limit, bound, outline, measure, probe), -1
        if item >= 0:
            face, triangle = face_of(mesh, item), triangle_now(mesh, item)
    return face, triangle, slack
