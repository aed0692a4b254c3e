"""Outlining after reverse mode: the code of functions with `inline=False` moves back out of line.

    y = a[i] * 2  # from f        ->   y = call f(a, i)
    a.grad[i] += 2 * dy  # from f      call f_adjoint(a.grad, i, dy)

The analyses have to see every access to memory, so a function that has any is inlined for them. One with tiles stays
so until the back end has run its own passes.
"""

from __future__ import annotations

from collections.abc import Sequence

from treadle._core.ir import Function, Node
from treadle._core.ir.blocks import BLOCK_PRIMITIVES, shared_root
from treadle._core.ir.inlined_calls import InlinedCall
from treadle._core.ir.nodes import nodes_within
from treadle._core.passes.outlining import Outliner, leading_arithmetic, uses_in


def extract_calls(function: Function) -> Function:
    """Works in place, on a function in normal form."""
    return _Extractor().run(function)


class _Extractor(Outliner):
    def wants(self, call: InlinedCall) -> bool:
        return call.inline is False and not call.has_tiles

    def keeps(self, call: InlinedCall) -> bool:
        return not self.wants(call)

    def can_move(self, node: Node) -> bool:
        return super().can_move(node) and not any(
            inner.op == "tid" or inner.op in BLOCK_PRIMITIVES or any(map(shared_root, inner.args))
            for inner in nodes_within([node])
        )

    def staying(self, call: InlinedCall, nodes: Sequence[Node]) -> set[Node]:
        """Indices and pointers that the caller shares with the stretch. A call would hide what is known about them."""
        leading, inside, staying = leading_arithmetic(nodes), uses_in(nodes), set()
        for node in reversed(nodes):
            if node in leading and any(self.uses[value] > inside[value] for value in node.results):
                staying.add(node)
                inside.subtract(node.args)
        return staying
