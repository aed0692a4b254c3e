# Made by `make stubs` from the library. Do not edit.
# ruff: noqa: E402, I001
# mypy: disable-error-code="overload-cannot-match, overload-overlap, misc, override"
"""Treadle compiles Warp-style Python kernels to vectorised, multi-threaded code: `import treadle as wp`."""

import builtins
import typing
from typing import Annotated, Any, TypeAlias, TypeVar

from treadle._core.types import composites as _composites

from treadle import config as config
from treadle._core.errors import WarpCodegenAttributeError as WarpCodegenAttributeError
from treadle._core.errors import WarpCodegenError as WarpCodegenError
from treadle._core.errors import WarpCodegenIndexError as WarpCodegenIndexError
from treadle._core.errors import WarpCodegenKeyError as WarpCodegenKeyError
from treadle._core.errors import WarpCodegenTypeError as WarpCodegenTypeError
from treadle._core.errors import WarpCodegenValueError as WarpCodegenValueError
from treadle._core.errors import WarpDeterminismError as WarpDeterminismError
from treadle._core.settings.option import LOG_DEBUG as LOG_DEBUG
from treadle._core.settings.option import LOG_ERROR as LOG_ERROR
from treadle._core.settings.option import LOG_INFO as LOG_INFO
from treadle._core.settings.option import LOG_WARNING as LOG_WARNING
from treadle._core.settings.option import DeterministicMode as DeterministicMode
from treadle._core.types.constants import HALF_PI as HALF_PI
from treadle._core.types.constants import INF as INF
from treadle._core.types.constants import LN2 as LN2
from treadle._core.types.constants import LN10 as LN10
from treadle._core.types.constants import LOG2E as LOG2E
from treadle._core.types.constants import LOG10E as LOG10E
from treadle._core.types.constants import NAN as NAN
from treadle._core.types.constants import PHI as PHI
from treadle._core.types.constants import PI as PI
from treadle._core.types.constants import TAU as TAU
from treadle._core.types.constants import E as E
from treadle._core.types.constants import constant as constant
from treadle._core.types.constants import e as e
from treadle._core.types.constants import half_pi as half_pi
from treadle._core.types.constants import inf as inf
from treadle._core.types.constants import ln2 as ln2
from treadle._core.types.constants import ln10 as ln10
from treadle._core.types.constants import log2e as log2e
from treadle._core.types.constants import log10e as log10e
from treadle._core.types.constants import nan as nan
from treadle._core.types.constants import phi as phi
from treadle._core.types.constants import pi as pi
from treadle._core.types.constants import tau as tau
from treadle._core.types.scalars import Float as Float
from treadle._core.types.scalars import Int as Int
from treadle._core.types.scalars import Scalar as Scalar
from treadle._core.types.scalars import dtype_from_numpy as dtype_from_numpy
from treadle._core.types.scalars import dtype_to_numpy as dtype_to_numpy
from treadle import autograd as autograd
from treadle import geometry as geometry
from treadle import optim as optim
from treadle import render as render
from treadle import sparse as sparse
from treadle import types as types
from treadle import utils as utils
from treadle._core.accel.bvh import Bvh as Bvh
from treadle._core.accel.hash_grid import HashGrid as HashGrid
from treadle._core.accel.mesh import Mesh as Mesh
from treadle._core.accel.tree import BvhConstructor as BvhConstructor
from treadle._core.accel.tree import is_cubql_available as is_cubql_available
from treadle._core.alias import install_as_warp as install_as_warp
from treadle._core.aot.library import export as export
from treadle._core.aot.modules import compile_aot_module as compile_aot_module
from treadle._core.aot.modules import load_aot_module as load_aot_module
from treadle._core.autograd.jets.spaces import JetSpace as JetSpace
from treadle._core.autograd.jets.spaces import JetSpace2 as JetSpace2
from treadle._core.fields.texture import Texture as Texture
from treadle._core.fields.texture import Texture1D as Texture1D
from treadle._core.fields.texture import Texture2D as Texture2D
from treadle._core.fields.texture import Texture3D as Texture3D
from treadle._core.fields.texture import TextureAddressMode as TextureAddressMode
from treadle._core.fields.texture import TextureFilterMode as TextureFilterMode
from treadle._core.fields.texture import TextureResourceFlags as TextureResourceFlags
from treadle._core.fields.volume import Volume as Volume
from treadle._core.frontend import Function as Function
from treadle._core.frontend import exec_source as exec_source
from treadle._core.frontend.custom_gradients import func_grad as func_grad
from treadle._core.frontend.custom_gradients import func_replay as func_replay
from treadle._core.frontend.custom_gradients import grad as grad
from treadle._core.frontend.expressions import adjoint as adjoint
from treadle._core.frontend.forward_mode import hessian as hessian
from treadle._core.frontend.forward_mode import jacobian as jacobian
from treadle._core.frontend.forward_mode import jvp as jvp
from treadle._core.interop.jax_arrays import device_from_jax as device_from_jax
from treadle._core.interop.jax_arrays import device_to_jax as device_to_jax
from treadle._core.interop.jax_arrays import dtype_from_jax as dtype_from_jax
from treadle._core.interop.jax_arrays import dtype_to_jax as dtype_to_jax
from treadle._core.interop.jax_arrays import from_jax as from_jax
from treadle._core.interop.jax_arrays import to_jax as to_jax
from treadle._core.interop.operators import JaxCallableGraphMode as JaxCallableGraphMode
from treadle._core.interop.operators import JaxModulePreloadMode as JaxModulePreloadMode
from treadle._core.interop.operators import clear_jax_callable_graph_cache as clear_jax_callable_graph_cache
from treadle._core.interop.operators import jax_callable as jax_callable
from treadle._core.interop.operators import jax_kernel as jax_kernel
from treadle._core.interop.operators import torch_op as torch_op
from treadle._core.interop.sharing import from_dlpack as from_dlpack
from treadle._core.interop.sharing import to_dlpack as to_dlpack
from treadle._core.interop.torch_arrays import device_from_torch as device_from_torch
from treadle._core.interop.torch_arrays import device_to_torch as device_to_torch
from treadle._core.interop.torch_arrays import dtype_from_torch as dtype_from_torch
from treadle._core.interop.torch_arrays import dtype_to_torch as dtype_to_torch
from treadle._core.interop.torch_arrays import from_torch as from_torch
from treadle._core.interop.torch_arrays import stream_from_torch as stream_from_torch
from treadle._core.interop.torch_arrays import stream_to_torch as stream_to_torch
from treadle._core.interop.torch_arrays import to_torch as to_torch
from treadle._core.library.geometry.bvh import BvhQuery as BvhQuery
from treadle._core.library.geometry.hash_grid import HashGridQuery as HashGridQuery
from treadle._core.library.geometry.mesh import MeshQuery as MeshQuery
from treadle._core.library.geometry.mesh import MeshQuery as _MeshQueryAABB

MeshQueryAABB = _MeshQueryAABB
from treadle._core.library.geometry.mesh_points import MeshQueryPoint as MeshQueryPoint
from treadle._core.library.geometry.mesh_rays import MeshQueryRay as MeshQueryRay
from treadle._core.library.geometry.tiled import BvhQueryTiled as BvhQueryTiled
from treadle._core.library.geometry.tiled import BvhQueryTiled as _MeshQueryAABBTiled

MeshQueryAABBTiled = _MeshQueryAABBTiled
from treadle._core.runtime.arrays.copying import copy as copy
from treadle._core.runtime.arrays.creation import clone as clone
from treadle._core.runtime.arrays.creation import empty as empty
from treadle._core.runtime.arrays.creation import empty_like as empty_like
from treadle._core.runtime.arrays.creation import from_numpy as from_numpy
from treadle._core.runtime.arrays.creation import from_ptr as from_ptr
from treadle._core.runtime.arrays.creation import full as full
from treadle._core.runtime.arrays.creation import full_like as full_like
from treadle._core.runtime.arrays.creation import ones as ones
from treadle._core.runtime.arrays.creation import ones_like as ones_like
from treadle._core.runtime.arrays.creation import zeros as zeros
from treadle._core.runtime.arrays.creation import zeros_like as zeros_like
from treadle._core.runtime.arrays.dense import array as array
from treadle._core.runtime.cache import clear_kernel_cache as clear_kernel_cache
from treadle._core.runtime.cache import clear_kernel_cache as _clear_lto_cache

