"""`@wp.func_native` and `ModuleBuildOptions`, on the CPU."""

import shutil
from typing import Any

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import treadle as wp

pytestmark = [
    pytest.mark.skipif(not any(map(shutil.which, ("c++", "g++", "clang++"))), reason="no C++ compiler"),
    pytest.mark.usefixtures("on_the_cpu"),
]
Long = wp.types.vector(20, wp.int16)


@wp.struct
class Weighted:
    weight: float
    values: wp.array[float]


def result_of(snippet, **module_options):
    @wp.func_native(snippet)
    def native() -> int: ...

    @wp.kernel(module="unique", module_options=module_options)
    def store(out: wp.array[int]):
        out[0] = native()

    out = wp.zeros(1, dtype=int)
    wp.launch(store, 1, [out])
    return out.list()[0]


def test_values_of_every_kind_go_in_and_out():
    @wp.func_native("""
        flag = !flag;
        long_one[19] += 5;
        wp::index(grid, 1, i) = w.weight * w.values[i] + float(half) + grid.shape[1];
        return wp::mul(m, v) * 2.0;
    """)
    def mix(
        i: int,
        half: wp.float16,
        m: wp.mat22d,
        v: wp.vec2d,
        w: Weighted,
        grid: wp.array2d[float],
        flag: wp.ref[bool],
        long_one: wp.ref[Long],
    ) -> wp.vec2d: ...

    @wp.kernel
    def run(
        w: Weighted, grid: wp.array2d[float], flags: wp.array[bool], longs: wp.array[Long], out: wp.array[wp.vec2d]
    ):
        i = wp.tid()
        m = wp.mat22d(1.0, 2.0, 3.0, 4.0)
        out[i] = mix(i, wp.float16(0.5), m, wp.vec2d(wp.float64(i), 1.0), w, grid, flags[i], longs[i])

    n = np.arange(37)
    grid, flags, longs = wp.zeros((37, 2)).transpose(), wp.array(n % 3 == 0), wp.ones(37, Long)
    out = wp.zeros(37, wp.vec2d)
    wp.launch(run, 37, [Weighted(3.0, wp.array(n, float)), grid, flags, longs, out])
    assert_array_equal(out.numpy(), np.stack([2 * n + 4, 6 * n + 8], axis=1))
    assert_array_equal(grid.numpy(), [0 * n, 3 * n + 37.5])
    assert_array_equal(flags.numpy(), n % 3 != 0)
    assert_array_equal(longs.numpy(), [[1] * 19 + [6]] * 37)


def test_only_the_threads_that_call_a_snippet_run_it():
    @wp.func_native("wp::atomic_add(total.data, value);")
    def add(total: wp.array[Any], value: Any): ...

    @wp.kernel
    def add_odd(total: wp.array[wp.int64]):
        i = wp.tid()
        if i % 2 == 1:
            add(total, wp.int64(i))

    total = wp.zeros(1, wp.int64)
    wp.launch(add_odd, 200_000, [total])
    assert total.list() == [100_000**2]


def test_a_kernel_sees_what_a_snippet_wrote():
    @wp.func_native("a[i] *= 3;")
    def triple(a: wp.array[int], i: int): ...

    @wp.kernel
    def run(a: wp.array[int]):
        i = wp.tid()
        a[i] = i
        triple(a, i)
        a[i] = a[i] + 1

    a = wp.zeros(50, int)
    wp.launch(run, 50, [a])
    assert a.list() == list(range(1, 150, 3))


def test_adjoint_snippets():
    @wp.func_native(
        "return k * w.weight * w.values[i] + other[i];",
        """
        adj_k += w.weight * w.values[i] * adj_ret;
        adj_w.values[i] += k * w.weight * adj_ret;
        adj_other[i] += adj_ret;
        """,
    )
    def term(k: float, w: Weighted, other: wp.array[float], i: int) -> float: ...

    @wp.func_native("x *= y;", "adj_y += x * adj_x; adj_x *= y;")
    def scale(x: wp.ref[float], y: float): ...

    @wp.kernel
    def run(k: wp.array[float], w: Weighted, constant: wp.array[float], out: wp.array[float]):
        i = wp.tid()
        value = term(k[i], w, constant, i)
        scale(value, k[i])
        out[i] = value

    n = np.arange(21.0)
    k, values, out = (wp.array(data, float, requires_grad=True) for data in (n, n + 1, 0 * n))
    with wp.Tape() as tape:
        wp.launch(run, 21, [k, Weighted(2.0, values), wp.ones(21), out])
    tape.backward(grads={out: wp.ones(21)})
    assert_allclose(out.numpy(), 2 * n * n * (n + 1) + n)
    assert_allclose(k.grad.numpy(), 4 * n * (n + 1) + 1)
    assert_allclose(values.grad.numpy(), 2 * n * n)


