"""A compiled variant, as the cache keeps it. A warm start loads one without importing the passes or the emitter."""

import marshal
from collections.abc import Mapping
from typing import Any, NamedTuple

from treadle._core.cpu import jit, shared_code
from treadle._core.cpu.shared_code import Cache, SharedCode
from treadle._core.cpu.target import Target, host_target
from treadle._core.ir import Check, Location

ENTRY = "treadle_entry"
CODE_OPTIONS = (
    "check_bounds",
    "optimization_level",
    "fuse_fp",
    "verify_fp",
    "cpu_vectorize",
    "cpu_threads",
    "skip_passes",
)
_DEFAULT_LEVEL = 2
_SUPPORT_ROUTINES = ("treadle_report", "treadle_access", "treadle_poll")  # of `emit/support.ll`


def optimisation_level(options: Mapping[str, Any]) -> int:
    level = options["optimization_level"]
    return _DEFAULT_LEVEL if level is None else level


class Site(NamedTuple):
    """A place that can fault or print. The running kernel reports it by its position in `Module.sites`."""

    check: Check  # of a print: the kind is "print", and the message is the format
    location: Location | None
    types: tuple[str, ...] = ()  # of what is printed


class Binary(NamedTuple):
    """Object code whose entry point follows `pool.abi`, and what it takes to run it."""

    code: bytes
    sites: tuple[Site, ...]
    scratch_bytes: int
    width: int
    rivals: tuple[int, ...]
    time: float  # nanoseconds for each thread, by the model

    def to_bytes(self) -> bytes:
        sites: Any = [(tuple(check), location and tuple(location), types) for check, location, types in self.sites]
        return marshal.dumps((self.code, sites, *self[2:]))

    @staticmethod
    def from_bytes(data: bytes) -> "Binary":
        code, sites, *rest = marshal.loads(data)
        sites = tuple(Site(Check(*check), location and Location(*location), types) for check, location, types in sites)
        return Binary(code, sites, *rest)


def load(code: bytes, cache: Cache, snippets: Mapping[str, int]) -> jit.Library:
    """Link a `Binary`'s code with the slow paths that all kernels share, and with its snippets."""
    shared = _support_library(cache, host_target())
    imports = {name: shared.address(name) for name in _SUPPORT_ROUTINES}
    return jit.load_object(code, {**imports, **snippets})


def support_code(target: Target) -> SharedCode:
    def text() -> str:
        from treadle._core.cpu.emit import support

        return support.source(target)

    return SharedCode("support", text, target, level=0)


_support_libraries: dict[Target, jit.Library] = {}


def _support_library(cache: Cache, target: Target) -> jit.Library:
    """Kernels hold bare addresses into it, so two threads that load it at once must go on with the same one."""
    if target not in _support_libraries:
        _support_libraries.setdefault(target, jit.load_object(shared_code.fetch(cache, support_code(target))))
    return _support_libraries[target]
