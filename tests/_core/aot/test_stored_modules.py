"""Ahead-of-time modules that earlier builds wrote still run. If one of these fails, see CONTRIBUTING.md."""

import ast
import importlib
import json
import math
import pkgutil
import struct
import sys
import tarfile
from pathlib import Path

import numpy as np
import pytest

import treadle as wp
from treadle._core import ir
from treadle._core.aot import artifacts, machine_code, modules
from treadle._core.aot.plain import from_plain, to_plain
from treadle._core.aot.stored_ir import RECORDS, restore_kernel, store_kernel
from treadle._core.cuda import nvrtc
from treadle._core.cuda.errors import missing_extra
from treadle._core.ir.faults import ERROR_CLASSES
from treadle._core.ir.grid import BLOCK_INDEX, GRID_SIZE
from treadle._core.ir.verifier import verify
from treadle._core.passes import simplify
from treadle._core.runtime.devices import device as devices
from treadle._core.runtime.launch import modules as declared
from treadle._core.settings.registry import OPTIONS

from double import cubins

STORED = Path(__file__).parent / "stored"
ARCHIVES = sorted(STORED.glob("*.tar.xz"))


def declare(name, has_bodies=True):
    tree = ast.parse((STORED / f"{name}.py").read_text())
    for node in tree.body:
        if not has_bodies and isinstance(node, ast.FunctionDef) and "wp.kernel" in ast.unparse(node.decorator_list[0]):
            node.body = [ast.Pass()]
    return wp.exec_source(ast.unparse(tree), {"__name__": name})


@pytest.fixture(autouse=True)
def _has_its_own_modules(monkeypatch):
    monkeypatch.setattr(declared, "_modules", dict(declared._modules))


@pytest.fixture(params=ARCHIVES, ids=lambda path: path.name.removesuffix(".tar.xz"))
def folder(request, tmp_path):
    """Holds the files of an archive."""
    folder = tmp_path / request.param.name
    folder.mkdir()
    with tarfile.open(request.param) as archive:
        for member in archive:
            (folder / member.name).write_bytes(archive.extractfile(member).read())
    return folder


@pytest.fixture
def load(folder, monkeypatch):
    """Loads as a later build would, whose front end and reverse mode give other IR for the same source."""
    identity = devices.build_identity
    for user in (devices, modules):
        monkeypatch.setattr(user, "build_identity", lambda *build: "later " + identity(*build))
    monkeypatch.setattr(artifacts, "this_build", lambda: "a later build")

    def load(name, form):
        if form == "hashed" and sys.implementation.cache_tag not in folder.name:
            pytest.skip("the hash covers bytecode, which differs in this Python")
        monkeypatch.setattr(wp.get_device(), "prebuilt", {})
        names = declare(name, has_bodies=form != "without source")
        wp.load_aot_module(name, module_dir=folder, strip_hash=form != "hashed")
        return names

    return load


def check_forward(names, capfd):
    rng = np.random.default_rng(0)
    x = rng.random(64, np.float32)
    wp.launch(names["wave"], 64, [wp.array(x), y := wp.zeros(64)])
    np.testing.assert_allclose(y.numpy(), np.sin(x) + x**3, rtol=1e-5)
    wp.launch_tiled(names["sum_of_squares"], 1, [wp.array(x), total := wp.zeros(1)])
    np.testing.assert_allclose(total.numpy(), x @ x, rtol=1e-5)

    body, places, turn = names["Body"](), rng.integers(0, 9, (3, 5, 2)), np.array([[1, 2], [-3, 4]])
    body.mass, body.turn, body.places = 0.1, wp.mat22(turn), wp.array(places, dtype=wp.vec2)
    wp.launch(names["move"], (3, 5), [body, wp.vec2(1, 2), out := wp.zeros((3, 5, 2), dtype=wp.float64)])
    np.testing.assert_array_equal(out.numpy(), 0.1 * np.minimum(places @ turn.T + [1, 2], 20))

    # 6, 3, 10, 5, 16, 8, 4, 2, 1. Each start adds the number after it to the count of its steps.
    starts = wp.indexedarray(wp.array(np.arange(9), dtype=int), [wp.array([6, 3, 5, 6], dtype=int)])
    wp.launch(names["count_steps"], 4, [starts, counts := wp.zeros(9, dtype=wp.int64)])
    assert counts.numpy().tolist() == [0, 0, 0, 0, 0, 16, 0, 10, 6]

    values = wp.array([7, 200], dtype=wp.uint8)
    wp.launch(names["announce"], 1, [values, -1])
    wp.synchronize()
    assert "value 200\n" in capfd.readouterr().out
    with pytest.raises(IndexError, match=r"(?s)index 2 .* 'values' with shape \(2,\).*line \d+\n +wp.printf"):
        wp.launch(names["announce"], 1, [values, 2])
        wp.synchronize()


