import copy
import gc
import pickle

import numpy as np
import pytest

import treadle as wp

from _core.interop import kernels

torch = pytest.importorskip("torch")


def random(*shape, dtype=torch.float32, requires_grad=True):
    generator = torch.Generator().manual_seed(sum(shape))
    return (torch.rand(shape, generator=generator, dtype=dtype) + 0.5).requires_grad_(requires_grad)


@pytest.mark.parametrize(
    "name", ["bool", "int8", "uint8", "int16", "int32", "int64", "float16", "bfloat16", "float32", "float64"]
)
def test_every_scalar_type_is_shared_both_ways(name):
    tensor = torch.arange(6).reshape(2, 3).T.to(getattr(torch, name))
    shared = wp.from_torch(tensor)
    back = wp.to_torch(shared)
    assert shared.dtype is getattr(wp, name) is wp.dtype_from_torch(tensor.dtype)
    assert back.dtype == wp.dtype_to_torch(shared.dtype) == tensor.dtype
    assert back.data_ptr() == shared.ptr == tensor.data_ptr() and torch.equal(back, tensor)


def test_wide_unsigned_integers_are_signed_in_pytorch():
    assert wp.to_torch(wp.array([2**32 - 1], dtype=wp.uint32, device="cpu")).tolist() == [-1]


def test_memory_outlives_its_first_owner():
    shared = wp.from_torch(torch.full((1 << 20, 3), 2.0), wp.vec3)
    tensor = wp.to_torch(wp.full(1 << 20, wp.mat22(3.0), device="cpu"))
    gc.collect()
    assert (shared.numpy() == 2).all() and (tensor == 3).all() and tensor.shape == (1 << 20, 2, 2)


@pytest.mark.parametrize("make", [lambda: random(4, 3), lambda: random(4, 3) * 2, lambda: random(8, 3)[::2]])
def test_gradients_are_shared(make):
    tensor = make()
    shared = wp.from_torch(tensor, wp.vec3)
    shared.grad.fill_(5.0)
    assert (tensor.grad == 5).all()
    assert wp.to_torch(shared).grad.data_ptr() == shared.grad.ptr == wp.from_torch(tensor).grad.ptr
    assert wp.from_torch(tensor, requires_grad=False).grad is None


def test_an_existing_gradient_is_kept():
    tensor = random(4)
    (3 * tensor).sum().backward()
    assert wp.from_torch(tensor).grad.list() == [3] * 4
    assert wp.from_torch(tensor, grad=torch.ones(4)).grad.list() == [1] * 4


def test_devices():
    assert wp.device_from_torch(torch.device("cpu")) == "cpu" == wp.device_to_torch("cpu")
    with pytest.raises(ValueError, match="meta"):
        wp.device_from_torch("meta")
    with pytest.raises(RuntimeError, match="streams"):
        wp.stream_to_torch("cpu")


@pytest.mark.parametrize(
    ("convert", "message"),
    [
        (lambda: wp.from_torch(np.ones(3)), "takes a tensor"),
        (lambda: wp.from_torch(torch.eye(3).to_sparse()), "dense"),
        (lambda: wp.from_torch(torch.ones(3, dtype=torch.complex64)), "complex64"),
        (lambda: wp.from_torch(torch.ones(3, dtype=torch.complex64).conj().imag), "negation"),
        (lambda: wp.to_torch(wp.ones(3, device="cpu")[::-1]), "negative strides"),
        (lambda: wp.dtype_to_torch(wp.vec3), "only scalar types"),
    ],
)
def test_what_cannot_be_shared(convert, message):
    with pytest.raises(RuntimeError, match=message):
        convert()


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.int64])
def test_tensors_go_straight_into_a_launch(dtype):
    x, out = torch.arange(10).to(dtype), torch.zeros(5, dtype=dtype)
    wp.launch(kernels.double, 5, [x[::2], out], device="cpu")
    assert out.tolist() == [0, 4, 8, 12, 16]


def test_a_kernel_that_has_run_still_checks_each_tensor():
    @wp.kernel
    def first_components(points: wp.array[wp.vec2], out: wp.array[float]):
        out[wp.tid()] = points[wp.tid()][0]

    points, out = torch.arange(12.0).reshape(6, 2), torch.zeros(3, 2)
    for start in (0, 1):
        wp.launch(first_components, 3, [points[start::2], out[:, start]])
    assert out.tolist() == [[0, 2], [4, 6], [8, 10]]
    for wrong in (points.double(), points.T.contiguous().T, points._neg_view(), points.to("meta"), points.to_sparse()):
        with pytest.raises((TypeError, ValueError, BufferError)):
            wp.launch(first_components, 3, [wrong, out[:, 0]])


