"""`wp.Texture1D`, `wp.Texture2D` and `wp.Texture3D`."""

from __future__ import annotations

import enum
import struct
from collections.abc import Iterable
from typing import Any, TypeVar

import numpy as np

import treadle as wp
from treadle._core.accel.arguments import checked_integer
from treadle._core.accel.identity import Identified, pack_record
from treadle._core.errors import ArgumentTypeError, ArgumentValueError
from treadle._core.fields.texel_storage import Format, HostStorage, Storage, halved
from treadle._core.library.textures import texels
from treadle._core.runtime import observers
from treadle._core.runtime.devices.lookup import DeviceLike
from treadle._core.types import layout, scalars, textures
from treadle._core.types.annotations import OpaqueValue, canonical_type, describe_value, is_composite_type, type_repr

_DTYPES = (wp.uint8, wp.uint16, wp.uint32, wp.int8, wp.int16, wp.int32, wp.float16, wp.float32)
_MOST_LEVELS = 16
_LARGEST_EXTENT = 2**29  # Sampling counts through three lengths of the texture in an int32.
_KERNEL_TYPES = {1: textures.Texture1D, 2: textures.Texture2D, 3: textures.Texture3D}

_Mode = TypeVar("_Mode", bound=enum.IntEnum)


class TextureFilterMode(enum.IntEnum):
    """Whether a sample takes the nearest texel or mip level, or blends those around it."""

    CLOSEST = 0
    LINEAR = 1


class TextureAddressMode(enum.IntEnum):
    """What lies beyond the edge of a texture: its copies, its last texel, its reflections, or zero."""

    WRAP = texels.WRAP
    CLAMP = texels.CLAMP
    MIRROR = texels.MIRROR
    BORDER = texels.BORDER


class TextureResourceFlags(enum.IntEnum):
    """CUDA's flags for a texture that is shared with a graphics library."""

    NONE = 0
    READ_ONLY = 1
    WRITE_DISCARD = 2
    SURFACE_LDST = 4
    TEXTURE_GATHER = 8


def _checked_mode(kind: type[_Mode], what: str, given: Any, default: _Mode) -> _Mode:
    try:
        return default if given is None else kind(given)
    except ValueError:
        names = ", ".join(mode.name for mode in kind)
        raise ArgumentValueError(f"{what} must be one of wp.{kind.__name__}'s {names}, got {given!r}") from None


def _checked_dtype(given: Any) -> Any:
    dtype = canonical_type(given)
    if dtype not in _DTYPES:
        raise ArgumentValueError(f"a texture holds {', '.join(map(type_repr, _DTYPES))}; got {type_repr(given)}")
    return dtype


def _as_texels(data: Any, ndim: int) -> tuple[wp.array, Format]:
    """A view of an array that has the channels as its last axis."""
    if not isinstance(data, np.ndarray | wp.array):
        raise ArgumentValueError(f"texels come in a wp.array or a NumPy array, got {describe_value(data)}")
    if isinstance(data, np.ndarray):
        data = wp.array(data, device="cpu", copy=None)
    dtype = _checked_dtype(layout.scalar_type_of(data.dtype))
    if is_composite_type(data.dtype) and data.dtype._kind_ != "vector":
        raise ArgumentTypeError(f"a texel is a number or a vector, got {type_repr(data.dtype)}")
    shape, strides = data.shape, data.strides
    if is_composite_type(data.dtype) or data.ndim == ndim:
        shape, strides = (*shape, data.dtype._length_), (*strides, layout.size_of(dtype))
    if len(shape) != ndim + 1:
        raise ArgumentValueError(
            f"the texels of a {ndim}D texture have {ndim} axes, and may have one more for channels; got {data!r}"
        )
    return data._view(0, shape, strides, dtype), Format(shape[:-1], shape[-1], dtype)


def _agreed_format(asked: Format, found: Iterable[tuple[str, Format]]) -> Format:
    """Zeros and None in `asked` are left to the data."""
    for source, given in found:
        wanted, got = ((*each.shape, each.channels, each.dtype) for each in (asked, given))
        if len(wanted) != len(got) or any(want and want != have for want, have in zip(wanted, got, strict=True)):
            raise ArgumentValueError(f"{source} has {given}, which the other arguments of the texture contradict")
        asked = given
    if min(asked.shape) < 1 or max(asked.shape) > _LARGEST_EXTENT:
        names = ", ".join(("depth", "height", "width")[-len(asked.shape) :])
        raise ArgumentValueError(f"a texture's {names} must be from 1 to {_LARGEST_EXTENT}, got {asked.shape}")
    if asked.channels not in (1, 2, 4):
        raise ArgumentValueError(f"a texture has 1, 2 or 4 channels, got {asked.channels}")
    return asked._replace(dtype=_checked_dtype(asked.dtype))


