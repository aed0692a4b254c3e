"""The arguments of kernels that were made from a forward kernel, with saved copies in place of changed arrays."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from treadle.runtime import arguments
from treadle.runtime.tape.derivatives import POINTER, Derivatives

if TYPE_CHECKING:
    from treadle import ir
    from treadle.passes.autodiff import Backward
    from treadle.runtime.arrays import array
    from treadle.runtime.launches import Launch
    from treadle.runtime.tape.areas import Snapshot


class Saved:
    """What a tape keeps for the backward pass of a launch, apart from its arguments."""

    def __init__(self, overlaps: frozenset[tuple[str, str]]) -> None:
        self.overlaps = overlaps
        self.before: dict[str, Snapshot] = {}  # arrays as the launch found them
        self.after: dict[str, Snapshot] = {}  # arrays as it left them, where that has changed since
        self.indirect: list[Snapshot] = []  # the same for memory that no argument names

    def check(self, backward: Backward) -> None:
        """Raise or warn if something that the pass reads is not as it was."""


def needed_from_before(backward: Backward) -> frozenset[str]:
    return backward.reads_before | (backward.recorder.copied if backward.recorder else frozenset())


class Block:
    """The launch block of `kernel`, which starts as the `packed` arguments of the forward launch."""

    def __init__(self, forward: Launch, kernel: ir.Kernel, packed: bytearray, keep: list[Any]) -> None:
        self._forward, self._kernel, self._original = forward, kernel, packed
        self._packed = packed.ljust(kernel.argument_bytes, b"\0")
        self._offsets = {parameter.name: kernel.offsets[parameter.data] for parameter in kernel.arrays}
        self._keep = keep  # what a graph that captures the launch must keep alive

    def redirect(self, name: str, original: str, snapshot: Snapshot | None) -> None:
        """Let an array be the snapshot of the forward argument `original`, or without one, that argument."""
        (pointer,) = POINTER.unpack_from(self._original, self._offsets[original])
        POINTER.pack_into(self._packed, self._offsets[name], (pointer + (snapshot.shift if snapshot else 0)) % 2**64)
        self._keep.append(snapshot)

    def set_array(self, name: str, value: array) -> None:
        self._packed[self._offsets[name] : self._offsets[name] + len(value.descriptor)] = value.descriptor
        self._keep.append(value)

    def launch(self) -> None:
        forward, config = self._forward, self._forward.settings.config
        settings = forward.settings._replace(config=config and config.for_backward_pass())
        program = Derivatives.of(forward.compiled).program(self._kernel)
        block = arguments.pack_dim(*forward.dim) + self._packed
        forward.device.launch(program, block, settings, (forward.args, self._keep))
