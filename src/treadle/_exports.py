"""Finds the public names that `import treadle` does not load, so that importing stays quick.

Each package lists its names as imports in an exports file. Those files are read, not run, and only the one module
that defines a name is imported. Type checkers and editors see them through the star imports in `__init__.py`.
"""

import ast
import importlib
import os
import sys
from collections.abc import Iterator
from typing import Any

from treadle.settings.option import suggestion
from treadle.types.missing import WARP_NAMES, missing

_EXPORT_FILES = (
    "runtime/exports.py",
    "runtime/tape_exports.py",
    "runtime/cuda/exports.py",
    "library/tiles/exports.py",
    "accel/exports.py",
    "utils/exports.py",
    "aot/exports.py",
)
_SUBPACKAGES = ("autograd", "optim", "utils")
_ROOT = os.path.dirname(__file__)


def _exported(containing: str = "") -> Iterator[tuple[str, str, str]]:
    """Each public name, with its module and its name there. Files without the text `containing` are not parsed."""
    for file in _EXPORT_FILES:
        try:
            with open(os.path.join(_ROOT, file), encoding="utf-8") as stream:
                text = stream.read()
        except FileNotFoundError:
            continue
        if containing in text:
            for statement in ast.parse(text).body:
                if isinstance(statement, ast.ImportFrom) and statement.module:
                    yield from ((alias.asname or alias.name, statement.module, alias.name) for alias in statement.names)


def names() -> list[str]:
    """Every public name of the package."""
    loaded = [name for name, value in vars(sys.modules["treadle"]).items() if not isinstance(value, type(sys))]
    found_later = [*(name for name, _, _ in _exported()), *importlib.import_module("treadle.library").names()]
    return sorted(name for name in {*loaded, *found_later, *_SUBPACKAGES, "config", "types"} if name[0] != "_")


def find(name: str) -> Any:
    """The value of `wp.<name>`."""
    if name == "__all__":
        return names()
    if name.startswith("_"):
        raise AttributeError(f"module 'treadle' has no attribute '{name}'")
    if any(os.path.isfile(os.path.join(_ROOT, name + ending)) for ending in (".py", "/__init__.py")):
        return importlib.import_module(f"treadle.{name}")
    for public, module, original in _exported(name):
        if public == name:
            return getattr(importlib.import_module(module), original)
    builtin = importlib.import_module("treadle.library").find(name)
    if builtin is not None:
        return builtin
    if name in WARP_NAMES:
        return missing(name)
    raise AttributeError(f"module 'treadle' has no attribute '{name}'" + suggestion(name, names()))
