"""Small pieces of C."""

from __future__ import annotations

import os
import re
from collections.abc import Iterable
from typing import Any

from treadle._core.settings.cpp_names import KEYWORDS

_LONGEST_LINE = 70


def name_in_c(name: str) -> str:
    return name + "_" * (name in KEYWORDS or name == "restrict")


def braces(values: Iterable[Any]) -> str:
    """An initialiser. Strings are taken to be C already, None is zero, and tuples nest."""
    return "{" + (", ".join(map(_initialiser, values)) or "0") + "}"


def _initialiser(value: Any) -> str:
    return (
        braces(value)
        if isinstance(value, tuple)
        else str(value).lower()
        if isinstance(value, bool)
        else str(value or 0)
    )


def comment(lines: Iterable[str]) -> str:
    """Nothing in the text can end it, open another, or be a trigraph."""
    safe = (line.replace("*/", "* /").replace("/*", "/ *").replace("??/", "?? /") for line in lines)
    return "\n".join(["/**", *(f" * {line}".rstrip() for line in safe), " */"])


def read_part(name: str) -> str:
    """A file of c/."""
    with open(os.path.join(os.path.dirname(__file__), "c", name), encoding="utf-8") as file:
        return file.read()


class Definitions:
    """What an export defines for its kernels, in the order in which C needs it."""

    def __init__(self) -> None:
        self.macros: dict[str, Any] = {}  # They go before all else, and start with TREADLE_.
        self.texts: list[str] = []
        self._tables: dict[str, str] = {}
        self._included: set[str] = set()

    def at_least(self, macro: str, number: int) -> None:
        self.macros[macro] = max(self.macros.get(macro, 0), number)

    def include(self, part: str) -> None:
        if part not in self._included:
            self._included.add(part)
            self.texts.append(read_part(part))

    def new_name(self, stem: str) -> str:
        """For the text that is added next."""
        return f"treadle_{stem.lower()}{len(self.texts)}"

    def table(self, type: str, rows: Iterable[Any]) -> str:
        """The name of a constant array. Its rows are as for `braces`."""
        items = [_initialiser(row) for row in rows]
        body = ", ".join(items) if sum(map(len, items)) < _LONGEST_LINE else "\n    " + ",\n    ".join(items)
        if (key := f"{type} {body}") not in self._tables:
            self._tables[key] = name = self.new_name(re.findall(r"\w+", type)[-1])
            self.texts.append(f"static {type} const {name}[] = {{{body}}};")
        return self._tables[key]

    def variable(self, type: str, length: int | str = 1, first: int | None = None) -> str:
        """The name of an array that starts out as zeros, after its `first`."""
        name = self.new_name(type)
        self.texts.append(f"static {type} {name}[{length}]{'' if first is None else f' = {{{first}}}'};")
        return name
