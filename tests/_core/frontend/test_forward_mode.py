"""`wp.jvp`, `wp.jacobian` and `wp.hessian`, against formulas and finite differences."""

import numpy as np
import pytest

import treadle as wp

from _core.passes.autodiff.differences import assert_matches_differences

wp.set_module_options({"optimization_level": 0})  # quicker to compile

real, vec3, mat33 = wp.float64, wp.vec3d, wp.mat33d
POINTS = np.random.default_rng(0).uniform(0.3, 1.0, (3, 6))


def launched(body, values=POINTS, shape=(), block_dim=None, **names):
    """`body` sets `result` from the vectors `a` and `b`, which hold a row of `values`, or from the array `x`."""
    dtype = wp.types.matrix(shape, real) if len(shape) == 2 else wp.types.vector(*shape, real) if shape else real
    lines = ["i = wp.tid()", "a = vec3(x[i, 0], x[i, 1], x[i, 2])", "b = vec3(x[i, 3], x[i, 4], x[i, 5])"]
    lines += [*body.split("\n"), "out[i] = result"]
    source = "@wp.kernel\ndef kernel(x: wp.array2d[real], out: wp.array[dtype]):\n    " + "\n    ".join(lines)
    kernel = wp.exec_source(source, globals() | names | {"dtype": dtype})["kernel"]

    def run(x):
        out = wp.zeros(len(x), dtype=dtype, requires_grad=True)
        wp.launch(kernel, len(x), [x, out], block_dim=block_dim)
        return [out]

    return run if values is None else run(wp.array(values, dtype=real))[0].numpy()


def differences(body, shape=(), values=POINTS, step=1e-6, **names):
    """With one more axis, for the six inputs."""
    moved = values[:, None, None] + step * np.array([1, -1])[:, None, None] * np.eye(6)
    found = launched(body, moved.reshape(-1, 6), shape, **names).reshape(len(values), 2, 6, *shape)
    return np.moveaxis(found[:, 0] - found[:, 1], 1, -1) / (2 * step)


GRADIENT = "p, q = wp.grad(f)(a, b)\nresult = wp.spatial_vectord(p, q)"


@wp.func
def spring(a: vec3, b: vec3):
    return (wp.length(a - b) - 0.5) ** 2.0 * wp.exp(a[0] / b[1])


@wp.func
def looping(a: vec3, b: vec3):
    total, k = real(1.0), int(0)
    while total < 3.0:
        k += 1
        if k % 2 == 0:
            a = wp.cross(a, b) + b
            continue
        total *= 1.2 + 0.2 * wp.sin(a[k % 3] * total)
    return total


@wp.struct
class Body:
    count: int
    position: vec3
    mass: real


@wp.func(inline=False)
def weight(body: Body):
    return body.mass * wp.length_sq(body.position) * real(body.count)


@wp.func
def with_locals(a: vec3, b: vec3):
    powers = wp.zeros(5, dtype=real)
    powers[0] = a[0]
    for k in range(1, 4 + int(b[0] > 0.6)):
        powers[k] = powers[k - 1] * b[k % 3]
    return weight(Body(2, a, powers[3] + powers[4]))


@wp.func
def with_matrices(a: vec3, b: vec3):
    m = wp.outer(a, b) + wp.diag(a + vec3(1.0, 2.0, 3.0))
    u, sigma, v = wp.svd3(m)
    axis, angle = wp.quat_to_axis_angle(wp.normalize(wp.quatd(a, b[0])))
    return wp.inverse(m)[0, 1] + wp.log(sigma[0]) * (u * wp.transpose(v))[1, 2] + axis[0] * angle


