"""What the tasks with a decoder share: token sequences as examples, and the calls that step through them."""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from dataclasses import dataclass
from pydoc_data.topics import topics
from typing import Any

import torch
from torch import Tensor

from engine.driver.export.samples import TEXTS

# Each token of a sample is a call to measure and to verify.
SAMPLE_TOKENS = 3
# Attention over a longer text would take minutes in torch.
LONGEST_CHECKED = 2048


@dataclass(frozen=True)
class TokenSequence:
    """Tokens `[1, n]`. `lengths` are those of the first calls, and each later token gets a call of its own."""

    tokens: Tensor
    lengths: tuple[int, ...] = ()
    # What the encoder takes, if there is one.
    source: Tensor | None = None

    def steps(self) -> Iterator[tuple[Tensor, Tensor]]:
        """The tokens and the positions of each call."""
        for start, end in itertools.pairwise([0, *self.ends]):
            yield self.tokens[:, start:end].clone(), torch.arange(start, end)

    @property
    def ends(self) -> list[int]:
        """The number of tokens that have been read after each call."""
        count = self.tokens.shape[1]
        ends = {min(end, count) for end in itertools.accumulate(self.lengths)}
        return sorted({*ends, *range(max(ends, default=0) + 1, count + 1)})

    @property
    def rows(self) -> Tensor:
        """The positions whose logits the calls return."""
        return torch.tensor(self.ends) - 1


def known_tokens(model: Any, ids: list[int]) -> Tensor:
    """A model that was shrunk for a test may have fewer embeddings than its tokenizer has tokens."""
    return torch.tensor([ids]) % model.get_input_embeddings().weight.shape[0]


def filling(tokenizer: Any, length: int) -> list[int]:
    """A text that no lowering has seen. It goes on with Python's manual, which every installation has."""
    words = " ".join([*TEXTS[1:], *(topics[page] for page in ("objects", "execmodel", "types"))]).split()
    ids = tokenizer(" ".join(words[:length]), verbose=False)["input_ids"]
    return (ids * (length // len(ids) + 1))[:length]


def end_tokens(generation: Any, tokenizer: Any) -> list[int]:
    ends = tokenizer.eos_token_id if generation.eos_token_id is None else generation.eos_token_id
    return [] if ends is None else [ends] if isinstance(ends, int) else list(ends)


def turn_ends(generation: Any, tokenizer: Any) -> list[int]:
    """A chat model's settings may still name only its base model's end."""
    ends = end_tokens(generation, tokenizer)
    return ends + [tokenizer.eos_token_id] * bool(
        tokenizer.chat_template and tokenizer.eos_token_id not in (None, *ends)
    )
