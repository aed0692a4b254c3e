"""Captures a Python function's work once, and replays it for later calls."""

from __future__ import annotations

import dataclasses
import weakref
from collections.abc import Callable, Collection, Hashable

from treadle._core.interop.pure.buffers import Arguments
from treadle._core.runtime.graphs.capture import Graph, ScopedCapture, capture_launch

caches: weakref.WeakSet[GraphCache] = weakref.WeakSet()


class GraphCache:
    """It keeps the `most` graphs that were used last, or all for None.

    A graph serves the calls whose arrays have the addresses that it was captured with. One that `is_staged` has arrays
    of its own and serves any: the parameters in `copied_in` and `copied_out`, or all for None, are copied at each call.
    """

    def __init__(
        self, most: int | None, is_staged: bool, copied_in: Collection[str] | None, copied_out: Collection[str] | None
    ) -> None:
        self.most, self._is_staged, self._copied_in, self._copied_out = most, is_staged, copied_in, copied_out
        self.graphs: dict[Hashable, tuple[Graph, Arguments]] = {}
        caches.add(self)

    def run(self, call: Callable[[Arguments], None], item: Arguments, key: Hashable) -> None:
        """`key` stands for all of `item` but the addresses."""
        if not self._is_staged:
            key = key, *(buffer.ptr for buffer in item.buffers.values())
        known = self.graphs.pop(key, None)
        own = known[1] if known else self._staged(item)
        for path, buffer in own.buffers.items() if self._is_staged else ():
            if path not in item.inputs:
                buffer.assign(None)
            elif not known or _is_listed(path, self._copied_in):
                buffer.assign(item.inputs[path])
        if not known:
            with ScopedCapture(item.device) as capture:
                call(own)
            assert capture.graph is not None
            known = capture.graph, own
        self.graphs[key] = known
        capture_launch(known[0])
        for path, buffer in item.outputs.items():
            if self._is_staged and _is_listed(path, self._copied_out):
                buffer.assign(own.outputs[path])
        self.trim()

    def _staged(self, item: Arguments) -> Arguments:
        if not self._is_staged:
            return item
        own = {path: buffer.empty_like() for path, buffer in item.buffers.items()}
        inputs, outputs = ({path: own[path] for path in each} for each in (item.inputs, item.outputs))
        return dataclasses.replace(item, inputs=inputs, outputs=outputs)

    def trim(self) -> None:
        for key in [] if self.most is None else list(self.graphs)[::-1][self.most :]:
            self.graphs.pop(key, None)


def _is_listed(path: str, names: Collection[str] | None) -> bool:
    return names is None or path.partition(".")[0] in names
