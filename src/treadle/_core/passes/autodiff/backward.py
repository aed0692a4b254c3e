"""Reverse-mode differentiation: makes the backward pass of a kernel, and the adjoint of a function.

y[i] = sin(x[i])   ->   dy = y.grad[i]; y.grad[i] = 0; x.grad[i] += dy * cos(x[i])
"""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

from treadle._core.ir import Function, Kernel, Value
from treadle._core.ir.blocks import reachable_nodes
from treadle._core.ir.derivative import declares_derivative
from treadle._core.ir.machine import MACHINES
from treadle._core.passes.autodiff.addresses import takes_addresses, trace_addresses
from treadle._core.passes.autodiff.adjoints import Adjoint, dense_or_zero
from treadle._core.passes.autodiff.analysis import INDIRECT, Analysis, Resolver
from treadle._core.passes.autodiff.extraction import extract_calls
from treadle._core.passes.autodiff.journal import Recorder, can_record, with_journal
from treadle._core.passes.autodiff.memory import GRADIENT_SUFFIX
from treadle._core.passes.autodiff.parameters import with_twins
from treadle._core.passes.autodiff.preparation import ADJOINT_MARKS, Purpose, prepare
from treadle._core.passes.autodiff.snippets import Doubt, doubts, given_arrays
from treadle._core.passes.autodiff.sweep import Sweep
from treadle._core.passes.autodiff.thread_order import Ordered, reversed_threads
from treadle._core.passes.autodiff.tiles import private_memory
from treadle._core.passes.autodiff.versions import Versions
from treadle._core.passes.dead_code import remove_dead_code
from treadle._core.passes.simplify import simplify

SAVED_SUFFIX = " (saved)"
_UNTRACED = (
    "the gradient passes an array whose address cannot be traced to an argument. Pass the array itself, and take the "
    "address from its .ptr"
)


class Request(NamedTuple):
    """What a backward pass is specialised on. The strings are the names of a kernel's arrays."""

    gradients: frozenset[str]  # those that have one
    overlaps: frozenset[tuple[str, str]] = frozenset()  # see `versions.Overlaps`
    retained: frozenset[str] = frozenset()  # those whose gradient stays when a store's adjoint has used it
    negative: frozenset[int] = frozenset()  # positions of negative integer arguments, which may be used as indices
    unread: frozenset[str] = frozenset()  # outputs that no later work reads; see `factorisations.py`
    ordered: Ordered | None = None  # Then the backward kernel and the recorder must run their threads one by one.


class Backward(NamedTuple):
    """`kernel` is an ordinary kernel, to be launched like the forward one, after the recorder if there is one.

    Its arguments start with the forward kernel's. For each argument in `reads_before` it has one more array, named with
    `SAVED_SUFFIX`, of which only the data pointer is new. `INDIRECT` is read where it lies.
    """

    kernel: Kernel
    reads_after: frozenset[str]  # arrays that must hold what the forward launch left in them
    reads_before: frozenset[str]  # arrays whose contents from before the forward launch are needed
    recorder: Recorder | None
    doubts: tuple[Doubt, ...]
    may_refuse: bool  # as it runs, which a request with `unread` may avoid


def differentiate(
    kernel: Kernel, request: Request, block_dim: int = 1, target: str = "cpu", purpose: Purpose = Purpose.GRADIENT
) -> Backward:
    """Raises `WarpCodegenError`, with the line and the way out, if the gradient cannot be had."""
    prepared, has_raw_arrays = prepare_kernel(kernel, request, target, purpose)
    with_gradient = (array for array in kernel.arrays if array.name in request.gradients)
    gradients = [array._replace(name=array.name + GRADIENT_SUFFIX, data=array.grad) for array in with_gradient]
    prepared = prepared._replace(arrays=(*kernel.arrays, *gradients))
    backward = from_saved_values(prepared, _reversal, request, block_dim, target, has_raw_arrays, purpose)
    function = backward.kernel.function
    if request.ordered:
        function = reversed_threads(function, request.ordered, block_dim)
    function = finished(function, purpose)
    function.name += "_backward"
    return with_function(backward, function)


def prepare_kernel(kernel: Kernel, request: Request, target: str, purpose: Purpose) -> tuple[Kernel, bool]:
    """And whether it makes arrays from addresses that lead to no argument."""
    present = [array.grad for array in kernel.arrays if array.name in request.gradients]
    marks = ADJOINT_MARKS._replace(undecided=MACHINES[target].has_inliner)
    traced = trace_addresses(kernel, marks)
    unread = [array.grad for array in kernel.arrays if array.grad in present and array.name in request.unread]
    null = [array.grad for array in kernel.arrays if array.grad not in present]
    return kernel._replace(function=prepare(traced, null, present, unread, marks, purpose)), takes_addresses(traced)


def _reversal(analysis: Analysis) -> Function:
    sweep = Sweep(analysis, analysis.function.body.params)
    sweep.through(analysis.function.body, ())
    return sweep.b.finish(analysis.function.name)


