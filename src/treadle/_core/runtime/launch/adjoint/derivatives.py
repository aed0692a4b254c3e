"""What is known about the gradient of a compiled kernel."""

from __future__ import annotations

import functools
from collections.abc import Callable, Hashable
from typing import TYPE_CHECKING, Any

from treadle._core.ir.building import build_lock
from treadle._core.passes.autodiff import INDIRECT, Backward, Ordered, Request, differentiate
from treadle._core.passes.autodiff.footprints import Footprints
from treadle._core.runtime.devices.device import Program
from treadle._core.runtime.launch import arguments
from treadle._core.runtime.launch.compiled import Compiled

if TYPE_CHECKING:
    from treadle._core.ir import Function, Kernel

ONE_BY_ONE = {"cpu_threads": 1, "cpu_vectorize": False}


class Derivatives:
    """The backward passes of one build of a kernel. Each is made when it is first needed."""

    def __init__(self, compiled: Compiled) -> None:
        self.kernel, self.device, self.options = compiled.ir, compiled.device, compiled.options
        self.arrays = {parameter.name: parameter for parameter in self.kernel.arrays}
        self.footprints = Footprints(self.kernel)
        self.gradient_offsets = {at.name: self.kernel.offsets[at.grad] for at in self.kernel.arrays}
        self.journal_rows: dict[Function, int] = {}  # for each recorder, the most that it has needed
        self.traffic: dict[Any, Any] = {}  # of recent launches
        self.natures: dict[Any, Any] = {}  # that launches share
        self._passes: dict[Hashable, Backward] = {}
        self._forecasts: dict[tuple[Request, ...], Forecast] = {}
        self._programs: dict[Function, Program] = {}
        self._forward, self._module = compiled.program, compiled.module_name
        self._one_by_one: set[Function] = set()

    @classmethod
    def of(cls, compiled: Compiled) -> Derivatives:
        if cls not in compiled.derived:
            with build_lock:
                compiled.derived[cls] = cls(compiled)
        return compiled.derived[cls]

    def ordered(self, dim: tuple[int, ...], packed: bytes) -> Ordered | None:
        if not self._forward.depends_on_order(arguments.pack_dim(*dim) + packed):
            return None
        return Ordered(len(dim), dim[-1] == self.options["block_dim"])

    def backward(self, request: Request) -> Backward:
        """The IR only, which is enough to tell what the pass reads."""
        return self._passes.get(request) or self._passes.setdefault(request, self.derived(differentiate, request))

    def derived(self, make: Callable[..., Backward], request: Request, *more: Hashable) -> Backward:
        """What `differentiate`, or one of forward mode's kin of it, makes of the kernel."""
        if (key := (make, request, *more)) not in self._passes:
            with build_lock:
                made = make(self.kernel, request, self.options["block_dim"], self.device.target, *more)
                if request.ordered:
                    self._one_by_one.update(each.kernel.function for each in (made, made.recorder) if each)
                self._passes[key] = made
        return self._passes[key]

    def forecast(self, *requests: Request) -> Forecast:
        return self._forecasts.get(requests) or self._forecasts.setdefault(requests, Forecast(self, requests))

    def program(self, kernel: Kernel) -> Program:
        """Of a backward pass or a recorder."""
        if kernel.function not in self._programs:
            options = {**self.options, **ONE_BY_ONE} if kernel.function in self._one_by_one else self.options
            with build_lock:
                self._programs[kernel.function] = self.device.build(kernel, options, self._module)
        return self._programs[kernel.function]


class Forecast:
    """The backward pass that a launch is expected to get: that of the first request which can be met."""

    def __init__(self, derivatives: Derivatives, requests: tuple[Request, ...]) -> None:
        self._derivatives, self._requests = derivatives, requests
        # For `Version.uses`, which most often holds just one of these.
        self.uses = {name: ((self, name),) for name in (*derivatives.arrays, INDIRECT)}

    @functools.cached_property
    def backward(self) -> Backward | None:
        """An error can wait until the gradient is asked for, which may be never."""
        for request in dict.fromkeys(self._requests):
            try:
                return self._derivatives.backward(request)
            except Exception:  # Lowering a declared gradient may raise any of several classes.
                continue
        return None

    def needs(self, name: str) -> bool:
        """Whether it reads that array as the launch left it."""
        return self.backward is not None and name in self.backward.reads_after
