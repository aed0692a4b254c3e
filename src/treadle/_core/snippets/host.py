"""Compiles snippets for the CPU with a C++ compiler, and loads them."""

from __future__ import annotations

import contextlib
import ctypes
import functools
import glob
import importlib.util
import os
import re
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from treadle._core.errors import WarpCodegenError
from treadle._core.ir.native import Native
from treadle._core.settings.build_options import BuildInputs
from treadle._core.settings.command_lines import split_command
from treadle._core.snippets import headers
from treadle._core.snippets.includes import included_digest
from treadle._core.snippets.traits import words_of

_COMPILERS = ("c++", "g++", "clang++")
# The C++ library's <math.h> takes longer to compile than all the rest, and Zig has to build that library first.
_NEEDS_CPP_LIBRARY = re.compile(r"#\s*include|-include|\b(?:std|new|delete|throw|try|virtual|typeid)\b")
_WITHOUT_CPP_LIBRARY = ("-nostdinc++", "-fno-exceptions", "-fno-threadsafe-statics", "-DTREADLE_C_LIBRARY_ONLY")

_LOADED_PREFIX = "treadle-snippet-"
_LONGEST_LOAD = 600  # seconds

# Never unloaded, because compiled kernels hold bare addresses into them.
_libraries: dict[str, ctypes.CDLL] = {}


def link(natives: Sequence[Native], options: Mapping[str, Any], cache: Any) -> dict[str, int]:
    """The address of each snippet's entry, by name. They are compiled together, unless the cache has them.

    One that may have a static variable is a library by itself, so that all kernels share the variable.
    """
    groups = [[native] for native in natives if native.is_serial]
    groups.append(sorted(native for native in natives if not native.is_serial))
    addresses: dict[str, int] = {}
    for group in filter(None, groups):
        library = _library([native.source for native in group], options, cache)
        addresses |= {
            native.name: ctypes.c_void_p.from_buffer_copy(library[native.name]).value or 0 for native in group
        }
    return addresses


def whole_source(preambles: Iterable[str], sources: Iterable[str]) -> str:
    """One file for some `Native.source`s."""
    own = ['#line 1 "extra_cpu_preamble"', *preambles, *sources, ""]
    return "\n".join([*headers(own), *own])


def compiler_flags(options: Mapping[str, Any], extra: BuildInputs) -> list[str]:
    level = options["optimization_level"]
    return [
        "-std=c++17",
        "-DTREADLE_CPU",
        "-fno-strict-aliasing",
        "-Werror=return-type",
        f"-O{2 if level is None else level}",
        f"-ffp-contract={'fast' if options['fuse_fp'] else 'off'}",
        *(f"-I{folder}" for folder in extra.include_dirs),
        *split_command(options["cpu_compiler_flags"] or ""),
    ]


def _library(sources: list[str], options: Mapping[str, Any], cache: Any) -> ctypes.CDLL:
    extra = options["extra_build_options"] or BuildInputs()
    source, flags = whole_source([extra.preamble], sources), compiler_flags(options, extra)
    own = "\n".join([extra.preamble, *sources])
    needs_cpp = any(_NEEDS_CPP_LIBRARY.search(text) for text in (words_of(own), options["cpu_compiler_flags"] or ""))
    key = repr(("snippet", source, flags, extra.dependencies_digest, included_digest(own, options)))
    if key not in _libraries:
        code = cache.get_or_build(key, lambda: _compile(source, flags, needs_cpp))
        if sys.platform == "win32":
            _remove_leftovers()
        with tempfile.TemporaryDirectory(prefix=_LOADED_PREFIX, ignore_cleanup_errors=True) as folder:
            path = os.path.join(folder, "snippet.so")
            with open(path, "wb") as file:
                file.write(code)
            try:
                _libraries[key] = ctypes.CDLL(path)
            except OSError as error:
                reason = str(error).removeprefix(f"{path}: ")
                raise WarpCodegenError(f"a C++ snippet was compiled, but cannot be loaded: {reason}") from None
    return _libraries[key]


@functools.cache
def _remove_leftovers() -> None:
    """Windows does not delete a library while it is loaded, so each run leaves its own to a later one."""
    for path in glob.glob(os.path.join(glob.escape(tempfile.gettempdir()), _LOADED_PREFIX + "*", "snippet.so")):
        with contextlib.suppress(OSError):
            if time.time() - os.path.getmtime(path) > _LONGEST_LOAD:
                os.remove(path)
                os.rmdir(os.path.dirname(path))


def _compile(source: str, flags: list[str], needs_cpp_library: bool) -> bytes:
    with tempfile.TemporaryDirectory() as folder:
        with open(os.path.join(folder, "snippet.cpp"), "w", encoding="utf-8") as file:
            file.write(source)
        # A visible inline variable is one for the whole process, and would outlive an edit to its header.
        command = [*_compiler(needs_cpp_library), "-shared", "-fvisibility=hidden", "snippet.cpp"]
        command += ["-fPIC"] * (sys.platform != "win32")  # Clang for MSVC refuses it.
        command += [*(() if needs_cpp_library else _WITHOUT_CPP_LIBRARY), *flags, "-o", "snippet.so"]
        run = subprocess.run(command, cwd=folder, capture_output=True, errors="replace")
        if run.returncode:
            raise WarpCodegenError(f"a C++ snippet does not compile for the CPU:\n{run.stderr.strip()}")
        with open(os.path.join(folder, "snippet.so"), "rb") as library:
            return library.read()


def _is_placeholder(compiler: str) -> bool:
    """Every Mac has these, but without the developer tools they only offer to install those."""
    if sys.platform != "darwin" or os.path.dirname(compiler) != "/usr/bin":
        return False
    return subprocess.run(["/usr/bin/xcode-select", "--print-path"], capture_output=True).returncode != 0


def _compiler(needs_cpp_library: bool) -> list[str]:
    chosen = split_command(os.environ.get("CXX", ""))
    for name in chosen[:1] or _COMPILERS:
        if (path := shutil.which(name)) and (chosen or not _is_placeholder(path)):
            # Python does not look on PATH for the DLLs of MinGW's C++ library.
            return [os.path.abspath(path), *chosen[1:], *["-static"] * (sys.platform == "win32")]
    need = "@wp.func_native needs a C++ compiler on the CPU"
    if chosen:
        raise WarpCodegenError(
            f"{need}, and '{chosen[0]}', which the environment variable CXX names, was not found; "
            "without CXX, the system's compiler is used, or else the one that pip install 'treadle[cpp]' brings"
        )
    zig = importlib.util.find_spec("ziglang")
    if zig is None or zig.origin is None:
        raise WarpCodegenError(
            f"{need}, and none of {', '.join(_COMPILERS)} was found; pip install 'treadle[cpp]' brings one, "
            "or name yours in the environment variable CXX"
        )
    program = os.path.join(os.path.dirname(zig.origin), "zig")
    return [program, "c++" if needs_cpp_library else "cc", "-fno-sanitize=undefined", "-g0"]
