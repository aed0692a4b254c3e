"""Devices, memory, streams, events and graphs. The double runs work as late as CUDA may, so a missing wait shows."""

import gc

import numpy as np
import pytest

import treadle as wp

from processes import run_python


@wp.kernel
def increment(values: wp.array[int]):
    values[wp.tid()] += 1


def test_without_a_driver_import_is_silent_and_the_error_says_why():
    if wp.is_cuda_available():
        pytest.skip("this machine has a driver")
    code = "import sys, treadle as wp; wp.zeros(1); print(wp.get_device(), 'cuda.bindings' in sys.modules)"
    assert run_python(code) == "cpu False\n"
    with pytest.raises(RuntimeError, match="no NVIDIA driver"):
        wp.zeros(1, device="cuda:0")
    with pytest.raises(RuntimeError, match="only CUDA devices have streams"):
        wp.Stream()


def test_without_the_extra_the_error_names_it(double):
    code = """
        import sys; sys.modules["cuda"] = None
        import treadle as wp
        print(wp.get_device())
        try: wp.get_device("cuda:0")
        except RuntimeError as error: print(error)
    """
    device, error = run_python(code, **double.environment).splitlines()
    assert device == "cpu"
    assert "pip install 'treadle[cuda]'" in error


def test_devices(double):
    assert [(str(device), device.arch) for device in wp.get_cuda_devices()] == [
        ("cuda:0", 90),
        ("cuda:1", 90),
        ("cuda:2", 80),
    ]
    assert wp.get_device() == "cuda:0"
    assert wp.get_device() == "cuda" != wp.get_device("cuda:1")
    assert wp.get_device().free_memory <= wp.get_device().total_memory


def test_another_context_stays_current(double):
    from treadle._core.cuda.driver import cu

    other = wp.get_device("cuda:1")
    other.make_current()
    wp.launch(increment, 1, [wp.zeros(1, dtype=int)])
    assert int(cu.cuCtxGetCurrent()) == other.context


@pytest.mark.parametrize(
    "call", ["cuMemAllocAsync", "cuMemsetD8Async", "cuLaunchKernelEx", "cuMemcpyAsync", "cuStreamSynchronize"]
)
def test_a_driver_error_is_raised_with_its_name(double, monkeypatch, call):
    with monkeypatch.context() as patch:
        patch.setenv("DOUBLE_FAIL", call)
        with pytest.raises(RuntimeError, match=f"{call} failed with CUDA_ERROR_UNKNOWN"):
            values = wp.zeros(4, dtype=int)
            wp.launch(increment, 4, [values])
            values.numpy()


def test_running_out_of_memory(device):
    with pytest.raises(MemoryError):
        wp.empty((1 << 20, 1 << 20), dtype=float)


def test_pooled_and_plain_memory_is_given_back(double):
    gc.collect()
    wp.synchronize()
    used = wp.get_mempool_used_mem_current()
    with double.recording() as calls:
        pooled = wp.empty(1000, dtype=float)
        with wp.ScopedMempool("cuda:0", False):
            plain = wp.empty(10, dtype=float)
        assert wp.get_mempool_used_mem_current() == used + 4000 <= wp.get_mempool_used_mem_high()
        del pooled, plain
        wp.synchronize()
    assert wp.get_mempool_used_mem_current() == used
    names = [call["call"] for call in calls if call["call"].startswith(("cuMemAlloc", "cuMemFree"))]
    assert names == ["cuMemAllocAsync", "cuMemAlloc", "cuMemFreeAsync", "cuMemFree"]


