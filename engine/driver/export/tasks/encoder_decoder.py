"""Text to text and speech to text, as the methods `encoder` and `text_decoder` of ExecuTorch's speech runner."""

from __future__ import annotations

import os
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import torch
import transformers
from torch import Tensor

from engine.driver.export import inputs, samples
from engine.driver.export.checkpoint import Checkpoint
from engine.driver.export.dependencies import require_extra
from engine.driver.export.manifest import TaskName
from engine.driver.export.modules import mel
from engine.driver.export.modules.bookkeeping import POSITION_RULES, WRITE_RULES
from engine.driver.export.modules.decoders import SpeechEncoder, TextDecoder, TextEncoder
from engine.driver.export.modules.padding import PADDING_RULES
from engine.driver.export.tasks import decoders
from engine.driver.export.tasks.base import Caller, Method, MethodInputs, Sizes, Task, require_text
from engine.driver.export.tasks.decoders import TokenSequence
from engine.errors import EngineError

DEFAULT_TEXT_CONTEXT, DEFAULT_SPEECH_CONTEXT = 256, 448
_UNSEEN_TOKENS = 12


class EncoderDecoder(Task):
    takes = ("context",)
    tokenizer: Any
    context: int

    def _set_methods(self, encoder: torch.nn.Module, dynamic_shapes: Any = None) -> None:
        """The source has `dynamic_shapes` exactly when the encoder pads it."""
        if self.model.generation_config.decoder_start_token_id is None:
            raise EngineError(f"{self.manifest.source} does not say which token its decoder starts with")
        example = self.own_examples()[0]
        (token, position), source = next(example.steps()), example.source
        decoder = TextDecoder(self.model, self.context, source_is_padded=dynamic_shapes is not None)
        self.methods = {
            "encoder": Method(encoder, (source,), dynamic_shapes),
            "text_decoder": Method(decoder, (token, encoder(source), position)),
        }
        self.manifest.context = self.context
        self.rule_files += [POSITION_RULES, WRITE_RULES]
        ends = decoders.end_tokens(self.model.generation_config, self.tokenizer)
        self.constants = {"decoder_start_token_id": self.model.generation_config.decoder_start_token_id}
        self.constants |= {"get_eos_ids": ends} if ends else {}

    def _sequence(self, source: Tensor, length: int) -> TokenSequence:
        """The source, with the start of the model's own answer to it, so that the decoder gets tokens that it knows."""
        tokens = torch.tensor([[self.model.generation_config.decoder_start_token_id]])
        encoded = self.model.get_encoder()(source)
        while tokens.shape[1] < min(length, self.context):
            logits = self.model(encoder_outputs=encoded, decoder_input_ids=tokens, use_cache=False).logits
            tokens = torch.cat([tokens, logits[:, -1:].argmax(-1)], dim=1)
        return TokenSequence(tokens, source=source)

    def longest_example(self) -> TokenSequence:
        length = min(self.context, decoders.LONGEST_CHECKED)
        tokens = decoders.known_tokens(self.model, decoders.filling(self.tokenizer, length))
        return replace(self.own_examples()[-1], tokens=tokens, lengths=(length - 1,))

    def later_calls(self) -> list[MethodInputs]:
        """The middle and the end of the context. Every position would take minutes, since each projects the source."""
        token, encoded, _ = self.methods["text_decoder"].example
        return [("text_decoder", (token, encoded, torch.tensor([n]))) for n in (self.context // 2, self.context - 1)]

    def lowering_options(self, given: Mapping[str, Any]) -> dict[str, Any]:
        return {"take_over_mutable_buffer": False, **given}

    def result(self, call: Caller, example: TokenSequence) -> Tensor:
        encoded = call("encoder", example.source)
        return torch.cat([call("text_decoder", token, encoded, position)[0] for token, position in example.steps()])

    def published_result(self, example: TokenSequence) -> Tensor:
        logits = self.model(example.source, decoder_input_ids=example.tokens, use_cache=False).logits
        return logits[0, example.rows]


class TextToText(EncoderDecoder):
    name = TaskName.text_to_text

    def __init__(self, checkpoint: Checkpoint, sizes: Sizes) -> None:
        super().__init__(checkpoint)
        limit = getattr(checkpoint.config, "max_position_embeddings", None)
        self.context, self.tokenizer = sizes.context_within(DEFAULT_TEXT_CONTEXT, limit), checkpoint.tokenizer()
        self.model, self.processors = checkpoint.model(transformers.AutoModelForSeq2SeqLM), [self.tokenizer]
        sources = (self.tokenizer(text, truncation=True, max_length=self.context) for text in samples.TEXTS[:2])
        seen, unseen = (decoders.known_tokens(self.model, source["input_ids"]) for source in sources)
        self._examples = [self._sequence(seen, decoders.SAMPLE_TOKENS), self._sequence(unseen, _UNSEEN_TOKENS)]
        pad_id = None if self.tokenizer.pad_token_id == self.tokenizer.eos_token_id else self.tokenizer.pad_token_id
        length = torch.export.Dim("length", min=1, max=self.context)
        self._set_methods(TextEncoder(self.model, self.context, pad_id), ({1: length},))
        self.rule_files.append(PADDING_RULES)

    def example(self, given: str | os.PathLike[str]) -> TokenSequence:
        inputs.check_text(text := require_text(given), self.context)
        inputs.require_fit(len(ids := self.tokenizer(text)["input_ids"]), self.context)
        return self._sequence(decoders.known_tokens(self.model, ids), _UNSEEN_TOKENS)

    def own_examples(self) -> list[TokenSequence]:
        return self._examples


class SpeechToText(EncoderDecoder):
    name = TaskName.speech_to_text

    def __init__(self, checkpoint: Checkpoint, sizes: Sizes) -> None:
        super().__init__(checkpoint)
        require_extra("av")
        limit = getattr(checkpoint.config, "max_target_positions", None)
        self.context, self.tokenizer = sizes.context_within(DEFAULT_SPEECH_CONTEXT, limit), checkpoint.tokenizer()
        self.extractor = checkpoint.load(transformers.AutoFeatureExtractor, "feature extractor")
        if not all(hasattr(self.extractor, setting) for setting in mel.SETTINGS):
            raise EngineError(
                f"{checkpoint.name} is not supported: the speech runner expects log-mel features of a fixed window, "
                f"and {type(self.extractor).__name__} makes others"
            )
        self.model = checkpoint.model(transformers.AutoModelForSpeechSeq2Seq)
        self.processors, settings = [self.tokenizer, self.extractor], self.model.generation_config
        if getattr(settings, "return_timestamps", None):
            raise EngineError(
                f"generation_config.json of {checkpoint.name} sets `return_timestamps`, which is not supported"
            )
        if getattr(settings, "forced_decoder_ids", None) is None:  # The oldest checkpoints have it in config.json.
            settings.forced_decoder_ids = getattr(self.model.config, "forced_decoder_ids", None)
        self.sounds = [sound[: self.extractor.n_samples] for sound in samples.sounds(self.extractor.sampling_rate)]
        seen, unseen = map(self.published_features, self.sounds)
        self._examples = [self._sequence(seen, decoders.SAMPLE_TOKENS), self._sequence(unseen, _UNSEEN_TOKENS)]
        self._set_methods(SpeechEncoder(self.model))

    def published_features(self, sound: Tensor) -> Tensor:
        features = self.extractor(sound.numpy(), sampling_rate=self.extractor.sampling_rate, return_tensors="pt")
        return features["input_features"].contiguous()

    def mel_step(self) -> Method:
        length = torch.export.Dim("samples", min=1, max=self.extractor.n_samples)
        return Method(mel.LogMel(self.extractor), (self.sounds[0],), ({0: length},))

    def example(self, given: str | os.PathLike[str]) -> TokenSequence:
        sound = inputs.read_sound(given, self.extractor.sampling_rate)
        return self._sequence(self.published_features(sound), _UNSEEN_TOKENS)

    def own_examples(self) -> list[TokenSequence]:
        return self._examples
