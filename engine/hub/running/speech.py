"""Transcribes a sound file, one window at a time."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import transformers
from torch import Tensor

from engine.errors import EngineError
from engine.hub import inputs
from engine.hub.running.answer import Question, TaskAnswer
from engine.hub.running.decoding import DecoderRun
from engine.hub.running.opened import OpenedFolder
from engine.hub.running.streaming import Listener, TextStream

# A long sound is cut at the quietest of this many moments in the last quarter of a window.
_MOMENTS = 40


def transcribe(folder: OpenedFolder, question: Question, listener: Listener) -> TaskAnswer:
    assert question.input is not None
    extractor, settings = folder.load(transformers.AutoFeatureExtractor, "feature extractor"), folder.generation
    languages = _languages(settings, question.language)
    sound = inputs.read_sound(question.input, extractor.sampling_rate)
    stream = TextStream(folder.tokenizer, listener, strip=True)
    for window in windows(sound, extractor.n_samples):
        run = DecoderRun(folder, folder.features(window))
        if languages:  # The likeliest language of the first window holds for all.
            languages = [languages[int(run.logits[0, languages].argmax())]]
        task = (getattr(settings, "task_to_id", None) or {}).get("transcribe") if languages else None
        start = [*languages, task, getattr(settings, "no_timestamps_token_id", None)]
        for token in start:
            if token is not None:
                run.feed(token)
        run.write(stream, question.max_new_tokens)
        if len(stream.tokens) == question.max_new_tokens:
            break
    return folder.answer(**stream.finish())


def transcribe_frames(folder: OpenedFolder, question: Question, listener: Listener) -> TaskAnswer:
    """A CTC model gives a token for each frame. Its tokenizer joins the repeats and drops the blanks."""
    assert question.input is not None
    extractor, (length, *_) = (
        folder.load(transformers.AutoFeatureExtractor, "feature extractor"),
        folder.manifest.lengths,
    )
    text = ""
    for window in windows(inputs.read_sound(question.input, extractor.sampling_rate), length):
        logits = folder.call("forward", *inputs.padded_sound(extractor, window, length))
        if words := folder.tokenizer.decode(logits[0].argmax(-1)):
            listener(piece := " " * bool(text) + words)
            text += piece
    return folder.answer(text=text)


def _languages(settings: Any, asked: str | None) -> list[int]:
    """The tokens of the languages that the sound may be in. A model for one language has none."""
    tokens = (getattr(settings, "lang_to_id", None) or {}) if getattr(settings, "is_multilingual", True) else {}
    known = {name.strip("<|>"): token for name, token in tokens.items()}
    if asked is None:
        return list(known.values())
    if asked.lower() not in known:
        choices = f"its codes are {', '.join(sorted(known))}" if known else "it has only one, so leave out --language"
        raise EngineError(f"the model has no language {asked!r}; {choices}")
    return [known[asked.lower()]]


def windows(sound: Tensor, longest: int) -> Iterator[Tensor]:
    """Cuts in pauses, since a word that is cut in two would be lost."""
    moment = longest // (4 * _MOMENTS)
    while len(sound) > longest:
        start = longest - moment * _MOMENTS
        quietest = int(sound[start:longest].view(_MOMENTS, moment).square().sum(1).argmin())
        end = start + quietest * moment + moment // 2
        yield sound[:end]
        sound = sound[end:]
    yield sound
