"""A language model, as the one `forward` and the constants that ExecuTorch's LLM runner expects."""

from __future__ import annotations

import functools
import itertools
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import Tensor

from engine import hooks
from engine.driver.export import agreement, inputs
from engine.driver.export.checkpoint import Checkpoint
from engine.driver.export.manifest import Prefill, TaskName
from engine.driver.export.modules.bookkeeping import POSITION_RULES, WRITE_RULES
from engine.driver.export.modules.cache import CacheBuffers, CacheLayout
from engine.driver.export.modules.decoders import EXTRA_LOGITS_RULES, LanguageModel, accepted
from engine.driver.export.modules.padding import PADDING_RULES
from engine.driver.export.modules.substitutes import has_experts, longest_context
from engine.driver.export.runner_tokenizer import RunnerTokenizer, runner_tokenizer
from engine.driver.export.samples import TEXTS
from engine.driver.export.tasks import decoders
from engine.driver.export.tasks.base import Caller, Method, MethodInputs, Sizes, Task, inputs_of, require_text
from engine.driver.export.tasks.decoders import TokenSequence
from engine.driver.export.token_sampler import unused_by_the_runner
from engine.errors import EngineError

DEFAULT_CONTEXT, DEFAULT_CHUNK = 1024, 32
_A_FEW = 5
# The unseen text is judged in this many stretches, so that a good start cannot hide a bad end.
_STRETCHES = 4
# With experts, one call in this many may be wrong: rounding tips a router's near tie, and another expert answers.
_CALLS_FOR_A_TIE = 10
# Simulated sums take about a second a call, however few tokens it has.
_TOKENS_WITH_SUMS = 64


