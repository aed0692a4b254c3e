"""Sparse matrices and solvers, on the Laplacian of a cubic grid. SciPy gives the expected results."""

import importlib

import numpy as np
import with_scipy
from harness import CONTENDER, compare, require_kernels, uniform, workload, wp

sparse, linear = (importlib.import_module(f"{wp.__name__}.{name}") for name in ("sparse", "optim.linear"))


def laplacian(side):
    """Its size and its triplets: four for each edge, as an assembly makes them, and a little on the diagonal."""
    if CONTENDER != "scipy":
        require_kernels()
    nodes = np.arange(side**3, dtype=np.int32).reshape((side,) * 3)
    a, b = (np.concatenate([np.delete(nodes, end, axis).ravel() for axis in range(3)]) for end in (side - 1, 0))
    rows, columns = np.append(np.c_[a, b, a, b], nodes), np.append(np.c_[a, b, b, a], nodes)
    values = np.append(np.tile([1, 1, -1, -1], len(a)), np.full(nodes.size, 0.01))
    return nodes.size, rows, columns, values.astype(np.float32)


def assembled(size, rows, columns, values, dtype=float):
    return sparse.bsr_from_triplets(size, size, wp.array(rows), wp.array(columns), wp.array(values, dtype=dtype))


def matrix_case(run, expected):
    """Of a call that returns a matrix, which is judged by its product with a vector."""
    x = uniform(80, expected.shape[1], -1.0)
    given = x if CONTENDER == "scipy" else wp.array(x)
    return compare(run, lambda: run() @ x if given is x else (run() @ given).numpy(), lambda: expected @ x)


@workload
def triplets():
    """Assembles 1.4 million triplets."""
    size, *data = laplacian(48)
    if CONTENDER == "scipy":
        return matrix_case(lambda: with_scipy.assemble(size, *data), with_scipy.assemble(size, *data))
    matrix, arrays = sparse.bsr_zeros(size, size, float), [wp.array(each) for each in data]
    return matrix_case(
        lambda: sparse.bsr_set_from_triplets(matrix, *arrays) or matrix, with_scipy.assemble(size, *data)
    )


@workload
def reassembly():
    """The same into a known pattern."""
    require_kernels()
    size, *data = laplacian(48)
    matrix, arrays = sparse.bsr_zeros(size, size, float), [wp.array(each) for each in data]
    mapping = sparse.bsr_set_from_triplets(matrix, *arrays, prune_numerical_zeros=False, build_mapping=True)
    matrix.nnz_sync()
    matrix.values.zero_()
    expected = with_scipy.assemble(size, *data)
    return matrix_case(lambda: sparse.bsr_set_from_mapped_values(matrix, mapping, arrays[2]) or matrix, expected)


@workload
def masked_assembly():
    """The same without a map."""
    require_kernels()
    size, *data = laplacian(48)
    matrix, arrays = assembled(size, *data), [wp.array(each) for each in data]
    matrix.nnz_sync()
    matrix.values.zero_()
    expected = with_scipy.assemble(size, *data)
    return matrix_case(lambda: sparse.bsr_set_from_triplets(matrix, *arrays, topology="masked") or matrix, expected)


@workload
def block_mv():
    """Multiplies a vector by 440,000 blocks of 3 by 3."""
    (size, rows, columns, values), block = laplacian(40), uniform(81, (3, 3))
    theirs = with_scipy.with_blocks(with_scipy.assemble(size, rows, columns, values), block)
    x = uniform(82, 3 * size, -1.0)
    if CONTENDER == "scipy":
        return compare(lambda: theirs @ x, lambda: theirs @ x, lambda: theirs.tocsr() @ x)
    matrix = assembled(size, rows, columns, values[:, None, None] * block, wp.mat33)
    given, y = wp.array(x.reshape(-1, 3), dtype=wp.vec3), wp.zeros(size, dtype=wp.vec3)
    return compare(lambda: sparse.bsr_mv(matrix, given, y), lambda: y.numpy().ravel(), lambda: theirs @ x)


@workload
def sparse_product():
    """Squares a matrix of 33,000 rows."""
    theirs = with_scipy.assemble(*(data := laplacian(32)))
    matrix = theirs if CONTENDER == "scipy" else assembled(*data)
    return matrix_case(lambda: matrix @ matrix, theirs @ theirs)


@workload
def conjugate_gradient():
    """50 iterations with a Jacobi preconditioner, on 110,000 unknowns."""
    data = laplacian(48)
    b = uniform(83, data[0], -1.0)
    theirs = with_scipy.jacobi_solver(with_scipy.assemble(*data), b, 50)
    if CONTENDER == "scipy":
        exact = with_scipy.jacobi_solver(with_scipy.assemble(*data).astype(float), b.astype(float), 50)
        return compare(theirs, theirs, exact, 1e-3)
    matrix, rhs, x = assembled(*data), wp.array(b), wp.zeros(len(b))
    jacobi = linear.preconditioner(matrix, "diag")

    def run():
        x.zero_()
        linear.cg(matrix, rhs, x, tol=0.0, atol=0.0, maxiter=50, M=jacobi)

    return compare(run, x.numpy, theirs, 1e-3)
