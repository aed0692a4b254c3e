"""Lowers `for` and `while`.

The variables that a loop carries from one pass to the next are first guessed from its syntax. If the body turns out to
change another (through a reference, say), that is noted in `found_carried` and the loop is lowered again.
"""

from __future__ import annotations

import ast
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, Any, NamedTuple

from treadle._core import ir
from treadle._core.errors import WarpCodegenError, WarpCodegenTypeError
from treadle._core.frontend import limits, registry
from treadle._core.frontend.arrays import ArrayLikeTerm
from treadle._core.frontend.composites import CompositeTerm, is_buffered
from treadle._core.frontend.context import builder
from treadle._core.frontend.conversions import (
    LITERALS,
    describe,
    from_python,
    known,
    parts_of,
    rebuilt,
    settled,
    signature_of,
    terms_in,
    truth,
    type_of_value,
    unified,
)
from treadle._core.frontend.joins import UNSET, Arrival, Join, is_same_term, with_open_type
from treadle._core.frontend.local_storage import storages_in
from treadle._core.frontend.ranges import RangeTerm
from treadle._core.frontend.terms import Runs, ScalarTerm, Term
from treadle._core.frontend.variables import Bindings, Conflict
from treadle._core.ir.blocks import pointer_root
from treadle._core.types import scalars

if TYPE_CHECKING:
    from treadle._core.frontend.statements import Statements

# From the state of an iteration: whether there is an item, and functions that give the item and the next state.
_Step = tuple[ir.Value, Callable[[], Any], Callable[[], Any]]
_Advance = Callable[[Any], _Step]


class Jumps(NamedTuple):
    on_break: Join | None
    on_continue: Join | None


def zero_like(value: Any) -> Any:
    if isinstance(value, tuple):
        return tuple(map(zero_like, value))
    if isinstance(value, Term) and value.stays_in_place:
        storage = value.allocate()
        storage.copy_from(None)
        return storage
    if isinstance(value, Term):
        return value.with_parts([builder().zero(part.type) for part in value.parts])
    return type(known(value))(0) if type(value) in LITERALS else value


def lower_while(code: Statements, node: ast.While) -> bool:
    _refuse_else(node)
    if stepped := _stepped_by(code, node):
        return _over_runs(code, node, *stepped)
    return _run_time_loop(code, node, (), lambda _: (code.condition(node.test), tuple, tuple))


def _stepped_by(code: Statements, node: ast.While) -> tuple[Term, Runs, ast.Name] | None:
    """The query and the index of `while next(query, index):`, if that loop does what `for index in query:` does."""
    liveness = code.definition.liveness
    match node.test:
        case ast.Call(func=ast.Attribute() | ast.Name() as func, args=[ast.Name(name), ast.Name(index)], keywords=[]):
            bindings = code.variables.snapshot()
        case _:
            return None
    query: Any = bindings.get(name)
    runs = query.runs() if isinstance(query, Term) else None
    if runs is None or liveness.facts(node).breaks:
        return None
    if not any(code.value(func) is registry.find(stepper) for stepper in runs.steppers):
        return None
    used = {inner.id for statement in node.body for inner in ast.walk(statement) if isinstance(inner, ast.Name)}
    if name in used | liveness.after[node] | code.outputs or type_of_value(bindings.get(index)) is not scalars.int32:
        return None
    return query, runs, ast.copy_location(ast.Name(index, ast.Store()), node.test)


def lower_for(code: Statements, node: ast.For) -> bool:
    _refuse_else(node)
    items = code.value(node.iter)
    if isinstance(items, range):
        items = RangeTerm.of(items.start, items.stop, items.step)
    if isinstance(items, RangeTerm):
        return _over_range(code, node, items)
    if isinstance(items, tuple | list):
        return _unrolled(code, node, [from_python(item) for item in items], len(items))
    if isinstance(items, CompositeTerm) and not is_buffered(items.type):
        components = items.unpack()
        return _unrolled(code, node, components, len(components))
    if isinstance(items, CompositeTerm | ArrayLikeTerm):
        count = items.length()
        return _run_time_loop(code, node, settled(0), lambda i: (truth(i < count), lambda: items[i], lambda: i + 1))
    if not isinstance(items, Term):
        raise WarpCodegenTypeError(f"cannot loop over {describe(items)}; use range(...)")

    if (runs := items.runs()) is not None and not code.definition.liveness.facts(node).breaks:
        return _over_runs(code, node, items, runs, node.target)

    def advance(state: Term) -> _Step:
        has_item, item, following = state.advance()
        return truth(has_item), lambda: item, lambda: following

    return _run_time_loop(code, node, items, advance)


