"""Accesses in which each lane has its own address. Elements move whole, and are transposed in registers."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from treadle.cpu.emit import support
from treadle.cpu.emit.addresses import Addressing
from treadle.cpu.emit.code import ZERO, Code, memory_element, overload_suffix, shaped
from treadle.cpu.emit.frame import Frame
from treadle.ir import I32, I64, ScalarType

_LANE_CHUNK = 4  # scalars that one lane moves with one instruction


def gather(addressing: Addressing) -> list[str]:
    """For indices that are `valid`."""
    f, access = addressing.f, addressing.access
    code, width, type = f.code, f.width, access.type
    if access.count == 1 and type.size >= 4 and f.module.target.vector_bits == 512:
        return [_hardware_gather(addressing)]
    spare = f.spread(I64, support.spare_address(f, access.count * type.size), 0)
    stage = code.area("stage", 8 * width)
    code.store(shaped("i64", width), f.where_running(I64, addressing.direct_vector(), spare), stage)
    results = []
    for start in range(0, access.count, _LANE_CHUNK):

        def pointer(lane: int, start: int = start) -> str:
            # Volatile, or LLVM would extract each address from its register, which is slower than reading it back.
            return code.offset(code.emit(f"load volatile ptr, ptr {code.offset(stage, 8 * lane)}"), start * type.size)

        results += _read_lanes(f, type, min(access.count - start, _LANE_CHUNK), pointer)
    return results


def _read_lanes(f: Frame, type: ScalarType, count: int, pointer: Callable[[int], str]) -> list[str]:
    code, width, element = f.code, f.width, memory_element(type)
    if count == 1:
        vector = "poison"
        for lane in range(width):
            scalar = code.load(element, pointer(lane))
            vector = code.pure(f"insertelement <{width} x {element}> {vector}, {element} {scalar}, i32 {lane}")
        return [vector]

    def read(lane: int) -> str:
        if count == 3 and type.size >= 4 and f.module.target.vector_bits == 512:
            return code.masked_load(element, 4, pointer(lane), "<i1 1, i1 1, i1 1, i1 0>")
        loaded = code.load(shaped(element, count), pointer(lane))
        return code.shuffle(element, count, loaded, "poison", [0, 1, 2, None]) if count == 3 else loaded

    if count == 2 or width < _LANE_CHUNK:
        pitch = count + count % 2
        joined, length = code.concatenate(element, pitch, [read(lane) for lane in range(width)])
        return [code.shuffle(element, length, joined, "poison", range(k, length, pitch)) for k in range(count)]
    rows = [code.concatenate(element, 4, [read(lane) for lane in range(row, width, 4)])[0] for row in range(4)]
    return _transposed(code, element, width, rows)[:count]


def _transposed(code: Code, element: str, width: int, rows: Sequence[str]) -> list[str]:
    """Transpose each group of four in four vectors, with the shuffles that all processors are quick at."""

    def mix(x: str, y: str, pattern: Sequence[int]) -> str:
        picks = [group + pick % 4 + width * (pick // 4) for group in range(0, width, 4) for pick in pattern]
        return code.shuffle(element, width, x, y, picks)

    halves = [[mix(rows[k], rows[k + 1], pattern) for k in (0, 2)] for pattern in ((0, 4, 1, 5), (2, 6, 3, 7))]
    return [mix(x, y, pattern) for x, y in halves for pattern in ((0, 1, 4, 5), (2, 3, 6, 7))]


def _hardware_gather(addressing: Addressing) -> str:
    f, (shared, terms) = addressing.f, addressing.split()
    pointers, result = shaped("ptr", f.width), shaped(memory_element(addressing.access.type), f.width)
    if len(terms) == 1 and terms[0][0].type is I32 and (terms[0][1].const or 0) > 0:
        index, factor = terms[0]
        base, indices = addressing.pointer(shared), f"{shaped('i32', f.width)} {f.vector(index)}"
        addresses = f.code.pure(f"getelementptr [{factor.const} x i8], ptr {base}, {indices}")
    else:
        addresses = f.code.pure(f"inttoptr {shaped('i64', f.width)} {addressing.direct_vector()} to {pointers}")
    name = f"llvm.masked.gather.{overload_suffix(result)}.{overload_suffix(pointers)}"
    mask = (shaped("i1", f.width), f.mask or "splat (i1 true)")
    return f.code.call(result, name, [(pointers, addresses), mask, (result, ZERO)])


def each_element(addressing: Addressing, vectors: Sequence[str], write: Callable[[str, str, str], object]) -> None:
    """For each running lane, `write(pointer, LLVM type, value)` with its scalars of `vectors`, a few at a time."""
    f, type = addressing.f, addressing.access.type
    code, width, element = f.code, f.width, memory_element(type)
    addresses = addressing.vector()
    stage = code.area("stage", width * (8 + type.size * (len(vectors) + 1)))
    code.store(shaped("i64", width), addresses, stage)
    chunks = []
    for start in range(0, len(vectors), _LANE_CHUNK):
        chunk, place = vectors[start : start + _LANE_CHUNK], code.offset(stage, width * (8 + start * type.size))
        pitch = len(chunk) + (len(chunk) == 3)
        joined, length = code.concatenate(element, width, chunk)
        picks = [k * width + lane if k < len(chunk) else None for lane in range(width) for k in range(pitch)]
        code.store(shaped(element, width * pitch), code.shuffle(element, length, joined, "poison", picks), place)
        chunks.append((start, shaped(element, len(chunk)), f"getelementptr [{pitch} x {element}], ptr {place}"))

    def visit(lane: str) -> None:
        pointer = code.load("ptr", code.pure(f"getelementptr i64, ptr {stage}, i64 {lane}"))
        for start, spelled, row in chunks:
            write(code.offset(pointer, start * type.size), spelled, code.load(spelled, code.pure(f"{row}, i64 {lane}")))

    f.visit_lanes(visit, unroll=4 if len(chunks) == 1 else 1)
