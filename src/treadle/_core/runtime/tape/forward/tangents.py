"""The sweep that takes tangents through a tape, from its first step to its last.

It writes only to shadows. The values of the arrays come from where the tape has kept them for its backward pass.
"""

from __future__ import annotations

import collections
import contextlib
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from treadle._core.errors import WarpCodegenError
from treadle._core.passes.autodiff import INDIRECT, Backward, Request
from treadle._core.passes.autodiff.forward.accesses import TANGENT_SUFFIX
from treadle._core.passes.autodiff.forward.kernels import TABLE, tangent_pass
from treadle._core.runtime.arrays import copying
from treadle._core.runtime.arrays.dense import array
from treadle._core.runtime.devices.device import Device
from treadle._core.runtime.launch.adjoint import doubts
from treadle._core.runtime.launch.adjoint.areas import Area, neighbourhoods
from treadle._core.runtime.launch.adjoint.backward import launch_pass
from treadle._core.runtime.launch.adjoint.packing import Block
from treadle._core.runtime.launch.adjoint.reachable import allocation
from treadle._core.runtime.launch.adjoint.snapshots import Snapshot
from treadle._core.runtime.launch.adjoint.traffic import POINTER, Traffic
from treadle._core.runtime.launch.launches import Launch
from treadle._core.runtime.tape.forward.shadows import Shadows
from treadle._core.runtime.tape.forward.steps import CopyStep, LaunchStep, Step, Steps, gradient_of
from treadle._core.runtime.tape.gaps import check_gaps
from treadle._core.runtime.tape.launches import LostValuesError
from treadle._core.types import scalars


class Table:
    """`TABLE`, for the `arrays`. Given the shadows with the tangents of their gradients, it has those too."""

    def __init__(self, arrays: Sequence[array], tangents: Shadows, products: Shadows | None = None) -> None:
        self._arrays, self._tangents, self._products = arrays, tangents, products
        self._on_device: dict[Device, array] = {}

    def _entries(self) -> Iterator[tuple[array, int]]:
        for held in self._arrays:
            yield held, self._tangents.address(gradient := gradient_of(held))
            if self._products is not None:
                yield gradient, self._products.address(gradient)

    def on(self, device: Device) -> array:
        if device not in self._on_device:
            shifts = {Area.of_array(held): address - (held._ptr or 0) for held, address in self._entries()}
            rows = [(0, 0, 0), *((*Area.around(group)[:2], shifts[group[0]]) for group in neighbourhoods(shifts))]
            self._on_device[device] = array(np.array(rows, np.int64), scalars.int64, device=device)
        return self._on_device[device]


def derive(
    step: LaunchStep, make: Callable[..., Backward], request: Request, kept: Collection[str], *more: Any
) -> Backward:
    """A pass for the launch. `kept` names the outputs that count though no later step reads them."""
    derivatives, history = step.traffic.derivatives, step.history
    made = derivatives.derived(make, request, *more)
    if not made.may_refuse:
        return made
    outputs = step.traffic.writes.items()
    unread = {name for name, areas in outputs if not history.is_read_from(areas, step.inputs.number)}
    return derivatives.derived(make, request._replace(unread=frozenset(unread.difference(kept))), *more)


