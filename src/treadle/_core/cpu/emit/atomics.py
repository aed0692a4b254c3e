"""Atomics and accumulators. Lanes that meet at one address all count, in the order of the lanes."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from functools import partial

from treadle._core.cpu.emit import packing
from treadle._core.cpu.emit.addresses import Addressing
from treadle._core.cpu.emit.arithmetic import Arithmetic
from treadle._core.cpu.emit.deferred_sums import add_in_place
from treadle._core.cpu.emit.frame import Frame
from treadle._core.cpu.emit.scattered import each_element
from treadle._core.cpu.emit.spelling import ZERO, literal, llvm_type, memory_element, shaped
from treadle._core.cpu.emit.wide import WideAccess, with_wide_path
from treadle._core.cpu.nodes import Exclusive, neutral_update
from treadle._core.ir import F32, F64, I64, U8, U16, U32, U64, Access, Node, Value
from treadle._core.ir.scalars import Number
from treadle._core.passes.analysis.atomics import REDUCTIONS

_BITS = {1: U8, 2: U16, 4: U32, 8: U64}


def _combine(arithmetic: Arithmetic, access: Access, old: str, operands: Sequence[str]) -> str:
    type = access.type
    if access.operation == "exch":
        return operands[0]
    if access.operation == "cas":
        bits = _BITS[type.size] if type.is_float else type
        same = arithmetic.op("eq", bits, *(arithmetic.bitcast(value, type, bits) for value in (old, operands[0])))
        return arithmetic.select(same, type, operands[1], old)
    return arithmetic.op(access.operation, type, old, operands[0])


def _update_scalars(f: Frame, access: Access, pointer: str, values: Sequence[str]) -> list[str]:
    code, scalar, type, olds = f.code, f.scalar, access.type, []
    for k in range(access.count):
        at, operands = code.offset(pointer, k * type.size), values[k :: access.count]
        if isinstance(access, Exclusive):
            olds.append(scalar.from_memory(type, code.load(memory_element(type), at)))
            code.store(memory_element(type), scalar.to_memory(type, _combine(scalar, access, olds[-1], operands)), at)
        else:
            olds.append(_update_locked(f, access, at, operands))
    return olds


def _update_locked(f: Frame, access: Access, pointer: str, operands: Sequence[str]) -> str:
    code, scalar, type, operation = f.code, f.scalar, access.type, access.operation
    if (type.is_int and operation != "cas") or (type in (F32, F64) and operation in ("add", "exch")):
        prefix = "f" if type.is_float else "u" * (operation in ("min", "max") and not type.signed)
        name = "xchg" if operation == "exch" else prefix + operation
        return code.emit(f"atomicrmw {name} ptr {pointer}, {llvm_type(type)} {operands[0]} acq_rel")
    bits, olds = _BITS[type.size], []
    word = llvm_type(bits)

    def attempt(state: list[str], exit: str) -> list[str]:
        olds.append(scalar.bitcast(state[0], bits, type) if type.is_float else scalar.from_memory(type, state[0]))
        new = _combine(scalar, access, olds[0], operands)
        new = scalar.bitcast(new, type, bits) if type.is_float else scalar.to_memory(type, new)
        if operation != "cas":  # most minima and maxima change nothing, and then the cache line can stay shared
            code.continue_if(scalar.op("ne", bits, new, state[0]), exit)
        pair = code.emit(f"cmpxchg ptr {pointer}, {word} {state[0]}, {word} {new} acq_rel acquire")
        found = code.emit(f"extractvalue {{{word}, i1}} {pair}, 0")
        code.continue_if(scalar.op("ne", bits, found, state[0]), exit)
        return [found]

    code.loop([(word, code.emit(f"load atomic {word}, ptr {pointer} monotonic, align {type.size}"))], attempt)
    return olds[0]


def _in_registers(f: Frame, values: Sequence[Value]) -> Iterator[tuple[int, str, str]]:
    """Scalars as vectors whose lengths are powers of two, each with its position and its LLVM type."""
    start, element = 0, llvm_type(values[0].type)
    while start < len(values):
        length = 1 << min(len(values) - start, 4).bit_length() - 1
        part = values[start : start + length]
        scalars = [f.get(value) for value in part]
        whole = scalars[0] if length == 1 else (packing.packed(f, part) or [f.code.vector_of(element, scalars)])[0]
        yield start, shaped(element, length), whole
        start += length


def _reduced(f: Frame, reduction: str, value: Value, neutral: Number) -> str:
    lanes = f.where_running(value.type, f.vector(value), f.wide.const(value.type, neutral))
    return f.wide.reduce(reduction, value.type, lanes)


def _claim_range(f: Frame, addressing: Addressing) -> str:
    """An integer add to one address: one update for the total, and a prefix sum for each lane's old value."""
    type, width = addressing.access.type, f.width
    own = sums = f.where_running(type, f.vector(addressing.operands.values[0]), ZERO)
    for level in range(width.bit_length() - 1):
        earlier = [lane - (1 << level) if lane >> level else width for lane in range(width)]
        sums = f.wide.op("add", type, sums, f.code.shuffle(llvm_type(type), width, sums, ZERO, earlier))
    total = f.code.pure(f"extractelement {llvm_type(type, width)} {sums}, i32 {width - 1}")
    old = _update_scalars(f, addressing.access, addressing.scalar(), [total])[0]
    return f.wide.op("add", type, f.spread(type, old, 0), f.wide.op("sub", type, sums, own))


