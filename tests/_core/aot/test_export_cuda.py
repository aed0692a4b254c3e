"""An export for CUDA has the specialised code of `wp.launch`, and uses it only where that is right."""

import functools

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import treadle as wp

from _core.aot.exporting import load, needs_cc, tvm_ffi

pytestmark = needs_cc


@wp.kernel
def saxpy(a: float, x: wp.array[float], y: wp.array[float], out: wp.array[float]):
    i = wp.tid()
    out[i] = a * x[i] + y[i]


@wp.kernel
def number(out: wp.array3d[int]):
    i, j, k = wp.tid()
    out[i, j, k] = 10_000 * i + 100 * j + k


@wp.kernel
def add_up(x: wp.array[int], total: wp.array[int]):
    wp.atomic_add(total, 0, x[wp.tid()])


@wp.kernel(module="unique", module_options={"block_dim": 64, "enable_mathdx_gemm": False})
def product(a: wp.array2d[wp.float16], b: wp.array2d[wp.float16], c: wp.array2d[float]):
    i, j = wp.tid()
    total = wp.tile_zeros((32, 32), dtype=float)
    for start in range(0, a.shape[1], 32):
        left, right = wp.tile_load(a, (32, 32), (i * 32, start)), wp.tile_load(b, (32, 32), (start, j * 32))
        wp.tile_matmul(left, right, total)
    wp.tile_store(c, total, (i * 32, j * 32))


def numbers(*shape, dtype=np.float32):
    return np.random.default_rng(shape).integers(-3, 4, shape).astype(dtype)


def call(function, *args):
    function(*(tvm_ffi.from_dlpack(x) if isinstance(x, wp.array) else x for x in args))


@functools.cache
def built_in(folder):
    return load(wp.export([saxpy, number, add_up], folder))


@pytest.fixture
def library(double, tmp_path_factory):
    return built_in(tmp_path_factory.getbasetemp() / "typical_export")


def test_only_typical_calls_get_wide_accesses(double, library):
    whole, config = np.s_[:301], wp.LaunchConfig(2, 32)
    calls = [(whole, None), (np.s_[1:302], None), (np.s_[:602:2], None), (whole, config)]
    x, y = numbers(301), numbers(700)
    with double.counting() as counts:
        for part, given in calls:
            call(library["saxpy"], 2.0, wp.array(x), wp.array(y)[part], out := wp.array(y), (301,), given)
            assert_array_equal(out.numpy(), [*(2 * x + y[part]), *y[301:]])
        call(library["saxpy"], 2.0, shared := wp.array(x), shared, shared)
        assert_array_equal(shared.numpy(), 3 * x)
        wp.launch(saxpy, 301, [2.0, wp.array(x), wp.array(y), out])
    wide = [each["wide_requests"] for each in counts]
    assert wide == [wide[-1], 0, 0, 0, 0, wide[-1]] and wide[-1] > 0


def test_threads_are_numbered_on_the_grid_of_a_launch(double, library):
    for shape, dim in [((3, 7, 12), (3, 7, 9)), ((5, 1, 260), None), ((2, 3, 5), None), ((4, 2, 8), (4, 2))]:
        exported, launched = (wp.full(shape, -1, dtype=int) for _ in range(2))
        with double.launches() as launches:
            call(library["number"], exported, dim)
            wp.launch(number, dim or shape, [launched])
        assert_array_equal(exported.numpy(), launched.numpy())
        assert launches[0]["grid"] == launches[1]["grid"]


def test_a_sum_takes_one_atomic_for_each_block_of_a_limited_grid(double, library):
    x, total = numbers(150_000, dtype=np.int32), wp.zeros(1, dtype=int)
    with double.launches() as launches:
        call(library["add_up"], wp.array(x), total)
        wp.launch(add_up, len(x), [wp.array(x), total])
    assert total.numpy()[0] == 2 * x.sum()
    assert launches[0]["grid"] == launches[1]["grid"] and launches[0]["grid"][0] < len(x) // 1024


def test_a_product_on_tensor_cores(device, tmp_path):
    library = load(wp.export(product, tmp_path, arch=device.arch))
    for rows, inner, columns in [(64, 96, 40), (35, 67, 33)]:
        a, b, c = numbers(rows, inner), numbers(inner, columns), wp.zeros((rows, columns))
        call(library, wp.array(a, dtype=wp.float16), wp.array(b, dtype=wp.float16), c)
        assert_array_equal(c.numpy(), a @ b)


def test_each_architecture_gets_the_shared_memory_of_its_own_code(double, tmp_path):
    if 75 not in wp.get_cuda_supported_archs():
        pytest.skip("needs an NVRTC that knows sm_75")
    a, b = numbers(32, 64), numbers(64, 32)
    library, sizes = load(wp.export(product, tmp_path, arch=[75, 90])), []
    for device in ("cuda:0", "cuda:2"):
        arrays = *(wp.array(x, dtype=wp.float16, device=device) for x in (a, b)), wp.zeros((32, 32), device=device)
        with double.launches() as launches:
            call(library, *arrays)
        assert_array_equal(arrays[2].numpy(), a @ b)
        sizes.append(launches[0]["shared_bytes"])
    assert sizes[0] > sizes[1]


def test_older_code_is_not_overlapped_with_the_launch_before_it(double, tmp_path):
    library, x = load(wp.export(saxpy, tmp_path, arch=[80])), wp.ones(4)
    with pytest.raises(ValueError, match=r"programmatic_stream_serialization needs sm_90.*its code for sm_80"):
        call(library, 1.0, x, x, x, wp.LaunchConfig(1, 4, programmatic_stream_serialization=True))
    call(library, 1.0, x, x, x, wp.LaunchConfig(1, 4))
    assert x.numpy().tolist() == [2.0] * 4
