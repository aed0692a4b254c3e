"""Arrays, types, devices and streams from and to PyTorch."""

from __future__ import annotations

import warnings
from typing import TYPE_CHECKING, Any

from treadle._core.errors import ArgumentTypeError, ArgumentValueError
from treadle._core.interop import sharing
from treadle._core.runtime.arrays import dlpack
from treadle._core.runtime.arrays.dense import array
from treadle._core.runtime.devices.device import Device
from treadle._core.runtime.devices.lookup import DeviceLike, get_cuda_device, get_device
from treadle._core.types.annotations import describe_value

if TYPE_CHECKING:
    import torch


def from_torch(
    t: torch.Tensor,
    dtype: Any = None,
    requires_grad: bool | None = None,
    grad: Any = None,
    return_ctype: bool = False,
    retain_grad: bool = False,
) -> array:
    """An array that shares a tensor's memory. A vector or matrix `dtype` takes up the last axes.

    The array's gradient is `grad`, or if `requires_grad` (by default the tensor's), shares `t.grad`, which is made if
    there is none. `return_ctype` changes nothing: launches take the array as quickly as they would a descriptor.
    """
    import torch

    if not isinstance(t, torch.Tensor):
        raise ArgumentTypeError(f"from_torch() takes a tensor, got {describe_value(t)}")
    if t.layout != torch.strided or t.is_meta:
        raise ArgumentValueError(f"from_torch() takes a dense tensor with data, got a {t.layout} one on '{t.device}'")
    shared = sharing.as_array(dlpack.take(t.detach()), dtype)
    if grad is not None:
        shared.grad = grad if isinstance(grad, array) else from_torch(grad, shared.dtype, requires_grad=False)
    elif t.requires_grad if requires_grad is None else requires_grad:
        _share_gradient(t, shared)
    shared.retain_grad = retain_grad
    return shared


def _share_gradient(tensor: torch.Tensor, shared: array) -> None:
    if not tensor.is_floating_point():
        shared.requires_grad = True
        return
    if _may_overlap(tensor):
        raise ArgumentValueError(
            f"elements of a tensor with the strides {tensor.stride()} share memory, so they cannot have a gradient "
            "each; pass .contiguous() of it, or requires_grad=False"
        )
    with warnings.catch_warnings(action="ignore"):  # PyTorch warns when an intermediate result has none.
        old = tensor.grad
    if old is None or old.stride() != tensor.stride():
        # Kernels reach an element and its gradient with the same strides.
        shared.requires_grad = True
        assert shared.grad is not None
        new = to_torch(shared.grad).view(tensor.shape)
        tensor.grad = new if old is None else new.copy_(old.detach())
    else:
        shared.grad = from_torch(old, shared.dtype, requires_grad=False)


def _may_overlap(tensor: torch.Tensor) -> bool:
    """As those do that `expand` and `unfold` give."""
    reach = 1
    for stride, extent in sorted(zip(tensor.stride(), tensor.shape, strict=True)) if tensor.numel() else ():
        if extent > 1 and stride < reach:
            return True
        reach += (extent - 1) * stride
    return False


def to_torch(a: array, requires_grad: bool | None = None) -> torch.Tensor:
    """A tensor that shares an array's memory. If `requires_grad` (by default the array's), so do their gradients.

    Vectors and matrices add axes. Unsigned integers of more than 8 bits are read as signed ones.
    """
    import torch

    sharing.require_plain_array(a, "to_torch")
    if any(stride < 0 and extent > 1 for stride, extent in zip(a.strides, a.shape, strict=True)):
        raise ArgumentValueError("a tensor cannot have negative strides; .contiguous() makes a copy without them")
    if a.read_only:
        raise ArgumentValueError("a tensor cannot be read-only, as this array is; wp.clone() makes a writable copy")
    tensor = torch.from_dlpack(a)
    if tensor.dtype != (signed := dtype_to_torch(dtype_from_torch(tensor.dtype))):
        tensor = tensor.view(signed)
    if (a.requires_grad and tensor.is_floating_point()) if requires_grad is None else requires_grad:
        tensor.requires_grad_()
        if a.grad is not None:
            tensor.grad = to_torch(a.grad, requires_grad=False)
    return tensor


def dtype_from_torch(torch_dtype: torch.dtype) -> Any:
    """The scalar type for one of PyTorch's."""
    scalar = sharing.scalar_named(str(torch_dtype).removeprefix("torch."))
    if scalar is None:
        raise ArgumentTypeError(f"kernels have no type for {torch_dtype}")
    return scalar


def dtype_to_torch(warp_dtype: Any) -> torch.dtype:
    """PyTorch's type for a scalar type. It does little with wide unsigned integers, so those become signed."""
    import torch

    name = sharing.scalar_name(warp_dtype, "PyTorch")
    return getattr(torch, name if name == "uint8" else name.removeprefix("u"))


def device_from_torch(torch_device: torch.device | str) -> Device:
    """The device for one of PyTorch's."""
    import torch

    device = torch.device(torch_device)
    if device.type == "cuda":
        return get_cuda_device(device.index)
    if device.type != "cpu":
        raise ArgumentValueError(f"kernels run on the CPU and on CUDA, not on '{device}'")
    return get_device("cpu")


def device_to_torch(warp_device: DeviceLike) -> str:
    """PyTorch's name for a device."""
    device = get_device(warp_device)
    return f"cuda:{device.ordinal}" if device.is_cuda else "cpu"


def stream_from_torch(stream_or_device: Any = None) -> Any:
    """A `Stream` for a CUDA stream of PyTorch's, or for its current one on a device."""
    import torch

    from treadle import Stream

    if not torch.cuda.is_available():
        raise ArgumentValueError("only CUDA devices have streams, and PyTorch sees none")
    is_stream = isinstance(stream_or_device, torch.cuda.Stream)
    theirs = stream_or_device if is_stream else torch.cuda.current_stream(stream_or_device)
    ours: Any = Stream(device_from_torch(theirs.device), cuda_stream=theirs.cuda_stream)
    ours.owner_elsewhere = theirs
    return ours


def stream_to_torch(stream_or_device: Any = None) -> Any:
    """PyTorch's form of a `Stream`, or of a device's current one."""
    import torch

    ours = stream_or_device if hasattr(stream_or_device, "cuda_stream") else get_device(stream_or_device).stream
    theirs: Any = torch.cuda.ExternalStream(ours.cuda_stream, device=device_to_torch(ours.device))
    theirs.owner_elsewhere = ours
    return theirs
