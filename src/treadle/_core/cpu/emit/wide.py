"""Accesses whose lanes are evenly spaced."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from treadle._core.cpu.emit import packing, transposes
from treadle._core.cpu.emit.addresses import Addressing
from treadle._core.cpu.emit.frame import Frame
from treadle._core.cpu.emit.spelling import NONTEMPORAL, memory_element, overload_suffix, shaped, vector_literal
from treadle._core.cpu.nodes import Streamed
from treadle._core.cpu.transforms.indices import unclamped
from treadle._core.ir import BOOL, I32, I64, U8, U32, Access, ScalarType, Value

_CACHE_LINE = 64
_PREFETCH_DISTANCE = 4096  # bytes
_LONGEST_SHUFFLED_PITCH = 3  # without AVX-512
_SHORTEST_ROTATED_PITCH = 5


class WideAccess:
    """The elements of all lanes as one stretch of memory, in which lane `l` starts `l * pitch` scalars after lane 0."""

    def __init__(self, f: Frame, access: Access, pointer: str, pitch: int) -> None:
        self.f = f
        self.scalar_type, self.count, self.pitch = access.type, access.count, pitch
        self.element = memory_element(access.type)
        self.first = max(-pitch, 0) * (f.width - 1)  # lane 0's position in the stretch
        self.pointer = f.code.offset(pointer, -self.first * access.type.size)
        self.used = abs(pitch) * (f.width - 1) + self.count
        self.length = max(abs(pitch) * f.width, self.used)
        self.is_streamed = isinstance(access, Streamed) and self.length * access.type.size % _CACHE_LINE == 0
        self.owners = {self.position(lane, k): (lane, k) for lane in range(f.width) for k in range(self.count)}

    def position(self, lane: int, component: int) -> int:
        return self.first + lane * self.pitch + component

    @property
    def _is_rotated(self) -> bool:
        """Whether its elements are long and odd, as transforms and 3x3 matrices are."""
        is_odd = self.pitch == self.count >= _SHORTEST_ROTATED_PITCH and self.count % 2 == 1
        return is_odd and self.scalar_type.size >= 4 and self.f.module.target.has_mask_registers

    def _lane_pointer(self, lane: int) -> str:
        return self.f.code.offset(self.pointer, self.position(lane, 0) * self.scalar_type.size)

    def _mask(self, positions: range, touched: Callable[[int], bool]) -> str | None:
        f = self.f
        if f.mask is None or self.pitch == 0:
            flags = list(map(touched, positions))
            return None if all(flags) else vector_literal("i1", map(int, flags))
        lanes = [self.owners[at][0] if at in self.owners else f.width for at in positions]
        return f.code.masks.shuffle(f.width, f.mask, lanes)

    def _pieces(self) -> list[range]:
        """LLVM makes poor code of a vector whose length is not a power of two, between blocks or as a mask."""
        return [range(start, start + self.f.width) for start in range(0, self.length, self.f.width)]

    def _pointers(self) -> list[str]:
        return [self.f.code.offset(self.pointer, piece.start * self.scalar_type.size) for piece in self._pieces()]

    def _piece_mask(self, piece: range) -> str:
        return self._mask(piece, self.owners.__contains__) or "splat (i1 true)"

    def prefetch(self, is_written: bool) -> None:
        """What lies further on. It may be outside the array, since a prefetch never faults."""
        code = self.f.code
        for offset in range(0, self.length * self.scalar_type.size, _CACHE_LINE):
            pointer = code.offset(self.pointer, _PREFETCH_DISTANCE + offset)
            hints = [("i32", str(hint)) for hint in (int(is_written), 3, 1)]  # into all caches, as data
            code.call("void", "llvm.prefetch.p0", [("ptr", pointer), *hints])

    def load(self) -> list[str]:
        f, code, lanes = self.f, self.f.code, range(self.f.width)
        if f.mask is None and not _is_shuffled(f, self.scalar_type, self.pitch):
            return transposes.read_lanes(f, self.scalar_type, self.count, self._lane_pointer)
        whole, length = self._load_whole()
        if self._is_rotated:
            registers = [code.shuffle(self.element, length, whole, "poison", piece) for piece in self._pieces()]
            return transposes.deinterleaved(code, self.element, f.width, registers)
        picks = ([self.position(lane, k) for lane in lanes] for k in range(self.count))
        return [code.shuffle(self.element, length, whole, "poison", each) for each in picks]

    def _load_whole(self) -> tuple[str, int]:
        f, code, mask = self.f, self.f.code, self._mask(range(self.length), lambda at: at < self.used)
        if mask is not None and f.mask is None and f.module.target.vector_bits == 128 and self.scalar_type.size >= 4:
            return self._load_with_overlap()
        if mask is None or (f.mask is None and not _has_masked_moves(f, self.scalar_type)):
            return code.load(f"<{self.used} x {self.element}>", self.pointer), self.used
        if f.mask is None or f.module.target.has_mask_registers or not self.pitch or self.length % f.width:
            return code.masked_load(self.element, self.length, self.pointer, mask), self.length
        masks = [self._piece_mask(piece) for piece in self._pieces()]
        parts = [code.masked_load(self.element, f.width, *x) for x in zip(self._pointers(), masks, strict=True)]
        return code.concatenate(self.element, f.width, parts)

    def _load_with_overlap(self) -> tuple[str, int]:
        """The last piece ends where the stretch is last used. LLVM would load a shorter one scalar by scalar."""
        code, width, parts = self.f.code, self.f.width, []
        for piece in self._pieces():
            start = min(piece.start, self.used - width)
            loaded = code.load(shaped(self.element, width), code.offset(self.pointer, start * self.scalar_type.size))
            picks = [at - start if at < self.used else None for at in piece]
            parts.append(code.shuffle(self.element, width, loaded, "poison", picks))
        return code.concatenate(self.element, width, parts)

    def _store_interleaved(self, vectors: Sequence[str]) -> None:
        """One shuffle and one store, which is the form in which LLVM recognises NEON's `st3`."""
        code, width = self.f.code, self.f.width
        joined, length = code.concatenate(self.element, width, vectors)
        picks = [k * width + lane for lane in range(width) for k in range(self.count)]
        whole = code.shuffle(self.element, length, joined, "poison", picks)
        code.store(shaped(self.element, self.length), whole, self.pointer)

    def store(self, vectors: Sequence[str], values: Sequence[Value] = ()) -> None:
        """With the `values` that the vectors hold, it may find a cheaper way to those."""
        f, code, type, width = self.f, self.f.code, self.scalar_type, self.f.width
        contents = packing.packed(f, values) if self.pitch == self.count else None
        has_gaps = len(self.owners) < self.length
        is_transposed = not _is_shuffled(f, type, self.pitch) or (has_gaps and not f.module.target.has_mask_registers)
        if contents is None and f.mask is None and is_transposed and not self.is_streamed:
            return transposes.write_lanes(f, type, vectors, self._lane_pointer)
        pieces, spelled = self._pieces(), shaped(self.element, width)
        interleaves = contents is None and f.module.target.is_arm and self.pitch == self.count == 3 and type.size >= 4
        if contents is None and self._is_rotated:
            contents = transposes.interleaved(code, self.element, width, vectors)
        elif contents is None:
            owners = ([self.owners.get(at) for at in piece] for piece in pieces)
            contents = [code.collect(self.element, width, [x and (vectors[x[1]], x[0]) for x in row]) for row in owners]
        stores = list(zip(self._pointers(), contents, strict=True))

        def plainly() -> None:
            if interleaves:
                return self._store_interleaved(vectors)
            for pointer, content in stores:
                code.store(spelled, content, pointer)

        def partly() -> None:
            for piece, (pointer, content) in zip(pieces, stores, strict=True):
                args = [(spelled, content), ("ptr", pointer), (shaped("i1", width), self._piece_mask(piece))]
                code.call("void", f"llvm.masked.store.{overload_suffix(spelled)}.p0", args)

        def past_the_caches() -> None:
            f.module.streams = True
            alignment = min(width * type.size, _CACHE_LINE)
            for pointer, content in stores:
                code.do(f"store {spelled} {content}, ptr {pointer}, align {alignment}, !nontemporal {NONTEMPORAL}")

        if has_gaps or (f.mask is not None and f.module.target.has_mask_registers):
            partly()
        elif f.mask is not None:
            code.choose(f.all(f.mask), (), plainly, partly)  # masked stores are slow there
        elif self.is_streamed:
            address = code.pure(f"ptrtoint ptr {self.pointer} to i64")
            misalignment = f.scalar.op("and", I64, address, str(_CACHE_LINE - 1))
            code.choose(f.scalar.op("eq", I64, misalignment, "0"), (), past_the_caches, plainly)
        else:
            plainly()


