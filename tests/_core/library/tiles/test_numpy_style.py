"""Tiles in the style of NumPy: functions, broadcasting, axes, masks, atomics and pivots."""

import re
import sys

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import treadle as wp

from _core.library.tiles.launching import WAYS, check_gradient, launched, uniform
from _core.passes.autodiff.differences import assert_forward_mode_holds

real = wp.float64
Row, Grid = wp.array[real], wp.array2d[real]
SHAPE = (3, 18)

SOURCE = """
from typing import Any

@wp.func
def leaky(x: wp.float64, slope: wp.float64 = 0.25):
    if x > 0.0:
        return x
    return slope * x

@wp.func
def folded(x: Any):
    return x if x > 0.0 else type(x)(-2.0) * x

@wp.func
def cubed(x: Any):
    v = wp.vec2d(x, x * x)
    return v.x * v.y

@wp.func
def product(a: Any, b: Any):
    return a @ b

@wp.func
def centred(x: Any):
    return x - x.sum(axis=-1, keepdims=True) / 18.0

@wp.func
def polar(x: wp.float64, y: wp.float64):
    return wp.length(wp.vec2d(x, y)), wp.atan2(y, x)

@wp.func
def looked_up(x: wp.float64, table: wp.tile[wp.float64, 18]):
    return x * table[int(x > 0.0) + 2]

@wp.kernel(module="unique")
def kernel(x: wp.array2d[wp.float64], out: wp.array3d[wp.float64]):
    t = wp.tile_load(x, (3, 18))
    row, column = t[0] * 2.0, t[:, :1] + 3.0
"""
IN_NUMPY = {
    "leaky": lambda x, slope=0.25: np.where(x > 0, x, slope * x),
    "folded": lambda x: np.where(x > 0, x, -2 * x),
    "cubed": lambda x: x**3,
    "centred": lambda x: x - x.mean(axis=-1, keepdims=True),
    "polar": lambda x, y: (np.hypot(x, y), np.arctan2(y, x)),
    "looked_up": lambda x, table: x * table[(x > 0) + 2],
}
# Each means the same to NumPy, or has its NumPy form beside it.
SMOOTH = [
    "np.exp(t) / column - row",
    "np.maximum(t, 0.0) ** column + abs(row)",
    ("wp.where(t > row, column, 0.5)", "np.where(t > row, column, 0.5)"),
    ("wp.clamp(0.1, -column, t)", "np.minimum(0.1, t)"),
    ("wp.dot(wp.vec3d(t, row, 1.0), wp.vec3d(1.0, 2.0, 3.0))", "t + 2 * row + 3"),
    ("wp.length_sq(wp.mat22d(0.0, 2.0, 1.0, 0.0) * wp.vec2d(t, row))", "4 * row**2 + t**2"),
    "leaky(t) + leaky(row, slope=column)",
    "folded(t) * centred(t) + cubed(row)",
    "polar(t, row)[0] * polar(row, column)[1]",
    "looked_up(t, row)",
    "(t.T * column.T).T",
    "t.reshape(3, 2, 9).transpose(1, -1, 0).sum(axis=1)[:1].transpose((1, 0))",
    "t[:, 2, None] * row[None] + t[..., 1:2]",
    "(t[:, None, :] * t[None, :2]).sum(axis=1)",
    "t.max(axis=1, keepdims=True) * t.min(axis=0) + t.sum(keepdims=True)",
    "t.reshape(3, 2, 9).max(axis=(0, -1)).reshape(2, 1).sum(0) * t",
    ("wp.tile_dot(t, row, axis=1, keepdims=True)", "t @ row[:, None]"),
    ("wp.tile_reduce(wp.atan2, t[:2], 0, True)", "np.arctan2(t[0], t[1])"),
]
DISCRETE = [
    "(t > 0.0) & ~(row <= t) | (t == t.max())",
    "(t * 10.0).astype(np.int32) << 2",
    "(t > 0.0).sum(axis=0) + (t != row).sum()",
    "(t > 0.9).any(axis=1, keepdims=True) ^ (t > -0.5).all(axis=0)",
    "t.argmax(axis=1, keepdims=True) * 100 + t.argmin(0) + t.argmax(keepdims=True)",
    ("wp.isnan(wp.sqrt(t))", "t < 0"),
]


def kernel_of(*lines):
    names = {"wp": wp, "np": np}
    wp.exec_source(SOURCE + "".join(f"    {line}\n" for line in lines), names)
    return names["kernel"]


