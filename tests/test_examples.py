"""The examples do what they say. Those for CUDA and MPI are run by the tests of those subjects."""

import importlib
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

EXAMPLES = Path(__file__).parents[1] / "examples"


@pytest.fixture
def example(monkeypatch):
    monkeypatch.syspath_prepend(EXAMPLES)
    return importlib.import_module


@pytest.mark.parametrize("name", ["sph", "cloth", "raytrace", "fit_drag", "soft_body"])
def test_an_example_saves_a_picture(name, tmp_path):
    subprocess.run([sys.executable, EXAMPLES / f"{name}.py", "--frames", "2"], cwd=tmp_path, check=True)
    (saved,) = tmp_path.iterdir()
    assert np.asarray(Image.open(saved).convert("L")).std() > 5


def test_the_model_is_fitted_over_several_devices():
    pytest.importorskip("jax")
    command = [sys.executable, EXAMPLES / "jax_devices.py", "--devices", "3", "--pendulums", "16"]
    output = subprocess.run(
        command, env=os.environ | {"JAX_PLATFORMS": "cpu"}, capture_output=True, text=True, check=True
    )
    found = {line.split(":")[0]: float(line.split()[1]) for line in output.stdout.splitlines() if "3 devices" in line}
    assert found == pytest.approx({"stiffness": 9.0, "friction": 0.4}, rel=0.02)


def test_the_fluid_spreads_and_keeps_its_density(example):
    fluid = example("sph").Fluid()
    front = fluid.positions.numpy()[:, 0].max()
    for _ in range(5):
        fluid.step()
    assert fluid.positions.numpy()[:, 0].max() > front + 0.05 and fluid.positions.numpy().min() > -0.01
    assert np.median(fluid.densities.numpy()) == pytest.approx(1, abs=0.05)


def test_the_cloth_lands_on_the_knot_in_one_piece(example):
    cloth = example("cloth")
    falling = cloth.Cloth()
    for _ in range(35):
        falling.step()
    points, top = falling.positions.numpy(), falling.obstacle.points.numpy()[:, 1].max()
    assert top < points[..., 1].max() < top + 0.15 and points[..., 1].min() < top - 0.3
    assert np.linalg.norm(np.diff(points, axis=0), axis=-1).mean() == pytest.approx(cloth.SPACING, rel=0.05)


def test_the_string_is_fitted_through_checkpoints(example):
    fit_string = example("fit_string")
    fit = fit_string.Fit(steps=144, masses=16)
    gradients, held = [], []
    for checkpoints in (True, False):
        tape, loss = fit.record(checkpoints)
        held.append(tape.report().kept_bytes)
        tape.backward(loss)
        gradients.append(fit.logs.grad.numpy().copy())
        tape.zero()
    np.testing.assert_allclose(*gradients, rtol=1e-4)
    assert held[0] < held[1] / 5
    for _ in range(15):
        fit.step()
    assert min(fit.losses) < fit.losses[0] / 20


def test_the_fit_finds_the_drag(example):
    fit_drag = example("fit_drag")
    fit = fit_drag.Fit()
    for _ in range(40):
        fit.step()
    assert fit.drags[-1] == pytest.approx(fit_drag.TRUE_DRAG, rel=0.01)


def test_the_soft_beam_sags_in_steps_that_converge(example):
    body = example("soft_body").Body()
    rest = body.points.copy()
    for _ in range(4):
        body.step()
        assert len(body.residuals) <= 8 and body.residuals[-1] < 1e-3 * body.residuals[0]
    at_wall, at_tip = rest[:, 0] == 0, rest[:, 0] == 1
    np.testing.assert_array_equal(body.points[at_wall], rest[at_wall])
    free_fall = 9.81 * (1 + 2 + 3 + 4) / 30**2  # in steps of backward Euler
    assert (rest - body.points)[at_tip, 1] == pytest.approx(free_fall, rel=0.25)
