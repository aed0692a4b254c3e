"""What an expression stands for while it is lowered.

Whatever is known at compile time is the Python object itself: a literal (`int`, `float`, `bool`), a string, a type, a
function, a module, None. A tuple or a slice is a Python tuple or slice of such things or of terms. Everything that
exists at run time is a `Term`: a type and a group of IR values. Terms are immutable.

Python's operators work on terms and mean what they mean in a kernel, so an intrinsic reads like kernel code.
"""

from __future__ import annotations

import copy
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any, NamedTuple, Self

from treadle._core import ir
from treadle._core.errors import WarpCodegenAttributeError, WarpCodegenError, WarpCodegenTypeError
from treadle._core.frontend import registry
from treadle._core.frontend.context import builder
from treadle._core.types import scalars
from treadle._core.types.annotations import type_repr

IR_TYPES: dict[Any, ir.ScalarType] = {t: ir.scalar_type(t.__name__) for t in scalars.SCALAR_TYPES}
USER_TYPES: dict[ir.ScalarType, Any] = {low: high for high, low in IR_TYPES.items()} | {ir.PTR: scalars.uint64}


class Runs(NamedTuple):
    steppers: tuple[str, ...]  # The built-ins that assign the next item to their second argument, if there is one.
    is_open: Callable[[Any], Any]  # Whether there is another run. It may be empty.
    advance: Callable[[Any], Any]  # The table of that run, its start and stop, and the term after it.
    item: Callable[[Any, Any], Any]  # From the table and a position.


class Term:
    """A run-time value. A new kind of value is a subclass; it overrides whichever of these methods apply to it."""

    __slots__ = ("parts", "type")

    kind_name = "a value"  # in messages about a built-in whose parameter is annotated with this class
    # Writes to its items go to memory, and leave the term as it is.
    is_reference = False
    # Its parts cannot be chosen at run time. Where paths join with different terms of such a kind, the frontend
    # calls `allocate` ahead of the branch or loop, and `copy_from` on each path.
    stays_in_place = False
    # A call that is given one goes to its `intercept_call` first.
    intercepts_calls = False

    def __init__(self, type: Any, parts: Sequence[ir.Value]) -> None:
        self.type = type
        self.parts = tuple(parts)

    @property
    def signature(self) -> Hashable:
        """All that is known at compile time. Terms with equal signatures differ in their parts alone."""
        return self.type

    @property
    def storages(self) -> tuple[str, ...]:
        """The hidden variables of the local arrays that it sees; see `local_storage.py`."""
        return ()

    def renamed(self, rename: Callable[[str], str]) -> Self:
        """This value with other names for its `storages`."""
        return self

    def in_common(self, terms: Sequence[Any]) -> list[Any] | None:
        """Values of different signatures, this among them, in forms that share one; None if there are none."""
        return None

    def with_parts(self, parts: Sequence[ir.Value]) -> Self:
        twin = copy.copy(self)
        twin.parts = tuple(parts)
        return twin

    def named(self, name: str) -> Self:
        """This value as it is bound to a parameter or variable, for kinds that mention their name in faults."""
        return self

    def copied(self) -> Term:
        """What `y` is after `y = x`."""
        return self

    def converted(self, type: Any) -> Term | None:
        """This value as a `type` that `matches` does not take it for, if the kind knows better."""
        return None

    def attribute(self, name: str) -> Any:
        """`x.name`. A method is an `Intrinsic` closure: see `frontend.method`."""
        raise WarpCodegenAttributeError(f"a value of type {type_repr(self.type)} has no attribute '{name}'")

    def with_attribute(self, name: str, value: Any) -> Term:
        """What `x` is after `x.name = value`."""
        raise WarpCodegenAttributeError(f"cannot assign to '{name}' of a value of type {type_repr(self.type)}")

    def item(self, indices: tuple[Any, ...]) -> Any:
        """`x[indices]`. It may give a `Place`, which then takes the reads, writes and updates of this item."""
        raise WarpCodegenTypeError(f"a value of type {type_repr(self.type)} cannot be indexed")

    def with_item(self, indices: tuple[Any, ...], value: Any) -> Term:
        """What `x` is after `x[indices] = value`: itself, if `is_reference`."""
        raise WarpCodegenTypeError(f"cannot assign to an item of a value of type {type_repr(self.type)}")

    def operate(self, name: str, operands: tuple[Any, ...]) -> Any:
        """An operator, by its built-in's name ("add", "neg", "lt"), on operands among which this is one.

        NotImplemented leaves it to the other operand and then to that built-in.
        """
        return NotImplemented

    def operate_in_place(self, name: str, value: Any) -> Any:
        """What `x` is after `x += value` and the like. NotImplemented means `x = x + value`."""
        return NotImplemented

    def intercept_call(self, callee: Any, args: Sequence[Any], keywords: dict[str, Any]) -> Any:
        """A call of a function or type with this among its arguments. NotImplemented makes the usual call."""
        return NotImplemented

    def truth(self) -> ir.Value:
        raise WarpCodegenTypeError(f"a value of type {type_repr(self.type)} is neither true nor false")

    def length(self) -> Any:
        """`len(x)`."""
        raise WarpCodegenTypeError(f"a value of type {type_repr(self.type)} has no length")

    def unpack(self) -> Sequence[Any]:
        """The values of `a, b = x` and `f(*x)`."""
        raise WarpCodegenTypeError(f"a value of type {type_repr(self.type)} cannot be unpacked")

    def advance(self) -> tuple[ScalarTerm, Any, Term]:
        """One step of `for item in x`: whether there is an item, the item, and `x` for the next step."""
        raise WarpCodegenTypeError(f"cannot loop over a value of type {type_repr(self.type)}")

    def runs(self) -> Runs | None:
        """A quicker way to the items of `advance`, if they lie in runs."""
        return None

    def printed(self) -> tuple[str, Sequence[ir.Value]]:
        """A %-format and its arguments. A kind that prints in several steps emits them, and gives the last."""
        raise WarpCodegenTypeError(f"a value of type {type_repr(self.type)} cannot be printed")

    def as_offset(self, held: Iterable[Any]) -> Term | None:
        """For a view of one of the values `held`: a form that joins can choose, and whose `placed` is a view again."""
        return None

    def placed(self) -> Term:
        return self

    def allocate(self) -> Self:
        """Fresh storage for a value like this one; see `stays_in_place`."""
        raise NotImplementedError

    def copy_from(self, source: Any) -> None:
        """Fill what `allocate` gave from a term of an equal `type`, or with zeros if `source` is None."""
        raise NotImplementedError

    def __bool__(self) -> bool:
        raise WarpCodegenError("this value is not known until the kernel runs")

    def __len__(self) -> int:
        length = self.length()
        if not isinstance(length, int):
            raise WarpCodegenError("this length is not known until the kernel runs")
        return length

    def __iter__(self) -> Any:
        return iter(self.unpack())

    def __getitem__(self, key: Any) -> Any:
        found = self.item(key if isinstance(key, tuple) else (key,))
        return found.read() if isinstance(found, Place) else found

    def __repr__(self) -> str:
        return f"<{type_repr(self.type)} value>"

    def __hash__(self) -> int:
        return id(self)

    # Declared for type checkers; `_define_operators` fills them in.
    __add__: Callable[..., Any]
    __radd__: Callable[..., Any]
    __sub__: Callable[..., Any]
    __rsub__: Callable[..., Any]
    __mul__: Callable[..., Any]
    __rmul__: Callable[..., Any]
    __truediv__: Callable[..., Any]
    __rtruediv__: Callable[..., Any]
    __floordiv__: Callable[..., Any]
    __mod__: Callable[..., Any]
    __and__: Callable[..., Any]
    __or__: Callable[..., Any]
    __xor__: Callable[..., Any]
    __lshift__: Callable[..., Any]
    __rshift__: Callable[..., Any]
    __lt__: Callable[..., Any]
    __le__: Callable[..., Any]
    __gt__: Callable[..., Any]
    __ge__: Callable[..., Any]
    __neg__: Callable[..., Any]
    __invert__: Callable[..., Any]


