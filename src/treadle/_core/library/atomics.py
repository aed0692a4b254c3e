"""Atomic updates of array elements. Each takes the array, an index for each axis and a value, and gives the old value.

The components of a vector or matrix are updated one by one.
"""

# ruff: noqa: E741 (the fourth index is called `l` in Warp)

from collections.abc import Sequence
from typing import Any

from treadle._core import ir
from treadle._core.errors import WarpCodegenError
from treadle._core.frontend import IR_TYPES, Memory, describe
from treadle._core.frontend.arrays import ArrayLikeTerm
from treadle._core.frontend.local_storage import EitherElement, LocalElement
from treadle._core.library.define import intrinsic
from treadle._core.types import layout


def split_operands(name: str, args: Sequence[Any]) -> tuple[tuple[Any, ...], tuple[Any, ...]]:
    """The indices and the values. The values come last among the arguments that were given."""
    given, count = tuple(arg for arg in args if arg is not None), 2 if name == "cas" else 1
    return given[:-count], given[-count:]


def update_element(name: str, element: Any, dtype: Any, values: Sequence[Any]) -> Any:
    scalar = IR_TYPES.get(layout.scalar_type_of(dtype))
    # A GPU has no instructions for these, and a kernel means the same on every device.
    is_narrow = (
        scalar is not None and scalar.bits < 32 and (scalar.is_int or (scalar is ir.F16 and name in ("min", "max")))
    )
    if is_narrow and name in ("add", "sub", "min", "max"):
        raise WarpCodegenError(f"there is no atomic_{name}() for {scalar}; use elements of a 32-bit type")
    return element.atomic(name, *values)


def _update(name: str, arr: ArrayLikeTerm, *args: Any) -> Any:
    indices, values = split_operands(name, args)
    element = arr.item(indices) if indices else None
    if not isinstance(element, Memory | LocalElement | EitherElement):
        raise WarpCodegenError(f"atomic_{name}() needs an integer for each axis of {describe(arr)}, and then a value")
    return update_element(name, element, arr.dtype, values)


@intrinsic(python=False)
def atomic_add(arr: ArrayLikeTerm, i: Any, j: Any = None, k: Any = None, l: Any = None, value: Any = None) -> Any:
    """Add `value` to an element."""
    return _update("add", arr, i, j, k, l, value)


@intrinsic(python=False)
def atomic_sub(arr: ArrayLikeTerm, i: Any, j: Any = None, k: Any = None, l: Any = None, value: Any = None) -> Any:
    """Subtract `value` from an element."""
    return _update("sub", arr, i, j, k, l, value)


@intrinsic(python=False)
def atomic_min(arr: ArrayLikeTerm, i: Any, j: Any = None, k: Any = None, l: Any = None, value: Any = None) -> Any:
    """Keep the smaller of an element and `value`."""
    return _update("min", arr, i, j, k, l, value)


@intrinsic(python=False)
def atomic_max(arr: ArrayLikeTerm, i: Any, j: Any = None, k: Any = None, l: Any = None, value: Any = None) -> Any:
    """Keep the larger of an element and `value`."""
    return _update("max", arr, i, j, k, l, value)


@intrinsic(python=False)
def atomic_exch(arr: ArrayLikeTerm, i: Any, j: Any = None, k: Any = None, l: Any = None, value: Any = None) -> Any:
    """Replace an element by `value`."""
    return _update("exch", arr, i, j, k, l, value)


@intrinsic(python=False)
def atomic_and(arr: ArrayLikeTerm, i: Any, j: Any = None, k: Any = None, l: Any = None, value: Any = None) -> Any:
    """Clear the bits of an element that `value` lacks."""
    return _update("and", arr, i, j, k, l, value)


@intrinsic(python=False)
def atomic_or(arr: ArrayLikeTerm, i: Any, j: Any = None, k: Any = None, l: Any = None, value: Any = None) -> Any:
    """Set the bits of an element that `value` has."""
    return _update("or", arr, i, j, k, l, value)


@intrinsic(python=False)
def atomic_xor(arr: ArrayLikeTerm, i: Any, j: Any = None, k: Any = None, l: Any = None, value: Any = None) -> Any:
    """Flip the bits of an element that `value` has."""
    return _update("xor", arr, i, j, k, l, value)


@intrinsic(python=False)
def atomic_cas(
    arr: ArrayLikeTerm, i: Any, j: Any = None, k: Any = None, l: Any = None, compare: Any = None, value: Any = None
) -> Any:
    """Replace an element by `value` if it equals `compare`."""
    return _update("cas", arr, i, j, k, l, compare, value)
