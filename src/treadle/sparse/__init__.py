"""`wp.sparse`: matrices in block compressed sparse row (BSR) form. Blocks of one scalar make it CSR."""

from treadle.sparse._copies import bsr_assign, bsr_compress, bsr_copy, bsr_set_transpose, bsr_transposed
from treadle.sparse._creation import (
    bsr_diag,
    bsr_get_diag,
    bsr_identity,
    bsr_set_diag,
    bsr_set_identity,
    bsr_set_zero,
    bsr_zeros,
)
from treadle.sparse._interop import from_scipy, from_torch, to_scipy, to_torch
from treadle.sparse._matrix import BSR_STATUS_ROW_CAPACITY_EXCEEDED, BSR_STATUS_SUCCESS, BsrMatrix, bsr_matrix_t
from treadle.sparse._matrix_products import bsr_mm, bsr_mm_work_arrays
from treadle.sparse._rows import bsr_block_index, bsr_row_index
from treadle.sparse._sums import bsr_axpy, bsr_axpy_work_arrays, bsr_scale
from treadle.sparse._triplets import (
    BsrTripletMap,
    bsr_from_triplets,
    bsr_set_from_mapped_values,
    bsr_set_from_triplets,
)
from treadle.sparse._vector_products import bsr_mv

__all__ = [
    "BSR_STATUS_ROW_CAPACITY_EXCEEDED",
    "BSR_STATUS_SUCCESS",
    "BsrMatrix",
    "BsrTripletMap",
    "bsr_assign",
    "bsr_axpy",
    "bsr_axpy_work_arrays",
    "bsr_block_index",
    "bsr_compress",
    "bsr_copy",
    "bsr_diag",
    "bsr_from_triplets",
    "bsr_get_diag",
    "bsr_identity",
    "bsr_matrix_t",
    "bsr_mm",
    "bsr_mm_work_arrays",
    "bsr_mv",
    "bsr_row_index",
    "bsr_scale",
    "bsr_set_diag",
    "bsr_set_from_mapped_values",
    "bsr_set_from_triplets",
    "bsr_set_identity",
    "bsr_set_transpose",
    "bsr_set_zero",
    "bsr_transposed",
    "bsr_zeros",
    "from_scipy",
    "from_torch",
    "to_scipy",
    "to_torch",
]
