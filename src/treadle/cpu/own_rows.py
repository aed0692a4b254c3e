"""Speeds up loops in which each thread runs along its own row, such as `for k in range(n): total += a[i, k]`.

Each trip would be a gather. So the loop first goes four trips at a time, with one load for each lane that fetches all
four elements. The original loop does what is left, and everything if some lane's indices are negative or bad.
"""

from __future__ import annotations

from collections.abc import Sequence

from treadle.cpu.nodes import ScheduleRewriter
from treadle.cpu.schedule import take_invariants
from treadle.ir import I32, I64, PRIMITIVES, AccessOperands, Function, Node, Region, Value
from treadle.ir.folding import made_by
from treadle.passes.loops import Counter, find_counter
from treadle.passes.uniformity import Uniformity

_TRIPS = 4
_MOST_NODES = 40


def merge_row_loads(function: Function) -> Function:
    """Takes a scheduled function, and may change it."""
    merged: dict[Node, list[Node]] = {}
    for lanes in function.body.walk():
        if lanes.op == "lanes" and lanes.attr.width > 1 and any(node.op == "loop" for node in lanes.regions[0].walk()):
            body = lanes.regions[0]
            _find(body, Uniformity(body, {body.params[0]: 1}), merged)
    return _Unroller(function, merged).run() if merged else function


def _find(region: Region, uniformity: Uniformity, merged: dict[Node, list[Node]]) -> None:
    for node in list(region.nodes):
        counter = find_counter(node) if node.op == "loop" and node not in uniformity.divergent else None
        if (
            counter is not None
            and _is_plain(node.regions[0], counter)
            and uniformity.uniform(counter.start, counter.stop)
        ):
            body, position = node.regions[0], region.nodes.index(node)
            region.nodes[position:position] = take_invariants(body)
            if loads := [load for load in body.nodes if _walks_own_row(load, body, counter, uniformity)]:
                merged[node] = loads
        for inner in node.regions:
            _find(inner, uniformity, merged)


def _is_plain(body: Region, counter: Counter) -> bool:
    """Whether a loop is short, writes nothing and ends only by its count."""
    nodes = list(body.walk())
    effects = {
        PRIMITIVES[node.op].effect for node in nodes if node.op in PRIMITIVES and node.op not in ("if", "break_if")
    }
    tests = [position for position, node in enumerate(body.nodes) if node.op == "break_if"]
    is_counted = counter.step == 1 and counter.param.type is I32 and len(tests) == 1
    return is_counted and tests[0] <= 2 and len(nodes) <= _MOST_NODES and effects <= {"pure", "read", "report"}


def _row_start(index: Value, counter: Counter) -> list[Value] | None:
    """What is added to the counter in an index: nothing, or one value."""
    if index is counter.param:
        return []
    terms = made_by(index, "add") or ()
    others = [term for term in terms if term is not counter.param]
    return others if len(others) == 1 else None


def _walks_own_row(node: Node, body: Region, counter: Counter, uniformity: Uniformity) -> bool:
    if node.op != "load" or node.attr.count != 1 or not node.attr.ndim:
        return False
    array, offset, indices, _ = AccessOperands.of(node)
    start = _row_start(indices[-1], counter)
    if start is None or array.strides[-1].const != node.attr.type.size:
        return False
    fixed = [array.data, offset, *array.shape, *array.strides, *indices[:-1], *start]
    inner = {*body.params, *(result for each in body.nodes for result in each.results)}
    is_gather = not uniformity.uniform(array.data, *indices[:-1]) or uniformity.likely(indices[-1]) not in (0, 1, -1)
    return is_gather and inner.isdisjoint(fixed)


class _Unroller(ScheduleRewriter):
    def __init__(self, function: Function, merged: dict[Node, list[Node]]) -> None:
        super().__init__(function)
        self.merged = merged
        self.fetched: dict[Node, list[Value]] | None = None  # in the loop that takes several trips at a time

    def rewrite(self, node: Node, args: list[Value]) -> Sequence[Value]:
        if self.fetched is not None and node.op == "break_if":
            return ()
        if self.fetched is not None and node.op == "load" and node in self.fetched:
            if not self.fetched[node]:
                attr = node.attr._replace(count=_TRIPS, checked=False)
                self.fetched[node] = self.b.append("load", args, [attr.type] * _TRIPS, attr)[::-1]
            return [self.fetched[node].pop()]
        return super().rewrite(node, self.unrolled(node, args) if node in self.merged else args)

    def unrolled(self, loop: Node, initial: list[Value]) -> list[Value]:
        """Gives the state for the original loop to start from."""
        b, old, counter = self.b, loop.regions[0], find_counter(loop)
        assert counter is not None
        start, stop = (b.cast(value, I64) for value in self.get([counter.start, counter.stop]))
        rounds = b.cast(b.op("floordiv", b.op("max", b.op("sub", stop, start), 0), _TRIPS), I32)
        for load in self.merged[loop]:
            rounds = b.select(self.is_valid(load, counter, start, stop), rounds, b.const(I32, 0))
        rounds = b.append("lowest_lane", (rounds,), (I32,))[0]

        def step(_: Value, state: list[Value]) -> list[Value]:
            self.fetched = {load: [] for load in self.merged[loop]}
            for _trip in range(_TRIPS):
                self.bind(old.params, state)
                state = self.splice(old)
            self.fetched = None
            return state

        return b.repeat(rounds, initial, step)

    def is_valid(self, load: Node, counter: Counter, start: Value, stop: Value) -> Value:
        b, operands = self.b, AccessOperands.of(load)
        *rows, last = operands.indices
        *heights, length = (b.cast(extent, I64) for extent in self.get(operands.array.shape))
        for shift in self.get(_row_start(last, counter) or ()):
            start, stop = (b.op("add", end, b.cast(shift, I64)) for end in (start, stop))
        valid = b.op("and", b.op("le", 0, start), b.op("le", stop, length))
        for row, height in zip(self.get(rows), heights, strict=True):
            valid = b.op("and", valid, b.op("and", b.op("le", 0, row), b.op("lt", b.cast(row, I64), height)))
        return valid
