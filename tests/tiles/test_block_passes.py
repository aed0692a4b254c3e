"""Cutting a kernel into loops over its lanes keeps its meaning, which the interpreter gives."""

import math

import pytest
from tiles.block_programs import Program, outcome, random_launch

from treadle.cpu.blocks import block_layout, split_blocks
from treadle.ir.interpreter import run_kernel
from treadle.ir.verifier import verify


@pytest.mark.parametrize("seed", range(60))
def test_split_kernel_agrees_with_whole_blocks(seed):
    width, dim = random_launch(seed)
    kernel, threads = Program(seed, width, len(dim)).kernel, math.prod(dim)
    verify(kernel.function)
    expected = outcome(lambda arguments: run_kernel(kernel, dim, arguments, width), threads)
    split = split_blocks(kernel, block_layout(dim, width))
    verify(split.function)
    blocks = -(-threads // width)
    assert outcome(lambda arguments: run_kernel(split, dim, arguments, grid=(blocks,)), threads) == expected
