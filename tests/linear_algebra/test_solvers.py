"""The solvers and their preconditioners, against SciPy, on the CPU and the driver double."""

import numpy as np
import pytest
import scipy.sparse
import scipy.sparse.linalg
from numpy.testing import assert_allclose, assert_array_equal

import treadle as wp
from treadle import sparse
from treadle.optim import linear
from treadle.optim.linear import _operators

METHODS = ["cg", "cr", "bicgstab", "gmres"]


def system(size=24, method="cg", seed=0):
    """Symmetric and positive definite, but with a drift for the methods that allow it."""
    random, drift = np.random.default_rng(seed), 0.4 * (method in METHODS[2:])
    bands = [-1.0 - drift, 2.3 + random.random(size), -1.0 + drift]
    return scipy.sparse.diags_array(bands, offsets=[-1, 0, 1], shape=(size, size)).tocsr(), random.normal(size=size)


def solve(method, A, b, **options):
    x = wp.zeros(len(b), dtype=wp.float64)
    options = {"tol": 1e-10, "maxiter": 300} | ({"restart": 6} if method == "gmres" else {}) | options
    return getattr(linear, method)(A, wp.array(np.asarray(b, float)), x, **options), x


@pytest.mark.parametrize("method", METHODS)
def test_each_method(anywhere, method):
    A, b = system(1100 if anywhere.is_cpu else 24, method)
    ours = sparse.from_scipy(A)
    left = {"is_left_preconditioner": True} if method in METHODS[2:] else {"restart": 7}
    for options in [{}, {"M": linear.preconditioner(ours)}, {"M": linear.preconditioner(ours)} | left]:
        (iterations, residual, tolerance), x = solve(method, ours, b, **options)
        assert 0 < iterations < 300 and residual <= tolerance == pytest.approx(1e-10 * np.linalg.norm(b))
        assert_allclose(x.numpy(), scipy.sparse.linalg.spsolve(A, b), atol=1e-8)


@pytest.mark.parametrize("method", ["cg", "bicgstab", "gmres"])
def test_the_iterates_are_scipys(method):
    A, b = system(50, method)
    theirs = {"restart": 6, "maxiter": 1} if method == "gmres" else {"maxiter": 6}
    expected, _ = getattr(scipy.sparse.linalg, method)(A, b, rtol=0.0, **theirs)
    (iterations, residual, tolerance), x = solve(method, sparse.from_scipy(A), b, maxiter=6)
    assert iterations == 6 and tolerance < residual == pytest.approx(np.linalg.norm(b - A @ expected))
    assert_allclose(x.numpy(), expected, atol=1e-12)


def test_the_bits_do_not_depend_on_cores_graphs_or_checks():
    (A, b), results = system(40_000), []
    ours = sparse.from_scipy(A)
    for wp.config.cpu_threads, options in [(1, {"use_graph": False}), (4, {}), (2, {"callback": lambda *_: None})]:
        results.append(solve("cg", ours, b, **options)[1].numpy())
    assert_array_equal(results[0], results[1])
    assert_array_equal(results[0], results[2])


@pytest.mark.parametrize("method", METHODS)
def test_a_captured_solve_stops_by_itself(anywhere, method):
    A, b = system(12, method)
    rhs, x = wp.array(b), wp.zeros(12, dtype=wp.float64)
    solver = getattr(linear, method)(sparse.from_scipy(A), rhs, x, tol=1e-10, maxiter=999, check_every=0, run=False)
    with wp.ScopedCapture() as capture:
        iterations, residual_sq, tolerance_sq = solver()
    for scale in (1.0, -2.0):
        rhs.assign(scale * b)
        wp.capture_launch(capture.graph)
        assert_allclose(A @ x.numpy(), scale * b, atol=1e-8)
        assert iterations.numpy()[0] < 30 and residual_sq.numpy()[0] <= tolerance_sq.numpy()[0]
    rhs.fill_(np.nan)
    wp.capture_launch(capture.graph)
    assert residual_sq.numpy()[0] > tolerance_sq.numpy()[0]
    with pytest.raises(linear.BreakdownError, match="NaN"):
        solver.raise_for_failures()


