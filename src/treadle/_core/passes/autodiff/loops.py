"""Loop reversal, for reverse mode.

    for k in range(n):         for k in reversed(range(n)):
        p = p * x[k]      ->       p = as it was before trip k; x.grad[k] += p * dp; dp = dp * x[k]

A loop is some complete iterations and then a tail: the part of one more that leads up to the `break_if` that is taken.
The reversal of one iteration is built first, as a function of its own. What is left of that without its dead code shows
which of the loop's state it reads. Counters among that are computed, the rest comes from checkpoints.

The tail has code of its own, unless it holds a loop: two copies at each level would grow exponentially with the depth.
Then the same code reverses it, as one more iteration that is cut short.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, NamedTuple

from treadle._core.ir import BOOL, I32, PTR, U32, Builder, Node, Region, Value
from treadle._core.ir.blocks import shared_root
from treadle._core.ir.folding import made_by
from treadle._core.passes.analysis.counted_loops import Counter, find_counter
from treadle._core.passes.analysis.effects import count_uses
from treadle._core.passes.autodiff import checkpoints
from treadle._core.passes.autodiff.adjoints import Adjoint
from treadle._core.passes.autodiff.tiles import TileCopies, reached_pointers, tile_size, tiles_touched
from treadle._core.passes.blocks.variance import free_values
from treadle._core.passes.dead_code import remove_dead_code
from treadle._core.passes.rewriter import inline

if TYPE_CHECKING:
    from treadle._core.passes.autodiff.sweep import Seeds, Sweep


class Checkpoints(NamedTuple):
    """Of all that a loop changes. Those that its reversal does not read go again as dead code."""

    schedule: checkpoints.Schedule
    tiles: TileCopies
    stores: dict[Value, Value]  # by the loop's parameter


class Ending(NamedTuple):
    position: Value  # in the body, of the `break_if` that was taken
    iterations: Value  # the complete ones
    state: list[Value]  # after them
    taken: Checkpoints | None


def _breaks(loop: Node) -> list[int]:
    return [position for position, node in enumerate(loop.regions[0].nodes) if node.op == "break_if"]


def _room_for_checkpoints(sweep: Sweep, loop: Node) -> Checkpoints | None:
    """Where memory is ample, a loop over tiles takes them in its replay, which saves its reversal a run of its own."""
    analysis, counter = sweep.analysis, find_counter(loop)
    is_collective = analysis.block_dim == 1 or any(node.op == "converge" for node in loop.regions[0].nodes)
    tiles = sweep.tiles.written_by(loop) if analysis.ample_shared_memory and is_collective else []
    if not tiles:
        return None
    params = loop.regions[0].params
    scalars = sum(checkpoints.scalar_count(param) for param in params if counter is None or param is not counter.param)
    states = checkpoints.MOST_ITERATIONS if counter is None or counter.trips is None else counter.trips + 1
    schedule = checkpoints.Schedule.choose(scalars * analysis.block_dim, states, sum(map(tile_size, tiles)))
    stores = {param: checkpoints.new_store(sweep.b, param, schedule.slots) for param in params}
    return Checkpoints(schedule, TileCopies(sweep, tiles, schedule.slots), stores)


def replay(sweep: Sweep, loop: Node) -> None:
    """Run the loop for its results, and note its ending."""
    b, old, location = sweep.b, loop.regions[0], sweep.b.location
    room, size = _room_for_checkpoints(sweep, loop), len(old.params)
    initial = [*sweep.get(loop.args), *(room.stores.values() if room else ())]
    with b.inside(Region([I32, *(value.type for value in initial)])) as body:
        count, state, stores = body.params[0], body.params[1 : 1 + size], body.params[1 + size :]
        sweep.bind(old.params, state)
        if room:
            stores = checkpoints.save(b, [room.tiles], stores, room.schedule.slot(b, count), state)
        for position, node in enumerate(old.nodes):
            b.location, args = node.location or location, sweep.get(node.args)
            if node.op == "break_if":
                b.break_if(args[0], [b.const(I32, position), count, *state, *stores, *args[1:]])
            else:
                sweep.bind(node.results, sweep.rewrite(node, args))
        saturated = b.op("min", count, checkpoints.MOST_ITERATIONS - 1)
        body.yields = [b.op("add", saturated, 1), *sweep.get(old.yields), *stores]
    b.location = location
    types = [I32, *(value.type for value in (*body.params, *loop.results))]
    position_taken, count, *values = b.loop([b.const(I32, 0), *initial], body, types)
    if room:
        room.stores.update(zip(old.params, values[size:], strict=False))
    sweep.endings[loop] = Ending(position_taken, count, values[:size], room)
    sweep.bind(loop.results, values[len(initial) :])


def _count(sweep: Sweep, loop: Node, counter: Counter | None) -> Value:
    b = sweep.b
    if counter is None or len(_breaks(loop)) > 1 or counter.param.type is not I32:
        count = sweep.endings[loop].iterations
    else:
        low, high = sweep.get((counter.start, counter.stop)[:: 1 if counter.step > 0 else -1])
        count = b.op("sub", high, low)
        if abs(counter.step) > 1:
            count = b.op("add", b.cast(b.op("div", b.cast(b.op("sub", count, 1), U32), abs(counter.step)), I32), 1)
        count = b.select(b.op("lt", low, high), count, b.const(I32, 0))
    fits = b.op("lt", b.cast(count, U32), checkpoints.MOST_ITERATIONS)
    b.check(fits, "runtime", f"cannot differentiate a loop of {checkpoints.MOST_ITERATIONS} or more iterations")
    return count


def _region(nodes: Sequence[Node], yields: Sequence[Value]) -> Region:
    region = Region()
    region.nodes, region.yields = list(nodes), list(yields)
    return region


def _branches(
    sweep: Sweep, loop: Node, exits: Mapping[int, Sequence[Value]], rest: Region, like: Sequence[Value]
) -> Region:
    """The body up to `rest`, with an `if` in place of each `break_if`, whose arguments `exits` has by its position.

    It shares the body's nodes, and yields values that stand for `like`.
    """
    nodes, activity = loop.regions[0].nodes, sweep.analysis.activity
    starts = [0, *(position + 1 for position in exits)]
    for start, (position, (condition, *results)) in reversed(list(zip(starts, exits.items(), strict=False))):
        arms = _region((), results), rest
        branch = Node("if", [condition], [value.type for value in like], None, arms, nodes[position].location)
        activity.values.update(new for new, old in zip(branch.results, like, strict=True) if old in sweep.active)
        if not activity.effectful.isdisjoint(rest.nodes):
            activity.effectful.add(branch)
        rest = _region([*nodes[start:position], branch], branch.results)
    return rest


def _tail(sweep: Sweep, loop: Node) -> Region:
    """The last iteration. It yields the loop's results."""
    nodes, (*earlier, last) = loop.regions[0].nodes, _breaks(loop)
    rest = _region(nodes[earlier[-1] + 1 if earlier else 0 : last], nodes[last].args[1:])
    return _branches(sweep, loop, {position: nodes[position].args for position in earlier}, rest, loop.results)


