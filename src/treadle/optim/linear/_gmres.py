"""The restarted method of generalised minimal residuals (Saad and Schultz, 1986), for any square matrix.

It orthogonalises by classical Gram-Schmidt, twice. That is as stable as the modified form, and takes the same few
launches however large the basis is.
"""

from __future__ import annotations

from typing import Any

import treadle as wp
from treadle import float64 as f64
from treadle.optim.linear._state import LinearSolverState, resolve_use_graph
from treadle.optim.linear._vectors import (
    BROKE_DOWN,
    EPSILONS,
    NOT_FINITE,
    RUNNING,
    Chunks,
    Vector,
    combine_at,
    product_at,
    sum_along,
)
from treadle.sparse import _arrays as arrays

wp.set_module_options({"enable_backward": False})


@wp.struct
class _LeastSquares:
    """The Hessenberg matrix, which Givens rotations keep triangular. The last index is the system."""

    upper: wp.array3d[f64]
    rotations: wp.array2d[wp.vec2d]
    rhs: wp.array2d[f64]
    columns: wp.array[int]
    scale: wp.array[f64]  # normalises the next vector of the basis; zero once there is none


@wp.kernel
def _project(chunks: Chunks, basis: wp.array2d[Any], w: wp.array[Any], partials: wp.array3d[f64]) -> None:
    chunk, k, lane = wp.tid()
    partials[k, chunk, lane] = sum_along(chunks, chunk, lane, product_at, (basis[k], w))


@wp.kernel
def _subtract_combination(
    chunks: Chunks, zero: Any, basis: wp.array2d[Any], count: int, factors: wp.array2d[f64], w: wp.array[Any]
) -> None:
    chunk, lane = wp.tid()
    for k in range(count):
        factor = type(zero)(factors[k, chunks.spans[chunk][0]])
        if factor != zero:
            sum_along(chunks, chunk, lane, combine_at, (-factor, basis[k], type(zero)(1), w))


@wp.kernel
def _begin(status: wp.array[int], norm_sq: wp.array[f64], problem: _LeastSquares) -> None:
    system = wp.tid()
    norm = wp.sqrt(norm_sq[system])
    problem.rhs[0, system], problem.columns[system] = norm, 0
    problem.scale[system] = wp.where(norm > f64(0), f64(1) / norm, f64(0))


@wp.kernel
def _add_column(
    status: wp.array[int],
    j: int,
    first: wp.array2d[f64],
    second: wp.array2d[f64],
    norm_sq: wp.array[f64],
    epsilon: f64,
    problem: _LeastSquares,
) -> None:
    system = wp.tid()
    if status[system] != RUNNING or problem.scale[system] == f64(0):
        return
    entry = first[0, system] + second[0, system]
    size_sq = entry * entry + norm_sq[system]
    for k in range(j):
        below, turn = first[k + 1, system] + second[k + 1, system], problem.rotations[k, system]
        problem.upper[k, j, system] = turn[0] * entry + turn[1] * below
        entry, size_sq = turn[0] * below - turn[1] * entry, size_sq + below * below
    if not wp.isfinite(size_sq):
        status[system] = NOT_FINITE
        return
    rest, noise = wp.sqrt(norm_sq[system]), epsilon * wp.sqrt(size_sq)
    pivot = wp.sqrt(entry * entry + rest * rest)
    problem.scale[system] = wp.where(rest > noise, f64(1) / rest, f64(0))
    if pivot > noise:  # Otherwise the matrix is singular on this space, and the column is of no use.
        turn, rhs = wp.vec2d(entry, rest) / pivot, problem.rhs[j, system]
        problem.upper[j, j, system], problem.rotations[j, system], problem.columns[system] = pivot, turn, j + 1
        problem.rhs[j, system], problem.rhs[j + 1, system] = turn[0] * rhs, -turn[1] * rhs


@wp.kernel
def _substitute(status: wp.array[int], problem: _LeastSquares, factors: wp.array2d[f64]) -> None:
    """The negated solution."""
    system = wp.tid()
    if status[system] != RUNNING:
        return
    count = problem.columns[system]
    if count == 0:
        status[system] = BROKE_DOWN
    for k in range(count, factors.shape[0]):
        factors[k, system] = f64(0)
    for k in range(count - 1, -1, -1):
        total = problem.rhs[k, system]
        for j in range(k + 1, count):
            total += problem.upper[k, j, system] * factors[j, system]
        factors[k, system] = -total / problem.upper[k, k, system]


