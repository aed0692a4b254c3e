"""The names of this package that are public in `treadle` itself. `treadle/_exports.py` reads this file."""

from treadle.alias import install_as_warp as install_as_warp
from treadle.runtime.diagnostics import print_diagnostics as print_diagnostics
from treadle.utils.functions import transform_expand as transform_expand
from treadle.utils.timing import TIMING_ALL as TIMING_ALL
from treadle.utils.timing import TIMING_GRAPH as TIMING_GRAPH
from treadle.utils.timing import TIMING_KERNEL as TIMING_KERNEL
from treadle.utils.timing import TIMING_KERNEL_BUILTIN as TIMING_KERNEL_BUILTIN
from treadle.utils.timing import TIMING_MEMCPY as TIMING_MEMCPY
from treadle.utils.timing import TIMING_MEMSET as TIMING_MEMSET
from treadle.utils.timing import ScopedTimer as ScopedTimer
from treadle.utils.timing import TimingResult as TimingResult
from treadle.utils.timing import timing_begin as timing_begin
from treadle.utils.timing import timing_end as timing_end
from treadle.utils.timing import timing_print as timing_print
