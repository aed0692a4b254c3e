"""An export's functions in C: those that the header declares, and their entries for tvm-ffi."""

from __future__ import annotations

import inspect
import os
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from treadle._core import ir
from treadle._core.aot import c_config
from treadle._core.aot.c_parameters import Parameter, Role, flatten, require_distinct
from treadle._core.aot.c_text import Definitions, braces, comment
from treadle._core.aot.embedding import Embedded, Embedder, Launches
from treadle._core.cuda.spellings import string_literal
from treadle._core.errors import ArgumentValueError
from treadle._core.ir.blocks import uses_blocks
from treadle._core.ir.grid import syncs_grid
from treadle._core.passes.analysis.argument_use import argument_use
from treadle._core.passes.analysis.thread_range import ThreadRange, thread_range
from treadle._core.passes.simplify import simplify
from treadle._core.runtime.launch.kernels import Kernel
from treadle._core.settings.launch import LaunchConfig, grid_sync_problem


class Function(NamedTuple):
    name: str  # without the export's
    parameters: Sequence[Parameter]
    declaration: str  # with its comment
    record: str  # the name of its `Kernel` of c/records.c


class Built(NamedTuple):
    """A kernel for one target."""

    embedder: Embedder
    kernel: ir.Kernel
    options: dict[str, Any]
    threads: ThreadRange
    launches: Launches
    embedded: Embedded


def define_forward(
    definitions: Definitions,
    prefix: str,
    name: str,
    kernel: Kernel,
    config: LaunchConfig | None,
    embedders: Sequence[Embedder],
) -> tuple[Function, list[Built]]:
    parameters = flatten(kernel.key, kernel.parameters, kernel.definition.defaults)
    builds = [_build(name, kernel, parameters, config, embedder) for embedder in embedders]
    uses = [argument_use(built.kernel, simplify(built.kernel.function)) for built in builds]
    written = {array.pointer for use in uses for array in use.arrays if array.writes}
    parameters = [x._replace(is_written=x.offset in written and x.role is not Role.INDICES) for x in parameters]
    notes, codes = inspect.cleandoc(kernel.__doc__ or "").splitlines(), [built.embedded.code for built in builds]
    return define_kernel(definitions, prefix, name, notes, parameters, builds, config, "run_forward", codes), builds


def _build(
    name: str, kernel: Kernel, parameters: Sequence[Parameter], config: LaunchConfig | None, embedder: Embedder
) -> Built:
    lowered, options = kernel.lower(embedder.target, config.block_threads if config else None, config)
    options["verify_fp"] = False  # Its reports are Python's to make.
    if config and syncs_grid(lowered.function) and (problem := grid_sync_problem(config, 1)):
        raise ArgumentValueError(f"cannot launch kernel '{name}': {problem}")
    threads = thread_range(lowered, dict(bound for parameter in parameters for bound in parameter.bounds()))
    launches = Launches(
        len(threads.axes) or 1, uses_blocks(lowered.function), len(threads.axes) - 1 in threads.block_axes, config
    )
    return Built(embedder, lowered, options, threads, launches, embedder.add(lowered, options, launches))


def build_table(definitions: Definitions, rows: Mapping[str, tuple[Any, ...]]) -> str:
    """The `Build`s of c/records.c, from those of some targets."""
    return definitions.table("Build", [rows.get(target, (0, (), *[0] * 5, (), 0)) for target in ("cpu", "cuda")])


def define_kernel(
    definitions: Definitions,
    prefix: str,
    name: str,
    notes: Sequence[str],
    parameters: Sequence[Parameter],
    builds: Sequence[Built],
    config: LaunchConfig | None,
    run: str,
    codes: Sequence[str],
) -> Function:
    """A function whose call is a launch. In C, `run` makes it, with the one of `codes` for the device."""
    rows = {
        x.embedder.target: (*_build_row(definitions, x, parameters), code)
        for x, code in zip(builds, codes, strict=True)
    }
    table, configure = build_table(definitions, rows), config and definitions.new_name("configure")
    if config:
        definitions.texts.append(c_config.setter(str(configure), config))
    fields = run, False, table, configure, os.getpid() if config and config.holds_objects() else 0
    ranges = [built.threads for built in builds]
    is_known = all(all(x.axes) and (x.lanes_may_repeat or not x.block_axes) for x in ranges)
    last = {"const TreadleDim* dim": "dim: may be NULL" if is_known else "dim: the arguments do not imply it"}
    last["const TreadleLaunchConfig* config"] = ""
    device = " or ".join(built.embedder.device for built in builds)
    return _define(definitions, prefix, name, notes, parameters, device, fields, last, "launch_kernel({}, dim, config)")


