"""What the form of an index says about it.

A negative index takes a slow path. So one that is plainly meant to count from the end is wrapped beforehand.
"""

from __future__ import annotations

from collections.abc import Callable

from treadle._core.ir import I32, U32, U64, Builder, Kernel, Value
from treadle._core.ir.folding import made_by, unguarded
from treadle._core.passes.analysis.affine import affine
from treadle._core.passes.analysis.counted_loops import Counter

_WIDEST_EDGE = 16  # elements, for which the slow path will do


def is_clamped(index: Value, extent: Value) -> bool:
    """Whether an index is valid unless the extent is zero."""

    def is_last(value: Value) -> bool:
        added = made_by(value, "add")
        return added is not None and added[0] is extent and added[1].const == -1

    def is_floored(value: Value) -> bool:
        return any(side.const == 0 for side in made_by(value, "max") or ())

    if is_floored(index):
        return any(any(map(is_last, made_by(x, "min") or ())) for x in made_by(index, "max") or ())
    smaller = made_by(index, "min") or ()
    return any(map(is_last, smaller)) and any(map(is_floored, smaller))


def counts_within(counter: Counter | None, extent: Value) -> bool:
    """Whether a loop's counter is a valid index, once it has passed the loop's test."""
    if counter is None or counter.step != 1 or counter.start.const is None or counter.start.const < 0:
        return False
    stop = counter.stop
    return stop is extent or (stop.const is not None and extent.const is not None and stop.const <= extent.const)


def unclamped(index: Value, is_bound: Callable[[Value], bool]) -> tuple[Value, list[Value]]:
    """What is inside the minima and maxima that an index takes with bounds, and those bounds."""
    bounds = []
    while (pair := made_by(index, "min") or made_by(index, "max")) and any(map(is_bound, pair)):
        index, bound = pair if is_bound(pair[1]) else pair[::-1]
        bounds.append(bound)
    return index, bounds


def comes_from_memory(index: Value, depth: int = 3) -> bool:
    node = index.node
    if node is None or node.op == "load":
        return node is not None
    return depth > 0 and not node.regions and any(comes_from_memory(arg, depth - 1) for arg in node.args)


def may_be_far_below_zero(index: Value) -> bool:
    """Whether it looks like `i - shift`, `i - 100` or a remainder of those, which many threads may make negative."""
    line = affine(index)
    lines = line, *(affine(pair[0]) for term in line.terms if (pair := made_by(term, "rem")))
    return any(shift < -_WIDEST_EDGE or min(terms.values(), default=0) < 0 for terms, shift in lines)


def remainders_by_extents(kernel: Kernel) -> dict[Value, int]:
    """Each `i % a.shape[k]`, with the position of that extent among the parameters.

    It is how a table is shared by all threads or given for each, so the extent is often 1.
    """
    params = kernel.function.body.params
    extents = {params[position]: position for array in kernel.arrays for position in array.shape}
    remainders = (node for node in kernel.function.body.walk() if node.op == "rem")
    divisors = {node.results[0]: unguarded((made_by(node.args[1], "extent") or node.args)[-1]) for node in remainders}
    return {result: extents[divisor] for result, divisor in divisors.items() if divisor in extents}


def counts_from_the_end(index: Value) -> bool:
    """Whether an index looks like `-1`, `-i`, `-1 - i` or `-i - 1`."""
    if index.const is not None:
        return index.const < 0
    if (added := made_by(index, "add")) and (added[1].const or 0) < 0:
        return made_by(added[0], "neg") is not None
    subtracted = made_by(index, "sub")
    return made_by(index, "neg") is not None or bool(subtracted and (subtracted[0].const or 0) < 0)


def wrapped(b: Builder, index: Value, extent: Value) -> Value:
    """An index that means the same. A bad one stays as it is."""
    moved = b.op("add", index, b.cast(extent, index.type))
    return b.select(b.op("and", b.op("lt", index, 0), b.op("le", 0, moved)), moved, index)


def from_the_start(b: Builder, index: Value, extent: Value) -> Value:
    """As `wrapped`, in two instructions and no branch, for an index of which no analysis could know anything anyway."""
    unsigned = U32 if index.type is I32 else U64
    choices = index, b.op("add", index, b.cast(extent, index.type))
    return b.cast(b.op("min", *(b.cast(choice, unsigned) for choice in choices)), index.type)


def as_written(index: Value, extent: Value) -> Value:
    """Undoes `wrapped`, for a message."""
    condition, moved, original = made_by(index, "select") or (index, index, index)
    tests = made_by(condition, "and") or [condition]
    lower, fits = made_by(tests[0], "lt"), made_by(tests[-1], "le")
    is_negative = lower[0] is original and lower[1].const == 0 if lower else (original.const or 0) < 0
    is_wrap = is_negative and fits and fits[0].const == 0 and fits[1] is moved
    return original if is_wrap and {*(made_by(moved, "add") or ())} == {original, extent} else index
