"""A language model, as the one `forward` and the constants that ExecuTorch's LLM runner expects."""

from __future__ import annotations

import os
from typing import Any

import torch
import transformers
from torch import Tensor

from engine.errors import EngineError
from engine.hub import inputs
from engine.hub.checkpoint import Checkpoint
from engine.hub.manifest import TOKENIZER, Prefill, TaskName
from engine.hub.modules.decoders import LanguageModel, accepted
from engine.hub.samples import TEXTS
from engine.hub.tasks import decoding
from engine.hub.tasks.base import Caller, Method, MethodInputs, Sizes, Task, inputs_of, require_text
from engine.hub.tasks.decoding import TokenSequence

DEFAULT_CONTEXT = 512
_SAMPLE_PROMPT = 16


class TextGeneration(Task):
    name, takes = TaskName.text_generation, ("context", "prefill")

    def __init__(self, checkpoint: Checkpoint, sizes: Sizes) -> None:
        super().__init__(checkpoint)
        limit = getattr(checkpoint.config.get_text_config(), "max_position_embeddings", None)
        self.context = self.manifest.context = sizes.context_within(DEFAULT_CONTEXT, limit)
        self.manifest.prefill = sizes.prefill or Prefill.token
        self.is_ranged = self.manifest.prefill == Prefill.ranged
        self.tokenizer = checkpoint.tokenizer()
        if not self.tokenizer.is_fast:
            raise EngineError(f"the LLM runner reads a {TOKENIZER}, and the tokenizer of {checkpoint.name} has none")
        self.model, self.processors = checkpoint.model(transformers.AutoModelForCausalLM), [self.tokenizer]
        # The runner leaves room for one new token, so no call fills the whole cache.
        length = torch.export.Dim("length", min=1, max=self.context - 1)
        dynamic = ({1: length}, {0: length}) if self.is_ranged else None
        example = next(self.own_examples()[0].steps())
        self.methods = {"forward": Method(LanguageModel(self.model, self.context), example, dynamic)}
        self.constants = {
            # If these two differed, the runner would take the cache for a ring and write past its end.
            "get_max_seq_len": self.context,
            "get_max_context_len": self.context,
            "enable_dynamic_shape": self.is_ranged,
            "use_kv_cache": True,
        }
        ends = decoding.end_tokens(self.model.generation_config, self.tokenizer)
        if self.tokenizer.chat_template and self.tokenizer.eos_token_id not in (None, *ends):
            ends.append(self.tokenizer.eos_token_id)  # A chat model's settings may still name its base model's end.
        self.constants |= {"get_eos_ids": ends} if ends else {}

    def example(self, given: str | os.PathLike[str]) -> TokenSequence:
        inputs.check_text(text := require_text(given), self.context)
        if not (ids := self.tokenizer(text)["input_ids"]):
            raise EngineError("the text is empty")
        inputs.require_fit(len(ids), self.context)
        return self._sequence(ids, singly=1)

    def own_examples(self) -> list[TokenSequence]:
        seen, unseen = (self.tokenizer(text)["input_ids"] for text in TEXTS[:2])
        seen = seen[: _SAMPLE_PROMPT if self.is_ranged else decoding.SAMPLE_TOKENS]
        return [self._sequence(seen, singly=1), self._sequence(unseen[: decoding.UNSEEN_TOKENS], singly=8)]

    def longest_example(self) -> TokenSequence:
        length = min(self.context, decoding.LONGEST_CHECKED)
        return TokenSequence(decoding.known_tokens(self.model, decoding.filling(self.tokenizer, length)), length - 1)

    def _sequence(self, ids: list[int], singly: int) -> TokenSequence:
        """With a ranged prompt, only the last `singly` tokens get a call each."""
        ids = ids[: self.context]
        prompt = max(len(ids) - singly, 1) if self.is_ranged else 1
        return TokenSequence(decoding.known_tokens(self.model, ids), prompt)

    def fitted(self, call: Any) -> list[Any]:
        given = inputs_of(call, ("tokens", "positions"))
        if self.is_ranged or not given or given[1].dim() != 1 or given[0].shape != (1, len(given[1])):
            return [call]
        return list(zip(given[0].split(1, dim=1), given[1].split(1), strict=True))

    def calls_for(self, example: TokenSequence) -> list[MethodInputs]:
        return [("forward", step) for step in example.steps()]

    def result(self, call: Caller, example: TokenSequence) -> Tensor:
        return torch.cat([call("forward", *step) for step in example.steps()])

    def published_result(self, example: TokenSequence) -> Tensor:
        keywords = accepted(self.model, logits_to_keep=example.calls)
        return self.model(input_ids=example.tokens, use_cache=False, **keywords).logits[0, -example.calls :]
