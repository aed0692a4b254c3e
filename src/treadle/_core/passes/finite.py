"""Instrumentation for `verify_fp` and `check_finite`: a check after each operation that can make a NaN or an infinity.

    z = x / y   ->   z = x / y
                     check(finite(z) or it only hands on what x or y had)

A value that a `select` or a branch does not choose is harmless, and derivatives make many. So a check waits for the
conditions that all uses of its value have in common.
Chains of tile operations are fused first, to bring those uses in sight.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from functools import reduce

from treadle._core.ir import BOOL, F64, I32, I64, Function, Node, Region, Value
from treadle._core.ir.blocks import lane_id, uses_blocks
from treadle._core.ir.faults import MILD, NOT_FINITE
from treadle._core.passes.rewriter import Rewriter

_Guards = frozenset[tuple[Value, bool]]  # conditions, each with the value that it must have
_ALWAYS: _Guards = frozenset()

# These give a finite result for finite operands, and a NaN only for a NaN.
_SAFE = frozenset(
    ("neg", "abs", "min", "max", "copysign", "floor", "ceil", "trunc", "rint", "round", "cbrt", "atan", "atan2", "tanh")
)
_SYMBOLS = {"add": "+", "sub": "-", "mul": "*", "div": "/", "rem": "%"}


def report_non_finite(function: Function) -> Function:
    """Takes a function in normal form. The values of a check are as `faults.NOT_FINITE` says."""
    if any(node.op == "parallel" for node in function.body.walk()):
        from treadle._core.passes.blocks import fuse_parallel_loops

        function = fuse_parallel_loops(function, is_early=True)
    return _Reporter(function).run()


def _may_fail(node: Node) -> bool:
    if not (node.op == "cast" or node.primitive.accepts) or not node.results[0].type.is_float:
        return False
    return node.op not in _SAFE and not (node.op == "cast" and node.results[0].type is F64)


def _only_classifies(node: Node) -> bool:
    """As `isnan`, `isinf` and `isfinite` do, with which a program finds the values to discard."""
    if node.op == "ne":
        return node.args[0] is node.args[1]
    is_magnitude = node.op in ("lt", "eq") and (source := node.args[0].node) is not None and source.op == "abs"
    return is_magnitude and node.args[1].const == math.inf


def _find_guards(region: Region, outer: _Guards, guards: dict[Value, _Guards]) -> None:
    """For each value, what holds wherever it is used."""

    def use(values: Iterable[Value], under: _Guards) -> None:
        for value in values:
            guards[value] = guards.get(value, under) & under

    use(region.yields, outer)
    for node in reversed(region.nodes):
        is_pure = node.primitive.effect == "pure"
        if is_pure and (node.results[0] not in guards or _only_classifies(node)):
            continue
        under = guards[node.results[0]] if is_pure else outer
        if node.op == "select":
            condition, yes, no = node.args
            use([condition], under)
            use([yes], under | {(condition, True)})
            use([no], under | {(condition, False)})
            continue
        use(node.args, under)
        for position, inner in enumerate(node.regions):
            _find_guards(inner, outer | {(node.args[0], position == 0)} if node.op == "if" else outer, guards)


class _Reporter(Rewriter):
    def start_on(self, function: Function) -> None:
        super().start_on(function)
        self.guards: dict[Value, _Guards] = {}
        _find_guards(function.body, _ALWAYS, self.guards)
        self.has_lanes = uses_blocks(function)
        self.positions: dict[Value, int] = {}  # of conditions, by their first use
        for node in function.body.walk():
            if node.op in ("select", "if"):
                self.positions.setdefault(node.args[0], len(self.positions))

    def splice(self, region: Region) -> list[Value]:
        b, outer = self.b, self.b.location
        to_come = {result for node in region.nodes for result in node.results}
        waiting: list[tuple[Node, list[tuple[Value, bool]]]] = []
        for node in region.nodes:
            b.location = node.location or outer
            self.bind(node.results, self.rewrite(node, self.get(node.args)))
            to_come.difference_update(node.results)
            if _may_fail(node) and node.results[0] in self.guards:
                waiting.append((node, self.in_reach(self.guards[node.results[0]], to_come)))
            for entry in [each for each in waiting if to_come.isdisjoint(condition for condition, _ in each[1])]:
                waiting.remove(entry)
                b.location = entry[0].location or outer
                self.check_operation(*entry)
        b.location = outer
        return self.get(region.yields)

    def in_reach(self, guards: _Guards, to_come: set[Value]) -> list[tuple[Value, bool]]:
        """Those that this region has or will have, in an order that is the same in every run."""
        known = {guard for guard in guards if guard[0] in to_come or guard[0] in self.copies}
        return sorted(known, key=lambda guard: (self.positions[guard[0]], guard[1]))

    def check_operation(self, node: Node, guards: Sequence[tuple[Value, bool]]) -> None:
        b, operands, (result,) = self.b, self.get(node.args), self.get(node.results)
        fields = [f"{{{position}}}" for position in range(2, 2 + len(operands))]
        if node.op in _SYMBOLS:
            text = f" {_SYMBOLS[node.op]} ".join(fields)
        else:
            text = f"{result.type if node.op == 'cast' else node.op}({', '.join(fields)})"
        conditions = zip(self.get([condition for condition, _ in guards]), guards, strict=True)
        unused = [b.op("not", condition) if wanted else condition for condition, (_, wanted) in conditions]
        self.check(text, result, operands, self.any([self.is_inherited(result, operands), *unused]))

    def any(self, conditions: Iterable[Value]) -> Value:
        return reduce(lambda x, y: self.b.op("or", x, y), conditions, self.b.const(BOOL, False))

    def is_finite(self, value: Value) -> Value:
        return self.b.op("lt", self.b.op("abs", value), math.inf)

    def is_inherited(self, result: Value, operands: Sequence[Value]) -> Value:
        """A NaN that comes of infinities is new."""
        b, floats = self.b, [operand for operand in operands if operand.type.is_float]
        had_nan = self.any(b.op("ne", operand, operand) for operand in floats)
        had_infinity = self.any(b.op("not", self.is_finite(operand)) for operand in floats)
        return b.op("or", had_nan, b.op("and", had_infinity, b.op("eq", result, result)))

    def check(self, text: str, result: Value, operands: Sequence[Value], is_excused: Value) -> None:
        b = self.b
        lane = lane_id(b) if self.has_lanes else b.const(I32, -1)
        bits = [b.bitcast(b.cast(value, F64), I64) for value in (result, *operands)]
        end = [b.const(I64, 0)] * (6 - len(bits)) + [b.const(I64, MILD)]
        message = f"{text} gives {{1}} in {result.type}"
        b.check(b.op("or", self.is_finite(result), is_excused), NOT_FINITE, message, lane, *bits, *end)

    def rewrite(self, node: Node, args: list[Value]) -> Sequence[Value]:
        if node.op == "call":
            return self.b.call(self.callee(node.attr), args)
        if node.op == "parallel":
            return self.parallel(node, args)
        results = super().rewrite(node, args)
        if node.op == "atomic" and node.attr.type.is_float and node.attr.operation == "add":
            name = node.attr.name.replace("{", "{{").replace("}", "}}")
            for operands in zip(results, args[-node.attr.count :], strict=True):
                total = self.b.op("add", *operands)
                self.check(f"adding {{3}} to {{2}} in '{name}'", total, operands, self.is_inherited(total, operands))
        return results

    def parallel(self, node: Node, counts: list[Value]) -> list[Value]:
        """A sum or a product gets a second reduction, which tells whether all its terms were finite."""
        b, kinds, had_lanes, self.has_lanes = self.b, node.attr.reductions, self.has_lanes, False
        body = self.copy_region(node.regions[0])
        self.has_lanes = had_lanes
        totals = [at for at, kind in enumerate(kinds) if kind in ("add", "mul") and node.results[at].type.is_float]
        with b.inside(body):
            body.yields += [b.cast(b.op("not", self.is_finite(body.yields[at])), I32) for at in totals]
        attr = node.attr._replace(reductions=(*kinds, *["max"] * len(totals)))
        results = b.append("parallel", counts, [value.type for value in body.yields], attr, [body])
        for at, had_any in zip(totals, results[len(kinds) :], strict=True):
            what = "a sum" if kinds[at] == "add" else "a product"
            self.check(f"{what} of finite numbers", results[at], (), b.op("gt", had_any, 0))
        return results[: len(kinds)]
