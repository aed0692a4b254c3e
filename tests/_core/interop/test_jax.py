import pickle

import numpy as np
import pytest

import treadle as wp

from _core.interop import kernels
from processes import run_python

jax = pytest.importorskip("jax")
jnp = jax.numpy


def random(*shape):
    return jnp.asarray(np.random.default_rng(sum(shape)).uniform(0.5, 1.5, shape), jnp.float32)


def assert_close(got, expected):
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, rtol=2e-5, strict=True), got, expected)


@pytest.mark.parametrize(
    "name", ["bool", "int8", "uint8", "int16", "uint16", "int32", "uint32", "float16", "bfloat16", "float32"]
)
def test_every_scalar_type_is_shared_both_ways(name):
    theirs = jnp.arange(6).reshape(2, 3).astype(name)
    shared = wp.from_jax(theirs)
    back = wp.to_jax(shared)
    assert shared.dtype is getattr(wp, name) is wp.dtype_from_jax(theirs.dtype)
    assert back.dtype == wp.dtype_to_jax(shared.dtype) == theirs.dtype
    assert back.unsafe_buffer_pointer() == shared.ptr == theirs.unsafe_buffer_pointer()


@pytest.mark.parametrize("key", [slice(None), slice(1, None), slice(None, None, -2), slice(0)])
def test_any_view_can_go_to_jax(key):
    data = np.arange(24, dtype=np.float32).reshape(8, 3)
    np.testing.assert_array_equal(wp.to_jax(wp.array(data, dtype=wp.vec3, device="cpu")[key]), data[key], strict=True)


def test_devices():
    assert wp.device_to_jax("cpu") == jax.devices("cpu")[0]
    assert wp.device_from_jax(jax.devices("cpu")[0]) == "cpu"


def test_a_launch_reads_jax_arrays_but_does_not_write_them():
    x, out = random(5), np.zeros(5, np.float32)
    wp.launch(kernels.double, 5, [x, out], device="cpu")
    assert_close(out, 2 * x)
    with pytest.raises(ValueError, match=r"'out'.*read-only"):
        wp.launch(kernels.double, 5, [out, x], device="cpu")


def test_jit_and_grad():
    wave, x, y = wp.jax_kernel(kernels.wave), random(9), random(10)[1:]
    ours, theirs = lambda x, y: (wave(x, y, 1.5)[0] ** 2).sum(), lambda x, y: ((1.5 * jnp.sin(x) * y) ** 2).sum()
    for wanted in (0, 1, (0, 1)):
        assert_close(jax.jit(jax.value_and_grad(ours, wanted))(x, y), jax.value_and_grad(theirs, wanted)(x, y))
    assert_close(jax.grad(jax.jit(ours))(x, y), jax.grad(theirs)(x, y))


def test_a_number_can_be_traced():
    wave, x = wp.jax_kernel(kernels.wave), random(4)
    assert_close(jax.jit(wave)(x, x, 3), [3 * jnp.sin(x) * x])
    assert_close(jax.grad(lambda scale: wave(x, x, scale)[0].sum())(3.0), (jnp.sin(x) * x).sum())


def test_vmap_is_right_for_a_kernel_that_is_not_elementwise():
    energy, chosen = wp.jax_kernel(kernels.energy), jnp.array([0, 2, 2])

    def ours(points):
        return energy(points, chosen, wp.vec3(0.25), launch_dims=3, output_dims=1)[0][0]

    batch, theirs = random(3, 4, 3), lambda points: ((points[chosen] - 0.25) ** 2).sum()
    assert_close(jax.vmap(jax.value_and_grad(ours))(batch), jax.vmap(jax.value_and_grad(theirs))(batch))


def test_gradients_through_a_loop_in_the_kernel_and_one_around_it():
    products = wp.jax_kernel(kernels.row_products)

    def total(reduce, tables):
        return jax.lax.scan(lambda carry, table: (carry + reduce(table).sum(), None), 0.0, tables)[0]

    tables = random(2, 3, 20)
    expected = jax.grad(total, 1)(lambda table: table.prod(1), tables)
    assert_close(jax.grad(total, 1)(lambda table: products(table)[0], tables), expected)


def test_several_outputs_of_which_some_are_unused():
    polar, points = wp.jax_kernel(kernels.polar, 3), random(5, 2)
    _, units, is_up = polar(points)
    assert is_up.tolist() == [1] * 5
    assert_close(jax.grad(lambda points: polar(points)[0].sum())(points), units)