class TangentSweep:
    def __init__(self, steps: Steps, is_final: bool = True, is_reversed: bool = False) -> None:
        """`is_final`: the tangents are wanted as the tape leaves them. `is_reversed`: a backward pass will follow."""
        self.steps, self._is_final, self._is_reversed = steps, is_final, is_reversed
        self.shadows = steps.layout.blank()
        self.varied: set[int] = set()  # groups
        self.names: dict[LaunchStep, frozenset[str]] = {}  # of the arrays that had a tangent
        self.overwritten: dict[Step, dict[Area, Snapshot]] = {}  # tangents, for the backward pass to put back
        self.gaps: dict[int, str] = {}  # for groups that would vary but for an array without a gradient: its name
        self._fixed: dict[int, str] = {}  # such arrays, by allocation
        self._table = Table(steps.indirect, self.shadows)
        # An array without a gradient passes no tangent on, but one that is only written can be given its own.
        outputs = (held for step in steps.launches for name, held in step.fixed.items() if name in step.traffic.writes)
        self.outputs = [] if is_reversed else list(dict.fromkeys(outputs))
        self.ends = Shadows(self.outputs)
        self._ends_since: dict[int, int] = {}  # by allocation, the first step that gave it a tangent
        self._unknown: set[int] = set()  # allocations

    def seed(self, tangents: Mapping[array, array]) -> None:
        """For each gradient that has a shadow, the tangent of its array."""
        counts = collections.Counter(self.shadows.group(gradient._ptr) for gradient in tangents)
        for gradient, tangent in tangents.items():
            group = self.shadows.group(gradient._ptr)
            is_alike = tangent.device is gradient.device and tangent.is_contiguous and gradient.is_contiguous
            is_only_read = counts[group] == 1 and group not in self.steps.written_groups and not self.steps.indirect
            if is_alike and is_only_read and self.shadows.is_all_of_group(gradient):
                self.shadows.adopt(gradient, tangent)
            else:
                copying.transfer(self.shadows.view(gradient), tangent)
            self.varied.add(group)

    def run(self) -> None:
        for step in self.steps.all:
            self.take(step)

    def take(self, step: Step) -> None:
        self._copy(step) if isinstance(step, CopyStep) else self._launch(step)

    def _spread(self, step: Step, gap: str | None = None) -> bool:
        """Whether it reads a tangent. `gap` names an array without a gradient that it reads in the place of one."""
        read, written, _ = self.steps.groups[step]
        if not self.varied.isdisjoint(read):
            self.varied.update(written)
            return True
        if gap := gap or next((self.gaps[group] for group in read if group in self.gaps), None):
            self.gaps = dict.fromkeys(written, gap) | self.gaps
        return False

    def _keep(self, step: Step, gradients: Sequence[Area], device: Device) -> None:
        areas = map(self.shadows.area, gradients)
        self.overwritten.setdefault(step, {}).update({area: Snapshot(area, device) for area in areas})

    def _copy(self, step: CopyStep) -> None:
        has_tangent, dest = self._spread(step), gradient_of(step.dest)
        if self.steps.group(step.dest) not in self.varied:
            return
        if self._is_reversed and step.step.replaces(step.history):
            self._keep(step, [Area.of_array(dest)], dest.device)
        target = self.shadows.view(dest)
        if has_tangent and step.src is not None:
            copying.transfer(target, self.shadows.view(gradient_of(step.src)))
        else:
            target.device.fill(target.span(), bytes(target._element_size))

    def _launch(self, step: LaunchStep) -> None:
        traffic, number = step.traffic, step.inputs.number
        read = (self._fixed.get(allocation(held)) for name, held in step.fixed.items() if name in traffic.reads)
        gap = next(filter(None, read), None)
        has_tangent = self._spread(step, gap)
        by_name = self.steps.groups[step].by_name
        names = frozenset([name for name, groups in by_name.items() if not self.varied.isdisjoint(groups)])
        self.names[step], written = names, names & traffic.writes.keys()
        ends = self._note_ends(step, has_tangent, gap)
        for name in written if self._is_reversed else ():
            if traffic.overlaps or step.history.was_used(traffic.writes[name], number):
                self._keep(step, traffic.gradient_areas(name), step.inputs.device)
        is_seen = self._is_final or step.history.has_conditions or step.history is not self.steps.history
        if not (is_seen or any(step.history.is_read_from(traffic.writes[name], number) for name in written)):
            return
        if ends:
            with contextlib.suppress(WarpCodegenError, LostValuesError):  # Like a gradient, it can do without them.
                return self._run(step, names, ends)
            self._unknown.update(map(allocation, ends.values()))
        if written:
            self._run(step, names, {})

    def _note_ends(self, step: LaunchStep, has_tangent: bool, gap: str | None) -> dict[str, array]:
        """The outputs without a gradient whose tangents it has to write."""
        ends, traffic, number = {}, step.traffic, step.inputs.number
        for name in step.fixed.keys() & traffic.writes.keys():
            key = allocation(step.fixed[name])
            if has_tangent or gap:
                self._fixed.setdefault(key, gap if gap and not has_tangent else step.inputs.describe(name))
            is_updated = any(name == written for _, written in traffic.overlaps)
            if key in self._fixed and (is_updated or (gap and not has_tangent)):
                self._unknown.add(key)
            elif key in self._fixed and self.outputs:
                ends[name] = step.fixed[name]
                if self._ends_since.setdefault(key, number) < step.history.resumed_at(number):
                    self._unknown.add(key)  # No tape sees what happens to it between two `with` blocks.
        return ends

    def _run(self, step: LaunchStep, names: frozenset[str], ends: Mapping[str, array]) -> None:
        inputs, addresses = step.inputs, self.addresses(step, names)
        addresses |= {name: self.ends.address(held) for name, held in ends.items()}
        traffic = step.traffic.with_gradients((name, POINTER.pack(addresses[name])) for name in ends)
        made = derive(step, tangent_pass, traffic.request(names.union(ends)), ())

        def complete(block: Block) -> None:
            for name, address in addresses.items():
                block.set_address(name + TANGENT_SUFFIX, address)
            if INDIRECT in names:
                block.set_array(TABLE, self._table.on(inputs.device))

        run_pass(step, traffic, made, complete, self)

    def addresses(self, step: LaunchStep, names: Collection[str]) -> dict[str, int]:
        return {name: self.shadows.address(gradient_of(step.graded[name][0])) for name in names if name != INDIRECT}

    def require_no_gap(self, outputs: Sequence[array]) -> None:
        """Raise if none of them has a tangent, because an array on the way has no gradient."""
        groups, history = list(map(self.steps.group, outputs)), self.steps.history
        if not self.varied.isdisjoint(groups):
            return
        for gap in filter(None, map(self.gaps.get, groups)):
            raise RuntimeError(
                f"no tangent can reach this array, because {gap} has no gradient. Make that array with "
                "requires_grad=True"
            )
        if history.has_gap and not history.has_conditions:  # A copy to such an array is no step.
            check_gaps(history.work, outputs)

    def knows_output(self, held: array) -> bool:
        """Whether an array without a gradient has got its tangent."""
        key, history = allocation(held), self.steps.history
        is_replaced = history.replaced_at.get(key, -1) > self._ends_since.get(key, history.count)
        is_unknown = is_replaced or key in self._unknown or key in history.copied_to
        return self.ends.find(held) is not None and not is_unknown


def run_pass(step: LaunchStep, traffic: Traffic, made: Backward, complete: Callable[[Block], None], owner: Any) -> None:
    """`owner` has the shadows."""
    inputs = step.inputs
    after = inputs.after(made)
    doubts.settle(made.doubts, traffic, inputs.probe)
    if made.kernel.function.body.nodes:
        launch_pass(Launch.reversing(inputs), traffic, made, inputs, after, [owner], complete)
