"""Gradients of tile kernels against central differences."""

import itertools

import numpy as np
import pytest

import treadle as wp

from _core.library.tiles.launching import WAYS, check_gradient, uniform

SOURCE = """
@wp.func
def squash(x: wp.float64, y: wp.float64):
    return wp.tanh(x * y + x)

@wp.func
def compound(x: wp.float64, y: wp.float64):
    return x + y + x * y

@wp.func
def as_complex(x: wp.float64, y: wp.float64):
    return wp.vec2d(x, y)

@wp.func
def spread(t: wp.tile[wp.float64]):
    return wp.tile_broadcast(t, (6, 6))

@wp.kernel
def kernel(x: wp.array2d[wp.float64], y: wp.array2d[wp.float64], out: wp.array2d[wp.float64]):
    _, lane = wp.tid()
    n = x.shape[0]
    a, b = wp.tile_load(x, (6, 6)), wp.tile_load(y, (6, 6))
    heavy = wp.tile_diag_add(a, wp.tile_full(6, 5.0, dtype=wp.float64))
    {}
    wp.tile_atomic_add(out, {})
"""
PROGRAMS = [
    "wp.tile_map(squash, a, b) / heavy[0, 0] - a * y[0, 1]",
    "a * spread(wp.tile_sum(b)) + spread(wp.tile_max(a)) * spread(wp.tile_dot(a, b))",
    "spread(wp.tile_sum(a * b, axis=1)) * spread(wp.tile_reduce(wp.min, a, axis=0))",
    "spread(wp.tile_reduce(wp.mul, a[0])) + spread(wp.tile_reduce(compound, b[1]))",
    "wp.tile_scan_inclusive(a) * wp.tile_scan_max_inclusive(b)",
    "a *= b; a *= a; a[1:] = a[:-1]; a",
    "a[lane % 6, 0] += b[2, lane % 6] * a[1, 1]; a * a",
    "b[0, 0] = a[1, 1] * b[0, 0]; b * b",
    "a[wp.tile_arange(6, dtype=int) / 2, :] * b",
    "wp.tile_sort(a, b); a * b",
    "a * wp.tile_sum(wp.tile(y[lane % 6, 0] * y[0, 1]))[0]",
    "a * wp.untile(wp.tile_scan_inclusive(wp.tile(y[lane % 6, 0])))",
    "wp.tile_matmul(a, wp.tile_transpose(b), b * a, 2.0, 0.5); wp.tile_matmul(a, a) @ b",
    "c = a * b; wp.tile_matmul(a, wp.tile_transpose(b), c, 2.0, 0.5); c * c",
    "for i in range(n): a = wp.tile_map(squash, a @ b, a)\n    ; a",
    "for i in range(n * 9): a *= wp.tile_map(wp.cos, b * 0.2)\n    ; a",
    "for i in range(n): wp.tile_matmul(b, wp.tile_load(x, (6, 6), (i, 0)), a)\n    ; a * a",
    "if a[0, 0] > b[0, 0]: a = a * b\n    else: a = a @ b\n    ; a",
    "c = wp.tile_map(as_complex, a, b); wp.tile_fft(c); wp.tile_map(wp.length, c)",
    "wp.tile_cholesky(heavy) * wp.tile_transpose(wp.tile_cholesky(heavy + b, 'upper'))",
    "wp.tile_cholesky_inplace(heavy); wp.tile_cholesky_solve_inplace(heavy, b); b",
    "wp.tile_upper_solve(heavy, b) + spread(wp.tile_lower_solve(heavy, b[0]))",
    "wp.tile_lu(a + b)[0]",
    "wp.tile_ldlt(a + b)[0] + wp.tile_ldlt(a * b, 'upper')[0]",
    "wp.tile_matmul(a, b, alpha=y[0, 1])",
    "wp.tile_matmul(a, b, heavy, x[2, 1], y[0, 1] * a[1, 1]); heavy * b",
    "for i in range(n): wp.tile_matmul(a, b, a, y[i, 0] * y[0, i], y[i, 1])\n    ; a",
]


