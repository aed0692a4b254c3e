"""What each option does on the CPU. Those that only CUDA reads are tested with its back end."""

import re

import numpy as np
import pytest

import treadle as wp
from treadle._core.cpu.target import host_target

from processes import run_python

pytestmark = pytest.mark.usefixtures("on_the_cpu")


def declared(function, **options):
    return wp.kernel(function, module="unique", module_options=options)


def multiply_add(x: wp.array[float], y: wp.array[float]):
    i = wp.tid()
    y[i] = x[i] * x[i] + y[i]


def test_without_fuse_fp_every_operation_rounds():
    x = np.random.default_rng(0).uniform(1, 2, 100).astype(np.float32)
    y = -(x * x)
    wp.launch(declared(multiply_add, fuse_fp=False), 100, [x, y])
    assert not y.any()
    fused = re.compile(r"contract|fmuladd|\.fma\.")
    can_fuse = host_target().architecture != "x86_64" or host_target().has("fma")
    assert bool(fused.search(wp.inspect(declared(multiply_add), "llvm"))) == can_fuse
    assert not fused.search(wp.inspect(declared(multiply_add, fuse_fp=False), "llvm"))


def test_the_options_of_cuda_leave_cpu_code_alone():
    options = {"fast_math": True, "lineinfo": True, "mode": "debug", "cuda_output": "ptx", "block_dim": 64}
    assert wp.inspect(declared(multiply_add, **options), "llvm") == wp.inspect(declared(multiply_add), "llvm")


def test_optimization_level():
    kernels = [declared(multiply_add, optimization_level=level) for level in range(4)]
    for kernel in kernels:
        y = wp.ones(3)
        wp.launch(kernel, 3, [wp.full(3, 2.0), y])
        assert y.list() == [5] * 3
    assert len(wp.inspect(kernels[0], "asm")) > len(wp.inspect(kernels[3], "asm"))


@pytest.mark.parametrize(("limit", "is_unrolled"), [(4, False), (5, True)])
def test_max_unroll(limit, is_unrolled):
    def power(x: wp.array[float]):
        for _ in range(5):
            x[0] = x[0] * 2.0

    kernel, x = declared(power, max_unroll=limit), wp.ones(1)
    wp.launch(kernel, 1, [x])
    assert x.list() == [32] and ("loop" not in wp.inspect(kernel, "ir")) is is_unrolled


def test_check_bounds():
    x, y = wp.ones(8), wp.zeros(8)
    wp.launch(declared(multiply_add, check_bounds=False), 8, [x[:4], y])  # What lies beyond the view is ours too.
    assert y.list() == [1] * 8
    with pytest.raises(IndexError):
        wp.launch(declared(multiply_add), 8, [x[:4], y])


def test_cpu_vectorize():
    assert " x float>" in wp.inspect(declared(multiply_add), "llvm")
    assert " x float>" not in wp.inspect(declared(multiply_add, cpu_vectorize=False), "llvm")


def test_one_thread_without_vectors_runs_in_order():
    def count_up(x: wp.array[int]):
        i = wp.tid()
        x[i + 1] = x[i] + 1

    x = wp.zeros(1_000_001, int)
    wp.launch(declared(count_up, cpu_threads=1, cpu_vectorize=False), x.size - 1, [x])
    np.testing.assert_array_equal(x.numpy(), np.arange(x.size))


def test_deterministic_sums_have_the_same_bits_on_any_number_of_cores():
    def histogram(x: wp.array[float], bins: wp.array[float]):
        i = wp.tid()
        bins[0] += x[i]
        bins[1 + i * i % 7] += x[i]

    x, results = wp.array(np.random.default_rng(1).normal(size=40_000), float), set()
    for cores in (1, 2, 5, 2):
        bins = wp.zeros(8)
        wp.launch(
            declared(histogram, deterministic=wp.DeterministicMode.RUN_TO_RUN, cpu_threads=cores), x.size, [x, bins]
        )
        results.add(bins.numpy().tobytes())
    assert len(results) == 1 and bins.list()[0] == pytest.approx(x.numpy().sum(dtype=float), abs=0.1)


