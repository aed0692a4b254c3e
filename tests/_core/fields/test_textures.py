import gc
import itertools
import re

import numpy as np
import pytest

import treadle as wp

Address, Filter = wp.TextureAddressMode, wp.TextureFilterMode
PADDING = {Address.WRAP: "wrap", Address.CLAMP: "edge", Address.MIRROR: "symmetric", Address.BORDER: "constant"}
DTYPES = [np.uint8, np.int8, np.uint16, np.int16, np.uint32, np.int32, np.float16, np.float32]


@wp.struct
class Textures:
    line: wp.Texture1D
    image: wp.Texture2D
    stack: wp.Texture3D


@wp.kernel
def sample_all(textures: Textures, at: wp.array[wp.vec4], out: wp.array[wp.vec4]):
    """The textures that are not set add nothing."""
    p = at[wp.tid()]
    total = wp.texture_sample(textures.line, p[0], dtype=wp.vec4, lod=p[3])
    total += wp.texture_sample(textures.image, p[0], p[1], wp.vec4, p[3])
    out[wp.tid()] = total + wp.texture_sample(textures.stack, wp.vec3(p[0], p[1], p[2]), dtype=wp.vec4, lod=p[3])


@wp.kernel
def sample_image(image: wp.Texture2D, at: wp.array[wp.vec3], out: wp.array[wp.vec2]):
    p = at[wp.tid()]
    out[wp.tid()] = wp.texture_sample(image, wp.vec2(p[0], p[1]), dtype=wp.vec2, lod=p[2])


@wp.kernel
def sample_each(lines: wp.array[wp.Texture1D], holders: wp.array[Textures], out: wp.array[float]):
    i = wp.tid()
    out[i] = wp.texture_sample(lines[i], 0.5, dtype=float) + 100.0 * float(holders[i].line.width)


def as_floats(data):
    is_scaled = data.dtype.kind in "iu" and data.itemsize < 4
    return np.maximum(data / np.iinfo(data.dtype).max, -1) if is_scaled else data.astype(np.float64)


def reference(data, points, modes, is_linear):
    """`points` count texels, with x first. `data` has the channels last."""
    ndim, margin = data.ndim - 1, 40
    padded = as_floats(data)
    for axis in range(ndim):
        widths = [(margin, margin) if k == ndim - 1 - axis else (0, 0) for k in range(ndim + 1)]
        padded = np.pad(padded, widths, PADDING[modes[axis]])
    shifted = points[:, :ndim] + margin - 0.5 * is_linear
    low = np.floor(shifted).astype(int)
    fraction, total = (shifted - low) * is_linear, 0.0
    for corner in itertools.product((0, 1), repeat=ndim):
        weight = np.where(corner, fraction, 1 - fraction).prod(axis=1)
        total = total + weight[:, None] * padded[tuple((low + corner).T[::-1])]
    return np.pad(total, [(0, 0), (0, 4 - data.shape[-1])])


def make(data, **options):
    return (wp.Texture1D, wp.Texture2D, wp.Texture3D)[data.ndim - 2](data, **options)


def sampled(texture, points, lod=-1.0):
    holder = Textures(**{("line", "image", "stack")[texture.ndim - 1]: texture})
    at = np.column_stack([points, np.broadcast_to(lod, len(points))])
    out = wp.zeros(len(points), dtype=wp.vec4)
    wp.launch(sample_all, len(points), [holder, wp.array(at, dtype=wp.vec4), out])
    return out.numpy()


def random_texels(rng, shape, dtype):
    if np.dtype(dtype).kind == "f":
        return rng.normal(size=shape).astype(dtype)
    return rng.integers(np.iinfo(dtype).min, np.iinfo(dtype).max, shape, dtype, endpoint=True)


def points_off_edges(rng, count=64):
    """Multiples of 1/16, which a GPU's 8-bit weights hold exactly."""
    return (2 * rng.integers(-96, 128, (count, 3)) + 1) / 16


