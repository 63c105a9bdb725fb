"""A decoder's memory of earlier tokens. It is held in buffers, and addressed by the current call's positions alone.

transformers' own static cache counts the tokens that it has seen, and rolls a sliding window. A runner resets nothing
between texts, so here every layer has a slot for each position, the model's mask hides the slots that it must not see,
and position 0 clears any other state.
"""

from __future__ import annotations

import enum
import inspect
from functools import cached_property
from typing import Any

import torch
from torch import Tensor
from transformers import cache_utils

from engine.errors import EngineError
from engine.numerics.dtypes import FLOAT16_MAX
from engine.numerics.thresholds import PROMISED_HEADROOM

_KNOWN_LAYERS = (
    cache_utils.StaticLayer,
    cache_utils.StaticSlidingWindowLayer,
    cache_utils.LinearAttentionLayer,
    cache_utils.LinearAttentionAndStaticFullAttentionLayer,
    cache_utils.LinearAttentionAndStaticSlidingWindowAttentionLayer,
    cache_utils.DummyLayer,
)


class CacheLayout(enum.Enum):
    """How attention gets the keys and values of the current call."""

    # Before the cached ones. That is the least work, and the model must take the keys' positions from its mask.
    JOINED = enum.auto()
    # In their own slots of a copy of the cache, for a model that takes a key's place to be its position.
    IN_SLOTS = enum.auto()
    # From the cache, which is written first. A call has any length and no padding, and Core ML holds the cache.
    WRITTEN = enum.auto()


class Chunk:
    """The places of one call's tokens. Everything here is made once for all layers, and outside Core ML."""

    def __init__(self, positions: Tensor, context: int, length: int | None) -> None:
        """`length` is what the call is padded to, if it is padded."""
        self.context, self.is_padded = context, length is not None
        # The lookup fails for a position past the context, which the runner does not check.
        given = torch.nn.functional.embedding(positions, torch.arange(context)[:, None])[:, 0]
        padded = torch.nn.functional.pad(given, (0, length - given.shape[0]), value=-1) if length else given
        self.start, self.is_real = padded[0], padded >= 0
        self.positions = torch.where(self.is_real, padded, self.start) if length else given

    @cached_property
    def real(self) -> Tensor:
        return self.is_real.float()

    @cached_property
    def last(self) -> Tensor:
        """One-hot, at the last token that is not padding."""
        return self.real - torch.nn.functional.pad(self.real[1:], (0, 1))

    @cached_property
    def continues(self) -> Tensor:
        return self.start[None] > 0

    @cached_property
    def targets(self) -> Tensor:
        """The slot that each token is written to. No token reads the last one, so the padding goes there."""
        return torch.where(self.is_real, self.positions, self.context - 1)

    @cached_property
    def stored(self) -> Tensor:
        """A column that is 0 for the last slot, so that its value does not depend on the order of the writes."""
        return (self.targets < self.context - 1).float()[:, None]

    @cached_property
    def slots(self) -> Tensor:
        """For each slot and token, whether the token belongs there."""
        return (torch.arange(self.context)[:, None] == self.positions) & self.is_real

    @cached_property
    def placement(self) -> tuple[Tensor, Tensor]:
        """Which slots get a token, and the matrix that moves the tokens there."""
        matrix = self.slots.float()
        return matrix.sum(1, keepdim=True) > 0, matrix

    @cached_property
    def joined_positions(self) -> Tensor:
        """The position of each joined key. A slot that this text has not filled lies in the future, so it is masked."""
        own, slots = self.start + torch.arange(len(self.positions)), torch.arange(self.context)
        return torch.cat([own, torch.where(slots < self.start, slots, self.context + len(own))])


class CacheBuffers(torch.nn.Module):
    def __init__(self, model: Any, context: int, layout: CacheLayout) -> None:
        super().__init__()
        parameters = inspect.signature(model.forward).parameters
        # The name under which the model takes its cache. A checkpoint's own code may use the older one.
        self.keyword = next((name for name in ("cache", "past_key_values") if name in parameters), "")
        layers = cache_utils.StaticCache(model.config, context).layers if self.keyword else []
        if not layers or any(type(layer) not in _KNOWN_LAYERS for layer in layers):
            raise EngineError(
                f"{type(model).__name__} is not supported: it keeps other state than that of attention, convolutions "
                "and recurrences in transformers' cache. Write its methods by hand, and use `engine lower`"
            )
        self.is_recurrent = any(isinstance(layer, cache_utils.LinearAttentionLayer) for layer in layers)
        self.has_attention = any(isinstance(layer, cache_utils.StaticLayer) for layer in layers)
        self.context, self.layout = context, layout
        self.layers = torch.nn.ModuleList(torch.nn.Module() for _ in layers)

    def clear(self, to_float16: bool) -> None:
        """The file stores no buffer that is zero. One whose values came near the end of float16 stays float32."""
        for layer in self.layers:
            for name, buffer in list(layer.named_buffers()):
                fits = to_float16 and PROMISED_HEADROOM * float(buffer.abs().max()) <= FLOAT16_MAX
                narrows = fits and self.layout is not CacheLayout.WRITTEN  # Core ML narrows its own state.
                setattr(layer, name, torch.zeros_like(buffer, dtype=torch.float16 if narrows else torch.float32))

    def at(self, chunk: Chunk, steps_through: bool = False) -> Any:
        """The cache for one call. `steps_through` asks a recurrence for its state after each token."""
        return cache_utils.Cache(layers=[_Layer(each, chunk, self.layout, steps_through) for each in self.layers])


