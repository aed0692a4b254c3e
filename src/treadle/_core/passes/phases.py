"""A coroutine transform: a kernel stops at each `grid_sync`, and resumes when it is launched again.

    before              if progress == 0: before; save; progress = -1
    grid_sync    ->     if progress == 1: restore; progress = 0
    after               if progress == 0: after

Each thread has a *progress*: 0 while it runs, k while it looks for the k-th `grid_sync` to resume at, and -k once it
has stopped there. The code between them, in *stretches*, runs only at 0. Values pass between stretches through memory.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from functools import reduce
from typing import NamedTuple

from treadle._core.errors import WarpCodegenError
from treadle._core.ir import (
    BOOL,
    I32,
    I64,
    PTR,
    Access,
    AccessOperands,
    ArrayView,
    BufferType,
    Function,
    Location,
    Node,
    Region,
    ScalarType,
    Value,
)
from treadle._core.ir.blocks import block_id, lane_id, shared_root
from treadle._core.ir.grid import is_grid_sync
from treadle._core.ir.nodes import nodes_within
from treadle._core.passes.blocks.variance import free_values
from treadle._core.passes.rewriter import Rewriter

FINISHED = 2**31 - 1  # the progress of a thread that has ended


class Phased(NamedTuple):
    """The state is `state_bytes` times the capacity. It starts with an int32 progress for each thread, at first 0."""

    function: Function
    state_bytes: int


def split_into_phases(function: Function, width: int, state: Value, capacity: Value) -> Phased:
    """Takes a kernel's function in normal form, two of whose parameters give the state.

    The capacity is an int64 multiple of 8 that is at least the number of threads.
    """
    _refuse_kept_tiles(function)
    # The first run only finds the values that a later stretch reads.
    trial = _Splitter(function, width, state, capacity, set())
    trial.run()
    splitter = _Splitter(function, width, state, capacity, trial.fetched)
    return Phased(splitter.run(), splitter.state_bytes)


def _kept_tile(kernel: str, sync: Location | None, use: Location | None) -> WarpCodegenError:
    lines = f" (lines {sync.line} and {use.line} of {use.file})" if sync and use else ""
    return WarpCodegenError(
        f"kernel '{kernel}' uses a tile from before wp.grid_sync() after it{lines}, which the CPU cannot do; "
        "store the tile in an array and load it again"
    )


def _refuse_kept_tiles(function: Function) -> None:
    def visit(region: Region, lost: dict[Node, Node], made: list[Node]) -> dict[Node, Node]:
        """`lost` has the tiles that a `grid_sync` may have come after, with that node."""
        for node in region.nodes:
            for tile in map(shared_root, node.args):
                if tile is not None and tile in lost:
                    raise _kept_tile(function.name, lost[tile].location, node.location)
            if is_grid_sync(node):
                lost = dict.fromkeys(made, node)
            elif node.op == "shared":
                made = [*made, node]
                lost = {tile: sync for tile, sync in lost.items() if tile is not node}
            elif node.op == "if":
                lost = visit(node.regions[0], lost, made) | visit(node.regions[1], lost, made)
            elif node.regions:
                after = visit(node.regions[0], lost, made)
                lost = after if after == lost else visit(node.regions[0], after, made)
        return lost

    visit(function.body, {}, [])


class _Splitter(Rewriter):
    def __init__(self, function: Function, width: int, state: Value, capacity: Value, kept: set[Value]) -> None:
        super().__init__(function)
        b = self.b
        self.parameters = dict(self.copies)
        self.state, self.capacity = self.get([state, capacity])
        self.thread = b.op("add", b.op("mul", b.cast(block_id(b), I32), width), lane_id(b))
        self.numbers = {node: k for k, node in enumerate(filter(is_grid_sync, function.body.walk()), 1)}
        self.kept = kept
        self.fetched: set[Value] = set()
        self.homes: dict[Value, int] = {}  # the bytes for each thread that come before a value's own
        self.state_bytes = I32.size
        self.recomputable: dict[Value, bool] = {}
        # Stretches share these tiles, although never across a `grid_sync`.
        tiles = [node for node in function.body.walk() if node.op == "shared" and node.results[0] in kept]
        self.parameters.update((tile.results[0], b.rebuild(tile, ())[0]) for tile in tiles)

    def run(self) -> Function:
        b = self.b
        progress = self.access("load", 0, I32)[0]
        if any(node.op == "retire" for node in self.function.body.walk()):
            b.branch(b.op("eq", progress, FINISHED), lambda: b.append("retire", (), ()))
        progress = self.region(self.function.body, progress, (), ())
        self.access("store", 0, I32, b.select(b.op("lt", progress, 0), b.op("neg", progress), b.const(I32, FINISHED)))
        return b.finish(self.function.name)

    # Values

    def access(self, op: str, home: int, type: ScalarType, *values: Value, row: Value | None = None) -> list[Value]:
        b = self.b
        start = b.const(I64, home) if row is None else b.op("add", b.op("mul", b.cast(row, I64), type.size), home)
        data = b.ptr_add(self.state, b.op("mul", self.capacity, start))
        view = ArrayView(data, b.const(PTR, 0), (b.cast(self.capacity, I32),), (b.const(I64, type.size),))
        operands = AccessOperands(view, b.const(I32, 0), (self.thread,), values)
        return b.access(op, Access("state", 1, type, 1, checked=False), operands)

    def home(self, value: Value) -> int:
        if value not in self.homes:
            type, self.homes[value] = value.type, self.state_bytes
            self.state_bytes += type.length * type.element.size if isinstance(type, BufferType) else type.size
        return self.homes[value]

    def keep(self, old: Value, new: Value) -> None:
        b, type = self.b, old.type
        if old not in self.kept or old in self.parameters:
            return
        if isinstance(type, BufferType):
            home = self.home(old)
            b.repeat(
                b.const(I32, type.length),
                (),
                lambda k, _: self.access("store", home, type.element, b.buffer_extract(new, k), row=k),
            )
        else:
            self.access("store", self.home(old), type, new)

    def is_recomputable(self, value: Value) -> bool:
        if value not in self.recomputable:
            node = value.node
            self.recomputable[value] = (value.const is not None or value in self.parameters) or (
                node is not None and node.primitive.effect == "pure" and all(map(self.is_recomputable, node.args))
            )
        return self.recomputable[value]

    def fetch(self, value: Value) -> Value:
        b, node, type = self.b, value.node, value.type
        if value.const is not None:
            return self.constant(value)
        if value in self.parameters:
            self.fetched.add(value)
            return self.parameters[value]
        if node is not None and (self.is_recomputable(value) or (node.op == "ptr_add" and shared_root(value))):
            return b.rebuild(node, self.fetch_all(node.args))[0]
        self.fetched.add(value)
        home = self.home(value)
        if not isinstance(type, BufferType):
            return self.access("load", home, type)[0]

        def read(k: Value, buffers: list[Value]) -> list[Value]:
            return [b.buffer_insert(buffers[0], k, self.access("load", home, type.element, row=k)[0])]

        return b.repeat(b.const(I32, type.length), [b.zero(type)], read)[0]

    def fetch_all(self, values: Sequence[Value]) -> list[Value]:
        for value in values:
            if value not in self.copies:
                self.copies[value] = self.fetch(value)
        return self.get(values)

    def only_if(self, condition: Value, then: Callable[[], list[Value]], *otherwise: Value) -> list[Value]:
        self.copies = {}  # Whatever `then` uses, it fetches.
        return self.b.branch(condition, then, lambda: otherwise)

    def move(self, condition: Value, targets: Sequence[Value], sources: Sequence[Value]) -> None:
        def build() -> list[Value]:
            for target, value in zip(targets, self.fetch_all(sources), strict=True):
                self.keep(target, value)
            return []

        if targets:
            self.only_if(condition, build)

    # Control flow

    def syncs_within(self, nodes: Sequence[Node]) -> list[int]:
        return [self.numbers[node] for node in nodes_within(nodes) if node in self.numbers]

    def is_one_of(self, progress: Value, numbers: Sequence[int]) -> Value:
        b = self.b
        return reduce(lambda x, y: b.op("or", x, y), (b.op("eq", progress, k) for k in numbers), b.const(BOOL, False))

    def runs(self, progress: Value) -> Value:
        return self.b.op("eq", progress, 0)

    def region(self, region: Region, progress: Value, targets: Sequence[Value], results: Sequence[Value]) -> Value:
        """Gives the progress after it. Its yields go to `targets`, and what it breaks with to `results`."""
        b = self.b
        for is_cut, nodes in itertools.groupby(
            region.nodes, lambda n: n.op == "break_if" or bool(self.syncs_within([n]))
        ):
            if not is_cut:
                self.stretch(list(nodes), progress)
                continue
            for node in nodes:
                b.location = node.location
                if node.op == "break_if":
                    leaves = self.condition(node, progress, b.const(BOOL, False))
                    self.move(leaves, results, node.args[1:])
                    b.break_if(leaves, [progress])
                else:
                    progress = {"if": self.branch, "loop": self.loop, "barrier": self.sync}[node.op](node, progress)
        self.move(self.runs(progress), targets, region.yields)
        return progress

    def stretch(self, nodes: Sequence[Node], progress: Value) -> None:
        def build() -> list[Value]:
            self.fetch_all(free_values(nodes))
            for node in nodes:
                self.b.location = node.location
                if node.op == "shared" and node.results[0] in self.kept:
                    self.fetch_all(node.results)
                    continue
                self.bind(node.results, self.rewrite(node, self.get(node.args)))
                for result in node.results:
                    self.keep(result, self.copies[result])
            return []

        self.only_if(self.runs(progress), build)

    def condition(self, node: Node, progress: Value, otherwise: Value) -> Value:
        return self.only_if(self.runs(progress), lambda: self.fetch_all(node.args[:1]), otherwise)[0]

    def sync(self, node: Node, progress: Value) -> Value:
        b, number = self.b, self.numbers[node]
        resumed = b.select(b.op("eq", progress, number), b.const(I32, 0), progress)
        return b.select(self.runs(progress), b.const(I32, -number), resumed)

    def branch(self, node: Node, progress: Value) -> Value:
        then, otherwise = node.regions
        return self.b.branch(
            self.condition(node, progress, self.is_one_of(progress, self.syncs_within(then.nodes))),
            lambda: [self.region(then, progress, node.results, ())],
            lambda: [self.region(otherwise, progress, node.results, ())],
        )[0]

    def loop(self, node: Node, progress: Value) -> Value:
        b, old = self.b, node.regions[0]
        self.move(self.runs(progress), old.params, node.args)
        with b.inside(Region([I32])) as body:
            b.break_if(b.op("not", self.is_one_of(body.params[0], [0, *self.syncs_within([node])])), body.params)
            body.yields = [self.region(old, body.params[0], old.params, node.results)]
        return b.loop([progress], body, [I32])[0]
