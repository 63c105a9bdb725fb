"""What the export needs to know about a task."""

from __future__ import annotations

import abc
import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, ClassVar

import torch
from torch import Tensor

from engine.driver.export.checkpoint import Checkpoint
from engine.driver.export.manifest import Manifest, Prefill, TaskName
from engine.driver.pipeline.shapes import Shapes
from engine.errors import EngineError

# Calls a method by name, in torch or in the finished file, and returns its one result or a tuple of several.
Caller = Callable[..., Any]
# A method's name and its inputs.
MethodInputs = tuple[str, tuple[Any, ...]]
SMALLEST_CONTEXT, LARGEST_CONTEXT = 4, 131_072


@dataclass(frozen=True)
class Sizes:
    """The sizes that the user asked for."""

    context: int | None = None
    prefill: Prefill | None = None
    shapes: Shapes = field(default_factory=dict)
    chunk: int | None = None

    def __post_init__(self) -> None:
        context = self.context
        if context is not None and not (type(context) is int and SMALLEST_CONTEXT <= context <= LARGEST_CONTEXT):
            raise EngineError(f"--context is from {SMALLEST_CONTEXT} to {LARGEST_CONTEXT:,} tokens, not {context!r}")

    def context_within(self, default: int, *limits: int | None) -> int:
        limit = min((each for each in limits if each and each > 0), default=LARGEST_CONTEXT)
        if self.context and self.context > limit:
            raise EngineError(f"--context is {self.context:,}, and the model takes at most {limit:,} tokens")
        return self.context or min(default, limit)


@dataclass(frozen=True)
class Method:
    module: torch.nn.Module
    example: tuple[Tensor, ...]
    dynamic_shapes: Any = None


class Task(abc.ABC):
    """One checkpoint, loaded for one task. An example is an input of the published model, in the task's own form."""

    name: ClassVar[TaskName]
    # The fields of Sizes that apply.
    takes: ClassVar[tuple[str, ...]]
    model: Any
    methods: dict[str, Method]
    # The tokenizer and its like, which go into the folder.
    processors: list[Any]

    def __init__(self, checkpoint: Checkpoint) -> None:
        self.checkpoint = checkpoint
        self.manifest = Manifest(made_by="coreml-rules", task=self.name, source=checkpoint.name)
        # The methods without inputs that a runner reads its settings from.
        self.constants: dict[str, Any] = {}
        self.enumerated_shapes: Shapes = {}
        self.rule_files: list[Path] = []
        self.notes: list[str] = []

    @abc.abstractmethod
    def example(self, given: str | os.PathLike[str]) -> Any:
        """The example for one of the user's texts or files."""

    @abc.abstractmethod
    def own_examples(self) -> list[Any]:
        """The first is the default sample. The lowering never sees the others."""

    @abc.abstractmethod
    def result(self, call: Caller, example: Any) -> Tensor:
        """Calls the methods as an app would, and returns the results as rows."""

    @abc.abstractmethod
    def published_result(self, example: Any) -> Tensor:
        """The same rows from the published model, called in its usual way: with no padding and no cache."""

    @property
    def predicts_tokens(self) -> bool:
        """Whether each row has the logits of a token."""
        return self.name in (TaskName.text_generation, TaskName.text_to_text, TaskName.speech_to_text)

    def parts(self, rows: Tensor) -> list[Tensor]:
        """The columns that are judged apart, since they have scales of their own."""
        return [rows]

    def longest_example(self) -> Any:
        """An example that only torch runs, to show that the methods are right at the end of the context too."""
        return self.own_examples()[-1]

    def fitted(self, call: Any) -> list[Any]:
        """One of the user's calls, as calls that have the file's shapes."""
        return [call]

    def lowering_options(self, given: Mapping[str, Any]) -> dict[str, Any]:
        """The user's keywords for `configure_lowering`, with the task's own defaults."""
        return dict(given)

    def stretches(self, got: Tensor, want: Tensor) -> list[tuple[str, Tensor, Tensor]]:
        """The parts of the unseen examples' rows that must each be right, with the words that say where they are."""
        return [("", got, want)]

    def later_calls(self) -> list[MethodInputs]:
        """Calls that are verified after the samples, and that the lowering does not see."""
        return []

    def for_sums(self, examples: list[Any]) -> list[Any]:
        """The start of the unseen examples that is run again with the Neural Engine's sums."""
        return examples

    def in_torch(self, method: str, *inputs: Tensor) -> Any:
        return self.methods[method].module(*inputs)

    def calls_for(self, example: Any) -> list[MethodInputs]:
        calls: list[MethodInputs] = []

        def record(method: str, *inputs: Tensor) -> Any:
            calls.append((method, inputs))
            return self.in_torch(method, *inputs)

        self.result(record, example)
        return calls

    def save_settings(self, folder: Path) -> None:
        for each in (*self.processors, self.model.config):
            if backend := getattr(each, "backend_tokenizer", None):
                # transformers sets these for each call, and would save the last. An app would then cut texts silently.
                backend.no_truncation()
                backend.no_padding()
            each.save_pretrained(folder)
        if self.model.can_generate():
            # Not save_pretrained, which refuses settings that published checkpoints have.
            self.model.generation_config.to_json_file(folder / "generation_config.json")


def describe_labels(manifest: Manifest, config: Any) -> None:
    manifest.labels = [str(config.id2label.get(number, number)) for number in range(config.num_labels)]
    problem = getattr(config, "problem_type", None)
    if manifest.task == TaskName.token_classification:
        manifest.scores = "softmax"
    elif manifest.task != TaskName.object_detection and problem != "regression":
        manifest.scores = "sigmoid" if problem == "multi_label_classification" or config.num_labels == 1 else "softmax"


def require_text(given: Any) -> str:
    if not isinstance(given, str):
        raise EngineError(f"this model takes texts as samples, and {given} is a path")
    return given


def inputs_of(call: Any, names: tuple[str, ...] | list[str]) -> list[Tensor] | None:
    """The tensors of a user's call of `forward`, or None if it has another form, which the pipeline will report."""
    if isinstance(call, tuple | list) and len(call) == 2 and isinstance(call[0], str) and call[0] == "forward":
        call = call[1]
    if isinstance(call, Mapping):
        call = [call.get(name) for name in names]
    complete = isinstance(call, tuple | list) and len(call) == len(names) and all(map(torch.is_tensor, call))
    return list(call) if complete else None
