"""From a kernel's IR to a whole file of CUDA C++, and what a launch has to know about the result."""

from __future__ import annotations

import functools
import hashlib
import os
from collections.abc import Mapping
from typing import Any, NamedTuple

from treadle.cuda.attributes import Limits, qualifiers, uses_llvm
from treadle.cuda.barriers import place_barriers
from treadle.cuda.emitter import BodyEmitter, KernelCode
from treadle.cuda.spellings import identifier, type_name
from treadle.cuda.target import Target
from treadle.cuda.tiles import TilePlan
from treadle.ir import Check, Function, Kernel, Location, Value
from treadle.ir.blocks import reachable_nodes, shared_root, uses_blocks
from treadle.passes import simplify
from treadle.passes.blocks import BlockLayout, fuse_parallel_loops, lockstep
from treadle.passes.effects import count_uses

BACKWARD_SUFFIX = "_backward"  # of the name of a backward kernel's function

# The optional files of prelude/, and a word that shows that generated code needs each.
_HELPERS = {"half": "float16", "atomics": "atomic_update(", "faults": "report(", "reductions": "block_reduce<"}
_SPILLING = '#ifdef __CUDACC__\n    asm volatile(".pragma \\"enable_smem_spilling\\";");\n#endif'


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


class Translation(NamedTuple):
    source: str
    interface: Interface
    spills: bool  # registers to shared memory


def translate(kernel: Kernel, options: Mapping[str, Any], target: Target, layout: BlockLayout | None) -> Translation:
    """A kernel whose threads cooperate is specialised on `layout`. Without one, it fits any launch."""
    name, cooperates = kernel.function.name, uses_blocks(kernel.function)
    function = simplify(kernel.function)
    if options["deterministic"]:
        _refuse_unordered_sums(function)
    if cooperates:
        function = fuse_parallel_loops(simplify(lockstep(function, layout or BlockLayout(options["block_dim"]))))
    tiles = TilePlan(function, options["block_dim"])
    code = KernelCode(options, tiles, place_barriers(function, tiles))
    words, limits = qualifiers(name, options, target)
    is_external = options["entry_point_abi"] != "warp"
    spills = bool(options["enable_cuda_smem_spilling"]) and not (
        tiles.shared_bytes or options["mode"] == "debug" or uses_llvm(options)
    )

    alignment = max((param.type.size for param in function.body.params), default=1)
    fields, parameters = _arguments(kernel, function)
    statements = BodyEmitter(code, function, parameters, 2)
    statements.emit()
    body = "\n".join([*[_SPILLING] * spills, *_thread_loop(statements.lines, options, cooperates, is_external)])
    if is_external:
        declarations = (
            f'struct alignas({alignment}) Arguments {{\n{fields}}};\nextern "C" {{ __constant__ Arguments params; }}'
        )
    else:
        declarations = f"struct Arguments {{\n    Launch launch;\n{fields}}};"
    generated = "\n\n".join([declarations, *code.definitions])
    head = "\n".join([*_snippets(function, options), *_prelude(generated + body), generated])
    entry = _entry_name(name, None if options["strip_hash"] else head + words + body)
    signature = f'extern "C" __global__ void {words}{entry}({"" if is_external else "const Arguments params"})'
    interface = Interface(
        name,
        entry,
        options["block_dim"] if cooperates else None,
        tiles.shared_bytes,
        limits,
        options["grid_stride"],
        False,
        is_external,
        tuple(code.sites),
    )
    return Translation(f"{head}\n\n{signature} {{\n{body}\n}}\n\n}}  // namespace treadle\n", interface, spills)


def _refuse_unordered_sums(function: Function) -> None:
    for node in reachable_nodes(function):
        if node.op == "atomic" and node.attr.operation == "add" and node.attr.type.is_float:
            if shared_root(node.args[0]) is None:
                raise NotImplementedError(
                    f"kernel '{function.name}' adds floats to '{node.attr.name}' atomically, which Treadle can make "
                    "deterministic on the CPU only"
                )


