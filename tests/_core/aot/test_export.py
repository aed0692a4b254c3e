"""Exported kernels, called from C and through tvm-ffi."""

import ctypes
import functools
import os
import platform
import re
import shutil
import subprocess
import sys
from pathlib import Path
from typing import Any

import numpy as np
import pytest

import treadle as wp

from _core.aot.exporting import build, load, run_c
from _core.cuda import configs
from generated.accesses import generate_accesses
from generated.dependences import generate_dependences
from generated.programs import generate
from processes import finish, run_python, start_python

tvm_ffi = pytest.importorskip("tvm_ffi")
pytestmark = pytest.mark.skipif(not shutil.which("cc"), reason="needs a C compiler")


@wp.kernel
def axpy(x: wp.array[float], factor: float, y: wp.array[float]):
    i = wp.tid()
    y[i] += factor * wp.exp(x[i])


@wp.struct
class Frame:
    origin: wp.vec3
    scales: wp.array[wp.float64]


@wp.kernel
def place(points: wp.array2d[wp.vec3], frame: Frame, steps: wp.int8, flip: bool):
    i, j = wp.tid()
    points[i, j] = wp.where(flip, -1.0, 1.0) * points[i, j] * float(frame.scales[j]) + frame.origin * float(steps)


@wp.kernel
def histogram(keys: wp.array[int], counts: wp.array[int]):
    key = keys[wp.tid()]
    for _ in range(key):
        wp.atomic_add(counts, key, 1)


@wp.kernel
def running_sum(values: wp.array[int]):
    i = wp.tid()
    if i > 0:
        values[i] += values[i - 1]


@wp.kernel
def rotate(values: wp.array[int]):
    i = wp.tid()
    following = values[(i + 1) % values.shape[0]]
    wp.grid_sync()
    values[i] = following + 100 * wp.block_idx()[1]


@wp.kernel
def row_sums(table: wp.array2d[float], sums: wp.array[float]):
    row = wp.block_idx()[0]
    wp.tile_store(sums, wp.tile_sum(wp.tile_load(table[row], shape=8)), offset=row)


@wp.kernel
def greet(values: wp.array[wp.float16]):
    i = wp.tid()
    wp.printf("%d is %.2f, 100%%\n", i, values[i])


@wp.func_native("return x * 3;")
def triple(x: int) -> int: ...


@wp.kernel
def native(values: wp.array[int]):
    values[wp.tid()] = triple(values[wp.tid()])


@wp.kernel
def mark(values: wp.array[float], value: float):
    if wp.tid() < values.shape[0]:
        values[wp.tid()] = value


@wp.kernel
def count_rows(table: wp.array2d[float]):
    wp.tile_atomic_add(table[wp.tid()], wp.tile_ones(8, dtype=float))


