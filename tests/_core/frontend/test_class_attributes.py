"""A struct's constants and functions, reached through the struct itself."""

import pytest

import treadle as wp

from _core.frontend.support import declare, result, value


def make_spring(stiffness=3.0):
    @wp.struct
    class Spring:
        STIFFNESS = stiffness
        AXIS = wp.vec3(0.0, 5.0, 0.0)
        target = dtype = 7  # Other kinds of type have attributes of these names.
        key = 11  # And so has a struct.
        stretch: float

        @staticmethod
        def twice(x: float):
            return 2.0 * x

        @classmethod
        def stretched(cls, by):
            return cls(stretch=by)

        def force(self):
            return self.STIFFNESS * self.stretch

    return Spring


def test_python_reads_them():
    spring = make_spring()
    assert (spring.STIFFNESS, spring.twice(4.0), spring.force(spring(2.0))) == (3.0, 8.0, 6.0)
    assert repr(spring.stretched(2.0)) == "Spring(stretch=2.0)"
    with pytest.raises(AttributeError, match="struct Spring has no class attribute 'stretch'"):
        _ = spring.stretch


@pytest.mark.parametrize(
    ("expression", "expected"),
    [("S.STIFFNESS + S.AXIS.y + float(S.key)", 19.0), ("S.twice(4.0) + S.force(S(2.0))", 14.0)],
)
def test_a_kernel_reads_them(expression, expected):
    assert value(expression, S=make_spring()) == expected


def test_their_names_do_not_confuse_a_call():
    spring = make_spring()

    @wp.func
    def stretch_of(s: spring):
        return s.stretch

    assert result("out[0] = f(S(2.0))", S=spring, f=stretch_of) == 2.0


def test_an_assignment_reaches_instances_and_the_next_launch():
    spring, out = make_spring(), wp.zeros(1)
    kernel = declare("out[0] = S.STIFFNESS + S().STIFFNESS", "out: wp.array[float]", S=spring)
    for stiffness in (1.0, 2.0, 3.0, 4.0, 5.0):
        spring.STIFFNESS = stiffness
        wp.launch(kernel, 1, [out])
        assert (spring().STIFFNESS, out.list()) == (stiffness, [2 * stiffness])


def test_unique_kernels_tell_apart_structs_that_differ_only_in_them():
    def make(spring):
        @wp.kernel(module="unique")
        def by_name(out: wp.array[float]):
            out[0] = spring.STIFFNESS

        @wp.kernel(module="unique")
        def by_argument(s: spring, out: wp.array[float]):
            out[1] = s.STIFFNESS

        return by_name, by_argument

    for stiffness in (1.0, 2.0):
        spring, out = make_spring(stiffness), wp.zeros(2)
        by_name, by_argument = make(spring)
        wp.launch(by_name, 1, [out])
        wp.launch(by_argument, 1, [spring(), out])
        assert out.list() == [stiffness] * 2


@pytest.mark.parametrize("module", [None, "unique"])
def test_elements_have_those_of_the_declaration_that_the_kernel_names(module):
    def make(stiffness):
        spring = make_spring(stiffness)

        @wp.struct
        class Chain:
            link: spring

        @wp.func
        def pull(springs: wp.array[spring]):
            return springs[0].force()

        @wp.kernel(module=module)
        def forces(chains: wp.array[Chain], springs: wp.array[spring], out: wp.array[float]):
            out[0] = chains[0].link.STIFFNESS + pull(springs)

        return spring, Chain, forces

    (spring, chain, first), (_, _, second) = make(2.0), make(5.0)
    chains, springs = wp.zeros(1, dtype=chain), wp.array([spring(10.0)], dtype=spring, requires_grad=True)
    for kernel, stiffness in ((second, 5.0), (first, 2.0)):  # The types are equal, so both take the same arrays.
        out = wp.zeros(1, requires_grad=True)
        with wp.Tape() as tape:
            wp.launch(kernel, 1, [chains, springs, out])
        tape.backward(out)
        assert (out.list(), springs.grad.list()[0].stretch) == ([11 * stiffness], stiffness)
        tape.zero()
