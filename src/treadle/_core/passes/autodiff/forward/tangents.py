"""Forward-mode differentiation: puts a tangent beside each value that varies, in any number of directions at once.

    y = a * b   ->   y = a * b; dy = da * b + db * a

Control flow stays as it is, and carries the tangents along. The tangent of a pointer leads to memory laid out alike.
A tangent that is known to be zero is None, and costs nothing.
"""

from __future__ import annotations

import copy
import functools
import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

from treadle._core.errors import WarpCodegenError
from treadle._core.ir import ACCESSES, BOOL, F32, PTR, Access, Builder, Function, Node, Region, Value
from treadle._core.ir.blocks import pointer_root, shared_root
from treadle._core.ir.derivative import Factorisation, Repeated, original_of
from treadle._core.ir.expression import wrap
from treadle._core.passes.autodiff.addresses import given_pointers
from treadle._core.passes.autodiff.analysis import located
from treadle._core.passes.autodiff.forward import accesses
from treadle._core.passes.autodiff.forward.transposition import Transposer
from treadle._core.passes.autodiff.forward.variation import Variation, has_rule, has_tangent
from treadle._core.passes.autodiff.parallel import Reduction
from treadle._core.passes.autodiff.preparation import FORWARD, REPLAY
from treadle._core.passes.autodiff.repetition import call_again
from treadle._core.passes.autodiff.snippets import second_derivative_refusal, snippet_name
from treadle._core.passes.autodiff.sweep import apply_in_rule
from treadle._core.passes.rewriter import Rewriter

Tangent = Mapping[int, Value]
"""By direction."""

# Their slope may be infinite where their value is not. That must not spoil a direction in which the operand stays put.
_WITH_POLES = frozenset(("sqrt", "cbrt", "pow"))


class Setting(NamedTuple):
    """What the tangents of memory are like. In a kernel's own call, only the arrays that are given one have any."""

    is_launch: bool = False  # All arrays with a gradient have a tangent.
    is_replayed: bool = False  # The launch has run, and its own effects will be taken out again.
    look_up: Callable[[Value], Value] | None = None  # the tangent of a pointer from memory, which may be null
    gradients: Mapping[Value, Value] = {}  # for the tangents of arrays, by their pointers: those to their gradients


def directions(mask: int) -> list[int]:
    return [direction for direction in range(mask.bit_length()) if mask >> direction & 1]


def seeds_of(function: Function, tangents: Sequence[Tangent]) -> dict[Value, int]:
    return {
        param: sum(1 << at for at in tangent) for param, tangent in zip(function.body.params, tangents, strict=True)
    }


def push_forward(
    b: Builder, function: Function, args: Sequence[Value], tangents: Sequence[Tangent], setting: Setting
) -> tuple[list[Value], list[Tangent]]:
    """Build a prepared function in place. Gives its results and their tangents."""
    params, variation = (
        function.body.params,
        Variation(function, seeds_of(function, tangents), int(bool(setting.look_up))),
    )
    forward = Tangents(b, function, variation, setting)
    forward.bind(params, args)
    forward.tangents.update(zip(params, tangents, strict=True))
    if setting.is_launch:
        forward.never_null.update(value for tangent in tangents for value in tangent.values())
    return forward.splice(function.body), list(map(forward.of, function.body.yields))


