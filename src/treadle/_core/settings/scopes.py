"""The values of the options. Kernel beats module beats global."""

from __future__ import annotations

import itertools
import sys
from collections.abc import Iterator, Mapping, MutableMapping
from typing import Any

from treadle._core.settings.option import Status
from treadle._core.settings.registry import OPTIONS, check_options, find_option, options_at

global_values: dict[str, Any] = {option.name: option.default for option in options_at("global")}
mirrors: list[dict[str, Any]] = []  # Are kept equal to `global_values`.
read_for_good: set[str] = set()  # Global options whose value has been used and will not be looked at again.

# Takes a new value whenever a kernel may need rebuilding. A launch compares it and looks no further.
version = 0
_versions = itertools.count(1)


def note_change() -> None:
    global version
    version = next(_versions)


def set_global(name: str, value: Any) -> None:
    option = find_option(name, "global", AttributeError)
    option.check(value, "global")
    if option.status is Status.REFUSED and value not in (None, option.default):
        raise NotImplementedError(f"Treadle does not support the option {name}={value!r}")
    for values in (global_values, *mirrors):
        values[name] = value
    note_change()


def read_once(name: str) -> Any:
    """The value of a global option that is used only this once, so that a later change warns."""
    read_for_good.add(name)
    return global_values[name]


class ScopeOptions(MutableMapping[str, Any]):
    """The options of one module or kernel. Values assigned here directly are checked when a kernel is built."""

    def __init__(self, scope: str, values: Mapping[str, Any] | None = None) -> None:
        self.scope = scope
        self.overrides: dict[str, Any] = dict(values or {})

    def __getitem__(self, name: str) -> Any:
        if self.overrides.get(name) is not None or self.scope != "module":
            return self.overrides[name]
        option = find_option(name, self.scope, KeyError)
        if "global" in option.scopes:
            return global_values[name] if option.shows_global else None
        return option.default

    def __setitem__(self, name: str, value: Any) -> None:
        find_option(name, self.scope)
        self.overrides[name] = value
        note_change()

    def __delitem__(self, name: str) -> None:
        del self.overrides[name]
        note_change()

    def __iter__(self) -> Iterator[str]:
        # A module lists every option; a kernel, only what its decorator was given.
        return iter([option.name for option in options_at("module")] if self.scope == "module" else self.overrides)

    def __len__(self) -> int:
        return sum(1 for _ in self)

    # Programs treat it as the dict that it is in Warp.

    def copy(self) -> dict[str, Any]:
        return dict(self)

    def __or__(self, other: Mapping[str, Any]) -> dict[str, Any]:
        return {**self, **other}

    def __ror__(self, other: Mapping[str, Any]) -> dict[str, Any]:
        return {**other, **self}

    def __ior__(self, other: Mapping[str, Any]) -> ScopeOptions:
        self.update(other)
        return self

    def __repr__(self) -> str:
        return repr(dict(self))


def look_up(name: str, *scopes: ScopeOptions) -> tuple[Any, str]:
    """An option's value and where that comes from. `scopes` are given from the widest to the narrowest."""
    for scope in reversed(scopes):
        if scope.overrides.get(name) is not None:
            return scope.overrides[name], scope.scope
    if name == "grid_stride":
        return look_up("default_grid_stride", *scopes)
    default = OPTIONS[name].default
    value = global_values.get(name, default)
    return value, "default" if value == default else "global"


def resolve(target: str, *scopes: ScopeOptions) -> dict[str, Any]:
    """The options that the compiler for "cpu" or "cuda" gets, under a module's and a kernel's options."""
    for scope in scopes:
        check_options(scope.overrides, scope.scope)
    values = {name: look_up(name, *scopes)[0] for name, option in OPTIONS.items() if target in option.targets}
    if values["check_bounds"] is None:
        values["check_bounds"] = target == "cpu" or values["mode"] == "debug"
    if values["check_pivots"] is None:
        values["check_pivots"] = sys.modules.get("warp") is not sys.modules["treadle"]
    if values["extra_build_options"] is not None:
        values["extra_build_options"] = values["extra_build_options"].for_target(target)
    return values
