"""Keeps alive the arrays and textures that the elements of an array of structs point to.

Work that may store a pointer makes its destination hold every candidate. When a destination holds twice as many as it
did, its memory is searched as a conservative garbage collector would, and those that nothing points to are let go.
"""

import functools
import gc
import weakref
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from treadle._core.errors import ArgumentValueError
from treadle._core.runtime.devices import memory, recordings
from treadle._core.runtime.devices.cpu_device import CPU
from treadle._core.runtime.devices.device import Span
from treadle._core.types import layout
from treadle._core.types.annotations import ArrayBase, ArrayLikeType, IndexedArrayType, OpaqueValue, type_repr
from treadle._core.types.structs import StructInstance

# By descriptor: an array and its gradient, or a texture and None. Views share the table of their memory.
Table = dict[bytes, tuple[Any, Any]]

_SLACK = 4

_found_before: weakref.WeakValueDictionary[bytes, Any] = weakref.WeakValueDictionary()  # by `of_records`


class OwnTable(Table):
    """The table of an allocation of ours, all of which can be searched."""

    def __init__(self, entries: Table, whole: Span) -> None:
        super().__init__(entries)
        self._whole = whole
        self.limit = 2 * len(entries) + _SLACK

    def prune(self) -> None:
        whole, candidates = self._whole, list(self.items())
        low, high = memory.byte_range(whole.shape, whole.strides, whole.element_size)
        words = np.empty((high - low) // 8, np.uint64)
        run = Span(whole.device, whole.ptr + low, (len(words),), (8,), 8, whole.owner)
        whole.device.synchronize()
        whole.device.copy(run._replace(device=CPU, ptr=memory.address_of(words), owner=words), run)
        words.sort()
        for descriptor, entry in candidates:
            if not any(_within(words, bounds) for bounds in _ranges(entry)):
                self.pop(descriptor, None)
        self.limit = 2 * len(self) + _SLACK


def _within(words: np.ndarray, bounds: tuple[int, int]) -> range:
    """Positions in the sorted `words`."""
    return range(*words.searchsorted(np.array(bounds, np.uint64)))


def _ranges(entry: tuple[Any, Any]) -> Iterator[tuple[int, int]]:
    """The numbers that point into it."""
    held, gradient = entry
    if isinstance(held, OpaqueValue):
        yield held._handle, held._handle + 1
        return
    for part in (held, gradient, *getattr(held, "indices", ())):
        if part is not None and (part := getattr(part, "data", part)).size:
            low, high = memory.byte_range(part.shape, part.strides, part._element_size)
            yield part._ptr + low, part._ptr + high


@functools.cache
def depth(t: Any) -> int:
    """How many pointers can be followed from a value of this type. A texture's id counts as one."""
    if isinstance(t, ArrayLikeType):
        return 1 + depth(t.dtype)
    if isinstance(t, layout.Record):
        return 1 if t.is_opaque else max(map(depth, t.fields.values()), default=0)
    return 0


def held_by(values: Iterable[Any]) -> Table:
    """The arrays and textures among these values, and in their fields."""
    table: Table = {}
    for value in values:
        if isinstance(value, ArrayBase | OpaqueValue):
            table[value.descriptor] = value, getattr(value, "grad", None)
        elif isinstance(value, StructInstance):
            table |= held_by(getattr(value, name) for name in value._struct_.fields)
    return table


def _nested(tables: Iterable[Table]) -> list[Table]:
    """The tables of the arrays of structs that these hold, at any depth."""
    found: dict[int, Table] = {}
    pending = list(tables)
    while pending:
        for held, _ in list(pending.pop().values()):
            if isinstance(held, ArrayBase) and depth(held.array_type) > 1:
                table = held._referenced  # type: ignore[attr-defined]
                pending += [] if id(table) in found else [table]
                found[id(table)] = table
    return list(found.values())


class Link(NamedTuple):
    """Work that may have put into the memory of `dest` the pointers that `source` holds."""

    dest: Table
    source: Table
    is_deep: bool = False  # A kernel can follow pointers, on both sides.

    def apply(self) -> list[Table]:
        """Gives the tables that have grown."""
        entries, grown = self.source.copy(), []
        for table in _nested([self.source]) if self.is_deep else ():
            entries |= table
        for table in [self.dest, *(_nested([self.dest]) if self.is_deep else ())]:
            fresh = {key: entry for key, entry in entries.items() if key not in table}
            table |= fresh
            grown += [table] if fresh else []
        return grown


def settle(links: Sequence[Link]) -> None:
    """Call it once the device has taken their work. A graph's loops may have run that in any order."""
    grown: list[Table] = []
    while more := [table for link in links for table in link.apply()]:
        grown += more
    for recording in recordings.of_this_thread() if recordings.active else ():
        recording.links += links
    for table in grown:
        if isinstance(table, OwnTable) and len(table) > table.limit and not recordings.active:
            table.prune()


def note_copy(dest: Any, src: Any) -> None:
    if src._referenced or (recordings.active and depth(src.array_type) > 1):
        settle([Link(dest._referenced, src._referenced)])


def note_fill(dest: Any, value: Any) -> None:
    if isinstance(value, StructInstance | OpaqueValue):
        settle([Link(dest._referenced, held_by([value]))])


def pointer_holders(parameters: Mapping[str, Any], written: Collection[str], prefix: str = "") -> list[str]:
    """The paths of the array arguments through which a kernel may store a pointer."""
    paths = []
    for name, t in parameters.items():
        if isinstance(t, layout.Record):
            paths += pointer_holders(t.fields, written, f"{prefix}{name}.")
        elif depth(t) > (1 if prefix + name in written else 2):
            paths.append(prefix + name)
    return paths


def note_launch(holders: Iterable[Any], args: Sequence[Any]) -> None:
    given = held_by(args)
    settle([Link(held._referenced, given, is_deep=True) for held in holders])


def of_records(records: np.ndarray, t: Any) -> Table:
    """What NumPy records of the struct type `t` point to. They keep nothing alive themselves, so it may be gone."""
    pointers = np.unique(np.concatenate([part.ravel() for part in _pointers(records, t)]))
    table: Table = {}
    is_known = pointers == 0
    for candidates in (_found_before.valuerefs, gc.get_objects):  # Searching all objects takes milliseconds.
        found = (each() if type(each) is weakref.KeyedRef else each for each in candidates())
        arrays = (each for each in found if issubclass(type(each), ArrayBase) and "size" in vars(each))
        for descriptor, entry in held_by(arrays).items():
            for bounds in _ranges(entry):
                if inside := _within(pointers, bounds):
                    table[descriptor], is_known[inside.start : inside.stop] = entry, True
                    _found_before[descriptor] = entry[0]
        if is_known.all():
            return table
    raise ArgumentValueError(
        f"these NumPy records of {type_repr(t)} point to an array that no longer exists. Records do not keep arrays "
        "alive; make the array from struct instances, or with wp.clone()"
    )


def _pointers(records: np.ndarray, t: Any) -> Iterator[np.ndarray]:
    if isinstance(t, IndexedArrayType):
        yield records["indices"]
        records = records["data"]
    if isinstance(t, ArrayLikeType):
        yield from (records[name][records["shape"][..., 0] > 0] for name in ("data", "grad"))
    elif isinstance(t, layout.Record):
        for name, field in t.fields.items():
            yield from _pointers(records[name], field)
