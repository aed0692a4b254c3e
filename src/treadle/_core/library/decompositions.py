"""The singular value, QR and eigenvalue decompositions of small matrices, by plane rotations.

They work in float32 or float64, on the matrix scaled so that its largest component is 1.
`degeneracy.py` explains the parameters `distance`, `is_mixed` and `stored`.
"""

import functools
import itertools
from typing import Any

from treadle._core.frontend import coerce, compose, primitive, select, tabulate
from treadle._core.library.define import Float, FloatMatrix, FloatVector, builtin, intrinsic, ref, wp
from treadle._core.library.degeneracy import _factors_again, _refuse_stored, factorise
from treadle._core.library.precision import epsilon, quotient_where
from treadle._core.types.composites import matrix, vector
from treadle._core.types.scalars import bfloat16, float16, float32, float64

Matrix2: Any = matrix((2, 2), Float)
Matrix3: Any = matrix((3, 3), Float)
Vector2: Any = vector(2, Float)
Vector3: Any = vector(3, Float)

# Jacobi's method converges quadratically, and is done in five or six sweeps.
_MAX_SWEEPS = 12
# The root of each type's precision balances the bias of a nearby point against the rounding of a difference quotient.
_DISTANCES = {bfloat16: 2.0**-3.5, float16: 2.0**-5, float32: 2.0**-11.5, float64: 2.0**-26}


def _pairs(n: int) -> list[tuple[int, ...]]:
    return list(itertools.combinations(range(n), 2))


def _rotate(rows: list[Any], p: int, q: int, cosine: Any, sine: Any) -> None:
    rows[p], rows[q] = rows[p] * cosine - rows[q] * sine, rows[p] * sine + rows[q] * cosine


def _jacobi_tangent(pp: Any, qq: Any, pq: Any, needed: Any) -> Any:
    """Of the smaller rotation that makes the symmetric [[pp, pq], [pq, qq]] diagonal."""
    gap = 0.5 * (qq - pp)
    return quotient_where(needed, pq, gap + wp.copysign(wp.sqrt(gap * gap + pq * pq), gap), 0.0)


def _cosine_and_sine(tangent: Any) -> tuple[Any, Any]:
    cosine = 1.0 / wp.sqrt(1.0 + tangent * tangent)
    return cosine, tangent * cosine


def _any(conditions: Any) -> Any:
    return functools.reduce(lambda a, b: primitive("or", a, b), conditions)


def _largest(a: Any) -> Any:
    return functools.reduce(wp.max, map(wp.abs, a.components()))


@intrinsic
def _nonzero_scale(a: Any) -> Any:
    largest = _largest(a)
    return select(largest > 0.0, largest, 1.0)


@intrinsic
def _triangulate(a: FloatMatrix) -> Any:
    """A rotation Q and the upper triangular R with a = Q R. Only the last of R's diagonal can be negative."""
    n = len(a)
    rows, basis = list(a), list(wp.identity(n, a.dtype))
    for p, q in _pairs(n):
        # Scaled again, because the squares of what is left of a singular matrix may underflow.
        largest = wp.max(wp.abs(rows[p][p]), wp.abs(rows[q][p]))
        x, y = (quotient_where(largest > 0.0, rows[row][p], largest, float(row == p)) for row in (p, q))
        scale = 1.0 / wp.sqrt(x * x + y * y)
        for target in (rows, basis):
            _rotate(target, p, q, x * scale, -y * scale)
    upper = [rows[i][j] if i <= j else coerce(0.0, a.dtype) for i in range(n) for j in range(n)]
    return wp.matrix_from_cols(*basis), compose(a.type, upper)


def _are_oblique(a: FloatVector, b: FloatVector) -> Any:
    product, tolerance = wp.dot(a, b), epsilon(a) ** 2
    return product * product > 4 * tolerance * wp.length_sq(a) * wp.length_sq(b) + tolerance**2


