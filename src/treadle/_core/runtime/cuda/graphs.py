"""CUDA graphs, made by capturing a stream."""

from __future__ import annotations

import collections
import contextlib
import functools
import itertools
import struct
import threading
from collections.abc import Sequence
from typing import Any

from treadle._core.cuda import driver
from treadle._core.cuda.driver import api, plain_edges
from treadle._core.cuda.errors import CudaError
from treadle._core.runtime.cuda import releases
from treadle._core.runtime.cuda.dependencies import REPLACE, Dependencies, update_dependencies
from treadle._core.runtime.cuda.helpers import run_helper
from treadle._core.runtime.cuda.mirrors import Mirrors
from treadle._core.runtime.cuda.streams import ScopedStream, Stream
from treadle._core.runtime.devices import gpus, recordings
from treadle._core.runtime.devices import graph_nodes as nodes
from treadle._core.runtime.devices.device import Body, Span

CONDITIONS_SINCE = (12, 4)


class Capture(recordings.Recording):
    _ids = itertools.count(1)

    def __init__(self, stream: Stream, external: bool, mode: int) -> None:
        super().__init__(stream.device)
        self.stream, self.capture_id = stream, next(self._ids)
        self.external = external
        self.mode = api.CUstreamCaptureMode(mode)
        self.bodies: list[int] = []  # the graphs of its branches and loops
        self.mirrors: Mirrors | None = None  # while it is in one of those
        self.added_nodes = 0  # that are no work of the program's own
        self.dependencies: dict[int, Dependencies] = collections.defaultdict(Dependencies)  # by the stream's handle


def adding(capture: recordings.Recording, node: nodes.Node, stream: Stream) -> contextlib.AbstractContextManager[None]:
    """Around the driver's calls for a node. If its footprint is known, it follows only the nodes that it needs."""
    if isinstance(node, nodes.LaunchNode):
        program: Any = node.program
        is_known = not (program.has_unseen_effects or node.goes_indirectly(written=True) or node.settings.config)
    else:
        is_known = not isinstance(node, nodes.CopyNode) or node.dest.device is node.src.device is stream.device
    if not (is_known and isinstance(capture, Capture)) or capture.external:
        return contextlib.nullcontext()
    reads_all = isinstance(node, nodes.LaunchNode) and node.goes_indirectly(written=False)
    return capture.dependencies[stream.cuda_stream].adding(stream, nodes.reads([node]), nodes.writes([node]), reads_all)


class CudaGraph:
    """`handle` is None where another library began the capture, and so has the graph."""

    def __init__(self, stream: Stream, handle: Any, capture: Capture) -> None:
        self._device = device = stream.device
        self._runnable: Any = None
        self.handle = handle
        if handle is not None:
            device.releases.add(self, device.cu.cuGraphDestroy, handle)
        self.nodes, self._kept, self._bodies = capture.nodes(), capture.kept, capture.bodies
        self._added_nodes = capture.added_nodes

    def launch(self, stream: Any) -> None:
        device, cu = self._device, self._device.cu
        stream = device.own_stream(stream)
        if self.handle is None:
            raise RuntimeError("the graph of an external capture is launched by the library that began it")
        if capture := device.capture_of(stream.cuda_stream):
            self.add_to(stream)
            capture.add(nodes.ChildNode(self.nodes, self))
        elif stream.is_capturing:
            begin(stream, True, api.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_THREAD_LOCAL)
            try:
                self.launch(stream)
            finally:
                end(stream)
        else:
            if self._runnable is None:
                self._runnable = cu.cuGraphInstantiate(self.handle, 0)
                device.releases.add(self, cu.cuGraphExecDestroy, self._runnable)
            cu.cuGraphLaunch(self._runnable, stream.cuda_stream)
            device.releases.note_use(stream)

    def add_to(self, stream: Stream) -> None:
        """CUDA takes no child graph that has a branch or loop, so the work of such a one is recorded again.

        So is that of a graph which goes into a branch or loop, and needs mirrors there.
        """
        device, capture, (graph, before) = self._device, _capture_of(stream), _capture_point(stream)
        copied = (span for x in nodes.walk(self.nodes) if isinstance(x, nodes.CopyNode) for span in (x.dest, x.src))
        if not self._bodies and (capture.mirrors is None or not any(map(device.transfers.is_pageable, copied))):
            _continue_after(stream, device.cu.cuGraphAddChildGraphNode(graph, before, len(before), self.handle))
            return
        expected = self._nodes_in(graph, *capture.bodies) - capture.added_nodes
        expected += self._nodes_in(self.handle, *self._bodies) - self._added_nodes
        if all(getattr(node, "device", device) is device for node in nodes.walk(self.nodes)):
            with device.using(stream):
                _record_again(self.nodes, stream)
        if self._nodes_in(graph, *capture.bodies) - capture.added_nodes < expected:
            capture.failure = RuntimeError(
                "a graph with a branch or loop cannot be part of another if it holds timed events, or work of "
                "another library or GPU; call the function that issued its work instead"
            )
            raise capture.failure

    def _nodes_in(self, *graphs: Any) -> int:
        return sum(self._device.cu.cuGraphGetNodes(each)[1] for each in graphs)