def define_function(
    definitions: Definitions,
    prefix: str,
    name: str,
    notes: Sequence[str],
    parameters: Sequence[Parameter],
    embedders: Sequence[Embedder],
    run: str,
    gives_id: bool,
) -> Function:
    """A function whose call is no launch."""
    last = {"void* stream": "stream: for CUDA; NULL is the current one of tvm-ffi, or else the default stream"}
    last |= {"uint64_t* id": "id: gets the id for kernels"} if gives_id else {}
    device, call = (
        " or ".join(x.device for x in embedders),
        f"call_function({{}}, stream, {'id' if gives_id else 'NULL'})",
    )
    return _define(definitions, prefix, name, notes, parameters, device, (run, gives_id, 0, 0, 0), last, call)


def _build_row(definitions: Definitions, built: Built, parameters: Sequence[Parameter]) -> tuple[Any, ...]:
    threads, config = built.threads, built.launches.config
    places = {(x.name, x.axis or 0): (k, at) for k, each in enumerate(parameters) for at, x in each.bounds()}
    rows = (
        [(*places[x.array, x.axis], x.scale, x.shift, x.is_limit, x.is_needed) for x in axis] for axis in threads.axes
    )
    extents = tuple(definitions.table("Extent", [*axis, (0,) * 6]) if axis else None for axis in rows)
    return (
        *(len(extents), extents, sum(1 << axis for axis in threads.block_axes)),
        *(
            threads.lanes_may_repeat,
            threads.needs_whole_blocks,
            built.launches.cooperates,
            syncs_grid(built.kernel.function),
        ),
        config.block if config else (built.options["block_dim"], 1, 1),
    )


def _define(
    definitions: Definitions,
    prefix: str,
    name: str,
    notes: Sequence[str],
    parameters: Sequence[Parameter],
    device: str,
    fields: tuple[Any, ...],
    last: Mapping[str, str],
    call: str,
) -> Function:
    """`fields` end its `Kernel`. `last` has the parameters that follow its own, with their comments."""
    require_distinct(name, parameters)
    definitions.at_least("MOST_PARAMETERS", len(parameters))
    definitions.at_least("MOST_ARGUMENT_BYTES", max((parameter.end for parameter in parameters), default=0))
    table = (
        definitions.table("Parameter", [parameter.record(device) for parameter in parameters]) if parameters else None
    )
    record = definitions.table("Kernel", [(string_literal(name), len(parameters), table, *fields)])
    signature = f"TreadleStatus {prefix}_{name}({', '.join([*(x.declaration() for x in parameters), *last])})"
    lines = [
        f"{signature} {{",
        *(f"    {statement}" for parameter in parameters if (statement := parameter.conversion())),
        f"    const void* const values[] = {braces(parameter.address() for parameter in parameters)};",
        f"    return {call.format(f'{record}, values')};",
        "}\n",
    ]
    definitions.texts.append("\n".join(lines))
    described = [*notes, *[""] * bool(notes)]
    for x in parameters:
        use = x.note or ("written" if x.is_written else "not written") * (x.ndim > 0)
        described.append(f"{x.c_name}: {x.description(device)}" + f", {use}" * bool(use))
    return Function(name, parameters, f"{comment([*described, *filter(None, last.values())])}\n{signature};", record)


def tvm_ffi_entry(symbol: str, function: Function, is_weak: bool) -> str:
    """A weak one may be in several exports of a program."""
    lines = [
        "__attribute__((weak))\n" * is_weak
        + f"int32_t __tvm_ffi_{symbol}(void* self, const Any* arguments, int32_t count, Any* result) {{",
        "    (void)self;",
        f"    return call_from_tvm_ffi({function.record}, arguments, count, result);",
        "}",
    ]
    return "\n".join(lines)
