"""Compiles CUDA C++ with NVRTC, which needs no GPU and no toolkit."""

from __future__ import annotations

import contextlib
import ctypes
import functools
import os
import uuid
from collections.abc import Sequence
from typing import Any

from treadle._core.cuda.errors import CudaError, bindings, bindings_major, missing_extra
from treadle._core.errors import WarpCodegenError

_GETTERS = {"ptx": "PTX", "cubin": "CUBIN", "lto": "LTOIR", "log": "ProgramLog"}
OLDEST = (12, 6)
_CACHES_SINCE = (12, 9)
TRACE_FLAG = "--fdevice-time-trace="


@functools.cache
def _bindings() -> Any:
    """Left alone, the bindings for CUDA 12 would take NVRTC 13 where both are installed."""
    module = bindings("nvrtc")
    if bindings_major() == 12:
        from importlib import metadata

        with contextlib.suppress(metadata.PackageNotFoundError):
            for file in metadata.files("nvidia-cuda-nvrtc-cu12") or ():
                if file.name in ("libnvrtc.so.12", "nvrtc64_120_0.dll"):
                    ctypes.CDLL(str(file.locate()))
    return module


def _call(name: str, *arguments: Any) -> Any:
    try:
        status, *results = getattr(_bindings(), name)(*arguments)
    except RuntimeError as error:  # how the bindings say that they cannot find the library
        raise error if isinstance(error, CudaError) else missing_extra("cuda", "NVRTC") from None
    if status:
        raise CudaError(f"{name} failed with {status.name}", status.name)
    return results[0] if len(results) == 1 else results


@functools.cache
def version() -> tuple[int, int]:
    major, minor = _call("nvrtcVersion")
    return major, minor


@functools.cache
def supported_archs() -> tuple[int, ...]:
    return tuple(_call("nvrtcGetSupportedArchs"))


def compile_source(source: str, name: str, flags: Sequence[str], output: str) -> bytes:
    """`output` is "ptx", "cubin" or "lto"."""
    # NVRTC adds to an earlier trace of the same name, which fails in 13.0. In 12.8 a name with a dot fails.
    traces = {x: os.path.join(os.path.dirname(x), uuid.uuid4().hex) for x in flags if x.startswith(TRACE_FLAG)}
    flags = [traces.get(flag, flag) for flag in flags]
    flags += ["--no-cache"] * (version() >= _CACHES_SINCE)  # Its own cache would start the driver.
    flags.append("--device-as-default-execution-space")  # Version 12 takes a generic lambda for host code otherwise.
    program = _call("nvrtcCreateProgram", source.encode(errors="replace"), f"{name}.cu".encode(), 0, [], [])
    try:
        _call("nvrtcCompileProgram", program, len(flags), [flag.encode() for flag in flags])
        for final, own in traces.items():
            os.replace(*(flag.removeprefix(TRACE_FLAG) + ".json" for flag in (own, final)))
        return _fetch(program, output)
    except CudaError as error:
        log = _fetch(program, "log").decode(errors="replace")
        raise WarpCodegenError(f"NVRTC cannot compile '{name}' ({error.status}):\n{log}") from None
    finally:
        _call("nvrtcDestroyProgram", program)


def _fetch(program: Any, what: str) -> bytes:
    getter = f"nvrtcGet{_GETTERS[what]}"
    contents = bytearray(_call(getter + "Size", program))
    _call(getter, program, contents)
    return bytes(contents.rstrip(b"\0") if what in ("ptx", "log") else contents)
