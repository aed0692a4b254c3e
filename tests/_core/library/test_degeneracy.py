"""Gradients where factors are not unique, against finite differences of the same function in NumPy."""

import numpy as np
import pytest

import treadle as wp

from _core.library.evaluation import assert_close, doubles, evaluate, normal, unit

PRECISIONS = pytest.mark.parametrize(("dtype", "tolerance"), [(wp.float32, 4e-3), (wp.float64, 1e-6)])


def gradient(function, given, seeds):
    given.requires_grad = True
    with wp.Tape() as tape:
        result = wp.map(function, given)
    tape.backward(grads={result: wp.array(seeds, dtype=result.dtype)})
    return given.grad.numpy()


def differences(function, points, seeds, step=1e-5):
    found = np.zeros_like(points)
    for index in np.ndindex(points.shape[1:]):
        move = np.zeros_like(points)
        move[:, *index] = step
        change = (function(points + move) - function(points - move)) * seeds
        found[:, *index] = change.reshape(len(points), -1).sum(1) / (2 * step)
    return found


def rotations(n, seed):
    q = np.linalg.qr(normal(n, n, seed=seed))[0][:3]
    return q * np.linalg.det(q)[:, None, None] if n == 3 else q


def with_values(rows, is_symmetric=False):
    """Diagonal matrices, and the same turned by some rotations."""
    n = len(rows[0])
    left, right = rotations(n, 1), rotations(n, 1 if is_symmetric else 2).swapaxes(-1, -2)
    return np.concatenate([[np.diag(row), *left @ np.diag(row) @ right] for row in rows]).astype(float)


@wp.func
def cubed3(a: wp.types.matrix((3, 3), wp.Float)):
    u, sigma, v = wp.svd3(a)
    for k in range(3):
        sigma[k] = sigma[k] * (1.0 + 0.1 * sigma[k] * sigma[k])
    return u * wp.diag(sigma) * wp.transpose(v)


@wp.func
def cubed2(a: wp.types.matrix((2, 2), wp.Float)):
    u, sigma, v = wp.svd2(a)
    return u * wp.diag(sigma + 0.1 * wp.cw_mul(sigma, wp.cw_mul(sigma, sigma))) * wp.transpose(v)


@wp.func
def squared(a: wp.types.matrix((3, 3), wp.Float)):
    q, d = wp.eig3(a)
    return q * wp.diag(d + 0.1 * wp.cw_mul(d, d)) * wp.transpose(q)


@wp.func
def rebuilt(a: wp.types.matrix((3, 3), wp.Float)):
    q, r = wp.qr3(a)
    return q * r


def cubic(a):
    return a + 0.1 * a @ a.swapaxes(-1, -2) @ a


def quadratic(a):
    a = (a + a.swapaxes(-1, -2)) / 2
    return a + 0.1 * a @ a


TRIPLES = [(1, 1, 1), (2, 1, 1), (2, 2, 1), (1, 1, -1), (1, 0, 0), (0, 0, 0), (1, 1 + 1e-6, 1 - 1e-5), (3, 2, 1)]
DEGENERATE = {
    "svd3": (cubed3, cubic, with_values(TRIPLES)),
    "svd2": (cubed2, cubic, with_values([(1, 1), (1, -1), (0, 0), (1, 0), (2, 1)])),
    "eig3": (squared, quadratic, with_values([*TRIPLES, (-1, 2, -1)], is_symmetric=True)),
    "qr3": (rebuilt, lambda a: a, with_values([(1, 1, 0), (1, 0, 0), (0, 1, 1), (0, 0, 0), (3, 2, 1)])),
}


@PRECISIONS
@pytest.mark.parametrize("name", DEGENERATE)
def test_a_smooth_function_of_the_factors_has_its_gradient_at_repeated_values(name, dtype, tolerance):
    function, reference, points = DEGENERATE[name]
    seeds = np.random.default_rng(3).uniform(-1, 1, points.shape)
    assert_close(gradient(function, doubles(points, dtype), seeds), differences(reference, points, seeds), tolerance)


@wp.func
def corotated(a: wp.mat33):
    u, sigma, v = wp.svd3(a)
    return 1e6 * wp.length_sq(sigma - wp.vec3(1.0)) + (u * wp.transpose(v))[0, 1]


def test_an_energy_beside_the_polar_rotation_is_not_disturbed():
    found = gradient(corotated, doubles(np.eye(3)[None], wp.float32), [1.0])
    assert found[0].tolist() == [[0, 0.5, 0], [-0.5, 0, 0], [0, 0, 0]]


@wp.func
def polar(a: wp.mat33):
    u, _sigma, v = wp.svd3(a)
    return u * wp.transpose(v)


def test_the_polar_rotation_has_its_gradient_where_the_values_differ_by_rounding():
    points, seeds = with_values([(1 + gap, 1, 1 - gap) for gap in (0, 6e-7, 2e-6, 1e-5)]), normal(3, 3)[:16]
    expected = differences(lambda a: np.linalg.svd(a)[0] @ np.linalg.svd(a)[2], points, seeds)
    assert_close(gradient(polar, doubles(points, wp.float32), seeds), expected, 1e-4)


@wp.func
def clamped_repeatedly(a: wp.mat33d):
    for _ in range(40):
        u, sigma, v = wp.svd3(a)
        a = u * wp.diag(wp.min(sigma, wp.vec3d(2.0))) * wp.transpose(v)
    return a


def test_factors_in_a_loop():
    seeds = normal(3, 3)[:4]
    assert_close(gradient(clamped_repeatedly, doubles(with_values([(1, 1, 1)])), seeds), seeds, 1e-5)