def _refuse_else(node: ast.For | ast.While) -> None:
    if node.orelse:
        raise WarpCodegenError("a loop in a kernel cannot have an 'else'; set a flag before the 'break'")


def _over_range(code: Statements, node: ast.For, items: RangeTerm) -> bool:
    constant, facts, b = items.constant(), code.definition.liveness.facts(node), code.builder
    start, _, step = items.parts
    if constant is not None and not constant:
        code.declare_from(node.body, code.definition.liveness.after[node], node.target)
        return True
    if constant is not None:
        is_short = len(constant) <= code.context.options.get("max_unroll", 16) and not (facts.breaks or facts.continues)
        if is_short or getattr(node.target, "id", None) in facts.static_names:
            typed = constant if start.type is ir.I32 else (ScalarTerm(b.const(start.type, i)) for i in constant)
            return _unrolled(code, node, typed, len(constant))

    def advance(counter: ScalarTerm) -> _Step:
        return items.holds(counter.value), lambda: counter, lambda: ScalarTerm(b.op("add", counter.value, step))

    return _run_time_loop(code, node, ScalarTerm(start), advance)


def _over_runs(code: Statements, node: ast.For | ast.While, items: Term, runs: Runs, target: ast.expr) -> bool:
    """A counted loop inside a loop over the runs."""
    query = items  # as it is before a run, and then after it

    def next_run(state: Term) -> _Step:
        nonlocal query
        query = state
        return truth(runs.is_open(state)), tuple, lambda: query

    def one_run() -> bool:
        nonlocal query
        table, start, stop, query = runs.advance(query)

        def next_item(position: ScalarTerm) -> _Step:
            return truth(position < stop), lambda: runs.item(table, position), lambda: position + 1

        return _run_time_loop(code, node, settled(start), next_item, target=target)

    return _run_time_loop(code, node, items, next_run, one_run)


def _one_pass(code: Statements, node: ast.For | ast.While, on_break: Join | None) -> bool:
    """Lower the body once."""

    def lower(on_continue: Join | None) -> bool:
        code.jumps.append(Jumps(on_break, on_continue))
        is_reached = code.block(node.body)
        code.jumps.pop()
        return is_reached

    liveness = code.definition.liveness
    return code.scope(node, liveness.at_head[node], lower) if liveness.facts(node).continues else lower(None)


def _unrolled(code: Statements, node: ast.For, items: Iterable[Any], count: int) -> bool:
    def lower(on_break: Join | None) -> bool:
        for item in items:
            code.assign(node.target, item)
            if not _one_pass(code, node, on_break):
                return False
        return True

    liveness = code.definition.liveness
    with limits.unrolling(code.context.session, count):
        return code.scope(node, liveness.after[node], lower) if liveness.facts(node).breaks else lower(None)


def _run_time_loop(
    code: Statements,
    node: ast.For | ast.While,
    state: Any,
    advance: _Advance,
    inner: Callable[[], bool] | None = None,
    target: ast.expr | None = None,
) -> bool:
    """`inner` lowers a second loop for the same statement, in place of the body. That one is given the `target`."""
    liveness, before = code.definition.liveness, code.variables.snapshot()
    live = code.with_hidden(liveness.at_head[node] | code.outputs, before)
    assigned = code.with_hidden(liveness.facts(node).assigned, before)
    guessed = {name for name in assigned & live if _is_changed_whole(before.get(name))}
    found = code.found_carried.setdefault(node, {})
    while True:
        undo = code.checkpoint()
        code.locate(node)
        loop = _Loop(
            code, node, {name: before.get(name, UNSET) for name in sorted(guessed | (found.keys() & live))}, state
        )
        loop.lower(advance, inner, target or getattr(node, "target", None))
        missed = loop.missed(live)
        if not missed:
            return loop.finish((liveness.at_head if target else liveness.after)[node])
        found |= missed
        undo()


