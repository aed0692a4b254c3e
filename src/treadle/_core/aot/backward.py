"""The exported backward pass of a kernel. c/backward.c runs it.

It is `wp.launch(..., adjoint=True)`, for arrays that do not overlap. In the place of a tape, the caller keeps a copy of
each array whose earlier contents the gradient needs.
"""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from typing import Any, NamedTuple

from treadle._core import ir
from treadle._core.aot.c_parameters import Parameter, Role
from treadle._core.aot.c_text import Definitions
from treadle._core.aot.c_wrappers import Built, Function, define_kernel
from treadle._core.aot.embedding import Embedded
from treadle._core.cuda.spellings import string_literal
from treadle._core.errors import ArgumentValueError, WarpCodegenError
from treadle._core.passes.analysis.argument_use import argument_use
from treadle._core.passes.autodiff import (
    INDIRECT,
    JOURNAL,
    ROWS,
    SAVED_SUFFIX,
    Backward,
    Ordered,
    Request,
    differentiate,
)
from treadle._core.passes.autodiff.footprints import Footprints
from treadle._core.passes.simplify import simplify
from treadle._core.runtime.launch.adjoint.derivatives import ONE_BY_ONE
from treadle._core.runtime.launch.adjoint.packing import needed_from_before
from treadle._core.settings.launch import LaunchConfig
from treadle._core.types import layout, scalars
from treadle._core.types.annotations import ArrayType
from treadle._core.types.structs import Struct

SUFFIX = "_backward"
_GRADIENT_OFFSET = 8  # in a descriptor


class _Pass(NamedTuple):
    backward: Backward
    code: Embedded | None  # None if it has nothing to do
    recorder: Embedded | None
    uses: dict[str, str]  # of each gradient, by the name of its array: a `Use` of c/backward.c


def differentiable(parameters: Sequence[Parameter], kernel: ir.Kernel) -> list[Parameter]:
    """The arrays that can have a gradient."""
    floats, arrays = Footprints(kernel).floats, (x for x in parameters if x.role in (Role.ARRAY, Role.INDEXED))
    return [
        x for x in arrays if x.scalar in scalars.FLOAT_TYPES or (isinstance(x.type.dtype, Struct) and x.name in floats)
    ]


def define_backward(
    definitions: Definitions, prefix: str, forward: Function, builds: Sequence[Built], wanted: Collection[str] | None
) -> Function:
    """`wanted` names the inputs that get a gradient; None is all. What the kernel writes always has one."""
    arrays = differentiable(forward.parameters, builds[0].kernel)
    for name in sorted(set(wanted or ()) - {array.name for array in arrays}):
        raise ArgumentValueError(f"backward names '{name}', which is no array of floats of kernel '{forward.name}'")
    arrays = [array for array in arrays if wanted is None or array.name in wanted or array.is_written]
    if not arrays:
        raise ArgumentValueError(f"kernel '{forward.name}' has no array of floats, so it has no backward pass")
    definitions.include("backward.c")
    config = builds[0].launches.config and builds[0].launches.config.for_backward_pass()
    passes = [_passes(built, arrays, config) for built in builds]
    made = [each for pair in passes for each in pair if isinstance(each, _Pass)]
    codes = [code for each in made for code in (each.code, each.recorder) if code]
    sizes = [*(each.backward.kernel.argument_bytes for each in made), *(code.argument_bytes for code in codes)]
    end = max(*sizes, *(built.embedded.argument_bytes for built in builds), *(x.end for x in forward.parameters))
    parameters = [
        x._replace(default=None, note=x.note or "as the call left it" * bool(x.ndim)) for x in forward.parameters
    ]

    def add(name: str, array: Parameter, is_written: bool, note: str) -> None:
        offset = end + -end % 8 + (len(parameters) - len(forward.parameters)) * layout.DESCRIPTOR.size
        type = ArrayType(array.type.dtype, array.ndim)
        parameters.append(
            array._replace(
                name=name, type=type, role=Role.ARRAY, offset=offset, is_written=is_written, default=None, note=note
            )
        )

    for array in arrays:
        is_updated = any(each.uses[array.name] == "UPDATES" for each in made)
        use = "updated in place" if array.is_written and is_updated else "added to" if is_updated else "left as it is"
        add(f"adj_{array.name}", array, is_updated, f"the gradient of {array.c_name}, {use}; NULL stands for zeros")
    for array in forward.parameters:
        if any(array.name in needed_from_before(each.backward) for each in made):
            add(f"before_{array.name}", array, False, f"what {array.c_name} held before the forward call")
    records = []
    for built, pair in zip(builds, passes, strict=True):
        built.embedder.allow_strided_copies()
        order = "depends_on_order" if built.embedded.may_depend_on_order else None
        rows = [_record(definitions, each, parameters) for each in pair]
        records.append(definitions.table("Gradient", [(len(forward.parameters), order, built.embedded.code, *rows)]))
    notes = [f"The backward pass of a call of {prefix}_{forward.name}, with the arguments and the dim of that call."]
    return define_kernel(
        definitions, prefix, forward.name + SUFFIX, notes, parameters, builds, config, "run_backward", records
    )


