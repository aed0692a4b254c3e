"""Where an access lies in its tile, and values of a loop's body worked out for another trip."""

from __future__ import annotations

import math
from collections.abc import Container

from treadle._core.cuda.facts import WIDEST
from treadle._core.ir import AccessOperands, Node, Value
from treadle._core.ir.folding import made_by
from treadle._core.passes.analysis.affine import Affine, affine
from treadle._core.passes.rewriter import Rewriter


def offset_of_pointer(pointer: Value) -> Affine:
    """In bytes from its root."""
    moved = made_by(pointer, "ptr_add")
    return offset_of_pointer(moved[0]).plus(1, affine(moved[1])) if moved else Affine({}, 0)


def offset_of_element(operands: AccessOperands) -> Affine | None:
    """In bytes from the access's pointer, for indices that are not negative. None unless the strides are constants."""
    offset = affine(operands.offset)
    for index, stride in zip(operands.indices, operands.array.strides, strict=True):
        if stride.const is None:
            return None
        offset = offset.plus(stride.const, affine(index))
    return offset


def offset_in_tile(operands: AccessOperands) -> Affine | None:
    offset = offset_of_element(operands)
    return offset and offset.plus(1, offset_of_pointer(operands.array.data))


def alignment(offset: Affine) -> int:
    """Of such an address in a tile."""
    return math.gcd(WIDEST, offset.constant, *offset.terms.values())


def recompute(rewriter: Rewriter, value: Value, known: dict[Value, Value], inner: Container[Value]) -> Value:
    """Builds anew a value that `follows_from` those in `known`, from their stand-ins there."""
    if value not in inner:
        return rewriter.get([value])[0]
    if value not in known:
        node: Node | None = value.node
        assert node is not None
        (known[value],) = rewriter.b.rebuild(node, [recompute(rewriter, arg, known, inner) for arg in node.args])
    return known[value]
