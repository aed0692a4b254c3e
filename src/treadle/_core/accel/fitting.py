"""The kernels that sum up each node's items, from the bottom up. `tasks.py` explains tasks and levels."""

import math
from typing import Any

import treadle as wp
from treadle._core.accel.tasks import Task, Visit
from treadle._core.library.geometry.nodes import Node, enclose, place_after
from treadle._core.library.geometry.sides import Dipole
from treadle._core.library.geometry.support import larger
from treadle._core.library.geometry.triangles import Triangle
from treadle._core.utils.unchecked import unchecked

wp.set_module_options({"cpu_vectorize": False, "enable_backward": False})


@wp.func
def fit_boxes(
    nodes: wp.array[Node], visits: wp.array[Visit], task: Task, links: wp.array[int], take_up: Any, source: Any
) -> None:
    """`take_up(source, item, link, lower, upper)` brings an item up to date, and gives a box grown to hold it."""
    tree, order = unchecked(nodes), unchecked(visits)
    item = ~tree[order[task.first].place].link
    for position in range(task.first, task.leaves_end):
        leaf, lower, upper = order[position], wp.vec3(math.inf), wp.vec3(-math.inf)
        while True:
            lower, upper = take_up(source, item, unchecked(links)[item], lower, upper)
            item += 1
            if item >= leaf.link:
                break
        tree[leaf.place].lower, tree[leaf.place].upper = lower, upper
    for position in range(task.parents_first, task.end):
        parent = order[position]
        left, right = tree[parent.place + 1], tree[parent.link]
        tree[parent.place].lower, tree[parent.place].upper = enclose(right.lower, right.upper, left.lower, left.upper)


@wp.func
def count_nodes(nodes: wp.array[Node]) -> int:
    return place_after(nodes[0], 0)


@wp.func
def fit_leaf(nodes: wp.array[Node], place: int, links: wp.array[int], take_up: Any, source: Any) -> None:
    """For `flat_trees.py`, if a leaf is there. `take_up` is that of `fit_boxes`."""
    if place < count_nodes(nodes) and nodes[place].link < 0:
        lower, upper = wp.vec3(math.inf), wp.vec3(-math.inf)
        for item in range(~nodes[place].link, nodes[place].end):
            lower, upper = take_up(source, item, links[item], lower, upper)
        nodes[place].lower, nodes[place].upper = lower, upper


@wp.func
def joined(one: Dipole, other: Dipole) -> Dipole:
    area = one.area + other.area
    centre = wp.lerp(one.centre, other.centre, wp.where(area > 0.0, other.area / larger(area, 1e-44), 1.0))
    shifts = wp.outer(one.normal, one.centre - centre) + wp.outer(other.normal, other.centre - centre)
    return Dipole(centre, 0.0, area, one.normal + other.normal, one.moment + other.moment + shifts)


@wp.func
def with_radius(dipole: Dipole, node: Node) -> Dipole:
    dipole.squared_radius = wp.length_sq(wp.max(dipole.centre - node.lower, node.upper - dipole.centre))
    return dipole


@wp.func
def dipole_of_leaf(node: Node, triangles: wp.array[Triangle]) -> Dipole:
    dipole = Dipole()
    for item in range(~node.link, node.end):
        a, b, c = triangles[item].a, triangles[item].b, triangles[item].c
        normal = 0.5 * wp.cross(b - a, c - a)
        dipole = joined(dipole, Dipole((a + b + c) / 3.0, 0.0, wp.length(normal), normal, wp.mat33()))
    return with_radius(dipole, node)


@wp.kernel
def fit_dipoles(
    nodes: wp.array[Node],
    visits: wp.array[Visit],
    tasks: wp.array[Task],
    level: int,
    triangles: wp.array[Triangle],
    dipoles: wp.array[Dipole],
) -> None:
    task = tasks[(1 << level) + wp.tid()]
    for position in range(task.first, task.leaves_end):
        index = visits[position].place
        dipoles[index] = dipole_of_leaf(nodes[index], triangles)
    for position in range(task.parents_first, task.end):
        index = visits[position].place
        dipoles[index] = with_radius(joined(dipoles[index + 1], dipoles[nodes[index].link]), nodes[index])