@pytest.mark.parametrize("method", METHODS)
def test_one_system_of_a_batch_fails_alone(method):
    parts = [system(size, method, seed=size) for size in (3, 1030, 5)]
    A, b = scipy.sparse.block_diag([part[0] for part in parts] + [np.eye(2)], "csr"), np.ones(1040)
    b[1034] = np.nan
    operator = linear.aslinearoperator(sparse.from_scipy(A), wp.array([0, 3, 3, 1033, 1038], dtype=int))
    x = wp.full(1040, 7.0, dtype=wp.float64)
    with pytest.raises(linear.BreakdownError, match=r"system 3 \(1 of 4 failed\) met a NaN") as caught:
        getattr(linear, method)(operator, wp.array(b), x, tol=1e-10)
    assert caught.value.systems == [3] and x[1033:].list() == [7] * 7
    assert_allclose((A @ x.numpy())[:1033], 1, atol=1e-8)


@pytest.mark.parametrize(
    ("method", "A"),
    [
        ("cg", [[1.0, 0], [0, -1]]),
        ("cr", [[1.0, 0], [0, -1]]),
        ("bicgstab", [[0.0, 1], [-1, 0]]),
        ("gmres", [[0.0, 0]] * 2),
    ],
)
def test_a_breakdown_is_raised(method, A):
    with pytest.raises(linear.BreakdownError, match="broke down"):
        solve(method, wp.array(np.array(A)), [1, 1])


@pytest.mark.parametrize("method", METHODS)
def test_a_system_without_a_solution_never_converges(method):
    for size in (5, 8, 13, 21):
        edges = np.diff(np.eye(size), axis=0) * np.random.default_rng(size).uniform(0.5, 2, (size - 1, 1))
        A, b = wp.array(edges.T @ edges, dtype=float), wp.array(np.arange(size), dtype=float)
        try:
            _, residual, tolerance = getattr(linear, method)(A, b, wp.zeros(size), tol=1e-4, maxiter=400)
        except linear.BreakdownError:
            continue
        assert residual > tolerance


def test_a_function_as_operator_gets_vectors_like_the_right_hand_side():
    def matvec(x, y, z, alpha, beta):
        assert x.dtype is wp.vec3d and (alpha, beta) == (1, 0)
        z.assign((A @ x.numpy().ravel()).reshape(-1, 3))

    (A, b), seen, x = system(), [], wp.zeros(16, dtype=wp.vec3d)[::2]
    operator = linear.LinearOperator((24, 24), wp.mat33d, None, matvec)
    result = linear.cg(operator, wp.array(b.reshape(8, 3), dtype=wp.vec3d), x, callback=lambda *row: seen.append(row))
    assert [row[0] for row in seen] == [0, 10, 20, 24] and seen[-1] == result
    assert_allclose(A @ x.numpy().ravel(), b, atol=1e-8)


@pytest.mark.parametrize(
    ("kind", "words", "change"),
    [
        (ValueError, "fit the 5 scalars", {"b": np.ones(5), "x": np.ones(5)}),
        (ValueError, "like the right-hand side", {"x": np.ones(5)}),
        (ValueError, "'M' holds float32", {"M": np.ones(4, np.float32)}),
        (ValueError, "not negative", {"tol": -1.0}),
        (TypeError, "expected a BsrMatrix", {"A": [[1.0]]}),
    ],
)
def test_bad_arguments(kind, words, change):
    arguments = {"A": np.eye(4), "b": np.ones(4), "x": np.zeros(4)} | change
    with pytest.raises(kind, match=words):
        linear.cg(**{name: wp.array(v) if isinstance(v, np.ndarray) else v for name, v in arguments.items()})


def test_bad_indices_are_refused_before_the_solve():
    A, b = system()
    ours = sparse.from_scipy(A)
    with pytest.raises(ValueError, match="'batch_offsets' must rise"):
        solve("cg", linear.aslinearoperator(ours, wp.array([0, 25], dtype=int)), b)
    ours.columns[5:6].fill_(2**30)
    with pytest.raises(IndexError, match="row 2 of 'A'"):
        solve("cg", ours, b)


def applied(operator, size):
    columns = [wp.array(unit) for unit in np.eye(size)]
    for column in columns:
        operator.matvec(column, column, column, 1.0, 0.0)
    return np.stack([column.numpy() for column in columns], 1)


