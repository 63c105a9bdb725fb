"""The tasks on a picture: one `forward`, at one size."""

from __future__ import annotations

import abc
import os
from typing import Any, ClassVar

import torch
import transformers
from torch import Tensor

from engine.driver.export import inputs, samples
from engine.driver.export.checkpoint import Checkpoint
from engine.driver.export.dependencies import require_extra
from engine.driver.export.manifest import TaskName
from engine.driver.export.modules.decoders import accepted
from engine.driver.export.modules.masks import padding_kept_at_zero, unstored_attention_masks
from engine.driver.export.tasks.base import Caller, Method, Sizes, Task, describe_labels
from engine.errors import EngineError

# A padded picture's sides are a multiple of this, so that every stride of a backbone divides them.
_SIDE_STEP = 64


class _PictureModel(torch.nn.Module):
    def __init__(self, task: PictureTask, is_padded: bool) -> None:
        super().__init__()
        self.model, self._outputs, self._is_padded = task.model, task.outputs, is_padded

    def forward(self, pixel_values: Tensor, pixel_mask: Tensor | None = None) -> Any:
        def mask_for(values: Tensor) -> Tensor | None:
            if pixel_mask is None or not self._is_padded:
                return None
            down, across = (whole // part for whole, part in zip(pixel_mask.shape[1:], values.shape[2:], strict=True))
            mask = pixel_mask[:, None, ::down, ::across]
            return mask if mask.shape[2:] == values.shape[2:] else None

        given = {"pixel_values": pixel_values} | ({} if pixel_mask is None else {"pixel_mask": pixel_mask})
        with unstored_attention_masks(self.model, None), padding_kept_at_zero(self.model, mask_for):
            return self._outputs(**given)


class PictureTask(Task):
    """An example is a picture."""

    takes = ()
    loader: ClassVar[Any]

    def __init__(self, checkpoint: Checkpoint, sizes: Sizes) -> None:
        super().__init__(checkpoint)
        require_extra("PIL")
        self.processor = checkpoint.load(transformers.AutoImageProcessor, "image processor")
        self.model, self.processors = self._load(checkpoint), [self.processor]
        self._pictures = samples.pictures()
        shapes = (64, 64), (512, 32), (32, 512), (1024, 32)
        made = [self.processor(self._pictures[0].resize(shape), return_tensors="pt") for shape in shapes]
        found = torch.tensor([each["pixel_values"].shape[-2:] for each in made])
        self.size, is_padded = found[0].tolist(), bool((found != found[0]).any())
        takes_mask = bool(accepted(self.model, pixel_mask=None))
        if is_padded:
            if not takes_mask or found[3, 1] > 1.5 * found[1, 1]:
                raise EngineError(
                    f"the image processor of {checkpoint.name} gives each shape of picture another `size`, and padding "
                    "to one size would change the results. Save the processor with a `size` of a height and a width"
                )
            self.size = [-(-side // _SIDE_STEP) * _SIDE_STEP for side in found.amax(0).tolist()]
        masks_padding = is_padded or any(not each["pixel_mask"].all() for each in made if "pixel_mask" in each)
        self.manifest.inputs = ["pixel_values"] + ["pixel_mask"] * (takes_mask and masks_padding)
        self.methods = {"forward": Method(_PictureModel(self, is_padded), self._inputs(self._pictures[0]))}

    def _load(self, checkpoint: Checkpoint) -> Any:
        describe_labels(self.manifest, checkpoint.config)
        return checkpoint.model(self.loader)

    @abc.abstractmethod
    def outputs(self, **given: Tensor) -> Any:
        """Calls the model, and returns what `forward` returns."""

    def _rows(self, outputs: Any) -> Tensor:
        return outputs

    def _inputs(self, picture: Any) -> tuple[Tensor, ...]:
        return tuple(inputs.pixels(self.processor, picture, self.manifest.inputs, self.size))

    def example(self, given: str | os.PathLike[str]) -> Any:
        return inputs.read_picture(given)

    def own_examples(self) -> list[Any]:
        return self._pictures

    def result(self, call: Caller, example: Any) -> Tensor:
        return self._rows(call("forward", *self._inputs(example)))

    def published_result(self, example: Any) -> Tensor:
        made = self.processor(example, return_tensors="pt")
        return self._rows(self.outputs(**{name: made[name] for name in self.manifest.inputs if name in made}))


class ImageClassification(PictureTask):
    name, loader = TaskName.image_classification, transformers.AutoModelForImageClassification

    def outputs(self, **given: Tensor) -> Tensor:
        return self.model(**given).logits


class ImageEmbeddings(PictureTask):
    name = TaskName.image_embeddings

    def _load(self, checkpoint: Checkpoint) -> Any:
        # AutoModel would leave out the projection of an image tower that was saved alone.
        saved_as = "".join((checkpoint.config.architectures or [])[:1])
        is_projected = saved_as.endswith("WithProjection") and hasattr(transformers, saved_as)
        return checkpoint.model(getattr(transformers, saved_as if is_projected else "AutoModel"))

    def outputs(self, **given: Tensor) -> Tensor:
        result = getattr(self.model, "get_image_features", self.model)(**given)
        if (vector := result.get("image_embeds", result.get("pooler_output"))) is None:
            raise EngineError("it has no pooled output; write a method that pools it, and use `engine lower`")
        return vector.flatten(1)


class ObjectDetection(PictureTask):
    name, loader = TaskName.object_detection, transformers.AutoModelForObjectDetection

    def outputs(self, **given: Tensor) -> tuple[Tensor, Tensor]:
        result = self.model(**given)
        return result.logits, result.pred_boxes

    def _rows(self, outputs: tuple[Tensor, Tensor]) -> Tensor:
        return torch.cat(outputs, -1)[0]

    def parts(self, rows: Tensor) -> list[Tensor]:
        return [rows[:, :-4], rows[:, -4:]]