def _checked_level_count(given: Any, format: Format) -> int:
    full_chain = max(format.shape).bit_length()
    count, most = checked_integer("num_mip_levels", given, 0) or full_chain, min(full_chain, _MOST_LEVELS)
    if count > most:
        raise ArgumentValueError(f"a texture of shape {format.shape} has at most {most} mip levels, got {count}")
    return count


def _refuse_gradient() -> None:
    raise RuntimeError(
        "an array with requires_grad=True was copied into a texture on this tape, but texels have no gradient; "
        "fill the texture outside the tape, or sample the array itself"
    )


class _Published(Identified):
    """The record of a texture. It is apart because a CUDA texture's public `id` is its texture object."""

    def __init__(self, device: Any, storage: Storage, fields: dict[str, Any]) -> None:
        self._storage, self._fields = storage, fields
        self._take_id(device, texels.TextureRecord)

    def update(self) -> None:
        self._publish(pack_record(texels.TextureRecord, id=self.id, **self._fields, **self._storage.record_fields()))

    def _tables(self) -> Iterable[wp.array]:
        return self._storage.arrays()


class Texture(OpaqueValue):
    """A grid of texels for `wp.texture_sample`. Make a `Texture1D`, `Texture2D` or `Texture3D`.

    `data` has the shape `(depth, height, width)`, less the axes that the texture lacks, and may add an axis or a vector
    type for 1, 2 or 4 channels. It is copied. Without it, give the sizes and the `dtype`; the texels are then zero.
    `num_mip_levels=0` makes every level down to one texel. `cuda_array` wraps a CUDA array in place of a new one.
    """

    _spare = 0

    def __init__(
        self,
        ndim: int,
        data: np.ndarray | wp.array | None = None,
        width: int = 0,
        height: int = 0,
        depth: int = 0,
        num_channels: int = 0,
        dtype: Any = None,
        filter_mode: TextureFilterMode | None = None,
        address_mode: TextureAddressMode | tuple[TextureAddressMode, ...] = TextureAddressMode.CLAMP,
        address_mode_u: TextureAddressMode | None = None,
        address_mode_v: TextureAddressMode | None = None,
        address_mode_w: TextureAddressMode | None = None,
        normalized_coords: bool = True,
        num_mip_levels: int = 1,
        mip_filter_mode: TextureFilterMode | None = None,
        device: DeviceLike = None,
        surface_access: bool = False,
        cuda_array: int = 0,
    ) -> None:
        if ndim not in _KERNEL_TYPES:
            raise ArgumentValueError(f"a texture has 1, 2 or 3 dimensions, got {ndim!r}")
        self.device = wp.get_device(device)
        vars(self)["_struct_"] = _KERNEL_TYPES[ndim]
        sources = []
        if cuda_array:
            sources.append(("cuda_array", self._cuda_arrays("cuda_array").format_of(self.device, int(cuda_array))))
        if data is not None:
            data, format = _as_texels(data, ndim)
            sources.append(("the data", format))
        sizes = {"depth": depth, "height": height, "width": width, "num_channels": num_channels}
        *shape, channels = (checked_integer(name, size, 0) for name, size in sizes.items())
        self._format = _agreed_format(Format(tuple(shape[-ndim:]), channels, dtype and _checked_dtype(dtype)), sources)
        self._level_count = _checked_level_count(num_mip_levels, self._format)
        if self.is_mipmapped and (data is None or cuda_array or surface_access):
            raise ArgumentValueError("a texture with mip levels needs data, and takes no cuda_array or surface_access")
        self._is_normalized, self._has_surface = bool(normalized_coords), bool(surface_access)
        self._choose_filters(filter_mode, mip_filter_mode)
        self._choose_address_modes(address_mode, (address_mode_u, address_mode_v, address_mode_w))
        self._storage: Any = self._new_storage(int(cuda_array))
        self._published = _Published(self.device, self._storage, self._record_fields())
        self._handle = self._published.id
        self.descriptor = layout.pack(self._struct_, self)
        if data is not None:
            self._write(data)
        elif self.device.is_cuda and not cuda_array:
            self._write(wp.zeros(self._format.array_shape(), dtype=self.dtype, device=self.device))
        else:
            self._published.update()

    def _choose_filters(self, within: Any, between: Any) -> None:
        is_exact = self.dtype in (wp.int32, wp.uint32)
        default = TextureFilterMode.CLOSEST if is_exact else TextureFilterMode.LINEAR
        self._filter = _checked_mode(TextureFilterMode, "filter_mode", within, default)
        self._mip_filter = _checked_mode(TextureFilterMode, "mip_filter_mode", between, default)
        if is_exact and (self._filter or (self._mip_filter and self.is_mipmapped)):
            raise ArgumentValueError(f"a texture of {type_repr(self.dtype)} takes only TextureFilterMode.CLOSEST")

    def _choose_address_modes(self, common: Any, by_axis: tuple[Any, ...]) -> None:
        common = (*common, None, None, None) if isinstance(common, tuple | list) else (common,) * 3
        given = [common[axis] if mode is None else mode for axis, mode in enumerate(by_axis[: self.ndim])]
        self._address_modes = tuple(
            _checked_mode(TextureAddressMode, "an address mode", mode, TextureAddressMode.CLAMP)
            for mode in (*given, None, None)[:3]
        )

    def _cuda_arrays(self, what: str) -> Any:
        if not self.device.is_cuda:
            raise ArgumentValueError(f"only a texture on a CUDA device has a {what}; this one is on '{self.device}'")
        from treadle._core.fields import cuda_arrays

        return cuda_arrays

    def _new_storage(self, cuda_array: int) -> Storage:
        if self.device.is_cpu:
            return HostStorage(self._format, self._level_count)
        cuda = self._cuda_arrays("cuda_array")
        sampling = cuda.Sampling(self._address_modes, self._filter, self._mip_filter, self._is_normalized)
        return cuda.CudaStorage(self.device, self._format, self._level_count, sampling, self._has_surface, cuda_array)

    def _record_fields(self) -> dict[str, Any]:
        size, kind = (self.width, self.height, self.depth), self.dtype._storage_.kind
        return {
            "version": texels.VERSION,
            "size": struct.pack("=3i", *size),
            "span": struct.pack("=3i", *((1, 1, 1) if self._is_normalized else size)),
            "address_modes": struct.pack("=3i", *self._address_modes),
            "channels": self.num_channels,
            "bits": 8 * layout.size_of(self.dtype),
            "encoding": {"u": texels.UNSIGNED, "i": texels.SIGNED, "f": texels.FLOATING}[kind],
            "level_count": self._level_count,
            "blends_texels": self._filter,
            "blends_levels": self._mip_filter,
        }

    def _write(self, source: wp.array) -> None:
        if source.requires_grad and self.dtype in scalars.FLOAT_TYPES:
            for tape in observers.active:
                if isinstance(tape, wp.Tape):
                    tape.record_func(_refuse_gradient, [])
        self._storage.write(0, source)
        if self.is_mipmapped:
            coarser = source.numpy()
            for level in range(1, self._level_count):
                coarser = halved(coarser)
                self._storage.write(level, wp.array(coarser, device="cpu", copy=None))
        self._published.update()

    def _partner(self, other: Any) -> Any:
        """The other side of a copy, as a texture or as texels."""
        if self.is_mipmapped or getattr(other, "is_mipmapped", False):
            raise RuntimeError("a texture with mip levels cannot be copied to or from; make a new one")
        other, format = (other, other._format) if isinstance(other, Texture) else _as_texels(other, self.ndim)
        if format != self._format:
            raise ArgumentValueError(f"cannot copy between a texture of {self._format} and texels of {format}")
        return other

    def copy_from(self, src: wp.array | np.ndarray | Texture) -> None:
        """Replace the texels with those of an array or a texture of the same shape, channels and type."""
        source = self._partner(src)
        if isinstance(source, Texture):
            staged = wp.empty(self._format.array_shape(), dtype=self.dtype, device=source.device)
            source.copy_to(staged)
            source = staged
        self._write(source)

    def copy_to(self, dst: wp.array | np.ndarray | Texture) -> None:
        """Copy the texels to an array or a texture of the same shape, channels and type."""
        target = self._partner(dst)
        if isinstance(target, Texture):
            target.copy_from(self)
        elif isinstance(dst, np.ndarray) and not dst.dtype.isnative:
            raise ArgumentValueError("texels cannot be copied to a NumPy array with the other byte order")
        else:
            self._storage.read(target)

    @property
    def ndim(self) -> int:
        """The number of axes."""
        return len(self._format.shape)

    @property
    def width(self) -> int:
        """The texels along u."""
        return self._format.shape[-1]

    @property
    def height(self) -> int:
        """The texels along v; 1 without that axis."""
        return (1, *self._format.shape)[-2]

    @property
    def depth(self) -> int:
        """The texels along w; 1 without that axis."""
        return (1, 1, *self._format.shape)[-3]

    @property
    def num_channels(self) -> int:
        """The numbers in a texel: 1, 2 or 4."""
        return self._format.channels

    @property
    def dtype(self) -> Any:
        """The type of one channel."""
        return self._format.dtype

    @property
    def filter_mode(self) -> TextureFilterMode:
        """Whether a sample blends texels."""
        return self._filter

    @property
    def mip_filter_mode(self) -> TextureFilterMode:
        """Whether a sample blends mip levels."""
        return self._mip_filter

    @property
    def num_mip_levels(self) -> int:
        """The number of levels, the full-sized one included."""
        return self._level_count

    @property
    def is_mipmapped(self) -> bool:
        """Whether there is more than one level."""
        return self._level_count > 1

    @property
    def address_mode_u(self) -> TextureAddressMode:
        """What lies beyond the edges along u."""
        return self._address_modes[0]

    @property
    def address_mode_v(self) -> TextureAddressMode:
        """What lies beyond the edges along v."""
        return self._address_modes[1]

    @property
    def address_mode_w(self) -> TextureAddressMode:
        """What lies beyond the edges along w."""
        return self._address_modes[2]

    @property
    def normalized_coords(self) -> bool:
        """Whether coordinates run from 0 to 1 across the texture. Otherwise they count texels."""
        return self._is_normalized

    @property
    def id(self) -> int:
        """A number that tells this texture from others. On a GPU it is `cuda_texture`."""
        return self.cuda_texture if self.device.is_cuda else self._handle

    @property
    def cuda_texture(self) -> int:
        """The `cudaTextureObject_t`."""
        self._cuda_arrays("cuda_texture")
        return self._storage.sampler

    @property
    def cuda_array(self) -> int:
        """The `cudaArray_t` of a texture without mip levels."""
        self._cuda_arrays("cuda_array")
        if self.is_mipmapped:
            raise RuntimeError("a texture with mip levels has no single cuda_array")
        return self._storage.levels[0]

    @property
    def cuda_surface(self) -> int:
        """The `cudaSurfaceObject_t` of a texture that was made with `surface_access=True`."""
        self._cuda_arrays("cuda_surface")
        if not self._has_surface:
            raise RuntimeError("only a texture that was made with surface_access=True has a cuda_surface")
        return self._storage.surface

    def __repr__(self) -> str:
        return f"<{type(self).__name__} of {self._format} on '{self.device}'>"

    def __reduce__(self) -> Any:
        raise TypeError(f"a wp.{type(self).__name__} cannot be copied or pickled; .copy_to() gives its texels")

    def __del__(self) -> None:
        vars(self).pop("_published", None)


