"""Sorts the positions of the keys with a bitonic network, and then moves keys and values once."""

from typing import Any

from treadle import ir
from treadle.frontend.context import builder
from treadle.frontend.conversions import select
from treadle.frontend.terms import IR_TYPES, ScalarTerm
from treadle.library.define import intrinsic, wp
from treadle.library.tiles import loops
from treadle.library.tiles.arguments import require_numbers, require_same_shape
from treadle.library.tiles.reductions import widened
from treadle.library.tiles.term import TileTerm, new_tile, tabulate


def _rank(key: ScalarTerm) -> Any:
    """An int32 or int64 with the order of the key. NaNs come last."""
    b, value = builder(), widened(key.value)
    signed = ir.I64 if value.type.size == 8 else ir.I32
    bits, largest = ScalarTerm(b.bitcast(value, signed)), (1 << (signed.bits - 1)) - 1
    if value.type.is_float:
        return select(key == key, select(bits < 0, -(bits & largest), bits), largest)
    return bits if value.type.signed else bits ^ ~largest


class _Entries:
    """A rank and a position for each key. The position breaks ties, which makes the sort stable."""

    def __init__(self, keys: TileTerm) -> None:
        self.is_packed = IR_TYPES[keys.dtype].size <= 4
        self.columns = [new_tile(t, (keys.size,)) for t in ([wp.int64] if self.is_packed else [wp.int64, wp.int32])]

        def start(position: Any) -> None:
            rank = _rank(keys.get(*loops.unravel(position, keys.shape))).cast(wp.int64)
            self.put(position, (rank << 32 | position.cast(wp.int64),) if self.is_packed else (rank, position))

        loops.each([keys.size], start)

    def put(self, slot: Any, entry: tuple[Any, ...]) -> None:
        for column, value in zip(self.columns, entry, strict=True):
            column.at(slot).write(value)

    def order(self, low: Any, high: Any) -> None:
        x, y = (tuple(column.get(slot) for column in self.columns) for slot in (low, high))
        is_sorted = x[0] < y[0] if self.is_packed else (x[0] < y[0]) | ((x[0] == y[0]) & (x[1] < y[1]))
        self.put(low, select(is_sorted, x, y))
        self.put(high, select(is_sorted, y, x))

    def position(self, slot: Any) -> Any:
        return self.columns[-1].get(slot).cast(wp.int32)


def _sort(entries: _Entries, size: int) -> None:
    """Every comparison puts the smaller first, so no entries are needed to pad `size` to a power of two."""
    levels = (size - 1).bit_length()

    def step(level: Any, turn: Any) -> None:
        distance = 1 << (level - turn)
        flipped = select(turn == 0, 2 * distance - 1, distance)

        def compare(pair: Any) -> None:
            low = pair + (pair & -distance)
            loops.when(low ^ flipped < size, lambda: entries.order(low, low ^ flipped))

        loops.each([1 << levels >> 1], compare)

    loops.in_turn(levels, lambda level: loops.in_turn(level + 1, lambda turn: step(level, turn)))


@intrinsic(python=False)
def tile_sort(keys: TileTerm, values: TileTerm) -> None:
    """Sort two tiles of one shape in place, by ascending keys, in row-major order. Equal keys keep their order."""
    require_numbers("tile_sort()", keys.dtype)
    require_same_shape("tile_sort()", keys, values)
    loops.converge("tile_sort")
    entries, shape = _Entries(keys), keys.shape
    _sort(entries, keys.size)

    def moved(tile: TileTerm) -> TileTerm:
        def element(*index: Any) -> Any:
            return tile.get(*loops.unravel(entries.position(loops.linear_index(index, shape)), shape))

        return tabulate(shape, element, owned=False)

    for tile, result in [(tile, moved(tile)) for tile in (keys, values)]:
        tile.fill(result.get)
