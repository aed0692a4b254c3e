"""What a backward pass has to take on trust of C++ snippets, for the runtime to check."""

from __future__ import annotations

import re
from collections.abc import Collection, Iterator
from typing import NamedTuple

from treadle._core.ir import Function, Kernel, Node
from treadle._core.passes.autodiff.addresses import given_pointers
from treadle._core.passes.autodiff.analysis import Analysis

_OWN_STATE = re.compile(r"\bstatic\s+(?!const|inline|__device__|__shared__)")
_AGAIN = (
    "the gradient needs the result of a snippet that {}, and running it again would repeat that. Give func_native a "
    "replay_snippet"
)


class Doubt(NamedTuple):
    """The backward pass is wrong if all that is named here holds of an array."""

    array: str
    if_changed: bool  # the forward launch changed it
    if_reached: bool  # a gradient has reached it
    message: str


def snippet_name(node: Node) -> str:
    return node.attr.name.removeprefix("snippet_").rpartition("_")[0]


def second_derivative_refusal(node: Node) -> str | None:
    """If a snippet is the adjoint of another."""
    if not (name := snippet_name(node)).startswith("adj_"):
        return None
    return (
        f"the snippet '{name.removeprefix('adj_')}' has no second derivative. Call it from a @wp.func, and write the "
        "derivative of that in a @wp.func_grad"
    )


def given_arrays(node: Node, function: Function, kernel: Kernel) -> list[str]:
    """The names of the arguments that a snippet or a call is given. `function` starts with the kernel's parameters."""
    pointers = given_pointers(node)
    arguments = (array for array in kernel.arrays if array.data != array.grad)  # and not their gradients
    return [array.name for array in arguments if function.body.params[array.data] in pointers]


def doubts(
    analysis: Analysis, kernel: Kernel, reversal: Function, sites: Collection[Node], gradients: Collection[str]
) -> Iterator[Doubt]:
    """`sites` are the loads that `reversal` repeats, and `gradients` name the arrays that have one."""
    ordering = analysis.ordering
    repeated = {analysis.stand_ins.get(node.attr) for node in reversal.body.walk() if node.op == "call"}
    for node in (node for node in ordering.paths if node.op == "native" and node not in ordering.backward_only):
        if node in repeated and _OWN_STATE.search(node.attr.source):
            raise analysis.refuse(node, _AGAIN.format("has a static variable"))
        for name in given_arrays(node, analysis.function, kernel):
            if node in repeated:
                yield Doubt(name, True, False, analysis.explain(node, _AGAIN.format(f"may change '{name}'")))
            if any(name in analysis.names(site) and ordering.may_precede(site, node) for site in sites):
                problem = f"the gradient needs values of '{name}' that a snippet may overwrite. Let it write elsewhere"
                yield Doubt(name, True, False, analysis.explain(node, problem))
            if node in analysis.activity.unreversed and name in gradients:
                problem = f"a gradient has reached '{name}', which a snippet may write. Give it an adj_snippet"
                # One without a result is there to write, even if the array happens to hold those values already.
                yield Doubt(name, bool(node.results), True, analysis.explain(node, problem))