class Place:
    """Something that can be assigned to. An intrinsic gets one for each `wp.ref` parameter."""

    is_assignable = True

    def read(self) -> Any:
        raise NotImplementedError

    def write(self, value: Any) -> None:
        raise NotImplementedError

    def write_changes(self, old: Any, new: Any) -> None:
        """Write `new`, where `old` was read from here."""
        self.write(new)

    def update(self, operator: str, value: Any) -> bool:
        """Do `place += value` and the like in a way of its own, or say False to have it read and written."""
        return False

    def recipe(self) -> tuple[Any, ...] | None:
        """Its class and the arguments that make it, if the first of them is another place; see `references.py`."""
        return None

    def attribute(self, name: str) -> Place | None:
        """The place of a member, where that can be reached without reading the whole."""
        return None

    def item(self, indices: tuple[Any, ...]) -> Place | None:
        return None


class ScalarTerm(Term):
    """A number or truth value. `origin` marks one that only literals have gone into, so that its type is still open."""

    __slots__ = ("origin", "value")
    kind_name = "a number"

    def __init__(self, value: ir.Value, origin: Hashable = None) -> None:
        self.type = USER_TYPES[value.type]
        self.parts = (value,)
        self.value = value
        self.origin = origin

    def with_parts(self, parts: Sequence[ir.Value]) -> Any:
        return ScalarTerm(parts[0])

    def attribute(self, name: str) -> Any:
        return self.type if name == "dtype" else super().attribute(name)

    def truth(self) -> ir.Value:
        return builder().cast(self.value, ir.BOOL)

    def cast(self, type: Any) -> ScalarTerm:
        return ScalarTerm(builder().cast(self.value, IR_TYPES[type]))

    def printed(self) -> tuple[str, Sequence[ir.Value]]:
        return "%g" if self.value.type.is_float else "%d", self.parts

    def __bool__(self) -> bool:
        return super().__bool__() if self.value.const is None else bool(self.value.const)


def _operator(name: str, reflected: bool = False) -> Callable[..., Any]:
    if reflected:
        return lambda self, other: registry.operate(name, other, self)
    return lambda *operands: registry.operate(name, *operands)


def _define_operators() -> None:
    renamed = {"truediv": "div", "and": "bit_and", "or": "bit_or", "xor": "bit_xor"}
    for method in ("add", "sub", "mul", "matmul", "floordiv", "mod", "pow", "lshift", "rshift", *renamed):
        setattr(Term, f"__{method}__", _operator(renamed.get(method, method)))
        setattr(Term, f"__r{method}__", _operator(renamed.get(method, method), reflected=True))
    for method in ("neg", "pos", "invert", "eq", "ne", "lt", "le", "gt", "ge"):
        setattr(Term, f"__{method}__", _operator(method))


_define_operators()
