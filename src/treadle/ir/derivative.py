"""How a function declares its own derivative."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

from treadle.ir.nodes import Function, Value
from treadle.ir.scalars import BufferType


class Derivative(NamedTuple):
    """A `Function`'s `derivative`. The functions are made on demand, so that a forward launch never pays for them.

    `adjoint` takes the function's parameters and then the adjoint of each `differentiable` result. It yields the
    adjoint of each `differentiable` parameter, and adds to the gradients of arrays itself, through a view whose data
    is the array's `grad`; such an access is skipped if that is null. It sees memory as the function left it. The
    adjoint of a `blocks.Routine` takes one more pointer for each pointer parameter: the gradient of that tile.

    `replay` has the function's signature, and stands in for it when the backward pass needs its results again.

    With a `warning`, no gradient passes through the function, and a kernel in which one should have gets this text.
    """

    adjoint: Callable[[], Function] | None = None
    replay: Callable[[], Function] | None = None
    warning: str = ""


def is_differentiable(type: Any) -> bool:
    """Floats and buffers of floats."""
    return bool((type.element if isinstance(type, BufferType) else type).is_float)


def differentiable(values: Iterable[Value]) -> list[Value]:
    return [value for value in values if is_differentiable(value.type)]
