"""What one tape knows of the memory that its steps have used."""

from __future__ import annotations

import bisect
from collections.abc import Collection, Iterable, Iterator, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from treadle._core.passes.autodiff import INDIRECT
from treadle._core.runtime.launch.adjoint.areas import Area
from treadle._core.runtime.launch.adjoint.reachable import plain
from treadle._core.runtime.launch.adjoint.snapshots import Scratch
from treadle._core.runtime.tape.index import AreaIndex
from treadle._core.runtime.tape.versions import Captured, Version

if TYPE_CHECKING:
    from treadle._core.runtime.arrays.dense import array
    from treadle._core.runtime.launch.adjoint.retention import PutBack
    from treadle._core.runtime.launch.adjoint.traffic import Traffic


class Use(NamedTuple):
    """For a step that is no launch, what `Traffic` tells of one."""

    used: Sequence[Area] = ()
    written: Sequence[Area] = ()


class Copied(NamedTuple):
    src: array
    dest: array
    capture: Captured | None


class Stretch:
    """The base of a step that stands for many, which the tape has not kept. See `checkpoints/`."""


class _Steps:
    """The number of a step for each of many areas. Most tapes never ask, so they are indexed on demand."""

    def __init__(self) -> None:
        self.seen = 0  # the length of the list that has been entered
        self._index = AreaIndex()
        self._numbers: dict[Area, int] = {}

    def enter(self, areas: Iterable[Area], number: int, replaces: bool = False) -> None:
        for area in areas:
            if area not in self._numbers:
                self._index.add(area)
            elif not replaces:
                continue
            self._numbers[area] = number

    def near(self, areas: Iterable[Area]) -> Iterator[int]:
        """The numbers of those that they overlap."""
        for area in areas:
            if area in self._numbers:
                yield self._numbers[area]
            yield from map(self._numbers.__getitem__, self._index.find(area))


class History:
    def __init__(self) -> None:
        self.name = object()  # Versions hold this, and so do not keep the history alive.
        self.scratch = Scratch()
        self.has_overwritten = False  # any values that it needs
        self.has_gap = False  # where work took floats from an array with a gradient to one without
        self.has_functions = False  # from `record_func`, which may pass a gradient anywhere
        self.has_conditions = False  # so that `work` is not in the order in which it runs
        self.has_checkpoints = False  # of whose steps `work` has only the arrays that they wrote
        self.is_reversed = False  # since its last step was recorded
        self.replaced: dict[int, dict[Area, Any]] = {}  # by allocation; see `unrecorded.py`
        self.replaced_at: dict[int, int] = {}  # by allocation without a gradient: `count` at its last unrecorded write
        self.copied_to: set[int] = set()  # such allocations, from an array with a gradient
        self.resumptions: list[int] = []  # `count` at the start of each `with` block
        self.reruns = 0  # that have taken the place of its launches
        self.postponed: list[PutBack] | None = None  # to the end of the backward pass that is running
        self.count = 0  # of the steps so far, which gives each its number
        self.work: list[Any] = []  # in order: the `Inputs` of each launch, and `Copied` for each copy
        self.held: list[Any] = []  # the `HeldInputs` of launches that are left out
        self._uses: list[Use | Traffic] = []  # by number
        self._captures: list[Captured | None] = []
        self._forget_indices()

    def _forget_indices(self) -> None:
        self._indices: dict[str, _Steps] = {}
        self._listed = self._launch_number = 0

    @property
    def last_capture(self) -> Captured | None:
        return self._captures[-1]

    def add_step(self, use: Use | Traffic, capture: Captured | None) -> None:
        self._uses.append(use)
        self._captures.append(capture)
        self.count, self.is_reversed = self.count + 1, False

    def drop(self, captures: Collection[Captured]) -> None:
        self.work = [each for each in self.work if each.capture not in captures]
        self._uses = [Use() if own in captures else use for use, own in zip(self._uses, self._captures, strict=True)]
        self._forget_indices()

    def resumed_at(self, number: int) -> int:
        """The number of the first step in the `with` block of this one."""
        block = bisect.bisect(self.resumptions, number)
        return self.resumptions[block - 1] if block else 0

    def postpone(self, put_back: PutBack) -> None:
        put_back() if self.postponed is None else self.postponed.append(put_back)

    def note_overwriting(self, overwritten: Iterable[Version]) -> None:
        if not self.has_overwritten:
            self.has_overwritten = any(each.snapshot and each.reader is self.name for each in overwritten)

    def _index(self, kind: str) -> _Steps:
        return self._indices.get(kind) or self._indices.setdefault(kind, _Steps())

    def _first_steps(self, kind: str) -> _Steps:
        """`kind` is a field of `Use`."""
        steps = self._index(kind)
        for number in range(steps.seen, self.count):
            steps.enter(getattr(self._uses[number], kind), number)
        steps.seen = self.count
        return steps

    def was_used(self, areas: Iterable[Area], number: int) -> bool:
        """Whether a step before the one with this number has read or written any of them."""
        return any(first < number for first in self._first_steps("used").near(areas))

    def was_written(self, areas: Iterable[Area], number: int) -> bool:
        return any(first < number for first in self._first_steps("written").near(areas))

    def has_written(self, areas: Iterable[Area]) -> bool:
        return next(self._first_steps("written").near(areas), None) is not None

    def is_read_from(self, areas: Iterable[Area], number: int) -> bool:
        """Whether the launch with this number, or a launch or copy after it, reads any of them."""
        steps = self._index("read")
        for work in self.work[steps.seen :]:
            if isinstance(work, Copied):
                read = [Area.of_array(work.src)]
            else:
                read, self._launch_number = [area for each in work.traffic.reads.values() for area in each], work.number
            steps.enter(read, self._launch_number, replaces=True)
        steps.seen = len(self.work)
        return any(last >= number for last in steps.near(areas))

    def newly_written(self) -> Iterator[array]:
        """The arrays that launches and copies have written since the last call."""
        news, self._listed = self.work[self._listed :], len(self.work)
        for work in news:
            if isinstance(work, Copied):
                yield work.dest
                continue
            for name in work.traffic.writes:
                yield from work.traffic.held if name == INDIRECT else [plain(work.arrays[name])]