def test_vectors_and_matrices_from_tensors():
    numbers = torch.arange(4.0, requires_grad=True)
    assert wp.mat22(numbers) == wp.mat22(0, 1, 2, 3) and wp.vec2(numbers[3], numbers[1]) == wp.vec2(3, 1)


def test_a_launch_takes_the_data_of_a_tensor_that_has_a_gradient():
    points, total = random(5, 3), torch.zeros(1)
    wp.launch(kernels.energy, 5, [points, torch.arange(5, dtype=torch.int32), wp.vec3(), total], device="cpu")
    torch.testing.assert_close(total[0], (points**2).sum())
    with pytest.raises(TypeError, match=r"'chosen'.*int32.*int64"):
        wp.launch(kernels.energy, 5, [points, torch.arange(5), wp.vec3(), total], device="cpu")


def test_an_operator_passes_gradcheck():
    wave, x, y = wp.torch_op(kernels.wave), random(7, dtype=torch.float64), random(14, dtype=torch.float64)[::2]
    torch.testing.assert_close(wave(x, y, 1.5), 1.5 * x.sin() * y)
    assert torch.autograd.gradcheck(wave, (x, y, 1.5))
    assert torch.autograd.gradcheck(wave, (x, y.detach(), 1.5))
    assert torch.autograd.gradcheck(lambda x: wave(x, x, 2.0), (x,))


def test_a_launch_has_as_many_dimensions_as_the_kernel_asks_for():
    products, table = wp.torch_op(kernels.row_products), random(3, 20, dtype=torch.float64)
    torch.testing.assert_close(products(table), table.prod(1))
    assert torch.autograd.gradcheck(products, (table,))


def make_energy():
    return wp.torch_op(kernels.energy, launch_dims=lambda points, chosen, centre: chosen.shape[0], output_dims=1)


def test_an_operator_passes_opcheck():
    torch.library.opcheck(make_energy(), (random(4, 3), torch.tensor([0, 2, 2], dtype=torch.int32), [1.0, 0.0, 0.5]))
    torch.library.opcheck(wp.torch_op(kernels.polar, 3), (random(5, 2),))


def test_an_operator_works_under_compile_with_changing_sizes():
    energy = make_energy()
    compiled = torch.compile(lambda p, c: energy(2 * p, c, [1.0, 0.0, 0.0]).sum(), fullgraph=True, backend="aot_eager")
    for size in (3, 6, 9):
        points, chosen = random(size, 3), torch.arange(2 * size, dtype=torch.int32) % 2
        expected = ((2 * points[chosen] - torch.tensor([1.0, 0.0, 0.0])) ** 2).sum()
        torch.testing.assert_close(result := compiled(points, chosen), expected)
        torch.testing.assert_close(torch.autograd.grad(result, points), torch.autograd.grad(expected, points))


def test_an_operator_works_with_the_default_compiler():
    wave, x, y = wp.torch_op(kernels.wave), random(7), random(7, requires_grad=False)
    torch.compile(lambda x, y: wave(x, y, 2.0), fullgraph=True)(x, y).sum().backward()
    torch.testing.assert_close(x.grad, 2 * x.cos() * y)


def test_several_outputs_of_which_some_are_unused():
    points = random(5, 2)
    radii, units, is_up = wp.torch_op(kernels.polar, 3)(points)
    assert is_up.tolist() == [1] * 5 and not is_up.requires_grad
    radii.sum().backward()
    torch.testing.assert_close(points.grad, units)


def test_an_input_that_is_also_an_output_is_copied():
    factors, values = random(6), random(7)[1:].detach().requires_grad_()
    result = wp.torch_op(kernels.multiply_in_place, in_out_argnames=["values"])(factors, values)
    torch.testing.assert_close(result, values**2 * factors)
    torch.testing.assert_close(torch.autograd.grad(result.sum(), (factors, values)), (values**2, 2 * values * factors))


def test_an_empty_input():
    x = random(0)
    wp.torch_op(kernels.double)(x).sum().backward()
    assert x.grad.shape == (0,)


def test_an_operator_leaves_an_active_tape_alone():
    with wp.Tape() as tape:
        wp.torch_op(kernels.double)(random(3)).sum().backward()
    assert not tape.launches


