"""A Python function that launches kernels, as a pure function. Its derivatives run it again, on a tape."""

from __future__ import annotations

import contextlib
import inspect
import threading
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any

from treadle._core.errors import ArgumentTypeError, ArgumentValueError
from treadle._core.interop.pure.buffers import Arguments, Buffer
from treadle._core.interop.pure.functions import Function
from treadle._core.interop.pure.graph_cache import GraphCache
from treadle._core.interop.pure.signatures import Shape, Signature, outer_shape
from treadle._core.interop.pure.taping import CompleteTape, LaunchChecksum
from treadle._core.interop.pure.tokens import Tokens
from treadle._core.runtime.devices.lookup import ScopedDevice, get_device
from treadle._core.types import layout
from treadle._core.types.annotations import resolve_annotations

# The default device belongs to the process, and so may a function's scratch arrays. XLA calls from many threads.
_one_at_a_time = threading.RLock()


class PythonFunction(Function):
    """`is_replayable`: the user allows the framework to capture it. `graphs` has Treadle capture it instead."""

    def __init__(
        self,
        func: Callable[..., None],
        num_outputs: int,
        in_out: Sequence[str],
        enable_backward: bool = True,
        is_replayable: bool = False,
        graphs: GraphCache | None = None,
        key: str | None = None,
    ) -> None:
        declared, types = inspect.signature(func).parameters, resolve_annotations(func)
        for name, parameter in declared.items():
            if name not in types or parameter.kind > parameter.POSITIONAL_OR_KEYWORD:
                raise ArgumentTypeError(
                    f"the parameter '{name}' of {func.__name__}() must be positional and have a type, as a kernel's do"
                )
        defaults = {name: each.default for name, each in declared.items() if each.default is not each.empty}
        parameters = {name: types[name] for name in declared}
        super().__init__(Signature(func.__name__, parameters, defaults, num_outputs, in_out), key)
        self._func, self._enable_backward, self._is_replayable, self.graphs = (
            func,
            enable_backward,
            is_replayable,
            graphs,
        )
        self._tokens = Tokens(func.__name__)

    def _default_dim(
        self, types: Mapping[str, Any], inputs: Mapping[str, Shape], outputs: Mapping[str, Shape]
    ) -> tuple[Shape, Shape]:
        return (), next(iter(inputs.values()), ())

    def outputs_to_save(self, types: Mapping[str, Any]) -> frozenset[str]:
        return frozenset()

    def require_gradient(self, paths: Sequence[str]) -> None:
        if not self._enable_backward:
            raise ArgumentValueError(f"the operator '{self.signature.name}' has enable_backward=False, so no gradient")
        for path in (path for path in paths if path not in self.signature.arrays):
            problem = "a Python function gets a plain number, which has no gradient; make it an array of one element"
            self.signature.refuse(path, TypeError(problem))

    def can_replay(self, types: Mapping[str, Any], operand_paths: Sequence[str], is_backward: bool) -> bool:
        """The host has to read a number that is an operand."""
        return self._is_replayable and not is_backward and self.signature.arrays.issuperset(operand_paths)

    def forward(self, arguments: Arguments) -> None:
        with _one_at_a_time, _as_default(arguments.device):
            for item in map(self._with_plain_numbers, arguments.parts(0)):
                if item.token is not None:
                    with LaunchChecksum() as launches:
                        self._call(item)
                    self._tokens.write(item.token, _key(item), launches.number)
                elif self.graphs is None or item.device.is_capturing:
                    self._call(item)
                else:
                    self.graphs.run(self._call, item, _key(item))

    def backward(self, arguments: Arguments) -> None:
        self.on_tapes(arguments, lambda tape, _: tape.backward())

    def on_tapes(self, arguments: Arguments, use: Callable[[CompleteTape, Arguments], None]) -> None:
        arguments.start_outputs()
        with _one_at_a_time, _as_default(arguments.device):
            for item in map(self._with_plain_numbers, arguments.parts(0)):
                assert item.token is not None
                with contextlib.closing(CompleteTape(item.buffers.values())) as tape:
                    with tape, LaunchChecksum() as launches:
                        self._call(item)
                    if self._tokens.read(item.token, _key(item)) not in (0, launches.number):
                        raise RuntimeError(
                            f"{self.signature.name}() runs again for its gradient, but its launches, their numbers or "
                            "the globals of their kernels differ from the first time. Pass what changes as an argument"
                        )
                    use(tape, item)

    def _with_plain_numbers(self, item: Arguments) -> Arguments:
        numbers = {path: buffer for path, buffer in item.inputs.items() if path not in self.signature.arrays}
        item.inputs = {path: buffer for path, buffer in item.inputs.items() if path not in numbers}
        item.constants = item.constants | {
            path: layout.unpack(item.types[path], buffer.on_host().tobytes()) for path, buffer in numbers.items()
        }
        return item

    def _call(self, item: Arguments) -> None:
        def as_array(path: str, buffer: Buffer) -> Any:
            t = item.types[path]
            return buffer.as_array(t.dtype, outer_shape(t, buffer.shape), read_only=path not in item.outputs)

        values = item.constants | {path: as_array(path, buffer) for path, buffer in item.buffers.items()}
        if self._func(*self.signature.assemble(self.signature.parameters, values)) is not None:
            raise ArgumentTypeError(f"{self.signature.name}() must write to its last parameters, and return nothing")


def _key(item: Arguments) -> Hashable:
    """The same for calls that differ only in their arrays' addresses and contents."""
    constants = [(path, layout.pack(item.types[path], value)) for path, value in item.constants.items()]
    return item.device, *constants, *((buffer.shape, buffer.scalar) for buffer in item.buffers.values())


def _as_default(device: Any) -> contextlib.AbstractContextManager[Any]:
    """Leaving a scope would undo what another thread has made the default since."""
    return contextlib.nullcontext() if get_device() is device else ScopedDevice(device)
