"""LLVM text to object code, and object code to callable memory."""

import contextlib
import ctypes
import functools
import os
import weakref
from collections.abc import Collection, Iterable, Iterator, Mapping
from typing import Any

import numpy as np

from treadle._core.cpu import compile_queue
from treadle._core.cpu.llvm import binding, lock, unlocked
from treadle._core.cpu.target import Target, host_target

# A linker keeps about 10 kB for every library that it ever held, so each serves only this many and goes with the last.
_LIBRARIES_PER_LINKER = 64

# JITLink puts a library in one piece of memory, which the small code model needs. It is not ready for Windows.
_USE_JITLINK = os.name != "nt"

# LLVM calls these for the 16-bit float conversions that the processor lacks. A C library may not have them.
_CONVERSION_SYMBOLS = (b"__extendhfsf2", b"__truncsfhf2", b"__truncdfhf2", b"__truncsfbf2", b"__truncdfbf2")


def compile_object(llvm_text: str, target: Target, level: int = 2) -> bytes:
    """Compile at `level` 0 (no optimisation) to 3. Text that LLVM rejects raises RuntimeError."""
    with _optimised(llvm_text, target, level) as (module, machine):
        return _emit(module, machine, is_object=True)


def assembly(llvm_text: str, target: Target, level: int = 2) -> str:
    """The code that `compile_object` makes, as text."""
    with _optimised(llvm_text, target, level) as (module, machine):
        return _emit(module, machine, is_object=False).decode()


def standalone_assembly(
    llvm_texts: Iterable[str], entries: Collection[str], target: Target, level: int, suffix: str
) -> str:
    """Several modules as one text that needs only the C library, and shows nothing but `entries` to the linker.

    Its other symbols end in `suffix`, so that texts for several processors can share a file.
    """
    llvm = binding()
    with _own_context() as context, llvm.parse_assembly(_conversion_source(target), context) as module:
        for text in llvm_texts:
            module.link_in(llvm.parse_assembly(text, context))
        for function in module.functions:
            if not function.is_declaration and function.linkage == llvm.Linkage.external:
                # Calls to the conversions appear only in code generation, so they must not look unused.
                is_conversion = function.name.encode() in _CONVERSION_SYMBOLS
                function.linkage = (
                    "weak_any" if is_conversion else "external" if function.name in entries else "internal"
                )
                function.visibility = "hidden" if is_conversion or function.name in entries else "default"
        for value in (*module.functions, *module.global_variables):
            if not value.is_declaration and value.linkage == llvm.Linkage.internal:
                value.name += suffix
        text = assembly(str(module), target, level)
    for symbol in map(bytes.decode, _CONVERSION_SYMBOLS):
        text = text.replace(symbol, symbol + suffix)
    return text


class Library:
    """Loaded code. Its addresses are valid for as long as this object lives."""

    def __init__(self, linker: Any, handle: Any) -> None:
        self._linker = linker
        self._name = handle.name
        # Each look-up gives another handle, and closing any of them unloads the whole library.
        self._handles = [handle]
        self._addresses: dict[str, int] = {}
        # The collector calls the finalisers of a cycle before its `__del__` methods, which may still launch. It does
        # not know NumPy's arrays, so this one goes only when the library has really gone.
        self._life = np.empty(0)
        # Not at exit: daemon threads and the pool's helpers may still be inside the code.
        weakref.finalize(self._life, _unload, self._handles, linker).atexit = False

    def address(self, symbol: str) -> int:
        """Where `symbol` is. Raises RuntimeError if it, or something that it uses, is not defined."""
        with lock():
            if symbol not in self._addresses:
                handle = self._linker.lookup(self._name, symbol)
                self._handles.append(handle)
                self._addresses[symbol] = handle[symbol]
            return self._addresses[symbol]


def load_object(code: bytes, imports: Mapping[str, int] | None = None) -> Library:
    """Load the result of `compile_object`. Its external symbols come from `imports`, then from the process."""
    images = [code, _conversion_routines()] if any(symbol in code for symbol in _CONVERSION_SYMBOLS) else [code]
    with lock():
        builder = binding().JITLibraryBuilder().add_current_process()
        for image in images:
            builder.add_object_img(image)
        for symbol, address in (imports or {}).items():
            builder.import_symbol(symbol, address)
        linker, name = next(_library_places)
        return Library(linker, builder.link(linker, name))


