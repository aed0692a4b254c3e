"""Built-ins at the ends of their types' ranges."""

import math

import numpy as np
import pytest

import treadle as wp

from _core.frontend.support import result
from _core.library.evaluation import assert_close, doubles, evaluate, normal


@pytest.mark.parametrize(("dtype", "decades", "tolerance"), [(wp.float32, 36, 1e-5), (wp.float64, 300, 1e-13)])
@pytest.mark.parametrize("n", [2, 3, 4])
def test_inverses_hold_at_every_scale(n, dtype, decades, tolerance):
    rng, plain = np.random.default_rng(n), 0.2 * normal(n, n) + 2 * np.eye(n)
    even = np.repeat(np.linspace(-decades, decades, 37)[:, None] / 2, n, axis=1)
    for rows, columns in [(even, even), rng.uniform(-decades, decades, (2, 37, n)) / 3]:
        scales = 10 ** (rows[:, :, None] + columns[:, None])
        assert_close(
            evaluate("wp.inverse(a)", a=doubles(plain * scales, dtype)) * scales.swapaxes(-1, -2),
            np.linalg.inv(plain),
            tolerance,
        )


def test_a_singular_matrix_has_a_zero_inverse_at_every_scale():
    singular = np.arange(9.0).reshape(3, 3) * np.array([0, 2.0**-80, 1, 2.0**80])[:, None, None]
    assert not evaluate("wp.inverse(a)", a=doubles(singular, wp.float32)).any()


def test_python_inverts_a_tiny_matrix():
    assert wp.inverse(wp.diag(wp.vec3(2.0**-60)))[1, 1] == 2.0**60


@pytest.mark.parametrize(("low", "high"), [(1e6, 1e6 + 1), (-1e6 - 1, -1e6), (-3e38, 3e38), (1e6 + 1, 1e6), (0, 1e-44)])
def test_randf_stays_short_of_its_second_bound(low, high):
    bounds = doubles(np.tile([low, high], (2000, 1)), wp.float32)
    drawn = evaluate("wp.randf(wp.rand_init(i), x[0], x[1])", i=wp.array(np.arange(2000), dtype=int), x=bounds)
    shares = (drawn.astype(float) - low) / (high - low)
    assert 0 <= shares.min() < 0.01
    assert shares.max() < 1
    assert shares.max() > 0.9 or high < 1e-40


@pytest.mark.parametrize(
    ("draw", "message"),
    [
        ("wp.randi(state, three, 3)", r"randi\(\) cannot draw from the empty range \[3, 3\)"),
        ("wp.randi(state, three, -1)", r"randi\(\) cannot draw from the empty range \[3, -1\)"),
        ("wp.randu(state, wp.uint32(three), 2)", r"randu\(\) cannot draw"),
        ("wp.poisson(state, -data[1])", r"poisson\(\) needs a mean"),
        ("wp.poisson(state, data[1] / data[0])", r"poisson\(\) needs a mean"),
    ],
)
def test_a_draw_with_nothing_to_choose_from_is_an_error(draw, message):
    with pytest.raises(ValueError, match=message):
        result(f"state = wp.rand_init(1)\nout[0] = float({draw})")


@pytest.mark.parametrize("dtype", [wp.float16, wp.bfloat16])
@pytest.mark.parametrize(
    "total",
    [
        "wp.tile_scan_inclusive(ones)[4095]",
        "wp.tile_scan_exclusive(ones)[2304] + 1792.0",
        "wp.tile_dot(ones, ones)[0]",
        "wp.dot(long(one), long(one))",
        "wp.norm_l1(long(one))",
    ],
)
def test_sums_of_16_bit_floats_do_not_stall(total, dtype):
    body = f"one = half(data[1])\nones = wp.tile_full(4096, one)\nout[0] = float({total})"
    assert result(body, half=dtype, long=wp.types.vector(4096, dtype)) == 4096


@wp.kernel
def extremes(x: wp.array2d[float], out: wp.array2d[float]):
    t = wp.tile_load(x, (3, 32))
    wp.tile_store(out[0], wp.tile_max(t, axis=1))
    wp.tile_store(out[1], wp.tile_reduce(wp.min, wp.tile_transpose(t), axis=0))
    wp.tile_store(out[2], wp.tile_max(t[0]))
    wp.tile_store(out[2], wp.tile_min(t[0]), 1)
    wp.tile_store(out[2], wp.tile_min(t), 2)


def test_the_extreme_of_nothing_but_nans_is_a_nan(anywhere):
    wp.config.enable_cpu_blocks = True
    x, out = np.full((3, 32), np.nan), wp.zeros((3, 3))
    x[1, 5], x[2, 7] = 2, -np.inf
    wp.launch_tiled(extremes, 1, [wp.array(x, dtype=float), out], block_dim=32)
    np.testing.assert_array_equal(out.numpy(), [[math.nan, 2, -math.inf]] * 2 + [[math.nan, math.nan, -math.inf]])
