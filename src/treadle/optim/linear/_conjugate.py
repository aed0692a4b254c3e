"""Conjugate gradients and conjugate residuals, for symmetric matrices."""

from __future__ import annotations

from typing import Any

import treadle as wp
from treadle import float64 as f64
from treadle.optim.linear._operators import diagonal_of
from treadle.optim.linear._state import LinearSolverState, resolve_use_graph
from treadle.optim.linear._vectors import RUNNING, Chunks, advance_at, quotient_or_failure, sum_along
from treadle.sparse._arrays import MOST_ENTRIES, checked_count


@wp.kernel(enable_backward=False)
def _turn(status: wp.array[int], next_rho: wp.array[f64], rho: wp.array[f64], factor: wp.array[f64]) -> None:
    k = wp.tid()
    if status[k] == RUNNING:
        factor[k], rho[k] = quotient_or_failure(status, k, next_rho[k], rho[k]), next_rho[k]


@wp.func
def _scale_at(i: int, operands: Any) -> f64:
    diagonal, r, z = operands
    scaled = diagonal[i] * r[i]
    z[i] = scaled
    return f64(r[i]) * f64(scaled)


@wp.kernel(module="unique", module_options={"check_bounds": False}, enable_backward=False)
def _advance_with_jacobi(
    chunks: Chunks,
    zero: Any,
    steps: wp.array[f64],
    diagonal: wp.array[Any],
    p: wp.array[Any],
    q: wp.array[Any],
    x: wp.array[Any],
    r: wp.array[Any],
    z: wp.array[Any],
    partials: wp.array3d[f64],
) -> None:
    """Preconditions a chunk of the residual while it is in the cache."""
    chunk, lane = wp.tid()
    step = type(zero)(steps[chunks.spans[chunk][0]])
    partials[0, chunk, lane] = sum_along(chunks, chunk, lane, advance_at, (step, p, q, x, r))
    partials[1, chunk, lane] = sum_along(chunks, chunk, lane, _scale_at, (diagonal, r, z))


