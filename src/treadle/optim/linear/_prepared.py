"""`KrylovSolve`: one system for several right-hand sides, with statistics on the device and a gradient."""

from __future__ import annotations

import functools
from typing import Any

import treadle as wp
from treadle import float64 as f64
from treadle.optim.linear._bicgstab import BiCGSTAB
from treadle.optim.linear._conjugate import CG, CR
from treadle.optim.linear._fsai import FSAI
from treadle.optim.linear._gmres import GMRES
from treadle.optim.linear._operators import MultiRHSOperator, StreamOrder, aslinearoperator, square_size, transposed
from treadle.optim.linear._state import TOLERANCES, OwnStep, checked_tolerance
from treadle.optim.linear._vectors import Batch
from treadle.sparse import BsrMatrix
from treadle.sparse import _arrays as arrays
from treadle.sparse._arrays import off_tape
from treadle.sparse._matrix import pattern_of, with_values
from treadle.sparse._storing import copy_values

wp.set_module_options({"enable_backward": False})

_METHODS: dict[str, Any] = {"cg": CG, "cr": CR, "bicgstab": BiCGSTAB, "gmres": GMRES}
_SYMMETRIC = ("cg", "cr")
_DEFAULT_RESTART = 64


@wp.kernel
def _convert(source: wp.array[Any], dest: wp.array[Any]) -> None:
    dest[wp.tid()] = dest.dtype(source[wp.tid()])


@wp.kernel
def _keep_failures(own: wp.array[Any], fresh: wp.array[f64], out: wp.array[Any]) -> None:
    k = wp.tid()
    out[k] = out.dtype(wp.where(wp.isfinite(own[k]) and wp.isfinite(fresh[k]), fresh[k], f64(wp.inf)))


@wp.kernel
def _diagnose(
    steps: wp.array[int],
    residual_sq: wp.array[Any],
    tolerance_sq: wp.array[Any],
    rhs_sq: wp.array[f64],
    iterations: wp.array[int],
    absolute: wp.array[Any],
    relative: wp.array[Any],
    tolerance: wp.array[Any],
    converged: wp.array[int],
    stats: wp.array[int],
    maxima: wp.array[Any],
) -> None:
    k = wp.tid()
    norm, is_solved = wp.sqrt(f64(residual_sq[k])), f64(residual_sq[k]) <= f64(tolerance_sq[k])
    ratio = wp.where(norm == f64(0), f64(0), norm / wp.sqrt(rhs_sq[k]))
    ratio = wp.where(wp.isnan(ratio), f64(wp.inf), ratio)
    iterations[k], converged[k] = steps[0], int(is_solved)
    absolute[k], relative[k] = absolute.dtype(norm), relative.dtype(ratio)
    tolerance[k] = tolerance.dtype(wp.sqrt(f64(tolerance_sq[k])))
    wp.atomic_add(stats, 0, steps[0])
    wp.atomic_max(stats, 1, steps[0])
    wp.atomic_add(stats, 2, int(not is_solved))
    wp.atomic_add(stats, 3, 1)
    wp.atomic_max(maxima, 0, maxima.dtype(norm))
    wp.atomic_max(maxima, 1, maxima.dtype(ratio))


@wp.kernel
def _require_solved(converged: wp.array[int]) -> None:
    assert converged[wp.tid()] != 0, "the solve for a gradient of KrylovSolve did not converge"


def _float_type(name: str, dtype: Any) -> Any:
    if (dtype := arrays.as_dtype(dtype)) not in (wp.float32, wp.float64):
        raise TypeError(f"'{name}' must be of float32 or float64, got {arrays.type_name(dtype)}")
    return dtype