clear_lto_cache = _clear_lto_cache
from treadle._core.runtime.cuda.allocators import CudaManagedAllocator as CudaManagedAllocator
from treadle._core.runtime.cuda.allocators import ScopedAllocator as ScopedAllocator
from treadle._core.runtime.cuda.allocators import get_device_allocator as get_device_allocator
from treadle._core.runtime.cuda.allocators import set_cuda_allocator as set_cuda_allocator
from treadle._core.runtime.cuda.allocators import set_device_allocator as set_device_allocator
from treadle._core.runtime.cuda.pools import ScopedMempool as ScopedMempool
from treadle._core.runtime.cuda.pools import ScopedMempoolAccess as ScopedMempoolAccess
from treadle._core.runtime.cuda.pools import ScopedPeerAccess as ScopedPeerAccess
from treadle._core.runtime.cuda.pools import get_mempool_release_threshold as get_mempool_release_threshold
from treadle._core.runtime.cuda.pools import get_mempool_used_mem_current as get_mempool_used_mem_current
from treadle._core.runtime.cuda.pools import get_mempool_used_mem_high as get_mempool_used_mem_high
from treadle._core.runtime.cuda.pools import is_mempool_access_enabled as is_mempool_access_enabled
from treadle._core.runtime.cuda.pools import is_mempool_access_supported as is_mempool_access_supported
from treadle._core.runtime.cuda.pools import is_mempool_enabled as is_mempool_enabled
from treadle._core.runtime.cuda.pools import is_mempool_supported as is_mempool_supported
from treadle._core.runtime.cuda.pools import is_peer_access_enabled as is_peer_access_enabled
from treadle._core.runtime.cuda.pools import is_peer_access_supported as is_peer_access_supported
from treadle._core.runtime.cuda.pools import set_mempool_access_enabled as set_mempool_access_enabled
from treadle._core.runtime.cuda.pools import set_mempool_enabled as set_mempool_enabled
from treadle._core.runtime.cuda.pools import set_mempool_release_threshold as set_mempool_release_threshold
from treadle._core.runtime.cuda.pools import set_peer_access_enabled as set_peer_access_enabled
from treadle._core.runtime.cuda.queries import get_cuda_driver_version as get_cuda_driver_version
from treadle._core.runtime.cuda.queries import get_cuda_kernel_properties as get_cuda_kernel_properties
from treadle._core.runtime.cuda.queries import get_cuda_max_cluster_dim as get_cuda_max_cluster_dim
from treadle._core.runtime.cuda.queries import get_cuda_supported_archs as get_cuda_supported_archs
from treadle._core.runtime.cuda.queries import get_cuda_toolkit_version as get_cuda_toolkit_version
from treadle._core.runtime.cuda.queries import get_suggested_block_size as get_suggested_block_size
from treadle._core.runtime.cuda.streams import Event as Event
from treadle._core.runtime.cuda.streams import ScopedStream as ScopedStream
from treadle._core.runtime.cuda.streams import Stream as Stream
from treadle._core.runtime.cuda.streams import get_event_elapsed_time as get_event_elapsed_time
from treadle._core.runtime.cuda.streams import get_stream as get_stream
from treadle._core.runtime.cuda.streams import record_event as record_event
from treadle._core.runtime.cuda.streams import set_stream as set_stream
from treadle._core.runtime.cuda.streams import synchronize_event as synchronize_event
from treadle._core.runtime.cuda.streams import synchronize_stream as synchronize_stream
from treadle._core.runtime.cuda.streams import wait_event as wait_event
from treadle._core.runtime.cuda.streams import wait_stream as wait_stream
from treadle._core.runtime.devices.allocators import Allocator as Allocator
from treadle._core.runtime.devices.device import Device as Device
from treadle._core.runtime.devices.device import MemoryKind as MemoryKind
from treadle._core.runtime.devices.lookup import DeviceLike as DeviceLike
from treadle._core.runtime.devices.lookup import ScopedDevice as ScopedDevice
from treadle._core.runtime.devices.lookup import can_access as can_access
from treadle._core.runtime.devices.lookup import get_cuda_device as get_cuda_device
from treadle._core.runtime.devices.lookup import get_cuda_device_count as get_cuda_device_count
from treadle._core.runtime.devices.lookup import get_cuda_devices as get_cuda_devices
from treadle._core.runtime.devices.lookup import get_device as get_device
from treadle._core.runtime.devices.lookup import get_devices as get_devices
from treadle._core.runtime.devices.lookup import get_preferred_device as get_preferred_device
from treadle._core.runtime.devices.lookup import init as init
from treadle._core.runtime.devices.lookup import is_cpu_available as is_cpu_available
from treadle._core.runtime.devices.lookup import is_cuda_available as is_cuda_available
from treadle._core.runtime.devices.lookup import is_device_available as is_device_available
from treadle._core.runtime.devices.lookup import map_cuda_device as map_cuda_device
from treadle._core.runtime.devices.lookup import set_device as set_device
from treadle._core.runtime.devices.lookup import synchronize as synchronize
from treadle._core.runtime.devices.lookup import synchronize_device as synchronize_device
from treadle._core.runtime.devices.lookup import unmap_cuda_device as unmap_cuda_device
from treadle._core.runtime.devices.tracking import ScopedMemoryTracker as ScopedMemoryTracker
from treadle._core.runtime.devices.tracking import print_memory_report as print_memory_report
from treadle._core.runtime.diagnostics import print_diagnostics as print_diagnostics
from treadle._core.runtime.graphs.capture import CaptureMode as CaptureMode
from treadle._core.runtime.graphs.capture import Graph as Graph
from treadle._core.runtime.graphs.capture import ScopedCapture as ScopedCapture
from treadle._core.runtime.graphs.capture import capture_begin as capture_begin
from treadle._core.runtime.graphs.capture import capture_end as capture_end
from treadle._core.runtime.graphs.capture import capture_if as capture_if
from treadle._core.runtime.graphs.capture import capture_launch as capture_launch
from treadle._core.runtime.graphs.capture import capture_while as capture_while
from treadle._core.runtime.graphs.capture import is_conditional_graph_supported as is_conditional_graph_supported
from treadle._core.runtime.launch.declarations import func as func
from treadle._core.runtime.launch.declarations import func_native as func_native
from treadle._core.runtime.launch.declarations import kernel as kernel
from treadle._core.runtime.launch.declarations import overload as overload
from treadle._core.runtime.launch.declarations import struct as struct
from treadle._core.runtime.launch.indexed_arrays import indexedarray as indexedarray
from treadle._core.runtime.launch.inspection import explain as explain
from treadle._core.runtime.launch.inspection import explain_options as explain_options
from treadle._core.runtime.launch.inspection import inspect as inspect
from treadle._core.runtime.launch.kernels import Kernel as Kernel
from treadle._core.runtime.launch.launches import Launch as Launch
from treadle._core.runtime.launch.launches import launch as launch
from treadle._core.runtime.launch.launches import launch_tiled as launch_tiled
from treadle._core.runtime.launch.mapping import map as map
from treadle._core.runtime.launch.modules import Module as Module
from treadle._core.runtime.launch.modules import force_load as force_load
from treadle._core.runtime.launch.modules import get_module as get_module
from treadle._core.runtime.launch.modules import get_module_options as get_module_options
from treadle._core.runtime.launch.modules import load_module as load_module
from treadle._core.runtime.launch.modules import set_module_options as set_module_options
from treadle._core.runtime.tape.checkpoints.stretches import checkpoint as checkpoint
from treadle._core.runtime.tape.recording import Tape as Tape
from treadle._core.settings.build_options import ModuleBuildOptions as ModuleBuildOptions
from treadle._core.settings.launch import AccessPolicyWindow as AccessPolicyWindow
from treadle._core.settings.launch import KernelAttributes as KernelAttributes
from treadle._core.settings.launch import LaunchCompletionEvent as LaunchCompletionEvent
from treadle._core.settings.launch import LaunchConfig as LaunchConfig
from treadle._core.settings.launch import MemSyncDomainMap as MemSyncDomainMap
from treadle._core.settings.launch import ProgrammaticEvent as ProgrammaticEvent
from treadle._core.settings.log import Logger as Logger
from treadle._core.settings.log import ScopedLogger as ScopedLogger
from treadle._core.settings.log import ScopedLogLevel as ScopedLogLevel
from treadle._core.settings.log import get_logger as get_logger
from treadle._core.settings.log import set_logger as set_logger
from treadle._core.utils.functions import transform_expand as transform_expand
from treadle._core.utils.timing import TIMING_ALL as TIMING_ALL
from treadle._core.utils.timing import TIMING_GRAPH as TIMING_GRAPH
from treadle._core.utils.timing import TIMING_KERNEL as TIMING_KERNEL
from treadle._core.utils.timing import TIMING_KERNEL_BUILTIN as TIMING_KERNEL_BUILTIN
from treadle._core.utils.timing import TIMING_MEMCPY as TIMING_MEMCPY
from treadle._core.utils.timing import TIMING_MEMSET as TIMING_MEMSET
from treadle._core.utils.timing import ScopedTimer as ScopedTimer
from treadle._core.utils.timing import TimingResult as TimingResult
from treadle._core.utils.timing import timing_begin as timing_begin
from treadle._core.utils.timing import timing_end as timing_end
from treadle._core.utils.timing import timing_print as timing_print
from treadle.geometry import IsoSurfaceMarchingCubes as _MarchingCubes

MarchingCubes = _MarchingCubes

__version__: str

_T = TypeVar("_T")
ref: TypeAlias = Annotated[_T, "ref"]

# In a kernel these are the same types.
bool = builtins.bool
int32 = int
float32 = float

array1d: TypeAlias = array[_T]
array2d: TypeAlias = array[_T]
array3d: TypeAlias = array[_T]
array4d: TypeAlias = array[_T]
indexedarray1d: TypeAlias = indexedarray[_T]
indexedarray2d: TypeAlias = indexedarray[_T]
indexedarray3d: TypeAlias = indexedarray[_T]
indexedarray4d: TypeAlias = indexedarray[_T]
fixedarray: TypeAlias = array[_T]
tile: Any
tile_stack: Any

class _Operand:
    def __add__(self, other: Any) -> Any: ...
    def __radd__(self, other: Any) -> Any: ...
    def __sub__(self, other: Any) -> Any: ...
    def __rsub__(self, other: Any) -> Any: ...
    def __mul__(self, other: Any) -> Any: ...
    def __rmul__(self, other: Any) -> Any: ...
    def __matmul__(self, other: Any) -> Any: ...
    def __rmatmul__(self, other: Any) -> Any: ...
    def __truediv__(self, other: Any) -> Any: ...
    def __rtruediv__(self, other: Any) -> Any: ...
    def __floordiv__(self, other: Any) -> Any: ...
    def __rfloordiv__(self, other: Any) -> Any: ...
    def __mod__(self, other: Any) -> Any: ...
    def __rmod__(self, other: Any) -> Any: ...
    def __pow__(self, other: Any) -> Any: ...
    def __rpow__(self, other: Any) -> Any: ...
    def __and__(self, other: Any) -> Any: ...
    def __rand__(self, other: Any) -> Any: ...
    def __or__(self, other: Any) -> Any: ...
    def __ror__(self, other: Any) -> Any: ...
    def __xor__(self, other: Any) -> Any: ...
    def __rxor__(self, other: Any) -> Any: ...
    def __lshift__(self, other: Any) -> Any: ...
    def __rlshift__(self, other: Any) -> Any: ...
    def __rshift__(self, other: Any) -> Any: ...
    def __rrshift__(self, other: Any) -> Any: ...
    def __neg__(self) -> typing.Self: ...

class int8(_Operand, int): ...
class uint8(_Operand, int): ...
class int16(_Operand, int): ...
class uint16(_Operand, int): ...
class uint32(_Operand, int): ...
class int64(_Operand, int): ...
class uint64(_Operand, int): ...
class handle(uint64): ...
class float16(_Operand, float): ...
class bfloat16(_Operand, float): ...
class float64(_Operand, float): ...
class _Vector(_Operand, _composites.Vector): ...
class _Matrix(_Operand, _composites.Matrix): ...
class _Quaternion(_Operand, _composites.Quaternion): ...
class _Transformation(_Operand, _composites.Transformation): ...

