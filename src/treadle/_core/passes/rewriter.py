"""The base of passes that build a changed copy of a function."""

from __future__ import annotations

import copy
from collections.abc import Sequence

from treadle._core.ir import Builder, Function, Node, Region, Value


def clone(function: Function) -> Function:
    """An exact copy of a function without exits, for a pass that edits in place. Callees and constants are shared."""
    copies: dict[Value, Value] = {}

    def get(values: Sequence[Value]) -> list[Value]:
        return [copies.get(value, value) for value in values]

    def of_region(old: Region) -> Region:
        new = Region([param.type for param in old.params])
        copies.update(zip(old.params, new.params, strict=True))
        for node in old.nodes:
            types, regions = [result.type for result in node.results], list(map(of_region, node.regions))
            new.nodes.append(Node(node.op, get(node.args), types, node.attr, regions, node.location))
            copies.update(zip(node.results, new.nodes[-1].results, strict=True))
        new.yields = get(old.yields)
        return new

    result = copy.copy(function)
    result.body = of_region(function.body)
    return result


class Rewriter:
    """Copies a function without exits through a `Builder`. Subclasses override `rewrite` for the nodes they change."""

    def __init__(self, function: Function) -> None:
        self._callees: dict[Function, Function] = {}
        self.start_on(function)

    def start_on(self, function: Function) -> None:
        """Start on a function. A subclass that uses `callee` extends this to reset what it knows about one."""
        self.function = function
        self.b = Builder([param.type for param in function.body.params])
        self.copies: dict[Value, Value] = dict(zip(function.body.params, self.b.body.params, strict=True))

    def run(self) -> Function:
        function = self.function
        result = self.b.finish(function.name, self.splice(function.body), inline=function.inline, rare=function.rare)
        result.adjoint, result.replay = function.adjoint, function.replay
        return result

    def callee(self, function: Function) -> Function:
        """What this pass makes of a function that is called. The work is done once, however often that is."""
        if function not in self._callees:
            twin = copy.copy(self)
            twin.start_on(function)
            result = twin.run()
            self._callees[function] = self._callees[result] = result
        return self._callees[function]

    def get(self, values: Sequence[Value]) -> list[Value]:
        copies, found = self.copies, []
        for value in values:
            found.append(copies.get(value) or self.constant(value))
        return found

    def constant(self, value: Value) -> Value:
        assert value.const is not None, "a value is used before it is defined"
        self.copies[value] = self.b.undefined(value.type) if value.undefined else self.b.const(value.type, value.const)
        return self.copies[value]

    def bind(self, old: Sequence[Value], new: Sequence[Value]) -> None:
        self.copies.update(zip(old, new, strict=True))

    def copy(self, node: Node) -> None:
        self.b.location = node.location
        self.bind(node.results, self.rewrite(node, self.get(node.args)))

    def splice(self, region: Region) -> list[Value]:
        """Copy a region's nodes into the current one and give its yields. Its parameters must be bound."""
        b, get, rewrite = self.b, self.get, self.rewrite
        outer = b.location
        for node in region.nodes:  # Every pass spends most of its time in this loop.
            b.location = node.location or outer
            results = rewrite(node, get(node.args))
            if len(node.results) == 1:
                (self.copies[node.results[0]],) = results
            elif node.results or results:
                self.bind(node.results, results)
        b.location = outer
        return self.get(region.yields)

    def copy_region(self, region: Region) -> Region:
        with self.b.inside(Region([param.type for param in region.params])) as fresh:
            self.bind(region.params, fresh.params)
            fresh.yields = self.splice(region)
        return fresh

    def rewrite(self, node: Node, args: list[Value]) -> Sequence[Value]:
        if not node.regions:
            return self.b.rebuild(node, args)
        if node.op == "if" and args[0].const is not None:
            return self.splice(node.regions[0 if args[0].const else 1])
        regions = [self.copy_region(region) for region in node.regions]
        return self.b.append(node.op, args, [result.type for result in node.results], node.attr, regions)


def inline(b: Builder, function: Function, args: Sequence[Value]) -> list[Value]:
    """Build a function without exits in place, and give its results."""
    inliner = Rewriter(function)
    inliner.b = b
    inliner.bind(function.body.params, args)
    return inliner.splice(function.body)
