"""Rotations as quaternions (x, y, z, w)."""

import math
from typing import Any

from treadle._core.errors import WarpCodegenTypeError
from treadle._core.frontend import ScalarTerm, coerce, compose, primitive, select, zero
from treadle._core.library.define import Constant, Float, Quaternion, builtin, intrinsic, ref, wp
from treadle._core.library.degeneracy import _factors_again, _refuse_stored, factorise
from treadle._core.library.precision import epsilon, widened, with_dtype
from treadle._core.library.vectors import normalized_from
from treadle._core.types.annotations import canonical_type, type_repr
from treadle._core.types.composites import matrix, quaternion, vector
from treadle._core.types.predicates import type_is_float

Vector3: Any = vector(3, Float)
Matrix3: Any = matrix((3, 3), Float)
Matrix4: Any = matrix((4, 4), Float)

# The rotation that stands in for the identity in `degeneracy.py`. No simple vector is at right angles to its axis.
_NEARBY_AXIS = tuple(x / math.sqrt(10.0) for x in (math.sqrt(2.0), math.sqrt(3.0), math.sqrt(5.0)))
_NEARBY_ANGLES = {wp.float16: 2.0**-9, wp.bfloat16: 2.0**-40, wp.float32: 2.0**-40, wp.float64: 2.0**-100}


def _vector(*components: Any) -> Any:
    return compose(vector(len(components), components[0].type), components)


def _imaginary(q: Quaternion) -> Vector3:
    return _vector(q[0], q[1], q[2])


def _quaternion(imaginary: Vector3, real: Float) -> Quaternion:
    return compose(quaternion(imaginary.dtype), [*imaginary, real])


@intrinsic
def quat_identity(dtype: Constant = None) -> Any:
    """The quaternion that rotates nothing."""
    dtype = canonical_type(float if dtype is None else dtype)
    if not type_is_float(dtype):
        raise WarpCodegenTypeError(f"the dtype of a rotation is a float type, but got {type_repr(dtype)}")
    return _quaternion(zero(vector(3, dtype)), coerce(1.0, dtype))


@intrinsic
def dot__quaternion(a: Quaternion, b: Quaternion) -> Float:
    """The sum of the products of matching components."""
    return wp.dot(_vector(*a), _vector(*b))


@intrinsic
def length__quaternion(a: Quaternion) -> Float:
    """The Euclidean length."""
    return wp.length(_vector(*a))


@intrinsic
def length_sq__quaternion(a: Quaternion) -> Float:
    """The square of the Euclidean length."""
    return wp.length_sq(_vector(*a))


@intrinsic
def norm_l1__quaternion(v: Quaternion) -> Float:
    """The same for a quaternion."""
    return wp.norm_l1(_vector(*v))


@intrinsic
def norm_l2__quaternion(v: Quaternion) -> Float:
    """The same for a quaternion."""
    return wp.length(v)


@intrinsic
def norm_huber__quaternion(v: Quaternion, delta: Float = 1.0) -> Float:
    """The same for a quaternion."""
    return wp.norm_huber(_vector(*v), delta)


@intrinsic
def norm_pseudo_huber__quaternion(v: Quaternion, delta: Float = 1.0) -> Float:
    """The same for a quaternion."""
    return wp.norm_pseudo_huber(_vector(*v), delta)


@intrinsic
def smooth_normalize__quaternion(v: Quaternion, delta: Float = 1.0) -> Quaternion:
    """The same for a quaternion."""
    return v / wp.norm_pseudo_huber(v, delta)


@intrinsic
def normalize__quaternion(a: Quaternion) -> Quaternion:
    """The quaternion scaled to length 1. A zero quaternion gives the identity."""
    wide = widened(a)
    square = wp.length_sq(wide)
    usable = square > 0.0
    unit = wide * (1.0 / wp.sqrt(select(usable, square, 1.0)))
    return select(usable, with_dtype(unit, a.dtype), wp.quat_identity(a.dtype))


@intrinsic
def mul__quaternion(a: Quaternion, b: Quaternion) -> Quaternion:
    """Hamilton's product: the rotation `b`, and then `a`."""
    u, v = _imaginary(a), _imaginary(b)
    # Each sum runs from left to right, which fuses well, and gives Warp's bits when called from Python.
    parts = [a[3] * v[i] + b[3] * u[i] + u[i - 2] * v[i - 1] - v[i - 2] * u[i - 1] for i in range(3)]
    return compose(a.type, [*parts, a[3] * b[3] - u[0] * v[0] - u[1] * v[1] - u[2] * v[2]])


@intrinsic
def quat_inverse(quat: Quaternion) -> Quaternion:
    """The conjugate, which for a unit quaternion is the opposite rotation."""
    return _quaternion(-_imaginary(quat), quat[3])