_AnyScalar = TypeVar("_AnyScalar", bound=float)
_AnyFloat = TypeVar("_AnyFloat", bound=float)
_AnyInt = TypeVar("_AnyInt", bound=int)
_AnyVector = TypeVar("_AnyVector", bound=_Vector)
_AnyMatrix = TypeVar("_AnyMatrix", bound=_Matrix)
_AnyQuaternion = TypeVar("_AnyQuaternion", bound=_Quaternion)
_AnyTransformation = TypeVar("_AnyTransformation", bound=_Transformation)

class vec2b(_Vector): ...
class vec2ub(_Vector): ...
class vec2s(_Vector): ...
class vec2us(_Vector): ...
class vec2i(_Vector): ...
class vec2ui(_Vector): ...
class vec2l(_Vector): ...
class vec2ul(_Vector): ...
class vec2h(_Vector): ...
class vec2(_Vector): ...

vec2f = vec2

class vec2d(_Vector): ...
class vec3b(_Vector): ...
class vec3ub(_Vector): ...
class vec3s(_Vector): ...
class vec3us(_Vector): ...
class vec3i(_Vector): ...
class vec3ui(_Vector): ...
class vec3l(_Vector): ...
class vec3ul(_Vector): ...
class vec3h(_Vector): ...
class vec3(_Vector): ...

vec3f = vec3

class vec3d(_Vector): ...
class vec4b(_Vector): ...
class vec4ub(_Vector): ...
class vec4s(_Vector): ...
class vec4us(_Vector): ...
class vec4i(_Vector): ...
class vec4ui(_Vector): ...
class vec4l(_Vector): ...
class vec4ul(_Vector): ...
class vec4h(_Vector): ...
class vec4(_Vector): ...

vec4f = vec4

class vec4d(_Vector): ...
class mat22h(_Matrix): ...
class mat22(_Matrix): ...

mat22f = mat22

class mat22d(_Matrix): ...
class mat33h(_Matrix): ...
class mat33(_Matrix): ...

mat33f = mat33

class mat33d(_Matrix): ...
class mat44h(_Matrix): ...
class mat44(_Matrix): ...

mat44f = mat44

class mat44d(_Matrix): ...
class quath(_Quaternion): ...
class quat(_Quaternion): ...

quatf = quat

class quatd(_Quaternion): ...
class transformh(_Transformation): ...
class transform(_Transformation): ...

transformf = transform

class transformd(_Transformation): ...
class spatial_vectorh(_Vector): ...
class spatial_vector(_Vector): ...

spatial_vectorf = spatial_vector

class spatial_vectord(_Vector): ...
class spatial_matrixh(_Matrix): ...
class spatial_matrix(_Matrix): ...

spatial_matrixf = spatial_matrix

class spatial_matrixd(_Matrix): ...

@typing.overload
def abs(x: _AnyScalar) -> _AnyScalar:
    """The absolute value."""

@typing.overload
def abs(x: _AnyVector) -> _AnyVector:
    """The absolute value of each component."""

def acos(x: _AnyFloat) -> _AnyFloat:
    """The angle in [0, pi] with this cosine. `x` is clamped to [-1, 1] first."""

@typing.overload
def add(a: float, b: float) -> Any:
    """`a + b`."""

@typing.overload
def add(a: Any, b: Any) -> Any:
    """`a + b`, component by component."""

def address_of(expr: Any) -> Any:
    """The address of an array element, as a uint64. That of a variable can only go straight to a C++ snippet."""

def argmax(a: _Vector) -> Any:
    """The index of the first largest component, as a uint32. NaNs are passed over."""

def argmin(a: _Vector) -> Any:
    """The index of the first smallest component, as a uint32. NaNs are passed over."""

def asin(x: _AnyFloat) -> _AnyFloat:
    """The angle in [-pi/2, pi/2] with this sine. `x` is clamped to [-1, 1] first."""

def atan(x: _AnyFloat) -> _AnyFloat:
    """The angle in [-pi/2, pi/2] with this tangent."""

def atan2(y: _AnyFloat, x: _AnyFloat) -> _AnyFloat:
    """The angle in [-pi, pi] from the x axis to the point (x, y)."""

def atomic_add(arr: Any, i: Any, j: Any = None, k: Any = None, l: Any = None, value: Any = None) -> Any:
    """Add `value` to an element."""

def atomic_and(arr: Any, i: Any, j: Any = None, k: Any = None, l: Any = None, value: Any = None) -> Any:
    """Clear the bits of an element that `value` lacks."""

def atomic_cas(
    arr: Any, i: Any, j: Any = None, k: Any = None, l: Any = None, compare: Any = None, value: Any = None
) -> Any:
    """Replace an element by `value` if it equals `compare`."""

def atomic_exch(arr: Any, i: Any, j: Any = None, k: Any = None, l: Any = None, value: Any = None) -> Any:
    """Replace an element by `value`."""

def atomic_max(arr: Any, i: Any, j: Any = None, k: Any = None, l: Any = None, value: Any = None) -> Any:
    """Keep the larger of an element and `value`."""

def atomic_min(arr: Any, i: Any, j: Any = None, k: Any = None, l: Any = None, value: Any = None) -> Any:
    """Keep the smaller of an element and `value`."""

def atomic_or(arr: Any, i: Any, j: Any = None, k: Any = None, l: Any = None, value: Any = None) -> Any:
    """Set the bits of an element that `value` has."""

def atomic_sub(arr: Any, i: Any, j: Any = None, k: Any = None, l: Any = None, value: Any = None) -> Any:
    """Subtract `value` from an element."""

def atomic_xor(arr: Any, i: Any, j: Any = None, k: Any = None, l: Any = None, value: Any = None) -> Any:
    """Flip the bits of an element that `value` has."""

def bit_and(a: Any, b: Any) -> Any:
    """`a & b`."""

def bit_count(x: int) -> int:
    """How many bits are set."""

def bit_or(a: Any, b: Any) -> Any:
    """`a | b`."""

def bit_xor(a: Any, b: Any) -> Any:
    """`a ^ b`."""

def block_dim() -> int:
    """The number of threads in a block. On the CPU that is 1, unless `config.enable_cpu_blocks` is on."""

def block_idx() -> vec3i:
    """The position of this thread's block in the grid."""

def breakpoint() -> None:
    """Accepted, and does nothing: kernels have no debugger to stop in."""

def bvh_get_group_root(id: int, group: int) -> int:
    """The `root` that confines a query to a group. It is -1, which means the whole tree, if there is no such group."""

def bvh_query_aabb(id: int, low: vec3, high: vec3, root: int = -1) -> Any:
    """The boxes that touch this one. `root` confines the query to a group: see `bvh_get_group_root`."""

def bvh_query_aabb_tiled(id: int, low: vec3, high: vec3) -> Any:
    """An older name of `tile_bvh_query_aabb`."""

def bvh_query_capsule(id: int, start: vec3, dir: vec3, radius: float, root: int = -1) -> Any:
    """The boxes that a ray touches once they have grown by `radius` on all sides."""

def bvh_query_next(query: Any, index: int, max_dist: float = ...) -> bool:
    """Whether the query has another box. If so, `index` becomes its index.

    A ray ends just before `start + max_dist * dir`, and a capsule ends there. Later calls may shorten it.
    """

def bvh_query_next_tiled(query: Any) -> Any:
    """An older name of `tile_bvh_query_next`."""

def bvh_query_ray(id: int, start: vec3, dir: vec3, root: int = -1) -> Any:
    """The boxes that a ray touches, in no set order."""

def bvh_query_ray_tiled(id: int, start: vec3, dir: vec3) -> Any:
    """An older name of `tile_bvh_query_ray`."""

def bvh_query_sphere(id: int, center: vec3, radius: float, root: int = -1) -> Any:
    """The boxes that touch a sphere. A negative radius counts as zero."""

def cast(a: Any, dtype: Any) -> Any:
    """The bytes of a value, read as another type of the same size."""

def cbrt(x: _AnyFloat) -> _AnyFloat:
    """The cube root, with the sign of `x`."""

def ceil(x: _AnyFloat) -> _AnyFloat:
    """The smallest whole number that is not below `x`."""

def clamp(x: _AnyScalar, low: _AnyScalar, high: _AnyScalar) -> _AnyScalar:
    """The number in [low, high] that is nearest to `x`."""

def closest_point_edge_edge(p1: vec3, q1: vec3, p2: vec3, q2: vec3, epsilon: float) -> vec3:
    """(s, t, distance), where `lerp(p1, q1, s)` and `lerp(p2, q2, t)` are the nearest points of two edges.

    An edge whose squared length is at most `epsilon` counts as its first point.
    """

def cluster_rank() -> int:
    """The position of this thread's block in its cluster. On the CPU, and before sm_90, a cluster is one block."""

def cluster_sync() -> None:
    """Wait for all threads of the cluster that have not returned, and see what they wrote."""

def copysign(x: _AnyFloat, y: _AnyFloat) -> _AnyFloat:
    """The magnitude of `x` with the sign of `y`."""

def cos(x: _AnyFloat) -> _AnyFloat:
    """The cosine of an angle in radians."""

def cosh(x: _AnyFloat) -> _AnyFloat:
    """The hyperbolic cosine."""

def cross(a: _AnyVector, b: _AnyVector) -> _AnyVector:
    """The vector at right angles to both, by the right-hand rule, whose length is the area that they span."""

@typing.overload
def curlnoise(state: int, xy: vec2, octaves: int = 1, lacunarity: float = 2.0, gain: float = 0.5) -> Any:
    """A flow without sources or sinks. Each octave has `lacunarity` times the frequency and `gain` times the weight."""

@typing.overload
def curlnoise(state: int, xyz: vec3, octaves: int = 1, lacunarity: float = 2.0, gain: float = 0.5) -> vec3:
    """The same in three dimensions."""

@typing.overload
def curlnoise(state: int, xyzt: vec4, octaves: int = 1, lacunarity: float = 2.0, gain: float = 0.5) -> vec3:
    """The same in three dimensions, changing with the time `xyzt[3]`."""

def cw_div(a: Any, b: Any) -> Any:
    """The quotients of matching components of two vectors or matrices."""

def cw_mul(a: Any, b: Any) -> Any:
    """The products of matching components of two vectors or matrices."""