def _record_again(recorded: Sequence[nodes.Node], stream: Stream) -> None:
    def body(inner: Sequence[nodes.Node]) -> Body:
        return functools.partial(_record_again, inner, stream)

    for node in recorded:
        match node:
            case nodes.LaunchNode():
                program: Any = node.program
                program.launch(node.block, node.settings._replace(stream=stream))
            case nodes.CopyNode(_, dest, src):
                stream.device.transfers.copy(dest, src, stream)
            case nodes.FillNode(_, dest, element):
                stream.device.transfers.fill(dest, element)
            case nodes.HostCallNode(action):
                action()
            case nodes.IfNode(condition, then, otherwise):
                add_if(stream, condition.span(), body(then), body(otherwise) if otherwise else None)
            case nodes.WhileNode(condition, inner):
                add_while(stream, condition.span(), body(inner))
            case nodes.ChildNode(_, child):
                child.add_to(stream)


def begin(stream: Stream, external: bool, mode: int) -> None:
    device, capture = stream.device, Capture(stream, external, mode)
    if stream.cuda_stream in device.captures_by_handle or stream.is_capturing != external:
        raise RuntimeError(f"{'a' if stream.is_capturing else 'no'} capture is in progress on this stream")
    with releases.lock:
        if not external:
            device.releases.note_use(stream)
            device.reserve_stream()
            try:
                device.cu.cuStreamBeginCapture(stream.cuda_stream, capture.mode)
            except BaseException:
                device.share_stream()
                raise
        device.captures_by_handle[stream.cuda_stream] = capture
    recordings.active.append(capture)


def end(stream: Stream) -> tuple[CudaGraph, Capture]:
    device = stream.device
    capture = device.captures_by_handle.get(stream.cuda_stream)
    if capture is None or capture.thread is not threading.current_thread():
        raise RuntimeError("no capture was begun on this stream in this thread")
    del device.captures_by_handle[stream.cuda_stream]
    recordings.active.remove(capture)
    if capture.external:
        device.foreign_graphs.keep(stream, [capture])
        return CudaGraph(stream, None, capture), capture
    try:
        return CudaGraph(stream, device.cu.cuStreamEndCapture(stream.cuda_stream), capture), capture
    finally:
        device.share_stream()
        for each in gpus.devices():
            each.releases.make_due()


def add_if(stream: Stream, condition: Span, then: Body | None, otherwise: Body | None) -> None:
    """A node for each arm, since one with two needs CUDA 12.8. Both are decided before either runs."""
    arms = [(_new_test(stream, condition, when), body) for when, body in ((True, then), (False, otherwise)) if body]
    for (handle, _), body in arms:
        _add_conditional(stream, handle, "IF", body)


