import hashlib
import importlib.util
import json
import math
import os
import tempfile
import zlib
from pathlib import Path

import pytest

import treadle as wp
from treadle._core.cpu import compile_queue
from treadle._core.cpu.launch import machine_code
from treadle._core.cuda import nvrtc
from treadle._core.passes import pipeline
from treadle._core.runtime import observers
from treadle._core.settings.scopes import global_values

import optional_packages
from double import Double, can_build_double

pipeline.verifies = True


def pytest_addoption(parser):
    parser.addoption("--every", type=int, default=1, metavar="N", help="run one test in N, for a slow machine")


def pytest_collection_modifyitems(config, items):
    """By name, so that a new test does not change which of the others run."""
    if (every := config.getoption("every")) > 1:
        is_kept = {item: zlib.crc32(item.nodeid.encode()) % every == 0 for item in items}
        config.hook.pytest_deselected(items=[item for item in items if not is_kept[item]])
        items[:] = filter(is_kept.get, items)


def pytest_configure(config):
    if not optional_packages.has_dev_extra():
        config.pluginmanager.register(optional_packages)
    # Keep the tests, and the processes that they start, out of the user's kernel cache.
    cache = tempfile.TemporaryDirectory(prefix="treadle-tests-")
    os.environ["TREADLE_CACHE_PATH"] = cache.name
    config.add_cleanup(cache.cleanup)
    config.add_cleanup(compile_queue.finish_all)
    machine_code.LEAST_KERNELS_FOR_DRAFTS = math.inf  # Whether a launch gets a draft would depend on timing.
    if folder := os.environ.get("KEEP_CUDA_SOURCES"):
        nvrtc.compile_source = _keeping_sources(nvrtc.compile_source, Path(folder))


def _keeping_sources(compile_source, folder):
    """For tools/recompile_cuda.py."""
    folder.mkdir(parents=True, exist_ok=True)

    def compile_and_keep(source, name, flags, output):
        image = compile_source(source, name, flags, output)
        text = json.dumps({"source": source, "name": name, "flags": list(flags), "output": output})
        (folder / f"{hashlib.sha256(text.encode()).hexdigest()}.json").write_text(text)
        return image

    return compile_and_keep


@pytest.fixture(scope="session")
def nvrtc_installed():
    if importlib.util.find_spec("cuda") is None or not wp.get_cuda_supported_archs():
        pytest.skip("needs the extra `cuda`")


@pytest.fixture(autouse=True)
def _keeps_config():
    before = dict(global_values)
    yield
    for name, value in before.items():
        if global_values[name] != value:
            setattr(wp.config, name, value)


@pytest.fixture(autouse=True)
def _forgets_tapes():
    """A tape that waits for the garbage collector would send the launches of later tests down the observed path."""
    yield
    for watch in [observer for observer in observers.active if observer.guards_gradients]:
        watch._clients.clear()
        observers.active.remove(watch)


@pytest.fixture(autouse=True)
def _forgets_loaded_modules():
    """Ahead-of-time code stays in a device for good, and would serve the next test's module of the same name."""
    yield
    wp.get_device("cpu").prebuilt.clear()


@pytest.fixture(scope="session")
def _built_double(nvrtc_installed, tmp_path_factory):
    if wp.is_cuda_available():
        pytest.skip("the driver double cannot be loaded beside a real driver")
    if not can_build_double():
        pytest.skip("the driver double needs Linux, gcc, g++ and the package nvidia-cuda-runtime")
    return Double(tmp_path_factory.mktemp("double"))


@pytest.fixture
def on_the_cpu():
    with wp.ScopedDevice("cpu"):
        yield


@pytest.fixture
def double(_built_double):
    """The driver double, as the default device. It cannot run libmathdx's code."""
    wp.config.enable_mathdx_gemm = wp.config.enable_mathdx_solver = False
    with _built_double.in_place():
        yield _built_double
        wp.synchronize()


@pytest.fixture(params=["double", pytest.param("hardware", marks=pytest.mark.gpu)])
def device(request):
    """`cuda:0`, as the default device: once the double's, and once a real GPU's."""
    if request.param == "double":
        request.getfixturevalue("double")
    elif not wp.is_cuda_available():
        pytest.skip("needs a GPU")
    with wp.ScopedDevice("cuda:0") as chosen:
        yield chosen


@pytest.fixture(params=["cpu", "double", pytest.param("hardware", marks=pytest.mark.gpu)])
def anywhere(request):
    """As `device`, and once the CPU."""
    if request.param == "double":
        request.getfixturevalue("double")
    elif request.param == "hardware" and not wp.is_cuda_available():
        pytest.skip("needs a GPU")
    with wp.ScopedDevice("cpu" if request.param == "cpu" else "cuda:0") as device:
        yield device
