"""Matrices as functions that multiply a vector."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import treadle as wp
from treadle.optim.linear._diagonals import Diagonals, by_diagonals
from treadle.sparse import BsrMatrix
from treadle.sparse import _arrays as arrays
from treadle.sparse._creation import ramp
from treadle.sparse._matrix import ScaledMatrix, split_scale
from treadle.sparse._validation import checked_pattern
from treadle.sparse._vector_products import ALGORITHMS, check_vectors, multiply, summed_in

Product = Callable[[wp.array, wp.array, wp.array, float, float, int], None]
"""Takes `x`, `y`, `z`, `alpha`, `beta`, and how many vectors each of those flat arrays of scalars holds."""


class LinearOperator:
    """A matrix that is known by `matvec(x, y, z, alpha, beta)`, which sets `z = alpha * A @ x + beta * y`.

    `batch_offsets` cuts the scalars of a vector into independent systems, and leaves out those past its last element.
    `max_batch_length` bounds their lengths.
    """

    def __init__(
        self,
        shape: tuple[int, int],
        dtype: type,
        device: wp.DeviceLike,
        matvec: Callable[..., Any],
        batch_offsets: wp.array | None = None,
        max_batch_length: int | None = None,
    ) -> None:
        self._shape, self._dtype, self._device = shape, arrays.as_dtype(dtype), wp.get_device(device)
        if batch_offsets is not None:
            arrays.require_indices("batch_offsets", batch_offsets, self._device)
            if not batch_offsets.size:
                raise ValueError("'batch_offsets' needs one element more than there are systems")
        if max_batch_length is not None:
            if batch_offsets is None:
                raise ValueError("'max_batch_length' has no meaning without 'batch_offsets'")
            max_batch_length = arrays.checked_count("max_batch_length", max_batch_length)
        self._matvec, self._batch_offsets, self._max_batch_length = matvec, batch_offsets, max_batch_length

    @property
    def shape(self) -> tuple[int, int]:
        """For a diagonal, that of its array."""
        return self._shape

    @property
    def dtype(self) -> Any:
        """The type of the matrix's elements, which may be blocks."""
        return self._dtype

    @property
    def scalar_type(self) -> Any:
        """The type of the numbers in `dtype`."""
        return arrays.scalar_of(self._dtype)

    @property
    def device(self) -> wp.Device:
        """Where its vectors must lie."""
        return self._device

    @property
    def matvec(self) -> Callable[..., Any]:
        """The function that sets `z = alpha * A @ x + beta * y`."""
        return self._matvec

    @property
    def batch_offsets(self) -> wp.array | None:
        """Where each independent system begins, and the last one ends; None for one system."""
        return self._batch_offsets

    @property
    def batch_count(self) -> int:
        """The number of independent systems."""
        return 1 if self._batch_offsets is None else self._batch_offsets.size - 1

    @property
    def max_batch_length(self) -> int | None:
        """The bound on a system's scalars, if one was given."""
        return self._max_batch_length


def _apply(
    product: Product, shape: tuple[int, int], scalar: Any, device: wp.Device, count: int,
    x: wp.array, y: wp.array, z: wp.array, alpha: float = 1.0, beta: float = 0.0,
) -> None:  # fmt: skip
    y = z if beta == 0 else y
    for name, vectors, length in (("x", x, shape[1]), ("y", y, shape[0]), ("z", z, shape[0])):
        check_vectors(name, vectors, scalar, device, count * length)
    x = wp.clone(x) if arrays.may_overlap(x, z) else x.contiguous()
    target = z.contiguous()
    y = target if y is z else wp.clone(y) if arrays.is_shifted(y, z) else y.contiguous()
    product(arrays.as_scalars(x), arrays.as_scalars(y), arrays.as_scalars(target), float(alpha), float(beta), count)
    if target is not z:
        wp.copy(z, target)


