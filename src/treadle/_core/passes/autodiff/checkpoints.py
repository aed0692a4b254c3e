"""Multi-level checkpointing: visits the states of a loop backwards, in bounded memory, for any number of iterations.

    for k in range(n):         for k in reversed(range(n)):
        x = step(x)       ->       x = the checkpoint before k, stepped up to k; reverse that step

Write the iteration number in base `radix`. There is a checkpoint for each nonzero digit of each place, and one for the
start: a state goes to the slot of the lowest nonzero digit of its number. Stepping back from iteration k to k - 1
replays only from the checkpoint at k - radix**t, where t counts the zeros that k ends in. So n iterations cost about
n * log(n) / log(radix) steps.

Where there is no room for a slot for each place, the lowest places get none. The checkpoints are then some power of two
apart, and each iteration between them is reached anew from the one before it.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple, Protocol

from treadle._core.ir import I32, BufferType, Builder, Value
from treadle._core.passes.autodiff.adjoints import each_element

MOST_ITERATIONS = 2**31 - 1
_BUDGET = 4096  # scalars of checkpoints that one loop should not exceed, if it can help it
_TILE_BUDGET = 8 << 20  # bytes, where tiles lie in ordinary memory. Slots that a loop does not reach are never touched.
_SCARCE_TILE_BUDGET = 64 << 10  # bytes, where they lie in a GPU's shared memory

Step = Callable[[Value, Sequence[Value]], Sequence[Value]]
"""(iteration, state before it) -> state after it."""


class Schedule(NamedTuple):
    bits: int  # in a digit
    slots: int
    is_sparse: bool = False  # Only the highest places of the last iteration's number have slots.

    @classmethod
    def choose(cls, state_size: int, iterations: int, tile_bytes: int = 0) -> Schedule:
        """The schedule with the least replay that fits the budgets, or else the smallest."""
        places = max(iterations - 1, 1).bit_length()
        widest = min(places, 7 if tile_bytes else 4)
        schedules = [cls(bits, math.ceil(places / bits) * (2**bits - 1) + 1) for bits in range(widest, 0, -1)]
        if places <= 7:
            schedules.insert(0, cls(places, max(iterations, 1)))
        most = min(_BUDGET // max(state_size, 1), _TILE_BUDGET // max(tile_bytes, 1))
        return next((schedule for schedule in schedules if schedule.slots <= most), schedules[-1])

    def in_scarce_memory(self, tile_bytes: int) -> Schedule:
        most = max(_SCARCE_TILE_BUDGET // max(tile_bytes, 1), 1)
        return self if self.slots <= most else Schedule(1, most, is_sparse=True)

    def places_without_slots(self, b: Builder, last: Value) -> Value:
        if not self.is_sparse:
            return b.const(I32, 0)
        return b.op("max", b.op("sub", 32 - (self.slots - 1), b.op("clz", last)), 0)

    def _trailing_zeros(self, b: Builder, number: Value) -> Value:
        """How many zero digits a positive number ends in."""
        lowest_bit = b.op("and", number, b.op("neg", number))
        return b.op("div", b.op("sub", 31, b.op("clz", lowest_bit)), self.bits)

    def slot(self, b: Builder, iteration: Value) -> Value:
        place = self._trailing_zeros(b, b.op("max", iteration, 1))
        digit = b.op("and", b.op("shr", iteration, b.op("mul", place, self.bits)), 2**self.bits - 1)
        return b.op("add", b.op("mul", place, 2**self.bits - 1), digit)

    def restart(self, b: Builder, iteration: Value) -> Value:
        """The last iteration before this one whose state is in a checkpoint."""
        place = self._trailing_zeros(b, b.op("max", iteration, 1))
        return b.op("sub", iteration, b.op("shl", 1, b.op("mul", place, self.bits)))


class Saved(Protocol):
    """State that lives in memory, and its checkpoints."""

    def save(self, slot: Value) -> None: ...

    def restore(self, slot: Value) -> None: ...


def scalar_count(value: Value) -> int:
    return value.type.length if isinstance(value.type, BufferType) else 1


def new_store(b: Builder, value: Value, slots: int) -> Value:
    element = value.type.element if isinstance(value.type, BufferType) else value.type
    return b.buffer_new(b.undefined(element), slots * scalar_count(value))


def _save(b: Builder, store: Value, slot: Value, value: Value) -> Value:
    if not isinstance(value.type, BufferType):
        return b.buffer_insert(store, slot, value)
    start = b.op("mul", slot, value.type.length)

    def copy(i: Value, store: Value) -> Value:
        return b.buffer_insert(store, b.op("add", start, i), b.buffer_extract(value, i))

    return each_element(b, value.type.length, store, copy)


def _restore(b: Builder, store: Value, slot: Value, like: Value) -> Value:
    if not isinstance(like.type, BufferType):
        return b.buffer_extract(store, slot)
    start = b.op("mul", slot, like.type.length)

    def copy(i: Value, value: Value) -> Value:
        return b.buffer_insert(value, i, b.buffer_extract(store, b.op("add", start, i)))

    return each_element(b, like.type.length, new_store(b, like, 1), copy)


def save(
    b: Builder, memory: Sequence[Saved], stores: Sequence[Value], slot: Value, state: Sequence[Value]
) -> list[Value]:
    for saved in memory:
        saved.save(slot)
    return [_save(b, store, slot, value) for store, value in zip(stores, state, strict=True)]


def visit_backwards(
    b: Builder,
    schedule: Schedule,
    count: Value,
    initial: Sequence[Value],
    memory: Sequence[Saved],
    advance: Step,
    carried: Sequence[Value],
    visit: Callable[[Value, Sequence[Value], Sequence[Value]], Sequence[Value]],
    filled: Sequence[Value] | None = None,
) -> list[Value]:
    """`carried = visit(k, state before iteration k, carried)` for k from `count` - 1 down to 0.

    `filled` are the stores, if a run of the whole loop has saved its states in them and in `memory` already.
    """
    size = len(initial)
    last = b.op("sub", count, 1)
    if not initial and not memory:
        return b.repeat(count, carried, lambda i, carried: visit(b.op("sub", last, i), (), carried))
    skipped = schedule.places_without_slots(b, last)

    def number(iteration: Value) -> Value:
        """Of the last checkpoint that is not after it."""
        return b.op("shr", iteration, skipped)

    def has_slot(iteration: Value) -> Value:
        return b.op("eq", b.op("shl", number(iteration), skipped), iteration)

    def step_back(done: Value, values: list[Value]) -> list[Value]:
        stores, carried = values[:size], values[size:]
        iteration = b.op("sub", last, done)
        first = done if filled is None else iteration
        visited = b.op("add", iteration, 1)
        nearest = b.select(has_slot(visited), schedule.restart(b, number(visited)), number(iteration))
        start = b.select(b.op("eq", done, 0), first, b.op("shl", nearest, skipped))
        slot = schedule.slot(b, number(start))
        for saved in memory:
            saved.restore(slot)

        def replay(i: Value, values: list[Value]) -> list[Value]:
            at = b.op("add", start, i)
            stores, state, reached = values[:size], advance(at, values[size:]), b.op("add", at, 1)
            slot = schedule.slot(b, number(reached))
            return [*b.branch(has_slot(reached), lambda: save(b, memory, stores, slot, state), lambda: stores), *state]

        state = [_restore(b, store, slot, like) for store, like in zip(stores, initial, strict=True)]
        values = b.repeat(b.op("sub", iteration, start), stores + state, replay)
        return [*values[:size], *visit(iteration, values[size:], carried)]

    if filled is None:
        stores = save(b, memory, [new_store(b, value, schedule.slots) for value in initial], b.const(I32, 0), initial)
    else:
        stores = list(filled)
    return b.repeat(count, [*stores, *carried], step_back)[size:]