class GMRES(LinearSolverState):
    """What `gmres(..., run=False)` returns."""

    _has_true_residual = True

    def __init__(
        self,
        A: Any,
        b: wp.array,
        x: wp.array,
        tol: float | None = None,
        atol: float | None = None,
        restart: int = 31,
        maxiter: float | None = 0,
        M: Any = None,
        callback: Any = None,
        check_every: int = 31,
        use_graph: bool | None = None,
        is_left_preconditioner: bool = False,
        *,
        use_cuda_graph: bool | None = None,
    ) -> None:
        self._restart, self._is_left = arrays.checked_count("restart", restart, least=1), is_left_preconditioner
        use_graph = resolve_use_graph(use_graph, use_cuda_graph)
        super().__init__(A, b, x, tol, atol, maxiter, M, callback, check_every, use_graph)

    def _most_sums(self, b: wp.array) -> int:
        return max(min(self._restart, arrays.scalar_count(b)), 1)

    def _allocate(self) -> None:
        batch, b = self._batch, self._given[1]
        self._cycle_length = steps = self._most_sums(b)

        def zeros(*shape: int, dtype: Any = f64) -> wp.array:
            return wp.zeros((*shape, batch.count), dtype=dtype, device=batch.device)

        basis = wp.zeros((steps, b.size), dtype=b.dtype, device=batch.device)
        self._vectors = [Vector.of(basis[k].reshape(b.shape)) for k in range(steps)]
        self._basis = arrays.as_scalars(basis).reshape((steps, batch.size))
        self._z, self._first, self._second = batch.vector(), zeros(steps), zeros(steps)
        parts = zeros(steps, steps), zeros(steps, dtype=wp.vec2d), zeros(steps + 1), zeros(dtype=int), zeros()
        self._problem = _LeastSquares(*parts)  # type: ignore[call-arg]

    def _subtract(self, count: int, factors: wp.array, w: Vector) -> None:
        batch = self._batch
        batch.launch(_subtract_combination, batch.dim, batch.chunks, batch.zero, self._basis, count, factors, w.scalars)

    def _extend(self, j: int) -> Vector:
        """What is new in the image of vector `j`."""
        batch, v = self._batch, self._vectors[j]
        self._multiply(v if self._is_left else self._precondition(v, self._z), self._q)
        w = self._precondition(self._q, self._z) if self._is_left else self._q
        for factors in (self._first, self._second):
            dim = batch.dim[0], j + 1, batch.dim[1]
            batch.launch(_project, dim, batch.chunks, self._basis, w.scalars, batch.partials)
            batch.add_partials(factors, j + 1)
            self._subtract(j + 1, factors, w)
        batch.dot(w, w, self._norm_sq)
        epsilon = EPSILONS[batch.scalar]
        batch.each_system(_add_column, j, self._first, self._second, self._norm_sq, epsilon, self._problem)
        return w

    def _cycle(self) -> None:
        batch = self._batch
        w = self._precondition(self._r, self._z) if self._is_left else self._r
        batch.dot(w, w, self._norm_sq)
        batch.each_system(_begin, self._norm_sq, self._problem)
        for j, v in enumerate(self._vectors):
            batch.combine(self._problem.scale, w, batch.zeros, v)
            w = self._extend(j)
        batch.each_system(_substitute, self._problem, self._first)
        self._q.array.zero_()
        self._subtract(len(self._vectors), self._first, self._q)
        step = self._q if self._is_left else self._precondition(self._q, self._z)
        batch.combine(batch.ones, step, batch.ones, self._x)
        self._compute_residual()
        self._judge()


def gmres(
    A: Any,
    b: wp.array,
    x: wp.array,
    tol: float | None = None,
    atol: float | None = None,
    restart: int = 31,
    maxiter: float | None = 0,
    M: Any = None,
    callback: Any = None,
    check_every: int = 31,
    use_graph: bool | None = None,
    is_left_preconditioner: bool = False,
    run: bool = True,
    *,
    use_cuda_graph: bool | None = None,
) -> Any:
    """As `cg`, for any square matrix. It keeps `restart` vectors, and makes that many iterations at a time."""
    use_graph = resolve_use_graph(use_graph, use_cuda_graph)
    solver = GMRES(A, b, x, tol, atol, restart, maxiter, M, callback, check_every, use_graph, is_left_preconditioner)
    return solver() if run else solver
