"""Embeds kernels as cubins and PTX, for the target "cuda_host"."""

from __future__ import annotations

import itertools
import math
from collections.abc import Collection, Mapping, Sequence
from typing import Any

from treadle._core import ir
from treadle._core.aot import c_config
from treadle._core.aot.c_text import Definitions, braces, read_part
from treadle._core.aot.embedding import Embedded, Launches
from treadle._core.cuda.compiler import Binary, compile_kernel
from treadle._core.cuda.fact_finder import MOST_THREADS, FactFinder
from treadle._core.cuda.facts import NO_FACTS, WIDEST, LaunchFacts
from treadle._core.cuda.launch import ATTRIBUTE_FIELDS, PORTABLE_CLUSTER_BLOCKS, plan
from treadle._core.cuda.spellings import string_literal
from treadle._core.cuda.target import CLUSTER_ARCH, DEFAULT_ARCH, LARGEST_CLUSTER, Target, explicit_target
from treadle._core.cuda.translation import Interface
from treadle._core.errors import ArgumentValueError, WarpDeterminismError
from treadle._core.passes.simplify import simplify
from treadle._core.runtime.cache import kernel_cache
from treadle._core.runtime.cuda.helpers import compile_helper
from treadle._core.runtime.cuda.ordered_launch import CHUNK, FEWEST_RECORDS, RECORD_BYTES
from treadle._core.settings.launch import LaunchConfig
from treadle._core.types.layout import POINTERS

_BYTES_PER_LINE = 32
_RECORDS_BYTES = 64  # of `Records` in cuda/prelude/records.cuh
_HELPERS = ("copy_strided", "ordered_sums")  # in the order of c/cuda_host.c
# The most shared memory of a block in KiB, from the table of compute capabilities in CUDA's programming guide.
_MOST_SHARED_KIB = {75: 64, 80: 163, 86: 99, 87: 163, 89: 99, 90: 227, 100: 227, 103: 227, 110: 227, 120: 99, 121: 99}