@intrinsic
def quat_rotate(quat: Quaternion, vec: Vector3) -> Vector3:
    """A vector, rotated by a unit quaternion."""
    u, w = _imaginary(quat), quat[3]
    return vec * (2.0 * w * w - 1.0) + u * (2.0 * wp.dot(u, vec)) + wp.cross(u, vec) * (2.0 * w)


@intrinsic
def quat_rotate_inv(quat: Quaternion, vec: Vector3) -> Vector3:
    """A vector, rotated backwards by a unit quaternion."""
    return wp.quat_rotate(_quaternion(_imaginary(quat), -quat[3]), vec)


def _times_length(x: Any, v: Vector3) -> Any:
    """`k`, if `x` was computed as `k * length(v)`; otherwise None."""
    node = x.value.node
    if node is not None and node.op == "call" and node.attr.name == "length" and tuple(node.args) == v.parts:
        return coerce(1.0, x.type)
    if node is None or node.op not in ("mul", "div"):
        return None
    first, second = map(ScalarTerm, node.args)
    if (k := _times_length(first, v)) is not None:
        return primitive(node.op, k, second)
    return first * k if node.op == "mul" and (k := _times_length(second, v)) is not None else None


def _slope_derivative(x: Vector3, v: Vector3, slope: Float, adjoint: Vector3) -> Any:
    return adjoint, wp.where(wp.length(v) == 0.0, adjoint * slope, type(v)()), 0


@builtin(derivative=_slope_derivative)
def _with_slope_at_zero(x: Vector3, v: Vector3, slope: Float) -> Vector3:
    """`x`, which is `slope * v` near the zero vector but has no gradient at it."""
    return x


@intrinsic
def quat_from_axis_angle(axis: Vector3, angle: Float) -> Quaternion:
    """The rotation by an angle in radians about an axis of length 1."""
    imaginary, v = axis * wp.sin(0.5 * angle), normalized_from(axis)
    if v is not None and (k := _times_length(angle, v)) is not None:  # The exponential map is smooth at zero.
        imaginary = _with_slope_at_zero(imaginary, v, 0.5 * k)
    return _quaternion(imaginary, wp.cos(0.5 * angle))


@intrinsic
def quat_between_vectors(a: Vector3, b: Vector3) -> Quaternion:
    """The shortest rotation from the direction of `a` to that of `b`. Opposite ones get a half turn."""
    start, end = wp.normalize(widened(a)), wp.normalize(widened(b))
    x, y, z = start
    middle, o = start + end, zero(x.type)
    aside = select(wp.abs(x) > wp.abs(z), _vector(-y, x, o), _vector(o, -z, y))
    # 1 + dot(start, end) would cancel for nearly opposite directions.
    square = wp.length_sq(middle)
    turn = select(
        square > 16 * epsilon(x) ** 2, _quaternion(wp.cross(start, middle), 0.5 * square), _quaternion(aside, o)
    )
    return with_dtype(wp.normalize(turn), a.dtype)


@intrinsic
def _polar(quat: Quaternion) -> tuple[Vector3, Float]:
    u, w = _imaginary(quat), quat[3]
    return wp.normalize(u) * wp.sign(w), 2.0 * wp.atan2(wp.length(u), wp.abs(w))


@intrinsic
def _is_identity(quat: Quaternion) -> bool:
    return wp.length_sq(_imaginary(quat)) == 0.0


@intrinsic
def _quaternion_nearby(quat: Quaternion, distance: Float, is_mixed: bool) -> Quaternion:
    u, w = _imaginary(quat), quat[3]
    turned = _quaternion(compose(u.type, _NEARBY_AXIS) * (0.5 * distance * w), w)
    return select(_is_identity(quat) & is_mixed, turned, quat)


def _regular_derivative(quat: Any, distance: Any, is_mixed: bool, stored: int, adjoint: Any) -> Any:
    return adjoint, 0, 0, 0


@builtin(derivative=_regular_derivative)
def _regular(quat: Quaternion, distance: Float, is_mixed: bool, stored: int) -> Any:
    """The point at which the derivative is taken, as the only factor. It moves with `quat`."""
    return (_quaternion_nearby(quat, distance, is_mixed),)


@intrinsic
def _polar_adjoint(quat: Quaternion, adj_axis: Vector3, adj_angle: Float) -> Quaternion:
    u, w = _imaginary(quat), quat[3]
    sine, direction = wp.length(u), wp.normalize(u)
    across = (adj_axis - direction * wp.dot(direction, adj_axis)) * wp.sign(w)
    turn = 2.0 * adj_angle / select(sine > 0.0, wp.length_sq(quat), 1.0)
    adjoint = _quaternion(
        across / select(sine > 0.0, sine, 1.0) + direction * (turn * wp.abs(w)), -turn * sine * wp.sign(w)
    )
    return select(sine > 0.0, adjoint, zero(quat.type))


