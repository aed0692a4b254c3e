"""What the solvers share: their arguments, the test for convergence, and the loop, on the host or in a graph."""

from __future__ import annotations

import math
import warnings
from collections.abc import Callable
from typing import Any

import numpy as np

import treadle as wp
from treadle import float64 as f64
from treadle.optim.linear._operators import KnownOperator, LinearOperator, aslinearoperator, is_own, scalar_shape
from treadle.optim.linear._vectors import BROKE_DOWN, CONVERGED, NOT_FINITE, RUNNING, Batch, Vector
from treadle.sparse import _arrays as arrays
from treadle.sparse._arrays import off_tape

wp.set_module_options({"enable_backward": False})

# For each scalar type, the default tolerance and the least absolute one.
TOLERANCES = {
    wp.float64: (1e-12, 1e-36),
    wp.float32: (1e-6, 1e-18),
    wp.float16: (1e-3, 1e-7),
    wp.bfloat16: (1e-2, 1e-18),
}
# Rounding lets a recurrence drift from the true residual `r`, so that may be this many times the tolerance.
_DRIFT_FACTOR = 32.0
# Beyond that, it must be a small share of its start, and `x . r` of `x . b`. The latter shows a singular matrix, along
# whose null space `x` has grown until rounding could stand for the part of `b` that has no solution.
_DRIFT_SHARES = {wp.float64: (1e-6, 1e-6)}
_OTHER_DRIFT_SHARES = 1e-2, 1e-3
_CAUSES = {
    BROKE_DOWN: "broke down with a division by zero; the matrix may be singular, or not suit this method",
    NOT_FINITE: "met a NaN or an infinity",
}


class BreakdownError(ArithmeticError, RuntimeError):
    """A solve cannot go on. `systems` lists those of the batch that failed; the others have been solved as usual."""

    __module__ = "treadle.optim.linear"
    systems: list[int]


@wp.struct
class Progress:
    """Squared norms for each system, and the loop's counters."""

    residual: wp.array[f64]
    tolerance: wp.array[f64]
    start: wp.array[f64]
    iterations: wp.array[int]
    is_any_running: wp.array[int]
    goes_on: wp.array[int]


@wp.kernel
def _set_tolerances(
    status: wp.array[int], rhs: wp.array[f64], tol: f64, atol: f64, progress: Progress, rhs_out: wp.array[Any]
) -> None:
    system = wp.tid()
    tolerance = wp.max(tol * tol * rhs[system], atol * atol)
    progress.tolerance[system] = wp.where(wp.isfinite(tolerance), tolerance, atol * atol)
    rhs_out[system] = rhs_out.dtype(rhs[system])


@wp.kernel
def _judge(status: wp.array[int], norm_sq: wp.array[f64], progress: Progress) -> None:
    system = wp.tid()
    if status[system] == RUNNING:
        progress.residual[system] = norm_sq[system]
        if not wp.isfinite(norm_sq[system]):
            status[system] = NOT_FINITE
        elif norm_sq[system] <= progress.tolerance[system]:
            status[system] = CONVERGED


@wp.kernel
def _reopen(status: wp.array[int]) -> None:
    if status[wp.tid()] == CONVERGED:
        status[wp.tid()] = RUNNING


@wp.kernel
def _note_start(status: wp.array[int], rhs: wp.array[f64], progress: Progress) -> None:
    progress.start[wp.tid()] = wp.max(rhs[wp.tid()], progress.residual[wp.tid()])


@wp.kernel
def _check_drift(
    status: wp.array[int],
    true_sq: wp.array[f64],
    x_dot_r: wp.array[f64],
    x_dot_b: wp.array[f64],
    shares: wp.vec2d,
    progress: Progress,
) -> None:
    system = wp.tid()
    if status[system] == RUNNING:
        limit = _DRIFT_FACTOR**2 * progress.tolerance[system]
        if wp.abs(x_dot_r[system]) <= shares[1] * wp.abs(x_dot_b[system]):
            limit = wp.max(limit, shares[0] * shares[0] * progress.start[system])
        if not wp.isfinite(true_sq[system]):
            status[system] = NOT_FINITE
        elif true_sq[system] > limit:
            progress.residual[system] = true_sq[system]
        elif progress.residual[system] <= progress.tolerance[system]:
            status[system] = CONVERGED


@wp.kernel
def _note_running(status: wp.array[int], progress: Progress) -> None:
    if status[wp.tid()] == RUNNING:
        progress.is_any_running[0] = 1