def _is_shuffled(f: Frame, type: ScalarType, pitch: int) -> bool:
    """Whether it is best to move the whole stretch, and leave the shuffle to LLVM."""
    return f.module.target.has_mask_registers or type.size < 4 or abs(pitch) <= _LONGEST_SHUFFLED_PITCH


def _has_masked_moves(f: Frame, type: ScalarType) -> bool:
    """Where the processor has no such instruction, LLVM makes a branch for each scalar."""
    target = f.module.target
    return target.has_mask_registers or (target.vector_bits == 256 and type.size >= 4)


def _can_be_masked(addressing: Addressing, pitch: int) -> bool:
    f, access = addressing.f, addressing.access
    leaves_gaps = addressing.node.op != "load" and access.count < abs(pitch) and not f.module.target.has_mask_registers
    lanes_overlap = 0 < abs(pitch) < access.count  # a scalar is masked by only one of the lanes that read it
    is_possible = _has_masked_moves(f, access.type) and not lanes_overlap
    return is_possible and _is_shuffled(f, access.type, pitch) and not leaves_gaps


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
        stretch = WideAccess(f, addressing.access, pointer, pitch)
        if addressing.access.name in f.prefetched and pitch > 0:
            stretch.prefetch(is_written=addressing.node.op != "load")
        return wide(stretch)

    def unmasked() -> Sequence[str] | None:
        with f.masked(None):
            return fast()

    if addressing.node.op == "load" and exact is not None and addressing.proof.in_all_lanes:
        return list(unmasked() or ()), "always"
    if f.mask is not None and not _can_be_masked(addressing, pitch):
        whole = f.scalar.op("and", BOOL, spaced, f.all(f.mask))
        return f.code.choose(whole, types, unmasked, apart), "sometimes" if exact is None else "always"
    if exact is None:
        return f.code.choose(spaced, types, fast, apart), "sometimes"
    return f.code.choose(spaced, types, fast, slow, likely=True), "always"


