"""`wp.export`: kernels as a C library that needs neither Python nor Treadle."""

from __future__ import annotations

import os
import re
import shlex
import shutil
import subprocess
from collections.abc import Collection, Iterable, Mapping, Sequence
from pathlib import Path
from types import ModuleType
from typing import Any, NamedTuple

from treadle._core.aot import c_files, cmake, files
from treadle._core.aot.backward import define_backward, differentiable
from treadle._core.aot.c_text import Definitions
from treadle._core.aot.c_wrappers import define_forward
from treadle._core.aot.embedding import Embedder
from treadle._core.cuda.spellings import identifier
from treadle._core.cuda.target import DEFAULT_ARCH
from treadle._core.errors import ArgumentTypeError, ArgumentValueError
from treadle._core.ir.building import build_lock
from treadle._core.runtime.launch.kernels import Kernel, require_kernel
from treadle._core.runtime.launch.modules import Module, as_module
from treadle._core.settings.command_lines import split_command
from treadle._core.settings.launch import LaunchConfig
from treadle._core.types.annotations import ArrayType, describe_value, type_repr
from treadle._version import VERSION

# What shows that a file is an export's: how a text starts, or a message in a library. Old snippets have no title.
_TEXT_SIGN = rb"\A((/\*|#) %b \d|// What a snippet can use, on the CPU and on CUDA)" % c_files.TITLE.encode()
_LIBRARY_SIGN = b"' of kernel '%s' must be %s, but "
_TARGETS = ("cpu", "cuda_host")


class Export(NamedTuple):
    """The files that `wp.export` wrote."""

    header: Path
    sources: tuple[Path, ...]
    library: Path  # where `build` puts it
    command: tuple[str, ...]  # that builds it

    def build(self) -> Path:
        """Compile the shared library with the C compiler, which the environment variable CC may name."""
        if shutil.which(self.command[0]) is None:
            raise RuntimeError(f"the C compiler '{self.command[0]}' was not found; install one, or name it in CC")
        files.require_own(self.library, _LIBRARY_SIGN)
        with files.replacing(self.library) as partial:
            command = [str(partial) if word == str(self.library) else word for word in self.command]
            run = subprocess.run(command, capture_output=True, errors="replace")
            if run.returncode:
                shown = shlex.join(self.command)
                raise RuntimeError(f"the exported kernels do not build:\n{shown}\n{run.stderr.strip()}")
        return self.library


def export(
    kernels: Any,
    directory: str | os.PathLike[str],
    target: str | Sequence[str] = "cuda_host",
    arch: int | str | Sequence[int | str] | None = 90,
    config: LaunchConfig | Mapping[str, LaunchConfig] | None = None,
    *,
    name: str = "kernels",
    backward: bool | Mapping[str, bool | Sequence[str]] = False,
    geometry: Sequence[str] = (),
) -> Export:
    """Write `name`.c and `name`.h, with the compiled kernels in them. `kernels` is a kernel, several, or a module.

    `target` is "cuda_host", "cpu" or both, and `arch` one architecture or a list. Each kernel gets the C function
    `name`_KERNEL, and an entry for tvm-ffi. `config`, or that of a dict by the kernel's name, serves every call that
    gives none. `backward` adds `name`_KERNEL_backward, and `geometry` the functions that make a "mesh", a "bvh" or a
    "hash_grid". A file that Treadle did not write raises FileExistsError.
    """
    if not isinstance(name, str) or not re.fullmatch(r"[A-Za-z]\w*", name, re.ASCII):
        raise ArgumentValueError(f"name must be an identifier in C, got {name!r}")
    named, definitions = _by_name(kernels), Definitions()
    embedders, configs = _embedders(definitions, target, arch, name), _configs(config, named)
    gradients, functions = _gradients(backward, named), []
    if not named and not geometry:
        raise ArgumentValueError("there are no kernels to export")
    with build_lock:
        if geometry:
            from treadle._core.aot.geometry import define_geometry

            functions += define_geometry(definitions, name, geometry, embedders)
        for key, kernel in named.items():
            forward, builds = define_forward(definitions, name, key, kernel, configs[key], embedders)
            functions.append(forward)
            if key in gradients and (backward is not True or differentiable(forward.parameters, builds[0].kernel)):
                functions.append(define_backward(definitions, name, forward, builds, gradients[key]))
        _require_distinct(["last_error", *(function.name for function in functions)])
        source = c_files.source(name, definitions, embedders, functions, forward if len(named) == 1 else None)
    folder = Path(directory).absolute()
    others = {ending: file for embedder in embedders for ending, file in embedder.other_files().items()}
    texts = {".h": c_files.header(name, functions), ".c": source}
    texts |= {ending: f"/* {c_files.TITLE} {VERSION}. */\n{text}" for ending, (text, _) in others.items()}
    header, *sources = [folder / (name + ending) for ending in texts]
    recipe = cmake.library(name, {ending: flags for ending, (_, flags) in others.items()})
    texts[cmake.ENDING] = f"# {c_files.TITLE} {VERSION}.\n{recipe}"
    contents = {folder / (name + ending): text.encode(errors="replace") for ending, text in texts.items()}
    for path in contents:
        files.require_own(path, _TEXT_SIGN)
    if not os.path.lexists(folder / "CMakeLists.txt"):
        contents[folder / "CMakeLists.txt"] = cmake.LISTS.encode()
    files.write_together(contents)
    library = folder / f"lib{name}{c_files.LIBRARY_SUFFIX}"
    command = [*(split_command(os.environ.get("CC", "")) or ["cc"]), "-O2", "-shared", "-fPIC", "-pthread"]
    command += ["-fvisibility=hidden"]
    command += [flag for _, flags in others.values() for flag in flags if not flag.startswith("-std=")]
    command += [*map(str, sources), "-o", str(library), "-ldl", "-lm", *["-lstdc++"] * bool(others)]
    return Export(header, tuple(sources), library, tuple(command))


