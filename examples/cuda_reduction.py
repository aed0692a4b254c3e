"""Standardise an array in one launch: every block adds to the sums, waits for all the others, and then uses them.

`wp.grid_sync()` needs a cooperative launch. The same call runs on a GPU and on the CPU.
"""

import numpy as np

import treadle as wp

BLOCKS, THREADS = 32, 128  # On a GPU, all blocks have to fit at once.


@wp.kernel
def standardise(values: wp.array[float], sums: wp.array[wp.vec2]) -> None:
    count, threads = values.shape[0], wp.grid_dim()[0] * wp.block_dim()
    mine = wp.vec2()
    for i in range(wp.tid(), count, threads):
        mine += wp.vec2(values[i], values[i] * values[i])
    wp.tile_atomic_add(sums, wp.tile_sum(wp.tile(mine, preserve_type=True)))

    wp.grid_sync()

    mean = sums[0][0] / float(count)
    deviation = wp.sqrt(sums[0][1] / float(count) - mean * mean)
    for i in range(wp.tid(), count, threads):
        values[i] = (values[i] - mean) / deviation


def main() -> None:
    values = wp.array(np.random.default_rng(0).normal(5.0, 3.0, 100_000), dtype=float)
    config = wp.LaunchConfig(grid=BLOCKS, block=THREADS, cooperative=True)
    wp.launch(standardise, inputs=[values, wp.zeros(1, dtype=wp.vec2)], config=config)
    result = values.numpy()
    print(f"On {values.device}: mean {abs(result.mean()):.3f}, deviation {result.std():.3f}")


if __name__ == "__main__":
    main()