def check_backward(names):
    start = np.random.default_rng(1).random(64, np.float32)
    x, y, total = wp.array(start, requires_grad=True), wp.zeros(64, requires_grad=True), wp.zeros(1, requires_grad=True)
    with wp.Tape() as tape:
        wp.launch(names["wave"], 64, [x, y])
        wp.launch_tiled(names["sum_of_squares"], 1, [y, total])
    tape.backward(total)
    wave = np.sin(start) + start**3
    np.testing.assert_allclose(total.numpy(), np.sum(wave**2), rtol=1e-5)
    np.testing.assert_allclose(x.grad.numpy(), 2 * wave * (np.cos(start) + 5), rtol=1e-5)


FORMS = pytest.mark.parametrize("form", ["hashed", "stripped", "without source"])


@FORMS
def test_on_the_cpu(load, form, capfd):
    with wp.ScopedDevice("cpu"):
        check_forward(names := load("language", form), capfd)
        if form != "without source":
            check_backward(names)


@FORMS
def test_on_cuda_without_nvrtc(device, request, folder, load, form, capfd, monkeypatch):
    def absent(*arguments):
        raise missing_extra("cuda", "NVRTC")

    if "double" in request.fixturenames:
        for path in folder.glob("*.cubin"):
            image, source = path.read_bytes(), path.with_suffix("").with_suffix(".cu").read_text()
            request.getfixturevalue("double").introduce(image, cubins.entries(image), source)
    elif device.arch // 10 != 9:
        pytest.skip("the stored cubins are for sm_90")
    with monkeypatch.context() as patch:
        for name in ("version", "supported_archs", "compile_source"):
            patch.setattr(nvrtc, name, absent)
        check_forward(names := load("language", form), capfd)
        if form != "without source":
            check_backward(names)


@pytest.mark.parametrize("form", ["hashed", "without source"])
def test_on_cuda_from_the_ir(double, load, form, capfd, monkeypatch):
    monkeypatch.setattr("treadle._core.cuda.translation.LAUNCH_CONTRACT", None)
    check_forward(names := load("language", form), capfd)
    if form != "without source":
        check_backward(names)


def test_queries_read_the_objects_of_this_build(load):
    points = np.random.default_rng(2).random((50, 3), np.float32)
    offsets = points[:, None] - points
    with wp.ScopedDevice("cpu"):
        names, places = load("geometry", "without source"), wp.array(points, dtype=wp.vec3)
        grid, bvh = wp.HashGrid(8, 8, 8), wp.Bvh(places, places)
        grid.build(places, 0.3)
        wp.launch(names["count_near"], 50, [grid.id, bvh.id, places, 0.3, counts := wp.zeros((2, 50), dtype=int)])
        corners = wp.array([[0, 0, 2], [1, 0, 3], [1, 1, 3], [0, 1, 2]], dtype=wp.vec3)
        roof = wp.Mesh(corners, wp.array([0, 1, 2, 0, 2, 3], dtype=int))
        wp.launch(names["cast_up"], 50, [roof.id, places, hits := wp.zeros_like(places)])
    near = [np.linalg.norm(offsets, order, axis=2) <= 0.3 for order in (2, np.inf)]
    np.testing.assert_array_equal(counts.numpy(), np.sum(near, axis=2))
    np.testing.assert_allclose(hits.numpy(), np.column_stack([points[:, :2], 2 + points[:, 0]]), atol=1e-5)


