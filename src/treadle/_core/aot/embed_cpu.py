"""Embeds kernels as the assembly of their vectorised code, for the target "cpu"."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from treadle._core import ir
from treadle._core.aot.c_text import Definitions, braces, read_part
from treadle._core.aot.c_witnesses import witnesses
from treadle._core.aot.cpu_plans import ExportedPlan, Hazards, Plans, may_meet
from treadle._core.aot.embedding import Embedded, Launches
from treadle._core.cpu import compiler, jit
from treadle._core.cpu.binary import ENTRY, Site, optimisation_level
from treadle._core.cpu.emit import support
from treadle._core.cpu.launch import privatisation
from treadle._core.cpu.launch.grid import EXTRA, lower_grid
from treadle._core.cpu.launch.planning import COPIED_BYTE, Planner, Way
from treadle._core.cpu.launch.variant import Variant
from treadle._core.cpu.pool import abi, source, task, transfers
from treadle._core.cpu.target import Target, portable_target
from treadle._core.cpu.transforms.loop_nest import Schedule
from treadle._core.cuda.spellings import HALVES, printf_calls, string_literal
from treadle._core.errors import ArgumentValueError
from treadle._core.ir.blocks import reachable_nodes
from treadle._core.ir.faults import fault_error
from treadle._core.ir.grid import uses_grid
from treadle._core.passes.analysis.argument_use import argument_use
from treadle._core.settings.build_options import BuildInputs
from treadle._core.snippets.host import compiler_flags, whole_source
from treadle._core.types.layout import POINTERS

_STATUSES = {"index": "TREADLE_INDEX_ERROR", "value": "TREADLE_VALUE_ERROR"}
# Older compilers cannot ask for the others, and no processor has these without them.
_CHECKED_FEATURES = "ssse3 sse4.2 popcnt avx avx2 fma bmi bmi2 avx512f avx512bw avx512cd avx512dq avx512vl".split()
_MOST_WIDTHS, _MOST_WORKERS = 3, 256  # as in c/
_TUNING = ("POLL_BUDGET", "SPIN_TIME", "FAULT_GRACE", "CHUNKS_PER_WORKER", "SHORTEST_CHUNK", "LONGEST_CHUNK")
_TRANSFERS = ("merge", "copy_strided")


class _Compiled(NamedTuple):
    record: tuple[Any, ...]  # a `Variant` of c/workers.c
    schedule: Schedule


class CpuEmbedder:
    target, device = "cpu", "the CPU"

    def __init__(self, definitions: Definitions, names: Sequence[Any], prefix: str) -> None:
        """No `names` of processors means this machine's level."""
        for name in names:
            if not isinstance(name, str):
                raise ArgumentValueError(
                    f'for the target "cpu", arch names a processor, such as "x86-64-v3"; got {name!r}'
                )
        processors = {_standard(portable_target(name)) for name in names or [None]}
        self.definitions, self.prefix = definitions, prefix
        # For each processor, the best first: the name of the entry of each LLVM text.
        self.entries: dict[Target, dict[str, str]] = {
            x: {} for x in sorted(processors, key=lambda x: (-len(x.features), x))
        }
        self.level = 0
        self.preambles: dict[str, None] = {}
        self.snippets: dict[str, str] = {}  # sources, by their symbols
        self.snippet_flags: list[str] = []

    def add(self, kernel: ir.Kernel, options: Mapping[str, Any], launches: Launches) -> Embedded:
        definitions, has_grid = self.definitions, uses_grid(kernel.function)
        kernel, grid_offset, state_bytes = lower_grid(kernel, options["block_dim"]) if has_grid else (kernel, 0, 0)
        planner = Planner(kernel, options)
        self.level = max(self.level, optimisation_level(options))
        self._add_snippets(planner.kernel.function, options)
        plans = Plans(planner, launches, is_phased=state_bytes > 0)
        tables, listed = _Tables(self, planner, plans.workers), plans.listed()
        is_indirect = argument_use(planner.kernel, planner.kernel.function).is_atomic_indirectly
        traits = planner.traits()
        has_atomics = bool(traits.updated) or is_indirect
        common = (
            tables.slots,
            traits.block_width,
            plans.most_in_order,
            grid_offset,
            state_bytes,
            has_grid,
            has_atomics,
            is_indirect,
        )
        code = definitions.table("CpuCode", [(tables.plans(listed, each), *common) for each in self.entries])
        size = grid_offset + EXTRA.size + 8 if has_grid else kernel.argument_bytes
        definitions.at_least("MOST_ARGUMENT_BYTES", size)
        return Embedded(code, size, any(plan.hazards and may_meet(plan.hazards.suspects) for plan in listed))

    def allow_strided_copies(self) -> None:
        """Every export has the routine."""

    def entry_of(self, text: str, processor: Target) -> str:
        """Variants that come to the same code share it."""
        entries = self.entries[processor]
        return entries.setdefault(text, self._symbol(processor, f"entry{len(entries)}"))

    def _symbol(self, processor: Target, stem: str) -> str:
        return f"treadle_{stem}_{list(self.entries).index(processor)}_{self.prefix}"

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

    def finish(self) -> str:
        needs = {x: [name for name in _CHECKED_FEATURES if x.has(name)] for x in self.entries}
        least = {_family(x): ", ".join(names) or _family(x) for x, names in needs.items()}
        self.definitions.at_least("MOST_SLOTS", 1)
        self.definitions.macros |= {name: source.CONSTANTS[name] for name in _TUNING} | {
            **{"FAULT_VALUES": abi.FAULT_VALUES, "WORK_PER_WORKER": task.WORK_PER_WORKER},
            **{"COPIED_BYTE": COPIED_BYTE, "MOST_COPIED_BYTES": privatisation.MOST_BYTES},
            "LEAST_PROCESSORS": string_literal(", or with ".join(least.values())),
        }
        parts, choices = [*map(read_part, ("cores.c", "pool.c", "workers.c", "plans.c", "cpu.c"))], []
        for number, (processor, names) in enumerate(needs.items()):
            guard = f"#ifdef __{_family(processor)}__"
            test = " && ".join(f'__builtin_cpu_supports("{name}")' for name in names)
            choices += [
                guard,
                *["    __builtin_cpu_init();"] * bool(test),
                f"    if ({test or 'true'}) return {number};",
                "#endif",
            ]
            symbols = [*self.entries[processor].values(), *(self._symbol(processor, name) for name in _TRANSFERS)]
            parts += [
                guard,
                *(
                    f'__attribute__((visibility("hidden"))) void {x}(Worker*, const void*, int64_t, int64_t);'
                    for x in symbols
                ),
            ]
            parts += ["__asm__(", *self._assembly(processor, symbols), ");"]
            parts += ["#else", *(f"#define {symbol} NULL" for symbol in symbols), "#endif"]
        routines = braces(tuple(self._symbol(processor, name) for name in _TRANSFERS) for processor in self.entries)
        parts += ["static int best_processor(void) {", *choices, "    return -1;", "}"]
        parts += [
            "static const Transfers* transfers_for(int processor) {",
            f"    static const Transfers all[] = {routines};",
        ]
        return "\n".join([*parts, "    return &all[processor];", "}"])

    def _assembly(self, processor: Target, symbols: Sequence[str]) -> Iterator[str]:
        texts = [
            self._with_own_snippets(text).replace(f"@{ENTRY}(", f"@{entry}(")
            for text, entry in self.entries[processor].items()
        ]
        routines, suffix = source.llvm_text("transfers", processor), self._symbol(processor, "")[len("treadle_") :]
        routines = re.sub(
            f"@({'|'.join(_TRANSFERS)})\\(", lambda match: f"@{self._symbol(processor, match[1])}(", routines
        )
        text = jit.standalone_assembly(
            [*texts, routines, support.source(processor)], symbols, processor, self.level, suffix
        )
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


