"""Loads and stores: scalar, wide with shuffles, or lane by lane."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from treadle.cpu.emit import scattered, support
from treadle.cpu.emit.addresses import Addressing
from treadle.cpu.emit.code import NONTEMPORAL, ZERO, memory_element, overload_suffix, shaped, vector_literal
from treadle.cpu.emit.frame import Frame
from treadle.cpu.nodes import Streamed
from treadle.ir import BOOL, I64, Access, Node

_CACHE_LINE = 64


class WideAccess:
    """The elements of all lanes as one stretch of memory, in which lane `l` starts `l * pitch` scalars after lane 0."""

    def __init__(self, f: Frame, access: Access, pointer: str, pitch: int) -> None:
        self.f = f
        self.count, self.pitch = access.count, pitch
        self.element = memory_element(access.type)
        self.first = max(-pitch, 0) * (f.width - 1)  # lane 0's position in the stretch
        self.pointer = f.code.offset(pointer, -self.first * access.type.size)
        self.used = abs(pitch) * (f.width - 1) + self.count
        self.length = max(abs(pitch) * f.width, self.used)
        self.type = f"<{self.length} x {self.element}>"
        self.is_streamed = isinstance(access, Streamed) and self.length * access.type.size % _CACHE_LINE == 0
        self.owners = {self.position(lane, k): (lane, k) for lane in range(f.width) for k in range(self.count)}

    def position(self, lane: int, component: int) -> int:
        return self.first + lane * self.pitch + component

    def _mask(self, touched: Callable[[int], bool]) -> str | None:
        f, positions = self.f, range(self.length)
        if f.mask is None or self.pitch == 0:
            flags = list(map(touched, positions))
            return None if all(flags) else vector_literal("i1", map(int, flags))
        lanes = [self.owners[at][0] if at in self.owners else f.width for at in positions]
        return f.code.shuffle("i1", f.width, f.mask, ZERO, lanes)

    def load(self) -> list[str]:
        code, lanes = self.f.code, range(self.f.width)
        mask = self._mask(lambda at: at < self.used)
        if mask is None:
            whole = code.load(self.type, self.pointer)
        else:
            whole = code.masked_load(self.element, self.length, self.pointer, mask)
        picks = ([self.position(lane, k) for lane in lanes] for k in range(self.count))
        return [code.shuffle(self.element, self.length, whole, "poison", each) for each in picks]

    def store(self, vectors: Sequence[str]) -> None:
        f, code = self.f, self.f.code
        joined, length = code.concatenate(self.element, f.width, vectors)
        owners = map(self.owners.get, range(self.length))
        picks = [owner and owner[1] * f.width + owner[0] for owner in owners]
        whole = code.shuffle(self.element, length, joined, "poison", picks)
        mask = self._mask(self.owners.__contains__)

        def plainly() -> None:
            code.store(self.type, whole, self.pointer)

        def partly() -> None:
            assert mask is not None
            args = [(self.type, whole), ("ptr", self.pointer), (f"<{self.length} x i1>", mask)]
            code.call("void", f"llvm.masked.store.{overload_suffix(self.type)}.p0", args)

        def past_the_caches() -> None:
            f.module.streams = True
            code.do(f"store {self.type} {whole}, ptr {self.pointer}, align {_CACHE_LINE}, !nontemporal {NONTEMPORAL}")

        if mask is None and self.is_streamed:
            misalignment = f.scalar.op(
                "and", I64, code.pure(f"ptrtoint ptr {self.pointer} to i64"), str(_CACHE_LINE - 1)
            )
            code.choose(f.scalar.op("eq", I64, misalignment, "0"), (), past_the_caches, plainly)
        elif mask is None:
            plainly()
        elif f.mask is not None and len(self.owners) == self.length and f.module.target.vector_bits < 512:
            code.choose(f.all(f.mask), (), plainly, partly)  # masked stores are slow there
        else:
            partly()


def with_wide_path(
    addressing: Addressing,
    types: Sequence[str],
    wide: Callable[[WideAccess], Sequence[str] | None],
    apart: Callable[[], Sequence[str] | None],
    slow: Callable[[], Sequence[str] | None],
) -> tuple[list[str], str]:
    """Use `wide` where the lanes are evenly spaced. Gives the results, and for `explain`, how often that is."""
    f, exact = addressing.f, addressing.pitch()
    pitch = addressing.likely_pitch() if exact is None else exact
    if pitch is None:
        return list(apart() or ()), "never"
    spaced, pointer = addressing.evenly_spaced()

    def fast() -> Sequence[str] | None:
        return wide(WideAccess(f, addressing.access, pointer, pitch))

    def unmasked() -> Sequence[str] | None:
        with f.masked(None):
            return fast()

    has_masks = f.module.target.vector_bits >= (256 if addressing.access.type.size >= 4 else 512)
    if f.mask is not None and not has_masks and abs(pitch) > 1:
        # LLVM would make a branch for each scalar, which takes seconds to compile.
        whole = f.scalar.op("and", BOOL, spaced, f.all(f.mask))
        return f.code.choose(whole, types, unmasked, apart), "sometimes" if exact is None else "always"
    if exact is None:
        return f.code.choose(spaced, types, fast, apart), "sometimes"
    return f.code.choose(spaced, types, fast, slow, likely=True), "always"


def emit_load(f: Frame, node: Node) -> None:
    addressing, access = Addressing(f, node), node.attr
    element = memory_element(access.type)
    if not node.results:
        if addressing.valid() != "true":
            f.code.unless(addressing.valid(), lambda: support.resolve(f, node))
    elif addressing.is_uniform:
        pointer = addressing.scalar()
        loaded = [f.code.load(element, f.code.offset(pointer, k * access.type.size)) for k in range(access.count)]
        f.bind(node.results, [f.scalar.from_memory(access.type, value) for value in loaded])
        if f.width > 1:
            f.note(f"read {access.name}: one load for all lanes")
    else:
        types = [shaped(element, f.width)] * access.count

        def slow() -> list[str]:
            return support.transfer(f, node, ())

        def gather() -> list[str]:
            return f.code.choose(addressing.valid(), types, lambda: scattered.gather(addressing), slow, likely=True)

        loaded, wide = with_wide_path(addressing, types, WideAccess.load, gather, slow)
        f.bind(node.results, [f.wide.from_memory(access.type, value) for value in loaded])
        f.note(f"read {access.name}: {_DESCRIPTIONS[wide].format('load', 'gather')}")


_DESCRIPTIONS = {
    "always": "vector {0}",
    "sometimes": "vector {0} where the indices turn out to be evenly spaced, else {1}",
    "never": "{1}, because the lanes' elements are not known to be neighbours",
}


def emit_store(f: Frame, node: Node) -> None:
    addressing, access = Addressing(f, node), node.attr
    code, type, values = f.code, access.type, addressing.operands.values

    if addressing.is_uniform:
        if f.uniform(*values):
            scalars = [f.get(value) for value in values]
        else:  # as if the lanes had stored in order
            last = f.scalar.op("sub", I64, "63", f.scalar.op("clz", I64, f.bits(f.mask)))
            vector = shaped(memory_element(type), f.width)
            stored = [f.wide.to_memory(type, f.vector(value)) for value in values]
            scalars = [
                f.scalar.from_memory(type, code.pure(f"extractelement {vector} {v}, i64 {last}")) for v in stored
            ]
        pointer = addressing.scalar()
        for k, scalar in enumerate(scalars):
            code.store(memory_element(type), f.scalar.to_memory(type, scalar), code.offset(pointer, k * type.size))
        if f.width > 1:
            f.note(f"write {access.name}: one store for all lanes")
        return

    def scatter() -> None:
        scattered.each_element(
            addressing, stored, lambda pointer, spelled, element: code.store(spelled, element, pointer)
        )

    stored = [f.wide.to_memory(type, f.vector(value)) for value in values]
    wide = with_wide_path(
        addressing, (), lambda w: w.store(stored), scatter, lambda: support.transfer(f, node, stored)
    )[1]
    f.note(f"write {access.name}: {_DESCRIPTIONS[wide].format('store', 'scatter')}")
