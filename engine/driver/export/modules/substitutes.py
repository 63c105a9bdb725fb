"""Parts of a model that are computed in another way while our methods run. The published model keeps its own."""

from __future__ import annotations

import contextlib
import functools
import sys
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from engine import hooks
from engine.driver.export.modules.cache import Chunk
from engine.driver.export.modules.delta_rule import gated_delta_rule


class Substitutes:
    """Finds those parts once, since a text takes many calls."""

    def __init__(self, model: Any) -> None:
        modules = list(model.modules())
        # Both kinds look at the text's length, and change their frequencies only past `longest_context`.
        self._rotaries = [each for each in modules if getattr(each, "rope_type", None) in ("dynamic", "longrope")]
        self._alibi_builders = [each for each in modules if getattr(each, "build_alibi_tensor", None)]
        self._experts = list(filter(_is_experts, modules))
        # By name, since a Python module cannot be copied along with the model.
        families = {type(each).__module__ for each in modules}
        self._delta_families = [n for n in families if hasattr(sys.modules.get(n), "torch_chunk_gated_delta_rule")]

    @property
    def has_delta_rule(self) -> bool:
        return bool(self._delta_families)

    @contextlib.contextmanager
    def during(self, chunk: Chunk) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            use = stack.enter_context
            for module in self._rotaries:
                use(hooks.patched(module, "RotaryEmbedding.rope_type", "default"))
            for module in self._alibi_builders:
                build = functools.partial(_alibi, module.build_alibi_tensor, chunk)
                use(hooks.patched(module, "Model.build_alibi_tensor", build))
            for module in self._experts if chunk.is_padded else ():
                use(hooks.patched(module, "Experts.forward", functools.partial(_all_experts, module)))
            for family in map(sys.modules.get, self._delta_families if chunk.is_padded else ()):
                rule = functools.partial(gated_delta_rule, chunk.real)
                use(hooks.patched(family, "modeling.torch_chunk_gated_delta_rule", rule))
            yield


def longest_context(config: Any) -> int | None:
    """Past its first length, long rope rotates all earlier keys anew, which a cache cannot follow."""
    rope = getattr(config, "rope_parameters", None) or {}
    if rope.get("rope_type") == "longrope":
        return rope["original_max_position_embeddings"]
    return getattr(config, "max_position_embeddings", None)


def has_experts(model: Any) -> bool:
    return any(map(_is_experts, model.modules()))


def _alibi(build: Any, chunk: Chunk, *args: Any, **keywords: Any) -> Tensor:
    """The published bias grows with the key's position, until float16 loses the scores beside it.

    A softmax ignores what is added to a whole row, so here each query's own bias is subtracted.
    """
    slopes = build(*args, **keywords)[..., 1:2]
    return slopes * (torch.arange(chunk.context) - chunk.positions[:, None]).clamp(max=0)


def _is_experts(module: Any) -> bool:
    """Whether it follows transformers' interface for the experts of a mixture."""
    return all(hasattr(module, name) for name in ("has_gate", "has_bias", "is_transposed", "down_proj"))


def _all_experts(experts: Any, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
    """Every expert takes every token. Picking would copy an expert's weights once for each token that chose it."""

    def project(name: str, values: Tensor) -> Tensor:
        weight = getattr(experts, name)
        result = values @ (weight if experts.is_transposed else weight.transpose(1, 2))
        return result + getattr(experts, f"{name}_bias")[:, None] if experts.has_bias else result

    count, (tokens, width) = experts.down_proj.shape[0], hidden_states.shape
    numbers, copies = torch.arange(count), hidden_states.expand(count, tokens, width)
    inner = project("gate_up_proj" if experts.has_gate else "up_proj", copies).flatten(0, 1)
    inner = experts._apply_gate(inner) if experts.has_gate else experts.act_fn(inner)
    shares = ((top_k_index == numbers[:, None, None]) * top_k_weights).sum(-1, keepdim=True)
    # An expert was not trained on the tokens that it never gets, and its values for those may be very large.
    results = project("down_proj", torch.where(shares != 0, inner.view(count, tokens, -1), 0.0))
    if getattr(experts, "has_post_expert_norm", False):
        results = experts._apply_post_expert_norm(results.flatten(0, 1), numbers.repeat_interleave(tokens))
    return (results.view(count, tokens, -1) * shares).sum(0)
