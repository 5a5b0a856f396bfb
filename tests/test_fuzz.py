"""The quick, seeded form of `make fuzz`."""

import pytest

from fuzz.run import HARNESSES, run_case


@pytest.mark.parametrize("harness", HARNESSES)
def test_mutated_input_gives_a_right_result_or_our_error(harness):
    for seed in range(150):
        run_case(harness, seed)