def emit_atomic(f: Frame, node: Node) -> None:
    """The node has no results if they are unused."""
    addressing, access = Addressing(f, node), node.attr
    type, values, outputs = access.type, addressing.operands.values, [result.type for result in node.results]
    is_plain_sum = isinstance(access, Exclusive) and access.operation == "add" and not outputs and type.size >= 4

    def one_by_one() -> list[str]:
        if is_plain_sum:
            each_element(addressing, partial(add_in_place, f, type))
            return []
        inputs = [(I64, addressing.vector()), *((type, f.vector(value)) for value in values)]
        return f.each_lane(
            inputs, outputs, lambda lane: _update_scalars(f, access, addressing.pointer(lane[0]), lane[1:])
        )

    def all_at_once(wide: WideAccess) -> list[str]:
        olds = [f.wide.from_memory(type, value) for value in wide.load()]
        operands = [f.vector(value) for value in values]
        news = [_combine(f.wide, access, old, operands[k :: access.count]) for k, old in enumerate(olds)]
        wide.store([f.wide.to_memory(type, new) for new in news])
        return olds[: len(outputs)]

    olds: list[str] = []
    if f.deferred and (deferred := f.deferred.take(addressing, one_by_one)):
        how = deferred
    elif f.width == 1 and is_plain_sum:
        pointer, how = addressing.scalar(), "one update"
        for start, spelled, packed in _in_registers(f, values):
            add_in_place(f, type, f.code.offset(pointer, start * type.size), spelled, packed)
    elif f.width == 1:
        olds, how = _update_scalars(f, access, addressing.scalar(), [f.get(value) for value in values]), "one update"
    elif addressing.is_uniform and not outputs and access.operation in REDUCTIONS and type.size >= 4:
        totals = [_reduced(f, access.operation, value, neutral_update(access.operation, type)) for value in values]
        olds = _update_scalars(f, access, addressing.scalar(), totals)
        how = "the lanes share an address, so they are combined into one update"
    elif addressing.is_uniform and access.operation == "add" and type.is_int and access.count == 1:
        olds, how = [_claim_range(f, addressing)], "the lanes share an address, so one update and a prefix sum"
    elif isinstance(access, Exclusive) and not addressing.is_uniform:
        types = [llvm_type(type, f.width)] * len(outputs)
        olds, wide = with_wide_path(addressing, types, all_at_once, one_by_one, one_by_one)
        how = {"always": "vector update", "sometimes": "vector update where possible", "never": "lane by lane"}[wide]
    else:
        olds, how = one_by_one(), "lane by lane"
    f.bind(node.results, olds[: len(outputs)])
    f.note(
        f"atomic {access.operation} on {access.name}: {how}, {'no' if isinstance(access, Exclusive) else 'with a'} lock"
    )


def emit_accumulator(f: Frame, node: Node) -> None:
    type, _, width, neutral = node.attr
    variable = f.values[node.results[0]] = f.code.variable(llvm_type(type, width))
    f.code.store(llvm_type(type, width), literal(type, neutral, width), variable)


def emit_accumulate(f: Frame, node: Node) -> None:
    (type, reduction, width, number), (total, value) = node.attr, node.args
    spelled, neutral = llvm_type(type, width), literal(type, number, width)
    if width == f.width:
        term = f.where_running(type, f.at(value, width), neutral)
    else:
        term = _reduced(f, reduction, value, number)
        if width > 1:
            term = f.code.pure(
                f"insertelement {shaped(llvm_type(type), width)} {neutral}, {llvm_type(type)} {term}, i32 0"
            )
    updated = Arithmetic(f.code, width).op(reduction, type, f.code.load(spelled, f.get(total)), term)
    f.code.store(spelled, updated, f.get(total))


def emit_total(f: Frame, node: Node) -> None:
    type, reduction, width, _ = node.attr
    vector = f.code.load(llvm_type(type, width), f.get(node.args[0]))
    f.values[node.results[0]] = Arithmetic(f.code, width).reduce(reduction, type, vector)
