"""A CTC speech model of wav2vec 2.0's kind, on a sound that is padded to a fixed window."""

from __future__ import annotations

import contextlib
from typing import Any

import torch
from torch import Tensor

from engine.driver.export.modules.masks import padding_kept_at_zero, unstored_attention_masks


class FrameClassifier(torch.nn.Module):
    """`forward(input_values [1, n], attention_mask [1, n])` gives logits `[1, frames, V]`. Padding gives the blank."""

    def __init__(self, model: Any, blank: int) -> None:
        super().__init__()
        self.model = model
        self.register_buffer("blank", torch.eye(model.config.vocab_size)[blank].clone(), persistent=False)

    def forward(self, input_values: Tensor, attention_mask: Tensor) -> Tensor:
        base, config, masks = self.model.base_model, self.model.config, [attention_mask]
        for kernel, stride in zip(config.conv_kernel, config.conv_stride, strict=True):
            masks.append(masks[-1][:, kernel - 1 :: stride])  # A frame is real if the last value that it reads is.
        frames = masks[-1] > 0
        with contextlib.ExitStack() as changes:
            changes.enter_context(unstored_attention_masks(base, attention_mask))
            changes.enter_context(
                padding_kept_at_zero(base.encoder, lambda x: masks[-1] if x.shape[-1] == frames.shape[-1] else None)
            )
            # The model would count the samples, and float16 cannot hold that number.
            base._get_feature_vector_attention_mask = lambda *_, **__: frames
            changes.callback(delattr, base, "_get_feature_vector_attention_mask")
            for layer, mask in zip(base.feature_extractor.conv_layers, masks[1:], strict=False):
                if isinstance(norm := getattr(layer, "layer_norm", None), torch.nn.GroupNorm):
                    layer.layer_norm = _NormOverRealFrames(norm, mask)
                    changes.callback(setattr, layer, "layer_norm", norm)
            logits = self.model(input_values, attention_mask=frames).logits
        return torch.where(frames[..., None], logits, self.blank)


class _NormOverRealFrames(torch.nn.Module):
    """Normalises each channel over time. The statistics must leave out the padding, or they would change each frame."""

    def __init__(self, norm: torch.nn.GroupNorm, mask: Tensor) -> None:
        super().__init__()
        self._settings = norm, mask

    def forward(self, values: Tensor) -> Tensor:
        norm, mask = self._settings
        share = mask.mean(-1, keepdim=True).clamp(min=1 / mask.shape[-1])
        centred = (values - (values * mask).mean(-1, keepdim=True) / share) * mask
        # Over the whole window, the scaled values have the variance that the real frames have alone.
        normal = torch.nn.functional.group_norm(centred / share.sqrt(), norm.num_groups, eps=norm.eps) * share.sqrt()
        return normal * norm.weight[:, None] + norm.bias[:, None]
