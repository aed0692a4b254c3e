"""Questions about CUDA and about compiled kernels. Those that can be answered without a GPU are."""

from __future__ import annotations

import operator
from typing import Any

from treadle._core.cuda.target import LARGEST_CLUSTER
from treadle._core.errors import ArgumentValueError
from treadle._core.runtime.devices import gpus
from treadle._core.runtime.devices.lookup import DeviceLike, get_device
from treadle._core.runtime.launch.kernels import Kernel, require_kernel


def _from_nvrtc(question: str) -> Any:
    from treadle._core.cuda import errors, nvrtc

    try:
        return getattr(nvrtc, question)()
    except errors.CudaError:
        return None


def get_cuda_supported_archs() -> list[int]:
    """The architectures that kernels can be compiled for, such as 90. Empty without the extra `cuda`."""
    return list(_from_nvrtc("supported_archs") or ())


def get_cuda_toolkit_version() -> tuple[int, int] | None:
    """The version of NVRTC, if it is installed."""
    return _from_nvrtc("version")


def get_cuda_driver_version() -> tuple[int, int] | None:
    """The newest version of CUDA that the driver has, if there is a device."""
    if not gpus.devices():
        return None
    from treadle._core.cuda import driver

    return driver.version()


def _variant(kernel: Kernel, device: DeviceLike, block_dim: int | None) -> Any:
    kernel.require_concrete()
    if block_dim is not None and (
        isinstance(block_dim, bool) or not hasattr(block_dim, "__index__") or operator.index(block_dim) < 1
    ):
        raise ArgumentValueError(f"block_dim must be a positive integer, got {block_dim!r}")
    if not get_device(device).is_cuda:
        raise ArgumentValueError(f"only a CUDA device can say this of a kernel; got '{get_device(device)}'")
    program: Any = kernel.compiled(get_device(device), block_dim and operator.index(block_dim)).program
    variant = program.variant()
    variant.allow_shared_memory(variant.interface.shared_bytes)
    return variant


def get_cuda_kernel_properties(
    kernel: Kernel, device: DeviceLike = None, block_dim: int | None = None
) -> dict[str, int]:
    """What each thread of a compiled kernel takes: "register_count", and "local_memory_size" in bytes."""
    require_kernel(kernel)
    variant = _variant(kernel, device, block_dim)
    return {"register_count": variant.attribute("NUM_REGS"), "local_memory_size": variant.attribute("LOCAL_SIZE_BYTES")}


def get_suggested_block_size(kernel: Kernel, device: DeviceLike = None) -> tuple[int, int]:
    """The block size that keeps most threads on a GPU, and the fewest blocks that fill it. (1, 1) on the CPU."""
    require_kernel(kernel)
    if not get_device(device).is_cuda:
        return 1, 1
    variant = _variant(kernel, device, None)
    blocks, size = variant.device.cu.cuOccupancyMaxPotentialBlockSize(
        variant.function, 0, variant.interface.shared_bytes, 0
    )
    return size, blocks


def get_cuda_max_cluster_dim(
    kernel: Kernel, device: DeviceLike = None, *, block_dim: int | None = None, dynamic_smem_bytes: int = 0
) -> int:
    """The largest `cluster_dim` that a kernel can have on a device, or 1 if that has no clusters.

    For a kernel that declares one, this is that size or 1.
    """
    require_kernel(kernel)
    if not get_device(device).is_cuda:
        return 1
    from treadle._core.cuda.launch import Geometry
    from treadle._core.cuda.target import CLUSTER_ARCH
    from treadle._core.runtime.cuda.loading import Shape
    from treadle._core.settings.launch import MOST_BLOCK_THREADS, LaunchConfig

    if get_device(device).arch < CLUSTER_ARCH:
        return 1
    variant = _variant(kernel, device, block_dim)
    limits, cu = variant.interface.limits, variant.device.cu
    shared_bytes = max(dynamic_smem_bytes, variant.interface.shared_bytes)
    if shared_bytes > variant.device.max_shared_memory_per_block:
        return 1
    threads = block_dim or min(kernel.option("block_dim"), limits.most_threads or MOST_BLOCK_THREADS)
    for size in limits.cluster[:1] if limits.cluster else range(LARGEST_CLUSTER, 1, -1):
        config = LaunchConfig(size, threads, size)
        geometry = Geometry(config.grid, config.block, shared_bytes, config.cluster)
        variant.allow(geometry, config)
        shape = Shape(geometry, 0, config, limits.block is not None)
        if cu.answer("cuOccupancyMaxActiveClusters", variant.function, shape.config, unless="INVALID_CLUSTER_SIZE"):
            return size
    return 1
