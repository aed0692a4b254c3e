"""Reads stages back, and lets USD say where things are."""

import sys

import numpy as np
import pytest
from numpy.testing import assert_allclose
from pxr import Sdf, Usd, UsdGeom

import treadle as wp
from treadle.render import UsdRenderer

STILL, QUARTER_TURN = wp.quat_identity(), wp.quat_from_axis_angle(wp.vec3(0, 0, 1), np.pi / 2)
TRIANGLE = np.array([[0, 0, 0], [1, 0, 0], [0, 2, 0]], np.float32)


@pytest.fixture
def renderer():
    return UsdRenderer(Usd.Stage.CreateInMemory(), fps=10)


def bounds(stage, path, time=0):
    box = UsdGeom.BBoxCache(time, ["default"]).ComputeWorldBound(stage.GetPrimAtPath(path)).ComputeAlignedRange()
    return np.array([box.GetMin(), box.GetMax()])


def values(stage, path, name, time):
    return np.array(stage.GetPrimAtPath(path).GetAttribute(name).Get(time)).tolist()


@pytest.mark.parametrize(
    ("method", "sizes", "keywords", "low", "high"),
    [
        ("sphere", [2], {}, [-2, -2, -2], [2, 2, 2]),
        ("box", [(1, 2, 3)], {}, [-2, -1, -3], [2, 1, 3]),
        ("capsule", [1, 2], {}, [-3, -1, -1], [3, 1, 1]),
        ("cylinder", [1, 2], {"up_axis": 2}, [-1, -1, -2], [1, 1, 2]),
        ("cone", [1, 2], {"up_axis": 0}, [-1, -2, -1], [1, 2, 1]),
        ("plane", [1, 2], {}, [0, -1, -2], [0, 1, 2]),
        ("arrow", [0.5, 3], {}, [-5, -1, -1], [0, 1, 1]),
    ],
)
def test_a_shape_and_an_instance_of_its_template_fill_the_same_box(renderer, method, sizes, keywords, low, high):
    draw = getattr(renderer, f"render_{method}")
    path = draw("one", wp.vec3(1, 2, 3), QUARTER_TURN, *sizes, parent_body="body", color=(1, 0, 0), **keywords)
    template = draw("kind", (9, 9, 9), STILL, *sizes, is_template=True, **keywords)
    renderer.add_shape_instance("copy", template, None, (1, 2, 3), QUARTER_TURN)
    assert path == "/root/body/one" and renderer.stage.GetPrimAtPath("/root/copy").IsInstance()
    for each in (path, "/root/copy", "/root"):
        assert_allclose(bounds(renderer.stage, each), np.add([low, high], (1, 2, 3)), atol=1e-5)


