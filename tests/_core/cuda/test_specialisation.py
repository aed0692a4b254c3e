"""Code that is specialised on the facts of a launch is right for it, and has the shape that it is meant to have."""

import random
from unittest import mock

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import treadle as wp
from treadle._core.cuda import compiler, nvrtc
from treadle._core.cuda.target import Target
from treadle._core.cuda.thread_mapping import ThreadMapping
from treadle._core.ir.interpreter import run_kernel
from treadle._core.runtime.devices.device import HEADER

from double import cubins

WARP_INSTRUCTIONS = 207  # of saxpy for sm_90, in Warp 1.20.1


@wp.kernel
def saxpy(a: float, x: wp.array[float], y: wp.array[float], out: wp.array[float]):
    i = wp.tid()
    out[i] = a * x[i] + y[i]


@wp.kernel
def mixed(halves: wp.array2d[wp.float16], points: wp.array2d[wp.vec3], out: wp.array2d[wp.vec3]):
    row, i = wp.tid()
    out[row, i] = points[row - 1, i] * float(halves[row, i]) + wp.vec3(float(i))


@wp.struct
class Body:
    spin: wp.spatial_vector
    ids: wp.vec2i


@wp.kernel
def gather(order: wp.array[int], bodies: wp.array[Body], matrices: wp.array[wp.mat44], out: wp.array[wp.vec4]):
    i = wp.tid()
    body = bodies[order[i]]
    out[i] = matrices[body.ids[1]][2] + wp.vec4(body.spin[1], body.spin[2], body.spin[3], body.spin[4])


@wp.kernel
def indices(out: wp.array4d[wp.vec4i]):
    i, j, k, n = wp.tid()
    out[i, j, k, n] = wp.vec4i(i, j, k, n)


@wp.kernel
def write_then_read(source: wp.array[int], target: wp.array[int], out: wp.array[int]):
    i = wp.tid()
    before = source[i]
    target[i] = before + 1
    out[i] = source[i] - before


def numbers(*shape):
    return np.random.default_rng(0).integers(-9, 9, shape).astype(np.float32)


def check_saxpy(launch, views):
    """Elements that the views leave out stay as they are."""
    host = [numbers(1200), numbers(1200)[::-1].copy(), np.zeros(1200, np.float32)]
    arrays = [wp.array(each) for each in host]
    launch(len(host[2][views[2]]), [2.0, *(each[view] for each, view in zip(arrays, views, strict=True))])
    host[2][views[2]] = 2 * host[0][views[0]] + host[1][views[1]]
    assert_array_equal(arrays[2].numpy(), host[2])


WHOLE, SHIFTED, STRIDED, REVERSED = np.s_[:300], np.s_[1:301], np.s_[:600:2], np.s_[299::-1]


@pytest.mark.parametrize("length", [1, 3, 4, 1027])
def test_the_last_group_may_be_partial(device, length):
    check_saxpy(lambda dim, args: wp.launch(saxpy, dim, args), [np.s_[:length]] * 3)
    check_saxpy(lambda dim, args: wp.launch(saxpy, dim, args, max_blocks=1), [np.s_[:length]] * 3)


def test_a_recorded_launch_and_a_graph_follow_their_arguments(device):
    command = wp.launch(saxpy, 1, [1.0, *(wp.zeros(4) for _ in range(3))], record_cmd=True)

    def launch(dim, args):
        command.set_dim(dim)
        command.set_params(args)
        with wp.ScopedCapture() as capture:
            command.launch()
        wp.capture_launch(capture.graph)

    for views in ([WHOLE] * 3, [WHOLE, WHOLE, SHIFTED], [REVERSED, STRIDED, WHOLE], [WHOLE] * 3):
        check_saxpy(launch, views)


