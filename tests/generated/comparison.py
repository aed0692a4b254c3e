"""Runs a generated kernel in two ways, and compares all that it wrote or the error that it raised."""

import contextlib
import copy

import numpy as np
from generated.programs import generate

import treadle as wp
from treadle.cpu.variant import HEADER_BYTES
from treadle.ir.interpreter import run_kernel
from treadle.runtime import arguments

_WRITTEN = ("out_", "sums", "peaks")


@contextlib.contextmanager
def _declared(program, name):
    namespace = {"wp": wp, "__name__": name}
    wp.exec_source(program.source, namespace)
    yield namespace["kernel"]
    namespace["kernel"].module.unload()


def _outcome(kernel, program, run, device="cpu"):
    hosts = {name: copy.copy(x) if name.startswith(_WRITTEN) else x for name, x in program.arrays.items()}
    arrays = {
        name: wp.array(host, dtype=kernel.parameters[name].dtype, device=device, copy=device != "cpu")
        for name, host in hosts.items()
    }
    try:
        run([program.count, *arrays.values()])
    except (IndexError, ZeroDivisionError) as error:
        return f"{type(error).__name__}: {error}"
    return {name: array.numpy() for name, array in arrays.items() if name.startswith(_WRITTEN)}


def _interpreted(kernel, program):
    def run(args):
        compiled = kernel.compiled(wp.get_device("cpu"))
        run_kernel(compiled.ir, program.dim, compiled.pack(arguments.check_dim(program.dim), args)[HEADER_BYTES:])

    return _outcome(kernel, program, run)


def _launched(kernel, program, device="cpu", **options):
    wp.set_module_options(options, kernel.module)
    return _outcome(kernel, program, lambda args: wp.launch(kernel, program.dim, args, device=device), device)


def _require_same(got, expected, program, seed):
    context = f"seed {seed}, dim {program.dim}, count {program.count}:\n{program.source}"
    if isinstance(got, str) or isinstance(expected, str):
        assert got == expected, f"{got}\nis not\n{expected}\n{context}"
        return
    for name, array in expected.items():
        np.testing.assert_array_equal(got[name], array, err_msg=f"{name} of {context}")
        if array.dtype.kind == "f":
            zeros = array == 0
            np.testing.assert_array_equal(np.signbit(got[name][zeros]), np.signbit(array[zeros]), err_msg=context)


def check_against_interpreter(seed, *, widths=(True, False), faults=False, brief=False, device="cpu"):
    """`widths` are the values of `cpu_vectorize` to try. Gives the interpreter's outcome."""
    program = generate(seed, faults=faults, brief=brief)
    with _declared(program, "generated_exact") as kernel:
        wp.set_module_options({"fuse_fp": False, "cpu_vectorize": widths[0]}, kernel.module)
        expected = _interpreted(kernel, program)
        for vectorize in widths:
            _require_same(_launched(kernel, program, device, cpu_vectorize=vectorize), expected, program, seed)
    return expected


def check_widths_agree(seed):
    """With fused operations and maths routines, which the interpreter rounds differently."""
    program = generate(seed, routines=True)
    with _declared(program, "generated_fused") as kernel:
        scalar = _launched(kernel, program, cpu_vectorize=False)
        _require_same(_launched(kernel, program, cpu_vectorize=True), scalar, program, seed)
