"""Timers for blocks of Python, and for each launch, copy and fill inside them."""

from __future__ import annotations

import builtins
import collections
import contextlib
import dataclasses
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Self

import treadle as wp
from treadle._core.runtime import observers

TIMING_KERNEL = 1
"""The bit of a timer's `cuda_filter` for the program's own kernels."""
TIMING_KERNEL_BUILTIN = 2
"""The bit of a timer's `cuda_filter` for Treadle's own kernels."""
TIMING_MEMCPY = 4
"""The bit of a timer's `cuda_filter` for copies."""
TIMING_MEMSET = 8
"""The bit of a timer's `cuda_filter` for fills."""
TIMING_GRAPH = 16
"""The bit of a timer's `cuda_filter` for replays of graphs."""
TIMING_ALL = 0xFFFFFFFF
"""The `cuda_filter` for every kind of activity."""


@dataclasses.dataclass
class TimingResult:
    """One activity of a device. `filter` is its kind, and `elapsed` is in milliseconds."""

    device: wp.Device
    name: str
    filter: int
    elapsed: float


class _Recorder(observers.Observer):
    """Marks the start and end of each activity: by the clock on the CPU, and with events on a GPU."""

    def __init__(self, kinds: int) -> None:
        self.kinds = kinds
        self.finished: list[tuple[TimingResult, Any, Any, Any]] = []
        self._started: dict[int, tuple[TimingResult, Any, Any]] = {}  # By thread.

    def _start(self, device: wp.Device, name: str, kind: int, stream: Any = None) -> None:
        self._started.pop(threading.get_ident(), None)  # Left by an activity that raised.
        if kind & self.kinds and not device.is_capturing:
            stream = stream or device.stream if device.is_cuda else None
            self._started[threading.get_ident()] = TimingResult(device, name, kind, 0.0), stream, _mark(stream)

    def _finish(self, subject: Any) -> None:
        started = self._started.pop(threading.get_ident(), None)
        if started is not None:
            self.finished.append((*started, _mark(started[1])))

    after_launch = after_write = after_graph = _finish  # type: ignore[assignment]

    def before_launch(self, launch: wp.Launch) -> None:
        is_builtin = launch.kernel.module.name.startswith("treadle.")
        role = "builtin" if is_builtin else "backward" if launch.adjoint else "forward"
        kind = TIMING_KERNEL_BUILTIN if is_builtin else TIMING_KERNEL
        self._start(launch.device, f"{role} kernel {launch.kernel.key}", kind, launch.settings.stream)

    def before_copy(self, dest: wp.array, src: wp.array, dest_offset: int, src_offset: int, count: int) -> None:
        route = "to".join("H" if side.device.is_cpu else "D" for side in (src, dest))
        self._start(src.device if dest.device.is_cpu else dest.device, f"memcpy {route}", TIMING_MEMCPY)

    def before_write(self, dest: wp.array) -> None:
        self._start(dest.device, "memset", TIMING_MEMSET)

    def before_graph(self, graph: wp.Graph, stream: Any) -> None:
        self._start(graph.device, "graph", TIMING_GRAPH, stream)

    def results(self) -> list[TimingResult]:
        for result, stream, start, end in self.finished:
            result.elapsed = 1000 * (end - start) if stream is None else wp.get_event_elapsed_time(start, end)
        return [result for result, *_ in self.finished]


def _mark(stream: Any) -> Any:
    if stream is None:
        return time.perf_counter()
    return stream.record_event(wp.Event(stream.device, enable_timing=True))


def timing_begin(cuda_filter: int = TIMING_ALL, synchronize: bool = True) -> None:
    """Start to time each activity of the kinds in `cuda_filter`, on every device. Calls can be nested."""
    if synchronize:
        wp.synchronize()
    observers.active.append(_Recorder(cuda_filter))


def timing_end(synchronize: bool = True) -> list[TimingResult]:
    """The activities since the matching `timing_begin`, in order. A kernel's first launch includes its compilation."""
    recorders = [observer for observer in observers.active if isinstance(observer, _Recorder)]
    if not recorders:
        raise RuntimeError("timing_end() needs a timing_begin() before it")
    observers.active.remove(recorders[-1])
    if synchronize:
        wp.synchronize()
    return recorders[-1].results()