def _any_iteration(sweep: Sweep, loop: Node, is_taken: Sequence[Value]) -> Region:
    """It ends at the `break_if` for which `is_taken` holds, if any. It yields the loop's results and the next state."""
    body, breaks = loop.regions[0], _breaks(loop)
    no_results, no_state = (
        [sweep.b.undefined(value.type) for value in values] for values in (loop.results, body.params)
    )
    exits = {at: [flag, *body.nodes[at].args[1:], *no_state] for at, flag in zip(breaks, is_taken, strict=True)}
    rest = _region(body.nodes[breaks[-1] + 1 :], [*no_results, *body.yields])
    return _branches(sweep, loop, exits, rest, [*loop.results, *body.params])


def _has_loop_in_tail(loop: Node) -> bool:
    return any(node.op == "loop" for node in _region(loop.regions[0].nodes[: _breaks(loop)[-1]], ()).walk())


def _copied(into: Sweep, adjoint: Adjoint) -> Adjoint:
    return adjoint._replace(value=into.get([adjoint.value])[0], mask=adjoint.mask and into.get([adjoint.mask])[0])


class _Piece:
    """Code for one iteration, built as a function of the loop's state, of what the loop uses, and of `extra` values."""

    def __init__(self, outer: Sweep, loop: Node, captured: Sequence[Value], extra: Sequence[Value] = ()) -> None:
        self.outer, self.captured = outer, captured
        self.state = loop.regions[0].params
        self.pointers = [value for value in captured if shared_root(value) is not None]
        gradients = [Value(pointer.type) for pointer in self.pointers]
        self.sweep = outer.child([*self.state, *captured, *gradients, *extra])
        self.sweep.tiles.gradients.update(zip(self.pointers, self.sweep.get(gradients), strict=True))

    def finish(self, results: Sequence[Value], kept_tiles: Sequence[Value] = ()) -> None:
        """Keep only what the results, the gradients and the contents of `kept_tiles` depend on."""
        sweep = self.sweep
        self.function = sweep.b.finish("iteration", results)
        scratch = sweep.tiles.scratch(self.pointers, kept_tiles)
        uses = count_uses(remove_dead_code(self.function, scratch))
        self.reads = {old for old, new in zip(self.state, self.function.body.params, strict=False) if uses[new]}
        readers = (node for node in self.function.body.walk() if node.op != "store")
        loaded = {scratch(pointer) for node in readers for pointer in reached_pointers(node)}
        self.reads |= {pointer for pointer in self.pointers if pointer in loaded}

    def run(self, b: Builder, state: Sequence[Value], extra: Sequence[Value] = ()) -> list[Value]:
        gradients = map(self.outer.tiles.gradient_pointer, self.pointers)
        return inline(b, self.function, [*state, *self.outer.get(self.captured), *gradients, *extra])