def test_a_gradient_penalty_has_a_gradient():
    x = random(3)
    (gradient,) = torch.autograd.grad(wp.torch_op(kernels.wave)(x, x, 1.0).sum(), x, create_graph=True)
    gradient.sum().backward()
    torch.testing.assert_close(x.grad, 2 * x.cos() - x * x.sin())


@pytest.mark.parametrize(
    ("use", "message"),
    [
        (lambda: wp.torch_op(print), "expected a kernel"),
        (lambda: wp.torch_op(kernels.double, 3), "from 1 to 2"),
        (lambda: wp.torch_op(kernels.wave, 2), "'scale'.*must be an array"),
        (lambda: wp.torch_op(kernels.double, in_out_argnames=["z"]), "has 'z'"),
        (lambda: wp.torch_op(kernels.spoil_input)(random(3)), "'x'.*read-only"),
        (lambda: wp.torch_op(kernels.polar, 3)(random(5, 3)), r"'points'.*shape \(5, 3\)"),
        (lambda: wp.torch_op(kernels.polar, 3)(random(5, 2, dtype=torch.float64)), "'points'.*float64"),
        (lambda: wp.torch_op(kernels.polar, 3, output_dims={"radius": 3})(random(5, 2)), "no output 'radius'"),
        (lambda: wp.torch_op(kernels.double, output_dims=(2, 2))(random(4)), "1-D"),
    ],
)
def test_mistakes(use, message):
    with pytest.raises(RuntimeError, match=message):
        use()


def test_a_gradient_takes_the_globals_of_its_forward_call():
    scale = 0.0

    @wp.kernel
    def multiply(x: wp.array[float], y: wp.array[float]):
        y[wp.tid()] = x[wp.tid()] * scale

    op, x = wp.torch_op(multiply), random(3)
    y = x
    for scale in (2.0, 3.0, 4.0, 5.0):
        y = op(y)
    scale = -1.0
    y.sum().backward()
    assert x.grad.tolist() == [120.0] * 3


