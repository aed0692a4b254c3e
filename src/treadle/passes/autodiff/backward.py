"""Makes the backward pass of a kernel, and the adjoint of a function."""

from __future__ import annotations

from typing import NamedTuple

from treadle.ir import PTR, ArrayParameter, Function, Kernel, Value
from treadle.passes.autodiff.adjoints import Adjoint, dense_or_zero
from treadle.passes.autodiff.analysis import Analysis, located
from treadle.passes.autodiff.memory import GRADIENT_SUFFIX
from treadle.passes.autodiff.preparation import pointer_root, prepare
from treadle.passes.autodiff.sweep import Sweep
from treadle.passes.autodiff.tiles import private_memory
from treadle.passes.autodiff.versions import Resolver, Versions
from treadle.passes.dead_code import remove_dead_code
from treadle.passes.simplify import simplify


class Request(NamedTuple):
    """What a backward pass is specialised on. The strings are the names of a kernel's arrays."""

    gradients: frozenset[str]  # those that have one
    overlaps: frozenset[tuple[str, str]] = frozenset()  # see `versions.Overlaps`
    retained: frozenset[str] = frozenset()  # those whose gradient stays when a store's adjoint has used it


class Backward(NamedTuple):
    """`kernel` is an ordinary kernel, to be launched like the forward one.

    Its arguments are the forward kernel's, and then a pointer to a copy of each array in `reads_before`.
    """

    kernel: Kernel
    reads_after: frozenset[str]  # arrays that must hold what the forward launch left in them
    reads_before: tuple[str, ...]  # arrays whose contents from before the forward launch are needed
    reads_indirectly: bool  # whether it needs memory that no argument names, such as a mesh
    warnings: tuple[str, ...]


def differentiate(kernel: Kernel, request: Request, block_dim: int = 1) -> Backward:
    """Raises `WarpCodegenError`, with the line and the way out, if the gradient cannot be had."""
    with_gradient = [array for array in kernel.arrays if array.name in request.gradients]
    gradients = [array._replace(name=array.name + GRADIENT_SUFFIX, data=array.grad) for array in with_gradient]
    present = [array.grad for array in with_gradient]
    function = prepare(kernel.function, [array.grad for array in kernel.arrays if array.grad not in present], present)
    analysis = Analysis(function, (), [*kernel.arrays, *gradients], request.retained, block_dim)
    params = function.body.params
    sweep = Sweep(analysis, params)
    sweep.through(function.body, ())
    reversal = remove_dead_code(sweep.b.finish(function.name), private_memory)

    versions = Versions(analysis, reversal, request.overlaps)
    early = {site: versions.names(site)[0] for site in versions.sites if versions.is_overwritten(site)}
    late = [site for site in versions.sites if site not in early]
    reads_after = {name for site in late for name in versions.names(site)} | _given_to_snippets(reversal, kernel)
    saved = [array for array in (*kernel.arrays, *gradients) if array.name in early.values()]

    resolver = Resolver(analysis, reversal, len(saved))
    copies = dict(zip((array.name for array in saved), resolver.b.body.params[len(params) :], strict=True))
    resolver.saved = lambda site: copies[early[site]] if site in early else None
    end = max((offset + param.type.size for offset, param in zip(kernel.offsets, params, strict=True)), default=0)
    start = end + -end % PTR.size
    offsets = (*kernel.offsets, *range(start, start + PTR.size * len(saved), PTR.size))
    saved_arrays = [_saved_copy(array, len(params) + number) for number, array in enumerate(saved)]
    result = simplify(resolver.run())
    result.name = function.name + "_backward"
    return Backward(
        Kernel(result, offsets, (*kernel.arrays, *gradients, *saved_arrays)),
        frozenset(reads_after),
        tuple(copies),
        any(None in versions.origins(site) for site in late),
        _warnings(analysis),
    )


def _saved_copy(array: ArrayParameter, position: int) -> ArrayParameter:
    return array._replace(name=f"{array.name} (saved)", data=position)


def _given_to_snippets(reversal: Function, kernel: Kernel) -> set[str]:
    snippets = [node for node in reversal.body.walk() if node.op in ("native", "call")]
    pointers = {pointer_root(arg) for node in snippets for arg in node.args}
    return {array.name for array in kernel.arrays if reversal.body.params[array.data] in pointers}


def _warnings(analysis: Analysis) -> tuple[str, ...]:
    name = analysis.function.name
    messages = (
        located(f"the gradient of '{name}' leaves out '{node.attr.name}', which has no derivative", node.location)
        for node in analysis.activity.blocked
    )
    return tuple(dict.fromkeys(messages))


def adjoint_of(function: Function, block_dim: int = 1) -> Function:
    """A function as `ir.derivative` describes adjoints, except that it expects memory as `function` would find it."""
    if function.adjoint is not None:
        return function.adjoint()
    prepared = prepare(function)
    params, results = prepared.body.params, prepared.body.yields
    analysis = Analysis(prepared, params, block_dim=block_dim)
    seeds = [Value(result.type) for result in results]
    sweep = Sweep(analysis, [*params, *seeds])
    sweep.through(prepared.body, [Adjoint(seed) for seed in sweep.get(seeds)])
    adjoints = [dense_or_zero(sweep.b, sweep.adjoints.get(param), param) for param in params]
    reversal = remove_dead_code(sweep.b.finish(function.name + "_adjoint", adjoints), private_memory)
    versions = Versions(analysis, reversal, ())
    for site in versions.sites:
        if site in analysis.outcomes or versions.follows_write(site):
            raise versions.refusal(site, None, "which the function writes, and its adjoint does not")
    return simplify(Resolver(analysis, reversal).run())