class _Reversal:
    def __init__(self, sweep: Sweep, loop: Node) -> None:
        self.sweep, self.b, self.loop = sweep, sweep.b, loop
        self.body = body = loop.regions[0]
        self.iteration = _region([node for node in body.nodes if node.op != "break_if"], body.yields)
        self.tiles = sweep.tiles.written_by(loop)
        used = free_values([Node("loop", (), (), None, (body,))])
        roots = [root.results[0] for value in used if (root := shared_root(value)) is not None]
        self.captured = list(dict.fromkeys(used + roots))
        self.initial = sweep.get(loop.args)
        self.counter = find_counter(loop)
        self.count = _count(sweep, loop, self.counter)
        self.steps: dict[Value, Value] = {}  # of the state that moves by the same integer in every iteration
        for param, following in zip(body.params, body.yields, strict=True):
            added = made_by(following, "add") or []
            if param in added and param.type.is_int:
                step = added[1] if added[0] is param else added[0]
                if step.const is not None or step in self.captured:
                    self.steps[param] = sweep.get([step])[0]

    def state_at(self, iteration: Value, known: dict[Value, Value]) -> list[Value]:
        b, state = self.b, []
        for param, start in zip(self.body.params, self.initial, strict=True):
            if param in self.steps:
                state.append(b.op("add", start, b.op("mul", b.cast(iteration, param.type), self.steps[param])))
            else:
                state.append(known.get(param) or b.undefined(param.type))
        return state

    def advancing(self, needed: set[Value]) -> tuple[list[Value], list[Value], _Piece]:
        """The state and the tiles on which `needed` depends, and an iteration that advances them."""
        while True:
            state = [param for param in self.body.params if param in needed and param not in self.steps]
            tiles = [tile for tile in self.tiles if tile in needed]
            piece = _Piece(self.sweep, self.loop, self.captured)
            following = dict(zip(self.body.params, piece.sweep.splice(self.iteration), strict=True))
            piece.finish([following[param] for param in state], tiles)
            if piece.reads <= needed:
                return state, tiles, piece
            needed = needed | piece.reads

    def reverse_tail(self, seeds: Seeds) -> None:
        sweep, tail = self.sweep, _tail(self.sweep, self.loop)
        entry = TileCopies(sweep, self.tiles if tiles_touched(tail.nodes) else [])
        if entry.tiles:
            entry.save()
            self.b.repeat(self.count, self.initial, self.advance_all)
        final = dict(zip(self.body.params, sweep.endings[self.loop].state, strict=True))
        sweep.bind(self.body.params, self.state_at(self.count, final))
        sweep.through(tail, seeds)
        entry.restore()

    def advance_all(self, _: Value, state: list[Value]) -> list[Value]:
        self.sweep.bind(self.body.params, state)
        return self.sweep.splice(self.iteration)

    def reverse_iterations(self, tail_seeds: Seeds | None = None) -> None:
        """With `tail_seeds`, the tail is the last of them."""
        sweep, b, params = self.sweep, self.b, self.body.params
        carried = [value for value in (*params, *self.captured) if value in sweep.active and value.type is not PTR]
        adjoints = sweep.take(carried)
        masked = [adjoint is None or adjoint.mask is not None for adjoint in adjoints]

        def unflatten(parts: Sequence[Value]) -> dict[Value, Adjoint]:
            return dict(zip(carried, map(sweep.unflatten, parts[::2], parts[1::2], masked), strict=True))

        slots = [Value(type) for value in carried for type in (value.type, BOOL)]
        has_tail, breaks = tail_seeds is not None, _breaks(self.loop)
        is_taken = [Value(BOOL) for _ in breaks if has_tail]
        seeded = [part for seed in tail_seeds or () if seed for part in (seed.value, seed.mask) if part is not None]
        seeded = [value for value in dict.fromkeys(seeded) if value.const is None]
        step = _Piece(sweep, self.loop, self.captured, [*slots, *is_taken, *seeded])
        inner = step.sweep
        inner.adjoints = unflatten(inner.get(slots))
        if tail_seeds is None:
            inner.through(self.iteration, inner.take(params))
        else:
            seeds = [seed and _copied(inner, seed) for seed in tail_seeds]
            inner.through(_any_iteration(sweep, self.loop, is_taken), [*seeds, *inner.take(params)])
        step.finish([part for value in carried for part in inner.flatten(inner.adjoints.get(value), value)])

        state, tiles, advancing = self.advancing(step.reads)
        if taken := sweep.endings[self.loop].taken:
            schedule, saved, filled = taken.schedule, taken.tiles.only(tiles), [taken.stores[param] for param in state]
        else:
            size = sum(map(checkpoints.scalar_count, state)) + sum(tile_size(tile) // 4 for tile in tiles)
            trips = self.counter.trips if self.counter is not None else None
            visits = checkpoints.MOST_ITERATIONS if trips is None else trips + has_tail
            schedule, filled = checkpoints.Schedule.choose(size, visits), None
            if sweep.analysis.ample_shared_memory is False:
                schedule = schedule.in_scarce_memory(sum(map(tile_size, tiles)))
            saved = TileCopies(sweep, tiles, schedule.slots)

        def whole(iteration: Value, values: Sequence[Value]) -> list[Value]:
            return self.state_at(iteration, dict(zip(state, values, strict=True)))

        def visit(iteration: Value, values: Sequence[Value], parts: Sequence[Value]) -> list[Value]:
            is_last, position = b.op("eq", iteration, self.count), sweep.endings[self.loop].position
            flags = [b.op("and", is_last, b.op("eq", position, at)) for at in breaks if has_tail]
            return step.run(b, whole(iteration, values), [*parts, *flags, *seeded])

        results = checkpoints.visit_backwards(
            b,
            schedule,
            b.op("add", self.count, int(has_tail)),
            [start for param, start in zip(params, self.initial, strict=True) if param in state],
            [saved] if tiles else [],
            lambda iteration, values: advancing.run(b, whole(iteration, values)),
            [part for value, adjoint in zip(carried, adjoints, strict=True) for part in sweep.flatten(adjoint, value)],
            visit,
            filled,
        )
        saved.restore()
        sweep.adjoints.update(unflatten(results))


def reverse(sweep: Sweep, loop: Node, seeds: Seeds) -> None:
    if not _breaks(loop):
        raise sweep.analysis.refuse(loop, "this loop never ends")
    reversal = _Reversal(sweep, loop)
    if _has_loop_in_tail(loop):
        reversal.reverse_iterations(seeds)
    else:
        reversal.reverse_tail(seeds)
        reversal.reverse_iterations()
    for start, adjoint in zip(loop.args, sweep.take(loop.regions[0].params), strict=True):
        sweep.add(start, adjoint)
