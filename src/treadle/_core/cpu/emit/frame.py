"""The state of emission: the module as a whole, and the values, mask and width at one point of one function."""

from __future__ import annotations

import collections
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

from treadle._core.cpu.binary import Site
from treadle._core.cpu.emit.arithmetic import Arithmetic
from treadle._core.cpu.emit.code import Code
from treadle._core.cpu.emit.idle_lanes import IdleLanes
from treadle._core.cpu.emit.spelling import INVARIANT, ZERO, literal, llvm_type, memory_element, shaped, vector_literal
from treadle._core.cpu.nodes import Proof
from treadle._core.cpu.pool import abi
from treadle._core.cpu.target import Target
from treadle._core.ir import BOOL, I32, I64, Function, Location, Node, ScalarType, Value
from treadle._core.ir.inlined_calls import Calls
from treadle._core.passes.analysis.counted_loops import Counter
from treadle._core.passes.analysis.uniformity import Stride, Uniformity
from treadle._core.passes.buffers import assign_storage

Mask = str | None
"""The lanes that are running. None is all of them. Code is only reached while at least one runs."""


class Module:
    def __init__(self, target: Target, check_bounds: bool, proofs: Mapping[Node, Proof]) -> None:
        self.target = target
        self.proofs = proofs
        self.check_bounds = check_bounds
        self.declarations: dict[str, str] = {}
        self.definitions: list[str] = []
        self.tables: dict[str, str] = {}
        self.callees: dict[Any, Any] = {}
        self.outlined: dict[str, Any] = {}  # the functions of inlined calls, by their text
        self.idle_lanes: dict[Uniformity, IdleLanes] = {}
        self.sites: dict[Site, int] = {}
        self.notes: dict[tuple[Location | None, str], None] = {}  # what `explain` shows, in order
        self.arguments: dict[Value, int] = {}  # their offsets in the block
        self.scratch_bytes = 0
        self.streams = False  # whether any store bypasses the caches
        self.weights: dict[Node, int] = {}  # these three are what `outlining` has counted
        self.spared = 0
        self.uses: dict[Function, collections.Counter[Value]] = {}

    @property
    def block_type(self) -> str:
        size = max(offset + value.type.size for value, offset in self.arguments.items())
        return f"ptr dereferenceable({size})"

    def site(self, site: Site) -> str:
        return str(self.sites.setdefault(site, len(self.sites)))

    def reserve(self, size: int) -> int:
        """An offset into the worker's scratch memory. There is no recursion, so each place has one owner."""
        start = self.scratch_bytes
        self.scratch_bytes += size + -size % abi.SCRATCH_ALIGNMENT
        return start

    def table(self, type: str, contents: str) -> str:
        return self.tables.setdefault(f"{type} {contents}", f"@table{len(self.tables)}")


