"""Jets, against formulas and against the derivatives of the same function on plain values."""

from typing import Any

import numpy as np
import pytest

import treadle as wp

wp.set_module_options({"optimization_level": 0})  # quicker to compile

real, vec3 = wp.float64, wp.vec3d
FIRST, SECOND, ALONG = wp.JetSpace((vec3, real)), wp.JetSpace2((vec3, real)), wp.JetSpace((vec3, real), width=1)
NUMBERS = wp.types.matrix((4, 4), real)


def evaluated(body, **names):
    """`body` sets rows of the matrix `found` from the vector `p` and the number `s`."""
    lines = ["found = out[0]", *body.split("\n"), "out[0] = found"]
    source = "@wp.kernel\ndef kernel(p: vec3, s: real, out: wp.array[NUMBERS]):\n    " + "\n    ".join(lines)
    out = wp.zeros(1, dtype=NUMBERS)
    wp.launch(wp.exec_source(source, globals() | names)["kernel"], 1, [vec3(0.3, -0.7, 0.5), 1.4, out])
    return out.numpy()[0]


@wp.func
def energy(p: Any, s: Any):
    moved = p
    moved[-1] = s * p.x
    if wp.value(s) > 1.0:
        moved += wp.outer(p, moved) * vec3(1.0, 2.0, 3.0)
    return wp.length(moved) / s + wp.pow(x=s, y=p[1])


def test_first_order_jets_carry_the_gradient():
    found = evaluated(
        "found[0] = wp.jacobian(energy)(p, s)[0]\n"
        "a, b = FIRST.seed(p, s)\nfound[1] = energy(a, b).grad\n"
        "c, d = ALONG.directional(p, s, vec3(1.0, 2.0, 0.0), -1.0)\nfound[2, 0] = energy(c, d).grad[0]\n"
        "found[3, 0] = energy(a, b).value - energy(p, s)"
    )
    assert found[0].all() and abs(found[3, 0]) < 1e-15
    np.testing.assert_allclose([*found[1], found[2, 0]], [*found[0], found[0] @ [1, 2, 0, -1]])


def test_second_order_jets_carry_the_hessian():
    expected = evaluated("found = wp.hessian(energy)(p, s)")
    np.testing.assert_allclose(evaluated("a, b = SECOND.seed(p, s)\nfound = energy(a, b).hess"), expected)


def test_the_exponential_map_is_smooth_at_zero():
    found = evaluated(
        "a, _ = SECOND.seed(vec3(), s)\nfound = SECOND.exp_map(a).w.hess\n"
        "c, _ = FIRST.seed(p, s)\nfound[3, 3] = FIRST.exp_map(c).value[3]"
    )
    np.testing.assert_allclose(found, np.diag([-0.25, -0.25, -0.25, np.cos(np.sqrt(0.83) / 2)]))


def test_half_precision_rounds_once():
    half = wp.JetSpace2(1, wp.float16)
    found = evaluated("found[0, 0] = real(wp.atan(half.variable(300.0, 0)).grad[0])", half=half)
    assert found[0, 0] == pytest.approx(1 / 90001, rel=5e-3)


def test_spaces_of_one_width_share_their_types():
    assert wp.JetSpace((vec3, float)) is FIRST and wp.JetSpace(4, real).vec3 is FIRST.jet_type(vec3)
    assert FIRST.grad_type(vec3)._shape_ == (3, 4) and list(SECOND.vec3.vars) == ["x", "y", "z"]
    assert not hasattr(ALONG, "seed")


@pytest.mark.parametrize(
    ("make", "error"),
    [
        (lambda: wp.JetSpace(0), ValueError),
        (lambda: wp.JetSpace(2, width=0), ValueError),
        (lambda: wp.JetSpace(2, int), TypeError),
        (lambda: wp.JetSpace((wp.vec3, vec3)), TypeError),
        (lambda: wp.JetSpace2(wp.mat33), TypeError),
        (lambda: evaluated("FIRST.seed(p)"), wp.WarpCodegenError),
        (lambda: evaluated("FIRST.variable(s)"), wp.WarpCodegenError),
        (lambda: evaluated("FIRST.variable(s, 0) * ALONG.variable(s, 0)"), TypeError),
        (lambda: evaluated("m = FIRST.mat33()\nwp.qr3(m, m, m)"), wp.WarpCodegenError),
    ],
)
def test_misuse_is_refused(make, error):
    with pytest.raises(error):
        make()
