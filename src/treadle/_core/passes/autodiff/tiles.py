"""Reverse mode over mutable memory, by saving what is overwritten: for what the threads of a block do together.

    t[i] = t[i] * t[i]   ->   saved[i] = t[i]; t[i] = t[i] * t[i]; ...; t[i] = saved[i]; dt[i] = 2 * t[i] * dt[i]

A tile is mutable memory, which the pointer from its `shared` node stands for. Its gradient is a second tile. Replay
writes to tiles; a node that overwrites one is preceded by a copy, which the reverse sweep puts back. All this is built
without regard to need, and goes again as dead code wherever nothing reads the tile.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import contextmanager
from copy import copy as shallow_copy
from typing import TYPE_CHECKING, NamedTuple

from treadle._core.ir import (
    ACCESSES,
    I32,
    I64,
    PTR,
    U8,
    Access,
    AccessOperands,
    ArrayView,
    Builder,
    Function,
    Node,
    ScalarType,
    Value,
)
from treadle._core.ir.blocks import pointer_root, shared_root, tile_of
from treadle._core.ir.nodes import nodes_within

if TYPE_CHECKING:
    from treadle._core.passes.autodiff.sweep import Sweep

WIDE_BARRIERS = ("grid_sync", "cluster_sync")  # the wider first
NOTHING = -0.0  # in the gradient of a tile. Unlike 0.0, adding it changes no number, so the addition folds away.


def reached_pointers(node: Node) -> list[Value]:
    """That of an access, or all that a snippet or its stand-in is given. A snippet may read and write through each."""
    if node.op in ("native", "call"):
        return [arg for arg in node.args if arg.type is PTR]
    return node.args[:1] if node.op in ACCESSES else []


def _tile_pointer(access: Node) -> Value | None:
    root = tile_of(access)
    return None if root is None else root.results[0]


def _tiles_of(node: Node) -> list[Value]:
    return [tile for pointer in reached_pointers(node) if (tile := private_memory(pointer)) is not None]


def tiles_touched(nodes: Iterable[Node]) -> set[Value]:
    return {tile for node in nodes_within(nodes) for tile in _tiles_of(node)}


def tile_size(tile: Value) -> int:
    """In bytes."""
    assert tile.node is not None
    return int(tile.node.attr)


def private_memory(pointer: Value) -> Value | None:
    """The tile that a pointer leads into, as `remove_dead_code` wants it: nobody sees a tile after the kernel."""
    root = shared_root(pointer)
    return None if root is None else root.results[0]


class TileForm(NamedTuple):
    """How to go over all of a tile. A loop fuses with the kernel's own only if it has their shape and type."""

    shape: tuple[int, ...]
    type: ScalarType
    length: int = 1  # scalars in an element

    @property
    def strides(self) -> list[int]:
        return [self.length * self.type.size * math.prod(self.shape[axis + 1 :]) for axis in range(len(self.shape))]

    def each(self, b: Builder, step: Callable[[Sequence[Value]], object]) -> None:
        b.parallel([b.const(I32, extent) for extent in self.shape], lambda *index: (step(index),)[:0])

    def access(self, b: Builder, data: Value, index: Sequence[Value], values: Sequence[Value] = ()) -> list[Value]:
        """A store if there are values, and otherwise a load."""
        shape, strides = (tuple(b.const(t, n) for n in ns) for t, ns in ((I32, self.shape), (I64, self.strides)))
        view = ArrayView(data, b.const(PTR, 0), shape, strides)
        access = Access("shared", len(shape), self.type, self.length, checked=False)
        operands = AccessOperands(view, b.const(I32, 0), tuple(index), tuple(values))
        return b.access("store" if values else "load", access, operands)


