"""Each operation of `treadle.sparse`, against SciPy, on the CPU and the driver double."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import treadle as wp
from treadle import sparse

from linear_algebra.matrices import assert_same, dense, ints, pair, summed, triplets

BLOCKS = [(1, 1), (2, 3)]


def replayed(work):
    with wp.ScopedCapture() as capture:
        work()
    wp.capture_launch(capture.graph)
    return capture.graph


@pytest.mark.parametrize("block", BLOCKS)
def test_triplets_are_summed(anywhere, block):
    ours, theirs = pair(0, 9, 150, 400, block)
    assert_same(ours, theirs)
    assert ours.nnz == 400 > ours.nnz_sync() == len({*zip(*triplets(0, 9, 150, 400)[:2], strict=True)})


@pytest.mark.parametrize("dtype", [np.float16, np.int32])
def test_other_scalars(dtype):
    ours, theirs = pair(1, 6, 6, 12, dtype=dtype)
    assert_same(ours @ ours + 2 * ours, theirs @ theirs + 2 * theirs)
    assert_array_equal((ours @ wp.ones(6, dtype=ours.dtype)).numpy(), theirs.sum(1))


@pytest.mark.parametrize("has_gradient", [False, True])
def test_sums_have_the_same_bits_on_any_number_of_cores(has_gradient):
    random, count = np.random.default_rng(2), 200_000
    rows, columns, values = random.integers(0, 300, count), random.integers(0, 40, count), random.normal(size=count)
    expected = np.zeros((300, 40))
    np.add.at(expected, (rows, columns), values)
    for wp.config.cpu_threads in (1, 5):
        given = wp.array(values, requires_grad=has_gradient)
        assert_array_equal(dense(sparse.bsr_from_triplets(300, 40, ints(rows), ints(columns), given)), expected)


def test_unused_triplets(anywhere):
    rows, columns, values = (
        ints([0, -1, 1, 1, 1, 7]),
        ints([1, 9, -3, 0, 1, 0]),
        wp.array(np.array([1.0, 2, 3, 0, 5, 6])),
    )
    matrix = sparse.bsr_zeros(2, 2, wp.float64)
    sparse.bsr_set_from_triplets(matrix, rows, columns, values, count=ints([5]))
    assert_same(matrix, [[0, 1], [0, 5]])
    assert matrix.nnz_sync() == 2
    sparse.bsr_set_from_triplets(matrix, rows[:5], columns[:5], values[:5], prune_numerical_zeros=False)
    assert matrix.nnz_sync() == 3


@pytest.mark.parametrize("block", BLOCKS)
def test_assembling_again_into_a_known_pattern(anywhere, block):
    rows, columns, values = triplets(3, 8, 7, 60, block)
    matrix, given = pair(3, 8, 7, 60, block)[0], wp.array(values, dtype=wp.float64)
    mapping = sparse.bsr_set_from_triplets(matrix, ints(rows), ints(columns), None, None, False, build_mapping=True)
    graph = replayed(lambda: sparse.bsr_set_from_mapped_values(matrix, mapping, given))
    given.assign(values**2)
    wp.capture_launch(graph)
    assert_same(matrix, summed(8, 7, rows, columns, values**2))

    others = triplets(4, 8, 7, 60, block)
    mask = dense(matrix) != 0
    sparse.bsr_set_from_triplets(matrix, ints(others[0]), ints(others[1]), wp.array(others[2]), topology="masked")
    assert_same(matrix, summed(8, 7, *others).toarray() * mask)


@pytest.mark.parametrize("padded", [False, True])
@pytest.mark.parametrize("block", BLOCKS)
def test_sums_products_and_transposes(anywhere, block, padded):
    (a, A), (b, B) = pair(5, 7, 40, 90, block, padded), pair(6, 7, 40, 50, block)
    assert_same(a.transpose(), A.T)
    assert_same(np.float64(2) * a - b / 4, 2 * A - B / 4)
    assert_same(a @ (3 * b).transpose(), 3 * A @ B.T)
    assert_same(a.transpose() @ b, A.T @ B)
    assert_same((-a).eval(), -A)
    b += a
    b *= 2
    b /= 4
    b -= b * 3
    assert_same(b, -(A + B))
    assert_same(a, A)


@pytest.mark.parametrize("topology", ["compact", "masked", "padded"])
def test_topologies(anywhere, topology):
    (a, A), is_padded = pair(7, 6, 6, 14), topology == "padded"
    for operation, expected in [
        (lambda z: sparse.bsr_mm(a, a, z, 2, -1, topology=topology), lambda Z: 2 * A @ A - Z),
        (lambda z: sparse.bsr_mm(z, a, z, topology=topology), lambda Z: Z @ A),
        (lambda z: sparse.bsr_axpy(a, z, 2, 3, topology=topology), lambda Z: 2 * A + 3 * Z),
        (lambda z: sparse.bsr_set_transpose(z, z, topology=topology), lambda Z: Z.T),
        (lambda z: sparse.bsr_assign(z, 2 * a, topology=topology), lambda Z: 2 * A),
    ]:
        z, Z = pair(8, 6, 6, 12, padded=is_padded)
        mask = dense(z, wp.ones_like(z.values)) if topology == "masked" else 1
        operation(z)
        assert_same(z, expected(Z).toarray() * mask)
        assert (z.row_counts is not None) == is_padded


def test_a_product_that_is_too_wide_to_mark_its_columns():
    (a, A), (rows, columns, values), step = pair(9, 6, 8, 20), triplets(10, 8, 20, 30), 10**8
    wide = sparse.bsr_from_triplets(8, 20 * step, ints(rows), ints(columns * step), wp.array(values.ravel()))
    product = a @ wide
    product.columns, product.ncol = ints(product.columns.numpy() // step), 20
    assert_same(product, A @ summed(8, 20, rows, columns, values))


def test_nnz_may_be_more_than_the_arrays_hold():
    a, A = pair(23, 5, 5, 12)
    a.nnz = 100
    assert_same(a.transpose(), A.T)
    assert_same(sparse.bsr_compress(a), A)


def test_large_blocks():
    (a, A), x = pair(11, 3, 2, 5, (9, 10)), np.arange(20.0)
    assert_same(a @ a.transpose(), A @ A.T)
    assert_allclose((a @ wp.array(x)).numpy().ravel(), A @ x)


@pytest.mark.parametrize("block", BLOCKS)
def test_products_with_vectors(anywhere, block):
    a, A = pair(12, 6, 5, 20, block, padded=block != (1, 1))
    x, y = (np.random.default_rng(13).normal(size=(3, n)) for n in A.shape[::-1])
    assert_allclose((a @ wp.array(x[0])).numpy().ravel(), A @ x[0])
    assert_allclose((wp.array(y[0]) @ (2 * a)).numpy().ravel(), 2 * y[0] @ A)
    assert_allclose(sparse.bsr_mv(a, wp.array(x), wp.array(y), 2, -1).numpy(), 2 * x @ A.T - y)
    assert_allclose(sparse.bsr_mv(a, wp.array(y), wp.array(x), 2, -1, transpose=True).numpy(), 2 * y @ A - x)
    assert_allclose(sparse.bsr_mv(a, wp.array(x[0] * np.nan), wp.array(y[0]), 0, 2).numpy(), 2 * y[0])


def test_vectors_may_overlap_and_have_strides():
    (a, A), data = pair(14, 6, 6, 20), np.arange(12.0)
    both = wp.array(data)
    sparse.bsr_mv(a, both[2:8], both[::2], beta=1)
    data[::2] += A @ data[2:8]
    assert_allclose(both.numpy(), data)


@pytest.mark.parametrize("shape", [(1, 1), (4, 3), (2, 6)])
def test_blocks_are_split_and_joined(anywhere, shape):
    a, A = pair(15, 6, 4, 12, (2, 3), padded=True)
    for topology in ("compact", "padded"):
        copy = sparse.bsr_copy(2 * a, block_shape=shape, topology=topology)
        assert copy.block_shape == shape
        assert_same(copy, 2 * A)


def test_diagonals(anywhere):
    a, A = pair(16, 5, 7, 30)
    assert_array_equal(sparse.bsr_get_diag(2 * a).numpy(), 2 * A.diagonal())
    assert_same(sparse.bsr_diag(sparse.bsr_get_diag(a)), np.diag(A.diagonal()))
    sparse.bsr_set_diag(a, 3.0)
    assert_same(a, 3 * np.eye(5, 7))
    assert_same(sparse.bsr_identity(3, wp.mat22d), np.eye(6))


def test_compress_tidies_arrays_that_were_filled_directly(anywhere):
    matrix = sparse.bsr_zeros(2, 4, wp.float64, row_capacity=4)
    matrix.row_counts.assign([4, 3])
    matrix.columns.assign([3, 1, 3, 9, 2, 0, -1, 1])
    matrix.values.assign([1.0, 2, 3, 4, 0, 6, 7, 8])
    replayed(lambda: sparse.bsr_compress(matrix))
    assert_same(matrix, [[0, 2, 0, 4], [6, 0, 0, 0]])
    assert matrix.nnz_sync() == 3 and matrix.uncompress_rows().list() == [0, 0, 1]


@pytest.mark.parametrize("shape", [(0, 0), (0, 3), (3, 0), (3, 3)])
def test_empty_matrices(anywhere, shape):
    a = sparse.bsr_from_triplets(*shape, ints([]), ints([]), wp.empty(0, dtype=wp.float64))
    assert_same(sparse.bsr_compress(a @ a.transpose() + a @ a.transpose()), np.zeros((shape[0],) * 2))
    assert (a @ wp.ones(shape[1], dtype=wp.float64)).list() == [0] * shape[0]
    assert sparse.bsr_get_diag(a).size == min(shape)
    assert sparse.from_scipy(sparse.to_scipy(a)).shape == shape


def test_a_graph_follows_a_pattern_that_changes(anywhere):
    rows, columns, values = (wp.array(each) for each in triplets(0, 8, 8, 30))
    rows, columns = ints(rows.numpy()), ints(columns.numpy())
    result = sparse.bsr_zeros(8, 8, wp.float64)

    def work():
        a = sparse.bsr_from_triplets(8, 8, rows, columns, values)
        sparse.bsr_mm(a, a.transpose() + a, result, max_new_nnz=64)

    graph = replayed(work)
    for seed in range(1, 5):
        new = triplets(seed, 8, 8, 30)
        for array, data in zip((rows, columns, values), new, strict=True):
            array.assign(data.astype(array.numpy().dtype))
        wp.capture_launch(graph)
        assert_same(result, (A := summed(8, 8, *new)) @ (A.T + A))


def test_a_graph_adds_to_a_matrix_in_each_replay(anywhere):
    (a, A), (total, start) = pair(17, 6, 6, 20), pair(18, 6, 6, 6)
    total += a
    graph = replayed(lambda: sparse.bsr_axpy(a, total))
    wp.capture_launch(graph)
    assert_same(total, start + 3 * A)


def test_a_product_reuses_its_pattern_in_a_graph(anywhere):
    (a, A), work = pair(19, 6, 6, 20), sparse.bsr_mm_work_arrays()
    product = sparse.bsr_mm(a, a, work_arrays=work)
    a *= 2
    replayed(lambda: sparse.bsr_mm(a, a, product, work_arrays=work, reuse_topology=True))
    assert_same(product, 4 * A @ A)


def test_kernels_take_a_matrix():
    Matrix = sparse.bsr_matrix_t(wp.float64)

    @wp.kernel
    def look(m: Matrix, entries: wp.array2d[wp.float64]):
        row, column = wp.tid()
        slot = sparse.bsr_block_index(row, column, m.offsets, m.columns, m.row_counts)
        if slot >= 0:
            entries[sparse.bsr_row_index(m.offsets, m.nrow, slot, m.row_counts), column] = m.values[slot]

    for padded in (False, True):
        (a, A), entries = pair(20, 6, 5, 14, padded=padded), wp.zeros((6, 5), dtype=wp.float64)
        wp.launch(look, (6, 5), [a, entries])
        assert_array_equal(entries.numpy(), A.toarray())


def test_gradients_agree_with_differences(anywhere):
    block = (2, 3) if anywhere.is_cpu else (1, 1)
    rows, columns, values = triplets(21, 4, 3, 9, block)
    random = np.random.default_rng(22)
    x, weights = random.normal(size=(2, 4 * block[0]))

    def loss(values, x):
        A = summed(4, 3, rows, columns, values)
        return weights @ ((2 * A @ A.T - (A @ A.T).T) @ x)

    inputs = wp.array(values, requires_grad=True), wp.array(x, requires_grad=True)
    with wp.Tape() as tape:
        a = sparse.bsr_from_triplets(4, 3, ints(rows), ints(columns), inputs[0])
        square = a @ a.transpose()
        y = sparse.bsr_mv(2 * square - square.transpose(), inputs[1], wp.zeros_like(inputs[1]))
    tape.backward(grads={y: wp.array(weights)})
    dv, dx = random.normal(size=values.shape) * 1e-6, random.normal(size=x.shape) * 1e-6
    expected = (loss(values + dv, x + dx) - loss(values - dv, x - dx)) / 2
    assert_allclose((inputs[0].grad.numpy() * dv).sum() + inputs[1].grad.numpy() @ dx, expected, rtol=1e-6)


def test_a_map_notices_another_pattern_in_the_same_arrays(anywhere):
    matrix, rows, values = sparse.bsr_zeros(2, 2, float), ints([0, 1]), wp.array([3.0, 4.0], dtype=float)
    mapping = sparse.bsr_set_from_triplets(matrix, rows, rows, values, prune_numerical_zeros=False, build_mapping=True)
    sparse.bsr_set_identity(matrix)
    sparse.bsr_set_from_mapped_values(matrix, mapping, values)
    assert_same(matrix, np.diag([3, 4]))
    sparse.bsr_set_from_triplets(matrix, rows, ints([1, 0]), wp.ones(2))
    with pytest.raises(ValueError, match="another pattern"):
        sparse.bsr_set_from_mapped_values(matrix, mapping, values)
    assert_same(matrix, 1 - np.eye(2))


@pytest.mark.parametrize("block", [(1, 1), (2, 3), (9, 8)])
def test_masked_assembly_follows_triplets_and_patterns_that_change(block):
    matrix, _ = pair(0, 9, 30, 100, block)
    for seed in (1, 1, 2, 2):
        rows, columns, values = triplets(seed, 9, 30, 200, block)
        sparse.bsr_set_from_triplets(matrix, ints(rows), ints(columns), wp.array(values, wp.float64), topology="masked")
        assert_same(matrix, summed(9, 30, rows, columns, values).toarray() * dense(matrix, wp.ones_like(matrix.values)))
        matrix += pair(seed + 5, 9, 30, 10, block)[0]


def test_masked_assembly_adds_in_order_on_any_number_of_cores(monkeypatch):
    random, count = np.random.default_rng(0), 1 << 17
    rows, values = random.integers(0, 7, count), random.normal(size=count).astype(np.float32)
    matrix, expected = sparse.bsr_identity(7, float), np.zeros(7, np.float32)
    np.add.at(expected, rows, values)
    for cores in (1, 3):
        monkeypatch.setattr(wp.config, "cpu_threads", cores)
        sparse.bsr_set_from_triplets(matrix, ints(rows), ints(rows), wp.array(values), topology="masked")
        assert_array_equal(matrix.values.numpy(), expected)


@pytest.mark.parametrize(
    ("entry", "source", "factor", "dest", "expected"),
    [(0.25, float, 100, int, 25), (2.0**200, wp.float64, 2.0**-199, float, 2), (3, int, 0.5, float, 1.5)],
)
def test_entries_are_scaled_before_they_are_converted(entry, source, factor, dest, expected):
    scaled, masked = factor * sparse.bsr_diag(wp.array([entry], dtype=source)), sparse.bsr_identity(1, dest)
    sparse.bsr_assign(masked, scaled, topology="masked")
    assert sparse.bsr_copy(scaled, dest).values.list() == masked.values.list() == [expected]
