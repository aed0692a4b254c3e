"""The one place where launch bounds, register limits, clusters and `KernelAttributes` become a kernel's qualifiers."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

from treadle._core.cuda import nvrtc
from treadle._core.cuda.target import CLUSTER_ARCH, Target
from treadle._core.errors import ArgumentValueError, WarpCodegenError
from treadle._core.ir import Function
from treadle._core.ir.blocks import reachable_nodes
from treadle._core.settings import log
from treadle._core.settings.launch import KernelAttributes, launch_bounds_of

Dim3 = tuple[int, ...]
_MOST_NODES_OF_A_WALK, _REGISTERS_OF_A_WALK = 1500, 64  # Half of a multiprocessor's threads then fit.
_warned_of_llvm = False


class Limits(NamedTuple):
    """What the qualifiers demand of a launch."""

    most_threads: int | None = None
    most_cluster_blocks: int | None = None
    cluster: Dim3 | None = None
    block: Dim3 | None = None  # if required; the driver then counts the grid in clusters


def qualifiers(name: str, options: Mapping[str, Any], target: Target) -> tuple[str, Limits]:
    registers = None if uses_llvm(options) else options["cuda_max_registers"]
    attributes = (options["attributes"] or KernelAttributes()).merged(
        options["launch_bounds"], registers, options["cluster_dim"]
    )
    most_threads = next(iter(launch_bounds_of(options["launch_bounds"])), None)
    if attributes.min_blocks_per_sm:
        most_threads = most_threads or options["block_dim"]

    def available(feature: str, wanted: Any) -> Any:
        return wanted if wanted and _has_clusters(name, feature, target) else None

    cluster = available("cluster_dim", options["cluster_dim"] > 1 and (options["cluster_dim"], 1, 1))
    most_blocks = available("max_blocks_per_cluster", attributes.max_blocks_per_cluster)
    words, block = [], None
    if attributes.required_block_size:
        if target.arch < CLUSTER_ARCH:
            raise WarpCodegenError(f"kernel '{name}': required_block_size needs sm_90 or later, not sm_{target.arch}")
        if nvrtc.version() < (13, 0):
            raise WarpCodegenError(f"kernel '{name}': required_block_size needs NVRTC 13 or later")
        block, launch_cluster = options.get("block_shape", (options["block_dim"], 1, 1)), options.get("cluster")
        cluster = cluster or launch_cluster or (1, 1, 1)
        if math.prod(block) > (most_threads or math.inf) or math.prod(cluster) > (most_blocks or math.inf):
            raise ArgumentValueError(
                f"kernel '{name}': the block {block} or cluster {cluster} exceeds its launch bounds"
            )
        words.append(f"__block_size__({tuple(block)}, {tuple(cluster)})")
    elif cluster:
        words.append(f"__cluster_dims__{cluster}")
    # Some compilers refuse a bound on what is also fixed. A first bound of 0 means none.
    bounds = [0 if block else most_threads, attributes.min_blocks_per_sm, None if cluster else most_blocks]
    if any(bounds):
        words.append(f"__launch_bounds__({', '.join(str(bound) for bound in bounds if bound is not None)})")
    if attributes.max_registers_per_thread:
        words.append(f"__maxnreg__({attributes.max_registers_per_thread})")
    return "".join(word + " " for word in words), Limits(most_threads, most_blocks, cluster, block)


def register_limit_for_walks(function: Function, options: Mapping[str, Any]) -> str:
    """A qualifier, or nothing. A kernel is given the registers of its greediest path, however rare that is.

    A short one that keeps a stack mostly waits for memory, and needs many resident threads more than it needs those.
    """
    is_whole_program = options["mode"] != "debug" and options["optimization_level"] in (None, 3)
    own, reached = list(function.body.walk()), list(reachable_nodes(function))
    rare = (x for node in reached if node.op == "call" and node.attr.rare for x in node.attr.body.walk())
    walks = all(any(x.op == "buffer_new" and x.args[0].undefined for x in nodes) for nodes in (own, rare))
    is_short = len(own) <= _MOST_NODES_OF_A_WALK and not any(node.op == "native" for node in reached)
    return f"__maxnreg__({_REGISTERS_OF_A_WALK}) " * (is_whole_program and walks and is_short)


def _has_clusters(name: str, feature: str, target: Target) -> bool:
    """False on a GPU that has none, where portable code runs unclustered. Any other way to lose them is an error."""
    if target.arch < CLUSTER_ARCH <= (target.device_arch or CLUSTER_ARCH):
        raise WarpCodegenError(
            f"kernel '{name}' sets {feature}, which would be lost in code for sm_{target.arch}; "
            f"compile for sm_{CLUSTER_ARCH} or later (see config.ptx_target_arch)"
        )
    return target.arch >= CLUSTER_ARCH


def uses_llvm(options: Mapping[str, Any]) -> bool:
    global _warned_of_llvm
    if options["llvm_cuda"] and not _warned_of_llvm:
        _warned_of_llvm = True
        log.warn("config.llvm_cuda turns off cuda_max_registers and shared-memory spilling, but NVRTC still compiles")
    return options["llvm_cuda"]
