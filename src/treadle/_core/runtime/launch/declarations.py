"""The decorators: `kernel`, `func`, `func_native`, `struct` and `overload`."""

from __future__ import annotations

import typing
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from treadle._core import frontend
from treadle._core.errors import ArgumentTypeError
from treadle._core.runtime.launch.kernels import Kernel
from treadle._core.runtime.launch.modules import as_module, calling_frame, get_module
from treadle._core.runtime.launch.unique import unique_kernel, unique_module
from treadle._core.settings.cpp_names import KEYWORDS
from treadle._core.settings.registry import check_options
from treadle._core.types.annotations import describe_value, resolve_annotations
from treadle._core.types.missing import Missing
from treadle._core.types.structs import Struct, qualified_key


def _require_function(f: Any, decorator: str) -> None:
    if not hasattr(f, "__code__"):
        raise ArgumentTypeError(f"@wp.{decorator} goes on a Python function, got {describe_value(f)}")


@typing.overload
def kernel(f: Callable[..., Any], **options: Any) -> Kernel: ...
@typing.overload
def kernel(f: None = None, **options: Any) -> Callable[[Callable[..., Any]], Kernel]: ...
def kernel(f: Callable[..., Any] | None = None, **options: Any) -> Any:
    """Declare a kernel. It is compiled when it is first launched.

    The options are `name`, `module`, `module_options`, `enable_backward`, `launch_bounds`, `cuda_max_registers`,
    `enable_cuda_smem_spilling`, `cluster_dim`, `grid_stride`, `entry_point_abi` and `attributes`; docs/settings.md
    explains them.
    """
    check_options(options, "kernel")
    options = {option: value for option, value in options.items() if value is not None}
    name, module, module_options = (options.pop(option, None) for option in ("name", "module", "module_options"))
    if name in KEYWORDS:
        raise ValueError(f"the name of a kernel must be a valid C++ identifier, but '{name}' is a keyword")
    if module_options is not None:
        if module != "unique":
            raise ValueError('module_options needs module="unique"; for a shared module, use wp.set_module_options')
        check_options(module_options, "module")

    def declare(f: Callable[..., Any]) -> Kernel:
        _require_function(f, "kernel")
        if module == "unique":
            return unique_kernel(f, name or qualified_key(f), options, module_options or {})
        return Kernel(f, name, None if module is None else as_module(module), options)

    return declare if f is None else declare(f)


@typing.overload
def func(f: Callable[..., Any], **options: Any) -> frontend.Function: ...
@typing.overload
def func(f: None = None, **options: Any) -> Callable[[Callable[..., Any]], frontend.Function]: ...
def func(f: Callable[..., Any] | None = None, **options: Any) -> Any:
    """Declare a function that kernels, other functions and Python can call.

    Another of the same name in the same scope adds an overload. The options are `name`, `module` and `inline`.
    """
    check_options(options, "function")
    if f is None:
        return lambda f: _declare_function(f, "func", options)
    return _declare_function(f, "func", options)


def func_native(
    snippet: str, adj_snippet: str | None = None, replay_snippet: str | None = None
) -> Callable[[Callable[..., Any]], frontend.Function]:
    """Declare a function whose body is the C++ in `snippet`. The Python function gives only its names and types.

    `adj_snippet` is its derivative: it adds to `adj_x` for each parameter `x`, and gets that of the result as
    `adj_ret`. `replay_snippet` stands in for `snippet` in the backward pass. docs/snippets.md has the rest.
    """
    from treadle._core.runtime.snippets.lowering import Snippets  # Most programs have none.

    snippets = Snippets(snippet, adj_snippet, replay_snippet)
    for position, code in enumerate((snippet, adj_snippet, replay_snippet)):
        if not isinstance(code, str) and (code is not None or position == 0):
            raise ArgumentTypeError(f'a snippet is a string, as in @wp.func_native("..."); got {describe_value(code)}')

    def declare(f: Callable[..., Any]) -> frontend.Function:
        function = _declare_function(f, "func_native", {})
        function.overloads[-1].native = snippets
        return function

    return declare


def _declare_function(f: Any, decorator: str, options: Mapping[str, Any]) -> frontend.Function:
    _require_function(f, decorator)
    scope = calling_frame().f_locals
    function = frontend.declare_function(f, name=options.get("name"), inline=options.get("inline"), scope=scope)
    function.overloads[-1].definition.name = options.get("name") or f.__name__  # It names the native code.
    module = options.get("module") or str(f.__module__)
    if module == "unique":
        module = unique_module(function.key, frontend.Definition(f).fingerprint())
    function.module = as_module(module)
    function.module.register_function(function)
    return function


def struct(c: type | None = None, module: Any = None) -> Any:
    """Declare a struct from a class whose annotated attributes are its fields."""
    if c is None:
        return lambda c: struct(c, module)
    if not isinstance(c, type):
        raise ArgumentTypeError(f"@wp.struct goes on a class, got {describe_value(c)}")
    declared = Struct(c)
    if module == "unique":
        module = unique_module(declared.key, declared.fields)
    declared.module = as_module(module or c.__module__)
    declared.module.register_struct(declared)
    return declared


def overload(kernel: Kernel | Callable[..., Any], arg_types: Mapping[str, Any] | Sequence[Any] | None = None) -> Kernel:
    """Give a generic kernel concrete types, as a list or by parameter name, and return that overload.

    As a decorator it takes the types from an empty function with the kernel's name, and returns the generic kernel.
    """
    if not isinstance(kernel, Kernel):
        _require_function(kernel, "overload")
        return _overload_from_stub(kernel, calling_frame().f_locals)
    if any(isinstance(t, Missing) for t in kernel.parameters.values()):
        return kernel  # Its launch will say what Treadle lacks.
    if not kernel.is_generic:
        raise ArgumentTypeError(f"kernel '{kernel.key}' is not generic, so it has no overloads")
    if isinstance(arg_types, Mapping):
        for name in arg_types.keys() - kernel.parameters.keys():
            raise ArgumentTypeError(f"kernel '{kernel.key}' has no parameter '{name}'")
        arg_types = [arg_types.get(name, t) for name, t in kernel.parameters.items()]
    if not isinstance(arg_types, list | tuple):
        raise ArgumentTypeError(f"the types of an overload are a list or a dict, got {describe_value(arg_types)}")
    return kernel.add_overload(arg_types)


def _overload_from_stub(stub: Any, scope: Mapping[str, Any]) -> Kernel:
    generic = scope.get(stub.__name__)
    if not isinstance(generic, Kernel):
        generic = get_module(stub.__module__).kernels.get(qualified_key(stub))
    if generic is None:
        raise ArgumentTypeError(f"@wp.overload found no kernel named '{stub.__name__}' before it")
    types = resolve_annotations(stub)
    if types.pop("return", None) not in (None, type(None)):
        raise ArgumentTypeError(f"the overload of '{stub.__name__}' cannot return a value, since kernels do not")
    if stub.__code__.co_names or len(types) != stub.__code__.co_argcount:
        raise ArgumentTypeError(
            f"the overload of '{stub.__name__}' needs a type for each parameter, and `...` as its body"
        )
    overload(generic, list(types.values()))
    return generic
