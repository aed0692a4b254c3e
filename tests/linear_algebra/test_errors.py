"""Bad input is refused in words, and the destination stays as it was."""

import numpy as np
import pytest

import treadle as wp
from treadle import sparse

from linear_algebra.matrices import assert_same, ints, pair


def ones(count, dtype=wp.float64):
    return wp.ones(count, dtype=dtype)


def other(nrow=4, ncol=4, block=(1, 1)):
    return pair(1, nrow, ncol, 8, block)[0]


def with_bad_column():
    matrix = other()
    matrix.columns[:1].fill_(99)
    return matrix


fill = sparse.bsr_set_from_triplets
MISTAKES = [
    (IndexError, r"triplet 1 is at \(4, 0\)", lambda z: fill(z, ints([0, 4]), ints([0, 0]), ones(2))),
    (IndexError, "outside a matrix", lambda z: fill(z, ints([0]), ints([4]), ones(1), topology="masked")),
    (ValueError, "2 rows, but 1 columns", lambda z: fill(z, ints([0, 1]), ints([0]), ones(2))),
    (ValueError, "1 triplets, but 2 values", lambda z: fill(z, ints([0]), ints([0]), ones(2))),
    (ValueError, "blocks of float64", lambda z: fill(z, ints([0]), ints([0]), ones(1, float))),
    (TypeError, "must hold int32", lambda z: fill(z, ones(1), ints([0]), ones(1))),
    (TypeError, "must be a wp.array", lambda z: fill(z, [0], ints([0]), ones(1))),
    (ValueError, "'topology' must be one of", lambda z: sparse.bsr_assign(z, other(), topology="full")),
    (ValueError, "same shape", lambda z: sparse.bsr_axpy(other(4, 5), z)),
    (ValueError, "same block_shape", lambda z: sparse.bsr_axpy(other(2, 2, (2, 2)), z)),
    (ValueError, "cannot multiply", lambda z: sparse.bsr_mm(other(4, 5), other(), z)),
    (ValueError, "'z' must have the shape", lambda z: sparse.bsr_mm(other(), other(4, 5), z)),
    (
        ValueError,
        "exceeds max_new_nnz=1",
        lambda z: sparse.bsr_mm(z, sparse.bsr_identity(4, z.dtype), z, max_new_nnz=1),
    ),
    (ValueError, "earlier product", lambda z: sparse.bsr_mm(z, z, z, reuse_topology=True)),
    (IndexError, "row 0 of 'x'", lambda z: sparse.bsr_mm(with_bad_column(), other(), z)),
    (AssertionError, "outside the matrix", lambda z: sparse.bsr_set_transpose(z, with_bad_column())),
    (ValueError, "'x' must have 4 scalars", lambda z: z @ ones(5)),
    (ValueError, "do not tile", lambda z: sparse.bsr_copy(z, block_shape=(3, 3))),
    (ValueError, "int32 indices", lambda z: sparse.bsr_set_zero(z, 2**20, topology="padded", row_capacity=2**11)),
    (ValueError, "must be from 0", lambda z: sparse.bsr_set_zero(z, 2**31)),
    (ValueError, "must have 9 blocks", lambda z: sparse.bsr_set_diag(z, ones(3), 9)),
    (ValueError, "not been built", lambda z: sparse.bsr_set_from_mapped_values(z, sparse.BsrTripletMap(), ones(1))),
    (ValueError, "cannot be scaled by 0.5", lambda z: (sparse.bsr_copy(z, scalar_type=int) / 2).eval()),
    (ValueError, "a number or a matrix", lambda z: sparse.bsr_zeros(1, 1, wp.vec3)),
]


@pytest.mark.parametrize(("kind", "words", "mistake"), MISTAKES, ids=[row[1] for row in MISTAKES])
def test_a_mistake_changes_nothing(kind, words, mistake):
    z, Z = pair(0, 4, 4, 10)
    with pytest.raises(kind, match=words):
        mistake(z)
    assert_same(z, Z)


def test_a_product_with_more_entries_than_an_index_holds():
    count = 50_000
    column = sparse.bsr_from_triplets(count, 1, ints(np.arange(count)), ints(np.zeros(count)), ones(count))
    with pytest.raises(ValueError, match="2500000000 entries"):
        column @ column.transpose()


@pytest.mark.parametrize(
    ("words", "mistake"),
    [
        ("outside the matrix", lambda z, a, at: fill(z, at, at, ones(2))),
        ("max_new_nnz", lambda z, a, at: sparse.bsr_mm(a, a, z, max_new_nnz=1)),
        ("outgrew its matrix", lambda z, a, at: sparse.bsr_axpy(a, z)),
    ],
)
def test_a_graph_raises_when_it_is_replayed(anywhere, words, mistake):
    (z, Z), a, at = pair(0, 4, 4, 2), sparse.bsr_identity(4, wp.float64), ints([1, 4])
    with wp.ScopedCapture() as capture:
        mistake(z, a, at)
    with pytest.raises(AssertionError, match=words):
        wp.capture_launch(capture.graph)
        wp.synchronize()
    assert_same(z, Z)


def test_a_row_that_overflows_sets_the_status(anywhere):
    z = sparse.bsr_zeros(4, 4, wp.float64, row_capacity=1)
    sparse.bsr_assign(z, sparse.bsr_identity(4, wp.float64), topology="padded")
    assert z.status_sync() == sparse.BSR_STATUS_SUCCESS
    sparse.bsr_axpy(other(), z, topology="padded")
    assert z.status_sync() == sparse.BSR_STATUS_ROW_CAPACITY_EXCEEDED
    assert_same(z, np.eye(4))
    z.clear_status()
    assert z.status_message() == "success"
