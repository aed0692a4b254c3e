"""`wp.launch`, and launches kept for later."""

from __future__ import annotations

import ctypes
import functools
import operator
from collections.abc import Callable, Mapping, Sequence
from types import MappingProxyType
from typing import Any, Self

from treadle._core.errors import USER_ERRORS, ArgumentTypeError, ArgumentValueError
from treadle._core.runtime import observers
from treadle._core.runtime.arrays import handles, pending, references
from treadle._core.runtime.arrays.dense import array
from treadle._core.runtime.devices import graph_nodes, lookup, recordings
from treadle._core.runtime.devices.device import Device, LaunchSettings
from treadle._core.runtime.devices.lookup import DeviceLike, get_device
from treadle._core.runtime.launch import arguments
from treadle._core.runtime.launch.compiled import Compiled, Shortcut
from treadle._core.runtime.launch.kernels import Kernel, require_kernel
from treadle._core.settings import log, scopes
from treadle._core.settings.option import suggestion
from treadle._core.settings.scopes import global_values
from treadle._core.types.annotations import describe_value, is_generic
from treadle._core.types.scalars import FLOAT_TYPES, ScalarValue, int32, uint64
from treadle._core.types.structs import StructInstance, owned_copy, zero_value

MAX_BLOCK_DIM = 1024
_PLAIN = LaunchSettings()
_SEQUENCES = (list, tuple)
_SHARED = frozenset((array, float, int))  # the commonest arguments that need no copy


