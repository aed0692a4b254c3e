"""Gradients of factorisations at points where a basis is not unique, such as an SVD with equal singular values.

A smooth function of the factors has a gradient there, but the chain rule gives 0 / 0. If the function never multiplies
the values with a basis, the limit of that quotient is zero. If it does (`is_mixed`), the limit is a second derivative,
which no adjoint holds. So the backward pass replays the factorisation at a regular point nearby, and all that follows
is differentiated there. Factors that went to memory were used as they were, and that is an error. `stored` counts the
numbers made from the values that went there beside a basis.

A derivative gets the factors from `_factors_again`, so that a second one is taken at a regular point too.
"""

from typing import Any

from treadle._core.frontend import as_term, builder, coerce, current, instantiate, parts_of, rebuilt
from treadle._core.ir.derivative import Factorisation
from treadle._core.library.define import Constant, intrinsic
from treadle._core.library.precision import widened, with_dtype
from treadle._core.types.scalars import int32


def factorise(function: Any, x: Any, distance: float) -> Any:
    """The factors from a built-in `function(x, distance, is_mixed, stored)`, which works in 32 bits or more.

    `distance` is how far away the regular point should be, relative to the size of `x`.
    """
    wide = widened(x)
    factors = _factors_again(function, wide, coerce(distance, wide.dtype), as_term(False))
    return tuple(with_dtype(factor, x.dtype) for factor in factors)


@intrinsic
def _factors_again(function: Any, x: Any, distance: Any, is_mixed: bool) -> Any:
    values = x, distance, is_mixed, coerce(0, int32)
    instance = instantiate(current().session, function.overloads[0], values)
    callee = Factorisation(instance.function, tuple(len(factor.parts) for factor in instance.result))
    return rebuilt(instance.result, iter(builder().call(callee, parts_of(values))))


@intrinsic
def _refuse_stored(is_refused: Any, name: Constant, point: Constant) -> None:
    problem = (
        f"the gradient of {name}() at {point} cannot be found from results that are stored apart and combined later; "
        f"combine them in the kernel that calls {name}(), or call it again where they are used"
    )
    builder().check((~is_refused).value, "gradient", problem)
