"""Inlining, if-conversion and redundant load elimination. The builder does the algebra and numbers the values.

x = a[i]                    x = a[i]
if c: y = twice(a[i])   ->  y = select(c, x + x, x)
else: y = x
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Collection, Sequence
from typing import Any

from treadle._core.ir import BOOL, BufferType, Function, Node, Region, Value
from treadle._core.ir.blocks import cooperates
from treadle._core.ir.derivative import Repeated
from treadle._core.ir.folding import made_by
from treadle._core.passes.dead_code import remove_dead_code
from treadle._core.passes.exits import normalize_exits
from treadle._core.passes.outlining import REQUIRED_MARKS, Marker, Marks

# Cheap enough to compute whichever way a branch goes, and none can turn a zero adjoint into a NaN.
_SPECULATED = frozenset(
    ("add", "sub", "neg", "abs", "min", "max", "and", "or", "xor", "not", "eq", "ne", "lt", "le", "select", "extent")
)
_MOST_SPECULATED = 6


def simplify(
    function: Function,
    keep: Callable[[Function], bool] = lambda callee: False,
    shared: Collection[Function] = (),
    marks: Marks = REQUIRED_MARKS,
) -> Function:
    """An equivalent function in normal form: no exits or scopes, and calls only to functions kept out of line.

    Calls to the functions that `keep` accepts stay as they are. Those in `shared` are kept out of line too. A
    function in which lanes cooperate is always inlined, and `marks` says which calls may be restored later.
    """
    return _Simplifier(function, keep, shared, marks).run()


def _defined_in(region: Region) -> set[Value]:
    return {*region.params, *(result for node in region.nodes for result in node.results)}


def _merge_twin_buffers(then: Region, otherwise: Region) -> dict[int, int]:
    """Let one result stand for two buffers of which no path defines both, such as that of a `continue` and that of
    the path that goes on. Otherwise both would be alive at once, and every update would copy."""
    twins: dict[int, int] = {}
    kept: list[int] = []
    for position, value in enumerate(then.yields):
        if not isinstance(value.type, BufferType):
            continue
        for earlier in kept:
            pairs = [(arm.yields[earlier], arm.yields[position]) for arm in (then, otherwise)]
            if all(x.type == y.type and (x is y or x.undefined or y.undefined) for x, y in pairs):
                then.yields[earlier], otherwise.yields[earlier] = (y if x.undefined else x for x, y in pairs)
                twins[position] = earlier
                break
        else:
            kept.append(position)
    return twins


class _Simplifier(Marker):
    def __init__(
        self, function: Function, keep: Callable[[Function], bool], shared: Collection[Function], marks: Marks
    ) -> None:
        self.keep, self.shared = keep, shared
        self.normalized = functools.cache(normalize_exits)
        self.cooperates = functools.cache(cooperates)
        super().__init__(function)
        self.marks = marks

    def start_on(self, function: Function) -> None:
        super().start_on(self.normalized(function))
        self.loaded: dict[Any, tuple[Sequence[Value], Region]] = {}
        self.repeated: dict[Any, tuple[Sequence[Value], Region]] = {}
        self.checked: dict[Value, Region] = {}
        self.decided: dict[Value, bool] = {}
        self.left_invariants = False
        self.marks, self.calls = REQUIRED_MARKS, ()  # Nothing is outlined from a function that is out of line.

    def run(self) -> Function:
        result = remove_dead_code(super().run())
        if self.left_invariants:
            self.start_on(result)
            result = remove_dead_code(super().run())
        return result

    def rewrite(self, node: Node, args: list[Value]) -> Sequence[Value]:
        op, b = node.op, self.b
        if self.calls:
            self.mark(node)
        if op in ("if", "select", "check") and args[0] in self.decided:
            args[0] = b.const(BOOL, self.decided[args[0]])
        if op == "call" and isinstance(node.attr, Repeated):
            key = (node.attr.body, *args)
            if key not in self.repeated or not self.repeated[key][1].open:
                self.repeated[key] = (self.call(node, args), b.region)
            return self.repeated[key][0]
        if op == "call":
            return self.call(node, args)
        if op == "if" and args[0].const is None:
            return self.branch(node, args[0])
        if op == "loop":
            return self.loop(node, args)
        if op == "load":
            key = (node.attr, *args)
            if key not in self.loaded or not self.loaded[key][1].open:
                self.loaded[key] = (b.rebuild(node, args), b.region)
            return self.loaded[key][0]
        if op == "parallel":
            self.loaded.clear()  # it stands between two barriers
            results = super().rewrite(node, args)
            self.loaded.clear()
            return results
        if node.primitive.effect == "write":
            self.loaded.clear()
        elif op == "check":
            if args[0] in self.checked and self.checked[args[0]].open:
                return ()
            self.checked[args[0]] = b.region
        elif op == "break_if" and args[0].const is False:
            return ()
        elif op == "break_if" and (negated := made_by(args[0], "not")):
            self.decided.setdefault(negated[0], True)  # for the rest of the trip
        return super().rewrite(node, args)

    def call(self, node: Node, args: list[Value]) -> Sequence[Value]:
        callee, kept = node.attr, self.keep(node.attr)
        if kept or ((callee.inline is False or callee in self.shared) and not self.cooperates(callee)):
            if not (callee.rare or isinstance(callee, Repeated)):
                self.loaded.clear()
            if not kept:
                callee = self.callee(callee)
                callee.inline = False
            return self.b.call(callee, args)
        body = self.normalized(callee).body
        self.bind(body.params, args)
        outer, self.calls = self.calls, self.calls_within(node, args)
        results = self.splice(body)
        self.calls = outer
        return results

    def branch(self, node: Node, condition: Value) -> Sequence[Value]:
        b, arms = self.b, []
        for old, taken in zip(node.regions, (True, False), strict=True):
            self.decided[condition] = taken
            arms.append(self.copy_region(old))
        del self.decided[condition]
        nodes = arms[0].nodes + arms[1].nodes
        if len(nodes) <= _MOST_SPECULATED and all(inner.op in _SPECULATED for inner in nodes):
            b.region.nodes += nodes
            arms[0].nodes, arms[1].nodes = [], []
        inner_values = _defined_in(arms[0]) | _defined_in(arms[1])
        twins = _merge_twin_buffers(*arms)
        results = b.if_(condition, *arms)[:]
        for position, (yes, no) in enumerate(zip(arms[0].yields, arms[1].yields, strict=True)):
            outside = yes not in inner_values and no not in inner_values
            if outside and (yes is no or yes.undefined or no.undefined or not isinstance(yes.type, BufferType)):
                results[position] = b.select(condition, yes, no)
        return [results[twins.get(position, position)] for position in range(len(results))]

    def loop(self, node: Node, args: list[Value]) -> Sequence[Value]:
        b, old = self.b, node.regions[0]
        self.loaded.clear()  # a later iteration may follow a write
        with b.inside(Region([param.type for param in old.params])) as body:
            for param, following, initial, fresh in zip(old.params, old.yields, args, body.params, strict=True):
                self.copies[param] = initial if following is param else fresh
            decided = dict(self.decided)
            body.yields = self.splice(old)
            self.decided = decided
        self.left_invariants |= any(x is y for x, y in zip(body.params, body.yields, strict=True))
        results = b.loop(args, body, [result.type for result in node.results])[:]
        breaks = [inner.args[1:] for inner in body.nodes if inner.op == "break_if"]
        inner_values = _defined_in(body)
        for position, candidates in enumerate(zip(*breaks, strict=True)):
            defined = {value for value in candidates if not value.undefined}
            if len(defined) == 1 and defined.isdisjoint(inner_values):
                results[position] = defined.pop()
        return results
