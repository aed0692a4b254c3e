"""Finds the copies between arrays and tiles in a `parallel` loop, and builds the test under which they can be wide.

    parallel i, j:                          if the tile lies inside x, and its rows are contiguous and aligned:
        if (top + i, left + j) in x:   ->       parallel i, j in fours: t[i, j : j + 4] = x[top + i, left + j : ...]
            t[i, j] = x[top + i, left + j]  else: as before

That is loop versioning. The test is the same in all lanes, and what a launch fixes of it folds away.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Iterator
from typing import NamedTuple

from treadle._core.cuda.facts import WIDEST
from treadle._core.cuda.tiles.addresses import recompute
from treadle._core.cuda.tiles.nodes import in_registers
from treadle._core.ir import ACCESSES, BOOL, I32, I64, U32, AccessOperands, Node, Region, Value
from treadle._core.ir.blocks import shared_root
from treadle._core.ir.folding import made_by
from treadle._core.passes.analysis.affine import affine
from treadle._core.passes.analysis.invariance import defined_in, follows_from
from treadle._core.passes.rewriter import Rewriter

_MOST_VECTOR, _MOST_VECTOR_BYTES = 8, 64


def is_in_array(node: Node) -> bool:
    return node.op in ACCESSES and shared_root(node.args[0]) is None and not in_registers(node.args[0])


def element_bytes(access: Node) -> int:
    return int(access.attr.count * access.attr.type.size)


def piece_bytes(access: Node, vector: int) -> int:
    """Of the widest accesses into which that many neighbouring elements divide."""
    return math.gcd(WIDEST, vector * element_bytes(access))


class Box(NamedTuple):
    """The part of an array that a loop goes over."""

    corner: Value
    strides: list[Value]  # for each axis of the loop


class Copies:
    """Of a loop with constant counts."""

    def __init__(self, loop: Node) -> None:
        self.body = loop.regions[0]
        self.counts = {param: count.const for param, count in zip(self.body.params, loop.args, strict=True)}
        self.inner = defined_in(self.body)
        self.guards: dict[Node, list[Value]] = {}  # the branches that test for the edges of arrays, with their tests
        self.accesses = dict.fromkeys(self._find(self.body))
        self.are_all = all(node in self.accesses for node in self.body.walk() if is_in_array(node))

    @property
    def best_vector(self) -> int:
        """The fewest elements that make every access as wide as can be."""
        sizes = [element_bytes(access) for access in self.accesses]
        vector = min(max((WIDEST // math.gcd(WIDEST, size) for size in sizes), default=1), _MOST_VECTOR)
        return vector if vector * max(sizes, default=0) <= _MOST_VECTOR_BYTES else 1

    def gain_from(self, vector: int) -> bool:
        return any(piece_bytes(access, vector) > access.attr.type.size for access in self.accesses)

    @property
    def only_fill_shared_memory(self) -> bool:
        """Whether the loop does nothing else, and so needs no registers."""

        def fits(node: Node) -> bool:
            if node.op == "store":
                return shared_root(node.args[0]) is not None
            is_index = node.primitive.effect == "pure" and not any(value.type.is_float for value in node.results)
            return is_index or node in self.guards or node in self.accesses

        return bool(self.accesses) and not self.body.yields and all(map(fits, self.body.walk()))

    def _find(self, region: Region) -> Iterator[Node]:
        for node in region.nodes:
            if node.op == "if" and all(map(self._is_edge_test, tests := _conjuncts(node.args[0]))):
                self.guards[node] = tests
                yield from self._find(node.regions[0])
            elif node.op in ("load", "store") and is_in_array(node) and self._goes_along_rows(node):
                yield node

    def _is_invariant(self, value: Value) -> bool:
        return follows_from(value, (), self.inner)

    def _axes_of(self, index: Value) -> list[Value] | None:
        """The loop's own index, if any, to which this one adds an invariant. None if it is anything else."""
        terms = {term: factor for term, factor in affine(index).terms.items() if not self._is_invariant(term)}
        is_plain = len(terms) <= 1 and all(term in self.counts and factor == 1 for term, factor in terms.items())
        return list(terms) if is_plain and index.type is I32 and follows_from(index, self.counts, self.inner) else None

    def _is_edge_test(self, test: Value) -> bool:
        below = made_by(test, "lt")
        index = below and below[0].type is U32 and made_by(below[0], "cast")
        return bool(below and index and self._is_invariant(below[1]) and self._axes_of(index[0]) is not None)

    def _goes_along_rows(self, access: Node) -> bool:
        array, offset, indices, _ = AccessOperands.of(access)
        axes = [self._axes_of(index) for index in indices]
        if None in axes or offset.const != 0 or not access.attr.count:
            return False
        moving = [param for each in axes for param in each or ()]
        along = [
            stride.const for stride, each in zip(array.strides, axes, strict=True) if each == self.body.params[-1:]
        ]
        is_fixed = all(map(self._is_invariant, (array.data, *array.shape, *array.strides)))
        return is_fixed and len(set(moving)) == len(moving) and along in ([None], [element_bytes(access)])

    def test(self, rewriter: Rewriter, vector: int) -> tuple[Value, dict[Node, Box]]:
        """Whether every guard holds in all runs, and each access may take `vector` elements in aligned pieces."""
        b, tests, boxes = rewriter.b, [], {}
        first = {param: b.const(I32, 0) for param in self.counts}
        last = {param: b.const(I32, count - 1) for param, count in self.counts.items()}

        def at(corner: dict[Value, Value], value: Value) -> Value:
            return recompute(rewriter, value, corner, self.inner)

        def stays_below(index: Value, limit: Value) -> list[Value]:
            low, high = (b.cast(at(corner, index), U32) for corner in (first, last))
            return [b.op("le", low, high), b.op("lt", high, b.cast(at(first, limit), U32))]

        for test in (test for each in self.guards.values() for test in each):
            tests += stays_below(*made_by(test, "lt") or ())
        for access in self.accesses:
            array, _, indices, _ = AccessOperands.of(access)
            corner, strides = at(first, array.data), dict.fromkeys(self.counts, b.const(I64, 0))
            for index, extent, stride in zip(indices, array.shape, array.strides, strict=True):
                tests += stays_below(index, extent) if access.attr.checked else ()
                corner = b.ptr_add(corner, b.op("mul", b.cast(at(first, index), I64), at(first, stride)))
                strides.update((param, at(first, stride)) for param in self._axes_of(index) or ())
            *outer, along_row = strides.values()
            moving = (stride for stride, count in zip(outer, self.counts.values(), strict=False) if count > 1)
            low_bits = b.cast(functools.reduce(functools.partial(b.op, "or"), moving, b.cast(corner, I64)), U32)
            tests.append(b.op("eq", b.op("and", low_bits, piece_bytes(access, vector) - 1), 0))
            tests.append(b.op("eq", along_row, element_bytes(access)))
            boxes[access] = Box(corner, [*outer, b.const(I64, element_bytes(access))])
        return functools.reduce(functools.partial(b.op, "and"), tests, b.const(BOOL, True)), boxes


def _conjuncts(condition: Value) -> list[Value]:
    both = made_by(condition, "and")
    return [test for each in both for test in _conjuncts(each)] if both else [condition]
