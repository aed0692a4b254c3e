"""Finds the public names that `import treadle` does not load, so that importing stays quick.

Each package lists its names as imports in an exports file. Those files are read, not run, and only the one module
that defines a name is imported. Type checkers and editors see them through the star imports in `__init__.py`.
"""

import functools
import importlib
import os
import re
import sys
from typing import Any

from treadle.settings.option import suggestion
from treadle.types.missing import WARP_MODULES, WARP_NAMES, WARP_PREFIXES, MissingModuleFinder, missing

_EXPORT_FILES = (
    "runtime/exports.py",
    "runtime/tape/exports.py",
    "runtime/cuda/exports.py",
    "library/tiles/exports.py",
    "accel/exports.py",
    "utils/exports.py",
    "interop/exports.py",
    "aot/exports.py",
)
_PUBLIC_MODULES = ("autograd", "config", "optim", "types", "utils")
_ROOT = os.path.dirname(__file__)
_IMPORT = r"(?m)^from ([\w.]+) import \(?\s*(\w+) as (\w+)"

sys.meta_path.append(MissingModuleFinder())

# Code that looks for Warp's private `runtime` object must not find our package of that name. Python binds a package to
# its parent only when it first imports it.
importlib.import_module("treadle.runtime")
delattr(sys.modules["treadle"], "runtime")


@functools.cache
def _exported(file: str) -> dict[str, tuple[str, str]]:
    """For each public name in an exports file, its module and its name there."""
    try:
        with open(os.path.join(_ROOT, file), encoding="utf-8") as stream:
            return {public: (module, name) for module, name, public in re.findall(_IMPORT, stream.read())}
    except FileNotFoundError:
        return {}


def names() -> list[str]:
    """Every public name of the package."""
    loaded = [name for name, value in vars(sys.modules["treadle"]).items() if not isinstance(value, type(sys))]
    exported = [name for file in _EXPORT_FILES for name in _exported(file)]
    everything = {*loaded, *exported, *importlib.import_module("treadle.library").names(), *_PUBLIC_MODULES}
    return sorted(name for name in everything - WARP_NAMES if name[0] != "_" and not name.startswith(WARP_PREFIXES))


def find(name: str) -> Any:
    """The value of `wp.<name>`."""
    if name == "__all__":
        return names()
    if name.startswith("_") or name == "runtime":
        raise AttributeError(f"module 'treadle' has no attribute '{name}'")
    for file in _EXPORT_FILES:
        if name in _exported(file):
            module, original = _exported(file)[name]
            return getattr(importlib.import_module(module), original)
    if name in WARP_MODULES or any(os.path.isfile(os.path.join(_ROOT, name + end)) for end in (".py", "/__init__.py")):
        return importlib.import_module(f"treadle.{name}")
    builtin = importlib.import_module("treadle.library").find(name)
    if builtin is not None:
        return builtin
    if name in WARP_NAMES or name.startswith(WARP_PREFIXES):
        return missing(name)
    # With `name` given, Python adds no second suggestion.
    raise AttributeError(f"module 'treadle' has no attribute '{name}'" + suggestion(name, names()), name=name)
