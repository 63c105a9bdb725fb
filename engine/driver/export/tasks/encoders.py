"""The tasks that read a text with one `forward`, with fixed shapes."""

from __future__ import annotations

import abc
import contextlib
import os
from typing import Any

import torch
import transformers
from torch import Tensor

from engine.driver.export import inputs, samples
from engine.driver.export.checkpoint import Checkpoint
from engine.driver.export.manifest import TaskName
from engine.driver.export.modules.decoders import accepted
from engine.driver.export.modules.masks import unstored_attention_masks
from engine.driver.export.modules.pooling import Pooling, last_token, read_pooling
from engine.driver.export.sentence_settings import cross_encoder_activation, model_settings
from engine.driver.export.tasks.base import Caller, Method, Sizes, Task, describe_labels, inputs_of, require_text
from engine.errors import EngineError

DEFAULT_CONTEXT = 256
Tokens = dict[str, Tensor]


class _TextModel(torch.nn.Module):
    def __init__(self, task: TextEncoderTask) -> None:
        super().__init__()
        self.model, self.pooling, self._finished = task.model, task.pooling, task.finished
        # A decoder's classifier finds the last token by the padding. If it knows no such token, it takes the last slot.
        pad_id = getattr(self.model.config.get_text_config(), "pad_token_id", None)
        is_classifier = task.name == TaskName.text_classification and hasattr(self.model, "score")
        self._takes_last_slot = is_classifier and (pad_id is None or pad_id < 0)

    def forward(self, input_ids: Tensor, attention_mask: Tensor, token_type_ids: Tensor | None = None) -> Tensor:
        def last_token_in_every_slot(head: Any, given: tuple[Tensor]) -> Tensor:
            return last_token(given[0], attention_mask[..., None].to(given[0].dtype))[:, None].expand_as(given[0])

        keywords = accepted(self.model, token_type_ids=token_type_ids, use_cache=False)
        with unstored_attention_masks(self.model, attention_mask), contextlib.ExitStack() as hooks:
            if self._takes_last_slot:
                hooks.enter_context(self.model.score.register_forward_pre_hook(last_token_in_every_slot))
            result = self.model(input_ids=input_ids, attention_mask=attention_mask, **keywords)
        return self._finished(result, attention_mask)


