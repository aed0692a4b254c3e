"""A gradient that cannot be had is an error, and only if it is really asked for."""

import numpy as np
import pytest

import treadle as wp

from _core.passes.autodiff.differences import assert_matches_differences, differentiable
from _core.runtime.tape.steps import X, assert_gradient, captured, double, real, recorded, seed, sine

pytestmark = pytest.mark.filterwarnings("error")
fixed_double = wp.Kernel(double.func, options={"enable_backward": False})


def test_a_kernel_without_a_backward_pass_is_refused_if_a_gradient_reaches_it(anywhere):
    x, y, aside = (differentiable(X) for _ in range(3))
    with wp.Tape() as tape:
        wp.launch(sine, 8, [x, y])
        wp.launch(fixed_double, 8, [x, aside])
    assert_gradient(tape, x, y, np.cos(X))
    with pytest.raises(RuntimeError, match=r"'double' \(launch 1 .*enable_backward=False"):
        tape.backward(grads=seed(aside))


def test_a_replay_refuses_it_too():
    tape, _, y = recorded(fixed_double)
    graph = captured(tape.backward)
    wp.capture_launch(graph)
    y.grad.fill_(1.0)
    with pytest.raises(RuntimeError, match="enable_backward=False"):
        wp.capture_launch(graph)


def test_without_differentiable_inputs_such_a_kernel_is_like_a_fill():
    def work(x):
        y = wp.zeros_like(x)
        wp.launch(sine, 8, [x, y])
        wp.launch(fixed_double, 3, [wp.array(X), y])
        return [y]

    assert_matches_differences(work, [X], directions=1)


def test_a_tape_refuses_to_record_what_has_no_second_derivatives():
    inner, x, y = recorded()
    with wp.Tape():
        with pytest.raises(RuntimeError, match=r"jvp\(\), .* second derivatives"):
            inner.jvp(seed(x))
        with pytest.raises(RuntimeError, match=r"adjoint=True, .* second derivatives"):
            wp.launch(sine, 8, [x, y], adjoint=True)
        wp.launch(sine, 8, [x, y], adjoint=True, record_tape=False)
    with inner:
        assert_gradient(inner, x, y, np.cos(X))


@wp.func_native("return x * x * x;", "adj_x += 3 * x * x * adj_ret;")
def cube(x: real) -> real: ...


@wp.kernel
def slope_and_value(x: wp.array[real], slope: wp.array[real], value: wp.array[real]):
    i = wp.tid()
    slope[i] = wp.grad(cube)(x[i])
    value[i] = cube(x[i])


def test_a_gradient_through_wp_grad_of_a_snippet_is_refused():
    x, slope, value = (differentiable(X) for _ in range(3))
    with wp.Tape() as tape:
        wp.launch(slope_and_value, 8, [x, slope, value])
    assert_gradient(tape, x, value, 3 * X**2)
    with pytest.raises(RuntimeError, match=r"(?s)wp.grad\(cube\).*uses a snippet.*slope\[i\]"):
        tape.backward(grads=seed(slope))


@pytest.mark.parametrize("link", [lambda x, gap: wp.launch(sine, 8, [x, gap]), lambda x, gap: wp.copy(gap, x)])
def test_an_array_without_a_gradient_is_refused_if_it_ends_every_path(link):
    x, gap, y, z = differentiable(X), wp.array(X), differentiable(X), differentiable(X)
    with wp.Tape() as tape:
        link(x, gap)
        wp.launch(sine, 8, [gap, y])
        wp.launch(sine, 8, [y, z])
    with pytest.raises(RuntimeError, match=r"(argument 'y' of kernel 'sine'|a copy).*requires_grad=True"):
        tape.backward(grads=seed(z))
    with tape:
        wp.map(wp.add, z, x, out=z)
    assert_gradient(tape, x, z, 1)


def test_an_input_in_the_same_allocation_as_a_dead_end_is_reached():
    x, gap, y, z = differentiable(X), wp.array(X), differentiable(X), differentiable(X)
    with wp.Tape() as tape:
        wp.launch(sine, 8, [x, gap])
        wp.launch(sine, 3, [gap[:3], y[:3]])
        wp.launch(double, 8, [y, z])
    assert_gradient(tape, y, z, [0, 0, 0, 2, 2, 2, 2, 2])


# Snippets


def run_backward(kernel, *more):
    x, y = differentiable(X), differentiable(0 * X)
    with wp.Tape() as tape:
        wp.launch(kernel, 1, [*more, x, y])
    tape.backward(grads=seed(y))
    return x.grad.list()[0]


@wp.func_native('printf("once\\n"); int old = counter[0]; counter[0] += step; return old;')
def take(counter: wp.array[int], step: int) -> int: ...


@wp.kernel
def scale(counter: wp.array[int], step: int, x: wp.array[real], y: wp.array[real]):
    y[0] = x[0] * real(take(counter, step))


def test_a_snippet_is_run_again_only_if_it_has_changed_nothing_and_then_prints_nothing(capfd):
    counter = wp.full(1, 5)
    assert run_backward(scale, counter, 0) == 5
    with pytest.raises(RuntimeError, match=r"(?s)'counter'.*replay_snippet.*take\(counter"):
        run_backward(scale, counter, 1)
    assert counter.list() == [6]
    assert capfd.readouterr().out == "once\n" * 2
    with pytest.raises(RuntimeError, match="replay_snippet"):
        wp.launch(scale, 1, [counter, 1, differentiable(X), differentiable(X)], adjoint=True)
    assert counter.list() == [6]


def test_a_snippet_with_a_static_variable_is_not_run_again():
    @wp.func_native("static int calls = 0; return ++calls;")
    def count() -> int: ...

    @wp.kernel
    def counted(x: wp.array[real], y: wp.array[real]):
        y[0] = x[0] * real(count())

    with pytest.raises(wp.WarpCodegenError, match="static variable"):
        run_backward(counted)


def test_what_a_snippet_writes_needs_an_adjoint():
    @wp.func_native("y[0] = x[0] * x[0];")
    def square(x: wp.array[real], y: wp.array[real]): ...

    @wp.kernel
    def squared(x: wp.array[real], y: wp.array[real]):
        square(x, y)

    with pytest.raises(RuntimeError, match=r"reached 'y'.*adj_snippet"):
        run_backward(squared)


def test_values_that_a_snippet_overwrites_are_not_used():
    @wp.func_native("x[0] = 0;", "adj_x[0] = 0;")
    def clear(x: wp.array[real]): ...

    @wp.kernel
    def read_and_clear(x: wp.array[real], y: wp.array[real]):
        y[0] = wp.sin(x[0])
        clear(x)

    with pytest.raises(RuntimeError, match="values of 'x' that a snippet may overwrite"):
        run_backward(read_and_clear)
