import os

import pytest

import engine
from engine.runtime.execution.simulator.library import SimulatorUnavailable


@pytest.fixture(scope="session")
def simulator():
    try:
        engine.simulate()
    except SimulatorUnavailable as error:
        if os.environ.get("CI"):
            raise
        pytest.skip(str(error))
