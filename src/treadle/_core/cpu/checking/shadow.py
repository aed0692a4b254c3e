"""The shadow memory of the race detector, as Python sees it. `shadow.ll` has its routines."""

from __future__ import annotations

import ctypes
import functools
import os
import string
import threading
import weakref
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from treadle._core.cpu import jit, shared_code
from treadle._core.cpu.shared_code import Cache, SharedCode
from treadle._core.cpu.target import host_target
from treadle._core.ir import I64, Builder, Node, Value

BEGIN_BLOCK, NEXT_EPOCH = "treadle_begin_block", "treadle_next_epoch"
ROUTINES = (BEGIN_BLOCK, NEXT_EPOCH, *(f"treadle_note_{kind}" for kind in ("load", "store", "atomic", "any")))

# An access is one word: who made it, its site, and flags. Who is a thread's number, or its epoch plus its lane.
LANES, SITES, _WHO_BITS = 1 << 12, 1 << 13, 46
_FLAGS = {name: SITES << _WHO_BITS << at for at, name in enumerate(("LOAD", "STORE", "UPDATE", "CHANGED", "RELEASED"))}
_KINDS = {"load": "LOAD", "store": "STORE", "atomic": "UPDATE"}
# What an access tells of itself besides: flags, and the positions of numbers.
_FACTS = {"IS_ACQUIRED": 1, "IS_SHARED": 2, "IS_STRAY": 4}
_FACTS |= {"NDIM": 8, "SCALAR_SHIFT": 16, "CELL_SHIFT": 24, "CELLS": 32}

# Records of words.
_STATE = "BUCKETS USED SPARE PAGES  RECORDS RANGES STARTS  EPOCH BLOCK_START RACES IS_EXHAUSTED".split()
_PAGE = ("PAGE_KEY", "PAGE_CHAIN", "PAGE_NEXT", "PAGE_CELLS")
_CELL = ("LOAD_SLOT", "STORE_SLOT", "UPDATE_SLOT", "OTHER_SLOT")
_SLOTS = ("STATE", "ACCESS", "NUMBER", "FACTS", "CHANGES", "ADDRESS", "INDICES")
_RECORD_WORDS = 8  # of a race: its ordinal, the two accesses, the address and four indices
_AT = {name: at for record in (_STATE, _PAGE, _CELL, _SLOTS) for at, name in enumerate(record)}

_BUCKET_BITS, _PAGE_BITS = 18, 6
_PAGE_BYTES = 8 * (_AT["PAGE_CELLS"] + (len(_CELL) << _PAGE_BITS))
_KEPT_PAGES = (512 << 20) // _PAGE_BYTES  # The first touch of fresh memory takes longer than the checks do.


class Cells(NamedTuple):
    """How an access maps to the shadow."""

    size: int  # the bytes that one stands for; a power of two
    is_whole: bool = False  # All accesses have the same scalars of an element, so one cell stands for those.


class Context(NamedTuple):
    thread: Value  # int64: its number, its lane, or the run of a loop
    indices: Sequence[Value]  # for the report, where the address may not tell the element
    is_released: bool  # It may come before a lock is released,
    is_acquired: bool  # or after one is acquired.
    is_shared: bool
    is_stray: bool  # a load through a pointer that no argument names


