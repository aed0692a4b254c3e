"""The public names that `import treadle` does not load. `treadle/_exports.py` reads this file, and never runs it."""

from treadle._core.accel.bvh import Bvh
from treadle._core.accel.hash_grid import HashGrid
from treadle._core.accel.mesh import Mesh
from treadle._core.accel.tree import BvhConstructor, is_cubql_available
from treadle._core.alias import install_as_warp
from treadle._core.aot.library import export
from treadle._core.aot.modules import compile_aot_module, load_aot_module
from treadle._core.autograd.jets.spaces import JetSpace, JetSpace2
from treadle._core.fields.texture import (
    Texture,
    Texture1D,
    Texture2D,
    Texture3D,
    TextureAddressMode,
    TextureFilterMode,
    TextureResourceFlags,
)
from treadle._core.fields.volume import Volume
from treadle._core.frontend import Function, exec_source
from treadle._core.frontend.custom_gradients import func_grad, func_replay, grad
from treadle._core.frontend.expressions import adjoint
from treadle._core.frontend.forward_mode import hessian, jacobian, jvp
from treadle._core.interop.jax_arrays import (
    device_from_jax,
    device_to_jax,
    dtype_from_jax,
    dtype_to_jax,
    from_jax,
    to_jax,
)
from treadle._core.interop.operators import (
    JaxCallableGraphMode,
    JaxModulePreloadMode,
    clear_jax_callable_graph_cache,
    jax_callable,
    jax_kernel,
    torch_op,
)
from treadle._core.interop.sharing import from_dlpack, to_dlpack
from treadle._core.interop.torch_arrays import (
    device_from_torch,
    device_to_torch,
    dtype_from_torch,
    dtype_to_torch,
    from_torch,
    stream_from_torch,
    stream_to_torch,
    to_torch,
)
from treadle._core.library.geometry.bvh import BvhQuery
from treadle._core.library.geometry.hash_grid import HashGridQuery
from treadle._core.library.geometry.mesh import MeshQuery
from treadle._core.library.geometry.mesh import MeshQuery as MeshQueryAABB
from treadle._core.library.geometry.mesh_points import MeshQueryPoint
from treadle._core.library.geometry.mesh_rays import MeshQueryRay
from treadle._core.library.geometry.tiled import BvhQueryTiled
from treadle._core.library.geometry.tiled import BvhQueryTiled as MeshQueryAABBTiled
from treadle._core.library.tiles.annotations import tile, tile_stack
from treadle._core.runtime.arrays.copying import copy
from treadle._core.runtime.arrays.creation import (
    clone,
    empty,
    empty_like,
    from_numpy,
    from_ptr,
    full,
    full_like,
    ones,
    ones_like,
    zeros,
    zeros_like,
)
from treadle._core.runtime.arrays.dense import array, array1d, array2d, array3d, array4d, fixedarray
from treadle._core.runtime.cache import clear_kernel_cache
from treadle._core.runtime.cache import clear_kernel_cache as clear_lto_cache
from treadle._core.runtime.cuda.allocators import (
    CudaManagedAllocator,
    ScopedAllocator,
    get_device_allocator,
    set_cuda_allocator,
    set_device_allocator,
)
from treadle._core.runtime.cuda.pools import (
    ScopedMempool,
    ScopedMempoolAccess,
    ScopedPeerAccess,
    get_mempool_release_threshold,
    get_mempool_used_mem_current,
    get_mempool_used_mem_high,
    is_mempool_access_enabled,
    is_mempool_access_supported,
    is_mempool_enabled,
    is_mempool_supported,
    is_peer_access_enabled,
    is_peer_access_supported,
    set_mempool_access_enabled,
    set_mempool_enabled,
    set_mempool_release_threshold,
    set_peer_access_enabled,
)
from treadle._core.runtime.cuda.queries import (
    get_cuda_driver_version,
    get_cuda_kernel_properties,
    get_cuda_max_cluster_dim,
    get_cuda_supported_archs,
    get_cuda_toolkit_version,
    get_suggested_block_size,
)
from treadle._core.runtime.cuda.streams import (
    Event,
    ScopedStream,
    Stream,
    get_event_elapsed_time,
    get_stream,
    record_event,
    set_stream,
    synchronize_event,
    synchronize_stream,
    wait_event,
    wait_stream,
)
from treadle._core.runtime.devices.allocators import Allocator
from treadle._core.runtime.devices.device import Device, MemoryKind
from treadle._core.runtime.devices.lookup import (
    DeviceLike,
    ScopedDevice,
    can_access,
    get_cuda_device,
    get_cuda_device_count,
    get_cuda_devices,
    get_device,
    get_devices,
    get_preferred_device,
    init,
    is_cpu_available,
    is_cuda_available,
    is_device_available,
    map_cuda_device,
    set_device,
    synchronize,
    synchronize_device,
    unmap_cuda_device,
)
from treadle._core.runtime.devices.tracking import ScopedMemoryTracker, print_memory_report
from treadle._core.runtime.diagnostics import print_diagnostics
from treadle._core.runtime.graphs.capture import (
    CaptureMode,
    Graph,
    ScopedCapture,
    capture_begin,
    capture_end,
    capture_if,
    capture_launch,
    capture_while,
    is_conditional_graph_supported,
)
from treadle._core.runtime.launch.declarations import func, func_native, kernel, overload, struct
from treadle._core.runtime.launch.indexed_arrays import (
    indexedarray,
    indexedarray1d,
    indexedarray2d,
    indexedarray3d,
    indexedarray4d,
)
from treadle._core.runtime.launch.inspection import explain, explain_options, inspect
from treadle._core.runtime.launch.kernels import Kernel
from treadle._core.runtime.launch.launches import Launch, launch, launch_tiled
from treadle._core.runtime.launch.mapping import map
from treadle._core.runtime.launch.modules import (
    Module,
    force_load,
    get_module,
    get_module_options,
    load_module,
    set_module_options,
)
from treadle._core.runtime.tape.checkpoints.stretches import checkpoint
from treadle._core.runtime.tape.recording import Tape
from treadle._core.settings.build_options import ModuleBuildOptions
from treadle._core.settings.launch import (
    AccessPolicyWindow,
    KernelAttributes,
    LaunchCompletionEvent,
    LaunchConfig,
    MemSyncDomainMap,
    ProgrammaticEvent,
)
from treadle._core.settings.log import Logger, ScopedLogger, ScopedLogLevel, get_logger, set_logger
from treadle._core.utils.functions import transform_expand
from treadle._core.utils.timing import (
    TIMING_ALL,
    TIMING_GRAPH,
    TIMING_KERNEL,
    TIMING_KERNEL_BUILTIN,
    TIMING_MEMCPY,
    TIMING_MEMSET,
    ScopedTimer,
    TimingResult,
    timing_begin,
    timing_end,
    timing_print,
)
from treadle.geometry import IsoSurfaceMarchingCubes as MarchingCubes
