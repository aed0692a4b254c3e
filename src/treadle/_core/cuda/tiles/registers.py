"""Register promotion and layout inference. A tile whose element k is only touched by run k needs no shared memory.

    t = shared(256)                   t = registers(layout)
    parallel k: t[k] = a[k]      ->   parallel k in layout: t[k] = a[k]

A loop and the register tiles that it touches must have one layout, so the two form connected groups. A product fixes
its group's. So does a loop that uses a lane's own values, since each element must then be in the lane that owns it.
Where those conflict, the products' results go through shared memory. Other groups suit their copies.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from treadle._core.cuda.tiles.allocation import shared_bytes
from treadle._core.cuda.tiles.copies import Copies
from treadle._core.cuda.tiles.layouts import Layout, cyclic
from treadle._core.cuda.tiles.nodes import BlockTarget, RegisterTile, placed
from treadle._core.cuda.tiles.product_plans import MOST_SUM_BYTES, plan_product
from treadle._core.ir import ACCESSES, I32, AccessOperands, Function, Node, Region, ScalarType, Value
from treadle._core.passes.analysis.races import Runs
from treadle._core.passes.blocks.variance import Variance, free_values
from treadle._core.passes.rewriter import clone

# Of one tile in one thread. A larger one spills to local memory, which is better only than not fitting at all.
_MOST_REGISTER_BYTES, _MOST_SPILLED_BYTES = 256, 16 << 10
_SHARED_BYTES_OF_ANY_GPU = 64 << 10
_MOST_JAMMED_NODES = 600


class _Candidate(NamedTuple):
    size: int  # in elements
    components: dict[int, ScalarType]
    loops: list[Node]

    def bytes_in_lane(self, width: int) -> int:
        return -(-self.size // width) * sum(max(type.size, 4) for type in self.components.values())


def promote_to_registers(function: Function, target: BlockTarget) -> Function:
    """Such tiles' `shared` nodes become `registers` nodes. Their loops, and those with wide copies, get a layout."""
    function = clone(function)
    inference = _Inference(function, target)
    inference.settle_conflicts()
    inference.keep_within_registers()
    for loops, tiles in inference.groups():
        inference.place(loops, tiles)
    return function


def _runs(loop: Node) -> int:
    return math.prod(max(count.const or 0, 0) for count in loop.args)


class _Inference:
    def __init__(self, function: Function, target: BlockTarget) -> None:
        self.function, self.target = function, target
        self.loops = [node for node in function.body.walk() if node.op == "parallel" and _runs(node)]
        self.plans = {loop: plan for loop in self.loops if loop.attr.product and (plan := plan_product(loop, target))}
        self.tiles = _find_candidates(function.body, self.loops)
        variance = Variance(function, target.width)
        self.tied_to_owners = {
            loop
            for loop in self.loops
            if (loop.attr.owned and variance.varies(*free_values([loop])))
            or any(node.primitive.opaque for node in loop.regions[0].walk())
        }

    def groups(self) -> Iterator[tuple[list[Node], list[Node]]]:
        """The loops and the tiles of each."""
        touched = defaultdict(list)
        for tile, candidate in self.tiles.items():
            for loop in candidate.loops:
                touched[loop].append(tile)
        seen: set[Node] = set()
        for first in self.loops:
            if first not in seen:
                loops, tiles = [first], []
                seen.add(first)
                for tile in (tile for loop in loops for tile in touched[loop] if tile not in seen):
                    tiles.append(tile)
                    loops += [loop for loop in self.tiles[tile].loops if loop not in seen]
                    seen.update((tile, *self.tiles[tile].loops))
                yield loops, tiles

    def is_summed_into(self, tile: Node) -> bool:
        return any(loop in self.plans for loop in self.tiles[tile].loops)

    def settle_conflicts(self) -> None:
        for loops, tiles in list(self.groups()):
            plans = [self.plans[loop] for loop in loops if loop in self.plans]
            agree = all(plan.is_exact and plan.layout == plans[0].layout for plan in plans)
            if plans and not (
                agree and self.tied_to_owners.isdisjoint(loops) and max(map(_runs, loops)) <= plans[0].layout.size
            ):
                for tile in filter(self.is_summed_into, tiles):
                    del self.tiles[tile]

    def keep_within_registers(self) -> None:
        sizes = {tile: candidate.bytes_in_lane(self.target.width) for tile, candidate in self.tiles.items()}
        kept: set[Node] = set()
        for tile in sorted(sizes, key=sizes.__getitem__):
            if sizes[tile] <= (MOST_SUM_BYTES if self.is_summed_into(tile) else _MOST_REGISTER_BYTES) or (
                sizes[tile] <= _MOST_SPILLED_BYTES and shared_bytes(self.function, kept) > _SHARED_BYTES_OF_ANY_GPU
            ):
                kept.add(tile)
            else:
                del self.tiles[tile]

    def place(self, loops: list[Node], tiles: list[Node]) -> None:
        fixed = next((self.plans[loop].layout for loop in loops if loop in self.plans), None)
        is_free = self.target.widens and not fixed and self.tied_to_owners.isdisjoint(loops)
        vector = self.choose_vector(loops) if is_free else None
        if not (tiles or vector):
            return

        def layout(size: int) -> Layout:
            return fixed or cyclic(size, self.target.width, vector or 1)

        for loop in loops:
            loop.attr = placed(loop)._replace(layout=layout(_runs(loop)), owned=loop in self.tied_to_owners)
        for tile in tiles:
            size, components, _ = self.tiles[tile]
            tile.op, tile.attr = "registers", RegisterTile(layout(size), components)
            note = f"tile of {size} in registers, {layout(size).slot_count} for each thread: {layout(size).name}"
            self.target.notes.extend([(tile.location, note)] * (size > 1))

    def choose_vector(self, loops: list[Node]) -> int | None:
        """None if no copy can be wide. Other accesses to arrays coalesce only if lanes take single elements."""
        copies = [Copies(loop) for loop in loops]
        vector = max(each.best_vector for each in copies) if all(each.are_all for each in copies) else 1
        vector = math.gcd(vector, *(loop.args[-1].const for loop in loops))
        largest = max(sum(1 for _ in loop.regions[0].walk()) for loop in loops)
        may_idle = len(loops) == 1 and copies[0].only_fill_shared_memory
        while vector > 1 and (
            vector * largest > _MOST_JAMMED_NODES
            or (not may_idle and vector * self.target.width > max(map(_runs, loops)))
        ):
            vector //= 2
        return vector if any(each.gain_from(vector) for each in copies) else None