class Texture1D(Texture):
    """A row of texels. See `Texture`."""

    _struct_ = textures.Texture1D

    def __init__(
        self,
        data: np.ndarray | wp.array | None = None,
        width: int = 0,
        num_channels: int = 0,
        dtype: Any = None,
        filter_mode: TextureFilterMode | None = None,
        address_mode: TextureAddressMode = TextureAddressMode.CLAMP,
        address_mode_u: TextureAddressMode | None = None,
        normalized_coords: bool = True,
        num_mip_levels: int = 1,
        mip_filter_mode: TextureFilterMode | None = None,
        device: DeviceLike = None,
        surface_access: bool = False,
        cuda_array: int = 0,
    ) -> None:
        modes = filter_mode, address_mode, address_mode_u, None, None, normalized_coords
        rest = num_mip_levels, mip_filter_mode, device, surface_access, cuda_array
        super().__init__(1, data, width, 0, 0, num_channels, dtype, *modes, *rest)


class Texture2D(Texture):
    """An image. See `Texture`."""

    _struct_ = textures.Texture2D

    def __init__(
        self,
        data: np.ndarray | wp.array | None = None,
        width: int = 0,
        height: int = 0,
        num_channels: int = 0,
        dtype: Any = None,
        filter_mode: TextureFilterMode | None = None,
        address_mode: TextureAddressMode | tuple[TextureAddressMode, ...] = TextureAddressMode.CLAMP,
        address_mode_u: TextureAddressMode | None = None,
        address_mode_v: TextureAddressMode | None = None,
        normalized_coords: bool = True,
        num_mip_levels: int = 1,
        mip_filter_mode: TextureFilterMode | None = None,
        device: DeviceLike = None,
        surface_access: bool = False,
        cuda_array: int = 0,
    ) -> None:
        modes = filter_mode, address_mode, address_mode_u, address_mode_v, None, normalized_coords
        rest = num_mip_levels, mip_filter_mode, device, surface_access, cuda_array
        super().__init__(2, data, width, height, 0, num_channels, dtype, *modes, *rest)


class Texture3D(Texture):
    """A stack of images. It takes the arguments of `Texture`, without `ndim`."""

    _struct_ = textures.Texture3D

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(3, *args, **kwargs)
