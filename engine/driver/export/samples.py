"""Made-up inputs for each kind of model. The lowering sees only the first; the others judge its result."""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import Tensor

TEXTS = (
    'In 1912, Ada Quill wrote: "The harbour froze twice, so we walked to the lighthouse!" Nobody believed her, '
    "though the keeper's log (page 47) says the same.",
    "My neighbour repairs old bicycles on Sundays. It is slow, pleasant work, and he never asks for more than $15.",
    "What a dreadful, boring evening.",
    "Wie spät ist es? The train to Zürich leaves at 18:05 from platform 3, and I still need a ticket.",
)
QUESTION = "Who wrote it?"
_SOUND_SECONDS = (7, 3)
_PICTURE_SIZES = ((384, 384), (384, 512), (683, 384))


def sounds(rate: int, draw: int = 0) -> list[Tensor]:
    """Syllables of a buzzing voice whose pitch and vowel change, with pauses and a little noise."""
    return [_sound(seconds, rate, torch.Generator().manual_seed(seconds + draw)) for seconds in _SOUND_SECONDS]


def _sound(seconds: int, rate: int, generator: torch.Generator) -> Tensor:
    def wandering(low: float, high: float) -> Tensor:
        corners = torch.rand(1, 1, 5 * seconds, generator=generator) * (high - low) + low
        return torch.nn.functional.interpolate(corners, seconds * rate, mode="linear")[0, 0]

    pitch, formants = wandering(100, 170), [wandering(300, 800), wandering(900, 2300), wandering(2400, 3200)]
    harmonics = torch.arange(1, 31)[:, None]
    strengths = sum(1 / (1 + ((harmonics * pitch - formant) / 120) ** 2) for formant in formants) / harmonics.sqrt()
    voice = (strengths * torch.sin(2 * math.pi * harmonics * (pitch.double().cumsum(0) / rate % 1).float())).sum(0)
    noise = torch.randn(seconds * rate, generator=generator)
    return 0.3 * voice * wandering(-0.4, 1).clamp(min=0) + 0.002 * noise


def pictures() -> list[Any]:
    """A square, a wide and a tall pattern, with detail at every scale and sharp edges, as photographs have."""
    from PIL import Image

    made = (_picture(torch.Generator().manual_seed(seed), size) for seed, size in enumerate(_PICTURE_SIZES))
    return [Image.fromarray(each.numpy()) for each in made]


def _picture(generator: torch.Generator, size: tuple[int, int]) -> Tensor:
    def layer(cells: int, channels: int) -> Tensor:
        coarse = torch.randn(1, channels, cells, cells, generator=generator)
        return torch.nn.functional.interpolate(coarse, size, mode="bicubic")[0]

    shades = sum(layer(cells, 1) / cells**0.5 for cells in (4, 8, 16, 32, 64, 128))
    colours = torch.where(layer(5, 1) > 0, layer(2, 3), layer(3, 3))
    return ((shades + 0.6 * colours).sigmoid() * 255).to(torch.uint8).permute(1, 2, 0).contiguous()
