"""A Python function as it was declared: its parameters, its source and the names that it can see."""

from __future__ import annotations

import ast
import builtins
import contextlib
from collections.abc import Iterator, Sequence
from functools import cached_property
from typing import Any

from treadle._core.collector import collector_paused
from treadle._core.errors import WarpCodegenError
from treadle._core.frontend import source as sources
from treadle._core.frontend.liveness import Liveness
from treadle._core.frontend.static import Statics, is_static_function
from treadle._core.types.annotations import resolve_annotations
from treadle._core.types.structs import Struct

_VARARGS, _VARKEYWORDS = 0x04, 0x08
UNDEFINED: Any = object()


class Definition:
    """Making one is cheap: the source is parsed on first use, unless it has `wp.static` expressions to bind now."""

    def __init__(
        self, func: Any, source: str | None = None, in_library: bool = False, transformers: Sequence[Any] = ()
    ) -> None:
        self.func = func
        self.name: str = func.__name__
        self.in_library = in_library
        self.text = source
        self.transformers = tuple(transformers)
        code = func.__code__
        count = code.co_argcount + code.co_kwonlyargcount
        self.positional: tuple[str, ...] = code.co_varnames[: code.co_argcount]
        self.variadic: str | None = code.co_varnames[count] if code.co_flags & _VARARGS else None
        self.defaults: dict[str, Any] = dict(zip(self.positional[::-1], (func.__defaults__ or ())[::-1], strict=False))
        self.defaults |= func.__kwdefaults__ or {}
        self._names = code.co_varnames[:count]
        self.statics = Statics(self)
        if in_library:
            return
        if code.co_flags & (_VARARGS | _VARKEYWORDS):
            raise WarpCodegenError(f"'{self.name}' cannot take *args or **kwargs; name each parameter")
        # The file may be edited, and the scope that annotations name may be gone, before the first launch.
        self.lines = sources.lines_of(func) if source is None else ()
        self.annotations = resolve_annotations(func)
        names = (*code.co_names, *code.co_freevars)
        is_spelled_out = not (source or transformers or any(map(is_static_function, map(self.look_up, names))))
        if "static" in names or not is_spelled_out:
            self._bind_statics(is_spelled_out)

    def _bind_statics(self, is_spelled_out: bool) -> None:
        """Most of a library is never lowered, and its syntax trees would only slow the garbage collector down."""
        with collector_paused(), contextlib.suppress(WarpCodegenError):  # The first use reports a missing source.
            self.statics.bind(is_spelled_out)
            if is_spelled_out:
                del self.source

    @cached_property
    def annotations(self) -> dict[str, Any]:
        return resolve_annotations(self.func)

    @cached_property
    def parameters(self) -> dict[str, Any]:
        """The canonical type or pattern of each parameter."""
        return {name: self.annotations.get(name, Any) for name in self._names}

    @cached_property
    def source(self) -> sources.Source:
        if self.text is not None:
            source = sources.parse_text(self.text, self.name)
        else:
            lines = sources.lines_of(self.func) if self.in_library else self.lines
            source = sources.parse_function(self.func.__code__, lines)
        return sources.transformed(source, self.transformers) if self.transformers else source

    @cached_property
    def liveness(self) -> Liveness:
        return Liveness(self.source.tree)

    @cached_property
    def local_names(self) -> frozenset[str]:
        if self.text is None and not self.transformers:
            return frozenset((*self.func.__code__.co_varnames, *self.func.__code__.co_cellvars))
        names = (node for node in ast.walk(self.source.tree) if isinstance(node, ast.Name))
        return frozenset((*self._names, *(name.id for name in names if isinstance(name.ctx, ast.Store))))

    def look_up(self, name: str) -> Any:
        """What a name that is not local means now, or UNDEFINED."""
        func = self.func
        if name in func.__code__.co_freevars:
            try:
                return func.__closure__[func.__code__.co_freevars.index(name)].cell_contents
            except ValueError:
                return UNDEFINED
        value = func.__globals__.get(name, UNDEFINED)
        return getattr(builtins, name, UNDEFINED) if value is UNDEFINED else value

    def own_operator(self, name: str) -> Any:
        """The user's `@wp.func` that has the name of an operator's built-in, or None."""
        found = self.look_up(name)
        return found if type(found).__name__ == "Function" and not found.is_builtin() else None

    def captures(self) -> Iterator[tuple[str, Any]]:
        """The outside values that the body names, with the attributes of those that it may name."""
        code = self.func.__code__
        names = dict.fromkeys(name for part in sources.nested_code(code) for name in part.co_names)
        pending = [(name, self.look_up(name)) for name in (*code.co_freevars, *names)]
        seen = set()
        for path, value in pending:
            if value is UNDEFINED:
                continue
            yield path, value
            members = getattr(value, "__dict__", {})
            is_ours = str(getattr(value, "__module__", None) or members.get("__name__")).partition(".")[0] == "treadle"
            if not is_ours and id(value) not in seen:
                seen.add(id(value))
                owners = [members, *map(vars, (value if isinstance(value, type) else type(value)).__mro__[:-1])]
                pending += [(f"{path}.{name}", owner[name]) for owner in owners for name in names if name in owner]

    def references(self) -> list[Any]:
        """The functions and structs that this one names directly."""
        from treadle._core.frontend.functions import Function

        values = [*(value for _, value in self.captures()), *self.statics.values.values()]
        values += [t if isinstance(t, Struct) else getattr(t, "dtype", t) for t in self.annotations.values()]
        return [value for value in values if isinstance(value, Function | Struct)]

    def fingerprint(self) -> str:
        """Equal for two definitions whose code, types and captured values are equal."""
        from treadle._core.frontend.fingerprints import fingerprint

        return fingerprint(self)
