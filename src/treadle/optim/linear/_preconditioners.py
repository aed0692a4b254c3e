"""Jacobi preconditioners, by scalars and by blocks. What cannot be inverted is left as it is."""

from __future__ import annotations

from typing import Any

import treadle as wp
from treadle import float64 as f64
from treadle.optim.linear._fsai import FSAI
from treadle.optim.linear._operators import LinearOperator, aslinearoperator, square_size
from treadle.optim.linear._vectors import EPSILONS
from treadle.sparse import BsrMatrix, bsr_diag, bsr_get_diag
from treadle.sparse import _arrays as arrays
from treadle.sparse._arrays import off_tape
from treadle.sparse._matrix import ScaledMatrix

wp.set_module_options({"enable_backward": False})

_BLOCK_KINDS = ("block_jacobi_direct", "block_jacobi_sequential", "block_jacobi_tile")
_KINDS = ("diag", "diag_abs", *_BLOCK_KINDS, "fsai", "id")


@wp.kernel
def _invert_diagonals(blocks: wp.array3d[Any], takes_abs: bool, inverses: wp.array2d[Any]) -> None:
    block, i = wp.tid()
    entry = f64(blocks[block, i, i])
    inverse = inverses.dtype(f64(1) / wp.where(takes_abs, wp.abs(entry), entry))
    inverses[block, i] = wp.where(wp.isinf(inverse), inverses.dtype(1), inverse)


@wp.func
def _load(block: wp.array2d[Any], needs_spd: bool, noise: f64, work: wp.array2d[f64]) -> bool:
    """The block beside an identity, with each row scaled to a diagonal or a largest entry of 1."""
    size, is_good = block.shape[0], bool(True)
    for i in range(size):
        scale = f64(block[i, i])
        for j in range(size):
            entry = f64(block[i, j])
            if needs_spd:
                allowed = wp.sqrt(noise * f64(block[i, i]) * f64(block[j, j]))
                is_good = is_good and wp.abs(entry - f64(block[j, i])) <= allowed
            else:
                scale = wp.max(wp.abs(scale), wp.abs(entry))
        is_good = is_good and scale > f64(0)
        for j in range(size):
            work[i, j], work[i, size + j] = f64(block[i, j]) / scale, f64(i == j) / scale
    return is_good


@wp.func
def _eliminate(work: wp.array2d[f64], needs_spd: bool, noise: f64) -> bool:
    """Gauss-Jordan. Without an exchange of rows, the pivots are positive just if the block is positive definite."""
    size = work.shape[0]
    for k in range(size):
        best = k
        for i in range(k + 1, wp.where(needs_spd, 0, size)):
            best = wp.where(wp.abs(work[i, k]) > wp.abs(work[best, k]), i, best)
        pivot = work[best, k]
        if not wp.where(needs_spd, pivot, wp.abs(pivot)) > noise:
            return False
        for j in range(k, 2 * size):
            chosen = work[best, j]
            work[best, j] = work[k, j]
            work[k, j] = chosen / pivot
        for i in range(size):
            factor = wp.where(i == k, f64(0), work[i, k])
            for j in range(k, 2 * size):
                work[i, j] = work[i, j] - factor * work[k, j]
    return True


@wp.kernel(module="unique", module_options={"cpu_vectorize": False}, enable_backward=False)
def _invert_blocks(needs_spd: bool, noise: f64, work: wp.array3d[f64], blocks: wp.array3d[Any]) -> None:
    block, own, size = blocks[wp.tid()], work[wp.tid()], blocks.shape[1]
    is_good = _load(block, needs_spd, noise, own) and _eliminate(own, needs_spd, noise)
    for i in range(size):
        for j in range(size):
            is_good = is_good and wp.isfinite(blocks.dtype(own[i, size + j]))
    for i in range(size):
        for j in range(size):
            block[i, j] = blocks.dtype(wp.where(is_good, own[i, size + j], f64(i == j)))


def _diagonal_blocks(A: Any) -> wp.array:
    """In three dimensions. Their own diagonals make up that of the matrix."""
    if not isinstance(A, wp.array):
        if A.block_shape[0] != A.block_shape[1]:
            raise ValueError(f"a Jacobi preconditioner needs square blocks, got the shape {A.block_shape}")
        return arrays.as_blocks(bsr_get_diag(A))
    if A.ndim == 2:
        return A.contiguous().reshape((1, *A.shape))
    return arrays.as_scalars(A.contiguous()).reshape((arrays.scalar_count(A), 1, 1))


def _jacobi(A: Any, takes_abs: bool) -> LinearOperator:
    blocks = _diagonal_blocks(A)
    inverses = wp.empty(blocks.shape[:2], dtype=blocks.dtype, device=blocks.device)
    wp.launch(_invert_diagonals, inverses.shape, [blocks, takes_abs, inverses], device=blocks.device)
    if isinstance(A, wp.array) or A.block_size == 1:
        return aslinearoperator(inverses.flatten())
    return aslinearoperator(inverses.view(wp.types.vector(A.block_shape[0], blocks.dtype)))


def _block_jacobi(A: BsrMatrix, needs_spd: bool) -> LinearOperator:
    blocks = _diagonal_blocks(A)
    count, size, _ = blocks.shape
    noise = 4 * EPSILONS[blocks.dtype] + 4 * size * EPSILONS[f64]
    work = wp.empty((count, size, 2 * size), dtype=f64, device=A.device)
    wp.launch(_invert_blocks, count, [needs_spd, noise, work, blocks], device=A.device)
    blocks.requires_grad = False
    return aslinearoperator(bsr_diag(blocks.view(A.dtype)))


def preconditioner(A: Any, ptype: str = "diag") -> LinearOperator | None:
    """An operator that is near the inverse of `A` as it is now.

    "diag" inverts the diagonal, and "diag_abs" its magnitudes. "block_jacobi_direct" inverts the diagonal's blocks;
    "block_jacobi_sequential" and "block_jacobi_tile" do so if they are symmetric and positive definite. "fsai" is
    `FSAI` with its defaults, and "id" gives None.
    """
    arrays.require_choice("ptype", ptype, _KINDS)
    if ptype in ("id", "fsai"):
        return FSAI(A) if ptype == "fsai" else None
    is_sparse = isinstance(A, BsrMatrix | ScaledMatrix)
    if ptype in _BLOCK_KINDS and not is_sparse:
        raise ValueError(f"'{ptype}' needs a BsrMatrix, got {type(A).__name__}")
    if not is_sparse and not isinstance(A, wp.array):
        raise ValueError(f"'{ptype}' needs the entries of a BsrMatrix or a wp.array, got {type(A).__name__}")
    operator = aslinearoperator(A)
    square_size("A", operator)
    if operator.scalar_type not in ((wp.float32, wp.float64) if ptype == "block_jacobi_tile" else EPSILONS):
        raise ValueError(f"'{ptype}' cannot take a matrix of {arrays.type_name(operator.scalar_type)}")
    with off_tape():
        if ptype in _BLOCK_KINDS and A.block_size > 1:
            return _block_jacobi(A, needs_spd=ptype != "block_jacobi_direct")
        return _jacobi(A, takes_abs=ptype == "diag_abs")
