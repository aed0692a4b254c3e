"""A quick slice of what `tools/fuzz.py` runs at length."""

import pytest
from generated.comparison import check_against_interpreter, check_widths_agree


@pytest.mark.parametrize("seed", range(100))
def test_both_widths_match_the_interpreter(seed):
    check_against_interpreter(seed)


def test_faults_name_the_same_line_thread_and_index_as_the_interpreter():
    outcomes = [check_against_interpreter(seed, faults=True) for seed in range(60)]
    assert sum(isinstance(outcome, str) for outcome in outcomes) >= 5


@pytest.mark.parametrize("seed", range(30))
def test_a_thread_gets_the_same_bits_at_every_width(seed):
    check_widths_agree(seed)
