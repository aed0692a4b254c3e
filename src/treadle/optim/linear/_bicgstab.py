"""The stabilised method of biconjugate gradients (van der Vorst, 1992), for any square matrix."""

from __future__ import annotations

from typing import Any

import treadle as wp
from treadle import float64 as f64
from treadle.optim.linear._state import LinearSolverState, resolve_use_graph
from treadle.optim.linear._vectors import RUNNING, quotient_or_failure


@wp.struct
class _Turn:
    """The factors that give the next direction and shadow residual."""

    of_p: wp.array[f64]
    minus_omega: wp.array[f64]
    renews: wp.array[f64]
    keeps: wp.array[f64]


@wp.kernel(enable_backward=False)
def _turn(
    status: wp.array[int],
    alpha: wp.array[f64],
    omega: wp.array[f64],
    next_rho: wp.array[f64],
    norm_sq: wp.array[f64],
    rho: wp.array[f64],
    turn: _Turn,
) -> None:
    """If the residual has become orthogonal to its shadow, the method starts anew from there."""
    k = wp.tid()
    if status[k] == RUNNING:
        is_lost = next_rho[k] == f64(0)
        turn.of_p[k] = f64(0) if is_lost else quotient_or_failure(status, k, next_rho[k] / rho[k] * alpha[k], omega[k])
        turn.minus_omega[k], turn.renews[k], turn.keeps[k] = -omega[k], f64(is_lost), f64(not is_lost)
        rho[k] = wp.where(is_lost, norm_sq[k], next_rho[k])


class BiCGSTAB(LinearSolverState):
    """What `bicgstab(..., run=False)` returns."""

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
        is_left_preconditioner: bool = False,
        *,
        use_cuda_graph: bool | None = None,
    ) -> None:
        self._is_left, use_graph = is_left_preconditioner, resolve_use_graph(use_graph, use_cuda_graph)
        super().__init__(A, b, x, tol, atol, maxiter, M, callback, check_every, use_graph)

    def _checked(self, A: Any, b: wp.array, x: wp.array, M: Any) -> None:
        super()._checked(A, b, x, M)
        if M is not None and self._given[3] is None:
            raise ValueError("a BiCGSTAB that was made without a preconditioner has no memory for one")

    def _allocate(self) -> None:
        batch, has_M = self._batch, self._given[3] is not None
        self._shadow, self._p, self._v = (batch.vector() for _ in range(3))
        self._y = batch.vector() if has_M else self._p
        self._w = batch.vector() if has_M and self._is_left else self._p
        self._rho, self._alpha, self._omega, self._above, self._below = (batch.number() for _ in range(5))
        self._turn = _Turn(*(batch.number() for _ in range(4)))

    def _start(self) -> None:
        self._batch.copy(self._r, self._shadow)
        self._batch.copy(self._r, self._p)
        wp.copy(self._rho, self._norm_sq)

    def _cycle(self) -> None:
        batch, p, v, t, r, turn = self._batch, self._p, self._v, self._q, self._r, self._turn
        y = self._precondition(p, self._y)
        self._multiply(y, v)
        batch.dot(self._shadow, v, self._below)
        batch.divide(self._rho, self._below, self._alpha)
        batch.advance(self._alpha, y, v, self._x, r, self._norm_sq)
        self._judge()

        z = self._precondition(r, self._y)
        self._multiply(z, t)
        image, target = (self._precondition(t, self._w), z) if self._is_left else (t, r)
        batch.dot(image, target, self._above)
        batch.dot(image, image, self._below)
        batch.divide(self._above, self._below, self._omega)
        batch.advance(self._omega, z, t, self._x, r, self._norm_sq)
        self._judge()

        batch.dot(self._shadow, r, self._above)
        batch.each_system(_turn, self._alpha, self._omega, self._above, self._norm_sq, self._rho, turn)
        batch.combine(turn.minus_omega, v, batch.ones, p)
        batch.combine(batch.ones, r, turn.of_p, p)
        batch.combine(turn.renews, r, turn.keeps, self._shadow)


def bicgstab(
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
    is_left_preconditioner: bool = False,
    run: bool = True,
    *,
    use_cuda_graph: bool | None = None,
) -> Any:
    """As `cg`, for any square matrix. An iteration multiplies by it twice."""
    use_graph = resolve_use_graph(use_graph, use_cuda_graph)
    solver = BiCGSTAB(A, b, x, tol, atol, maxiter, M, callback, check_every, use_graph, is_left_preconditioner)
    return solver() if run else solver
