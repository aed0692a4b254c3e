"""The handlers for CUDA, on the driver double. JAX only traces and lowers; xla_caller.c stands in for XLA."""

import ctypes
import re
import subprocess
from pathlib import Path

import numpy as np
import pytest

import treadle as wp
from treadle._core.interop import xla_ffi

from _core.cuda.their_graphs import TheirGraph, their_stream
from _core.interop import kernels

jax = pytest.importorskip("jax")

X = np.linspace(0.5, 1.5, 48, dtype=np.float32).reshape(2, 3, 8)


class Xla:
    def __init__(self, folder):
        source, built = Path(__file__).with_name("xla_caller.c"), folder / "xla_caller.so"
        subprocess.run(["gcc", "-shared", "-fPIC", f"-I{jax.ffi.include_dir()}", source, "-o", built], check=True)
        self.library = ctypes.CDLL(str(built))
        self.library.execute.restype = ctypes.c_char_p

    def traits(self, target):
        return self.library.traits_of(ctypes.c_void_p(xla_ffi.entry_points()[target]))

    def execute(self, equation, stream, *arrays):
        """`arrays` are the operands and then the results."""
        avals, rows = (
            [each.aval for each in (*equation.invars, *equation.outvars)],
            np.zeros((len(arrays), 8), np.int64),
        )
        for row, aval, held in zip(rows, avals, arrays, strict=True):
            assert held.size == aval.size
            row[: 3 + aval.ndim] = held.ptr, aval.dtype == np.float32, aval.ndim, *aval.shape
        handles = map(ctypes.c_void_p, (xla_ffi.entry_points()["treadle_cuda"], stream.cuda_stream))
        text, counts = equation.params["operation"].encode()[0].encode(), (len(equation.invars), len(equation.outvars))
        if error := self.library.execute(*handles, stream.device.ordinal, text, rows.ctypes, *counts):
            raise RuntimeError(error.decode())


@pytest.fixture(scope="module")
def xla(_built_double, tmp_path_factory):
    return Xla(tmp_path_factory.mktemp("xla"))


def both_passes(function, *inputs):
    def traced(*inputs):
        value, pullback = jax.vjp(function, *inputs)
        return pullback(value)

    return jax.jit(traced).trace(*inputs)


def equations(traced):
    return [each for each in traced.jaxpr.eqns if each.primitive.name == "treadle"]


def targets(traced):
    return re.findall(r"custom_call @(\w+)", traced.lower(lowering_platforms=("cuda",)).as_text())


@pytest.mark.parametrize("is_captured", [False, True])
def test_a_batch_with_a_traced_number_runs_on_their_stream_without_a_wait(double, xla, is_captured):
    op = wp.jax_kernel(kernels.tile_energies, block_dim=32)
    forward, backward = equations(both_passes(jax.vmap(op, (0, None)), X, np.float32(0)))
    theirs = their_stream(wp.get_device())
    x, scale, out, token = wp.array(X), wp.zeros(1), wp.zeros((2, 3)), wp.zeros(2, dtype=int)
    gradients = wp.zeros_like(x), wp.zeros(1)

    def run():
        xla.execute(forward, theirs, x, scale, out, token)
        xla.execute(backward, theirs, x, scale, token, out, *gradients)

    if is_captured:
        with TheirGraph(theirs) as graph:
            run()
    for value in (2.0, 3.0):
        scale.fill_(value)
        with double.recording() as calls:
            graph.replay() if is_captured else run()
        if not is_captured:
            assert not [call for call in calls if re.search("Synchronize|DtoH", call["call"])]
            assert [call["stream"] for call in calls if call["call"] == "cuLaunchKernelEx"] == [theirs.cuda_stream] * 2
        wp.synchronize()
        energies = (X * X).sum(-1)
        np.testing.assert_allclose(out.numpy(), value * energies, rtol=1e-5)
        np.testing.assert_allclose(gradients[0].numpy(), 2 * value**2 * energies[..., None] * X, rtol=1e-5)
        np.testing.assert_allclose(gradients[1].numpy(), value * (energies**2).sum(), rtol=1e-5)


def test_a_gradient_on_another_gpu_takes_the_globals_of_its_forward_call(double, xla):
    scale = 0.0

    @wp.kernel
    def multiply(x: wp.array[float], y: wp.array[float]):
        y[wp.tid()] = x[wp.tid()] * scale

    traced = both_passes(wp.jax_kernel(multiply), X[0, 0])
    assert targets(traced) == ["treadle_cuda"] * 2
    (forward, backward), theirs = equations(traced), their_stream(wp.get_device("cuda:1"))
    x, y = wp.ones(8, device="cuda:1"), wp.zeros(8, device="cuda:1")
    tokens = {value: wp.zeros(1, dtype=int, device="cuda:1") for value in (2.0, 3.0)}
    for scale, token in tokens.items():
        xla.execute(forward, theirs, x, y, token)
    for expected, token in tokens.items():
        xla.execute(backward, theirs, x, token, x, y)
        wp.synchronize()
        assert y.list() == [expected] * 8


