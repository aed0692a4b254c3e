"""Register tiling of matrix products, on tensor cores where the plan has an instruction.

    parallel i, j:                        parallel lane:
        s = 0                                 sums = c[slots]
        for k: s += a[i, k] * b[k, j]  ->     for k in steps: sums = mma(fragments of a, fragments of b, sums)
        c[i, j] = s + c[i, j]                 c[slots] = sums

Unless it only adds to a tile in registers, the sums start at zero, and the rest of the loop's body follows on its own.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Iterable, Sequence

from treadle._core.cuda.facts import WIDEST
from treadle._core.cuda.tiles.layouts import Digit, digits_of
from treadle._core.cuda.tiles.nodes import (
    BlockTarget,
    Matrices,
    Placed,
    RegisterTile,
    TransposedMatrices,
    Trips,
    access_at,
    in_registers,
    repeat,
)
from treadle._core.cuda.tiles.product_plans import TF32, Factor, Plan, plan_product
from treadle._core.cuda.wide import Wide
from treadle._core.ir import BOOL, F32, I32, PTR, U16, U32, Access, AccessOperands, Builder, Function, Node, Value
from treadle._core.passes.rewriter import Rewriter

_MOST_UNROLLED = 1024  # multiplications, or four times the instructions for tensor cores
_DEEPEST_STEP = 4
_TF32_BITS = 0xFFFFE000

_Terms = list[tuple[Value, int]]


def lower_products(function: Function, target: BlockTarget) -> Function:
    loops = (node for node in function.body.walk() if node.op == "parallel" and node.attr.product)
    plans = {loop: plan for loop in loops if (plan := plan_product(loop, target))}
    for loop, plan in plans.items():
        target.notes.append((loop.location, _describe(plan)))
    return _Lowering(function, plans).run() if plans else function


def _describe(plan: Plan) -> str:
    how = "without tensor cores"
    if plan.instruction:
        how = f"on tensor cores (mma.m16n8k{plan.instruction.depth}.{plan.instruction.name})"
    return "product of {} x {} x {}".format(*plan.product.shape) + f" {how}: {plan.layout.name}"


def _accumulator(loop: Node, dot: Node) -> Value | None:
    """The tile in registers to which the loop does nothing but add the product."""
    nodes = loop.regions[0].nodes
    if [node.op for node in nodes] != ["loop", "load", "add", "store"]:
        return None
    _, load, add, store = nodes
    adds = set(add.args) == {*dot.results, *load.results} and list(AccessOperands.of(store).values) == add.results
    return load.args[0] if adds and load.args[0] is store.args[0] and in_registers(load.args[0]) else None


class _Lowering(Rewriter):
    def __init__(self, function: Function, plans: dict[Node, Plan]) -> None:
        super().__init__(function)
        self.plans = plans
        self.elements: dict[Node, list[Value]] = {}  # that stand for the inner loops

    def rewrite(self, node: Node, args: list[Value]) -> Sequence[Value]:
        if node in self.elements:
            return self.elements[node]
        if node not in self.plans:
            return super().rewrite(node, args)
        b, plan = self.b, self.plans[node]
        strips = -(-plan.product.shape[0] // plan.rows)
        if accumulator := _accumulator(node, plan.product.dot):
            self.multiply(plan, self.get([accumulator])[0], b.const(I32, 0), adds=True)
        elif strips == 1:
            self.strip(node, plan, b.const(I32, 0))
        else:
            b.repeat(b.const(I32, strips), (), lambda n, _: self.strip(node, plan, b.op("mul", n, plan.rows)))
        return ()

    def multiply(self, plan: Plan, tile: Value, top: Value, adds: bool) -> None:
        b, access = self.b, Access("sums", 1, plan.product.type, 1)
        left, right = (factor._replace(pointer=self.get([factor.pointer])[0]) for factor in plan.product.factors)
        slots = [[(b.const(I32, slot), 0)] for slot in range(plan.layout.slot_count)]

        def run(lane: Value) -> list[Value]:
            sums = [access_at(b, "load", access, tile, slot, 0)[0] if adds else b.zero(access.type) for slot in slots]
            sums = (_on_tensor_cores if plan.instruction else _in_lanes)(b, plan, left, right, lane, top, sums)
            for slot, total in zip(slots, sums, strict=True):
                access_at(b, "store", access, tile, slot, 0, [total])
            return []

        b.parallel([b.const(I32, plan.layout.lane_count)], run, owned=True)

    def strip(self, loop: Node, plan: Plan, top: Value) -> list[Value]:
        b, product, type = self.b, plan.product, plan.product.type
        (tile,) = b.append("registers", (), (PTR,), RegisterTile(plan.layout, {0: type}))
        self.multiply(plan, tile, top, adds=False)

        def finish(i: Value, j: Value) -> list[Value]:
            terms = [(i, plan.columns * type.size), (j, type.size)]
            self.elements[product.dot] = access_at(b, "load", Access("sums", 2, type, 1), tile, terms, 0)
            index, exists = (b.op("add", top, i), j), b.const(BOOL, True)
            for position, extent, planned in zip(index, product.shape, (plan.rows, plan.columns), strict=False):
                exists = b.op("and", exists, b.op("lt", position, extent)) if extent % planned else exists
            self.bind(loop.regions[0].params, index)
            return b.branch(exists, lambda: self.splice(loop.regions[0]))

        b.parallel([b.const(I32, plan.rows), b.const(I32, plan.columns)], finish)
        b.region.nodes[-1].attr = Placed(layout=plan.layout)
        return []


def _alignment(factor: Factor, terms: _Terms) -> int:
    return math.gcd(factor.alignment, *(stride for index, stride in terms if index.const != 0))


def _read(b: Builder, factor: Factor, terms: _Terms, offsets: Iterable[int]) -> dict[int, Value]:
    """The elements at these bytes from a lane's own place, with neighbours in one load."""
    wanted, found, size = set(offsets), dict[int, Value](), factor.type.size
    for offset in sorted(wanted):
        if offset not in found:
            piece = math.gcd(_alignment(factor, terms), offset)
            while piece > size and not wanted.issuperset(range(offset, offset + piece, size)):
                piece //= 2
            access = (Wide if piece > size else Access)("factor", 0, factor.type, max(piece // size, 1))
            values = access_at(b, "load", access, factor.pointer, terms, offset)
            found.update((offset + n * size, value) for n, value in enumerate(values))
    return found


def _in_lanes(
    b: Builder, plan: Plan, left: Factor, right: Factor, lane: Value, top: Value, sums: list[Value]
) -> list[Value]:
    (rows, columns, depth), (across, down), vector = plan.product.shape, plan.layout.lanes, plan.layout.vector
    column, row = digits_of(b, lane, plan.layout.lanes)
    step = math.gcd(depth, _DEEPEST_STEP, WIDEST // plan.product.type.size)

    def lines(factor: Factor, k: Value, own: _Terms, shifts: list[int], last: int | None) -> list[list[Value]]:
        """Some rows or columns, `step` deep. Those beyond the `last` repeat that one, and their sums are dropped."""
        along = [d * factor.inner for d in range(step)]
        if last is None:
            terms = [(k, step * factor.inner), *((index, n * factor.outer) for index, n in own)]
            found = _read(b, factor, terms, (shift * factor.outer + d for shift in shifts for d in along))
            return [[b.cast(found[shift * factor.outer + d], plan.product.type) for d in along] for shift in shifts]
        first = functools.reduce(functools.partial(b.op, "add"), (b.op("mul", index, n) for index, n in own))
        clamped = (b.op("min", b.op("add", first, shift), last) for shift in shifts)
        return [lines(factor, k, [(index, 1)], [0], None)[0] for index in clamped]

    def advance(k: Value, sums: list[Value]) -> list[Value]:
        shifts = [n * down.extent for n in range(plan.tall)]
        xs = lines(left, k, [(top, 1), (row, 1)], shifts, rows - 1 if rows % plan.rows else None)
        shifts = [n // vector * across.extent * vector + n % vector for n in range(plan.wide)]
        ys = lines(right, k, [(column, vector)], shifts, columns - 1 if columns % plan.columns else None)
        pairs = [(x, y) for x in xs for y in ys]
        for d in range(step):
            sums = [b.op("fma", x[d], y[d], total) for (x, y), total in zip(pairs, sums, strict=True)]
        return sums

    return repeat(b, Trips(depth // step, depth * len(sums) <= _MOST_UNROLLED), sums, advance)


class _Fragments:
    """A factor as the tensor cores take it: in blocks of 8 rows or columns by half of the instruction's depth.

    A block is one word in each lane of the warp. Lane n has word n % 4 of line n / 4.
    """

    def __init__(
        self, b: Builder, plan: Plan, factor: Factor, is_left: bool, lane: Value, start: _Terms, k: Value
    ) -> None:
        assert plan.instruction is not None
        self.b, self.factor, self.is_left, self.lane = b, factor, is_left, lane
        self.half = plan.instruction.depth // 2
        self.per_word = self.half // 4
        self.start = [*((index, n * factor.outer) for index, n in start), (k, 2 * self.half * factor.inner)]

    def words(self, count: int) -> list[list[Value]]:
        """Both halves of the depth for the first `count` blocks."""
        factor, size = self.factor, self.factor.type.size
        if size * self.per_word == U32.size and _alignment(factor, self.start) == WIDEST:
            if factor.inner == size and factor.outer % WIDEST == 0:
                return self.as_matrices(count, Matrices, factor.outer)
            if factor.outer == size == 2 and factor.inner % WIDEST == 0:
                return self.as_matrices(count, TransposedMatrices, factor.inner)
        return self.one_by_one(count)

    def as_matrices(self, count: int, kind: type[Access], pitch: int) -> list[list[Value]]:
        """The words arrive in the order in which `mma` takes them, since it needs neighbouring registers."""
        b, factor, blocks = self.b, self.factor, list[list[Value]]()
        for first in range(0, count, 2):
            together = min(count - first, 2)
            halves, lines = Digit(2, self.half * factor.inner), Digit(together, 8 * factor.outer)
            radix = [Digit(8, pitch), *((lines, halves) if self.is_left else (halves, lines))]
            terms = [*self.start, *zip(digits_of(b, self.lane, radix), (digit.step for digit in radix), strict=True)]
            access = kind("factor", 0, U32, 2 * together)
            words = access_at(b, "load", access, factor.pointer, terms, 8 * first * factor.outer)
            blocks += [words[n::together] if self.is_left else words[2 * n : 2 * n + 2] for n in range(together)]
        return blocks

    def one_by_one(self, count: int) -> list[list[Value]]:
        b, factor = self.b, self.factor
        word, line = digits_of(b, self.lane, [Digit(4, 0), Digit(8, 0)])
        terms = [*self.start, (word, self.per_word * factor.inner), (line, factor.outer)]

        def gather(offset: int) -> Value:
            offsets = [offset + n * factor.inner for n in range(self.per_word)]
            found = _read(b, factor, terms, offsets)
            if self.per_word == 1:
                return b.bitcast(b.cast(found[offset], F32), U32)
            low, high = (b.cast(b.bitcast(found[each], U16), U32) for each in offsets)
            return b.op("or", low, b.op("shl", high, 16))

        return [[gather(8 * n * factor.outer + d * factor.inner) for d in (0, self.half)] for n in range(count)]


def _as_tf32(b: Builder, word: Value, factor: Factor, is_split: bool) -> list[Value]:
    """What a float32 gives to each pass. If split, the first pass adds what tf32 cuts off the wider factor."""
    value = b.bitcast(word, F32)
    if not is_split:
        return b.append("to_tf32", [value], [U32]) if factor.type is F32 else [word]
    is_finite = b.op("lt", b.op("abs", value), math.inf)  # An infinity in the first pass would give NaN.
    if factor.type is not F32:
        return [b.select(is_finite, word, b.zero(U32)), word]
    high = b.op("and", word, _TF32_BITS)
    low = b.select(is_finite, b.op("sub", value, b.bitcast(high, F32)), b.zero(F32))
    return [*b.append("to_tf32", [low], [U32]), high]


def _on_tensor_cores(
    b: Builder, plan: Plan, left: Factor, right: Factor, lane: Value, top: Value, sums: list[Value]
) -> list[Value]:
    instruction = plan.instruction
    assert instruction is not None
    *_, across, down = digits_of(b, lane, plan.layout.lanes)
    is_split = [left.type, right.type].count(F32) == 1

    def passes(factor: Factor, start: _Terms, k: Value, count: int) -> list[list[list[Value]]]:
        """By block, half of the depth, and pass."""
        blocks = _Fragments(b, plan, factor, factor is left, lane, start, k).words(count)
        return [[_as_tf32(b, w, factor, is_split) if instruction is TF32 else [w] for w in block] for block in blocks]

    def advance(k: Value, sums: list[Value]) -> list[Value]:
        xs = passes(left, [(top, 1), (down, 16 * plan.tall)], k, 2 * plan.tall)
        ys = passes(right, [(across, 8 * plan.wide)], k, plan.wide)
        pairs = [(upper, lower, y) for upper, lower in zip(xs[::2], xs[1::2], strict=True) for y in ys]
        sums = list(sums)
        for turn in range(1 + is_split):
            for n, (upper, lower, y) in enumerate(pairs):
                words = [parts[turn] for parts in (upper[0], lower[0], upper[1], lower[1], *y)]
                own = slice(4 * n, 4 * n + 4)
                sums[own] = b.append("mma", sums[own] + words, [F32] * 4, instruction.name)
        return sums

    trips = plan.product.shape[2] // instruction.depth
    return repeat(b, Trips(trips, trips * len(sums) * (1 + is_split) <= _MOST_UNROLLED), sums, advance)
