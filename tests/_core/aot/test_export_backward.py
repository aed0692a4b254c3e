"""Exported backward passes give the gradients of a tape."""

import numpy as np
import pytest

import treadle as wp

from _core.aot.exporting import load, needs_cc, tvm_ffi

pytestmark = needs_cc


@wp.kernel
def layer(x: wp.array[wp.vec2], w: wp.array[float], y: wp.array[float]):
    i = wp.tid()
    y[i] = wp.tanh(w[0] * x[i][0] + w[1] * x[i][1])


@wp.kernel
def iterate(rate: wp.array[float], x: wp.array[float], steps: int):
    i = wp.tid()
    for _ in range(steps + i % 3):
        x[i] = wp.sin(x[i] * rate[i])


@wp.kernel
def square(x: wp.array[float]):
    x[wp.tid()] = x[wp.tid()] * x[wp.tid()]


@wp.kernel
def chain(x: wp.array[float], n: int):
    i = wp.tid()
    if i >= n:
        x[i] = wp.sin(x[i - n]) * x[i]


@wp.kernel
def row_norms(table: wp.array2d[float], out: wp.array[float]):
    row = wp.tile_load(table[wp.tid()], 4)
    wp.tile_store(out, wp.tile_sum(wp.tile_map(wp.mul, row, row)), offset=wp.tid())


@wp.kernel
def gather(chosen: wp.indexedarray[float], out: wp.array[float]):
    out[wp.tid()] = chosen[wp.tid()] ** 2.0


@wp.kernel
def count(out: wp.array[int]):
    out[wp.tid()] = 1


@pytest.fixture(scope="module")
def on_cpu(tmp_path_factory):
    kernels = [layer, iterate, square, chain, row_norms, gather, count]
    exported = wp.export(kernels, tmp_path_factory.mktemp("backward"), target="cpu", backward=True)
    return exported, load(exported)


def uniform(seed, *shape):
    return np.random.default_rng(seed).uniform(0.5, 1.5, shape).astype(np.float32)


def assert_as_taped(library, kernel, args, overwritten=(), device="cpu"):
    """The last array is the output."""
    dtypes = [getattr(t, "dtype", None) for t in kernel.parameters.values()]
    taped = [wp.array(x, t, device="cpu", requires_grad=True) if t else x for x, t in zip(args, dtypes, strict=True)]
    arrays = [x for x in taped if isinstance(x, wp.array)]
    with wp.Tape() as tape:
        wp.launch(kernel, len(arrays[-1]), taped, device="cpu")
    seed = uniform(9, len(arrays[-1]))
    tape.backward(grads={arrays[-1]: wp.array(seed, device="cpu")})

    def tensors(values):
        return [tvm_ffi.from_dlpack(wp.array(x, device=device)) if isinstance(x, np.ndarray) else x for x in values]

    adjoints = [*(np.ones_like(x.numpy()) for x in arrays[:-1]), seed]
    adjoints = [wp.array(x, device=device) for x in adjoints]
    given = tensors(args)
    library[kernel.key](*given)
    library[f"{kernel.key}_backward"](
        *given, *map(tvm_ffi.from_dlpack, adjoints), *tensors(args[k] for k in overwritten)
    )
    for adjoint, array in zip(adjoints[:-1], arrays, strict=False):
        np.testing.assert_allclose(adjoint.numpy(), 1 + array.grad.numpy(), rtol=1e-4, atol=1e-5)
    np.testing.assert_allclose(
        adjoints[-1].numpy(), arrays[-1].grad.numpy() if overwritten else seed, rtol=1e-4, atol=1e-6
    )


def test_inputs_are_added_to_and_a_seed_stays(on_cpu):
    assert_as_taped(on_cpu[1], layer, [uniform(0, 5000, 2), uniform(1, 2), np.zeros(5000, np.float32)])


def test_an_array_that_is_overwritten(on_cpu):
    assert_as_taped(on_cpu[1], square, [uniform(0, 50)], overwritten=[0])
    with pytest.raises(TypeError, match=r"'before_x'.*values of 'x' that the kernel overwrites"):
        on_cpu[1]["square_backward"](uniform(0, 5), uniform(1, 5), None)


def test_the_journal_grows(on_cpu):
    for steps in (2, 9, 0):
        assert_as_taped(on_cpu[1], iterate, [uniform(0, 70), uniform(1, 70), steps], overwritten=[1])


