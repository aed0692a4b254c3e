"""Kernels so long that they are compiled in pieces."""

import numpy as np
import pytest

import treadle as wp
from treadle._core.cpu.emit import outlining

from generated.comparison import check_accesses, check_against_interpreter, every_width
from processes import run_python


def long_kernel(lines):
    header = [
        "import treadle as wp",
        "@wp.kernel",
        "def long(x: wp.array[float], out: wp.array[float]):",
        "    i = wp.tid()",
        "    a = x[i]",
    ]
    return wp.exec_source("\n".join([*header, *(f"    {line}" for line in lines), "    out[i] = a"]))["long"]


def test_hundreds_of_early_returns_and_maths_calls():
    lines = [line for k in range(300) for line in (f"if i == {3 * k}: return", f"a = wp.sin(a) + x[i + {k % 3}]")]
    x, out = np.random.default_rng(0).uniform(0, 1, 42).astype(np.float32), np.zeros(40, np.float32)
    wp.launch(long_kernel(lines), 40, [x, out], device="cpu")
    expected = x[:40].astype(float)
    for k in range(300):
        expected = np.sin(expected) + x[k % 3 :][:40]
    np.testing.assert_allclose(out, expected * (np.arange(40) % 3 > 0), rtol=1e-5)


def test_an_index_that_one_piece_works_out_and_another_uses():
    sums = [f"a += x[i + {k}]" for k in range(100)]
    lines = [*sums, "i += int(x[1])", *sums, "for k in range(int(x[2])):", *(f"    {line}" for line in sums[:50])]
    x, out = np.arange(140, dtype="f"), np.zeros(41, "f")
    wp.launch(long_kernel(lines), 40, [x, out], device="cpu")
    i, shifts = np.arange(40), np.arange(100)
    np.testing.assert_array_equal(out[1:], 101 * i + 200 * (i + 1) + 2 * shifts.sum() + 2 * shifts[:50].sum())


@pytest.fixture
def tiny_pieces(monkeypatch):
    monkeypatch.setattr(wp.config, "cache_kernels", False)
    for name, size in (("_LARGEST_WHOLE", 0), ("_PIECE", 30), ("_SMALLEST_PIECE", 3)):
        monkeypatch.setattr(outlining, name, size)


@pytest.mark.usefixtures("tiny_pieces")
@pytest.mark.parametrize("seed", range(200, 230))
def test_generated_kernels_cut_into_tiny_pieces(seed):
    check_against_interpreter(seed, widths=(seed % 3 > 0,), faults=seed % 2 == 0)


@pytest.mark.usefixtures("tiny_pieces")
@pytest.mark.parametrize("seed", range(200, 212))
def test_generated_accesses_cut_into_tiny_pieces(seed):
    check_accesses(seed, widths=(every_width()[seed % 3],), faults=seed % 4 == 0)


def test_masks_pass_between_functions_without_optimisation():
    """In a process of its own, since LLVM ends the process if it fails at this."""
    run_python("""
        import numpy as np
        import treadle as wp

        wp.config.optimization_level = 0

        @wp.func(inline=False)
        def signs(x: float):
            return x > 0.0, x * 2.0, x < -1.0

        @wp.kernel
        def classify(x: wp.array[float], out: wp.array[float]):
            i = wp.tid()
            is_positive, doubled, is_low = signs(x[i])
            if is_positive:
                out[i] = doubled
            if is_low:
                out[i] = -1.0

        x, out = np.linspace(-3, 3, 100, dtype=np.float32), np.zeros(100, np.float32)
        wp.launch(classify, 100, [x, out], device="cpu")
        np.testing.assert_array_equal(out, np.select([x > 0, x < -1], [2 * x, -1]))

        from generated.comparison import check_against_interpreter
        from treadle._core.cpu.emit import outlining

        wp.config.cache_kernels = False
        outlining._LARGEST_WHOLE, outlining._PIECE, outlining._SMALLEST_PIECE = 10, 45, 2
        check_against_interpreter(7030, widths=(True,), faults=True)
    """)


def test_a_tree_of_calls_takes_time_for_each_function_and_not_for_each_path():
    depth, source = 40, "@wp.func(inline=False)\ndef f0(n: int):\n    return n\n"
    for k in range(1, depth):
        source += f"@wp.func(inline=False)\ndef f{k}(n: int):\n    if n % 2 == 0:\n        return f{k - 1}(n // 2)\n"
        source += f"    return f{k - 1}(n + 3) + 1\n"
    source += f"@wp.kernel\ndef tree(out: wp.array[int]):\n    out[wp.tid()] = f{depth - 1}(wp.tid())\n"
    out = np.zeros(40, np.int32)
    wp.launch(wp.exec_source(source, {"wp": wp})["tree"], 40, [out], device="cpu")
    n, odd_steps = np.arange(40), 0
    for _ in range(1, depth):
        n, odd_steps = np.where(n % 2, n + 3, n // 2), odd_steps + n % 2
    np.testing.assert_array_equal(out, n + odd_steps)
