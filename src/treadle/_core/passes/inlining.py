"""An inlining heuristic: chooses the functions that a very large kernel calls, and does not inline.

    f(a); f(b); g(c)   ->   call f(a); call f(b); the body of g, which is small or has one caller

Inlining everything is best for a kernel of usual size. In one that calls large functions from many places, such as a
narrow phase of collision detection, the copies multiply, and compiling them takes many seconds.
"""

from __future__ import annotations

import functools
from collections import Counter

from treadle._core.ir import Function, Node
from treadle._core.ir.blocks import reachable_nodes, uses_blocks
from treadle._core.ir.primitives import WRITING_ACCESSES

# In nodes, with calls inlined.
_LARGEST_INLINED_KERNEL = 10_000
_SMALLEST_SHARED = 600  # The call costs little beside it.


def _is_better_inlined(node: Node) -> bool:
    """Atomics and stores gain most from what is known at each call."""
    return node.op in WRITING_ACCESSES or (node.op == "native" and node.attr.cooperates)


def shared_functions(kernel: Function) -> set[Function]:
    callers_last: list[Function] = []

    @functools.cache
    def survey(function: Function) -> tuple[int, Counter[Function]]:
        nodes = list(function.body.walk())
        calls = Counter(node.attr for node in nodes if node.op == "call")
        size = len(nodes) + sum(survey(f)[0] * count for f, count in calls.items() if f.inline is not False)
        for callee in calls:
            survey(callee)
        callers_last.append(function)
        return size, calls

    if survey(kernel)[0] <= _LARGEST_INLINED_KERNEL or uses_blocks(kernel):
        return set()
    shared, copies = set[Function](), Counter([kernel])
    for function in reversed(callers_last):
        size, calls = survey(function)
        is_worth_it = function.inline is None and copies[function] > 1 and size >= _SMALLEST_SHARED
        if is_worth_it and not any(map(_is_better_inlined, reachable_nodes(function))):
            shared.add(function)
        made = 1 if function in shared or function.inline is False else copies[function]
        copies.update({callee: made * count for callee, count in calls.items()})
    return shared
