"""The forms of a kernel that take a whole batch in one launch, and numbers from device memory."""

from __future__ import annotations

import functools
from collections.abc import Mapping
from typing import Any

from treadle._core.frontend.lifting import Lifting
from treadle._core.runtime.launch.kernels import Kernel
from treadle._core.types.annotations import ArrayType
from treadle._core.types.structs import Struct


class LiftedKernel(Kernel):
    """It shares the source, module and options of `kernel`. `depth` and `axes` are those of a `Lifting`."""

    def __init__(self, kernel: Kernel, depth: int, axes: Mapping[str, tuple[int, ...]]) -> None:
        vars(self).update(kernel._contents(), module=kernel.module, generic_parent=None)
        structs: dict[str, Struct] = {}

        def lift(path: str, t: Any) -> Any:
            if isinstance(t, ArrayType):
                return ArrayType(t.dtype, t.ndim + len(axes.get(path, ())))
            if not isinstance(t, Struct):
                return ArrayType(t, len(axes[path]) or 1) if path in axes else t
            fields = {name: lift(f"{path}.{name}", field) for name, field in t.fields.items()}
            if fields == t.fields:
                return t
            structs[path] = t
            return Struct(type(t.__name__, (), {"__annotations__": fields}), f"{t.key}_lifted")

        self.parameters = {name: lift(name, t) for name, t in kernel.parameters.items()}
        self.lifting = Lifting(depth, tuple(axes.items()), tuple(structs.items()))

    def _compiler_options(self, target: str, block_dim: int | None, config: Any) -> dict[str, Any]:
        return super()._compiler_options(target, block_dim, config) | {"lifting": self.lifting}


@functools.cache
def lifted(kernel: Kernel, depth: int, axes: tuple[tuple[str, tuple[int, ...]], ...]) -> Kernel:
    return LiftedKernel(kernel, depth, dict(axes)) if axes else kernel
