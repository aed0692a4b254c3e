"""The independent answer is the same program on a tape that keeps everything."""

import gc
import tracemalloc

import numpy as np
import pytest

import treadle as wp


@wp.kernel
def advance(x: wp.array[float], w: wp.array[float], time: float, y: wp.array[float]):
    i = wp.tid()
    y[i] = x[i] + 0.1 * wp.sin(w[0] * x[(i + 1) % x.shape[0]] + time)


@wp.kernel
def add_forces(x: wp.array[float], w: wp.array[float], force: wp.array[float]):
    i = wp.tid()
    force[(i + 2) % x.shape[0]] += wp.cos(x[i] * w[0])


@wp.kernel
def integrate(force: wp.array[float], x: wp.array[float]):
    x[wp.tid()] *= 1.0 + 0.05 * force[wp.tid()]


@wp.kernel
def add_squares(x: wp.array[float], loss: wp.array[float]):
    loss[0] += x[wp.tid()] * x[wp.tid()]


@wp.struct
class State:
    x: wp.array[float]
    time: float


@wp.kernel
def advance_state(state: State, w: wp.array[float], y: wp.array[float]):
    y[wp.tid()] = wp.sin(state.x[wp.tid()] * w[0] + state.time)


def plain_call(function, *args, **kwargs):
    return function(*args, **kwargs)


def new_arrays(x, w, start=0, count=3):
    for step in range(start, start + count):
        wp.launch(advance, len(x), [x, w, 0.1 * step, x := wp.empty_like(x)])
    return x


def with_new_arrays(call, x, w, loss):
    for start in range(0, 9, 3):
        x = call(new_arrays, x, w, start=start)
    return x


def with_two_buffers(call, x, w, loss):
    def steps(pair):
        for _ in range(3):
            wp.launch(advance, len(x), [pair[0], w, 0.0, pair[1]])
            pair.reverse()

    pair = [x, wp.zeros_like(x)]
    for _ in range(3):
        call(steps, pair)
    return pair[0]


def in_place(call, x, w, loss):
    def steps():
        for _ in range(2):
            force.zero_()
            wp.launch(add_forces, len(x), [x, w, force])
            wp.launch(integrate, len(x), [force, x])
            wp.launch(add_squares, len(x), [x, loss])

    force = wp.zeros_like(x)
    steps()
    call(steps)
    steps()
    call(steps)
    call(steps)
    return x


def with_views_and_copies(call, x, w, loss):
    def steps(source):
        wp.launch(integrate, 3, [source[3:], source[:3]])
        both = wp.zeros(12, requires_grad=True)
        wp.copy(both, source, dest_offset=3)
        wp.launch(advance, 6, [source, w, 0.0, both[6:]])
        return both[4:10]

    return call(steps, call(steps, x))


def with_host_data(call, x, w, loss):
    def steps(x, start):
        for step in range(start, start + 2):
            control.assign(np.full(6, step, np.float32))
            wp.launch(integrate, 6, [control, x := new_arrays(x, w, count=1)])
            wp.launch(integrate, 6, [wp.array([step] * 6, dtype=float), x])
            wp.launch(integrate, 6, [wp.clone(x), x], record_tape=False)
        return x

    control = wp.zeros(6)
    return call(steps, call(steps, x, 0), 2)


def with_views_on_the_host(call, x, w, loss):
    def steps(start):
        for step in range(start, start + 2):
            view[:] = step
            wp.launch(add_forces, 6, [x, w, force := wp.zeros_like(x)])
            force.numpy()[0] += 1.0
            wp.launch(integrate, 6, [control, x])
            wp.launch(integrate, 6, [force, x])
        if not printed:
            printed.append(w.numpy().sum() + x.numpy().sum())

    control, printed = wp.zeros(6), []
    view = control.numpy()
    call(steps, 0)
    call(steps, 2)
    return x


def with_an_exception(call, x, w, loss):
    def steps():
        wp.launch(integrate, 6, [new_arrays(x, w), x])
        raise OverflowError

    for _ in range(2):
        with pytest.raises(OverflowError):
            call(steps)
    return x


