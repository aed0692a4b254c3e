"""Layers of neural networks, written with tiles. What is timed is the backward pass alone."""

import importlib

import numpy as np
from harness import CONTENDER, NotEntered, compare, uniform, workload, wp

HEADS, TOKENS, DEPTH, BLOCK = 8, 1024, 64, 64
ROWS, FEATURES, EPSILON = 4096, 1024, 1e-5
SCALE = DEPTH**-0.5


def backward_pass(kernel, dim, inputs, seed, expected):
    """The output has the shape of `seed`, which is its gradient. `expected()` gives those of the inputs."""

    def flat(gradients):
        return np.concatenate([np.ravel(gradient) for gradient in gradients])

    if CONTENDER == "torch":
        run = importlib.import_module("with_torch").backward_pass(kernel.key.removesuffix("_kernel"), inputs, seed)
        return compare(run, lambda: flat(run()), lambda: flat(expected()))
    if CONTENDER != "treadle":
        raise NotEntered
    *arrays, out = (wp.array(x, requires_grad=True) for x in (*inputs, seed))
    with wp.Tape() as tape:
        wp.launch_tiled(kernel, dim=dim, inputs=[*arrays, out], block_dim=64)

    def gradients():
        tape.zero()
        tape.backward(grads={out: wp.array(seed)})
        return flat(x.grad.numpy() for x in arrays)

    # Timed runs find the seed used up, and do the same work on zeros.
    return compare(tape.backward, gradients, lambda: flat(expected()))


@wp.kernel
def attention_kernel(q: wp.array3d[float], k: wp.array3d[float], v: wp.array3d[float], out: wp.array3d[float]):
    head, i = wp.tid()
    queries = wp.tile_load(q[head], (BLOCK, DEPTH), (i * BLOCK, 0)) * SCALE
    peak = wp.tile_full((BLOCK, 1), -1e30)
    weight = wp.tile_zeros((BLOCK, 1))
    total = wp.tile_zeros((BLOCK, DEPTH))
    for start in range(0, k.shape[1], BLOCK):
        scores = queries @ wp.tile_load(k[head], (BLOCK, DEPTH), (start, 0)).T
        higher = wp.max(peak, scores.max(axis=1, keepdims=True))
        weights = wp.exp(scores - higher)
        decay = wp.exp(peak - higher)
        weight = weight * decay + weights.sum(axis=1, keepdims=True)
        total = total * decay
        wp.tile_matmul(weights, wp.tile_load(v[head], (BLOCK, DEPTH), (start, 0)), total)
        peak = higher
    wp.tile_store(out[head], total / weight, (i * BLOCK, 0))


@workload
def attention():
    """Flash attention: a loop over blocks of keys, with a running maximum."""
    q, k, v, seed = (uniform(n, (HEADS, TOKENS, DEPTH), -2.0, 2.0) for n in range(4))

    def expected():
        weights = np.exp(SCALE * q @ k.swapaxes(1, 2))
        weights /= weights.sum(2, keepdims=True)
        by_weights = seed @ v.swapaxes(1, 2)
        by_scores = SCALE * weights * (by_weights - (weights * by_weights).sum(2, keepdims=True))
        return by_scores @ k, by_scores.swapaxes(1, 2) @ q, weights.swapaxes(1, 2) @ seed

    return backward_pass(attention_kernel, (HEADS, TOKENS // BLOCK), (q, k, v), seed, expected)


@wp.kernel
def layer_norm_kernel(x: wp.array2d[float], gain: wp.array[float], bias: wp.array[float], out: wp.array2d[float]):
    i = wp.tid()
    row = wp.tile_load(x[i], FEATURES)
    centred = row - row.sum() / float(FEATURES)
    scale = 1.0 / wp.sqrt((centred * centred).sum()[0] / float(FEATURES) + EPSILON)
    wp.tile_store(out[i], centred * scale * wp.tile_load(gain, FEATURES) + wp.tile_load(bias, FEATURES))


@workload
def layer_norm():
    """Layer normalisation, a row for each block."""
    x, seed = (uniform(n, (ROWS, FEATURES), -1.0, 1.0) for n in range(2))
    gain, bias = (uniform(n, FEATURES) for n in (2, 3))

    def expected():
        scale = 1 / np.sqrt(x.var(1, keepdims=True) + EPSILON)
        normal, by_normal = (x - x.mean(1, keepdims=True)) * scale, seed * gain
        by_x = by_normal - by_normal.mean(1, keepdims=True) - normal * (by_normal * normal).mean(1, keepdims=True)
        return scale * by_x, (seed * normal).sum(0), seed.sum(0)

    return backward_pass(layer_norm_kernel, ROWS, (x, gain, bias), seed, expected)
