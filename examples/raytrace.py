"""Path-trace a knot of 49,000 triangles. Each frame adds one light path to every pixel."""

import common

import treadle as wp

WIDTH, HEIGHT = 640, 400
EYE = wp.vec3(0.5, 2.5, 2.7)
SUN = wp.vec3(-0.55, 0.72, 0.42)
FLOOR = -0.53
FAR = 1.0e3
BOUNCES = 3


@wp.func
def trace(mesh: wp.uint64, origin: wp.vec3, direction: wp.vec3) -> tuple[float, wp.vec3, wp.vec3]:
    """The distance to the nearest surface, or FAR, with its normal and colour."""
    distance = FAR
    if direction[1] < 0.0:
        distance = wp.min((FLOOR - origin[1]) / direction[1], FAR)
    hit = wp.mesh_query_ray(mesh, origin, direction, distance)
    if hit.result:
        around = wp.tau * float(hit.face) / float(wp.mesh_get(mesh).indices.shape[0] // 3)
        colour = wp.lerp(wp.vec3(0.8, 0.16, 0.04), wp.vec3(0.03, 0.3, 0.55), 0.5 + 0.5 * wp.sin(2.0 * around))
        return hit.t, hit.normal, colour
    return distance, wp.vec3(0.0, 1.0, 0.0), wp.vec3(0.55, 0.53, 0.5)


@wp.kernel
def expose(mesh: wp.uint64, frame: int, film: wp.array2d[wp.vec3]) -> None:
    row, column = wp.tid()
    random = wp.rand_init(frame, row * WIDTH + column)
    x = (float(column - WIDTH // 2) + wp.randf(random)) / float(HEIGHT)
    y = (float(HEIGHT // 2 - row) - wp.randf(random)) / float(HEIGHT)
    forward = wp.normalize(wp.vec3(0.0, -0.2, 0.0) - EYE)
    right = wp.normalize(wp.cross(forward, wp.vec3(0.0, 1.0, 0.0)))
    direction = wp.normalize(forward * 1.7 + right * x + wp.cross(right, forward) * y)

    origin = EYE
    light = wp.vec3()
    tint = wp.vec3(1.0)
    for bounce in range(BOUNCES):
        distance, normal, colour = trace(mesh, origin, direction)
        if distance == FAR:
            light += wp.cw_mul(tint, wp.vec3(0.35, 0.42, 0.55))
            break
        origin += direction * distance + normal * 1.0e-3
        if bounce == 0 and origin[1] > FLOOR + 0.002 and wp.randf(random) < 0.12:  # varnish
            direction -= normal * (2.0 * wp.dot(direction, normal))
            continue
        tint = wp.cw_mul(tint, colour)
        to_sun = wp.normalize(SUN + wp.sample_unit_sphere(random) * 0.1)
        facing = wp.dot(normal, to_sun)
        if facing > 0.0 and not wp.mesh_query_ray_anyhit(mesh, origin, to_sun, FAR):
            light += wp.cw_mul(tint, wp.vec3(1.15, 1.0, 0.8)) * facing
        direction = wp.normalize(normal + wp.sample_unit_sphere_surface(random))
    film[row, column] = wp.lerp(film[row, column], light, 1.0 / float(frame + 1))


class Tracer:
    def __init__(self) -> None:
        points, indices = common.knot(turns=2, twists=5, thickness=0.17, segments=512, sides=48)
        self.mesh = wp.Mesh(wp.array(points, dtype=wp.vec3), wp.array(indices, dtype=int))
        self.film = wp.zeros((HEIGHT, WIDTH), dtype=wp.vec3)
        self.frame = 0

    def step(self) -> None:
        wp.launch(expose, self.film.shape, [self.mesh.id, self.frame, self.film])
        wp.synchronize()
        self.frame += 1


if __name__ == "__main__":
    options = common.parse_options(__doc__, frames=48, output="raytrace.png")
    tracer = Tracer()
    common.play(tracer.step, options.frames)
    common.save([common.picture(tracer.film.numpy())], options.output)