def with_structs(call, x, w, loss):
    def steps(state):
        for _ in range(2):
            wp.launch(advance_state, 6, [state, w, y := wp.empty_like(x)])
            state.x, state.time = y, state.time + 0.5

    state = State()
    state.x = x
    call(steps, state)
    call(steps, state)
    return state.x


def nested(call, x, w, loss):
    return call(with_new_arrays, call, call(with_new_arrays, call, x, w, loss), w, loss)


def with_a_graph(call, x, w, loss):
    def steps():
        for _ in range(2):
            wp.capture_launch(capture.graph)

    y = wp.zeros_like(x)
    with wp.ScopedCapture() as capture:
        wp.launch(advance, 6, [x, w, 0.0, y])
        wp.copy(x, y)
    call(steps)
    call(steps)
    return x


@wp.kernel
def next_row(history: wp.array2d[float], w: wp.array[float], t: int):
    i = wp.tid()
    history[t + 1, i] = wp.sin(history[t, i] * w[0]) + history[wp.max(t - 1, 0), i]


def with_a_history(call, x, w, loss):
    def steps(start):
        for t in range(start, start + 3):
            wp.launch(next_row, 6, [history, w, t])

    history = wp.zeros((400, 6), requires_grad=True)
    wp.copy(history[0], x)
    call(steps, 0)
    call(steps, 3)
    return history[6]


@wp.kernel
def spread(x: wp.array[float], points: wp.array[wp.vec3]):
    points[wp.tid()] = wp.vec3(x[wp.tid()], 0.0, 0.0)


@wp.kernel
def attract(grid: wp.uint64, points: wp.array[wp.vec3], w: wp.array[float], x: wp.array[float]):
    i = wp.tid()
    pull = float(0.0)
    for j in wp.hash_grid_query(grid, points[i], 0.2):
        pull += wp.sin(points[j][0] - points[i][0])
    x[i] += 0.3 * w[0] * pull


def with_a_hash_grid(call, x, w, loss):
    def steps():
        for _ in range(2):
            wp.launch(spread, 6, [x, points := wp.empty(6, dtype=wp.vec3, requires_grad=True)])
            grid.build(points, 0.2)
            wp.launch(attract, 6, [grid.id, points, w, x])

    grid = wp.HashGrid(8, 8, 8)
    for _ in range(3):
        call(steps)
    return x


def outcome(program, call, passes=1):
    x = wp.array(np.linspace(0.2, 1.0, 6), dtype=float, requires_grad=True)
    w, loss = wp.array([0.7], dtype=float, requires_grad=True), wp.zeros(1, requires_grad=True)
    with wp.Tape() as tape:
        end = program(call, x, w, loss)
        wp.launch(add_squares, 6, [end, loss])
    w.fill_(5.0)
    for _ in range(passes):
        tape.zero()
        tape.backward(loss)
    assert abs(w.grad.numpy()[0]) > 1e-3
    return np.concatenate([held.numpy() for held in (x, w, end, loss, x.grad, w.grad, end.grad)])


PROGRAMS = [with_new_arrays, with_two_buffers, in_place, with_views_and_copies, with_host_data, with_structs, nested]


@pytest.mark.parametrize(
    "program", [*PROGRAMS, with_a_graph, with_a_history, with_a_hash_grid, with_views_on_the_host, with_an_exception]
)
def test_values_and_gradients_are_those_of_a_plain_tape(program):
    np.testing.assert_allclose(outcome(program, wp.checkpoint, passes=2), outcome(program, plain_call), rtol=1e-5)


def test_on_cuda(device):
    np.testing.assert_allclose(outcome(in_place, wp.checkpoint), outcome(in_place, plain_call), rtol=1e-5)


def start():
    return wp.full(6, 0.5, requires_grad=True), wp.ones(1, requires_grad=True)


