"""The kernels that sum up each node's items, from the bottom up. `splitting.py` explains tasks and levels."""

import math

import treadle as wp
from treadle.library.geometry.nodes import Node
from treadle.library.geometry.sides import Dipole
from treadle.library.geometry.support import larger, smaller
from treadle.library.geometry.triangles import Triangle

wp.set_module_options({"cpu_vectorize": False, "enable_backward": False})


@wp.func
def _places(nodes: wp.array[Node], tasks: wp.array[int], task: int) -> tuple[int, int]:
    """The last and the first place that a task sees to. Children come after their parents."""
    first = tasks[task]
    if first < 0:
        return -1, 0
    return first + wp.where(2 * task >= tasks.shape[0], 2 * nodes[first].count - 2, 0), first


@wp.func
def _enclose(lower: wp.vec3, upper: wp.vec3, part: Node) -> tuple[wp.vec3, wp.vec3]:
    for k in range(3):
        lower[k], upper[k] = smaller(part.lower[k], lower[k]), larger(part.upper[k], upper[k])
    return lower, upper


@wp.kernel
def fit_boxes(nodes: wp.array[Node], items: wp.array[Node], tasks: wp.array[int], level: int) -> None:
    last, first = _places(nodes, tasks, (1 << level) + wp.tid())
    for index in range(last, first - 1, -1):
        count, link = nodes[index].count, nodes[index].link
        if count == 0:
            continue
        lower, upper = wp.vec3(math.inf), wp.vec3(-math.inf)
        if link >= 0:
            lower, upper = _enclose(nodes[link].lower, nodes[link].upper, nodes[index + 1])
        else:
            for item in range(~link, ~link + count):
                lower, upper = _enclose(lower, upper, items[item])
        nodes[index].lower, nodes[index].upper = lower, upper


@wp.func
def _joined(one: Dipole, other: Dipole) -> Dipole:
    area = one.area + other.area
    centre = wp.lerp(one.centre, other.centre, wp.where(area > 0.0, other.area / larger(area, 1e-44), 1.0))
    shifts = wp.outer(one.normal, one.centre - centre) + wp.outer(other.normal, other.centre - centre)
    return Dipole(centre, 0.0, area, one.normal + other.normal, one.moment + other.moment + shifts)


@wp.kernel
def fit_dipoles(
    nodes: wp.array[Node], triangles: wp.array[Triangle], dipoles: wp.array[Dipole], tasks: wp.array[int], level: int
) -> None:
    last, first = _places(nodes, tasks, (1 << level) + wp.tid())
    for index in range(last, first - 1, -1):
        node, dipole = nodes[index], Dipole()
        if node.count == 0:
            continue
        if node.link >= 0:
            dipole = _joined(dipoles[index + 1], dipoles[node.link])
        else:
            for item in range(~node.link, ~node.link + node.count):
                a, b, c = triangles[item].a, triangles[item].b, triangles[item].c
                normal = 0.5 * wp.cross(b - a, c - a)
                dipole = _joined(dipole, Dipole((a + b + c) / 3.0, 0.0, wp.length(normal), normal, wp.mat33()))
        dipole.squared_radius = wp.length_sq(wp.max(dipole.centre - node.lower, node.upper - dipole.centre))
        dipoles[index] = dipole