class Frame:
    """A value with a stride is held as the scalar of lane 0, and a varying one as a vector."""

    def __init__(self, module: Module, function: Function, storage: dict[Value, Value] | None = None) -> None:
        self.module = module
        self.function = function
        self.room: int | None = None  # how much more code it takes before the rest is outlined; None: any amount
        self.code = code = Code(module.declarations, module.target)
        self.scalar = self.wide = Arithmetic(code, 1)
        self.width = 1
        self.mask: Mask = None
        self.uniformity: Uniformity | None = None  # None in scalar code
        self.values: dict[Value, str] = {}
        self.storage = assign_storage(function) if storage is None else storage
        self.places: dict[tuple[Value, int], int] = {}  # the scratch offset of each buffer storage, at each width
        self.thread = ("0", "0", "0")  # the arguments of `running`
        self.location: Location | None = None
        self.calls: Calls = ()  # the inlined calls that this function is, or is inside
        self.abort = code.fresh()  # the block that returns at once
        self.bailout: str | None = None  # the block that leaves the steady state of a `lanes` loop
        self.prefetched = frozenset[str]()  # as the `lanes` loop says
        self.lane_indices: dict[Value, str] = {}  # as i64
        self.counters: dict[Value | None, Counter] = {}  # of the loops whose tests have been passed
        self.limits: dict[Node, str] = {}  # see `Addressing.emit_row`
        self.block: str | None = None  # the pointer to the kernel's arguments
        self.has_table = False  # for `support.py`
        self.packed_loads: dict[Node, list[str]] = {}  # see `packing.py`
        self.deferred: Any = None  # the `DeferredSums` of the `lanes` loop
        self.budget = code.variable("i64")
        code.store("i64", code.load("i64", self.worker_field("budget")), self.budget)
        self.scratch = code.load("ptr", self.worker_field("scratch"))

    def worker_field(self, name: str) -> str:
        return self.code.offset("%worker", abi.WORKER_OFFSETS[name])

    def read_arguments(self, block: str, arguments: Iterable[Value]) -> None:
        """LLVM is told that they never change, so it reads one again where it would have spilled it."""
        self.block = block
        for value in arguments:
            pointer = self.code.offset(block, self.module.arguments[value])
            stored = self.code.emit(f"load {memory_element(value.type)}, ptr {pointer}, align 1, {INVARIANT}")
            self.values[value] = self.scalar.from_memory(value.type, stored)

    def note(self, text: str) -> None:
        self.module.notes[self.location, text] = None

    @contextmanager
    def vectorised(self, width: int, uniformity: Uniformity | None) -> Iterator[None]:
        outer = self.width, self.wide, self.uniformity
        self.width, self.wide, self.uniformity = width, Arithmetic(self.code, width), uniformity
        yield
        self.width, self.wide, self.uniformity = outer

    @contextmanager
    def masked(self, mask: Mask) -> Iterator[None]:
        outer, self.mask = self.mask, mask
        yield
        self.mask = outer

    # Values

    def stride(self, value: Value) -> Stride:
        return 0 if self.uniformity is None else self.uniformity.stride(value)

    def uniform(self, *values: Value) -> bool:
        return self.uniformity is None or self.uniformity.uniform(*values)

    def diverges(self, node: Node) -> bool:
        return self.uniformity is not None and node in self.uniformity.divergent

    @property
    def idle_lanes(self) -> IdleLanes:
        assert self.uniformity is not None
        if self.uniformity not in self.module.idle_lanes:
            self.module.idle_lanes[self.uniformity] = IdleLanes(self.uniformity.divergent)
        return self.module.idle_lanes[self.uniformity]

    def width_of(self, value: Value) -> int:
        return 1 if self.uniformity is None or self.uniformity.strides.get(value, 0) is not None else self.width

    def type_of(self, value: Value) -> str:
        return llvm_type(value.type, self.width_of(value))

    def has(self, value: Value) -> bool:
        """An outlined piece has only the values that its own nodes use."""
        return value.const is not None or value in self.values

    def get(self, value: Value) -> str:
        return self.values[value] if value.const is None else literal(value.type, value.const)

    def vector(self, value: Value) -> str:
        if value.const is not None:
            return literal(value.type, value.const, self.width)
        stride = self.stride(value)
        return self.values[value] if stride is None else self.spread(value.type, self.values[value], stride)

    def at(self, value: Value, width: int) -> str:
        if value.const is not None:
            return literal(value.type, value.const, width)
        return self.values[value] if width == 1 else self.vector(value)

    def spread(self, type: ScalarType, first: str, stride: int) -> str:
        """The vector `first + lane * stride`."""
        if type is BOOL and self.width > 1:
            return self.code.masks.splat(self.width, first)
        vector = self.code.splat(llvm_type(type), first, self.width)
        if stride == 0:
            return vector
        return self.wide.op("add", type, vector, vector_literal(llvm_type(type), range(0, stride * self.width, stride)))

    def bind(self, values: Sequence[Value], texts: Sequence[str]) -> None:
        if values or texts:
            self.values.update(zip(values, texts, strict=True))

    def first_thread(self) -> str:
        """The number in the launch of lane 0's thread."""
        base, index, step = self.thread
        return self.scalar.op("add", I64, base, self.scalar.op("mul", I64, self.scalar.cast(index, I32, I64), step))

    # Masks

    def restrict(self, condition: str) -> str:
        """The running lanes in which a vector condition holds."""
        return condition if self.mask is None else self.wide.op("and", BOOL, self.mask, condition)

    def bits(self, mask: Mask) -> str:
        """A mask as an i64."""
        if mask is None:
            return str((1 << self.width) - 1)
        return self.code.pure(f"zext i{self.width} {self.code.masks.packed(self.width, mask)} to i64")

    def any(self, mask: str) -> str:
        return self.code.masks.any(self.width, mask)

    def all(self, mask: str) -> str:
        return self.code.masks.all(self.width, mask)

    def everywhere(self, condition: str) -> str:
        """Whether a vector condition holds in every running lane."""
        if self.mask is None:
            return self.all(condition)
        return self.scalar.op("not", BOOL, self.any(self.restrict(self.wide.op("not", BOOL, condition))))

    def where_running(self, type: ScalarType, value: str, otherwise: str) -> str:
        return value if self.mask is None else self.wide.select(self.mask, type, value, otherwise)

    def each_lane(
        self,
        inputs: Sequence[tuple[ScalarType, str]],
        outputs: Sequence[ScalarType],
        body: Callable[[list[str]], Sequence[str]],
    ) -> list[str]:
        """A loop over the running lanes, in order: `body` turns each lane's inputs into its outputs."""
        code, width = self.code, self.width
        types = [type for type, _ in inputs] + list(outputs)
        stage = code.area("stage", 8 * width * len(types))
        rows = [code.offset(stage, 8 * width * k) for k in range(len(types))]
        for row, (type, vector) in zip(rows, [*inputs, *((type, ZERO) for type in outputs)], strict=True):
            code.store(shaped(memory_element(type), width), self.wide.to_memory(type, vector), row)

        def visit(lane: str) -> None:
            cells = [
                (type, code.pure(f"getelementptr {memory_element(type)}, ptr {row}, i64 {lane}"))
                for type, row in zip(types, rows, strict=True)
            ]
            given, wanted = cells[: len(inputs)], cells[len(inputs) :]
            results = body([self.scalar.from_memory(type, code.load(memory_element(type), at)) for type, at in given])
            for (type, at), result in zip(wanted, results, strict=False):
                code.store(memory_element(type), self.scalar.to_memory(type, result), at)

        self.visit_lanes(visit)
        return [
            self.wide.from_memory(type, code.load(shaped(memory_element(type), width), row))
            for type, row in zip(outputs, rows[len(inputs) :], strict=True)
        ]

    def visit_lanes(self, visit: Callable[[str], object], unroll: int = 1) -> None:
        """Call `visit` with the i64 number of each running lane, in order."""
        code, unroll = self.code, min(unroll, self.width)

        def visit_group(group: str) -> None:
            first = code.pure(f"mul nuw i64 {group}, {unroll}")
            for k in range(unroll):
                visit(code.pure(f"add nuw i64 {first}, {k}"))

        def visit_lowest(state: list[str], exit: str) -> list[str]:
            visit(code.intrinsic("cttz", "i64", state[0], flag=True))
            rest = code.emit(f"and i64 {state[0]}, {code.emit(f'add i64 {state[0]}, -1')}")
            code.continue_if(code.emit(f"icmp ne i64 {rest}, 0"), exit)
            return [rest]

        if self.mask is None:
            code.repeat(self.width // unroll, visit_group)
        else:
            code.loop([("i64", self.bits(self.mask))], visit_lowest)
