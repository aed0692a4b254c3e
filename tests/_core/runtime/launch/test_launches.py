from typing import Any

import numpy as np
import pytest

import treadle as wp
from treadle._core.runtime import observers


@wp.kernel
def scale(factor: float, x: wp.array[float], y: wp.array[float]):
    i = wp.tid()
    y[i] = factor * x[i]


@wp.struct
class Body:
    tag: wp.int8
    position: wp.vec3d
    trail: wp.array[float]


@wp.kernel
def gather_arguments(
    flag: bool,
    wide: wp.int64,
    half: wp.float16,
    body: Body,
    small: wp.uint8,
    m: wp.mat22,
    brain: wp.bfloat16,
    out: wp.array[wp.float64],
):
    out[0] = wp.float64(flag)
    out[1] = wp.float64(wide)
    out[2] = wp.float64(half)
    out[3] = wp.float64(body.tag) + body.position.z + wp.float64(body.trail[1])
    out[4] = wp.float64(small)
    out[5] = wp.float64(m[1, 0])
    out[6] = wp.float64(brain)


@wp.kernel
def coordinates(out: wp.array4d[wp.vec4i]):
    i, j, k, m = wp.tid()
    out[i, j, k, m] = wp.vec4i(i, j, k, m)


@wp.kernel
def double(x: wp.array[Any], offset: Any):
    i = wp.tid()
    x[i] = x[i] + x[i] + offset


def test_the_first_and_later_launches_pack_arguments_alike():
    body = Body(-3, wp.vec3d(0, 0, 0.25), wp.array([1.0, 100.0], dtype=float))
    for matrix in (wp.mat22(1, 2, 3, 4), wp.mat22(1, 2, 3, 4), [[1, 2], [3, 4]], np.arange(1, 5)):
        out = wp.zeros(7, dtype=wp.float64)
        wp.launch(gather_arguments, 1, [True, -(2**40), 1.5, body, wp.uint8(200), matrix, 2.5], [out])
        assert out.list() == [1, -(2**40), 1.5, 97.25, 200, 3, 2.5]


@pytest.mark.parametrize("form", [tuple, list, np.array])
def test_four_dimensions(form):
    out = wp.zeros((2, 3, 1, 19), dtype=wp.vec4i)
    for _ in range(2):
        wp.launch(coordinates, form(out.shape), [out])
    np.testing.assert_array_equal(out.numpy(), np.moveaxis(np.indices(out.shape), 0, -1))


def test_numpy_arrays_are_used_in_place():
    x, y = np.arange(8, dtype=np.float32), np.zeros(8, np.float32)
    x.flags.writeable = False
    wp.launch(scale, 4, [2, x[::-2], y[1::2]], device="cpu")
    assert y.tolist() == [0, 14, 0, 10, 0, 6, 0, 2]
    with pytest.raises(ValueError, match=r"argument 'y'.*read-only"):
        wp.launch(scale, 4, [2, y, x], device="cpu")


def test_a_launch_of_size_zero_does_nothing():
    y = wp.ones(2)
    for dim in (2, 0, (3, 0), 0):
        wp.launch(scale, dim, [2.0, y, y])
    assert y.list() == [2, 2]


def test_defaults_fill_the_last_arguments():
    @wp.kernel
    def fill(out: wp.array[int], value: int = 7):
        out[wp.tid()] = value

    out = wp.zeros(2, dtype=int)
    wp.launch(fill, 2, [out, 3])
    wp.launch(fill, 1, [out])
    assert out.list() == [7, 3]