@pytest.mark.parametrize("ndim", [1, 2, 3])
def test_filters_and_address_modes(anywhere, ndim):
    rng = np.random.default_rng(ndim)
    data, points = random_texels(rng, (2, 3, 5, 2)[3 - ndim :], np.float32), points_off_edges(rng)
    for first, filter, is_normalized in itertools.product(range(4), Filter, (False, True)):
        modes = tuple(Address((first + axis) % 4) for axis in range(ndim))
        texture = make(data, address_mode=modes, filter_mode=filter, normalized_coords=is_normalized)
        found = sampled(texture, points / ((5, 3, 2) if is_normalized else 1))
        np.testing.assert_allclose(found, reference(data, points, modes, filter), atol=2e-5)


@pytest.mark.parametrize("dtype", DTYPES)
def test_formats(anywhere, dtype):
    rng = np.random.default_rng(0)
    for channels in (1, 2, 4):
        data, points = random_texels(rng, (3, 5, channels), dtype), rng.integers(0, 40, (64, 3)) / 8 + 1 / 16
        texture = wp.Texture2D(data, normalized_coords=False)
        expected = reference(data, points, [Address.CLAMP] * 2, texture.filter_mode)
        np.testing.assert_allclose(sampled(texture, points), expected, rtol=1e-6, atol=1e-6)
        assert texture.filter_mode == (Filter.CLOSEST if dtype in (np.int32, np.uint32) else Filter.LINEAR)


def test_inner_cells_load_texels_in_pairs_but_none_of_weight_zero_counts():
    rng = np.random.default_rng(2)
    data, points = random_texels(rng, (6, 7, 2), np.float32), rng.integers(0, 25, (200, 3)) / 4
    with wp.ScopedDevice("cpu"):
        at, out = wp.array(points * (1, 1, 0), dtype=wp.vec3), wp.zeros(len(points), dtype=wp.vec2)
        expected = reference(data, points, [Address.CLAMP] * 2, True)[:, :2]
        data[3, 3], expected[(abs(points[:, :2] - 3.5) < 1).all(axis=1)] = np.inf, np.inf
        wp.launch(sample_image, len(points), [make(data, normalized_coords=False), at, out])
    np.testing.assert_allclose(out.numpy(), expected, atol=1e-6)
    assert re.search(r"(%\d+: float32,? ){4}= load unchecked geometry", wp.inspect(sample_image, "ir"))


