"""Kernels and the pool compile for other systems, and run as they would on lesser processors."""

import ctypes
import importlib
import os
import re
import sys
from pathlib import Path

import numpy as np
import pytest

import treadle as wp
from treadle._core.cpu import binary, jit
from treadle._core.cpu.emit import support
from treadle._core.cpu.pool import native
from treadle._core.cpu.pool.source import llvm_text
from treadle._core.cpu.target import Target, host_target

from processes import run_python

# Each with what its object files have at some offset.
PLATFORMS = {
    "linux-arm": (Target("aarch64-unknown-linux-gnu", "generic", "+neon"), 16, b"\x01\x00\xb7\x00"),
    "macos-arm": (Target("arm64-apple-macosx13.0.0", "apple-m1", "+neon"), 0, b"\xcf\xfa\xed\xfe\x0c\x00\x00\x01"),
    "macos-x86": (Target("x86_64-apple-macosx13.0.0", "nehalem", "+sse4.2"), 0, b"\xcf\xfa\xed\xfe\x07\x00\x00\x01"),
    "windows": (Target("x86_64-pc-windows-msvc", "haswell", "+avx2,+fma,+f16c"), 16, b"\x01\x00\x3e\x00"),
}
ARM = PLATFORMS["linux-arm"][0]


@pytest.fixture(params=PLATFORMS)
def platform(request, monkeypatch):
    """Its target, with the code model and the format that the JIT has there, and a check of an object file."""
    target, offset, magic = PLATFORMS[request.param]
    monkeypatch.setattr(jit, "_USE_JITLINK", not target.is_windows)
    monkeypatch.setattr(jit, "_idle_machines", {})
    if target.is_windows and os.name != "nt":  # There, llvmlite asks for ELF by itself.
        target = target._replace(triple=target.triple + "-elf")
    return target, lambda code: code.startswith(magic, offset)


@pytest.mark.parametrize("group", ["core", "regular", "irregular"])
def test_the_benchmarks_kernels_compile(platform, group, monkeypatch):
    target, is_its_format = platform
    monkeypatch.syspath_prepend(Path(__file__).parents[3] / "benchmarks")
    kernels = wp.get_module(importlib.import_module(group).__name__).kernels.values()
    assert len(kernels) > 5
    for kernel in kernels:
        assert is_its_format(kernel.compiled(wp.get_device("cpu")).program.object_code(target))


@pytest.mark.parametrize("name", ["launch", "parallel", "printing", "replay", "stages", "transfers", "turns"])
def test_the_pool_compiles(platform, name):
    target, is_its_format = platform
    assert is_its_format(jit.compile_object(llvm_text(name, target), target, native.library_code(name).level))


def test_the_slow_paths_compile(platform):
    target, is_its_format = platform
    assert is_its_format(jit.compile_object(support.source(target), target, level=0))


def arm_code(kernel):
    program = kernel.compiled(wp.get_device("cpu")).program
    return jit.assembly(program.translate(program.shown_variant(), ARM).text, ARM)


def blocks_with(pattern, code):
    return [block for block in code.split("\n.LBB") if re.search(pattern, block)]


def test_arm_maths_is_vectorised_and_calls_no_library():
    @wp.kernel
    def waves(x: wp.array[float]):
        v = x[wp.tid()]
        x[wp.tid()] = wp.sin(v) + wp.exp(v) * wp.log(v) + wp.tanh(v) + wp.floor(v) + wp.round(v) + wp.pow(v, v)

    code = arm_code(waves)
    assert re.search(r"fmla\s+v\d+\.4s", code)
    assert [
        name for name in re.findall(r"\tbl\t(\S+)", code) if f"\n{name}:" not in code and "treadle" not in name
    ] == []


def test_arm_stores_vectors_of_three_with_one_instruction():
    @wp.kernel
    def spread(x: wp.array[float], out: wp.array[wp.vec3]):
        v = x[wp.tid()]
        out[wp.tid()] = wp.vec3(v, v * v, v + 1.0)

    assert "\tst3\t" in arm_code(spread)


