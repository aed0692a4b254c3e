"""The time to a first result is mostly that of imports, so a plain program loads only what it uses."""

import json
from fnmatch import fnmatchcase

import pytest

from processes import run_python

SCRIPT = """
    import builtins, gc, json, sys

    imported, usual_import = set(), builtins.__import__

    def noting_import(name, globals=None, *more, **named):
        if (globals or {}).get("__name__", "").startswith("treadle"):
            imported.add(name)
        return usual_import(name, globals, *more, **named)

    builtins.__import__ = noting_import
    import treadle as wp

    collections = []
    gc.collect()
    gc.callbacks.append(lambda phase, details: collections.append(phase))

    @wp.kernel
    def fill(x: wp.array[float]):
        x[wp.tid()] = 2.0

    wp.launch(fill, 8, [x := wp.zeros(8, device="cpu")], device="cpu")
    assert x.list() == [2.0] * 8
    modules = [*imported, *(name for name in sys.modules if name.startswith("treadle._core."))]
    pool = list(sys.modules["treadle._core.cpu.pool.native"]._libraries)
    print(json.dumps({"modules": modules, "collections": collections.count("start"), "pool": pool}))
"""

# A feature that needs one of these imports it inside the function that uses it.
UNUSED = """
    accel* aot* autograd* cli* cuda* fields* interop* optim* snippets* utils*
    runtime.cuda* runtime.graphs* runtime.launch.adjoint* runtime.snippets* runtime.tape*
    frontend.host passes.autodiff* passes.blocks* ir.interpreter ir.verifier library.*.*
    cpu.blocks* cpu.math* cpu.replay* cpu.transforms.licm cpu.transforms.loop_partitioning
"""
UNUSED_WHEN_WARM = "cpu.compiler cpu.cost cpu.emit* cpu.launch.planning cpu.pipeline cpu.transforms* passes.pipeline"
SLOW_TO_IMPORT = {"concurrent", "dataclasses", "hashlib", "json", "logging", "subprocess"}


@pytest.fixture(scope="module")
def starts(tmp_path_factory):
    cache = tmp_path_factory.mktemp("cache")
    return {kind: json.loads(run_python(SCRIPT, TREADLE_CACHE_PATH=cache)) for kind in ("cold", "warm")}


def matching(start, patterns):
    names = (name.removeprefix("treadle._core.") for name in start["modules"] if name.startswith("treadle._core."))
    return sorted(name for name in names if any(fnmatchcase(name, pattern) for pattern in patterns.split()))


@pytest.mark.parametrize("kind", ["cold", "warm"])
def test_a_start_loads_no_feature_that_it_does_not_use(starts, kind):
    assert matching(starts[kind], UNUSED) == []
    assert SLOW_TO_IMPORT.isdisjoint(starts[kind]["modules"])
    assert starts[kind]["pool"] == ["launch"]


def test_a_warm_start_loads_no_pass_of_the_back_end(starts):
    assert matching(starts["warm"], UNUSED_WHEN_WARM) == []
    assert all(matching(starts["cold"], pattern) for pattern in UNUSED_WHEN_WARM.split())


def test_the_garbage_collector_does_not_search_what_is_being_imported(starts):
    assert starts["warm"]["collections"] <= 3  # It would be about ten.
