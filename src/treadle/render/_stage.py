"""The prims of a renderer's stage, and the samples of their attributes. Only this file imports USD."""

from __future__ import annotations

import math
import os
from typing import Any

import numpy as np

from treadle.render._arguments import Pose

try:
    from pxr import Gf, Sdf, Tf, Usd, UsdGeom, UsdLux, Vt
except ImportError as error:
    raise ImportError("UsdRenderer needs USD: pip install 'treadle[usd]'") from error

_TEMPLATES = "_template_shapes"
_ARRAYS = {"int[]": Vt.IntArray, "float[]": Vt.FloatArray, "quath[]": Vt.QuathArray}  # The rest hold three floats.
_OPS = ["xformOp:translate", "xformOp:orient", "xformOp:scale"]
_OP_TYPES = (Sdf.ValueTypeNames.Double3, Sdf.ValueTypeNames.Quatf, Sdf.ValueTypeNames.Float3)
# The turn, in degrees about X, Y and Z, that points a light down at a slant.
_SUN_ANGLES = {"X": (-30, 50, 0), "Y": (-50, 30, 0), "Z": (40, 0, 30)}


def _new_stage(path: str) -> Any:
    """The file is left as it is until the stage is saved."""
    extension = os.path.splitext(path)[1][1:].lower()
    if extension not in ("usd", "usda", "usdc"):
        raise ValueError(f"the name of a stage ends in .usd, .usda or .usdc, got {path!r}")
    if os.path.isdir(path):
        raise IsADirectoryError(f"cannot write a stage to {path}, which is a folder")
    if layer := Sdf.Layer.Find(path):  # USD has one layer for each path, and this one is still open.
        layer.Clear()
    return Usd.Stage.Open(layer or Sdf.Layer.New(Sdf.FileFormat.FindByExtension(extension), path))


def _child(parent: Any, name: Any) -> Any:
    if not (isinstance(name, str) and Sdf.Path.IsValidIdentifier(name)):
        raise ValueError(f"a name in USD is letters, digits and '_', and does not begin with a digit; got {name!r}")
    return parent.AppendChild(name)


def _is_template(path: Any) -> bool:
    return path.GetParentPath().name == _TEMPLATES


def _colour_interpolation(prim: Any) -> str:
    return UsdGeom.PrimvarsAPI(prim).GetPrimvar("displayColor").GetInterpolation()