def _arguments(kernel: Kernel, function: Function) -> tuple[str, dict[Value, str]]:
    """The fields of the struct of arguments, and the expression for each parameter."""
    names = {}
    for array in kernel.arrays:
        stem = identifier(array.name)
        names |= {array.data: f"{stem}_data", array.grad: f"{stem}_grad"}
        names |= {position: f"{stem}_shape{axis}" for axis, position in enumerate(array.shape)}
        names |= {position: f"{stem}_stride{axis}" for axis, position in enumerate(array.strides)}
    params, used = function.body.params, count_uses(function)
    fields: dict[int, str] = {}
    lines, expressions, end = [], {}, 0
    for position, offset in sorted(enumerate(kernel.offsets), key=lambda pair: pair[1]):
        param = params[position]
        if used[param] and offset not in fields:
            name = names.get(position, f"at{offset}")
            fields[offset] = f"{name}_at{offset}" if name in fields.values() else name
            lines += [f"char unused{end}[{offset - end}];"] * (offset > end)
            lines.append(f"{type_name(param.type)} {fields[offset]};")
            end = offset + param.type.size
        expressions[param] = f"params.{fields.get(offset)}"
    size = max((offset + param.type.size for offset, param in zip(kernel.offsets, params, strict=True)), default=0)
    lines += [f"char unused{end}[{size - end}];"] * (size > end)
    return "".join(f"    {line}\n" for line in lines), expressions


def _thread_loop(statements: list[str], options: Mapping[str, Any], cooperates: bool, is_external: bool) -> list[str]:
    """Runs the statements for each logical thread that falls to this hardware thread."""
    width, repeats = options["block_dim"], options["grid_stride"] and not is_external
    launch = "{nullptr, 0, 1, {hardware_threads(), 1, 1, 1}}" if is_external else "params.launch"
    if cooperates:
        start, step = "int64 block = hardware_block()", "block += hardware_blocks()"
        inside, index = f"block * {width} < launch.threads()", f"block * {width} + hardware_lane()"
        statements = statements + ["        __syncthreads();  // the next block reuses the tiles"] * repeats
    else:
        start, step = "int64 index = hardware_thread()", "index += hardware_threads()"
        inside, index = "index < launch.threads()", "index"
    return [
        f"    const Launch launch = {launch};",
        f"    for ({start}; {inside}; {step}) {{" if repeats else f"    if (const {start}; {inside}) {{",
        f"        const Thread thread(launch, {index});",
        *statements,
        "    }",
    ]


def _snippets(function: Function, options: Mapping[str, Any]) -> list[str]:
    """The user's own C++."""
    sources = {node.attr.source: None for node in reachable_nodes(function) if node.op == "native"}
    extra = options["extra_build_options"]
    preamble = [extra.preamble] if extra else []
    if not sources and not any(preamble):
        return []
    from treadle import snippets

    return [snippets.header(), *preamble, *sources]


def _prelude(generated: str) -> list[str]:
    has_shared_memory = "shared_memory" in generated or _HELPERS["reductions"] in generated
    shared = ["extern __shared__ __align__(16) char shared_memory[];\n"] * has_shared_memory
    helpers = [read_source(f"prelude/{name}.cuh") for name, word in _HELPERS.items() if word in generated]
    return [*shared, "namespace treadle {\n", read_source("prelude/core.cuh"), *helpers]


@functools.cache
def read_source(path: str) -> str:
    with open(os.path.join(os.path.dirname(__file__), path), encoding="utf-8") as file:
        return file.read()


def _entry_name(name: str, contents: str | None) -> str:
    """Spelt as Warp spells it, for programs that look the symbol up."""
    digest = "" if contents is None else "_" + hashlib.sha256(contents.encode(errors="replace")).hexdigest()[:8]
    direction = "backward" if name.endswith(BACKWARD_SUFFIX) else "forward"
    return f"{identifier(name.removesuffix(BACKWARD_SUFFIX))}{digest}_cuda_kernel_{direction}"
