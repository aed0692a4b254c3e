"""Seeded random tile kernels on a GPU, against the IR interpreter. The numbers are small and whole, so all is exact.

They mix what decides layouts: products of each type, loops that load, views, reductions, the lanes' own values, and
arrays that are misaligned, strided or too small.
"""

import random

import numpy as np

import treadle as wp
from treadle._core.cpu.launch.variant import HEADER_BYTES
from treadle._core.ir.interpreter import run_kernel
from treadle._core.runtime.launch import arguments

_MOST_MULTIPLICATIONS = 1 << 13  # of one product; the interpreter is slow
_TYPES = ("float16", "float16", "bfloat16", "float32", "float32", "float64")


class _Generator:
    def __init__(self, seed, most):
        r = self.random = random.Random(seed)
        self.data = np.random.default_rng(seed)
        self.width = r.choice([32, 32, 64, 64, 128, 48, 7])
        sizes = [(16, 16, 32, 48, 64), (8, 16, 24, 32, 64), (8, 16, 16, 32)]
        if r.random() < 0.25:
            sizes = [(1, 3, 8, 13, 20, 37, 67)] * 3
        while np.prod(shape := [r.choice(each) for each in sizes]) > most:
            pass
        self.m, self.n, self.k = shape
        self.trips = r.choice([0, 1, 2, 2, 3, 4, 4])
        self.type = r.choice(["float32"] * 5 + ["float64"])
        self.arrays = {}  # by name: the type, the numbers of a larger array, and the slices that give this one

    def array(self, type, rows, columns):
        """Gives its name."""
        r, name = self.random, f"array{len(self.arrays)}"
        rows, columns = max(rows, 1), max(columns, 1)
        kind = r.choice(["plain"] * 8 + ["short", "narrow", "shifted", "strided"])
        part = {
            "plain": np.s_[:rows, :columns],
            "short": np.s_[: max(rows - 3, 1), :columns],
            "narrow": np.s_[:rows, : max(columns - 1, 1)],
            "shifted": np.s_[:rows, 1 : columns + 1],
            "strided": np.s_[:rows, : 2 * columns : 2],
        }[kind]
        self.arrays[name] = type, self.data.integers(-2, 3, (rows, 2 * columns)), part
        return name

    def load(self, name, type, rows, columns, in_loop=False):
        """Lines that make a tile, perhaps as a view of another."""
        r = self.random
        is_transposed, inset = r.random() < 0.3, r.choice([0, 0, 0, 0, 1, 8])
        rows, columns = (columns, rows) if is_transposed else (rows, columns)
        height, width = rows, columns + inset
        array = self.array(type, 2 * height, width * (self.trips if in_loop else 1))
        offset = f"(block * {height}, {f'trip * {width}' if in_loop else 0})"
        lines = [f"{name}_whole = wp.tile_load({array}, ({height}, {width}), {offset})"]
        tile = f"wp.tile_view({name}_whole, (0, {inset}), ({rows}, {columns}))" if inset else f"{name}_whole"
        return lines, f"wp.tile_transpose({tile})" if is_transposed else tile

    def product(self):
        r = self.random
        left = r.choice(_TYPES[:-1] if self.type == "float32" else _TYPES)
        types = left, r.choice([left, left, left, "float32"])
        (first, a), (second, b) = (
            self.load("a", types[0], self.m, self.k, True),
            self.load("b", types[1], self.k, self.n, True),
        )
        options = r.choice(["", "", "", ", alpha=-1.0", ", beta=0.0", ", beta=-1.0"])
        if {*types, self.type} == {"float32"} and r.random() < 0.5:
            options += ', precision="tf32"'
        body = [*first, *second, f"wp.tile_matmul({a}, {b}, total{options})"]
        if r.random() < 0.2:
            body += self.change()
        suffix = len(self.arrays)
        body = [line.replace("_whole", str(suffix)) for line in body]
        return ["for trip in range(trips):", *(f"    {line}" for line in body)]

    def change(self):
        r, (m, n), type = self.random, (self.m, self.n), f"wp.{self.type}"
        lines, other = self.load(f"other{len(self.arrays)}", self.type, m, n)
        return r.choice(
            [
                [*lines, f"total += {other}"],
                [*lines, f"total = wp.tile_map(wp.max, total, {other})"],
                [*lines, f"total -= wp.tile_broadcast(wp.tile_reshape(wp.tile_max({other}), (1, 1)), ({m}, {n}))"],
                [f"total -= wp.tile_broadcast(wp.tile_reshape(wp.tile_max(total, axis=1), ({m}, 1)), ({m}, {n}))"],
                [*lines, f"total += wp.tile_broadcast(wp.tile_reshape(wp.tile_sum({other}, 0), (1, {n})), ({m}, {n}))"],
                [f"total *= {type}(lane % 3 - 1)"],
                [f"own += total[-1 - lane % {m}, lane % {n}]"],
                ["own += wp.tile_min(total)[0] + wp.tile_sum(wp.tile(own))[0] * " + f"{type}(lane % 2)"],
                [f"own += wp.tile_sum(wp.tile_reshape(total, ({m * n},))[: {-(-m * n // 3)}])[0]"],
                [*lines, f"wp.tile_atomic_add({self.array(self.type, 2 * m, n)}, total, (block * {m}, 0))"],
            ]
        )

    def source(self):
        r, (m, n) = self.random, (self.m, self.n)
        body = ["block, lane = wp.tid()", f"own = wp.{self.type}(1.0)"]
        body.append(f"total = wp.tile_zeros(({m}, {n}), dtype=wp.{self.type})")
        for step in r.choice([[0], [0, 1], [1, 0], [0, 1, 1], [0, 0], [1, 1, 1]]):
            body += self.change() if step else self.product()
        stored = r.choice([self.type, self.type, "float16"])
        body.append(
            f"wp.tile_store({self.array(stored, 2 * m, n)}, wp.tile_astype(total, wp.{stored}), (block * {m}, 0))"
        )
        body.append(f"owns[block * {self.width} + lane, 0] = own")
        self.arrays["owns"] = self.type, np.zeros((2 * self.width, 1)), np.s_[:, :]
        parameters = [f"{name}: wp.array2d[wp.{type}]" for name, (type, _, _) in self.arrays.items()]
        head = f"@wp.kernel(enable_backward=False)\ndef kernel(trips: int, {', '.join(parameters)}):"
        return "\n    ".join([head, *body]) + "\n"


