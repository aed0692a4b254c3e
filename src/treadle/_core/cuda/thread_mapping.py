"""Which logical threads a hardware thread runs: the loop around a kernel's body, and the host's side of it.

General code numbers them in 64 bits, on any grid. On Treadle's own grid that takes 32, and the host works out a
multiplier for each division, as Granlund and Montgomery describe.
"""

from __future__ import annotations

import math
import struct
from collections.abc import Sequence
from typing import NamedTuple

from treadle._core.ir.primitives import define_lowered

_NUMBERING = struct.Struct("10I")  # `Numbering` in prelude/core.cuh

# That loop, in a function that has work to do before and after it.
define_lowered("each_thread", 0, effect="control", rule=lambda x, y, attr: not y)


class ThreadMapping(NamedTuple):
    """Of code for Treadle's own grid. Its arguments start with a `Numbering`."""

    width: int
    ndim: int  # zero if the threads cooperate
    group: int = 1  # Each turn runs so many neighbours along the last axis.
    resident: int = 0  # The grid has about so many threads for each multiprocessor at most, unless this is zero.

    def turns(self, dim: Sequence[int]) -> int:
        return math.prod(self._extents(dim))

    def most_blocks(self, multiprocessors: int, max_blocks: int) -> int:
        """Zero is no limit, as for `max_blocks`."""
        own = multiprocessors * -(-self.resident // self.width)
        return min(own, max_blocks) if own and max_blocks else own or max_blocks

    def numbering(self, dim: Sequence[int]) -> bytes:
        extents = [*self._extents(dim), 1, 1, 1][1:4]
        shifts = [(extent - 1).bit_length() for extent in extents]
        factors = [((1 << shift) - extent << 32) // extent + 1 for extent, shift in zip(extents, shifts, strict=True)]
        count = self.turns(dim) if self.ndim else -(-self.turns(dim) // self.width)
        return _NUMBERING.pack(count, *extents, *factors, *shifts)

    def _extents(self, dim: Sequence[int]) -> list[int]:
        return [*dim[:-1], -(-dim[-1] // self.group)]


def thread_loop(mapping: ThreadMapping | None, width: int, cooperates: bool, repeats: bool) -> list[str]:
    """The loop's opening, and the statements with which its body starts."""
    lane = f"block * {width} + hardware_lane()"
    if mapping is None and cooperates:
        head = "int64 block = hardware_block()", f"block * {width} < launch.threads()", "block += hardware_blocks()"
        body = [f"const Thread thread(launch, {lane});"]
    elif mapping is None:
        head = "int64 index = hardware_thread()", "index < launch.threads()", "index += hardware_threads()"
        body = ["const Thread thread(launch, index);"]
    elif cooperates:
        head = "uint32 turn = blockIdx.x", "turn < params.numbering.count", "turn += gridDim.x"
        body = ["const int64 block = turn;", f"const Thread thread(launch, {lane});"]
    else:
        start = f"uint32 turn = blockIdx.x * {width} + threadIdx.x"
        head = start, "turn < params.numbering.count", f"turn += gridDim.x * {width}"
        body = [f"const Thread thread(launch, turn, params.numbering, {mapping.ndim});"]
    return [
        '_Pragma("unroll 1") for ({}; {}; {})'.format(*head) if repeats else "if (const {}; {})".format(*head),
        *body,
    ]