def test_the_threads_of_an_operator_cover_the_arrays_that_they_index():
    @wp.kernel
    def differences(factor: wp.array[float], x: wp.array[float], out: wp.array[float]):
        i = wp.tid()
        out[i] = factor[0] * (x[i + 1] - x[i])

    @wp.kernel
    def reverse(x: wp.array[float], factor: wp.array[float], out: wp.array[float]):
        out[wp.tid()] = factor[0] * x[-1 - wp.tid()]

    @wp.kernel
    def flat(x: wp.array2d[float], out: wp.array2d[float]):
        i = wp.tid()
        out[i // 4, i % 4] = x[i // 4, i % 4]

    x, factor = random(9), torch.full((1,), 2.0)
    assert torch.equal(wp.torch_op(differences)(factor, x), 2 * x.diff())
    assert torch.equal(wp.torch_op(reverse)(x, factor), 2 * x.flip(0))
    for call in (lambda: wp.torch_op(flat)(random(3, 4)), lambda: wp.torch_op(reverse)(factor, x)):
        with pytest.raises(ValueError, match="needs launch_dims"):
            call()


@pytest.mark.parametrize("has_blocks", [False, True])
def test_an_operator_gives_each_tile_a_block(monkeypatch, has_blocks):
    @wp.kernel
    def double_pieces(x: wp.array[float], out: wp.array[float]):
        start = 8 * wp.tid()
        wp.tile_store(out, wp.tile_load(x, 8, offset=start) * 2.0, offset=start)

    @wp.kernel
    def sum_rows(x: wp.array2d[float], out: wp.array[float]):
        out[wp.tid()] = wp.tile_sum(wp.tile_load(x[wp.tid()], 8))[0]

    monkeypatch.setattr(wp.config, "enable_cpu_blocks", has_blocks)
    x, table = random(21), random(5, 8)
    assert torch.equal(wp.torch_op(double_pieces, block_dim=4)(x), 2 * x)
    sums = wp.torch_op(sum_rows, block_dim=4)(table)
    sums.sum().backward()
    assert torch.allclose(sums, table.sum(1)) and torch.equal(table.grad, torch.ones(5, 8))


@pytest.mark.parametrize(
    "view",
    [lambda t: t[:1].expand(4, 20), lambda t: t.flatten().unfold(0, 20, 7), lambda t: t.T[:, :3], lambda t: t[::2, 1:]],
    ids=["expanded", "overlapping", "transposed", "strided"],
)
def test_the_gradient_of_a_view(view):
    products, table = wp.torch_op(kernels.row_products), random(3, 20, dtype=torch.float64)
    for leaf, seen in ((table, view), (view(table).detach().requires_grad_(), lambda t: t)):
        ours, theirs = (torch.autograd.grad(f(seen(leaf)).sum(), leaf) for f in (products, lambda t: t.prod(1)))
        torch.testing.assert_close(ours, theirs)


@pytest.mark.parametrize("view", [lambda t: t[:1].expand(4), lambda t: t.unfold(0, 3, 2)])
def test_elements_that_share_memory_cannot_share_a_gradient(view):
    tensor = view(torch.ones(7)).requires_grad_()
    with pytest.raises(ValueError, match=r"share memory.*contiguous"):
        wp.from_torch(tensor)
    assert wp.from_torch(tensor, requires_grad=False).ptr == tensor.data_ptr()


def test_dual_tensors_and_double_backward():
    wp.config.optimization_level = 0
    products, table = wp.torch_op(kernels.row_products), random(2, 3, dtype=torch.float64)
    assert torch.autograd.gradcheck(products, table, check_forward_ad=True)
    assert torch.autograd.gradgradcheck(products, table, check_fwd_over_rev=True)


@pytest.mark.parametrize("name", ["jvp", "hvp", "vhp", "hessian"])
def test_the_functional_interface_needs_no_third_derivative(name):
    wp.config.optimization_level = 0
    products, table = wp.torch_op(kernels.row_products), random(2, 3, dtype=torch.float64)
    derive, direction = getattr(torch.autograd.functional, name), [table.detach().cos()] * (name != "hessian")
    ours, theirs = (derive(lambda t, f=f: f(t).sin().sum(), table, *direction) for f in (products, lambda t: t.prod(1)))
    torch.testing.assert_close(ours, theirs)


def test_the_registered_operator_transforms_too():
    wp.torch_op(kernels.wave, name="treadle_tests::wave")
    wave, x = torch.ops.treadle_tests.wave, random(2, 3, requires_grad=False)
    slopes = torch.vmap(torch.func.grad(lambda x: wave(x, x, 2.0).sum()))(x)
    torch.testing.assert_close(slopes, 2 * (x.cos() * x + x.sin()))
    with torch.inference_mode():
        torch.testing.assert_close(wave(x[0], x[0], scale=1), x[0].sin() * x[0])


def test_a_compiled_gradient_takes_the_globals_of_its_forward_call():
    scale = 0.0

    @wp.kernel
    def multiply(x: wp.array[float], y: wp.array[float]):
        y[wp.tid()] = x[wp.tid()] * scale

    op, x = wp.torch_op(multiply), random(3)
    compiled, results = torch.compile(lambda x: op(x).sum(), fullgraph=True, backend="aot_eager"), {}
    for scale in (2.0, 3.0, 4.0, 5.0):
        results[scale] = compiled(x)
    for expected, result in results.items():
        assert torch.autograd.grad(result, x)[0].tolist() == [expected] * 3


def test_structs_batches_and_functions_under_compile():
    accelerate, iterate = wp.torch_op(kernels.accelerate), wp.torch_op(kernels.iterate)
    spring = {"stiffness": 2.0, "rest": (1.0, 3.0)}

    def loss(positions, masses, steps):
        pulls = torch.vmap(lambda p: accelerate({"positions": p, "masses": masses, "spring": spring}))(positions)
        return iterate(pulls[0, :, 0], masses, steps).sum() + pulls.sum()

    compiled = torch.compile(loss, fullgraph=True, backend="aot_eager", dynamic=True)
    for count in (3, 5):
        inputs = random(4, count, 2), random(count)
        ours, eager = (torch.autograd.grad(f(*inputs, count), inputs) for f in (compiled, loss))
        torch.testing.assert_close(ours, eager)


def test_an_instance_of_a_struct_under_compile():
    @wp.struct
    class Line:
        slope: float
        offset: wp.float32

    @wp.kernel
    def draw(x: wp.array[float], line: Line, direction: wp.vec2, out: wp.array[wp.vec2]):
        out[wp.tid()] = (line.slope * x[wp.tid()] + line.offset) * direction

    op, line, x = wp.torch_op(draw), Line(2.0, wp.float32(1)), torch.ones(1)
    whole = torch.compile(lambda x: op(x, line, [1.0, 2.0]), fullgraph=True, backend="aot_eager")
    broken = torch.compile(lambda x: op(x, line, wp.vec2(1.0, 2.0)), backend="aot_eager")
    for line.slope in (2.0, 3.0):
        assert whole(x).tolist() == broken(x).tolist() == [[line.slope + 1, 2 * line.slope + 2]]


def test_an_exported_program_has_the_gradient():
    wave, x = wp.torch_op(kernels.wave), random(3)

    class Wave(torch.nn.Module):
        def forward(self, x):
            return wave(x, x, 2.0)

    torch.export.export(Wave(), (x.detach(),)).module()(x).sum().backward()
    torch.testing.assert_close(x.grad, 2 * (x.cos() * x + x.sin()))


def test_the_vectorised_forms_of_torch_autograd():
    functional, x, y = torch.autograd.functional, random(3), random(4)[1:]

    def derivatives(wave):
        def f(x, y):
            return wave(x, y, 2.0)

        forward = functional.jacobian(f, (x, y), vectorize=True, strategy="forward-mode")
        reverse = functional.jacobian(f, (x, y), vectorize=True, create_graph=True)
        second = functional.hessian(lambda x, y: f(x, y).sum(), (x, y), vectorize=True)
        return forward, reverse, second, torch.autograd.grad(reverse[0].sum(), x)

    torch.testing.assert_close(*map(derivatives, (wp.torch_op(kernels.wave), lambda x, y, s: s * x.sin() * y)))


def test_functionalize():
    wave, x = wp.torch_op(kernels.wave), random(2, 3, requires_grad=False)

    def slopes(f):
        pure = torch.func.functionalize(lambda x: f(x.clone().mul_(2), x, 1.0).add_(x).sum())
        return pure(x[0]), torch.vmap(torch.func.grad(pure))(x)

    torch.testing.assert_close(slopes(wave), slopes(lambda x, y, scale: x.sin() * y))


class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.wave, self.scale = wp.torch_op(kernels.wave), 2.0

    def forward(self, x):
        return self.wave(x, x, scale=self.scale)


@pytest.mark.filterwarnings("ignore:.*torch.jit.trace.* is deprecated")
@pytest.mark.parametrize("way", ["deepcopy", "pickle", "fx", "jit"])
def test_a_model_can_be_copied_and_traced(way):
    made = {
        "deepcopy": copy.deepcopy,
        "pickle": lambda model: pickle.loads(pickle.dumps(model)),
        "fx": torch.fx.symbolic_trace,
        "jit": lambda model: torch.jit.trace(model, torch.ones(2)),
    }[way](Model())
    made(x := random(5)).sum().backward()
    torch.testing.assert_close(x.grad, 2 * (x.cos() * x + x.sin()))


@pytest.mark.filterwarnings("ignore:.*torch.jit.trace.* is deprecated")
def test_a_trace_does_not_freeze_a_number_that_is_a_tensor():
    wave = wp.torch_op(kernels.wave)
    with pytest.raises(TypeError, match=r"'scale'.*torch\.export"):
        torch.jit.trace(lambda x: wave(x, x, x[0]), torch.ones(2))


@pytest.mark.parametrize("is_compiled", [False, True])
def test_under_autocast_an_operator_gets_the_type_of_its_kernel(is_compiled):
    shift, x = wp.torch_op(kernels.shift), random(3, 3)

    def model(shift):
        with torch.autocast("cpu"):
            return shift((x @ x)[0], x[1]).sum()

    run = torch.compile(model, fullgraph=True, backend="aot_eager") if is_compiled else model
    ours, theirs = run(shift), run(lambda x, bias: (x := x.float()) * x + bias * x)
    torch.testing.assert_close(*((loss, torch.autograd.grad(loss, x)) for loss in (ours, theirs)))
    with pytest.raises(TypeError, match="got bfloat16"):
        shift(x[0].bfloat16(), x[0])


def test_an_operator_takes_our_unsigned_arrays():
    @wp.kernel
    def halve(x: wp.array[wp.uint32], out: wp.array[wp.uint32]):
        out[wp.tid()] = x[wp.tid()] // wp.uint32(2)

    op, x = wp.torch_op(halve), wp.array([2**32 - 2], dtype=wp.uint32, device="cpu")
    assert op(x).tolist() == op(wp.to_torch(x)).tolist() == [2**31 - 1]
