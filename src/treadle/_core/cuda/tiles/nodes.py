"""What the passes over tiles know of the GPU, and what they add to the IR."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple

from treadle._core.cuda.facts import ArrayFacts, LaunchFacts
from treadle._core.cuda.tiles.layouts import Layout
from treadle._core.ir import (
    F32,
    I32,
    I64,
    PTR,
    U32,
    Access,
    AccessOperands,
    ArrayView,
    Builder,
    Function,
    Location,
    Node,
    ScalarType,
    Value,
)
from treadle._core.ir.primitives import define_lowered

AMPERE = 80  # the first architecture with `cp.async`, and with the shapes of `mma` that are used here


class BlockTarget(NamedTuple):
    width: int
    arch: int
    shared_bytes: int  # the most that a block may take for the sake of speed
    widens: bool  # accesses to arrays
    checks_bounds: bool
    facts: LaunchFacts
    notes: list[tuple[Location | None, str]]  # for `wp.explain`

    def arrays_of(self, function: Function) -> dict[Value, ArrayFacts]:
        """By their pointers."""
        return {function.body.params[array.data]: known for array, known in self.facts.arrays}


class Placed(NamedTuple):
    """The attribute of a `parallel` loop, as `Parallel`, with what has been decided about it."""

    reductions: tuple[str, ...] = ()
    owned: bool = False
    product: str = ""
    layout: Layout | None = None  # Run n is made by the lane that has element n.
    is_ahead: bool = False  # What it stores is complete only after a `wait_for_copies` and a barrier.


def placed(loop: Node) -> Placed:
    return Placed(*loop.attr)


class Trips(NamedTuple):
    """The attribute of a `loop` that these passes make. One that indexes registers has to be unrolled."""

    count: int  # type: ignore[assignment]
    is_unrolled: bool


def repeat(
    b: Builder, trips: Trips, initial: Sequence[Value], step: Callable[[Value, list[Value]], Sequence[Value]]
) -> list[Value]:
    if trips.count == 1:
        return list(step(b.const(I32, 0), list(initial)))
    results = b.repeat(b.const(I32, trips.count), initial, step)
    b.region.nodes[-1].attr = trips
    return results


class RegisterTile(NamedTuple):
    """Each lane has an array of slots for each scalar of the element."""

    layout: Layout
    components: dict[int, ScalarType]  # by their byte offset in the element


def in_registers(pointer: Value) -> bool:
    return pointer.node is not None and pointer.node.op == "registers"


class Matrices(Access):
    """`ldmatrix`: a warp loads two or four matrices of 8 rows of 16 bytes. Lane n has the address of row n."""

    instruction = "ldmatrix"


class TransposedMatrices(Matrices):
    instruction = "ldmatrix_trans"


Terms = Sequence[tuple[Value, int | Value]]
"""Indices, each with its stride in bytes."""


def access_at(
    b: Builder, op: str, access: Access, pointer: Value, terms: Terms, offset: int, values: Sequence[Value] = ()
) -> list[Value]:
    """An access without checks."""
    strides = tuple(stride if isinstance(stride, Value) else b.const(I64, stride) for _, stride in terms)
    view = ArrayView(pointer, b.const(PTR, 0), (b.const(I32, 2**31 - 1),) * len(terms), strides)
    operands = AccessOperands(view, b.const(I32, offset), tuple(index for index, _ in terms), tuple(values))
    return b.access(op, access._replace(ndim=len(terms), checked=False), operands)


# attr: a `RegisterTile`. Once `distribute_runs` is done, an access to one has a single index, the slot.
define_lowered("registers", 0, effect="read", rule=lambda x, y, attr: y == [PTR] and attr.layout.slot_count > 0)

# The whole warp takes part in these.
# attr: the factors' type in PTX. (4 sums, 4 words of the left factor, 2 of the right) gives the new sums.
define_lowered("mma", 10, effect="read", rule=lambda x, y, attr: x == [F32] * 4 + [U32] * 6 and y == [F32] * 4)
# attr: a reduction. Its result is in the warp's first lane, or in a block of one warp, in all.
define_lowered("warp_reduce", 1, effect="read", rule=lambda x, y, attr: x == y)

define_lowered("to_tf32", 1, effect="read", rule=lambda x, y, attr: x == [F32] and y == [U32])

# attr: bytes. (to shared memory, from an array). The copies of a lane form groups, each of which ends at a commit.
define_lowered("copy_async", 2, effect="write", rule=lambda x, y, attr: x == [PTR, PTR] and attr in (4, 8, 16))
define_lowered("commit_copies", 0, effect="write", rule=lambda x, y, attr: not y)
define_lowered("wait_for_copies", 0, effect="write", rule=lambda x, y, attr: attr >= 0)  # attr: groups to leave
