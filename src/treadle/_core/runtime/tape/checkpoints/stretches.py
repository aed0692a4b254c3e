"""A checkpoint as a step of a tape.

The first run keeps the values with which the stretch began, and the arrays that it made and that outlive it. The
backward pass puts those values back, records a second run on a tape of its own, and reverses that. Arrays from outside
have the same gradients in both runs. Those that a run makes hand theirs to their counterparts.
"""

from __future__ import annotations

import contextlib
import functools
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple, ParamSpec, TypeVar

from treadle._core.errors import ArgumentTypeError
from treadle._core.runtime import observers
from treadle._core.runtime.arrays import copying
from treadle._core.runtime.arrays.dense import array
from treadle._core.runtime.devices import recordings
from treadle._core.runtime.launch.adjoint.areas import Area
from treadle._core.runtime.launch.adjoint.reachable import allocation, plain
from treadle._core.runtime.launch.adjoint.snapshots import Snapshot
from treadle._core.runtime.launch.adjoint.traffic import Traffic
from treadle._core.runtime.launch.launches import Launch
from treadle._core.runtime.tape import unrecorded
from treadle._core.runtime.tape.checkpoints.runs import Made, Run
from treadle._core.runtime.tape.forward.shadows import whole_of
from treadle._core.runtime.tape.history import Copied, Stretch, Use
from treadle._core.runtime.tape.recording import Tape
from treadle._core.runtime.tape.reversal import Reversal
from treadle._core.runtime.tape.versions import Version, versions
from treadle._core.runtime.tape.watch import save_for_launch, save_for_write, watch
from treadle._core.types.annotations import describe_value
from treadle._core.types.structs import owned_copy

Parameters = ParamSpec("Parameters")
Result = TypeVar("Result")


def checkpoint(
    function: Callable[Parameters, Result], /, *args: Parameters.args, **kwargs: Parameters.kwargs
) -> Result:
    """Call `function`, and give its result. A tape keeps only what it began with, and calls it again in `backward`.

    The second call must ask for the same work, so pass whatever changes between calls as an argument.
    """
    if not callable(function):
        raise ArgumentTypeError(f"checkpoint() needs a function to call, got {describe_value(function)}")
    tape = observers.recording_tape()
    if tape is None or not tape.takes_checkpoints or (recordings.active and recordings.of_this_thread()):
        return function(*args, **kwargs)
    step = Checkpoint(tape, function, _copied(args), _copied(kwargs))
    try:
        with _recording_on(_Bystander(tape, step.first), instead_of=tape), step.first:
            return function(*args, **kwargs)
    except Exception as error:
        step.ending = (type(error),)
        raise
    finally:
        step.finish(tape)


def _copied(value: Any) -> Any:
    """Later changes to lists, dicts, structs and vectors do not reach it."""
    if type(value) in (list, tuple):
        return type(value)(map(_copied, value))
    return {key: _copied(item) for key, item in value.items()} if type(value) is dict else owned_copy(value)


@contextlib.contextmanager
def _recording_on(tape: Tape, instead_of: Tape) -> Iterator[None]:
    was_on, instead_of._is_on, instead_of._stand_in = instead_of._is_on, False, tape
    tape._thread = instead_of._thread
    observers.active.append(tape)
    try:
        yield
    finally:
        observers.active.remove(tape)
        instead_of._is_on, instead_of._stand_in = was_on, None


class _Bystander(Tape):
    """It keeps nothing. It is there so that all code takes the way that it will take on the second run's tape."""

    takes_checkpoints = False

    def __init__(self, tape: Tape, run: _FirstRun) -> None:
        super().__init__()
        self._tape, self._run = tape, run

    def before_launch(self, launch: Launch) -> None:
        pass

    def before_copy(self, dest: array, src: array, dest_offset: int, src_offset: int, count: int) -> bool:
        return self.is_recording

    def before_write(self, dest: array) -> None:
        pass

    def _take_graph(self, graph: Any) -> None:
        self._tape._take_graph(graph)

    def record_launch(self, *args: Any, **kwargs: Any) -> None:
        pass

    def record_func(self, backward: Callable[[], None], arrays: Sequence[array]) -> None:
        Tape().record_func(backward, arrays)  # It checks the arguments.
        self._run.note_function(arrays)


