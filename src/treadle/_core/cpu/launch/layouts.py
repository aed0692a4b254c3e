"""Reads from a launch's argument block how its arrays lie in memory."""

from __future__ import annotations

import itertools
import math
import struct
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, NamedTuple

from treadle._core.cpu.launch.variant import HEADER_BYTES
from treadle._core.ir import ArrayParameter
from treadle._core.types.layout import picker

_HEADER = struct.Struct("5q")
_POINTER = struct.Struct("Q")
_DESCRIPTOR_BYTES = 64
_MOST_ARRANGEMENTS = 256
_MOST_COMPARED = 128  # pairs of arrays; for more, sorting is quicker


def launch_extents(block: bytes) -> list[int]:
    ndim, *extents = _HEADER.unpack_from(block)
    return extents[:ndim]


def thread_index(number: int, dim: Sequence[int]) -> list[int]:
    """Of the thread with this position in row-major order."""
    index = list[int]()
    for extent in reversed(dim):
        number, position = divmod(number, extent)
        index.insert(0, position)
    return index


class Layout(NamedTuple):
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    element_size: int

    @property
    def reach(self) -> tuple[int, int]:
        """The range of its bytes, from its address."""
        reaches = [(extent - 1) * stride for extent, stride in zip(self.shape, self.strides, strict=True)]
        below, above = sum(min(x, 0) for x in reaches), sum(max(x, 0) for x in reaches)
        return (0, 0) if 0 in self.shape else (below, above + self.element_size)

    @property
    def overlaps_itself(self) -> bool:
        covered = self.element_size
        for stride, extent in sorted(zip(map(abs, self.strides), self.shape, strict=True)):
            if extent > 1 and stride < covered:
                return True
            covered += stride * (extent - 1)
        return False

    @property
    def dense_bytes(self) -> int | None:
        size = math.prod(self.shape) * self.element_size
        return size if self.reach == (0, size) else None


class Overlaps:
    """Finds which of the `updated` arrays overlap themselves or another that is `accessed`, or have no memory."""

    def __init__(self, layouts: Sequence[Layout], updated: Sequence[int], accessed: Sequence[int]) -> None:
        self._always = {position for position in updated if layouts[position].overlaps_itself}
        self._reaches = [(position, *layouts[position].reach) for position in accessed]
        self._updated = updated

    def among(self, addresses: Sequence[int]) -> tuple[int, ...]:
        aliased, furthest, owner = set(self._always), 0, -1
        for start, end, position in sorted([(addresses[k] + a, addresses[k] + b, k) for k, a, b in self._reaches]):
            if start < furthest:
                aliased.update((position, owner))
            if end > furthest:
                furthest, owner = end, position
        return tuple([position for position in self._updated if position in aliased or not addresses[position]])

    def groups(self, addresses: Sequence[int]) -> tuple[tuple[int, tuple[int, int]], ...]:
        """Arrays that overlaps link to an `updated` one, each with the first of its group and the bytes from it."""
        spans = sorted([(at + a, at + b, k) for k, a, b in self._reaches if (at := addresses[k]) and b])
        groups, furthest = list[list[int]](), 0
        for start, end, position in spans:
            if start < furthest:
                groups[-1].append(position)
            else:
                groups.append([position])
            furthest = max(furthest, end)
        if len(groups) == len(spans) and not self._always:
            return ()
        shared = (x for x in groups if (x[1:] or x[0] in self._always) and any(k in self._updated for k in x))
        return tuple(sorted((k, (min(x), addresses[k] - addresses[min(x)])) for x in shared for k in x))


def overlapping_pairs(
    layouts: Sequence[Layout], addresses: Sequence[int], written: Collection[int], accessed: Sequence[int]
) -> tuple[tuple[int, int], ...]:
    """Of arrays that are `accessed`, of which at least one is `written`. One may be paired with itself."""
    pairs = [(position, position) for position in written if layouts[position].overlaps_itself]
    reaches = sorted((*(addresses[k] + end for end in layouts[k].reach), k) for k in accessed)
    earlier: list[tuple[int, int]] = []
    for start, end, position in reaches:
        earlier = [(reach, other) for reach, other in earlier if reach > start]
        pairs += [(min(k, position), max(k, position)) for _, k in earlier if k in written or position in written]
        earlier.append((end, position))
    return tuple(sorted(pairs))


