"""The kernels that give a tree its shape, from the top down. `tasks.py` explains tasks and levels.

Items of different groups are parted first. Then the split follows the surface area heuristic, or where `codes` are
given, the highest bit that differs among the items' sorted Morton codes.
"""

import math
from typing import Any

import treadle as wp
from treadle._core.accel.searching import first_at_least
from treadle._core.accel.tasks import Draft, Task, Visit
from treadle._core.library.geometry.nodes import MAX_DEPTH, Node, enclose
from treadle._core.library.geometry.support import larger, slots, smaller
from treadle._core.utils.unchecked import unchecked

wp.set_module_options({"cpu_vectorize": False, "enable_backward": False})

_MOST_BINS = 16
_LEAST_SAMPLES = 128  # More than these do not make a tree any better.
_MOST_HALVED = 8  # So few items are split as well by the middle of their centres.


@wp.func
def _split_groups(groups: wp.array[int], first: int, end: int) -> int:
    """At the boundary nearest to the middle."""
    middle = (first + end) >> 1
    before = first_at_least(groups, first, middle, groups[middle])
    if groups[middle] == groups[end - 1]:
        return before
    after = first_at_least(groups, middle, end, groups[middle] + 1)
    return wp.where(before > first and middle - before < after - middle, before, after)


@wp.func
def split_codes(codes: wp.array[int], first: int, end: int) -> int:
    lower_bits = (codes[first] ^ codes[end - 1]) >> 1
    for doubling in range(5):
        lower_bits |= lower_bits >> (1 << doubling)
    return first_at_least(codes, first, end, codes[end - 1] & ~lower_bits)


@wp.func
def _half_area(lower: wp.vec3, upper: wp.vec3) -> float:
    x, y, z = upper - lower
    return x * y + y * z + z * x


@wp.func
def _doubled_centre(items: wp.array[Node], i: int, axis: wp.uint32) -> float:
    return unchecked(items)[i].lower[axis] + unchecked(items)[i].upper[axis]


@wp.func
def _sample(first: int, stride: int, number: int) -> int:
    """One of each `stride` items. The golden ratio picks it, so that the samples miss no part of a regular pattern."""
    share = wp.uint32(number) * wp.uint32(0x9E3779B9)
    return first + number * stride + int((wp.uint64(share) * wp.uint64(stride)) >> wp.uint64(32))


@wp.func
def _cheapest_plane(
    items: wp.array[Node], first: int, stride: int, samples: int, axis: wp.uint32, origin: float, length: float
) -> float:
    """Of evenly spaced planes across the doubled centres, the best by the surface area heuristic."""
    last = wp.min(samples >> 1, _MOST_BINS - 1)
    scale = float(last + 1) / larger(length, 1e-36)
    # Each bin has its lower corner, its upper corner, its count, and the cost of all bins from it upward.
    bins = slots(8 * _MOST_BINS, float)
    for at in range(0, 8 * last + 8, 8):
        for k in range(3):
            bins[at + k], bins[at + 3 + k] = math.inf, -math.inf
        bins[at + 6] = 0.0
    for number in range(samples):
        i = _sample(first, stride, number)
        item, scaled = unchecked(items)[i], (_doubled_centre(items, i, axis) - origin) * scale
        at = 8 * int(smaller(larger(scaled, 0.0), float(last)))
        for k in range(3):
            bins[at + k] = smaller(item.lower[k], bins[at + k])
            bins[at + 3 + k] = larger(item.upper[k], bins[at + 3 + k])
        bins[at + 6] = bins[at + 6] + 1.0

    best, best_at = float(math.inf), int(0)
    for is_upward in range(2):
        low, high, count = wp.vec3(math.inf), wp.vec3(-math.inf), float(0.0)
        for step in range(last):
            at = 8 * wp.where(is_upward, step, last - step)
            for k in range(3):
                low[k], high[k] = smaller(bins[at + k], low[k]), larger(bins[at + 3 + k], high[k])
            count += bins[at + 6]
            cost = count * _half_area(low, high)  # NaN while there is nothing on this side
            if is_upward:
                cost += bins[at + 15]
                best, best_at = smaller(cost, best), wp.where(cost < best, step, best_at)
            else:
                bins[at + 7] = cost
    return origin + float(best_at + 1) / scale


