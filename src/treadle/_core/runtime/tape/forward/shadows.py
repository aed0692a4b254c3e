"""Memory that mirrors the gradients of a tape, byte for byte.

Tangents lie there, so that views, overlaps and strides mean for them exactly what they mean for gradients.
"""

from __future__ import annotations

import bisect
import copy
from collections.abc import Iterable
from typing import Any

from treadle._core.runtime.arrays import copying
from treadle._core.runtime.arrays.dense import array
from treadle._core.runtime.devices import lookup, memory
from treadle._core.runtime.launch.adjoint.areas import Area, neighbourhoods

_MOST_SPARE = 4  # for a group: a product with the Hessian takes three shadows, while its last result may still live


def whole_of(gradient: array) -> array:
    """The gradient that this one is a view of."""
    return gradient if gradient._whole is None else gradient._whole


def with_gradient(data: array, gradient: array | None) -> array:
    """The same elements, with another gradient."""
    twin = data._view(0, data.shape, data.strides)
    twin._retain_grad = False
    twin._set_grad(gradient)
    return twin


def copy_of(held: array) -> array:
    """No tape sees it being made."""
    twin = array(None, held.dtype, held.shape, device=held.device)
    copying.transfer(twin, held)
    return twin


class _Lease:
    """Owns a shadow on the CPU, and leaves it for a later sweep. Fresh pages would cost more than most kernels."""

    def __init__(self, spare: list[tuple[int, Any]], block: tuple[int, Any]) -> None:
        self._spare, self._block = spare, block

    def __del__(self) -> None:
        if len(self._spare) < _MOST_SPARE:
            self._spare.append(self._block)


class _Borrowed:
    def __init__(self, owner: Any, loan: object) -> None:
        self._kept = owner, loan


class Shadows:
    """Arrays that overlap form a group, which has a number. Its shadow is made on first use, and starts as zeros."""

    def __init__(self, arrays: Iterable[array]) -> None:
        by_area = {Area.of_array(held): held for held in arrays if held.size}
        groups = neighbourhoods(by_area)
        self._hulls, self._members = list(map(Area.around, groups)), [by_area[group[0]] for group in groups]
        self._starts = [hull.low for hull in self._hulls]
        self._made: dict[int, tuple[int, Any]] = {}  # how far from the original it lies, and its owner
        self._spare: list[list[tuple[int, Any]]] = [[] for _ in groups]  # which twins share

    def blank(self) -> Shadows:
        """Of the same arrays."""
        twin = copy.copy(self)
        twin._made = {}
        return twin

    def on_loan(self, loan: object) -> Shadows:
        """The same memory. This and its views keep `loan` alive."""
        twin = self.blank()
        twin._made = {group: (shift, _Borrowed(owner, loan)) for group, (shift, owner) in self._made.items()}
        return twin

    def find(self, held: array) -> int | None:
        """The group that has all of an array."""
        if not held.size:
            return None
        area = Area.of_array(held)
        group = bisect.bisect(self._starts, area.low) - 1
        return group if group >= 0 and area.high <= self._hulls[group].high else None

    def group(self, address: int | None) -> int:
        """For an address that is known to be in one."""
        return bisect.bisect(self._starts, address or 0) - 1

    def is_all_of_group(self, held: array) -> bool:
        return Area.of_array(held) == self._hulls[self.group(held._ptr)]

    def adopt(self, held: array, shadow: array) -> None:
        """Let an array that is laid out like `held` be its shadow."""
        self._made[self.group(held._ptr)] = (shadow._ptr or 0) - (held._ptr or 0), shadow

    def _shadow(self, address: int | None) -> tuple[int, Any]:
        if (made := self._made.get(group := self.group(address))) is None:
            hull, member = self._hulls[group], self._members[group]
            allocate = lookup.get_preferred_device().allocate_pinned if member.pinned else member.device.allocate
            padding = hull.low % memory.ALIGNMENT
            spare = self._spare[group]
            start, owner = block = spare.pop() if spare else allocate(padding + hull.run)
            if member.device.is_cpu and not member.pinned:  # No stream can still be using that.
                owner = _Lease(spare, block)
            made = self._made[group] = start + padding - hull.low, owner
            span = hull.moved(made[0]).span(member.device, owner)
            member.device.fill(span, bytes(span.element_size))
        return made

    def address(self, held: array) -> int:
        return (held._ptr or 0) + self._shadow(held._ptr)[0]

    def area(self, area: Area) -> Area:
        return area.moved(self._shadow(area.low)[0])

    def view(self, held: array) -> array:
        shift, owner = self._shadow(held._ptr)
        region = memory.Region((held._ptr or 0) + shift, held.shape, held.strides, owner)
        return array._over(region, held.dtype, held.device, held.pinned)
