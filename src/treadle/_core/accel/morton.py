"""Orders a tree's items by group and along a space-filling curve."""

import math

import treadle as wp
from treadle._core.library.geometry.nodes import Node
from treadle._core.utils import radix

wp.set_module_options({"enable_backward": False})

BITS_PER_AXIS = 10


@wp.kernel
def bound_centres(items: wp.array[Node], bounds: wp.array[wp.vec3]) -> None:
    """`bounds` gets the lowest of the doubled centres, and of their negations."""
    item = items[wp.tid()]
    doubled = item.lower + item.upper
    if wp.isfinite(doubled):
        wp.atomic_min(bounds, 0, doubled)
        wp.atomic_min(bounds, 1, -doubled)


@wp.kernel
def encode(items: wp.array[Node], bounds: wp.array[wp.vec3], codes: wp.array[int]) -> None:
    i = wp.tid()
    size = wp.max(wp.max(-bounds[1] - bounds[0]), 1e-34)
    scaled = (items[i].lower + items[i].upper - bounds[0]) * (2.0**BITS_PER_AXIS / size)
    code = int(0)
    for axis in range(3):
        cell = int(wp.clamp(scaled[axis], 0.0, 2.0**BITS_PER_AXIS - 1.0))
        for bit in range(BITS_PER_AXIS):
            code |= (cell & (1 << bit)) << (2 * bit + axis)
    codes[i] = code


@wp.kernel
def pair_keys(groups: wp.array[int], codes: wp.array[int], keys: wp.array[wp.int64], order: wp.array[int]) -> None:
    i = wp.tid()
    key = wp.int64(0)
    if groups.shape[0] > 0:
        key = wp.int64(groups[i]) << 32
    if codes.shape[0] > 0:
        key |= wp.int64(codes[i])
    keys[i], order[i] = key, i


@wp.kernel
def unpair_keys(
    keys: wp.array[wp.int64], order: wp.array[int], groups: wp.array[int], codes: wp.array[int], items: wp.array[Node]
) -> None:
    i = wp.tid()
    items[i].link = order[i]
    if groups.shape[0] > 0:
        groups[i] = int(keys[i] >> 32)
    if codes.shape[0] > 0:
        codes[i] = int(keys[i])


def sort_items(items: wp.array, groups: wp.array, codes: wp.array) -> None:
    """Sort `groups` in place, fill `codes`, and set each item's link to the box that belongs there.

    Either of the two may be empty, and then plays no part. The items start out in the user's order.
    """
    count, device = items.size, items.device

    def run(kernel: wp.Kernel, *args: wp.array) -> None:
        wp.launch(kernel, count, args, device=device, record_tape=False)

    if codes.size:
        bounds = wp.full(2, math.inf, dtype=wp.vec3, device=device)
        run(bound_centres, items, bounds)
        run(encode, items, bounds, codes)
    keys, order = (wp.empty(2 * count, dtype=dtype, device=device) for dtype in (wp.int64, wp.int32))
    run(pair_keys, groups, codes, keys, order)
    radix.sort_bits(keys, order, count, 0 if codes.size else 32, 64 if groups.size else 3 * BITS_PER_AXIS)
    run(unpair_keys, keys, order, groups, codes, items)
