"""Loop unrolling with memory coalescing, for loops in which each thread walks along a row that is contiguous.

    for k in range(n):          ->   for k in range(0, n - 3, 4): out[i, k:k+4] = 2 * a[i, k:k+4]
        out[i, k] = 2 * a[i, k]      for k in what is left: out[i, k] = 2 * a[i, k]

Each trip would be a gather or a scatter. So the loop first goes four trips at a time: in each lane, one load fetches
all four elements, and one write after the last trip stores them. The original loop does what is left. It does
everything if some lane's indices are negative or bad, or if an array that it writes overlaps another.
"""

from __future__ import annotations

import functools
import itertools
from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

from treadle._core.cpu.nodes import Exclusive, vector_bodies_with_loops
from treadle._core.cpu.transforms.overlap import are_apart, has_fixed_array
from treadle._core.ir import ACCESSES, I32, I64, Access, AccessOperands, Function, Node, Region, Value
from treadle._core.passes.analysis.affine import Line, along
from treadle._core.passes.analysis.atomics import address_operands
from treadle._core.passes.analysis.counted_loops import Counter, find_counter
from treadle._core.passes.analysis.invariance import defined_in, take_invariants
from treadle._core.passes.analysis.uniformity import Uniformity
from treadle._core.passes.rewriter import Rewriter, clone

_TRIPS = 4
_MOST_NODES = 40
_MOST_ARRAYS = 6  # in a loop that writes, since each pair is tested for overlap


class _Merge(NamedTuple):
    counter: Counter
    walks: dict[Node, Line]  # of the last index of each merged access
    apart: list[tuple[Node, Node]]  # accesses whose arrays must not overlap


def unroll_and_coalesce(function: Function) -> Function:
    """Takes a scheduled function."""
    if not vector_bodies_with_loops(function):
        return function
    function, merges = clone(function), dict[Node, _Merge]()
    for body in vector_bodies_with_loops(function):
        _find(body, Uniformity(body, {body.params[0]: 1}), merges)
    return _Unroller(function, merges).run() if merges else function


def _find(region: Region, uniformity: Uniformity, merges: dict[Node, _Merge]) -> None:
    for node in list(region.nodes):
        counter = find_counter(node) if node.op == "loop" and node not in uniformity.divergent else None
        if counter and _is_plain(node.regions[0], counter) and uniformity.uniform(counter.start, counter.stop):
            position = region.nodes.index(node)
            region.nodes[position:position] = take_invariants(node.regions[0])
            merge = _plan(node.regions[0], counter, uniformity)
            if merge is not None and merge.walks:
                merges[node] = merge
        for inner in node.regions:
            _find(inner, uniformity, merges)


def _is_plain(body: Region, counter: Counter) -> bool:
    """Whether a loop is short, has no loop or call inside, and ends only by its count."""
    nodes, known = list(body.walk()), (*ACCESSES, "if", "break_if", "check", "lowest_lane", "accumulate")
    is_simple = all(node.op in known or (node.primitive.effect == "pure") for node in nodes)
    tests = [position for position, node in enumerate(body.nodes) if node.op == "break_if"]
    is_counted = abs(counter.step) == 1 and counter.param.type is I32 and len(tests) == 1
    return is_counted and tests[0] <= 2 and len(nodes) <= _MOST_NODES and is_simple


def _plan(body: Region, counter: Counter, uniformity: Uniformity) -> _Merge | None:
    inner = defined_in(body)
    accesses = [node for node in body.walk() if node.op in ACCESSES and node.attr.count]
    walks = {x: walk for x in body.nodes if x in accesses and (walk := _coalescible(x, inner, counter, uniformity))}
    if all(node.op == "load" for node in accesses):
        return _Merge(counter, walks, [])
    by_array = defaultdict(list)
    for node in accesses:
        array, offset, _, _ = AccessOperands.of(node)
        if not has_fixed_array(node, inner):
            return None
        by_array[array, offset, node.attr.count * node.attr.type.size].append(node)
    written = [group for group in by_array.values() if any(node.op != "load" for node in group)]
    for group in written:
        is_one_element = all(address_operands(node) == address_operands(group[0]) for node in group)
        reads_after_writing = any(node.results for node in group[1:])
        if reads_after_writing or not is_one_element or not all(node in walks for node in group):
            walks = {node: walk for node, walk in walks.items() if node not in group}
    pairs = itertools.combinations(by_array.values(), 2)
    apart = [(x[0], y[0]) for x, y in pairs if (x in written or y in written) and any(n in walks for n in (*x, *y))]
    return _Merge(counter, walks, apart) if len(by_array) <= _MOST_ARRAYS else None


def _can_wait(atomic: Node, uniformity: Uniformity) -> bool:
    """An exchange, as in every gradient of a store, becomes a load and a store. So each lane needs a row to itself."""
    if not isinstance(atomic.attr, Exclusive) or atomic.attr.operation == "cas":
        return False
    if not atomic.results:
        return True
    array, _, (*rows, _), _ = AccessOperands.of(atomic)
    has_private_row = bool(rows and uniformity.stride(rows[-1])) and uniformity.uniform(array.data, *rows[:-1])
    return atomic.attr.operation == "exch" and has_private_row