def _is_changed_whole(value: Any) -> bool:
    """Whether `x[i] = ...` and `x += ...` make this another value."""
    return not value.is_reference if isinstance(value, Term) else type(value) in (*LITERALS, tuple)


class _Loop:
    """One attempt at a run-time loop."""

    def __init__(self, code: Statements, node: ast.For | ast.While, carried: Bindings, state: Any) -> None:
        self.code, self.node = code, node
        self.body = ir.Region()
        self.initial: list[ir.Value] = []
        self.outer = dict(code.variables.snapshot())  # as they are before the loop
        self.state = self._enter(state, None)
        self.carried: Bindings = {}  # as they are at the start of a pass
        for name, value in carried.items():
            if offset := self._moving_view(value, code.found_carried[node].get(name)):
                self.carried[name] = self._enter(offset[0], (node, name))
                continue
            if value is UNSET or type(value) is Conflict:
                value = zero_like(code.found_carried[node][name])
            value = self._widened(value, code.found_carried[node].get(name))
            self.carried[name] = self._enter(value, (node, name))
            self.outer[name] = self.carried[name] if _is_stored(self.carried[name]) else value
        self.head = self.outer | self.carried
        self.exit = Join(node, self.outer, self.body)
        code.variables.log += self.carried
        self.test: ir.Node | None = None
        self.end: Bindings | None = None  # as they are at the end of a pass, if that is reached
        self.next_state: Any = None

    def _moving_view(self, start: Any, end: Any) -> list[Term]:
        """The offset of `start`, if a pass leaves the variable with another view of the same memory."""
        if not (_is_stored(end) and (start is UNSET or _is_stored(start))):
            return []
        with builder().inside(ir.Region()):
            model = end.as_offset(self.outer.values())
        if model is None:
            return []
        first = zero_like(model) if start is UNSET else start.as_offset(self.outer.values())
        return [first] if first is not None and first.signature == model.signature else []

    def _widened(self, start: Any, end: Any) -> Any:
        """`start` in a form that can also hold `end`, where a pass leaves a variable with another local array."""
        storages = storages_in([start, end])
        pair = unified((start, end)) if storages and all(name in self.outer for name in storages) else None
        return start if pair is None else pair[0]

    def _enter(self, value: Any, origin: Any) -> Any:
        """`value` as it is inside the loop."""
        if isinstance(value, tuple):
            return tuple(self._enter(member, (origin, k)) for k, member in enumerate(value))
        if _is_stored(value):
            storage = value.allocate()
            storage.copy_from(value)
            return storage
        (value,), origin = with_open_type(origin, [value])
        value = settled(value)
        parameters = [ir.Value(part.type) for part in parts_of(value)]
        self.initial += parts_of(value)
        self.body.params += parameters
        return rebuilt(value, iter(parameters)) if origin is None else ScalarTerm(parameters[0], origin)

    def lower(self, advance: _Advance, inner: Callable[[], bool] | None, target: ast.expr | None) -> None:
        code, b = self.code, self.code.builder
        code.variables.restore(self.head)
        with b.inside(self.body):
            for name, value in self.carried.items():
                if isinstance(value, Term) and value.placed() is not value:
                    code.variables.bind(name, value.placed())
            goes_on, item, following = advance(self.state)
            if not goes_on.const:
                b.break_if(b.op("not", goes_on), ())
                self.test = self.body.nodes[-1]
                self.exit.arrivals.append(Arrival(ir.Region(), code.variables.snapshot()))
            if target is not None and inner is None:
                code.assign(target, item())
            if inner() if inner else _one_pass(code, self.node, self.exit):
                code.locate(self.node)
                self.end, self.next_state = code.variables.snapshot(), following()

    def missed(self, live: frozenset[str]) -> Bindings:
        """The variables that should have been carried, with a value of the type of each."""
        end = self.end or {}
        changed = [name for name in self.exit.bound() if name in live and name in end and name not in self.carried]
        wider = {name: self._widened(value, end.get(name)) for name, value in self.carried.items()}
        outgrown = {
            name: rebuilt(value, (ir.Value(part.type) for part in parts_of(value)))  # No part is to look constant.
            for name, value in wider.items()
            if value is not self.carried[name] and signature_of(value) != signature_of(self.carried[name])
        }
        return outgrown | {
            name: end[name]
            for name in changed
            if type(end[name]) is not Conflict and not _is_unchanged(self.head.get(name, UNSET), end[name])
        }

    def finish(self, live_after: frozenset[str]) -> bool:
        code, body = self.code, self.body
        with code.builder.inside(body):
            if self.end is not None:
                stores: list[tuple[Term, Term]] = []
                body.yields = parts_of(self.next_state)
                for name, value in self.carried.items():
                    body.yields += _next_parts(name, value, self.end[name], stores)
                _store_all(stores)
            elif body.target is None:
                body.yields = list(body.params)
        if self.end is not None:
            self._drop_invariants()
        code.locate(self.node)
        return code.close(self.exit, live_after, self._make_node)

    def _drop_invariants(self) -> None:
        """A part that no pass changes, such as an array in a struct, stays the value that it was before the loop."""
        body, fixed = self.body, self.exit.outside
        rows = list(zip(body.params, self.initial, body.yields, strict=True))
        fixed.update((parameter, first) for parameter, first, following in rows if following is parameter)
        if not fixed:
            return
        kept = [row for row in rows if row[0] not in fixed]
        body.params, self.initial, body.yields = ([row[k] for row in kept] for k in range(3))
        body.yields = [fixed.get(value, value) for value in body.yields]
        for node in body.walk():
            node.args = [fixed.get(value, value) for value in node.args]
            for region in node.regions:
                region.yields = [fixed.get(value, value) for value in region.yields]
        if self.code.returns is not None:
            self.code.returns.outside.update(fixed)

    def _make_node(self, types: list[Any]) -> list[ir.Value]:
        if self.test is not None:
            leaving = self.exit.arrivals[0].region
            if leaving.nodes:
                leaving.target = self.body
                self.test.op, self.test.regions = "if", (leaving, ir.Region())
            else:
                self.test.args += leaving.yields
        return self.code.builder.loop(self.initial, self.body, types)


