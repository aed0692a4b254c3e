"""What the operators of PyTorch and JAX have in common, checked against the framework's own arithmetic."""

import collections
import contextlib
import types

import numpy as np
import pytest

import treadle as wp
from treadle._core.runtime import observers

from _core.interop import kernels


@pytest.fixture(params=["torch", "jax"])
def fw(request):
    """A framework. Its `op` gives one result as it is, and several as a sequence."""
    module = pytest.importorskip(request.param)
    if request.param == "torch":
        names, func, make = module, module.func, wp.torch_op
        leaves, jit = module.utils._pytree.tree_leaves, lambda f: f
    else:
        names, func, leaves, jit = module.numpy, module, module.tree.leaves, module.jit

        def make(*args, **keywords):
            op = wp.jax_kernel(*args, **keywords)
            return lambda *inputs, **named: results[0] if len(results := op(*inputs, **named)) == 1 else results

    def random(*shape):
        return names.asarray(np.random.default_rng(sum(shape)).uniform(0.5, 1.5, shape).astype(np.float32))

    def close(got, expected, atol=1e-6):
        for a, b in zip(leaves(got), leaves(expected), strict=True):
            np.testing.assert_allclose(np.asarray(a), np.asarray(b), rtol=1e-4, atol=atol, strict=True)

    def agree(ours, theirs, *inputs):
        """In their values and in the gradients of all inputs."""

        def both_passes(f, *inputs):
            value, pullback = func.vjp(f, *inputs)
            return value, pullback(value)

        close(*jit(lambda *inputs: [both_passes(f, *inputs) for f in (ours, theirs)])(*inputs))

    return types.SimpleNamespace(op=make, np=names, func=func, random=random, close=close, agree=agree, jit=jit)


class _Launches(observers.Observer):
    def __init__(self):
        self.counts = collections.Counter()

    def before_launch(self, launch):
        if not launch.kernel.__module__.startswith("treadle."):
            self.counts["backward" if launch.adjoint else "forward"] += 1


@contextlib.contextmanager
def counted_launches():
    observers.active.append(launches := _Launches())
    try:
        yield launches.counts
    finally:
        observers.active.remove(launches)


def test_an_array_can_be_none(fw):
    shift, x = fw.op(kernels.shift), fw.random(4)
    fw.agree(lambda x: shift(x, None), lambda x: x * x, x)
    fw.agree(lambda x, bias: shift(bias=bias, x=x), lambda x, bias: x * x + bias * x, x, fw.random(5)[1:])


def test_arrays_without_axes(fw):
    wave, x, one = fw.op(kernels.wave), fw.random(4), fw.random(1)[0]
    fw.agree(wave, lambda x, y, scale: scale * fw.np.sin(x) * y, x, x, one)
    fw.agree(fw.op(kernels.double), lambda x: 2 * x, one)
    energy, chosen = fw.op(kernels.energy, launch_dims=2, output_dims=()), fw.np.asarray(np.int32([0, 2]))
    points = fw.random(3, 3)
    fw.agree(
        lambda p, a: energy(p, chosen, [a, 0.0, 1.0]),
        lambda p, a: ((p[::2] - fw.np.stack([a, 0 * a, 0 * a + 1])) ** 2).sum(),
        points,
        one,
    )


def test_a_struct_of_arrays_and_numbers(fw):
    accelerate = fw.op(kernels.accelerate)
    Bodies = collections.namedtuple("Bodies", "positions masses spring")

    def ours(positions, masses, stiffness, rest):
        return accelerate(Bodies(positions, masses, {"stiffness": stiffness, "rest": rest}))

    def theirs(positions, masses, stiffness, rest):
        return stiffness * (rest - positions) / masses[:, None]

    inputs = fw.random(3, 5, 2), fw.random(5), fw.random(3), fw.random(2)
    fw.agree(*(fw.func.vmap(f, (0, None, 0, None)) for f in (ours, theirs)), *inputs)
    positions, masses = inputs[0][0], inputs[1]
    held = [wp.array(np.asarray(x), t) for x, t in ((positions, wp.vec2), (masses, float))]
    got = accelerate(kernels.Bodies(*held, kernels.Spring(2.0, wp.vec2(3.0))))
    fw.close(got, theirs(positions, masses, 2.0, 3.0))