def tile_forms(function: Function) -> dict[Value, TileForm]:
    """For each tile, that of the first access which sees it as a whole, or else plain words."""
    forms: dict[Value, TileForm] = {}
    for node in function.body.walk():
        if (tile := _tile_pointer(node)) is not None and tile not in forms and node.attr.count:
            array = AccessOperands.of(node).array
            form = TileForm(tuple(extent.const or 0 for extent in array.shape), node.attr.type, node.attr.count)
            is_dense = bool(form.shape) and form.strides == [stride.const for stride in array.strides]
            if is_dense and form.shape[0] * form.strides[0] == tile_size(tile):
                forms[tile] = form
    for node in function.body.walk():
        if node.op == "shared":
            unit = U8 if node.attr % I32.size else I32
            forms.setdefault(node.results[0], TileForm((node.attr // unit.size,), unit))
    return forms


def _allocate(b: Builder, size: int) -> Value:
    return b.append("shared", (), (PTR,), size)[0]


class TileCopies:
    """Room for `slots` copies of some tiles."""

    def __init__(self, sweep: Sweep, tiles: Sequence[Value], slots: int = 1) -> None:
        self.b, self.tiles = sweep.b, tiles
        self._forms = sweep.analysis.tile_forms
        self._pointers = dict(zip(tiles, sweep.get(tiles), strict=True))
        self._copies = {tile: _allocate(self.b, slots * tile_size(tile)) for tile in tiles}

    def only(self, tiles: Sequence[Value]) -> TileCopies:
        """The same room, for some of the tiles."""
        part = shallow_copy(self)
        part.tiles = tiles
        return part

    def save(self, slot: Value | None = None) -> None:
        for tile in self.tiles:
            self._move(self._forms[tile], self._pointers[tile], self._in_slot(tile, slot))

    def restore(self, slot: Value | None = None) -> None:
        for tile in self.tiles:
            self._move(self._forms[tile], self._in_slot(tile, slot), self._pointers[tile])

    def _in_slot(self, tile: Value, slot: Value | None) -> Value:
        b = self.b
        return b.ptr_add(self._copies[tile], b.op("mul", b.cast(slot or b.const(I32, 0), I64), tile_size(tile)))

    def _move(self, form: TileForm, source: Value, target: Value) -> None:
        b = self.b
        form.each(b, lambda index: form.access(b, target, index, form.access(b, source, index)))


class Snapshots:
    """What the nodes of one region overwrite."""

    def __init__(self, sweep: Sweep) -> None:
        self.sweep = sweep
        self.untouched: set[Value] = set()  # tiles made in this region, which hold nothing yet
        self.copies: dict[Node, list[TileCopies]] = {}

    def before(self, node: Node) -> None:
        sweep = self.sweep
        if not sweep.analysis.has_tiles or sweep.tiles.parallel is not None:
            return
        if node.op == "shared":
            self.untouched.add(node.results[0])
        overwritten = [tile for tile in sweep.tiles.written_by(node) if tile not in self.untouched]
        self.copies[node] = [TileCopies(sweep, [tile]) for tile in overwritten]
        for copy in self.copies[node]:
            copy.save()
        self.untouched -= tiles_touched([node])

    def skip(self, node: Node) -> None:
        """Step back over a node that passes no gradient."""
        if self.sweep.analysis.has_tiles:
            reaches = {n.attr if n.op == "barrier" else None for n in nodes_within([node]) if n.primitive.waits}
            if reaches:
                self.sweep.b.append("barrier", (), (), next((wide for wide in WIDE_BARRIERS if wide in reaches), None))
        for copy in self.copies.get(node, ()):
            copy.restore()

    @contextmanager
    def undoing(self, node: Node) -> Iterator[None]:
        """Step back over a node, with each tile as its reversal expects it."""
        copies = self.copies.get(node, [])
        late = [copy for copy in copies if self.sweep.tiles.is_read_as_left(node, copy.tiles[0])]
        for copy in copies:
            if copy not in late:
                copy.restore()
        yield
        for copy in late:
            copy.restore()


class Tiles:
    def __init__(self, sweep: Sweep) -> None:
        self.sweep = sweep
        self.gradients: dict[Value, Value] = {}  # from a pointer of the forward function to one of the new
        self.parallel: Node | None = None  # the loop whose runs are being reversed; they leave tiles as they are
        # In a loop that `parallel.may_spoil_zeros`: whether the tiles that the run wrote gave it only zeros.
        self.is_idle: Value | None = None

    def allocate_gradient(self, node: Node) -> None:
        b = self.sweep.b
        pointer = self.gradients[node.results[0]] = _allocate(b, node.attr)
        form = self.sweep.analysis.tile_forms[node.results[0]]
        form.each(b, lambda index: form.access(b, pointer, index, [b.const(form.type, NOTHING)] * form.length))

    def note_seeds(self, seeds: Sequence[Value]) -> None:
        b = self.sweep.b
        for seed in seeds:
            self.is_idle = self.is_idle and b.op("and", self.is_idle, b.op("eq", seed, 0.0))

    def cleaned(self, adjoint: Value) -> Value:
        """Zero in an idle run. Where a second derivative may follow, only for a NaN, since a zero may have a slope."""
        b = self.sweep.b
        if self.is_idle is None or adjoint.const is not None:
            return adjoint
        is_dropped = self.is_idle
        if not self.sweep.analysis.is_final:
            is_dropped = b.op("and", is_dropped, b.op("ne", adjoint, adjoint))
        return b.select(is_dropped, b.zero(adjoint.type), adjoint)

    def gradient_pointer(self, pointer: Value) -> Value:
        if shared_root(pointer) is None:
            return self.sweep.b.const(PTR, 0)
        if pointer in self.gradients:
            return self.gradients[pointer]
        assert pointer.node is not None
        base, offset = pointer.node.args
        return self.sweep.b.ptr_add(self.gradient_pointer(base), self.sweep.get([offset])[0])

    def scratch(self, captured: Sequence[Value], kept: Collection[Value]) -> Callable[[Value], Value | None]:
        """`private_memory` for a function to which pointers into tiles are `captured`; only `kept` ones outlast it."""
        outer = dict(zip(self.sweep.get(captured), map(private_memory, captured), strict=True))
        outer = {param: tile for param, tile in outer.items() if tile not in kept}
        return lambda pointer: outer.get(pointer_root(pointer)) or private_memory(pointer)

    def _accesses(self, node: Node, tile: Value) -> tuple[list[Node], list[Node]]:
        """The reads and the writes."""
        accesses = [inner for inner in nodes_within([node]) if _tile_pointer(inner) is tile]
        return [a for a in accesses if a.op == "load"], [a for a in accesses if a.op != "load"]

    def written_by(self, node: Node) -> list[Value]:
        """The tiles from outside a node that its replay changes."""
        if self.parallel is not None or not self.sweep.analysis.has_tiles:
            return []
        nodes = [inner for inner in nodes_within([node]) if inner not in self.sweep.analysis.ordering.backward_only]
        own = {inner.results[0] for inner in nodes if inner.op == "shared"}
        written = dict.fromkeys(tile for inner in nodes if inner.op != "load" for tile in _tiles_of(inner))
        return [tile for tile in written if tile not in own]

    def is_read_as_left(self, node: Node, tile: Value) -> bool:
        """Whether the reversal of a node wants a tile as the node left it, and not as the node found it."""
        if node.op == "atomic":
            return node.attr.operation in ("min", "max")
        if node.op != "parallel":
            return node.op == "scope" and node.attr.has_adjoint
        reads, writes = self._accesses(node, tile)
        may_follow = self.sweep.analysis.ordering.may_follow
        return not any(may_follow(read, write, node) for read in reads for write in writes)

    def refusal(self, access: Node) -> str:
        """Why an access in the current parallel loop cannot be repeated, if it cannot."""
        loop, tile = self.parallel, _tile_pointer(access)
        assert loop is not None and tile is not None
        if access.op == "atomic":
            return "the gradient depends on the result of an atomic operation on a tile"
        may_follow = self.sweep.analysis.ordering.may_follow
        if self.is_read_as_left(loop, tile) or not any(
            may_follow(w, access, loop) for w in self._accesses(loop, tile)[1]
        ):
            return ""
        return "the gradient depends on an element that this tile operation overwrites; give it a separate output tile"