def ddot(a: _Matrix, b: _Matrix) -> Any:
    """The sum of the products of matching components."""

def degrees(x: _AnyFloat) -> _AnyFloat:
    """An angle in radians, in degrees."""

def determinant(a: _Matrix) -> Any:
    """The determinant of a 2x2, 3x3 or 4x4 matrix."""

def diag(vec: _Vector) -> Any:
    """The matrix with these components on its diagonal."""

@typing.overload
def div(a: float, b: float) -> Any:
    """`a / b`. The quotient of two integers is an integer, rounded toward zero."""

@typing.overload
def div(a: Any, b: float) -> Any:
    """Each component divided by a number."""

@typing.overload
def div(a: float, b: Any) -> Any:
    """A number divided by each component."""

def div_approx(a: Any, b: Any) -> Any:
    """The same as `a / b`."""

@typing.overload
def dot(a: _Vector, b: _Vector) -> Any:
    """The sum of the products of matching components."""

@typing.overload
def dot(a: _Quaternion, b: _Quaternion) -> Any:
    """The sum of the products of matching components."""

@typing.overload
def eig3(A: _Matrix) -> tuple[Any, Any]:
    """A rotation Q and the eigenvalues d, in no set order, with `A = Q * diag(d) * transpose(Q)` for a symmetric A."""

@typing.overload
def eig3(A: _Matrix, Q: _Matrix, d: _Vector) -> None:
    """The same, assigned to `Q` and `d`."""

def erf(x: _AnyFloat) -> _AnyFloat:
    """The error function."""

def erfc(x: _AnyFloat) -> _AnyFloat:
    """`1 - erf(x)`, accurate also where that is tiny."""

def erfcinv(x: _AnyFloat) -> _AnyFloat:
    """The inverse of `erfc`, on [0, 2]."""

def erfinv(x: _AnyFloat) -> _AnyFloat:
    """The inverse of `erf`, on [-1, 1]."""

def exp(x: _AnyFloat) -> _AnyFloat:
    """e to the power `x`."""

def expect_eq(a: Any, b: Any) -> None:
    """Print both values if they differ."""

def expect_near(a: Any, b: Any, tolerance: Any = 1e-06) -> None:
    """Print both values if any of their components differ by more than `tolerance`."""

def expect_neq(a: Any, b: Any) -> None:
    """Print the value if both are equal."""

def extract(a: Any, i: Any, j: Any = None) -> Any:
    """`a[i]` or `a[i, j]`."""

def floor(x: _AnyFloat) -> _AnyFloat:
    """The largest whole number that is not above `x`."""

def floordiv(a: float, b: float) -> Any:
    """`a // b`, rounded down."""

def frac(x: _AnyFloat) -> _AnyFloat:
    """`x - trunc(x)`, which has the sign of `x`."""

def get_diag(mat: _Matrix) -> Any:
    """The diagonal of a square matrix, as a vector."""

def grid_dim() -> vec3i:
    """The number of blocks along each axis of the grid."""

def grid_sync() -> None:
    """Wait for all threads of the launch that have not returned, and see what they wrote.

    The launch needs `LaunchConfig(cooperative=True)`. On the CPU, no tile can be kept across this call.
    """

def hash_grid_point_id(id: int, index: int) -> int:
    """The point at this place when they are sorted by cell; -1 before the first build. Neighbours come together."""

@typing.overload
def hash_grid_query(id: int, point: _Vector, max_dist: float) -> Any:
    """The points in the cells that come within `max_dist` of `point` along every axis. Some may be further away."""

@typing.overload
def hash_grid_query(id: int, point: _Vector, max_dist: float, group: int) -> Any:
    """The same for one group's points. A grid that was built without groups gives all points."""

def hash_grid_query_next(query: Any, index: int) -> bool:
    """Whether the query has another point. If so, `index` becomes its index."""

def identity(n: Any, dtype: Any) -> Any:
    """The n by n matrix with ones on its diagonal."""

def intersect_tri_tri(v0: _Vector, v1: _Vector, v2: _Vector, u0: _Vector, u1: _Vector, u2: _Vector) -> int:
    """1 if two triangles have a point in common, and otherwise 0. They may lie in one plane, or be degenerate."""

def inverse(a: _AnyMatrix) -> _AnyMatrix:
    """The inverse of a 2x2, 3x3 or 4x4 matrix of any scale; all zeros if it is singular."""

def inverse_approx(a: _AnyMatrix) -> _AnyMatrix:
    """The same as `inverse`."""

def invert(a: Any) -> Any:
    """`~a`."""

@typing.overload
def isfinite(a: float) -> bool:
    """Whether this is neither an infinity nor a NaN."""

@typing.overload
def isfinite(a: Any) -> bool:
    """Whether every component is finite."""

@typing.overload
def isinf(a: float) -> bool:
    """Whether this is an infinity."""

@typing.overload
def isinf(a: Any) -> bool:
    """Whether any component is an infinity."""

@typing.overload
def isnan(a: float) -> bool:
    """Whether this is a NaN."""

@typing.overload
def isnan(a: Any) -> bool:
    """Whether any component is a NaN."""

def launch_dependents() -> None:
    """Let the next launch on the stream start, once every block has called this or finished.

    That launch needs `LaunchConfig(programmatic_stream_serialization=True)`. On the CPU this does nothing.
    """

def len(a: Any) -> Any:
    """The number of components of a vector, of rows of a matrix or an array, or of members of a tuple."""

@typing.overload
def length(a: _Vector) -> Any:
    """The Euclidean length."""

@typing.overload
def length(a: _Quaternion) -> Any:
    """The Euclidean length."""

@typing.overload
def length_sq(a: _Vector) -> Any:
    """The square of the Euclidean length."""

@typing.overload
def length_sq(a: _Quaternion) -> Any:
    """The square of the Euclidean length."""

@typing.overload
def lerp(a: _AnyFloat, b: _AnyFloat, t: _AnyFloat) -> _AnyFloat:
    """`a * (1 - t) + b * t`."""

@typing.overload
def lerp(a: Any, b: Any, t: Any) -> Any:
    """`a * (1 - t) + b * t`, component by component."""

def log(x: _AnyFloat) -> _AnyFloat:
    """The natural logarithm."""

def log10(x: _AnyFloat) -> _AnyFloat:
    """The logarithm to base 10."""

def log2(x: _AnyFloat) -> _AnyFloat:
    """The logarithm to base 2."""

@typing.overload
def lower_bound(arr: array | indexedarray, value: float) -> Any:
    """The first index of a sorted array whose element is not below `value`, or else the last."""

@typing.overload
def lower_bound(arr: array | indexedarray, arr_begin: int, arr_end: int, value: float) -> int:
    """The same, among the indices in [arr_begin, arr_end)."""

def lshift(a: Any, b: Any) -> Any:
    """`a << b`."""

def matrix(*args: Any, shape: Any = None, dtype: Any = None) -> Any:
    """A matrix of the given components, row by row, or filled with one number, or of zeros."""

def matrix_from_cols(*args: Any) -> Any:
    """The matrix with these vectors as its columns."""

def matrix_from_rows(*args: Any) -> Any:
    """The matrix with these vectors as its rows."""

@typing.overload
def max(a: _AnyScalar, b: _AnyScalar) -> _AnyScalar:
    """The larger of two numbers. A NaN loses to a number."""

@typing.overload
def max(a: _AnyVector, b: _AnyVector) -> _AnyVector:
    """The larger of each pair of matching components."""

@typing.overload
def max(a: _Vector) -> Any:
    """The largest component."""

def mesh_eval_face_normal(id: int, face: int) -> vec3:
    """The unit normal on the side from which the face's corners run anticlockwise; zero if it has no area."""

def mesh_eval_position(id: int, face: int, bary_u: float, bary_v: float) -> vec3:
    """The point of a face at which its first corner has the weight `bary_u`, and its second `bary_v`."""

def mesh_eval_velocity(id: int, face: int, bary_u: float, bary_v: float) -> vec3:
    """The velocity at the point that `mesh_eval_position` gives; zero if the mesh has no velocities."""

def mesh_get(id: int) -> Any:
    """The mesh with this id. It has the arrays `points`, `velocities` and `indices`."""

def mesh_get_bvh(id: int) -> uint64:
    """The id of the mesh's tree, for the `bvh_query_...` functions. Its boxes are those of the faces."""

def mesh_get_group_root(id: int, group: int) -> int:
    """The `root` that confines a query to a group. It is -1, which means the whole mesh, if there is no such group."""

def mesh_get_index(id: int, index: int) -> int:
    """`indices[index]`."""

def mesh_get_point(id: int, index: int) -> vec3:
    """`points[indices[index]]`."""

def mesh_get_velocity(id: int, index: int) -> vec3:
    """`velocities[indices[index]]`; zero if the mesh has no velocities."""

def mesh_query_aabb(id: int, low: vec3, high: vec3) -> Any:
    """The faces whose bounding boxes touch this box."""

def mesh_query_aabb_next(query: Any, index: int) -> bool:
    """An older name of `mesh_query_next`."""

def mesh_query_aabb_next_tiled(query: Any) -> Any:
    """An older name of `tile_mesh_query_aabb_next`."""

def mesh_query_aabb_tiled(id: int, low: vec3, high: vec3) -> Any:
    """An older name of `tile_mesh_query_aabb`."""

@typing.overload
def mesh_query_furthest_point_no_sign(id: int, point: vec3, min_dist: float) -> Any:
    """The point of the mesh that is furthest from `point`, if that is more than `min_dist` away."""

@typing.overload
def mesh_query_furthest_point_no_sign(
    id: int, point: vec3, min_dist: float, face: int, bary_u: float, bary_v: float
) -> bool:
    """Whether there is such a point. If so, it is assigned to the arguments."""

def mesh_query_next(query: Any, index: int) -> bool:
    """Whether the query has another face. If so, `index` becomes that face."""

@typing.overload
def mesh_query_point(id: int, point: vec3, max_dist: float) -> Any:
    """The nearest point within `max_dist`. Three rays along the axes vote on the sign, which needs a closed mesh."""

@typing.overload
def mesh_query_point(
    id: int, point: vec3, max_dist: float, inside: float, face: int, bary_u: float, bary_v: float
) -> bool:
    """Whether there is such a point. If so, it is assigned to the arguments."""

