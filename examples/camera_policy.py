"""A camera policy that the stock partitioner crashes on: a uint8 frame, tanh GELU and a multi-entry cache write."""

import torch
from torch import nn


class CameraPolicy(nn.Module):
    memory: torch.Tensor

    def __init__(self) -> None:
        super().__init__()
        self.encoder = nn.Sequential(nn.Conv2d(3, 32, 8, stride=8), nn.GELU(approximate="tanh"), nn.AvgPool2d(4))
        self.head = nn.Linear(32, 6)
        self.register_buffer("memory", torch.zeros(1, 16, 32))

    def forward(self, frame: torch.Tensor, slots: torch.Tensor) -> torch.Tensor:
        image = frame.permute(0, 3, 1, 2).float() / 255
        tokens = self.encoder(image).flatten(2).transpose(1, 2)
        self.memory[:, slots] = tokens
        return self.head(self.memory.mean(1))


def build() -> tuple[nn.Module, tuple[torch.Tensor, ...]]:
    torch.manual_seed(0)
    frame = torch.randint(0, 256, (1, 64, 64, 3), dtype=torch.uint8)
    return CameraPolicy().eval(), (frame, torch.arange(4))