def from_saved_values(
    kernel: Kernel,
    sweep: Callable[[Analysis], Function],
    request: Request,
    block_dim: int,
    target: str,
    has_raw_arrays: bool,
    purpose: Purpose = Purpose.GRADIENT,
) -> Backward:
    """The function that `sweep` makes of a prepared kernel, with each repeated read led to where its value is kept."""
    recorder, is_ample, is_final = None, MACHINES[target].ample_shared_memory, purpose is Purpose.GRADIENT
    while True:
        analysis = Analysis(
            kernel.function,
            (),
            kernel.arrays,
            request.retained,
            block_dim,
            request.negative,
            is_ample,
            is_final=is_final,
        )
        for node in analysis.activity.dead_ends if has_raw_arrays else ():
            if None in analysis.origins[node]:
                raise analysis.refuse(node, _UNTRACED)
        swept = remove_dead_code(sweep(analysis), private_memory)
        versions = Versions(analysis, swept, request.overlaps, has_raw_arrays, request.ordered is not None)
        if not versions.neither:
            return _assemble(kernel, swept, versions, recorder, request)
        for site in versions.neither:
            if recorder is not None or not can_record(analysis, site, has_raw_arrays):
                raise versions.refusal(site)
        kernel, recorder = with_journal(kernel, analysis, versions.neither, request.overlaps, _kept_for(purpose))


def _assemble(
    forward: Kernel, swept: Function, versions: Versions, recorder: Recorder | None, request: Request
) -> Backward:
    analysis, count = versions.analysis, len(forward.offsets)
    doubted = tuple(doubts(analysis, forward, swept, versions.after, request.gradients))
    reads_after = {name for site in versions.after for name in analysis.reaches(site)}
    reads_after |= _given_to_snippets(swept, forward) | (recorder.reads if recorder else set())
    reads_before = frozenset(analysis.reaches(site)[0] for site in versions.before)
    early = {site: name for site in versions.before for name in analysis.names(site)}
    saved = [array for array in forward.arrays if array.name in early.values()]
    kernel = with_twins(forward._replace(function=swept), saved, SAVED_SUFFIX)
    resolver = Resolver(analysis, swept)
    copies = dict(zip((array.name for array in saved), resolver.b.body.params[count:], strict=True))
    resolver.roots = {site: copies[name] for site, name in early.items()}
    kernel = kernel._replace(function=resolver.run())
    return Backward(kernel, frozenset(reads_after), reads_before, recorder, doubted, may_refuse=True)


def with_function(backward: Backward, function: Function) -> Backward:
    may_refuse = any(node.op == "check" and node.attr.kind == "gradient" for node in reachable_nodes(function))
    return backward._replace(kernel=backward.kernel._replace(function=function), may_refuse=may_refuse)


def _kept_for(purpose: Purpose) -> Callable[[Function], bool]:
    return (lambda callee: False) if purpose is Purpose.GRADIENT else declares_derivative


def finished(function: Function, purpose: Purpose = Purpose.GRADIENT) -> Function:
    """In normal form. For any other purpose than a gradient, it still calls what has a declared derivative."""
    return extract_calls(simplify(function, _kept_for(purpose)))


def _given_to_snippets(reversal: Function, kernel: Kernel) -> set[str]:
    snippets = [node for node in reversal.body.walk() if node.op in ("native", "call")]
    names = {name for node in snippets for name in given_arrays(node, reversal, kernel)}
    return names | {INDIRECT} if names else names  # Their elements may hold arrays.


def adjoint_of(
    function: Function, block_dim: int = 1, purpose: Purpose = Purpose.GRADIENT, holds_arrays: bool = False
) -> Function:
    """A function as `ir.derivative` describes adjoints, except that it expects memory as `function` would find it.

    With `holds_arrays` it leaves the gradients of arrays alone.
    """
    if function.adjoint is not None:
        return function.adjoint()
    prepared = prepare(function, purpose=purpose)
    only, is_final = () if holds_arrays else None, purpose is Purpose.GRADIENT
    analysis = Analysis(prepared, prepared.body.params, block_dim=block_dim, only=only, is_final=is_final)
    return finished(reverse_function(analysis), purpose)


def reverse_function(analysis: Analysis) -> Function:
    """The adjoint of the analysed function."""
    function = analysis.function
    params, seeds = function.body.params, [Value(result.type) for result in function.body.yields]
    sweep = Sweep(analysis, [*params, *seeds])
    sweep.through(function.body, [Adjoint(seed) for seed in sweep.get(seeds)])
    adjoints = [dense_or_zero(sweep.b, sweep.adjoints.get(param), param) for param in params]
    reversal = remove_dead_code(sweep.b.finish(function.name + "_adjoint", adjoints), private_memory)
    versions = Versions(analysis, reversal, (), has_raw_arrays=True)
    for site in analysis.needed_reads(reversal):
        if site in analysis.outcomes or versions.follows_write(site):
            raise versions.refusal(site)
    return Resolver(analysis, reversal).run()
