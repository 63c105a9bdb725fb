"""The gated delta rule, the recurrence of Qwen3.5's kind of linear attention, for one padded chunk.

For each token, the state S decays by exp(g), and then moves by beta towards giving the value for the key:
S += k' beta (v - k S). The result is q S. transformers solves this with a write for each of 64 rows, which would be
thousands of ops, and it lets the state decay during padding.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

_NORM_EPSILON = 1e-6


def gated_delta_rule(
    real: Tensor,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    g: Tensor,
    beta: Tensor,
    initial_state: Tensor | None = None,
    use_qk_l2norm_in_kernel: bool = False,
    **_: Any,
) -> tuple[Tensor, Tensor]:
    """`real` is 0 for padding. The others are `[1, tokens, heads, ...]`. Returns the results and the last state."""
    if use_qk_l2norm_in_kernel:
        query, key = (each * (each.square().sum(-1, keepdim=True) + _NORM_EPSILON).rsqrt() for each in (query, key))
    if (repeats := value.shape[2] // key.shape[2]) > 1:
        query, key = (each.repeat_interleave(repeats, 2) for each in (query, key))
    query, key, value = (each.transpose(1, 2) for each in (query, key, value))
    g, beta = ((each.transpose(1, 2) * real)[..., None] for each in (g, beta))
    state = key.new_zeros(*key.shape[:2], key.shape[-1], value.shape[-1]) if initial_state is None else initial_state

    rows = torch.arange(len(real))
    up_to, before = (rows[:, None] >= rows).float(), (rows[:, None] > rows).float()
    # Each span is summed by itself, since float16 would lose the difference of two long sums.
    decay_between = (up_to @ (g * before)).exp() * up_to
    decay_from_start = (up_to @ g).exp()

    overlaps = (beta * key) @ key.mT * decay_between
    changes = _solver(overlaps) @ (beta * (value - decay_from_start * (key @ state)))
    results = decay_from_start * (query @ state) + (query @ key.mT * decay_between) @ changes
    state = decay_from_start[:, :, -1:] * state + (key.mT * decay_between[:, :, -1:]) @ changes
    return (results * query.shape[-1] ** -0.5).transpose(1, 2), state


def _solver(overlaps: Tensor) -> Tensor:
    """The inverse of 1 + the part below the diagonal. Each step joins the inverses of two neighbouring blocks."""
    rows = torch.arange(overlaps.shape[-1])
    inverse, size = (rows[:, None] == rows).float(), 1
    while size < len(rows):
        blocks = rows // size
        between = overlaps * ((blocks[:, None] == blocks + 1) & (blocks % 2 == 0)).float()
        inverse = inverse - (inverse @ between @ inverse if size > 1 else between)
        size *= 2
    return inverse