def storing(cases):
    texts = [case if isinstance(case, str) else case[0] for case in cases]
    stores = (f"wp.tile_store(out[{k}], wp.tile_broadcast(wp.float64({x}), {SHAPE}))" for k, x in enumerate(texts))
    return kernel_of(*stores)


def check_values(cases, width):
    t = uniform(*SHAPE, dtype=np.float64)
    _, out = launched(storing(cases), t, np.zeros((len(cases), *SHAPE)), width=width)
    names = IN_NUMPY | {"np": np, "t": t, "row": t[0] * 2, "column": t[:, :1] + 3}
    for case, found in zip(cases, out, strict=True):
        expected = eval(case if isinstance(case, str) else case[1], names)
        assert_allclose(found, np.broadcast_to(expected, SHAPE), atol=1e-12, err_msg=str(case))


def check_derivatives(kernel, *inputs, output_shape, width):
    """`jvp`, `hvp` and the gradient that they are compared with, against finite differences."""

    def work(*arrays):
        out = wp.zeros(output_shape, dtype=real, requires_grad=True)
        wp.launch_tiled(kernel, 1, [*arrays, out], block_dim=width)
        return [out]

    check_gradient(kernel, *inputs, output_shape=output_shape, width=width)
    assert assert_forward_mode_holds(work, inputs)[0]


@pytest.mark.parametrize("width", WAYS[:2], indirect=True)
def test_expressions_mean_what_they_mean_to_numpy(width):
    check_values(SMOOTH + DISCRETE, width)


def test_expressions_on_cuda(device):
    check_values(SMOOTH + DISCRETE, 32)


def test_expressions_have_derivatives():
    check_derivatives(storing(SMOOTH), uniform(*SHAPE, dtype=np.float64), output_shape=(len(SMOOTH), *SHAPE), width=1)


@pytest.mark.parametrize("device", ["cpu", "cuda"])
def test_the_code_is_that_of_tile_map(device):
    def code(statement):
        kernel = kernel_of(f"wp.tile_store(out[0], {statement})")
        text = wp.inspect(kernel, "llvm" if device == "cpu" else "cuda", block_dim=32)
        return [line for line in re.sub(r"kernel_\w+", "", text).splitlines() if "<source" not in line]

    plain = "wp.tile_map(wp.exp, t - wp.tile_broadcast(column, (3, 18)))"
    mapped = f"wp.tile_map(leaky, wp.tile_map(wp.max, {plain}, wp.tile_broadcast(row, (3, 18))))"
    assert code("leaky(wp.max(wp.exp(t - column), row))") == code(mapped)


def test_a_chain_fuses_with_its_load():
    """The store stays apart, since the arrays may overlap."""

    @wp.kernel(module="unique")
    def chain(x: Grid, out: Grid):
        t = wp.tile_load(x, SHAPE, fill=1.0)
        u = wp.where(t > 0.0, wp.exp(t), wp.max(t, -0.5)).astype(float)
        wp.tile_store(out, real(u), mask=wp.isfinite(u))

    last = wp.inspect(chain, "passes").partition("=== forward_tiles")[0].rpartition("=== ")[2]
    assert last.startswith("fuse_parallel_loops") and last.count(" parallel") == 2


def test_updates_and_assignments_broadcast(width):
    kernel = kernel_of("t -= t[0]", "t *= column", "t[1:, :] = row", "t.T[0, 0] = 7.0", "wp.tile_store(out[0], t)")
    x = uniform(*SHAPE, dtype=np.float64)
    expected = np.stack([np.eye(18)[0] * 7, 2 * x[0], 2 * x[0]])
    assert_array_equal(launched(kernel, x, np.ones((1, *SHAPE)), width=width)[1][0], expected)


def test_a_function_changes_the_elements_that_it_takes_by_reference(width):
    @wp.kernel(module="unique")
    def draw(out: wp.array2d[float]):
        states = wp.rand_init(5, wp.tile_arange(9, dtype=int))
        wp.tile_store(out[0], wp.randf(states))
        wp.tile_store(out[1], wp.randf(states))
        for k in range(out.shape[1]):
            state = wp.rand_init(5, k)
            out[2, k] = wp.randf(state)
            out[3, k] = wp.randf(state)

    (out,) = launched(draw, np.zeros((4, 9), np.float32), width=width)
    assert_array_equal(out[:2], out[2:])
    assert len(np.unique(out)) == 18


