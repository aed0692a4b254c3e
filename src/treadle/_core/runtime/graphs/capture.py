"""Graphs: record launches, copies and fills once, and replay them with no Python in between."""

from __future__ import annotations

import enum
import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Self

from treadle._core.errors import ArgumentTypeError, ArgumentValueError
from treadle._core.runtime import observers
from treadle._core.runtime.arrays import handles, references
from treadle._core.runtime.arrays.dense import array
from treadle._core.runtime.cuda.streams import ScopedStream
from treadle._core.runtime.devices import gpus, recordings
from treadle._core.runtime.devices import graph_nodes as nodes
from treadle._core.runtime.devices.cpu_device import CPU
from treadle._core.runtime.devices.device import Device, Span
from treadle._core.runtime.devices.lookup import DeviceLike, get_device
from treadle._core.runtime.devices.recordings import Recording
from treadle._core.runtime.launch.modules import force_load
from treadle._core.types import scalars
from treadle._core.types.annotations import describe_value
from treadle._core.types.missing import missing


class CaptureMode(enum.IntEnum):
    """Which threads CUDA forbids to make unsafe calls during a capture. The CPU ignores it."""

    __module__ = "treadle"

    GLOBAL = 0
    THREAD_LOCAL = 1
    RELAXED = 2


class Graph:
    """Recorded work, for `capture_launch`. It keeps alive its kernels, and all that they are given or can reach."""

    is_loaded = False  # Graphs cannot be saved, and only loaded ones have parameters.
    get_param, get_param_ptr = missing("Graph.get_param"), missing("Graph.get_param_ptr")
    set_param = missing("Graph.set_param")

    def __init__(self, device: Device, recorded: Any, recording: Recording) -> None:
        self.device = device
        self.recorded = recorded
        self.nodes: Sequence[nodes.Node] = recorded.nodes
        self._handles = handles.reached_by(self.nodes, recording.handles)
        self._links = recording.links
        self.notes = recording.notes

    def reads(self) -> Iterator[Span]:
        """All that a replay may read."""
        return itertools.chain(nodes.reads(self.nodes), handles.spans(self.nodes, written=False))

    def writes(self) -> Iterator[Span]:
        """All that a replay may write."""
        return itertools.chain(nodes.writes(self.nodes), handles.spans(self.nodes, written=True))


def _device_of(device: DeviceLike, stream: Any) -> Device:
    return get_device(getattr(stream, "device", device))


def capture_begin(
    device: DeviceLike = None,
    stream: Any = None,
    force_module_load: bool | None = None,
    external: bool = False,
    apic: bool = False,
    capture_mode: CaptureMode = CaptureMode.THREAD_LOCAL,
) -> None:
    """Start recording a device's work instead of running it. `external`: another library has begun the capture.

    `apic` has no effect, since graphs cannot be saved.
    """
    device = _device_of(device, stream)
    if force_module_load:
        force_load(device)
    device.begin_capture(stream, external, CaptureMode(capture_mode))
    recordings.of_this_thread()[0].handles += handles.all_live()


def capture_end(device: DeviceLike = None, stream: Any = None) -> Graph:
    """Stop recording."""
    device = _device_of(device, stream)
    if any(each.is_in_condition and each.device is device for each in recordings.of_this_thread()):
        raise RuntimeError("a capture cannot end inside the body of capture_if or capture_while")
    return Graph(device, *device.end_capture(stream))


def capture_launch(graph: Graph, stream: Any = None) -> None:
    """Run a graph."""
    if not isinstance(graph, Graph):
        raise ArgumentTypeError(f"expected a Graph, got {describe_value(graph)}")
    if stream is not None and stream.device is not graph.device:
        raise ArgumentValueError(f"the graph is for device '{graph.device}', but the stream is on '{stream.device}'")
    is_watched = False
    for observer in observers.active[:]:
        is_watched |= bool(observer.before_graph(graph, stream))
    try:
        if is_watched:
            with ScopedStream(stream, sync_enter=False):
                _issue(graph.nodes)
        else:
            graph.recorded.launch(stream)
    finally:
        if graph._links:
            references.settle(graph._links)
    for observer in observers.active[:]:
        observer.after_graph(graph)


def _issue(recorded: Sequence[nodes.Node]) -> None:
    """Ask for the work of the nodes again, as the program did during their capture."""
    is_taped = False
    for node in recorded:
        match node:
            case nodes.LaunchNode(origin=None):
                node.device.launch(node.program, node.block, node.settings._replace(stream=None), node.arguments)
            case nodes.LaunchNode():
                node.arguments.launch()
            case nodes.CopyNode(device, dest, src, nodes.CopyRequest() as request):
                is_taped = observers.before_copy(*request)
                device.copy(dest, src, None, request)
                observers.after_write(request.dest)
            case nodes.CopyNode(device, dest, src, origin) if not (is_taped and origin == "gradients"):
                device.copy(dest, src, None, origin)
            case nodes.FillNode(device, dest, element, None):
                device.fill(dest, element)
            case nodes.FillNode(_, _, element, array() as filled):
                filled._fill_bytes(element)
            case nodes.HostCallNode(action):
                CPU.call(action)
            case nodes.IfNode(condition, then, otherwise):
                capture_if(condition, functools.partial(_issue, then), functools.partial(_issue, otherwise))
            case nodes.WhileNode(condition, body):
                capture_while(condition, functools.partial(_issue, body))
            case nodes.ChildNode(inner):
                _issue(inner)


