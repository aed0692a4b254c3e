"""Embeds kernels as the assembly of their vectorised code, for the target "cpu"."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping
from typing import Any

from treadle._core import ir
from treadle._core.aot.c_text import braces, read_part
from treadle._core.aot.embedding import Embedded
from treadle._core.cpu import compiler, cost, jit
from treadle._core.cpu.binary import ENTRY, Site, optimisation_level
from treadle._core.cpu.emit import support
from treadle._core.cpu.launch.grid import EXTRA, lower_grid
from treadle._core.cpu.launch.planning import Planner
from treadle._core.cpu.launch.variant import Variant
from treadle._core.cpu.pool import abi
from treadle._core.cpu.target import Target, portable_target
from treadle._core.cuda.spellings import HALVES, printf_calls, string_literal
from treadle._core.cuda.target import DEFAULT_ARCH
from treadle._core.errors import ArgumentValueError
from treadle._core.ir.blocks import reachable_nodes
from treadle._core.ir.faults import fault_error
from treadle._core.ir.grid import uses_grid
from treadle._core.passes.blocks import BlockLayout
from treadle._core.settings.build_options import BuildInputs
from treadle._core.settings.launch import LaunchConfig
from treadle._core.snippets.host import compiler_flags, whole_source

_STATUSES = {"index": "TREADLE_INDEX_ERROR", "value": "TREADLE_VALUE_ERROR"}
# Older compilers cannot ask for the others, and no processor has these without them.
_CHECKED_FEATURES = "ssse3 sse4.2 popcnt avx avx2 fma bmi bmi2 avx512f avx512bw avx512cd avx512dq avx512vl".split()
_LEAST_UNKNOWN_TIME = 200.0  # nanoseconds for a thread with loops of unknown length


class CpuEmbedder:
    target, device = "cpu", "the CPU"

    def __init__(self, arch: Any, prefix: str) -> None:
        names = arch if isinstance(arch, list | tuple) else [None if arch == DEFAULT_ARCH else arch]
        if not all(name is None or isinstance(name, str) for name in names):
            raise ArgumentValueError(f'for the target "cpu", arch names a processor, such as "x86-64-v3"; got {arch!r}')
        processors = sorted({_standard(portable_target(name)) for name in names}, key=lambda each: -len(each.features))
        self.prefix = prefix
        self.modules: dict[Target, dict[str, str]] = {each: {} for each in processors}  # LLVM text, by its entry
        self.level = 0
        self.preambles: dict[str, None] = {}
        self.snippets: dict[str, str] = {}  # sources, by their symbols
        self.snippet_flags: list[str] = []

    def add(
        self, name: str, kernel: ir.Kernel, options: Mapping[str, Any], thread_axes: int, config: LaunchConfig | None
    ) -> Embedded:
        width, has_grid = options["block_dim"], uses_grid(kernel.function)
        kernel, grid_offset, state_bytes = lower_grid(kernel, width) if has_grid else (kernel, 0, 0)
        planner, ndim = Planner(kernel, options), thread_axes or 1
        self.level = max(self.level, optimisation_level(options))
        self._add_snippets(planner.kernel.function, options)
        is_ordered = planner.typical_plan(is_phased=state_bytes > 0).dependence is not None
        is_serial = is_ordered or planner.prints or planner.has_serial_snippet or planner.is_reproducible
        workers = 1 if is_serial else options["cpu_threads"]
        free = tuple((None,) * len(array.strides) for array in kernel.arrays)
        fixed = tuple((*axes[1:], array.element_size) for axes, array in zip(free, kernel.arrays, strict=True))
        layout, has_atomics = None if thread_axes else BlockLayout(width), bool(planner.updates.atomics)
        general = Variant(ndim, ndim - 1, layout, None, free, tuple(range(len(kernel.arrays))), serial=workers == 1)
        if planner.prints or is_ordered:
            general = general._replace(one_by_one="exported code prints at once, and keeps the order of threads")
        variants = {"usual": general._replace(strides=fixed, aliased=()), "general": general}
        lines, codes = [], []
        for number, processor in enumerate(self.modules):
            records = []
            for kind, variant in variants.items():
                entry = f"treadle_{kind}{number}_{len(self.prefix)}{self.prefix}_{name}"
                text, record = self._add_variant(entry, planner, variant, processor)
                lines.append(text)
                records.append(record)
            codes.append((*records, min(workers or 256, 256), grid_offset, state_bytes, has_grid, has_atomics))
        lines.append(f"static const Code treadle_code_{name}[] = {braces(codes)};")
        return Embedded("\n".join(lines), grid_offset + EXTRA.size + 8 if has_grid else kernel.argument_bytes)

    def _add_variant(self, entry: str, planner: Planner, variant: Variant, processor: Target) -> tuple[str, str]:
        updates, function = planner.updates_for(variant.layout), planner.kernel.function
        text, module, scheduled = compiler.translate(
            updates, planner.kernel.offsets, variant, planner.options, processor
        )
        self.modules[processor][entry] = text.replace(f"@{ENTRY}(", f"@{entry}(")
        lines = [f'__attribute__((visibility("hidden"))) void {entry}(Worker*, const char*, int64_t, int64_t);']
        records = []
        for number, site in enumerate(module.sites):
            if site.check.kind == "print":
                lines.append(f"static void print{number}_{entry}(const Scalar* values) {{ {_printing(site)} }}")
                records.append(braces(["TREADLE_OK", 0, f"print{number}_{entry}"]))
            else:
                records.append(_fault_record(site, function.name, "thread" if variant.layout is None else "block"))
        lines.append(f"static const Site sites_{entry}[] = {braces(records or [('TREADLE_OK', 0, 0)])};")
        time = scheduled.time if cost.is_predictable(function.body) else max(scheduled.time, _LEAST_UNKNOWN_TIME)
        lock_time = 0 if variant.serial else planner.lock_time(variant)
        return "\n".join(lines), braces([entry, module.scratch_bytes, time, lock_time, f"sites_{entry}"])

    def _add_snippets(self, function: ir.Function, options: Mapping[str, Any]) -> None:
        sources = {node.attr.name: node.attr.source for node in reachable_nodes(function) if node.op == "native"}
        if sources:
            extra = options["extra_build_options"] or BuildInputs()
            self.preambles[extra.preamble] = None
            self.snippets |= sources
            self.snippet_flags += compiler_flags(options, extra)

    def _with_own_snippets(self, text: str) -> str:
        """Another export in the same program may have the same snippets."""
        for symbol in self.snippets:
            text = text.replace(symbol, f"{self.prefix}_{symbol}")
        return text

    def runtime(self) -> str:
        needs = [[name for name in _CHECKED_FEATURES if processor.has(name)] for processor in self.modules]
        tests = [" && ".join(f'__builtin_cpu_supports("{name}")' for name in names) or "true" for names in needs]
        parts = [
            f"#define TREADLE_BEST_PROCESSOR ({''.join(f'{test} ? {at} : ' for at, test in enumerate(tests))}-1)",
            f"#define TREADLE_LEAST_PROCESSOR {string_literal(', '.join(needs[-1]))}",
            read_part("cpu.c"),
        ]
        for number, processor in enumerate(self.modules):
            parts += ["__asm__(", *self._assembly(processor, f"_{self.prefix}_{number}"), ");"]
        return "\n".join(parts)

    def _assembly(self, processor: Target, suffix: str) -> Iterator[str]:
        modules = self.modules[processor]
        texts = [*map(self._with_own_snippets, modules.values()), support.source(processor)]
        text = jit.standalone_assembly(texts, modules, processor, self.level, suffix)
        # The C compiler names its own labels in the same way, in the same file.
        text = re.sub(r"(?<![\w.])\.L(?=\w)", f".Ltreadle{suffix}_", text)
        kept = [line for line in text.splitlines() if not line.lstrip().startswith((".file", ".addrsig", ".ident"))]
        for line in filter(None, [".pushsection .text", *kept, ".popsection"]):
            yield string_literal(" ".join(line.split("\t")).strip() + "\n")

    def other_files(self) -> dict[str, tuple[str, list[str]]]:
        if not self.snippets:
            return {}
        text = "#define TREADLE_EXPORTED\n" + whole_source(self.preambles, self.snippets.values())
        return {"_snippets.cpp": (self._with_own_snippets(text), self.snippet_flags)}


def _standard(processor: Target) -> Target:
    """A processor's name lets LLVM use features that nothing checks for, so the code is for its standard level."""
    levels = {"avx512f": "x86-64-v4", "avx2": "x86-64-v3", "sse4.2": "x86-64-v2"}
    level = next((name for feature, name in levels.items() if processor.has(feature)), processor.cpu)
    return processor._replace(cpu=level)


def _printing(site: Site) -> str:
    types = [ir.scalar_type(name) for name in site.types]
    operands = []
    for position, type in enumerate(types):
        slot = f"values[{position}].{'f' if type.is_float else 'i'}{8 * type.size}"
        if type in HALVES:
            operands.append(f"from_half(values[{position}].i16, {10 if type is ir.F16 else 7})")
        else:
            operands.append(slot if type.is_float or type.signed else f"(uint{8 * type.size}_t){slot}")
    return " ".join(printf_calls(site.check.message, [ir.F64 if t in HALVES else t for t in types], operands))


def _fault_record(site: Site, kernel: str, unit: str) -> str:
    """c/cpu.c fills the numbers into the message."""
    values: Any = [chr(position + 1) for position in range(abi.FAULT_VALUES)]
    thread: Any = [chr(14)]
    message = str(fault_error(site.check, values, site.location, kernel, thread, unit))
    return braces([_STATUSES.get(site.check.kind, "TREADLE_RUNTIME_ERROR"), string_literal(message), 0])
