"""A key-value cache that is held in buffers, and is addressed by the positions of the current call alone.

transformers' own static cache counts the tokens that it has seen, and rolls a sliding window. A runner resets nothing
between texts, so here every layer has a slot for each position, and the model's mask hides the slots it must not see.
"""

from __future__ import annotations

import inspect
from typing import Any

import torch
from torch import Tensor
from transformers import cache_utils

from engine.errors import EngineError

_ATTENTION_LAYERS = (cache_utils.StaticLayer, cache_utils.StaticSlidingWindowLayer, cache_utils.DummyLayer)


class CacheBuffers(torch.nn.Module):
    def __init__(self, model: Any, context: int) -> None:
        super().__init__()
        parameters = inspect.signature(model.forward).parameters
        # The name under which the model takes its cache. A checkpoint's own code may use the older one.
        self.keyword = next((name for name in ("cache", "past_key_values") if name in parameters), "")
        layers = cache_utils.StaticCache(model.config, context).layers if self.keyword else []
        if not layers or any(type(layer) not in _ATTENTION_LAYERS for layer in layers):
            raise EngineError(
                f"{type(model).__name__} is not supported: it keeps other state than attention's keys and values. "
                "Write its methods by hand, and use `engine lower`"
            )
        self.context, self.layers = context, torch.nn.ModuleList(torch.nn.Module() for _ in layers)

    def clear(self) -> None:
        """Core ML state starts at zero, so the buffers must be zero when they are exported."""
        for buffer in self.buffers():
            buffer.zero_()

    def at(self, positions: Tensor) -> Any:
        """The cache for one call."""
        # Which token goes into which slot. It is found once for all layers, since integers leave the Neural Engine.
        slots = torch.arange(self.context)[:, None] == positions
        return cache_utils.Cache(layers=[_Layer(buffers, positions, slots) for buffers in self.layers])


class _Layer(cache_utils.CacheLayerMixin):
    is_compileable, is_sliding = True, False

    def __init__(self, buffers: torch.nn.Module, positions: Tensor, slots: Tensor) -> None:
        super().__init__()
        self._buffers, self._positions, self._slots, self.is_initialized = buffers, positions, slots, True

    def lazy_initialization(self, key_states: Tensor, value_states: Tensor) -> None:
        """Families differ in their heads and widths, so the first eager call shows what the buffers must be."""
        for name, states in (("keys", key_states), ("values", value_states)):
            shape = (*states.shape[:-2], self.get_max_length(), states.shape[-1])
            self._buffers.register_buffer(name, states.new_zeros(shape), persistent=False)

    def update(self, key_states: Tensor, value_states: Tensor, *_: Any, **__: Any) -> tuple[Tensor, Tensor]:
        if not hasattr(self._buffers, "keys"):
            self.lazy_initialization(key_states, value_states)
        self.keys = self._write(self._buffers.keys, key_states)
        self.values = self._write(self._buffers.values, value_states)
        return self.keys, self.values

    def _write(self, buffer: Tensor, states: Tensor) -> Tensor:
        if type(count := states.shape[-2]) is int and count == 1:
            # A select is eligible for the Neural Engine, and a write by index is not.
            return buffer.copy_(torch.where(self._slots, states, buffer))
        return buffer.index_copy_(buffer.dim() - 2, self._positions, states)

    def get_mask_sizes(self, query_length: int) -> tuple[int, int]:
        return self.get_max_length(), 0

    def get_seq_length(self) -> Tensor:
        return self._positions[0]

    def get_max_length(self) -> int:
        return self._slots.shape[0]
