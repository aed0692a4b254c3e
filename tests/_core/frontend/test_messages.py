"""Errors speak of the user's program, and never of Treadle's classes."""

import operator
import re

import numpy as np
import pytest

import treadle as wp

from _core.frontend import misuse
from _core.frontend.support import declare, result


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


@pytest.mark.parametrize(
    ("code", "way_out"),
    [
        ("x = data[0] ^ 2", "a power is written with **"),
        ("x = data * 2.0", "index the array"),
        ("x = wp.vec3() + 1.0", "build a vec3f from the number"),
        ("v = wp.zeros(1, dtype=wp.vec2); v[0] = (1.0, 2.0)", "build a vec2f from it"),
        ("out[0] = data", "an index for each axis"),
        ("x = wp.vec3().length()", "wp.length(v)"),
        ("x = wp.vec3().normalize()", "wp.normalize(...)"),
        ("x = np.linalg.norm(wp.vec3())", "use wp.length"),
        ("x = np.random.rand()", "wp.rand_init"),
        ("x = sum(data)", "write a loop"),
        ("x = wp.sum(data)", "wp.utils.array_sum"),
        ("x = weights[three]", "make it a tuple"),
        ("x = weights[0]", "wp.static"),
    ],
)
def test_a_habit_from_numpy_gets_its_way_out(code, way_out):
    with pytest.raises(Exception, match=re.escape(way_out)):
        result(code, weights=[1.0, 2.0, 3.0, 4.0])


@wp.struct
class Material:
    drag: float


@pytest.mark.parametrize(
    ("annotation", "make", "way_out"),
    [
        ("wp.array[float]", lambda: wp.array([1.0, 2.0]), "make it with dtype=float32"),
        ("wp.array[wp.vec3]", lambda: wp.zeros((4, 3)), "make it with dtype=vec3f"),
        ("wp.uint64", lambda: wp.HashGrid(2, 2, 2), "pass its .id"),
        ("Material", lambda: Material, "pass an instance, as Material() makes"),
    ],
)
def test_a_wrong_argument_gets_its_way_out(annotation, make, way_out):
    with pytest.raises(TypeError, match=re.escape(way_out)):
        wp.launch(declare("pass", f"x: {annotation}", Material=Material), 1, [make()])
