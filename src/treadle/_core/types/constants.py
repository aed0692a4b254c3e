"""`wp.constant` and the mathematical constants."""

import math
from typing import TypeVar

from treadle._core.errors import ArgumentTypeError
from treadle._core.types.composites import Composite
from treadle._core.types.scalars import is_number

_Value = TypeVar("_Value")

E = e = math.e
"""The base of natural logarithms."""
INF = inf = math.inf
"""Positive infinity."""
NAN = nan = math.nan
"""Not a number."""
LN2 = ln2 = math.log(2)
"""The natural logarithm of 2."""
LN10 = ln10 = math.log(10)
"""The natural logarithm of 10."""
LOG2E = log2e = math.log2(math.e)
"""The logarithm of e to base 2."""
LOG10E = log10e = math.log10(math.e)
"""The logarithm of e to base 10."""
PHI = phi = (1 + math.sqrt(5)) / 2
"""The golden ratio."""
PI = pi = math.pi
"""Half a turn, in radians."""
HALF_PI = half_pi = math.pi / 2
"""A quarter turn, in radians."""
TAU = tau = math.tau
"""A whole turn, in radians."""


def constant(x: _Value) -> _Value:
    """Check that kernels can use `x` as a compile-time constant, and return it."""
    if not (is_number(x) or isinstance(x, Composite)):
        raise ArgumentTypeError(
            f"a constant is a number, vector, matrix, quaternion or transform, got {type(x).__name__}"
        )
    return x
