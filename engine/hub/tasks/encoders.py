"""Sentence embeddings and classification: one `forward`, with fixed shapes."""

from __future__ import annotations

import abc
import os
from typing import Any, Literal

import torch
import transformers
from torch import Tensor

from engine.errors import EngineError
from engine.hub import inputs, samples
from engine.hub.checkpoint import Checkpoint
from engine.hub.extra import require_extra
from engine.hub.manifest import Manifest, TaskName
from engine.hub.modules.decoders import accepted
from engine.hub.modules.pooling import Pooling, read_pooling
from engine.hub.tasks.base import Caller, Method, Sizes, Task, inputs_of, require_text

DEFAULT_CONTEXT = 256
Tokens = dict[str, Tensor]


class _TextModel(torch.nn.Module):
    def __init__(self, model: Any, pooling: Pooling | None) -> None:
        super().__init__()
        self.model, self.pooling = model, pooling

    def forward(self, input_ids: Tensor, attention_mask: Tensor, token_type_ids: Tensor | None = None) -> Tensor:
        keywords = accepted(self.model, token_type_ids=token_type_ids, use_cache=False)
        result = self.model(input_ids=input_ids, attention_mask=attention_mask, **keywords)[0]
        return self.pooling(result, attention_mask) if self.pooling else result


class _ImageModel(torch.nn.Module):
    def __init__(self, model: Any) -> None:
        super().__init__()
        self.model = model

    def forward(self, pixel_values: Tensor) -> Tensor:
        return self.model(pixel_values=pixel_values).logits


