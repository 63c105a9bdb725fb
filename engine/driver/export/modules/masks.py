"""Makes a padded input give the results of the unpadded one, without storing a mask in the file."""

from __future__ import annotations

import contextlib
import functools
import itertools
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor
from transformers import masking_utils

_WINDOWED = (torch.nn.Conv1d, torch.nn.Conv2d, torch.nn.MaxPool2d)
# The methods with which T5 and WavLM, MPNet, and DeBERTa make a table of each query's distance from each key.
_POSITION_TABLES = ("compute_bias", "compute_position_bias", "get_rel_pos")


@contextlib.contextmanager
def unstored_attention_masks(model: torch.nn.Module, mask: Tensor | None) -> Iterator[None]:
    """transformers builds n by n masks and biases from constant positions, which the converter would store.

    `mask` is the padding mask of a text or a sound.
    """
    builders = masking_utils.ALL_MASK_ATTENTION_FUNCTIONS
    pairs = itertools.product(model.modules(), _POSITION_TABLES)
    tables = [(module, name) for module, name in pairs if mask is not None and hasattr(module, name)]
    with contextlib.ExitStack() as undo:
        for name in ("sdpa", "eager"):
            builders[name] = functools.partial(_attention_mask, builders[name], name == "eager", bool(tables))
            undo.callback(builders.pop, name)
        for module, name in tables:
            setattr(module, name, functools.partial(_position_table, getattr(module, name), mask))
            undo.callback(delattr, module, name)
        yield


def _attention_mask(build: Callable[..., Any], is_eager: bool, has_bias: bool, *args: Any, **settings: Any) -> Any:
    padding = settings.get("attention_mask")
    if settings.get("mask_function") is masking_utils.bidirectional_mask_function:
        if padding is None:
            return None
        row = padding[:, None, None]  # All queries see the same keys, so one row serves.
        # With a bias, a boolean mask would choose between that and a stored n by n minimum.
        row = torch.where(row, 0.0, torch.finfo(torch.float32).min) if is_eager or has_bias else row
        # Some families' eager attention insists on the whole shape.
        return row.expand(-1, -1, settings["q_length"], -1) if is_eager else row
    if padding is not None:
        # A causal or a sliding mask is computed on each call if its positions depend on an input.
        settings["q_offset"] = settings.get("q_offset", 0) + padding[0, :1].long() * 0
    return build(*args, **settings)


def _position_table(build: Callable[..., Any], mask: Tensor, *args: Any, **settings: Any) -> Any:
    """The table is the same along each diagonal, so the file holds its edges, and each call spreads them."""
    table = build(*args, **settings)
    if table is None or not isinstance(size := table.shape[-1], int) or table.shape[-2] != size:
        return table
    rows = torch.cat([table[..., 1:, :1].flip(-2).mT, table[..., :1, :]], -1)
    rows = rows + mask[0, :1].to(rows.dtype) * 0  # What depends on an input is not folded.
    # The rows are doubled by slices and joins, which are eligible for the Neural Engine. A gather is not.
    while added := min(rows.shape[-2], size - rows.shape[-2]):
        rows = torch.cat([rows[..., added:], rows[..., -added:, :-added]], -2)
    return rows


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