@intrinsic
def _has_oblique_rows(a: FloatMatrix) -> bool:
    return _any(_are_oblique(a[p], a[q]) for p, q in _pairs(len(a)))


@intrinsic
def _sweep_rows(a: FloatMatrix, basis: FloatMatrix) -> Any:
    """Make each pair of rows of `a` orthogonal in turn (Hestenes' method), and rotate those of `basis` with them."""
    rows, axes = list(a), list(basis)
    for p, q in _pairs(len(a)):
        u, v = rows[p], rows[q]
        rotation = _cosine_and_sine(_jacobi_tangent(wp.dot(u, u), wp.dot(v, v), wp.dot(u, v), _are_oblique(u, v)))
        for target in (rows, axes):
            _rotate(target, p, q, *rotation)
    return wp.matrix_from_rows(*rows), wp.matrix_from_rows(*axes)


@intrinsic
def _singular_factors(a: FloatMatrix, basis: FloatMatrix) -> Any:
    """U, sigma and V, given the transposes of V and of the matrix times V, whose rows are orthogonal."""
    rows, axes = list(a), list(basis)
    for p, q in _pairs(len(a)):
        swap = wp.length_sq(rows[p]) < wp.length_sq(rows[q])
        for target in (rows, axes):  # by a quarter turn, so that V stays a rotation
            target[p], target[q] = select(swap, target[q], target[p]), select(swap, -target[p], target[q])
    u, triangle = _triangulate(wp.matrix_from_cols(*rows))
    sigma = list(wp.get_diag(triangle))
    for i in range(1, len(a)):  # rounding must not upset the order of equal values
        sigma[i] = select(wp.abs(sigma[i]) > sigma[i - 1], wp.copysign(sigma[i - 1], sigma[i]), sigma[i])
    return u, compose(vector(len(a), a.dtype), sigma), wp.matrix_from_cols(*axes)


def _turning(basis: FloatMatrix, adjoint: FloatMatrix) -> FloatMatrix:
    """How the loss changes as each pair of an orthogonal matrix's columns turns in its plane."""
    local = wp.transpose(basis) * adjoint
    return local - wp.transpose(local)


@intrinsic
def _separation(values: FloatVector, distance: Float) -> FloatVector:
    """What to add so that no two values are close; zero if none are. The first of equal ones ends highest."""
    n, scale = len(values), _nonzero_scale(values)
    noise = 4.0 * distance * distance * scale
    ranks: list[Any] = [
        sum((y <= x if j > i else y < x).cast(wp.int32) for j, y in enumerate(values)) for i, x in enumerate(values)
    ]
    rising = [sum(select(rank == k, x, 0.0) for rank, x in zip(ranks, values, strict=True)) for k in range(n)]
    moved = rising[:1]
    for below, value in itertools.pairwise(rising):
        size = select(wp.max(wp.abs(below), wp.abs(value)) > noise, wp.abs(moved[-1]), scale)
        moved.append(wp.max(value, moved[-1] + distance * size))
    shifts = compose(values.type, moved) - compose(values.type, rising)
    centre = select(wp.abs(rising[0]) > noise, shifts[1] * (0.5 if n == 2 else 1.0), 0.0)  # Zeros only move up.
    return compose(values.type, [shifts.at(rank.value) - centre for rank in ranks])


@intrinsic
def _is_ambiguous(values: FloatVector, adjoint: FloatVector, stored: int) -> bool:
    """Whether two values are equal, and what is stored lets later work tell them apart.

    A single number that grows with both alike, such as their sum, does not.
    """
    margin = 64 * epsilon(values)

    def is_ambiguous(p: int, q: int) -> Any:
        is_symmetric = (stored == 1) & (wp.abs(adjoint[p] - adjoint[q]) < margin * wp.abs(adjoint[p]))
        return (wp.abs(values[p] - values[q]) <= margin * _nonzero_scale(values)) & ~is_symmetric

    return (stored > 0) & _any(is_ambiguous(p, q) for p, q in _pairs(len(values)))


