import treadle as wp


def test_unique_kernels_that_differ_only_in_a_slice_stay_apart():
    """Since Python 3.14, such a slice is in the constants of the code and not in its instructions."""

    def declared(is_first):
        if is_first:

            def total(x: wp.array[int], out: wp.array[int]):
                out[0] = x[1:][0]

        else:

            def total(x: wp.array[int], out: wp.array[int]):
                out[0] = x[2:][0]

        return wp.kernel(total, module="unique")

    x, out = wp.array([5, 6, 7], dtype=int), wp.zeros(1, dtype=int)
    for is_first, expected in ((True, 6), (False, 7)):
        wp.launch(declared(is_first), 1, [x, out])
        assert out.list() == [expected]
