"""Loop vectorisation in a block's own code, such as `for i in range(lane, n, block_dim())` with one lane.

    for i in range(n):              for each run of up to 64 trips:
        a[i] = x = f(b[i])    ->        parallel i: a[i] = kept[i] = f(b[i])
        total += x                      for i: total += kept[i]

By loop distribution, the *head* of the body runs in vectors, and the *tail* has all that depends on earlier trips. The
tail keeps its order, so sums round as they did.
"""

from __future__ import annotations

import functools
import math
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence

from treadle._core.cpu import cost
from treadle._core.cpu.launch.variant import Variant
from treadle._core.cpu.nodes import Exclusive, Trips
from treadle._core.cpu.target import Target
from treadle._core.ir import (
    ACCESSES,
    I32,
    U32,
    AccessOperands,
    ArrayParameter,
    BufferType,
    Function,
    Node,
    Region,
    Value,
)
from treadle._core.ir.blocks import SharedScalars, tile_of
from treadle._core.ir.nodes import nodes_within
from treadle._core.passes.analysis.affine import Line, along
from treadle._core.passes.analysis.counted_loops import Counter, find_counter
from treadle._core.passes.analysis.effects import access_origins
from treadle._core.passes.analysis.invariance import Invariance, is_movable
from treadle._core.passes.analysis.uniformity import Uniformity
from treadle._core.passes.blocks.footprint import escaped_roots
from treadle._core.passes.dead_code import remove_dead_code
from treadle._core.passes.rewriter import Rewriter

_RUN = 64  # trips between a head and its tail
_MOST_NODES = 600
_LEAST_GAIN = 1.25
_START = 4.0  # nanoseconds; a vector waits that long for what was stored just before it

Memory = Node | int | None
"""A tile, the position of an array among the kernel's, or None if it may be any."""


def vectorise_loops(function: Function, arrays: Sequence[ArrayParameter], variant: Variant, target: Target) -> Function:
    if not any(node.op == "loop" and _plain_counter(node) for node in function.body.walk()):
        return function
    positions, escaped = {array: at for at, array in enumerate(arrays)}, escaped_roots(function)
    memories: dict[Node, Memory] = {}
    for node, origins in access_origins(function, arrays).items():
        tile = tile_of(node)
        named = [positions.get(origin) for origin in origins]  # type: ignore[arg-type]
        memories[node] = tile if tile and tile not in escaped else named[0] if len(named) == 1 else None

    def may_overlap(one: Memory, other: Memory) -> bool:
        """For one memory twice: whether different elements of it may."""
        if isinstance(one, Node) or isinstance(other, Node):
            return False
        if one is None or other is None or variant.overlaps is None:
            return True
        return (min(one, other), max(one, other)) in variant.overlaps

    return remove_dead_code(_Vectoriser(function, memories, may_overlap, target).run())


def _plain_counter(loop: Node) -> Counter | None:
    """That of a loop which ends only by counting up, and has nothing inside that needs to stay scalar."""
    body, counter = loop.regions[0], find_counter(loop)
    breaks = [position for position, node in enumerate(body.nodes) if node.op == "break_if"]
    if counter is None or counter.step != 1 or counter.param.type is not I32 or len(breaks) != 1:
        return None
    *before, test = body.nodes[: breaks[0] + 1]
    if not all(map(is_movable, before)) or any(value.node in before for value in test.args[1:]):
        return None
    nodes = list(body.walk())
    values = (*body.params, *(value for node in nodes for value in (*node.args, *node.results)))
    if len(nodes) > _MOST_NODES or any(isinstance(value.type, BufferType) for value in values):
        return None
    known = (*ACCESSES, "if", "loop", "break_if", "check")
    may_lock = any(node.op == "atomic" and node.results and not isinstance(node.attr, Exclusive) for node in nodes)
    return counter if not may_lock and all(node.op in known or is_movable(node) for node in nodes) else None