def test_a_replay_snippet_repeats_no_side_effect():
    @wp.func_native("return slots[i] = wp::atomic_add(counter.data, 1);", replay_snippet="return slots[i];")
    def take_slot(counter: wp.array[int], slots: wp.array[int], i: int) -> int: ...

    @wp.kernel
    def run(counter: wp.array[int], slots: wp.array[int], x: wp.array[float], y: wp.array[float]):
        slot = take_slot(counter, slots, wp.tid())
        y[slot] = x[slot] * x[slot]

    counter, x, y = wp.zeros(1, int), wp.array(range(9), float, requires_grad=True), wp.zeros(9, requires_grad=True)
    with wp.Tape() as tape:
        wp.launch(run, 9, [counter, wp.zeros(9, int), x, y])
    tape.backward(grads={y: wp.ones(9)})
    assert counter.list() == [9] and x.grad.list() == list(range(0, 18, 2))


def test_a_gradient_through_a_snippet_needs_an_adjoint():
    @wp.func_native("return 2 * x;")
    def twice(x: float) -> float: ...

    @wp.kernel
    def run(x: wp.array[float], y: wp.array[float]):
        y[0] = twice(x[0])

    x, y = wp.ones(1, requires_grad=True), wp.zeros(1, requires_grad=True)
    with wp.Tape() as tape:
        wp.launch(run, 1, [x, y])
    with pytest.raises(wp.WarpCodegenError, match="adj_snippet"):
        tape.backward(y)


def test_a_changed_snippet_is_another_kernel():
    assert [result_of(f"return {n};") for n in (1, 2, 1)] == [1, 2, 1]


def test_build_options_and_flags_reach_the_compiler(tmp_path):
    header = tmp_path / "a folder" / "answer.h"
    header.parent.mkdir()
    options = wp.ModuleBuildOptions(
        extra_cpu_include_dirs=[header.parent],
        extra_cpu_preamble='#include "answer.h"',
        extra_cuda_preamble="#error not for the CPU",
    )
    for tens in (4, 5):
        header.write_text(f"inline int tens() {{ return {tens}; }}")
        found = result_of("return 10 * tens() + ONES;", extra_build_options=options, cpu_compiler_flags="-DONES=2")
        assert found == 10 * tens + 2


def test_bad_snippets_say_what_is_wrong(monkeypatch):
    with pytest.raises(wp.WarpCodegenError, match=r"snippet of native:2:.*nowhere"):
        result_of("int x = 1;\nreturn nowhere;")
    with pytest.raises(TypeError, match="a snippet is a string"):
        wp.func_native(result_of)
    with pytest.raises(ValueError, match="absolute path of a folder"):
        result_of("return 0;", extra_build_options=wp.ModuleBuildOptions(extra_cpu_include_dirs=["include"]))
    monkeypatch.setenv("CXX", "no-such-compiler")
    with pytest.raises(wp.WarpCodegenError, match="needs a C\\+\\+ compiler"):
        result_of("return 77;")


@wp.func_native("*(float*)total += amount; return *(float*)total;")
def deposit(amount: float, total: wp.uint64) -> float: ...


def test_a_snippet_changes_variables_through_their_addresses():
    @wp.kernel
    def run(out: wp.array[wp.vec3]):
        i = wp.tid()
        count, v = float(0.0), wp.vec3(1.0)
        for _ in range(i):
            deposit(1.0, wp.address_of(count))
        v.z = deposit(count, total=wp.address_of(v.y)) + 1.0
        out[i] = v

    n, out = np.arange(21), wp.zeros(21, wp.vec3)
    wp.launch(run, 21, [out])
    assert_array_equal(out.numpy(), np.stack([0 * n + 1, n + 1, n + 2], axis=1))


def test_the_address_of_a_variable_cannot_be_kept_or_computed_with():
    @wp.kernel
    def keep(x: float):
        address = wp.address_of(x)
        deposit(1.0, address)

    @wp.kernel
    def offset(x: float):
        deposit(1.0, wp.address_of(x) + wp.uint64(4))

    for kernel in (keep, offset):
        with pytest.raises(wp.WarpCodegenError, match="address of a variable"):
            wp.launch(kernel, 1, [0.0])
