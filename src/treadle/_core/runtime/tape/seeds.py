"""The values from which a pass over a tape starts."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from treadle._core.errors import ArgumentTypeError, ArgumentValueError
from treadle._core.runtime.arrays import copying
from treadle._core.runtime.arrays.dense import array
from treadle._core.types import layout
from treadle._core.types.annotations import ArrayBase, describe_value


def check_seeds(loss: Any, grads: Mapping[Any, Any]) -> None:
    if not isinstance(grads, Mapping):
        raise ArgumentTypeError(f"grads must be a dict from arrays to their gradients, got {describe_value(grads)}")
    for output in grads:
        copying.require_array(output, "each key of grads")
    if loss is None:
        return
    copying.require_array(loss, "the loss")
    if loss.size != 1 or getattr(loss.dtype, "_length_", 1) != 1:
        raise ArgumentValueError(f"the loss must be one number, got {loss!r}; seed other outputs with grads={{...}}")
    if loss.grad is None:
        raise ArgumentValueError("the loss has no gradient; make it with requires_grad=True")


def shaped_like(held: Any, value: Any, what: str) -> Any:
    """`value` as an array that can be copied to one like `held`, whose gradient or tangent it is."""
    if not isinstance(value, ArrayBase):
        value = array(value, held.dtype, device=held.device)
    is_alike = layout.scalar_type_of(value._element) is layout.scalar_type_of(held._element)
    if value.size != held.size or value._element_size != held._element_size or not is_alike:
        raise ArgumentValueError(f"the {what} of {held!r} must have its type and size, got {value!r}")
    return value


def seed_gradients(loss: Any, grads: Mapping[Any, Any]) -> None:
    if loss is not None:
        loss.grad.fill_(1.0)
    for output, seed in grads.items():
        if output.grad is None:
            output.grad = seed
        elif output.grad is not seed:
            output.grad.assign(shaped_like(output, seed, "gradient"))