class Launch:
    """A launch that can be changed and run many times. `wp.launch(..., record_cmd=True)` makes one.

    It has its own copies of vectors and matrices. Structs are shared, so it sees later changes to their fields.
    """

    packed: bytes | None = None  # its arguments, if it was made for one run and has packed them
    _build: Compiled | None = None
    _handles: Mapping[str, Any] = MappingProxyType({})  # It keeps alive the meshes and such whose ids are arguments.

    def __init__(
        self,
        kernel: Kernel,
        device: DeviceLike = None,
        *,
        max_blocks: int = 0,
        block_dim: int | None = None,
        adjoint: bool = False,
        config: Any = None,
    ) -> None:
        require_kernel(kernel)
        kernel.require_concrete()
        if not kernel.can_be_launched:
            raise ArgumentValueError(f"kernel '{kernel.key}' has an external entry_point_abi, so it cannot be launched")
        self.kernel = kernel
        self.device = get_device(device)
        if config is None:  # Later changes of the settings leave the width alone, since `dim` may depend on it.
            self.block_dim = self.device.block_width(_check_block_dim(block_dim), kernel.option("block_dim"))
        else:
            self.block_dim = _check_config(config, _check_block_dim(block_dim), max_blocks)
        if not hasattr(max_blocks, "__index__"):
            raise ArgumentTypeError(f"max_blocks must be an integer, got {max_blocks!r}")
        self.settings = LaunchSettings(None, max(operator.index(max_blocks), 0), config)
        self.adjoint = adjoint
        self.record_tape = True
        self.dim: tuple[int, ...] = (0,)
        self.input_count = len(kernel.parameters)  # The arguments after these were given as outputs.
        self.adj_args: list[Any] = []
        self.given: Sequence[Any] = ()  # The arguments as `wp.launch` got them.
        self.saved: Any = None  # What a tape keeps for the backward pass.
        self._args: list[Any] | None = None
        self._shortcut: Shortcut | None = None

    @property
    def args(self) -> list[Any]:
        """The arguments, converted to their parameters' types, with numbers plain. They are zero until they are set."""
        if self._args is None:
            self._args = [zero_value(t) for t in self.kernel.parameters.values()]
        return self._args

    @property
    def compiled(self) -> Compiled:
        return self._build or self.kernel.compiled_at_width(self.device, self.block_dim, self.settings.config)

    def copy(self) -> Self:
        """An equal launch that later changes to this one, or to its structs, do not reach."""
        duplicate = object.__new__(type(self))
        duplicate.__dict__ = self.__dict__.copy()
        duplicate._args = copied_arguments(self.args)
        duplicate.adj_args, duplicate._shortcut, duplicate.packed = list(self.adj_args), None, None
        return duplicate

    def pin(self, build: Compiled | None = None) -> None:
        """Stay with the values that the kernel and its declared gradients read from Python: now, or in `build`."""
        self._build = build or self.compiled
        self._build.read_for_gradients()

    @classmethod
    def reversing(cls, saved: Any) -> Launch:
        """The backward pass of a launch that a tape has kept."""
        made, build = object.__new__(cls), saved.build
        made.kernel, made.device, made.dim, made.settings = (
            saved.kernel,
            saved.device,
            saved.traffic.dim,
            saved.settings,
        )
        made.adjoint, made.record_tape, made.adj_args, made.saved = True, False, [], saved
        made._build, made._args, made._shortcut, made.given = build, saved.args, None, ()
        made.block_dim, made.input_count = build.options["block_dim"], len(saved.args)
        return made

    def set_dim(self, dim: int | Sequence[int]) -> None:
        """Set the number of threads in each dimension."""
        self.dim = arguments.check_dim(dim)

    def set_params(self, values: Sequence[Any]) -> None:
        """Set the arguments, starting with the first."""
        for index, value in enumerate(values):
            self.set_param_at_index(index, value)

    def set_param_by_name(self, name: str, value: Any, adjoint: bool = False) -> None:
        """Set one argument, or its adjoint."""
        names = list(self.kernel.parameters)
        if name not in names:
            raise ArgumentValueError(f"kernel '{self.kernel.key}' has no parameter '{name}'" + suggestion(name, names))
        self.set_param_at_index(names.index(name), value, adjoint)

    def set_param_at_index(self, index: int, value: Any, adjoint: bool = False) -> None:
        """Set one argument, or its adjoint."""
        parameters = list(self.kernel.parameters.items())
        if not 0 <= index < len(parameters):
            raise IndexError(f"kernel '{self.kernel.key}' has {len(parameters)} parameters, so none at index {index}")
        value = value.value if isinstance(value, ctypes._SimpleCData) else value
        if adjoint:
            self.adj_args += [None] * (len(parameters) - len(self.adj_args))
            self.adj_args[index] = value
        else:
            self.args[index], self.given = self._converted(*parameters[index], value), ()

    # Warp has these to skip conversions. Here they are as quick as the others.
    set_params_from_ctypes = set_params
    set_param_by_name_from_ctype = set_param_by_name
    set_param_at_index_from_ctype = set_param_at_index

    def _converted(self, name: str, t: Any, value: Any) -> Any:
        if _needs_no_conversion(t, value, self.device):
            return value
        value = arguments.convert_parameter(self.kernel.key, name, t, value, self.device)
        if isinstance(value, ScalarValue):
            if t is uint64:
                self._handles = {**self._handles, name: handles.find(value.value)}
            return value.value
        return value if isinstance(value, StructInstance) else owned_copy(value)

    def _bind(self, args: Sequence[Any]) -> None:
        kernel = self.kernel
        self.given = args = arguments.complete(kernel.key, kernel.parameters, kernel.definition.defaults, args)
        self._args = [
            self._converted(name, t, value) for (name, t), value in zip(kernel.parameters.items(), args, strict=True)
        ]

    def launch(self, stream: Any = None) -> None:
        """Run it."""
        if stream is not None:
            on_stream = self.copy()
            on_stream.settings = self.settings._replace(stream=stream)
            on_stream.launch()
        elif observers.active or self._shortcut is None or not self._shortcut(self.dim, self.args):
            self._launch_fully()

    def _launch_fully(self) -> None:
        """Also sets `_shortcut`, if there is nothing more to this launch than running the program."""
        if global_values["print_launches"]:
            log.info(repr(self))
        if 0 in self.dim:
            return
        compiled = self.compiled
        self._run_watched(compiled, b"" if self.adjoint else compiled.pack(self.dim, self.args))
        is_watched = global_values["print_launches"] or global_values["verify_cuda"]
        is_plain = not (self.adjoint or is_watched or compiled.pointer_holders) and self.settings == _PLAIN
        self._shortcut = compiled.shortcut if is_plain else None

    def _run_watched(self, compiled: Compiled, block: bytes) -> None:
        watching = observers.active[:]
        has_run = False
        for observer in watching:
            has_run |= bool(observer.before_launch(self))
        if not has_run:
            self._run(compiled, block)
        if global_values["verify_cuda"] and not self.device.is_capturing:
            self.device.synchronize()
        for observer in watching:
            observer.after_launch(self)

    def _run(self, compiled: Compiled, block: bytes) -> None:
        if self.adjoint:
            _backward_launcher()(self)
            return
        call = compiled.program, block, self.settings, recordings.active and self._frozen(compiled)
        if recordings.active and not self.device.is_capturing:
            read = graph_nodes.launch_node(self.device, *call).spans(written=False)
            pending.refuse_stale(read, f"kernel '{self.kernel.key}' on '{self.device}'")
        try:
            self.device.launch(*call)
        finally:
            if compiled.pointer_holders:
                named = map(arguments.arrays_by_path, self.args, self.kernel.parameters)
                holders = [held for each in named for path, held in each if path in compiled.pointer_holders]
                references.note_launch(holders, self.args)

    def _frozen(self, compiled: Compiled) -> Self:
        """For a graph: a copy that stays with this build of the kernel, and runs on the current stream."""
        frozen = self.copy()
        frozen._build, frozen.settings = compiled, self.settings._replace(stream=None)
        return frozen

    def __repr__(self) -> str:
        args = ", ".join(f"{name}={value!r}" for name, value in zip(self.kernel.parameters, self.args, strict=True))
        return f"kernel: {self.kernel.key}({args}) dim: {self.dim} device: {self.device}" + " adjoint" * self.adjoint


