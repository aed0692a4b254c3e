"""Interprocedural reverse mode: a function with `inline=False`, and its adjoint, stay out of line.

    y = call f(x)   ->   dx = call f_adjoint(x, dy)

This is the way for functions that work on values alone. `extraction.py` has the one for the others.
"""

from __future__ import annotations

from typing import NamedTuple

from treadle._core.errors import WarpCodegenError
from treadle._core.ir import PRIMITIVES, Function
from treadle._core.ir.blocks import reachable_nodes, uses_blocks
from treadle._core.ir.derivative import Opaque
from treadle._core.passes.simplify import simplify


class Outlined(NamedTuple):
    forward: Function
    adjoint: Function


def works_on_values(function: Function) -> bool:
    nodes = list(reachable_nodes(function))
    functions = [function, *(node.attr for node in nodes if node.op == "call")]
    if uses_blocks(function) or any(isinstance(each, Opaque) or each.replay is not None for each in functions):
        return False
    return all(PRIMITIVES[node.op].effect in ("pure", "control") or node.op == "check" for node in nodes)


def outline(function: Function) -> Outlined | None:
    """None for a function that the analyses have to see."""
    from treadle._core.passes.autodiff.backward import adjoint_of  # It prepares functions, and so needs this file.

    if function.inline is not False or not works_on_values(function):
        return None
    try:
        adjoint = adjoint_of(function)
    except WarpCodegenError:  # Inlined, it is refused only if a gradient really passes through it.
        return None
    if not works_on_values(adjoint):
        return None
    return Outlined(_plain(function, function.name), _plain(adjoint, function.name + "_adjoint"))


def _plain(function: Function, name: str) -> Function:
    return Function(name, simplify(function).body, inline=False, rare=function.rare)
