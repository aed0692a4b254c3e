"""Lets the pool end a kernel that is in a long loop. See `budget` and `poll` in `pool/abi.py`."""

from __future__ import annotations

from treadle._core.cpu.cost import trips
from treadle._core.cpu.emit import support
from treadle._core.cpu.emit.frame import Frame
from treadle._core.ir import ACCESSES, I32, I64, U32, AccessOperands, Node, Region
from treadle._core.passes.analysis.counted_loops import Counter, find_counter

_MOST_UNPOLLED_TRIPS = 1024
_PERIOD = 1 << 16
_OPERATIONS_IN_ITERATION = 256  # an iteration with more pays for several
_MOST_OPERATIONS_IN_WALK = 32


def _is_free(loop: Node) -> bool:
    """Whether a loop is so short that the one around it pays for it."""
    counter = find_counter(loop)
    is_short = counter is not None and counter.trips is not None and counter.trips <= _MOST_UNPOLLED_TRIPS
    return is_short and _is_innermost(loop)


def _is_innermost(loop: Node) -> bool:
    return not any(node.op in ("loop", "lanes", "call") for node in loop.regions[0].walk())


def _unpaid_operations(region: Region) -> int:
    total = 0
    for node in region.nodes:
        if node.op == "if":
            total += max(map(_unpaid_operations, node.regions))
        elif node.op == "lanes":
            total += max((node.args[1].const or 0) // node.attr.width, 1) * _unpaid_operations(node.regions[0])
        elif node.op == "loop" and _is_free(node):
            total += int(trips(node)) * _unpaid_operations(node.regions[0])
        else:
            total += node.results[0].type.length if node.op == "buffer_new" else 1
    return total


def _walks_an_array(f: Frame, loop: Node, counter: Counter) -> bool:
    """Whether it is a small loop whose counter is known to be a valid index. It lasts as long as a pass over memory."""
    body = loop.regions[0]
    if counter.step != 1 or _unpaid_operations(body) > _MOST_OPERATIONS_IN_WALK:
        return False
    proofs = ((node, f.module.proofs.get(node)) for node in body.nodes if node.op in ACCESSES)
    return not any(node.op == "native" for node in body.walk()) and any(
        proof and all(proof.valid) and counter.param in AccessOperands.of(node).indices for node, proof in proofs
    )


class LoopPolls:
    """An innermost loop that counts polls when its counter comes round, or never if it only walks an array, and pays
    the budget afterwards. That keeps a register and a chain of decrements out of the tightest code. Other loops pay in
    each iteration."""

    def __init__(self, f: Frame, loop: Node) -> None:
        self.f = f
        counter = find_counter(loop)
        self.price = 0 if _is_free(loop) else 1 + _unpaid_operations(loop.regions[0]) // _OPERATIONS_IN_ITERATION
        self.counter: Counter | None = None
        is_tight = self.price == 1 and _is_innermost(loop)
        if counter is not None and is_tight and counter.param.type is I32 and counter.step % 2:
            self.counter = counter if f.uniform(counter.param, counter.start, counter.stop) else None
        self.is_walk = self.counter is not None and _walks_an_array(f, loop, self.counter)

    def in_iteration(self) -> None:
        f = self.f
        if self.is_walk:
            return
        if self.counter is not None:
            phase = f.scalar.op("and", I32, f.get(self.counter.param), str(_PERIOD - 1))
            f.code.unless(f.scalar.op("ne", I32, phase, str(_PERIOD // 2)), self._poll)
        elif self.price:
            self._spend(str(self.price))

    def after_loop(self) -> None:
        f, counter = self.f, self.counter
        if counter is not None:
            distance = f.scalar.op("sub", I32, f.get(counter.stop), f.get(counter.start))
            if self.is_walk:
                trips = f.scalar.op("max", I32, distance, "0")
            else:
                trips = f.scalar.op("min", U32, f.scalar.op("abs", I32, distance), str(_PERIOD))
            self._spend(f.scalar.cast(trips, U32, I64))

    def _spend(self, iterations: str) -> None:
        code, budget = self.f.code, self.f.budget
        left = code.emit(f"sub i64 {code.load('i64', budget)}, {iterations}")
        code.store("i64", left, budget)
        code.unless(code.emit(f"icmp sge i64 {left}, 0"), self._poll)

    def _poll(self) -> None:
        f, code = self.f, self.f.code
        support.poll(f)
        refilled = code.load("i64", f.worker_field("budget"))
        code.store("i64", refilled, f.budget)
        code.continue_if(code.emit(f"icmp sge i64 {refilled}, 0"), f.abort)