def _over_gap(x: Any, gap: Any, values: FloatVector, size: Any, distance: Any, is_mixed: Any) -> Any:
    """Half of `x / gap`, where `x` is a sum of terms up to `size`. Unless mixed, rounding over a small gap is zero."""
    scale = _nonzero_scale(values)
    is_signal = (wp.abs(x) > 16.0 * distance * distance * size) | (wp.abs(gap) > scale * wp.sqrt(distance))
    is_regular = is_signal & (wp.abs(gap) > 4 * epsilon(gap) * scale)
    return quotient_where(select(is_mixed, gap != 0.0, is_regular), 0.5 * x, gap, 0.0)


@builtin
def _signed_svd(a: FloatMatrix) -> Any:
    """With rotations for U and V, so that the last singular value has the determinant's sign."""
    scale = _nonzero_scale(a)
    rows = wp.transpose(a) / scale
    basis = wp.identity(len(a), a.dtype)
    sweeps = int(0)
    while sweeps < _MAX_SWEEPS and _has_oblique_rows(rows):
        rows, basis = _sweep_rows(rows, basis)
        sweeps += 1
    u, sigma, v = _singular_factors(rows, basis)
    return u, sigma * scale, v


@intrinsic
def _svd_adjoint(factors: Any, adjoints: Any, distance: Any, is_mixed: Any) -> Any:
    # Turning U and V against each other stays well defined at equal singular values, so that term is kept apart.
    (u, sigma, v), (adj_u, adj_sigma, adj_v) = factors, adjoints
    left, right = _turning(u, adj_u), _turning(v, adj_v)
    context = sigma, wp.max(_largest(adj_u), _largest(adj_v)), distance, is_mixed

    def entry(i: int, j: int) -> Any:
        if i == j:
            return adj_sigma[i]
        p, q = sorted((i, j))
        together = _over_gap(left[p, q] + right[p, q], sigma[q] - sigma[p], *context)
        against = _over_gap(left[p, q] - right[p, q], sigma[q] + sigma[p], *context)
        return together + against if i < j else together - against

    return u * tabulate(u.type, entry) * wp.transpose(v)


@builtin
def _singular_values_nearby(sigma: FloatVector, distance: Float, is_mixed: bool) -> FloatVector:
    return wp.where(is_mixed, sigma + wp.cw_mul(wp.sign(sigma), _separation(wp.abs(sigma), distance)), sigma)


def _svd_replay(a: Any, distance: Any, is_mixed: bool, stored: int) -> Any:
    u, sigma, v = _signed_svd(a)
    return u, _singular_values_nearby(sigma, distance, is_mixed), v


def _svd_derivative(a: Any, distance: Any, is_mixed: bool, stored: int, adj_u: Any, adj_s: Any, adj_v: Any) -> Any:
    u, sigma, v = _factors_again(_svd, a, distance, is_mixed)
    # Between two zeros, U and V can also turn against each other, which even their sum tells.
    has_zeros = wp.abs(sigma[len(a) - 2]) <= 64.0 * distance * distance * wp.abs(sigma[0])
    growth = wp.cw_mul(adj_s, wp.sign(sigma)) * wp.where(has_zeros, a.dtype(0.0), a.dtype(1.0))
    _refuse_stored(_is_ambiguous(wp.abs(sigma), growth, stored), wp.static(f"svd{len(a)}"), "equal singular values")
    factors = u, _singular_values_nearby(sigma, distance, is_mixed), v
    return _svd_adjoint(factors, (adj_u, adj_s, adj_v), distance, is_mixed), 0, 0, 0


@builtin(derivative=_svd_derivative, replay=_svd_replay)
def _svd(a: FloatMatrix, distance: Float, is_mixed: bool, stored: int) -> Any:
    return _signed_svd(a)