@pytest.mark.parametrize("leaf_size", [1, 5])
def test_queries_follow_trees_that_were_made_before_the_loading(load, leaf_size):
    points = np.random.default_rng(3).integers(0, 64, (2, 2100, 3)) / 8
    heights = np.arange(2100)[:, None, None] * [2, 0, 1] + np.array([[-1, -1, 1], [1, -1, 1], [0, 1, 1]]) / 2
    with wp.ScopedDevice("cpu"):
        places, grid = wp.array(points[0], dtype=wp.vec3), wp.HashGrid(8, 8, 8)
        bvh = wp.Bvh(places, places, leaf_size=leaf_size)
        corners, indices = wp.array(heights.reshape(-1, 3), dtype=wp.vec3), wp.array(np.arange(6300), dtype=int)
        stairs, starts = wp.Mesh(corners, indices, bvh_leaf_size=leaf_size), np.arange(2100)[:, None] * [2, 0, 1]
        names = load("geometry", "without source")
        for step, now in enumerate(points):
            if step:
                places.assign(now)
                bvh.refit()
                stairs.points = wp.array(heights.reshape(-1, 3) + np.array([0, 0, 1]), dtype=wp.vec3)
            grid.build(places, 0.5)
            counts, hits = wp.zeros((2, 2100), dtype=int), wp.zeros(2100, dtype=wp.vec3)
            wp.launch(names["count_near"], 2100, [grid.id, bvh.id, places, 0.5, counts])
            wp.launch(names["cast_up"], 2100, [stairs.id, wp.array(starts, dtype=wp.vec3), hits])
            np.testing.assert_array_equal(counts.numpy()[1], (abs(now[:, None] - now) <= 0.5).all(2).sum(1))
            np.testing.assert_allclose(hits.numpy(), starts + np.array([0, 0, 0.5 + step]), atol=1e-3)


def test_every_stored_entry_is_well_formed(folder):
    paths = [path.with_suffix("") for path in folder.glob("*.meta")]
    assert paths
    for path in paths:
        for entry in artifacts.read(path).entries:
            verify(entry.kernel.function)


def test_every_format_has_an_archive():
    formats = {path.name.partition(".")[0] for path in ARCHIVES}
    assert formats == {f"format{n}" for n in range(artifacts.FIRST_FORMAT, artifacts.FORMAT_VERSION + 1)}


def test_stored_ir_means_what_it_did():
    """A line that is only added needs no more than its place in the file. Any other change needs a migration."""
    now = [f"primitive {p.name} {p.arity} {p.accepts or None} {p.result} {p.effect}" for p in ir.PRIMITIVES.values()]
    now += [f"field {name}.{field}" for name, record in machine_code.cuda_records().items() for field in record._fields]
    now += [f"field Kernel.{field}" for field in ir.Kernel._fields]
    now += [f"field Entry.{field}" for field in artifacts.Entry._fields]
    now += [f"field {c.__name__}.{slot}" for c in (ir.Function, ir.Region, ir.Node, ir.Value) for slot in c.__slots__]
    now += [f"scalar {scalar.name}" for scalar in ir.SCALAR_TYPES] + [f"check {kind}" for kind in ERROR_CLASSES]
    now += [f"place {name}" for name in (*BLOCK_INDEX, *GRID_SIZE)]
    assert set(now) == set((STORED / "vocabulary.txt").read_text().splitlines())


def test_every_record_of_the_ir_can_be_stored():
    names = [f"{ir.__name__}.{each.name}" for each in pkgutil.iter_modules(ir.__path__)]
    classes = {value for name in names for value in vars(importlib.import_module(name)).values() if is_record(value)}
    never_in_a_node = {"AccessOperands", "ArrayView", "Kernel", "Machine", "Primitive", "TileLayout", "_Pause"}
    stored_as_its_base = {"_Marked"}
    assert {record.__name__ for record in classes - set(RECORDS.values())} == never_in_a_node | stored_as_its_base


def is_record(value):
    return isinstance(value, type) and issubclass(value, tuple)


def test_a_new_option_changes_the_hash_only_where_it_is_set(monkeypatch):
    module = declare("geometry")["cast_up"].module
    before = module.get_module_identifier()
    monkeypatch.setitem(OPTIONS, "novelty", OPTIONS["fuse_fp"])
    assert module.get_module_identifier() == before
    module.options["novelty"] = False
    assert module.get_module_identifier() != before


@pytest.mark.parametrize("name", ["language", "geometry"])
def test_ir_comes_back_as_it_was_stored(name):
    declare(name)
    for kernel in wp.get_module(name).latest_kernels():
        lowered = kernel.lower("cuda")[0]
        lowered = lowered._replace(function=simplify(lowered.function))
        restored = restore_kernel(json.loads(json.dumps(store_kernel(lowered))))
        assert ir.format_function(restored.function) == ir.format_function(lowered.function)
        assert restored[1:] == lowered[1:]


def test_constants_keep_their_bits():
    constants = (-0.0, math.inf, -math.nan, 5e-324, 0.1)
    restored = from_plain(json.loads(json.dumps(to_plain((constants, 2**64 - 1, True), {}), allow_nan=False)), {})
    assert struct.pack("5d", *restored[0]) == struct.pack("5d", *constants)
    assert repr(restored[1:]) == repr((2**64 - 1, True))