def copied_arguments(args: list[Any]) -> list[Any]:
    """Later changes to structs and vectors do not reach them."""
    if _SHARED.issuperset(map(type, args)):
        return args[:]
    return [value if type(value) in _SHARED else owned_copy(value) for value in args]


class _Pattern:
    """What the plain launches of a kernel have in common, for as long as no setting changes."""

    def __init__(self, first: Launch) -> None:
        self.compiled = first.compiled
        self.version, self.holds = self.compiled.version, self.compiled.holds
        self.fields = vars(first) | dict.fromkeys(("kernel", "given", "_args", "_shortcut"))  # It keeps none alive.
        self.fields.pop("_handles", None)

    def launch(self, kernel: Kernel, dim: Any, inputs: Any, outputs: Any, record_tape: bool) -> bool:
        """As a `Shortcut`, but it makes a `Launch` for the observers."""
        args = [*inputs, *outputs]
        packed = self.compiled.pack_quickly(args)
        if packed is None or self.version != scopes.version or dim is None or not self.holds():
            return False
        shape, program = (dim,) if type(dim) is int and dim > 0 else arguments.check_dim(dim), self.compiled.program
        if not (header := arguments.pack_dim(*shape)):
            return True
        block, watching = header + packed, observers.active[:]
        if len(watching) == 1 and watching[0].overlooks(program, block) and not recordings.active:
            program.launch(block)
            return True
        command = object.__new__(Launch)
        command.__dict__ = self.fields.copy()
        command.kernel, command.dim, command.record_tape = kernel, shape, record_tape
        command.input_count, command._build = len(inputs), self.compiled
        if _SHARED.issuperset(map(type, args)):
            command.given = command._args = args
            command.packed = packed
        else:
            command._bind(args)
        command._run_watched(self.compiled, block)
        return True


@functools.cache
def _backward_launcher() -> Callable[[Launch], None]:
    from treadle._core.runtime.launch.adjoint.backward import (
        launch_backward,  # Most programs never need the gradient pass.
    )

    return launch_backward


def _needs_no_conversion(t: Any, value: Any, device: Device) -> bool:
    """Whether this is one of the commonest kinds of argument, as the parameter wants it."""
    kind = type(value)
    if kind is array:
        return bool(value.array_type is t and value.device is device)
    return (kind is float and t in FLOAT_TYPES) or (kind is int and t is int32 and -(2**31) <= value < 2**31)


def _check_block_dim(block_dim: Any) -> int | None:
    if block_dim is None:
        return None
    if not hasattr(block_dim, "__index__"):
        raise ArgumentTypeError(f"block_dim must be an integer, got {block_dim!r}")
    if block_dim > MAX_BLOCK_DIM:
        raise ArgumentValueError(f"block_dim must be at most {MAX_BLOCK_DIM}, got {block_dim}")
    return operator.index(block_dim) if block_dim > 0 else None


