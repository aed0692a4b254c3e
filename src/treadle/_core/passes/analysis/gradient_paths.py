"""By which paths the values that a kernel writes depend on the floats that it reads, for `Tape.report`."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable
from typing import Any, NamedTuple

from treadle._core.ir import ACCESSES, AccessOperands, ArrayParameter, Kernel, Location, Node
from treadle._core.ir.blocks import reachable_nodes, shared_root
from treadle._core.ir.derivative import declares_derivative, is_differentiable
from treadle._core.ir.primitives import ROUNDINGS
from treadle._core.passes.analysis.effects import SHARED, access_origins
from treadle._core.passes.simplify import simplify


class Path(NamedTuple):
    """From one array to another. Memory that no argument names has the name ""."""

    source: str
    target: str
    is_cut: bool  # Every way between them passes an integer or a rounding.
    location: Location | None  # of the first of those, or else of the write


def gradient_paths(kernel: Kernel) -> list[Path]:
    """Indices and conditions are no paths."""
    function = simplify(kernel.function, keep=declares_derivative)
    origins = access_origins(function, kernel.arrays)
    following: dict[Any, list[tuple[Any, Node | None]]] = defaultdict(list)  # with the node, if it cuts
    loads: dict[str, list[Any]] = defaultdict(list)
    writes: dict[Node, list[str]] = {}

    def flow(sources: Iterable[Any], targets: Iterable[Any], cut: Node | None = None) -> None:
        edges = [(target, cut) for target in targets]
        for source in sources:
            following[source] += edges

    def pass_on(sources: Iterable[Any], targets: Iterable[Any]) -> None:
        for source, target in zip(sources, targets, strict=False):  # A declared derivative's body may have exits.
            following[source].append((target, None))

    for node in reachable_nodes(function):
        if node.op in ACCESSES:
            names = [x.name if isinstance(x, ArrayParameter) else "" for x in origins[node] if x != SHARED]
            tile = [shared_root(node.args[0]) or SHARED] * (SHARED in origins[node])
            flow(AccessOperands.of(node).values, [node, *tile])
            flow(tile, node.results)
            for name in names if node.op == "load" and node.attr.type.is_float else ():
                loads[name] += node.results
            writes[node] = names
        elif node.op == "loop":
            body = node.regions[0]
            pass_on(node.args, body.params)
            pass_on(body.yields, body.params)
            for inner in (inner for inner in body.nodes if inner.op == "break_if"):
                pass_on(inner.args[1:], node.results)
        elif node.regions:
            for region in node.regions:
                pass_on(region.yields, node.results)
        elif node.op == "call" and not declares_derivative(node.attr):
            pass_on([*node.args, *node.attr.body.yields], [*node.attr.body.params, *node.results])
        elif node.op in ("call", "native"):
            flow(node.args, [*node.results, *(node.attr.body.params if node.op == "call" else ())])
        elif node.results and node.primitive.result is None:
            operands = {"select": node.args[1:], "buffer_extract": node.args[:1], "buffer_insert": node.args[::2]}
            is_cut = node.op in ROUNDINGS or not is_differentiable(node.results[0].type)
            flow(operands.get(node.op, node.args), node.results, node if is_cut else None)

    paths: dict[tuple[str, str], Path] = {}
    for source, values in loads.items():
        for item, cut in _reached(values, following).items():
            for target in writes.get(item, ()):
                known = paths.get((source, target))
                if known is None or (known.is_cut and cut is None):
                    paths[source, target] = Path(source, target, cut is not None, (cut or item).location)
    return list(paths.values())


def _reached(starts: list[Any], following: dict[Any, list[tuple[Any, Node | None]]]) -> dict[Any, Node | None]:
    """Each with the first node that cuts the way to it, or None if there is a way without one."""
    reached: dict[Any, Node | None] = dict.fromkeys(starts)
    pending = list(reached)
    while pending:
        item = pending.pop()
        for target, cuts in following.get(item, ()):
            cut = reached[item] or cuts
            if target not in reached or (cut is None and reached[target] is not None):
                reached[target] = cut
                pending.append(target)
    return reached
