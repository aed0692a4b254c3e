"""One backward pass over the steps of a tape."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import treadle as wp
from treadle._core.runtime.arrays.dense import array
from treadle._core.runtime.devices.cpu_device import CPU
from treadle._core.runtime.launch.adjoint.reachable import held_arrays, plain
from treadle._core.runtime.launch.adjoint.retention import PutBack
from treadle._core.runtime.tape.conditions import RecordedCondition, Trips
from treadle._core.runtime.tape.copies import RecordedFill, unlisted
from treadle._core.runtime.tape.history import History
from treadle._core.runtime.tape.launches import RecordedLaunch
from treadle._core.types.structs import StructInstance

_STEPS = (RecordedLaunch, RecordedFill)


class Reversal:
    def __init__(self, history: History, gradients: dict[Any, Any], track: Callable[[Any], Any]) -> None:
        """`track` enters an array or a struct in `gradients`."""
        self._history, self._gradients, self._track = history, gradients, track
        self._tables: set[int] = set()  # of the arrays of structs whose arrays have been tracked

    def run(self, steps: Sequence[Any]) -> None:
        if put_back := self.run_unfinished(steps):
            put_back()

    def run_unfinished(self, steps: Sequence[Any]) -> PutBack | None:
        """Gives what is left to do once all earlier work has been reversed too."""
        postponed: list[PutBack] = []
        self._reverse(steps, postponed)
        return functools.partial(_put_back, postponed) if postponed else None

    def _reverse(self, steps: Sequence[Any], postponed: list[PutBack]) -> None:
        history = self._history
        outer, history.postponed = history.postponed, postponed
        try:
            for step in map(unlisted, reversed(steps)):
                if isinstance(step, _STEPS):
                    self._meet(step)
                    step.backward(history)
                elif not isinstance(step, RecordedCondition):
                    step()
                elif step.trips is None:
                    self._reverse_branches(step)
                elif step.has_gradients:
                    self._reverse_loop(step, step.trips)
        finally:
            history.postponed = outer

    def _meet(self, step: Any) -> None:
        if isinstance(step, RecordedLaunch):
            for held in step.inputs.arrays.values():
                if type(held) is not array:
                    self._track(held)
                    held = plain(held)
                elif held._grad is not None:
                    self._gradients[held] = held._grad
                if held._referenced and id(held._referenced) not in self._tables:
                    self._tables.add(id(held._referenced))
                    for inner in held_arrays([held]):
                        self._track(inner)
            for value in (*step[3], *step[4]):
                if isinstance(value, StructInstance):
                    self._track(value)
        elif isinstance(step, RecordedFill):
            self._track(step.dest)
            self._track(getattr(step, "src", None))

    def _reverse_branches(self, step: RecordedCondition) -> None:
        parts: list[list[PutBack]] = [[] for _ in step.bodies]
        branches = (functools.partial(self._reverse, *pair) for pair in zip(step.bodies, parts, strict=True))
        wp.capture_if(step.chosen, *branches)
        if any(parts):
            self._history.postpone(
                lambda: wp.capture_if(step.chosen, *(functools.partial(_put_back, part) for part in parts))
            )

    def _reverse_loop(self, step: RecordedCondition, trips: Trips) -> None:
        if not step.device.is_cpu:
            raise RuntimeError(
                "on a GPU, a gradient cannot pass a capture_while in a capture, since a graph has no room for the "
                "values of each trip. Launch the graph inside the tape instead, or use a fixed number of trips"
            )
        for inner in step.walk():
            self._meet(unlisted(inner))
        postponed: list[PutBack] = []

        def reverse() -> None:
            if trips.tape is None:
                raise RuntimeError(
                    "the gradient needs the trips of a capture_while, which only a launch of its graph outside any "
                    "other tape records. Launch the graph before backward()"
                )
            postponed.clear()
            Reversal(trips.tape._history, {}, lambda held: None)._reverse(trips.tape.launches, postponed)

        CPU.call(reverse)
        self._history.postpone(lambda: CPU.call(functools.partial(_put_back, postponed)))


def _put_back(postponed: Sequence[PutBack]) -> None:
    """The earliest value's gradient goes first, and so wins."""
    for put_back in reversed(postponed):
        put_back()
