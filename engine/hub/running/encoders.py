"""Embeds or classifies with one call of `forward`."""

from __future__ import annotations

import transformers
from torch import Tensor

from engine.hub import inputs
from engine.hub.running.answer import LabelScore, Question, TaskAnswer
from engine.hub.running.opened import OpenedFolder
from engine.runtime.inputs import declared_inputs


def embed_text(folder: OpenedFolder, question: Question) -> TaskAnswer:
    return folder.answer(embedding=_on_text(folder, question).tolist())


def classify_text(folder: OpenedFolder, question: Question) -> TaskAnswer:
    return _labelled(folder, _on_text(folder, question))


def classify_picture(folder: OpenedFolder, question: Question) -> TaskAnswer:
    assert question.input is not None
    picture, processor = inputs.read_picture(question.input), folder.load(transformers.AutoImageProcessor, "processor")
    size = list(declared_inputs(folder.program.file, "forward")[0].sizes[-2:])
    return _labelled(folder, folder.call("forward", inputs.pixels(processor, picture, size))[0])


def _on_text(folder: OpenedFolder, question: Question) -> Tensor:
    text = question.prompt or ""
    inputs.check_text(text + (question.pair or ""), folder.context)
    tokens = inputs.encoded(folder.tokenizer, folder.manifest, text, question.pair)
    return folder.call("forward", *inputs.padded(tokens, folder.manifest))[0]


def _labelled(folder: OpenedFolder, logits: Tensor) -> TaskAnswer:
    scores = {"softmax": logits.softmax(-1), "sigmoid": logits.sigmoid(), "none": logits}[folder.manifest.scores]
    labels = map(LabelScore, folder.manifest.labels, scores.tolist())
    return folder.answer(labels=sorted(labels, key=lambda each: -each.score))