def test_a_struct_as_a_result_and_an_array_of_structs(fw):
    @wp.kernel
    def unpack(springs: wp.array[kernels.Spring], out: kernels.Bodies):
        i = wp.tid()
        out.positions[i] = springs[i].rest * springs[i].stiffness
        out.masses[i] = springs[i].stiffness

    def ours(springs):
        bodies = fw.op(unpack)(springs)
        return bodies["positions"], bodies["masses"]

    fw.agree(ours, lambda springs: (springs[:, 1:] * springs[:, :1], springs[:, 0]), fw.random(4, 3))


@pytest.mark.parametrize("has_blocks", [False, True])
def test_a_tile_kernel_in_a_batch(fw, has_blocks):
    wp.config.enable_cpu_blocks = has_blocks
    ours = fw.func.vmap(fw.op(kernels.tile_energies, block_dim=4))
    with counted_launches() as counts:
        fw.agree(ours, lambda t, s: (t * t).sum(-1) * s[:, None], fw.random(2, 3, 8), fw.random(2))
    assert counts == {"forward": 1, "backward": 1}


def test_nested_batches_are_one_launch_each_way(fw):
    def pairs(f):
        return fw.func.vmap(fw.func.vmap(lambda x, y: f(x, y, 2.0), (None, 1)), (0, None))

    with counted_launches() as counts:
        ours, theirs = pairs(fw.op(kernels.wave)), pairs(lambda x, y, scale: scale * fw.np.sin(x) * y)
        fw.agree(ours, theirs, fw.random(2, 40), fw.random(40, 3))
    assert counts == {"forward": 1, "backward": 1}


def test_gradients_for_each_item_and_jacobians(fw):
    multiply = fw.op(kernels.multiply_in_place, in_out_argnames=["values"])
    factors, values = fw.random(2, 3), fw.random(3)

    def derivatives(f):
        slopes = fw.func.vmap(fw.func.grad(lambda *inputs: f(*inputs).sum(), (0, 1)), (0, None))
        shared = fw.func.grad(lambda values: fw.func.vmap(f, (0, None))(factors, values).sum())
        return slopes(factors, values), shared(values), fw.func.jacrev(f, (0, 1))(factors[0], values)

    fw.close(*fw.jit(lambda: [derivatives(f) for f in (multiply, lambda a, b: a * b * b)])())


def test_a_batch_of_arrays_that_have_every_axis(fw):
    @wp.kernel
    def square(x: wp.array4d[float], out: wp.array4d[float]):
        i, j, k, n = wp.tid()
        out[i, j, k, n] = x[i, j, k, n] * x[i, j, k, n]

    fw.agree(fw.func.vmap(fw.op(square)), lambda x: x * x, fw.random(3, 2, 1, 2, 2))


def test_a_batch_of_threads_that_depend_on_each_other(fw):
    @wp.kernel
    def running_products(x: wp.array[float], out: wp.array[float]):
        i = wp.tid()
        out[i] = x[i]
        if i > 0:
            out[i] = out[i - 1] * x[i]

    fw.agree(fw.func.vmap(fw.op(running_products)), lambda x: fw.np.cumprod(x, 1), fw.random(3, 40))


@pytest.mark.parametrize("shape", [(0, 3), (3, 0), (1, 3)])
def test_small_batches(fw, shape):
    fw.agree(fw.func.vmap(fw.op(kernels.double)), lambda x: 2 * x, fw.random(*shape))


@pytest.mark.parametrize("save_outputs", [True, False])
def test_the_backward_pass_uses_saved_outputs(fw, save_outputs):
    @wp.kernel
    def mirrored(x: wp.array[float], order: wp.array[int], first: wp.array[float], second: wp.array[float]):
        i = wp.tid()
        first[i] = wp.exp(x[i])
        second[i] = first[order[i]] * x[i]

    op, order = fw.op(mirrored, 2, save_outputs=save_outputs), fw.np.asarray(np.arange(4, dtype=np.int32))
    with counted_launches() as counts:
        fw.agree(lambda x: op(x, order)[1], lambda x: fw.np.exp(x) * x, fw.random(4))
    assert counts == {"forward": 2 - save_outputs, "backward": 1}