def test_verify_fp(monkeypatch, capsys):
    kernel, x = declared(multiply_add), wp.array([1.0, 1e30], float)
    wp.launch(kernel, 2, [x, wp.zeros(2)])
    assert not capsys.readouterr().out
    monkeypatch.setattr(wp.config, "verify_fp", True)
    wp.launch(kernel, 2, [x, wp.zeros(2)])
    assert re.fullmatch(r"FloatingPointError: .* gives inf .*\n.*test_effects.py.*\n.*\n.*\n", capsys.readouterr().out)


@pytest.mark.parametrize("inline", [None, True, False])
def test_the_name_and_inline_of_a_function(inline):
    @wp.func(name="chosen_name", inline=inline, module="helpers of effects")
    def cube(x: float):
        return x * x * x

    @wp.kernel(name="chosen_kernel")
    def apply(x: wp.array[float], y: wp.array[float]):
        y[wp.tid()] = cube(x[wp.tid()])

    x, y = wp.array(range(20), float, requires_grad=True), wp.zeros(20, requires_grad=True)
    with wp.Tape() as tape:
        wp.launch(apply, 20, [x, y])
    tape.backward(grads={y: wp.ones(20)})
    assert (y.list(), x.grad.list()) == ([n**3 for n in range(20)], [3 * n * n for n in range(20)])
    assert wp.get_module("helpers of effects").functions["chosen_name"] is cube
    assert "chosen_kernel" in wp.inspect(apply, "ir")
    assert bool(re.search(r"define .*chosen_name.*noinline", wp.inspect(apply, "llvm"))) is (inline is False)


def test_without_enable_backward_a_tape_refuses_the_gradient():
    def square(x: wp.array[float], y: wp.array[float]):
        y[0] = x[0] * x[0]

    def gradient(kernel):
        x, y = wp.full(1, 3.0, requires_grad=True), wp.zeros(1, requires_grad=True)
        with wp.Tape() as tape:
            wp.launch(kernel, 1, [x, y])
        tape.backward(y)
        return x.grad.list()[0]

    off = {"module": "unique", "module_options": {"enable_backward": False}}
    with pytest.raises(RuntimeError, match="enable_backward"):
        gradient(wp.kernel(square, **off))
    assert gradient(wp.kernel(square, enable_backward=True, **off)) == 6


def test_the_block_dim_of_a_module_is_the_default_of_its_launches(monkeypatch):
    def width(out: wp.array[int]):
        out[0] = wp.block_dim()

    monkeypatch.setattr(wp.config, "enable_cpu_blocks", True)
    kernel, out = declared(width, block_dim=32), wp.zeros(2, int)
    wp.launch(kernel, 1, [out])
    wp.launch(kernel, 1, [out[1:]], block_dim=4)
    assert out.list() == [32, 4]


def test_the_attributes_of_cuda_kernels_are_ignored():
    for options in (
        {"launch_bounds": (256, 1)},
        {"cuda_max_registers": 64},
        {"enable_cuda_smem_spilling": True, "launch_bounds": 256},
        {"cluster_dim": 16, "grid_stride": False},
    ):
        y = wp.zeros(5)
        wp.launch(wp.kernel(multiply_add, **options), 5, [wp.ones(5), y], block_dim=512)
        assert y.list() == [1] * 5


def test_legacy_scalar_return_types(monkeypatch):
    assert type(wp.vec2d(1, 2)[0]) is wp.float64
    monkeypatch.setattr(wp.config, "legacy_scalar_return_types", True)
    assert type(wp.vec2d(1, 2)[0]) is float


def test_the_cache_folder_can_be_set_before_init(tmp_path):
    code = """
        import sys
        import treadle as wp

        wp.config.kernel_cache_dir = sys.argv[1]
        wp.init()
        wp.config.log_level = wp.LOG_DEBUG
        print((wp.ones(2, device="cpu") * 3.0).list())
    """
    built, result = run_python(code, tmp_path / "tmp" / "cache1").splitlines()
    assert built.startswith("Built kernel") and result == "[3.0, 3.0]"
    assert list((tmp_path / "tmp" / "cache1").rglob("*.treadle"))
