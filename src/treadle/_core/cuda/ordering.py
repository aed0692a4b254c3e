"""Deterministic atomics by record, sort and reduce. This finds the atomics to record; the work is in records.cuh.

    atomic add a[i], x          ->   record (&a[i], thread, x); after the kernel, sort and add each address's run
    k = atomic add n[0], 1      ->   a first pass only records; after a sort and a scan, a second looks k up

The other atomics commute exactly, or like `cas` and `exch` mean nothing without their race.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from treadle._core.cuda.tiles.nodes import Trips, in_registers
from treadle._core.errors import WarpDeterminismError
from treadle._core.ir import ACCESSES, I32, U32, ArrayParameter, Check, Function, Node, Region
from treadle._core.passes.analysis.effects import SHARED, access_origins, count_uses

TOO_MANY_RECORDS = Check(
    "runtime",
    "deterministic atomics overflowed their buffer of {0} records; set the option deterministic_max_records to the "
    "most times that one thread repeats an atomic",
)
OTHER_SLOTS = Check(
    "runtime",
    "with `deterministic`, the slots that a thread takes from a counter must not depend on another slot or on what "
    "the launch writes, but they did",
)


class RecordDemand(NamedTuple):
    """The records of one thread: some once, and some on each trip of loops whose length is not known."""

    once: int
    in_loops: int
    adds_floats: bool
    takes_slots: bool


class Ordering(NamedTuple):
    sums: dict[Node, int]  # each with the number of its array
    counters: set[Node]
    in_arrays: set[Node]  # the accesses that are not to tiles
    demand: RecordDemand

    @property
    def recorder_type(self) -> str:
        return f"Recorder<{len(set(self.sums.values())) or 1}>"


class _Visit(NamedTuple):
    node: Node
    loops: frozenset[Node]  # around it, of unknown length
    times: int  # for each trip of those


def _visits(region: Region, width: int, loops: frozenset[Node] = frozenset(), times: int = 1) -> Iterator[_Visit]:
    """In program order, through calls."""
    for node in region.nodes:
        yield _Visit(node, loops, times)
        if node.op == "parallel" and all(count.const is not None for count in node.args):
            runs = math.prod(max(int(count.const), 0) for count in node.args)
            yield from _visits(node.regions[0], width, loops, times * -(-runs // width))
            continue
        if isinstance(node.attr, Trips):
            yield from _visits(node.regions[0], width, loops, times * node.attr.count)
            continue
        for inner in (node.attr.body,) if node.op == "call" else node.regions:
            yield from _visits(inner, width, loops | {node} if node.op in ("loop", "parallel") else loops, times)


def plan_ordering(function: Function, arrays: Sequence[ArrayParameter], options: Mapping[str, Any]) -> Ordering | None:
    """None if the kernel needs no records. Raises WarpDeterminismError for atomics that cannot be ordered."""
    if not options["deterministic"]:
        return None
    visits = list(_visits(function.body, options["block_dim"]))
    origins, uses = access_origins(function, arrays), count_uses(function)
    in_arrays = {n for n, *_ in visits if n.op in ACCESSES and not in_registers(n.args[0]) and origins[n] != {SHARED}}

    def refuse(node: Node, problem: str) -> None:
        where = f'\n  File "{node.location.file}", line {node.location.line}' if node.location else ""
        raise WarpDeterminismError(f"kernel '{function.name}' cannot be deterministic on CUDA: {problem}{where}")

    sums, counters, numbers = dict[Node, int](), set[Node](), dict[Any, int]()
    for node, *_ in visits:
        if node.op != "atomic" or node not in in_arrays or node.attr.operation in ("cas", "exch"):
            continue
        if any(uses[result] for result in node.results):
            if node.attr.operation != "add" or node.attr.type not in (I32, U32):
                refuse(node, f"it uses the result of an atomic on '{node.attr.name}' that is no 32-bit integer sum")
            counters.add(node)
        elif node.attr.operation == "add" and node.attr.type.is_float:
            sums[node] = numbers.setdefault(origins[node], len(numbers))
    if not (sums or counters):
        return None

    # A thread sees its own sums before they are made, but no other thread's.
    waits = {
        k: visit
        for k, visit in enumerate(visits)
        if visit.node.op == "barrier" or (visit.node.op == "parallel" and visit.node.results)
    }
    for at, (node, loops, _) in enumerate(visits):
        if counters and node.op == "native" and any(isinstance(x, ArrayParameter) for x in origins[node]):
            refuse(node, "it takes slots from a counter, so it runs twice, and gives a snippet an array")
        for later, (other, other_loops, _) in enumerate(visits) if node in sums else ():
            if other in sums or other not in origins or not (origins[node] & origins[other]) - {None, SHARED}:
                continue
            if other.op == "atomic" and other.attr.operation in ("min", "max"):
                refuse(other, f"it updates '{node.attr.name}' with both a sum and a minimum or maximum")
            is_repeated = any(wait.loops & loops & other_loops for wait in waits.values())
            if is_repeated or any(at < k < later for k in waits) or (other.op == "native" and later > at):
                refuse(other, f"its threads need each other's sums in '{node.attr.name}'; split it into two launches")

    recorded = [(bool(loops), times * n.attr.count) for n, loops, times in visits if n in sums or n in counters]
    once, in_loops = (sum(count for repeats, count in recorded if repeats is kind) for kind in (False, True))
    return Ordering(sums, counters, in_arrays, RecordDemand(once, in_loops, bool(sums), bool(counters)))
