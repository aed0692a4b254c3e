"""The widths that the cost model starts with."""

import treadle as wp
from treadle._core.cpu import cost

from generated.comparison import shaped_for


@wp.kernel
def nested_search(starts: wp.array[int], items: wp.array[int], x: wp.array[float], out: wp.array[float]):
    i = wp.tid()
    total = x[i]
    for a in range(starts[i]):
        for b in range(items[a + i]):
            for c in range(items[b + i]):
                for _d in range(items[c + i]):
                    for _e in range(int(total)):
                        total = wp.sqrt(total * total + 1.0) * 0.5
    out[i] = total


@wp.kernel
def uneven_rows(starts: wp.array[int], items: wp.array[int], x: wp.array[float], out: wp.array[float]):
    i = wp.tid()
    total = float(0.0)
    for k in range(starts[i], starts[i + 1]):
        total += x[items[k]]
    out[i] = total


def test_arithmetic_inside_many_uneven_loops_is_vectorised():
    assert "not vectorised" not in wp.explain(nested_search)


def test_uneven_loops_that_only_gather_are_not():
    assert "not vectorised" in wp.explain(uneven_rows)


def test_a_huge_body_waits_for_a_trial_only_if_it_is_full_of_searches(monkeypatch):
    monkeypatch.setattr(wp.config, "cache_kernels", False)
    monkeypatch.setattr(cost, "_HUGE_BODY", 10)
    header = "import treadle as wp\n@wp.kernel\ndef nest(x: wp.array[float], n: wp.array[int]):\n    i = wp.tid()\n"

    def is_vectorised(opening, closing, depth):
        lines = [f"{'    ' * k}{opening.format(k)}" for k in range(depth)] + [f"{'    ' * depth}y = wp.sin(wp.exp(y))"]
        lines += [f"{'    ' * k}{closing}" for k in reversed(range(depth))]
        source = header + "".join(f"    {line}\n" for line in ("y = x[i]", *lines, "x[i] = y"))
        return "not vectorised" not in wp.explain(wp.exec_source(source)["nest"])

    assert is_vectorised("if y > float(n[i + {0}]):", "else: y = wp.cos(wp.log(y))", 14)
    assert not is_vectorised("for k{0} in range(n[i + {0}]):", "pass", 8)


def test_pairs_in_a_flat_launch_start_with_two_narrow_registers():
    @wp.kernel(module="unique")
    def distances(points: wp.array[wp.vec3], ends: wp.array2d[wp.vec3], count: int, out: wp.array[float]):
        i = wp.tid()
        point, a, b = points[i % count], ends[i // count, 0], ends[i // count, 1]
        out[i] = wp.length(wp.cross(point - a, point - b)) / wp.length(b - a) + wp.exp(-wp.length(point - a))
        out[i] += wp.length(wp.normalize(point - a) + wp.normalize(point - b))

    with shaped_for(256), wp.ScopedDevice("cpu"):
        assert "at width 16: two registers for each value halve the work" in wp.explain(distances)
