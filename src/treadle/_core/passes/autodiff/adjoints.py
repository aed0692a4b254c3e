"""Adjoints of SSA values, and sums of them."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple

from treadle._core.ir import I32, BufferType, Builder, Value


class Adjoint(NamedTuple):
    """`value` where `mask` holds, and zero elsewhere. A missing adjoint is zero everywhere.

    The mask travels beside the value until it reaches memory. Applying it early would give the side of a `select` that
    was not chosen a zero adjoint, which an infinite derivative further back turns into NaN.
    """

    value: Value
    mask: Value | None = None
    is_clean: bool = False  # `value` is already zero where the mask does not hold

    def only_where(self, b: Builder, condition: Value) -> Adjoint:
        return Adjoint(self.value, condition if self.mask is None else b.op("and", self.mask, condition))

    def dense(self, b: Builder) -> Value:
        """With the mask applied."""
        if self.mask is None or self.is_clean:
            return self.value
        return b.select(self.mask, self.value, b.zero(self.value.type))


def dense_or_zero(b: Builder, adjoint: Adjoint | None, of: Value) -> Value:
    return b.zero(of.type) if adjoint is None else adjoint.dense(b)


def add_adjoints(b: Builder, first: Adjoint, second: Adjoint) -> Adjoint:
    if isinstance(first.value.type, BufferType):
        x, y = first.dense(b), second.dense(b)
        return Adjoint(each_element(b, x.type.length, x, lambda i, total: add_at(b, total, i, b.buffer_extract(y, i))))
    if first.mask is second.mask:
        return Adjoint(b.op("add", first.value, second.value), first.mask, first.is_clean and second.is_clean)
    mask = None if first.mask is None or second.mask is None else b.op("or", first.mask, second.mask)
    return Adjoint(b.op("add", first.dense(b), second.dense(b)), mask, is_clean=True)


def scalars_of(b: Builder, value: Value) -> list[Value]:
    if not isinstance(value.type, BufferType):
        return [value]
    return [b.buffer_extract(value, b.const(I32, index)) for index in range(value.type.length)]


def assembled(b: Builder, like: Value, scalars: Sequence[Value]) -> Value:
    if not isinstance(like.type, BufferType):
        return scalars[0]
    buffer = b.zero(like.type)
    for index, scalar in enumerate(scalars):
        buffer = b.buffer_insert(buffer, b.const(I32, index), scalar)
    return buffer


def add_at(b: Builder, buffer: Value, index: Value, value: Value) -> Value:
    return b.buffer_insert(buffer, index, b.op("add", b.buffer_extract(buffer, index), value))


def each_element(b: Builder, length: int, initial: Value, step: Callable[[Value, Value], Value]) -> Value:
    """`value = step(i, value)` for each index of a buffer."""
    return b.repeat(b.const(I32, length), [initial], lambda i, state: [step(i, state[0])])[0]
