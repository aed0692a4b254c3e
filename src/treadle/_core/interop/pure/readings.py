"""Gives the backward pass of a kernel the values that its forward call read from Python.

The two need not be one build, or even one form of the kernel: `jacrev` batches the backward pass alone.
"""

from __future__ import annotations

import itertools
from typing import Any, NamedTuple

from treadle._core.errors import ArgumentValueError
from treadle._core.frontend.reads import Read, Reads, is_same
from treadle._core.interop.pure.buffers import Buffer
from treadle._core.interop.pure.tokens import MOST_REMEMBERED, Tokens, remember
from treadle._core.ir.building import build_lock
from treadle._core.runtime.devices.device import Device, Program
from treadle._core.runtime.launch.compiled import Compiled
from treadle._core.runtime.launch.launches import Launch
from treadle._core.runtime.launch.lowering import Lowering
from treadle._core.settings import scopes


class _Reading(NamedTuple):
    number: int
    reads: list[Read]
    builds: dict[Any, Compiled]  # by `_form`

    def admits(self, build: Compiled) -> bool:
        build.read_for_gradients()
        made = build.reads.made
        return len(made) == len(self.reads) and all(map(_agree, self.reads, made))


def _agree(old: Read, new: Read) -> bool:
    return old.label == new.label and is_same(old.value, new.value)


def _form(command: Launch) -> Any:
    return command.kernel, command.device, command.block_dim


class _PastLowering(Lowering):
    def program(self, device: Device) -> Program:
        """A warm start would read the values of now."""
        return device.build(self.ir, self.options, self.module)


class Readings:
    """Those of one function. `key` stands for a concrete kernel and all its lifted forms."""

    def __init__(self, name: str) -> None:
        self._name, self._tokens, self._numbers = name, Tokens(name), itertools.count(1)
        self._latest: dict[Any, _Reading] = {}
        self._by_number: dict[int, _Reading] = {}

    def note(self, command: Launch, key: Any, token: Buffer) -> None:
        """Pin a forward launch to the values of now, and write their number."""
        command.pin()
        build, reading = command.compiled, self._latest.get(key)
        if reading is None or reading.builds.get(_form(command)) is not build:
            with build_lock:
                reading = self._latest.get(key)
                if reading is None or not reading.admits(build):
                    reading = self._latest[key] = _Reading(next(self._numbers), list(build.reads.made), {})
                    remember(self._by_number, reading.number, reading)
                reading.builds[_form(command)] = build
        self._tokens.write(token, key, reading.number)

    def recall(self, command: Launch, key: Any, token: Buffer) -> None:
        """Pin a launch to the values that the token stands for."""
        number = self._tokens.read(token, key)
        if not number:
            return command.pin()
        if (reading := self._by_number.get(number)) is None:
            raise ArgumentValueError(
                f"the globals that '{self._name}' reads have changed {MOST_REMEMBERED} times since the call whose "
                "gradient is wanted; pass them as arguments"
            )
        if _form(command) not in reading.builds:
            with build_lock:
                present = command.compiled
                reading.builds[_form(command)] = present if reading.admits(present) else _rebuilt(command, reading)
        command.pin(reading.builds[_form(command)])


def _rebuilt(command: Launch, reading: _Reading) -> Compiled:
    kernel, options = command.kernel, command.compiled.options
    lowering = _PastLowering(kernel.module.name, kernel.key, kernel.definition, kernel.parameters, options)
    lowering.reads = Reads.frozen(reading.reads)
    build = Compiled(lowering, command.device)
    build.mark_current(scopes.version)
    return build
