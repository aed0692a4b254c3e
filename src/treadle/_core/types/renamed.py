"""What to use for names that older Warp versions or NumPy have. They only go into messages."""

import sys

_HINTS = {
    "vec": "use wp.types.vector",
    "mat": "use wp.types.matrix",
    "matmul": "use wp.tile_matmul in a kernel",
    "batched_matmul": "use wp.tile_matmul in a kernel",
    "mlp": "use wp.tile_matmul and wp.tile_map in a kernel",
    "build": "use wp.clear_kernel_cache and wp.config.kernel_cache_dir",
    "codegen": "use wp.WarpCodegenError and its kin, and wp.inspect",
    "context": "use wp.Device, wp.Kernel, wp.Module, wp.launch and the other names of the package",
    "constants": "use wp.pi, wp.inf and the other names of the package",
    "tape": "use wp.Tape",
    "math": "use wp.norm_l2, wp.transform_compose and the other names of the package",
    "torch": "use wp.from_torch and wp.to_torch",
    "jax": "use wp.from_jax and wp.to_jax",
    "jax_experimental": "use wp.jax_kernel and wp.jax_callable",
    "dlpack": "use wp.from_dlpack and wp.to_dlpack",
    "sim": "it has become the package newton",
    "ScopedCudaGuard": "use wp.ScopedDevice",
    "norm": "use wp.length",
    "sum": "use wp.utils.array_sum, or total[0] += x in a kernel",
    "mean": "use wp.utils.array_sum, or NumPy on .numpy()",
    "arange": "use wp.array(np.arange(...), dtype=...)",
    "linspace": "use wp.array(np.linspace(...), dtype=...)",
    "types.type_length": "use wp.types.type_size",
    "types.type_to_warp": "use wp.dtype_from_numpy, or the scalar type itself",
    "types.warp_type_to_np_dtype": "use wp.dtype_to_numpy",
    "types.np_dtype_to_warp_type": "use wp.dtype_from_numpy",
}


def hint_for(name: str) -> str:
    """The end of a message about `wp.<name>`, which does not exist; empty if nothing stands for it."""
    treadle = sys.modules["treadle"]
    module, _, own = name.rpartition(".")
    hint = _HINTS.get(name) or _HINTS.get(name.partition(".")[0])
    if not hint and module and not own.startswith("_") and own in dir(treadle):
        hint = f"use wp.{own}"
    elif not hint and not module and own in treadle.types.__all__:
        hint = f"use wp.types.{own}"
    return f"; {hint}" if hint else ""
