"""Kernels and the pool compile for other systems, and run as they would on lesser processors."""

import importlib
import re
from pathlib import Path

import pytest

import treadle as wp
from treadle._core.cpu import jit
from treadle._core.cpu.pool.source import llvm_text
from treadle._core.cpu.target import Target, host_target

from processes import run_python

# Each with what its object files have at some offset.
PLATFORMS = {
    "linux-arm": (Target("aarch64-unknown-linux-gnu", "generic", "+neon"), 16, b"\x01\x00\xb7\x00"),
    "macos-arm": (Target("arm64-apple-macosx13.0.0", "apple-m1", "+neon"), 0, b"\xcf\xfa\xed\xfe\x0c\x00\x00\x01"),
    "macos-x86": (Target("x86_64-apple-macosx13.0.0", "nehalem", "+sse4.2"), 0, b"\xcf\xfa\xed\xfe\x07\x00\x00\x01"),
    "windows": (Target("x86_64-pc-windows-msvc", "haswell", "+avx2,+fma,+f16c"), 0, b"\x64\x86"),
}
on_each_platform = pytest.mark.parametrize(("target", "offset", "magic"), PLATFORMS.values(), ids=list(PLATFORMS))


@on_each_platform
@pytest.mark.parametrize("group", ["core", "regular", "irregular"])
def test_the_benchmarks_kernels_compile(target, offset, magic, group, monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[3] / "benchmarks")
    kernels = wp.get_module(importlib.import_module(group).__name__).kernels.values()
    assert len(kernels) > 5
    for kernel in kernels:
        assert kernel.compiled(wp.get_device("cpu")).program.object_code(target).startswith(magic, offset)


@on_each_platform
@pytest.mark.parametrize("name", ["launch", "parallel", "printing", "replay", "stages", "transfers", "turns"])
def test_the_pool_compiles(target, offset, magic, name):
    assert jit.compile_object(llvm_text(name, target), target).startswith(magic, offset)


def test_arm_code_is_vectorised():
    @wp.kernel
    def waves(x: wp.array[float]):
        x[wp.tid()] = wp.sin(x[wp.tid()])

    target, program = PLATFORMS["linux-arm"][0], waves.compiled(wp.get_device("cpu")).program
    text = program.translate(program._plan().variant, target).text
    assert re.search(r"fmla\s+v\d+\.4s", jit.assembly(text, target))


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
