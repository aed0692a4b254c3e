"""Calls that are given tiles where they take single values, such as `wp.exp(t)`: they are made for each element."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from treadle._core.errors import USER_ERRORS, WarpCodegenError
from treadle._core.frontend.calls import call, call_overload
from treadle._core.frontend.functions import Function, Overload
from treadle._core.frontend.overloads import Choice, Temporary, find_overload, value_of
from treadle._core.frontend.terms import Place
from treadle._core.library.tiles import loops
from treadle._core.library.tiles.annotations import tile
from treadle._core.library.tiles.arguments import NeedsElementError, TileTypeError, TileValueError, broadcast_shape
from treadle._core.library.tiles.elementwise import call_for_element
from treadle._core.library.tiles.term import TileTerm, tabulate
from treadle._core.types.annotations import RefType

# The built-ins outside this package that take any value as a whole.
_FOR_WHOLE_VALUES = frozenset(("address_of", "copy", "extract", "len", "print", "static"))
_ALSO_FOR_WHOLE_TILES = frozenset(("argmax", "argmin", "dot", "max", "min", "transpose"))  # as `tile_max` and so on

Key = int | str
"""The position or the name of an argument."""


def call_with_tiles(callee: Any, args: Sequence[Any], keywords: Mapping[str, Any]) -> Any:
    """`callee` is a function or a type. NotImplemented if it takes the tiles as they are."""
    given: dict[Key, Any] = {**dict(enumerate(args)), **keywords}  # type: ignore[dict-item]
    tiles = [key for key, argument in given.items() if isinstance(value_of(argument), TileTerm)]
    if not isinstance(callee, Function):
        return _for_each_element(callee, given, tiles)
    if callee.is_builtin() and (callee.key.startswith("tile_") or callee.key in _FOR_WHOLE_VALUES):
        return NotImplemented
    found = find_overload(callee, args, keywords)
    overloads = [found.overload] if isinstance(found, Choice) else callee.overloads
    if callee.is_builtin():
        is_for_tiles = any(overload.definition.func.__module__.startswith(__package__) for overload in overloads)
        if is_for_tiles or _chooses_a_tile(callee, found):
            return NotImplemented
        return _for_each_element(callee, given, tiles)
    mapped = [key for key in tiles if not any(_declares_tile(overload, key) for overload in overloads)]
    if not mapped:
        return NotImplemented
    if not isinstance(found, Choice):
        return _for_each_element(callee, given, mapped)
    try:  # A generic function gets whole tiles, unless it turns out to be written for single values.
        return call_overload(found)
    except USER_ERRORS as problem:
        if isinstance(problem, TileTypeError | TileValueError) and not isinstance(problem, NeedsElementError):
            raise  # It does work on tiles, and `a @ b` of their elements would mean something else.
        try:
            return _for_each_element(callee, given, mapped)
        except USER_ERRORS:
            raise problem from None


def _chooses_a_tile(builtin: Function, found: Any) -> bool:
    """With one condition, `wp.where` takes one of two like tiles as a branch does."""
    if builtin.key != "where" or not isinstance(found, Choice):
        return False
    condition, yes, no = (value_of(argument) for _, _, argument in found.bound)
    are_alike = isinstance(yes, TileTerm) and isinstance(no, TileTerm) and yes.type == no.type
    return are_alike and not isinstance(condition, TileTerm)


def _declares_tile(overload: Overload, key: Key) -> bool:
    definition = overload.definition
    name = dict(enumerate(definition.positional)).get(key) if isinstance(key, int) else key
    pattern = definition.parameters.get(name or "")
    pattern = pattern.target if isinstance(pattern, RefType) else pattern
    return pattern is tile or isinstance(pattern, tile)


class _Changeable(Temporary):
    """An argument for a parameter that may be a `wp.ref`."""

    is_assignable = True

    def __init__(self, value: Any, store: Callable[[Any], None]) -> None:
        self.value, self.store = value, store

    def write(self, value: Any) -> None:
        self.store(value)
        self.value = value


def _for_each_element(callee: Any, given: Mapping[Key, Any], mapped: Sequence[Key]) -> Any:
    name = getattr(callee, "__name__", callee)
    shape = broadcast_shape(f"{name}()", *(value_of(given[key]) for key in mapped))
    views = {key: value_of(given[key]).broadcast_to(shape) for key in mapped}
    loops.converge(f"{name}() on tiles")

    def refuse(_: Any) -> None:
        raise TileTypeError(
            f"{name}() changes an argument, so each element needs its own: give a tile of shape {shape}"
        )

    def argument(key: Key, index: Sequence[Any]) -> Any:
        if key not in views:
            return _Changeable(value_of(given[key]), refuse) if isinstance(given[key], Place) else given[key]
        element = views[key].at(*index)
        return _Changeable(element.read(), refuse if views[key].repeats_elements else element.write)

    def result(*index: Any) -> Any:
        args = [argument(key, index) for key in given if isinstance(key, int)]
        keywords = {key: argument(key, index) for key in given if isinstance(key, str)}
        try:
            return call_for_element(name, lambda: call(callee, *args, **keywords))
        except WarpCodegenError as error:
            is_mistaken = isinstance(callee, Function) and callee.is_builtin() and name in _ALSO_FOR_WHOLE_TILES
            hint = f" (wp.tile_{name} works on the whole)" * is_mistaken
            error.args = (f"for an element of a tile{hint}: {error}",)
            raise

    return tabulate(shape, result)
