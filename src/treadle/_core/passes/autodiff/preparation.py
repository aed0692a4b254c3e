"""Normalisation for differentiation: normal form, with calls inlined but for `outlined.py`.

    y = call f(x)  # f has a func_grad   ->   y = scope(the body of f, its replay, its adjoint)

A call to a function that declares its derivative becomes a `scope` whose attribute is a `Declared`. Its regions are the
function, its replay and its adjoint, and they use the call's arguments directly. So every analysis sees one function.
"""

from __future__ import annotations

import enum
import functools
from collections.abc import Collection, Sequence
from typing import NamedTuple

from treadle._core.errors import WarpCodegenError
from treadle._core.ir import BOOL, I32, PTR, Function, Node, Region, Value
from treadle._core.ir.blocks import Routine, pointer_root, reachable_nodes, shared_root
from treadle._core.ir.derivative import AtAddress, Factorisation, Opaque, Repeated, declares_derivative, original_of
from treadle._core.passes.autodiff import factorisations
from treadle._core.passes.autodiff.outlined import Outlined, outline
from treadle._core.passes.autodiff.repetition import call_again
from treadle._core.passes.outlining import Marker, Marks
from treadle._core.passes.simplify import simplify

FORWARD, REPLAY, ADJOINT = range(3)
ADJOINT_MARKS = Marks(suffix="_adjoint")


class Purpose(enum.Enum):
    GRADIENT = "reverse mode"
    COMPOSITION = "reverse mode, whose result may be differentiated again; see `repetition.py`"
    TANGENT = "forward mode, which takes the steps of tile routines, and has no use for the adjoint's region"
    REPETITION = "code that is only run, within a derivative: it has `Repeated` calls, and no scopes"


class Declared(NamedTuple):
    """Which regions of the scope are in use. The adjoint's parameters are those that follow the call's arguments."""

    name: str
    has_replay: bool
    has_adjoint: bool
    refusal: str = ""  # of an `Opaque` function
    tiles: tuple[int, ...] = ()  # the positions of the arguments whose gradient tiles the adjoint takes
    callee: Function | None = None  # for any purpose but `GRADIENT`

    @property
    def is_opaque(self) -> bool:
        return bool(self.refusal)


def prepare(
    function: Function,
    null: Collection[int] = (),
    present: Collection[int] = (),
    unread: Collection[int] | None = (),
    marks: Marks = ADJOINT_MARKS,
    purpose: Purpose = Purpose.GRADIENT,
) -> Function:
    """`null` and `present` are the positions of pointer parameters that are known to be null, and known not to be.

    `unread` are those of the gradients of arrays that no later work reads. It is None if later work is given the
    very values at which factorisations are differentiated, so that they may be stored.
    """
    preparer = _Preparer(simplify(function, keep=declares_derivative, marks=marks), null, present, marks, purpose)
    prepared = preparer.run()
    if unread is None:
        for site in preparer.sites:
            site.is_mixed.const, site.stored.const = True, 0
    elif preparer.sites:
        factorisations.settle(prepared, preparer.sites, {prepared.body.params[position] for position in unread})
    return prepared