class _Distribution:
    """Which of a loop's nodes and values are in its tail. An `if` is in both parts, unless its condition is late."""

    def __init__(
        self,
        body: Region,
        counter: Counter,
        memories: Mapping[Node, Memory],
        may_overlap: Callable[[Memory, Memory], bool],
    ) -> None:
        self.body, self.counter = body, counter
        self.invariance = Invariance(body.nodes, body.params)
        self.tail: set[Node] = set()
        self.late = set(body.params) - {counter.param}
        self.lines: list[Line] = []  # the indices by which trips have elements of their own
        groups: dict[Memory, list[Node]] = defaultdict(list)
        for node in body.walk():
            if node.op in ACCESSES and node.attr.count:
                groups[memories[node]].append(node)
        written = {memory for memory, nodes in groups.items() if any(node.op != "load" for node in nodes)}
        for memory, nodes in groups.items():
            rivals = groups if memory in written else written
            is_shared = any(may_overlap(memory, other) for other in rivals)
            if is_shared or (memory in written and not self._may_be_in_head(nodes)):
                self.tail.update(nodes)
        size = None
        while size != (size := len(self.tail) + len(self.late)):
            self._spread(body)
            for memory in written:
                self.tail.update(groups[memory] if self.tail.intersection(groups[memory]) else ())
        self.kept: dict[Value, None] = {}  # what the head leaves for the tail
        self.repeated: set[Node] = set()  # what is cheaper to compute in both
        self._need(body.yields)
        self._find_needs(body)

    def _may_be_in_head(self, accesses: Sequence[Node]) -> bool:
        """For all accesses to some memory that the loop writes."""
        if any(node.op == "atomic" and not isinstance(node.attr, Exclusive) for node in accesses):
            return False
        array, _, indices, _ = AccessOperands.of(accesses[0])
        if any((other.array, other.indices) != (array, indices) for other in map(AccessOperands.of, accesses)):
            return False
        holds, param = self.invariance.holds_for, self.counter.param
        moving = [(index, stride) for index, stride in zip(indices, array.strides, strict=True) if not holds(index)]
        if len(moving) == 1 and moving[0][1].const != 0 and holds(array.data, *array.strides):
            line = along(moving[0][0], param)
            if line.step == 1 and (line.base is None or holds(line.base)):
                self.lines.append(line)
                return True
        # The lanes of one scatter write in order. Those of an atomic on one address would be combined first.
        in_loops = nodes_within(node for node in self.body.walk() if node.op == "loop")
        if len(accesses) > 1 or accesses[0].results or accesses[0] in in_loops:
            return False
        return not Uniformity(self.body, {param: 1}).uniform(*indices)

    def _spread(self, region: Region) -> None:
        for node in region.nodes:
            if node.op == "if" and node.args[0] not in self.late:
                for arm in node.regions:
                    self._spread(arm)
                    self.late.update(x for x, y in zip(node.results, arm.yields, strict=True) if y in self.late)
            elif node.op != "break_if":
                whole = list(nodes_within([node]))
                if not (self.tail.isdisjoint(whole) and self.late.isdisjoint(_read_by(whole))):
                    self.tail.update(whole)
                    self.late.update(result for inner in whole for result in inner.results)
                    self.late.update(param for inner in whole for each in inner.regions for param in each.params)

    def _find_needs(self, region: Region) -> None:
        for node in region.nodes:
            if node in self.tail:
                self._need(_read_by(list(nodes_within([node]))))
            elif node.op == "if" and self.has_tail(node):
                self._need(node.args)
                for arm in node.regions:
                    self._need([y for x, y in zip(node.results, arm.yields, strict=True) if x in self.late])
                    self._find_needs(arm)

    def has_tail(self, branch: Node) -> bool:
        return not (self.late.isdisjoint(branch.results) and self.tail.isdisjoint(nodes_within([branch])))

    def _need(self, values: Sequence[Value]) -> None:
        for value in values:
            node = value.node
            if node is None or value in self.late or self.invariance.holds_for(value):
                continue
            if node.op == "not" or (node.op == "add" and value.type.is_int and node.args[1].const is not None):
                self.repeated.add(node)
                self._need(node.args)
            else:
                self.kept[value] = None


def _read_by(nodes: Sequence[Node]) -> list[Value]:
    return [x for node in nodes for values in (node.args, *(each.yields for each in node.regions)) for x in values]


