"""A cloth falls on a knot: position-based dynamics, with point queries on a mesh for the collisions."""

import common
import numpy as np
from PIL import Image

import treadle as wp

SIDE = 96
SPACING = 2.6 / SIDE
THICKNESS = 0.02
FLOOR = -0.9
DT = 0.02 / 8
STEPS_PER_FRAME = 8
RELAXATIONS = 12
EYE = wp.vec3(2.6, 1.9, 3.4)
SUN = wp.vec3(-0.3, 0.8, 0.52)


@wp.kernel
def predict(positions: wp.array2d[wp.vec3], velocities: wp.array2d[wp.vec3], guesses: wp.array2d[wp.vec3]) -> None:
    i, j = wp.tid()
    guesses[i, j] = positions[i, j] + (velocities[i, j] + wp.vec3(0.0, -9.81 * DT, 0.0)) * DT


@wp.func
def pull(points: wp.array2d[wp.vec3], i: int, j: int, down: int, across: int) -> wp.vec3:
    """The move that would bring a point to its proper distance from another, if the cloth has that one."""
    if i + down < 0 or i + down >= SIDE or j + across < 0 or j + across >= SIDE:
        return wp.vec3()
    apart = points[i + down, j + across] - points[i, j]
    return apart * (1.0 - SPACING * wp.sqrt(float(down * down + across * across)) / (wp.length(apart) + 1.0e-9))


@wp.kernel
def relax(before: wp.array2d[wp.vec3], after: wp.array2d[wp.vec3]) -> None:
    i, j = wp.tid()
    total = wp.vec3()
    for sign in range(-1, 2, 2):
        stretch = pull(before, i, j, sign, 0) + pull(before, i, j, 0, sign)
        shear = pull(before, i, j, sign, 1) + pull(before, i, j, sign, -1)
        bend = pull(before, i, j, 2 * sign, 0) + pull(before, i, j, 0, 2 * sign)
        total += stretch * 0.3 + shear * 0.02 + bend * 0.06
    after[i, j] = before[i, j] + total


@wp.kernel
def collide(
    mesh: wp.uint64, guesses: wp.array2d[wp.vec3], positions: wp.array2d[wp.vec3], velocities: wp.array2d[wp.vec3]
) -> None:
    i, j = wp.tid()
    old = positions[i, j]
    new = guesses[i, j]
    near = wp.mesh_query_point_no_sign(mesh, new, 1.5 * THICKNESS)
    if near.result:
        normal = wp.mesh_eval_face_normal(mesh, near.face)
        surface = wp.mesh_eval_position(mesh, near.face, near.u, near.v)
        if wp.dot(new - surface, normal) < THICKNESS:
            new = wp.lerp(new, old, 0.5)  # friction
            new += normal * (THICKNESS - wp.dot(new - surface, normal))
    new[1] = wp.max(new[1], FLOOR + THICKNESS)
    positions[i, j] = new
    velocities[i, j] = (new - old) * (0.997 / DT)


@wp.kernel
def render(scene: wp.uint64, image: wp.array2d[wp.vec3]) -> None:
    """The cloth's triangles are the first of the scene."""
    row, column = wp.tid()
    x = (float(column) - 0.5 * float(image.shape[1])) / float(image.shape[0])
    y = 0.5 - float(row) / float(image.shape[0])
    forward = wp.normalize(wp.vec3(0.0, -0.1, 0.0) - EYE)
    right = wp.normalize(wp.cross(forward, wp.vec3(0.0, 1.0, 0.0)))
    direction = wp.normalize(forward * 1.7 + right * x + wp.cross(right, forward) * y)

    distance = (FLOOR - EYE[1]) / direction[1]
    normal = wp.vec3(0.0, 1.0, 0.0)
    colour = wp.vec3(0.3, 0.31, 0.34)
    hit = wp.mesh_query_ray(scene, EYE, direction, distance)
    if hit.result:
        distance = hit.t
        normal = hit.normal * -wp.sign(wp.dot(hit.normal, direction))
        colour = wp.vec3(0.05, 0.3, 0.5)
        cell = hit.face // 2
        if cell < (SIDE - 1) * (SIDE - 1):
            stripes = (cell // (SIDE - 1) // 5) % 2 + (cell % (SIDE - 1) // 5) % 2
            colour = wp.lerp(wp.vec3(0.7, 0.02, 0.02), wp.vec3(0.9, 0.85, 0.75), float(stripes * stripes) / 4.0)
    sunlight = wp.max(wp.dot(normal, SUN), 0.0)
    if wp.mesh_query_ray_anyhit(scene, EYE + direction * distance + normal * 5.0e-3, SUN, 10.0):
        sunlight = 0.0
    image[row, column] = colour * (0.25 + 0.12 * normal[1] + 0.75 * sunlight)


class Cloth:
    def __init__(self) -> None:
        points, indices = common.knot(turns=2, twists=3, thickness=0.2, segments=128, sides=16)
        self.obstacle = wp.Mesh(wp.array(points, dtype=wp.vec3), wp.array(indices, dtype=int))
        x, z = (np.mgrid[:SIDE, :SIDE] - SIDE / 2) * SPACING
        start = np.stack([x - 0.25, 0.85 + 0.05 * x, z - 0.3], axis=-1)
        self.positions = wp.array(start, dtype=wp.vec3)
        self.velocities, self.guesses, self.spare = (wp.zeros_like(self.positions) for _ in range(3))

        triangles = common.grid_triangles(np.arange(SIDE * SIDE).reshape(SIDE, SIDE))
        all_points = wp.array(np.concatenate([start.reshape(-1, 3), points]), dtype=wp.vec3)
        self.scene = wp.Mesh(all_points, wp.array(np.concatenate([triangles, indices + SIDE * SIDE]), dtype=int))

    def step(self) -> None:
        shape = self.positions.shape
        for _ in range(STEPS_PER_FRAME):
            wp.launch(predict, shape, [self.positions, self.velocities, self.guesses])
            for _ in range(RELAXATIONS):
                wp.launch(relax, shape, [self.guesses, self.spare])
                self.guesses, self.spare = self.spare, self.guesses
            wp.launch(collide, shape, [self.obstacle.id, self.guesses, self.positions, self.velocities])
        wp.synchronize()

    def picture(self) -> Image.Image:
        wp.copy(self.scene.points, self.positions.flatten())
        self.scene.refit()
        image = wp.empty((800, 1280), dtype=wp.vec3)
        wp.launch(render, image.shape, [self.scene.id, image])
        return common.picture(image.numpy()).reduce(2)


if __name__ == "__main__":
    options = common.parse_options(__doc__, frames=60, output="cloth.gif")
    cloth = Cloth()
    pictures: list[Image.Image] = []
    common.play(cloth.step, options.frames, lambda: pictures.append(cloth.picture()))
    common.save(pictures, options.output)
