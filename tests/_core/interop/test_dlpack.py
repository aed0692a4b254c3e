import gc
import weakref

import numpy as np
import pytest

import treadle as wp

from processes import run_python

SCALARS = [np.bool_, np.int8, np.uint8, np.int16, np.uint16, np.int32, np.uint32, np.int64, np.uint64]
SCALARS += [np.float16, np.float32, np.float64]

needs_dlpack_1 = pytest.mark.skipif(np.lib.NumpyVersion(np.__version__) < "2.1.0", reason="needs NumPy 2.1")


class OldProducer:
    """Knows nothing of versions."""

    def __init__(self, data):
        self.data = data

    def __dlpack__(self, stream=None):
        return self.data.__dlpack__()

    def __dlpack_device__(self):
        return self.data.__dlpack_device__()


@pytest.mark.parametrize("scalar", SCALARS)
def test_every_scalar_type_is_shared_both_ways(scalar):
    data = np.arange(6).reshape(2, 3).astype(scalar)
    shared = wp.from_dlpack(data)
    back = np.from_dlpack(shared)
    assert shared.dtype is wp.dtype_from_numpy(scalar)
    assert back.dtype == scalar and np.shares_memory(back, data)
    np.testing.assert_array_equal(back, data)


@pytest.mark.parametrize("wrap", [lambda x: x, OldProducer, lambda x: x.__dlpack__()])
def test_strides_are_kept(wrap):
    data = np.arange(120, dtype=np.float32).reshape(4, 10, 3)[::-1, 1::3]
    shared = wp.from_dlpack(wrap(data), dtype=wp.vec3)
    assert (shared.shape, shared.strides) == ((4, 3), (-120, 36))
    np.testing.assert_array_equal(np.from_dlpack(shared), data)


def test_one_value_becomes_an_array_of_one():
    assert wp.from_dlpack(np.array(2.5)).list() == [2.5]
    assert wp.from_dlpack(np.eye(3, dtype=np.float32), wp.mat33).shape == (1,)


def test_empty_arrays():
    assert np.from_dlpack(wp.from_dlpack(np.empty((0, 3), np.float32), wp.vec3)).shape == (0, 3)


def test_the_source_lives_exactly_as_long_as_its_views():
    data = np.arange(10.0)
    source = weakref.ref(data)
    last = np.from_dlpack(wp.from_dlpack(data)[2:])
    del data
    gc.collect()
    assert source() is not None and last[0] == 2
    del last
    gc.collect()
    assert source() is None


def test_an_unused_capsule_lets_go_of_the_array():
    values = wp.zeros(4, dtype=float, device="cpu")
    source, capsule = weakref.ref(values), wp.to_dlpack(values)
    del values
    assert source() is not None
    del capsule
    assert source() is None


def test_a_capsule_is_used_once():
    capsule = wp.to_dlpack(wp.ones(4, dtype=int, device="cpu"))
    assert wp.from_dlpack(capsule).list() == [1] * 4
    with pytest.raises(TypeError, match="only once"):
        wp.from_dlpack(capsule)


@needs_dlpack_1
def test_read_only_memory_stays_read_only():
    data = np.arange(4.0)
    data.flags.writeable = False
    shared = wp.from_dlpack(data)
    assert not np.from_dlpack(shared).flags.writeable
    with pytest.raises(ValueError, match="read-only"):
        shared.zero_()


@needs_dlpack_1
def test_a_copy_on_request():
    values = wp.ones(4, dtype=float, device="cpu")
    copied = np.from_dlpack(values, copy=True)
    values.zero_()
    assert copied.tolist() == [1] * 4


def test_integers_can_change_sign():
    assert wp.from_dlpack(np.array([-1], np.int16), wp.uint16).list() == [65535]


@pytest.mark.parametrize(
    ("source", "dtype", "error", "message"),
    [
        ([1.0], None, TypeError, "__dlpack__"),
        (np.zeros(3, np.complex64), None, TypeError, "complex64"),
        (np.zeros(3), float, TypeError, "float64 cannot be shared as float32"),
        (np.zeros((3, 2), np.float32), wp.vec3, ValueError, r"ends in \(3,\)"),
        (np.zeros((3, 4), np.float32).T, wp.vec3, ValueError, "adjacent"),
        (np.zeros((1,) * 5), None, ValueError, "dimensions"),
    ],
)
def test_what_cannot_be_shared(source, dtype, error, message):
    with pytest.raises(error, match=message):
        wp.from_dlpack(source, dtype)


def test_views_that_are_alive_at_exit_do_no_harm():
    code = """
        import numpy as np, treadle as wp
        kept = [np.from_dlpack(wp.ones(3, device="cpu")), wp.from_dlpack(np.ones(3)), wp.to_dlpack(wp.ones(3))]
        kept.append(kept)
        print(kept[0].sum())
    """
    assert run_python(code) == "3.0\n"


def test_no_other_library_is_imported_until_it_is_used():
    code = """
        import sys, numpy as np, treadle as wp
        wp.from_dlpack(np.ones(3)), wp.from_torch, wp.torch_op, wp.to_jax, wp.jax_kernel
        print({"torch", "jax", "warp"} & sys.modules.keys())
    """
    assert run_python(code) == "set()\n"