def _find_candidates(body: Region, loops: Sequence[Node]) -> dict[Node, _Candidate]:
    loop_of = {inner: (loop, runs) for loop in loops for runs in [Runs(loop)] for inner in loop.regions[0].walk()}
    users: dict[Value, list[Node]] = defaultdict(list)
    for node in body.walk():
        for value in _operands(node):
            users[value].append(node)
    tiles = (node for node in body.walk() if node.op == "shared")
    return {tile: found for tile in tiles if (found := _as_candidate(tile, users[tile.results[0]], loop_of))}


def _operands(node: Node) -> list[Value]:
    """What the generated code reads. The gradient pointer of an access is there for autodiff alone."""
    args = [node.args[0], *node.args[2:]] if node.op in ACCESSES else node.args
    return [*args, *(value for region in node.regions for value in region.yields)]


def _as_candidate(tile: Node, users: Sequence[Node], loop_of: dict[Node, tuple[Node, Runs]]) -> _Candidate | None:
    """A tile can stay in registers if run k of every parallel loop touches only its element k."""
    forms = set()
    components: set[tuple[int, ScalarType]] = set()
    cleared: set[tuple[int, ScalarType]] = set()
    for node in users:
        is_access = node.op in ACCESSES and node.args[0].node is tile
        form = _dense_form(node, *loop_of[node]) if is_access and node in loop_of else None
        if form is None:
            return None
        forms.add(form)
        type, offset = node.attr.type, node.args[2].const
        places = {(offset + k * type.size, type) for k in range(node.attr.count)}
        # Lockstep clears memory by the word, whatever it will hold.
        is_clearing = node.op == "store" and type is I32 and all(v.const == 0 for v in AccessOperands.of(node).values)
        (cleared if is_clearing else components).update(places)
    words = {offset for offset, type in components if type.size == I32.size}
    components |= {(offset, type) for offset, type in cleared if offset not in words}
    if len({size for _, size in forms} - {None}) > 1 or not forms:
        return None
    ordered = sorted(components, key=lambda component: component[0])
    ends = [offset for offset, _ in ordered[1:]] + [size for _, size in forms if size is not None][:1]
    if any(offset + type.size > end for (offset, type), end in zip(ordered, ends, strict=False)):
        return None
    loops = list(dict.fromkeys(loop_of[node][0] for node in users))
    return _Candidate(max(count for count, _ in forms), dict(ordered), loops) if ordered else None


def _dense_form(access: Node, loop: Node, runs: Runs) -> tuple[int, int | None] | None:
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
