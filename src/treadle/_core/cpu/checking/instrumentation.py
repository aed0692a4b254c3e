"""Instrumentation for `check_races`, as in ThreadSanitizer: each access that may race first tells `shadow.ll`.

    a[i] = x    ->   note(shadow, thread, site, a, i, x); a[i] = x
    barrier          barrier; once: next_epoch(shadow)

An *epoch* is the time between two barriers of a block. Threads are concurrent if their blocks differ, or their epoch is
the same. The runs of a `parallel` loop are concurrent too, and have an epoch to themselves.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from typing import NamedTuple

from treadle._core.cpu.checking import shadow
from treadle._core.ir import (
    ACCESSES,
    BOOL,
    I16,
    I32,
    I64,
    PTR,
    U64,
    Access,
    AccessOperands,
    ArrayParameter,
    Function,
    Kernel,
    Location,
    Node,
    Region,
    Value,
)
from treadle._core.ir.blocks import block_id, cooperates, lane_id, launch_extent, reachable_nodes
from treadle._core.ir.native import Native
from treadle._core.passes import simplify
from treadle._core.passes.analysis.effects import SHARED, Origin, access_origins
from treadle._core.passes.analysis.races import indices_by_stride, owning_axes
from treadle._core.passes.inlining import shared_functions
from treadle._core.passes.rewriter import Rewriter

_MOST_AXES = 4
_BITS = {2: I16, 4: I32, 8: I64}


class Site(NamedTuple):
    op: str
    name: str  # of the array or tile
    ndim: int
    location: Location | None
    origins: frozenset[Origin]
    is_in_loop: bool  # It is part of a tile operation, whose runs take the place of lanes.


class Instrumented(NamedTuple):
    kernel: Kernel  # Its last argument is the address of the shadow's state.
    sites: list[Site]
    cooperates: bool


class Accesses:
    """Of one kernel."""

    def __init__(self, kernel: Kernel) -> None:
        self.kernel = kernel
        self.function = function = simplify(kernel.function, shared=shared_functions(kernel.function))
        traced = access_origins(function, kernel.arrays).items()
        self.origins = {node: origins for node, origins in traced if node.op in ACCESSES and node.attr.count}
        self.by_origin: dict[Origin, list[Node]] = defaultdict(list)
        for node, origins in self.origins.items():
            for origin in origins:
                self.by_origin[origin].append(node)
        self.writes_indirectly = any(node.op != "load" for node in self.by_origin[None])
        self.cooperates = cooperates(function)
        self.released, self.acquired = _around_locks(function)

    def private(self, axes: Collection[int]) -> frozenset[Origin]:
        """The arrays in which each thread of a launch with these long axes provably keeps to elements of its own."""
        arrays = () if self.cooperates else self.kernel.arrays
        owners = {array: owning_axes(self.function, array, self.by_origin[array], {}) for array in arrays}
        return frozenset(array for array in arrays if owners[array].issuperset(axes))

    def watched(self, overlapping: Collection[Origin], private: Collection[Origin]) -> dict[Node, shadow.Cells]:
        """Those that may race."""
        ops = {origin: {node.op for node in nodes} for origin, nodes in self.by_origin.items()}
        mixed = set(overlapping)  # Accesses under several names may meet there.
        if self.writes_indirectly:
            mixed = set(ops) - {SHARED}
        elif ops[None] and (written := {origin for origin in ops if ops[origin] - {"load"}} - {SHARED}):
            mixed |= {None, *written}
        for origins in self.origins.values():
            mixed |= origins if len(origins) > 1 and any(ops[origin] - {"load"} for origin in origins) else set()
        others = (origin for origin in ops if origin not in mixed and origin not in private)
        alone = [origin for origin in others if "store" in ops[origin] or len(ops[origin]) > 1]
        watched = _by_scalars([node for origin in mixed for node in self.by_origin[origin]])
        for origin in alone:
            watched |= self._by_elements(origin) or _by_scalars(self.by_origin[origin])
        return watched

    def _by_elements(self, array: Origin) -> dict[Node, shadow.Cells]:
        """If all its accesses are to the same part of an element, and it is not seen as another type."""
        if not isinstance(array, ArrayParameter):
            return {}
        nodes, params = self.by_origin[array], self.function.body.params
        parts = {(AccessOperands.of(node).offset.const, node.attr.count * node.attr.type.size) for node in nodes}
        strides = [params[at] for at in array.strides]
        if (
            len(parts) > 1
            or None in parts.pop()
            or not all(indices_by_stride(x, params[array.data], strides) for x in nodes)
        ):
            return {}
        return dict.fromkeys(nodes, shadow.Cells(1 << array.element_size.bit_length() - 1, is_whole=True))

    def instrumented(self, overlapping: Collection[Origin], private: Collection[Origin]) -> Instrumented:
        rewriter = _Instrumenter(self, self.watched(overlapping, private))
        kernel, start = self.kernel, self.kernel.argument_bytes + -self.kernel.argument_bytes % PTR.size
        kernel = kernel._replace(function=rewriter.run_kernel(), offsets=(*kernel.offsets, start))
        return Instrumented(kernel, list(rewriter.sites), self.cooperates)


def _by_scalars(nodes: Sequence[Node]) -> dict[Node, shadow.Cells]:
    sizes = [node.attr.type.size for node in nodes if node.op != "load"]
    return dict.fromkeys(nodes, shadow.Cells(min(sizes))) if sizes else {}


def _in_order(region: Region, trips: int = 2) -> Iterator[Node]:
    """With the bodies of callees, and those of the outermost loops twice."""
    for node in region.nodes:
        yield node
        is_loop = node.op == "loop"
        for inner in (node.attr.body,) if node.op == "call" else list(node.regions) * (trips if is_loop else 1):
            yield from _in_order(inner, 1 if is_loop else trips)


def _around_locks(function: Function) -> tuple[set[Node], set[Node]]:
    """The nodes that may come before a lock is released, and those that may come after one is acquired.

    An atomic acquires if it is a `cas`, or its result is tested for equality, as by the last thread to finish.
    """
    compared = {arg for node in reachable_nodes(function) if node.op in ("eq", "ne") for arg in node.args}
    atomics = [node for node in reachable_nodes(function) if node.op == "atomic" and not node.attr.type.is_float]
    acquiring = {node for node in atomics if node.attr.operation == "cas" or not compared.isdisjoint(node.results)}
    if not acquiring:
        return set(), set()
    locks = {node.attr.name for node in acquiring}
    releasing, nodes = {node for node in atomics if node.attr.name in locks}, list(_in_order(function.body))
    last = max(at for at, node in enumerate(nodes) if node in releasing)
    first = min(at for at, node in enumerate(nodes) if node in acquiring)
    return set(nodes[:last]), set(nodes[first + 1 :])


class _Instrumenter(Rewriter):
    def __init__(self, accesses: Accesses, watched: dict[Node, shadow.Cells]) -> None:
        self.accesses, self.watched = accesses, watched
        self.sites: dict[Site, int] = {}
        self.cooperates = accesses.cooperates
        self.is_in_loop = False
        super().__init__(accesses.function)

    def start_on(self, function: Function) -> None:
        """A callee gets the thread as one more parameter."""
        super().start_on(function)
        self.state, self.thread = Value(PTR), Value(I64)
        self.b.body.params += [self.state] if function is self.accesses.function else [self.state, self.thread]

    def run_kernel(self) -> Function:
        b = self.b
        if self.cooperates:
            self.once(shadow.BEGIN_BLOCK, block_id(b))
            self.thread = b.cast(lane_id(b), I64)
        else:
            axes = range(_MOST_AXES)
            self.thread = self.position([b.tid(axis) for axis in axes], [launch_extent(b, axis) for axis in axes])
        return self.run()

    def position(self, index: Sequence[Value], counts: Sequence[Value]) -> Value:
        b, position = self.b, self.b.const(I64, 0)
        for each, count in zip(index, counts, strict=True):
            position = b.op("add", b.op("mul", position, b.cast(count, I64)), b.cast(each, I64))
        return position

    def native(self, routine: str, args: Sequence[Value]) -> list[Value]:
        return self.b.append("native", [self.state, *args], (), Native(routine, "", is_serial=True))

    def once(self, routine: str, *args: Value) -> None:
        self.b.parallel([self.b.const(I32, 1)], lambda _: self.native(routine, args))

    def rewrite(self, node: Node, args: list[Value]) -> Sequence[Value]:
        b = self.b
        if node.op == "call":
            return b.call(self.callee(node.attr), [*args, self.state, self.thread])
        if node.op == "parallel":
            return self.parallel(node, args)
        if node in self.watched and not self.is_the_librarys(node):
            if not self.cooperates or self.is_in_loop:
                return self.noted(node, args)
            # The branch keeps each lane's access with its note, even where one would serve the whole block.
            zeros = [b.zero(result.type) for result in node.results]
            return b.branch(b.op("le", 0, self.thread), lambda: self.noted(node, args), lambda: zeros)
        results = super().rewrite(node, args)
        if node.op == "barrier" or (node.op == "native" and node.attr.cooperates and not self.is_in_loop):
            self.once(shadow.NEXT_EPOCH)
        return results

    def is_the_librarys(self, node: Node) -> bool:
        """A tile operation has its tiles to itself, and only indices from the data can make two of its runs meet."""
        return self.is_in_loop and self.accesses.origins[node] == {SHARED} and not node.attr.checked

    def parallel(self, node: Node, counts: list[Value]) -> list[Value]:
        b, old, lane = self.b, node.regions[0], self.thread
        inner = reachable_nodes(Function("", old))
        if any(
            each in self.watched and (each.attr.checked or SHARED not in self.accesses.origins[each]) for each in inner
        ):
            self.once(shadow.NEXT_EPOCH)
        with b.inside(Region([I32] * len(counts))) as body:
            self.bind(old.params, body.params)
            self.is_in_loop, self.thread = True, b.op("and", self.position(body.params, counts), shadow.LANES - 1)
            body.yields = self.splice(old)
        self.is_in_loop, self.thread = False, lane
        results = b.append("parallel", counts, [value.type for value in body.yields], node.attr, [body])
        self.once(shadow.NEXT_EPOCH)
        return results

    def noted(self, node: Node, args: list[Value]) -> list[Value]:
        """A bad index is left to the access itself."""
        b, access, accesses = self.b, node.attr, self.accesses
        origins, operands = accesses.origins[node], AccessOperands.of(Node(node.op, args, (), access))
        site = Site(node.op, access.name, access.ndim, b.location, origins, self.is_in_loop)
        number = self.sites.setdefault(site, len(self.sites)) if len(self.sites) < shadow.SITES else shadow.SITES - 1
        array, is_valid, indices = operands.array, b.const(BOOL, True), []
        address = b.op("add", b.bitcast(array.data, I64), b.cast(operands.offset, I64))
        for given, size, stride in zip(operands.indices, array.shape, array.strides, strict=True):
            index, extent = b.cast(given, I64), b.cast(size, I64)
            indices.append(index := b.select(b.op("lt", index, 0), b.op("add", index, extent), index))
            is_valid = b.op("and", is_valid, b.op("lt", b.cast(index, U64), b.cast(extent, U64)))
            address = b.op("add", address, b.op("mul", index, stride))
        context = shadow.Context(
            self.thread,
            indices if {None, SHARED} & origins else (),
            is_released=node in accesses.released,
            is_acquired=node in accesses.acquired,
            is_shared=origins == {SHARED},
            is_stray=origins == {None} and not accesses.writes_indirectly,
        )

        def tell() -> list[Value]:
            changes = []
            if node.op == "store":
                place = operands._replace(indices=tuple(indices), values=())
                olds = b.access("load", Access(*access)._replace(checked=False), place)
                changes = [self.differ(old, new) for old, new in zip(olds, operands.values, strict=True)]
            return self.native(*shadow.note(b, node, number, self.watched[node], context, address, changes))

        b.branch(is_valid, tell)
        return b.rebuild(node, args)

    def differ(self, old: Value, new: Value) -> Value:
        """In their bits."""
        if old.type.is_float:
            old, new = (self.b.bitcast(value, _BITS[value.type.size]) for value in (old, new))
        return self.b.op("ne", old, new)