@builtin
def _triangle_nearby(r: Matrix3, distance: Float, is_mixed: bool) -> tuple[Matrix3, bool]:
    """And whether one of the two pivots that fix Q has vanished."""
    scale, is_degenerate = _nonzero_scale(r), bool(False)
    for k in range(2):
        vanishes = r[k, k] <= 4.0 * distance * distance * scale
        r[k, k], is_degenerate = wp.where(vanishes & is_mixed, distance * scale, r[k, k]), is_degenerate | vanishes
    return r, is_degenerate


@intrinsic
def _qr_adjoint(q: Matrix3, r: Matrix3, adj_q: Matrix3, adj_r: Matrix3) -> Matrix3:
    """It needs no inverse of R, so the last pivot may be zero."""
    upper = tabulate(r.type, lambda i, j: adj_r[i, j] if i <= j else 0.0)
    local = wp.transpose(q) * adj_q - upper * wp.transpose(r)
    turning = local - wp.transpose(local)
    lower = {(2, 1): quotient_where(r[1, 1] > 0.0, turning[2, 1], r[1, 1], 0.0)}
    for row, turn in ((1, turning[1, 0]), (2, turning[2, 0] - lower[2, 1] * r[0, 1])):
        lower[row, 0] = quotient_where(r[0, 0] > 0.0, turn, r[0, 0], 0.0)
    return q * tabulate(r.type, lambda i, j: lower.get((i, j), upper[i, j]))


def _qr_replay(a: Any, distance: Any, is_mixed: bool, stored: int) -> Any:
    q, r = _triangulate(a)
    return q, _triangle_nearby(r, distance, is_mixed)[0]


def _qr_derivative(a: Any, distance: Any, is_mixed: bool, stored: int, adj_q: Any, adj_r: Any) -> Any:
    q, r = _factors_again(_qr, a, distance, is_mixed)
    r, is_degenerate = _triangle_nearby(r, distance, is_mixed)
    _refuse_stored((stored > 0) & is_degenerate, "qr3", "a matrix whose first two columns are dependent")
    return _qr_adjoint(q, r, adj_q, adj_r), 0, 0, 0


@builtin(derivative=_qr_derivative, replay=_qr_replay)
def _qr(a: Matrix3, distance: Float, is_mixed: bool, stored: int) -> Any:
    return _triangulate(a)


def _is_coupled(pq: Any) -> Any:
    return wp.abs(pq) > epsilon(pq) ** 1.5


@intrinsic
def _has_off_diagonal(a: Matrix3) -> bool:
    return _any(_is_coupled(a[p, q]) for p, q in _pairs(3))


@intrinsic
def _sweep_symmetric(a: Matrix3, basis: Matrix3) -> Any:
    """Clear each component off the diagonal in turn (Jacobi's method), and rotate the rows of `basis` likewise."""
    m, axes = [list(row) for row in a], list(basis)
    for p, q in _pairs(3):
        tangent = _jacobi_tangent(m[p][p], m[q][q], m[p][q], _is_coupled(m[p][q]))
        rotation, other, shift = _cosine_and_sine(tangent), 3 - p - q, tangent * m[p][q]
        _rotate(axes, p, q, *rotation)
        _rotate(m[other], p, q, *rotation)
        m[p][other], m[q][other] = m[other][p], m[other][q]
        m[p][p], m[q][q] = m[p][p] - shift, m[q][q] + shift
        m[p][q] = m[q][p] = coerce(0.0, a.dtype)
    return compose(a.type, [x for row in m for x in row]), wp.matrix_from_rows(*axes)


@builtin
def _diagonalise(a: Matrix3) -> Any:
    scale = _nonzero_scale(a)
    m = a / scale
    m = (m + wp.transpose(m)) * 0.5
    basis = wp.identity(3, a.dtype)
    sweeps = int(0)
    while sweeps < _MAX_SWEEPS and _has_off_diagonal(m):
        m, basis = _sweep_symmetric(m, basis)
        sweeps += 1
    return wp.transpose(basis), wp.get_diag(m) * scale


