"""Modules that are compiled ahead of time, and loaded without compiling."""

import itertools
import pathlib

import numpy as np
import pytest

import treadle as wp
from treadle._core import ir
from treadle._core.aot import artifacts, machine_code
from treadle._core.cpu import compiler
from treadle._core.cuda import nvrtc, translation
from treadle._core.runtime.cuda import queries

from processes import run_python

SOURCE = """
import treadle as wp

@wp.func(inline=False)
def scaled(x: float):
    return {factor} * x

@wp.func_grad(scaled)
def scaled_adjoint(x: float, adjoint: float):
    wp.adjoint[x] += {factor} * adjoint

@wp.kernel
def scale(x: wp.array[float], y: wp.array[float]):
    y[wp.tid()] = scaled(x[wp.tid()])

@wp.kernel(enable_backward=False)
def total(x: wp.array[float]):
    wp.tile_store(x, wp.tile_sum(wp.tile_load(x, shape=64)))
"""
PRODUCT = """
import treadle as wp

@wp.kernel
def scale(x: wp.array[float], y: wp.array[float]):
    y[wp.tid()] = {factor} * x[wp.tid()]
"""
_numbers = itertools.count()


@pytest.fixture
def define():
    """Declares the module anew. Its options differ from those of other tests, which share the devices."""
    name = f"ahead{next(_numbers)}"
    wp.set_module_options({"max_unroll": 100 + next(_numbers)}, name)

    def define(factor, source=SOURCE):
        scope = {"__name__": name}
        wp.exec_source(source.format(factor=factor), scope)
        return wp.get_module(name)

    return define


