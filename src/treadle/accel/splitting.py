"""The kernels that give a tree its shape, from the top down.

The first levels take a launch each. Their nodes are numbered as in a heap, and `tasks` has the place of each, or -1.
One more launch gives each node of the last level to a thread, which finishes its subtree.

Items of different groups are parted first. Then the split follows the surface area heuristic, or where `codes` are
given, the highest bit that differs among the items' sorted Morton codes.
"""

import math

import treadle as wp
from treadle.library.geometry.nodes import MAX_DEPTH, Node
from treadle.library.geometry.support import larger, slots, smaller

wp.set_module_options({"cpu_vectorize": False, "enable_backward": False})

_MOST_BINS = 16


@wp.func
def _first_at_least(values: wp.array[int], start: int, end: int, wanted: int) -> int:
    while start < end:
        middle = start + ((end - start) >> 1)
        if values[middle] < wanted:
            start = middle + 1
        else:
            end = middle
    return start


@wp.func
def _split_groups(groups: wp.array[int], first: int, end: int) -> int:
    """At the boundary nearest to the middle."""
    middle = (first + end) >> 1
    before = _first_at_least(groups, first, middle, groups[middle])
    if groups[middle] == groups[end - 1]:
        return before
    after = _first_at_least(groups, middle, end, groups[middle] + 1)
    return wp.where(before > first and middle - before < after - middle, before, after)


@wp.func
def _split_codes(codes: wp.array[int], first: int, end: int) -> int:
    lower_bits = (codes[first] ^ codes[end - 1]) >> 1
    for doubling in range(5):
        lower_bits |= lower_bits >> (1 << doubling)
    return _first_at_least(codes, first, end, codes[end - 1] & ~lower_bits)


@wp.func
def _bin_of(item: Node, axis: int, origin: float, scale: float, last: int) -> int:
    return int(smaller(larger((item.lower[axis] + item.upper[axis] - origin) * scale, 0.0), float(last)))


@wp.func
def _half_area(lower: wp.vec3, upper: wp.vec3) -> float:
    x, y, z = upper - lower
    return x * y + y * z + z * x


@wp.func
def _split_by_area(items: wp.array[Node], first: int, end: int) -> int:
    """Reorders the items. The candidates are evenly spaced planes across the longest axis of their centres."""
    low, high = wp.vec3(math.inf), wp.vec3(-math.inf)
    for i in range(first, end):
        doubled = items[i].lower + items[i].upper
        for k in range(3):
            low[k], high[k] = smaller(doubled[k], low[k]), larger(doubled[k], high[k])
    axis, last = int(wp.argmax(high - low)), wp.min((end - first) >> 1, _MOST_BINS - 1)
    origin, scale = low[axis], float(last + 1) / larger(high[axis] - low[axis], 1e-36)

    # Each bin has its lower corner, its upper corner, its count, and the cost of all bins from it upward.
    bins = slots(8 * _MOST_BINS, float)
    for at in range(0, 8 * last + 8, 8):
        for k in range(3):
            bins[at + k], bins[at + 3 + k] = math.inf, -math.inf
        bins[at + 6] = 0.0
    for i in range(first, end):
        item = items[i]
        at = 8 * _bin_of(item, axis, origin, scale, last)
        for k in range(3):
            bins[at + k] = smaller(item.lower[k], bins[at + k])
            bins[at + 3 + k] = larger(item.upper[k], bins[at + 3 + k])
        bins[at + 6] = bins[at + 6] + 1.0

    best, last_left, is_upward = float(math.inf), int(-1), int(0)
    while is_upward < 2:
        low, high, count, step = wp.vec3(math.inf), wp.vec3(-math.inf), float(0.0), int(0)
        while step < last:
            at = 8 * wp.where(is_upward, step, last - step)
            for k in range(3):
                low[k], high[k] = smaller(bins[at + k], low[k]), larger(bins[at + 3 + k], high[k])
            count += bins[at + 6]
            cost = count * _half_area(low, high)  # NaN while there is nothing on this side
            if not is_upward:
                bins[at + 7] = cost
            elif cost + bins[at + 15] < best:
                best, last_left = cost + bins[at + 15], step
            step += 1
        is_upward += 1

    middle = first
    for i in range(first, end):
        item = items[i]
        items[i] = items[middle]
        items[middle] = item
        middle += int(_bin_of(item, axis, origin, scale, last) <= last_left)
    return middle


@wp.func
def _leaf(first: int, count: int, depth: int) -> Node:
    """Until the boxes are fitted, `lower` holds the depth."""
    return Node(wp.vec3(float(depth)), wp.vec3(), count, ~first)


@wp.func
def _split(
    nodes: wp.array[Node],
    items: wp.array[Node],
    groups: wp.array[int],
    codes: wp.array[int],
    leaf_size: int,
    index: int,
) -> bool:
    """Give a leaf two children, unless it is fit to stay a leaf."""
    node = nodes[index]
    first, depth = ~node.link, int(node.lower[0])
    end, middle = first + node.count, first
    if groups.shape[0] > 0 and groups[first] != groups[end - 1]:
        middle = _split_groups(groups, first, end)
    elif node.count <= leaf_size:
        return False
    elif node.count > 2 and (node.count >> wp.clamp(MAX_DEPTH - 3 - depth, 0, 31)) == 0:
        # That leaves enough levels to finish by halving.
        middle = _split_codes(codes, first, end) if codes.shape[0] > 0 else _split_by_area(items, first, end)
    if not (first < middle and middle < end):
        middle = (first + end) >> 1
    right = index + 2 * (middle - first)
    nodes[index].link = right
    nodes[index + 1] = _leaf(first, middle - first, depth + 1)
    nodes[right] = _leaf(middle, end - middle, depth + 1)
    return True


@wp.kernel
def split_level(
    nodes: wp.array[Node],
    items: wp.array[Node],
    groups: wp.array[int],
    codes: wp.array[int],
    leaf_size: int,
    tasks: wp.array[int],
    level: int,
) -> None:
    """One thread for each of the level's `2 ** level` tasks. `nodes` starts out as zeros, and `tasks` as -1."""
    task = (1 << level) + wp.tid()
    if level == 0:
        nodes[0], tasks[1] = _leaf(0, items.shape[0], 0), 0
    index, is_last = tasks[task], 2 * task >= tasks.shape[0]
    if index < 0:
        return
    end = index + wp.where(is_last, 2 * nodes[index].count - 1, 1)
    while index < end:
        if not _split(nodes, items, groups, codes, leaf_size, index):
            index += 2 * nodes[index].count - 1
            continue
        if not is_last:
            tasks[2 * task], tasks[2 * task + 1] = index + 1, nodes[index].link
        index += 1