def test_the_pool_keeps_freed_memory_unless_someone_has_chosen(double):
    device = wp.get_device()
    for chosen, expected in ((0.5, device.total_memory // 2), (0, device.total_memory // 8)):
        wp.set_mempool_release_threshold(device, chosen)
        assert wp.get_mempool_release_threshold() == chosen * device.total_memory
        del device.memory.pool  # as before its first use
        with double.recording() as calls:
            wp.empty(8)
        assert ("cuMemPoolSetAttribute" in [call["call"] for call in calls]) == (not chosen)
        assert wp.get_mempool_release_threshold() == expected


def test_memory_outlives_its_work_on_another_stream(device):
    stream, result = wp.Stream(), wp.zeros(100, dtype=int)
    source = wp.full(100, 7, dtype=int)
    stream.wait_stream(wp.get_stream())
    wp.copy(result, source, stream=stream)
    del source
    wp.full(100, 9, dtype=int).numpy()
    assert result.numpy().tolist() == [7] * 100


@pytest.mark.parametrize("route", [("cuda:0", "cuda:0"), ("cpu", "cuda:0"), ("cuda:0", "cpu"), ("cuda:0", "cuda:1")])
def test_strided_copies(double, route):
    values = np.arange(6 * 8 * 3, dtype=np.float16).reshape(6, 8, 3)
    source, target = (
        wp.array(values, dtype=wp.vec3h, device=route[0]),
        wp.zeros((8, 9), dtype=wp.vec3h, device=route[1]),
    )
    wp.copy(target[::2, 1:7], source.transpose()[1::2])
    expected = np.zeros((8, 9, 3))
    expected[::2, 1:7] = values.swapaxes(0, 1)[1::2]
    np.testing.assert_array_equal(target.numpy(), expected)


def test_overlapping_copies_and_fills(device):
    values, vectors = wp.array(np.arange(6, dtype=np.int64)), wp.zeros(4, dtype=wp.vec3)
    wp.copy(values[1:], values[:-1])
    vectors[::2].fill_(wp.vec3(1, 2, 3))
    assert values.numpy().tolist() == [0, 0, 1, 2, 3, 4]
    assert vectors.numpy().tolist() == [[1, 2, 3], [0, 0, 0]] * 2


def test_a_copy_to_pinned_memory_is_asynchronous(double):
    gc.collect()  # A release asks whether work has finished, and then the double runs it.
    host = wp.zeros(3, dtype=int, device="cpu", pinned=True)
    wp.copy(host, source := wp.full(3, 5, dtype=int))
    event = wp.record_event()
    assert host.numpy().tolist() == [0, 0, 0]
    wp.synchronize_event(event)
    assert host.numpy().tolist() == source.numpy().tolist() == [5, 5, 5]


def test_streams_order_work_through_events(device):
    first, second, values = wp.Stream(), wp.Stream(priority=-1), wp.zeros(3, dtype=int)
    start, end, host = wp.Event(enable_timing=True), wp.Event(enable_timing=True), wp.zeros(3, dtype=int, device="cpu")
    with wp.ScopedStream(first):
        assert wp.get_stream() is first
        wp.record_event(start)
        wp.launch(increment, 3, [values])
        wp.record_event(end)
    second.wait_event(end)
    wp.launch(increment, 2, [values], stream=second)
    wp.copy(host, values, stream=second)
    assert host.numpy().tolist() == [2, 2, 1]
    assert wp.get_event_elapsed_time(start, end) > 0
    assert (second.priority, second.is_complete, end.is_complete) == (-1, True, True)


def test_numpy_shows_the_work_of_every_stream(device):
    values, stream = wp.zeros(3, dtype=int), wp.Stream()
    stream.wait_stream(wp.get_stream())
    wp.launch(increment, 3, [values], stream=stream)
    assert values.numpy().tolist() == [1, 1, 1]


@wp.struct
class Padded:
    flag: wp.bool
    where: wp.vec3d


@pytest.mark.parametrize("dtype", [wp.bool, wp.bfloat16, wp.mat22h, wp.transform, Padded])
def test_numpy_gives_what_it_does_on_the_cpu(device, dtype):
    size = wp.types.type_size_in_bytes(dtype)
    raw = wp.array(np.random.default_rng(0).integers(0, 2, 6 * size), dtype=wp.uint8, device="cpu")
    on_host = wp.array(ptr=raw.ptr, dtype=dtype, shape=(3, 2), device="cpu")
    found, expected = on_host.to(device)[1:].numpy(), on_host[1:].numpy()
    assert (found.dtype, found.shape, found.tobytes()) == (expected.dtype, expected.shape, expected.tobytes())


def test_numpy_is_a_copy_between_two_waits(double):
    values = wp.ones(16)
    gc.collect()
    wp.synchronize()
    with double.recording() as calls:
        values.numpy()
    names = [call["call"] for call in calls if not call["call"].endswith(("IsCapturing", "Current"))]
    assert names == ["cuCtxSynchronize", "cuMemcpyAsync", "cuStreamSynchronize"]


def test_streams_and_events_refuse_misuse(double):
    elsewhere = wp.Stream("cuda:1")
    for misuse, message in [
        (lambda: wp.set_stream(elsewhere, "cuda:0"), "is on device 'cuda:1'"),
        (lambda: elsewhere.record_event(wp.Event()), "the event is on device 'cuda:0'"),
        (lambda: wp.get_event_elapsed_time(wp.Event(), wp.Event()), "enable_timing=True"),
        (lambda: wp.launch(increment, 1, [wp.zeros(1, dtype=int)], stream=3), "wp.Stream"),
        (lambda: wp.launch(increment, 1, [wp.zeros(1, dtype=int, device="cpu")]), "cpu"),
    ]:
        with pytest.raises(RuntimeError, match=message):
            misuse()


def test_peer_access(double):
    assert not wp.is_peer_access_supported("cuda:0", "cuda:2")
    with wp.ScopedPeerAccess("cuda:0", "cuda:1", True), wp.ScopedMempoolAccess("cuda:0", "cuda:1", True):
        assert wp.is_peer_access_enabled("cuda:0", "cuda:1")
        assert wp.can_access("cuda:1", wp.zeros(1))
    assert not wp.is_mempool_access_enabled("cuda:0", "cuda:1")
    with pytest.raises(RuntimeError, match="cannot reach"):
        wp.set_peer_access_enabled("cuda:0", "cuda:2", True)


def test_a_graph_keeps_what_it_uses_and_spans_streams(device):
    values, side = wp.zeros(3, dtype=int), wp.Stream()
    with wp.ScopedCapture() as capture:
        between = wp.clone(values)
        with wp.ScopedStream(side, sync_exit=True):
            wp.launch(increment, 3, [between])
        wp.copy(values, between)
        del between
    assert values.numpy().tolist() == [0, 0, 0]
    for _ in range(3):
        wp.capture_launch(capture.graph)
    assert values.numpy().tolist() == [3, 3, 3]


def test_a_graph_with_a_branch_in_a_loop(device):
    @wp.kernel
    def count_down(left: wp.array[int], is_odd: wp.array[int]):
        left[0] -= 1
        is_odd[0] = left[0] % 2

    left, is_odd, odds, evens = (wp.zeros(1, dtype=int) for _ in range(4))

    def body():
        wp.launch(count_down, 1, [left, is_odd])
        wp.capture_if(is_odd, lambda: wp.launch(increment, 1, [odds]), lambda: wp.launch(increment, 1, [evens]))

    with wp.ScopedCapture() as capture:
        wp.capture_while(left, body)
    for count in (5, 0):
        left.fill_(count)
        wp.capture_launch(capture.graph)
    assert (odds.numpy()[0], evens.numpy()[0]) == (2, 3)


def test_waiting_in_a_capture_is_an_error_that_leaves_the_device_usable(device):
    values = wp.zeros(1, dtype=int)
    with pytest.raises(RuntimeError, match="captur"), wp.ScopedCapture():
        wp.synchronize()
    wp.launch(increment, 1, [values])
    assert values.numpy()[0] == 1


def test_questions_about_kernels(double):
    @wp.kernel(launch_bounds=128, cluster_dim=4)
    def bounded(values: wp.array[float], at: int):
        local = wp.zeros(shape=64, dtype=float)
        local[at] = 1.0
        values[0] = local[wp.tid()]

    assert wp.get_cuda_kernel_properties(bounded)["local_memory_size"] >= 256
    assert wp.get_cuda_kernel_properties(increment)["local_memory_size"] == 0
    assert wp.get_suggested_block_size(bounded)[0] == 128
    assert [wp.get_cuda_max_cluster_dim(increment, device) for device in ("cuda:0", "cuda:2", "cpu")] == [16, 1, 1]
    assert wp.get_cuda_max_cluster_dim(bounded) == 4


def test_branches_hold_fills_and_copies(device):
    large = wp.types.matrix((9, 9), wp.float32)
    vectors, doubles, matrices = (wp.zeros(3, dtype=dtype) for dtype in (wp.vec3, wp.float64, large))
    flag, numbers, table = wp.ones(1, dtype=int), wp.zeros(2, dtype=int), np.arange(81.0).reshape(9, 9)

    def body():
        vectors.fill_(wp.vec3(1.0, 2.0, 3.0))
        doubles.fill_(1.5)
        matrices.fill_(large(table))
        wp.copy(numbers, wp.array([4, 5], dtype=int))
        flag.zero_()

    with wp.ScopedCapture() as capture:
        wp.capture_if(flag, body, numbers.zero_)
    wp.capture_launch(capture.graph)
    assert (vectors.numpy().tolist(), doubles.list(), numbers.list()) == ([[1, 2, 3]] * 3, [1.5] * 3, [4, 5])
    np.testing.assert_array_equal(matrices.numpy(), [table] * 3)


@pytest.mark.parametrize("step", [1, -2])
@pytest.mark.parametrize("is_nested", [False, True])
def test_a_loop_reads_and_writes_pageable_memory_at_each_replay(device, step, is_nested):
    @wp.kernel
    def count_down(left: wp.array[int]):
        left[0] -= 1

    left, values, host = wp.zeros(1, dtype=int), wp.zeros(2, dtype=int), wp.zeros(4, dtype=int, device="cpu")
    view = host[::step][:2]

    def body():
        wp.copy(values, view)
        wp.launch(increment, 2, [values])
        wp.capture_if(left, lambda: wp.copy(view, values))
        wp.launch(count_down, 1, [left])

    def captured(work):
        with wp.ScopedCapture() as capture:
            work()
        return capture.graph

    graph = captured(lambda: wp.capture_while(left, body))
    graph = captured(lambda: wp.capture_launch(graph)) if is_nested else graph
    for trips in (3, 0, 2):
        host.numpy()[:] = expected = 10 * trips + np.arange(4)
        expected[::step][:2] += trips
        left.fill_(trips)
        wp.capture_launch(graph)
        wp.synchronize()
        assert host.list() == expected.tolist()


def test_a_graph_that_copies_pageable_memory_can_be_a_branch(device):
    flag, values, host = wp.ones(1, dtype=int), wp.zeros(4, dtype=int), wp.zeros(4, dtype=int, device="cpu")
    with wp.ScopedCapture() as inner:
        wp.copy(values, host)
    with wp.ScopedCapture() as outer:
        wp.copy(host, wp.full(4, 7, dtype=int))
        wp.capture_if(flag, inner.graph)
    wp.capture_launch(outer.graph)
    assert values.list() == [7] * 4
    with pytest.raises(RuntimeError, match="partly overlaps"), wp.ScopedCapture():
        wp.capture_if(flag, lambda: (wp.copy(host[:3], values[:3]), wp.copy(values[1:], host[1:])))


@pytest.mark.parametrize("minor", [0, 4])
def test_the_oldest_drivers_have_every_function_that_is_called(double, minor):
    """The bindings ask for their functions once, so this takes a process. It finds kernels through the cache."""
    code = """
        import treadle as wp
        values, start, end = wp.ones(1, dtype=int), wp.Event(enable_timing=True), wp.Event(enable_timing=True)
        with wp.ScopedCapture() as inner:
            values.fill_(3)
        with wp.ScopedCapture() as outer:
            wp.capture_launch(inner.graph)
            if wp.is_conditional_graph_supported():
                wp.capture_if(values, lambda: wp.copy(values, wp.full(1, 4, dtype=int, device="cpu")))
        wp.record_event(start), wp.capture_launch(outer.graph), wp.record_event(end)
        print(wp.get_event_elapsed_time(start, end) > 0, values.list())
    """
    with wp.ScopedCapture():
        wp.capture_if(wp.ones(1, dtype=int), tuple)
    major = wp.get_cuda_toolkit_version()[0]
    said = run_python(code, DOUBLE_VERSION=1000 * major + 10 * minor, **double.environment)
    assert said == f"True [{4 if (major, minor) >= (12, 4) else 3}]\n"


def test_graphs_with_branches_nest(device):
    flag, values, copied = wp.ones(1, dtype=int), wp.zeros(1, dtype=int), wp.zeros(1, dtype=int)
    with wp.ScopedCapture() as plain:
        wp.launch(increment, 1, [values])
    with wp.ScopedCapture() as inner:
        wp.capture_if(flag, plain.graph, lambda: None)
        wp.copy(copied, values)
    with wp.ScopedCapture() as middle:
        wp.capture_launch(inner.graph)
        wp.capture_if(flag, inner.graph, lambda: values.fill_(-1))
    with wp.ScopedCapture() as outer:
        wp.capture_launch(middle.graph)
    del plain, inner, middle
    wp.capture_launch(outer.graph)
    assert copied.list() == [2]
    flag.zero_()
    wp.capture_launch(outer.graph)
    assert (copied.list(), values.list()) == ([2], [-1])


def test_nesting_loses_no_work_of_another_library(device):
    flag = wp.ones(1, dtype=int)
    with wp.ScopedCapture() as inner:
        wp.capture_if(flag, lambda: device.cu.cuMemsetD32Async(flag.ptr, 7, 1, device.stream.cuda_stream))
    with pytest.raises(RuntimeError, match="another library"), wp.ScopedCapture():
        wp.capture_launch(inner.graph)