def test_arm_loads_every_other_scalar_in_whole_registers():
    @wp.kernel
    def evens(x: wp.array[float], out: wp.array[float]):
        out[wp.tid()] = wp.sqrt(x[2 * wp.tid()])

    steady = blocks_with(r"fsqrt", arm_code(evens))[-1]
    assert re.search(r"\tld\w+\t(q|\{ v\d+\.4s)", steady) and not re.search(r"\tld1\t.*\}\[|\tldr\ts", steady)


def test_an_arm_matrix_product_keeps_sixteen_sums_in_registers():
    @wp.kernel
    def product(a: wp.array2d[float], b: wp.array2d[float], out: wp.array2d[float]):
        wp.tile_store(out, wp.tile_matmul(wp.tile_load(a, (32, 32)), wp.tile_load(b, (32, 32))))

    (inner,) = blocks_with("fmla", arm_code(product))
    assert len(set(re.findall(r"fmla\t(v\d+)", inner))) == 16 and "[sp" not in inner


@pytest.mark.skipif(sys.platform == "win32", reason="needs JITLink")
@pytest.mark.parametrize("name", ["macos-arm", "macos-x86"])
def test_code_for_macos_links(name):
    """The linker goes by the file's format, so only running it needs a Mac."""

    @wp.kernel
    def waves(x: wp.array[float]):
        x[wp.tid()] = wp.sin(x[wp.tid()])

    prefix = "_" * (sys.platform != "darwin")
    code = waves.compiled(wp.get_device("cpu")).program.object_code(PLATFORMS[name][0])
    somewhere = ctypes.cast(ctypes.pythonapi.Py_IncRef, ctypes.c_void_p).value
    imports = {f"{prefix}treadle_{routine}": somewhere for routine in ("access", "poll", "report")}
    assert jit.load_object(code, imports).address(prefix + binary.ENTRY)


@pytest.mark.skipif(not host_target().triple.startswith("x86_64-unknown-linux"), reason="runs code for an Intel Mac")
def test_halves_convert_on_an_intel_mac_without_instructions_for_it():
    target = PLATFORMS["macos-x86"][0]
    text = """
        define void @square(ptr %at) {
          %x = load half, ptr %at
          %wide = fpext half %x to float
          %product = fmul float %wide, %wide
          %y = fptrunc float %product to half
          store half %y, ptr %at
          ret void
        }
    """
    routines = jit.load_object(jit.compile_object(jit._conversion_source(target), target))
    imports = {name: routines.address(name) for name in ("___extendhfsf2", "___truncsfhf2")}
    library, x = jit.load_object(jit.compile_object(text, target), imports), np.array([-1.5], np.float16)
    ctypes.CFUNCTYPE(None, ctypes.c_void_p)(library.address("_square"))(x.ctypes.data)
    assert x[0] == 2.25


def test_windows_on_arm_is_refused():
    with pytest.raises(RuntimeError, match="Python for x86-64"):
        jit.compile_object("", Target("aarch64-pc-windows-msvc", "generic", "+neon"))


@pytest.mark.parametrize(("cpu", "feature"), [("x86-64", "sse2"), ("haswell", "avx2")])
def test_lesser_processors_give_the_same_results(cpu, feature):
    if not host_target().has(feature):
        pytest.skip(f"needs {feature}")
    code = """
        import numpy as np
        import treadle as wp
        from generated.comparison import check_against_interpreter

        @wp.kernel
        def reverse(a: wp.array[wp.vec3ub], out: wp.array[wp.vec3ub]):
            i = wp.tid()
            if i < 50 or i % 3 == 0:
                out[i] = a[a.shape[0] - 1 - i]

        pixels, out, i = np.arange(249, dtype=np.uint8).reshape(-1, 3), np.zeros((83, 3), np.uint8), np.arange(83)
        wp.launch(reverse, 83, [pixels, out], device="cpu")
        np.testing.assert_array_equal(out, pixels[::-1] * ((i < 50) | (i % 3 == 0))[:, None])
        for seed in range(8):
            wp.config.optimization_level = seed % 4
            check_against_interpreter(seed, widths=(True,))
    """
    run_python(code, TREADLE_CPU=cpu)
