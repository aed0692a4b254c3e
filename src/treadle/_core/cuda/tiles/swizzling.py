"""Swizzling: permutes each 128 bytes of a tile by an exclusive or, so that a warp's accesses fall into different banks.

    t[i, j] at 128 * i + 4 * j   ->   at 128 * i + 4 * (j ^ i)         a column now lies in all 32 banks

It takes no more memory, and holds for any view of the tile. To choose one, the addresses of the first warp are worked
out for each access, with zero for all that is unknown, and the conflicts are counted. A bad guess only costs time.
"""

from __future__ import annotations

import functools
import math
from collections import Counter, defaultdict
from collections.abc import Sequence
from typing import NamedTuple

from treadle._core.cuda.facts import WIDEST
from treadle._core.cuda.tiles.addresses import offset_in_tile
from treadle._core.cuda.tiles.nodes import BlockTarget, Matrices, access_at, placed
from treadle._core.cuda.wide import Wide
from treadle._core.ir import I32, Access, AccessOperands, Function, Node, Region, Value
from treadle._core.ir.blocks import pointer_root, tile_of
from treadle._core.ir.warps import WARP
from treadle._core.passes.analysis.counted_loops import find_counter
from treadle._core.passes.blocks.footprint import escaped_roots
from treadle._core.passes.rewriter import Rewriter

_BANK_BYTES, _LINE = 4, 128
_GUESSED_TRIPS = 16
_COST_OF_ADDRESS = 0.25  # beside one turn of the banks


