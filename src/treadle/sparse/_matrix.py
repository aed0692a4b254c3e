"""The matrix, which is a struct that kernels can take, and its operators."""

from __future__ import annotations

import functools
from typing import TYPE_CHECKING, Any, Generic, TypeVar

import treadle as wp
from treadle.sparse import _arrays as arrays
from treadle.sparse._rows import list_rows

BSR_STATUS_SUCCESS = 0
"""What `BsrMatrix.status_sync` gives if no operation has failed."""
BSR_STATUS_ROW_CAPACITY_EXCEEDED = 1
"""What `BsrMatrix.status_sync` gives once a result has not fitted the rows of a padded matrix."""

BlockType = TypeVar("BlockType")


class _Operand:
    """The operators that leave their operands as they are."""

    __array_ufunc__ = None  # So that a NumPy scalar on the left defers to `__rmul__`.

    def __add__(self, y: Any) -> Any:
        return wp.sparse.bsr_axpy(y, wp.sparse.bsr_copy(self)) if isinstance(y, _Operand) else NotImplemented

    def __sub__(self, y: Any) -> Any:
        return self + -y if isinstance(y, _Operand) else NotImplemented

    def __mul__(self, y: Any) -> Any:
        if not arrays.is_number(y):
            return NotImplemented
        matrix, scale = split_scale("x", self)
        return ScaledMatrix(matrix, scale * arrays.as_number("y", y))

    __rmul__ = __mul__

    def __truediv__(self, y: Any) -> Any:
        return self * (1.0 / float(y)) if arrays.is_number(y) else NotImplemented

    def __neg__(self) -> ScaledMatrix:
        return self * -1

    def __matmul__(self, y: Any) -> Any:
        if isinstance(y, _Operand):
            return wp.sparse.bsr_mm(self, y)
        return wp.sparse.bsr_mv(self, y) if isinstance(y, wp.array) else NotImplemented

    def __rmatmul__(self, x: Any) -> Any:
        return wp.sparse.bsr_mv(self, x, transpose=True) if isinstance(x, wp.array) else NotImplemented


