"""What a lowering reads from Python: globals, closure values, attributes, and the headers of snippets.

Code is right for as long as each of those reads would give the same again, so they serve as its guards, as in
`torch.compile`. Lowering sees a snapshot of each value, and so can be repeated later with the same result.
"""

import enum
import operator
import os
import time
from collections.abc import Callable, Collection, Hashable
from typing import Any, NamedTuple, Self

import numpy as np

from treadle._core.frontend.context import current
from treadle._core.settings import scopes
from treadle._core.types.annotations import StructValue
from treadle._core.types.composites import Composite
from treadle._core.types.scalars import ScalarValue
from treadle._core.types.structs import StructInstance, owned_copy

PLAIN = (type(None), bool, int, float, complex, str, bytes, range, type(...))
_COPIED = (*PLAIN, tuple, list)  # The read that gave such an owner covers all of it.
_COARSEST_FILE_CLOCK = 2_000_000_000  # nanoseconds


class Read(NamedTuple):
    how: str  # a key of `WAYS`
    owner: Any
    key: Any
    found: Any
    value: Any  # a snapshot of `found`

    @property
    def label(self) -> Hashable:
        """The same in another lowering, where the owner may be another object."""
        return self.how, repr(self.key)


class Comparison(NamedTuple):
    """The owner of a comparison, which may run the user's code."""

    left: Any
    right: Any


_settled_files: dict[str, tuple[tuple[int, ...], bytes]] = {}


def _file_contents(_: Any, path: str) -> bytes | None:
    """A file's time stands for its contents only once it is so old that another edit would change it."""
    try:
        status = os.stat(path)
        stamp, known = (status.st_ino, status.st_size, status.st_ctime_ns, status.st_mtime_ns), _settled_files.get(path)
        if known is not None and known[0] == stamp:
            return known[1]
        is_settled = time.time_ns() - max(stamp[2:]) > _COARSEST_FILE_CLOCK
        with open(path, "rb") as file:
            contents = file.read()
    except OSError:
        return None
    if is_settled:
        _settled_files[path] = stamp, contents
    return contents


# From the owner and the key of a read to its value.
WAYS: dict[str, Callable[[Any, Any], Any]] = {
    "name": lambda definition, name: definition.look_up(name),
    "operator": lambda definition, name: definition.own_operator(name),
    "default": lambda definition, name: definition.defaults[name],
    "body": lambda definition, _: tuple(definition.statics.values.items()),
    "static": lambda definition, expression: definition.statics.result(expression),
    "derivatives": lambda overload, _: (overload.gradient, overload.replay),
    "attribute": getattr,
    "item": operator.getitem,
    "truth": lambda owner, _: bool(owner),
    "comparison": lambda operands, name: bool(getattr(operator, name)(*operands)),
    "file": _file_contents,
}


def snapshot(value: Any) -> Any:
    """A value that later changes to `value` do not reach. It is `value` itself if that cannot change."""
    if isinstance(value, Composite):
        return type(value)._wrap(value._data)
    if isinstance(value, StructInstance):
        return owned_copy(value)
    if isinstance(value, list):
        return list(map(snapshot, value))
    if isinstance(value, tuple):
        members = tuple(map(snapshot, value))
        return value if all(map(operator.is_, members, value)) else tuple.__new__(type(value), members)
    return value


def is_namespace(value: Any) -> bool:
    """Whether this is an object of the user's, of which kernel code can only read attributes and items."""
    is_foreign = type(value).__module__.partition(".")[0] not in ("builtins", "treadle", "typing", "types")
    return (is_foreign or type(value).__name__ == "SimpleNamespace") and not (
        callable(value) or isinstance(value, enum.Enum | np.dtype | int | float | str | StructValue)
    )


