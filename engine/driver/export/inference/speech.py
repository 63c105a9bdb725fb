"""Transcribes a sound file, one window at a time."""

from __future__ import annotations

from collections.abc import Iterator

import transformers
from torch import Tensor

from engine.driver.export import inputs
from engine.driver.export.inference.answer import Question, TaskAnswer
from engine.driver.export.inference.greedy_decoder import DecoderRun
from engine.driver.export.inference.languages import no_speech_token, speech_task, spoken_languages
from engine.driver.export.inference.session import OpenedFolder
from engine.driver.export.inference.text_stream import Listener, TextStream

# A long sound is cut at the quietest of this many moments in the last quarter of a window.
_MOMENTS = 40
_NO_SPEECH_THRESHOLD = 0.6


def transcribe(folder: OpenedFolder, question: Question, listener: Listener) -> TaskAnswer:
    assert question.input is not None
    extractor, settings = folder.load(transformers.AutoFeatureExtractor, "feature extractor"), folder.generation
    languages, task = spoken_languages(settings, question.language), speech_task(settings, question.language)
    sound = inputs.read_sound(question.input, extractor.sampling_rate)
    stream, heard = TextStream(folder.tokenizer, listener, strip=True), 0
    for window in windows(sound, extractor.n_samples):
        run, heard = DecoderRun(folder, folder.features(window)), heard + len(window)
        if folder.skips_silence and _is_silence(folder, run.logits):
            start, end = (each / extractor.sampling_rate for each in (heard - len(window), heard))
            folder.notes.append(f"The model hears no speech from {start:.1f} to {end:.1f} s.")
            continue
        if languages:  # The likeliest language of the first speech holds for all.
            languages = [languages[int(run.logits[0, languages].argmax())]]
        for token in (*languages, *task, getattr(settings, "no_timestamps_token_id", None)):
            if token is not None:
                run.feed(token)
        run.write(stream, question.max_new_tokens)
        if len(stream.tokens) == question.max_new_tokens:
            break
    return folder.answer(**stream.finish())


def _is_silence(folder: OpenedFolder, first_logits: Tensor) -> bool:
    """The model's confidence in its text is no help: Whisper writes "you" for silence as surely as it writes speech."""
    threshold, token = getattr(folder.generation, "no_speech_threshold", None), no_speech_token(folder.tokenizer)
    threshold = _NO_SPEECH_THRESHOLD if threshold is None else threshold
    return token is not None and float(first_logits[0].softmax(-1)[token]) > threshold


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
