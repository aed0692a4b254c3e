"""Calls the slow paths in `support.ll`: faults, and accesses whose indices are negative or bad.

They are compiled once, so that each access in a kernel needs only a few instructions beside its fast path. Operands go
in a table on the stack, a row for each. After the rows come the addresses that `resolve` finds, and its spare bytes.
"""

from __future__ import annotations

import os
import string
from collections.abc import Sequence

from treadle.cpu.emit.code import ZERO, Typed, llvm_type, memory_element, shaped
from treadle.cpu.emit.frame import Frame, Site
from treadle.cpu.pool import abi
from treadle.ir import I32, I64, AccessOperands, Check, Node, Value
from treadle.ir.faults import bounds_check

ROUTINES = ("treadle_report", "treadle_resolve", "treadle_transfer")
WIDEST = 64
_ROW_BYTES = 8 * WIDEST
_ADDRESSES = 14 * _ROW_BYTES  # four axes need that many rows
_SPARE = _ADDRESSES + _ROW_BYTES


def source() -> str:
    with open(os.path.join(os.path.dirname(__file__), "support.ll"), encoding="utf-8") as file:
        return string.Template(file.read()).substitute(
            ROW_BYTES=_ROW_BYTES,
            ADDRESSES=_ADDRESSES,
            SPARE=_SPARE,
            FAULT_VALUES=abi.FAULT_VALUES,
            FAULT_OFFSET=abi.WORKER_OFFSETS["fault"],
        )


def spare_address(f: Frame, size: int) -> str:
    """Memory that a lane which is not running may read, as an i64."""
    return f.code.pure(f"ptrtoint ptr {f.code.offset(f.code.area('table', _SPARE + size), _SPARE)} to i64")


def _common_arguments(f: Frame, check: Check, operands: Sequence[Value], lanes: str) -> list[Typed]:
    code, kinds = f.code, 0
    table = code.area("table", _SPARE)
    for row, value in enumerate(operands):
        width = 1 if f.uniform(value) else f.width
        type = I32 if width > 1 and value.type is I32 else I64
        kinds |= (width > 1) * type.size // 4 << 2 * row
        converted = (f.scalar if width == 1 else f.wide).cast(f.at(value, width), value.type, type)
        code.store(llvm_type(type, width), converted, code.offset(table, row * _ROW_BYTES))
    site = f.module.site(Site(check, f.location))
    place = [("ptr", "%worker"), ("i32", site), ("i64", f.first_thread()), ("i64", f.thread[2])]
    return [*place, ("i64", lanes), ("ptr", table), ("i64", str(kinds))]


def report(f: Frame, check: Check, values: Sequence[Value], lanes: str) -> None:
    """Fault for the lowest of the `lanes`, which are the bits of an i64."""
    f.code.call("void", "treadle_report", _common_arguments(f, check, values, lanes))


def resolve(f: Frame, node: Node) -> str:
    """Find the address of an access for each running lane, and give a pointer to the row of them."""
    access, operands = node.attr, AccessOperands.of(node)
    array, size = operands.array, access.count * access.type.size
    rows = [*operands.indices, *array.shape, *array.strides, array.data, operands.offset]
    args = _common_arguments(f, bounds_check(access), rows, f.bits(f.mask))
    f.code.call("void", "treadle_resolve", [*args, ("i64", str(access.ndim)), ("i64", str(size))])
    return f.code.offset(f.code.area("table", _SPARE + size), _ADDRESSES)


def transfer(f: Frame, node: Node, stored: Sequence[str]) -> list[str]:
    """Do all of a vector load or store, whatever its indices. Values are in their form in memory."""
    code, type, count = f.code, node.attr.type, node.attr.count
    resolve(f, node)
    vector, row_bytes = shaped(memory_element(type), f.width), f.width * type.size
    stage = code.area("stage", count * row_bytes)
    rows = [code.offset(stage, k * row_bytes) for k in range(count)]
    for row, value in zip(rows, stored or [ZERO] * count, strict=True):
        code.store(vector, value, row)
    sizes = [("i64", str(number)) for number in (f.width, type.size, count)]
    direction = ("i1", "true" if stored else "false")
    code.call(
        "void", "treadle_transfer", [("i64", f.bits(f.mask)), ("ptr", "%table"), ("ptr", stage), *sizes, direction]
    )
    return [] if stored else [code.load(vector, row) for row in rows]
