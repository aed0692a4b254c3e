"""Walks regions. Branches and loops that lanes leave in different ways run under masks."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from typing import NamedTuple

from treadle._core.cpu.cost import is_rare_branch
from treadle._core.cpu.emit import atomics, buffers, functions, memory, operations
from treadle._core.cpu.emit.addresses import Addressing
from treadle._core.cpu.emit.buffers import Place, buffer_moves, copy_buffers, is_buffer, place_of
from treadle._core.cpu.emit.deferred_sums import deferring
from treadle._core.cpu.emit.frame import Frame, Module
from treadle._core.cpu.emit.idle_lanes import is_arithmetic, is_guarded
from treadle._core.cpu.emit.outlining import emit_in_pieces, sparing
from treadle._core.cpu.emit.polling import LoopPolls
from treadle._core.cpu.emit.spelling import ZERO, Typed, llvm_type, vector_literal
from treadle._core.cpu.nodes import Likely
from treadle._core.ir import ACCESSES, BOOL, I32, I64, Function, Node, Region, Value
from treadle._core.passes.analysis.counted_loops import find_counter
from treadle._core.passes.analysis.uniformity import Stride, Uniformity

_MOST_SELECTED = 12  # operations in both arms of a scalar branch
_SLOW_OPERATIONS = dict.fromkeys(("div", "sqrt", "floordiv", "rem"), 6)


def emit_region(f: Frame, region: Region) -> None:
    emit_in_pieces(f, region.nodes, _emit_node)


def _emit_node(f: Frame, node: Node) -> None:
    f.location = node.location or f.location
    EMITTERS.get(node.op, operations.emit_pure)(f, node)


def _scalars(values: Sequence[Value]) -> list[Value]:
    return [value for value in values if not is_buffer(value)]


def _as(f: Frame, targets: Sequence[Value], sources: Sequence[Value]) -> list[str]:
    """The sources that are not buffers, each in the form that its target has."""
    pairs = zip(targets, sources, strict=True)
    return [f.at(source, f.width_of(target)) for target, source in pairs if not is_buffer(target)]


def _hand_over(f: Frame, targets: Sequence[Value], sources: Sequence[Value]) -> list[str]:
    copy_buffers(f, buffer_moves(f, targets, sources))
    return _as(f, targets, sources)


def _emit_if(f: Frame, node: Node) -> None:
    results = _scalars(node.results)
    types = [f.type_of(result) for result in results]

    def arm(position: int) -> list[str]:
        emit_region(f, node.regions[position])
        return _hand_over(f, node.results, node.regions[position].yields)

    if f.uniformity is None and _is_worth_selecting(node):
        condition, chosen = f.get(node.args[0]), zip(results, arm(0), arm(1), strict=True)
        f.bind(results, [f.scalar.select(condition, result.type, yes, no) for result, yes, no in chosen])
        return
    if not f.diverges(node):
        is_likely = isinstance(node.attr, Likely)
        f.bind(results, f.code.choose(f.get(node.args[0]), types, lambda: arm(0), lambda: arm(1), is_likely))
        return
    _emit_divergent_if(f, node, arm)


def _emit_divergent_if(f: Frame, node: Node, arm: Callable[[int], list[str]]) -> None:
    """A result that only one arm changes is blended there, so it costs nothing when no lane takes that arm."""
    condition, results, outcomes = f.vector(node.args[0]), _scalars(node.results), []
    types = [f.type_of(result) for result in results]
    updates = [f.idle_lanes.update(node, k) for k, result in enumerate(node.results) if not is_buffer(result)]

    def guarded(position: int, mask: str) -> list[str]:
        own = [update if update and update.arm == position else None for update in updates]

        def skip() -> list[str]:
            return [f.vector(update.old) if update else ZERO for update in own]

        def run() -> list[str]:
            rows = zip(results, own, arm(position), strict=True)
            return [f.wide.select(mask, r.type, x, f.vector(u.old)) if u and u.needs_blend else x for r, u, x in rows]

        if position == 0 and not node.regions[1].nodes and is_rare_branch(node):  # Only it has to save registers.
            return f.code.choose(f.scalar.op("not", BOOL, f.any(mask)), types, skip, run, likely=True)
        return f.code.choose(f.any(mask), types, run, skip)

    for position, taken in enumerate((condition, f.wide.op("not", BOOL, condition))):
        with f.masked(mask := f.restrict(taken)):
            outcomes.append(guarded(position, mask) if is_guarded(node.regions[position]) else arm(position))
    yields = (_scalars(region.yields) for region in node.regions)
    for result, update, yes, no, then, otherwise in zip(results, updates, *outcomes, *yields, strict=True):
        if update:
            f.values[result] = (yes, no)[update.arm]
        elif then.undefined or otherwise.undefined:
            f.values[result] = no if then.undefined else yes
        else:
            f.values[result] = f.wide.select(condition, result.type, yes, no)


def _is_worth_selecting(branch: Node) -> bool:
    """In scalar code: whether both arms cost less than the mispredictions of a branch on computed floats."""
    nodes, test = branch.regions[0].nodes + branch.regions[1].nodes, branch.args[0].node
    while test is not None and test.op in ("not", "and", "or"):
        test = test.args[-1].node
    return (
        test is not None
        and test.op in ("lt", "le")
        and test.args[0].type.is_float
        and sum(_SLOW_OPERATIONS.get(node.op, 1) for node in nodes) <= _MOST_SELECTED
        and all(map(is_arithmetic, nodes))
        and not any(map(is_buffer, branch.results))
    )


def _emit_loop(f: Frame, node: Node) -> None:
    code, body, divergent = f.code, node.regions[0], f.diverges(node)
    params, results = _scalars(body.params), _scalars(node.results)
    initial = list(zip(map(f.type_of, params), _hand_over(f, body.params, node.args), strict=True))
    if divergent:  # it also carries its mask, and the results of the lanes that have left
        initial.append((llvm_type(BOOL, f.width), f.mask or f.wide.const(BOOL, True)))
        initial += [(f.type_of(result), ZERO) for result in results]
        f.note("loop: lanes leave it at different times, so it runs until the last one has")
    types = [f.type_of(result) for result in results]
    exits: list[tuple[list[Typed], str]] = []
    polls, counter = LoopPolls(f, node), find_counter(node)

    def leave_unless(condition: str, exit: str, values: Sequence[str]) -> None:
        exits.append((code.carried(types, values), code.continue_if(condition, exit)))

    def leave_together(inner: Node, exit: str) -> None:
        condition, moves = f.get(inner.args[0]), buffer_moves(f, node.results, inner.args[1:])
        if moves:
            code.choose(condition, (), lambda: copy_buffers(f, moves))
        leave_unless(f.scalar.op("not", BOOL, condition), exit, _as(f, node.results, inner.args[1:]))

    def leave_by_lane(inner: Node, exit: str, settled: list[str]) -> list[str]:
        condition, sources = inner.args[0], inner.args[1:]
        together = f.uniform(condition)
        running = f.mask
        assert running is not None

        def settle() -> list[str]:
            """Lanes that stay get a value too, which a later exit replaces."""
            kept = (f.idle_lanes.is_settled(node, k) for k, x in enumerate(node.results) if not is_buffer(x))
            rows = zip(results, kept, _scalars(sources), _as(f, node.results, sources), settled, strict=True)
            return [
                new if is_kept else old if source.undefined else f.wide.select(running, result.type, new, old)
                for result, is_kept, source, new, old in rows
            ]

        if moves := buffer_moves(f, node.results, sources):
            leaving = running if together else f.restrict(f.vector(condition))
            with f.masked(leaving):
                code.choose(f.get(condition) if together else f.any(leaving), (), lambda: copy_buffers(f, moves))
        if together:
            leave_unless(f.scalar.op("not", BOOL, f.get(condition)), exit, settle())
            return settled
        settled = settle()
        f.mask = f.restrict(f.wide.op("not", BOOL, f.vector(condition)))
        leave_unless(f.any(f.mask), exit, settled)
        return settled

    def iterate(state: list[str], exit: str) -> list[str]:
        f.bind(params, state[: len(params)])
        settled = state[len(params) + 1 :]
        with f.masked(state[len(params)] if divergent else f.mask):
            for are_breaks, group in itertools.groupby(body.nodes, lambda inner: inner.op == "break_if"):
                if not are_breaks:
                    emit_in_pieces(f, list(group), _emit_node)
                    continue
                for inner in group:
                    if divergent:
                        settled = leave_by_lane(inner, exit, settled)
                    else:
                        leave_together(inner, exit)
                if counter is not None:
                    f.counters[counter.param] = counter
            following = _hand_over(f, body.params, body.yields)
            polls.in_iteration()
            return [*following, f.mask, *settled] if divergent and f.mask else following

    nodes = list(body.walk())
    is_innermost = not any(inner.op in ("loop", "lanes") for inner in nodes)
    accesses = [inner for inner in nodes if is_innermost and inner.op in ACCESSES and inner.attr.ndim > 1]
    for inner in accesses:
        Addressing(f, inner).emit_row()
    code.loop(initial, iterate)
    f.limits.clear()
    f.counters.pop(counter and counter.param, None)
    f.bind(results, code.merge(types, exits) if exits else [ZERO] * len(results))
    polls.after_loop()


def _emit_lanes(f: Frame, node: Node) -> None:
    body, width, thread = node.regions[0], node.attr.width, f.thread
    f.thread = (f.first_thread(), "0", "0")  # until a `running` says otherwise, all lanes work for one thread
    f.prefetched = node.attr.prefetched
    for inner in body.walk() if node.attr.full else ():
        if inner.op in ACCESSES:
            Addressing(f, inner).emit_invariant_part()
    with f.vectorised(width, Uniformity(body, {body.params[0]: 1}) if width > 1 else None), sparing(f, node):
        is_unrolled = node.attr.is_short and all(end.const is not None for end in node.args)
        (_emit_each_vector if is_unrolled else _emit_vector_loop)(f, node)
    f.thread, f.prefetched = thread, frozenset()


def _emit_each_vector(f: Frame, node: Node) -> None:
    body, (start, stop), outside = node.regions[0], (end.const for end in node.args), f.values
    for index in range(start, stop, f.width):
        f.values = dict(outside)  # `has` must not find those of the vector before
        f.lane_indices[body.params[0]] = f.values[body.params[0]] = str(index)
        running = [int(index + lane < stop) for lane in range(f.width)]
        with f.masked(None if all(running) else vector_literal("i1", running)):
            emit_region(f, body)


def _emit_vector_loop(f: Frame, node: Node) -> None:
    code, body, (width, full, repeats, *_) = f.code, node.regions[0], node.attr
    start, stop = map(f.get, node.args)
    first, end = (f.scalar.cast(text, I32, I64) for text in (start, stop))
    reached = code.variable("i32")

    def iterate(state: list[str], exit: str) -> list[str]:
        # Hidden from LLVM's strength reduction, which would step a pointer for each access instead of one index.
        wide_index, index = code.opaque("i64", state[0]) if full else state[0], state[1]
        f.bailout = exit if node.results else None
        for _ in range(repeats):
            f.lane_indices[body.params[0]], f.values[body.params[0]], mask = wide_index, index, None
            if width > 1 and not full:
                left = f.spread(I32, f.scalar.op("sub", I32, stop, index), 0)
                mask = f.wide.op("lt", I32, vector_literal("i32", range(width)), left)
            code.store("i32", index, reached)
            with f.masked(mask):
                emit_region(f, body)
            if f.deferred:
                f.deferred.after_vector()
            wide_index, index = (
                code.emit(f"add nuw nsw i64 {wide_index}, {width}"),
                code.emit(f"add nuw nsw i32 {index}, {width}"),
            )
        f.bailout = None
        code.store("i32", stop, reached)
        code.continue_if(f.scalar.op("lt", I64, wide_index, end), exit)
        return [wide_index, index]

    code.store("i32", stop, reached)
    initial = [("i64", first), ("i32", start)]
    with deferring(f, node):
        code.choose(f.scalar.op("lt", I32, start, stop), (), lambda: code.loop(initial, iterate))
    f.bind(node.results, [code.load("i32", reached) for _ in node.results])


def _emit_bail_unless(f: Frame, node: Node) -> None:
    condition = node.args[0]
    assert f.bailout is not None
    holds = f.get(condition) if f.uniform(condition) else f.everywhere(f.vector(condition))
    f.code.continue_if(holds, f.bailout, likely=True)


# Calls


class _Callee(NamedTuple):
    """One compiled copy of a function. Buffers are copied to and from its own places."""

    compiled: functions.Compiled
    parameter_places: list[Place]
    result_places: list[Place | None]


def _callee(module: Module, function: Function, width: int, strides: tuple[Stride, ...]) -> _Callee:
    key = (function, width, strides)
    if key in module.callees:
        return module.callees[key]
    f, body = functions.new_frame(module, function), function.body
    uniformity = Uniformity(body, dict(zip(body.params, strides, strict=True))) if width > 1 else None
    with f.vectorised(width, uniformity), f.masked("%mask" if width > 1 else None):
        params = _scalars(body.params)
        f.bind(params, [f"%p{k}" for k in range(len(params))])
        emit_region(f, body)
        results = [(llvm_type(y.type, width), f.at(y, width)) for y in _scalars(body.yields)]
        places = [place_of(f, param) for param in body.params if is_buffer(param)]
        result_places = [None if y.undefined else place_of(f, y) for y in body.yields if is_buffer(y)]
        compiled = functions.define(f, function.name, [f.type_of(param) for param in params], results, function.rare)
    module.callees[key] = _Callee(compiled, places, result_places)
    return module.callees[key]


def _emit_call(f: Frame, node: Node) -> None:
    function, args, results = node.attr, _scalars(node.args), _scalars(node.results)
    if function.rare and f.width > 1:
        callee = _callee(f.module, function, 1, ())

        def one_lane(scalars: Sequence[str]) -> list[str]:
            return functions.invoke(
                f, callee.compiled, [(llvm_type(a.type), s) for a, s in zip(args, scalars, strict=True)]
            )

        if f.uniform(*args):
            f.bind(results, one_lane([f.get(arg) for arg in args]))
        else:
            f.bind(results, f.each_lane([(a.type, f.vector(a)) for a in args], [r.type for r in results], one_lane))
        return
    strides = tuple(None if is_buffer(arg) else f.stride(arg) for arg in node.args) if f.width > 1 else ()
    callee = _callee(f.module, function, f.width, strides)
    passed = zip(callee.parameter_places, filter(is_buffer, node.args), strict=True)
    copy_buffers(f, [(place, place_of(f, arg)) for place, arg in passed if not arg.undefined])
    f.bind(results, functions.invoke(f, callee.compiled, [(f.type_of(arg), f.get(arg)) for arg in args]))
    returned = zip(filter(is_buffer, node.results), callee.result_places, strict=True)
    copy_buffers(f, [(place_of(f, result), place) for result, place in returned if place is not None])


EMITTERS: dict[str, Callable[[Frame, Node], None]] = {
    "if": _emit_if,
    "loop": _emit_loop,
    "lanes": _emit_lanes,
    "bail_unless": _emit_bail_unless,
    "call": _emit_call,
    "load": memory.emit_load,
    "store": memory.emit_store,
    "atomic": atomics.emit_atomic,
    "accumulator": atomics.emit_accumulator,
    "accumulate": atomics.emit_accumulate,
    "total": atomics.emit_total,
    "buffer_new": buffers.emit_new,
    "buffer_extract": buffers.emit_extract,
    "buffer_insert": buffers.emit_insert,
    "check": operations.emit_check,
    "print": operations.emit_print,
    "native": operations.emit_native,
    "shared": operations.emit_shared,
    "running": operations.emit_running,
    "lowest_lane": operations.emit_lowest_lane,
}
"""Every other operation is one of `operations.emit_pure`'s."""