@pytest.mark.parametrize("mip_filter", Filter)
def test_mip_levels(anywhere, mip_filter):
    rng = np.random.default_rng(1)
    levels = [random_texels(rng, (4, 8, 1), np.float32)]
    levels += [levels[0].reshape(4 // k, k, 8 // k, k, 1).mean(axis=(1, 3)) for k in (2, 4)]
    texture = wp.Texture2D(levels[0], num_mip_levels=3, mip_filter_mode=mip_filter, address_mode=Address.WRAP)
    points = points_off_edges(rng)
    each = [reference(level, points / 2**k, [Address.WRAP] * 2, True) for k, level in enumerate(levels)]
    between = 0.25 * each[1] + 0.75 * each[2] if mip_filter else each[2]
    for lod, expected in {-1.0: each[0], 1.0: each[1], 1.75: between, 9.0: each[2]}.items():
        np.testing.assert_allclose(sampled(texture, points / (8, 4, 1), lod), expected, atol=1e-5)
    assert wp.Texture2D(levels[0], num_mip_levels=0).num_mip_levels == 4


def test_wild_coordinates_stay_within_the_texels():
    wild = [np.nan, np.inf, -np.inf, 3e38, -3e38, 2.0**31, -(2.0**31), 1e-45, -1e-45]
    points = np.array(list(itertools.product(wild, repeat=3)))
    with wp.ScopedDevice("cpu"):
        for mode, filter in itertools.product(Address, Filter):
            texture = wp.Texture3D(np.ones((3, 3, 3), np.float32), address_mode=mode, filter_mode=filter)
            found = sampled(texture, points)[:, 0]
            assert np.all((found <= 1.0001) & (found >= (0 if mode == Address.BORDER else 0.9999)))


def gradient_of(texture, at, seeds, after_recording=lambda: None):
    at = wp.array(at, dtype=wp.vec3, requires_grad=True)
    out = wp.zeros(len(at), dtype=wp.vec2, requires_grad=True)
    with wp.Tape() as tape:
        wp.launch(sample_image, len(at), [texture, at, out])
        after_recording()
    tape.backward(grads={out: wp.array(seeds, dtype=wp.vec2)})
    return at.grad.numpy()


@pytest.mark.parametrize("mode", Address)
def test_gradients_by_coordinates_and_level(anywhere, mode):
    rng = np.random.default_rng(2)
    fine, seeds = random_texels(rng, (4, 8, 2), np.float32), rng.normal(size=(64, 2))
    coarse, at = fine.reshape(2, 2, 4, 2, 2).mean(axis=(1, 3)), points_off_edges(rng) / (8, 4, 1)
    at[:, 2] = 0.25

    def loss(p):
        values = [reference(level, p * (*level.shape[1::-1], 1), [mode] * 2, True) for level in (fine, coarse)]
        return ((values[0] + p[:, 2:] * (values[1] - values[0]))[:, :2] * seeds).sum(axis=1)

    expected = np.column_stack([(loss(at + step) - loss(at - step)) / 2e-4 for step in 1e-4 * np.eye(3)])
    found = gradient_of(wp.Texture2D(fine, address_mode=mode, num_mip_levels=2), at, seeds)
    np.testing.assert_allclose(found, expected, rtol=1e-4, atol=1e-4)


def test_a_gradient_never_uses_later_texels(anywhere):
    ramp = np.arange(8, dtype=np.float32).reshape(2, 2, 2)
    texture = wp.Texture2D(ramp, normalized_coords=False)

    def slope():
        found = gradient_of(texture, [[1.0, 1.0, 0.0]], [[1.0, 0.0]], lambda: texture.copy_from(-ramp))
        wp.synchronize()
        return found[0, 0]

    if anywhere.is_cpu:
        assert slope() == 2.0
    else:
        with pytest.raises(RuntimeError, match="overwritten"):
            slope()


def test_texels_refuse_a_gradient():
    with wp.Tape() as tape:
        wp.Texture1D(wp.ones(4, dtype=float, requires_grad=True))
    with pytest.raises(RuntimeError, match="texels have no gradient"):
        tape.backward()


def test_arrays_keep_their_textures_alive(anywhere):
    lines = [wp.Texture1D(np.full(k + 1, k, np.float32)) for k in range(20)]
    plain = wp.array(lines, dtype=wp.Texture1D)
    holders = wp.zeros(20, dtype=Textures)
    for k, line in enumerate(lines):
        holders[k : k + 1].fill_(Textures(line))
    assert plain.dtype is wp.Texture1D and plain.list()[3] is lines[3] and holders.list()[3].image is None
    del lines, line
    gc.collect()
    out = wp.zeros(20, dtype=float)
    wp.launch(sample_each, 20, [plain, holders, out])
    assert out.list() == [k + 100.0 * (k + 1) for k in range(20)]
    assert all(holder.line is not None for holder in holders.list())


def test_a_dead_texture_is_an_exception(anywhere):
    records = wp.array([wp.Texture1D(np.ones(2, np.float32))], dtype=wp.Texture1D).numpy().copy()
    gc.collect()
    with pytest.raises(ValueError, match=r"not the id of a wp\.Texture"):
        wp.launch(sample_each, 1, [wp.array(records, dtype=wp.Texture1D), wp.zeros(1, dtype=Textures), wp.zeros(1)])
        wp.synchronize()


def test_copies(anywhere):
    data = np.arange(48, dtype=np.uint16).reshape(2, 3, 4, 2)
    texture, on_host = (wp.Texture3D(None, 4, 3, 2, 2, wp.uint16, device=place) for place in (anywhere, "cpu"))
    back = np.ones_like(data)
    texture.copy_to(back)
    assert not back.any()
    texture.copy_from(np.asfortranarray(data))
    texture.copy_to(on_host)
    on_host.copy_to(back)
    np.testing.assert_array_equal(back, data)
    texture.copy_from(wp.array(data + 1, dtype=wp.vec2us))
    vectors = wp.zeros((2, 3, 4), dtype=wp.vec2us)
    texture.copy_to(vectors)
    np.testing.assert_array_equal(vectors.numpy(), data + 1)


@pytest.mark.filterwarnings("ignore:a tape")
def test_a_graph_holds_a_copy(anywhere):
    source, texture, target = wp.zeros(4), wp.Texture1D(np.ones(4, np.float32)), wp.zeros(4)
    with wp.ScopedCapture() as capture:
        texture.copy_from(source)
        texture.copy_to(target)
    source.fill_(3.0)
    wp.capture_launch(capture.graph)
    assert target.list() == [3.0] * 4
    source.fill_(4.0)
    with wp.Tape():
        wp.capture_launch(capture.graph)
    assert target.list() == [4.0] * 4


@pytest.mark.parametrize(
    ("options", "text"),
    [
        ({"data": np.zeros((2, 2, 3), np.float32)}, "1, 2 or 4 channels"),
        ({"data": np.zeros((2, 2))}, "got float64"),
        ({"data": np.zeros(2, np.float32)}, "have 2 axes"),
        ({"data": np.zeros((0, 2), np.float32)}, "must be from 1"),
        ({"data": [[1.0]]}, "wp.array or a NumPy array"),
        ({"data": np.zeros((2, 2), np.float32), "width": 3}, "contradict"),
        ({"data": np.zeros((2, 2), np.int32), "filter_mode": 1}, "CLOSEST"),
        ({"data": np.zeros((2, 2), np.float32), "address_mode": 7}, "WRAP, CLAMP"),
        ({"data": np.zeros((2, 2), np.float32), "num_mip_levels": 3}, "at most 2"),
        ({"width": 2, "height": 2, "num_channels": 1, "dtype": float, "num_mip_levels": 2}, "needs data"),
    ],
)
def test_bad_arguments(options, text):
    with pytest.raises(ValueError, match=text):
        wp.Texture2D(**options)


def test_the_wrong_texture_for_a_launch(device):
    at, out = wp.zeros(1, dtype=wp.vec3), wp.zeros(1, dtype=wp.vec2)
    with pytest.raises(TypeError, match="expected Texture2D, got Texture1D"):
        wp.launch(sample_image, 1, [wp.Texture1D(np.ones(2, np.float32)), at, out])
    with pytest.raises(ValueError, match="on device 'cpu'"):
        wp.launch(sample_image, 1, [wp.Texture2D(np.ones((2, 2), np.float32), device="cpu"), at, out])


def test_cuda_objects_are_shared_and_given_back(double):
    gc.collect()
    with double.recording() as calls:
        owner = wp.Texture2D(np.full((2, 3), 5, np.float32), surface_access=True)
        alias = wp.Texture2D(cuda_array=owner.cuda_array)
        assert (alias.width, alias.height, alias.dtype) == (3, 2, wp.float32)
        assert owner.cuda_surface and owner.id == owner.cuda_texture != alias.id
        assert sampled(alias, np.zeros((1, 3)))[0, 0] == 5
        del alias, owner
        gc.collect()
        wp.synchronize()  # A release never waits, so it is put off while the device may still be sampling.
    names = [call["call"].removesuffix("_v2") for call in calls]
    made = [names.count(name) for name in ("cuArray3DCreate", "cuTexObjectCreate", "cuSurfObjectCreate")]
    destroyed = [names.count(f"cu{kind}Destroy") for kind in ("Array", "TexObject", "SurfObject")]
    assert made == [1, 4, 1] and (np.array(destroyed) >= made).all()
