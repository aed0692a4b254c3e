import pytest

from treadle._core.runtime.cuda import recycling


@pytest.fixture(autouse=True)
def _needs_nvrtc(nvrtc_installed):
    """Every test in this folder compiles CUDA code."""


@pytest.fixture(autouse=True)
def _no_free_lists(monkeypatch):
    """Small arrays are then freed as large ones are, so that the double shows one that goes too early."""
    monkeypatch.setattr(recycling, "LARGEST", 0)
