"""Turns the indices of an access into addresses, and checks them."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterable, Sequence
from functools import reduce

from treadle._core.cpu.emit import support
from treadle._core.cpu.emit.arithmetic import Arithmetic
from treadle._core.cpu.emit.frame import Frame
from treadle._core.cpu.emit.spelling import ZERO, llvm_type
from treadle._core.cpu.nodes import Proof
from treadle._core.cpu.transforms.indices import counts_within, is_clamped
from treadle._core.ir import BOOL, I32, I64, AccessOperands, Node, ScalarType, Value
from treadle._core.ir.folding import made_by
from treadle._core.passes.analysis.uniformity import Stride

_LARGEST_SHIFT = 1024
_LONGEST_PITCH = 16  # scalars; past this, shuffling costs more than fetching each lane's own


class Addressing:
    """Fast paths take indices in [0, extent). The others, negative ones included, go through `support`."""

    def __init__(self, f: Frame, node: Node) -> None:
        self.f = f
        self.node = node
        self.access = node.attr
        self.operands = operands = AccessOperands.of(node)
        array = operands.array
        self.axes = list(zip(operands.indices, array.shape, array.strides, strict=True))
        self.proof = f.module.proofs.get(node) or Proof((not node.attr.checked,) * node.attr.ndim)
        if f.counters and not all(self.proof.valid):
            axes = zip(self.proof.valid, self.axes, strict=True)
            valid = (known or counts_within(f.counters.get(index), extent) for known, (index, extent, _) in axes)
            self.proof = self.proof._replace(valid=tuple(valid))
        self.is_proven = all(self.proof.valid)
        self.descriptor_is_uniform = f.uniform(array.data, *array.shape, *array.strides)
        self.is_uniform = self.descriptor_is_uniform and f.uniform(operands.offset, *operands.indices)

    def _in_range(self, arithmetic: Arithmetic, index: Value, text: str, extent: Value) -> str:
        if not self.f.module.check_bounds:
            return arithmetic.op("le", index.type, ZERO, text)
        limit = arithmetic.cast(self.f.at(extent, arithmetic.width), I32, index.type)
        return arithmetic.instruction("icmp ult", index.type, text, limit)

    def _both(self, scalars: list[str], vectors: list[str]) -> str:
        f = self.f
        if vectors:
            scalars = [*scalars, f.everywhere(reduce(lambda x, y: f.wide.op("and", BOOL, x, y), vectors))]
        return reduce(lambda x, y: f.scalar.op("and", BOOL, x, y), scalars) if scalars else "true"

    def valid(self) -> str:
        """Whether every running lane may take a fast path."""
        if self.node not in self.f.limits:
            return self._valid_along(self.axes)
        f, index = self.f, self.operands.indices[-1]
        arithmetic = f.scalar if f.uniform(index) else f.wide
        limit = f.code.splat("i32", f.limits[self.node], arithmetic.width)
        below = arithmetic.instruction("icmp ult", I32, f.at(index, arithmetic.width), limit)
        return below if f.uniform(index) else f.everywhere(below)

    def _valid_along(self, axes: Sequence[tuple[Value, Value, Value]]) -> str:
        f, scalars, vectors = self.f, [], []
        for (index, extent, _), is_valid in zip(axes, self.proof.valid, strict=False):
            if is_valid:
                continue
            stride = f.stride(index)
            if f.uniform(extent) and is_clamped(index, extent):
                scalars.append(f.scalar.op("lt", I32, "0", f.get(extent)))
            elif f.uniform(index, extent):
                scalars.append(self._in_range(f.scalar, index, f.get(index), extent))
            elif stride is not None and f.mask is None and f.uniform(extent):
                last = f.scalar.op("add", I32, f.get(index), str(stride * (f.width - 1)))
                scalars += [self._in_range(f.scalar, index, end, extent) for end in (f.get(index), last)]
            else:
                vectors.append(self._in_range(f.wide, index, f.vector(index), extent))
        return self._both(scalars, vectors)

    def _sum(self, arithmetic: Arithmetic, start: str, terms: Iterable[tuple[ScalarType, str, str]]) -> str:
        for type, text, stride in terms:
            start = arithmetic.op(
                "add", I64, start, arithmetic.op("mul", I64, arithmetic.cast(text, type, I64), stride)
            )
        return start

    def _widened(self, index: Value, text: str, stride: Value) -> tuple[str, int]:
        """A valid index as an i64 and a constant to add, so that a[k], a[k + 1], ... share a register.

        It cannot have overflowed if it is a lane's index, which is never negative, plus anything; or if it is anything
        plus a positive number.
        """
        f, terms = self.f, made_by(index, "add")
        if index in f.lane_indices:
            return f.lane_indices[index], 0
        if terms and all(f.has(term) and f.stride(term) is not None for term in terms):
            base, shift = terms[::-1] if terms[1] in f.lane_indices else terms
            if base in f.lane_indices:
                return f.scalar.op("add", I64, f.lane_indices[base], f.scalar.cast(f.get(shift), I32, I64)), 0
            if 0 < (shift.const or 0) <= _LARGEST_SHIFT and stride.const is not None:
                return f.scalar.cast(f.get(base), base.type, I64), shift.const * stride.const
        return f.scalar.cast(text, index.type, I64), 0

    def emit_invariant_part(self) -> None:
        """In front of a loop: as much of the address as is known by now, which the access will then reuse."""
        f, operands = self.f, self.operands
        known = itertools.takewhile(lambda axis: f.has(axis[0]) and f.has(axis[2]), self.axes)
        if f.has(operands.array.data) and f.has(operands.offset):
            self.pointer_at([f.get(index) for index, _, _ in known])

    def emit_row(self) -> None:
        """In front of a loop in which only the last index changes: the address of the row, and a limit for that index.

        The limit is zero if the row is bad, so one comparison in each trip checks all axes.
        """
        f, (*rows, (index, extent, _)) = self.f, self.axes
        fixed = [self.operands.array.data, self.operands.offset, extent, *itertools.chain(*rows)]
        if not (all(map(f.has, fixed)) and f.uniform(*fixed)) or f.has(index):
            return
        self.emit_invariant_part()
        if f.module.check_bounds and index.type is I32 and not any(self.proof.valid) and extent.const is None:
            limit = f.scalar.select(self._valid_along(rows), I32, f.get(extent), "0")
            f.limits[self.node] = f.code.opaque("i32", limit)

    def pointer_at(self, indices: Sequence[str]) -> str:
        f, operands = self.f, self.operands
        start = f.scalar.op("add", I64, f.get(operands.array.data), f.scalar.cast(f.get(operands.offset), I32, I64))
        terms, displacement = [], 0
        for (index, _, stride), text in zip(self.axes, indices, strict=False):
            wide, constant = self._widened(index, text, stride)
            terms.append((I64, wide, f.get(stride)))
            displacement += constant
        return f.code.offset(self.pointer(self._sum(f.scalar, start, terms)), displacement)

    def pointer(self, address: str) -> str:
        return self.f.code.pure(f"inttoptr i64 {address} to ptr")

    def scalar(self) -> str:
        """The pointer that all lanes share."""
        f = self.f
        direct = self.pointer_at([f.get(index) for index in self.operands.indices])
        return f.code.usually(self.valid(), [("ptr", direct)], lambda: [support.resolve_shared(f, self.node)])[0]

    def split(self) -> tuple[str, list[tuple[Value, Value]]]:
        """The part of the address that all lanes share, and the other terms as (value, factor)."""
        f, one = self.f, Value(I64, const=1)
        terms = [(self.operands.array.data, one), (self.operands.offset, one), *((i, s) for i, _, s in self.axes)]
        shared = [(value.type, f.get(value), f.get(factor)) for value, factor in terms if f.uniform(value, factor)]
        return self._sum(f.scalar, "0", shared), [term for term in terms if not f.uniform(*term)]

    def progression(self) -> tuple[str, str] | None:
        """Lane 0's pointer and the bytes from each lane to the next, if only the run knows that distance."""
        f, operands = self.f, self.operands
        steps = [f.stride(index) for index in operands.indices]
        if None in steps or not (self.descriptor_is_uniform and f.uniform(operands.offset)):
            return None
        axes = zip(steps, operands.array.strides, strict=True)
        distance = self._sum(f.scalar, "0", [(I64, str(step), f.get(stride)) for step, stride in axes if step])
        return self.pointer_at([f.get(index) for index in operands.indices]), distance

    def direct_vector(self) -> str:
        """Each lane's address, for indices that are `valid`."""
        f, (shared, terms) = self.f, self.split()
        varying = [(value.type, f.vector(value), f.vector(factor)) for value, factor in terms]
        return self._sum(f.wide, f.spread(I64, shared, 0), varying)

    def resolved_vector(self) -> str:
        return self.f.code.load(llvm_type(I64, self.f.width), support.resolve(self.f, self.node))

    def vector(self) -> str:
        """Each running lane's address, whatever the indices."""
        return self.f.code.choose(
            self.valid(),
            [llvm_type(I64, self.f.width)],
            lambda: [self.direct_vector()],
            lambda: [self.resolved_vector()],
            likely=True,
        )[0]

    # Lanes at equal distances

    def _pitch(self, stride_of: Callable[[Value], Stride]) -> int | None:
        distance = self.f.stride(self.operands.offset)
        if distance is None or not self.descriptor_is_uniform:
            return None
        for index, _, stride in self.axes:
            step = stride_of(index)
            if step is None or (step and stride.const is None):
                return None
            distance += step and step * stride.const
        pitch, rest = divmod(distance, self.access.type.size)
        lanes_overlap = abs(pitch) < self.access.count and self.node.op != "load"
        return None if rest or lanes_overlap or abs(pitch) > max(_LONGEST_PITCH, self.access.count) else pitch

    def pitch(self) -> int | None:
        """The distance in scalars from one lane's element to the next, if one wide access can reach them all."""
        return self._pitch(self.f.stride)

    def likely_pitch(self) -> int | None:
        assert self.f.uniformity is not None
        return self._pitch(self.f.uniformity.likely)

    def evenly_spaced(self) -> tuple[str, str]:
        """Whether the running lanes are valid and at the likely pitch, and if so, lane 0's pointer."""
        f, firsts, matches = self.f, [], []
        assert f.uniformity is not None
        for index in self.operands.indices:
            if f.stride(index) is not None:
                firsts.append(f.get(index))
                continue
            firsts.append(f.code.pure(f"extractelement {f.type_of(index)} {f.get(index)}, i32 0"))
            expected = f.spread(index.type, firsts[-1], f.uniformity.likely(index) or 0)
            matches.append(f.wide.op("eq", index.type, f.get(index), expected))
        valid = self.valid()
        return self._both([valid], matches), self.pointer_at(firsts)
