"""Analyses of the IR and rewrites from IR to IR that do not depend on a back end."""

from treadle.passes.exits import normalize_exits
from treadle.passes.simplify import simplify
