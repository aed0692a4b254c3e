"""Random matrices, beside the same in SciPy."""

import numpy as np
import scipy.sparse
from numpy.testing import assert_allclose

import treadle as wp
from treadle import sparse


def ints(values):
    return wp.array(np.asarray(values, np.int32))


def triplets(seed, nrow, ncol, count, block=(1, 1), dtype=np.float64):
    """With duplicates, empty rows and one long row."""
    random = np.random.default_rng(seed)
    rows, columns = random.integers(0, nrow, count) // 2 * 2, random.integers(0, ncol, count)
    rows[: count // 3] = 0
    values = random.integers(1, 9, (count, *block)) * random.choice([-1, 1], (count, *block))
    return rows, columns, values.astype(dtype)


def summed(nrow, ncol, rows, columns, values):
    """By SciPy."""
    _, height, width = values.shape
    i = rows[:, None, None] * height + np.arange(height)[:, None]
    j = columns[:, None, None] * width + np.arange(width)
    i, j = (index.ravel() for index in np.broadcast_arrays(i, j))
    return scipy.sparse.coo_array((values.ravel().astype(float), (i, j)), (nrow * height, ncol * width)).tocsr()


def pair(seed, nrow, ncol, count, block=(1, 1), padded=False, dtype=np.float64):
    rows, columns, values = triplets(seed, nrow, ncol, count, block, dtype)
    scalar = wp.dtype_from_numpy(values.dtype)
    kind = scalar if block == (1, 1) else wp.types.matrix(block, scalar)
    ours = sparse.bsr_zeros(nrow, ncol, kind, row_capacity=ncol if padded else None)
    sparse.bsr_set_from_triplets(
        ours, ints(rows), ints(columns), wp.array(values, dtype=scalar), topology="padded" if padded else None
    )
    return ours, summed(nrow, ncol, rows, columns, values)


def dense(matrix, values=None):
    """Read from its arrays, whose rows must be sorted and without duplicates."""
    (height, width), offsets, columns = matrix.block_shape, matrix.offsets.numpy(), matrix.columns.numpy()
    blocks = (matrix.values if values is None else values).numpy().reshape(-1, height, width)
    counts = np.diff(offsets) if matrix.row_counts is None else matrix.row_counts.numpy()
    assert offsets[matrix.nrow] <= matrix.nnz <= min(len(columns), len(blocks))
    result = np.zeros((matrix.nrow, matrix.ncol, height, width))
    for row in range(matrix.nrow):
        slots = slice(offsets[row], offsets[row] + counts[row])
        assert (np.diff(columns[slots]) > 0).all()
        result[row, columns[slots]] = blocks[slots]
    return result.transpose(0, 2, 1, 3).reshape(matrix.shape)


def assert_same(ours, theirs):
    assert_allclose(dense(ours), theirs.toarray() if scipy.sparse.issparse(theirs) else theirs, rtol=1e-12, atol=1e-12)
