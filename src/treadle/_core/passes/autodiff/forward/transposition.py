"""Linear transposition: turns a declared adjoint into a rule for tangents.

An adjoint is linear in its seeds, so its own adjoint by those is its transpose: the map from the tangents of the
arguments to those of the results. What it adds to the gradient of an array becomes a read of that array's tangent.

    adjoint of x = slope(x) * seed   ->   tangent of y = slope(x) * tangent of x

A snippet cannot be reversed, so its adjoint is run once for each result, which gives the rows of the Jacobian.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence

from treadle._core.ir import ACCESSES, BOOL, I32, I64, PTR, Access, AccessOperands, Builder, Function, Node, Value
from treadle._core.ir.blocks import uses_blocks
from treadle._core.ir.derivative import Factorisation, is_differentiable, original_of
from treadle._core.passes.autodiff.adjoints import assembled, scalars_of
from treadle._core.passes.autodiff.analysis import Analysis
from treadle._core.passes.autodiff.backward import reverse_function
from treadle._core.passes.autodiff.factorisations import flows
from treadle._core.passes.autodiff.forward.variation import Variation
from treadle._core.passes.autodiff.preparation import Purpose, prepare
from treadle._core.passes.dead_code import remove_dead_code
from treadle._core.passes.rewriter import Rewriter, inline

Refuse = Callable[[str], Exception]

_ADDITIVE = frozenset("add sub neg select buffer_new buffer_insert buffer_extract if loop break_if".split())
_NOT_LINEAR = (
    "is not linear in the adjoints that it is given, so it has no counterpart for tangents. Let each of its terms have "
    "one adjoint as a factor, or use reverse mode"
)


def _tests_for_zero(node: Node) -> bool:
    """Of a seed, that is taken for a shortcut."""
    return node.op in ("eq", "ne") and node.args[1].const == 0


class Transposer:
    def __init__(self, kind: type[Access]) -> None:
        """`kind` is for the accesses to the tangents of arrays."""
        self._kind = kind
        self._rules: dict[object, Function] = {}

    def apply(
        self, b: Builder, callee: Function, args: Sequence[Value], tangents: Sequence[Value | None], refuse: Refuse
    ) -> list[Value]:
        """Builds the tangent of each result."""
        assert callee.adjoint is not None
        varied = tuple(position for position, tangent in enumerate(tangents) if tangent is not None)
        if (key := (callee.adjoint, varied)) not in self._rules:
            self._rules[key] = _Transposition(callee, varied, self._kind, refuse).rule()
        return inline(b, self._rules[key], [*args, *filter(None, tangents)])


class _Transposition:
    """The rule takes the arguments, and then the tangents of those at the positions `varied`."""

    def __init__(self, callee: Function, varied: Sequence[int], kind: type[Access], refuse: Refuse) -> None:
        self.callee, self.varied, self.kind = callee, varied, kind
        self.given, self.results = ([value.type for value in part] for part in (callee.body.params, callee.body.yields))
        self.refuse = lambda problem: refuse(f"the declared derivative of '{callee.name}' {problem}")
        self.b = Builder([*self.given, *(self.given[position] for position in varied)])
        self.args = self.b.body.params[: len(self.given)]
        self.tangents = dict(zip(varied, self.b.body.params[len(self.given) :], strict=True))
        # In a descriptor, the pointer to the gradient follows that to the data, and the extents follow it.
        self.gradients = [k for k in range(1, len(self.given)) if self.given[k - 1 : k + 2] == [PTR, PTR, I32]]

    def rule(self) -> Function:
        assert self.callee.adjoint is not None
        adjoint = self.callee.adjoint()
        if uses_blocks(adjoint) or len(adjoint.body.params) > len(self.given) + len(self.results):
            raise self.refuse("uses tiles, so it cannot be transposed. Let it work on values and arrays")
        function, variation = self._linear_parts(adjoint)
        snippets = (node for node in function.body.walk() if node.op == "native")
        if any(variation.varied[arg] for node in snippets for arg in node.args):
            return self.b.finish(self.callee.name, self._by_rows(function))
        if not isinstance(original_of(self.callee), Factorisation):  # Those look at their seeds only to find 0 / 0.
            self._require_linear(function, variation)
        return remove_dead_code(self.b.finish(self.callee.name, self._by_reversal(function, variation)))

    def _linear_parts(self, adjoint: Function) -> tuple[Function, Variation]:
        """Prepared, with what depends on the seeds inlined. They have the first direction, and each array another."""
        while True:
            adjoint = prepare(adjoint, purpose=Purpose.REPETITION)
            params = adjoint.body.params
            seeds = {param: 1 for param in params[len(self.given) :] if is_differentiable(param.type)}
            variation = Variation(adjoint, seeds | {params[k]: 2 << k for k in self.gradients})
            calls = (node for node in adjoint.body.walk() if node.op == "call")
            seeded = [node for node in calls if any(variation.varied[result] for result in node.results)]
            if not seeded:
                return adjoint, variation
            for node in seeded:
                node.attr = Function(node.attr.name, node.attr.body)

    def _require_linear(self, adjoint: Function, variation: Variation) -> None:
        """Each part that it gives must be a sum of terms, each with one seed as a factor."""
        terms: dict[Value, Sequence[Value]] = dict.fromkeys(adjoint.body.params[len(self.given) :], ())
        pending = [adjoint.body.yields[position] for position in self.varied if self.given[position] is not PTR]
        for node in adjoint.body.walk():
            seeded = [is_differentiable(arg.type) and variation.varied[arg] > 0 for arg in node.args]
            if node.op in ACCESSES and variation.varied[node.args[0]] and node.attr.operation in ("", "add", "exch"):
                terms.update(dict.fromkeys(node.results, ()))
                pending += AccessOperands.of(node).values
            elif node.op in _ADDITIVE or (
                node.op == "cast" and node.args[0].type.is_float and node.results[0].type.is_float
            ):
                terms.update({target: [x for x in xs if is_differentiable(x.type)] for target, xs in flows(node)})
            elif node.op in ("mul", "fma", "div") and not (seeded[1] and (seeded[0] or node.op == "div")):
                factors = [x for x, is_seeded in zip(node.args[:2], seeded, strict=False) if is_seeded or x.const == 0]
                terms[node.results[0]] = [(factors or node.args)[0], *node.args[2:]]
            elif any(seeded) and not (node.op in ("print", "native") or _tests_for_zero(node)):
                raise self.refuse(_NOT_LINEAR)
        seen = set()
        while pending:
            if (value := pending.pop()) not in seen and value.const != 0:
                if value not in terms:
                    raise self.refuse(_NOT_LINEAR)
                seen.add(value)
                pending += terms[value]

    def _by_reversal(self, adjoint: Function, variation: Variation) -> list[Value]:
        b, floats = self.b, [position for position in self.varied if self.given[position] is not PTR]
        arrays = [k for k in self.gradients if k - 1 in self.tangents]
        linked = _Linker(adjoint, variation, arrays, self.kind, self.refuse).linked(floats)
        params = linked.body.params
        seeds = slice(len(self.given), len(self.given) + len(self.results))
        reversal = reverse_function(Analysis(linked, params[seeds], only=params[seeds.stop :]))
        point = [*self.args, *map(b.zero, self.results), *(self.tangents[k - 1] for k in arrays)]
        return inline(b, reversal, [*point, *(self.tangents[position] for position in floats)])[seeds]

    def _by_rows(self, adjoint: Function) -> list[Value]:
        b = self.b
        if PTR in self.given:
            raise self.refuse("is a snippet that takes an array, so it cannot be transposed. Give it values")
        zeros, found = list(map(b.zero, self.results)), []
        for position, zero in enumerate(zeros):
            scalars, row = scalars_of(b, zero), []
            for k, scalar in enumerate(scalars if is_differentiable(zero.type) else ()):
                unit = assembled(b, zero, [*scalars[:k], b.const(scalar.type, 1.0), *scalars[k + 1 :]])
                parts = b.call(adjoint, [*self.args, *zeros[:position], unit, *zeros[position + 1 :]])
                pairs = (
                    zip(scalars_of(b, parts[at]), scalars_of(b, tangent), strict=True)
                    for at, tangent in self.tangents.items()
                )
                terms = [b.cast(b.op("mul", *pair), scalar.type) for group in pairs for pair in group]
                row.append(functools.reduce(functools.partial(b.op, "add"), terms))
            found.append(assembled(b, zero, row) if row else zero)
        return found


class _Linker(Rewriter):
    """Copies an adjoint so that the gradients of the `arrays` have gradients: their tangents, which it takes last."""

    def __init__(
        self, adjoint: Function, variation: Variation, arrays: Sequence[int], kind: type[Access], refuse: Refuse
    ) -> None:
        super().__init__(adjoint)
        self.varied, self.kind, self.refuse = variation.varied, kind, refuse
        self.tangents = {position: Value(PTR) for position in arrays}
        self.b.body.params += self.tangents.values()

    def linked(self, positions: Sequence[int]) -> Function:
        parts = self.splice(self.function.body)
        return self.b.finish(self.function.name, [parts[position] for position in positions])

    def rewrite(self, node: Node, args: list[Value]) -> Sequence[Value]:
        b, types = self.b, [result.type for result in node.results]
        if _tests_for_zero(node) and node.args[0].type is not PTR and self.varied[node.args[0]]:
            return [b.const(BOOL, node.op == "ne")]
        if node.op == "check" and node.attr.kind != "index":  # so that its reversal makes it too
            return b.append("check", args, (), node.attr._replace(kind="gradient"))
        if node.op not in ACCESSES or not (origins := self.varied[node.args[0]]):
            return super().rewrite(node, args)
        if origins.bit_count() > 1:
            raise self.refuse("chooses between arrays at run time. Use each in a branch of its own")
        position = origins.bit_length() - 2
        if position not in self.tangents:
            return list(map(b.zero, types))
        offset = b.op("sub", b.cast(args[0], I64), b.cast(b.body.params[position], I64))
        linked = [args[0], b.ptr_add(self.tangents[position], offset), *args[2:]]
        return b.append(node.op, linked, types, self.kind(*node.attr))
