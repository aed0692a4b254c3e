"""`wp.compile_aot_module` and `wp.load_aot_module`."""

from __future__ import annotations

import contextlib
import functools
import os
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from treadle._core import ir
from treadle._core.aot import artifacts, machine_code
from treadle._core.aot.artifacts import Contents, Entry
from treadle._core.errors import USER_ERRORS, ArgumentValueError
from treadle._core.ir.building import build_lock
from treadle._core.passes import simplify
from treadle._core.passes.analysis.effects import access_origins
from treadle._core.runtime.cache import kernel_cache
from treadle._core.runtime.devices.device import Device, build_identity
from treadle._core.runtime.devices.lookup import get_device
from treadle._core.runtime.launch.kernels import Kernel
from treadle._core.runtime.launch.modules import Module, as_module
from treadle._core.settings import log, scopes
from treadle._core.types import layout, scalars
from treadle._core.types.annotations import ArrayType, type_repr
from treadle._core.types.structs import Struct

if TYPE_CHECKING:
    from treadle._core.cuda.compiler import Binary
    from treadle._core.cuda.target import Target
    from treadle._core.passes.autodiff import Backward

Folder = str | os.PathLike[str] | None


class _Job(NamedTuple):
    entry: Entry
    kernel: ir.Kernel
    options: Mapping[str, Any]


def compile_aot_module(
    module: Any,
    device: Any = None,
    arch: int | Iterable[int] | None = None,
    module_dir: Folder = None,
    use_ptx: bool | None = None,
    strip_hash: bool | None = None,
) -> list[Path]:
    """Compile a module's kernels for some devices, and for CUDA architectures, which need no GPU. Gives the files.

    With neither, it is for the default device. `module_dir` defaults to a folder in the kernel cache. `use_ptx`
    overrides the option `cuda_output`. `strip_hash` sets that option, which leaves the hashes out of the names.
    """
    module, stem = _locate(module, module_dir, strip_hash)
    kernels, options = _compilable_kernels(module), scopes.resolve("cuda", module.options)
    if use_ptx is not None:
        options["cuda_output"] = "ptx" if use_ptx else "cubin"
    paths = []
    with build_lock:
        for each in [] if device is None and arch else _devices(device):
            paths.append(
                _compile_for_cpu(kernels, stem, each)
                if each.is_cpu
                else _compile_for_cuda(kernels, stem, _device_target(options, each))
            )
        for number in _listed(arch) if arch else ():
            from treadle._core.cuda.target import explicit_target

            paths.append(_compile_for_cuda(kernels, stem, explicit_target(number, options["cuda_output"] or "cubin")))
    return paths


def load_aot_module(
    module: Any,
    device: Any = None,
    arch: int | None = None,
    module_dir: Folder = None,
    use_ptx: bool | None = None,
    strip_hash: bool | None = None,
) -> None:
    """Make launches of a module's kernels use what `compile_aot_module` wrote. Raises FileNotFoundError if it has not.

    With `strip_hash`, nothing ties the files to the source: they are run even if the kernels have changed since.
    Files from any earlier release load too.
    """
    module, stem = _locate(module, module_dir, strip_hash)
    for each in _devices(device):
        contents = artifacts.read(_find(stem, each, arch, use_ptx))
        with build_lock:
            for identity, entry in _identities(module, each, contents):
                ready = functools.partial(machine_code.stored_program, each, contents, entry)
                each.prebuilt[module.name, identity] = ready
    module.unload()