def test_a_kernel_that_reads_what_it_has_summed(fw):
    op = fw.op(kernels.exponentials, 2)
    fw.agree(lambda x: op(x)[1], lambda x: fw.np.exp(x[:, None] * x).sum(1) ** 2, fw.random(4))


def test_a_python_function_has_a_gradient(fw):
    def theirs(x, y):
        for _ in range(3):
            x = 1.5 * fw.np.sin(x) * y
        return 2 * x

    iterate = fw.op(kernels.iterate)
    batched = (fw.func.vmap(f, (0, None)) for f in (lambda x, y: iterate(x, y, 3), theirs))
    with wp.Tape() as tape:
        fw.agree(*batched, fw.random(2, 4), fw.random(4))
    assert not tape.launches


def test_a_python_function_that_fills_a_temporary_in_parts(fw):
    def theirs(x):
        whole = fw.np.concatenate([2 * x, fw.np.sin(x) * x])
        return fw.np.sin(whole[::2]) * whole[1::2]

    ours, x = fw.op(kernels.interleave), fw.random(4)
    fw.agree(ours, theirs, x)
    fw.close(*(fw.func.jvp(f, (x,), (x,)) for f in (ours, theirs)))


@pytest.mark.parametrize("requires_grad", [False, True])
def test_a_python_function_with_a_lasting_scratch_array(fw, requires_grad):
    total = wp.zeros(1, requires_grad=requires_grad)

    @wp.kernel
    def add_up(x: wp.array[float], total: wp.array[float]):
        total[0] += x[wp.tid()]

    def normalise(x: wp.array[float], out: wp.array[float]):
        total.zero_()
        wp.launch(add_up, len(x), [x, total])
        wp.map(wp.div, x, total, out=out)

    op = fw.op(normalise)
    for size in (3, 4):
        fw.agree(op, lambda x: x / x.sum(), fw.random(size))
    assert total.requires_grad == requires_grad


def test_a_batched_gradient_takes_the_globals_of_its_forward_call(fw):
    scale = 2.0

    @wp.kernel
    def multiply(x: wp.array[float], y: wp.array[float]):
        y[wp.tid()] = x[wp.tid()] * scale

    value, pullback = fw.func.vjp(fw.op(multiply), x := fw.random(3))
    fw.close(value, 2 * x)
    scale, seeds = 5.0, fw.random(2, 3)
    fw.close(fw.func.vmap(pullback)(seeds), 2 * seeds)


def test_a_python_function_that_does_not_repeat_itself_has_no_gradient(fw):
    scale = 2.0

    def multiply(x: wp.array[float], out: wp.array[float]):
        wp.launch(kernels.wave, len(x), [x, x, scale, out])

    value, pullback = fw.func.vjp(fw.op(multiply), x := fw.random(3))
    fw.close(value, 2 * fw.np.sin(x) * x)
    scale = 5.0
    with pytest.raises(Exception, match="differ from the first time"):
        np.asarray(pullback(x)[0])


def _all_derivatives(fw, f, *inputs):
    """By all inputs: in forward mode, and the second ones in every order of the two modes."""
    every, func = tuple(range(len(inputs))), fw.func
    modes = [lambda f: func.jacfwd(f, every), lambda f: func.jacrev(f, every)]

    def curved(*inputs):  # so that tangents and seeds depend on the inputs too
        return fw.np.sin(f(*(x * x for x in inputs)))

    return modes[0](f)(*inputs), [outer(inner(curved))(*inputs) for outer in modes for inner in modes]


def _iterated(np, x, y):
    for _ in range(2):
        x = 1.5 * np.sin(x) * y
    return 2 * x


