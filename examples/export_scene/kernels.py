"""Two exports for one C++ program, which drops particles onto a mesh. CMake runs this file:

cmake -B build && cmake --build build && build/scene
"""

import sys

import treadle as wp


@wp.kernel
def fall(positions: wp.array[wp.vec3], velocities: wp.array[wp.vec3], dt: float) -> None:
    """Moves the particles under gravity."""
    i = wp.tid()
    velocities[i] += wp.vec3(0.0, -9.81, 0.0) * dt
    positions[i] += velocities[i] * dt


@wp.kernel
def land(ground: wp.uint64, positions: wp.array[wp.vec3], velocities: wp.array[wp.vec3]) -> None:
    """Stops each particle that is under the mesh `ground`, and lifts it to the surface."""
    i = wp.tid()
    up = wp.vec3(0.0, 1.0, 0.0)
    hit = wp.mesh_query_ray(ground, positions[i], up, 10.0)
    if hit.result:
        positions[i] += up * hit.t
        velocities[i] = wp.vec3()


if __name__ == "__main__":
    wp.export(fall, sys.argv[1], target="cpu", name="motion")
    wp.export(land, sys.argv[1], target="cpu", name="contact", geometry=["mesh"])