def test_reductions_over_several_axes_leave_out_inactive_lanes():
    @wp.kernel(module="unique")
    def count(x: wp.array3d[int], out: wp.array2d[int]):
        t = wp.tile_load(x, (2, 4, 2))
        wp.tile_store(out[0], t.sum(axis=(0, 2)))
        wp.tile_store(out[1], t.argmin(axis=(0, 2)))

    x = np.arange(16, 0, -1, dtype=np.int32).reshape(2, 4, 2)
    _, out = launched(count, x, np.zeros((2, 4), np.int32), width=8, threads=5)
    assert out.tolist() == [[16 + 15 + 8 + 7, 14 + 13 + 6 + 5, 12 + 4, 0], [3, 3, 2, 0]]


@pytest.mark.parametrize(
    ("statement", "complaint"),
    [
        ("wp.max(t, t.T)", r"max\(\) cannot broadcast the shapes \(3, 18\) and \(18, 3\)"),
        ("wp.where(column > 0.0, row, t[:2])", r"\(3, 1\) and \(2, 18\)"),
        ("row += t", r"\(3, 18\) cannot be broadcast to \(18,\)"),
        ("wp.tile_load(x, (2, 2), mask=row > 0.0)", r"mask of shape \(18,\) cannot be broadcast to \(2, 2\)"),
        ("wp.tile_load(x, (3, 18), mask=t)", "truth values"),
        ("wp.tile_load(x, (3, 18), fill=wp.vec3())", "cannot be filled with vec3"),
        ("wp.exp(t.astype(int))", r"for an element of a tile: cannot call exp\(int32\)"),
        ("wp.max(t, axis=1)", "wp.tile_max works on the whole"),
        ("t.transpose(1, 1)", "each axis of the shape"),
        ("product(t, t)", r"\(3, 18\) and \(3, 18\)"),
        ("leaky(t.astype(float))", "must be float64, but is float32"),
        ("u = 0.0 < t < 1.0", "neither true nor false"),
        ("t.sum(axis=(1, -1))", "only once"),
        ("t[None, None, None]", "1 to 4 dimensions"),
        ("t[..., ...]", "only one"),
        ("s = wp.rand_init(1); wp.randf(s, 0.0, t.astype(float))", "each element needs its own"),
        ("wp.atomic_add(t, 0, 1.0)", "an integer for each axis"),
        ("wp.tile_cholesky(t[:, :3], pivot_floor=row)", r"\(18,\) cannot be broadcast to \(3,\)"),
    ],
)
def test_mistakes(statement, complaint):
    with pytest.raises(wp.WarpCodegenError, match=f"(?s){complaint}.*line {SOURCE.count(chr(10)) + 1}"):
        wp.inspect(kernel_of(statement), "ir")


# Masks


@wp.kernel
def masked(x: Grid, other: Row, out: Grid):
    columns = wp.tile_arange(8, dtype=int)
    is_inside, spare = columns < x.shape[1], wp.tile_load(other, 8)
    t = wp.tile_load(x, (2, 8), bounds_check=False, mask=is_inside, fill=spare * spare)
    wp.tile_store(out, t, mask=columns != 1)
    wp.tile_store(out, wp.tile_load(x, (1, 8), (0, 2), fill=other[0]), (2, 0))
    wp.tile_atomic_add(out, t, (3, 0), mask=t > 0.0)
    rows = wp.tile_arange(2, dtype=int) * 7 + 1
    picked = wp.tile_load_indexed(x, rows, (2, 8), mask=columns > 0, fill=-3.0)
    wp.tile_store_indexed(out, rows % 2 + 5, picked * t, mask=x.shape[0] == 2)


def check_masks(width):
    x, other = uniform(2, 5, dtype=np.float64), uniform(8, seed=1, dtype=np.float64)
    t, picked = np.hstack([x, np.tile(other[5:] ** 2, (2, 1))]), np.full((2, 8), -3.0)
    picked[0, 1:5] = x[1, 1:]
    kept, shifted = np.where(np.arange(8) != 1, t, 1), np.r_[x[0, 2:], [other[0]] * 5]
    expected = np.vstack([kept, shifted, 1 + np.maximum(t, 0), (picked * t)[::-1]])
    assert_allclose(launched(masked, x, other, np.ones((7, 8)), width=width)[2], expected)
    return x, other


def test_masks_and_fills(width):
    check_gradient(masked, *check_masks(width), output_shape=(7, 8), width=width)


