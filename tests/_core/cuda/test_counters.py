"""The driver double's counters, on kernels whose counts follow from the CUDA programming guide."""

import pytest

import treadle as wp
from treadle._core.cuda import nvrtc
from treadle._core.cuda.errors import CudaError
from treadle._core.cuda.launch import Geometry
from treadle._core.runtime.cuda.loading import Entry, Shape

SOURCE = """
struct Arguments { float* data; long long kind, step; };
extern __shared__ __align__(16) char shared_memory[];
extern "C" __global__ void probe(const Arguments a) {
    const int at = threadIdx.x * a.step;
    if (a.kind == 0) for (int k = 0; k < 3; ++k) a.data[threadIdx.x] = a.data[at];
    if (a.kind == 1) ((float*)shared_memory)[at] = 1.0f;
    if (a.kind == 2) { const float4 v = {1, 2, 3, 4}; *(float4*)(shared_memory + 4 * at) = v; }
    if (a.kind == 3) { const float4 v = *(float4*)(a.data + at); if (threadIdx.x < 5) atomicAdd(a.data, v.x); }
    if (a.kind >= 4) ((float*)shared_memory)[threadIdx.x] = 1.0f;
    if (a.kind == 4) a.data[at] = ((float*)shared_memory)[threadIdx.x ^ 1];
    __syncthreads();
    if (a.kind == 5) a.data[at] = ((float*)shared_memory)[threadIdx.x ^ 1];
}
"""
GLOBAL, SHARED, WIDE_SHARED, WIDE_GLOBAL, SWAP, SWAP_AFTER_BARRIER = range(6)


@pytest.fixture
def run(double):
    device, data = wp.get_device(), wp.zeros(64 * 33)
    image = nvrtc.compile_source(SOURCE, "probe", ["--gpu-architecture=sm_90"], "cubin")
    entry, geometry = Entry(device, image, "probe"), Geometry((2, 1, 1), (64, 1, 1), 16384, None)
    shape = Shape(geometry, device.stream.cuda_stream)
    return lambda *more: entry.start(shape, b"".join(n.to_bytes(8, "little") for n in (data.ptr, *more)))


def counted(double, run, *arguments):
    with double.counting() as counts:
        run(*arguments)
    return counts


def test_sectors(double, run):
    for step, sectors in ((0, 1), (1, 4), (2, 8), (9, 32)):
        counts = counted(double, run, GLOBAL, step)
        assert (counts.threads, counts.blocks, counts.barriers) == (128, 2, 2)
        assert (counts.load_requests, counts.load_sectors, counts.store_sectors) == (12, 12 * sectors, 12 * 4)


def test_bank_conflicts(double, run):
    ways = {(SHARED, 0): 0, (SHARED, 1): 0, (SHARED, 2): 1, (SHARED, 32): 31, (SHARED, 33): 0}
    for arguments, conflicts in (ways | {(WIDE_SHARED, 4): 0, (WIDE_SHARED, 32): 4 * 7, (WIDE_SHARED, 36): 0}).items():
        counts = counted(double, run, *arguments)
        assert (counts.shared_requests, counts.bank_conflicts) == (4, 4 * conflicts), arguments


def test_wide_requests_and_atomics(double, run):
    counts = counted(double, run, WIDE_GLOBAL, 4)
    assert (counts.wide_requests, counts.load_sectors, counts.global_atomics, counts.store_requests) == (4, 64, 10, 0)


def test_races(double, run):
    cases = {(SHARED, 1): 0, (SHARED, 0): 2 * 63, (SWAP, 1): 2 * 64, (SWAP_AFTER_BARRIER, 1): 0}
    assert {case: counted(double, run, *case).shared_races for case in cases} == cases


@pytest.mark.parametrize("kind", [WIDE_SHARED, WIDE_GLOBAL])
def test_a_misaligned_wide_access_fails_the_launch(double, run, kind):
    run(kind, 2)
    try:
        with pytest.raises(CudaError, match="MISALIGNED_ADDRESS"):
            wp.synchronize()
    finally:
        double.library.double_forget_failures()
