"""What the CPU's last passes add to the IR, and the emitter reads.

    lanes(start, stop) body      Runs the body for each int32 index in [start, stop), a vector at a time. attr: `Lanes`.
                                 If the body may bail out, it gives the first index that has not run.
    bail_unless(condition)       Ends the `lanes` loop unless this holds in each running lane.
    running(base, index, step)   From here on, a fault belongs to thread `base + index * step`.
    accumulator()                A running total in registers. attr: `Accumulator`.
    accumulate(total, value)     Each running lane adds its value to one.
    total(total)                 Its value so far.

Code outside `lanes` is scalar.
"""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

from treadle._core.ir import BOOL, I32, I64, PTR, Access, Builder, Function, Parallel, Region, ScalarType, Value
from treadle._core.ir.blocks import reduction_identity
from treadle._core.ir.primitives import define_lowered as _define
from treadle._core.ir.scalars import Number

_define("lanes", 2, effect="control", rule=lambda x, y, attr: x == [I32, I32] and y in ([], [I32]) and attr.width > 0)
_define("bail_unless", 1, effect="control", rule=lambda x, y, attr: (x, y) == ([BOOL], []), within="lanes")
_define("running", 3, effect="report", rule=lambda x, y, attr: (x, y) == ([I64, I32, I64], []), within="lanes")
_define("accumulator", 0, effect="read", rule=lambda x, y, attr: y == [PTR])
_define("accumulate", 2, effect="write", rule=lambda x, y, attr: (x, y) == ([PTR, attr.type], []), within="lanes")
_define("total", 1, effect="read", rule=lambda x, y, attr: (x, y) == ([PTR], [attr.type]))

UNROLLED_VECTORS = 2
"""A short `lanes` loop with constant ends has at most this many vectors, and is emitted as straight code."""


class Lanes(NamedTuple):
    width: int
    full: bool = False  # the range is a multiple of the width, so no lane is ever off at the start
    repeats: int = 1  # vectors in each trip; the range is a multiple of that many
    is_short: bool = False  # it would not repay a steady state
    prefetched: frozenset[str] = frozenset()  # the arrays in which it fetches ahead, for the blocks that come next


class Trips(Parallel):
    """The attribute of a `parallel` loop that was a serial one. Where the runs of one write meet, they go in order."""


class Likely(NamedTuple):
    """The attribute of an `if` whose second arm hardly ever runs."""


class Tested(Access):
    """The attribute of an unchecked load whose indices have been compared with its extents. So zero is valid too."""


class Proof(NamedTuple):
    """What is known about the indices of an access."""

    valid: tuple[bool, ...]  # for each axis, in the running lanes
    in_all_lanes: bool = False  # every index is valid in the other lanes too


class Accumulator(NamedTuple):
    type: ScalarType
    reduction: str
    width: int
    neutral: Number  # what it starts from, and what a lane that is not running contributes


def neutral_update(operation: str, type: ScalarType) -> Number:
    """The operand with which an atomic leaves every value as it is, a negative zero and a NaN included."""
    if type.is_float and operation in ("add", "min", "max"):
        return -0.0 if operation == "add" else math.nan
    return reduction_identity(operation, type)


class Exclusive(Access):
    """The attribute of an atomic on memory that no other worker touches meanwhile, so it needs no lock."""


class Summed(Exclusive):
    """The same, for an addition to an array that the kernel only adds to. It may be made at any later time."""


class Streamed(Access):
    """The attribute of a store that should bypass the caches, which saves reading the memory before writing it."""


class Accumulated(Access):
    """The attribute of an atomic that scheduling turns into an accumulator."""


def early_or(b: Builder, was_made: Value, early: Sequence[Value], load: Callable[[], Sequence[Value]]) -> list[Value]:
    """The results of a load that was made ahead of its place, or else those of the original."""
    results = b.branch(was_made, lambda: early, load)
    if was_made.const is None:
        b.region.nodes[-1].attr = Likely()
    return results


def vector_bodies_with_loops(function: Function) -> list[Region]:
    bodies = (node.regions[0] for node in function.body.walk() if node.op == "lanes" and node.attr.width > 1)
    return [body for body in bodies if any(node.op == "loop" for node in body.walk())]
