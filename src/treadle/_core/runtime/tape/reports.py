"""`Tape.report`: the memory that a tape holds, and the places where its gradient ends."""

from __future__ import annotations

import os
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple, cast

import numpy as np

from treadle._core.ir import Location
from treadle._core.passes.analysis.gradient_paths import Path, gradient_paths
from treadle._core.passes.autodiff import INDIRECT
from treadle._core.runtime.arrays.dense import array
from treadle._core.runtime.devices.memory import ALIGNMENT
from treadle._core.runtime.devices.tracking import describe_bytes
from treadle._core.runtime.launch.adjoint.areas import Area
from treadle._core.runtime.launch.adjoint.derivatives import Derivatives
from treadle._core.runtime.launch.adjoint.reachable import allocation, plain
from treadle._core.runtime.launch.adjoint.snapshots import Snapshot
from treadle._core.runtime.tape.conditions import RecordedCondition
from treadle._core.runtime.tape.copies import RecordedFill, unlisted
from treadle._core.runtime.tape.forward.shadows import whole_of
from treadle._core.runtime.tape.history import Copied, History, Stretch
from treadle._core.runtime.tape.launches import HeldInputs, Inputs, RecordedLaunch
from treadle._core.types.annotations import type_repr

if TYPE_CHECKING:
    from treadle._core.runtime.launch.kernels import Kernel
    from treadle._core.runtime.tape.checkpoints.stretches import Checkpoint

_MOST_ROWS = 12
_UNNAMED = "(no argument)"
_HIDDEN = "(a mesh, grid or struct field)"


class LaunchMemory(NamedTuple):
    number: int  # on the tape
    name: str  # of the kernel, or for a checkpoint, of its function
    saved: dict[str, int]  # bytes, by argument. A copy that several launches need counts for the first.


class ArrayMemory(NamedTuple):
    name: str  # of the first argument that it was
    array: array
    saved: int  # bytes in copies of its old values
    kept: int  # bytes of its own and of its gradient, which the tape keeps alive; for a view, of the whole


class Cut(NamedTuple):
    reason: str  # "requires_grad", "integer", "enable_backward", "record_tape", or "input" for one without a gradient
    kernel: str
    argument: str
    message: str
    launches: list[int]  # their numbers on the tape


