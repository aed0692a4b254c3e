"""Runs IR slowly and plainly, on real memory. It is the reference for every pass and back end.

Each thread is a generator that pauses at a cooperative node. Its block then serves those that are furthest behind.
"""

from __future__ import annotations

import ctypes
import functools
import itertools
import operator
import sys
from collections.abc import Callable, Generator, Sequence
from typing import Any, NamedTuple, TypeVar

from treadle._core.ir.blocks import COOPERATIVE, DIVERGENCE_MESSAGE, IN_WARPS, arms_in_order, reduction_identity
from treadle._core.ir.faults import bounds_check, fault_error
from treadle._core.ir.nodes import AccessOperands, Check, Function, Kernel, Location, Node, Region, Value
from treadle._core.ir.primitives import PRIMITIVES
from treadle._core.ir.scalars import BufferType, Number, ScalarType
from treadle._core.ir.warps import WARP

_UNDEFINED_BYTE = b"\xcd"  # fills fresh shared memory, so that code which counts on its contents shows up


class _Pause(NamedTuple):
    position: tuple[int, ...]  # of the thread in the program, counting loop iterations; smaller is earlier
    node: Node
    operands: list[Any]


_T = TypeVar("_T")
_Run = Generator[_Pause, list[Any], _T]
_Ending = tuple[Region | None, list[Any]]


def run_function(function: Function, args: Sequence[Any]) -> list[Any]:
    """Scalars are Python numbers, pointers are addresses, and buffers are tuples. The first fault is raised."""
    return _Block(function.name, (), 0, 1, _Rules()).run(function, args, [()])[0]


def run_kernel(
    kernel: Kernel, dim: Sequence[int], arguments: bytes, block_dim: int = 1, grid: Sequence[int] | None = None
) -> None:
    """Run every block in order on the packed `arguments`. The first fault is raised.

    The threads come from `grid` where that is not the user's `dim`, as in a kernel whose thread is a whole block.
    """
    params = kernel.function.body.params
    args = [p.type.decode(arguments[at : at + p.type.size]) for p, at in zip(params, kernel.offsets, strict=True)]
    threads = itertools.product(*map(range, dim if grid is None else grid))
    rules = _Rules()
    for number, indices in enumerate(iter(lambda: list(itertools.islice(threads, block_dim)), [])):
        _Block(kernel.function.name, dim, number, block_dim, rules).run(kernel.function, args, indices)