def test_jacobi_inverts_what_it_can(anywhere):
    good, lopsided, singular = [[4.0, 1], [1, 3]], [[0.0, 2], [1, -5]], [[9.0, 21], [21, 49]]
    A = sparse.bsr_diag(wp.array([good, lopsided, singular], dtype=wp.mat22d))
    for kind, blocks in [
        ("diag_abs", [np.diag([4, 3]), np.diag([1, 5]), np.diag([9, 49])]),
        ("block_jacobi_direct", [good, lopsided, np.eye(2)]),
        ("block_jacobi_sequential", [good, np.eye(2), np.eye(2)]),
    ]:
        expected = np.linalg.inv(scipy.sparse.block_diag(blocks).toarray())
        assert_allclose(applied(linear.preconditioner(A, kind), 6), expected, atol=1e-14)


def grid(side):
    line = scipy.sparse.diags_array([-1.0, 2.0, -1.0], offsets=[-1, 0, 1], shape=(side, side))
    return scipy.sparse.kronsum(line, 3 * line).tocsr()


def test_fsai_solves_on_each_support(anywhere):
    A = grid(4)
    M = linear.FSAI(sparse.from_scipy(A.tobsr((2, 2))), max_row_size=5, max_step_size=2)
    G = sparse.to_scipy(M.G).toarray()
    assert (G != 0).sum(1).max() == 5 and not np.triu(G, 1).any()
    assert_allclose((G @ A) * (G != 0), np.diag(1 / G.diagonal()), atol=1e-12)
    assert_allclose(applied(M, 16), G.T @ G, atol=1e-12)


def test_fsai_saves_iterations():
    A, b = sparse.from_scipy(grid(20)), np.ones(400)
    plain, quick = (solve("cg", A, b, M=linear.preconditioner(A, kind), check_every=1)[0][0] for kind in ("id", "fsai"))
    assert quick < plain / 2


def test_fsai_is_chosen_and_refitted_in_a_graph(anywhere):
    A = sparse.from_scipy(grid(3))
    expected, M = applied(linear.FSAI(A), 9), linear.FSAI(A, reuse_pattern=True, defer_pattern=True)
    assert_array_equal(applied(M, 9), np.eye(9))
    with wp.ScopedCapture() as capture:
        M.update()
    for factor, total, bad_diagonals in [(1, 1, 0), (4, 4, 0), (-1, 4, 9)]:
        A *= factor
        wp.capture_launch(capture.graph)
        assert M.update_status.numpy()[1] == bad_diagonals
        assert_allclose(applied(M, 9), expected / total, atol=1e-12)
    with pytest.raises(ValueError, match="positive diagonals"):
        M.update()


def test_several_right_hand_sides_in_lower_precision():
    A, b = system()
    rhs = np.stack([b, 0 * b, np.nan * b, 1e6 * b])
    action = linear.KrylovSolve(sparse.from_scipy(A), 4, method="cg", tol=1e-5, working_dtype=float, residual="fresh")
    x = wp.array(rhs)
    action.solve(x, x)
    assert action.converged.list() == [1, 1, 0, 1] and action.stats.list()[2:] == [1, 4]
    residuals = np.linalg.norm(x.numpy() @ A.T - rhs, axis=1)
    assert_allclose(action.absolute_residual.numpy(), np.nan_to_num(residuals, nan=np.inf), rtol=1e-6)


@pytest.mark.parametrize("method", ["cg", "gmres"])
def test_the_gradient_of_a_solve(anywhere, method):
    A, b = system(8, method)
    ours, weights = sparse.from_scipy(A, copy=True), np.random.default_rng(1).normal(size=(2, 8))
    ours.values.requires_grad = True
    action = linear.KrylovSolve(ours, 2, method=method, M=linear.preconditioner(ours), atol=1e-11)
    rhs = np.stack([b, b**2])
    x = wp.array(rhs, requires_grad=True)
    with wp.Tape() as tape:
        action.solve(x, x)
    ours.values.fill_(1.0)  # The gradient is that of the matrix as it was.
    tape.backward(grads={x: wp.array(weights * 1e-13)})
    solution, multipliers = np.linalg.solve(A.toarray(), rhs.T), np.linalg.solve(A.toarray().T, weights.T * 1e-13)
    assert_allclose(x.grad.numpy(), multipliers.T, rtol=1e-7)
    assert_allclose(ours.values.grad.numpy(), -(multipliers @ solution.T)[A.nonzero()], rtol=1e-7)