@typing.overload
def mesh_query_point_no_sign(id: int, point: vec3, max_dist: float) -> Any:
    """The point of the mesh that is nearest to `point`, if that is less than `max_dist` away."""

@typing.overload
def mesh_query_point_no_sign(id: int, point: vec3, max_dist: float, face: int, bary_u: float, bary_v: float) -> bool:
    """Whether there is such a point. If so, it is assigned to the arguments."""

@typing.overload
def mesh_query_point_sign_normal(id: int, point: vec3, max_dist: float, epsilon: float = 0.001) -> Any:
    """The nearest point within `max_dist`. The faces there give the sign: quick, but it needs a clean, closed mesh.

    Those within `epsilon` times the length of an edge have a say.
    """

@typing.overload
def mesh_query_point_sign_normal(
    id: int,
    point: vec3,
    max_dist: float,
    inside: float,
    face: int,
    bary_u: float,
    bary_v: float,
    epsilon: float = 0.001,
) -> bool:
    """Whether there is such a point. If so, it is assigned to the arguments."""

@typing.overload
def mesh_query_point_sign_parity(
    id: int, point: vec3, max_dist: float, n_sample: int = 1, perturbation_scale: float = 0.1
) -> Any:
    """The nearest point within `max_dist`. The sign needs a closed mesh, but its faces may point either way.

    `point` is inside if at least half of `n_sample` rays cross the mesh an odd number of times. Their directions are
    within `perturbation_scale` of (1, 1, 1) along each axis, and the same in every call.
    """

@typing.overload
def mesh_query_point_sign_parity(
    id: int,
    point: vec3,
    max_dist: float,
    inside: float,
    face: int,
    bary_u: float,
    bary_v: float,
    n_sample: int = 1,
    perturbation_scale: float = 0.1,
) -> bool:
    """Whether there is such a point. If so, it is assigned to the arguments."""

@typing.overload
def mesh_query_point_sign_winding_number(
    id: int, point: vec3, max_dist: float, accuracy: float = 2.0, threshold: float = 0.5
) -> Any:
    """The nearest point within `max_dist`. Inside is where the winding number exceeds `threshold`, so holes do no harm.

    A higher `accuracy` is slower. Without `support_winding_number=True` the sign is that of `mesh_query_point`.
    """

@typing.overload
def mesh_query_point_sign_winding_number(
    id: int,
    point: vec3,
    max_dist: float,
    inside: float,
    face: int,
    bary_u: float,
    bary_v: float,
    accuracy: float = 2.0,
    threshold: float = 0.5,
) -> bool:
    """Whether there is such a point. If so, it is assigned to the arguments."""

@typing.overload
def mesh_query_ray(id: int, start: vec3, dir: vec3, max_t: float, root: int = -1) -> Any:
    """Where a ray first meets the mesh, before `start + max_t * dir`. `root` comes from `mesh_get_group_root`."""

@typing.overload
def mesh_query_ray(
    id: int,
    start: vec3,
    dir: vec3,
    max_t: float,
    t: float,
    bary_u: float,
    bary_v: float,
    sign: float,
    normal: vec3,
    face: int,
    root: int = -1,
) -> bool:
    """Whether there is a hit. If so, it is assigned to the arguments."""

def mesh_query_ray_anyhit(id: int, start: vec3, dir: vec3, max_t: float, root: int = -1) -> bool:
    """Whether a ray meets the mesh before `start + max_t * dir`. It is quicker than finding the first hit."""

def mesh_query_ray_count_intersections(id: int, start: vec3, dir: vec3, root: int = -1) -> int:
    """How often a ray passes through the mesh: an odd number from inside a closed one. A shared edge counts once."""

def mesh_query_sphere(id: int, center: vec3, radius: float) -> Any:
    """The faces that touch a ball. A negative radius counts as zero."""

@typing.overload
def min(a: _AnyScalar, b: _AnyScalar) -> _AnyScalar:
    """The smaller of two numbers. A NaN loses to a number."""

@typing.overload
def min(a: _AnyVector, b: _AnyVector) -> _AnyVector:
    """The smaller of each pair of matching components."""

@typing.overload
def min(a: _Vector) -> Any:
    """The smallest component."""

@typing.overload
def mod(a: float, b: float) -> Any:
    """`a % b`, which has the sign of `a`."""

@typing.overload
def mod(a: _Vector, b: _Vector) -> Any:
    """`a % b`, component by component."""

@typing.overload
def mul(a: float, b: float) -> Any:
    """`a * b`."""

@typing.overload
def mul(a: Any, b: float) -> Any:
    """Each component times a number."""

@typing.overload
def mul(a: float, b: Any) -> Any:
    """A number times each component."""

@typing.overload
def mul(a: _Matrix, b: _Vector) -> Any:
    """A matrix times a column vector."""

@typing.overload
def mul(a: _Vector, b: _Matrix) -> Any:
    """A row vector times a matrix."""

@typing.overload
def mul(a: _Matrix, b: _Matrix) -> Any:
    """The matrix product."""

@typing.overload
def mul(a: _AnyQuaternion, b: _AnyQuaternion) -> _AnyQuaternion:
    """Hamilton's product: the rotation `b`, and then `a`."""

@typing.overload
def mul(a: _AnyTransformation, b: _AnyTransformation) -> _AnyTransformation:
    """The transform `b`, and then `a`."""

@typing.overload
def neg(x: float) -> Any:
    """`-x`."""

@typing.overload
def neg(x: Any) -> Any:
    """Each component negated."""

@typing.overload
def noise(state: int, x: float) -> float:
    """Smooth noise with features about 1 apart, and zeros at whole coordinates. `state` picks the field."""

@typing.overload
def noise(state: int, xy: vec2) -> float:
    """The same in two dimensions."""

@typing.overload
def noise(state: int, xyz: vec3) -> float:
    """The same in three dimensions."""

@typing.overload
def noise(state: int, xyzt: vec4) -> float:
    """The same in four dimensions."""

def nonzero(x: _AnyScalar) -> _AnyScalar:
    """0 for zero, and 1 for any other number."""

@typing.overload
def norm_huber(v: _Vector, delta: float = 1.0) -> Any:
    """Half the squared length up to a length of `delta`; beyond that it goes on as a straight line."""

@typing.overload
def norm_huber(v: _Quaternion, delta: float = 1.0) -> Any:
    """The same for a quaternion."""

@typing.overload
def norm_l1(v: _Vector) -> Any:
    """The sum of the absolute values of the components."""

@typing.overload
def norm_l1(v: _Quaternion) -> Any:
    """The same for a quaternion."""

@typing.overload
def norm_l2(v: _Vector) -> Any:
    """The Euclidean length."""

@typing.overload
def norm_l2(v: _Quaternion) -> Any:
    """The same for a quaternion."""

@typing.overload
def norm_pseudo_huber(v: _Vector, delta: float = 1.0) -> Any:
    """`delta * sqrt(1 + length_sq(v) / delta**2)`: a length that is smooth at zero."""

@typing.overload
def norm_pseudo_huber(v: _Quaternion, delta: float = 1.0) -> Any:
    """The same for a quaternion."""

@typing.overload
def normalize(a: _AnyVector) -> _AnyVector:
    """The vector of length 1 in the same direction. The zero vector stays as it is."""

@typing.overload
def normalize(a: _AnyQuaternion) -> _AnyQuaternion:
    """The quaternion scaled to length 1. A zero quaternion gives the identity."""

def outer(a: _Vector, b: _Vector) -> Any:
    """The matrix with `a[i] * b[j]` in row i and column j."""

@typing.overload
def pnoise(state: int, x: float, px: int) -> float:
    """Noise that repeats after a positive whole period."""

@typing.overload
def pnoise(state: int, xy: vec2, px: int, py: int) -> float:
    """The same in two dimensions."""

@typing.overload
def pnoise(state: int, xyz: vec3, px: int, py: int, pz: int) -> float:
    """The same in three dimensions."""

@typing.overload
def pnoise(state: int, xyzt: vec4, px: int, py: int, pz: int, pt: int) -> float:
    """The same in four dimensions."""

def poisson(state: int, lam: float) -> uint32:
    """A count from the Poisson distribution with mean `lam`."""

def pos(x: Any) -> Any:
    """`+x`, which is `x`."""

def pow(x: _AnyFloat, y: _AnyFloat) -> _AnyFloat:
    """`x` to the power `y`."""

@typing.overload
def print(*args: Any) -> None:
    """Print values or strings, with spaces between them, and end the line."""

@typing.overload
def print(value: Any) -> None:
    """Print the elements, shape and storage of a tile."""

def printf(fmt: Any, *args: Any) -> None:
    """Print as C's `printf` does."""

@typing.overload
def qr3(A: _Matrix) -> tuple[Any, Any]:
    """A rotation Q and an upper triangular R with `A = Q * R`. Of R's diagonal, only the last can be negative."""

@typing.overload
def qr3(A: _Matrix, Q: _Matrix, R: _Matrix) -> None:
    """The same, assigned to `Q` and `R`."""

def quat_between_vectors(a: _Vector, b: _Vector) -> Any:
    """The shortest rotation from the direction of `a` to that of `b`. Opposite ones get a half turn."""

def quat_from_axis_angle(axis: _Vector, angle: float) -> Any:
    """The rotation by an angle in radians about an axis of length 1."""

def quat_from_euler(e: _Vector, i: int, j: int, k: int) -> Any:
    """The rotation by `e[i]` about the fixed axis i, then `e[j]` about j, then `e[k]` about k. Axis 0 is x."""

@typing.overload
def quat_from_matrix(mat: _Matrix) -> Any:
    """The unit quaternion of a rotation matrix."""

@typing.overload
def quat_from_matrix(mat: _Matrix) -> Any:
    """The unit quaternion of the rotation in the top left of a 4x4 matrix."""

def quat_identity(dtype: Any = None) -> Any:
    """The quaternion that rotates nothing."""

def quat_inverse(quat: _AnyQuaternion) -> _AnyQuaternion:
    """The conjugate, which for a unit quaternion is the opposite rotation."""

def quat_rotate(quat: _Quaternion, vec: _AnyVector) -> _AnyVector:
    """A vector, rotated by a unit quaternion."""

def quat_rotate_inv(quat: _Quaternion, vec: _AnyVector) -> _AnyVector:
    """A vector, rotated backwards by a unit quaternion."""

