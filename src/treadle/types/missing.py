"""Stand-ins for the parts of Warp that Treadle lacks, so that a file which mentions one still imports."""

from __future__ import annotations

from typing import Any

# The names of Warp's that Treadle lacks. One that is found anywhere else is not looked for here.
WARP_NAMES = frozenset(
    [
        "Allocator",
        "Bvh",
        "BvhQuery",
        "BvhQueryTiled",
        "CaptureMode",
        "CudaManagedAllocator",
        "Event",
        "GLTextureResource",
        "Graph",
        "HashGrid",
        "HashGridQuery",
        "JaxCallableGraphMode",
        "JaxModulePreloadMode",
        "JetSpace",
        "JetSpace2",
        "Logger",
        "MemoryKind",
        "Mesh",
        "MeshQuery",
        "MeshQueryAABB",
        "MeshQueryAABBTiled",
        "MeshQueryPoint",
        "MeshQueryRay",
        "RegisteredGLBuffer",
        "ScopedAllocator",
        "ScopedCapture",
        "ScopedCudaProfiler",
        "ScopedLogLevel",
        "ScopedLogger",
        "ScopedMemoryTracker",
        "ScopedMempool",
        "ScopedMempoolAccess",
        "ScopedPeerAccess",
        "ScopedStream",
        "ScopedTimer",
        "Stream",
        "Tape",
        "Texture",
        "Texture1D",
        "Texture2D",
        "Texture3D",
        "TextureAddressMode",
        "TextureFilterMode",
        "TextureResourceFlags",
        "Volume",
        "tile",
        "tile_stack",
        "indexedarray",
        "fixedarray",
        "func_grad",
        "func_replay",
        "func_native",
        "fabricarray",
        "indexedfabricarray",
    ]
)

# Warp also spells these annotations as calls: `wp.tile(dtype=float, shape=(4, 4))`.
_CALLED_AS_ANNOTATIONS = ("tile", "tile_stack", "fixedarray", "indexedarray", "fabricarray", "indexedfabricarray")
_ANNOTATION_KEYWORDS = {"dtype", "ndim", "shape", "storage", "layout", "strides", "owner", "capacity"}


class Missing(type):
    """A Warp name that Treadle lacks. It is a class, so it works in annotations and `isinstance`; using it raises."""

    def error(cls) -> NotImplementedError:
        """The exception that says what is lacking."""
        return NotImplementedError(f"wp.{cls.__name__} is part of Warp, but Treadle does not have it yet")

    def __call__(cls, *args: Any, **kwargs: Any) -> Any:
        stem = cls.__name__.removesuffix("d").rstrip("1234")
        if stem in _CALLED_AS_ANNOTATIONS and not args and kwargs.keys() <= _ANNOTATION_KEYWORDS:
            return cls
        raise cls.error()

    def __getitem__(cls, parameters: Any) -> Missing:
        return cls

    def __getattr__(cls, name: str) -> Missing:
        if name.startswith("_"):
            raise AttributeError(name)
        return missing(f"{cls.__name__}.{name}")

    def __repr__(cls) -> str:
        return f"<wp.{cls.__name__}, which Treadle does not have yet>"


_made: dict[str, Missing] = {}


def missing(name: str) -> Missing:
    """The one stand-in for `wp.<name>`."""
    if name not in _made:
        _made[name] = Missing(name, (), {})
    return _made[name]
