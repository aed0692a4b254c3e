"""Fibers for snippets: lets the lanes of a block wait for each other inside one, where `splitting` cannot cut.

    y = native(x)    becomes    rows[lane] = (1, x);  parallel(1): native(rows);  y = rows[lane]

The one call runs all lanes as fibers (snippets/fibers.hpp). The row of a lane that is not there stays zero.
"""

from __future__ import annotations

from collections.abc import Sequence

from treadle._core.ir import I32, I64, PTR, U64, Access, AccessOperands, ArrayView, Function, Node, ScalarType, Value
from treadle._core.ir.blocks import cooperating_snippets, lane_id
from treadle._core.ir.native import Native
from treadle._core.passes.rewriter import Rewriter

_SLOT_BYTES = 8


def call_snippets_by_block(function: Function, width: int) -> Function:
    """Takes a kernel's function in normal form."""
    snippets = cooperating_snippets(function)
    return _Gatherer(function, snippets, width).run() if snippets else function


class _Gatherer(Rewriter):
    def __init__(self, function: Function, snippets: set[Node], width: int) -> None:
        super().__init__(function)
        self.snippets = snippets
        self.width = width

    def rewrite(self, node: Node, args: list[Value]) -> Sequence[Value]:
        if node not in self.snippets:
            return super().rewrite(node, args)
        b, length = self.b, 1 + len(args) + len(node.results)
        (rows,) = b.append("shared", (), (PTR,), self.width * length * _SLOT_BYTES)
        view = ArrayView(rows, b.const(PTR, 0), (b.const(I32, self.width),), (b.const(I64, length * _SLOT_BYTES),))

        def access(op: str, slot: int, type: ScalarType, *values: Value) -> list[Value]:
            operands = AccessOperands(view, b.const(I32, slot * _SLOT_BYTES), (lane_id(b),), values)
            return b.access(op, Access("slots", 1, type, 1, checked=False), operands)

        for slot, value in enumerate([b.const(U64, 1), *args]):
            access("store", slot, value.type, value)
        # The pointers come along unused, so that analyses still see which arrays the snippet may touch.
        pointers = [arg for arg in args if arg.type is PTR and arg.node is None]
        runner = _block_runner(node.attr, self.width, length)
        b.parallel([b.const(I32, 1)], lambda _: b.append("native", [rows, *pointers], (), runner))
        return [access("load", slot, result.type)[0] for slot, result in enumerate(node.results, 1 + len(args))]


def _block_runner(native: Native, width: int, row_length: int) -> Native:
    name = f"{native.name}_in_block_of_{width}"
    call = f"treadle_fibers::run_block({native.name}, slots[0], {width}, {row_length});"
    source = f"{native.source}\nTREADLE_SNIPPET void {name}(unsigned long long* slots) {{ {call} }}"
    return native._replace(name=name, source=source, cooperates=False)
