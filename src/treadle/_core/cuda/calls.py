"""Function outlining: makes calls again of what the passes had inlined. See `passes/outlining.py`.

    y = x * x + 1, inlined from f   ->   y = call f(x)

A function with `inline=False` becomes a `__noinline__` one. One with `inline=None` becomes a plain `__device__`
function, for NVRTC to inline or not, unless its choice is known or would take tiles and buffers out of registers.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence

from treadle._core.cuda.tiles import in_registers
from treadle._core.ir import PRIMITIVES, BufferType, Function, Node, Value
from treadle._core.ir.blocks import BLOCK_PRIMITIVES
from treadle._core.ir.inlined_calls import InlinedCall, calls_of
from treadle._core.passes.outlining import Outliner, leading_arithmetic, uses_in
from treadle._core.passes.rewriter import clone

_SMALLEST_UNDECIDED = 200  # in nodes. NVRTC would inline a smaller function, and any that is called once.


def outline_calls(function: Function, is_debug: bool) -> Function:
    """In debug code NVRTC inlines nothing of its own accord, so every function is left to it."""
    calls = {call for node in function.body.walk() for call in calls_of(node.location)}
    if not calls:
        return function
    wanted = calls if is_debug else {call for call in calls if call.inline is False} | _worth_asking(function)
    return _Outliner(wanted).run(clone(function))


def _is_plain(node: Node) -> bool:
    has_storage = any(isinstance(arg.type, BufferType) or in_registers(arg) for arg in node.args)
    return node.op in PRIMITIVES and node.op not in BLOCK_PRIMITIVES and not has_storage


def _worth_asking(function: Function) -> set[InlinedCall]:
    sizes, bound = Counter[InlinedCall](), set[InlinedCall]()
    for node in function.body.walk():
        if calls := calls_of(node.location):
            sizes.update(calls)
            bound.update(() if _is_plain(node) else calls)
    large = [call for call, size in sizes.items() if size >= _SMALLEST_UNDECIDED and call not in bound]
    copies = Counter(call.name for call in large)
    return {call for call in large if copies[call.name] > 1}


class _Outliner(Outliner):
    def __init__(self, wanted: set[InlinedCall]) -> None:
        super().__init__()
        self.wanted = wanted

    def wants(self, call: InlinedCall) -> bool:
        return call in self.wanted

    def staying(self, call: InlinedCall, nodes: Sequence[Node]) -> set[Node]:
        """The kernel lays out shared memory, and registers have to outlive the call if the caller uses them."""
        inside = uses_in(nodes)
        lent = (n for n in nodes if any(in_registers(x) and self.uses[x] > inside[x] for x in n.results))
        leading = leading_arithmetic(nodes) if call.has_tiles else ()
        return {*lent, *leading, *(node for node in nodes if node.op == "shared")}

    def declaration(self, arg: Value) -> Node | None:
        return arg.node if in_registers(arg) else None