@wp.func
def _partition(items: wp.array[Node], first: int, end: int, axis: wp.uint32, plane: float) -> int:
    """Bring the items before the plane to the front. Every item is swapped, so there is no branch to mispredict."""
    boxes, middle = unchecked(items), first
    for i in range(first, end):
        is_before = _doubled_centre(items, i, axis) < plane
        boxes[i], boxes[middle] = boxes[middle], boxes[i]
        middle += int(is_before)
    return middle


@wp.func
def _split_by_area(items: wp.array[Node], first: int, end: int) -> int:
    """Reorders the items, at a plane across the longest axis of their centres. A sample of them chooses it."""
    stride = wp.max((end - first) // _LEAST_SAMPLES, 1)
    samples, low, high = (end - first) // stride, wp.vec3(math.inf), wp.vec3(-math.inf)
    for number in range(samples):
        item = unchecked(items)[_sample(first, stride, number)]
        low, high = enclose(low, high, item.lower + item.upper, item.lower + item.upper)
    x, y, z = high - low
    axis = wp.where(z > larger(y, x), wp.uint32(2), wp.uint32(y > x))
    origin, length = low[axis], larger(z, larger(y, x))
    plane = origin + 0.5 * length
    if samples > _MOST_HALVED:
        plane = _cheapest_plane(items, first, stride, samples, axis, origin, length)
    return _partition(items, first, end, axis, plane)


@wp.func
def _split_by_codes_or_area(source: Any, first: int, end: int) -> int:
    items, codes = source
    return split_codes(codes, first, end) if codes.shape[0] > 0 else _split_by_area(items, first, end)


@wp.func
def left_end(draft: Draft, groups: wp.array[int], leaf_size: int, split: Any, source: Any) -> int:
    """Where the items of the left child end, or -1 if the draft is fit to be a leaf.

    `split(source, first, end)` proposes that within a group.
    """
    first, end, middle = draft.first, draft.first + draft.count, draft.first
    if groups.shape[0] > 0 and groups[first] != groups[end - 1]:
        middle = _split_groups(groups, first, end)
    elif draft.count <= leaf_size:
        return -1
    elif draft.count > 2 and (draft.count >> wp.clamp(MAX_DEPTH - 3 - draft.depth, 0, 31)) == 0:
        # That leaves enough levels to finish by halving.
        middle = split(source, first, end)
    return wp.where(first < middle and middle < end, middle, (first + end) >> 1)


@wp.func
def split_task(
    drafts: wp.array[Draft],
    items: wp.array[Node],
    tasks: wp.array[Task],
    visits: wp.array[Visit],
    groups: wp.array[int],
    codes: wp.array[int],
    leaf_size: int,
    number: int,
) -> None:
    """`tasks` starts out as zeros."""
    if number == 1:
        drafts[0] = Draft(0, items.shape[0], 0, 0, 0)
    elif tasks[number].first == 0:
        return
    first, is_last = tasks[number].first, 2 * number >= tasks.shape[0]
    end = first + wp.where(is_last, 2 * drafts[first].count - 1, 1)
    slot, size, leaves_end, parents_first = first, int(0), first, end
    while slot < end:
        draft = drafts[slot]
        middle = left_end(draft, groups, leaf_size, _split_by_codes_or_area, (items, codes))
        drafts[slot].rank, size = size, size + 1
        if middle < 0:
            visits[leaves_end].place = slot
            leaves_end, slot = leaves_end + 1, slot + 2 * draft.count - 1
            continue
        left_count = middle - draft.first
        right = slot + 2 * left_count
        drafts[slot].right = right
        drafts[slot + 1] = Draft(draft.first, left_count, draft.depth + 1, 0, 0)
        drafts[right] = Draft(middle, draft.count - left_count, draft.depth + 1, 0, 0)
        if not is_last:
            tasks[2 * number].first, tasks[2 * number + 1].first = slot + 1, right
        visits[parents_first - 1].place = slot
        parents_first, slot = parents_first - 1, slot + 1
    tasks[number] = Task(first, leaves_end, parents_first, end, size)


@wp.kernel
def split_level(
    drafts: wp.array[Draft],
    items: wp.array[Node],
    tasks: wp.array[Task],
    visits: wp.array[Visit],
    groups: wp.array[int],
    codes: wp.array[int],
    leaf_size: int,
    level: int,
) -> None:
    """One thread for each of the level's `2 ** level` tasks."""
    split_task(drafts, items, tasks, visits, groups, codes, leaf_size, (1 << level) + wp.tid())
