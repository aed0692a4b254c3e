"""Seeded random kernels that may have data races, and a search for those by brute force.

The kernel's own text is run as Python, thread by thread, on arrays that list each access. Then all pairs are compared.
"""

import itertools
import random
import re
import sys
from collections import defaultdict
from typing import NamedTuple

import numpy as np

THREADS, WIDTH, SIZE = 12, 4, 64
BARRIER = "    wp.tile_sum(wp.tile(1))"
_TILE_STORE = re.compile(r"    t\[.*\] = .*")


def generate_source(seed):
    """Its indices, values and conditions come from the table `x`, so each table makes it another program."""
    r, columns = random.Random(f"races {seed}"), itertools.count()
    has_blocks, wildness = r.random() < 0.5, r.choice([0.2, 0.8, 1.0])

    def datum(kind):
        return f"x[{kind}, {next(columns) % 8}, i]"

    def statement(indent):
        kind, array, index = (
            r.randrange(6 if len(indent) < 12 else 4),
            r.choice("aab"),
            datum(0) if r.random() < wildness else r.choice(["i"] * 4 + ["60"]),
        )
        if kind < 4:
            value = r.choice([datum(1), datum(1), "1"])
            forms = [f"s += {array}[{index}]", f"{array}[{index}] = {value}", f"wp.atomic_add({array}, {index}, 1)"]
            return [indent + r.choices(forms, [3, 3, 1])[0]]
        head = f"if {datum(2)} > 0:" if kind == 4 else f"for _k in range({datum(2)}):"
        return [indent + head, *statement(indent + "    ")]

    lines = ["@wp.kernel", "def kernel(x: wp.array3d[int], a: wp.array[int], b: wp.array[int], out: wp.array[int]):"]
    lines += ["    i = wp.tid()", "    s = int(0)", *[f"    t = wp.tile_zeros({SIZE}, dtype=int)"] * has_blocks]
    for _ in range(r.randint(2, 5)):
        lines += statement("    ")
        if has_blocks and r.random() < 0.5:
            stored = r.choice([f"    t[{datum(0)}] = {datum(1)}", "    t[2] = 7"])
            lines += r.choice([[BARRIER], [stored, f"    s += t[{datum(0)}]"]])
    return "\n".join([*lines, "    out[i] = s", ""])


def generate_data(seed):
    """Mostly each thread has its own element, or each block the same ones, so that a few accesses decide."""
    r, own = np.random.default_rng(seed), np.arange(THREADS)
    rotated = own // WIDTH * WIDTH + (own + 1) % WIDTH
    choices = [own, own, own, rotated, own + THREADS, own // WIDTH + 40, own * 0 + 50, own - SIZE]
    indices = np.stack([choices[k] for k in r.integers(0, r.integers(3, len(choices) + 1), 8)])
    for _ in range(r.integers(3)):
        indices[r.integers(8), r.integers(THREADS)] = r.integers(THREADS)
    values = r.integers(0, 3, (8, r.choice([1, 1, THREADS]))) + 0 * own
    conditions = r.integers(0, 3, (8, THREADS)) * (r.random((8, THREADS)) < r.choice([0.15, 1.0]))
    whole = r.integers(0, 2, SIZE + 1).astype(np.int32) * r.integers(2, dtype=np.int32)
    b = [whole[:-1].copy(), whole[:-1].copy(), whole[:-1], whole[1:]][r.integers(4)]
    return np.stack([indices, values, conditions]).astype(np.int32), whole[:-1], b


class Event(NamedTuple):
    element: object
    kind: str
    thread: int
    epoch: int | None  # None if the threads form no blocks
    line: int
    value: int


def are_concurrent(first, second):
    return first.thread != second.thread and (
        first.thread // WIDTH != second.thread // WIDTH or first.epoch == second.epoch
    )


def brute_force(source, x, a, b):
    """All pairs of concurrent accesses of which one writes, and whether the order of any of those matters."""
    events, now = defaultdict(list), {}

    class Watched:
        def __init__(self, data, name=None):
            self.data, self.name = data, name

        def note(self, kind, index, value, depth=2):
            element = self.name or "memory", self.data[index % SIZE :].ctypes.data
            line = sys._getframe(depth).f_lineno
            initial.setdefault(element, self.data[index])
            events[element].append(Event(element, kind, now["thread"], now["epoch"], line, value))

        def __getitem__(self, index):
            self.note("reads", index, self.data[index])
            return self.data[index]

        def __setitem__(self, index, value):
            self.note("writes", index, value)
            self.data[index] = value

    class Builtins:
        def tid(self):
            return now["thread"]

        def atomic_add(self, array, index, value):
            array.note("atomically updates", index, value)
            array.data[index] += value

        def tile_zeros(self, shape, dtype):
            return now["tile"]

    initial, scope = {}, {"wp": Builtins()}
    lines = ["", "def kernel(x, a, b, out):", *source.splitlines()[2:]]
    lines = [
        "    yield" if line == BARRIER else _TILE_STORE.sub(lambda m: f"    yield; {m[0].strip()}; yield", line)
        for line in lines
    ]
    exec("\n".join([*lines, "    yield"]), scope)
    arrays, tiles = (x, Watched(a), Watched(b), np.zeros(THREADS, int)), []
    for block in range(THREADS // WIDTH):
        tiles.append(Watched(np.zeros(SIZE, np.int32), "tile"))
        now["tile"], lanes = tiles[-1], [scope["kernel"](*arrays) for _ in range(WIDTH)]
        for now["epoch"] in range(100):
            for lane, steps in enumerate(lanes):
                now["thread"] = block * WIDTH + lane
                next(steps, None)

    def matters(first, second, listed):
        kinds = {first.kind, second.kind}
        if "atomically updates" in kinds:
            return True
        if kinds == {"writes"}:
            return first.value != second.value
        load, store = (first, second) if first.kind == "reads" else (second, first)
        position = next(at for at, event in enumerate(listed) if event is load)
        before = [each for each in listed[:position] if each.kind != "reads" and not are_concurrent(each, load)]
        if before and before[-1].kind != "writes":
            return True
        return store.value != (before[-1].value if before else initial[load.element])

    pairs, is_racy = [], False
    for listed in events.values():
        for first, second in itertools.combinations(listed, 2):
            if are_concurrent(first, second) and (first.kind != second.kind or first.kind == "writes"):
                pairs.append((first, second))
                is_racy = is_racy or matters(first, second, listed)
    return pairs, is_racy
