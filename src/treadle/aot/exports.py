"""The public names of this package. `treadle/_exports.py` reads this file."""

from treadle.aot.library import export as export
from treadle.aot.modules import compile_aot_module as compile_aot_module
from treadle.aot.modules import load_aot_module as load_aot_module
