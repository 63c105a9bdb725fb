"""The tasks that take one call of `forward`, from a text or a picture to the answer."""

from __future__ import annotations

import statistics
from types import SimpleNamespace
from typing import Any

import torch
import transformers
from torch import Tensor

from engine.driver.export import inputs
from engine.driver.export.inference.answer import DetectedObject, Entity, LabelScore, Question, TaskAnswer
from engine.driver.export.inference.session import OpenedFolder
from engine.driver.export.manifest import MANIFEST, MODEL
from engine.errors import EngineError

_DEFAULT_THRESHOLD = 0.5


def embed_text(folder: OpenedFolder, question: Question) -> TaskAnswer:
    return folder.answer(embedding=_on_text(folder, question)[1].tolist())


def classify_text(folder: OpenedFolder, question: Question) -> TaskAnswer:
    return _labelled(folder, _on_text(folder, question)[1])


def tag_text(folder: OpenedFolder, question: Question) -> TaskAnswer:
    """Neighbouring tokens with one tag are one entity, unless a label with "B-" begins another."""
    tokens, logits = _on_text(folder, question, return_offsets_mapping=True, return_special_tokens_mask=True)
    labels, ordinary = _labels_for(folder, logits), tokens["special_tokens_mask"][0] == 0
    scores, best = logits[: len(ordinary)][ordinary].softmax(-1).max(-1)
    spans = tokens["offset_mapping"][0, ordinary].tolist()
    groups: list[list[int]] = []
    previous = None
    for position, label in enumerate(labels[number] for number in best):
        tag = label[2:] if label.startswith(("B-", "I-")) else label
        groups += [[]] if tag != previous or label.startswith("B-") else []
        groups[-1].append(position)
        previous = tag
    entities = []
    for group in groups:
        label, start, end = labels[best[group[0]]].split("-", 1)[-1], spans[group[0]][0], spans[group[-1]][1]
        if label != "O":
            score = statistics.fmean(scores[group].tolist())
            entities.append(Entity(label, (question.prompt or "")[start:end], start, end, score))
    return folder.answer(entities=entities)


def find_answer(folder: OpenedFolder, question: Question) -> TaskAnswer:
    """The likeliest span of the passage. A model that finds no answer there points at its classification token."""
    tokens, logits = _on_text(folder, question, return_offsets_mapping=True)
    ids, spans, passage = tokens["input_ids"][0].tolist(), tokens["offset_mapping"][0].tolist(), question.pair or ""
    places = [n for n, part in enumerate(tokens.sequence_ids()) if part == 1]
    if not places:
        raise EngineError("the passage is empty")
    nowhere = [n for n, token in enumerate(ids) if token == folder.tokenizer.cls_token_id and n not in places][:1]
    starts, ends = logits[places + nowhere].softmax(0).T
    scores = torch.outer(starts[: len(places)], ends[: len(places)]).triu()
    if nowhere and starts[-1] * ends[-1] > scores.max():
        folder.notes.append("The model finds no answer in the passage.")
        return folder.answer(text="", start=0, end=0, score=float(starts[-1] * ends[-1]))
    first, last = divmod(int(scores.argmax()), len(places))
    end = spans[places[last]][1]
    text = passage[spans[places[first]][0] : end].lstrip()  # Some tokens include the space before them.
    return folder.answer(text=text, start=end - len(text), end=end, score=float(scores.max()))


def classify_picture(folder: OpenedFolder, question: Question) -> TaskAnswer:
    return _labelled(folder, _on_picture(folder, question)[-1][0])


def embed_picture(folder: OpenedFolder, question: Question) -> TaskAnswer:
    return folder.answer(embedding=_on_picture(folder, question)[-1][0].tolist())


def detect_objects(folder: OpenedFolder, question: Question) -> TaskAnswer:
    picture, processor, (logits, boxes) = _on_picture(folder, question)
    threshold = _DEFAULT_THRESHOLD if question.threshold is None else question.threshold
    (found,) = processor.post_process_object_detection(
        SimpleNamespace(logits=logits, pred_boxes=boxes), threshold, torch.tensor([[picture.height, picture.width]])
    )
    labels = [folder.manifest.labels[number] for number in found["labels"]]
    objects = map(DetectedObject, labels, found["scores"].tolist(), found["boxes"].tolist())
    return folder.answer(objects=sorted(objects, key=lambda each: -each.score))


def _on_text(folder: OpenedFolder, question: Question, **options: Any) -> tuple[Any, Tensor]:
    """The tokenizer's result, and the model's."""
    text = question.prompt or ""
    inputs.check_text(text + (question.pair or ""), folder.context)
    tokens = inputs.encoded(folder.tokenizer, folder.manifest, text, question.pair, **options)
    return tokens, folder.call("forward", *inputs.padded(tokens, folder.manifest))[0]


def _on_picture(folder: OpenedFolder, question: Question) -> tuple[Any, Any, Any]:
    """The picture, the processor, and the model's result."""
    assert question.input is not None
    picture, processor = inputs.read_picture(question.input), folder.load(transformers.AutoImageProcessor, "processor")
    given = inputs.pixels(processor, picture, folder.manifest.inputs, folder.picture_size())
    return picture, processor, folder.call("forward", *given)


def _labels_for(folder: OpenedFolder, logits: Tensor) -> list[str]:
    if (count := len(folder.manifest.labels)) != logits.shape[-1]:
        raise EngineError(
            f"{folder.path / MANIFEST} has {count:,} labels, and {MODEL} has {logits.shape[-1]:,}; export it again"
        )
    return folder.manifest.labels


def _labelled(folder: OpenedFolder, logits: Tensor) -> TaskAnswer:
    scores = {"softmax": logits.softmax(-1), "sigmoid": logits.sigmoid(), "none": logits}[folder.manifest.scores]
    labels = map(LabelScore, _labels_for(folder, logits), scores.tolist())
    return folder.answer(labels=sorted(labels, key=lambda each: -each.score))
