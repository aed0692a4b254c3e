"""The built-ins by name. The library above fills this in, one file at a time as names are asked for."""

from __future__ import annotations

import importlib
import sys
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from treadle._core.frontend.functions import Function, Overload

_functions: dict[str, Function] = {}

# Set by the library.
modules_defining: Callable[[str], Sequence[str]] = lambda name: ()  # noqa: E731
# Set by the modules of these functions, which import the terms and functions that call them.
operate: Callable[..., Any]
call: Callable[..., Any]


def add(name: str, overload: Overload) -> Function:
    from treadle._core.frontend.functions import Function

    if name.startswith("_"):
        return Function(name, overload)
    function = _functions.get(name) or _functions.setdefault(name, Function(name, overload))
    if overload is not function.overloads[0]:
        function.overloads.append(overload)
    return function


def _finish_loading(name: str) -> None:
    """Wait for the files that another thread is in the middle of importing."""
    for module in modules_defining(name):
        if module in sys.modules:
            importlib.import_module(module)


def _overload_count(name: str) -> int:
    return len(_functions[name].overloads) if name in _functions else 0


def load_more(name: str) -> bool:
    """Load one more of the files that define `name`, if any is left."""
    for module in modules_defining(name):
        before = _overload_count(name), module in sys.modules
        importlib.import_module(module)  # It waits if another thread is in the middle of that file.
        if before != (_overload_count(name), True):
            return True
    _finish_loading(name)
    return False


def find(name: str) -> Function | None:
    while name not in _functions and load_more(name):
        pass
    _finish_loading(name)
    return _functions.get(name)