@pytest.mark.parametrize(
    ("change", "error", "text"),
    [
        (lambda a: {"inputs": [1.0, a]}, TypeError, r"takes 3 arguments \(factor, x, y\), got 2"),
        (lambda a: {"inputs": ["1", a, a]}, TypeError, "'factor' of kernel 'scale': expected float32, got str"),
        (lambda a: {"inputs": [a, a, a]}, TypeError, "'factor'.*expected float32, got array"),
        (lambda a: {"inputs": [1.0, a.view(int), a]}, TypeError, "'x'.*dtype=float32.*got.*dtype=int32"),
        (lambda a: {"inputs": [1.0, a, a.reshape((2, 1))]}, TypeError, "'y'.*ndim=1.*got.*ndim=2"),
        (lambda a: {"inputs": [1.0, [1.0, 2.0], a]}, TypeError, r"'x'.*wp\.array\(\.\.\.\) makes one"),
        (lambda a: {"inputs": [1.0, np.zeros(2), a]}, TypeError, "'x'.*float64.*must hold float32"),
        (lambda a: {"inputs": [1.0, np.zeros((2, 2), "f"), a]}, TypeError, r"'x'.*ndim=1.*shape \(2, 2\)"),
        (lambda a: {"inputs": [1.0, np.zeros((), "f"), a]}, TypeError, "'x'.*ndim=1"),
        (lambda a: {"inputs": [1.0, np.zeros(2, ">f4"), a]}, TypeError, "'x'.*must hold float32"),
        (lambda a: {"dim": (2**30,) * 3}, ValueError, "at most 2.*62 threads"),
        (lambda a: {"inputs": a}, TypeError, "inputs must be a list"),
        (lambda a: {"dim": -1}, ValueError, "dim must be from 0"),
        (lambda a: {"dim": 2.0}, TypeError, "dim must be an integer"),
        (lambda a: {"dim": (2.0,)}, TypeError, "dim must be an integer"),
        (lambda a: {"dim": None}, TypeError, "needs dim"),
        (lambda a: {"dim": (1,) * 5}, ValueError, "1 to 4 dimensions"),
        (lambda a: {"block_dim": 2048}, ValueError, "at most 1024"),
        (lambda a: {"device": "tpu"}, ValueError, "no device 'tpu'"),
        (lambda a: {"kernel": print}, TypeError, "@wp.kernel"),
    ],
)
def test_a_wrong_argument_is_named_even_after_a_good_launch(change, error, text):
    a = wp.ones(2)
    good = {"kernel": scale, "dim": (2,), "inputs": [1.0, a, a]}
    wp.launch(**good)
    with pytest.raises(error, match=text):
        wp.launch(**good | change(a))


def test_numpy_vectors_and_sequences_are_checked_at_every_launch():
    @wp.kernel
    def shift(points: wp.array[wp.vec3] | None, by: wp.vec3, is_on: bool):
        if is_on:
            points[wp.tid()] += by

    points = np.zeros((4, 6), np.float32)
    for by, is_on in [((1, 2, 3), True), ([1.0, 2.0, 3.0], 2), ((9, 9, 9), np.False_)]:
        wp.launch(shift, 2, [points[::-2, 3:], by, is_on], device="cpu")
    assert points.tolist() == [[0] * 6, [0, 0, 0, 2, 4, 6]] * 2
    for wrong in ([points[:, ::2], (1, 2, 3)], [points[:, :2], (1, 2, 3)], [None, (1, 2)], [None, ("1", 2, 3)]):
        with pytest.raises(RuntimeError, match=r"argument '(points|by)'"):
            wp.launch(shift, 2, [*wrong, True], device="cpu")


def test_a_parameter_needs_a_type_that_kernels_have():
    @wp.kernel(module="unique")
    def first(values: np.ndarray):
        pass

    with pytest.raises(TypeError, match=r"'values'.*annotated as .*ndarray.*wp\.array\["):
        wp.launch(first, 1, [np.zeros(1)])


def test_a_kernel_cannot_be_called():
    with pytest.raises(TypeError, match=r"wp\.launch\(scale"):
        scale(1.0, None, None)


def test_a_bad_index_raises_and_the_next_launch_works():
    x, padded = wp.ones(40, device="cpu"), wp.zeros(40, device="cpu")
    with pytest.raises(IndexError, match=r"(?s)index 20 .*'y'.*thread 20.*test_launches.py.*y\[i\] = "):
        wp.launch(scale, 21, [1.0, x, padded[:20]], device="cpu")
    with pytest.raises(IndexError):
        wp.launch(scale, 1, [1.0, x, None], device="cpu")
    assert not padded.numpy()[20:].any()
    wp.launch(scale, 40, [3.0, x, padded], device="cpu")
    assert padded.list() == [3] * 40


def test_generic_kernels_follow_their_arguments():
    cases = [(wp.int16, wp.int16(1), 7), (wp.float64, wp.float64(0.5), 6.5), (wp.vec2, wp.vec2(1, 2), (7, 8))]
    for dtype, offset, expected in cases * 2:
        x = wp.full(3, 3, dtype=dtype)
        wp.launch(double, 3, [x, offset])
        assert x.list() == [expected] * 3
    assert len(double.overloads) == 3
    assert wp.overload(double, {"x": wp.array[wp.int16], "offset": wp.int16}) in double.overloads.values()
    with pytest.raises(TypeError, match="'x'"):
        wp.launch(double, 1, [1.0, 1.0])


