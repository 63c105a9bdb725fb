"""Makes a padded input give the results of the unpadded one, without storing a mask in the file."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor
from transformers import masking_utils

_WINDOWED = (torch.nn.Conv1d, torch.nn.Conv2d, torch.nn.MaxPool2d)


@contextlib.contextmanager
def unstored_attention_masks() -> Iterator[None]:
    """transformers builds an n by n mask from constant positions, which the converter would fold into the file."""
    builders = masking_utils.ALL_MASK_ATTENTION_FUNCTIONS
    with contextlib.ExitStack() as undo:
        for name in ("sdpa", "eager"):
            builders[name] = functools.partial(_attention_mask, builders[name])
            undo.callback(builders.pop, name)
        yield


def _attention_mask(build: Callable[..., Any], *args: Any, **settings: Any) -> Any:
    padding = settings.get("attention_mask")
    if settings.get("mask_function") is masking_utils.bidirectional_mask_function:
        # All queries see the same keys, so one row serves.
        return None if padding is None else build(*args, **settings | {"q_length": 1})
    if padding is not None:
        # A causal or a sliding mask is computed on each call if its positions depend on an input.
        settings["q_offset"] = settings.get("q_offset", 0) + padding[0, :1].long() * 0
    return build(*args, **settings)


@contextlib.contextmanager
def padding_kept_at_zero(model: torch.nn.Module, mask_for: Callable[[Tensor], Tensor | None]) -> Iterator[None]:
    """A window at the edge of an unpadded input reads zeros, so it must read zeros in the padding too.

    `mask_for` gives the mask at the resolution of a layer's input, or None to leave that input as it is.
    """

    def zeroed(layer: Any, given: tuple[Any, ...]) -> Any:
        return given if (mask := mask_for(given[0])) is None else (given[0] * mask, *given[1:])

    with contextlib.ExitStack() as hooks:
        for layer in model.modules():
            if isinstance(layer, _WINDOWED) and layer.kernel_size not in (1, (1,), (1, 1)):
                hooks.enter_context(layer.register_forward_pre_hook(zeroed))
        yield