@pytest.mark.parametrize("case", ["batch", "in place", "summed", "function"])
def test_forward_mode_and_second_derivatives(fw, case):
    wp.config.optimization_level = 0
    x, y, sin, vmap = fw.random(2), fw.random(3)[1:], fw.np.sin, fw.func.vmap
    wave, iterate, sums = fw.op(kernels.wave), fw.op(kernels.iterate), fw.op(kernels.exponentials, 2)
    ours, theirs, *inputs = {
        "batch": (vmap(lambda x, s: wave(x, x, s), (0, None)), lambda x, s: s * sin(x) * x, fw.random(2, 2), y[0]),
        "in place": (fw.op(kernels.multiply_in_place, in_out_argnames=["values"]), lambda a, b: a * b * b, x, y),
        "summed": (lambda x: sums(x)[1], lambda x: fw.np.exp(x[:, None] * x).sum(1) ** 2, x / 3),
        "function": (lambda x, y: iterate(x, y, 2), lambda x, y: _iterated(fw.np, x, y), x, y),
    }[case]
    fw.close(*fw.jit(lambda: [_all_derivatives(fw, f, *inputs) for f in (ours, theirs)])(), atol=1e-3)


def test_tangents_skip_integers_unused_inputs_and_empty_launches(fw):
    polar, points = fw.op(kernels.polar, 3), fw.random(3, 2)
    ours, theirs = lambda p: polar(p)[0], lambda p: (p * p).sum(1) ** 0.5
    fw.close(*(fw.func.hessian(f)(points) for f in (ours, theirs)), atol=1e-5)

    def ignore(unused: wp.array[float], kept: wp.array[float]):
        pass

    x, v = fw.random(3), fw.random(4)[1:]
    idle = fw.op(kernels.multiply_in_place, in_out_argnames=["values"], launch_dims=0)
    for op in (fw.op(ignore, in_out_argnames=["kept"]), idle):
        fw.close(fw.func.jvp(op, (x, x), (x, v)), (x, v))
    fw.close(fw.func.jvp(fw.op(kernels.double), (x[:0],), (v[:0],)), (x[:0], v[:0]))


def test_forward_mode_does_not_run_the_kernel_again(fw):
    x = fw.random(3)
    with counted_launches() as counts:
        fw.close(fw.func.jvp(fw.op(kernels.double), (x,), (x * x,)), (2 * x, 2 * x * x))
    assert counts == {"forward": 1}


def test_derivatives_that_do_not_exist_are_errors(fw):
    double, x, func = fw.op(kernels.double), fw.random(3), fw.func
    for outer in (func.jacfwd, func.jacrev):
        with pytest.raises(NotImplementedError, match=r"'double.*no third"):
            outer(func.hessian(double))(x)

    def scaled(x: wp.array[float], scale: float, out: wp.array[float]):
        wp.launch(kernels.wave, len(x), [x, x, scale, out])

    fw.close(fw.op(scaled)(x, x[0]), x[0] * fw.np.sin(x) * x)
    with pytest.raises(TypeError, match=r"'scale'.*no gradient"):
        fw.func.grad(lambda scale: fw.op(scaled)(x, scale).sum())(x[0])


@wp.struct
class Mixed:
    count: int
    weight: float


def _of_mixed(items: wp.array[Mixed], out: wp.array[float]):
    pass


def _returning(x: wp.array[float], out: wp.array[float]):
    return x


@pytest.mark.parametrize(
    ("use", "message"),
    [
        (lambda op, x: op(kernels.accelerate)({"masses": x}), r"'bodies'.*field 'positions'"),
        (lambda op, x: op(kernels.accelerate)({"mass": x}), r"no field 'mass'.*masses"),
        (lambda op, x: op(kernels.shift)(x, "big"), r"'bias'.*tensor or None"),
        (lambda op, x: op(kernels.shift)(x, x=x), "two values for 'x'"),
        (lambda op, x: op(kernels.wave)(x, x, x), r"'scale'.*shape \(3,\)"),
        (lambda op, x: op(kernels.iterate)(x, x, x[0]), r"'steps'.*int32, got float32"),
        (lambda op, x: op(kernels.double, launch_dims=2.5)(x), "integers"),
        (lambda op, x: op(kernels.iterate, block_dim=4), "block_dim is for a kernel"),
        (lambda op, x: op(lambda x, out: None), r"'x'.*have a type"),
        (lambda op, x: op(_of_mixed), "struct of arrays"),
        (lambda op, x: np.asarray(op(_returning)(x)), "return nothing"),
    ],
)
def test_mistakes(fw, use, message):
    with pytest.raises((RuntimeError, ValueError), match=message):
        use(fw.op, fw.random(3))