@pytest.mark.parametrize("f", [spring, looping, with_locals, with_matrices])
def test_first_derivatives_match_differences(f):
    slopes = differences("result = f(a, b)", f=f)
    found = launched("result = wp.jacobian(f)(a, b)", shape=(1, 6), f=f)
    np.testing.assert_allclose(found[:, 0], slopes, rtol=1e-6, atol=1e-8)
    body = "y, dy = wp.jvp(f)((a, b), (b, vec3(1.0, 0.0, -2.0)))\nresult = wp.vec2d(y - f(a, b), dy)"
    direction = np.hstack([POINTS[:, 3:], np.tile([1, 0, -2], (3, 1))])
    expected = np.stack([np.zeros(3), (slopes * direction).sum(1)], 1)
    np.testing.assert_allclose(launched(body, shape=(2,), f=f), expected, rtol=1e-6, atol=1e-8)


@pytest.mark.parametrize("f", [spring, looping, with_locals, with_matrices])
def test_a_hessian_matches_differences_of_gradients(f):
    found = launched("result = wp.hessian(f)(a, b)", shape=(6, 6), f=f)
    np.testing.assert_allclose(found, differences(GRADIENT, (6,), f=f), rtol=1e-5, atol=1e-7)
    np.testing.assert_array_equal(found, found.swapaxes(1, 2))


def test_both_back_ends_agree_with_the_formula(anywhere):
    @wp.func
    def f(a: vec3, b: vec3):
        return wp.dot(a, b) ** 2.0

    other = np.roll(POINTS, 3, 1)
    product = (POINTS * other).sum(1)[:, None, None] / 2
    expected = 2 * other[:, :, None] * other[:, None] + 2 * product * np.roll(np.eye(6), 3, 1)
    np.testing.assert_allclose(launched("result = wp.hessian(f)(a, b)", shape=(6, 6), f=f), expected)


def test_rows_and_columns_are_the_floats_in_order():
    @wp.func
    def f(body: Body, n: int, scale: real, shift: real = 7.0):
        return body.position * body.mass, n, scale * scale + shift

    found = launched("result = wp.jacobian(f)(Body(1, a, b[0]), 2, scale=b[1])", shape=(4, 5), f=f)
    expected = np.zeros((3, 4, 5))
    expected[:, :3, :3] = POINTS[:, 3, None, None] * np.eye(3)
    expected[:, :3, 3], expected[:, 3, 4] = POINTS[:, :3], 2 * POINTS[:, 4]
    np.testing.assert_allclose(found, expected)


def test_argnums_holds_the_other_arguments_fixed():
    whole = launched("result = wp.hessian(spring)(a, b)", shape=(6, 6))
    part = launched("result = wp.hessian(spring, argnums=1)(a, b)", shape=(3, 3))
    np.testing.assert_allclose(part, whole[:, 3:, 3:])


def test_a_warm_start_tells_argnums_apart():
    for argnums in (0, 1):
        found = launched("result = slopes(a, b)", shape=(1, 3), slopes=wp.jacobian(wp.dot, argnums))
        np.testing.assert_allclose(found[:, 0], POINTS[:, :3] if argnums else POINTS[:, 3:])


def test_many_axes_take_turns():
    vec30 = wp.types.vector(30, real)

    @wp.func
    def f(v: vec30):
        return wp.dot(v, v) * v[0]

    found = launched("v = vec30(a[0])\nresult = wp.hessian(f)(v)", shape=(30, 30), f=f, vec30=vec30)
    first = np.eye(30)[0]
    np.testing.assert_allclose(found, 2 * POINTS[:, 0, None, None] * (np.eye(30) + first + first[:, None]))


def test_derivatives_nest():
    body = "result = wp.jacobian(wp.jacobian(wp.grad(wp.sin)))(a[0])[0, 0] + wp.grad(wp.grad(wp.exp))(a[1])"
    np.testing.assert_allclose(launched(body), np.exp(POINTS[:, 1]) - np.cos(POINTS[:, 0]))


@pytest.mark.parametrize(
    "body",
    [
        "result = wp.dot(wp.grad(looping)(a, b)[0], b)",
        "result = wp.jvp(looping)((a, b), (b, a))[1]",
        "result = wp.hessian(spring)(a, b)[1, 4]",
    ],
)
def test_a_tape_differentiates_them(body):
    assert all(assert_matches_differences(launched(body, None), [POINTS], directions=1))


