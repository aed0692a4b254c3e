"""A launch on a tape, and the values that its backward pass needs."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Collection
from typing import Any

from treadle._core.passes.autodiff import INDIRECT, Backward
from treadle._core.runtime.arrays import handles
from treadle._core.runtime.launch.adjoint.areas import Area
from treadle._core.runtime.launch.adjoint.doubts import Probe, refuse_if_reached
from treadle._core.runtime.launch.adjoint.packing import Saved, Snapshots, needed_from_before
from treadle._core.runtime.launch.adjoint.reachable import plain, update_gradients
from treadle._core.runtime.launch.adjoint.snapshots import Snapshot, is_zero
from treadle._core.runtime.launch.adjoint.traffic import NULL, Traffic
from treadle._core.runtime.launch.launches import Launch, copied_arguments
from treadle._core.runtime.tape.history import History
from treadle._core.runtime.tape.versions import Captured, Version, versions
from treadle._core.runtime.tape.watch import save_for_launch
from treadle._core.settings.scopes import global_values


class LostValuesError(RuntimeError):
    """A pass needs values that the tape did not save."""


class Inputs(Saved):
    """The fate of the memory that a recorded launch read. Make it just before the launch runs, and then `finish` it."""

    def __init__(self, launch: Launch, traffic: Traffic, history: History, number: int) -> None:
        """`number` is its position on the tape."""
        super().__init__(launch, traffic, history.scratch)
        self.number, self.capture = number, Captured.now(launch.device)
        # All that `Launch.reversing` needs. A copy of the launch would be more objects for the garbage collector.
        self.args, self.build, settings = copied_arguments(launch.args), launch.compiled, launch.settings
        self.settings = settings if settings.stream is None else settings._replace(stream=None)
        self._handles = launch._handles
        self.build.read_for_gradients()
        self.versions: dict[Area, Version] = {}
        self._history = weakref.ref(history)
        if traffic.held and handles.gradient_changes:
            for holder in (*map(plain, self.arrays.values()), *traffic.held):
                update_gradients(holder)
        if overwritten := save_for_launch(launch, traffic):
            history.note_overwriting(overwritten)
        backward = traffic.forecast.backward if traffic.overlaps and traffic.forecast else None
        if backward is not None:
            made = {each.area: each.snapshot for each in overwritten if each.capture is self.capture}
            areas = {area for name in needed_from_before(backward) for area in traffic.reads.get(name, ())}
            stream = launch.settings.stream
            self.before = {area: made.get(area) or Snapshot(area, self.device, stream) for area in areas}
            history.has_overwritten |= bool(areas)
            self.probe = Probe(backward.doubts, traffic) if backward.doubts else None

    def finish(self, history: History) -> None:
        """Watch what it has read. What others can write unseen is saved at once."""
        traffic, forecast = self.traffic, self.traffic.forecast
        lent: list[Area] = []
        distrusts_all = global_values["verify_autograd_array_access"]
        if self.probe is not None:
            self.probe.finish()
        for name, areas in traffic.reads.items():
            holders: Any = traffic.held if name == INDIRECT else self.arrays[name]
            for area in areas:
                version = self.versions[area] = versions.read(area, self.device, holders, self.capture)
                version.reader = history.name
                if forecast is not None and version.uses is not (use := forecast.uses[name]):
                    version.uses += () if use[0] in version.uses else use
            for held in holders if name == INDIRECT else (holders,):
                if (distrusts_all or held._is_lent) and forecast is not None and forecast.needs(name):
                    lent += [Area.of_array(held)] if name == INDIRECT else areas
        if lent:
            versions.lend(lent, self.capture)

    def after(self, backward: Backward) -> Snapshots:
        for name in self.unsaved(backward) if self.traffic.overlaps else ():
            raise self._lost(name)
        if self.capture is not None and self.traffic.held:
            self.capture.check_tables()
        now, found = Captured.now(self.device), {}
        for name in backward.reads_after if self.versions else ():
            for area in self.traffic.reads.get(name, ()):
                version = self.versions[area]
                if version.is_lost:
                    raise self._lost(name)
                if snapshot := version.snapshot if now is None else self._in_capture(version, name, now):
                    found[area] = snapshot
                if version.spoiled_in is not None and (snapshot is None or version.is_interim):
                    self._check_spoiled(version, name, now)
        return found

    def unread(self, traffic: Traffic) -> frozenset[str]:
        history = self._history()
        if history is None or history.has_functions:
            return frozenset()
        outputs = traffic.writes.keys() & traffic.gradients
        return frozenset(
            name
            for name in outputs
            if not history.is_read_from(traffic.writes[name], self.number)
            and (self.device.is_capturing or all(is_zero(area, self.device) for area in traffic.gradient_areas(name)))
        )

    def is_first_use(self, name: str) -> bool:
        history = self._history()
        return history is None or not history.was_used(self.traffic.writes[name], self.number)

    def postpone(self, action: Callable[[], None]) -> None:
        history = self._history()
        action() if history is None else history.postpone(action)

    def _in_capture(self, version: Version, name: str, now: Captured) -> Snapshot | None:
        snapshot = None if version.is_interim else version.snapshot
        if version.capture is not now:
            now.assumed[version] = (
                snapshot,
                f"this graph has a backward pass that needs {self.describe(name)}, which has changed since that "
                "launch ran. Capture the tape's launches in the same graph as backward()",
            )
        return snapshot

    def _check_spoiled(self, version: Version, name: str, now: Captured | None) -> None:
        spoiler = version.spoiled_in
        if spoiler is not None and (spoiler is now or version.capture in spoiler.parts):
            raise RuntimeError(
                f"the gradient needs {self.describe(name)}, which a graph overwrites where the tape cannot save it. "
                "Record the tape in the capture that has the write"
            )

    def _lost(self, name: str) -> RuntimeError:
        return LostValuesError(
            f"the gradient needs {self.describe(name)}, which was overwritten and not saved, since no gradient "
            "needed it at the time. Set requires_grad=True and enable_backward=True before recording"
        )

    def without_backward_pass(self) -> str:
        return (
            f"the gradient has reached kernel '{self.key}' (launch {self.number} on the tape), which has "
            "enable_backward=False. Enable it, or to end the gradient there, launch it with record_tape=False"
        )

    def describe(self, name: str) -> str:
        what = "a mesh, grid or struct field" if name == INDIRECT else f"argument '{name}'"
        return f"{what} of kernel '{self.key}' (launch {self.number} on the tape)"


class HeldInputs(Inputs):
    """Of a launch with `record_tape=False` that replaces values which the tape has written, and ends their gradient."""

    def __init__(self, launch: Launch, traffic: Traffic, history: History, replaced: Collection[str]) -> None:
        others = [(name, NULL) for name in traffic.gradients if name not in replaced]
        super().__init__(launch, traffic.with_gradients(others), history, history.count)
        self._others = others

    @staticmethod
    def replaced(traffic: Traffic, history: History) -> set[str]:
        """An array that is updated in place passes its gradient on unchanged."""
        stored = traffic.gradients & traffic.derivatives.footprints.stored & traffic.writes.keys()
        outputs = stored.difference(written for _, written in traffic.overlaps)
        return {name for name in outputs if history.has_written(traffic.writes[name])}

    def regraded(self) -> Traffic:
        return super().regraded().with_gradients(self._others)

    def held_fixed(self) -> None:
        """Its step on the tape. A function from `record_func` may stand for the launch, and need that gradient."""
        if (history := self._history()) is not None and not history.has_functions:
            Launch.reversing(self).launch()


class RecordedLaunch(list[Any]):
    """As in Warp, it is the list `[kernel, dim, max_blocks, inputs, outputs, device, block_dim, metadata]`."""

    __slots__ = ("inputs",)

    def __init__(self, launch: Launch, inputs: Inputs) -> None:
        self.inputs = inputs
        # A struct's adjoint is found by the user's own object, and `inputs` has copies.
        given, count = list(launch.given or launch.args), launch.input_count
        width, most = inputs.build.options["block_dim"], inputs.settings.max_blocks
        self[:] = launch.kernel, launch.dim, most, given[:count], given[count:], launch.device, width, {}

    def _with_gradient(self, names: Collection[str]) -> set[str]:
        traffic = self.inputs.regraded()
        footprints, is_held = traffic.derivatives.footprints, any(held.requires_grad for held in traffic.held)
        floats = {name for name in names if name in footprints.floats or footprints.has_snippets}
        return {name for name in floats if name in traffic.gradients or (name == INDIRECT and is_held)}

    @property
    def outputs(self) -> set[str]:
        """The names of the arrays with a gradient that it writes."""
        return self._with_gradient(self.inputs.traffic.writes)

    @property
    def passes_gradient(self) -> bool:
        return bool(self.outputs and self._with_gradient(self.inputs.traffic.reads))

    def replaces(self, names: set[str], history: History) -> bool:
        """Whether it stores to elements of these arrays that earlier work on the tape has used."""
        traffic = self.inputs.traffic
        stored = names & traffic.derivatives.footprints.stored
        return history.was_used([area for name in stored for area in traffic.writes.get(name, ())], self.inputs.number)

    def backward(self, history: History) -> None:
        if self.inputs.kernel.option("enable_backward"):
            Launch.reversing(self.inputs).launch()
        elif self.passes_gradient:
            traffic = self.inputs.regraded()
            refuse_if_reached(
                [area for name in self.outputs for area in traffic.gradient_areas(name)],
                self.inputs.device,
                self.inputs.without_backward_pass(),
            )
        elif self.replaces(self.outputs, history):  # Like a fill, it only ends the flow of a gradient.
            Launch.reversing(self.inputs).launch()