class BsrMatrix(_Operand, Generic[BlockType]):
    """`nrow` by `ncol` blocks. Make one with `bsr_zeros` or its kin.

    The blocks of row `r` lie in `columns` and `values` from `offsets[r]`, by rising column. They reach to
    `offsets[r + 1]` in a compact matrix, and number `row_counts[r]` in a padded one. `nnz` is an upper bound on
    `offsets[nrow]` that the host knows.
    """

    if TYPE_CHECKING:  # The struct of `bsr_matrix_t` declares them.
        nrow: int
        ncol: int
        nnz: int
        offsets: wp.array
        row_counts: wp.array | None
        columns: wp.array
        values: wp.array

    @property
    def dtype(self) -> Any:
        """The type of a block."""
        return self.values.dtype

    @property
    def scalar_type(self) -> Any:
        """The type of a block's entries."""
        return arrays.scalar_of(self.values.dtype)

    @property
    def block_shape(self) -> tuple[int, int]:
        """The rows and columns of a block."""
        return arrays.block_shape_of(self.values.dtype)

    @property
    def block_size(self) -> int:
        """The scalars in a block."""
        return wp.types.type_size(self.values.dtype)

    @property
    def shape(self) -> tuple[int, int]:
        """In scalars."""
        height, width = self.block_shape
        return self.nrow * height, self.ncol * width

    @property
    def device(self) -> wp.Device:
        """Where its arrays lie."""
        return self.values.device

    @property
    def requires_grad(self) -> bool:
        """Whether `values` has a gradient."""
        return self.values.requires_grad

    @property
    def scalar_values(self) -> wp.array:
        """A view of `values` with three dimensions: block, row and column."""
        return arrays.as_blocks(self.values)

    @functools.cached_property
    def _status(self) -> wp.array:
        return wp.zeros(1, dtype=int, device=self.device)

    def _read(self, source: wp.array, index: int, caller: str) -> int:
        if self.device.is_capturing and self.device.is_cuda:
            raise RuntimeError(f"{caller} reads from the GPU, which cannot be done while a graph is captured")
        try:
            return int(source[index : index + 1].numpy()[0])
        except RuntimeError as error:
            if not self.device.is_capturing:
                raise
            raise NotImplementedError(
                f"{caller} needs captured work that has not run; call it after a replay"
            ) from error

    def nnz_sync(self) -> int:
        """Wait for the device, and make `nnz` exact. In a padded matrix it includes the padding."""
        self.nnz = self._read(self.offsets, self.nrow, "nnz_sync()")
        return self.nnz

    def mean_row_count_sync(self) -> float:
        """Wait for the device, and give the mean number of blocks in a row."""
        if not self.nrow:
            return 0.0
        if self.row_counts is None:
            return self.nnz_sync() / self.nrow
        totals = arrays.indices(self.nrow, self.device)
        wp.utils.array_scan(self.row_counts[: self.nrow], totals)
        return self._read(totals, self.nrow - 1, "mean_row_count_sync()") / self.nrow

    def status_sync(self) -> int:
        """Wait for the device, and tell whether a padded row has overflowed since `clear_status`."""
        if self.device.is_capturing:
            raise NotImplementedError("status_sync() cannot be captured; call it after a replay")
        return self._read(self._status, 0, "status_sync()")

    def status_message(self) -> str:
        """`status_sync` in words."""
        return "success" if self.status_sync() == BSR_STATUS_SUCCESS else "row capacity exceeded"

    def clear_status(self) -> None:
        """Forget that a padded row has overflowed."""
        self._status.zero_()

    def notify_nnz_changed(self, nnz: int | None = None, nnz_capacity: int | None = None) -> None:
        """Set `nnz` after a change of `offsets`, and make room for that many blocks, or for `nnz_capacity`.

        With neither argument the number is read from `offsets`.
        """
        capacity = 0 if nnz_capacity is None else arrays.checked_count("nnz_capacity", nnz_capacity)
        if nnz is None:
            nnz = self.nnz_sync() if nnz_capacity is None else capacity
        nnz = arrays.checked_count("nnz", nnz)
        reserve(self, max(nnz, capacity))
        self.nnz = nnz

    def uncompress_rows(self, out: wp.array | None = None) -> wp.array:
        """The row of each of the first `nnz` places of `values`, or -1 where it holds no block."""
        if out is None:
            out = arrays.indices(self.nnz, self.device)
        arrays.require_indices("out", out, self.device)
        if out.size < self.nnz:
            raise ValueError(f"'out' needs room for {self.nnz} rows, got {out.size}")
        if self.nnz:
            out[: self.nnz].fill_(-1)
            arrays.launch_untaped(list_rows, self.nrow, [self.offsets, self.row_counts, out], self.device)
        return out

    def transpose(self) -> BsrMatrix:
        """A transposed copy."""
        return wp.sparse.bsr_transposed(self)

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        fields = {name: getattr(self, name) for name in bsr_matrix_t(self.dtype).vars}
        return wp.sparse.bsr_zeros, (0, 0, self.dtype, "cpu"), fields

    def __iadd__(self, y: Any) -> BsrMatrix:
        return wp.sparse.bsr_axpy(y, self)

    def __isub__(self, y: Any) -> BsrMatrix:
        return wp.sparse.bsr_axpy(y, self, alpha=-1)

    def __imul__(self, y: Any) -> BsrMatrix:
        return wp.sparse.bsr_scale(self, y)

    def __itruediv__(self, y: Any) -> BsrMatrix:
        return wp.sparse.bsr_scale(self, 1.0 / arrays.as_number("y", y))

    def __imatmul__(self, y: Any) -> BsrMatrix:
        return wp.sparse.bsr_mm(self, y, self)


