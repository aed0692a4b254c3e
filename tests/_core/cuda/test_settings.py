"""The effect of each setting on CUDA: in the PTX, in the cubin, or in what the driver gets."""

import json
import re

import numpy as np
import pytest

import treadle as wp
from treadle._core.cuda import attributes, mathdx

from double import cubins


def arithmetic(a: wp.array[float]):
    i = wp.tid()
    a[i] = wp.sin(a[i]) * a[i + 1] + a[i + 2] / a[i + 3]


def kernel(function=arithmetic, module_options=None, **options):
    return wp.kernel(function, module="unique", module_options=module_options or {}, **options)


def ptx(function=arithmetic, arch=90, **module_options):
    return wp.inspect(kernel(function, module_options), "ptx", arch=arch)


def directives(arch=90, **options):
    return cubins.directives(wp.inspect(kernel(**options), "ptx", arch=arch))


@pytest.fixture
def cubin(tmp_path):
    return lambda kernel, arch=90: wp.compile_aot_module(kernel.module, arch=arch, module_dir=tmp_path)[0].read_bytes()


def only_entry(image):
    (entry,) = cubins.entries(image).values()
    return entry


def test_fast_math_and_fuse_fp():
    def plain(a: wp.array[float]):
        a[0] = a[1] * a[2] + a[3]

    assert "sin.approx" in ptx(fast_math=True)
    assert "div.rn.f32" in ptx()
    assert "fma.rn.f32" in ptx(plain)
    assert "fma.rn.f32" not in ptx(plain, fuse_fp=False)


def test_debug_mode_adds_debug_information_and_index_checks():
    assert ".target sm_90, debug" in ptx(mode="debug")
    assert "report(" not in wp.inspect(kernel(), "cuda")
    wp.config.mode = "debug"
    assert "report(" in wp.inspect(kernel(), "cuda")
    assert "debug" not in ptx(mode="release")


@pytest.mark.parametrize(("level", "note"), [(0, b"-Ofc max"), (1, b"-Ofc mid"), (2, b"-Ofc min"), (3, None)])
def test_optimization_level(cubin, level, note):
    notes = cubins.sections(cubin(kernel(module_options={"optimization_level": level}, enable_backward=False)))
    assert note in notes[".note.nv.tkinfo"] if note else b"-Ofc" not in notes[".note.nv.tkinfo"]


def test_max_unroll():
    def chain(a: wp.array[float]):
        for k in range(5):
            a[k] = 1.0

    loops = [wp.inspect(kernel(chain, {"max_unroll": most}), "cuda").count("while (true)") for most in (5, 4)]
    assert loops == [0, 1]


def test_lineinfo_points_at_python():
    assert ".loc" not in ptx().replace(".local", "")
    text = ptx(lineinfo=True)
    number = re.search(r'\.file\s+(\d+) "[^"]*test_settings.py"', text)[1]
    assert re.search(rf"\.loc\s+{number} {arithmetic.__code__.co_firstlineno + 2} ", text)
    wp.config.line_directives = False
    assert "test_settings.py" not in ptx(lineinfo=True)


def test_enable_backward_and_the_names_of_entry_points(cubin):
    named = {"name": "step", "module_options": {"strip_hash": True}}
    assert set(cubins.entries(cubin(kernel(**named)))) == {"step_cuda_kernel_forward", "step_cuda_kernel_backward"}
    (hashed,) = cubins.entries(cubin(kernel(name="step", enable_backward=False)))
    assert re.fullmatch("step_[0-9a-f]{8}_cuda_kernel_forward", hashed)


def test_compile_time_trace(double, tmp_path):
    wp.config.kernel_cache_dir = str(tmp_path)
    wp.load_module(kernel(module_options={"compile_time_trace": True}).module, "cuda:0")
    traces = {path.name: json.loads(path.read_text())["traceEvents"] for path in (tmp_path / "traces").iterdir()}
    assert any(
        event["name"].startswith("cuda.translation") for event in traces.pop("arithmetic.cuda.compile-time-trace.json")
    )
    (events,) = traces.values()
    (path,) = (tmp_path / "traces").glob("*.nvrtc.json")
    wp.load_module(kernel(module_options={"compile_time_trace": True}, enable_backward=False).module, "cuda:0")
    assert 0 < len(json.loads(path.read_text())["traceEvents"]) < 1.5 * len(events)  # It has replaced the first.


