"""The stacks of Treadle's own threads. Some systems, and some programs, give new threads very small ones."""

import contextlib
import os
import threading
from collections.abc import Iterator

# Pages that are never touched cost nothing, except on Windows, which counts them against its commit limit.
_STACK_BYTES = (8 if os.name == "nt" else 32) << 20
_lock = threading.RLock()


@contextlib.contextmanager
def large_stacks() -> Iterator[None]:
    """For the threads that are started in the `with` block."""
    with _lock:
        previous = threading.stack_size(_STACK_BYTES)
        try:
            yield
        finally:
            threading.stack_size(previous)


def _forget_lock() -> None:
    global _lock
    _lock = threading.RLock()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_forget_lock)
