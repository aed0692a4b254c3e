"""Builds and fits a tree on a GPU, with a thread for each item or node. No thread's work grows with a subtree.

Each item finds its own way down from the root, by the splits of `splitting.py`, which only search the sorted codes. In
depth-first order, a node comes after two nodes for each leaf to its left, and one for each left turn on its path.

A node's subtree is a range of places, so its box is that of the leaves in a range. *Summaries* of 16, 256, ... places
answer that in few steps. The same goes for dipoles.
"""

import math
from typing import Any

import treadle as wp
from treadle._core.accel import fitting, splitting
from treadle._core.accel.tables import Tables
from treadle._core.accel.tasks import Draft
from treadle._core.library.geometry.nodes import Node, enclose
from treadle._core.library.geometry.sides import Dipole
from treadle._core.library.geometry.triangles import Triangle
from treadle._core.utils.blockwise.scans import scan

wp.set_module_options({"enable_backward": False})

_FAN_BITS = 4
_FAN = 1 << _FAN_BITS


@wp.func
def _child_with(parent: Draft, middle: int, item: int) -> Draft:
    """Here `rank` counts the left turns."""
    if item < middle:
        return Draft(parent.first, middle - parent.first, parent.depth + 1, 0, parent.rank + 1)
    return Draft(middle, parent.first + parent.count - middle, parent.depth + 1, 0, parent.rank)


@wp.kernel
def _mark_leaves(
    groups: wp.array[int],
    codes: wp.array[int],
    leaf_size: int,
    marks: wp.array[int],
    items: wp.array[Node],
    links: wp.array[int],
) -> None:
    item = wp.tid()
    draft = Draft(0, codes.shape[0], 0, 0, 0)
    while True:
        middle = splitting.left_end(draft, groups, leaf_size, splitting.split_codes, codes)
        if middle < 0:
            break
        draft = _child_with(draft, middle, item)
    marks[item], links[item] = int(draft.first == item), items[item].link


@wp.func
def _leaves_before(ordinals: wp.array[int], item: int) -> int:
    return ordinals[item - 1] if item > 0 else 0


@wp.kernel
def _write_nodes(
    groups: wp.array[int],
    codes: wp.array[int],
    leaf_size: int,
    ordinals: wp.array[int],
    nodes: wp.array[Node],
    first_items: wp.array[int],
) -> None:
    """The thread of an item writes the nodes that start with it."""
    item = wp.tid()
    draft, before = Draft(0, codes.shape[0], 0, 0, 0), _leaves_before(ordinals, item)
    while ordinals[item] > before:
        middle = splitting.left_end(draft, groups, leaf_size, splitting.split_codes, codes)
        if draft.first == item:
            place, end, link = 2 * before + draft.rank, item + draft.count, ~item
            if middle >= 0:
                end = place + 2 * (_leaves_before(ordinals, end) - before) - 1
                link = 2 * _leaves_before(ordinals, middle) + draft.rank
            nodes[place].end, nodes[place].link, first_items[place] = end, link, item
        if middle < 0:
            break
        draft = _child_with(draft, middle, item)


def shape(tables: Tables, items: wp.array, codes: wp.array, leaf_size: int) -> None:
    """From items that are sorted by group and code. The nodes get no boxes yet."""
    shared = tables.groups, codes, leaf_size, wp.empty(codes.size, dtype=int, device=codes.device)
    _run(_mark_leaves, codes.size, *shared, items, tables.links)
    scan(shared[-1], shared[-1], True, None)
    _run(_write_nodes, codes.size, *shared, tables.nodes, tables.first_items)


@wp.kernel
def _fit_leaf_dipoles(nodes: wp.array[Node], triangles: wp.array[Triangle], dipoles: wp.array[Dipole]) -> None:
    place = wp.tid()
    if place < fitting.count_nodes(nodes) and nodes[place].link < 0:
        dipoles[place] = fitting.dipole_of_leaf(nodes[place], triangles)


