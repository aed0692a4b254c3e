"""Reverse mode for a parallel loop: another one, whose runs each reverse one run of the first.

s = parallel add i: t[i] * t[i]   ->   parallel i: dt[i] += 2 * t[i] * ds
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING

from treadle._core.ir import BOOL, I32, Node, Region, Value
from treadle._core.ir.blocks import shared_root
from treadle._core.passes.autodiff.adjoints import Adjoint, assembled, scalars_of
from treadle._core.passes.autodiff.indices import row_major

if TYPE_CHECKING:
    from treadle._core.passes.autodiff.sweep import Seeds, Sweep
    from treadle._core.passes.rewriter import Rewriter

_NO_RUN = 2**31 - 1
_PASS_ADJOINTS_ON = frozenset(("add", "sub", "neg", "abs", "min", "max"))

Share = Callable[[], Adjoint]
"""Builds, inside a run, the adjoint of what that run gives to a reduction."""


class Reduction:
    def __init__(self, sweep: Rewriter, loop: Node, position: int) -> None:
        self.sweep, self.b, self.loop, self.position = sweep, sweep.b, loop, position
        self.body = loop.regions[0]

    def given(self) -> Value:
        return self.sweep.splice(self.body)[self.position]

    def run_number(self) -> Value:
        return row_major(self.b, self.sweep.get(self.body.params), self.sweep.get(self.loop.args))

    def over_runs(self, step: Callable[[], Sequence[Value]], reductions: Sequence[str]) -> list[Value]:
        def run(*index: Value) -> Sequence[Value]:
            self.sweep.bind(self.body.params, index)
            return step()

        return self.b.parallel(self.sweep.get(self.loop.args), run, reductions, self.loop.attr.owned)

    def share(self, seed: Adjoint, block_dim: int) -> Share:
        b, kind = self.b, self.loop.attr.reductions[self.position]
        if kind == "own":
            return lambda: seed
        # Every lane got the result, so it has the sum of their adjoints.
        own = seed.dense(b)
        (total,) = b.parallel([b.const(I32, block_dim)], lambda _: [own], ["add"], owned=True)
        if kind == "add":
            return lambda: Adjoint(total)
        return self.partials(total)

    def partials(self, scale: Value) -> Share:
        """Of a product or an extremum, times `scale`."""
        return (
            self._of_product(scale) if self.loop.attr.reductions[self.position] == "mul" else self._of_extremum(scale)
        )

    def _of_extremum(self, total: Value) -> Share:
        """The first run that has the extreme value takes it all."""
        b, result = self.b, self.sweep.get(self.loop.results)[self.position]

        def candidate() -> list[Value]:
            return [b.select(b.op("eq", self.given(), result), self.run_number(), b.const(I32, _NO_RUN))]

        (winner,) = self.over_runs(candidate, ["min"])
        return lambda: Adjoint(total, b.op("eq", self.run_number(), winner))

    def _of_product(self, total: Value) -> Share:
        """Each run gets the product of the others. Zeros are counted apart, since nothing can be divided by them."""
        b = self.b

        def parts() -> list[Value]:
            factor = self.given()
            is_zero = b.op("eq", factor, 0.0)
            one, zero = b.const(factor.type, 1.0), b.zero(factor.type)
            return [b.select(is_zero, one, factor), b.cast(is_zero, I32), b.select(is_zero, factor, zero)]

        product, zeros, sum_of_zeros = self.over_runs(parts, ["mul", "add", "add"])

        def share() -> Adjoint:
            factor, own_zeros, own_zero = parts()
            others, rest = b.op("sub", zeros, own_zeros), b.op("mul", total, b.op("div", product, factor))
            # Beside one other zero the share is zero too, but its derivative by that factor is not.
            vanishing = b.op("mul", rest, b.op("sub", sum_of_zeros, own_zero))
            is_finite = b.op("lt", b.op("abs", rest), math.inf)
            counts = b.op("or", b.op("eq", others, 0), b.op("and", b.op("eq", others, 1), is_finite))
            return Adjoint(b.select(b.op("eq", others, 0), rest, vanishing), counts)

        return share


def may_spoil_zeros(sweep: Sweep, loop: Node) -> bool:
    """Whether it is an elementwise operation whose derivative may be infinite.

    A tile's gradient has no masks, so an element that a later `where` or store leaves out has a plain zero there.
    """
    body = loop.regions[0]
    stores = {node for node in body.nodes if node.op == "store" and shared_root(node.args[0]) is not None}
    if loop.results or loop.attr.product or not stores:
        return False
    if any(node.op in ("store", "atomic", "native") and node not in stores for node in body.walk()):
        return False

    def has_factor(node: Node) -> bool:
        is_scaling = node.op in ("mul", "div") and node.args[1].const is not None
        is_curved = node.primitive.derivative is not None and node.op not in _PASS_ADJOINTS_ON and not is_scaling
        return (is_curved or node.op == "scope") and not sweep.active.isdisjoint(node.results)

    return any(map(has_factor, body.walk()))


def reverse(sweep: Sweep, loop: Node, seeds: Seeds) -> None:
    b, body = sweep.b, loop.regions[0]
    outer, sweep.adjoints, sweep.tiles.parallel = sweep.adjoints, {}, loop
    width = sweep.analysis.block_dim
    shares = [seed and Reduction(sweep, loop, position).share(seed, width) for position, seed in enumerate(seeds)]
    with b.inside(Region([I32] * len(body.params))) as runs:
        sweep.bind(body.params, runs.params)
        sweep.tiles.is_idle = b.const(BOOL, True) if may_spoil_zeros(sweep, loop) else None
        sweep.through(body, [share() if share else None for share in shares])
        reached = {value: scalars_of(b, adjoint.dense(b)) for value, adjoint in sweep.adjoints.items()}
        runs.yields = [sweep.tiles.cleaned(part) for parts in reached.values() for part in parts]
    sweep.adjoints, sweep.tiles.parallel, sweep.tiles.is_idle = outer, None, None
    attr = loop.attr._replace(reductions=("own",) * len(runs.yields))
    sums = iter(b.append("parallel", sweep.get(loop.args), [part.type for part in runs.yields], attr, (runs,)))
    for value, parts in reached.items():
        sweep.add(value, Adjoint(assembled(b, value, [next(sums) for _ in parts])))
