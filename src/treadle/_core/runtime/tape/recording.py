"""`wp.Tape`."""

from __future__ import annotations

import contextlib
import itertools
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Self

from treadle._core.errors import ArgumentTypeError, ArgumentValueError
from treadle._core.runtime import observers
from treadle._core.runtime.arrays.dense import array
from treadle._core.runtime.devices import recordings
from treadle._core.runtime.devices.cpu_device import CPU
from treadle._core.runtime.devices.lookup import DeviceLike
from treadle._core.runtime.launch.adjoint.areas import Area
from treadle._core.runtime.launch.adjoint.reachable import allocation, named_arrays, plain
from treadle._core.runtime.launch.adjoint.traffic import Traffic, traffic_of
from treadle._core.runtime.launch.kernels import Kernel
from treadle._core.runtime.launch.launches import Launch, launch
from treadle._core.runtime.tape import unrecorded
from treadle._core.runtime.tape.conditions import RecordedCondition, Trips
from treadle._core.runtime.tape.copies import RecordedCopy, RecordedFill, window
from treadle._core.runtime.tape.gaps import check_gaps
from treadle._core.runtime.tape.history import Copied, History, Use
from treadle._core.runtime.tape.launches import HeldInputs, Inputs, RecordedLaunch
from treadle._core.runtime.tape.reruns import Rerun
from treadle._core.runtime.tape.reversal import Reversal
from treadle._core.runtime.tape.seeds import check_seeds, seed_gradients
from treadle._core.runtime.tape.versions import Captured
from treadle._core.runtime.tape.watch import save_for_write, watch
from treadle._core.types import layout
from treadle._core.types.annotations import ArrayBase, describe_value
from treadle._core.types.structs import StructInstance, owned_copy

if TYPE_CHECKING:
    from treadle._core.runtime.tape.forward.replays import Replays
    from treadle._core.runtime.tape.forward.steps import Steps
    from treadle._core.runtime.tape.reports import TapeReport

_SECOND_ORDER = "a tape cannot record {}, which has no second derivatives; another tape's backward() has them. {}"
_clock = itertools.count()  # ticks when any tape begins to record


