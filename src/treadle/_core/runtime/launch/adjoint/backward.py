"""Runs the backward pass of one launch, for a tape or for `wp.launch(..., adjoint=True)`."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import TYPE_CHECKING, Any

from treadle._core.errors import ArgumentTypeError, ArgumentValueError
from treadle._core.passes.autodiff import INDIRECT, JOURNAL, SAVED_SUFFIX, Backward
from treadle._core.runtime.arrays import copying
from treadle._core.runtime.arrays.dense import array
from treadle._core.runtime.devices import memory
from treadle._core.runtime.launch import arguments
from treadle._core.runtime.launch.adjoint import doubts
from treadle._core.runtime.launch.adjoint.journal import write_journal
from treadle._core.runtime.launch.adjoint.packing import Block, Complete, Saved, Snapshots
from treadle._core.runtime.launch.adjoint.reachable import named_arrays, plain, update_gradients
from treadle._core.runtime.launch.adjoint.retention import retain
from treadle._core.runtime.launch.adjoint.snapshots import Scratch, Snapshot
from treadle._core.runtime.launch.adjoint.traffic import POINTER, Traffic, traffic_of
from treadle._core.settings import findings
from treadle._core.settings.registry import is_checked
from treadle._core.types.annotations import ArrayType, type_repr

if TYPE_CHECKING:
    from treadle._core.runtime.launch.launches import Launch


def launch_backward(launch: Launch) -> None:
    if launch.saved is not None:
        if is_checked(launch.compiled.options):
            with findings.launching(f"the backward pass of launch {launch.saved.number} on the tape"):
                _run(launch, launch.saved.regraded(), launch.saved, [])
        else:
            _run(launch, launch.saved.regraded(), launch.saved, [])
        return
    saved = Saved(launch, traffic_of(launch), Scratch())
    if not saved.traffic.derivatives.options["enable_backward"]:
        raise RuntimeError(f"kernel '{launch.kernel.key}' has enable_backward=False, so it has no backward pass")
    with ExitStack() as cleanup:
        given = _given_gradients(launch)
        seeds = _seeds(launch, saved.traffic, given)
        gradients = {name: cleanup.enter_context(_laid_out(*pair, name in seeds)) for name, pair in given.items()}
        pointers = [(name, POINTER.pack(gradient._ptr or 0)) for name, gradient in gradients.items()]
        _run(launch, saved.traffic.with_gradients(pointers), saved, [gradients])


def _run(launch: Launch, traffic: Traffic, saved: Saved, keep: list[Any]) -> None:
    in_kernel, kept = retain(saved, traffic) if _has_retained(saved, traffic) else (frozenset(), ())
    request = traffic.request(traffic.gradients, in_kernel)
    backward = traffic.derivatives.backward(request)
    if backward.may_refuse:
        backward = traffic.derivatives.backward(request._replace(unread=saved.unread(traffic)))
    after, probe = saved.after(backward), None
    if backward.doubts and launch.saved is None:  # Nothing saw the forward launch, so this one is watched instead.
        probe = doubts.Probe(backward.doubts, traffic)
        doubts.settle([doubt for doubt in backward.doubts if doubt.if_reached], traffic, None)
    elif backward.doubts:
        doubts.settle(backward.doubts, traffic, saved.probe)
    if backward.kernel.function.body.nodes:
        launch_pass(launch, traffic, backward, saved, after, keep)
    for put_back in kept:
        saved.postpone(put_back)
    if probe is not None:
        probe.finish(undoes=True)
        doubts.settle([doubt for doubt in backward.doubts if not doubt.if_reached], traffic, probe)


def launch_pass(
    launch: Launch,
    traffic: Traffic,
    backward: Backward,
    saved: Saved,
    after: Snapshots,
    keep: list[Any],
    complete: Complete | None = None,
) -> None:
    saved.scratch.clear()
    block = Block(launch, traffic, backward.kernel, saved.scratch, keep, complete)
    if traffic.held:
        for holder in (*map(plain, saved.arrays.values()), *traffic.held):
            update_gradients(holder)
        keep.append(traffic.held)
    if backward.recorder is not None:
        block.set_array(JOURNAL, write_journal(launch, traffic, backward.recorder, saved, after, complete))
    old = after if INDIRECT in backward.reads_after else {}
    if INDIRECT in backward.reads_before:  # Turning it back may undo what the launch wrote to an argument too.
        names = {read for read, _ in traffic.overlaps} & backward.reads_after - {INDIRECT}
        undone = {area for name in names for area in traffic.reads[name]} - after.keys()
        old, after = saved.before, {**after, **{area: Snapshot(area, saved.device) for area in undone}}
    for name in backward.reads_before:
        if name != INDIRECT:
            block.redirect(name + SAVED_SUFFIX, name, saved.before)
    for name in backward.reads_after - {INDIRECT} if after else ():
        block.redirect(name, name, after)
    if old and (snapshots := [old[area] for area in traffic.reads.get(INDIRECT, ()) if area in old]):
        with saved.turned_back(snapshots, []):
            block.launch()
    else:
        block.launch()


def _has_retained(saved: Saved, traffic: Traffic) -> bool:
    return any([plain(held)._retain_grad for held in (*saved.arrays.values(), *traffic.held)])  # noqa: C419 (quicker)


def _given_gradients(launch: Launch) -> dict[str, tuple[array, array]]:
    """Each array for which `adj_inputs` or `adj_outputs` has a gradient, and that gradient."""
    kernel, adjoints = launch.kernel, launch.adj_args
    if not adjoints:
        return {}
    if len(adjoints) not in (len(kernel.parameters), len(launch.given)):
        raise ArgumentTypeError(
            f"kernel '{kernel.key}' takes {len(kernel.parameters)} arguments, but adj_inputs and adj_outputs have "
            f"{len(adjoints)}; give one for each argument, and None where there is no gradient"
        )
    converted = []
    for (name, t), adjoint in zip(kernel.parameters.items(), adjoints, strict=False):
        try:
            converted.append(arguments.convert(t, adjoint, launch.device) if isinstance(t, ArrayType) else adjoint)
        except (TypeError, ValueError) as error:
            raise arguments.about_parameter(error, f"adj_{name}", kernel.key) from None
    primals, pairs = named_arrays(launch, launch.args), {}
    for name, adjoint in named_arrays(launch, converted).items():
        if name not in primals or not adjoint.size:
            continue
        primal, gradient = pairs[name] = plain(primals[name]), plain(adjoint)
        if gradient.array_type != primal.array_type or gradient.shape != primal.shape or gradient.read_only:
            raise ArgumentValueError(
                f"the gradient of argument '{name}' of kernel '{kernel.key}' must be a writable array of "
                f"{type_repr(primal.dtype)} with the shape {primal.shape}, got {gradient!r}"
            )
    return pairs


def _seeds(launch: Launch, traffic: Traffic, given: Mapping[str, tuple[array, array]]) -> set[str]:
    """The pure outputs whose given gradient is the caller's own, such as PyTorch's, and so must not be used up."""
    own = [held.grad for held in named_arrays(launch, launch.args).values() if held.requires_grad]
    pointers = [plain(gradient)._ptr for gradient in own] + [gradient._ptr for _, gradient in given.values()]
    outputs = traffic.writes.keys() - traffic.reads.keys()
    return {name for name in outputs.intersection(given) if pointers.count(given[name][1]._ptr) == 1}


@contextmanager
def _laid_out(primal: array, gradient: array, is_seed: bool) -> Iterator[array]:
    """The gradient with the strides of its array, which is how kernels find its elements. A seed stays as it is."""
    if not is_seed and memory.same_layout(primal.shape, primal.strides, gradient.strides):
        yield gradient
        return
    stand_in = array(None, primal.dtype, primal.shape, primal.strides, device=primal.device)
    copying.transfer(stand_in, gradient)
    yield stand_in
    if not is_seed:
        copying.transfer(gradient, stand_in)
