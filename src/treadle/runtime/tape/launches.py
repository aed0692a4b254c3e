"""A launch on a tape, and the values that its backward pass needs."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from treadle.passes.autodiff import INDIRECT, Backward
from treadle.runtime.tape.areas import Area, Snapshot
from treadle.runtime.tape.derivatives import Traffic, indirect_arrays, traffic_of
from treadle.runtime.tape.packing import Saved, needed_from_before
from treadle.settings import log

if TYPE_CHECKING:
    from treadle.runtime.launches import Launch

FROM_OUTSIDE = ", from outside the tape. Make the change inside the tape's `with` block, or after backward()"


def written_areas(launch: Launch, traffic: Traffic) -> list[Area]:
    areas = list(traffic.writes.values())
    if traffic.derivatives.footprints.writes_indirectly:
        areas += map(Area.of_array, indirect_arrays(launch))
    return areas


class Inputs(Saved):
    """The fate of the memory that a recorded launch read."""

    def __init__(self, launch: Launch, traffic: Traffic) -> None:
        super().__init__()
        self.traffic, self.key, self.device = traffic, launch.kernel.key, launch.device
        self.is_enabled = launch.kernel.option("enable_backward")
        self.was_captured = launch.device.is_capturing
        self.areas = list(traffic.reads.items())
        self.held: list[Any] = []
        if traffic.derivatives.footprints.reads_indirectly:
            self.held = indirect_arrays(launch)
            self.areas += [(INDIRECT, Area.of_array(held)) for held in self.held]
        self.lost: set[str] = set()  # overwritten, and not saved since no gradient seemed to need it
        self.spoiled: dict[str, str] = {}  # overwritten where the tape could not save it, and by what
        for name, written in traffic.writes.items() if self.held else ():
            if any(key == INDIRECT and written.overlaps(area) for key, area in self.areas):
                self.spoiled[INDIRECT] = f"the same launch, through '{name}'. Let it write to another array"
        self.checksums: dict[str, int] = {}
        self.replaced: set[str] = set()  # written arrays that earlier work has used; only if it is not enabled
        self.number = 0  # its position on the tape

    @property
    def expected(self) -> Backward | None:
        return self.traffic.expected if self.is_enabled and (self.traffic.gradients or self.held) else None

    def needs(self, name: str) -> bool:
        backward = self.expected
        if backward is None:
            return False
        return backward.reads_indirectly if name == INDIRECT else name in backward.reads_after

    def keep(self, name: str, snapshot: Snapshot) -> None:
        if name == INDIRECT:
            self.indirect.append(snapshot)
        else:
            self.after[name] = snapshot

    def take_checksums(self) -> None:
        self.checksums = {name: area.checksum(self.device) for name, area in self.traffic.reads.items()}

    def check(self, backward: Backward) -> None:
        if not (self.lost or self.spoiled or self.checksums or needed_from_before(backward)):
            return
        needed = backward.reads_after | ({INDIRECT} if backward.reads_indirectly else set())
        unsaved = needed_from_before(backward) - self.before.keys()
        for name in sorted(needed & self.lost | unsaved):
            raise RuntimeError(
                f"the gradient needs {self._describe(name)}, which was overwritten and not saved, since no gradient "
                "needed it at the time. Set requires_grad=True and enable_backward=True before recording"
            )
        if self.checksums and not self.device.is_capturing:
            for name in needed.intersection(self.checksums):
                shift = self.after[name].shift if name in self.after else 0
                if self.traffic.reads[name].checksum(self.device, shift) != self.checksums[name]:
                    self.spoiled.setdefault(name, f"NumPy or another library{FROM_OUTSIDE}")
        for name in sorted(needed.intersection(self.spoiled)):
            log.warn(
                f"the gradient may be wrong: it needs {self._describe(name)}, which was changed by {self.spoiled[name]}"
            )

    def _describe(self, name: str) -> str:
        what = "a mesh, grid or struct field" if name == INDIRECT else f"argument '{name}'"
        return f"{what} of kernel '{self.key}' (launch {self.number} on the tape)"


class RecordedLaunch(list[Any]):
    """As in Warp, it is the list `[kernel, dim, max_blocks, inputs, outputs, device, block_dim, metadata]`."""

    def __init__(self, launch: Launch, inputs: Inputs) -> None:
        self.launch, self.inputs = launch.copy(), inputs  # The copy is the backward launch.
        self.launch.adjoint, self.launch.adj_args, self.launch.saved = True, [], inputs
        if launch.settings.stream is not None:
            self.launch.settings = launch.settings._replace(stream=None)
        # A struct's adjoint is found by the user's own object, and a launch has copies.
        self.given = [*launch.given, *launch.args[len(launch.given) :]]
        count, width = launch.input_count, inputs.traffic.derivatives.options["block_dim"]
        parts = self.given[:count], self.given[count:]
        super().__init__([launch.kernel, launch.dim, launch.settings.max_blocks, *parts, launch.device, width, {}])

    @property
    def passes_gradient(self) -> bool:
        """Whether leaving it out of the backward pass can change a gradient."""
        traffic, footprints = self.inputs.traffic, self.inputs.traffic.derivatives.footprints
        gradients = traffic_of(self.launch).gradients
        holds_gradient = any(held.requires_grad for held in self.inputs.held)
        reads = holds_gradient or not gradients.isdisjoint(traffic.reads.keys() | self.inputs.replaced)
        return reads and (not gradients.isdisjoint(traffic.writes) or footprints.writes_indirectly)

    def backward(self) -> None:
        if self.launch.kernel.option("enable_backward"):
            self.launch.launch()
        elif self.passes_gradient:
            log.warn(
                f"the gradient leaves out kernel '{self.inputs.key}' (launch {self.inputs.number} on the tape), "
                "because it has enable_backward=False. If that is intended, launch it with record_tape=False"
            )
