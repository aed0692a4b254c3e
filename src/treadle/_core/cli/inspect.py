"""`treadle inspect`."""

import argparse

import treadle as wp
from treadle._core import errors
from treadle._core.cli.errors import CommandError, require_processor
from treadle._core.cli.loading import find_kernel

SUMMARY = "Show how a kernel is vectorised, or the code that it compiles to."

_COMPILE_ERRORS = tuple(kind for name, kind in vars(errors).items() if name.startswith("Warp"))


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("kernel", metavar="FILE:KERNEL", help="a Python file and a kernel in it, such as sim.py:step")
    parser.add_argument(
        "--show",
        choices=["explain", "ir", "passes", "llvm", "asm", "cuda", "ptx"],
        default="explain",
        help="a line-by-line account (the default), Treadle's IR, the IR after each pass, "
        "LLVM text, assembly, CUDA C++ or PTX",
    )
    parser.add_argument(
        "--arch", type=int, metavar="SM", help="the GPU architecture for explain, cuda, ptx or passes, such as 90"
    )
    parser.add_argument("--block-dim", type=int, metavar="N", help="the threads in a block, for a kernel with tiles")
    parser.add_argument("--skip", metavar="PASS,...", help="optimisations to leave out, as the option skip_passes")
    parser.epilog = "The file is imported, so its top-level code runs, except under `if __name__ == '__main__'`."


def execute(options: argparse.Namespace) -> None:
    require_processor()
    kernel = find_kernel(options.kernel)
    if options.skip:
        kernel.module.options["skip_passes"] = options.skip
    try:
        if options.show == "explain":
            print(wp.explain(kernel, block_dim=options.block_dim, arch=options.arch))
        else:
            print(wp.inspect(kernel, options.show, arch=options.arch, block_dim=options.block_dim))
    except (*_COMPILE_ERRORS, errors.ArgumentValueError, ImportError, NotImplementedError) as error:
        raise CommandError(error) from None