class KrylovSolve:
    """Solves `A @ x = b` for `nrhs` right-hand sides at once, by "cg", "cr", "bicgstab" or "gmres".

    `working_dtype` is the precision of the iterations, and `residual="fresh"` judges them by `b - A @ x` in that of
    `A`. Nothing is raised for a system that fails: see `converged`, `iterations`, `absolute_residual`, `tolerance` and
    `relative_residual`. `stats` has the sum and the most of the iterations, the failures and the solves.
    """

    def __init__(
        self,
        A: Any,
        nrhs: int = 1,
        *,
        method: str,
        M: Any = None,
        tol: float | None = None,
        atol: float = 0.0,
        maxiter: int = 1000,
        restart: int | None = None,
        working_dtype: type | None = None,
        algorithm: str = "auto",
        residual: str = "recurrence",
    ) -> None:
        arrays.require_choice("method", method, list(_METHODS))
        arrays.require_choice("residual", residual, ("recurrence", "fresh"))
        self._exact = MultiRHSOperator(A, nrhs, algorithm)
        self.source, self.method, self.residual, self._M = A, method, residual, M
        self.n, self.nrhs, self.device = self._exact.n, self._exact.nrhs, self._exact.device
        self.dtype = _float_type("A", self._exact.scalar_type)
        self.working_dtype = _float_type("working_dtype", working_dtype or self.dtype)
        if self.working_dtype is not self.dtype and not isinstance(A, BsrMatrix):
            raise ValueError("only a BsrMatrix can be converted to another 'working_dtype'")
        self.tol = TOLERANCES[self.working_dtype][0] if tol is None else checked_tolerance("tol", tol)
        self.atol, self.maxiter = checked_tolerance("atol", atol), arrays.checked_count("maxiter", maxiter, least=1)
        if not (self.tol or self.atol):
            raise ValueError("'tol' or 'atol' must be positive")
        if restart is not None and method != "gmres":
            raise ValueError(f"'restart' is for method='gmres', got '{method}'")
        restart = arrays.checked_count("restart", _DEFAULT_RESTART if restart is None else restart, least=1)
        self.restart = max(min(restart, self.n), 1) if method == "gmres" else None

        self._storage = [*pattern_of(A), A.values] if isinstance(A, BsrMatrix) else []
        self.working_matrix, self.operator = A, self._exact
        if self.working_dtype is not self.dtype:
            dtype = arrays.block_type_of(A.block_shape, self.working_dtype)
            self.working_matrix = with_values(A, wp.zeros(A.values.size, dtype=dtype, device=self.device))
            self.operator = MultiRHSOperator(self.working_matrix, self.nrhs, algorithm)
        self._allocate()
        self._stream_order = StreamOrder(self.device)

    def _preconditioner(self) -> Any:
        if (M := aslinearoperator(self._M)) is None:
            return None
        if M.scalar_type is not self.working_dtype:
            raise ValueError(f"'M' must have the working dtype, {arrays.type_name(self.working_dtype)}")
        if (size := square_size("M", M)) != self.n * M.batch_count or M.batch_count not in (1, self.nrhs):
            raise ValueError(f"'M' must have {self.n} rows, or {self.nrhs} systems of that many, got {size}")
        return M if M.batch_offsets is not None else MultiRHSOperator(M, self.nrhs)

    def _zeros(self, count: int, dtype: Any) -> wp.array:
        return wp.zeros(count, dtype=dtype, device=self.device)

    def _allocate(self) -> None:
        size, nrhs = self.n * self.nrhs, self.nrhs
        self._b, self._x = self._zeros(size, self.working_dtype), self._zeros(size, self.working_dtype)
        options = {"tol": self.tol, "atol": self.atol, "maxiter": self.maxiter, "check_every": 0}
        options |= {} if self.restart is None else {"restart": self.restart}
        self.state = _METHODS[self.method](self.operator, self._b, self._x, M=self._preconditioner(), **options)
        wide = f64 if f64 in (self.dtype, self.working_dtype) else wp.float32
        self.iterations, self.converged, self.stats = (self._zeros(count, int) for count in (nrhs, nrhs, 4))
        self.absolute_residual, self.relative_residual, self.tolerance, self.residual_maxima = (
            self._zeros(count, wide) for count in (nrhs, nrhs, nrhs, 2)
        )
        if self.residual == "fresh":
            self._check = Batch(self._zeros(size, self.dtype), self._exact.batch_offsets, None)
            self._rhs, self._image = self._check.vector(), self._check.vector()
            self._fresh_sq, self._rhs_sq, self._residual_sq = (self._zeros(nrhs, t) for t in (f64, f64, wide))

    def _like(self, A: Any, nrhs: int, M: Any, **changes: Any) -> KrylovSolve:
        names = "method", "tol", "atol", "maxiter", "restart", "working_dtype", "residual"
        return KrylovSolve(A, nrhs, M=M, **{name: getattr(self, name) for name in names} | changes)

    def with_nrhs(self, nrhs: int, *, M: Any = None) -> KrylovSolve:
        """The same for fewer right-hand sides. A preconditioner that was made for all of them needs a new `M`."""
        return self._like(self.source, arrays.checked_count("nrhs", nrhs, 1, self.nrhs), self._M if M is None else M)

    def update(self) -> None:
        """Convert the matrix's values to the working precision, as each solve does."""
        A = self.source
        if self._storage and any(a is not b for a, b in zip(self._storage, [*pattern_of(A), A.values], strict=True)):
            raise ValueError("the matrix's storage changed since this KrylovSolve was made; make a new one")
        self._stream_order.join()
        if self.working_matrix is not A:
            self.working_matrix.nnz = A.nnz
            with off_tape():
                copy_values(self.working_matrix, A)

    def reset_stats(self) -> None:
        """Clear `stats` and `residual_maxima`."""
        self._stream_order.join()
        self.stats.zero_()
        self.residual_maxima.zero_()

    def _flat(self, name: str, vectors: Any) -> wp.array:
        arrays.require_array(name, vectors, self.device)
        fits = vectors.shape == (self.nrhs, self.n) or (self.nrhs == 1 and vectors.shape == (self.n,))
        if not (fits and vectors.dtype is self.dtype and vectors.is_contiguous):
            raise ValueError(
                f"'{name}' must be contiguous, with {arrays.type_name(self.dtype)} in the shape {self.nrhs, self.n}, "
                f"got {arrays.type_name(vectors.dtype)} in {vectors.shape}"
            )
        return vectors.flatten()

    def solve(
        self, rhs: wp.array, out: wp.array, x0: wp.array | None = None, *, diagnostics: bool = True
    ) -> tuple[wp.array, wp.array, wp.array]:
        """Solve for each row of `rhs`, starting from `x0` or from zero. `out` may be either of them.

        Returns arrays of the iterations, the squared residuals and the squared tolerances, which the next solve reuses.
        `diagnostics=False` leaves the attributes as they are.
        """
        b, x, guess = self._flat("rhs", rhs), self._flat("out", out), None if x0 is None else self._flat("x0", x0)
        if arrays.is_shifted(b, x):
            raise ValueError("'out' may be 'rhs' itself, but may not overlap a part of it")
        if not diagnostics and self.residual == "fresh":
            raise ValueError("diagnostics=False needs residual='recurrence'")
        self.update()
        balance = wp.clone(b, requires_grad=True) if out.requires_grad and wp.Tape.current() is not None else None
        with off_tape() as tape:
            results = self._solve(b, x, guess, diagnostics)
        if tape is not None and balance is not None:
            self._record(tape, balance, x)
        return results

    def _solve(self, b: wp.array, x: wp.array, guess: wp.array | None, diagnostics: bool) -> tuple[Any, Any, Any]:
        def launch(kernel: Any, dim: int, *arguments: Any) -> None:
            wp.launch(kernel, dim, arguments, device=self.device)

        launch(_convert, b.size, b, self._b)
        if guess is None:
            self._x.zero_()
        else:
            launch(_convert, b.size, guess, self._x)
        if self.residual == "fresh":
            launch(_convert, b.size, b, self._rhs.array)
        steps, residual_sq, tolerance_sq = self.state()
        launch(_convert, b.size, self._x, x)
        rhs_sq = self.state._rhs_sq
        if self.residual == "fresh":
            self._check.begin()
            self._exact.matvec(x, self._image.array, self._image.array, 1.0, 0.0)
            self._check.subtract(self._rhs, self._image, self._image, self._fresh_sq)
            self._check.dot(self._rhs, self._rhs, rhs_sq := self._rhs_sq)
            launch(_keep_failures, self.nrhs, residual_sq, self._fresh_sq, self._residual_sq)
            residual_sq = self._residual_sq
        if diagnostics:
            each = self.iterations, self.absolute_residual, self.relative_residual, self.tolerance, self.converged
            launch(
                _diagnose, self.nrhs, steps, residual_sq, tolerance_sq, rhs_sq, *each, self.stats, self.residual_maxima
            )
        return steps, residual_sq, tolerance_sq

    # The gradient

    def _record(self, tape: wp.Tape, balance: wp.array, x: wp.array) -> None:
        """By the implicit function theorem, `x` moves as the inverse of `A` times `b - A @ x` does with `x` held fixed.

        So the tape records that difference, which takes the gradient to `b` and to all that `A` is made of.
        """
        with off_tape():
            fixed = wp.clone(x, requires_grad=False)
            adjoint = self._adjoint_solver()
        image = wp.zeros_like(balance)
        self._exact.matvec(fixed, image, image, 1.0, 0.0)
        tape.record_func(OwnStep(functools.partial(self._backward, adjoint, x, balance, image)), [x, balance, image])

    def _adjoint_solver(self) -> KrylovSolve | None:
        """For the transpose of the matrix as it is now, since it may change before the backward pass."""
        flipped, M = transposed(self._exact.single), self._M
        if self.method not in _SYMMETRIC:
            if flipped is None:
                return None
            if M is not None and not isinstance(M, FSAI):
                M = transposed(M.single if isinstance(M, MultiRHSOperator) else aslinearoperator(M))
        # A gradient has a scale of its own, for which an absolute tolerance means nothing.
        return self._like(self.source if flipped is None else flipped, self.nrhs, M, tol=self.tol or None, atol=0.0)

    def _backward(self, adjoint: KrylovSolve | None, x: wp.array, balance: Any, image: Any) -> None:
        seed: Any = x.grad
        if adjoint is None:
            if self.device.is_capturing or seed.numpy().any():
                raise RuntimeError(f"the gradient of '{self.method}' needs a matrix to transpose, not a LinearOperator")
            return
        shape = self.nrhs, self.n
        adjoint.solve(seed.reshape(shape), balance.grad.reshape(shape))
        if self.device.is_capturing:
            wp.launch(_require_solved, self.nrhs, [adjoint.converged], device=self.device)
        elif not adjoint.converged.numpy().all():
            raise RuntimeError(f"the solve for a gradient of KrylovSolve did not converge in {self.maxiter} iterations")
        wp.map(wp.neg, balance.grad, out=image.grad)
        if not x.retain_grad:
            seed.zero_()