class Swizzle(NamedTuple):
    """Units of this many bytes stay whole. They change places within their line, by the number of their row."""

    unit: int
    row: int

    @property
    def shift(self) -> int:
        return (self.row // self.unit).bit_length() - 1

    @property
    def period(self) -> int:
        return self.row * _LINE // self.unit

    def moved(self, offset: int) -> int:
        return offset ^ (offset >> self.shift & (_LINE - self.unit))


_SWIZZLES = [Swizzle(unit, _LINE << n) for unit in (16, 32, 8, 4) for n in range(5)]


class _Request(NamedTuple):
    """One access of the first warp."""

    offsets: tuple[int, ...]
    size: int  # of each lane's part
    widest: int  # of the instructions that it may take
    narrowest: int


def swizzle_tiles(function: Function, target: BlockTarget) -> Function:
    survey = _Survey(function, target)
    swizzles = {}
    for tile, requests in survey.requests.items():
        if (
            tile not in survey.fixed
            and (tile.attr.end - tile.attr.start) % _LINE == 0
            and (swizzle := _choose(requests))
        ):
            swizzles[tile] = swizzle
            target.notes.append((tile.location, f"swizzled in units of {swizzle.unit} bytes against bank conflicts"))
    return _Swizzler(function, swizzles).run() if swizzles else function


@functools.lru_cache(maxsize=4096)
def _turns(request: _Request, swizzle: Swizzle | None) -> int:
    """How often the banks have to answer. Wide accesses are served for a half or a quarter of the warp at a time."""
    piece = min(request.widest, swizzle.unit) if swizzle else request.widest
    offsets = [swizzle.moved(offset) for offset in request.offsets] if swizzle else request.offsets
    together, turns = _LINE // max(piece, _BANK_BYTES), 0
    for first in range(0, len(offsets), together):
        words = {offset // _BANK_BYTES for offset in offsets[first : first + together]}
        turns += max(Counter(word % WARP for word in words).values())
    return turns * (request.size // piece)


def _choose(requests: Counter[_Request]) -> Swizzle | None:
    def cost(swizzle: Swizzle | None) -> float:
        extra = _COST_OF_ADDRESS if swizzle else 0
        return sum(times * (_turns(request, swizzle) + extra) for request, times in requests.items())

    if all(_turns(request, None) <= max(request.size // _BANK_BYTES, 1) for request in requests):
        return None
    narrowest = max(request.narrowest for request in requests)
    return min([None, *(swizzle for swizzle in _SWIZZLES if swizzle.unit >= narrowest)], key=cost)


class _Survey:
    def __init__(self, function: Function, target: BlockTarget) -> None:
        self.target = target
        self.requests: dict[Node, Counter[_Request]] = defaultdict(Counter)  # with how often each is made
        self.fixed = escaped_roots(function)
        self.known: dict[Value, list[int]] = {}
        self.visit(function.body, min(target.width, WARP), 1, False)

    def in_lanes(self, value: Value) -> list[int]:
        if value not in self.known:
            self.known[value] = self.evaluate(value)
        return self.known[value]

    def evaluate(self, value: Value) -> list[int]:
        node = value.node
        if node is None or node.primitive.effect != "pure" or not all(map(_is_integer, (value, *node.args))):
            return [int(value.const or 0) if _is_integer(value) else 0] * WARP
        if node.op == "lane":
            return list(range(WARP))
        rows, rule = zip(*map(self.in_lanes, node.args), strict=True), node.primitive.evaluate
        if rule:
            return [value.type.convert(rule(node.args[0].type, *row)) for row in rows]
        if node.op == "select":
            return [yes if condition else no for condition, yes, no in rows]
        return [row[-1] for row in rows] if node.op in ("cast", "guard", "extent") else [0] * WARP

    def visit(self, region: Region, lanes: int, times: int, is_ahead: bool) -> None:
        for node in region.nodes:
            if node.op == "parallel":
                counts = [max(self.in_lanes(count)[0], 0) or _GUESSED_TRIPS for count in node.args]
                for axis, param in enumerate(node.regions[0].params):
                    self.known[param] = [n // math.prod(counts[axis + 1 :]) % counts[axis] for n in range(WARP)]
                runs = math.prod(counts)
                self.visit(node.regions[0], min(lanes, runs), times * -(-runs // lanes), placed(node).is_ahead)
            elif node.op == "loop":
                self.known.update(zip(node.regions[0].params, map(self.in_lanes, node.args), strict=True))
                counter = find_counter(node)
                self.visit(node.regions[0], lanes, times * ((counter and counter.trips) or _GUESSED_TRIPS), is_ahead)
            elif tile := tile_of(node):
                self.note(tile, node, lanes, times, is_ahead)
            else:
                for inner in node.regions:
                    self.visit(inner, lanes, times, is_ahead)

    def note(self, tile: Node, node: Node, lanes: int, times: int, is_ahead: bool) -> None:
        access, offset = node.attr, offset_in_tile(AccessOperands.of(node))
        if offset is None or (access.checked and self.target.checks_bounds):
            self.fixed.add(tile)
        elif access.count:
            columns = [[factor * x for x in self.in_lanes(term)] for term, factor in offset.terms.items()]
            offsets = tuple(map(sum, zip([offset.constant] * lanes, *columns, strict=False)))
            size, scalar = access.count * access.type.size, access.type.size
            if isinstance(access, Matrices):
                request = _Request(offsets[: 8 * access.count], WIDEST, WIDEST, WIDEST)
            elif isinstance(access, Wide):
                request = _Request(offsets, size, size, size if is_ahead else scalar)
            else:
                request = _Request(offsets, size, scalar, scalar)
            self.requests[tile][request] += times


def _is_integer(value: Value) -> bool:
    return not getattr(value.type, "is_float", True)


class _Swizzler(Rewriter):
    def __init__(self, function: Function, swizzles: dict[Node, Swizzle]) -> None:
        super().__init__(function)
        self.swizzles = swizzles

    def rewrite(self, node: Node, args: list[Value]) -> Sequence[Value]:
        tile = tile_of(node)
        swizzle = None if tile is None else self.swizzles.get(tile)
        if swizzle is None:
            return super().rewrite(node, args)
        b, access, operands = self.b, node.attr, AccessOperands.of(Node(node.op, args, (), node.attr))
        if access.checked:
            pairs = zip(operands.indices, operands.array.shape, strict=True)
            wrapped = (b.select(b.op("lt", i, 0), b.op("add", i, b.cast(n, i.type)), i) for i, n in pairs)
            operands = operands._replace(indices=tuple(wrapped))
        offset = offset_in_tile(operands)
        assert offset is not None
        # Whole periods are added afterwards, so that accesses which differ by those share their arithmetic.
        within = beyond = b.const(I32, 0)
        for term, factor in offset.terms.items():
            part = b.op("mul", b.cast(term, I32), factor)
            if factor % swizzle.period:
                within = b.op("add", within, part)
            else:
                beyond = b.op("add", beyond, part)
        count = min(access.count, swizzle.unit // access.type.size) if isinstance(access, Wide | Matrices) else 1
        piece, results = (type(access) if count > 1 else Access)(*access._replace(count=count)), []
        for first in range(0, access.count, count):
            periods, rest = divmod(offset.constant + first * access.type.size, swizzle.period)
            plain = b.op("add", within, rest)
            moved = b.op("xor", plain, b.op("and", b.op("shr", plain, swizzle.shift), _LINE - swizzle.unit))
            values = operands.values[first :: access.count] if count == 1 else operands.values[first : first + count]
            terms = [(b.op("add", moved, beyond), 1)]
            results += access_at(b, node.op, piece, pointer_root(args[0]), terms, periods * swizzle.period, values)
        return results[: len(node.results)]
