"""Greedy decoding with `encoder` and `text_decoder`. The speech runner does the same in C++, and is in no wheel."""

from __future__ import annotations

import torch
from torch import Tensor

from engine.driver.export import inputs
from engine.driver.export.inference.answer import Question, TaskAnswer
from engine.driver.export.inference.languages import TranslatorLanguages
from engine.driver.export.inference.session import OpenedFolder
from engine.driver.export.inference.text_stream import Listener, TextStream
from engine.driver.export.tasks.decoders import end_tokens
from engine.driver.export.token_sampler import TokenPicker, unfollowed


class DecoderRun:
    """The decoding of one source."""

    def __init__(self, folder: OpenedFolder, source: Tensor) -> None:
        self._folder, self._encoded = folder, folder.call("encoder", source)
        self._tokens: list[int] = []
        self.feed(folder.generation.decoder_start_token_id)

    def feed(self, token: int) -> None:
        position = torch.tensor([len(self._tokens)])
        self.logits = self._folder.call("text_decoder", torch.tensor([[token]]), self._encoded, position)[0]
        self._tokens.append(token)

    def write(self, stream: TextStream, most: int | None) -> None:
        """Adds tokens to the stream until the model ends the text, or the stream has `most`."""
        folder = self._folder
        ends, pick = end_tokens(folder.generation, folder.tokenizer), TokenPicker(folder.generation, len(self._tokens))
        folder.notes += unfollowed(folder.generation, can_sample=False)
        while (token := pick(self._tokens, self.logits)) not in ends:
            stream.add(token)
            if len(stream.tokens) == most:
                return
            if len(self._tokens) >= folder.context:
                folder.notes.append(f"The text is cut short, since the context of {folder.context:,} tokens is full.")
                return
            self.feed(token)


def _with_languages(folder: OpenedFolder, question: Question) -> str:
    """Returns the source's text, and puts the languages into the folder's loaded tokenizer and settings."""
    languages, settings, text = TranslatorLanguages(folder.tokenizer), folder.generation, question.prompt or ""
    if question.source_language is not None:
        languages.set_source(question.source_language)
    if question.language is None:
        if not (languages.is_saved_in(settings) or text.startswith(tuple(languages.tokens.values()))):
            folder.notes += languages.without_a_target()
        return text
    token = languages.token(question.language)
    if not languages.in_the_answer:
        return f"{token} {text}"
    # The first mBART has no other start token than the language's.
    starts_with_it = settings.decoder_start_token_id in languages.ids
    name = "decoder_start_token_id" if starts_with_it else "forced_bos_token_id"
    setattr(settings, name, folder.tokenizer.convert_tokens_to_ids(token))
    return text


def transform_text(folder: OpenedFolder, question: Question, listener: Listener) -> TaskAnswer:
    inputs.check_text(question.prompt or "", folder.context)
    text = _with_languages(folder, question)
    source = folder.tokenizer(text, return_tensors="pt")["input_ids"]
    inputs.require_fit(source.shape[1], folder.context)
    stream = TextStream(folder.tokenizer, listener, strip=True)
    DecoderRun(folder, source).write(stream, question.max_new_tokens)
    return folder.answer(**stream.finish())