class _LibraryPlaces:
    """An endless supply of linkers, each with a library name that is new to it."""

    def __init__(self) -> None:
        self._linker: Any = None
        self._count = 0

    def __next__(self) -> tuple[Any, str]:
        if self._count % _LIBRARIES_PER_LINKER == 0:
            self._linker = binding().create_lljit_compiler(use_jit_link=_USE_JITLINK)
        self._count += 1
        return self._linker, f"treadle{self._count}"


_library_places = _LibraryPlaces()


def _unload(handles: list[Any], linker: Any) -> None:
    """Takes `linker` only so that it outlives its handles."""
    with lock():
        for handle in handles:
            handle.close()


@contextlib.contextmanager
def _own_context() -> Iterator[Any]:
    """A context never frees its types and constants, and serves one thread at a time, so each module gets its own."""
    llvm = binding()
    with compile_queue.in_llvm(), llvm.create_context() as context:
        yield context


@contextlib.contextmanager
def _optimised(llvm_text: str, target: Target, level: int) -> Iterator[tuple[Any, Any]]:
    with (
        _own_context() as context,
        _machine(target, level) as (machine, data_layout),
        _parse(llvm_text, context) as module,
    ):
        module.triple = target.triple
        module.data_layout = data_layout
        module.verify()
        _run_passes(module, machine, level)
        yield module, machine


def _parse(llvm_text: str, context: Any) -> Any:
    llvm = binding()
    with llvm.ffi.OutputString() as error:
        pointer = unlocked("ParseAssembly")(context, llvm_text.encode(), error)
        if error:
            raise RuntimeError(f"LLVM IR parsing error\n{error}")
    return llvm.ModuleRef(pointer, context)


def _run_passes(module: Any, machine: Any, level: int) -> None:
    """Tidy up after the emitter, which has vectorised already. Code generation does its own CSE and loop hoisting."""
    llvm = binding()
    with (
        llvm.create_pipeline_tuning_options(level) as options,
        llvm.create_pass_builder(machine, options) as builder,
        llvm.create_new_module_pass_manager() as passes,
    ):
        passes.add_always_inliner_pass()
        passes.add_global_dead_code_eliminate_pass()
        if level > 0:
            passes.add_sroa_pass()
            passes.add_instruction_combine_pass()
            passes.add_simplify_cfg_pass()
        unlocked("RunNewModulePassManager")(passes, module, builder)


def _emit(module: Any, machine: Any, is_object: bool) -> bytes:
    ffi = binding().ffi
    with ffi.OutputString() as error:
        buffer = unlocked("TargetMachineEmitToMemory")(machine, module, int(is_object), error)
        if not buffer:
            raise RuntimeError(str(error))
    try:
        return ctypes.string_at(ffi.lib.LLVMPY_GetBufferStart(buffer), ffi.lib.LLVMPY_GetBufferSize(buffer))
    finally:
        ffi.lib.LLVMPY_DisposeMemoryBuffer(buffer)


_idle_machines: dict[tuple[Target, int], list[tuple[Any, str]]] = {}


@contextlib.contextmanager
def _machine(target: Target, level: int) -> Iterator[tuple[Any, str]]:
    """LLVM's code generator for `target`, for this thread alone, and its data layout."""
    idle = _idle_machines.setdefault((target, level), [])
    with lock():
        taken = idle.pop() if idle else _new_machine(target, level)
    try:
        yield taken
    finally:
        idle.append(taken)


def _new_machine(target: Target, level: int) -> tuple[Any, str]:
    if target.is_windows and target.is_arm:  # LLVM would abort on the ELF objects that llvmlite asks for there.
        raise RuntimeError("Treadle cannot compile for Windows on Arm; use a Python for x86-64, which Windows emulates")
    model = {"reloc": "pic", "codemodel": "small"} if _USE_JITLINK else {"jit": True}
    if target.triple != host_target().triple:
        binding().initialize_all_targets()
        binding().initialize_all_asmprinters()
    family = binding().Target.from_triple(target.triple)
    machine = family.create_target_machine(target.cpu, target.features, opt=level, **model)
    return machine, str(machine.target_data)


@functools.cache
def _conversion_routines() -> bytes:
    return compile_object(_conversion_source(host_target()), host_target())


def _conversion_source(target: Target) -> str:
    with open(os.path.join(os.path.dirname(__file__), "jit_conversions.ll"), encoding="utf-8") as file:
        text = file.read()
    # On Intel Macs, LLVM passes a half to these routines in an integer register.
    return text.replace("half ", "i16 ").replace(" half", " i16") if target.triple.startswith("x86_64-apple") else text
