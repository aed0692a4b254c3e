"""Kernels, structs and arrays in other processes: pickle, cloudpickle, Dask and MPI."""

import os
import pickle
import shutil
import subprocess
import sys
from pathlib import Path

import cloudpickle
import numpy as np
import pytest

import treadle as wp

from _core.interop.kernels import double
from processes import run_python

EXAMPLE = Path(__file__).parents[3] / "examples" / "mpi_heat.py"

# Everything is declared in `__main__`, which another process cannot import.
DECLARATIONS = """
import sys
from typing import Any

import numpy as np

import treadle as wp

OFFSET = 100.0
vec5 = wp.types.vector(5, float)

@wp.struct
class Settings:
    gain: vec5
    table: wp.array[float]

    def first_gain(self):
        return Settings(self.gain).gain[0]

@wp.func
def amplify(x: float, settings: Settings):
    return x * settings.gain[1] + settings.table[1]

@wp.func
def amplify(x: int, settings: Settings):
    return amplify(float(x), settings)

def make(powers):
    @wp.kernel
    def apply(settings: Settings, values: wp.array[Any]):
        i = wp.tid()
        values[i] = amplify(i, settings) + values[i] * wp.static(2.0 ** powers[0]) + OFFSET
    powers[0] = 0
    return apply

def task(kernel, settings, values):
    wp.launch(kernel, len(values), [settings, values])
    return values, settings

settings = Settings(vec5(1, 2, 3, 4, 5), wp.array([0.0, 0.5], dtype=float))
arguments = make([3]), settings, wp.ones(3, dtype=float)
"""
EXPECTED = "[108.5, 110.5, 112.5]"


@pytest.mark.parametrize("pickler", [pickle, cloudpickle])
def test_what_can_be_imported_goes_by_name(pickler):
    for declared in (double, wp.overload(double, [wp.array[int], wp.array[int]]), wp.sin, wp.vec3):
        assert pickler.loads(pickler.dumps(declared)) is declared


@pytest.mark.parametrize("before", ["", "task(*arguments[:2], wp.ones(1, dtype=float))"], ids=["new", "compiled"])
def test_cloudpickle_carries_declarations_to_a_new_process(tmp_path, before):
    sending = f"{before}\nimport cloudpickle\nopen(sys.argv[1], 'wb').write(cloudpickle.dumps((task, arguments)))"
    run_python(DECLARATIONS + sending, tmp_path / "task")
    receiving = """
    import pickle, sys
    task, arguments = pickle.load(open(sys.argv[1], "rb"))
    values, settings = task(*arguments)
    print(values.list(), settings.first_gain())
    """
    assert run_python(receiving, tmp_path / "task") == f"{EXPECTED} 1.0\n"


def test_options_and_custom_gradients_travel_with_a_kernel():
    @wp.func
    def identity(x: float):
        return x

    @wp.func_grad(identity)
    def identity_gradient(x: float, adjoint: float):
        wp.adjoint[x] += 7.0 * adjoint

    @wp.kernel(module="unique", module_options={"max_unroll": 3})
    def apply(x: wp.array[float], out: wp.array[float]):
        out[0] = identity(x[0])

    received = pickle.loads(cloudpickle.dumps(apply))
    x, out = (wp.ones(1, dtype=float, requires_grad=True) for _ in range(2))
    with wp.Tape() as tape:
        wp.launch(received, 1, [x, out])
    tape.backward(out)
    assert received is not apply and received.option("max_unroll") == 3 and x.grad.list() == [7.0]


def test_a_dask_cluster():
    on_dask = """
from distributed import Client, LocalCluster

options = {"n_workers": 2, "threads_per_worker": 1, "host": "127.0.0.1", "dashboard_address": None}
options["scheduler_kwargs"] = {"dashboard_address": "127.0.0.1:0"}
with LocalCluster(**options) as cluster, Client(cluster) as client:
    for worker in client.scheduler_info()["workers"]:
        values, returned = client.submit(task, *arguments, workers=[worker], pure=False).result()
        wp.launch(arguments[0], 0, [returned, values])  # What comes back has the types that were sent.
        print(values.list())
"""
    assert run_python(DECLARATIONS + on_dask) == f"{EXPECTED}\n" * 2


def mpiexec(ranks, *arguments, **environment):
    launcher = shutil.which("mpiexec", path=os.pathsep.join([os.path.dirname(sys.executable), os.environ["PATH"]]))
    command = [launcher, "-n", str(ranks), sys.executable, *map(str, arguments)]
    done = subprocess.run(command, env=os.environ | environment, capture_output=True, text=True, timeout=120)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def test_three_ranks_that_share_an_empty_cache_agree_with_one_process(tmp_path):
    def heat(ranks, steps):
        options = ["--side", 20, "--steps", steps, "-o", tmp_path / "heat.npy"]
        mpiexec(ranks, EXAMPLE, *options, TREADLE_CACHE_PATH=str(tmp_path / "cache"))
        return np.load(tmp_path / "heat.npy")

    together = heat(3, 12)
    np.testing.assert_array_equal(together, heat(1, 12))
    expected = heat(1, 0).astype(float)
    for _ in range(12):
        padded = np.pad(expected, 1)
        around = sum(np.roll(padded, shift, axis) for shift in (-1, 1) for axis in range(3))[1:-1, 1:-1, 1:-1]
        expected += 0.15 * (around - 6 * expected)
    assert expected.max() > 0.5
    np.testing.assert_allclose(together, expected, atol=1e-6)


def test_mpi_uses_an_arrays_own_memory_and_ranks_divide_the_cores():
    code = """
import os
from mpi4py import MPI
import treadle as wp
from treadle._core.cpu.pool import usable_cores

values = wp.full(3, MPI.COMM_WORLD.rank + 1.0, dtype=wp.vec2d)
assert MPI.buffer(values).address == values.ptr
MPI.COMM_WORLD.Allreduce(MPI.IN_PLACE, values)
assert (values.numpy() == 3).all()
assert usable_cores() <= max(1, os.cpu_count() // 2)
"""
    mpiexec(2, "-c", code)
