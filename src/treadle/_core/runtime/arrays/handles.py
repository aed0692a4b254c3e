"""Objects that kernels reach through an id, such as meshes. Tapes and graphs have to know their memory."""

from __future__ import annotations

import atexit
import ctypes
import sys
import weakref
from collections.abc import Collection, Iterable, Iterator, Sequence
from typing import TYPE_CHECKING, Protocol

from treadle._core.runtime.devices import graph_nodes, recordings
from treadle._core.types import layout, scalars

if TYPE_CHECKING:
    from treadle._core.runtime.arrays.dense import array
    from treadle._core.runtime.devices.device import Device, Span


class Handle(Protocol):
    @property
    def id(self) -> int: ...

    def reachable_arrays(self) -> Iterable[array | None]:
        """Every array that a kernel may read through the id, including the record that the id points to.

        They change only by launches, copies and fills, so that observers see it.
        """


# By id. Whoever adds one removes it: a `WeakValueDictionary` would add a sixth to the time to build a small mesh.
live: dict[int, weakref.ref[Handle]] = {}

# Rises when an existing array gains or loses a gradient, since records and arrays of structs point to the old one.
gradient_changes = 0


def add(handle: Handle) -> None:
    live[handle.id] = weakref.ref(handle)
    for recording in recordings.active:
        recording.handles.append(handle)


def find(id: int) -> Handle | None:
    reference = live.get(id)
    return None if reference is None else reference()


def all_live() -> list[Handle]:
    return [handle for reference in live.copy().values() if (handle := reference()) is not None]


@atexit.register
def _outlive_daemon_threads() -> None:
    """A launch holds only the id. One on a daemon thread runs on while Python frees the globals of its modules."""
    if len(sys._current_frames()) > 1:
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(all_live()))


def named_in(block: bytes) -> list[Handle]:
    """Those whose ids are among the packed arguments."""
    words = memoryview(block)[: len(block) // 8 * 8].cast("Q") if live else ()
    return [handle for handle in map(find, filter(live.__contains__, set(words))) if handle is not None]


def reached_by(nodes: Sequence[graph_nodes.Node], candidates: list[Handle]) -> list[Handle]:
    """Those that a graph may use. An id in an array or a constant could be that of any candidate."""
    reached: dict[int, Handle] = {}
    for node in graph_nodes.walk(nodes) if candidates else ():
        if isinstance(node, graph_nodes.LaunchNode) and node.program.argument_use.reads_indirectly:
            named, dtypes = named_in(node.block), [held.array_type.dtype for held in node.arrays]
            if not named or any(t is scalars.uint64 or isinstance(t, layout.Record) for t in dtypes):
                return candidates
            reached |= {handle.id: handle for handle in named}
    return list(reached.values())


def spans(nodes: Sequence[graph_nodes.Node], written: bool) -> Iterator[Span]:
    """What launches may write, or else read, through the ids among their arguments."""
    for node in graph_nodes.walk(nodes) if live else ():
        if isinstance(node, graph_nodes.LaunchNode) and node.goes_indirectly(written):
            ids = [handle.id for handle in named_in(node.block)]
            yield from (held.span() for held in arrays_on(node.device, ids))


def arrays_on(device: Device, ids: Collection[int] | None = None) -> list[array]:
    """Those of the objects with these ids, or of all."""
    chosen = [handle for handle in all_live() if ids is None or handle.id in ids]
    reachable = (held for handle in chosen for held in handle.reachable_arrays())
    return [held for held in reachable if held is not None and held.size and held.device is device]
