"""Matrices of SciPy and PyTorch. Their CSR and BSR forms have the same three arrays, which can be shared."""

from __future__ import annotations

from typing import Any

import numpy as np

import treadle as wp
from treadle.sparse import _arrays as arrays
from treadle.sparse._copies import bsr_compress, bsr_copy
from treadle.sparse._matrix import BsrMatrix, from_arrays, split_scale


def _is_canonical(nrow: int, ncol: int, offsets: Any, columns: Any) -> bool:
    """Whether the columns of each row rise. Raises for a bad index. Takes arrays of NumPy or PyTorch."""
    arrays.require_indexable(max(len(columns), nrow + 1, ncol), "the matrix")
    if len(offsets) != nrow + 1 or offsets[0] != 0 or offsets[-1] > len(columns) or (offsets[1:] < offsets[:-1]).any():
        raise ValueError("the offsets of the rows must rise from 0 to at most the number of blocks")
    columns = columns[: int(offsets[-1])]
    if len(columns) and not 0 <= columns.min() <= columns.max() < ncol:
        raise IndexError(f"the columns reach from {int(columns.min())} to {int(columns.max())}, but there are {ncol}")
    falls = columns[1:] <= columns[:-1]
    falls[offsets[(offsets > 0) & (offsets < len(columns))] - 1] = False
    return not falls.any()


def _finished(matrix: BsrMatrix, is_canonical: bool, copy: bool | None) -> BsrMatrix:
    """Callers ask for a copy if only some arrays are shared, since a new pattern would then scramble the source."""
    if not is_canonical and copy is False:
        raise ValueError("copy=False needs rows whose columns rise, without duplicates")
    if not is_canonical:
        matrix = bsr_compress(bsr_copy(matrix), prune_numerical_zeros=False)
    elif copy:
        matrix = bsr_copy(matrix)
    matrix.nnz_sync()
    return matrix


def _compact(A: Any, copy: bool | None) -> BsrMatrix:
    """With an exact `nnz`."""
    matrix, scale = split_scale("A", A)
    must_copy = scale != 1 or matrix.row_counts is not None
    if must_copy and copy is False:
        raise ValueError("copy=False needs a compact matrix without a factor")
    matrix = bsr_copy(A) if must_copy or copy else matrix
    matrix.nnz_sync()
    return matrix


def from_scipy(matrix: Any, device: wp.DeviceLike = None, copy: bool | None = None) -> BsrMatrix:
    """From a sparse array or matrix of SciPy. `copy=None` shares its arrays if it can, and False raises if not."""
    import scipy.sparse

    if not scipy.sparse.issparse(matrix) or matrix.ndim != 2:
        raise TypeError(f"expected a SciPy sparse array of two dimensions, got {type(matrix).__name__}")
    source, device = matrix if matrix.format in ("csr", "bsr") else matrix.tocsr(), wp.get_device(device)
    height, width = getattr(source, "blocksize", (1, 1))
    nrow, ncol = source.shape[0] // height, source.shape[1] // width
    is_canonical = _is_canonical(nrow, ncol, source.indptr, source.indices)
    dtype = arrays.block_type_of((height, width), wp.dtype_from_numpy(source.dtype))
    given = source.indptr, source.indices, source.data.reshape(-1) if height == width == 1 else source.data
    kinds = np.int32, np.int32, source.dtype
    parts = [np.require(data, kind, ["C", "A", "W"]) for data, kind in zip(given, kinds, strict=True)]
    is_shared = device.is_cpu and source is matrix and all(a is b for a, b in zip(given, parts, strict=True))
    if copy is False and not is_shared:
        raise ValueError("copy=False needs a writable, contiguous CSR or BSR matrix with int32 indices, and the CPU")
    offsets, columns, values = (
        wp.array(data, dtype=kind, device=device, copy=not (device.is_cpu and data.size))
        for data, kind in zip(parts, (int, int, dtype), strict=True)
    )
    must_copy = device.is_cpu and not is_shared
    return _finished(from_arrays(nrow, ncol, offsets, columns, values), is_canonical, must_copy or copy)


def to_scipy(A: Any, copy: bool | None = None) -> Any:
    """A `csr_array`, or for larger blocks a `bsr_array`. `copy` is as for `from_scipy`.

    SciPy has no floats of 16 bits, so those become float32.
    """
    import scipy.sparse

    if split_scale("A", A)[0].scalar_type in (wp.float16, wp.bfloat16):
        if copy is False:
            raise ValueError("copy=False needs a scalar type that SciPy has, and it has no floats of 16 bits")
        A = bsr_copy(A, wp.float32)
    A = _compact(A, copy)
    if copy is False and not A.device.is_cpu:
        raise ValueError(f"copy=False needs a matrix on the CPU, but it is on '{A.device}'")
    values = A.scalar_values[: A.nnz].numpy()
    pattern = A.columns[: A.nnz].numpy(), A.offsets[: A.nrow + 1].numpy()
    if A.block_size == 1:
        return scipy.sparse.csr_array((values.reshape(-1), *pattern), shape=A.shape)
    return scipy.sparse.bsr_array((values, *pattern), shape=A.shape)


def from_torch(tensor: Any, copy: bool | None = None) -> BsrMatrix:
    """From a sparse tensor of two dimensions, on its device and without its gradient. `copy` is as for `from_scipy`."""
    import torch

    if not isinstance(tensor, torch.Tensor) or tensor.layout == torch.strided or tensor.ndim != 2 or tensor.dense_dim():
        raise TypeError(f"expected a sparse tensor of two dimensions, got {type(tensor).__name__}")
    source, is_compressed = tensor.detach(), tensor.layout in (torch.sparse_csr, torch.sparse_bsr)
    source = source if is_compressed else source.to_sparse_coo().coalesce().to_sparse_csr()
    given = source.crow_indices(), source.col_indices(), source.values()
    height, width = given[2].shape[1:] or (1, 1)
    nrow, ncol = source.shape[0] // height, source.shape[1] // width
    is_canonical = _is_canonical(nrow, ncol, *given[:2])
    is_shared = is_compressed and given[0].dtype == torch.int32 and all(part.is_contiguous() for part in given)
    if copy is False and not is_shared:
        raise ValueError("copy=False needs a CSR or BSR tensor with int32 indices and contiguous values")
    offsets, columns = (wp.from_torch(part.to(torch.int32).contiguous()) for part in given[:2])
    dtype = arrays.block_type_of((height, width), wp.dtype_from_torch(source.dtype))
    values = wp.from_torch((given[2].reshape(-1) if height == width == 1 else given[2]).contiguous(), dtype=dtype)
    return _finished(from_arrays(nrow, ncol, offsets, columns, values), is_canonical, not is_shared or copy)


def to_torch(A: Any, copy: bool | None = None) -> Any:
    """A CSR tensor, or for larger blocks a BSR one, without a gradient. `copy` is as for `from_scipy`."""
    import torch

    A = _compact(A, copy)
    values = arrays.as_scalars(A.values) if A.block_size == 1 else A.scalar_values
    parts = [wp.to_torch(part, requires_grad=False) for part in (A.offsets[: A.nrow + 1], A.columns, values)]
    make = torch.sparse_csr_tensor if A.block_size == 1 else torch.sparse_bsr_tensor
    return make(parts[0], parts[1][: A.nnz], parts[2][: A.nnz], size=A.shape, check_invariants=False)