@pytest.mark.parametrize("name", ["scene.usd", "new/scene.usda"])
def test_an_animation_with_changing_counts_is_saved(tmp_path, name):
    renderer = UsdRenderer(tmp_path / name, up_axis="z", fps=10, scaling=2)
    for frame in range(3):
        renderer.begin_frame(frame * 0.1)
        points = wp.array(TRIANGLE[: frame + 1] + frame, dtype=wp.vec3)
        renderer.render_points("balls", points, 0.5, colors=(1, 0, 0) if frame != 1 else TRIANGLE[:2])
        renderer.render_points("dots", points, np.arange(frame + 1), as_spheres=False, visible=frame > 0)
        renderer.render_mesh("mesh", TRIANGLE + frame, [[0, 1, 2]] * (1 + frame // 2))
        renderer.end_frame()
    assert not (tmp_path / name).exists() and renderer.save()
    stage = Usd.Stage.Open(Sdf.Layer.OpenAsAnonymous(str(tmp_path / name)))
    assert (stage.GetEndTimeCode(), stage.GetTimeCodesPerSecond(), UsdGeom.GetStageUpAxis(stage)) == (2, 10, "Z")
    assert bounds(stage, "/root/balls", 0).tolist() == [[-1] * 3, [1] * 3]
    assert bounds(stage, "/root/balls", 2).tolist() == [[3] * 3, [7, 9, 5]]
    assert bounds(stage, "/root/mesh", 1).tolist() == [[2, 2, 2], [4, 6, 2]]
    assert [len(values(stage, "/root/balls", "primvars:displayColor", time)) for time in range(3)] == [1, 2, 3]
    assert [values(stage, "/root/mesh", "faceVertexCounts", time) for time in range(3)] == [[3], [3], [3, 3]]
    assert values(stage, "/root/dots", "widths", 2) == [0, 2, 4]
    assert [values(stage, "/root/dots", "visibility", time) for time in (0, 1)] == ["invisible", "inherited"]


def test_frames_may_come_in_any_order_and_be_empty(renderer):
    for time, indices in ((0, [0, 1, 2]), (0.2, None), (0.1, [])):
        renderer.begin_frame(time)
        renderer.render_mesh("mesh", TRIANGLE if time != 0.1 else [], indices)
        renderer.render_points("none", [], 1.0, (1, 1, 1))
        renderer.render_line_strip("no_line", [])
    assert [values(renderer.stage, "/root/mesh", "faceVertexCounts", time) for time in range(3)] == [[3], [], [3]]


def test_lines_join_their_ends(renderer):
    ends = np.array([[0, 0, 0], [0, 0, -2], [0, 0, -2], [1, 2, 3], [1, 2, 4]])
    renderer.render_line_strip("strip", ends)
    instancer = UsdGeom.PointInstancer.Get(renderer.stage, "/root/strip")
    matrices = np.array(instancer.ComputeInstanceTransformsAtTime(0, 0))
    assert_allclose(([0, 0, -0.5, 1] @ matrices)[:, :3], ends[:-1], atol=0.01)
    assert_allclose(([0, 0, 0.5, 1] @ matrices)[:, :3], ends[1:], atol=0.01)


def test_the_ground_faces_along_its_normal(renderer):
    renderer.render_ground(3)
    assert bounds(renderer.stage, "/root/ground").tolist() == [[-3, 0, -3], [3, 0, 3]]
    renderer.render_ground(3, (-2, 0, 0, 5))
    assert bounds(renderer.stage, "/root/ground").tolist() == [[-5, -3, -3], [-5, 3, 3]]
    a, b, c, _ = np.array(values(renderer.stage, "/root/ground", "points", 0))
    assert np.cross(b - a, c - a)[0] < 0


def test_a_reference_is_found_from_the_working_folder_and_painted(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    asset = UsdRenderer("asset.usda")
    asset.render_mesh("mesh", TRIANGLE, [0, 1, 2], colors=TRIANGLE)
    asset.save()
    renderer = UsdRenderer("out/scene.usda")
    for time in range(2):
        renderer.begin_frame(time)
        renderer.render_ref("ref", "asset.usda", (time, 0, 0), STILL, (2, 2, 2), color=(0, 1, 0))
    assert renderer.save() and "@../asset.usda@" in (tmp_path / "out/scene.usda").read_text()
    assert bounds(renderer.stage, "/root/ref", 60).tolist() == [[1, 0, 0], [3, 4, 0]]
    assert values(renderer.stage, "/root/ref/mesh", "primvars:displayColor", 60) == [[0, 1, 0]]


def test_a_file_is_kept_until_a_save_works(tmp_path):
    (path := tmp_path / "scene.usda").write_text("precious")
    first, second = UsdRenderer(path), UsdRenderer(path)
    assert path.read_text() == "precious" and second.save() and first.save() and "root" in path.read_text()
    with pytest.warns(UserWarning, match="was not saved"):
        assert not UsdRenderer(path / "below_a_file.usda").save()


@pytest.mark.parametrize(
    ("use", "error", "message"),
    [
        (lambda r: r.render_sphere("a b", (0, 0, 0), STILL, 1), ValueError, "letters, digits"),
        (lambda r: r.render_sphere("taken", (0, 0, 0), STILL, 1), ValueError, "is a Cube"),
        (lambda r: r.render_sphere("new", (0, 0), STILL, 1), ValueError, "pos must be 3"),
        (lambda r: r.render_cone("new", (0, 0, 0), STILL, -1, 1), ValueError, "not negative"),
        (lambda r: r.render_mesh("new", TRIANGLE, [0, 1, 3]), IndexError, "there are 3 points"),
        (lambda r: r.render_mesh("new", TRIANGLE, [0, 1]), ValueError, "groups of 3"),
        (lambda r: r.render_mesh("new", TRIANGLE, None), ValueError, "needs indices"),
        (lambda r: r.render_points("new", TRIANGLE, 1, TRIANGLE[:2]), ValueError, "one colour or 3"),
        (lambda r: r.render_points("new", TRIANGLE, [1, 2]), ValueError, "one length or 3"),
        (lambda r: r.render_line_list("new", TRIANGLE, [0, -1]), IndexError, "from -1"),
        (lambda r: r.render_ref("new", "absent.usd", (0, 0, 0), STILL, (1, 1, 1)), FileNotFoundError, "absent"),
        (lambda r: r.add_shape_instance("new", 7, None, (0, 0, 0), STILL), ValueError, "has returned"),
        (lambda r: UsdRenderer("scene.txt"), ValueError, "ends in .usd"),
        (lambda r: UsdRenderer(r.stage, up_axis="W"), ValueError, "'X', 'Y' or 'Z'"),
    ],
)
def test_misuse_is_named_and_writes_nothing(renderer, use, error, message):
    renderer.render_box("taken", (0, 0, 0), STILL, (1, 1, 1))
    before = renderer.stage.GetRootLayer().ExportToString()
    with pytest.raises(error, match=message):
        use(renderer)
    assert renderer.stage.GetRootLayer().ExportToString() == before


def test_without_usd_the_error_names_the_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "pxr", None)
    monkeypatch.delitem(sys.modules, "treadle.render._stage", raising=False)
    with pytest.raises(ImportError, match=r"treadle\[usd\]"):
        UsdRenderer("scene.usd")


def test_colours_that_are_not_given_again_fit_a_new_number_of_points(renderer):
    renderer.render_points("dots", TRIANGLE, 0.1, colors=np.eye(3))
    for frame, picks in ((1, [0, 1, 2, 2, 2]), (2, [0, 1])):
        renderer.time = frame
        renderer.render_points("dots", np.zeros((len(picks), 3)), 0.1)
        assert values(renderer.stage, "/root/dots", "primvars:displayColor", frame) == np.eye(3)[picks].tolist()


def test_points_and_lines_cannot_share_a_name(renderer):
    renderer.render_points("dots", TRIANGLE, 0.1)
    before = renderer.stage.ExportToString()
    with pytest.raises(ValueError, match="another name"):
        renderer.render_line_strip("dots", TRIANGLE)
    assert renderer.stage.ExportToString() == before
