"""The processor that code is compiled for."""

import functools
import os
from typing import NamedTuple

_X86_V1 = ("sse", "sse2")
_X86_V2 = (*_X86_V1, "sse3", "ssse3", "sse4.1", "sse4.2", "popcnt")
_X86_V3 = (*_X86_V2, "avx", "avx2", "bmi", "bmi2", "f16c", "fma", "lzcnt", "movbe")
_X86_V4 = (*_X86_V3, "avx512f", "avx512bw", "avx512cd", "avx512dq", "avx512vl")

# The names that TREADLE_CPU accepts, by architecture. llvmlite cannot list the features of a named processor.
_NAMED_CPUS: dict[str, dict[str, tuple[str, ...]]] = {
    "x86_64": {
        "x86-64": _X86_V1,
        **dict.fromkeys(("x86-64-v2", "nehalem", "westmere"), _X86_V2),
        "sandybridge": (*_X86_V2, "avx"),
        "ivybridge": (*_X86_V2, "avx", "f16c"),
        **dict.fromkeys(("x86-64-v3", "haswell", "broadwell", "skylake", "alderlake"), _X86_V3),
        **dict.fromkeys(("znver1", "znver2", "znver3"), _X86_V3),
        **dict.fromkeys(("x86-64-v4", "skylake-avx512", "cascadelake", "icelake-server", "sapphirerapids"), _X86_V4),
        **dict.fromkeys(("znver4", "znver5"), _X86_V4),
    },
    "aarch64": {"generic": ("neon",)},
    "arm64": {"generic": ("neon",)},
}


@functools.cache
def _listed(features: str) -> frozenset[str]:
    return frozenset(features.split(","))


@functools.cache
def _vector_bits(features: str) -> int:
    listed = _listed(features)
    return 512 if listed >= {"+avx512bw", "+avx512dq", "+avx512vl"} else 256 if "+avx2" in listed else 128


class Target(NamedTuple):
    """An LLVM triple, processor name and feature string, such as "+avx2,-avx512f"."""

    triple: str
    cpu: str
    features: str

    def has(self, feature: str) -> bool:
        """Whether code may use the feature with this LLVM name."""
        return f"+{feature}" in _listed(self.features)

    @property
    def architecture(self) -> str:
        return self.triple.partition("-")[0]

    @property
    def is_arm(self) -> bool:
        return self.architecture in ("aarch64", "arm64")

    @property
    def is_windows(self) -> bool:
        return "windows" in self.triple

    @property
    def vector_bits(self) -> int:
        """The width of the widest registers that serve for every element type."""
        return _vector_bits(self.features)

    @property
    def lanes(self) -> int:
        """Of 32 bits, in one register."""
        return self.vector_bits // 32

    @property
    def vector_registers(self) -> int:
        return 16 if self.architecture == "x86_64" and self.vector_bits < 512 else 32

    @property
    def has_mask_registers(self) -> bool:
        """With them come quick masked stores, and shuffles across all of two registers."""
        return self.vector_bits == 512

    @property
    def has_quick_avx2_gathers(self) -> bool:
        """Earlier ones of AMD are slow, and so are many of Intel's since their microcode was updated."""
        return self.cpu == "znver3" and self.vector_bits == 256 and self.has("avx2")


def host_target() -> Target:
    """This machine, or the lesser processor that the environment variable TREADLE_CPU names."""
    return _target_named(os.environ.get("TREADLE_CPU", ""))


def portable_target(name: str | None = None) -> Target:
    """For code that may run elsewhere: the named processor, or else the best standard level that this one reaches."""
    host = host_target()
    known = _NAMED_CPUS.get(host.architecture, {})
    if name is None:
        levels = [level for level in known if level.startswith(("x86-64", "generic"))]
        name = max((level for level in levels if all(map(host.has, known[level]))), default=min(levels, default=""))
    elif name not in known:
        return _foreign_target(name, host)
    return Target(host.triple, name, ",".join(f"+{feature}" for feature in known.get(name, ())))


def _foreign_target(name: str, host: Target) -> Target:
    """On this machine's operating system. "aarch64" names the baseline of that architecture."""
    architecture, cpu = ("aarch64", "generic") if name in ("aarch64", "arm64") else ("x86_64", name)
    if cpu not in _NAMED_CPUS[architecture]:
        names = ", ".join(["aarch64", *sorted(_NAMED_CPUS["x86_64"])])
        raise ValueError(f"'{name}' is not a processor that Treadle knows. Choose one of: {names}.")
    triple = architecture + host.triple.removeprefix(host.architecture)
    return Target(triple, cpu, ",".join(f"+{feature}" for feature in _NAMED_CPUS[architecture][cpu]))


@functools.cache
def _target_named(name: str) -> Target:
    host = _detect_host()
    if not name:
        return host
    known = _NAMED_CPUS.get(host.architecture, {})
    if name not in known:
        if name == host.cpu:
            return host
        names = ", ".join(sorted({host.cpu, *known}))
        raise ValueError(f"TREADLE_CPU={name} is not a processor that Treadle knows. Choose one of: {names}.")
    # LLVM reports no features at all on some systems; those get only baseline entries in the table.
    missing = [feature for feature in known[name] if host.features and not host.has(feature)]
    if missing:
        raise ValueError(f"TREADLE_CPU={name} needs {', '.join(missing)}, which this processor ({host.cpu}) lacks.")
    # The name implies more features than the table lists, so switch off all that the host lacks.
    absent = [feature for feature in host.features.split(",") if feature.startswith("-")]
    return Target(host.triple, name, ",".join([f"+{feature}" for feature in known[name]] + absent))


@functools.cache
def _detect_host() -> Target:
    from treadle._core.cpu.llvm import binding

    llvm = binding()
    try:
        features = llvm.get_host_cpu_features().flatten()
    except RuntimeError:
        features = ""
    return Target(llvm.get_process_triple(), llvm.get_host_cpu_name(), features)