def test_many_layouts_take_few_variants(double):
    kernel = wp.kernel(saxpy.func, module="unique")
    with double.recording() as calls:
        for k in range(27):
            views = [(WHOLE, SHIFTED, STRIDED)[k // 3**position % 3] for position in range(3)]
            check_saxpy(lambda dim, args: wp.launch(kernel, dim, args), views)
    assert sum(call["call"] == "cuModuleLoadData" for call in calls) <= 7


def test_an_ahead_of_time_module_has_wide_code_and_fits_any_launch(double, tmp_path):
    kernel = wp.kernel(saxpy.func, module="unique", enable_backward=False)
    wp.compile_aot_module(kernel.module, module_dir=tmp_path)
    wp.load_aot_module(kernel.module, module_dir=tmp_path)
    try:
        with double.counting() as counts, mock.patch.object(nvrtc, "compile_source", side_effect=AssertionError):
            for views in ([WHOLE] * 3, [SHIFTED, STRIDED, WHOLE]):
                check_saxpy(lambda dim, args: wp.launch(kernel, dim, args), views)
    finally:
        wp.get_device().prebuilt.clear()
    assert [each["wide_requests"] for each in counts] == [9, 0]


@pytest.mark.parametrize("length", [16, 13])
def test_rows_of_several_types(device, length):
    halves, points = numbers(3, 16).astype(np.float16), numbers(3, 16, 3)
    out = wp.zeros((3, 16), dtype=wp.vec3)
    wp.launch(mixed, (3, length), [wp.array(halves), wp.array(points, dtype=wp.vec3), out])
    expected = np.roll(points, 1, 0) * halves[..., None] + np.arange(16)[:, None]
    assert_array_equal(out.numpy(), expected * (np.arange(16) < length)[:, None])
    assert "4 neighbours along axis 1" in wp.explain(mixed, device=device)


STREAMS = """
@wp.kernel
def stream(a: {0}, b: {1}, scale: wp.array[int], out: {0}):
    {2} = wp.tid()
    x, y = a[{2}], b[{2}]
    b[{2}] = y + y
    out[{2}] = x + x if (i + scale[-1]) & 2 == 0 else x
"""
ELEMENTS = ["uint8", "int16", "float16", "float32", "float64", "vec2ub", "vec3s", "vec2f", "vec3f", "vec4i", "vec3d"]


@pytest.mark.parametrize("seed", range(4))
def test_random_streams_give_what_the_interpreter_does(device, seed):
    choose = random.Random(seed)
    types, rank = choose.sample(ELEMENTS, 2), choose.randint(1, 3)
    source = STREAMS.format(*(f"wp.array(dtype=wp.{x}, ndim={rank})" for x in types), ", ".join("kji"[-rank:]))
    kernel = wp.exec_source(source, {"wp": wp, "__name__": f"streams{seed}"})["stream"]
    shape = (*(choose.randint(1, 3) for _ in range(rank - 1)), 48)
    dim, outcomes = (*shape[:-1], choose.randint(9, 48)), []
    for where in (device, "cpu"):
        a, b, out = arrays = [wp.zeros(shape, dtype=getattr(wp, types[k]), device=where) for k in (0, 1, 0)]
        for each in (a, b):
            each.assign(np.abs(numbers(*each.numpy().shape)).astype(each.numpy().dtype))
        args = [a, b, wp.array([0, seed], dtype=int, device=where), out]
        if where is device:
            wp.launch(kernel, dim, args)
        else:
            build = kernel.compiled(wp.get_device(where))
            run_kernel(build.ir, dim, build.pack(dim, args)[HEADER.size :])
        outcomes.append([each.numpy().tobytes() for each in arrays])
    assert outcomes[0] == outcomes[1]


@pytest.mark.parametrize("shift", [0, 1])
def test_parts_of_elements_that_may_not_be_aligned(device, shift):
    bodies, matrices, order = np.zeros(5, Body.numpy_dtype()), numbers(5 * 16 + 1), np.array([4, -2, 0, 1, 1], np.int32)
    bodies["spin"], bodies["ids"] = numbers(5, 6), np.arange(10).reshape(5, 2) // 2
    floats, out = wp.array(matrices), wp.zeros(5, dtype=wp.vec4)
    shifted = wp.array(ptr=floats.ptr + 4 * shift, shape=5, dtype=wp.mat44)
    wp.launch(gather, 5, [wp.array(order), wp.array(bodies, dtype=Body), shifted, out])
    assert_array_equal(out.numpy(), matrices[shift:][:80].reshape(5, 4, 4)[order, 2] + bodies["spin"][order, 1:5])


@pytest.mark.parametrize("config", [None, wp.LaunchConfig((2, 3), (8, 4))], ids=["own grid", "any grid"])
def test_thread_indices(device, config):
    for shape in ((3, 1, 7, 5), (2, 33, 1, 1), (1, 4, 8, 16)):
        out = wp.zeros(shape, dtype=wp.vec4i)
        wp.launch(indices, shape, [out], config=config)
        assert_array_equal(out.numpy(), np.moveaxis(np.indices(shape), 0, -1))


def test_multipliers_divide_every_index():
    random = np.random.default_rng(0)
    for extent in [1, 2, 3, 7, 641, 2**16, 2**16 + 1, 2**31 - 2**12, *random.integers(1, 2**31, 100).tolist()]:
        _, _, _, _, factor, _, _, shift, _, _ = np.frombuffer(ThreadMapping(256, 2).number((1, extent))[1], np.uint32)
        edges = random.integers(0, 2**31, 100) // extent * extent
        turns = np.concatenate([edges, np.maximum(edges - 1, 0), [2**31 - 1]]).astype(np.uint64)
        assert_array_equal(((turns * factor >> 32) + turns).astype(np.uint32) >> shift, turns // extent)


def test_an_array_that_is_written_under_another_name_is_not_constant(device):
    values, other, out = (wp.zeros(8, dtype=int) for _ in range(3))
    for target, change in ((other, 0), (values, 1)):
        wp.launch(write_then_read, 8, [values, target, out])
        assert out.list() == [change] * 8
    build = write_then_read.compiled(device)
    for target, is_constant in ((other, True), (values[7:], False), (values[::-1], False)):
        facts = build.program._finder.find(build.pack((1,), [values, target, out]), 1, True)
        assert [known.constant for _, known in facts.arrays] == [is_constant, False, False]


def test_saxpy_touches_each_sector_once_in_wide_requests(double):
    arrays = [wp.zeros(4096) for _ in range(3)]
    with double.counting() as counts:
        wp.launch(saxpy, 4096, [2.0, *arrays])
    assert (counts.threads, counts.load_sectors, counts.store_sectors) == (1024, 2 * 512, 512)
    assert counts.wide_requests == counts.load_requests + counts.store_requests == 3 * 32


def test_saxpy_is_no_longer_than_in_warp_and_has_wide_loads():
    kernel, options = saxpy.lower("cuda")
    binary = compiler.compile_kernel(
        kernel, options, Target(90, "cubin"), facts=compiler.typical_facts(kernel, options)
    )
    assert len(cubins.sections(binary.image)[f".text.{binary.interface.entry}"]) // 16 <= WARP_INSTRUCTIONS
    ptx = wp.inspect(saxpy, "ptx", arch=90)
    assert ptx.count("ld.global.nc.v4") == 2 and ptx.count("st.global.v4") == 1 and "div." not in ptx


def test_explain_names_the_wide_accesses():
    text = wp.explain(gather, arch=90)
    assert "on sm_90" in text and "'matrices': 16-byte loads" in text and "'out': 16-byte stores" in text


@wp.struct
class Particle:
    position: wp.vec3
    kind: int


@wp.kernel(enable_backward=False)
def weigh(particles: wp.array[Particle], out: wp.array[float]):
    particle = particles[wp.tid()]
    out[wp.tid()] = wp.length_sq(particle.position) * float(particle.kind)


def test_fields_of_different_types_share_a_load(device):
    @wp.kernel(enable_backward=False)
    def weigh_changed(particles: wp.array[Particle], same: wp.array[Particle], out: wp.array[float]):
        i = wp.tid()
        position = particles[i].position
        same[i].kind = 7
        out[i] = wp.length_sq(position) * float(particles[i].kind)

    assert wp.inspect(weigh, "ptx", arch=90).count("ld.global") == 1
    particles, out = wp.array([Particle(wp.vec3(k, 1, 2), -k) for k in range(5)], dtype=Particle), wp.zeros(5)
    wp.launch(weigh, 5, [particles, out])
    assert out.list() == [(k * k + 5) * -k for k in range(5)]
    wp.launch(weigh_changed, 5, [particles, particles, out])
    assert out.list() == [(k * k + 5) * 7 for k in range(5)]
