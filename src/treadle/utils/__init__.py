"""`wp.utils`: scans, sums, sorts and other work on whole arrays, in parallel on any device."""

from treadle.types.missing import module_lookup as _module_lookup
from treadle.utils.cast import array_cast
from treadle.utils.coloring import (
    GraphColoringAlgorithm,
    graph_coloring_assign,
    graph_coloring_balance,
    graph_coloring_get_groups,
)
from treadle.utils.functions import create_warp_function
from treadle.utils.reduce import array_inner, array_sum
from treadle.utils.runs import runlength_encode
from treadle.utils.scan import array_scan, array_scan_temp_storage_size
from treadle.utils.sort import radix_sort_pairs, segmented_sort_pairs

__all__ = [
    "GraphColoringAlgorithm",
    "array_cast",
    "array_inner",
    "array_scan",
    "array_scan_temp_storage_size",
    "array_sum",
    "create_warp_function",
    "graph_coloring_assign",
    "graph_coloring_balance",
    "graph_coloring_get_groups",
    "radix_sort_pairs",
    "runlength_encode",
    "segmented_sort_pairs",
]

__getattr__ = _module_lookup("utils", "AllocatorRmm")
