"""Puts off additions that nothing can see before the loop ends (`nodes.Summed`), in the steady state of a `lanes` loop.

    a[i] += x; a[i + 1] += y    One update, with `y` moved up a lane. The last lane is carried to the next vector.
    a[index[i]] += x            The index and `x` join a queue, which is worked off every few vectors.

Overlapping vector updates would each wait for the store before. A scatter would wait for the long chain that gives its
values, and its many instructions would keep the processor from starting on the next vector meanwhile.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple

from treadle._core.cpu.emit import transposes
from treadle._core.cpu.emit.addresses import Addressing
from treadle._core.cpu.emit.frame import Frame
from treadle._core.cpu.emit.spelling import literal, llvm_type, shaped
from treadle._core.cpu.emit.wide import WideAccess
from treadle._core.cpu.nodes import Summed, neutral_update
from treadle._core.ir import BOOL, I32, I64, Node, Region, ScalarType, Value
from treadle._core.passes.analysis.affine import affine

_QUEUED = 256  # elements
_MOST_QUEUED_SCALARS = 9  # of one element
_MOST_QUEUES, _MOST_QUEUED_SUMS = 4, 32  # They lie on the stack.
_FURTHEST_NEIGHBOUR = 8


def add_in_place(f: Frame, type: ScalarType, pointer: str, spelled: str, addend: str) -> None:
    total = f.code.emit(f"{'f' * type.is_float}add {spelled} {f.code.load(spelled, pointer)}, {addend}")
    f.code.store(spelled, total, pointer)


class _Line(NamedTuple):
    """A 1-D array that is the same throughout the loop."""

    data: Value
    offset: int
    stride: int


class _Element(NamedTuple):
    type: ScalarType
    count: int  # type: ignore[assignment]
    constant: str | None  # the scalar that is added, if it is always the same
    line: _Line | None  # With one, the queue holds int32 indices, which cost far less to make than addresses.


def _line_of(addressing: Addressing) -> _Line | None:
    f, (array, offset, indices, _) = addressing.f, addressing.operands
    if len(indices) != 1 or indices[0].type is not I32 or offset.const is None or (array.strides[0].const or 0) <= 0:
        return None
    return _Line(array.data, offset.const, array.strides[0].const) if f.has(array.data) else None


class _Queue:
    def __init__(self, f: Frame, element: _Element, sums: int) -> None:
        self.f, self.element, code = f, element, f.code
        capacity, group = _QUEUED + sums * f.width, transposes.group_length(f, element.type)
        self.length = code.variable("i64")
        code.store("i64", "0", self.length)
        self.place_type = "i32" if element.line else "i64"
        self.places = code.variable(f"[{capacity} x {self.place_type}], align 64")
        self.columns = []  # for each few scalars: the first, their number, and a row of them for each place
        for start in range(0, element.count, group) if element.constant is None else ():
            for first, count in transposes.parts(min(element.count - start, group)):
                row = f"[{count} x {llvm_type(element.type)}]"
                self.columns.append((start + first, count, row, code.variable(f"[{capacity} x {row}], align 64")))

    def _cell(self, row: str, table: str, position: str) -> str:
        return self.f.code.pure(f"getelementptr {row}, ptr {table}, i64 {position}")

    def append(self, addressing: Addressing) -> None:
        f, code, type = self.f, self.f.code, self.element.type
        end, (_, _, indices, values) = code.load("i64", self.length), addressing.operands
        places = f.vector(indices[0]) if self.element.line else addressing.direct_vector()
        code.store(shaped(self.place_type, f.width), places, self._cell(self.place_type, self.places, end))
        for start, count, row, table in self.columns:
            whole, _ = transposes.by_lane(f, type, [f.vector(value) for value in values[start : start + count]])
            code.store(llvm_type(type, f.width * count), whole, self._cell(row, table, end))
        code.store("i64", f.scalar.op("add", I64, end, str(f.width)), self.length)

    def _pointer(self, position: str) -> str:
        code, line, cell = self.f.code, self.element.line, self._cell(self.place_type, self.places, position)
        if line is None:
            return code.load("ptr", cell)
        first = code.offset(code.pure(f"inttoptr i64 {self.f.get(line.data)} to ptr"), line.offset)
        return code.pure(f"getelementptr [{line.stride} x i8], ptr {first}, i32 {code.load('i32', cell)}")

    def _add(self, position: str) -> None:
        f, code, (type, _, constant, _), pointer = self.f, self.f.code, self.element, self._pointer(position)
        if constant is not None:
            add_in_place(f, type, pointer, llvm_type(type), constant)
        for start, count, row, table in self.columns:
            addend = code.load(spelled := llvm_type(type, count), self._cell(row, table, position))
            add_in_place(f, type, code.offset(pointer, start * type.size), spelled, addend)

    def drain(self, least: int, most_unrolled: int = 8) -> None:
        f, code = self.f, self.f.code
        end, unroll = code.load("i64", self.length), min(f.width, most_unrolled, 8 if self.element.count == 1 else 4)

        def step(state: list[str], exit: str) -> list[str]:
            for k in range(unroll):
                self._add(code.pure(f"add nuw i64 {state[0]}, {k}"))
            following = code.emit(f"add nuw i64 {state[0]}, {unroll}")
            code.continue_if(f.scalar.op("lt", I64, following, end), exit)
            return [following]

        def drain() -> None:
            code.loop([("i64", "0")], step)
            code.store("i64", "0", self.length)

        code.choose(f.scalar.op("le", I64, str(least), end), (), drain)


class _Window:
    """Sums in one region whose elements are `shifts` after those of the first."""

    def __init__(self, f: Frame, shifts: dict[Node, int]) -> None:
        self.f, self.shifts, self.access = f, shifts, next(iter(shifts)).attr
        type = self.access.type
        self.vector, self.nothing = llvm_type(type, f.width), literal(type, neutral_update("add", type), f.width)
        self.following = f.code.variable("ptr")  # where the carried lanes belong; null if there are none
        self.carries = [f.code.variable(self.vector) for _ in range(self.access.count)]
        self._waiting: list[Addressing] = []
        self._clear()

    def _clear(self) -> None:
        self.f.code.store("ptr", "null", self.following)
        for carry in self.carries:
            self.f.code.store(self.vector, self.nothing, carry)

    def add(self, addressing: Addressing) -> None:
        self._waiting.append(addressing)
        if len(self._waiting) < len(self.shifts):
            return
        f, code, type, width = self.f, self.f.code, self.access.type, self.f.width
        pointer = next(x for x in self._waiting if not self.shifts[x.node]).evenly_spaced()[1]
        code.unless(code.emit(f"icmp eq ptr {code.load('ptr', self.following)}, {pointer}"), self.flush)
        sums = []
        for k, carry in enumerate(self.carries):
            halves = [code.load(self.vector, carry), self.nothing]
            for each in self._waiting:
                lanes, shift = (
                    f.where_running(type, f.vector(each.operands.values[k]), self.nothing),
                    self.shifts[each.node],
                )
                for half, pair in enumerate([(self.nothing, lanes), (lanes, self.nothing)][: 1 + (shift > 0)]):
                    moved = code.shuffle(llvm_type(type), width, *pair, range(width - shift, 2 * width - shift))
                    halves[half] = f.wide.op("add", type, halves[half], moved)
            sums.append(halves[0])
            code.store(self.vector, halves[1], carry)
        with f.masked(None):
            wide = WideAccess(f, self.access, pointer, self.access.count)
            wide.store([f.wide.op("add", type, old, new) for old, new in zip(wide.load(), sums, strict=True)])
        code.store("ptr", code.offset(pointer, width * self.access.count * type.size), self.following)
        self._waiting = []

    def flush(self) -> None:
        code, type, pointer = self.f.code, self.access.type, self.f.code.load("ptr", self.following)

        def add_carries() -> None:
            for k, carry in enumerate(self.carries):
                lanes = code.load(self.vector, carry)
                for lane in range(max(self.shifts.values())):
                    at = code.offset(pointer, (lane * self.access.count + k) * type.size)
                    add_in_place(
                        self.f,
                        type,
                        at,
                        llvm_type(type),
                        code.pure(f"extractelement {self.vector} {lanes}, i32 {lane}"),
                    )
            self._clear()

        code.choose(code.emit(f"icmp ne ptr {pointer}, null"), (), add_carries)


def _regions(region: Region, is_repeated: bool = False) -> Iterator[tuple[Region, bool]]:
    """Each with whether it is in an inner loop."""
    yield region, is_repeated
    for node in region.nodes:
        for inner in node.regions:
            yield from _regions(inner, is_repeated or node.op != "if")


def _neighbours(f: Frame, sums: Sequence[Addressing]) -> Iterator[dict[Node, int]]:
    rows = defaultdict(list)
    for each in sums:
        view, offset, indices, _ = each.operands
        moving = [axis for axis, index in enumerate(indices) if not f.uniform(index)]
        if each.proof.in_all_lanes and len(moving) == 1 and f.stride(indices[moving[0]]) == 1:
            terms, shift = affine(indices[moving[0]])
            others = tuple(frozenset(terms.items()) if axis in moving else x for axis, x in enumerate(indices))
            if each.pitch() == each.access.count and offset.const is not None:
                rows[view.data, view.strides, offset.const, each.access.type, others].append((shift, each.node))
    for row in rows.values():
        row.sort(key=lambda pair: pair[0])
        while row:
            near = {node: shift - row[0][0] for shift, node in row}
            near = {node: shift for node, shift in near.items() if shift <= min(_FURTHEST_NEIGHBOUR, f.width - 1)}
            del row[: len(near)]
            if any(near.values()):
                yield near


class DeferredSums:
    def __init__(self, f: Frame, body: Region) -> None:
        self.f = f
        self._windows: dict[Node, _Window] = {}
        elements: dict[Node, _Element] = {}
        for region, is_repeated in _regions(body):
            sums = [Addressing(f, node) for node in region.nodes if isinstance(node.attr, Summed)]
            for shifts in _neighbours(f, sums):
                self._windows.update(dict.fromkeys(shifts, _Window(f, shifts)))
            for each in () if is_repeated else sums:
                access, (first, *others) = each.access, each.operands.values
                if each.likely_pitch() is None and not each.is_uniform and access.count <= _MOST_QUEUED_SCALARS:
                    constant = None if others or first.const is None else f.get(first)
                    elements[each.node] = _Element(access.type, access.count, constant, _line_of(each))
        has_room, scattered = len(set(elements.values())) <= _MOST_QUEUES, defaultdict(list)
        for node, element in elements.items():
            scattered[element if has_room else element._replace(line=None)].append(node)
        self._queues: dict[Node, _Queue] = {}
        for element, nodes in list(scattered.items())[:_MOST_QUEUES]:
            del nodes[_MOST_QUEUED_SUMS:]
            self._queues.update(dict.fromkeys(nodes, _Queue(f, element, len(nodes))))
        self._used: dict[_Queue, None] = {}

    def take(self, addressing: Addressing, at_once: Callable[[], Sequence[str]]) -> str | None:
        """If it defers this atomic: how, for `explain`. Vectors with idle lanes or odd indices add `at_once`."""
        if window := self._windows.get(addressing.node):
            window.add(addressing)
            return "one vector update with its neighbours"
        if queue := self._queues.get(addressing.node):
            f, self._used[queue] = self.f, None
            is_whole = f.scalar.op("and", BOOL, addressing.valid(), f.all(f.mask)) if f.mask else addressing.valid()

            def in_turn() -> None:
                queue.drain(1, most_unrolled=1)  # Or the order of a row's terms would depend on its neighbours.
                at_once()

            f.code.choose(is_whole, (), lambda: queue.append(addressing), in_turn)
            return "lane by lane, from a queue"
        return None

    def after_vector(self) -> None:
        for queue in self._used:
            queue.drain(_QUEUED)

    def after_loop(self) -> None:
        for queue in self._used:
            queue.drain(1)
        for window in dict.fromkeys(self._windows.values()):
            window.flush()


@contextmanager
def deferring(f: Frame, lanes: Node) -> Iterator[None]:
    """Around the loop. Not if it is cut into several functions."""
    body = lanes.regions[0]
    if lanes.attr.full and f.width > 1 and f.room is None and any(isinstance(x.attr, Summed) for x in body.walk()):
        f.deferred = DeferredSums(f, body)
    yield
    if f.deferred is not None:
        f.deferred.after_loop()
        f.deferred = None