class _Layer(cache_utils.CacheLayerMixin, cache_utils.LinearAttentionCacheLayerMixin):
    """Serves every kind of layer. Families differ in their shapes, so the first eager call makes the buffers."""

    is_compileable, is_sliding = True, False

    def __init__(self, buffers: torch.nn.Module, chunk: Chunk, layout: CacheLayout, steps_through: bool) -> None:
        cache_utils.CacheLayerMixin.__init__(self)
        cache_utils.LinearAttentionCacheLayerMixin.__init__(self, number_of_states=0)
        self._buffers, self._chunk, self._layout, self.is_initialized = buffers, chunk, layout, True
        # A model that records its past leaves every write to the cache.
        self.record_past, self.recurrent_states_to_keep = True, len(chunk.positions) if steps_through else 0
        self.has_previous_state = _Missing()
        for name, buffer in buffers.named_buffers():
            kind, _, number = name.rpartition("_")
            if kind in ("conv_states", "recurrent_states"):
                getattr(self, kind)[int(number)] = torch.where(chunk.continues, buffer.float(), 0.0)
                self.has_previous_state[int(number)] = True
        self.recurrent_states: dict[int, Any] = _Missing(self.recurrent_states)

    def lazy_initialization(self, *_: Any, **__: Any) -> None:
        """Each update makes the buffer that it lacks."""

    def _buffer(self, name: str, shape: tuple[int, ...]) -> Tensor:
        if not hasattr(self._buffers, name):
            self._buffers.register_buffer(name, torch.zeros(shape), persistent=False)
        return getattr(self._buffers, name)

    def update(self, key_states: Tensor, value_states: Tensor, *_: Any, **__: Any) -> tuple[Tensor, Tensor]:
        self.keys, self.values = self._with_cached("keys", key_states), self._with_cached("values", value_states)
        return self.keys, self.values

    def _with_cached(self, name: str, states: Tensor) -> Tensor:
        chunk, axis = self._chunk, states.dim() - 2
        buffer = self._buffer(name, (*states.shape[:axis], chunk.context, states.shape[-1]))
        if self._layout is CacheLayout.WRITTEN:
            return buffer.index_copy_(axis, chunk.positions, states)
        if self._layout is CacheLayout.JOINED:
            seen = torch.cat([states, buffer.float()], axis)
        elif states.shape[-2] > 1:
            is_new, matrix = chunk.placement
            seen = torch.where(is_new, matrix @ states, buffer.float())
        else:
            seen = torch.where(chunk.slots, states, buffer.float())
        targets, stored = (chunk.targets, states * chunk.stored) if chunk.is_padded else (chunk.positions, states)
        torch.ops.aten.index_put_.default(buffer, [*[None] * axis, targets], stored.to(buffer.dtype))
        return seen

    def update_conv_state(
        self, conv_states: Tensor, state_idx: int = 0, conv_kernel_size: int | None = None, **_: Any
    ) -> Tensor:
        """Returns the new inputs of a convolution after its earlier ones, and keeps those that precede the padding."""
        width = conv_kernel_size or conv_states.shape[-1]
        buffer = self._buffer(f"conv_states_{state_idx}", (*conv_states.shape[:-1], width))
        inputs = torch.cat([self.conv_states.get(state_idx, buffer), conv_states], -1)
        if self._chunk.is_padded:
            count = self._chunk.is_real.sum()
            latest = inputs @ (torch.arange(inputs.shape[-1])[:, None] == count + torch.arange(width)).float()
        else:
            latest = inputs[..., -width:]
        buffer.copy_(latest.to(buffer.dtype))
        return inputs

    def update_recurrent_state(self, recurrent_states: Tensor | list[Tensor], state_idx: int = 0, **_: Any) -> Tensor:
        if not isinstance(latest := recurrent_states, Tensor):
            latest = (torch.stack(latest, -1) * self._chunk.last).sum(-1)
        buffer = self._buffer(f"recurrent_states_{state_idx}", tuple(latest.shape))
        buffer.copy_(latest.to(buffer.dtype))
        return latest

    def get_mask_sizes(self, query_length: int) -> tuple[int, Any]:
        """transformers adds the offset to a range, so an offset for each key gives each its own position."""
        if self._layout is not CacheLayout.JOINED:
            return self._chunk.context, 0
        positions = self._chunk.joined_positions
        return len(positions), positions - torch.arange(len(positions))

    def get_seq_length(self) -> Tensor:
        return self._chunk.start

    def get_max_length(self) -> int:
        return self._chunk.context


class _Missing(dict[int, Any]):
    """Gives None for a state that has no buffer yet."""

    def __missing__(self, key: int) -> None:
        return None