def quat_rpy(roll: float, pitch: float, yaw: float) -> Any:
    """The rotation by `roll` about x, then `pitch` about y, then `yaw` about z."""

def quat_slerp(a: _AnyQuaternion, b: _AnyQuaternion, t: float) -> _AnyQuaternion:
    """The rotation a share `t` of the way from `a` to `b`, along the shorter arc."""

@typing.overload
def quat_to_axis_angle(quat: _Quaternion) -> tuple[Any, Any]:
    """The axis of a rotation, and its angle in [0, pi]. The identity has a zero axis."""

@typing.overload
def quat_to_axis_angle(quat: _Quaternion, axis: _Vector, angle: float) -> None:
    """The same, assigned to `axis` and `angle`."""

def quat_to_euler(q: _Quaternion, i: int, j: int, k: int) -> Any:
    """The angles, by axis, from which `quat_from_euler` makes `q`. In gimbal lock the first angle is zero.

    If `k` is `i`, the third angle takes the place of the unused axis.
    """

def quat_to_matrix(quat: _Quaternion) -> Any:
    """The matrix that rotates as a unit quaternion does."""

def quat_to_rpy(q: _Quaternion) -> Any:
    """The roll, pitch and yaw from which `quat_rpy` makes this unit quaternion."""

def quat_twist(axis: _Vector, q: _AnyQuaternion) -> _AnyQuaternion:
    """The part of a rotation that turns about an axis of length 1."""

def quat_twist_angle(axis: _Vector, q: _Quaternion) -> Any:
    """The angle of `quat_twist(axis, q)`, in [0, 2 pi]."""

def quat_twist_angle_signed(axis: _Vector, q: _Quaternion) -> Any:
    """The angle of `quat_twist(axis, q)` about `axis`, by the right-hand rule, in [-2 pi, 2 pi]."""

@typing.overload
def quaternion(*args: Any, dtype: Any = None) -> Any:
    """A quaternion of x, y, z and w, of a vector and a real part, of another quaternion, or of zeros."""

@typing.overload
def quaternion(x: Any, y: Any, z: Any, w: Any, dtype: Any = None) -> Any:
    """A quaternion of its components."""

@typing.overload
def quaternion(ijk: Any, real: Any, dtype: Any = None) -> Any:
    """A quaternion of its imaginary and real parts."""

@typing.overload
def quaternion(quat: Any, dtype: Any = None) -> Any:
    """A quaternion with another scalar type."""

def radians(x: _AnyFloat) -> _AnyFloat:
    """An angle in degrees, in radians."""

@typing.overload
def rand_init(seed: int) -> uint32:
    """The state of a random stream."""

@typing.overload
def rand_init(seed: int, offset: int) -> uint32:
    """The state of one of a seed's random streams. `offset` is usually the thread index."""

@typing.overload
def randf(state: int) -> float:
    """A uniform float in [0, 1)."""

@typing.overload
def randf(state: int, low: float, high: float) -> float:
    """A uniform float in [low, high). With the bounds the other way round, it is in (high, low]."""

@typing.overload
def randi(state: int) -> int:
    """Any int32."""

@typing.overload
def randi(state: int, low: int, high: int) -> int:
    """An int32 in [low, high)."""

def randn(state: int) -> float:
    """A float from the normal distribution with mean 0 and variance 1."""

@typing.overload
def randu(state: int) -> uint32:
    """Any uint32."""

@typing.overload
def randu(state: int, low: int, high: int) -> uint32:
    """A uint32 in [low, high)."""

def range(start: Any = 0, end: Any = None, step: Any = 1) -> Any:
    """The integers from `start` up to `end`, for a loop. With one argument, those from 0 up to it."""

def reversed(range: Any) -> Any:
    """A range or a tuple, backwards."""

def rint(x: _AnyFloat) -> _AnyFloat:
    """The nearest whole number; halves go to the even one."""

def round(x: _AnyFloat) -> _AnyFloat:
    """The nearest whole number; halves go away from zero."""

def rshift(a: Any, b: Any) -> Any:
    """`a >> b`."""

def sample_cdf(state: int, cdf: array | indexedarray) -> int:
    """An index, drawn from a cumulative distribution that rises to 1."""

def sample_triangle(state: int) -> vec2:
    """Two barycentric coordinates of a uniform point in a triangle."""

def sample_unit_cube(state: int) -> vec3:
    """A uniform point in [-0.5, 0.5) cubed."""

def sample_unit_disk(state: int) -> vec2:
    """A uniform point inside the unit circle."""

def sample_unit_hemisphere(state: int) -> vec3:
    """A uniform point inside the half of the unit sphere where z is positive."""

def sample_unit_hemisphere_surface(state: int) -> vec3:
    """A uniform point on the half of the unit sphere where z is positive."""

def sample_unit_ring(state: int) -> vec2:
    """A uniform point on the unit circle."""

def sample_unit_sphere(state: int) -> vec3:
    """A uniform point inside the unit sphere."""

def sample_unit_sphere_surface(state: int) -> vec3:
    """A uniform point on the unit sphere."""

def sample_unit_square(state: int) -> vec2:
    """A uniform point in [-0.5, 0.5) squared."""

def select(cond: Any, value_if_false: Any, value_if_true: Any) -> Any:
    """Withdrawn from Warp; `where` takes its place."""

@typing.overload
def sign(x: _AnyScalar) -> _AnyScalar:
    """-1 for a negative number, and 1 for any other, zero included."""

@typing.overload
def sign(x: _AnyVector) -> _AnyVector:
    """The sign of each component."""

def sin(x: _AnyFloat) -> _AnyFloat:
    """The sine of an angle in radians."""

def sinh(x: _AnyFloat) -> _AnyFloat:
    """The hyperbolic sine."""

def skew(vec: _Vector) -> Any:
    """The matrix that does `cross(vec, x)` when it multiplies `x`."""

@typing.overload
def smooth_normalize(v: _AnyVector, delta: float = 1.0) -> _AnyVector:
    """`v / norm_pseudo_huber(v, delta)`: like `normalize` for long vectors, but smooth at zero."""

@typing.overload
def smooth_normalize(v: _AnyQuaternion, delta: float = 1.0) -> _AnyQuaternion:
    """The same for a quaternion."""

def smoothstep(a: _AnyFloat, b: _AnyFloat, x: _AnyFloat) -> _AnyFloat:
    """A cubic that goes from 0 at `x = a` to 1 at `x = b`, and is level beyond them."""

def spatial_adjoint(r: _Matrix, s: _Matrix) -> Any:
    """The 6x6 matrix with the blocks `[[r, 0], [s, r]]`."""

def spatial_bottom(svec: _Vector) -> Any:
    """The last three components: the linear part."""

def spatial_cross(a: _AnyVector, b: _AnyVector) -> _AnyVector:
    """How fast the motion `b` changes when it is carried along by the motion `a`."""

def spatial_cross_dual(a: _AnyVector, b: _AnyVector) -> _AnyVector:
    """How fast the force `b` changes when it is carried along by the motion `a`."""

def spatial_dot(a: _Vector, b: _Vector) -> Any:
    """The sum of the products of matching components."""

def spatial_top(svec: _Vector) -> Any:
    """The first three components: the angular part."""

def sqrt(x: _AnyFloat) -> _AnyFloat:
    """The square root."""

def static(expr: Any) -> Any:
    """The value of a Python expression, which is evaluated when the kernel is declared and not when it runs."""

def step(x: _AnyScalar) -> _AnyScalar:
    """1 for a negative number, and 0 for any other."""

@typing.overload
def sub(a: float, b: float) -> Any:
    """`a - b`."""

@typing.overload
def sub(a: Any, b: Any) -> Any:
    """`a - b`, component by component."""

@typing.overload
def svd2(A: _Matrix) -> tuple[Any, Any, Any]:
    """U, sigma and V with `A = U * diag(sigma) * transpose(V)`.

    Sigma falls and is not negative. V is a rotation; U also reflects if A does.
    """

@typing.overload
def svd2(A: _Matrix, U: _Matrix, sigma: _Vector, V: _Matrix) -> None:
    """The same, assigned to `U`, `sigma` and `V`."""

@typing.overload
def svd3(A: _Matrix) -> tuple[Any, Any, Any]:
    """U, sigma and V with `A = U * diag(sigma) * transpose(V)`.

    U and V are rotations. Sigma falls in magnitude, and its last value is negative if A's determinant is.
    """

@typing.overload
def svd3(A: _Matrix, U: _Matrix, sigma: _Vector, V: _Matrix) -> None:
    """The same, assigned to `U`, `sigma` and `V`."""

def tan(x: _AnyFloat) -> _AnyFloat:
    """The tangent of an angle in radians."""

def tanh(x: _AnyFloat) -> _AnyFloat:
    """The hyperbolic tangent."""

@typing.overload
def texture_sample(tex: Any, u: float, dtype: Any, lod: float = -1.0) -> Any:
    """The texture at a point, through its own filters and address modes, as a `float`, `wp.vec2` or `wp.vec4`.

    `lod` chooses among the mip levels; a negative one means the first.
    """

@typing.overload
def texture_sample(tex: Any, uv: vec2, dtype: Any, lod: float = -1.0) -> Any:
    """The texture at a point, through its own filters and address modes, as a `float`, `wp.vec2` or `wp.vec4`.

    `lod` chooses among the mip levels; a negative one means the first.
    """

@typing.overload
def texture_sample(tex: Any, u: float, v: float, dtype: Any, lod: float = -1.0) -> Any:
    """The texture at a point, through its own filters and address modes, as a `float`, `wp.vec2` or `wp.vec4`.

    `lod` chooses among the mip levels; a negative one means the first.
    """

@typing.overload
def texture_sample(tex: Any, uvw: vec3, dtype: Any, lod: float = -1.0) -> Any:
    """The texture at a point, through its own filters and address modes, as a `float`, `wp.vec2` or `wp.vec4`.

    `lod` chooses among the mip levels; a negative one means the first.
    """

@typing.overload
def texture_sample(tex: Any, u: float, v: float, w: float, dtype: Any, lod: float = -1.0) -> Any:
    """The texture at a point, through its own filters and address modes, as a `float`, `wp.vec2` or `wp.vec4`.

    `lod` chooses among the mip levels; a negative one means the first.
    """

def thread_idx() -> vec3i:
    """This thread's position in its block. Without a `LaunchConfig`, blocks have one axis."""