def test_an_input_that_is_also_an_output_is_copied():
    multiply, factors, values = (
        wp.jax_kernel(kernels.multiply_in_place, in_out_argnames=["values"]),
        random(6),
        random(6),
    )
    gradients = jax.grad(lambda *inputs: multiply(*inputs)[0].sum(), (0, 1))(factors, values)
    assert_close(gradients, (values**2, 2 * values * factors))
    assert_close(values, random(6))


def test_the_shapes_of_outputs():
    @wp.kernel
    def reverse_rows(table: wp.array2d[wp.vec2], out: wp.array2d[wp.vec2]):
        row = wp.tid()
        for column in range(table.shape[1]):
            out[row, column] = table[row, -1 - column]

    table = random(3, 4, 2)
    for output_dims in (None, (3, 4), table.shape):
        assert_close(wp.jax_kernel(reverse_rows, output_dims=output_dims)(table), [table[:, ::-1]])


def test_a_python_function_that_launches_kernels():
    def quadruple(x: wp.array[wp.vec3], out: wp.array[wp.vec3]):
        twice = wp.empty_like(x)
        wp.launch(kernels.double, x.shape, [x, twice])
        wp.launch(kernels.double, x.shape, [twice, out])

    assert_close(jax.jit(wp.jax_callable(quadruple))(random(4, 3)), [4 * random(4, 3)])


@pytest.mark.parametrize("transform", [lambda f: f, jax.jit], ids=["eager", "jit"])
def test_a_gradient_takes_the_globals_of_its_forward_call(transform):
    scale = 0.0

    @wp.kernel
    def multiply(x: wp.array[float], y: wp.array[float]):
        y[wp.tid()] = x[wp.tid()] * scale

    op, x, pullbacks = transform(wp.jax_kernel(multiply)), random(3), {}
    for scale in (2.0, 3.0, 4.0, 5.0):
        _, pullbacks[scale] = jax.block_until_ready(jax.vjp(op, x))
    for expected, pullback in pullbacks.items():
        assert_close(pullback([jnp.ones_like(x)]), (jnp.full_like(x, expected),))


def test_a_fault_in_the_kernel_reaches_the_caller():
    with pytest.raises(Exception, match="IndexError"):
        jax.block_until_ready(wp.jax_kernel(kernels.double, launch_dims=9)(random(4)))


@pytest.mark.parametrize(
    ("use", "message"),
    [
        (lambda: wp.jax_kernel(kernels.wave)(random(3)), "takes 3 arguments"),
        (lambda: wp.jax_kernel(kernels.wave)(random(3), random(3), "big"), "'scale'"),
        (lambda: wp.jax_kernel(kernels.polar, 3)(random(3)), "'points'"),
        (lambda: wp.jax_callable(kernels.wave), "takes a Python function"),
        (lambda: jax.jit(wp.from_jax)(random(3)), "jax_kernel"),
    ],
)
def test_mistakes(use, message):
    with pytest.raises(TypeError, match=message):
        use()


@pytest.mark.parametrize("transform", [lambda f: f, jax.jit], ids=["eager", "jit"])
def test_a_vjp_inside_a_gradient(transform):
    wave, x = wp.jax_kernel(kernels.wave), random(4)

    def loss(f, x):
        y, pullback = jax.vjp(transform(f), x)
        return (y * jax.lax.stop_gradient(pullback(x)[0])).sum()

    expected = jax.grad(loss, 1)(lambda x: jnp.sin(x) * x, x)
    assert_close(jax.grad(loss, 1)(lambda x: wave(x, x, 1.0)[0], x), expected)


def test_checkpoints_and_batched_branches():
    wave, x = wp.jax_kernel(kernels.wave), random(3, 4)

    def loss(f, x):
        return jax.lax.cond(x[0] > 1, jax.checkpoint(f), jnp.cos, x).sum()

    ours, theirs = lambda x: wave(x, x, 1.0)[0], lambda x: jnp.sin(x) * x
    slopes = jax.vmap(jax.grad(loss, 1), (None, 0))
    assert_close(jax.jit(lambda x: slopes(ours, x))(x), slopes(theirs, x))


def test_a_call_is_one_custom_call_of_the_ffi():
    text = jax.jit(jax.vmap(jax.vmap(wp.jax_kernel(kernels.double)))).lower(random(2, 3, 4)).as_text()
    assert text.count("custom_call @treadle_cpu") == 1 and "callback" not in text and "while" not in text


def test_a_kernel_without_inputs():
    @wp.kernel
    def count(out: wp.array[int]):
        out[wp.tid()] = wp.tid()

    with jax.disable_jit():
        assert wp.jax_kernel(count, launch_dims=3)()[0].tolist() == [0, 1, 2]