def test_masks_and_fills_in_forward_mode():
    check_derivatives(masked, *check_masks(1), output_shape=(7, 8), width=1)


@wp.kernel
def partly_used(x: Row, out: Grid):
    t, padded = wp.tile_load(x, 6), wp.tile_load(x, 8, fill=-wp.inf)
    wp.tile_store(out[0], wp.where(t > 0.0, wp.sqrt(t), t))
    wp.tile_store(out[1], wp.log(t) * t[0], mask=t > 0.0)
    wp.tile_store(out[2], wp.exp(padded * x[0]))
    wp.tile_store(out[3], t[:1] / wp.tile_load(x, 8))
    wp.tile_store(out[4], wp.sqrt(t).max())


def test_elements_that_are_left_out_bring_no_nan_into_a_gradient(width):
    check_gradient(partly_used, np.array([0.3, -0.2, 0.5, 0.7, 0.1, -0.6]), output_shape=(5, 6), width=width)


def test_elements_that_are_left_out_on_cuda(device):
    check_gradient(partly_used, np.array([0.3, -0.2, 0.5, 0.7, 0.1, -0.6]), output_shape=(5, 6), width=32)


@wp.kernel
def residuals(x: Row, out: Row):
    t = wp.tile_load(x, 3)
    r = wp.where(t > 0.0, wp.sqrt(t), 0.0) - 2.0
    wp.tile_store(out, (r * r).sum())


def test_a_gradient_of_zero_still_has_a_derivative():
    x, out = wp.array([4.0, -1.0, 4.0], dtype=real, requires_grad=True), wp.zeros(1, dtype=real, requires_grad=True)
    with wp.Tape() as tape:
        wp.launch_tiled(residuals, 1, [x, out], block_dim=2)
    products = tape.hvp({out: wp.ones_like(out)}, {x: wp.ones_like(x)})
    assert_allclose(products[x].numpy(), [1 / 8, 0, 1 / 8])


# Atomics


