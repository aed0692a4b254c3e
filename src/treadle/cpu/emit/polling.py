"""Lets the pool end a kernel that is in a long loop. See `budget` and `poll` in `pool/abi.py`."""

from __future__ import annotations

from treadle.cpu.emit import support
from treadle.cpu.emit.frame import Frame
from treadle.ir import I32, I64, U32, Node
from treadle.passes.loops import Counter, find_counter

_MOST_UNPOLLED_TRIPS = 1024
_PERIOD = 1 << 16


class LoopPolls:
    """An innermost loop that counts polls when its counter comes round, and pays the budget afterwards. That keeps a
    register and a chain of decrements out of the tightest code. Other loops pay in each iteration."""

    def __init__(self, f: Frame, loop: Node) -> None:
        self.f = f
        counter = find_counter(loop)
        is_innermost = not any(node.op in ("loop", "lanes", "call") for node in loop.regions[0].walk())
        is_short = counter is not None and counter.trips is not None and counter.trips <= _MOST_UNPOLLED_TRIPS
        self.is_free = is_innermost and is_short
        self.counter: Counter | None = None
        if counter is not None and is_innermost and not is_short and counter.param.type is I32 and counter.step % 2:
            self.counter = counter if f.uniform(counter.param, counter.start, counter.stop) else None

    def in_iteration(self) -> None:
        f = self.f
        if self.counter is not None:
            phase = f.scalar.op("and", I32, f.get(self.counter.param), str(_PERIOD - 1))
            f.code.unless(f.scalar.op("ne", I32, phase, str(_PERIOD // 2)), self._poll)
        elif not self.is_free:
            self._spend("1")

    def after_loop(self) -> None:
        f, counter = self.f, self.counter
        if counter is not None:
            distance = f.scalar.op("abs", I32, f.scalar.op("sub", I32, f.get(counter.stop), f.get(counter.start)))
            self._spend(f.scalar.cast(f.scalar.op("min", U32, distance, str(_PERIOD)), U32, I64))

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
