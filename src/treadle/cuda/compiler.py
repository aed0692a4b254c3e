"""Compiles a kernel's IR to an image that the driver can load."""

from __future__ import annotations

import os
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, Protocol

from treadle.cuda import nvrtc
from treadle.cuda.target import DEFAULT_ARCH, Target, compiler_flags, explicit_target
from treadle.cuda.translation import Interface, translate
from treadle.ir import Kernel
from treadle.passes.blocks import BlockLayout


class Cache(Protocol):
    @property
    def folder(self) -> str: ...

    def get_or_build(self, key: str, build: Callable[[], bytes]) -> bytes: ...


class Binary(NamedTuple):
    image: bytes  # a cubin, or the text of PTX
    interface: Interface


def compile_kernel(
    kernel: Kernel,
    options: Mapping[str, Any],
    target: Target,
    layout: BlockLayout | None = None,
    cache: Cache | None = None,
) -> Binary:
    source, interface, spills = translate(kernel, options, target, layout)
    flags, extra = compiler_flags(options, target, spills), options["extra_build_options"]
    if cache is not None and options["compile_time_trace"]:
        traces = os.path.join(cache.folder, "traces")
        os.makedirs(traces, exist_ok=True)
        flags.append(f"--fdevice-time-trace={os.path.join(traces, interface.entry)}.nvrtc")
        cache = None  # The trace is of a compilation, so there has to be one.
    return Binary(compile_source(source, interface.entry, flags, target, cache, extra), interface)


def compile_source(
    source: str, name: str, flags: list[str], target: Target, cache: Cache | None, extra: Any = None
) -> bytes:
    """`extra` is the `BuildInputs`, whose files the source may include."""

    def build() -> bytes:
        return nvrtc.compile_source(source, name, flags, target.output)

    key = repr((nvrtc.version(), flags, target.output, extra, source))
    return build() if cache is None else cache.get_or_build(key, build)


def inspect(kernel: Kernel, options: Mapping[str, Any], stage: str, arch: int | None) -> str:
    """The "cuda" or "ptx" text of the variant that fits any launch."""
    arch = arch or options["ptx_target_arch"] or DEFAULT_ARCH
    if stage == "cuda":
        return translate(kernel, options, Target(arch, "ptx"), None).source
    return compile_kernel(kernel, options, explicit_target(arch, "ptx")).image.decode()