class TextEncoderTask(Task):
    takes = ("context", "shapes")
    pooling: Pooling | None = None

    def __init__(self, checkpoint: Checkpoint, sizes: Sizes) -> None:
        super().__init__(checkpoint)
        manifest, self.tokenizer = self.manifest, checkpoint.tokenizer()
        limits = getattr(checkpoint.config, "max_position_embeddings", None), self.tokenizer.model_max_length
        manifest.lengths = _listed_lengths(sizes)
        asked = Sizes(max(manifest.lengths)) if manifest.lengths else sizes
        self.context = manifest.context = asked.context_within(DEFAULT_CONTEXT, *limits)
        manifest.lengths = manifest.lengths or [self.context]
        self.model, self.processors = self._load(checkpoint), [self.tokenizer]
        # A decoder that classifies finds its last token by the padding, so the model must know which token that is.
        config = self.model.config
        pads = getattr(config, "pad_token_id", None), self.tokenizer.pad_token_id, self.tokenizer.eos_token_id, 0
        config.pad_token_id = manifest.pad_id = next(token for token in pads if token is not None and token >= 0)
        made = inputs.encoded(self.tokenizer, manifest, samples.TEXTS[0])
        manifest.inputs = ["input_ids", "attention_mask"]
        manifest.inputs += ["token_type_ids"] * ("token_type_ids" in accepted(self.model, **made))
        example, dynamic = self._padded(self.own_examples()[0]), None
        if len(manifest.lengths) > 1:
            length = torch.export.Dim("length", min=min(manifest.lengths), max=self.context)
            dynamic = ({1: length},) * len(example)
            self.enumerated_shapes = {name: [[1, each] for each in manifest.lengths] for name in manifest.inputs}
        self.methods = {"forward": Method(_TextModel(self.model, self.pooling), example, dynamic)}

    @abc.abstractmethod
    def _load(self, checkpoint: Checkpoint) -> Any:
        """Returns the model, and fills in what the manifest says about it."""

    def _padded(self, tokens: Tokens) -> tuple[Tensor, ...]:
        return tuple(inputs.padded(tokens, self.manifest))

    def example(self, given: str | os.PathLike[str]) -> Tokens:
        inputs.check_text(text := require_text(given), self.context)
        return inputs.encoded(self.tokenizer, self.manifest, text)

    def own_examples(self) -> list[Tokens]:
        """The last fills the context."""
        texts = [*samples.TEXTS, " ".join(samples.TEXTS * (self.context // 50 + 1))]
        made = [
            inputs.encoded(self.tokenizer, self.manifest, t, truncation=True, max_length=self.context) for t in texts
        ]
        known = self.model.get_input_embeddings().weight.shape[0]
        return [tokens | {"input_ids": tokens["input_ids"] % known} for tokens in made]

    def fitted(self, call: Any) -> list[Any]:
        given = inputs_of(call, self.manifest.inputs)
        if not given or any(each.dim() != 2 for each in given):
            return [call]
        rows = zip(*(each.split(1) for each in given), strict=False)
        return [self._padded(dict(zip(self.manifest.inputs, row, strict=True))) for row in rows]

    def result(self, call: Caller, example: Tokens) -> Tensor:
        return call("forward", *self._padded(example))

    def published_result(self, example: Tokens) -> Tensor:
        result = self.model(**{name: example[name] for name in self.manifest.inputs})[0]
        return self.pooling(result, example["attention_mask"]) if self.pooling else result


def _listed_lengths(sizes: Sizes) -> list[int]:
    """The lengths that --shapes lists. All of the inputs have the same ones."""
    listed = [shape for shapes in sizes.shapes.values() for shape in shapes]
    if listed and ("input_ids" not in sizes.shapes or any(len(shape) != 2 or shape[0] != 1 for shape in listed)):
        raise EngineError("for a text model, --shapes lists the lengths of one text, as in input_ids=1x32,1x128")
    lengths = sorted({shape[1] for shape in listed})
    if lengths and sizes.context not in (None, lengths[-1]):
        raise EngineError(f"--context is {sizes.context}, and the longest of --shapes is {lengths[-1]}; give only one")
    return lengths


class SentenceEmbeddings(TextEncoderTask):
    name = TaskName.sentence_embeddings

    def _load(self, checkpoint: Checkpoint) -> Any:
        if listed := checkpoint.read_json("modules.json"):
            self.pooling = read_pooling(checkpoint, listed)
            settings = checkpoint.read_json("config_sentence_transformers.json") or {}
            self.manifest.prefix = (settings.get("prompts") or {}).get(settings.get("default_prompt_name"), "")
            self.manifest.lowercase = bool(
                (checkpoint.read_json("sentence_bert_config.json") or {}).get("do_lower_case")
            )
        else:
            self.pooling = Pooling(["mean"], [])
            self.notes.append("The checkpoint has no modules.json, so the vector is the tokens' mean, not normalised.")
        # Of a model with a decoder, only the encoder is wanted.
        has_encoder = type(checkpoint.config) in transformers.MODEL_FOR_TEXT_ENCODING_MAPPING
        return checkpoint.model(
            transformers.AutoModelForTextEncoding if has_encoder else transformers.AutoModel, "pooler"
        )


class TextClassification(TextEncoderTask):
    name = TaskName.text_classification

    def _load(self, checkpoint: Checkpoint) -> Any:
        _describe_labels(self.manifest, checkpoint.config)
        return checkpoint.model(transformers.AutoModelForSequenceClassification)


class ImageClassification(Task):
    name, takes = TaskName.image_classification, ()

    def __init__(self, checkpoint: Checkpoint, sizes: Sizes) -> None:
        super().__init__(checkpoint)
        require_extra("PIL")
        self.processor = checkpoint.load(transformers.AutoImageProcessor, "image processor")
        self.model, self.processors = checkpoint.model(transformers.AutoModelForImageClassification), [self.processor]
        self._examples = [inputs.pixels(self.processor, picture) for picture in samples.pictures()]
        self.methods = {"forward": Method(_ImageModel(self.model), (self._examples[0],))}
        self.manifest.inputs = ["pixel_values"]
        _describe_labels(self.manifest, checkpoint.config)

    def example(self, given: str | os.PathLike[str]) -> Tensor:
        return inputs.pixels(self.processor, inputs.read_picture(given), list(self._examples[0].shape[-2:]))

    def own_examples(self) -> list[Tensor]:
        return self._examples

    def result(self, call: Caller, example: Tensor) -> Tensor:
        return call("forward", example)

    def published_result(self, example: Tensor) -> Tensor:
        return self.model(pixel_values=example).logits


def _describe_labels(manifest: Manifest, config: Any) -> None:
    manifest.labels = [str(config.id2label.get(number, number)) for number in range(config.num_labels)]
    manifest.scores = _score_function(getattr(config, "problem_type", None), config.num_labels)


def _score_function(problem: str | None, labels: int) -> Literal["softmax", "sigmoid", "none"]:
    if problem == "regression":
        return "none"
    return "sigmoid" if problem == "multi_label_classification" or labels == 1 else "softmax"
