"""The built-ins by name. The library above fills this in, one file at a time as names are asked for."""

from __future__ import annotations

import importlib
import sys
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from treadle._core.frontend.functions import Function, Overload

_functions: dict[str, Function] = {}
_homes: dict[str, set[str]] = {}  # the modules that have added to each

# Set by the library.
modules_defining: Callable[[str], Iterable[str]] = lambda name: ()  # noqa: E731
# Set by the modules of these functions, which import the terms and functions that call them.
operate: Callable[..., Any]
call: Callable[..., Any]


def add(name: str, overload: Overload) -> Function:
    from treadle._core.frontend.functions import Function

    if name.startswith("_"):
        return Function(name, overload)
    _homes.setdefault(name, set()).add(overload.definition.func.__module__)
    function = _functions.get(name) or _functions.setdefault(name, Function(name, overload))
    if overload is not function.overloads[0]:
        function.overloads.append(overload)
    return function


def _overload_count(name: str) -> int:
    return len(_functions[name].overloads) if name in _functions else 0


def load_more(name: str) -> bool:
    """Load one more of the files that define `name`, if any is left."""
    for module in modules_defining(name):
        before = _overload_count(name), module in sys.modules
        importlib.import_module(module)  # It waits if another thread is in the middle of that file.
        if before != (_overload_count(name), True):
            return True
    return False


def find(name: str) -> Function | None:
    while name not in _functions and load_more(name):
        pass
    for module in tuple(_homes.get(name, ())):
        if module in sys.modules:
            importlib.import_module(module)  # Another thread may be in the middle of it.
    return _functions.get(name)