def is_same(old: Any, new: Any, moved: dict[int, Any] | None = None) -> bool:
    """Whether a value means to a kernel what a snapshot did. With `moved`, a namespace may take another's place."""
    kind = type(old)
    if isinstance(old, list | tuple):
        is_alike = isinstance(new, list) if kind is list else type(new) is kind
        return is_alike and len(old) == len(new) and all(is_same(x, y, moved) for x, y in zip(old, new, strict=True))
    if kind is not type(new):
        return False
    if kind in PLAIN:
        return old is new or (repr(old) == repr(new) if kind is float else old == new)  # -0.0 and NaN
    if isinstance(old, Composite):
        return bytes(old._buffer) == bytes(new._buffer)
    if isinstance(old, StructInstance):
        return all(is_same(getattr(old, name), getattr(new, name)) for name in old._struct_.fields)
    if isinstance(old, ScalarValue):
        return is_same(old.value, new.value)
    if isinstance(old, np.generic):
        return old.tobytes() == new.tobytes()
    if moved is not None and is_namespace(old):
        return moved.setdefault(id(old), new) is new
    return old is new


class Reads:
    """Those of one kernel, in the order in which they were first made."""

    def __init__(self) -> None:
        self.made: list[Read] = []
        self.is_complete = True  # False if lowering has also looked at an object in some way that is not listed
        self.is_guarding = False  # a launch checks those that have been made so far
        self.is_frozen = False  # changes no longer count
        self.varying: set[int] = set()  # the positions of those whose numbers the code takes at run time
        self.postponed: list[Callable[[], Any]] = []  # lowerings that wait until a gradient needs them
        self._positions: dict[Hashable, int] = {}

    @classmethod
    def frozen(cls, made: list[Read]) -> Self:
        """For a lowering that is to see the values of earlier reads."""
        reads = cls()
        reads.made, reads._positions, reads.is_frozen = list(made), _positions_of(made), True
        return reads

    def make(self, how: str, owner: Any, key: Any) -> int:
        """The position of a read, which is made now unless it has been before."""
        position = self._positions.get(identity := (how, id(owner), repr(key)))
        if position is None:
            found = WAYS[how](owner, key)
            position = self._positions[identity] = len(self.made)
            self.made.append(Read(how, owner, key, found, snapshot(found)))
            if self.is_guarding:
                scopes.note_change()
        elif self.is_guarding:
            self.varying.discard(position)  # A postponed lowering takes it for a constant.
        return position

    def again(self) -> tuple[list[Read], list[int]]:
        """The reads as they would be now, and the positions of those that have changed."""
        if self.is_frozen:
            return self.made, []
        moved: dict[int, Any] = {}
        present, changed = [], []
        for position, old in enumerate(self.made):
            how, owner, key, _, value = old
            owner = moved.get(id(owner), owner)
            try:
                found = WAYS[how](owner, key)
            except Exception as error:  # Lowering will report it, if it still gets that far.
                found = error
            if found is value and owner is old.owner and (type(found) in PLAIN or callable(found)):
                present.append(old)
                continue
            if not is_same(value, found, moved if self.is_complete else None):
                changed.append(position)
                value = snapshot(found)
            elif moved and type(found) not in PLAIN:
                value = snapshot(found)
            present.append(Read(how, owner, key, found, value))
        return present, changed

    def replace(self, present: list[Read], /) -> None:
        """Go on with what `again` gave."""
        if any(old.owner is not new.owner for old, new in zip(self.made, present, strict=True)):
            self._positions = _positions_of(present)
        self.made = present

    def have_changed(self, ignored: Collection[type] = ()) -> bool:
        """Values that stay of one of the `ignored` types do not count."""
        present, changed = self.again()
        kinds = [(type(self.made[at].value), type(present[at].value)) for at in changed]
        return any(old is not new or old not in ignored for old, new in kinds)


def _positions_of(made: list[Read]) -> dict[Hashable, int]:
    return {(read.how, id(read.owner), repr(read.key)): at for at, read in enumerate(made)}


def note_unlisted() -> None:
    """Lowering depends on some object in a way that no read describes."""
    context = current()
    if context.is_guarded:
        context.session.reads.is_complete = False


def read(how: str, owner: Any, key: Any = None) -> Any:
    """Look at Python on behalf of the code that is being lowered."""
    context = current()
    if not context.is_guarded or type(owner) in _COPIED:
        return WAYS[how](owner, key)
    reads, parameters = context.session.reads, context.session.parameters
    position = reads.make(how, owner, key)
    return reads.made[position].value if parameters is None else parameters.stand_in(reads, position)
