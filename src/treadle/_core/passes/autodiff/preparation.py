"""Brings a function into the form that is differentiated: normal form, with calls inlined but for `outlined.py`.

A call to a function that declares its derivative becomes a `scope` whose attribute is a `Declared`. Its regions are the
function, its replay and its adjoint, and they use the call's arguments directly. So every analysis sees one function.
"""

from __future__ import annotations

import functools
from collections.abc import Collection, Sequence
from typing import NamedTuple

from treadle._core.errors import WarpCodegenError
from treadle._core.ir import BOOL, I32, PTR, Function, Node, Region, Value
from treadle._core.ir.blocks import Routine, pointer_root, shared_root
from treadle._core.ir.derivative import AtAddress, Factorisation, Opaque, declares_derivative
from treadle._core.passes.autodiff import factorisations
from treadle._core.passes.autodiff.outlined import Outlined, outline
from treadle._core.passes.outlining import Marker, Marks
from treadle._core.passes.simplify import simplify

FORWARD, REPLAY, ADJOINT = range(3)
ADJOINT_MARKS = Marks(suffix="_adjoint")


class Declared(NamedTuple):
    """Which regions of the scope are in use. The adjoint's parameters are those that follow the call's arguments."""

    name: str
    has_replay: bool
    has_adjoint: bool
    is_opaque: bool
    tiles: tuple[int, ...] = ()  # the positions of the arguments whose gradient tiles the adjoint takes


def prepare(
    function: Function,
    null: Collection[int] = (),
    present: Collection[int] = (),
    unread: Collection[int] = (),
    marks: Marks = ADJOINT_MARKS,
) -> Function:
    """`null` and `present` are the positions of pointer parameters that are known to be null, and known not to be.

    `unread` are those of the gradients of arrays that no later work reads.
    """
    preparer = _Preparer(simplify(function, keep=declares_derivative, marks=marks), null, present, marks)
    prepared = preparer.run()
    if preparer.sites:
        factorisations.settle(prepared, preparer.sites, {prepared.body.params[position] for position in unread})
    return prepared


class _Preparer(Marker):
    def __init__(self, function: Function, null: Collection[int], present: Collection[int], marks: Marks) -> None:
        super().__init__(function)
        self.marks = marks
        self.present = {self.b.body.params[position] for position in present}
        self.copies.update({function.body.params[position]: self.b.const(PTR, 0) for position in null})
        self.simplified: dict[Function, Function] = {}
        self.outline = functools.cache(outline)
        self.differentiates = True  # False in a declared replay or adjoint, where calls are only run
        self.sites: list[factorisations.Site] = []

    def rewrite(self, node: Node, args: list[Value]) -> Sequence[Value]:
        if self.calls:
            self.mark(node)
        if node.op == "call" and (outlined := self.outline(node.attr)):
            return self.kept_out_of_line(outlined, args) if self.differentiates else self.b.call(outlined.forward, args)
        if node.op == "call":
            declared = self.differentiates and declares_derivative(node.attr) and not isinstance(node.attr, AtAddress)
            outer, self.calls = self.calls, self.calls_within(node, args)
            if declared and isinstance(node.attr, Factorisation):
                uses = Value(BOOL), Value(I32)
                results = self.declared(node.attr, [*args[:-2], *uses])
                self.sites.append(factorisations.Site(results, node.attr.sizes, *uses))
            else:
                results = self.declared(node.attr, args) if declared else self.inline(node.attr, args)
            self.calls = outer
            return results
        if node.op in ("eq", "ne") and args[1].const == 0 and pointer_root(args[0]) in self.present:
            return [self.b.const(BOOL, node.op == "ne")]
        if node.op == "ptr_add" and args[0].const == 0:
            return args[:1]
        return super().rewrite(node, args)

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
        return b.append("scope", args, types, Declared(callee.forward.name, False, True, False), regions)

    def declared(self, callee: Function, args: list[Value]) -> list[Value]:
        b, types = self.b, [value.type for value in callee.body.yields]
        replay, adjoint = (make and make() for make in (callee.replay, callee.adjoint))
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
        attr = Declared(callee.name, replay is not None, adjoint is not None, isinstance(callee, Opaque), tiles)
        return b.append("scope", args, types, attr, regions)
