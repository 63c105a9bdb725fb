"""Speech to text with a CTC model: one `forward`, which gives a token's logits for each frame."""

from __future__ import annotations

import os

import torch
import transformers
from torch import Tensor
from torch.nn.utils import parametrize

from engine.driver.export import agreement, inputs, samples
from engine.driver.export.checkpoint import Checkpoint
from engine.driver.export.manifest import TaskName
from engine.driver.export.modules.frames import FrameClassifier
from engine.driver.export.tasks.base import Caller, Method, Sizes, Task
from engine.errors import EngineError

_DEFAULT_SECONDS, _MOST_SECONDS = 10, 120
_STEADY_DB, _MOST_DRAWS = 50, 4
_ONLY_FOR_TRAINING = "masked_spec_embed"


class FramewiseSpeech(Task):
    """An example is a sound of at most one window."""

    name, takes = TaskName.speech_to_text, ("shapes",)

    def __init__(self, checkpoint: Checkpoint, sizes: Sizes) -> None:
        super().__init__(checkpoint)
        self.extractor = checkpoint.load(transformers.AutoFeatureExtractor, "feature extractor")
        if "input_values" not in self.extractor.model_input_names or not hasattr(checkpoint.config, "conv_stride"):
            raise EngineError(
                f"{checkpoint.name} is not supported: a CTC model must take the sound's samples, as wav2vec 2.0 does. "
                "Write its methods by hand, and use `engine lower`"
            )
        if getattr(checkpoint.config, "add_adapter", False):
            raise EngineError(f"config.json of {checkpoint.name} sets `add_adapter`, which is not supported")
        if checkpoint.file("language_model/attrs.json"):
            self.notes.append("The checkpoint's language_model is not used: each frame gets its likeliest token.")
        tokenizer, self.model = (
            checkpoint.tokenizer(),
            checkpoint.model(transformers.AutoModelForCTC, _ONLY_FOR_TRAINING),
        )
        for module in filter(parametrize.is_parametrized, list(self.model.modules())):
            for name in list(module.parametrizations):  # A weight norm would be computed again on each call.
                parametrize.remove_parametrizations(module, name)
        self.processors, self.window = [tokenizer, self.extractor], _window(sizes, self.extractor.sampling_rate)
        self.manifest.inputs, self.manifest.lengths = ["input_values", "attention_mask"], [self.window]
        self.sounds = [samples.sounds(self.extractor.sampling_rate)[0][: self.window], self._steady_sound()]
        example = tuple(inputs.padded_sound(self.extractor, self.sounds[0], self.window))
        self.methods = {"forward": Method(FrameClassifier(self.model, tokenizer.pad_token_id), example)}

    def example(self, given: str | os.PathLike[str]) -> Tensor:
        return inputs.read_sound(given, self.extractor.sampling_rate)[: self.window]

    def own_examples(self) -> list[Tensor]:
        return self.sounds

    def result(self, call: Caller, example: Tensor) -> Tensor:
        frames = len(example)
        for kernel, stride in zip(self.model.config.conv_kernel, self.model.config.conv_stride, strict=True):
            frames = (frames - kernel) // stride + 1
        return call("forward", *inputs.padded_sound(self.extractor, example, self.window))[0, :frames]

    def published_result(self, example: Tensor) -> Tensor:
        return self.model(self._normalised(example)).logits[0]

    def _normalised(self, sound: Tensor) -> Tensor:
        made = self.extractor(sound.numpy(), sampling_rate=self.extractor.sampling_rate, return_tensors="pt")
        return made["input_values"].to(torch.float32)

    def _steady_sound(self) -> Tensor:
        """The unseen example. Only the published model has a say in which one it is.

        A made-up sound can leave a frame undecided between two letters, so that merely rounding the sound to float16
        changes the published logits. Such a sound cannot judge a file, and another is drawn.
        """
        for draw in range(_MOST_DRAWS):
            sound = samples.sounds(self.extractor.sampling_rate, draw)[-1][: self.window]
            values = self._normalised(sound)
            rounded, exact = (self.model(each).logits for each in (values.half().float(), values))
            if agreement.decibels(rounded, exact) >= _STEADY_DB:
                break
        return sound


def _window(sizes: Sizes, rate: int) -> int:
    match dict(sizes.shapes):
        case {"input_values": [[1, samples]], **others} if not others and rate <= samples <= _MOST_SECONDS * rate:
            return samples
        case listed if not listed:
            return _DEFAULT_SECONDS * rate
    raise EngineError(
        f"for a CTC model, --shapes gives one window of 1 to {_MOST_SECONDS} seconds, in samples, as in "
        f"input_values=1x{20 * rate}"
    )