def test_a_pole_spoils_only_its_own_direction():
    @wp.func
    def f(p: real, q: real):
        return wp.sqrt(p) + 3.0 * q

    found = launched("result = wp.jvp(f)((a[0], a[1]), (a[0], 1.0))[1]", np.zeros((1, 6)), f=f)
    assert found.tolist() == [3.0]


@pytest.mark.parametrize(("dtype", "tolerance"), [(wp.float64, 1e-6), (wp.float32, 5e-3)])
def test_the_hessian_of_a_corotated_energy_is_right_at_rest(dtype, tolerance):
    mat = wp.types.matrix((3, 3), dtype)

    @wp.func
    def f(m: mat):
        u, _sigma, v = wp.svd3(m)
        strain = m - u * wp.transpose(v)
        return wp.ddot(strain, strain)

    body = "result = dtype(wp.hessian(f)(mat(wp.diag(a))))"
    found = launched(body, np.ones((1, 6)), (9, 9), f=f, mat=mat)[0]
    transposing = np.eye(9).reshape(3, 3, 9).swapaxes(0, 1).reshape(9, 9)
    np.testing.assert_allclose(found, np.eye(9) + transposing, atol=tolerance)


def test_the_hessian_of_a_squared_angle_is_right_at_the_identity():
    @wp.func
    def f(v: vec3):
        return wp.quat_to_axis_angle(wp.quatd(v, real(1.0)))[1] ** 2.0

    found = launched("result = wp.hessian(f)(a)", np.zeros((1, 6)), (3, 3), f=f)[0]
    np.testing.assert_allclose(found, 8 * np.eye(3), atol=1e-5)


# Arrays and tiles


@wp.func
def norm_of_row(x: wp.array2d[real], i: int, scale: real):
    row, total = x[i], real(0.0)
    for k in range(row.shape[0]):
        total += (row[k] * scale) ** 2.0
    return total


def test_an_array_may_have_a_tangent():
    body = "result = wp.jvp(norm_of_row)((x, i, a[0]), (x, None, 0.0))[1]"
    np.testing.assert_allclose(launched(body), 2 * POINTS[:, 0] ** 2 * (POINTS**2).sum(1))
    assert_matches_differences(launched(body, None), [POINTS], directions=1)
    with pytest.raises(ValueError, match="shape and strides"):
        launched("result = wp.jvp(norm_of_row)((x, i, a[0]), (x[1:], None, 0.0))[1]")


def test_a_hessian_leaves_the_gradients_of_arrays_to_the_tape():
    run, x = launched("result = wp.hessian(norm_of_row)(x, i, a[0])[0, 0]", None), wp.array(POINTS, requires_grad=True)
    np.testing.assert_allclose(run(x)[0].numpy(), 2 * (POINTS**2).sum(1))
    assert not x.grad.numpy().any()
    assert_matches_differences(run, [POINTS], directions=1)


def test_effects_happen_once():
    @wp.func
    def f(x: wp.array2d[real], i: int, a: vec3):
        wp.atomic_add(x, i, 5, real(1.0))
        return a * 2.0

    x = wp.array(POINTS)
    launched("result = wp.trace(wp.jacobian(f)(x, i, a)) + wp.jvp(f)((x, i, a), (None, 0, b))[1][0]", None, f=f)(x)
    np.testing.assert_allclose(x.numpy()[:, 5], POINTS[:, 5] + 2)


@pytest.mark.parametrize("lanes", [1, 3])
def test_a_function_may_use_tiles(anywhere, lanes):
    wp.config.enable_cpu_blocks = True

    @wp.func
    def f(x: wp.array2d[real], p: real, q: real):
        t = wp.tile_map(wp.sin, wp.tile_load(x, shape=(3, 6)) * p) * q
        return wp.tile_sum(t)[0] * wp.tile_max(t)[0]

    sines, cosines = np.sin(POINTS * POINTS[0, 0]), np.cos(POINTS * POINTS[0, 0]) * POINTS
    top, q = np.unravel_index(sines.argmax(), sines.shape), POINTS[0, 1]
    mixed = 2 * q * (cosines.sum() * sines[top] + sines.sum() * cosines[top])
    found = launched("result = wp.hessian(f)(x, x[0, 0], x[0, 1])", shape=(2, 2), block_dim=lanes, f=f)[0]
    np.testing.assert_allclose(found[1], [mixed, 2 * sines.sum() * sines[top]])


