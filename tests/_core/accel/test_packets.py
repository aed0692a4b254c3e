import numpy as np
import pytest

import treadle as wp
from treadle._core.library.geometry.packets import BATCH

COUNT = 3 * BATCH


@wp.func
def begin(tree: wp.uint64, group: int, ball: wp.vec4):
    return wp.bvh_query_sphere(tree, wp.vec3(ball[0], ball[1], ball[2]), ball[3], wp.bvh_get_group_root(tree, group))


@wp.kernel
def in_batches(trees: wp.array[wp.uint64], facts: wp.array2d[int], balls: wp.array[wp.vec4], found: wp.array2d[int]):
    i = wp.tid()
    query, item, count = begin(trees[i], facts[i, 0], balls[i]), int(0), int(0)
    while count < facts[i, 1] and wp.bvh_query_next(query, item):  # This may leave it in the middle of a leaf.
        found[i, count] = item
        count += 1
    while wp.bvh_query_next(query, item):
        found[i, count] = item
        count += 1


@pytest.mark.parametrize("width", ["vectors", "scalar"])
def test_batches_hold_a_threads_own_items_in_its_own_order(width, monkeypatch):
    """Neighbours differ in their trees and roots. Some leaves, and many answers, are larger than a batch."""
    monkeypatch.setattr(wp.config, "cpu_vectorize", width == "vectors")
    rng = np.random.default_rng(0)
    points, groups = rng.random((COUNT, 3), np.float32), np.arange(COUNT, dtype=np.int32) % 2
    corners = wp.array(points, dtype=wp.vec3)
    trees = [wp.Bvh(corners, corners, groups=wp.array(groups), leaf_size=size) for size in (1, 5, COUNT)]
    ids = rng.choice(np.array([tree.id for tree in trees], np.uint64), 150)
    balls, group = rng.random((150, 4), np.float32) * np.float32([1, 1, 1, 1.5]), rng.integers(-1, 2, 150)

    def listed(stepped):
        found, facts = wp.full((150, COUNT), -1), wp.array(np.stack([group, stepped], 1), dtype=int)
        wp.launch(in_batches, 150, [ids, facts, wp.array(balls, dtype=wp.vec4), found])
        return found.numpy()

    one_by_one = listed(np.full(150, COUNT))
    assert np.array_equal(listed(rng.integers(0, 4, 150)), one_by_one)
    for items, ball, own in zip(one_by_one, balls, group, strict=True):
        is_found = (np.linalg.norm(points - ball[:3], axis=1) <= ball[3]) & ((groups == own) | (own < 0))
        assert sorted(items[items >= 0]) == list(np.flatnonzero(is_found))


@wp.kernel
def product_nearby(tree: wp.uint64, reach: wp.array[float], factors: wp.array[float], products: wp.array[float]):
    i, product = wp.tid(), float(1.0)
    for item in wp.bvh_query_aabb(tree, wp.vec3(-1.0), wp.vec3(reach[i])):
        product *= factors[item]
    products[i] = product


def test_a_gradient_goes_through_several_batches():
    rng = np.random.default_rng(1)
    places, reach = np.linspace(0, 1, COUNT), rng.random(40)
    corners = wp.array(np.repeat(places[:, None], 3, 1), dtype=wp.vec3)
    factors = wp.array(rng.uniform(0.95, 1.05, COUNT), dtype=float, requires_grad=True)
    tree, products = wp.Bvh(corners, corners), wp.zeros(40, requires_grad=True)
    with wp.Tape() as tape:
        wp.launch(product_nearby, 40, [tree.id, wp.array(reach, dtype=float), factors, products])
    assert "lowest_lane" in wp.inspect(product_nearby, "ir")
    tape.backward(grads={products: wp.ones_like(products)})
    is_found = places <= reach[:, None]
    expected = np.where(is_found, factors.numpy(), 1).prod(1)
    np.testing.assert_allclose(products.numpy(), expected, rtol=1e-5)
    np.testing.assert_allclose(factors.grad.numpy(), expected @ is_found / factors.numpy(), rtol=1e-4)
