"""The sparse workloads, by SciPy, on one core. Its products leave their rows unsorted."""

import numpy as np
import scipy.sparse
import scipy.sparse.linalg


def assemble(size, rows, columns, values):
    return scipy.sparse.coo_array((values, (rows, columns)), (size, size)).tocsr()


def with_blocks(matrix, block):
    return scipy.sparse.bsr_array((matrix.data[:, None, None] * block, matrix.indices, matrix.indptr))


def jacobi_solver(matrix, b, iterations):
    inverse = scipy.sparse.diags_array(1 / matrix.diagonal())
    return lambda: scipy.sparse.linalg.cg(matrix, b, np.zeros_like(b), rtol=0.0, maxiter=iterations, M=inverse)[0]
