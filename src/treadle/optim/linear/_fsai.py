"""The factorised sparse approximate inverse, as a preconditioner that can be refitted inside a graph."""

from __future__ import annotations

import numbers
from typing import Any

import treadle as wp
from treadle.optim.linear._fsai_rows import (
    BAD_DIAGONALS,
    FAILED,
    LOST,
    MISMATCHED,
    TRUNCATED,
    Pattern,
    find_scales,
    kernels_for,
)
from treadle.optim.linear._operators import KnownOperator, StreamOrder
from treadle.sparse import BsrMatrix, bsr_set_transpose, bsr_transposed
from treadle.sparse import _arrays as arrays
from treadle.sparse._arrays import off_tape
from treadle.sparse._creation import ramp
from treadle.sparse._matrix import from_arrays, pattern_of
from treadle.sparse._rows import offsets_of
from treadle.sparse._vector_products import multiply

wp.set_module_options({"enable_backward": False})

_PIVOT_FLOORS = {wp.float16: 1e-3, wp.float32: 1e-6, wp.float64: 1e-12}
_LONGEST_ROW = 64
_LEAST_ROOM = 16  # Rooms are powers of two, so that few kernels are compiled.


@wp.kernel
def _compare_patterns(
    offsets: wp.array[int], columns: wp.array[int], old_offsets: wp.array[int], old_columns: wp.array[int],
    counts: wp.array[int],
) -> None:  # fmt: skip
    row = wp.tid()
    begin, end = old_offsets[row], old_offsets[row + 1]
    is_same = offsets[row] == begin and offsets[row + 1] == end
    for slot in range(begin, end):
        is_same = is_same and columns[slot] == old_columns[slot]
    if not is_same:
        counts[MISMATCHED] += 1


@wp.func
def _is_accepted(counts: wp.array[int], regularises: bool) -> bool:
    return counts[MISMATCHED] == 0 and (regularises or counts[BAD_DIAGONALS] + counts[FAILED] == 0)


@wp.kernel
def _publish(
    counts: wp.array[int],
    regularises: bool,
    supports: wp.array2d[int],
    sizes: wp.array[int],
    rows: wp.array2d[Any],
    offsets: wp.array[int],
    row_counts: wp.array[int],
    columns: wp.array[int],
    values: wp.array[Any],
) -> None:
    row, k = wp.tid()
    if k < sizes[row] and _is_accepted(counts, regularises):
        slot, column = offsets[row], supports[row, k]
        for other in range(sizes[row]):
            slot += int(supports[row, other] < column)
        columns[slot], values[slot] = column, rows[row, k]
        if k == 0 and row_counts.shape[0] > 0:
            row_counts[row] = sizes[row]


@wp.kernel
def _begin_choice(is_ready: wp.array[int], choice_counts: wp.array[int]) -> None:
    if is_ready[0] == 0:
        choice_counts[wp.tid()] = 0


@wp.kernel
def _end_choice(
    counts: wp.array[int], regularises: bool, is_ready: wp.array[int], choice_counts: wp.array[int]
) -> None:
    if is_ready[0] == 0:
        choice_counts[LOST], is_ready[0] = counts[FAILED], int(_is_accepted(counts, regularises))


def _checked_length(name: str, value: Any) -> int:
    if isinstance(value, bool) or not isinstance(value, numbers.Integral) or not 1 <= int(value) <= _LONGEST_ROW:
        raise ValueError(f"'{name}' must be an integer from 1 to {_LONGEST_ROW}, got {value!r}")
    return int(value)


class _Factors:
    """`G.T @ G`. Apart from `FSAI`, so that its `matvec` does not make a cycle that keeps the memory alive."""

    def __init__(self, G: BsrMatrix, scalar: Any) -> None:
        self.G, self.GT, self.order = G, bsr_transposed(G), StreamOrder(G.device)
        self._between = wp.empty(G.nrow, dtype=scalar, device=G.device)

    def __call__(self, x: wp.array, y: wp.array, z: wp.array, alpha: float, beta: float, count: int) -> None:
        self.order.join()
        between = self._between if count == 1 else wp.empty_like(x, requires_grad=False)
        multiply(self.G, x, between, between, float(alpha != 0), 0, count)
        multiply(self.GT, between, y, z, alpha, beta, count)


