"""SPMD to loops: the code of one thread becomes the loop nest that a worker runs over a range. See `cpu/nodes.py`.

    i, j = tid()    ->   for each row i of the range:
    b[i, j] = ...            lanes j in the row: b[i, j] = ...

The axes are taken in the variant's order, and the pool counts the threads of those up to the lane axis. A worker goes
through its range row by row, with a `lanes` loop along each. The axes after the lane axis are loops inside the lanes.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple

from treadle._core.cpu import cost
from treadle._core.cpu.launch.variant import Variant
from treadle._core.cpu.nodes import UNROLLED_VECTORS, Accumulated, Accumulator, Exclusive, Lanes, Trips, neutral_update
from treadle._core.cpu.target import Target
from treadle._core.cpu.transforms.prefetching import prefetched_arrays
from treadle._core.ir import ACCESSES, I32, I64, PTR, Access, AccessOperands, Function, Location, Node, Region, Value
from treadle._core.ir.blocks import reachable_nodes, reduction_identity
from treadle._core.passes.analysis.atomics import ThreadAxes, address_operands
from treadle._core.passes.analysis.invariance import take_invariants
from treadle._core.passes.rewriter import Rewriter

_MOST_AXES = 4
SHORTEST_ROW = 8


class Schedule(NamedTuple):
    function: Function  # takes the kernel's parameters, the launch's four extents, and the worker's begin and end
    width: int
    rivals: tuple[int, ...]  # other widths that may be faster on some data
    time: float  # nanoseconds for each thread, by the model
    notes: list[tuple[Location | None, str]]


def schedule(function: Function, variant: Variant, target: Target, vectorise: bool) -> Schedule:
    return _Scheduler(function, variant, target, vectorise).schedule()


def lane_axis(extents: Sequence[int]) -> int:
    """The last axis that is long enough to fill vectors, since that is where arrays are contiguous."""
    return max(range(len(extents)), key=lambda axis: (min(extents[axis], SHORTEST_ROW), axis))


def parallel_axis(counts: Sequence[Value]) -> int:
    return lane_axis([SHORTEST_ROW if count.const is None else count.const for count in counts])


class _Scheduler(Rewriter):
    def __init__(self, function: Function, variant: Variant, target: Target, vectorise: bool) -> None:
        super().__init__(function)
        self.variant, self.target, self.vectorise = variant, target, vectorise
        extra = [Value(I64) for _ in range(_MOST_AXES + 2)]
        self.b.body.params += extra
        *self.launch_extents, self.begin, self.end = extra
        self.extents = [self.launch_extents[axis] for axis in variant.axes]
        self.index: list[Value] = []  # of the thread in that order, as far as the loops that are open fix it
        self.notes: list[tuple[Location | None, str]] = []
        self.saved_time = 0.0  # by the vectors of `parallel` loops
        self.totals: dict[Node, list[Value]] = {}
        (self.width, _, self.rivals), self.time = self.choose_width()
        accumulated = [node for node in function.body.walk() if isinstance(node.attr, Accumulated)]
        axes = ThreadAxes(function) if accumulated else None
        self.row_totals = [node for node in accumulated if axes and axes.of(address_operands(node))]
        self.chunk_totals = [node for node in accumulated if node not in self.row_totals]

    def choose_width(self) -> tuple[cost.Width, float]:
        body, reason = self.function.body, None
        if any(node.op in ("shared", "parallel") for node in body.walk()):
            reason = "its threads cooperate, so blocks run one by one and the loops inside them are vectorised"
        elif not self.vectorise:
            reason = "cpu_vectorize is off"
        elif self.variant.most_threads == 1:
            reason = "the launch has one thread"
        elif self.variant.one_by_one:
            reason = self.variant.one_by_one
        if reason:
            width, time = cost.Width(1, reason), cost.scalar_time(body)
        else:
            tids = (node for node in body.walk() if node.op == "tid" and node.attr == self.variant.inner_axes[0])
            width, time = cost.choose_width(body, [node.results[0] for node in tids], self.target)
            if self.variant.vectors is False and width.lanes > 1:
                width, time = cost.Width(1, "its rows fill too few vectors", (width.lanes,)), cost.scalar_time(body)
            elif self.variant.vectors and width.lanes == 1 and width.rivals:
                width = cost.Width(self.target.lanes, "each lane takes a row", (1,))
        if self.variant.width is not None:
            width = cost.Width(self.variant.width, "that was the fastest in a trial")
        self.notes.append((None, _describe(width, f" along axis {self.variant.inner_axes[0]}")))
        return width, time

    def schedule(self) -> Schedule:
        b = self.b
        if self.variant.axis == 0:
            self.with_totals(self.chunk_totals, lambda: self.row(self.begin, self.end))
        else:
            self.with_totals(self.chunk_totals, self.rows)
        time = max(self.time - self.saved_time, 0.05)
        return Schedule(b.finish(self.function.name), self.width, self.rivals, time, self.notes)

    # The launch

    def rows(self) -> None:
        b, extents = self.b, self.extents[: self.variant.axis + 1]
        length, rest, first = extents[-1], self.begin, list[Value]()
        for extent in reversed(extents[1:]):  # the only divisions, once for each chunk
            quotient = b.op("div", rest, extent)
            first.insert(0, b.op("sub", rest, b.op("mul", quotient, extent)))
            rest = quotient
        initial = [b.op("sub", self.begin, first[-1]), first[-1], *(b.cast(x, I32) for x in (rest, *first[:-1]))]
        with b.inside(Region([value.type for value in initial])) as body:
            row_start, start, *self.index = body.params
            stop = b.op("min", length, b.op("sub", self.end, row_start))
            self.with_totals(self.row_totals, lambda: self.row(start, stop))
            next_start = b.op("add", row_start, length)
            b.break_if(b.op("le", self.end, next_start), ())
            carry, following = b.const(I32, 1), list[Value]()
            for index, extent in reversed(list(zip(self.index, extents, strict=False))):
                moved = b.op("add", index, carry)
                wraps = b.op("eq", moved, b.cast(extent, I32))
                following.insert(0, b.select(wraps, b.const(I32, 0), moved))
                carry = b.cast(wraps, I32)
            body.yields = [next_start, b.const(I64, 0), *following]
        self.index = []
        b.loop(initial, body, ())

    def row(self, start: Value, stop: Value) -> None:
        b, outer = self.b, self.index

        def thread(index: list[Value]) -> None:
            if len(index) < len(self.extents):
                self.count(b.cast(self.extents[len(index)], I32), lambda k: thread([*index, k]))
                return
            self.index = index
            self.name_thread()
            self.splice(self.function.body)
            self.index = outer

        self.lanes(b.cast(start, I32), b.cast(stop, I32), Lanes(self.width), lambda lane: thread([*outer, lane]))

    def name_thread(self) -> None:
        """For faults, which number the threads in the launch's own order."""
        b, variant = self.b, self.variant
        base = step = b.const(I64, 0)
        for axis, extent in enumerate(self.launch_extents[: variant.ndim]):
            base, step, position = b.op("mul", base, extent), b.op("mul", step, extent), variant.axes.index(axis)
            if position == variant.axis:
                step = b.const(I64, 1)
            else:
                base = b.op("add", base, b.cast(self.index[position], I64))
        b.append("running", (base, self.index[variant.axis], step), ())

    def count(self, count: Value, step: Callable[[Value], None]) -> None:
        def iteration(index: Value, _: list[Value]) -> list[Value]:
            step(index)
            return []

        if count.const == 1:
            step(self.b.const(I32, 0))
        else:
            self.b.repeat(count, (), iteration)

    def lanes(self, start: Value, stop: Value, attr: Lanes, step: Callable[[Value], None]) -> None:
        b, location = self.b, self.b.location
        with b.inside(Region([I32])) as body:
            step(body.params[0])
        b.location = location
        b.region.nodes += take_invariants(body)
        b.append("lanes", (start, stop), (), attr, (body,))

    def rewrite(self, node: Node, args: list[Value]) -> Sequence[Value]:
        if node.op == "tid":
            return [self.index[self.variant.axes.index(node.attr)]]
        if node.op == "launch_dim":
            return [self.b.cast(self.launch_extents[node.attr], I32)]
        if node.op == "parallel":
            return self.parallel(node, args)
        if node in self.totals:
            return self.accumulate(node, args)
        return super().rewrite(node, args)

    # Loops of a block

    def parallel(self, node: Node, counts: list[Value]) -> list[Value]:
        b, body = self.b, node.regions[0]
        axis = parallel_axis(counts)
        length, width = counts[axis].const, cost.Width(1, "cpu_vectorize is off")
        if any(inner.op == "print" for inner in reachable_nodes(Function("", body))):
            width = cost.Width(1, "it prints, and a block's output is kept in the order in which it is made")
        elif isinstance(node.attr, Trips):
            width = cost.Width(self.target.lanes, "each lane takes a trip, and sums stay in order")
        elif self.vectorise:
            width, time = cost.choose_width(body, [body.params[axis]], self.target)
            self.saved_time += (cost.scalar_time(body) - time) * cost.trips(node)
        if length is not None and length < width.lanes:
            width = cost.Width(1 << max(length - 1, 0).bit_length(), f"the loop has only {length} runs")
        self.notes.append((node.location, "loop of the block: " + _describe(width, "")))
        pairs = zip(body.yields, node.attr.reductions, strict=True)
        attrs = [
            Accumulator(
                x.type, name, width.lanes, (neutral_update if name == "add" else reduction_identity)(name, x.type)
            )
            for x, name in pairs
        ]
        totals = [b.append("accumulator", (), (PTR,), attr)[0] for attr in attrs]

        def nest(index: list[Value]) -> None:
            if len(index) == axis:
                full = length is not None and length % width.lanes == 0
                lanes = Lanes(width.lanes, full, is_short=not full and self.is_short(node, length, width.lanes))
                lanes = lanes._replace(prefetched=prefetched_arrays(node, length))
                self.lanes(b.const(I32, 0), counts[axis], lanes, lambda k: nest([*index, k]))
            elif len(index) < len(counts):
                self.count(counts[len(index)], lambda k: nest([*index, k]))
            else:
                self.bind(body.params, index)
                for total, attr, value in zip(totals, attrs, self.splice(body), strict=True):
                    b.append("accumulate", (total, value), (), attr)

        nest([])
        return [b.append("total", (total,), (attr.type,), attr)[0] for total, attr in zip(totals, attrs, strict=True)]

    def is_short(self, loop: Node, length: int | None, width: int) -> bool:
        if length is not None:
            return width > 1 and length <= UNROLLED_VECTORS * width
        checks = (node.attr.checked for node in loop.regions[0].walk() if node.op in ACCESSES)
        return isinstance(loop.attr, Trips) or (self.target.has_mask_registers and not any(checks))

    # Atomics that many threads share

    def accumulator_of(self, node: Node) -> Accumulator:
        type, operation = node.attr.type, node.attr.operation
        return Accumulator(type, operation, self.width, neutral_update(operation, type))

    def with_totals(self, atomics: Sequence[Node], run: Callable[[], None]) -> None:
        b = self.b
        for node in atomics:
            attr = self.accumulator_of(node)
            self.totals[node] = [b.append("accumulator", (), (PTR,), attr)[0] for _ in range(node.attr.count)]
        run()
        for node in atomics:
            self.commit(node, "row" if atomics is self.row_totals else "chunk of threads")

    def accumulate(self, node: Node, args: list[Value]) -> list[Value]:
        b, count = self.b, node.attr.count
        if node.attr.checked:
            b.append("load", args[:-count], (), Access(*node.attr)._replace(count=0, operation=""))
        for total, value in zip(self.totals[node], args[-count:], strict=True):
            b.append("accumulate", (total, value), (), self.accumulator_of(node))
        return []

    def commit(self, node: Node, unit: str) -> None:
        """A bad index has been reported already, or else no thread came to use it."""
        b, attr = self.b, self.accumulator_of(node)
        b.location = node.location
        self.notes.append((node.location, f"atomic {attr.reduction} on {node.attr.name}: in registers for each {unit}"))
        known = dict(zip(self.function.body.params, self.get(self.function.body.params), strict=True))
        address = [self.recompute(value, known) for value in address_operands(node)]
        operands = AccessOperands.of(Node("atomic", address, (), node.attr))
        valid, indices = b.op("ne", operands.array.data, 0), []
        for index, extent in zip(operands.indices, operands.array.shape, strict=True):
            size = b.cast(extent, index.type)
            indices.append(b.select(b.op("lt", index, 0), b.op("add", index, size), index))
            valid = b.op("and", valid, b.op("and", b.op("le", 0, indices[-1]), b.op("lt", indices[-1], size)))

        def update() -> list[Value]:
            values = tuple(b.append("total", (total,), (attr.type,), attr)[0] for total in self.totals[node])
            access = (Exclusive if self.variant.serial else Access)(*node.attr)._replace(checked=False)
            return b.append("atomic", operands._replace(indices=tuple(indices), values=values).flatten(), (), access)

        b.branch(valid, update)
        b.location = None

    def recompute(self, value: Value, known: dict[Value, Value]) -> Value:
        if value.const is not None:
            return self.constant(value)
        if value not in known:
            assert value.node is not None
            known[value] = self.rewrite(value.node, [self.recompute(arg, known) for arg in value.node.args])[0]
        return known[value]


def _describe(width: cost.Width, direction: str) -> str:
    if width.lanes == 1:
        return f"not vectorised: {width.reason}"
    return f"vectorised{direction} at width {width.lanes}: {width.reason}"