class _Conjugate(LinearSolverState):
    def __init__(
        self,
        A: Any,
        b: wp.array,
        x: wp.array,
        tol: float | None = None,
        atol: float | None = None,
        maxiter: float | None = 0,
        M: Any = None,
        callback: Any = None,
        check_every: int = 10,
        use_graph: bool | None = None,
        *,
        restart: int | None = None,
        use_cuda_graph: bool | None = None,
    ) -> None:
        if restart is not None:
            self._cycle_length, self._has_true_residual = checked_count("restart", restart, 1, MOST_ENTRIES // 2), True
        use_graph = resolve_use_graph(use_graph, use_cuda_graph)
        super().__init__(A, b, x, tol, atol, maxiter, M, callback, check_every, use_graph)

    def _allocate(self) -> None:
        self._p, self._z = self._batch.vector(), self._batch.vector()
        self._rho, self._next_rho, self._curvature, self._factor = (self._batch.number() for _ in range(4))

    def _iterate(self) -> None:
        raise NotImplementedError

    def _turn(self, next_rho: wp.array) -> None:
        """Moves on to `next_rho`, and leaves in `_factor` how much of the old direction stays."""
        self._batch.each_system(_turn, next_rho, self._rho, self._factor)

    def _cycle(self) -> None:
        for _ in range(self._cycle_length):
            self._iterate()
        if self._has_true_residual:
            self._compute_residual()
            self._judge()
            self._start()


class CG(_Conjugate):
    """What `cg(..., run=False)` returns."""

    def _most_sums(self, b: wp.array) -> int:
        return 2

    def _allocate(self) -> None:
        super()._allocate()
        self._sums = wp.zeros((2, self._batch.count), dtype=f64, device=self._batch.device)
        self._norm_sq, self._next_rho = self._sums

    def _start(self) -> None:
        z = self._precondition(self._r, self._z)
        self._batch.dot(self._r, z, self._rho)
        self._batch.copy(z, self._p)

    def _iterate(self) -> None:
        batch, p, q, r = self._batch, self._p, self._q, self._r
        self._multiply(p, q)
        batch.dot(p, q, self._curvature)
        batch.divide(self._rho, self._curvature, self._factor)
        if (diagonal := diagonal_of(self._M)) is not None:
            z = self._z
            vectors = (each.scalars for each in (p, q, self._x, r, z))
            inputs = batch.chunks, batch.zero, self._factor, diagonal
            batch.launch(_advance_with_jacobi, batch.dim, *inputs, *vectors, batch.partials)
            batch.add_partials(self._sums, 2)
        else:
            batch.advance(self._factor, p, q, self._x, r, self._norm_sq)
            if (z := self._precondition(r, self._z)) is not r:
                batch.dot(r, z, self._next_rho)
        self._judge()
        self._turn(self._norm_sq if z is r else self._next_rho)
        batch.combine(batch.ones, z, self._factor, p)


class CR(_Conjugate):
    """What `cr(..., run=False)` returns."""

    def _allocate(self) -> None:
        super()._allocate()
        self._Ap, self._y = self._batch.vector(), self._batch.vector()
        self._minus_ones = wp.full_like(self._rho, -1.0)

    def _start(self) -> None:
        z = self._precondition(self._r, self._z)
        self._batch.copy(z, self._p)
        self._multiply(self._p, self._Ap)
        self._batch.dot(z, self._Ap, self._rho)

    def _iterate(self) -> None:
        batch, z, Ap, Az = self._batch, self._r if self._M is None else self._z, self._Ap, self._q
        y = self._precondition(Ap, self._y)
        batch.dot(Ap, y, self._curvature)
        batch.divide(self._rho, self._curvature, self._factor)
        batch.advance(self._factor, self._p, Ap, self._x, self._r, self._norm_sq)
        self._judge()
        if self._M is not None:
            batch.divide(self._factor, self._minus_ones, self._curvature)
            batch.combine(self._curvature, y, batch.ones, z)
        self._multiply(z, Az)
        batch.dot(z, Az, self._next_rho)
        self._turn(self._next_rho)
        batch.combine(batch.ones, z, self._factor, self._p)
        batch.combine(batch.ones, Az, self._factor, Ap)


def cg(
    A: Any,
    b: wp.array,
    x: wp.array,
    tol: float | None = None,
    atol: float | None = None,
    maxiter: float | None = 0,
    M: Any = None,
    callback: Any = None,
    check_every: int = 10,
    use_graph: bool | None = None,
    run: bool = True,
    *,
    restart: int | None = None,
    use_cuda_graph: bool | None = None,
) -> Any:
    """Improve `x` until `|b - A @ x| <= max(tol * |b|, atol)`. `A` and `M` are symmetric and positive definite.

    Returns the iterations, the norm of the residual and the tolerance, or raises BreakdownError. Every `check_every`
    iterations it looks whether to stop, and gives those three to `callback`. With `check_every=0` the device decides,
    and they are arrays, with squared norms. `restart` computes the true residual after each so many iterations.
    `run=False` returns a solver to call instead.
    """
    use_graph = resolve_use_graph(use_graph, use_cuda_graph)
    solver = CG(A, b, x, tol, atol, maxiter, M, callback, check_every, use_graph, restart=restart)
    return solver() if run else solver


def cr(
    A: Any,
    b: wp.array,
    x: wp.array,
    tol: float | None = None,
    atol: float | None = None,
    maxiter: float | None = 0,
    M: Any = None,
    callback: Any = None,
    check_every: int = 10,
    use_graph: bool | None = None,
    run: bool = True,
    *,
    restart: int | None = None,
    use_cuda_graph: bool | None = None,
) -> Any:
    """As `cg`, but it minimises the residual, and `A` need only be symmetric."""
    use_graph = resolve_use_graph(use_graph, use_cuda_graph)
    solver = CR(A, b, x, tol, atol, maxiter, M, callback, check_every, use_graph, restart=restart)
    return solver() if run else solver
