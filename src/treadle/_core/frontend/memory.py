"""Typed reads, writes and atomic updates of array elements."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Sequence
from typing import Any

from treadle._core import ir
from treadle._core.errors import WarpCodegenError
from treadle._core.frontend.composites import checked_position, member_of
from treadle._core.frontend.context import builder, machine
from treadle._core.frontend.conversions import assemble, coerce, part_types, try_coerce
from treadle._core.frontend.terms import IR_TYPES, Place
from treadle._core.types import layout
from treadle._core.types.annotations import ArrayType, IndexedArrayType, is_composite_type, type_repr
from treadle._core.types.composites import vector
from treadle._core.types.structs import Struct

_ATOMIC_OPERATORS = {"add": "add", "sub": "sub", "bit_and": "and", "bit_or": "or", "bit_xor": "xor"}
_BUFFER_RUN = 4  # scalars that a buffer moves at once. More measured no faster on the CPU.


@functools.cache
def part_offsets(t: Any) -> tuple[int, ...]:
    """Where each part of a value lies in memory, in bytes."""
    if isinstance(t, Struct):
        starts = layout.field_offsets(t)
        return tuple(starts[name] + offset for name, field in t.fields.items() for offset in part_offsets(field))
    if isinstance(t, ArrayType):
        return (0, 8, *range(16, 16 + 4 * t.ndim, 4), *range(32, 32 + 8 * t.ndim, 8))
    if isinstance(t, IndexedArrayType):
        lists, shape = layout.DESCRIPTOR.size, layout.DESCRIPTOR.size + 32
        data = part_offsets(ArrayType(t.dtype, t.ndim))
        return (*data, *range(lists, lists + 8 * t.ndim, 8), *range(shape, shape + 4 * t.ndim, 4))
    layout.size_of(t)  # Refuses what cannot be stored.
    return tuple(k * part.size if k else 0 for k, part in enumerate(part_types(t)))


@functools.cache
def runs_of(t: Any) -> list[tuple[int, Any, int]]:
    """The offset, IR type and count of each run of adjacent scalars. A buffer is a run of its own."""
    runs: list[tuple[int, Any, int]] = []
    for offset, part in zip(part_offsets(t), part_types(t), strict=True):
        if runs and isinstance(part, ir.ScalarType):
            start, previous, count = runs[-1]
            if previous is part and start + count * part.size == offset:
                runs[-1] = start, part, count + 1
                continue
        runs.append((offset, part, 1))
    return runs


def storable(value: Any, t: Any, name: str) -> Any:
    """`value` as an element of type `t` for the array `name`."""
    value = coerce(value, t, f"a value stored in '{name}'")
    if value.storages:
        raise WarpCodegenError(
            f"an array that was made in the kernel cannot be stored in '{name}', which may outlive it"
        )
    return value


class Memory(Place):
    """One element of an array, or a member of it that starts `offset` bytes in."""

    def __init__(
        self,
        view: ir.ArrayView,
        indices: Sequence[ir.Value],
        type: Any,
        name: str,
        offset: ir.Value | None = None,
        checked: bool = True,
    ) -> None:
        self.view = view
        self.indices = tuple(indices)
        self.type = type
        self.name = name
        self.offset = builder().const(ir.I32, 0) if offset is None else offset
        self.checked = checked

    def _member(self, t: Any, offset: ir.Value | int) -> Memory:
        return Memory(self.view, self.indices, t, self.name, builder().op("add", self.offset, offset), self.checked)

    def attribute(self, name: str) -> Place | None:
        if isinstance(self.type, Struct):
            t = self.type.fields.get(name)
            return None if t is None else self._member(t, layout.field_offsets(self.type)[name])
        member = member_of(self.type, name) if is_composite_type(self.type) else None
        return member and self._member(member[1], member[0] * layout.alignment_of(self.type))

    def item(self, indices: tuple[Any, ...]) -> Place | None:
        t, b = self.type, builder()
        if not is_composite_type(t) or len(indices) > len(t._shape_) or any(isinstance(i, slice) for i in indices):
            return None
        place = self
        for index in indices:
            shape, dtype = place.type._shape_, t._wp_scalar_type_
            position, valid = checked_position(t, index, shape[0])
            inner = vector(shape[1], dtype) if shape[1:] else dtype
            place = place._member(inner, b.op("mul", position, layout.size_of(inner)))
            if not valid.const and self.checked:  # An empty view makes the access skip.
                place.view = place.view._replace(shape=tuple(b.guard(valid, n) for n in place.view.shape))
        return place

    def _access(self, op: str, operation: str, t: ir.ScalarType, count: int, offset: Any, values: Sequence[Any]) -> Any:
        b = builder()
        access = ir.Access(self.name, len(self.indices), t, count, operation, self.checked)
        operands = ir.AccessOperands(self.view, b.op("add", self.offset, offset), self.indices, tuple(values))
        return b.access(op, access, operands)

    def _transfer(self, op: str, operation: str, *operands: Any) -> list[ir.Value]:
        """Make one access for each run of scalars, with the matching parts of the operands."""
        results: list[ir.Value] = []
        sources = [iter(operand.parts) for operand in operands]
        for offset, t, count in runs_of(self.type):
            values = [part for source in sources for part in itertools.islice(source, count)]
            if isinstance(t, ir.BufferType):
                results += self._transfer_buffer(op, operation, t, offset, values)
            else:
                results += self._access(op, operation, t, count, offset, values)
        return results

    def _transfer_buffer(self, op: str, operation: str, t: ir.BufferType, start: int, buffers: Any) -> list[ir.Value]:
        """A loop over runs of scalars, which share an address and its checks, and then the rest."""
        b, run = builder(), 1 if op == "atomic" else _BUFFER_RUN

        def move(first: ir.Value, count: int, state: list[ir.Value]) -> list[ir.Value]:
            offset = b.op("add", b.op("mul", first, t.element.size), start)
            positions = [b.op("add", first, k) for k in range(count)]
            values = [b.buffer_extract(buffer, position) for buffer in buffers for position in positions]
            old = self._access(op, operation, t.element, count, offset, values)
            for position, value in zip(positions, old, strict=False):
                state = [b.buffer_insert(state[0], position, value)]
            return state

        runs, rest = divmod(t.length, run)
        initial = [] if op == "store" else [b.zero(t)]
        moved = b.repeat(b.const(ir.I32, runs), initial, lambda k, state: move(b.op("mul", k, run), run, state))
        return move(b.const(ir.I32, runs * run), rest, moved) if rest else moved

    def read(self) -> Any:
        return assemble(self.type, self._transfer("load", "")).named(self.name)

    def write(self, value: Any) -> None:
        self._transfer("store", "", storable(value, self.type, self.name))

    def write_changes(self, old: Any, new: Any) -> None:
        """Other threads may own the other fields and components."""
        new = storable(new, self.type, self.name)
        kept = [before is after for before, after in zip(old.parts, new.parts, strict=True)]
        if not any(kept):
            return self.write(new)
        for offset, part, is_kept in zip(part_offsets(self.type), new.parts, kept, strict=True):
            if not is_kept and isinstance(part.type, ir.BufferType):
                self._transfer_buffer("store", "", part.type, offset, [part])
            elif not is_kept:
                self._access("store", "", part.type, 1, offset, [part])

    def atomic(self, operation: str, *values: Any) -> Any:
        """Apply "add", "sub", "min", "max", "and", "or", "xor", "exch" or "cas" to each scalar; gives the old value."""
        operands = [coerce(value, self.type, f"a value for an atomic update of '{self.name}'") for value in values]
        if operation == "sub":
            operation, operands = "add", [-operands[0]]
        if not all(_supports(operation, part) for part in part_types(self.type)):
            raise WarpCodegenError(f"there is no atomic '{operation}' for {type_repr(self.type)}")
        return assemble(self.type, self._transfer("atomic", operation, *operands))

    def address(self) -> ir.Value:
        b, pointer = builder(), self.view.data
        for axis, (index, extent, stride) in enumerate(
            zip(self.indices, self.view.shape, self.view.strides, strict=True)
        ):
            position, _ = b.checked_index(index, extent, f"axis {axis} of '{self.name}'")
            pointer = b.ptr_add(pointer, b.op("mul", b.cast(position, ir.I64), stride))
        return b.ptr_add(pointer, b.cast(self.offset, ir.I64))

    def update(self, operator: str, value: Any) -> bool:
        operation, scalar = _ATOMIC_OPERATORS.get(operator), IR_TYPES.get(layout.scalar_type_of(self.type))
        if operation is None or scalar is None:
            return False
        # A GPU has no atomics for small integers. On the CPU Warp's threads take turns, so every update counts.
        if scalar.is_int and scalar.bits < 32 and not machine().small_atomics:
            return False
        if not _supports(operation, scalar) or try_coerce(value, self.type) is None:
            return False
        self.atomic(operation, value)
        return True


def _supports(operation: str, part: Any) -> bool:
    scalar = part.element if isinstance(part, ir.BufferType) else part
    if operation in ("and", "or", "xor"):
        return bool(scalar.is_int)
    return bool(scalar.is_int or scalar.is_float)