@wp.kernel
def _count(progress: Progress, steps: int, most: int) -> None:
    iterations = progress.iterations[0] + steps
    progress.iterations[0] = iterations
    progress.goes_on[0] = int(progress.is_any_running[0] != 0 and iterations < most)
    progress.is_any_running[0] = 0


@wp.kernel
def _report(
    status: wp.array[int], progress: Progress, largest: f64, residual: wp.array[Any], tolerance: wp.array[Any]
) -> None:
    """In the solver's type, where rounding must not make a failure look like success."""
    system = wp.tid()
    limit = tolerance.dtype(wp.min(progress.tolerance[system], largest))
    norm_sq = residual.dtype(progress.residual[system])
    if status[system] == CONVERGED:
        norm_sq = wp.min(norm_sq, limit)
    elif status[system] != RUNNING or norm_sq <= limit:
        norm_sq = residual.dtype(wp.inf)
    residual[system], tolerance[system] = norm_sq, limit


class OwnStep:
    """A function that this package has recorded on a tape."""

    def __init__(self, backward: Callable[[], None]) -> None:
        self._backward = backward

    def __call__(self) -> None:
        self._backward()


def _refuse_gradient(tape: wp.Tape, name: str, x: wp.array) -> None:
    steps = tape.launches

    def backward() -> None:
        # A function that the program has recorded may stand for the solve.
        if any(callable(step) and not isinstance(step, OwnStep) for step in steps):
            return
        if x.grad is not None and (x.device.is_capturing or x.grad.numpy().any()):
            raise RuntimeError(f"the gradient reaches a solve by {name}, which has none; KrylovSolve has one")

    tape.record_func(OwnStep(backward), [x])


def resolve_use_graph(use_graph: bool | None, use_cuda_graph: bool | None) -> bool | None:
    if use_cuda_graph is None:
        return use_graph
    if use_graph is not None:
        raise TypeError("'use_cuda_graph' is the old name of 'use_graph'; give only one")
    warnings.warn("'use_cuda_graph' is now called 'use_graph'", DeprecationWarning, stacklevel=3)
    return use_cuda_graph


def checked_tolerance(name: str, value: Any) -> float:
    if not 0 <= (tolerance := float(arrays.as_number(name, value))) < math.inf:
        raise ValueError(f"'{name}' must be finite and not negative, got {value}")
    return tolerance


def _check_operator(name: str, operator: LinearOperator, b: wp.array) -> None:
    if operator.device != b.device:
        raise ValueError(f"'{name}' is on '{operator.device}', but 'b' is on '{b.device}'")
    size, scalar = arrays.scalar_count(b), arrays.scalar_of(b.dtype)
    if isinstance(operator, KnownOperator) and operator.scalar_type is not scalar:
        kinds = map(arrays.type_name, (operator.scalar_type, scalar))
        raise ValueError("'{}' holds {}, but 'b' holds {}".format(name, *kinds))
    # A user's operator may count elements instead of scalars.
    shapes = [(size, size)] if isinstance(operator, KnownOperator) else [(size, size), (b.shape[0],) * 2]
    if scalar_shape(operator) not in shapes:
        raise ValueError(f"'{name}' must be square and fit the {size} scalars of 'b', got the shape {operator.shape}")


def _check_like(name: str, vector: Any, b: wp.array) -> None:
    arrays.require_array(name, vector, b.device)
    if arrays.scalar_count(vector) != arrays.scalar_count(b) or arrays.scalar_of(vector.dtype) is not arrays.scalar_of(
        b.dtype
    ):
        raise ValueError(
            f"'{name}' must be like the right-hand side, {arrays.type_name(b.dtype)} in the shape {b.shape}, "
            f"got {arrays.type_name(vector.dtype)} in {vector.shape}"
        )


