"""What is computed once, and the target that compressed weights need."""

import pytest
import torch
from torch import nn
from torch.nn import functional
from torchao.quantization import IntxWeightOnlyConfig, PerAxis, PerGroup, quantize_

from engine import LoweringError
from tests.models import Model, export, lower, values


def test_a_resized_table_is_stored_and_the_original_is_not():
    def body(s, x):
        return x + functional.interpolate(s.table.permute(0, 3, 1, 2), (4, 4), mode="bicubic").flatten(2)

    program = export(body, values(1, 64, 16), table=values(1, 40, 40, 64))
    lowered = lower(program)
    assert (lowered.on_cpu, len(lowered.plan.partitions), lowered.findings("warn")) == ([], 1, [])
    assert len(lowered.edge.to_executorch().buffer) < 20_000 and "table" in program.state_dict


def test_integer_weights_are_not_expanded():
    program = export(
        lambda s, x: x @ (s.w.float() * 0.01).tanh(), values(1, 400), w=(values(400, 400) * 20).to(torch.int8)
    )
    assert "weights-alone" not in lower(program).rules("repair")


def quantized(dtype, granularity):
    model = Model(lambda s, x: s.fc(x), fc=nn.Linear(64, 8))
    quantize_(model, IntxWeightOnlyConfig(weight_dtype=dtype, granularity=granularity))
    return torch.export.export(model, (values(1, 64),))


@pytest.mark.parametrize(
    ("dtype", "granularity", "needed"), [(torch.int8, PerAxis(0), 16), (torch.int4, PerGroup(32), 18)]
)
def test_the_lowest_target_is_picked_and_a_lower_one_names_it(dtype, granularity, needed):
    lowered = lower(quantized(dtype, granularity), None)
    assert (lowered.plan.target, lowered.on_cpu) == (f"iOS{needed}", [])
    assert any(op.startswith("constexpr") for op in lowered.mil_ops())
    with pytest.raises(LoweringError, match=f"need iOS {needed}, and the target is iOS 15"):
        lower(quantized(dtype, granularity), "ios15")


def test_a_float16_input_raises_the_target_only_as_far_as_it_must():
    assert lower(export(lambda s, x: x.relu(), values(4).half()), None).plan.target == "iOS16"
