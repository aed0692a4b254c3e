"""Forward mode over the backward pass: runs that on gradients of its own, and keeps their tangents.

It follows a `TangentSweep`, and on the way back gives the tangents of the arrays their earlier values again.
"""

from __future__ import annotations

import contextlib
import copy
from collections.abc import Collection, Iterator, Mapping

from treadle._core.passes.autodiff import INDIRECT, JOURNAL, SAVED_SUFFIX, Backward
from treadle._core.passes.autodiff.forward.accesses import TANGENT_SUFFIX
from treadle._core.passes.autodiff.forward.kernels import TABLE, second_order_pass
from treadle._core.passes.autodiff.memory import GRADIENT_SUFFIX
from treadle._core.runtime.arrays import copying
from treadle._core.runtime.arrays.dense import array
from treadle._core.runtime.launch.adjoint.areas import Area
from treadle._core.runtime.launch.adjoint.doubts import refuse_if_reached
from treadle._core.runtime.launch.adjoint.packing import Block
from treadle._core.runtime.launch.adjoint.snapshots import Snapshot
from treadle._core.runtime.launch.adjoint.traffic import POINTER
from treadle._core.runtime.tape.copies import RecordedCopy
from treadle._core.runtime.tape.forward.shadows import Shadows, copy_of, with_gradient
from treadle._core.runtime.tape.forward.steps import CopyStep, LaunchStep, gradient_of
from treadle._core.runtime.tape.forward.tangents import Table, TangentSweep, derive, run_pass


class CurvatureSweep:
    def __init__(self, tangents: TangentSweep) -> None:
        self.tangents, self.steps = tangents, tangents.steps
        self.gradients, self.products = self.steps.layout.blank(), self.steps.layout.blank()
        self.table = Table(self.steps.indirect, tangents.shadows, self.products)

    def run(self, seeds: Mapping[array, array]) -> Shadows:
        """`seeds` has what some gradients start with. Gives the tangents of all gradients."""
        seeded = {self.gradients.group(gradient._ptr) for gradient in seeds}
        if self.steps.indirect:  # A seed may be one of the gradients that are borrowed.
            seeds = {gradient: copy_of(seed) for gradient, seed in seeds.items()}
        with self._borrowing():
            for gradient, seed in seeds.items():
                copying.transfer(self.gradients.view(gradient), seed)
            for step in reversed(self.steps.all):
                self._copy(step) if isinstance(step, CopyStep) else self._launch(step, seeded)
                for snapshot in self.tangents.overwritten.pop(step, {}).values():
                    snapshot.restore()
        return self.products

    @contextlib.contextmanager
    def _borrowing(self) -> Iterator[None]:
        """Meshes and structs point to the gradients of their arrays, so those have to serve. They are put back."""
        groups = set(map(self.steps.group, self.steps.indirect))
        borrowed = [each for each in self.steps.gradients if self.gradients.group(each._ptr) in groups]
        snapshots = [Snapshot(Area.of_array(each), each.device) for each in borrowed]
        try:
            for each in borrowed:
                self.gradients.adopt(each, each)
                each.device.fill(each.span(), bytes(each._element_size))
            yield
        finally:
            for snapshot in snapshots:
                snapshot.restore()

    def _copy(self, step: CopyStep) -> None:
        for shadows in (self.gradients, self.products):
            twin = copy.copy(step.step)
            twin.dest = with_gradient(twin.dest, shadows.view(gradient_of(twin.dest)))
            if isinstance(twin, RecordedCopy):
                twin.src = with_gradient(twin.src, None if step.src is None else shadows.view(gradient_of(twin.src)))
            twin.backward(step.history)

    def _launch(self, step: LaunchStep, seeded: Collection[int]) -> None:
        inputs, traffic = step.inputs, step.traffic
        outputs = [name for name in step.graded if name in traffic.writes and step.graded[name]]
        if step.blocks_gradient:
            areas = [area for name in outputs for area in traffic.gradient_areas(name)]
            refuse_if_reached(
                [shadows.area(area) for area in areas for shadows in (self.gradients, self.products)],
                inputs.device,
                inputs.without_backward_pass(),
            )
        if step.blocks_gradient or not outputs:
            return
        direct = {name: gradient_of(arrays[0]) for name, arrays in step.graded.items() if name != INDIRECT}
        traffic = traffic.with_gradients(
            (name, POINTER.pack(self.gradients.address(direct[name]) if name in direct else 0))
            for name in traffic.gradients
        )
        names = self.tangents.names[step] | ({INDIRECT} if step.graded.get(INDIRECT) else set())
        groups = self.steps.groups[step].by_name
        kept = [name for name in outputs if not groups[name].isdisjoint(seeded)]
        inputs_only = frozenset([name for name in direct if groups[name].isdisjoint(self.steps.written_groups)])
        made = derive(step, second_order_pass, traffic.request(traffic.gradients), kept, names, inputs_only)
        addresses = self.tangents.addresses(step, names)
        products = {name + GRADIENT_SUFFIX: self.products.address(gradient) for name, gradient in direct.items()}
        before = self.tangents.overwritten.get(step, {})
        table = self.table if step.graded.get(INDIRECT) else None
        run_pass(step, traffic, made, DualArguments(step, made, before, addresses, products, table).complete, self)


