"""`export.json`, which says what an export folder holds. Every later release must load format 1. Imports no torch."""

from __future__ import annotations

import hashlib
import json
from enum import StrEnum
from pathlib import Path
from typing import Any, Literal, Self

from pydantic import BaseModel, PositiveInt, ValidationError, model_validator

from engine.errors import EngineError, first_line, near_matches
from engine.output_files import read_bytes

FORMAT = 1
MANIFEST, MODEL, PREPROCESSOR = "export.json", "model.pte", "preprocessor.pte"
PLAN, REPORT, CHECKS, TOKENIZER = "plan.json", "report.html", "model.checks", "tokenizer.json"


class TaskName(StrEnum):
    text_generation = "text-generation"
    speech_to_text = "speech-to-text"
    text_to_text = "text-to-text"
    sentence_embeddings = "sentence-embeddings"
    text_classification = "text-classification"
    token_classification = "token-classification"
    question_answering = "question-answering"
    image_classification = "image-classification"
    image_embeddings = "image-embeddings"
    object_detection = "object-detection"


# What the hub calls the same tasks.
_HUB_NAMES = {
    "automatic-speech-recognition": TaskName.speech_to_text,
    "text2text-generation": TaskName.text_to_text,
    "translation": TaskName.text_to_text,
    "summarization": TaskName.text_to_text,
    "feature-extraction": TaskName.sentence_embeddings,
    "sentence-similarity": TaskName.sentence_embeddings,
    "text-ranking": TaskName.text_classification,
    "sentiment-analysis": TaskName.text_classification,
    "ner": TaskName.token_classification,
    "image-feature-extraction": TaskName.image_embeddings,
}
TASK_LIST = ", ".join(TaskName)
OTHER_TASKS = "For another task, write its methods by hand and use `engine lower`"


def task_named(name: str) -> TaskName:
    known = {task.value: task for task in TaskName} | _HUB_NAMES
    if name not in known:
        hint = near_matches(name, known) or f"; use {TASK_LIST}."
        raise EngineError(f"the task {name!r} is not supported{hint} {OTHER_TASKS}")
    return known[name]


class Prefill(StrEnum):
    """How a language model takes its prompt."""

    chunked = "chunked"
    token = "token"
    ranged = "ranged"


_NEEDED_KEYS = {
    TaskName.text_generation: ("context", "prefill"),
    TaskName.speech_to_text: ("context",),
    TaskName.text_to_text: ("context",),
    TaskName.sentence_embeddings: ("context", "inputs", "lengths"),
    TaskName.text_classification: ("context", "inputs", "lengths", "labels"),
    TaskName.token_classification: ("context", "inputs", "lengths", "labels"),
    TaskName.question_answering: ("context", "inputs", "lengths"),
    TaskName.image_classification: ("inputs", "labels"),
    TaskName.image_embeddings: ("inputs",),
    TaskName.object_detection: ("inputs", "labels"),
}
_INPUT_NAMES = {"input_ids", "attention_mask", "token_type_ids", "pixel_values", "pixel_mask", "input_values"}
# The key of the digest of all other keys. The first release wrote none.
_DIGEST = "sha256"


class Manifest(BaseModel):
    format: int = FORMAT
    # Tells our folders from others that have a file of this name.
    made_by: Literal["coreml-rules"]
    task: TaskName
    source: str
    # The files that the export wrote. A later export replaces only these.
    files: list[str] = []
    # True while an export moves its files into the folder.
    unfinished: bool = False
    # The most tokens that the file takes. None for pictures, and for a CTC model.
    context: PositiveInt | None = None
    prefill: Prefill | None = None
    # For a language model: the most tokens in one call, and whether it has state that only position 0 can take back.
    chunk: PositiveInt | None = None
    recurrent: bool = False
    # The number of tokens that it has an embedding for, and those that end its answer.
    vocab_size: PositiveInt | None = None
    eos_ids: list[int] = []
    # The `num_bos` that the LLM runner needs for a plain prompt, and why it cannot use the tokenizer, if it cannot.
    bos_count: int = 0
    tokenizer_problem: str | None = None
    # For a model with one `forward`: its inputs in order, and the lengths that it pads them to, and with what.
    inputs: list[str] = []
    lengths: list[PositiveInt] = []
    pad_id: int = 0
    # What the checkpoint puts before each text, and whether it lowers the text's case.
    prefix: str = ""
    lowercase: bool = False
    # For a classifier: the label of each logit, and the function that turns logits into scores.
    labels: list[str] = []
    scores: Literal["softmax", "sigmoid", "none"] = "none"

    @property
    def is_ctc(self) -> bool:
        """Whether it is a speech model that has no decoder, and gives a token for each frame."""
        return self.task == TaskName.speech_to_text and bool(self.inputs)

    @model_validator(mode="after")
    def _is_complete(self) -> Self:
        needed = ("lengths",) if self.is_ctc else _NEEDED_KEYS[self.task]
        if self.files and (lacking := [name for name in needed if not getattr(self, name)]):
            raise ValueError(f"{self.task} needs `{lacking[0]}`")
        if unknown := set(self.inputs) - _INPUT_NAMES:
            raise ValueError(f"`inputs` has {min(unknown)!r}, which no task takes")
        return self

    def to_bytes(self) -> bytes:
        data = self.model_dump(mode="json")
        return json.dumps(data | {_DIGEST: _digest(data)}, indent=1).encode()


def _digest(data: dict[str, Any]) -> str:
    """Of the values alone, so that an editor or git may change the layout and the line ends."""
    values = {key: value for key, value in data.items() if key != _DIGEST}
    return hashlib.sha256(json.dumps(values, sort_keys=True).encode()).hexdigest()


def read_manifest(folder: Path) -> Manifest:
    path = folder / MANIFEST
    if not path.is_file():
        raise EngineError(f"{folder} is a folder that `engine export` did not write: it has no {MANIFEST}")
    content = read_bytes(path)
    try:
        data = json.loads(content)
        if isinstance(data, dict) and isinstance(written := data.get("format"), int) and written > FORMAT:
            raise EngineError(f"{path} has format {written}, and this release reads {FORMAT}; upgrade coreml-rules")
        manifest = Manifest.model_validate(data)
        if _DIGEST in data and data[_DIGEST] != _digest(data):
            raise EngineError(f"{path} was edited, so it may no longer describe the verified {MODEL}; undo the edit")
        if MANIFEST in manifest.files:
            return manifest
        problem = f"`files` does not list {MANIFEST}"
    except EngineError:
        raise
    except ValidationError as error:
        problem = f"{'.'.join(map(str, error.errors()[0]['loc'])) or 'the file'}: {error.errors()[0]['msg']}"
    except (ValueError, RecursionError) as error:
        problem = first_line(error, 120)
    raise EngineError(f"{path} is damaged or edited, or `engine export` did not write it ({problem})")
