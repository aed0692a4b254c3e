"""Accesses in which each lane has its own address.

Gathers extract their indices two at a time. Addresses of 64 bits, and those of writes, go through the stack.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial

from treadle._core.cpu.cost import is_permuted
from treadle._core.cpu.emit import support, transposes
from treadle._core.cpu.emit.addresses import Addressing
from treadle._core.cpu.emit.frame import Frame
from treadle._core.cpu.emit.spelling import ZERO, memory_element, overload_suffix, shaped, vector_literal
from treadle._core.cpu.nodes import Tested
from treadle._core.ir import I32, I64, Value


def _only_index(addressing: Addressing) -> tuple[str, Value, Value] | None:
    """The pointer, index and stride, if the addresses differ only by an int32 index."""
    shared, terms = addressing.split()
    if len(terms) == 1 and terms[0][0].type is I32 and addressing.f.uniform(terms[0][1]):
        return addressing.pointer(shared), *terms[0]
    return None


def _single_index(addressing: Addressing) -> tuple[str, Value, int] | None:
    """The same, if the stride is a positive constant."""
    only = _only_index(addressing)
    return (*only[:2], only[2].const) if only and (only[2].const or 0) > 0 else None


def _running_indices(addressing: Addressing, for_all_lanes: bool) -> tuple[str, str, Value] | None:
    """As `_only_index`, with the index as a vector. `for_all_lanes`, the others get a valid one too."""
    f, access, only = addressing.f, addressing.access, _only_index(addressing)
    if only is None or only[1] not in addressing.operands.indices:
        return None
    base, index, stride = only
    if stride.const is None and f.module.target.has_mask_registers:  # AVX-512 multiplies vectors of 64 bits.
        return None
    if f.mask is None or not for_all_lanes:
        return base, f.vector(index), stride
    # An index that is valid shows that zero is valid too. Without a check, it takes a running lane to show that.
    if not ((access.checked and f.module.check_bounds) or isinstance(access, Tested)):
        spare = f.code.pure(f"inttoptr i64 {support.spare_address(f, access.count * access.type.size)} to ptr")
        base = f.code.pure(f"select i1 {f.any(f.mask)}, ptr {base}, ptr {spare}")
    return base, f.where_running(I32, f.vector(index), ZERO), stride


def _element(f: Frame, base: str, index: str, stride: Value) -> str:
    if (stride.const or 0) > 0:
        return f.code.pure(f"getelementptr [{stride.const} x i8], ptr {base}, i64 {index}")
    return f.code.offset(base, f.scalar.op("mul", I64, index, f.get(stride)))


def _stage_addresses(addressing: Addressing, stage: str, for_all_lanes: bool) -> Callable[[int | str], str]:
    """For indices that are `valid`. Gives what reads back a lane's pointer."""
    f, code, access = addressing.f, addressing.f.code, addressing.access
    if running := _running_indices(addressing, for_all_lanes):
        base, indices, stride = running
        code.store(shaped("i32", f.width), indices, stage)
        return lambda lane: _element(f, base, f.scalar.cast(_staged(addressing, "i32", stage, lane), I32, I64), stride)
    addresses = addressing.direct_vector()
    if for_all_lanes and f.mask is not None:
        addresses = f.where_running(
            I64, addresses, f.spread(I64, support.spare_address(f, access.count * access.type.size), 0)
        )
    code.store(shaped("i64", f.width), addresses, stage)
    return lambda lane: _staged(addressing, "ptr", stage, lane)


def _staged(addressing: Addressing, type: str, stage: str, lane: int | str) -> str:
    code = addressing.f.code
    return code.emit(f"load volatile {type}, ptr {code.pure(f'getelementptr {type}, ptr {stage}, i64 {lane}')}")


