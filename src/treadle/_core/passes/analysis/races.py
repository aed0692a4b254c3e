"""Can two threads touch one element? Can two runs of a block's `parallel` loop? Each answer is "no" or "perhaps".

a[2 * i], a[2 * i + 1]     thread i owns its elements: the offsets span less than the scale
a[2 * i], a[2 * i + 2]     perhaps
"""

from collections import Counter
from collections.abc import Iterable, Mapping
from typing import NamedTuple

from treadle._core.ir import AccessOperands, ArrayParameter, Function, Node, Value
from treadle._core.ir.blocks import shared_root
from treadle._core.ir.folding import made_by
from treadle._core.passes.analysis.affine import Affine, affine
from treadle._core.passes.analysis.invariance import defined_in

# With larger ones, an index could overflow and come round to valid elements without any thread having faulted.
_LARGEST_SCALE = 1 << 24


class _Window(NamedTuple):
    """An index is `scale * tid(axis)` and something from `low` to `high`."""

    axis: int
    scale: int
    low: int
    high: int


def lane_counts(function: Function, lane_axes: Mapping[int, int]) -> dict[Value, int]:
    """The indices that only count within a block, each with its number of values.

    `lane_axes` has the extent of an axis of the launch that is the lane.
    """
    counts: dict[Value, int] = {}
    for node in function.body.walk():
        if node.op == "parallel":
            pairs = zip(node.regions[0].params, node.args, strict=True)
            counts.update((param, count.const) for param, count in pairs if (count.const or 0) > 0)
        elif node.op == "tid" and node.attr in lane_axes:
            counts[node.results[0]] = lane_axes[node.attr]
    return counts


def owning_axes(
    function: Function, array: ArrayParameter, accesses: Iterable[Node], counts: Mapping[Value, int]
) -> frozenset[int]:
    """Threads that differ along one of these axes never meet in these accesses. `counts` is from `lane_counts`.

    The array must not overlap itself.
    """
    data, strides = function.body.params[array.data], [function.body.params[k] for k in array.strides]
    indices = [indices_by_stride(access, data, strides) for access in accesses]
    axes = set()
    for stride in strides if all(indices) else ():
        windows = [window for each in indices if (window := _window(each[stride], counts))]
        if len(windows) == len(indices) and len({window[:2] for window in windows}) == 1:
            low, high = min(window.low for window in windows), max(window.high for window in windows)
            if low >= 0 and high - low < windows[0].scale:  # A negative index would count from the end.
                axes.add(windows[0].axis)
    return frozenset(axes)


def keeps_to_rows(function: Function, array: ArrayParameter, accesses: Iterable[Node]) -> bool:
    """Whether the first index of all these accesses is the thread's own first index."""
    data, strides = function.body.params[array.data], [function.body.params[k] for k in array.strides]
    for access in accesses:
        index = access.op != "native" and indices_by_stride(access, data, strides).get(strides[0])
        if not (index and index.node is not None and index.node.op == "tid" and index.node.attr == 0):
            return False
    return True


def indices_by_stride(access: Node, data: Value, strides: list[Value]) -> dict[Value, Value]:
    """Empty unless the access indexes each axis of the whole array once, as in `a[i, j]` and `a[i][j]`."""
    operands = AccessOperands.of(access)
    pointer, terms = operands.array.data, list(zip(operands.array.strides, operands.indices, strict=True))
    while (moved := made_by(pointer, "ptr_add")) and (product := made_by(moved[1], "mul")):
        pointer, (index, stride) = moved[0], product if product[1] in strides else product[::-1]
        terms.append((stride, _unchecked(index)))
    return dict(terms) if pointer is data and Counter(stride for stride, _ in terms) == Counter(strides) else {}


def _unchecked(position: Value) -> Value:
    """The index behind what `Builder.checked_index` gave. A bad one gives an empty view, which is never accessed."""
    widened = made_by(position, "cast")
    checked = widened and made_by(widened[0], "select")
    if not checked or checked[2].const != 0 or not (bounded := made_by(checked[0], "lt")):
        return position
    wrapped, compared = made_by(checked[1], "select"), made_by(bounded[0], "cast")
    is_index_check = compared and compared[0] is checked[1]
    is_wrap = wrapped and (sign := made_by(wrapped[0], "lt")) and sign[0] is wrapped[2] and sign[1].const == 0
    return wrapped[2] if wrapped and is_index_check and is_wrap else position


def _window(index: Value, counts: Mapping[Value, int]) -> _Window | None:
    terms, shift = affine(index)
    reaches = [terms.pop(term) * (counts[term] - 1) for term in list(terms) if term in counts]
    if len(terms) != 1:
        return None
    ((thread, scale),) = terms.items()
    low, high = shift + sum(min(n, 0) for n in reaches), shift + sum(max(n, 0) for n in reaches)
    if thread.node is None or thread.node.op != "tid" or not 0 < scale <= _LARGEST_SCALE or high >> 31:
        return None
    return _Window(thread.node.attr, scale, low, high)


class Element(NamedTuple):
    """Equal for accesses that reach the same element in each run, also in another loop with the same counts."""

    data: Value
    steps: tuple[int, ...]  # in bytes, along each axis of the loop
    terms: frozenset[tuple[Value, int]]  # the bytes that all runs add, with `constant`
    constant: int


class Runs:
    """The runs of one `parallel` loop."""

    def __init__(self, loop: Node) -> None:
        self.params = loop.regions[0].params
        self.moving = {param for param, count in zip(self.params, loop.args, strict=True) if count.const != 1}
        self.inner = defined_in(loop.regions[0]).difference(self.params)

    def own_element(self, access: Node) -> Element | None:
        """The element of a tile that each run reaches by this access, if no other run does.

        Apart from its axes of stride zero, a tile does not overlap itself.
        """
        array, _, indices, _ = AccessOperands.of(access)
        if array.data in self.inner or shared_root(array.data) is None:
            return None
        address, told_apart = Affine({}, 0), set[Value]()
        for index, stride in zip(indices, array.strides, strict=True):
            if stride.const == 0:
                continue
            # Where it is checked, an index that might be negative counts from the end, so it has to stay whole.
            form = affine(index, 0) if access.attr.checked else affine(index)
            if stride.const is None or form.constant * access.attr.checked < 0 or not self.inner.isdisjoint(form.terms):
                return None
            if len(form.terms) > 1 and any(param in form.terms for param in self.params):
                return None  # In a loop that is `owned`, even a value from outside may differ between runs.
            told_apart.update(form.terms)
            address = address.plus(stride.const, form)
        steps = tuple(address.terms.pop(param, 0) for param in self.params)
        element = Element(array.data, steps, frozenset(address.terms.items()), address.constant)
        return element if self.moving <= told_apart else None
