"""Thread indices, choices and the other built-ins that belong to the language itself."""

import builtins
from typing import Any

from treadle.errors import WarpCodegenError, WarpCodegenTypeError
from treadle.frontend import IR_TYPES, ScalarTerm, Term, as_term, builder, current, describe, truth
from treadle.frontend import select as choose
from treadle.frontend.ranges import RangeTerm
from treadle.library.define import Constant, intrinsic
from treadle.types.annotations import MAX_DIMENSIONS, canonical_type, type_repr


@intrinsic(python=False)
def tid() -> Any:
    """The index of this thread. Unpack it into two to four names for a launch with that many dimensions."""
    context = current()
    if not context.is_kernel:
        raise WarpCodegenError("wp.tid() can be called only in a kernel; pass the index to the function")
    if context.wanted_results > MAX_DIMENSIONS:
        raise WarpCodegenError(f"wp.tid() gives at most {MAX_DIMENSIONS} indices")
    indices = tuple(ScalarTerm(builder().tid(axis)) for axis in builtins.range(context.wanted_results))
    return indices if context.wanted_results > 1 else indices[0]


@intrinsic
def static(expr: Any) -> Any:
    """The value of a Python expression, which is evaluated when the kernel is declared and not when it runs."""
    return expr


@intrinsic(python=False)
def range(start: Any, end: Any = None, step: Any = 1) -> Any:
    """The integers from `start` up to `end`, for a loop. With one argument, those from 0 up to it."""
    return RangeTerm.of(0, start, step) if end is None else RangeTerm.of(start, end, step)


@intrinsic(python=False)
def reversed(range: Any) -> Any:
    """A range or a tuple, backwards."""
    if not isinstance(range, RangeTerm | tuple):
        raise WarpCodegenTypeError(f"reversed() takes a range or a tuple, got {describe(range)}")
    return range[::-1] if isinstance(range, tuple) else range.reversed()


@intrinsic
def len(a: Any) -> Any:
    """The number of components of a vector, of rows of a matrix or an array, or of members of a tuple."""
    if isinstance(a, tuple | str):
        return builtins.len(a)
    if isinstance(a, list | dict):
        raise WarpCodegenTypeError(f"a kernel cannot use {describe(a)}; write wp.static(len(...))")
    return as_term(a).length()


@intrinsic
def where(cond: Any, value_if_true: Any, value_if_false: Any) -> Any:
    """One of two values of the same type. Both are computed. An array counts as true if it has data."""
    return choose(as_term(cond), value_if_true, value_if_false)


@intrinsic
def select(cond: Any, value_if_false: Any, value_if_true: Any) -> Any:
    """Withdrawn from Warp; `where` takes its place."""
    raise WarpCodegenError("wp.select no longer exists; use wp.where(cond, value_if_true, value_if_false)")


@intrinsic
def unot(a: Any) -> Any:
    """`not a`."""
    return ~ScalarTerm(truth(a))


@intrinsic(python=False)
def copy(a: Term) -> Any:
    """A value that later changes to `a` do not reach."""
    return a.copied()


@intrinsic
def cast(a: ScalarTerm, dtype: Constant) -> Any:
    """The bits of a number, read as another scalar type of the same size."""
    target = IR_TYPES.get(canonical_type(dtype))
    if target is None or target.bits != a.value.type.bits:
        raise WarpCodegenError(f"cast() keeps the bits, so {type_repr(dtype)} must be as large as {describe(a)}")
    return ScalarTerm(builder().bitcast(a.value, target))