class KnownOperator(LinearOperator):
    """One of this package's own, which checks its vectors, lets them overlap, and can take several at once."""

    _is_own = True

    def __init__(
        self,
        shape: Any,
        dtype: Any,
        device: wp.Device,
        product: Product,
        batch_offsets: wp.array | None = None,
        max_batch_length: int | None = None,
        matrix: Any = None,
    ) -> None:
        self._product, self._matrix = product, matrix  # The matrix, if there is one, can be transposed.
        matvec = functools.partial(_apply, product, _in_scalars(shape, dtype), arrays.scalar_of(dtype), device, 1)
        super().__init__(shape, dtype, device, matvec, batch_offsets, max_batch_length)

    def _trusted_product(self) -> Product:
        """Checks a sparse matrix now, and no more in each product. Nothing may change it while that is in use."""
        if not isinstance(self._matrix, BsrMatrix | ScaledMatrix):
            return self._product
        matrix, scale = split_scale("A", self._matrix)
        pattern = checked_pattern("A", matrix, False, wp.zeros(1, dtype=int, device=self.device))
        if (diagonals := by_diagonals(matrix, pattern)) is not None:
            return functools.partial(_product_by_diagonals, diagonals, scale)
        return functools.partial(_sparse_product, self._matrix, is_trusted=True)


def _in_scalars(shape: Any, dtype: Any) -> tuple[int, int]:
    return tuple(shape) if len(shape) == 2 else (shape[0] * wp.types.type_size(dtype),) * 2


def is_own(operator: LinearOperator | None) -> bool:
    """Whether it calls no function of the user's."""
    return operator is None or (isinstance(operator, KnownOperator) and operator._is_own)


def diagonal_of(operator: LinearOperator | None) -> wp.array | None:
    """Its scalars, if it was made from a contiguous diagonal."""
    matrix = operator._matrix if isinstance(operator, KnownOperator) else None
    is_diagonal = isinstance(matrix, wp.array) and matrix.ndim == 1 and matrix.is_contiguous
    return arrays.as_scalars(matrix) if is_diagonal else None  # type: ignore[arg-type]


def scalar_shape(operator: LinearOperator) -> tuple[int, int]:
    return _in_scalars(operator.shape, operator.dtype)


@wp.kernel
def _dense_product(
    A: wp.array2d[Any], alpha: Any, x: wp.array2d[Any], beta: Any, y: wp.array2d[Any], z: wp.array2d[Any]
) -> None:
    vector, row = wp.tid()
    total = wp.float64(0)  # A row is long.
    if alpha != type(alpha)(0):
        for column in range(A.shape[1]):
            total += wp.float64(A[row, column]) * wp.float64(x[vector, column])
    total *= wp.float64(alpha)
    if beta != type(beta)(0):
        total += wp.float64(beta) * wp.float64(y[vector, row])
    z[vector, row] = z.dtype(total)


@wp.kernel
def _diagonal_product(
    A: wp.array[Any], alpha: Any, x: wp.array2d[Any], beta: Any, y: wp.array2d[Any], z: wp.array2d[Any]
) -> None:
    vector, row = wp.tid()
    total = zero = type(alpha)(0)
    if alpha != zero:
        total = alpha * type(alpha)(A[row]) * type(alpha)(x[vector, row])
    if beta != zero:
        total += beta * type(alpha)(y[vector, row])
    z[vector, row] = z.dtype(total)


def _array_product(A: wp.array, x: wp.array, y: wp.array, z: wp.array, alpha: float, beta: float, count: int) -> None:
    A = A if wp.types.type_is_scalar(A.dtype) else arrays.as_scalars(A.contiguous())
    kernel, dim, scalar = _dense_product if A.ndim == 2 else _diagonal_product, (count, A.shape[0]), summed_in(A.dtype)
    inputs = [A, scalar(alpha), x.reshape((count, A.shape[-1])), scalar(beta), y.reshape(dim)]
    wp.launch(kernel, dim, inputs, [z.reshape(dim)], device=A.device)


def _sparse_product(
    A: Any, x: wp.array, y: wp.array, z: wp.array, alpha: float, beta: float, count: int, is_trusted: bool = False
) -> None:
    matrix, scale = split_scale("A", A)
    multiply(matrix, x, y, z, scale * alpha, beta, count, is_trusted)


def _product_by_diagonals(
    A: Diagonals, scale: float, x: wp.array, y: wp.array, z: wp.array, alpha: float, beta: float, count: int
) -> None:
    assert beta == 0, "solvers add no vector to a product"
    A.multiply(scale * alpha, x, z, count)