class CudaEmbedder:
    target, device = "cuda", "a CUDA device"

    def __init__(self, definitions: Definitions, archs: Sequence[Any], has_fallback: bool) -> None:
        """`has_fallback` adds PTX to the cubins."""
        self.definitions, self.has_fallback = definitions, has_fallback
        self.archs = sorted({explicit_target(each, "cubin").arch for each in archs or [DEFAULT_ARCH]}, reverse=True)
        self.helpers: set[str] = set()  # those of the run time's own kernels that are needed
        self.outputs: set[str] = set()

    def _targets(self, outputs: Collection[str]) -> list[Target]:
        kinds = [kind for kind in ("cubin", "ptx") if kind in outputs or (kind == "ptx" and self.has_fallback)]
        return [explicit_target(arch, output) for output, arch in itertools.product(kinds, self.archs)]

    def add(self, kernel: ir.Kernel, options: Mapping[str, Any], launches: Launches) -> Embedded:
        size = kernel.argument_bytes + -kernel.argument_bytes % 8
        self.outputs.add(options["cuda_output"] or "cubin")
        binaries = self._compile(kernel, options, NO_FACTS)
        for target, binary in binaries.items():
            _require_launchable(binary.interface, target.arch, launches.config)
        ordering: tuple[str | None, str | None] = None, None
        typical, interface = None, binary.interface
        if demand := interface.records:
            self.definitions.include("cuda_ordered.c")
            self.helpers.add("ordered_sums")
            each = demand.once + demand.in_loops * max(options["deterministic_max_records"], 1)
            row = each, demand.adds_floats, demand.takes_slots, size
            ordering, size = ("start_in_order", self.definitions.table("RecordDemand", [row])), size + _RECORDS_BYTES
        elif not launches.are_plain:
            typical = self._typical(kernel, options, launches.config is None and not interface.syncs_grid)
        self.definitions.at_least("MOST_ARGUMENT_BYTES", size)
        return Embedded(self._kernel_code(binaries, (*ordering, typical, None)), size)

    def allow_strided_copies(self) -> None:
        self.helpers.add("copy_strided")

    def _compile(self, kernel: ir.Kernel, options: Mapping[str, Any], facts: LaunchFacts) -> dict[Target, Binary]:
        targets = self._targets([options["cuda_output"] or "cubin"])
        return {target: compile_kernel(kernel, options, target, None, kernel_cache(), facts) for target in targets}

    def _typical(self, kernel: ir.Kernel, options: Mapping[str, Any], chooses_grid: bool) -> str | None:
        """The code that `wp.launch` has for whole, distinct arrays. c/cuda_facts.c tells which calls may use it."""
        finder = FactFinder(kernel, simplify(kernel.function), options)
        if not finder.use.arrays:
            return None
        binaries = self._compile(kernel, options, finder.typical_on(chooses_grid))
        (mapping,) = {binary.interface.mapping for binary in binaries.values()}
        if any(binary.interface.shared_bytes > _most_shared_bytes(target.arch) for target, binary in binaries.items()):
            return None
        rows = [
            (x.pointer, x.shape[0] - POINTERS.size, len(x.shape), x.element_size, x.writes, x.is_atomic, False)
            for x in finder.use.arrays
        ]
        self.definitions.at_least("MOST_SLOTS", len(rows))
        grid = (True, mapping.ndim, mapping.group, mapping.resident) if mapping else (False, 0, 0, 0)
        facts = self.definitions.table("Facts", [(self.definitions.table("Slot", [*rows, (0,) * 7]), *grid)])
        return self._kernel_code(binaries, (None, None, None, facts))

    def _image(self, image: bytes, entry: str, target: Target, shared_bytes: int = 0) -> tuple[Any, ...]:
        symbol = self.definitions.new_name(target.output)
        rows = (image[start : start + _BYTES_PER_LINE] for start in range(0, len(image), _BYTES_PER_LINE))
        lines = [f"__attribute__((aligned(16))) static const unsigned char {symbol}[] = {{"]
        self.definitions.texts.append(
            "\n".join([*lines, *("".join(f"{byte}," for byte in row) for row in rows), "0};"])
        )
        return symbol, string_literal(entry), target.arch, shared_bytes

    def _code(self, images: Sequence[Any], limits: Sequence[Any], links: Sequence[str | None]) -> str:
        """A `CudaCode` of c/cuda_host.c, which ends in the `links`."""
        definitions = self.definitions
        table, loaded = definitions.table("Image", images), definitions.variable("Loaded", "MOST_DEVICES")
        return definitions.table("CudaCode", [(table, len(images), *limits, loaded, *links)])

    def _kernel_code(self, binaries: Mapping[Target, Binary], links: Sequence[str | None]) -> str:
        images = [self._image(image, x.entry, target, x.shared_bytes) for target, (image, x) in binaries.items()]
        interface = next(iter(binaries.values())).interface
        limits = interface.limits  # Code for an architecture that would lose one is refused.
        sizes = limits.most_threads, limits.most_cluster_blocks, limits.cluster or ()
        return self._code(images, (*sizes, limits.block is not None, interface.grid_stride), links)

    def _helper(self, name: str) -> str:
        images = [self._image(compile_helper(name, target), name, target) for target in self._targets(self.outputs)]
        return self._code(images, (0, 0, (), False, True), (None,) * 4)

    def finish(self) -> str:
        codes = braces(self._helper(name) if name in self.helpers else None for name in _HELPERS)
        lines = ["static const CudaCode* helper_code(int helper) {", f"    const CudaCode* const codes[] = {codes};"]
        self.definitions.texts.append("\n".join([*lines, "    return codes[helper];", "}"]))
        self.definitions.at_least("MOST_SLOTS", 1)
        self.definitions.macros |= {
            **{"WIDEST": WIDEST, "MOST_NUMBERED_THREADS": MOST_THREADS},
            "MOST_ATTRIBUTES": len(ATTRIBUTE_FIELDS),
            "ARCHS": string_literal(", ".join(f"sm_{arch}" for arch in self.archs)),
            **{"RECORD_BYTES": RECORD_BYTES, "FEWEST_RECORDS": FEWEST_RECORDS, "SUMMED_CHUNK": CHUNK},
        }
        return "\n\n".join([read_part("cuda_facts.c"), read_part("cuda_host.c"), c_config.encoder()])

    def other_files(self) -> dict[str, tuple[str, list[str]]]:
        return {}


def _most_shared_bytes(arch: int) -> float:
    return 1024 * _MOST_SHARED_KIB.get(arch, math.inf)


def _require_launchable(interface: Interface, arch: int, config: LaunchConfig | None) -> None:
    name, shared_bytes = interface.name, interface.shared_bytes
    if interface.records and config and config.programmatic_event:
        raise WarpDeterminismError(f"a programmatic_event would fire before the atomics of '{name}' are ordered")
    if config is not None:
        shared_bytes = plan(interface, 1, config.block_threads, 0, config).shared_bytes
        if config.cluster and arch < CLUSTER_ARCH:
            raise ArgumentValueError(f"cannot launch kernel '{name}': a cluster needs sm_90, not sm_{arch}")
        if math.prod(config.cluster or ()) > LARGEST_CLUSTER:
            raise ArgumentValueError(f"cannot launch kernel '{name}': a cluster has at most {LARGEST_CLUSTER} blocks")
        is_large = math.prod(config.cluster or ()) > PORTABLE_CLUSTER_BLOCKS
        if is_large and config.portable_cluster_size_mode == "require_portable":
            raise ArgumentValueError(f"cannot launch kernel '{name}': the cluster {config.cluster} is not portable")
    most = _most_shared_bytes(arch)
    if shared_bytes > most and "oversized" not in ((config and config.shared_memory_mode) or ""):
        raise ArgumentValueError(f"kernel '{name}' needs {shared_bytes} bytes of shared memory; sm_{arch} has {most}")