def _identities(module: Module, device: Device, contents: Contents) -> Iterator[tuple[str, Entry]]:
    """The builds that each entry stands in for.

    An identity is a hash of IR, so another source or another Treadle gives another. Then kernels are matched by name.
    """
    kernels = {(kernel.key, _signature(kernel)): kernel for kernel in module.latest_kernels()}
    is_stripped, is_foreign = module.options["strip_hash"], not contents.is_from_this_build
    for entry, following in zip(contents.entries, [*contents.entries[1:], None], strict=False):
        kernel = kernels.get((entry.key or "", entry.signature))
        if kernel is None or not (is_stripped or is_foreign):
            yield entry.identity, entry
            continue
        lowered, options = kernel.lower(device.target, entry.block_dim)
        yield build_identity(lowered, options), entry
        # Gradients follow the source, which without the hash may have changed. That takes NVRTC.
        if is_foreign and following and following.key is None and not (is_stripped and _has_nvrtc()):
            backward = _usual_backward(kernel, lowered, options)
            if backward and _can_stand_in(following.kernel, backward):
                yield build_identity(backward.kernel, options), following


def _has_nvrtc() -> bool:
    from treadle._core.runtime.cuda.queries import get_cuda_supported_archs

    return bool(get_cuda_supported_archs())


def _can_stand_in(stored: ir.Kernel, backward: Backward) -> bool:
    """A tape passes the arguments of `backward`, and keeps only the arrays that it reads."""

    def reads(kernel: ir.Kernel) -> set[Any]:
        origins = access_origins(kernel.function, kernel.arrays)
        return set().union(*(arrays for node, arrays in origins.items() if node.op != "store"))

    wanted = backward.kernel
    has_same_arguments = (stored.offsets, stored.arrays) == (wanted.offsets, wanted.arrays)
    return backward.recorder is None and has_same_arguments and reads(stored) <= reads(wanted)


def _listed(value: Any) -> list[Any]:
    return list(value) if isinstance(value, Iterable) and not isinstance(value, str) else [value]


def _devices(device: Any) -> list[Device]:
    return [get_device(each) for each in _listed(device)]


def _locate(module: Any, folder: Folder, strip_hash: bool | None) -> tuple[Module, str]:
    """The module, and the start of the path of each of its files."""
    module = as_module(module)
    if strip_hash is not None:
        module.options["strip_hash"] = bool(strip_hash)
    name = module.get_module_identifier()
    return module, os.path.join(os.path.join(kernel_cache().folder, name) if folder is None else folder, name)


def _find(stem: str, device: Device, arch: int | None, use_ptx: bool | None) -> Path:
    forms = ("ptx", "cubin") if use_ptx is None else ("ptx" if use_ptx else "cubin",)
    # A GPU runs the PTX of any earlier architecture, and the cubins of earlier ones in its own generation.
    endings = [
        f".sm{number}.{form}"
        for number in ([arch] if arch else range(device.arch, 0, -1))
        for form in forms
        if arch or form == "ptx" or number // 10 == device.arch // 10
    ]
    paths = [Path(stem + ending) for ending in ([".o"] if device.is_cpu else endings)]
    for path in paths:
        if path.is_file():
            return path
    tried = " or ".join(map(str, paths[: len(forms)]))
    raise FileNotFoundError(f"there is no {tried}; wp.compile_aot_module writes it, from the same source and options")


def _compilable_kernels(module: Module) -> list[Kernel]:
    kernels, generic = module.latest_kernels(), [kernel for kernel in module.kernels.values() if kernel.is_generic]
    if not kernels:
        raise ArgumentValueError(f"module '{module.name}' has no kernel to compile; a generic one needs wp.overload")
    if skipped := [kernel.key for kernel in generic if not kernel.overloads]:
        log.warn(
            f"Generic kernels without overloads are left out; give them some with wp.overload: {', '.join(skipped)}"
        )
    if module.options["strip_hash"] and (clashing := [kernel.key for kernel in generic if len(kernel.overloads) > 1]):
        raise ArgumentValueError(
            f"with strip_hash=True, multiple overloads of {', '.join(clashing)} would have one name"
        )
    return kernels


def _signature(kernel: Kernel) -> str:
    """Stored entries are matched by this text, so it must never change."""
    return ", ".join(f"{type_repr(t)}:{layout.size_of(t)}" for t in kernel.parameters.values())


