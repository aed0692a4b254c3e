"""Calls the slow paths in `support.ll`: faults, and accesses whose indices are negative or bad.

They are compiled once, so that each access in a kernel needs only a few instructions beside its fast path. What is
known at compile time is in a constant record: the site, each operand's kind, `_FACTS`, and for each operand its
constant, or where the kernel's arguments hold it. The other operands go in a table on the stack, a row for each. After
the rows come the cells of `_CELLS`, the addresses that `resolve` finds, and spare bytes: zeros for a bad lane of
`resolve` to use, or the vectors of `transfer`.
"""

from __future__ import annotations

import os
import string
from collections.abc import Sequence

from treadle._core.cpu.binary import Site
from treadle._core.cpu.emit.frame import Frame
from treadle._core.cpu.emit.spelling import Typed, llvm_type, memory_element, shaped
from treadle._core.cpu.pool import abi
from treadle._core.cpu.target import Target
from treadle._core.cpu.transforms.indices import as_written
from treadle._core.ir import I32, I64, AccessOperands, Check, Node, Value
from treadle._core.ir.faults import bounds_check

WIDEST = 64
_ROW_BYTES = 8 * WIDEST
_ROWS = 14  # for four axes
_CELLS = {name: _ROWS * _ROW_BYTES + 8 * k for k, name in enumerate(("WORKER", "BLOCK", "LAST_ADDRESS"))}
_ADDRESSES = (_ROWS + 1) * _ROW_BYTES
_SPARE = _ADDRESSES + _ROW_BYTES
_FACTS = ("ndim", "size", "count", "width", "action")
# An operand's kind has one of these places, and these flags.
_IN_TABLE, _IN_RECORD, _IN_BLOCK = range(3)
_IS_NARROW, _IS_VECTOR = 4, 8  # int32, not int64
_KIND_BITS = 4
_RESOLVE, _LOAD, _STORE = range(3)


def _saves_vectors(target: Target) -> bool:
    """Without that, code that may call a routine keeps its values on the stack."""
    return target.architecture == "x86_64" and "windows" not in target.triple


def _convention(target: Target) -> str:
    """The callee saves registers, so each call site is small."""
    return "preserve_allcc" if _saves_vectors(target) else "preserve_mostcc"


def _attributes(target: Target) -> str:
    """No convention covers the registers of AVX-512, but this does."""
    return '"no_caller_saved_registers"' * (_saves_vectors(target) and target.has("avx512f"))


def _call_routine(f: Frame, routine: str, args: Sequence[Typed]) -> None:
    target = f.module.target
    f.code.call("void", routine, args, convention=_convention(target), attributes=_attributes(target))


def source(target: Target) -> str:
    # LLVM would clear the upper halves of the vector registers just after restoring them.
    attributes = f'"target-features"="{target.features},-vzeroupper"' * (_saves_vectors(target) and target.has("avx"))
    with open(os.path.join(os.path.dirname(__file__), "support.ll"), encoding="utf-8") as file:
        return string.Template(file.read()).substitute(
            ROW_BYTES=_ROW_BYTES,
            ADDRESSES=_ADDRESSES,
            SPARE=_SPARE,
            FAULT_VALUES=abi.FAULT_VALUES,
            IN_RECORD=_IN_RECORD,
            IN_BLOCK=_IN_BLOCK,
            IS_NARROW=_IS_NARROW,
            IS_VECTOR=_IS_VECTOR,
            KIND_BITS=_KIND_BITS,
            CONSTANTS=2 + len(_FACTS),
            RESOLVE=_RESOLVE,
            LOAD=_LOAD,
            ATTRIBUTES=f"{attributes} {_attributes(target)}",
            CONVENTION=_convention(target),
            **_CELLS,
            **{name.upper(): offset for name, offset in abi.WORKER_OFFSETS.items()},
            **{name.upper(): position for position, name in enumerate(_FACTS, 2)},
        )


def spare_address(f: Frame, size: int) -> str:
    """Memory that a lane which is not running may read, as an i64."""
    return f.code.pure(f"ptrtoint ptr {f.code.offset(f.code.area('table', _SPARE + size), _SPARE)} to i64")


