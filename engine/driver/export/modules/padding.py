"""Padding inside the file, for the methods that a runner calls with inputs of any length."""

from __future__ import annotations

from pathlib import Path

import torch
from torch import Tensor

# Keeps a module named `padding_outside_coreml` on the CPU.
PADDING_RULES = Path(__file__).with_suffix(".yaml")


class PaddingOutsideCoreML(torch.nn.Module):
    def __init__(self, length: int, value: float) -> None:
        super().__init__()
        self.length, self.value = length, value

    def forward(self, values: Tensor) -> Tensor:
        return torch.nn.functional.pad(values, (0, self.length - values.shape[-1]), value=self.value)
