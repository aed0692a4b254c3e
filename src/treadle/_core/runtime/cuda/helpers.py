"""The run time's own kernels, from the .cu files beside this one. Each is compiled when a device first needs it."""

from __future__ import annotations

import functools
import os
import re
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from treadle._core.cuda.target import Target
    from treadle._core.runtime.cuda.device import CudaDevice
    from treadle._core.runtime.cuda.streams import Stream

_INCLUDE = re.compile(r'#include "(.+)"')  # of a file of cuda/prelude/
_BLOCK = 256
_MOST_BLOCKS = 1 << 16


def run_helper(name: str, stream: Stream, threads: int, arguments: bytes) -> None:
    from treadle._core.cuda.launch import Geometry  # These bring in the compiler, which dense copies never need.
    from treadle._core.runtime.cuda.loading import Shape

    geometry = Geometry((min(-(-threads // _BLOCK), _MOST_BLOCKS), 1, 1), (min(threads, _BLOCK), 1, 1), 0, None)
    _entry(stream.device, name).start(Shape(geometry, stream.cuda_stream), arguments)


@functools.cache
def _entry(device: CudaDevice, name: str) -> Any:
    from treadle._core.runtime.cuda.loading import Entry

    return Entry(device, compile_helper(name, device.target_for({"ptx_target_arch": None, "cuda_output": None})), name)


def compile_helper(name: str, target: Target) -> bytes:
    from treadle._core.cuda.compiler import compile_source
    from treadle._core.runtime.cache import kernel_cache

    with open(os.path.join(os.path.dirname(__file__), f"{name}.cu"), encoding="utf-8") as file:
        source = file.read()
    if parts := _INCLUDE.findall(source):
        from treadle._core.cuda.translation import read_source

        source = "\n".join(["namespace treadle {", *map(read_source, parts), _INCLUDE.sub("", source), "}"])
    return compile_source(source, name, [f"--gpu-architecture=sm_{target.arch}"], target, kernel_cache())
