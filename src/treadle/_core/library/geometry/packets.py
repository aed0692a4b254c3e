"""Packet traversal for loops over all that a query finds: the lanes that are due at a node visit it together.

    for item in query:   ->   while the query is open:
        body(item)                batch = this thread's next items, from a walk that all lanes share
                                  for item in batch: body(item)

Nodes are then the same in all lanes, so the walk gathers nothing. Few lanes touch any one leaf, which is why the body
does not run there: a batch fills its lanes. Each lane keeps its own `Cursor` (`bvh.py`), so its batches hold the same
items in the same order whatever its neighbours do.
"""

from typing import Any

from treadle._core.frontend.context import machine
from treadle._core.frontend.terms import Runs
from treadle._core.library.define import wp
from treadle._core.library.geometry.nodes import Node, box_of_item, place_after
from treadle._core.library.geometry.records import TreeRecord
from treadle._core.library.geometry.support import any_lane, helper, lowest_lane, peek, slots

BATCH = 64


def in_batches(advance: Any, *steppers: str) -> Runs | None:
    return Runs(steppers, _is_open, advance, lambda batch, at: batch[at]) if machine().vector_lanes else None


@helper
def _is_open(query: Any) -> bool:
    return (query.cursor.node < query.cursor.node_end) | (query.cursor.item < query.cursor.item_end)


@helper
def _walk(tree: TreeRecord, cursor: Any, batch: Any, count: int, touches: Any, confirms: Any, shape: Any) -> Any:
    """The tables are the same in all lanes. A lane that comes to a leaf which might not fit stops in front of it."""
    own, end = cursor.node, wp.where(count < BATCH, cursor.node_end, 0)
    while own < end:  # Again for lanes that have started inside a subtree which the others have skipped.
        place = lowest_lane(own)
        while any_lane((own == place) & (place < end)):
            node, is_here = peek(tree.nodes, Node, place), (own == place) & (place < end)
            goes = is_here & touches(node, shape)
            if not any_lane(goes):
                place = place_after(node, place)
                own = wp.where(is_here, place, own)
                continue
            own = wp.where(goes, place + 1, wp.where(is_here, place_after(node, place), own))
            place += 1
            if node.link < 0:
                first, last = ~node.link, node.end
                if last - first == 1:  # The leaf's box is that of its only item.
                    batch[count] = peek(tree.links, int, first)
                    count += int(goes & confirms(tree, shape, first))
                else:
                    waits = goes & (count + last - first > BATCH)
                    cursor.item = wp.where(waits, first, cursor.item)
                    cursor.item_end = wp.where(waits, last, cursor.item_end)
                    goes, end = goes & (not waits), wp.where(waits, 0, end)
                    for item in range(first, last):
                        is_hit = goes & touches(box_of_item(tree, item), shape)
                        if any_lane(is_hit):
                            batch[count] = peek(tree.links, int, item)
                            count += int(is_hit & confirms(tree, shape, item))
                end = wp.where(count < BATCH, end, 0)
    cursor.node = own
    return cursor, batch, count


@helper
def next_batch(tree: TreeRecord, cursor: Any, touches: Any, confirms: Any, shape: Any) -> Any:
    """The cursor after, and the indices of the items that pass `touches(box, shape)` and `confirms(tree, shape, item)`.

    Their number comes last. It may be zero while the query is still open.
    """
    batch, count = slots(BATCH + 1, int), int(0)
    while cursor.item < cursor.item_end and count < BATCH:
        if touches(box_of_item(tree, cursor.item), shape) and confirms(tree, shape, cursor.item):
            batch[count] = peek(tree.links, int, cursor.item)
            count += 1
        cursor.item += 1
    is_waiting = bool(True)
    while is_waiting:  # Lanes with different trees take turns.
        shared = TreeRecord()
        shared.nodes = lowest_lane(tree.nodes)
        if shared.nodes == tree.nodes:
            shared.links, shared.boxes = lowest_lane(tree.links), lowest_lane(tree.boxes)
            shared.triangles = lowest_lane(tree.triangles)
            cursor, batch, count = _walk(shared, cursor, batch, count, touches, confirms, shape)
            is_waiting = False
    return cursor, batch, count
