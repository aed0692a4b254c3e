"""What earlier releases pickled still opens, and their ahead-of-time files are still found."""

import importlib
import io
import json
import pickle
import subprocess
import sys
import zipfile
from pathlib import Path

import numpy as np
import pytest

import treadle as wp
from treadle._core.errors import USER_ERRORS
from treadle._core.runtime.launch import modules
from treadle._core.types.composites import Composite
from treadle._core.types.structs import StructInstance

HERE = Path(__file__).parent
ARCHIVES = pytest.mark.parametrize("archive", sorted(HERE.glob("*.zip")), ids=lambda path: path.stem)
PROTOCOLS = pytest.mark.parametrize("protocol", range(2, 6))
NEEDS_NUMPY_2 = pytest.mark.skipif(
    np.lib.NumpyVersion(np.__version__) < "2.0.0", reason="NumPy 1 cannot open the pickles of NumPy 2"
)


@pytest.fixture
def samples(monkeypatch):
    monkeypatch.syspath_prepend(HERE)
    monkeypatch.setattr(modules, "_modules", dict(modules._modules))
    with wp.ScopedDevice("cpu"):
        yield importlib.import_module("samples")


def contents(value):
    """Something that `==` compares in full."""
    if isinstance(value, dict):
        return {name: contents(member) for name, member in value.items()}
    if isinstance(value, list):
        return list(map(contents, value))
    if isinstance(value, wp.indexedarray):
        return "indexed", value.shape, contents([value.data, value.indices])
    if isinstance(value, wp.array):
        elements = contents(value.list()) if value.size else None
        return value.array_type, value.shape, elements, contents(value.grad)
    if isinstance(value, StructInstance):
        return type(value), contents(vars(value))
    if isinstance(value, wp.optim.Adam | wp.optim.SGD):
        return type(value), contents([value.lr, value.t, value.params, list(value._state())])
    if isinstance(value, type(wp.array2d)):
        return value[float]
    return type(value), bytes(value) if isinstance(value, Composite) else value


@ARCHIVES
@PROTOCOLS
@NEEDS_NUMPY_2
def test_stored_pickles_open_whole(samples, archive, protocol):
    opened = pickle.loads(zipfile.Path(archive, f"{protocol}.pickle").read_bytes())
    assert contents(opened) == contents(samples.data() | (samples.declared() if protocol >= 4 else {}))
    opened["vectors"][0][1] = 9.0
    assert opened["vectors"][0] + wp.vec3(1) == wp.vec3(2, 10, 4)
    np.testing.assert_array_equal(opened["indexed"][0].numpy(), samples.NUMBERS[:, [2, 0]])
    opened["optimisers"][1].step([wp.array([4.0, -4.0], dtype=float)])
    assert opened["optimisers"][1].params[0].list() == [-1.0, 4.0]


@ARCHIVES
@NEEDS_NUMPY_2
def test_they_open_where_nothing_has_imported_treadle(archive):
    script = """
import pickle, sys, zipfile
for protocol in (2, 5):
    assert pickle.loads(zipfile.Path(sys.argv[1], f"{protocol}.pickle").read_bytes())["gradient"].grad.list()[0] == 0.5
import treadle as wp
assert not any(hasattr(wp, name) for name in ("runtime", "settings", "errors", "accel"))
assert not hasattr(wp.types, "composites") and not hasattr(wp.optim, "adam")
wp.install_as_warp()
try:
    import warp.runtime
except ModuleNotFoundError:
    assert not hasattr(wp, "runtime")
else:
    sys.exit("an old module passes for a part of Warp")
"""
    subprocess.run([sys.executable, "-B", "-c", script, archive], cwd=HERE, check=True)


@pytest.mark.parametrize("path", ["runtime.arrays\narray", "types.composites\nvector_3_float32", "optim.adam\nAdam"])
def test_an_old_name_can_be_the_first_that_a_process_meets(path):
    script = "import pickle, sys; pickle.load(sys.stdin.buffer)"
    subprocess.run([sys.executable, "-c", script], input=f"ctreadle.{path}\n.".encode(), check=True)


@PROTOCOLS
def test_new_pickles_name_only_public_paths(samples, protocol):
    named = set()

    class Recorder(pickle.Unpickler):
        def find_class(self, module, name):
            named.add(module)
            return super().find_class(module, name)

    values = samples.data() | samples.declared()
    assert contents(Recorder(io.BytesIO(pickle.dumps(values, protocol))).load()) == contents(values)
    assert {name for name in named if name.startswith("treadle")} == {"treadle", "treadle.types", "treadle.optim"}


@ARCHIVES
def test_modules_have_the_names_that_they_had(samples, archive):
    stored = zipfile.Path(archive, f"{sys.implementation.cache_tag}.json")
    if not stored.exists():
        pytest.skip("the hash covers bytecode, which differs in this Python")
    identifier = importlib.import_module("write").identifier
    del sys.modules["write"]
    assert [name for name, old in json.loads(stored.read_text()).items() if identifier(name) != old] == []


def test_built_ins_and_exceptions_are_pickled_under_paths_that_stay():
    data = pickle.dumps([wp.sin, *(kind("text") for kind in USER_ERRORS)])
    function, *errors = pickle.loads(data)
    assert b"_core" not in data and function is wp.sin and tuple(map(type, errors)) == USER_ERRORS
