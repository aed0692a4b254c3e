import re

import numpy as np
import pytest

import treadle as wp


def report(action, *args, **settings):
    wp.config.check_finite = True
    with pytest.raises(FloatingPointError) as caught:
        action(*args, **settings)
        wp.synchronize()
    return str(caught.value)


@wp.kernel
def normalise(x: wp.array2d[float], scale: wp.array2d[float], out: wp.array2d[float]):
    i, j = wp.tid()
    ratio = x[i, j] / scale[i, j]
    out[i, j] = wp.sqrt(ratio) * 2.0


@wp.kernel
def difference(a: wp.array2d[float], b: wp.array2d[float]):
    i, j = wp.tid()
    b[i, j] = a[i, j] - a[i, j] * 0.5


def inputs(shape=(50, 40)):
    scale = np.ones(shape, np.float32)
    scale[17:, 23:] = 0
    return wp.full(shape, 1.5), wp.array(scale), wp.zeros(shape)


def test_the_report_names_the_operation_line_thread_launch_and_values():
    wp.config.check_finite = True
    x, scale, out = inputs()
    wp.launch(normalise, x.shape, [x, x, out])
    assert re.fullmatch(
        r"1.5 / 0 gives inf in float32, in thread \(17, 23\) of kernel 'normalise'\n"
        r"  File .*test_finite.py.*\n    ratio = x\[i, j\] / scale\[i, j\]\n"
        r"In launch 2 of this kernel, with dim \(50, 40\), from .*test_finite.py:\d+",
        report(wp.launch, normalise, x.shape, [x, scale, out]),
    )


def test_one_fault_prints_one_report(anywhere, capfd):
    wp.config.verify_fp = True
    x, scale, out = inputs((20, 25))
    with wp.ScopedCapture() as capture:
        wp.launch(normalise, x.shape, [x, scale, out])
        wp.launch(difference, x.shape, [out, x])
    for _ in range(3):
        wp.capture_launch(capture.graph)
        wp.synchronize()
    text = capfd.readouterr().out
    assert text.count("gives") == 1 and "1.5 / 0 gives inf" in text and "in thread (1" in text
    assert np.isnan(x.numpy()[17:, 23:]).all() and np.isfinite(x.numpy()[:17]).all()


def test_values_that_came_from_outside_are_only_handed_on():
    wp.config.check_finite = True
    x = wp.array([[np.inf, np.nan]], dtype=float)
    wp.launch(normalise, (1, 2), [x, wp.ones((1, 2)), wp.zeros((1, 2))])
    assert "inf - inf gives nan" in report(wp.launch, difference, (1, 2), [x, wp.zeros((1, 2))])


@wp.kernel
def guarded(x: wp.array[float], out: wp.array[float]):
    i = wp.tid()
    inverse = 1.0 / x[i]
    total = wp.where(x[i] > 0.0, wp.log(x[i]) * 2.0, 0.0) + wp.length(wp.vec2(x[i], 0.0)) + wp.asin(x[i])
    if x[i] != 0.0:
        total += inverse
    out[i] = total + wp.atan2(x[i], 0.0) + wp.pow(x[i], 2.0) + wp.normalize(wp.vec3(x[i]))[0]


def test_values_that_are_not_chosen_raise_no_alarm():
    wp.config.check_finite = True
    x, out = wp.array([0.0, -1.0, 1.0], dtype=float, requires_grad=True), wp.zeros(3, requires_grad=True)
    with wp.Tape() as tape:
        wp.launch(guarded, 3, [x, out])
    tape.backward(grads={out: wp.ones(3)})
    assert np.isfinite([out.numpy(), x.grad.numpy()]).all()


def test_a_backward_pass(anywhere):
    x, out = wp.array([[4.0, 0.0]], dtype=float, requires_grad=True), wp.zeros((1, 2), requires_grad=True)
    wp.config.check_finite = True
    with wp.Tape() as tape:
        wp.launch(difference, (1, 2), [x, wp.zeros_like(x)])
        wp.launch(normalise, (1, 2), [x, wp.ones((1, 2)), out])
    text = report(tape.backward, grads={out: wp.ones((1, 2))})
    assert (
        "1 / 0 gives inf in float32, in thread (0, 1) of kernel 'normalise_backward'" in text
        and "wp.sqrt(ratio)" in text
    )
    assert anywhere.is_cuda or "In the backward pass of launch 1 on the tape" in text


@wp.kernel
def narrow(x: wp.array[float], out: wp.array[wp.float16]):
    out[wp.tid()] = wp.float16(x[wp.tid()])


def test_a_conversion_that_overflows():
    assert "float16(70000) gives inf" in report(wp.launch, narrow, 2, [wp.full(2, 7e4), wp.zeros(2, dtype=wp.float16)])


@wp.kernel
def block_sums(x: wp.array[float], out: wp.array[float]):
    out[wp.tid()] = wp.tile_sum(wp.tile(wp.exp(x[wp.tid()])))[0]


def test_lanes_and_reductions():
    wp.config.enable_cpu_blocks = True
    x, out = np.zeros(8, np.float32), wp.zeros(8)
    x[6] = 100
    assert "exp(100) gives inf in float32, in thread 6 " in report(wp.launch, block_sums, 8, [x, out], block_dim=4)
    x[4:] = 88.5
    assert "a sum of finite numbers gives inf" in report(wp.launch, block_sums, 8, [x, out], block_dim=4)


@wp.kernel
def both_faults(x: wp.array[float]):
    x[wp.tid()] = wp.log(x[wp.tid()])


def test_a_nan_does_not_hide_a_bad_index():
    wp.config.verify_fp = True
    with pytest.raises(IndexError, match="thread 4"):
        wp.launch(both_faults, 5, [wp.zeros(4)])


@wp.kernel
def accumulate(total: wp.array[float], amount: float):
    total[0] += amount


def test_an_atomic_that_overflows():
    assert "adding 2e+38 to 2e+38 in 'total' gives inf" in report(wp.launch, accumulate, 2, [wp.zeros(1), 2e38])


@wp.kernel
def discards(x: wp.array[float], out: wp.array2d[float]):
    t = wp.tile_load(x, 8)
    wp.tile_store(out[0], wp.where(t > 0.0, wp.log(t), 0.0))
    wp.tile_store(out[1], wp.sqrt(t), mask=t > 0.0)
    wp.tile_store(out[2], 1.0 / (t * t))  # The zeros lie beyond the edge.
    weights = wp.exp(wp.where(t > 9.0, t, -wp.inf))
    total = weights.sum()
    wp.tile_store(out[3], wp.where(total > 0.0, weights / total, 0.0))
    tested = wp.log(x[1])
    if wp.isfinite(tested):
        out[4, 0] = tested


@pytest.mark.parametrize("has_lanes", [False, True])
def test_elements_of_tiles_and_tested_values_that_are_discarded_raise_no_alarm(anywhere, has_lanes):
    wp.config.check_finite, wp.config.enable_cpu_blocks = True, has_lanes
    x, out = wp.array([4.0, -1.0, 1.0], dtype=float, requires_grad=True), wp.zeros((5, 3), requires_grad=True)
    with wp.Tape() as tape:
        wp.launch_tiled(discards, 1, [x, out], block_dim=32)
    tape.backward(grads={out: wp.ones((5, 3))})
    np.testing.assert_allclose(x.grad.numpy(), [1 / 4 + 1 / 4 - 2 / 64, 2, 1 + 1 / 2 - 2], rtol=1e-6)
    assert "gives inf" in report(wp.launch_tiled, discards, 1, [x, wp.zeros((5, 4))], block_dim=32)
