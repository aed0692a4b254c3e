"""Runs a generated kernel in two ways, and compares all that it wrote or the error that it raised."""

import contextlib
import random
from unittest import mock

import numpy as np

import treadle as wp
from treadle._core.cpu.emit import support
from treadle._core.cpu.launch import axis_order, planning
from treadle._core.cpu.launch.notes import Notes
from treadle._core.cpu.launch.variant import HEADER_BYTES
from treadle._core.cpu.target import Target, host_target
from treadle._core.cpu.transforms import loop_vectorisation
from treadle._core.ir.interpreter import run_kernel
from treadle._core.runtime.launch import arguments
from treadle._core.settings.scopes import global_values

from generated.accesses import generate_accesses
from generated.dependences import generate_dependences
from generated.elements import scalar_arrays
from generated.loops import generate_loops
from generated.memory import Memory
from generated.programs import generate

# With these, a small launch gets the code of a large one: fixed rows, streamed stores, and atomics among workers.
_THRESHOLDS = ("_LEAST_THREADS_FOR_FIXED_ROWS", "LEAST_STREAMED_BYTES", "_SHARING_OVERHEAD", "_COPY_OVERHEAD")


def every_width():
    """All that the cost model may choose or the tuner try."""
    lanes = host_target().lanes
    return 1, lanes, 2 * lanes


@contextlib.contextmanager
def shaped_for(vector_bits):
    """Kernels are written as for a processor with such vectors, and LLVM makes that run on this one."""
    with (
        mock.patch.object(support, "_saves_vectors", return_value=support._saves_vectors(host_target())),
        mock.patch.object(Target, "vector_bits", vector_bits),
        mock.patch.dict(global_values, cache_kernels=False),
    ):
        yield


@contextlib.contextmanager
def _declared(program, name):
    print(program.source)  # for the report of a failure
    namespace = {"wp": wp, "__name__": name}
    wp.exec_source(program.source, namespace)
    yield namespace["kernel"]
    namespace["kernel"].module.unload()


@contextlib.contextmanager
def planned(width, as_if_large=False):
    """A `width` of None leaves it to the cost model."""
    plan = planning.Planner.plan

    def plan_at_width(planner, *launch):
        usual = plan(planner, *launch)
        return usual._replace(variant=usual.variant._replace(width=width))

    with contextlib.ExitStack() as patches:
        patches.enter_context(mock.patch.object(planning.Planner, "plan", plan_at_width))
        patches.enter_context(mock.patch.object(Notes, "recall", lambda _notes, _key, work_out: work_out()))
        for name in _THRESHOLDS * as_if_large:
            patches.enter_context(mock.patch.object(planning, name, 0))
        patches.enter_context(mock.patch.object(axis_order, "_LEAST_THREADS", 0))
        yield


def _outcome(kernel, program, run, device="cpu"):
    memory = Memory(program.arrays, kernel.parameters, device, fence_at_end=program.count != 1)
    try:
        run([program.count, *memory.arrays])
        return memory.contents()
    except (IndexError, ZeroDivisionError) as error:
        return f"{type(error).__name__}: {error}"


def _interpreted(kernel, program):
    def run(args):
        compiled = kernel.compiled(wp.get_device("cpu"))
        run_kernel(compiled.ir, program.dim, compiled.pack(arguments.check_dim(program.dim), args)[HEADER_BYTES:])

    return _outcome(kernel, program, run)


def _launched(kernel, program, device="cpu", **options):
    wp.set_module_options(options, kernel.module)
    return _outcome(kernel, program, lambda args: wp.launch(kernel, program.dim, args, device=device), device)


def _require_same(got, expected, program, case):
    context = f"{case}, dim {program.dim}, count {program.count}"
    if isinstance(got, str) or isinstance(expected, str):
        assert got == expected, f"{got}\nis not\n{expected}\n{context}"
        return
    for name in expected:
        if got[name].tobytes() == expected[name].tobytes():
            continue
        for found, wanted in zip(scalar_arrays(got[name]), scalar_arrays(expected[name]), strict=True):
            np.testing.assert_array_equal(found, wanted, err_msg=f"{name} of {context}")
            if wanted.dtype.kind == "f":
                zeros = wanted == 0
                np.testing.assert_array_equal(np.signbit(found[zeros]), np.signbit(wanted[zeros]), err_msg=context)


def check_against_interpreter(seed, *, widths=(True, False), faults=False, brief=False, device="cpu", forced=None):
    """`widths` are the values of `cpu_vectorize` to try, and `forced` a number of lanes that overrules the cost model.
    Gives the interpreter's outcome."""
    program = generate(seed, faults=faults, brief=brief)
    with _declared(program, "generated_exact") as kernel, planned(forced):
        wp.set_module_options({"fuse_fp": False, "cpu_vectorize": widths[0]}, kernel.module)
        expected = _interpreted(kernel, program)
        for vectorize in widths:
            got = _launched(kernel, program, device, cpu_vectorize=vectorize)
            _require_same(got, expected, program, f"seed {seed}, forced width {forced}")
    return expected


def check_accesses(seed, *, widths=(None,), faults=False, large=False, sums=False, device="cpu"):
    """`widths` are numbers of lanes, or None for the cost model's choice. Gives the interpreter's outcome."""
    program = generate_accesses(seed, faults=faults, large=large, sums=sums)
    choose = random.Random(f"launch {seed}").choice
    as_if_large, workers = choose([False, False, not large]), choose([None, 3])
    with _declared(program, "generated_accesses") as kernel:
        wp.set_module_options({"fuse_fp": False, "cpu_threads": workers}, kernel.module)
        expected = _interpreted(kernel, program)
        for width in widths:
            with planned(width, as_if_large):
                got = _launched(kernel, program, device)
            _require_same(got, expected, program, f"seed {seed}, {width=}, {as_if_large=}, {workers=}")
            kernel.unload()
    return expected


def check_dependences(seed):
    program = generate_dependences(seed)
    with _declared(program, "generated_dependences") as kernel, planned(None, as_if_large=True):
        _require_same(_launched(kernel, program), _interpreted(kernel, program), program, f"seed {seed}")


def check_loops(seed):
    """Every loop that may be vectorised is, whatever the model says of it, except for every fourth seed."""
    program, gain = generate_loops(seed), 0 if seed % 4 else loop_vectorisation._LEAST_GAIN
    with _declared(program, "generated_loops") as kernel, mock.patch.object(loop_vectorisation, "_LEAST_GAIN", gain):
        wp.set_module_options({"fuse_fp": False}, kernel.module)
        expected = _interpreted(kernel, program)
        _require_same(_launched(kernel, program), expected, program, f"seed {seed}")
    return expected


def check_widths_agree(seed):
    """With fused operations and maths routines, which the interpreter rounds differently."""
    program = generate(seed, routines=True)
    with _declared(program, "generated_fused") as kernel:
        scalar = _launched(kernel, program, cpu_vectorize=False)
        _require_same(_launched(kernel, program, cpu_vectorize=True), scalar, program, f"seed {seed}")