class _Preparer(Marker):
    def __init__(
        self, function: Function, null: Collection[int], present: Collection[int], marks: Marks, purpose: Purpose
    ) -> None:
        super().__init__(function)
        self.marks, self.purpose = marks, purpose
        self.present = {self.b.body.params[position] for position in present}
        self.copies.update({function.body.params[position]: self.b.const(PTR, 0) for position in null})
        self.simplified: dict[Function, Function] = {}
        self.outline = functools.cache(self._outline)
        self.differentiates = purpose is not Purpose.REPETITION  # In a declared replay or adjoint, calls are only run.
        self.sites: list[factorisations.Site] = []

    def rewrite(self, node: Node, args: list[Value]) -> Sequence[Value]:
        if self.calls:
            self.mark(node)
        if node.op == "call" and (outlined := self.outline(node.attr)):
            return self.kept_out_of_line(outlined, args) if self.differentiates else self.b.call(outlined.forward, args)
        if node.op == "call":
            outer, self.calls = self.calls, self.calls_within(node, args)
            results = self.call(node.attr, args)
            self.calls = outer
            return results
        if node.op in ("eq", "ne") and args[1].const == 0 and pointer_root(args[0]) in self.present:
            return [self.b.const(BOOL, node.op == "ne")]
        if node.op == "ptr_add" and args[0].const == 0:
            return args[:1]
        return super().rewrite(node, args)

    def _outline(self, callee: Function) -> Outlined | None:
        if callee.inline is not False or self.purpose in (Purpose.TANGENT, Purpose.REPETITION):
            return None
        inner = (node.attr for node in reachable_nodes(callee) if node.op == "call")
        hides_declaration = self.purpose is Purpose.COMPOSITION and any(map(declares_derivative, (callee, *inner)))
        return None if hides_declaration else outline(callee)

    def call(self, callee: Function, args: list[Value]) -> list[Value]:
        is_stepped = isinstance(callee, Routine) and self.purpose is Purpose.TANGENT
        if is_stepped or isinstance(callee, AtAddress) or not declares_derivative(callee):
            return self.inline(callee, args)
        if not self.differentiates and self.purpose is Purpose.GRADIENT:
            return self.inline(callee, args)
        if not self.differentiates:
            return call_again(self.b, callee, callee, args, lambda: self.inline(callee, args))
        if isinstance(callee, Factorisation):
            uses = Value(BOOL), Value(I32)
            # A basis has a tangent only at a regular point, whatever is done with it.
            is_mixed = self.b.const(BOOL, True) if self.purpose is Purpose.TANGENT else uses[0]
            results = self.declared(callee, [*args[:-2], is_mixed, uses[1]])
            self.sites.append(factorisations.Site(results, callee.sizes, *uses))
            return results
        if isinstance(callee, Repeated) and isinstance(callee.original, Factorisation):
            args = factorisations.for_second_order(self.b, args)
        return self.declared(callee, args)

    def inline(self, callee: Function, args: Sequence[Value]) -> list[Value]:
        if callee not in self.simplified:
            self.simplified[callee] = simplify(callee, keep=declares_derivative, marks=self.marks)
        body = self.simplified[callee].body
        self.bind(body.params, args)
        return self.splice(body)

    def kept_out_of_line(self, callee: Outlined, args: list[Value]) -> list[Value]:
        b, types = self.b, [value.type for value in callee.forward.body.yields]
        regions = (Region(), Region(), Region(types))
        for function, region in ((callee.forward, regions[FORWARD]), (callee.adjoint, regions[ADJOINT])):
            with b.inside(region):
                region.yields = b.call(function, args + region.params)
        return b.append("scope", args, types, Declared(callee.forward.name, False, True), regions)

    def declared(self, callee: Function, args: list[Value]) -> list[Value]:
        b, types = self.b, [value.type for value in callee.body.yields]
        wanted = callee.replay, None if self.purpose is Purpose.TANGENT else callee.adjoint
        replay, adjoint = (make and make() for make in wanted)
        count = len(adjoint.body.params) - len(args) - len(types) if adjoint else 0
        is_tile = [arg.type is PTR and (isinstance(callee, Routine) or shared_root(arg) is not None) for arg in args]
        tiles = tuple(position for position in range(len(args)) if count and is_tile[position])
        if len(tiles) != count:
            raise WarpCodegenError(f"cannot differentiate '{callee.name}' by a tile that comes from outside")
        regions = (Region(), Region(), Region(types + [PTR] * count))
        with b.inside(regions[FORWARD]) as forward:
            forward.yields = self.inline(callee, args)
        self.differentiates = False
        for function, region in ((replay, regions[REPLAY]), (adjoint, regions[ADJOINT])):
            if function is not None:
                with b.inside(region):
                    region.yields = self.inline(function, args + region.params)
        self.differentiates = True
        refusal = original.refusal if isinstance(original := original_of(callee), Opaque) else ""
        kept = None if self.purpose is Purpose.GRADIENT else callee
        attr = Declared(callee.name, replay is not None, callee.adjoint is not None, refusal, tiles, kept)
        return b.append("scope", args, types, attr, regions)