@pytest.mark.parametrize(
    ("output", "arch", "loaded"),
    [(None, None, ("cubin", 90)), ("ptx", None, ("ptx", 90)), (None, 80, ("ptx", 80)), ("cubin", 80, ("cubin", 90))],
)
def test_cuda_output_and_ptx_target_arch(double, output, arch, loaded):
    wp.config.ptx_target_arch = arch
    with double.recording() as calls:
        wp.load_module(kernel(module_options={"cuda_output": output}).module, "cuda:0")
    assert [(call["form"], call["arch"]) for call in calls if call["call"] == "cuModuleLoadData"] == [loaded]


def test_cuda_arch_suffix():
    wp.config.cuda_arch_suffix = "a"
    assert ".target sm_90a" in ptx()
    with pytest.raises(ValueError, match="needs architecture 90"):
        ptx(arch=80)


def count(a: wp.array[int]):
    a[wp.tid()] += 1


def test_block_dim_max_blocks_and_grid_stride(double):
    values = wp.zeros(100, dtype=int)
    with double.launches() as launches:
        wp.launch(kernel(count, {"block_dim": 32}), 100, [values])
        wp.launch(kernel(count, {"block_dim": 32}), 100, [values], block_dim=8, max_blocks=3)
        wp.launch(kernel(count, grid_stride=False), 100, [values])
    assert [(launch["grid"][0], launch["block"][0]) for launch in launches] == [(4, 32), (3, 8), (1, 256)]
    assert values.numpy().tolist() == [3] * 100
    assert "hardware_threads())" not in wp.inspect(kernel(count, grid_stride=False), "cuda").split("__global__")[1]
    with pytest.raises(ValueError, match="grid_stride=False"):
        wp.launch(kernel(count, grid_stride=False), 100, [values], block_dim=8, max_blocks=3)


def test_an_option_recompiles_only_the_kernels_that_it_affects(double):
    changed, other, values = kernel(count, name="changed"), kernel(count, name="other"), wp.zeros(1, dtype=int)
    wp.force_load("cuda:0", [changed.module, other.module])
    wp.set_module_options({"fast_math": True}, changed.module)
    wp.config.cpu_vectorize = False
    for each, loads in ((other, 0), (changed, 1)):
        with double.recording() as calls:
            wp.launch(each, 1, [values])
        assert sum(call["call"] == "cuModuleLoadData" for call in calls) == loads


def test_launch_bounds_and_registers(double):
    assert directives(launch_bounds=(128, 2)) == {"maxntid": (128, 1, 1), "minnctapersm": (2,)}
    assert directives(cuda_max_registers=64) == {"maxnreg": (64,)}
    with pytest.raises(ValueError, match="256 threads exceeds its launch_bounds of 128"):
        wp.launch(kernel(count, launch_bounds=128), 1, [wp.zeros(1, dtype=int)], block_dim=256)


def test_llvm_cuda_ignores_two_options_and_warns_once(monkeypatch, recwarn):
    monkeypatch.setattr(attributes, "_warned_of_llvm", False)
    wp.config.llvm_cuda = True
    assert directives(cuda_max_registers=64) == {}
    assert not spills(kernel(enable_cuda_smem_spilling=True))
    assert ["NVRTC still compiles" in str(warning.message) for warning in recwarn] == [True]


def spills(kernel):
    return "enable_smem_spilling" in wp.inspect(kernel, "ptx", arch=90)


