"""Loop partitioning: each `lanes` loop gets a *steady state*, a copy of its body with no mask and no index checks.

    lanes i in [0, n):               lanes i in [0, 1): the general body
        b[i] = a[max(i - 1, 0)]  ->  lanes i in whole vectors from 1: b[i] = a[i - 1], unchecked
                                     lanes i in the rest: the general body

`spans.py` finds its range. The general body also runs where the steady state bails out: see `speculative_checks.py`.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

from treadle._core.cpu.nodes import Lanes, Proof
from treadle._core.cpu.target import Target
from treadle._core.cpu.transforms.indices import comes_from_memory, from_the_start, may_be_far_below_zero
from treadle._core.cpu.transforms.spans import SimpleRange
from treadle._core.cpu.transforms.speculative_checks import Bound, Speculation
from treadle._core.ir import ACCESSES, BOOL, I32, I64, U32, U64, AccessOperands, Function, Node, Region, Value
from treadle._core.passes.analysis.affine import along
from treadle._core.passes.analysis.counted_loops import Counter
from treadle._core.passes.analysis.invariance import take_invariants
from treadle._core.passes.analysis.uniformity import Uniformity
from treadle._core.passes.rewriter import Rewriter

_VECTORS_BETWEEN_PROBES = 32
_VECTORS_AFTER_A_BAILOUT, _LEAST_THREADS_AFTER_A_BAILOUT = 16, 256
_MOST_REPEATED_NODES = 12
# The steady state of a large body is slow to compile, so it waits until the kernel has run for long enough to be tuned.
_MOST_COPIED_NODES, _MOST_COPIED_NODES_IN_A_TRIAL = 500, 4000


def gains_from_a_trial(function: Function) -> bool:
    sizes = (_copied_nodes(node) for node in function.body.walk() if node.op == "lanes")
    return any(_MOST_COPIED_NODES < size <= _MOST_COPIED_NODES_IN_A_TRIAL for size in sizes)


def _copied_nodes(lanes: Node) -> float:
    """For its steady state. Infinitely many, if it gets none."""
    nodes = list(lanes.regions[0].walk())
    is_innermost = not any(node.op in ("lanes", "shared") for node in nodes)
    return len(nodes) if is_innermost and not lanes.attr.is_short else math.inf


def partition_loops(
    function: Function, in_trial: bool, target: Target, check_bounds: bool
) -> tuple[Function, dict[Node, Proof]]:
    """Also gives what is known about the accesses of the steady states."""
    most_nodes = _MOST_COPIED_NODES_IN_A_TRIAL if in_trial else _MOST_COPIED_NODES
    partitioner = _Partitioner(function, most_nodes, target, check_bounds)
    return partitioner.run(), partitioner.proofs


def _repeats(lanes: Node) -> int:
    """In a tiny scalar body, the loop's own branch would be much of the work."""
    nodes = lanes.regions[0].nodes
    is_tiny = len(nodes) <= _MOST_REPEATED_NODES and not any(node.regions for node in nodes)
    return 4 if is_tiny and lanes.attr == Lanes(1) else 1


def _gathered_by(lanes: Node) -> set[Value]:
    """The bases of indices that each lane loads or works out for itself, and that may well be negative."""
    body = lanes.regions[0]
    if lanes.attr.width == 1:
        return set()
    bases = [x for node in body.walk() if node.op == "load" for x in node.results if x.type in (I32, I64)]
    indices = (x for node in body.walk() if node.op in ACCESSES for x in AccessOperands.of(node).indices)
    bases += filter(None, (along(index, None).base for index in indices if may_be_far_below_zero(index)))
    if not bases:
        return set()
    uniformity = Uniformity(body, {body.params[0]: 1})
    return {value for value in bases if uniformity.likely(value) is None}


