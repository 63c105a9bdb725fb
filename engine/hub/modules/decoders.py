"""The methods that ExecuTorch's LLM runner and speech runner call."""

from __future__ import annotations

import inspect
from typing import Any

import torch
from torch import Tensor
from transformers import DynamicCache, EncoderDecoderCache

from engine.hub.modules.cache import CacheBuffers
from engine.hub.modules.masks import unstored_attention_masks
from engine.hub.modules.padding import PaddingOutsideCoreML


def accepted(model: Any, **keywords: Any) -> dict[str, Any]:
    """Those of the keywords that the model's `forward` names."""
    parameters = inspect.signature(model.forward).parameters
    return {name: value for name, value in keywords.items() if name in parameters}


class LanguageModel(torch.nn.Module):
    """`forward(tokens [1, n], positions [n])` gives the logits of the next token, `[1, V]`."""

    def __init__(self, model: Any, context: int) -> None:
        super().__init__()
        self.model, self.cache = model, CacheBuffers(model, context)

    def forward(self, tokens: Tensor, positions: Tensor) -> Tensor:
        keywords = accepted(self.model, position_ids=positions[None], cache_position=positions, logits_to_keep=1)
        keywords[self.cache.keyword] = self.cache.at(positions)
        unpadded = torch.ones(1, self.cache.context, dtype=torch.long)
        return self.model(input_ids=tokens, attention_mask=unpadded, use_cache=True, **keywords).logits[:, -1]


class SpeechEncoder(torch.nn.Module):
    def __init__(self, model: Any) -> None:
        super().__init__()
        self.encoder = model.get_encoder()

    def forward(self, features: Tensor) -> Tensor:
        return self.encoder(features)[0]


class TextEncoder(torch.nn.Module):
    """Takes up to `context` tokens and returns `context` rows. Those of padding are zero.

    The decoder's signature has no mask, so the zeros are how it knows the text's length.
    """

    def __init__(self, model: Any, context: int, pad_id: int | None) -> None:
        """`pad_id` is the token that an app may have padded the text with already."""
        super().__init__()
        self.encoder, self.pad_id = model.get_encoder(), pad_id
        self.padding_outside_coreml = PaddingOutsideCoreML(context, -1 if pad_id is None else pad_id)

    def forward(self, tokens: Tensor) -> Tensor:
        tokens = self.padding_outside_coreml(tokens)
        mask = tokens != self.padding_outside_coreml.value
        tokens = tokens.clamp(min=0) if self.pad_id is None else tokens
        with unstored_attention_masks(self.encoder, mask):
            return self.encoder(input_ids=tokens, attention_mask=mask.long())[0] * mask[..., None]


class TextDecoder(torch.nn.Module):
    """Goes through the whole model's `forward`, since families do more there than call their decoder and their head."""

    def __init__(self, model: Any, context: int, source_is_padded: bool) -> None:
        super().__init__()
        self.model, self.cache, self.source_is_padded = model, CacheBuffers(model, context), source_is_padded

    def forward(self, token: Tensor, encoded: Tensor, position: Tensor) -> Tensor:
        unpadded = torch.ones(1, self.cache.context, dtype=torch.long)
        keywords = accepted(self.model, decoder_attention_mask=unpadded, cache_position=position)
        # Nothing tells the decoder that a new source has begun, so it projects the source again on each call.
        keywords[self.cache.keyword] = EncoderDecoderCache(self.cache.at(position), DynamicCache())
        if self.source_is_padded:
            keywords["attention_mask"] = encoded.abs().amax(-1) > 0
        logits = self.model(encoder_outputs=(encoded,), decoder_input_ids=token, use_cache=True, **keywords).logits
        return logits[:, -1:]
