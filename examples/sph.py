"""A dam breaks: smoothed-particle hydrodynamics, with a hash grid to find each particle's neighbours."""

import common
import numpy as np
from PIL import Image, ImageDraw

import treadle as wp

TANK = wp.vec3(1.6, 1.0, 0.4)
SPACING = 0.022
REACH = 2.0 * SPACING
SOUND_SPEED = 14.0
VISCOSITY = 0.012
DT = 0.04 / 48
STEPS_PER_FRAME = 24
# Scales Wendland's kernel so that the density of particles at rest is 1.
WEIGHT = 21.0 / (2.0 * np.pi) * (SPACING / REACH) ** 3


@wp.kernel
def measure_density(grid: wp.uint64, positions: wp.array[wp.vec3], densities: wp.array[float]) -> None:
    i = wp.hash_grid_point_id(grid, wp.tid())  # In this order, neighbouring threads have neighbouring particles.
    here = positions[i]
    density = float(0.0)
    for j in wp.hash_grid_query(grid, here, REACH):
        q = wp.length(here - positions[j]) * (1.0 / REACH)
        if q < 1.0:
            density += (1.0 - q) * (1.0 - q) * (1.0 - q) * (1.0 - q) * (1.0 + 4.0 * q)
    densities[i] = WEIGHT * density


@wp.func
def push(density: float) -> float:
    """Pressure over density squared. Water does not pull."""
    return SOUND_SPEED * SOUND_SPEED * wp.max(density - 1.0, 0.0) / (density * density)


@wp.kernel
def accelerate(
    grid: wp.uint64,
    positions: wp.array[wp.vec3],
    velocities: wp.array[wp.vec3],
    densities: wp.array[float],
    accelerations: wp.array[wp.vec3],
) -> None:
    i = wp.hash_grid_point_id(grid, wp.tid())
    here = positions[i]
    velocity = velocities[i]
    own_push = push(densities[i])
    total = wp.vec3(0.0, -9.81, 0.0)
    for j in wp.hash_grid_query(grid, here, REACH):
        apart = here - positions[j]
        q = wp.length(apart) * (1.0 / REACH)
        if q < 1.0:
            closing = wp.min(wp.dot(velocity - velocities[j], apart), 0.0)
            friction = -VISCOSITY * SOUND_SPEED * closing / (REACH * (q * q + 0.01))
            slope = 20.0 * WEIGHT / (REACH * REACH) * (1.0 - q) * (1.0 - q) * (1.0 - q)
            total += apart * (slope * (own_push + push(densities[j]) + 4.0 * friction))
    accelerations[i] = total


@wp.kernel
def move(accelerations: wp.array[wp.vec3], positions: wp.array[wp.vec3], velocities: wp.array[wp.vec3]) -> None:
    i = wp.tid()
    here = positions[i]
    beyond_walls = wp.min(here, wp.vec3()) + wp.max(here - TANK, wp.vec3())
    velocity = velocities[i] + (accelerations[i] - beyond_walls * 1.0e5) * DT
    velocities[i] = velocity
    positions[i] = here + velocity * DT


class Fluid:
    def __init__(self) -> None:
        lattice = np.mgrid[:22, :32, :18].reshape(3, -1).T + 0.5
        start = SPACING * (lattice + np.random.default_rng(0).uniform(-0.05, 0.05, lattice.shape))
        self.positions = wp.array(start, dtype=wp.vec3)
        self.velocities = wp.zeros_like(self.positions)
        self.accelerations = wp.zeros_like(self.positions)
        self.densities = wp.zeros(len(start), dtype=float)
        self.grid = wp.HashGrid(48, 32, 16)

    def step(self) -> None:
        count, grid, positions, velocities = len(self.positions), self.grid, self.positions, self.velocities
        for _ in range(STEPS_PER_FRAME):
            grid.build(positions, REACH)
            wp.launch(measure_density, count, [grid.id, positions, self.densities])
            wp.launch(accelerate, count, [grid.id, positions, velocities, self.densities, self.accelerations])
            wp.launch(move, count, [self.accelerations, positions, velocities])
        wp.synchronize()

    def picture(self) -> Image.Image:
        """Discs from back to front, which are whiter where the water is fast."""
        image = Image.new("RGB", (1280, 800), (14, 18, 28))
        draw = ImageDraw.Draw(image)
        to_screen = np.array([[660.0, 0.0], [0.0, -660.0], [-330.0, 260.0]])
        corner = np.array([180.0, 650.0])
        floor = np.array([[0, 0, 0], [1, 0, 0], [1, 0, 1], [0, 0, 1]]) * np.array(TANK)
        draw.polygon((floor @ to_screen + corner).ravel().tolist(), fill=(36, 42, 56))

        positions = self.positions.numpy()
        foam = np.clip(np.linalg.norm(self.velocities.numpy(), axis=1, keepdims=True) / 4, 0, 1)
        nearness = np.clip(0.55 + positions[:, 2:], 0, 1)
        colours = (nearness * ([20, 100, 230] + foam * [235, 155, 25])).astype(int)
        order = np.argsort(positions @ [0.5, 0.4, 1.0])
        for (x, y), colour in zip(positions[order] @ to_screen + corner, colours[order].tolist(), strict=True):
            draw.ellipse((x - 8, y - 8, x + 8, y + 8), tuple(colour), tuple(3 * part // 4 for part in colour))
        return image.reduce(2)


if __name__ == "__main__":
    options = common.parse_options(__doc__, frames=80, output="sph.gif")
    fluid = Fluid()
    pictures: list[Image.Image] = []
    common.play(fluid.step, options.frames, lambda: pictures.append(fluid.picture()))
    common.save(pictures, options.output)
