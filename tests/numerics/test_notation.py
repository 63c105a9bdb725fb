"""What the writer of the example notation writes, the reader reads back."""

import math

import pytest
import torch

from engine.language.expressions.parser import Source
from engine.numerics.dtypes import dtype_name
from engine.numerics.notation import parse_input, write_drafted_input, write_input, write_range

FLOAT32 = torch.finfo(torch.float32)


def read(text):
    return parse_input(text, Source.loose(text), torch.Generator())


@pytest.mark.parametrize("role", ["input", "const", "state"])
@pytest.mark.parametrize(
    "tensor",
    [
        torch.randn(40, 5, generator=torch.Generator().manual_seed(0)),
        torch.tensor([math.inf, -math.inf, math.nan, FLOAT32.min, FLOAT32.tiny, 1e-45, -0.0]),
        torch.tensor([0.1, 65504.0, 6e-8], dtype=torch.float16),
        torch.tensor([0.1, 3e38], dtype=torch.bfloat16),
        torch.tensor([0.1, 1e300], dtype=torch.float64),
        torch.tensor([[2**40, -1]]),
        torch.tensor([255, 0], dtype=torch.uint8),
        torch.tensor([True, False]),
        torch.tensor(2.5),
        torch.full([300, 2], FLOAT32.min),
        torch.zeros(0, 3),
        torch.arange(24.0).reshape(1, 2, 3, 4).contiguous(memory_format=torch.channels_last),
    ],
)
def test_a_tensor_comes_back_exactly(tensor, role):
    values = tensor.flatten().tolist()
    found = read(write_input(dtype_name(tensor.dtype), tensor.shape, role, values, not tensor.is_contiguous()))
    torch.testing.assert_close(found.tensor, tensor, rtol=0, atol=0, equal_nan=True, check_stride=True)
    assert (found.role, found.dynamic) == (role, {})


def test_dynamic_sizes_come_back():
    found = read(write_input("complex64", [write_range(3), 4, write_range(0, 9)]))
    assert (found.tensor.dtype, found.tensor.shape) == (torch.complex64, (3, 4, 2))
    assert found.dynamic == {0: (3, None), 2: (0, 9)}


def test_numbers_are_no_longer_than_they_need_to_be():
    assert write_input("float32", [2], "const", torch.tensor([0.1, 1e-5]).tolist()) == "const f32[2] = [0.1, 1e-05]"


def test_a_drafts_unknown_integers_are_valid_indices():
    assert read(write_drafted_input("int32", [3], False, [])).tensor.tolist() == [0, 0, 0]
    assert write_drafted_input("float32", [3], True, []) == "const f32[3]"
