"""Gives back what the driver has handed out, after the work that may use it. It never waits, or spoils a capture.

The null stream comes after every blocking stream, as Treadle's own are. Other libraries' streams are mostly not, so
each leaves an event when Treadle has done with it, and the null stream waits for those events too.

A library that has borrowed an array may use it on a stream that is unknown, or gone by the time that it is freed. No
event can stand for that work, so the memory is held until the host next waits for the whole device.
"""

from __future__ import annotations

import collections
import functools
import os
import threading
import weakref
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

from treadle._core.cuda.driver import api, cu
from treadle._core.runtime.cuda.recycling import FreeLists
from treadle._core.runtime.cuda.streams import Event, Stream
from treadle._core.runtime.devices import gpus

if TYPE_CHECKING:
    from treadle._core.runtime.cuda.device import CudaDevice

Call = tuple[Callable[..., Any], tuple[Any, ...]]
_MOST_HELD = 1 / 8  # of the device's memory
_RELAXED = api.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED

lock = threading.Lock()  # No capture begins while it is held. Collections, which may happen anywhere, only try it.


class outside_graphs:
    """Lets this thread make the calls that a capture forbids because it would not record them."""

    def __enter__(self) -> None:
        self._earlier = cu.cuThreadExchangeStreamCaptureMode(_RELAXED)

    def __exit__(self, *_: object) -> None:
        cu.cuThreadExchangeStreamCaptureMode(self._earlier)


class _Keeper:
    """Stands for the owner of another library's memory."""

    def __init__(self, owner: object) -> None:
        self.owner = owner


class Releases:
    def __init__(self, device: CudaDevice) -> None:
        self.device = device
        self._due: collections.deque[Call] = collections.deque()
        self._waiting: collections.deque[tuple[list[Event], Call]] = collections.deque()
        self._last_uses: dict[int, Event] = {}  # by the handle of a stream that the null stream has yet to wait for
        self._held: list[Call] = []
        self._held_bytes = 0
        self._process = os.getpid()
        self.free_lists = FreeLists(self)

    def add(self, owner: object, function: Callable[..., Any], *arguments: Any) -> weakref.finalize:
        """Make a call once `owner` is collected and no capture is known. At exit the driver releases everything."""
        release = weakref.finalize(owner, self.collected, (function, arguments))
        release.atexit = False
        return release

    def add_when_idle(
        self, owner: object, function: Callable[..., Any], *arguments: Any, users: Sequence[CudaDevice] = ()
    ) -> weakref.finalize:
        """As `add`, but only after the work that this device, or all the `users`, had been given by then."""
        return self.add(owner, self._await_work, users or [self.device], (function, arguments))

    def return_to_pool(self, address: int) -> None:
        self.device.cu.cuMemFreeAsync(address, self.after_all_work().cuda_stream)

    def _await_work(self, users: Sequence[CudaDevice], call: Call) -> None:
        events = [each.releases.after_all_work().record_event() for each in users if each.has_context]
        self._waiting.append((events, call))

    def add_borrowers(self, release: weakref.finalize, streams: set[int | None], size: int) -> None:
        """Make a release wait for the streams that are in the set by then. None stands for any stream."""
        if detached := release.detach():
            owner, _, (call,), _ = detached
            self.add(owner, self._await_borrowers, streams, size, call)

    def _await_borrowers(self, streams: set[int | None], size: int, call: Call) -> None:
        for handle in streams:
            if handle is not None:
                self.note_use(self.device.stream_at(handle))
        if None in streams:
            self._held.append(call)
            self._held_bytes += size
        else:
            self._due.append(call)

    def borrow(self, owner: object, handle: int | None) -> object:
        """What to keep in place of the owner of memory that another library will reuse in the order of a stream.

        That stream may be unknown. When the result is collected, Treadle's work comes before any such reuse.
        """
        own, theirs = self.device.stream, None if handle is None else self.device.stream_at(handle)
        if own.is_capturing or theirs is own:
            return owner
        if theirs and ((theirs.is_blocking and own.is_blocking) or theirs.is_capturing):
            return owner
        keeper = _Keeper(owner)
        if theirs and self.device.is_lasting(theirs):
            self.add(keeper, lambda: theirs.follow(self.after_all_work()))
        else:
            self.add_when_idle(keeper, _Keeper, owner)  # The call does nothing, but has the owner until it is made.
        return keeper

    def wait_for_device(self) -> None:
        """Not while anyone may be capturing."""
        held, self._held, self._held_bytes = self._held, [], 0
        self.device.cu.cuCtxSynchronize()
        self._due.extend(held)
        self.make_due()

    def make_room(self, is_out_of_memory: bool) -> None:
        """Before an allocation."""
        if is_out_of_memory:
            self.outside_captures(self.free_lists.return_all)
        is_urgent = self._held and (is_out_of_memory or self._held_bytes > self._most_held_bytes)
        if is_urgent and not self.device.may_be_capturing:
            self.wait_for_device()
        self.make_due(wait=is_out_of_memory)

    @functools.cached_property
    def _most_held_bytes(self) -> float:
        return _MOST_HELD * self.device.total_memory

    def collected(self, call: Call) -> None:
        if os.getpid() == self._process:  # A forked child has no use of the driver.
            self._due.append(call)
            self.make_due()

    def make_due(self, wait: bool = False) -> None:
        """Make the calls whose time has come. `wait` is for when memory has run out."""
        self.device.foreign_graphs.forget_destroyed()
        if self._due or self._waiting:
            self.outside_captures(self._make_calls, wait)

    def _make_calls(self, wait: bool) -> None:
        while call := self._next(wait):
            call[0](*call[1])

    def outside_captures(self, function: Callable[..., None], *arguments: Any) -> None:
        """Make the call now, unless a capture is known or another such call is under way."""
        if not lock.acquire(blocking=False):
            return
        try:
            if not any(each.has_context and each.may_be_capturing for each in {self.device, *gpus.devices()}):
                with outside_graphs():  # Another library may capture on a stream that Treadle has never seen.
                    function(*arguments)
        finally:
            lock.release()

    def _next(self, wait: bool) -> Call | None:
        if self._due:
            return self._due.popleft()
        if not self._waiting:
            return None
        events = self._waiting[0][0]
        for event in events if wait else ():
            event.device.cu.cuEventSynchronize(event.cuda_event)
        return self._waiting.popleft()[1] if all(event.is_complete for event in events) else None

    def note_use(self, stream: Stream) -> None:
        """After giving work to a stream that is not, or is no longer, current. Its owner may then destroy it."""
        if not (stream.is_blocking or stream.is_capturing):
            event = self._last_uses.get(stream.cuda_stream) or Event(self.device)
            self.device.cu.cuEventRecordWithFlags(event.cuda_event, stream.cuda_stream, 0)
            self._last_uses[stream.cuda_stream] = event

    def after_all_work(self) -> Stream:
        """The null stream, whose next work follows all that Treadle has given to any stream."""
        device = self.device
        for thread, stream in device.chosen_streams.copy().items():
            self.note_use(stream)
            if not thread.is_alive():
                del device.chosen_streams[thread]
        while self._last_uses:
            device.null_stream.wait_event(self._last_uses.popitem()[1])
        return device.null_stream
