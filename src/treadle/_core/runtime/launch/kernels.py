"""`wp.Kernel`: a declared kernel, its overloads, and what has been built from it."""

from __future__ import annotations

import copy
import functools
import os
import time
from collections.abc import Callable, Collection, Hashable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from treadle._core import frontend, library  # noqa: F401 (importing the library gives the frontend its built-ins)
from treadle._core.errors import ArgumentTypeError, ArgumentValueError, WarpCodegenError
from treadle._core.frontend.functions import Signature
from treadle._core.ir.building import build_lock
from treadle._core.runtime.cache import kernel_cache
from treadle._core.runtime.devices.device import Device
from treadle._core.runtime.launch import arguments
from treadle._core.runtime.launch.builds import Builds
from treadle._core.runtime.launch.compiled import Compiled, Shortcut
from treadle._core.runtime.launch.lowering import Lowering
from treadle._core.runtime.launch.modules import Module, get_module
from treadle._core.settings import log, scopes
from treadle._core.settings.registry import check_options
from treadle._core.types.annotations import canonical_type, describe_value, is_generic, matches, type_repr
from treadle._core.types.pickling import Declared
from treadle._core.types.structs import Struct, qualified_key

if TYPE_CHECKING:
    from treadle._core import ir


class Kernel(Declared):
    """A function that `wp.launch` runs once for each thread. `@wp.kernel` makes one, and compiles nothing yet."""

    def __init__(
        self,
        func: Callable[..., Any],
        key: str | None = None,
        module: Module | None = None,
        options: Mapping[str, Any] | None = None,
        code_transformers: Sequence[Any] | None = None,
        source: str | None = None,
    ) -> None:
        self.func = func
        self.definition = frontend.Definition(func, source, transformers=code_transformers or ())
        self.key = key or qualified_key(func)
        self.options = scopes.ScopeOptions("kernel", options)
        self.parameters: dict[str, Any] = dict(self.definition.parameters)
        self.is_generic = any(map(is_generic, self.parameters.values()))
        self.overloads: dict[tuple[Any, ...], Kernel] = {}
        self.generic_parent: Kernel | None = None
        self.has_failed = False
        self.shortcuts: dict[tuple[Any, Any], Shortcut] = {}  # By the `device` and `block_dim` of a launch.
        self.patterns: dict[tuple[Any, Any], Any] = {}  # The same, for launches that a tape or a timer watches.
        self._builds: dict[tuple[Any, ...], Builds] = {}
        self.__name__, self.__qualname__ = func.__name__, func.__qualname__
        self.__module__, self.__doc__ = func.__module__, func.__doc__
        self.module = module or get_module(func.__module__)
        self._check_options()
        self.module.register_kernel(self)

    def _check_options(self) -> None:
        check_options(self.options, "kernel")
        limits = [self.option(name) for name in ("launch_bounds", "cuda_max_registers", "cluster_dim")]
        if None not in limits[:2]:
            raise ValueError(f"kernel '{self.key}' cannot have both launch_bounds and cuda_max_registers")
        if self.option("attributes") is not None:
            self.option("attributes").merged(*limits)  # Raises where they conflict.
        if not self.can_be_launched and self.option("enable_backward"):
            raise ValueError(f"kernel '{self.key}' needs enable_backward=False for this entry_point_abi")

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        raise ArgumentTypeError(f"a kernel cannot be called; use wp.launch({self.__name__}, dim=..., inputs=[...])")

    def __repr__(self) -> str:
        parameters = ", ".join(f"{name}: {type_repr(t)}" for name, t in self.parameters.items())
        return f"<Kernel {self.key}({parameters})>"

    def __reduce__(self) -> tuple[Any, ...]:
        if self.generic_parent is None:
            return super().__reduce__()
        return Kernel.add_overload, (self.generic_parent, list(self.parameters.values()))

    def _contents(self) -> dict[str, Any]:
        """Nothing that was built travels. The module is a new one, so as to leave the receiver's options alone."""
        unbuilt = {"overloads": {}, "shortcuts": {}, "patterns": {}, "_builds": {}, "has_failed": False}
        return super()._contents() | unbuilt | {"module": (self.module.name, self.module.options)}

    def _restore(self, contents: dict[str, Any]) -> None:
        name, options = contents["module"]
        super()._restore(contents | {"module": Module(name)})
        self.module.options = options
        self.module.register_kernel(self)

    def option(self, name: str) -> Any:
        """The value of an option for this kernel, from the narrowest scope that sets it."""
        return scopes.look_up(name, self.module.options, self.options)[0]

    @property
    def adj(self) -> Signature:
        return Signature(self.__name__, self.parameters)

    @property
    def can_be_launched(self) -> bool:
        return bool(self.option("entry_point_abi") == "warp")

    # Generic kernels

    def add_overload(self, arg_types: Sequence[Any]) -> Kernel:
        """The form of this generic kernel that has these parameter types."""
        signature = tuple(map(canonical_type, arg_types))
        known = self.overloads.get(signature)
        if known is not None:
            return known
        if len(signature) != len(self.parameters):
            raise ArgumentTypeError(
                f"kernel '{self.key}' has {len(self.parameters)} parameters, got {len(signature)} types"
            )
        for (name, pattern), t in zip(self.parameters.items(), signature, strict=True):
            if is_generic(t) or not matches(pattern, t):
                problem = TypeError(f"expected a concrete form of {type_repr(pattern)}, got {type_repr(t)}")
                raise arguments.about_parameter(problem, name, self.key)
        overload = copy.copy(self)
        overload.parameters = dict(zip(self.parameters, signature, strict=True))
        overload.is_generic, overload.generic_parent = False, self
        overload.overloads, overload.shortcuts, overload.patterns, overload._builds = {}, {}, {}, {}
        return self.overloads.setdefault(signature, overload)

    def get_overload(self, arg_types: Sequence[Any]) -> Kernel | None:
        """The overload with these parameter types, if it has been made."""
        return self.overloads.get(tuple(map(canonical_type, arg_types)))

    def infer_argument_types(self, args: Sequence[Any]) -> list[Any]:
        """The parameter types that a launch with these arguments needs."""
        args = arguments.complete(self.key, self.parameters, self.definition.defaults, args)
        inferred = []
        for (name, pattern), value in zip(self.parameters.items(), args, strict=True):
            try:
                inferred.append(arguments.infer_type(pattern, value))
            except (TypeError, ValueError) as error:
                raise arguments.about_parameter(error, name, self.key) from None
        return inferred

    def require_concrete(self) -> None:
        if self.is_generic:
            raise ArgumentValueError(f"kernel '{self.key}' is generic; give it types with wp.overload(kernel, [...])")

    # Building

    def _compiler_options(self, target: str, block_dim: int | None, config: Any) -> dict[str, Any]:
        options = scopes.resolve(target, self.module.options, self.options)
        if config is not None:
            options |= config.compiler_options()
        if scopes.global_values["check_finite"]:  # It needs the same code.
            options["verify_fp"] = True
        if options.get("check_races") and self.__module__.startswith("treadle."):
            options["check_races"] = False  # Some of Treadle's own kernels are written for the CPU's order.
        return options | {"block_dim": block_dim or options["block_dim"], "target": target}

    def _lowering(self, options: dict[str, Any], varying: Collection[Hashable] = ()) -> Lowering:
        self.require_concrete()
        if not self.can_be_launched and [type(t) for t in self.parameters.values()] != [Struct]:
            raise WarpCodegenError(f"kernel '{self.key}' must take exactly one struct for this entry_point_abi")
        return Lowering(self.module.name, self.key, self.definition, self.parameters, options, varying)

    def lower(self, target: str, block_dim: int | None = None, config: Any = None) -> tuple[ir.Kernel, dict[str, Any]]:
        """This kernel's IR, and the options for the compiler for "cpu" or "cuda". It needs no device."""
        options = self._compiler_options(target, block_dim, config)
        return self._lowering(options).ir, options

    def compiled(self, device: Device, block_dim: int | None = None, config: Any = None) -> Compiled:
        """The build for a launch on `device` with a `block_dim` or a `config`, new if its options or values changed."""
        width = device.block_width(block_dim, self.option("block_dim")) if config is None else config.block_threads
        return self.compiled_at_width(device, width, config)

    def compiled_at_width(self, device: Device, width: int, config: Any) -> Compiled:
        """As `compiled`, once the number of threads in a block is settled."""
        key = device.alias, width, *(() if config is None else config.compiler_options().items())
        builds = self._builds.get(key)
        known = builds and builds.latest
        if known and known.version == scopes.version and known.holds():
            return known
        with build_lock:
            version, builds = scopes.version, self._builds.get(key)
            if builds is not None and builds.latest.version == version:
                options = builds.latest.options
            else:
                options = self._compiler_options(device.target, width, config)
            known = builds and builds.find(options)
            if not known:
                build = self._build_with_trace if self.option("compile_time_trace") else self._build
                known = builds.add(functools.partial(build, device, options)) if builds else build(device, options)
            known.mark_current(version)
            self._builds[key] = builds or Builds(known)
            return known

    def _build(self, device: Device, options: dict[str, Any], varying: Collection[Hashable] = ()) -> Compiled:
        start = time.perf_counter()
        self.has_failed = True
        built = Compiled(self._lowering(options, varying), device)
        self.has_failed = False
        log.debug(f"Built kernel {self.key} for '{device}' in {1000 * (time.perf_counter() - start):.1f} ms")
        return built

    def _build_with_trace(
        self, device: Device, options: dict[str, Any], varying: Collection[Hashable] = ()
    ) -> Compiled:
        from treadle._core.settings import trace

        path = os.path.join(kernel_cache().folder, "traces", f"{self.key}.{device.target}.compile-time-trace.json")
        with trace.recording(path):
            built = self._build(device, options, varying)
            built.program.prepare()
        log.info(f"The trace of the build of kernel {self.key} is in {path}")
        return built

    def keep_values(self) -> bool:
        """Let the builds stay as they are, if something that they have read has changed. Tells whether it has."""
        with build_lock:
            reads = [
                builds.latest.reads for each in (self, *self.overloads.values()) for builds in each._builds.values()
            ]
            has_changed = any(each.have_changed() for each in reads)
            for each in reads if has_changed else ():
                each.is_frozen = True
            return has_changed

    def unload(self) -> None:
        """Forget every build."""
        with build_lock:
            self.has_failed = False
            self._builds.clear()
            self.shortcuts.clear()
            self.patterns.clear()
            for overload in self.overloads.values():
                overload.unload()
            scopes.note_change()  # Recorded launches hold shortcuts too.


def require_kernel(kernel: Any) -> None:
    if not isinstance(kernel, Kernel):
        hint = "; declare it with @wp.kernel" if callable(kernel) else ""
        raise ArgumentTypeError(f"expected a kernel, got {describe_value(kernel)}{hint}")