def test_spilling_is_decided_for_each_entry_point(tmp_path):
    def summed(a: wp.array[float]):
        wp.tile_store(a, wp.tile_sum(wp.tile_load(a, shape=8)))

    @wp.func
    def doubled(x: float):
        return 2.0 * x

    @wp.func_grad(doubled)
    def adjoint_with_a_tile(x: float, adjoint: float):
        wp.adjoint[x] += wp.tile_sum(wp.tile(adjoint))[0]

    def tiles_only_backward(a: wp.array[float], b: wp.array[float]):
        b[wp.tid()] = doubled(a[wp.tid()])

    wanted = {"enable_cuda_smem_spilling": True, "launch_bounds": 256}
    assert spills(kernel(module_options={"optimization_level": 1}, **wanted))
    assert not any(
        map(spills, [kernel(), kernel(summed, **wanted), kernel(module_options={"mode": "debug"}, **wanted)])
    )
    (path,) = wp.compile_aot_module(
        kernel(tiles_only_backward, **wanted).module, arch=90, module_dir=tmp_path, use_ptx=True
    )
    entries = {
        re.match(r"\w+_(\w+)", text)[1]: "smem_spilling" in text for text in path.read_text().split(".entry ")[1:]
    }
    assert entries == {"forward": True, "backward": False}


def test_the_external_abi(cubin):
    @wp.struct
    class Parameters:
        factor: float
        values: wp.array[float]

    def scale(p: Parameters):
        p.values[wp.tid()] *= p.factor

    external = kernel(scale, entry_point_abi="external_constant_params", enable_backward=False)
    assert re.search(r"\.const \.align 8 \.b8 params\[\d+\]", wp.inspect(external, "ptx"))
    assert only_entry(cubin(external)).argument_bytes == 0


@wp.struct
class Target:
    out: wp.array[float]


def external(function, module):
    return wp.kernel(function, module=module, entry_point_abi="external_constant_params", enable_backward=False)


def test_external_kernels_share_their_constant_and_need_no_dynamic_memory(tmp_path):
    def first(params: Target):
        params.out[0] = 1.0

    def total(params: Target):
        params.out[0] = wp.tile_sum(wp.tile_load(params.out, 64, storage="shared"))[0]

    def factor(a: wp.array2d[float]):
        wp.tile_store(a, wp.tile_cholesky(wp.tile_load(a, (4, 4))))

    def compiled(module):
        return wp.compile_aot_module(module, arch=90, module_dir=tmp_path, use_ptx=True)[0].read_text()

    external(first, "two_external")
    text = compiled(external(total, "two_external").module)
    assert text.count(".entry") == 2 and len(re.findall(r"\.const .*\bparams\[", text)) == 1
    assert ".extern .shared" not in text
    wp.kernel(factor, module="external_and_linked", enable_backward=False)
    assert re.search(r"\.const .*\bparams\[", compiled(external(first, "external_and_linked").module))


def test_a_keyword_is_no_name_for_a_kernel():
    with pytest.raises(ValueError, match="'class' is a keyword"):
        kernel(name="class")


def test_clusters(double):
    assert directives(cluster_dim=2) == {"explicitcluster": (), "reqnctapercluster": (2, 1, 1)}
    for size, device, opts_in in [(8, "cuda:0", False), (16, "cuda:0", True), (16, "cuda:2", False)]:
        values = wp.zeros(32, dtype=int, device=device)
        with double.recording() as calls:
            wp.launch(kernel(count, cluster_dim=size), 32, [values], device=device, block_dim=2)
        assert any(call.get("attribute") == 14 for call in calls) == opts_in
        assert values.numpy().tolist() == [1] * 32
    with pytest.raises(ValueError, match="multiple of cluster_dim=8"):
        wp.launch(kernel(count, cluster_dim=8), 3, [wp.zeros(3, dtype=int)], block_dim=2)
    wp.config.ptx_target_arch = 80
    with pytest.raises(RuntimeError, match="cluster_dim, which would be lost in code for sm_80"):
        wp.launch(kernel(count, cluster_dim=8), 16, [wp.zeros(16, dtype=int)], block_dim=2)