class _Vectoriser(Rewriter):
    def __init__(
        self,
        function: Function,
        memories: Mapping[Node, Memory],
        may_overlap: Callable[[Memory, Memory], bool],
        target: Target,
    ) -> None:
        super().__init__(function)
        self.distribute = functools.partial(_Distribution, memories=memories, may_overlap=may_overlap)
        self.target = target
        self.stays_scalar = False
        self.rows: dict[Value, SharedScalars] = {}

    def rewrite(self, node: Node, args: list[Value]) -> Sequence[Value]:
        if self.stays_scalar:
            return super().rewrite(node, args)
        if node.op == "loop" and (counter := _plain_counter(node)):
            with self.b.inside(Region()) as attempt:
                self.stays_scalar = True
                results, time = self.vectorised(node, args, self.distribute(node.regions[0], counter))
                self.stays_scalar = False
            if _LEAST_GAIN * time < cost.trips(node) * cost.scalar_time(node.regions[0]):
                self.b.region.nodes += attempt.nodes
                return results
        self.stays_scalar = node.op == "parallel"
        results = super().rewrite(node, args)
        self.stays_scalar = False
        return results

    def vectorised(self, loop: Node, initial: list[Value], parts: _Distribution) -> tuple[Sequence[Value], float]:
        """Gives the loop's results, and the nanoseconds that it takes by the model."""
        b, old, counter, location = self.b, loop.regions[0], parts.counter, self.b.location
        for node in parts.invariance.invariants:
            self.copy(node)
        has_tail = bool(parts.tail) or len(old.params) > 1
        self.rows = {value: SharedScalars.allocate(b, value.type, _RUN) for value in parts.kept}
        start, stop = self.get([counter.start, counter.stop])
        longest = b.const(U32, _RUN if has_tail else 1 << 30)
        for line in parts.lines:  # An index that starts below zero counts from the end, and may meet a later one.
            base = b.const(I32, 0) if line.base is None else self.get([line.base])[0]
            first = b.op("add", b.op("add", base, start), line.shift)
            longest = b.select(b.op("le", 0, first), longest, b.const(U32, 1))
        at = old.params.index(counter.param)
        with b.inside(Region([value.type for value in initial])) as body:
            self.bind(old.params, body.params)
            first = body.params[at]
            test = next(node for node in old.nodes if node.op == "break_if")
            b.break_if(b.op("not", b.op("lt", first, stop)), self.get(test.args[1:]))
            count = b.cast(b.op("min", b.cast(b.op("sub", stop, first), U32), longest), I32)
            with b.inside(Region([I32])) as head:
                self.copies[counter.param] = b.op("add", first, head.params[0])
                self.head(old, parts, head.params[0])
            b.location = location
            b.append("parallel", (count,), (), Trips(), (head,))
            vectors = math.ceil(cost.trips(loop) / self.target.lanes)
            time = _START + vectors * cost.vector_time(head, head.params, self.target)
            body.yields = [b.op("add", first, count)]
            if has_tail:

                def step(trip: Value, state: list[Value]) -> list[Value]:
                    self.bind(old.params, [*state[:at], b.op("add", first, trip), *state[at:]])
                    self.tail(old, parts, trip)
                    return self.get(old.yields[:at] + old.yields[at + 1 :])

                state = b.repeat(count, body.params[:at] + body.params[at + 1 :], step)
                time += _START + cost.trips(loop) * cost.scalar_time(body.nodes[-1].regions[0])
                body.yields = [*state[:at], *body.yields, *state[at:]]
        b.location = location
        return b.loop(initial, body, [result.type for result in loop.results]), time

    def copy(self, node: Node) -> None:
        self.b.location = node.location or self.b.location
        self.bind(node.results, self.rewrite(node, self.get(node.args)))

    def branch(self, node: Node, results: Sequence[Value], part: Callable[[Region], None]) -> None:
        """One part of an `if`, which gives some of its results."""

        def arm(region: Region) -> list[Value]:
            part(region)
            return self.get([region.yields[node.results.index(result)] for result in results])

        arms = (functools.partial(arm, region) for region in node.regions)
        self.bind(results, self.b.branch(self.get(node.args)[0], *arms))

    def head(self, region: Region, parts: _Distribution, trip: Value) -> None:
        for node in region.nodes:
            if node in parts.tail or node.op == "break_if" or node in parts.invariance.invariants:
                continue
            if node.op == "if":
                early = [result for result in node.results if result not in parts.late]
                self.branch(node, early, lambda arm: self.head(arm, parts, trip))
            else:
                self.copy(node)
            for result in filter(self.rows.__contains__, node.results):
                self.rows[result].write(self.b, trip, self.copies[result])

    def tail(self, region: Region, parts: _Distribution, trip: Value) -> None:
        for node in region.nodes:
            if node in parts.tail or node in parts.repeated:
                self.copy(node)
            elif node.op == "if" and parts.has_tail(node):
                late = [result for result in node.results if result in parts.late]
                self.branch(node, late, lambda arm: self.tail(arm, parts, trip))
            for result in filter(self.rows.__contains__, node.results):
                self.copies[result] = self.rows[result].read(self.b, trip)
