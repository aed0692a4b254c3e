"""Errors speak of the user's program, and never of Treadle's classes."""

import operator

import numpy as np
import pytest

import treadle as wp

from _core.frontend import misuse
from _core.frontend.support import result


@pytest.mark.parametrize("sweep", [misuse.kernel_complaints, misuse.python_complaints])
def test_wrong_uses_name_no_internal_class(sweep):
    assert list(sweep(500, seed=0)) == []


def test_the_sweep_sees_an_internal_class():
    def attempt():
        raise wp.WarpCodegenError("it must be ArrayLikeTerm")

    assert misuse.complaint(attempt).startswith("names ArrayLikeTerm")


def test_a_call_from_python_does_not_speak_of_a_kernel():
    with pytest.raises(wp.WarpCodegenError, match="a NumPy array") as caught:
        wp.length(np.ones(3))
    assert "kernel" not in str(caught.value)


def test_an_atomic_on_a_tile_counts_its_indices():
    with pytest.raises(wp.WarpCodegenError, match=r"an integer for each axis of tile\(dtype=float32"):
        result("wp.atomic_add(wp.tile_zeros((2, 2)), 0, 1.0)")


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("vec", "wp.types.vector"),
        ("is_float", "wp.types.is_float"),
        ("torch", "wp.from_torch"),
        ("types.float32", "wp.float32"),
        ("types.type_length", "wp.types.type_size"),
        ("utils.ScopedTimer", "wp.ScopedTimer"),
    ],
)
def test_a_name_of_an_older_warp_gets_that_of_today(old, new):
    with pytest.raises(AttributeError, match=new):
        operator.attrgetter(old)(wp)
    assert operator.attrgetter(new.removeprefix("wp."))(wp)
