"""Stream compaction: lanes that have taken consecutive slots write them with one compressed store, not a scatter.

    if keep:                                       lanes    a . b c . d
        out[wp.atomic_add(count, 0, 1)] = v   ->   out[7:]  a b c d

Slots come from a counter or a scan. That they are consecutive is tested at run time.
"""

from collections.abc import Callable

from treadle._core.cpu.emit.addresses import Addressing
from treadle._core.cpu.emit.spelling import ZERO, overload_suffix, shaped
from treadle._core.ir import BOOL, I32, I64, Value
from treadle._core.ir.blocks import shared_root


def can_compress(addressing: Addressing) -> bool:
    """Only AVX-512 has the instruction."""
    f, operands, access, target = addressing.f, addressing.operands, addressing.access, addressing.f.module.target
    if not (target.has("avx512f") and target.has_mask_registers and f.width == target.lanes and addressing.axes):
        return False
    *rows, (index, _, stride) = addressing.axes
    is_word = access.count == 1 and access.type.size == stride.const == I32.size and index.type is I32
    is_one_row = addressing.descriptor_is_uniform and f.uniform(operands.offset, *(row[0] for row in rows))
    return is_word and is_one_row and addressing.likely_pitch() is None and _is_slot(index)


def _is_slot(index: Value, depth: int = 4) -> bool:
    node = index.node
    if node is None or depth == 0:
        return False
    if node.op in ("add", "sub"):
        return any(_is_slot(term, depth - 1) for term in node.args)
    return node.op == "atomic" or (node.op == "load" and shared_root(node.args[0]) is not None)


def compressed_store(addressing: Addressing, scatter: Callable[[], None]) -> None:
    f, (*rows, index) = addressing.f, addressing.operands.indices
    code, words, flags = f.code, shaped("i32", f.width), shaped("i1", f.width)

    def compressed(vector: str) -> str:
        args = [(words, vector), (words, ZERO), (flags, f.mask or "splat (i1 true)")]
        return code.call(words, f"llvm.x86.avx512.mask.compress.{overload_suffix(words)}", args, pure=True)

    count = f.scalar.cast(code.intrinsic("ctpop", "i64", f.bits(f.mask)), I64, I32)
    filled = f.wide.op("lt", I32, f.spread(I32, "0", 1), f.spread(I32, count, 0))
    slots = compressed(f.vector(index))
    first = code.pure(f"extractelement {words} {slots}, i32 0")
    with f.masked(filled):
        are_consecutive = f.everywhere(f.wide.op("eq", I32, slots, f.spread(I32, first, 1)))

    def store() -> None:
        values = compressed(f.wide.bitcast(f.vector(addressing.operands.values[0]), addressing.access.type, I32))
        args = [(words, values), ("ptr", addressing.pointer_at([*map(f.get, rows), first])), (flags, filled)]
        code.call("void", f"llvm.masked.store.{overload_suffix(words)}.p0", args)

    code.choose(f.scalar.op("and", BOOL, addressing.valid(), are_consecutive), (), store, scatter)