@pytest.mark.parametrize(("program", "width"), list(zip(PROGRAMS, itertools.cycle(WAYS[::-1]))), indirect=["width"])
def test_gradient(program, width):
    statements, _, result = program.rpartition("; ")
    names = {"wp": wp}
    wp.exec_source(SOURCE.format(statements, result), names)
    inputs = [uniform(6, 6, seed=seed, dtype=np.float64) for seed in (1, 2)]
    check_gradient(names["kernel"], *inputs, output_shape=(6, 6), width=width)


def test_gradient_in_a_partial_block_with_lanes_that_return():
    @wp.kernel
    def normalise(x: wp.array[wp.float64], out: wp.array[wp.float64]):
        i = wp.tid()
        if i % 3 == 1:
            return
        weight = wp.exp(x[i])
        out[i] = weight / wp.tile_sum(wp.tile(weight))[0]

    check_gradient(normalise, uniform(13, dtype=np.float64), output_shape=(13,), width=8, threads=13)


@pytest.mark.parametrize(("step", "is_private"), [(32, True), (31, False)])
def test_blocks_that_store_to_their_own_elements_need_no_locks(step, is_private):
    @wp.kernel
    def add(x: wp.array[float], out: wp.array3d[float]):
        i, j = wp.tid()
        wp.tile_atomic_add(out[i], wp.tile_reshape(wp.tile_load(x, 32 * 3), (3, 32)), (0, j * step))

    out = wp.zeros((8, 3, 64 * 32))
    wp.launch_tiled(add, (8, 64), [wp.ones(32 * 3), out], block_dim=4)
    assert (out.numpy() == np.bincount((np.arange(64)[:, None] * step + np.arange(32)).flat, minlength=64 * 32)).all()
    text = wp.explain(add, block_dim=4)
    assert ("on all cores" in text and "no lock" in text) is is_private


def test_a_beta_of_zero_has_a_gradient_and_ignores_nan():
    @wp.kernel
    def blend(x: wp.array2d[float], beta: wp.array[float], out: wp.array2d[float]):
        a, c = wp.tile_load(x, (2, 2)), wp.tile_load(out, (2, 2))
        wp.tile_matmul(a, a, c, 1.0, beta[0])
        wp.tile_store(out, c)

    beta = wp.zeros(1, requires_grad=True)
    out = wp.array([[1.0, np.nan], [3.0, 4.0]], dtype=float, requires_grad=True)
    with wp.Tape() as tape:
        wp.launch_tiled(blend, 1, [wp.ones((2, 2)), beta, out], block_dim=4)
    tape.backward(grads={out: wp.ones_like(out)})
    assert (out.numpy() == 2).all()
    assert beta.grad.list() == [8.0]


@pytest.mark.parametrize("width", WAYS, indirect=True)
def test_a_loop_over_tiles_that_is_left_after_an_inner_loop(width):
    @wp.kernel
    def relax(x: wp.array[wp.float64], out: wp.array[wp.float64]):
        t = wp.tile_load(x, 9)
        for outer in range(x.shape[0]):
            for _ in range(outer):
                t = wp.tile_map(wp.sin, t + wp.tile_load(x, 9))
            if outer == 2:
                break
            t += wp.tile_map(wp.cos, t)
        wp.tile_store(out, t)

    check_gradient(relax, uniform(9, dtype=np.float64), output_shape=(9,), width=width)


@pytest.mark.parametrize("width", ["for CUDA"], indirect=True)
@pytest.mark.parametrize("size", [2048, 8192], ids=["four checkpoints", "one"])
def test_a_loop_over_large_tiles_whose_checkpoints_lie_far_apart(width, size):
    @wp.kernel(module="unique")
    def drift(x: wp.array[wp.float64], out: wp.array[wp.float64]):
        t, rate = wp.tile_load(x, size), x[0]
        for _ in range(out.shape[0]):
            t = t + wp.tile_map(wp.sin, t) * (rate * 0.1)
            rate = wp.cos(rate)
        wp.tile_store(out, t)

    for trips in (1, 2, 8, 9, 32, 37):
        check_gradient(drift, uniform(size, dtype=np.float64), output_shape=(trips,), width=width)
