"""Lets tapes and timers see the work that Python asks for."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from treadle._core.runtime.arrays.dense import array
    from treadle._core.runtime.graphs.capture import Graph
    from treadle._core.runtime.launch.launches import Launch


class Observer:
    """Is told of launches, copies and fills while it is in `active`. Work of size zero is not reported."""

    is_recording = False  # True for a tape, while it records
    guards_gradients = False  # True if it has to see even trial runs

    def before_launch(self, launch: Launch) -> bool | None:
        """The arguments have been checked. Return True if this has run the launch itself.

        To keep the launch, keep `launch.copy()`.
        """
        return False

    def overlooks(self, program: Any, block: bytes) -> bool:
        """Whether it need not be told of this launch, which saves the making of a `Launch`."""
        return False

    def after_launch(self, launch: Launch) -> None:
        """The device has taken the launch without an error."""

    def before_copy(self, dest: array, src: array, dest_offset: int, src_offset: int, count: int) -> bool | None:
        """`count` elements are about to be copied. Return True to leave the gradients alone."""
        return False

    def before_write(self, dest: array) -> None:
        """The array is about to be filled."""

    def after_write(self, dest: array) -> None:
        """The device has taken a copy or a fill."""

    def before_graph(self, graph: Graph, stream: Any) -> bool | None:
        """A graph is about to be launched. `graph.writes()` tells what it may write.

        Return True to have it run node by node, as ordinary work of which all observers are told.
        """
        return False

    def after_graph(self, graph: Graph) -> None:
        """The device has taken the graph."""

    def before_lending(self, lent: array) -> None:
        """Its memory is about to be shown to NumPy or another library, whose writes are not reported."""

    def before_condition(self, condition: array) -> None:
        """A capture is about to get a `capture_if` or a `capture_while`."""

    def after_body(self, condition: array) -> None:
        """It has got the true branch (which may be empty), the false one, or the body of the loop."""

    def after_condition(self, is_loop: bool) -> Callable[[Callable[[], None]], None] | None:
        """It has got all of them.

        For a loop on the CPU, it may return a function that each replay calls instead. That gets another, which runs
        the loop as ordinary work.
        """
        return None


# While this is empty, launches take a faster path. Change it in place.
active: list[Observer] = []
trials = 0  # How many checks of a gradient are running launches on inputs that they will put back.


class _Thread(threading.local):
    scope: object = None  # Each run of an operator has its own. A tape records only in the one where it was entered.


thread = _Thread()


@contextlib.contextmanager
def own_scope() -> Iterator[None]:
    """The tapes that this thread has entered do not record what it does inside."""
    outer, thread.scope = thread.scope, object()
    try:
        yield
    finally:
        thread.scope = outer


def recording_tape() -> Any:
    for observer in active:
        if observer.is_recording:
            return observer
    return None


def before_copy(dest: array, src: array, dest_offset: int, src_offset: int, count: int) -> bool:
    """Tells them all, and returns whether any wants the gradients left alone."""
    answers = [observer.before_copy(dest, src, dest_offset, src_offset, count) for observer in active[:]]
    return any(answers)


def after_write(dest: array) -> None:
    for observer in active[:]:
        observer.after_write(dest)
