"""The built-in functions, a file for each subject. `define.py` says how to write one.

The files are searched as text for the names that they define, so a program loads only the subjects that it uses.
"""

from __future__ import annotations

import functools
import os
import re
from collections.abc import Iterable, Iterator

from treadle._core.frontend import Function, registry

_DEFINITION = re.compile(rb"\n@(?:builtin|intrinsic)\b[^\n]*\ndef ([a-z][a-z0-9]*(?:_[A-Za-z0-9]+)*)")
# These hold the commonest overloads of names that several subjects share, so they are tried first.
_FIRST = ("core", "operators", "scalars", "vectors", "matrices")
_ROOT = os.path.dirname(__file__)


def _index(files: Iterable[str]) -> dict[str, list[str]]:
    """For each name, the modules among these that define it."""
    found: dict[str, list[str]] = {}
    for file in files:
        with open(os.path.join(_ROOT, file + ".py"), "rb") as stream:
            for name in dict.fromkeys(_DEFINITION.findall(stream.read())):
                found.setdefault(name.decode(), []).append(f"{__name__}.{file.replace(os.sep, '.')}")
    return found


@functools.cache
def _first_subjects() -> dict[str, list[str]]:
    return _index(_FIRST)


@functools.cache
def _other_subjects() -> dict[str, list[str]]:
    paths = (os.path.join(folder, name) for folder, _, names in os.walk(_ROOT) for name in names)
    files = {path[len(_ROOT) + 1 : -3] for path in paths if path.endswith(".py")}
    return _index(sorted(files.difference(_FIRST), key=lambda file: (os.sep in file, file)))


def _modules_defining(name: str) -> Iterator[str]:
    yield from _first_subjects().get(name, ())
    yield from _other_subjects().get(name, ())


def names() -> list[str]:
    """The names of all built-ins."""
    return sorted({*_first_subjects(), *_other_subjects()})


def find(name: str) -> Function | None:
    """The built-in with this name, if there is one."""
    return registry.find(name)


registry.modules_defining = _modules_defining