@pytest.mark.parametrize("has_side_effect", [False, True])
def test_an_unused_call_runs_only_for_its_side_effect(has_side_effect):
    calls = []

    def note(x: wp.array[float], out: wp.array[float]):
        calls.append(x.list())

    op = wp.jax_callable(note, has_side_effect=has_side_effect)
    jax.jit(lambda x: jax.lax.fori_loop(0, 2, lambda _, x: (op(x), x + 1)[1], x))(jnp.zeros(1)).block_until_ready()
    jax.effects_barrier()
    assert calls == [[0], [1]] * has_side_effect


@pytest.mark.parametrize("mode", ["WARP", "WARP_STAGED", "WARP_STAGED_EX"])
def test_a_callable_is_replayed_from_a_graph(mode):
    calls, x = [], random(4)

    def scale(x: wp.array[float], factor: float, total: wp.array[float], out: wp.array[float]):
        calls.append(factor)
        wp.launch(kernels.wave, len(x), [x, total, factor, out])
        wp.launch(kernels.multiply_in_place, len(x), [x, total])

    op = wp.jax_callable(scale, 2, wp.JaxCallableGraphMode[mode], in_out_argnames=["total"], graph_cache_max=2)

    def run(factor):
        totals = jnp.stack([x + k for k in range(6)])
        results = jax.lax.map(lambda total: op(x, factor, total), totals)
        assert_close(results, [totals**2 * x, factor * jnp.sin(x) * totals])

    run(2.0)
    assert calls == [2.0] and op.graph_cache_size == 1
    run(3.0), run(4.0)
    assert op.graph_cache_size == 2
    op.graph_cache_max = 1
    assert op.graph_cache_size == 1
    wp.clear_jax_callable_graph_cache()
    assert op.graph_cache_size == 0


def test_only_the_listed_arrays_are_staged_again():
    def add(x: wp.array[float], y: wp.array[float], out: wp.array[float]):
        wp.map(wp.add, x, y, out=out)

    op = wp.jax_callable(add, graph_mode=wp.JaxCallableGraphMode.WARP_STAGED, stage_in_argnames=["x"])
    assert [op(jnp.full(1, k), jnp.full(1, 10 * k))[0].item() for k in (1.0, 2.0)] == [11, 12]
    with pytest.raises(ValueError, match="no 'out' to stage"):
        wp.jax_callable(add, stage_in_argnames=["out"])


def test_an_operator_pickles():
    op = pickle.loads(pickle.dumps(wp.jax_kernel(kernels.double, output_dims=5, launch_dims=2)))
    assert op(jnp.ones(3))[0].tolist() == [2, 2, 0, 0, 0]


def test_several_devices_and_an_exit_with_work_under_way():
    """XLA is in the last loop, and calls the kernel again and again, while Python ends."""
    code = """
        import jax, jax.numpy as jnp, numpy as np, treadle as wp
        from _core.interop import kernels
        from jax.sharding import PartitionSpec as P

        jax.config.update("jax_num_cpu_devices", 4)
        jax.set_mesh(jax.make_mesh((2, 2), ("a", "b")))
        wave, iterate, split = wp.jax_kernel(kernels.wave), wp.jax_kernel(kernels.iterate), P(("a", "b"))

        def loss(step, x, y, scale):
            def shard(x, y, scale):
                def trip(k, x):
                    return jax.lax.cond(k == jax.lax.axis_index("b"), lambda x: x / 2, lambda x: step(x, y, scale), x)

                return jax.lax.fori_loop(0, 3, trip, x)

            return jax.shard_map(shard, in_specs=(split, P("b"), P()), out_specs=split)(x, y, scale).sum()

        slopes = jax.jit(jax.grad(loss, (1, 2, 3)), static_argnums=0)
        args = jax.device_put(jnp.linspace(0.5, 1, 8), split), jax.device_put(jnp.linspace(1, 2, 4), P("b")), 0.7
        got = slopes(lambda x, y, s: wave(iterate(x, y, 1)[0], y, s)[0], *args)
        expected = slopes(lambda x, y, s: s * jnp.sin(3 * jnp.sin(x) * y) * y, *args)
        jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, rtol=1e-3, atol=1e-5), got, expected)

        x = args[0]  # Outside shard_map, a kernel gets the whole of a sharded array.
        got = jax.jit(jax.grad(lambda x: wave(x, x, 1.0)[0].sum()))(x)
        np.testing.assert_allclose(got, jnp.cos(x) * x + jnp.sin(x), rtol=1e-5)

        loop = jax.jit(lambda x, trips: jax.lax.fori_loop(0, trips, lambda _, x: wave(x, x, 1.0)[0], x))
        pending = loop(loop(jnp.ones(4096), 1).block_until_ready(), 2000)
        print("done")
    """
    assert run_python(code, JAX_PLATFORMS="cpu") == "done\n"