@pytest.mark.parametrize("mode", ["NONE", "WARP", "WARP_STAGED"])
def test_a_python_function_and_its_gradient(double, xla, mode):
    op = wp.jax_callable(kernels.iterate, graph_mode=wp.JaxCallableGraphMode[mode])
    (plain,) = equations(jax.jit(lambda x: op(x, x, 1)).trace(X[0, 0]))
    forward, backward = equations(both_passes(lambda x: op(x, X[0, 0], 1), X[0, 0]))
    theirs, token = their_stream(wp.get_device()), wp.zeros(1, dtype=int)
    x, y, out, gradient = wp.zeros(8), wp.ones(8), wp.zeros(8), wp.zeros(8)
    for value in (1.0, 2.0):
        x.fill_(value)
        xla.execute(plain, theirs, x, y, out)
        wp.synchronize()
        np.testing.assert_allclose(out.numpy(), 3 * np.sin(value), rtol=1e-5)
    assert op.graph_cache_size == (mode != "NONE")
    with double.recording() as calls:
        xla.execute(forward, theirs, x, y, out, token)
        xla.execute(backward, theirs, x, y, token, y, gradient)
    assert not [call for call in calls if re.search("Synchronize|DtoH", call["call"])]
    wp.synchronize()
    np.testing.assert_allclose(gradient.numpy(), 3 * np.cos(2.0), rtol=1e-5)


def test_the_gradient_of_a_temporary_that_is_filled_in_parts(double, xla):
    op, x = wp.jax_kernel(kernels.interleave), X[0, 0]
    forward, backward = equations(both_passes(op, x))
    theirs, token, out, gradient = their_stream(wp.get_device()), wp.zeros(1, dtype=int), wp.zeros(8), wp.zeros(8)
    xla.execute(forward, theirs, given := wp.array(x), out, token)
    xla.execute(backward, theirs, given, token, out, gradient)
    wp.synchronize()
    np.testing.assert_allclose(gradient.numpy(), jax.grad(lambda x: (op(x)[0] ** 2).sum() / 2)(x), rtol=1e-4)


def test_a_tangent_and_a_product_with_the_hessian(double, xla):
    op = wp.jax_kernel(kernels.multiply_in_place, in_out_argnames=["values"])

    def gradient(x):
        return jax.vjp(lambda x: op(X[0, 0], x)[0], x)[1](X[0, 1])

    traced = jax.jit(lambda x: jax.jvp(gradient, (x,), (x,))).trace(X[0, 2])
    by_modes = {tuple(x.mode for x in each.params["operation"].derivatives): each for each in equations(traced)}
    assert targets(traced)[-1] == "treadle_cuda"
    theirs, token = their_stream(wp.get_device()), wp.zeros(1, dtype=int)
    factors, seed, x, v, out = (wp.array(each) for each in (*X[0], *X[1, :2]))
    xla.execute(by_modes[()], theirs, factors, x, out, token)
    for modes, given, expected in [(("jvp",), [v], X[0, 2]), (("vjp", "jvp"), [seed, v], X[0, 1])]:
        xla.execute(by_modes[modes], theirs, factors, x, token, *given, out)
        wp.synchronize()
        np.testing.assert_allclose(out.numpy(), 2 * X[0, 0] * X[1, 0] * expected, rtol=1e-5)


def test_what_a_command_buffer_may_hold(xla):
    assert [xla.traits(target) for target in xla_ffi.TARGETS] == [0, 0, 1]
    x, plain, replayable = X[0, 0], "treadle_cuda", "treadle_cuda_replayable"
    assert targets(both_passes(wp.jax_kernel(kernels.wave), x, x, x[0])) == [replayable] * 2
    assert targets(both_passes(wp.jax_kernel(kernels.exponentials, 2), x)) == [replayable, plain]
    op = wp.jax_callable(kernels.iterate)
    assert targets(both_passes(lambda x: op(x, x, 1), x)) == [replayable, plain]
    assert targets(jax.jit(op).trace(x, x, 1)) == [plain]


@pytest.mark.parametrize(("theirs", "declared"), [(1, 1), (99, 3), (None, 3)])
def test_a_handler_is_for_no_later_version_than_xla(monkeypatch, tmp_path, theirs, declared):
    (folder := tmp_path / "xla/ffi/api").mkdir(parents=True)
    if theirs:
        (folder / "c_api.h").write_text(f"#define XLA_FFI_API_MAJOR 0\n#define XLA_FFI_API_MINOR {theirs}\n")
    monkeypatch.setattr(jax.ffi, "include_dir", lambda: tmp_path)
    assert xla_ffi._version.__wrapped__() == (0, declared)


def test_an_exception_becomes_an_error_of_xla(double, xla):
    (call,) = equations(jax.jit(wp.jax_kernel(kernels.spoil_input)).trace(X[0, 0]))
    with pytest.raises(RuntimeError, match=r"'x'.*read-only"):
        xla.execute(call, their_stream(wp.get_device()), wp.zeros(8), wp.zeros(8))
