"""Interval analysis for loop partitioning. It finds the range of a `lanes` loop in which its integers are simple: valid
indices, clamps that do not bite, tests for an edge that fail, and quotients that stay the same.

An integer is bounded by `slope * lane index + [low, high]`, where the ends do not change in the loop. Each thing that
is assumed of it narrows the range. A poor assumption costs only speed, since the general body does the rest.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple

from treadle._core.cpu.transforms.indices import is_clamped
from treadle._core.ir import ACCESSES, BOOL, I32, I64, U32, AccessOperands, Builder, Node, Region, Value
from treadle._core.ir.folding import made_by
from treadle._core.passes.analysis.counted_loops import Counter, find_counter, find_guarding_counter
from treadle._core.passes.analysis.invariance import defined_in

_MOST_BITS = 61  # leaves room for the sums in `require`
_DEEPEST = 24
_LARGEST_INT32 = (1 << 31) - 1
_LARGEST_BOUND = (1 << 30) - 1  # of a loop, so that neither its counter nor its length overflows
_SHORTEST_PERIOD = 32
_WIDEST_MARGIN = 16  # a constant up to this is taken for the low edge of the range, and other values for the high edge
_QUOTIENTS = ("div", "floordiv", "rem")

Copies = Callable[[Sequence[Value]], list[Value]]


class _Span(NamedTuple):
    """Bounds in int64, so they do not wrap. If they lie within int32, so does the value that they describe."""

    slope: int
    low: Value
    high: Value
    bits: int  # enough for any of its values
    assumptions: tuple[_Assumption, ...] = ()

    @property
    def is_fixed(self) -> bool:
        return self.slope == 0 and self.low is self.high


class _Assumption(NamedTuple):
    """While `least <= span <= most`, `simpler()` builds a value that can stand for `result`."""

    result: Value
    simpler: Callable[[], Value]
    span: _Span
    least: Value
    most: Value


class SimpleRange:
    """Builds `first`, `end` and `possible` for one `lanes` node. `get` gives the copies of the original's values.

    A quotient is taken to be what it is at the index `probe`.
    """

    def __init__(self, b: Builder, get: Copies, lanes: Node, probe: Value) -> None:
        self.b, self.get, self.probe = b, get, b.cast(probe, I64)
        self.is_short = lanes.attr.full
        self.first, self.end = self._const(0), self._const(_LARGEST_INT32)
        self.possible = b.const(BOOL, True)
        self.is_periodic = False  # whether another probe would give another range
        self.valid: set[tuple[Node, int]] = set()  # accesses, and their axes
        self.simpler: dict[Value, Callable[[], Value]] = {}

        body = lanes.regions[0]
        self._inner = defined_in(body)
        self._spans: dict[Value, _Span | None] = {body.params[0]: _Span(1, self._const(0), self._const(0), 32)}
        self._decided: dict[Value, bool] = {}
        self._required: set[tuple[object, ...]] = set()
        self._visit(body, None, b.const(BOOL, True))
        start, stop = (b.cast(value, I64) for value in get(lanes.args))  # last, since the rest seldom changes by row
        self.first, self.end = b.op("max", self.first, start), b.op("min", self.end, stop)

    def _const(self, number: int) -> Value:
        return self.b.const(I64, number)

    def _outside(self, value: Value) -> Value:
        return self.b.cast(self.get([value])[0], I64)

    def _visit(self, region: Region, loop: Node | None, is_reached: Value) -> None:
        """`is_reached` is false if a condition that the loop does not change skips the region."""
        for node in region.nodes:
            if node.op == "break_if" and loop is not None:
                self._bound_counter(loop, node, find_counter(loop))
                loop = None
            elif node.op == "if" and loop is not None and (counter := find_guarding_counter(loop, node)):
                self._bound_counter(loop, node, counter)
                loop = None
            elif node.op in ACCESSES and node.attr.checked:
                self._access(node, is_reached)
            elif node.op in ("lt", "le", "eq", "ne") and loop is None:
                (self._decide_unsigned if node.args[0].type is U32 else self._decide)(node)
            elif node.op in _QUOTIENTS and (span := self._span(node.results[0])):
                self._assume(span)
            for position, inner in enumerate(node.regions):
                self._visit(inner, node if node.op == "loop" else None, self._reaches(node, position, is_reached))

    def _reaches(self, node: Node, arm: int, is_reached: Value) -> Value:
        if node.op != "if" or node.args[0] in self._inner:
            return is_reached
        (condition,) = self.get(node.args[:1])
        return self.b.op("and", is_reached, self.b.op("not", condition) if arm else condition)

    # Narrowing the range

    def _require(self, span: _Span, least: Value, most: Value) -> None:
        self._assume(span)
        b, slope = self.b, span.slope
        for is_lower, room in ((True, b.op("sub", span.low, least)), (False, b.op("sub", most, span.high))):
            if (slope, is_lower, room) in self._required:
                continue
            self._required.add((slope, is_lower, room))
            if slope == 0:
                self.possible = b.op("and", self.possible, b.op("le", 0, room))
            elif is_lower == (slope > 0):
                self.first = b.op("max", self.first, b.op("neg", b.op("floordiv", room, abs(slope))))
            else:
                self.end = b.op("min", self.end, b.op("add", b.op("floordiv", room, abs(slope)), 1))

    def _assume(self, span: _Span) -> None:
        for assumption in span.assumptions:
            if assumption.result not in self.simpler:
                self.simpler[assumption.result] = assumption.simpler
                self.is_periodic |= assumption.result.node is not None and assumption.result.node.op in _QUOTIENTS
                self._require(assumption.span, assumption.least, assumption.most)

    def _access(self, node: Node, is_reached: Value) -> None:
        """One that is skipped asks for nothing, or an optional array that is None would leave no range."""
        operands = AccessOperands.of(node)
        for axis, (index, extent) in enumerate(zip(operands.indices, operands.array.shape, strict=True)):
            if extent in self._inner:
                continue
            span = self._span(index)
            if is_clamped(index, extent):
                self.valid.add((node, axis))
                self._require(self._fixed(extent), self._const(1), self._const(_LARGEST_INT32))
                if span is not None:
                    self._assume(span)
            elif span is not None:
                self.valid.add((node, axis))
                least = self.b.select(is_reached, self._const(0), self._const(~_LARGEST_INT32))
                last = self.b.op("add", self._outside(extent), -1)
                self._require(span, least, self.b.select(is_reached, last, self._const(_LARGEST_INT32)))

    def _decide(self, test: Node) -> None:
        """Assume that a test for an edge of the range comes out as it does in the middle."""
        b, (moving, edge) = self.b, map(self._span, test.args)
        if moving is None or edge is None:
            return
        is_mirrored = moving.slope == 0
        moving, edge = (edge, moving) if is_mirrored else (moving, edge)
        limit = test.args[not is_mirrored]
        is_above = limit.const is not None and abs(limit.const) <= _WIDEST_MARGIN
        if moving.slope == 0 or limit in self._inner or (self.is_short and moving.low.const is not None):
            return
        outcome = test.op == "ne" if test.op in ("eq", "ne") else is_above == is_mirrored
        gap = int(outcome != (test.op in ("le", "eq")))
        if is_above:
            self._require(moving, b.op("add", edge.low, gap), self._const(_LARGEST_INT32))
        else:
            self._require(moving, self._const(~_LARGEST_INT32), b.op("sub", edge.low, gap))
        self._settle(test, outcome)

    def _decide_unsigned(self, test: Node) -> None:
        """`uint32(i) < uint32(extent)` tests for both edges, as the loads and stores of tiles do."""
        signed, limit = made_by(test.args[0], "cast"), test.args[1]
        span = self._span(signed[0]) if signed and test.op == "lt" else None
        if span is not None and limit not in self._inner and limit.const is None:
            most = self.b.op("min", self.b.op("add", self._outside(limit), -1), _LARGEST_INT32)
            self._require(span, self._const(0), most)
            self._settle(test, True)

    def _settle(self, test: Node, outcome: bool) -> None:
        self._decided[test.results[0]] = outcome
        self.simpler[test.results[0]] = lambda: self.b.const(BOOL, outcome)

    def _bound_counter(self, loop: Node, guard: Node, counter: Counter | None) -> None:
        """Past `guard` the counter is in its range. If both ends move with the lane, all lanes make as many trips."""
        b = self.b
        if counter is None or abs(counter.step) > _LARGEST_BOUND:
            return
        bound = _LARGEST_BOUND - abs(counter.step)  # the counter ends up to a step past its stop
        start, stop = self._span(counter.start), self._span(counter.stop)
        if start is None or stop is None or start.slope != stop.slope:
            return
        for end in (start, stop):
            self._require(end, self._const(-bound), self._const(bound))
        last = b.op("sub", stop.high if counter.step > 0 else stop.low, 1 if counter.step > 0 else -1)
        if counter.trips:
            last = self._const(counter.start.const + (counter.trips - 1) * counter.step)
        low, high = (start.low, last) if counter.step > 0 else (last, start.high)
        nodes = loop.regions[0].nodes
        for early in nodes[: nodes.index(guard)]:  # these also see the counter after the last trip
            for result in early.results:
                self._spans.setdefault(result, None)
        self._spans[counter.param] = _Span(start.slope, low, high, max(start.bits, stop.bits))
        test = (made_by(guard.args[0], "not") or guard.args)[0].node
        if start.slope and test is not None:
            self.simpler[test.results[0]] = lambda: b.op(
                test.op, *(b.op("sub", side, *self.get([counter.start])) for side in self.get(test.args))
            )

    # Bounding values

    def _fixed(self, value: Value) -> _Span:
        wide = self._outside(value)
        return _Span(0, wide, wide, 32 if value.const is None else value.const.bit_length() + 1)

    def _span(self, value: Value, depth: int = 0) -> _Span | None:
        if value.type is not I32 or depth > _DEEPEST:
            return None
        if value not in self._inner:
            return self._fixed(value)
        node = value.node
        if value not in self._spans and node is not None:
            span = None
            if node.op == "select" and node.args[0] in self._decided:
                span = self._span(node.args[1 if self._decided[node.args[0]] else 2], depth + 1)
            elif node.op in ("add", "sub", "neg", "mul", "min", "max", *_QUOTIENTS):
                args = [self._span(arg, depth + 1) for arg in node.args]
                span = None if None in args else self._combine(node, *filter(None, args))
            self._spans[value] = span if span is not None and span.bits <= _MOST_BITS else None
        return self._spans.get(value)

    def _combine(self, node: Node, x: _Span, y: _Span | None = None) -> _Span | None:
        b = self.b
        if y is None:
            return self._negated(x)
        assumptions = tuple({assumption.result: assumption for assumption in x.assumptions + y.assumptions}.values())
        if node.op in ("add", "sub"):
            y = self._negated(y) if node.op == "sub" else y
            low, high = b.op("add", x.low, y.low), b.op("add", x.high, y.high)
            return _Span(x.slope + y.slope, low, high, max(x.bits, y.bits) + 1, assumptions)
        moving, fixed = node.args
        if moving not in self._inner and node.op not in _QUOTIENTS:
            x, y, moving, fixed = y, x, fixed, moving
        if fixed in self._inner:
            return None
        if node.op == "mul":
            if x.slope and fixed.const is None:
                return None
            ends = b.op("mul", x.low, y.low), b.op("mul", x.high, y.low)
            bits = x.bits + y.bits - 1
            if fixed.const is None and bits <= 63:  # narrow it, so that sums of such products stay bounded
                return self._within_int32(node, _Span(0, b.op("min", *ends), b.op("max", *ends), bits, assumptions))
            return _Span(x.slope * (fixed.const or 0), b.op("min", *ends), b.op("max", *ends), bits, assumptions)
        if node.op in _QUOTIENTS:
            return self._divided(node, x, y.low)
        if x.slope == 0:
            return None  # the clamp would bite in every lane, or in none
        limits = (self._const(~_LARGEST_INT32), y.low) if node.op == "min" else (y.low, self._const(_LARGEST_INT32))
        return x._replace(assumptions=(_Assumption(node.results[0], lambda: self.get([moving])[0], x, *limits),))

    def _within_int32(self, node: Node, span: _Span) -> _Span:
        def unchanged() -> Value:
            return self.b.op(node.op, *self.get(node.args))

        limits = self._const(~_LARGEST_INT32), self._const(_LARGEST_INT32)
        return span._replace(bits=32, assumptions=(_Assumption(node.results[0], unchanged, span, *limits),))

    def _divided(self, node: Node, x: _Span, divisor: Value) -> _Span | None:
        b = self.b
        is_fixed_quotient = x.is_fixed and bool(x.assumptions)  # as in `i // width // height`
        has_long_rows = x.slope == 1 and (divisor.const is None or divisor.const >= _SHORTEST_PERIOD)
        if self.is_short or not (is_fixed_quotient or has_long_rows):
            return None
        probed = b.op("add", x.low, b.op("mul", self.probe, x.slope))
        narrow = b.cast(b.op("min", b.op("max", probed, 0), _LARGEST_INT32), I32)
        quotient = b.op("div", narrow, b.op("max", b.cast(divisor, I32), 1))
        wide = b.cast(quotient, I64)
        base = b.op("mul", wide, divisor)
        most = b.op("min", b.op("add", base, b.op("add", divisor, -1)), _LARGEST_INT32)
        most = b.select(b.op("le", _SHORTEST_PERIOD if x.slope else 1, divisor), most, self._const(~_LARGEST_INT32))

        def simpler() -> Value:
            return b.op("sub", self.get(node.args)[0], b.cast(base, I32)) if node.op == "rem" else quotient

        assumptions = (_Assumption(node.results[0], simpler, x, base, most),)
        if node.op != "rem":
            return _Span(0, wide, wide, 32, assumptions)
        return _Span(x.slope, b.op("sub", x.low, base), b.op("sub", x.high, base), 33 if x.slope else 32, assumptions)

    def _negated(self, span: _Span) -> _Span:
        return span._replace(slope=-span.slope, low=self.b.op("neg", span.high), high=self.b.op("neg", span.low))
