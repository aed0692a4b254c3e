"""Sorts the positions of the keys with a bitonic network, and then moves keys and values once."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from treadle._core import ir
from treadle._core.frontend.constructors import convert
from treadle._core.frontend.context import builder, machine
from treadle._core.frontend.conversions import primitive, select
from treadle._core.frontend.terms import IR_TYPES, ScalarTerm
from treadle._core.library.define import intrinsic, wp
from treadle._core.library.tiles import loops
from treadle._core.library.tiles.arguments import require_numbers, require_same_shape
from treadle._core.library.tiles.reductions import widened
from treadle._core.library.tiles.term import TileTerm, new_tile, tabulate

_STEPS = 3  # of the network, for each of a GPU's passes through memory


def _rank(key: ScalarTerm) -> Any:
    """An int32 or int64 with the order of the key. NaNs come last."""
    b, value = builder(), widened(key.value)
    signed = ir.I64 if value.type.size == 8 else ir.I32
    bits, largest = ScalarTerm(b.bitcast(value, signed)), (1 << (signed.bits - 1)) - 1
    if value.type.is_float:
        return select(key == key, select(bits < 0, -(bits & largest), bits), largest)
    return bits if value.type.signed else bits ^ ~largest


Entry = tuple[Any, ...]


class _Entries:
    """Room for ranks with their positions, in one int64 where they fit. Positions break ties, so the sort is stable."""

    def __init__(self, keys: TileTerm, slots: int) -> None:
        self.keys, self.is_packed = keys, IR_TYPES[keys.dtype].size <= 4
        self.columns = [new_tile(t, (slots,)) for t in ([wp.int64] if self.is_packed else [wp.int64, wp.int32])]

    def of_key(self, position: Any) -> Entry:
        rank = _rank(self.keys.get(*loops.unravel(position, self.keys.shape))).cast(wp.int64)
        return (rank << 32 | position.cast(wp.int64),) if self.is_packed else (rank, position)

    def after_all(self) -> Entry:
        return (convert(2**63 - 1, wp.int64), convert(2**31 - 1, wp.int32))[: len(self.columns)]

    def get(self, slot: Any) -> Entry:
        return tuple(column.get(slot) for column in self.columns)

    def put(self, slot: Any, entry: Entry) -> None:
        for column, value in zip(self.columns, entry, strict=True):
            column.at(slot).write(value)

    def precedes(self, x: Entry, y: Entry) -> Any:
        return x[0] < y[0] if self.is_packed else (x[0] < y[0]) | ((x[0] == y[0]) & (x[1] < y[1]))

    def position(self, slot: Any) -> Any:
        return self.columns[-1].get(slot).cast(wp.int32)


def _each_step(levels: int, step: Callable[[Any, Any], None]) -> None:
    """`step(level, turn)`: level n merges runs of 2^n entries, by comparing at the distance 2^(n - turn)."""
    loops.in_turn(levels, lambda level: loops.in_turn(level + 1, lambda turn: step(level, turn)))


def _sort_in_place(keys: TileTerm) -> Callable[[Any], Any]:
    """Gives the position of the n-th key. Each comparison puts the smaller first, so no padding is needed.

    A run takes a group of entries through several steps in registers. A step that is repeated changes nothing.
    """
    size, entries = keys.size, _Entries(keys, keys.size)
    levels, group = max((size - 1).bit_length(), _STEPS), 1 << _STEPS
    loops.each([size], lambda slot: entries.put(slot, entries.of_key(slot)))

    def get(slot: Any) -> Entry:
        return loops.either(size == 1 << levels or slot < size, lambda: entries.get(slot), entries.after_all)

    def sweep(distance: Any, flips: Sequence[int]) -> None:
        """Over groups whose members lie `distance` apart. Each step compares member m with member `m ^ flip`."""

        def run(number: Any) -> None:
            low = number & (distance - 1)
            slots = [(number - low) * group + m * distance + low for m in range(group)]
            if flips[0] == group - 1:  # A merge starts by comparing mirror images.
                slots[group // 2 :] = [slot ^ (distance - 1) for slot in slots[group // 2 :]]
            members = list(map(get, slots))
            for m, n in ((m, m ^ flip) for flip in flips for m in range(group) if m < m ^ flip):
                x, y = members[m], members[n]
                is_ordered = entries.precedes(x, y)
                members[m], members[n] = select(is_ordered, x, y), select(is_ordered, y, x)
            for slot, member in zip(slots, members, strict=True):
                loops.when(size == 1 << levels or slot < size, partial(entries.put, slot, member))

        loops.each([1 << (levels - _STEPS)], run)

    def halvings(count: int) -> list[int]:
        return [1 << bit for bit in reversed(range(count))]

    def merging(level: int) -> list[int]:
        return [(2 << level) - 1, *halvings(level)]

    def merge(done: Any) -> None:
        distance = 2 << done
        sweep(distance, merging(_STEPS - 1))
        loops.in_turn(
            done / _STEPS + 1,
            lambda turn: sweep(primitive("max", distance >> _STEPS * (turn + 1), 1), halvings(_STEPS)),
        )

    sweep(1, [flip for level in range(_STEPS) for flip in merging(level)])
    loops.in_turn(levels - _STEPS, merge)
    return entries.position


def _sort_with_vectors(keys: TileTerm) -> Callable[[Any], Any]:
    """The same for more memory. Each slot reads both that may be its partner, so no step has to gather."""
    levels = (keys.size - 1).bit_length()
    padded = 1 << levels
    entries, margin = _Entries(keys, 3 * padded + padded // 2), padded // 2

    def start_after(steps: Any) -> Any:
        return margin + (steps & 1) * (padded + margin)

    def first(slot: Any) -> None:
        entries.put(margin + slot, loops.either(slot < keys.size, lambda: entries.of_key(slot), entries.after_all))

    def step(level: Any, turn: Any) -> None:
        distance, done = 1 << (level - turn), level * (level + 1) / 2 + turn
        source, target = start_after(done), start_after(done + 1)

        def exchange(slot: Any) -> None:
            is_low, own = slot & distance == 0, entries.get(source + slot)
            other = select(is_low, entries.get(source + distance + slot), entries.get(source - distance + slot))
            wants_smaller = is_low == (slot & (2 << level) == 0)
            entries.put(target + slot, select(entries.precedes(own, other) == wants_smaller, own, other))

        loops.each([padded], exchange)

    loops.each([padded], first)
    _each_step(levels, step)
    return lambda n: entries.position(start_after(levels * (levels + 1) // 2) + n)


@intrinsic(python=False)
def tile_sort(keys: TileTerm, values: TileTerm) -> None:
    """Sort two tiles of one shape in place, by ascending keys, in row-major order. Equal keys keep their order."""
    require_numbers("tile_sort()", keys.dtype)
    require_same_shape("tile_sort()", keys, values)
    loops.converge("tile_sort")
    position, shape = (_sort_with_vectors if machine().serial_blocks else _sort_in_place)(keys), keys.shape

    def moved(tile: TileTerm) -> TileTerm:
        def element(*index: Any) -> Any:
            return tile.get(*loops.unravel(position(loops.linear_index(index, shape)), shape))

        return tabulate(shape, element, owned=False)

    for tile, result in [(tile, moved(tile)) for tile in (keys, values)]:
        tile.fill(result.get)
