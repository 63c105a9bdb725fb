"""Inputs to compress a checkpoint's weights on. That takes far more of them than the float16 fit and `verify` do."""

from __future__ import annotations

from collections.abc import Mapping
from pydoc_data.topics import topics
from typing import Any

import torch
from torch import Tensor

from engine.driver.export.samples import TEXTS
from engine.driver.export.tasks.base import Task
from engine.driver.export.tasks.encoders import TextEncoderTask
from engine.driver.export.tasks.text_generation import TextGeneration
from engine.driver.pipeline.request import CalibrationSet
from engine.errors import LoweringError, first_line

_PASSAGES, _TOKENS = 40, 96
# What a language model is asked to go on from, so that it writes many kinds of text.
_OPENINGS = (
    *("Once upon a time", "The results of the study", "def parse(", "Dear Sir,", "How do I", "In 1848,", "Step 1:"),
    *("The court held that", "import json", "Breaking news:", "Why does", "To solve for x,", "I was walking home when"),
    *(
        "A cell is",
        "The best way to cook",
        "Write a short poem about",
        "SELECT",
        "Tell me about",
        "Bonjour,",
        "Summary:",
    ),
)


class _WholeText(torch.nn.Module):
    """One call for a whole passage, where the file's own method would need one for each token."""

    def __init__(self, model: Any) -> None:
        super().__init__()
        self.model = model

    def forward(self, tokens: Tensor) -> Tensor:
        return self.model(input_ids=tokens, use_cache=False).logits


def calibration_for(task: Task, programs: Mapping[str, Any], given: list[Any] | None) -> CalibrationSet | None:
    """None if the samples serve. The user's texts for a language model come before those that it writes itself."""
    if isinstance(task, TextGeneration):
        length = min(_TOKENS, task.context)
        own = [token for text in given or () if isinstance(text, str) for token in task.tokenizer(text)["input_ids"]]
        passages = [torch.tensor([own[n : n + length]]) for n in range(0, len(own) - length + 1, length)]
        passages += _written_by(task, _PASSAGES - len(passages), length) if len(passages) < _PASSAGES else []
        try:
            program = torch.export.export(_WholeText(task.model), (passages[0],))
        except Exception as error:
            raise LoweringError(f"torch.export cannot trace the model without a cache: {first_line(error)}") from error
        return CalibrationSet({"forward": program}, [(passage,) for passage in passages])
    if given is None and isinstance(task, TextEncoderTask):
        return CalibrationSet(
            programs, [call for text in _short_texts(task) for call in task.calls_for(task.own_example(text))]
        )
    return None


def _written_by(task: TextGeneration, count: int, length: int) -> list[Tensor]:
    """Passages that the model samples itself, which are like the text that it was trained on."""
    tokenizer, openings = task.tokenizer, [_OPENINGS[n % len(_OPENINGS)] for n in range(count)]
    if tokenizer.chat_template:
        turns = ([{"role": "user", "content": text}] for text in openings[len(_OPENINGS) :])
        openings[len(_OPENINGS) :] = [tokenizer.apply_chat_template(turn, tokenize=False) for turn in turns]
    known = task.model.get_input_embeddings().weight.shape[0]
    starts = [[token % known for token in tokenizer(text)["input_ids"][: length // 2]] for text in openings]
    tokens, cache, generator = torch.zeros(count, length, dtype=torch.long), None, torch.Generator().manual_seed(0)
    with torch.no_grad():
        for position in range(length):
            if position:
                step = task.model(input_ids=tokens[:, position - 1 : position], past_key_values=cache, use_cache=True)
                cache, shares = step.past_key_values, step.logits[:, -1].float().softmax(-1)
                tokens[:, position] = torch.multinomial(shares, 1, generator=generator)[:, 0]
            for row, start in enumerate(starts):
                tokens[row, position] = start[position] if position < len(start) else tokens[row, position]
    return [row.clone() for row in tokens.split(1)]


def _short_texts(task: Task) -> list[str]:
    """Our first text, and lines of Python's manual, which every installation has."""
    words = [word for page in ("objects", "execmodel", "naming") for word in topics[page].split() if word.isalpha()]
    length = max(min((task.manifest.context or _TOKENS) // 4, 32), 1)
    lines = [TEXTS[0].split()[: length // 2], *(words[n * length : (n + 1) * length] for n in range(_PASSAGES))]
    return [" ".join(line) for line in lines if line]