class TextGeneration(Task):
    name, takes = TaskName.text_generation, ("context", "prefill", "chunk")

    def __init__(self, checkpoint: Checkpoint, sizes: Sizes) -> None:
        super().__init__(checkpoint)
        limit = longest_context(checkpoint.config.get_text_config())
        self.context = self.manifest.context = sizes.context_within(DEFAULT_CONTEXT, limit)
        self._check_chunk(sizes)
        self.tokenizer = checkpoint.tokenizer()
        self.model, self.processors = checkpoint.model(transformers.AutoModelForCausalLM), [self.tokenizer]
        self.manifest.recurrent = CacheBuffers(self.model, self.context, CacheLayout.JOINED).is_recurrent
        self.manifest.vocab_size = self.model.get_input_embeddings().weight.shape[0]
        self._logit_count = self.model.config.get_text_config().vocab_size
        self._choose_form(sizes)
        self.constants = {
            # With a shorter call than its cache, the runner splits a prompt itself.
            "get_max_seq_len": self.chunk if self.prefill == Prefill.chunked else self.context,
            "get_max_context_len": self.context,
            "enable_dynamic_shape": self.prefill != Prefill.token,
            "use_kv_cache": True,
        }
        ends = self.manifest.eos_ids = decoders.turn_ends(self.model.generation_config, self.tokenizer)
        self.constants |= {"get_eos_ids": ends} if ends else {}
        if hasattr(checkpoint.config, "vision_config"):
            self.notes.append("The checkpoint also takes pictures, and the file takes only text.")
        self.notes += unused_by_the_runner(self.model.generation_config)

    def _check_chunk(self, sizes: Sizes) -> None:
        if sizes.chunk is None:
            return
        if sizes.prefill not in (None, Prefill.chunked):
            raise EngineError(f"--chunk does not apply to --prefill {sizes.prefill}; leave it out")
        if not (type(sizes.chunk) is int and 2 <= sizes.chunk <= self.context):
            raise EngineError(f"--chunk is from 2 to the context of {self.context:,} tokens, not {sizes.chunk!r}")

    def _choose_form(self, sizes: Sizes) -> None:
        """Takes the first form that is right in torch. If none is, the check of the last one says why."""
        if sizes.prefill == Prefill.ranged and self.manifest.recurrent:
            raise EngineError("--prefill ranged is for attention alone, and this model has other state; leave it out")
        chunk = sizes.chunk or min(DEFAULT_CHUNK, self.context)
        forms = [
            (Prefill.chunked, CacheLayout.JOINED, chunk),
            (Prefill.chunked, CacheLayout.IN_SLOTS, chunk),
            (Prefill.token, CacheLayout.IN_SLOTS, 1),
            # The runner leaves room for one new token, so no call fills the whole cache.
            (Prefill.ranged, CacheLayout.WRITTEN, self.context - 1),
        ]
        asked = sizes.prefill or (sizes.chunk and Prefill.chunked)
        for form in [form for form in forms if form[0] == asked] or forms[:3]:
            self._set_form(*form)
            if agreement.fits_in_torch(self, self._across(min(self.context, 2 * chunk + _A_FEW))):
                break
        if not asked and self.prefill == Prefill.token:
            self.notes.append("This model's results change with padding, so the file takes one token a call.")

    def _set_form(self, prefill: Prefill, layout: CacheLayout, chunk: int) -> None:
        self.prefill = self.manifest.prefill = prefill
        self.chunk = self.manifest.chunk = chunk
        is_padded = prefill == Prefill.chunked
        # The runner samples over the tokenizer's size, even past the end of the logits.
        width = len(self.tokenizer) if len(self.tokenizer) > self._logit_count else None
        module = LanguageModel(self.model, self.context, layout, chunk if is_padded else None, width)
        length = torch.export.Dim("length", min=1, max=chunk) if chunk > 1 else None
        example = next(self._sample().steps())
        self.methods = {"forward": Method(module, example, length and ({1: length}, {0: length}))}
        self.rule_files = [
            POSITION_RULES,
            *[WRITE_RULES] * (layout is not CacheLayout.WRITTEN),
            *[PADDING_RULES] * is_padded,
            *[EXTRA_LOGITS_RULES] * bool(width),
        ]

    def lowering_options(self, given: Mapping[str, Any]) -> dict[str, Any]:
        if self.prefill != Prefill.ranged:
            return {"take_over_mutable_buffer": False, **given}
        # State with a range of sizes is reported not to load where the Neural Engine is allowed.
        is_named = given.get("compile_specs") or given.get("compute_units", "all") != "all"
        return dict(given) if is_named else {**given, "compute_units": "cpu_and_gpu"}

    @functools.cached_property
    def _runner_tokenizer(self) -> RunnerTokenizer:
        return runner_tokenizer(self.tokenizer)

    def save_settings(self, folder: Path) -> None:
        super().save_settings(folder)
        (found := self._runner_tokenizer).save(folder, self.tokenizer)
        self.manifest.bos_count, self.manifest.tokenizer_problem = found.bos_count, found.problem

    def example(self, given: str | os.PathLike[str]) -> TokenSequence:
        inputs.check_text(text := require_text(given), self.context)
        if not (ids := self.tokenizer(text)["input_ids"]):
            raise EngineError("the text is empty")
        inputs.require_fit(len(ids), self.context)
        return self._as_prompt(ids)

    def own_examples(self) -> list[TokenSequence]:
        return [self._sample(), self._across(self.context)]

    def _sample(self) -> TokenSequence:
        count = min(self.chunk, DEFAULT_CHUNK) + 1 if self.chunk > 1 else decoders.SAMPLE_TOKENS
        ids, start = self.tokenizer(TEXTS[0])["input_ids"], self.tokenizer.bos_token_id
        # A first token that is judged alone is the model's start token. For others, one rounding step of a massive
        # activation can cost more than the tolerance, in PyTorch's float16 too.
        if self.chunk == 1 and start not in (None, ids[0]):
            ids = [start, *ids]
        return self._as_prompt(ids[: min(count, self.context)])

    def _as_prompt(self, ids: list[int]) -> TokenSequence:
        """The last token gets a call of its own, as an answer's first does."""
        full, rest = divmod(len(ids) - 1, self.chunk)
        return TokenSequence(decoders.known_tokens(self.model, ids), (*[self.chunk] * full, *[rest] * bool(rest)))

    def _across(self, count: int) -> TokenSequence:
        """An unseen text in full calls. Each stretch starts with calls of one token and a few, and the last ends so."""
        stretch, few = -(-count // _STRETCHES), min(_A_FEW, self.chunk)
        full = min(self.chunk, decoders.LONGEST_CHECKED)
        lengths: list[int] = []
        for number in range(1, _STRETCHES + 1):
            lengths += [1, few] if number in (1, _STRETCHES) else [1]
            lengths += [full] * -((sum(lengths) - number * stretch) // full)
        ends = sorted({min(end, count - 1) for end in itertools.accumulate(lengths)})
        tokens = decoders.known_tokens(self.model, decoders.filling(self.tokenizer, count))
        return TokenSequence(tokens, tuple(end - start for start, end in itertools.pairwise([0, *ends])))

    def longest_example(self) -> TokenSequence:
        """Past the usual local windows. The file itself is compared across the whole context later."""
        return self._across(min(self.context, 10 * min(self.chunk, DEFAULT_CHUNK)))

    def for_sums(self, examples: list[TokenSequence]) -> list[TokenSequence]:
        return [TokenSequence(examples[0].tokens[:, :_TOKENS_WITH_SUMS])] if self.chunk == 1 else examples

    def stretches(self, got: Tensor, want: Tensor) -> list[tuple[str, Tensor, Tensor]]:
        positions = self._across(self.context).rows[: len(got)]
        judged = torch.ones(len(positions), dtype=torch.bool)
        if has_experts(self.model) and got.isfinite().all():
            errors = (got - want).norm(dim=1) / want.norm(dim=1)
            judged[errors.topk(-(-len(errors) // _CALLS_FOR_A_TIE)).indices] = False
        numbers = positions * _STRETCHES // self.context
        parts = [judged & (numbers == number) for number in numbers[judged].unique()]
        return [(f" at positions {positions[p][0]:,} to {positions[p][-1]:,}", got[p], want[p]) for p in parts]

    def fitted(self, call: Any) -> list[Any]:
        given = inputs_of(call, ("tokens", "positions"))
        if not given or given[1].dim() != 1 or given[0].shape != (1, len(given[1])):
            return [call]
        return list(zip(given[0].split(self.chunk, dim=1), given[1].split(self.chunk), strict=True))

    def calls_for(self, example: TokenSequence) -> list[MethodInputs]:
        return [("forward", step) for step in example.steps()]

    def result(self, call: Caller, example: TokenSequence) -> Tensor:
        rows = torch.cat([call("forward", *step) for step in example.steps()])
        return rows[:, : self._logit_count] if rows[:, self._logit_count :].isneginf().all() else rows

    def published_result(self, example: TokenSequence) -> Tensor:
        keywords = accepted(self.model, logits_to_keep=example.rows)
        config = self.model.config.get_text_config()
        with hooks.patched(config, "Config._experts_implementation_internal", "eager"):
            logits = self.model(input_ids=example.tokens, use_cache=False, **keywords).logits[0]
        return logits if keywords else logits[example.rows]