class ScaledMatrix(_Operand):
    """`scale * mat`, not yet computed. Operations fold the factor into their own work."""

    _SHARED = frozenset(
        "nrow ncol nnz offsets row_counts columns dtype scalar_type block_shape block_size shape device "
        "requires_grad".split()
    )

    def __init__(self, mat: BsrMatrix, scale: float) -> None:
        self.mat, self.scale = mat, scale

    def __getattr__(self, name: str) -> Any:
        if name not in self._SHARED:
            raise AttributeError(f"a scaled matrix has no '{name}'; its eval() gives a BsrMatrix")
        return getattr(self.mat, name)

    def eval(self) -> BsrMatrix:
        return wp.sparse.bsr_copy(self)

    def transpose(self) -> ScaledMatrix:
        return ScaledMatrix(self.mat.transpose(), self.scale)


def bsr_matrix_t(dtype: Any) -> Any:
    """The struct type of matrices with such blocks, for the parameters of kernels."""
    dtype = arrays.as_dtype(dtype)
    if not (wp.types.type_is_matrix(dtype) or wp.types.type_is_scalar(dtype)) or arrays.scalar_of(dtype) is wp.bool:
        raise ValueError(f"a block is a number or a matrix, got {arrays.type_name(dtype)}")
    return _struct_of(dtype)


@functools.cache
def _struct_of(dtype: Any) -> Any:
    fields: dict[str, Any] = dict.fromkeys(("nrow", "ncol", "nnz"), int)
    fields |= dict.fromkeys(("offsets", "row_counts", "columns"), wp.array[int]) | {"values": wp.array[dtype]}
    name = "BsrMatrix_{}_{}_{}".format(arrays.scalar_of(dtype).__name__, *arrays.block_shape_of(dtype))
    members = {"__annotations__": fields, "__module__": "treadle.sparse"}
    return wp.struct(type(name, (BsrMatrix,), members))


def from_arrays(nrow: int, ncol: int, offsets: wp.array, columns: wp.array, values: wp.array) -> BsrMatrix:
    """A compact matrix that shares them."""
    return bsr_matrix_t(values.dtype)(nrow, ncol, values.size, offsets, None, columns, values)


def with_values(pattern: BsrMatrix, values: wp.array) -> BsrMatrix:
    """A matrix that shares the pattern of another."""
    layout = pattern.offsets, pattern.row_counts, pattern.columns
    return bsr_matrix_t(values.dtype)(pattern.nrow, pattern.ncol, pattern.nnz, *layout, values)


def pattern_of(matrix: BsrMatrix) -> tuple[wp.array, wp.array | None, wp.array]:
    """The arguments by which kernels walk along its rows."""
    return matrix.offsets, matrix.row_counts, matrix.columns


def reserve(matrix: BsrMatrix, capacity: int) -> None:
    """Make room for this many blocks, and keep those that are there."""
    for name in ("columns", "values"):
        if (old := getattr(matrix, name)).size < capacity:
            new = wp.zeros(capacity, dtype=old.dtype, device=old.device, requires_grad=old.requires_grad)
            if old.size:
                wp.copy(new, old, count=old.size)
            setattr(matrix, name, new)


def require_matrix(name: str, value: Any) -> None:
    if not isinstance(value, BsrMatrix):
        hint = "; its eval() gives one" if isinstance(value, ScaledMatrix) else ""
        raise TypeError(f"'{name}' must be a BsrMatrix, got {type(value).__name__}{hint}")


def split_scale(name: str, operand: Any) -> tuple[BsrMatrix, float]:
    """The matrix of an operand, and its factor."""
    matrix, scale = (operand.mat, operand.scale) if isinstance(operand, ScaledMatrix) else (operand, 1)
    require_matrix(name, matrix)
    # Programs may fill in the fields, and a GPU would not notice.
    if matrix.offsets.size <= matrix.nrow or (matrix.row_counts is not None and matrix.row_counts.size < matrix.nrow):
        raise ValueError(f"'{name}' has {matrix.nrow} rows, which is more than its offsets or row_counts describe")
    return matrix, scale


def require_same(attribute: str, **matrices: BsrMatrix) -> None:
    (first, a), *others = matrices.items()
    for name, b in others:
        if (ours := getattr(a, attribute)) != (theirs := getattr(b, attribute)):
            ours, theirs = (getattr(value, "__name__", value) for value in (ours, theirs))
            raise ValueError(f"'{first}' and '{name}' must have the same {attribute}, got {ours} and {theirs}")