@pytest.mark.parametrize("lanes", [1, 6])
def test_a_gradient_by_a_number_that_scales_a_tile_is_whole_in_each_lane(anywhere, lanes):
    wp.config.enable_cpu_blocks = True

    @wp.func
    def f(row: wp.tile[real, 6], p: vec3, q: real):
        t = row * (p[0] * p[1])
        return wp.tile_sum(t * t)[0] * q

    body = "_, by_p, by_q = wp.grad(f)(wp.tile_load(x[0], shape=6), vec3(2.0, 3.0, 4.0), 0.5)"
    found = launched(f"{body}\nresult = wp.vec4d(by_p[0], by_p[1], by_p[2], by_q)", np.ones((6, 6)), (4,), lanes, f=f)
    np.testing.assert_allclose(found, np.tile([108, 72, 0, 216], (6, 1)))


def test_a_gradient_by_what_each_lane_gives_to_a_tile_is_that_of_the_sum_over_the_lanes():
    wp.config.enable_cpu_blocks = True

    @wp.func
    def f(p: real):
        return wp.untile(wp.tile_scan_inclusive(wp.tile(wp.float32(p * p))))

    found = launched("result = wp.grad(f)(a[0])", block_dim=3, f=f)
    np.testing.assert_allclose(found, 2 * POINTS[:, 0] * [3, 2, 1])


def test_a_gradient_in_lanes_does_not_run_the_writes_of_its_function():
    wp.config.enable_cpu_blocks = True

    @wp.func
    def f(x: wp.array2d[real], p: real):
        t = wp.tile_ones(6, dtype=real) * p
        wp.tile_store(x[0], t)
        return wp.tile_sum(t)[0]

    with pytest.raises(wp.WarpCodegenError, match=r"several threads.*do that outside it"):
        launched("result = wp.grad(f)(x, x[1, 0])[1]", block_dim=3, f=f)


# Declared derivatives


@wp.func
def capped(x: real):
    if x > 5.0:
        return x
    return wp.exp(x)


@wp.func_grad(capped)
def by_its_own_value(x: real, adjoint: real):
    wp.adjoint[x] += capped(x) * adjoint


def test_a_declared_derivative_may_call_a_function_that_returns_early():
    orders = "wp.grad(capped)(a[0]), wp.jacobian(capped)(a[0])[0, 0], wp.hessian(capped)(a[0])[0, 0]"
    found = launched(f"result = wp.vec4d({orders}, wp.grad(wp.erfinv)(wp.erf(a[0])))", shape=(4,))
    np.testing.assert_allclose(found[:, :3], np.exp(POINTS[:, [0, 0, 0]]))
    np.testing.assert_allclose(found[:, 3], np.sqrt(np.pi) / 2 * np.exp(POINTS[:, 0] ** 2))


@wp.func
def rounded(x: real):
    return wp.round(x)


@wp.func_grad(rounded)
def straight_through(x: real, adjoint: real):
    if adjoint != 0.0:
        wp.adjoint[x] += adjoint


@wp.func
def looked_up(x: wp.array2d[real], i: int, p: real):
    return wp.round(p) * x[i, 5]


@wp.func_grad(looked_up)
def looked_up_gradient(x: wp.array2d[real], i: int, p: real, adjoint: real):
    wp.adjoint[p] += adjoint * x[i, 5]
    wp.adjoint[x][i, 5] += adjoint * rounded(p)