class FSAI(KnownOperator):
    """`G.T @ G`, near the inverse of a symmetric, positive definite BsrMatrix. `G` is lower triangular, of scalars.

    A row of `G` grows by `max_step_size` entries at a time, up to `max_row_size`. It stops when a step gains less than
    `kap_tolerance`, or a pivot is at most `pivot_floor`. `factor_dtype` may store a float64 factor as float32.

    `reuse_pattern` allows `update`. That raises small pivots if `regularize_refit` is set, compares the matrix's
    pattern if `validate_topology` is, and chooses the factor's pattern when it first succeeds if `defer_pattern` is.
    """

    def __init__(
        self,
        A: BsrMatrix,
        max_row_size: int = 8,
        kap_tolerance: float = 1e-3,
        pivot_floor: float | None = None,
        factor_dtype: type | None = None,
        reuse_pattern: bool = False,
        max_step_size: int = 1,
        regularize_refit: bool = False,
        validate_topology: bool = True,
        defer_pattern: bool = False,
    ) -> None:
        if not isinstance(A, BsrMatrix) or A.nrow != A.ncol or A.block_shape[0] != A.block_shape[1]:
            raise ValueError("FSAI needs a square BsrMatrix with square blocks")
        if (scalar := A.scalar_type) not in _PIVOT_FLOORS:
            raise TypeError(f"FSAI needs float16, float32 or float64, got {arrays.type_name(scalar)}")
        self.max_row_size = _checked_length("max_row_size", max_row_size)
        self.max_step_size = _checked_length("max_step_size", max_step_size)
        self._tolerance, self._floor = kap_tolerance, _PIVOT_FLOORS[scalar] if pivot_floor is None else pivot_floor
        if not 0 <= self._tolerance < 1:
            raise ValueError(f"'kap_tolerance' must be at least 0 and below 1, got {kap_tolerance}")
        if not 0 < self._floor < 1:
            raise ValueError(f"'pivot_floor' must lie between 0 and 1, got {pivot_floor}")
        self.factor_dtype = arrays.as_dtype(factor_dtype or scalar)
        if self.factor_dtype is not scalar and (scalar, self.factor_dtype) != (wp.float64, wp.float32):
            raise ValueError("'factor_dtype' must be the matrix's scalar type, or float32 for float64")
        if defer_pattern and not reuse_pattern:
            raise ValueError("'defer_pattern' needs 'reuse_pattern'")
        if reuse_pattern and A.row_counts is not None:
            raise ValueError("'reuse_pattern' needs a compact matrix, as bsr_compress or bsr_copy gives")
        if A.device.is_capturing:
            raise RuntimeError(
                "FSAI cannot be made while a graph is captured; make it before, and capture its update()"
            )
        arrays.require_indexable(A.shape[0] * self.max_row_size, "the factor")

        self.source, self._regularises, self._validates = A, bool(regularize_refit), validate_topology
        with off_tape():
            self._allocate(A)
            G = self._identity(A) if defer_pattern else self._first_factor(A)
            self._factors = _Factors(G, scalar)
            kept = (A.offsets[: A.nrow + 1], A.columns[: A.nnz_sync()]) if reuse_pattern else ()
            self._pattern = [wp.clone(each) for each in kept]
        self.G, self.GT = self._factors.G, self._factors.GT
        self.truncated_rows = None if defer_pattern else int(self._choice_counts.numpy()[TRUNCATED])
        self.pattern_ready = self._is_ready if defer_pattern else None
        self.pattern_status = self._choice_counts if defer_pattern else None
        self.update_status = self._counts if reuse_pattern else None
        if not reuse_pattern:
            del self._supports, self._rows, self._scales, self._sizes
        super().__init__(A.shape, A.dtype, A.device, self._factors)

    def _allocate(self, A: BsrMatrix) -> None:
        shape, device = (A.shape[0], self.max_row_size), A.device
        self._supports, self._sizes = wp.empty(shape, dtype=int, device=device), arrays.indices(shape[0], device)
        self._rows = wp.empty(shape, dtype=self.factor_dtype, device=device)
        self._scales = wp.empty(shape[0], dtype=wp.float64, device=device)
        self._is_ready, self._choice_counts, self._counts = (wp.zeros(n, dtype=int, device=device) for n in (1, 3, 4))

    def _identity(self, A: BsrMatrix) -> BsrMatrix:
        """With room for full rows."""
        size, width, device = A.shape[0], self.max_row_size, A.device
        columns = wp.zeros(size * width, dtype=int, device=device)
        if size:
            wp.copy(columns[::width], ramp(size, 1, size, device))
        values = wp.ones(size * width, dtype=self.factor_dtype, device=device)
        G = from_arrays(size, size, ramp(size + 1, width, size, device), columns, values)
        G.row_counts = wp.ones(size, dtype=int, device=device)
        return G

    def _first_factor(self, A: BsrMatrix) -> BsrMatrix:
        self._compute_rows(A, chooses=True, regularises=False)
        self._raise_for_failures(regularises=False)
        size, offsets = A.shape[0], offsets_of(self._sizes)
        count = int(offsets[size:].numpy()[0])
        values = wp.empty(count, dtype=self.factor_dtype, device=A.device)
        G = from_arrays(size, size, offsets, arrays.indices(count, A.device), values)
        self._publish(G)
        return G

    def _compute_rows(self, A: BsrMatrix, chooses: bool, regularises: bool) -> None:
        size, device = A.shape[0], A.device
        inputs = [Pattern(*pattern_of(A), self._scales), A.scalar_values]  # type: ignore[call-arg]
        choose, fit = kernels_for(max(_LEAST_ROOM, 1 << (self.max_row_size - 1).bit_length()))
        supports, flags = [self._supports, self._sizes], [self._is_ready, self._choice_counts]
        wp.launch(find_scales, size, [*inputs, self._counts], device=device)
        if chooses:
            wp.launch(_begin_choice, self._choice_counts.size, flags, device=device)
            settings = [self._is_ready, self.max_step_size, self._tolerance, self._floor]
            wp.launch(choose, size, [*inputs, *settings, *supports, self._choice_counts], device=device)
        wp.launch(fit, size, [*inputs, self._floor, regularises, *supports, self._rows, self._counts], device=device)
        if chooses:
            wp.launch(_end_choice, 1, [self._counts, regularises, *flags], device=device)

    def _publish(self, G: BsrMatrix) -> None:
        inputs = [self._counts, self._regularises, self._supports, self._sizes, self._rows]
        wp.launch(_publish, self._rows.shape, [*inputs, *pattern_of(G), G.values], device=G.device)

    def _raise_for_failures(self, regularises: bool) -> None:
        counts = self._counts.numpy()
        if counts[MISMATCHED]:
            raise ValueError(f"the matrix has another sparsity pattern in {counts[MISMATCHED]} rows; make a new FSAI")
        if counts[BAD_DIAGONALS] and not regularises:
            raise ValueError(f"FSAI needs finite, positive diagonals, and {counts[BAD_DIAGONALS]} are not")
        if counts[FAILED] and not regularises:
            raise ValueError(
                f"{counts[FAILED]} rows of the factor have no finite entries with a positive diagonal in "
                f"{arrays.type_name(self.factor_dtype)}; the matrix may not be positive definite (SPD)"
            )

    def update(self, A: BsrMatrix | None = None) -> FSAI:
        """Refit the factor to new values in the same pattern: those of `A`, or else of `source`.

        A failure leaves the factor as it was, and raises ValueError. In a graph it only shows in `update_status`, which
        counts the rows with another pattern, bad diagonals, failed rows and regularised rows.
        """
        if self.update_status is None:
            raise ValueError("update() needs an FSAI that was made with reuse_pattern=True")
        A = self.source if A is None else A
        if not isinstance(A, BsrMatrix) or A.row_counts is not None:
            raise ValueError("update() needs a compact BsrMatrix")
        layouts = [(each.shape, each.dtype, each.device) for each in (A, self)]
        if layouts[0] != layouts[1] or min(A.columns.size, A.values.size) < self._pattern[1].size:
            raise ValueError("update() needs the shape, dtype, device and sparsity pattern that the FSAI was made for")
        self._factors.order.join()
        with off_tape():
            self._counts.zero_()
            if self._validates:
                arguments = [A.offsets, A.columns, *self._pattern, self._counts]
                wp.launch(_compare_patterns, A.nrow, arguments, device=A.device)
            # Rows are fitted even if they will be refused, so they read through the pattern that is known to be sound.
            known = from_arrays(A.nrow, A.ncol, self._pattern[0], self._pattern[1], A.values)
            self._compute_rows(known, self.pattern_ready is not None, self._regularises)
            self._publish(self.G)
            bsr_set_transpose(self.GT, self.G)
        if not A.device.is_capturing and (self._validates or not self._regularises):
            self._raise_for_failures(self._regularises)
        self.source = A
        return self
