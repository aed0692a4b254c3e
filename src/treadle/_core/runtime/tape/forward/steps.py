"""The steps of a tape as they ran, and the arrays with a gradient that each reads and writes."""

from __future__ import annotations

import functools
import operator
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from treadle._core.passes.autodiff import INDIRECT
from treadle._core.runtime.arrays import handles
from treadle._core.runtime.arrays.dense import array
from treadle._core.runtime.launch.adjoint.reachable import plain
from treadle._core.runtime.tape.conditions import RecordedCondition
from treadle._core.runtime.tape.copies import RecordedCopy, RecordedFill, unlisted, window
from treadle._core.runtime.tape.forward.shadows import Shadows, whole_of
from treadle._core.runtime.tape.history import History
from treadle._core.runtime.tape.launches import HeldInputs, Inputs, RecordedLaunch
from treadle._core.settings import scopes
from treadle._core.types import layout


class LaunchStep:
    def __init__(self, inputs: Inputs, history: History, blocks_gradient: bool = False) -> None:
        """`blocks_gradient`: it would pass one on, but has `enable_backward=False`."""
        self.inputs, self.history, self.blocks_gradient = inputs, history, blocks_gradient
        self.traffic = traffic = inputs.regraded()
        footprints = traffic.derivatives.footprints
        self.graded: dict[str, list[array]] = {}  # by name; `INDIRECT` may have several
        self.fixed: dict[str, array] = {}  # the arguments of floats that have no gradient
        for name in traffic.reads.keys() | traffic.writes.keys():
            if name == INDIRECT:
                self.graded[name] = [held for held in traffic.held if held.requires_grad and held.size]
            elif name in traffic.gradients and (name in footprints.floats or footprints.has_snippets):
                self.graded[name] = [plain(inputs.arrays[name])]
            elif name in footprints.floats and not isinstance(inputs, HeldInputs):
                self.fixed[name] = plain(inputs.arrays[name])
        self.reads, self.writes = (
            [held for name in names for held in self.graded.get(name, ())] for names in (traffic.reads, traffic.writes)
        )


class CopyStep:
    """Or a fill, which has no source."""

    def __init__(self, step: RecordedFill, history: History) -> None:
        self.step, self.history = step, history
        self.dest, self.src = window(step.dest, step.offset, step.count), None
        if isinstance(step, RecordedCopy) and step.src.requires_grad:
            is_alike = layout.scalar_type_of(step.dest._element) is layout.scalar_type_of(step.src._element)
            self.src = window(step.src, step.src_offset, step.count) if is_alike else None
        self.reads: list[array] = [] if self.src is None else [step.src]  # type: ignore[attr-defined]
        self.writes = [step.dest]


Step = LaunchStep | CopyStep


def _steps_of(recorded: Sequence[Any], history: History) -> Iterator[Step]:
    for step in map(unlisted, recorded):
        if isinstance(step, RecordedLaunch):
            yield LaunchStep(step.inputs, history, not step[0].option("enable_backward") and step.passes_gradient)
        elif isinstance(step, RecordedFill):
            copy = CopyStep(step, history) if step.dest.requires_grad and step.count else None
            yield from [copy] if copy and (copy.src is not None or step.replaces(history)) else ()
        elif isinstance(step, RecordedCondition):
            yield from _steps_taken(step, history)
        elif isinstance(held := getattr(step, "__self__", None), HeldInputs):
            yield LaunchStep(held, history)
        else:
            name = getattr(step, "__name__", repr(step))
            raise RuntimeError(
                f"this tape has a step that only a backward pass can take: '{name}', a function for record_func or "
                "another tape's backward(). Do that work in a kernel, where @wp.func_grad serves both modes"
            )


def _steps_taken(condition: RecordedCondition, history: History) -> Iterator[Step]:
    if condition.trips is None:
        position = 0 if condition.chosen.numpy().any() else 1
        for body in condition.bodies[position : position + 1]:
            yield from _steps_of(body, history)
    elif condition.trips.tape is not None:
        yield from _steps_of(condition.trips.tape.launches, condition.trips.tape._history)
    elif condition.has_gradients:
        raise RuntimeError("the tape does not have the trips of a capture_while. Launch the graph inside the tape")


def gradient_of(held: array) -> array:
    assert held.grad is not None
    return held.grad


def _state(history: History) -> tuple[int, int, int]:
    """It changes when an array gets or loses a gradient, with `enable_backward`, and when the launches run again."""
    return handles.gradient_changes, scopes.version, history.reruns


class Groups(NamedTuple):
    """Those of the arrays of one step. See `Shadows`."""

    read: list[int]
    written: list[int]
    by_name: dict[str, set[int]]


class Steps:
    def __init__(self, recorded: Sequence[Any], history: History, others: Sequence[array] = ()) -> None:
        """`others` are arrays with a gradient that may have tangents even if no step uses them."""
        self.history, self.all = history, list(_steps_of(recorded, history))
        self.launches = [step for step in self.all if isinstance(step, LaunchStep)]
        used = [held for step in self.all for held in (*step.reads, *step.writes)]
        given = (plain(step.inputs.arrays[name]) for step in self.launches for name in step.traffic.gradients)
        self.arrays = list(dict.fromkeys([*used, *given, *others]))
        self.written = list(dict.fromkeys(held for step in self.all for held in step.writes))
        self.indirect = list(dict.fromkeys(held for step in self.launches for held in step.graded.get(INDIRECT, ())))
        self.gradients = list(dict.fromkeys(whole_of(gradient_of(held)) for held in self.arrays))
        self.layout = Shadows(self.gradients)
        self.written_groups = set(map(self.group, self.written))
        self.groups = {step: self._groups_of(step) for step in self.all}
        self._recorded, self._state = list(recorded), _state(history)

    def _groups_of(self, step: Step) -> Groups:
        named = step.graded.items() if isinstance(step, LaunchStep) else ()
        by_name = {name: set(map(self.group, arrays)) for name, arrays in named}
        return Groups(list(map(self.group, step.reads)), list(map(self.group, step.writes)), by_name)

    def are_still(self, recorded: Sequence[Any], history: History) -> bool:
        """Whether making them again would give the same. Each replay of a graph may take other branches."""
        is_same = history is self.history and len(recorded) == len(self._recorded) and self._state == _state(history)
        return is_same and not history.has_conditions and all(map(operator.is_, recorded, self._recorded))

    def group(self, held: array) -> int:
        """Of one of its arrays."""
        return self.layout.group(gradient_of(held)._ptr)

    @functools.cached_property
    def inputs(self) -> list[array]:
        """The arrays that are read before any step has written to their memory."""
        found, written = dict[array, None](), set[int]()
        for step in self.all:
            found.update({held: None for held in step.reads if self.group(held) not in written})
            written.update(map(self.group, step.writes))
        return list(found)
