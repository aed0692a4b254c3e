"""Elements of arrays that are too large for registers."""

import numpy as np
import pytest

import treadle as wp


@pytest.mark.parametrize("shape", [(12, 12), (7, 9)])
def test_a_large_matrix_moves_in_runs_of_scalars(anywhere, shape):
    matrix = wp.types.matrix(shape, float)

    @wp.kernel
    def squares(x: wp.array[matrix], y: wp.array[matrix]):
        y[wp.tid()] = wp.cw_mul(x[wp.tid()], x[wp.tid()])

    values = np.arange(11 * np.prod(shape), dtype=np.float32).reshape(11, *shape)
    x, y = wp.array(values, dtype=matrix, requires_grad=True), wp.zeros(11, dtype=matrix, requires_grad=True)
    with wp.Tape() as tape:
        wp.launch(squares, 11, [x, y])
    tape.backward(grads={y: wp.full(11, 1.0, dtype=matrix)})
    np.testing.assert_array_equal(y.numpy(), values**2)
    np.testing.assert_array_equal(x.grad.numpy(), 2 * values)
    nodes = squares.compiled(x.device, None).ir.function.body.walk()
    assert min(node.attr.count for node in nodes if node.op in ("load", "store")) > 1


def test_runs_in_a_struct_may_be_misaligned(anywhere):
    matrix = wp.types.matrix((8, 8), float)

    @wp.struct
    class Padded:
        first: float
        block: matrix
        last: wp.vec3

    @wp.kernel
    def doubled(x: wp.array[Padded]):
        x[wp.tid()].block = x[wp.tid()].block * 2.0

    x = wp.array([Padded(1.0, matrix(3.0), wp.vec3(5.0))] * 2, dtype=Padded)
    wp.launch(doubled, 2, [x])
    np.testing.assert_array_equal(x.numpy().view(np.float32), ([1] + [6] * 64 + [5] * 3) * 2)
    assert "_wide<float, 4>" not in wp.inspect(doubled, "cuda")
