"""Published checkpoints, exported unchanged, each with two inputs and their float32 eager results."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import timm
import torch
import transformers
from torch import Tensor

SENTENCES = (
    "The harbour froze in January, so the ferries stayed in port and the islanders walked to the mainland instead.",
    "Add 250 g of flour, two eggs and a pinch of salt; knead for ten minutes, then let the dough rest under a cloth.",
)
TOKENS = 20
RATE = 16_000


@dataclass(frozen=True)
class Loaded:
    program: Any
    calls: list[tuple[Tensor, Tensor]]


class _MainOutput(torch.nn.Module):
    def __init__(self, model: torch.nn.Module, keywords: dict[str, Any]) -> None:
        super().__init__()
        self.model, self.keywords = model.eval(), keywords

    def forward(self, x: Tensor) -> Tensor:
        result = self.model(x, **self.keywords)
        return result if isinstance(result, Tensor) else result[0]


def _exported(model: Any, inputs: list[Tensor], **keywords: Any) -> Loaded:
    module = _MainOutput(model, keywords)
    with torch.no_grad():
        return Loaded(torch.export.export(module, (inputs[0],)), [(x, module(x)) for x in inputs])


def _pictures() -> list[Tensor]:
    """Patches of colour with some grain, scaled as a normalized photograph is."""
    torch.manual_seed(0)
    patches = torch.nn.functional.interpolate(torch.randn(2, 3, 9, 9), 224, mode="bilinear")
    return [picture.clone() for picture in (patches + 0.1 * torch.randn_like(patches)).split(1)]


def _sounds() -> list[Tensor]:
    """Two seconds of a voice-like buzz: harmonics of a gliding pitch, in syllables."""
    torch.manual_seed(0)
    time, harmonics = torch.arange(2 * RATE) / RATE, torch.arange(1, 20)[:, None]
    phases = (2 * torch.pi * (pitch * time + 15 * time**2) for pitch in (110, 190))
    voices = ((torch.sin(harmonics * phase) / harmonics).sum(0) * torch.sin(9 * time).abs() for phase in phases)
    return [0.1 * voice + 0.003 * torch.randn_like(voice) for voice in voices]


def _load(loader: str, name: str) -> Any:
    return getattr(transformers, loader).from_pretrained(name, dtype=torch.float32)


def _text(loader: str, **keywords: Any) -> Callable[[str], Loaded]:
    def load(name: str) -> Loaded:
        tokenizer = transformers.AutoTokenizer.from_pretrained(name)
        ids = [tokenizer(text, return_tensors="pt").input_ids[:, :TOKENS].clone() for text in SENTENCES]
        return _exported(_load(loader, name), ids, **keywords)

    return load


def _vision(loader: str) -> Callable[[str], Loaded]:
    return lambda name: _exported(_load(loader, name), _pictures())


def _timm(name: str) -> Loaded:
    return _exported(timm.create_model(f"hf_hub:{name}", pretrained=True), _pictures())


def _features(name: str, key: str) -> list[Tensor]:
    extractor = transformers.AutoFeatureExtractor.from_pretrained(name)
    return [extractor(sound.numpy(), sampling_rate=RATE, return_tensors="pt")[key] for sound in _sounds()]


def _whisper_encoder(name: str) -> Loaded:
    return _exported(_load("AutoModel", name).encoder, _features(name, "input_features"))


def _wav2vec2(name: str) -> Loaded:
    return _exported(_load("AutoModelForCTC", name), _features(name, "input_values"))


_language_model = _text("AutoModelForCausalLM", use_cache=False)

CHECKPOINTS: dict[str, tuple[str, Callable[[str], Loaded]]] = {
    "HuggingFaceTB/SmolLM2-135M-Instruct": ("text", _language_model),
    "distilbert/distilgpt2": ("text", _language_model),
    "google-t5/t5-small": ("text, encoder", _text("T5EncoderModel")),
    "google/flan-t5-small": ("text, encoder", _text("T5EncoderModel")),
    "google/flan-t5-base": ("text, encoder", _text("T5EncoderModel")),
    "sentence-transformers/all-MiniLM-L6-v2": ("text", _text("AutoModel")),
    "sentence-transformers/all-mpnet-base-v2": ("text", _text("AutoModel")),
    "distilbert/distilbert-base-uncased": ("text", _text("AutoModel")),
    "timm/resnet18.a1_in1k": ("vision", _timm),
    "facebook/dinov2-small": ("vision", _vision("AutoModel")),
    "google/vit-base-patch16-224": ("vision", _vision("AutoModelForImageClassification")),
    "openai/whisper-tiny": ("audio, encoder", _whisper_encoder),
    "facebook/wav2vec2-base-960h": ("audio", _wav2vec2),
}
