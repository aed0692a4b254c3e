"""The example of flash attention agrees with PyTorch's own operator, forward and backward."""

import runpy
from pathlib import Path

import pytest

torch = pytest.importorskip("torch")


@pytest.fixture(scope="module")
def example():
    return runpy.run_path(Path(__file__).parents[1] / "examples" / "flash_attention.py")


@pytest.mark.parametrize("is_causal", [False, True])
@pytest.mark.parametrize(("queries", "keys"), [(128, 128), (150, 150), (70, 131), (131, 70), (1, 1)])
def test_results_and_gradients(example, queries, keys, is_causal):
    torch.manual_seed(0)
    shapes = (queries, 16), (keys, 16), (keys, 24)
    q, k, v = (torch.randn(2, 3, *shape, requires_grad=True) for shape in shapes)
    assert all(difference < 2e-5 for difference in example["largest_differences"](q, k, v, is_causal).values())


def test_scores_beyond_the_range_of_exp(example):
    torch.manual_seed(0)
    q, k, v = (torch.randn(2, 3, 100, depth).mul(size).requires_grad_() for depth, size in ((16, 9), (16, 9), (24, 1)))
    assert all(difference < 2e-3 for difference in example["largest_differences"](q, k, v, True).values())


def test_shapes_that_do_not_fit_are_refused(example):
    with pytest.raises(ValueError, match=r"\(5, 8\), \(6, 8\) and \(7, 8\)"):
        example["flash_attention"](torch.zeros(5, 8), torch.zeros(6, 8), torch.zeros(7, 8))
