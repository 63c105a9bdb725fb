"""What `engine run FOLDER` is asked, and what it answers. Imports no torch."""

from __future__ import annotations

import dataclasses
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from engine.driver.export.inference.messages import Messages, checked_messages
from engine.driver.export.manifest import Manifest, TaskName
from engine.errors import EngineError
from engine.output_files import require_file
from engine.terminal import plain, table

_LISTED_LABELS = 5
# For each task: the option that it needs, and the others that apply.
_OPTIONS = {
    TaskName.text_generation: ("prompt", "messages", "max_new_tokens", "temperature", "raw"),
    TaskName.speech_to_text: ("input", "max_new_tokens", "language"),
    TaskName.text_to_text: ("prompt", "max_new_tokens", "language", "source_language"),
    TaskName.sentence_embeddings: ("prompt",),
    TaskName.text_classification: ("prompt", "pair"),
    TaskName.token_classification: ("prompt",),
    TaskName.question_answering: ("prompt", "pair"),
    TaskName.image_classification: ("input",),
    TaskName.image_embeddings: ("input",),
    TaskName.object_detection: ("input", "threshold"),
}


@dataclass(frozen=True)
class Question:
    prompt: str | None = None
    input: Path | None = None
    pair: str | None = None
    max_new_tokens: int | None = None
    temperature: float | None = None
    # True leaves out the chat template.
    raw: bool | None = None
    language: str | None = None
    source_language: str | None = None
    threshold: float | None = None
    messages: Messages | None = None

    def given(self) -> list[str]:
        return [name for name, value in vars(self).items() if value is not None]

    def check(self, folder: Path, manifest: Manifest) -> None:
        needed, *others = ("input",) if manifest.is_ctc else _OPTIONS[manifest.task]
        if needed not in self.given() and self.messages is None:
            wanted = "--prompt TEXT" if needed == "prompt" else "--input FILE"
            raise EngineError(f"{folder} is for {manifest.task}, so give it {wanted}")
        if unused := [name for name in self.given() if name not in (needed, *others)]:
            what = "a CTC model" if manifest.is_ctc else manifest.task
            raise EngineError(f"--{unused[0].replace('_', '-')} does not apply to {what}; leave it out")
        if self.messages is not None:
            checked_messages(self.messages)
            if self.prompt is not None or self.raw:
                raise EngineError("--messages is the whole conversation, so leave out --prompt and --raw")
        if manifest.task == TaskName.question_answering and not self.pair:
            raise EngineError(f"{folder} is for {manifest.task}, so give it the passage as --pair TEXT")
        if self.threshold is not None and not (isinstance(self.threshold, int | float) and 0 <= self.threshold <= 1):
            raise EngineError(f"--threshold is a score from 0 to 1, not {self.threshold!r}")
        if not all(
            isinstance(text, str | None) for text in (self.prompt, self.pair, self.language, self.source_language)
        ):
            raise EngineError("prompt, pair and the languages are each one string")
        if self.max_new_tokens is not None and not (type(self.max_new_tokens) is int and self.max_new_tokens > 0):
            raise EngineError(f"--max-new-tokens is a whole number of at least 1, not {self.max_new_tokens!r}")
        if self.temperature is not None and not (
            isinstance(self.temperature, int | float) and 0 <= self.temperature < float("inf")
        ):
            raise EngineError(f"--temperature is a number of at least 0, not {self.temperature!r}")
        if self.input:
            require_file(self.input)


@dataclass(frozen=True)
class LabelScore:
    label: str
    score: float


@dataclass(frozen=True)
class Entity:
    label: str
    text: str
    # Its place in the prompt, in code points.
    start: int
    end: int
    score: float


@dataclass(frozen=True)
class DetectedObject:
    label: str
    score: float
    # Left, top, right and bottom, in the pixels of the upright picture.
    box: list[float]


@dataclass(frozen=True)
class TaskAnswer:
    """It has one of `text`, `embedding`, `labels`, `entities` and `objects`."""

    # "real", "simulated" or "unused", and the same as a sentence.
    coreml: str
    meaning: str
    # The new text alone, and its tokens without the one that ended it.
    text: str | None = None
    tokens: list[int] | None = None
    embedding: list[float] | None = None
    # The best first.
    labels: list[LabelScore] | None = None
    objects: list[DetectedObject] | None = None
    entities: list[Entity] | None = None
    # For the answer to a question: its place in the passage, in code points, and its probability.
    start: int | None = None
    end: int | None = None
    score: float | None = None
    notes: list[str] = field(default_factory=list)

    def to_dict(self) -> dict[str, Any]:
        return {key: value for key, value in dataclasses.asdict(self).items() if value is not None}

    def __str__(self) -> str:
        if self.labels is not None:
            return plain(table([[f"{each.score:.4f}", each.label] for each in self.labels[:_LISTED_LABELS]]))
        if self.entities is not None:
            return plain(table([[f"{e.score:.4f}", e.label, f"{e.start}:{e.end}", e.text] for e in self.entities]))
        if self.objects is not None:
            rows = [[f"{each.score:.4f}", each.label, *(f"{n:.0f}" for n in each.box)] for each in self.objects]
            return plain(table(rows))
        if self.embedding is not None:
            return " ".join(f"{value:.6g}" for value in self.embedding)
        return printable(self.text or "")


def printable(text: str) -> str:
    """A model's text must not drive the terminal either. Tabs are kept, since code is indented with them."""
    return "\t".join(map(plain, text.split("\t")))
