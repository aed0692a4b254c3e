"""Which threads the steady state runs, and how little it does for a range that comes from memory."""

import itertools

import numpy as np
import pytest

import treadle as wp
from treadle._core.cpu.emit import polling
from treadle._core.cpu.transforms import loop_partitioning, speculative_checks

from _core.frontend.support import declare

N = 4000
ROWS = "offsets: wp.array[int], x: wp.array[float], out: wp.array[float]"
SUM_ROWS = (
    "total = 0.0\nfor k in range(offsets[wp.tid()], offsets[wp.tid() + 1]):\n    total += x[k]\nout[wp.tid()] = total"
)


@pytest.fixture(autouse=True)
def _compiles_afresh():
    wp.config.cache_kernels = False


def test_an_optional_array_that_is_absent_leaves_a_steady_state(monkeypatch):
    steady = loop_partitioning._Partitioner.steady

    def marked(self, node, args, simple):
        results = steady(self, node, args, simple)
        return [self.b.op("neg", results[0])] if node.op == "sqrt" else results

    monkeypatch.setattr(loop_partitioning._Partitioner, "steady", marked)
    body = "i = wp.tid()\nvalue = x[i]\nif extra.shape[0] > 0:\n    value += extra[i]\nx[i] = wp.sqrt(value)"
    kernel = declare(body, "extra: wp.array[float], x: wp.array[float]")
    for extra, root in [(None, 2), (np.full(N, 5, "f"), 3)]:
        wp.launch(kernel, N, [extra, x := np.full(N, 4, "f")], device="cpu")
        assert (abs(x) == root).all() and (x < 0).mean() > 0.9
    with pytest.raises(IndexError, match=f"{N - 100}"):
        wp.launch(kernel, N, [np.zeros(N - 100, "f"), np.zeros(N, "f")], device="cpu")


@pytest.mark.usefixtures("each_width")
def test_a_range_from_memory_may_be_negative_backward_or_too_long():
    kernel, x, out = declare(SUM_ROWS, ROWS), np.arange(50, dtype="f"), np.zeros(N, "f")
    offsets = np.random.default_rng(0).integers(0, 51, N + 1, dtype="i")
    offsets[::701] -= 50
    wp.launch(kernel, N, [offsets, x, out], device="cpu")
    assert out.tolist() == [x[np.arange(*ends)].sum() for ends in itertools.pairwise(offsets)]
    offsets[2000] = 51
    with pytest.raises(IndexError, match="1999"):
        wp.launch(kernel, N, [offsets, x, out], device="cpu")


@pytest.mark.parametrize(
    ("owner", "name", "off", "sign"),
    [
        (polling, "_walks_an_array", lambda *_: False, "@treadle_poll("),
        (speculative_checks.Bound, "listed_range", None, "icmp"),
    ],
)
def test_a_walk_along_a_row_is_lean(monkeypatch, owner, name, off, sign):
    wp.config.cpu_vectorize = False
    lean = wp.inspect(declare(SUM_ROWS, ROWS), "llvm").count(sign)
    monkeypatch.setattr(owner, name, off)
    assert lean < wp.inspect(declare(SUM_ROWS, ROWS), "llvm").count(sign)
