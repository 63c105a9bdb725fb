"""The methods that ExecuTorch's LLM runner and speech runner call."""

from __future__ import annotations

import inspect
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from transformers import DynamicCache, EncoderDecoderCache

from engine.driver.export.modules.cache import CacheBuffers, CacheLayout, Chunk
from engine.driver.export.modules.masks import unstored_attention_masks
from engine.driver.export.modules.padding import PaddingOutsideCoreML
from engine.driver.export.modules.substitutes import Substitutes

EXTRA_LOGITS_RULES = Path(__file__).with_name("extra_logits.yaml")


def accepted(model: Any, **keywords: Any) -> dict[str, Any]:
    """Those of the keywords that the model's `forward` names."""
    parameters = inspect.signature(model.forward).parameters
    return {name: value for name, value in keywords.items() if name in parameters}


class LanguageModel(torch.nn.Module):
    """`forward(tokens [1, n], positions [n])` gives the logits of the next token, `[1, V]`."""

    def __init__(self, model: Any, context: int, layout: CacheLayout, padded_to: int | None, width: int | None) -> None:
        """`padded_to` is the number of tokens that a call is padded to, and `width` that of logits."""
        super().__init__()
        self.model, self.cache, self.padded_to = model, CacheBuffers(model, context, layout), padded_to
        self.substitutes = Substitutes(model)
        self.padding_outside_coreml = PaddingOutsideCoreML(padded_to, 0) if padded_to else torch.nn.Identity()
        self.extra_logits_outside_coreml = PaddingOutsideCoreML(width, -torch.inf) if width else torch.nn.Identity()

    def forward(self, tokens: Tensor, positions: Tensor) -> Tensor:
        chunk = Chunk(positions, self.cache.context, self.padded_to)
        keywords = accepted(self.model, position_ids=chunk.positions[None], cache_position=chunk.positions)
        keywords[self.cache.keyword] = self.cache.at(chunk, chunk.is_padded and not self.substitutes.has_delta_rule)
        if self.cache.has_attention and self.cache.layout is not CacheLayout.JOINED:
            keywords["attention_mask"] = torch.ones(1, self.cache.context, dtype=torch.long)

        def last_token(rows: Tensor) -> Tensor:
            # A product and a sum are eligible for the Neural Engine, and a gather is not.
            return (rows * chunk.last[:, None]).sum(1, keepdim=True) if chunk.is_padded else rows[:, -1:]

        head = self.model.get_output_embeddings() or torch.nn.Identity()
        with self.substitutes.during(chunk), head.register_forward_pre_hook(lambda _, given: last_token(*given)):
            logits = self.model(input_ids=self.padding_outside_coreml(tokens), use_cache=True, **keywords).logits
        return self.extra_logits_outside_coreml((logits if logits.shape[1] == 1 else last_token(logits))[:, 0])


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
        self.model, self.source_is_padded = model, source_is_padded
        self.cache = CacheBuffers(model, context, CacheLayout.IN_SLOTS)

    def forward(self, token: Tensor, encoded: Tensor, position: Tensor) -> Tensor:
        unpadded = torch.ones(1, self.cache.context, dtype=torch.long)
        chunk = Chunk(position, self.cache.context, None)
        keywords = accepted(self.model, decoder_attention_mask=unpadded, cache_position=chunk.positions)
        # Nothing tells the decoder that a new source has begun, so it projects the source again on each call.
        keywords[self.cache.keyword] = EncoderDecoderCache(self.cache.at(chunk), DynamicCache())
        if self.source_is_padded:
            keywords["attention_mask"] = encoded.abs().amax(-1) > 0
        logits = self.model(encoder_outputs=(encoded,), decoder_input_ids=token, use_cache=True, **keywords).logits
        return logits[:, -1:]