class TapeReport:
    """Print it, or read `launches`, `arrays` and `cuts`."""

    def __init__(
        self, steps: Sequence[Any], history: History, others: Iterable[array], left_out: Iterable[str]
    ) -> None:
        """`others` are arrays that the tape holds, perhaps for none of its steps. `left_out` names kernels."""
        self.launches: list[LaunchMemory] = []
        self.cuts: list[Cut] = []
        self._arrays: dict[int, ArrayMemory] = {}  # by allocation
        self._reaches: dict[int, range] = {}  # by allocation: the addresses that its views span
        self._counted: set[int] = set()
        self._paths: dict[Derivatives, list[Path]] = {}
        kinds: dict[tuple[Kernel, Derivatives, frozenset[str]], list[int]] = defaultdict(list)
        for step in _flattened(steps):
            if isinstance(step, RecordedLaunch):
                inputs = step.inputs
                self._add_launch(inputs)
                traffic = inputs.regraded()
                kinds[inputs.kernel, traffic.derivatives, traffic.graded].append(inputs.number)
            elif isinstance(held := getattr(step, "__self__", None), HeldInputs):
                self._add_launch(held)
                message = "record_tape=False ends the gradient of what it writes"
                self._add_cut("record_tape", held.key, "", message, [held.number])
            elif isinstance(step, RecordedFill):
                self._keep(_UNNAMED, step.dest, getattr(step, "src", None))
            elif isinstance(step, Stretch):
                self._add_checkpoint(step := cast("Checkpoint", step))
                for (derivatives, gradients), kernel in step.first.kinds.items():
                    kinds[kernel, derivatives, gradients].append(step.number)
        for (kernel, derivatives, gradients), numbers in kinds.items():
            for reason, argument, message in self._cuts_of(kernel, derivatives, gradients):
                self._add_cut(reason, kernel.key, argument, message, numbers)
        copies = (each for each in history.work if isinstance(each, Copied))
        if any(each.src.requires_grad and not each.dest.requires_grad for each in copies):
            self._add_lossy_copy([])
        for name in left_out:
            self._add_cut("record_tape", name, "", "it reads an array with a gradient, but has record_tape=False", [])
        self.cuts.sort(key=lambda cut: cut.reason == "input")
        self._keep(_UNNAMED, *others)
        self.arrays = [each._replace(kept=self._count_kept(each.array)) for each in self._arrays.values()]
        self.saved_bytes = sum(each.saved for each in self.arrays)
        self.kept_bytes = sum(each.kept for each in self.arrays)

    # Memory

    def _keep(self, name: str, *arrays: array | None) -> None:
        for held in filter(None, arrays):
            known = self._arrays.get(allocation(held)) or ArrayMemory(name, held, 0, 0)
            if (held.requires_grad, held.capacity) > (known.array.requires_grad, known.array.capacity):
                known = known._replace(array=held)
            self._arrays[allocation(held)] = known._replace(name=name) if known.name == _UNNAMED else known
            for each in filter(None, (held, held.grad and whole_of(held.grad))):
                area = Area.of_array(each)
                reach = self._reaches.get(allocation(each), range(area.low, area.high))
                self._reaches[allocation(each)] = range(min(reach.start, area.low), max(reach.stop, area.high))

    def _size_of_whole(self, held: array) -> int:
        """Of foreign memory, which includes gradients, only what its views span is known."""
        if isinstance(held._owner, np.ndarray) and not held._is_foreign:
            return held._owner.nbytes - ALIGNMENT
        size = None if held._is_foreign else getattr(held._owner, "size", None)
        return size or len(self._reaches[allocation(held)])

    def _count_kept(self, held: array) -> int:
        fresh = {allocation(x): x for x in filter(None, (held, held.grad)) if allocation(x) not in self._counted}
        self._counted.update(fresh)
        return sum(map(self._size_of_whole, fresh.values()))

    def _count(self, held: array, snapshots: Iterable[Snapshot | None]) -> int:
        copies = {id(each.owner): each.size for each in snapshots if each and id(each.owner) not in self._counted}
        self._counted.update(copies)
        size, known = sum(copies.values()), self._arrays[allocation(held)]
        self._arrays[allocation(held)] = known._replace(saved=known.saved + size)
        return size

    def _add_launch(self, inputs: Inputs) -> None:
        saved = Counter[str]()
        for name, held in inputs.arrays.items():
            self._keep(name, plain(held))
        self._keep(_HIDDEN, *inputs.traffic.held)
        for name, areas in inputs.traffic.reads.items():
            for area in areas:
                holders = inputs.traffic.held if name == INDIRECT else [plain(inputs.arrays[name])]
                held = next((each for each in holders if area.overlaps(area.of_array(each))), holders[0])
                version = inputs.versions.get(area)
                saved[name or _HIDDEN] += self._count(
                    held, [version.snapshot if version else None, inputs.before.get(area)]
                )
        self.launches.append(LaunchMemory(inputs.number, inputs.key, dict(+saved)))

    def _add_checkpoint(self, step: Checkpoint) -> None:
        saved = Counter[str]()
        for held, name in step.first.arrays.items():
            self._keep(name or _UNNAMED, held)
        self._keep(f"(made by {step.name})", *(each.whole for each in step.survivors.values()))
        for version in filter(None, step.first.used.values()):
            held = next(each for each in step.first.arrays if version.area.overlaps(version.area.of_array(each)))
            saved[step.first.arrays[held] or _UNNAMED] += self._count(held, [version.snapshot])
        self.launches.append(LaunchMemory(step.number, step.__name__, dict(+saved)))
        if step.first.has_lossy_copy:
            self._add_lossy_copy([step.number])

    # Cuts

    def _add_cut(self, reason: str, kernel: str, argument: str, message: str, numbers: list[int]) -> None:
        known = next((cut for cut in self.cuts if cut[:4] == (reason, kernel, argument, message)), None)
        if known is None:
            self.cuts.append(known := Cut(reason, kernel, argument, message, []))
        known.launches[:] = sorted({*known.launches, *numbers})

    def _add_lossy_copy(self, numbers: list[int]) -> None:
        self._add_cut(
            "requires_grad", "copy", "dest", "its source has a gradient, but 'dest' has no requires_grad", numbers
        )

    def _cuts_of(
        self, kernel: Kernel, derivatives: Derivatives, gradients: frozenset[str]
    ) -> Iterator[tuple[str, str, str]]:
        if derivatives not in self._paths:
            self._paths[derivatives] = gradient_paths(derivatives.kernel)
        paths, floats = self._paths[derivatives], derivatives.footprints.floats
        for source, target, is_cut, location in paths:
            names = [repr(name) if name else _HIDDEN for name in (source, target)]
            if source not in gradients:
                if source and target in floats and not is_cut:
                    yield "input", source, f"{names[0]} has no requires_grad, so it is held fixed"
            elif is_cut:
                yield "integer", target, f"{names[1]} depends on {names[0]} only through an integer{_at(location)}"
            elif target not in gradients:
                yield (
                    "requires_grad",
                    target,
                    f"{names[1]} depends on {names[0]}, but has no requires_grad{_at(location)}",
                )
        if not kernel.option("enable_backward") and any(x.source in gradients and not x.is_cut for x in paths):
            yield "enable_backward", "", "it has enable_backward=False"

    # Text

    def __repr__(self) -> str:
        totals = f"{describe_bytes(self.saved_bytes)} of saved values and {describe_bytes(self.kept_bytes)} of arrays"
        sections = {
            "Saved for launches": self._launch_rows(),
            "Arrays": self._array_rows(),
            "The gradient is cut at": [_cut_row(cut) for cut in self.cuts if cut.reason != "input"] or ["nothing"],
            "Inputs without a gradient": [_cut_row(cut) for cut in self.cuts if cut.reason == "input"],
        }
        parts = (f"{title}:\n  " + "\n  ".join(rows) for title, rows in sections.items() if rows)
        return "\n".join([f"The tape holds {totals}.", *parts])

    def _launch_rows(self) -> list[str]:
        """A long tape gets a row for each kernel."""
        groups: dict[Any, list[LaunchMemory]] = defaultdict(list)
        for each in self.launches:
            groups[each.name if len(self.launches) > _MOST_ROWS else each.number].append(each)
        rows = []
        for group in groups.values():
            saved = sum((Counter(each.saved) for each in group), Counter[str]())
            parts = ", ".join(f"{name} {describe_bytes(size)}" for name, size in saved.most_common())
            title = f"{group[0].name} ({_numbers([each.number for each in group])})"
            rows.append((saved.total(), f"{title}: {parts or 'nothing'}"))
        return _largest(rows)

    def _array_rows(self) -> list[str]:
        groups: dict[str, list[ArrayMemory]] = defaultdict(list)
        for each in self.arrays:
            part = ", part of a larger array" * (each.array.capacity < self._size_of_whole(each.array))
            groups[f"{each.name}, {type_repr(each.array.dtype)} {each.array.shape}{part}"].append(each)
        rows = []
        for title, group in groups.items():
            saved, kept = sum(each.saved for each in group), sum(each.kept for each in group)
            several = f", {len(group)} arrays" * (len(group) > 1)
            rows.append(
                (saved + kept, f"{title}{several}: {describe_bytes(saved)} saved, {describe_bytes(kept)} kept alive")
            )
        return _largest(rows)


def _flattened(steps: Sequence[Any]) -> Iterator[Any]:
    for step in steps:
        if isinstance(step, RecordedCondition):
            trips = step.trips and step.trips.tape
            yield from _flattened(trips.launches if trips else list(step.walk()))
        else:
            yield unlisted(step)


def _largest(rows: list[tuple[int, str]]) -> list[str]:
    if len(rows) <= _MOST_ROWS:
        return [text for _, text in rows]
    rows = sorted(rows, key=lambda row: -row[0])
    rest = rows[_MOST_ROWS:]
    return [*(text for _, text in rows[:_MOST_ROWS]), f"{len(rest)} more: {describe_bytes(sum(x for x, _ in rest))}"]


def _at(location: Location | None) -> str:
    return f" ({os.path.basename(location.file)}:{location.line}: {location.text.strip()})" if location else ""


def _numbers(numbers: Sequence[int]) -> str:
    return f"launch {numbers[0]}" if len(numbers) == 1 else f"{len(numbers)} launches from {numbers[0]} on"


def _cut_row(cut: Cut) -> str:
    return cut.kernel + (f" ({_numbers(cut.launches)})" if cut.launches else "") + f": {cut.message}"