class _Everything:
    """In place of a forecast: the second run needs all that the first has used."""

    def needs(self, name: str) -> bool:
        return True


_NEEDED = _Everything(), ""


class _FirstRun(Run):
    def __init__(self, tape: Tape) -> None:
        super().__init__()
        self._tape = weakref.ref(tape)
        self.used: dict[Area, Version | None] = {}  # in the order of first use; None where the old values do not matter
        self.written: dict[Area, array] = {}
        self.arrays: dict[array, str] = {}  # from outside, each with the first argument that it was, if any
        self.numbered: list[Made] = []
        self._version_count = versions.count
        # For `Tape.report`: the kernel of each kind of launch, and whether a copy ends a gradient.
        self.kinds: dict[tuple[Any, ...], Any] = {}
        self.has_lossy_copy = False

    def use(self, held: array, name: str, areas: Sequence[Area], is_written: bool, is_replaced: bool) -> None:
        for area in areas:
            if area not in self.used:
                self.arrays[held] = self.arrays.get(held) or name
                count, self.used[area] = versions.count, None if is_replaced else _needed(held, area)
                self._version_count += versions.count - count
                self.covered -= {pair for pair in self.covered if pair[1] and area.overlaps(Area.of_array(pair[0]))}
            if is_written and area not in self.written:
                self.written[area] = held

    def may_skip(self) -> bool:
        """Not if another tape has read something meanwhile, which any write may have to save."""
        return versions.count == self._version_count

    def meet(self, made: Made, held: array) -> None:
        made.gradient = None if held.grad is None else weakref.ref(whole_of(held.grad))
        self.numbered.append(made)

    def note_launch(self, launch: Launch, traffic: Traffic, arrays: dict[str, Any]) -> None:
        save_for_launch(launch, traffic)
        tape = self._tape()
        if launch.record_tape and tape is not None:
            self.kinds[traffic.derivatives, traffic.graded] = launch.kernel
            for name in traffic.totals:
                terms = unrecorded.replaced_terms(plain(arrays[name]), traffic.writes[name], tape._history)
                tape._append_replacements(terms)

    def note_function(self, arrays: Sequence[array]) -> None:
        """One for `record_func`, which uses these."""
        if tape := self._tape():
            tape._history.has_functions = True
        for held in arrays:
            self.use_whole(held, is_written=False)

    def note_write(self, dest: array, src: array | None) -> None:
        save_for_write(dest)
        self.has_lossy_copy |= src is not None and src.requires_grad and not dest.requires_grad


def _needed(held: array, area: Area) -> Version:
    version = versions.read(area, held.device, held, None)
    if _NEEDED not in version.uses:
        version.uses += (_NEEDED,)
    if held._is_lent:
        versions.lend([area], None)
    return version


class _SecondRun(Run):
    def __init__(self, first: Run) -> None:
        super().__init__(first)
        self.present: dict[Area, Snapshot] = {}  # what memory from outside held before this run
        self.numbered: dict[int, array] = {}

    def use(self, held: array, name: str, areas: Sequence[Area], is_written: bool, is_replaced: bool) -> None:
        for area in areas if is_written else ():
            if area not in self.present:
                self.present[area] = Snapshot(area, held.device)

    def meet(self, made: Made, held: array) -> None:
        whole = made.array()
        self.numbered[made.number] = held if whole is None else whole


class Survivor(NamedTuple):
    """An array that the first run made, and that outlived it, perhaps only in a view."""

    area: Area
    owner: Any
    whole: array | None
    first_gradient: array | None

    @property
    def gradient(self) -> array | None:
        return self.first_gradient if self.whole is None else self.whole.grad