@wp.func
def _nothing(like: wp.array[Node]) -> Node:
    return Node(wp.vec3(math.inf), wp.vec3(-math.inf), 0, 0)


@wp.func  # type: ignore[no-redef]
def _nothing(like: wp.array[Dipole]) -> Dipole:
    return Dipole()


@wp.func
def _join(one: Node, other: Node) -> Node:
    one.lower, one.upper = enclose(one.lower, one.upper, other.lower, other.upper)
    return one


@wp.func  # type: ignore[no-redef]
def _join(one: Dipole, other: Dipole) -> Dipole:
    return fitting.joined(one, other)


@wp.func
def _assign(table: wp.array[Node], place: int, total: Node, node: Node) -> None:
    table[place].lower, table[place].upper = total.lower, total.upper


@wp.func  # type: ignore[no-redef]
def _assign(table: wp.array[Dipole], place: int, total: Dipole, node: Node) -> None:
    table[place] = fitting.with_radius(total, node)


@wp.func
def _with_range(
    total: Any, nodes: wp.array[Node], table: wp.array[Any], summaries: wp.array[Any], start: int, low: int, high: int
) -> Any:
    """Of the level of summaries that begins at `start`. For a negative one, of the leaves among the nodes."""
    for k in range(low, high):
        if start >= 0:
            total = _join(total, summaries[start + k])
        elif nodes[k].link < 0:
            total = _join(total, table[k])
    return total


@wp.kernel
def _summarise(
    nodes: wp.array[Node], table: wp.array[Any], summaries: wp.array[Any], level: int, below: int, start: int
) -> None:
    k = wp.tid()
    if k < fitting.count_nodes(nodes) >> (_FAN_BITS * level):
        summaries[start + k] = _with_range(_nothing(table), nodes, table, summaries, below, k * _FAN, (k + 1) * _FAN)


@wp.kernel
def _fit_parents(nodes: wp.array[Node], table: wp.array[Any], summaries: wp.array[Any]) -> None:
    place = wp.tid()
    if place >= fitting.count_nodes(nodes) or nodes[place].link < 0:
        return
    total, low, high = _nothing(table), place, nodes[place].end
    start, length = int(-1), nodes.shape[0]
    while low < high:  # The ragged ends at this level, and the rest at the next.
        inner_low = wp.min((low + _FAN - 1) & -_FAN, high)
        inner_high = wp.max(high & -_FAN, inner_low)
        total = _with_range(total, nodes, table, summaries, start, low, inner_low)
        total = _with_range(total, nodes, table, summaries, start, inner_high, high)
        low, high = inner_low >> _FAN_BITS, inner_high >> _FAN_BITS
        start, length = wp.where(start < 0, 0, start + length), length >> _FAN_BITS
    _assign(table, place, total, nodes[place])


def fit(tables: Tables, kernel: wp.Kernel, *source: Any) -> None:
    """`kernel(nodes, links, *source)` calls `fitting.fit_leaf`."""
    nodes = tables.nodes
    _run(kernel, nodes.size, nodes, tables.links, *source)
    _fit_from_leaves(nodes, nodes)
    if tables.dipoles.size:
        _run(_fit_leaf_dipoles, nodes.size, nodes, tables.triangles, tables.dipoles)
        _fit_from_leaves(nodes, tables.dipoles)


def _fit_from_leaves(nodes: wp.array, table: wp.array) -> None:
    summaries = wp.empty(nodes.size // (_FAN - 1), dtype=table.dtype, device=nodes.device)
    level, below, start = 1, -1, 0
    while length := nodes.size >> _FAN_BITS * level:
        _run(_summarise, length, nodes, table, summaries, level, below, start)
        level, below, start = level + 1, start, start + length
    _run(_fit_parents, nodes.size, nodes, table, summaries)


def _run(kernel: wp.Kernel, dim: int, *args: Any) -> None:
    wp.launch(kernel, dim, args, device=args[0].device, record_tape=False)