def tid() -> Any:
    """The index of this thread. Unpack it into two to four names for a launch with that many dimensions."""

def tile_all(a: Any, axis: Any = None, keepdims: Any = False) -> Any:
    """Whether every element, or every one along `axis`, is true."""

def tile_any(a: Any, axis: Any = None, keepdims: Any = False) -> Any:
    """Whether any element, or any along `axis`, is true."""

def tile_arange(*args: Any, dtype: Any = float, storage: Any = "register") -> Any:
    """The tile of `range(stop)`, `range(start, stop)` or `range(start, stop, step)`, for constant numbers."""

def tile_argmax(a: Any, axis: Any = None, keepdims: Any = False) -> Any:
    """The row-major position of the first largest element, as a tile of one int32, or the positions along `axis`."""

def tile_argmin(a: Any, axis: Any = None, keepdims: Any = False) -> Any:
    """The row-major position of the first smallest element, as a tile of one int32, or the positions along `axis`."""

def tile_assign(dst: Any, src: Any, offset: Any = None) -> None:
    """Copy `src` into `dst`, starting at `offset`. The two may overlap."""

def tile_astype(t: Any, dtype: Any) -> Any:
    """A copy of a tile of scalars, converted to another scalar type."""

def tile_atomic_add(a: Any, t: Any, offset: Any = None, bounds_check: Any = True, *, mask: Any = None) -> Any:
    """Like `tile_store`, but it adds each element atomically. Gives the old values, and zeros for those left out."""

def tile_atomic_add_indexed(
    a: Any, indices: Any, t: Any, offset: Any = None, axis: Any = 0, *, mask: Any = None
) -> Any:
    """Like `tile_atomic_add`, but the positions along `axis` are `offset[axis] + indices`, which may repeat."""

def tile_axpy(alpha: Any, src: Any, dest: Any) -> None:
    """Do `dest += alpha * src`."""

def tile_broadcast(a: Any, shape: Any) -> Any:
    """A view that repeats the elements to fill `shape`, as `numpy.broadcast_to` does."""

def tile_bvh_query_aabb(id: int, low: vec3, high: vec3) -> Any:
    """`bvh_query_aabb` for a whole block, whose threads all pass the same arguments."""

def tile_bvh_query_next(query: Any) -> Any:
    """A tile with the index of another box for each thread, and -1 where they have run out."""

def tile_bvh_query_ray(id: int, start: vec3, dir: vec3) -> Any:
    """`bvh_query_ray` for a whole block, whose threads all pass the same arguments."""

def tile_cholesky(A: Any, fill_mode: Any = "lower", *, pivot_floor: Any = None) -> Any:
    """The lower triangular `L` with `L @ L.T == A`, or for "upper" its transpose. Only that triangle of `A` is read.

    A pivot, which is `L[k, k] ** 2`, is raised to `pivot_floor`: a number, or a tile with one for each row. One that is
    not positive is a ValueError; see the option `check_pivots`.
    """

def tile_cholesky_inplace(
    A: Any, fill_mode: Any = "lower", zero_opposite: Any = True, *, pivot_floor: Any = None
) -> None:
    """Replace `A` by its `tile_cholesky`. Without `zero_opposite`, the other triangle keeps its values."""

def tile_cholesky_solve(L: Any, y: Any, fill_mode: Any = "lower") -> Any:
    """The `x` with `A @ x == y`, where `L` is `tile_cholesky(A, fill_mode)`."""

def tile_cholesky_solve_inplace(L: Any, y: Any, fill_mode: Any = "lower") -> None:
    """Replace `y` by `tile_cholesky_solve(L, y, fill_mode)`."""

def tile_diag_add(a: Any, d: Any) -> Any:
    """A copy of the square tile `a` with the elements of `d` added to its diagonal."""

def tile_dot(a: Any, b: Any, axis: Any = None, keepdims: Any = False) -> Any:
    """The sum of the products of all matching scalars, as a tile of one element, or those sums along `axis`."""

def tile_empty(shape: Any, dtype: Any = float, storage: Any = "register") -> Any:
    """A tile whose elements have no particular values until they are assigned."""

def tile_extract(a: Any, i: Any, j: Any = None, k: Any = None, l: Any = None, m: Any = None, n: Any = None) -> Any:
    """`a[i, ...]` for one element, or for a row or component of one. Each thread may ask for its own."""

def tile_fft(inout: Any) -> None:
    """Replace a tile of complex numbers (`vec2f` or `vec2d`) by its Fourier transform along the last axis."""

def tile_from_thread(shape: Any, value: Any, thread_idx: int, storage: Any = "register") -> Any:
    """A tile in which every element is the `value` of lane `thread_idx` of the block.

    All threads must call it, with the same `thread_idx`, which must name an active lane.
    """

def tile_full(shape: Any, value: Any, dtype: Any = None, storage: Any = "register") -> Any:
    """A tile in which each element is `value`. A scalar is converted to `dtype`, if that is given."""

def tile_ifft(inout: Any) -> None:
    """The inverse of `tile_fft`, except that it does not divide by the length."""

def tile_ldlt(A: Any, fill_mode: Any = "lower") -> Any:
    """The tiles `(ld, pivots, info)` of the Bunch-Kaufman factorisation `P @ A @ P.T == L @ D @ L.T`.

    Only the triangle of the symmetric `A` that `fill_mode` names is read, and that triangle of `ld` holds `D` and `L`
    (transposed for "upper"). `pivots[k] >= 0` is exchanged with `k` for a block of one. For a block of two,
    `pivots[k] == pivots[k + 1] == -1 - p` exchanges `p` with `k + 1`. `info[0]` is 0, or one more than the first `k`
    whose block of one is zero.
    """

def tile_load(
    a: Any,
    shape: Any,
    offset: Any = None,
    storage: Any = "register",
    bounds_check: Any = True,
    aligned: Any = False,
    *,
    mask: Any = None,
    fill: Any = None,
) -> Any:
    """The tile of the elements of `a` from `offset` on. Those beyond its edges, or where `mask` is false, are `fill`.

    That is zero by default. Both may be single values or tiles, which are broadcast. With `bounds_check=False` an
    element beyond the edges is an error, as for `a[i]`, unless it is masked. `aligned` is accepted, and never needed.
    """

def tile_load_indexed(
    a: Any,
    indices: Any,
    shape: Any,
    offset: Any = None,
    axis: Any = 0,
    storage: Any = "register",
    *,
    mask: Any = None,
    fill: Any = None,
) -> Any:
    """Like `tile_load`, but the positions along `axis` are `offset[axis] + indices`. Those out of range give `fill`."""

def tile_lower_solve(L: Any, y: Any) -> Any:
    """The `z` with `L @ z == y`, where only the lower triangle of `L` counts. `y` has one or two axes."""

def tile_lower_solve_inplace(L: Any, y: Any) -> None:
    """Replace `y` by `tile_lower_solve(L, y)`."""

def tile_lu(A: Any) -> Any:
    """The tiles `(lu, pivots, info)` of `P @ A == L @ U`, with partial pivoting.

    `lu` holds `U`, and below it `L` without its unit diagonal. `P` exchanges rows `k` and `pivots[k]` for each `k` in
    turn. `info[0]` is 0, or one more than the first `k` for which `U[k, k]` is zero.
    """

@typing.overload
def tile_map(op: Any, a: Any, *args: Any) -> Any:
    """The tile of `op(a[i], ...)`. Tiles are broadcast together, and any other argument serves all elements."""

@typing.overload
def tile_map(op: Any, a: Any, b: Any) -> Any:
    """The tile of `op(a[i], b[i])`. One of the two may be a single value."""

@typing.overload
def tile_matmul(a: Any, b: Any, alpha: float = 1.0, precision: Any = "default") -> Any:
    """The tile `alpha * a @ b`, with the element type of `a`.

    `precision="tf32"` lets a GPU round float32 factors to 11 bits for its tensor cores, also in the gradient.
    """

@typing.overload
def tile_matmul(a: Any, b: Any, out: Any, alpha: Any = 1.0, beta: Any = 1.0, precision: Any = "default") -> None:
    """Do `out = alpha * a @ b + beta * out`. If `beta` is zero, `out` is not read."""

def tile_max(a: Any, axis: Any = None, keepdims: Any = False) -> Any:
    """The largest element as a tile of one element, or the largest along `axis`. A NaN loses to a number."""

def tile_mesh_query_aabb(id: int, low: vec3, high: vec3) -> Any:
    """`mesh_query_aabb` for a whole block, whose threads all pass the same arguments."""

def tile_mesh_query_aabb_next(query: Any) -> Any:
    """A tile with another face for each thread, and -1 where they have run out."""

def tile_min(a: Any, axis: Any = None, keepdims: Any = False) -> Any:
    """The smallest element as a tile of one element, or the smallest along `axis`. A NaN loses to a number."""

def tile_ones(shape: Any, dtype: Any = float, storage: Any = "register") -> Any:
    """A tile in which each element is `dtype(1)`."""

def tile_query_valid(query: Any) -> bool:
    """True until the query has given a tile with no result in it."""

def tile_randf(shape: Any, rng: int, min: Any = None, max: Any = None, storage: Any = "register") -> Any:
    """A tile of random floats in [0, 1), or in [min, max). `rng` is left as it is."""

def tile_randi(shape: Any, rng: int, min: Any = None, max: Any = None, storage: Any = "register") -> Any:
    """A tile of random int32, in [min, max) if those are given. `rng` is left as it is."""

def tile_reduce(op: Any, a: Any, axis: Any = None, keepdims: Any = False) -> Any:
    """All elements, or those along `axis`, combined by `op`, which must be associative and commutative."""

def tile_reshape(t: Any, shape: Any) -> Any:
    """A view of a contiguous tile with another shape, in which one extent may be -1."""

def tile_scan_exclusive(a: Any) -> Any:
    """For each element, the sum of all before it."""

def tile_scan_inclusive(a: Any) -> Any:
    """For each element, the sum of it and all before it."""

def tile_scan_max_inclusive(a: Any) -> Any:
    """For each element, the largest of it and all before it. NaN counts as missing."""

def tile_scan_min_inclusive(a: Any) -> Any:
    """For each element, the smallest of it and all before it. NaN counts as missing."""

