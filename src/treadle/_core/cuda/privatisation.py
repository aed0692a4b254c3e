"""Privatisation: a block combines the atomics that `atomic_strategy.py` has marked, and commits them at its end.

                                   sum = identity; copy[:] = identity; barrier
    atomic_add(total, 0, x)   ->   each_thread: sum += x; atomic_add(copy, k, 1)
    atomic_add(bins, k, 1)         barrier; atomic_add(total, 0, the block's sum); atomic_add(bins, :, copy[:])

What is still the identity is not committed. So no address is touched that no thread has asked for.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from treadle._core.cuda.atomic_strategy import Accumulated, Privatised
from treadle._core.cuda.facts import LaunchFacts
from treadle._core.cuda.specialise import positions
from treadle._core.ir import I32, I64, PTR, U32, U64, Access, AccessOperands, Function, Node, Region, Value
from treadle._core.ir.blocks import SharedScalars, lane_id, reduction_identity
from treadle._core.ir.primitives import define_lowered
from treadle._core.ir.warps import WARP, warp_reduce
from treadle._core.passes.analysis.atomics import address_operands
from treadle._core.passes.analysis.effects import access_origins, count_uses
from treadle._core.passes.analysis.invariance import Invariance
from treadle._core.passes.rewriter import Rewriter

# Threads of the grid for each multiprocessor. Sums take several waves, so that one slow block matters little.
_RESIDENT_WITH_SUMS, RESIDENT_WITH_COPIES = 8192, 2048

# attr: the `Access` of all its scalars. They are a hardware thread's own, and the compiler keeps them in registers.
define_lowered("local", 0, effect="read", rule=lambda x, y, attr: y == [PTR])


def privatise(function: Function, facts: LaunchFacts, width: int) -> tuple[Function, int]:
    """For blocks of whole warps. Also gives `ThreadMapping.resident`."""
    atomics = [node for node in function.body.walk() if node.op == "atomic"]
    marked = [node for node in atomics if isinstance(node.attr, Accumulated | Privatised)]
    if not marked:
        return function, 0
    has_copies, uses = any(isinstance(node.attr, Privatised) for node in marked), count_uses(function)
    # A thread that waits for an earlier one would wait for ever, if that one's block had yet to get its turn.
    may_wait = any(uses[x] for node in access_origins(function, ()) if node.op == "atomic" for x in node.results)
    resident = 0 if may_wait else RESIDENT_WITH_COPIES if has_copies else _RESIDENT_WITH_SUMS
    return _Privatiser(function, facts, width, marked).run(), resident


class _Private(NamedTuple):
    access: Access
    target: AccessOperands
    scalars: SharedScalars


class _Privatiser(Rewriter):
    def __init__(self, function: Function, facts: LaunchFacts, width: int, marked: Sequence[Node]) -> None:
        super().__init__(function)
        self.width, self.lane = width, lane_id(self.b)
        self.sums, self.bins = dict[Any, _Private](), dict[Any, _Private]()
        self.private: dict[Node, _Private] = {}
        invariance, origins = Invariance(function.body.nodes), access_origins(function, [x for x, _ in facts.arrays])
        for node in marked:
            if isinstance(node.attr, Accumulated):
                for needed in (x for value in address_operands(node) for x in invariance.take_nodes_for(value)):
                    self.bind(needed.results, self.rewrite(needed, self.get(needed.args)))
                self.private[node] = self.start_sum(Access(*node.attr), self.get(address_operands(node)))
            else:
                array: Any = next(iter(origins[node]))
                self.private[node] = self.start_bins(node.attr, self.b.body.params[array.data], facts.of(array).bins)

    def run(self) -> Function:
        b = self.b
        if self.bins:
            b.append("barrier", (), ())
        with b.inside(Region()) as body:
            self.splice(self.function.body)
        b.append("each_thread", (), (), None, (body,))
        of_warps = [self.sum_warps(each) for each in self.sums.values()]
        b.append("barrier", (), ())
        if self.sums:
            b.branch(b.op("eq", self.lane, 0), lambda: self.commit_sums(of_warps))
        for each in self.bins.values():
            self.commit_bins(each)
        return b.finish(self.function.name)

    def rewrite(self, node: Node, args: list[Value]) -> Sequence[Value]:
        if node not in self.private:
            return super().rewrite(node, args)
        b, private, operands = self.b, self.private[node], AccessOperands.of(Node("atomic", args, (), node.attr))
        if isinstance(node.attr, Privatised):
            self.update_bins(node, operands, private)
            return ()
        for k, value in enumerate(operands.values):
            private.scalars.write(b, k, b.op(node.attr.operation, private.scalars.read(b, k), value))
        return ()

    def identity(self, access: Access) -> Value:
        """Of a sum of floats it is -0, which no sum of other numbers gives."""
        is_sum = access.operation == "add" and access.type.is_float
        return self.b.const(access.type, -0.0 if is_sum else reduction_identity(access.operation, access.type))

    def commit(self, private: _Private, offset: Value, value: Value) -> None:
        b, access, identity = self.b, private.access._replace(count=1), self.identity(private.access)
        if identity.const != identity.const:
            has_changed = b.op("eq", value, value)
        else:
            has_changed = b.op("ne", *(b.bitcast(x, U32 if access.type.size == 4 else U64) for x in (value, identity)))
        operands = private.target._replace(offset=b.op("add", private.target.offset, offset), values=(value,))
        b.branch(has_changed, lambda: b.access("atomic", access, operands)[:0])

    # One address for the whole launch

    def start_sum(self, access: Access, address: list[Value]) -> _Private:
        b, key = self.b, (access, *address)
        if key not in self.sums:
            (memory,) = b.append("local", (), (PTR,), access)
            target = AccessOperands.of(Node("atomic", address, (), access))
            self.sums[key] = _Private(access, target, SharedScalars(memory, access.type, access.count))
            for k in range(access.count):
                self.sums[key].scalars.write(b, k, self.identity(access))
        return self.sums[key]

    def sum_warps(self, private: _Private) -> SharedScalars:
        b, access = self.b, private.access
        of_warps = SharedScalars.allocate(b, access.type, self.width // WARP * access.count)
        totals = [warp_reduce(b, access.operation, private.scalars.read(b, k), self.lane) for k in range(access.count)]
        first = b.op("mul", b.op("shr", self.lane, 5), access.count)

        def publish() -> list[Value]:
            for k, total in enumerate(totals):
                of_warps.write(b, b.op("add", first, k), total)
            return []

        b.branch(b.op("eq", b.op("and", self.lane, WARP - 1), 0), publish)
        return of_warps

    def commit_sums(self, of_warps: Sequence[SharedScalars]) -> Sequence[Value]:
        b = self.b
        for private, scalars in zip(self.sums.values(), of_warps, strict=True):
            access = private.access
            for k in range(access.count):
                total = scalars.read(b, k)
                for warp in range(1, self.width // WARP):
                    total = b.op(access.operation, total, scalars.read(b, warp * access.count + k))
                self.commit(private, b.const(I32, k * access.type.size), total)
        return ()

    # A copy of an array's first bytes

    def start_bins(self, marked: Access, data: Value, size: int) -> _Private:
        b, access = self.b, Access(marked.name, 0, marked.type, 1, marked.operation, checked=False)
        if data not in self.bins:
            scalars = SharedScalars.allocate(b, access.type, size // access.type.size)
            start = scalars.view._replace(data=data, shape=(), strides=())
            self.bins[data] = _Private(access, AccessOperands(start, b.const(I32, 0), (), ()), scalars)
            self.each_bin(scalars, lambda k: scalars.write(b, k, self.identity(access)))
        return self.bins[data]

    def each_bin(self, scalars: SharedScalars, step: Callable[[Value], object]) -> None:
        b, count = self.b, scalars.view.shape[0].const

        def trip(number: Value, _: object) -> Sequence[Value]:
            k = b.op("add", b.op("mul", number, self.width), self.lane)
            return b.branch(b.op("lt", k, count), lambda: (step(k),)[:0])

        b.repeat(b.const(I32, -(-count // self.width)), (), trip)

    def update_bins(self, node: Node, operands: AccessOperands, private: _Private) -> None:
        """An element beyond the copy is updated where it is."""
        b, access, scalars = self.b, Access(*node.attr), private.scalars
        offset = b.op("sub", *(b.bitcast(x.array.data, I64) for x in (operands, private.target)))
        for index, stride in zip(positions(b, node, operands), operands.array.strides, strict=True):
            offset = b.op("add", offset, b.op("mul", b.cast(index, I64), stride))
        offset = b.op("add", offset, b.cast(operands.offset, I64))
        start = scalars.view._replace(shape=(), strides=())
        in_copy = AccessOperands(start, b.cast(offset, I32), (), operands.values)
        b.branch(
            b.op("lt", b.cast(offset, U64), max(scalars.view.shape[0].const - access.count + 1, 0) * access.type.size),
            lambda: b.access("atomic", private.access._replace(count=access.count), in_copy)[:0],
            lambda: b.access("atomic", access, operands)[:0],
        )

    def commit_bins(self, private: _Private) -> None:
        b, scalars = self.b, private.scalars
        self.each_bin(scalars, lambda k: self.commit(private, b.op("mul", k, scalars.type.size), scalars.read(b, k)))
