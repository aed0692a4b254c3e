"""`wp.render`: writes scenes as USD. The OpenGL viewer is a stand-in."""

from treadle._core.types.missing import missing as _missing
from treadle.render._usd import UsdRenderer

OpenGLRenderer = _missing("render.OpenGLRenderer")

__all__ = ["OpenGLRenderer", "UsdRenderer"]
