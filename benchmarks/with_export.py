"""Kernels as `wp.export` writes them for the CPU, called through tvm-ffi."""

import os

import tvm_ffi
from harness import wp


def library_of(kernel, **options):
    folder = os.path.join(wp.config.kernel_cache_dir, kernel.key)
    return tvm_ffi.load_module(str(wp.export(kernel, folder, target="cpu", **options).build()))


def tensors(args):
    """A struct is passed field by field."""
    converted = []
    for arg in args:
        if isinstance(arg, wp.array):
            converted.append(tvm_ffi.from_dlpack(arg))
        else:
            converted += (
                tensors(getattr(arg, name) for name in arg._struct_.fields) if hasattr(arg, "_struct_") else [arg]
            )
    return converted


def call_of(kernel, dim, args, block_dim):
    """The function, and its arguments."""
    dim = tuple(dim) if isinstance(dim, list | tuple) else (dim,)
    if block_dim is not None:
        wp.set_module_options({"block_dim": block_dim}, kernel.module)
        dim += (block_dim,)
    return library_of(kernel)["main"], [*tensors(args), dim]
