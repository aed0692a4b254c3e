"""Software pipelining: a loop's tiles are loaded some trips ahead, by asynchronous copies into a ring of buffers.

    for k:                        load(0, ring[0]); commit; load(1, ring[1]); commit
        t = load(k)        ->     for k:
        use(t)                        wait for all but the last group; barrier
                                      load(k + 2, ring[(k + 2) % 3]); commit
                                      use(ring[k % 3])

The one barrier both shows trip k's tile to all lanes, and keeps the load off the buffer that trip k - 1 was using.
Only trips that will be made are loaded, and only from arrays that the loop cannot change.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from treadle._core.cuda.tiles.addresses import recompute
from treadle._core.cuda.tiles.allocation import padded, shared_bytes
from treadle._core.cuda.tiles.copies import Copies, is_in_array
from treadle._core.cuda.tiles.distribution import has_wide_copies
from treadle._core.cuda.tiles.nodes import AMPERE, BlockTarget, placed
from treadle._core.cuda.wide import Wide
from treadle._core.ir import ACCESSES, I32, I64, PTR, AccessOperands, Builder, Function, Node, Region, Value
from treadle._core.ir.blocks import pointer_root, shared_root
from treadle._core.ir.nodes import nodes_within
from treadle._core.passes.analysis.counted_loops import Counter, find_counter
from treadle._core.passes.analysis.effects import count_uses
from treadle._core.passes.analysis.invariance import defined_in, follows_from
from treadle._core.passes.blocks.footprint import escaped_roots
from treadle._core.passes.blocks.variance import free_values
from treadle._core.passes.rewriter import Rewriter

_STAGES = (3, 2)  # the first that fits


class _Pipeline(NamedTuple):
    counter: Counter
    loads: list[Node]
    tiles: list[Node]


def pipeline_loads(function: Function, target: BlockTarget) -> Function:
    loops = (node for node in function.body.walk() if node.op == "loop" and target.arch >= AMPERE)
    escaped = escaped_roots(function)
    constants = {pointer for pointer, known in target.arrays_of(function).items() if known.constant}
    pipelines = {loop: found for loop in loops if (found := _find_pipeline(loop, escaped, constants, target))}
    for stages in _STAGES if pipelines else ():
        result = _Pipeliner(function, pipelines, stages).run()
        if shared_bytes(result) <= target.shared_bytes:
            target.notes.extend([(loop.location, f"loads are pipelined in {stages} stages") for loop in pipelines])
            return result
    return function


def _may_change_arrays(node: Node) -> bool:
    """Or let other blocks' changes be seen."""
    if node.op in ACCESSES:
        return node.op != "load" and is_in_array(node)
    return node.attr is not None if node.op == "barrier" else node.primitive.writes


def _find_pipeline(
    loop: Node, escaped: set[Node | None], constants: set[Value], target: BlockTarget
) -> _Pipeline | None:
    body, counter = loop.regions[0], find_counter(loop)
    if not any(node.op == "parallel" for node in body.nodes):
        return None
    breaks = [position for position, node in enumerate(body.nodes) if node.op == "break_if"]
    if len(breaks) != 1 or counter is None or counter.step < 0 or counter.param.type is not I32 or counter.trips == 1:
        return None
    inner, pipeline = defined_in(body), _Pipeline(counter, [], [])
    untouched: set[Node | None] = set()
    only_reads = not any(map(_may_change_arrays, body.walk()))
    for node in body.nodes[breaks[0] :]:
        tiles = list(dict.fromkeys(shared_root(x.args[0]) for x in nodes_within([node]) if x.op in ACCESSES))
        if node.op == "shared" and node not in escaped:
            untouched.add(node)
        elif node.op == "parallel" and placed(node).layout and untouched.issuperset(filter(None, tiles)):
            copies, filled = Copies(node), list(filter(None, tiles))
            known = {counter.param, *(tile.results[0] for tile in filled)}
            is_foreseen = all(follows_from(value, known, inner) for value in free_values([node]))
            is_foreseen &= only_reads or all(pointer_root(load.args[0]) in constants for load in copies.accesses)
            if is_foreseen and copies.only_fill_shared_memory and has_wide_copies(node, copies, target):
                pipeline.loads.append(node)
                pipeline.tiles.extend(filled)
        untouched.difference_update(tiles)
    return pipeline if pipeline.loads else None