def _is_stored(value: Any) -> bool:
    return isinstance(value, Term) and value.stays_in_place


def _is_unchanged(old: Any, new: Any) -> bool:
    return old is new or (isinstance(old, Term) and is_same_term(old, new))


def _next_parts(name: str, start: Any, end: Any, stores: list[tuple[Term, Term]]) -> list[ir.Value]:
    """What a pass yields for a variable. What has to be copied instead is added to `stores`."""
    if type(end) is Conflict:
        raise WarpCodegenTypeError(end.message)
    if type(start) is tuple and type(end) is tuple and len(start) == len(end):
        return [part for pair in zip(start, end, strict=True) for part in _next_parts(name, *pair, stores)]
    if _is_stored(start) and isinstance(end, Term) and end.type == start.type:
        stores += [] if is_same_term(start, end) else [(start, end)]
        return []
    if isinstance(start, Term) and _is_stored(end) and (offset := end.as_offset([start.placed()])) is not None:
        end = offset
    pair = unified((start, end))
    if pair is None or signature_of(pair[0]) != signature_of(start):
        is_counter = isinstance(start, ScalarTerm) and start.origin is not None and start.value.type.is_int
        hint = "; write its first value as 0.0 if it is to be a float" if is_counter else ""
        if pair is not None and storages_in([end]):
            raise WarpCodegenError(f"the array in '{name}' lasts for one pass of this loop; make it before the loop")
        if next(terms_in((start, end)), None) is None:
            raise WarpCodegenError(f"'{name}' holds {describe(start)}, which cannot change in a run-time loop")
        raise WarpCodegenTypeError(f"'{name}' is {describe(start)} before this loop, and becomes {describe(end)}{hint}")
    return parts_of(pair[1])


def _store_all(stores: list[tuple[Term, Term]]) -> None:
    """All at once: a source that lies in one of the targets is set aside first."""
    targets, staged = {pointer_root(target.parts[0]) for target, _ in stores}, []
    for target, source in stores:
        if pointer_root(source.parts[0]) in targets:
            original, source = source, source.allocate()
            source.copy_from(original)
        staged.append((target, source))
    for target, source in staged:
        target.copy_from(source)