@wp.func
def rotation_vector(q: wp.types.quaternion(wp.Float)):
    axis, angle = wp.quat_to_axis_angle(q)
    return axis * angle


def logarithm(q):
    sine = np.linalg.norm(q[:, :3], axis=1, keepdims=True)
    return 2 * q[:, :3] * np.sign(q[:, 3:]) * np.arctan2(sine, abs(q[:, 3:])) / np.maximum(sine, 1e-300)


@PRECISIONS
def test_the_rotation_vector_has_its_gradient_at_the_identity(dtype, tolerance):
    points = np.array([[0, 0, 0, 1], [0, 0, 0, -1], [1e-9, 0, 0, 1], [1e-30, 0, 0, 2], *unit(normal(4))[:8]])
    seeds = np.array([[0, 1, 0], *normal(3)[:11]])
    found = gradient(rotation_vector, wp.array(points, dtype=wp.types.quaternion(dtype)), seeds)
    assert_close(found, differences(logarithm, points, seeds), tolerance / 100)


@wp.func
def spring(q: wp.quat):
    axis, angle = wp.quat_to_axis_angle(q)
    return axis * (angle - 0.5)


def test_a_function_that_jumps_at_the_identity_has_no_gradient_there():
    assert not gradient(spring, wp.array([[0, 0, 0, 1]], dtype=wp.quat), [[1, 2, 3]]).any()


@wp.func
def exponential(v: wp.vec3):
    return wp.quat_from_axis_angle(wp.normalize(v), 6.0 * wp.length(v) / 2.0)


def test_the_exponential_map_has_its_gradient_at_zero():
    found = gradient(exponential, wp.array([[0, 0, 0], [1e-5, 0, 0]], dtype=wp.vec3), [[1, 2, 3, 0]] * 2)
    assert_close(found, [[1.5, 3, 4.5]] * 2, 1e-5)


def test_roll_pitch_and_yaw_give_the_rotation_back_in_gimbal_lock():
    angles = normal(3)
    angles[:, 1] = np.sign(angles[:, 1]) * np.pi / 2
    again = "wp.dot(wp.quat_rpy(*wp.quat_to_rpy(wp.quat_rpy(*e))), wp.quat_rpy(*e))"
    assert_close(abs(evaluate(again, e=doubles(angles, wp.float32))), 1, 1e-6)


@wp.kernel
def factorise(a: wp.array[wp.mat33], u: wp.array[wp.mat33], sigma: wp.array[wp.vec3], v: wp.array[wp.mat33]):
    u[0], sigma[0], v[0] = wp.svd3(a[0])


def gradient_through_arrays(combine, diagonal):
    a = wp.array([np.diag(diagonal)], dtype=wp.mat33, requires_grad=True)
    u, sigma, v = wp.zeros_like(a), wp.zeros(1, dtype=wp.vec3, requires_grad=True), wp.zeros_like(a)
    with wp.Tape() as tape:
        wp.launch(factorise, 1, [a, u, sigma, v])
        loss = combine(u, sigma, v)
    tape.backward(loss)
    return a.grad.numpy()[0]


def test_stored_values_alone_and_stored_bases_alone_have_their_gradients():
    energy = gradient_through_arrays(lambda u, sigma, v: wp.map(wp.length_sq, sigma), (1, 1, 1))
    assert_close(energy, 2 * np.eye(3), 1e-6)
    turn = gradient_through_arrays(lambda u, _, v: wp.map(lambda u, v: (u * wp.transpose(v))[0, 1], u, v), (1, 1, 1))
    assert_close(turn, [[0, 0.5, 0], [-0.5, 0, 0], [0, 0, 0]], 1e-6)


def test_stored_factors_that_are_combined_later_are_refused_at_repeated_values_only():
    def shear(u, sigma, v):
        return wp.map(lambda u, sigma, v: (u * wp.diag(sigma) * wp.transpose(v))[0, 1], u, wp.clone(sigma), v)

    assert_close(gradient_through_arrays(shear, (3, 2, 1)), [[0, 1, 0], [0, 0, 0], [0, 0, 0]], 1e-6)
    with pytest.raises(RuntimeError, match=r"svd3\(\) at equal singular values"):
        gradient_through_arrays(shear, (1, 1, 1))


@wp.func
def basis_and_energy(a: wp.mat33):
    q, d = wp.eig3(a)
    return q, wp.length_sq(d)


@wp.func
def basis_and_sum(a: wp.mat33):
    u, sigma, _v = wp.svd3(a)
    return u, sigma[0] + sigma[1] + sigma[2]


@wp.func
def basis_and_gap(a: wp.mat33):
    q, d = wp.eig3(a)
    return q, d[0] - d[1]


def gradient_beside_basis(function, diagonal):
    a = wp.array([np.diag(diagonal)], dtype=wp.mat33, requires_grad=True)
    with wp.Tape() as tape:
        basis, number = wp.map(function, a)
        loss = wp.map(lambda basis, number: wp.length_sq(basis[0]) + number, basis, number)
    tape.backward(loss)
    return a.grad.numpy()[0]


def test_one_symmetric_function_of_equal_values_may_be_stored_beside_a_basis():
    assert_close(gradient_beside_basis(basis_and_energy, (2, 2, 3)), np.diag([4, 4, 6]), 1e-6)
    assert_close(gradient_beside_basis(basis_and_sum, (2, 2, 3)), np.eye(3), 1e-6)


@pytest.mark.parametrize(("function", "diagonal"), [(basis_and_gap, (2, 2, 3)), (basis_and_sum, (1, 0, 0))])
def test_one_stored_number_that_tells_equal_values_apart_is_refused(function, diagonal):
    with pytest.raises(RuntimeError, match="stored apart"):
        gradient_beside_basis(function, diagonal)
