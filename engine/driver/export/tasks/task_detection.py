"""Finds a checkpoint's task in transformers' own tables of model classes."""

from __future__ import annotations

from typing import Any

import transformers
from transformers.models.auto import modeling_auto

from engine.driver.export.checkpoint import Checkpoint
from engine.driver.export.manifest import OTHER_TASKS, TASK_LIST, TaskName
from engine.driver.export.tasks.base import Sizes, Task
from engine.driver.export.tasks.ctc import FramewiseSpeech
from engine.driver.export.tasks.encoder_decoder import SpeechToText, TextToText
from engine.driver.export.tasks.encoders import (
    QuestionAnswering,
    SentenceEmbeddings,
    TextClassification,
    TokenClassification,
)
from engine.driver.export.tasks.pictures import ImageClassification, ImageEmbeddings, ObjectDetection
from engine.driver.export.tasks.text_generation import TextGeneration
from engine.errors import EngineError

# For each task: its auto class, and that class's model classes by model type. The first task that fits is taken.
_TASKS: dict[Any, tuple[str, Any]] = {
    SpeechToText: ("AutoModelForSpeechSeq2Seq", modeling_auto.MODEL_FOR_SPEECH_SEQ_2_SEQ_MAPPING_NAMES),
    FramewiseSpeech: ("AutoModelForCTC", modeling_auto.MODEL_FOR_CTC_MAPPING_NAMES),
    TextToText: ("AutoModelForSeq2SeqLM", modeling_auto.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING_NAMES),
    TextClassification: (
        "AutoModelForSequenceClassification",
        modeling_auto.MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING_NAMES,
    ),
    TokenClassification: (
        "AutoModelForTokenClassification",
        modeling_auto.MODEL_FOR_TOKEN_CLASSIFICATION_MAPPING_NAMES,
    ),
    QuestionAnswering: ("AutoModelForQuestionAnswering", modeling_auto.MODEL_FOR_QUESTION_ANSWERING_MAPPING_NAMES),
    ImageClassification: (
        "AutoModelForImageClassification",
        modeling_auto.MODEL_FOR_IMAGE_CLASSIFICATION_MAPPING_NAMES,
    ),
    ObjectDetection: ("AutoModelForObjectDetection", modeling_auto.MODEL_FOR_OBJECT_DETECTION_MAPPING_NAMES),
    TextGeneration: ("AutoModelForCausalLM", modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES),
    ImageEmbeddings: ("AutoModel", modeling_auto.MODEL_MAPPING_NAMES),
    SentenceEmbeddings: ("AutoModel", modeling_auto.MODEL_MAPPING_NAMES),
}
_WITHOUT_A_HEAD = (SentenceEmbeddings, ImageEmbeddings)


def load_task(checkpoint: Checkpoint, name: TaskName | None, sizes: Sizes) -> Task:
    loadable = [task for task in _TASKS if _classes(checkpoint, task)]
    possible = [task for task in loadable if _was_trained_for(checkpoint, task)]
    if name is None:
        task = _task_of(checkpoint, possible)
    elif not (task := next((each for each in possible if each.name == name), None)):
        if any(each.name == name for each in loadable):
            problem = f"is a {checkpoint.config.architectures[0]}, so it was not trained for {name}"
            raise EngineError(f"{checkpoint.name} {problem}, and the results would mean nothing; {_way_out(possible)}")
        raise EngineError(f"{checkpoint.name} has no model for {name}; {_way_out(possible)}")
    for option, value in vars(sizes).items():
        if value and option not in task.takes:
            what = "a CTC model, whose window --shapes sets" if task is FramewiseSpeech else task.name
            raise EngineError(f"--{option} does not apply to {what}; leave it out")
    return task(checkpoint, sizes)


def _was_trained_for(checkpoint: Checkpoint, task: Any) -> bool:
    """Another head's weights may have the same names and shapes, as a tagger's and a sentence classifier's do."""
    saved_as = set(checkpoint.config.architectures or [])
    if task in _WITHOUT_A_HEAD or saved_as & set(_classes(checkpoint, task)):
        return True
    if task is TextGeneration:  # It may be one part of the saved model, or take its head from the embeddings.
        others = [table for each, (_, table) in _TASKS.items() if each not in _WITHOUT_A_HEAD]
        others.append(modeling_auto.MODEL_FOR_MASKED_LM_MAPPING_NAMES)
        return not any(table.get(checkpoint.config.model_type) in saved_as for table in others)
    return not any(hasattr(transformers, name) for name in saved_as)


def _classes(checkpoint: Checkpoint, task: Any) -> list[str]:
    """The names of the classes that would load this checkpoint for the task."""
    config, (auto_class, by_type) = checkpoint.config, _TASKS[task]
    if task is ImageEmbeddings and not _embeds_pictures(config):
        return []
    if own := (getattr(config, "auto_map", None) or {}).get(auto_class):
        return [own.rpartition(".")[2]]
    if task is SentenceEmbeddings and (not hasattr(config, "vocab_size") or _takes_sound(config)):
        return []
    names = by_type.get(config.model_type, ())
    return [names] if isinstance(names, str) else list(names)


def _embeds_pictures(config: Any) -> bool:
    tables = (
        modeling_auto.MODEL_FOR_IMAGE_MAPPING_NAMES,
        modeling_auto.MODEL_FOR_ZERO_SHOT_IMAGE_CLASSIFICATION_MAPPING_NAMES,
    )
    return any(config.model_type in table for table in tables) or config.model_type.endswith("_vision_model")


def _takes_sound(config: Any) -> bool:
    tables = modeling_auto.MODEL_FOR_CTC_MAPPING_NAMES, modeling_auto.MODEL_FOR_SPEECH_SEQ_2_SEQ_MAPPING_NAMES
    return any(config.model_type in table for table in tables)


def _task_of(checkpoint: Checkpoint, possible: list[Any]) -> Any:
    saved_as = checkpoint.config.architectures or []
    named = [task for task in possible if set(saved_as) & set(_classes(checkpoint, task))]
    if SentenceEmbeddings in possible and TextClassification not in named and checkpoint.file("modules.json"):
        return SentenceEmbeddings
    if named:
        return named[0]
    if ImageEmbeddings in possible and any(name.endswith("WithProjection") for name in saved_as):
        return ImageEmbeddings
    # Qwen3.5 is published only with its picture encoder, and transformers loads the language model alone from that.
    with_pictures = modeling_auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES.get(checkpoint.config.model_type)
    if TextGeneration in possible and with_pictures in saved_as:
        return TextGeneration
    if len(possible) == 1 and not saved_as:
        return possible[0]
    # Older checkpoints name classes that transformers has since renamed.
    if TextToText in possible and not any(hasattr(transformers, n) for n in saved_as):
        return TextToText
    what = f"is a {saved_as[0]}, whose task is not supported" if saved_as else "does not name its task"
    raise EngineError(f"{checkpoint.name} {what}; {_way_out(possible)}")


def _way_out(possible: list[Any]) -> str:
    if not possible:
        return f"the supported tasks are {TASK_LIST}. {OTHER_TASKS}"
    names = " or ".join(task.name for task in possible)
    return f"--task may be {names}, if the checkpoint has the weights for it. {OTHER_TASKS}"
