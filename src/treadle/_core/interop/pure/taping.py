"""Watches the launches of a Python function: to differentiate them, and to see that a second run repeats the first."""

from __future__ import annotations

import collections
import contextlib
import zlib
from collections.abc import Iterable, Iterator, Sequence
from typing import TYPE_CHECKING, Any, Self

import numpy as np

from treadle._core.interop.pure.buffers import Buffer
from treadle._core.runtime import observers
from treadle._core.runtime.arrays.dense import array
from treadle._core.runtime.devices import memory
from treadle._core.runtime.devices.device import build_identity
from treadle._core.runtime.launch.adjoint.reachable import allocation, named_arrays, plain
from treadle._core.runtime.launch.launches import Launch
from treadle._core.runtime.tape.recording import Tape
from treadle._core.types import layout, scalars
from treadle._core.types.annotations import ArrayLikeType
from treadle._core.types.structs import Struct

if TYPE_CHECKING:
    from treadle._core.runtime.tape.forward.steps import Steps


class LaunchChecksum(observers.Observer):
    """Of the code, sizes and numbers of the user's kernels that are launched in this scope."""

    def __enter__(self) -> Self:
        self._scope, self._sum = observers.thread.scope, 0
        observers.active.append(self)
        return self

    def __exit__(self, *exception: object) -> None:
        observers.active.remove(self)

    @property
    def number(self) -> int:
        """Fit for a token."""
        return self._sum >> 1 or 1

    def before_launch(self, launch: Launch) -> None:
        # Treadle's own utilities may take another way when a tape is recording.
        if observers.thread.scope is not self._scope or launch.kernel.__module__.startswith("treadle."):
            return
        build = launch.compiled
        if build_identity not in build.derived:
            build.derived[build_identity] = build_identity(build.ir, build.options).encode()
        parts = [build.derived[build_identity], build._hidden, str(launch.dim).encode()]
        parts += _numbers(launch.kernel.parameters.values(), launch.args)
        self._sum = zlib.crc32(b"".join(parts), self._sum)

    def before_graph(self, graph: Any, stream: Any) -> bool:
        """A tape goes through the nodes too."""
        return observers.thread.scope is self._scope


def _numbers(types: Iterable[Any], values: Iterable[Any]) -> Iterator[bytes]:
    """Without addresses and ids, which differ between runs."""
    for t, value in zip(types, values, strict=True):
        if isinstance(t, Struct) and not t.is_opaque:
            yield from _numbers(t.fields.values(), (getattr(value, name) for name in t.fields))
        elif not (isinstance(t, ArrayLikeType | Struct) or t is scalars.uint64):
            yield layout.pack(t, value)


class CompleteTape(Tape):
    """Until it is closed, each array of floats that its work meets has a gradient, so that none cuts the flow off.

    The `operands` have theirs already, if they are to have one.
    """

    takes_checkpoints = False  # The arrays of a second run would get no gradients.

    def __init__(self, operands: Iterable[Buffer]) -> None:
        super().__init__()
        self._operands = [(buffer.ptr, buffer.ptr + buffer.size) for buffer in operands]
        self._lent_to: list[array] = []
        self._cleared: set[bytes] = set()
        # By allocation: ranges of addresses, each with the memory of its gradient.
        self._rooms: collections.defaultdict[int, list[tuple[int, int, Buffer]]] = collections.defaultdict(list)

    def close(self) -> None:
        for held in self._lent_to:
            held.grad = None
        self.gradients.clear()  # `reset` would zero them.
        self.reset()

    def add(self, command: Launch, runs: bool) -> None:
        """Record a launch whose arrays nothing will change. It need not run if it reads nothing that it writes."""
        inputs = self._record(command).inputs
        if runs:
            command.launch()
        if inputs.probe is not None:
            inputs.probe.finish()

    @contextlib.contextmanager
    def sweeping(self, arrays: Sequence[array]) -> Iterator[Steps]:
        """Its steps, for forward mode. The `arrays` can be given tangents whether or not it uses them."""
        with self._paused():
            yield self._steps("an operator's forward mode or second derivative", arrays)

    def before_launch(self, launch: Launch) -> None:
        if self.is_recording and launch.record_tape and not launch.adjoint:
            written, has_backward = launch.compiled.program.written_arrays, launch.kernel.option("enable_backward")
            for name, held in named_arrays(launch, launch.args).items():
                is_written = name in written
                self._meet(plain(held), is_written, is_written or has_backward, f"'{name}' of '{launch.kernel.key}'")
            launch.packed = None
        super().before_launch(launch)

    def before_copy(self, dest: array, src: array, dest_offset: int, src_offset: int, count: int) -> bool:
        if self.is_recording:
            self._meet(src, False, False, "the source of a copy")
            self._meet(dest, True, True, "the destination of a copy")
        return super().before_copy(dest, src, dest_offset, src_offset, count)

    def before_write(self, dest: array) -> None:
        if self.is_recording:
            self._meet(dest, True, False, "an array that is filled")
        super().before_write(dest)

    def _meet(self, held: array, is_written: bool, needs_gradient: bool, what: str) -> None:
        """Views of memory that has got a gradient share it, whether or not they need one."""
        if not held.size or not _holds_floats(held._element):
            return
        start = held._ptr or 0
        if any(low <= start < high for low, high in self._operands):
            return
        if held.grad is not None:
            if is_written and held.descriptor not in self._cleared:  # A scratch array has one from the last pass.
                self._cleared.add(held.descriptor)
                held.device.fill(held.grad.span(), bytes(held._element_size))
            return
        low, high = (start + offset for offset in memory.byte_range(held.shape, held.strides, held._element_size))
        rooms = self._rooms[allocation(held)]
        room = next((each for each in rooms if each[0] < high and low < each[1]), None)
        if room is None and not needs_gradient:
            return
        if room is None:  # Views that come later may take in any other part of the memory.
            first, last = _bounds(held._owner) or (low, high)
            rooms.append(room := (first, last, Buffer.allocate(held.device, (last - first,), scalars.uint8)))
            room[2].assign(None)
        if low < room[0] or high > room[1]:
            raise RuntimeError(f"{what} overlaps other views of its array, so make that with requires_grad=True")
        region = memory.Region(room[2].ptr + start - room[0], held.shape, held.strides, room[2].owner)
        held.grad = array._over(region, held.dtype, held.device)
        self._lent_to.append(held)
        self._cleared.add(held.descriptor)


def _bounds(owner: Any) -> tuple[int, int] | None:
    """The range of addresses of an allocation, if it is known. It starts at a multiple of the alignment."""
    if isinstance(owner, np.ndarray) and owner.flags.c_contiguous:
        start, size = memory.address_of(owner), owner.nbytes
    elif hasattr(owner, "address"):  # on a GPU
        start, size = owner.address, owner.size
    else:
        return None
    return start - start % memory.ALIGNMENT, start + size


def _holds_floats(t: Any) -> bool:
    if isinstance(t, Struct):
        return any(map(_holds_floats, t.fields.values()))
    return layout.scalar_type_of(t) in scalars.FLOAT_TYPES