def clamped_load(addressing: Addressing) -> Callable[[], list[str]] | None:
    """For `a[wp.clamp(i + 1, 0, n - 1)]` and its kin: a masked load, and one element for the lanes at each bound."""
    f, access, pitch = addressing.f, addressing.access, addressing.likely_pitch()
    if not (pitch and access.checked and f.module.check_bounds and _can_be_masked(addressing, pitch)):
        return None
    *rows, index = addressing.operands.indices
    moving, bounds = unclamped(index, lambda value: f.has(value) and f.uniform(value))
    if not (bounds and f.has(moving) and f.stride(moving) and f.uniform(addressing.operands.offset, *rows)):
        return None

    def load() -> list[str]:
        type, element, row = access.type, memory_element(access.type), [f.get(value) for value in rows]
        with f.masked(f.restrict(f.wide.op("eq", I32, f.vector(index), f.vector(moving)))):
            vectors = WideAccess(f, access, addressing.pointer_at([*row, f.get(moving)]), pitch).load()
        last = f.scalar.op("add", I32, f.get(addressing.operands.array.shape[-1]), "-1")
        for bound in bounds:
            # A bound that no lane reaches may be anything.
            pointer = addressing.pointer_at([*row, f.scalar.op("min", U32, f.get(bound), last)])
            reached = f.wide.op("eq", I32, f.vector(index), f.vector(bound))
            for k, vector in enumerate(vectors):
                edge = f.code.splat(element, f.code.load(element, f.code.offset(pointer, k * type.size)), f.width)
                vectors[k] = f.wide.select(reached, U8 if type is BOOL else type, edge, vector)
        return vectors

    return load