def aslinearoperator(
    A: Any, batch_offsets: wp.array | None = None, max_batch_length: int | None = None
) -> LinearOperator:
    """From a sparse matrix, a dense array, or an array that is a diagonal. None and an operator stay as they are."""
    if A is None or isinstance(A, LinearOperator):
        return A  # type: ignore[return-value]
    product: Product
    if isinstance(A, BsrMatrix | ScaledMatrix):
        product = functools.partial(_sparse_product, A)
    elif not isinstance(A, wp.array):
        raise TypeError(f"expected a BsrMatrix, a wp.array or a LinearOperator, got {type(A).__name__}")
    elif (A.ndim <= 2 and wp.types.type_is_scalar(A.dtype)) or (A.ndim == 1 and wp.types.type_is_vector(A.dtype)):
        product = functools.partial(_array_product, A)
    else:
        raise ValueError(f"an array of {arrays.type_name(A.dtype)} in the shape {A.shape} is no matrix or diagonal")
    return KnownOperator(A.shape, A.dtype, A.device, product, batch_offsets, max_batch_length, A)


def transposed(operator: LinearOperator) -> Any:
    """A transposed copy of its matrix. None for a function, whose transpose is not known."""
    matrix = getattr(operator, "_matrix", None)
    if isinstance(matrix, wp.array):
        return wp.clone(matrix, requires_grad=False).transpose()
    return None if matrix is None else matrix.transpose()


class StreamOrder:
    """Makes work that shares scratch memory wait for the stream that used it last."""

    def __init__(self, device: wp.Device) -> None:
        self._device = device
        self._last: wp.Stream | None = None
        self.join()

    def join(self) -> None:
        if self._device.is_cpu or (stream := wp.get_stream(self._device)).is_capturing:
            return
        if self._last is not None and self._last is not stream and not self._last.is_capturing:
            stream.wait_stream(self._last)
        self._last = stream


def _one_by_one(
    single: LinearOperator, x: wp.array, y: wp.array, z: wp.array, alpha: float, beta: float, count: int
) -> None:
    shape: tuple[int, ...] = count, scalar_shape(single)[0]
    if wp.types.type_is_scalar(single.dtype):
        x, y, z = (each.reshape(shape) for each in (x, y, z))
    else:  # Its function is given elements that suit its blocks.
        vector = wp.types.vector(length := single.dtype._shape_[0], single.scalar_type)
        x, y, z = (arrays.as_elements(each, vector, (count, shape[1] // length)) for each in (x, y, z))
    for k in range(count):
        single.matvec(x[k], y[k], z[k], alpha, beta)


def _repeated(
    product: Product, nrhs: int, x: wp.array, y: wp.array, z: wp.array, alpha: float, beta: float, count: int
) -> None:
    product(x, y, z, alpha, beta, count * nrhs)


def square_size(name: str, operator: LinearOperator) -> int:
    height, width = scalar_shape(operator)
    if height != width:
        raise ValueError(f"'{name}' must be square, got the shape {operator.shape}")
    return height


class MultiRHSOperator(KnownOperator):
    """One square matrix, applied to each of `nrhs` vectors that follow each other in one array."""

    def __init__(self, A: Any, nrhs: int, algorithm: str = "auto") -> None:
        arrays.require_choice("algorithm", algorithm, ALGORITHMS)
        self.source, self.single, self.nrhs = A, aslinearoperator(A), arrays.checked_count("nrhs", nrhs, least=1)
        if self.single is None or self.single.batch_offsets is not None:
            raise ValueError("'A' must be one system, without batch_offsets")
        self.n, self.sparse = square_size("A", self.single), isinstance(A, BsrMatrix | ScaledMatrix)
        if not self.sparse and algorithm in ("rows", "columns"):
            raise ValueError(f"algorithm='{algorithm}' needs a sparse matrix")
        self.algorithm = algorithm if algorithm != "auto" else "rows" if self.sparse and self.nrhs > 1 else "loop"
        size, device = self.n * self.nrhs, self.single.device
        arrays.require_indexable(size, "the vectors")
        product = getattr(self.single, "_product", None) or functools.partial(_one_by_one, self.single)
        self._is_own = is_own(self.single)
        batches = ramp(self.nrhs + 1, self.n, self.nrhs, device), self.n
        product = functools.partial(_repeated, product, self.nrhs)
        super().__init__((size, size), self.single.scalar_type, device, product, *batches)

    def _trusted_product(self) -> Product:
        assert isinstance(self.single, KnownOperator)
        return functools.partial(_repeated, self.single._trusted_product(), self.nrhs)

    def with_nrhs(self, nrhs: int) -> MultiRHSOperator:
        """The same for fewer vectors."""
        return MultiRHSOperator(self.source, arrays.checked_count("nrhs", nrhs, 1, self.nrhs), self.algorithm)