def timing_print(results: Sequence[TimingResult], indent: str = "") -> None:
    """Print the activities in order, and then their totals."""
    lines = [f"{'ms':>12}  {'device':8}activity"]
    lines += [f"{result.elapsed:12.4f}  {result.device!s:8}{result.name}" for result in results]
    times = collections.defaultdict(list)
    for result in results:
        times[result.device, result.name].append(result.elapsed)
    lines += ["", f"{'total ms':>12}  {'device':8}{'count':>6}  activity"]
    for (device, name), each in sorted(times.items(), key=lambda item: -sum(item[1])):
        lines.append(f"{sum(each):12.4f}  {device!s:8}{len(each):6}  {name}")
    for line in lines if results else ["No activity"]:
        print((indent + line).rstrip())


class _Nesting(threading.local):
    depth = 0


class ScopedTimer:
    """Times a `with` block, and prints the result. Afterwards it is in `elapsed`, in milliseconds.

    `dict` collects the times in lists, by name. `detailed` adds Python's profile. `synchronize` waits for the GPUs at
    both ends. `cuda_filter` puts the block's activities in `timing_results`, which `report_func` or `timing_print`
    prints. `use_nvtx` marks the block for NVIDIA's profilers, with the `nvtx` package. The block is a scope of the
    active tape, unless `skip_tape`. Setting `ScopedTimer.enabled` to False turns all timers off.
    """

    enabled = True
    _nesting = _Nesting()

    def __init__(
        self,
        name: str,
        active: bool = True,
        print: bool = True,
        detailed: bool = False,
        dict: builtins.dict[str, list[float]] | None = None,
        use_nvtx: bool = False,
        color: int | str = "rapids",
        synchronize: bool = False,
        cuda_filter: int = 0,
        report_func: Callable[..., None] | None = None,
        skip_tape: bool = False,
    ) -> None:
        self.name, self.active, self.print, self.detailed = name, active and self.enabled, print, detailed
        self.dict, self.use_nvtx, self.color, self.synchronize = dict, use_nvtx, color, synchronize
        self.cuda_filter, self.report_func, self.skip_tape = cuda_filter, report_func or timing_print, skip_tape
        self.elapsed = 0.0
        self.extra_msg = ""  # Is added to what is printed.
        self.timing_results: list[TimingResult] = []
        if dict is not None:
            dict.setdefault(name, [])

    def __enter__(self) -> Self:
        with contextlib.ExitStack() as stack:
            if not self.skip_tape:
                tapes: list[Any] = [each for each in observers.active if hasattr(each, "record_scope_begin")]
                for tape in tapes:
                    tape.record_scope_begin(self.name)
                    stack.callback(tape.record_scope_end)
            if self.active:
                self._start(stack)
            self._stack = stack.pop_all()
        return self

    def __exit__(self, *exception: Any) -> None:
        self._stack.close()
        if not self.active:
            return
        if self.dict is not None:
            self.dict.setdefault(self.name, []).append(self.elapsed)
        if self.print:
            indent = "    " * self._nesting.depth
            if self.timing_results:
                self.report_func(self.timing_results, indent=indent)
            print(f"{indent}{self.name} took {self.elapsed:.2f} ms {self.extra_msg}".rstrip())

    def _start(self, stack: contextlib.ExitStack) -> None:
        if self.synchronize:
            wp.synchronize()
        if self.cuda_filter:
            timing_begin(self.cuda_filter, synchronize=False)
            stack.callback(lambda: setattr(self, "timing_results", timing_end(synchronize=False)))
        if self.detailed:
            import cProfile

            profile = cProfile.Profile()
            stack.callback(profile.print_stats, sort="tottime")
            stack.enter_context(profile)
        if self.use_nvtx:
            import nvtx

            # A range with a handle, since timers that are entered by hand need not nest.
            stack.callback(nvtx.end_range, nvtx.start_range(self.name, color=self.color))
        stack.enter_context(self._clock())

    @contextlib.contextmanager
    def _clock(self) -> Iterator[None]:
        self._nesting.depth += bool(self.print)
        start = time.perf_counter()
        try:
            yield
        finally:
            self._nesting.depth -= bool(self.print)
            if self.synchronize:
                wp.synchronize()
            self.elapsed = 1000 * (time.perf_counter() - start)
