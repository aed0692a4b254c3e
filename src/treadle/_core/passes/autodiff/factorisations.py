"""Finds what a function does with the factors of each `Factorisation`: a taint analysis along the flow of floats.

`library/degeneracy.py` says why that matters. Comparisons end a flow, since no derivative passes through them.
"""

from __future__ import annotations

import functools
import operator
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Sequence
from typing import NamedTuple

from treadle._core.ir import BOOL, I32, AccessOperands, Builder, Function, Node, Value
from treadle._core.ir.blocks import pointer_root, shared_root
from treadle._core.ir.derivative import is_differentiable
from treadle._core.ir.primitives import WRITING_ACCESSES

_LEFT, _VALUES, _RIGHT = 1, 2, 4  # Each site has three such bits of a taint, in the order of its factors.
_LINEAR = frozenset("add sub neg abs min max select cast atomic buffer_new buffer_insert buffer_extract".split())


class Site(NamedTuple):
    """One call. `is_mixed` and `stored` are the constants that its regions use, and have no value yet."""

    results: Sequence[Value]
    sizes: tuple[int, ...]
    is_mixed: Value
    stored: Value


def settle(function: Function, sites: Sequence[Site], unread: Collection[Value]) -> None:
    """Give each site's constants their values. `unread` has the gradients of arrays that no later work reads."""
    taints = _taints(function, sites)
    products = {pair for node in function.body.walk() for pair in _products(node, taints)}
    stored = [taints[value] for value in _stored(function, unread)]
    for number, site in enumerate(sites):
        shift = 3 * number
        site.is_mixed.const = any(x >> shift & _VALUES and y >> shift & (_LEFT | _RIGHT) for x, y in products)
        own = [taint >> shift & 7 for taint in stored]
        site.stored.const = sum(bool(taint & _VALUES) for taint in own) if _LEFT in own or _RIGHT in own else 0


def for_second_order(b: Builder, args: Sequence[Value]) -> list[Value]:
    """The arguments of a factorisation in the code of a derivative, which always multiplies the values with a basis.

    If that code has divided by the gaps between values already, rounding is divided by their squares. So they widen.
    """
    *given, distance, was_mixed, _ = args
    wider = b.select(was_mixed, b.op("pow", distance, 2 / 3), distance)
    return [*given, wider, b.const(BOOL, True), b.const(I32, 0)]


def _union(taints: Iterable[int]) -> int:
    return functools.reduce(operator.or_, taints, 0)


def flows(node: Node) -> Iterator[tuple[Value, Sequence[Value]]]:
    """Each value that a node defines, with those that it is made from."""
    if node.op == "loop":
        body = node.regions[0]
        yield from zip(body.params, zip(node.args, body.yields, strict=True), strict=True)
        for inner in body.nodes:
            if inner.op == "break_if":
                yield from zip(node.results, zip(inner.args[1:]), strict=True)
    elif node.op in ("if", "parallel"):
        yield from zip(node.results, zip(*(region.yields for region in node.regions), strict=True), strict=True)
    else:
        yield from ((result, node.args) for result in node.results)


def _taints(function: Function, sites: Sequence[Site]) -> dict[Value, int]:
    users: dict[Value, list[Value]] = defaultdict(list)
    for node in function.body.walk():
        for target, sources in flows(node):
            for source in sources if is_differentiable(target.type) else ():
                users[source].append(target)
    taints: dict[Value, int] = defaultdict(int)
    own: dict[Value, int] = {}  # In a loop, a site's new factors do not count as made from its earlier ones.
    for number, site in enumerate(sites):
        roles = [role for role, size in enumerate(site.sizes) for _ in range(size)]
        for result, role in zip(site.results, roles, strict=True):
            taints[result], own[result] = 1 << 3 * number + role, 7 << 3 * number
    pending = list(taints)
    while pending:
        source = pending.pop()
        for target in users[source]:
            if new := taints[source] & ~taints[target] & ~own.get(target, 0):
                taints[target] |= new
                pending.append(target)
    return taints


def _products(node: Node, taints: dict[Value, int]) -> list[tuple[int, int]]:
    """The pairs of taints by which the node has a mixed second derivative."""
    if node.op in _LINEAR or node.regions or not any(is_differentiable(result.type) for result in node.results):
        return []
    given = [taints[arg] for arg in node.args]
    if node.op in ("mul", "fma"):
        return [(given[0], given[1]), (given[1], given[0])]
    if node.op == "div":
        return [(given[0] | given[1], given[1]), (given[1], given[0])]
    return [(_union(given), _union(given))]


def _stored(function: Function, unread: Collection[Value]) -> Iterator[Value]:
    """What leaves the function, or goes to memory, with a gradient. What may go many times is listed twice."""
    yield from function.body.yields
    loops = (node for node in function.body.walk() if node.op in ("loop", "parallel"))
    repeated = {node for loop in loops for region in loop.regions for node in region.walk()}
    for node in function.body.walk():
        if node.op in WRITING_ACCESSES:
            operands = AccessOperands.of(node)
            gradient = pointer_root(operands.array.grad)
            if (gradient.const != 0 and gradient not in unread) or shared_root(operands.array.data):
                yield from [*operands.values] * (2 if node in repeated else 1)
