"""Derives the 256 cases of a cell. Bit `c` of a case marks corner `c`, and triangles face the marked corners.

On each face of the cube, a segment cuts off each run of marked corners. That depends on the face alone, so two cells
agree on the face between them, even if it is ambiguous. The segments join into loops, which marching
cubes triangulates, and surface nets gives a vertex each.
"""

import functools
import itertools
import math
from collections.abc import Iterator

CORNERS = ((0, 0, 0), (1, 0, 0), (1, 1, 0), (0, 1, 0), (0, 0, 1), (1, 0, 1), (1, 1, 1), (0, 1, 1))
# Each runs towards higher coordinates.
EDGES = ((0, 1), (1, 2), (3, 2), (0, 3), (4, 5), (5, 6), (7, 6), (4, 7), (0, 4), (1, 5), (2, 6), (3, 7))
# For each edge, the corner where it begins, and its axis.
EDGE_PLACES = tuple((a, next(n for n in range(3) if CORNERS[a][n] != CORNERS[b][n])) for a, b in EDGES)
# Anticlockwise from outside.
_FACES = ((0, 3, 2, 1), (4, 5, 6, 7), (0, 1, 5, 4), (2, 3, 7, 6), (1, 2, 6, 5), (3, 0, 4, 7))
_EDGE_BETWEEN = {ends: edge for edge, (a, b) in enumerate(EDGES) for ends in ((a, b), (b, a))}


def loops(case: int) -> Iterator[tuple[int, ...]]:
    """The cut edges of each sheet of the surface, in order."""
    following = {}
    for face in _FACES:
        cut = [(a, b) for a, b in itertools.pairwise(face + face[:1]) if (case >> a ^ case >> b) & 1]
        for k, (start, end) in enumerate(cut):
            if case >> start & 1:  # A run of marked corners ends here, and began at the cut before.
                following[_EDGE_BETWEEN[start, end]] = _EDGE_BETWEEN[cut[k - 1]]
    while following:
        loop = [min(following)]
        while (edge := following.pop(loop[-1])) != loop[0]:
            loop.append(edge)
        yield tuple(loop)


@functools.cache
def _diagonal_cost(first: int, second: int) -> float:
    """Its squared length. One that lies in a face is ruled out, because the neighbouring cell might draw it too."""
    if any({*EDGES[first], *EDGES[second]} <= set(face) for face in _FACES):
        return math.inf
    ends = [CORNERS[corner] for corner in EDGES[first] + EDGES[second]]
    return sum((a + b - c - d) ** 2 for a, b, c, d in zip(*ends, strict=True))


@functools.cache
def _triangulation(polygon: tuple[int, ...]) -> tuple[float, tuple[int, ...]]:
    """The cheapest one, with its cost."""
    choices = []
    for apex in range(1, len(polygon) - 1):
        cost, edges = 0.0, [polygon[0], polygon[apex], polygon[-1]]
        for part in (polygon[: apex + 1], polygon[apex:]):
            if len(part) > 2:
                inner_cost, inner_edges = _triangulation(part)
                cost += inner_cost + _diagonal_cost(part[0], part[-1])
                edges += inner_edges
        choices.append((cost, tuple(edges)))
    return min(choices)


_CASES = [[edge for loop in loops(case) for edge in _triangulation(loop)[1]] for case in range(256)]
TRIANGLE_EDGES = tuple(itertools.chain.from_iterable(_CASES))
CASE_STARTS = (0, *itertools.accumulate(map(len, _CASES)))
