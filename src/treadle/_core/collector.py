"""Keeps Python's garbage collector away from work that makes many objects which stay in use."""

import contextlib
import gc
import sys
from collections.abc import Iterator


@contextlib.contextmanager
def collector_paused() -> Iterator[None]:
    """Searching such objects again and again doubles the time of a build, and adds a tenth to an import."""
    collects, modules = gc.isenabled(), len(sys.modules)
    gc.disable()
    try:
        yield
    finally:
        if len(sys.modules) > modules and not gc.get_freeze_count():
            gc.freeze()  # Modules never become garbage. This makes their objects old without a search.
            gc.unfreeze()
        if collects:
            gc.enable()