def _passes(built: Built, arrays: Sequence[Parameter], config: LaunchConfig | None) -> tuple[_Pass, _Pass | str]:
    """For threads that are independent, and for those that are not. In the place of the second may stand why not."""
    kernel, footprints = built.kernel, Footprints(built.kernel)
    overlaps = frozenset((name, name) for name in footprints.reads.keys() & footprints.writes.keys())
    negative = footprints.negative_arguments(b"\xff" * kernel.argument_bytes) if overlaps else frozenset[int]()
    request = Request(frozenset(array.name for array in arrays), overlaps, negative=negative)
    outputs = footprints.writes.keys() - footprints.reads.keys()
    built = built._replace(launches=built.launches._replace(config=config))
    usual = _pass(built, request, arrays, outputs, built.options)
    if built.launches.cooperates or not built.embedded.may_depend_on_order:
        return usual, "its blocks depend on each other's order, which an exported backward pass cannot reverse"
    try:
        in_order = request._replace(ordered=Ordered(built.launches.axes, False))
        return usual, _pass(built, in_order, arrays, outputs, {**built.options, **ONE_BY_ONE})
    except WarpCodegenError as error:
        return usual, f"its threads depend on each other's order, and then: {error}"


def _pass(
    built: Built, request: Request, arrays: Sequence[Parameter], outputs: Collection[str], options: Mapping[str, Any]
) -> _Pass:
    backward = differentiate(built.kernel, request, options["block_dim"], built.embedder.target)
    refusal = f"cannot export the backward pass of kernel '{built.kernel.function.name}'"
    if backward.doubts:
        raise WarpCodegenError(f"{refusal}: {backward.doubts[0].message}")
    if INDIRECT in needed_from_before(backward):
        raise WarpCodegenError(
            f"{refusal}: it needs values that the kernel may overwrite through a mesh or an array of structs. "
            "Write to a plain array"
        )
    kernel, recorder = backward.kernel, backward.recorder
    written = {use.pointer for use in argument_use(kernel, simplify(kernel.function)).arrays if use.writes}
    uses = {}
    for array in arrays:
        is_written = array.offset + _GRADIENT_OFFSET in written
        uses[array.name] = "READS" if not is_written else "SPOILS" if array.name in outputs else "UPDATES"
    code = built.embedder.add(kernel, options, built.launches) if kernel.function.body.nodes else None
    recording = built.embedder.add(recorder.kernel, options, built.launches) if recorder else None
    return _Pass(backward, code, recording, uses)


def _record(definitions: Definitions, made: _Pass | str, parameters: Sequence[Parameter]) -> tuple[Any, ...]:
    """A `Pass` of c/backward.c."""
    if isinstance(made, str):
        return (string_literal(made), *[0] * 8)
    kernel, recorder = made.backward.kernel, made.backward.recorder
    positions = {parameter.name: at for at, parameter in enumerate(parameters)}
    pointers = {array.name: kernel.offsets[array.data] for array in kernel.arrays}

    def table(rows: Sequence[tuple[str, str, int, str]]) -> str:
        full = [(positions[kind + name], positions[name], at, use, kind == "adj_") for kind, name, at, use in rows]
        return definitions.table("Companion", [*full, (0, 0, 0, "READS", False)])

    rows = [
        ("adj_", name, parameters[positions[name]].offset + _GRADIENT_OFFSET, use) for name, use in made.uses.items()
    ]
    rows += [("before_", name, pointers[name + SAVED_SUFFIX], "READS") for name in sorted(made.backward.reads_before)]
    code = made.code and made.code.code
    if recorder is None or made.recorder is None:
        return None, code, None, table(rows), *[0] * 5
    copies = table([("before_", name, pointers[name], "SPOILS") for name in sorted(recorder.copied)])
    journal = pointers[JOURNAL], pointers[ROWS], recorder.cell_size, definitions.variable("int32_t", first=1)
    return None, code, made.recorder.code, table(rows), copies, *journal
