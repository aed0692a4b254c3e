"""Whole programs on `cuda:0`: the language, faults, tiles and gradients, against NumPy."""

import ctypes

import numpy as np
import pytest

import treadle as wp

rng = np.random.default_rng(0)


@wp.struct
class Body:
    flag: wp.uint8
    rotation: wp.quat
    masses: wp.array[wp.float64]


@wp.func(inline=False)
def collatz_steps(n: int):
    steps = int(0)
    while True:
        if n == 1:
            return steps
        n = wp.where(n % 2 == 0, n // 2, 3 * n + 1)
        steps += 1


@wp.kernel
def mixed(body: Body, points: wp.array2d[wp.vec3], half: wp.float16, out: wp.array2d[wp.vec3], total: wp.array[int]):
    i, j = wp.tid()
    spare = wp.vec3()
    spare[j % 3] = float(half) + float(body.flag)
    out[i, j] = wp.quat_rotate(body.rotation, points[i, -1 - j]) * float(body.masses[i]) + spare
    wp.atomic_add(total, 0, collatz_steps(j + 1))


def test_structs_strides_calls_and_atomics(device):
    points, body = rng.random((5, 8, 3), np.float32), Body()
    body.flag, body.rotation, body.masses = 2, wp.quat(0, 0, 1, 0), wp.array(np.arange(5.0))
    out, total = wp.zeros((5, 4), dtype=wp.vec3), wp.zeros(1, dtype=int)
    wp.launch(mixed, (5, 4), [body, wp.array(points, dtype=wp.vec3)[:, ::2], 0.5, out, total], block_dim=3)
    expected = points[:, 6::-2] * [-1, -1, 1] * np.arange(5)[:, None, None] + 2.5 * np.eye(3)[[0, 1, 2, 0]]
    np.testing.assert_allclose(out.numpy(), expected, rtol=1e-5)
    assert total.numpy()[0] == 5 * (0 + 1 + 7 + 2)


@wp.kernel
def draw(numbers: wp.array[wp.vec2]):
    state = wp.rand_init(7, wp.tid())
    x = wp.randf(state)
    numbers[wp.tid()] = wp.vec2(x, wp.noise(state, 10.0 * x))


def test_random_streams_are_those_of_the_cpu(device):
    drawn = [wp.zeros(50, dtype=wp.vec2, device=where) for where in ("cpu", device)]
    for numbers in drawn:
        wp.launch(draw, 50, [numbers], device=numbers.device, max_blocks=2, block_dim=8)
    np.testing.assert_allclose(drawn[1].numpy(), drawn[0].numpy(), atol=1e-5)


def test_printing(device, capfd):
    @wp.kernel
    def speak(x: wp.uint64):
        wp.printf('"%d" ?? %5.2f%% ', -3, 1.5)
        print(x)
        print(wp.vec2(1.0, 2.5))

    wp.launch(speak, 1, [2**63])
    wp.synchronize()
    ctypes.CDLL(None).fflush(None)
    assert capfd.readouterr().out == f'"-3" ??  1.50% {2**63}\n1 2.5 \n'


@wp.kernel(module="unique", module_options={"check_bounds": True})
def divide(values: wp.array[int], at: int):
    values[at + wp.tid()] = 12 // values[wp.tid()]


def test_faults_are_raised_at_the_next_wait_and_only_once(device):
    values = wp.array([1, 2, 0], dtype=int)
    wp.launch(divide, 2, [values, 2], block_dim=1)
    with pytest.raises(IndexError, match=r"(?s)index 3 .*'values' with shape \(3,\), in thread 1 .*at \+ wp.tid"):
        wp.synchronize()
    assert values.numpy().tolist() == [1, 2, 12]
    wp.config.verify_cuda = True
    with pytest.raises(ZeroDivisionError):
        wp.launch(divide, 3, [values.zero_() or values, 0])


@wp.kernel
def softmax(x: wp.array2d[float], y: wp.array2d[float]):
    row = wp.tid()
    values = wp.tile_load(x[row], shape=100)
    raised = wp.tile_map(wp.exp, values - wp.tile_broadcast(wp.tile_max(values), shape=(100,)))
    wp.tile_store(y[row], raised * (1.0 / wp.tile_sum(raised)[0]))


@pytest.mark.parametrize("block_dim", [1, 48])
def test_reductions_and_their_gradient(device, block_dim):
    values, seed = rng.random((2, 3, 100), np.float32)
    x, y = wp.array(values, requires_grad=True), wp.zeros((3, 100), dtype=float, requires_grad=True)
    with wp.Tape() as tape:
        wp.launch_tiled(softmax, 3, [x, y], block_dim=block_dim, max_blocks=2)
    expected = np.exp(values) / np.exp(values).sum(axis=1, keepdims=True)
    np.testing.assert_allclose(y.numpy(), expected, rtol=1e-5)
    tape.backward(grads={y: wp.array(seed)})
    np.testing.assert_allclose(
        x.grad.numpy(), expected * (seed - (seed * expected).sum(axis=1, keepdims=True)), atol=1e-6
    )


def test_elementwise_tiles_stay_in_registers_and_reductions_shuffle():
    @wp.kernel
    def centre(x: wp.array[float]):
        values = wp.tile_load(x, shape=1024)
        total = wp.tile_sum(values)[0]
        wp.tile_store(x, values * total)

    ptx = wp.inspect(centre, "ptx", arch=90)
    assert "shfl.sync" in ptx
    assert ".local" not in ptx
    assert "shared_memory + 4096" not in wp.inspect(centre, "cuda")
    assert "tile of 1024 in registers" in wp.explain(centre, arch=90)


@wp.kernel
def product(a: wp.array2d[float], b: wp.array2d[float], c: wp.array2d[float]):
    i, j = wp.tid()
    total = wp.tile_zeros(shape=(8, 4), dtype=float)
    for k in range(a.shape[1] // 8):
        left = wp.tile_load(a, shape=(8, 8), offset=(8 * i, 8 * k))
        wp.tile_matmul(left, wp.tile_transpose(wp.tile_load(b, shape=(4, 8), offset=(4 * j, 8 * k))), total)
    wp.tile_store(c, total, offset=(8 * i, 4 * j))


def test_a_product_and_its_gradient(device):
    left, right, seed = (rng.random(shape, np.float32) for shape in [(16, 24), (12, 24), (16, 12)])
    a, b, c = (wp.array(x, requires_grad=True) for x in (left, right, np.zeros_like(seed)))
    with wp.Tape() as tape:
        wp.launch_tiled(product, (2, 3), [a, b, c], block_dim=32)
    np.testing.assert_allclose(c.numpy(), left @ right.T, rtol=1e-5)
    tape.backward(grads={c: wp.array(seed)})
    np.testing.assert_allclose(a.grad.numpy(), seed @ right, rtol=1e-5)
    np.testing.assert_allclose(b.grad.numpy(), seed.T @ left, rtol=1e-5)


@wp.kernel
def solve(a: wp.array2d[wp.float64], x: wp.array[wp.float64]):
    factor = wp.tile_cholesky(wp.tile_load(a, shape=(6, 6)))
    wp.tile_store(x, wp.tile_cholesky_solve(factor, wp.tile_load(x, shape=6)))


def test_a_cholesky_solve(device):
    root, right = rng.random((6, 6)), rng.random(6)
    matrix, x = root @ root.T + np.eye(6), wp.array(right)
    wp.launch_tiled(solve, 1, [wp.array(matrix), x], block_dim=32)
    np.testing.assert_allclose(x.numpy(), np.linalg.solve(matrix, right))


def test_sorting_scanning_and_broadcasting(device):
    @wp.kernel
    def arrange(keys: wp.array[int], chosen: wp.array[int]):
        _, lane = wp.tid()
        tile, order = wp.tile_load(keys, shape=50, storage="shared"), wp.tile_arange(50, dtype=int, storage="shared")
        wp.tile_sort(tile, order)
        wp.tile_store(keys, wp.tile_scan_inclusive(tile))
        wp.tile_store(chosen, wp.tile_from_thread(shape=4, value=lane * 10, thread_idx=33))

    values = rng.permutation(50).astype(np.int32)
    keys, chosen = wp.array(values), wp.zeros(4, dtype=int)
    wp.launch_tiled(arrange, 1, [keys, chosen], block_dim=40)
    assert keys.numpy().tolist() == np.arange(50).cumsum().tolist()
    assert chosen.numpy().tolist() == [330] * 4


def test_a_gradient_through_a_loop_and_an_overwritten_input(device):
    @wp.kernel
    def power(x: wp.array[float], counts: wp.array[int]):
        i = wp.tid()
        result = float(1.0)
        for _ in range(counts[i]):
            result *= x[i]
        x[i] = result

    values, counts = np.array([0.9, 1.01, 2.0], np.float32), np.array([40, 300, 0], np.int32)
    x = wp.array(values, requires_grad=True)
    with wp.Tape() as tape:
        wp.launch(power, 3, [x, wp.array(counts)])
    tape.backward(grads={x: wp.ones(3, dtype=float)})
    np.testing.assert_allclose(x.grad.numpy(), counts * values.astype(float) ** (counts - 1), rtol=1e-4)


def test_a_snippet_with_its_adjoint_and_build_options(device, tmp_path):
    (tmp_path / "factor.h").write_text("#define FACTOR 3.0f\n")
    options = wp.ModuleBuildOptions(extra_cuda_include_dirs=[tmp_path], extra_cuda_preamble='#include "factor.h"')

    @wp.func_native("y[i] = FACTOR * x[i];", "adj_x[i] += FACTOR * adj_y[i];")
    def scale(x: wp.array[float], y: wp.array[float], i: int): ...

    @wp.kernel(module="unique", module_options={"extra_build_options": options})
    def run(x: wp.array[float], y: wp.array[float]):
        scale(x, y, wp.tid())

    x, y = (wp.array([1.0, 2.0], dtype=float, requires_grad=True) for _ in range(2))
    with wp.Tape() as tape:
        wp.launch(run, 2, [x, y])
    assert y.numpy().tolist() == [3, 6]
    tape.backward(grads={y: wp.ones(2, dtype=float)})
    assert x.grad.numpy().tolist() == [3, 3]


def test_the_utilities(device):
    values = rng.integers(0, 1000, 300, dtype=np.int32)
    keys, order = wp.array(np.tile(values, 2)), wp.array(np.arange(600, dtype=np.int32))
    wp.utils.radix_sort_pairs(keys, order, 300)
    assert order.numpy()[:300].tolist() == np.argsort(values, kind="stable").tolist()
    assert wp.utils.array_sum(wp.array(values, dtype=float)) == values.sum()
