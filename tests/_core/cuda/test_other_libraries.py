"""Treadle beside a library that has streams, captures and arrays of its own. The driver's calls stand in for one."""

import contextlib
import gc
import sys
import threading
import types
import weakref

import numpy as np
import pytest

import treadle as wp
from treadle._core.interop.pure.buffers import Buffer
from treadle._core.interop.pure.kernel_functions import KernelFunction
from treadle._core.interop.pure.operations import Operation
from treadle._core.interop.pure.signatures import Operand
from treadle._core.interop.streams import on_their_stream
from treadle._core.runtime.arrays import dlpack

from _core.cuda.their_graphs import NON_BLOCKING, TheirGraph, their_stream


@wp.kernel
def square(x: wp.array[float], y: wp.array[float]):
    i = wp.tid()
    y[i] = x[i] * x[i]


def test_the_current_stream_belongs_to_the_thread(device):
    shared, mine, seen = wp.get_stream(), wp.Stream(), []

    def work():
        seen.append(device.stream)
        wp.set_stream(wp.Stream(device), device)

    with wp.ScopedStream(mine):
        thread = threading.Thread(target=work)
        thread.start()
        thread.join()
        assert wp.get_stream() is mine
    assert seen == [shared] == [wp.get_stream()]


@pytest.mark.parametrize("is_pooled", [True, False])
@pytest.mark.parametrize("way", ["scope", "argument", "config"])
def test_memory_outlives_its_work_on_their_stream(device, is_pooled, way):
    theirs, y = their_stream(device), wp.zeros(8)
    with wp.ScopedMempool(device, is_pooled):
        x = wp.full(8, 3.0)
    wp.synchronize()
    given = {"argument": {"stream": theirs}, "config": {"config": wp.LaunchConfig(1, 8, stream=theirs.cuda_stream)}}
    with wp.ScopedStream(theirs if way == "scope" else None):
        wp.launch(square, 8, [x, y], **given.get(way, {}))
    del x
    wp.full(8, 5.0).numpy()
    assert y.numpy().tolist() == [9] * 8


@pytest.mark.parametrize("flags", [NON_BLOCKING, 0])
def test_freeing_does_not_spoil_their_capture(device, flags):
    with wp.ScopedMempool(device, False):
        arrays = [wp.zeros(8), wp.zeros(8, device="cpu", pinned=True)]
    arrays.append(wp.zeros(8))
    kept, theirs = wp.zeros(1, dtype=int), their_stream(device, flags)
    with TheirGraph(theirs) as graph:
        arrays.clear()
        device.cu.cuMemsetD32Async(kept.ptr, 7, 1, theirs.cuda_stream)
    graph.replay()
    assert kept.list() == [7]


@pytest.mark.parametrize("is_declared", [True, False])
def test_a_temporary_lives_as_long_as_their_graph(double, is_declared):
    x, y, theirs = wp.full(8, 2.0), wp.zeros(8), their_stream(wp.get_device())
    with wp.ScopedStream(theirs), TheirGraph(theirs) as graph:
        with wp.ScopedCapture(external=True) if is_declared else contextlib.nullcontext():
            between = wp.zeros(8)
            wp.launch(square, 8, [x, between])
            wp.launch(square, 8, [between, y])
        memory = weakref.ref(between._owner)
        del between
    graph.replay()
    assert y.list() == [16] * 8 and memory() is not None
    graph.cu.cuGraphExecDestroy(graph.runnable)
    wp.synchronize()
    gc.collect()
    assert memory() is None


def test_an_operator_and_its_gradient_join_their_graph(device):
    theirs, described = their_stream(device), [Operand((8,), wp.float32)]
    forward = Operation(KernelFunction(square, 1, ()).plan(described, None, None)[0]).recording(described)
    arrays = x, y, _, gradient = wp.zeros(8), wp.zeros(8), wp.ones(8), wp.zeros(8)
    inputs, outputs, seeds, gradients = ([Buffer(device, each.ptr, *described[0])] for each in arrays)
    token = Buffer.allocate(wp.get_device("cpu"), (), wp.int32)
    with TheirGraph(theirs) as graph:
        with on_their_stream(device, theirs.cuda_stream):
            forward.run(device, inputs, [*outputs, token])
        with on_their_stream(device, theirs.cuda_stream):
            forward.derivative("vjp", [0], [0]).run(device, [*inputs, token, *seeds], gradients)
    for value in (3.0, 5.0):
        x.fill_(value)
        graph.replay()
        assert (y.list(), gradient.list()) == ([value * value] * 8, [2 * value] * 8)


class DeviceTensor:
    """What an operator asks of a tensor on CUDA."""

    is_cpu = False

    def __init__(self, values, dtype):
        self.shape, self.dtype, self.data_ptr = values.shape, dtype, lambda: values.ptr

    def detach(self):
        return self

    resolve_neg = contiguous = detach