def test_a_recorded_launch_runs_only_when_asked_and_can_be_changed():
    x, y, z = wp.ones(3), wp.zeros(3), wp.zeros(3)
    command = wp.launch(scale, 3, [2.0, x], [y], record_cmd=True)
    assert y.list() == [0, 0, 0]
    command.launch()
    command.set_param_by_name("factor", 5)
    command.set_param_at_index(2, z)
    command.set_dim(2)
    command.launch()
    assert (y.list(), z.list()) == ([2, 2, 2], [5, 5, 0])
    with pytest.raises(ValueError, match="did you mean 'factor'"):
        command.set_param_by_name("facter", 1.0)


def test_a_recorded_launch_follows_its_structs_and_a_graph_does_not():
    @wp.kernel
    def mark(body: Body):
        body.trail[0] += float(body.tag)

    first, second = wp.zeros(1), wp.zeros(1)
    body = Body(1, trail=first)
    command = wp.launch(mark, 1, [body], record_cmd=True)
    with wp.ScopedCapture() as capture:
        command.launch()
    body.tag, body.trail = 5, second
    command.launch()
    wp.capture_launch(capture.graph)
    assert (first.list(), second.list()) == ([1], [5])


def test_a_recorded_launch_keeps_its_block_width(monkeypatch):
    @wp.kernel
    def width(out: wp.array[int]):
        out[0] = wp.block_dim()

    out = wp.zeros(1, dtype=int, device="cpu")
    monkeypatch.setattr(wp.config, "enable_cpu_blocks", True)
    command = wp.launch_tiled(width, 1, [out], block_dim=8, device="cpu", record_cmd=True)
    monkeypatch.setattr(wp.config, "enable_cpu_blocks", False)
    command.launch()
    assert out.list() == [8]


def test_one_numpy_number_fills_a_vector_with_a_warning():
    body = Body()
    with pytest.warns(DeprecationWarning, match="vec3d"):
        body.position = np.float32(2)
    assert body.position == (2, 2, 2)
    with pytest.raises(TypeError, match="expected vec3d, got float"):
        body.position = 2.0


def test_launch_tiled_adds_an_axis_of_lanes(monkeypatch):
    @wp.kernel
    def count(out: wp.array[int]):
        block, lane = wp.tid()
        out[block] += lane + 1

    out = wp.zeros(3, dtype=int, device="cpu")
    wp.launch_tiled(count, 3, [out], block_dim=4, device="cpu")
    assert out.list() == [1] * 3
    monkeypatch.setattr(wp.config, "enable_cpu_blocks", True)
    for _ in range(2):
        wp.launch_tiled(count, [3], inputs=[out], block_dim=4, device="cpu")
    assert out.list() == [21] * 3


def test_an_observer_sees_launches_that_had_a_shortcut(monkeypatch):
    class Recorder(observers.Observer):
        def before_launch(self, launch):
            seen.append((launch.kernel, launch.dim, launch.input_count))

    seen, a = [], wp.ones(2)
    command = wp.launch(scale, 1, [1.0, a, a], record_cmd=True)
    command.launch()
    wp.launch(scale, 2, [1.0, a], [a])
    monkeypatch.setattr(observers, "active", [Recorder()])
    command.launch()
    wp.launch(scale, 2, [1.0, a], [a])
    assert seen == [(scale, (1,), 3), (scale, (2,), 2)]


def test_a_struct_with_an_unset_flag_is_packed_without_a_closer_look(monkeypatch):
    @wp.struct
    class Options:
        doubles: bool
        count: int

    @wp.kernel
    def total(options: Options, out: wp.array[int]):
        out[0] += wp.where(options.doubles, 2, 1) * options.count

    options, out = Options(), wp.zeros(1, dtype=int)
    options.count = 3
    wp.launch(total, 1, [options, out])
    monkeypatch.delattr("treadle._core.runtime.launch.launches._issue")
    wp.launch(total, 1, [options, out])
    options.doubles = wp.bool(True)
    wp.launch(total, 1, [options, out])
    assert out.list() == [12]
