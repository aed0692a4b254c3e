"""Cuts very long code into functions of bounded size, because LLVM's time grows faster than a function's length.

What came from a function with tiles and `inline=False` becomes a function here too. See `ir/inlined_calls.py`.
"""

from __future__ import annotations

import itertools
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

from treadle._core.cpu.emit.buffers import is_buffer
from treadle._core.cpu.emit.frame import Frame
from treadle._core.cpu.emit.functions import define, invoke, new_frame
from treadle._core.ir import ACCESSES, Node, Value
from treadle._core.ir.inlined_calls import InlinedCall, calls_of
from treadle._core.ir.nodes import nodes_within
from treadle._core.passes.analysis.effects import count_uses
from treadle._core.passes.outlining import leading_arithmetic, uses_in

# In units of about one instruction.
_LARGEST_WHOLE = 2400
_PIECE = 1500
_SMALLEST_PIECE = 40
_ACCESS, _PROVEN_ACCESS, _BRANCH = 12, 4, 8

Emit = Callable[[Frame, Node], None]

_PINNED = ("running", "accumulator", "shared")  # they set up the function that they are in


def _weight(f: Frame, node: Node) -> int:
    weights = f.module.weights
    if node not in weights:
        own = _BRANCH if node.regions or node.op in ("check", "call") else 1
        if node.op in ACCESSES:
            proof = f.module.proofs.get(node)
            own = node.attr.count + (_PROVEN_ACCESS if proof and all(proof.valid) else _ACCESS)
        weights[node] = own + sum(_weight(f, inner) for region in node.regions for inner in region.nodes)
    return weights[node]


def emit_in_pieces(f: Frame, nodes: Sequence[Node], emit: Emit) -> None:
    if nodes is f.function.body.nodes and sum(_weight(f, node) for node in nodes) > _LARGEST_WHOLE:
        f.room = _PIECE
    for call, stretch in itertools.groupby(nodes, lambda node: _call_of(f, node)):
        if call is None:
            _emit_cut(f, list(stretch), emit)
        else:
            _emit_as_call(f, call, list(stretch), emit)


def _call_of(f: Frame, node: Node) -> InlinedCall | None:
    for call in calls_of(node.location):
        if call not in f.calls and node.op not in ("running", "shared"):
            return call
    return None


def _emit_as_call(f: Frame, call: InlinedCall, nodes: list[Node], emit: Emit) -> None:
    inside, everywhere = uses_in(nodes), _uses(f)
    staying = leading_arithmetic(nodes)
    staying.update(x for x in nodes if x.op == "accumulator" and everywhere[x.results[0]] > inside[x.results[0]])
    _emit_all(f, [node for node in nodes if node in staying], emit)
    if moved := [node for node in nodes if node not in staying]:
        _outline(f, moved, _PIECE if sum(_weight(f, node) for node in moved) > _LARGEST_WHOLE else None, emit, call)


def _emit_cut(f: Frame, nodes: Sequence[Node], emit: Emit) -> None:
    for piece, weight in [(nodes, 0)] if f.room is None else _pieces(f, nodes):
        if f.room is None:
            _emit_all(f, piece, emit)
        elif weight > _PIECE and f.room > 0:  # one node, whose regions are cut in their turn
            f.room -= _BRANCH
            _emit_all(f, piece, emit)
        elif weight < _SMALLEST_PIECE or weight <= f.room:
            room, f.room = f.room - weight, None
            _emit_all(f, piece, emit)
            f.room = room
        else:
            _outline(f, piece, _PIECE if weight > _PIECE else None, emit)


@contextmanager
def sparing(f: Frame, lanes: Node) -> Iterator[None]:
    """Nearly all the time goes to the steady state of a loop, so up to a limit, it stays in one piece."""
    room = f.room
    is_spared = room is not None and lanes.attr.full and f.module.spared + _weight(f, lanes) <= _LARGEST_WHOLE
    if is_spared:
        f.module.spared, f.room = f.module.spared + _weight(f, lanes), None
    yield
    f.room = room if is_spared else f.room


def _emit_all(f: Frame, nodes: Sequence[Node], emit: Emit) -> None:
    for node in nodes:
        emit(f, node)


def _pieces(f: Frame, nodes: Sequence[Node]) -> Iterator[tuple[list[Node], int]]:
    piece: list[Node] = []
    total = 0
    for node in nodes:
        if node.op in _PINNED or total + _weight(f, node) > _PIECE:
            yield piece, total
            piece, total = [], 0
        piece.append(node)
        total += _weight(f, node)
        if node.op in _PINNED or total > _PIECE:
            yield piece, total
            piece, total = [], 0
    yield piece, total


def _uses(f: Frame) -> Counter[Value]:
    if f.function not in f.module.uses:
        f.module.uses[f.function] = count_uses(f.function)
    return f.module.uses[f.function]


def _outline(f: Frame, nodes: Sequence[Node], room: int | None, emit: Emit, call: InlinedCall | None = None) -> None:
    """The piece shares the caller's values, analysis and buffers, so it runs as it would in place."""
    uses: Counter[Value] = Counter()
    defined: set[Value] = set()
    totals: set[Value] = set()  # accumulators, which are held as pointers
    for node in nodes_within(nodes):
        uses.update(node.args)
        defined.update(node.results)
        totals.update(node.args[:1] if node.op in ("accumulate", "total") else ())
        for region in node.regions:
            uses.update(region.yields)
            defined.update(region.params)
    everywhere = _uses(f)
    inputs = [value for value in uses if value.const is None and value not in defined and not is_buffer(value)]
    # A piece reads the kernel's arguments for itself. A call is given them, so that other calls can share its code.
    block = f.block if call is None else None
    arguments = [value for value in inputs if block is not None and value in f.module.arguments]
    inputs = [value for value in inputs if block is None or value not in f.module.arguments]
    outputs = [x for node in nodes for x in node.results if everywhere[x] > uses[x] and not is_buffer(x)]
    types = ["ptr" if value in totals else f.type_of(value) for value in inputs]

    passed = list(zip(types, map(f.get, inputs), strict=True))
    inner = new_frame(f.module, f.function, f.storage)
    inner.places, inner.location, inner.room = f.places, f.location, room
    inner.calls = f.calls if call is None else (*f.calls, call)
    inner.bailout = inner.abort  # `invoke` tells the two apart
    with inner.vectorised(f.width, f.uniformity), inner.masked(f.mask and "%mask"):
        inner.bind(inputs, [f"%p{k}" for k in range(len(inputs))])
        if block is not None:
            inner.read_arguments(f"%p{len(inputs)}", arguments)
            passed.append((f.module.block_type, block))
        (_emit_all if call is None else emit_in_pieces)(inner, nodes, emit)
        types = [type for type, _ in passed]
        results = [(f.type_of(value), inner.get(value)) for value in outputs]
        compiled = define(inner, "piece" if call is None else call.name, types, results)
    if call is not None:
        text = f.module.definitions[-1].replace(compiled.name, call.name)
        if text in f.module.outlined:
            f.module.definitions.pop()
        compiled = f.module.outlined.setdefault(text, compiled)
    f.bind(outputs, invoke(f, compiled, passed))
