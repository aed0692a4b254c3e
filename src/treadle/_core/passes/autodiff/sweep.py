"""Reverse mode by recomputation: runs a region without its side effects, then visits its nodes from last to first.

y = sin(x); z = y * x   ->   y = sin(x); dy = dz * x; dx = dz * y + dy * cos(x)
"""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial, reduce

from treadle._core.ir import ACCESSES, BOOL, F32, PRIMITIVES, PTR, BufferType, Function, Node, Region, Value
from treadle._core.ir.expression import Expr, apply, select, wrap
from treadle._core.passes.autodiff import loops, memory, parallel, tiles
from treadle._core.passes.autodiff.adjoints import Adjoint, add_adjoints, add_at, dense_or_zero, each_element
from treadle._core.passes.autodiff.analysis import Analysis
from treadle._core.passes.autodiff.preparation import ADJOINT, FORWARD, REPLAY
from treadle._core.passes.autodiff.repetition import call_again
from treadle._core.passes.autodiff.snippets import second_derivative_refusal
from treadle._core.passes.rewriter import Rewriter

Seeds = Sequence[Adjoint | None]

_NOT_REPLAYED = frozenset(("print", "check", "converge", "retire"))


def apply_in_rule(name: str, *operands: Expr | float) -> Expr:
    """What the rules of primitives get as their first argument."""
    if name != "select":
        return apply(name, *operands)
    assert isinstance(operands[0], Expr)
    return select(operands[0], *operands[1:])


