"""Loads and stores: scalar, wide with shuffles, or lane by lane."""

from __future__ import annotations

import functools

from treadle._core.cpu.cost import window_registers
from treadle._core.cpu.emit import packing, scattered, support
from treadle._core.cpu.emit.addresses import Addressing
from treadle._core.cpu.emit.compaction import can_compress, compressed_store
from treadle._core.cpu.emit.frame import Frame
from treadle._core.cpu.emit.spelling import memory_element, shaped
from treadle._core.cpu.emit.wide import WideAccess, clamped_load, with_wide_path
from treadle._core.cpu.emit.windows import through_window
from treadle._core.ir import I64, Node


def emit_load(f: Frame, node: Node) -> None:
    addressing, access = Addressing(f, node), node.attr
    element = memory_element(access.type)
    if not node.results:
        if addressing.valid() != "true":
            f.code.unless(addressing.valid(), lambda: support.resolve(f, node))
    elif addressing.is_uniform:
        pointer = addressing.scalar()
        loaded = [f.code.load(element, f.code.offset(pointer, k * access.type.size)) for k in range(access.count)]
        f.bind(node.results, [f.scalar.from_memory(access.type, value) for value in loaded])
        if f.width == 1:
            packing.offer_load(f, node, pointer)
        else:
            f.note(f"read {access.name}: one load for all lanes")
    else:
        types = [shaped(element, f.width)] * access.count

        def slow() -> list[str]:
            return support.transfer(f, node, ())

        def gather() -> list[str]:
            return f.code.choose(addressing.valid(), types, lambda: scattered.gather(addressing), slow, likely=True)

        assert f.uniformity is not None
        registers = window_registers(node, f.uniformity, f.module.target) if f.width == f.module.target.lanes else 0
        apart = functools.partial(through_window, addressing, registers, gather) if registers else gather

        if (
            addressing.is_proven
            and addressing.pitch() == access.count
            and (f.mask is None or addressing.proof.in_all_lanes)
        ):
            packing.offer_load(f, node, addressing.evenly_spaced()[1])
        if clamped := clamped_load(addressing):
            loaded, wide = f.code.choose(addressing.valid(), types, clamped, slow, likely=True), "always"
        else:
            loaded, wide = with_wide_path(addressing, types, WideAccess.load, apart, slow)
        f.bind(node.results, [f.wide.from_memory(access.type, value) for value in loaded])
        how = _DESCRIPTIONS[wide].format("load", "gather")
        f.note(f"read {access.name}: {'a permutation of nearby elements' if registers else how}")


_DESCRIPTIONS = {
    "always": "vector {0}",
    "sometimes": "vector {0} where the indices turn out to be evenly spaced, else {1}",
    "never": "{1}, because the lanes' elements are not known to be neighbours",
}


def _store_in_scalar_code(addressing: Addressing) -> None:
    f, type, values = addressing.f, addressing.access.type, addressing.operands.values
    pointer, start = addressing.scalar(), 0
    while start < len(values):
        parts = (values[start : start + length] for length in (4, 3, 2))
        first = values[start : start + 1], [f.scalar.to_memory(type, f.get(values[start]))]
        part, (content,) = next(((part, whole) for part in parts if (whole := packing.packed(f, part))), first)
        f.code.store(shaped(memory_element(type), len(part)), content, f.code.offset(pointer, start * type.size))
        start += len(part)


def emit_store(f: Frame, node: Node) -> None:
    addressing, access = Addressing(f, node), node.attr
    code, type, values = f.code, access.type, addressing.operands.values

    if f.width == 1:
        return _store_in_scalar_code(addressing)
    if addressing.is_uniform:
        if f.uniform(*values):
            scalars = [f.get(value) for value in values]
        else:  # as if the lanes had stored in order
            last = f.scalar.op("sub", I64, "63", f.scalar.op("clz", I64, f.bits(f.mask)))
            vector = shaped(memory_element(type), f.width)
            stored = [f.wide.to_memory(type, f.vector(value)) for value in values]
            scalars = [
                f.scalar.from_memory(type, code.pure(f"extractelement {vector} {v}, i64 {last}")) for v in stored
            ]
        pointer = addressing.scalar()
        for k, scalar in enumerate(scalars):
            code.store(memory_element(type), f.scalar.to_memory(type, scalar), code.offset(pointer, k * type.size))
        f.note(f"write {access.name}: one store for all lanes")
        return

    def scatter() -> None:
        scattered.each_element(addressing, lambda pointer, spelled, element: code.store(spelled, element, pointer))

    if can_compress(addressing):
        compressed_store(addressing, scatter)
        f.note(f"write {access.name}: vector store where the slots turn out to be consecutive, else scatter")
        return
    stored = [f.wide.to_memory(type, f.vector(value)) for value in values]
    wide = with_wide_path(
        addressing, (), lambda w: w.store(stored, values), scatter, lambda: support.transfer(f, node, stored)
    )[1]
    f.note(f"write {access.name}: {_DESCRIPTIONS[wide].format('store', 'scatter')}")
