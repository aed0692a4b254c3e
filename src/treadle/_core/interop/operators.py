"""The public makers of operators. Their work is in `pure/`, and in modules that import PyTorch or JAX."""

from __future__ import annotations

import enum
import functools
import inspect
import operator
from collections.abc import Callable, Sequence
from typing import Any

from treadle._core.errors import ArgumentTypeError, ArgumentValueError
from treadle._core.interop.pure import graph_cache
from treadle._core.interop.pure.functions import Function
from treadle._core.interop.pure.kernel_functions import KernelFunction
from treadle._core.interop.pure.python_functions import PythonFunction
from treadle._core.runtime.launch.kernels import Kernel
from treadle._core.settings.option import suggestion
from treadle._core.types.annotations import describe_value

_VMAP_METHODS = (None, "broadcast_all", "expand_dims", "legacy_vectorized", "sequential", "sequential_unrolled")


def torch_op(
    kernel: Kernel | Callable[..., None],
    num_outputs: int = 1,
    *,
    launch_dims: Any = None,
    output_dims: Any = None,
    in_out_argnames: Sequence[str] | None = None,
    block_dim: int | None = None,
    save_outputs: bool = True,
    name: str | None = None,
) -> Any:
    """Make a PyTorch operator that works with autograd, `torch.func` and `torch.compile`.

    `kernel` may also be a Python function that is annotated like a kernel and launches some. The operator takes its
    parameters but for the last `num_outputs`, and returns those: one tensor, or a tuple. They start as zeros. Inputs
    that `in_out_argnames` lists are copied, count as outputs, and alone may be written.

    `launch_dims` by default covers the arrays that `wp.tid()` indexes; a call raises if there are none. `output_dims`
    may be a dict by parameter name. By default it is the first of `launch_dims` and the inputs' shapes that has the
    output's number of dimensions. Wherever a shape goes, so can a function of the inputs. Without `save_outputs`, a
    backward pass that reads the outputs runs the kernel again. `name` is the operator's, as "namespace::name".
    """
    made_by = functools.partial(torch_op, **locals())
    _require_subject(kernel)
    if name is not None and not (name.count("::") == 1 and all(map(str.isidentifier, name.split("::")))):
        raise ArgumentValueError(f'the name of an operator has the form "namespace::name", got {name!r}')
    from treadle._core.interop import torch_ops

    key = name or torch_ops.new_name(kernel.__name__)
    function = _new_function(kernel, num_outputs, _names(in_out_argnames), block_dim, save_outputs, True, key)
    return torch_ops.Operator(function, launch_dims, output_dims, made_by)


class JaxModulePreloadMode(enum.IntEnum):
    """Accepted for Warp's sake. A kernel is compiled when it is first run."""

    NONE = 0
    CURRENT_DEVICE = 1
    ALL_DEVICES = 2


class JaxCallableGraphMode(enum.IntEnum):
    """Who may capture the work of a `jax_callable`, and replay it instead of calling the function."""

    NONE = 0  # Nobody.
    JAX = 1  # XLA, on CUDA.
    WARP = 2  # Treadle, with a graph for each set of addresses.
    WARP_STAGED = 3  # Treadle, with one graph whose arrays are copies.
    WARP_STAGED_EX = 4  # The same.


class JaxOperator:
    """What `jax_kernel` and `jax_callable` give. `made_by` makes another, and is what a pickle holds."""

    def __init__(
        self,
        subject: Any,
        function: Function,
        dims: tuple[Any, Any],
        has_side_effect: bool,
        made_by: functools.partial[JaxOperator],
    ) -> None:
        self._function, self._dims, self._has_side_effect, self._made_by = function, dims, has_side_effect, made_by
        self._graphs = function.graphs if isinstance(function, PythonFunction) else None
        self.__name__, self.__doc__ = subject.__name__, subject.__doc__

    def __call__(
        self, *args: Any, launch_dims: Any = None, output_dims: Any = None, vmap_method: str | None = None, **named: Any
    ) -> list[Any]:
        from treadle._core.interop import jax_ops

        _check_vmap_method(vmap_method)
        launch_dims = self._dims[0] if launch_dims is None else launch_dims
        output_dims = self._dims[1] if output_dims is None else output_dims
        inputs = self._function.signature.bind(args, named)
        return jax_ops.call(self._function, inputs, launch_dims, output_dims, self._has_side_effect)

    def __reduce__(self) -> tuple[Any, ...]:
        return self._made_by, ()

    @property
    def graph_cache_size(self) -> int:
        """How many graphs Treadle keeps of it."""
        return len(self._graphs.graphs) if self._graphs else 0

    @property
    def graph_cache_max(self) -> int | None:
        """How many it may keep; None for any number."""
        return self._graphs.most if self._graphs else None

    @graph_cache_max.setter
    def graph_cache_max(self, most: int | None) -> None:
        if self._graphs:
            self._graphs.most = _check_cache_size(most)
            self._graphs.trim()


