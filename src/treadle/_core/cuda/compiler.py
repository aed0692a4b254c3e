"""Compiles a kernel's IR to an image that the driver can load."""

from __future__ import annotations

import os
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, Protocol

from treadle._core.cuda import mathdx, nvrtc
from treadle._core.cuda.errors import CudaError
from treadle._core.cuda.explanation import explanation
from treadle._core.cuda.fact_finder import FactFinder
from treadle._core.cuda.facts import NO_FACTS, LaunchFacts
from treadle._core.cuda.target import DEFAULT_ARCH, Target, compiler_flags, explicit_target
from treadle._core.cuda.tiles import tiled_layout
from treadle._core.cuda.translation import Interface, Translation, translate, whole_source
from treadle._core.ir import Kernel
from treadle._core.ir.blocks import uses_blocks
from treadle._core.passes.blocks import BlockLayout
from treadle._core.passes.simplify import simplify
from treadle._core.settings import log


class Cache(Protocol):
    @property
    def folder(self) -> str: ...

    def get_or_build(self, key: str, build: Callable[[], bytes]) -> bytes: ...


class Binary(NamedTuple):
    image: bytes  # a cubin, or the text of PTX
    interface: Interface


def typical_facts(kernel: Kernel, options: Mapping[str, Any]) -> LaunchFacts:
    return FactFinder(kernel, simplify(kernel.function), options).typical


def compile_kernel(
    kernel: Kernel,
    options: Mapping[str, Any],
    target: Target,
    layout: BlockLayout | None = None,
    cache: Cache | None = None,
    facts: LaunchFacts = NO_FACTS,
) -> Binary:
    image, (translation,) = compile_together([(kernel, options)], target, layout, cache, facts)
    return Binary(image, translation.interface)


def compile_together(
    kernels: Sequence[tuple[Kernel, Mapping[str, Any]]],
    target: Target,
    layout: BlockLayout | None,
    cache: Cache | None,
    facts: LaunchFacts = NO_FACTS,
) -> tuple[bytes, list[Translation]]:
    """One image for kernels that have the same module options."""
    translations = [translate(kernel, options, target, layout, facts) for kernel, options in kernels]
    name, options = translations[0].interface.entry, kernels[0][1]
    flags = compiler_flags(options, target, any(each.spills for each in translations))
    linked = tuple(dict.fromkeys(function for each in translations for function in each.linked))
    if options["compile_time_trace"] and nvrtc.version() < (12, 8):
        log.warn("compile_time_trace needs NVRTC 12.8 or later to trace CUDA code")
    elif cache is not None and options["compile_time_trace"]:
        traces = os.path.join(cache.folder, "traces")
        os.makedirs(traces, exist_ok=True)
        flags.append(f"{nvrtc.TRACE_FLAG}{os.path.join(traces, name)}.nvrtc")
        cache = None  # The trace is of a compilation, so there has to be one.
    try:
        source = whole_source(translations)
        return compile_source(source, name, flags, target, cache, options["extra_build_options"], linked), translations
    except CudaError as error:
        if not linked:
            raise
        log.warn(f"Kernel '{kernels[0][0].function.name}' uses Treadle's own tile code, because {error}")
        without = {"enable_mathdx_gemm": False, "enable_mathdx_solver": False}
        return compile_together(
            [(kernel, {**options, **without}) for kernel, options in kernels], target, layout, cache, facts
        )


def compile_source(
    source: str,
    name: str,
    flags: list[str],
    target: Target,
    cache: Cache | None,
    extra: Any = None,
    linked: Sequence[mathdx.DeviceFunction] = (),
) -> bytes:
    """`extra` is the `BuildInputs`, whose files the source may include."""

    def build() -> bytes:
        if not linked:
            return nvrtc.compile_source(source, name, flags, target.output)
        code = nvrtc.compile_source(source, name, [*flags, "--dlink-time-opt", "--relocatable-device-code=true"], "lto")
        # The linker would take a constant that only the host writes to be zero.
        return mathdx.link(code, linked, target, flags, keeps_variables="__constant__" in source)

    key = repr((nvrtc.version(), flags, target.output, extra, source))
    return build() if cache is None else cache.get_or_build(key, build)


def inspect(kernel: Kernel, options: Mapping[str, Any], stage: str, arch: int | None) -> str:
    """The "cuda" or "ptx" text of the variant for a typical launch, or its "explanation"."""
    arch, facts = arch or options["ptx_target_arch"] or DEFAULT_ARCH, typical_facts(kernel, options)
    layout = tiled_layout(simplify(kernel.function), options["block_dim"]) if uses_blocks(kernel.function) else None
    if stage == "ptx":
        return compile_kernel(kernel, options, explicit_target(arch, "ptx"), layout, facts=facts).image.decode()
    translation = translate(kernel, options, target := Target(arch, "ptx"), layout, facts)
    return whole_source([translation]) if stage == "cuda" else explanation(kernel, options, target, facts, translation)
