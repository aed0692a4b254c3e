"""Compiles a kernel's IR to an image that the driver can load."""

from __future__ import annotations

import os
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, Protocol

from treadle.cuda import nvrtc
from treadle.cuda.target import DEFAULT_ARCH, Target, compiler_flags, explicit_target
from treadle.cuda.translation import Interface, Translation, translate, whole_source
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
    translation = translate(kernel, options, target, layout)
    return Binary(compile_together([translation], options, target, cache), translation.interface)


def compile_together(
    translations: Sequence[Translation], options: Mapping[str, Any], target: Target, cache: Cache | None
) -> bytes:
    """One image for kernels that have the same module options."""
    name, flags = translations[0].interface.entry, compiler_flags(options, target, any(t.spills for t in translations))
    if cache is not None and options["compile_time_trace"]:
        traces = os.path.join(cache.folder, "traces")
        os.makedirs(traces, exist_ok=True)
        flags.append(f"--fdevice-time-trace={os.path.join(traces, name)}.nvrtc")
        cache = None  # The trace is of a compilation, so there has to be one.
    return compile_source(whole_source(translations), name, flags, target, cache, options["extra_build_options"])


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
        return whole_source([translate(kernel, options, Target(arch, "ptx"), None)])
    return compile_kernel(kernel, options, explicit_target(arch, "ptx")).image.decode()