def _embedders(definitions: Definitions, target: Any, arch: Any, name: str) -> list[Embedder]:
    targets = list(target) if isinstance(target, list | tuple) else [target]
    if not targets or any(each not in _TARGETS for each in targets):
        raise ArgumentValueError(f'target must be "cuda_host" or "cpu", or a list of both; got {target!r}')
    is_list = isinstance(arch, list | tuple)
    if is_list and not arch:
        raise ArgumentValueError("arch must name at least one architecture")
    archs = list(arch) if is_list else [] if arch in (None, DEFAULT_ARCH) else [arch]
    # With both targets, text names a processor and a number a GPU.
    processors = [each for each in archs if "cuda_host" not in targets or ("cpu" in targets and isinstance(each, str))]
    embedders: list[Embedder] = []
    if "cpu" in targets:
        from treadle._core.aot.embed_cpu import CpuEmbedder

        embedders.append(CpuEmbedder(definitions, processors, name))
    if "cuda_host" in targets:
        from treadle._core.aot.embed_cuda import CudaEmbedder

        embedders.append(CudaEmbedder(definitions, [each for each in archs if each not in processors], is_list))
    return embedders


def _require_distinct(names: Sequence[str]) -> None:
    for name in names:
        if names.count(name) > 1:
            raise ArgumentValueError(f"two exported functions would be named '{name}'; use @wp.kernel(name=...)")


def _by_name(kernels: Any) -> dict[str, Kernel]:
    if isinstance(kernels, str | Module | ModuleType):
        kernels = as_module(kernels).kernels.values()
    concrete: list[Kernel] = []
    for kernel in kernels if isinstance(kernels, Iterable) else [kernels]:
        require_kernel(kernel)
        concrete += kernel.overloads.values() or [kernel]
    concrete = list(dict.fromkeys(concrete))
    for kernel in concrete:
        kernel.require_concrete()
        if not kernel.can_be_launched:
            raise ArgumentValueError(f"kernel '{kernel.key}' has an external entry_point_abi, so it cannot be launched")
    names = [_function_name(kernel, concrete) for kernel in concrete]
    _require_distinct(names)
    return dict(zip(names, concrete, strict=True))


def _function_name(kernel: Kernel, exported: Iterable[Kernel]) -> str:
    """That of one overload among several ends in the types that tell them apart."""
    siblings = [each for each in exported if kernel.generic_parent and each.generic_parent is kernel.generic_parent]
    types = [t for name, t in kernel.parameters.items() if any(each.parameters[name] != t for each in siblings)]
    stem = kernel.option("name") or kernel.key.rpartition("__locals__")[2]
    return identifier("_".join([stem, *map(_type_name, types)]))


def _type_name(t: Any) -> str:
    if isinstance(t, ArrayType):
        return _type_name(t.dtype) + f"_{t.ndim}d" * (t.ndim > 1)
    return "_".join(re.findall(r"\w+", type_repr(t).replace("wp.", "")))


def _configs(config: Any, names: Iterable[str]) -> dict[str, LaunchConfig | None]:
    configs = dict.fromkeys(names) | dict(config) if isinstance(config, Mapping) else dict.fromkeys(names, config)
    for name, each in configs.items():
        if name not in names:
            raise ArgumentValueError(f"config names '{name}', which is not among the exported kernels")
        if each is not None and not isinstance(each, LaunchConfig):
            raise ArgumentTypeError(f"config must be a wp.LaunchConfig, got {describe_value(each)}")
    return configs


def _gradients(backward: Any, named: Mapping[str, Kernel]) -> dict[str, Collection[str] | None]:
    """By the names of functions: the inputs that are to get one, or None for all."""
    if isinstance(backward, bool):
        return {name: None for name, kernel in named.items() if backward and kernel.option("enable_backward")}
    if not isinstance(backward, Mapping):
        raise ArgumentTypeError(f"backward must be a bool, or a dict by function name; got {describe_value(backward)}")
    wanted: dict[str, Collection[str] | None] = {}
    for name, inputs in backward.items():
        if name not in named:
            raise ArgumentValueError(f"backward names '{name}', which is not among the exported kernels")
        if not isinstance(inputs, bool | Collection):
            raise ArgumentTypeError(
                f"backward['{name}'] must be a bool or the names of arrays, got {describe_value(inputs)}"
            )
        if inputs is not False:
            if not named[name].option("enable_backward"):
                raise ArgumentValueError(f"kernel '{name}' has enable_backward=False, so it has no backward pass")
            wanted[name] = None if inputs is True else [inputs] if isinstance(inputs, str) else inputs
    return wanted