def _extracted_addresses(f: Frame, base: str, indices: str, stride: Value) -> Callable[[int], str]:
    """Two indices at a time. Narrow loads from a wide store are slow, and the whole gather waits for them."""
    code, spelled = f.code, shaped("i64", f.width // 2)
    vector = code.pure(f"bitcast {shaped('i32', f.width)} {indices} to {spelled}")
    pairs = [code.opaque("i64", code.pure(f"extractelement {spelled} {vector}, i32 {k}")) for k in range(f.width // 2)]

    def pointer(lane: int) -> str:
        high = pairs[lane // 2] if lane % 2 else code.pure(f"shl i64 {pairs[lane // 2]}, 32")
        return _element(f, base, code.pure(f"ashr i64 {high}, 32"), stride)

    return pointer


def _stepped_addresses(f: Frame, first: str, distance: str) -> Callable[[int], str]:
    """Where each lane has a row of its own, an addition is all that its address takes."""
    pointers = [first]
    for _ in range(f.width - 1):
        pointers.append(f.code.offset(pointers[-1], distance))
    return pointers.__getitem__


def _address_in_progression(f: Frame, first: str, distance: str, lane: int | str) -> str:
    return f.code.offset(first, f.scalar.op("mul", I64, str(lane), distance))


def gather(addressing: Addressing) -> list[str]:
    """For indices that are `valid`."""
    f, access = addressing.f, addressing.access
    if (
        f.width == f.module.target.lanes
        and f.uniformity
        and is_permuted(addressing.node, f.uniformity, f.module.target)
    ):
        return [_permuted(addressing)]
    if access.count == 1 and access.type.size >= 4 and f.module.target.has_mask_registers:
        return [_hardware_gather(addressing)]
    target = f.module.target
    extracts = f.width > 2 and (target.vector_bits == 256 or (target.has_mask_registers and f.mask is None))
    if (f.mask is None or addressing.proof.in_all_lanes) and (progression := addressing.progression()):
        pointer = _stepped_addresses(f, *progression)
    elif extracts and (running := _running_indices(addressing, for_all_lanes=True)):
        pointer = _extracted_addresses(f, *running)
    elif target.has_quick_avx2_gathers and (gathered := _gather_with_avx2(addressing)):
        return [gathered]
    else:
        pointer = _stage_addresses(addressing, f.code.area("stage", 8 * f.width), for_all_lanes=True)
    return transposes.read_lanes(f, access.type, access.count, pointer)


def _permuted(addressing: Addressing) -> str:
    """Loads the whole row, and lets each lane pick from its registers."""
    f, type, (index, extent, _) = addressing.f, addressing.access.type, addressing.axes[-1]
    code, row = f.code, addressing.pointer(addressing.split()[0])

    def register(start: int) -> str:
        pointer = code.offset(row, start * type.size)
        if start + f.width <= extent.const:
            return code.load(shaped("i32", f.width), pointer)
        mask = vector_literal("i1", (int(start + lane < extent.const) for lane in range(f.width)))
        return code.masked_load("i32", f.width, pointer, mask)

    registers = [register(start) for start in range(0, extent.const, f.width)]
    return f.wide.bitcast(transposes.permuted(f, registers, f.vector(index)), I32, type)


def _hardware_gather(addressing: Addressing) -> str:
    f = addressing.f
    pointers, result = shaped("ptr", f.width), shaped(memory_element(addressing.access.type), f.width)
    if single := _single_index(addressing):
        base, index, stride = single
        addresses = f.code.pure(
            f"getelementptr [{stride} x i8], ptr {base}, {shaped('i32', f.width)} {f.vector(index)}"
        )
    else:
        addresses = f.code.pure(f"inttoptr {shaped('i64', f.width)} {addressing.direct_vector()} to {pointers}")
    name = f"llvm.masked.gather.{overload_suffix(result)}.{overload_suffix(pointers)}"
    mask = (shaped("i1", f.width), f.mask or "splat (i1 true)")
    return f.code.call(result, name, [(pointers, addresses), mask, (result, ZERO)])


def _gather_with_avx2(addressing: Addressing) -> str | None:
    """It reads nothing for idle lanes, so they need no spare address. LLVM would turn its own into scalar loads."""
    f, access, single = addressing.f, addressing.access, _single_index(addressing)
    if single is None or single[2] not in (4, 8) or (access.count, access.type.size, f.width % 8) != (1, 4, 0):
        return None
    (base, index, stride), code, words = single, f.code, shaped("i32", 8)
    mask = f.where_running(I32, f.wide.const(I32, -1), ZERO)

    def register(start: int) -> str:
        own = (code.shuffle("i32", f.width, x, "poison", range(start, start + 8)) for x in (f.vector(index), mask))
        args = [(words, ZERO), ("ptr", base), *((words, x) for x in own), ("i8", str(stride))]
        return code.call(words, "llvm.x86.avx2.gather.d.d.256", args)

    whole, _ = code.concatenate("i32", 8, [register(start) for start in range(0, f.width, 8)])
    return f.wide.bitcast(whole, I32, access.type)


def each_element(addressing: Addressing, write: Callable[[str, str, str], object]) -> None:
    """For each running lane, `write(pointer, LLVM type, value)` with its share of the values, a few at a time."""
    f, type, values = addressing.f, addressing.access.type, addressing.operands.values
    code, width, element, group = f.code, f.width, memory_element(type), transposes.group_length(f, type)
    stage = code.area("stage", width * (8 + type.size * (len(values) + 1)))
    if addressing.is_proven and (progression := addressing.progression()):
        pointer_of: Callable[[int | str], str] = partial(_address_in_progression, f, *progression)
    elif addressing.is_proven:
        pointer_of = _stage_addresses(addressing, stage, for_all_lanes=False)
    else:
        code.store(shaped("i64", width), addressing.vector(), stage)
        pointer_of = partial(_staged, addressing, "ptr", stage)

    # Each part: where it goes in the element, its LLVM type, and what gives a lane's value.
    parts: list[tuple[int, str, Callable[[str], str]]] = []

    def add_parts(start: int, chunk: Sequence[Value]) -> None:
        if len(chunk) == 1 and f.uniform(*chunk):
            return parts.append((start, element, lambda _: f.scalar.to_memory(type, f.get(chunk[0]))))
        whole, pitch = transposes.by_lane(f, type, [f.wide.to_memory(type, f.vector(value)) for value in chunk])
        place = code.offset(stage, width * (8 + start * type.size))
        code.store(shaped(element, width * pitch), whole, place)

        def read(first: int, spelled: str, lane: str) -> str:
            cell = code.pure(f"getelementptr [{pitch} x {element}], ptr {place}, i64 {lane}, i64 {first}")
            return code.load(spelled, cell)

        for first, length in transposes.parts(len(chunk)):
            parts.append((start + first, shaped(element, length), partial(read, first, shaped(element, length))))

    for start in range(0, len(values), group):
        add_parts(start, values[start : start + group])

    def visit(lane: str) -> None:
        pointer = pointer_of(lane)
        for start, spelled, read in parts:
            write(code.offset(pointer, start * type.size), spelled, read(lane))

    f.visit_lanes(visit, unroll=1 if len(parts) > 2 else 8 if addressing.is_proven and len(parts) == 1 else 4)
