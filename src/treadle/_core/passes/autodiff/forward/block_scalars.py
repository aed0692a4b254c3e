"""The gradient by a number that all lanes of a block combine with a tile, as in `t * p`.

An adjoint gives each lane the share of the elements that it owns. Those add up to the right gradient of the array that
`p` came from, but none of them is the derivative by `p`. Forward mode has that: it moves `p` in all lanes at once.
"""

from __future__ import annotations

import functools
from collections import defaultdict
from collections.abc import Sequence

from treadle._core.ir import Builder, Function, Node, Value
from treadle._core.ir.derivative import is_differentiable
from treadle._core.passes.autodiff.adjoints import assembled, scalars_of
from treadle._core.passes.autodiff.factorisations import flows
from treadle._core.passes.autodiff.forward.functions import along, axis_tangents


def _combined(loop: Node, block_dim: int) -> list[Value]:
    """What a parallel loop works with. One that only stores a value for each lane, as `wp.tile` does, has nothing."""
    body, is_over_lanes = loop.regions[0], [count.const for count in loop.args] == [block_dim]
    nodes = (node for node in body.walk() if not (is_over_lanes and node.op == "store"))
    return [*body.yields, *(arg for node in nodes for arg in node.args)]


def block_scalars(prepared: Function, block_dim: int) -> list[int]:
    """The positions of the parameters from which it makes such numbers."""
    sources: dict[Value, list[Value]] = defaultdict(list)
    pending, reached = list[Value](), set[Value]()
    for node in prepared.body.walk():
        for target, made_from in flows(node):
            sources[target] += made_from
        pending += _combined(node, block_dim) if node.op == "parallel" else ()
    while pending:
        if (value := pending.pop()) not in reached and is_differentiable(value.type):
            reached.add(value)
            pending += sources[value]
    return [position for position, param in enumerate(prepared.body.params) if param in reached]


def gradient(b: Builder, prepared: Function, args: Sequence[Value], position: int) -> Value:
    """Of the sum of the floats that it gives, by one argument."""
    _, tangents = along(b, prepared, args, axis_tangents(b, args, [position], None))
    floats = [each for each, old in zip(tangents, prepared.body.yields, strict=True) if is_differentiable(old.type)]
    slopes = []
    for axis, zero in enumerate(scalars_of(b, b.zero(args[position].type))):
        terms = (b.cast(x, zero.type) for each in floats if axis in each for x in scalars_of(b, each[axis]))
        slopes.append(functools.reduce(functools.partial(b.op, "add"), terms, zero))
    return assembled(b, args[position], slopes)
