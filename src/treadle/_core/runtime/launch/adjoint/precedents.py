"""A taped simulation launches on new arrays at every step. Each touches what the one before it did, elsewhere."""

from __future__ import annotations

import itertools
import struct
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from treadle._core.cpu.launch.layouts import BlockReader
from treadle._core.ir import PTR
from treadle._core.ir.blocks import reachable_nodes
from treadle._core.runtime.launch import arguments
from treadle._core.types.layout import POINTERS

if TYPE_CHECKING:
    from treadle._core.runtime.launch.adjoint.derivatives import Derivatives
    from treadle._core.runtime.launch.adjoint.traffic import Traffic

_MOST_REMEMBERED = 256


class _Precedent:
    """For launches with the same shapes and the same null pointers: the latest whose arrays were apart."""

    def __init__(self, are_apart: Callable[[bytes], bool]) -> None:
        self.are_apart = are_apart
        self.latest: tuple[Traffic, tuple[int, ...], int] | None = None  # with its pointers, and all but those


class Precedents:
    """Of one build of a kernel. `work_out` makes a `Traffic` from nothing."""

    def __init__(self, derivatives: Derivatives, work_out: Callable[..., Traffic]) -> None:
        kernel, footprints = derivatives.kernel, derivatives.footprints
        self._derivatives, self._work_out = derivatives, work_out
        self._arrays = sorted(kernel.arrays, key=lambda array: kernel.offsets[array.data])
        self._reader = BlockReader(kernel.offsets, self._arrays, with_addresses=True)
        starts = [kernel.offsets[array.data] for array in self._arrays]
        gaps = (start - before - POINTERS.size for before, start in itertools.pairwise([-POINTERS.size, *starts]))
        self._pointers = struct.Struct("=" + "".join(f"{gap}xQQ" for gap in gaps)).unpack_from  # of data, of gradient
        self._all_but_pointers = ~sum((1 << 8 * POINTERS.size) - 1 << 8 * start for start in starts)
        self._positions = {array.name: 2 * k for k, array in enumerate(self._arrays)}
        self._is_selective = bool(footprints.selective)
        nodes = reachable_nodes(kernel.function)
        self._sees_addresses = any(node.op == "bitcast" and node.args[0].type is PTR for node in nodes)
        self._known: dict[Any, _Precedent] = {}

    def traffic(self, dim: tuple[int, ...], packed: bytes, may_peek: bool) -> Traffic:
        block, pointers = arguments.pack_dim(*dim) + packed, self._pointers(packed)
        key = self._reader.shapes(block), may_peek, *map(bool, pointers)
        precedent = self._known.get(key) or self._new_precedent(key, block, pointers)
        if not precedent.are_apart(block):
            return self._work_out(self._derivatives, dim, packed, may_peek)
        rest = int.from_bytes(packed, "little") & self._all_but_pointers
        if latest := precedent.latest:
            traffic, old, old_rest = latest
            if rest == old_rest or not self._is_selective:
                shifts = {name: pointers[at] - old[at] for name, at in self._positions.items()}
                return traffic.moved(packed, shifts, has_new_scalars=rest != old_rest)
        traffic = self._work_out(self._derivatives, dim, packed, may_peek)
        if not (traffic.is_indirect or traffic.peeked or (self._is_selective and self._sees_addresses)):
            precedent.latest = traffic, pointers, rest
        return traffic

    def _new_precedent(self, key: Any, block: bytes, pointers: tuple[int, ...]) -> _Precedent:
        if len(self._known) >= _MOST_REMEMBERED:
            self._known.clear()
        present = [k for k in range(len(self._arrays)) if pointers[2 * k]]
        written = [k for k in present if self._arrays[k].name in self._derivatives.footprints.writes]
        return self._known.setdefault(key, _Precedent(self._reader.apartness(block, written, present)))
