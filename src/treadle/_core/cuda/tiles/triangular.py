"""Warp-level solvers: small Cholesky factorisations and triangular solves, in the registers of a block's first warp.

    call tile_cholesky(a)   ->   parallel i in range(32):
                                     row = a[i, :]
                                     for each k: row[k] /= pivot; row[j] -= row[k] * (row[k] of lane j), for j > k
                                     a[i, : i + 1] = row

The arithmetic is that of the library's bodies, which wait at two or three barriers for each row.
"""

from __future__ import annotations

import functools
from collections.abc import Mapping, Sequence
from typing import Any

from treadle._core.cuda.tiles.nodes import access_at
from treadle._core.ir import I32, Access, Builder, Function, Node, Value, scalar_type
from treadle._core.ir.blocks import Routine, TileLayout
from treadle._core.ir.primitives import define_lowered
from treadle._core.ir.warps import WARP
from treadle._core.passes.rewriter import Rewriter

# A `shuffle` between the runs of a loop of 32. It is opaque, so that no pass moves it or gives its runs to other lanes.
define_lowered("from_run", 2, effect="write", opaque=True, rule=lambda x, y, attr: x == [*y, I32])


def fits_a_warp(callee: Function, options: Mapping[str, Any]) -> bool:
    """A solve with several right sides has work for more lanes as it is."""
    if not isinstance(callee, Routine) or callee.name not in ("tile_cholesky", "lower_solve", "upper_solve"):
        return False
    is_small = callee.tiles[0].shape[0] <= WARP and all(right.shape[1] == 1 for right in callee.tiles[1:])
    is_plain = not any(node.op == "check" for node in callee.body.walk())
    return is_small and is_plain and options["block_dim"] >= WARP and options["mode"] != "debug"


def solve_in_warps(function: Function, calls: set[Node]) -> Function:
    """Replaces those calls, whose routines fit a warp."""
    return _Replacer(function, calls).run() if calls else function


class _Replacer(Rewriter):
    def __init__(self, function: Function, calls: set[Node]) -> None:
        super().__init__(function)
        self.calls = calls

    def rewrite(self, node: Node, args: list[Value]) -> Sequence[Value]:
        if node not in self.calls:
            return super().rewrite(node, args)
        b, name = self.b, node.attr.name
        tiles = [_Tile(b, pointer, layout) for pointer, layout in zip(args, node.attr.tiles, strict=True)]
        work = _factor if name == "tile_cholesky" else functools.partial(_substitute, is_lower=name == "lower_solve")
        return b.parallel([b.const(I32, WARP)], lambda row: work(b, row, *tiles))


class _Tile:
    def __init__(self, b: Builder, pointer: Value, layout: TileLayout) -> None:
        self.b, self.pointer, self.rows, self.type = b, pointer, layout.shape[0], scalar_type(layout.dtype)
        self.strides = [stride * self.type.size for stride in layout.strides]

    def access(self, op: str, row: Value, column: int, *values: Value) -> list[Value]:
        access, terms = Access("tile", 1, self.type, 1), [(row, self.strides[0])]
        return access_at(self.b, op, access, self.pointer, terms, column * self.strides[1], values)

    def read_row(self, row: Value, columns: int) -> list[Value]:
        """Ones beyond the last."""
        b = self.b
        return b.branch(
            b.op("lt", row, self.rows),
            lambda: [self.access("load", row, column)[0] for column in range(columns)],
            lambda: [b.const(self.type, 1)] * columns,
        )


def _from_run(b: Builder, value: Value, run: int) -> Value:
    return b.append("from_run", [value, b.const(I32, run)], [value.type])[0]


def _factor(b: Builder, i: Value, lower: _Tile) -> list[Value]:
    row, exists = list(lower.read_row(i, lower.rows)), b.op("lt", i, lower.rows)
    for k in range(lower.rows):
        pivot = b.op("sqrt", _from_run(b, row[k], k))
        # What lies above the diagonal may be any number, and a division is slow for some.
        below = b.op("div", b.select(b.op("and", exists, b.op("gt", i, k)), row[k], pivot), pivot)
        for j in range(k + 1, lower.rows):
            row[j] = b.op("sub", row[j], b.op("mul", below, _from_run(b, below, j)))
        store = functools.partial(lower.access, "store", i, k, b.select(b.op("eq", i, k), pivot, below))
        b.branch(b.op("and", exists, b.op("ge", i, k)), store)
    return []


def _substitute(b: Builder, i: Value, triangle: _Tile, right: _Tile, is_lower: bool) -> list[Value]:
    (x,), row = right.read_row(i, 1), b.op("min", i, right.rows - 1)
    for k in range(right.rows)[:: 1 if is_lower else -1]:
        solved = b.op("div", _from_run(b, x, k), triangle.access("load", b.const(I32, k), k)[0])
        rest = b.op("sub", x, b.op("mul", triangle.access("load", row, k)[0], solved))
        x = b.select(b.op("gt" if is_lower else "lt", i, k), rest, b.select(b.op("eq", i, k), solved, x))
    return b.branch(b.op("lt", i, right.rows), lambda: right.access("store", i, 0, x))
