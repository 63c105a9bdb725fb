"""What the tasks with a decoder share: token sequences as examples, and the calls that step through them."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from engine.hub.samples import TEXTS

# Each token of a sample is a call to measure and to verify, and each token of an unseen text is a call to interpret.
SAMPLE_TOKENS, UNSEEN_TOKENS = 3, 24
# Attention over a longer text would take minutes in torch.
LONGEST_CHECKED = 2048


@dataclass(frozen=True)
class TokenSequence:
    """Tokens `[1, n]`. The first `prompt` of them go into one call, and each later one into a call of its own."""

    tokens: Tensor
    prompt: int = 1
    # What the encoder takes, if there is one.
    source: Tensor | None = None

    def steps(self) -> Iterator[tuple[Tensor, Tensor]]:
        """The tokens and the positions of each call."""
        ends = range(self.prompt, self.tokens.shape[1] + 1)
        for start, end in zip([0, *ends], ends, strict=False):
            yield self.tokens[:, start:end].clone(), torch.arange(start, end)

    @property
    def calls(self) -> int:
        return self.tokens.shape[1] - self.prompt + 1


def known_tokens(model: Any, ids: list[int]) -> Tensor:
    """A model that was shrunk for a test may have fewer embeddings than its tokenizer has tokens."""
    return torch.tensor([ids]) % model.get_input_embeddings().weight.shape[0]


def filling(tokenizer: Any, length: int) -> list[int]:
    ids = tokenizer(" ".join(TEXTS), add_special_tokens=False)["input_ids"]
    return (ids * (length // len(ids) + 1))[:length]


def end_tokens(generation: Any, tokenizer: Any) -> list[int]:
    ends = tokenizer.eos_token_id if generation.eos_token_id is None else generation.eos_token_id
    return [] if ends is None else [ends] if isinstance(ends, int) else list(ends)