class _Block:
    def __init__(self, name: str, dim: Sequence[int], number: int, width: int, rules: _Rules) -> None:
        self.name = name
        self.dim = dim
        self.number = number
        self.width = width
        self.rules = rules
        self.running = 0
        self.memory: list[Any] = []  # keeps shared memory alive

    def run(self, function: Function, args: Sequence[Any], indices: Sequence[Sequence[int]]) -> list[list[Any]]:
        threads = [_Thread(self, lane, index) for lane, index in enumerate(indices)]
        runs = {thread: thread.region(function.body, args, ()) for thread in threads}
        self.running = len(threads)
        results, paused = {}, {}
        replies: dict[_Thread, Any] = dict.fromkeys(threads)
        while replies:
            for thread, reply in replies.items():
                try:
                    paused[thread] = runs[thread].send(reply)
                except StopIteration as end:
                    results[thread] = end.value[1]
            earliest = min((pause.position for pause in paused.values()), default=None)
            group = {t: paused.pop(t) for t in threads if t in paused and paused[t].position == earliest}
            replies = self.serve(group) if group else {}
        return [results[thread] for thread in threads]

    def serve(self, group: dict[_Thread, _Pause]) -> dict[_Thread, list[Any]]:
        """Carry out the node at which a group of threads has met, and give each its results."""
        first, (_, node, counts) = next(iter(group.items()))
        results: list[Any] = []
        if node.op == "parallel":
            return self.parallel(node, counts, list(group))
        if node.op in IN_WARPS:
            given = {thread.lane: pause.operands[0] for thread, pause in group.items()}
            return {thread: [_in_warp(pause, thread.lane // WARP * WARP, given)] for thread, pause in group.items()}
        if node.op == "shared":
            fill = _UNDEFINED_BYTE if len(group) == self.width else b"\0"
            self.memory.append(ctypes.create_string_buffer(fill * node.attr))
            results = [ctypes.addressof(self.memory[-1])]
        elif node.op == "active_lanes":
            results = [len(group)]
        elif node.op == "retire":
            self.running -= len(group)
        elif node.op == "converge" and len(group) != self.running:
            check = Check("runtime", DIVERGENCE_MESSAGE.format(operation=node.attr))
            raise first.fault(check, (len(group), self.running, self.number))
        return dict.fromkeys(group, results)

    def parallel(self, node: Node, counts: list[int], group: list[_Thread]) -> dict[_Thread, list[Any]]:
        lanes = {thread.lane: thread for thread in group}
        made: list[tuple[_Thread, list[Any]]] = []
        for number, index in enumerate(itertools.product(*map(range, counts))):
            thread = lanes.get(number % self.width) if node.attr.owned else group[0]
            if thread is not None:
                made.append((thread, thread.alone(node.regions[0], index)))
        results: dict[_Thread, list[Any]] = {thread: [] for thread in group}
        for position, (reduction, result) in enumerate(zip(node.attr.reductions, node.results, strict=True)):
            totals: dict[_Thread | None, Number] = {}
            own, identity = reduction == "own", reduction_identity(reduction, result.type)
            for thread, yields in made:
                key = thread if own else None
                operation = "add" if own else reduction
                totals[key] = _updated(operation, result.type, totals.get(key, identity), [yields[position]])
            for thread in group:
                results[thread].append(totals.get(thread if own else None, identity))
        return results


class _Thread:
    def __init__(self, block: _Block, lane: int, index: Sequence[int]) -> None:
        self.block = block
        self.lane = lane
        self.index = index
        self.in_parallel = False
        self.values = _Values()
        self.location: Location | None = None

    def read(self, values: Sequence[Value]) -> list[Any]:
        return list(map(self.values.__getitem__, values))

    def alone(self, region: Region, args: Sequence[Any]) -> list[Any]:
        self.in_parallel = True
        try:
            pause = next(self.region(region, args, ()))
        except StopIteration as end:
            self.in_parallel = False
            return end.value[1]
        raise RuntimeError(f"'{pause.node.op}' cannot run inside a parallel loop")

    def region(self, region: Region, args: Sequence[Any], position: tuple[int, ...]) -> _Run[_Ending]:
        """Gives the body that is being left, if any, and the values that go with it."""
        values, rules = self.values, self.block.rules
        read = values.__getitem__
        values.update(zip(region.params, args, strict=True))
        for number, node in enumerate(region.nodes):
            self.location = node.location or self.location
            if rule := rules[node]:
                values[node.results[0]] = rule(*map(read, node.args))
                continue
            operands = list(map(read, node.args))
            if node.op == "break_if":
                if operands[0]:
                    return region, operands[1:]
                continue
            if node.op in COOPERATIVE or node.op == "retire":
                results = yield _Pause((*position, number), node, operands)
            elif node.regions or node.op == "call":
                target, results = yield from self.control(node, operands, (*position, number))
                if target is not None:
                    return target, results
                if self.block.width > 1 and not self.in_parallel:
                    yield _Pause((*position, number, sys.maxsize), node, [])  # the paths join here
            else:
                results = self.evaluate(node, operands)
            values.update(zip(node.results, results, strict=True))
        return region.target, self.read(region.yields)

    def control(self, node: Node, operands: list[Any], position: tuple[int, ...]) -> _Run[_Ending]:
        if node.op == "if":
            arm = 0 if operands[0] else 1
            turn = arms_in_order(node).index(arm) if self.block.width > 1 else 0
            if turn and not self.in_parallel:
                yield _Pause((*position, turn), node, [])  # until the other arm is done
            return (yield from self.region(node.regions[arm], (), (*position, turn)))
        body = node.attr.body if node.op == "call" else node.regions[0]
        for iteration in itertools.count():
            target, operands = yield from self.region(body, operands, (*position, iteration))
            if node.op != "loop" or target is not None:
                break
        return (None if target is body else target), operands

    def evaluate(self, node: Node, operands: list[Any]) -> list[Any]:
        """For the nodes that have no rule in `_Rules`."""
        match node.op:
            case "load" | "store" | "atomic":
                return self.access(node)
            case "tid":
                return [self.index[node.attr] if node.attr < len(self.index) else 0]
            case "launch_dim":
                return [self.block.dim[node.attr] if node.attr < len(self.block.dim) else 1]
            case "lane":
                return [self.lane]
            case "block":
                return [self.block.number]
            case "print":
                sys.stdout.write(node.attr % tuple(operands))
                return []
            case "check":
                if not operands[0]:
                    raise self.fault(node.attr, operands[1:])
                return []
        raise NotImplementedError(f"the interpreter has no rule for '{node.op}'")

    def access(self, node: Node) -> list[Any]:
        access, (array, offset, indices, stored), read = node.attr, self.block.rules.operands(node), self.values
        address = read[array.data] + read[offset]
        for index, extent, stride in zip(indices, array.shape, array.strides, strict=True):
            if not -read[extent] <= read[index] < read[extent]:
                raise self.fault(bounds_check(access), self.read(indices + array.shape))
            address += read[index] % read[extent] * read[stride]
        type, values = access.type, self.read(stored)
        data = b"" if node.op == "store" else ctypes.string_at(address, access.count * type.size)
        old = [type.decode(data[at : at + type.size]) for at in range(0, len(data), type.size)]
        if node.op == "atomic":
            values = [_updated(access.operation, type, x, values[k :: access.count]) for k, x in enumerate(old)]
        if values:
            ctypes.memmove(address, b"".join(map(type.encode, values)), len(values) * type.size)
        return old

    def fault(self, check: Check, values: Sequence[int]) -> Exception:
        return fault_error(check, values, self.location, self.block.name, self.index)


class _Values(dict[Value, Any]):
    def __missing__(self, value: Value) -> Any:
        if value.const is None:
            raise KeyError(value)
        is_buffer = isinstance(value.type, BufferType)  # the only constant buffers are undefined ones
        self[value] = (value.type.element.convert(0),) * value.type.length if is_buffer else value.const
        return self[value]


class _Rules(dict[Node, Callable[..., Any] | None]):
    """For each node whose one result follows from its operands alone, the function that gives it."""

    def __init__(self) -> None:
        self.operands = functools.cache(AccessOperands.of)

    def __missing__(self, node: Node) -> Callable[..., Any] | None:
        self[node] = _rule(node) if len(node.results) == 1 else None
        return self[node]


def _rule(node: Node) -> Callable[..., Any] | None:
    type, source = node.results[0].type, node.args[0].type if node.args else None
    if evaluate := PRIMITIVES[node.op].evaluate:
        return lambda *operands: type.convert(evaluate(source, *operands))
    match node.op:
        case "select":
            return lambda condition, yes, no: yes if condition else no
        case "cast" | "extent" | "lowest_lane":
            return type.convert
        case "bitcast":
            return lambda number: type.decode(node.args[0].type.encode(number))
        case "lookup":
            return lambda index: type.convert(node.attr[min(max(index, 0), len(node.attr) - 1)])
        case "ptr_add":
            return lambda pointer, offset: type.convert(pointer + offset)
        case "guard":
            return lambda valid, extent: extent if valid else 0
        case "buffer_new":
            return lambda fill: (fill,) * type.length
        case "buffer_extract":
            return operator.getitem
        case "buffer_insert":
            return lambda buffer, index, number: (*buffer[:index], number, *buffer[index + 1 :])
    return None


def _in_warp(pause: _Pause, first: int, given: dict[int, Number]) -> Number:
    """`given` has the first operand of each lane that is here, and `first` is the first lane of this warp."""
    if pause.node.op == "ballot":
        return sum(1 << k for k in range(WARP) if given.get(first + k))
    type = pause.node.results[0].type
    return given.get(first + pause.operands[1] % WARP, type.decode(_UNDEFINED_BYTE * type.size))


def _updated(operation: str, type: ScalarType, old: Number, operands: list[Number]) -> Number:
    if operation == "exch":
        return operands[0]
    if operation == "cas":
        return operands[1] if type.encode(old) == type.encode(operands[0]) else old
    evaluate = PRIMITIVES[operation].evaluate
    assert evaluate is not None
    return type.convert(evaluate(type, old, operands[0]))
