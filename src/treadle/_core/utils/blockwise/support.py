"""What these kernels are written with. Each is launched with `WIDTH` lanes as its last axis."""

from collections.abc import Sequence
from typing import Any

import treadle as wp
from treadle._core.frontend import ScalarTerm, builder, index_value, primitive, truth
from treadle._core.frontend.terms import IR_TYPES
from treadle._core.ir import warps
from treadle._core.ir.blocks import SharedScalars, lane_id
from treadle._core.ir.warps import WARP
from treadle._core.library.define import Constant
from treadle._core.library.geometry.support import intrinsic_helper
from treadle._core.types.annotations import ArrayType, canonical_type
from treadle._core.utils.unchecked import UncheckedArray

wp.set_module_options({"enable_backward": False})

WIDTH, ITEMS = 256, 8  # A block's lanes, and the elements of each.
WARPS, TILE = WIDTH // WARP, WIDTH * ITEMS


def run_blocks(kernel: wp.Kernel, blocks: Sequence[int], *args: Any) -> None:
    """The first argument is an array."""
    wp.launch(kernel, (*blocks, WIDTH), args, device=args[0].device, block_dim=WIDTH, record_tape=False)


@intrinsic_helper
def shared(length: Constant, dtype: Constant) -> Any:
    """An array of the block. It starts out undefined, and its indices are not checked."""
    scalar = canonical_type(dtype)
    return UncheckedArray(
        ArrayType(scalar, 1), SharedScalars.allocate(builder(), IR_TYPES[scalar], length).view, "shared"
    )


@intrinsic_helper
def barrier() -> None:
    builder().append("barrier", (), ())


@intrinsic_helper
def shuffle(value: ScalarTerm, source: Any) -> Any:
    return ScalarTerm(warps.shuffle(builder(), value.value, index_value(source)))


@intrinsic_helper
def ballot(condition: bool) -> Any:
    return ScalarTerm(warps.ballot(builder(), truth(condition)))


@intrinsic_helper
def warp_sum(value: ScalarTerm) -> Any:
    return ScalarTerm(warps.warp_reduce(builder(), "add", value.value, lane_id(builder())))


@intrinsic_helper
def warp_scan(value: ScalarTerm) -> Any:
    return ScalarTerm(warps.warp_scan(builder(), "add", value.value, lane_id(builder())))


@intrinsic_helper
def count_bits(bits: ScalarTerm) -> Any:
    return primitive("popcount", bits).cast(wp.int32)


@wp.func
def in_warp_order(lane: int, item: int, items: int = ITEMS) -> int:
    """The position of a lane's item in a tile. Each warp has one stretch of it, and takes 32 elements at a time."""
    return (lane & -WARP) * items + item * WARP + (lane & (WARP - 1))


@wp.func
def across_warps(of_warp: Any, lane: int) -> Any:
    """The sum of the warps before this one, and that of all. The last lane of each gives its warp's."""
    sums = shared(WARPS, type(of_warp))
    if lane % WARP == WARP - 1:
        sums[lane // WARP] = of_warp
    barrier()
    before, total = type(of_warp)(0), type(of_warp)(0)
    for warp in range(WARPS):
        before = wp.where(lane >= warp * WARP, total, before)
        total += sums[warp]
    return before, total