@pytest.mark.parametrize("whose", ["theirs", "ours"])
def test_only_our_own_graph_keeps_the_tensors_of_an_operator(double, monkeypatch, whose):
    torch = pytest.importorskip("torch")
    from treadle._core.interop import torch_ops

    theirs, x, y = their_stream(wp.get_device()), wp.full(8, 3.0), wp.zeros(8)
    text, _ = Operation(KernelFunction(square, 1, ()).plan([Operand((8,), wp.float32)], None, None)[0]).encode()
    tensors = [DeviceTensor(each, torch.float32) for each in (x, y)]
    monkeypatch.setattr(torch_ops, "_allocate", lambda *_: tensors[1:])
    monkeypatch.setattr(torch_ops, "stream_to_torch", wp.get_stream)
    monkeypatch.setattr(torch.cuda, "current_stream", lambda _: theirs)
    monkeypatch.setattr(torch.cuda, "stream", contextlib.nullcontext)
    with TheirGraph(theirs) if whose == "theirs" else wp.ScopedCapture() as capture:
        torch_ops._run(text, (), place := torch.device("cuda:0"), place, tensors[:1])
    left = weakref.WeakSet(tensors)
    tensors.clear()
    capture.replay() if whose == "theirs" else wp.capture_launch(capture.graph)
    assert y.list() == [9] * 8 and len(left) == (0 if whose == "theirs" else 2)


def test_their_graph_keeps_our_arrays_and_not_their_tensors(double, monkeypatch):
    theirs, memory, y = their_stream(wp.get_device()), wp.zeros(8), wp.zeros(8)
    use_as_torch_stream(monkeypatch, theirs)
    freed = []
    tensor = Tensor(wp.array(ptr=memory.ptr, shape=8, dtype=float, deleter=lambda *_: freed.append(True)), theirs)
    with TheirGraph(theirs) as graph:
        with wp.ScopedStream(theirs, sync_exit=True):
            wp.from_dlpack(tensor).fill_(2.0)
        wp.launch(square, 8, [tensor, between := wp.empty(8)])
        wp.copy(y, between, stream=theirs)
        wp.launch(square, 8, [tensor, unused := wp.empty(8)])
    kept = weakref.ref(unused._owner)
    del tensor, between, unused
    graph.replay()
    assert y.list() == [4] * 8 and freed and kept() is not None


def test_our_graph_can_be_part_of_theirs(device):
    x, y, theirs = wp.full(8, 2.0), wp.zeros(8), their_stream(device)
    with wp.ScopedCapture() as ours:
        wp.launch(square, 8, [x, y])
    with TheirGraph(theirs) as graph:
        wp.capture_launch(ours.graph, theirs)
    del ours, x
    graph.replay()
    assert y.list() == [4] * 8


class Producer:
    """As the specification of DLPack says, it makes the stream that it is given wait for its own."""

    def __init__(self, values, stream):
        self.values, self.stream = values, stream
        self.__dlpack_device__ = values.__dlpack_device__

    def __dlpack__(self, stream=None, max_version=None):
        if stream != -1:
            wp.Stream(cuda_stream=stream).wait_stream(self.stream)
        return wp.to_dlpack(self.values)


def test_dlpack_does_not_spoil_our_capture(device):
    x, y, theirs = wp.ones(8), wp.zeros(8), their_stream(device)
    with wp.ScopedCapture() as capture:
        wp.launch(square, 8, [Producer(x, device.null_stream), y])
        for stream in (None, 1, theirs.cuda_stream):
            y.__dlpack__(stream=stream)
        assert y.__cuda_array_interface__["stream"] is None and not theirs.is_capturing
    x.fill_(3.0)
    wp.capture_launch(capture.graph)
    assert y.list() == [9] * 8


def described(values, **more):
    return types.SimpleNamespace(__cuda_array_interface__=values.__cuda_array_interface__ | more, values=values)


@pytest.mark.parametrize("protocol", ["dlpack", "interface"])
@pytest.mark.parametrize("is_current", [True, False])
def test_a_launch_waits_for_the_producer_of_its_argument(device, protocol, is_current):
    x, y, theirs, stream = wp.zeros(8), wp.zeros(8), their_stream(device), their_stream(device)
    wp.synchronize()
    device.cu.cuMemsetD32Async(x.ptr, int(np.float32(3).view(np.uint32)), 8, theirs.cuda_stream)
    given = Producer(x, theirs) if protocol == "dlpack" else described(x, stream=theirs.cuda_stream)
    wp.launch(square, 8, [given, y], stream=None if is_current else stream)
    wp.synchronize_stream(None if is_current else stream)
    assert y.list() == [9] * 8


def use_as_torch_stream(monkeypatch, stream):
    """What Treadle asks of PyTorch, whose CPU build has no streams."""
    current = types.SimpleNamespace(cuda_stream=stream.cuda_stream, stream_id=35)
    cuda = types.SimpleNamespace(is_initialized=lambda: True, current_stream=lambda ordinal: current)
    cuda.device = contextlib.nullcontext
    monkeypatch.setitem(sys.modules, "torch", types.SimpleNamespace(cuda=cuda, Tensor=Tensor))


class Tensor(Producer):
    is_cuda = True