def test_the_gradient_reaches_what_a_function_reads():
    diagonal, b = wp.array([1.0, 2, 4], dtype=wp.float64, requires_grad=True), wp.ones(3, dtype=wp.float64)
    operator = linear.LinearOperator((3, 3), wp.float64, None, linear.aslinearoperator(diagonal).matvec)
    x = wp.zeros_like(diagonal)
    with wp.Tape() as tape:
        linear.KrylovSolve(operator, method="cg").solve(b, x)
    tape.backward(grads={x: b})
    assert_allclose(diagonal.grad.numpy(), [-1, -1 / 4, -1 / 16])


def test_a_plain_solver_refuses_a_gradient_unless_the_program_gives_it():
    A, b = wp.full(3, 2.0, dtype=wp.float64), wp.ones(3, dtype=wp.float64, requires_grad=True)
    x = wp.zeros_like(b)
    with wp.Tape() as tape:
        linear.cg(A, b, x)
    with pytest.raises(RuntimeError, match="KrylovSolve has one"):
        tape.backward(grads={x: wp.ones_like(x)})
    tape.record_func(lambda: linear.cg(A, x.grad, b.grad), [x, b])
    tape.backward(grads={x: wp.ones_like(x)})
    assert b.grad.list() == [0.5] * 3


@pytest.mark.parametrize("method", METHODS[:2])
@pytest.mark.parametrize(("dtype", "excess"), [(np.float64, 1e-7), (np.float64, 1e-3), (np.float32, 3e-3)])
def test_a_singular_system_that_nearly_has_a_solution_never_converges(method, dtype, excess):
    random = np.random.default_rng(0)
    for size in range(3, 13):
        basis = np.linalg.qr(random.normal(size=(size, size)))[0]
        A = basis * np.r_[0, random.uniform(0.5, 3, size - 1)] @ basis.T
        b = basis @ np.r_[excess, np.full(size - 1, size**-0.5)]
        matrix, x = sparse.from_scipy(scipy.sparse.csr_array(A.astype(dtype))), wp.array(np.zeros(size, dtype))
        try:
            _, residual, tolerance = getattr(linear, method)(matrix, wp.array(b.astype(dtype)), x, maxiter=100)
        except linear.BreakdownError:
            continue
        assert residual > tolerance


def test_rounding_alone_is_no_failure():
    line = scipy.sparse.diags_array([-1.0, 2.0, -1.0], offsets=[-1, 0, 1], shape=(64, 64))
    A, x = scipy.sparse.kronsum(line, line).astype(np.float32), wp.zeros(64 * 64)
    _, residual, tolerance = linear.cg(sparse.from_scipy(A), wp.ones_like(x), x)
    assert residual <= tolerance < np.linalg.norm(1 - A @ x.numpy()) / 32


@pytest.mark.parametrize("has_stray", [False, True])
def test_a_banded_matrix_is_multiplied_by_its_diagonals(has_stray, monkeypatch):
    (A, b), copies, by_diagonals = system(3000, "bicgstab"), [], _operators.by_diagonals
    A = A + scipy.sparse.eye_array(3000, k=-70) / 8 + has_stray * scipy.sparse.eye_array(3000, k=-2999)
    A.eliminate_zeros()
    monkeypatch.setattr(_operators, "by_diagonals", lambda *args: copies.append(by_diagonals(*args)) or copies[-1])
    solver, x = linear.KrylovSolve(2 * sparse.from_scipy(A), 2, method="bicgstab"), wp.zeros((2, 3000), wp.float64)
    solver.solve(wp.array(np.stack([b, b[::-1]])), x)
    assert_allclose(2 * A @ x.numpy().T, np.c_[b, b[::-1]], atol=1e-9)
    assert copies[0] is None if has_stray else copies[0].shifts.list() == [-70, -1, 0, 1]
    # With a callback the matrix may change, so it is read by rows.
    one, other = (solve("bicgstab", sparse.from_scipy(A), b, callback=each)[1] for each in (None, lambda *_: None))
    assert_array_equal(one.numpy(), other.numpy())
