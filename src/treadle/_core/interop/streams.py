"""Runs an operator's work on the stream of the framework that calls it."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any

from treadle._core.runtime.graphs.capture import ScopedCapture


@contextlib.contextmanager
def on_their_stream(device: Any, handle: int) -> Iterator[bool]:
    """If the framework is capturing, the work joins its graph, which then keeps the kernels and temporaries alive.

    Gives whether that is so.
    """
    from treadle._core.runtime.cuda.releases import outside_graphs

    theirs = device.stream_at(handle)
    theirs.follow(device.stream)
    is_new = theirs.is_capturing and device.capture_of(handle) is None
    joined = ScopedCapture(stream=theirs, external=True) if is_new else contextlib.nullcontext()
    with device.using(theirs), joined, outside_graphs():
        yield is_new