class Tangents(Rewriter):
    def __init__(self, b: Builder, function: Function, variation: Variation, setting: Setting) -> None:
        super().__init__(function)
        self.b, self.setting = b, setting
        self.needs: Callable[[Value], int] = variation.of
        self.tangents: dict[Value, Tangent] = {}  # by the values of `function`
        self.never_null: set[Value] = set()  # among the tangents of pointers
        self._transposer = Transposer(accesses.TangentAccess if setting.is_replayed else Access)
        self._loops: list[Node] = []  # around the current node
        self.unsettled: dict[Node, None] | None = None  # in a parallel loop, its atomic minima and maxima on tiles

    def of(self, value: Value) -> Tangent:
        return self.tangents.get(value, {})

    def dense(self, value: Value, direction: int) -> Value:
        absent = self.b.undefined if value.undefined else self.b.zero
        return self.of(value).get(direction) or absent(value.type)

    def may_be_null(self, pointer: Value) -> bool:
        return pointer_root(pointer) not in self.never_null and shared_root(pointer) is None

    def refuse(self, reason: str) -> WarpCodegenError:
        message = f"cannot differentiate '{self.function.name}' in forward mode: {reason}"
        return WarpCodegenError(located(message, self.b.location))

    def _plain(self) -> Tangents:
        """A twin that builds the values alone."""
        twin = copy.copy(self)
        twin.needs, twin.tangents, twin.setting = lambda value: 0, {}, self.setting._replace(look_up=None)
        return twin

    def _flatten(self, values: Sequence[Value], like: Sequence[Value]) -> list[Value]:
        """The tangents that `like` need, from `values`."""
        pairs = zip(values, like, strict=True)
        return [self.dense(value, at) for value, target in pairs for at in directions(self.needs(target))]

    def _unflatten(self, values: Sequence[Value], parts: Iterable[Value]) -> None:
        given = iter(parts)
        self.tangents.update({value: {at: next(given) for at in directions(self.needs(value))} for value in values})

    def _types(self, values: Sequence[Value]) -> list[object]:
        """Of the values and then their tangents."""
        tangents = [value.type for value in values for _ in directions(self.needs(value))]
        return [*(value.type for value in values), *tangents]

    def rewrite(self, node: Node, args: list[Value]) -> Sequence[Value]:
        op = node.op
        if op in ACCESSES:
            return accesses.push_forward(self, node, args)
        if op == "break_if":
            return self.b.rebuild(node, [*args, *self._flatten(node.args[1:], self._loops[-1].results)])
        if node.regions:
            rule = {"if": self._branch, "loop": self._loop, "parallel": self._parallel, "scope": self._declared}[op]
            return rule(node, args)
        if op == "native":
            self._refuse_snippet(node)
        results = self.b.rebuild(node, args)
        if results and (wanted := directions(self.needs(node.results[0]))):
            self.tangents[node.results[0]] = dict(self._operation(node, args, results[0], wanted))
        return results

    # Operations

    def _operation(
        self, node: Node, args: list[Value], result: Value, wanted: list[int]
    ) -> Iterator[tuple[int, Value]]:
        b, op, olds = self.b, node.op, node.args
        if node.primitive.derivative is not None:
            yield from self._elementwise(node, args, result, wanted)
            return
        for at in wanted:
            if op == "shared":
                yield at, b.rebuild(node, ())[0]
            elif not any(at in self.of(old) for old in olds):
                continue
            elif op == "ptr_add":
                base = self.of(olds[0])[at]
                moved = b.ptr_add(base, args[1])
                yield at, b.select(b.op("eq", base, 0), base, moved) if self.may_be_null(base) else moved
            else:  # It only moves floats around: `select`, `cast`, and those on buffers.
                pairs = zip(olds, args, strict=True)
                yield at, b.rebuild(node, [self.dense(x, at) if has_tangent(x.type) else arg for x, arg in pairs])[0]

    def _elementwise(
        self, node: Node, args: list[Value], result: Value, wanted: list[int]
    ) -> Iterator[tuple[int, Value]]:
        """The rule of a primitive multiplies by each partial derivative, so it serves both modes."""
        b, type, primitive = self.b, result.type, node.primitive
        wide = F32 if type.bits < 32 else type  # Rules for half precision round once, as they would in registers.
        operands = [b.cast(arg, wide) for arg in args]
        point = wrap(b, [result if wide is type else b.op(node.op, *operands), *operands])

        @functools.cache
        def parts(factor: Value) -> list[Value | None]:
            assert primitive.derivative is not None
            found = primitive.derivative(apply_in_rule, *wrap(b, [factor]), *point)
            return [None if part is None else part.value for part in found]

        def term(position: int, tangent: Value) -> Value | None:
            partial = parts(b.const(wide, 1.0))[position]
            if partial is None or partial.type is BOOL:
                return partial and b.select(partial, tangent, b.zero(wide))
            product = parts(tangent)[position] if len(wanted) == 1 else b.op("mul", tangent, partial)
            if node.op not in _WITH_POLES or product is None:
                return product
            is_pole = b.op("not", b.op("lt", b.op("abs", partial), math.inf))
            return b.select(b.op("and", is_pole, b.op("eq", tangent, 0.0)), b.zero(wide), product)

        for at in wanted:
            given = {k: b.cast(self.of(old)[at], wide) for k, old in enumerate(node.args) if at in self.of(old)}
            if primitive.tangent is not None and len(given) == len(args):
                terms = [primitive.tangent(apply_in_rule, *point, *wrap(b, list(given.values()))).value]
            else:
                terms = [each for pair in given.items() if (each := term(*pair))]
            if terms:
                yield at, b.cast(functools.reduce(functools.partial(b.op, "add"), terms), type)

    # Regions

    def _branch(self, node: Node, args: list[Value]) -> Sequence[Value]:
        def arm(region: Region) -> list[Value]:
            return [*self.splice(region), *self._flatten(region.yields, node.results)]

        return self._split(node, self.b.branch(args[0], *(functools.partial(arm, each) for each in node.regions)))

    def _split(self, node: Node, results: Sequence[Value]) -> Sequence[Value]:
        self._unflatten(node.results, results[len(node.results) :])
        return results[: len(node.results)]

    def _loop(self, node: Node, args: list[Value]) -> Sequence[Value]:
        b, old = self.b, node.regions[0]
        initial = [*args, *self._flatten(node.args, old.params)]
        self._loops.append(node)
        with b.inside(Region(self._types(old.params))) as body:
            self.bind(old.params, body.params[: len(args)])
            self._unflatten(old.params, body.params[len(args) :])
            body.yields = [*self.splice(old), *self._flatten(old.yields, old.params)]
        self._loops.pop()
        return self._split(node, b.loop(initial, body, self._types(node.results)))

    def _parallel(self, node: Node, counts: list[Value]) -> Sequence[Value]:
        """The tangent of a sum is a sum. Those of products and extrema need the result, and so another loop."""
        b, old, kinds = self.b, node.regions[0], node.attr.reductions
        sums = [k for k, kind in enumerate(kinds) if kind in ("add", "own")]
        summed = [node.results[k] for k in sums]
        with b.inside(Region([count.type for count in counts])) as body:
            self.bind(old.params, body.params)
            self.unsettled = extrema = dict[Node, None]()
            body.yields = [*self.splice(old), *self._flatten([old.yields[k] for k in sums], summed)]
            self.unsettled = None
        more = [kinds[k] for k in sums for _ in directions(self.needs(node.results[k]))]
        attr = node.attr._replace(reductions=(*kinds, *more))
        results = b.append("parallel", counts, [value.type for value in body.yields], attr, (body,))
        self._unflatten(summed, results[len(kinds) :])
        self.bind(node.results, results[: len(kinds)])
        for atomic in extrema:
            self._settle(node, atomic)
        for position, result in enumerate(node.results):
            if position not in sums and self.needs(result):
                self._unflatten([result], self._reduce(node, position))
        return results[: len(kinds)]

    def _settle(self, loop: Node, atomic: Node) -> None:
        """No run can know the extreme that the others will leave, so another loop finds the atomic's operands again."""
        body, before = loop.regions[0], Region()
        before.nodes = body.nodes[: body.nodes.index(atomic)]
        assert not any(node.primitive.writes for node in before.walk())

        def run(*index: Value) -> Sequence[Value]:
            self.bind(body.params, index)
            self.splice(before)
            accesses.settle_extremum(self, atomic)
            return ()

        self.b.parallel(self.get(loop.args), run, (), loop.attr.owned)

    def _reduce(self, loop: Node, position: int) -> list[Value]:
        b, body, result = self.b, loop.regions[0], loop.results[position]
        if any(node.primitive.writes for node in body.walk()):
            raise self.refuse("this reduction writes to memory. Write in another operation")
        reduction = Reduction(self._plain(), loop, position)
        share = reduction.partials(b.const(result.type, 1.0))

        def terms() -> list[Value]:
            partial = share()
            self.splice(body)
            tangents = self._flatten([body.yields[position]], [result])
            return [partial._replace(value=b.op("mul", partial.value, tangent)).dense(b) for tangent in tangents]

        return reduction.over_runs(terms, ["add"] * self.needs(result).bit_count())

    # Calls

    def _refuse_snippet(self, node: Node) -> None:
        pointers = [pointer for pointer in given_pointers(node) if pointer.type is PTR]
        may_follow = self.setting.look_up is not None and any(shared_root(pointer) is None for pointer in pointers)
        name = snippet_name(node)
        if (refusal := second_derivative_refusal(node)) and any(map(self.needs, node.results)):
            raise self.refuse(refusal)
        if may_follow or any(map(self.of, pointers)):
            raise self.refuse(f"the snippet '{name}' is given an array or a tile that has a tangent. Give it values")
        if any(map(self.needs, node.results)):
            raise self.refuse(f"the snippet '{name}' has no derivative. Give func_native an adj_snippet")

    def _declared(self, node: Node, args: list[Value]) -> Sequence[Value]:
        b, callee, forward = self.b, node.attr.callee, node.regions[FORWARD]
        is_factorisation = isinstance(original_of(callee), Factorisation)
        if is_factorisation:
            results = b.call(Repeated(callee, (callee.replay() if callee.replay else callee).body), args)
        elif not has_rule(node) and any(map(self.of, node.args)):
            results = self.splice(forward)
            self.tangents.update(zip(node.results, map(self.of, forward.yields), strict=True))
        elif self.setting.is_replayed:
            results = call_again(b, callee, callee, args, lambda: self._plain().splice(forward))
        else:
            results = b.call(callee, args)
        if self.setting.is_replayed and node.attr.has_replay and not is_factorisation:
            regions = Region(), self._plain().copy_region(node.regions[REPLAY]), Region()
            regions[FORWARD].yields = results
            attr = node.attr._replace(has_adjoint=False, refusal="", callee=None)
            results = b.append("scope", (), [result.type for result in results], attr, regions)
        if has_rule(node):
            self._apply_rule(node, args)
        return results

    def _apply_rule(self, node: Node, args: list[Value]) -> None:
        """Like an adjoint, the rule sees memory as the function has left it."""
        writes = any(inner.primitive.writes for inner in node.regions[FORWARD].walk())
        written = [arg for arg in node.args if arg.type is PTR and writes]
        wanted = functools.reduce(int.__or__, map(self.needs, [*node.results, *written]), 0)
        found: list[dict[int, Value]] = [{} for _ in node.results]
        for at in directions(wanted):
            given = [self.of(old).get(at) for old in node.args]
            if not any(given):
                continue
            if node.attr.is_opaque:
                raise self.refuse(f"it needs the derivative of {node.attr.refusal}")
            pointers = [tangent for tangent in given if tangent and tangent.type is PTR]
            if any(map(shared_root, pointers)) or (pointers and not self.setting.is_launch):
                raise self.refuse(
                    f"the declared derivative of '{node.attr.name}' cannot take the tangent of this array or tile. "
                    "Pass it the elements"
                )
            parts = self._transposer.apply(self.b, node.attr.callee, args, given, self.refuse)
            for tangent, result, part in zip(found, node.results, parts, strict=True):
                if self.needs(result) >> at & 1 and part.const != 0:
                    tangent[at] = part
        self.tangents.update(zip(node.results, found, strict=True))