@wp.kernel
def spread(factor: wp.array[int], out: wp.array2d[int]):
    out[wp.tid() // 2, wp.tid() % 2] = factor[0]


@wp.kernel
def echo(
    errno: wp.uint64,
    EOF: wp.float16,
    unix: wp.bfloat16,
    turn: wp.mat22,
    spare: wp.array[float],
    out: wp.array[wp.float64],
):
    """Writes its arguments out."""
    out[0] = wp.float64(errno >> wp.uint64(32))
    out[1] = wp.float64(EOF)
    out[2] = wp.float64(unix)
    out[3] = wp.float64(turn[1, 0])
    out[4] = wp.float64(spare.shape[0])


CONFIGS = {"rotate": wp.LaunchConfig((2, 2), 3, cooperative=True), "row_sums": wp.LaunchConfig(3, 4)}


@pytest.fixture(scope="module")
def on_cpu(tmp_path_factory):
    kernels = [axpy, place, histogram, running_sum, rotate, row_sums, greet, native, count_rows, spread, echo]
    exported = wp.export(kernels, tmp_path_factory.mktemp("cpu"), target="cpu", config=CONFIGS)
    return exported, tvm_ffi.load_module(str(exported.build()))


def tensor(array):
    return tvm_ffi.from_dlpack(array)


C_ON_THE_CPU = """
int main(void) {
    float x[3] = {0, 1, 2}, y[3] = {10, 20, 30};
    int64_t length = 3;
    DLTensor in = {x, {kDLCPU, 0}, 1, {kDLFloat, 32, 1}, &length, NULL, 0}, out = in;
    out.data = y;
    if (kernels_axpy(&in, 2.0f, &out, NULL, NULL)) return 1;
    printf("%f %f %f\\n", y[0], y[1], y[2]);
    printf("%d ", kernels_axpy(&in, 2.0f, &out, &(TreadleDim){1, {4}}, NULL) == TREADLE_INDEX_ERROR);
    puts(kernels_last_error());
    printf("%d ", kernels_axpy(&in, 2.0f, NULL, NULL, NULL) == TREADLE_TYPE_ERROR);
    puts(kernels_last_error());
    TreadleLaunchConfig config = {.grid = {3}, .block = {1}, .has_cluster = true, .cluster = {2}};
    printf("%d ", kernels_axpy(&in, 2.0f, &out, NULL, &config) == TREADLE_VALUE_ERROR);
    puts(kernels_last_error());
}
"""


def test_a_c_program_runs_a_cpu_kernel(tmp_path):
    values, *errors = run_c(wp.export(axpy, tmp_path, target="cpu"), tmp_path, C_ON_THE_CPU).splitlines()
    np.testing.assert_allclose(np.array(values.split(), float), [10, 20, 30] + 2 * np.exp([0, 1, 2]), rtol=1e-6)
    assert errors[0].startswith(
        "1 index 3 is out of bounds for array 'x' with shape (3,), in thread 3 of kernel 'axpy'"
    )
    assert errors[-2].startswith("1 argument 'y' of kernel 'axpy' must be a float32 tensor")
    assert errors[-1] == "1 LaunchConfig.cluster must divide the grid"


C_ON_CUDA = """
#include <dlfcn.h>
int main(void) {
    if (dlopen("libcuda.so.1", RTLD_NOW | RTLD_NOLOAD)) return 2;
    void *driver = dlopen("libcuda.so.1", RTLD_NOW), *context = NULL, *data = NULL;
    float values[3] = {0, 1, 2};
    int64_t length = 3;
    DLTensor tensor = {values, {kDLCUDA, 0}, 1, {kDLFloat, 32, 1}, &length, NULL, 0};
    if (driver) {
#define CALL(name, ...) if (((int (*)())dlsym(driver, #name))(__VA_ARGS__)) return 3
        CALL(cuInit, 0);
        CALL(cuDevicePrimaryCtxRetain, &context, 0);
        CALL(cuCtxSetCurrent, context);
        CALL(cuMemAlloc_v2, &data, sizeof values);
        CALL(cuMemcpyAsync, data, values, sizeof values, NULL);
        tensor.data = data;
    }
    TreadleLaunchConfig config = {.grid = {1}, .block = {3}, .has_priority = true, .priority = -1};
    if (kernels_axpy(&tensor, 2.0f, &tensor, NULL, &config)) return !puts(kernels_last_error());
    CALL(cuMemcpyAsync, values, data, sizeof values, NULL);
    CALL(cuCtxSynchronize);
    printf("%f %f %f", values[0], values[1], values[2]);
}
"""


def test_a_c_program_runs_a_cuda_kernel(double, tmp_path):
    exported = wp.export(axpy, tmp_path)
    with double.launches() as launches:
        output = run_c(exported, tmp_path, C_ON_CUDA, **os.environ | double.environment)
    np.testing.assert_allclose(np.array(output.split(), float), [0, 1, 2] + 2 * np.exp([0, 1, 2]), rtol=1e-6)
    assert [launch["attributes"] for launch in launches] == [{"priority": [-1]}]
    assert "no NVIDIA driver" in subprocess.run([tmp_path / "main"], env={}, capture_output=True, text=True).stdout


def test_another_process_refuses_the_stream_of_an_exported_config(double, tmp_path):
    exported = wp.export(axpy, tmp_path, config=wp.LaunchConfig(grid=1, block=3, stream=wp.Stream()))
    body = "int main(void) { kernels_axpy(NULL, 2.0f, NULL, NULL, NULL); puts(kernels_last_error()); }"
    assert "of the process that exported it" in run_c(exported, tmp_path, body)


def test_values_structs_and_strides(on_cpu):
    points = np.random.default_rng(0).random((5, 80, 3), np.float32)
    origin, scales = np.array([1, 2, 3], np.float32), np.linspace(0, 1, 40)
    for view in (points[:, :40], points[::-1, ::2]):
        expected = -view * scales[:, None] - 7 * origin
        on_cpu[1]["place"](view, origin, scales, -7, True)
        np.testing.assert_allclose(view, expected, rtol=1e-5, atol=1e-5)


def test_atomics_in_a_launch_that_is_shared_among_threads(on_cpu):
    keys, counts = np.random.default_rng(0).integers(0, 9, 100_001, dtype=np.int32), np.zeros(9, np.int32)
    on_cpu[1]["histogram"](keys, counts)
    assert counts.tolist() == (np.bincount(keys) * np.arange(9)).tolist()


def test_threads_that_always_depend_on_each_other_run_in_order(on_cpu):
    values = np.ones(100_001, np.int32)
    on_cpu[1]["running_sum"](values)
    np.testing.assert_array_equal(values, np.arange(1, 100_002))


def test_atomics_on_arrays_that_overlap(on_cpu):
    total = np.zeros(1, np.float32)
    on_cpu[1]["axpy"](np.zeros(50, np.float32), 1.0, np.lib.stride_tricks.as_strided(total, (50,), (0,)))
    row = np.zeros(8, np.float32)
    on_cpu[1]["count_rows"](np.lib.stride_tricks.as_strided(row, (5, 8), (0, 4)))
    assert (total.tolist(), row.tolist()) == ([50], [5] * 8)


def test_a_launch_is_whole_or_asks_for_its_dim(on_cpu):
    library, table, out = on_cpu[1], np.zeros((4, 8), np.float32), np.zeros((3, 2), np.int32)
    for dim in (None, (4,), (4, 256)):
        library["count_rows"](table, dim)
    assert (table == 3).all()
    with pytest.raises(ValueError, match="a dim that ends in 256"):
        library["count_rows"](table, (4, 2))
    with pytest.raises(ValueError, match="needs a dim"):
        library["spread"](np.ones(1, np.int32), out)
    library["spread"](np.ones(1, np.int32), out, (5,))
    assert out.ravel().tolist() == [1, 1, 1, 1, 1, 0]
    library["spread"](np.full(1, 2, np.int32), out, (3, 1))
    assert out.ravel().tolist() == [2, 2, 2, 1, 1, 0]
    with pytest.raises(ValueError, match="cannot have 2 axes; it takes 1"):
        library["spread"](np.ones(1, np.int32), out, (3, 2))
    library["place"](np.zeros((0, 4, 3), np.float32), (1, 2, 3), np.zeros(4), 1, True)


def test_an_output_may_have_room_that_other_indices_fill(tmp_path):
    @wp.kernel
    def stack(x: wp.array[float], both: wp.array[float], table: wp.array2d[float]):
        i = wp.tid()
        both[i] = x[i]
        both[i + len(x)] = -x[i]
        table[i, i] = x[i]

    x, both, table = np.array([1, 2], np.float32), np.zeros(4, np.float32), np.zeros((2, 3), np.float32)
    library = load(wp.export(stack, tmp_path, target="cpu"))
    library(x, both, table)
    assert (both.tolist(), table.tolist()) == ([1, 2, -1, -2], [[1, 0, 0], [0, 2, 0]])
    with pytest.raises(ValueError, match="'table' calls for 3 threads"):
        library(x, both, table.T)


@pytest.mark.parametrize("number", [0.1, -0.0, 1e-7, 2049.0, 65519.0, -np.inf])
def test_arguments_arrive_as_from_a_launch(on_cpu, number):
    exported, launched = np.zeros(5), np.zeros(5)
    wp.launch(echo, 1, [2**64 - 1, number, number, wp.mat22(1, 2, 3, 4), None, launched], device="cpu")
    for turn in [((1, 2), (3, 4)), [1, 2, 3, 4], wp.mat22(1, 2, 3, 4), wp.mat22h(1, 2, 3, 4)]:
        on_cpu[1]["echo"](2**64 - 1, number, number, turn, None, exported)
        assert exported.tobytes() == launched.tobytes()
    on_cpu[1]["echo"](wp.uint64(2**64 - 1), wp.float16(number), wp.bfloat16(number), turn, None, tagged := np.zeros(5))
    assert tagged.tobytes() == launched.tobytes()


GENERATORS = {
    "program": functools.partial(generate, brief=True),
    "accesses": generate_accesses,
    "dependences": generate_dependences,
}


def as_tensor(array):
    """An array of structs is one of their bytes."""
    return array[..., None].view(np.uint8) if array.dtype.names else array


@pytest.mark.parametrize("seed", range(int(os.environ.get("EXPORTED_SEEDS", 2))))
def test_generated_kernels_give_what_their_launches_give(tmp_path, seed):
    kernels = {}
    for kind, make in GENERATORS.items():
        source = make(seed).source.replace("def kernel(", f"def {kind}(")
        kernels[kind] = wp.exec_source(source, {"wp": wp, "__name__": f"exported_{kind}{seed}"})[kind]
        wp.set_module_options({"fuse_fp": False}, kernels[kind].module)
    library = load(wp.export(kernels.values(), tmp_path, target="cpu"))
    for kind, make in GENERATORS.items():
        exported, launched = make(seed), make(seed)
        library[kind](exported.count, *map(as_tensor, exported.arrays.values()), exported.dim)
        wp.launch(kernels[kind], launched.dim, [launched.count, *launched.arrays.values()], device="cpu")
        for name, expected in launched.arrays.items():
            np.testing.assert_array_equal(as_tensor(exported.arrays[name]), as_tensor(expected), f"{name} of {kind}")


@pytest.mark.skipif(not shutil.which("nm"), reason="needs nm")
def test_a_library_shows_only_its_entries(on_cpu):
    listing = subprocess.check_output(["nm", "-D", "--defined-only", on_cpu[0].library], text=True)
    functions = [line.split()[-1] for line in listing.splitlines() if line.split()[1] in "TW"]
    others = {name for name in functions if not name.startswith(("kernels_", "__tvm_ffi_"))}
    assert "kernels_native" in functions and others <= {"_init", "_fini"}


def test_two_exports_can_have_the_same_snippet(tmp_path):
    one, two = (wp.export(native, tmp_path, target="cpu", name=name) for name in ("one", "two"))
    library = tvm_ffi.load_module(str(one._replace(command=(*one.command, *map(str, two.sources))).build()))
    library["one_native"](values := np.ones(2, np.int32))
    library["two_native"](values)
    assert values.tolist() == [9, 9]


def test_a_function_can_have_a_name_that_the_source_uses(tmp_path):
    kernels = [wp.Kernel(mark.func, name, wp.get_module("marks")) for name in ("forward", "once")]
    library = load(wp.export(kernels, tmp_path, target="cpu", name="run"))
    library["run_forward"](values := np.zeros(3, np.float32), 1.0)
    library["once"](values[1:], 2.0)
    assert values.tolist() == [1, 2, 2]


def test_the_header_documents_each_function(on_cpu):
    header = on_cpu[0].header.read_text()
    assert "Writes its arguments out.\n *\n * arg_errno: a number of type uint64" in header
    assert "on the CPU, not written\n * arg_out: a float64 tensor of shape (n) on the CPU, written" in header


@pytest.mark.skipif(not shutil.which("c++"), reason="needs a C++ compiler")
def test_the_source_is_also_cpp(on_cpu, double, tmp_path):
    on_cuda = wp.export(axpy, tmp_path, config=wp.LaunchConfig(2, 4, cluster=2))
    sources = [on_cpu[0].sources[0], on_cuda.sources[0]]
    subprocess.run(["c++", "-std=c++20", "-fsyntax-only", "-Wall", "-Wextra", "-Werror", "-xc++", *sources], check=True)


def test_each_overload_is_exported(tmp_path):
    @wp.kernel
    def negate(x: wp.array[Any]):
        x[wp.tid()] = -x[wp.tid()]

    for dtype in (wp.int32, wp.float64):
        wp.overload(negate, [wp.array[dtype]])
    library = load(wp.export(negate, tmp_path, target="cpu"))
    for values in (np.ones(3, np.int32), np.ones(3)):
        library[f"negate_{values.dtype}"](values)
        assert values.tolist() == [-1] * 3


@pytest.mark.skipif(platform.machine() != "x86_64", reason="needs x86's levels")
def test_a_processor_runs_the_best_code_that_it_can(tmp_path):
    exported = wp.export(axpy, tmp_path, target="cpu", arch=["x86-64-v2", "x86-64-v4"])
    source = exported.sources[0].read_text()
    assert "%zmm" in source

    def outcome(is_supported, broken):
        """The code for one of the processors is replaced by an illegal instruction."""
        text = re.sub(
            rf'("treadle_entry\d+_{broken}_kernels:)', r"\1 ud2", source.replace("__builtin_cpu_supports", "HAS")
        )
        assert "ud2" in text
        exported.sources[0].write_text(f"#define HAS(feature) ({is_supported})\n{text}")
        body = C_ON_THE_CPU.replace("return 1;", "return !puts(kernels_last_error());")
        return run_c(exported, tmp_path, body)

    assert outcome("feature[0] == 's' || feature[0] == 'p'", 0).startswith("12.000000")
    assert "needs a processor with ssse3, sse4.2" in outcome("0", 1)


def test_one_export_serves_several_gpus(double, tmp_path):
    library = load(wp.export(axpy, tmp_path, arch=[75, 90]))
    for device in ("cuda:0", "cuda:2"):
        values = wp.zeros(4, dtype=float, device=device)
        library(tensor(values), 5.0, tensor(values))
        assert values.numpy().tolist() == [5.0] * 4


@pytest.mark.parametrize("name", ["kernels.c", "kernels.h", "libkernels.so"])
def test_a_file_of_the_user_is_never_replaced(tmp_path, name):
    mine = "/* My wrapper of the Kernels exported by Treadle 1. */"
    for each in (name, "CMakeLists.txt"):
        (tmp_path / each).write_text(mine)
    with pytest.raises(FileExistsError, match=name):
        wp.export(mark, tmp_path, target="cpu").build()
    assert (tmp_path / name).read_text() == (tmp_path / "CMakeLists.txt").read_text() == mine


@pytest.mark.skipif(not all(map(shutil.which, ("cmake", "make", "c++"))), reason="needs CMake")
def test_cmake_builds_the_example_with_two_exports_and_a_mesh(tmp_path):
    example = Path(__file__).parents[3] / "examples" / "export_scene"
    subprocess.run(["cmake", "-S", example, "-B", tmp_path, f"-DPython3_EXECUTABLE={sys.executable}"], check=True)
    subprocess.run(["cmake", "--build", tmp_path], check=True)
    lines = subprocess.check_output([tmp_path / "scene"], text=True).splitlines()
    assert [line.partition("heights ")[2] for line in lines] == ["0.5 and 1.5", "1.5 and 2.5"]


def test_an_export_replaces_its_own_files(tmp_path):
    (tmp_path / "kernels_snippets.cpp").write_text("// What a snippet can use, on the CPU and on CUDA. NVRTC has")
    for _ in range(2):
        assert "x * 3" in wp.export(native, tmp_path, target="cpu").sources[1].read_text()
    for kernel in (mark, spread):
        build(exported := wp.export(kernel, tmp_path, target="cpu"))
    assert "kernels_spread" in exported.header.read_text() and "kernels_mark" not in exported.header.read_text()


@pytest.mark.skipif(platform.machine() != "x86_64", reason="needs x86")
def test_code_for_another_architecture(tmp_path):
    """Clang's assembler checks it. Built for this machine, it has no code to run."""
    pytest.importorskip("ziglang")
    exported = wp.export(axpy, tmp_path, target="cpu", arch="aarch64")
    flags = ["-target", "aarch64-linux-gnu", "-Wall", "-Wextra", "-Werror", "-c", "-o", tmp_path / "kernels.o"]
    caches = dict.fromkeys(("ZIG_GLOBAL_CACHE_DIR", "ZIG_LOCAL_CACHE_DIR"), str(tmp_path / "zig"))
    subprocess.run(
        [sys.executable, "-m", "ziglang", "cc", *exported.sources, *flags], env=os.environ | caches, check=True
    )
    assert b"treadle_entry0" in (tmp_path / "kernels.o").read_bytes()
    body = C_ON_THE_CPU.replace("return 1;", "return !puts(kernels_last_error());")
    assert run_c(exported, tmp_path, body) == "the exported code needs a processor with aarch64\n"


def test_deterministic_atomics_on_cuda(device, tmp_path, monkeypatch):
    @wp.kernel(module="unique", module_options={"deterministic": wp.DeterministicMode.RUN_TO_RUN})
    def file_away(values: wp.array[float], total: wp.array[float], count: wp.array[int], order: wp.array[int]):
        i = wp.tid()
        wp.atomic_add(total, 0, values[i])
        order[wp.atomic_add(count, 0, 1)] = i

    rng = np.random.default_rng(0)
    values = (rng.standard_normal(300) * 10.0 ** rng.integers(-6, 6, 300)).astype(np.float32)
    library = load(wp.export(file_away, tmp_path, arch=device.arch))
    monkeypatch.setenv("DOUBLE_REVERSED", "1")
    arrays = wp.array(values), wp.zeros(1), wp.zeros(1, dtype=int), wp.zeros(300, dtype=int)
    library(*map(tensor, arrays))
    assert arrays[1].numpy()[0] == np.float32(values.sum(dtype=np.float64))
    assert arrays[3].numpy().tolist() == list(range(300))


def check_blocks(library, array):
    values, table = np.arange(12, dtype=np.int32), np.arange(24, dtype=np.float32).reshape(3, 8)
    rotated, sums = array(values), array(np.zeros(3, np.float32))
    library["rotate"](tensor(rotated))
    library["row_sums"](tensor(array(table)), tensor(sums))
    assert rotated.numpy().tolist() == (np.roll(values, -1) + 100 * (values >= 6)).tolist()
    assert sums.numpy().tolist() == table.sum(axis=1).tolist()


def test_blocks_on_the_cpu(on_cpu):
    check_blocks(on_cpu[1], lambda values: wp.array(values, device="cpu"))


def test_blocks_on_cuda(device, tmp_path):
    exported = wp.export([rotate, row_sums], tmp_path, arch=device.arch, config=CONFIGS)
    check_blocks(load(exported), wp.array)


def test_printing_and_snippets(on_cpu, capfd):
    on_cpu[1]["greet"](np.array([1.5, -np.inf], np.float16))
    ctypes.CDLL(None).fflush(None)
    assert capfd.readouterr().out == "0 is 1.50, 100%\n1 is -inf, 100%\n"
    values = np.arange(20, dtype=np.int32)
    on_cpu[1]["native"](values)
    assert values.tolist() == list(range(0, 60, 3))


def test_strings_stay_text_in_the_exported_source(tmp_path, capfd):
    text = '"); } */ \\ ??/ \u00e9\n#error {0} $x'
    source = f"""
@wp.kernel
def say(values: wp.array[int]):
    {text!r}
    wp.printf({text + "%d"!r}, values[0])
    assert values[0] > 0, {text!r}
"""
    exported = wp.export([wp.exec_source(source, {"wp": wp})["say"]], tmp_path, target="cpu")
    module = load(exported)
    module.say(tensor(np.ones(1, np.int32)))
    ctypes.CDLL(None).fflush(None)
    assert capfd.readouterr().out == text + "1"
    with pytest.raises(RuntimeError) as caught:
        module.say(tensor(np.zeros(1, np.int32)))
    assert text in str(caught.value)


FLOATS, POINTS, ORIGIN, SCALES = (
    np.zeros(4, np.float32),
    np.zeros((2, 2, 3), np.float32),
    np.zeros(3, np.float32),
    np.zeros(2),
)


@pytest.mark.parametrize(
    ("kernel", "arguments", "error", "message"),
    [
        ("axpy", (FLOATS, 1.0), TypeError, "takes 3 arguments, but got 2"),
        ("axpy", (FLOATS, 1.0, FLOATS, 4), TypeError, "takes 3 arguments, but got 4"),
        ("axpy", (FLOATS, 1.0, SCALES), TypeError, "'y'.*float32.*dtype is float64"),
        ("axpy", (FLOATS, 1.0, POINTS), ValueError, "'y'.*rank is 3"),
        ("axpy", (FLOATS, "1", FLOATS), TypeError, "'factor'"),
        ("axpy", (None, 1.0, FLOATS), TypeError, "'x'"),
        ("axpy", (FLOATS, 1.0, FLOATS[:2]), IndexError, "index 2 is out of bounds for array 'y'"),
        ("axpy", (FLOATS[:2], 1.0, FLOATS), ValueError, "'y' calls for 4 threads.*give a dim"),
        ("axpy", (FLOATS, 1.0, FLOATS, (1.5,)), TypeError, "dim must have integers"),
        ("axpy", (FLOATS, 1.0, FLOATS, {"grid": 1}), ValueError, "needs 'block'"),
        ("axpy", (FLOATS, 1.0, FLOATS, {"grid": 1, "blocks": 1}), ValueError, 'no field.*"blocks"'),
        ("axpy", (FLOATS, 1.0, FLOATS, {"grid": "wide", "block": 1}), TypeError, 'grid must be.*"wide"'),
        ("place", (POINTS, (1, 2), SCALES, 1, True), ValueError, "'frame.origin'.*a sequence of 2 items"),
        ("place", (POINTS[..., ::-1], ORIGIN, SCALES, 1, True), ValueError, "'points'.*strides"),
        ("place", (POINTS[..., :2], ORIGIN, SCALES, 1, True), ValueError, "'points'.*shape has 2 on axis 2"),
        ("place", (POINTS, FLOATS, SCALES, 1, True), ValueError, "'frame.origin'"),
        ("place", (POINTS, ORIGIN, SCALES, 128, True), ValueError, "'steps'.*128"),
        ("place", (POINTS, ORIGIN, SCALES, 1.5, True), TypeError, "'steps'"),
    ],
)
def test_mismatches_are_errors(on_cpu, kernel, arguments, error, message):
    with pytest.raises(error, match=message):
        on_cpu[1][kernel](*arguments)


def test_devices_are_checked_and_chosen(on_cpu, double, tmp_path):
    on_cuda = load(wp.export(axpy, tmp_path))["axpy"]
    first, second, older = (wp.zeros(4, dtype=float, device=f"cuda:{ordinal}") for ordinal in range(3))
    for function, x, y in [(on_cpu[1]["axpy"], first, first), (on_cuda, FLOATS, FLOATS), (on_cuda, first, second)]:
        with pytest.raises(ValueError, match="device"):
            function(tensor(x), 1.0, tensor(y))
    with pytest.raises(RuntimeError, match=r"cuModuleLoadData failed.*sm_90"):
        on_cuda(tensor(older), 1.0, tensor(older))
    on_cuda(tensor(second), 5.0, tensor(second))
    assert second.numpy().tolist() == [5.0] * 4


def test_python_and_the_wrapper_deliver_the_same_bytes(double, tmp_path):
    handles, values = configs.Handles(), wp.zeros(8, dtype=float)
    drawn = {f"mark_{case}": configs.draw(case, handles) for case in [*configs.FIELDS, *range(20)]}
    kernels = [wp.Kernel(mark.func, name, wp.get_module("marks")) for name in drawn]
    exported = wp.export(kernels, tmp_path, config={name: config for name, (config, _) in drawn.items()})
    library, shared = load(exported), tensor(values)
    for name, (config, expected) in drawn.items():
        with double.launches() as launches:
            wp.launch(mark, inputs=[values, 1.5], config=config)
            with tvm_ffi.use_raw_stream(tvm_ffi.device("cuda", 0), wp.get_stream().cuda_stream):
                library[name](shared, 1.5)
                library["mark_0"](shared, 1.5, config)
        from_python, from_c, for_one_call = ({**launch, "entry": None} for launch in launches)
        assert from_python == from_c == for_one_call, name
        assert from_c.items() >= expected.items(), name


def test_required_blocks_shared_memory_and_old_drivers(double, tmp_path, monkeypatch):
    attributes = wp.KernelAttributes(required_block_size=True)
    fixed = wp.Kernel(mark.func, "fixed", wp.get_module("marks"), {"attributes": attributes})
    config = wp.LaunchConfig(16, 4, cluster=16, dynamic_smem_bytes=100_000)
    newer = wp.LaunchConfig(1, 4, shared_memory_mode="allow_oversized")
    exported = wp.export([fixed, mark], tmp_path, config={"fixed": config, "mark": newer})
    library, values = load(exported), wp.zeros(70, dtype=float)
    monkeypatch.setenv("DOUBLE_VERSION", "13020")
    with double.launches() as launches:
        library["fixed"](tensor(values), 2.0)
    assert launches[0].items() >= {"grid": [1, 1, 1], "block": [1, 1, 1], "attributes": {}}.items()
    assert values.numpy().tolist() == [2.0] * 64 + [0.0] * 6
    with pytest.raises(ValueError, match=r'"allow_oversized" needs CUDA 13\.4, but the driver has 13\.2'):
        library["mark"](tensor(values), 2.0)


def test_what_cannot_be_exported(tmp_path, monkeypatch):
    @wp.kernel(launch_bounds=256)
    def bounded(x: wp.array[float]):
        x[wp.tid()] = 1.0

    for kernels, options, message in [
        ([], {}, "no kernels"),
        ([triple], {}, "expected a kernel"),
        (axpy, {"target": "cuda"}, '"cuda_host" or "cpu"'),
        (axpy, {"arch": 12}, "architecture 12"),
        (axpy, {"name": "a-b"}, "identifier"),
        (axpy, {"config": {"other": None}}, "'other'"),
        (axpy, {"config": (1, 1)}, "LaunchConfig"),
        ([axpy, wp.Kernel(mark.func, "axpy", wp.get_module("marks"))], {}, "named 'axpy'"),
        (axpy, {"backward": {"other": True}}, "'other'"),
        (axpy, {"backward": {"axpy": ["factor"]}}, "'factor', which is no array of floats"),
        (histogram, {"backward": {"histogram": True}}, "no array of floats"),
        (axpy, {"geometry": ["volume"]}, "'volume'"),
        (axpy, {"target": "cpu", "arch": "riscv"}, "aarch64"),
        (bounded, {"config": wp.LaunchConfig(32, 256, cluster=32)}, "at most 16 blocks"),
        (bounded, {"config": wp.LaunchConfig(2, 512)}, "launch_bounds of 256"),
        (bounded, {"config": wp.LaunchConfig(2, 256, cluster=2), "arch": 80}, "needs sm_90"),
        (bounded, {"config": wp.LaunchConfig(2, 256, dynamic_smem_bytes=100 << 10), "arch": 86}, "shared memory"),
        (rotate, {"config": wp.LaunchConfig(2, 2), "target": "cpu"}, "cooperative"),
    ]:
        with pytest.raises((TypeError, ValueError), match=message):
            wp.export(kernels, tmp_path, **options)
    assert not list(tmp_path.iterdir())
    monkeypatch.setenv("CC", "no-such-compiler")
    with pytest.raises(RuntimeError, match="'no-such-compiler' was not found"):
        wp.export(axpy, tmp_path).build()


def test_the_command(tmp_path):
    """In a process of its own, since it makes `import warp` give Treadle for good."""
    source = tmp_path / "counting.py"
    source.write_text("import treadle as wp\n@wp.kernel\ndef count(a: wp.array[int]):\n    a[wp.tid()] = wp.tid()\n")
    code = "import sys; from treadle._core.cli import main; sys.exit(main(sys.argv[1:]))"
    common = [code, "export", source, "-o", tmp_path, "--target", "cpu", "--grid", "2"]
    finish(start_python(*common), status=1)
    library = run_python(*common, "--block", "2", "--build").splitlines()[-1]
    values = np.zeros(6, np.int32)
    tvm_ffi.load_module(library)["count"](values)
    assert values.tolist() == [0, 1, 2, 3, 0, 0]
