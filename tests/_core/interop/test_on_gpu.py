"""PyTorch and JAX on a GPU, for which the driver double cannot stand in."""

import concurrent.futures
import gc

import pytest

import treadle as wp

pytestmark = pytest.mark.gpu


@wp.kernel
def square(x: wp.array[float], y: wp.array[float]):
    i = wp.tid()
    y[i] = x[i] * x[i]


@wp.kernel
def times(x: wp.array[float], factor: float, y: wp.array[float]):
    y[wp.tid()] = factor * x[wp.tid()]


def on_gpu(library):
    if not wp.is_cuda_available():
        pytest.skip("needs a GPU")
    module = pytest.importorskip(library)
    if not (module.cuda.is_available() if library == "torch" else module.default_backend() == "gpu"):
        pytest.skip(f"needs {library} for CUDA")
    return module


@pytest.fixture
def torch():
    return on_gpu("torch")


def test_an_operator_and_its_gradient_in_a_torch_graph(torch):
    op, x = wp.torch_op(square), torch.ones(64, device="cuda", requires_grad=True)
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.autograd.grad(op(x).sum(), x)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        y = op(x)
        (gradient,) = torch.autograd.grad(y.sum(), x)
    for value in (3.0, 5.0):
        x.detach().fill_(value)
        gc.collect()
        graph.replay()
        assert (y[0].item(), gradient[0].item()) == (value * value, 2 * value)


def test_an_operator_under_reduce_overhead(torch):
    op = wp.torch_op(square)
    compiled = torch.compile(lambda x: op(x) + 1, mode="reduce-overhead")
    assert [compiled(torch.full((64,), float(k), device="cuda"))[0].item() for k in range(4)] == [1, 2, 5, 10]


def test_tensors_as_arguments_in_a_torch_graph(torch):
    x, y, unrelated = torch.ones(64, device="cuda"), torch.zeros(64, device="cuda"), wp.zeros(8)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        del unrelated
        wp.launch(square, 64, [x, y])
    x.fill_(3.0)
    graph.replay()
    assert y[0].item() == 9


def test_tensors_and_operators_in_our_capture(torch):
    op, x, y = wp.torch_op(square), torch.ones(64, device="cuda"), wp.zeros(64)
    with wp.ScopedCapture() as capture:
        wp.launch(square, 64, [x, y])
        wp.launch(times, 64, [wp.from_torch(x), 1.0, wp.zeros(64)])
        result = op(wp.to_torch(y))
    x.fill_(3.0)
    wp.capture_launch(capture.graph)
    assert result[0].item() == 81


def test_operators_in_two_threads(torch):
    op, before = wp.torch_op(square), wp.get_stream()

    def work(_):
        with torch.cuda.stream(torch.cuda.Stream()):
            return [op(torch.full((1 << 16,), float(k), device="cuda"))[-1].item() for k in range(100)]

    with concurrent.futures.ThreadPoolExecutor(2) as pool:
        assert list(pool.map(work, range(2))) == [[k * k for k in range(100)]] * 2
    assert wp.get_stream() is before


def test_a_tensor_of_a_gpu_that_is_not_current(torch):
    if torch.cuda.device_count() < 2:
        pytest.skip("needs two GPUs")
    assert wp.from_torch(torch.ones(2, device="cuda:1")).list() == [1, 1]


def test_jax_operators_do_not_wait_for_the_device(monkeypatch):
    jax, op = on_gpu("jax"), wp.jax_kernel(times)
    for waiter in (type(wp.get_device("cuda:0")), wp.Stream):
        monkeypatch.setattr(waiter, "synchronize", lambda _: pytest.fail("it waited"))
    x = jax.numpy.ones(64)
    for factor in (2.0, 3.0):
        assert float(jax.jit(lambda x, factor: op(x, factor)[0])(x, factor)[0]) == factor
        assert float(jax.jit(jax.grad(lambda x: (x * op(x, 2.0)[0]).sum()))(factor * x)[0]) == 4 * factor


def test_a_jax_operator_in_a_command_buffer():
    jax, op = on_gpu("jax"), wp.jax_kernel(times)

    def loss(x, factor):
        return (jax.vmap(op, (0, None))(x + 1, factor)[0] ** 2).sum()

    slopes = jax.jit(jax.grad(loss, (0, 1)), compiler_options={"xla_gpu_graph_min_graph_size": 1})
    x = jax.numpy.ones((2, 32))
    assert slopes.lower(x, 1.0).as_text().count("@treadle_cuda_replayable") == 2
    for factor in (2.0, 3.0, 4.0):
        of_x, of_factor = slopes(x, factor)
        assert (float(of_x[1, 1]), float(of_factor)) == (4 * factor**2, 512 * factor)


@pytest.mark.parametrize("mode", list(wp.JaxCallableGraphMode))
def test_a_jax_callable_in_each_graph_mode(mode):
    def fourth_power(x: wp.array[float], y: wp.array[float]):
        wp.launch(square, len(x), [x, between := wp.empty_like(x)])
        wp.launch(square, len(x), [between, y])

    jax, op = on_gpu("jax"), wp.jax_callable(fourth_power, graph_mode=mode)
    value, slope = jax.jit(lambda x: op(x)[0]), jax.jit(jax.grad(lambda x: op(x)[0].sum()))
    for k in (1.0, 2.0, 3.0):
        x = jax.numpy.full(64, k)
        assert (float(value(x)[0]), float(slope(x)[0])) == (k**4, 4 * k**3)


def test_training_under_reduce_overhead_with_a_number_on_the_device(torch):
    op, factor = wp.torch_op(times), torch.tensor(2.0, device="cuda", requires_grad=True)
    compiled = torch.compile(lambda x: op(x, factor).sum(), mode="reduce-overhead")
    for k in range(4):
        assert torch.autograd.grad(compiled(torch.full((64,), float(k), device="cuda")), factor)[0].item() == 64 * k