class _Pipeliner(Rewriter):
    def __init__(self, function: Function, pipelines: dict[Node, _Pipeline], stages: int) -> None:
        super().__init__(function)
        self.pipelines, self.stages = pipelines, stages

    def rewrite(self, node: Node, args: list[Value]) -> Sequence[Value]:
        return self.pipeline(node, args) if node in self.pipelines else super().rewrite(node, args)

    def pipeline(self, loop: Node, initial: list[Value]) -> Sequence[Value]:
        b, old, location, ahead = self.b, loop.regions[0], self.b.location, self.stages - 1
        (counter, loads, tiles), inner = self.pipelines[loop], defined_in(old)
        rings = {}
        for tile in tiles:
            b.location = tile.location
            (rings[tile],) = b.append("shared", (), (PTR,), self.stages * padded(tile.attr))
        b.location = location

        def buffer(tile: Node, stage: Value) -> Value:
            return b.ptr_add(rings[tile], b.op("mul", b.cast(stage, I64), padded(tile.attr)))

        def load(now: Value, trips: Value, stage: Value) -> list[Value]:
            """For the trip that comes that many after `now`."""
            later = b.op("add", b.cast(now, I64), b.op("mul", b.cast(trips, I64), counter.step))

            def start() -> list[Value]:
                known = {counter.param: b.cast(later, I32)} | {tile.results[0]: buffer(tile, stage) for tile in tiles}
                present, self.copies = self.copies, dict(self.copies)
                for node in loads:
                    b.location, free = node.location, free_values([node])
                    self.bind(free, [recompute(self, value, known, inner) for value in free])
                    self.rewrite(node, self.get(node.args))
                    b.region.nodes[-1].attr = node.attr._replace(is_ahead=True)
                self.copies, b.location = present, location
                return []

            b.branch(b.op("lt", later, b.cast(self.get([counter.stop])[0], I64)), start)
            return b.append("commit_copies", (), ())

        b.repeat(b.const(I32, ahead), (), lambda n, _: load(self.get([counter.start])[0], n, n))
        with b.inside(Region([*(param.type for param in old.params), I32, I32])) as body:
            *state, stage, previous = body.params
            self.bind(old.params, state)
            for node in old.nodes:
                b.location = node.location or location
                if node in tiles:
                    self.bind(node.results, [buffer(node, stage)])
                elif node not in loads:
                    self.bind(node.results, self.rewrite(node, self.get(node.args)))
                if node.op == "break_if":
                    b.append("wait_for_copies", (), (), ahead - 1)
                    b.append("barrier", (), ())
                    load(self.get([counter.param])[0], b.const(I32, ahead), previous)
            following = b.select(b.op("eq", stage, ahead), b.const(I32, 0), b.op("add", stage, 1))
            body.yields = [*self.get(old.yields), following, stage]
        b.location = location
        return b.loop([*initial, b.const(I32, 0), b.const(I32, ahead)], body, [result.type for result in loop.results])


def copy_asynchronously(function: Function) -> Function:
    """In the loads that run ahead, a wide load that is only stored becomes `copy_async`. No analysis follows that."""
    loops = [node for node in function.body.walk() if node.op == "parallel" and placed(node).is_ahead]
    uses, pairs = count_uses(function) if loops else {}, {}
    for store in (node for node in nodes_within(loops) if node.op == "store" and type(node.attr) is Wide):
        values = list(AccessOperands.of(store).values)
        load = values[0].node
        is_whole = load is not None and type(load.attr) is Wide and load.results == values
        if load and is_whole and all(uses[value] == 1 for value in values) and len(values) * values[0].type.size >= 4:
            pairs[store] = load
    return _Copier(function, pairs).run() if pairs else function


def _address(b: Builder, access: Node) -> Value:
    array, offset, indices, _ = AccessOperands.of(access)
    pointer = array.data
    for index, stride in zip(indices, array.strides, strict=True):
        pointer = b.ptr_add(pointer, b.op("mul", b.cast(index, I64), stride))
    return b.ptr_add(pointer, b.cast(offset, I64))


class _Copier(Rewriter):
    def __init__(self, function: Function, pairs: dict[Node, Node]) -> None:
        super().__init__(function)
        self.pairs, self.loads = pairs, set(pairs.values())

    def rewrite(self, node: Node, args: list[Value]) -> Sequence[Value]:
        b = self.b
        if node in self.loads:
            return [b.undefined(result.type) for result in node.results]
        if node not in self.pairs:
            return super().rewrite(node, args)
        ends = [_address(b, Node(x.op, self.get(x.args), (), x.attr)) for x in (node, self.pairs[node])]
        return b.append("copy_async", ends, (), node.attr.count * node.attr.type.size)