class _Tables:
    """The records of c/plans.c for one kernel."""

    def __init__(self, embedder: CpuEmbedder, planner: Planner, workers: int | None) -> None:
        self._embedder, self._definitions, self._planner = embedder, embedder.definitions, planner
        self._workers, self._traits = min(workers or _MOST_WORKERS, _MOST_WORKERS), planner.traits()
        traits, rows = self._traits, []
        for position in traits.accessed:
            array = traits.arrays[position]
            place = traits.offsets[array.data], traits.offsets[array.shape[0]] - POINTERS.size
            is_only_updated = all(node.op == "atomic" for node in planner.updates.accesses[array])
            uses = position in traits.written, position in traits.updated, is_only_updated
            rows.append((*place, len(array.shape), array.element_size, *uses))
        self._definitions.at_least("MOST_SLOTS", len(rows))
        self.slots = self._definitions.table("Slot", [*rows, (0,) * 7])
        self._suspects: dict[int, str] = {}  # by the `id` of the hazards

    def _slot(self, position: int) -> str:
        return f"{self.slots} + {self._traits.accessed.index(position)}"

    def plans(self, plans: Sequence[ExportedPlan], processor: Target) -> str:
        end = (*[0] * 8, "UNORDERED", *[0] * 4)
        return self._definitions.table("Plan", [*(self._plan(plan, processor) for plan in plans), end])

    def _plan(self, plan: ExportedPlan, processor: Target) -> tuple[Any, ...]:
        variant, layout, traits = plan.variant, plan.variant.layout, self._traits
        pairs = (zip(x.strides, y, strict=True) for x, y in zip(traits.arrays, variant.strides, strict=True))
        strides = {traits.offsets[at]: stride for pair in pairs for at, stride in pair if stride is not None}
        ways = [*(self._way(way, plan.has_trials, processor) for way in plan.ways), (*[0] * 7, ((0,) * 4,), 0)]
        return (
            *((layout.ndim, True, layout.within_rows, layout.tiled) if layout else (variant.ndim, False, False, False)),
            *(plan.least_threads, plan.longest_row or "INT64_MAX"),
            self._definitions.table("Stride", [*strides.items(), (0, 0)]),
            *(bool(variant.aliased), plan.order.name, plan.hazards and self._hazards(plan.hazards)),
            *(variant.axes[0], sum(1 << axis for axis in variant.axes[: variant.axis + 1])),
            self._definitions.table("Way", ways),
        )

    def _hazards(self, hazards: Hazards) -> str:
        if id(hazards) not in self._suspects:
            definitions, suspects = self._definitions, hazards.suspects
            lists = [position for position, _ in suspects.crowded], [k for pair in hazards.twins for k in pair]
            tables = [definitions.table("const Slot*", [*map(self._slot, each), None]) for each in lists]
            search = ("search_witnesses", witnesses(definitions, suspects)) if suspects.pairs else (None, None)
            self._suspects[id(hazards)] = definitions.table("Suspects", [(bool(suspects.certain), *tables, *search)])
        return self._suspects[id(hazards)]

    def _way(self, way: Way, has_trials: bool, processor: Target) -> tuple[Any, ...]:
        variant, planner = way.variant, self._planner
        first, schedule = self._compiled(variant, processor)
        rivals = schedule.rivals[: (_MOST_WIDTHS - 1) * has_trials]
        variants = (first, *(self._compiled(variant._replace(width=width), processor).record for width in rivals))
        scalars = {k: planner.updates.summed_type(planner.kernel.arrays[k]) or "" for k in variant.copied}
        copied = [
            (self._slot(k), *map("(int64_t){}ull".format, (x % 2**64 for x in transfers.summing(scalar))))
            for k, scalar in scalars.items()
        ]
        lanes = variant.layout.width if variant.layout else 1
        return (
            *(1 if variant.serial else self._workers, variant.by_rows),
            self._definitions.table("Copied", [*copied, (0, 0, 0)]) if copied else None,
            *(way.time / lanes, way.overhead, schedule.time / lanes * planner.is_predictable),
            *(len(variants), variants, self._definitions.variable("Experience")),
        )

    def _compiled(self, variant: Variant, processor: Target) -> _Compiled:
        planner, definitions = self._planner, self._definitions
        updates, name = planner.updates_for(variant.layout), planner.kernel.function.name
        text, module, schedule = compiler.translate(
            updates, planner.kernel.offsets, variant, planner.options, processor
        )
        records = []
        for site in module.sites:
            if site.check.kind == "print":
                records.append(braces(["TREADLE_OK", 0, printer := definitions.new_name("print")]))
                definitions.texts.append(
                    f"static void {printer}(const Scalar* values) {{ (void)values; {_printing(site)} }}"
                )
            else:
                records.append(_fault_record(site, name, "thread" if variant.layout is None else "block"))
        entry, sites = self._embedder.entry_of(text, processor), definitions.table("Site", records) if records else None
        return _Compiled((entry, module.scratch_bytes, schedule.width, sites), schedule)


def _family(processor: Target) -> str:
    return processor.architecture.replace("arm64", "aarch64")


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
    """c/workers.c fills the numbers into the message."""
    values: Any = [chr(position + 1) for position in range(abi.FAULT_VALUES)]
    thread: Any = [chr(14)]
    message = str(fault_error(site.check, values, site.location, kernel, thread, unit))
    return braces([_STATUSES.get(site.check.kind, "TREADLE_RUNTIME_ERROR"), string_literal(message), 0])
