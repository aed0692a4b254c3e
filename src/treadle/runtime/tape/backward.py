"""Runs the backward pass of one launch, for a tape or for `wp.launch(..., adjoint=True)`."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import TYPE_CHECKING, Any

from treadle.errors import ArgumentTypeError, ArgumentValueError
from treadle.passes.autodiff import INDIRECT, JOURNAL, SAVED_SUFFIX, Backward, Request
from treadle.runtime import arguments, copying, memory
from treadle.runtime.arrays import array
from treadle.runtime.tape.areas import Snapshot
from treadle.runtime.tape.derivatives import (
    POINTER,
    Derivatives,
    Traffic,
    indirect_arrays,
    named_arrays,
    packed_arguments,
)
from treadle.runtime.tape.journal import write_journal
from treadle.runtime.tape.packing import Block, Saved, needed_from_before
from treadle.settings import log
from treadle.types.annotations import ArrayType, IndexedArrayType, type_repr

if TYPE_CHECKING:
    from treadle.runtime.launches import Launch


def launch_backward(launch: Launch) -> None:
    if not launch.kernel.option("enable_backward"):
        raise RuntimeError(f"kernel '{launch.kernel.key}' has enable_backward=False, so it has no backward pass")
    derivatives = Derivatives.of(launch.compiled)
    offsets, packed = derivatives.kernel.offsets, bytearray(packed_arguments(launch))
    with ExitStack() as cleanup:
        gradients = {name: cleanup.enter_context(_laid_out(*pair)) for name, pair in _given_gradients(launch).items()}
        for name, gradient in gradients.items():
            POINTER.pack_into(packed, offsets[derivatives.arrays[name].grad], gradient.ptr or 0)
        saved = launch.saved or Saved(Traffic(launch).overlaps)
        request = Request(derivatives.with_gradients(packed), saved.overlaps, _retained(launch, derivatives))
        backward = derivatives.backward(request)
        saved.check(backward)
        for message in (*backward.warnings, *_unsaved(launch, backward, saved)):
            log.warn(message)
        if not backward.kernel.function.body.nodes:
            return
        for snapshot in saved.indirect if backward.reads_indirectly else ():
            cleanup.callback(Snapshot(snapshot.area, snapshot.device).restore)
            snapshot.restore()
        block = Block(launch, backward.kernel, packed, keep=[gradients, saved])
        for name in backward.reads_before:
            block.redirect(name + SAVED_SUFFIX, name, saved.before.get(name))
        for name in backward.reads_after.intersection(saved.after):
            block.redirect(name, name, saved.after[name])
        if backward.recorder is not None:
            block.set_array(JOURNAL, write_journal(launch, backward.recorder, packed, saved))
        block.launch()


def _retained(launch: Launch, derivatives: Derivatives) -> frozenset[str]:
    names = {name for name, held in named_arrays(launch, launch.args) if _plain(held).retain_grad}
    if derivatives.footprints.writes_indirectly:  # The kernel cannot tell such arrays apart, so they have to agree.
        wishes = {held.retain_grad for held in indirect_arrays(launch) if held.requires_grad}
        names |= {INDIRECT} if wishes == {True} else set()
    return frozenset(names)


def _unsaved(launch: Launch, backward: Backward, saved: Saved) -> list[str]:
    return [
        f"kernel '{launch.kernel.key}' may overwrite values of '{name}' that its gradient needs. If it does, '{name}' "
        "must hold what it held before the forward launch; a wp.Tape sees to that"
        for name in sorted(needed_from_before(backward) - saved.before.keys())
    ]


def _plain(held: Any) -> array:
    return held.data if held.type_class is IndexedArrayType else held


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
    primals, pairs = dict(named_arrays(launch, launch.args)), {}
    for name, adjoint in named_arrays(launch, converted):
        if name not in primals or not adjoint.size:
            continue
        primal, gradient = pairs[name] = _plain(primals[name]), _plain(adjoint)
        if gradient.array_type is not primal.array_type or gradient.shape != primal.shape or gradient.read_only:
            raise ArgumentValueError(
                f"the gradient of argument '{name}' of kernel '{kernel.key}' must be a writable array of "
                f"{type_repr(primal.dtype)} with the shape {primal.shape}, got {gradient!r}"
            )
    return pairs


@contextmanager
def _laid_out(primal: array, gradient: array) -> Iterator[array]:
    """The gradient with the strides of its array, which is how kernels find its elements."""
    if memory.same_layout(primal.shape, primal.strides, gradient.strides):
        yield gradient
        return
    stand_in = array(None, primal.dtype, primal.shape, primal.strides, device=primal.device)
    copying.transfer(stand_in, gradient)
    yield stand_in
    copying.transfer(gradient, stand_in)
