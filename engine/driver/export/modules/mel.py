"""The log-mel step of a speech model, built from the settings and the filters of its feature extractor."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from engine.driver.export.modules.padding import PaddingOutsideCoreML

SETTINGS = ("n_fft", "hop_length", "n_samples", "mel_filters", "sampling_rate")
_QUIETEST_POWER, _DECADES_KEPT = 1e-10, 8


class LogMel(torch.nn.Module):
    """`forward(float32 [samples])` gives the features of one window. A shorter sound is padded with silence."""

    def __init__(self, extractor: Any) -> None:
        super().__init__()
        self.frame, self.hop = extractor.n_fft, extractor.hop_length
        self.padding_outside_coreml = PaddingOutsideCoreML(extractor.n_samples, 0.0)
        self.register_buffer("window", torch.hann_window(self.frame))
        self.register_buffer("filters", torch.tensor(extractor.mel_filters.T, dtype=torch.float32).contiguous())

    def forward(self, sound: Tensor) -> Tensor:
        sound = self.padding_outside_coreml(sound)[None]
        parts = torch.view_as_real(torch.stft(sound, self.frame, self.hop, window=self.window, return_complex=True))
        decades = (self.filters @ parts.square().sum(-1)[..., :-1]).clamp(min=_QUIETEST_POWER).log10()
        return torch.maximum(decades, decades.amax() - _DECADES_KEPT) / 4 + 1