def jax_kernel(
    kernel: Kernel | Callable[..., None],
    num_outputs: int = 1,
    vmap_method: str | None = None,
    launch_dims: Any = None,
    output_dims: Any = None,
    in_out_argnames: Sequence[str] | None = None,
    module_preload_mode: JaxModulePreloadMode = JaxModulePreloadMode.CURRENT_DEVICE,
    enable_backward: bool = True,
    has_side_effect: bool = False,
    block_dim: int | None = None,
    save_outputs: bool = True,
) -> JaxOperator:
    """Make a function that works under `jax.jit`, `grad`, `vmap` and `shard_map`, and returns a list of the outputs.

    The arguments mean what they do for `torch_op`; a call can also have its own `launch_dims` and `output_dims`.
    `has_side_effect` keeps a launch whose results are unused. Every `vmap_method` gives the same.
    """
    made_by = functools.partial(jax_kernel, **locals())
    _require_subject(kernel)
    _check_vmap_method(vmap_method)
    function = _shared_function(kernel, num_outputs, _names(in_out_argnames), block_dim, save_outputs, enable_backward)
    return JaxOperator(kernel, function, (launch_dims, output_dims), has_side_effect, made_by)


def jax_callable(
    func: Callable[..., None],
    num_outputs: int = 1,
    graph_mode: JaxCallableGraphMode = JaxCallableGraphMode.JAX,
    vmap_method: str | None = None,
    output_dims: Any = None,
    in_out_argnames: Sequence[str] | None = None,
    stage_in_argnames: Sequence[str] | None = None,
    stage_out_argnames: Sequence[str] | None = None,
    graph_cache_max: int | None = 32,
    module_preload_mode: JaxModulePreloadMode = JaxModulePreloadMode.CURRENT_DEVICE,
    has_side_effect: bool = False,
) -> JaxOperator:
    """As `jax_kernel` of a Python function, but a graph of its work may be replayed in place of a call.

    In the staged modes, `stage_in_argnames` and `stage_out_argnames` list the arrays that each call copies; by default
    all. `graph_cache_max` limits the graphs that Treadle keeps.
    """
    made_by = functools.partial(jax_callable, **locals())
    if not _is_python_function(func):
        raise ArgumentTypeError(f"jax_callable() takes a Python function, got {describe_value(func)}")
    _check_vmap_method(vmap_method)
    mode, graphs = JaxCallableGraphMode(graph_mode), None
    staged = [None if names is None else _names(names) for names in (stage_in_argnames, stage_out_argnames)]
    if mode >= JaxCallableGraphMode.WARP:
        graphs = graph_cache.GraphCache(_check_cache_size(graph_cache_max), mode > JaxCallableGraphMode.WARP, *staged)
    function = PythonFunction(
        func, num_outputs, _names(in_out_argnames), True, mode is JaxCallableGraphMode.JAX, graphs
    )
    for names, known in zip(staged, (function.signature.inputs, function.signature.outputs), strict=True):
        for wrong in (name for name in names or () if name not in known):
            raise ArgumentValueError(f"{func.__name__}() has no '{wrong}' to stage that way{suggestion(wrong, known)}")
    return JaxOperator(func, function, (None, output_dims), has_side_effect, made_by)


def clear_jax_callable_graph_cache(callable: JaxOperator | None = None) -> None:
    """Drop the graphs that Treadle keeps of what `jax_callable` has given, or of all."""
    if not isinstance(callable, JaxOperator | None):
        raise ArgumentTypeError(f"expected what jax_callable() gives, got {describe_value(callable)}")
    for cache in filter(None, list(graph_cache.caches) if callable is None else [callable._graphs]):
        cache.graphs.clear()


def _is_python_function(subject: Any) -> bool:
    return inspect.isfunction(subject) or inspect.ismethod(subject)


def _require_subject(subject: Any) -> None:
    if not (isinstance(subject, Kernel) or _is_python_function(subject)):
        raise ArgumentTypeError(f"expected a kernel or a Python function, got {describe_value(subject)}")


def _new_function(
    subject: Any,
    num_outputs: int,
    in_out: Sequence[str],
    block_dim: int | None,
    save_outputs: bool,
    enable_backward: bool,
    key: str | None = None,
) -> Function:
    if isinstance(subject, Kernel):
        return KernelFunction(subject, num_outputs, in_out, block_dim, save_outputs, enable_backward, key)
    if block_dim is not None:
        raise ArgumentValueError(f"block_dim is for a kernel; {subject.__name__}() gives one to each of its launches")
    return PythonFunction(subject, num_outputs, in_out, enable_backward, key=key)


_shared_function = functools.cache(_new_function)  # Programs call `jax_kernel` inside the functions that JAX traces.


def _names(given: Sequence[str] | None) -> tuple[str, ...]:
    return (given,) if isinstance(given, str) else tuple(given or ())


def _check_vmap_method(method: Any) -> None:
    if method not in _VMAP_METHODS:
        raise ArgumentValueError(f"vmap_method must be one of {_VMAP_METHODS}, got {method!r}")


def _check_cache_size(most: int | None) -> int | None:
    if most is not None and operator.index(most) < 0:
        raise ArgumentValueError(f"graph_cache_max cannot be negative, got {most}")
    return most