def check_tile_kernel(device, seed, most=_MOST_MULTIPLICATIONS):
    generator = _Generator(seed, most)
    source, dim = generator.source(), (2, generator.width)
    print(f"seed {seed}, {generator.trips} trips, blocks of {generator.width}:\n{source}")
    kernel = wp.exec_source(source, {"wp": wp, "__name__": "generated_tiles"})["kernel"]

    def arrays_on(where):
        described = generator.arrays.values()
        wholes = [wp.array(x.astype(np.float32), dtype=getattr(wp, type), device=where) for type, x, _ in described]
        return wholes, [generator.trips, *(whole[part] for whole, (_, _, part) in zip(wholes, described, strict=True))]

    (expected, on_host), (found, on_device) = arrays_on("cpu"), arrays_on(device)
    packed = kernel.compiled(wp.get_device("cpu")).pack(arguments.check_dim(dim), on_host)[HEADER_BYTES:]
    run_kernel(kernel.lower("cuda", generator.width)[0], dim, packed, generator.width)
    wp.launch(kernel, dim, on_device, block_dim=generator.width, device=device, max_blocks=seed % 3)
    for name, got, wanted in zip(generator.arrays, found, expected, strict=True):
        np.testing.assert_array_equal(got.numpy(), wanted.numpy(), name)