class _Partitioner(Rewriter):
    def __init__(self, function: Function, most_nodes: int, target: Target, check_bounds: bool) -> None:
        super().__init__(function)
        self.most_nodes, self.target, self.check_bounds = most_nodes, target, check_bounds
        self.proofs: dict[Node, Proof] = {}
        self.simple: SimpleRange | None = None  # while the steady state is made
        self.speculation: Speculation | None = None  # likewise, if it may bail out
        # While the general body is made: the accesses and axes at which the steady state may bail out.
        self.tolerated: set[tuple[Node, int]] | None = None
        # Beside the gather that follows, it costs the steady state little to wrap these.
        self.listed: set[Value] = set()

    def rewrite(self, node: Node, args: list[Value]) -> Sequence[Value]:
        if node.op == "lanes":
            if _copied_nodes(node) <= self.most_nodes:
                (self.choose if node.attr.full else self.cut)(node, *args)
                return ()
        elif node.op == "loop" and any(inner.op == "lanes" for inner in node.regions[0].walk()):
            body = self.copy_region(node.regions[0])
            self.b.region.nodes += take_invariants(body)  # such as most of what finds the range
            return self.b.loop(args, body, [result.type for result in node.results])
        elif self.simple is not None:
            return self.steady(node, args, self.simple)
        elif (tolerated := self.tolerated) is not None and node.op in ACCESSES and node.attr.checked:
            args = self.tolerant(
                node, args, lambda k, x: may_be_far_below_zero(x) or ((node, k) in tolerated and comes_from_memory(x))
            )
        return super().rewrite(node, args)

    def tolerant(self, node: Node, args: list[Value], may_be_negative: Callable[[int, Value], bool]) -> list[Value]:
        """Data may be full of negative indices, which must not take the slow path."""
        operands = AccessOperands.of(Node(node.op, args, (), node.attr))
        indices = [
            from_the_start(self.b, index, extent) if may_be_negative(axis, index) else index
            for axis, (index, extent) in enumerate(zip(operands.indices, operands.array.shape, strict=True))
        ]
        return operands._replace(indices=tuple(indices)).flatten()

    def steady(self, node: Node, args: list[Value], simple: SimpleRange) -> Sequence[Value]:
        b, speculation = self.b, self.speculation
        if speculation is not None:
            if node in speculation.checks:
                return b.append("bail_unless", args[:1], ())
            for early in speculation.early.get(node, ()):
                self.bind(early.results, self.steady(early, self.get(early.args), simple))
            for bound in speculation.bounds.get(node, ()):
                if not (holds := self.holds(bound)).const:
                    b.append("bail_unless", (holds,), ())
        if node.results and node.results[0] in simple.simpler:
            return [simple.simpler[node.results[0]]()]
        if speculation is not None and node.op in ACCESSES and node.attr.checked:
            lines = [along(index, None) for index in AccessOperands.of(node).indices]
            args = self.tolerant(node, args, lambda axis, _: lines[axis].base in self.listed and lines[axis].shift <= 0)
        results = super().rewrite(node, args)
        if node.op in ACCESSES and node.attr.checked:
            axes = [(node, axis) for axis in range(node.attr.ndim)]
            proven = speculation.proven if speculation else simple.valid
            self.proofs[b.region.nodes[-1]] = Proof(
                tuple(map(proven.__contains__, axes)), simple.valid.issuperset(axes)
            )
        return results

    def holds(self, bound: Bound) -> Value:
        b = self.b
        if (counter := bound.listed_range) is not None:  # the larger end says it all
            start, stop, extent = (b.cast(x, U32) for x in self.get([counter.start, counter.stop, bound.extent]))
            return b.op("le", b.op("max", start, stop), extent if self.check_bounds else (1 << 31) - 1)
        low = high = b.const(I32, 0) if bound.base is None else self.get([bound.base])[0]
        if bound.counter is not None:
            start, stop = self.rising_range(bound.counter)
            low, high = b.op("add", low, start), b.op("add", high, b.op("add", stop, -1))
        low, high = b.op("add", low, bound.least), b.op("add", high, bound.most)
        if bound.base in self.listed and bound.counter is None and bound.least == bound.most <= 0:
            low = high = from_the_start(b, low, *self.get([bound.extent]))
        unsigned = U32 if low.type is I32 else U64
        if self.check_bounds:
            holds = b.op("lt", b.cast(high, unsigned), b.cast(self.get([bound.extent])[0], unsigned))
        else:
            holds = b.op("le", 0, high)
        if low is not high:
            holds = b.op("and", holds, b.op("le", b.cast(low, unsigned), b.cast(high, unsigned)))
        if bound.counter is not None and bound.least < bound.most:  # or the ends could be a whole 2^32 apart
            holds = b.op("and", holds, b.op("le", 0, b.op("sub", stop, start)))
        for loop in bound.loops:
            holds = b.op("or", holds, b.op("le" if loop.step > 0 else "ge", *self.get([loop.stop, loop.start])))
        return holds

    def rising_range(self, counter: Counter) -> list[Value]:
        ends = self.get([counter.start, counter.stop])
        return ends if counter.step > 0 else [self.b.op("add", end, 1) for end in reversed(ends)]

    def edge_of(self, node: Node) -> Lanes:
        """Edges are short, so one register for each value is enough. That is also quicker to compile."""
        accumulates = any(inner.op == "accumulate" for inner in node.regions[0].walk())
        return node.attr if accumulates else node.attr._replace(width=min(node.attr.width, self.target.lanes))

    def lanes(self, node: Node, start: Value, stop: Value, simple: SimpleRange | None = None) -> list[Value]:
        self.simple = simple
        body = self.copy_region(node.regions[0])
        self.simple = None
        self.b.region.nodes += take_invariants(body)
        attr = self.edge_of(node) if simple is None else node.attr._replace(full=True, repeats=_repeats(node))
        may_bail_out = any(inner.op == "bail_unless" for inner in body.walk())
        return self.b.append("lanes", (start, stop), (I32,) * may_bail_out, attr, (body,))

    def choose(self, node: Node, start: Value, stop: Value) -> None:
        """A short loop of a block is not worth cutting: it is steady throughout, or not at all."""
        b, simple = self.b, SimpleRange(self.b, self.get, node, start)
        covered = (b.op("eq", x, b.cast(y, I64)) for x, y in ((simple.first, start), (simple.end, stop)))
        if simple.valid or simple.simpler:
            is_steady = b.op("and", simple.possible, b.op("and", *covered))
            b.branch(is_steady, lambda: self.lanes(node, start, stop, simple), lambda: self.lanes(node, start, stop))
        elif node.attr.width > self.target.lanes and self.target.vector_registers > 16:
            self.lanes(node, start, stop, simple)  # The only copy is no edge, and there are registers for its width.
        else:
            self.lanes(node, start, stop)

    def cut(self, node: Node, start: Value, stop: Value) -> None:
        """Each round runs an edge and then the steady stretch after it, so that all edges share their code."""
        b, width, edge_width = self.b, node.attr.width, self.edge_of(node).width
        self.listed = _gathered_by(node)
        with b.inside(Region([I64, I64])) as body:
            (position, least_edge), limit = body.params, b.cast(stop, I64)
            simple = SimpleRange(b, self.get, node, b.op("add", b.op("add", position, least_edge), width))
            speculation = Speculation(node.regions[0], width, simple.valid)
            edge = b.op("max", b.op("sub", simple.first, position), least_edge)
            first = b.op("add", position, b.op("and", b.op("add", edge, edge_width - 1), -edge_width))
            length = b.op("and", b.op("sub", simple.end, first), -width * _repeats(node))
            worth_a_copy = width > 1 or bool(speculation.proven or simple.simpler)
            exists = b.op("and", b.op("and", simple.possible, b.op("lt", 0, length)), b.const(BOOL, worth_a_copy))
            retry = b.op("min", b.op("add", position, width * _VECTORS_BETWEEN_PROBES), limit)
            first = b.select(exists, first, retry if simple.is_periodic else limit)
            reached = end = b.select(exists, b.op("add", first, length), first)
            self.tolerated = speculation.proven - simple.valid
            self.lanes(node, b.cast(position, I32), b.cast(first, I32))
            self.tolerated, self.speculation = None, speculation
            if worth_a_copy and (stopped := self.lanes(node, b.cast(first, I32), b.cast(end, I32), simple)):
                reached = b.cast(stopped[0], I64)
            self.speculation = None
            b.break_if(b.op("le", limit, reached), ())
            pause = max(width * _VECTORS_AFTER_A_BAILOUT, _LEAST_THREADS_AFTER_A_BAILOUT)
            has_bailed_out = b.cast(b.op("ne", reached, end), I64)
            body.yields = [reached, b.op("mul", has_bailed_out, pause)]
        b.region.nodes += take_invariants(body)
        b.loop([b.cast(start, I64), b.const(I64, 0)], body, ())
