"""From a kernel's IR to a whole file of CUDA C++, and what a launch has to know about the result."""

from __future__ import annotations

import functools
import hashlib
import os
from collections.abc import Mapping, Sequence, Set
from typing import Any, NamedTuple

from treadle._core.cuda import pipeline
from treadle._core.cuda.attributes import Limits, qualifiers, register_limit_for_walks, uses_llvm
from treadle._core.cuda.emitter import BodyEmitter, KernelCode
from treadle._core.cuda.facts import NO_FACTS, LaunchFacts
from treadle._core.cuda.mathdx import DeviceFunction
from treadle._core.cuda.ordering import OTHER_SLOTS, RecordDemand, plan_ordering
from treadle._core.cuda.snippets import snippet_texts, uses_dynamic_memory
from treadle._core.cuda.spellings import identifier, type_name
from treadle._core.cuda.target import MOST_STATIC_BYTES, Target
from treadle._core.cuda.thread_mapping import ThreadMapping, thread_loop
from treadle._core.cuda.tiles import lay_out_shared_memory
from treadle._core.errors import WarpCodegenError, WarpDeterminismError
from treadle._core.ir import Check, Function, Kernel, Location, Value
from treadle._core.ir.blocks import uses_blocks
from treadle._core.ir.grid import syncs_grid
from treadle._core.passes.analysis.effects import count_uses
from treadle._core.passes.blocks import BlockLayout
from treadle._core.passes.pipeline import check_skipped, run_passes

# Ahead-of-time images with this number are launched as they are. Raise it if those of earlier builds no longer can be:
# after a change to `Launch` or `Fault` in prelude/, to the grid that an entry expects, or to what `Interface` means.
LAUNCH_CONTRACT = 1

_BACKWARD_SUFFIX = "_backward"  # of the name of a backward kernel's function

# The optional files of prelude/, in the order in which they need each other.
_HELPERS = "half atomics faults records dynamic_memory reductions grid grid_barrier wide segments matrices".split()
_SPILLING = '#if __CUDACC_VER_MAJOR__ >= 13\n    asm volatile(".pragma \\"enable_smem_spilling\\";");\n#endif'


class Interface(NamedTuple):
    """The entry point takes one struct: a `Launch`, as in prelude/core.cuh, and then the packed arguments."""

    name: str
    entry: str
    width: int | None  # of its blocks, if its threads cooperate
    shared_bytes: int
    limits: Limits
    grid_stride: bool
    syncs_grid: bool
    reads_constant_params: bool
    sites: tuple[tuple[Check, Location | None], ...]  # what each number that it may report stands for
    records: RecordDemand | None = None  # if it orders its atomics; `Records` then follows the arguments
    mapping: ThreadMapping | None = None  # if it is for Treadle's own grid. Only the build that made it launches it.


class Translation(NamedTuple):
    code: str  # the entry point and what only it uses; `whole_source` adds the rest
    snippets: tuple[str, ...]  # the user's own C++
    interface: Interface
    spills: bool  # registers to shared memory
    linked: tuple[DeviceFunction, ...]
    needs: frozenset[str]  # see `KernelCode`
    constant_bytes: int  # of the symbol `params`
    notes: Sequence[tuple[Location | None, str]] = ()  # for `wp.explain`