@pytest.mark.parametrize("is_pooled", [True, False])
@pytest.mark.parametrize("consumer", ["dlpack", "capsule", "interface", "torch"])
def test_memory_outlives_the_work_of_its_consumer(double, monkeypatch, consumer, is_pooled):
    device = wp.get_device()
    theirs, y = their_stream(device), wp.zeros(8)
    with wp.ScopedMempool(device, is_pooled):
        x = wp.full(8, 3.0)
    if consumer == "torch":
        use_as_torch_stream(monkeypatch, theirs)
    gc.collect()
    wp.synchronize()
    if consumer == "interface":
        assert x.__cuda_array_interface__["stream"] == 1
    else:
        x.__dlpack__(stream=-1 if consumer == "capsule" else theirs.cuda_stream)
    device.cu.cuMemcpyAsync(y.ptr, x.ptr, 32, theirs.cuda_stream)
    if consumer != "torch":
        device.cu.cuStreamDestroy(theirs.cuda_stream)
    with double.recording() as calls:
        del x
        for _ in range(2):  # The double finishes work when it is asked about it for the second time.
            wp.full(8, 5.0)
            wp.synchronize_stream()
    assert "cuCtxSynchronize" not in [call["call"] for call in calls]
    assert bool(device.releases._held) == (consumer != "torch")
    wp.synchronize()
    assert y.list() == [3] * 8 and not device.releases._held


def test_memory_that_waits_for_an_unknown_consumer_is_bounded(double, monkeypatch):
    monkeypatch.setattr(wp.get_device().releases, "_most_held_bytes", 10_000)
    gc.collect()
    wp.synchronize()
    used = wp.get_mempool_used_mem_current()
    for _ in range(20):
        wp.to_dlpack(wp.zeros(1000))
        wp.synchronize_stream()
        assert wp.get_mempool_used_mem_current() - used <= 16_000


@pytest.mark.parametrize("producer", ["dlpack", "interface", "torch"])
def test_their_memory_is_not_reused_before_our_work_on_it(double, monkeypatch, producer):
    device = wp.get_device()
    theirs, memory, y = their_stream(device), wp.full(8, 3.0), wp.zeros(8)
    if producer == "torch":
        use_as_torch_stream(monkeypatch, theirs)
    wp.synchronize()
    kinds = {"dlpack": Producer, "torch": Tensor, "interface": lambda x, _: described(x, stream=theirs.cuda_stream)}
    freed = []
    x = wp.array(ptr=memory.ptr, shape=8, dtype=float, deleter=lambda *_: freed.append(True))
    wp.launch(square, 8, [kinds[producer](x, theirs), y])
    del x
    gc.collect()
    assert freed or producer != "torch"  # PyTorch's graphs refuse a tensor that is kept.
    if freed:
        device.cu.cuMemsetD32Async(memory.ptr, 0, 8, theirs.cuda_stream)
        theirs.synchronize()
    assert y.list() == [9] * 8 and freed


def test_nothing_that_may_wait_is_freed_while_pytorch_captures(double, monkeypatch):
    pinned, theirs = wp.zeros(8, device="cpu", pinned=True), their_stream(wp.get_device())
    use_as_torch_stream(monkeypatch, theirs)
    with TheirGraph(theirs), double.recording() as calls:
        del pinned
    assert "cuMemFreeHost" not in [call["call"] for call in calls]


def test_an_array_from_the_cuda_array_interface(device):
    numbers = np.arange(12, dtype=np.float32).reshape(4, 3)
    source = wp.array(numbers)
    assert wp.array(described(source), dtype=float, copy=False).ptr == source.ptr
    vectors = wp.array(described(source[::2]), dtype=wp.vec3, copy=False)
    assert (vectors.ptr, vectors.shape) == (source.ptr, (2,))
    for options in ({}, {"dtype": wp.vec3}, {"dtype": wp.float64}, {"device": "cpu"}):
        copied = wp.array(described(source), **options)
        assert copied.ptr != source.ptr
        np.testing.assert_array_equal(copied.numpy(), numbers)
    for wrong, message in (({"mask": source}, "has a mask"), ({"stream": 0}, "cannot be 0")):
        with pytest.raises(ValueError, match=message):
            wp.array(described(source, **wrong))


def test_memory_of_another_gpu_is_noticed(double):
    with pytest.raises(ValueError, match="is on device 'cuda:2'"):
        wp.launch(square, 8, [described(wp.zeros(8, device="cuda:2")), wp.zeros(8)])


def test_dlpack_says_when_it_copied(device):
    def flags(values, **keywords):
        capsule = values.__dlpack__(max_version=(1, 0), **keywords)
        return dlpack._open(capsule)[1].flags

    values = wp.zeros(8)
    assert [flags(values), flags(values, copy=True), flags(values, dl_device=(1, 0))] == [0, 2, 2]


@pytest.mark.parametrize("library", ["torch", "jax"])
def test_pinned_memory_is_shared_as_host_memory(device, library):
    pytest.importorskip(library)
    pinned = wp.ones(8, device="cpu", pinned=True)
    assert float(getattr(wp, f"to_{library}")(pinned).sum()) == 8
