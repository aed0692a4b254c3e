"""The arguments of kernels that were made from a forward kernel, with saved copies in place of changed arrays."""

from __future__ import annotations

import operator
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from types import MappingProxyType
from typing import TYPE_CHECKING, Any

from treadle._core.runtime.launch import arguments
from treadle._core.runtime.launch.adjoint.areas import Area
from treadle._core.runtime.launch.adjoint.doubts import Probe
from treadle._core.runtime.launch.adjoint.reachable import named_arrays
from treadle._core.runtime.launch.adjoint.snapshots import Scratch, Snapshot, turned_back
from treadle._core.runtime.launch.adjoint.traffic import POINTER, Traffic

if TYPE_CHECKING:
    from treadle._core import ir
    from treadle._core.passes.autodiff import Backward
    from treadle._core.runtime.arrays.dense import array
    from treadle._core.runtime.launch.launches import Launch

Snapshots = Mapping[Area, Snapshot]
NOTHING: Mapping[Any, Any] = MappingProxyType({})
_DESCRIPTOR = operator.attrgetter("descriptor")


class Saved:
    """What is kept of a forward launch for its backward pass. Without a tape, that is only its arguments."""

    before: Snapshots = NOTHING  # of what it read and then overwrote
    probe: Probe | None = None  # of what it gave to snippets

    def __init__(self, launch: Launch, traffic: Traffic, scratch: Scratch) -> None:
        self.kernel, self.device, self.traffic, self.scratch = launch.kernel, launch.device, traffic, scratch
        self.arrays = named_arrays(launch, launch.args)
        self._descriptors = list(map(_DESCRIPTOR, self.arrays.values()))

    @property
    def key(self) -> str:
        return self.kernel.key

    def after(self, backward: Backward) -> Snapshots:
        """What the pass reads as the launch left it, where that may have changed. Raises if any is lost."""
        for name in self.unsaved(backward):
            raise RuntimeError(
                f"kernel '{self.key}' may overwrite values of {repr(name) if name else 'a mesh or a struct'} that its "
                "gradient needs, so adjoint=True cannot give it. Record the launch on a wp.Tape, which saves them"
            )
        return NOTHING

    def unsaved(self, backward: Backward) -> list[str]:
        reads = self.traffic.reads
        return sorted(name for name in needed_from_before(backward) if not self.before.keys() >= {*reads.get(name, ())})

    def unread(self, traffic: Traffic) -> frozenset[str]:
        """The outputs from which no gradient can come."""
        return frozenset()

    def is_first_use(self, name: str) -> bool:
        """Whether no earlier work that is to be reversed has used what the launch writes of this array."""
        return True

    def postpone(self, action: Callable[[], None]) -> None:
        """Until all earlier work has been reversed too."""
        action()

    def regraded(self) -> Traffic:
        """With the gradients that the arrays have now."""
        if list(map(_DESCRIPTOR, self.arrays.values())) == self._descriptors:
            return self.traffic
        return self.traffic.with_gradients([(name, held.descriptor[8:16]) for name, held in self.arrays.items()])

    def turned_back(self, snapshots: list[Snapshot], written: list[Area]) -> AbstractContextManager[None]:
        """For memory that no argument names, and that so cannot be redirected. Read-only memory is left alone."""
        if self.device.is_cpu and not self.device.is_capturing:
            snapshots = [snapshot for snapshot in snapshots if not snapshot.matches()]
        fixed = [Area.of_array(held) for held in self.traffic.held if held.read_only]
        if self.device.is_capturing:
            snapshots = [snapshot for snapshot in snapshots if snapshot.area not in fixed]
        return turned_back(snapshots, [area for area in written if area not in fixed], self.device)


def needed_from_before(backward: Backward) -> frozenset[str]:
    return backward.reads_before | backward.recorder.copied if backward.recorder else backward.reads_before


Complete = Callable[["Block"], None]
"""Sets the arguments that forward mode has added, just before the launch."""


class Block:
    """The launch block of `kernel`, which starts with the arguments of the forward launch."""

    def __init__(
        self,
        forward: Launch,
        traffic: Traffic,
        kernel: ir.Kernel,
        scratch: Scratch,
        keep: list[Any],
        complete: Complete | None = None,
    ) -> None:
        """`keep` is what a graph that captures the launch must keep alive, besides the arguments."""
        self._forward, self._traffic, self.kernel, self._scratch, self._keep = forward, traffic, kernel, scratch, keep
        self._complete = complete
        self.arrays: dict[str, array] = {}  # that were set
        self._packed = bytearray(traffic.packed)
        if len(kernel.offsets) > len(traffic.derivatives.kernel.offsets):
            self._packed = self._packed.ljust(kernel.argument_bytes, b"\0")

    def _offset(self, name: str) -> int:
        for parameter in self.kernel.arrays:
            if parameter.name == name:
                return self.kernel.offsets[parameter.data]
        raise KeyError(name)

    def redirect(self, name: str, original: str, snapshots: Snapshots) -> None:
        """Let an array be the forward argument `original`, with the contents of the snapshots that there are of it."""
        parts = self._traffic.reads.get(original, ())
        found = [snapshots[part] for part in parts if part in snapshots]
        if len(parts) == len(found) == 1 and found[0].shift is not None:
            self.move(name, original, found[0].shift, found[0])
        elif found:
            self.move(name, original, *self._scratch.lay_out(Area.around(parts), parts, snapshots, found[0].device))
        elif name != original:
            self.move(name, original, 0, None)

    def move(self, name: str, original: str, shift: int, owner: Any) -> None:
        (pointer,) = POINTER.unpack_from(self._traffic.packed, self._offset(original))
        self.set_address(name, pointer + shift, owner)

    def set_address(self, name: str, address: int, owner: Any = None) -> None:
        POINTER.pack_into(self._packed, self._offset(name), address % 2**64)
        self._keep.append(owner)

    def set_array(self, name: str, value: array) -> None:
        self._packed[self._offset(name) : self._offset(name) + len(value.descriptor)] = value.descriptor
        self._keep.append(value)
        self.arrays[name] = value

    def launch(self) -> None:
        if self._complete is not None:
            self._complete(self)
        forward, settings = self._forward, self._forward.settings
        if settings.config is not None:
            settings = settings._replace(config=settings.config.for_backward_pass())
        program, block = self._traffic.derivatives.program(self.kernel), arguments.pack_dim(*forward.dim)
        forward.device.launch(program, block + self._packed, settings, (forward.args, self._keep))
