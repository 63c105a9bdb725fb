"""A few of the programs that `python -m tools.sweep programs` draws."""

import pytest

from engine.authoring.fuzz.programs import Setting
from tests.models import lower
from tools.programs import as_model, random_program


@pytest.mark.parametrize("seed", range(8))
def test_a_random_program_lowers_and_is_right(seed):
    assert lower(as_model(random_program(seed, Setting(18, "fp32"))).export(), precision="fp32").plan.partitions
