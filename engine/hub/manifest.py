"""`export.json`, which says what an export folder holds. Every later release must load format 1. Imports no torch."""

from __future__ import annotations

import json
from enum import StrEnum
from pathlib import Path
from typing import Literal, Self

from pydantic import BaseModel, PositiveInt, ValidationError, model_validator

from engine.errors import EngineError, first_line, near_matches
from engine.files import read_bytes

FORMAT = 1
MANIFEST, MODEL, PREPROCESSOR = "export.json", "model.pte", "preprocessor.pte"
PLAN, REPORT, CHECKS, TOKENIZER = "plan.json", "report.html", "model.checks", "tokenizer.json"


class TaskName(StrEnum):
    text_generation = "text-generation"
    speech_to_text = "speech-to-text"
    text_to_text = "text-to-text"
    sentence_embeddings = "sentence-embeddings"
    text_classification = "text-classification"
    image_classification = "image-classification"


# What the hub calls the same tasks.
_HUB_NAMES = {
    "automatic-speech-recognition": TaskName.speech_to_text,
    "text2text-generation": TaskName.text_to_text,
    "translation": TaskName.text_to_text,
    "summarization": TaskName.text_to_text,
    "feature-extraction": TaskName.sentence_embeddings,
    "sentence-similarity": TaskName.sentence_embeddings,
}
TASK_LIST = ", ".join(TaskName)


def task_named(name: str) -> TaskName:
    known = {task.value: task for task in TaskName} | _HUB_NAMES
    if name not in known:
        raise EngineError(f"the task {name!r} is not supported{near_matches(name, known) or f'; use {TASK_LIST}'}")
    return known[name]


class Prefill(StrEnum):
    """How a language model takes its prompt."""

    token = "token"
    ranged = "ranged"


_NEEDED_KEYS = {
    TaskName.text_generation: ("context", "prefill"),
    TaskName.speech_to_text: ("context",),
    TaskName.text_to_text: ("context",),
    TaskName.sentence_embeddings: ("context", "inputs", "lengths"),
    TaskName.text_classification: ("context", "inputs", "lengths", "labels"),
    TaskName.image_classification: ("inputs", "labels"),
}


class Manifest(BaseModel):
    format: int = FORMAT
    # Tells our folders from others that have a file of this name.
    made_by: Literal["coreml-rules"]
    task: TaskName
    source: str
    # The files that the export wrote. A later export replaces only these.
    files: list[str] = []
    # The most tokens that the file takes. None for pictures.
    context: PositiveInt | None = None
    prefill: Prefill | None = None
    # For a model with one `forward`: its inputs in order, and the lengths that a text is padded to, and with what.
    inputs: list[str] = []
    lengths: list[PositiveInt] = []
    pad_id: int = 0
    # What the checkpoint puts before each text, and whether it lowers the text's case.
    prefix: str = ""
    lowercase: bool = False
    # For a classifier: the label of each logit, and the function that turns logits into scores.
    labels: list[str] = []
    scores: Literal["softmax", "sigmoid", "none"] = "none"

    @model_validator(mode="after")
    def _is_complete(self) -> Self:
        if self.files and (lacking := [name for name in _NEEDED_KEYS[self.task] if not getattr(self, name)]):
            raise ValueError(f"{self.task} needs `{lacking[0]}`")
        return self


def read_manifest(folder: Path) -> Manifest:
    path = folder / MANIFEST
    if not path.is_file():
        raise EngineError(f"{folder} is a folder that `engine export` did not write: it has no {MANIFEST}")
    content = read_bytes(path)
    try:
        data = json.loads(content)
        if isinstance(data, dict) and isinstance(written := data.get("format"), int) and written > FORMAT:
            raise EngineError(f"{path} has format {written}, and this release reads {FORMAT}; upgrade coreml-rules")
        return Manifest.model_validate(data)
    except EngineError:
        raise
    except ValidationError as error:
        problem = f"{'.'.join(map(str, error.errors()[0]['loc'])) or 'the file'}: {error.errors()[0]['msg']}"
    except (ValueError, RecursionError) as error:
        problem = first_line(error, 120)
    raise EngineError(f"{path} is damaged, or `engine export` did not write it ({problem})")
