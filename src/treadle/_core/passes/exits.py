"""Control-flow structuring: rewrites exits and scopes into `if` and `break_if`.

    loop:                   loop:
        if c: exit   ->         if not c: work
        work                    break_if(c)

An exit becomes a flag and its values, which travel outward as extra results. Whatever follows in the same region is
guarded by the flag, and in a loop's body the flag becomes a `break_if`. The values of an exit never merge with those
of the path that goes on, so a counter that every remaining thread advances stays the same in all lanes.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from functools import reduce
from typing import Any, NamedTuple

from treadle._core.ir import BOOL, Function, Node, Region, Value
from treadle._core.passes.rewriter import Rewriter

Exits = dict[Region, list[Value]]
"""For each target: whether this thread is on its way there, then the values that it takes along."""


class _Outcome(NamedTuple):
    values: list[Value] | None  # None when every path exits
    exits: Exits


def has_exits(nodes: Iterable[Node]) -> bool:
    return any(node.op == "scope" or any(region.target for region in node.regions) for node in nodes)


def normalize_exits(function: Function) -> Function:
    return _Normalizer(function).run() if has_exits(function.body.walk()) else function


class _Normalizer(Rewriter):
    def __init__(self, function: Function) -> None:
        super().__init__(function)
        self.result_types: dict[Region, list[Any]] = {}
        self.escapes: dict[Node, dict[Region, None]] = {}
        self.left_early: set[Region] = set()
        self.survey(function.body)

    def survey(self, region: Region) -> dict[Region, None]:
        """The targets that are exited from within `region`, in a fixed order."""
        targets: dict[Region, None] = {}
        for node in region.nodes:
            if node.regions:
                self.result_types[node.regions[0]] = [result.type for result in node.results]
                inner = {target: None for child in node.regions for target in self.survey(child)}
                inner.pop(node.regions[0], None)
                self.escapes[node] = inner
                targets |= inner
        if region in targets:
            self.left_early.add(region)
        return targets if region.target is None else targets | {region.target: None}

    def splice(self, region: Region) -> list[Value]:
        values = self.lower(region, 0, None).values
        return self.undefined([value.type for value in region.yields]) if values is None else values

    def undefined(self, types: Sequence[Any]) -> list[Value]:
        return [self.b.undefined(type) for type in types]

    def not_taken(self, target: Region) -> list[Value]:
        return [self.b.const(BOOL, False), *self.undefined(self.result_types[target])]

    def lower(self, region: Region, start: int, loop: Node | None) -> _Outcome:
        """Copy `region` from node `start` on. `loop` is given when the builder is directly in that loop's body."""
        b = self.b
        for position in range(start, len(region.nodes)):
            node = region.nodes[position]
            b.location = node.location
            args = self.get(node.args)
            if node.op == "break_if":
                assert loop is not None
                self.leave(loop, {region: args})
                continue
            if not node.regions:
                self.bind(node.results, b.rebuild(node, args))
                continue
            values, exits = self.control(node, args, loop)
            b.location = node.location
            if loop is not None:
                exits = self.leave(loop, exits)
            if values is None:
                return _Outcome(None, exits)
            self.bind(node.results, values)
            if exits:
                return self.guarded_rest(region, position + 1, exits)
        values = self.get(region.yields)
        target = region.target or (region if region in self.left_early and not self.is_body(region, loop) else None)
        if target is None:
            return _Outcome(values, {})
        exits = {target: [b.const(BOOL, True), *values]}
        return _Outcome(None, exits if loop is None else self.leave(loop, exits))

    @staticmethod
    def is_body(region: Region, loop: Node | None) -> bool:
        return loop is not None and loop.regions[0] is region

    def guarded_rest(self, region: Region, start: int, exits: Exits) -> _Outcome:
        b = self.b
        left = reduce(lambda x, y: b.op("or", x, y), (flag for flag, *_ in exits.values()))
        location = b.location
        with b.inside(Region()) as rest:
            outcome = self.lower(region, start, None)
        b.location = location
        if len(exits) == 1:
            exits = {target: [b.const(BOOL, True), *values[1:]] for target, values in exits.items()}
        return self.merge(b.op("not", left), (rest, Region()), (outcome, _Outcome(None, exits)))

    def control(self, node: Node, args: list[Value], loop: Node | None) -> _Outcome:
        if node.op == "parallel":  # nothing exits from it
            return _Outcome(list(self.rewrite(node, args)), {})
        if node.op == "if":
            arms, outcomes = (Region(), Region()), []
            for arm, old in zip(arms, node.regions, strict=True):
                with self.b.inside(arm):
                    outcomes.append(self.lower(old, 0, None))
            self.b.location = node.location
            return self.merge(args[0], arms, outcomes)
        return self.loop(node, args) if node.op == "loop" else self.scope(node.regions[0], loop)

    def scope(self, body: Region, loop: Node | None) -> _Outcome:
        if body not in self.left_early and body.target is not body:
            return self.lower(body, 0, loop)
        exits = self.lower(body, 0, None).exits  # reaching the end counts as one more exit
        own = exits.pop(body, None)
        return _Outcome(own and own[1:], exits)

    def loop(self, node: Node, args: list[Value]) -> _Outcome:
        b, old = self.b, node.regions[0]
        with b.inside(Region([param.type for param in old.params])) as body:
            self.bind(old.params, body.params)
            following = self.lower(old, 0, node).values
            body.yields = body.params[:] if following is None else following
        b.location = node.location
        types = self.result_types[old] + [v.type for target in self.escapes[node] for v in self.not_taken(target)]
        return self.split(b.loop(args, body, types), len(node.results), list(self.escapes[node]))

    def leave(self, loop: Node, exits: Exits) -> Exits:
        """Break out of `loop` for each exit. Gives those that are still pending: none."""
        own = loop.regions[0]
        for target, (flag, *values) in exits.items():
            results = values if target is own else self.undefined(self.result_types[own])
            for outer in self.escapes[loop]:
                results = results + ([self.b.const(BOOL, True), *values] if outer is target else self.not_taken(outer))
            self.b.break_if(flag, results)
        return {}

    def merge(self, condition: Value, arms: Sequence[Region], outcomes: Sequence[_Outcome]) -> _Outcome:
        targets = list(outcomes[0].exits | outcomes[1].exits)
        model = next((outcome.values for outcome in outcomes if outcome.values is not None), None)
        types = [value.type for value in model or ()]
        for arm, (values, exits) in zip(arms, outcomes, strict=True):
            arm.yields = self.undefined(types) if values is None else list(values)
            for target in targets:
                arm.yields += exits.get(target) or self.not_taken(target)
        merged = self.split(self.b.if_(condition, *arms), len(types), targets)
        return merged._replace(values=None) if model is None else merged

    def split(self, results: list[Value], own: int, targets: Sequence[Region]) -> _Outcome:
        exits, at = {}, own
        for target in targets:
            size = 1 + len(self.result_types[target])
            exits[target], at = results[at : at + size], at + size
        return _Outcome(results[:own], exits)
