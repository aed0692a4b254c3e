"""`treadle export`."""

import argparse
import shlex
from typing import Any

import treadle as wp
from treadle._core.cli.errors import CommandError
from treadle._core.cli.loading import find_kernels
from treadle._core.errors import USER_ERRORS

SUMMARY = "Write kernels as a C library that needs neither Python nor Treadle."

_REFUSALS: tuple[type[Exception], ...] = (*USER_ERRORS, RuntimeError, ValueError, OSError)


def _extents(text: str) -> tuple[int, ...]:
    try:
        return tuple(map(int, text.split(",")))
    except ValueError:
        raise argparse.ArgumentTypeError(f"expected up to three integers, such as 64,2; got {text!r}") from None


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("kernels", nargs="+", metavar="FILE[:KERNEL]", help="a kernel, or a file for all its kernels")
    parser.add_argument("-o", "--output", required=True, metavar="FOLDER", help="where the files go")
    parser.add_argument("--target", default="cuda_host", help="cuda_host (the default), cpu, or cpu,cuda_host")
    parser.add_argument(
        "--arch", help="GPU architectures such as 80,90 (default 90), and processors such as x86-64-v3,aarch64"
    )
    parser.add_argument("--backward", action="store_true", help="also export the backward passes")
    parser.add_argument("--geometry", metavar="KINDS", help="also export the builders of any of mesh,bvh,hash_grid")
    parser.add_argument("--name", default="kernels", help="of the files, and the start of each function's name")
    for field in ("grid", "block", "cluster"):
        parser.add_argument(f"--{field}", type=_extents, metavar="X[,Y[,Z]]", help=f"the {field} of the launch config")
    parser.add_argument("--cooperative", action="store_true", default=None, help="for kernels that call wp.grid_sync()")
    parser.add_argument("--build", action="store_true", help="also compile the shared library")
    parser.epilog = "Each file is imported, so its top-level code runs, except under `if __name__ == '__main__'`."


def execute(options: argparse.Namespace) -> None:
    fields = {name: getattr(options, name) for name in ("grid", "block", "cluster", "cooperative")}
    if any(fields.values()) and not (options.grid and options.block):
        raise CommandError("a launch config needs both --grid and --block")
    kernels = [kernel for reference in options.kernels for kernel in find_kernels(reference)]
    archs = [int(each) if each.isdigit() else each for each in options.arch.split(",")] if options.arch else [None]
    arch: Any = archs if len(archs) > 1 else archs[0]
    try:
        config = wp.LaunchConfig(**fields) if options.grid else None
        targets, geometry = options.target.split(","), options.geometry.split(",") if options.geometry else ()
        exported = wp.export(
            kernels,
            options.output,
            targets,
            arch,
            config,
            name=options.name,
            backward=options.backward,
            geometry=geometry,
        )
        print(exported.header, *exported.sources, sep="\n")
        print(exported.build() if options.build else f"Build it with: {shlex.join(exported.command)}")
    except _REFUSALS as error:
        raise CommandError(error) from None