def _axis_angle_replay(quat: Any, distance: Any, is_mixed: bool, stored: int) -> Any:
    return _polar(_quaternion_nearby(quat, distance, is_mixed))


def _axis_angle_derivative(quat: Any, distance: Any, is_mixed: bool, stored: int, axis: Any, angle: Any) -> Any:
    nearby, is_identity = _factors_again(_regular, quat, distance, is_mixed)[0], _is_identity(quat)
    _refuse_stored((stored > 0) & is_identity, "quat_to_axis_angle", "the identity")
    # The adjoint of the axis vanishes with the angle, unless the function jumps at the identity.
    jumps = is_identity & (wp.norm_l1(axis) > wp.sqrt(distance) * wp.abs(angle))
    return wp.where(jumps, type(quat)(), _polar_adjoint(nearby, axis, angle)), 0, 0, 0


@builtin(derivative=_axis_angle_derivative, replay=_axis_angle_replay)
def _axis_angle(quat: Quaternion, distance: Float, is_mixed: bool, stored: int) -> Any:
    return _polar(quat)


@intrinsic
def quat_to_axis_angle(quat: Quaternion) -> tuple[Vector3, Float]:
    """The axis of a rotation, and its angle in [0, pi]. The identity has a zero axis."""
    return factorise(_axis_angle, quat, _NEARBY_ANGLES[quat.dtype])


@intrinsic(python=False)
def quat_to_axis_angle__into(quat: Quaternion, axis: ref[Vector3], angle: ref[Float]) -> None:
    """The same, assigned to `axis` and `angle`."""
    for place, result in zip((axis, angle), wp.quat_to_axis_angle(quat), strict=True):
        place.write(result)


@intrinsic
def quat_slerp(a: Quaternion, b: Quaternion, t: Float) -> Quaternion:
    """The rotation a share `t` of the way from `a` to `b`, along the shorter arc."""
    start, share = widened(a), widened(t)
    turn = wp.quat_inverse(start) * widened(b)
    u = _imaginary(turn) * wp.sign(turn[3])
    sine, cosine = wp.length(u), wp.abs(turn[3])
    angle = share * wp.atan2(sine, cosine)
    # Taking the limit for a tiny turn keeps the gradient where `a` and `b` are equal.
    tiny = sine <= math.sqrt(epsilon(start)) * cosine
    scale = select(tiny, share, wp.sin(angle)) / select(tiny, select(cosine > 0.0, cosine, 1.0), sine)
    return with_dtype(start * _quaternion(u * scale, wp.cos(angle)), a.dtype)


@intrinsic
def quat_to_matrix(quat: Quaternion) -> Matrix3:
    """The matrix that rotates as a unit quaternion does."""
    x, y, z, w = quat
    x2, y2, z2 = 2.0 * x, 2.0 * y, 2.0 * z
    base = 2.0 * w * w - 1.0
    xy, xz, yz, wx, wy, wz = x2 * y, x2 * z, y2 * z, x2 * w, y2 * w, z2 * w
    rows = [(base + x2 * x, xy - wz, xz + wy), (xy + wz, base + y2 * y, yz - wx), (xz - wy, yz + wx, base + z2 * z)]
    return compose(matrix((3, 3), quat.dtype), [entry for row in rows for entry in row])


def _from_rotation_matrix(mat: Any) -> Quaternion:
    # Each candidate is the quaternion times four times one of its own components; a large one is accurate.
    m = widened(mat)
    xx, yy, zz = m[0, 0], m[1, 1], m[2, 2]
    xy, xz, yz = m[0, 1] + m[1, 0], m[0, 2] + m[2, 0], m[1, 2] + m[2, 1]
    wx, wy, wz = m[2, 1] - m[1, 2], m[0, 2] - m[2, 0], m[1, 0] - m[0, 1]
    trace = xx + yy + zz
    best = select(yy > xx, _vector(xy, yy - xx - zz + 1.0, yz, wy), _vector(xx - yy - zz + 1.0, xy, xz, wx))
    best = select(zz > wp.max(xx, yy), _vector(xz, yz, zz - xx - yy + 1.0, wz), best)
    best = select(trace >= 0.0, _vector(wx, wy, wz, trace + 1.0), best)
    return with_dtype(wp.normalize(compose(quaternion(m.dtype), list(best))), mat.dtype)


@intrinsic
def quat_from_matrix(mat: Matrix3) -> Quaternion:
    """The unit quaternion of a rotation matrix."""
    return _from_rotation_matrix(mat)


