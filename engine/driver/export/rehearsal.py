"""Runs the folder before it is lowered, from a text, a picture or a sound to the answer, against the publisher.

The methods run in torch, and all else is what `engine run` does with the saved files. Both sides are then float32, so
the answers must be the same: rounding can neither hide a fault nor flip a label.
"""

from __future__ import annotations

import contextlib
import functools
import math
import tempfile
import wave
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from engine.driver.export import inputs, publisher, samples
from engine.driver.export.agreement import SAME_IN_TORCH_DB, decibels
from engine.driver.export.dependencies import require_extra
from engine.driver.export.inference.answer import Question, TaskAnswer
from engine.driver.export.inference.conversation import Conversation
from engine.driver.export.inference.languages import TranslatorLanguages
from engine.driver.export.inference.run import answer_from
from engine.driver.export.inference.session import OpenedFolder
from engine.driver.export.manifest import TaskName
from engine.driver.export.token_sampler import NOT_FOLLOWED
from engine.errors import EngineError, LoweringError, first_line

_NEW_TOKENS = 8
_SCORE_TOLERANCE = 1e-3
# The pipeline rounds a box to whole pixels.
_PIXEL_TOLERANCE = 1.1
_PUBLISHERS: dict[TaskName, Callable[[str, dict[str, Any]], publisher.Publisher]] = {
    TaskName.speech_to_text: publisher.transcriber,
    TaskName.text_to_text: publisher.translator,
    TaskName.sentence_embeddings: publisher.sentence_embedder,
    TaskName.text_classification: publisher.text_classifier,
    TaskName.token_classification: publisher.tagger,
    TaskName.question_answering: publisher.question_answerer,
    TaskName.image_classification: publisher.image_classifier,
    TaskName.image_embeddings: publisher.image_embedder,
    TaskName.object_detection: publisher.detector,
}


class FolderInTorch(OpenedFolder):
    """A folder that has its settings, and no .pte yet."""

    # `generate` writes a text for any sound, and ours are no real speech.
    skips_silence = False

    def __init__(self, task: Any, path: Path) -> None:
        task.save_settings(path)
        super().__init__(path, task.manifest, task.checkpoint.loading["trust_remote_code"])
        self._task = task

    def call(self, method: str, *inputs: Tensor) -> Any:
        return self._task.in_torch(method, *inputs)

    def features(self, sound: Tensor) -> Tensor:
        return self._task.mel_step().module(sound)

    def picture_size(self) -> list[int]:
        return self._task.size

    def answer(self, coreml: Any = None, **content: Any) -> TaskAnswer:
        return super().answer("unused", **content)


def rehearse(task: Any) -> None:
    """Raises LoweringError if an answer is not the publisher's."""
    name, load = task.checkpoint.name, _publisher_for(task)
    if load is None:
        return
    with tempfile.TemporaryDirectory() as scratch, torch.no_grad():
        folder = FolderInTorch(task, Path(scratch))
        if not (questions := _questions(task, folder)):
            task.notes.append("warning: no text fits this model and context, so no whole answer was compared")
            return
        try:
            wanted = list(map(load(name, task.checkpoint.loading), questions))
        except Exception as error:
            raise EngineError(f"{name} fails when it is run as it was published: {first_line(error)}") from error
        for question, want in zip(questions, wanted, strict=True):
            got = answer_from(folder, question, lambda piece: None).to_dict()
            if problem := next(filter(None, (_difference(key, got[key], want[key]) for key in want)), None):
                given = repr(question.prompt) if question.prompt else f"the test's {question.input.stem}"  # type: ignore[union-attr]
                raise LoweringError(
                    f"the folder would not answer as {name} does when it is run as it was published, even in float32. "
                    f"For {given}, {problem}. The checkpoint has a setting or a layer that the export does not "
                    "implement; write its methods by hand, and use `engine lower`"
                )


def _publisher_for(task: Any) -> Any:
    if task.manifest.is_ctc:
        return publisher.ctc_transcriber
    if task.name == TaskName.text_generation:
        return functools.partial(publisher.text_generator, overridden=NOT_FOLLOWED)
    is_cross_encoder = task.name == TaskName.text_classification and task.reads_pairs
    if is_cross_encoder or task.name == TaskName.sentence_embeddings:
        require_extra("sentence_transformers")
    return publisher.cross_encoder if is_cross_encoder else _PUBLISHERS.get(task.name)