def note(
    b: Builder, node: Node, site: int, cells: Cells, context: Context, address: Value, changes: Sequence[Value]
) -> tuple[str, list[Value]]:
    """The routine for an access, and its slots after the state. `changes` has a bool for each scalar that is stored."""
    access, shift, indices = node.attr, cells.size.bit_length() - 1, context.indices
    count = 1 if cells.is_whole else max(access.count * access.type.size // cells.size, 1)
    flags = {"IS_ACQUIRED": context.is_acquired, "IS_SHARED": context.is_shared, "IS_STRAY": context.is_stray}
    numbers = {"NDIM": len(indices), "CELL_SHIFT": shift, "CELLS": count}
    numbers["SCALAR_SHIFT"] = max(access.type.size.bit_length() - 1 - shift, 0)
    facts = sum(_FACTS[name] * x for name, x in flags.items()) + sum(x << _FACTS[name] for name, x in numbers.items())
    mask = b.const(I64, 0)
    for at, is_changed in enumerate(changes):
        mask = b.op("or", mask, b.op("shl", b.cast(is_changed, I64), min(at, 63) if count > 1 else 0))
    tag = site << _WHO_BITS | _FLAGS[_KINDS[node.op]] | _FLAGS["RELEASED"] * context.is_released
    number = b.op("or", b.op("shr", address, shift), shift << 58)  # Cells of different sizes have different pages.
    slots = [b.op("add", context.thread, tag), number, b.const(I64, facts), mask, address]
    routine = "any" if count > 1 or context.is_stray else node.op
    return f"treadle_note_{routine}", [*slots, *(b.cast(index, I64) for index in indices)]


def _source() -> str:
    with open(os.path.join(os.path.dirname(__file__), "shadow.ll"), encoding="utf-8") as file:
        template = string.Template(file.read())
    numbers = _AT | _FLAGS | _FACTS
    numbers |= {
        "UPDATE_OR_CHANGED": _FLAGS["UPDATE"] | _FLAGS["CHANGED"],
        "LOAD_OR_STORE": _FLAGS["LOAD"] | _FLAGS["STORE"],
        "ANY_KIND": _FLAGS["LOAD"] | _FLAGS["STORE"] | _FLAGS["UPDATE"],
        "WHO_OR_RELEASED": (1 << _WHO_BITS) - 1 | _FLAGS["RELEASED"],
        "LANES": LANES,
        "SITE_MASK": SITES - 1,
        "RECORD_WORDS": _RECORD_WORDS,
        "PAGE_BYTES": _PAGE_BYTES,
    }
    for name, bits in (("WHO", _WHO_BITS), ("BUCKET", _BUCKET_BITS), ("PAGE", _PAGE_BITS)):
        numbers |= {f"{name}_BITS": bits, f"{name}_MASK": (1 << bits) - 1}
    return template.substitute(numbers)


_libraries: dict[None, jit.Library] = {}


def library(cache: Cache) -> jit.Library:
    """Kernels hold bare addresses into it, so it is never freed."""
    if not _libraries:
        code = shared_code.fetch(cache, SharedCode("shadow", _source, host_target(), level=2))
        _libraries.setdefault(None, jit.load_object(code))
    return _libraries[None]


class Party(NamedTuple):
    """One of the two accesses of a race."""

    site: int
    block: int | None  # None if threads do not cooperate
    position: int  # of the thread in its block or launch, or of the run in its loop


class Race(NamedTuple):
    earlier: Party
    later: Party
    address: int
    indices: list[int]  # of the later access


class Shadow:
    """It serves one launch at a time."""

    def __init__(self, cache: Cache) -> None:
        self._state, buckets = np.zeros(len(_STATE), np.uint64), np.zeros(1 << _BUCKET_BITS, np.uint64)
        self._records = np.zeros((SITES, _RECORD_WORDS), np.uint64)
        self._state[_AT["BUCKETS"]], self._state[_AT["RECORDS"]] = buckets.ctypes.data, self._records.ctypes.data
        self.address: int = self._state.ctypes.data
        signature = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_int64)
        self._clear = functools.partial(signature(library(cache).address("treadle_clear_shadow")), self.address)
        weakref.finalize(self, lambda clear, *_: clear(0), self._clear, self._state, buckets).atexit = False

    def watch(self, run: Callable[[], None], written: Sequence[range], blocks: int) -> list[Race]:
        """The first race of each site, in the order of meeting. `blocks` is 0 if threads do not cooperate."""
        ranges = (ctypes.c_uint64 * (2 * len(written) + 2))(*(x for each in written for x in (each.start, len(each))))
        state, starts = self._state, (ctypes.c_uint64 * blocks)()
        state[_AT["RANGES"]], state[_AT["STARTS"]] = ctypes.addressof(ranges), ctypes.addressof(starts)
        try:
            run()
            if state[_AT["IS_EXHAUSTED"]]:
                raise MemoryError("there is too little memory to check this launch for races")
            if not state[_AT["RACES"]]:
                return []
            rows = sorted(self._records[self._records[:, 0] > 0].tolist())
            return [_race(row, np.array(starts) if blocks else None) for row in rows]
        finally:
            if state[_AT["RACES"]]:
                self._records[...] = 0
            state[_AT["EPOCH"] :] = 0
            self._clear(_KEPT_PAGES)


def _race(record: list[int], starts: np.ndarray | None) -> Race:
    def party(access: int) -> Party:
        site, who = access >> _WHO_BITS & SITES - 1, access & (1 << _WHO_BITS) - 1
        if starts is None:
            return Party(site, None, who)
        return Party(site, int(np.searchsorted(starts, who, "right")) - 1, who % LANES)

    _, earlier, later, address, *indices = record
    return Race(party(earlier), party(later), address, [ctypes.c_int64(index).value for index in indices])


_of_thread = threading.local()


def of_this_thread(cache: Cache) -> Shadow:
    if not hasattr(_of_thread, "shadow"):
        _of_thread.shadow = Shadow(cache)
    return _of_thread.shadow