def _check_config(config: Any, block_dim: int | None, max_blocks: int) -> int:
    """The `block_dim` that a launch configuration stands for."""
    from treadle._core.settings.launch import LaunchConfig  # Slow to import, and most programs have none.

    if not isinstance(config, LaunchConfig):
        raise ArgumentTypeError(f"config must be a wp.LaunchConfig, got {describe_value(config)}")
    if block_dim not in (None, config.block_threads):
        raise ArgumentValueError(f"block_dim={block_dim} conflicts with the block {config.block} of config")
    if max_blocks:
        raise ArgumentValueError("max_blocks cannot be combined with a config, which gives the grid")
    return config.block_threads


def _device_of(stream: Any, otherwise: DeviceLike) -> DeviceLike:
    """Another library's stream may have a device of its own kind, which says nothing here."""
    device = getattr(stream, "device", None)
    return device if isinstance(device, Device) else otherwise


def _joined(inputs: Any, outputs: Any) -> list[Any]:
    if type(inputs) in _SEQUENCES and type(outputs) in _SEQUENCES:
        return [*inputs, *outputs]
    for what, given in (("inputs", inputs), ("outputs", outputs)):
        if given is not None and (not hasattr(given, "__iter__") or hasattr(given, "shape")):
            raise ArgumentTypeError(f"{what} must be a list of arguments, got {describe_value(given)}")
    return [*(inputs or ()), *(outputs or ())]


def launch(
    kernel: Kernel,
    dim: int | Sequence[int] | None = None,
    inputs: Sequence[Any] = (),
    outputs: Sequence[Any] = (),
    adj_inputs: Sequence[Any] = (),
    adj_outputs: Sequence[Any] = (),
    device: DeviceLike = None,
    stream: Any = None,
    adjoint: bool = False,
    record_tape: bool = True,
    record_cmd: bool = False,
    max_blocks: int = 0,
    block_dim: int | None = None,
    config: Any = None,
) -> Any:
    """Run a kernel once for each index in `dim`, which has one to four dimensions.

    The arguments are `inputs` followed by `outputs`. `adjoint` runs the backward pass, with `adj_inputs` and
    `adj_outputs` as the gradients. `record_cmd` returns a `Launch` and runs nothing. `block_dim` is the number of
    threads that share tiles. On CUDA, `max_blocks` limits the grid and `stream` takes the work. A `LaunchConfig`
    as `config` gives the grid and the block; `dim` then defaults to all their threads.
    """
    is_plain = not (adjoint or record_cmd or max_blocks) and stream is None is config
    if is_plain and type(inputs) in _SEQUENCES and type(outputs) in _SEQUENCES:
        try:
            ways: dict[Any, Any] = kernel.patterns if observers.active else kernel.shortcuts
            way = ways[device or lookup.default.alias, block_dim]  # type: ignore[union-attr]
        except (AttributeError, KeyError, TypeError):
            pass
        else:
            if ways is kernel.shortcuts:
                if way(dim, [*inputs, *outputs] if outputs else inputs):
                    return None
            elif way.launch(kernel, dim, inputs, outputs, record_tape):
                return None

    device = _device_of(getattr(config, "stream", None) if stream is None else stream, device)
    settings = {"max_blocks": max_blocks, "block_dim": block_dim, "adjoint": adjoint, "config": config}
    adjoints = _joined(adj_inputs, adj_outputs)
    try:
        return _issue(kernel, dim, inputs, outputs, adjoints, device, stream, record_tape, record_cmd, settings)
    except USER_ERRORS as error:
        del kernel
        raise _without_frames(error)  # noqa: B904 (it is the same error)


def _without_frames(error: Exception) -> Exception:
    """The message says where the mistake is. Treadle's frames would bury it, and keep the kernel alive."""
    error.__context__ = error.__cause__
    return error.with_traceback(None)