def scaled(module, device, step=1):
    x, y = wp.ones(64, dtype=float, device=device), wp.zeros(64, dtype=float, device=device)
    wp.launch(module.kernels["scale"], 64 // step, [x[::step], y], device=device)
    return y.numpy()[0]


def test_a_cpu_module_runs_without_compiling_its_kernels(define, tmp_path, monkeypatch):
    (path,) = wp.compile_aot_module(define(2.0), "cpu", module_dir=tmp_path)
    assert path.suffix == ".o"
    wp.config.cache_kernels = False
    wp.load_aot_module(module := define(2.0), "cpu", module_dir=tmp_path)
    with monkeypatch.context() as patch:
        patch.delattr(compiler, "translate")
        assert scaled(module, "cpu") == 2
    assert scaled(module, "cpu", step=2) == 2


@pytest.mark.parametrize("use_ptx", [False, True])
def test_a_cuda_module_runs_forward_and_backward_without_nvrtc(double, define, tmp_path, monkeypatch, use_ptx):
    (path,) = wp.compile_aot_module(define(2.0), arch=80 if use_ptx else 90, module_dir=tmp_path, use_ptx=use_ptx)
    assert path.name.endswith(".sm80.ptx" if use_ptx else ".sm90.cubin")
    wp.config.cache_kernels = False
    monkeypatch.delattr(nvrtc, "compile_source")
    wp.load_aot_module(module := define(2.0), module_dir=tmp_path)
    x, y = (wp.ones(64, dtype=float, requires_grad=True) for _ in range(2))
    with wp.Tape() as tape:
        wp.launch(module.kernels["scale"], 64, [x, y])
    tape.backward(grads={y: wp.ones(64, dtype=float)})
    wp.launch_tiled(module.kernels["total"], 1, [y])
    assert y.numpy()[0] == 128
    np.testing.assert_array_equal(x.grad.numpy(), 2)


def test_the_hash_ties_the_files_to_the_source_unless_it_is_stripped(define, tmp_path):
    for strip_hash in (False, True):
        wp.compile_aot_module(define(2.0), "cpu", module_dir=tmp_path, strip_hash=strip_hash)
    with pytest.raises(FileNotFoundError, match=r"wp_ahead\d+_[0-9a-f]{7}\.o"):
        wp.load_aot_module(define(3.0), "cpu", module_dir=tmp_path, strip_hash=False)
    wp.load_aot_module(module := define(3.0), "cpu", module_dir=tmp_path, strip_hash=True)
    assert scaled(module, "cpu") == scaled(module, "cpu", step=2) == 2
    wp.compile_aot_module(module, "cpu", module_dir=tmp_path)
    wp.load_aot_module(module, "cpu", module_dir=tmp_path)
    assert scaled(module, "cpu") == 3


def test_another_process_finds_the_files(define, tmp_path):
    module = define(2.0)
    wp.compile_aot_module(module, "cpu", module_dir=tmp_path)
    code = """
        import sys, treadle as wp
        name, source, unroll, folder = sys.argv[1:]
        wp.exec_source(source, {"__name__": name})
        wp.set_module_options({"max_unroll": int(unroll)}, name)
        wp.load_aot_module(name, "cpu", module_dir=folder)
        print(len(wp.get_module(name).kernels["scale"].compiled(wp.get_device("cpu")).program._code.variants))
    """
    assert run_python(code, module.name, SOURCE.format(factor=2.0), module.options["max_unroll"], tmp_path) == "1\n"


def test_cpu_code_of_another_build_is_neither_run_nor_kept(define, tmp_path, monkeypatch):
    def write_useless_code(program, start):
        return b"no object code", {"start": 0, "stop": 14, "records": b"no pickle".hex()}

    with monkeypatch.context() as patch:
        patch.setattr(artifacts, "this_build", lambda: "another build")
        patch.setattr(machine_code, "cpu_code", write_useless_code)
        (path,) = wp.compile_aot_module(define(2.0), "cpu", module_dir=tmp_path, strip_hash=True)
    wp.load_aot_module(module := define(3.0), "cpu", module_dir=tmp_path)
    assert scaled(module, "cpu") == 2
    wp.compile_aot_module(define(2.0), "cpu", module_dir=tmp_path)
    assert path.read_bytes() != b"no object code"


def test_an_image_for_another_launch_contract_is_not_run(double, define, tmp_path, monkeypatch):
    wp.compile_aot_module(define(2.0), arch=90, module_dir=tmp_path, strip_hash=True)
    monkeypatch.setattr(translation, "LAUNCH_CONTRACT", translation.LAUNCH_CONTRACT + 1)
    monkeypatch.delattr("treadle._core.runtime.cuda.program.CudaProgram.adopt")
    wp.load_aot_module(module := define(3.0), module_dir=tmp_path)
    assert scaled(module, "cuda:0") == 2


def gradient(module):
    x, y = wp.full(64, 3.0, dtype=float, requires_grad=True), wp.zeros(64, dtype=float, requires_grad=True)
    with wp.Tape() as tape:
        wp.launch(module.kernels["scale"], 64, [x, y])
    tape.backward(grads={y: wp.ones(64, dtype=float)})
    return x.grad.numpy()[0]


def test_gradients_follow_the_source_beside_a_stripped_module_of_another_build(double, define, tmp_path, monkeypatch):
    wp.compile_aot_module(define(2.0), arch=90, module_dir=tmp_path, strip_hash=True)
    monkeypatch.setattr(artifacts, "this_build", lambda: "a later build")
    wp.load_aot_module(module := define(3.0), module_dir=tmp_path)
    assert (scaled(module, "cuda:0"), gradient(module)) == (2, 3)


def test_a_stored_backward_pass_does_not_run_if_it_reads_what_the_tape_may_not_keep(
    double, define, tmp_path, monkeypatch
):
    wp.compile_aot_module(define("x[wp.tid()]", PRODUCT), arch=90, module_dir=tmp_path, strip_hash=True)
    monkeypatch.setattr(artifacts, "this_build", lambda: "a later build")
    monkeypatch.setattr(queries, "get_cuda_supported_archs", list)
    wp.load_aot_module(module := define(5.0, PRODUCT), module_dir=tmp_path)
    assert gradient(module) == 5


def test_files_that_need_a_later_treadle_are_refused(define, tmp_path, monkeypatch):
    module, later = define(2.0), artifacts.FORMAT_VERSION + 1
    with monkeypatch.context() as patch:
        patch.setattr(artifacts, "FORMAT_VERSION", later)
        wp.compile_aot_module(module, "cpu", module_dir=tmp_path)
    with pytest.raises(RuntimeError, match=f"has format {later}.*upgrade Treadle"):
        wp.load_aot_module(module, "cpu", module_dir=tmp_path)
    wp.compile_aot_module(module, "cpu", module_dir=tmp_path)
    monkeypatch.delitem(ir.PRIMITIVES, "mul")
    with pytest.raises(RuntimeError, match=r"uses 'mul'.*upgrade Treadle"):
        wp.load_aot_module(module, "cpu", module_dir=tmp_path)


@pytest.mark.parametrize("version", [1, 2])
def test_files_of_formats_that_no_release_wrote_are_refused(define, tmp_path, monkeypatch, version):
    monkeypatch.setattr(artifacts, "FORMAT_VERSION", version)
    wp.compile_aot_module(module := define(2.0), "cpu", module_dir=tmp_path)
    with pytest.raises(RuntimeError, match=f"has format {version}.*compile it again"):
        wp.load_aot_module(module, "cpu", module_dir=tmp_path)


@pytest.mark.parametrize(
    ("ending", "damage"),
    [
        ("", lambda data: data[:-1]),
        (".meta", lambda data: data[:-1]),
        (".meta", lambda data: data[:40]),
    ],
)
def test_damaged_files_are_refused(define, tmp_path, ending, damage):
    (path,) = wp.compile_aot_module(module := define(2.0), "cpu", module_dir=tmp_path)
    path = path.with_name(path.name + ending)
    path.write_bytes(damage(path.read_bytes()))
    with pytest.raises(RuntimeError, match="damaged"):
        wp.load_aot_module(module, "cpu", module_dir=tmp_path)


def test_a_module_without_kernels(tmp_path):
    with pytest.raises(RuntimeError, match="no kernel to compile"):
        wp.compile_aot_module("holds_nothing", "cpu", module_dir=tmp_path)


def test_a_stripped_module_does_not_stand_in_for_another(define, tmp_path):
    wp.compile_aot_module(define(2.0, PRODUCT), "cpu", module_dir=tmp_path, strip_hash=True)
    wp.load_aot_module(shipped := define(5.0, PRODUCT), "cpu", module_dir=tmp_path)
    wp.exec_source(PRODUCT.format(factor=5.0), {"__name__": f"beside_{shipped.name}"})
    other = wp.get_module(f"beside_{shipped.name}")
    wp.set_module_options(dict(shipped.options), other)
    assert (scaled(shipped, "cpu"), scaled(other, "cpu")) == (2, 5)


def test_a_failed_write_leaves_the_folder_as_it_was(define, tmp_path, monkeypatch):
    def fill_the_disk(file, data, write=pathlib.Path.write_bytes):
        write(file, data)
        if ".meta" in file.name:
            raise OSError("no space left")

    (path,) = wp.compile_aot_module(define(2.0, PRODUCT), "cpu", module_dir=tmp_path, strip_hash=True)
    before = {file: file.read_bytes() for file in tmp_path.iterdir()}
    with monkeypatch.context() as patch, pytest.raises(OSError, match="no space"):
        patch.setattr(pathlib.Path, "write_bytes", fill_the_disk)
        wp.compile_aot_module(define(3.0, PRODUCT), "cpu", module_dir=tmp_path)
    assert {file: file.read_bytes() for file in tmp_path.iterdir()} == before
    path.with_suffix(".o.meta").unlink()
    with pytest.raises(FileExistsError, match="did not write"):
        wp.compile_aot_module(define(3.0, PRODUCT), "cpu", module_dir=tmp_path)


def test_clearing_the_cache_removes_its_modules_and_nothing_else(define, tmp_path, monkeypatch):
    monkeypatch.setattr(wp.config, "kernel_cache_dir", str(tmp_path))
    (path,) = wp.compile_aot_module(define(2.0, PRODUCT), "cpu")
    path.with_name("notes.txt").write_text("mine")
    wp.clear_kernel_cache()
    assert [file.name for file in path.parent.iterdir()] == ["notes.txt"]