class Checkpoint(Stretch):
    """Calling it is its backward pass."""

    def __init__(self, tape: Tape, function: Callable[..., Any], args: Any, kwargs: Any) -> None:
        self._tape, self._history = weakref.ref(tape), tape._history
        self._function, self._args, self._kwargs = function, args, kwargs
        self.name = getattr(function, "__name__", type(function).__name__)
        self.__name__ = f"checkpoint({self.name})"
        self.first = _FirstRun(tape)
        self.ending: tuple[type[Exception], ...] = ()  # what the first run raised, which the program has dealt with
        self.survivors: dict[int, Survivor] = {}  # by number
        watch.serve(self._history)

    def finish(self, tape: Tape) -> None:
        """Join the tape, after the first run."""
        first, history = self.first, self._history
        for made in first.numbered:
            if (owner := made.owner()) is not None:
                self.survivors[made.number] = Survivor(
                    Area.of(made.ptr, *made.layout), owner, made.array(), made.gradient() if made.gradient else None
                )
        first.numbered = []
        self.number, made_areas = history.count, [each.area for each in self.survivors.values()]
        tape._append(self, Use([*first.used, *made_areas], [*first.written, *made_areas]), None)
        history.has_checkpoints = history.has_overwritten = True
        written = {*first.written.values(), *self._wholes()}
        history.work += [Copied(held, held, None) for held in written]
        gradients = {allocation(held.grad) for held in first.arrays if held.grad is not None}
        if not gradients.isdisjoint(map(allocation, first.written.values())):
            raise RuntimeError(
                f"wp.checkpoint runs '{self.name}' again in the middle of the backward pass, so that function must "
                "leave the gradients of arrays alone"
            )

    def _wholes(self) -> list[array]:
        return [each.whole for each in self.survivors.values() if each.whole is not None]

    def __call__(self) -> None:
        outer = self._tape()
        assert outer is not None
        if recordings.active and recordings.of_this_thread():
            raise RuntimeError("the backward pass of a tape with checkpoints cannot be captured in a graph")
        for held in (*self.first.arrays, *self._wholes()):
            outer.get_adjoint(held)
        self._history.is_reversed = True  # The second run is not work that follows the tape's.
        second, tape = _SecondRun(self.first), self._new_tape()
        try:
            self._turn_back(second.present)
            with _recording_on(tape, instead_of=outer), second, contextlib.suppress(*self.ending):
                self._function(*_copied(self._args), **_copied(self._kwargs))
            if second.checksum != self.first.checksum:
                raise RuntimeError(
                    f"wp.checkpoint has run '{self.name}' again for step {self.number} of the tape, and it asked for "
                    "other launches, numbers or arrays than the first time. Pass it all that changes between calls as "
                    "arguments, such as the time, the seed and the arrays of the state, and make lasting arrays before"
                )
            self._reverse(tape, second.numbered)
        finally:
            for snapshot in reversed(second.present.values()):
                snapshot.restore()

    def _new_tape(self) -> Tape:
        """It has to know what the steps before have used: only there does a fill or a store end a gradient."""
        tape, history, areas = Tape(), self._history, self.first.used
        used = [area for area in areas if history.was_used([area], self.number)]
        tape._history.add_step(Use(used, [area for area in used if history.was_written([area], self.number)]), None)
        tape._history.has_functions = history.has_functions
        return tape

    def _turn_back(self, present: dict[Area, Snapshot]) -> None:
        """Where areas overlap, the one that was used first has the earliest values."""
        saved = [version for version in self.first.used.values() if version is not None and version.snapshot]
        old = [
            each.snapshot for each in saved if each.snapshot and not (each.device.is_cpu and each.snapshot.matches())
        ]
        if any(held.read_only for each in saved if each.snapshot in old for held in each.arrays):
            raise RuntimeError(f"read-only memory that '{self.name}' used has changed since wp.checkpoint ran it")
        versions.save(versions.within([snapshot.area for snapshot in old]), None)
        present.update({snapshot.area: Snapshot(snapshot.area, snapshot.device) for snapshot in old})
        for snapshot in reversed(old):
            snapshot.restore()

    def _reverse(self, tape: Tape, numbered: dict[int, array]) -> None:
        pairs = []
        for number, survivor in self.survivors.items():
            if (gradient := survivor.gradient) is not None:
                counterpart = numbered[number]
                counterpart.requires_grad = True
                if survivor.whole is not None:
                    counterpart.retain_grad = survivor.whole.retain_grad
                pairs.append((gradient, whole_of(counterpart.grad)))  # type: ignore[arg-type]
        for gradient, own in pairs:
            copying.transfer(own, gradient)
        put_back = Reversal(tape._history, {}, lambda held: None).run_unfinished(tape.launches)
        _hand_back(pairs)
        if put_back is not None:
            self._history.postpone(functools.partial(_hand_back, pairs, put_back))


def _hand_back(pairs: Sequence[tuple[array, array]], first: Callable[[], object] = tuple) -> None:
    first()
    for gradient, own in pairs:
        copying.transfer(gradient, own)
