"""Heat spreads through a cube that is split into slabs, one for each MPI rank.

    mpiexec -n 4 python examples/mpi_heat.py

Arrays and their slices go straight into mpi4py's calls, with no copy.
"""

import argparse

import numpy as np
from mpi4py import MPI

import treadle as wp


@wp.kernel
def warm_a_ball(first_layer: int, u: wp.array3d[float]) -> None:
    i, j, k = wp.tid()
    place = wp.vec3(float(first_layer + i), float(j), float(k)) / float(u.shape[1])
    u[i + 1, j + 1, k + 1] = wp.where(wp.length(place - wp.vec3(0.4, 0.5, 0.45)) < 0.25, 1.0, 0.0)


@wp.kernel
def diffuse(u: wp.array3d[float], out: wp.array3d[float]) -> None:
    x, y, z = wp.tid()
    i, j, k = x + 1, y + 1, z + 1
    around = u[i - 1, j, k] + u[i + 1, j, k] + u[i, j - 1, k] + u[i, j + 1, k] + u[i, j, k - 1] + u[i, j, k + 1]
    out[i, j, k] = u[i, j, k] + 0.15 * (around - 6.0 * u[i, j, k])


def simulate(world: MPI.Intracomm, side: int, steps: int) -> np.ndarray | None:
    """Rank 0 gets the final temperatures. A slab has a border of one cell: a neighbour's layer, or a cold wall."""
    first, end = side * world.rank // world.size, side * (world.rank + 1) // world.size
    below = world.rank - 1 if world.rank > 0 else MPI.PROC_NULL
    above = world.rank + 1 if world.rank + 1 < world.size else MPI.PROC_NULL
    layers = end - first
    u = wp.zeros((layers + 2, side + 2, side + 2), dtype=float, device="cpu")
    out = wp.zeros_like(u)
    wp.launch(warm_a_ball, (layers, side, side), [first, u], device="cpu")
    for _ in range(steps):
        world.Sendrecv(u[layers], above, recvbuf=u[0], source=below)
        world.Sendrecv(u[1], below, recvbuf=u[layers + 1], source=above)
        wp.launch(diffuse, (layers, side, side), [u, out], device="cpu")
        u, out = out, u
    slabs = world.gather(u.numpy()[1:-1, 1:-1, 1:-1])
    return None if slabs is None else np.concatenate(slabs)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--side", type=int, default=128, help="in cells; default: %(default)s")
    parser.add_argument("--steps", type=int, default=500, help="default: %(default)s")
    parser.add_argument("-o", "--output", help="save the temperatures in this .npy file")
    options = parser.parse_args()
    if options.side < MPI.COMM_WORLD.size:
        parser.error("--side must be at least the number of ranks")
    start = MPI.Wtime()
    heat = simulate(MPI.COMM_WORLD, options.side, options.steps)
    if heat is not None:
        print(f"{MPI.COMM_WORLD.size} ranks took {MPI.Wtime() - start:.2f} s. The hottest cell is at {heat.max():.5f}.")
        if options.output:
            np.save(options.output, heat)