def translate(
    kernel: Kernel,
    options: Mapping[str, Any],
    target: Target,
    layout: BlockLayout | None,
    facts: LaunchFacts = NO_FACTS,
) -> Translation:
    """Without `facts` or, where threads cooperate, a `layout`, it fits any launch."""
    check_skipped(options, pipeline.every_pass, "on CUDA")
    name, cooperates = kernel.function.name, uses_blocks(kernel.function)
    job = pipeline.Job(
        options, target, layout or BlockLayout(options["block_dim"]), uses_dynamic_memory(kernel.function, options)
    )
    job.facts = facts
    passes = pipeline.KERNEL_PASSES + pipeline.BLOCK_PASSES * cooperates + pipeline.LAST_PASSES
    function = run_passes(passes, kernel.function, job)
    syncs, (offsets, own_bytes) = syncs_grid(function), lay_out_shared_memory(function)
    shared_bytes = job.reserved_bytes + own_bytes
    ordering = plan_ordering(function, kernel.arrays, options)
    code = KernelCode(options, offsets, ordering)
    words, limits = qualifiers(name, options, target)
    words = words or register_limit_for_walks(function, options)
    snippets = snippet_texts(function, options)
    is_external = options["entry_point_abi"] != "warp"
    has_dynamic_memory = (shared_bytes and not is_external) or job.lends_memory
    if ordering and is_external:
        raise WarpDeterminismError(f"kernel '{name}' has an external entry point, so nothing would order its atomics")
    spills = bool(options["enable_cuda_smem_spilling"]) and not (
        has_dynamic_memory or options["mode"] == "debug" or uses_llvm(options)
    )

    width, repeats = options["block_dim"], options["grid_stride"] and not is_external
    mapping = ThreadMapping(width, facts.ndim, job.group, job.resident) if facts.own_grid else None
    code.thread_loop = thread_loop(mapping, width, cooperates, repeats)
    code.small_strides = {function.body.params[at] for x, _ in facts.arrays for at in x.strides if facts.small}
    has_loop = any(node.op == "each_thread" for node in function.body.nodes)
    fields, field_names = _arguments(kernel, function)
    constants = _constant_pointers(function, facts, field_names)
    pointers = [f"    char* const __restrict__ {x} = params.{x};" for x in dict.fromkeys(constants.values())]
    parameters = {param: f"params.{field}" for param, field in field_names.items()} | constants
    statements = BodyEmitter(code, function, parameters, 1 if has_loop else 2)
    if job.lends_memory and shared_bytes:
        code.needs.update(("dynamic_memory", "shared_memory"))
        statements.line(f"char* const shared_memory = last_shared_bytes({own_bytes});")
    if ordering:
        code.needs.update(("records", "faults", "atomics"))
        statements.line(f"{ordering.recorder_type} recorder(params.records, thread);")
    statements.emit()
    if ordering and ordering.counters:
        statements.line(f"if (!recorder.finish()) {statements.report(OTHER_SLOTS, ())}")
    launch = "{nullptr, 0, 1, {hardware_threads(), 1, 1, 1}}" if is_external else "params.launch"
    looped = statements.lines if has_loop else _in_loop(code.thread_loop, statements.lines)
    lines = [f"    const Launch launch = {launch};", *pointers, *looped]
    if syncs:
        lines.insert(0, "    GridBarrier* const barrier = find_grid_barrier();")
        lines.append("    __syncthreads();\n    grid_barrier(barrier, FINISHED);")
    if is_external:
        lines.insert(0, "    const Arguments& params = *(const Arguments*)::params;")
        if shared_bytes:
            lines.insert(0, _declare_static_tiles(name, shared_bytes, job.lends_memory))
            shared_bytes = 0
    body = "\n".join([*[_SPILLING] * spills, *lines])
    arguments = _declare_arguments(fields, function, is_external, bool(ordering), mapping is not None)
    head = "\n\n".join([arguments, *code.definitions])
    entry = _entry_name(kernel, None if options["strip_hash"] else "".join([*snippets, head, words, body]))
    signature = f'extern "C" __global__ void {words}{entry}({"" if is_external else "const Arguments params"})'
    interface = Interface(
        name,
        entry,
        options["block_dim"] if cooperates else None,
        shared_bytes,
        limits,
        options["grid_stride"],
        syncs,
        is_external,
        tuple(code.sites),
        ordering.demand if ordering else None,
        mapping,
    )
    return Translation(
        f"{head}\n\n{signature} {{\n{body}\n}}",
        snippets,
        interface,
        spills,
        job.linked,
        frozenset(code.needs),
        kernel.argument_bytes * is_external,
        job.notes,
    )


def whole_source(translations: Sequence[Translation]) -> str:
    """One file that holds several kernels."""
    snippets = list(dict.fromkeys(snippet for each in translations for snippet in each.snippets))
    codes = list(dict.fromkeys(each.code for each in translations))
    if len(codes) > 1:
        codes = [f"namespace kernel{k} {{\n\n{code}\n\n}}  // namespace kernel{k}" for k, code in enumerate(codes)]
    needs = {name for each in translations for name in each.needs}
    if "snippet_barriers" in needs:
        snippets = [read_source("prelude/snippet_barriers.cuh"), *snippets, "#undef __syncthreads"]
    return "\n".join(
        [
            *snippets,
            *_constant_params(translations),
            *_prelude(needs),
            "\n\n".join(codes),
            "\n}  // namespace treadle\n",
        ]
    )


