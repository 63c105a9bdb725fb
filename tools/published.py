"""Published checkpoints, exported unchanged, each with varied inputs and their float32 eager results."""

from __future__ import annotations

import copy
import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import timm
import torch
import transformers
from torch import Tensor

from tools import varied_inputs

TOKENS = 20
Inputs = tuple[Tensor, ...]


@dataclass(frozen=True)
class Loaded:
    program: Any
    # The first is the example, and the second an ordinary input like it.
    calls: list[tuple[Inputs, Tensor]]
    module: torch.nn.Module

    def in_float16(self, method: str, given: list[Tensor]) -> list[Tensor]:
        """The model in PyTorch's own float16, called as a runner is."""
        return [self._halved(*(each.half() if each.is_floating_point() else each for each in given)).float()]

    @functools.cached_property
    def _halved(self) -> torch.nn.Module:
        return copy.deepcopy(self.module).half()


class MainOutput(torch.nn.Module):
    def __init__(self, model: torch.nn.Module, keywords: dict[str, Any]) -> None:
        super().__init__()
        self.model, self.keywords = model.eval(), keywords

    def forward(self, x: Tensor, mask: Tensor | None = None) -> Tensor:
        result = self.model(x, **self.keywords, **({} if mask is None else {"attention_mask": mask}))
        return result if isinstance(result, Tensor) else result[0]


def _exported(model: Any, inputs: list[Inputs], **keywords: Any) -> Loaded:
    """The first of the inputs is the example."""
    module = MainOutput(model, keywords)
    with torch.no_grad():
        return Loaded(torch.export.export(module, inputs[0]), [(each, module(*each)) for each in inputs], module)


def _pictures() -> list[Inputs]:
    return [(picture,) for picture in varied_inputs.pictures()]


def _load(loader: str, name: str) -> Any:
    return getattr(transformers, loader).from_pretrained(name, dtype=torch.float32)


def _text(loader: str, **keywords: Any) -> Callable[[str], Loaded]:
    def load(name: str) -> Loaded:
        tokenizer = transformers.AutoTokenizer.from_pretrained(name)
        tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
        fitted = {"padding": "max_length", "truncation": True, "max_length": TOKENS, "return_tensors": "pt"}
        texts = enumerate((varied_inputs.PLAIN_SENTENCE, *varied_inputs.TEXTS))
        encoded = (tokenizer(text, padding_side="left" if n % 2 else "right", **fitted) for n, text in texts)
        return _exported(_load(loader, name), [(each.input_ids, each.attention_mask) for each in encoded], **keywords)

    return load


def _vision(loader: str) -> Callable[[str], Loaded]:
    return lambda name: _exported(_load(loader, name), _pictures())


def _timm(name: str) -> Loaded:
    return _exported(timm.create_model(f"hf_hub:{name}", pretrained=True), _pictures())


def _features(name: str, key: str) -> list[Inputs]:
    extractor = transformers.AutoFeatureExtractor.from_pretrained(name)
    sounds, rate = varied_inputs.sounds(), varied_inputs.RATE
    return [(extractor(sound.numpy(), sampling_rate=rate, return_tensors="pt")[key],) for sound in sounds]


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
