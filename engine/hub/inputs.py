"""Turns a text, a sound file or a picture into tensors. The export's samples and `engine run` both go through here."""

from __future__ import annotations

import os
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from engine.errors import EngineError, first_line
from engine.files import require_file
from engine.hub.extra import require_extra
from engine.hub.manifest import Manifest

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


def chat_prompt(tokenizer: Any, text: str) -> str:
    """The text as a user's turn, which already has all the special tokens that the model expects."""
    turn = {"role": "user", "content": text}
    return tokenizer.apply_chat_template([turn], add_generation_prompt=True, tokenize=False)


def encoded(
    tokenizer: Any, manifest: Manifest, text: str, pair: str | None = None, **options: Any
) -> dict[str, Tensor]:
    """An encoder's inputs by name, not yet padded."""
    text = manifest.prefix + text
    tokens = tokenizer(text.lower() if manifest.lowercase else text, pair, return_tensors="pt", **options)
    return {"attention_mask": torch.ones_like(tokens["input_ids"]), **tokens}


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
    """The file's samples at `rate`, with its channels mixed into one."""
    require_extra("soundfile", "soxr")
    import soundfile
    import soxr

    require_file(Path(path))
    try:
        samples, own_rate = soundfile.read(path, dtype="float32", always_2d=True)
    except (soundfile.SoundFileError, TypeError) as error:  # A .raw file has no header to give its rate.
        raise EngineError(f"{path} is not a sound file in WAV, FLAC, MP3, Ogg or AIFF ({first_line(error)})") from None
    sound = soxr.resample(samples.mean(axis=1), own_rate, rate)
    if not len(sound) or not np.isfinite(sound).all():
        raise EngineError(f"{path} holds {'samples that are not finite' if len(sound) else 'no sound'}")
    return torch.from_numpy(sound)


def read_picture(path: str | os.PathLike[str]) -> Any:
    """The picture in RGB, turned upright if its camera recorded a rotation."""
    require_extra("PIL")
    from PIL import Image, ImageOps

    require_file(Path(path))
    try:
        with Image.open(path) as picture:
            upright = ImageOps.exif_transpose(picture)
            if upright.mode.startswith("I;16"):  # Pillow would clip its values at 255.
                upright = Image.fromarray((np.asarray(upright) >> 8).astype(np.uint8))
            return upright.convert("RGB")
    except (OSError, ValueError, SyntaxError, Image.DecompressionBombError) as error:
        raise EngineError(f"{path} is not a picture that Pillow can read ({first_line(error)})") from None


def pixels(processor: Any, picture: Any, size: list[int] | None = None) -> Tensor:
    """The checkpoint's own preprocessing. Where that keeps a picture's proportions, the result is resized to `size`."""
    values = processor(picture, return_tensors="pt")["pixel_values"].float()
    if size and list(values.shape[-2:]) != size:
        values = torch.nn.functional.interpolate(values, size, mode="bilinear", antialias=True)
    return values.contiguous()