@intrinsic
def quat_from_matrix__affine(mat: Matrix4) -> Quaternion:
    """The unit quaternion of the rotation in the top left of a 4x4 matrix."""
    return _from_rotation_matrix(mat)


@intrinsic
def quat_rpy(roll: Float, pitch: Float, yaw: Float) -> Quaternion:
    """The rotation by `roll` about x, then `pitch` about y, then `yaw` about z."""
    (sx, cx), (sy, cy), (sz, cz) = ((wp.sin(0.5 * angle), wp.cos(0.5 * angle)) for angle in (roll, pitch, yaw))
    x, y, z, w = sx * cy, cx * sy, -(sx * sy), cx * cy  # before the yaw
    return _quaternion(_vector(cz * x - sz * y, cz * y + sz * x, cz * z + sz * w), cz * w - sz * z)


@intrinsic
def quat_to_rpy(q: Quaternion) -> Vector3:
    """The roll, pitch and yaw from which `quat_rpy` makes this unit quaternion."""
    m = wp.quat_to_matrix(widened(q))
    # Near gimbal lock the roll is mostly rounding, so the yaw is taken from what is left once that roll is undone.
    level = m[2, 1] * m[2, 1] + m[2, 2] * m[2, 2]
    sine, cosine = m[2, 1], select(level > 0.0, m[2, 2], 1.0)
    left = _vector(sine * m[0, 2] - cosine * m[0, 1], cosine * m[1, 1] - sine * m[1, 2])
    y, x = select(level < math.sqrt(epsilon(m)), left, _vector(m[1, 0], m[0, 0]))
    return with_dtype(_vector(wp.atan2(sine, cosine), wp.asin(-m[2, 0]), wp.atan2(y, x)), q.dtype)


@intrinsic
def quat_from_euler(e: Vector3, i: wp.int32, j: wp.int32, k: wp.int32) -> Quaternion:
    """The rotation by `e[i]` about the fixed axis i, then `e[j]` about j, then `e[k]` about k. Axis 0 is x."""
    first, second, third = (
        wp.quat_from_axis_angle(_vector(*((axis == n).cast(e.dtype) for n in range(3))), e[axis]) for axis in (i, j, k)
    )
    return third * (second * first)


@intrinsic
def quat_to_euler(q: Quaternion, i: int, j: int, k: int) -> Vector3:
    """The angles, by axis, from which `quat_from_euler` makes `q`. In gimbal lock the first angle is zero.

    If `k` is `i`, the third angle takes the place of the unused axis.
    """
    # After Bernardes and Viollet (2022): (a, b) and (c, d) point along the half sum and difference of the outer angles.
    wide, repeats, other = widened(q), i == k, 3 - i - j
    handedness = select(j == (i + 1) % 3, coerce(1.0, wide.dtype), -1.0)
    w, along_i, along_j, along_other = wide[3], wide[i], wide[j], wide[other] * handedness
    plain = _vector(w, along_i, along_j, along_other)
    a, b, c, d = select(repeats, plain, plain + _vector(-along_j, along_other, w, -along_i))
    level, tilted = wp.length(_vector(a, b)), wp.length(_vector(c, d))
    margin = 8 * epsilon(wide)
    no_difference, no_sum = tilted <= margin * level, level <= margin * tilted
    # atan2 gets a harmless point in place of (0, 0), where it has no derivative.
    half_sum = wp.atan2(b, select(no_sum, 1.0, a))
    half_difference = wp.atan2(d, select(no_difference, 1.0, c))
    first = select(primitive("or", no_sum, no_difference), 0.0, half_sum - half_difference)
    third = select(no_difference, half_sum, half_difference) + select(no_sum, half_difference, half_sum)
    second = 2.0 * wp.atan2(tilted, level)
    second, third = select(repeats, second, second - math.pi / 2), select(repeats, third, third * handedness)
    return with_dtype(_vector(*(select(i == n, first, select(j == n, second, third)) for n in range(3))), q.dtype)


@intrinsic
def quat_twist(axis: Vector3, q: Quaternion) -> Quaternion:
    """The part of a rotation that turns about an axis of length 1."""
    return wp.normalize(_quaternion(axis * wp.dot(axis, _imaginary(q)), q[3]))


@intrinsic
def quat_twist_angle(axis: Vector3, q: Quaternion) -> Float:
    """The angle of `quat_twist(axis, q)`, in [0, 2 pi]."""
    return 2.0 * wp.atan2(wp.abs(wp.dot(axis, _imaginary(q))), q[3])


@intrinsic
def quat_twist_angle_signed(axis: Vector3, q: Quaternion) -> Float:
    """The angle of `quat_twist(axis, q)` about `axis`, by the right-hand rule, in [-2 pi, 2 pi]."""
    return 2.0 * wp.atan2(wp.dot(axis, _imaginary(q)), q[3])
