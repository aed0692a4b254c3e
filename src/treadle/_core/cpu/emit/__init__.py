"""Writes a scheduled kernel as LLVM text. Scalar code is the same emitter at width 1."""

from __future__ import annotations

from collections.abc import Sequence

from treadle._core.cpu.binary import ENTRY
from treadle._core.cpu.emit.control import emit_region
from treadle._core.cpu.emit.frame import Frame, Module
from treadle._core.cpu.emit.functions import finish
from treadle._core.cpu.emit.spelling import METADATA
from treadle._core.ir import Function
from treadle._core.ir.building import with_room_for_frames


@with_room_for_frames
def emit_kernel(module: Module, function: Function, offsets: Sequence[int]) -> str:
    """The function's last two parameters are the pool's `begin` and `end`. The others lie at `offsets` in the block."""
    f = Frame(module, function)
    *params, begin, end = function.body.params
    f.bind((begin, end), ("%begin", "%end"))
    module.arguments = dict(zip(params, offsets, strict=True))
    f.read_arguments("%block", params)
    emit_region(f, function.body)
    if module.streams:  # such stores are not ordered with the one that tells the caller that this worker is done
        f.code.do("fence seq_cst")
    finish(f, f"define void @{ENTRY}(ptr %worker, {module.block_type} %block, i64 %begin, i64 %end)", "void", "void")
    tables = [f"{name} = private constant {contents}" for contents, name in module.tables.items()]
    return "\n\n".join([*module.definitions, *tables, *module.declarations.values(), METADATA, ""])
