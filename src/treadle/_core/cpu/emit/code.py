"""Writes the text of LLVM functions: instructions, blocks and branches. It knows nothing of lanes or kernels."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

from treadle._core.cpu.emit.masks import MaskRegisters, MaskVectors
from treadle._core.cpu.emit.spelling import LIKELY, ZERO, Typed, overload_suffix, shaped, vector_literal
from treadle._core.cpu.target import Target


class Code:
    """The body of one function. `declarations` collects what it calls, by name."""

    def __init__(self, declarations: dict[str, str], target: Target) -> None:
        self.declarations, self.target = declarations, target
        self.masks = MaskRegisters(self) if target.has_mask_registers else MaskVectors(self, target.vector_bits)
        self.prologue: list[str] = []
        self.lines: list[str] = []
        self.block = "%entry"
        self._count = 0
        self._known: dict[str, str] = {}  # pure instructions that dominate this point, oldest first
        self._areas: dict[str, int] = {}

    def text(self, header: str) -> str:
        areas = [f"%{name} = alloca [{size} x i8], align 64" for name, size in self._areas.items()]
        return "\n".join([f"{header} {{", "entry:", *areas, *self.prologue, *self.lines, "}"])

    def fresh(self) -> str:
        self._count += 1
        return f"%v{self._count}"

    def do(self, statement: str) -> None:
        self.lines.append(statement)

    def emit(self, instruction: str) -> str:
        self._count += 1
        name = f"%v{self._count}"
        self.lines.append(f"{name} = {instruction}")
        return name

    def pure(self, instruction: str) -> str:
        name = self._known.get(instruction)
        if name is None:
            name = self._known[instruction] = self.emit(instruction)
        return name

    def variable(self, type: str) -> str:
        name = self.fresh()
        self.prologue.append(f"{name} = alloca {type}")
        return name

    def area(self, name: str, size: int) -> str:
        """Stack memory of at least `size` bytes, which all who ask for this name share."""
        self._areas[name] = max(self._areas.get(name, 0), size)
        return "%" + name

    # Instructions

    def call(
        self,
        result: str,
        name: str,
        args: Sequence[Typed],
        pure: bool = False,
        convention: str = "ccc",
        attributes: str = "",
    ) -> str:
        """Call an intrinsic or an external function."""
        if name not in self.declarations:
            types = ", ".join(type for type, _ in args)
            self.declarations[name] = f"declare {convention} {result} @{name}({types}) {attributes}".rstrip()
        instruction = f"call {convention} {result} @{name}({', '.join(map(' '.join, args))})"
        if result == "void":
            self.do(instruction)
            return ""
        return self.pure(instruction) if pure else self.emit(instruction)

    def intrinsic(self, name: str, type: str, *operands: str, flag: bool = False) -> str:
        """A pure intrinsic on one type. With `flag`, it takes an i1 that would allow a poison result."""
        args = [(type, operand) for operand in operands] + [("i1", "false")] * flag
        return self.call(type, f"llvm.{name}.{overload_suffix(type)}", args, pure=True)

    def opaque(self, type: str, integer: str) -> str:
        """The same value, of which LLVM knows nothing."""
        return self.emit(f'call {type} asm "", "=r,0"({type} {integer}) nounwind memory(none)')

    def offset(self, pointer: str, size: int | str) -> str:
        return pointer if size == 0 else self.pure(f"getelementptr i8, ptr {pointer}, i64 {size}")

    def load(self, type: str, pointer: str) -> str:
        return self.emit(f"load {type}, ptr {pointer}, align 1")

    def masked_load(self, element: str, length: int, pointer: str, mask: str) -> str:
        """Frozen, or LLVM would fold a later select on the mask into a new load there, after any stores between."""
        type = f"<{length} x {element}>"
        args = [("ptr", pointer), (f"<{length} x i1>", mask), (type, ZERO)]
        return self.emit(f"freeze {type} {self.call(type, f'llvm.masked.load.{overload_suffix(type)}.p0', args)}")

    def store(self, type: str, value: str, pointer: str) -> None:
        self.do(f"store {type} {value}, ptr {pointer}, align 1")

    def splat(self, element: str, scalar: str, width: int) -> str:
        if width == 1:
            return scalar
        type = shaped(element, width)
        first = self.pure(f"insertelement {type} poison, {element} {scalar}, i32 0")
        return self.pure(f"shufflevector {type} {first}, {type} poison, <{width} x i32> {ZERO}")

    def vector_of(self, element: str, scalars: Sequence[str]) -> str:
        vector = "poison"
        for k, scalar in enumerate(scalars):
            vector = self.pure(f"insertelement <{len(scalars)} x {element}> {vector}, {element} {scalar}, i32 {k}")
        return vector

    def shuffle(self, element: str, length: int, first: str, second: str, picks: Sequence[int | None]) -> str:
        """Pick from two vectors of `length` elements, which may be 1. None picks anything."""
        type = f"<{length} x {element}>"
        return self.pure(f"shufflevector {type} {first}, {type} {second}, {_shuffle_mask(tuple(picks))}")

    def concatenate(self, element: str, length: int, vectors: Sequence[str]) -> tuple[str, int]:
        """One vector that starts with all of these, and its length."""
        while len(vectors) > 1:
            pairs = zip(vectors[::2], [*vectors[1::2], "poison"], strict=False)
            vectors = [self.shuffle(element, length, x, y, range(2 * length)) for x, y in pairs]
            length *= 2
        return vectors[0], length

    def collect(self, element: str, length: int, picks: Sequence[tuple[str, int] | None]) -> str:
        """Each pick is a vector of `length` elements and a position in it."""
        vectors = list(dict.fromkeys(pick[0] for pick in picks if pick))
        joined, total = self.concatenate(element, length, vectors or ["poison"])
        return self.shuffle(
            element, total, joined, "poison", [p and vectors.index(p[0]) * length + p[1] for p in picks]
        )

    # Control flow

    def start(self, label: str) -> None:
        self.lines.append(label[1:] + ":")
        self.block = label

    def jump(self, label: str) -> str:
        """Gives the block that is left."""
        self.do(f"br label {label}")
        return self.block

    def branch(self, condition: str, yes: str, no: str, likely: bool = False) -> None:
        self.do(f"br i1 {condition}, label {yes}, label {no}" + f", !prof {LIKELY}" * likely)

    def carried(self, types: Sequence[str], values: Sequence[str]) -> list[Typed]:
        """Values that are about to leave this block for `merge`."""
        if not (types or values):
            return []
        return [self.masks.carried(type, value) for type, value in zip(types, values, strict=True)]

    def merge(self, types: Sequence[str], incoming: Sequence[tuple[Sequence[Typed], str]]) -> list[str]:
        """At the start of a block: the values that were `carried` from each of the blocks before it."""
        phis = [self.emit(_phi([(values[k], block) for values, block in incoming])) for k in range(len(types))]
        return [self.masks.arrived(type, phi) for type, phi in zip(types, phis, strict=True)]

    @contextmanager
    def scope(self) -> Iterator[None]:
        """For code that does not always run: what it computes cannot be used afterwards."""
        size = len(self._known)
        yield
        for _ in range(len(self._known) - size):
            self._known.popitem()

    def choose(
        self,
        condition: str,
        types: Sequence[str],
        then: Callable[[], Sequence[str] | None],
        otherwise: Callable[[], Sequence[str] | None] | None = None,
        likely: bool = False,
    ) -> list[str]:
        """Branch, and merge what the arms give. A missing arm gives zeros."""
        if condition == "true":
            return list(then() or ())
        labels, join, ends = [self.fresh(), self.fresh()], self.fresh(), []
        self.branch(condition, labels[0], labels[1], likely)
        for label, arm in zip(labels, (then, otherwise), strict=True):
            self.start(label)
            with self.scope():
                values = self.carried(types, (arm and arm()) or [ZERO] * len(types))
            ends.append((values, self.jump(join)))
        self.start(join)
        return self.merge(types, ends)

    def unless(self, condition: str, rare: Callable[[], object]) -> None:
        def arm() -> list[str]:
            rare()
            return []

        self.usually(condition, (), arm)

    def usually(self, condition: str, usual: Sequence[Typed], rare: Callable[[], Sequence[str]]) -> list[str]:
        """Values that are at hand if the condition holds, and else what `rare` gives. None of them may be a mask."""
        if condition == "true":
            return [value for _, value in usual]
        before, label, join = self.block, self.fresh(), self.fresh()
        self.branch(condition, join, label, likely=True)
        self.start(label)
        with self.scope():
            values = rare()
        end = self.jump(join)
        self.start(join)
        pairs = zip(usual, values, strict=True)
        return [self.emit(f"phi {type} [{value}, {before}], [{other}, {end}]") for (type, value), other in pairs]

    def loop(self, initial: Sequence[Typed], body: Callable[[list[str], str], Sequence[str]]) -> None:
        """`body(state, exit_label)` gives the next state, or branches out. Code goes on at the exit."""
        head, exit, names = self.fresh(), self.fresh(), [self.fresh() for _ in initial]
        types = [type for type, _ in initial]
        firsts = self.carried(types, [value for _, value in initial])
        before = self.jump(head)
        self.start(head)
        place = len(self.lines)
        self.lines.append("")
        with self.scope():
            state = [self.masks.arrived(type, name) for type, name in zip(types, names, strict=True)]
            following = self.carried(types, body(state, exit))
        latch = self.jump(head)
        self.lines[place] = "\n".join(
            f"{name} = {_phi([(first, before), (next, latch)])}"
            for name, first, next in zip(names, firsts, following, strict=True)
        )
        self.start(exit)

    def continue_if(self, condition: str, exit: str, likely: bool = False) -> str:
        """Gives the block from which `exit` is reached."""
        block, rest = self.block, self.fresh()
        self.branch(condition, rest, exit, likely)
        self.start(rest)
        return block

    def repeat(self, count: int, body: Callable[[str], object]) -> None:
        """`body(i)` for each i64 below a positive count."""

        def step(state: list[str], exit: str) -> list[str]:
            body(state[0])
            following = self.emit(f"add i64 {state[0]}, 1")
            self.continue_if(self.emit(f"icmp ne i64 {following}, {count}"), exit)
            return [following]

        self.loop([("i64", "0")], step)


@functools.lru_cache(4096)
def _shuffle_mask(picks: tuple[int | None, ...]) -> str:
    return f"<{len(picks)} x i32> " + vector_literal("i32", ("poison" if pick is None else pick for pick in picks))


def _phi(incoming: Sequence[tuple[Typed, str]]) -> str:
    (type, _), _ = incoming[0]
    return f"phi {type} " + ", ".join(f"[{value}, {block}]" for (_, value), block in incoming)
