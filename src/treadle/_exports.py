"""Finds the public names that `import treadle` does not load, so that importing stays quick.

`_core/exports.py` lists them as imports. That file is parsed, not run, and only the one module that defines a name is
imported. Type checkers and editors see the names in `__init__.pyi`.
"""

import ast
import functools
import importlib
import os
import sys
from typing import Any

from treadle._core.collector import collector_paused
from treadle._core.settings.option import suggestion
from treadle._core.types.missing import WARP_MODULES, WARP_NAMES, MissingModuleFinder, missing
from treadle._core.types.renamed import hint_for

PUBLIC_MODULES = ("autograd", "config", "geometry", "optim", "render", "sparse", "types", "utils")

sys.meta_path.append(MissingModuleFinder())


@functools.cache
def exported() -> dict[str, tuple[str, str]]:
    """For each public name, its module and its name there."""
    with open(os.path.join(os.path.dirname(__file__), "_core", "exports.py"), "rb") as stream:
        imports = [node for node in ast.parse(stream.read()).body if isinstance(node, ast.ImportFrom)]
    return {alias.asname or alias.name: (str(node.module), alias.name) for node in imports for alias in node.names}


def names() -> list[str]:
    """Every public name of the package."""
    loaded = [name for name, value in vars(sys.modules["treadle"]).items() if not isinstance(value, type(sys))]
    everything = {*loaded, *exported(), *importlib.import_module("treadle._core.library").names(), *PUBLIC_MODULES}
    return sorted(name for name in everything - WARP_NAMES if name[0] != "_")


@collector_paused()
def find(name: str) -> Any:
    """The value of `wp.<name>`."""
    if name == "__all__":
        return names()
    if name.startswith("_"):
        raise AttributeError(f"module 'treadle' has no attribute '{name}'")
    if name in exported():
        module, original = exported()[name]
        return getattr(importlib.import_module(module), original)
    if name in PUBLIC_MODULES or name in WARP_MODULES:
        return importlib.import_module(f"treadle.{name}")
    builtin = importlib.import_module("treadle._core.library").find(name)
    if builtin is not None:
        return builtin
    if name in WARP_NAMES:
        return missing(name)
    # With `name` given, Python adds no second suggestion.
    raise AttributeError(
        f"module 'treadle' has no attribute '{name}'" + (hint_for(name) or suggestion(name, names())), name=name
    )