class ScopedCapture:
    """Record the work in a `with` block. Afterwards it is in `graph`. The arguments are those of `capture_begin`."""

    def __init__(
        self,
        device: DeviceLike = None,
        stream: Any = None,
        force_module_load: bool | None = None,
        external: bool = False,
        apic: bool = False,
        capture_mode: CaptureMode = CaptureMode.THREAD_LOCAL,
    ) -> None:
        self.device, self.stream = device, stream
        self._settings = force_module_load, external, apic, capture_mode
        self.active = False
        self.graph: Any = None

    def __enter__(self) -> Self:
        self._capturing = _device_of(self.device, self.stream)
        capture_begin(self._capturing, self.stream, *self._settings)
        self.active, self.graph, self._recording = True, None, recordings.of_this_thread()[0]
        return self

    def __exit__(self, kind: Any, error: BaseException | None, traceback: Any) -> None:
        self.active, recording = False, vars(self).pop("_recording")
        if error is not None:
            recording.failure = error  # So nothing is compiled for a graph that will be dropped.
        try:
            self.graph = capture_end(self._capturing, self.stream)
        except RuntimeError:
            if error is None:  # Otherwise this follows from the error in the block, which says more.
                raise


def is_conditional_graph_supported() -> bool:
    """Whether graphs can hold `capture_if` and `capture_while`. They can, unless a CUDA driver is older than 12.4."""
    return all(device.has_conditional_graphs for device in gpus.devices())


def _check_condition(condition: Any) -> None:
    if not isinstance(condition, array) or condition.array_type.dtype is not scalars.int32 or not condition.size:
        raise ArgumentTypeError(f"a condition is an array of at least one int32, got {condition!r}")


def _is_true(condition: array, stream: Any) -> bool:
    if stream is not None:
        condition.device.synchronize()
    return bool(condition[(slice(1),) * condition.ndim]._stored().item())


def _as_callable(body: Any, condition: array, stream: Any, kwargs: dict[str, Any]) -> Callable[[], None]:
    if isinstance(body, Graph):
        if body.device is not condition.device:
            raise ArgumentValueError(f"the graph is for '{body.device}', but the condition is on '{condition.device}'")
        return functools.partial(capture_launch, body, stream)
    if not callable(body):
        raise ArgumentTypeError(f"a branch or loop body is a function or a Graph, got {describe_value(body)}")
    return functools.partial(body, **kwargs)


def _begin_condition(condition: array) -> None:
    for observer in observers.active[:]:
        observer.before_condition(condition)


def _end_condition(recording: Recording, node: nodes.IfNode | nodes.WhileNode) -> None:
    level = recording.levels[-1]
    position = len(level) - 1
    for observer in observers.active[:]:
        if follow := observer.after_condition(is_loop=isinstance(node, nodes.WhileNode)):
            stand_in = functools.partial(follow, functools.partial(_issue, [node]))
            level[position] = node._replace(stand_in=stand_in)  # type: ignore[call-arg]


def _recorder(
    recording: Recording, into: list[nodes.Node], body: Callable[[], object], condition: array
) -> Callable[[], None]:
    def observed() -> None:
        body()
        for observer in observers.active[:]:
            observer.after_body(condition)

    return functools.partial(recording.record_into, into, observed)


def capture_if(condition: array, on_true: Any = None, on_false: Any = None, stream: Any = None, **kwargs: Any) -> None:
    """Run `on_true` if the first element of `condition` is not zero, otherwise `on_false`.

    Each is a Graph, or a function that gets `kwargs`. During a capture both are recorded, and each replay chooses.
    """
    _check_condition(condition)
    then, otherwise = (None if b is None else _as_callable(b, condition, stream, kwargs) for b in (on_true, on_false))
    if recording := condition.device.recording:
        _begin_condition(condition)
        recording.add(node := nodes.IfNode(condition, [], []))
        then = _recorder(recording, node.then, then or tuple, condition)
        otherwise = otherwise and _recorder(recording, node.otherwise, otherwise, condition)
        condition.device.capture_if(condition.span(), then, otherwise, stream)
        _end_condition(recording, node)
    elif (chosen := then if _is_true(condition, stream) else otherwise) is not None:
        chosen()


def capture_while(condition: array, while_body: Any, stream: Any = None, **kwargs: Any) -> None:
    """Repeat a Graph, or a function that gets `kwargs`, while the first element of `condition` is not zero.

    During a capture the body is recorded once, and each replay loops.
    """
    _check_condition(condition)
    body = _as_callable(while_body, condition, stream, kwargs)
    if recording := condition.device.recording:
        _begin_condition(condition)
        recording.add(node := nodes.WhileNode(condition, []))
        condition.device.capture_while(condition.span(), _recorder(recording, node.body, body, condition), stream)
        _end_condition(recording, node)
    else:
        while _is_true(condition, stream):
            body()