def _questions(task: Any, folder: FolderInTorch) -> list[Question]:
    scratch = folder.path
    if task.name == TaskName.text_generation:
        return _prompts(task, Conversation(folder))
    if "pixel_values" in task.manifest.inputs:
        paths = [scratch / f"{shape} picture.png" for shape in ("wide", "tall")]
        for picture, path in zip(task.own_examples()[1:], paths, strict=True):
            picture.save(path)
        return [Question(input=path, threshold=0) for path in paths]
    if task.name == TaskName.speech_to_text:
        with wave.open(str(path := scratch / "sound.wav"), "wb") as file:
            file.setparams((1, 2, task.extractor.sampling_rate, 0, "NONE", ""))
            file.writeframes((task.sounds[-1].clamp(-1, 1) * 32767).numpy().astype("<i2").tobytes())
        # Whisper's first four tokens say what to do.
        return [Question(input=path, max_new_tokens=None if task.manifest.is_ctc else _new_tokens(task, 4))]
    if task.name == TaskName.text_to_text:
        languages, settings = TranslatorLanguages(task.tokenizer), task.model.generation_config
        language = max(languages.tokens.values()) if languages.tokens and not languages.is_saved_in(settings) else None
        question = _shortened(task, samples.TEXTS[0], None, reserved=2 * bool(language))
        return [replace(question, language=language, max_new_tokens=_new_tokens(task, 1))] if question else []
    singles = [(text, None) for text in (samples.TEXTS[0], samples.TEXTS[-1])]
    pairs = [(samples.QUESTION, samples.TEXTS[0]), ("Where does the train go?", samples.TEXTS[-1])]
    if task.reads_pairs:
        singles = []
    elif task.name != TaskName.text_classification:
        pairs = []
    return [question for texts in (*singles, *pairs) if (question := _shortened(task, *texts))]


def _prompts(task: Any, conversation: Conversation) -> list[Question]:
    """One prompt: in the chat template if that leaves room for an answer, and otherwise plain."""
    if plain := _shortened(task, samples.QUESTION, None, reserved=_new_tokens(task, task.context // 2)):
        for question in (plain, replace(plain, raw=True)):
            with contextlib.suppress(EngineError):
                return [replace(question, max_new_tokens=_new_tokens(task, len(conversation.prompt_tokens(question))))]
    return []


def _new_tokens(task: Any, before: int) -> int:
    return max(min(_NEW_TOKENS, task.context - before), 1)


def _shortened(task: Any, prompt: str, pair: str | None, reserved: int = 0) -> Question | None:
    """The longest start of the texts that fits the context, and that has only tokens with an embedding."""
    known = task.model.get_input_embeddings().weight.shape[0]
    for length in range(max(len(prompt), len(pair or "")), 0, -1):
        question = Question(prompt[:length].strip(), pair=pair and pair[:length].strip())
        ids = inputs.encoded(task.tokenizer, task.manifest, question.prompt or "", question.pair)["input_ids"][0]
        if len(ids) + reserved <= task.context and ids.max() < known:
            return question
    return None


def _difference(key: str, got: Any, want: Any) -> str | None:
    if key == "embedding":
        if len(got) != len(want):
            return f"the vector has {len(got)} values, and not {len(want)}"
        found = decibels(torch.tensor(got), torch.tensor(want))
        return f"the vector has a signal to noise of {found:.1f} dB" if found < SAME_IN_TORCH_DB else None
    if key in ("text", "tokens"):
        same = got.split() == want.split() if key == "text" else got == want
        return None if same else f"it gives {got!r}, and not {want!r}"
    # Equal scores may come in any order.
    unmatched = list(got)
    for item in want:
        if (match := next((each for each in unmatched if _is_same(each, item)), None)) is None:
            return f"its {key} lack {item}"
        unmatched.remove(match)
    return f"its {key} also have {unmatched[0]}" if unmatched else None


def _is_same(got: dict[str, Any], want: dict[str, Any]) -> bool:
    return (
        got["label"] == str(want["label"])
        and all(got[key] == want[key] for key in ("start", "end") if key in want)
        and math.isclose(got["score"], want["score"], rel_tol=_SCORE_TOLERANCE, abs_tol=_SCORE_TOLERANCE)
        and all(abs(a - b) <= _PIXEL_TOLERANCE for a, b in zip(got.get("box", ()), want.get("box", ()), strict=True))
    )
