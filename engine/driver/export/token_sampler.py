"""Picks each next token as a checkpoint's generation settings ask, and names the settings that it does not follow."""

from __future__ import annotations

from typing import Any

import torch
import transformers
from torch import Tensor

# Each with the value at which it does nothing.
_PENALTIES = {
    "repetition_penalty": 1,
    "no_repeat_ngram_size": 0,
    "bad_words_ids": [],
    "sequence_bias": [],
    "min_length": 0,
    "min_new_tokens": 0,
    "forced_bos_token_id": None,
    "suppress_tokens": [],
    "begin_suppress_tokens": [],
}
_FILTERS = {"top_k": 0, "top_p": 1, "min_p": 0, "typical_p": 1, "epsilon_cutoff": 0, "eta_cutoff": 0}
NOT_FOLLOWED: dict[str, Any] = {
    "num_beams": 1,
    "penalty_alpha": 0,
    "dola_layers": None,
    "guidance_scale": 1,
    "top_h": None,
    "encoder_repetition_penalty": 1,
    "encoder_no_repeat_ngram_size": 0,
    "exponential_decay_length_penalty": None,
    "force_words_ids": None,
    "stop_strings": [],
    "token_healing": False,
    "watermarking_config": None,
    "max_time": None,
}


class TokenPicker:
    def __init__(self, settings: Any, start: int, temperature: float | None = None) -> None:
        """`start` is the number of tokens before the answer. Without a temperature, the likeliest token is picked."""
        ends, self._temperature = settings.eos_token_id, temperature
        make = {
            "sequence_bias": transformers.SequenceBiasLogitsProcessor,
            "repetition_penalty": lambda value: transformers.RepetitionPenaltyLogitsProcessor(float(value)),
            "no_repeat_ngram_size": transformers.NoRepeatNGramLogitsProcessor,
            "bad_words_ids": lambda value: transformers.NoBadWordsLogitsProcessor(value, ends),
            "min_length": lambda value: transformers.MinLengthLogitsProcessor(value, ends or []),
            "min_new_tokens": lambda value: transformers.MinNewTokensLengthLogitsProcessor(start, value, ends or []),
            "forced_bos_token_id": transformers.ForcedBOSTokenLogitsProcessor,
            "suppress_tokens": transformers.SuppressTokensLogitsProcessor,
            "begin_suppress_tokens": lambda value: transformers.SuppressTokensAtBeginLogitsProcessor(value, start),
            "top_k": transformers.TopKLogitsWarper,
            "top_p": transformers.TopPLogitsWarper,
            "min_p": transformers.MinPLogitsWarper,
            "typical_p": transformers.TypicalLogitsWarper,
            "epsilon_cutoff": transformers.EpsilonLogitsWarper,
            "eta_cutoff": transformers.EtaLogitsWarper,
        }
        self._penalties, self._filters = (
            transformers.LogitsProcessorList(make[name](used[name]) for name in make if name in used)
            for used in (_in_use(settings, _PENALTIES), _in_use(settings, _FILTERS if temperature else {}))
        )

    def __call__(self, tokens: list[int], logits: Tensor) -> int:
        """`logits` are `[1, V]`, for the token after `tokens`."""
        history = torch.tensor([tokens])
        scores = self._penalties(history, logits)
        if not self._temperature:
            return int(scores.argmax())
        scores = (scores.double() - scores.max()) / self._temperature
        return int(torch.multinomial(self._filters(history, scores).softmax(-1), 1))


def unfollowed(settings: Any, can_sample: bool = True) -> list[str]:
    """A note on the settings that `TokenPicker` ignores."""
    unused = _in_use(settings, NOT_FOLLOWED | ({} if can_sample else {"do_sample": False}))
    return [f"These generation settings of the checkpoint are not followed: {_listed(unused)}."] if unused else []


def unused_by_the_runner(settings: Any) -> list[str]:
    unused = _in_use(settings, _PENALTIES | (_FILTERS if settings.do_sample else {}) | NOT_FOLLOWED)
    note = f"The LLM runner does not apply the checkpoint's {_listed(unused)}, so an app's text may differ."
    return [note] if unused else []


def _in_use(settings: Any, neutral: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name in neutral if (value := getattr(settings, name, None)) not in (None, neutral[name])}


def _listed(settings: dict[str, Any]) -> str:
    return ", ".join(f"{name} {value}" if isinstance(value, int | float) else name for name, value in settings.items())
