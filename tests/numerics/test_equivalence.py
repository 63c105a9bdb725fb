import pytest
import torch

from engine.numerics.equivalence import fingerprint


@pytest.mark.parametrize("dtype", [torch.float32, torch.complex64])
@pytest.mark.parametrize("rows", [0, 1, 3])
def test_a_fingerprint_depends_on_the_values_and_not_on_the_strides(dtype, rows):
    column = torch.arange(12).view(3, 4).to(dtype)[:rows, 1]
    assert fingerprint(column) == fingerprint(torch.tensor(column.tolist(), dtype=dtype))
    assert fingerprint(column) != fingerprint(torch.zeros(3, dtype=dtype))
