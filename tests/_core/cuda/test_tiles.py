"""Tiles on CUDA: layouts, tensor cores, pipelined loads, swizzles and barriers. Counts show shape, and are no times."""

import re

import numpy as np
import pytest

import treadle as wp

from double import cubins
from generated.tile_kernels import check_tile_kernel

rng = np.random.default_rng(0)


def whole_numbers(*shape):
    return rng.integers(-3, 4, shape).astype(np.float32)


def product_kernel(dtype, shape, block_dim, precision="default", backward=False):
    m, n, k = shape
    options = {"block_dim": block_dim, "enable_mathdx_gemm": False}

    @wp.kernel(module="unique", enable_backward=backward, module_options=options)
    def product(a: wp.array2d[dtype], b: wp.array2d[dtype], c: wp.array2d[float]):
        i, j = wp.tid()
        total = wp.tile_zeros((m, n), dtype=float)
        for start in range(0, a.shape[1], k):
            left, right = wp.tile_load(a, (m, k), (i * m, start)), wp.tile_load(b, (k, n), (start, j * n))
            wp.tile_matmul(left, right, total, precision=precision)
        wp.tile_store(c, total, (i * m, j * n))

    return product


def multiplied(kernel, shape, left, right, **settings):
    a, b = (wp.array(x, dtype=kernel.parameters["a"].dtype) for x in (left, right))
    c = wp.zeros((len(left), right.shape[1]))
    blocks = [-(-extent // step) for extent, step in zip(c.shape, shape, strict=False)]
    wp.launch_tiled(kernel, blocks, [a, b, c], block_dim=kernel.option("block_dim"), **settings)
    return c.numpy()


@pytest.mark.parametrize("seed", [0, 3, 11])
def test_random_tile_kernels(device, seed):
    check_tile_kernel(device, seed, most=1 << 12)


@pytest.mark.parametrize("seed", [5, 14])
def test_random_tile_kernels_have_no_race(double, seed):
    with double.counting() as counts:
        check_tile_kernel("cuda:0", seed, most=1 << 12)
    assert counts.shared_requests and not counts.shared_races


@pytest.mark.parametrize(
    ("dtype", "shape", "block_dim", "how"),
    [
        (wp.float16, (32, 48, 32), 64, "mma.m16n8k16.f16"),
        (wp.bfloat16, (32, 8, 16), 48, "mma.m16n8k16.bf16"),
        (wp.float32, (32, 32, 16), 64, "without tensor cores: 4 x 4"),
        (wp.float16, (37, 13, 8), 32, "without tensor cores"),
    ],
)
def test_products_inside_and_at_the_edges_of_their_arrays(device, dtype, shape, block_dim, how):
    kernel, (m, n, k) = product_kernel(dtype, shape, block_dim), shape
    assert how in wp.explain(kernel, arch=90)
    left, right = whole_numbers(2 * m - 3, 4 * k + 8), whole_numbers(4 * k + 8, n + 8)
    np.testing.assert_array_equal(multiplied(kernel, shape, left, right, max_blocks=1), left @ right)


def test_float32_is_rounded_to_tf32_only_when_asked(device):
    shape, left = (16, 16, 16), np.diag(np.float32([1 + 2**-12, 1 + 2**-11, np.nan, 2**127] * 4))
    rounded = multiplied(product_kernel(wp.float32, shape, 32, "tf32"), shape, left, np.eye(16, dtype=np.float32))
    np.testing.assert_array_equal(rounded.diagonal()[:4], [1, 1 + 2**-10, np.nan, 2.0**127])
    assert "ptx::mma" not in wp.inspect(product_kernel(wp.float32, shape, 32), "cuda")


@pytest.mark.parametrize(("dtype", "precision"), [(wp.float16, "default"), (wp.float32, "tf32")])
def test_gradients_on_tensor_cores(device, dtype, precision):
    kernel = product_kernel(dtype, (16, 16, 16), 32, precision, backward=True)
    left, right, seed = whole_numbers(16, 48), whole_numbers(48, 16), whole_numbers(16, 16)
    if dtype is wp.float16:  # What cancels here is beyond the range of float16, and what is left beyond its digits.
        left[1], right[:, 1] = left[0], right[:, 0]
        seed[:2, :2] += np.float32([[2**17, -(2**17)], [-(2**17), 2**17]])
    a, b, c = wp.array(left, dtype, requires_grad=True), wp.array(right, dtype, requires_grad=True), wp.zeros((16, 16))
    c.requires_grad = True
    with wp.Tape() as tape:
        wp.launch_tiled(kernel, (1, 1), [a, b, c], block_dim=32)
    tape.backward(grads={c: wp.array(seed)})
    np.testing.assert_array_equal(a.grad.numpy(), seed @ right.T)
    np.testing.assert_array_equal(b.grad.numpy(), left.T @ seed)


def test_gradients_of_bfloat16_factors_are_rounded_once(device):
    kernel, seed = product_kernel(wp.bfloat16, (16, 16, 16), 32, backward=True), whole_numbers(16, 16)
    left, right = whole_numbers(16, 48), whole_numbers(48, 16)
    left[1], right[:, 1] = left[0], right[:, 0]
    seed[:2, :2] += np.float32([[2**12, -(2**12)], [-(2**12), 2**12]])  # Sums in bfloat16 would lose all the rest.
    for where in (device, "cpu"):
        a, b = (wp.array(x, wp.bfloat16, device=where, requires_grad=True) for x in (left, right))
        c = wp.zeros((16, 16), device=where, requires_grad=True)
        with wp.Tape() as tape:
            wp.launch_tiled(kernel, (1, 1), [a, b, c], block_dim=32, device=where)
        tape.backward(grads={c: wp.array(seed, device=where)})
        np.testing.assert_array_equal(np.float32(a.grad.list()), (seed @ right.T).ravel())
        np.testing.assert_array_equal(np.float32(b.grad.list()), (left.T @ seed).ravel())


@pytest.mark.parametrize("dtype", [wp.float16, wp.bfloat16])
def test_the_backward_pass_has_both_its_products_on_tensor_cores(tmp_path, dtype):
    kernel = product_kernel(dtype, (16, 16, 16), 32, backward=True)
    wp.compile_aot_module(kernel.module, arch=90, module_dir=tmp_path)
    source = next(tmp_path.glob("*.cu")).read_text()
    backward = source[source.index("_cuda_kernel_backward(") :]
    assert "ptx::mma_tf32" in backward and "fmaf" not in backward


WORKHORSES = [(wp.float16, (128, 128, 32), 256), (wp.float32, (64, 64, 16), 128)]


@pytest.mark.parametrize(("dtype", "shape", "block_dim"), WORKHORSES)
def test_large_products_load_asynchronously_and_do_not_spill(dtype, shape, block_dim, tmp_path):
    """In code that fits any launch, which is the harder case."""
    kernel = product_kernel(dtype, shape, block_dim)
    cubin = wp.compile_aot_module(kernel.module, arch=90, module_dir=tmp_path)[0].read_bytes()
    assert [entry.local_bytes for entry in cubins.entries(cubin).values()] == [0]
    source = next(tmp_path.glob("*.cu")).read_text()
    assert "ptx::copy_async<16>" in source
    assert ("ptx::mma_f16" in source) == ("ptx::ldmatrix_trans" in source) == (dtype is wp.float16)


@pytest.mark.parametrize(("dtype", "shape", "block_dim"), [(wp.float16, (64, 64, 32), 128), WORKHORSES[1]])
def test_a_product_has_one_barrier_for_each_trip_and_no_bank_conflict(double, dtype, shape, block_dim):
    kernel, (m, n, k), trips = product_kernel(dtype, shape, block_dim), shape, 4
    left, right = whole_numbers(m, trips * k), whole_numbers(trips * k, n)
    with double.counting() as counts:
        np.testing.assert_array_equal(multiplied(kernel, shape, left, right), left @ right)
    product = counts[-1]
    assert (product["barriers"], product["bank_conflicts"]) == (
        trips + 1,
        0,
    )  # One is for the next block.
    assert (
        32 * product["load_sectors"]
        == 512 * product["load_requests"]
        == (left.size + right.size) * wp.types.type_size_in_bytes(dtype)
    )
    shared = int(re.search(r"takes (\d+) bytes of shared", wp.explain(kernel, arch=90))[1])
    assert shared == 3 * (m + n) * k * wp.types.type_size_in_bytes(dtype)  # and none for the sums


def test_older_cards_fall_back(device):
    shape = (32, 32, 16)
    kernel = product_kernel(wp.float16, shape, 64)
    if 75 not in wp.get_cuda_supported_archs():
        pytest.skip("needs an NVRTC that knows sm_75")
    assert not re.search("mma|ldmatrix|cp.async", wp.inspect(kernel, "ptx", arch=75))
    wp.config.ptx_target_arch, wp.config.cuda_output = 75, "ptx"
    left, right = whole_numbers(32, 48), whole_numbers(48, 32)
    np.testing.assert_array_equal(multiplied(kernel, shape, left, right), left @ right)


def test_code_for_any_launch_is_right_in_both_its_versions(device, tmp_path):
    @wp.kernel(module="unique", enable_backward=False, module_options={"block_dim": 32})
    def doubled(x: wp.array2d[float], y: wp.array2d[float]):
        row = wp.tid()
        wp.tile_store(y, wp.tile_load(x, (1, 128), (row, 0)) * 2.0, (row, 0))

    wp.compile_aot_module(doubled.module, device=device, module_dir=tmp_path)
    assert "load_wide" in next(tmp_path.glob("*.cu")).read_text()
    wp.load_aot_module(doubled.module, device=device, module_dir=tmp_path)
    x, tiled, plain = whole_numbers(32, 128), wp.zeros((32, 128)), wp.zeros((32, 128))
    wp.launch_tiled(doubled, 32, [wp.array(x), tiled], block_dim=32)
    np.testing.assert_array_equal(tiled.numpy(), 2 * x)
    wp.launch(doubled, 20, [wp.array(x), plain], block_dim=32)  # Each active lane has a row, and its own elements.
    rows, columns = np.indices(x.shape)
    np.testing.assert_array_equal(plain.numpy(), np.where((columns % 32 == rows) & (rows < 20), 2 * x, 0))


def test_a_loop_that_writes_what_it_will_load_is_not_run_ahead(device):
    @wp.kernel(enable_backward=False)
    def recurrence(source: wp.array2d[float], target: wp.array2d[float]):
        for step in range(source.shape[0] // 8 - 1):
            previous = wp.tile_load(source, (8, 8), (8 * step, 0))
            wp.tile_store(target, wp.tile_transpose(previous) * 2.0, (8 * step + 8, 0))

    first, history = whole_numbers(8, 8), np.zeros((32, 8), np.float32)
    history[:8] = first
    array = wp.array(history)
    wp.launch_tiled(recurrence, 1, [array, array], block_dim=32)
    np.testing.assert_array_equal(array.numpy()[24:], 8 * first.T)
    assert "pipelined" in wp.explain(recurrence, arch=90)  # for arrays that do not overlap


@wp.kernel(enable_backward=False)
def softmax(x: wp.array2d[float], y: wp.array2d[float]):
    row = wp.tile_load(x[wp.tid()], shape=256)
    raised = wp.tile_map(wp.exp, row - wp.tile_broadcast(wp.tile_max(row), shape=(256,)))
    wp.tile_store(y[wp.tid()], raised * (1.0 / wp.tile_sum(raised)[0]))


def test_a_row_is_one_wide_load_and_a_reduction_one_barrier(double):
    values, y = whole_numbers(3, 256), wp.zeros((3, 256))
    x = wp.array(values)
    with double.counting() as counts:
        wp.launch_tiled(softmax, 3, [x, y], block_dim=64, max_blocks=1)
    np.testing.assert_allclose(y.numpy(), np.exp(values) / np.exp(values).sum(axis=1, keepdims=True), rtol=1e-5)
    assert (counts.barriers, counts.load_requests, counts.wide_requests) == (3 * 2, 3 * 2, 3 * 4)


def column_walker(**options):
    @wp.kernel(module="unique", enable_backward=False, module_options=options)
    def transpose(x: wp.array2d[float], y: wp.array2d[float], last: wp.array[float]):
        _, lane = wp.tid()
        tile = wp.tile_load(x, (32, 32))
        wp.tile_store(y, wp.tile_transpose(tile))
        last[lane] = tile[lane, -1]

    return transpose


def test_swizzled_tiles_keep_their_views(device):
    values, y, last = rng.random((32, 32), np.float32), wp.zeros((32, 32)), wp.zeros(32)
    wp.launch_tiled(column_walker(), 1, [wp.array(values), y, last], block_dim=32)
    np.testing.assert_array_equal(y.numpy(), values.T)
    np.testing.assert_array_equal(last.numpy(), values[:, -1])


def test_a_swizzle_removes_the_conflicts_of_a_transpose(double):
    arrays, conflicts = [wp.zeros((32, 32)), wp.zeros((32, 32)), wp.zeros(32)], []
    for kernel in (column_walker(), column_walker(skip_passes="swizzle_tiles")):
        with double.counting() as counts:
            wp.launch_tiled(kernel, 1, arrays, block_dim=32)
        conflicts.append(counts.bank_conflicts)
    assert conflicts[0] == 0 and conflicts[1] > 200


def test_small_tiles_take_the_place_of_a_large_one(device):
    @wp.kernel(enable_backward=False, module="unique", module_options={"block_dim": 32})
    def stages(x: wp.array2d[float], y: wp.array2d[float]):
        wp.tile_store(y, wp.tile_transpose(wp.tile_load(x, (16, 32))))
        top, bottom = wp.tile_load(x, (16, 16)), wp.tile_load(x, (16, 16), (0, 16))
        wp.tile_store(y, wp.tile_transpose(top) - wp.tile_transpose(bottom), (32, 0))

    assert "a block takes 2048 bytes" in wp.explain(stages, arch=90)
    values, y = whole_numbers(16, 32), wp.zeros((48, 16))
    wp.launch_tiled(stages, 1, [wp.array(values), y], block_dim=32)
    np.testing.assert_array_equal(y.numpy(), np.vstack([values.T, (values[:, :16] - values[:, 16:]).T]))


def test_a_product_meets_the_values_of_lanes_in_shared_memory(device):
    @wp.kernel(enable_backward=False, module="unique", module_options={"block_dim": 32, "enable_mathdx_gemm": False})
    def weighted(a: wp.array2d[wp.float16], c: wp.array2d[float]):
        _, lane = wp.tid()
        factor, total = wp.tile_load(a, (16, 16)), wp.tile_zeros((16, 16), dtype=float)
        for _trip in range(a.shape[0] // 8):
            wp.tile_matmul(factor, factor, total)
        wp.tile_store(c, total * float(lane))

    assert "1024 bytes of shared memory" in wp.explain(weighted, arch=90)
    values, c = whole_numbers(16, 16), wp.zeros((16, 16))
    wp.launch_tiled(weighted, 1, [wp.array(values, wp.float16), c], block_dim=32)
    np.testing.assert_array_equal(c.numpy(), 2 * values @ values * (np.arange(256) % 32).reshape(16, 16))


def fourier(dtype, shape):
    @wp.kernel(module="unique")
    def transform(x: wp.array2d[dtype], out: wp.array2d[dtype]):
        tile = wp.tile_load(x, shape)
        wp.tile_fft(tile)
        wp.tile_store(out, tile)

    return transform


@pytest.mark.parametrize(
    ("dtype", "shape", "tolerance"),
    [(wp.vec2f, (1, 1024), 4e-7), (wp.vec2d, (3, 42), 1e-15), (wp.vec2f, (2, 22), 4e-7)],
)
def test_fourier_transforms_and_their_gradients(device, dtype, shape, tolerance):
    values, seed = whole_numbers(2, *shape, 2).astype(float)
    x, out = (wp.array(values, dtype, requires_grad=True) for _ in range(2))
    with wp.Tape() as tape:
        wp.launch_tiled(fourier(dtype, shape), 1, [x, out], block_dim=64)
    tape.backward(grads={out: wp.array(seed, dtype)})
    for found, expected in (out, np.fft.fft(values @ [1, 1j])), (x.grad, np.fft.ifft(seed @ [1, 1j], norm="forward")):
        assert np.linalg.norm(found.numpy() @ [1, 1j] - expected) < tolerance * np.linalg.norm(expected)


def test_a_transform_of_1024_points_takes_three_passes(double):
    x = wp.zeros((1, 1024), dtype=wp.vec2)
    with double.counting() as counts:
        wp.launch_tiled(fourier(wp.vec2, x.shape), 1, [x, x], block_dim=128)
    assert counts.barriers <= 3 + 2 and counts.bank_conflicts == counts.shared_races == 0
    assert counts.shared_requests <= (2 * 3 + 2) * 1024 // 32  # A point moves in one piece.


def sorter(dtype, size):
    @wp.kernel(module="unique", enable_backward=False)
    def sort(keys: wp.array[dtype], order: wp.array[int]):
        positions = wp.tile_arange(size, dtype=int)
        wp.tile_sort(wp.tile_load(keys, size), positions)
        wp.tile_store(order, positions)

    return sort


@pytest.mark.parametrize(("dtype", "size"), [(wp.int32, 5), (wp.float32, 512), (wp.float64, 1100)])
def test_a_sort_of_a_tile_is_stable(device, dtype, size):
    keys, order = rng.integers(-size // 4, size // 4, size), wp.zeros(size, dtype=int)
    wp.launch_tiled(sorter(dtype, size), 1, [wp.array(keys, dtype), order], block_dim=64)
    np.testing.assert_array_equal(order.numpy(), np.argsort(keys, kind="stable"))


def test_a_sort_takes_several_of_its_45_steps_between_barriers(double):
    arrays = [wp.zeros(512), wp.zeros(512, dtype=int)]
    with double.counting() as counts:
        wp.launch_tiled(sorter(wp.float32, 512), 1, arrays, block_dim=64)
    assert counts.barriers <= 20 and not counts.shared_races


def cholesky_solver(dtype, n, mode):
    @wp.kernel(module="unique", module_options={"enable_mathdx_solver": False})
    def solve(a: wp.array2d[dtype], y: wp.array[dtype], factor: wp.array2d[dtype], x: wp.array[dtype]):
        tile = wp.tile_load(a, (n, n))
        wp.tile_cholesky_inplace(tile, mode, zero_opposite=False)
        wp.tile_store(factor, tile)
        wp.tile_store(x, wp.tile_cholesky_solve(tile, wp.tile_load(y, n), mode))

    return solve


@pytest.mark.parametrize(("n", "mode", "block_dim"), [(1, "lower", 32), (13, "upper", 48), (33, "lower", 64)])
def test_a_cholesky_solve_leaves_the_other_triangle_alone(device, n, mode, block_dim):
    root, right, turned = rng.random((n, n)), rng.random(n), np.transpose if mode == "upper" else np.copy
    matrix, is_used = root @ root.T + np.eye(n), np.tri(n, dtype=bool)
    a, y, factor, x = (wp.array(v) for v in (turned(np.where(is_used, matrix, np.nan)), right, 0 * matrix, 0 * right))
    y.requires_grad = x.requires_grad = True
    with wp.Tape() as tape:
        wp.launch_tiled(cholesky_solver(wp.float64, n, mode), 1, [a, y, factor, x], block_dim=block_dim)
    tape.backward(grads={x: wp.array(right)})
    np.testing.assert_allclose(turned(factor.numpy()), np.where(is_used, np.linalg.cholesky(matrix), np.nan))
    np.testing.assert_allclose([x.numpy(), y.grad.numpy()], [np.linalg.solve(matrix, right)] * 2)


def test_a_small_cholesky_solve_has_no_barrier_for_each_row(double):
    arrays = [wp.array(4 * np.eye(32), float), wp.ones(32), wp.zeros((32, 32)), wp.zeros(32)]
    kernel = cholesky_solver(wp.float32, 32, "lower")
    with double.counting() as counts:
        wp.launch_tiled(kernel, 1, arrays, block_dim=32)
    assert arrays[-1].list() == [0.25] * 32 and counts.barriers <= 8 and not counts.shared_races
    assert wp.get_cuda_kernel_properties(kernel, block_dim=32)["register_count"] <= 80  # No address is hoisted.


def test_the_checkpoints_of_a_loop_over_a_large_tile_fit_in_shared_memory(device):
    @wp.kernel(module="unique")
    def repeat_sine(x: wp.array[float], trips: int, out: wp.array[float]):
        t = wp.tile_load(x, 4096)
        for _ in range(trips):
            t = wp.tile_map(wp.sin, t)
        wp.tile_store(out, t)

    values, slope = rng.random(4096), 1.0
    x, out = (wp.array(values, float, requires_grad=True) for _ in range(2))
    with wp.Tape() as tape:
        wp.launch_tiled(repeat_sine, 1, [x, 19, out], block_dim=64)
    tape.backward(grads={out: wp.ones(4096)})
    for _ in range(19):
        values, slope = np.sin(values), slope * np.cos(values)
    np.testing.assert_allclose(x.grad.numpy(), slope, rtol=1e-4)
