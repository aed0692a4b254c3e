"""Lets a tape follow a program that records it once, and then runs the same launches again for each `backward`."""

from __future__ import annotations

import weakref
from collections.abc import Collection, Sequence
from typing import TYPE_CHECKING, Any

from treadle._core.runtime import observers
from treadle._core.runtime.launch.adjoint.traffic import Traffic
from treadle._core.runtime.tape.history import History
from treadle._core.runtime.tape.launches import Inputs, RecordedLaunch
from treadle._core.runtime.tape.versions import Captured
from treadle._core.runtime.tape.watch import watch

if TYPE_CHECKING:
    from treadle._core.runtime.launch.launches import Launch


class Rerun:
    """Once all of `steps` have run again, in order and on no tape, they stand for that run."""

    def __init__(self, steps: Sequence[RecordedLaunch], history: History) -> None:
        self._steps, self._history = steps, history
        self._done: list[Inputs] = []
        self._graphs: weakref.WeakKeyDictionary[Captured, bool] = weakref.WeakKeyDictionary()
        self._is_outrun = False
        watch.expect(self._identity(0), self)

    def _identity(self, position: int) -> Any:
        return self._steps[position].inputs.regraded().identity

    def takes(self, launch: Launch, traffic: Traffic) -> bool:
        """If so, `advance` follows the launch."""
        if observers.trials:
            return False
        if traffic.identity != self._identity(len(self._done)):
            if traffic.identity != self._identity(0):
                return False
            self._done.clear()
        self._latest = Inputs(launch, traffic, self._history, self._steps[len(self._done)].inputs.number)
        return True

    def advance(self) -> None:
        self._latest.finish(self._history)
        self._done.append(self._latest)
        if len(self._done) == len(self._steps):
            for step, inputs in zip(self._steps, self._done, strict=True):
                step.inputs = inputs
            self._done, self._is_outrun = [], False
            self._history.reruns += 1
        watch.expect(self._identity(len(self._done)), self)

    def meet_graph(self, launches: Collection[Any], graph: Captured) -> None:
        if self._steps[0].inputs.capture in graph.parts or self._identity(0) not in launches:
            return
        if graph not in self._graphs:
            self._graphs[graph] = all(self._identity(position) in launches for position in range(len(self._steps)))
        self._is_outrun |= self._graphs[graph]

    def check(self) -> None:
        if self._is_outrun:
            raise RuntimeError(
                "a graph has run this tape's launches again, and the tape cannot follow that. Record the tape inside "
                "the capture, so that each replay records it anew"
            )