class LinearSolverState:
    """A solver with its memory. Call it to solve, perhaps with other operands of the same layout.

    The arguments are those of `cg`. `rhs_norm_sq` has the squared norm of each right-hand side of the last solve.
    """

    _cycle_length = 1
    _has_true_residual = False  # whether each cycle ends by computing `b - A @ x`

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
        use_cuda_graph: bool | None = None,
    ) -> None:
        self._use_graph = resolve_use_graph(use_graph, use_cuda_graph)
        if A is None:
            raise TypeError("'A' must be a matrix or a LinearOperator, got None")
        arrays.require_array("b", b)
        self._given = aslinearoperator(A), b, x, aslinearoperator(M)
        self._checked(*self._given)
        if (scalar := arrays.scalar_of(b.dtype)) not in TOLERANCES:
            raise TypeError(f"'b' must hold floats, got {arrays.type_name(b.dtype)}")
        default, floor = TOLERANCES[scalar]
        tol, atol = (default if tol is atol is None else atol if tol is None else tol), tol if atol is None else atol
        self._tol = checked_tolerance("tol", tol)
        self._atol = max(self._tol if atol is None else checked_tolerance("atol", atol), floor)
        if maxiter is not None and not maxiter >= 0:
            raise ValueError(f"'maxiter' must not be negative, got {maxiter}")
        self._maxiter = math.ceil(min(maxiter or arrays.scalar_count(b), arrays.MOST_ENTRIES // 2))
        self._callback, self._check_every = callback, arrays.checked_count("check_every", check_every)

        operator, device = self._given[0], b.device
        self._batch = batch = Batch(b, operator.batch_offsets, operator.max_batch_length, self._most_sums(b))
        counters = (wp.zeros(1, dtype=int, device=device) for _ in range(3))
        self._progress = Progress(batch.number(), batch.number(), batch.number(), *counters)  # type: ignore[call-arg]
        self._norm_sq, self._rhs_sq = batch.number(), batch.number()
        self._products_with_x = batch.number(), batch.number()
        self.rhs_norm_sq, self._residual_sq, self._tolerance_sq = (
            wp.zeros(batch.count, dtype=type(batch.zero), device=device) for _ in range(3)
        )
        self._r, self._q = batch.vector(), batch.vector()
        self._allocate()

    # For the methods

    def _most_sums(self, b: wp.array) -> int:
        return 1

    def _allocate(self) -> None:
        raise NotImplementedError("LinearSolverState is only the base of CG, CR, BiCGSTAB and GMRES")

    def _start(self) -> None:
        """Follows the first residual."""

    def _cycle(self) -> None:
        """Makes `_cycle_length` iterations."""
        raise NotImplementedError

    def _multiply(self, x: Vector, result: Vector) -> None:
        _apply(self._A, x, result)

    def _precondition(self, r: Vector, result: Vector) -> Vector:
        """Gives `result`, or without a preconditioner, `r` itself."""
        if self._M is None:
            return r
        _apply(self._M, r, result)
        return result

    def _judge(self) -> None:
        """Ends the systems for which `_norm_sq` is small enough."""
        self._batch.each_system(_judge, self._norm_sq, self._progress)

    def _compute_residual(self) -> None:
        """Also of the systems that seem to have converged."""
        self._batch.each_system(_reopen)
        self._multiply(self._x, self._q)
        self._batch.subtract(self._b, self._q, self._r, self._norm_sq)

    # The loop

    def _checked(self, A: LinearOperator, b: wp.array, x: wp.array, M: LinearOperator | None) -> None:
        first, example = self._given[:2]
        _check_like("b", b, example)
        _check_like("x", x, example)
        for name, operator in (("A", A), ("M", M)):
            if operator is not None:
                _check_operator(name, operator, b)
        if A.batch_offsets is not first.batch_offsets or A.max_batch_length != first.max_batch_length:
            raise ValueError("'A' must have the batch_offsets and max_batch_length that the solver was made for")

    def __call__(self, A: Any = None, b: wp.array | None = None, x: wp.array | None = None, M: Any = None) -> Any:
        """Solve, and return what `cg` does."""
        replaced = aslinearoperator(A), b, x, aslinearoperator(M)
        operands: list[Any] = [old if new is None else new for old, new in zip(self._given, replaced, strict=True)]
        self._checked(*operands)
        self._A, rhs, solution, self._M = operands
        if self._check_every and self._batch.device.is_capturing:
            raise RuntimeError("a captured solve cannot be checked from the host; set check_every=0")
        with off_tape() as tape:
            self._A = self._trusted(self._A)
            self._b = Vector.of(wp.clone(rhs) if arrays.may_overlap(rhs, solution) else rhs.contiguous())
            self._x = Vector.of(solution.contiguous())
            self._solve()
            if self._x.array is not solution:
                wp.copy(solution, self._x.array)
        if tape is not None and solution.requires_grad:
            _refuse_gradient(tape, type(self).__name__, solution)
        if not self._check_every:
            return self._progress.iterations, self._residual_sq, self._tolerance_sq
        self.raise_for_failures()
        return self._summary()

    def _trusted(self, A: Any) -> LinearOperator:
        """The CPU checks indices, which takes a fifth of a product. Once is enough if no other code runs in between."""
        is_alone = is_own(A) and is_own(self._M) and self._callback is None and not A.device.is_capturing
        if is_alone and A.device.is_cpu:
            return KnownOperator(A.shape, A.dtype, A.device, A._trusted_product())
        return A

    def _solve(self) -> None:
        batch, progress = self._batch, self._progress
        batch.begin()
        progress.iterations.zero_()
        batch.dot(self._b, self._b, self._rhs_sq)
        batch.each_system(_set_tolerances, self._rhs_sq, self._tol, self._atol, progress, self.rhs_norm_sq)
        self._compute_residual()
        self._judge()
        batch.each_system(_note_start, self._rhs_sq, progress)
        self._start()
        self._count(0)
        (self._loop_on_host if self._check_every else self._loop_on_device)()
        if not self._has_true_residual:
            self._compute_residual()
            for vector, product in zip((self._r, self._b), self._products_with_x, strict=True):
                batch.dot(self._x, vector, product)
            shares = wp.vec2d(_DRIFT_SHARES.get(batch.scalar, _OTHER_DRIFT_SHARES))
            batch.each_system(_check_drift, self._norm_sq, *self._products_with_x, shares, progress)
        if not self._check_every:
            self._report()

    def _report(self) -> None:
        largest = np.finfo(wp.dtype_to_numpy(self._residual_sq.dtype)).max
        self._batch.each_system(_report, self._progress, float(largest), self._residual_sq, self._tolerance_sq)

    def _count(self, steps: int) -> None:
        self._batch.each_system(_note_running, self._progress)
        self._batch.launch(_count, 1, self._progress, steps, self._maxiter)
        if self._callback is not None and not self._check_every:
            self._report()
            self._batch.launch(self._callback, 1, self._progress.iterations, self._residual_sq, self._tolerance_sq)

    def _captured(self, work: Callable[[], None]) -> Callable[[], None]:
        """`work`, or what launches a graph of it."""
        device = self._batch.device
        # A user's function may work on the host. A graph of a long cycle takes as long to make as the cycle to run.
        by_default = device.is_cuda or (is_own(self._A) and is_own(self._M) and self._cycle_length == 1)
        if device.is_capturing or not (by_default if self._use_graph is None else self._use_graph):
            return work
        with wp.ScopedCapture(device) as capture:
            work()
        return lambda: wp.capture_launch(capture.graph)

    def _loop_on_host(self) -> None:
        cycle, iterations = None, 0
        while True:
            if self._callback is not None:
                self._callback(*self._summary())
            if not self._progress.goes_on.numpy()[0]:
                return
            cycle, last = cycle or self._captured(self._cycle), iterations
            while iterations < min((last // self._check_every + 1) * self._check_every, self._maxiter):
                cycle()
                iterations += self._cycle_length
            self._count(iterations - last)

    def _loop_on_device(self) -> None:
        def counted_cycle() -> None:
            self._cycle()
            self._count(self._cycle_length)

        def loop() -> None:
            wp.capture_while(self._progress.goes_on, counted_cycle)

        if self._batch.device.is_cpu or wp.is_conditional_graph_supported():
            self._captured(loop)()
        else:
            cycle = self._captured(counted_cycle)
            for _ in range(0, self._maxiter, self._cycle_length):
                cycle()

    def _summary(self) -> tuple[int, float, float]:
        """With the norms of the system that is furthest from its tolerance."""
        iterations = int(self._progress.iterations.numpy()[0])
        if not self._batch.count:
            return iterations, 0.0, self._atol
        residuals, tolerances = (np.sqrt(each.numpy()) for each in (self._progress.residual, self._progress.tolerance))
        residuals[self._batch.status.numpy() > CONVERGED] = np.inf
        with np.errstate(over="ignore"):
            worst = np.argmax(residuals / tolerances)
        return iterations, float(residuals[worst]), float(tolerances[worst])

    def raise_for_failures(self) -> None:
        """Wait for the device, and raise BreakdownError if the last solve broke down or met a NaN."""
        status = self._batch.status.numpy()
        if failed := np.flatnonzero(status > CONVERGED).tolist():
            which = f" in system {failed[0]} ({len(failed)} of {len(status)} failed)" if len(status) > 1 else ""
            error = BreakdownError(f"{type(self).__name__}{which} {_CAUSES[status[failed[0]]]}")
            error.systems = failed
            raise error


def _apply(operator: LinearOperator, x: Vector, result: Vector) -> None:
    if isinstance(operator, KnownOperator):  # The solver has checked what `matvec` would.
        operator._product(x.scalars, result.scalars, result.scalars, 1.0, 0.0, 1)
    else:
        operator.matvec(x.array, result.array, result.array, alpha=1.0, beta=0.0)
