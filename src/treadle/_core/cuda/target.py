"""What to compile for, and the flags that the options give NVRTC."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, NamedTuple

from treadle._core.cuda import nvrtc
from treadle._core.errors import ArgumentValueError

CLUSTER_ARCH = 90  # the first with clusters, dependent launches and required block sizes
LARGEST_CLUSTER = 16  # blocks
DEFAULT_ARCH = 90
_FIRST_WITH_SUFFIX = {"a": 90, "f": 100}
_FAST_COMPILE = ("max", "mid", "min")  # NVRTC's own levels, for optimization_level 0 to 2
_FAST_COMPILE_SINCE = (12, 9)
_BLOCK_REGISTERS, _THREAD_REGISTERS = 65536, 255
MOST_STATIC_BYTES = 48 << 10  # of shared memory
_LARGE_SHARED_KIB = {80: 163, 90: 227, 100: 227, 103: 227}  # Others have 99 from sm_80 on, and 64 before.
REGISTER_FLAG = "--maxrregcount="


class Target(NamedTuple):
    arch: int  # 10 * major + minor
    output: str  # "ptx" or "cubin"
    device_arch: int | None = None  # None when compiling ahead of time


def choose_target(options: Mapping[str, Any], device_arch: int, driver_version: tuple[int, int]) -> Target:
    """A cubin where NVRTC knows the device, unless PTX is asked for. A driver older than NVRTC refuses its PTX."""
    wanted, known = options["ptx_target_arch"], nvrtc.supported_archs()
    prefers_ptx = wanted is not None and driver_version >= nvrtc.version()
    output = options["cuda_output"] or ("ptx" if prefers_ptx or device_arch not in known else "cubin")
    if output == "cubin":
        return explicit_target(device_arch, output)._replace(device_arch=device_arch)
    if wanted is not None:
        explicit_target(wanted, output)
    arch = max((arch for arch in known if arch <= min(wanted or device_arch, device_arch)), default=device_arch)
    return explicit_target(arch, output)._replace(device_arch=device_arch)


def explicit_target(arch: int, output: str) -> Target:
    known = nvrtc.supported_archs()
    if arch not in known:
        listed = ", ".join(map(str, known))
        raise ArgumentValueError(
            "NVRTC {}.{} cannot compile for architecture {!r}; it knows {}".format(*nvrtc.version(), arch, listed)
        )
    return Target(int(arch), output)


def shared_bytes_to_count_on(target: Target, is_static: bool) -> int:
    """For a block, on every GPU that may run the code."""
    kibibytes = _LARGE_SHARED_KIB.get(target.device_arch or 0, 99 if target.arch >= 80 else 64)
    return MOST_STATIC_BYTES if is_static else kibibytes << 10


def _register_flags(block_dim: int) -> list[str]:
    """The compiler does not know the block size, and may take more registers than such a block can be launched with.

    They are given to four warps at a time, in steps of eight. A kernel's own bounds win over this flag.
    """
    most = _BLOCK_REGISTERS // (-(-block_dim // 128) * 128) // 8 * 8
    return [f"{REGISTER_FLAG}{most}"] * (most < _THREAD_REGISTERS)


def compiler_flags(options: Mapping[str, Any], target: Target, spills: bool) -> list[str]:
    suffix = options["cuda_arch_suffix"] or ""
    if suffix and target.arch < _FIRST_WITH_SUFFIX[suffix]:
        raise ArgumentValueError(
            f'cuda_arch_suffix="{suffix}" needs architecture {_FIRST_WITH_SUFFIX[suffix]} or later, not {target.arch}'
        )
    # PTX is made for a real architecture too: only then does the assembler run and report its errors.
    flags = [f"--gpu-architecture=sm_{target.arch}{suffix}", "--std=c++17"]
    flags += ["--use_fast_math"] * options["fast_math"] + ["--fmad=false"] * (not options["fuse_fp"])
    flags += _register_flags(options["block_dim"])
    level = options["optimization_level"]
    if options["mode"] == "debug":
        flags.append("--device-debug")
    else:
        flags += ["--generate-line-info"] * options["lineinfo"] + ["-DNDEBUG"]
        if level is not None and level < len(_FAST_COMPILE):
            # The assembler refuses to spill to shared memory in the fast modes.
            is_fast = not spills and nvrtc.version() >= _FAST_COMPILE_SINCE
            flags.append(f"--Ofast-compile={_FAST_COMPILE[level]}" if is_fast else f"-Xptxas=-O{level}")
    extra = options["extra_build_options"]
    return flags + [f"--include-path={folder}" for folder in (extra.include_dirs if extra else ())]