@pytest.mark.parametrize("inline", [False, None, True])
def test_inline_covers_the_function_and_its_adjoint(tmp_path, inline):
    @wp.func(name="cubed", inline=inline)
    def helper(x: float):
        return x * x * x

    def calls(a: wp.array[float], b: wp.array[float]):
        b[wp.tid()] = helper(a[wp.tid()])

    # Debug code inlines nothing unless it is made to.
    (path,) = wp.compile_aot_module(kernel(calls, {"mode": "debug"}).module, arch=90, module_dir=tmp_path, use_ptx=True)
    out_of_line = set(re.findall(r"\.func\b[^;{]*?(cubed(?:_adjoint)?)", path.read_text()))
    assert out_of_line == (set() if inline else {"cubed", "cubed_adjoint"})


@pytest.mark.parametrize("block_dim", [600, 1024])
def test_a_kernel_takes_no_more_registers_than_its_block_can_have(device, block_dim):
    def products(a: wp.array[wp.mat44d], steps: int):
        x, y, z = a[0], a[1], a[2]
        for _ in range(steps):
            x, y, z = y @ z, z @ x, x @ y
        a[0] = x + y + z

    values, hungry = np.random.default_rng(0).random((3, 4, 4)), kernel(products)
    assert wp.get_cuda_kernel_properties(hungry)["register_count"] * block_dim > 65536
    wp.launch(hungry, 1, [a := wp.array(values, dtype=wp.mat44d), 1], block_dim=block_dim)
    x, y, z = values
    np.testing.assert_allclose(a.numpy()[0], y @ z + z @ x + x @ y)


@pytest.mark.parametrize("field", [{"cluster": 2}, {"programmatic_stream_serialization": True}])
def test_code_for_an_older_gpu_cannot_use_what_it_has_no_barrier_for(double, field):
    wp.config.ptx_target_arch = 80
    with pytest.raises(ValueError, match=f"{next(iter(field))} needs code for sm_90"):
        wp.launch(kernel(), inputs=[wp.ones(8)], config=wp.LaunchConfig(2, 2, **field))


def test_the_adjoint_of_a_function_that_touches_arrays_is_out_of_line(device, tmp_path):
    @wp.func(name="square_into", inline=False)
    def helper(a: wp.array[float], b: wp.array[float], i: int):
        b[i] = a[i] * a[i]

    def calls(a: wp.array[float], b: wp.array[float]):
        helper(a, b, wp.tid())

    a, b = wp.array([1.0, 2.0, 3.0], dtype=float, requires_grad=True), wp.zeros(3, requires_grad=True)
    with wp.Tape() as tape:
        wp.launch(kernel(calls), 3, [a, b])
    tape.backward(grads={b: wp.ones_like(b)})
    assert a.grad.numpy().tolist() == [2, 4, 6]
    (path,) = wp.compile_aot_module(kernel(calls).module, arch=90, module_dir=tmp_path, use_ptx=True)
    assert re.search(r"\.func\b[^;{]*?square_into_adjoint", path.read_text())


def test_verify_fp(double, capfd):
    wp.config.verify_fp = True
    wp.launch(kernel(), 1, [wp.array([1.0, 1.0, 1.0, 0.0], dtype=float)])
    wp.synchronize()
    assert "/ 0 gives inf" in capfd.readouterr().out


def algebra(a: wp.array2d[float], x: wp.array[float]):
    root = wp.tile_load(a, shape=(8, 8))
    factor = wp.tile_cholesky(wp.tile_matmul(root, wp.tile_transpose(root)))
    wp.tile_store(x, wp.tile_lower_solve(factor, wp.tile_load(x, shape=8)))


def libraries(**options):
    return sorted(re.findall(r'extern "C" __device__ void (\w+dx)_', wp.inspect(kernel(algebra, options), "cuda")))


def test_mathdx_is_chosen_by_its_options_and_linked(cubin, monkeypatch, recwarn):
    if not mathdx.is_installed():
        pytest.skip("needs the extra `mathdx`")
    assert libraries() == ["cublasdx", "cusolverdx", "cusolverdx"]
    assert libraries(enable_mathdx_solver=False) == ["cublasdx"]
    assert libraries(enable_mathdx_gemm=False) == ["cusolverdx", "cusolverdx"]
    assert only_entry(cubin(kernel(algebra, enable_backward=False))).arch == 90
    assert not recwarn.list  # A failure to link would warn, and use Treadle's own code.
    monkeypatch.setattr(mathdx, "is_installed", lambda: False)
    assert libraries() == []


