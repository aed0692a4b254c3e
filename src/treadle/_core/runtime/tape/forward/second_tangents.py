"""Forward mode over forward mode: how the tangents of a tape change along a second direction."""

from __future__ import annotations

from collections.abc import Mapping

from treadle._core.passes.autodiff import INDIRECT
from treadle._core.passes.autodiff.forward.accesses import TANGENT_SUFFIX
from treadle._core.passes.autodiff.forward.kernels import FIRST_SUFFIX, second_tangent_pass
from treadle._core.runtime.arrays.dense import array
from treadle._core.runtime.launch.adjoint.snapshots import Snapshot
from treadle._core.runtime.tape.forward.curvature import DualArguments
from treadle._core.runtime.tape.forward.steps import CopyStep, LaunchStep, Step, Steps
from treadle._core.runtime.tape.forward.tangents import TangentSweep, derive, run_pass


class SecondTangentSweep(TangentSweep):
    """Its own shadows have the first tangents, and those of `second` their derivatives along `direction`."""

    def __init__(self, steps: Steps, direction: Mapping[array, array]) -> None:
        super().__init__(steps)
        self.outputs = []  # Arrays without a gradient get no tangents.
        self._along, self.second = TangentSweep(steps, is_reversed=True), TangentSweep(steps)
        self._along.seed(direction)
        self.second.varied = self.varied

    def take(self, step: Step) -> None:
        self._along.take(step)
        super().take(step)
        if isinstance(step, CopyStep):
            self.second.take(step)
        self._along.overwritten.pop(step, None)

    def _run(self, step: LaunchStep, names: frozenset[str], ends: Mapping[str, array]) -> None:
        along, inputs = self._along, step.inputs
        if INDIRECT in names | along.names[step]:
            raise NotImplementedError(
                f"forward mode cannot be taken twice through {inputs.describe(INDIRECT)}. Take it once, over "
                "reverse mode, as in jacfwd(jacrev(f))"
            )
        made = derive(step, second_tangent_pass, step.traffic.request(names), (), along.names[step])
        own = {name + FIRST_SUFFIX: address for name, address in self.addresses(step, names).items()}
        own |= {name + FIRST_SUFFIX + TANGENT_SUFFIX: at for name, at in self.second.addresses(step, names).items()}
        before = along.overwritten.get(step, {})
        after = [Snapshot(area, inputs.device) for area in before if made.recorder]  # That turns them back.
        arguments = DualArguments(step, made, before, along.addresses(step, along.names[step]), own, None)
        run_pass(step, step.traffic, made, arguments.complete, self)
        for snapshot in after:
            snapshot.restore()