def _coalescible(node: Node, inner: set[Value], counter: Counter, uniformity: Uniformity) -> Line | None:
    access = node.attr
    if access.count != 1 or not access.ndim or (node.op == "atomic" and not _can_wait(node, uniformity)):
        return None
    array, offset, indices, _ = AccessOperands.of(node)
    walk = along(indices[-1], counter.param)
    if abs(walk.step) != 1 or abs(walk.shift) >> 31 or array.strides[-1].const != access.type.size:
        return None
    fixed = [array.data, offset, *array.shape, *array.strides, *indices[:-1], walk.base]
    is_apart = not uniformity.uniform(array.data, *indices[:-1]) or uniformity.likely(indices[-1]) not in (0, 1, -1)
    return walk if is_apart and inner.isdisjoint(fixed) else None


class _Unroller(Rewriter):
    def __init__(self, function: Function, merges: dict[Node, _Merge]) -> None:
        super().__init__(function)
        self.merges = merges
        self.merge: _Merge | None = None  # in the loop that takes several trips at a time
        self.trips: dict[Node, list[AccessOperands]] = {}  # of each merged access, so far
        self.fetched: dict[Node, list[Value]] = {}

    def rewrite(self, node: Node, args: list[Value]) -> Sequence[Value]:
        if self.merge is not None and node.op == "break_if":
            return ()
        if self.merge is not None and node in self.merge.walks:
            return self.merged(node, args, self.merge.walks[node].step * self.merge.counter.step)
        return super().rewrite(node, self.unrolled(node, args) if node in self.merges else args)

    def merged(self, node: Node, args: list[Value], direction: int) -> list[Value]:
        """One trip of an access. The first one reads for all, and the last one writes for all."""
        b, trips, access = self.b, self.trips[node], node.attr._replace(count=_TRIPS, checked=False)
        trips.append(AccessOperands.of(Node(node.op, args, (), node.attr)))
        *rows, first = trips[0].indices
        lowest = trips[0]._replace(indices=(*rows, b.op("add", first, min(direction, 0) * (_TRIPS - 1))), values=())
        plain = Access(*access)._replace(operation="")
        if len(trips) == 1 and node.results:
            self.fetched[node] = b.append("load", lowest.flatten(), [access.type] * _TRIPS, plain)[::direction]
        if len(trips) == _TRIPS and node.op != "load":
            operands = lowest._replace(values=tuple(trip.values[0] for trip in trips[::direction])).flatten()
            is_update = node.op == "atomic" and not node.results
            b.append("atomic" if is_update else "store", operands, (), access if is_update else plain)
        return [self.fetched[node][len(trips) - 1] for _ in node.results]

    def unrolled(self, loop: Node, initial: list[Value]) -> list[Value]:
        """Gives the state for the original loop to start from."""
        b, old, merge = self.b, loop.regions[0], self.merges[loop]
        start, stop = (b.cast(value, I64) for value in self.get([merge.counter.start, merge.counter.stop]))
        length = b.op("mul", b.op("sub", stop, start), merge.counter.step)
        rounds = b.cast(b.op("floordiv", b.op("max", length, 0), _TRIPS), I32)
        ends = start, b.op("sub", stop, merge.counter.step)
        tests = [self.is_valid(access, walk, ends) for access, walk in merge.walks.items()]
        for test in (*tests, *(are_apart(b, self.get, *pair) for pair in merge.apart)):
            rounds = b.select(test, rounds, b.const(I32, 0))
        rounds = b.append("lowest_lane", (rounds,), (I32,))[0]

        def step(_: Value, state: list[Value]) -> list[Value]:
            self.merge, self.trips = merge, defaultdict(list)
            for _trip in range(_TRIPS):
                self.bind(old.params, state)
                state = self.splice(old)
            self.merge = None
            return state

        return b.repeat(rounds, initial, step)

    def is_valid(self, access: Node, walk: Line, ends: Sequence[Value]) -> Value:
        b, operands = self.b, AccessOperands.of(access)
        *heights, length = (b.cast(extent, I64) for extent in self.get(operands.array.shape))
        base = b.const(I64, 0) if walk.base is None else b.cast(self.get([walk.base])[0], I64)
        base = b.op("add", base, walk.shift)
        axes = [(b.op("add", base, b.op("mul", end, walk.step)), length) for end in ends]
        axes += zip((b.cast(row, I64) for row in self.get(operands.indices[:-1])), heights, strict=True)
        tests = [b.op("and", b.op("le", 0, index), b.op("lt", index, extent)) for index, extent in axes]
        if access.op == "atomic" and access.results:
            pitch = b.op("abs", self.get(operands.array.strides)[-2])
            tests.append(b.op("le", b.op("mul", length, access.attr.type.size), pitch))
        return functools.reduce(functools.partial(b.op, "and"), tests)
