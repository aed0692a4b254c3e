"""How a function declares its own derivative.

`Function.adjoint` and `Function.replay` are None or make a function on demand, so a forward launch never pays for them.

The adjoint takes the function's parameters and then an adjoint for each result, and yields an adjoint for each
parameter; those of what is not differentiable mean nothing. It adds to the gradients of arrays itself, through a view
whose data is the array's `grad`; such an access is skipped if that is null. It sees memory as the function left it.
The adjoint of a `blocks.Routine` or of a snippet takes one more pointer for each tile: the gradient of that tile.

The replay has the function's signature, and stands in for it when the backward pass needs its results again.
"""

from __future__ import annotations

from typing import Any

from treadle._core.ir.nodes import Function, Region
from treadle._core.ir.scalars import BufferType

VOXELS = "volume"  # The name of accesses to the voxels of a volume, which have no gradient.


class Opaque(Function):
    """A function that has no derivative. One that reaches its results is an error, which ends with `refusal`."""

    __slots__ = ("refusal",)

    def __init__(self, name: str, body: Region, refusal: str = "") -> None:
        super().__init__(name, body)
        self.refusal = refusal or f"'{name}', which has none"


class AtAddress(Opaque):
    """From a uint64 address and an int64 size to the pointers to an array's data and gradient, and whether to use them.

    The gradient is null, unless the backward pass finds that the address is in an argument.
    """

    __slots__ = ()


class Factorisation(Function):
    """Gives a basis, values, and perhaps a second basis, with `sizes` results for each. Bases are not always unique.

    Its last two parameters are zero, until `passes/autodiff/factorisations.py` tells its replay and adjoint whether
    the kernel multiplies the values with a basis, and how many of them it stores apart for other work to do that.
    """

    __slots__ = ("sizes",)

    def __init__(self, function: Function, sizes: tuple[int, ...]) -> None:
        super().__init__(function.name, function.body)
        self.adjoint, self.replay, self.sizes = function.adjoint, function.replay, sizes


class Repeated(Function):
    """Gives the results of `original` again in the code of a derivative, so that a second one finds its declaration.

    A call has no effects. It goes if it is unused, and one serves for all that have the same body and arguments.
    """

    __slots__ = ("original",)

    def __init__(self, original: Function, body: Region) -> None:
        super().__init__(original.name, body, original.inline, original.rare)
        self.adjoint, self.replay, self.original = original.adjoint, original.replay, original_of(original)


def original_of(function: Function) -> Function:
    return function.original if isinstance(function, Repeated) else function


def declares_derivative(function: Function) -> bool:
    return function.adjoint is not None or function.replay is not None or isinstance(function, Opaque | Repeated)


def is_differentiable(type: Any) -> bool:
    """Floats and buffers of floats."""
    return bool((type.element if isinstance(type, BufferType) else type).is_float)
