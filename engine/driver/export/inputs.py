"""Turns a text, a sound file or a picture into tensors. The export's samples and `engine run` both go through here."""

from __future__ import annotations

import itertools
import os
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from engine.driver.export.dependencies import require_extra
from engine.driver.export.manifest import Manifest
from engine.errors import EngineError, first_line
from engine.output_files import require_file

# No tokenizer packs more characters than this into a token on average, so a longer text is refused untokenized.
_CHARACTERS_A_TOKEN = 200


def require_fit(tokens: int, context: int, reserved: int = 0) -> None:
    """`reserved` is the number of tokens that the answer needs at least."""
    if tokens + reserved > context:
        room = ", which must also hold the answer" * bool(reserved)
        raise EngineError(
            f"the prompt has {tokens:,} tokens, and the context is {context:,}{room}; shorten it, or export with a "
            "larger --context"
        )


def check_text(text: str, context: int) -> None:
    if len(text) > _CHARACTERS_A_TOKEN * context:
        raise EngineError(
            f"the prompt has {len(text):,} characters, and the context is {context:,} tokens; shorten it, or export "
            "with a larger --context"
        )
    try:
        text.encode()
    except UnicodeEncodeError:
        raise EngineError("the prompt is not valid UTF-8") from None


def encoded(tokenizer: Any, manifest: Manifest, text: str, pair: str | None = None, **options: Any) -> Any:
    """An encoder's inputs by name, not yet padded."""
    text = manifest.prefix + text
    if manifest.lowercase:
        text, pair = text.lower(), pair and pair.lower()
    tokens = tokenizer(text, pair, return_tensors="pt", **options)
    tokens.setdefault("attention_mask", torch.ones_like(tokens["input_ids"]))
    return tokens


def padded(tokens: dict[str, Tensor], manifest: Manifest) -> list[Tensor]:
    """The inputs of `forward`, padded on the right to the shortest length that the file takes and the text fits."""
    count = tokens["input_ids"].shape[1]
    if not count:
        raise EngineError("the prompt is empty")
    require_fit(count, max(manifest.lengths))
    missing = min(length for length in manifest.lengths if length >= count) - count
    return [
        torch.nn.functional.pad(tokens[name], (0, missing), value=manifest.pad_id if name == "input_ids" else 0)
        for name in manifest.inputs
    ]


def read_sound(path: str | os.PathLike[str], rate: int) -> Tensor:
    """The samples of the file's first sound track at `rate`, with its channels mixed into one."""
    require_extra("av")
    import av

    require_file(Path(path))
    resampler = av.AudioResampler("flt", rate=rate)
    try:
        # FFmpeg would take a name with a colon for a URL, and would fetch the addresses in a playlist.
        with av.open(
            f"file:{os.fspath(path)}", options={"protocol_whitelist": "file"}, metadata_errors="ignore"
        ) as file:
            frames = itertools.chain(file.decode(audio=0) if file.streams.audio else (), [None])
            parts = [part for frame in frames for part in resampler.resample(frame)]
    except (av.FFmpegError, ValueError) as error:
        raise EngineError(f"{path} is not a sound file that FFmpeg can read ({first_line(error)})") from None
    if not parts:
        raise EngineError(f"{path} holds no sound")
    sound = np.concatenate([part.to_ndarray().reshape(part.samples, -1).mean(axis=1) for part in parts])
    if not np.isfinite(sound).all():
        raise EngineError(f"{path} holds samples that are not finite")
    return torch.from_numpy(sound)


def padded_sound(extractor: Any, sound: Tensor, length: int) -> list[Tensor]:
    """The inputs of a CTC model. The sound is normalised before it is padded, so that the padding changes nothing."""
    values = extractor(sound.numpy(), sampling_rate=extractor.sampling_rate, return_tensors="pt")["input_values"]
    return [torch.nn.functional.pad(each, (0, length - len(sound))) for each in (values, torch.ones_like(values))]


def read_picture(path: str | os.PathLike[str]) -> Any:
    """The picture in RGB, turned upright if its camera recorded a rotation."""
    require_extra("PIL", "pillow_heif")
    import pillow_heif
    from PIL import Image, ImageOps

    pillow_heif.register_heif_opener()
    require_file(Path(path))
    try:
        with Image.open(path) as picture:
            upright = ImageOps.exif_transpose(picture)
            if upright.mode.startswith("I;16"):  # Pillow would clip its values at 255.
                upright = Image.fromarray((np.asarray(upright) >> 8).astype(np.uint8))
            return upright.convert("RGB")
    except (OSError, ValueError, SyntaxError, EOFError, RuntimeError, Image.DecompressionBombError) as error:
        raise EngineError(f"{path} is not a picture that Pillow can read ({first_line(error)})") from None


def pixels(processor: Any, picture: Any, names: list[str], size: list[int]) -> list[Tensor]:
    """The inputs `names` from the checkpoint's own preprocessing, at the height and width `size`.

    With a mask, they are padded at the right and the bottom.
    """
    made = processor(picture, return_tensors="pt")
    values = made["pixel_values"].float()
    height, width = values.shape[-2:]
    if "pixel_mask" in names:
        mask = made.get("pixel_mask", torch.ones(1, height, width)).float()
        return [torch.nn.functional.pad(each, (0, size[1] - width, 0, size[0] - height)) for each in (values, mask)]
    if [height, width] != size:  # Only in a folder of the first release, which took such processors too.
        values = torch.nn.functional.interpolate(values, size, mode="bilinear", antialias=True)
    return [values.contiguous()]
