"""Which logical threads a hardware thread runs: the loop around a kernel's body, and the host's side of it.

General code numbers them in 64 bits, on any grid. On Treadle's own grid that takes 32, and the host works out a
multiplier for each division, as Granlund and Montgomery describe.
"""

from __future__ import annotations

import functools
import math
import struct
from collections.abc import Sequence
from typing import NamedTuple

from treadle._core.ir.primitives import define_lowered

_COUNT, _DIVISORS = struct.Struct("I"), struct.Struct("9I")  # `Numbering` in prelude/core.cuh

# It adds zero. The loop mostly has one turn, yet the compiler would hoist every address that follows from the lane out
# of it, and keep each in a register throughout.
_LANE_OF_TURN = "const auto hardware_lane = [=] { return int32(threadIdx.x + (turn >> 31)); };"

# That loop, in a function that has work to do before and after it.
define_lowered("each_thread", 0, effect="control", rule=lambda x, y, attr: not y)


class ThreadMapping(NamedTuple):
    """Of code for Treadle's own grid. Its arguments start with a `Numbering`."""

    width: int
    ndim: int  # zero if the threads cooperate
    group: int = 1  # Each turn runs so many neighbours along the last axis.
    resident: int = 0  # The grid has about so many threads for each multiprocessor at most, unless this is zero.

    def most_blocks(self, multiprocessors: int, max_blocks: int) -> int:
        """Zero is no limit, as for `max_blocks`."""
        own = multiprocessors * -(-self.resident // self.width)
        return min(own, max_blocks) if own and max_blocks else own or max_blocks

    def number(self, dim: Sequence[int]) -> tuple[int, bytes]:
        """The blocks that would give each turn a thread of its own, and the `Numbering`."""
        last = -(-dim[-1] // self.group)
        turns = math.prod(dim[:-1]) * last
        blocks = -(-turns // self.width)
        return blocks, _COUNT.pack(turns if self.ndim else blocks) + _divisors((*dim[:-1], last)[1:])


@functools.lru_cache(256)
def _divisors(extents: tuple[int, ...]) -> bytes:
    extents = (*extents, 1, 1, 1)[:3]
    shifts = [(extent - 1).bit_length() for extent in extents]
    factors = [(((1 << shift) - extent) << 32) // extent + 1 for extent, shift in zip(extents, shifts, strict=True)]
    return _DIVISORS.pack(*extents, *factors, *shifts)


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
        body = ["const int64 block = turn;", *[_LANE_OF_TURN] * repeats, f"const Thread thread(launch, {lane});"]
    else:
        start = f"uint32 turn = blockIdx.x * {width} + threadIdx.x"
        head = start, "turn < params.numbering.count", f"turn += gridDim.x * {width}"
        body = [f"const Thread thread(launch, turn, params.numbering, {mapping.ndim});"]
    return [
        '_Pragma("unroll 1") for ({}; {}; {})'.format(*head) if repeats else "if (const {}; {})".format(*head),
        *body,
    ]
