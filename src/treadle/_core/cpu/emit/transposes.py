"""Moves elements between their own addresses and a vector for each of their scalars.

A lane moves up to 128 bits with one instruction. The rest takes only shuffles within such groups, which all processors
are quick at. LLVM does not find this when it is given one large shuffle, unless the processor has AVX-512.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence

from treadle._core.cpu.emit.code import Code
from treadle._core.cpu.emit.frame import Frame
from treadle._core.cpu.emit.spelling import ZERO, memory_element, shaped, vector_literal
from treadle._core.ir import I32, ScalarType

LanePointers = Callable[[int], str]


def group_length(f: Frame, type: ScalarType) -> int:
    """How many scalars a lane moves at once."""
    return 2 if type.size == 8 and not f.module.target.has_mask_registers else 4


def _chunks(count: int, group: int) -> list[tuple[int, int]]:
    """The start and length of each move. Three scalars would take two, so they overlap the four before them."""
    chunks = [(start, min(count - start, group)) for start in range(0, count, group)]
    return [(start - 1, 4) if start and length == 3 else (start, length) for start, length in chunks]


def parts(count: int) -> Sequence[tuple[int, int]]:
    """The start and length of each write of up to a group of scalars. A masked one would stall a later load."""
    return ((0, 2), (2, 1)) if count == 3 else ((0, count),)


def read_lanes(f: Frame, type: ScalarType, count: int, pointer: LanePointers) -> list[str]:
    pointers, vectors = [pointer(lane) for lane in range(f.width)], list[str]()
    for start, length in _chunks(count, group_length(f, type)):
        vectors[start:] = _read_chunk(f, type, length, [f.code.offset(at, start * type.size) for at in pointers])
    return vectors


def _read_chunk(f: Frame, type: ScalarType, count: int, pointers: Sequence[str]) -> list[str]:
    code, width, element, group = f.code, f.width, memory_element(type), group_length(f, type)
    if count == 1:
        return [code.vector_of(element, [code.load(element, pointer) for pointer in pointers])]

    def read(pointer: str) -> str:
        if count == 3 and type.size == 4 and f.module.target.vector_bits == 256:  # One instruction, in place of two.
            return code.masked_load(element, 4, pointer, vector_literal("i1", (1, 1, 1, 0)))
        loaded = code.load(shaped(element, count), pointer)
        return code.shuffle(element, count, loaded, "poison", [0, 1, 2, None]) if count == 3 else loaded

    if count == 2 and type.size == 4 and width >= 8 and not f.module.target.has_mask_registers:
        pairs = ([read(at) for lane, at in enumerate(pointers) if lane // 2 % 2 == half] for half in range(2))
        first, second = (code.concatenate(element, 2, half)[0] for half in pairs)
        return [_mixed(code, element, width, first, second, (k, k + 2, k + 4, k + 6)) for k in range(2)]
    if count <= group // 2 or width < group:
        pitch = count + count % 2
        joined, length = code.concatenate(element, pitch, [read(pointer) for pointer in pointers])
        return [code.shuffle(element, length, joined, "poison", range(k, length, pitch)) for k in range(count)]
    rows = [code.concatenate(element, group, [read(at) for at in pointers[row::group]])[0] for row in range(group)]
    return _transposed(code, element, width, rows)[:count]


def write_lanes(f: Frame, type: ScalarType, vectors: Sequence[str], pointer: LanePointers) -> None:
    code, element = f.code, memory_element(type)
    for start, length in _chunks(len(vectors), group_length(f, type)):
        whole, pitch = by_lane(f, type, vectors[start : start + length])
        for lane in range(f.width):
            own = code.shuffle(element, f.width * pitch, whole, "poison", range(lane * pitch, lane * pitch + length))
            code.store(f"<{length} x {element}>", own, code.offset(pointer(lane), start * type.size))


def by_lane(f: Frame, type: ScalarType, vectors: Sequence[str]) -> tuple[str, int]:
    """For up to a group of vectors: one that has the scalars of each lane together, and the distance between lanes."""
    code, width, element, group = f.code, f.width, memory_element(type), group_length(f, type)
    pitch = len(vectors) + (len(vectors) == 3)
    picks: list[int | None]
    if pitch == group <= width and not f.module.target.has_mask_registers:
        vectors = _transposed(code, element, width, [*vectors, vectors[-1]][:group])
        if element in ("float", "double"):  # LLVM would merge these into three times as many, across the halves.
            vectors = [code.intrinsic("arithmetic.fence", shaped(element, width), vector) for vector in vectors]
        picks = [lane % group * width + lane - lane % group + k for lane in range(width) for k in range(group)]
    else:
        picks = [k * width + lane if k < len(vectors) else None for lane in range(width) for k in range(pitch)]
    joined, length = code.concatenate(element, width, vectors)
    return code.shuffle(element, length, joined, "poison", picks), pitch


def _mixed(code: Code, element: str, width: int, x: str, y: str, pattern: Sequence[int]) -> str:
    """Each group of lanes picks by the pattern from that group of `x` and then of `y`."""
    size = len(pattern)
    picks = [first + pick % size + width * (pick // size) for first in range(0, width, size) for pick in pattern]
    return code.shuffle(element, width, x, y, picks)


def _transposed(code: Code, element: str, width: int, rows: Sequence[str]) -> list[str]:
    """Transposes each square of two or four vectors."""
    mix = functools.partial(_mixed, code, element, width)
    if len(rows) == 2:
        return [mix(rows[0], rows[1], pattern) for pattern in ((0, 2), (1, 3))]
    halves = [[mix(rows[k], rows[k + 1], pattern) for k in (0, 2)] for pattern in ((0, 4, 1, 5), (2, 6, 3, 7))]
    return [mix(x, y, pattern) for x, y in halves for pattern in ((0, 1, 4, 5), (2, 3, 6, 7))]


def permuted(f: Frame, registers: Sequence[str], order: str) -> str:
    """Each lane picks an int32 from consecutive registers: at most two with AVX-512, or any number with AVX2."""
    words = shaped("i32", f.width)
    if f.module.target.has_mask_registers:
        args = [(words, each) for each in (registers[0], order, registers[-1])]
        return f.code.call(words, "llvm.x86.avx512.vpermi2var.d.512", args, pure=True)
    picks = [f.code.call(words, "llvm.x86.avx2.permd", [(words, x), (words, order)], pure=True) for x in registers]
    bit = f.width
    while len(picks) > 1:  # The next bit of the order chooses within each pair. A blend reads it as a sign.
        signs = f.wide.op("shl", I32, order, f.wide.const(I32, 32 - bit.bit_length()))
        is_second = f.wide.op("lt", I32, signs, ZERO)
        pairs = zip(picks[::2], picks[1::2], strict=False)
        picks = [f.wide.select(is_second, I32, y, x) for x, y in pairs] + picks[len(picks) & ~1 :]
        bit *= 2
    return picks[0]


def deinterleaved(code: Code, element: str, width: int, registers: Sequence[str]) -> list[str]:
    """From an odd number of registers that hold whole elements, a vector for each of their scalars.

    That number shares no factor with the width, so each column has one of every scalar. Rotating the columns brings
    those together, and one permutation orders them. It takes n log n blends, where LLVM would need n * n shuffles.
    """
    count = len(registers)
    rows = [registers[k * pow(width, -1, count) % count] for k in range(count)]
    rows = _columns_rotated(code, element, width, rows, 1)
    columns = ([(k + lane * count) % width for lane in range(width)] for k in range(count))
    return [code.shuffle(element, width, row, "poison", picks) for row, picks in zip(rows, columns, strict=True)]


def interleaved(code: Code, element: str, width: int, vectors: Sequence[str]) -> list[str]:
    """The inverse of `deinterleaved`."""
    count = len(vectors)
    lanes = ([(column - k) * pow(count, -1, width) % width for column in range(width)] for k in range(count))
    rows = [code.shuffle(element, width, vector, "poison", picks) for vector, picks in zip(vectors, lanes, strict=True)]
    rows = _columns_rotated(code, element, width, rows, -1)
    return [rows[k * width % count] for k in range(count)]


def _columns_rotated(code: Code, element: str, width: int, rows: list[str], direction: int) -> list[str]:
    """Column j moves down by `direction * j` rows, in the stages of a barrel shifter."""
    count = len(rows)
    for step in (1 << bit for bit in range((count - 1).bit_length())):
        picks = [column + width * bool(column % count & step) for column in range(width)]
        rows = [
            code.shuffle(element, width, rows[k], rows[(k - direction * step) % count], picks) for k in range(count)
        ]
    return rows
