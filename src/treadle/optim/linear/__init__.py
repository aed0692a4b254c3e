"""`wp.optim.linear`: Krylov solvers for linear systems, and their preconditioners."""

from treadle.optim.linear._bicgstab import BiCGSTAB, bicgstab
from treadle.optim.linear._conjugate import CG, CR, cg, cr
from treadle.optim.linear._fsai import FSAI
from treadle.optim.linear._gmres import GMRES, gmres
from treadle.optim.linear._operators import LinearOperator, MultiRHSOperator, aslinearoperator
from treadle.optim.linear._preconditioners import preconditioner
from treadle.optim.linear._prepared import KrylovSolve
from treadle.optim.linear._state import BreakdownError, LinearSolverState

__all__ = [
    "CG",
    "CR",
    "FSAI",
    "GMRES",
    "BiCGSTAB",
    "BreakdownError",
    "KrylovSolve",
    "LinearOperator",
    "LinearSolverState",
    "MultiRHSOperator",
    "aslinearoperator",
    "bicgstab",
    "cg",
    "cr",
    "gmres",
    "preconditioner",
]
