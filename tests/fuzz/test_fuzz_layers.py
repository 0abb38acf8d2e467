"""A few of the stacks that `fuzz_layers.py` makes."""

import fuzz_layers
import pytest


@pytest.mark.parametrize("seed", range(20))
def test_a_random_stack_of_layers_gives_eagers_answers(seed):
    assert not fuzz_layers.differs(seed), fuzz_layers.write_program(seed)