def _table(f: Frame) -> str:
    table = f.code.area("table", _SPARE)
    if not f.has_table:
        f.has_table = True
        for name, pointer in (("WORKER", "%worker"), ("BLOCK", f.block or "null")):
            cell = f.code.fresh()
            f.code.prologue.append(f"{cell} = getelementptr i8, ptr {table}, i64 {_CELLS[name]}")
            f.code.prologue.append(f"store ptr {pointer}, ptr {cell}")
    return table


def _call(
    f: Frame, routine: str, check: Check, operands: Sequence[Value], lanes: str, facts: Sequence[int] = ()
) -> None:
    code, kinds, constants = f.code, 0, []
    table, arguments = _table(f), f.module.arguments if f.block else {}
    for row, value in enumerate(operands):
        type, constant = I32 if value.type is I32 else I64, 0
        if value.const is not None:
            kind, constant = _IN_RECORD, I64.convert(value.const)
        elif value in arguments and value.type.size == type.size:
            kind, constant = _IN_BLOCK, arguments[value]
        else:
            width = 1 if f.uniform(value) else f.width
            kind = _IN_TABLE | _IS_VECTOR * (width > 1)
            converted = (f.scalar if width == 1 else f.wide).cast(f.at(value, width), value.type, type)
            code.store(llvm_type(type, width), converted, code.offset(table, row * _ROW_BYTES))
        kinds |= (kind | _IS_NARROW * (type is I32)) << _KIND_BITS * row
        constants.append(constant)
    fields = [f.module.site(Site(check, f.location)), kinds, *(facts or [0] * len(_FACTS)), *constants]
    record = f.module.table(f"[{len(fields)} x i64]", f"[{', '.join(f'i64 {field}' for field in fields)}]")
    thread = zip(("i64", "i32", "i64"), f.thread, strict=True)
    _call_routine(f, routine, [("ptr", record), ("ptr", table), *thread, ("i64", lanes)])


def report(f: Frame, check: Check, values: Sequence[Value], lanes: str) -> None:
    """Fault for the lowest of the `lanes`, which are the bits of an i64."""
    _call(f, "treadle_report", check, values, lanes)


def poll(f: Frame) -> None:
    """Afterwards the worker's budget is full, or negative if the kernel must return."""
    _call_routine(f, "treadle_poll", [("ptr", "%worker")])


def _access(f: Frame, node: Node, action: int) -> str:
    access, operands = node.attr, AccessOperands.of(node)
    array, size = operands.array, access.count * access.type.size
    written = zip(operands.indices, map(as_written, operands.indices, array.shape), strict=True)
    indices = [original if f.has(original) else index for index, original in written]
    rows = [*indices, *array.shape, *array.strides, array.data, operands.offset]
    facts = [access.ndim, access.type.size, access.count, f.width, action]
    _call(f, "treadle_access", bounds_check(access), rows, f.bits(f.mask), facts)
    return f.code.area("table", _SPARE + size)


def resolve(f: Frame, node: Node) -> str:
    """Find the address of an access for each running lane, and give a pointer to the row of them."""
    return f.code.offset(_access(f, node, _RESOLVE), _ADDRESSES)


def resolve_shared(f: Frame, node: Node) -> str:
    """The address of an access that is the same for all running lanes."""
    return f.code.load("ptr", f.code.offset(_access(f, node, _RESOLVE), _CELLS["LAST_ADDRESS"]))


def transfer(f: Frame, node: Node, stored: Sequence[str]) -> list[str]:
    """Do all of a vector load or store, whatever its indices. Values are in their form in memory."""
    code, type, count = f.code, node.attr.type, node.attr.count
    vector, row_bytes = shaped(memory_element(type), f.width), f.width * type.size
    table = code.area("table", _SPARE + count * row_bytes)
    rows = [code.offset(table, _SPARE + k * row_bytes) for k in range(count)]
    for row, value in zip(rows, stored, strict=False):
        code.store(vector, value, row)
    _access(f, node, _STORE if stored else _LOAD)
    return [] if stored else [code.load(vector, row) for row in rows]
