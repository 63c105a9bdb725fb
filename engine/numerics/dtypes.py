"""The names and the ranges of torch's dtypes."""

from __future__ import annotations

import functools

import torch

_SHORT_DTYPES = (("float", "f"), ("uint", "u"), ("int", "i"), ("complex", "c"))
FLOAT16_MAX = torch.finfo(torch.float16).max


@functools.cache
def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def short_dtype(name: str) -> str:
    """Abbreviates a dtype as examples write it, such as f32 for float32."""
    return functools.reduce(lambda text, pair: text.replace(*pair), _SHORT_DTYPES, name)