def add_while(stream: Stream, condition: Span, body: Body) -> None:
    handle, test_again = _new_test(stream, condition, True)

    def iteration() -> None:
        body()
        test_again()

    _add_conditional(stream, handle, "WHILE", iteration)


def _capture_of(stream: Stream) -> Capture:
    capture = stream.device.capture_of(stream.cuda_stream)
    if not isinstance(capture, Capture):
        raise CudaError("this stream is not capturing")
    return capture


def _capture_point(stream: Stream) -> tuple[Any, list[Any]]:
    """The graph that a stream records into, and the nodes that its next work will follow."""
    status, _, graph, before, *_ = stream.device.cu.cuStreamGetCaptureInfo(stream.cuda_stream)
    if status != api.CUstreamCaptureStatus.CU_STREAM_CAPTURE_STATUS_ACTIVE:
        raise CudaError("this stream is not capturing, or its capture has failed")
    return graph, list(before)


def _continue_after(stream: Stream, node: Any) -> None:
    update_dependencies(stream, [node], REPLACE)


def _new_test(stream: Stream, condition: Span, when: bool) -> tuple[int, Body]:
    """Records a kernel that sets a handle if the condition is `when`. Gives the handle, and a way to repeat it."""
    if driver.version() < CONDITIONS_SINCE:
        raise CudaError("a branch or loop in a graph needs a driver for CUDA {}.{}".format(*CONDITIONS_SINCE))
    device = stream.device
    handle = int(device.cu.cuGraphConditionalHandleCreate(_capture_point(stream)[0], device.context, 0, 0))
    test = functools.partial(run_helper, "set_condition", stream, 1, struct.pack("QQ?", handle, condition.ptr, when))
    test()
    return handle, test


def _add_conditional(stream: Stream, handle: int, kind: str, body: Body) -> None:
    device, capture, node = stream.device, _capture_of(stream), api.CUgraphNodeParams()
    node.type = api.CUgraphNodeType.CU_GRAPH_NODE_TYPE_CONDITIONAL
    node.conditional.type = getattr(api.CUgraphConditionalNodeType, f"CU_GRAPH_COND_TYPE_{kind}")
    node.conditional.handle, node.conditional.size, node.conditional.ctx = handle, 1, device.context
    graph, before = _capture_point(stream)
    added = device.cu.cuGraphAddNode(graph, before, *plain_edges(len(before)), len(before), node)
    _continue_after(stream, added)
    capture.bodies.append(inner := int(node.conditional.phGraph_out[0]))
    capture.added_nodes += 2  # with its test. They are not counted, because an empty arm is not recorded again.
    if capture.mirrors is not None:
        return _record_into(stream, inner, body)
    mirrors = capture.mirrors = Mirrors(stream)
    try:
        _record_into(stream, inner, body)
    finally:
        capture.mirrors = None
    if mirrors.all:  # Only now is it known what has to come first.
        _continue_after(stream, *before)
        capture.added_nodes += mirrors.load()
        device.cu.cuGraphAddDependencies(graph, _capture_point(stream)[1], [added], *plain_edges(1), 1)
        _continue_after(stream, added)
        capture.added_nodes += mirrors.store()


def _record_into(stream: Stream, graph: Any, body: Body) -> None:
    """A stream records into one graph at a time. So, for a while, the object stands for another stream."""
    device, outer, inner = stream.device, stream.cuda_stream, Stream(stream.device)
    mode = _capture_of(stream).mode
    device.cu.cuStreamBeginCaptureToGraph(inner.cuda_stream, graph, None, None, 0, mode)
    stream.cuda_stream = inner.cuda_stream
    try:
        with ScopedStream(stream, sync_enter=False):
            body()
    finally:
        stream.cuda_stream = outer
        device.cu.cuStreamEndCapture(inner.cuda_stream)