class Tape(observers.Observer):
    """Records the launches, copies and fills in its `with` block, and runs them backwards to get gradients.

    Before anything overwrites values that a gradient needs, the tape saves them.
    """

    takes_checkpoints = True  # If not, `wp.checkpoint` is a plain call.
    _stand_in: Tape | None = None  # records in its place, while the function of a checkpoint runs

    def __init__(self) -> None:
        self.gradients: dict[Any, Any] = {}  # for each array and struct that the backward pass has met
        self.launches: list[Any] = []  # launches as lists, and other steps as objects that reverse them
        self.scopes: list[tuple[int, str | None, dict[str, Any] | None]] = []
        self._is_on, self._scope = True, observers.thread.scope
        self._history = History()
        self._rerun: Rerun | None = None
        self._running: dict[Launch, Inputs] = {}  # from `before_launch` to `after_launch`
        self._conditions: list[RecordedCondition] = []  # whose bodies are being recorded
        self._captured: dict[Captured, list[Any]] = {}  # the steps from each capture
        self._left_out: dict[
            str, None
        ] = {}  # for `report`: kernels that were no step, although they read a gradient's array
        self._thread = 0
        self._stretches: list[
            tuple[int, int]
        ] = []  # for each `with` block, the clock and the number of steps before it
        self._with_products: Callable[[Sequence[Any]], list[Any]] | None = None  # once it has recorded a backward pass
        self._replays: Replays | None = None  # A solver asks for many products.

    @staticmethod
    def current() -> Tape | None:
        """The tape that is recording, for a function that gives its gradient through `record_func`."""
        return observers.recording_tape()

    @property
    def is_recording(self) -> bool:
        """While it is active and in its scope, unless it is busy with gradients."""
        return self._is_on and self._scope is observers.thread.scope

    @is_recording.setter
    def is_recording(self, is_on: bool) -> None:
        self._is_on = is_on

    def __enter__(self) -> Self:
        scope = observers.thread.scope
        if any(isinstance(observer, Tape) and observer._scope is scope for observer in observers.active[:]):
            raise RuntimeError("a tape is already recording, and tapes cannot be nested")
        self._thread, self._scope, self._is_on = threading.get_ident(), scope, True
        self._stretches.append((next(_clock), len(self.launches)))
        self._history.resumptions.append(self._history.count)
        observers.active.append(self)
        replaced, self._history.replaced = self._history.replaced, {}
        for by_area in replaced.values():
            self._append_replacements(by_area.values())
        return self

    def __exit__(self, *exception: object) -> None:
        if self not in observers.active:
            raise RuntimeError("this tape is not recording")
        observers.active.remove(self)
        self._running.clear()
        self._conditions.clear()
        unrecorded.note_pause(self._history)

    def take_over_from(self, other: Tape) -> None:
        """This tape is about to record in the other's place. If it is empty, its steps may be moved there later."""
        self._thread = other._thread
        if not self._history.count:
            self._history = other._history

    # Recording

    def before_launch(self, launch: Launch) -> None:
        if not self.is_recording:
            return
        if not launch.record_tape:
            self._hold(launch)
        elif not launch.adjoint:
            self._running[launch] = self._record(launch).inputs
        elif self._thread == threading.get_ident():
            raise RuntimeError(_SECOND_ORDER.format("adjoint=True", "To hold its result fixed, add record_tape=False"))

    def after_launch(self, launch: Launch) -> None:
        if inputs := self._running.pop(launch, None):
            inputs.finish(self._history)

    def _append(self, step: Any, use: Use | Traffic, capture: Captured | None) -> None:
        self.launches.append(step)
        self._history.add_step(use, capture)
        self._rerun = None
        if capture is not None:
            self._captured.setdefault(capture, []).append(step)

    def _append_replacements(self, steps: Iterable[unrecorded.Replacement]) -> None:
        for step in steps:
            self._append(step, Use(), Captured.now(step.dest.device))

    def _record(self, launch: Launch) -> RecordedLaunch:
        history, traffic = self._history, traffic_of(launch)
        if not history.work:
            watch.serve(history)
        for name in traffic.totals:
            total = plain(named_arrays(launch, launch.args)[name])
            self._append_replacements(unrecorded.replaced_terms(total, traffic.writes[name], history))
        inputs = Inputs(launch, traffic, history, history.count)
        history.work.append(inputs)
        history.has_gap |= traffic.is_gap
        if inputs.capture is not None:
            inputs.capture.taped.add(traffic.identity)
            for holder in (*map(plain, inputs.arrays.values()), *traffic.held) if traffic.held else ():
                if holder._referenced:
                    inputs.capture.note_table(holder._referenced)
                    watch.serve(inputs.capture)  # The graph may outlive the tape.
        self._append(step := RecordedLaunch(launch, inputs), traffic, inputs.capture)
        return step

    def _hold(self, launch: Launch) -> None:
        history, arrays = self._history, named_arrays(launch, launch.args)
        graded = {name for name, held in arrays.items() if held.requires_grad}
        if launch.adjoint or not (history.count or graded):
            return
        written = [name for name in launch.compiled.program.written_arrays if name in arrays]
        for name in written if history.count else ():
            self._note_replacement(plain(arrays[name]))
        may_replace = history.count and not graded.isdisjoint(written)
        if may_replace and (replaced := HeldInputs.replaced(traffic := traffic_of(launch), history)):
            inputs = self._running[launch] = HeldInputs(launch, traffic, history, replaced)
            watch.serve(history)
            history.held.append(inputs)
            self._append(inputs.held_fixed, Use(), inputs.capture)
        elif graded.difference(written) and not launch.kernel.__module__.startswith("treadle."):
            self._left_out[launch.kernel.key] = None

    def before_copy(self, dest: array, src: array, dest_offset: int, src_offset: int, count: int) -> bool:
        if not self.is_recording:
            return False
        target, source = window(dest, dest_offset, count), window(src, src_offset, count)
        history, capture = self._history, Captured.now(dest.device)
        history.note_overwriting(save_for_write(target))
        self._note_replacement(dest)
        step = RecordedCopy(dest, src, dest_offset, src_offset, count, history.count)
        if dest.requires_grad and (src.requires_grad or step.replaces(history)):
            used = [Area.of_array(target), Area.of_array(source)]
            self._append(step.listed(history), Use(used, used[:1]), capture)
            if capture is not None and src.requires_grad:
                capture.taped.add(tuple(used))
            self.gradients.update({held: held.grad for held in (dest, src) if held.requires_grad})
        else:
            unrecorded.note_replacement(target, is_copy=True, recording=history)
        if history.has_gap or src.requires_grad:
            watch.serve(history)
            history.work.append(Copied(source, target, capture))
            history.has_gap |= not dest.requires_grad
        if src.requires_grad and not dest.requires_grad:
            history.copied_to.add(allocation(dest))
        return True

    def before_write(self, dest: array) -> None:
        if self.is_recording:
            history, capture = self._history, Captured.now(dest.device)
            history.note_overwriting(save_for_write(dest))
            self._note_replacement(dest)
            if dest.requires_grad and (step := RecordedFill(dest, 0, dest.size, history.count)).replaces(history):
                self._append(step, Use(), capture)
            else:
                unrecorded.note_replacement(dest, is_copy=False, recording=history)

    def _note_replacement(self, dest: array) -> None:
        if not dest.requires_grad:
            self._history.replaced_at[allocation(dest)] = self._history.count

    def before_graph(self, graph: Any, stream: Any) -> bool:
        if not self.is_recording:
            return False
        self._take_graph(graph)
        return True

    def _take_graph(self, graph: Any) -> None:
        own = Captured.of(graph.notes)
        if own.has_backward:
            raise RuntimeError(_SECOND_ORDER.format("a graph with a backward pass", "Launch it outside the tape"))
        # What this tape saw while the graph was captured stood for its launch, which is now recorded in its place.
        if dropped := {id(step) for part in own.parts for step in self._captured.pop(part, ())}:
            self.launches[:] = [step for step in self.launches if id(step) not in dropped]
            self._history.drop(own.parts)

    def before_condition(self, condition: array) -> None:
        if self.is_recording:
            self._conditions.append(RecordedCondition(condition, len(self.launches)))

    def after_body(self, condition: array) -> None:
        if self.is_recording and self._conditions:
            current = self._conditions[-1]
            current.bodies.append(self.launches[current.start + sum(map(len, current.bodies)) :])

    def after_condition(self, is_loop: bool) -> Callable[[Callable[[], None]], None] | None:
        if not (self.is_recording and self._conditions):
            return None
        current = self._conditions.pop()
        del self.launches[current.start :]
        if any(current.bodies):
            self._append(current, Use(), Captured.now(current.device))
            self._history.has_conditions = True
        current.trips = Trips(Tape) if is_loop else None
        if not (current.trips and current.device.is_cpu and current.has_gradients):
            return None
        CPU.call(current.trips.finish)
        return current.trips.record

    def reverse_at_once(self, command: Launch, run: Callable[[], None]) -> None:
        """The backward pass of a launch, right after `run`, which launches it or leaves what it would in memory."""
        if 0 not in command.dim:
            inputs = Inputs(command, traffic_of(command), self._history, 0)
            run()
            if inputs.probe is not None:
                inputs.probe.finish()
            RecordedLaunch(command, inputs).backward(self._history)

    def record_launch(
        self,
        kernel: Kernel,
        dim: int | Sequence[int],
        max_blocks: int,
        inputs: Sequence[Any],
        outputs: Sequence[Any],
        device: DeviceLike,
        block_dim: int | None = 0,
        metadata: dict[str, Any] | None = None,
    ) -> None:
        """Record a launch without running it. Call this before the launch runs if it overwrites what it reads."""
        if self._stand_in is not None:
            self._stand_in.record_launch(kernel, dim, max_blocks, inputs, outputs, device, block_dim, metadata)
            return
        settings: dict[str, Any] = {"device": device, "max_blocks": max_blocks, "block_dim": block_dim}
        command = launch(kernel, dim, inputs, outputs, record_cmd=True, **settings)
        if 0 not in command.dim:
            step = self._record(command)
            step[-1], step.inputs.probe = metadata or {}, None
            step.inputs.finish(self._history)

    def record_func(self, backward: Callable[[], None], arrays: Sequence[array]) -> None:
        """Have `backward()` called at this point of the backward pass. `zero` will clear the gradients of `arrays`."""
        if self._stand_in is not None:
            self._stand_in.record_func(backward, arrays)
            return
        if not callable(backward):
            raise ArgumentTypeError(f"backward must be a function, got {describe_value(backward)}")
        for held in arrays:
            if not isinstance(held, array) or held.grad is None:
                raise ArgumentValueError(f"each of arrays must be a wp.array with requires_grad=True, got {held!r}")
        self.gradients.update({held: held.grad for held in arrays})
        self._history.has_functions = True
        self._append(backward, Use([Area.of_array(held) for held in arrays if held.size]), None)

    def record_scope_begin(self, scope_name: str, metadata: dict[str, Any] | None = None) -> None:
        """Start a group of launches, which `visualize` draws as a box."""
        if self._stand_in is None:
            self.scopes.append((len(self.launches), scope_name, metadata or {}))

    def record_scope_end(self, remove_scope_if_empty: bool = True) -> None:
        """End the innermost group."""
        if self._stand_in is not None:
            return
        if 2 * sum(name is None for _, name, _ in self.scopes) >= len(self.scopes):
            raise RuntimeError("record_scope_end() has no record_scope_begin() to match")
        start, name, _ = self.scopes[-1]
        if remove_scope_if_empty and name is not None and start == len(self.launches):
            self.scopes.pop()
        else:
            self.scopes.append((len(self.launches), None, None))

    # Gradients

    def backward(self, loss: array | None = None, grads: Mapping[array, array] | None = None) -> None:
        """Add to the gradient of every array that has one.

        `loss` holds one number, whose gradient is set to 1. `grads` gives the gradients of other outputs: each is
        copied to its array's `grad`, or becomes that if there is none. With neither, gradients are taken as they are.

        Inside another tape it is recorded: each `x.grad` gets a gradient of its own, for second derivatives.
        """
        grads, history = grads or {}, self._history
        check_seeds(loss, grads)
        outer = self._outer()
        if self._rerun is not None:
            self._rerun.check()
        for recording in recordings.of_this_thread() if recordings.active else ():
            Captured.of(recording.notes).has_backward = True
        with self._paused():
            if outer is None:
                seed_gradients(loss, grads)
            else:
                outer._record_backward(self, loss, grads)
            is_opaque = history.has_functions or history.has_conditions or history.has_checkpoints
            if history.has_gap and not (is_opaque or self._with_products):
                check_gaps(history.work, [plain(held) for held in (loss, *grads) if held is not None])
            steps = self._with_products(self.launches) if self._with_products else self.launches
            with outer._paused() if outer else contextlib.nullcontext():
                Reversal(history, self.gradients, self.get_adjoint).run(steps)
        history.is_reversed = True
        if self._rerun is None and not history.has_overwritten:
            steps = [step for step in self.launches if isinstance(step, RecordedLaunch)]
            self._rerun = Rerun(steps, history) if steps else None

    def jvp(self, tangents: Mapping[array, Any]) -> Mapping[array, array]:
        """How fast each array that the tape wrote changes, as each input `x` moves along `tangents[x]`.

        It leaves all arrays and their gradients as they are.
        """
        from treadle._core.runtime.tape.forward import products

        with self._forward_mode("jvp()") as replays:
            return products.jvp(replays, tangents)

    def hvp(self, loss: array | Mapping[array, Any], tangents: Mapping[array, Any]) -> Mapping[array, array]:
        """For each input, its part of the Hessian of `loss` times `tangents`: how fast its gradient changes along them.

        `loss` is an array of one number, or a mapping like the `grads` of `backward`. It leaves all arrays and their
        gradients as they are.
        """
        from treadle._core.runtime.tape.forward import products

        with self._forward_mode("hvp()") as replays:
            return products.hvp(replays, loss, tangents)

    def _outer(self) -> Tape | None:
        """Another tape that is recording this thread's work."""
        other = observers.recording_tape()
        return other if other is not None and other is not self and other._thread == threading.get_ident() else None

    @contextlib.contextmanager
    def _paused(self) -> Iterator[None]:
        was_recording, self.is_recording = self.is_recording, False
        try:
            yield
        finally:
            self.is_recording = was_recording
            self._history.scratch.release()

    def _steps(self, what: str, others: Sequence[array] = ()) -> Steps:
        from treadle._core.runtime.tape.forward.steps import Steps

        if recordings.active and recordings.of_this_thread():
            raise RuntimeError(f"{what} cannot be captured in a graph. Call it outside the capture")
        if self._history.has_checkpoints:
            raise RuntimeError(
                f"{what} needs all the steps of the tape, and wp.checkpoint keeps none. Call its function directly"
            )
        if self._rerun is not None:
            self._rerun.check()
        if not others and self._replays and self._replays.steps.are_still(self.launches, self._history):
            return self._replays.steps
        return Steps(self.launches, self._history, others)

    @contextlib.contextmanager
    def _forward_mode(self, what: str) -> Iterator[Replays]:
        from treadle._core.runtime.tape.forward.replays import Replays

        if self._outer() is not None:
            raise RuntimeError(
                _SECOND_ORDER.format(what, "Call it outside the `with` block, or use wp.jvp in a kernel")
            )
        with self._paused():
            steps = self._steps(what)
            if self._replays is None or self._replays.steps is not steps:
                self._replays = Replays(steps)
            yield self._replays

    def _record_backward(self, inner: Tape, loss: array | None, grads: Mapping[array, array]) -> None:
        """Seed the other tape's gradients, as work on this one, and note that its backward pass is about to run."""
        from treadle._core.runtime.tape.forward import nested

        position = nested.position_of(inner._stretches, self._stretches, len(self.launches))
        seed_gradients(None, {output: seed for output, seed in grads.items() if output.grad is None})
        steps = inner._steps("backward() inside another tape")
        self.gradients.update(nested.give_gradients(steps.arrays))
        seed_gradients(loss, grads)
        step = nested.RecordedBackward(steps, position)
        self._append(step, Use(step.areas, step.areas), None)
        self._with_products, self._history.has_overwritten = nested.with_products, True
        watch.serve(self._history)

    def get_adjoint(self, a: Any) -> Any:
        """The gradient of an array, or for a struct, one that holds the gradients of its arrays. Otherwise None."""
        adjoint = a.grad if isinstance(a, ArrayBase) else None  # type: ignore[attr-defined]
        if isinstance(a, StructInstance):
            adjoint = owned_copy(a)
            for name, t in a._struct_.fields.items():
                if layout.holds_arrays(t):
                    setattr(adjoint, name, self.get_adjoint(getattr(a, name)))
        if adjoint is not None:
            self.gradients[a] = adjoint
        return adjoint

    def zero(self) -> None:
        """Set to zero every gradient that `backward` has met."""
        with self._paused():
            for gradient in self.gradients.values():
                if not isinstance(gradient, StructInstance):
                    getattr(gradient, "data", gradient).zero_()

    def reset(self) -> None:
        """Forget what was recorded, and set the gradients to zero."""
        self.launches, self.scopes, self._history, self._rerun = [], [], History(), None
        self._replays = None
        self._captured.clear()
        self._left_out.clear()
        self._stretches, self._with_products = [(next(_clock), 0)] * (self in observers.active), None
        self.zero()

    def report(self) -> TapeReport:
        """The memory that it holds for each launch and array, and where a gradient is cut. Print it."""
        from treadle._core.runtime.tape.reports import TapeReport

        others = [held for held in self.gradients if isinstance(held, array)]
        return TapeReport(self.launches, self._history, others, self._left_out)

    def visualize(
        self,
        filename: str | None = None,
        simplify_graph: bool = True,
        hide_readonly_arrays: bool = False,
        array_labels: Mapping[array, str] | None = None,
        choose_longest_node_name: bool = True,
        ignore_graph_scopes: bool = False,
        track_inputs: Sequence[array] | None = None,
        track_outputs: Sequence[array] | None = None,
        track_input_names: Sequence[str] | None = None,
        track_output_names: Sequence[str] | None = None,
        graph_direction: str = "LR",
    ) -> str:
        """The flow of arrays through the launches, in Graphviz's DOT language. It is also written to `filename`.

        `simplify_graph` draws a repeated sequence of launches once. `hide_readonly_arrays` leaves out arrays that
        no launch writes, except the tracked ones. An array is named by `array_labels`, by its tracked name, or else
        after the longest (or the first) parameter that it was given to.
        """
        from treadle._core.runtime.tape.drawing import Drawing

        labels = dict(zip(track_inputs or (), track_input_names or (), strict=False))
        labels |= dict(zip(track_outputs or (), track_output_names or (), strict=False)) | dict(array_labels or {})
        tracked = [*(track_inputs or ()), *(track_outputs or ())]
        drawing = Drawing(self.launches, labels, tracked, hide_readonly_arrays, choose_longest_node_name)
        text = drawing.draw([] if ignore_graph_scopes else self.scopes, simplify_graph, graph_direction)
        if filename is not None:
            with open(filename, "w", encoding="utf-8") as file:
                file.write(text)
        return text