class BlockReader:
    """`facts(block)` gives, as a key, all that a plan depends on. `shapes(block)` is that without the addresses."""

    def __init__(
        self,
        offsets: Sequence[int],
        arrays: Sequence[ArrayParameter],
        with_addresses: bool,
        divisors: Sequence[int] = (),
    ) -> None:
        self._offsets, self._arrays = offsets, arrays
        fields = {offsets[position]: 8 for array in arrays for position in array.strides}
        fields |= {offsets[position]: 4 for position in divisors}
        if with_addresses:
            fields |= {offsets[position]: 4 for array in arrays for position in array.shape}
        self._pointers = [HEADER_BYTES + offsets[array.data] for array in arrays]
        self.shapes = picker(HEADER_BYTES, fields)
        # From its address to its last stride, a descriptor is one piece.
        ends = ((offsets[x.data], offsets[x.strides[-1]] + 8 if x.strides else 0) for x in arrays if with_addresses)
        self._fields = fields | {
            start: end - start if 0 < end - start <= _DESCRIPTOR_BYTES else 8 for start, end in ends
        }
        self.facts = picker(HEADER_BYTES, self._fields)

    def facts_with(self, scalars: Mapping[int, int]) -> Callable[[bytes], tuple[bytes, ...]]:
        """As `facts`, with the arguments of these offsets and sizes too."""
        return picker(HEADER_BYTES, {**scalars, **self._fields})

    def apartness(self, block: bytes, written: Collection[int], accessed: Sequence[int]) -> Callable[[bytes], bool]:
        """A quick test, for launches with these `shapes`, that the arrays exist and none overlaps a written one."""
        layouts, offsets = self.layouts(block), sorted({self._pointers[k] for k in accessed})
        if len(written) * len(accessed) > _MOST_COMPARED or any(layouts[k].overlaps_itself for k in written):
            return lambda block: False
        gaps = (
            f"{offset - before - _POINTER.size}xQ" for before, offset in itertools.pairwise([-_POINTER.size, *offsets])
        )
        unpack = struct.Struct("=" + "".join(gaps)).unpack_from
        spans = {k: (offsets.index(self._pointers[k]), *layouts[k].reach) for k in accessed}
        others = ((spans[j], spans[k]) for j in written for k in accessed if k > j or k not in written)
        pairs = [
            (j, k, other_start - end, other_end - start) for (j, start, end), (k, other_start, other_end) in others
        ]

        def are_apart(block: bytes) -> bool:
            addresses = unpack(block)
            for j, k, low, high in pairs:
                if low < addresses[j] - addresses[k] < high:
                    return False
            return 0 not in addresses

        return are_apart

    def addresses(self, block: bytes) -> list[int]:
        return [_POINTER.unpack_from(block, at)[0] for at in self._pointers]

    def layouts(self, block: bytes) -> list[Layout]:
        def read(code: str, positions: Sequence[int]) -> tuple[int, ...]:
            offsets = self._offsets
            return tuple(struct.unpack_from(code, block, HEADER_BYTES + offsets[at])[0] for at in positions)

        return [Layout(read("i", x.shape), read("q", x.strides), x.element_size) for x in self._arrays]


class Arrangement(NamedTuple):
    """What launches with the same extents and strides share."""

    shapes: tuple[bytes, ...]
    layouts: list[Layout]
    overlaps: Overlaps
    answers: dict[Any, Any]  # for whoever asked for it to keep


class Arrangements:
    """Simulations launch on new arrays of the same shapes at every step, so the recent ones are kept."""

    def __init__(self, reader: BlockReader, updated: Sequence[int], accessed: Sequence[int]) -> None:
        self._reader, self._updated, self._accessed = reader, updated, accessed
        self._known: dict[tuple[bytes, ...], Arrangement] = {}

    def of(self, block: bytes) -> Arrangement:
        known = self._known.get(shapes := self._reader.shapes(block))
        if known is None:
            if len(self._known) > _MOST_ARRANGEMENTS:
                self._known.clear()
            layouts = self._reader.layouts(block)
            overlaps = Overlaps(layouts, self._updated, self._accessed)
            known = self._known[shapes] = Arrangement(shapes, layouts, overlaps, {})
        return known
