"""Reads a matrix product out of its `parallel` loop, and chooses how the block shares it out.

On tensor cores each warp takes a rectangle of 16 x 8 fragments. Otherwise each lane keeps a few rows by a few columns
of sums, so that what it reads is used several times. Either way the plan fixes the layout of the result.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import NamedTuple

from treadle._core.cuda.facts import WIDEST
from treadle._core.cuda.tiles.addresses import alignment, offset_of_element, offset_of_pointer
from treadle._core.cuda.tiles.layouts import Digit, Layout
from treadle._core.cuda.tiles.nodes import AMPERE, BlockTarget
from treadle._core.ir import BF16, F16, F32, AccessOperands, Node, ScalarType, Value
from treadle._core.ir.blocks import shared_root
from treadle._core.ir.folding import made_by
from treadle._core.ir.warps import WARP
from treadle._core.passes.analysis.counted_loops import find_counter
from treadle._core.passes.analysis.invariance import defined_in

MOST_SUM_BYTES = 512  # in one lane: half of its registers
_BLOCK_SUM_BYTES = 128 << 10  # and half of the block's
FRAGMENT_ROWS, FRAGMENT_COLUMNS = 16, 8


class Instruction(NamedTuple):
    """`mma.sync` of the shape m16n8 with sums in float32."""

    name: str  # of the factors' type in PTX
    depth: int
    takes: tuple[ScalarType, ...]  # without loss


TF32 = Instruction("tf32", 8, (F16, BF16))
_INSTRUCTIONS = (Instruction("f16", 16, (F16,)), Instruction("bf16", 16, (BF16,)), TF32)


class Factor(NamedTuple):
    pointer: Value
    type: ScalarType
    outer: int  # bytes between rows of the left factor, or columns of the right one
    inner: int  # bytes along the depth

    @property
    def alignment(self) -> int:
        return alignment(offset_of_pointer(self.pointer))


class Product(NamedTuple):
    dot: Node  # the inner loop, whose result is one element
    shape: tuple[int, int, int]  # rows, columns, depth
    factors: tuple[Factor, Factor]
    precision: str

    @property
    def type(self) -> ScalarType:
        return self.dot.results[0].type


class Plan(NamedTuple):
    """For `rows` by `columns` of the result. That may be a strip of it, or, without tensor cores, overhang it."""

    product: Product
    instruction: Instruction | None
    rows: int
    columns: int
    tall: int  # fragments of a warp, or elements of a lane
    wide: int
    layout: Layout

    @property
    def is_exact(self) -> bool:
        return (self.rows, self.columns) == self.product.shape[:2]


def find_product(loop: Node) -> Product | None:
    """None if a pass has made something else of the loop."""
    body = loop.regions[0]
    dots = [node for node in body.nodes if node.op == "loop"]
    if not loop.attr.product or len(dots) != 1 or len(loop.args) != 2 or loop.results:
        return None
    dot, counter, trip = dots[0], find_counter(dots[0]), dots[0].regions[0]
    effects = [node for node in trip.nodes if node.primitive.effect != "pure"]
    if [node.op for node in effects] != ["break_if", "load", "load"] or len(trip.params) != 2:
        return None
    (k, total), terms = trip.params, made_by(trip.yields[1], "fma")
    if not (counter and counter.param is k and (counter.start.const, counter.step) == (0, 1) and counter.trips):
        return None
    if not terms or terms[2] is not total or dot.args[1].const != 0 or effects[0].args[1:] != [total]:
        return None
    inner = defined_in(body)
    left, right = (_factor(term, index, k, inner) for term, index in zip(terms, body.params, strict=False))
    rows, columns = (count.const for count in loop.args)
    if not (left and right and rows and columns):
        return None
    return Product(dot, (rows, columns, counter.trips), (left, right), loop.attr.product)


def _factor(term: Value, index: Value, k: Value, inner: set[Value]) -> Factor | None:
    widened = made_by(term, "cast")
    load = (widened[0] if widened else term).node
    if load is None or load.op != "load" or load.attr.checked or load.attr.count != 1 or not load.attr.type.is_float:
        return None
    pointer, offset = load.args[0], offset_of_element(AccessOperands.of(load))
    if pointer in inner or shared_root(pointer) is None or offset is None:
        return None
    outer, along = offset.terms.pop(index, 0), offset.terms.pop(k, 0)
    return None if offset.terms or offset.constant else Factor(pointer, load.attr.type, outer, along)


def choose_instruction(
    shape: tuple[int, int, int], types: tuple[ScalarType, ...], precision: str, width: int, arch: int
) -> Instruction | None:
    """`types` are those of the factors. Beside a 16-bit factor, one of float32 is split into two parts of tf32."""
    rows, columns, depth = shape
    if arch < AMPERE or width < WARP or rows % FRAGMENT_ROWS or columns % FRAGMENT_COLUMNS:
        return None
    for instruction in _INSTRUCTIONS:
        others = [type for type in types if type not in instruction.takes]
        fits_tf32 = others == [F32] or (others == [F32, F32] and precision == "tf32")
        if depth % instruction.depth == 0 and (not others or (instruction is TF32 and fits_tf32)):
            return instruction
    return None


def plan_product(loop: Node, target: BlockTarget) -> Plan | None:
    """None where the loop is as good as it is."""
    product = find_product(loop)
    if product is None:
        return None
    types = tuple(factor.type for factor in product.factors)
    instruction = choose_instruction(product.shape, types, product.precision, target.width, target.arch)
    most = min(MOST_SUM_BYTES, _BLOCK_SUM_BYTES // target.width) // product.type.size
    rows = product.shape[0]
    if instruction and product.type is F32:
        for strip in range(rows, 0, -FRAGMENT_ROWS):
            plans = [] if rows % strip else list(_for_warps(product, instruction, strip, target.width // WARP, most))
            if plans:
                return min(plans, key=lambda plan: (plan.tall * plan.wide, 2 * plan.tall + plan.wide))
    for halvings in range(rows.bit_length() + 1):
        if plans := list(_for_lanes(product, -(-rows >> halvings), target.width, most)):
            best = min(plans, key=_cost_for_lanes)
            return best if best.tall * best.wide > 1 else None
    return None


def _for_warps(product: Product, instruction: Instruction, rows: int, warps: int, most: int) -> Iterator[Plan]:
    columns = product.shape[1]
    for down in range(1, warps + 1):
        for across in range(1, warps // down + 1):
            tall, more_rows = divmod(rows // FRAGMENT_ROWS, down)
            wide, more_columns = divmod(columns // FRAGMENT_COLUMNS, across)
            if not (more_rows or more_columns) and 4 * tall * wide <= most:
                # Four lanes share a row of a fragment. Each has two neighbours, and the two that lie 8 rows below.
                lanes = Digit(4, 2), Digit(8, columns), Digit(across, 8 * wide), Digit(down, 16 * tall * columns)
                slots = Digit(2, 1), Digit(2, 8 * columns), Digit(wide, 8), Digit(tall, 16 * columns)
                layout = Layout(f"fragments of {16 * tall} x {8 * wide} for each warp", lanes, slots)
                yield Plan(product, instruction, rows, columns, tall, wide, layout)


def _for_lanes(product: Product, rows: int, width: int, most: int) -> Iterator[Plan]:
    """A lane's rows and its groups of columns lie as far apart as can be, so that a warp reads neighbours."""
    for wide in range(-(-product.shape[1] // width), min(product.shape[1], most) + 1):
        across = -(-product.shape[1] // wide)
        tall = -(-rows // (width // across))
        if tall * wide <= most:
            down, columns = -(-rows // tall), across * wide
            vector = math.gcd(wide, WIDEST // product.type.size) if columns == product.shape[1] else 1
            lanes = Digit(across, vector), Digit(down, columns)
            slots = Digit(vector, 1), Digit(wide // vector, across * vector), Digit(tall, down * columns)
            layout = Layout(f"{tall} x {wide} for each thread", lanes, slots)
            yield Plan(product, None, down * tall, columns, tall, wide, layout)


def _cost_for_lanes(plan: Plan) -> float:
    """Roughly the instructions for each step of the depth. Only an exact plan's result can stay in registers."""
    loads = plan.tall + plan.wide * (1 if plan.layout.vector > 1 else 2)
    return (plan.tall * plan.wide + loads) * (1 if plan.is_exact else 1.25)
