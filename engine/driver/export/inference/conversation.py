"""Generates text from a language model's folder.

The file runs on ExecuTorch's runtime, with the calls that the LLM runner makes. The tokens are picked here, since the
runner has no penalties, no top-k or top-p, and cannot take back a token.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from engine.driver.export import inputs
from engine.driver.export.inference.answer import Question, TaskAnswer
from engine.driver.export.inference.messages import Messages
from engine.driver.export.inference.session import OpenedFolder
from engine.driver.export.inference.text_stream import Listener, TextStream
from engine.driver.export.manifest import Prefill
from engine.driver.export.tasks.decoders import turn_ends
from engine.driver.export.token_sampler import TokenPicker, unfollowed
from engine.errors import EngineError, first_line


class Conversation:
    """Answers one question after another. What a prompt shares with the text before it is not read again."""

    def __init__(self, folder: OpenedFolder) -> None:
        self._folder, manifest = folder, folder.manifest
        # The first release did not record it.
        self._chunk = manifest.chunk or (folder.context - 1 if manifest.prefill == Prefill.ranged else 1)
        self._cached: list[int] = []

    def answer(self, question: Question, listener: Listener) -> TaskAnswer:
        folder, tokens = self._folder, self.prompt_tokens(question)
        folder.notes[:] = self._notes_on_settings(question)
        pick = TokenPicker(folder.generation, len(tokens), question.temperature)
        stream = TextStream(folder.tokenizer, listener, after=tokens)
        ends = turn_ends(folder.generation, folder.tokenizer)
        while len(stream.tokens) != (question.max_new_tokens or folder.generation.max_new_tokens):
            if len(tokens) == folder.context:
                folder.notes.append(f"The text is cut short, since the context of {folder.context:,} tokens is full.")
                break
            if (token := pick(tokens, self._logits_after(tokens))) in ends:
                break
            tokens.append(token)
            stream.add(token)
        return folder.answer(**stream.finish())

    def _notes_on_settings(self, question: Question) -> list[str]:
        settings = self._folder.generation
        notes = unfollowed(settings)
        if settings.do_sample and question.temperature is None:
            own = settings.temperature or 1
            notes.append(f"The checkpoint sets do_sample, and this answer is greedy; --temperature {own:g} samples.")
        if 0 < (settings.max_length or 0) < self._folder.context and not question.max_new_tokens:
            notes.append(f"The checkpoint's max_length of {settings.max_length} is not followed; use --max-new-tokens.")
        return notes

    def prompt_tokens(self, question: Question) -> list[int]:
        tokenizer, context, messages = self._folder.tokenizer, self._folder.context, question.messages
        if messages is None and not question.prompt:
            raise EngineError("the prompt is empty")
        inputs.check_text(question.prompt or "", context)
        if messages is None and tokenizer.chat_template and not question.raw:
            messages = [{"role": "user", "content": question.prompt}]
        text = _in_template(tokenizer, messages) if messages else question.prompt or ""
        inputs.check_text(text, context)
        # A template has all the special tokens that the model expects.
        tokens = tokenizer(text, add_special_tokens=not messages)["input_ids"]
        if not tokens:
            raise EngineError("the prompt has no tokens")
        inputs.require_fit(len(tokens), context, reserved=1)
        if (known := self._folder.manifest.vocab_size) and max(tokens) >= known:
            raise EngineError(f"the model has no embedding for the prompt's token {tokenizer.decode(max(tokens))!r}")
        return tokens

    def _logits_after(self, tokens: list[int]) -> Tensor:
        most = min(len(self._cached), len(tokens) - 1)
        shared = next((n for n in range(most) if self._cached[n] != tokens[n]), most)
        if shared < len(self._cached) and self._folder.manifest.recurrent:
            shared = 0  # Such state cannot forget its latest tokens.
        self._cached = []
        for positions in torch.arange(shared, len(tokens)).split(self._chunk):
            logits = self._folder.call("forward", torch.tensor(tokens)[positions][None], positions.clone())
        self._cached = list(tokens)
        return logits


def require_template(tokenizer: Any) -> None:
    if not tokenizer.chat_template:
        raise EngineError("this model has no chat template, so it holds no conversation; give it --prompt alone")


def _in_template(tokenizer: Any, messages: Messages) -> str:
    require_template(tokenizer)
    goes_on = messages[-1]["role"] == "assistant"  # As transformers' pipeline takes it.
    try:
        return tokenizer.apply_chat_template(
            messages, add_generation_prompt=not goes_on, continue_final_message=goes_on, tokenize=False
        )
    except Exception as error:
        raise EngineError(f"the model's chat template refuses these messages: {first_line(error)}") from error