@pytest.mark.parametrize("n", [1, 7, 40])
def test_threads_that_depend_on_each_other_are_reversed(on_cpu, n):
    assert_as_taped(on_cpu[1], chain, [uniform(0, 60), n], overwritten=[0])


def test_tiles(on_cpu):
    table, gradient, seed = uniform(0, 6, 4), np.zeros((6, 4), np.float32), uniform(1, 6)
    on_cpu[1]["row_norms_backward"](table, np.zeros(6, np.float32), gradient, seed)
    np.testing.assert_allclose(gradient, 2 * table * seed[:, None], rtol=1e-6)


def test_indexed_arrays(on_cpu):
    x, gradient, seed = np.array([1, 2, 3], np.float32), np.zeros(3, np.float32), np.ones(3, np.float32)
    on_cpu[1]["gather_backward"](x, np.array([2, 0, 2], np.int32), np.zeros(3, np.float32), gradient, seed)
    np.testing.assert_allclose(gradient, [2, 0, 12], rtol=1e-6)


def test_gradients_with_other_strides_or_none(on_cpu):
    x, w, y = uniform(0, 9, 2), uniform(1, 2), np.zeros(9, np.float32)
    wide, ones = np.zeros((18, 2), np.float32), np.lib.stride_tricks.as_strided(np.ones(1, np.float32), (9,), (0,))
    on_cpu[1]["layer_backward"](x, w, y, wide[::-2], None, ones)
    np.testing.assert_allclose(wide[::-2], np.outer(1 - np.tanh(x @ w) ** 2, w), rtol=1e-4)
    assert not wide[::2].any() and ones[0] == 1


def test_bad_calls(on_cpu):
    x, w, y = uniform(0, 4, 2), uniform(1, 2), np.zeros(4, np.float32)
    with pytest.raises(ValueError, match=r"'adj_y'.*shape has 3 on axis 0, and that of 'y' has 4"):
        on_cpu[1]["layer_backward"](x, w, y, None, None, y[:3])
    with pytest.raises(ValueError, match="'y' is written and shares memory with 'w'"):
        on_cpu[1]["layer_backward"](x, y, y, None, None, None)


def test_the_header_says_what_becomes_of_each_gradient(on_cpu):
    header = on_cpu[0].header.read_text()
    for words in ("arg_w, added to", "arg_y, left as it is", "arg_x, updated in place", "what arg_x held before"):
        assert words in header
    assert "count_backward" not in header


def test_one_export_trains_on_both_devices(device, tmp_path):
    backward = {"iterate": True, "layer": ["w"]}
    exported = wp.export([iterate, layer], tmp_path, ["cpu", "cuda_host"], device.arch, backward=backward)
    library = load(exported)
    x, w, y = uniform(0, 9, 2), uniform(1, 2), np.zeros(9, np.float32)
    for where in ("cpu", device):
        assert_as_taped(library, iterate, [uniform(0, 70), uniform(1, 70), 3], overwritten=[1], device=where)
        wide, seed = wp.zeros(4, device=where), wp.ones(18, device=where)
        arrays = [*(wp.array(each, device=where) for each in (x, w, y)), wide[::2], seed[::2]]
        library["layer_backward"](*map(tvm_ffi.from_dlpack, arrays))
        np.testing.assert_allclose(wide.numpy()[::2], (1 - np.tanh(x @ w) ** 2) @ x, rtol=1e-4)
    with pytest.raises(ValueError, match="its device is the CPU, and an earlier argument's is cuda:0"):
        library["layer"](tvm_ffi.from_dlpack(wp.array(x)), w, y)


def test_what_has_no_exported_gradient(tmp_path):
    @wp.struct
    class Holder:
        values: wp.array[float]

    @wp.kernel
    def in_place(holders: wp.array[Holder], out: wp.array[float]):
        values = holders[0].values
        values[0] = wp.sin(values[0] * out[wp.tid()])

    @wp.kernel(enable_backward=False)
    def forbidden(x: wp.array[float]):
        x[0] = 1.0

    with pytest.raises(RuntimeError, match="an array of structs"):
        wp.export(in_place, tmp_path, target="cpu", backward=True)
    with pytest.raises(ValueError, match="enable_backward=False"):
        wp.export(forbidden, tmp_path, target="cpu", backward={"forbidden": True})
    assert not list(tmp_path.iterdir())
