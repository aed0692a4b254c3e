"""Runs the backward pass of one launch, for a tape or for `wp.launch(..., adjoint=True)`."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import TYPE_CHECKING, Any

from treadle.errors import ArgumentTypeError, ArgumentValueError
from treadle.passes.autodiff import Backward, Request
from treadle.runtime import arguments, copying, memory
from treadle.runtime.arrays import array
from treadle.runtime.tape.areas import Snapshot
from treadle.runtime.tape.derivatives import POINTER, Derivatives, Traffic, named_arrays, packed_arguments
from treadle.settings import log
from treadle.types.annotations import ArrayType, IndexedArrayType, type_repr

if TYPE_CHECKING:
    from treadle.runtime.launches import Launch


class Saved:
    """What a tape keeps for the backward pass of a launch, apart from its arguments."""

    def __init__(self, overlaps: frozenset[tuple[str, str]]) -> None:
        self.overlaps = overlaps
        self.before: dict[str, Snapshot] = {}  # arrays as the launch found them
        self.after: dict[str, Snapshot] = {}  # arrays as it left them, where that has changed since
        self.indirect: list[Snapshot] = []  # the same for memory that no argument names

    def check(self, backward: Backward) -> None:
        """Raise or warn if something that the pass reads is not as it was."""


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
        retained = frozenset(name for name, held in named_arrays(launch, launch.args) if _plain(held).retain_grad)
        request = Request(derivatives.with_gradients(packed), saved.overlaps, retained)
        backward = derivatives.backward(request)
        saved.check(backward)
        for message in (*backward.warnings, *_unsaved(launch, backward, saved)):
            log.warn(message)
        if not backward.kernel.function.body.nodes:
            return
        for snapshot in saved.indirect if backward.reads_indirectly else ():
            cleanup.callback(Snapshot(snapshot.area, snapshot.device).restore)
            snapshot.restore()
        block = arguments.pack_dim(*launch.dim) + _redirected(packed, derivatives, backward, saved)
        launch.device.launch(derivatives.program(request), block, launch.settings, (launch.args, gradients, saved))


def _unsaved(launch: Launch, backward: Backward, saved: Saved) -> list[str]:
    return [
        f"kernel '{launch.kernel.key}' overwrites values of '{name}' that its gradient needs. The result is right only "
        f"if '{name}' holds what it held before the forward launch; a wp.Tape sees to that"
        for name in backward.reads_before
        if name not in saved.before
    ]


def _redirected(packed: bytearray, derivatives: Derivatives, backward: Backward, saved: Saved) -> bytes:
    """The arguments of the backward kernel, which reads saved copies in place of arrays that have changed."""
    offsets = derivatives.kernel.offsets

    def pointer(name: str, snapshot: Snapshot | None) -> int:
        original = POINTER.unpack_from(packed, offsets[derivatives.arrays[name].data])[0]
        return (original + (snapshot.shift if snapshot else 0)) % 2**64

    extra = b"".join(POINTER.pack(pointer(name, saved.before.get(name))) for name in backward.reads_before)
    for name in backward.reads_after.intersection(saved.after):
        POINTER.pack_into(packed, offsets[derivatives.arrays[name].data], pointer(name, saved.after[name]))
    if not extra:
        return bytes(packed)
    start = backward.kernel.offsets[len(offsets)]
    return bytes(packed[:start].ljust(start, b"\0")) + extra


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
