"""Splits off the part of each `lanes` loop that needs no mask, no index checks and no clamps.

An index is bounded by `slope * lane index + [low, high]`, where the ends do not change in the loop. That gives, before
the loop, the range in which all such indices are valid. Whole vectors in that range run a plain copy of the body, and
the rest the original.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from treadle.cpu.nodes import Lanes, ScheduleRewriter
from treadle.ir import ACCESSES, BOOL, I32, I64, AccessOperands, Builder, Function, Node, Region, Value
from treadle.passes.loops import Counter, find_counter

_MOST_COPIED_NODES = 500  # in a larger body the checks are a small part, and a second copy is slow to compile
_MOST_BITS = 61
_DEEPEST = 24
_LARGEST_INT32 = (1 << 31) - 1


def split_interiors(function: Function) -> Function:
    return _Splitter(function).run()


class _Span(NamedTuple):
    """Bounds in int64, so they do not wrap. If they lie within int32, so does the value that they describe."""

    slope: int
    low: Value
    high: Value
    bits: int  # enough for any of its values
    clamps: tuple[_Clamp, ...] = ()  # those that are taken to have no effect


class _Clamp(NamedTuple):
    result: Value
    operand: Value
    span: _Span  # of the operand
    least: Value
    most: Value


class _Interior:
    """Builds the range for one `lanes` node, in front of it."""

    def __init__(self, splitter: _Splitter, body: Region, start: Value, stop: Value) -> None:
        self.splitter = splitter
        self.b: Builder = splitter.b
        self.first, self.end = self.b.cast(start, I64), self.b.cast(stop, I64)
        self.possible = self.b.const(BOOL, True)
        self.inner = {*body.params}
        for node in body.walk():
            self.inner.update(node.results, *(region.params for region in node.regions))
        zero = self.b.const(I64, 0)
        self.spans: dict[Value, _Span | None] = {body.params[0]: _Span(1, zero, zero, 32)}
        self.required: set[tuple[object, ...]] = set()
        self.unchecked: set[Node] = set()
        self.unclamped: dict[Value, Value] = {}
        self.visit(body, None)

    def visit(self, region: Region, counter: Counter | None) -> None:
        for node in region.nodes:
            if node.op == "break_if" and counter is not None:  # from here on, the counter is within its range
                self.spans[counter.param], counter = self.counter_span(counter), None
            elif node.op in ACCESSES and node.attr.checked:
                self.access(node)
            for inner in node.regions:
                self.visit(inner, find_counter(node) if node.op == "loop" else None)

    def access(self, node: Node) -> None:
        b, operands = self.b, AccessOperands.of(node)
        spans = [self.span(index) for index in operands.indices]
        wraps = any((index.const or 0) < 0 for index in operands.indices)
        if None in spans or wraps or not self.inner.isdisjoint(operands.array.shape):
            return
        self.unchecked.add(node)
        for span, extent in zip(filter(None, spans), operands.array.shape, strict=True):
            self.require(span, b.const(I64, 0), b.op("add", self.outside(extent), -1))
            for clamp in span.clamps:
                self.require(clamp.span, clamp.least, clamp.most)
                self.unclamped[clamp.result] = clamp.operand

    def outside(self, value: Value) -> Value:
        return self.b.cast(self.splitter.get([value])[0], I64)

    def require(self, span: _Span, least: Value, most: Value) -> None:
        """Narrow the range to where `least <= span <= most`."""
        b, slope = self.b, span.slope
        for is_lower, room in ((True, b.op("sub", span.low, least)), (False, b.op("sub", most, span.high))):
            if (slope, is_lower, room) in self.required:
                continue
            self.required.add((slope, is_lower, room))
            if slope == 0:
                self.possible = b.op("and", self.possible, b.op("le", 0, room))
            elif is_lower == (slope > 0):
                self.first = b.op("max", self.first, b.op("neg", b.op("floordiv", room, abs(slope))))
            else:
                self.end = b.op("min", self.end, b.op("add", b.op("floordiv", room, abs(slope)), 1))

    def counter_span(self, counter: Counter) -> _Span | None:
        if counter.param.type is not I32 or not self.inner.isdisjoint((counter.start, counter.stop)):
            return None
        b, start, stop = self.b, self.outside(counter.start), self.outside(counter.stop)
        if abs(counter.step) > 1:  # it must not jump over the end of int32
            self.possible = b.op(
                "and", self.possible, b.op("le", b.op("abs", stop), _LARGEST_INT32 - abs(counter.step))
            )
        if counter.trips:
            stop = b.const(
                I64, counter.start.const + (counter.trips - 1) * counter.step + (1 if counter.step > 0 else -1)
            )
        return (
            _Span(0, start, b.op("add", stop, -1), 32)
            if counter.step > 0
            else _Span(0, b.op("add", stop, 1), start, 32)
        )

    def span(self, value: Value, depth: int = 0) -> _Span | None:
        if value.type is not I32 or depth > _DEEPEST:
            return None
        if value not in self.inner:
            fixed = self.outside(value)
            return _Span(0, fixed, fixed, 32 if value.const is None else value.const.bit_length() + 1)
        if value not in self.spans and value.node is not None:
            span = None
            if value.node.op in ("add", "sub", "neg", "mul", "min", "max"):
                args = [self.span(arg, depth + 1) for arg in value.node.args]
                span = None if None in args else self.combine(value.node, *filter(None, args))
            self.spans[value] = span if span is not None and span.bits <= _MOST_BITS else None
        return self.spans.get(value)

    def combine(self, node: Node, x: _Span, y: _Span | None = None) -> _Span | None:
        b = self.b
        if y is None:
            return self.negated(x)
        clamps = tuple(dict.fromkeys(x.clamps + y.clamps))
        if node.op in ("add", "sub"):
            y = self.negated(y) if node.op == "sub" else y
            low, high = b.op("add", x.low, y.low), b.op("add", x.high, y.high)
            return _Span(x.slope + y.slope, low, high, max(x.bits, y.bits) + 1, clamps)
        moving, fixed = node.args
        if moving not in self.inner:
            x, y, moving, fixed = y, x, fixed, moving
        if fixed in self.inner:
            return None
        if node.op == "mul":
            if x.slope and fixed.const is None:
                return None
            ends = b.op("mul", x.low, y.low), b.op("mul", x.high, y.low)
            bits = x.bits + y.bits - 3 * (fixed.const is None)  # `_MOST_BITS` leaves that much room for sums
            return _Span(x.slope * (fixed.const or 0), b.op("min", *ends), b.op("max", *ends), bits, clamps)
        if x.slope == 0:
            return None  # the clamp would bite in every lane, or in none
        lowest, highest = b.const(I64, ~_LARGEST_INT32), b.const(I64, _LARGEST_INT32)
        limits = (lowest, y.low) if node.op == "min" else (y.low, highest)
        return x._replace(clamps=(*clamps, _Clamp(node.results[0], moving, x._replace(clamps=()), *limits)))

    def negated(self, span: _Span) -> _Span:
        return span._replace(slope=-span.slope, low=self.b.op("neg", span.high), high=self.b.op("neg", span.low))


class _Splitter(ScheduleRewriter):
    def __init__(self, function: Function) -> None:
        super().__init__(function)
        self.interior: _Interior | None = None  # while its plain copy is made

    def rewrite(self, node: Node, args: list[Value]) -> Sequence[Value]:
        if node.op == "lanes":
            nodes = list(node.regions[0].walk())
            if len(nodes) <= _MOST_COPIED_NODES and not any(inner.op in ("lanes", "shared") for inner in nodes):
                self.split(node, *args)
                return ()
        elif self.interior is not None:
            if node in self.interior.unchecked:
                return self.b.append(node.op, args, [x.type for x in node.results], node.attr._replace(checked=False))
            if node.results and node.results[0] in self.interior.unclamped:
                return self.get([self.interior.unclamped[node.results[0]]])
        return super().rewrite(node, args)

    def lanes(
        self, node: Node, start: Value, stop: Value, attr: Lanes, interior: _Interior | None = None
    ) -> list[Value]:
        self.interior = interior
        body = self.copy_region(node.regions[0])
        self.interior = None
        return self.b.append("lanes", (start, stop), (), attr, (body,))

    def split(self, node: Node, start: Value, stop: Value) -> None:
        b, (width, full) = self.b, node.attr
        interior = _Interior(self, node.regions[0], start, stop)
        plain = Lanes(width, full=True)
        if not interior.unchecked and (full or width == 1):
            self.lanes(node, start, stop, node.attr)
        elif full:  # a short loop of a block: not worth cutting
            covered = (b.op("eq", x, b.cast(y, I64)) for x, y in ((interior.first, start), (interior.end, stop)))
            b.branch(
                b.op("and", interior.possible, b.op("and", *covered)),
                lambda: self.lanes(node, start, stop, plain, interior),
                lambda: self.lanes(node, start, stop, plain),
            )
        else:
            length = b.op("and", b.op("sub", interior.end, interior.first), -width)
            exists = b.op("and", interior.possible, b.op("lt", 0, length))
            first = b.select(exists, b.cast(interior.first, I32), stop)
            end = b.op("add", first, b.cast(length, I32))
            with b.inside(Region([I32, I32])) as body:  # two rounds, so that both edges share their code
                self.lanes(node, body.params[0], body.params[1], node.attr)
                b.break_if(b.op("eq", body.params[1], stop), ())
                self.lanes(node, first, end, plain, interior)
                body.yields = [end, stop]
            b.loop([start, first], body, ())
