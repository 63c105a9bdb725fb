"""Non-maximum suppression runs in Core ML at a fixed size."""

import pytest
import torch
from torchvision.ops import batched_nms

from examples import detector
from tests.models import export, lower


def crowded_boxes(count):
    corners = torch.rand(count, 2, generator=torch.Generator().manual_seed(0)) * 300
    return torch.cat([corners, corners + 400], 1), torch.linspace(0, 1, count).roll(5)


@pytest.mark.slow
def test_the_example_is_one_delegate_with_only_its_trim_outside():
    lowered = lower(torch.export.export(*detector.build()), precision="fp32")
    assert len(lowered.plan.partitions) == 1 and lowered.findings("warn") == []
    assert {"conv", "topk", "non_maximum_suppression"} <= set(lowered.mil_ops())


@pytest.mark.slow
def test_classes_are_moved_apart_beyond_the_range_of_float16():
    lowered = lower(export(lambda s, *given: batched_nms(*given, 0.5), *crowded_boxes(24), torch.arange(24) % 3 * 90))
    assert "non_maximum_suppression" in lowered.float32_ops() and lowered.findings("warn") == []
