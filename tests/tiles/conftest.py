import pytest

import treadle as wp


@pytest.fixture(autouse=True)
def _cpu_blocks():
    """These tests get the block widths that they ask for, unless they turn that off."""
    before, wp.config.enable_cpu_blocks = wp.config.enable_cpu_blocks, True
    with wp.ScopedDevice("cpu"):
        yield
    wp.config.enable_cpu_blocks = before
