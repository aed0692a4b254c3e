"""A quick slice of what `tools/fuzz.py --only derivatives tape-derivatives` runs at length."""

import pytest

import treadle as wp
from treadle._core.ir import PRIMITIVES, primitives

from generated.derivatives import Function, check_derivatives, check_tape_derivatives


@pytest.mark.parametrize("first", range(0, 200, 40))
def test_generated_functions_have_their_derivatives(first):
    found = [check_derivatives(seed) for seed in range(first, first + 40)]
    assert sum(map(all, found)) > 35


@pytest.mark.parametrize("seed", range(4))
def test_generated_kernels_have_their_derivatives_on_a_tape(seed):
    wp.config.optimization_level = 0
    assert all(check_tape_derivatives(seed))


def test_the_seeds_cover_every_construct():
    sources = "".join(Function(seed).source for seed in range(200))
    constructs = ["for k", "while k", "break", "continue", "        return", "else:", "v[", "softened", "length"]
    assert [construct for construct in constructs if construct not in sources] == []


def test_a_wrong_rule_is_caught(monkeypatch):
    wrong = PRIMITIVES["div"]._replace(tangent=lambda f, y, a, b, da, db: da / b)
    monkeypatch.setitem(primitives.OPERATIONS, "div", wrong)
    with pytest.raises(AssertionError, match="dot products"):
        list(map(check_derivatives, range(40)))
