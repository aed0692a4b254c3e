"""Register layouts: which lane holds each element of a tile, and in which of its slots.

The lane and the slot are each written in a mixed radix, lowest digit first, and every digit moves a fixed step through
the tile's row-major order, as in CuTe. 256 elements in 32 lanes, with four neighbours in each:

    lanes (32, step 4)   slots (4, step 1), (2, step 128)      element = 4 * lane + slot % 4 + 128 * (slot / 4)
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

from treadle._core.ir import I32, U32, Builder, Value


class Digit(NamedTuple):
    extent: int
    step: int


class Layout(NamedTuple):
    """It reaches each element below `size` once. Lanes beyond `lane_count` hold nothing."""

    name: str  # for `wp.explain`
    lanes: tuple[Digit, ...]
    slots: tuple[Digit, ...]  # The first has a step of 1.

    @property
    def lane_count(self) -> int:
        return math.prod(digit.extent for digit in self.lanes)

    @property
    def slot_count(self) -> int:
        return math.prod(digit.extent for digit in self.slots)

    @property
    def size(self) -> int:
        return self.lane_count * self.slot_count

    @property
    def vector(self) -> int:
        """How many neighbouring elements lie in neighbouring slots."""
        return self.slots[0].extent

    def element(self, b: Builder, shape: Sequence[int], lane: Value, slot: Value) -> list[Value]:
        """The index of what is in a lane's slot. The first may be beyond a shape that is smaller than the layout."""
        places = [*zip(digits_of(b, lane, self.lanes), self.lanes, strict=True)]
        places += zip(digits_of(b, slot, self.slots), self.slots, strict=True)
        places = [(value, digit) for value, digit in places if digit.extent > 1]
        axes = _along_axes(b, places, shape)
        if axes is not None:
            return [_weighted_sum(b, axis) for axis in axes]
        inner = [Digit(extent, 0) for extent in reversed(shape[1:])]
        return digits_of(b, _weighted_sum(b, places), [*inner, Digit(self.size, 0)])[::-1]


def cyclic(size: int, width: int, vector: int = 1) -> Layout:
    """The lanes take turns, with `vector` elements each. With one, each element is in the lane that owns it."""
    name = f"cyclic in groups of {vector}" if vector > 1 else "cyclic"
    lanes = min(width, -(-size // vector))
    return Layout(
        name, (Digit(lanes, vector),), (Digit(vector, 1), Digit(-(-size // (width * vector)), width * vector))
    )


def digits_of(b: Builder, number: Value, radix: Sequence[Digit]) -> list[Value]:
    """Of an int32 that is not negative."""
    rest, digits = b.cast(number, U32), []
    for digit in radix:
        digits.append(b.cast(b.op("rem", rest, digit.extent), I32))
        rest = b.op("div", rest, digit.extent)
    return digits


_Places = list[tuple[Value, Digit]]


def _weighted_sum(b: Builder, places: _Places) -> Value:
    total = b.const(I32, 0)
    for value, digit in places:
        total = b.op("add", total, b.op("mul", value, digit.step))
    return total


def _along_axes(b: Builder, places: _Places, shape: Sequence[int]) -> list[_Places] | None:
    """The digits of each index, if none carries into another axis. A slot's part of an index is then a constant."""
    strides = [math.prod(shape[axis + 1 :]) for axis in range(len(shape))]
    axes: list[_Places] = [[] for _ in shape]
    pending = list(places)
    while pending:
        value, (extent, step) = pending.pop()
        axis = next(axis for axis, stride in enumerate(strides) if stride <= step)
        if step % strides[axis]:
            return None
        if axis and extent * step > strides[axis - 1]:
            if strides[axis - 1] % step:
                return None
            low = Digit(strides[axis - 1] // step, step)
            high = Digit(-(-extent // low.extent), strides[axis - 1])
            pending += zip(digits_of(b, value, (low, high)), (low, high), strict=True)
        else:
            axes[axis].append((value, Digit(extent, step // strides[axis])))
    reaches = [sum((digit.extent - 1) * digit.step for _, digit in axis) for axis in axes]
    return axes if all(reach < extent for reach, extent in zip(reaches[1:], shape[1:], strict=True)) else None
