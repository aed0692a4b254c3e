"""`wp.Bvh`."""

from typing import Any

import treadle as wp
from treadle._core.accel import small_trees
from treadle._core.accel.arguments import checked_integer, checked_line
from treadle._core.accel.fitting import fit_boxes, fit_leaf
from treadle._core.accel.tasks import Task, Visit
from treadle._core.accel.tree import BvhConstructor, Tree, checked_constructor
from treadle._core.library.geometry.nodes import Node, enclose
from treadle._core.library.geometry.records import TreeRecord, record_of
from treadle._core.utils.unchecked import unchecked

wp.set_module_options({"cpu_vectorize": False, "enable_backward": False})


@wp.kernel
def gather_boxes(lowers: wp.array[wp.vec3], uppers: wp.array[wp.vec3], renumber: bool, items: wp.array[Node]) -> None:
    i = wp.tid()
    box = i if renumber else items[i].link
    items[i] = Node(lowers[box], uppers[box], 0, box)


@wp.func
def _box_of(source: Any, link: int) -> Node:
    lowers, uppers, _boxes = source
    return Node(unchecked(lowers)[link], unchecked(uppers)[link], 0, link)


@wp.func
def _take_up_box(source: Any, item: int, link: int, lower: wp.vec3, upper: wp.vec3) -> tuple[wp.vec3, wp.vec3]:
    box, boxes = _box_of(source, link), source[2]
    if boxes.shape[0] > 0:
        unchecked(boxes)[item] = box
    return enclose(lower, upper, box.lower, box.upper)


@wp.kernel
def fit_level(
    nodes: wp.array[Node],
    visits: wp.array[Visit],
    tasks: wp.array[Task],
    level: int,
    links: wp.array[int],
    lowers: wp.array[wp.vec3],
    uppers: wp.array[wp.vec3],
    boxes: wp.array[Node],
) -> None:
    fit_boxes(nodes, visits, tasks[(1 << level) + wp.tid()], links, _take_up_box, (lowers, uppers, boxes))


@wp.kernel
def _fit_leaves(
    nodes: wp.array[Node],
    links: wp.array[int],
    lowers: wp.array[wp.vec3],
    uppers: wp.array[wp.vec3],
    boxes: wp.array[Node],
) -> None:
    fit_leaf(nodes, wp.tid(), links, _take_up_box, (lowers, uppers, boxes))


@wp.kernel
def _build_small(
    workspace: small_trees.Workspace, id: wp.uint64, lowers: wp.array[wp.vec3], uppers: wp.array[wp.vec3]
) -> None:
    tree = record_of(id, TreeRecord)
    boxes = small_trees.array_at(tree.boxes, Node, wp.where(tree.boxes != wp.uint64(0), tree.count, 0))
    small_trees.build(tree, workspace, _box_of, _take_up_box, (lowers, uppers, boxes))


class Bvh(Tree):
    """A bounding volume hierarchy over the boxes from `lowers[i]` to `uppers[i]`, for `wp.bvh_query_aabb` and its kin.

    `groups` has an int32 for each box, and a query can be confined to one group. A leaf holds up to `leaf_size` boxes.
    """

    def __init__(
        self,
        lowers: wp.array,
        uppers: wp.array,
        constructor: BvhConstructor | str | None = None,
        groups: wp.array | None = None,
        leaf_size: int = 1,
    ) -> None:
        low = checked_line("the lower corners of a Bvh", lowers, wp.vec3)
        high = checked_line("the upper corners of a Bvh", uppers, wp.vec3, low.device, low.size)
        if groups is not None:
            groups = checked_line("the groups of a Bvh", groups, wp.int32, low.device, low.size)
        checked_constructor(constructor, groups is not None)
        super().__init__(low.size, groups is not None, checked_integer("leaf_size", leaf_size, 1), low.device)
        self.lowers, self.uppers, self.groups = lowers, uppers, groups
        self._corners = low, high
        self.rebuild(constructor)

    def refit(self) -> None:
        """Take up changes to the contents of `lowers` and `uppers`. The tree keeps its shape."""
        if not self.fit_again():
            self.fit(fit_level, _fit_leaves, *self._corners, self.tables.boxes)

    def rebuild(self, constructor: BvhConstructor | str | None = None) -> None:
        """As `refit`, but with a new shape, which makes queries quicker after large changes. The id stays the same."""
        chosen = checked_constructor(constructor, self.groups is not None)
        if self.is_built_at_once(chosen):
            self.build_at_once(_build_small, self.id, *self._corners)
            return
        self.build(chosen, self.groups, gather_boxes, *self._corners)
        Bvh.refit(self)  # A subclass's own may need attributes that its constructor has not set yet.