class TextEncoderTask(Task):
    takes = ("context", "shapes")
    pooling: Pooling | None = None
    # The most tokens that sentence-transformers gives the model. It replaces the tokenizer's limit.
    max_seq_length: int | None = None
    # Whether the model is only ever given two texts.
    reads_pairs = False

    def __init__(self, checkpoint: Checkpoint, sizes: Sizes) -> None:
        super().__init__(checkpoint)
        manifest, self.tokenizer = self.manifest, checkpoint.tokenizer()
        manifest.lengths = _listed_lengths(sizes)
        self.model, self.processors = self._load(checkpoint), [self.tokenizer]
        config = self.model.config.get_text_config()
        limits = (
            getattr(config, "max_position_embeddings", None),
            self.max_seq_length or self.tokenizer.model_max_length,
        )
        asked = Sizes(max(manifest.lengths)) if manifest.lengths else sizes
        if self.max_seq_length and (asked.context or 0) > self.max_seq_length:
            raise EngineError(
                f"--context is {asked.context:,}, and the `max_seq_length` of {checkpoint.name} is "
                f"{self.max_seq_length:,}; the published model reads no more tokens than that"
            )
        self.context = manifest.context = asked.context_within(DEFAULT_CONTEXT, *limits)
        manifest.lengths = manifest.lengths or [self.context]
        pads = getattr(config, "pad_token_id", None), self.tokenizer.pad_token_id, self.tokenizer.eos_token_id, 0
        known = self.model.get_input_embeddings().weight.shape[0]
        manifest.pad_id = next(token for token in pads if token is not None and 0 <= token < known)
        made = inputs.encoded(self.tokenizer, manifest, samples.TEXTS[0])
        manifest.inputs = ["input_ids", "attention_mask"]
        manifest.inputs += ["token_type_ids"] * ("token_type_ids" in accepted(self.model, **made))
        example, dynamic = self._padded(self.own_examples()[0]), None
        if len(manifest.lengths) > 1:
            length = torch.export.Dim("length", min=min(manifest.lengths), max=self.context)
            dynamic = ({1: length},) * len(example)
            self.enumerated_shapes = {name: [[1, each] for each in manifest.lengths] for name in manifest.inputs}
        self.methods = {"forward": Method(_TextModel(self), example, dynamic)}

    def finished(self, result: Any, attention_mask: Tensor) -> Tensor:
        """What `forward` makes of the model's result."""
        return self.pooling(result[0], attention_mask) if self.pooling else result[0]

    def _follow(self, settings: dict[str, Any]) -> None:
        """Takes what sentence-transformers does to a text before its model reads it."""
        self.max_seq_length = settings.get("max_seq_length")
        self.manifest.prefix = (settings.get("prompts") or {}).get(settings.get("default_prompt_name")) or ""
        self.manifest.lowercase = bool(settings.get("do_lower_case"))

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
        return [*map(self.own_example, (*samples.TEXTS, " ".join(samples.TEXTS * (self.context // 50 + 1))))]

    def own_example(self, text: str) -> Tokens:
        """Unlike the user's texts, ours are cut to the context."""
        texts = (samples.QUESTION, text) if self.reads_pairs else (text, None)
        tokens = dict(inputs.encoded(self.tokenizer, self.manifest, *texts, truncation=True, max_length=self.context))
        return tokens | {"input_ids": tokens["input_ids"] % self.model.get_input_embeddings().weight.shape[0]}

    def fitted(self, call: Any) -> list[Any]:
        given = inputs_of(call, self.manifest.inputs)
        if not given or any(each.dim() != 2 for each in given):
            return [call]
        rows = zip(*(each.split(1) for each in given), strict=False)
        return [self._padded(dict(zip(self.manifest.inputs, row, strict=True))) for row in rows]

    def result(self, call: Caller, example: Tokens) -> Tensor:
        return call("forward", *self._padded(example))

    def published_result(self, example: Tokens) -> Tensor:
        result = self.model(**{name: example[name] for name in self.manifest.inputs})
        return self.finished(result, example["attention_mask"])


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
        config = checkpoint.config
        if listed := checkpoint.read_json("modules.json"):
            self._follow(settings := model_settings(checkpoint))
            self.pooling = read_pooling(checkpoint, listed, settings.get("truncate_dim"))
        else:  # As sentence-transformers does.
            is_causal = "".join(config.architectures or []).endswith("ForCausalLM") and getattr(
                config, "is_causal", True
            )
            self.pooling = Pooling(["lasttoken" if is_causal else "mean"], [])
            what = "the last token's" if is_causal else "the tokens' mean"
            self.notes.append(f"The checkpoint has no modules.json, so the vector is {what}, not normalised.")
        # Of a model with a decoder, only the encoder is wanted.
        has_encoder = type(config) in transformers.MODEL_FOR_TEXT_ENCODING_MAPPING
        return checkpoint.model(
            transformers.AutoModelForTextEncoding if has_encoder else transformers.AutoModel, "pooler"
        )


class TextClassification(TextEncoderTask):
    name = TaskName.text_classification

    def _load(self, checkpoint: Checkpoint) -> Any:
        describe_labels(self.manifest, checkpoint.config)
        settings = model_settings(checkpoint)
        if activation := cross_encoder_activation(checkpoint, settings):
            if not activation.startswith("torch.") or not activation.endswith((".Identity", ".Sigmoid")):
                raise EngineError(f"the `activation_fn` of {checkpoint.name} is {activation}, which is not supported")
            if added := (checkpoint.read_json("modules.json") or [])[1:]:
                raise EngineError(f"modules.json of {checkpoint.name} lists {added[0]['type']}, which is not supported")
            self._follow(settings)
            self.reads_pairs, self.manifest.scores = True, "sigmoid" if activation.endswith("Sigmoid") else "none"
        return checkpoint.model(transformers.AutoModelForSequenceClassification)


class TokenTask(TextEncoderTask):
    """`forward` gives a row for each token, and the answer is a place in the user's text."""

    def __init__(self, checkpoint: Checkpoint, sizes: Sizes) -> None:
        super().__init__(checkpoint, sizes)
        if not self.tokenizer.is_fast:
            raise EngineError(
                f"{self.name} needs each token's place, and the tokenizer of {checkpoint.name} gives none"
            )

    def result(self, call: Caller, example: Tokens) -> Tensor:
        return super().result(call, example)[0, : example["input_ids"].shape[1]]

    def published_result(self, example: Tokens) -> Tensor:
        return super().published_result(example)[0]


class TokenClassification(TokenTask):
    name = TaskName.token_classification

    def _load(self, checkpoint: Checkpoint) -> Any:
        describe_labels(self.manifest, checkpoint.config)
        return checkpoint.model(transformers.AutoModelForTokenClassification)


class QuestionAnswering(TokenTask):
    name, reads_pairs = TaskName.question_answering, True

    def _load(self, checkpoint: Checkpoint) -> Any:
        return checkpoint.model(transformers.AutoModelForQuestionAnswering)

    def finished(self, result: Any, attention_mask: Tensor) -> Tensor:
        return torch.stack([result.start_logits, result.end_logits], -1)
