"""Register promotion of tiles: one whose element k is only ever touched by run k needs no shared memory.

    t = shared(256)                   t = registers(2 slots)
    parallel k: t[k] = a[k]      ->   each lane: t[slot] = a[lane + slot * width]

The other tiles get their offsets in shared memory here too.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

from treadle._core.ir import ACCESSES, I32, PTR, AccessOperands, Function, Node, Region, ScalarType, Value
from treadle._core.ir.blocks import reachable_nodes
from treadle._core.ir.primitives import define_lowered
from treadle._core.passes.analysis.races import Runs
from treadle._core.passes.blocks import reuse_shared_memory
from treadle._core.passes.rewriter import clone

_REDUCTION_BYTES = 32 * 8  # one value for each warp, at the start of shared memory
_ALIGNMENT = 16
# Of one tile in one thread. A larger one spills to local memory, which is better only than not fitting at all.
_MOST_REGISTER_BYTES, _MOST_SPILLED_BYTES = 256, 16 << 10
_SHARED_BYTES_OF_ANY_GPU = 64 << 10


class RegisterTile(NamedTuple):
    """Element k belongs to lane k % width, in slot k // width of one array for each scalar of the element."""

    slots: int
    components: dict[int, ScalarType]  # by their byte offset in the element

    @property
    def size(self) -> int:
        return self.slots * sum(max(type.size, 4) for type in self.components.values())


define_lowered("registers", 0, effect="read", rule=lambda x, y, attr: y == [PTR] and attr.slots > 0)


def in_registers(pointer: Value) -> bool:
    return pointer.node is not None and pointer.node.op == "registers"


def promote_to_registers(function: Function, width: int) -> Function:
    """The `shared` nodes of such tiles become `registers` nodes, whose attribute is a `RegisterTile`."""
    function = clone(function)
    candidates = _choose_registers(function.body, width)
    for node, tile in sorted(candidates.items(), key=lambda item: item[1].size):
        if tile.size <= _MOST_REGISTER_BYTES or (
            tile.size <= _MOST_SPILLED_BYTES
            and lay_out_shared_memory(reuse_shared_memory(function))[1] > _SHARED_BYTES_OF_ANY_GPU
        ):
            node.op, node.attr = "registers", tile
    return function


def lay_out_shared_memory(function: Function) -> tuple[dict[Node, int], int]:
    """The offset of each `shared` node, and the bytes that a block needs."""
    nodes, offsets = list(reachable_nodes(function)), {}
    size = _REDUCTION_BYTES * any(node.op == "parallel" and bool(node.results) for node in nodes)
    for node in nodes:
        if node.op == "shared":
            offsets[node] = size
            size += padded(node.attr)
    return offsets, size


def padded(size: int) -> int:
    return size + -size % _ALIGNMENT


def _choose_registers(body: Region, width: int) -> dict[Node, RegisterTile]:
    loops = [(node, Runs(node)) for node in body.walk() if node.op == "parallel"]
    loop_of = {inner: (loop, runs) for loop, runs in loops for inner in loop.regions[0].walk()}
    users: dict[Value, list[Node]] = defaultdict(list)
    for node in body.walk():
        for value in _operands(node):
            users[value].append(node)
    tiles = (node for node in body.walk() if node.op == "shared")
    return {tile: found for tile in tiles if (found := _as_register_tile(tile, users[tile.results[0]], loop_of, width))}


def _operands(node: Node) -> list[Value]:
    """What the generated code reads. The gradient pointer of an access is there for autodiff alone."""
    args = [node.args[0], *node.args[2:]] if node.op in ACCESSES else node.args
    return [*args, *(value for region in node.regions for value in region.yields)]


def _as_register_tile(
    tile: Node, users: Sequence[Node], loop_of: dict[Node, tuple[Node, Runs]], width: int
) -> RegisterTile | None:
    """A tile can stay in registers if run k of every parallel loop touches only its element k."""
    layouts = set()
    components: set[tuple[int, ScalarType]] = set()
    cleared: set[tuple[int, ScalarType]] = set()
    for node in users:
        is_access = node.op in ACCESSES and node.args[0].node is tile
        layout = _dense_layout(node, *loop_of[node]) if is_access and node in loop_of else None
        if layout is None:
            return None
        layouts.add(layout)
        type, offset = node.attr.type, node.args[2].const
        places = {(offset + k * type.size, type) for k in range(node.attr.count)}
        # Lockstep clears memory by the word, whatever it will hold.
        is_clearing = node.op == "store" and type is I32 and all(v.const == 0 for v in AccessOperands.of(node).values)
        (cleared if is_clearing else components).update(places)
    words = {offset for offset, type in components if type.size == I32.size}
    components |= {(offset, type) for offset, type in cleared if offset not in words}
    if len({size for _, size in layouts} - {None}) > 1 or not layouts:
        return None
    ordered = sorted(components, key=lambda component: component[0])
    ends = [offset for offset, _ in ordered[1:]] + [size for _, size in layouts if size is not None][:1]
    if any(offset + type.size > end for (offset, type), end in zip(ordered, ends, strict=False)):
        return None
    slots = -(-max(count for count, _ in layouts) // width)
    return RegisterTile(slots, dict(ordered)) if slots and ordered else None


def _dense_layout(access: Node, loop: Node, runs: Runs) -> tuple[int, int | None] | None:
    """If the access is to element k of a dense array in run k: the number of runs and the element size.

    The size is None where there is one run only, so that any size would do.
    """
    operands, counts, element = (
        AccessOperands.of(access),
        [count.const for count in loop.args],
        runs.own_element(access),
    )
    if element is None or element.terms or element.constant or None in (*counts, operands.offset.const):
        return None
    highest: dict[Value, int] = {param: count - 1 for param, count in zip(runs.params, counts, strict=True)}
    for index, extent in zip(operands.indices, operands.array.shape, strict=True) if access.attr.checked else ():
        if not 0 <= highest.get(index, -1 if index.const is None else int(index.const)) < (extent.const or 0):
            return None  # Registers have no index check.
    if min(counts, default=1) < 1:
        return None
    sizes = {step / math.prod(counts[k + 1 :]) for k, step in enumerate(element.steps) if counts[k] > 1}
    if len(sizes) > 1 or any(size < 1 or size % 1 for size in sizes):
        return None
    return math.prod(counts), int(sizes.pop()) if sizes else None
