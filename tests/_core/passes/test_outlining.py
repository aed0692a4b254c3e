"""Functions that the passes inline, and the back ends call all the same."""

import re

import numpy as np
import pytest

import treadle as wp
from treadle._core.passes.autodiff import Request, differentiate

N = 8
Square = wp.tile[float, N, N]


def kernels(inline):
    @wp.func(inline=inline)
    def wave(tile: Square):
        return wp.tile_map(wp.sin, tile)

    @wp.func(inline=inline)
    def row_total(x: wp.array2d[float], row: int):
        return wp.tile_sum(wp.tile_map(wp.sin, wp.tile_load(x[row], shape=N)))[0]

    @wp.func(inline=inline)
    def layer(tile: Square, x: wp.array2d[float]):
        return wave(wp.tile_matmul(tile, wp.tile_transpose(wp.tile_load(x, shape=(N, N)))))

    @wp.func(inline=inline)
    def corner(tile: Square):
        return wp.sin(tile[1, 2])

    def in_registers(x: wp.array2d[float], y: wp.array2d[float]):
        wp.tile_store(y, wave(wave(wp.tile_load(x, shape=(N, N)) * 2.0)))

    def reduces(x: wp.array2d[float], y: wp.array2d[float]):
        _, lane = wp.tid()
        y[0, lane] = row_total(x, x.shape[0] - 1) * row_total(x, x.shape[0] - 2)

    def nested_in_a_loop(x: wp.array2d[float], y: wp.array2d[float]):
        tile = wp.tile_load(x, shape=(N, N))
        for _ in range(x.shape[0] // 4):
            tile = layer(tile, x)
        wp.tile_store(y, tile)

    def given_a_tile(x: wp.array2d[float], y: wp.array2d[float]):
        _, lane = wp.tid()
        y[0, lane] = corner(wp.tile_load(x, shape=(N, N)))

    functions = (in_registers, reduces, nested_in_a_loop, given_a_tile)
    return {function.__name__: wp.kernel(function, module="unique") for function in functions}


def first_row(value, width):
    return np.pad(np.full((1, width), value), ((0, N - 1), (0, N - width)))


MODELS = {
    "in_registers": lambda x, width: np.sin(np.sin(2 * x)),
    "reduces": lambda x, width: first_row(np.sin(x[-1]).sum() * np.sin(x[-2]).sum(), width),
    "nested_in_a_loop": lambda x, width: np.sin(np.sin(x @ x.T) @ x.T),
    "given_a_tile": lambda x, width: first_row(np.sin(x[1, 2]), width),
}
KEPT = kernels(False)


@pytest.mark.parametrize("name", KEPT)
def test_a_function_with_tiles_gives_the_same_out_of_line(anywhere, name):
    wp.config.enable_cpu_blocks = name == "reduces"
    width = 4 if anywhere.is_cuda or name == "reduces" else 1
    values, direction = np.random.default_rng(0).uniform(-0.5, 0.5, (2, N, N))
    x, y = wp.array(values, dtype=float, requires_grad=True), wp.zeros((N, N), requires_grad=True)
    with wp.Tape() as tape:
        wp.launch_tiled(KEPT[name], 1, [x, y], block_dim=width)
    np.testing.assert_allclose(y.numpy(), MODELS[name](values, width), atol=1e-5)
    tape.backward(grads={y: wp.ones_like(y)})
    slope = MODELS[name](values + 1e-20j * direction, width).sum().imag / 1e-20
    np.testing.assert_allclose((x.grad.numpy() * direction).sum(), slope, rtol=1e-3)


def cuda_text(kernel, is_backward):
    from treadle._core.cuda import inspect

    lowered, options = kernel.lower("cuda", 4)
    lowered = differentiate(lowered, Request(frozenset("xy")), 4, "cuda").kernel if is_backward else lowered
    return inspect(lowered, {**options, "enable_mathdx_gemm": False}, "cuda", 90)


@pytest.mark.parametrize("is_backward", [False, True])
@pytest.mark.parametrize("name", KEPT)
def test_its_code_is_not_in_the_kernel_on_cuda(name, is_backward):
    functions, _, entry = cuda_text(KEPT[name], is_backward).partition("__global__")
    assert "__noinline__" in functions and ("cosf(" if is_backward else "sinf(") in functions
    assert not re.search(r"(sin|cos)f\(", entry)


def called(text):
    return re.findall(r'call fastcc .*?@"((?:wave|row_total|layer|corner)\w*\.\d+)"', text)


def test_calls_share_their_code():
    on_cuda = re.findall(r"  (row_total_\d)\(", cuda_text(KEPT["reduces"], False))
    for calls in (on_cuda, called(wp.inspect(KEPT["reduces"], "llvm"))):
        assert len(calls) == 2 * len(set(calls)) > 0


@pytest.mark.parametrize("name", KEPT)
def test_it_is_called_on_the_cpu(name):
    assert called(wp.inspect(KEPT[name], "llvm"))
    assert not called(wp.inspect(kernels(True)[name], "llvm"))


def test_its_adjoint_is_called_on_the_cpu():
    lowered, options = KEPT["in_registers"].lower("cpu", 1)
    program = wp.get_device("cpu").new_program(differentiate(lowered, Request(frozenset("xy"))).kernel, options)
    assert any(name.startswith("wave_adjoint") for name in called(program.inspect("llvm")))


def test_a_function_that_waits_for_the_grid(device):
    @wp.func(inline=False)
    def neighbour(marks: wp.array[int], i: int):
        marks[i] = i + wp.tile_sum(wp.tile(1))[0]
        wp.grid_sync()
        return marks[(i + 2) % 4]

    @wp.kernel(enable_backward=False, module="unique")
    def exchange(marks: wp.array[int], seen: wp.array[int]):
        seen[wp.tid()] = neighbour(marks, wp.tid())

    marks, seen = wp.zeros(4, dtype=int), wp.zeros(4, dtype=int)
    wp.launch(exchange, inputs=[marks, seen], config=wp.LaunchConfig(2, 2, cooperative=True))
    assert seen.list() == [4, 5, 2, 3]


@pytest.mark.parametrize("is_backward", [False, True])
@pytest.mark.parametrize("inline", [None, True])
def test_nvrtc_chooses_for_a_large_function_that_is_called_twice(device, inline, is_backward):
    @wp.func(name="power", inline=inline)
    def power(m: wp.mat44):
        return m @ m @ m @ m

    @wp.func(name="small", inline=inline)
    def small(value: float):
        return wp.sin(value)

    @wp.kernel(module="unique")
    def twice(x: wp.array[wp.mat44], y: wp.array[float]):
        y[0] = small(wp.trace(power(power(x[0])))) + small(x[0][0, 0])

    defined = re.findall(r"^__device__ void (power|small)", cuda_text(twice, is_backward), re.M)
    assert set(defined) == (set() if inline else {"power"})
    if not (inline or is_backward):
        m = np.random.default_rng(0).uniform(0, 0.5, (4, 4))
        wp.launch(twice, 1, [wp.array([m], dtype=wp.mat44), y := wp.zeros(1)])
        expected = np.sin(np.trace(np.linalg.matrix_power(m, 16))) + np.sin(m[0, 0])
        np.testing.assert_allclose(y.list(), [expected], atol=1e-3)


def test_a_function_whose_snippet_waits_in_a_partly_filled_block(anywhere):
    wp.config.enable_cpu_blocks = True

    @wp.func_native("seen[i] = i; WP_TILE_SYNC(); return seen[4 - i];")
    def mirrored(seen: wp.array[int], i: int) -> int: ...

    @wp.func(inline=False)
    def doubled(seen: wp.array[int], i: int):
        return 2 * mirrored(seen, i)

    @wp.kernel(enable_backward=False, module="unique")
    def total(seen: wp.array[int], out: wp.array[int]):
        value = doubled(seen, wp.tid())
        out[wp.tid()] = value + 100 * wp.tile_sum(wp.tile(value))[0]

    wp.launch(total, 5, [wp.zeros(5, dtype=int), out := wp.zeros(5, dtype=int)], block_dim=8)
    assert out.list() == [2008, 2006, 2004, 2002, 2000]


def test_debug_code_calls_functions_that_load_store_and_add(device):
    @wp.func
    def read(x: wp.array[wp.vec4], i: int):
        return x[i] * 2.0

    @wp.func
    def write(y: wp.array[wp.vec4], total: wp.array[float], i: int, value: wp.vec4):
        y[i] = value
        wp.atomic_add(total, 0, value[i % 4])

    @wp.kernel(module="unique", module_options={"mode": "debug"})
    def twice(x: wp.array[wp.vec4], y: wp.array[wp.vec4], total: wp.array[float]):
        write(y, total, wp.tid(), read(x, wp.tid()))

    x, y = (wp.ones(64, dtype=wp.vec4, requires_grad=True) for _ in range(2))
    with wp.Tape() as tape:
        wp.launch(twice, 64, [x, y, total := wp.zeros(1, requires_grad=True)])
    tape.backward(total)
    assert total.list() == [128] and np.all(y.numpy() == 2)
    np.testing.assert_array_equal(x.grad.numpy(), 2 * np.eye(4)[np.arange(64) % 4])