class DualArguments:
    """Gives one pass of the second order and its recorder the tangents, as old as the values that those read."""

    def __init__(
        self,
        step: LaunchStep,
        made: Backward,
        before: Mapping[Area, Snapshot],
        tangents: dict[str, int],
        products: dict[str, int],
        table: Table | None,
    ) -> None:
        """`before` has the tangents that the launch overwrote. `products` are the addresses that the pass writes to."""
        self.step, self.made, self.before = step, made, before
        self.tangents, self.products, self.table = tangents, products, table
        self.journal: array | None = None

    def complete(self, block: Block) -> None:
        addresses = dict(self.tangents)
        if block.kernel is self.made.kernel:
            addresses |= self.products | self._of_saved_arrays()
        else:  # The recorder makes the launch's writes again.
            self._turn_back()
            journal = block.arrays[JOURNAL]
            self.journal = array(None, journal.dtype, journal.shape, device=journal.device)
        if self.journal is not None:
            addresses[JOURNAL] = self.journal._ptr or 0
        for name, address in addresses.items():
            block.set_address(name + TANGENT_SUFFIX, address, self.journal)
        if self.table is not None:
            block.set_array(TABLE, self.table.on(self.step.inputs.device))

    def _turn_back(self) -> None:
        for snapshot in self.before.values():
            snapshot.restore()

    def _of_saved_arrays(self) -> dict[str, int]:
        early = self.made.reads_before & self.tangents.keys()
        addresses = {name + SAVED_SUFFIX: self._stand_in(name, self.before) for name in early}
        if INDIRECT in self.made.reads_before:  # That is read where it lies.
            overwritten = (
                {read for read, _ in self.step.traffic.overlaps} & self.made.reads_after & self.tangents.keys()
            )
            addresses |= {name: self._stand_in(name, {}) for name in overwritten}
            self._turn_back()
        return addresses

    def _stand_in(self, name: str, snapshots: Mapping[Area, Snapshot]) -> int:
        """A copy of the tangents that the launch reads of an array, with the snapshots laid over it."""
        inputs, (held,) = self.step.inputs, self.step.graded[name]
        read = [area.moved(self.tangents[name] - (held._ptr or 0)) for area in self.step.traffic.reads[name]]
        parts = [*read, *(area for area in snapshots if area not in read and any(map(area.overlaps, read)))]
        parts.sort(key=snapshots.__contains__)
        return self.tangents[name] + inputs.scratch.lay_out(Area.around(parts), parts, snapshots, held.device)[0]