def test_mathdx_gets_a_cleared_status_and_a_linker_that_fits(monkeypatch):
    if not mathdx.is_installed():
        pytest.skip("needs the extra `mathdx`")
    assert re.search(r"\*failed = 0;.*\n.*__syncthreads.*\n.*cusolverdx", wp.inspect(kernel(algebra), "cuda"))
    monkeypatch.setattr(mathdx.nvrtc, "version", lambda: (13, 99))
    with pytest.warns(match="cannot link the code of NVRTC 13.99"):
        assert mathdx._library.__wrapped__() is None


@pytest.mark.gpu
def test_mathdx_agrees_with_numpy():
    if not (wp.is_cuda_available() and mathdx.is_installed()):
        pytest.skip("needs a GPU and the extra `mathdx`")
    root, right = (np.random.default_rng(0).random((8, 8)) + 3 * np.eye(8)).astype(np.float32), np.ones(8, np.float32)
    x = wp.array(right, device="cuda:0")
    wp.launch_tiled(kernel(algebra), 1, [wp.array(root, device="cuda:0"), x], device="cuda:0", block_dim=64)
    np.testing.assert_allclose(x.numpy(), np.linalg.solve(np.linalg.cholesky(root @ root.T), right), rtol=1e-3)


@pytest.mark.gpu
def test_mathdx_after_a_kernel_has_left_numbers_in_shared_memory():
    if not (wp.is_cuda_available() and mathdx.is_installed()):
        pytest.skip("needs a GPU and the extra `mathdx`")

    def soil(out: wp.array[int]):
        ones = wp.tile_ones(shape=4096, dtype=int, storage="shared")
        out[wp.tid()] = ones[wp.tid() * 61 % 4096]

    def square_and_factor(a: wp.array3d[float]):
        tile = wp.tile_load(a[wp.tid()], shape=(8, 8), storage="shared")
        wp.tile_matmul(tile, wp.tile_transpose(tile), tile, 1.0, 0.0)
        wp.tile_store(a[wp.tid()], wp.tile_cholesky(tile))

    roots = np.tril(np.random.default_rng(0).random((1024, 8, 8))) + np.eye(8)
    with wp.ScopedDevice("cuda:0"):
        wp.launch(kernel(soil), 1 << 16, [wp.zeros(1 << 16, dtype=int)], block_dim=64)
        wp.launch_tiled(kernel(square_and_factor), len(roots), [a := wp.array(roots, dtype=float)], block_dim=64)
    np.testing.assert_allclose(a.numpy(), roots, atol=1e-3)


@pytest.mark.parametrize(
    ("fields", "options", "expected", "in_cubin"),
    [
        (
            {"min_blocks_per_sm": 2},
            {"launch_bounds": 128},
            {"maxntid": (128, 1, 1), "minnctapersm": (2,)},
            {"most_threads": 128},
        ),
        ({"min_blocks_per_sm": 2}, {}, {"maxntid": (256, 1, 1), "minnctapersm": (2,)}, {"register_limit": 128}),
        (
            {"min_blocks_per_sm": 1, "max_blocks_per_cluster": 4},
            {},
            {"maxntid": (256, 1, 1), "minnctapersm": (1,), "maxclusterrank": (4,)},
            {"most_cluster_blocks": 4},
        ),
        ({"max_registers_per_thread": 40}, {}, {"maxnreg": (40,)}, {"register_limit": 40}),
        (
            {"required_block_size": True, "min_blocks_per_sm": 2},
            {"cluster_dim": 2},
            {"blocksareclusters": (), "reqntid": (256, 1, 1), "reqnctapercluster": (2, 1, 1), "minnctapersm": (2,)},
            {"block": (256, 1, 1), "cluster": (2, 1, 1)},
        ),
    ],
)
def test_kernel_attributes(cubin, fields, options, expected, in_cubin):
    options = {"attributes": wp.KernelAttributes(**fields), "enable_backward": False, **options}
    assert directives(**options) == expected
    assert only_entry(cubin(kernel(**options)))._asdict().items() >= in_cubin.items()