def _issue(
    kernel: Kernel,
    dim: Any,
    inputs: Sequence[Any],
    outputs: Sequence[Any],
    adjoints: list[Any],
    device: DeviceLike,
    stream: Any,
    record_tape: bool,
    record_cmd: bool,
    settings: dict[str, Any],
) -> Launch | None:
    """A launch that has no shortcut, or has none yet."""
    require_kernel(kernel)
    args, config = _joined(inputs, outputs), settings["config"]
    concrete = kernel.add_overload(kernel.infer_argument_types(args)) if kernel.is_generic else kernel
    command = Launch(concrete, device, **settings)
    if dim is None and config is None:
        raise ArgumentTypeError(f"a launch of kernel '{kernel.key}' needs dim, its number of threads")
    command.set_dim(config.threads if dim is None else dim)
    command.record_tape = record_tape
    command.input_count = len(args) - len(outputs or ())
    command.adj_args = adjoints
    if 0 in command.dim and not (record_cmd or global_values["print_launches"]):
        return None
    if stream is None and command.device.is_cuda and getattr(config, "stream", None) is None:
        stream = arguments.join_torch_graph(args, command.device)
    if getattr(stream, "device", None) is command.device:
        with stream.device.using(stream):  # Other libraries' arrays are made ready for the current stream.
            command._bind(args)
    else:
        command._bind(args)
    if record_cmd:
        command.compiled  # noqa: B018 (a kernel that cannot be built fails here, not at the first replay)
        return command
    command.launch(stream)
    if command._shortcut is not None:
        key = command.device.alias, settings["block_dim"]
        _remember_ways(kernel, key, command, args, is_observed=bool(observers.active) and not adjoints)
    return None


def _remember_ways(kernel: Kernel, key: tuple[Any, Any], first: Launch, args: Sequence[Any], is_observed: bool) -> None:
    assert first._shortcut is not None
    if not kernel.is_generic:
        kernel.shortcuts[key] = first._shortcut
        if is_observed:
            kernel.patterns[key] = _Pattern(first)
    elif len(args) == len(kernel.parameters):
        chooser = kernel.patterns[key] = kernel.shortcuts.setdefault(key, _OverloadChooser(kernel))
        assert isinstance(chooser, _OverloadChooser)
        chooser.shortcuts[chooser.kinds(args)] = first._shortcut
        if is_observed:
            chooser.patterns[chooser.kinds(args)] = first.kernel, _Pattern(first)


class _OverloadChooser:
    """The shortcut and pattern of a generic kernel: finds an overload's by the types of the generic arguments."""

    def __init__(self, kernel: Kernel) -> None:
        self.count = len(kernel.parameters)
        self.positions = [position for position, t in enumerate(kernel.parameters.values()) if is_generic(t)]
        self.shortcuts: dict[tuple[Any, ...], Shortcut] = {}
        self.patterns: dict[tuple[Any, ...], tuple[Kernel, _Pattern]] = {}

    def kinds(self, args: Sequence[Any]) -> tuple[Any, ...]:
        return tuple([getattr(args[at], "array_type", None) or type(args[at]) for at in self.positions])

    def __call__(self, dim: Any, args: Sequence[Any]) -> bool:
        shortcut = self.shortcuts.get(self.kinds(args)) if len(args) == self.count else None
        return shortcut is not None and shortcut(dim, args)

    def launch(self, kernel: Kernel, dim: Any, inputs: Any, outputs: Any, record_tape: bool) -> bool:
        args = [*inputs, *outputs]
        found = self.patterns.get(self.kinds(args)) if len(args) == self.count else None
        return found is not None and found[1].launch(found[0], dim, inputs, outputs, record_tape)


def launch_tiled(
    kernel: Kernel, dim: int | Sequence[int], *args: Any, block_dim: int | None = None, **kwargs: Any
) -> Any:
    """Run one block of `block_dim` threads for each index in `dim`. The other arguments are those of `launch`."""
    require_kernel(kernel)
    blocks = arguments.check_dim(dim)
    if len(blocks) > 3:
        raise ArgumentValueError(f"dim has at most 3 dimensions in a tiled launch, got {blocks}")
    device = get_device(getattr(kwargs.get("stream"), "device", args[4] if len(args) > 4 else kwargs.get("device")))
    width = device.block_width(_check_block_dim(block_dim), kernel.option("block_dim"))
    kwargs["block_dim"] = width
    try:
        return launch(kernel, (*blocks, width), *args, **kwargs)
    except USER_ERRORS as error:
        del kernel
        raise _without_frames(error)  # noqa: B904 (it is the same error)
