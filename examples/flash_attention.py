"""Flash attention as a PyTorch operator, compared with `scaled_dot_product_attention`.

    python examples/flash_attention.py --tokens 1000 --causal

A block takes a tile of queries and goes over the keys a tile at a time, with a running maximum and sum for the softmax,
so the matrix of all scores is never stored. The backward pass is derived from the kernel. Any lengths will do.
"""

import argparse
import functools
from typing import Any

import torch

import treadle as wp

CPU_ROWS = 64  # of a tile
CUDA_ELEMENTS = 512  # of a tile. The backward pass keeps some forty of them in shared memory.


@functools.cache
def operator_for(rows: int, depth: int, value_depth: int, causal: bool) -> Any:
    """Tiles have constant shapes, so each size of head gets its own kernel."""
    scale = depth**-0.5

    @wp.kernel(module="unique")
    def attend(q: wp.array3d[float], k: wp.array3d[float], v: wp.array3d[float], out: wp.array3d[float]) -> None:
        head, block = wp.tid()
        first = block * rows
        queries = wp.tile_load(q[head], (rows, depth), (first, 0)) * scale
        steps = wp.tile_arange(rows, dtype=int)
        peak = wp.tile_full((rows, 1), -wp.inf)
        weight = wp.tile_zeros((rows, 1))
        total = wp.tile_zeros((rows, value_depth))
        end = wp.min(k.shape[1], first + rows) if causal else k.shape[1]
        for start in range(0, end, rows):
            scores = queries @ wp.tile_load(k[head], (rows, depth), (start, 0)).T
            is_seen = start + steps < end
            if causal:
                is_seen = is_seen & (start + steps <= first + steps[:, None])
            scores = wp.where(is_seen, scores, -wp.inf)
            higher = wp.max(peak, scores.max(axis=1, keepdims=True))  # finite, since every query sees the first key
            weights = wp.exp(scores - higher)
            decay = wp.exp(peak - higher)
            weight = weight * decay + weights.sum(axis=1, keepdims=True)
            total = total * decay
            wp.tile_matmul(weights, wp.tile_load(v[head], (rows, value_depth), (start, 0)), total)
            peak = higher
        wp.tile_store(out[head], total / weight, (first, 0))

    return wp.torch_op(
        attend,
        launch_dims=lambda q, k, v: (q.shape[0], (q.shape[1] + rows - 1) // rows),
        output_dims=lambda q, k, v: (q.shape[0], q.shape[1], value_depth),
        block_dim=128,
    )


def flash_attention(q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, is_causal: bool = False) -> torch.Tensor:
    """For float32 tensors of shape (..., tokens, depth). With `is_causal`, query i sees the keys up to i."""
    fits = min(q.ndim, k.ndim) >= 2 and q.shape[:-2] == k.shape[:-2] and k.shape[:-1] == v.shape[:-1]
    if not fits or q.shape[-1] != k.shape[-1] or 0 in (*k.shape[-2:], v.shape[-1]):
        raise ValueError(f"cannot attend with the shapes {tuple(q.shape)}, {tuple(k.shape)} and {tuple(v.shape)}")
    heads = [x.reshape(q.shape[:-2].numel(), *x.shape[-2:]) for x in (q, k, v)]
    rows = min(max(CUDA_ELEMENTS // max(q.shape[-1], v.shape[-1]), 1), 16) if q.is_cuda else CPU_ROWS
    out: torch.Tensor = operator_for(rows, q.shape[-1], v.shape[-1], is_causal)(*heads)
    return out.reshape(*q.shape[:-1], v.shape[-1])


def largest_differences(q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, is_causal: bool) -> dict[str, float]:
    """From PyTorch's own operator, in the result and in each gradient."""
    seed, results = torch.randn(*q.shape[:-1], v.shape[-1], device=q.device), []
    for attention in (flash_attention, torch.nn.functional.scaled_dot_product_attention):
        out = attention(q, k, v, is_causal=is_causal)
        results.append((out.detach(), *torch.autograd.grad(out, (q, k, v), seed)))
    names = ("output", "gradient of q", "gradient of k", "gradient of v")
    return {name: float((ours - theirs).abs().max()) for name, ours, theirs in zip(names, *results, strict=True)}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--heads", type=int, default=8, help="default: %(default)s")
    parser.add_argument("--tokens", type=int, default=1000, help="default: %(default)s")
    parser.add_argument("--depth", type=int, default=64, help="of each head; default: %(default)s")
    parser.add_argument("--causal", action="store_true", help="hide later keys from each query")
    options = parser.parse_args()
    if min(options.heads, options.tokens, options.depth) < 1:
        parser.error("--heads, --tokens and --depth must be at least 1")
    q, k, v = (torch.randn(1, options.heads, options.tokens, options.depth, requires_grad=True) for _ in range(3))
    differences = largest_differences(q, k, v, options.causal)
    for name, difference in differences.items():
        print(f"{name}: differs from PyTorch's by at most {difference:.1e}")
    raise SystemExit(not all(difference < 1e-3 for difference in differences.values()))
