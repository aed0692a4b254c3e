"""Small blocks are reused without the driver, but never before the work that still needs them."""

import gc

import pytest

import treadle as wp
from treadle._core.runtime.cuda import recycling

MANY = 4 * recycling.MOST_BATCH


@pytest.fixture(autouse=True)
def _no_free_lists():
    """Here they stay on."""
    gc.collect()


def churn(length):
    """The addresses of many temporaries."""
    return {wp.full(length, 9, dtype=int)._ptr for _ in range(MANY)}


def test_temporaries_hardly_call_the_driver(double):
    churn(100)
    with double.recording() as calls:
        churn(100)
    names = [call["call"] for call in calls]
    assert names.count("cuMemAllocAsync") + names.count("cuMemFreeAsync") + names.count("cuStreamWaitEvent") < MANY / 8


def test_live_arrays_never_share_a_block(device):
    kept = [each for n in range(MANY) if (each := wp.full(1 + n % 3, n, dtype=int)) and n % 5 == 0]
    assert [each.list() for each in kept] == [[n] * (1 + n % 3) for n in range(0, MANY, 5)]


def test_a_block_is_reused_after_its_work_on_another_stream(device):
    churn(101)  # Giving blocks of other sizes back would order the streams too.
    stream, result, source = wp.Stream(), wp.zeros(101, dtype=int), wp.full(101, 7, dtype=int)
    address = source._ptr
    stream.wait_stream(wp.get_stream())
    wp.copy(result, source, stream=stream)
    del source
    assert address in churn(101)
    wp.synchronize_stream()
    assert result.list() == [7] * 101


def test_a_block_that_is_lent_to_an_unknown_stream_is_held(double):
    lent = wp.zeros(102, dtype=int)
    address = lent.__cuda_array_interface__["data"][0]
    del lent
    assert address not in churn(102)


def test_a_graph_gets_no_recycled_block(device):
    addresses, result = churn(103), wp.zeros(103, dtype=int)
    with wp.ScopedCapture() as capture:
        wp.copy(result, wp.full(103, 5, dtype=int))
    others = [wp.zeros(103, dtype=int) for _ in addresses]
    wp.capture_launch(capture.graph)
    assert result.list() == [5] * 103 and not any(each.numpy().any() for each in others)


def test_what_is_kept_is_bounded_counts_as_free_and_goes_when_memory_runs_out(double):
    lists = wp.get_device().releases.free_lists
    wp.synchronize()
    used = wp.get_mempool_used_mem_current()
    arrays = [wp.empty(recycling.LARGEST, dtype=wp.uint8) for _ in range(MANY)]
    del arrays
    wp.synchronize()
    assert 0 < lists.kept_bytes <= 2 * recycling.MOST_BATCH * recycling.LARGEST
    assert wp.get_mempool_used_mem_current() == used
    with pytest.raises(MemoryError):
        wp.empty((1 << 20, 1 << 20), dtype=float)
    assert lists.kept_bytes == 0