def test_without_a_tape_and_in_a_capture_it_is_a_plain_call():
    x, w = start()
    expected = wp.checkpoint(new_arrays, x, w).numpy()
    with wp.ScopedCapture() as capture:
        with wp.Tape() as tape:
            y = wp.checkpoint(new_arrays, x, w)
        tape.backward(grads={y: wp.ones(6)})
    wp.capture_launch(capture.graph)
    assert len(tape.launches) == 3 and y.list() == expected.tolist() and w.grad.numpy()[0] != 0


@pytest.mark.parametrize("call", [plain_call, wp.checkpoint])
def test_declared_steps_and_gradients_that_come_late_or_are_retained(call):
    def double(x):
        y, z = wp.zeros(6, requires_grad=True, retain_grad=True), wp.zeros(6)
        y.assign(2 * x.numpy())
        tape.record_func(lambda: x.grad.assign(x.grad.numpy() + 2 * y.grad.numpy()), [x, y])
        wp.launch(advance, 6, [y, wp.zeros(1), 0.0, z])
        return y, z

    x, _ = start()
    with wp.Tape() as tape:
        y, z = call(double, x)
    tape.backward(grads={z: wp.ones(6)})
    assert x.grad.list() == [2] * 6 and y.grad.list() == [1] * 6


class Drifting:
    """Each method depends on something that the call itself changes."""

    def __init__(self):
        (self.x, self.w), self.count, self.random = start(), 0, np.random.default_rng(0)
        self.control = wp.zeros(1)
        self.view = self.control.numpy()

    def array(self):
        self.x = new_arrays(self.x, self.w)

    def number(self):
        self.count += 1
        new_arrays(self.x, self.w, start=self.count)

    def data(self):
        new_arrays(self.x, wp.array(self.random.random(1), dtype=float))

    def old_view(self):
        self.view[:] = self.random.random()
        new_arrays(self.x, self.control)

    def new_view(self):
        control = wp.zeros(1)
        control.numpy()[:] = self.random.random()
        new_arrays(self.x, wp.clone(control))

    def noise(self):
        x = new_arrays(self.x, self.w)
        x.numpy()[3] += self.random.random()
        new_arrays(x, self.w)

    def fill(self):
        self.count += 1
        new_arrays(self.x, wp.full(1, float(self.count)))

    def length(self):
        self.count += 1
        new_arrays(self.x, self.w, count=self.count)


@pytest.mark.parametrize("method", ["array", "number", "data", "old_view", "new_view", "noise", "fill", "length"])
def test_a_second_run_that_differs_is_an_error(method):
    with wp.Tape() as tape:
        wp.checkpoint(getattr(Drifting(), method))
    with pytest.raises(RuntimeError, match=f"has run '{method}' again.*other launches"):
        tape.backward()


def test_refusals():
    x, w = start()
    with wp.Tape() as tape:
        y = wp.checkpoint(new_arrays, x, w)
        with pytest.raises(TypeError, match="needs a function"):
            wp.checkpoint(x)
        with pytest.raises(RuntimeError, match="leave the gradients"):
            wp.checkpoint(lambda: (new_arrays(x, w), x.grad.zero_()))
        with pytest.raises(ZeroDivisionError):
            wp.checkpoint(lambda: 1 / 0)
        assert tape.is_recording
    for product in (lambda: tape.jvp({x: wp.ones(6)}), lambda: tape.hvp({y: wp.ones(6)}, {x: wp.ones(6)})):
        with pytest.raises(RuntimeError, match=r"wp\.checkpoint keeps none"):
            product()
    with pytest.raises(RuntimeError, match=r"wp\.checkpoint keeps none"), wp.Tape():
        tape.backward()


def test_memory_grows_as_the_square_root_of_the_steps():
    def peak(root, call):
        x, w = wp.full(1 << 14, 0.5, requires_grad=True), wp.ones(1, requires_grad=True)
        gc.collect()
        tracemalloc.start()
        try:
            with wp.Tape() as tape:
                for _ in range(root):
                    x = call(new_arrays, x, w, count=root)
            tape.backward(grads={x: x})
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    peak(2, wp.checkpoint)
    small, large = peak(8, wp.checkpoint), peak(16, wp.checkpoint)
    assert large < 2.3 * small and large < peak(16, plain_call) / 6
