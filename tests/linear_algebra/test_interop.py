import copy
import pickle

import numpy as np
import pytest
import scipy.sparse

from treadle import sparse

from linear_algebra.matrices import assert_same, pair


@pytest.mark.parametrize("block", [(1, 1), (2, 3)])
def test_scipy_shares_memory_both_ways(block):
    ours, expected = pair(0, 6, 5, 20, block)
    theirs = sparse.to_scipy(ours, copy=False)
    back, separate = sparse.from_scipy(theirs, copy=False), sparse.from_scipy(theirs, copy=True)
    back *= 2
    assert_same(ours, 2 * expected)
    assert_same(ours, theirs)
    assert_same(separate, expected)


def test_other_layouts_are_copied(anywhere):
    ours, theirs = pair(1, 6, 5, 20, padded=True)
    assert_same(ours, sparse.to_scipy(-ours) * -1)
    unsorted = scipy.sparse.csr_array(([1.0, 2.0, 3.0], [2, 0, 2], [0, 3, 3]), shape=(2, 3))
    for source in (theirs.tocoo(), theirs.tocsc(), unsorted):
        assert_same(sparse.from_scipy(source), source)
        with pytest.raises(ValueError, match="copy=False"):
            sparse.from_scipy(source, copy=False)
    assert unsorted.indices.tolist() == [2, 0, 2]


def test_a_bad_column_is_refused():
    matrix = scipy.sparse.csr_array(np.eye(3))
    matrix.indices[1] = 3
    with pytest.raises(IndexError, match="from 0 to 3, but there are 3"):
        sparse.from_scipy(matrix)


@pytest.mark.filterwarnings("ignore:Sparse")
@pytest.mark.parametrize("block", [(1, 1), (2, 3)])
def test_torch_shares_memory_both_ways(block):
    pytest.importorskip("torch")
    ours, expected = pair(2, 6, 5, 20, block)
    tensor = sparse.to_torch(ours, copy=False)
    back = sparse.from_torch(tensor, copy=False)
    back *= 2
    assert_same(ours, 2 * expected)
    assert_same(ours, tensor.to_dense().numpy())
    assert_same(sparse.from_torch(tensor.to_dense().to_sparse()), 2 * expected)


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda matrix: pickle.loads(pickle.dumps(matrix))])
def test_a_matrix_can_be_pickled(duplicate):
    ours, theirs = pair(3, 4, 4, 9, (2, 2), padded=True)
    restored = duplicate(ours)
    ours *= 2
    assert_same(restored + ours, 3 * theirs)


@pytest.mark.filterwarnings("ignore:Sparse")
@pytest.mark.parametrize("library", ["scipy", "torch"])
def test_values_are_not_shared_without_their_indices(library):
    entries = np.array([[1.0, 2.0], [0.0, 3.0]])
    if library == "torch":
        source = pytest.importorskip("torch").tensor(entries).to_sparse_csr()
        ours, values = sparse.from_torch(source), source.values()
    else:
        source = scipy.sparse.csr_array(entries)
        source.indices, source.indptr = source.indices.astype(np.int64), source.indptr.astype(np.int64)
        ours, values = sparse.from_scipy(source), source.data
    ours *= 2
    assert_same(ours, 2 * entries)
    assert values.tolist() == [1, 2, 3]


def test_scipy_gets_half_floats_as_float32():
    ours, theirs = pair(4, 4, 4, 9, dtype=np.float16)
    assert (sparse.to_scipy(ours).toarray() == theirs.toarray()).all()
    with pytest.raises(ValueError, match="16 bits"):
        sparse.to_scipy(ours, copy=False)
