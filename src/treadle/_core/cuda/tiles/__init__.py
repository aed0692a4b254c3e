"""The passes that place tiles and their loops on a GPU. `cuda/pipeline.py` has their order."""

from treadle._core.cuda.tiles.allocation import allocate_shared_memory, lay_out_shared_memory, padded
from treadle._core.cuda.tiles.distribution import distribute_runs
from treadle._core.cuda.tiles.nodes import BlockTarget, in_registers
from treadle._core.cuda.tiles.pipelining import copy_asynchronously, pipeline_loads
from treadle._core.cuda.tiles.products import lower_products
from treadle._core.cuda.tiles.reductions import lower_reductions
from treadle._core.cuda.tiles.registers import promote_to_registers
from treadle._core.cuda.tiles.speculation import lockstep_with_tiled_version, tiled_layout
from treadle._core.cuda.tiles.swizzling import swizzle_tiles
from treadle._core.cuda.tiles.triangular import fits_a_warp, solve_in_warps

__all__ = [
    "BlockTarget",
    "allocate_shared_memory",
    "copy_asynchronously",
    "distribute_runs",
    "fits_a_warp",
    "in_registers",
    "lay_out_shared_memory",
    "lockstep_with_tiled_version",
    "lower_products",
    "lower_reductions",
    "padded",
    "pipeline_loads",
    "promote_to_registers",
    "solve_in_warps",
    "swizzle_tiles",
    "tiled_layout",
]