@wp.kernel
def extremes(x: Row, out: Grid):
    t, bins = wp.tile_load(x, 6), wp.tile_load(x, (9,))[6:] * wp.tile_ones((2, 1), dtype=real)
    for _ in range(x.shape[0] // 4):
        wp.atomic_max(bins, 0, wp.tile_arange(6, dtype=int) % 3, t)
        wp.atomic_min(bins[1], wp.tile_arange(6, dtype=int) // 3, wp.sin(t))
        t = t * bins[0, 0] + 0.35
    wp.tile_store(out, bins * bins)


def test_extremes_from_tiles_have_derivatives(width):
    x = np.array([0.3, -0.2, 0.5, 0.7, 0.1, -0.6, 0.4, 0.9, -0.8])
    t, bins = x[:6], np.array([x[6:], x[6:]])
    for _ in range(2):
        np.maximum.at(bins[0], np.arange(6) % 3, t)
        np.minimum.at(bins[1], np.arange(6) // 3, np.sin(t))
        t = t * bins[0, 0] + 0.35
    assert_allclose(launched(extremes, x, np.zeros((2, 3)), width=width)[1], bins * bins)
    check_derivatives(extremes, x, output_shape=(2, 3), width=width)


def test_extremes_from_tiles_on_cuda(device):
    check_gradient(extremes, uniform(9, dtype=np.float64), output_shape=(2, 3), width=32)


@wp.kernel
def binned(x: Row, out: Grid):
    _, lane = wp.tid()
    bins = wp.tile_load(x, (9,))[6:] * wp.tile_ones((4, 1), dtype=real)
    for k in range(lane, 6, wp.block_dim()):
        wp.atomic_add(bins, 0, k % 3, x[k] * x[k])
        wp.atomic_max(bins, 1, k % 3, x[k])
        wp.atomic_min(bins, 2, k % 3 - 3, value=x[k])
    wp.atomic_sub(bins, 3, wp.tile_arange(6, dtype=int) % 3, wp.tile_load(x, 6))
    wp.tile_store(out, bins * bins)


def check_bins(width):
    x = np.array([0.3, -0.2, 0.5, 0.7, 0.1, -0.6, 0.4, 0.9, -0.8])
    given, start = x[:6].reshape(2, 3), x[6:]
    bins = start + (given**2).sum(0), x.reshape(3, 3).max(0), x.reshape(3, 3).min(0), start - given.sum(0)
    assert_allclose(launched(binned, x, np.zeros((4, 3)), width=width)[1], np.square(bins))
    return x


def test_atomics_on_elements(width):
    check_derivatives(binned, check_bins(width), output_shape=(4, 3), width=width)


@wp.kernel
def tickets(out: wp.array2d[int]):
    _, lane = wp.tid()
    t = wp.tile_zeros(6, dtype=int)
    out[0, wp.atomic_add(t, 0, 1)] = 1
    wp.atomic_or(t, 1, 1 << lane)
    wp.atomic_xor(t, 2, lane)
    if wp.atomic_cas(t, 3, 0, 9) == 0:
        wp.atomic_exch(t, 4, 7)
        wp.atomic_add(t, 5, 1)
    wp.atomic_and(t, 4, 5)
    wp.tile_store(out[1], t)


def check_tickets():
    assert launched(tickets, np.zeros((2, 7), np.int32), width=7)[0].tolist() == [[1] * 7, [7, 127, 7, 9, 5, 1, 0]]


def test_atomics_give_each_lane_the_old_value():
    check_tickets()


def test_a_bad_index_of_an_atomic_raises():
    with pytest.raises(IndexError, match="out of bounds"):
        launched(kernel_of("wp.atomic_max(t, 3, 0, 1.0)"), np.zeros(SHAPE), np.zeros((1, *SHAPE)))


# Cholesky

N = 6


@wp.kernel
def floored(a: Grid, floors: Row, out: Grid):
    t = wp.tile_load(a, (N, N))
    wp.tile_store(out, wp.tile_cholesky(t, pivot_floor=wp.tile_load(floors, N)))
    wp.tile_cholesky_inplace(t, "upper", pivot_floor=floors[0])
    wp.tile_store(out, t.T, (N, 0))


def factor(a: Grid):
    wp.tile_store(a, wp.tile_cholesky(wp.tile_load(a, (N, N))))


def indefinite():
    a = uniform(N, N, dtype=np.float64) * 0.2
    return a + a.T + np.diag([2.0, 3.0, -1.0, 2.0, 0.0, 4.0])


def check_floors(width):
    a, floors = indefinite(), np.linspace(0.5, 1.0, N)
    out = launched(floored, a, floors, np.zeros((2 * N, N)), width=width)[2]
    for lower, least in ((out[:N], floors), (out[N:], np.full(N, floors[0]))):
        added = lower @ lower.T - a
        assert_allclose(added, np.diag(added.diagonal() * np.isin(range(N), [2, 4])), atol=1e-12)
        assert_allclose(lower.diagonal()[[2, 4]] ** 2, least[[2, 4]])
        assert_array_equal(lower, np.tril(lower))
    return a, floors


@pytest.mark.parametrize("width", ["one lane", "several lanes", "for CUDA"], indirect=True)
def test_pivots_are_raised_to_their_floor(width):
    check_gradient(floored, *check_floors(width), output_shape=(2 * N, N), width=width)


def test_floored_pivots_in_forward_mode():
    check_derivatives(floored, *check_floors(1), output_shape=(2 * N, N), width=1)


@pytest.mark.parametrize("width", WAYS, indirect=True)
def test_a_matrix_that_is_not_positive_definite_is_reported(width):
    kernel = wp.kernel(factor, module="unique")
    for a, row in ((indefinite(), 2), (np.diag([1.0] * 5 + [0.0]), 5), (np.diag([1, np.nan, 1, 1, 1, 1]), 1)):
        with pytest.raises(ValueError, match=f"(?s)not positive definite: the pivot of row {row} .*tile_cholesky"):
            launched(kernel, a, width=width)


@pytest.mark.parametrize("why", ["option", "warp"])
def test_programs_that_look_for_the_nans_get_them(why, monkeypatch):
    if why == "warp":
        monkeypatch.setitem(sys.modules, "warp", wp)
    else:
        wp.config.check_pivots = False
    (lower,) = launched(wp.kernel(factor, module=f"nans_by_{why}"), indefinite(), width=1)
    assert np.isnan(lower.diagonal()).tolist() == [False] * 2 + [True] * 4


def test_masks_atomics_and_pivots_on_cuda(device):
    check_tickets()
    check_gradient(masked, *check_masks(32), output_shape=(7, 8), width=32)
    check_gradient(binned, check_bins(32), output_shape=(4, 3), width=32)
    check_gradient(floored, *check_floors(32), output_shape=(2 * N, N), width=32)
    with pytest.raises(ValueError, match="pivot of row 2"):
        launched(wp.kernel(factor, module="unique"), indefinite(), width=32)
