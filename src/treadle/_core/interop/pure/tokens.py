"""A token is a result that tells a backward pass what its forward call read from Python.

Being an array, it follows the call through whatever a framework's compiler does. It holds a positive number, or zero
where a compiler has made one up for a branch that was not taken.
"""

from __future__ import annotations

import struct
import threading
from collections.abc import Hashable
from typing import Any

from treadle._core.interop.pure.buffers import Buffer

MOST_REMEMBERED = 4096

_lock = threading.Lock()


def remember(table: dict[Any, Any], key: Hashable, value: Any) -> None:
    """The table forgets the entry that was written longest ago."""
    with _lock:
        table.pop(key, None)
        table[key] = value
        if len(table) > MOST_REMEMBERED:
            del table[next(iter(table))]


class Tokens:
    """Those of one function. Reading a GPU's memory is a wait, so that is done only where there is no other way."""

    def __init__(self, name: str) -> None:
        self._name = name
        self._only: dict[Hashable, int] = {}  # the number that all calls with this key have written, or 0
        self._captured: dict[int, int] = {}  # by address, what graphs write

    def write(self, token: Buffer, key: Hashable, number: int) -> None:
        """`key` is the same for the calls that may be mistaken for each other."""
        remember(self._only, key, number if self._only.get(key, number) == number else 0)
        if token.device.is_cpu:  # Not a fill, which a capture would put off until after the backward pass has looked.
            token.on_host()[:] = number
            return
        token.device.fill(token.span, struct.pack("=i", number))
        if token.device.stream.is_capturing:
            remember(self._captured, token.ptr, number)

    def read(self, token: Buffer, key: Hashable) -> int:
        if token.device.is_cuda and (number := self._only.get(key)):
            return number
        if token.device.is_cpu or not token.device.stream.is_capturing:
            return int(token.on_host().max())
        if token.ptr not in self._captured:
            raise RuntimeError(
                f"the globals that '{self._name}' reads have changed, so a graph can hold its gradient only if its "
                "forward call was captured too; pass the values that change as arguments"
            )
        return self._captured[token.ptr]
