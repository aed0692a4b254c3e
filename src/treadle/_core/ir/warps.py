"""What the lanes of a warp do together. A warp is 32 consecutive lanes of a block. Only CUDA has these primitives.

    shuffle(value, source)     the value of lane `source % 32` of this warp; unspecified if that lane is not here
    ballot(condition)          a uint32 with a bit for each lane of this warp that is here and whose condition holds

They are cooperative, as `barrier` is, but order no accesses to memory. The functions built on them need whole warps.
"""

from __future__ import annotations

from treadle._core.ir.builder import Builder
from treadle._core.ir.nodes import Value
from treadle._core.ir.scalars import U32

WARP = 32
_DISTANCES = (1, 2, 4, 8, 16)


def shuffle(b: Builder, value: Value, source: Value) -> Value:
    return b.append("shuffle", (value, source), (value.type,))[0]


def ballot(b: Builder, condition: Value) -> Value:
    return b.append("ballot", (condition,), (U32,))[0]


def warp_reduce(b: Builder, operation: str, value: Value, lane: Value) -> Value:
    """A butterfly, which gives every lane the same result. `lane` is the position in the block."""
    for distance in _DISTANCES:
        value = b.op(operation, value, shuffle(b, value, b.op("xor", lane, distance)))
    return value


def warp_scan(b: Builder, operation: str, value: Value, lane: Value) -> Value:
    """Hillis and Steele's inclusive scan."""
    for distance in _DISTANCES:
        combined = b.op(operation, shuffle(b, value, b.op("sub", lane, distance)), value)
        value = b.select(b.op("ge", b.op("and", lane, WARP - 1), distance), combined, value)
    return value
