"""A checks file of format 1 loads and judges as it did. The file is never regenerated."""

from pathlib import Path

import pytest
import torch
from executorch.exir import to_edge

import engine
from tests.models import export


def model(gain):
    """With a gain of 2, the model that the file was saved from."""

    def body(s, x, n):
        return s.total.add_(x * gain).tanh(), x.argmax(), x > 0, n

    return export(body, torch.linspace(-1, 1, 4), 3, total=torch.ones(4))


@pytest.mark.parametrize(("gain", "passed", "rows"), [(2, True, 20), (2.1, False, 4)])
def test_a_released_checks_file_is_replayed(gain, passed, rows):
    file = engine.to_executorch(to_edge(model(gain))).buffer
    result = engine.run_checks(file, Path(__file__).parent / "e2dcfa2/model.checks")
    assert (result.passed, len(result.outputs)) == (passed, rows)