def tile_scatter_add(
    a: Any,
    *args: Any,
    i: Any = None,
    j: Any = None,
    k: Any = None,
    l: Any = None,
    value: Any = None,
    has_value: Any = None,
    atomic: Any = True,
) -> None:
    """`tile_scatter_add(a, i, ..., value, has_value)`: each thread that has a value adds it to `a[i, ...]`.

    Threads that meet at one element all count, whatever `atomic` is.
    """

def tile_scatter_masked(
    a: Any,
    *args: Any,
    i: Any = None,
    j: Any = None,
    k: Any = None,
    l: Any = None,
    value: Any = None,
    has_value: Any = None,
) -> None:
    """`tile_scatter_masked(a, i, ..., value, has_value)`: each thread that has a value stores it in `a[i, ...]`."""

def tile_slice_indexed(t: Any, indices: Any) -> Any:
    """`t[indices]`, where one index is a tile of integers and the others are `:`. It gives a copy."""

def tile_sort(keys: Any, values: Any) -> None:
    """Sort two tiles of one shape in place, by ascending keys, in row-major order. Equal keys keep their order."""

def tile_squeeze(t: Any, axis: Any = None) -> Any:
    """A view without the given axes, or without all axes, of length one."""

def tile_stack_clear(s: Any) -> None:
    """Empty a stack."""

def tile_stack_count(s: Any) -> int:
    """The number of elements in a stack. A thread may ask on its own."""

def tile_stack_pop(s: Any) -> Any:
    """Each thread takes one element, while there are any. Gives the element and its slot, or zero and -1."""

def tile_stack_push(s: Any, value: Any, has_value: bool) -> int:
    """Each thread that has a value pushes it. Gives its slot, or -1 if it had none or the stack was full."""

def tile_store(
    a: Any, t: Any, offset: Any = None, bounds_check: Any = True, aligned: Any = False, *, mask: Any = None
) -> None:
    """Copy a tile into `a`, from `offset` on. Elements beyond its edges, or where `mask` is false, are left out."""

def tile_store_indexed(a: Any, indices: Any, t: Any, offset: Any = None, axis: Any = 0, *, mask: Any = None) -> None:
    """Like `tile_store`, but along `axis` it writes at `offset[axis] + indices`, where that is in range."""

def tile_sum(a: Any, axis: Any = None, keepdims: Any = False) -> Any:
    """The sum of all elements as a tile of one element, or the sums along `axis`, which may be a tuple of axes.

    With `keepdims` those axes stay, with length one. Truth values are counted, as int32.
    """

def tile_transpose(a: Any, axes: Any = None) -> Any:
    """A view of a 2D tile with its axes exchanged, or of any tile with its axes in the order `axes`."""

def tile_upper_solve(U: Any, z: Any) -> Any:
    """The `x` with `U @ x == z`, where only the upper triangle of `U` counts. `z` has one or two axes."""

def tile_upper_solve_inplace(U: Any, z: Any) -> None:
    """Replace `z` by `tile_upper_solve(U, z)`."""

def tile_view(t: Any, offset: Any, shape: Any = None) -> Any:
    """A view of `t`: with a `shape`, the box that starts at `offset`; without one, `t[offset]`."""

def tile_zeros(shape: Any, dtype: Any = float, storage: Any = "register") -> Any:
    """A tile of zeros."""

def trace(a: _Matrix) -> Any:
    """The sum of the diagonal of a square matrix."""

def transform_compose(position: _Vector, rotation: _Quaternion, scale: _Vector) -> Any:
    """The 4x4 matrix that scales, then rotates, then translates."""

def transform_decompose(m: _Matrix) -> tuple[Any, Any, Any]:
    """The position, rotation and scale from which `transform_compose` makes a matrix without shear or reflection."""

def transform_from_matrix(mat: _Matrix) -> Any:
    """The transform of a 4x4 matrix that only rotates and translates."""

def transform_get_rotation(xform: _Transformation) -> Any:
    """`xform.q`."""

def transform_get_translation(xform: _Transformation) -> Any:
    """`xform.p`."""

def transform_identity(dtype: Any = None) -> Any:
    """The transform that moves nothing."""

def transform_inverse(xform: _AnyTransformation) -> _AnyTransformation:
    """The transform that undoes this one."""

def transform_multiply(a: _AnyTransformation, b: _AnyTransformation) -> _AnyTransformation:
    """The transform `b`, and then `a`."""

@typing.overload
def transform_point(xform: _Transformation, point: _AnyVector) -> _AnyVector:
    """A point, rotated and then translated."""

@typing.overload
def transform_point(mat: _Matrix, point: _AnyVector) -> _AnyVector:
    """The first three components of `mat * (x, y, z, 1)`. They are not divided by the fourth."""

def transform_set_rotation(xform: _Transformation, q: _Quaternion) -> None:
    """`xform.q = q`."""

def transform_set_translation(xform: _Transformation, p: _Vector) -> None:
    """`xform.p = p`."""

def transform_to_matrix(xform: _Transformation) -> Any:
    """The 4x4 matrix that does to column vectors what the transform does."""

def transform_twist(t: _Transformation, x: _AnyVector) -> _AnyVector:
    """A twist (angular and linear velocity) in the frame that `t` leads to."""

@typing.overload
def transform_vector(xform: _Transformation, vec: _AnyVector) -> _AnyVector:
    """A direction, rotated but not translated."""

@typing.overload
def transform_vector(mat: _Matrix, vec: _AnyVector) -> _AnyVector:
    """The first three components of `mat * (x, y, z, 0)`."""

def transform_wrench(t: _Transformation, x: _AnyVector) -> _AnyVector:
    """A wrench (torque and force) in the frame that `t` leads to."""

@typing.overload
def transformation(*args: Any, dtype: Any = None) -> Any:
    """A transform of seven numbers, or the one that changes nothing."""

@typing.overload
def transformation(p: Any, q: Any = None, dtype: Any = None) -> Any:
    """The transform that rotates by `q` and then moves by `p`."""

def transpose(a: _Matrix) -> Any:
    """The matrix whose rows are the columns of `a`."""

def trunc(x: _AnyFloat) -> _AnyFloat:
    """The whole number that is left when the fraction is dropped."""

def unot(a: Any) -> Any:
    """`not a`."""

def untile(a: Any) -> Any:
    """This thread's part of a tile whose last axis runs over the threads: an element, a vector or a matrix."""

def value(x: _AnyFloat) -> _AnyFloat:
    """`x` itself."""

def vector(*args: Any, length: Any = None, dtype: Any = None) -> Any:
    """A vector of the given components, or of `length` copies of one number, or of zeros."""

def velocity_at_point(qd: _Vector, r: _AnyVector) -> _AnyVector:
    """The velocity at offset `r` in a body that moves with the twist `qd`."""

def volume_index_to_world(id: int, uvw: Any) -> Any:
    """A point of index space, in which voxels lie at whole numbers, in world space."""

def volume_index_to_world_dir(id: int, uvw: Any) -> Any:
    """A direction of index space in world space. It is not normalised."""

def volume_lookup(id: int, i: int, j: int, k: int, dtype: Any) -> Any:
    """The value of a voxel in a volume of `dtype`; the background where the volume has none."""

def volume_lookup_f(id: int, i: int, j: int, k: int) -> float:
    """`volume_lookup` in a volume of floats."""

def volume_lookup_i(id: int, i: int, j: int, k: int) -> int:
    """`volume_lookup` in a volume of int32."""

def volume_lookup_index(id: int, i: int, j: int, k: int) -> int:
    """The row of a voxel in `Volume.get_voxels()`, or -1 if it has none."""

def volume_lookup_v(id: int, i: int, j: int, k: int) -> vec3:
    """`volume_lookup` in a volume of vec3."""

def volume_sample(id: int, uvw: vec3, sampling_mode: int, dtype: Any) -> Any:
    """A volume of `dtype` at a point of index space, with the mode `wp.Volume.CLOSEST` or `wp.Volume.LINEAR`."""

def volume_sample_f(id: int, uvw: vec3, sampling_mode: int) -> float:
    """`volume_sample` in a volume of floats."""

def volume_sample_grad(id: int, uvw: vec3, sampling_mode: int, grad: Any, dtype: Any) -> Any:
    """As `volume_sample`. `grad` becomes the derivative by `uvw`: a vector, or for vectors a matrix of 3 columns."""

def volume_sample_grad_f(id: int, uvw: vec3, sampling_mode: int, grad: vec3) -> float:
    """`volume_sample_grad` in a volume of floats."""

def volume_sample_grad_index(
    id: int, uvw: vec3, sampling_mode: int, voxel_data: Any, background: Any, grad: Any
) -> Any:
    """As `volume_sample_index`, with the `grad` of `volume_sample_grad`."""

def volume_sample_i(id: int, uvw: vec3) -> int:
    """The closest voxel in a volume of int32."""

def volume_sample_index(id: int, uvw: vec3, sampling_mode: int, voxel_data: Any, background: Any) -> Any:
    """As `volume_sample`, with each voxel's value at its index in `voxel_data`, or `background` if it has no index."""

def volume_sample_v(id: int, uvw: vec3, sampling_mode: int) -> vec3:
    """`volume_sample` in a volume of vec3."""

def volume_store(id: int, i: int, j: int, k: int, value: Any) -> None:
    """Set a voxel. Nothing happens outside the tiles that the volume has allocated."""

def volume_store_f(id: int, i: int, j: int, k: int, value: float) -> None:
    """`volume_store` in a volume of floats."""

def volume_store_i(id: int, i: int, j: int, k: int, value: int) -> None:
    """`volume_store` in a volume of int32."""

def volume_store_v(id: int, i: int, j: int, k: int, value: vec3) -> None:
    """`volume_store` in a volume of vec3."""

def volume_voxel_count(id: int) -> int:
    """How many voxels have an index now. After a rebuild it may be less than `Volume.get_voxel_count()`."""

def volume_world_to_index(id: int, xyz: Any) -> Any:
    """A point of world space in index space."""

def volume_world_to_index_dir(id: int, xyz: Any) -> Any:
    """A direction of world space in index space. It is not normalised."""

def wait_for_dependencies() -> None:
    """In a launch that may have started early, wait until the one before it has finished, and see what it wrote."""

def where(cond: Any, value_if_true: Any, value_if_false: Any) -> Any:
    """One of two values of the same type. Both are computed. An array counts as true if it has data."""
