"""Seeded random products of tiles, against NumPy. The numbers are small and whole, so every sum is exact."""

import random

import numpy as np

import treadle as wp

_SIZES = (1, 2, 3, 4, 5, 6, 7, 8, 9, 12, 15, 16, 17, 24, 31, 32, 33, 48, 64, 70)


def _operand(r, name, type, shape, blocks, data):
    """Lines that make the tile `name`, the array that it comes from, and the tile's numbers in each block."""
    is_transposed, inset, missing = r.random() < 0.3, r.choice([0, 0, 0, 1]), r.choice([0, 0, 0, 1])
    rows, columns = shape[::-1] if is_transposed else shape
    height, width = rows + inset, columns + inset
    array = data.integers(-3, 4, (blocks * height, width)).astype(type)
    if missing and width > 1:  # the tile overhangs its array, and is zero there
        array = array[:, :-1]
    padded = np.pad(array, ((0, 0), (0, width - array.shape[1])))
    numbers = padded.reshape(blocks, height, width)[:, inset:, inset:].astype(float)
    lines = [f"{name} = wp.tile_load({name}_array, ({height}, {width}), (i * {height}, 0))"]
    lines += [f"{name}_part = wp.tile_view({name}, (1, 1), ({rows}, {columns}))"] * inset
    tile = f"{name}_part" if inset else name
    lines.append(f"{name}_tile = " + (f"wp.tile_transpose({tile})" if is_transposed else tile))
    return lines, array, numbers.swapaxes(1, 2) if is_transposed else numbers


def check_product(seed):
    r, data = random.Random(seed), np.random.default_rng(seed)
    (m, k, n), blocks = r.choices(_SIZES, k=3), r.choice([1, 2, 3, 20])
    type = r.choice(["float32", "float32", "float32", "float64", "float16"])
    types = [type, type, r.choice([type, type, "float32", "float64"])]
    shapes = [(m, k), (k, n), (m, n)]
    operands = [_operand(r, *each, blocks, data) for each in zip("abc", types, shapes, strict=True)]
    lines, arrays, (a, b, c) = zip(*operands, strict=True)
    alpha, beta, trips = r.choice([1.0, 1.0, -2.0]), r.choice([1.0, 1.0, 0.0, -1.0]), r.choice([1, 1, 2])
    body = [line for each in lines for line in each]
    if r.random() < 0.3 and types[2] == type:
        body.append(f"c_tile = wp.tile_matmul(a_tile, b_tile, alpha={alpha})")
        c = alpha * a @ b
    else:
        factor = r.choice([beta, "beta"])
        body += ["for trip in range(trips):", f"    wp.tile_matmul(a_tile, b_tile, c_tile, {alpha}, {factor})"]
        for _ in range(trips):
            c = (alpha * a @ b + beta * c).astype(types[2])
    parameters = [f"{name}_array: wp.array2d[wp.{t}]" for name, t in zip("abc", types, strict=True)]
    parameters += [f"out: wp.array2d[wp.{types[2]}]", f"beta: wp.{types[2]}", "trips: int"]
    body = ["i = wp.tid()", *body, f"wp.tile_store(out, c_tile, (i * {m}, 0))"]
    source = "\n    ".join([f"@wp.kernel\ndef kernel({', '.join(parameters)}):", *body])
    kernel = wp.exec_source(source + "\n", {"wp": wp, "__name__": "generated_product"})["kernel"]
    out, width = np.full((blocks * m, n), np.nan, types[2]), r.choice([1, 1, 1, 4, 7, 32])
    before, wp.config.enable_cpu_blocks = wp.config.enable_cpu_blocks, width > 1
    try:
        wp.launch_tiled(kernel, dim=blocks, inputs=[*arrays, out, beta, trips], block_dim=width, device="cpu")
    finally:
        wp.config.enable_cpu_blocks = before
    np.testing.assert_array_equal(out.reshape(c.shape), c, f"seed {seed}, {blocks} blocks of {width}:\n{source}")