@intrinsic
def _eigen_adjoint(q: Matrix3, d: Vector3, adj_q: Matrix3, adj_d: Vector3, distance: Float, is_mixed: bool) -> Matrix3:
    turning, context = _turning(q, adj_q), (d, _largest(adj_q), distance, is_mixed)
    coupling = {(i, j): _over_gap(turning[i, j], d[j] - d[i], *context) for i, j in _pairs(3)}
    return q * tabulate(q.type, lambda i, j: adj_d[i] if i == j else coupling[min(i, j), max(i, j)]) * wp.transpose(q)


def _eigen_replay(a: Any, distance: Any, is_mixed: bool, stored: int) -> Any:
    q, d = _diagonalise(a)
    return q, wp.where(is_mixed, d + _separation(d, distance), d)


def _eigen_derivative(a: Any, distance: Any, is_mixed: bool, stored: int, adj_q: Any, adj_d: Any) -> Any:
    q, d = _factors_again(_eigen, a, distance, is_mixed)
    _refuse_stored(_is_ambiguous(d, adj_d, stored), "eig3", "equal eigenvalues")
    d = wp.where(is_mixed, d + _separation(d, distance), d)
    return _eigen_adjoint(q, d, adj_q, adj_d, distance, is_mixed), 0, 0, 0


@builtin(derivative=_eigen_derivative, replay=_eigen_replay)
def _eigen(a: Matrix3, distance: Float, is_mixed: bool, stored: int) -> Any:
    return _diagonalise(a)


def _factors(function: Any, a: FloatMatrix) -> Any:
    return factorise(function, a, _DISTANCES[a.dtype])


def _assign(places: Any, factors: Any) -> None:
    for place, factor in zip(places, factors, strict=True):
        place.write(factor)


@intrinsic
def svd3(A: Matrix3) -> tuple[Matrix3, Vector3, Matrix3]:
    """U, sigma and V with `A = U * diag(sigma) * transpose(V)`.

    U and V are rotations. Sigma falls in magnitude, and its last value is negative if A's determinant is.
    """
    return _factors(_svd, A)


@intrinsic(python=False)
def svd3__into(A: Matrix3, U: ref[Matrix3], sigma: ref[Vector3], V: ref[Matrix3]) -> None:
    """The same, assigned to `U`, `sigma` and `V`."""
    _assign((U, sigma, V), wp.svd3(A))


@intrinsic
def svd2(A: Matrix2) -> tuple[Matrix2, Vector2, Matrix2]:
    """U, sigma and V with `A = U * diag(sigma) * transpose(V)`.

    Sigma falls and is not negative. V is a rotation; U also reflects if A does.
    """
    u, sigma, v = _factors(_svd, A)
    signs = wp.sign(sigma)
    return tabulate(u.type, lambda i, j: u[i, j] * signs[j]), wp.cw_mul(sigma, signs), v


@intrinsic(python=False)
def svd2__into(A: Matrix2, U: ref[Matrix2], sigma: ref[Vector2], V: ref[Matrix2]) -> None:
    """The same, assigned to `U`, `sigma` and `V`."""
    _assign((U, sigma, V), wp.svd2(A))


@intrinsic
def qr3(A: Matrix3) -> tuple[Matrix3, Matrix3]:
    """A rotation Q and an upper triangular R with `A = Q * R`. Of R's diagonal, only the last can be negative."""
    return _factors(_qr, A)


@intrinsic(python=False)
def qr3__into(A: Matrix3, Q: ref[Matrix3], R: ref[Matrix3]) -> None:
    """The same, assigned to `Q` and `R`."""
    _assign((Q, R), wp.qr3(A))


@intrinsic
def eig3(A: Matrix3) -> tuple[Matrix3, Vector3]:
    """A rotation Q and the eigenvalues d, in no set order, with `A = Q * diag(d) * transpose(Q)` for a symmetric A."""
    return _factors(_eigen, A)


@intrinsic(python=False)
def eig3__into(A: Matrix3, Q: ref[Matrix3], d: ref[Vector3]) -> None:
    """The same, assigned to `Q` and `d`."""
    _assign((Q, d), wp.eig3(A))
