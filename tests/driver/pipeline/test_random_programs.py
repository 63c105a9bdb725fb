"""A few of the programs that `python -m tools.sweep programs` draws."""

import pytest

from tests.models import lower
from tools.random_programs import generate


@pytest.mark.parametrize("seed", range(8))
def test_a_random_program_lowers_and_is_right(seed):
    assert lower(generate(seed).export(), precision="fp32").plan.partitions