def test_a_declared_derivative_holds_at_each_order():
    @wp.func
    def f(x: wp.array2d[real], i: int, p: real):
        return rounded(p) ** 3.0 + looked_up(x, i, p) ** 2.0

    whole, scale = np.round(3 * POINTS[:, 0]), POINTS[:, 5]
    body = "result = wp.vec2d(wp.jacobian(f)(x, i, 3.0 * a[0])[0, 0], wp.hessian(f)(x, i, 3.0 * a[0])[0, 0])"
    expected = [3 * whole**2 + 2 * whole * scale**2, 6 * whole + 2 * scale**2]
    np.testing.assert_allclose(launched(body, shape=(2,), f=f).T, expected)


@wp.func_native("return x * x;", "adj_x += 2 * x * adj_ret;")
def squared(x: real) -> real: ...


@wp.func_native("return x * x;")
def without_rule(x: real) -> real: ...


def test_the_adjoint_of_a_snippet_gives_its_tangent():
    @wp.func
    def f(p: real):
        return squared(p) * wp.where(without_rule(p) > 0.0, real(3.0), real(4.0))

    np.testing.assert_allclose(launched("result = wp.jvp(f)((a[0],), (2.0,))[1]", f=f), 12 * POINTS[:, 0])


def test_a_tape_names_the_snippet_whose_tangent_it_cannot_differentiate():
    with pytest.raises(wp.WarpCodegenError, match="'squared' has no second derivative"):
        assert_matches_differences(launched("result = wp.jacobian(squared)(a[0])[0, 0]", None), [POINTS])


@wp.func
def first_of(t: wp.tile[real, 6]):
    return t[0]


@wp.func
def clipped(x: real):
    return x


@wp.func_grad(clipped)
def clipping(x: real, adjoint: real):
    wp.adjoint[x] += wp.clamp(adjoint, real(-1.0), real(1.0))


@wp.func
def unseeded(x: real):
    return x * x


@wp.func_grad(unseeded)
def ignoring(x: real, adjoint: real):
    wp.adjoint[x] += 2.0 * x


@wp.func
def through_memory(x: wp.array2d[real], p: real):
    x[0, 0] = p * p
    return x[0, 0]


@pytest.mark.parametrize(
    ("call", "message"),
    [
        ("wp.jacobian(without_rule)(a[0])", "'without_rule' has no derivative.*adj_snippet"),
        ("wp.hessian(squared)(a[0])", "'squared' has no second derivative.*func_grad"),
        ("wp.jacobian(clipped)(a[0])", "'clipped' is not linear"),
        ("wp.jacobian(unseeded)(a[0])", "'unseeded' is not linear"),
        ("wp.jacobian(through_memory)(x, a[0])", "writes to 'x'.*variable"),
        ("wp.hessian(through_memory)(x, a[0])", "writes to 'x'.*variable"),
        ("wp.hessian(wp.cross)(a, b)", "one float"),
        ("wp.hessian(spring, argnums=2)(a, b)", "positions below 2"),
        ("wp.jacobian(wp.abs)(i)", "needs floats"),
        ("wp.jvp(norm_of_row)((x, i, a[0]), (None, 1.0, None))", "cannot move int32"),
        ("wp.grad(first_of)(wp.tile_load(x[0], shape=6))[0]", "no derivative by a tile"),
        ("wp.jvp(spring)(a, b)", "a tuple of arguments"),
        ("wp.jvp(spring)((a, b), (a,))", "2 argument.*1 tangent"),
        ("wp.jvp(spring)((a, b), (a, a[0]))", "tangent of argument 1"),
        ("wp.jvp(norm_of_row)((wp.zeros((2, 2), dtype=real), 0, a[0]), (None, 0, 1.0))", "made in the kernel"),
    ],
)
def test_what_has_no_derivative_is_refused(call, message):
    with pytest.raises((wp.WarpCodegenError, TypeError), match=message):
        launched(f"{call}\nresult = a[0]")


def test_python_cannot_call_them():
    with pytest.raises(wp.WarpCodegenError, match="only in a kernel"):
        wp.hessian(spring)(vec3(), vec3())
    with pytest.raises(TypeError, match=r"wp\.jvp takes a @wp\.func"):
        wp.jvp(np.sin)
