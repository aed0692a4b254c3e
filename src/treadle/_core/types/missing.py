"""Stand-ins for the parts of Warp that Treadle lacks, so that a program runs for as long as it does not use one."""

from __future__ import annotations

from collections.abc import Sequence
from importlib.machinery import ModuleSpec
from types import FunctionType, ModuleType
from typing import Any

# A name that Treadle defines is never looked for here.
WARP_NAMES = frozenset(
    """
    GLTextureResource RegisteredGLBuffer
    fabricarray fabricarrayarray indexedfabricarray indexedfabricarrayarray
    from_ipc_handle event_from_ipc_handle
    capture_save capture_load capture_load_from_bytes capture_debug_dot_print get_cpu_kernel_cache_key
    get_libmathdx_version
    ScopedCudaProfiler cuda_profiler_start cuda_profiler_stop
    from_paddle to_paddle dtype_from_paddle dtype_to_paddle device_from_paddle device_to_paddle stream_from_paddle
    """.split()
)
WARP_MODULES = ("build_experimental", "experimental", "fem")

# Warp also spells these annotations as calls: `wp.fabricarray(dtype=float)`.
_CALLED_AS_ANNOTATIONS = ("fabricarray", "fabricarrayarray", "indexedfabricarray", "indexedfabricarrayarray")
# These run when a module is imported. What they declare is a stand-in too.
_DECORATORS = ("fem.integrand", "fem.cache.dynamic_func", "fem.cache.dynamic_kernel", "fem.cache.dynamic_struct")


def subscripted_subclass(cls: type, base: str) -> TypeError:
    return TypeError(
        f"the subclass {cls.__name__} is no annotation; write wp.{base}[...], which takes its instances too"
    )


class Missing(type):
    """A Warp name that Treadle lacks. It is a class, so it works in annotations and `isinstance`; using it raises."""

    def error(cls) -> NotImplementedError:
        """The exception that says what is lacking."""
        return NotImplementedError(f"warp.{cls.__name__} is a part of Warp that Treadle does not have")

    def __call__(cls, *args: Any, **kwargs: Any) -> Any:
        if cls.__name__ in _CALLED_AS_ANNOTATIONS and not args and kwargs.keys() <= {"dtype", "ndim"}:
            return cls
        if cls.__name__ in _DECORATORS and all(isinstance(arg, FunctionType | type) for arg in args):
            return cls
        raise cls.error()

    def __getitem__(cls, parameters: Any) -> Missing:
        if isinstance(parameters, int):  # Not an annotation. Python would iterate over it for ever.
            raise cls.error()
        if isinstance(cls.__base__, Missing):
            raise subscripted_subclass(cls, cls.__base__.__name__)
        return cls

    def __getattr__(cls, name: str) -> Missing:
        if name.startswith("_"):
            raise AttributeError(name)
        return missing(f"{cls.__name__}.{name}")

    def __repr__(cls) -> str:
        return f"<warp.{cls.__name__}, which Treadle does not have>"


_made: dict[str, Missing] = {}


def missing(name: str) -> Missing:
    """The one stand-in for `wp.<name>`."""
    return _made.get(name) or _made.setdefault(name, Missing(name, (), {}))


class _MissingModule(ModuleType):
    def __getattr__(self, name: str) -> Any:
        return getattr(missing(self.__name__.removeprefix("treadle.")), name)


class MissingModuleFinder:
    """At the end of `sys.meta_path`, it makes `treadle.experimental` and its kin modules that hold only stand-ins."""

    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        if any(f"{name}.".startswith(f"treadle.{module}.") for module in WARP_MODULES):
            return ModuleSpec(name, self, is_package=True)  # type: ignore[arg-type]
        return None

    def create_module(self, spec: ModuleSpec) -> ModuleType:
        return _MissingModule(spec.name)

    def exec_module(self, module: ModuleType) -> None:
        """There is no code to run."""