class Scene:
    def __init__(self, stage: Any, up_axis: str, fps: float, scaling: float) -> None:
        if isinstance(stage, str | os.PathLike):
            stage = _new_stage(os.path.abspath(stage))
        elif not isinstance(stage, Usd.Stage):
            raise TypeError(f"stage must be a path or a Usd.Stage, got {type(stage).__name__}")
        self.stage, self.time, self.root = stage, 0.0, UsdGeom.Xform.Define(stage, "/root")
        self.root.ClearXformOpOrder()
        self.root.AddScaleOp().Set(Gf.Vec3f(scaling))
        stage.SetDefaultPrim(self.root.GetPrim())
        stage.SetFramesPerSecond(fps)
        stage.SetTimeCodesPerSecond(fps)
        stage.SetStartTimeCode(0)
        stage.SetEndTimeCode(0)
        UsdGeom.SetStageUpAxis(stage, up_axis)
        if not stage.GetPrimAtPath("/dome_light"):
            UsdLux.DomeLight.Define(stage, "/dome_light").CreateExposureAttr(9.0)
        if not stage.GetPrimAtPath("/distant_light"):
            sun = UsdLux.DistantLight.Define(stage, "/distant_light")
            sun.CreateIntensityAttr(1.0)
            sun.CreateExposureAttr(10.0)
            sun.AddRotateXYZOp().Set(Gf.Vec3f(*_SUN_ANGLES[up_axis]))

    def go_to(self, time: float) -> None:
        self.time = time
        self.stage.SetStartTimeCode(min(self.stage.GetStartTimeCode(), time))
        self.stage.SetEndTimeCode(max(self.stage.GetEndTimeCode(), time))

    def path_of(self, name: str, body: str | None = None, is_template: bool = False) -> Any:
        parent = self.root.GetPath()
        if is_template:
            return _child(parent.AppendChild(_TEMPLATES), name)
        return _child(parent if body is None else _child(parent, body), name)

    def find(self, path: Any) -> Any:
        """The prim that has the attributes of a shape. It is false if there is none yet."""
        return self.stage.GetPrimAtPath(path.AppendChild("shape") if _is_template(path) else path)

    def define(self, path: Any, kind: str) -> Any:
        """The prim at a path, which may exist already if it is of the same kind."""
        prim, parent = self.stage.GetPrimAtPath(path), path.GetParentPath()
        if prim and prim.GetTypeName() not in ("", kind):
            raise ValueError(f"{path} is a {prim.GetTypeName()}, so a {kind} needs another name")
        if not self.stage.GetPrimAtPath(parent):
            self.stage.DefinePrim(parent, "Scope" if parent.name == _TEMPLATES else "Xform")
        return prim if prim and prim.GetTypeName() else self.stage.DefinePrim(path, kind)

    def shape(self, path: Any, kind: str, pose: Pose, visible: bool) -> Any:
        """A prim in its place. A template is a class, which is not drawn; its instances take the shape inside it."""
        if _is_template(path):
            prim = self.define(path.AppendChild("shape"), kind)
            prim.GetParent().SetSpecifier(Sdf.SpecifierClass)
            pose = Pose([0, 0, 0], [0, 0, 0, 1], pose.scale)
        else:
            prim = self.define(path, kind)
        self.place(prim, pose)
        self.show(prim, visible)
        return prim

    def instance(self, path: Any, template: Any) -> Any:
        source = Sdf.Path.IsValidPathString(str(template)) and self.stage.GetPrimAtPath(str(template))
        if not source:
            raise ValueError(f"shape must be a path that a render_... method has returned, got {template!r}")
        if path.HasPrefix(source.GetPath()):
            raise ValueError(f"{path} cannot be an instance of {source.GetPath()}, which is or holds it")
        prim = self.define(path, source.GetTypeName())
        prim.GetReferences().SetReferences([Sdf.Reference(primPath=source.GetPath())])
        prim.SetInstanceable(source.IsAbstract())
        return prim

    def reference(self, path: Any, asset: str) -> Any:
        layer = self.stage.GetRootLayer()
        if os.path.exists(asset) and not os.path.isabs(asset):  # USD would look for it beside the stage.
            asset = (
                os.path.abspath(asset) if layer.anonymous else os.path.relpath(asset, os.path.dirname(layer.identifier))
            )
        reference, spec = Sdf.Reference(asset), layer.GetPrimAtPath(path)
        if spec and reference in spec.referenceList.explicitItems:
            return self.stage.GetPrimAtPath(path)
        try:
            source = Sdf.Layer.FindOrOpen(layer.ComputeAbsolutePath(asset))
        except Tf.ErrorException as error:
            raise ValueError(f"{asset} is not a USD file") from error
        if not source:
            raise FileNotFoundError(f"cannot open the USD file {asset}")
        if not source.defaultPrim:
            raise ValueError(f"{asset} has no default prim to refer to")
        if spec and not spec.hasReferences and spec.typeName not in ("", "Xform"):
            raise ValueError(f"{path} is a {spec.typeName}, so a reference needs another name")
        # A type here would override the asset's, and hide one that is a single mesh.
        prim = self.stage.DefinePrim(path)
        prim.GetReferences().SetReferences([reference])
        return prim if UsdGeom.Xformable(prim) else self.stage.DefinePrim(path, "Xform")

    def place(self, prim: Any, pose: Pose) -> None:
        if (ops := prim.GetAttribute("xformOpOrder").Get()) is None or list(ops) != _OPS:
            for name, kind in zip(_OPS, _OP_TYPES, strict=True):
                if not prim.HasAttribute(name):
                    prim.CreateAttribute(name, kind, custom=False)
            UsdGeom.Xformable(prim).CreateXformOpOrderAttr(_OPS)
        for name, value in zip(_OPS, (pose.position, [pose.rotation[3], *pose.rotation[:3]], pose.scale), strict=True):
            attribute = prim.GetAttribute(name)
            self._set(attribute, attribute.GetTypeName().type.pythonClass(*value))

    def show(self, prim: Any, visible: bool) -> None:
        self.sample(prim, visibility="inherited" if visible else "invisible")

    def sample(self, prim: Any, **values: Any) -> None:
        """Give attributes their values at this time."""
        for name, value in values.items():
            attribute = prim.GetAttribute(name)
            if isinstance(value, np.ndarray):
                value = _ARRAYS.get(str(attribute.GetTypeName()), Vt.Vec3fArray).FromNumpy(np.ascontiguousarray(value))
            self._set(attribute, value)

    def _set(self, attribute: Any, value: Any) -> None:
        """The first value is also the default, for readers that take no time."""
        is_fixed = attribute.GetVariability() == Sdf.VariabilityUniform
        if is_fixed or not attribute.HasAuthoredValue():
            attribute.Set(value)
        if not is_fixed:
            attribute.Set(value, self.time)

    def sample_changes(self, prim: Any, **arrays: np.ndarray) -> None:
        """As `sample`, for integers. USD holds those until the next sample, so equal ones need none."""
        for name, value in arrays.items():
            if (held := self.value(prim, name)) is not None and np.array_equal(held, value):
                continue
            attribute, later = prim.GetAttribute(name), Gf.Interval(self.time, math.inf, False, False)
            # A later frame that has been drawn already must keep what it holds.
            for time in prim.GetAttribute("visibility").GetTimeSamplesInInterval(later)[:1]:
                if attribute.HasAuthoredValue():
                    attribute.Set(attribute.Get(time), time)
            self.sample(prim, **{name: value})

    def value(self, prim: Any, name: str) -> np.ndarray | None:
        found = prim.GetAttribute(name).Get(self.time) if prim and prim.HasAttribute(name) else None
        return None if found is None else np.asarray(found)

    def bound(self, prim: Any) -> None:
        """Viewers cull by `extent`, whose default suits only a shape of the default size."""
        if extent := UsdGeom.Boundable.ComputeExtentFromPlugins(UsdGeom.Boundable(prim), self.time):
            self.sample(prim, extent=extent)

    def paint(self, prim: Any, colours: np.ndarray | None, count: int = 1) -> None:
        """`colours` has one, or one for each of `count` points. USD has one of those ways for all times."""
        if colours is None:
            held = self.value(prim, "primvars:displayColor")
            if held is None or len(held) in (0, count) or _colour_interpolation(prim) != "vertex":
                return
            colours = held[np.minimum(np.arange(count), len(held) - 1)]  # New points take the last one's.
        primvar = UsdGeom.PrimvarsAPI(prim).CreatePrimvar("displayColor", Sdf.ValueTypeNames.Color3fArray)
        if len(colours) > 1 and primvar.GetInterpolation() != "vertex":
            points = prim.GetAttribute("positions" if prim.IsA(UsdGeom.PointInstancer) else "points")
            for time in (Usd.TimeCode.Default(), *primvar.GetTimeSamples()):
                if colour := primvar.Get(time):
                    primvar.Set(list(colour) * len(points.Get(time)), time)
            primvar.SetInterpolation("vertex")
        if primvar.GetInterpolation() == "vertex":
            colours = np.broadcast_to(colours, (count, 3))
        self.sample(prim, **{primvar.GetName(): colours})

    def paint_all(self, prim: Any, colour: np.ndarray | None) -> None:
        for part in Usd.PrimRange(prim) if colour is not None else ():
            if part.IsA(UsdGeom.Gprim):
                primvar = UsdGeom.Gprim(part).CreateDisplayColorPrimvar("constant")
                if primvar.IsIndexed():
                    primvar.BlockIndices()
                self.paint(part, colour)

    def save(self) -> str | None:
        """What went wrong, if anything did."""
        try:
            self.stage.Save()
        except Tf.ErrorException as error:
            return " ".join(each.commentary for each in error.args)
        return None