def _job(kernel: Kernel | None, lowered: ir.Kernel, options: Mapping[str, Any]) -> _Job:
    key, signature = (None, "") if kernel is None else (kernel.key, _signature(kernel))
    plain = lowered._replace(function=simplify(lowered.function))
    return _Job(
        Entry(key, signature, build_identity(lowered, options), options["block_dim"], plain, None), lowered, options
    )


def _is_current(path: Path, jobs: list[_Job]) -> bool:
    with contextlib.suppress(OSError, RuntimeError):
        contents = artifacts.read(path)
        is_same = [entry.identity for entry in contents.entries] == [job.entry.identity for job in jobs]
        return scopes.global_values["cache_kernels"] and contents.is_from_this_build and is_same
    return False


# The CPU


def _compile_for_cpu(kernels: list[Kernel], stem: str, device: Device) -> Path:
    """The file has each kernel's object code in turn, for a large launch on contiguous arrays."""
    launchable = [kernel for kernel in kernels if kernel.can_be_launched]
    jobs = [
        _job(kernel, *kernel.lower("cpu", device.block_width(None, kernel.option("block_dim"))))
        for kernel in launchable
    ]
    path, code, entries = Path(stem + ".o"), b"", []
    if not _is_current(path, jobs):
        for job in jobs:
            own_code, details = machine_code.cpu_code(device.new_program(job.kernel, job.options), len(code))
            entries.append(job.entry._replace(details=details))
            code += own_code
        artifacts.write(path, code, entries)
    return path


# CUDA


def _device_target(options: Mapping[str, Any], device: Device) -> Target:
    from treadle._core.cuda import driver
    from treadle._core.cuda.target import choose_target

    return choose_target(options, device.arch, driver.version())


def _float_arrays(parameters: Mapping[str, Any], prefix: str = "") -> Iterator[str]:
    for name, t in parameters.items():
        if isinstance(t, Struct):
            yield from _float_arrays(t.fields, f"{prefix}{name}.")
        elif isinstance(t, ArrayType) and layout.scalar_type_of(t.dtype) in scalars.FLOAT_TYPES:
            yield prefix + name


def _usual_backward(kernel: Kernel, lowered: ir.Kernel, options: Mapping[str, Any]) -> Backward | None:
    """For a gradient on every array of floats. A kernel that has none fails when it is asked for."""
    from treadle._core.passes.autodiff import Request, differentiate

    gradients = frozenset(_float_arrays(kernel.parameters))
    if gradients and kernel.option("enable_backward"):
        with contextlib.suppress(*USER_ERRORS):
            return differentiate(lowered, Request(gradients), options["block_dim"], options["target"])
    return None


def _cuda_jobs(kernel: Kernel) -> Iterator[_Job]:
    lowered, options = kernel.lower("cuda")
    yield _job(kernel, lowered, options)
    if backward := _usual_backward(kernel, lowered, options):
        yield _job(None, backward.kernel, options)


def _for_typical_launches(job: _Job, target: Target) -> Binary | None:
    from treadle._core.cuda.compiler import compile_kernel, typical_facts

    facts = typical_facts(job.kernel, job.options)
    return compile_kernel(job.kernel, job.options, target, None, kernel_cache(), facts) if facts.own_grid else None


def _compile_for_cuda(kernels: list[Kernel], stem: str, target: Target) -> Path:
    from treadle._core.cuda.compiler import compile_together
    from treadle._core.cuda.translation import whole_source

    jobs = [job for kernel in kernels for job in _cuda_jobs(kernel)]
    path = Path(f"{stem}.sm{target.arch}.{target.output}")
    if not _is_current(path, jobs):
        code, translations = compile_together([job[1:] for job in jobs], target, None, kernel_cache())
        source = Path(stem + ".cu"), whole_source(translations).encode(errors="replace")
        entries = [
            job.entry._replace(details=machine_code.cuda_details(each.interface, _for_typical_launches(job, target)))
            for job, each in zip(jobs, translations, strict=True)
        ]
        artifacts.write(path, code, entries, source)
    return path