class Sweep(Rewriter):
    """Builds one function, whose parameters stand for the values `params` of the function that is differentiated."""

    def __init__(self, analysis: Analysis, params: Sequence[Value]) -> None:
        signature = Region()
        signature.params = list(params)
        super().__init__(Function(analysis.function.name, signature))
        self.analysis = analysis
        self.active = analysis.activity.values
        self.adjoints: dict[Value, Adjoint] = {}
        self.endings: dict[Node, loops.Ending] = {}
        self.tiles = tiles.Tiles(self)
        self.has_effects = False  # only in a declared adjoint

    def child(self, params: Sequence[Value]) -> Sweep:
        child = Sweep(self.analysis, params)
        child.b.location = self.b.location
        child.tiles.parallel = self.tiles.parallel
        return child

    # Replay

    def rewrite(self, node: Node, args: list[Value]) -> Sequence[Value]:
        if node.op in ACCESSES:
            return memory.replay(self, node, args)
        is_for_gradient = node.op == "check" and node.attr.kind == "gradient"
        if node.op in _NOT_REPLAYED and not (self.has_effects or is_for_gradient):
            return ()
        if node.op == "barrier" and node.attr not in (None, *tiles.WIDE_BARRIERS):
            return self.b.append("barrier", (), ())  # No other launch depends on a backward one.
        if node.op == "scope":
            callee, region = node.attr.callee, node.regions[REPLAY if node.attr.has_replay else FORWARD]
            stand_in = callee.replay() if callee and callee.replay else callee
            return call_again(self.b, callee, stand_in, args, lambda: self.splice(region))
        if node.op == "native" and not self.has_effects and node not in self.analysis.ordering.backward_only:
            return self.b.call(self.analysis.stand_in_for(node), args)
        return super().rewrite(node, args)

    # Adjoints

    def add(self, value: Value, adjoint: Adjoint | None) -> None:
        if adjoint is not None and value in self.active:
            known = self.adjoints.get(value)
            self.adjoints[value] = adjoint if known is None else add_adjoints(self.b, known, adjoint)

    def take(self, values: Sequence[Value]) -> list[Adjoint | None]:
        return [self.adjoints.pop(value, None) for value in values]

    def through(self, region: Region, seeds: Seeds) -> None:
        """Add to the adjoints of what a region uses, from those of its yields. Its parameters must be bound.

        Tiles hold the same afterwards as before.
        """
        b, outer = self.b, self.b.location
        snapshots = tiles.Snapshots(self)
        for node in region.nodes:
            b.location = node.location or outer
            snapshots.before(node)
            if node.op == "loop":
                loops.replay(self, node)
            else:
                self.bind(node.results, self.rewrite(node, self.get(node.args)))
            if node.op == "shared":
                self.tiles.allocate_gradient(node)
        for value, seed in zip(region.yields, seeds, strict=True):
            self.add(value, seed)
        for node in reversed(region.nodes):
            b.location = node.location or outer
            seeds = self.take(node.results)
            if any(seeds) or node in self.analysis.activity.effectful:
                with snapshots.undoing(node):
                    self.reverse(node, seeds)
            else:
                snapshots.skip(node)
        b.location = outer

    def reverse(self, node: Node, seeds: Seeds) -> None:
        op = node.op
        if op in ACCESSES:
            memory.reverse(self, node, seeds)
        elif op == "if":
            self._reverse_branch(node, seeds)
        elif op == "loop":
            loops.reverse(self, node, seeds)
        elif op == "parallel":
            parallel.reverse(self, node, seeds)
        elif op == "scope":
            self._reverse_declared(node, seeds)
        elif op == "native":
            has_none = "a native snippet has no derivative; give func_native an adj_snippet"
            raise self.analysis.refuse(node, second_derivative_refusal(node) or has_none)
        else:
            assert seeds[0] is not None
            (self._reverse_buffer if op.startswith("buffer") else self._reverse_scalar)(node, seeds[0])

    def _reverse_scalar(self, node: Node, seed: Adjoint) -> None:
        b, args = self.b, self.get(node.args)
        if node.op == "select":
            self.add(node.args[1], seed.only_where(b, args[0]))
            self.add(node.args[2], seed.only_where(b, b.op("not", args[0])))
        elif node.op == "cast":
            self.add(node.args[0], seed._replace(value=b.cast(seed.value, args[0].type)))
        elif node.op != "bitcast":
            derivative = PRIMITIVES[node.op].derivative
            assert derivative is not None, f"'{node.op}' has no derivative"
            type = seed.value.type
            operands = [b.cast(value, F32 if type.bits < 32 else type) for value in (seed.value, *args)]
            # Rules for half precision round once, as they would in registers.
            result = b.op(node.op, *operands[1:]) if type.bits < 32 else self.get(node.results)[0]
            parts = derivative(apply_in_rule, *wrap(b, [operands[0], result, *operands[1:]]))
            for arg, part in zip(node.args, parts, strict=True):
                if part is not None and part.type is BOOL:
                    self.add(arg, seed.only_where(b, part.value))
                elif part is not None:
                    self.add(arg, seed if part.value is operands[0] else Adjoint(b.cast(part.value, type), seed.mask))

    def _reverse_buffer(self, node: Node, seed: Adjoint) -> None:
        b, buffer, adjoint = self.b, node.args[0], seed.dense(self.b)
        if node.op == "buffer_new":
            zero = b.zero(buffer.type)
            total = each_element(
                b, adjoint.type.length, zero, lambda i, s: b.op("add", s, b.buffer_extract(adjoint, i))
            )
            self.add(buffer, Adjoint(total))
            return
        index = self.get(node.args[1:2])[0]
        if node.op == "buffer_insert":
            self.add(node.args[2], Adjoint(b.buffer_extract(adjoint, index)))
            self.add(buffer, Adjoint(b.buffer_insert(adjoint, index, b.zero(buffer.type.element))))
        else:
            known = dense_or_zero(b, self.adjoints.get(buffer), buffer)
            self.adjoints[buffer] = Adjoint(add_at(b, known, index, adjoint))

    def _reverse_branch(self, node: Node, seeds: Seeds) -> None:
        b, before, condition = self.b, self.adjoints, self.get(node.args)[0]
        arms, outcomes = (Region(), Region()), []
        for arm, old in zip(arms, node.regions, strict=True):
            self.adjoints = dict(before)
            with b.inside(arm):
                self.through(old, seeds)
            outcomes.append(self.adjoints)
        changed = [v for v in outcomes[0] | outcomes[1] if any(o.get(v) is not before.get(v) for o in outcomes)]
        for arm, outcome in zip(arms, outcomes, strict=True):
            with b.inside(arm):
                arm.yields = [part for value in changed for part in self.flatten(outcome.get(value), value)]
        results = b.if_(condition, *arms)
        self.adjoints = before
        for number, value in enumerate(changed):
            is_masked = any(arm.yields[2 * number + 1].const is not True for arm in arms)
            before[value] = self.unflatten(results[2 * number], results[2 * number + 1], is_masked)

    def flatten(self, adjoint: Adjoint | None, of: Value) -> tuple[Value, Value]:
        """An adjoint as two values that can leave a region: itself with the mask applied, and the mask."""
        b = self.b
        mask = b.const(BOOL, adjoint is not None) if adjoint is None or adjoint.mask is None else adjoint.mask
        return dense_or_zero(b, adjoint, of), mask

    @staticmethod
    def unflatten(value: Value, mask: Value, is_masked: bool) -> Adjoint:
        return Adjoint(value, mask if is_masked and not isinstance(value.type, BufferType) else None, is_clean=True)

    def _reverse_declared(self, node: Node, seeds: Seeds) -> None:
        b, region = self.b, node.regions[ADJOINT]
        if node in self.analysis.activity.blocked:
            raise self.analysis.refuse(node, f"an argument of '{node.attr.name}' has no derivative")
        if node.attr.is_opaque:
            problem = f"the gradient needs the derivative of {node.attr.refusal}"
            for seed in filter(None, seeds):
                memory.require_zero(b, seed, problem)
            return
        if not node.attr.has_adjoint:
            self.through(node.regions[FORWARD], seeds)
            return
        given = [dense_or_zero(b, seed, result) for seed, result in zip(seeds, node.results, strict=True)]
        given += [self.tiles.gradient_pointer(node.args[position]) for position in node.attr.tiles]
        self.bind(region.params, given)
        self.has_effects = True
        parts = self.splice(region)
        self.has_effects = False
        masks = [seed.mask for seed in seeds if seed is not None]
        is_masked = node not in self.analysis.activity.effectful and None not in masks
        mask = reduce(partial(b.op, "or"), masks) if is_masked else None
        for arg, part in zip(node.args, parts, strict=False):
            if part.const != 0 and arg.type is not PTR:
                self.add(arg, Adjoint(part, mask))