def _declare_arguments(fields: str, function: Function, is_external: bool, is_ordered: bool, is_numbered: bool) -> str:
    if not is_external:
        first, last = "    Numbering numbering;\n" * is_numbered, "    Records records;\n" * is_ordered
        return f"struct Arguments {{\n{first}    Launch launch;\n{fields}{last}}};"
    alignment = max((param.type.size for param in function.body.params), default=1)
    return f"struct alignas({alignment}) Arguments {{\n{fields}}};"


def _constant_params(translations: Sequence[Translation]) -> list[str]:
    """The kernels of a file share one symbol, and each reads it as its own struct."""
    sizes = [each.constant_bytes for each in translations if each.interface.reads_constant_params]
    return [f'extern "C" {{ __constant__ __align__(8) char params[{max(1, *sizes)}]; }}\n'] if sizes else []


def _declare_static_tiles(name: str, size: int, lends_memory: bool) -> str:
    """Whoever launches an external entry point cannot know how much dynamic shared memory to give it."""
    if size > MOST_STATIC_BYTES or lends_memory:
        raise WarpCodegenError(
            f"kernel '{name}' has {size} bytes of tiles, but with \"external_constant_params\" it can have "
            f"{MOST_STATIC_BYTES}, and none beside a snippet's dynamic shared memory"
        )
    return f"    __shared__ __align__(16) char shared_memory[{size}];"


def _arguments(kernel: Kernel, function: Function) -> tuple[str, dict[Value, str]]:
    """The fields of the struct of arguments, and the name of the field of each parameter."""
    names: dict[int, str] = {}
    for array in kernel.arrays:
        stem = identifier(array.name)
        names |= {array.data: f"{stem}_data", array.grad: f"{stem}_grad"}
        names |= {position: f"{stem}_shape{axis}" for axis, position in enumerate(array.shape)}
        names |= {position: f"{stem}_stride{axis}" for axis, position in enumerate(array.strides)}
    params, used = function.body.params, count_uses(function)
    fields: dict[int, str] = {}
    lines, field_names, end = [], {}, 0
    for position, offset in sorted(enumerate(kernel.offsets), key=lambda pair: pair[1]):
        param = params[position]
        if used[param] and offset not in fields:
            name = names.get(position, f"at{offset}")
            fields[offset] = f"{name}_at{offset}" if name in fields.values() else name
            lines += [f"char unused{end}[{offset - end}];"] * (offset > end)
            lines.append(f"{type_name(param.type)} {fields[offset]};")
            end = offset + param.type.size
        field_names[param] = fields.get(offset, "unused")
    size = kernel.argument_bytes
    lines += [f"char unused{end}[{size - end}];"] * (size > end)
    return "".join(f"    {line}\n" for line in lines), field_names


def _constant_pointers(function: Function, facts: LaunchFacts, field_names: Mapping[Value, str]) -> dict[Value, str]:
    """Of arrays that nothing writes. Declared `__restrict__`, their loads may move and take the read-only cache."""
    pointers = (function.body.params[array.data] for array, known in facts.arrays if known.constant)
    used = count_uses(function)
    return {pointer: field_names[pointer] for pointer in pointers if used[pointer]}


def _in_loop(loop: Sequence[str], statements: Sequence[str]) -> list[str]:
    return [f"    {loop[0]} {{", *(f"        {line}" for line in loop[1:]), *statements, "    }"]


def _prelude(needs: Set[str]) -> list[str]:
    shared = ["extern __shared__ __align__(16) char shared_memory[];\n"] * ("shared_memory" in needs)
    names = ["scalars", "core", *(name for name in _HELPERS if name in needs)]
    return [*shared, "namespace treadle {\n", *(read_source(f"prelude/{name}.cuh") for name in names)]


@functools.cache
def read_source(path: str) -> str:
    with open(os.path.join(os.path.dirname(__file__), path), encoding="utf-8") as file:
        return file.read()


def _entry_name(kernel: Kernel, contents: str | None) -> str:
    """Spelt as Warp spells it, for programs that look the symbol up."""
    digest = "" if contents is None else "_" + hashlib.sha256(contents.encode(errors="replace")).hexdigest()[:8]
    name, has_gradients = kernel.function.name, any(array.data == array.grad for array in kernel.arrays)
    if has_gradients and name.endswith(_BACKWARD_SUFFIX):
        return f"{identifier(name.removesuffix(_BACKWARD_SUFFIX))}{digest}_cuda_kernel_backward"
    return f"{identifier(name)}{digest}_cuda_kernel_forward"
