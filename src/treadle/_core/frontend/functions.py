"""`wp.Function`: a name and its overloads, for `@wp.func` and for built-ins alike."""

from __future__ import annotations

import functools
import types
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from treadle._core.frontend import registry
from treadle._core.frontend.context import current
from treadle._core.frontend.definition import Definition
from treadle._core.frontend.terms import Term
from treadle._core.types.annotations import type_repr
from treadle._core.types.pickling import Declared
from treadle._core.types.structs import qualified_key


class Constant:
    """The annotation of a built-in's parameter whose value must be known at compile time."""

    kind_name = "a constant"


def describe_pattern(pattern: Any) -> str:
    """What a parameter takes, for a message."""
    if isinstance(pattern, types.UnionType):
        return " or ".join(map(describe_pattern, pattern.__args__))
    is_kind = isinstance(pattern, type) and issubclass(pattern, Term | Constant)
    return pattern.kind_name if is_kind else type_repr(pattern)


class Overload:
    """One definition of a function.

    The Python function of an intrinsic runs while its caller is lowered, on terms. `body`, if set, does the same in
    place of the definition's own code, inside a function of the IR.
    """

    def __init__(
        self, definition: Definition, inline: bool | None = None, is_intrinsic: bool = False, rare: bool = False
    ) -> None:
        self.definition = definition
        self.inline = False if rare else inline
        self.rare = rare  # see `ir.Function`
        self.is_intrinsic = is_intrinsic
        self.callable_from_python = True
        self.body: Callable[..., Any] | None = definition.func if is_intrinsic else None
        self.native: Any = None  # of `@wp.func_native`: its `lower` stands in for the definition's code
        self.derivative: Definition | None = None  # returns the adjoints of the arguments
        self.gradient: Overload | None = None  # `@wp.func_grad`: adds to `wp.adjoint[...]`
        self.replay: Overload | None = None  # `@wp.func_replay`

    def describe(self, name: str) -> str:
        parameters = [f"{parameter}: {describe_pattern(t)}" for parameter, t in self.definition.parameters.items()]
        if self.definition.variadic:
            parameters.insert(len(self.definition.positional), f"*{self.definition.variadic}")
        return f"{name}({', '.join(parameters)})"


class Parameter(NamedTuple):
    label: str
    type: Any


class Signature:
    """The `adj` of a kernel or function. In Warp that is the code generator, and programs read parameters from it."""

    def __init__(self, name: str, parameters: Mapping[str, Any]) -> None:
        self.fun_name = name
        self.arg_types = dict(parameters)
        self.args = [Parameter(*pair) for pair in parameters.items()]


class Function(Declared):
    """A function that kernels, other functions and Python can call. `@wp.func` makes one."""

    def __init__(self, key: str, *overloads: Overload) -> None:
        self.key = key
        self.overloads = list(overloads)
        self.module: Any = None
        self.func = self.__wrapped__ = overloads[-1].definition.func
        self.__name__ = key if self.is_builtin() else self.func.__name__
        self.__qualname__ = key if self.is_builtin() else self.func.__qualname__
        self.__module__, self.__doc__ = self.func.__module__, self.func.__doc__

    def is_builtin(self) -> bool:
        return self.overloads[0].definition.in_library

    @property
    def input_types(self) -> dict[str, Any]:
        """The type of each parameter of the first overload."""
        return dict(self.overloads[0].definition.parameters)

    @property
    def adj(self) -> Signature:
        return Signature(self.__name__, self.input_types)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        context = current(None)
        if context is not None and (not context.runs_python or any(isinstance(arg, Term) for arg in args)):
            return registry.call(self, *args, **kwargs)
        return _python_caller()(self, args, kwargs)

    def __reduce__(self) -> tuple[Any, ...]:
        return (_builtin, (self.key,)) if self.is_builtin() else super().__reduce__()

    def __repr__(self) -> str:
        return f"<Function {self.overloads[0].describe(self.key)}>"


@functools.cache
def _python_caller() -> Callable[..., Any]:
    from treadle._core.frontend.host import call_from_python  # Many programs call functions only from kernels.

    return call_from_python


def _builtin(name: str) -> Function | None:
    import importlib

    importlib.import_module("treadle._core.library")
    return registry.find(name)


_builtin.__module__ = "treadle.frontend.functions"  # for pickles; see `stored_names.py`


def declare_function(
    func: Any, *, name: str | None = None, inline: bool | None = None, scope: Mapping[str, Any] | None = None
) -> Function:
    """The function that `func` declares. It keeps the other overloads of one of the same name in `scope`."""
    overload, key = Overload(Definition(func), inline), name or qualified_key(func)
    earlier, kept = (scope or {}).get(func.__name__), []
    if isinstance(earlier, Function) and earlier.key == key and not earlier.is_builtin():
        patterns = list(overload.definition.parameters.values())
        kept = [other for other in earlier.overloads if list(other.definition.parameters.values()) != patterns]
    return Function(key, *kept, overload)


class method:
    """A callable that `Term.attribute` can give. `function` gets the arguments as an intrinsic would."""

    _described_ = "a function"

    def __repr__(self) -> str:
        return self._described_

    def __init__(self, function: Callable[..., Any]) -> None:
        self.function = function
